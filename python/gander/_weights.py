"""The weights at a model's two ends, and its sizes under TransformerLens's names."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike

from gander._arrays import Array, allocate, floats, shape_of
from gander._core import Core
from gander._ffi import call, lib, output, to_c
from gander.errors import ArgumentError, NotFoundError
from gander.tokenizer import PADDING, token_ids


@dataclass(frozen=True)
class Config:
    model_name: str
    n_layers: int
    d_model: int
    n_heads: int
    """This and `d_head` are attention's, or in a model without any, the recurrence's."""
    d_head: int
    d_mlp: int | None
    d_vocab: int
    n_ctx: int | None
    eps: float
    normalization_type: Literal["LN", "RMS"]


def describe(core: Core) -> Config:
    def first_shape(suffix: str) -> tuple[int, ...]:
        return next((p.shape for p in core.points.all if p.name.endswith(suffix)), ())

    n_heads, d_head = first_shape(".attn.hook_z") or first_shape(".hook_recurrence_out")
    hidden = first_shape(".mlp.hook_post")
    return Config(
        model_name=core.name,
        n_layers=core.info.layers,
        d_model=core.info.width,
        n_heads=n_heads,
        d_head=d_head,
        d_mlp=hidden[0] if hidden else None,
        d_vocab=core.info.vocabulary,
        n_ctx=core.info.context or None,
        eps=core.info.norm_epsilon,
        normalization_type="LN" if has_layer_norms(core) else "RMS",
    )


def _shape(core: Core, name: str) -> tuple[int, ...]:
    model = core.handle.pointer
    return shape_of(output("gander_tensor", lib.gander_weight_describe, model, to_c(name)))


def has_layer_norms(core: Core) -> bool:
    try:
        return bool(_shape(core, "ln_final.bias"))
    except NotFoundError:
        return False


def read(core: Core, name: str) -> Array:
    values = allocate(name, _shape(core, name), "use tokens_to_residual_directions or logit_lens")
    n_rows = len(values) if values.ndim == 2 else 1
    call(lib.gander_weight_read, core.handle.pointer, to_c(name), 0, n_rows, floats(values))
    return values


def directions(core: Core, tokens: str | ArrayLike) -> Array:
    """The head's rows for `tokens`, without reading the rest. Padding gets zeros."""
    given = core.tokenizer.single_token(tokens) if isinstance(tokens, str) else tokens
    ids = token_ids(given, core.info.vocabulary)
    rows = allocate("the directions", (ids.size, core.info.width), "use fewer tokens")
    name = to_c("unembed.weight")
    for token, row in zip(ids.ravel().tolist(), rows, strict=True):
        if token != PADDING:
            call(lib.gander_weight_read, core.handle.pointer, name, token, 1, floats(row))
    return rows.reshape(*ids.shape, core.info.width)


def logit_shares(
    core: Core, stack: Array, tokens: str | ArrayLike, incorrect_tokens: str | ArrayLike | None
) -> Array:
    """What each entry of a stack adds to a logit, once the final norm's scale has divided it."""
    weights = directions(core, tokens)
    if incorrect_tokens is not None:
        wrong = directions(core, incorrect_tokens)
        if wrong.shape != weights.shape:
            raise ArgumentError("tokens and incorrect_tokens must have the same shape")
        weights -= wrong
    weights *= read(core, "ln_final.weight")  # It is not folded into W_U.
    if stack.ndim == 4 and weights.shape[:-1] == stack.shape[1:2]:
        weights = weights[:, None]  # A token for each row.
    try:
        shares: Array = (stack * weights).sum(-1)
    except ValueError:
        raise ArgumentError(
            f"tokens of shape {list(weights.shape[:-1])} do not fit a stack of "
            f"{list(stack.shape)}; give one, one for each row, or one for each row and position"
        ) from None
    return shares


def check_residuals(core: Core, residuals: Array) -> Array:
    if residuals.dtype.kind != "f":
        raise TypeError(f"residuals are floating-point numbers, not {residuals.dtype}")
    if residuals.shape[-1:] != (core.info.width,):
        raise ArgumentError(
            f"residuals have shape [..., {core.info.width}], not {list(residuals.shape)}"
        )
    return np.ascontiguousarray(residuals, np.float32)


def centre(core: Core, residuals: Array) -> Array:
    """Subtracts the mean if the model has layer norms, as those do before they divide."""
    return residuals - residuals.mean(-1, keepdims=True) if has_layer_norms(core) else residuals


def final_norm(core: Core, residuals: Array) -> Array:
    centred = centre(core, residuals)
    scale = np.sqrt(np.square(centred).mean(-1, keepdims=True) + core.info.norm_epsilon)
    normed: Array = centred / scale * read(core, "ln_final.weight")
    return normed + read(core, "ln_final.bias") if has_layer_norms(core) else normed


def unembed(core: Core, residuals: Array) -> Array:
    rows = residuals.reshape(-1, core.info.width)
    logits = allocate("the logits", (len(rows), core.info.vocabulary), "use fewer positions")
    scheduler = core.take_scheduler()
    runner = scheduler.runner
    for start in range(0, len(rows), core.info.chunk):  # Ctrl-C is answered between them.
        at = slice(start, start + core.info.chunk)
        call(
            lib.gander_unembed, runner.pointer, floats(rows[at]), len(rows[at]), floats(logits[at])
        )
    core.return_scheduler(scheduler)
    return logits.reshape(*residuals.shape[:-1], core.info.vocabulary)
