"""--image in `run`, `trace` and `inspect`, and the tower's hooks on the command line."""

import base64
import json

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from pictures import noise
from safetensors.numpy import load_file
from seeing import MARKS, SIZES, image_files, seeing_dummy

BF16 = 2**-8
GREEDY = ("-n", 4, "--temperature", 0, "--ignore-eos", "--json", "--precision", "exact", "-t", 1)


@pytest.fixture
def trace(gander, tmp_path):
    def trace(text, *options):
        out = tmp_path / "trace.safetensors"
        gander("trace", seeing_dummy(), "-p", text, *SIZES, *options, "-t", 1, "-o", out)
        return load_file(out)

    return trace


@pytest.fixture
def run(gander):
    return lambda *options: json.loads(
        gander("run", seeing_dummy(), *SIZES, *GREEDY, *options).stdout
    )


def test_images_fill_image_tokens_or_go_first(gander, trace, run, tmp_path):
    both = image_files(tmp_path, (96, 64), (64, 128))
    start, pad, end = json.loads(gander("tokenize", seeing_dummy(), "-p", MARKS).stdout)
    first, second = [start, *[pad] * 6, end], [start, *[pad] * 8, end]
    assert trace(f"A{MARKS}B{MARKS}", *both)["tokens"].tolist() == [65, *first, 66, *second]
    assert trace("AB", *both)["tokens"].tolist() == [*first, *second, 65, 66]
    reply = run("-p", "AB", *both)
    assert (reply["prompt_tokens"], reply["encoded_images"]) == (20, 2)
    assert run("--tokens", ",".join(map(str, [start, pad, end] * 2 + [65, 66])), *both) == reply
    logits = trace("AB", *both, "--precision", "exact")["logits"][-1]
    assert reply["logprobs"][0] == pytest.approx(logits.max() - np.logaddexp.reduce(logits), 1e-5)


def test_a_state_and_a_context_shift_after_an_image(run, tmp_path):
    image, state = image_files(tmp_path, (96, 64)), tmp_path / "state"
    run("-p", "A", *image, "-n", 0, "--save-state", state)
    assert run("-p", "B", "--load-state", state)["logprobs"] == run("-p", "AB", *image)["logprobs"]
    twice = run("-p", f"{MARKS}A{MARKS}B", *image, *image)
    assert run("-p", "B", *image, "--load-state", state)["logprobs"] == twice["logprobs"]
    shifted = run("-p", "AB", *image, "--context", 16, "--context-shift", "-n", 30)
    assert len(shifted["tokens"]) == 30
    assert shifted["logprobs"][:4] == run("-p", "AB", *image)["logprobs"]


def test_the_tower_is_traced_and_edited_by_its_name(gander, trace, run, tmp_path):
    both, name = image_files(tmp_path, (96, 64), (64, 128)), "visual.blocks.0.attn.hook_z"
    plain, everything = trace("A", *both), trace("A", *both, "--hook", "*")
    assert not any(key.startswith("visual.") for key in everything)
    assert name in gander("info", seeing_dummy(), "--hooks").stdout
    hooks = ("--hook", name, "--hook", "visual.*.hook_pattern:layers=1:heads=1")
    seen, alone = trace("A", *both, *hooks, "--chunk", 7), trace("A", *both[2:], *hooks)
    assert_array_equal(seen["logits"], plain["logits"])
    assert_array_equal(seen[f"{name}.1"], alone[name])
    pattern = seen["visual.blocks.1.attn.hook_pattern.0"]
    assert pattern.shape == (1, 24, 24)
    assert_allclose(pattern.sum(-1), 1, 1e-5)
    edit = ("--edit", f"{name}:heads=1:zero")
    edited = trace("A", *both, *hooks, *edit)
    assert_array_equal(edited[f"{name}.0"][:, 0], seen[f"{name}.0"][:, 0])
    assert not edited[f"{name}.0"][:, 1].any()
    assert not np.array_equal(edited["logits"], plain["logits"])
    assert run("-p", "A", *both, *edit)["logprobs"] != run("-p", "A", *both)["logprobs"]


def test_refusals(gander, dummy_of, tmp_path):
    model, image = seeing_dummy(), image_files(tmp_path, (96, 64))
    (cut := tmp_path / "cut.png").write_bytes((whole := image[1].read_bytes())[:500])
    for options, words in [
        ((*image, "--image", cut), f"{cut}: "),
        (("--image", tmp_path / "absent.png"), "absent.png: No such file"),
        ((*image, "--save-state", image[1]), "the input of --image"),
        ((*image, "-p", MARKS * 2), "2 image tokens for 1 image"),
        (("--edit", "visual.hook_embed:zero"), "only for an --image"),
    ]:
        assert words in gander.fails("run", model, "-p", "A", *options)
    assert image[1].read_bytes() == whole
    assert "mmproj" in gander.fails("run", dummy_of("qwen35"), "-p", "A", *image)
    for pixels in ("4096", "9,3", "0,9", "1,2,3", "1.5,9"):
        assert "65536," in gander("info", model, "--image-pixels", pixels, status=2).stderr
    assert "at most 100" in gander("run", model, "-p", "A", *image * 101, status=2).stderr
    assert "one prompt" in gander("run", model, "--batch", "-", *image, status=2).stderr


def test_info_says_where_the_tower_is(gander, dummy_of):
    tower = json.loads(gander("info", seeing_dummy(), "--json").stdout)["tower"]
    assert str(seeing_dummy().parent) in tower and tower in gander("info", seeing_dummy()).stdout
    assert "tower" not in json.loads(gander("info", dummy_of("qwen35"), "--json").stdout)


# The first image is at 3 to 8, and the second at 13 to 20.
@pytest.mark.parametrize(
    ("stretch", "drawn"),
    [
        ((), [0, 1, 2, 8, 9, 10, 11, 12, 20, 21, 22, 23]),
        (("--positions", "3-15"), list(range(3, 16))),
        (("--positions", "7-22"), [7, 8, 9, 10, 11, 12, 20, 21, 22]),
        (("--positions", "22-23"), [22, 23]),
    ],
)
def test_inspect_has_the_numbers_of_a_trace(inspect, trace, tmp_path, stretch, drawn):
    both, text = image_files(tmp_path, (96, 64), (64, 128)), f"AB{MARKS}CD{MARKS}EF"
    options = ("-p", text, *both, *SIZES, *stretch, "--chunk", 5, "--against", "cpu")
    page = inspect(seeing_dummy(), *options, tokens=None)
    hooks = ("*.hook_pattern", "*.hook_effective_attention", "*.hook_state")
    traced = trace(text, *both, *(f"--hook={hook}" for hook in hooks))
    assert page.data["positions"] == drawn and "no difference" in page.stdout
    assert_array_equal(page.grids["tokens", None][0, : len(drawn)], traced["tokens"][drawn])
    assert_array_equal(page.grids["lens.tokens", 1][:, 0], traced["logits"][drawn].argmax(-1))
    states = traced["blocks.0.linear_attn.hook_state"][drawn]
    assert_allclose(page.grids["state", 0], np.linalg.norm(states, axis=(2, 3)), 1e-5)
    keys, later = [*range(3, 9), *range(13, 21)], [at for at in drawn if at >= 3]
    starts = [drawn[0], *np.add(drawn[:-1], 1)]
    for layer, grid, point in [
        (0, "effective_attention", "linear_attn.hook_effective_attention"),
        (1, "attention", "attn.hook_pattern"),
    ]:
        weights = traced[f"blocks.{layer}.{point}"]
        over_pictures = weights[:, later][..., keys].reshape(len(weights), -1)
        assert_allclose(page.grids["image_attention", layer], over_pictures, BF16, 1e-7)
        folded = np.add.reduceat(weights[:, drawn, : drawn[-1] + 1], starts, -1)
        assert_allclose(page.maps(grid, layer)[..., 1:], folded, BF16, 1e-7)


def test_a_large_image_keeps_the_page_small(inspect, tmp_path):
    image = image_files(tmp_path, (1280, 1024))
    options = ("-p", "A goose", *image, "--image-pixels", "1,2000000", "--positions", "0-1288")
    page = inspect(seeing_dummy(), *options, tokens=None)
    (stored,) = page.data["pictures"]
    assert page.data["count"] == 10 and page.path.stat().st_size < 2 << 20
    pixels = np.frombuffer(base64.b64decode(stored["pixels"]), np.uint8).reshape(512, 640, 3)
    means = noise(1280, 1024).reshape(512, 2, 640, 2, 3).mean((1, 3))
    assert_array_equal(pixels, means.astype(np.uint8))


def test_inspect_limits_its_tokens_and_pictures(gander, inspect, tmp_path):
    large = (*image_files(tmp_path, (1280, 1024)), "--image-pixels", "1,2000000")
    unfolded = ("-p", "A", *large, "--positions", "1-1281", "-o", tmp_path / "refused.html")
    assert "at most 1024" in gander("inspect", seeing_dummy(), *unfolded, status=2).stderr
    many = image_files(tmp_path, *[(32, 64)] * 10)
    page = inspect(seeing_dummy(), "-p", "A", *many, *SIZES, tokens=None)
    assert [picture["index"] for picture in page.data["pictures"]] == list(range(2, 10))
    assert page.data["count"] == 31 and page.data["firstPictureRow"] == 7
