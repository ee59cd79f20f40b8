"""What Python gets from the scheduler: reused prefixes and drafts, with the same results."""

import gc

import numpy as np
import pytest
from package import TOKENS, gander, load, same

FAMILIES = ["llama", "qwen35", "rwkv7"]
GREEDY = {"do_sample": False, "stop_at_eos": False, "return_type": "completion"}
LETTERS = {"do_sample": False, "logit_bias": dict.fromkeys(range(97, 123), 50)}
PREFIX = "Seven geese flew south over the hills, and none knew the way. "
RESIDUAL = "blocks.1.hook_resid_pre"


def load_plain(architecture):
    return load(architecture, no_cache=True, no_draft=True)


@pytest.mark.parametrize("architecture", FAMILIES)
def test_a_second_turn_reuses_the_first_even_after_another_conversation(architecture):
    model, messages = load(architecture), [{"role": "user", "content": PREFIX}]
    first = model.chat(messages, 5, **LETTERS)
    model.chat("Something else", 5, **LETTERS)
    messages += [first.message, {"role": "user", "content": "And?"}]
    second, cold = (m.chat(messages, 5, **LETTERS) for m in (model, load_plain(architecture)))
    assert first.usage.reused_tokens == cold.usage.reused_tokens == 0
    assert len(PREFIX) <= second.usage.reused_tokens < second.usage.prompt_tokens
    assert second == cold


@pytest.mark.parametrize("architecture", FAMILIES)
def test_a_batch_computes_a_shared_prefix_once(architecture):
    rows = [PREFIX + ending for ending in ("One", "Two", "Six")]
    batch = load(architecture).generate(rows, 6, **GREEDY)
    assert [row.usage.reused_tokens for row in batch] == [0, len(PREFIX), len(PREFIX)]
    assert batch == load_plain(architecture).generate(rows, 6, **GREEDY)


@pytest.mark.parametrize("architecture", FAMILIES)
def test_a_repeated_passage_is_drafted(architecture):
    options = {"do_sample": False, "logit_bias": {97: 99}}
    pieces = list(load(architecture).stream([97] * 20, 60, **options))
    drafted = gander.Completion.of(pieces)
    plain = load_plain(architecture).generate([97] * 20, 60, return_type="completion", **options)
    assert 45 < drafted.usage.accepted_tokens <= drafted.usage.drafted_tokens
    assert (drafted, plain.usage.drafted_tokens) == (plain, 0)
    assert [piece.usage for piece in pieces[:-1]] == [None] * 59


@pytest.mark.parametrize("architecture", FAMILIES)
def test_hooked_and_plain_calls_share_no_state(architecture):
    model, cold = load(architecture), load_plain(architecture)

    def steered(model):
        with model.hooks([(RESIDUAL, lambda value, hook: -value)]):
            return model.generate(PREFIX, 6, **GREEDY)

    before, plain, after = steered(model), model.generate(PREFIX, 6, **GREEDY), steered(model)
    assert [reply.usage.reused_tokens for reply in (before, plain, after)] == [0, 0, 0]
    assert before == after == steered(cold) != plain == cold.generate(PREFIX, 6, **GREEDY)
    again = model.generate(PREFIX, 6, **GREEDY)
    assert (again, again.usage.reused_tokens) == (plain, len(PREFIX))


def test_an_edited_state_stays_out_of_the_cache_and_keeps_its_mark():
    model = load("rwkv7")
    state = model.new_state()
    state["state.0"] = 1
    state.mark(100)
    edited = model.generate(PREFIX, 30, state=state, logit_bias={97: 99}, **GREEDY)
    plain = model.generate(PREFIX, 30, logit_bias={97: 99}, **GREEDY)
    assert plain.usage.reused_tokens == 0 and plain.logprobs != edited.logprobs
    state.rewind(0)
    assert (state["state.0"] == 1).all()


def test_states_of_a_stream_advance_together_however_long_their_prompts():
    model = load(chunk=4)
    states = [model.new_state(), model.new_state()]
    pieces = model.stream(["a", PREFIX], 2, state=states, stop_at_eos=False)
    seen = [(piece.row, states[0].position, states[1].position - len(PREFIX)) for piece in pieces]
    assert seen == [(0, 2, 1), (1, 2, 1), (0, 3, 2), (1, 3, 2)]


def test_a_hook_sees_a_batch_of_any_size_whole():
    model, shapes = load("rwkv7", chunk=8), []
    rows = np.arange(600).reshape(300, 2) % 256
    plain = model.generate(rows, 2, **GREEDY)
    with model.hooks(
        [(RESIDUAL, lambda value, hook: shapes.append(hook.positions.min(0).tolist()))]
    ):
        assert model.generate(rows, 2, **GREEDY) == plain
    assert shapes == [[0, 1], [2]]


def test_streams_interleave_and_one_that_is_dropped_leaves_nothing_behind():
    model = load()
    expected = model.generate(TOKENS[0], 6, **GREEDY).tokens
    one, other = (model.stream(TOKENS, 6, do_sample=False, stop_at_eos=False) for _ in range(2))
    assert [(next(one).token, next(other).token) for _ in range(3)] == [
        (t, t) for t in expected[:3]
    ]
    one.close()
    cycle = [other]
    cycle.append(cycle)
    del other, cycle
    gc.collect()
    assert model.generate(TOKENS[0], 6, **GREEDY).tokens == expected


def test_ctrl_c_just_after_a_request_is_submitted_cancels_it(monkeypatch):
    model = load()

    def call_and_interrupt(*arguments):
        gander._ffi.call(*arguments)
        raise KeyboardInterrupt

    state = model.new_state()
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("gander._core.call", call_and_interrupt)
        model(TOKENS, state=state)
    model(TOKENS)
    assert state.position == 0


def test_a_score_is_nan_where_the_logits_are():
    model = load("llama")
    expected = model.score(TOKENS)
    expected[0, 4] = np.nan
    with model.hooks([(gander.Select("hook_unembed", positions=3), lambda x, hook: x * np.nan)]):
        same(model.score(TOKENS), expected)


def test_the_cache_outlives_an_interrupted_unembed(monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    model = load("llama")
    model.generate(PREFIX, 1, **GREEDY)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("gander._core.call", interrupt)
        model.logit_lens(np.zeros(model.cfg.d_model, np.float32))
    assert model.generate(PREFIX + "One", 1, **GREEDY).usage.reused_tokens >= len(PREFIX)
