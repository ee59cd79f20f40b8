"""Memory for a cache's many arrays."""

from __future__ import annotations

import ctypes
import mmap
import weakref
from collections.abc import Sequence
from contextlib import suppress

import numpy as np

from gander._arrays import Array
from gander.errors import OutOfMemoryError

_WORTH_SHARING = 256 << 10


def zeroed_blocks(sizes: Sequence[int]) -> list[Array]:
    """Arrays of bytes. Faulting in small pages would cost more than filling them does, so the
    larger ones share a mapping of huge pages; each still gives its own back when it goes.
    """
    spans = [size + -size % mmap.PAGESIZE if size >= _WORTH_SHARING else 0 for size in sizes]
    if not any(spans):
        return [np.zeros(size, np.uint8) for size in sizes]
    try:
        mapping = mmap.mmap(-1, sum(spans), mmap.MAP_PRIVATE)
    except OSError as error:
        raise OutOfMemoryError(f"cannot map {sum(spans):,} bytes for a cache: {error}") from None
    with suppress(OSError):  # The kernel may have none.
        mapping.madvise(mmap.MADV_HUGEPAGE)
    blocks, start = [], 0
    for size, span in zip(sizes, spans, strict=True):
        blocks.append(_block(mapping, start, size) if span else np.zeros(size, np.uint8))
        start += span
    return blocks


def _block(mapping: mmap.mmap, start: int, size: int) -> Array:
    owner = (ctypes.c_char * size).from_buffer(mapping, start)  # Every view keeps this alive.
    weakref.finalize(owner, mapping.madvise, mmap.MADV_DONTNEED, start, size).atexit = False
    return np.frombuffer(memoryview(owner), np.uint8)
