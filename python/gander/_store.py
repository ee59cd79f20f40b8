"""The mapping under an `ActivationCache`: its keys, its axes, and filling its gaps."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from gander._arrays import Array
from gander._core import Core
from gander._frames import Recording
from gander._names import get_act_name
from gander._replay import Replay
from gander._slices import Slice, is_one_index, slice_positions, slice_tokens
from gander.errors import NotFoundError
from gander.hooks import HookPoint, Target

Key: TypeAlias = str | tuple[str] | tuple[str, int | None] | tuple[str, int | None, str | None]


class Store(Mapping[Key, Array]):
    def __init__(
        self, core: Core, recordings: Sequence[Recording], positions: Array, replay: Replay
    ):
        self._core = core
        self._by_name = {recording.point.name: recording for recording in recordings}
        self._by_point = {recording.point.index: recording for recording in recordings}
        self._positions = positions
        self._replay = replay
        self.has_batch_dim = True

    def __iter__(self) -> Iterator[str]:
        return iter(self._by_name)

    def __len__(self) -> int:
        return len(self._by_name)

    def __getitem__(self, key: Key) -> Array:
        return self._core.wrap(self._array(key))

    def __repr__(self) -> str:
        return f"<gander.ActivationCache of {len(self)} hook points>"

    def positions(self, key: Key) -> Array:
        """The position that each entry of `cache[key]` is from, [batch, tokens]. Padding has -1."""
        return self._core.wrap(self._shaped(self._recording(key).positions).copy())

    def _shaped(self, array: Array) -> Array:
        return array if self.has_batch_dim else array[0]

    def _array(self, key: Key) -> Array:
        return self._shaped(self._recording(key).values)

    def _recording(self, key: Key) -> Recording:
        point = self._point(key)
        recording = self._by_name.get(point.name) or self._by_point.get(point.index)
        if recording is None:
            why = ", as it is computed only on request" if point.on_request else ""
            raise NotFoundError(f"{point.name} is not in the cache{why}; add it to names_filter")
        return recording

    def _point(self, key: Key) -> HookPoint:
        parts: list[Any] = list(key) if isinstance(key, tuple) else [key]
        if not 1 <= len(parts) <= 3 or not isinstance(parts[0], str):
            raise NotFoundError(f'a key is a name, or a tuple such as ("k", 6), not {key!r}')
        name = parts[0]
        layer, part = [*parts, None, None][1:3]
        if isinstance(layer, int | np.integer) and layer < 0:
            layer += self._core.info.layers
        usual, points = get_act_name(name, layer, part), self._core.points
        # A layer has one mixer, so a short key can go without naming it.
        others = [get_act_name(name, layer, other) for other in ("linear_attn", "attn", "mlp")]
        candidates = [usual] if part else [usual, *others]
        return points.find(next((c for c in candidates if c in points.by_name), usual))

    def _computed(self, points: Sequence[HookPoint], pos_slice: Slice = None) -> list[Array]:
        """Whole values, from the cache if they are there. `pos_slice` keeps its axis."""
        found = {}
        for point in points:
            cached = self._by_point.get(point.index)
            if (
                cached
                and not cached.point.heads
                and np.array_equal(cached.positions, self._positions)
            ):
                axis = 2 if point.heads_first else 1
                found[point.index] = slice_tokens(cached.values, self._positions, pos_slice, axis)
        if missing := [Target(point) for point in points if point.index not in found]:
            positions = slice_positions(self._positions, pos_slice)
            values = self._replay.record(missing, positions, self._by_point)
            found.update({t.point.index: v for t, v in zip(missing, values, strict=True)})
        return [self._shaped(found[point.index]) for point in points]

    def _sliced(self, key: Key, pos_slice: Slice) -> Array:
        """A point's values, [batch, tokens, size]. One index takes the axis of tokens away."""
        recording = self._recording(key)
        values = self._shaped(slice_tokens(recording.values, recording.positions, pos_slice))
        return values.squeeze(-2) if is_one_index(pos_slice) else values
