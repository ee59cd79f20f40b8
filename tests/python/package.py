"""The Python package of this checkout, on the library beside $GANDER, and small models for it."""

import functools
import importlib
import os
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import pytest

if os.environ.get("GANDER_SANITIZED"):
    pytest.skip("Python cannot load a sanitized library", allow_module_level=True)

ROOT = Path(__file__).resolve().parents[2]
PROGRAM = Path(os.environ.get("GANDER", ROOT / "build" / "gander")).resolve()
os.environ["GANDER_LIBRARY"] = str(PROGRAM.with_name("libgander.so"))
gander = importlib.import_module("gander")

ARCHITECTURES = ["llama", "qwen35", "qwen35moe", "deepseek2", "rwkv7", "rwkv6"]
TOKENS = np.array([[72, 101, 108, 108, 111, 44, 32, 103, 111, 111, 115, 101]])

_folder = tempfile.TemporaryDirectory(prefix="gander-dummies-")


@functools.cache
def dummy(architecture):
    path = Path(_folder.name) / f"{architecture}.gguf"
    subprocess.run([PROGRAM, "dummy", architecture, "-o", path], check=True, capture_output=True)
    return path


def load(architecture="qwen35", **options):
    usual = {"device": "cpu", "threads": 1, "precision": "exact", "mla": "latent"}
    return gander.load(dummy(architecture), **{**usual, **options})


def same(a, b):
    np.testing.assert_array_equal(a, b, strict=True)


def close(a, b):
    """Within float32's rounding of the largest value."""
    assert np.shape(a) == np.shape(b)
    np.testing.assert_allclose(a, b, rtol=0, atol=1e-5 * np.abs(b).max())


def program(*arguments, options=True):
    """What the `gander` program prints, with the options that `load` uses."""
    usual = ["--device", "cpu", "--threads", 1, "--precision", "exact", "--mla", "latent"]
    words = [*arguments, *(usual if options else [])]
    return subprocess.check_output([PROGRAM, *map(str, words)], text=True)
