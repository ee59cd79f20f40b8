"""Exporting a state from `gander serve`, uploading one, and continuing from it."""

import json

import pytest
from test_serve_openai import HI
from test_serve_refusals import COMPLETIONS, error_of

ON = {"max_tokens": 8, "ignore_eos": True, "logprobs": 0}


def exported(server, reply, query=""):
    return server.get(f"/v1/states/{reply['id']}{query}").body


def outcome(reply):
    [choice] = reply["choices"]
    return choice["token_ids"], choice["logprobs"]["token_logprobs"]


def tokens_of(reply, index=0):
    return reply["choices"][index]["prompt_token_ids"] + reply["choices"][index]["token_ids"]


@pytest.mark.parametrize("model", ["thinker", "recurrent"])
def test_a_state_moves_to_another_server(request, serve, model):
    first, second = (serve(*request.getfixturevalue(model)) for _ in range(2))
    reply = first.complete("The goose", **ON)
    tokens = tokens_of(reply)
    upload = second.post("/v1/states", exported(first, reply))
    assert upload["tokens"] == len(tokens)
    state = {"state": upload["id"], **ON}
    more = first.post("/tokenize", {"prompt": " flew", "add_special_tokens": False})["tokens"]

    wanted = outcome(first.complete(tokens + more, **ON))
    skipping = second.complete(tokens + more, **state)
    assert outcome(skipping) == outcome(second.complete(" flew", **state)) == wanted
    assert skipping["usage"]["prompt_tokens_details"]["cached_tokens"] == len(tokens)
    assert outcome(second.complete("", **state)) == outcome(first.complete(tokens, **ON))
    assert second.complete(tokens + more, **ON)["gander"]["matched_tokens"] == 0

    again = first.post("/v1/states", exported(second, skipping))
    assert again["tokens"] == len(tokens_of(skipping))


def test_run_resumes_an_exported_choice(gander, server, thinker, tmp_path):
    reply = server.complete("Honk", n=2, temperature=2, seed=1, **ON)
    (tmp_path / "state").write_bytes(exported(server, reply, "?choice=1"))
    options = ["--tokens", 5, "-n", 8, "--temperature", 0, "--ignore-eos", "--json"]
    run = json.loads(gander("run", thinker[0], "--load-state", tmp_path / "state", *options).stdout)
    ids, logprobs = outcome(server.complete([*tokens_of(reply, 1), 5], **ON))
    assert (run["tokens"], run["logprobs"]) == (ids, pytest.approx(logprobs, abs=1e-5))
    error_of(server.request("GET", f"/v1/states/{reply['id']}?choice=2"), 404)


def test_a_chat_continues_from_a_state(server):
    wanted = server.chat(HI, max_tokens=8, logprobs=True)["choices"][0]
    start = server.complete(wanted["prompt_token_ids"][:9], max_tokens=0)
    state = server.post("/v1/states", exported(server, start))["id"]
    reply = server.chat(HI, max_tokens=8, logprobs=True, state=state)
    assert reply["choices"][0] == wanted and reply["gander"]["reused_tokens"] == 9


def test_uploads_are_bounded_and_can_be_deleted(serve, server, thinker):
    file = exported(server, server.complete("Honk"))
    small = serve(*thinker, "--state-memory", len(file) * 3 // 2)
    upload = small.post("/v1/states", file)
    path = f"/v1/states/{upload['id']}"
    assert small.get("/v1/states").json()["data"] == [upload] and small.get(path).body == file
    assert "--state-memory" in error_of(small.request("POST", "/v1/states", file), 413)["message"]
    reply = small.complete("a", state=upload["id"])
    assert small.request("DELETE", path).json()["deleted"]
    error_of(small.request("DELETE", path), 404)
    error_of(small.request("POST", COMPLETIONS, {"prompt": "a", "state": upload["id"]}), 404)
    assert "deleted" in error_of(small.request("GET", f"/v1/states/{reply['id']}"), 404)["message"]
    small.post("/v1/states", file)


def test_a_foreign_or_damaged_state_is_refused(serve, server, recurrent, tmp_path):
    def refusal(to, file):
        return error_of(to.request("POST", "/v1/states", file), 400)["message"]

    file = exported(server, server.complete("Honk"))
    assert "model" in refusal(serve(*recurrent), file)
    assert "damaged" in refusal(server, file[:-1] + bytes([file[-1] ^ 1]))
    assert refusal(server, file[:1000]) and refusal(server, b"")
    (tmp_path / "state").write_bytes(file)
    by_path = {"prompt": "a", "state": str(tmp_path / "state")}
    error_of(server.request("POST", COMPLETIONS, by_path), 404)


def test_only_recent_replies_are_remembered(server):
    first = server.complete("a", max_tokens=0)
    exported(server, first)
    for _ in range(8):
        last = server.complete("a", max_tokens=0, n=128)
    exported(server, last)
    error_of(server.request("GET", f"/v1/states/{first['id']}"), 404)
