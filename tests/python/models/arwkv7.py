"""ARWKV7 (arXiv:2501.15570): Qwen2's blocks with RWKV-7's time mix in place of attention."""

import numpy as np

from . import time_mix7
from .decoder import Decoder
from .release import Release, Tensors, rename

MIXER = "self_attn.time_mixer"


class Arwkv7(Decoder):
    """`divisor` sets the group norm's epsilon, and only config.json can give another than 8."""

    GGUF_ARCHITECTURE, MODEL_TYPE, CLASS_NAME = "arwkv7", "rwkv_hybrid", "RwkvHybridForCausalLM"
    LAYOUTS = ("hf", "gguf")

    def __init__(
        self,
        width: int = 128,
        head_size: int = 64,
        gate: bool = True,
        group_norm: bool = True,
        divisor: int = 8,
        **sizes,
    ) -> None:
        self.head_size, self.heads = head_size, width // head_size
        self.gate, self.group_norm, self.divisor = gate, group_norm, divisor
        self.ranks = {"w": 32, "a": 24, "v": 16, "g": 40 if gate else 0}
        super().__init__(width=width, **sizes)

    def _is_recurrent(self, layer: int) -> bool:
        return True

    def _is_quantised(self, name: str) -> bool:
        return name.endswith(".weight")

    def _draw_mixer(self, block: str, layer: int) -> None:
        att = f"{block}.{MIXER}"
        mixes = [f"x_{c}" for c in time_mix7.MIXES if c != "g" or self.gate]
        for vector in (*mixes, "k_k", "k_a"):
            self._draw(f"{att}.{vector}", 1, 1, self.width, mean=0.5, spread=0.3)
        time_mix7.draw_matrices(self._draw, att, layer, self.heads, self.head_size, self.ranks)
        if self.group_norm:
            self._draw_gain(f"{att}.ln_x", self.width)
            self._draw(f"{att}.ln_x.bias", self.width, spread=0.25)

    def _mix(self, x: np.ndarray, w: Tensors, carried: Tensors) -> np.ndarray:
        own = rename(w, (rf"^{MIXER}\.", ""))
        return time_mix7.time_mix(x, own, carried, 1e-5 * self.divisor**2)

    def _mixer_config(self) -> dict:
        from_qwen = {"num_attention_heads": 1, "num_key_value_heads": 1, "rope_theta": 1e6}
        return from_qwen | {
            "head_size": self.head_size,
            "head_size_divisor": self.divisor,
            "wkv_version": 7,
            "wkv_has_gate": self.gate,
            "wkv_has_group_norm": self.group_norm,
        }

    def _mixer_gguf_keys(self) -> dict:
        keys = {"wkv.head_size": self.head_size, "attention.head_count": 0, "token_shift_count": 1}
        return keys | time_mix7.gguf_rank_keys(self.ranks)

    def _hf(self) -> Release:
        release = super()._hf()
        release.tensors = time_mix7.with_dead_pair(self.weights, f"model.layers.0.{MIXER}")
        return release

    def _converted(self) -> Tensors:
        return rename(
            time_mix7.with_gguf_shapes(self._hf().tensors),
            (r"\.ln_x", ".ln"),
            (rf"{MIXER}\.", "time_mix_"),
            (r"(?<!\.weight)(?<!\.bias)$", ".weight"),
        )
