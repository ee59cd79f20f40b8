#!/usr/bin/env python3
"""Compares gander's quantised arithmetic, and the files that it writes, with llama.cpp's.

    bench/quality.py --quantize path/to/llama-quantize --perplexity path/to/llama-perplexity \\
        -f book.txt model-f16.gguf

Every figure is a mean KL divergence from the unquantised model, in nats, on the same windows.
"""

from __future__ import annotations

import argparse
import re
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

from compare import json_from, positive

HEADER = """\
| Type | Peer's file, bytes | run by peer | run by gander | gander's file, bytes | run by gander |
|---|--:|--:|--:|--:|--:|"""


def output_of(*words: object) -> str:
    command = [str(word) for word in words]
    try:
        run = subprocess.run(command, capture_output=True, errors="replace", check=False)
    except OSError as error:
        sys.exit(f"quality: {shlex.join(command)}: {error}")
    if run.returncode != 0:
        said = run.stderr.strip().splitlines() or [f"exit status {run.returncode}"]
        sys.exit(f"quality: {shlex.join(command)}: {said[-1]}")
    return run.stdout + run.stderr


def run_peer(model: Path, logits: Path, args: argparse.Namespace, *options: object) -> str:
    sizes = ["-c", 512, "-b", 512, "--chunks", args.windows, "-t", args.threads]
    return output_of(args.perplexity, "-m", model, *sizes, "--kl-divergence-base", logits, *options)


def cell(divergence: float, error: float) -> str:
    return f"{divergence:.5f} ± {error:.5f}"


def peer_divergence(model: Path, logits: Path, args: argparse.Namespace) -> str:
    output = run_peer(model, logits, args, "--kl-divergence")
    found = re.search(r"Mean\s+KLD:\s*(\S+)\s*\S+\s*(\S+)", output)
    if not found:
        sys.exit(f"quality: {args.perplexity} printed no mean KL divergence; give a longer text")
    return cell(float(found[1]), float(found[2]))


def gander_divergence(model: Path, args: argparse.Namespace) -> str:
    options = ["--against", args.model, "-f", args.file, "--windows", args.windows]
    command = [args.gander, "perplexity", model, *options, "-t", args.threads, "--json"]
    scores = json_from([str(word) for word in command])
    return cell(scores["kl_divergence"], scores["kl_divergence_error"])


def table_row(kind: str, logits: Path, args: argparse.Namespace) -> str:
    theirs, ours = logits.with_name("peer.gguf"), logits.with_name("gander.gguf")
    output_of(args.quantize, args.model, theirs, kind, args.threads)
    output_of(args.gander, "convert", args.model, "--type", kind, "-t", args.threads, "-o", ours)
    cells = [kind, f"{theirs.stat().st_size:,}", peer_divergence(theirs, logits, args)]
    cells += [gander_divergence(theirs, args)]
    cells += [f"{ours.stat().st_size:,}", gander_divergence(ours, args)]
    return f"| {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model", type=Path, help="an unquantised GGUF file")
    parser.add_argument("-f", "--file", type=Path, required=True, help="the text")
    parser.add_argument("--quantize", required=True, help="the llama-quantize program")
    parser.add_argument("--perplexity", required=True, help="the llama-perplexity program")
    parser.add_argument("--gander", default=str(Path(__file__).parents[1] / "build" / "gander"))
    parser.add_argument("--types", nargs="+", default=["Q8_0", "Q4_0", "Q4_K_M"], metavar="TYPE")
    parser.add_argument("--windows", type=positive, default=12)
    parser.add_argument("-t", "--threads", type=positive, default=1)
    args = parser.parse_args()

    with tempfile.TemporaryDirectory() as folder:
        logits = Path(folder) / "logits"
        run_peer(args.model, logits, args, "-f", args.file)
        print(HEADER, flush=True)
        for kind in args.types:
            print(table_row(kind, logits, args), flush=True)


if __name__ == "__main__":
    main()
