"""The Qwen models give the numbers of the float64 implementation, in every layout."""

import pytest

from models import YARN, Experts, Qwen2, Qwen3, Qwen3Next, Qwen35, Qwen35Moe, fp8

FAMILIES = (Qwen2, Qwen3, Qwen3Next, Qwen35, Qwen35Moe)


@pytest.mark.parametrize(
    ("family", "layout"), [(family, layout) for family in FAMILIES for layout in family.LAYOUTS]
)
def test_layouts(check, tmp_path, family, layout):
    model = family()
    dtype = "f32" if layout.startswith("mlx") else "bf16"  # BF16 would round 1 + w.
    check(model, model.write(tmp_path, layout, dtype))


@pytest.mark.parametrize("layout", ["hf", "hf-multimodal", "mlx", "gguf"])
def test_tied(check, tmp_path, layout):
    model = Qwen35(tied=True)
    check(model, model.write(tmp_path, layout))


def test_a_sliding_window_that_no_layer_uses(check, tmp_path):
    model = Qwen2()
    release = model.release("hf")
    release.settings |= {"use_sliding_window": True, "max_window_layers": model.layers}
    check(model, release.write(tmp_path))


SCALINGS = {
    "plain": YARN,
    "old-key": {"type": "yarn", "factor": 2.5, "original_max_position_embeddings": 32},
    "betas": YARN | {"beta_fast": 8, "beta_slow": 2, "truncate": False},
}


@pytest.mark.parametrize("scaling", SCALINGS)
@pytest.mark.parametrize("layout", ["hf", "hf-2026", "gguf"])
def test_yarn(check, tmp_path, layout, scaling):
    model = Qwen3(head_size=24, rope_scaling=SCALINGS[scaling])
    check(model, model.write(tmp_path, layout))


@pytest.mark.parametrize("layout", ["hf-multimodal", "gguf"])
def test_yarn_on_part_of_a_head(check, tmp_path, layout):
    model = Qwen35(rotary_share=0.5, rope_scaling=YARN)
    check(model, model.write(tmp_path, layout))


@pytest.mark.parametrize("pattern", ["adda", "ddda"])
@pytest.mark.parametrize("layout", ["hf", "gguf-mtp", "gguf-interval", "gguf-ollama"])
def test_layer_patterns(check, tmp_path, layout, pattern):
    model = Qwen35(pattern=pattern)
    check(model, model.write(tmp_path, layout))


def test_the_interval_is_4_unless_stated(check, tmp_path):
    model = Qwen35(pattern="dddad")
    release = model.release("hf-interval")
    del release.settings["full_attention_interval"]
    check(model, release.write(tmp_path))


DELTA_NET_SHAPES = {
    "one-each": {"key_heads": 3, "value_heads": 3, "key_size": 8, "value_size": 8, "taps": 2},
    "wide-values": {"key_heads": 3, "value_heads": 6, "key_size": 12, "value_size": 40, "taps": 5},
    "one-key-head": {"key_heads": 1, "value_heads": 2, "key_size": 96, "value_size": 20},
}


@pytest.mark.parametrize("shape", DELTA_NET_SHAPES)
@pytest.mark.parametrize("layout", ["hf", "gguf"])
@pytest.mark.parametrize("family", [Qwen3Next, Qwen35Moe])
def test_odd_sizes(check, tmp_path, family, layout, shape):
    experts = Experts(count=5, kept=2, ffn=20, shared=3)
    sizes = {"vocab": 301, "width": 72, "heads": 3, "kv_heads": 1, "head_size": 40}
    model = family(pattern="da", experts=experts, **sizes, **DELTA_NET_SHAPES[shape])
    check(model, model.write(tmp_path, layout), "--chunk", 33)


@pytest.mark.parametrize("value_size", [16, 32], ids=["heads-share-blocks", "whole-blocks"])
@pytest.mark.parametrize(
    ("family", "layout", "dtype"),
    [
        (Qwen3Next, "gguf", "q4_0"),
        (Qwen3Next, "gguf-early", "q8_0"),
        (Qwen35, "gguf", "q8_0"),
        (Qwen35, "gguf-merged", "q4_0"),
        (Qwen35Moe, "gguf-fused-experts", "q8_0"),
    ],
)
def test_quantised(check, tmp_path, family, layout, dtype, value_size):
    model = family(value_size=value_size)
    check(model.as_stored(dtype), model.write(tmp_path, layout, dtype))


@pytest.mark.parametrize("family", [Qwen3, Qwen3Next, Qwen35Moe])
def test_fp8(check, tmp_path, family):
    release, stored = fp8.block_scaled(family(), (48, 48))
    check(stored, release.write(tmp_path, "bf16"))
