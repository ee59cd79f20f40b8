"""LFM2, LFM2-MoE and LFM3 give the numbers of the float64 implementation, in every layout."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import gguf
import numpy as np
import pytest
from conftest import Gander
from models.lfm2 import SIGMOID
from models.qwen_hybrid import causal_convolution
from safetensors.numpy import load_file

from models import BOUND, Lfm2, Lfm2Moe, Lfm3, nmse


@pytest.mark.parametrize("tied", [True, False])
@pytest.mark.parametrize(
    ("family", "layout"), [(f, layout) for f in (Lfm2, Lfm2Moe, Lfm3) for layout in f.LAYOUTS]
)
def test_layouts(check: Callable, tmp_path: Path, family: type, layout: str, tied: bool) -> None:
    model = family(tied=tied)
    check(model, model.write(tmp_path, layout, "bf16"))


@pytest.mark.parametrize(("pattern", "taps"), [("cc", 2), ("acca", 7), ("ca", 1), ("a", 3)])
@pytest.mark.parametrize("layout", ["hf", "hf-early", "gguf"])
def test_odd_sizes(check: Callable, tmp_path: Path, layout: str, pattern: str, taps: int) -> None:
    model = Lfm2(pattern, taps, vocab=301, width=72, heads=3, kv_heads=1, ffn=100)
    check(model, model.write(tmp_path, layout), "--chunk", 4)


@pytest.mark.parametrize(
    "settings",
    [
        {"intermediate_size": 160, "block_auto_adjust_ff_dim": False},
        {"intermediate_size": 241, "block_ffn_dim_multiplier": None, "block_multiple_of": 256},
        {"intermediate_size": 150, "block_ffn_dim_multiplier": 1.3, "block_multiple_of": 32},
        {"intermediate_size": 1, "block_ff_dim": 240},
    ],
)
def test_the_feed_forwards_width(check: Callable, tmp_path: Path, settings: dict) -> None:
    model = Lfm2(ffn=160)
    release = model.release("hf")
    release.settings |= settings
    check(model, release.write(tmp_path))


@pytest.mark.parametrize("layout", ["hf", "gguf"])
def test_lfm3_without_its_norms_and_gate(check: Callable, tmp_path: Path, layout: str) -> None:
    model = Lfm3("scas", window=1, sandwich=False, gated=False)
    check(model, model.write(tmp_path, layout))


def test_lfm3_has_transformers_order_of_layers(check: Callable, tmp_path: Path) -> None:
    model = Lfm3("ccacsca")
    release = model.release("hf")
    del release.settings["layer_types"]
    check(model, release.write(tmp_path))


def test_a_base_model_with_transformers_defaults(check: Callable, tmp_path: Path) -> None:
    model = Lfm2(rope_theta=1e6)
    release = model.release("hf")
    release.tensors = {n.removeprefix("model."): v for n, v in release.tensors.items()}
    for key in ("rope_theta", "norm_eps", "tie_word_embeddings", "conv_L_cache"):
        del release.settings[key]
    check(model, release.write(tmp_path))


@pytest.mark.parametrize("layout", ["hf", "gguf"])
def test_experts_without_a_bias(check: Callable, tmp_path: Path, layout: str) -> None:
    model = Lfm2Moe(replace(SIGMOID, dense_layers=0), biased=False)
    check(model, model.write(tmp_path, layout))


@pytest.mark.parametrize("family", [Lfm2, Lfm2Moe])
def test_quantised(check: Callable, tmp_path: Path, family: type) -> None:
    model = family()
    check(model.as_stored("q8_0"), model.write(tmp_path, "gguf", "q8_0"))


@pytest.mark.parametrize("family", [Lfm2, Lfm2Moe, Lfm3])
def test_converting_gives_ggufs_tensors_and_keys(
    gander: Gander, tmp_path: Path, family: type
) -> None:
    model, out = family(), tmp_path / "out.gguf"
    gander("convert", model.write(tmp_path / "in", "hf"), "--type", "f32", "-o", out)
    written, published = gguf.GGUFReader(out), model.release("gguf")
    assert {tensor.name for tensor in written.tensors} == set(published.tensors)
    for tensor in written.tensors:
        np.testing.assert_array_equal(tensor.data, published.tensors[tensor.name], strict=True)
    for key, value in published.settings.items():
        assert written.fields[key].contents() == pytest.approx(value), key


def test_the_convolutions_hook_points_and_state(gander: Gander, tmp_path: Path) -> None:
    model = Lfm2()
    path, tokens = model.write(tmp_path, "gguf"), model.tokens(9)
    hooks = ("--hook", "blocks.2.conv.*", "--hook", "blocks.2.ln1.hook_out", "--precision", "exact")
    trace = gander.trace(path, tokens, *hooks, "--save-state", tmp_path / "state")
    w = model._wide("model.layers.2.conv.")
    b, c, z = np.split(trace["blocks.2.ln1.hook_out"] @ w["in_proj.weight"].T, 3, axis=-1)
    mixed = causal_convolution(b * z, w["conv.weight"][:, 0])
    points = {"b": b, "c": c, "z": z, "pre_conv": b * z, "post_conv": mixed, "gated": c * mixed}
    for name, want in points.items():
        assert nmse(trace[f"blocks.2.conv.hook_{name}"], want) < BOUND, name
    assert nmse(load_file(tmp_path / "state")["conv.2"], (b * z)[-2:]) < BOUND


def test_an_edit_reaches_as_far_as_the_taps(gander: Gander, tmp_path: Path) -> None:
    model = Lfm2("c", taps=3)
    path, tokens = model.write(tmp_path, "hf"), model.tokens(9)
    edit = ("--edit", "blocks.0.conv.hook_pre_conv:positions=3:zero", "--chunk", 2)
    changed = gander.trace(path, tokens, *edit)["logits"] != gander.trace(path, tokens)["logits"]
    assert np.flatnonzero(changed.any(-1)).tolist() == [3, 4, 5]
