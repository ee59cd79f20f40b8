"""RWKV-7 "Goose" (arXiv:2503.14456), with BlinkDL's names for the weights."""

import re
from collections.abc import Sequence

import numpy as np

from .model import Model, sigmoid
from .release import Release, Tensors, gguf_settings, rename

MIXES = "rwkvag"
NORM_EPS = 1e-5


def normalise(x: np.ndarray, eps: float) -> np.ndarray:
    return (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + eps)


def layer_norm(x: np.ndarray, w: Tensors, name: str) -> np.ndarray:
    return normalise(x, NORM_EPS) * w[f"{name}.weight"] + w[f"{name}.bias"]


def shift_mix(x: np.ndarray, mix: np.ndarray) -> np.ndarray:
    previous = np.vstack([np.zeros_like(x[0]), x[:-1]])
    return x + mix.ravel() * (previous - x)


def transpose_low_rank(tensors: Tensors) -> Tensors:
    return {n: v.T if re.search(r"\.[wavg][12]$", n) else v for n, v in tensors.items()}


def flatten(tensors: Tensors, pattern: str) -> Tensors:
    return {n: v.ravel() if re.search(pattern, n) else v for n, v in tensors.items()}


class Rwkv7(Model):
    """`ranks` are those of the w, a, v and g pairs.

    No file states `group_norm_eps`. It is 64e-5 for a .pth or GGUF file, and head_size * 1e-5 for a
    Hugging Face folder, so it matters only where heads are not of 64 channels.
    """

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
        seed: int = 0,
        vocab: int = 320,
        width: int = 128,
        layers: int = 3,
        head_size: int = 64,
        ffn: int = 192,
        ranks: tuple[int, int, int, int] = (32, 24, 16, 40),
        group_norm_eps: float = 64e-5,
    ) -> None:
        super().__init__(seed)
        self.vocab, self.width, self.layers, self.ffn = vocab, width, layers, ffn
        self.head_size, self.heads = head_size, width // head_size
        self.ranks = dict(zip("wavg", ranks, strict=True))
        self.group_norm_eps = group_norm_eps
        self._draw("emb.weight", vocab, width, spread=0.01)  # Tiny, so that ln0's epsilon matters.
        self._draw_norm("blocks.0.ln0")
        for layer in range(layers):
            self._draw_block(layer)
        self._draw_norm("ln_out")
        self._draw("head.weight", vocab, width, spread=2 * width**-0.5)

    def _draw_norm(self, name: str) -> None:
        self._draw(f"{name}.weight", self.width, mean=1, spread=0.25)
        self._draw(f"{name}.bias", self.width, spread=0.25)

    def _draw_block(self, layer: int) -> None:
        width, block = self.width, f"blocks.{layer}"
        for norm in ("ln1", "ln2", "att.ln_x"):
            self._draw_norm(f"{block}.{norm}")
        for vector in (*(f"att.x_{c}" for c in MIXES), "att.k_k", "att.k_a", "ffn.x_k"):
            self._draw(f"{block}.{vector}", 1, 1, width, mean=0.5, spread=0.3)
        for c, rank in self.ranks.items():
            if c == "v" and layer == 0:
                continue
            if c != "g":
                self._draw(f"{block}.att.{c}0", 1, 1, width, mean=-2 if c == "w" else 0)
            self._draw(f"{block}.att.{c}1", width, rank, spread=width**-0.5)
            self._draw(f"{block}.att.{c}2", rank, width, spread=rank**-0.5)
        self._draw(f"{block}.att.r_k", self.heads, self.head_size, spread=self.head_size**-0.5)
        for matrix in ("receptance", "key", "value", "output"):
            self._draw(f"{block}.att.{matrix}.weight", width, width, spread=width**-0.5)
        self._draw(f"{block}.ffn.key.weight", self.ffn, width, spread=width**-0.5)
        self._draw(f"{block}.ffn.value.weight", width, self.ffn, spread=0.7 * self.ffn**-0.5)

    def _is_quantised(self, name: str) -> bool:
        return name.endswith(".weight")

    def forward(self, tokens: Sequence[int]) -> Tensors:
        outer, values, v_first = self._wide(""), {}, None
        x = layer_norm(outer["emb.weight"][list(tokens)], outer, "blocks.0.ln0")
        for layer in range(self.layers):
            w, att = self._wide(f"blocks.{layer}."), self._wide(f"blocks.{layer}.att.")
            out, v_first, state = self._time_mix(layer_norm(x, w, "ln1"), att, v_first)
            x = x + out
            hidden = shift_mix(layer_norm(x, w, "ln2"), w["ffn.x_k"]) @ w["ffn.key.weight"].T
            x = x + np.maximum(hidden, 0) ** 2 @ w["ffn.value.weight"].T
            values[f"blocks.{layer}.hook_resid_post"] = x
            values[f"state.{layer}"] = state
        return {**values, "logits": layer_norm(x, outer, "ln_out") @ outer["head.weight"].T}

    def _time_mix(self, x: np.ndarray, w: Tensors, v_first: np.ndarray | None):
        """Returns the output, the first layer's values, and the last state [head, key, value]."""
        m = {c: shift_mix(x, w[f"x_{c}"]) for c in MIXES}
        r = m["r"] @ w["receptance.weight"].T
        k = m["k"] @ w["key.weight"].T
        v = m["v"] @ w["value.weight"].T
        speed = sigmoid(w["w0"].ravel() + np.tanh(m["w"] @ w["w1"]) @ w["w2"])
        decay = np.exp(-np.exp(-0.5) * speed)
        rate = sigmoid(w["a0"].ravel() + m["a"] @ w["a1"] @ w["a2"])
        gate = sigmoid(m["g"] @ w["g1"]) @ w["g2"]
        removal = k * w["k_k"].ravel()
        k = k * (1 + (rate - 1) * w["k_a"].ravel())
        if v_first is None:
            v_first = v
        else:
            v = v + (v_first - v) * sigmoid(w["v0"].ravel() + m["v"] @ w["v1"] @ w["v2"])

        by_head = (len(x), self.heads, self.head_size)
        r, k, v, decay, rate, removal = (
            z.reshape(by_head) for z in (r, k, v, decay, rate, removal)
        )
        removal = removal / np.maximum(np.linalg.norm(removal, axis=-1, keepdims=True), 1e-12)
        state, y = np.zeros((self.heads, self.head_size, self.head_size)), np.empty(by_head)
        for t in range(len(x)):
            recalled = np.einsum("hk,hkv->hv", removal[t], state)
            state = (
                decay[t, :, :, None] * state
                - np.einsum("hk,hv->hkv", removal[t] * rate[t], recalled)
                + np.einsum("hk,hv->hkv", k[t], v[t])
            )
            y[t] = np.einsum("hk,hkv->hv", r[t], state)

        y = normalise(y, self.group_norm_eps).reshape(x.shape) * w["ln_x.weight"] + w["ln_x.bias"]
        bonus = np.sum(r * k * w["r_k"], axis=-1, keepdims=True) * v
        return ((y + bonus.reshape(x.shape)) * gate) @ w["output.weight"].T, v_first, state

    def release(self, layout: str) -> Release:
        return {
            "pth": lambda: Release("model.pth", dict(self.weights)),
            "pth-dead-pair": lambda: Release("model.pth", self._with_dead_pair()),
            "fla": lambda: self._fla(dict(self.weights)),
            "fla-fused": lambda: self._fla(self._with_fused_mixes(dict(self.weights), (6, -1))),
            "hf-early": self._hf_early,
            "hf-2026": self._hf_2026,
            "web-rwkv": lambda: Release("model.st", transpose_low_rank(self._with_dead_pair())),
            "gguf": self._gguf,
        }[layout]()

    def _with_dead_pair(self) -> Tensors:
        """Layer 0 has no use for a value pair. llama.cpp fills the gap with the `a` pair."""
        dead = {f"blocks.0.att.v{i}": self.weights[f"blocks.0.att.a{i}"] for i in range(3)}
        return self.weights | dead

    def _with_fused_mixes(self, tensors: Tensors, shape: tuple[int, ...]) -> Tensors:
        for layer in range(self.layers):
            mixes = [tensors.pop(f"blocks.{layer}.att.x_{c}") for c in MIXES]
            tensors[f"blocks.{layer}.att.x_x"] = np.stack(mixes).reshape(shape)
        return tensors

    def _config(self, architecture: str, **settings) -> dict:
        return {
            "architectures": [architecture],
            "model_type": "rwkv7",
            "vocab_size": self.vocab,
            "hidden_size": self.width,
            "num_hidden_layers": self.layers,
            "intermediate_size": self.ffn,
            "tie_word_embeddings": False,
            **settings,
        }

    def _ranks(self, pattern: str, *names: str) -> dict[str, int]:
        return {pattern.format(n): rank for n, rank in zip(names, self.ranks.values(), strict=True)}

    def _fla(self, tensors: Tensors) -> Release:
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
        tensors = rename(
            self.weights,
            (r"^emb", "embeddings"),
            (r"^blocks\.0\.ln0", "pre_ln"),
            (r"\.att\.", ".attention."),
            (r"\.ffn\.", ".feed_forward."),
            (r"^(?!head)", "model."),
        )
        ranks = self._ranks("lora_rank_{}", "decay", "iclr", "value_residual_mix", "gate")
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
        tensors = self._with_fused_mixes(self._with_dead_pair(), (6, 1, 1, -1))
        tensors = rename(
            flatten(transpose_low_rank(tensors), r"\.([wav]0|k_k|k_a|r_k|ffn\.x_k)$"),
            (r"^emb", "token_embd"),
            (r"^blocks\.0\.ln0", "token_embd_norm"),
            (r"^blocks", "blk"),
            (r"^ln_out", "output_norm"),
            (r"^head", "output"),
            (r"\.ln1", ".attn_norm"),
            (r"\.ln2", ".attn_norm_2"),
            (r"\.ln_x", ".ln"),
            (r"\.x_x", ".lerp_fused"),
            (r"\.x_k", ".lerp_k"),
            (r"\.att\.", ".time_mix_"),
            (r"\.ffn\.", ".channel_mix_"),
            (r"(?<!\.weight)(?<!\.bias)$", ".weight"),
        )
        settings = {
            "context_length": 1048576,
            "embedding_length": self.width,
            "block_count": self.layers,
            "feed_forward_length": self.ffn,
            "wkv.head_size": self.head_size,
            "attention.head_count": 0,
            "attention.layer_norm_epsilon": NORM_EPS,
            **self._ranks("attention.{}_lora_rank", "decay", "iclr", "value_residual_mix", "gate"),
        }
        return Release("model.gguf", tensors, gguf_settings("rwkv7", settings))
