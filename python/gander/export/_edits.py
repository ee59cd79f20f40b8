"""Describes the hooks that edit an export's values, so that it is resumed only with the same ones.

A function's name is not enough: one `steer` gives other values with another strength. So its digest
covers its code and whatever that can reach: arguments, attributes, captured variables, globals and
the point's `ctx`.
"""

from __future__ import annotations

import dis
import hashlib
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

from gander._arrays import to_numpy
from gander.hooks import Hook
from gander.model import Model
from gander.state import State


def describe(hooks: Sequence[Hook]) -> list[dict[str, Any]]:
    """An entry of the manifest for each hook that may edit, in the order that they are called."""
    digest = _Digests()
    editing = (hook for hook in hooks if not hook.reads_only and hook.target.point.writable)
    return [
        {
            "point": hook.target.point.name,
            "heads": hook.target.heads and list(hook.target.heads),
            "positions": hook.target.positions and list(hook.target.positions),
            "function": _name(hook.function),
            "digest": digest.of((hook.function, hook.target.point.ctx)).hex(),
        }
        for hook in sorted(editing, key=lambda hook: hook.target.point.index)
    ]


def summary(edits: Sequence[Mapping[str, Any]]) -> str:
    hooks = [f"{edit['function']} ({edit['digest']}) at {edit['point']}" for edit in edits]
    rest = f" and {len(hooks) - 3} more" if len(hooks) > 3 else ""
    return f"the hooks {', '.join(hooks[:3])}{rest}" if hooks else "no hook that edits"


def _name(function: Any) -> str:
    if isinstance(function, partial):
        return _name(function.func)
    return str(getattr(function, "__name__", type(function).__name__))


def _is_installed(module_name: str | None) -> bool:
    """Such code is known by its name. Its globals are caches and settings, and no hook's inputs."""
    package = (module_name or "").partition(".")[0]
    folders = Path(getattr(sys.modules.get(package), "__file__", None) or "").parts
    is_library = package == "gander" or bool({"site-packages", "dist-packages"} & set(folders))
    return package != "__main__" and (is_library or package in sys.stdlib_module_names)


def _names_in(code: CodeType, *operations: str) -> set[str]:
    """The names that some instructions use, also in the functions that `code` defines."""
    own = {step.argval for step in dis.get_instructions(code) if step.opname in operations}
    inner = (_names_in(c, *operations) for c in code.co_consts if isinstance(c, CodeType))
    return own.union(*inner)


def _used(namespace: Mapping[str, Any], names: set[str]) -> dict[str, Any]:
    return {name: namespace[name] for name in sorted(names & namespace.keys())}


def _function_parts(function: FunctionType) -> list[object]:
    inputs: list[object] = [function.__defaults__, function.__kwdefaults__, vars(function)]
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # The variable has no value yet.
            inputs.append(cell.cell_contents)
    if _is_installed(function.__module__):
        return [function.__module__, function.__qualname__, *inputs]
    code = function.__code__
    inputs += _used(function.__globals__, _names_in(code, "LOAD_GLOBAL")).values()
    attributes = _names_in(code, "LOAD_ATTR", "LOAD_METHOD")
    modules = (m for m in inputs if isinstance(m, ModuleType) and not _is_installed(m.__name__))
    return [code, *inputs, *(_used(vars(module), attributes) for module in modules)]


def _parts(value: Any) -> Sequence[object]:
    """What a value is made of."""
    if isinstance(value, np.ndarray) or (
        hasattr(type(value), "detach") and hasattr(value, "dtype")
    ):
        array = to_numpy(value)
        return [
            array.dtype.str,
            array.shape,
            array.tolist() if array.dtype == object else array.tobytes(),
        ]
    if isinstance(value, list | tuple):
        return value
    if isinstance(value, Mapping):
        return list(value.items())
    if isinstance(value, FunctionType):
        return _function_parts(value)
    if isinstance(value, MethodType):
        return [value.__func__, value.__self__]
    if isinstance(value, CodeType):
        return [value.co_code, value.co_consts, value.co_names]
    if isinstance(value, ModuleType):
        return [value.__name__]
    if isinstance(value, type):
        own = {} if _is_installed(value.__module__) else vars(value)
        members = {k: v for k, v in own.items() if callable(v) or not k.startswith("_")}
        return [value.__qualname__, value.__bases__, members]
    if isinstance(value, Model):
        return [value.fingerprint]
    if isinstance(value, State):
        return [value.to_bytes()]
    try:
        reduced = value.__reduce_ex__(4)  # What pickling would store.
    except Exception:  # Such as a file or a lock, which cannot say what it holds.
        return [type(value)]
    if isinstance(reduced, str):
        return [reduced]
    return [list(part) if isinstance(part, Iterator) else part for part in reduced]


class _Digests:
    """Hashes values by what they hold, which unlike their pickles is the same in every process."""

    def __init__(self) -> None:
        self._known: dict[int, tuple[object, bytes]] = {}  # It keeps each alive, and so its id.

    def of(self, value: object) -> bytes:
        if isinstance(value, bytes):
            return hashlib.blake2b(value, digest_size=8).digest()
        if value is None or isinstance(value, int | float | complex | str):
            return self.of(ascii(value).encode())
        if id(value) not in self._known:
            self._known[id(value)] = value, b"itself"
            if isinstance(value, set | frozenset):
                digests = sorted(map(self.of, value))
            else:
                digests = list(map(self.of, _parts(value)))
            self._known[id(value)] = value, self.of(b"".join(digests))
        return self._known[id(value)][1]
