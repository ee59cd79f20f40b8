#!/usr/bin/env python3
"""Measures how CPU time and peak memory grow at ten times the usual size of each input.

    bench/scaling.py
    bench/scaling.py --only clients,layers

Models are dummies of width 32, so that arithmetic hides little of the rest. Growth is the cost at
ten times over the usual cost, each less that of the least input: 10 is linear.
"""

from __future__ import annotations

import argparse
import itertools
import json
import random
import resource
import string
import subprocess
import sys
import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from compare import positive
from serve import Server

ROOT = Path(__file__).resolve().parents[1]
ONE_CORE = ("--device", "cpu", "--threads", 1)
BRIEFLY = ("-n", 8, "--ignore-eos", *ONE_CORE)


@dataclass
class Cost:
    seconds: float
    mib: float


def children_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def letters(count: int, alphabet: str = string.ascii_lowercase + " " * 5) -> str:
    return "".join(random.Random(count).choices(alphabet, k=count))


def merging_tokenizer(size: int) -> object:
    """Its tokens are the shortest words, each merged from an earlier one and a letter."""
    alphabet = string.ascii_lowercase + "Ġ"
    words = (itertools.product(alphabet, repeat=length) for length in itertools.count(1))
    tokens = list(map("".join, itertools.islice(itertools.chain.from_iterable(words), size)))
    vocab = {token: id for id, token in enumerate(tokens)}
    merges = [[token[:-1], token[-1]] for token in tokens[len(alphabet) :]]
    step = {"type": "ByteLevel", "add_prefix_space": False}
    return {"model": {"type": "BPE", "vocab": vocab, "merges": merges}, "pre_tokenizer": step}


class Rig:
    """Each public method gives the cost of one kind of input, at size `n`."""

    def __init__(self, gander: Path, folder: Path, rounds: int) -> None:
        self.gander, self.folder, self.rounds = gander, folder, rounds

    def _file(self, name: str, content: object) -> Path:
        text = content if isinstance(content, str) else json.dumps(content)
        (self.folder / name).write_text(text)
        return self.folder / name

    def _dummy(self, architecture: str, name: str = "model.gguf", **sizes: int) -> Path:
        config = json.loads((ROOT / "tests/tiny.json").read_text()) | sizes
        options = ["--config", self._file("sizes.json", config), "-o", self.folder / name]
        self._once("dummy", architecture, "--type", "f16", "--threads", 1, *options)
        return self.folder / name

    def _once(self, *arguments: object) -> Cost:
        """GNU time starts it, since a child of Python would inherit Python's peak."""
        command, before = ["time", "-f", "%M", self.gander, *arguments], children_seconds()
        run = subprocess.run(list(map(str, command)), capture_output=True)
        if run.returncode:
            sys.exit(f"scaling: {run.stderr.decode().strip()}")
        return Cost(children_seconds() - before, int(run.stderr.split()[-1]) / 1024)

    def _least(self, measure: Callable[[], Cost]) -> Cost:
        costs = [measure() for _ in range(self.rounds)]
        return Cost(min(cost.seconds for cost in costs), min(cost.mib for cost in costs))

    def _cost(self, *arguments: object) -> Cost:
        return self._least(lambda: self._once(*arguments))

    def _tokenize(self, vocabulary: int, text: str) -> Cost:
        tokenizer = self._file("tokenizer.json", merging_tokenizer(vocabulary))
        return self._cost("tokenize", tokenizer, "-f", self._file("text", text))

    def _prompt(self, architecture: str, n: int) -> Cost:
        model = self._dummy(architecture, max_position_embeddings=1 << 20)
        return self._cost("run", model, "-f", self._file("text", letters(n)), *BRIEFLY)

    def text(self, n: int) -> Cost:
        return self._tokenize(1000, letters(n))

    def word(self, n: int) -> Cost:
        return self._tokenize(1000, letters(n, string.ascii_lowercase))

    def prompt(self, n: int) -> Cost:
        return self._prompt("rwkv7", n)

    def attention(self, n: int) -> Cost:
        return self._prompt("llama", n)

    def messages(self, n: int) -> Cost:
        roles = itertools.islice(itertools.cycle(["user", "assistant"]), n)
        variables = {"messages": [{"role": role, "content": letters(1000)} for role in roles]}
        model = self._dummy("llama")
        return self._cost("template", model, "--ids", "-f", self._file("chat.json", variables))

    def tokenizer(self, n: int) -> Cost:
        return self._tokenize(n, "a")

    def vocabulary(self, n: int) -> Cost:
        model, schema = self._dummy("llama", vocab_size=n), self._file("schema.json", {})
        return self._cost("run", model, "-p", "a", "-n", 8, "--json-schema", schema, *ONE_CORE)

    def layers(self, n: int) -> Cost:
        return self._cost("run", self._dummy("rwkv7", num_hidden_layers=n), "-p", "a", *BRIEFLY)

    def tensors(self, n: int) -> Cost:
        """Each expert is three tensors."""
        model = self._dummy("deepseek2", "model", n_routed_experts=n // 6 * 2)
        return self._cost("run", model, "-p", "a", *BRIEFLY)

    def _serve(self, model: Path, n_clients: int) -> Cost:
        options = ["--port", 0, "--parallel", n_clients, *ONE_CORE]
        command, before = [self.gander, "serve", model, *options], children_seconds()
        with subprocess.Popen(
            list(map(str, command)), stderr=subprocess.PIPE, text=True
        ) as process:
            try:
                assert process.stderr
                ready = next(line for line in process.stderr if line.startswith("listening on "))
                server = Server(ready.split()[-1], process.pid)
                chats = [
                    [{"role": "user", "content": letters(200 + i % 50) + str(i)}]
                    for i in range(n_clients)
                ]
                with ThreadPoolExecutor(n_clients) as clients:
                    list(clients.map(lambda chat: server.chat(chat, 256), chats))
                mib = server.peak_mib()
            finally:
                process.terminate()
        return Cost(children_seconds() - before, mib)

    def clients(self, n: int) -> Cost:
        model = self._dummy("qwen35")
        return self._least(lambda: self._serve(model, n))


# For each method of Rig: what it counts, the least of that, and the usual.
CASES = {
    "text": ("Bytes of text to encode", 1, 400_000),
    "word": ("The same as one word", 1, 400_000),
    "prompt": ("Prompt tokens, RWKV-7", 1, 8192),
    "attention": ("Prompt tokens, Llama", 1, 4096),
    "messages": ("Messages of 1 kB", 1, 400),
    "tokenizer": ("Tokens in `tokenizer.json`", 100, 150_000),
    "vocabulary": ("A model's vocabulary, with a schema", 272, 150_000),
    "layers": ("Layers of 33 tensors", 2, 60),
    "tensors": ("Tensors of experts", 12, 9000),
    "clients": ("Clients at once", 1, 32),
}


def columns(least: float, usual: float, tenfold: float, digits: int) -> str:
    growth = f"{(tenfold - least) / (usual - least):.1f}" if usual > least else "-"
    return f"{usual:.{digits}f} | {tenfold:.{digits}f} | {growth}"


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--gander", type=Path, default=ROOT / "build/gander")
    parser.add_argument("--only", default=",".join(CASES), help="%(default)s")
    parser.add_argument("--rounds", type=positive, default=3, help="to take the least of (3)")
    args = parser.parse_args()
    if unknown := set(args.only.split(",")) - set(CASES):
        parser.error(f"no case {min(unknown)}")
    print("| Input | Usual | CPU s | At 10 times | Growth | Peak MiB | At 10 times | Growth |")
    print("|---|--:|--:|--:|--:|--:|--:|--:|")
    for name in args.only.split(","):
        title, least, usual = CASES[name]
        with tempfile.TemporaryDirectory() as folder:
            measure = getattr(Rig(args.gander, Path(folder), args.rounds), name)
            low, middle, high = (measure(size) for size in (least, usual, 10 * usual))
        time = columns(low.seconds, middle.seconds, high.seconds, 3)
        memory = columns(low.mib, middle.mib, high.mib, 0)
        print(f"| {title} | {usual:,} | {time} | {memory} |", flush=True)


if __name__ == "__main__":
    main()
