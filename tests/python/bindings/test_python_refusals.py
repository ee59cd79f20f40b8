"""Bad input to the Python package gets one clear error, and the model goes on working."""

import copy
import pickle

import numpy as np
import pytest
from package import TOKENS, gander, load, same

RESIDUAL = "blocks.1.hook_resid_pre"
EXPERTS = "blocks.1.mlp.hook_expert_indices"
RESULT = "blocks.0.linear_attn.hook_result"
Select, Argument, NotFound = gander.Select, gander.ArgumentError, gander.NotFoundError


def hooked(name, function=lambda value, hook: None):
    return lambda model: model.run_with_hooks(TOKENS, [(name, function)])


def cached(*arguments, **options):
    return lambda model: model.run_with_cache(TOKENS, *arguments, **options)


def assigned(key, value):
    return lambda model: model.new_state().__setitem__(key, value)


def of_cache(use):
    return lambda model: use(model.run_with_cache(TOKENS)[1])


def scaled(made_with, given):
    return of_cache(
        lambda c: c.apply_ln_to_stack(c.accumulated_resid(pos_slice=made_with), pos_slice=given)
    )


def take_back_a_streams_token(model):
    state = model.new_state()
    state.mark(20)
    for _ in model.stream(TOKENS, 3, state=state, stop_at_eos=False):
        state.rewind(12)


def use_own_state(model):
    state = model.new_state()
    model.run_with_hooks(TOKENS, [(RESIDUAL, lambda value, hook: state.reset())], state=state)


CASES = [
    (hooked("blocks.1.hook_resid_pots"), NotFound, "blocks.1.hook_resid_post"),
    (cached("blocks.1.hook_resid_pots"), NotFound, "blocks.1.hook_resid_post"),
    (lambda m: m.run_with_cache(TOKENS)[1]["resid_pots", 1], NotFound, "blocks.1.hook_resid_post"),
    (hooked("blocks.12.hook_resid_post"), NotFound, "0 to 3"),
    (hooked("*.hook_nothing"), NotFound, "hook_nothing"),
    (hooked(lambda name: False), NotFound, "passes no hook point"),
    (hooked("hook_embed\0"), Argument, "NUL"),
    (hooked(3), TypeError, "a filter is"),
    (hooked(RESIDUAL, "zero"), TypeError, "must be a function"),
    (lambda m: m.run_with_hooks(TOKENS, (RESIDUAL, print)), TypeError, "list of (name, function)"),
    (hooked(RESIDUAL, lambda x, _: x[0]), Argument, f"{RESIDUAL} must have shape [1, 12, "),
    (hooked(RESIDUAL, lambda x, _: x * 1j), TypeError, "must be float32, not complex64"),
    (hooked(EXPERTS, lambda x, _: x.astype(int) + 2**32), Argument, "does not fit int32"),
    (hooked(RESIDUAL, lambda x, _: 0), TypeError, "must be an array or None, not int"),
    (hooked(EXPERTS, lambda x, _: x * np.float32(1)), TypeError, "must be int32"),
    (hooked(EXPERTS, lambda x, _: x + 1000), Argument, EXPERTS),
    (hooked(EXPERTS, lambda x, _: x.fill(-1)), Argument, EXPERTS),
    (hooked(RESULT, lambda x, _: x * 2), Argument, RESULT),
    (hooked(RESULT, lambda x, _: x.fill(0)), Argument, RESULT),
    (lambda m: m.add_hook(RESIDUAL, print, "bwd"), gander.UnsupportedError, "model.vjp"),
    (cached(Select(layers=4)), Argument, "no layer 4: this model has blocks 0 to 3"),
    (cached(Select(RESULT, layers=1)), NotFound, "nothing in layers [1]"),
    (cached(Select(RESULT, heads=99)), Argument, "no head 99"),
    (cached(Select(RESIDUAL, heads=0)), Argument, "nothing with heads"),
    (cached([Select(RESULT, heads=0), RESULT]), Argument, "in two ways"),
    (lambda m: Select(positions=[3, 3]), Argument, "different numbers"),
    (cached(Select(RESULT, heads=[3, -1])), Argument, "names a head twice"),
    (cached(Select(layers=-5)), Argument, "no layer -5"),
    (lambda m: m([[1, gander.PADDING, 2]]), Argument, "padding between its tokens"),
    (lambda m: m([[1], [gander.PADDING]]), Argument, "empty"),
    (lambda m: m.generate("a", seed=-2), Argument, "seed takes a whole number from -1"),
    (cached(pos_slice=12), Argument, "does not fit 12 tokens"),
    (cached(stop_at_layer=5), Argument, "from -4 to 4"),
    (cached(name_filter=RESIDUAL), TypeError, "no option name_filter"),
    (lambda m: m.run_with_cache(["a", "b"], remove_batch_dim=True), Argument, "one row, not 2"),
    (lambda m: m.run_with_cache(TOKENS)[1].compute_ssm_state(3), Argument, "3 is not recurrent"),
    (scaled(-1, None), Argument, "the pos_slice that the stack was made with"),
    (scaled(None, -1), Argument, "the pos_slice that the stack was made with"),
    (scaled((0, 3), None), Argument, "the pos_slice that the stack was made with"),
    (of_cache(lambda c: c.decompose_resid(pos_slice=12)), Argument, "does not fit 12 tokens"),
    (of_cache(lambda c: c.logit_attrs(c.decompose_resid(), [1, 2])), Argument, "shape [2] do not"),
    (of_cache(lambda c: c.logit_attrs(c.decompose_resid(), 1, batch_slice=1)), Argument, "1 rows"),
    (of_cache(lambda c: c.stack_activation("resid_pre", 0)), Argument, "nothing to stack"),
    (of_cache(lambda c: c.compute_ssm_state(0, [1, 2])), TypeError, "time_step takes a whole"),
    (of_cache(pickle.dumps), TypeError, "dict(cache)"),
    (copy.deepcopy, TypeError, "load the model again"),
    (lambda m: pickle.dumps(m.new_state()), TypeError, "to_bytes"),
    (take_back_a_streams_token, gander.StateError, "went back from token 13 to 12"),
    (lambda m: m([1, 2**32 + 5]), Argument, "token id 4294967301 is out of range"),
    (lambda m: m([1.5]), TypeError, "whole numbers, not float64"),
    (lambda m: m(np.ones((1, 2, 3), int)), TypeError, "not shape [1, 2, 3]"),
    (lambda m: m(None), TypeError, "not None"),
    (lambda m: m(["a", ""]), Argument, "empty"),
    (lambda m: m([]), Argument, "empty"),
    (lambda m: m("a", return_type="loss"), Argument, "two tokens"),
    (lambda m: m("a", return_type="logit"), Argument, "return_type is one of"),
    (lambda m: m([1] * (m.cfg.n_ctx + 1)), gander.ContextError, "do not fit the context"),
    (lambda m: m.generate(""), Argument, "nothing to continue"),
    (lambda m: m.generate("a", -1), Argument, "max_new_tokens"),
    (lambda m: m.generate("a", temprature=1), TypeError, "did you mean temperature?"),
    (lambda m: m.generate("a", temperature=-1), Argument, "temperature"),
    (lambda m: m.generate("a", top_p=np.nan), Argument, "top_p is nan"),
    (lambda m: load(no_cache="yes"), Argument, "no_cache is one of"),
    (lambda m: m.generate("a", stop=[1]), TypeError, "stop takes a string"),
    (lambda m: m.generate("a", seed=[1, 2]), Argument, "one seed or as many"),
    (lambda m: m.chat([{"role": "goose", "content": "a"}]), Argument, "role"),
    (lambda m: m.to_single_token("ab"), Argument, "2 tokens"),
    (lambda m: m.logit_lens(np.zeros(3)), Argument, "not [3]"),
    (lambda m: m(["a", "b"], state=[m.new_state()] * 2), Argument, "fork one for each"),
    (lambda m: m("a", state=load().new_state()), Argument, "another model"),
    (lambda m: m.load_state(b"goose"), gander.FormatError, ""),
    (lambda m: m.new_state()["key.3"], NotFound, "the nearest is keys.3"),
    (assigned("state.0", np.zeros(3)), Argument, "not [3]"),
    (assigned("state.0", "zero"), TypeError, "holds numbers"),
    (use_own_state, gander.StateError, "a state of its own step"),
    (lambda m: load(precison="exact"), TypeError, "did you mean precision?"),
    (lambda m: load(precision="high"), Argument, "'fast', 'exact', not 'high'"),
    (lambda m: load(threads="2"), TypeError, "threads takes a whole number"),
    (lambda m: load(device="abacus"), Argument, "abacus"),
    (lambda m: gander.load("./no-such.gguf"), NotFound, "no-such.gguf"),
]


@pytest.fixture(scope="module")
def model():
    return load("qwen35moe")


@pytest.mark.parametrize(("attempt", "kind", "words"), CASES, ids=range(len(CASES)))
def test_refusal(model, attempt, kind, words):
    expected = model(TOKENS)
    with pytest.raises(kind) as caught:
        attempt(model)
    assert words in str(caught.value) and "\n" not in str(caught.value)
    same(model(TOKENS), expected)


def test_a_cache_too_large_for_memory_is_refused_beforehand_with_its_size():
    model = load("rwkv7")
    state, n_tokens, name = (
        model.new_state(),
        2**20,
        "blocks.0.linear_attn.hook_effective_attention",
    )
    size = f"{model.cfg.n_heads * 4096:,}.00 GiB"
    with pytest.raises(MemoryError, match=f"would take {size}, but .* is available; select fewer"):
        model.run_with_cache(np.zeros(n_tokens, int), name, state=state, return_type=None)
    assert state.position == 0


def test_a_hook_too_large_for_memory_is_refused_beforehand_with_its_size():
    model = load("rwkv7")
    state, hooks = model.new_state(), [("*.hook_effective_attention", print)]
    with pytest.raises(MemoryError, match=r"would take \d{7} MiB"):
        model.run_with_hooks(np.zeros(2**19, int), hooks, state=state, return_type=None)
    assert state.position == 0


def test_a_bad_row_changes_no_state():
    model = load("llama", context=8, chunk=2)
    states = [model.new_state(), model.new_state()]
    for bad in ([1] * 9, [1, 1, 1, -1]):
        with pytest.raises(ValueError):
            model([[1, 2, 3], bad], state=states)
    assert [state.position for state in states] == [0, 0]
