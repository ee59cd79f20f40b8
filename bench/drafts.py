#!/usr/bin/env python3
"""Times `gander run` with drafts and without, where a reply repeats its prompt and where not.

    bench/drafts.py HuggingFaceTB/SmolLM2-135M-Instruct

It needs a trained model. Times are of the reply alone, and each figure is the median over pairs of
runs. Run it with nothing else going on.
"""

from __future__ import annotations

import argparse
import subprocess
import sys
import time
from pathlib import Path
from statistics import median

from compare import positive

PASSAGE = (
    "Each autumn the pink-footed geese leave Iceland in long, wavering lines, and cross the open "
    "sea in a single day. They come down on the mudflats at dusk, too tired to quarrel. By morning "
    "they have found the beet fields, where the farmers, who have given up scaring them, now count "
    "them instead. The young birds stay beside their parents all winter, learning which pools are "
    "safe and which hedges hide a fox. In April the whole flock grows restless, and one clear "
    "night, with a south wind behind it, it is gone."
)
CASES = {
    "repeats": ["-p", f"{PASSAGE}\n\nOnce more:\n\n{PASSAGE[:47]}", "-n", "96", "--temperature=0"],
    "does not repeat": ["-p", PASSAGE, "-n", "256", "--temperature=1", "--seed=1"],
}


def time_reply(command: list[str]) -> tuple[float, bytes]:
    with subprocess.Popen(command, stdout=subprocess.PIPE, bufsize=0) as run:
        assert run.stdout
        text = run.stdout.read(1)
        start = last = time.perf_counter()
        while more := run.stdout.read(4096):
            text, last = text + more, time.perf_counter()
    if run.returncode:
        sys.exit(run.returncode)
    return last - start, text


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model", metavar="MODEL")
    parser.add_argument("--gander", default=str(Path(__file__).parents[1] / "build" / "gander"))
    parser.add_argument("--rounds", type=positive, default=9)
    args, options = parser.parse_known_args()
    for name, case in CASES.items():
        command = [args.gander, "run", args.model, "--ignore-eos", *case, *options]
        ratios = []
        for _ in range(args.rounds):
            plain, expected = time_reply([*command, "--no-draft"])
            drafted, text = time_reply(command)
            if text != expected:
                sys.exit("drafts: the text differs")
            ratios.append(plain / drafted)
        print(f"speed with drafts, where the reply {name}: {median(ratios):.3f}", flush=True)


if __name__ == "__main__":
    main()
