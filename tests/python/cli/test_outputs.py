"""No output replaces an input, and a file that is rewritten stays as private as it was."""

import os
import subprocess

import numpy as np
import pytest
from package import gander as package

WRITERS = [
    ("run", "-n", "1", "--save-state"),
    ("trace", "-o"),
    ("inspect", "-o"),
]


@pytest.fixture
def model(gander, tmp_path):
    gander("dummy", "rwkv7", "-o", tmp_path / "model")
    return tmp_path / "model"


@pytest.fixture
def spares(gander, tmp_path):
    """Asserts that the command refuses to write over `file`, under each of three names."""

    def spares(file, *command):
        soft, hard = tmp_path / "soft.gguf", tmp_path / "hard.gguf"
        soft.symlink_to(file)
        hard.hardlink_to(file)
        before = file.read_bytes()
        for name in (file, soft, hard):
            assert "input" in gander.fails(*command, name)
            assert name.read_bytes() == before
        soft.unlink()
        hard.unlink()

    return spares


@pytest.mark.parametrize("writer", WRITERS, ids=lambda writer: writer[0])
def test_a_models_files_are_spared(spares, model, writer):
    for file in model.iterdir():
        spares(file, writer[0], model, "--tokens", "1,2", *writer[1:])


def test_other_models_are_spared(gander, spares, model, tmp_path):
    other = tmp_path / "other.gguf"
    gander("dummy", "rwkv7", "-o", other)
    spares(other, "trace", model, "-p", "a", "--tokenizer", other, "-o")
    spares(other, "inspect", model, "-p", "a", "--against", other, "-o")
    spares(other, "convert", model, "--type", "f16", "--tokenizer", other, "-o")
    spares(model / "config.json", "convert", model, "--type", "f16", "-o")
    assert "input" in gander.fails("dummy", "rwkv7", "--config", model / "config.json", "-o", model)


def test_the_weights_beside_a_borrowed_tokenizer_are_spared(gander, spares, model, tmp_path):
    gander("dummy", "llama", "-o", donor := tmp_path / "donor")
    command = ("run", model, "-p", "a", "--tokenizer", donor, "--save-state")
    spares(donor / "model.safetensors", *command)


def test_redirected_input_is_spared(gander, model, tmp_path):
    (messages := tmp_path / "messages").write_text("Hello\n")
    with messages.open() as stdin:
        command = [gander.path, "chat", model, "-n", "1", "--save-state", messages]
        run = subprocess.run(command, stdin=stdin, capture_output=True, text=True)
    assert "input" in run.stderr and messages.read_text() == "Hello\n"


def test_a_model_that_was_touched_is_still_spared(model):
    state, weights = package.load(model).new_state(), model / "model.safetensors"
    os.utime(weights, (1, 1))
    with pytest.raises(package.FileError, match="input"):
        state.save(weights)


def test_typed_files_are_spared(gander, spares, model, tmp_path):
    text, vector, state = tmp_path / "text", tmp_path / "vector.npy", tmp_path / "state"
    text.write_text("{}")
    np.save(vector, np.zeros(4, np.float32))
    gander("run", model, "-p", "a", "-n", "0", "--save-state", state)
    spares(text, "run", model, "-f", text, "--save-state")
    spares(text, "run", model, "-p", "a", "--json-schema", text, "--save-state")
    spares(text, "run", model, "--batch", text, "-o")
    spares(vector, "trace", model, "-p", "a", "--edit", f"hook_embed:add={vector}", "-o")
    spares(state, "trace", model, "--load-state", state, "-o")
    for file in (text, model / "model.safetensors"):
        before = file.read_bytes()
        chat = gander("chat", model, "--chat-template", text, stdin=f"/save {file}\n", status=None)
        assert "input" in chat.stderr and file.read_bytes() == before


def test_two_outputs_do_not_share_a_file(gander, model, tmp_path):
    command = ("trace", model, "-p", "a", "-o", tmp_path / "out")
    assert "both name" in gander.fails(*command, "--save-state", model / ".." / "out")


@pytest.mark.parametrize("mode", [0o600, 0o664])
@pytest.mark.parametrize("writer", WRITERS, ids=lambda writer: writer[0])
def test_a_rewritten_file_keeps_its_mode(gander, model, tmp_path, writer, mode):
    out = tmp_path / "out"
    out.touch()
    os.chmod(out, mode)
    gander(writer[0], model, "-p", "a", *writer[1:], out)
    assert out.stat().st_size > 0 and out.stat().st_mode & 0o777 == mode
