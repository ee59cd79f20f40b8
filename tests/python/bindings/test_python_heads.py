"""Choosing heads, where several share a key head."""

import numpy as np
import pytest
from package import TOKENS, close, gander, load, same

DELTA, ATTENTION = "blocks.0.linear_attn.hook_", "blocks.0.attn.hook_"
GROUPED = [
    ("qwen35", DELTA + "v", DELTA + "k"),
    ("llama", ATTENTION + "q", ATTENTION + "k"),
    ("deepseek2", ATTENTION + "rot_q", ATTENTION + "rot_k"),
]
HEADS = [1, [3, 1], [0, 1, -1]]


def zero(value, hook):
    value[...] = 0


@pytest.mark.parametrize("heads", HEADS)
def test_a_value_head_comes_with_what_it_writes_with(heads):
    names = [DELTA + name for name in ("beta", "k_normed", "v", "write")]
    _, cache = load().run_with_cache(TOKENS, gander.Select(names, heads=heads))
    beta, k, v, write = (cache[name] for name in names)
    close(np.einsum("bth,bthk,bthv->bthkv", beta, k, v), write)


@pytest.mark.parametrize("heads", HEADS)
def test_a_query_head_comes_with_the_values_that_it_weighs(heads):
    model, seen = load("llama"), {}
    chosen = gander.Select([ATTENTION + name for name in ("pattern", "v", "z")], heads=heads)
    with model.hooks([(chosen, lambda value, hook: seen.update({hook.name: value}))]):
        _, cache = model.run_with_cache(TOKENS, chosen)
    close(np.einsum("bhts,bshv->bthv", cache["pattern", 0], cache["v", 0]), cache["z", 0])
    same(cache["z", 0], model.run_with_cache(TOKENS)[1]["z", 0][:, :, np.atleast_1d(heads)])
    for name in cache:
        same(seen[name], cache[name])


@pytest.mark.parametrize("name", ["beta_logit", "beta", "log_decay"])
def test_a_gate_is_edited_for_one_head(name):
    model = load()
    plain, edited = model.new_state(), model.new_state()
    model(TOKENS, state=plain)
    model.run_with_hooks(TOKENS, [(gander.Select(DELTA + name, heads=1), zero)], state=edited)
    assert np.flatnonzero((plain["state.0"] != edited["state.0"]).any((1, 2))).tolist() == [1]


def test_an_edit_follows_the_order_of_the_chosen_heads():
    def zero_first(value, hook):
        value[:, :, 0] = 0

    model = load()
    with model.hooks([(gander.Select(DELTA + "v", heads=[3, 0, 1]), zero_first)]):
        _, cache = model.run_with_cache(TOKENS, DELTA + "v")
    assert cache[DELTA + "v"].any((0, 1, 3)).tolist() == [True, True, True, False]


@pytest.mark.parametrize(("architecture", "own", "shared"), GROUPED)
def test_a_shared_head_is_edited_only_by_all_that_share_it(architecture, own, shared):
    model = load(architecture)
    group = range(model.hook_point(own).shape[0] // model.hook_point(shared).shape[0])

    def run(names, heads, hook=zero):
        return model.run_with_hooks(TOKENS, [(gander.Select(names, heads=heads), hook)])

    with pytest.raises(gander.ArgumentError, match=f"heads 0 to {group[-1]} share it"):
        run([own, shared], 1)
    with pytest.raises(gander.ArgumentError, match="edit them all alike"):
        run([own, shared], group, lambda value, hook: value[:, :, 0].fill(0))
    by_all = run([own, shared], group, lambda x, hook: x * (hook.name == own))
    same(by_all, run(shared, 0))
    assert (by_all != model(TOKENS)).any()


def test_a_point_without_heads_can_be_read_beside_a_head_but_not_edited():
    model, chosen = load(), gander.Select([DELTA + "v", "blocks.0.hook_attn_out"], heads=1)
    same(model.run_with_hooks(TOKENS, [(chosen, lambda value, hook: value)]), model(TOKENS))
    with pytest.raises(gander.ArgumentError, match="hook_attn_out, which is not divided"):
        model.run_with_hooks(TOKENS, [(chosen, zero)])
