"""Runs `gander inspect` on dummies, and reads the numbers back out of its page."""

import base64
import json
import re
import shutil

import gguf
import numpy as np
import pytest

TOKENS = [int(token) for token in np.random.default_rng(0).integers(0, 256, 24)]


def values_of(grid):
    stored = np.frombuffer(
        base64.b64decode(grid["data"]), {"f32": "<f4", "i32": "<i4", "bf16": "<u2"}[grid["type"]]
    )
    if grid["type"] == "bf16":
        stored = (stored.astype("<u4") << 16).view("<f4")
    return stored.reshape(grid["shape"])


class Inspection:
    def __init__(self, path, process):
        self.path, self.stdout, self.stderr = path, process.stdout, process.stderr
        found = re.search(r'type="application/json">(.*?)</script>', path.read_text(), re.S)
        self.data = json.loads(found[1])
        self.grids = {(grid["name"], grid["layer"]): values_of(grid) for grid in self.data["grids"]}

    def layers(self, name):
        return [layer for found, layer in self.grids if found == name]

    def maps(self, name, layer):
        """[heads, queries, 1 + keys], where the first column sums the keys that are not drawn."""
        triangles, count = self.grids[name, layer], self.data["count"]
        maps = np.zeros((len(triangles), count, count + 1), np.float32)
        maps[(slice(None), *np.tril_indices(count, 1, count + 1))] = triangles
        return maps


def ids(tokens):
    return "--tokens", ",".join(map(str, tokens))


@pytest.fixture(scope="session")
def dummy_of(gander, tmp_path_factory):
    folder = tmp_path_factory.mktemp("dummies")

    def dummy_of(architecture):
        path = folder / f"{architecture}.gguf"
        if not path.exists():
            gander("dummy", architecture, "-t", 1, "-o", path)
        return path

    return dummy_of


@pytest.fixture
def inspect(gander, tmp_path):
    def inspect(model, *options, tokens=TOKENS):
        path = tmp_path / "page.html"
        prompt = ids(tokens) if tokens else ()
        return Inspection(path, gander("inspect", model, *prompt, *options, "-t", 1, "-o", path))

    return inspect


@pytest.fixture
def altered(tmp_path):
    def altered(model, name, factor=1.5, part=...):
        copy = shutil.copy(model, tmp_path / "altered.gguf")
        (tensor,) = (found for found in gguf.GGUFReader(copy, "r+").tensors if found.name == name)
        tensor.data[part] *= factor
        return copy

    return altered
