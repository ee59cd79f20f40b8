"""Running a call's images through the vision tower ahead of its text, for the tower's hooks."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from gander._batch import Batch
from gander._core import Core, progress_callback
from gander._ffi import Handle, call, ffi, lib
from gander._forward import check_cache_room, zeroed_blocks
from gander._run import HookList, Recording, hook_list
from gander.errors import ArgumentError
from gander.hooks import Hook, Target
from gander.image import Image
from gander.progress import reporter


def _patches_of(images: Sequence[Image]) -> Batch:
    """The tower's batch, which has a row for each image and a position for each patch."""
    rows = [np.zeros(image.n_patches, np.int32) for image in images]
    width, zeros = max(map(len, rows)), [0] * len(rows)
    return Batch(rows, [], zeros, zeros, width, "right", n_source_keys=width)


def check_has_images(batch: Batch, targets: Sequence[Target]) -> None:
    """Refuses points that were asked for by this call, and that it would not reach."""
    name = next((target.point.name for target in targets if target.point.in_tower), None)
    if name and not batch.all_images:
        raise ArgumentError(f"{name} is in the vision tower, which runs only for images=")
    if name and any(image.is_encoded for image in batch.all_images):
        raise ArgumentError(
            f"{name} is in the vision tower, which an encoded image skips; give the image's source"
        )


def recordings_for(batch: Batch, targets: Sequence[Target]) -> list[Recording]:
    """The recordings of those targets that are in the tower."""
    check_has_images(batch, targets)
    if not (targets := [target for target in targets if target.point.in_tower]):
        return []
    patches = _patches_of(batch.all_images)
    return [Recording(target, patches, patches.positions()) for target in targets]


def encode_batch(
    core: Core, batch: Batch, hooks: Sequence[Hook], recordings: Sequence[Recording] = ()
) -> Batch:
    """Without hooks or recordings in the tower, the scheduler encodes what it has not cached."""
    if not batch.all_images or not (recordings or any(h.target.point.in_tower for h in hooks)):
        return batch
    encoded = iter(encode_images(core, batch.all_images, hooks, recordings))
    return replace(batch, images=[tuple(next(encoded) for _ in row) for row in batch.images])


def encode_images(
    core: Core, images: Sequence[Image], hooks: Sequence[Hook], recordings: Sequence[Recording] = ()
) -> list[Image]:
    """An image that is encoded already has no pixels, so hooks pass it by."""
    hooks = [hook for hook in hooks if hook.target.point.in_tower]
    tower = core.points.tower
    check_cache_room(recordings, 0)
    blocks = zeroed_blocks([recording.n_bytes for recording in recordings])
    targets = [
        recording.begin(block, tower.described(recording.point))
        for recording, block in zip(recordings, blocks, strict=True)
    ]
    runner = Handle("runner", lib.gander_runner_create, tower.model, needs=(core.handle,))
    encoded = list(images)
    with reporter(core.progress) as report:
        hear = progress_callback(report)
        progress = ffi.new("gander_progress *", {"report": hear})
        for index, image in enumerate(images):
            if image.is_encoded:
                continue
            listed = hook_list(core, _patches_of([image]), _for_image(hooks, index), in_prompt=True)
            for recording, target in zip(recordings, targets, strict=True):
                _record_row(listed, recording, target, index)
            lib.gander_hooks_clear(runner.pointer)
            # A hook function expects all patches at once.
            lib.gander_runner_set_chunk(runner.pointer, image.n_patches if hooks else 0)
            for options in listed.as_array():
                call(lib.gander_hook_attach, runner.pointer, ffi.addressof(options), ffi.NULL)
            arguments = (runner.pointer, image._handle.pointer, progress)
            encoded[index] = Image(core.handle, lib.gander_image_encode, *arguments)
    return encoded


def _record_row(listed: HookList, recording: Recording, target: Any, row: int) -> None:
    """The library calls each image sequence 0, so `target` is moved to the image's own row."""
    target.n_sequences = 1
    target.data = ffi.cast("void *", recording.values[row].ctypes.data)
    target.positions += target.n_tokens if row else 0
    wanted = recording.positions[row]
    if positions := np.unique(wanted[wanted >= 0]).tolist():
        listed.add(Target(recording.point, tuple(positions)), lib.gander_record, target)


def _for_image(hooks: Sequence[Hook], index: int) -> list[Hook]:
    return [
        replace(hook, target=replace(hook.target, point=replace(hook.target.point, image=index)))
        for hook in hooks
    ]
