#!/usr/bin/env python3
"""Reads each layer's residual through the later layers, in their linear approximation.

The logit lens asks what a residual means to the head alone. This asks how much it adds to a token's
logit by every path: the residual times that token's row of the Jacobian. It prints that for the
likeliest next tokens. Residuals are measured from their mean over the prompt, since a norm makes
the logits blind to a residual's own direction.

examples/jacobian_lens.py [MODEL]
"""

import sys

import numpy as np

import gander

PROMPT = "The Eiffel Tower stands in the city of"
SHOWN = 3


def main(name: str = "HuggingFaceTB/SmolLM2-135M-Instruct") -> None:
    model = gander.load(name, precision="exact")
    logits, cache = model.run_with_cache(PROMPT, "*.hook_resid_post")
    last = gander.Select("*.hook_resid_post", positions=-1)
    # The first token's residual is often huge, and would be most of the mean.
    centred = {point: cache[point][0, -1] - cache[point][0, 1:].mean(0) for point in cache}
    for token in np.argsort(-logits[0, -1])[:SHOWN]:
        d_logits = np.zeros_like(logits)
        d_logits[0, -1, token] = 1
        rows = model.vjp(PROMPT, d_logits, last)
        shares = (float(np.vdot(rows[point], centred[point])) for point in cache)
        print(f"{model.to_string(token)!r:12}", *(f"{share:6.2f}" for share in shares))


if __name__ == "__main__":
    main(*sys.argv[1:])
