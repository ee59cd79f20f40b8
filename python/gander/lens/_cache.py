"""TransformerLens's cache, told of two things that it assumes away: rows end at different columns,
and the final norm's gain is not folded into the head."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from transformer_lens import ActivationCache
from transformer_lens.utilities import Slice

from gander import _weights
from gander._arrays import Array, to_numpy
from gander._slices import slice_tokens


class RowSlice(Slice):  # type: ignore[misc]
    """A `pos_slice` whose negative indices count from each row's last token."""

    def __init__(self, given: Any, positions: Array):
        """`positions` is [batch, tokens], or one row of that, with -1 for padding."""
        super().__init__(given.slice if isinstance(given, Slice) else given)
        self._positions = positions

    def apply(self, tensor: Any, dim: int = 0) -> Any:
        positions, dim = self._positions, dim % tensor.ndim
        if (positions[..., -1:] >= 0).all() or tensor.shape[dim] != positions.shape[-1]:
            return super().apply(tensor, dim)
        values = to_numpy(tensor)
        if positions.ndim == 1:
            taken = slice_tokens(values[None], positions[None], self.slice, dim + 1)[0]
        else:
            taken = slice_tokens(values, positions, self.slice, dim)
        sliced = torch.from_numpy(taken).to(tensor.device)
        return sliced.squeeze(dim) if self.mode == "int" else sliced


def _by_row(method: Callable[..., Any]) -> Callable[..., Any]:
    signature = inspect.signature(method)

    @functools.wraps(method)
    def sliced_by_row(self: Cache, *arguments: Any, **options: Any) -> Any:
        bound = signature.bind(self, *arguments, **options)
        if (given := bound.arguments.get("pos_slice")) is not None:
            bound.arguments["pos_slice"] = RowSlice(given, self._rows())
        return method(*bound.args, **bound.kwargs)

    return sliced_by_row


class Cache(ActivationCache):  # type: ignore[misc]
    def __init__(self, plain: Any, positions: Array):
        super().__init__(plain.cache_dict, plain.model, plain.has_batch_dim)
        self.input_ids = plain.input_ids
        self._positions = positions

    accumulated_resid = _by_row(ActivationCache.accumulated_resid)
    apply_ln_to_stack = _by_row(ActivationCache.apply_ln_to_stack)
    decompose_resid = _by_row(ActivationCache.decompose_resid)
    get_full_resid_decomposition = _by_row(ActivationCache.get_full_resid_decomposition)
    stack_head_results = _by_row(ActivationCache.stack_head_results)

    def logit_attrs(
        self,
        residual_stack: Any,
        tokens: Any,
        incorrect_tokens: Any = None,
        pos_slice: Any = None,
        batch_slice: Any = None,
        has_batch_dim: bool = True,
    ) -> Any:
        """As `gander.ActivationCache.logit_attrs`."""
        stack = self.apply_ln_to_stack(
            residual_stack, -1, False, pos_slice, batch_slice, has_batch_dim
        )
        core = self.model.model._core
        shares = _weights.logit_shares(core, to_numpy(stack), tokens, incorrect_tokens)
        return torch.from_numpy(shares).to(stack.device)

    def apply_slice_to_batch_dim(self, batch_slice: Any) -> Cache:
        chosen = batch_slice if isinstance(batch_slice, Slice) else Slice(batch_slice)
        rows = self._positions[chosen.slice].reshape(-1, self._positions.shape[1])
        return Cache(super().apply_slice_to_batch_dim(chosen), rows)

    def _rows(self) -> Array:
        return self._positions if self.has_batch_dim else self._positions[0]

    def _get_cached_ln_scale(self, *arguments: Any, **options: Any) -> Any:
        scale = super()._get_cached_ln_scale(*arguments, **options)
        return scale.where(scale != 0, 1)  # Padding has zeros, and keeps them.

    def _input_feature_terms(self) -> Any:
        if _weights.has_layer_norms(self.model.model._core):
            return [("embed", self["resid_pre", 0])]  # RWKV normalises its embedding first.
        return super()._input_feature_terms()
