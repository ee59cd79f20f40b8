"""Causal attention, and the decoder whose queries share key heads."""

from dataclasses import replace

import numpy as np

from .decoder import Decoder, linear
from .model import sigmoid, softmax
from .release import Release, Tensors, concatenate
from .rope import Rope


def attend(
    q: np.ndarray, k: np.ndarray, v: np.ndarray, gain: float = 1, window: int = 0
) -> np.ndarray:
    """All are [token, head, channel], and so is the result. A `window` of 0 hides nothing."""
    k, v = (np.repeat(z, q.shape[1] // z.shape[1], axis=1) for z in (k, v))
    scores = gain * np.einsum("thc,shc->hts", q, k) / q.shape[-1] ** 0.5
    seen = np.tri(len(q), dtype=bool) & ~np.tri(len(q), k=-(window or len(q)), dtype=bool)
    pattern = softmax(np.where(seen, scores, -np.inf))
    return np.einsum("hts,shc->thc", pattern, v)


class GroupedQueryDecoder(Decoder):
    """`rope_scaling` is an object as config.json has it, such as LINEAR, LLAMA3 or YARN.

    `windows` has each layer's sliding window, or 0, unless no layer has one.
    The layout "hf-2026" is "hf" as transformers 5 writes it, with rope_parameters.
    """

    NORMS_HEADS = False
    GATES_HEADS = False

    def __init__(
        self,
        width: int = 64,
        heads: int = 4,
        kv_heads: int = 2,
        head_size: int | None = None,
        rotary_share: float = 1.0,
        rope_theta: float = 1000.0,
        rope_scaling: dict | None = None,
        windows: tuple[int, ...] = (),
        **sizes,
    ) -> None:
        self.heads, self.kv_heads, self.head_size = heads, kv_heads, head_size or width // heads
        self.rotary_share, self.windows = rotary_share, windows
        self.rope = Rope(int(self.head_size * rotary_share), rope_theta, rope_scaling)
        super().__init__(width=width, **sizes)

    def _draw_mixer(self, block: str, layer: int) -> None:
        queries, keys = self.heads * self.head_size, self.kv_heads * self.head_size
        sharp = 1.5  # Sharp attention shows RoPE's errors.
        q_rows = 2 * queries if self.GATES_HEADS else queries
        self._draw_linear(f"{block}.self_attn.q_proj", q_rows, self.width, sharp)
        self._draw_linear(f"{block}.self_attn.k_proj", keys, self.width, sharp)
        self._draw_linear(f"{block}.self_attn.v_proj", keys, self.width)
        self._draw_output(f"{block}.self_attn.o_proj", queries)
        if self.NORMS_HEADS:
            self._draw_gain(f"{block}.self_attn.q_norm", self.head_size)
            self._draw_gain(f"{block}.self_attn.k_norm", self.head_size)

    def _mix(self, x: np.ndarray, w: Tensors, carried: Tensors) -> np.ndarray:
        q = linear(x, w, "self_attn.q_proj").reshape(len(x), self.heads, -1)
        k, v = (
            linear(x, w, f"self_attn.{c}_proj").reshape(len(x), self.kv_heads, -1) for c in "kv"
        )
        q, gate = np.split(q, [self.head_size], axis=-1)
        if self.NORMS_HEADS:
            q, k = self._norm(q, w, "self_attn.q_norm"), self._norm(k, w, "self_attn.k_norm")
        window = self.windows[carried["layer"]] if self.windows else 0
        mixed = self._attend(x, w, q, k, v, window)
        if self.GATES_HEADS:
            mixed = mixed * sigmoid(gate)
        return linear(mixed.reshape(len(x), -1), w, "self_attn.o_proj")

    def _attend(
        self, x: np.ndarray, w: Tensors, q: np.ndarray, k: np.ndarray, v: np.ndarray, window: int
    ) -> np.ndarray:
        return attend(self.rope.rotate(q), self.rope.rotate(k), v, window=window)

    def _mixer_config(self) -> dict:
        return {
            "num_attention_heads": self.heads,
            "num_key_value_heads": self.kv_heads,
            "head_dim": self.head_size,
            **self.rope.config(),
        }

    def _mixer_gguf_keys(self) -> dict:
        return {
            "attention.head_count": self.heads,
            "attention.head_count_kv": self.kv_heads,
            "attention.key_length": self.head_size,
            "attention.value_length": self.head_size,
            **self.rope.gguf_keys(),
            **self._window_gguf_keys(),
        }

    def _window_gguf_keys(self) -> dict:
        if not self.windows:
            return {}
        return {
            "attention.sliding_window": max(self.windows),
            "attention.sliding_window_pattern": [bool(window) for window in self.windows],
        }

    def _hf_2026(self) -> Release:
        release = self._hf()
        return replace(release, settings=self.rope.respelled(release.settings))

    def _gguf_fused(self) -> Release:
        """Biases are fused in even layers and separate in odd ones: both forms are published."""
        release = self._gguf()
        for layer in range(self.layers):
            for part in ("weight", "bias") if layer % 2 == 0 else ("weight",):
                names = (f"blk.{layer}.attn_{c}.{part}" for c in ("qkv", *"qkv"))
                release.tensors = concatenate(release.tensors, *names)
        return release
