"""TransformerLens's `pos_slice` and `batch_slice`, on batches whose rows differ in length."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypeAlias

import numpy as np

from gander._arrays import Array, to_numpy
from gander._batch import Side, columns
from gander.errors import ArgumentError

Slice: TypeAlias = int | slice | tuple[int | None, ...] | Sequence[int] | Array | None
"""An index, a slice, its bounds as a tuple, a list of indices, or None for all."""


def _index(chosen: Slice) -> Array | slice:
    index = slice(*chosen) if isinstance(chosen, tuple) else chosen
    return index if isinstance(index, slice) else to_numpy(index)


def is_one_index(chosen: Slice) -> bool:
    return chosen is not None and getattr(_index(chosen), "ndim", None) == 0


def take(array: Array, chosen: Slice, axis: int, option: str = "batch_slice") -> Array:
    if chosen is None:
        return array
    try:
        taken: Array = array[(slice(None),) * axis + (_index(chosen),)]
    except IndexError as error:
        counted = "tokens" if option == "pos_slice" else "rows"
        raise ArgumentError(
            f"{option} does not fit {array.shape[axis]} {counted}: {error}"
        ) from None
    return taken


def _columns(positions: Array, pos_slice: Slice) -> Array:
    """The columns that a slice takes of each row, with -1 where the row is too short.

    Negative indices count from a row's last token, and so skip the padding after it.
    """
    width = positions.shape[1]
    usual = np.atleast_1d(take(np.arange(width), pos_slice, 0, "pos_slice"))
    ends = ((positions >= 0) * np.arange(1, width + 1)).max(1, initial=0)
    if not isinstance(index := _index(pos_slice), slice):
        is_negative = index < 0 if index.dtype.kind == "i" else False
        moved: Array = usual - is_negative * (width - ends[:, None])
        return moved.clip(-1)
    rows = [np.arange(end)[index] for end in ends]
    taken = np.full((len(rows), max(len(usual), *map(len, rows))), -1)
    side: Side = "left" if (index.start or 0) < 0 < (index.step or 1) else "right"
    for target, row in zip(taken, rows, strict=True):
        target[columns(len(row), len(target), side)] = row
    return taken


def slice_tokens(
    values: Array, positions: Array, pos_slice: Slice, axis: int = 1, filler: float = 0
) -> Array:
    """Slices the axis of tokens, which stays even for one index. `positions` has -1 for padding."""
    if pos_slice is None:
        return values
    chosen = _columns(positions, pos_slice)
    taken = np.moveaxis(values, axis, 1)[np.arange(len(chosen))[:, None], chosen]
    taken[chosen < 0] = filler
    return np.moveaxis(taken, 1, axis)


def slice_positions(positions: Array, pos_slice: Slice) -> Array:
    return slice_tokens(positions, positions, pos_slice, filler=-1)
