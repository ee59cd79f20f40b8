"""Starts `gander serve` on a free port of this machine, and talks to it."""

import http.client
import json
import re
import signal
import socket
import subprocess
import time
from contextlib import ExitStack
from dataclasses import dataclass

import pytest
from turns import tool_template

PATIENCE = 120  # Seconds, only so that a server that hangs fails the test.
END_OF_TURN = 258


@dataclass
class Response:
    status: int
    headers: http.client.HTTPMessage
    body: bytes

    def json(self):
        return json.loads(self.body.decode())

    def events(self):
        """The data of server-sent events, without [DONE]."""
        lines = self.body.decode().split("\n")
        return [json.loads(line[6:]) for line in lines if line.startswith("data: {")]


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.01)


class Server:
    """As a context manager, it must end with status 0, and so without a sanitizer's report."""

    def __init__(self, gander, model, *options, env=None, **popen):
        command = [gander.path, "serve", model, "--port", 0, *options]
        self.process = subprocess.Popen(
            list(map(str, command)),
            env=gander.environment({"GANDER_API_KEY": None, **(env or {})}),
            stderr=subprocess.PIPE,
            encoding="utf-8",
            **popen,
        )
        self.log = ""
        while not (ready := re.search(r"^listening on (http://(.+):(\d+))\n", self.log, re.M)):
            line = self.process.stderr.readline()
            assert line, f"it ended with {self.process.wait()}: {self.log}"
            self.log += line
        self.url, self.host, self.port = ready[1], ready[2], int(ready[3])

    def __enter__(self):
        return self

    def __exit__(self, *error):
        if not self.process.stderr.closed:
            assert self.stop() == 0, self.log

    def wait(self):
        try:
            self.log += self.process.communicate(timeout=PATIENCE)[1]
        finally:
            self.process.kill()
        return self.process.returncode

    def stop(self, how=signal.SIGTERM):
        """Returns the exit status."""
        self.process.send_signal(how)
        return self.wait()

    def connect(self):
        return http.client.HTTPConnection(self.host, self.port, timeout=PATIENCE)

    def request(self, method, path, body=None, headers=None):
        """`body` is bytes, or else is sent as JSON."""
        if body is not None and not isinstance(body, bytes):
            body = json.dumps(body).encode()
        connection = self.connect()
        try:
            connection.request(method, path, body, headers or {})
            response = connection.getresponse()
            return Response(response.status, response.headers, response.read())
        finally:
            connection.close()

    def get(self, path):
        response = self.request("GET", path)
        assert response.status == 200, response.body
        return response

    def post(self, path, body):
        response = self.request("POST", path, body)
        assert response.status == 200, response.body
        return response.json()

    def complete(self, prompt, **fields):
        """Greedy unless told otherwise, and each choice has its `token_ids`."""
        fields = {"temperature": 0, "return_token_ids": True, **fields}
        return self.post("/v1/completions", {"prompt": prompt, **fields})

    def chat(self, messages, **fields):
        fields = {"temperature": 0, "return_token_ids": True, **fields}
        return self.post("/v1/chat/completions", {"messages": messages, **fields})

    def begin(self, path, body, receive_buffer=None):
        """Sends a request and reads nothing. Returns the socket."""
        data = json.dumps(body).encode()
        client = socket.socket()
        client.settimeout(PATIENCE)
        if receive_buffer:
            client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, receive_buffer)
        client.connect((self.host, self.port))
        head = f"POST {path} HTTP/1.1\r\nHost: {self.host}\r\nContent-Length: {len(data)}\r\n\r\n"
        client.sendall(head.encode() + data)
        return client

    def metrics(self):
        """By name, without "gander_" and with any labels."""
        lines = self.get("/metrics").body.decode().splitlines()
        samples = [line.rsplit(" ", 1) for line in lines if not line.startswith("#")]
        return {name.removeprefix("gander_"): float(value) for name, value in samples}

    def wait_for(self, **wanted):
        wait_until(lambda: wanted.items() <= self.metrics().items())

    def wait_until_idle(self):
        self.wait_for(requests_running=0, requests_waiting=0, idle_jobs=0)

    # The clients take seconds to import, which only their tests should pay.
    def openai(self, key="any"):
        import openai

        options = {"max_retries": 0, "_strict_response_validation": True}
        return openai.OpenAI(base_url=f"{self.url}/v1", api_key=key, **options)

    def anthropic(self, key="any"):
        import anthropic

        options = {"max_retries": 0, "_strict_response_validation": True}
        return anthropic.Anthropic(base_url=self.url, api_key=key, **options)


@pytest.fixture
def serve(gander):
    """serve(MODEL, *options) gives a Server, which is stopped after the test."""
    with ExitStack() as servers:
        yield lambda *args, **more: servers.enter_context(Server(gander, *args, **more))


@pytest.fixture(scope="session")
def thinker(gander, tmp_path_factory):
    """Arguments for a hybrid whose ids are bytes, with a template that thinks and calls tools."""
    folder = tmp_path_factory.mktemp("thinker")
    gander("dummy", "qwen35", "-o", folder / "thinker.gguf")
    (folder / "chat.jinja").write_text(tool_template(thinks=True))
    return folder / "thinker.gguf", "--chat-template", folder / "chat.jinja", "--threads", 1


@pytest.fixture(scope="session")
def recurrent(gander, tmp_path_factory):
    """Arguments for a model with no limit on its context."""
    path = tmp_path_factory.mktemp("recurrent") / "goose.gguf"
    gander("dummy", "rwkv7", "-o", path)
    return path, "--threads", 1


@pytest.fixture(scope="module")
def server(gander, thinker):
    with Server(gander, *thinker) as running:
        yield running


def saying(text):
    """Fields that make the thinker say a text, in which no byte comes twice, and end."""
    ids = [*text.encode(), END_OF_TURN]
    assert len(set(ids)) == len(ids)
    biases = {str(id): 990 - 25 * place for place, id in enumerate(ids)}
    return {"logit_bias": biases, "presence_penalty": 1000, "temperature": 0}
