"""Nemotron-H (arXiv:2504.03624) and Nemotron 3.

The weights have Llama's and DeepSeek's names here, and take their own as they are written.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from .decoder import linear
from .experts import Experts, stack_experts
from .mamba2 import MambaHybrid
from .release import Release, Tensors, gguf_settings, rename

HF_NAMES = (
    (r"embed_tokens", "embeddings"),
    (r"^model\.norm", "model.norm_f"),
    (r"input_layernorm", "norm"),
    (r"\.(mamba|self_attn|mlp)\.", ".mixer."),
    (r"^model\.", "backbone."),
)
KINDS = {"M": "linear_attention", "*": "full_attention", "-": "mlp", "E": "moe"}
SIGMOID = Experts(rule="noaux_tc", scale=2.5)


def mlp(x: np.ndarray, w: Tensors, name: str) -> np.ndarray:
    return linear(np.maximum(linear(x, w, f"{name}.up_proj"), 0) ** 2, w, f"{name}.down_proj")


class NemotronH(MambaHybrid):
    """`pattern` may also have - for an MLP and E for experts, which may have a `latent` width."""

    MODEL_TYPE, CLASS_NAME = "nemotron_h", "NemotronHForCausalLM"
    LAYOUTS = ("hf", "hf-2026", "hf-early", "hf-mtp", "gguf", "gguf-mtp")

    def __init__(
        self, pattern: str = "M-*M", routing: Experts = SIGMOID, latent: int | None = None, **sizes
    ) -> None:
        self.routing, self.latent = routing, latent
        self.GGUF_ARCHITECTURE = "nemotron_h_moe" if "E" in pattern else "nemotron_h"
        super().__init__(pattern, **{"head_size": 24} | sizes)
        self.weights = {n: v for n, v in self.weights.items() if "post_attention" not in n}

    def _draw_ffn(self, name: str, size: int) -> None:
        """A layer has nothing after its one block."""

    def _draw_mlp(self, name: str, size: int, width: int) -> None:
        self._draw_linear(f"{name}.up_proj", size, width)
        self._draw_linear(f"{name}.down_proj", width, size, 0.3)

    def _draw_mixer(self, block: str, layer: int) -> None:
        name, routing = f"{block}.mlp", self.routing
        if self.pattern[layer] in "M*":
            super()._draw_mixer(block, layer)
        elif self.pattern[layer] == "-":
            self._draw_mlp(name, self.ffn, self.width)
        else:
            self._draw_linear(f"{name}.gate", routing.count, self.width)
            self._draw(f"{name}.gate.e_score_correction_bias", routing.count, spread=0.3)
            for expert in range(routing.count):
                self._draw_mlp(f"{name}.experts.{expert}", routing.ffn, self.latent or self.width)
            self._draw_mlp(f"{name}.shared_experts", routing.shared * routing.ffn, self.width)
            if self.latent:
                self._draw_linear(f"{name}.fc1_latent_proj", self.latent, self.width)
                self._draw_linear(f"{name}.fc2_latent_proj", self.width, self.latent)

    def _routed(self, x: np.ndarray, w: Tensors) -> np.ndarray:
        shares = self.routing.route(linear(x, w, "mlp.gate"), w["mlp.gate.e_score_correction_bias"])
        y = linear(x, w, "mlp.fc1_latent_proj") if self.latent else x
        y = sum(share[:, None] * mlp(y, w, f"mlp.experts.{i}") for i, share in enumerate(shares.T))
        y = linear(y, w, "mlp.fc2_latent_proj") if self.latent else y
        return y + mlp(x, w, "mlp.shared_experts")

    def forward(self, tokens: Sequence[int]) -> Tensors:
        outer, values = self._wide(""), {}
        x = outer["model.embed_tokens.weight"][list(tokens)]
        for layer, kind in enumerate(self.pattern):
            w, carried = self._wide(f"model.layers.{layer}."), {}
            u = self._norm(x, w, "input_layernorm")
            if kind in "M*":
                x = x + self._mix(u, w, carried)
            else:
                x = x + (mlp(u, w, "mlp") if kind == "-" else self._routed(u, w))
            values[f"blocks.{layer}.hook_resid_post"] = x
            values |= {f"{name}.{layer}": value for name, value in carried.items()}
        return {**values, "logits": self._norm(x, outer, "model.norm") @ outer["lm_head.weight"].T}

    def _mixer_config(self) -> dict:
        m, routing = self.mamba, self.routing
        config = super()._mixer_config() | {
            "hybrid_override_pattern": self.pattern,
            "mamba_num_heads": m.heads,
            "mamba_head_dim": m.head_size,
            "ssm_state_size": m.state_size,
            "n_groups": m.groups,
            "conv_kernel": m.taps,
            "use_conv_bias": m.conv_bias,
            "time_step_limit": [0.0, float("inf")],
        }
        if "E" not in self.pattern:
            return config
        return config | {
            **routing.config(),
            "n_routed_experts": routing.count,
            "n_group": routing.groups,
            "topk_group": routing.groups_kept,
            "routed_scaling_factor": routing.scale,
            "moe_shared_expert_intermediate_size": routing.shared * routing.ffn,
            "moe_latent_size": self.latent,
        }

    def _mixer_gguf_keys(self) -> dict:
        routing = self.routing
        widths = {"-": self.ffn, "E": routing.ffn}
        keys = super()._mixer_gguf_keys() | {
            "feed_forward_length": [widths.get(c, 0) for c in self.pattern],
            "attention.layer_norm_epsilon": self.NORM_EPS,
        }
        if "E" not in self.pattern:
            return keys
        return keys | {
            **routing.gguf_keys(),
            "expert_group_count": routing.groups,
            "expert_group_used_count": routing.groups_kept,
            "expert_weights_norm": routing.normalised,
            "expert_weights_scale": routing.scale,
            "expert_shared_feed_forward_length": routing.shared * routing.ffn,
            **({"moe_latent_size": self.latent} if self.latent else {}),
        }

    def _hf(self) -> Release:
        release = super()._hf()
        del release.settings["hidden_act"]
        release.settings["layer_norm_epsilon"] = release.settings.pop("rms_norm_eps")
        return replace(release, tensors=rename(release.tensors, *HF_NAMES))

    def _hf_2026(self) -> Release:
        """As transformers 5 has it: a list that also counts the layers, and stacked experts."""
        release = self._hf()
        del release.settings["num_hidden_layers"], release.settings["hybrid_override_pattern"]
        release.settings["layers_block_type"] = [KINDS[c] for c in self.pattern]
        names = (r"^backbone", "model"), (r"(\.experts\.\w+)\.weight", r"\1")
        return replace(release, tensors=rename(stack_experts(release.tensors), *names))

    def _hf_early(self) -> Release:
        release = self._hf()
        release.settings["attention_head_dim"] = release.settings.pop("head_dim")
        return release

    def _hf_mtp(self) -> Release:
        release = self._hf()
        release.tensors |= self._spare_tensors("mtp.layers.0.", "enorm", "hnorm", "eh_proj")
        release.settings["num_nextn_predict_layers"] = 1
        return release

    def _converted(self) -> Tensors:
        names = (r"mlp\.fc1_latent_proj", "ffn_latent_down"), (r"mlp\.fc2_l\w+", "ffn_latent_up")
        return rename(super()._converted(), *names)

    def _gguf(self) -> Release:
        release = super()._gguf()
        del release.settings[f"{self.GGUF_ARCHITECTURE}.attention.layer_norm_rms_epsilon"]
        return release

    def _gguf_mtp(self) -> Release:
        """The lists count the last block too, which has both attention and experts."""
        release, keys = super()._gguf_mtp(), self._mixer_gguf_keys()
        lists = {"attention.head_count_kv": self.kv_heads, "feed_forward_length": self.routing.ffn}
        longer = {key: [*keys[key], last] for key, last in lists.items()}
        release.settings |= gguf_settings(self.GGUF_ARCHITECTURE, longer)
        return release
