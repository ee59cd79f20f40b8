"""Hooks on attention that sees less, or more, than the tokens so far."""

import numpy as np
import pytest
from package import close, gander, load, same

TOKENS = np.array([[(7 * i * i + 3) % 256 for i in range(150)]])
POSITIONS = np.arange(150)
CAUSAL = np.tri(150, dtype=bool)
BLOCK = 4


def last_with(model, name):
    """The prefix of the last attention that has this point."""
    return [point for point in model.hook_dict if point.endswith(name)][-1].removesuffix(name)


def weighted_values(cache, attention):
    """What hook_z must be, given the pattern."""
    pattern, v = cache[attention + "hook_pattern"][0], cache[attention + "hook_v"][0]
    z = np.einsum("htk,khv->thv", pattern, v.repeat(len(pattern) // v.shape[1], 1))
    for gate in {attention + "hook_q_gate", attention + "hook_head_gate"} & set(cache):
        z /= 1 + np.exp(-cache[gate][0].reshape(*z.shape[:2], -1))
    return z


def check_view(cache, attention, visible):
    scores, pattern = (cache[attention + name][0] for name in ("hook_attn_scores", "hook_pattern"))
    assert ((scores != -np.inf) == visible).all() and not pattern[:, ~visible].any()
    close(cache[attention + "hook_z"][0], weighted_values(cache, attention))


@pytest.fixture(scope="module")
def windowed():
    """Its steps are short, so the first pages are gone by the last of them."""
    model = load("lfm3", chunk=20)
    return model, "blocks.1.attn.", ~np.tri(150, k=-model.info.window, dtype=bool)


def test_a_pattern_has_no_weight_outside_its_window(windowed):
    model, attention, recent = windowed
    check_view(model.run_with_cache(TOKENS, attention + "*")[1], attention, CAUSAL & recent)


def test_no_edit_brings_back_a_key_before_the_window(windowed):
    model, attention, recent = windowed
    with model.hooks([(attention + "hook_attn_scores", lambda x, hook: np.where(CAUSAL, 0, x))]):
        _, cache = model.run_with_cache(TOKENS, attention + "*")
    visible = CAUSAL & recent
    close(cache[attention + "hook_pattern"][0, 1], visible / visible.sum(1, keepdims=True))
    close(cache[attention + "hook_z"][0], weighted_values(cache, attention))
    with pytest.raises(gander.Error, match="key 0, which is gone: that query's window begins at"):
        model.run_with_hooks(TOKENS, [(attention + "hook_pattern", lambda x, hook: x + 1)])


@pytest.mark.parametrize("edit", [lambda x, hook: None, lambda x, hook: x / 4])
def test_a_layer_that_shares_a_cache_attends_to_the_earlier_layers_values(edit):
    model, attention = load("gemma4", chunk=20), "blocks.2.attn."
    with model.hooks([(attention + "hook_attn_scores", edit)]):
        cache = dict(model.run_with_cache(TOKENS, "*.attn.*")[1])
    cache[attention + "hook_v"] = cache["blocks.0.attn.hook_v_normed"].swapaxes(1, 2)
    check_view(cache, attention, CAUSAL & ~np.tri(150, k=-8, dtype=bool))


@pytest.fixture(scope="module")
def indexed():
    model = load("qwen4", chunk=33)
    return model, last_with(model, "hook_chosen_blocks")


def seen_with(chosen):
    in_chosen = (chosen[:, :, None] == POSITIONS // BLOCK).any(1)
    return CAUSAL & (in_chosen | ((POSITIONS[:, None] + 1) // BLOCK == POSITIONS // BLOCK))


def test_a_pattern_has_the_chosen_blocks_and_the_tail(indexed):
    model, attention = indexed
    logits, cache = model.run_with_cache(TOKENS, attention + "*")
    chosen = cache[attention + "hook_chosen_blocks"][0]
    assert chosen.dtype == np.int32 and chosen[3].tolist()[:2] == [0, -1]
    assert (np.diff(chosen[-1]) > 0).all() and chosen.shape[1] < 150 // BLOCK
    check_view(cache, attention, seen_with(chosen))
    same(logits, model(TOKENS))


def test_a_hook_chooses_a_set_of_blocks(indexed):
    model, attention = indexed
    point = attention + "hook_chosen_blocks"
    same(model.run_with_hooks(TOKENS, [(point, lambda x, hook: x[..., ::-1])]), model(TOKENS))

    def first_and_own(chosen, hook):
        chosen[:] = 0
        chosen[..., 0] = hook.positions // BLOCK

    with model.hooks([(point, first_and_own)]):
        _, cache = model.run_with_cache(TOKENS, attention + "*")
    check_view(cache, attention, seen_with(np.stack([0 * POSITIONS, POSITIONS // BLOCK], 1)))


def test_a_token_with_no_blocks_and_no_tail_attends_to_nothing(indexed):
    model, attention = indexed
    with model.hooks([(attention + "hook_chosen_blocks", lambda x, hook: np.full_like(x, -1))]):
        _, cache = model.run_with_cache(TOKENS, attention + "*")
    check_view(cache, attention, seen_with(np.full((150, 1), -1)))
    assert not cache[attention + "hook_z"][0, BLOCK - 1 :: BLOCK].any()


@pytest.mark.parametrize("block", [-2, 1, 2**31 - 1])
def test_a_block_that_has_not_begun_is_refused(indexed, block):
    model, attention = indexed
    hooks = [(attention + "hook_chosen_blocks", lambda x, hook: np.full_like(x, block))]
    with pytest.raises(gander.Error, match=f"chose block {block}: the token at position 0 has"):
        model.run_with_hooks(TOKENS, hooks)


@pytest.mark.parametrize(
    "attention", ["encoder.1.attn.", "decoder.1.attn.", "decoder.1.cross_attn."]
)
def test_an_encoder_and_its_decoder_show_and_follow_their_patterns(attention):
    model, reply = load("t5"), np.arange(70)[None]
    _, cache = model.run_with_cache(TOKENS, attention + "*", decoder_input=reply)
    shape = cache[attention + "hook_pattern"].shape[2:]
    check_view(cache, attention, CAUSAL[:70, :70] if shape == (70, 70) else np.ones(shape, bool))
    with model.hooks([(attention + "hook_attn_scores", lambda x, hook: x / 4)]):
        _, edited = model.run_with_cache(TOKENS, attention + "*", decoder_input=reply)
    assert (edited[attention + "hook_z"] != cache[attention + "hook_z"]).any()
    close(edited[attention + "hook_z"][0], weighted_values(edited, attention))
