"""Running a cached input again, for a point that the cache left out."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from gander._arrays import Array, to_numpy
from gander._batch import Batch
from gander._core import Core
from gander._forward import comes_before, forward_until
from gander._frames import Recording
from gander.errors import NotFoundError
from gander.hooks import Hook, HookPoint, Target


class Replay:
    """The user's hooks are not called again: what they left in the cache is patched in instead."""

    def __init__(self, core: Core, batch: Batch, hooks: Sequence[Hook]):
        self._core = core
        self._batch = batch.fork()
        points = (hook.target.point for hook in hooks if not hook.reads_only)
        self._edited = {point.index: point for point in points if point.writable}

    def record(
        self, targets: list[Target], positions: Array, cached: Mapping[int, Recording]
    ) -> list[Array]:
        batch = self._batch.fork()
        recordings = [Recording(target, batch, positions) for target in targets]
        layer = 1 + max(target.point.layer() for target in targets)
        last = max(target.point.index for target in targets)
        patches = [
            self._patch(cached.get(index), targets[0].point.name, point.name)
            for index, point in self._edited.items()
            if comes_before(point, layer) and (index <= last or point.stepwise)
        ]
        forward_until(self._core, batch, patches, recordings, layer)
        return [recording.values for recording in recordings]

    def _patch(self, edited: Recording | None, wanted: str, name: str) -> Hook:
        is_whole = (
            edited is not None
            and not edited.point.heads
            and not edited.point.stepwise
            and np.array_equal(edited.positions, self._batch.positions())
        )
        if edited is None or not is_whole:
            raise NotFoundError(
                f"{wanted} is not in the cache, and the hook at {name} may have changed it; add "
                "it to names_filter"
            )

        def patch(value: Any, hook: HookPoint) -> None:
            """A context shift divides the input, so `value` may hold only some of its tokens."""
            shown, cached = to_numpy(value), edited.values
            if hook.heads_first:
                shown, cached = shown.swapaxes(1, 2), cached.swapaxes(1, 2)
            for row, positions in enumerate(hook.positions):
                real = positions >= 0
                found = np.isin(edited.positions[row], positions[real])
                shown[row, real] = cached[row, found, ..., : shown.shape[-1]]

        return Hook(Target(edited.point), patch)
