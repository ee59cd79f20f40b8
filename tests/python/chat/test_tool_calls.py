"""Thoughts and tool calls, read from replies in every format."""

import json

import jinja2
import pytest
import turns
from turns import ANSWER, CALL, FORMATS, THOUGHT, assistant, call, says, tool

TOOLS = [tool(s={"type": "string"}, n={"type": "integer"}, o={"type": "object"}), tool("g")]
ARGUMENTS = {"s": ' é "7"\n</tool_call> ```\n', "n": -7, "o": {"a": [1.5, None, True]}}
BOTH = [("f", ARGUMENTS), ("g", {})]


def written(format, calls):
    jinja = jinja2.Environment(trim_blocks=True)
    jinja.filters["tojson"] = lambda value: json.dumps(value, ensure_ascii=False)
    listed = [{"function": {"name": name, "arguments": arguments}} for name, arguments in calls]
    return jinja.from_string(turns.calls_template(format)).render(m={"tool_calls": listed})


@pytest.fixture(params=FORMATS)
def format(request):
    return request.param


@pytest.fixture
def speaker(gander, tmp_path, format):
    with assistant(gander, turns.write_tokenizer(tmp_path), turns.tool_template(format)) as a:
        yield a


def only(*formats):
    return pytest.mark.parametrize("format", formats)


def test_calls_are_the_same_however_the_text_is_divided(speaker, format):
    calls = BOTH[: 1 if format == "bare" else 2]
    text = f"<think>\nHm <\n</think>\n\nA {{ * <b>.\u3000\n\n{written(format, calls)}\n"
    expected = [(THOUGHT, "Hm <"), (ANSWER, "A { * <b>."), *calls]
    assert speaker.parts_however_divided(text, tools=TOOLS) == expected


def test_text_after_a_call_stays_after_it(speaker, format):
    text = written(format, BOTH[1:])
    parts = speaker.parts_however_divided(f"A\n{text}\nB\n", tools=TOOLS)
    assert parts == [(ANSWER, "A"), ("g", {}), (ANSWER, "\nB\n")]
    assert speaker.parts_however_divided(f"\n{text}\nB", tools=TOOLS) == [("g", {}), (ANSWER, "B")]


def test_a_call_that_is_cut_off_stays_text(speaker, format):
    text = "Well. " + written(format, BOTH[:1])
    for end in range(1, len(text)):
        as_text, as_call = [(ANSWER, text[:end])], [(ANSWER, "Well."), BOTH[0]]
        allowed = [as_text, as_call] if end > text.rindex("true]}") + 6 else [as_text]
        assert speaker.parts(list(text[:end]), tools=TOOLS) in allowed


def test_a_damaged_call_is_text_or_has_an_object(speaker, format):
    text = written(format, [("f", {"s": "a", "o": {"b": [1]}})])
    for at in range(len(text)):
        for damaged in text[:at] + text[at + 1 :], text[:at] + '"' + text[at:]:
            parts = speaker.parts([damaged], tools=TOOLS)
            assert parts == speaker.parts(list(damaged), tools=TOOLS)
            calls = [arguments for kind, arguments in parts if kind != ANSWER]
            assert [type(c) for c in calls] == [dict] or parts == [(ANSWER, damaged)]


@only("tagged")
@pytest.mark.parametrize(
    "arguments",
    [
        '{"a": NaN}',
        "{'a': 1}",
        '{"a": 01}',
        '{"a": 1,}',
        '{"a": "\n"}',
        '{"a": "\\x"}',
        "[]",
        '"{}"',
        '{"a": ' * 60 + "1" + "}" * 60,
    ],
)
def test_only_a_strict_object_makes_arguments(speaker, format, arguments):
    bad = '<tool_call>{"name": "f", "arguments": ' + arguments + "}</tool_call>"
    parts = speaker.parts_however_divided(bad + written(format, BOTH[1:]), tools=TOOLS)
    assert parts == [(ANSWER, bad), ("g", {})]


@only("tagged", "list")
def test_what_models_vary_is_understood(speaker):
    for text, expected in {
        '{"arguments": {"n": 123456789012345678901}, "name": "f"}': {"n": 123456789012345678901},
        '[ {"name": "f", "parameters": {"name": "g"}} ]</tool_call>': {"name": "g"},
        '{"name": "f"}\n</tool_call>': {},
    }.items():
        assert speaker.parts(["<tool_call>" + text], tools=TOOLS) == [("f", expected)]
    flat = '<tool_call>{"name": "f", "n": 1}</tool_call>'
    assert speaker.parts([flat], tools=TOOLS) == [(ANSWER, flat)]


@only("bare")
def test_bare_json_is_a_call_only_of_a_tool(speaker):
    text = '{"name": "Ada", "parameters": {}}'
    assert speaker.parts_however_divided(text, tools=TOOLS) == [(ANSWER, text)]


@only("parameters")
def test_values_take_their_types_from_the_schema(speaker):
    string, null = {"type": "string"}, {"type": "null"}
    for schema, text, expected in [
        (string, "12", "12"),
        (string, "True", "True"),
        (string, '\n "a" \n', '\n "a" \n'),
        (string, "", ""),
        ({"type": "integer"}, " 12 ", 12),
        ({"type": "integer"}, "twelve", "twelve"),
        ({"type": "number"}, "1e-05", 1e-05),
        ({"type": "boolean"}, "True", True),
        ({"type": "boolean"}, "false", False),
        ({"type": "array"}, '[1, "a"]', [1, "a"]),
        ({"type": ["string", "integer"]}, "12", 12),
        ({"type": ["string", "integer"]}, "1.5", "1.5"),
        ({"anyOf": [string, null]}, "None", None),
        ({"anyOf": [string, null]}, "12", "12"),
        ({"oneOf": [string, {"type": "object"}]}, "{}", {}),
        ({"allOf": [{}, string]}, "12", "12"),
        ({"enum": ["1", "2"]}, "1", "1"),
        ({"const": "1"}, "1", "1"),
        ({"$ref": "#/properties/word"}, "12", "12"),
        ({"$ref": "#/properties/a"}, "12", 12),
        ({}, "12", 12),
        ({}, "12 geese", "12 geese"),
    ]:
        reply = f"<tool_call>\n<function=f>\n<parameter=a>\n{text}\n</parameter>\n</function>"
        [(_, found)] = speaker.parts([reply], tools=[tool(a=schema, word=string)])
        assert repr(found) == repr({"a": expected}), schema


def test_calls_are_read_only_when_tools_may_be_called(speaker, format):
    text = written(format, BOTH[:1]) + "\n"
    for request in {}, {"tools": []}, {"tools": TOOLS, "tool_choice": "none"}:
        assert speaker.parts(list(text), **request) == [(ANSWER, text)]


def test_without_parallel_calls_there_is_one(speaker, format):
    reply = list(written(format, BOTH))
    assert speaker.parts(reply, tools=TOOLS, parallel_tool_calls=False) == BOTH[:1]


def test_a_reply_in_json_is_left_alone(speaker, format):
    text = json.dumps({"a": {"name": "g", "parameters": {}}, "b": "<think>"}, indent=1)
    text = text.replace("<think>", "<think> " + written(format, BOTH[1:]).replace("\n", " "))
    request = {"tools": TOOLS, "response_format": {"type": "json_object"}}
    assert speaker.parts_however_divided(text, **request) == [(ANSWER, text)]
    assert speaker.parts([written(format, BOTH[:1])], **request) == BOTH[:1]


@only("tagged")
def test_deltas_come_before_the_end_and_ids_differ(speaker, format):
    one = written(format, BOTH[1:])
    pieces = ["A <tool_call> is", " a tag.", one, "\n", one, "\n", "The end."]
    turns_ = [speaker.turn([says("user", "Hi")], pieces, tools=TOOLS) for _ in range(2)]
    assert [d[4] for d in turns_[0]["deltas"]] == [1, 2, 3, 3, 5, 5, 7]
    assert len({d[3] for turn in turns_ for d in turn["deltas"] if d[0] == CALL}) == 4


@only("parameters")
def test_a_long_reply_takes_linear_work(speaker):
    """Each would take hours if every piece, or every trigger, made the parser start again."""
    opening = "<tool_call>\n<function=f>\n<parameter=s>\n"
    for pieces in [opening] * 100_000, ["A", *"\n" * 500_000, "B"]:
        assert speaker.parts(pieces, tools=TOOLS) == [(ANSWER, "".join(pieces))]


@pytest.mark.parametrize("format", ["tagged", "fenced", "dsml"])
def test_markers_that_are_special_tokens(gander, tmp_path, format):
    markers = ["<think>", "</think>", "<tool_call>", "</tool_call>", "｜DSML｜", "<|other|>"]
    markers += [turns.BEGIN, turns.END, turns.ONE, turns.SEP, turns.DONE]
    path = turns.write_tokenizer(tmp_path, special=markers)
    ids = {t["content"]: t["id"] for t in json.loads(path.read_text())["added_tokens"]}
    text = "<think>Hm</think>A<|other|>" + written(format, [("f", {"n": 1})])
    for marker in markers:
        text = text.replace(marker, f"\0{marker}\0")
    pieces = [(ids[part], "") if part in ids else part for part in text.split("\0")]
    with assistant(gander, path, turns.tool_template(format)) as a:
        assert a.parts(pieces, tools=TOOLS) == [(THOUGHT, "Hm"), (ANSWER, "A"), ("f", {"n": 1})]


@only("parameters", "list")
def test_every_failed_allocation_is_reported(speaker, format):
    history = [says("system", "S"), says("user", "Hi")]
    history += [says("assistant", None, tool_calls=[call({"n": 1})]), says("tool", "R")]
    request = {"messages": history, "tools": TOOLS[1:]}
    reply = ["<think>Hm</think>A", written(format, BOTH)]
    result = speaker.ask(request, reply, scarce=True, count_only=format != "parameters")
    assert result["reported"] > 100 and result["wrong"] == 0
