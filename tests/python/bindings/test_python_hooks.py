"""Hook functions in Python: what they see, and what their edits do."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
from package import ARCHITECTURES, TOKENS, close, dummy, gander, load, program, same
from safetensors.numpy import load_file

GREEDY = {"do_sample": False, "stop_at_eos": False, "return_type": "completion"}
RESIDUAL = "blocks.1.hook_resid_pre"
STATE = "blocks.1.linear_attn.hook_state"
RAGGED = ["Hello, goose", "Hi"]


class Log(list):
    def __call__(self, value, hook):
        self.append((hook, value))

    def positions(self):
        return [hook.positions.tolist() for hook, _ in self]


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_every_point_is_the_same_in_a_trace_a_cache_and_a_hook(architecture, tmp_path):
    ids = ",".join(map(str, TOKENS[0]))
    program("trace", dummy(architecture), "--tokens", ids, "--hook", "*", "-o", tmp_path / "trace")
    traced, model, log = load_file(tmp_path / "trace"), load(architecture, chunk=5), Log()
    logits, cache = model.run_with_cache(TOKENS, "*")
    assert list(cache) == list(model.hook_dict)
    same(logits, model(TOKENS))
    same(logits, model.run_with_hooks(TOKENS, [("*", log)]))
    for name, point in model.hook_dict.items():
        same(cache[name][0], traced[name])
        seen = [value for hook, value in log if hook.name == name]
        assert len(seen) == (12 if point.stepwise else 1)
        same(np.concatenate(seen, 1), cache[name])


@pytest.mark.parametrize("architecture", ["qwen35moe", "deepseek2", "rwkv7"])
@pytest.mark.parametrize("side", ["left", "right"])
def test_each_row_of_a_ragged_batch_is_as_it_is_alone(architecture, side):
    model, log = load(architecture), Log()
    with model.hooks([(lambda name: not model.hook_point(name).stepwise, log)]):
        _, cache = model.run_with_cache(RAGGED, "*", padding_side=side)
    for hook, value in log:
        same(value, cache[hook.name])
        same(hook.positions, cache.positions(hook.name))
    _, alone = model.run_with_cache("Hi", "*")
    at = slice(2) if side == "right" else slice(10, 12)
    for name, point in model.hook_dict.items():
        row = cache[name][1, :, at] if point.heads_first else cache[name][1, at]
        same(row[..., :2] if point.over_keys else row, alone[name][0])


def test_an_edit_may_be_returned_or_made_in_place_and_reaches_only_its_row():
    model = load()

    def scale(value, factor, hook):
        value[1, -1] *= factor

    def replace(x, _):
        return np.asfortranarray(np.where(np.arange(24).reshape(2, 12, 1) == 23, x * 3, x))

    run = partial(model.run_with_hooks, RAGGED, padding_side="left")
    plain, edited = run(), run([(RESIDUAL, partial(scale, factor=3))])
    same(edited, run([(RESIDUAL, replace)]))
    assert np.argwhere((edited != plain).any(-1)).tolist() == [[1, 11]]


def test_an_edit_of_a_heads_first_point_reaches_only_its_head_and_token():
    model = load("llama")

    def blind(pattern, hook):
        pattern[:, 1, 5] = 0

    with model.hooks([("blocks.0.attn.hook_pattern", blind)]):
        _, cache = model.run_with_cache(TOKENS)
    assert np.argwhere(~cache["z", 0].any(-1)).tolist() == [[0, 5, 1]]


def test_hooks_fire_for_the_prompt_and_each_token_from_any_state():
    model, log = load(chunk=5), Log()
    states = [model.new_state(), model.new_state()]
    model("abc", state=states[1])
    with model.hooks([(RESIDUAL, log)]):
        model.generate(RAGGED, 2, state=states, **GREEDY)
    prompt = [list(range(12)), [-1] * 10 + [3, 4]]
    assert log.positions() == [prompt, [[12], [5]], [[13], [6]]]
    _, cache = model.run_with_cache(states[1].tokens, RESIDUAL)
    same(np.concatenate([value[1] for _, value in log])[10:], cache[RESIDUAL][0, 3:])


def test_a_row_that_has_ended_keeps_its_place_as_padding():
    model, log = load(), Log()

    def end_first_row(logits, hook):
        logits[0, :, model.tokenizer.eos_token_id] = 1e4

    with model.hooks([("hook_unembed", end_first_row), (RESIDUAL, log)]):
        first, second = model.generate(["a", "b"], 3, do_sample=False, return_type="completion")
    assert (first.finish, second) == ("eos", model.generate("b", 3, **GREEDY))
    assert log.positions() == [[[0], [0]], [[-1], [1]], [[-1], [2]]]


@pytest.mark.parametrize("architecture", ["qwen35", "rwkv7"])
def test_a_state_hook_does_what_editing_the_state_between_tokens_does(architecture):
    model = load(architecture)
    by_hand = model.new_state()
    with model.hooks([(gander.Select(STATE, heads=1), lambda state, hook: state * 0.5)]):
        hooked = model.new_state()
        model.generate(TOKENS, 4, state=hooked, **GREEDY)

    # The edit comes before the token's own read-out, so only this layer's state is comparable.
    for token in hooked.tokens:
        model([token], state=by_hand)
        by_hand["state.1", 1] = by_hand["state.1", 1] * 0.5
    same(hooked["state.1"], by_hand["state.1"])


def test_a_selection_shows_only_its_layers_heads_and_positions():
    model, log = load(), Log()
    chosen = gander.Select("*.hook_recurrence_out", layers=[0, 2], heads=[1], positions=[1, 7, 99])
    with model.hooks([(chosen, log)]):
        _, everything = model.run_with_cache(RAGGED)
    _, cache = model.run_with_cache(RAGGED, chosen)
    assert [(hook.layer(), hook.heads) for hook, _ in log] == [(0, (1,)), (2, (1,))]
    assert log.positions() == [[[1, 7], [1, -1]]] * 2
    for hook, value in log:
        same(value, everything[hook.name][:, [1, 7], 1:2])
        same(value, cache[hook.name])


def test_hooks_come_and_go_in_order():
    model, calls = load(), []

    def note(label):
        return lambda value, hook: calls.append(label)

    def labels(*hooks):
        calls.clear()
        model.run_with_hooks(TOKENS, hooks)
        return "".join(calls)

    model.add_hook(RESIDUAL, note("b"), is_permanent=True)
    model.add_hook(RESIDUAL, note("a"), prepend=True)
    with pytest.raises(ZeroDivisionError), model.hooks(fwd_hooks=[(RESIDUAL, note("c"))]):
        assert labels((RESIDUAL, note("d"))) == "abcd"
        raise ZeroDivisionError
    assert labels() == "ab"
    model.reset_hooks()
    assert labels() == "b"
    model.reset_hooks(including_permanent=True)
    assert labels() == ""


def test_a_block_hooks_only_its_own_thread():
    model, log, everywhere = load(), Log(), Log()
    with model.hooks([(RESIDUAL, log)]), ThreadPoolExecutor(1) as pool:
        model.add_hook(RESIDUAL, everywhere)
        pool.submit(model, "a").result()
        pool.submit(model.reset_hooks).result()
        model("ab")
    assert (log.positions(), everywhere.positions()) == ([[[0, 1]]], [[[0]]])


def test_a_block_hooks_only_its_own_task():
    model = load()

    async def run(text):
        with model.hooks([(RESIDUAL, log := Log())]):
            await asyncio.sleep(0)
            model(text)
            await asyncio.sleep(0)
        return log.positions()

    async def both():
        return await asyncio.gather(run("a"), run("ab"))

    assert asyncio.run(both()) == [[[[0]]], [[[0, 1]]]]


def test_a_hook_may_return_wider_numbers():
    run = partial(load("qwen35moe").run_with_hooks, TOKENS)
    for name, wide in ((RESIDUAL, np.float64), ("blocks.1.mlp.hook_expert_indices", np.int64)):
        flipped = run([(name, lambda x, _: x[:, ::-1])])
        same(run([(name, lambda x, _, wide=wide: x[:, ::-1].astype(wide))]), flipped)


def test_a_hook_knows_its_alias_and_keeps_a_context():
    model = load()

    def count(value, hook):
        hook.ctx[hook.name] = hook.ctx.get(hook.name, 0) + 1
        value[...] = 0

    model.add_hook("blocks.1.hook_in", count, reads_only=True)
    got = model.generate(TOKENS, 3, **GREEDY)
    assert model.hook_dict[RESIDUAL].ctx == {"blocks.1.hook_in": 3}
    model.reset_hooks()
    assert got == model.generate(TOKENS, 3, **GREEDY) and not model.hook_dict[RESIDUAL].ctx


def test_filters_that_overlap_hook_a_point_once():
    log = Log()
    load().run_with_hooks(TOKENS, [([RESIDUAL, "blocks.1.hook_in", "*.hook_resid_pre"], log)])
    assert [hook.layer() for hook, _ in log] == [0, 1, 2, 3]


def test_a_hook_may_use_the_model():
    model, lens = load(), []
    last = f"blocks.{model.cfg.n_layers - 1}.hook_resid_post"
    logits = model.run_with_hooks(TOKENS, [(last, lambda x, _: lens.append(model.logit_lens(x)))])
    same(lens[0], logits)


def test_chat_shows_hooks_its_whole_prompt():
    model, log = load(), Log()
    model.chat("Hello", 1)
    with model.hooks([(RESIDUAL, log)]):
        model.chat("Hello", 2, stop_at_eos=False)
    (prompt,), following = log.positions()
    assert prompt == list(range(len(prompt))) and following == [[len(prompt)]]


@pytest.mark.parametrize("kind", [ValueError, StopIteration, KeyboardInterrupt, SystemExit])
def test_an_exception_in_a_hook_reaches_the_caller_as_itself(kind, capfd):
    model, raised = load(), kind("mine")
    state, expected = model.new_state(), model(TOKENS)

    def fail(value, hook):
        if hook.positions.max() >= 12:
            raise raised

    with model.hooks([(RESIDUAL, fail)]), pytest.raises(kind) as caught:
        model.generate(TOKENS, 3, state=state, **GREEDY)
    assert caught.value is raised and caught.traceback[-1].name == "fail"
    assert capfd.readouterr() == ("", "")
    with pytest.raises(gander.StateError, match="invalid"):
        model(TOKENS, state=state)
    state.reset()
    same(model(TOKENS, state=state), expected)


@pytest.mark.parametrize("architecture", ["qwen35", "rwkv7"])
@pytest.mark.parametrize("layer", [0, 1, -1])
def test_stop_at_layer_gives_its_input_and_runs_no_further(architecture, layer):
    model, log = load(architecture, chunk=5), Log()
    state, (_, whole) = model.new_state(), model.run_with_cache(RAGGED[0], "*")
    with model.hooks([("*.hook_mlp_out", log)]):
        residual, cache = model.run_with_cache(RAGGED[0], "*", stop_at_layer=layer, state=state)
    same(residual, whole["resid_pre", layer])
    stop = layer % model.cfg.n_layers
    assert [hook.layer() for hook, _ in log] == list(range(stop)) and state.position == 0
    assert list(cache) == list(whole)[: list(whole).index(f"blocks.{stop}.hook_resid_pre")]
    for name in cache:
        same(cache[name], whole[name])


@pytest.mark.parametrize("method", ["stream", "stream_chat"])
def test_stop_iteration_in_a_hook_does_not_pass_for_the_end_of_a_stream(method):
    model = load()
    model.add_hook(RESIDUAL, lambda value, hook: next(iter(())))
    with pytest.raises(RuntimeError, match="a hook raised StopIteration") as caught:
        list(getattr(model, method)("Hello"))
    assert isinstance(caught.value.__cause__, StopIteration)


@pytest.mark.parametrize("architecture", ["qwen35moe", "deepseek2", "rwkv7", "rwkv6"])
def test_every_edit_is_causal_and_the_same_however_the_tokens_are_batched(architecture):
    model, tokens = load(architecture), TOKENS[0, :6]
    plain = model(tokens)

    def change(value):
        if value.dtype == np.int32:
            value ^= 1
        else:
            value[..., ::2] *= 0.5  # Unevenly, or a norm would undo it.

    def change_by_hand(value, hook):
        by_token = value.swapaxes(1, 2) if hook.heads_first else value
        for row, column in np.argwhere(hook.positions == 2):
            change(by_token[row, column])

    kinds = {name.split(".", 2)[-1]: p for name, p in model.hook_dict.items() if p.writable}
    for point in kinds.values():
        chosen = gander.Select(point.name, positions=2)
        whole = model.run_with_hooks(tokens, [(chosen, lambda value, hook: change(value))])
        same(whole[:, :2], plain[:, :2])
        assert (whole != plain).any(), point.name
        states = [model.new_state(), model.new_state()]
        model([[9], tokens[:2]], state=states)
        with model.hooks([(point.name, change_by_hand)]):
            logits = model([[5, 6, 7], tokens[2:]], state=states, padding_side="left")
        close(logits[1], whole[0, 2:])
