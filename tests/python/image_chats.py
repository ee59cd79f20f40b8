"""A model that chats about images, and small images for it."""

import base64
import io
import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

SIDE = 64  # Of the usual image, which is 4 tokens.
MARKS = "<|vision_start|><|image_pad|><|vision_end|>"


@pytest.fixture(scope="session")
def seer(gander, tmp_path_factory):
    """Arguments for a hybrid whose ids are bytes, with a tower in the mmproj file beside it."""
    sizes = json.loads((Path(__file__).parents[1] / "tiny.json").read_text())
    tower = {"depth": 2, "hidden_size": 32, "num_heads": 2, "intermediate_size": 32}
    config = tmp_path_factory.mktemp("sizes") / "config.json"
    config.write_text(
        json.dumps(sizes | {"vision_config": tower, "max_position_embeddings": 1 << 15})
    )
    path = tmp_path_factory.mktemp("seer") / "seer.gguf"
    gander("dummy", "qwen35", "--config", config, "-o", path)
    return path, "--image-pixels", "1024,65536", "--threads", 1


def picture(seed, width=SIDE, height=SIDE, format="PNG"):
    """The bytes of a file of noise."""
    pixels = np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8)
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, format)
    return file.getvalue()


def data_url(file):
    return "data:image/png;base64," + base64.b64encode(file).decode()


def image_url(file):
    """A part of chat completions."""
    return {"type": "image_url", "image_url": {"url": data_url(file)}}


def input_image(file):
    """A part of responses."""
    return {"type": "input_image", "image_url": data_url(file), "detail": "auto"}


def image_block(file):
    """A block of Anthropic's messages."""
    data = base64.b64encode(file).decode()
    return {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": data}}


def user(*parts):
    content = [{"type": "text", "text": p} if isinstance(p, str) else p for p in parts]
    return {"role": "user", "content": content}
