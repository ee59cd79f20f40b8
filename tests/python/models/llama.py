"""Llama, with the names that transformers gives the weights."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from .model import Model, sigmoid
from .release import Release, Tensors, gguf_settings, rename

NORM_EPS = 1e-5

# Values for `rope_scaling`, with both keys that the kind goes under.
LINEAR = {"type": "linear", "factor": 4.0}
LLAMA3 = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}


def rms_norm(x: np.ndarray, weight: np.ndarray) -> np.ndarray:
    return weight * x / np.sqrt(np.mean(x**2, axis=-1, keepdims=True) + NORM_EPS)


def linear(x: np.ndarray, w: Tensors, name: str) -> np.ndarray:
    return x @ w[f"{name}.weight"].T + w.get(f"{name}.bias", 0)


class Llama(Model):
    """`rope_scaling` is an object as config.json has it, such as LINEAR or LLAMA3.

    The layouts "hf-2023" and "hf-2026" are "hf" as older and newer transformers write it: the one
    with inv_freq tensors and no head_dim, the other with rope_parameters.
    """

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

    def __init__(
        self,
        seed: int = 0,
        vocab: int = 320,
        width: int = 64,
        layers: int = 2,
        heads: int = 4,
        kv_heads: int = 2,
        head_size: int | None = None,
        ffn: int = 160,
        tied: bool = False,
        rope_theta: float = 1000.0,
        rope_scaling: dict | None = None,
        biases: bool = False,
        context: int = 1024,
    ) -> None:
        super().__init__(seed)
        self.vocab, self.width, self.layers, self.ffn = vocab, width, layers, ffn
        self.heads, self.kv_heads, self.head_size = heads, kv_heads, head_size or width // heads
        self.tied, self.biases, self.context = tied, biases, context
        self.rope_theta, self.rope_scaling = rope_theta, rope_scaling
        self._draw("model.embed_tokens.weight", vocab, width, spread=2 * width**-0.5)
        for layer in range(layers):
            self._draw_block(f"model.layers.{layer}")
        self._draw("model.norm.weight", width, mean=1, spread=0.25)
        if not tied:
            self._draw("lm_head.weight", vocab, width, spread=2 * width**-0.5)

    def _draw_block(self, block: str) -> None:
        for norm in ("input_layernorm", "post_attention_layernorm"):
            self._draw(f"{block}.{norm}.weight", self.width, mean=1, spread=0.25)
        queries, keys = self.heads * self.head_size, self.kv_heads * self.head_size
        for name, n_out, n_in, gain in (
            ("self_attn.q_proj", queries, self.width, 1.5),  # Sharp attention shows RoPE's errors.
            ("self_attn.k_proj", keys, self.width, 1.5),
            ("self_attn.v_proj", keys, self.width, 1),
            ("self_attn.o_proj", self.width, queries, 0.3),  # In scale with the embeddings.
            ("mlp.gate_proj", self.ffn, self.width, 1),
            ("mlp.up_proj", self.ffn, self.width, 1),
            ("mlp.down_proj", self.width, self.ffn, 0.3),
        ):
            self._draw(f"{block}.{name}.weight", n_out, n_in, spread=gain * n_in**-0.5)
            if self.biases:
                self._draw(f"{block}.{name}.bias", n_out, spread=0.25 * gain)

    def _is_quantised(self, name: str) -> bool:
        return True

    def _scaling_kind(self) -> str:
        scaling = self.rope_scaling or {}
        return scaling.get("rope_type", scaling.get("type", "default"))

    def _plain_frequencies(self) -> np.ndarray:
        return self.rope_theta ** (-np.arange(0, self.head_size, 2) / self.head_size)

    def _frequencies(self) -> np.ndarray:
        plain, scaling = self._plain_frequencies(), self.rope_scaling
        if self._scaling_kind() == "linear":
            return plain / scaling["factor"]
        if self._scaling_kind() == "llama3":
            turns = scaling["original_max_position_embeddings"] * plain / (2 * np.pi)
            low, high = scaling["low_freq_factor"], scaling["high_freq_factor"]
            kept = np.clip((turns - low) / (high - low), 0, 1)
            return plain * (kept + (1 - kept) / scaling["factor"])
        return plain

    def _rotate(self, x: np.ndarray) -> np.ndarray:
        """RoPE on [token, head, channel]. The two halves are real and imaginary parts."""
        real, imaginary = np.split(x, 2, axis=-1)
        angles = np.arange(len(x))[:, None, None] * self._frequencies()
        turned = (real + 1j * imaginary) * np.exp(1j * angles)
        return np.concatenate([turned.real, turned.imag], axis=-1)

    def _attention(self, x: np.ndarray, w: Tensors) -> np.ndarray:
        by_head = (len(x), -1, self.head_size)
        q, k, v = (linear(x, w, f"self_attn.{c}_proj").reshape(by_head) for c in "qkv")
        k, v = (np.repeat(z, self.heads // self.kv_heads, axis=1) for z in (k, v))
        scores = np.einsum("thc,shc->hts", self._rotate(q), self._rotate(k)) / self.head_size**0.5
        scores = np.where(np.tri(len(x), dtype=bool), scores, -np.inf)
        pattern = np.exp(scores - scores.max(-1, keepdims=True))
        pattern /= pattern.sum(-1, keepdims=True)
        mixed = np.einsum("hts,shc->thc", pattern, v)
        return linear(mixed.reshape(len(x), -1), w, "self_attn.o_proj")

    def forward(self, tokens: Sequence[int]) -> Tensors:
        outer, values = self._wide(""), {}
        embeddings = outer["model.embed_tokens.weight"]
        x = embeddings[list(tokens)]
        for layer in range(self.layers):
            w = self._wide(f"model.layers.{layer}.")
            x = x + self._attention(rms_norm(x, w["input_layernorm.weight"]), w)
            m = rms_norm(x, w["post_attention_layernorm.weight"])
            gate, up = linear(m, w, "mlp.gate_proj"), linear(m, w, "mlp.up_proj")
            x = x + linear(gate * sigmoid(gate) * up, w, "mlp.down_proj")
            values[f"blocks.{layer}.hook_resid_post"] = x
        head = outer.get("lm_head.weight", embeddings)
        return {**values, "logits": rms_norm(x, outer["model.norm.weight"]) @ head.T}

    def release(self, layout: str) -> Release:
        return {
            "hf": self._hf,
            "hf-2023": self._hf_2023,
            "hf-2026": self._hf_2026,
            "hf-sharded": lambda: replace(self._hf(), shards=3),
            "bin": self._bin,
            "bin-sharded": lambda: replace(self._bin(), shards=2),
            "gguf": self._gguf,
            "gguf-split": lambda: replace(self._gguf(), shards=3),
            "gguf-fused": self._gguf_fused,
        }[layout]()

    def _hf(self) -> Release:
        config = {
            "architectures": ["LlamaForCausalLM"],
            "model_type": "llama",
            "vocab_size": self.vocab,
            "hidden_size": self.width,
            "num_hidden_layers": self.layers,
            "intermediate_size": self.ffn,
            "num_attention_heads": self.heads,
            "num_key_value_heads": self.kv_heads,
            "head_dim": self.head_size,
            "hidden_act": "silu",
            "rms_norm_eps": NORM_EPS,
            "max_position_embeddings": self.context,
            "tie_word_embeddings": self.tied,
            "attention_bias": self.biases,
            "mlp_bias": self.biases,
            "rope_theta": self.rope_theta,
            "rope_scaling": self.rope_scaling,
        }
        return Release("model.safetensors", dict(self.weights), config)

    def _hf_2023(self) -> Release:
        release = self._hf()
        for layer in range(self.layers):
            name = f"model.layers.{layer}.self_attn.rotary_emb.inv_freq"
            release.tensors[name] = self._plain_frequencies().astype(np.float32)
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

    def _hf_2026(self) -> Release:
        release = self._hf()
        release.settings["rope_parameters"] = {
            **(release.settings.pop("rope_scaling") or {}),
            "rope_type": self._scaling_kind(),
            "rope_theta": release.settings.pop("rope_theta"),
        }
        return release

    def _bin(self) -> Release:
        """Unlike safetensors, a state_dict() lists a tied head."""
        release = replace(self._hf(), file_name="pytorch_model.bin")
        release.tensors.setdefault("lm_head.weight", self.weights["model.embed_tokens.weight"])
        return release

    def _interleave(self, rows: np.ndarray) -> np.ndarray:
        """GGUF puts the two rows that RoPE turns together side by side."""
        halves = rows.reshape(-1, 2, self.head_size // 2, *rows.shape[1:])
        return halves.swapaxes(1, 2).reshape(rows.shape)

    def _gguf(self) -> Release:
        tensors = rename(
            {
                name: self._interleave(values) if "q_proj" in name or "k_proj" in name else values
                for name, values in self.weights.items()
            },
            (r"^model\.embed_tokens", "token_embd"),
            (r"^model\.layers", "blk"),
            (r"^model\.norm", "output_norm"),
            (r"^lm_head", "output"),
            (r"input_layernorm", "attn_norm"),
            (r"post_attention_layernorm", "ffn_norm"),
            (r"self_attn\.o_proj", "attn_output"),
            (r"self_attn\.(.)_proj", r"attn_\1"),
            (r"mlp\.(\w+)_proj", r"ffn_\1"),
        )
        settings = {
            "vocab_size": self.vocab,
            "context_length": self.context,
            "embedding_length": self.width,
            "block_count": self.layers,
            "feed_forward_length": self.ffn,
            "attention.head_count": self.heads,
            "attention.head_count_kv": self.kv_heads,
            "attention.key_length": self.head_size,
            "attention.value_length": self.head_size,
            "attention.layer_norm_rms_epsilon": NORM_EPS,
            "rope.dimension_count": self.head_size,
            "rope.freq_base": self.rope_theta,
        }
        if self._scaling_kind() == "llama3":
            divisors = self._plain_frequencies() / self._frequencies()
            tensors["rope_freqs.weight"] = divisors.astype(np.float32)
        elif self._scaling_kind() != "default":
            settings["rope.scaling.type"] = self._scaling_kind()
            settings["rope.scaling.factor"] = float(self.rope_scaling["factor"])
        return Release("model.gguf", tensors, gguf_settings("llama", settings))

    def _gguf_fused(self) -> Release:
        """Biases are fused in even layers and separate in odd ones: both forms are published."""
        release = self._gguf()
        for layer in range(self.layers):
            for part in ("weight", "bias") if self.biases and layer % 2 == 0 else ("weight",):
                pieces = [release.tensors.pop(f"blk.{layer}.attn_{c}.{part}") for c in "qkv"]
                release.tensors[f"blk.{layer}.attn_qkv.{part}"] = np.concatenate(pieces)
        return release
