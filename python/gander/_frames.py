"""Between the library's activations, which are one input's, and padded arrays of a whole batch."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from gander._arrays import Array, borrow, check_room, convert_like, view
from gander._batch import Batch, columns
from gander._ffi import ffi, sized
from gander.errors import ArgumentError
from gander.hooks import Hook, HookPoint, Target

LESS = "select fewer hook points, layers, heads or positions"


class Part(NamedTuple):
    """An activation. Its arrays are the library's memory, and last only for the callback."""

    row: int
    values: Array
    """[tokens, ...], whatever the point's order of axes. Heads and tokens are in rising order."""
    positions: Array


def read_parts(activation: Any, point: HookPoint) -> list[Part]:
    parts = []
    while activation:
        values = view(activation.tensor)
        values = values.swapaxes(0, 1) if point.heads_first else values
        positions = borrow(activation.positions, [activation.n_tokens], np.intp)
        parts.append(Part(activation.sequence, values, positions))
        activation = activation.next
    return parts


def frame_shape(point: HookPoint, n_rows: int, n_tokens: int, n_keys: int) -> list[int]:
    token = list(point.shape)
    if point.heads:
        token[0] = len(point.heads)
    if point.over_keys:
        token[-1] = n_keys
    if point.heads_first:
        return [n_rows, token[0], n_tokens, *token[1:]]
    return [n_rows, n_tokens, *token]


def _hide_keys(frame: Array, point: HookPoint) -> Array:
    """Gives zeros the value of a key that cannot be seen."""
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


def _row_of(frame: Array, point: HookPoint, part: Part) -> Array:
    """The view of `frame` that is laid out as `part.values` is."""
    row: Array = frame[part.row]
    row = row.swapaxes(0, 1) if point.heads_first else row
    return row[..., : part.values.shape[-1]] if point.over_keys else row


def _head_order(point: HookPoint) -> Array | slice:
    """Takes a part's heads to the order in which they were chosen."""
    if not point.heads or list(point.heads) == sorted(set(point.heads)):
        return slice(None)
    return np.unique(point.heads, return_inverse=True)[1]


def _locate(wanted: Array, part: Part) -> tuple[Array, Array]:
    """The indices in `wanted` of the positions that a part has, and their indices in the part."""
    found = np.searchsorted(part.positions, wanted) % len(part.positions)
    (present,) = np.nonzero(part.positions[found] == wanted)
    return present, found[present]


def _chosen_tokens(target: Target, part: Part, end: int) -> list[int] | slice:
    """The library was asked for the positions of every row, so a part may hold others."""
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
    target: Target, parts: list[Part], batch: Batch, in_prompt: bool
) -> tuple[int, list[slice]]:
    """A frame's width, and each part's columns. Whole rows lie as they do in the results."""
    is_whole = all(len(part.positions) == len(batch.rows[part.row]) for part in parts)
    is_narrowed = target.positions or target.point.stepwise or len(parts) < len(batch.rows)
    if in_prompt and is_whole and not is_narrowed:
        return batch.width, [batch.columns(part.row) for part in parts]
    width = max(len(part.positions) for part in parts)
    return width, [columns(len(part.positions), width, batch.side) for part in parts]


def call_hook(
    hook: Hook, parts: list[Part], batch: Batch, in_prompt: bool, wrap: Callable[[Array], Array]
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
            shown.append(Part(part.row, part.values[tokens][:, heads], part.positions[tokens]))
            sources.append((part.values, tokens))
    if not shown:
        return
    width, places = _arrange(target, shown, batch, in_prompt)
    shape = frame_shape(point, len(batch.rows), width, max(p.values.shape[-1] for p in shown))
    check_room(f"{point.name} {shape}", 4 * math.prod(shape), LESS)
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
    rising = heads if isinstance(heads, slice) else np.unique(heads, return_index=True)[1]
    for part, place, (values, tokens) in zip(shown, places, sources, strict=True):
        edited = _row_of(frame, point, part)[place]
        _check_heads(target, part.values, edited)
        values[tokens] = edited[:, rising]


class Recording:
    """The array in which the library records one point, and the position of each of its entries."""

    def __init__(self, target: Target, batch: Batch, positions: Array):
        """`positions` is [batch, tokens]: the position that each entry is for, or -1."""
        if target.positions:
            chosen = np.array([target.positions_before(end) for end in batch.ends])
            present = (chosen >= 0) & np.array(list(map(np.isin, chosen, positions)))
            positions = np.where(present, chosen, -1)[:, present.any(0)]
        self.point = target.point
        self.positions = positions
        self._n_keys = max(batch.ends)
        self.shape = frame_shape(self.point, len(positions), positions.shape[1], self._n_keys)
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
