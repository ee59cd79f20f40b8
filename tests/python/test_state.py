"""State files from the command line: their format, whose they are, and RWKV's tuned states."""

import copy
import json

import numpy as np
import pytest
from safetensors import safe_open
from safetensors.numpy import load_file

from models import (
    BOUND,
    LINEAR,
    LLAMA3,
    Arwkv7,
    DeepSeekV3,
    Llama,
    Qwen3Next,
    Qwen35,
    Qwen35Moe,
    Release,
    Rwkv6,
    Rwkv7,
    nmse,
    pytorch,
    recordings,
)

EXACT = ("--precision", "exact")
VERSION_1 = recordings.FOLDER / "state-1"


@pytest.fixture
def saved(tmp_path):
    return tmp_path / "saved.state"


@pytest.fixture
def fingerprint(gander, saved):
    def fingerprint(path, *options):
        gander.trace(path, [1], "--save-state", saved, *options)
        with safe_open(saved, "numpy") as file:
            return file.metadata()["fingerprint"]

    return fingerprint


@pytest.fixture
def refused(gander, tmp_path):
    def refused(model, state, *options):
        out = tmp_path / "out"
        line = gander.fails("trace", model, "--load-state", state, *options, "-o", out)
        assert str(state) in line and not out.exists()
        return line

    return refused


def test_numpy_opens_it(gander, tmp_path, saved):
    model = Qwen35()
    tokens = model.tokens(9)
    gander.trace(model.write(tmp_path, "gguf"), tokens, "--save-state", saved)
    tensors, expected = load_file(saved), model.forward(tokens)
    assert tensors["tokens"].tolist() == tokens
    assert nmse(tensors["logits"], expected["logits"][-1]) < 1e-5
    states = [name for name in expected if name.startswith("state.")]
    assert states and all(nmse(tensors[name], expected[name]) < 1e-5 for name in states)
    caches = [tensors[name] for name in tensors if name.startswith("cache.")]
    assert len(caches) + len(states) == model.layers
    assert all(cache.dtype == np.float16 and len(cache) == 9 for cache in caches)


def test_a_trace_goes_on_from_a_state(gander, tmp_path, saved):
    model = Qwen35()
    path, tokens = model.write(tmp_path, "hf"), model.tokens(30)
    hooks = ("--hook", "blocks.1.hook_resid_post")
    whole = gander.trace(path, tokens, *hooks)
    gander.trace(path, tokens[:10], "--save-state", saved)
    gander.trace(path, tokens[10:20], "--load-state", saved, "--save-state", saved)
    rest = gander.trace(path, tokens[20:], "--load-state", saved, *hooks)
    assert rest.keys() == whole.keys()
    for name, values in whole.items():
        assert np.array_equal(rest[name], values if name.startswith("state.") else values[20:])


def test_run_goes_on_after_its_last_token(gander, tmp_path, saved):
    path = Qwen35().write(tmp_path, "hf")

    def run(*options):
        greedy = ("--temperature", "0", "--ignore-eos", "--json")
        reply = json.loads(gander("run", path, *greedy, *options).stdout)
        return list(zip(reply["tokens"], reply["logprobs"], strict=True))

    first = run("--tokens", "1,2,3", "-n", "5", "--save-state", saved)
    assert first + run("--load-state", saved, "-n", "6") == run("--tokens", "1,2,3", "-n", "11")


def test_only_the_first_text_gets_a_bos(gander, tmp_path, saved):
    model, out = tmp_path / "model", tmp_path / "out"
    gander("dummy", "llama", "-o", model)
    tokenizer = json.loads((model / "tokenizer.json").read_text())
    first = tokenizer["added_tokens"][0]
    name, bos = first["content"], first["id"]
    tokenizer["post_processor"] = {
        "type": "TemplateProcessing",
        "single": [{"SpecialToken": {"id": name}}, {"Sequence": {"id": "A"}}],
        "special_tokens": {name: {"id": name, "ids": [bos], "tokens": [name]}},
    }
    (model / "tokenizer.json").write_text(json.dumps(tokenizer))
    gander("trace", model, "-p", "ab", "--save-state", saved, "-o", out)
    gander("trace", model, "-p", "c", "--load-state", saved, "--save-state", saved, "-o", out)
    gander("trace", model, "--load-state", saved, "--save-state", saved, "-o", out)
    assert load_file(saved)["tokens"].tolist() == [bos, *b"abc"]


def test_paths_are_checked_before_the_model(gander, tmp_path):
    command = ("trace", tmp_path / "no-model", "--tokens", "1", "-o", tmp_path / "out")
    assert "no/such" in gander.fails(*command, "--save-state", tmp_path / "no/such")
    assert "no-state" in gander.fails(*command, "--load-state", tmp_path / "no-state")


def test_other_files_are_refused(gander, refused, tmp_path, saved):
    model = Llama().write(tmp_path, "gguf")
    folder = Llama().write(tmp_path / "hf", "hf")
    saved.write_text("Once upon a time")
    for file in (model, folder / "model.safetensors", saved):
        assert "neither a state" in refused(model, file)
    gander.trace(folder, [1, 2], "--save-state", saved)
    assert "another model" in refused(Llama(seed=1).write(tmp_path / "other", "hf"), saved)
    saved.write_bytes(saved.read_bytes()[:-100])
    line = refused(model, saved)
    assert "damaged" in line and "download" not in line


SAME_IN_ANY_LAYOUT = [
    Llama(rope_scaling=LLAMA3, tied=True),
    Rwkv7(),
    Rwkv6(rescale_every=0),  # Otherwise its GGUF holds other numbers.
    Arwkv7(),
    Qwen35Moe(),
    Qwen3Next(),
    DeepSeekV3(),
]


@pytest.mark.parametrize("model", SAME_IN_ANY_LAYOUT, ids=lambda model: type(model).__name__)
def test_a_fingerprint_is_of_the_weights_alone(fingerprint, tmp_path, model):
    first = model.write(tmp_path / "first", model.LAYOUTS[0], "bf16")
    own = fingerprint(first)
    assert fingerprint(first, "--type", "q4_0", "--context", "50") == own
    assert fingerprint(first, "--weights", "file") == own
    found = {name: fingerprint(model.write(tmp_path / name, name)) for name in model.LAYOUTS}
    assert [name for name in found if found[name] != own] == []


def test_a_change_to_any_weight_shows(fingerprint, tmp_path):
    model = Llama(layers=1)
    found = {fingerprint(model.write(tmp_path, "hf"))}
    for name, values in model.weights.items():
        tuned = copy.deepcopy(model)
        tuned.weights[name] = values * np.float32(1.0001 if values.ndim > 1 else 1.01)
        found.add(fingerprint(tuned.write(tmp_path, "hf")))
    assert len(found) == 1 + len(model.weights)


def test_a_change_of_settings_shows(fingerprint, tmp_path):
    changes = [{}, {"rope_theta": 123.0}, {"rms_norm_eps": 1e-3}, {"rope_scaling": LINEAR}]
    found = set()
    for change in changes:
        release = Llama().release("hf")
        release.settings |= change
        found.add(fingerprint(release.write(tmp_path)))
    assert len(found) == len(changes)


def test_a_file_of_version_1_resumes(gander):
    """The files are never to be made again: every release must read them."""
    model, state = VERSION_1 / "model.gguf", VERSION_1 / "saved.state"
    tokens, later = load_file(state)["tokens"].tolist(), [7, 8, 9]
    unbroken = gander.trace(model, tokens + later)["logits"][len(tokens) :]
    resumed = gander.trace(model, later, "--load-state", state)["logits"]
    assert nmse(resumed, unbroken) < 1e-5
    assert nmse(gander.trace(model, later)["logits"], unbroken) > 1e-2


def tuned_states(model):
    """As trainers write them, in values that 16 bits hold."""
    shape = (model.heads, model.head_size, model.head_size)
    random = np.random.RandomState(1)
    return {
        f"blocks.{layer}.att.time_state": random.randint(-64, 64, shape).astype(np.float32) / 64
        for layer in range(model.layers)
    }


@pytest.mark.parametrize("architecture", [Rwkv6, Rwkv7])
@pytest.mark.parametrize(
    ("name", "dtype", "transposed"),
    [
        ("tuned.pth", "bf16", False),
        ("tuned.pth", "f16", False),
        ("tuned.safetensors", "f16", False),
        ("tuned.state", "bf16", False),
        ("web-rwkv.st", "f16", True),
        ("web-rwkv.state", "f16", True),
    ],
)
def test_a_tuned_state_is_the_start(gander, tmp_path, architecture, name, dtype, transposed):
    model = architecture()
    path, states, tokens = model.write(tmp_path, "gguf"), tuned_states(model), model.tokens(5)
    stored = {
        key: values.swapaxes(1, 2) if transposed else values for key, values in states.items()
    }
    file = Release(name, stored).write(tmp_path, dtype)
    got = gander.trace(path, tokens, "--load-state", file, *EXACT)
    model.weights |= states
    assert nmse(got["logits"], model.forward(tokens)["logits"]) < BOUND


def test_an_unfit_tuned_state_is_refused(refused, tmp_path):
    model = Rwkv7()
    path, states = model.write(tmp_path, "pth"), tuned_states(model)

    def line(tensors, model_path=path):
        return refused(model_path, Release("tuned.pth", tensors).write(tmp_path))

    assert "no logits" in line(states)
    assert "it has 2 layers" in line(tuned_states(Rwkv7(layers=2)))
    assert "of shape [2, 64, 64]" in line(tuned_states(Rwkv7(head_size=32)))
    assert "the model is llama" in line(states, Llama().write(tmp_path, "gguf"))
    states["blocks.1.att.time_state"][1, 2, 3] = np.nan
    assert "blocks.1.att.time_state holds" in line(states)


def test_a_huge_pickle_is_not_unpacked(refused, tmp_path):
    file = pytorch.write_archive(tmp_path / "tuned.pth", pytorch.archive_entries("x" * 2**23))
    assert "data.pkl has" in refused(Rwkv7().write(tmp_path, "pth"), file)
