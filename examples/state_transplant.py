#!/usr/bin/env python3
"""Moves one head's recurrent state from one prompt to another, and shows which heads matter most.

examples/state_transplant.py [MODEL]
"""

import sys

import numpy as np

import gander

DONOR, HOST, QUESTION = "The key is in the garden.", "The key is in the kitchen.", " It is in the"


def main(name: str = "fla-hub/rwkv7-0.4B-g1") -> None:
    model = gander.load(name, precision="exact")  # 8-bit activations would drown small effects.
    donor, host = model.new_state(), model.new_state()
    model([DONOR, HOST], state=[donor, host], return_type=None)
    matrices = [array for array in host if array.startswith("state.")]
    if not matrices:
        sys.exit(f"{name} has no recurrent layers; try an RWKV or Qwen3.5 model")
    matrix = matrices[len(matrices) * 2 // 3]

    patients = [host.fork() for _ in host[matrix]]
    for head, patient in enumerate(patients):
        patient[matrix, head] = donor[matrix, head]
    logits = model([QUESTION] * (len(patients) + 1), state=[*patients, host])[:, -1]
    changes = np.linalg.norm(logits[:-1] - logits[-1], axis=-1)
    for head in np.argsort(-changes)[:4]:
        text = model.generate(state=patients[head], max_new_tokens=6, do_sample=False)
        print(
            f"{matrix} head {head:2}: the logits move by {changes[head]:.3g}, and it says {text!r}"
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
