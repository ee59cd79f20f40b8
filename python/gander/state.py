"""All that a model remembers of one sequence."""

from __future__ import annotations

import difflib
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal, NoReturn, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from gander._arrays import Array, allocate, borrow, floats, shape_of, to_numpy, view
from gander._ffi import Handle, call, ffi, from_c, lib, output, to_c
from gander._options import field_value, whole_number
from gander.errors import ArgumentError, NotFoundError, StateError
from gander.image import ImagePlace

Saved: TypeAlias = str | os.PathLike[str] | bytes
"""A state file's path, or its bytes."""

Orientation: TypeAlias = Literal["value_key", "key_value"] | None
"""How a tuned state holds its matrices: as trainers write them, or as web-rwkv does."""

Key: TypeAlias = str | tuple[Any, ...]
"""An array's name, or that and an index into the array."""


def _in_place(name: str) -> Callable[[Array, Any], Any]:
    def operate(array: Array, other: Any) -> Any:
        return getattr(np.ndarray, name)(array, other) if array.flags.writeable else NotImplemented

    return operate


class _Copy(np.ndarray[Any, Any]):
    """A read-only array that lets `state[name] *= x` work, by falling back on `state[name] * x`."""

    __iadd__, __isub__ = _in_place("__iadd__"), _in_place("__isub__")
    __imul__, __itruediv__ = _in_place("__imul__"), _in_place("__itruediv__")
    __ipow__, __imatmul__ = _in_place("__ipow__"), _in_place("__imatmul__")

    def __array_wrap__(self, array: Any, context: Any = None, return_scalar: bool = False) -> Any:
        """What is computed from it is a plain array or number."""
        return np.asarray(array)[()]

    def __repr__(self) -> str:
        return repr(np.asarray(self))


class State:
    """Made by `Model.new_state`, and advanced in place by any call that is given it as `state`.

    Its arrays go by name: `state["state.9"]` is layer 9's matrix, [heads, key, value], and
    `state["state.9", 4]` is head 4 of it. Reading gives a read-only NumPy copy; assign to edit.
    """

    def __init__(self, model: Handle, original: Any = None):
        create = lib.gander_state_fork if original else lib.gander_state_create
        self._model = model
        self._handle = Handle("state", create, original or model.pointer, needs=(model,))
        self._lock = threading.RLock()
        self._in_use = False

    @contextmanager
    def _use(self) -> Iterator[Any]:
        """Locks the state. Only a hook could make this thread ask again, and that is refused."""
        with self._lock:
            if self._in_use:
                raise StateError("a hook cannot use a state of its own step; hook hook_state")
            try:
                self._in_use = True
                yield self._handle.pointer
            finally:
                self._in_use = False

    @property
    def position(self) -> int:
        """How many tokens it has seen."""
        with self._use() as state:
            return int(lib.gander_state_position(state))

    @property
    def dropped(self) -> int:
        """How many of those a context shift has dropped from the KV cache."""
        with self._use() as state:
            return int(lib.gander_state_dropped(state))

    @property
    def tokens(self) -> Array:
        with self._use() as state:
            count = lib.gander_state_position(state)
            return borrow(lib.gander_state_tokens(state), [count], np.int32).copy()

    @property
    def images(self) -> list[ImagePlace]:
        """All images have the same ids in `tokens`, and only these tell them apart."""
        places: list[ImagePlace] = []
        with self._use() as state:
            while at := lib.gander_state_image(state, len(places)):
                places.append(ImagePlace(at.position, at.rows, at.columns, bytes(at.hash).hex()))
        return places

    @property
    def logits(self) -> Array | None:
        """The logits after the last token. After an edit they are None, until a token is fed."""
        vocabulary = lib.gander_model_describe(self._model.pointer).vocabulary
        with self._use() as state:
            logits = lib.gander_state_logits(state)
            return borrow(logits, [vocabulary], np.float32).copy() if logits else None

    def fork(self) -> State:
        """An independent copy. The two share their KV cache until one writes to it."""
        with self._use() as state:
            return State(self._model, state)

    def __copy__(self) -> State:
        return self.fork()

    def __deepcopy__(self, memo: object) -> State:
        return self.fork()

    def __reduce__(self) -> NoReturn:
        raise TypeError("a state cannot be pickled; use to_bytes() and model.load_state()")

    def reset(self) -> None:
        with self._use() as state:
            lib.gander_state_reset(state)

    def mark(self, n_tokens: int) -> None:
        """Lets a recurrent state rewind to here, or to any of the next `n_tokens` positions."""
        with self._use() as state:
            call(lib.gander_state_mark, state, whole_number("n_tokens", n_tokens))

    def rewind(self, position: int) -> None:
        with self._use() as state:
            call(lib.gander_state_rewind, state, whole_number("position", position))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes a state file, whole or not at all, and never over one of the model's files."""
        with self._use() as state:
            call(lib.gander_state_save, state, to_c(path))

    def to_bytes(self) -> bytes:
        start, size = ffi.new("void **"), ffi.new("size_t *")
        try:
            with self._use() as state:
                call(lib.gander_state_save_buffer, state, start, size)
            return bytes(ffi.buffer(start[0], size[0]))
        finally:
            lib.gander_free(start[0])

    def load(self, saved: Saved, orientation: Orientation = None) -> None:
        """Replaces this with a saved or tuned state, or after a failure leaves it as it was."""
        told = field_value(
            "orientation", ffi.typeof("gander_orientation"), orientation or "unknown"
        )
        if orientation and not isinstance(saved, bytes):
            saved = Path(saved).read_bytes()
        with self._use() as state:
            if isinstance(saved, bytes):
                call(lib.gander_state_load_oriented, state, saved, len(saved), told)
            else:
                call(lib.gander_state_load, state, to_c(saved))

    def keys(self) -> list[str]:
        """The names of the recurrent tensors, and then of the KV cache's."""
        with self._use() as state:
            return _names(state)

    def __iter__(self) -> Iterator[str]:
        return iter(self.keys())

    def __getitem__(self, key: Key) -> Array:
        name, index = _split(key)
        with self._use() as state:
            array = np.array(_open(state, name)[index]).view(_Copy)
        array.flags.writeable = False  # An edit of the copy would be lost without a word.
        return array

    def __setitem__(self, key: Key, value: ArrayLike) -> None:
        name, index = _split(key)
        given = to_numpy(value)
        if given.dtype.kind not in "fiu":
            raise TypeError(f"{name} holds numbers, not {given.dtype}")
        with self._use() as state:
            array = _open(state, name)
            if given.shape not in ((), shape := array[index].shape):
                raise ArgumentError(
                    f"{key!r} takes a number or shape {list(shape)}, not {list(given.shape)}"
                )
            before = array.copy() if name in _cache_shapes(state) else None
            array[index] = given
            if before is not None:
                _write_changes(state, name, before, array)

    def __repr__(self) -> str:
        return f"<gander.State after {lib.gander_state_position(self._handle.pointer)} tokens>"


def _split(key: Key) -> tuple[str, tuple[Any, ...]]:
    name, *index = key if isinstance(key, tuple) else (key,)
    if not isinstance(name, str):
        raise TypeError(f'a state\'s arrays go by name, such as "state.0", not {name!r}')
    return name, tuple(index)


def _cache_shapes(state: Any) -> dict[str, tuple[int, ...]]:
    count = lib.gander_state_cache_count(state)
    tensors = (output("gander_tensor", lib.gander_state_cache, state, i) for i in range(count))
    return {from_c(tensor.name): shape_of(tensor) for tensor in tensors}


def recurrent_names(state: Any) -> list[str]:
    count = lib.gander_state_tensor_count(state)
    tensors = (output("gander_tensor", lib.gander_state_tensor, state, i) for i in range(count))
    return [from_c(tensor.name) for tensor in tensors]


def _names(state: Any) -> list[str]:
    return recurrent_names(state) + list(_cache_shapes(state))


def _write_changes(state: Any, name: str, before: Array, after: Array) -> None:
    """Writes only the rows that changed, since a write drops the logits that depend on them."""
    if len(changed := np.flatnonzero((before != after).any((1, 2)))):
        first, rows = int(changed[0]), after[changed[0] : changed[-1] + 1]
        call(lib.gander_state_cache_write, state, to_c(name), first, len(rows), floats(rows))


def _open(state: Any, name: str) -> Array:
    """A recurrent tensor where it lies, or a copy of one of the KV cache's."""
    if (shape := _cache_shapes(state).get(name)) is None:
        try:
            return view(output("gander_tensor", lib.gander_state_find, state, to_c(name)))
        except NotFoundError:
            (nearest,) = difflib.get_close_matches(name, _names(state), n=1, cutoff=0)
            raise NotFoundError(
                f'no array "{name}" in this state; the nearest is {nearest}'
            ) from None
    rows = allocate(name, shape, "use a shorter sequence")
    call(lib.gander_state_cache_read, state, to_c(name), 0, len(rows), floats(rows))
    return rows
