"""LFM2, LFM2-MoE and LFM3: short gated convolutions between layers of Qwen3's attention.

The weights have Llama's names here, and take their own as they are written.
"""

from dataclasses import replace
from typing import Any

import numpy as np

from .attention import GroupedQueryDecoder, attend
from .decoder import gated_ffn, linear
from .experts import Experts, best, fuse_gate_and_up, stack_experts
from .model import sigmoid
from .qwen_hybrid import causal_convolution
from .release import Release, Tensors, rename
from .rope import Rope

HF_NAMES = (
    (r"^model\.norm", "model.embedding_norm"),
    (r"input_layernorm", "operator_norm"),
    (r"post_attention_layernorm", "ffn_norm"),
    (r"o_proj", "out_proj"),
    (r"([qk])_norm", r"\1_layernorm"),
    (r"gate\.e_score_correction_bias", "expert_bias"),
    (r"\.mlp\.", ".feed_forward."),
    (r"\.gate_proj\.", ".w1."),
    (r"\.down_proj\.", ".w2."),
    (r"\.up_proj\.", ".w3."),
)
BIAS = "mlp.gate.e_score_correction_bias"
SIGMOID = Experts(shared=0, dense_layers=1, rule="noaux_tc")


class Lfm2(GroupedQueryDecoder):
    """`pattern` has a letter for each layer: c for a convolution and a for attention.

    The layout "hf-early" lists the layers that attend, and has the first release's keys.
    """

    GGUF_ARCHITECTURE, MODEL_TYPE, CLASS_NAME = "lfm2", "lfm2", "Lfm2ForCausalLM"
    LAYOUTS: tuple[str, ...] = ("hf", "hf-2026", "hf-early", "gguf")
    NORM_EPS = 1e-5
    NORMS_HEADS = True

    def __init__(
        self, pattern: str = "cac", taps: int = 3, tied: bool = True, **sizes: Any
    ) -> None:
        self.pattern, self.taps = pattern, taps
        super().__init__(layers=len(pattern), tied=tied, **sizes)

    def _is_recurrent(self, layer: int) -> bool:
        return self.pattern[layer] == "c"

    def _is_quantised(self, name: str) -> bool:
        return super()._is_quantised(name) and not name.endswith("conv.conv.weight")

    def _draw_mixer(self, block: str, layer: int) -> None:
        if not self._is_recurrent(layer):
            super()._draw_mixer(block, layer)
            return
        self._draw_linear(f"{block}.conv.in_proj", 3 * self.width, self.width)
        self._draw(f"{block}.conv.conv.weight", self.width, 1, self.taps, spread=self.taps**-0.5)
        self._draw_output(f"{block}.conv.out_proj", self.width)

    def _mix(self, x: np.ndarray, w: Tensors, carried: Tensors) -> np.ndarray:
        if "conv.conv.weight" not in w:
            return super()._mix(x, w, carried)
        b, c, z = np.split(linear(x, w, "conv.in_proj"), 3, axis=-1)
        return linear(
            c * causal_convolution(b * z, w["conv.conv.weight"][:, 0]), w, "conv.out_proj"
        )

    def _mixer_config(self) -> dict:
        kinds = {"c": "conv", "a": "full_attention"}
        config = super()._mixer_config() | {
            "layer_types": [kinds[letter] for letter in self.pattern],
            "conv_L_cache": self.taps,
            "conv_bias": False,
        }
        del config["head_dim"]
        return config

    def _mixer_gguf_keys(self) -> dict:
        return {
            "attention.head_count": self.heads,
            "attention.head_count_kv": [self.kv_heads * (c == "a") for c in self.pattern],
            "rope.freq_base": self.rope.gguf_keys()["rope.freq_base"],
            "shortconv.l_cache": self.taps,
        }

    def _ffn_config(self) -> dict:
        """Two thirds of this width fall short of the real one, to which they are rounded up."""
        return {"intermediate_size": self.ffn * 3 // 2 - 3, "block_multiple_of": 4}

    def _hf(self) -> Release:
        release = super()._hf()
        del release.settings["hidden_act"]
        release.settings["norm_eps"] = release.settings.pop("rms_norm_eps")
        release.settings |= self._ffn_config()
        return replace(release, tensors=rename(release.tensors, *HF_NAMES))

    def _hf_early(self) -> Release:
        release = self._hf()
        config = release.settings
        del config["layer_types"]
        config["full_attn_idxs"] = [i for i, c in enumerate(self.pattern) if c == "a"]
        config["block_ff_dim"] = config.pop("intermediate_size")
        config["tie_embedding"] = config.pop("tie_word_embeddings")
        return release

    def _converted(self) -> Tensors:
        tensors = {n: v[:, 0] if "conv.conv" in n else v for n, v in self.weights.items()}
        return rename(
            tensors, (r"^model\.norm", "token_embd_norm"), (r"(\d)\.conv", r"\1.shortconv")
        )


class Lfm2Moe(Lfm2):
    GGUF_ARCHITECTURE, MODEL_TYPE, CLASS_NAME = "lfm2moe", "lfm2_moe", "Lfm2MoeForCausalLM"
    LAYOUTS = ("hf", "hf-2026", "hf-fused-experts", "gguf")

    def __init__(self, experts: Experts = SIGMOID, biased: bool = True, **sizes: Any) -> None:
        self.biased = biased
        super().__init__(experts=experts, **sizes)

    def _draw_experts(self, mlp: str) -> None:
        super()._draw_experts(mlp)
        if not self.biased:
            del self.weights[mlp.removesuffix("mlp") + BIAS]

    def _routed(self, x: np.ndarray, w: Tensors) -> np.ndarray:
        scores = sigmoid(linear(x, w, "mlp.gate"))
        shares = scores * best(scores + w.get(BIAS, 0), self.experts.kept)
        if self.experts.normalised:
            shares = shares / (shares.sum(-1, keepdims=True) + 1e-6)
        return self.experts.scale * sum(
            share[:, None] * gated_ffn(x, w, f"mlp.experts.{expert}")
            for expert, share in enumerate(shares.T)
        )

    def _ffn_config(self) -> dict:
        return self.experts.config() | {
            "num_experts": self.experts.count,
            "num_dense_layers": self.experts.dense_layers,
            "routed_scaling_factor": self.experts.scale,
            "use_expert_bias": self.biased,
        }

    def _mixer_gguf_keys(self) -> dict:
        routing = {"leading_dense_block_count": self.experts.dense_layers, "expert_gating_func": 2}
        return super()._mixer_gguf_keys() | routing

    def _hf_fused_experts(self) -> Release:
        fused = fuse_gate_and_up(stack_experts(self.weights), ".experts.{}_proj")
        tensors = rename(fused, (r"(\.experts\.\w+)\.weight", r"\1"), *HF_NAMES)
        return replace(self._hf(), tensors=tensors)


class Lfm3(Lfm2):
    """In `pattern`, s is attention with a sliding window.

    The layout "hf-published" says rope_type "default" for proportional RoPE, as releases do.
    """

    GGUF_ARCHITECTURE, MODEL_TYPE, CLASS_NAME = "lfm3", "lfm3", "Lfm3ForCausalLM"
    LAYOUTS = ("hf", "hf-published", "hf-g-proj", "gguf")

    def __init__(
        self,
        pattern: str = "csa",
        window: int = 7,
        sandwich: bool = True,
        gated: bool = True,
        head_size: int = 24,
        **sizes: Any,
    ) -> None:
        self.sandwich, self.gated, self.sliding_rope = sandwich, gated, Rope(head_size, 200.0)
        scaling = {"rope_type": "proportional", "partial_rotary_factor": 0.5, "factor": 1.0}
        windows = tuple(window * (letter == "s") for letter in pattern)
        super().__init__(
            pattern, taps=7, head_size=head_size, rope_scaling=scaling, windows=windows, **sizes
        )

    def _draw_mixer(self, block: str, layer: int) -> None:
        super()._draw_mixer(block, layer)
        if self.gated and not self._is_recurrent(layer):
            self._draw_linear(f"{block}.self_attn.gate_proj", self.heads, self.width)
        for name in ("post_operator_norm", "post_ffn_norm") if self.sandwich else ():
            self._draw_gain(f"{block}.{name}", self.width)

    def _attend(
        self, x: np.ndarray, w: Tensors, q: np.ndarray, k: np.ndarray, v: np.ndarray, window: int
    ) -> np.ndarray:
        rope = self.sliding_rope if window else self.rope
        mixed = attend(rope.rotate(q), rope.rotate(k), v, window=window)
        return (
            mixed * sigmoid(linear(x, w, "self_attn.gate_proj"))[..., None] if self.gated else mixed
        )

    def _mix(self, x: np.ndarray, w: Tensors, carried: Tensors) -> np.ndarray:
        y = super()._mix(x, w, carried)
        return self._norm(y, w, "post_operator_norm") if self.sandwich else y

    def _feed_forward(self, x: np.ndarray, w: Tensors) -> np.ndarray:
        y = super()._feed_forward(x, w)
        return self._norm(y, w, "post_ffn_norm") if self.sandwich else y

    def _mixer_config(self) -> dict:
        kinds = {"c": "conv", "a": "full_attention", "s": "sliding_attention"}
        full = {"rope_type": "proportional", "partial_rotary_factor": 0.5}
        return {
            "num_attention_heads": self.heads,
            "num_key_value_heads": self.kv_heads,
            "head_dim": self.head_size,
            "layer_types": [kinds[letter] for letter in self.pattern],
            "conv_L_cache": self.taps,
            "sliding_window": max(self.windows),
            "pad_token_id": 0,
            "use_sandwich_norm": self.sandwich,
            "use_attention_gate": self.gated,
            "rope_parameters": {
                "full_attention": full | {"rope_theta": self.rope.theta},
                "sliding_attention": {
                    "rope_type": "default",
                    "rope_theta": self.sliding_rope.theta,
                },
            },
        }

    def _mixer_gguf_keys(self) -> dict:
        return {
            **super()._mixer_gguf_keys(),
            **self._window_gguf_keys(),
            "attention.head_count_kv": [self.kv_heads * (c != "c") for c in self.pattern],
            "attention.key_length": self.head_size,
            "rope.freq_base_swa": self.sliding_rope.theta,
        }

    def _ffn_config(self) -> dict:
        return {}

    def _hf(self) -> Release:
        release = super()._hf()
        own = (
            (r"attn\.out_proj", "attn.o_proj"),
            (r"([qk])_layernorm", r"\1_norm"),
            (r"attn\.w1", "attn.gate_proj"),
        )
        return replace(release, tensors=rename(release.tensors, *own))

    def _hf_published(self) -> Release:
        release = self._hf()
        release.settings["rope_parameters"]["full_attention"]["rope_type"] = "default"
        return release

    def _hf_g_proj(self) -> Release:
        release = self._hf()
        return replace(release, tensors=rename(release.tensors, ("gate_proj", "g_proj")))

    def _converted(self) -> Tensors:
        divisors = np.where(self.rope.frequencies(), 1, 1e30).astype(np.float32)
        return rename(
            super()._converted() | {"rope_freqs.weight": divisors},
            ("token_embd_norm", "output_norm"),
            ("post_operator_norm", "post_attention_norm"),
            ("post_ffn_norm", "post_ffw_norm"),
        )
