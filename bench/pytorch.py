#!/usr/bin/env python3
"""Times a prefill in BF16, in gander and in transformers on PyTorch.

    gander dummy qwen35 --config bench/qwen35-0.8b.json --type bf16 -o qwen35-0.8b
    bench/pytorch.py qwen35-0.8b

Run it with nothing else going on. The two alternate, and each figure is the median over the rounds.
"""

from __future__ import annotations

import argparse
import importlib
import time
from pathlib import Path
from statistics import median
from typing import Any

from compare import json_from, positive

torch: Any = importlib.import_module("torch")
transformers: Any = importlib.import_module("transformers")

PROMPT_TOKENS = 512


def peer_speed(model: Any) -> float:
    tokens = torch.randint(model.config.vocab_size, (1, PROMPT_TOKENS))
    start = time.perf_counter()
    with torch.inference_mode():
        model(tokens, logits_to_keep=1)
    return PROMPT_TOKENS / (time.perf_counter() - start)


def own_speed(args: argparse.Namespace, folder: Path) -> float:
    options = ["-p", PROMPT_TOKENS, "-n", 0, "-t", args.threads, "--no-limits", "--json"]
    return float(json_from(args.gander, "bench", folder, *options)["prefill_tps"])


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("models", nargs="+", type=Path, metavar="FOLDER")
    parser.add_argument("--gander", default=str(Path(__file__).parents[1] / "build" / "gander"))
    parser.add_argument("--rounds", type=positive, default=5)
    parser.add_argument("-t", "--threads", type=positive, default=2)
    args = parser.parse_args()
    torch.set_num_threads(args.threads)

    print("| Model | Prefill | PyTorch | ratio |\n|---|--:|--:|--:|", flush=True)
    for folder in args.models:
        model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16)
        peer_speed(model)  # Warms up.
        rounds = [(own_speed(args, folder), peer_speed(model)) for _ in range(args.rounds)]
        ours, theirs = map(median, zip(*rounds, strict=True))
        print(f"| {folder.name} | {ours:.1f} | {theirs:.1f} | {ours / theirs:.2f} |", flush=True)


if __name__ == "__main__":
    main()
