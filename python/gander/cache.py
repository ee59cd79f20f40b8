"""What `run_with_cache` recorded, and TransformerLens's ways of taking it apart."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from gander._arrays import Array, to_numpy
from gander._batch import Batch, Slice, is_one_index, slice_positions, slice_tokens, take
from gander._core import Core
from gander._forward import comes_before, forward_until
from gander._options import one_of, whole_number
from gander._run import Recording
from gander.errors import ArgumentError, NotFoundError, UnsupportedError
from gander.hooks import Hook, HookPoint, Target, get_act_name

Key: TypeAlias = str | tuple[str] | tuple[str, int | None] | tuple[str, int | None, str | None]


class Replay:
    """Runs a cached input again, for a point that the cache left out.

    The user's hooks are not called again: what they left in the cache is patched in instead.
    """

    def __init__(self, core: Core, batch: Batch, hooks: Sequence[Hook]):
        self._core = core
        self._batch = batch.fork()
        points = (hook.target.point for hook in hooks if not hook.reads_only)
        # The batch's images have the tower's edits in them.
        self._edited = {p.index: p for p in points if p.writable and not p.in_tower}

    def record(
        self, targets: list[Target], positions: Array, cached: Mapping[int, Recording]
    ) -> list[Array]:
        batch = self._batch.fork()
        recordings = [Recording(target, batch, positions) for target in targets]
        layer = 1 + max(target.point.layer() for target in targets)
        last = max(target.point.index for target in targets)
        patches = [
            self._patch(cached.get(index), targets[0].point.name, point.name)
            for index, point in self._edited.items()
            if comes_before(point, layer) and (index <= last or point.stepwise)
        ]
        forward_until(self._core, batch, patches, recordings, layer)
        return [recording.values for recording in recordings]

    def _patch(self, edited: Recording | None, wanted: str, name: str) -> Hook:
        is_whole = (
            edited is not None
            and not edited.point.heads
            and not edited.point.stepwise
            and np.array_equal(edited.positions, self._batch.positions())
        )
        if edited is None or not is_whole:
            raise NotFoundError(
                f"{wanted} is not in the cache, and the hook at {name} may have changed it; add "
                "it to names_filter"
            )

        def patch(value: Any, hook: HookPoint) -> None:
            """A context shift divides the input, so `value` may hold only some of its tokens."""
            shown, cached = to_numpy(value), edited.values
            if hook.heads_first:
                shown, cached = shown.swapaxes(1, 2), cached.swapaxes(1, 2)
            for row, positions in enumerate(hook.positions):
                real = positions >= 0
                found = np.isin(edited.positions[row], positions[real])
                shown[row, real] = cached[row, found, ..., : shown.shape[-1]]

        return Hook(Target(edited.point), patch)


class ActivationCache(Mapping[Key, Array]):
    """Maps names, aliases and short keys such as `("k", 6)` or `("scale", 4, "ln1")` to arrays.

    In the methods, `layer` means the input of that layer; None and -1 are the final residual. With
    `return_labels` they give a stack and a label for each of its entries. Those that need a point
    which is computed only on request run the input again, unless the cache has it.
    """

    def __init__(
        self, core: Core, recordings: Sequence[Recording], positions: Array, replay: Replay
    ):
        self._core = core
        self._by_name = {recording.point.name: recording for recording in recordings}
        self._by_point = {recording.point.index: recording for recording in recordings}
        self._positions = positions
        self._replay = replay
        self.has_batch_dim = True

    def __iter__(self) -> Iterator[str]:
        return iter(self._by_name)

    def __len__(self) -> int:
        return len(self._by_name)

    def __getitem__(self, key: Key) -> Array:
        return self._core.wrap(self._array(key))

    def __repr__(self) -> str:
        return f"<gander.ActivationCache of {len(self)} hook points>"

    def positions(self, key: Key) -> Array:
        """The position that each entry of `cache[key]` is from, [batch, tokens]. Padding has -1."""
        return self._core.wrap(self._shaped(self._recording(key).positions).copy())

    def remove_batch_dim(self) -> ActivationCache:
        if len(self._positions) != 1:
            raise ArgumentError(f"remove_batch_dim needs one row, not {len(self._positions)}")
        self.has_batch_dim = False
        return self

    def accumulated_resid(
        self,
        layer: int | None = None,
        incl_mid: bool = False,
        apply_ln: bool = False,
        pos_slice: Slice = None,
        mlp_input: bool = False,
        return_labels: bool = False,
    ) -> Any:
        """The residual before each layer. With `apply_ln`, `stack @ W_U` is the logit lens."""
        layer, n_layers = self._layer(layer), self._core.info.layers
        keys: dict[str, Key] = {}
        for i in range(min(layer + 1, n_layers)):
            keys[f"{i}_pre"] = ("resid_pre", i)
            if incl_mid if i < layer else mlp_input:
                keys[f"{i}_mid"] = ("resid_mid", i)
        if layer == n_layers:
            keys["final_post"] = ("resid_post", -1)
        stack = self._stack(keys, pos_slice)
        if apply_ln and layer == n_layers:
            stack = self._core.final_norm(stack)
        elif apply_ln:
            stack = self._scaled(stack, layer, mlp_input, pos_slice)
        return self._labelled(stack, list(keys), return_labels)

    def decompose_resid(
        self,
        layer: int | None = None,
        mlp_input: bool = False,
        mode: Literal["all", "mlp", "attn"] = "all",
        apply_ln: bool = False,
        pos_slice: Slice = None,
        incl_embeds: bool = True,
        return_labels: bool = False,
    ) -> Any:
        """The embedding and each branch's output, which add up to the residual."""
        one_of("mode", mode, "all", "mlp", "attn")
        self._core.check_additive()
        layer = self._layer(layer)
        keys: dict[str, Key] = {}
        if incl_embeds:  # RWKV normalises its embedding before that joins the residual.
            keys["embed"] = ("resid_pre", 0) if self._core.has_layer_norms() else "embed"
        for i in range(min(layer + 1, self._core.info.layers)):
            if mode != "mlp" and (i < layer or mlp_input) and self._has(i, "hook_attn_out"):
                keys[f"{i}_attn_out"] = ("attn_out", i)
            if mode != "attn" and i < layer and self._has(i, "hook_mlp_out"):
                keys[f"{i}_mlp_out"] = ("mlp_out", i)
        stack = self._stack(keys, pos_slice)
        stack = self._scaled(stack, layer, mlp_input, pos_slice) if apply_ln else stack
        return self._labelled(stack, list(keys), return_labels)

    def stack_head_results(
        self,
        layer: int | None = -1,
        return_labels: bool = False,
        incl_remainder: bool = False,
        pos_slice: Slice = None,
        apply_ln: bool = False,
    ) -> Any:
        """Each head's share of the residual, recurrent heads included."""
        self._core.check_additive()
        layer = self._layer(layer)
        names = ("attn.hook_result", "linear_attn.hook_result")
        layers = [i for i in range(layer) if any(self._has(i, name) for name in names)]
        results = self._computed([self._point(("result", i)) for i in layers], pos_slice)
        results = [result.squeeze(-3) for result in results] if is_one_index(pos_slice) else results
        counts = zip(layers, (result.shape[-2] for result in results), strict=True)
        labels = [f"L{i}H{h}" for i, n_heads in counts for h in range(n_heads)]
        heads = [np.moveaxis(result, -2, 0) for result in results]
        if incl_remainder:
            residual = ("resid_post", layer - 1) if layer else ("resid_pre", 0)
            heads.append(self._stack({"": residual}, pos_slice) - sum(h.sum(0) for h in heads))
            labels.append("remainder")
        stack = np.concatenate(heads) if heads else self._stack({}, pos_slice)
        stack = self._scaled(stack, layer, False, pos_slice) if apply_ln else stack
        return self._labelled(stack, labels, return_labels)

    def stack_activation(
        self, activation_name: str, layer: int | None = -1, sublayer_type: str | None = None
    ) -> Array:
        keys = [(activation_name, i, sublayer_type) for i in range(self._layer(layer))]
        if not keys:
            raise ArgumentError("there is nothing to stack before layer 0; give a later layer")
        return self._core.wrap(np.stack([self._array(key) for key in keys]))

    def apply_ln_to_stack(
        self,
        residual_stack: ArrayLike,
        layer: int | None = None,
        mlp_input: bool = False,
        pos_slice: Slice = None,
        batch_slice: Slice = None,
        has_batch_dim: bool = True,
        recompute_ln: bool = False,
    ) -> Array:
        """Divides each entry by the scale that the layer's norm found, without its learned gain.

        With `recompute_ln`, each entry of the final residual gets the whole final norm instead.
        """
        layer = self._layer(layer)
        stack = self._core.check_residuals(to_numpy(residual_stack))
        if has_batch_dim and self.has_batch_dim:
            stack = take(stack, batch_slice, 1)
        elif batch_slice is None and len(self._positions) == 1:
            batch_slice = 0
        if recompute_ln and layer == self._core.info.layers:
            return self._core.wrap(self._core.final_norm(stack))
        return self._core.wrap(self._scaled(stack, layer, mlp_input, pos_slice, batch_slice))

    def logit_attrs(
        self,
        residual_stack: ArrayLike,
        tokens: str | ArrayLike,
        incorrect_tokens: str | ArrayLike | None = None,
        pos_slice: Slice = None,
        batch_slice: Slice = None,
        has_batch_dim: bool = True,
    ) -> Array:
        """What each entry adds to the logit of `tokens`, less that of `incorrect_tokens`."""
        stack = to_numpy(
            self.apply_ln_to_stack(residual_stack, -1, False, pos_slice, batch_slice, has_batch_dim)
        )
        return self._core.wrap(self._core.logit_shares(stack, tokens, incorrect_tokens))

    def ssm_layers(self) -> list[int]:
        """The recurrent layers."""
        points = self._core.points.all
        return [p.layer() for p in points if p.name.endswith(".linear_attn.hook_state")]

    def compute_ssm_state(self, layer: int | None = None, time_step: int | None = None) -> Any:
        """The state after each token, [batch, tokens, heads, key, value], or after one.

        Without `layer`: stacked if every layer is recurrent, and otherwise a dictionary by layer.
        """
        points = self._recurrent(layer, "hook_state")
        if time_step is not None:
            n_tokens = self._positions.shape[1]
            time_step = whole_number("time_step", time_step, -n_tokens, n_tokens - 1)
        states = self._computed(points, time_step)
        states = states if time_step is None else [state.squeeze(-4) for state in states]
        return self._by_layer(layer, states)

    def compute_ssm_effective_attention(self, layer: int | None = None) -> Any:
        """[batch, heads, tokens, keys], which times the values is the recurrence's output."""
        points = self._recurrent(layer, "hook_effective_attention")
        return self._by_layer(layer, self._computed(points))

    def _has(self, layer: int, name: str) -> bool:
        """Some layers have no heads, and those of Nemotron-H have only one branch."""
        return f"blocks.{layer}.{name}" in self._core.points.by_name

    def _shaped(self, array: Array) -> Array:
        """The tower's arrays have a row for each image, and one prompt may have several."""
        return array if self.has_batch_dim or len(array) > 1 else array[0]

    def _array(self, key: Key) -> Array:
        return self._shaped(self._recording(key).values)

    def _recording(self, key: Key) -> Recording:
        point = self._point(key)
        recording = self._by_name.get(point.name) or self._by_point.get(point.index)
        if recording is None:
            why = ", as it is computed only on request" if point.on_request else ""
            raise NotFoundError(f"{point.name} is not in the cache{why}; add it to names_filter")
        return recording

    def _point(self, key: Key) -> HookPoint:
        parts: list[Any] = list(key) if isinstance(key, tuple) else [key]
        if not 1 <= len(parts) <= 3 or not isinstance(parts[0], str):
            raise NotFoundError(f'a key is a name, or a tuple such as ("k", 6), not {key!r}')
        name = parts[0]
        layer, part = [*parts, None, None][1:3]
        if isinstance(layer, int | np.integer) and layer < 0:
            layer += self._core.info.layers
        usual, points = get_act_name(name, layer, part), self._core.points
        # A layer has one mixer, so a short key can go without naming it.
        others = [get_act_name(name, layer, other) for other in ("linear_attn", "attn", "mlp")]
        candidates = [usual] if part else [usual, *others]
        return points.find(next((c for c in candidates if c in points.by_name), usual))

    def _computed(self, points: Sequence[HookPoint], pos_slice: Slice = None) -> list[Array]:
        """Whole values, from the cache if they are there. `pos_slice` keeps its axis."""
        found = {}
        for point in points:
            cached = self._by_point.get(point.index)
            if (
                cached
                and not cached.point.heads
                and np.array_equal(cached.positions, self._positions)
            ):
                axis = 2 if point.heads_first else 1
                found[point.index] = slice_tokens(cached.values, self._positions, pos_slice, axis)
        if missing := [Target(point) for point in points if point.index not in found]:
            positions = slice_positions(self._positions, pos_slice)
            values = self._replay.record(missing, positions, self._by_point)
            found.update({t.point.index: v for t, v in zip(missing, values, strict=True)})
        return [self._shaped(found[point.index]) for point in points]

    def _sliced(self, key: Key, pos_slice: Slice) -> Array:
        """A point's values, [batch, tokens, size]. One index takes the axis of tokens away."""
        recording = self._recording(key)
        values = self._shaped(slice_tokens(recording.values, recording.positions, pos_slice))
        return values.squeeze(-2) if is_one_index(pos_slice) else values

    def _recurrent(self, layer: int | None, name: str) -> list[HookPoint]:
        layers = self.ssm_layers()
        if not layers:
            raise ArgumentError("this model has no recurrent layers")
        if layer is not None:
            index = layer + self._core.info.layers if layer < 0 else layer
            if index not in layers:
                raise ArgumentError(f"layer {layer} is not recurrent: those are {layers}")
            layers = [index]
        return [self._core.points.find(f"blocks.{i}.linear_attn.{name}") for i in layers]

    def _by_layer(self, layer: int | None, arrays: list[Array]) -> Any:
        if layer is not None:
            return self._core.wrap(arrays[0])
        if len(arrays) == self._core.info.layers:
            return self._core.wrap(np.stack(arrays))
        return dict(zip(self.ssm_layers(), map(self._core.wrap, arrays), strict=True))

    def _layer(self, layer: int | None) -> int:
        if self._core.info.has_encoder:
            raise UnsupportedError(
                "an encoder-decoder has two residual streams; read their points by name"
            )
        n_layers: int = self._core.info.layers
        return n_layers if layer in (None, -1) else whole_number("layer", layer, 0, n_layers)

    def _stack(self, keys: dict[str, Key], pos_slice: Slice) -> Array:
        if not keys:
            shape = self._shaped(slice_positions(self._positions, pos_slice)).shape
            shape = shape[:-1] if is_one_index(pos_slice) else shape
            return np.empty((0, *shape, self._core.info.width), np.float32)
        return np.stack([self._sliced(key, pos_slice) for key in keys.values()])

    def _scaled(
        self, stack: Array, layer: int, mlp_input: bool, pos_slice: Slice, batch_slice: Slice = None
    ) -> Array:
        is_final = layer == self._core.info.layers
        key: Key = "scale" if is_final else ("scale", layer, "ln2" if mlp_input else "ln1")
        scale = self._sliced(key, pos_slice)
        scale = take(scale, batch_slice, 0) if self.has_batch_dim else scale
        if stack.shape[-scale.ndim : -1] != scale.shape[:-1]:  # Or it may broadcast, and wrongly.
            raise ArgumentError(
                f"a stack of shape {list(stack.shape)} does not fit scales of {list(scale.shape)}; "
                "give the pos_slice that the stack was made with"
            )
        scaled: Array = self._core.centre(stack) / np.where(scale, scale, 1)  # Padding.
        return scaled

    def _labelled(self, stack: Array, labels: list[str], return_labels: bool) -> Any:
        return (self._core.wrap(stack), labels) if return_labels else self._core.wrap(stack)
