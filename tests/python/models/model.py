"""What the architectures share."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from pathlib import Path

import gguf
import numpy as np

from .release import Release, Tensors, gguf_type

# F32 arithmetic stays under 1e-11, and noise of 25% on any one weight costs over 1e-6.
BOUND = 1e-9


def nmse(got: np.ndarray, want: np.ndarray) -> float:
    """The squared error, as a share of the expected values' squares."""
    assert got.shape == want.shape
    want = want.astype(np.float64)
    return float(np.sum((got - want) ** 2) / np.sum(want**2))


def sigmoid(x: np.ndarray) -> np.ndarray:
    return 1 / (1 + np.exp(-x))


def silu(x: np.ndarray) -> np.ndarray:
    return x * sigmoid(x)


def softmax(x: np.ndarray) -> np.ndarray:
    powers = np.exp(x - x.max(-1, keepdims=True))
    return powers / powers.sum(-1, keepdims=True)


def rounded_by_gguf(values: np.ndarray, kind: gguf.GGMLQuantizationType) -> np.ndarray:
    return gguf.dequantize(gguf.quantize(values, kind), kind)


class Model(ABC):
    """`weights` are float32, under the names and shapes of the architecture's first release."""

    GGUF_ARCHITECTURE: str
    LAYOUTS: tuple[str, ...]  # The method _a_b() makes the layout "a-b".
    vocab: int

    def __init__(self, seed: int) -> None:
        self.weights: Tensors = {}
        self._random = np.random.RandomState(seed)  # Its stream is frozen, as recordings need.

    def release(self, layout: str) -> Release:
        """The model's tensors and settings in one of LAYOUTS, free to be changed and written."""
        return getattr(self, "_" + layout.replace("-", "_"))()

    @abstractmethod
    def forward(self, tokens: Sequence[int]) -> Tensors:
        """The values that `gander trace` writes, computed in float64."""

    @abstractmethod
    def _is_quantised(self, name: str) -> bool:
        """Whether a quantised GGUF file holds this weight in blocks."""

    def write(self, folder: Path, layout: str, dtype: str = "f32") -> Path:
        """Returns the path to give gander. `dtype` is f32, f16, bf16, or for GGUF q8_0 or q4_0."""
        return self.release(layout).write(folder, dtype)

    def as_stored(self, dtype: str, rounded: Callable = rounded_by_gguf) -> "Model":
        """A copy with the weights that a file of this dtype holds."""
        stored = copy.deepcopy(self)
        for name, values in self.weights.items():
            if self._is_quantised(name):
                stored.weights[name] = self._stored(name, values, dtype, rounded)
        return stored

    def _stored(self, name: str, values: np.ndarray, dtype: str, rounded: Callable) -> np.ndarray:
        return rounded(np.ascontiguousarray(values), gguf_type(values, dtype))

    def tokens(self, count: int) -> list[int]:
        """Arbitrary ids that are the same every time."""
        return np.random.RandomState(count).randint(self.vocab, size=count).tolist()

    def _draw(self, name: str, *shape: int, mean: float = 0, spread: float = 1) -> None:
        """Adds a weight that F16 and BF16 both hold exactly, so that one reference serves all."""
        values = np.round(self._random.normal(mean, spread, shape) * 2**14) / 2**14
        bits = values.astype(np.float32).view(np.uint32) & np.uint32(0xFFFF0000)
        self.weights[name] = bits.view(np.float32)

    def _wide(self, prefix: str) -> Tensors:
        """The weights under `prefix` in float64, by the rest of their names."""
        return {
            name.removeprefix(prefix): values.astype(np.float64)
            for name, values in self.weights.items()
            if name.startswith(prefix)
        }
