"""A strict tool's schema holds even where the model is free not to call it."""

import json
import re

import pytest
import turns
from constrained import record, small_dummy, validator
from turns import says

SCHEMA = record("s", "n", s={"enum": ["a", "b"]}, n={"enum": [1, 2]})
TRIGGERS = {
    "tagged": "<tool_call>",
    "parameters": "<tool_call>",
    "plain": turns.BEGIN,
    "gemma": "<|tool_call>",
    "markdown": "**Tool Call:**",
    "bare": '{"name": "f"',
}


def function(name, parameters, strict=True):
    definition = {"name": name, "parameters": parameters, "strict": strict}
    return {"type": "function", "function": definition}


@pytest.fixture(scope="module")
def dummy(gander, tmp_path_factory):
    return small_dummy(gander, tmp_path_factory.mktemp("strict"), vocabulary=1024)


@pytest.fixture
def start(serve, dummy, tmp_path):
    """Gives a server, and the ids of some texts that are tokens."""

    def start(format, added, *options):
        tokenizer = turns.write_tokenizer(tmp_path, added=added)
        (template := tmp_path / "chat.jinja").write_text(turns.tool_template(format))
        files = ["--tokenizer", tokenizer, "--chat-template", template]
        ids = {t["content"]: t["id"] for t in json.loads(tokenizer.read_text())["added_tokens"]}
        return serve(dummy, *files, "--threads", 1, *options), ids

    return start


def saying(ids, *texts):
    """Fields that make the model say each of these once, as soon as it may."""
    biases = {ids[text]: 100 - 10 * place for place, text in enumerate(texts)}
    return {"logit_bias": biases, "presence_penalty": 1000, "max_tokens": 300, "temperature": 1}


@pytest.mark.parametrize("format", TRIGGERS)
def test_a_call_is_constrained_and_the_text_around_it_is_not(start, format):
    """The model would rather write a token that opens a call and spoils it."""
    texts = ["Well.", TRIGGERS[format] + "?", TRIGGERS[format], "So.", "Never"]
    choices = []
    for options in ["--draft", "ngram", "--draft-tokens", 3], ["--no-draft"]:
        server, ids = start(format, texts, *options)
        fields = saying(ids, *texts) | {"seed": 1, "stop": ["Never"], "parallel_tool_calls": False}
        reply = server.chat([says("user", "Hi")], tools=[function("f", SCHEMA)], **fields)
        choices += reply["choices"]
        message = reply["choices"][0]["message"]
        assert re.fullmatch(r"Well\..?So\.", message["content"])  # A tag's last token may go on.
        [call] = message["tool_calls"]
        validator(SCHEMA).validate(json.loads(call["function"]["arguments"]))
    assert choices[0]["token_ids"] == choices[1]["token_ids"]


def test_json_that_names_no_tool_is_free(start):
    texts = ['{"name": "', "fa", "Never"]
    server, ids = start("bare", texts)
    tools = [function("f", SCHEMA), function("fb", SCHEMA)]
    reply = server.chat([says("user", "Hi")], tools=tools, stop="Never", **saying(ids, *texts))
    assert reply["choices"][0]["message"]["content"] == '{"name": "fa'


def test_only_strict_tools_are_held_and_a_refused_schema_fails_only_a_call(start):
    calls = {name: f"\n<function={name}>\n<parameter=x>\n1\n</parameter>\n" for name in "fgh"}
    end = "</function>\n</tool_call>"
    server, ids = start("parameters", ["<tool_call>", *calls.values(), end, "Never"])
    refused = record(x={"$dynamicRef": "#a"})
    tools = [function("f", SCHEMA), function("g", SCHEMA, strict=False), function("h", refused)]

    def ask(*texts):
        body = {"messages": [says("user", "Hi")], "tools": tools, "stop": "Never"}
        body |= saying(ids, "<tool_call>", *texts, end, "Never")
        return server.request("POST", "/v1/chat/completions", body)

    [call] = ask(calls["f"], calls["g"]).json()["choices"][0]["message"]["tool_calls"]
    assert call["function"] == {"name": "g", "arguments": '{"x": 1}'}
    assert "$dynamicRef" in ask(calls["h"]).json()["error"]["message"]
