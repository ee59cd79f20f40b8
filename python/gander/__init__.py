"""Recurrent, hybrid and latent-attention language models, with hooks on everything.

>>> model = gander.load("HuggingFaceTB/SmolLM2-135M-Instruct")
>>> model.generate("The capital of France is", max_new_tokens=5)
>>> logits, cache = model.run_with_cache("The capital of France is")
"""

from gander import _ffi
from gander._core import Config, Piece, Usage
from gander.cache import ActivationCache
from gander.chat import Delta, Reply, ToolCall
from gander.errors import (
    ArgumentError,
    ContextError,
    DeviceError,
    Error,
    FileError,
    FormatError,
    NetworkError,
    NotFiniteError,
    NotFoundError,
    OutOfMemoryError,
    StateError,
    UnsupportedError,
)
from gander.generation import Completion
from gander.hooks import HookPoint, Select, get_act_name
from gander.image import Image, ImagePlace
from gander.model import Model, load
from gander.state import State
from gander.tokenizer import PADDING, Tokenizer

__version__ = _ffi.from_c(_ffi.lib.gander_version())

__all__ = [
    "PADDING",
    "ActivationCache",
    "ArgumentError",
    "Completion",
    "Config",
    "ContextError",
    "Delta",
    "DeviceError",
    "Error",
    "FileError",
    "FormatError",
    "HookPoint",
    "Image",
    "ImagePlace",
    "Model",
    "NetworkError",
    "NotFiniteError",
    "NotFoundError",
    "OutOfMemoryError",
    "Piece",
    "Reply",
    "Select",
    "State",
    "StateError",
    "Tokenizer",
    "ToolCall",
    "UnsupportedError",
    "Usage",
    "get_act_name",
    "load",
]
