"""Gemma 4's text model: windows, shared keys, per-layer inputs, and experts beside the rest."""

import re
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from .decoder import linear
from .experts import Experts
from .model import Model, softmax
from .release import Release, Tensors, gguf_settings, rename
from .rope import Rope

EXPERTS = Experts(count=6, kept=2)
GGUF_NAMES = (
    (r"^model\.embed_tokens_per_layer", "per_layer_token_embd"),
    (r"^model\.embed_tokens", "token_embd"),
    (r"^model\.per_layer_model_projection", "per_layer_model_proj"),
    (r"^model\.per_layer_projection_norm", "per_layer_proj_norm"),
    (r"^model\.norm", "output_norm"),
    (r"^model\.layers", "blk"),
    (r"input_layernorm", "attn_norm"),
    (r"post_attention_layernorm", "post_attention_norm"),
    (r"pre_feedforward_layernorm\.", "ffn_norm."),
    (r"feedforward_layernorm", "ffw_norm"),
    (r"self_attn\.o_proj", "attn_output"),
    (r"self_attn\.(\w)_proj", r"attn_\1"),
    (r"self_attn\.(\w)_norm", r"attn_\1_norm"),
    (r"mlp\.(\w+)_proj", r"ffn_\1"),
    (r"per_layer_input_gate", "inp_gate"),
    (r"per_layer_projection", "proj"),
    (r"post_per_layer_input_norm", "post_norm"),
    (r"layer_scalar", "layer_output_scale.weight"),
    (r"router\.proj", "ffn_gate_inp"),
    (r"router\.scale", "ffn_gate_inp.scale"),
    (r"router\.per_expert_scale", "ffn_down_exps.scale"),
    (r"experts\.(\w+)_proj", r"ffn_\1_exps.weight"),
)


def gelu(x: np.ndarray) -> np.ndarray:
    return x / 2 * (1 + np.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x**3)))


def rms(x: np.ndarray, gain: np.ndarray | float = 1) -> np.ndarray:
    return x / np.sqrt(np.mean(x**2, axis=-1, keepdims=True) + 1e-6) * gain


class Gemma4(Model):
    """`pattern` has s for a sliding layer and f for a full one. The last `shared` have no keys."""

    GGUF_ARCHITECTURE = "gemma4"
    LAYOUTS = ("hf", "hf-multimodal", "hf-resaved", "gguf")
    HEADS, WINDOW, FFN = 4, 7, 64

    def __init__(
        self,
        pattern: str = "ssfssf",
        shared: int = 2,
        per_layer: int = 32,
        keys_as_values: bool = False,
        experts: Experts | None = None,
        cap: float | None = 5.0,
        vocab: int = 320,
        width: int = 64,
        seed: int = 0,
    ) -> None:
        super().__init__(seed)
        self.pattern, self.shared, self.per_layer = pattern, shared, per_layer
        self.keys_as_values, self.experts, self.cap = keys_as_values, experts, cap
        self.vocab, self.width, self.layers = vocab, width, len(pattern)
        self.head_size = {"s": 16, "f": 32}
        self.kv_heads = {"s": 2, "f": 1 if keys_as_values else 2}
        scaling = {"rope_type": "proportional", "partial_rotary_factor": 0.25, "factor": 1.0}
        self.ropes = {"s": Rope(16, 200.0), "f": Rope(32, 3000.0, scaling)}
        self._draw("model.embed_tokens.weight", vocab, width, spread=2 * width**-0.5)
        self._draw_gains("model.", width, "norm.weight")
        if per_layer:
            every = self.layers * per_layer
            self._draw("model.embed_tokens_per_layer.weight", vocab, every, spread=per_layer**-0.5)
            self._draw_linear("model.per_layer_model_projection", every, width)
            self._draw_gains("model.", per_layer, "per_layer_projection_norm.weight")
        for layer in range(self.layers):
            self._draw_layer(f"model.layers.{layer}.", layer)

    def _draw_gains(self, prefix: str, size: int, *names: str, mean: float = 1) -> None:
        for name in names:
            self._draw(prefix + name, size, mean=mean, spread=0.25 * mean)

    def _draw_linear(self, name: str, n_out: int, n_in: int) -> None:
        self._draw(f"{name}.weight", n_out, n_in, spread=n_in**-0.5)

    def _has_keys(self, layer: int) -> bool:
        return layer < self.layers - self.shared

    def _ffn_size(self, layer: int) -> int:
        return self.FFN * (1 if self._has_keys(layer) else 2)

    def _draw_layer(self, block: str, layer: int) -> None:
        kind, width = self.pattern[layer], self.width
        size, norms = self.head_size[kind], ["input", "post_attention", "pre_feedforward"]
        self._draw_linear(f"{block}self_attn.q_proj", self.HEADS * size, width)
        self._draw_linear(f"{block}self_attn.o_proj", width, self.HEADS * size)
        self._draw_gains(block, size, "self_attn.q_norm.weight", mean=0.5)
        if self._has_keys(layer):
            for c in "k" if kind == "f" and self.keys_as_values else "kv":
                self._draw_linear(f"{block}self_attn.{c}_proj", self.kv_heads[kind] * size, width)
            self._draw_gains(block, size, "self_attn.k_norm.weight", mean=0.5)
        self._draw_linear(f"{block}mlp.gate_proj", self._ffn_size(layer), width)
        self._draw_linear(f"{block}mlp.up_proj", self._ffn_size(layer), width)
        self._draw_linear(f"{block}mlp.down_proj", width, self._ffn_size(layer))
        for name in (*norms, "post_feedforward"):
            self._draw_gains(block, width, f"{name}_layernorm.weight")
        self._draw_gains(block, 1, "layer_scalar", mean=0.8)
        if self.per_layer:
            self._draw_linear(f"{block}per_layer_input_gate", self.per_layer, width)
            self._draw_linear(f"{block}per_layer_projection", width, self.per_layer)
            self._draw_gains(block, width, "post_per_layer_input_norm.weight")
        if self.experts:
            count, ffn = self.experts.count, self.experts.ffn
            self._draw(f"{block}router.proj.weight", count, width)
            self._draw_gains(block, width, "router.scale")
            self._draw_gains(block, count, "router.per_expert_scale")
            self._draw(f"{block}experts.gate_up_proj", count, 2 * ffn, width, spread=width**-0.5)
            self._draw(f"{block}experts.down_proj", count, width, ffn, spread=ffn**-0.5)
            for name in ("post_{}_1", "post_{}_2", "pre_{}_2"):
                self._draw_gains(block, width, name.format("feedforward_layernorm") + ".weight")

    def _is_quantised(self, name: str) -> bool:
        return "router" not in name

    def _attend(self, x: np.ndarray, w: Tensors, layer: int, caches: dict) -> np.ndarray:
        kind = self.pattern[layer]
        rope, shape = self.ropes[kind], (len(x), -1, self.head_size[kind])
        q = rms(linear(x, w, "self_attn.q_proj").reshape(shape), w["self_attn.q_norm.weight"])
        if self._has_keys(layer):
            k = linear(x, w, "self_attn.k_proj").reshape(shape)
            v = linear(x, w, "self_attn.v_proj") if "self_attn.v_proj.weight" in w else k
            caches[kind] = rope.rotate(rms(k, w["self_attn.k_norm.weight"])), rms(v.reshape(shape))
        k, v = (np.repeat(z, self.HEADS // z.shape[1], axis=1) for z in caches[kind])
        visible = np.tri(len(x), dtype=bool)
        if kind == "s":
            visible &= ~np.tri(len(x), k=-self.WINDOW, dtype=bool)
        scores = np.einsum("thc,shc->hts", rope.rotate(q), k)
        mixed = np.einsum("hts,shc->thc", softmax(np.where(visible, scores, -np.inf)), v)
        return linear(mixed.reshape(len(x), -1), w, "self_attn.o_proj")

    def _feed(self, x: np.ndarray, w: Tensors) -> np.ndarray:
        u = rms(x, w["pre_feedforward_layernorm.weight"])
        hidden = gelu(linear(u, w, "mlp.gate_proj")) * linear(u, w, "mlp.up_proj")
        y = linear(hidden, w, "mlp.down_proj")
        if not self.experts:
            return y
        logits = linear(rms(x, w["router.scale"]) / self.width**0.5, w, "router.proj")
        shares = self.experts.route(logits, 0) * w["router.per_expert_scale"]
        u = rms(x, w["pre_feedforward_layernorm_2.weight"])
        gate, up = np.split(np.einsum("efd,td->tef", w["experts.gate_up_proj"], u), 2, axis=-1)
        routed = np.einsum("te,edf,tef->td", shares, w["experts.down_proj"], gelu(gate) * up)
        return sum(
            rms(z, w[f"post_feedforward_layernorm_{i}.weight"]) for i, z in ((1, y), (2, routed))
        )

    def _inputs(self, x: np.ndarray, w: Tensors, tokens: Sequence[int]) -> np.ndarray:
        shape = len(x), self.layers, self.per_layer
        projected = linear(x, w, "per_layer_model_projection").reshape(shape) / self.width**0.5
        own = w["embed_tokens_per_layer.weight"][list(tokens)].reshape(shape) * self.per_layer**0.5
        return (rms(projected, w["per_layer_projection_norm.weight"]) + own) / 2**0.5

    def forward(self, tokens: Sequence[int]) -> Tensors:
        outer, values, caches = self._wide("model."), {}, {}
        x = outer["embed_tokens.weight"][list(tokens)] * self.width**0.5
        inputs = self._inputs(x, outer, tokens) if self.per_layer else None
        for layer in range(self.layers):
            w = self._wide(f"model.layers.{layer}.")
            y = self._attend(rms(x, w["input_layernorm.weight"]), w, layer, caches)
            x = x + rms(y, w["post_attention_layernorm.weight"])
            x = x + rms(self._feed(x, w), w["post_feedforward_layernorm.weight"])
            if self.per_layer:
                y = gelu(linear(x, w, "per_layer_input_gate")) * inputs[:, layer]
                y = linear(y, w, "per_layer_projection")
                x = x + rms(y, w["post_per_layer_input_norm.weight"])
            values[f"blocks.{layer}.hook_resid_post"] = x = x * w["layer_scalar"]
        logits = rms(x, outer["norm.weight"]) @ outer["embed_tokens.weight"].T
        return {**values, "logits": self.cap * np.tanh(logits / self.cap) if self.cap else logits}

    def _hf(self) -> Release:
        kinds = {"s": "sliding_attention", "f": "full_attention"}
        full = {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 3000.0}
        config = {
            "architectures": ["Gemma4ForCausalLM"],
            "model_type": "gemma4_text",
            "vocab_size": self.vocab,
            "hidden_size": self.width,
            "num_hidden_layers": self.layers,
            "intermediate_size": self.FFN,
            "use_double_wide_mlp": True,
            "max_position_embeddings": 1024,
            "num_attention_heads": self.HEADS,
            "num_key_value_heads": self.kv_heads["s"],
            "num_global_key_value_heads": 1,  # It counts only where keys are values.
            "attention_k_eq_v": self.keys_as_values,
            "head_dim": self.head_size["s"],
            "global_head_dim": self.head_size["f"],
            "layer_types": [kinds[letter] for letter in self.pattern],
            "sliding_window": self.WINDOW,
            "rope_parameters": {
                "full_attention": full,
                "sliding_attention": {"rope_type": "default", "rope_theta": 200.0},
            },
            "num_kv_shared_layers": self.shared,
            "hidden_size_per_layer_input": self.per_layer,
            "vocab_size_per_layer_input": self.vocab,
            "final_logit_softcapping": self.cap,
            "enable_moe_block": bool(self.experts),
            "num_experts": self.experts and self.experts.count,
            "top_k_experts": self.experts and self.experts.kept,
            "moe_intermediate_size": self.experts and self.experts.ffn,
        }
        return Release("model.safetensors", dict(self.weights), config)

    def _with_dead_keys(self) -> Tensors:
        """Files may hold keys and values for the layers that share those of others."""
        tensors = dict(self.weights)
        for layer in range(self.layers - self.shared, self.layers):
            for name, values in self.weights.items():
                if re.match(r"model\.layers\.0\.self_attn\.[kv]_", name):
                    tensors[name.replace(".0.", f".{layer}.")] = values
        return tensors

    def _hf_multimodal(self) -> Release:
        text = self._hf().settings | {"use_bidirectional_attention": "vision"}
        del text["architectures"]
        tensors = rename(self._with_dead_keys(), (r"^model\.", "model.language_model."))
        for part in ("vision_tower", "audio_tower", "embed_vision", "embed_audio"):
            tensors[f"model.{part}.input_max"] = np.ones((), np.float32)
        config = {"architectures": ["Gemma4ForConditionalGeneration"], "model_type": "gemma4"}
        return Release("model.safetensors", tensors, config | {"text_config": text})

    def _hf_resaved(self) -> Release:
        release = self._hf()
        del release.settings["global_head_dim"], release.settings["num_global_key_value_heads"]
        sizes = {"head_dim": self.head_size["f"], "num_key_value_heads": self.kv_heads["f"]}
        by_layer = {f"{i:02}": sizes for i, kind in enumerate(self.pattern) if kind == "f"}
        return replace(release, settings=release.settings | {"per_layer_config": by_layer})

    def _gguf(self) -> Release:
        keys = {
            "block_count": self.layers,
            "context_length": 1024,
            "embedding_length": self.width,
            "feed_forward_length": [self._ffn_size(i) for i in range(self.layers)],
            "attention.head_count": self.HEADS,
            "attention.head_count_kv": [self.kv_heads[kind] for kind in self.pattern],
            "attention.layer_norm_rms_epsilon": 1e-6,
            "attention.sliding_window": self.WINDOW,
            "attention.sliding_window_pattern": [kind == "s" for kind in self.pattern],
            "attention.shared_kv_layers": self.shared,
            "embedding_length_per_layer_input": self.per_layer,
            **({"final_logit_softcapping": self.cap} if self.cap else {}),
            **(self.experts.gguf_keys() if self.experts else {}),
        }
        for kind, suffix in (("f", ""), ("s", "_swa")):
            keys[f"rope.freq_base{suffix}"] = self.ropes[kind].theta
            for key in ("attention.key_length", "attention.value_length", "rope.dimension_count"):
                keys[key + suffix] = self.head_size[kind]
        tensors = rename(self._with_dead_keys(), *GGUF_NAMES)
        turns = self.ropes["f"].frequencies() > 0
        tensors["rope_freqs.weight"] = np.where(turns, 1, 1e30).astype(np.float32)
        return Release("model.gguf", tensors, gguf_settings("gemma4", keys))
