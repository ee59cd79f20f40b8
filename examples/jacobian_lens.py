#!/usr/bin/env python3
"""Reads each layer's residual through the later layers, in their average linear approximation.

The logit lens takes a token's direction from the head alone. The Jacobian lens takes, for each
layer, the direction that raises that token's logit, averaged over some unrelated text. This prints
how far a prompt's last residual goes along it, for the likeliest next tokens.

examples/jacobian_lens.py [MODEL]
"""

import sys

import numpy as np

import gander

PROMPT = "The Eiffel Tower stands in the city of"
TEXT = (
    "Geese fly south in autumn, and rest on lakes along the way. A farmer told me that they come "
    "back to the same field each year, where his children count them before they go to school."
)
SHOWN = 3


def main(name: str = "HuggingFaceTB/SmolLM2-135M-Instruct") -> None:
    model = gander.load(name, precision="exact")
    logits, cache = model.run_with_cache(PROMPT, "*.hook_resid_post")
    text, vocabulary = model.to_tokens(TEXT), logits.shape[-1]
    for token in np.argsort(-logits[0, -1])[:SHOWN]:
        # The token's logit counts from the mean logit. The first position is unlike the others.
        d_logits = np.zeros((*text.shape, vocabulary), np.float32)
        d_logits[0, 1:] = (np.arange(vocabulary) == token) - 1 / vocabulary
        gradients = model.vjp(text, d_logits, "*.hook_resid_post")
        scores = (gradients[point][0, 1:].mean(0) @ cache[point][0, -1] for point in cache)
        print(f"{model.to_string(token)!r:12}", *(f"{score:6.2f}" for score in scores))


if __name__ == "__main__":
    main(*sys.argv[1:])
