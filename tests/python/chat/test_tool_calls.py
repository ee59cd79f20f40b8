"""Thoughts and tool calls, read from replies in every format."""

import json

import jinja2
import pytest
import turns
from turns import (
    ANSWER,
    BROKEN,
    CALL,
    FORMATS,
    THOUGHT,
    assistant,
    call,
    says,
    tool,
)
from turns import ARGUMENTS as MORE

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
    last = text.rindex("}") - 1 if format == "gemma" else text.rindex("true]}") + 6
    for end in range(1, len(text)):
        as_text, as_call = [(ANSWER, text[:end])], [(ANSWER, "Well."), BOTH[0]]
        allowed = [as_text, as_call] if end > last else [as_text]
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
        "{a: 1}",
        '{"a": 01}',
        '{"a": (1)}',
        '{"a": 1, "b": {"a": 2}, "\\u0061": 3}',
        '{"a": [{"b": 1, "b": 2}]}',
        """'{"a": 1, "a": 2}'""",
        '{"a", "b"}',
        '{"a": 1__0}',
        '{"a": "C:\\new\\data"}',
        '{"a": {"b": 1, "c": 2',
        '{"a": 1}, "n": 2',
        '{"a": "\\x"}',
        "[]",
        '"[]"',
        '{"a": ' * 60 + "1" + "}" * 60,
    ],
)
def test_arguments_that_are_in_doubt_make_no_call(speaker, format, arguments):
    bad = '<tool_call>{"name": "f", "arguments": ' + arguments + "}</tool_call>"
    parts = speaker.parts_however_divided(bad + written(format, BOTH[1:]), tools=TOOLS)
    assert parts == [(ANSWER, bad), ("g", {})]


@only("tagged", "list")
def test_what_models_vary_is_understood(speaker):
    for text, expected in {
        '{"arguments": {"n": 123456789012345678901}, "name": "f"}': {"n": 123456789012345678901},
        '[ {"name": "f", "parameters": {"name": "g"}} ]</tool_call>': {"name": "g"},
        '{"name": "f", "arguments": {"a": [{"a": {1_0}}, {"a": 2}]}}': {
            "a": [{"a": [10]}, {"a": 2}]
        },
        '{"name": "f"}\n</tool_call>': {},
        '{"name": "f", "arguments": null}': {},
        '{"name": "f", "arguments": ""}': {},
        '{"name": "f", "arguments": {"n": 1}\n</tool_call>': {"n": 1},
        '{"name": "f", "arguments": {"n": 1}}}\n</tool_call>': {"n": 1},
        '{"name": "f", "arguments": {"s": "a\n\\d", "n": 1,},}': {"s": "a\n\\d", "n": 1},
        "\n<function=f>\n<parameter=n>\n1\n</parameter>\n</function>": {"n": 1},
    }.items():
        assert speaker.parts(["<tool_call>" + text], tools=TOOLS) == [("f", expected)]
    flat = '<tool_call>{"name": "f", "n": 1}</tool_call>'
    assert speaker.parts([flat], tools=TOOLS) == [(ANSWER, flat)]


@only("bare")
def test_bare_json_is_a_call_only_of_a_tool(speaker):
    text = '{"name": "Ada", "parameters": {}}'
    assert speaker.parts_however_divided(text, tools=TOOLS) == [(ANSWER, text)]


@only("parameters")
def test_a_namespace_may_be_left_out_if_one_tool_is_meant(speaker):
    tools = [tool("files__f", s={"type": "string"}), tool("a__g"), tool("b__g")]
    text = written("parameters", [("f", {"s": "12"}), ("g", {})])
    assert speaker.parts_however_divided(text, tools=tools) == [
        ("files__f", {"s": "12"}),
        ("g", {}),
    ]


@only("parameters")
def test_an_object_is_read_or_makes_no_call(speaker):
    def parts(value):
        text = written("parameters", [('"f"', {'"o"': value})])
        return speaker.parts_however_divided(text, tools=TOOLS)

    python = "{1: '''it's\n''', 'b': TRUE, '': \"\"\"a\"b\"\"\"}"
    assert parts(python) == [("f", {"o": {"1": "it's\n", "b": True, "": 'a"b'}})]
    for value in '{"a": 1', "{a: 1}", "{'a', 'b'}":
        assert [kind for kind, _ in parts(value)] == [ANSWER]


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
        ({}, "(1, 2)", "(1, 2)"),
        (string, "['a']", "['a']"),
        ({"type": "array"}, "['a', (True, None,), \"it's\"]", ["a", [True, None], "it's"]),
        ({"type": "object"}, "{'a': 'True \\x41'}", {"a": "True A"}),
        ({"type": "array"}, '"[1]"', [1]),
        ({"type": "array"}, "", []),
        ({"type": "array"}, "{'a', 'b'}", ["a", "b"]),
        ({"type": "array"}, "[1_000, -2_0.5, {(1, 2)}]", [1000, -20.5, [[1, 2]]]),
        ({"type": ["string", "integer"]}, "2024_01", "2024_01"),
        ({"type": ["string", "array"]}, "{1}", "{1}"),
        ({"type": ["integer", "null"]}, "", None),
    ]:
        reply = f"<tool_call>\n<function=f>\n<parameter=a>\n{text}\n</parameter>\n</function>"
        [(_, found)] = speaker.parts([reply], tools=[tool(a=schema, word=string)])
        assert repr(found) == repr({"a": expected}), schema


@only("parameters", "glm")
def test_types_come_through_patterns_and_ids(speaker, format):
    given = tool(a={"$ref": "word.json"}, b={"$ref": "#word"}, id_a={"description": "An id."})
    given["function"]["parameters"] |= {
        "$id": "https://example.com/f.json",
        "$defs": {
            "A": {"$id": "word.json", "type": "string"},
            "B": {"$anchor": "word", "enum": ["1"]},
        },
        "patternProperties": {"^id_": {"type": "string"}, "(": {"type": "null"}},
        "additionalProperties": {"type": "integer"},
    }
    calls = [("f", {"a": "123", "b": "1", "id_a": "123", "id_b": "true", "n": 123})]
    assert speaker.parts([written(format, calls)], tools=[given]) == calls


@only("tagged", "parameters")
def test_a_strict_call_that_no_grammar_held_must_still_fit(speaker, format):
    strict = tool(n={"type": "integer", "maximum": 5})
    strict["function"]["strict"] = True
    good, bad = (written(format, [("f", {"n": n})]).removeprefix("<tool_call>") for n in (5, 6))
    assert speaker.parts_however_divided(good, tools=[strict]) == [("f", {"n": 5})]
    assert speaker.parts_however_divided(bad, tools=[strict]) == [(ANSWER, bad)]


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
    """Each would take very long if every piece, or every trigger, made the parser start again."""
    opening = "<tool_call>\n<function=f>\n<parameter=s>\n"
    for pieces in [opening] * 30_000, ["A", *"\n" * 200_000, "B"]:
        assert speaker.parts(pieces, tools=TOOLS) == [(ANSWER, "".join(pieces))]


TAGGED = ("parameters", "dsml", "glm", "glm_lines")
JSON = [format for format in FORMATS if format not in (*TAGGED, "gemma")]
SIMPLE = [("f", {"s": "milk", "n": 2})]
VALUE_CLOSINGS = ("</parameter>\n", "</｜DSML｜parameter>", "</arg_value>")
OPENINGS = ("<tool_call>", turns.BEGIN, turns.ONE, "<｜DSML｜function_calls>", "**Tool Call:**")
OPENINGS += ("<TOOLCALL>", *turns.KIMI[:2], "<|tool_call>")
CLOSINGS = ("</tool_call>", "</function>", turns.END, turns.DONE, "\n```\0")
CLOSINGS += ("</｜DSML｜invoke>", "</｜DSML｜function_calls>")
CLOSINGS += ("</TOOLCALL>", *turns.KIMI[3:], "<tool_call|>")


def without(text, *tags):
    text += "\0"
    for tag in tags:
        text = text.replace(tag, "")
    return text.removesuffix("\0")


def test_tags_may_be_dropped(speaker, format):
    text = written(format, SIMPLE)
    variants = {without(text, tag) for tag in (*OPENINGS, *CLOSINGS, *VALUE_CLOSINGS)}
    variants |= {without(text, *OPENINGS), without(text, *CLOSINGS)}
    variants |= {text.replace(tag, "", 1) for tag in VALUE_CLOSINGS}
    for variant in variants:
        parts = speaker.parts_however_divided("So.\n" + variant, ends=True, tools=TOOLS)
        assert parts == [(ANSWER, "So."), *SIMPLE], variant


@only(*(format for format in FORMATS if format != "bare"))
def test_calls_that_lack_their_closing_tags_stay_apart(speaker, format):
    text = without(written(format, SIMPLE * 2), *CLOSINGS)
    assert speaker.parts_however_divided(text, ends=True, tools=TOOLS) == SIMPLE * 2


@only("tagged", "parameters", "glm")
def test_an_example_is_no_call(speaker, format):
    bare = without(written(format, SIMPLE), "<tool_call>", "</tool_call>").strip()
    unknown = without(written(format, [("h", {"n": 1})]), "<tool_call>").strip()
    for text in f"Like so:\n```\n{bare}\n```", unknown, "Write <function=f> or <tool_call> first.":
        assert speaker.parts_however_divided(text, ends=True, tools=TOOLS) == [(ANSWER, text)]


@only(*JSON)
def test_arguments_may_be_python_or_a_string(speaker, format):
    arguments = {"s": 'it\'s "é🦆"\n', "o": {"a": [True, None]}}
    text, strict = written(format, [("f", arguments)]), json.dumps(arguments, ensure_ascii=False)
    for spelling in repr(arguments), json.dumps(json.dumps(arguments)), json.dumps(repr(arguments)):
        parts = speaker.parts_however_divided(text.replace(strict, spelling), tools=TOOLS)
        assert parts == [("f", arguments)]


@only(*TAGGED)
def test_a_value_may_be_empty_or_hold_tags(speaker, format):
    one = written(format, [("g", {"x": "1"})])
    tags = [tag.strip() for tag in (*VALUE_CLOSINGS, *CLOSINGS[:2], "<tool_call>", "</think>")]
    tags += ["<parameter=x>", "<function=f>", "<arg_key>", one, one[one.index("1") :]]
    for value in ["", *(f"a{gap}{tag}{gap}b" for tag in tags for gap in " \n"), *tags[:-1]]:
        for arguments in {"s": value, "n": 2}, {"n": 2, "s": value}:
            text = written(format, [("f", arguments)])
            for pieces in [text], list(text):
                parts = speaker.parts(pieces, ends=True, streams=True, tools=TOOLS)
                assert parts == [("f", arguments)], text
    no_number = written(format, [("f", {"n": "", "s": "a"})]).replace('"true"', '"false"', 1)
    assert speaker.parts([no_number], tools=TOOLS) == [("f", {"s": "a"})]


@only("parameters")
def test_values_that_are_in_doubt_make_no_call(speaker, format):
    text = written(format, SIMPLE)
    for damaged in [
        text.replace("<parameter=n>", '<parameter name="n">'),
        text.replace("<parameter=n>", "and <parameter=n>"),
        text.replace("<parameter=n>", "<parameter=s>"),
        text[: text.index("lk")],
    ]:
        assert speaker.parts_however_divided(damaged, ends=True, tools=TOOLS) == [(ANSWER, damaged)]


def test_a_thought_may_end_in_calls(speaker, format):
    calls = written(format, SIMPLE)
    text = f"<think>Hm.\n\n{calls}\n"
    parts = speaker.parts_however_divided(text, ends=True, tools=TOOLS)
    assert parts == [(THOUGHT, "Hm."), *SIMPLE]
    draft = (THOUGHT, f"Hm.\n\n{calls}")
    assert speaker.parts(list(text), tools=TOOLS) == [draft]
    assert speaker.parts(list(text + "</think>No"), True, tools=TOOLS) == [draft, (ANSWER, "No")]
    assert speaker.parts(list(text + "No"), True, tools=TOOLS) == [(THOUGHT, draft[1] + "\nNo")]


def test_arguments_are_streamed_and_closed_last(speaker, format):
    text = written(format, [("f", {"s": "one two three", "n": 2})])

    def deltas(text, ends):
        order = {"streams": True, "ends": ends}
        return speaker.turn([says("user", "Hi")], list(text), order, tools=TOOLS)["deltas"]

    whole = deltas(text, True)
    early = "".join(d[1][:-1] for d in whole if d[0] == MORE and d[4] <= text.index(" three"))
    assert early == ('{"n":2,"s":"one two' if format == "gemma" else '{"s": "one two')
    assert len({d[3] for d in whole}) == 1
    cut = text[: text.index(" three")]
    kinds = [d[0] for d in deltas(cut, False)]
    assert kinds[0] == CALL and kinds[-2:] == [BROKEN, ANSWER]


def test_calls_may_be_written_in_python(gander, tmp_path):
    begin, end = "<|tool_call_start|>", "<|tool_call_end|>"
    template = "{% for m in messages %}{{ m.content }}{% for c in m.tool_calls or [] %}"
    template += begin + "[{{ c.function.name }}()]" + end + "{% endfor %}{% endfor %}"
    calls = """[f(s='a)', n=-7, o={"a": [None]}), g()]"""
    expected = [("f", {"s": "a)", "n": -7, "o": {"a": [None]}}), ("g", {})]
    listed = json.dumps([{"name": name, "arguments": given} for name, given in expected])
    with assistant(gander, turns.write_tokenizer(tmp_path), template) as a:
        for text in begin + calls + end, begin + calls, calls, begin + listed + end:
            assert a.parts_however_divided(text, ends=True, tools=TOOLS) == expected
        for text in begin + "[f(1)]" + end, begin + "[f(n=1, n=2)]" + end, "[f(n=1)] is a list":
            assert a.parts_however_divided(text, ends=True, tools=TOOLS) == [(ANSWER, text)]


def test_a_marker_waits_for_text_that_is_held_back(gander, tmp_path):
    path = turns.write_tokenizer(tmp_path, special=["<think>", "</think>"])
    spec = json.loads(path.read_text())
    ids = spec["model"]["vocab"] | {t["content"]: t["id"] for t in spec["added_tokens"]}
    pieces = [("<think>", ""), ("a", "a"), ("S", ""), ("</think>", ""), ("b", "Sb")]
    with assistant(gander, path, turns.tool_template()) as a:
        parts = a.parts([(ids[token], text) for token, text in pieces])
    assert parts == [(THOUGHT, "aS"), (ANSWER, "b")]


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
