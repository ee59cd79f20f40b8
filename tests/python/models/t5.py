"""T5: an encoder and a decoder, with a bias by distance in place of RoPE."""

from collections.abc import Sequence

import numpy as np

from .model import Model, softmax
from .release import Release, Tensors, gguf_settings, rename

START = 0


def buckets_of(offsets: np.ndarray, count: int, farthest: int, both_ways: bool) -> np.ndarray:
    """`offsets` are keys' positions less their queries'. Whole numbers alone decide each bucket."""
    if both_ways:
        return buckets_of(-abs(offsets), count // 2, farthest, False) + (offsets > 0) * (count // 2)
    exact = count // 2
    steps = count - exact

    def bucket(n: int) -> int:
        reached = (n**steps * exact**i >= farthest**i * exact**steps for i in range(1, steps))
        return n if n < exact else exact + sum(reached)

    distances = np.maximum(-offsets, 0)
    return np.array([bucket(n) for n in range(distances.max() + 1)])[distances]


class T5(Model):
    GGUF_ARCHITECTURE = "t5"
    LAYOUTS = ("hf", "bin", "gguf")

    def __init__(
        self,
        seed: int = 0,
        vocab: int = 96,
        layers: tuple[int, int] = (2, 2),
        gated: bool = True,
        tied: bool = False,
        buckets: int = 32,
        farthest: int = 128,
    ) -> None:
        super().__init__(seed)
        self.vocab, self.gated, self.tied = vocab, gated, tied
        self.buckets, self.farthest = buckets, farthest
        self.layers = dict(zip(("encoder", "decoder"), layers, strict=True))
        self.width, self.heads, self.head_size, self.hidden = 64, 3, 32, 96
        self._draw("shared.weight", vocab, self.width)
        if not tied:
            self._matrix("lm_head", vocab, self.width)
        for stack, count in self.layers.items():
            self._draw(self._bias_name(stack), buckets, self.heads)
            self._gain(f"{stack}.final_layer_norm")
            for layer in range(count):
                self._draw_layer(f"{stack}.block.{layer}.layer.", self._mixers(stack))

    @staticmethod
    def _mixers(stack: str) -> list[str]:
        return ["SelfAttention", "EncDecAttention"][: 1 + (stack == "decoder")]

    @staticmethod
    def _bias_name(stack: str) -> str:
        return f"{stack}.block.0.layer.0.SelfAttention.relative_attention_bias.weight"

    def _matrix(self, name: str, rows: int, columns: int, spread: float = 1) -> None:
        self._draw(f"{name}.weight", rows, columns, spread=spread / columns**0.5)

    def _gain(self, name: str) -> None:
        self._draw(f"{name}.weight", self.width, mean=1, spread=0.2)

    def _draw_layer(self, prefix: str, mixers: list[str]) -> None:
        inner = self.heads * self.head_size
        for i, mixer in enumerate(mixers):
            self._gain(f"{prefix}{i}.layer_norm")
            for name, spread in (("q", self.head_size**-0.5), ("k", 1), ("v", 1)):
                self._matrix(f"{prefix}{i}.{mixer}.{name}", inner, self.width, spread)
            self._matrix(f"{prefix}{i}.{mixer}.o", self.width, inner)
        prefix += f"{len(mixers)}."
        self._gain(f"{prefix}layer_norm")
        for name in ("wi_0", "wi_1") if self.gated else ("wi",):
            self._matrix(f"{prefix}DenseReluDense.{name}", self.hidden, self.width)
        self._matrix(f"{prefix}DenseReluDense.wo", self.width, self.hidden)

    def _is_quantised(self, name: str) -> bool:
        return self.weights[name].ndim == 2 and "relative" not in name

    def _hf(self, file: str = "model.safetensors") -> Release:
        settings = {
            "model_type": "t5",
            "architectures": ["T5ForConditionalGeneration"],
            "vocab_size": self.vocab,
            "d_model": self.width,
            "d_ff": self.hidden,
            "d_kv": self.head_size,
            "num_heads": self.heads,
            "num_layers": self.layers["encoder"],
            "num_decoder_layers": self.layers["decoder"],
            "relative_attention_num_buckets": self.buckets,
            "relative_attention_max_distance": self.farthest,
            "decoder_start_token_id": START,
        }
        settings |= {"feed_forward_proj": "gated-gelu"} if self.gated else {}
        settings |= {} if self.tied else {"tie_word_embeddings": False}
        return Release(file, dict(self.weights), settings)

    def _bin(self) -> Release:
        """With the copies and the dead bias that old checkpoints have."""
        release = self._hf("pytorch_model.bin")
        for stack in self.layers:
            release.tensors[f"{stack}.embed_tokens.weight"] = self.weights["shared.weight"]
        release.tensors.setdefault("lm_head.weight", self.weights["shared.weight"])
        dead = "decoder.block.0.layer.1.EncDecAttention.relative_attention_bias.weight"
        release.tensors[dead] = self.weights[self._bias_name("encoder")]
        return release

    def _gguf(self) -> Release:
        tensors = rename(
            self.weights,
            (r"^shared", "token_embd"),
            (r"^lm_head", "output"),
            (r"final_layer_norm", "output_norm"),
            (r"layer\.0\.SelfAttention\.relative_attention_bias", "attn_rel_b"),
            (r"layer\.0\.layer_norm", "attn_norm"),
            (r"layer\.0\.SelfAttention\.", "attn_"),
            (r"(decoder.*)layer\.1\.layer_norm", r"\1cross_attn_norm"),
            (r"layer\.1\.EncDecAttention\.", "cross_attn_"),
            (r"layer\.\d\.layer_norm", "ffn_norm"),
            (r"layer\.\d\.DenseReluDense\.wi_0", "ffn_gate"),
            (r"layer\.\d\.DenseReluDense\.wi(_1)?", "ffn_up"),
            (r"layer\.\d\.DenseReluDense\.wo", "ffn_down"),
            (r"^(enc|dec)oder", r"\1"),
            (r"\.block\.", ".blk."),
        )
        settings = {
            "context_length": 512,
            "embedding_length": self.width,
            "feed_forward_length": self.hidden,
            "block_count": self.layers["encoder"],
            "decoder_block_count": self.layers["decoder"],
            "attention.head_count": self.heads,
            "attention.key_length": self.head_size,
            "attention.layer_norm_rms_epsilon": 1e-6,
            "attention.relative_buckets_count": self.buckets,
        }
        if self.farthest != 128:
            settings["attention.relative_max_distance"] = self.farthest
        return Release("model.gguf", tensors, gguf_settings("t5", settings))

    def split(self, tokens: Sequence[int]) -> tuple[list[int], list[int]]:
        """Makes a prompt and a decoder's input of one list of ids."""
        half = len(tokens) // 2
        return list(tokens[:half]), [START, *tokens[half + 1 :]]

    def forward(self, tokens: Sequence[int]) -> Tensors:
        """The decoder's logits, and some hook points of both stacks, for `split(tokens)`."""
        source, reply = self.split(tokens)
        seen: Tensors = {}
        last = self._stack("decoder", reply, self._stack("encoder", source, None, seen), seen)
        w = self._wide("")
        head = w["shared.weight"] / self.width**0.5 if self.tied else w["lm_head.weight"]
        return seen | {"logits": last @ head.T}

    def _stack(
        self, stack: str, tokens: list[int], memory: np.ndarray | None, seen: Tensors
    ) -> np.ndarray:
        def norm(x: np.ndarray, gain: np.ndarray) -> np.ndarray:
            return x / np.sqrt(np.mean(x * x, -1, keepdims=True) + 1e-6) * gain

        def attend(
            point: str, w: Tensors, x: np.ndarray, over: np.ndarray, bias: np.ndarray | float
        ) -> np.ndarray:
            q, k, v = (
                (rows @ w[f"{name}.weight"].T).reshape(len(rows), self.heads, -1)
                for name, rows in (("q", x), ("k", over), ("v", over))
            )
            pattern = seen[f"{point}.hook_pattern"] = softmax(
                np.einsum("qhd,khd->hqk", q, k) + bias
            )
            return np.einsum("hqk,khd->qhd", pattern, v).reshape(len(x), -1) @ w["o.weight"].T

        whole = self._wide("")
        offsets = np.arange(len(tokens)) - np.arange(len(tokens))[:, None]
        chosen = buckets_of(offsets, self.buckets, self.farthest, memory is None)
        bias = whole[self._bias_name(stack)][chosen].transpose(2, 0, 1)
        bias = bias if memory is None else np.where(offsets > 0, -np.inf, bias)
        x = whole["shared.weight"][tokens]
        for layer in range(self.layers[stack]):
            at, point = f"{stack}.block.{layer}.layer.", f"{stack}.{layer}"
            u = norm(x, whole[f"{at}0.layer_norm.weight"])
            x = x + attend(f"{point}.attn", self._wide(f"{at}0.SelfAttention."), u, u, bias)
            if memory is not None:
                u, w = (
                    norm(x, whole[f"{at}1.layer_norm.weight"]),
                    self._wide(f"{at}1.EncDecAttention."),
                )
                x = x + attend(f"{point}.cross_attn", w, u, memory, 0)
            at += f"{len(self._mixers(stack))}."
            u, w = norm(x, whole[f"{at}layer_norm.weight"]), self._wide(f"{at}DenseReluDense.")
            if self.gated:
                g = u @ w["wi_0.weight"].T
                gelu = g * (1 + np.tanh((2 / np.pi) ** 0.5 * (g + 0.044715 * g**3))) / 2
                hidden = gelu * (u @ w["wi_1.weight"].T)
            else:
                hidden = np.maximum(u @ w["wi.weight"].T, 0)
            x = seen[f"{point}.hook_resid_post"] = x + hidden @ w["wo.weight"].T
        return norm(x, whole[f"{stack}.final_layer_norm.weight"])
