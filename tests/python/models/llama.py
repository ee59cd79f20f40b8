"""Llama."""

import numpy as np

from .attention import GroupedQueryDecoder
from .release import Release, Tensors


class Llama(GroupedQueryDecoder):
    """The layout "hf-2023" is "hf" as older transformers write it: inv_freq, and no head_dim."""

    GGUF_ARCHITECTURE, MODEL_TYPE, CLASS_NAME = "llama", "llama", "LlamaForCausalLM"
    NORM_EPS = 1e-5
    LAYOUTS = (
        "hf",
        "hf-2023",
        "hf-2026",
        "hf-sharded",
        "bin",
        "bin-sharded",
        "gguf",
        "gguf-split",
        "gguf-fused",
    )

    def __init__(self, biases: bool = False, **sizes) -> None:
        self.biases = biases
        super().__init__(**sizes)

    def _has_bias(self, name: str) -> bool:
        return self.biases

    def _mixer_config(self) -> dict:
        return super()._mixer_config() | {"attention_bias": self.biases, "mlp_bias": self.biases}

    def _hf_2023(self) -> Release:
        release = self._hf()
        for layer in range(self.layers):
            name = f"model.layers.{layer}.self_attn.rotary_emb.inv_freq"
            release.tensors[name] = self.rope.plain_frequencies().astype(np.float32)
        implied = {
            "head_dim": self.width // self.heads,
            "num_key_value_heads": self.heads,
            "rope_theta": 10000.0,
            "attention_bias": False,
            "mlp_bias": False,
        }
        for key, value in implied.items():
            if release.settings[key] == value:
                del release.settings[key]
        return release

    def _interleave(self, rows: np.ndarray) -> np.ndarray:
        """GGUF puts the two rows that RoPE turns together side by side."""
        halves = rows.reshape(-1, 2, self.head_size // 2, *rows.shape[1:])
        return halves.swapaxes(1, 2).reshape(rows.shape)

    def _converted(self) -> Tensors:
        tensors = {
            name: self._interleave(values) if "q_proj" in name or "k_proj" in name else values
            for name, values in self.weights.items()
        }
        if self.rope.kind == "llama3":
            divisors = self.rope.plain_frequencies() / self.rope.frequencies()
            tensors["rope_freqs.weight"] = divisors.astype(np.float32)
        return tensors


class Mistral(Llama):
    """From v0.2 on, it has no window. GGUF calls it llama."""

    MODEL_TYPE, CLASS_NAME = "mistral", "MistralForCausalLM"
    LAYOUTS = ("hf", "hf-2026", "gguf")

    def _mixer_config(self) -> dict:
        return super()._mixer_config() | {"sliding_window": max(self.windows, default=None)}
