"""One call's requests to a scheduler, one for each row, and the hooks that they share.

The library shows a hook one row's activation at a time. A hook function, and a cache, get a padded
array of the whole batch instead. Below, that array is a frame, and a row's activation is a part.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from gander._arrays import Array, borrow, check_room, convert_like, view
from gander._batch import Batch, columns
from gander._core import Core, Piece, Prefilled
from gander._ffi import callback, ffi, sized, to_c
from gander.errors import ArgumentError
from gander.hooks import Hook, HookPoint, Target
from gander.image import pointers_to
from gander.progress import Progress, reporter
from gander.state import State

SELECT_FEWER = "select fewer hook points, layers, heads or positions"


class Activation(NamedTuple):
    """An activation. Its arrays are the library's memory, and last only for the callback."""

    row: int
    values: Array
    """[tokens, ...], whatever the point's order of axes. Heads and tokens are in rising order."""
    positions: Array


def activations_of(activation: Any, point: HookPoint) -> list[Activation]:
    parts = []
    while activation:
        values = view(activation.tensor)
        values = values.swapaxes(0, 1) if point.heads_first else values
        positions = borrow(activation.positions, [activation.n_tokens], np.intp)
        parts.append(Activation(activation.sequence, values, positions))
        activation = activation.next
    return parts


def padded_shape(point: HookPoint, n_rows: int, n_tokens: int, n_keys: int) -> list[int]:
    token = list(point.shape)
    if point.heads:
        token[0] = len(point.heads)
    if point.over_keys:
        token[-1] = n_keys
    if point.heads_first:
        return [n_rows, token[0], n_tokens, *token[1:]]
    return [n_rows, n_tokens, *token]


def _hide_keys(frame: Array, point: HookPoint) -> Array:
    """Fills a zeroed array of attention scores with -inf, the score of a hidden key."""
    if point.over_keys and point.name.endswith("scores"):
        frame.fill(-np.inf)
    return frame


def pad_keys(point: HookPoint, values: Array, n_keys: int) -> Array:
    """Lengthens the axis over keys, if the point has one."""
    if not point.over_keys:
        return values
    frame = _hide_keys(np.zeros((*values.shape[:-1], n_keys), point.dtype), point)
    frame[..., : values.shape[-1]] = values
    return frame


def _row_of(frame: Array, point: HookPoint, part: Activation) -> Array:
    """The view of `frame` that is laid out as `part.values` is."""
    row: Array = frame[part.row]
    row = row.swapaxes(0, 1) if point.heads_first else row
    return row[..., : part.values.shape[-1]] if point.over_keys else row


def _head_order(point: HookPoint) -> Array | slice:
    """Takes a part's heads to the order in which they were chosen."""
    if not point.heads or list(point.heads) == sorted(set(point.heads)):
        return slice(None)
    return np.unique(point.heads, return_inverse=True)[1]


def _locate(wanted: Array, part: Activation) -> tuple[Array, Array]:
    """The indices in `wanted` of the positions that a part has, and their indices in the part."""
    found = np.searchsorted(part.positions, wanted) % len(part.positions)
    (present,) = np.nonzero(part.positions[found] == wanted)
    return present, found[present]


def _chosen_tokens(target: Target, part: Activation, end: int) -> list[int] | slice:
    """The tokens that a part's own row chose. The part has the positions that any row chose."""
    if not target.positions:
        return slice(None)
    return list(dict.fromkeys(_locate(target.positions_before(end), part)[1].tolist()))


def _check_heads(target: Target, before: Array, after: Array) -> None:
    """Refuses an edit that would reach a head that was not chosen."""
    point, same = target.point, partial(np.array_equal, equal_nan=True)
    if not target.heads or (point.heads and target.group == 1) or same(before, after):
        return
    if not point.heads:
        raise ArgumentError(
            f"a hook for chosen heads edited {point.name}, which is not divided into heads; leave "
            "that point out, or choose no heads"
        )
    for entry, own in enumerate(point.heads):
        sharers = [i for i, other in enumerate(point.heads) if other == own]
        alike = sum(same(after[:, i], after[:, entry]) for i in sharers)
        if alike < target.group and not same(before[:, entry], after[:, entry]):
            first = own * target.group
            raise ArgumentError(
                f"a hook edited {point.name} for head {target.heads[entry]}, but heads {first} to "
                f"{first + target.group - 1} share it; edit them all alike, or leave that point out"
            )


def _arrange(
    target: Target, parts: list[Activation], batch: Batch, in_prompt: bool
) -> tuple[int, list[slice]]:
    """A frame's width, and each part's columns. Whole rows lie as they do in the results."""
    is_whole = all(len(part.positions) == len(batch.rows[part.row]) for part in parts)
    is_narrowed = target.positions or target.point.stepwise or len(parts) < len(batch.rows)
    if in_prompt and is_whole and not is_narrowed:
        return batch.width, [batch.columns(part.row) for part in parts]
    width = max(len(part.positions) for part in parts)
    return width, [columns(len(part.positions), width, batch.side) for part in parts]


def call_hook(
    hook: Hook,
    parts: list[Activation],
    batch: Batch,
    in_prompt: bool,
    wrap: Callable[[Array], Array],
) -> None:
    """Shows a hook function its own copy of the whole batch, and writes the result back."""
    target, point = hook.target, hook.target.point
    heads, ends = _head_order(point), batch.ends
    shown, sources = [], []
    for part in parts:
        tokens = _chosen_tokens(
            target, part, ends[part.row] if in_prompt else part.positions[0] + 1
        )
        if tokens:
            shown.append(
                Activation(part.row, part.values[tokens][:, heads], part.positions[tokens])
            )
            sources.append((part.values, tokens))
    if not shown:
        return
    width, places = _arrange(target, shown, batch, in_prompt)
    shape = padded_shape(point, len(batch.rows), width, max(p.values.shape[-1] for p in shown))
    check_room(f"{point.name} {shape}", 4 * math.prod(shape), SELECT_FEWER)
    frame = _hide_keys(np.zeros(shape, point.dtype), point)
    positions = np.full((len(batch.rows), width), -1)
    for part, place in zip(shown, places, strict=True):
        _row_of(frame, point, part)[place] = part.values
        positions[part.row, place] = part.positions
    # A view, so that reshaping it in place cannot move the frame's rows.
    result = hook(wrap(frame.view()), replace(point, positions=positions))
    if hook.reads_only:
        return
    if result is not None:
        frame = convert_like(f"what a hook returns at {point.name}", result, frame)
    library_order = heads if isinstance(heads, slice) else np.unique(heads, return_index=True)[1]
    for part, place, (values, tokens) in zip(shown, places, sources, strict=True):
        edited = _row_of(frame, point, part)[place]
        _check_heads(target, part.values, edited)
        values[tokens] = edited[:, library_order]


class Recording:
    """The array in which the library records one point, and the position of each of its entries."""

    def __init__(self, target: Target, batch: Batch, positions: Array):
        """`positions` is [batch, tokens]: the position that each entry is for, or -1."""
        self._n_keys = batch.n_source_keys if target.point.over_source else max(batch.ends)
        batch = batch.at(target.point)
        if target.positions:
            chosen = np.array([target.positions_before(end) for end in batch.ends])
            present = (chosen >= 0) & np.array(list(map(np.isin, chosen, positions)))
            positions = np.where(present, chosen, -1)[:, present.any(0)]
        self.point = target.point
        self.positions = positions
        self.shape = padded_shape(self.point, len(positions), positions.shape[1], self._n_keys)
        self.values: Array = np.empty(0)

    @property
    def n_bytes(self) -> int:
        return math.prod(self.shape) * self.point.dtype.itemsize

    def begin(self, zeros: Array, described: Any) -> Any:
        """Takes its memory, and gives a `gander_record_target` for the `gander_point`."""
        point, heads = self.point, _head_order(self.point)
        self.values = _hide_keys(zeros.view(point.dtype).reshape(self.shape), point)
        # As a size_t, the -1 of padding is the library's SIZE_MAX.
        self._positions = ffi.from_buffer("size_t[]", np.ascontiguousarray(self.positions, np.intp))
        self._heads = ffi.NULL if isinstance(heads, slice) else ffi.new("size_t[]", heads.tolist())
        return sized(
            "gander_record_target",
            point=described,
            data=ffi.cast("void *", zeros.ctypes.data),
            n_sequences=len(self.positions),
            n_tokens=self.positions.shape[1],
            n_heads=self.shape[1 if point.heads_first else 2] if point.has_heads else 1,
            n_keys=self._n_keys,
            positions=self._positions,
            heads=self._heads,
        )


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
        self, target: Target, function: Callable[[list[Activation]], object], **flags: bool
    ) -> None:
        hook = callback("gander_hook", lambda _, seen: function(activations_of(seen, target.point)))
        self.add(target, hook, **flags)

    def as_array(self) -> Any:
        self._kept.append(array := ffi.new("gander_hook_options[]", self._items))
        return array

    def as_fields(self, name: str) -> dict[str, object]:
        """The fields of a request that give it this list."""
        return {name: self.as_array(), f"n_{name}": len(self._items)}


def hook_list(core: Core, batch: Batch, hooks: Sequence[Hook], in_prompt: bool) -> HookList:
    """The library counts positions from the start, and takes one list of them for all rows."""
    listed = HookList()
    for hook in hooks:
        target, positions, rows = hook.target, None, batch.at(hook.target.point)
        # After the prompt, the one token that a step feeds is always the one at position -1.
        if target.positions and (in_prompt or -1 not in target.positions):
            wanted = np.unique([target.positions_before(end) for end in set(rows.ends)])
            if not (positions := tuple(wanted[wanted >= 0].tolist())):
                continue
        function = partial(call_hook, hook, batch=rows, in_prompt=in_prompt, wrap=core.wrap)
        chosen = Target(target.point, positions)
        listed.add_function(chosen, function, reads_only=hook.reads_only, together=True)
    return listed


class Run:
    """One call's requests. It avoids `yield`, which would mask a hook's StopIteration."""

    def __init__(self, core: Core, batch: Batch, hooks: Sequence[Hook], progress: Progress):
        hooks = [hook for hook in hooks if not hook.target.point.in_tower]  # Those have run.
        self.core = core
        self.batch = batch
        self.hooks = hook_list(core, batch, hooks, in_prompt=True)
        self.lockstep = bool(hooks)
        """A hook function expects all rows and tokens at once."""
        self._functions = hooks
        self._progress = progress
        self._prefilled: dict[int, Prefilled] = {}
        self._fed = [batch.request_fields(row) for row in range(len(batch.rows))]
        self._n_tokens = self._n_unread = sum(len(ids) for ids, _ in self._fed)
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
            decode_hooks = hook_list(core, self.batch, self._functions, in_prompt=False)
            shared |= decode_hooks.as_fields("decode_hooks")
            self._kept.append(decode_hooks)
        self._kept += [states, fields]
        with self._using_states():
            for row, (ids, source_length) in enumerate(self._fed):
                self._kept.append(images := pointers_to(self.batch.images[row]))
                self._scheduler.submit(
                    row,
                    tokens=ffi.from_buffer("int32_t[]", ids),
                    n_tokens=len(ids),
                    source_length=source_length,
                    images=images,
                    n_images=len(images),
                    state=states[row]._handle.pointer if states else ffi.NULL,
                    **shared,
                    **fields(row),
                )

    def _report_layers(self) -> None:
        """Hooks each layer of a long pass, to report progress and let Ctrl-C through."""
        batch = self.batch
        layers = [p for p in self.core.points.all if p.name.endswith(".hook_resid_pre")]
        layers = [point for point in layers if not point.name.startswith("draft.")]
        position = next(batch.starts[row] for row, ids in enumerate(batch.rows) if len(ids))
        for layer, point in enumerate(layers):

            def report(parts: object, layer: int = layer) -> None:
                self.report(_PREFILL, layer, len(layers))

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
