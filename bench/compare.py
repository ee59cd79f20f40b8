#!/usr/bin/env python3
"""Times gander and a llama-bench on the same files and threads, alternating, and prints the ratios.

    bench/compare.py --peer path/to/llama-bench model.gguf...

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


def json_from(command: list[str]) -> Any:
    try:
        run = subprocess.run(command, capture_output=True, text=True, check=False)
        if run.returncode != 0:
            said = run.stderr.strip().splitlines() or [f"exit status {run.returncode}"]
            sys.exit(f"compare: {shlex.join(command)}: {said[-1]}")
        return json.loads(run.stdout)
    except (OSError, json.JSONDecodeError) as error:
        sys.exit(f"compare: {shlex.join(command)}: {error}")


def one_round(model: Path, args: argparse.Namespace) -> Figures:
    sizes = ["-p", str(args.prompt_tokens), "-n", str(args.new_tokens)]
    threads = ["-t", str(args.threads)] if args.threads else []
    options = shlex.split(args.gander_options)
    ours = json_from([args.gander, "bench", str(model), *sizes, *threads, "--json", *options])
    peer = [args.peer, "-m", str(model), *sizes, "-t", str(ours["threads"]), "-r", "1"]
    tests = json_from([*peer, "-o", "json", *shlex.split(args.peer_options)])
    figures = {name: float(ours[name]) for name in GANDER_FIGURES}
    for test in tests:
        figures["peer_decode_tps" if test["n_gen"] else "peer_prefill_tps"] = test["avg_ts"]
    return figures


def table_row(name: str, f: Figures) -> str:
    cells = [name]
    for phase, limit in (
        ("prefill", f"{f['peak_gops']:.0f} GOPS"),
        ("decode", f"{f['bandwidth_gbps']:.1f} GB/s"),
    ):
        ours, theirs = f[f"{phase}_tps"], f[f"peer_{phase}_tps"]
        share = f"{f[f'{phase}_share']:.0%} of {limit}"
        cells += [f"{ours:.1f}", f"{theirs:.1f}", f"{ours / theirs:.2f}", share]
    return f"| {' | '.join(cells)} |"


def positive(text: str) -> int:
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("models", nargs="+", type=Path, metavar="FILE")
    parser.add_argument("--peer", required=True, help="the llama-bench program")
    parser.add_argument("--gander", default=str(Path(__file__).parents[1] / "build" / "gander"))
    parser.add_argument("--rounds", type=positive, default=3)
    parser.add_argument("-t", "--threads", type=positive, help="by default, gander's choice")
    parser.add_argument("-p", "--prompt-tokens", type=positive, default=512)
    parser.add_argument("-n", "--new-tokens", type=positive, default=64)
    parser.add_argument("--gander-options", default="", help="as in --gander-options='--isa avx2'")
    parser.add_argument("--peer-options", default="", help="as in --peer-options='-fa 1'")
    args = parser.parse_args()

    print(HEADER, flush=True)
    for model in args.models:
        rounds = [one_round(model, args) for _ in range(args.rounds)]
        medians = {name: median(figures[name] for figures in rounds) for name in rounds[0]}
        print(table_row(model.stem, medians), flush=True)


if __name__ == "__main__":
    main()
