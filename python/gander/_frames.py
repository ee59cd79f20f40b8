"""Between the library's activations, which are one input's, and padded arrays of a whole batch."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from gander._arrays import Array, borrow, check_like, check_room, view
from gander._batch import Side, columns
from gander.hooks import Hook, HookPoint, Target

LESS = "select fewer hook points, layers, heads or positions"


class Part(NamedTuple):
    """An activation. Its arrays are the library's memory, and last only for the callback."""

    row: int
    values: Array
    """[tokens, ...], whatever the point's order of axes."""
    positions: Array


def read_parts(activation: Any, point: HookPoint, rows: Sequence[int]) -> list[Part]:
    parts = []
    while activation:
        values = view(activation.tensor)
        values = values.swapaxes(0, 1) if point.heads_first else values
        positions = borrow(activation.positions, [activation.n_tokens], np.intp)
        parts.append(Part(rows[activation.input], values, positions))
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


def call_hook(
    hook: Hook, parts: list[Part], n_rows: int, side: Side, wrap: Callable[[Array], Array]
) -> None:
    """Shows a hook function its own copy of the whole batch, and writes the result back."""
    point = hook.target.point
    width = max(len(part.positions) for part in parts)
    shape = frame_shape(point, n_rows, width, max(part.values.shape[-1] for part in parts))
    check_room(f"{point.name} {shape}", 4 * math.prod(shape), LESS)
    frame = _hide_keys(np.zeros(shape, point.dtype), point)
    positions = np.full((n_rows, width), -1)
    places = [(part, columns(len(part.positions), width, side)) for part in parts]
    for part, place in places:
        _row_of(frame, point, part)[place] = part.values
        positions[part.row, place] = part.positions
    # A view, so that reshaping it in place cannot move the frame's rows.
    result = hook.function(wrap(frame.view()), replace(point, positions=positions))
    if hook.reads_only:
        return
    if result is not None:
        frame = check_like(f"what a hook returns at {point.name}", result, frame)
    for part, place in places:
        part.values[...] = _row_of(frame, point, part)[place]


class Recording:
    """Gathers one point's values into one array, however the tokens are divided among passes."""

    def __init__(self, target: Target, positions: Array, n_keys: int):
        """`positions` is [batch, tokens]: the position that each entry is for, or -1."""
        if target.positions:
            chosen = np.intersect1d(target.positions, positions)
            positions = np.array([np.where(np.isin(chosen, row), chosen, -1) for row in positions])
        self.point = target.point
        self.positions = positions
        self.shape = frame_shape(self.point, len(positions), positions.shape[1], n_keys)
        self.values: Array = np.empty(0)

    @property
    def n_bytes(self) -> int:
        return math.prod(self.shape) * self.point.dtype.itemsize

    def begin(self, zeros: Array) -> None:
        self.values = _hide_keys(zeros.view(self.point.dtype).reshape(self.shape), self.point)

    def record(self, parts: list[Part]) -> None:
        for part in parts:
            # Both are in rising order, but the library was asked for the positions of every row.
            wanted = self.positions[part.row]
            (filled,) = np.nonzero(wanted >= 0)
            if not len(filled):
                continue
            found = filled[np.searchsorted(wanted[filled], part.positions) % len(filled)]
            matches = wanted[found] == part.positions
            row = _row_of(self.values, self.point, part)
            if matches.all() and found[-1] - found[0] + 1 == len(found):
                row[found[0] : found[-1] + 1] = part.values  # The usual case is one plain copy.
            else:
                row[found[matches]] = part.values[matches]
