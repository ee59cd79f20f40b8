"""A model as one step of PyTorch's autograd, so that PyTorch can train what is fed into it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from gander import _gradients
from gander._arrays import to_numpy
from gander._batch import Batch, Input, Side, split_rows
from gander._core import Core
from gander.errors import UnsupportedError
from gander.model import Model
from gander.state import State

__all__ = ["logits"]


@dataclass(frozen=True)
class _Call:
    """What both directions need. Its states and arrays are copies, which training cannot change."""

    core: Core
    batch: Batch
    added: dict[str, Any]
    names: list[str]
    """Those of the tensors that autograd follows, in their order."""


class _Logits(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, call: _Call, *tensors: torch.Tensor) -> torch.Tensor:
        ctx.call, ctx.shapes = call, [tensor.shape for tensor in tensors]
        return torch.as_tensor(_gradients.logits(call.core, call.batch, call.added))

    @staticmethod
    def backward(ctx: Any, d_logits: Any) -> tuple[torch.Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise UnsupportedError("gander has no second derivatives; leave out create_graph")
        call = ctx.call
        wrt = [name for name, on in zip(call.names, ctx.needs_input_grad[1:], strict=True) if on]
        found = _gradients.vjp(call.core, call.batch, d_logits, wrt, call.added, False)
        return None, *(
            torch.from_numpy(found[name]).sum_to_size(shape) if name in found else None
            for name, shape in zip(call.names, ctx.shapes, strict=True)
        )


def logits(
    model: Model,
    input: Input,
    *,
    add: Mapping[str, torch.Tensor] | None = None,
    start: Mapping[str, torch.Tensor] | None = None,
    state: State | None = None,
    prepend_bos: bool | None = None,
    padding_side: Side = "right",
) -> torch.Tensor:
    """The logits, [batch, tokens, vocabulary], with gradients for the tensors in `add` and `start`.

    Each of `add` is added at the point of its name, to whose shape it broadcasts. Every row starts
    from `state`, or from an empty one, in which each of `start` replaces the array of its name.
    """
    core, add, start = model._core, add or {}, start or {}
    _gradients.check_model(core)
    first = state.fork() if state is not None else model.new_state()
    for name, tensor in start.items():
        first[name] = to_numpy(tensor)
    states = [first.fork() for _ in split_rows(input)[0]]
    batch = Batch.read(core, input, states, prepend_bos, padding_side)
    added = _gradients.read_added(core, batch, {k: v.detach().clone() for k, v in add.items()})
    call = _Call(core, batch, added, [*add, *start])
    result: torch.Tensor = _Logits.apply(call, *add.values(), *start.values())
    return result
