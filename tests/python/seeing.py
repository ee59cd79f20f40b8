"""A tiny hybrid with a vision tower, a byte vocabulary and a chat template, and images for it."""

import functools
import json
import os
import subprocess
import tempfile
from pathlib import Path

import PIL.Image
from pictures import noise

ROOT = Path(__file__).resolve().parents[2]
MARKS = "<|vision_start|><|image_pad|><|vision_end|>"
PIXELS = (1024, 65536)  # The tests' images keep their sizes, with a token for each 32 by 32.
SIZES = ("--image-pixels", "{},{}".format(*PIXELS))
TOWER = {"depth": 2, "hidden_size": 32, "num_heads": 2, "intermediate_size": 40}

_folder = tempfile.TemporaryDirectory(prefix="gander-seeing-")


@functools.cache
def seeing_dummy():
    """Its layer 0 is recurrent, and its layer 1 attends."""
    config, path = Path(_folder.name) / "sizes.json", Path(_folder.name) / "model.gguf"
    text = json.loads((ROOT / "tests" / "tiny.json").read_text()) | {"partial_rotary_factor": 1.0}
    tower = TOWER | {"num_position_embeddings": 9}
    config.write_text(json.dumps({"text_config": text, "vision_config": tower}))
    program = os.environ.get("GANDER", ROOT / "build" / "gander")
    subprocess.run([program, "dummy", "qwen35", "--config", config, "-o", path], check=True)
    return path


def image_files(folder, *sizes):
    """Saves noise of each width and height, seeded by its index, and gives the --image options."""
    options = []
    for seed, size in enumerate(sizes):
        PIL.Image.fromarray(noise(*size, seed=seed)).save(path := folder / f"image-{seed}.png")
        options += ["--image", path]
    return options
