"""What `gander serve` refuses, and that it goes on."""

import copy
import json

import pytest
from serving import Server
from test_serve_openai import FUNCTION, HI, SCHEMA

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
RESPONSES, MESSAGES = "/v1/responses", "/v1/messages"
GOOD = {
    CHAT: {"messages": HI, "max_tokens": 1},
    COMPLETIONS: {"prompt": "Hi", "max_tokens": 1},
    RESPONSES: {"input": "Hi", "max_output_tokens": 1},
    MESSAGES: {"messages": HI, "max_tokens": 1},
}
KEY = {"Authorization": "Bearer sesame"}


def error_of(response, status, path=CHAT):
    assert response.status == status, response.body
    assert response.headers["Content-Type"] == "application/json"
    body = response.json()
    if path.startswith(MESSAGES):
        assert body["type"] == "error" and {"type", "message"} <= body["error"].keys()
    else:
        assert body["error"].keys() == {"message", "type", "param", "code"}
    return body["error"]


def says(*parts):
    return [{"role": "user", "content": list(parts)}]


@pytest.mark.parametrize("path", [*GOOD, f"{MESSAGES}/count_tokens", "/tokenize", "/detokenize"])
def test_malformed_json(server, path):
    deep = b'{"a":' + b"[" * 9999
    for body in (b"", b"{", b"[]", b"7 ", b"{}x", b"{}\0{}", b'{"a":1,}', b'{"a":"\xff"}', deep):
        assert "JSON" in error_of(server.request("POST", path, body), 400, path)["message"], body
    error_of(server.request("POST", path, {}), 400, path)
    error_of(server.request("POST", path, {"a": [{}] * 300_000}), 413, path)


def test_escapes_keep_every_character(server):
    text = '\U0002d800\U0001dc00\U0001f600é\0\b\f\n\r\t\\u0041"/'
    for sent, read in (
        (text, text),
        ("\udc00\ud800A\ud800\n" + text, "\ufffd\ufffdA\ufffd\n" + text),
    ):
        body = {"input": "a", "max_output_tokens": 1, "metadata": {"a": sent}}
        response = server.request("POST", RESPONSES, json.dumps(body).encode())
        assert response.json()["metadata"]["a"] == read


def test_only_json_is_taken_for_json(server):
    def repeating(value):
        body = b'{"input": "a", "max_output_tokens": 1, "metadata": {"a":%s}}' % value
        return server.request("POST", RESPONSES, body)

    for value in (b"NaN", b"-Infinity", b"1.", b"-.5", b"00.5", b"1.e3", b"1e+", b"{'a': 1}"):
        assert "JSON" in error_of(repeating(value), 400, RESPONSES)["message"], value
    good = b'[0,-0.5,10E+2 ,1e-07\r\n,true,false,null,"NaN \\" \'"]'
    assert repeating(good).json()["metadata"]["a"] == [
        0,
        -0.5,
        1e3,
        1e-7,
        True,
        False,
        None,
        "NaN \" '",
    ]


@pytest.mark.parametrize(
    ("path", "fields", "word"),
    [
        (CHAT, {"messages": "Hi"}, "messages"),
        (CHAT, {"messages": [{"role": "goose", "content": "Hi"}]}, "role"),
        (CHAT, {"temperature": "hot"}, "temperature"),
        (CHAT, {"temperature": 1e300}, "temperature"),
        (CHAT, {"top_p": 1.5}, "top_p"),
        (CHAT, {"max_tokens": 0}, "max_tokens"),
        (CHAT, {"max_tokens": 1.5}, "max_tokens"),
        (CHAT, {"reasoning_effort": "off"}, "reasoning_effort"),
        (CHAT, {"add_generation_prompt": False}, "add_generation_prompt"),
        (CHAT, {"chat_template": "{{ messages }}"}, "chat_template"),
        (CHAT, {"min_tokens": -1}, "min_tokens"),
        (CHAT, {"stop_token_ids": [320]}, "stop_token_ids"),
        (CHAT, {"mirostat": 2}, "mirostat"),
        (CHAT, {"typical_p": 0.9}, "typical_p"),
        (CHAT, {"skip_special_tokens": False}, "skip_special_tokens"),
        (CHAT, {"repeat_penalty": 1.1, "repeat_last_n": 8}, "repeat_last_n"),
        (CHAT, {"logit_bias": [["a", 1]]}, "logit_bias"),
        (CHAT, {"web_search_options": {}}, "web_search_options"),
        (CHAT, {"system": "Be brief."}, '"system" is not supported on this route'),
        (RESPONSES, {"n": 2}, '"n"'),
        (RESPONSES, {"tools": [{"type": "mcp", "server_label": "a"}]}, "mcp"),
        (RESPONSES, {"include": ["message.output_text.logprobs"]}, "include"),
        (MESSAGES, {"context_management": {"edits": [{"type": "compact"}]}}, "compact"),
        (CHAT, {"n": 129}, '"n"'),
        (CHAT, {"stop": [1]}, "stop"),
        (CHAT, {"logit_bias": {"320": 1}}, "logit_bias"),
        (CHAT, {"top_logprobs": 2}, "logprobs"),
        (CHAT, {"functions": [FUNCTION]}, "functions"),
        (CHAT, {"modalities": ["text", "audio"]}, "modality"),
        (CHAT, {"repetition_penalty": -1}, "repetition_penalty"),
        (CHAT, {"messages": says({"type": "image_url", "image_url": {"url": "a"}})}, "image_url"),
        (CHAT, {"messages": says({"type": "input_audio", "input_audio": {}})}, "input_audio"),
        (COMPLETIONS, {"prompt": ""}, "empty"),
        (COMPLETIONS, {"prompt": [[1], [320]]}, "token id"),
        (COMPLETIONS, {"prompt": ["a", 1]}, "prompt"),
        (COMPLETIONS, {"prompt": ["a"] * 289}, "queue"),
        (COMPLETIONS, {"suffix": "a"}, "suffix"),
        (COMPLETIONS, {"best_of": 2}, "best_of"),
        (RESPONSES, {"previous_response_id": "resp_1"}, "previous_response_id"),
        (RESPONSES, {"input": []}, '"input" is empty'),
        (RESPONSES, {"input": [{"role": "goose", "content": "Hi"}]}, '"input[0].role" must'),
        (RESPONSES, {"input": says({"type": "input_image"})}, "input_image"),
        (RESPONSES, {"input": [{"type": "item_reference", "id": "a"}]}, "item_reference"),
        (MESSAGES, {"messages": says({"type": "image", "source": {}})}, "image"),
        (MESSAGES, {"messages": []}, "empty"),
        (MESSAGES, {"thinking": {"type": "off"}}, "thinking"),
        (MESSAGES, {"system": 7}, "system"),
        (MESSAGES, {"tools": [{"type": "bash_20250124", "name": "bash"}]}, "bash_20250124"),
    ],
)
def test_a_bad_field_is_named_before_any_stream(server, path, fields, word):
    response = server.request("POST", path, GOOD[path] | fields | {"stream": True})
    assert word in error_of(response, 400, path)["message"]


def test_param_is_the_path_of_the_bad_field(server):
    for path, fields, param in [
        (CHAT, {"top_p": 2}, "top_p"),
        (CHAT, {"stream_options": {"include_usage": 1}}, "stream_options.include_usage"),
        (CHAT, {"messages": says({"type": "text"})}, "messages[0].content[0].text"),
        (COMPLETIONS, {"prompt": [1, -1]}, "prompt[1]"),
        (RESPONSES, {"input": [{"type": "function_call_output"}]}, "input[0].call_id"),
        (COMPLETIONS, {"prompt": ["a"] * 289}, None),
    ]:
        assert error_of(server.request("POST", path, GOOD[path] | fields), 400)["param"] == param


def test_unknown_and_null_fields_are_ignored(server):
    idle = {"goose": {"a": 1}, "stop": None, "seed": None, "functions": [], "background": False}
    for path, body in GOOD.items():
        assert server.post(path, body | idle)["gander"]["reply_tokens"] == 1


def variants(value):
    """The value, with each part in turn replaced by every other type."""
    yield from (None, True, -1, 1e99, "é\0", [], [None], {})
    keys = value if isinstance(value, dict) else range(len(value) * isinstance(value, list))
    for key in keys:
        for variant in (
            variants(value[key]) if isinstance(value[key], dict | list) else variants(())
        ):
            changed = copy.copy(value)
            changed[key] = variant
            yield changed


def test_no_wrong_type_does_harm(gander, serve, thinker, tmp_path):
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 1}
    sizes |= {"model_type": "llama", "num_hidden_layers": 1, "vocab_size": 320}
    (tmp_path / "tiny.json").write_text(json.dumps(sizes))
    gander("dummy", "llama", "--config", tmp_path / "tiny.json", "-o", tmp_path / "tiny.gguf")
    server = serve(tmp_path / "tiny.gguf", *thinker[1:])
    tool = {"name": "f", "input_schema": {}}
    use = {"type": "tool_use", "id": "a", "name": "weather", "input": {}}
    result = {"type": "tool_result", "tool_use_id": "a", "content": [{"type": "text", "text": "a"}]}
    items = [
        *says({"type": "input_text", "text": "Hi"}),
        {"type": "reasoning", "summary": [{"text": "a"}]},
        {"type": "function_call", "call_id": "a", "name": "f", "arguments": "{}"},
        {"type": "function_call_output", "call_id": "a", "output": "a"},
    ]
    format = {"type": "json_schema", "schema": {}}
    rich = {
        CHAT: {"stream_options": {"include_usage": True}, "logit_bias": {"1": 1}, "stop": ["a"]},
        COMPLETIONS: {"prompt": [[1], "a"], "echo": True, "logprobs": 1, "state": None, "n": 1},
        RESPONSES: {"input": items, "tools": [{"type": "function", "name": "f"}]}
        | {"text": {"format": format}, "tool_choice": "auto"},
        MESSAGES: {"messages": [*HI, {"role": "assistant", "content": [use]}, *says(result)]}
        | {"tools": [tool], "tool_choice": {"type": "auto"}, "thinking": {"type": "adaptive"}},
    }
    for path, fields in rich.items():
        server.post(path, GOOD[path] | fields)
        for variant in filter(lambda body: isinstance(body, dict), variants(fields)):
            response = server.request("POST", path, GOOD[path] | variant)
            if response.status == 200:
                assert response.json()["id"]
            else:
                error_of(response, 404 if isinstance(variant.get("state"), str) else 400, path)


def test_an_error_after_the_first_event_ends_the_stream(server):
    # Nothing may follow the opening brace.
    impossible = {"logit_bias": {str(byte): -1e300 for byte in b'"} \t\r\n'}, "stream": True}
    impossible |= {"max_tokens": 16, "max_output_tokens": 16}
    impossible |= {"chat_template_kwargs": {"enable_thinking": False}}
    format = {"type": "json_schema", "schema": SCHEMA}

    def last_event(path, **fields):
        return server.request("POST", path, GOOD[path] | impossible | fields).events()[-1]

    assert last_event(CHAT, response_format={"type": "json_object"})["error"]["message"]
    assert last_event(MESSAGES, output_config={"format": format})["type"] == "error"
    assert last_event(RESPONSES, text={"format": format})["response"]["status"] == "failed"


def test_a_full_context(serve, thinker):
    server = serve(*thinker, "--context", 64)
    long = {"messages": says({"type": "text", "text": "a" * 64}), "stream": True}
    error = error_of(server.request("POST", CHAT, long), 400)
    assert error["code"] == "context_length_exceeded"
    assert "exceeds the available context size" in error["message"]
    count = server.post(f"{MESSAGES}/count_tokens", long)["input_tokens"]
    error = error_of(server.request("POST", MESSAGES, long), 400, MESSAGES)
    assert error["message"] == f"prompt is too long: {count} tokens > 64 maximum"
    reply = server.post(MESSAGES, {"messages": HI, "max_tokens": 99, "ignore_eos": True})
    assert reply["stop_reason"] == "model_context_window_exceeded"
    server.get(f"/v1/states/{reply['id']}")
    assert server.get("/v1/models").json()["data"][0]["max_model_len"] == 64


@pytest.mark.parametrize("path", [CHAT, MESSAGES])
def test_an_oversized_body(serve, thinker, path):
    server = serve(*thinker, "--max-body", "1K")
    error = error_of(server.request("POST", path, b" " * 3_000_000), 413, path)
    assert error["type"] == "request_too_large" and "1024 bytes" in error["message"]
    assert server.request("POST", path, json.dumps(GOOD[path]).encode().ljust(1024)).status == 200


def test_unknown_routes_and_methods(server):
    error_of(server.request("GET", "/v1/images"), 404)
    error_of(server.request("GET", "/page/../CMakeLists.txt"), 404)
    response = server.request("GET", MESSAGES)
    error_of(response, 405, MESSAGES)
    assert response.headers["Allow"] == "POST"


def test_a_model_without_a_tokenizer_takes_ids(gander, serve, tmp_path):
    gander("dummy", "llama", "-o", tmp_path / "bare")
    for file in (tmp_path / "bare").glob("[tc][oh][ka]*"):  # tokenizer* and chat_template*
        file.unlink()
    server = serve(tmp_path / "bare", env={"HF_HUB_OFFLINE": 1})
    reply = server.post(COMPLETIONS, {"prompt": [1, 2], "max_tokens": 3, "ignore_eos": True})
    assert len(reply["choices"][0]["token_ids"]) == 3
    for path in (*GOOD, "/tokenize"):
        response = server.request("POST", path, GOOD.get(path, {"prompt": "Hi"}))
        assert "token ids" in error_of(response, 400, path)["message"]


@pytest.fixture(scope="module")
def guarded(gander, thinker):
    allowed = ["--allow-origin", "http://app.test:3000", "--allow-host", "goose.test"]
    with Server(gander, *thinker, *allowed, env={"GANDER_API_KEY": "sesame"}) as server:
        yield server


def test_the_key(guarded):
    import anthropic
    import openai

    assert guarded.openai("sesame").models.list().data
    assert guarded.anthropic("sesame").models.list().data
    for wrong in ("sesam", "sesamE", "sesamesesame"):
        with pytest.raises(openai.AuthenticationError):
            guarded.openai(wrong).models.list()
        with pytest.raises(anthropic.AuthenticationError):
            guarded.anthropic(wrong).messages.create(model="any", **GOOD[MESSAGES])
    for path in ("/metrics", "/v1/states", "/v1/states/a", "/tokenizer_info"):
        error_of(guarded.request("GET", path), 401)
    assert guarded.get("/health").json() == {"status": "ok"}
    assert "default-src 'none'" in guarded.get("/").headers["Content-Security-Policy"]


def test_hosts(server, guarded):
    def status(to, host):
        return to.request("GET", "/health", headers={"Host": host}).status

    assert server.host == "127.0.0.1"
    for own in ("localhost", f"LocalHost:{server.port}", "127.0.0.1:1", "[::1]:80"):
        assert status(server, own) == 200
    for foreign in (
        "goose.test",
        "localhost.goose.test",
        "localhost:1@a.test",
        "192.0.2.1",
        "[::1",
    ):
        assert status(server, foreign) == 403
    assert (status(guarded, "goose.test:80"), status(guarded, "a.goose.test")) == (200, 403)


def test_origins(server, guarded):
    def post(to, origin):
        return to.request("POST", CHAT, GOOD[CHAT], {"Origin": origin, **KEY})

    assert post(server, server.url).status == 200
    for foreign in ("http://app.test:3000", "null", "http://127.0.0.1:1", f"{server.url}.a.test"):
        response = post(server, foreign)
        assert "--allow-origin" in error_of(response, 403)["message"]
        assert "Access-Control-Allow-Origin" not in response.headers
    allowed = "http://app.test:3000"
    assert post(guarded, allowed).headers["Access-Control-Allow-Origin"] == allowed
    asks = {"Origin": allowed, "Access-Control-Request-Headers": "authorization"}
    preflight = guarded.request("OPTIONS", CHAT, headers=asks)
    assert (preflight.status, preflight.headers["Access-Control-Allow-Origin"]) == (204, allowed)
    assert preflight.headers["Access-Control-Allow-Headers"] == "authorization"
    error_of(server.request("OPTIONS", CHAT, headers=asks), 403)


def test_bad_options(gander, server, thinker):
    for option in (
        "--memory=2X",
        "--max-body=0",
        "--api-key=",
        "--allow-origin=a.test",
        "--think=1",
    ):
        assert option.split("=")[0] in gander("serve", *thinker, option, status=2).stderr
    assert "--port" in gander.fails("serve", *thinker, "--port", server.port)
    assert "no.jinja" in gander.fails("serve", thinker[0], "--chat-template", "no.jinja")
