"""LFM2 and LFM2-MoE: short gated convolutions between layers of Qwen3's attention.

The weights have Llama's names here, and take their own as they are written.
"""

from dataclasses import replace
from typing import Any

import numpy as np

from .attention import GroupedQueryDecoder
from .decoder import gated_ffn, linear
from .experts import Experts, best, fuse_gate_and_up, stack_experts
from .model import sigmoid
from .qwen_hybrid import causal_convolution
from .release import Release, Tensors, rename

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
