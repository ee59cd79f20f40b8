"""gander as a driver of TransformerLens 4, whose own cache and tools then work on its models.

>>> bridge = gander.lens.boot("HuggingFaceTB/SmolLM2-135M-Instruct", type="q8_0")
>>> logits, cache = bridge.run_with_cache("The capital of France is")
"""

import os
from importlib.util import find_spec
from typing import Any

if find_spec("transformer_lens") is None:
    raise ImportError('gander.lens needs TransformerLens; pip install "gander-llm[lens]"')

from gander.lens._bridge import Bridge
from gander.lens._driver import Driver
from gander.model import load

__all__ = ["Bridge", "Driver", "boot"]


def boot(name: str | os.PathLike[str], **options: Any) -> Bridge:
    """Loads a model as `gander.load` does, in place of `TransformerBridge.boot_transformers`."""
    return Bridge(Driver(load(name, tensors="torch", **options)))
