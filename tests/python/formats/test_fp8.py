"""FP8 safetensors stay at their size, whatever their scales stand for."""

import json
import re
import shutil

import numpy as np
import pytest

from models import BOUND, DeepSeekV3, Llama, Qwen35, fp8, nmse, recordings

EXACT = ("--precision", "exact")
VULKAN = ("--device", "vulkan")
ALL = 1 << 20  # More rows or columns than any matrix has.
WIDE = {"width": 256, "ffn": 320, "layers": 1, "vocab": 32}
COMPRESSED = {"quant_method": "compressed-tensors", "format": "float-quantized"}
STRUCTURE = {"config_groups": {"group_0": {"weights": {"block_structure": [64, 32]}}}}
MODELOPT = {"quant_method": "modelopt", "quant_algo": "FP8"}


def restated(block, settings, name, shape):
    """A release with those settings, whose scales have that name and, unless it is None, shape."""
    release, stored = fp8.block_scaled(Llama(**WIDE), block)
    release.settings["quantization_config"] = settings
    for old in [key for key in release.tensors if key.endswith("weight_scale_inv")]:
        scales = release.tensors.pop(old).reshape(shape)
        release.tensors[old.replace("weight_scale_inv", name)] = scales
    return release, stored


RELEASES = {
    "blocks": lambda: fp8.block_scaled(Llama(**WIDE), (128, 128)),
    "tensors": lambda: restated((ALL, ALL), {"quant_method": "fp8"}, "weight_scale_inv", ()),
    "channels": lambda: restated((1, ALL), COMPRESSED, "weight_scale", (-1, 1)),
    "fbgemm": lambda: restated((1, ALL), {"quant_method": "fbgemm_fp8"}, "weight_scale", (-1, 1)),
    "modelopt": lambda: restated((ALL, ALL), MODELOPT, "weight_scale", ()),
    "structure": lambda: restated((64, 32), COMPRESSED | STRUCTURE, "weight_scale", None),
    # These two have rows, and columns, in another order in memory than in the file.
    "deepseek": lambda: fp8.block_scaled(DeepSeekV3(width=136), (24, 64)),
    "qwen": lambda: fp8.block_scaled(Qwen35(), (32, 32)),
}
TOKENS = range(1, 12)


@pytest.mark.parametrize("kind", RELEASES)
def test_it_keeps_its_numbers_on_every_device(gander, check, mock, tmp_path, kind):
    release, stored = RELEASES[kind]()
    path = release.write(tmp_path / "model")
    check(stored, path)
    want = gander.trace(path, TOKENS, *EXACT)["logits"]
    assert nmse(gander.trace(path, TOKENS, *EXACT, *VULKAN, env=mock())["logits"], want) < BOUND

    # A state names the model's fingerprint, which covers every weight as the device gives it back.
    state, run = tmp_path / "state", ("run", path, "--tokens", "1,2", "-n", 1)
    gander(*run, "--type", "f32", "--save-state", state)
    for i, options in enumerate([(), ("--weights", "file"), VULKAN]):
        env = mock() | {"XDG_CACHE_HOME": tmp_path / str(i)}  # With no fingerprint remembered.
        gander(*run, "--load-state", state, *options, env=env)


@pytest.mark.parametrize("kind", RELEASES)
def test_it_gives_the_same_bits_in_any_batch_and_from_its_file(gander, tmp_path, kind):
    path = RELEASES[kind]()[0].write(tmp_path)
    want = gander.trace(path, TOKENS)["logits"]
    for options in [("--chunk", 1), ("--chunk", 5, "--weights", "file"), ("--weights", "file")]:
        np.testing.assert_array_equal(gander.trace(path, TOKENS, *options)["logits"], want)


@pytest.mark.parametrize("kind", ["blocks", "tensors", "channels", "qwen"])
def test_it_keeps_its_size(gander, tmp_path, kind):
    release, _ = RELEASES[kind]()
    path = release.write(tmp_path)
    info = json.loads(gander("info", path, "--json", *EXACT).stdout)
    assert info["type"] == "F8_E4M3"
    # DeltaNet's rates are F32 matrices of a few rows, which take a whole panel of 32.
    rates = [t for name, t in release.tensors.items() if re.search(r"in_proj_[ab]\.", name)]
    padding = sum((32 - len(t)) * t[0].size * 4 for t in rates)
    assert info["weight_bytes"] - padding < 1.05 * (path / "model.safetensors").stat().st_size


def test_blocks_too_narrow_for_the_kernels_are_widened(gander, check, tmp_path):
    release, stored = fp8.block_scaled(Llama(**WIDE), (24, 24))
    check(stored, path := release.write(tmp_path))
    assert json.loads(gander("info", path, "--json").stdout)["type"] == "F16"


@pytest.mark.parametrize("name", ["weight", "weight_scale_inv"])
def test_a_nan_is_refused(gander, tmp_path, name):
    release, _ = RELEASES["blocks"]()
    name = f"model.layers.0.mlp.up_proj.{name}"
    if isinstance(tensor := release.tensors[name], np.ndarray):
        tensor[-1, -1] = np.nan
    else:
        tensor.codes[-1, -1] = 0xFF
    message = gander.fails("run", release.write(tmp_path), "--tokens", "1", "-n", 1)
    assert f"{name} has values that are not finite" in message


def test_a_cache_folder_from_widened_weights_is_taken_up(serve, tmp_path):
    """The files are never to be made again: every release must read them."""
    recorded = recordings.FOLDER / "state-1" / "fp8"
    cache = shutil.copytree(recorded / "cache", tmp_path / "cache")
    server = serve(recorded / "model", "--isa", "portable", "--cache-dir", cache)
    assert server.complete(list(range(1, 11)), max_tokens=1)["gander"]["reused_tokens"] == 8
