"""Qwen3.5, dense and with experts."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from .decoder import linear
from .experts import Experts
from .qwen_hybrid import QwenHybrid
from .release import Release, Tensors, concatenate, gguf_settings, rename

EXPERTS = Experts()
PATCH_EMBEDDING = np.ones((4, 3, 2, 2, 2), np.float32)  # Five dimensions, as in releases.


class Qwen35(QwenHybrid):
    """The layout "hf" is a text-only save, and "hf-multimodal" what the authors publish."""

    GGUF_ARCHITECTURE, MODEL_TYPE, CLASS_NAME = "qwen35", "qwen3_5_text", "Qwen3_5ForCausalLM"
    LAYOUTS = (
        "hf",
        "hf-interval",
        "hf-multimodal",
        "mlx",
        "mlx-values",
        "gguf",
        "gguf-merged",
        "gguf-merged-gate",
        "gguf-merged-rates",
        "gguf-interval",
        "gguf-fused",
        "gguf-mtp",
        "gguf-ollama",
    )

    def _projection_rows(self) -> dict[str, int]:
        qkv, heads = 2 * self.keys + self.values, self.value_heads
        return {"qkv": qkv, "z": self.values, "b": heads, "a": heads}

    def _project(self, x: np.ndarray, w: Tensors) -> list[np.ndarray]:
        return [linear(x, w, f"linear_attn.in_proj_{name}") for name in self._projection_rows()]

    def _mrope_sections(self) -> list[int]:
        """How many pairs follow time, height and width, which are all the same for text."""
        return [len(range(axis, self.rope.size // 2, 3)) for axis in range(3)]

    def _hf(self) -> Release:
        release = super()._hf()
        config = self.rope.respelled(release.settings) | {"attn_output_gate": True}
        config["rope_parameters"] |= {
            "mrope_section": self._mrope_sections(),
            "mrope_interleaved": True,
        }
        config.pop("norm_topk_prob", None)
        if self.experts:
            del config["intermediate_size"]
        return replace(release, settings=config)

    def _wrapped(self, text_config: dict) -> dict:
        text_config = dict(text_config, mtp_num_hidden_layers=1)
        del text_config["architectures"]
        return {
            "architectures": [self.CLASS_NAME.replace("CausalLM", "ConditionalGeneration")],
            "model_type": self.MODEL_TYPE.removesuffix("_text"),
            "tie_word_embeddings": text_config.pop("tie_word_embeddings"),
            "text_config": text_config,
            "vision_config": {"depth": 1, "hidden_size": 4, "hidden_act": "gelu_pytorch_tanh"},
        }

    def _hf_multimodal(self) -> Release:
        text = self._hf_fused_experts()
        tensors = rename(text.tensors, (r"^model\.", "model.language_model.")) | self._mtp_tensors()
        tensors["model.visual.patch_embed.proj.weight"] = PATCH_EMBEDDING
        tensors |= self._spare_tensors("model.visual.blocks.0.", "norm1", "attn.qkv")
        return Release(text.file_name, tensors, self._wrapped(text.settings), shards=2)

    def _mlx(self) -> Release:
        text = super()._mlx()
        tensors = rename(text.tensors, (r"^", "language_model."))
        tensors["vision_tower.patch_embed.proj.weight"] = PATCH_EMBEDDING
        return Release(text.file_name, tensors, self._wrapped(text.settings))

    def _tiling(self, size: int) -> np.ndarray:
        """GGUF's order of the value heads' channels: the first head of each key head, and so on."""
        by_key_head = np.arange(self.value_heads * size).reshape(self.key_heads, -1, size)
        return by_key_head.swapaxes(0, 1).ravel()

    def _tiled(self, name: str, values: np.ndarray) -> np.ndarray:
        channels = self._tiling(self.value_size)
        match name.split("."):
            case [*_, "ssm_alpha" | "ssm_beta" | "ssm_dt", _] | [*_, "ssm_a"]:
                return values[self._tiling(1)]
            case [*_, "attn_gate", _]:
                return values[channels]
            case [*_, "attn_qkv" | "ssm_conv1d", _]:
                return np.concatenate([values[: 2 * self.keys], values[2 * self.keys + channels]])
            case [*_, "ssm_out", _]:
                return values[:, channels]
        return values

    def _converted(self) -> Tensors:
        return {name: self._tiled(name, values) for name, values in super()._converted().items()}

    def _stored(self, name: str, values: np.ndarray, dtype: str, rounded: Callable) -> np.ndarray:
        """Tiling changes which columns of the output matrix share a block."""
        if "linear_attn.out_proj" not in name:
            return super()._stored(name, values, dtype, rounded)
        channels = self._tiling(self.value_size)
        tiled = super()._stored(name, values[:, channels], dtype, rounded)
        return tiled[:, np.argsort(channels)]

    def _mixer_gguf_keys(self) -> dict:
        sections = [*self._mrope_sections(), 0]
        return super()._mixer_gguf_keys() | {"rope.dimension_sections": sections}

    def _gguf_merged(self, gate: bool = True, rates: bool = True) -> Release:
        release = self._gguf()
        if gate:
            names = ("attn_qkv_gate", "attn_qkv", "attn_gate")
            release.tensors = concatenate(release.tensors, *names)
        if rates:
            names = ("ssm_beta_alpha", "ssm_beta", "ssm_alpha")
            release.tensors = concatenate(release.tensors, *names)
        return release

    def _gguf_merged_gate(self) -> Release:
        return self._gguf_merged(rates=False)

    def _gguf_merged_rates(self) -> Release:
        return self._gguf_merged(gate=False)

    def _gguf_ollama(self) -> Release:
        release = self._gguf_interval()
        release.tensors = rename(release.tensors, (r"ssm_dt\.bias", "ssm_dt")) | self._mtp_tensors()
        release.tensors |= self._spare_tensors("v.blk.0.", "norm1", "attn_qkv")
        keys = {
            "attention.head_count_kv": [self.kv_heads * (kind == "a") for kind in self.pattern],
            "rope.dimension_sections": self._mrope_sections(),
            "ssm.v_head_reordered": True,
        }
        release.settings |= gguf_settings(self.GGUF_ARCHITECTURE, keys)
        return release


class Qwen35Moe(Qwen35):
    GGUF_ARCHITECTURE, MODEL_TYPE = "qwen35moe", "qwen3_5_moe_text"
    CLASS_NAME = "Qwen3_5MoeForCausalLM"
    LAYOUTS = (
        "hf",
        "hf-fused-experts",
        "hf-multimodal",
        "mlx",
        "gguf",
        "gguf-fused-experts",
        "gguf-mtp",
        "gguf-ollama",
    )

    def __init__(self, experts: Experts = EXPERTS, **sizes) -> None:
        super().__init__(experts=experts, **sizes)

    def _gguf(self) -> Release:
        """The shared expert's gate is a vector here and a row in Qwen3Next: files have either."""
        release = super()._gguf()
        release.tensors |= {n: v[0] for n, v in release.tensors.items() if "gate_inp_shexp" in n}
        del release.settings["qwen35moe.feed_forward_length"]
        return release
