"""Granite 4.0, with or without Mamba-2 and experts.

The weights have Llama's and DeepSeek's names here, and take their own as they are written.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from .decoder import gated_ffn
from .experts import Experts, fuse_gate_and_up, stack_experts
from .mamba2 import MambaHybrid
from .release import Release, Tensors, concatenate, rename

HF_NAMES = (
    (r"mlp\.gate\.", "block_sparse_moe.router.layer."),
    (r"mlp\.experts\.gate_up_proj", "block_sparse_moe.input_linear"),
    (r"mlp\.experts\.down_proj", "block_sparse_moe.output_linear"),
    (r"mlp\.(shared_experts\.)?gate_up_proj", "shared_mlp.input_linear"),
    (r"mlp\.(shared_experts\.)?down_proj", "shared_mlp.output_linear"),
)
SOFTMAX = Experts()


class GraniteHybrid(MambaHybrid):
    MODEL_TYPE, CLASS_NAME = "granitemoehybrid", "GraniteMoeHybridForCausalLM"
    LAYOUTS = ("hf", "hf-2026", "gguf")
    EMBEDDING, RESIDUAL, ATTENTION, LOGITS = 3.0, 0.75, 0.125, 2.0

    def __init__(self, pattern: str = "M*M", tied: bool = True, **sizes) -> None:
        super().__init__(pattern, tied=tied, **sizes)
        is_plain = "M" not in pattern and not self.experts
        self.GGUF_ARCHITECTURE = "granite" if is_plain else "granitehybrid"

    def _shared_width(self) -> int:
        return self.experts.shared * self.experts.ffn if self.experts else self.ffn

    def _draw_experts(self, mlp: str) -> None:
        super()._draw_experts(mlp)
        self._draw_ffn(f"{mlp}.shared_experts", self._shared_width())

    def _score_gain(self) -> float:
        return self.ATTENTION * self.head_size**0.5

    def _feed_forward(self, x: np.ndarray, w: Tensors) -> np.ndarray:
        if not self.experts:
            return gated_ffn(x, w, "mlp")
        return self._routed(x, w) + gated_ffn(x, w, "mlp.shared_experts")

    def forward(self, tokens: Sequence[int]) -> Tensors:
        outer, values = self._wide(""), {}
        embeddings = outer["model.embed_tokens.weight"]
        x = self.EMBEDDING * embeddings[list(tokens)]
        for layer in range(self.layers):
            w, carried = self._wide(f"model.layers.{layer}."), {}
            x = x + self.RESIDUAL * self._mix(self._norm(x, w, "input_layernorm"), w, carried)
            u = self._norm(x, w, "post_attention_layernorm")
            x = x + self.RESIDUAL * self._feed_forward(u, w)
            values[f"blocks.{layer}.hook_resid_post"] = x
            values |= {f"{name}.{layer}": value for name, value in carried.items()}
        head = outer.get("lm_head.weight", embeddings)
        return {**values, "logits": self._norm(x, outer, "model.norm") @ head.T / self.LOGITS}

    def _factors(self) -> dict:
        return {
            "embedding_multiplier": self.EMBEDDING,
            "residual_multiplier": self.RESIDUAL,
            "attention_multiplier": self.ATTENTION,
            "logits_scaling": self.LOGITS,
        }

    def _mixer_config(self) -> dict:
        m, experts = self.mamba, self.experts
        config = super()._mixer_config() | {
            **self._factors(),
            "layer_types": ["mamba" if c == "M" else "attention" for c in self.pattern],
            "position_embedding_type": "rope" if self.rotates else "nope",
            "mamba_n_heads": m.heads,
            "mamba_d_head": m.head_size,
            "mamba_expand": m.inner // self.width,
            "mamba_d_state": m.state_size,
            "mamba_n_groups": m.groups,
            "mamba_d_conv": m.taps,
            "mamba_conv_bias": m.conv_bias,
            "intermediate_size": experts.ffn if experts else self.ffn,
            "shared_intermediate_size": self._shared_width(),
            "num_local_experts": experts.count if experts else 0,
            "num_experts_per_tok": experts.kept if experts else 0,
        }
        del config["head_dim"]
        return config

    def _mixer_gguf_keys(self) -> dict:
        return super()._mixer_gguf_keys() | {
            "embedding_scale": self.EMBEDDING,
            "residual_scale": self.RESIDUAL,
            "attention.scale": self.ATTENTION,
            "logit_scale": self.LOGITS,
            "feed_forward_length": self.experts.ffn if self.experts else self.ffn,
            "expert_shared_feed_forward_length": self._shared_width(),
        }

    def _hf(self) -> Release:
        tensors = fuse_gate_and_up(stack_experts(self.weights), ".experts.{}_proj")
        shared = "mlp.shared_experts" if self.experts else "mlp"
        tensors = concatenate(tensors, *(f"{shared}.{c}_proj" for c in ("gate_up", "gate", "up")))
        return replace(super()._hf(), tensors=rename(tensors, *HF_NAMES))

    def _hf_2026(self) -> Release:
        """As transformers 5 has the settings and the experts."""
        release = super()._hf_2026()
        kinds = ["linear_attention" if c == "M" else "full_attention" for c in self.pattern]
        limit = [0.0, {"__float__": "Infinity"}]
        release.settings |= {"layer_types": kinds, "time_step_limit": limit, "mamba_d_head": "auto"}
        names = (
            (r"moe\.input_linear\.weight", "moe.experts.gate_up_proj"),
            (r"moe\.output_linear\.weight", "moe.experts.down_proj"),
            (r"router\.layer", "router"),
        )
        return replace(release, tensors=rename(release.tensors, *names))


class Granite3(GraniteHybrid):
    """Llama with Granite's four factors."""

    MODEL_TYPE, CLASS_NAME = "granite", "GraniteForCausalLM"
    LAYOUTS = ("hf", "gguf")

    def __init__(self, **sizes) -> None:
        super().__init__("**", rotates=True, **sizes)

    def _mixer_config(self) -> dict:
        return MambaHybrid._mixer_config(self) | self._factors()

    def _mixer_gguf_keys(self) -> dict:
        keys = super()._mixer_gguf_keys()
        del keys["expert_shared_feed_forward_length"], keys["rope.scaling.finetuned"]
        return keys

    def _hf(self) -> Release:
        return MambaHybrid._hf(self)
