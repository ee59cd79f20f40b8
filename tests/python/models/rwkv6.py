"""RWKV-6 "Finch" (arXiv:2404.05892)."""

import re
from dataclasses import replace

import numpy as np

from .model import sigmoid, silu
from .release import Release, Tensors, concatenate, flatten, rename
from .rwkv import (
    NORM_EPS,
    Rwkv,
    first_state,
    group_norm,
    shift_mix,
    squared_relu_ffn,
    with_hf_names,
)

MIXES = "wkvrg"


def transpose_low_rank(tensors: Tensors) -> Tensors:
    return {n: v.swapaxes(-1, -2) if re.search(r"_w[12]$", n) else v for n, v in tensors.items()}


class Rwkv6(Rwkv):
    """`divisor` sets the group norm's epsilon, and only config.json can give another than 8.

    `rescale_every` changes no result: it says how a GGUF file's output matrices are divided.
    """

    GGUF_ARCHITECTURE = "rwkv6"
    LAYOUTS = ("pth", "hf", "bin", "web-rwkv", "gguf", "gguf-separate-mixes")

    def __init__(
        self,
        mix_rank: int = 16,
        decay_rank: int = 24,
        divisor: int = 8,
        rescale_every: int = 1,
        **sizes,
    ) -> None:
        self.mix_rank, self.decay_rank = mix_rank, decay_rank
        self.divisor, self.rescale_every = divisor, rescale_every
        super().__init__(**sizes)

    def _draw_block(self, block: str, layer: int) -> None:
        width, att = self.width, f"{block}.att"
        for part, mixes in (("att", "x" + MIXES), ("ffn", "kr")):
            for c in mixes:
                self._draw(f"{block}.{part}.time_maa_{c}", 1, 1, width, mean=0.5, spread=0.3)
        self._draw(f"{att}.time_maa_w1", width, 5 * self.mix_rank, spread=width**-0.5)
        self._draw(f"{att}.time_maa_w2", 5, self.mix_rank, width, spread=0.3 * self.mix_rank**-0.5)
        self._draw(f"{att}.time_decay", 1, 1, width, mean=-2, spread=2)  # Some decay to 0 at once.
        self._draw(f"{att}.time_decay_w1", width, self.decay_rank, spread=width**-0.5)
        self._draw(f"{att}.time_decay_w2", self.decay_rank, width, spread=self.decay_rank**-0.5)
        self._draw(f"{att}.time_faaaa", self.heads, self.head_size)
        for matrix in ("receptance", "key", "value", "gate", "output"):
            gain = 0.05 if matrix == "value" else 1  # So that the group norm's epsilon matters.
            self._draw(f"{att}.{matrix}.weight", width, width, spread=gain * width**-0.5)
        self._draw(f"{block}.ffn.receptance.weight", width, width, spread=width**-0.5)

    def _time_mix(self, x: np.ndarray, w: Tensors, carried: Tensors) -> np.ndarray:
        low = np.split(np.tanh(shift_mix(x, w["time_maa_x"]) @ w["time_maa_w1"]), 5, axis=-1)
        m = {
            c: shift_mix(x, w[f"time_maa_{c}"] + low[i] @ w["time_maa_w2"][i])
            for i, c in enumerate(MIXES)
        }
        speed = w["time_decay"] + np.tanh(m["w"] @ w["time_decay_w1"]) @ w["time_decay_w2"]
        by_head = (len(x), self.heads, self.head_size)
        decay = np.exp(-np.exp(speed)).reshape(by_head)
        r, k, v = (
            (m[name[0]] @ w[f"{name}.weight"].T).reshape(by_head)
            for name in ("receptance", "key", "value")
        )
        state, y = first_state(w, self.heads, self.head_size), np.empty(by_head)
        for t in range(len(x)):
            written = np.einsum("hk,hv->hkv", k[t], v[t])
            y[t] = np.einsum("hk,hkv->hv", r[t], state + w["time_faaaa"][..., None] * written)
            state = decay[t, :, :, None] * state + written
        carried["state"] = state
        y = group_norm(y, w, NORM_EPS * self.divisor**2)
        return (y * silu(m["g"] @ w["gate.weight"].T)) @ w["output.weight"].T

    def _channel_mix(self, x: np.ndarray, w: Tensors) -> np.ndarray:
        gate = sigmoid(shift_mix(x, w["time_maa_r"]) @ w["receptance.weight"].T)
        return gate * squared_relu_ffn(shift_mix(x, w["time_maa_k"]), w)

    def _hf(self) -> Release:
        config = self._config(
            "Rwkv6ForCausalLM",
            attention_hidden_size=self.width,
            head_size=self.head_size,
            head_size_divisor=self.divisor,
            num_attention_heads=self.head_size,  # As releases have it.
            layer_norm_epsilon=NORM_EPS,
            rescale_every=self.rescale_every,
        )
        if self.ffn == int(3.5 * self.width) // 32 * 32:
            config["intermediate_size"] = None
        tensors = with_hf_names(self.weights, "blocks.0.pre_ln", "rwkv.")
        return Release("model.safetensors", tensors, config)

    def _bin(self) -> Release:
        return replace(self._hf(), file_name="pytorch_model.bin")

    def _web_rwkv(self) -> Release:
        names = ("time_maa", "time_mix"), ("time_faaaa", "time_first")
        return Release("model.st", rename(transpose_low_rank(self.weights), *names))

    def _gguf_separate_mixes(self) -> Release:
        tensors = flatten(transpose_low_rank(self.weights), r"(maa_.|time_decay)$")
        for layer in range(self.layers) if self.rescale_every else ():
            for matrix in ("att.output", "ffn.value"):
                name = f"blocks.{layer}.{matrix}.weight"
                tensors[name] = tensors[name] / 2 ** (layer // self.rescale_every)
        tensors = rename(
            tensors,
            (r"time_maa_(.)$", r"lerp_\1"),
            (r"time_faaaa", "first"),
            (r"time_(maa_)?", ""),
        )
        keys = {
            "time_mix_extra_dim": self.mix_rank,
            "time_decay_extra_dim": self.decay_rank,
            "rescale_every_n_layers": self.rescale_every,
        }
        return self._as_gguf(tensors, keys)

    def _gguf(self) -> Release:
        release = self._gguf_separate_mixes()
        tensors = concatenate(release.tensors, *(f"time_mix_lerp_{c}" for c in ("fused", *MIXES)))
        tensors |= {n: v.reshape(5, 1, 1, -1) for n, v in tensors.items() if "lerp_fused" in n}
        return replace(release, tensors=tensors)
