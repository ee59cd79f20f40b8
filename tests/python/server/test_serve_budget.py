"""Requests and their output stay within the memory budget, and slow readers are held back."""

import http.client
import json
from concurrent.futures import ThreadPoolExecutor

from serving import wait_until

MIB = 1 << 20


def test_a_slow_reader_is_held_back_and_gets_the_same_reply(serve, recurrent):
    server = serve(*recurrent, "--parallel", 1)
    fields = {"max_tokens": 3000, "logprobs": 64, "ignore_eos": True}
    body = {"prompt": "a", "temperature": 0, "return_token_ids": True, "stream": True, **fields}
    with server.begin("/v1/completions", body, receive_buffer=4096) as client:
        wait_until(lambda: server.metrics()["reply_tokens_total"] > 0)
        # It has the only place, so another reply can run only once it is paused.
        want = server.complete("a", max_tokens=3000, ignore_eos=True)["choices"][0]["token_ids"]
        assert server.metrics()["reply_tokens_total"] < 2 * 3000
        response = http.client.HTTPResponse(client)
        response.begin()
        lines = response.read().decode().split("\n")
    events = [json.loads(line[6:]) for line in lines if line.startswith("data: {")]
    assert [token for e in events for token in e["choices"][0]["token_ids"]] == want
    server.wait_for(memory_requests_bytes=0)


def test_a_whole_reply_cannot_outgrow_the_budget(serve, recurrent):
    server = serve(*recurrent, "--memory", "16M")
    body = {"prompt": "a", "max_tokens": 10**6, "n": 8, "logprobs": 64, "ignore_eos": True}
    response = server.request("POST", "/v1/completions", body)
    assert (response.status, b"raise --memory" in response.body) == (413, True)
    server.wait_for(memory_requests_bytes=0, requests_running=0)
    assert server.complete("a")["choices"]


def test_large_bodies_wait_for_each_other(serve, recurrent):
    server = serve(*recurrent, "--memory", "16M")
    body = json.dumps({"prompt": "a", "max_tokens": 1, "user": "x" * 6 * MIB}).encode()
    with ThreadPoolExecutor(12) as pool:
        sent = [pool.submit(server.post, "/v1/completions", body) for _ in range(12)]
        most = 0
        while not all(request.done() for request in sent):
            most = max(most, server.metrics()["memory_bodies_bytes"])
    assert all(request.result()["choices"] for request in sent)
    assert 0 < most < 16 * MIB
    server.wait_for(memory_bodies_bytes=0, memory_requests_bytes=0)


def test_a_body_that_never_ends_gives_its_memory_back(serve, recurrent):
    server = serve(*recurrent)
    connection = server.connect()
    connection.putrequest("POST", "/v1/completions")
    connection.putheader("Content-Length", str(2 * MIB))
    connection.endheaders(b" " * MIB)
    wait_until(lambda: server.metrics()["memory_bodies_bytes"] > 0)
    connection.close()
    server.wait_for(memory_bodies_bytes=0)


def test_a_prompt_far_over_the_context_is_refused_from_its_start(serve, thinker):
    server = serve(*thinker, "--context", 64)
    error = server.request("POST", "/v1/completions", {"prompt": "é" * MIB}).json()["error"]
    assert error["code"] == "context_length_exceeded"
    assert "(over 128 tokens" in error["message"]


def test_a_request_that_is_taken_alone_ends_no_stream(serve, recurrent):
    server = serve(*recurrent, "--memory", "16M")
    endless = {"prompt": "a", "max_tokens": 10**6, "ignore_eos": True}
    with server.begin("/v1/completions", endless | {"user": "x" * 4 * MIB}):
        wait_until(lambda: server.metrics()["memory_requests_bytes"] > 32 * MIB)
        reply = server.complete("a", max_tokens=100, logprobs=64, ignore_eos=True)
        assert len(reply["choices"][0]["token_ids"]) == 100


def test_a_request_does_not_crowd_out_its_own_response(serve, recurrent):
    server = serve(*recurrent, "--memory", "16M")
    assert len(server.post("/tokenize", {"prompt": "x" * 3 * MIB})["tokens"]) >= 3 * MIB


def test_a_request_cannot_outgrow_the_budget(serve, recurrent):
    server = serve(*recurrent, "--memory", "16M")
    response = server.request("POST", "/v1/completions", {"prompt": "a", "user": "x" * 9 * MIB})
    assert (response.status, b"raise --memory" in response.body) == (413, True)
    server.wait_for(memory_bodies_bytes=0, memory_requests_bytes=0)
