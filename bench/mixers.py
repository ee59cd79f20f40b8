#!/usr/bin/env python3
"""Shows, on dummies, what sliding windows and an indexer cost as a sequence grows.

    PYTHONPATH=python bench/mixers.py [memory] [time] [chat]

Run it on Linux with glibc, with nothing else going on. It takes about two minutes.
"""

from __future__ import annotations

import argparse
import ctypes
import json
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from statistics import median

import numpy as np

import gander

WINDOW, SEQUENCES = 512, 3
WINDOWED = {
    "model_type": "mistral",
    "vocab_size": 320,
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 8,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "max_position_embeddings": 16 * WINDOW,
    "sliding_window": WINDOW,
}

# One attention layer of Qwen3.8-Flash-Next. The output head is many times a CPU's cache, so that
# decode reads keys and values from memory, as it does in a whole model.
BUDGET, PROMPT_TOKENS, NEW_TOKENS, ROUNDS = 2048, 512, 64, 7
INDEXED = {
    "model_type": "qwen4_text",
    "vocab_size": 1000000,
    "hidden_size": 256,
    "intermediate_size": 64,
    "num_hidden_layers": 2,  # A last layer would attend only for a prompt's last token.
    "layer_types": ["indexed_attention", "linear_attention"],
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 1,
    "num_attention_heads": 24,
    "num_key_value_heads": 2,
    "head_dim": 256,
    "hc_lowrank": 32,
    "indexer_n_heads": 4,
    "indexer_head_dim": 128,
    "indexer_budget": BUDGET,
    "indexer_compress_ratio": 4,
    "max_position_embeddings": 16 * BUDGET,
    "rope_parameters": {"rope_theta": 1e7, "partial_rotary_factor": 0.25},
}

TURNS, REPLY_TOKENS = 10, 24


def run(args: argparse.Namespace, *words: object) -> str:
    """Runs gander, and returns its standard error, which has any profile."""
    done = subprocess.run([args.gander, *map(str, words)], capture_output=True, text=True)
    if done.returncode != 0:
        sys.exit(f"mixers: {done.stderr.strip()}")
    return done.stderr


def write_config(folder: Path, config: object) -> Path:
    path = folder / "config.json"
    path.write_text(json.dumps(config))
    return path


def dummy(args: argparse.Namespace, path: Path, *words: object) -> gander.Model:
    run(args, "dummy", *words, "-o", path)
    return gander.load(path, device="cpu", progress=False)


class HeapInfo(ctypes.Structure):
    """glibc's mallinfo2. Its fifth and eighth counts are the mapped and the other bytes in use."""

    _fields_ = (("counts", ctypes.c_size_t * 10),)


def mebibytes() -> tuple[float, float]:
    """What is allocated, and what is resident. The second includes the holes in the heap."""
    mallinfo = ctypes.CDLL(None).mallinfo2
    mallinfo.restype = HeapInfo
    counts, pages = mallinfo().counts, int(Path("/proc/self/statm").read_text().split()[1])
    return (counts[4] + counts[7]) / 2**20, pages * os.sysconf("SC_PAGESIZE") / 2**20


def memory(args: argparse.Namespace, folder: Path) -> None:
    """Of one sequence. Every state stays alive, so that none reuses another's memory."""
    model = dummy(
        args, folder / "windowed.gguf", "llama", "--config", write_config(folder, WINDOWED)
    )
    states = []

    def add_sequence(n_tokens: int) -> list[float]:
        before = mebibytes()
        states.append(model.new_state())
        model(np.arange(n_tokens) % 256, state=states[-1], return_type=None)
        return [now - then for now, then in zip(mebibytes(), before, strict=True)]

    add_sequence(10 * WINDOW)  # The first also pays for the working memory.
    print(f"| Tokens, with a window of {WINDOW} | MiB allocated | MiB resident |\n|--:|--:|--:|")
    for n_tokens in (WINDOW, 2 * WINDOW, 10 * WINDOW):
        grown = [add_sequence(n_tokens) for _ in range(SEQUENCES)]
        allocated, resident = map(median, zip(*grown, strict=True))
        print(f"| {n_tokens} | {allocated:.2f} | {resident:.2f} |")


def microseconds(args: argparse.Namespace, config: Path, depth: int) -> list[float]:
    """For each token: attention and the choice of blocks in prefill, and then both in decode."""
    options = ["--random", "--type", "f16", "--device", "cpu", "--no-limits", "--profile", "--json"]
    sizes = ["--depth", depth, "-p", PROMPT_TOKENS, "-n", NEW_TOKENS]
    prefill, decode = run(args, "bench", config, *options, *sizes).split("decode of")
    return [
        1000 * float(re.findall(rf"^ +{op} +([\d.]+) ms", profile, re.MULTILINE)[0]) / n_tokens
        for profile, n_tokens in ((prefill, PROMPT_TOKENS), (decode, NEW_TOKENS))
        for op in ("attention", "choose_blocks")
    ]


def time(args: argparse.Namespace, folder: Path) -> None:
    config = write_config(folder, INDEXED)
    rounds = [
        [microseconds(args, config, depth) for depth in (BUDGET, 8 * BUDGET)] for _ in range(ROUNDS)
    ]
    near, far = np.median(rounds, axis=0)
    print(f"| µs for each token | At depth {BUDGET} | At {8 * BUDGET} | ratio |\n|---|--:|--:|--:|")
    names = [
        f"{op} in {phase}" for phase in ("prefill", "decode") for op in ("Attention", "Choice")
    ]
    for name, first, second in zip(names, near, far, strict=True):
        print(f"| {name} | {first:.0f} | {second:.0f} | {second / first:.2f} |")


def converse(model: gander.Model) -> tuple[int, int]:
    """Counts the tokens that a chat's turns prefill, and those that were computed before."""
    messages, prefilled, recomputed, computed = [], 0, 0, 0
    for turn in range(TURNS):
        messages.append({"role": "user", "content": f"Tell me about goose number {turn}, please."})
        # A random model's bytes are no text, and would not come back as the same tokens.
        reply = model.chat(
            messages, max_new_tokens=REPLY_TOKENS, do_sample=False, logit_bias={ord("a"): 100}
        )
        assert reply.usage
        messages.append(reply.message)
        prefilled += reply.usage.prompt_tokens - reply.usage.reused_tokens
        recomputed += max(computed - reply.usage.reused_tokens, 0)
        computed = reply.usage.prompt_tokens + reply.usage.reply_tokens - 1
    return prefilled, recomputed


def chat(args: argparse.Namespace, folder: Path) -> None:
    print(f"| {TURNS} chat turns | Window | Tokens prefilled | Recomputed |\n|---|--:|--:|--:|")
    for architecture in ("qwen35", "lfm3", "gemma4"):
        model = dummy(args, folder / f"{architecture}.gguf", architecture)
        prefilled, recomputed = converse(model)
        print(f"| {architecture} | {model.info.window or ''} | {prefilled} | {recomputed} |")


TABLES: dict[str, Callable[[argparse.Namespace, Path], None]] = {
    "memory": memory,
    "time": time,
    "chat": chat,
}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("tables", nargs="*", metavar="TABLE", help="which to print (all)")
    parser.add_argument("--gander", default=str(Path(__file__).parents[1] / "build" / "gander"))
    args = parser.parse_args()
    if unknown := set(args.tables) - set(TABLES):
        parser.error(f"no table {min(unknown)}; choose from {', '.join(TABLES)}")
    with tempfile.TemporaryDirectory() as folder:
        for name in args.tables or TABLES:
            TABLES[name](args, Path(folder))
            print(flush=True)


if __name__ == "__main__":
    main()
