"""Memory for a cache's many arrays."""

from __future__ import annotations

import ctypes
import mmap
import weakref
from collections import deque
from collections.abc import Sequence
from contextlib import suppress

import numpy as np

from gander._arrays import Array
from gander.errors import OutOfMemoryError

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
    with suppress(OSError):  # The kernel may have none.
        mapping.madvise(mmap.MADV_HUGEPAGE)
    return mapping


def zeroed_blocks(sizes: Sequence[int]) -> list[Array]:
    """Arrays of bytes. The larger ones share a mapping of huge pages, and each still offers its own
    back when it goes.
    """
    spans = [size + -size % mmap.PAGESIZE if size >= _WORTH_SHARING else 0 for size in sizes]
    if not any(spans):
        return [np.zeros(size, np.uint8) for size in sizes]
    lease, blocks, start = _Lease(sum(spans)), [], 0
    for size, span in zip(sizes, spans, strict=True):
        blocks.append(lease.block(start, size) if span else np.zeros(size, np.uint8))
        start += span
    return blocks
