"""A NaN, a model file that changes, or a passing shortage harms nothing else."""

import os
import resource

import numpy as np
import pytest
from damage import overwrite

BAD = 90


@pytest.fixture
def spoiled(gander, tmp_path):
    """A dummy in which one token's embedding holds a NaN."""

    def spoiled(architecture):
        gander("dummy", architecture, "-o", tmp_path / "model")
        overwrite(tmp_path / "model", "emb", BAD, np.nan)
        return tmp_path / "model"

    return spoiled


@pytest.mark.parametrize(
    ("architecture", "options"),
    [
        ("llama", ()),
        ("llama", ("--precision", "exact")),
        ("llama", ("--cache-type", "q8_0", "--type", "q8_0")),
        ("qwen35moe", ()),
        ("deepseek2", ()),
        ("deepseek2", ("--mla", "expanded")),
        ("rwkv7", ()),
    ],
)
def test_a_nan_spares_earlier_positions(gander, spoiled, architecture, options):
    model, good = spoiled(architecture), list(range(1, 80))
    if "--type" in options:  # A NaN cannot be quantised, so a step makes it.
        overwrite(model, "emb", BAD, 0)
        options += ("--edit", f"hook_embed:positions={len(good)}:scale=1e38") * 2
    logits = gander.trace(model, [*good, BAD, 1, 2], *options)["logits"]
    assert np.array_equal(logits[: len(good)], gander.trace(model, good, *options)["logits"])
    assert np.isnan(logits[len(good) :]).all()


@pytest.mark.parametrize("architecture", ["llama", "rwkv7"])
def test_a_nan_is_the_servers_fault_and_is_not_cached(serve, spoiled, tmp_path, architecture):
    server = serve(spoiled(architecture), "--cache-dir", tmp_path / "cache")
    scored = {"max_tokens": 0, "echo": True, "logprobs": 1}
    for fields in ({}, scored):
        response = server.request("POST", "/v1/completions", {"prompt": [1, 2, BAD, 3], **fields})
        assert response.status == 500 and b"NaN" in response.body
    server.request("POST", "/v1/completions", {"prompt": [1, 2, BAD, 3], "max_tokens": 0})
    server.wait_until_idle()
    assert server.metrics()["cache_snapshots"] == server.metrics()["cache_files"] == 0
    assert server.complete([1, 2], max_tokens=1)["choices"][0]["token_ids"]


@pytest.mark.parametrize("route", ["/v1/chat/completions", "/v1/messages"])
def test_a_stream_whose_prompt_has_a_nan_gets_an_errors_status(serve, spoiled, route):
    server = serve(spoiled("llama"))
    chat = {"messages": [{"role": "user", "content": chr(BAD)}], "max_tokens": 1, "stream": True}
    assert server.request("POST", route, chat).status == 500


def test_a_penalty_that_overflows_is_the_clients_fault(serve, spoiled):
    request = {"prompt": list(range(1, 50)), "repetition_penalty": 1e-44}
    response = serve(spoiled("llama")).request("POST", "/v1/completions", request)
    assert response.status == 400 and b"penalties" in response.body


def test_a_batch_keeps_the_results_before_a_nan(gander, spoiled, tmp_path):
    prompts, results = tmp_path / "prompts.jsonl", tmp_path / "results.jsonl"
    prompts.write_text(f'"abc"\n"{chr(BAD)}"\n"def"\n')
    options = ("-n", 5, "--ignore-eos", "--logit-bias", f"{BAD}=-100", "-o", results)
    message = gander.fails("run", spoiled("llama"), "--batch", prompts, *options)
    assert "line 2" in message and len(results.read_text().splitlines()) == 1


@pytest.mark.parametrize("architecture", ["llama", "rwkv7"])
def test_a_state_with_a_nan_replaces_no_file(gander, spoiled, tmp_path, architecture):
    state = tmp_path / "state"
    command = ("run", spoiled(architecture), "-n", "0", "--save-state", state)
    gander(*command, "-p", "abc")
    before = state.read_bytes()
    assert "NaN" in gander.fails(*command, "--load-state", state, "--tokens", BAD)
    assert state.read_bytes() == before


@pytest.mark.parametrize("change", ["cut", "edit", "edit with the old time"])
def test_a_mapped_model_that_changes_is_an_error(gander, serve, tmp_path, change):
    model, cache = tmp_path / "model", tmp_path / "cache"
    gander("dummy", "llama", "-o", model)
    os.utime(model / "model.safetensors", (1, 1))
    server = serve(model, "--weights", "file", "--cache-dir", cache)
    server.complete("abc", max_tokens=1)
    server.wait_for(requests_running=0, cache_unwritten_files=0)
    files = sorted(cache.glob("*/*"))
    if change == "cut":
        os.truncate(model / "model.safetensors", 0)
    else:
        overwrite(model, "down_proj", 1, 0.5)
    if "old time" in change:
        os.utime(model / "model.safetensors", (1, 1))
    for prompt in ("abc", "other"):
        response = server.request("POST", "/v1/completions", {"prompt": prompt})
        assert response.status == 500 and b"has changed" in response.body
    assert server.request("GET", "/health").json()["status"] == "model changed"
    assert server.stop() == 0 and sorted(cache.glob("*/*")) == files != []


def test_a_mapped_model_may_get_another_mode_link_or_name(gander, serve, tmp_path):
    model = tmp_path / "model.gguf"
    gander("dummy", "llama", "-o", model)
    server = serve(model, "--weights", "file")
    for change, argument in [(os.chmod, 0o400), (os.link, f"{model}.1"), (os.rename, f"{model}.2")]:
        change(model, argument)
        assert server.complete("abc", max_tokens=1)["choices"][0]["token_ids"]


def test_a_mapped_model_may_be_replaced_by_renaming(gander, serve, tmp_path):
    model = tmp_path / "model.gguf"
    gander("dummy", "llama", "-o", model)
    server = serve(model, "--weights", "file", "--no-cache")
    before = server.complete("abc")["choices"]
    gander("dummy", "llama", "--seed", "1", "-o", model)
    assert server.complete("abc")["choices"] == before


def test_a_shortage_of_descriptors_removes_no_cache_file(serve, recurrent, tmp_path):
    options, prompt = (*recurrent, "--cache-dir", tmp_path), ""
    first = serve(*options)
    for word in ("one ", "two ", "three "):
        first.complete(prompt := prompt + word * 9, max_tokens=1)
    assert first.stop() == 0
    files = set(tmp_path.glob("*/*"))
    server = serve(*options)
    connection, pid = server.connect(), server.process.pid

    def reused(text):
        connection.request("POST", "/v1/completions", f'{{"prompt": "{text}", "max_tokens": 1}}')
        return b'"reused_tokens":0,' not in connection.getresponse().read()

    assert not reused("unrelated")
    server.wait_for(cache_unwritten_files=0)
    limits = resource.prlimit(pid, resource.RLIMIT_NOFILE)
    resource.prlimit(pid, resource.RLIMIT_NOFILE, (3, limits[1]))
    assert not reused(prompt + "a")
    resource.prlimit(pid, resource.RLIMIT_NOFILE, limits)
    assert reused(prompt + "b")
    connection.close()
    assert server.stop() == 0 and len(files) == 3 and files <= set(tmp_path.glob("*/*"))
