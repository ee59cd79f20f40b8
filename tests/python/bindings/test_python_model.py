"""The Python package without hooks: loading, tokens, generating, chat and states."""

import copy
import gc
import json
import multiprocessing
import signal
import subprocess
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from package import ARCHITECTURES, PROGRAM, TOKENS, close, dummy, gander, load, program, same
from safetensors.numpy import load_file, save

from models import Gemma4

GREEDY = {"do_sample": False, "stop_at_eos": False, "return_type": "completion"}
IDS = ",".join(map(str, TOKENS[0]))


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_logits_and_generation_are_the_programs(architecture, tmp_path):
    model, path = load(architecture), dummy(architecture)
    program("trace", path, "--tokens", IDS, "-o", tmp_path / "trace")
    same(model(TOKENS)[0], load_file(tmp_path / "trace")["logits"])
    run = ["run", path, "--tokens", IDS, "-n", 9, "--seed", 7, "--temperature", 0.9, "--json"]
    expected = json.loads(program(*run))
    got = model.generate(TOKENS[0], 9, seed=7, temperature=0.9, return_type="completion")
    assert (got.tokens, got.text) == (expected["tokens"], expected["text"])
    close(got.logprobs, expected["logprobs"])


def test_options_are_the_command_lines():
    model = load("llama", type="q8_0", context=8, context_shift=True, keep=2, weights="memory")
    assert (model.info.type.lower(), model.info.precision, model.cfg.n_ctx) == ("q8_0", "exact", 8)
    state = model.new_state()
    assert len(model.generate(TOKENS, 9, state=state, **GREEDY)[0].tokens) == 9
    assert state.position == 21 and state.dropped >= 13


def test_tokens_and_texts():
    model = load()
    same(model.to_tokens("Hello, goose", prepend_bos=False), TOKENS)
    assert model.to_string(TOKENS) == ["Hello, goose"]
    assert model.to_string(model.to_tokens("é\0🪿")[0]) == "é\0🪿"
    assert model.to_str_tokens("Hé") == ["H", "\ufffd", "\ufffd"]
    assert model.to_str_tokens(["ab", "c"]) == [["a", "b"], ["c"]]
    assert (model.to_single_token("H"), model.to_string(72)) == (72, "H")
    end, begin = model.tokenizer.eos_token_id, model.tokenizer.bos_token_id
    assert model.to_tokens(["ab", "c"], padding_side="left").tolist() == [[97, 98], [-100, 99]]
    assert model.to_tokens("a", prepend_bos=True).tolist() == [[begin or end, 97]]
    assert model.tokenizer.decode([97, end], skip_special_tokens=True) == "a"
    assert model.tokenizer.decode([97, end]).startswith("a<")


def test_a_real_model_answers(smollm):
    model = gander.load(smollm, threads=1)
    assert (model.cfg.n_layers, model.cfg.n_heads, model.cfg.d_head) == (30, 9, 64)
    assert model.generate("The capital of France is", 1, do_sample=False).endswith(" is Paris")


@pytest.mark.parametrize("side", ["left", "right"])
def test_a_ragged_batch_gives_each_row_what_it_gets_alone(side):
    model, rows = load(chunk=5), ["Hello, goose", "Hi", "Gander!"]
    logits, scores = model(rows, padding_side=side), model.score(rows, padding_side=side)
    for i, row in enumerate(rows):
        at = slice(len(row)) if side == "right" else slice(12 - len(row), 12)
        same(logits[i, at], model(row)[0])
        same(scores[i, at], model.score(row)[0])
        assert np.count_nonzero(logits[i].any(-1)) == np.isfinite(scores[i]).sum() + 1 == len(row)
    close(model(rows, return_type="loss", padding_side=side), -np.nanmean(scores))


def test_scores_and_loss_follow_from_the_logits():
    model = load(chunk=5)
    logits, losses = model(TOKENS, return_type="both", loss_per_token=True)
    logprobs = logits[0] - np.log(np.exp(logits[0]).sum(-1, keepdims=True))
    expected = logprobs[np.arange(11), TOKENS[0, 1:]]
    close(losses[0], -expected)
    state = model.new_state()
    assert model(TOKENS[:, :4], state=state, return_type=None) is None
    close(model.score(TOKENS[:, 4:], state=state)[0], expected[3:])


def test_generate_returns_the_kind_that_it_was_given():
    model, options = load(), {"do_sample": False, "stop_at_eos": False}
    new = model.generate("Hello, goose", 6, **GREEDY)
    assert (len(new.tokens), new.finish) == (6, "length")
    assert model.generate("Hello, goose", 6, **options) == "Hello, goose" + new.text
    assert model.generate(["Hello, goose"], 6, **options) == ["Hello, goose" + new.text]
    same(model.generate(TOKENS, 6, **options), np.append(TOKENS, [new.tokens], 1))
    same(model.generate(TOKENS, 0), TOKENS)


def test_a_batch_and_a_stream_draw_what_each_row_draws_alone():
    model, rows = load(), ["Hello, goose", "Hi", "Hi"]
    options = {"temperature": 1.0, "logit_bias": {model.tokenizer.eos_token_id: 3}}
    batch = model.generate(rows, 40, seed=3, return_type="completion", **options)
    assert len({len(row.tokens) for row in batch}) == 3, "they must end at different times"
    pieces = list(model.stream(rows, 40, seed=[3, 4, 5], **options))
    for i, row in enumerate(rows):
        assert batch[i] == model.generate(row, 40, seed=3 + i, return_type="completion", **options)
        assert batch[i] == gander.Completion.of([piece for piece in pieces if piece.row == i])


@pytest.mark.parametrize("seed", [None, -1, [-1, None]])
def test_without_a_seed_each_row_and_call_draws_afresh(seed):
    model = load("llama")
    options = {"temperature": 9, "stop_at_eos": False, "seed": seed}
    rows = np.concatenate([model.generate([[1], [1]], 16, **options) for _ in range(2)])
    assert len(np.unique(rows, axis=0)) == 4


def test_no_row_of_a_given_seed_runs_into_the_fresh_one():
    model = load("llama")
    same(*(model.generate([[1], [1]], 16, temperature=9, seed=2**64 - 2) for _ in range(2)))


def test_stops_schemas_and_a_full_context_end_a_text():
    model = load("llama", context=20)
    stopped = model.generate("Hi", 9, logit_bias={97: 99}, stop="aaa", **GREEDY)
    assert (stopped.text, stopped.tokens, stopped.finish) == ("", [97] * 3, "stop")
    schema = {"enum": [12, "x"]}  # Without a seed, all 9 tokens may be the spaces before the value.
    value = model.generate("Hi", 9, json_schema=schema, seed=0, return_type="completion")
    assert json.loads(value.text) in (12, "x")
    state = model.new_state()
    assert model.generate(TOKENS[0], None, state=state, **GREEDY).finish == "context"
    assert state.position == 20


def test_a_regex_or_a_grammar_constrains_a_text():
    model, options = load("llama"), {"return_type": "completion"}
    assert model.generate("Hi", 9, regex="ab|cd", **options).text in ("ab", "cd")
    assert model.generate("Hi", 9, grammar='root ::= "x"{3}', **options).text == "xxx"
    with pytest.raises(ValueError, match="only one of regex and grammar"):
        model.generate("Hi", 9, regex="a", grammar='root ::= "a"')


def test_a_schemas_text_is_cut_off_unless_it_is_to_be_closed():
    model, schema = load("llama"), {"type": "string"}
    options = {"json_schema": schema, "logit_bias": {97: 99, 34: 50}, "return_type": "completion"}
    cut, closed = (model.generate("Hi", 4, force_close=on, **options) for on in (False, True))
    assert (cut.text, cut.finish, closed.text, closed.finish) == (
        '"aaa',
        "length",
        '"aa"',
        "length",
    )


def test_a_models_own_repetition_penalty_applies_as_in_the_program(tmp_path):
    subprocess.run([PROGRAM, "dummy", "llama", "-o", tmp_path], check=True, capture_output=True)
    (tmp_path / "generation_config.json").write_text('{"repetition_penalty": 50.0}')
    model, ids = gander.load(tmp_path, threads=1, precision="exact"), list(range(200))
    run = ["run", tmp_path, "--tokens", ",".join(map(str, ids)), "-n", 9, "--top-k", 1, "--json"]
    own, without = (
        model.generate(ids, 9, top_k=1, return_type="completion", repetition_penalty=penalty).tokens
        for penalty in (None, 1)
    )
    assert own == json.loads(program(*run))["tokens"] != without
    assert min(own) >= 200, "the prompt's tokens count too"


def test_logits_that_are_not_finite_have_an_error_of_their_own():
    model = load("llama")
    model.add_hook("hook_unembed", lambda logits, hook: logits * np.nan)
    with pytest.raises(gander.NotFiniteError):
        model.generate("Hi")


def test_chat_continues_the_template_and_reads_only_what_is_new(tmp_path):
    read = []
    model = load(progress=lambda task, done, total: done == total and read.append((task, total)))
    letters = {"do_sample": False, "logit_bias": dict.fromkeys(range(97, 123), 50)}
    messages = [{"role": "user", "content": "Hello, goose. " * 9}]
    first = model.chat(messages, 5, **letters)
    messages += [first.message, {"role": "user", "content": "And?"}]
    read.clear()
    second = model.chat(messages, 5, **letters)
    assert 0 < sum(n for task, n in read if task == "reading the prompt") < 100

    (tmp_path / "variables").write_text(
        json.dumps({"messages": messages, "add_generation_prompt": True})
    )
    prompt = program("template", dummy("qwen35"), "-f", tmp_path / "variables", options=False)
    assert model.generate(prompt, 5, **letters) == prompt + second.text
    assert (len(second.text), second.finish) == (5, "length")
    assert "".join(delta.text for delta in model.stream_chat(messages, 5, **letters)) == second.text


def test_chat_calls_tools():
    arguments = {"type": "object", "properties": {"n": {"const": 3}}, "required": ["n"]}
    tools = [{"type": "function", "function": {"name": "honk", "parameters": arguments}}]
    reply = load("rwkv7").chat("Go", 200, tools=tools, tool_choice="required", seed=1)
    call = reply.message["tool_calls"][0]["function"]
    assert (call["name"], json.loads(call["arguments"])["n"]) == ("honk", 3)


@pytest.mark.parametrize("architecture", ["qwen35", "rwkv7", "deepseek2"])
def test_a_state_goes_on_after_a_fork_a_file_or_a_rewind(architecture, tmp_path):
    model = load(architecture)
    state, expected = model.new_state(), model(TOKENS)
    model(TOKENS[:, :5], state=state)
    same(state.logits, expected[0, 4])
    state.save(tmp_path / "saved")
    saved = [tmp_path / "saved", state.to_bytes()]
    assert model.fingerprint.encode() in saved[1]
    for other in (state.fork(), copy.deepcopy(state), *map(model.load_state, saved)):
        same(model(TOKENS[:, 5:], state=other), expected[:, 5:])
    state.mark(8)
    model([1, 2], state=state)
    state.rewind(5)
    same(model(TOKENS[:, 5:], state=state), expected[:, 5:])
    assert state.tokens.tolist() == TOKENS[0].tolist()


@pytest.mark.parametrize("architecture", ["qwen35", "rwkv7", "deepseek2"])
def test_the_named_arrays_are_all_that_a_state_remembers(architecture):
    model = load(architecture)
    donor, host = model.new_state(), model.new_state()
    model(["Hello", "World"], state=[donor, host])
    untouched = host.fork()
    for name in donor:
        host[name] = donor[name]
    same(model("!", state=host), model("Hello!")[:, -1:])
    same(model("!", state=untouched), model("World!")[:, -1:])


def test_a_state_is_not_saved_over_the_model_nor_if_it_is_not_finite(tmp_path):
    weights = dummy("rwkv7").read_bytes()
    (path := tmp_path / "model.gguf").write_bytes(weights)
    (tmp_path / "link").symlink_to(path)
    state = gander.load(path, threads=1).new_state()
    for target in (path, tmp_path / "link"):
        with pytest.raises(gander.Error):
            state.save(target)
    assert path.read_bytes() == weights
    state.save(saved := tmp_path / "saved")
    saved.chmod(0o640)
    state.save(saved)
    good = saved.read_bytes()
    state["state.0", 0] = np.nan
    with pytest.raises(gander.NotFiniteError):
        state.save(saved)
    assert (saved.read_bytes(), saved.stat().st_mode & 0o777) == (good, 0o640)


def test_a_tuned_state_is_loaded_in_the_orientation_that_it_is_given(tmp_path):
    model = load("rwkv7")
    matrix = np.random.default_rng(0).random(model.new_state()["state.0"].shape).astype(np.float16)
    tuned = save({f"blocks.{i}.att.time_state": matrix for i in range(model.cfg.n_layers)})
    (tmp_path / "tuned").write_bytes(tuned)
    for saved in (tuned, tmp_path / "tuned"):
        with pytest.raises(gander.ArgumentError, match="which way round"):
            model.load_state(saved)
        close(model.load_state(saved, "key_value")["state.1"], matrix)
        close(model.load_state(saved, "value_key")["state.1"], matrix.swapaxes(1, 2))


def test_one_head_of_a_state_is_edited_by_assigning():
    model = load("rwkv7")
    state = model.new_state()
    model(TOKENS, state=state)
    before = state["state.1"]
    with pytest.raises(ValueError, match="read-only"):
        state["state.1"][1] = 0
    state["state.1", 1] = 0
    assert before[1].any() and not state["state.1", 1].any()
    same(state["state.1", 0], before[0])


def test_arithmetic_in_place_edits_a_state_or_raises():
    model = load()
    model(TOKENS, state=(state := model.new_state()))
    expected = {name: state[name].copy() for name in ("state.0", "values.3")}
    for name, array in expected.items():
        for target, key in ((state, (name, 1)), (array, 1)):
            target[key] *= 0.5
            target[key] -= target[key]
        same(state[name], array)
        with pytest.raises(ValueError, match="read-only"):
            state[name][0] *= 2
    assert type(state["state.0"] * 2) is np.ndarray and type(state["state.0"].sum()) is np.float32


@pytest.mark.parametrize("name", ["state.0", "conv_k.1", "keys.3"])
def test_an_edit_drops_the_logits_until_a_token_is_fed(name):
    model = load()
    model(TOKENS, state=(state := model.new_state()))
    logits, earlier = state.logits, state.fork()
    state[name] = state[name]
    same(model.load_state(state.to_bytes()).logits, logits)
    state[name] *= -5
    state.mark(0)
    state.rewind(12)
    for edited in (state.fork(), model.load_state(state.to_bytes()), state):
        assert edited.logits is None
        with pytest.raises(gander.ArgumentError, match="no logits, as after an edit"):
            model.generate(state=edited)
        assert np.isnan(model.score([17], state=edited)[0, 0]) and edited.logits is not None
    same(earlier.logits, logits)


def test_a_mark_keeps_its_logits_unless_a_row_before_it_is_edited():
    model = load("llama")
    model(TOKENS, state=(state := model.new_state()))
    state.mark(2)
    for row in (12, 11):
        model([1, 2], state=state)
        state["values.0", row] = 0
        state.rewind(12)
        assert (state.logits is None) == (row == 11)


def test_a_stream_goes_on_after_an_edit_which_shows_from_the_next_token_fed():
    model = load("rwkv7")
    state, pieces = model.new_state(), []
    for piece in model.stream(TOKENS, 3, state=state, do_sample=False, stop_at_eos=False):
        pieces.append(piece.logprob)
        state["state.0"] *= -5
    plain = model.generate(TOKENS[0], 3, **GREEDY).logprobs
    assert pieces[:2] == plain[:2] and pieces[2] != plain[2]


def test_a_state_holds_every_token_that_a_stream_has_given():
    model = load()
    state, expected = model.new_state(), model.generate(TOKENS[0], 8, **GREEDY).tokens
    for n, _ in enumerate(model.stream(TOKENS, 8, state=state, do_sample=False), 1):
        assert state.tokens[12:].tolist() == expected[:n]
        if n == 3:
            break
    assert model.generate(state=state, max_new_tokens=5, **GREEDY).tokens == expected[3:]


def test_what_outlives_its_model_is_safe_and_then_the_model_is_freed():
    model = load()
    weights = weakref.ref(model._core.handle)
    state, kept = model.new_state(), []
    with model.hooks([("blocks.0.hook_resid_post", lambda value, hook: kept.append(value))]):
        logits, cache = model.run_with_cache(TOKENS, state=state)
    kept += [logits, cache["resid_pre", 1], state["state.0"], state.logits, model.W_U]
    copies, stream = [array.copy() for array in kept], model.stream(TOKENS, 2, stop_at_eos=False)
    model.close()
    with pytest.raises(gander.ArgumentError, match="closed"):
        model(TOKENS)
    assert len(list(stream)) == 2 and state.fork().position == 12
    del state, cache, stream
    gc.collect()
    assert weights() is None
    load()(TOKENS[:, ::-1])
    for array, expected in zip(kept, copies, strict=True):
        same(array, expected)


def test_threads_share_a_model_and_run_at_once():
    model, both_inside = load(), threading.Barrier(2, timeout=60)

    def meet(value, hook):
        both_inside.wait()

    with ThreadPoolExecutor(2) as pool:
        runs = [pool.submit(model.run_with_hooks, row, [("hook_embed", meet)]) for row in "ab"]
    same(np.concatenate([run.result() for run in runs]), model(["a", "b"]))


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_process_can_use_and_drop_the_model():
    model = load(threads=2)
    expected = model(TOKENS)

    def work():
        same(model(TOKENS), expected)
        model.close()

    child = multiprocessing.get_context("fork").Process(target=work)
    child.start()
    child.join(60)
    child.kill()
    assert child.exitcode == 0


def test_ids_need_no_tokenizer():
    model = load(tokenizer_need="unused")
    assert model.generate([[1, 2], [3]], 2, stop_at_eos=False)[:, -1].tolist()[1] == -100
    with pytest.raises(gander.Error, match="without its tokenizer"):
        model("Hello")


def interrupt_at(n_calls):
    calls = []

    def report(task, done, total):
        calls.append((task, done, total))
        if len(calls) == n_calls:
            signal.raise_signal(signal.SIGINT)

    return report, calls


def test_ctrl_c_stops_loading():
    with pytest.raises(KeyboardInterrupt):
        load(progress=interrupt_at(1)[0])


def test_ctrl_c_stops_a_long_prompt_between_chunks_and_keeps_the_state():
    model = load(chunk=4)
    model._core.progress, calls = interrupt_at(2)
    state = model.new_state()
    with pytest.raises(KeyboardInterrupt):
        model(TOKENS, state=state)
    assert calls == [("reading the prompt", 4, 12), ("reading the prompt", 8, 12)]
    same(model(TOKENS[:, 8:], state=state), model(TOKENS)[:, 8:])


def test_ctrl_c_while_caching_lets_the_chunk_end():
    model = load(chunk=4)
    state = model.new_state()
    model._core.progress, _ = interrupt_at(1)
    with pytest.raises(KeyboardInterrupt):
        model.run_with_cache(TOKENS, "hook_embed", state=state)
    same(model(TOKENS[:, 4:], state=state), model(TOKENS)[:, 4:])


def test_ctrl_c_stops_a_long_hooked_pass_between_layers():
    model, reached = load(chunk=4), []
    model._core.progress, calls = interrupt_at(2)
    with pytest.raises(KeyboardInterrupt):
        model.run_with_hooks(TOKENS, [("hook_unembed", lambda value, hook: reached.append(1))])
    assert [done for _, done, _ in calls] == [0, 1] and not reached


def test_the_bar_shows_only_on_long_work(capsys, monkeypatch):
    model = load(progress=True, chunk=6)
    monkeypatch.setattr(gander.progress, "_QUIET_SECONDS", 3600)
    capsys.readouterr()
    model(TOKENS)
    assert capsys.readouterr() == ("", "")
    monkeypatch.setattr(gander.progress, "_QUIET_SECONDS", 0)
    model(TOKENS)
    shown = capsys.readouterr().err
    assert "reading the prompt [############            ] 50%" in shown and shown.endswith(" \r")


def test_numpys_numbers_serve_as_a_token_and_as_seeds():
    model = load()
    assert model.to_str_tokens(np.int64(97)) == model.to_str_tokens(97) == ["a"]
    draw = {"temperature": 1, "return_type": "completion"}
    expected = model.generate(["a", "b"], seed=[0, 1], **draw)
    assert model.generate(["a", "b"], seed=np.arange(2), **draw) == expected


def test_prefill_is_not_counted_for_layers_that_a_prompt_skips(tmp_path):
    def layer_parameters(pattern, shared):
        (folder := tmp_path / pattern).mkdir()
        path = Gemma4(pattern=pattern, shared=shared).write(folder, "gguf", "f32")
        return gander.load(path, device="cpu", threads=1).info.layer_parameters

    two_layers = layer_parameters("sf", 0)
    assert layer_parameters("sfsfsf", 4) == two_layers
    assert layer_parameters("sfsf", 0) == 2 * two_layers
