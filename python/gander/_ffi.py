"""The C library, declared by its own headers. cffi releases the GIL for every call."""

from __future__ import annotations

import os
import re
import threading
import weakref
from collections.abc import Callable
from pathlib import Path
from types import TracebackType
from typing import Any

import cffi

from gander import errors

_PACKAGE = Path(__file__).resolve().parent


def _locate() -> tuple[Path, Path]:
    """The headers and the library: a wheel's own, or those of the checkout around the package."""
    if (_PACKAGE / "include").is_dir():
        return _PACKAGE / "include", _PACKAGE / "lib" / "libgander.so.0"
    checkout = _PACKAGE.parents[1]
    library = Path(os.environ.get("GANDER_LIBRARY", checkout / "build" / "libgander.so"))
    if not library.exists():
        raise ImportError(f"{library} does not exist; run `make`, or set GANDER_LIBRARY")
    return checkout / "include", library


def _declarations(folder: Path, header: str, seen: set[str]) -> str:
    """A header after those that it includes, with no directives but those that name numbers."""
    if header in seen:
        return ""
    seen.add(header)
    text = (folder / header).read_text(encoding="utf-8")
    includes = re.findall(r'^#include "(.+)"', text, re.MULTILINE)
    before = "".join(_declarations(folder, include, seen) for include in includes)
    unwanted = r"^#(?!define \w+ \d+(?: +/\*.*)?$).*|\bGANDER_API\b"
    return before + re.sub(unwanted, "", text, flags=re.MULTILINE)


_headers, _library = _locate()
PROGRAM = (
    _PACKAGE / "bin" / "gander" if _PACKAGE in _headers.parents else _library.with_name("gander")
)
ffi: Any = cffi.FFI()
ffi.cdef(_declarations(_headers, "gander/gander.h", set()))
lib: Any = ffi.dlopen(str(_library))

_ERRORS: dict[int, type[errors.Error]] = {
    lib.GANDER_ERROR_ARGUMENT: errors.ArgumentError,
    lib.GANDER_ERROR_MEMORY: errors.OutOfMemoryError,
    lib.GANDER_ERROR_IO: errors.FileError,
    lib.GANDER_ERROR_NOT_FOUND: errors.NotFoundError,
    lib.GANDER_ERROR_FORMAT: errors.FormatError,
    lib.GANDER_ERROR_UNSUPPORTED: errors.UnsupportedError,
    lib.GANDER_ERROR_NETWORK: errors.NetworkError,
    lib.GANDER_ERROR_CONTEXT: errors.ContextError,
    lib.GANDER_ERROR_STATE: errors.StateError,
    lib.GANDER_ERROR_DEVICE: errors.DeviceError,
    lib.GANDER_ERROR_NOT_FINITE: errors.NotFiniteError,
}

_this_thread = threading.local()


def _remember(kind: object, exception: BaseException, traceback: TracebackType) -> None:
    _this_thread.raised = exception.with_traceback(traceback)


def callback(signature: str, function: Callable[..., object], stops: bool = True) -> Any:
    """Makes a C callback. If `function` raises, so does `invoke`; `stops` ends the work early.

    Ctrl-C is raised as a callback begins, where no `try` could catch it, so `onerror` is used.
    """

    def succeeds(*arguments: object) -> bool:
        function(*arguments)
        return True

    # `error` is what C gets when `function` raises, and false tells the library to stop.
    return ffi.callback(signature, succeeds, error=not stops, onerror=_remember)


def error_from(err: Any) -> errors.Error:
    return _ERRORS.get(err.status, errors.Error)(from_c(err.message))


def invoke(function: Any, *arguments: object) -> Any:
    """Calls a function of the library, and raises what one of its callbacks raised."""
    try:
        result = function(*arguments)
    finally:
        raised = vars(_this_thread).pop("raised", None)
    if raised is not None:
        raise raised
    return result


def call(function: Any, *arguments: object) -> None:
    """Invokes a function whose last parameter is a `gander_error`, and raises if it fails."""
    err = ffi.new("gander_error *")
    if invoke(function, *arguments, err) != lib.GANDER_OK:
        raise error_from(err)


def output(ctype: str, function: Any, *arguments: object) -> Any:
    """Calls a function that gives a `ctype` through the parameter before its error."""
    out = ffi.new(f"{ctype} *")
    call(function, *arguments, out)
    return out[0]


def _release(free: Any, pointer: Any, process: int, needed: tuple[object, ...]) -> None:
    """`needed` is passed only so that the finalizer keeps it alive until now."""
    if process == os.getpid():  # A forked child would wait for threads that it does not have.
        free(pointer)


class Handle:
    """Owns a `gander_KIND`, and keeps what that needs alive until after it is freed.

    `ffi.gc` would not do: within a cycle of garbage, its destructors run in any order.
    """

    def __init__(self, kind: str, create: Any, *arguments: object, needs: tuple[object, ...] = ()):
        self.pointer = output(f"gander_{kind} *", create, *arguments)
        free = getattr(lib, f"gander_{kind}_free")
        self._process = os.getpid()
        self._finalizer = weakref.finalize(self, _release, free, self.pointer, self._process, needs)
        self._finalizer.atexit = False  # At exit, another thread may still be using it.

    @property
    def is_usable(self) -> bool:
        """False in a forked child, which lacks its threads, or once the collector has freed it."""
        return self._finalizer.alive and self._process == os.getpid()


def sized(ctype: str, **fields: object) -> Any:
    """An options struct. The caller keeps whatever its fields point to."""
    return ffi.new(f"{ctype} *", {"size": ffi.sizeof(ctype), **fields})


def to_c(text: str | os.PathLike[str]) -> Any:
    encoded = os.fsencode(text)
    if b"\0" in encoded:
        raise errors.ArgumentError(f"{text!r} holds a NUL character; take it out")
    return ffi.new("char[]", encoded)


def from_c(text: Any, length: int | None = None) -> str:
    raw: bytes = ffi.string(text) if length is None else ffi.unpack(text, length) if length else b""
    return raw.decode(errors="replace")


def enum_word(ctype: str, value: int) -> str:
    """An enumerator's name without the common prefix, such as "eos" for GANDER_FINISH_EOS."""
    return next(word for word, number in enum_words(ffi.typeof(ctype)).items() if number == value)


def enum_words(ctype: Any) -> dict[str, int]:
    names = {name: number for number, name in sorted(ctype.elements.items())}
    words = [name.lower().split("_") for name in names]
    start = next(i for i, column in enumerate(zip(*words, strict=False)) if len(set(column)) > 1)
    return {"_".join(w[start:]): number for w, number in zip(words, names.values(), strict=True)}
