"""Arrays to and from the library. No array that a user gets points into the library's memory."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import DTypeLike, NDArray

from gander._ffi import ffi, lib
from gander.errors import ArgumentError, OutOfMemoryError

Array: TypeAlias = NDArray[Any]
"""A NumPy array, or a PyTorch tensor if the model was loaded with `tensors="torch"`."""

DTYPES: dict[int, np.dtype[Any]] = {
    lib.GANDER_F32: np.dtype(np.float32),
    lib.GANDER_I32: np.dtype(np.int32),
}

_ALWAYS_FITS = 64 << 20  # Asking the system takes longer than a small model's step.


def shape_of(tensor: Any) -> tuple[int, ...]:
    return tuple(tensor.shape[0 : tensor.rank])


def borrow(pointer: Any, shape: Sequence[int], dtype: DTypeLike) -> Array:
    """A view of the library's memory, for copying out of or into at once."""
    buffer = ffi.buffer(pointer, math.prod(shape) * np.dtype(dtype).itemsize)
    return np.frombuffer(buffer, dtype).reshape(shape)


def view(tensor: Any) -> Array:
    """Borrows the data of a `gander_tensor`."""
    return borrow(tensor.data, shape_of(tensor), DTYPES[tensor.element])


def floats(array: Array) -> Any:
    return ffi.from_buffer("float[]", array)


def to_numpy(value: Any) -> Array:
    """Takes PyTorch's tensors too, without importing it."""
    if hasattr(value, "detach"):
        value = value.detach().cpu()
        value = value.float() if str(value.dtype) == "torch.bfloat16" else value  # NumPy lacks it.
    return np.asarray(value)


def check_room(what: str, n_bytes: int, advice: str) -> None:
    if n_bytes > _ALWAYS_FITS and n_bytes > (available := lib.gander_usable_memory()):
        raise OutOfMemoryError(
            f"{what} would take {n_bytes / 2**30:,.2f} GiB, but {available / 2**30:,.2f} GiB of "
            f"memory is available; {advice}"
        )


def allocate(what: str, shape: Sequence[int], advice: str) -> Array:
    check_room(f"{what} {list(shape)}", 4 * math.prod(shape), advice)
    return np.zeros(shape, np.float32)


def convert_like(what: str, value: object, like: Array) -> Array:
    """Refuses to broadcast, or to round to whole numbers, either of which would hide a mistake."""
    if not isinstance(value, np.ndarray) and not hasattr(value, "detach"):
        raise TypeError(f"{what} must be an array or None, not {type(value).__name__}")
    array = to_numpy(value)
    if not np.can_cast(array.dtype, like.dtype, "same_kind"):
        raise TypeError(f"{what} must be {like.dtype}, not {array.dtype}; convert it")
    if array.shape != like.shape:
        raise ArgumentError(f"{what} must have shape {list(like.shape)}, not {list(array.shape)}")
    converted = array.astype(like.dtype, copy=False)
    if like.dtype.kind == "i" and (converted != array).any():
        raise ArgumentError(f"{what} has a number that does not fit {like.dtype}")
    return converted
