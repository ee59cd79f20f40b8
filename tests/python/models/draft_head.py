"""A draft head for a Qwen hybrid or DeepSeek-V3 (arXiv:2412.19437, section 2.2)."""

import copy
from collections.abc import Sequence

import numpy as np

from .decoder import Decoder, gated_ffn, linear
from .qwen_hybrid import QwenHybrid
from .release import Release, rename

QWEN_NAMES = (
    (r"^enorm", "pre_fc_norm_embedding"),
    (r"^hnorm", "pre_fc_norm_hidden"),
    (r"^eh_proj", "fc"),
    (r"^shared_head\.norm", "norm"),
    (r"^(input_|post_|self_attn|mlp)", r"layers.0.\1"),
)


class DraftHead:
    """`weights` have DeepSeek's names, without their layer's prefix."""

    def __init__(self, model: Decoder) -> None:
        self.model, drawn = model, copy.deepcopy(model)
        if isinstance(drawn, QwenHybrid):
            drawn.pattern += "a"
        for name in ("enorm", "hnorm", "input_layernorm", "post_attention_layernorm"):
            drawn._draw_gain(f"head.{name}", model.width)
        drawn._draw_gain("head.shared_head.norm", model.width)
        drawn._draw_linear("head.eh_proj", model.width, 2 * model.width)
        drawn._draw_mixer("head", model.layers)
        if model.experts:
            drawn._draw_experts("head.mlp")
        else:
            drawn._draw_ffn("head.mlp", model.ffn)
        self.weights = {n: v.astype(np.float32) for n, v in drawn._wide("head.").items()}

    def logits(self, tokens: Sequence[int]) -> np.ndarray:
        """Row t has seen token t + 1, and guesses the one after it."""
        m, w, outer = self.model, self.weights, self.model._wide("")
        embeddings = outer["model.embed_tokens.weight"]
        last = m.forward(tokens)[f"blocks.{m.layers - 1}.hook_resid_post"]
        hidden = m._norm(last, outer, "model.norm")[:-1]
        both = [m._norm(embeddings[list(tokens[1:])], w, "enorm"), m._norm(hidden, w, "hnorm")]
        x = linear(np.concatenate(both, axis=-1), w, "eh_proj")
        x = x + m._mix(m._norm(x, w, "input_layernorm"), w, {})
        n = m._norm(x, w, "post_attention_layernorm")
        x = x + (m._routed(n, w) if m.experts else gated_ffn(n, w, "mlp"))
        return m._norm(x, w, "shared_head.norm") @ outer.get("lm_head.weight", embeddings).T

    def release(self) -> Release:
        """The model with its head, as safetensors."""
        release = self.model.release("hf")
        if isinstance(self.model, QwenHybrid):
            release.tensors |= rename(self.weights, *QWEN_NAMES, (r"^", "mtp."))
        else:
            release.tensors |= rename(self.weights, (r"^", f"model.layers.{self.model.layers}."))
            release.settings["num_nextn_predict_layers"] = 1
        return release
