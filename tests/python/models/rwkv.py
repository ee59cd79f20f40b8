"""What RWKV-6 and RWKV-7 share, with BlinkDL's names for the weights."""

from abc import abstractmethod
from collections.abc import Sequence

import numpy as np

from .model import Model
from .release import Release, Tensors, gguf_settings, rename

NORM_EPS = 1e-5


def normalise(x: np.ndarray, eps: float) -> np.ndarray:
    return (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + eps)


def layer_norm(x: np.ndarray, w: Tensors, name: str) -> np.ndarray:
    return normalise(x, NORM_EPS) * w[f"{name}.weight"] + w[f"{name}.bias"]


def group_norm(heads: np.ndarray, w: Tensors, eps: float) -> np.ndarray:
    return normalise(heads, eps).reshape(len(heads), -1) * w["ln_x.weight"] + w["ln_x.bias"]


def first_state(w: Tensors, heads: int, size: int) -> np.ndarray:
    """[head, key, value]: zeros, or what state tuning trained, which is [head, value, key]."""
    return w.get("time_state", np.zeros((heads, size, size))).swapaxes(1, 2)


def shift_mix(x: np.ndarray, mix: np.ndarray) -> np.ndarray:
    """`mix` is one vector, or one for each token."""
    previous = np.vstack([np.zeros_like(x[0]), x[:-1]])
    return x + mix.reshape(-1, x.shape[-1]) * (previous - x)


def squared_relu_ffn(x: np.ndarray, w: Tensors) -> np.ndarray:
    return np.maximum(x @ w["key.weight"].T, 0) ** 2 @ w["value.weight"].T


def with_hf_names(tensors: Tensors, first_norm: str, prefix: str) -> Tensors:
    """The names that transformers gave RWKV-4, which later releases kept."""
    return rename(
        tensors,
        (r"^emb", "embeddings"),
        (r"^blocks\.0\.ln0", first_norm),
        (r"\.att\.", ".attention."),
        (r"\.ffn\.", ".feed_forward."),
        (r"^(?!head)", prefix),
    )


class Rwkv(Model):
    """A subclass sets its own sizes first, since __init__ draws."""

    def __init__(
        self,
        seed: int = 0,
        vocab: int = 320,
        width: int = 128,
        layers: int = 3,
        head_size: int = 64,
        ffn: int = 192,
    ) -> None:
        super().__init__(seed)
        self.vocab, self.width, self.layers, self.ffn = vocab, width, layers, ffn
        self.head_size, self.heads = head_size, width // head_size
        self._draw("emb.weight", vocab, width, spread=0.01)  # Tiny, so that ln0's epsilon matters.
        self._draw_norm("blocks.0.ln0")
        for layer in range(layers):
            block = f"blocks.{layer}"
            for norm in ("ln1", "ln2", "att.ln_x"):
                self._draw_norm(f"{block}.{norm}")
            self._draw_block(block, layer)
            self._draw(f"{block}.ffn.key.weight", ffn, width, spread=width**-0.5)
            self._draw(f"{block}.ffn.value.weight", width, ffn, spread=0.7 * ffn**-0.5)
        self._draw_norm("ln_out")
        self._draw("head.weight", vocab, width, spread=2 * width**-0.5)

    @abstractmethod
    def _draw_block(self, block: str, layer: int) -> None: ...

    @abstractmethod
    def _time_mix(self, x: np.ndarray, w: Tensors, carried: Tensors) -> np.ndarray:
        """Leaves the last "state" [head, key, value] in `carried`, which later layers get too."""

    @abstractmethod
    def _channel_mix(self, x: np.ndarray, w: Tensors) -> np.ndarray: ...

    def _draw_norm(self, name: str) -> None:
        self._draw(f"{name}.weight", self.width, mean=1, spread=0.25)
        self._draw(f"{name}.bias", self.width, spread=0.25)

    def _is_quantised(self, name: str) -> bool:
        return name.endswith(".weight")

    def forward(self, tokens: Sequence[int]) -> Tensors:
        outer, values, carried = self._wide(""), {}, {}
        x = layer_norm(outer["emb.weight"][list(tokens)], outer, "blocks.0.ln0")
        for layer in range(self.layers):
            w, att, ffn = (self._wide(f"blocks.{layer}.{part}") for part in ("", "att.", "ffn."))
            x = x + self._time_mix(layer_norm(x, w, "ln1"), att, carried)
            x = x + self._channel_mix(layer_norm(x, w, "ln2"), ffn)
            values[f"blocks.{layer}.hook_resid_post"] = x
            values[f"state.{layer}"] = carried.pop("state")
        return {**values, "logits": layer_norm(x, outer, "ln_out") @ outer["head.weight"].T}

    def _pth(self) -> Release:
        return Release("model.pth", dict(self.weights))

    def _config(self, class_name: str, **settings) -> dict:
        return {
            "architectures": [class_name],
            "model_type": self.GGUF_ARCHITECTURE,
            "vocab_size": self.vocab,
            "hidden_size": self.width,
            "num_hidden_layers": self.layers,
            "intermediate_size": self.ffn,
            "tie_word_embeddings": False,
            **settings,
        }

    def _as_gguf(self, tensors: Tensors, keys: dict) -> Release:
        tensors = rename(
            tensors,
            (r"^emb", "token_embd"),
            (r"^blocks\.0\.ln0", "token_embd_norm"),
            (r"^blocks", "blk"),
            (r"^ln_out", "output_norm"),
            (r"^head", "output"),
            (r"\.ln1", ".attn_norm"),
            (r"\.ln2", ".attn_norm_2"),
            (r"\.ln_x", ".ln"),
            (r"\.att\.", ".time_mix_"),
            (r"\.ffn\.", ".channel_mix_"),
            (r"(?<!\.weight)(?<!\.bias)$", ".weight"),
        )
        keys = {
            "context_length": 1048576,
            "embedding_length": self.width,
            "block_count": self.layers,
            "feed_forward_length": self.ffn,
            "wkv.head_size": self.head_size,
            "attention.head_count": 0,
            "attention.layer_norm_epsilon": NORM_EPS,
            **keys,
        }
        return Release("model.gguf", tensors, gguf_settings(self.GGUF_ARCHITECTURE, keys))
