"""Qwen3-Next, whose DeltaNet projections are laid out key head by key head."""

import numpy as np

from .decoder import linear
from .experts import Experts
from .qwen_hybrid import QwenHybrid
from .release import Release, Tensors

EXPERTS = Experts()


class Qwen3Next(QwenHybrid):
    """The layout "gguf-early" keeps in_proj_qkvz as it is, under the name ssm_in."""

    GGUF_ARCHITECTURE, MODEL_TYPE, CLASS_NAME = "qwen3next", "qwen3_next", "Qwen3NextForCausalLM"
    LAYOUTS = (
        "hf",
        "hf-2026",
        "hf-interval",
        "hf-fused-experts",
        "hf-mtp",
        "mlx",
        "mlx-values",
        "gguf",
        "gguf-early",
        "gguf-interval",
        "gguf-fused",
        "gguf-fused-experts",
        "gguf-mtp",
    )

    def __init__(self, experts: Experts = EXPERTS, **sizes) -> None:
        super().__init__(experts=experts, **sizes)

    def _projection_rows(self) -> dict[str, int]:
        return {"qkvz": 2 * self.keys + 2 * self.values, "ba": 2 * self.value_heads}

    def _ungroup(self, rows: np.ndarray, *sizes: int) -> list[np.ndarray]:
        """The parts, of `sizes` rows each, of a matrix that has a piece of each per key head."""
        by_head = rows.reshape(self.key_heads, -1, rows.shape[-1])
        pieces = np.split(by_head, np.cumsum(sizes[:-1]) // self.key_heads, axis=1)
        return [piece.reshape(-1, rows.shape[-1]) for piece in pieces]

    def _qkv_and_z(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        *qkv, z = self._ungroup(rows, self.keys, self.keys, self.values, self.values)
        return np.concatenate(qkv), z

    def _project(self, x: np.ndarray, w: Tensors) -> list[np.ndarray]:
        qkvz, ba = (linear(x, w, f"linear_attn.in_proj_{name}").T for name in ("qkvz", "ba"))
        parts = (*self._qkv_and_z(qkvz), *self._ungroup(ba, self.value_heads, self.value_heads))
        return [part.T for part in parts]

    def _mixer_config(self) -> dict:
        return super()._mixer_config() | {"decoder_sparse_step": 1, "use_sliding_window": False}

    def _hf_mtp(self) -> Release:
        """No setting announces these tensors."""
        release = self._hf_sharded()
        release.tensors |= self._mtp_tensors()
        return release

    def _gguf_early(self) -> Release:
        return super()._gguf()

    def _gguf(self) -> Release:
        release = self._gguf_early()
        for name in [name for name in release.tensors if ".ssm_in." in name]:
            qkv, z = self._qkv_and_z(release.tensors.pop(name))
            release.tensors[name.replace("ssm_in", "attn_qkv")] = qkv
            release.tensors[name.replace("ssm_in", "attn_gate")] = z
        return release
