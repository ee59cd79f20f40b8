"""Qwen2, Qwen3 and Qwen3-MoE, which have attention in every block."""

from .attention import GroupedQueryDecoder
from .experts import Experts
from .release import Release

UNUSED_WINDOW = {"use_sliding_window": False, "sliding_window": 8, "max_window_layers": 0}

UNSHARED = Experts(shared=0)


def window_config(windows: tuple[int, ...]) -> dict:
    """The layers without a window must come first."""
    if not windows:
        return UNUSED_WINDOW
    return {
        "use_sliding_window": True,
        "sliding_window": max(windows),
        "max_window_layers": windows.count(0),
    }


class Qwen2(GroupedQueryDecoder):
    """No setting says that q, k and v have biases, and releases state no head size."""

    GGUF_ARCHITECTURE, MODEL_TYPE, CLASS_NAME = "qwen2", "qwen2", "Qwen2ForCausalLM"
    LAYOUTS = ("hf", "hf-2026", "gguf", "gguf-fused")

    def _has_bias(self, name: str) -> bool:
        return name.endswith(("q_proj", "k_proj", "v_proj"))

    def _mixer_config(self) -> dict:
        config = super()._mixer_config() | window_config(self.windows)
        del config["head_dim"]
        return config

    def _mixer_gguf_keys(self) -> dict:
        sizes = ("attention.key_length", "attention.value_length", "rope.dimension_count")
        return {k: v for k, v in super()._mixer_gguf_keys().items() if k not in sizes}


class Qwen3(GroupedQueryDecoder):
    GGUF_ARCHITECTURE, MODEL_TYPE, CLASS_NAME = "qwen3", "qwen3", "Qwen3ForCausalLM"
    LAYOUTS = Qwen2.LAYOUTS
    NORMS_HEADS = True

    def _mixer_config(self) -> dict:
        return super()._mixer_config() | window_config(self.windows) | {"attention_bias": False}

    def _mixer_gguf_keys(self) -> dict:
        return {k: v for k, v in super()._mixer_gguf_keys().items() if k != "rope.dimension_count"}


class Qwen3Moe(Qwen3):
    GGUF_ARCHITECTURE, MODEL_TYPE, CLASS_NAME = "qwen3moe", "qwen3_moe", "Qwen3MoeForCausalLM"
    LAYOUTS = (*Qwen3.LAYOUTS, "hf-fused-experts", "gguf-fused-experts")

    def __init__(self, experts: Experts = UNSHARED, **sizes) -> None:
        super().__init__(experts=experts, **sizes)

    def _mixer_config(self) -> dict:
        return {
            **super()._mixer_config(),
            **self.experts.config(),
            "num_experts": self.experts.count,
            "mlp_only_layers": list(range(self.experts.dense_layers)),
        }

    def _hf_2026(self) -> Release:
        release = super()._hf_2026()
        release.settings["num_local_experts"] = release.settings.pop("num_experts")
        return release
