#!/usr/bin/env python3
"""Shows what the model would say if it ended after each layer.

examples/logit_lens.py [MODEL]
"""

import sys

import numpy as np

import gander

PROMPT = "The Eiffel Tower is in the city of"


def main(name: str = "HuggingFaceTB/SmolLM2-135M-Instruct") -> None:
    model = gander.load(name)
    _, cache = model.run_with_cache(PROMPT, "*.hook_resid_post", pos_slice=-1, return_type=None)
    residuals = cache.stack_activation("resid_post")[:, 0, 0]  # [layers, width]
    for layer, logits in enumerate(model.logit_lens(residuals)):
        token = logits.argmax()
        probability = 1 / np.exp(logits - logits[token]).sum()
        print(f"layer {layer:2}  {probability:6.1%}  {model.to_string(token)!r}")


if __name__ == "__main__":
    main(*sys.argv[1:])
