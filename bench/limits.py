#!/usr/bin/env python3
"""Measures how near the CPU backend comes to the machine's limits, and prints a table.

    bench/limits.py shares model.gguf...  # Prefill against the peak, and decode against bandwidth
    bench/limits.py amx model.gguf...     # The same for AMX, beside AVX-512 and against its peak
    bench/limits.py step model.gguf...    # A step of four sequences against a step of one
    bench/limits.py file model.gguf...    # Decode with `--weights file`, cached, against memory
    bench/limits.py attention             # Attention at depth against the peak of its instructions

Run it with nothing else going on. Within a round the two sides of a ratio run one after the other,
and each figure is the median over the rounds.
"""

from __future__ import annotations

import argparse
import json
import re
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

PROMPT_TOKENS = 512


@dataclass(frozen=True)
class Attention:
    """The sizes of a model's attention, and its multiply-adds for one head, query and key."""

    config: dict[str, Any]
    multiply_adds: int


def grouped(heads: int, key_heads: int, size: int) -> Attention:
    sizes = {"num_attention_heads": heads, "num_key_value_heads": key_heads, "head_dim": size}
    return Attention({"model_type": "llama", **sizes}, 2 * size)


LATENT = {
    "model_type": "deepseek_v2",
    "num_attention_heads": 16,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "first_k_dense_replace": 1,
    "n_routed_experts": 4,
    "n_shared_experts": 1,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 64,
}
ATTENTIONS = {
    "qwen35-0.8b": grouped(8, 2, 256),
    "tinyllama-1.1b": grouped(32, 4, 64),
    "deepseek2-lite": Attention(LATENT, 2 * 512 + 64),
}
# Everything else is small. The last layer attends for one token only, so just the first counts.
FRAME = {"num_hidden_layers": 2, "vocab_size": 256, "hidden_size": 256, "intermediate_size": 256}


def bench(args: argparse.Namespace, *options: object) -> tuple[Any, str]:
    """Returns the results of `gander bench`, and its standard error, which has any profile."""
    command = [args.gander, "bench", "--json", "--device", "cpu", *map(str, options)]
    command += shlex.split(args.gander_options)
    try:
        run = subprocess.run(command, capture_output=True, text=True, check=False)
    except OSError as error:
        sys.exit(f"limits: {error}")
    if run.returncode != 0:
        sys.exit(f"limits: {shlex.join(command)}: {run.stderr.strip()}")
    return json.loads(run.stdout), run.stderr


def step_milliseconds(args: argparse.Namespace, model: str, *options: object) -> float:
    ours, _ = bench(args, model, "-p", 0, "-n", args.new_tokens, "-r", 3, "--no-limits", *options)
    return float(1000 * ours["batch"] / ours["decode_tps"])


def shares(args: argparse.Namespace, model: str) -> Sequence[float]:
    ours, _ = bench(args, model, "-p", args.prompt_tokens, "-n", args.new_tokens)
    return ours["prefill_tps"], ours["prefill_share"], ours["decode_tps"], ours["decode_share"]


def amx(args: argparse.Namespace, model: str) -> Sequence[float]:
    sizes = ("-p", args.prompt_tokens, "-n")
    vectors, _ = bench(args, model, *sizes, 0, "--isa", "avx512")
    tiles, _ = bench(args, model, *sizes, args.new_tokens, "--isa", "amx")
    ratio = tiles["prefill_tps"] / vectors["prefill_tps"]
    prefill = vectors["prefill_tps"], vectors["prefill_share"], tiles["prefill_tps"], ratio
    return *prefill, ratio * vectors["prefill_share"], tiles["decode_tps"], tiles["decode_share"]


def step(args: argparse.Namespace, model: str) -> Sequence[float]:
    one, four = (step_milliseconds(args, model, "--batch", batch) for batch in (1, 4))
    return one, four, four / one


def file(args: argparse.Namespace, model: str) -> Sequence[float]:
    memory, mapped = (step_milliseconds(args, model, "--weights", w) for w in ("memory", "file"))
    return 1000 / memory, 1000 / mapped, memory / mapped


def attention(args: argparse.Namespace, name: str) -> Sequence[float]:
    shape = ATTENTIONS[name]
    with tempfile.TemporaryDirectory() as folder:
        config = Path(folder, "config.json")
        config.write_text(json.dumps(FRAME | shape.config))
        # With F16 weights, the peak that bench measures is that of attention's instructions.
        options = ["--random", "--type", "f16", "--depth", args.depth, "--profile"]
        ours, profile = bench(args, config, *options, "-p", PROMPT_TOKENS, "-n", 0)
    milliseconds = sum(map(float, re.findall(r"attention +([\d.]+) ms", profile)))
    pairs = PROMPT_TOKENS * (args.depth + (PROMPT_TOKENS + 1) / 2)
    operations = 2 * pairs * shape.config["num_attention_heads"] * shape.multiply_adds
    gops = operations / milliseconds / 1e6
    return gops, ours["peak_gops"], gops / ours["peak_gops"]


Measure = Callable[[argparse.Namespace, str], Sequence[float]]
# Each measurement's function, and the title and format of each of its figures.
TABLES: dict[str, tuple[Measure, dict[str, str]]] = {
    "shares": (
        shares,
        {"Prefill": ".1f", "of peak": ".0%", "Decode": ".1f", "of bandwidth": ".0%"},
    ),
    "amx": (
        amx,
        {"AVX-512": ".1f", "of peak": ".0%", "AMX": ".1f", "ratio": ".2f"}
        | {"of that peak": ".0%", "Decode": ".1f", "of bandwidth": ".0%"},
    ),
    "step": (step, {"One token, ms": ".1f", "Four, ms": ".1f", "ratio": ".2f"}),
    "file": (file, {"Memory": ".1f", "File": ".1f", "ratio": ".2f"}),
    "attention": (attention, {"GOPS": ".0f", "Peak": ".0f", "share": ".0%"}),
}


def print_row(
    name: str, measure: Callable[[], Sequence[float]], formats: list[str], n: int
) -> None:
    columns = zip(*(measure() for _ in range(n)), strict=True)
    cells = [format(median(column), form) for column, form in zip(columns, formats, strict=True)]
    print(f"| {name} | {' | '.join(cells)} |", flush=True)


def positive(text: str) -> int:
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("measurement", choices=TABLES)
    parser.add_argument(
        "models", nargs="*", metavar="MODEL", help=f"files; for attention, {', '.join(ATTENTIONS)}"
    )
    parser.add_argument("--gander", default=str(Path(__file__).parents[1] / "build" / "gander"))
    parser.add_argument("--rounds", type=positive, default=3)
    parser.add_argument("-p", "--prompt-tokens", type=positive, default=PROMPT_TOKENS)
    parser.add_argument("-n", "--new-tokens", type=positive, default=64)
    parser.add_argument("--depth", type=positive, default=8192, help="for attention")
    parser.add_argument("--gander-options", default="", help="as in --gander-options='--isa avx2'")
    args = parser.parse_intermixed_args()
    is_attention = args.measurement == "attention"
    if is_attention and not set(args.models) <= set(ATTENTIONS):
        parser.error(f"attention takes only these models: {', '.join(ATTENTIONS)}")
    if not is_attention and not args.models:
        parser.error("name at least one model")

    measure, columns = TABLES[args.measurement]
    print(f"| Model | {' | '.join(columns)} |\n|---|{'--:|' * len(columns)}", flush=True)
    for model in args.models or ATTENTIONS:
        name = model if is_attention else Path(model).stem
        print_row(name, partial(measure, args, model), list(columns.values()), args.rounds)


if __name__ == "__main__":
    main()
