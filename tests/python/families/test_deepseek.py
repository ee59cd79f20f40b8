"""DeepSeek gives the numbers of the float64 implementation, in every layout and --mla setting."""

from dataclasses import replace

import gguf
import pytest

from models import (
    BIASED,
    BOUND,
    DEEPSEEK_YARN,
    GREEDY,
    GROUP_LIMITED,
    Blocks,
    DeepSeekV2,
    DeepSeekV3,
    fp8,
    nmse,
)

MODELS = {
    "v2-lite": DeepSeekV2(),
    "v2": DeepSeekV2(q_rank=32, experts=GROUP_LIMITED),
    "v3": DeepSeekV3(),
}


@pytest.fixture
def check_each_mla(check):
    """Chunks make later steps read the cache, and the last one is a single token."""

    def check_each_mla(model, path) -> None:
        for mla in ("latent", "expanded", "auto"):
            check(model, path, "--mla", mla, "--chunk", 23)

    return check_each_mla


@pytest.mark.parametrize(
    ("name", "layout"), [(name, layout) for name in MODELS for layout in MODELS[name].LAYOUTS]
)
def test_layouts(check, tmp_path, name, layout):
    check(MODELS[name], MODELS[name].write(tmp_path, layout, "bf16"))


@pytest.mark.parametrize("dtype", ["f32", "q8_0", "q4_0"])
@pytest.mark.parametrize("layout", ["gguf", "gguf-unsplit"])
def test_each_mla_uses_the_stored_weights(check_each_mla, tmp_path, layout, dtype):
    model = MODELS["v3"]
    stored = model.as_stored_split(dtype) if layout == "gguf" else model.as_stored(dtype)
    check_each_mla(stored, model.write(tmp_path, layout, dtype))


def test_the_mla_setting_takes_effect(gander, tmp_path):
    """The two ways agree but for rounding, which is all that tells them apart."""
    model = MODELS["v3"]
    path, tokens = model.write(tmp_path, "gguf"), model.tokens(40)
    latent, expanded = (
        gander.trace(path, tokens, "--precision", "exact", "--mla", mla)["logits"]
        for mla in ("latent", "expanded")
    )
    assert 0 < nmse(latent, expanded) < BOUND


@pytest.mark.parametrize("layout", ["gguf-all", "gguf-all-flat"])
def test_each_mla_on_all_three_tensors(check_each_mla, tmp_path, layout):
    """attn_k_b stays F32, so that all three hold the same weights and any of them may be used."""
    model = MODELS["v2-lite"]
    stored = model.as_stored("q8_0")
    release, exact = model.release(layout), stored.release(layout).tensors
    for name in (name for name in exact if "attn_k_b" in name):
        release.tensors[name] = Blocks(gguf.GGMLQuantizationType.F32, exact[name].copy())
    check_each_mla(stored, release.write(tmp_path, "q8_0"))


@pytest.mark.parametrize(
    "sizes",
    [
        {"heads": 3, "plain_size": 20, "rotated_size": 6, "value_size": 9, "latent": 44},
        {"heads": 1, "plain_size": 96, "rotated_size": 24, "value_size": 80, "latent": 136},
        {"heads": 17, "plain_size": 8, "rotated_size": 8, "value_size": 8, "latent": 24},
    ],
    ids=["odd", "one-head", "many-heads"],
)
@pytest.mark.parametrize("layout", ["hf", "gguf"])
def test_odd_sizes(check_each_mla, tmp_path, layout, sizes):
    experts = replace(BIASED, ffn=20)
    model = DeepSeekV3(vocab=301, width=72, ffn=100, q_rank=28, experts=experts, **sizes)
    check_each_mla(model, model.write(tmp_path, layout))


VARIANTS = {
    "no-yarn": {"rope_scaling": None},
    "other-betas": {"rope_scaling": DEEPSEEK_YARN | {"beta_fast": 8, "beta_slow": 4}},
    "no-q-rank": {"q_rank": None},
    "no-dense-layer": {"experts": replace(BIASED, dense_layers=0)},
    "only-dense-layers": {"experts": replace(BIASED, dense_layers=2)},
    "one-group": {"experts": replace(BIASED, groups=1, groups_kept=1)},
    "unnormalised": {"experts": replace(BIASED, normalised=False)},
    "every-open-expert": {"experts": replace(BIASED, kept=6)},  # Even those that rank below 0.
}


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("layout", ["hf", "gguf"])
def test_settings(check, tmp_path, layout, variant):
    model = DeepSeekV3(**VARIANTS[variant])
    check(model, model.write(tmp_path, layout))


def test_settings_that_gguf_cannot_state(check_each_mla, tmp_path):
    model = DeepSeekV3(pairs_adjacent=False, rope_scaling=DEEPSEEK_YARN | {"mscale": 2.0})
    check_each_mla(model, model.write(tmp_path, "hf-2026"))


def test_greedy_routing_ignores_groups(check, tmp_path):
    model = DeepSeekV2(experts=replace(GREEDY, groups=2, groups_kept=1))
    check(model, model.write(tmp_path, "hf"))


@pytest.mark.parametrize("block", [(128, 128), (16, 48)])
def test_fp8(check_each_mla, tmp_path, block):
    release, stored = fp8.block_scaled(DeepSeekV3(width=136, latent=144), block)
    check_each_mla(stored, replace(release, shards=2).write(tmp_path, "bf16"))
