"""Showing how long work is going."""

from __future__ import annotations

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeAlias

Report: TypeAlias = Callable[[str, int, int], object]
"""Is given the task, how much of it is done, and its total, which is 0 if unknown."""

Progress: TypeAlias = bool | Report | None
"""Whether to draw a bar, or a function to call instead. None draws on terminals and notebooks."""

_QUIET_SECONDS = 1.0  # Short work shows nothing.
_REDRAW_SECONDS = 0.1
_BAR_WIDTH = 24


class _Bar:
    def __init__(self) -> None:
        self._due = time.monotonic() + _QUIET_SECONDS
        self._width = 0

    def report(self, task: str, done: int, total: int) -> None:
        if time.monotonic() < self._due:
            return
        self._due = time.monotonic() + _REDRAW_SECONDS
        if total:
            bar = "#" * (_BAR_WIDTH * done // total)
            self._draw(f"{task[-46:]} [{bar:{_BAR_WIDTH}}] {100 * done // total}%")
        else:
            self._draw(f"{task[-46:]} {done:,}")

    def clear(self) -> None:
        if self._width:
            self._draw("")

    def _draw(self, line: str) -> None:
        print(f"\r{line:{self._width}}", end="" if line else "\r", file=sys.stderr, flush=True)
        self._width = len(line)


def _is_watched() -> bool:
    return "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())


@contextmanager
def reporter(progress: Progress) -> Iterator[Report]:
    """Gives the function that one piece of work reports to, and clears its bar afterwards."""
    if callable(progress):
        yield progress
    elif progress or (progress is None and _is_watched()):
        bar = _Bar()
        try:
            yield bar.report
        finally:
            bar.clear()
    else:
        yield lambda task, done, total: None
