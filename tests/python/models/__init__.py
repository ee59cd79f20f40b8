"""Small random models: written in every published layout, and run in NumPy as a reference."""

from .llama import LINEAR, LLAMA3, Llama
from .model import Model, nmse
from .release import Release
from .rwkv7 import Rwkv7

__all__ = ["LINEAR", "LLAMA3", "Llama", "Model", "Release", "Rwkv7", "nmse"]
