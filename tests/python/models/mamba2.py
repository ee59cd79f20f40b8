"""Mamba-2 (arXiv:2405.21060), and the decoder that has it between layers of attention."""

from dataclasses import dataclass, replace

import numpy as np

from .attention import attend
from .decoder import linear
from .llama import Llama
from .model import silu
from .qwen_hybrid import causal_convolution
from .release import Tensors, rename

GGUF_NAMES = (
    (r"mamba\.(in|out)_proj", r"ssm_\1"),
    (r"mamba\.A_log", "ssm_a"),
    (r"mamba\.D", "ssm_d"),
    (r"mamba\.dt_bias", "ssm_dt.bias"),
    (r"mamba\.", "ssm_"),
)


@dataclass(frozen=True)
class Mamba:
    heads: int = 8
    head_size: int = 16
    state_size: int = 24
    groups: int = 2
    taps: int = 4
    conv_bias: bool = True

    @property
    def inner(self) -> int:
        return self.heads * self.head_size

    @property
    def channels(self) -> int:
        return self.inner + 2 * self.groups * self.state_size

    def gguf_keys(self) -> dict:
        return {
            "ssm.time_step_rank": self.heads,
            "ssm.inner_size": self.inner,
            "ssm.state_size": self.state_size,
            "ssm.group_count": self.groups,
            "ssm.conv_kernel": self.taps,
        }


USUAL = Mamba()
ODD = replace(USUAL, heads=6, head_size=21, state_size=7, groups=3, taps=2, conv_bias=False)


class MambaHybrid(Llama):
    """`pattern` has a letter for each layer: M for Mamba-2 and * for attention."""

    def __init__(self, pattern: str, mamba: Mamba = USUAL, rotates: bool = False, **sizes) -> None:
        self.pattern, self.mamba, self.rotates = pattern, mamba, rotates
        super().__init__(layers=len(pattern), **sizes)

    def _is_recurrent(self, layer: int) -> bool:
        return self.pattern[layer] == "M"

    def _draw_mixer(self, block: str, layer: int) -> None:
        if not self._is_recurrent(layer):
            super()._draw_mixer(block, layer)
            return
        m, name = self.mamba, f"{block}.mamba"
        self._draw_linear(f"{name}.in_proj", m.inner + m.channels + m.heads, self.width)
        self._draw(f"{name}.conv1d.weight", m.channels, 1, m.taps, spread=m.taps**-0.5)
        if m.conv_bias:
            self._draw(f"{name}.conv1d.bias", m.channels, spread=0.3)
        self._draw(f"{name}.dt_bias", m.heads)
        self._draw(f"{name}.A_log", m.heads, mean=-1.5)
        self._draw(f"{name}.D", m.heads, mean=1, spread=0.5)
        self._draw_gain(f"{name}.norm", m.inner)
        self._draw_output(f"{name}.out_proj", m.inner)

    def _score_gain(self) -> float:
        return 1

    def _attend(self, u: np.ndarray, w: Tensors) -> np.ndarray:
        q, k, v = (
            linear(u, w, f"self_attn.{c}_proj").reshape(len(u), -1, self.head_size) for c in "qkv"
        )
        if self.rotates:
            q, k = self.rope.rotate(q), self.rope.rotate(k)
        mixed = attend(q, k, v, self._score_gain())
        return linear(mixed.reshape(len(u), -1), w, "self_attn.o_proj")

    def _mix(self, u: np.ndarray, w: Tensors, carried: Tensors) -> np.ndarray:
        if "mamba.D" not in w:
            return self._attend(u, w)
        m, n = self.mamba, len(u)
        z, y, step = np.split(linear(u, w, "mamba.in_proj"), [m.inner, -m.heads], axis=-1)
        y = causal_convolution(y, w["mamba.conv1d.weight"][:, 0]) + w.get("mamba.conv1d.bias", 0)
        x, bc = np.split(silu(y), [m.inner], axis=-1)
        b, c = bc.reshape(n, 2, m.groups, -1).repeat(m.heads // m.groups, 2).swapaxes(0, 1)
        x, step = x.reshape(n, m.heads, -1), np.logaddexp(0, step + w["mamba.dt_bias"])
        decay = np.exp(-step * np.exp(w["mamba.A_log"]))
        state, out = np.zeros((m.heads, m.state_size, m.head_size)), w["mamba.D"][:, None] * x
        for t in range(n):
            state = decay[t, :, None, None] * state + np.einsum("h,hk,hv->hkv", step[t], b[t], x[t])
            out[t] += np.einsum("hk,hkv->hv", c[t], state)
        carried["state"] = state
        out = self._rms((out.reshape(n, -1) * silu(z)).reshape(n, m.groups, -1)).reshape(n, -1)
        return linear(out * w["mamba.norm.weight"], w, "mamba.out_proj")

    def _mixer_gguf_keys(self) -> dict:
        return {
            "attention.head_count": self.heads,
            "attention.head_count_kv": [self.kv_heads * (c == "*") for c in self.pattern],
            "attention.key_length": self.head_size,
            "rope.scaling.finetuned": self.rotates,
            **(self.rope.gguf_keys() if self.rotates else {}),
            **(self.mamba.gguf_keys() if "M" in self.pattern else {}),
        }

    def _converted(self) -> Tensors:
        tensors = super()._converted()
        for name, values in tensors.items():
            if name.endswith("A_log"):
                tensors[name] = -np.exp(values)[:, None]
            elif name.endswith("mamba.D"):
                tensors[name] = values[:, None]
            elif name.endswith("conv1d.weight"):
                tensors[name] = values[:, 0]
            elif name.endswith("mamba.norm.weight"):
                tensors[name] = values.reshape(self.mamba.groups, -1)
        return rename(tensors, *GGUF_NAMES)
