#!/usr/bin/env python3
"""Copies an RWKV-7 GGUF of random weights, so that its channel mix has a given share of zeros.

    bench/sparsify.py random.gguf 0.95 sparse.gguf

Random weights give half zeros, and trained ones far more. The copy's norm before the channel mix
adds 1 to every channel, and its keys are drawn anew with a mean below 0. Needs numpy and gguf.
"""

from __future__ import annotations

import argparse
import shutil
from statistics import NormalDist

import gguf
import numpy as np


def sparsify(path: str, zeros: float) -> None:
    random = np.random.default_rng(0)
    for tensor in gguf.GGUFReader(path, "r+").tensors:
        if ".attn_norm_2." in tensor.name:
            tensor.data[...] = 1
        elif ".channel_mix_lerp_k." in tensor.name:
            tensor.data[...] = 0
        elif ".channel_mix_key." in tensor.name:
            width, rows = map(int, tensor.shape)
            keys = random.standard_normal((rows, width), np.float32) / width**0.5
            keys -= keys.mean(axis=1, keepdims=True) + NormalDist().inv_cdf(zeros) / width
            tensor.data[...] = gguf.quantize(keys, tensor.tensor_type)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model", help="in F16, Q8_0 or Q4_0")
    parser.add_argument("zeros", type=float, help="between 0 and 1")
    parser.add_argument("output")
    args = parser.parse_args()
    if not 0 < args.zeros < 1:
        parser.error("the share of zeros must lie between 0 and 1")
    shutil.copyfile(args.model, args.output)
    sparsify(args.output, args.zeros)


if __name__ == "__main__":
    main()
