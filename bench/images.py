#!/usr/bin/env python3
"""Times the first token after an image, beside llama-server, and measures the tower's memory.

    gander dummy qwen35 --config bench/qwen35-0.8b-vision.json --type q4_0 -o dummy.gguf
    bench/images.py --peer path/to/llama-server dummy.gguf mmproj-dummy.gguf

Run it with nothing else going on. Each figure is the median over the rounds, in which the servers
alternate. Every round has a new server and a new image, so no cache spares any work.
"""

from __future__ import annotations

import argparse
import base64
import io
import json
import sys
import time
from pathlib import Path
from statistics import median

import numpy as np
from compare import positive
from PIL import Image
from serve import SAMPLING, Server, serving

SIZE = 1024, 768
WARM_UP = 256, 256
MEMORY_SIZES = [(512, 512), (1024, 1024), (2048, 1024), (2048, 2048)]


def ask(server: Server, size: tuple[int, int], seed: int) -> tuple[float, int]:
    """The seconds to a reply of one token, and the prompt's tokens."""
    coarse = np.random.default_rng(seed).integers(256, size=(32, 32, 3), dtype=np.uint8)
    file = io.BytesIO()
    Image.fromarray(coarse).resize(size).save(file, "PNG")
    url = "data:image/png;base64," + base64.b64encode(file.getvalue()).decode()
    content = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": "Why?"}]
    body = {"messages": [{"role": "user", "content": content}], "max_tokens": 1, **SAMPLING}
    start = time.perf_counter()
    with server.post("/v1/chat/completions", body) as response:
        usage = json.load(response)["usage"]
    return time.perf_counter() - start, usage["prompt_tokens"]


def own_command(args: argparse.Namespace) -> list[object]:
    return [args.gander, "serve", args.model, "--mmproj", args.mmproj, "-t", args.threads]


def first_token(args: argparse.Namespace) -> None:
    peer = [args.peer, "-m", args.model, "--mmproj", args.mmproj, "-t", args.threads]
    commands = own_command(args), [*peer, "--jinja", "-np", 1, "-c", 4096, *args.peer_option]
    seconds: tuple[list[float], list[float]] = [], []
    lengths = set()
    for seed in range(args.rounds):
        for command, rounds in zip(commands, seconds, strict=True):
            with serving(*command) as server:
                ask(server, WARM_UP, seed)
                taken, n_tokens = ask(server, SIZE, seed)
            rounds.append(taken)
            lengths.add(n_tokens)
    if len(lengths) > 1:
        sys.exit(f"images: the servers' prompts differ in length: {sorted(lengths)}")
    ours, theirs = map(median, seconds)
    figures = f"{ours:.2f}, peer {theirs:.2f}, speed-up {theirs / ours:.2f}"
    print(f"seconds to the first token after {lengths.pop()} tokens: {figures}", flush=True)


def memory(args: argparse.Namespace) -> None:
    for width, height in MEMORY_SIZES:
        bounds = "--image-pixels", f"1024,{width * height}"
        with serving(*own_command(args), *bounds) as server:
            before = server.peak_mib()
            ask(server, (width, height), 0)
            peaks = f"{before:.0f} before, {server.peak_mib():.0f} after"
        print(f"peak MiB with {width * height // 16**2} patches: {peaks}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model", type=Path, metavar="MODEL")
    parser.add_argument("mmproj", type=Path, metavar="MMPROJ")
    parser.add_argument("--peer", help="llama-server; without it, memory is measured instead")
    parser.add_argument("--peer-option", action="append", default=[], help="one more word for it")
    parser.add_argument("--gander", default=str(Path(__file__).parents[1] / "build" / "gander"))
    parser.add_argument("--rounds", type=positive, default=3)
    parser.add_argument("-t", "--threads", type=positive, default=2)
    args = parser.parse_args()
    (first_token if args.peer else memory)(args)


if __name__ == "__main__":
    main()
