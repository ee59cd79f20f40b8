"""A full context drops old tokens, and what remains behaves as if it had been computed afresh."""

import json
from dataclasses import replace

import numpy as np
import pytest
from models.model import softmax
from models.qwen4 import Qwen4

from models import (
    BIASED,
    BOUND,
    YARN,
    Arwkv7,
    DeepSeekV3,
    Lfm2,
    Llama,
    Qwen3,
    Qwen35,
    Rwkv6,
    Rwkv7,
    nmse,
)

EXACT = ("--precision", "exact")
DENSE = replace(BIASED, dense_layers=2)

# In one layer, a cached key depends on nothing but its token and its position.
ONE_LAYER = {
    "llama": Llama(layers=1),
    "qwen3-yarn": Qwen3(layers=1, rope_scaling=YARN),
    "qwen35": Qwen35(pattern="a"),
    "deepseek-yarn": DeepSeekV3(layers=1, experts=DENSE),
}


def windows(count: int, context: int, keep: int = 4, block: int = 1) -> list[list[int]]:
    """For each token, the tokens in the cache once it has been added. Blocks stay whole."""
    keep, cache, seen = -(-min(keep, context * 3 // 4) // block) * block, [], []
    for token in range(count):
        if len(cache) == context:
            cache = cache[:keep] + cache[keep + max(1, (context - keep) // 2 // block) * block :]
        cache = [*cache, token]
        seen.append(cache)
    return seen


def recomputed(model, tokens: list[int], *shift: int) -> np.ndarray:
    remaining = ([tokens[i] for i in seen] for seen in windows(len(tokens), *shift))
    return np.stack([model.forward(text)["logits"][-1] for text in remaining])


@pytest.mark.parametrize("layout", ["hf", "gguf"])
@pytest.mark.parametrize("name", ONE_LAYER)
def test_against_recomputation(gander, tmp_path, name, layout):
    model = ONE_LAYER[name]
    path, tokens = model.write(tmp_path, layout), model.tokens(60)
    want = recomputed(model, tokens, 21)
    for device in ("ref", "cpu"):
        for mla in ("latent", "expanded") if "deepseek" in name else ("auto",):
            options = ("--device", device, "--mla", mla, "--context", 21, "--context-shift")
            got = gander.trace(path, tokens, *EXACT, *options)["logits"]
            assert nmse(got, want) < BOUND, (device, mla)


@pytest.mark.parametrize(("context", "keep", "block"), [(30, 4, 4), (71, 3, 8)])
def test_an_indexers_blocks_move_whole(gander, tmp_path, context, keep, block):
    model = Qwen4(pattern="a", block=block, budget=2 * block)
    tokens = model.tokens(context + 35)
    options = ("--context", context, "--context-shift", "--keep", keep)
    got = gander.trace(model.write(tmp_path, "hf"), tokens, *EXACT, *options)["logits"]
    assert nmse(got, recomputed(model, tokens, context, keep, block)) < BOUND


def test_a_sliding_window_forgets_nothing(gander, tmp_path):
    model = Qwen3(windows=(6, 6))
    tokens, options = model.tokens(200), ("--context", 70, "--context-shift")
    got = gander.trace(model.write(tmp_path, "hf"), tokens, *EXACT, *options)["logits"]
    assert nmse(got, model.forward(tokens)["logits"]) < BOUND


@pytest.mark.parametrize(("context", "keep"), [(16, 1), (16, 7), (16, 100), (4, 4), (2, 4), (1, 4)])
def test_how_much_is_kept(gander, tmp_path, context, keep):
    model = ONE_LAYER["llama"]
    tokens, options = model.tokens(40), ("--context", context, "--context-shift", "--keep", keep)
    got = gander.trace(model.write(tmp_path, "hf"), tokens, *EXACT, *options)["logits"]
    assert nmse(got, recomputed(model, tokens, context, keep)) < BOUND


@pytest.mark.parametrize(
    "model",
    [Qwen35(pattern="dad"), DeepSeekV3(experts=DENSE), Lfm2()],
    ids=["hybrid", "deepseek", "lfm2"],
)
def test_deeper_models_keep_what_dropped_tokens_left(gander, tmp_path, model):
    """Recurrent state and later layers' keys are not recomputed. Tokens move between key blocks."""
    path, tokens = model.write(tmp_path, "gguf"), model.tokens(130)
    expected = model.forward(tokens, windows(len(tokens), 75))
    for options in (("--device", "ref"), ("--chunk", 1), ("--chunk", 50)):
        shift = ("--context", 75, "--context-shift", "--hook", "*.hook_resid_post")
        got = gander.trace(path, tokens, *EXACT, *shift, *options)
        for name, want in expected.items():
            assert nmse(got[name], want) < BOUND, (name, options)


@pytest.mark.parametrize("name", ONE_LAYER)
def test_a_16_bit_cache_shifts_too(gander, tmp_path, name):
    model = ONE_LAYER[name]
    path, tokens = model.write(tmp_path, "gguf"), model.tokens(60)
    got = gander.trace(path, tokens, "--context", 21, "--context-shift")["logits"]
    assert nmse(got, recomputed(model, tokens, 21)) < 1e-5  # As without a shift.


def test_generation_goes_on_past_the_context(gander, tmp_path):
    model, prompt = ONE_LAYER["qwen3-yarn"], [5, 6, 7]
    options = ("--tokens", "5,6,7", "-n", 40, "--temperature", 0, "--ignore-eos", "--json")
    shift = ("--context", 12, "--context-shift")
    got = json.loads(gander("run", model.write(tmp_path, "hf"), *EXACT, *options, *shift).stdout)
    assert len(got["tokens"]) == 40
    logits = recomputed(model, prompt + got["tokens"], 12)[len(prompt) - 1 : -1]
    assert got["tokens"] == logits.argmax(-1).tolist()
    np.testing.assert_allclose(got["logprobs"], np.log(softmax(logits).max(-1)), atol=1e-4)


@pytest.mark.parametrize("model", [Qwen35(), DeepSeekV3()], ids=["hybrid", "deepseek"])
def test_it_is_opt_in(gander, tmp_path, model):
    options = ("--tokens", "1,2,3,4,5", "--context", 4)
    assert "context of 4" in gander.fails("run", model.write(tmp_path, "gguf"), *options)


@pytest.mark.parametrize("shift", [[], ["--context-shift"]])
@pytest.mark.parametrize("family", [Rwkv6, Rwkv7, Arwkv7])
def test_recurrent_models_have_no_limit(check, tmp_path, family, shift):
    model = family(width=64, layers=1)
    check(model, model.write(tmp_path, "gguf"), "--context", 8, *shift)
