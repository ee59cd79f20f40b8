"""What Qwen3-Next and Qwen3.5 share: Gated DeltaNet (arXiv:2412.06464) between gated attention."""

import re
from abc import abstractmethod
from dataclasses import replace

import numpy as np

from .attention import GroupedQueryDecoder
from .decoder import gated_ffn, linear
from .experts import stack_experts
from .model import sigmoid, silu
from .release import Release, Tensors, gguf_settings, rename

OFFSET_GAINS = re.compile(r"(layernorm|model\.norm|[qk]_norm)\.weight")
GGUF_NAMES = (
    (r"post_attention_layernorm", "post_attention_norm"),
    (r"linear_attn\.in_proj_qkvz", "ssm_in"),
    (r"linear_attn\.in_proj_ba", "ssm_ba"),
    (r"linear_attn\.in_proj_qkv", "attn_qkv"),
    (r"linear_attn\.in_proj_z", "attn_gate"),
    (r"linear_attn\.in_proj_b", "ssm_beta"),
    (r"linear_attn\.in_proj_a", "ssm_alpha"),
    (r"linear_attn\.A_log", "ssm_a"),
    (r"linear_attn\.dt_bias", "ssm_dt.bias"),
    (r"linear_attn\.(conv1d|norm|out)\w*", r"ssm_\1"),
)


def causal_convolution(x: np.ndarray, taps: np.ndarray) -> np.ndarray:
    """`taps` is [channel, tap], and the last tap meets the current token."""
    padded = np.pad(x, ((taps.shape[1] - 1, 0), (0, 0)))
    return sum(padded[i : i + len(x)] * tap for i, tap in enumerate(taps.T))


def unit(x: np.ndarray) -> np.ndarray:
    return x / np.sqrt(np.sum(x**2, axis=-1, keepdims=True) + 1e-6)


def gated_delta_rule(q, k, v, rate, decay) -> tuple[np.ndarray, np.ndarray]:
    """Returns the outputs [token, head, value] and the last state [head, key, value]."""
    state, out = np.zeros((*k.shape[1:], v.shape[-1])), np.empty_like(v)
    for t in range(len(v)):
        state = decay[t, :, None, None] * state
        surprise = v[t] - np.einsum("hk,hkv->hv", k[t], state)
        state = state + np.einsum("h,hk,hv->hkv", rate[t], k[t], surprise)
        out[t] = np.einsum("hk,hkv->hv", q[t], state)
    return out, state


class QwenHybrid(GroupedQueryDecoder):
    """`pattern` has a letter for each layer: d for DeltaNet and a for attention.

    Files list the layers' kinds, and state an interval that the list overrides. The layouts
    "hf-interval" and "gguf-interval" have the interval alone.
    """

    GAIN_OFFSET = 1
    NORMS_HEADS = GATES_HEADS = True

    def __init__(
        self,
        pattern: str = "dda",
        key_heads: int = 2,
        value_heads: int = 6,
        key_size: int = 32,
        value_size: int = 16,
        taps: int = 4,
        head_size: int = 32,
        rotary_share: float = 0.25,
        **sizes,
    ) -> None:
        self.pattern, self.taps = pattern, taps
        self.key_heads, self.value_heads = key_heads, value_heads
        self.key_size, self.value_size = key_size, value_size
        self.keys, self.values = key_heads * key_size, value_heads * value_size
        super().__init__(
            layers=len(pattern), head_size=head_size, rotary_share=rotary_share, **sizes
        )

    @abstractmethod
    def _projection_rows(self) -> dict[str, int]:
        """The rows of each linear_attn.in_proj_NAME."""

    @abstractmethod
    def _project(self, x: np.ndarray, w: Tensors) -> list[np.ndarray]:
        """q, k and v side by side, then z, b and a."""

    def _is_recurrent(self, layer: int) -> bool:
        return self.pattern[layer] == "d"

    def _draw_mixer(self, block: str, layer: int) -> None:
        if not self._is_recurrent(layer):
            super()._draw_mixer(block, layer)
            return
        mixer, channels = f"{block}.linear_attn", 2 * self.keys + self.values
        for name, rows in self._projection_rows().items():
            self._draw_linear(f"{mixer}.in_proj_{name}", rows, self.width)
        self._draw(f"{mixer}.conv1d.weight", channels, 1, self.taps, spread=self.taps**-0.5)
        self._draw(f"{mixer}.A_log", self.value_heads, mean=-2, spread=1.5)
        self._draw(f"{mixer}.dt_bias", self.value_heads)
        self._draw(f"{mixer}.norm.weight", self.value_size, mean=1, spread=0.25)
        self._draw_output(f"{mixer}.out_proj", self.values)

    def _draw_experts(self, mlp: str) -> None:
        super()._draw_experts(mlp)
        self._draw_ffn(f"{mlp}.shared_expert", self.experts.shared * self.experts.ffn)
        self._draw_linear(f"{mlp}.shared_expert_gate", 1, self.width)

    def _output_gate(self, z: np.ndarray) -> np.ndarray:
        return silu(z)

    def _mix(self, x: np.ndarray, w: Tensors, carried: Tensors) -> np.ndarray:
        if "linear_attn.A_log" not in w:
            return super()._mix(x, w, carried)
        qkv, z, b, a = self._project(x, w)
        qkv = silu(causal_convolution(qkv, w["linear_attn.conv1d.weight"][:, 0]))
        q, k, v = np.split(qkv, [self.keys, 2 * self.keys], axis=-1)
        q, k = (unit(y.reshape(len(x), self.key_heads, -1)) for y in (q, k))
        q, k = (np.repeat(y, self.value_heads // self.key_heads, axis=1) for y in (q, k))
        v = v.reshape(len(x), self.value_heads, -1)
        speed = np.exp(w["linear_attn.A_log"]) * np.logaddexp(0, a + w["linear_attn.dt_bias"])
        out, carried["state"] = gated_delta_rule(
            q / self.key_size**0.5, k, v, sigmoid(b), np.exp(-speed)
        )
        out = self._rms(out) * w["linear_attn.norm.weight"]
        return linear(out.reshape(z.shape) * self._output_gate(z), w, "linear_attn.out_proj")

    def _routed(self, x: np.ndarray, w: Tensors) -> np.ndarray:
        gate = sigmoid(linear(x, w, "mlp.shared_expert_gate"))
        return super()._routed(x, w) + gate * gated_ffn(x, w, "mlp.shared_expert")

    def _mixer_config(self) -> dict:
        kinds = {"d": "linear_attention", "a": "full_attention"}
        config = super()._mixer_config() | {
            "attention_bias": False,
            "partial_rotary_factor": self.rotary_share,
            "layer_types": [kinds[letter] for letter in self.pattern],
            "full_attention_interval": 4,
            "linear_num_key_heads": self.key_heads,
            "linear_num_value_heads": self.value_heads,
            "linear_key_head_dim": self.key_size,
            "linear_value_head_dim": self.value_size,
            "linear_conv_kernel_dim": self.taps,
            "mlp_only_layers": [],
        }
        if self.experts:
            config |= self.experts.config() | {
                "num_experts": self.experts.count,
                "shared_expert_intermediate_size": self.experts.shared * self.experts.ffn,
            }
        return config

    def _mixer_gguf_keys(self) -> dict:
        keys = super()._mixer_gguf_keys() | {
            "attention.recurrent_layers": [letter == "d" for letter in self.pattern],
            "full_attention_interval": 4,
            "ssm.group_count": self.key_heads,
            "ssm.time_step_rank": self.value_heads,
            "ssm.state_size": self.key_size,
            "ssm.inner_size": self.values,
            "ssm.conv_kernel": self.taps,
        }
        if self.experts:
            keys["expert_shared_feed_forward_length"] = self.experts.shared * self.experts.ffn
        return keys

    def _hf_interval(self) -> Release:
        release = self._hf()
        del release.settings["layer_types"]
        release.settings["full_attention_interval"] = self.pattern.index("a") + 1
        return release

    def _mtp_tensors(self) -> Tensors:
        """The multi-token-prediction head, as safetensors have it."""
        outer = ("fc", "pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm")
        block = self._spare_block(self.weights, "model.layers.{}.", "mtp.layers.0.")
        return block | self._spare_tensors("mtp.", *outer)

    def _with_whole_gains(self) -> Tensors:
        return {n: v + 1 if OFFSET_GAINS.search(n) else v for n, v in self.weights.items()}

    def _mlx_values(self) -> Release:
        """Only the convolution's shape shows that MLX has added 1 to the gains."""
        tensors = self._with_whole_gains()
        tensors |= {n: v.swapaxes(1, 2) for n, v in tensors.items() if "conv1d" in n}
        return replace(self._hf(), tensors=tensors)

    def _mlx(self) -> Release:
        release = self._mlx_values()
        tensors = rename(stack_experts(release.tensors), (r"\.experts\.", ".switch_mlp."))
        return replace(release, tensors=tensors)

    def _converted(self) -> Tensors:
        tensors = self._with_whole_gains()
        tensors |= {n: v[:, 0] for n, v in tensors.items() if "conv1d" in n}
        tensors |= {n: -np.exp(v) for n, v in tensors.items() if "A_log" in n}
        return rename(tensors, *GGUF_NAMES)

    def _gguf_interval(self) -> Release:
        """The converter's interval is 4 whatever the model's, so only tensors tell the kinds."""
        release = self._gguf()
        del release.settings[f"{self.GGUF_ARCHITECTURE}.attention.recurrent_layers"]
        return release

    def _gguf_mtp(self) -> Release:
        release = super()._gguf_mtp()
        kinds = {"attention.recurrent_layers": [letter == "d" for letter in self.pattern + "a"]}
        release.settings |= gguf_settings(self.GGUF_ARCHITECTURE, kinds)
        return release
