"""The numbers in the page of `gander inspect`, against NumPy on those of `gander trace`."""

import json
import re

import gguf
import numpy as np
import pytest
from inspection import TOKENS, ids
from numpy.testing import assert_allclose, assert_array_equal

ARCHITECTURES = ["rwkv7", "arwkv7", "rwkv6", "llama", "qwen2", "qwen3"]
ARCHITECTURES += ["qwen3moe", "qwen3next", "qwen35", "qwen35moe", "qwen4exp", "qwen4", "qwen4moe"]
ARCHITECTURES += ["deepseek2", "kimi-linear", "nemotron_h", "nemotron_h_moe", "granite"]
ARCHITECTURES += ["granitehybrid", "gemma4", "lfm2", "lfm2moe", "lfm3"]
BF16 = 2**-8
NORMS = {
    "hook_state": "state",
    "hook_write": "write",
    "hook_erase": "erase",
    "hook_carried": "carried",
    "hook_recurrence_out": "read_out",
}
MAPS = {"hook_pattern": "attention", "hook_effective_attention": "effective_attention"}
COPIES = {"hook_expert_indices": "experts", "hook_topk_weights": "expert_weights"}


def log_softmax(logits):
    logits = logits.astype(np.float64)
    return logits - np.logaddexp.reduce(logits, axis=-1, keepdims=True)


def check_lens(page, layer, logits, following, tolerance=1e-5):
    logs, n = log_softmax(logits), len(following)
    best = np.argsort(-logs, axis=-1, kind="stable")[:, :5]
    came = logs[np.arange(n), following]
    lens = {name: grid for (name, at), grid in page.grids.items() if at == layer}
    assert_array_equal(lens["lens.tokens"], best)
    assert_allclose(lens["lens.probabilities"], np.exp(np.sort(logs)[:, :-6:-1]), tolerance)
    assert_allclose(lens["lens.entropy"][:, 0], -(np.exp(logs) * logs).sum(-1), tolerance)
    assert_allclose(lens["lens.next_probability"][:n, 0], np.exp(came), tolerance)
    assert_array_equal(lens["lens.next_rank"][:n, 0], 1 + (logs[:n] > came[:, None]).sum(-1))
    assert not lens["lens.next_rank"][n:].any()


def traced_points(gander, model, *options):
    listed = gander("info", model, "--hooks").stdout
    hooks = [f"--hook=*.{hook}" for hook in NORMS | MAPS | COPIES if f".{hook}" in listed]
    trace = gander.trace(model, TOKENS, "-t", 1, *hooks, *options)
    points = (re.fullmatch(r"blocks\.(\d+)\..*\.(\w+)", name) for name in trace)
    return trace["logits"], [
        (int(point[1]), point[2], trace[point[0]]) for point in points if point
    ]


def norms(values):
    return np.linalg.norm(values.reshape(*values.shape[:2], -1).astype(np.float64), axis=-1)


def test_every_architecture_is_tested(gander):
    listed = gander("dummy", "none", "-o", "unused", status=2).stderr
    refused = ["t5"]
    assert re.search(r"choose (.*?);", listed)[1].split(", ") == ARCHITECTURES + refused


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_the_numbers_are_those_of_a_trace(gander, dummy_of, inspect, architecture):
    model, options = dummy_of(architecture), ("--mla", "latent")
    page = inspect(model, *options, "--chunk", 7)
    logits, points = traced_points(gander, model, *options)
    layers = list(range(page.data["model"]["layers"]))
    assert page.stdout == page.stderr == ""
    assert page.grids["tokens", None].tolist() == [TOKENS]
    mapped = [1] if architecture.startswith("lfm2") else layers  # A convolution has no map.
    mapped = [1, 2] if architecture == "lfm3" else mapped
    mapped = [0, 1] if architecture.startswith("nemotron") else mapped  # Nor has an MLP.
    assert sorted(page.layers("attention") + page.layers("effective_attention")) == mapped
    assert page.layers("lens.tokens") == layers
    check_lens(page, layers[-1], logits, TOKENS[1:])
    for layer, hook, values in points:
        if hook in NORMS:
            assert_allclose(page.grids[NORMS[hook], layer], norms(values), 1e-6)
        elif hook in MAPS:
            assert_allclose(page.maps(MAPS[hook], layer)[..., 1:], values, BF16, 1e-30)
        else:
            assert_array_equal(page.grids[COPIES[hook], layer], values)


def test_the_lens_of_an_inner_layer(gander, dummy_of, inspect):
    model = dummy_of("llama")
    reader = gguf.GGUFReader(model)
    weights = {tensor.name: tensor.data for tensor in reader.tensors}
    epsilon = reader.fields["llama.attention.layer_norm_rms_epsilon"].contents()
    name = "blocks.0.hook_resid_post"
    x = gander.trace(model, TOKENS, "--hook", name)[name].astype(np.float64)
    x = x / np.sqrt((x * x).mean(-1, keepdims=True) + epsilon) * weights["output_norm.weight"]
    head = weights.get("output.weight", weights["token_embd.weight"])
    check_lens(inspect(model), 0, x @ head.T, TOKENS[1:], 1e-4)


def test_a_choice_of_positions_layers_and_heads(gander, dummy_of, inspect):
    model, drawn = dummy_of("qwen35moe"), slice(8, 20)
    page = inspect(model, "--positions", "8-19", "--layers", "1,3", "--heads", "1")
    logits, points = traced_points(gander, model)
    assert {layer for _, layer in page.grids} == {None, 1, 3}
    check_lens(page, 3, logits[drawn], TOKENS[9:21])
    values = {(layer, hook): found for layer, hook, found in points}
    assert_allclose(page.grids["state", 1], norms(values[1, "hook_state"][drawn, 1:2]), 1e-6)
    assert_array_equal(page.grids["experts", 1], values[1, "hook_expert_indices"][drawn])
    pattern, maps = values[3, "hook_pattern"][1:2, drawn], page.maps("attention", 3)
    assert_allclose(maps[..., 1:], pattern[..., drawn], BF16)
    assert_allclose(maps[..., 0], pattern[..., :8].sum(-1), BF16)
    effective = values[1, "hook_effective_attention"][1, drawn]
    assert_allclose(page.maps("effective_attention", 1)[0, :, 1:], effective[:, drawn], BF16)
    name = "blocks.1.linear_attn.hook_v"
    earlier = effective[:, :8] @ gander.trace(model, TOKENS, "--hook", name)[name][:8, 1]
    assert_allclose(page.grids["carried", 1][:, 0], np.linalg.norm(earlier, axis=-1), 1e-3, 1e-9)


def test_it_goes_on_from_a_state_and_saves_one(gander, dummy_of, inspect, tmp_path):
    model, start, end, whole = dummy_of("qwen35"), *(tmp_path / name for name in "abc")
    for tokens, path in ((TOKENS[:8], start), (TOKENS, whole)):
        gander.trace(model, tokens, "--save-state", path)
    expected = inspect(model, "--positions", "10-15")
    states = ("--load-state", start, "--save-state", end)
    page = inspect(model, "--positions", "10-15", *states, "--against", "cpu", tokens=TOKENS[8:])
    for key, values in expected.grids.items():
        assert_array_equal(page.grids[key], values)
    assert "no difference" in page.stdout and end.read_bytes() == whole.read_bytes()


def many_heads(gander, tmp_path):
    sizes = {"hidden_size": 32, "intermediate_size": 32, "vocab_size": 320, "head_dim": 2}
    heads = {"num_hidden_layers": 12, "num_attention_heads": 64, "num_key_value_heads": 1}
    config, model = tmp_path / "config.json", tmp_path / "heads.gguf"
    config.write_text(json.dumps({"model_type": "llama", **sizes, **heads}))
    gander("dummy", "llama", "--config", config, "-o", model)
    return model


def test_a_large_run_makes_a_small_page_and_says_what_it_lacks(gander, inspect, tmp_path):
    page = inspect(many_heads(gander, tmp_path), tokens=TOKENS * 8)
    assert (page.data["first"], page.data["count"]) == (64, 128)
    assert page.layers("attention") == [0, 3, 6, 9] and len(page.layers("lens.tokens")) == 12
    assert page.path.stat().st_size < 8 << 20
    assert "last 128 of 192 tokens" in page.stderr and "one layer in 3" in page.stderr


def test_a_page_too_large_is_refused_with_its_size(gander, tmp_path):
    model, out = many_heads(gander, tmp_path), tmp_path / "page.html"
    choice = ("--positions", "0-1023", "--layers", "0-11")
    line = gander.fails("inspect", model, *ids(TOKENS * 43), *choice, "-o", out)
    assert "would take 1028 MiB" in line and "--layers" in line and not out.exists()


@pytest.mark.parametrize(
    "options, status, words",
    [
        (["--layers", "2"], 1, "layers 0 to 1"),
        (["--heads", "99"], 1, "no head 99"),
        (["--positions", "20-24"], 1, "positions 0 to 23"),
        (["--positions", "1,3"], 2, "one stretch"),
        (["--positions", "0-1024"], 2, "at most 1024"),
        *((["--layers", text], 2, "rising") for text in ("", "1,0", "1-0", "0,", "-1", "9" * 30)),
        (["--tokens", "1,320", "--positions", "0"], 1, "token 320"),
        (["--context", "8", "--context-shift"], 1, "context holds 8"),
        (["--tolerance", "1"], 2, "needs --against"),
        (["--against", "q9"], 2, '"q9"'),
        (["--against", "mla=no"], 2, '"no"'),
        (["--against", "a.gguf", "--against", "b.gguf"], 2, "one model"),
        (["--against", "missing.gguf"], 1, "missing.gguf"),
        (["-o", "/nonexistent/page.html"], 1, "/nonexistent"),
    ],
)
def test_a_refusal_keeps_the_old_page(gander, dummy_of, tmp_path, options, status, words):
    out = tmp_path / "page.html"
    out.write_text("old")
    run = gander("inspect", dummy_of("llama"), *ids(TOKENS), "-o", out, *options, status=status)
    assert words in run.stderr and run.stderr.count("\n") == 1 and out.read_text() == "old"
