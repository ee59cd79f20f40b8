"""`gander serve` with clients that wait, leave or stall, and as it shuts down."""

import http.client
import json
import resource
import signal
import socket
from contextlib import ExitStack

import pytest
from serving import wait_until
from test_serve_refusals import CHAT, COMPLETIONS, GOOD, MESSAGES, error_of

ENDLESS = {"prompt": "Hi", "max_tokens": 10**9, "ignore_eos": True}


def response_on(client):
    response = http.client.HTTPResponse(client)
    response.begin()
    return response


@pytest.fixture
def single(serve, recurrent):
    return serve(*recurrent, "--parallel", 1, "--queue", 1, "--timeout", 1)


@pytest.mark.parametrize(
    "body",
    [ENDLESS, ENDLESS | {"stream": True}, ENDLESS | {"prompt": "honk " * 400_000}],
    ids=["whole", "streamed", "in the prompt"],
)
def test_a_client_that_leaves_frees_its_slot(single, body):
    with single.begin(COMPLETIONS, body):
        single.wait_for(requests_running=1)
    single.wait_for(requests_running=0, abandoned_total=1)
    assert single.complete("Hi", max_tokens=2, ignore_eos=True)["usage"]["completion_tokens"] == 2


def test_a_client_that_stalls_frees_its_slot(single):
    wordy = ENDLESS | {"stream": True, "logprobs": 64}
    with single.begin(COMPLETIONS, wordy, receive_buffer=4096):
        single.wait_for(requests_running=0, abandoned_total=1)
    with socket.create_connection((single.host, single.port), timeout=120) as silent:
        silent.sendall(b"POST /v1/completions HTTP/1.1\r\nContent-Length: 9\r\n\r\n{")
        assert silent.recv(1) == b""


def test_a_full_queue(single):
    with single.begin(COMPLETIONS, ENDLESS):
        single.wait_for(requests_running=1)
        with single.begin(COMPLETIONS, ENDLESS):
            single.wait_for(requests_waiting=1)
            busy = single.request("POST", CHAT, GOOD[CHAT] | {"stream": True})
            assert error_of(busy, 503)["code"] == "overloaded" and busy.headers["Retry-After"]
            busy = single.request("POST", MESSAGES, GOOD[MESSAGES])
            assert error_of(busy, 529, MESSAGES)["type"] == "overloaded_error"
        single.wait_for(requests_running=1, requests_waiting=0)
        error_of(single.request("POST", COMPLETIONS, ENDLESS | {"n": 2}), 503)
        single.wait_for(requests_running=1, requests_waiting=0)


@pytest.mark.parametrize(
    ("path", "ping", "end"),
    [(CHAT, b": keep-alive\n", b"[DONE]"), (MESSAGES, b"event: ping\n", b"message_stop")],
)
def test_a_stream_that_waits_is_kept_alive(single, path, ping, end):
    with single.begin(COMPLETIONS, ENDLESS) as first:
        single.wait_for(requests_running=1)
        with single.begin(path, GOOD[path] | {"stream": True}) as second:
            response = response_on(second)
            for _ in range(6):  # Longer than the timeout, which is not for those who listen.
                while response.readline() != ping:
                    assert not response.isclosed()
            first.close()
            assert end in response.read()


def test_one_connection_serves_many_requests(server):
    connection = server.connect()
    connection.connect()
    first = connection.sock
    for stream in (True, False, True):
        connection.request("POST", CHAT, json.dumps(GOOD[CHAT] | {"stream": stream}))
        assert b'"gander"' in connection.getresponse().read()
        connection.request("HEAD", "/")
        assert connection.getresponse().read() == b""
    assert connection.sock is first
    connection.close()


def test_a_stream_in_http_1_0(server):
    body = json.dumps(GOOD[CHAT] | {"stream": True})
    with socket.create_connection((server.host, server.port), timeout=120) as client:
        client.sendall(
            f"POST {CHAT} HTTP/1.0\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode()
        )
        assert response_on(client).read().endswith(b"data: [DONE]\n\n")


def test_it_outlasts_a_lack_of_descriptors(serve, recurrent):
    server = serve(*recurrent)
    resource.prlimit(server.process.pid, resource.RLIMIT_NOFILE, (32, 32))
    with ExitStack() as clients:
        for _ in range(40):
            clients.enter_context(socket.create_connection((server.host, server.port)))
    assert server.get("/health").json() == {"status": "ok"}


def begin_draining(server):
    server.process.send_signal(signal.SIGTERM)
    wait_until(lambda: server.request("GET", "/health").status == 503)


def test_sigterm_lets_accepted_requests_finish(single):
    with single.begin(COMPLETIONS, ENDLESS) as first:
        single.wait_for(requests_running=1)
        with single.begin(COMPLETIONS, ENDLESS | {"max_tokens": 50}) as second:
            single.wait_for(requests_waiting=1)
            begin_draining(single)
            refusal = error_of(single.request("POST", CHAT, GOOD[CHAT]), 503)
            assert "shutting down" in refusal["message"]
            first.close()
            assert json.load(response_on(second))["usage"]["completion_tokens"] == 50
    assert single.wait() == 0


def test_a_second_signal_stops_at_once(single):
    with single.begin(COMPLETIONS, ENDLESS):
        single.wait_for(requests_running=1)
        begin_draining(single)
        assert single.stop(signal.SIGINT) == -signal.SIGINT


def test_metrics_count(serve, recurrent):
    server = serve(*recurrent)
    usages = [server.complete("Honk", max_tokens=3, ignore_eos=True)["usage"] for _ in range(2)]
    server.request("GET", "/nothing")
    metrics = server.metrics()
    assert metrics["prompt_tokens_total"] == 2 * usages[0]["prompt_tokens"]
    assert metrics["reused_tokens_total"] == usages[1]["prompt_tokens_details"]["cached_tokens"] > 0
    assert metrics["reply_tokens_total"] == 6
    assert (
        metrics['replies_total{gap="none"}'] == metrics['http_responses_total{status="404"}'] == 1
    )
    assert (
        metrics['first_token_seconds_bucket{le="300"}'] == metrics["first_token_seconds_count"] == 2
    )
