#!/usr/bin/env python3
"""Finds where a prompt's answer is carried, by patching its residuals into a run on another.

Prints, for each layer and token, how much of the way to the first prompt's prediction that goes.

examples/activation_patching.py [MODEL]
"""

import sys

import numpy as np
from numpy.typing import NDArray

import gander

CLEAN = "When John and Mary went out, John gave a key to"
CORRUPT = "When John and Mary went out, Mary gave a key to"


def main(name: str = "HuggingFaceTB/SmolLM2-135M-Instruct") -> None:
    model = gander.load(name, precision="exact")  # 8-bit activations would drown small effects.
    clean_logits, clean = model.run_with_cache(CLEAN, "*.hook_resid_pre")
    tokens = model.to_tokens(CORRUPT)
    each = np.arange(tokens.shape[1])

    def distance(logits: NDArray[np.float32]) -> NDArray[np.float32]:
        return np.asarray(np.linalg.norm(logits[:, -1] - clean_logits[:, -1], axis=-1))

    def patch(residual: NDArray[np.float32], hook: gander.HookPoint) -> None:
        residual[each, each] = clean[hook.name][0]  # Row i of the batch patches token i.

    whole_way = distance(model(tokens))
    batch = tokens.repeat(len(each), axis=0)
    restored = [
        1 - distance(model.run_with_hooks(batch, [(point, patch)])) / whole_way for point in clean
    ]
    for token, by_layer in zip(model.to_str_tokens(tokens), np.transpose(restored), strict=True):
        print(f"{token!r:10}", *(f"{share:5.2f}" for share in by_layer))


if __name__ == "__main__":
    main(*sys.argv[1:])
