#!/usr/bin/env python3
"""Times `gander serve`, beside llama-server where there is something to compare.

    bench/serve.py --peer path/to/llama-server --template chat_template.jinja dummy.gguf
    bench/serve.py --only overhead,memory dummy.gguf

MODEL is a `gander dummy`, whose tokens are bytes. Its replies are held to letters, so that they
encode back to the tokens that were drawn, as a trained model's mostly do. Run it with nothing else
going on. Each figure is the median over the rounds, in which the servers alternate.
"""

from __future__ import annotations

import argparse
import json
import random
import socket
import string
import subprocess
import sys
import time
import urllib.request
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from typing import Any

from compare import json_from, positive

REPLY_TOKENS = 64
MESSAGE_TOKENS = 64
SYSTEM_TOKENS = 256
CLIENTS = 16
SAMPLING = {
    "temperature": 1.0,
    "top_k": 20,
    "top_p": 0.95,
    "seed": 1,
    "ignore_eos": True,
    "logit_bias": {str(ord(letter)): 100 for letter in string.ascii_lowercase},
}
LOOPBACK = urllib.request.build_opener(urllib.request.ProxyHandler({}))


@dataclass
class Server:
    url: str
    pid: int

    def post(self, route: str, body: dict[str, Any]) -> Any:
        headers = {"Content-Type": "application/json"}
        request = urllib.request.Request(self.url + route, json.dumps(body).encode(), headers)
        return LOOPBACK.open(request, timeout=1800)

    def chat(self, messages: list[dict[str, str]], n_tokens: int) -> tuple[str, float]:
        """The reply, and the seconds to its first text."""
        body = {"messages": messages, "max_tokens": n_tokens, "stream": True, **SAMPLING}
        body["chat_template_kwargs"] = {"enable_thinking": False}
        start, first, text = time.perf_counter(), 0.0, ""
        with self.post("/v1/chat/completions", body) as response:
            for line in response:
                if line.startswith(b"data: {"):
                    choices = json.loads(line[6:])["choices"]
                    text += "".join(choice["delta"].get("content") or "" for choice in choices)
                    first = first or (time.perf_counter() - start if text else 0)
        if len(text) != n_tokens:
            sys.exit(f"serve: asked for {n_tokens} letters and got {text!r}; is MODEL a dummy?")
        return text, first

    def peak_mib(self) -> float:
        status = Path(f"/proc/{self.pid}/status").read_text()
        return int(status.split("VmHWM:")[1].split()[0]) / 1024


@contextmanager
def serving(*words: object) -> Iterator[Server]:
    with socket.create_server(("127.0.0.1", 0)) as spare:
        port = spare.getsockname()[1]
    command = [str(word) for word in (*words, "--port", port)]
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    server = Server(f"http://127.0.0.1:{port}", process.pid)
    try:
        while True:
            try:
                LOOPBACK.open(server.url + "/health", timeout=10).close()
                break
            except OSError:
                if process.poll() is not None:
                    sys.exit(f"serve: {' '.join(command)} ended; run it to see why")
                time.sleep(0.1)
        yield server
    finally:
        process.terminate()
        process.wait()


def own_command(args: argparse.Namespace) -> list[object]:
    template = ["--chat-template", args.template] if args.template else []
    return [args.gander, "serve", args.model, "-t", args.threads, "--no-draft", *template]


def message(role: str, length: int, dice: random.Random) -> dict[str, str]:
    return {"role": role, "content": "".join(dice.choices(string.ascii_lowercase, k=length))}


def tenth_turn(server: Server, pause: float) -> float:
    """Only the pause before the last turn matters, so there is no other."""
    dice = random.Random(pause)
    messages = [message("system", SYSTEM_TOKENS, dice)]
    for turn in range(1, 11):
        time.sleep(pause if turn == 10 else 0)
        messages.append(message("user", MESSAGE_TOKENS, dice))
        text, first = server.chat(messages, REPLY_TOKENS)
        messages.append({"role": "assistant", "content": text})
    return first * 1000


def throughput(server: Server) -> float:
    def converse(client: int) -> None:
        server.chat([message("user", MESSAGE_TOKENS, random.Random(client))], 2 * REPLY_TOKENS)

    server.chat([{"role": "user", "content": "Warm up."}], 2)
    start = time.perf_counter()
    with ThreadPoolExecutor(CLIENTS) as pool:
        list(pool.map(converse, range(CLIENTS)))
    return CLIENTS * 2 * REPLY_TOKENS / (time.perf_counter() - start)


def beside_peer(
    name: str, measure: Callable[[Server], float], args: argparse.Namespace, slots: int
) -> None:
    template = ["--chat-template-file", args.template] if args.template else []
    peer = [args.peer, "-m", args.model, "-t", args.threads, "--jinja", *template]
    commands = own_command(args), [*peer, "-np", slots, "-c", 2048 * slots]
    figures: tuple[list[float], list[float]] = [], []
    for _ in range(args.rounds):
        for command, rounds in zip(commands, figures, strict=True):
            with serving(*command) as server:
                rounds.append(measure(server))
    ours, theirs = map(median, figures)
    print(f"{name}: {ours:.1f}, peer {theirs:.1f}, ratio {ours / theirs:.2f}", flush=True)


def turns(args: argparse.Namespace) -> None:
    beside_peer("ms to turn 10's first token, after 3 s", lambda s: tenth_turn(s, 3), args, 1)


def rushed(args: argparse.Namespace) -> None:
    beside_peer("ms to turn 10's first token, at once", lambda s: tenth_turn(s, 0), args, 1)


def clients(args: argparse.Namespace) -> None:
    beside_peer(f"tokens a second for {CLIENTS} clients", throughput, args, CLIENTS)


def overhead(args: argparse.Namespace) -> None:
    """`bench` feeds 64 tokens, which takes a reply of 65, and needs a depth to feed them after a
    prompt. It warms up first, and so does the server, each time."""

    def ask() -> float:
        body = {"prompt": dice.choices(range(256), k=512), "max_tokens": 65, "stream": True}
        start = time.perf_counter()
        server.post("/v1/completions", {**body, "ignore_eos": True}).read()
        return time.perf_counter() - start

    dice, ratios = random.Random(0), []
    bench = args.gander, "bench", args.model, "-t", args.threads, "--json", "--no-limits"
    with serving(*own_command(args)) as server:
        for _ in range(5 * args.rounds):
            prefill = json_from(*bench, "-n", 0)["prefill_tps"]
            decode = json_from(*bench, "-p", 0, "--depth", 512)["decode_tps"]
            ask()
            ratios.append(ask() / (512 / prefill + 64 / decode))
    spread = f"{min(ratios):.2f} to {max(ratios):.2f}"
    print(f"one client's time over bench's: {median(ratios):.3f} ({spread})", flush=True)


def memory(args: argparse.Namespace) -> None:
    def ask(number: int) -> None:
        server.chat([message("user", 2, random.Random(number))], 2)

    budget = 1024
    with serving(*own_command(args), "--memory", f"{budget}M") as server:
        with ThreadPoolExecutor(CLIENTS) as pool:
            list(pool.map(ask, range(2000)))
        weights = args.model.stat().st_size / 2**20
        peak = server.peak_mib()
    print(f"peak MiB over 2000 requests: {peak:.0f}, of {weights:.0f} + {budget}", flush=True)


MEASURES = {measure.__name__: measure for measure in (turns, rushed, clients, overhead, memory)}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model", type=Path, metavar="MODEL")
    parser.add_argument("--peer", help="llama-server")
    parser.add_argument("--template", type=Path, help="a Jinja file, for both servers")
    parser.add_argument("--gander", default=str(Path(__file__).parents[1] / "build" / "gander"))
    parser.add_argument("--only", default=",".join(MEASURES), help="some of %(default)s")
    parser.add_argument("--rounds", type=positive, default=3)
    parser.add_argument("-t", "--threads", type=positive, default=2)
    args = parser.parse_args()
    names = args.only.split(",")
    if not set(names) <= set(MEASURES):
        parser.error(f"--only takes some of {', '.join(MEASURES)}")
    if not args.peer and set(names) - {"overhead", "memory"}:
        parser.error("give --peer, or --only overhead,memory")
    for name in names:
        MEASURES[name](args)


if __name__ == "__main__":
    main()
