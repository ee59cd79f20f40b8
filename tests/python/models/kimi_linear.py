"""Kimi Linear (arXiv:2510.26692): a delta rule with a decay for each key, and latent attention."""

from dataclasses import replace

import numpy as np

from .attention import attend
from .decoder import Decoder, linear
from .deepseek import UNGROUPED, DeepSeekV2
from .experts import Experts
from .model import sigmoid, silu
from .qwen_hybrid import causal_convolution, unit
from .release import Release, Tensors, rename

HF_NAMES = (
    (r"(experts\.\d+)\.gate_proj", r"\1.w1"),
    (r"(experts\.\d+)\.down_proj", r"\1.w2"),
    (r"(experts\.\d+)\.up_proj", r"\1.w3"),
    (r"mlp\.(gate\.|experts|shared)", r"block_sparse_moe.\1"),
)
GGUF_NAMES = (
    (r"self_attn\.(\w)_conv1d", r"ssm_conv1d_\1"),
    (r"self_attn\.([fg]_[ab])_proj", r"ssm_\1"),
    (r"self_attn\.b_proj", "ssm_beta"),
    (r"self_attn\.o_norm", "ssm_norm"),
    (r"self_attn\.A_log", "ssm_a"),
    (r"self_attn\.dt_bias", "ssm_dt.bias"),
)


class KimiLinear(DeepSeekV2):
    """`pattern` has a letter for each layer: k for KDA and a for attention."""

    GGUF_ARCHITECTURE, MODEL_TYPE = "kimi-linear", "kimi_linear"
    CLASS_NAME = "KimiLinearForCausalLM"
    LAYOUTS = ("hf", "hf-2026", "gguf")

    def __init__(
        self,
        pattern: str = "kak",
        head_size: int = 32,
        taps: int = 4,
        experts: Experts = UNGROUPED,
        **sizes,
    ) -> None:
        self.pattern, self.head_size, self.taps = pattern, head_size, taps
        super().__init__(layers=len(pattern), experts=experts, rope_scaling=None, **sizes)

    def _is_recurrent(self, layer: int) -> bool:
        return self.pattern[layer] == "k"

    def _is_quantised(self, name: str) -> bool:
        return super()._is_quantised(name) and not name.endswith("A_log")

    def _draw_mixer(self, block: str, layer: int) -> None:
        if not self._is_recurrent(layer):
            super()._draw_mixer(block, layer)
            return
        name, channels = f"{block}.self_attn", self.heads * self.head_size
        for c in "qkv":
            self._draw_linear(f"{name}.{c}_proj", channels, self.width)
            self._draw(f"{name}.{c}_conv1d.weight", channels, 1, self.taps, spread=self.taps**-0.5)
        for c in "fg":
            self._draw_linear(f"{name}.{c}_a_proj", self.head_size, self.width)
            self._draw_linear(f"{name}.{c}_b_proj", channels, self.head_size)
        self._draw_linear(f"{name}.b_proj", self.heads, self.width)
        self._draw(f"{name}.A_log", 1, 1, self.heads, 1, mean=-1.5)
        self._draw(f"{name}.dt_bias", channels)
        self._draw_gain(f"{name}.o_norm", self.head_size)
        self._draw_output(f"{name}.o_proj", channels)

    def _attend(self, x: np.ndarray, w: Tensors) -> np.ndarray:
        q = linear(x, w, "self_attn.q_proj").reshape(len(x), self.heads, -1)
        latent, shared = np.split(linear(x, w, "self_attn.kv_a_proj_with_mqa"), [self.latent], -1)
        k, v = np.split(self._expand(latent, w, "kv"), [self.plain_size], axis=-1)
        k = np.concatenate([k, np.repeat(shared[:, None], self.heads, axis=1)], axis=-1)
        return attend(q, k, v)

    def _kda(self, x: np.ndarray, w: Tensors, carried: Tensors) -> np.ndarray:
        def convolved(c: str) -> np.ndarray:
            y = causal_convolution(linear(x, w, f"{c}_proj"), w[f"{c}_conv1d.weight"][:, 0])
            return silu(y).reshape(len(x), self.heads, -1)

        def low_rank(c: str, bias: np.ndarray | float = 0) -> np.ndarray:
            y = linear(linear(x, w, f"{c}_a_proj"), w, f"{c}_b_proj") + bias
            return y.reshape(len(x), self.heads, -1)

        q, k, v = unit(convolved("q")) / self.head_size**0.5, unit(convolved("k")), convolved("v")
        decay = np.exp(-np.exp(w["A_log"][0]) * np.logaddexp(0, low_rank("f", w["dt_bias"])))
        rate = sigmoid(linear(x, w, "b_proj"))
        state, out = np.zeros((self.heads, self.head_size, self.head_size)), np.empty_like(v)
        for t in range(len(x)):
            state = decay[t, :, :, None] * state
            surprise = v[t] - np.einsum("hk,hkv->hv", k[t], state)
            state = state + np.einsum("h,hk,hv->hkv", rate[t], k[t], surprise)
            out[t] = np.einsum("hk,hkv->hv", q[t], state)
        carried["state"] = state
        return self._norm(out, w, "o_norm") * sigmoid(low_rank("g"))

    def _mix(self, x: np.ndarray, w: Tensors, carried: Tensors) -> np.ndarray:
        own = rename(w, (r"^self_attn\.", ""))
        mixed = self._kda(x, own, carried) if "A_log" in own else self._attend(x, w)
        return linear(mixed.reshape(len(x), -1), w, "self_attn.o_proj")

    def _mixer_config(self) -> dict:
        config = super()._mixer_config()
        for usual, own in (
            ("n_routed_experts", "num_experts"),
            ("num_experts_per_tok", "num_experts_per_token"),
            ("n_shared_experts", "num_shared_experts"),
            ("n_group", "num_expert_group"),
            ("norm_topk_prob", "moe_renormalize"),
            ("scoring_func", "moe_router_activation_func"),
        ):
            config[own] = config.pop(usual)
        del config["topk_method"]
        linear_attention = {
            "kda_layers": [i for i, c in enumerate(self.pattern, 1) if c == "k"],
            "full_attn_layers": [i for i, c in enumerate(self.pattern, 1) if c == "a"],
            "num_heads": self.heads,
            "head_dim": self.head_size,
            "short_conv_kernel_size": self.taps,
        }
        return config | {"linear_attn_config": linear_attention, "mla_use_nope": True}

    def _hf(self) -> Release:
        release = super()._hf()
        release.settings["model_max_length"] = release.settings.pop("max_position_embeddings")
        release.settings["pad_token_id"] = None  # The default lies beyond a small vocabulary.
        return replace(release, tensors=rename(release.tensors, *HF_NAMES))

    def _hf_2026(self) -> Release:
        """With the keys of transformers' own class."""
        release = self._hf()
        del release.settings["linear_attn_config"], release.settings["first_k_dense_replace"]
        n_dense, kinds = self.experts.dense_layers, {"k": "linear_attention", "a": "full_attention"}
        release.settings |= {
            "layer_types": [kinds[c] for c in self.pattern],
            "mlp_layer_types": ["dense"] * n_dense + ["sparse"] * (self.layers - n_dense),
            "linear_num_heads": self.heads,
            "linear_head_dim": self.head_size,
            "linear_conv_kernel_dim": self.taps,
        }
        return release

    def _mixer_gguf_keys(self) -> dict:
        keys = super()._mixer_gguf_keys() | {
            "attention.head_count_kv": [int(c == "a") for c in self.pattern],
            "attention.key_length": self.latent + self.rope.size,
            "attention.key_length_mla": self.key_size,
            "attention.value_length_mla": self.value_size,
            "kda.head_dim": self.head_size,
            "ssm.conv_kernel": self.taps,
        }
        if self.experts.normalised:
            del keys["expert_weights_norm"]
        return keys

    def _gguf(self) -> Release:
        return Decoder._gguf(self)

    def _converted(self) -> Tensors:
        tensors = {}
        for name, values in super()._converted().items():
            if "kv_b_proj" in name:
                for c, part in zip("kv", self._split(values), strict=True):
                    tensors[name.replace("kv_b", f"{c}_b")] = part
            elif name.endswith("A_log"):
                tensors[name] = -np.exp(values)
            else:
                tensors[name] = values[None] if "conv1d" in name else values
        return rename(tensors, *GGUF_NAMES)
