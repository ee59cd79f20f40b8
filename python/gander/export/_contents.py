"""What an export holds, from what its caller chose."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Literal, TypedDict

import numpy as np

from gander._arrays import Array
from gander._options import check_keywords, one_of, whole_number
from gander.errors import ArgumentError, NotFoundError
from gander.hooks import Filter, HookPoint, Select
from gander.model import Model


class Options(TypedDict, total=False):
    """The keywords of `gander.export.write` and `gander.ray.export`."""

    hooks: Filter
    """Points to record. `Select` narrows them to some layers or heads."""
    positions: int | Iterable[int] | None
    """The tokens to record them at, where -1 is each text's last; all."""
    states: str | Sequence[str]
    """Arrays of the state after each text, by name or pattern: "state.9", "conv_*"."""
    state_heads: int | Iterable[int] | None
    """The heads to keep of each `state.L`; all."""
    max_tokens: int | None
    """Cuts longer texts."""
    dtype: Literal["float16", "float32"]
    shard_size: int
    """The texts in a shard, and so the most that a kill loses; 256."""
    batch_size: int
    """The texts that are in memory at once; 16. It changes no value."""


@dataclass(frozen=True)
class Layout:
    """One array, as the manifest describes it."""

    per: Literal["token", "text"]
    dtype: str
    shape: list[int]
    """Of one row. With `over_keys` the last axis is 0 here, and a shard fits it to its texts."""
    heads: list[int] | None
    over_keys: bool = False


def shard_size(options: Options) -> int:
    return whole_number("shard_size", options.get("shard_size", 256), 1)


def _numbers(name: str, given: int | Iterable[int] | None, least: int) -> list[int] | None:
    if given is None:
        return None
    items = given if isinstance(given, Iterable) else [given]
    if not (numbers := sorted({whole_number(name, item, least) for item in items})):
        raise ArgumentError(f"{name} is empty; give None for all")
    return numbers


def _selects_positions(names: Filter) -> bool:
    if isinstance(names, Select):
        return names.positions is not None or _selects_positions(names.names)
    return isinstance(names, list | tuple) and any(map(_selects_positions, names))


def _hook_layout(point: HookPoint, dtype: str) -> Layout:
    heads = list(point.heads) if point.heads else None
    shape = [len(heads), *point.shape[1:]] if heads else list(point.shape)
    dtype = dtype if point.dtype.kind == "f" else point.dtype.name
    return Layout("token", dtype, shape, heads, point.over_keys)


def _state_layouts(model: Model, options: Options, dtype: str) -> dict[str, Layout]:
    empty = model.new_state()
    shapes = {name: list(empty[name].shape) for name in empty if empty[name].size}
    given = options.get("states", ())
    heads = _numbers("state_heads", options.get("state_heads"), 0)
    layouts = {}
    for pattern in [given] if isinstance(given, str) else given:
        if not (names := [name for name in shapes if fnmatchcase(name, pattern)]):
            raise NotFoundError(
                f'no recurrent array of the state matches "{pattern}"; it has '
                + (", ".join(shapes) or "none. Export the hooks attn.hook_rot_k and attn.hook_v")
            )
        for name in names:
            shape, kept = shapes[name], heads if name.startswith("state.") else None
            if kept and kept[-1] >= shape[0]:
                raise ArgumentError(f"no head {kept[-1]}: {name} has 0 to {shape[0] - 1}")
            layouts[name] = Layout("text", dtype, [len(kept), *shape[1:]] if kept else shape, kept)
    if heads and not any(layout.heads for layout in layouts.values()):
        raise ArgumentError('state_heads needs a matrix among the states, such as "state.0"')
    return layouts


class Contents:
    def __init__(self, model: Model, options: Options):
        check_keywords("export", options, Options.__annotations__)
        dtype, max_tokens = options.get("dtype", "float16"), options.get("max_tokens")
        one_of("dtype", dtype, "float16", "float32")
        self.max_tokens = None if max_tokens is None else whole_number("max_tokens", max_tokens, 1)
        self.positions = _numbers("positions", options.get("positions"), -(2**31))
        self.hooks = options.get("hooks", ())
        if _selects_positions(self.hooks):
            raise ArgumentError("all hooks share their rows, so give positions= outside of Select")
        self.points = {point.name: point for point in model.hook_points(self.hooks)}
        self.layouts = {name: _hook_layout(point, dtype) for name, point in self.points.items()}
        self.layouts |= _state_layouts(model, options, dtype)
        if not self.layouts:
            raise ArgumentError("nothing is chosen to export; give hooks= or states=")

    def rows(self, n_tokens: int) -> Array:
        """The positions that a text of this length has rows for."""
        if self.positions is None:
            return np.arange(n_tokens, dtype=np.int32)
        within = {at % n_tokens for at in self.positions if -n_tokens <= at < n_tokens}
        return np.array(sorted(within), np.int32)
