"""What coding agents send, and the spellings of llama-server and vLLM."""

import json
import re

from serving import Server, saying

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
RESPONSES, MESSAGES = "/v1/responses", "/v1/messages"
HI = {"role": "user", "content": "Hi"}
PLAIN = {"reasoning": {"effort": "none"}}
SCHEMA = {
    "type": "object",
    "properties": {"q": {"enum": ["x"]}},
    "required": ["q"],
    "additionalProperties": False,
}
LOOK = {"type": "function", "name": "look", "parameters": SCHEMA}
GRAMMAR = {"syntax": "regex", "definition": "[ac]b"}
FORCED = {"tool_choice": "required", "parallel_tool_calls": False, "max_tokens": 400, **PLAIN}


def respond(server, input, **fields):
    return server.post(RESPONSES, {"input": input, **PLAIN, **saying("Yes"), **fields})


def length(response):
    return response["gander"]["prompt_tokens"]


def completed(server, **fields):
    return server.complete("abcabc", **fields)["choices"][0]


def test_calls_are_named_as_their_tools_were(server):
    def call(*tools, **fields):
        body = {"input": "Hi", "tools": tools, "seed": 1, **FORCED, **fields}
        (item,) = server.post(RESPONSES, body)["output"]
        events = server.request("POST", RESPONSES, body | {"stream": True}).events()
        (streamed,) = events[-1]["response"]["output"]
        ids = {"id": None, "call_id": None}
        assert streamed | ids == item | ids
        return item, events

    space = {"type": "namespace", "name": "files", "description": "Files", "tools": [LOOK]}
    item, _ = call(space, LOOK | {"name": "other"}, tool_choice=LOOK)
    assert (item["type"], item["namespace"], item["name"]) == ("function_call", "files", "look")
    allowed = {"type": "allowed_tools", "mode": "required", "tools": [LOOK]}
    assert call(LOOK | {"name": "a"}, LOOK, tool_choice=allowed)[0]["name"] == "look"

    item, events = call({"type": "custom", "name": "patch", "format": GRAMMAR})
    assert item["type"] == "custom_tool_call" and re.fullmatch("[ac]b", item["input"])
    deltas = [event for event in events if event["type"].endswith(".delta")]
    assert {event["type"] for event in deltas} == {"response.custom_tool_call_input.delta"}
    assert "".join(event["delta"] for event in deltas) == item["input"]

    item, _ = call({"type": "tool_search", "execution": "client", "parameters": SCHEMA})
    assert (item["type"], item["arguments"]) == ("tool_search_call", {"q": "x"})


def test_a_custom_tool_in_a_chat_completion(server):
    tool = {"type": "custom", "custom": {"name": "patch", "format": {"grammar": GRAMMAR}}}
    body = {"messages": [HI], "tools": [tool], "seed": 1, **FORCED}
    message = server.post(CHAT, body)["choices"][0]["message"]
    (call,) = message["tool_calls"]
    assert call["type"] == "custom" and re.fullmatch("[ac]b", call["custom"]["input"])
    events = server.request("POST", CHAT, body | {"stream": True}).events()
    calls = [c for event in events for c in event["choices"][0]["delta"].get("tool_calls", [])]
    assert [c["custom"] for c in calls] == [call["custom"]]
    server.post(CHAT, body | {"messages": [HI, message, {"role": "tool", "content": "Done"}]})


def test_responses_are_stored(server):
    first = respond(server, "Hi", instructions="These are not carried over.")
    path = f"{RESPONSES}/{first['id']}"
    assert server.get(path).json() == first
    whole = [HI, *first["output"], HI]
    second = respond(server, "Hi", previous_response_id=first["id"])
    references = [{"id": item["id"]} for item in first["output"]]
    assert length(second) == length(respond(server, whole))
    assert length(second) == length(respond(server, [HI, *references, HI]))
    count = server.post(f"{RESPONSES}/input_tokens", {"input": whole, **PLAIN})
    assert count["input_tokens"] == length(second)

    assert server.request("DELETE", path).json()["deleted"]
    assert server.request("GET", path).status == server.request("DELETE", path).status == 404
    third = respond(server, [HI], previous_response_id=second["id"])
    assert length(third) == length(respond(server, [*whole, *second["output"], HI]))
    unstored = respond(server, "Hi", store=False)
    assert server.request("GET", f"{RESPONSES}/{unstored['id']}").status == 404
    body = {"input": "Hi", "max_output_tokens": 2, "stream": True}
    streamed = server.request("POST", RESPONSES, body).events()[-1]["response"]
    assert server.get(f"{RESPONSES}/{streamed['id']}").json() == streamed


def test_stored_responses_are_bounded_and_private(serve, thinker):
    server = serve(*thinker, "--api-key", "a", "--api-key", "b", "--max-body", "25M")

    def ask(key, method, path, body=None):
        return server.request(method, path, body, {"x-api-key": key})

    image = {"role": "user", "content": [{"type": "input_image", "image_url": "a" * (22 << 20)}]}
    body = {"input": [image, HI], "max_output_tokens": 1}
    old, *_, new = (ask("a", "POST", RESPONSES, body).json()["id"] for _ in range(3))
    assert ask("a", "GET", f"{RESPONSES}/{old}").status == 404
    assert ask("a", "GET", f"{RESPONSES}/{new}").status == 200
    assert ask("b", "GET", f"{RESPONSES}/{new}").status == 404
    following = body | {"previous_response_id": new}
    assert ask("b", "POST", RESPONSES, following).status == 400
    assert ask("a", "POST", RESPONSES, following).status == 413


def test_truncation_drops_the_oldest_turns(serve, thinker):
    server = serve(*thinker, "--context", 512)
    turn = [{"role": role, "content": "a" * 40} for role in ("user", "assistant")]
    call = {"type": "function_call", "call_id": "c", "name": "f", "arguments": "{}"}
    step = [call, {"type": "function_call_output", "call_id": "c", "output": "a" * 40}]
    fields = {"instructions": "Be brief.", "max_output_tokens": 50}
    for before, repeated, after in ([], turn, [HI]), ([HI], step, []):
        items = before + repeated * 40 + after
        error = server.request("POST", RESPONSES, {"input": items, **fields}).json()["error"]
        assert error["code"] == "context_length_exceeded"
        count = length(respond(server, items, truncation="auto", **fields))
        assert count <= 512 - 50
        bodies = ({"input": before + repeated * n + after, **PLAIN, **fields} for n in range(5))
        counts = [server.post(f"{RESPONSES}/input_tokens", b)["input_tokens"] for b in bodies]
        assert count in counts[1:]
    short = [*turn, HI]
    assert length(respond(server, short, truncation="auto")) == length(respond(server, short))

    huge = {"messages": [{"role": "user", "content": "a" * 1_000_000}], "max_tokens": 1}
    error = server.request("POST", CHAT, huge).json()["error"]
    assert error["code"] == "context_length_exceeded"
    assert int(re.match(r"prompt is too long: (\d+) tokens > 512", error["message"])[1]) < 100_000
    assert server.post(f"{MESSAGES}/count_tokens", huge)["input_tokens"] > 1_000_000


def test_the_default_system_prompt(serve, server, thinker):
    told = serve(*thinker, "--system", "Honk.")
    for path, key in (CHAT, "messages"), (RESPONSES, "input"), (MESSAGES, "messages"):
        for given, wanted in (None, "Honk."), ("Be brief, please.",) * 2:

            def body(system, key=key):
                messages = [{"role": "system", "content": system}] * bool(system) + [HI]
                return {key: messages, "max_tokens": 1}

            assert length(told.post(path, body(given))) == length(server.post(path, body(wanted)))


def test_a_budget_closes_the_thought(server):
    for fields in (
        {"thinking": {"type": "enabled", "budget_tokens": 8}},
        {"reasoning": {"max_tokens": 8}},
        {"thinking_token_budget": 8},
    ):
        reply = server.chat([HI], max_tokens=40, logit_bias={"97": 100}, **fields)
        message = reply["choices"][0]["message"]
        assert 0 < len(message["reasoning_content"]) <= 8 and message["content"].startswith("a")
    reply = server.chat([HI], max_tokens=4, logit_bias={"97": 100}, include_reasoning=False)
    assert "reasoning_content" not in reply["choices"][0]["message"]


def test_other_servers_spellings(serve, thinker):
    server = serve(*thinker, "--max-tokens", 20)
    endless = {"ignore_eos": True}
    for fields, count in ({"n_predict": 3}, 3), ({"max_tokens": -1}, 20), ({}, 16):
        assert len(completed(server, **endless, **fields)["token_ids"]) == count
    plain, ours, theirs = (
        completed(server, logit_bias={"97": 3}, **endless, **fields)["token_ids"]
        for fields in ({}, {"repetition_penalty": 9}, {"repeat_penalty": 9})
    )
    assert plain != ours == theirs
    assert completed(server, **saying("abc"), stop_token_ids=[99])["text"] == "ab"
    assert len(completed(server, logit_bias=[[258, 100]], min_tokens=3)["token_ids"]) == 4
    assert completed(server, logit_bias=[[97, 100], [98, 50], [97, False]])["text"] == "b" * 16
    two = {"logit_bias": {"97": 100, "98": 90}}
    assert completed(server, **two)["text"] == "a" * 16
    assert "b" in completed(server, **two, dry_multiplier=50)["text"]
    assert (
        "b" not in completed(server, **two, dry_multiplier=50, dry_sequence_breakers=["a"])["text"]
    )
    uncut = {"top_p": 1, "top_k": 0, "min_p": 0, "xtc_threshold": 1e-9}
    assert completed(server, **two, **uncut, xtc_probability=1)["text"] == "b" * 16
    defaults = {"typical_p": 1, "mirostat": 0, "top_n_sigma": -1, "samplers": [], "grammar": ""}
    assert completed(server, **two, **defaults, repeat_last_n=64)["text"] == "a" * 16


def test_every_spelling_of_a_constraint(server):
    odd = 'é"\\\n'
    for fields, wanted in [
        ({"regex": "ab{3}"}, "abbb"),
        ({"grammar": 'root ::= "a" "b"'}, "ab"),
        ({"guided_choice": [odd]}, odd),
        ({"structured_outputs": {"regex": "z"}}, "z"),
        ({"guided_json": json.dumps({"const": 7})}, "7"),
        ({"json_schema": {"const": 7}}, "7"),
        ({"response_format": {"type": "json_object", "schema": {"const": 7}}}, "7"),
    ]:
        assert completed(server, **fields)["text"].strip() == wanted.strip()
        reply = server.chat([HI], max_tokens=20, **PLAIN, **fields)
        assert reply["choices"][0]["message"]["content"].strip() == wanted.strip()


def test_a_prompt_gets_no_second_bos(gander, serve, tmp_path):
    gander("dummy", "llama", "-o", tmp_path / "model")
    config = tmp_path / "model" / "tokenizer_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"add_bos_token": True}))
    server = serve(tmp_path / "model")
    for prompt, fields, ids in [
        ("a", {}, [256, 97]),
        ("<|endoftext|>a", {}, [256, 97]),
        ("a", {"add_special_tokens": False}, [97]),
    ]:
        assert server.complete(prompt, **fields)["choices"][0]["prompt_token_ids"] == ids


def test_unknown_fields_are_logged_once(gander, thinker):
    with Server(gander, *thinker) as server:
        for _ in range(2):
            fields = {"goose": 1, "my secret": 1, "user": "a", "tools": [{"type": "web_search"}]}
            respond(server, "Hi", **fields)
    assert re.findall(r"ignoring the (.*)", server.log) == [
        'unknown field "goose"',
        'hosted tool "web_search"',
    ]
