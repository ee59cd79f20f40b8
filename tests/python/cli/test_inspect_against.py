"""`gander inspect --against`: its errors, and the first departure."""

import numpy as np
import pytest
from inspection import TOKENS, ids
from numpy.testing import assert_allclose


def check_departure(page, name, position):
    assert page.stdout.startswith(f"first departure: {name} at position {position},")
    departure = page.data["departure"]
    errors = page.grids[departure["grid"], departure["layer"]][0]
    column = position // page.data["span"]
    assert departure["position"] == position and errors[column] > 1e-5 >= errors[:column].max(
        0, initial=0
    )


@pytest.mark.parametrize(
    "architecture, weight, name, position",
    [
        ("llama", "blk.1.attn_k.weight", "keys.1", 0),
        ("llama", "blk.1.attn_v.weight", "values.1", 0),
        ("llama", "blk.0.attn_q.weight", "blocks.0.hook_resid_mid", 1),  # One key gets all at 0.
        ("llama", "output_norm.weight", "hook_unembed", 0),
        ("rwkv7", "blk.1.time_mix_w0.weight", "blocks.1.linear_attn.hook_state", 1),  # The decay.
        ("rwkv6", "blk.1.time_mix_value.weight", "blocks.1.linear_attn.hook_v", 0),
        ("deepseek2", "blk.1.attn_kv_a_norm.weight", "latent.1", 0),
    ],
)
def test_a_changed_weight_is_found(
    dummy_of, inspect, altered, architecture, weight, name, position
):
    model = dummy_of(architecture)
    check_departure(inspect(model, "--against", altered(model, weight)), name, position)


def test_a_changed_expert_is_found_where_it_is_first_used(gander, dummy_of, inspect, altered):
    model, name = dummy_of("qwen35moe"), "blocks.2.mlp.hook_expert_indices"
    chosen = gander.trace(model, TOKENS, "--hook", name)[name]
    position, expert = max((np.nonzero(chosen == e)[0][0], e) for e in np.unique(chosen))
    assert position > 0
    other = altered(model, "blk.2.ffn_down_exps.weight", 3, expert)
    check_departure(inspect(model, "--against", other), "blocks.2.hook_resid_post", position)


def test_a_departure_is_found_outside_what_is_drawn(dummy_of, inspect, altered):
    model, tokens = dummy_of("llama"), [1] * 301 + [2] + [1] * 8
    other = altered(model, "token_embd.weight", part=2)
    options = ("--positions", "0-3", "--layers", "1", "--chunk", 100, "--tolerance", 0.1)
    page = inspect(model, "--against", other, *options, tokens=tokens)
    assert page.stdout.startswith("first departure: hook_embed at position 301,")
    expected = np.zeros((1, 155))
    expected[0, 150] = (0.5 / 1.5) ** 2
    assert_allclose(page.grids["error.embedding", None], expected, 1e-5)


def test_what_is_not_a_number_departs(dummy_of, inspect, altered):
    model = dummy_of("llama")
    page = inspect(altered(model, "blk.1.ffn_down.weight", np.nan, (0, 0)), "--against", model)
    check_departure(page, "blocks.1.hook_resid_post", 0)
    assert page.data["departure"]["error"] == "inf"


def test_the_errors_are_those_between_two_traces(gander, dummy_of, inspect):
    model = dummy_of("rwkv7")
    page = inspect(model, "--against", "q8_0", "--chunk", 10)
    hooks = {"error.resid_mid": "hook_resid_mid", "error.resid_post": "hook_resid_post"}
    hooks |= {"error.keys": "linear_attn.hook_k", "error.values": "linear_attn.hook_v"}
    hooks |= {"error.state": "linear_attn.hook_state"}
    options = [f"--hook=*.{hook}" for hook in hooks.values()]
    ours, theirs = (gander.trace(model, TOKENS, *options, *more) for more in ([], ["--type=q8_0"]))
    names = {(grid, n): f"blocks.{n}.{hook}" for grid, hook in hooks.items() for n in (0, 1)}
    for key, name in (names | {("error.logits", None): "logits"}).items():
        got, want = (t[name].reshape(len(TOKENS), -1).astype(np.float64) for t in (ours, theirs))
        expected = ((got - want) ** 2).sum(-1) / (want**2).sum(-1)
        assert expected.min() > 0
        assert_allclose(page.grids[key][0], expected, 1e-6)


def test_the_rounding_of_the_cache_counts(dummy_of, inspect):
    check_departure(inspect(dummy_of("qwen3"), "--against", "cache-type=q8_0"), "keys.0", 0)


@pytest.mark.parametrize("architecture", ["qwen35moe", "deepseek2", "rwkv7"])
def test_another_device_differs_but_does_not_depart(dummy_of, inspect, architecture):
    options = ("--device", "cpu", "--precision", "exact", "--tolerance", 1e-9)
    page = inspect(dummy_of(architecture), *options, "--against", "ref")
    assert page.stdout.startswith("no departure: no error is above 1e-09\nfirst difference: ")


@pytest.mark.slow
@pytest.mark.parametrize("architecture", ["llama", "qwen35moe", "deepseek2", "rwkv7"])
def test_another_layout_does_not_depart(gander, dummy_of, inspect, tmp_path, architecture):
    gander("dummy", architecture, "-t", 1, "-o", tmp_path / "folder")
    page = inspect(dummy_of(architecture), "--precision", "exact", "--against", tmp_path / "folder")
    assert page.stdout.startswith("no departure")


@pytest.mark.parametrize("other, words", [("qwen35", "has 4"), ("deepseek2", "latent.0 has 0")])
def test_another_shape_is_refused(gander, dummy_of, tmp_path, other, words):
    options = ("--against", dummy_of(other), "-o", tmp_path / "page.html")
    line = gander.fails("inspect", dummy_of("llama"), *ids(TOKENS), *options)
    assert words in line and "one shape" in line
