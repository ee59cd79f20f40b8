#!/usr/bin/env python3
"""Times hooks: what caching every residual costs, and work on a state beside transformers.

    gander dummy qwen35 --config bench/qwen35-0.8b.json --type q4_0 -o q4_0.gguf
    PYTHONPATH=python bench/hooks.py q4_0.gguf...

It needs torch and transformers, which get random weights of the same shape, in the fastest of their
CPU types. Run it with nothing else going on. The sides alternate, and each figure is a median.
"""

from __future__ import annotations

import argparse
import copy
import importlib
import json
import sys
import time
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np

import gander

torch: Any = importlib.import_module("torch")
transformers: Any = importlib.import_module("transformers")

PROMPT_TOKENS = 8
SCALE = 0.5

Figures = dict[object, list[float]]


def seconds(work: Callable[..., object], *arguments: object, **options: object) -> float:
    start = time.perf_counter()
    result = work(*arguments, **options)
    elapsed = time.perf_counter() - start
    del result  # Freeing it is not part of the work.
    return elapsed


class Gander:
    def __init__(self, path: Path, args: argparse.Namespace):
        self.args = args
        self.model = gander.load(path, device="cpu", threads=args.threads, progress=False)
        self.label = f"gander, {path.name} ({self.model.info.type})"
        self.head = gander.Select("*.hook_state", layers=args.layer, heads=args.head)
        self.prompt = self.model.new_state()
        self.model(np.arange(PROMPT_TOKENS), state=self.prompt, return_type=None)

    def edit(self, n_tokens: int) -> float:
        state = self.prompt.fork()
        with self.model.hooks([(self.head, lambda matrix, hook: matrix * SCALE)]):
            options = {"state": state, "do_sample": False, "stop_at_eos": False}
            return seconds(self.model.generate, [], n_tokens, **options)

    def trajectory(self, n_tokens: int) -> float:
        return seconds(self.model.run_with_cache, np.arange(n_tokens), self.head, return_type=None)

    def caching_cost(self, cached_first: bool) -> float:
        """As a share of the same pass with no hooks. Both give every token's logits."""
        tokens = np.arange(self.args.cache_tokens)
        times = {
            cached: seconds(self.model.run_with_cache, tokens, "*.hook_resid_*")
            if cached
            else seconds(self.model, tokens)
            for cached in (cached_first, not cached_first)
        }
        return times[True] / times[False] - 1


class Transformers:
    """It has no hook on the state, so it is given a token at a time, and its cache is used."""

    def __init__(self, model: Any, args: argparse.Namespace):
        self.args = args
        self.label = f"transformers {transformers.__version__} ({model.dtype})"
        self.model = model
        self.prompt = self.model(
            torch.arange(PROMPT_TOKENS)[None], use_cache=True, logits_to_keep=1
        )

    def head(self, cache: Any) -> Any:
        return cache.layers[self.args.layer].recurrent_states[0][:, self.args.head]

    def edit(self, n_tokens: int) -> float:
        def generate(logits: Any, cache: Any) -> None:
            for _ in range(n_tokens):
                logits = self.model(logits.argmax(-1), past_key_values=cache, use_cache=True).logits
                self.head(cache).mul_(SCALE)

        return seconds(generate, self.prompt.logits, copy.deepcopy(self.prompt.past_key_values))

    def trajectory(self, n_tokens: int) -> float:
        def record() -> Any:
            cache, states = None, []
            for token in torch.arange(n_tokens).reshape(-1, 1, 1):
                # The body alone: no logits are wanted.
                cache = self.model.model(
                    token, past_key_values=cache, use_cache=True
                ).past_key_values
                states.append(self.head(cache).clone())
            return torch.stack(states, 1)

        return seconds(record)


def fastest_transformers(args: argparse.Namespace) -> Transformers:
    config = transformers.AutoConfig.for_model(**json.loads(args.config.read_text()))
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval()
    speeds = {}
    for dtype in (torch.float32, torch.bfloat16, torch.float16):
        side = Transformers(copy.deepcopy(model).to(dtype), args)
        speeds[side] = 1 / min(side.edit(1) for _ in range(4))
        print(f"{side.label} generates {speeds[side]:.1f} tokens/s", file=sys.stderr)
    return max(speeds, key=speeds.__getitem__)


def check_same_shape(ours: Gander, theirs: Transformers) -> None:
    count = sum(weight.numel() for weight in theirs.model.parameters())
    if ours.model.info.parameters != count:
        sys.exit(
            f"hooks: {ours.label} has {ours.model.info.parameters:,} parameters, but "
            f"{theirs.args.config} gives {count:,}; make it with `gander dummy --config`"
        )


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("models", nargs="+", type=Path)
    parser.add_argument("--config", type=Path, default=Path(__file__).with_name("qwen35-0.8b.json"))
    parser.add_argument("--threads", type=int)
    parser.add_argument("--layer", type=int, default=9)
    parser.add_argument("--head", type=int, default=4)
    parser.add_argument("--new-tokens", type=int, default=16)
    parser.add_argument("--trajectory-tokens", type=int, default=48)
    parser.add_argument("--cache-tokens", type=int, default=256)
    parser.add_argument("--rounds", type=int, default=3)
    return parser.parse_args()


def main() -> None:
    args = parse_arguments()
    ours = [Gander(path, args) for path in args.models]
    threads = ours[0].model.info.threads
    torch.set_num_threads(threads)
    torch.set_flush_denormal(True)  # As gander does: a decaying state would slow it.
    theirs = fastest_transformers(args)
    for model in ours:
        check_same_shape(model, theirs)
        model.edit(1)  # First calls also pay for their working memory.
        model.caching_cost(cached_first=True)

    sides: list[Transformers | Gander] = [theirs, *ours]
    edits: Figures = defaultdict(list)
    trajectories: Figures = defaultdict(list)
    costs: Figures = defaultdict(list)
    for done in range(args.rounds):
        print(f"round {done + 1} of {args.rounds}", file=sys.stderr)
        for side in sides:
            edits[side].append(args.new_tokens / side.edit(args.new_tokens))
            count = args.trajectory_tokens
            trajectories[side].append(count / side.trajectory(count))
            if isinstance(side, Gander):
                costs[side] += [side.caching_cost(first) for first in (True, False)]

    print(f"{threads} threads; the state is that of layer {args.layer}, head {args.head}.\n")
    print("| Side | Edit, tokens/s | ratio | Trajectory, tokens/s | ratio | Caching residuals |")
    print("|---|--:|--:|--:|--:|--:|")
    for side in sides:
        cells = [side.label]
        for speeds in (edits, trajectories):
            speed = median(speeds[side])
            cells += [f"{speed:.1f}", f"{speed / median(speeds[theirs]):.1f}"]
        cost = costs[side]
        cells.append(f"{median(cost):+.1%} ({min(cost):+.1%} to {max(cost):+.1%})" if cost else "")
        print(f"| {' | '.join(cells)} |")


if __name__ == "__main__":
    with torch.inference_mode():
        main()
