"""Every kind of request at once. `make test-threads` runs this under ThreadSanitizer."""

import random
from concurrent.futures import ThreadPoolExecutor

import pytest
from conftest import TINY
from turns import says, tool, tool_template

N_CLIENTS, N_REQUESTS = 6, 72
BRIEF = {"max_tokens": 6, "ignore_eos": True}


def complete(server, text):
    reply = server.complete(text, n=2, echo=True, logprobs=1, **BRIEF)
    return [choice["token_ids"] for choice in reply["choices"]]


def stream_a_chat(server, text):
    body = {"messages": [says("user", text)], "stream": True, "temperature": 0, **BRIEF}
    events = server.request("POST", "/v1/chat/completions", body).events()
    return [event["choices"][0]["delta"] for event in events]


def obey_a_schema(server, text):
    reply = server.complete(text, response_format={"type": "json_object"}, max_tokens=6)
    return reply["choices"][0]["text"]


def offer_a_tool(server, text):
    return server.chat([says("user", text)], tools=[tool()], **BRIEF)["choices"][0]["token_ids"]


def move_a_state(server, text):
    saved = server.get(f"/v1/states/{server.complete(text, **BRIEF)['id']}").body
    id = server.post("/v1/states", saved)["id"]
    reply = server.complete("And", state=id, **BRIEF)
    assert server.request("DELETE", f"/v1/states/{id}").status == 200
    return reply["choices"][0]["token_ids"]


def leave_early(server, text):
    body = {"prompt": text, "max_tokens": 2000, "ignore_eos": True, "stream": True}
    with server.begin("/v1/completions", body) as client:
        client.recv(1)
    return "requests_running" in server.metrics()


KINDS = [complete, stream_a_chat, obey_a_schema, offer_a_tool, move_a_state, leave_early]
TEXTS = ["A goose " * 10, "A goose " * 10 + "flew", "Hm"]


@pytest.mark.parametrize("architecture", ["qwen35", "llama"])
def test_a_crowd_gets_what_each_gets_alone(gander, serve, tmp_path, architecture):
    model, template = tmp_path / "model.gguf", tmp_path / "chat.jinja"
    gander("dummy", architecture, "--config", TINY, "-o", model)
    template.write_text(tool_template(thinks=True))
    options = ["--chat-template", template, "--device", "cpu", "--threads", 2, "--parallel", 4]
    server = serve(model, *options, "--memory", "2M", "--cache-dir", tmp_path / "cache")
    requests = [(kind, text) for kind in KINDS for text in TEXTS]
    crowd = random.Random(1).choices(requests, k=N_REQUESTS)
    with ThreadPoolExecutor(N_CLIENTS) as clients:
        results = list(clients.map(lambda request: request[0](server, request[1]), crowd))
    alone = {(kind, text): kind(server, text) for kind, text in requests}
    assert results == [alone[request] for request in crowd]
