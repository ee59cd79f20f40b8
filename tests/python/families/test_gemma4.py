"""Gemma 4 gives the numbers of the float64 implementation, in every layout."""

import json

import pytest

from models import Experts, Gemma4

EXPERTS = Experts(count=6, kept=2)
SHAPES = {
    "small": {},
    "experts": {
        "pattern": "sfsf",
        "shared": 0,
        "per_layer": 0,
        "keys_as_values": True,
        "experts": EXPERTS,
        "cap": None,
    },
}


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("layout", Gemma4.LAYOUTS)
def test_layouts(check, tmp_path, layout, shape):
    model = Gemma4(**SHAPES[shape])
    check(model, model.write(tmp_path, layout, "bf16"))


def test_quantised(check, tmp_path):
    model = Gemma4(keys_as_values=True, experts=EXPERTS)
    check(model.as_stored("q8_0"), model.write(tmp_path, "gguf", "q8_0"), "--chunk", 5)


def test_other_spellings_of_the_config(check, tmp_path):
    model = Gemma4(pattern="sssssfsf", shared=0, per_layer=0, experts=EXPERTS)
    release = model.release("hf")
    config = release.settings
    config |= {"model_type": "gemma4_unified_text"}
    config["expert_intermediate_size"] = config.pop("moe_intermediate_size")
    del config["layer_types"], config["hidden_size_per_layer_input"], config["global_head_dim"]
    check(model, release.write(tmp_path))


@pytest.mark.parametrize("shape", SHAPES)
def test_a_conversion_is_the_same_model(gander, check, tmp_path, shape):
    model, out = Gemma4(**SHAPES[shape]), tmp_path / "out.gguf"
    source = model.write(tmp_path / "hf", "hf")
    gander("convert", source, "--type", "f32", "-o", out)
    check(model, out)
    state = tmp_path / "saved.state"
    gander("run", source, "--tokens", "1,2,3", "-n", 1, "--json", "--save-state", state)
    gander("run", out, "--tokens", "4", "-n", 1, "--json", "--load-state", state)


def test_layers_that_share_keys_run_only_for_wanted_rows(gander, tmp_path):
    model = Gemma4()
    plan = gander("info", model.write(tmp_path, "hf"), "--plan").stdout.splitlines()
    rows = [line.split()[1] for line in plan if " = attention " in line]
    assert rows == ["all"] * 3 + ["wanted"] * 3  # The last layer with keys only writes them.


def test_the_table_stays_in_the_file(gander, tmp_path):
    model = Gemma4()
    path = model.write(tmp_path, "hf", "bf16")
    info = json.loads(
        gander("info", path, "--json", "--weights", "memory", "--type", "q8_0").stdout
    )
    assert info["mapped_bytes"] == 2 * model.weights["model.embed_tokens_per_layer.weight"].size


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"model_type": "gemma4_assistant"}, ("draft head", "gemma4_assistant")),
        ({"use_bidirectional_attention": "all"}, ("use_bidirectional_attention",)),
        ({"hidden_activation": "silu"}, ("hidden_activation",)),
        ({"attention_bias": True}, ("attention_bias",)),
        ({"num_kv_shared_layers": 4}, ("layer 2 shares keys",)),
        ({"per_layer_config": {"1": {"sliding_window": 3}}}, ("sliding_window",)),
    ],
)
def test_refusals(refuses, tmp_path, settings, words):
    release = Gemma4().release("hf")
    release.settings |= settings
    refuses(release.write(tmp_path), *words)
