"""The part of `Model` that makes a forward pass, with TransformerLens's hooks and cache."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, TypeAlias, TypedDict

from gander import _forward
from gander._arrays import Array
from gander._base import Base
from gander._batch import Batch, Input, Side, States
from gander._frames import Recording
from gander._options import check_keywords
from gander._replay import Replay
from gander._slices import Slice, slice_positions
from gander.cache import ActivationCache
from gander.errors import ArgumentError, UnsupportedError
from gander.hooks import Filter, Hook, HookFunction, HookPoint, Target

if TYPE_CHECKING:
    from typing_extensions import Self, Unpack

Hooks: TypeAlias = Iterable[tuple[Filter, HookFunction]]


class Forward(TypedDict, total=False):
    """The keywords of `forward`, `run_with_hooks` and `run_with_cache`."""

    return_type: _forward.ReturnType
    """By default the logits, [batch, tokens, vocabulary]. None computes only the last token's."""
    loss_per_token: bool
    state: States
    """Goes on from this state, or one for each row, and advances it."""
    prepend_bos: bool | None
    padding_side: Side
    """Where results have zeros for a row that is shorter than the rest; "right". Ids that come
    padded keep their columns."""
    stop_at_layer: int | None
    """Gives the residual that enters this layer, runs no further, and leaves `state` as it was."""


class Hooked(Base):
    @property
    def hook_dict(self) -> dict[str, HookPoint]:
        """Every point by its name, in the order that a step reaches them."""
        return {point.name: point for point in self._core.points.all}

    def hook_point(self, name: str) -> HookPoint:
        """The point of this name or alias."""
        return self._core.points.find(name)

    def hook_points(self, names: Filter) -> list[HookPoint]:
        return [target.point for target in self._core.points.select(names)]

    def add_hook(
        self,
        name: Filter,
        hook: HookFunction,
        dir: str = "fwd",
        is_permanent: bool = False,
        prepend: bool = False,
        reads_only: bool = False,
    ) -> None:
        """Hooks every later call, on any thread.

        With `reads_only`, what the hook does to its value is ignored.
        """
        _refuse_gradients(dir != "fwd")
        core = self._core
        core.added_hooks.add(core.points.hooks(name, hook, reads_only, is_permanent), prepend)

    def reset_hooks(self, clear_contexts: bool = True, including_permanent: bool = False) -> None:
        core = self._core
        core.added_hooks.remove([h for h in core.hooks if including_permanent or not h.permanent])
        for point in core.points.all if clear_contexts else ():
            point.ctx.clear()

    @contextmanager
    def hooks(self, fwd_hooks: Hooks = (), bwd_hooks: Hooks = ()) -> Iterator[Self]:
        """Hooks the calls that this thread or task begins within the `with` block."""
        with self._core.added_hooks.block(self._read_hooks(fwd_hooks, bwd_hooks)):
            yield self

    def forward(self, input: Input, **options: Unpack[Forward]) -> Any:
        batch = self._read_batch("forward", input, options)
        return self._forward(batch, self._core.hooks, (), options)

    __call__ = forward

    def run_with_hooks(
        self, input: Input, fwd_hooks: Hooks = (), bwd_hooks: Hooks = (), **options: Unpack[Forward]
    ) -> Any:
        """A forward pass that, for each `(filter, fn)`, calls `fn(value, hook)` at its points."""
        hooks = (*self._core.hooks, *self._read_hooks(fwd_hooks, bwd_hooks))
        return self._forward(self._read_batch("run_with_hooks", input, options), hooks, (), options)

    def run_with_cache(
        self,
        input: Input,
        names_filter: Filter | None = None,
        remove_batch_dim: bool = False,
        pos_slice: Slice = None,
        **options: Unpack[Forward],
    ) -> tuple[Any, ActivationCache]:
        """A forward pass that records the filter's points; by default, all but those on request."""
        core, hooks = self._core, self._core.hooks
        batch = self._read_batch("run_with_cache", input, options)
        batch.check_not_empty()
        if remove_batch_dim and len(batch.rows) != 1:
            raise ArgumentError(f"remove_batch_dim needs one row, not {len(batch.rows)}")
        positions = slice_positions(batch.positions(), pos_slice)
        targets = self._targets(names_filter, options.get("stop_at_layer"))
        recordings = [Recording(target, batch, positions) for target in targets]
        replay = Replay(core, batch, hooks)
        result = self._forward(batch, hooks, recordings, options)
        cache = ActivationCache(core, recordings, positions, replay)
        return result, cache.remove_batch_dim() if remove_batch_dim else cache

    def score(
        self,
        input: Input,
        state: States = None,
        prepend_bos: bool | None = None,
        padding_side: Side = "right",
    ) -> Array:
        """Each token's log-probability, [batch, tokens], keeping the logits of one chunk at a time.

        It is NaN for padding, and for a first token with no logits before it.
        """
        core = self._core
        batch = Batch.read(core, input, state, prepend_bos, padding_side)
        return core.wrap(_forward.score(core, batch, core.hooks))

    def _read_hooks(self, fwd_hooks: Hooks, bwd_hooks: Hooks) -> list[Hook]:
        _refuse_gradients(bool(bwd_hooks))
        hooks = []
        for pair in fwd_hooks:
            if not isinstance(pair, tuple | list) or len(pair) != 2:
                raise TypeError(f"fwd_hooks is a list of (name, function), and holds {pair!r}")
            hooks += self._core.points.hooks(*pair)
        return hooks

    def _read_batch(self, function: str, input: Input, options: Forward) -> Batch:
        check_keywords(function, options, Forward.__annotations__)
        state, side = options.get("state"), options.get("padding_side", "right")
        return Batch.read(self._core, input, state, options.get("prepend_bos"), side)

    def _targets(self, names: Filter | None, stop_at_layer: int | None) -> list[Target]:
        points = self._core.points
        usual = [Target(point) for point in points.all if not point.on_request]
        by_name: dict[str, Target] = {}
        for target in usual if names is None else points.select(names):
            first = by_name.setdefault(target.point.name, target)
            if (first.point.heads, first.positions) != (target.point.heads, target.positions):
                raise ArgumentError(
                    f"names_filter selects {target.point.name} in two ways; merge them"
                )
        targets = sorted(by_name.values(), key=lambda target: target.point.index)
        if stop_at_layer is None:
            return targets
        layer = _forward.stop_layer(self._core, stop_at_layer)
        return [target for target in targets if _forward.comes_before(target.point, layer)]

    def _forward(
        self, batch: Batch, hooks: Sequence[Hook], recordings: Sequence[Recording], options: Forward
    ) -> Any:
        core = self._core
        if (stop_at_layer := options.get("stop_at_layer")) is not None:
            layer = _forward.stop_layer(core, stop_at_layer)
            return core.wrap(_forward.forward_until(core, batch.fork(), hooks, recordings, layer))
        return_type, per_token = options.get("return_type", "logits"), options.get("loss_per_token")
        return _forward.forward(core, batch, hooks, recordings, return_type, bool(per_token))


def _refuse_gradients(wanted: bool) -> None:
    if wanted:
        raise UnsupportedError("gander computes no gradients, so it has only forward hooks")
