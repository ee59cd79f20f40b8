"""One call's requests to a scheduler, one for each row, and the hooks that they share."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import numpy as np

from gander._arrays import check_room
from gander._batch import Batch
from gander._core import Core
from gander._ffi import callback, ffi, sized, to_c
from gander._frames import Part, call_hook, read_parts
from gander._scheduler import Piece, Prefilled
from gander.hooks import Hook, Target
from gander.progress import Progress, reporter
from gander.state import State

_PREFILL = "reading the prompt"


class HookList:
    """A list of `gander_hook_options`, with all that they point to."""

    def __init__(self) -> None:
        self._items: list[dict[str, object]] = []
        self._kept: list[object] = []

    def add(self, target: Target, hook: Any, user: Any = ffi.NULL, **flags: bool) -> None:
        pattern = to_c(target.point.name)
        heads = ffi.new("size_t[]", sorted(set(target.point.heads or ())))
        positions = ffi.new("size_t[]", target.positions or ())
        selection = sized(
            "gander_selection",
            pattern=pattern,
            heads=(heads, len(heads)),
            positions=(positions, len(positions)),
        )
        self._kept += [pattern, heads, positions]
        item = {"size": ffi.sizeof("gander_hook_options"), "selection": selection, "hook": hook}
        self._items.append({**item, "user": user, "reads_only": True, **flags})

    def add_function(
        self, target: Target, function: Callable[[list[Part]], object], **flags: bool
    ) -> None:
        hook = callback("gander_hook", lambda _, seen: function(read_parts(seen, target.point)))
        self.add(target, hook, **flags)

    def as_fields(self, name: str) -> dict[str, object]:
        """The fields of a request that give it this list."""
        self._kept.append(array := ffi.new("gander_hook_options[]", self._items))
        return {name: array, f"n_{name}": len(self._items)}


def _hook_list(core: Core, batch: Batch, hooks: Sequence[Hook], in_prompt: bool) -> HookList:
    """The library counts positions from the start, and takes one list of them for all rows."""
    listed = HookList()
    for hook in hooks:
        target, positions = hook.target, None
        # After the prompt, the one token that a step feeds is always the one at position -1.
        if target.positions and (in_prompt or -1 not in target.positions):
            wanted = np.unique([target.positions_before(end) for end in set(batch.ends)])
            if not (positions := tuple(wanted[wanted >= 0].tolist())):
                continue
        function = partial(call_hook, hook, batch=batch, in_prompt=in_prompt, wrap=core.wrap)
        chosen = Target(target.point, positions)
        listed.add_function(chosen, function, reads_only=hook.reads_only, together=True)
    return listed


class Run:
    """The caller steps it. As a Python generator, it would swallow a hook's StopIteration."""

    def __init__(self, core: Core, batch: Batch, hooks: Sequence[Hook], progress: Progress):
        self.core = core
        self.batch = batch
        self.hooks = _hook_list(core, batch, hooks, in_prompt=True)
        self.lockstep = bool(hooks)
        """A hook function expects all rows and tokens at once."""
        self._functions = hooks
        self._progress = progress
        self._prefilled: dict[int, Prefilled] = {}
        self._n_tokens = self._n_unread = sum(map(len, batch.rows))
        self._kept: list[object] = []  # What the requests point to.

    def __enter__(self) -> Run:
        with ExitStack() as stack:
            self._reporting = stack.enter_context(ExitStack())
            self.report = self._reporting.enter_context(reporter(self._progress))
            self._scheduler = self.core.take_scheduler()
            stack.callback(self._release)
            self._cleanup = stack.pop_all()
        return self

    def __exit__(self, *exception: object) -> None:
        self._cleanup.close()

    def _release(self) -> None:
        if self._scheduler.handle.is_usable:
            self._scheduler.cancel_all()
            self.core.return_scheduler(self._scheduler)
        self._kept.clear()
        del self._scheduler, self.hooks

    def end_report(self) -> None:
        self._reporting.close()
        self.report = lambda task, done, total: None

    @property
    def is_prefilling(self) -> bool:
        return self._n_unread > 0

    def submit(
        self, fields: Callable[[int], Mapping[str, Any]], bypass_cache: bool = False
    ) -> None:
        """Submits a request for each row, with its `fields`.

        With `bypass_cache`, a row without a state is given an empty one, and so is computed whole.
        """
        core, rows, states = self.core, self.batch.rows, self.batch.states
        if not states and (bypass_cache or self.lockstep):  # These all start at once.
            each = core.info.state_bytes + 4 * core.info.vocabulary
            check_room(f"the states of {len(rows)} rows", len(rows) * each, "use a smaller batch")
            states = [State(core.handle) for _ in rows if bypass_cache]
        is_one_pass = self.lockstep and (self._functions or bypass_cache)
        if is_one_pass and self._n_tokens > core.info.chunk:
            self._report_layers()
        shared: dict[str, Any] = {"lockstep": self.lockstep, **self.hooks.as_fields("hooks")}
        if not fields(0)["prompt_only"]:
            decode_hooks = _hook_list(core, self.batch, self._functions, in_prompt=False)
            shared |= decode_hooks.as_fields("decode_hooks")
            self._kept.append(decode_hooks)
        self._kept += [states, fields]
        with self._using_states():
            for row, ids in enumerate(rows):
                self._scheduler.submit(
                    row,
                    tokens=ffi.from_buffer("int32_t[]", ids),
                    n_tokens=len(ids),
                    state=states[row]._handle.pointer if states else ffi.NULL,
                    **shared,
                    **fields(row),
                )

    def _report_layers(self) -> None:
        """A long pass calls back at each layer, which gives progress and Ctrl-C their turn."""
        n_layers, batch = self.core.info.layers, self.batch
        position = next(batch.starts[row] for row, ids in enumerate(batch.rows) if len(ids))
        for layer in range(n_layers):
            point = self.core.points.find(f"blocks.{layer}.hook_resid_pre")

            def report(parts: object, layer: int = layer) -> None:
                self.report(_PREFILL, layer, n_layers)

            self.hooks.add_function(Target(point, (position,)), report)

    def _using_states(self) -> ExitStack:
        with ExitStack() as stack:
            for state in sorted(self.batch.states, key=id):  # Every thread locks in one order.
                stack.enter_context(state._use())
            return stack.pop_all()

    def step(self) -> list[Piece] | None:
        """Gives the pieces of one step, or None once every row has ended."""
        with self._using_states():
            events = self._scheduler.step()
        if events is None:
            return None
        n_unread, pieces = self._n_unread, []
        for event in events:
            if isinstance(event, Piece):
                pieces.append(event)
            elif isinstance(event, Prefilled):
                self._note(event)
            else:
                raise event
        if self._n_unread < n_unread and self._n_tokens:
            self.report(_PREFILL, self._n_tokens - self._n_unread, self._n_tokens)
        return pieces

    def _note(self, now: Prefilled) -> None:
        """Progress counts only the tokens that are computed."""
        before = self._prefilled.get(now.row, Prefilled(now.row, 0, 0))
        self._prefilled[now.row] = now
        self._n_unread -= now.n_tokens - before.n_tokens
        self._n_tokens -= now.n_reused - before.n_reused
