"""The hooks that outlast a call: a model's own, and those of `with model.hooks()` blocks."""

from __future__ import annotations

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar

from gander.hooks import Hook

# The blocks that the running code is inside. Each thread and each asyncio task has its own value.
_entered: ContextVar[frozenset[object]] = ContextVar("gander_hook_blocks", default=frozenset())


class AddedHooks:
    def __init__(self) -> None:
        self._lock = threading.RLock()  # A collected generator may leave its block at any moment.
        self._blocks: dict[Hook, object] = {}  # In the order of calling, each with its block.

    def in_force(self) -> tuple[Hook, ...]:
        entered = _entered.get()
        return tuple(h for h, block in self._blocks.items() if block is None or block in entered)

    def add(self, hooks: Sequence[Hook], prepend: bool = False, block: object = None) -> None:
        added = dict.fromkeys(hooks, block)
        with self._lock:
            self._blocks = added | self._blocks if prepend else self._blocks | added

    def remove(self, hooks: Sequence[Hook]) -> None:
        gone = set(hooks)
        with self._lock:
            self._blocks = {h: block for h, block in self._blocks.items() if h not in gone}

    @contextmanager
    def block(self, hooks: Sequence[Hook]) -> Iterator[None]:
        block = object()
        try:
            self.add(hooks, block=block)
            _entered.set(_entered.get() | {block})
            yield
        finally:
            _entered.set(_entered.get() - {block})
            self.remove(hooks)
