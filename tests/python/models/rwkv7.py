"""RWKV-7 "Goose" (arXiv:2503.14456)."""

import numpy as np

from . import time_mix7
from .release import Release, Tensors, flatten, rename
from .rwkv import NORM_EPS, Rwkv, shift_mix, squared_relu_ffn, with_hf_names
from .time_mix7 import transpose_low_rank


class Rwkv7(Rwkv):
    """`ranks` are those of the w, a, v and g pairs.

    No file states `group_norm_eps`. It is 64e-5 for a .pth or GGUF file, and head_size * 1e-5 for a
    Hugging Face folder, so it matters only where heads are not of 64 channels.
    """

    GGUF_ARCHITECTURE = "rwkv7"
    LAYOUTS = (
        "pth",
        "pth-dead-pair",
        "fla",
        "fla-fused",
        "hf-early",
        "hf-2026",
        "web-rwkv",
        "gguf",
    )

    def __init__(
        self,
        ranks: tuple[int, int, int, int] = (32, 24, 16, 40),
        group_norm_eps: float = 64e-5,
        **sizes,
    ) -> None:
        self.ranks = dict(zip("wavg", ranks, strict=True))
        self.group_norm_eps = group_norm_eps
        super().__init__(**sizes)

    def _draw_block(self, block: str, layer: int) -> None:
        for vector in (*(f"att.x_{c}" for c in time_mix7.MIXES), "att.k_k", "att.k_a", "ffn.x_k"):
            self._draw(f"{block}.{vector}", 1, 1, self.width, mean=0.5, spread=0.3)
        att = f"{block}.att"
        time_mix7.draw_matrices(self._draw, att, layer, self.heads, self.head_size, self.ranks)

    def _time_mix(self, x: np.ndarray, w: Tensors, carried: Tensors) -> np.ndarray:
        return time_mix7.time_mix(x, w, carried, self.group_norm_eps)

    def _channel_mix(self, x: np.ndarray, w: Tensors) -> np.ndarray:
        return squared_relu_ffn(shift_mix(x, w["x_k"]), w)

    def _with_dead_pair(self) -> Tensors:
        return time_mix7.with_dead_pair(self.weights, "blocks.0.att")

    def _pth_dead_pair(self) -> Release:
        return Release("model.pth", self._with_dead_pair())

    def _web_rwkv(self) -> Release:
        return Release("model.st", transpose_low_rank(self._with_dead_pair()))

    def _fla(self) -> Release:
        return self._as_fla(self.weights)

    def _fla_fused(self) -> Release:
        return self._as_fla(time_mix7.with_fused_mixes(self.weights, "x_x"))

    def _ranks(self, pattern: str, *names: str) -> dict[str, int]:
        return {pattern.format(n): rank for n, rank in zip(names, self.ranks.values(), strict=True)}

    def _as_fla(self, tensors: Tensors) -> Release:
        tensors = rename(
            flatten(transpose_low_rank(tensors), r"\.([wav]0|k_k|k_a|ffn\.x_k)$"),
            (r"^emb", "model.embeddings"),
            (r"^blocks", "model.layers"),
            (r"^ln_out", "model.norm"),
            (r"^head", "lm_head"),
            (r"\.ln0", ".pre_norm"),
            (r"\.ln1", ".attn_norm"),
            (r"\.ln2", ".ffn_norm"),
            (r"\.ln_x", ".g_norm"),
            (r"\.att\.(?=receptance|key|value|output)(.)\w+", r".att.\1_proj"),
            (r"\.att\.", ".attn."),
            (r"\.([wav])0$", r".\1_lora.lora.2.bias"),
            (r"\.([wavg])1$", r".\1_lora.lora.0.weight"),
            (r"\.([wavg])2$", r".\1_lora.lora.2.weight"),
        )
        config = self._config(
            "RWKV7ForCausalLM",
            **self._ranks("{}_low_rank_dim", "decay", "a", "v", "gate"),
            head_dim=self.head_size,
            num_heads=None,
            hidden_ratio=self.ffn / self.width,
            hidden_act="sqrelu",
            norm_eps=NORM_EPS,
            norm_first=True,
            norm_bias=True,
            fuse_norm=False,
            attn=None,
            value_dim=[self.width] * self.layers,
            max_position_embeddings=16,  # No limit, whatever it says.
            bos_token_id=1,  # The library's defaults, which releases carry. Both are really 0.
            eos_token_id=2,
        )
        return Release("model.safetensors", tensors, config)

    def _hf_early(self) -> Release:
        tensors = with_hf_names(self.weights, "pre_ln", "model.")
        ranks = self._ranks("lora_rank_{}", *time_mix7.RANK_NAMES.values())
        config = self._config(
            "Rwkv7ForCausalLM",
            **dict.fromkeys(ranks),  # Null, as releases may have them.
            attention_hidden_size=self.width,
            head_size=self.head_size,
            layer_norm_epsilon=NORM_EPS,
        )
        return Release("model.safetensors", tensors, config)

    def _hf_2026(self) -> Release:
        config = self._config(
            "Rwkv7ForCausalLM",
            **self._ranks("{}_low_rank_dim", "decay", "a", "v", "gate"),
            head_dim=self.head_size,
            num_heads=self.heads,
            norm_eps=NORM_EPS,
            norm_bias=True,
            wkv_state_dtype="float32",
        )
        tensors = rename(self._with_dead_pair(), (r"^(?!head)", "rwkv7."))
        return Release("model.safetensors", tensors, config, shards=3)

    def _gguf(self) -> Release:
        tensors = flatten(time_mix7.with_gguf_shapes(self._with_dead_pair()), r"ffn\.x_k$")
        tensors = rename(tensors, (r"\.x_k", ".lerp_k"))
        return self._as_gguf(tensors, time_mix7.gguf_rank_keys(self.ranks))
