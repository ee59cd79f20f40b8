"""TransformerLens's model class and cache, on the driver.

Its `RemoteBridge` shows hooks their values once the pass is over, and drops their edits. gander can
call them during the pass, so this one does."""

from __future__ import annotations

import functools
import inspect
import threading
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from transformer_lens import ActivationCache, hook_points
from transformer_lens.model_bridge.architecture_adapter import ArchitectureAdapter
from transformer_lens.model_bridge.bridge_core import BridgeCore
from transformer_lens.model_bridge.remote_bridge import RemoteBridge
from transformer_lens.utilities import Slice

from gander._arrays import Array, to_numpy
from gander._batch import Side, encode, pad_tokens, slice_positions, slice_tokens, split_rows
from gander._options import one_of
from gander.errors import UnsupportedError
from gander.hooks import Filter, HookFunction, HookPoint
from gander.lens._driver import Driver, hide
from gander.tokenizer import PADDING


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
    """TransformerLens's cache, corrected for two things: rows may end at different columns, and the
    final norm's gain is not folded into the head."""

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
        shares = core.logit_shares(to_numpy(stack), tokens, incorrect_tokens)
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
        if self.model.model._core.has_layer_norms():
            return [("embed", self["resid_pre", 0])]  # RWKV normalises its embedding first.
        return super()._input_feature_terms()


# These have TransformerLens's meaning on a gander model already.
BORROWED = {
    *("W_E", "W_U", "ln_final", "tokens_to_residual_directions"),
    *("to_single_token", "to_string"),
}
# Of the points that gander computes on request, TransformerLens's users expect these in a cache.
EXPECTED = (".attn.hook_attn_scores", ".attn.hook_pattern", ".attn.hook_k", ".attn.hook_v")
# The options of a call that decide which columns hold its tokens.
LAYOUT = ("prepend_bos", "padding_side", "attention_mask")
# No thread may see a hook between its being added and its getting an owner.
_ADDING = threading.RLock()


def _fire(point: Any, functions: Sequence[Callable[..., Any]], value: Any, hook: HookPoint) -> Any:
    point.ctx["positions"] = hook.positions
    value = torch.as_tensor(value)
    for function in functions:
        result = function(value, hook=point)
        value = value if result is None else result
    return value


def _outline(points: dict[str, HookPoint], layer: int) -> Any:
    """An empty block, from whose parts an `ActivationCache` learns what kind of layer it is."""
    block = torch.nn.Module()
    mixer = "attn" if f"blocks.{layer}.attn.hook_z" in points else "linear_attn"
    for part in (mixer, "mlp"):
        block.add_module(part, torch.nn.Module())
    return block


def _refuse_extras(gradients: object, start_at_layer: int | None) -> None:
    if gradients:
        raise UnsupportedError("the bridge has no gradients; use gander.Model.vjp for them")
    if start_at_layer is not None:
        raise UnsupportedError("gander has no start_at_layer; set hook_resid_pre with a hook")


class _Point(hook_points.HookPoint):  # type: ignore[misc]
    """Keeps the hooks of a call or a `with` block, which have a level, to their own thread."""

    def add_hook(self, *arguments: Any, **options: Any) -> Any:
        with _ADDING:
            handle = super().add_hook(*arguments, **options)
            if handle.context_level is not None:
                handle.thread = threading.current_thread()
        return handle

    def functions(self) -> list[Callable[..., Any]]:
        here = threading.current_thread()
        with _ADDING:
            return [h.user_hook for h in self.fwd_hooks if getattr(h, "thread", here) is here]


class Bridge(RemoteBridge):  # type: ignore[misc]
    def __init__(self, driver: Driver):
        self.driver, self.model = driver, driver.model
        self._points = points = self.model.hook_dict
        adapter = ArchitectureAdapter(driver.bridge_config)
        adapter.component_mapping = {}
        super().__init__(adapter, driver.tokenizer, driver)
        self.hook_aliases = {alias: name for name in points for alias in points[name].aliases}
        self.blocks = [_outline(points, layer) for layer in range(self.cfg.n_layers)]
        for name in points:
            point = self._hook_registry[name] = _Point()
            point.name, point.pos_dim = name, 2 if points[name].heads_first else 1

    def __getattr__(self, name: str) -> Any:
        if name not in BORROWED:
            raise AttributeError(f"a bridge to gander has no {name}")
        return getattr(self.model, name)

    def __del__(self) -> None:
        """The model may be in use elsewhere, and is freed with its last user."""

    def set_use_attn_result(self, use_attn_result: bool) -> None:
        self.cfg.use_attn_result = use_attn_result

    def to_tokens(self, input: Any, prepend_bos: bool | None = None, **options: Any) -> Any:
        return torch.as_tensor(self.model.to_tokens(input, self._bos(prepend_bos), **options))

    def to_str_tokens(self, input: Any, prepend_bos: bool | None = None) -> list[Any]:
        return self.model.to_str_tokens(input, self._bos(prepend_bos))

    def forward(
        self,
        input: Any = None,
        return_type: str | None = "logits",
        loss_per_token: bool = False,
        *,
        prepend_bos: bool | None = None,
        padding_side: Side = "right",
        attention_mask: Any = None,
        labels: Any = None,
        start_at_layer: int | None = None,
        **options: Any,
    ) -> Any:
        """`options` are the driver's, such as `intervene` and `stop_at_layer`."""
        _refuse_extras(False, start_at_layer)
        given = options.pop("input_ids", input)
        tokens = torch.from_numpy(self._ids(given, prepend_bos, padding_side, attention_mask))
        self._note_run(options.get("stop_at_layer"))
        during, after = self._sort_hooks()
        options.setdefault("return_logits", return_type is not None)
        result = self.driver.forward(tokens, capture=tuple(after), fwd_hooks=during, **options)
        for name, values in result.captured.items():
            after[name](values, self._points[name])
        if options.get("stop_at_layer") is not None:
            return result.logits
        return self._finalize_return(
            return_type,
            result.logits,
            tokens.clamp(min=0),
            attention_mask=tokens != PADDING,
            labels=labels,
            loss_per_token=loss_per_token,
        )

    __call__ = forward

    def generate(
        self,
        input: Any = "",
        max_new_tokens: int | None = 10,
        prepend_bos: bool | None = None,
        **options: Any,
    ) -> Any:
        """As `gander.Model.generate`, with this bridge's hooks."""
        during, after = self._sort_hooks()
        with self.model.hooks([*during, *after.items()]):
            return self.model.generate(
                input, max_new_tokens, prepend_bos=self._bos(prepend_bos), **options
            )

    def run_with_hooks(
        self,
        input: Any,
        fwd_hooks: Sequence[Any] = (),
        bwd_hooks: Sequence[Any] = (),
        **options: Any,
    ) -> Any:
        _refuse_extras(bwd_hooks, options.get("start_at_layer"))
        return BridgeCore.run_with_hooks(self, input, fwd_hooks, **options)

    def run_with_cache(
        self, input: Any, *args: Any, names_filter: Any = None, **options: Any
    ) -> Any:
        _refuse_extras(options.get("incl_bwd"), options.get("start_at_layer"))
        names_filter = self._is_usual if names_filter is None else names_filter
        layout = {name: options[name] for name in LAYOUT if name in options}
        real = self._ids(input, **layout) != PADDING
        positions = np.where(real, real.cumsum(1) - 1, -1)
        if options.get("pos_slice") is not None:
            options["pos_slice"] = chosen = RowSlice(Slice.unwrap(options["pos_slice"]), positions)
            positions = slice_positions(positions, chosen.slice)
        output, cache = BridgeCore.run_with_cache(
            self, input, *args, names_filter=names_filter, **options
        )
        return output, Cache(cache, positions) if isinstance(cache, ActivationCache) else cache

    def _ids(
        self,
        input: Any,
        prepend_bos: bool | None = None,
        padding_side: Side = "right",
        attention_mask: Any = None,
    ) -> Array:
        """[batch, tokens], with all that is not text as padding. An array keeps its columns."""
        one_of("padding_side", padding_side, "left", "right")
        core, bos = self.model._core, self._bos(prepend_bos)
        rows = [encode(core, row, bos) for row in split_rows(input)[0]]
        return hide(pad_tokens(rows, padding_side), attention_mask)

    def _bos(self, prepend_bos: bool | None) -> bool:
        return bool(self.cfg.default_prepend_bos if prepend_bos is None else prepend_bos)

    def _is_usual(self, name: str) -> bool:
        point = self._points[self.hook_aliases.get(name, name)]
        if point.name.endswith(".hook_result"):
            return bool(self.cfg.use_attn_result)
        return not point.on_request or point.name.endswith(EXPECTED)

    def _sort_hooks(self) -> tuple[list[tuple[Filter, HookFunction]], dict[str, HookFunction]]:
        """Those to call during the pass; and those after it, which cache a stepwise point whole."""
        during: list[tuple[Filter, HookFunction]] = []
        after: dict[str, HookFunction] = {}
        for point in self.hook_points():
            _refuse_extras(point.bwd_hooks, None)
            functions = point.functions()
            stepwise = self._points[point.name].stepwise
            late = [f for f in functions if stepwise and getattr(f, "_is_caching_hook", False)]
            if late:
                after[point.name] = partial(_fire, point, late)
            if early := [f for f in functions if f not in late]:
                during.append((point.name, partial(_fire, point, early)))
        return during, after
