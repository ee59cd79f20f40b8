"""DeepSeek V2 (arXiv:2405.04434) and V3 (arXiv:2412.19437), with attention as ordinary heads."""

import copy
from dataclasses import replace

import numpy as np

from .attention import attend
from .decoder import Decoder, gated_ffn, linear
from .experts import Experts
from .model import rounded_by_gguf
from .release import Release, Tensors, gguf_settings, rename
from .rope import DEEPSEEK_YARN, Rope

# The three routing rules, as V2-Lite, V2 and V3 have them.
GREEDY = Experts(dense_layers=1, normalised=False)
GROUP_LIMITED = replace(
    GREEDY, rule="group_limited_greedy", count=12, groups=4, groups_kept=2, scale=4.0
)
BIASED = replace(GROUP_LIMITED, rule="noaux_tc", shared=1, normalised=True, scale=2.5)
UNGROUPED = replace(BIASED, groups=1, groups_kept=1, scale=1.8)  # As V3's relatives have it.


class DeepSeekV2(Decoder):
    """A head's query and key have `plain_size` channels, then `rotated_size` that RoPE turns.

    "gguf" splits kv_b_proj into attn_k_b and attn_v_b, "gguf-unsplit" keeps it, and "gguf-all" has
    all three tensors, as has "gguf-all-flat" with no axis for the heads.
    """

    GGUF_ARCHITECTURE, MODEL_TYPE, CLASS_NAME = "deepseek2", "deepseek_v2", "DeepseekV2ForCausalLM"
    LAYOUTS = (
        "hf",
        "hf-2026",
        "hf-fused-experts",
        "gguf",
        "gguf-unsplit",
        "gguf-all",
        "gguf-all-flat",
        "gguf-fused-experts",
        "gguf-implied",
    )

    def __init__(
        self,
        heads: int = 4,
        plain_size: int = 32,
        rotated_size: int = 16,
        value_size: int = 24,
        latent: int = 64,
        q_rank: int | None = None,
        rope_scaling: dict | None = DEEPSEEK_YARN,
        pairs_adjacent: bool = True,
        experts: Experts = GREEDY,
        **sizes,
    ) -> None:
        self.heads, self.latent, self.q_rank = heads, latent, q_rank
        self.plain_size, self.value_size = plain_size, value_size
        self.key_size = plain_size + rotated_size
        self.rope = Rope(rotated_size, 1000.0, rope_scaling, pairs_adjacent)
        super().__init__(experts=experts, **sizes)

    def _draw_mixer(self, block: str, layer: int) -> None:
        mixer, queries = f"{block}.self_attn", self.heads * self.key_size
        if self.q_rank:
            self._draw_linear(f"{mixer}.q_a_proj", self.q_rank, self.width)
            self._draw_gain(f"{mixer}.q_a_layernorm", self.q_rank)
            self._draw_linear(f"{mixer}.q_b_proj", queries, self.q_rank, 1.5)
        else:
            self._draw_linear(f"{mixer}.q_proj", queries, self.width, 1.5)
        cached, expanded = self.latent + self.rope.size, self.plain_size + self.value_size
        self._draw_linear(f"{mixer}.kv_a_proj_with_mqa", cached, self.width, 1.5)
        self._draw_gain(f"{mixer}.kv_a_layernorm", self.latent)
        self._draw_linear(f"{mixer}.kv_b_proj", self.heads * expanded, self.latent)
        self._draw_output(f"{mixer}.o_proj", self.heads * self.value_size)

    def _draw_experts(self, mlp: str) -> None:
        super()._draw_experts(mlp)
        self._draw_ffn(f"{mlp}.shared_experts", self.experts.shared * self.experts.ffn)

    def _expand(self, x: np.ndarray, w: Tensors, name: str) -> np.ndarray:
        """From a low rank to [token, head, channel]."""
        x = linear(self._norm(x, w, f"self_attn.{name}_a_layernorm"), w, f"self_attn.{name}_b_proj")
        return x.reshape(len(x), self.heads, -1)

    def _mix(self, x: np.ndarray, w: Tensors, carried: Tensors) -> np.ndarray:
        if self.q_rank:
            q = self._expand(linear(x, w, "self_attn.q_a_proj"), w, "q")
        else:
            q = linear(x, w, "self_attn.q_proj").reshape(len(x), self.heads, -1)
        q[..., self.plain_size :] = self.rope.rotate(q[..., self.plain_size :])
        latent, shared = np.split(linear(x, w, "self_attn.kv_a_proj_with_mqa"), [self.latent], -1)
        k, v = np.split(self._expand(latent, w, "kv"), [self.plain_size], axis=-1)
        shared = np.repeat(self.rope.rotate(shared[:, None]), self.heads, axis=1)
        mixed = attend(q, np.concatenate([k, shared], axis=-1), v, self.rope.score_gain())
        return linear(mixed.reshape(len(x), -1), w, "self_attn.o_proj")

    def _routed(self, x: np.ndarray, w: Tensors) -> np.ndarray:
        return super()._routed(x, w) + gated_ffn(x, w, "mlp.shared_experts")

    def _mixer_config(self) -> dict:
        experts = self.experts
        return {
            "num_attention_heads": self.heads,
            "num_key_value_heads": self.heads,
            "q_lora_rank": self.q_rank,
            "kv_lora_rank": self.latent,
            "qk_nope_head_dim": self.plain_size,
            "qk_rope_head_dim": self.rope.size,
            "v_head_dim": self.value_size,
            "attention_bias": False,
            **self.rope.config(),
            **experts.config(),
            "first_k_dense_replace": experts.dense_layers,
            "moe_layer_freq": 1,
            "n_routed_experts": experts.count,
            "n_shared_experts": experts.shared,
            "n_group": experts.groups,
            "topk_group": experts.groups_kept,
            "topk_method": experts.rule,
            "scoring_func": "sigmoid" if experts.rule == "noaux_tc" else "softmax",
            "routed_scaling_factor": experts.scale,
        }

    def _mixer_gguf_keys(self) -> dict:
        experts = self.experts
        return {
            "attention.head_count": self.heads,
            "attention.head_count_kv": self.heads,
            **({"attention.q_lora_rank": self.q_rank} if self.q_rank else {}),
            "attention.kv_lora_rank": self.latent,
            "attention.key_length": self.key_size,
            "attention.value_length": self.value_size,
            **self.rope.gguf_keys(),
            "leading_dense_block_count": experts.dense_layers,
            "expert_shared_count": experts.shared,
            "expert_group_count": experts.groups,
            "expert_group_used_count": experts.groups_kept,
            "expert_gating_func": 2 if experts.rule == "noaux_tc" else 1,
            "expert_weights_norm": experts.normalised,
            "expert_weights_scale": experts.scale,
        }

    def _hf_2026(self) -> Release:
        """As transformers 5 saves it: head_dim is the rotated part's, and the type tells scores."""
        release = self._hf()
        release.settings = self.rope.respelled(release.settings) | {"head_dim": self.rope.size}
        del release.settings["scoring_func"]
        if self.experts.rule == "greedy":
            release.settings |= {"n_group": None, "topk_group": None}
        return release

    def _converted(self) -> Tensors:
        return rename(self.weights, (r"self_attn\.kv_a_proj_with_mqa", "attn_kv_a_mqa"))

    def _split(self, kv_b: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """attn_k_b [head, latent, key] and attn_v_b [head, value, latent]."""
        k, v = np.split(kv_b.reshape(self.heads, -1, self.latent), [self.plain_size], axis=1)
        return k.swapaxes(1, 2), v

    def as_stored_split(self, dtype: str) -> "DeepSeekV2":
        """as_stored() for a file with attn_k_b, whose blocks run along the other axis."""
        stored = copy.copy(self)
        stored.weights = self.as_stored(dtype).weights
        for name, values in self.weights.items():
            if "kv_b_proj" in name:
                parts = self._split(values)
                k, v = (self._stored(name, part, dtype, rounded_by_gguf) for part in parts)
                joined = np.concatenate([k.swapaxes(1, 2), v], axis=1)
                stored.weights[name] = joined.reshape(values.shape)
        return stored

    def _gguf_unsplit(self) -> Release:
        return super()._gguf()

    def _gguf_all(self) -> Release:
        release = self._gguf_unsplit()
        for layer in range(self.layers):
            k, v = self._split(release.tensors[f"blk.{layer}.attn_kv_b.weight"])
            release.tensors[f"blk.{layer}.attn_k_b.weight"] = k
            release.tensors[f"blk.{layer}.attn_v_b.weight"] = v
        keys = {
            "attention.head_count_kv": 1,
            "attention.key_length": self.latent + self.rope.size,
            "attention.value_length": self.latent,
            "attention.key_length_mla": self.key_size,
            "attention.value_length_mla": self.value_size,
        }
        release.settings |= gguf_settings(self.GGUF_ARCHITECTURE, keys)
        return release

    def _gguf_all_flat(self) -> Release:
        """From before the keys for the split form."""
        tensors = self._gguf_all().tensors
        tensors |= {n: np.vstack(v) for n, v in tensors.items() if "_k_b." in n or "_v_b." in n}
        return replace(self._gguf_unsplit(), tensors=tensors)

    def _gguf(self) -> Release:
        release = self._gguf_all()
        release.tensors = {n: v for n, v in release.tensors.items() if "attn_kv_b" not in n}
        return release

    def _gguf_implied(self) -> Release:
        """Without the routing keys that have their default values, or that a tensor implies."""
        release = self._gguf()
        del release.settings["deepseek2.expert_gating_func"]
        for key, default in (
            ("weights_norm", False),
            ("weights_scale", 1),
            ("group_count", 1),
            ("group_used_count", 1),
        ):
            if release.settings[f"deepseek2.expert_{key}"] == default:
                del release.settings[f"deepseek2.expert_{key}"]
        return release


class DeepSeekV3(DeepSeekV2):
    MODEL_TYPE, CLASS_NAME = "deepseek_v3", "DeepseekV3ForCausalLM"
    LAYOUTS = (*DeepSeekV2.LAYOUTS, "hf-mtp", "gguf-mtp")

    def __init__(self, q_rank: int | None = 32, experts: Experts = BIASED, **sizes) -> None:
        super().__init__(q_rank=q_rank, experts=experts, **sizes)

    def _hf_2026(self) -> Release:
        release = super()._hf_2026()
        del release.settings["topk_method"]
        release.settings["rope_interleave"] = self.rope.pairs_adjacent
        return release

    def _mixer_config(self) -> dict:
        halves = {} if self.rope.pairs_adjacent else {"rope_interleave": False}
        return super()._mixer_config() | halves

    def _hf_mtp(self) -> Release:
        """The multi-token-prediction head is a layer that num_hidden_layers does not count."""
        release, block = self._hf_sharded(), f"model.layers.{self.layers}."
        release.tensors |= self._spare_block(self.weights, "model.layers.{}.", block)
        release.tensors |= self._spare_tensors(block, "enorm", "hnorm", "eh_proj", "embed_tokens")
        release.tensors |= self._spare_tensors(f"{block}shared_head.", "norm", "head")
        release.settings["num_nextn_predict_layers"] = 1
        return release


class KimiK2(DeepSeekV3):
    """Its config names V3's class. Moonlight's is V3's own, with no low rank for the queries."""

    MODEL_TYPE = "kimi_k2"
    LAYOUTS = ("hf", "gguf")

    def __init__(self, **sizes) -> None:
        scaling = DEEPSEEK_YARN | {"beta_fast": 1.0, "beta_slow": 1.0}
        super().__init__(experts=UNGROUPED, rope_scaling=scaling, **sizes)


class Glm4MoeLite(DeepSeekV3):
    """No setting names its routing, and transformers 5 lists the kind of each feed-forward."""

    MODEL_TYPE, CLASS_NAME = "glm4_moe_lite", "Glm4MoeLiteForCausalLM"
    LAYOUTS = ("hf", "hf-2026", "hf-mtp", "gguf-implied", "gguf-mtp")

    def __init__(self, experts: Experts = UNGROUPED, **sizes) -> None:
        super().__init__(experts=experts, rope_scaling=None, **sizes)

    def _mixer_config(self) -> dict:
        return {k: v for k, v in super()._mixer_config().items() if k != "scoring_func"}

    def _hf_2026(self) -> Release:
        release = self._hf()
        release.settings = self.rope.respelled(release.settings)
        n_dense = release.settings.pop("first_k_dense_replace")
        kinds = ["dense" if layer < n_dense else "sparse" for layer in range(self.layers)]
        release.settings["mlp_layer_types"] = kinds
        return release
