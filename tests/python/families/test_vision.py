"""The vision tower, and the text models behind it, give the numbers of the float64 ones."""

import json

import numpy as np
import pytest
from models.vision import Prompt, Seeing, Tower
from seen import Case, image_options, noise

from models import BOUND, YARN, Qwen4, Qwen4Exp, Qwen35, Qwen35Moe, nmse

EXACT = ("--precision", "exact")
SHARP = {"rotary_share": 0.5, "rope_theta": 50.0}  # So that each pair's position matters.
FAMILIES = {
    "qwen35": lambda: Qwen35(**SHARP),
    "qwen35moe-yarn": lambda: Qwen35Moe(rope_scaling=YARN, **SHARP),
    "qwen4": lambda: Qwen4(**SHARP),
    "qwen4exp": lambda: Qwen4Exp(**SHARP),
}


@pytest.mark.parametrize("layout", ["hf", "gguf"])
@pytest.mark.parametrize("family", FAMILIES)
def test_logits(gander, tmp_path, family, layout):
    case = Case(Seeing(FAMILIES[family]()), tmp_path, layout)
    for device in ("ref", "cpu"):
        got = case.trace(gander, *EXACT, "--device", device)
        assert got["tokens"].tolist() == case.prompt.tokens
        assert nmse(got["logits"], case.logits) < BOUND, device


@pytest.mark.parametrize("devices", ["vulkan", "vulkan,cpu", "cpu,vulkan"])
@pytest.mark.parametrize("family", ["qwen35", "qwen4exp"])
def test_on_a_mock_gpu(gander, mock, tmp_path, family, devices):
    case = Case(Seeing(FAMILIES[family]()), tmp_path)
    split = ("--split", "1,2") if "," in devices else ()
    got = case.trace(gander, *EXACT, "--device", devices, *split, "--chunk", 9, env=mock())
    assert nmse(got["logits"], case.logits) < BOUND


def test_on_vulkan(gander, debian, tmp_path):
    case = Case(Seeing(Qwen35(pattern="a", **SHARP), Tower(layers=1)), tmp_path)
    got = case.trace(gander, *EXACT, "--device", "vulkan", env=debian.env)
    assert nmse(got["logits"], case.logits) < BOUND


@pytest.mark.parametrize("type_", ["f32", "bf16", "q4_0"])
def test_the_same_bits_in_any_chunks_and_threads(gander, tmp_path, type_):
    case = Case(Seeing(), tmp_path)
    for isa in gander.isas():
        options = ("--type", type_, "--isa", isa, "--device", "cpu")
        whole = case.trace(gander, *options, "--threads", 1)["logits"]
        for chunk in (1, 7):
            got = case.trace(gander, *options, "--chunk", chunk, "--threads", 3)["logits"]
            assert np.array_equal(got, whole), (isa, chunk)


def test_a_quantised_tower_keeps_8_bits(gander, tmp_path):
    model, pixels = Seeing(), noise(4, 4)
    options = (*image_options(tmp_path, [pixels]), "--hook", "hook_embed")
    path, want = model.write(tmp_path), model.tower.forward(pixels)["embeddings"]
    got = {
        kind: gander.trace(path, [model.image], *options, "--type", kind)["hook_embed"]
        for kind in ("q4_0", "q8_0")
    }
    assert np.array_equal(got["q4_0"], got["q8_0"])
    assert 1e-6 < nmse(got["q8_0"], want) < 3e-3


@pytest.mark.parametrize("dtype", ["f16", "bf16"])
def test_a_16_bit_tower_keeps_its_precision(gander, tmp_path, dtype):
    """Only AMX rounds it as coarsely as BF16 does."""
    model, pixels = Seeing(), noise(6, 5)
    options = (*image_options(tmp_path, [pixels]), "--hook", "hook_embed")
    path, want = model.write(tmp_path, "hf", dtype), model.tower.forward(pixels)["embeddings"]
    for isa in gander.isas():
        got = gander.trace(path, [model.image], *options, "--isa", isa)["hook_embed"]
        assert nmse(got, want) < (1e-3 if isa == "amx" else 3e-6), isa


def test_published_heads_of_72_and_a_feed_forward_of_no_whole_blocks(gander, tmp_path):
    case = Case(Seeing(tower=Tower(width=144, heads=2, ffn=208, layers=1)), tmp_path, "gguf")
    assert nmse(case.trace(gander, *EXACT)["logits"], case.logits) < BOUND
    assert nmse(case.trace(gander)["logits"], case.logits) < 1e-3


@pytest.mark.parametrize("on_gpu", [False, True])
def test_hooks_on_the_tower(gander, mock, tmp_path, on_gpu):
    model, pixels = Seeing(), noise(5, 4)
    path, tokens = model.write(tmp_path), model.tokens(2, 2)
    options = [*image_options(tmp_path, [pixels]), *EXACT, "--chunk", 33]
    options += ["--device", "vulkan" if on_gpu else "cpu"]
    hooks = ("--hook", "visual.*.hook_resid_post", "--hook", "visual.*.hook_pattern")
    got = gander.trace(path, tokens, *options, *hooks, env=mock())
    want = model.tower.forward(pixels)
    for name in set(want) - {"embeddings"}:
        assert nmse(got[name], want[name]) < BOUND, name
    assert np.array_equal(got["logits"], gander.trace(path, tokens, *options, env=mock())["logits"])


def shifted(prompt, context, keep=4):
    """For each token, the prompt that its cache holds. A shift closes the gap in time."""
    cache, positions = [], prompt.positions.copy()
    for token in range(len(prompt.tokens)):
        if len(cache) == context:
            first = cache[keep + (context - keep) // 2]
            positions[first:] -= positions[first, 0] - positions[cache[keep], 0]
            cache = cache[:keep] + cache[cache.index(first) :]
        cache = [*cache, token]
        yield Prompt([prompt.tokens[i] for i in cache], prompt.rows[cache], positions[cache])


@pytest.mark.parametrize("context", [12, 19, 30])
def test_context_shifts(gander, tmp_path, context):
    """In one layer, a cached key depends on nothing but its embedding and its positions."""
    model = Seeing(Qwen35(pattern="a", **SHARP))
    case = Case(model, tmp_path)
    want = np.stack([model.forward(seen)["logits"][-1] for seen in shifted(case.prompt, context)])
    got = case.trace(gander, *EXACT, "--context", context, "--context-shift")["logits"]
    assert nmse(got, want) < BOUND


def test_a_processor_of_the_newer_kind(gander, tmp_path):
    case = Case(Seeing(), tmp_path)
    old = tmp_path / "preprocessor_config.json"
    newer = {"image_processor": json.loads(old.read_text())}
    (tmp_path / "processor_config.json").write_text(json.dumps(newer))
    old.unlink()
    assert nmse(case.trace(gander, *EXACT)["logits"], case.logits) < BOUND


@pytest.mark.parametrize(
    ("bounds", "n_tokens"),
    [((), 1024), (("--image-pixels", "64,1024"), 16), (("--image-pixels", "102400,102400"), 1600)],
)
def test_an_image_has_at_most_1024_tokens_unless_asked(gander, tmp_path, bounds, n_tokens):
    model = Seeing(Qwen35(pattern="a", context=2048), Tower(width=8, heads=1, layers=1))
    options = (*image_options(tmp_path, [noise(40, 40)]), *bounds)
    assert len(gander.trace(model.write(tmp_path), [model.image], *options)["tokens"]) == n_tokens


UNFIT_TOWERS = {
    "deepstack": {"clip.vision.is_deepstack_layers": [False, True, False]},
    '"gemma3"': {"clip.projector_type": "gemma3"},
    "5 heads": {"clip.vision.attention.head_count": 5},
    "v.position_embd.weight": {"clip.vision.image_size": 24},
    "image_std": {"clip.vision.image_std": [0.5, 0.0, 0.5]},
}


@pytest.mark.parametrize("cause", UNFIT_TOWERS)
def test_a_tower_that_does_not_fit_stops_only_images(gander, tmp_path, cause):
    model = Seeing()
    case, tower = Case(model, tmp_path, "gguf"), model.tower.release("gguf")
    tower.settings |= UNFIT_TOWERS[cause]
    mmproj = tower.write(tmp_path)
    run = ("run", case.path, "--tokens", model.image, "-n", 1)
    gander(*run)
    for options in (case.options[:2], ("--mmproj", mmproj)):
        line = gander.fails(*run, *options)
        assert cause in line and mmproj.name in line


def edit_config(folder, edit):
    config = json.loads((folder / "config.json").read_text())
    edit(config)
    (folder / "config.json").write_text(json.dumps(config))


def test_bad_rope_sections_stop_only_images(gander, tmp_path):
    case = Case(Seeing(), tmp_path)
    edit_config(tmp_path, lambda c: c["text_config"]["rope_parameters"].update(mrope_section=[4]))
    run = ("run", case.path, "--tokens", 1, "-n", 1)
    gander(*run)
    assert "mrope_section" in gander.fails(*run, *case.options[:2])


def test_a_config_may_leave_out_the_defaults_of_transformers(gander, tmp_path):
    case = Case(Seeing(tower=Tower(width=64, heads=16, layers=27, ffn=8)), tmp_path)
    edit_config(tmp_path, lambda c: [c["vision_config"].pop(key) for key in ("depth", "num_heads")])
    assert nmse(case.trace(gander, *EXACT)["logits"], case.logits) < BOUND


def test_a_tower_of_another_model(gander, tmp_path):
    model = Seeing()
    path, other = model.write(tmp_path), Tower(out_width=32).write(tmp_path / "other", "gguf")
    assert "width 32" in gander.fails("run", path, "--tokens", 1, "--mmproj", other)
    assert "no vision tower" in gander.fails(
        "run", path, "--tokens", 1, "--mmproj", Qwen35().write(tmp_path / "text", "gguf")
    )


def test_a_model_without_its_tower_says_which_file_it_needs(gander, tmp_path):
    model = Seeing()
    case = Case(model, tmp_path, "gguf")
    (tmp_path / "mmproj-F16.gguf").unlink()
    line = gander.fails("run", case.path, "--tokens", model.image, *case.options[:2])
    assert "mmproj-F16.gguf" in line and "--mmproj" in line
