"""Small random models: written in every published layout, and run in NumPy as a reference."""

from .llama import LINEAR, LLAMA3, Llama
from .model import Model, nmse
from .release import Blocks, Release, dense_view
from .rwkv7 import Rwkv7

__all__ = ["LINEAR", "LLAMA3", "Blocks", "Llama", "Model", "Release", "Rwkv7", "dense_view", "nmse"]
