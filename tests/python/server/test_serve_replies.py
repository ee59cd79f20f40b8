"""Where a reply's thought, answer and calls end, with a model that is made to say given pieces."""

import json

import pytest
import tokenizer_files as files
from serving import END_OF_TURN, Server
from turns import tool, tool_template

HI = [{"role": "user", "content": "Hi"}]
TOOLS = [tool(s={"type": "string"})]
IM_START = 257
CLOSE = "\n</think>\n\n"
OPEN_CALL = "<tool_call>\n<function=f>\n<parameter=s>\n"
END_CALL = "\n</parameter>\n</function>\n</tool_call>"
WHOLE_CALL = OPEN_CALL + "tea" + END_CALL
PIECES = [CLOSE, OPEN_CALL, END_CALL, WHOLE_CALL, "One. ", "Two. ", "Stop", "Stop!", "user", "null"]
IDS = {piece: 270 + place for place, piece in enumerate(PIECES)}
PLAIN = {"chat_template_kwargs": {"enable_thinking": False}}


@pytest.fixture(scope="module")
def puppet(gander, tmp_path_factory):
    folder = tmp_path_factory.mktemp("puppet") / "model"
    gander("dummy", "llama", "-o", folder)
    spec = json.loads((folder / "tokenizer.json").read_text())
    vocab = spec["model"]["vocab"]
    for piece, id in IDS.items():
        vocab[files.spell(piece.encode())] = vocab.pop(f"<{id}>")
    files.write_json(folder / "tokenizer.json", spec)
    (folder / "chat_template.jinja").write_text(tool_template(thinks=True))
    with Server(gander, folder, "--threads", 1) as server:
        yield server


def saying(*pieces):
    ids = [*(IDS.get(piece, piece) for piece in pieces), END_OF_TURN]
    biases = {str(id): 990 - 25 * place for place, id in enumerate(ids)}
    return {"logit_bias": biases, "presence_penalty": 1000, "temperature": 0, "max_tokens": 40}


def reply(server, *pieces, **fields):
    [choice] = server.chat(HI, **saying(*pieces) | fields)["choices"]
    return choice["message"] | {"finish": choice["finish_reason"], "ids": choice["token_ids"]}


def test_stop_strings_apply_to_the_answer(puppet):
    said = reply(puppet, "Stop", IM_START, CLOSE, "One. ", "Stop!", stop=["Stop", "\n", "<|"])
    assert (said["reasoning_content"], said["content"]) == ("Stop", "One. ")
    said = reply(puppet, OPEN_CALL, "Stop", END_CALL, stop=["Stop", "\n"], tools=TOOLS, **PLAIN)
    assert said["tool_calls"][0]["function"]["arguments"] == '{"s": "Stop"}'
    said = reply(puppet, "One. ", CLOSE, "Two. ", stop="</think>")
    assert (said["reasoning_content"], said["content"]) == ("One.", "")


def test_a_stop_string_may_hold_a_special_token(puppet):
    pieces = ("One. ", IM_START, "user", "Two. ")
    for stop, content in {
        "<|im_start|>": "One. ",
        " <|im_start|>user": "One.",
        "<|im_start|>system": "One. userTwo. ",
        "im_start": "One. userTwo. ",
    }.items():
        assert reply(puppet, *pieces, stop=stop, **PLAIN)["content"] == content


def test_stop_tokens_and_the_least_length(puppet):
    pieces = ("One. ", "Stop", "Two. ", "Stop!")
    ending = {"stop_token_ids": [IDS["Stop"]], **PLAIN}
    assert reply(puppet, *pieces, **ending)["content"] == "One. "
    assert reply(puppet, *pieces, min_tokens=2, **ending)["content"] == "One. Two. "
    said = reply(puppet, *pieces, min_tokens=2, stop="Stop", **PLAIN)
    assert said["content"] == "One. StopTwo. "


def test_a_thought_is_closed_when_its_budget_is_spent(puppet):
    said = reply(puppet, "One. ", "Two. ", "null", thinking_budget=2)
    assert (said["reasoning_content"], said["content"]) == ("One. Two.", "null")
    schema = {"type": "json_schema", "json_schema": {"schema": {"type": "null"}}}
    constrained = reply(puppet, "One. ", "Two. ", "null", thinking_budget=2, response_format=schema)
    assert constrained["content"] == "null" and constrained["ids"][:-1] == said["ids"][:-2]
    said = reply(puppet, "One. ", CLOSE, "Two. ", "null", thinking_budget=2)
    assert (said["reasoning_content"], said["content"]) == ("One.", "Two. null")


def test_dry_stops_a_loop_but_not_at_a_breaker(puppet):
    loop = {"logit_bias": {"65": 100, "66": 80}, "max_tokens": 6, "dry_multiplier": 50}
    assert puppet.complete("x", **loop)["choices"][0]["text"] == "AAABAA"
    unbroken = puppet.complete("x", dry_sequence_breakers=["A"], **loop)
    assert unbroken["choices"][0]["text"] == "AAAAAA"


@pytest.mark.parametrize(
    ("pieces", "arguments", "content", "finish"),
    [
        ((OPEN_CALL, "One. ", "Stop", END_CALL), ['{"s": "One. Stop"}'], "", "tool_calls"),
        ((OPEN_CALL, "Stop"), ['{"s": "Stop'], OPEN_CALL + "Stop", "stop"),
        (
            (WHOLE_CALL, OPEN_CALL, "Stop"),
            ['{"s": "tea"}', '{"s": "Stop'],
            OPEN_CALL + "Stop",
            "length",
        ),
    ],
)
def test_a_broken_call_is_never_closed(puppet, pieces, arguments, content, finish):
    request = {"messages": HI, "tools": TOOLS, "stream": True, **saying(*pieces), **PLAIN}
    events = puppet.request("POST", "/v1/chat/completions", request).events()
    deltas = [event["choices"][0]["delta"] for event in events]
    streamed = {}
    for call in (call for delta in deltas for call in delta.get("tool_calls", [])):
        streamed.setdefault(call["index"], []).append(call["function"]["arguments"])
    assert ["".join(parts) for parts in streamed.values()] == arguments
    assert finish != "tool_calls" or len(streamed[0]) > 3
    assert "".join(delta.get("content") or "" for delta in deltas) == content
    assert events[-1]["choices"][0]["finish_reason"] == finish
    whole = reply(puppet, *pieces, tools=TOOLS, **PLAIN)
    calls = [call["function"]["arguments"] for call in whole.get("tool_calls", [])]
    assert calls == [text for text in arguments if text.endswith("}")]
    assert (whole["content"] or "", whole["finish"]) == (content, finish)


def test_a_broken_call_of_a_custom_tool_has_no_input(puppet):
    request = {"stream": True, **saying(OPEN_CALL, "Stop"), **PLAIN}
    chat = request | {"messages": HI, "tools": [{"type": "custom", "custom": {"name": "f"}}]}
    events = puppet.request("POST", "/v1/chat/completions", chat).events()
    assert not any("tool_calls" in event["choices"][0]["delta"] for event in events)
    response = request | {"input": HI, "tools": [{"type": "custom", "name": "f"}]}
    events = puppet.request("POST", "/v1/responses", response).events()
    call = events[-1]["response"]["output"][0]
    assert (call["status"], call["input"]) == ("incomplete", "")


def test_a_field_of_one_api_is_obeyed_or_refused_in_another(puppet):
    null = {"output_config": {"format": {"type": "json_schema", "schema": {"type": "null"}}}}
    assert reply(puppet, "One. ", "null", **null, **PLAIN)["content"] == "null"
    longer = puppet.request(
        "POST", "/v1/chat/completions", {"messages": HI, "min_tokens": 9, **null}
    )
    assert longer.status == 400 and "min_tokens" in longer.json()["error"]["message"]
    request = {"messages": HI, "tools": [{"name": "f", "input_schema": {}}]}
    request |= saying(WHOLE_CALL, OPEN_CALL, "One. ", END_CALL)
    for is_parallel in False, True:
        message = puppet.post("/v1/messages", request | {"parallel_tool_calls": is_parallel})
        assert len(message["content"]) == 1 + is_parallel
