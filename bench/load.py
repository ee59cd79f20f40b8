#!/usr/bin/env python3
"""Puts `gander serve` under load on this machine, and prints how it holds up.

    bench/load.py HuggingFaceTB/SmolLM2-135M-Instruct

The models are small dummies, so that the server's own work shows. TOKENIZER is any model with a
real tokenizer and a chat template. Run it with nothing else going on. It fails if a figure passes
its bound. `serve.py --only overhead` measures what one client costs.
"""

from __future__ import annotations

import argparse
import json
import random
import socket
import subprocess
import sys
import tempfile
import time
import urllib.error
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

from compare import json_from, positive
from serve import LOOPBACK, Server, serving

MIB = 1 << 20
BUDGET_MIB = 256
MOST_HEALTH_MS, MOST_EXCESS_MIB, MOST_CPU_RATIO = 100, 64, 12
CONFIG = {
    "model_type": "llama",
    "num_hidden_layers": 16,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_attention_heads": 8,
    "head_dim": 128,
    "max_position_embeddings": 4096,
}
ENDLESS = {"prompt": "a", "ignore_eos": True, "max_tokens": 4000}
PLAIN = "/v1/completions"
GREEDY = ENDLESS | {"temperature": 0}  # Sampling would take most of the time.
Load = Callable[[Server], set[int]]


def words(size: int) -> str:
    return "".join(random.Random(0).choices("abcdefghijklmnopqrstuvwxyz    ", k=size))


def status_of(server: Server, route: str, body: dict[str, Any] | bytes) -> int:
    data = body if isinstance(body, bytes) else json.dumps(body).encode()
    try:
        with LOOPBACK.open(server.url + route, data, timeout=600) as response:
            while response.read(MIB):
                pass
            return int(response.status)
    except urllib.error.HTTPError as error:
        return error.code


def at_once(count: int, route: str, body: dict[str, Any]) -> Load:
    data = json.dumps(body).encode()

    def send(server: Server) -> set[int]:
        with ThreadPoolExecutor(count) as pool:
            return set(pool.map(lambda _: status_of(server, route, data), range(count)))

    return send


def unread(server: Server, count: int, head: str, body: bytes = b"") -> set[int]:
    """Sends requests, and reads only their statuses for a while."""
    address = "127.0.0.1", int(server.url.rsplit(":", 1)[1])
    clients = [socket.create_connection(address, 600) for _ in range(count)]
    for client in clients:
        client.sendall(f"{head} HTTP/1.1\r\nContent-Length: {len(body)}\r\n\r\n".encode() + body)
    statuses = {int(client.recv(12)[9:]) for client in clients}
    time.sleep(3)
    for client in clients:
        client.close()
    return statuses


def unread_streams(server: Server) -> set[int]:
    body = GREEDY | {"stream": True, "logprobs": 64}
    return unread(server, 64, "POST /v1/completions", json.dumps(body).encode())


def unread_states(server: Server) -> set[int]:
    with server.post(PLAIN, {"prompt": [7] * 384, "max_tokens": 1}) as response:
        return unread(server, 50, f"GET /v1/states/{json.load(response)['id']}")


def upload(server: Server) -> set[int]:
    with server.post(PLAIN, {"prompt": [7] * 384, "max_tokens": 1}) as response:
        route = f"/v1/states/{json.load(response)['id']}"
    with LOOPBACK.open(server.url + route) as response:
        return {status_of(server, "/v1/states", response.read())}


def single_requests() -> dict[str, Load]:
    text, chat = words(8_000_000), "/v1/chat/completions"
    fields = {f"field{i}": {"enum": [f"value{i}", i]} for i in range(1000)}
    form = {"type": "json_schema", "json_schema": {"schema": {"properties": fields}}}
    turns = [{"role": role, "content": "Hi"} for role in ("user", "assistant")] * 20_000
    huge = [{"role": "user", "content": text * 2}]
    return {
        "A prompt of 16 MB": at_once(1, PLAIN, {"prompt": text * 2}),
        "A prompt of 32 MB": at_once(1, PLAIN, {"prompt": text * 4}),
        "A message of 16 MB": at_once(1, chat, {"messages": huge}),
        "Tokenising 16 MB": at_once(1, "/tokenize", {"prompt": text * 2}),
        "Tokenising one word of 8 MB": at_once(1, "/tokenize", {"prompt": text.replace(" ", "e")}),
        "40,000 messages": at_once(1, chat, {"messages": turns[:-1]}),
        "A schema of 1,000 fields": at_once(1, PLAIN, {"prompt": "a", "response_format": form}),
        "16 choices with 64 alternatives": at_once(
            1, PLAIN, GREEDY | {"max_tokens": 100, "n": 16, "logprobs": 64}
        ),
        "32 choices that outgrow the budget": at_once(
            1, PLAIN, GREEDY | {"max_tokens": 160, "n": 32}
        ),
        "Downloading and uploading 25 MB": upload,
    }


def crowds() -> dict[str, Load]:
    large = {"prompt": "a", "max_tokens": 1, "user": words(8_000_000)}
    return {
        "40 bodies of 8 MB": at_once(40, PLAIN, large),
        "64 streams that nobody reads": unread_streams,
        "50 downloads that nobody reads": unread_states,
    }


def under_load(command: list[object], weights_mib: float, name: str, load: Load) -> list[float]:
    """Prints a row, and returns its two figures."""
    with serving(*command, "--memory", f"{BUDGET_MIB}M") as server, ThreadPoolExecutor() as pool:
        statuses, slowest = pool.submit(load, server), 0.0
        while not statuses.done():
            start = time.perf_counter()
            LOOPBACK.open(server.url + "/health").close()
            slowest = max(slowest, 1000 * (time.perf_counter() - start))
            time.sleep(0.01)
        excess = server.peak_mib() - weights_mib - BUDGET_MIB
    seen = ", ".join(map(str, sorted(statuses.result())))
    print(f"| {name} | {seen} | {slowest:.0f} | {excess:.0f} |", flush=True)
    return [slowest, excess]


def cpu_seconds(gander: str, model: Path, n_clients: int, n_running: int) -> float:
    def ticks() -> int:
        return sum(map(int, Path(f"/proc/{server.pid}/stat").read_text().split()[13:15]))

    command = [gander, "serve", model, "-t", 1, "--no-draft"]
    with serving(*command, "--parallel", n_running, "--queue", n_clients) as server:
        before = ticks()
        at_once(n_clients, PLAIN, ENDLESS | {"max_tokens": 256, "stream": True})(server)
        return (ticks() - before) / 100


def cpu_growth(gander: str, rounds: int, model: Path, n_running: int) -> float:
    """The CPU time of 320 streams, of which `n_running` run at once, over that of 32."""
    seconds = partial(cpu_seconds, gander, model)
    return median(seconds(320, n_running) / seconds(32, 32) for _ in range(rounds))


def make_dummy(gander: str, path: Path, sizes: dict[str, Any]) -> Path:
    config = path.with_suffix(".json")
    config.write_text(json.dumps(CONFIG | sizes))
    subprocess.run([gander, "dummy", "llama", "--config", config, "-o", path], check=True)
    return path


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("tokenizer", metavar="TOKENIZER")
    parser.add_argument("--gander", default=str(Path(__file__).parents[1] / "build" / "gander"))
    parser.add_argument("--rounds", type=positive, default=3, help="for the CPU time")
    args = parser.parse_args()
    vocabulary = json_from(args.gander, "info", args.tokenizer, "--json")["vocabulary"]
    with tempfile.TemporaryDirectory() as folder:
        model = make_dummy(args.gander, Path(folder, "wide.gguf"), {"vocab_size": vocabulary})
        command = [args.gander, "serve", model, "-t", 1, "--tokenizer", args.tokenizer]
        measure = partial(under_load, command, model.stat().st_size / MIB)
        print("| Load | Statuses | Slowest /health, ms | Peak beyond weights and budget, MiB |")
        print("|---|---|--:|--:|")
        singles = [measure(*load) for load in single_requests().items()]
        rows = singles + [measure(*load) for load in crowds().items()]
        sizes = {
            "vocab_size": 272,
            "num_hidden_layers": 2,
            "num_attention_heads": 2,
            "head_dim": 16,
        }
        tiny = make_dummy(args.gander, Path(folder, "tiny.gguf"), sizes)
        stock = Path(folder, "stock.gguf")
        subprocess.run([args.gander, "dummy", "qwen35", "-o", stock], check=True)
        growth = partial(cpu_growth, args.gander, args.rounds)
        in_turn, together, uncached = growth(tiny, 32), growth(stock, 320), growth(tiny, 320)
    figures = {
        "The slowest /health during one request, ms": (max(r[0] for r in singles), MOST_HEALTH_MS),
        "The peak beyond weights and budget, MiB": (max(r[1] for r in rows), MOST_EXCESS_MIB),
        "The CPU time of 320 streams in turn, over that of 32": (in_turn, MOST_CPU_RATIO),
        "The CPU time of 320 streams at once, over that of 32": (together, MOST_CPU_RATIO),
    }
    print()
    for name, (figure, bound) in figures.items():
        print(f"{name}: {figure:.1f}, of at most {bound}")
    # This one measures the machine: the KV caches of 32 streams fit the CPU's cache, and those of
    # 320 do not, while the model does little else than read them.
    print(f"The same for a model of width 32: {uncached:.1f}")
    sys.exit(any(figure > bound for figure, bound in figures.values()))


if __name__ == "__main__":
    main()
