"""The protocol that TransformerLens runs a model through, and its interventions as hooks."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from transformer_lens.config import TransformerBridgeConfig
from transformer_lens.model_bridge.driver_protocol import ForwardResult
from transformer_lens.model_bridge.sources.vllm.intervention_specs import validate_spec

from gander._arrays import Array, to_numpy
from gander._options import whole_number
from gander._run import pad_keys
from gander.errors import ArgumentError, Error, UnsupportedError
from gander.hooks import Filter, HookFunction, HookPoint, Select
from gander.model import Model
from gander.tokenizer import PADDING, Tokenizer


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


UNLIMITED = 2**31 - 1


def _configure(model: Model) -> Any:
    if model.info.has_encoder:
        raise UnsupportedError("the bridge cannot drive an encoder-decoder; use gander.load")
    cfg, architecture = model.cfg, model.info.architecture
    keys = [point for name, point in model.hook_dict.items() if name.endswith(".attn.hook_k")]
    return TransformerBridgeConfig(
        **vars(cfg) | {"n_ctx": cfg.n_ctx or UNLIMITED},
        architecture=architecture,
        n_key_value_heads=keys[0].shape[0] if keys else None,
        default_prepend_bos=not architecture.startswith("qwen"),  # As its own adapters have it.
    )


def hide(ids: Array, attention_mask: Any) -> Array:
    """Turns the tokens that a mask hides into padding, which the model is never fed."""
    if attention_mask is None:
        return ids
    kept = np.atleast_2d(to_numpy(attention_mask)) != 0
    if kept.shape != ids.shape:
        raise ArgumentError(
            f"attention_mask must have the tokens' shape {list(ids.shape)}, not {list(kept.shape)}"
        )
    return np.where(kept, ids.astype(np.int64, casting="same_kind"), PADDING)


def _join(point: HookPoint, steps: Sequence[Array]) -> Any:
    n_keys = steps[-1].shape[-1]
    padded = [pad_keys(point, values, n_keys) for values in steps]
    return torch.from_numpy(np.concatenate(padded, 2 if point.heads_first else 1))


class Driver:
    """Serves every hook point of a gander model, to a `Bridge` or to a plain `RemoteBridge`."""

    non_fireable_hook_points: frozenset[str] = frozenset()
    provides_sequence_logits = True

    def __init__(self, model: Model):
        self.model = model
        self.architecture: str = model.info.architecture
        self.bridge_config = _configure(model)
        self.supported_hook_points = frozenset(model.hook_dict)
        self.tokenizer: Tokenizer | None = None
        with suppress(Error):  # Ids need none.
            self.tokenizer = model.tokenizer

    def supports(self, feature: str) -> bool:
        return feature == "intervention_callbacks"

    def close(self) -> None:
        self.model.close()

    def forward(
        self,
        input_ids: Any = None,
        *,
        capture: tuple[str, ...] = (),
        intervene: Mapping[str, Any] | None = None,
        max_new_tokens: int = 1,
        return_logits: bool = True,
        attention_mask: Any = None,
        fwd_hooks: Sequence[tuple[Filter, HookFunction]] = (),
        stop_at_layer: int | None = None,
        output_attentions: bool = False,  # TransformerLens passes these two for transformers.
        use_cache: bool = False,
    ) -> Any:
        """Takes the likeliest tokens. Logits and captures cover all but the last of those.

        `fwd_hooks` are gander's own, and follow the interventions."""
        model, ids = self.model, hide(np.atleast_2d(to_numpy(input_ids)), attention_mask)
        n_steps = whole_number("max_new_tokens", max_new_tokens, 1)
        only_reads = (ids == PADDING).any() or stop_at_layer is not None
        if only_reads and n_steps > 1:
            raise ArgumentError("generating takes neither padding nor stop_at_layer")
        n_tokens = ids.shape[-1] + n_steps - 1
        edits = [
            as_hook(model.hook_point(n), edit, n_tokens) for n, edit in (intervene or {}).items()
        ]
        states = [model.new_state() for _ in ids]
        outputs, caches, new_tokens = [], [], []
        with model.hooks([*edits, *fwd_hooks]):
            for _ in range(n_steps):
                output, cache = model.run_with_cache(
                    ids,
                    list(capture),
                    state=states,
                    return_type="logits" if return_logits else None,
                    stop_at_layer=stop_at_layer,
                )
                outputs += [] if output is None else [torch.as_tensor(output)]
                caches.append(cache)
                if not only_reads:
                    ids = np.array([state.logits for state in states]).argmax(1, keepdims=True)
                    new_tokens.append(torch.from_numpy(ids))
        return ForwardResult(
            logits=torch.cat(outputs, 1) if outputs else None,
            captured={
                name: _join(model.hook_point(name), [to_numpy(cache[name]) for cache in caches])
                for name in caches[0]
            },
            new_tokens=torch.cat(new_tokens, 1) if new_tokens else None,
            raw_output=states,
        )
