"""What the tests of each way to install share."""

import json
import os
import shutil
import subprocess
import sys

import pytest
from conftest import ROOT, Gander

STORY = ["-p", "Geese fly south", "-n", 8, "--temperature", 0, "--threads", 1, "--json"]
LIST_GPUS = """
import sys
from ctypes import CDLL, CFUNCTYPE, c_bool, c_char_p, c_void_p
Row = CFUNCTYPE(None, c_void_p, c_char_p, c_char_p, c_bool)
CDLL(sys.argv[1]).gander_list_gpus(Row(lambda user, name, text, usable: print(name, text)), None)
"""

# A sanitized library cannot be loaded by a program that is not.
unsanitized = pytest.mark.skipif("GANDER_SANITIZED" in os.environ, reason="the build is sanitized")


def run(*command, env=None, **options):
    """Runs a command that must succeed, with nothing that points to the checkout."""
    hints = ("GANDER", "PYTHONPATH", "LD_LIBRARY_PATH", "MAKE", "MFLAGS", "DESTDIR")
    kept = {name: value for name, value in os.environ.items() if not name.startswith(hints)}
    env = {name: str(value) for name, value in {**kept, **(env or {})}.items()}
    result = subprocess.run(
        list(map(str, command)), env=env, capture_output=True, text=True, **options
    )
    assert result.returncode == 0, result.stdout[-4000:] + result.stderr[-4000:]
    return result.stdout


def copy_sources(folder):
    """A git repository of the working tree's files."""
    listing = run("git", "ls-files", "-z", "-co", "--exclude-standard", cwd=ROOT)
    for name in listing.split("\0"):
        if (ROOT / name).is_file():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name)
    author = ["-c", "user.name=test", "-c", "user.email=test@localhost"]
    for command in (["init"], ["add", "."], [*author, "commit", "--no-gpg-sign", "-m", "Copy"]):
        run("git", *command, cwd=folder)
    return folder


def check_main_job(program: Gander, built: Gander, folder):
    """`program` makes a model and continues a text as the checkout's does. Returns the model."""
    model = folder / "goose.gguf"
    run(program.path, "dummy", "rwkv7", "-o", model, "--threads", 1, cwd=folder)
    got = json.loads(run(program.path, "run", model, *STORY, "--device", "cpu", cwd=folder))
    assert got == json.loads(built("run", model, *STORY, "--device", "cpu").stdout)
    assert got["tokens"]
    return model


def check_modules(program, library, names):
    """The program and the shared library each load exactly these modules, driver or not."""
    assert {path.name for path in library.parent.glob("gander/*")} == names
    for said in (run(program, "devices"), run(sys.executable, "-c", LIST_GPUS, library)):
        assert "cannot load" not in said
        for name in ("gander-vulkan.so", "gander-cuda.so"):
            assert (f"built without {name}" in said) == (name not in names)
