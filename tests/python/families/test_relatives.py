"""Close relatives of the families, and folders in each form that transformers runs."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from models.deepseek import BIASED, UNGROUPED
from models.qwen import UNSHARED

from models import (
    BOUND,
    DYNAMIC,
    LLAMA3,
    LONGROPE,
    DeepSeekV3,
    Glm4MoeLite,
    KimiK2,
    Llama,
    Mistral,
    Model,
    Qwen2,
    Qwen3,
    Qwen3Moe,
    Qwen35,
    nmse,
)


def context_of(gander, path: Path) -> int:
    return json.loads(gander("info", path, "--json").stdout)["context"]


@pytest.fixture
def both_forms(gander, tmp_path):
    """Gives a folder, and the GGUF that `convert` makes of it."""

    def both(folder: Path) -> list[Path]:
        gander("convert", folder, "--type", "f32", "-o", out := tmp_path / "converted.gguf")
        return [folder, out]

    return both


@pytest.fixture
def check_logits(gander):
    def check(model: Model, path: Path) -> None:
        tokens = model.tokens(20)
        got = gander.trace(path, tokens, "--precision", "exact", "--threads", 1)
        assert nmse(got["logits"], model.forward(tokens)["logits"]) < BOUND

    return check


FAMILIES = (Mistral, Qwen3Moe, KimiK2, Glm4MoeLite)


@pytest.mark.parametrize(
    ("family", "layout"), [(family, layout) for family in FAMILIES for layout in family.LAYOUTS]
)
def test_layouts(check_logits, tmp_path, family, layout):
    model = family()
    check_logits(model, model.write(tmp_path, layout, "bf16"))


OTHERS = {
    "kimi-k2": (KimiK2(), "hf"),
    "moonlight": (DeepSeekV3(q_rank=None, experts=UNGROUPED, rope_scaling=None), "hf"),
    "glm-listed": (Glm4MoeLite(layers=3, experts=replace(UNGROUPED, dense_layers=2)), "hf-2026"),
}


@pytest.mark.parametrize("name", OTHERS)
def test_converting(check_logits, both_forms, tmp_path, name):
    model, layout = OTHERS[name]
    for path in both_forms(model.write(tmp_path / "in", layout)):
        check_logits(model, path)


# Tensors


@pytest.mark.parametrize(
    ("family", "layout"),
    [(Llama, "hf"), (Qwen3Moe, "hf"), (DeepSeekV3, "hf"), (Qwen35, "hf-multimodal")],
)
def test_names_as_a_base_model_saves_them(check_logits, tmp_path, family, layout):
    model = family(tied=True)
    release = model.release(layout)
    release.tensors = {name.removeprefix("model."): v for name, v in release.tensors.items()}
    check_logits(model, release.write(tmp_path))


def test_a_tie_that_kept_only_the_head(check_logits, both_forms, refuses, tmp_path):
    model = Qwen2(tied=True)
    release = model.release("hf")
    release.tensors["lm_head.weight"] = release.tensors.pop("model.embed_tokens.weight")
    for path in both_forms(release.write(tmp_path / "tied")):
        check_logits(model, path)
    release.settings["tie_word_embeddings"] = False
    refuses(release.write(tmp_path / "untied"), "embed_tokens")


def test_what_training_leaves_behind(check_logits, tmp_path):
    model = Llama()
    release = model.release("hf")
    extra = ["model.layers.0.self_attn.rotary_emb.cos_cached", "model.rotary_emb.inv_freq"]
    extra += ["model.position_ids", "v_head.summary.weight", "score.weight"]
    release.tensors |= dict.fromkeys(extra, np.ones(3, np.float32))
    check_logits(model, release.write(tmp_path))


# Settings

V3_ROUTING = replace(BIASED, count=32, groups=8, groups_kept=4, kept=8, dense_layers=3, ffn=8)
DEFAULTED = {
    "mistral": (Mistral(heads=16, kv_heads=8), ["num_key_value_heads", "head_dim"]),
    "qwen3": (Qwen3(head_size=128), ["head_dim", "rms_norm_eps", "tie_word_embeddings"]),
    "qwen3_moe": (
        Qwen3Moe(heads=8, kv_heads=4, experts=replace(UNSHARED, normalised=False)),
        ["norm_topk_prob", "num_key_value_heads", "head_dim"],
    ),
    "qwen3_5": (Qwen35(taps=4), ["linear_conv_kernel_dim"]),
    "deepseek_v3": (
        DeepSeekV3(layers=4, experts=V3_ROUTING),
        [
            *("n_group", "topk_group", "num_experts_per_tok", "routed_scaling_factor"),
            *("n_shared_experts", "first_k_dense_replace", "norm_topk_prob"),
        ],
    ),
    "glm4_moe_lite": (
        Glm4MoeLite(),
        ["routed_scaling_factor", "first_k_dense_replace", "topk_method", "n_group"],
    ),
}


@pytest.mark.parametrize("name", DEFAULTED)
def test_an_omitted_key_has_its_default(check_logits, both_forms, tmp_path, name):
    model, keys = DEFAULTED[name]
    release = model.release("hf")
    for key in keys:
        del release.settings[key]
    for path in both_forms(release.write(tmp_path / "in")):
        check_logits(model, path)


@pytest.mark.parametrize(
    "settings",
    [
        {"rope_scaling": LLAMA3 | {"original_max_position_embeddings": 64.0}},
        {
            "rope_scaling": LLAMA3 | {"original_max_position_embeddings": None},
            "max_position_embeddings": 64,
        },
        {"partial_rotary_factor": 0.5},
        {"use_sliding_window": True, "sliding_window": 4},
    ],
)
def test_llamas_keys_mean_what_they_do_to_transformers(check_logits, tmp_path, settings):
    model = Llama(rope_scaling=LLAMA3)
    release = model.release("hf")
    release.settings |= settings
    check_logits(model, release.write(tmp_path))


SLIDING = {"use_sliding_window": True, "sliding_window": 16, "max_window_layers": 2}


@pytest.mark.parametrize(
    ("family", "settings", "windows"),
    [
        (Mistral, {"sliding_window": 16, "use_sliding_window": False}, (16, 16)),
        (Qwen3Moe, SLIDING, (16, 16)),
        (Qwen2, SLIDING | {"max_window_layers": 1}, (0, 16)),
        (Qwen3, SLIDING | {"layer_types": ["sliding_attention", "full_attention"]}, (16, 0)),
    ],
)
def test_a_window_in_force(check, both_forms, tmp_path, family, settings, windows):
    release = family().release("hf")
    release.settings |= settings
    for path in both_forms(release.write(tmp_path / "in")):
        check(family(windows=windows), path)


@pytest.mark.parametrize(
    ("family", "pattern", "windows"),
    [(Mistral, None, (9, 9)), (Qwen3, 2, (9, 0)), (Qwen3, [False, True], (0, 9))],
)
def test_ggufs_pattern_of_windows(check, tmp_path, family, pattern, windows):
    release, prefix = family().release("gguf"), f"{family.GGUF_ARCHITECTURE}.attention."
    release.settings[prefix + "sliding_window"] = 9
    release.settings |= {prefix + "sliding_window_pattern": pattern} if pattern else {}
    check(family(windows=windows), release.write(tmp_path))


def test_mistral_has_a_window_unless_it_says_null(gander, tmp_path):
    release = Mistral(context=8192).release("hf")
    full = json.loads(gander("info", release.write(tmp_path / "null"), "--json").stdout)
    assert (full["window"], full["window_bytes"]) == (0, 0)
    del release.settings["sliding_window"]
    info = json.loads(gander("info", release.write(tmp_path / "absent"), "--json").stdout)
    assert (info["context"], info["window"], info["cache_bytes_per_token"]) == (8192, 4096, 0)
    assert info["window_bytes"] == 4096 * full["cache_bytes_per_token"]


@pytest.mark.parametrize(("scaling", "length"), [(DYNAMIC, 1024), (LONGROPE, 128)])
def test_frequencies_that_change_with_length(gander, both_forms, tmp_path, scaling, length):
    for path in both_forms(Llama(rope_scaling=scaling).write(tmp_path / "in", "hf")):
        assert context_of(gander, path) == length
        assert f"--context {length} " in gander.fails("info", path, "--context", length + 1)


def test_longrope_with_one_set_of_factors_has_no_limit(gander, tmp_path):
    model = Llama(rope_scaling=LONGROPE | {"long_factor": LONGROPE["short_factor"]})
    assert context_of(gander, model.write(tmp_path, "hf")) == model.context
