"""Fixtures for driving the `gander` program: $GANDER, or else build/gander."""

import importlib.util
import os
import signal
import subprocess
import tempfile
import urllib.request
from pathlib import Path

import gguf
import numpy as np
import pytest
from chromium import browser  # noqa: F401
from image_chats import seer  # noqa: F401
from inspection import altered, dummy_of, inspect  # noqa: F401
from lavapipe import bounded, debian, newer, newer_folder, watched  # noqa: F401
from mock_hub import MockHub
from safetensors.numpy import load_file
from serving import recurrent, serve, server, thinker  # noqa: F401

from models import BOUND, Model, nmse

ROOT = Path(__file__).resolve().parents[2]
TINY = ROOT / "tests" / "tiny.json"  # Sizes that suit a dummy of any architecture.
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
N_TOKENS = 70  # More than a block of keys, and not a whole number of tiles.


class Gander:
    def __init__(self, path):
        self.path = path

    def environment(self, env=None):
        merged = {**os.environ, **(env or {})}
        return {name: str(value) for name, value in merged.items() if value is not None}

    def __call__(self, *args, env=None, status=0, stdin=None, **popen):
        """Runs a command and checks its exit status, unless `status` is None."""
        run = subprocess.run(
            [self.path, *map(str, args)],
            env=self.environment(env),
            input=stdin or "",
            capture_output=True,
            encoding="utf-8",
            timeout=600,
            **popen,
        )
        assert status is None or run.returncode == status, run.stderr
        return run

    def bytes(self, *args, env=None):
        """Standard output, with no decoding and no change of line ends."""
        return subprocess.check_output([self.path, *map(str, args)], env=self.environment(env))

    def fails(self, *args, **options):
        """Expects a failure that takes exactly one line, and returns the line."""
        lines = self(*args, status=1, **options).stderr.splitlines()
        assert len(lines) == 1 and lines[0].startswith("gander: "), lines
        return lines[0]

    def trace(self, model, tokens, *options, env=None):
        with tempfile.TemporaryDirectory() as folder:
            out = Path(folder) / "trace.safetensors"
            ids = ",".join(map(str, tokens))
            self("trace", model, "--tokens", ids, *options, "-o", out, env=env)
            return load_file(out)

    def _codec(self, direction, kind, array):
        command = [self.path.parent / "tests" / "c" / "check_codec", direction, str(int(kind))]
        return subprocess.check_output(command, input=array.tobytes())

    def decode(self, blocks, kind):
        return np.frombuffer(self._codec("decode", kind, blocks), np.float32)

    def rounded(self, values, kind):
        """Encodes float32 values with gander, and decodes them with the gguf package."""
        blocks = np.frombuffer(self._codec("encode", kind, values), np.uint8)
        return gguf.dequantize(blocks, kind).reshape(values.shape)

    def isas(self):
        return self("devices").stdout.split("isa:")[1].splitlines()[0].split()


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """`make test` needs no browser, GPU driver or emulator, so it leaves out whatever uses one."""
    for item in items:
        if {"browser", "card", "debian", "newer"} & set(item.fixturenames):
            item.add_marker("extended")


@pytest.fixture(scope="session", autouse=True)
def ctrl_c():
    """A shell starts its background jobs with Ctrl-C ignored, and tests send it."""
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(scope="session")
def gander():
    return Gander(Path(os.environ.get("GANDER", ROOT / "build" / "gander")).resolve())


@pytest.fixture
def check(gander):
    """Asserts that both devices compute from the file at `path` what `model` does."""

    def check(model: Model, path: Path, *options) -> None:
        tokens = model.tokens(N_TOKENS)
        expected = model.forward(tokens)
        options = (*options, "--precision", "exact", "--hook", "*.hook_resid_post")
        for device in ("ref", "cpu"):
            got = gander.trace(path, tokens, "--device", device, *options)
            for name, want in expected.items():
                assert nmse(got[name], want) < BOUND, f"{name} on {device}"

    return check


@pytest.fixture
def refuses(gander, tmp_path):
    """Asserts that running `path` fails with a line that holds each of `words`."""

    def refuses(path: Path, *words: str) -> None:
        line = gander.fails("run", str(path), "--tokens", "1,2", "-n", "1")
        assert str(tmp_path) in line
        assert "; " in line, "it does not say what to do"
        for word in words:
            assert word in line.replace(str(tmp_path), "")

    return refuses


@pytest.fixture
def hub(tmp_path):
    with MockHub(cache=tmp_path / "cache") as mock:
        yield mock


@pytest.fixture(scope="session")
def world_vocab():
    """The real World vocabulary, as its authors ship it in the `rwkv` package."""
    folder = importlib.util.find_spec("rwkv").submodule_search_locations[0]
    return Path(folder) / "rwkv_vocab_v20230424.txt"


def real_model(gander, name, env=None):
    """Pulls a model. It skips only if the hub refuses a plain request too, as that is no fault of
    gander's."""
    pull = gander("pull", name, env=env, status=None)
    if pull.returncode == 1:
        endpoint = gander.environment(env).get("HF_ENDPOINT") or "https://huggingface.co"
        url = f"{endpoint.rstrip('/')}/{name}/resolve/main/config.json"
        try:
            urllib.request.urlopen(url, timeout=60).close()
        except OSError as error:
            pytest.skip(f"the hub is out of reach: {url}: {error}")
    assert pull.returncode == 0, pull.stderr
    return Path(pull.stdout.strip())


@pytest.fixture(scope="session")
def smollm(gander):
    return real_model(gander, SMOLLM)


@pytest.fixture(scope="session")
def mock(gander):
    """Gives the environment, with switches, in which tests/gpu/mock answers to `vulkan`."""
    folder = gander.path.parent / "tests" / "gpu" / "mock"
    return lambda *switches: {"GANDER_MODULES": folder, "GANDER_GPU": ",".join(switches)}
