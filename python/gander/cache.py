"""What `run_with_cache` recorded, and TransformerLens's ways of taking it apart."""

from __future__ import annotations

from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike

from gander import _weights
from gander._arrays import Array, to_numpy
from gander._options import one_of, whole_number
from gander._slices import Slice, is_one_index, slice_positions, take
from gander._store import Key, Store
from gander.errors import ArgumentError
from gander.hooks import HookPoint


class ActivationCache(Store):
    """Maps names, aliases and short keys such as `("k", 6)` or `("scale", 4, "ln1")` to arrays.

    In the methods, `layer` means the input of that layer; None and -1 are the final residual. With
    `return_labels` they give a stack and a label for each of its entries. Those that need a point
    which is computed only on request run the input again, unless the cache has it.
    """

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
            stack = _weights.final_norm(self._core, stack)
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
        layer = self._layer(layer)
        keys: dict[str, Key] = {}
        if incl_embeds:  # RWKV normalises its embedding before that joins the residual.
            keys["embed"] = ("resid_pre", 0) if _weights.has_layer_norms(self._core) else "embed"
        for i in range(min(layer + 1, self._core.info.layers)):
            if mode != "mlp" and (i < layer or mlp_input):
                keys[f"{i}_attn_out"] = ("attn_out", i)
            if mode != "attn" and i < layer:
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
        layer = self._layer(layer)
        results = self._computed([self._point(("result", i)) for i in range(layer)], pos_slice)
        results = [result.squeeze(-3) for result in results] if is_one_index(pos_slice) else results
        labels = [f"L{i}H{h}" for i, result in enumerate(results) for h in range(result.shape[-2])]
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
        stack = _weights.check_residuals(self._core, to_numpy(residual_stack))
        if has_batch_dim and self.has_batch_dim:
            stack = take(stack, batch_slice, 1)
        elif batch_slice is None and len(self._positions) == 1:
            batch_slice = 0
        if recompute_ln and layer == self._core.info.layers:
            return self._core.wrap(_weights.final_norm(self._core, stack))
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
        return self._core.wrap(_weights.logit_shares(self._core, stack, tokens, incorrect_tokens))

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
        scaled: Array = _weights.centre(self._core, stack) / np.where(scale, scale, 1)  # Padding.
        return scaled

    def _labelled(self, stack: Array, labels: list[str], return_labels: bool) -> Any:
        return (self._core.wrap(stack), labels) if return_labels else self._core.wrap(stack)
