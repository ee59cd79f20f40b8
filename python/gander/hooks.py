"""Hook points, choosing among them, and the hooks that a model keeps."""

from __future__ import annotations

import inspect
import re
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from itertools import count, takewhile
from typing import Any, TypeAlias

import numpy as np

from gander._arrays import DTYPES, Array, shape_of
from gander._ffi import Handle, ffi, from_c, lib, output, to_c
from gander._options import whole_number
from gander.errors import ArgumentError, NotFoundError


@dataclass(frozen=True, eq=False)
class HookPoint:
    """A place where hooks can go. A hook function gets one as `hook`."""

    name: str
    """The name or alias by which it was asked for."""
    aliases: tuple[str, ...]
    shape: tuple[int, ...]
    """The shape of one token's values. With `over_keys`, the last axis is 0 here."""
    dtype: np.dtype[Any]
    has_heads: bool
    """The first axis of `shape` counts heads."""
    heads_first: bool
    """Values are [batch, heads, tokens, ...], and not [batch, tokens, heads, ...]."""
    over_keys: bool
    """The last axis has an entry for each position of the sequence so far."""
    writable: bool
    has_gradient: bool
    on_request: bool
    """It is computed only for hooks, and may be large."""
    stepwise: bool
    """Hooks see it one position at a time, since an edit changes the next."""
    in_encoder: bool
    """In an encoder-decoder, its tokens are the prompt's, and not the decoder's."""
    over_source: bool
    """It is `over_keys`, and those are the positions of an encoder-decoder's prompt, or in
    the vision tower, an image's patches."""
    index: int = field(repr=False)
    """Its place in a pass. The vision tower's points come first, so theirs are negative."""
    block: int | None = field(repr=False)
    ctx: dict[Any, Any] = field(default_factory=dict, repr=False)
    """Storage for hooks, which lasts until `reset_hooks`."""
    heads: tuple[int, ...] | None = None
    """The head that each entry is, or None for all. A shared key head may appear repeatedly."""
    positions: Array = field(default_factory=lambda: np.empty((0, 0), np.int64), repr=False)
    """In a hook: each token's place in its sequence, [batch, tokens]. Padding has -1."""
    image: int | None = field(default=None, repr=False)
    """In a hook on the vision tower: which of the call's images this is, counted over all rows."""

    @property
    def in_tower(self) -> bool:
        """It is in the vision tower, so its tokens are an image's patches."""
        return self.index < 0

    def layer(self) -> int:
        if self.block is None:
            raise ArgumentError(f"{self.name} is outside the blocks, so it has no layer")
        return self.block


@dataclass(frozen=True)
class Select:
    """Narrows a filter. What it leaves out is neither computed on the side nor copied.

    Heads and positions come in the order given. `positions` count from the start of each sequence,
    and negative ones from the end of what each row is being fed. In each layer, `heads` count those
    of the point that has most; a point with fewer gives each the key head that it uses.
    """

    names: Filter = "*"
    layers: int | Iterable[int] | None = None
    heads: int | Iterable[int] | None = None
    positions: int | Iterable[int] | None = None

    def __post_init__(self) -> None:
        for axis in ("layers", "heads", "positions"):
            object.__setattr__(self, axis, _indices(axis, getattr(self, axis)))


Filter: TypeAlias = str | Select | Callable[[str], object] | Sequence["Filter"]
"""A name, an alias, a pattern in which `*` is any text, a test of names, or a list of filters."""

HookFunction: TypeAlias = Callable[..., Any]
"""`fn(value, hook)` gives a replacement, or None after reading `value` or editing it in place."""


def _indices(axis: str, given: Any) -> tuple[int, ...] | None:
    if given is None:
        return None
    given = given.tolist() if hasattr(given, "tolist") else given
    listed = given if isinstance(given, Iterable) else [given]
    items = tuple(whole_number(axis, i, -(2**31)) for i in listed)
    if not items or len(set(items)) < len(items):
        raise ArgumentError(f"{axis} takes one or more different numbers, not {list(items)}")
    return items


@dataclass(frozen=True)
class Target:
    """One point that a filter matched."""

    point: HookPoint
    positions: tuple[int, ...] | None = None
    heads: tuple[int, ...] | None = None
    """The heads that were chosen, even if the point has fewer or none."""
    group: int = 1
    """How many heads share each of the point's."""

    def positions_before(self, end: int) -> Array:
        """The chosen positions, in a row that ends there."""
        chosen = np.array(self.positions, np.intp)
        return np.where(chosen < 0, chosen + end, chosen)


@dataclass(frozen=True, eq=False)
class Hook:
    target: Target
    function: HookFunction
    reads_only: bool = False
    permanent: bool = False
    by_keyword: bool = False
    """TransformerLens passes `hook` by keyword, which a `partial` may rely on."""

    def __call__(self, value: Any, hook: HookPoint) -> Any:
        return self.function(value, hook=hook) if self.by_keyword else self.function(value, hook)


class Points:
    """A model's points, in the order that a step reaches them."""

    def __init__(self, owner: Handle, tower: Any = None):
        """With `tower`, they are the points of that vision tower of `owner`."""
        self._owner = owner
        self.model = tower or owner.pointer
        self._is_tower = bool(tower)
        self._tower: Points | None = None
        self._n_layers = lib.gander_model_describe(self.model).layers
        found = list(takewhile(bool, (lib.gander_hook_point(self.model, i) for i in count())))
        self._first = -len(found) if tower else 0
        self.all = [_describe(point, index) for index, point in enumerate(found, self._first)]
        self.by_name = {name: p for p in self.all for name in (p.name, *p.aliases)}

    @property
    def tower(self) -> Points:
        """This loads the tower, so only a name that begins with "visual." leads here."""
        if self._tower is None:
            tower = output("gander_model *", lib.gander_model_tower, self.model)
            self._tower = Points(self._owner, tower)
        return self._tower

    def _home(self, name: str) -> Points:
        return self.tower if name.startswith("visual.") and not self._is_tower else self

    def described(self, point: HookPoint) -> Any:
        """The `gander_point` of one of these."""
        return lib.gander_hook_point(self.model, point.index - self._first)

    def clear_contexts(self) -> None:
        for point in self.all + (self._tower.all if self._tower else []):
            point.ctx.clear()

    def find(self, name: str) -> HookPoint:
        home = self._home(name)
        point = home.by_name.get(name)
        if point is None:  # The library's refusal names the nearest.
            point = home.all[output("size_t", lib.gander_hook_find, home.model, to_c(name))]
        return point if point.name == name else replace(point, name=name)

    def select(self, names: Filter) -> list[Target]:
        """The points that a filter matches. It is an error if there are none."""
        if isinstance(names, Select):
            targets = self.select(names.names)
            if not any(target.point.in_tower for target in targets):
                return self._narrow(targets, names)
            if not all(target.point.in_tower for target in targets):
                raise ArgumentError(
                    "the vision tower has its own layers, heads and positions; give its points a "
                    "Select of their own"
                )
            return self.tower._narrow(targets, names)
        if isinstance(names, str):
            matching = self._home(names)._matching(names)
            return [Target(point) for point in matching or [self.find(names)]]
        if callable(names):
            if not (points := list(self._passing(names))):
                raise NotFoundError("the filter passes no hook point; model.hook_dict has them all")
            return [Target(point) for point in points]
        if not isinstance(names, Iterable):
            raise TypeError(f"a filter is a name, a function, a Select or a list, not {names!r}")
        return [target for part in names for target in self.select(part)]

    def hooks(
        self,
        names: Filter,
        function: HookFunction,
        reads_only: bool = False,
        permanent: bool = False,
    ) -> list[Hook]:
        by_keyword = _takes_keyword(function)
        once: dict[object, Target] = {}  # Overlapping filters must not apply an edit twice.
        for target in self.select(names):
            once.setdefault((target.point.index, target.point.heads, target.positions), target)
        return [Hook(t, function, reads_only, permanent, by_keyword) for t in once.values()]

    def _matching(self, pattern: str) -> list[HookPoint]:
        if "*" not in pattern:
            return []
        expression = re.compile(".*".join(map(re.escape, re.split(r"\*+", pattern))))
        return list(self._passing(expression.fullmatch))

    def _passing(self, test: Callable[[str], object]) -> Iterator[HookPoint]:
        for point in self.all:
            if name := next(filter(test, (point.name, *point.aliases)), None):
                yield self.find(name)

    def _narrow(self, targets: list[Target], select: Select) -> list[Target]:
        layers = _indices("layers", select.layers)
        heads = _indices("heads", select.heads)
        positions = _indices("positions", select.positions)
        if layers:
            blocks = _within(layers, self._n_layers, "layer", "this model has blocks")
            if not (targets := [target for target in targets if target.point.block in blocks]):
                raise NotFoundError(f"{select.names!r} matches nothing in layers {list(layers)}")
        if heads:
            if not any(target.point.has_heads for target in targets):
                raise ArgumentError(f"{select.names!r} matches nothing with heads; leave out heads")
            targets = _with_heads(targets, heads)
        return [replace(target, positions=positions or target.positions) for target in targets]


def _within(indices: tuple[int, ...], n: int, what: str, owner: str) -> tuple[int, ...]:
    """Counts negative indices from the end."""
    if wrong := [i for i in indices if not -n <= i < n]:
        raise ArgumentError(f"no {what} {wrong[0]}: {owner} 0 to {n - 1}")
    if len(set(counted := tuple(i % n for i in indices))) < len(counted):
        raise ArgumentError(f"{list(indices)} names a {what} twice; give each once")
    return counted


def _with_heads(targets: list[Target], heads: tuple[int, ...]) -> list[Target]:
    with_heads = (target.point for target in targets if target.point.has_heads)
    widest = {point.block: point for point in sorted(with_heads, key=lambda p: p.shape[0])}

    def choose(target: Target) -> Target:
        if not (point := target.point).has_heads:
            return replace(target, heads=heads)
        most = widest[point.block]
        chosen = _within(heads, most.shape[0], "head", f"{most.name} has")
        group = most.shape[0] // point.shape[0]
        own = tuple(head // group for head in chosen)
        return Target(replace(point, heads=own), target.positions, chosen, group)

    return list(map(choose, targets))


def _describe(point: Any, index: int) -> HookPoint:
    return HookPoint(
        name=from_c(point.token.name),
        aliases=tuple(from_c(point.aliases[i]) for i in range(point.n_aliases)),
        shape=shape_of(point.token),
        dtype=DTYPES[point.token.element],
        has_heads=point.has_heads,
        heads_first=point.heads_first,
        over_keys=point.over_keys,
        has_gradient=lib.gander_point_has_gradient(point),
        writable=point.writable,
        on_request=point.on_request,
        stepwise=point.stepwise,
        in_encoder=point.in_encoder,
        over_source=point.over_source,
        index=index,
        block=None if point.layer == int(ffi.cast("size_t", -1)) else point.layer,
    )


def _takes_keyword(function: HookFunction) -> bool:
    if not callable(function):
        raise TypeError(f"a hook must be a function of (value, hook), not {function!r}")
    try:
        inspect.signature(function).bind(None, hook=None)
    except (TypeError, ValueError):
        return False
    return True


# The `with model.hooks()` blocks that the running code is inside, for each thread and asyncio task.
_entered: ContextVar[frozenset[object]] = ContextVar("gander_hook_blocks", default=frozenset())


class AddedHooks:
    """The hooks that outlast a call: a model's own, and those of `with model.hooks()` blocks."""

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


_ACTIVATIONS = {
    "attn": "pattern",
    "attn_logits": "attn_scores",
    "query": "q",
    "key": "k",
    "value": "v",
    "mlp_pre": "pre",
    "mlp_post": "post",
}
_PARTS = {"a": "attn", "attention": "attn", "m": "mlp", "b": "", "block": "", "blocks": ""}
_USUAL_PARTS = {
    **dict.fromkeys(
        ["q", "k", "v", "z", "rot_q", "rot_k", "attn_scores", "pattern", "result"], "attn"
    ),
    **dict.fromkeys(["pre", "pre_linear", "post"], "mlp"),
}


def get_act_name(name: str, layer: int | str | None = None, layer_type: str | None = None) -> str:
    """Spells out a short name: `("k", 6)`, `"k6"`, `("scale", 4, "ln1")` or `"scale4ln1"`."""
    if layer is None and layer_type is None and ("." in name or name.startswith("hook_")):
        return name
    if joined := re.fullmatch(r"([a-z_]+)(\d+)(.*)", name):
        name, layer, layer_type = joined.groups()
    name = _ACTIVATIONS.get(name, name)
    part = _PARTS.get(layer_type, layer_type) if layer_type else _USUAL_PARTS.get(name)
    if layer is None:
        return f"ln_final.hook_{name}" if name in ("scale", "normalized") else f"hook_{name}"
    return ".".join(filter(None, ["blocks", str(layer), part, f"hook_{name}"]))
