#!/usr/bin/env python3
"""Times whole greedy replies of a T5 model in F32, in gander and in transformers on PyTorch.

    PYTHONPATH=python GANDER_LIBRARY=build/libgander.so bench/t5.py google/flan-t5-small

Run it with nothing else going on. The two alternate, and each figure is the median over the rounds.
Every round has new prompts, so that gander's prefix cache spares it nothing.
"""

from __future__ import annotations

import argparse
import importlib
import time
from statistics import median
from typing import Any

import numpy as np
from compare import positive

import gander

torch: Any = importlib.import_module("torch")
transformers: Any = importlib.import_module("transformers")

CASES = [(1, 32, 64), (1, 512, 1), (1, 512, 64), (8, 128, 32)]  # Rows, prompt and reply.
SETTLE_SECONDS = 0.3  # Each side's threads spin for a while after their work.


def time_both(own: gander.Model, peer: Any, ids: Any, length: int) -> tuple[float, float]:
    time.sleep(SETTLE_SECONDS)
    start = time.perf_counter()
    own.generate(ids, length, do_sample=False, min_new_tokens=length, verbose=False)
    ours = time.perf_counter() - start
    time.sleep(SETTLE_SECONDS)
    start = time.perf_counter()
    with torch.inference_mode():
        peer.generate(torch.tensor(ids), max_new_tokens=length, min_new_tokens=length)
    return ours, time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model")
    parser.add_argument("--rounds", type=positive, default=5)
    parser.add_argument("-t", "--threads", type=positive, default=2)
    args = parser.parse_args()
    torch.set_num_threads(args.threads)
    own = gander.load(args.model, threads=args.threads, type="f32", draft="none")
    peer = transformers.AutoModelForSeq2SeqLM.from_pretrained(args.model, dtype=torch.float32)
    draw = np.random.default_rng(0)

    print("| Rows | Prompt | Reply | gander, ms | PyTorch, ms | Speed-up |")
    print("|--:|--:|--:|--:|--:|--:|", flush=True)
    for rows, prompt, length in CASES:
        prompts = draw.integers(3, own.info.vocabulary, (1 + args.rounds, rows, prompt))
        _warm_up, *rounds = (time_both(own, peer, ids, length) for ids in prompts)
        ours, theirs = (1000 * median(side) for side in zip(*rounds, strict=True))
        cells = rows, prompt, length, f"{ours:.0f}", f"{theirs:.0f}", f"{theirs / ours:.2f}"
        print("|", " | ".join(map(str, cells)), "|", flush=True)


if __name__ == "__main__":
    main()
