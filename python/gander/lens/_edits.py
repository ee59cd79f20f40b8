"""TransformerLens's interventions, as gander's hooks."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from transformer_lens.model_bridge.sources.vllm.intervention_specs import validate_spec

from gander.errors import ArgumentError
from gander.hooks import Filter, HookFunction, HookPoint, Select


def _operand(point: HookPoint, given: Any) -> Any:
    """A number, or one token's values, laid out to broadcast over a batch."""
    value = torch.as_tensor(given).detach().cpu()
    if value.ndim == 0:
        return value
    if tuple(value.shape) not in (point.shape, (math.prod(point.shape),)):
        choices = "a number" + ("" if point.over_keys else f" or shape {list(point.shape)}")
        raise ArgumentError(f"the value for {point.name} is {choices}, not {list(value.shape)}")
    value = value.reshape(point.shape)
    return value.unsqueeze(1) if point.heads_first else value


def _declared(
    point: HookPoint, given: Mapping[str, Any], n_tokens: int
) -> tuple[Filter, HookFunction]:
    spec = validate_spec(point.name, given)
    operand = _operand(point, spec.get("factor", spec.get("value", 0)))
    operations = {"scale": torch.Tensor.mul_, "add": torch.Tensor.add_}
    operation = operations.get(spec["op"], torch.Tensor.copy_)
    positions = spec.get("pos")
    if positions is not None:
        positions = sorted({positions} if isinstance(positions, int) else set(positions))
        if any(at >= n_tokens for at in positions):
            raise ArgumentError(
                f"pos {positions[-1]} of {point.name} is past the {n_tokens} tokens"
            )
    selection = Select(point.name, positions=positions)
    return selection, lambda value, hook: operation(torch.as_tensor(value), operand)


def as_hook(point: HookPoint, intervention: Any, n_tokens: int) -> tuple[Filter, HookFunction]:
    """`intervention` is a function of a tensor, or a mapping such as `{"op": "suppress"}`."""
    if callable(intervention):
        return point.name, lambda value, hook: intervention(torch.as_tensor(value))
    return _declared(point, intervention, n_tokens)
