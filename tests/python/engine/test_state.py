"""State files from the command line: their format, whose they are, and RWKV's tuned states."""

import copy
import json
import os
import time

import numpy as np
import pytest
from damage import overwrite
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


@pytest.mark.parametrize("options", [(), ("--type", "q8_0")])
def test_the_least_change_to_any_weight_shows(fingerprint, tmp_path, options):
    model = Llama(layers=1)
    found = {fingerprint(model.write(tmp_path, "hf"), *options)}
    for name in model.weights:
        tuned = copy.deepcopy(model)
        tuned.weights[name].flat[-1] = np.nextafter(tuned.weights[name].flat[-1] + 1e-6, 9)
        found.add(fingerprint(tuned.write(tmp_path, "hf"), *options))
    assert len(found) == 1 + len(model.weights)


def test_a_fingerprint_is_remembered_until_the_file_changes(
    gander, fingerprint, tmp_path, monkeypatch
):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    model, memos = tmp_path / "model", tmp_path / "cache" / "gander" / "fingerprints"
    sizes = {"num_hidden_layers": 1, "hidden_size": 128, "intermediate_size": 32}
    sizes |= {"num_attention_heads": 1, "num_key_value_heads": 1, "vocab_size": 8192}
    (tmp_path / "sizes.json").write_text(json.dumps(sizes))
    gander("dummy", "llama", "--config", tmp_path / "sizes.json", "-o", model)
    stamp = (model / "model.safetensors").stat()
    time.sleep(0.05 if stamp.st_ctime_ns % 10**9 else 3)  # A file this new could change unseen.
    gander.trace(model, [1])
    assert not memos.exists(), "it was not needed"
    own = fingerprint(model)
    (memo,) = memos.iterdir()
    written = memo.stat().st_ino
    assert fingerprint(model) == fingerprint(model, "--type", "q8_0") == own
    assert memo.stat().st_ino == written, "it was taken again"
    memo.write_bytes(memo.read_bytes()[:8] + bytes(16))
    assert fingerprint(model) == own
    overwrite(model, "embed", 1, 0.5)
    os.utime(model / "model.safetensors", ns=(stamp.st_atime_ns, stamp.st_mtime_ns))
    assert fingerprint(model) != own


def test_a_fingerprint_is_the_same_in_every_release(fingerprint):
    assert fingerprint(VERSION_1 / "model.gguf") == "d6d4df6f5f297454"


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


def test_a_tuned_state_means_the_same_as_bytes_or_asks(gander, serve, refused, tmp_path):
    model = Rwkv7()
    path, states = model.write(tmp_path, "gguf"), tuned_states(model)
    server = serve(path)

    def from_path(file):
        gander("trace", path, "--tokens", "1", "--load-state", file, "-o", tmp_path / "trace")
        return load_file(tmp_path / "trace")["state.0"].tolist()

    def from_bytes(file, query=""):
        upload = server.post("/v1/states" + query, file.read_bytes())
        (tmp_path / "again").write_bytes(server.get(f"/v1/states/{upload['id']}").body)
        return from_path(tmp_path / "again")

    for name, dtype in (("a.pth", "f16"), ("a.safetensors", "bf16")):
        file = Release(name, states).write(tmp_path, dtype)
        assert from_bytes(file) == from_path(file)
    for name, orientation in (("b.safetensors", "value_key"), ("b.st", "key_value")):
        file = Release(name, states).write(tmp_path, "f16")
        question = server.request("POST", "/v1/states", file.read_bytes())
        assert question.status == 400 and orientation.encode() in question.body
        assert from_bytes(file, f"?orientation={orientation}") == from_path(file)
    assert "rename it" in refused(path, file.rename(tmp_path / "download"))
    assert "rename it" in refused(path, Release("c.st", states).write(tmp_path, "f32"))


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
