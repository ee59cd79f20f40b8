"""One call's use of a runner: its hooks, and feeding it a batch."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from gander._arrays import Array, floats
from gander._batch import Batch
from gander._core import Core
from gander._ffi import Handle, call, callback, ffi, lib, sized, to_c
from gander._frames import Part, call_hook, read_parts
from gander.hooks import Hook, Target
from gander.progress import Progress, reporter

_READING = "reading the prompt"


class Span(NamedTuple):
    """One row's part in a step."""

    row: int
    tokens: Array
    logits: Array | None = None
    """Receives those of every token."""
    more_follows: bool = False


class Run:
    def __init__(self, core: Core, batch: Batch, hooks: Sequence[Hook], progress: Progress):
        self.core = core
        self.batch = batch
        self.in_one_pass = bool(hooks)
        """A hook function expects all tokens at once. Otherwise chunks keep the memory small."""
        self._hooks = hooks
        self._progress = progress
        self._callbacks: list[Any] = []
        self._rows: list[int] = []
        self._largest_pass = 0
        self._in_prompt = True

    def __enter__(self) -> Run:
        with ExitStack() as stack:
            self._reporting = stack.enter_context(ExitStack())
            self.report = self._reporting.enter_context(reporter(self._progress))
            self.runner = self.core.take_runner()
            stack.callback(self._release)
            self._attach_hooks()
            self._cleanup = stack.pop_all()
        return self

    def __exit__(self, *exception: object) -> None:
        self._cleanup.close()

    def end_report(self) -> None:
        self._reporting.close()

    def end_prompt(self) -> None:
        """From here on each step feeds a row one token, which is the one at position -1."""
        self._in_prompt = False
        if any(min(hook.target.positions or [0]) < 0 for hook in self._hooks):
            lib.gander_hooks_clear(self.runner.pointer)
            self._attach_hooks()

    def _attach_hooks(self) -> None:
        """The library counts positions from the start, and takes one list for all rows."""
        for hook in self._hooks:
            target = hook.target
            if target.positions and (self._in_prompt or -1 not in target.positions):
                wanted = np.unique([target.positions_before(end) for end in set(self.batch.ends)])
                positions = tuple(wanted[wanted >= 0].tolist())
                if not positions:
                    continue
            else:
                positions = None
            call_it = partial(self._call, hook)
            self.attach(Target(target.point, positions), call_it, hook.reads_only, together=True)

    def _release(self) -> None:
        lib.gander_hooks_clear(self.runner.pointer)
        self._callbacks.clear()
        if self._largest_pass <= self.core.info.chunk:  # Or it would hold on to all that memory.
            self.core.return_runner(self.runner)
        del self.runner

    def _call(self, hook: Hook, parts: list[Part]) -> None:
        call_hook(hook, parts, self.batch, self._in_prompt, self.core.wrap)

    def attach(
        self,
        target: Target,
        function: Callable[[list[Part]], object],
        reads_only: bool = True,
        together: bool = False,
    ) -> int:
        point, rows = target.point, self._rows
        pattern = to_c(point.name)
        heads = ffi.new("size_t[]", sorted(set(point.heads or ())))
        positions = ffi.new("size_t[]", target.positions or ())
        selection = sized(
            "gander_selection",
            pattern=pattern,
            heads=(heads, len(heads)),
            positions=(positions, len(positions)),
        )
        # A chunk that is only being recorded may as well end, and leave its states valid.
        hook = callback(
            "gander_hook", lambda found: function(read_parts(found, point, rows)), self.in_one_pass
        )
        self._callbacks.append(hook)
        options = sized(
            "gander_hook_options",
            selection=selection,
            hook=hook,
            reads_only=reads_only,
            together=together,
        )
        hook_id = ffi.new("uint64_t *")
        call(lib.gander_hook_attach, self.runner.pointer, options, hook_id)
        return int(hook_id[0])

    def step(self, spans: Sequence[Span], generators: Sequence[Handle] = ()) -> None:
        """If the spans are the latest tokens of `generators`, a GPU draws the next as it goes."""
        n_tokens = sum(len(span.tokens) for span in spans)
        self._largest_pass = max(self._largest_pass, n_tokens if self.in_one_pass else 0)
        whole = self.in_one_pass and n_tokens > self.core.info.chunk
        lib.gander_runner_set_chunk(self.runner.pointer, n_tokens if whole else 0)
        self._rows[:] = [span.row for span in spans]
        inputs = ffi.new("gander_input[]", len(spans))
        with ExitStack() as stack:
            states = (self.batch.states[row] for row in self._rows)
            # Every thread locks in the same order.
            pointers = {s: stack.enter_context(s._use()) for s in sorted(states, key=id)}
            for target, span in zip(inputs, spans, strict=True):
                target.size = ffi.sizeof("gander_input")
                target.state = pointers[self.batch.states[span.row]]
                target.tokens = ffi.from_buffer("int32_t[]", span.tokens)
                target.n_tokens = len(span.tokens)
                target.all_logits = ffi.NULL if span.logits is None else floats(span.logits)
                target.skip_logits = span.more_follows
            if whole:
                self._report_layers(stack, self.batch.starts[spans[0].row])
            if generators:
                call(lib.gander_generators_feed, [g.pointer for g in generators], len(generators))
            else:
                call(lib.gander_step, self.runner.pointer, inputs, len(spans))

    def _report_layers(self, stack: ExitStack, position: int) -> None:
        """A long pass calls back at each layer, which gives progress and Ctrl-C their turn."""
        n_layers = self.core.info.layers
        for layer in range(n_layers):
            point = self.core.points.find(f"blocks.{layer}.hook_resid_pre")

            def report(parts: object, layer: int = layer) -> None:
                self.report(_READING, layer, n_layers)

            hook_id = self.attach(Target(point, (position,)), report)
            stack.callback(lib.gander_hook_remove, self.runner.pointer, hook_id)

    def passes(self) -> Iterator[list[tuple[int, slice]]]:
        """Divides the batch's tokens into steps, each a list of rows and their stretches."""
        total = sum(map(len, self.batch.rows))
        size = total if self.in_one_pass else self.core.info.chunk
        done, stretches = 0, []
        for row, tokens in enumerate(self.batch.rows):
            start = 0
            while start < len(tokens):
                count = min(len(tokens) - start, size - done % size)
                stretches.append((row, slice(start, start + count)))
                start += count
                done += count
                if done % size == 0 or done == total:
                    yield stretches
                    stretches = []

    def feed(
        self,
        logits: Callable[[int, slice], Array] | None = None,
        then: Callable[[Span, slice], None] | None = None,
    ) -> None:
        """Feeds the batch. `logits` gives the place for a stretch's, and `then` hears of it."""
        rows, done = self.batch.rows, 0
        total = sum(map(len, rows))
        for stretches in self.passes():
            spans = [
                Span(
                    row,
                    rows[row][at],
                    logits(row, at) if logits else None,
                    at.stop < len(rows[row]),
                )
                for row, at in stretches
            ]
            self.step(spans)
            for span, (_, at) in zip(spans, stretches, strict=True):
                done += len(span.tokens)
                if then:
                    then(span, at)
            self.report(_READING, done, total)
