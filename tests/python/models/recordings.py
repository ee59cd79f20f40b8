"""The models whose logits, from other implementations, are kept in tests/recorded."""

from pathlib import Path

from .llama import LINEAR, LLAMA3, Llama
from .model import Model
from .rwkv7 import Rwkv7

FOLDER = Path(__file__).parents[2] / "recorded"
N_TOKENS = 24

MODELS: dict[str, Model] = {
    "llama": Llama(vocab=48, width=96, heads=6, kv_heads=2, head_size=24),
    "llama-linear-biases": Llama(vocab=48, rope_scaling=LINEAR, biases=True),
    "llama-llama3-tied": Llama(vocab=48, rope_scaling=LLAMA3, tied=True),
    "rwkv7": Rwkv7(vocab=48),
    "rwkv7-head-32": Rwkv7(vocab=48, head_size=32),
}
