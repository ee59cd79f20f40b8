"""Rows of different lengths: their padding is never text, and each has its own end."""

import numpy as np
import pytest
from package import close, gander, load, same

TEXTS = ["Hi", "Hello, goose", "Gander!"]
RESIDUAL = "blocks.1.hook_resid_post"
STATE = "blocks.0.linear_attn.hook_state"
GREEDY = {"do_sample": False, "stop_at_eos": False}


@pytest.fixture(scope="module")
def model():
    return load(chunk=5)


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("convert", [np.array, np.ndarray.tolist, list])
def test_padded_ids_give_what_their_texts_give(model, side, convert):
    tokens = convert(model.to_tokens(TEXTS, padding_side=side))
    options = {"return_type": "both", "loss_per_token": True}
    got, expected = model(tokens, **options), model(TEXTS, padding_side=side, **options)
    same(got[0], expected[0])
    same(got[1], expected[1])
    same(model.score(tokens), model.score(TEXTS, padding_side=side))
    completed = GREEDY | {"return_type": "completion"}
    assert model.generate(tokens, 2, **completed) == model.generate(TEXTS, 2, **completed)
    assert model.to_string(tokens) == TEXTS == ["".join(row) for row in model.to_str_tokens(tokens)]
    same(model.to_tokens(tokens), model.to_tokens(TEXTS))
    assert not model.tokens_to_residual_directions(tokens)[np.equal(tokens, gander.PADDING)].any()


def test_an_end_of_text_token_is_text(model):
    end = model.tokenizer.eos_token_id
    assert model(np.array([[1, end, end], [end, 2, 3]])).any(-1).all()


def test_results_and_hooks_keep_the_columns_of_padded_ids(model):
    tokens = np.full((2, 6), gander.PADDING)
    tokens[0, 1:3], tokens[1, 2:5] = [1, 2], [3, 4, 5]
    seen = []
    with model.hooks([(RESIDUAL, lambda value, hook: seen.append(value))]):
        logits, cache = model.run_with_cache(tokens, RESIDUAL)
    same(logits.any(-1), tokens >= 0)
    same(logits[1, 2:5], model([3, 4, 5])[0])
    same(seen[0], cache[RESIDUAL])


@pytest.mark.parametrize("side", ["left", "right"])
def test_generated_ids_can_be_continued(model, side):
    tokens = model.to_tokens(TEXTS, padding_side=side)
    once = model.generate(tokens, 4, **GREEDY)
    same(model.generate(model.generate(tokens, 2, **GREEDY), 2, **GREEDY), once)
    start = 10 if side == "left" else 0
    same(once[0, start : start + 6], model.generate(model.to_tokens("Hi"), 4, **GREEDY)[0])


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("chosen", [-1, [-1, -2], slice(-2, None)])
def test_negative_positions_count_from_each_rows_end(model, side, chosen):
    def results(texts, **options):
        _, sliced = model.run_with_cache(texts, [RESIDUAL, STATE], pos_slice=chosen, **options)
        _, cache = model.run_with_cache(texts, **options)
        parts = cache.decompose_resid(pos_slice=chosen)
        stacks = [
            cache.accumulated_resid(1, apply_ln=True, pos_slice=chosen),
            cache.stack_head_results(incl_remainder=True, pos_slice=chosen),
            cache.logit_attrs(parts, 5, pos_slice=chosen),
        ]
        by_row = [stack.swapaxes(0, 1) for stack in stacks]
        return [*sliced.values(), cache.compute_ssm_state(0, -1), *by_row]

    together = results(TEXTS, padding_side=side)
    for row, text in enumerate(TEXTS):
        for got, alone in zip(together, results(text), strict=True):
            close(got[row], alone[0])


@pytest.mark.parametrize(
    ("chosen", "positions"),
    [
        (-3, [[-1], [1]]),
        ([0, -1], [[0, 1], [0, 3]]),
        ((-3, None), [[-1, 0, 1], [1, 2, 3]]),
        ((None, -1), [[0, -1, -1], [0, 1, 2]]),
    ],
)
def test_a_position_that_a_row_lacks_is_padding(model, chosen, positions):
    _, cache = model.run_with_cache(["ab", "abcd"], RESIDUAL, pos_slice=chosen)
    assert cache.positions(RESIDUAL).tolist() == positions
    same(cache[RESIDUAL].any(-1), np.array(positions) >= 0)


def test_a_selection_takes_each_rows_own_positions_in_the_order_given(model):
    chosen, seen = gander.Select(RESIDUAL, positions=[-1, 0]), []
    with model.hooks([(chosen, lambda value, hook: seen.append(value))]):
        _, cache = model.run_with_cache(TEXTS, chosen)
    _, whole = model.run_with_cache(TEXTS, RESIDUAL)
    for row, text in enumerate(TEXTS):
        same(cache[RESIDUAL][row], whole[RESIDUAL][row, [len(text) - 1, 0]])
    same(seen[0], cache[RESIDUAL])


@pytest.mark.parametrize("name", [RESIDUAL, STATE])
def test_an_edit_at_the_last_position_reaches_no_other(model, name):
    states = [model.new_state() for _ in TEXTS]
    model("abc", state=states[0])
    plain = model(TEXTS, state=[state.fork() for state in states])
    hooks = [(gander.Select(name, positions=-1), lambda value, hook: -value)]
    changed = (model.run_with_hooks(TEXTS, hooks, state=states) != plain).any(-1)
    assert np.argwhere(changed).tolist() == [[0, 1], [1, 11], [2, 6]]


@pytest.mark.parametrize(
    ("chosen", "expected"),
    [(-1, [[1, 3], [2, 4], [3, 5]]), (-2, [[0, 2]]), ([-4, 5], [[-1, 0], [-1, 5]])],
)
def test_each_generated_token_is_the_last_in_its_turn(model, chosen, expected):
    seen = []
    selection = gander.Select(RESIDUAL, positions=chosen)
    with model.hooks(
        [(selection, lambda value, hook: seen.append(hook.positions.ravel().tolist()))]
    ):
        model.generate(["ab", "abcd"], 3, **GREEDY)
    assert seen == expected
