#!/usr/bin/env python3
"""Times decode with a draft head whose acceptance is forced, beside llama-server forced alike.

    gander dummy qwen35 --config bench/qwen35-9b.json --type q4_k_m -o qwen35-9b.gguf
    bench/heads.py --peer path/to/llama-server qwen35-9b.gguf

On random weights a head guesses nothing, so each guess is accepted with a fixed chance. Run it with
nothing else going on. The settings alternate, and each figure is the median over the rounds.
"""

from __future__ import annotations

import argparse
import json
import shlex
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median

from compare import json_from, positive
from serve import serving


def own_speed(args: argparse.Namespace, acceptance: float | None) -> float:
    options = ["-p", 0, "-n", args.new_tokens, "-t", args.threads, "--no-limits", "--json"]
    options += [] if acceptance is None else ["--draft", "head", "--acceptance", acceptance]
    options += shlex.split(args.gander_options)
    return float(json_from(args.gander, "bench", args.model, *options)["decode_tps"])


def peer_speed(args: argparse.Namespace, length: int) -> float:
    """The peer takes a fixed length, and for each position the chance of getting that far."""
    rates = ",".join(f"{args.acceptance ** (i + 1):.4f}" for i in range(length))
    drafts = ["--spec-type", "draft-mtp", "--spec-draft-n-max", length, "--spec-synth-rates", rates]
    command = [*shlex.split(args.peer), "-m", args.model, "-t", args.threads, "-c", 1024, "-np", 1]
    with serving(*command, *drafts) as server:
        body = {"prompt": "a", "n_predict": args.new_tokens, "temperature": 0, "ignore_eos": True}
        server.post("/completion", body | {"n_predict": 4}).close()  # Warms up.
        with server.post("/completion", body) as response:
            return float(json.load(response)["timings"]["predicted_per_second"])


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model", metavar="MODEL")
    parser.add_argument("--peer", help="llama-server, with any options")
    parser.add_argument("--peer-length", type=positive, default=3, help="of the peer's drafts")
    parser.add_argument("--acceptance", type=float, default=0.8)
    parser.add_argument("--gander", default=str(Path(__file__).parents[1] / "build" / "gander"))
    parser.add_argument("--rounds", type=positive, default=3)
    parser.add_argument("-t", "--threads", type=positive, default=2)
    parser.add_argument("-n", "--new-tokens", type=positive, default=96)
    parser.add_argument("--gander-options", default="", help="as in --gander-options='--isa avx2'")
    args = parser.parse_args()

    settings: dict[str, Callable[[], float]] = {
        "No drafts": partial(own_speed, args, None),
        f"The head, forced to {args.acceptance}": partial(own_speed, args, args.acceptance),
        "The head, forced to miss": partial(own_speed, args, 0),
    }
    if args.peer:
        settings[f"The peer, forced to {args.acceptance}"] = partial(
            peer_speed, args, args.peer_length
        )
    rounds = [[measure() for measure in settings.values()] for _ in range(args.rounds)]
    print("| Setting | Tokens per second | against no drafts |\n|---|--:|--:|")
    for i, name in enumerate(settings):
        speed, ratio = median(r[i] for r in rounds), median(r[i] / r[0] for r in rounds)
        print(f"| {name} | {speed:.2f} | {ratio:.2f} |")


if __name__ == "__main__":
    main()
