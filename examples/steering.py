#!/usr/bin/env python3
"""Steers a text as it is generated, along the difference between two prompts' residuals.

examples/steering.py [MODEL]
"""

import sys
from functools import partial

import numpy as np
from numpy.typing import NDArray

import gander

PROMPT = "I think that this town is"
TOWARD, AWAY = "It is lovely, wonderful and joyful", "It is hateful, terrible and sad"


def steer(residual: NDArray[np.float32], hook: gander.HookPoint, push: NDArray[np.float32]) -> None:
    residual += push


def main(name: str = "HuggingFaceTB/SmolLM2-135M-Instruct") -> None:
    model = gander.load(name)
    point = f"blocks.{model.cfg.n_layers // 2}.hook_resid_pre"
    _, cache = model.run_with_cache([TOWARD, AWAY], point, pos_slice=-1)
    toward, away = cache[point]
    for strength in (-0.6, 0, 0.6):
        with model.hooks([(point, partial(steer, push=strength * (toward - away)))]):
            text = model.generate(PROMPT, max_new_tokens=20, do_sample=False)
        print(f"{strength:+.1f}  {text!r}")


if __name__ == "__main__":
    main(*sys.argv[1:])
