"""Passing a batch through the model, for its logits, loss, log-probabilities or activations."""

from __future__ import annotations

import ctypes
import mmap
import weakref
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from itertools import zip_longest
from typing import Any, Literal, TypeAlias

import numpy as np

from gander._arrays import Array, allocate, check_room, floats
from gander._batch import Batch
from gander._core import Core
from gander._ffi import ffi, lib
from gander._options import one_of, whole_number
from gander._run import SELECT_FEWER, Activation, Recording, Run
from gander.errors import ArgumentError, OutOfMemoryError, UnsupportedError
from gander.hooks import Hook, HookPoint, Target

ReturnType: TypeAlias = Literal["logits", "loss", "both"] | None


class _Enough(Exception):
    """Ends a pass at `stop_at_layer`."""


def forward(
    core: Core,
    batch: Batch,
    hooks: Sequence[Hook],
    recordings: Sequence[Recording] = (),
    return_type: ReturnType = "logits",
    loss_per_token: bool = False,
) -> Any:
    one_of("return_type", return_type, "logits", "loss", "both", None)
    batch.check_not_empty()
    gives_logits = return_type in ("logits", "both")
    gives_loss = return_type in ("loss", "both")
    if gives_loss and max(map(len, batch.rows)) < 2:
        raise ArgumentError("a loss needs at least two tokens; give more")
    shape = (len(batch.rows), batch.width, core.info.vocabulary) if gives_logits else (0, 0, 0)
    check_cache_room(recordings, 4 * shape[0] * shape[1] * shape[2])
    logits = np.zeros(shape, np.float32)
    places = [row[batch.columns(i)] for i, row in enumerate(logits)]
    with Run(core, batch, hooks, core.progress) as run:
        _record(run, recordings)
        scores = _prefill(run, places, scores=gives_loss)
    if not gives_loss:
        return core.wrap(logits) if gives_logits else None
    # An image's tokens are no text to predict, and would outnumber those that are.
    counted = [
        row[1:] != (core.info.image_token if images else -1)
        for row, images in zip_longest(batch.rows, batch.images)
    ]
    own = [np.where(keep, -row[1:], 0) for row, keep in zip(scores, counted, strict=True)]
    losses = batch.pad([np.append(row, np.float32(0)) for row in own], 0)[:, :-1].copy()
    mean = losses.sum(dtype=np.float64) / max(sum(map(np.count_nonzero, counted)), 1)
    loss = core.wrap(losses if loss_per_token else np.array(mean, np.float32))
    return (core.wrap(logits), loss) if gives_logits else loss


def score(core: Core, batch: Batch, hooks: Sequence[Hook]) -> Array:
    batch.check_not_empty()
    with Run(core, batch, hooks, core.progress) as run:
        return batch.pad(_prefill(run, scores=True), np.nan)


def comes_before(point: HookPoint, layer: int) -> bool:
    return point.index <= 0 if point.block is None or point.in_tower else point.block < layer


def stop_layer(core: Core, stop_at_layer: int) -> int:
    if core.info.has_encoder:
        raise UnsupportedError("an encoder-decoder has two stacks, and so no stop_at_layer")
    n_layers: int = core.info.layers
    layer = whole_number("stop_at_layer", stop_at_layer, -n_layers, n_layers)
    return layer + n_layers if layer < 0 else layer


def forward_until(
    core: Core, batch: Batch, hooks: Sequence[Hook], recordings: Sequence[Recording], layer: int
) -> Array:
    """Gives the residual that enters `layer`. The batch's states are left invalid."""
    batch.check_not_empty()
    name = f"blocks.{layer - 1}.hook_resid_post" if layer else "blocks.0.hook_resid_pre"
    residual = Recording(Target(core.points.find(name)), batch, batch.positions())
    check_cache_room([*recordings, residual], 0)
    n_left = sum(map(len, batch.rows))

    def stop(parts: list[Activation]) -> None:
        nonlocal n_left
        n_left -= sum(len(part.positions) for part in parts)
        if not n_left:
            raise _Enough

    hooks = [hook for hook in hooks if comes_before(hook.target.point, layer)]
    with Run(core, batch, hooks, core.progress) as run, suppress(_Enough):
        run.lockstep = True
        _record(run, [*recordings, residual])
        run.hooks.add_function(Target(residual.point), stop)
        _prefill(run)
    return residual.values


def check_cache_room(recordings: Sequence[Recording], logit_bytes: int) -> None:
    cache_bytes = sum(recording.n_bytes for recording in recordings)
    if cache_bytes > logit_bytes:
        check_room("the cache and logits", cache_bytes + logit_bytes, SELECT_FEWER)
    else:
        advice = "use fewer tokens, score(), or return_type=None"
        check_room("the logits", cache_bytes + logit_bytes, advice)


def _record(run: Run, recordings: Sequence[Recording]) -> None:
    everything = run.batch.positions()
    whole_source = run.batch.source.positions() if run.batch.source else everything
    blocks = zeroed_blocks([recording.n_bytes for recording in recordings])
    for recording, block in zip(recordings, blocks, strict=True):
        point = recording.point
        target = recording.begin(block, run.core.points.described(point))
        if np.array_equal(recording.positions, whole_source if point.in_encoder else everything):
            run.hooks.add(Target(point), lib.gander_record, target)
        elif positions := np.unique(recording.positions[recording.positions >= 0]).tolist():
            run.hooks.add(Target(point, tuple(positions)), lib.gander_record, target)


def _prefill(run: Run, logits: Sequence[Array] = (), scores: bool = False) -> list[Array]:
    """Feeds the batch, and fills in each row's `logits`. With `scores`, gives its logprobs."""
    core, rows = run.core, run.batch.rows
    if scores and run.lockstep and not logits:  # One pass needs room for all of them.
        shapes = [(len(row), core.info.vocabulary) for row in rows]
        logits = [allocate("the logits", shape, "use fewer tokens") for shape in shapes]
    logprobs = [np.empty(len(row), np.float32) for row in rows if scores]
    run.submit(
        lambda row: {
            "prompt_only": True,
            "logits": floats(logits[row]) if logits else ffi.NULL,
            "logprobs": floats(logprobs[row]) if scores else ffi.NULL,
        },
        bypass_cache=True,
    )
    while run.step() is not None:
        continue
    return logprobs


_WORTH_SHARING = 256 << 10

# The last mapping whose arrays have all gone. The system takes its pages when it needs them, and
# until then a study's next run is spared faulting them in, which costs more than filling them.
_spare: deque[mmap.mmap] = deque(maxlen=1)


class _Lease:
    """The use of a mapping, which each of its arrays keeps alive."""

    def __init__(self, size: int):
        self.mapping = _reused(size) or _fresh(size)
        weakref.finalize(self, _spare.append, self.mapping).atexit = False

    def block(self, start: int, size: int) -> Array:
        owner = (ctypes.c_char * size).from_buffer(self.mapping, start)  # Views keep this alive.
        weakref.finalize(owner, self._release, start, size).atexit = False
        return np.frombuffer(memoryview(owner), np.uint8)

    def _release(self, start: int, size: int) -> None:
        try:
            self.mapping.madvise(mmap.MADV_FREE, start, size)
        except OSError:  # Some sandboxes lack it.
            self.mapping.madvise(mmap.MADV_DONTNEED, start, size)


def _reused(size: int) -> mmap.mmap | None:
    with suppress(IndexError):
        if len(mapping := _spare.pop()) >= size:
            np.frombuffer(mapping, np.uint8, size).fill(0)
            return mapping
    return None


def _fresh(size: int) -> mmap.mmap:
    try:
        mapping = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
    except OSError as error:
        raise OutOfMemoryError(f"cannot map {size:,} bytes for a cache: {error}") from None
    with suppress(OSError):  # The kernel may have no huge pages.
        mapping.madvise(mmap.MADV_HUGEPAGE)
    return mapping


def zeroed_blocks(sizes: Sequence[int]) -> list[Array]:
    """Arrays of bytes. The larger ones share a mapping of huge pages, and each gives its own pages
    back to the system when it is collected.
    """
    spans = [size + -size % mmap.PAGESIZE if size >= _WORTH_SHARING else 0 for size in sizes]
    if not any(spans):
        return [np.zeros(size, np.uint8) for size in sizes]
    lease, blocks, start = _Lease(sum(spans)), [], 0
    for size, span in zip(sizes, spans, strict=True):
        blocks.append(lease.block(start, size) if span else np.zeros(size, np.uint8))
        start += span
    return blocks
