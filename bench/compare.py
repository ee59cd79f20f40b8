#!/usr/bin/env python3
"""Times gander and peers on the same files and threads, alternating, and prints the ratios.

    bench/compare.py --peer path/to/llama-bench model.gguf...
    bench/compare.py --peer path/to/llama-batched-bench --batch 16 -p 16 -n 32 model.gguf

Run it with nothing else going on. Each figure is the median over the rounds.
"""

from __future__ import annotations

import argparse
import json
import shlex
import subprocess
import sys
from pathlib import Path
from statistics import median
from typing import Any

Figures = dict[str, float]

GANDER_FIGURES = (
    "threads",
    "prefill_tps",
    "decode_tps",
    "prefill_share",
    "decode_share",
    "peak_gops",
    "bandwidth_gbps",
)
HEADER = """\
| File | Prefill | peer | ratio | of peak | Decode | peer | ratio | of bandwidth |
|---|--:|--:|--:|--:|--:|--:|--:|--:|"""


def json_from(*words: object) -> Any:
    command = [str(word) for word in words]
    try:
        run = subprocess.run(command, capture_output=True, text=True, check=False)
        if run.returncode != 0:
            said = run.stderr.strip().splitlines() or [f"exit status {run.returncode}"]
            sys.exit(f"compare: {shlex.join(command)}: {said[-1]}")
        start = min((run.stdout + mark).index(mark) for mark in "[{")  # Some peers log first.
        return json.JSONDecoder().raw_decode(run.stdout, start)[0]
    except (OSError, json.JSONDecodeError) as error:
        sys.exit(f"compare: {shlex.join(command)}: {error}")


def time_gander(model: Path, args: argparse.Namespace) -> Figures:
    options = ["-p", args.prompt_tokens, "-n", args.new_tokens]
    options += ["--batch", args.batch, "--depth", args.depth, *shlex.split(args.gander_options)]
    options += ["-t", args.threads] if args.threads else []
    ours = json_from(args.gander, "bench", model, "--json", *options)
    return {name: float(ours[name]) for name in GANDER_FIGURES}


def time_peer(peer: str, model: Path, threads: int, args: argparse.Namespace) -> Figures:
    command = [*shlex.split(peer), "-m", model, "-t", threads]
    if args.batch > 1:
        context = args.batch * (args.prompt_tokens + args.new_tokens + 256)
        sizes = ["-npp", args.prompt_tokens, "-ntg", args.new_tokens, "-npl", args.batch]
        test = json_from(*command, *sizes, "-c", context, "--output-format", "jsonl")
        return {"prefill_tps": test["speed_pp"], "decode_tps": test["speed_tg"]}
    sizes = ["-p", args.prompt_tokens, "-n", args.new_tokens]
    sizes += ["-d", args.depth] if args.depth else []
    tests = json_from(*command, *sizes, "-r", 1, "-o", "json")
    return {"decode_tps" if test["n_gen"] else "prefill_tps": test["avg_ts"] for test in tests}


def medians(rounds: list[Figures]) -> Figures:
    return {name: median(figures[name] for figures in rounds) for name in rounds[0]}


def table_row(name: str, ours: Figures, theirs: Figures) -> str:
    cells = [name]
    for phase, limit in (
        ("prefill", f"{ours['peak_gops']:.0f} GOPS"),
        ("decode", f"{ours['bandwidth_gbps']:.1f} GB/s"),
    ):
        own, peers = ours[f"{phase}_tps"], theirs[f"{phase}_tps"]
        share = f"{ours[f'{phase}_share']:.0%} of {limit}"
        cells += [f"{own:.1f}", f"{peers:.1f}", f"{own / peers:.2f}", share]
    return f"| {' | '.join(cells)} |"


def compare(model: Path, args: argparse.Namespace) -> None:
    ours: list[Figures] = []
    theirs: dict[str, list[Figures]] = {peer: [] for peer in args.peer}
    for _ in range(args.rounds):
        ours.append(time_gander(model, args))
        for peer, rounds in theirs.items():
            rounds.append(time_peer(peer, model, int(ours[0]["threads"]), args))
    for number, rounds in enumerate(theirs.values(), 1):
        name = f"{model.stem}, peer {number}" if len(theirs) > 1 else model.stem
        print(table_row(name, medians(ours), medians(rounds)), flush=True)


def positive(text: str) -> int:
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("models", nargs="+", type=Path, metavar="FILE")
    parser.add_argument(
        "--peer", required=True, action="append", help="a program and its options; repeatable"
    )
    parser.add_argument("--gander", default=str(Path(__file__).parents[1] / "build" / "gander"))
    parser.add_argument("--rounds", type=positive, default=3)
    parser.add_argument("-t", "--threads", type=positive, help="by default, gander's choice")
    parser.add_argument("-p", "--prompt-tokens", type=positive, default=512)
    parser.add_argument("-n", "--new-tokens", type=positive, default=64)
    parser.add_argument("--depth", type=positive, default=0, help="tokens already in the context")
    parser.add_argument("--batch", type=positive, default=1, help="needs llama-batched-bench")
    parser.add_argument("--gander-options", default="", help="as in --gander-options='--isa avx2'")
    args = parser.parse_args()
    if args.depth and args.batch > 1:
        parser.error("the peer has no --depth for a --batch")

    print(HEADER, flush=True)
    for model in args.models:
        compare(model, args)


if __name__ == "__main__":
    main()
