"""Every published layout gives the numbers of an independent float64 implementation."""

import zipfile
from unittest import mock

import numpy as np
import pytest

from models import BOUND, LINEAR, LLAMA3, Llama, Rwkv7, dense_view, nmse, pytorch, recordings


@pytest.mark.parametrize("name", recordings.MODELS)
def test_recorded_logits(gander, tmp_path, name):
    model = recordings.MODELS[name]
    tokens = model.tokens(recordings.N_TOKENS)
    recorded = np.load(recordings.FOLDER / f"{name}.npy")
    assert nmse(model.forward(tokens)["logits"], recorded) < BOUND
    path = model.write(tmp_path, model.LAYOUTS[0])
    got = gander.trace(path, tokens, "--precision", "exact", "--device", "ref")
    assert nmse(got["logits"], recorded) < BOUND


RWKV7_SHAPES = {
    "usual": {},
    "ranks-equal-width": {"width": 64, "ranks": (64, 64, 64, 64)},  # Only names tell orientation.
    "one-layer": {"layers": 1},  # No value pair is live.
}


@pytest.mark.parametrize("shape", RWKV7_SHAPES)
@pytest.mark.parametrize("layout", Rwkv7.LAYOUTS)
def test_rwkv7(check, tmp_path, layout, shape):
    model = Rwkv7(**RWKV7_SHAPES[shape])
    check(model, model.write(tmp_path, layout, "f16" if layout == "web-rwkv" else "bf16"))


@pytest.mark.parametrize("head_size", [6, 32, 96])
@pytest.mark.parametrize("layout", ["pth", "gguf", "fla", "hf-early", "hf-2026"])
def test_rwkv7_head_sizes(check, tmp_path, layout, head_size):
    eps = 64e-5 if layout in ("pth", "gguf") else head_size * 1e-5
    model = Rwkv7(width=96, layers=2, head_size=head_size, group_norm_eps=eps)
    check(model, model.write(tmp_path, layout))


LLAMA_VARIANTS = {
    "plain": {"kv_heads": 4, "rope_theta": 10000.0},
    "linear-biases": {"rope_scaling": LINEAR, "biases": True},
    "llama3-tied": {"rope_scaling": LLAMA3, "tied": True},
}


@pytest.mark.parametrize("variant", LLAMA_VARIANTS)
@pytest.mark.parametrize("layout", Llama.LAYOUTS)
def test_llama(check, tmp_path, layout, variant):
    model = Llama(**LLAMA_VARIANTS[variant])
    check(model, model.write(tmp_path, layout, "bf16"))


@pytest.mark.parametrize(
    ("heads", "kv_heads", "head_size"), [(16, 16, 4), (6, 2, 24), (3, 1, 80), (2, 2, 128)]
)
@pytest.mark.parametrize("layout", ["hf", "gguf-fused"])
def test_llama_head_shapes(check, tmp_path, layout, heads, kv_heads, head_size):
    model = Llama(vocab=301, width=72, ffn=100, heads=heads, kv_heads=kv_heads, head_size=head_size)
    check(model, model.write(tmp_path, layout))


@pytest.mark.parametrize("dtype", ["f32", "f16", "q8_0", "q4_0"])
@pytest.mark.parametrize(
    "model", [Rwkv7(), Llama(), Llama(tied=True)], ids=["rwkv7", "llama", "llama-tied"]
)
def test_gguf_types(check, tmp_path, model, dtype):
    check(model.as_stored(dtype), model.write(tmp_path, "gguf", dtype))


def test_gguf_version_2_with_its_own_alignment(check, tmp_path):
    model = Llama(width=68, head_size=16)
    release = model.release("gguf")
    release.settings["general.alignment"] = 256
    path = release.write(tmp_path)
    path.write_bytes(b"GGUF\2" + path.read_bytes()[5:])
    check(model, path)


@pytest.mark.parametrize(
    ("layout", "name"),
    [
        ("hf", "model.safetensors"),
        ("hf-sharded", "model-00002-of-00003.safetensors"),
        ("hf-sharded", "model.safetensors.index.json"),
        ("bin-sharded", "pytorch_model-00002-of-00002.bin"),
        ("gguf-split", "model-00003-of-00003.gguf"),
        ("gguf-split", "."),
    ],
)
def test_any_file_of_a_hub_snapshot_brings_the_others(check, tmp_path, layout, name):
    model, snapshot = Llama(), tmp_path / "snapshot"
    model.write(snapshot, layout)
    for number, file in enumerate(list(snapshot.iterdir())):
        file.symlink_to(file.rename(tmp_path / f"blob{number}"))
    check(model, snapshot / name)


@pytest.mark.parametrize(("layout", "name"), [("pth", "weights.gguf"), ("gguf", "0123abcd")])
def test_contents_tell_the_container(check, tmp_path, layout, name):
    model = Rwkv7(layers=1)
    check(model, model.write(tmp_path, layout).rename(tmp_path / name))


@pytest.mark.parametrize(
    "config",
    [
        "{ not JSON",
        "[]",
        '{"model_type": "llama", "architectures": ["LlamaForCausalLM"], "hidden_size": 8}',
        '{"model_type": "rwkv7", "num_hidden_layers": 24, "head_dim": 32, "norm_eps": 0.1}',
    ],
)
def test_a_bare_pth_ignores_an_unrelated_config(check, tmp_path, config):
    model = Rwkv7(layers=1)
    (tmp_path / "config.json").write_text(config)
    check(model, model.write(tmp_path, "pth"))


@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
def test_pytorch_parameters_in_one_storage_in_zip64(check, tmp_path, protocol):
    model = Rwkv7()
    columns_first = [values.T.ravel() for values in model.weights.values()]
    storage = dense_view(np.concatenate(columns_first), "bf16").storage
    root, offset = {}, 0
    for name, values in model.weights.items():
        strides = dense_view(values.T).strides[::-1]
        root[name] = pytorch.Parameter(pytorch.View(storage, offset, values.shape, strides))
        offset += values.size
    with mock.patch.object(zipfile, "ZIP64_LIMIT", 0):
        path = pytorch.write_archive(tmp_path / "m.pth", pytorch.archive_entries(root, protocol))
    assert b"PK\6\6" in path.read_bytes()[-200:]
    check(model, path)
