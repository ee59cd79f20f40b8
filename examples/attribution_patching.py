#!/usr/bin/env python3
"""Estimates, with one backward pass, what patching each head and each recurrent state would do.

Two prompts differ in one name. A head's estimate is the change in its output between them, times
the gradient there. A state's is for the change in what it holds just after that name.

examples/attribution_patching.py [MODEL]
"""

import sys

import numpy as np

import gander

CLEAN = "When John and Mary went out, John gave a key to"
CORRUPT = "When John and Mary went out, Mary gave a key to"
SHOWN = 10


def main(name: str = "HuggingFaceTB/SmolLM2-135M-Instruct") -> None:
    model = gander.load(name, precision="exact")
    clean, corrupt = model.to_tokens(CLEAN), model.to_tokens(CORRUPT)
    wrt: list[str | gander.Select] = ["*.hook_result"]
    if model.info.state_bytes:
        last_change = int(np.flatnonzero(clean != corrupt)[-1])
        wrt.append(gander.Select("*.hook_state", positions=last_change))
    _, wanted = model.run_with_cache(clean, wrt)
    logits, found = model.run_with_cache(corrupt, wrt)

    d_logits = np.zeros_like(logits)  # The metric is the logit of Mary less that of John.
    for sign, person in ((1, "Mary"), (-1, "John")):
        d_logits[0, -1, model.to_tokens(f" {person}", prepend_bos=False)[0, -1]] = sign
    effects: dict[tuple[str, int], float] = {}
    for point, gradient in model.vjp(corrupt, d_logits, wrt).items():
        by_head = ((wanted[point] - found[point]) * gradient).swapaxes(0, 2)
        effects |= {(point, head): float(each.sum()) for head, each in enumerate(by_head)}
    for point, head in sorted(effects, key=lambda key: -abs(effects[key]))[:SHOWN]:
        print(f"{effects[point, head]:+9.4f}  {point} head {head}")


if __name__ == "__main__":
    main(*sys.argv[1:])
