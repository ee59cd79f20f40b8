#!/usr/bin/env python3
"""Times a forward and backward pass, beside a forward pass at `exact` and beside transformers.

    gander dummy qwen35 --config bench/qwen35-0.8b.json --type q4_k_m -o q4_k_m.gguf
    PYTHONPATH=python bench/gradients.py q4_k_m.gguf

Both sides give the gradient of every residual, for a random gradient of every token's logits.
transformers gets random weights of the same shape in F32. Each side runs in a process of its own,
whose peak memory is reported. The sides alternate, and each figure is a median.
"""

from __future__ import annotations

import argparse
import importlib
import json
import multiprocessing
import resource
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np

import gander

Work = Callable[[], object]


def forward(args: argparse.Namespace) -> Work:
    model = gander.load(args.model, threads=args.threads, precision="exact", progress=False)
    return lambda: model(np.arange(args.tokens))


def backward(args: argparse.Namespace) -> Work:
    model = gander.load(args.model, threads=args.threads, device="cpu", progress=False)
    shape = (args.tokens, model.info.vocabulary)
    d_logits = np.random.default_rng(0).standard_normal(shape, np.float32)
    return lambda: model.vjp(np.arange(args.tokens), d_logits, "*.hook_resid_pre")


def autograd(args: argparse.Namespace) -> Work:
    torch: Any = importlib.import_module("torch")
    transformers: Any = importlib.import_module("transformers")
    torch.set_num_threads(args.threads)
    torch.set_flush_denormal(True)  # As gander does: a decaying state would slow it.
    config = transformers.AutoConfig.for_model(**json.loads(args.config.read_text()))
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    model.eval().requires_grad_(False)
    embedded = model.get_input_embeddings()(torch.arange(args.tokens)[None]).requires_grad_()
    d_logits = torch.randn(1, args.tokens, config.vocab_size)
    return lambda: model(inputs_embeds=embedded, use_cache=False).logits.backward(d_logits)


SIDES = {"forward at exact": forward, "forward and backward": backward, "transformers": autograd}


def measure(side: str, args: argparse.Namespace) -> tuple[float, float]:
    """The seconds of one call, and the process's peak in MiB."""
    work = SIDES[side](args)
    start = time.perf_counter()
    work()
    return time.perf_counter() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model", type=Path)
    parser.add_argument("--config", type=Path, default=Path(__file__).with_name("qwen35-0.8b.json"))
    parser.add_argument("--threads", type=int, default=multiprocessing.cpu_count())
    parser.add_argument("--tokens", type=int, default=512)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()

    runs: dict[str, list[tuple[float, float]]] = {side: [] for side in SIDES}
    for _ in range(args.rounds):
        for side, found in runs.items():
            with multiprocessing.get_context("spawn").Pool(1) as process:
                found.append(process.apply(measure, (side, args)))
    seconds = {side: median(taken for taken, _ in found) for side, found in runs.items()}
    print(f"{args.threads} threads, {args.tokens} tokens, {args.model.stat().st_size >> 20} MiB\n")
    print("| Pass | Seconds | Forward passes | Peak, MiB |\n|---|--:|--:|--:|")
    for side, found in runs.items():
        ratio, peak = seconds[side] / seconds["forward at exact"], max(peak for _, peak in found)
        print(f"| {side} | {seconds[side]:.2f} | {ratio:.2f} | {peak:,.0f} |")


if __name__ == "__main__":
    main()
