"""How a constrained reply ends, and its thought and tool calls in every format."""

import json

import pytest
import turns
from constrained import CONTEXT, EOS, LENGTH, record, small_dummy, start, strict_json, validator
from test_tool_calls import written
from turns import ANSWER, FORMATS, THOUGHT

STRING, INTEGER, NULL = ({"type": name} for name in ("string", "integer", "null"))
PERSON = record("name", "age", name=STRING, age=INTEGER)
SHORTEST_PERSON = '{"name":"","age":0}'
END_OF_TEXT, IM_START = 256, 257


@pytest.fixture(scope="module")
def dummy(gander, tmp_path_factory):
    return small_dummy(gander, tmp_path_factory.mktemp("dummy"), vocabulary=1024)


@pytest.fixture(scope="module")
def engine(gander, dummy):
    with start(gander, dummy) as engine:
        yield engine


def test_a_reply_is_valid_if_any_valid_text_fits(engine):
    for limit in range(len(SHORTEST_PERSON), 50):
        engine.values(PERSON, 3, limit)
    for reply in engine.replies(PERSON, 5, len(SHORTEST_PERSON)):
        assert strict_json(reply.text)["name"] == ""
    (cut,) = engine.replies(PERSON, 1, len(SHORTEST_PERSON) - 1)
    assert (cut.finish, len(cut.pieces)) == (LENGTH, len(SHORTEST_PERSON) - 1)


def test_steering_begins_only_when_it_must(engine):
    (reply,) = engine.replies(STRING, 1, 12, favoured=list(b"x"), favour=50)
    assert (reply.text.lstrip()[:3], len(reply.pieces), reply.finish) == ('"xx', 12, LENGTH)
    for seed, free in enumerate(engine.replies({"type": "array", "items": NULL}, 10, 500)):
        exact = engine.replies({"type": "array", "items": NULL}, seed + 1, len(free.pieces))
        assert exact[seed] == free and free.finish == EOS


def test_steering_stays_within_the_context(gander, dummy):
    with start(gander, dummy, 40) as engine:
        for reply in engine.replies(PERSON, 5, 0, favoured=list(b"x"), favour=50):
            assert (len(reply.pieces), reply.finish) == (39, LENGTH) and strict_json(reply.text)
        assert engine.replies({"minLength": 50}, 1, 0)[0].finish == CONTEXT


def test_a_model_cannot_repeat_a_key(engine):
    schema = {"type": "object", "additionalProperties": NULL}
    for limit in range(40, 60):
        for value in engine.values(schema, 2, limit, favoured=list(b'",:n'), favour=20):
            assert len(value) >= 3


def test_the_end_of_text_comes_only_after_a_whole_value(engine):
    urge = {"favoured": [END_OF_TEXT, IM_START], "favour": 100}
    for reply in engine.replies({"type": "integer", "minimum": 100}, 5, 100, **urge):
        assert len(reply.text.strip()) == 3
        assert (reply.pieces[-1], reply.finish) == ([END_OF_TEXT, ""], EOS)
    for reply in engine.replies({"maxLength": 5}, 5, 100, **urge):
        assert all(token not in urge["favoured"] for token, _ in reply.pieces)
        assert (reply.pieces[-1][1], reply.finish) == ('"', EOS)


def test_a_whole_value_that_would_go_on_too_long_is_ended(engine):
    (reply,) = engine.replies({"enum": [1, 1000]}, 1, 3, favoured=list(b"10"), favour=50)
    assert (reply.pieces, reply.finish) == ([[ord("1"), "1"], [END_OF_TEXT, ""]], LENGTH)


def test_stop_strings_do_not_cut_a_value(engine):
    assert engine.replies(PERSON, 3, 60, stop="a") == engine.replies(PERSON, 3, 60)


def test_the_mask_comes_before_top_k(engine):
    urge = {"favoured": list(b"AB27"), "favour": 50}
    assert set(engine.values({"enum": list(range(10))}, 40, 1, top_k=2, **urge)) == {2, 7}


@pytest.mark.parametrize(
    ("rules", "valid", "invalid"),
    [
        ({}, ["null", "\n\nnull"], ["<think></think>null", ">null"]),
        ({"may_think": True}, ["null", "<think>\n<</é>\n</think>\n\nnull"], ["<think>null"]),
        ({"opens_thought": True}, ["</think>null", "a</th</think>null"], ["</think>a</think>null"]),
        ({"opens_thought": True, "ends_in_tag": True}, ["></think> null"], ["</think>null"]),
        ({"may_think": True, "ends_in_tag": True}, [">\nnull"], ["null", "><think></think>null"]),
    ],
)
def test_a_thought_may_come_first(engine, rules, valid, invalid):
    assert engine.accepted(None, valid + invalid, value=NULL, **rules) == valid


SCHEMAS = {
    "search": record(
        "query",
        "limit",
        query={"type": "string", "minLength": 1, "maxLength": 30},
        limit={"type": "integer", "minimum": 1, "maximum": 50},
        safe={"type": "boolean"},
        after={"anyOf": [{"type": "string", "format": "date"}, NULL]},
    ),
    "put": record(
        "key",
        "either",
        key={"$ref": "#/$defs/Key"},
        either={
            "anyOf": [STRING, {"minimum": 50, "type": "integer"}, {"type": "array", "items": NULL}]
        },
        data={"type": "object"},
    )
    | {"$defs": {"Key": {"enum": ["1", "é", None]}}},
    "ping": record(),
}
FUNCTIONS = [{"name": name, "parameters": schema} for name, schema in SCHEMAS.items()]
TOOLS = [{"type": "function", "function": function} for function in FUNCTIONS]
CALLS = [
    ("search", {"query": 'a "b"\n<c>', "limit": 7, "safe": True, "after": "2024-02-29"}),
    ("put", {"key": "1", "either": [None], "data": {"a": {"b": "c"}}}),
    ("ping", {}),
]
MARKERS = ["<think>", "</think>", "<tool_call>", "</tool_call>", "｜DSML｜"]
MARKERS += [turns.BEGIN, turns.END, turns.ONE, turns.SEP, turns.DONE]
MARKERS += [*turns.KIMI, "<|tool_call>", "<tool_call|>", '<|"|>']


def rules_of(format, **more):
    return {"functions": FUNCTIONS, "format": list(FORMATS).index(format), **more}


@pytest.mark.parametrize("format", FORMATS)
def test_calls_are_taken_as_templates_write_them(engine, format):
    singles = [written(format, [call]) for call in CALLS]
    wrong = [written(format, [call]) for call in [("pong", {}), ("search", {"query": "a"})]]
    texts = [*singles, written(format, CALLS), "null", *wrong]
    assert engine.accepted(None, texts, **rules_of(format)) == texts[: 3 + (format != "bare")]
    either = rules_of(format, value=NULL, single_call=True)
    assert engine.accepted(None, texts, **either) == [*singles, "null"]


@pytest.mark.parametrize("format", FORMATS)
def test_forced_calls_are_read_back_as_valid_arguments(gander, dummy, tmp_path, format):
    tokenizer = turns.write_tokenizer(tmp_path, special=MARKERS)
    spelled = json.loads(tokenizer.read_text())
    markers = [token["id"] for token in spelled["added_tokens"][2:]]
    enders = [spelled["model"]["vocab"][c] for c in '"<}Ċ1[']
    template = turns.tool_template(format, thinks=True)
    with (
        start(gander, dummy, 0, tokenizer) as engine,
        turns.assistant(gander, tokenizer, template) as assistant,
    ):
        rules = rules_of(format, favoured=markers + enders, favour=4)
        replies = engine.replies(None, 40, 250, **rules)
        thoughtful = engine.replies(None, 10, 120, opens_thought=True, **rules)
        names = set()
        for reply in replies + thoughtful:
            thinking = {"enable_thinking": reply in thoughtful}
            parts = assistant.parts(reply.pieces, tools=TOOLS, chat_template_kwargs=thinking)
            calls = [part for part in parts if part[0] != THOUGHT]
            assert calls and ANSWER not in dict(calls), reply.text
            for name, arguments in calls:
                validator(SCHEMAS[name]).validate(arguments)
                names.add(name)
    assert names == set(SCHEMAS)
    assert any(token in markers for reply in thoughtful for token, _ in reply.pieces)


@pytest.mark.parametrize(
    ("format", "tag"),
    [("parameters", "</parameter>"), ("dsml", "</｜DSML｜parameter>"), ("glm", "</arg_value>")],
)
def test_no_value_holds_the_tag_that_ends_it(engine, format, tag):
    def texts(inner):
        values = [{"either": f"a{inner}b"}, {"either": 50, "data": {"k": inner}}]
        return [written(format, [("put", {"key": "1"} | value)]) for value in values]

    rules = rules_of(format, may_think=True)
    fine = [*texts(tag[:-1]), f"<think>{tag}</think>" + written(format, CALLS)]
    assert engine.accepted(None, texts(tag) + fine, **rules) == fine


def test_untyped_text_is_never_a_value_that_the_schema_forbids(engine):
    def call(value):
        return written("parameters", [("put", {"key": "None", "either": value})])

    texts = [call(value) for value in ("50", "text", "[null]", "7", " 7", "[1]")]
    assert engine.accepted(None, texts, **rules_of("parameters")) == texts[:3]
    torn = {"name": "f", "parameters": {"anyOf": [record(a=STRING), record(a=INTEGER)]}}
    error = engine.ask(**rules_of("parameters", functions=[torn]))["error"]
    assert "schema of f" in error and '"a" different types' in error


@pytest.mark.parametrize("form", ["parameters", "tagged"])
def test_a_refused_tool_is_left_out_unless_it_must_be_called(engine, form):
    bad = {"name": "bad", "parameters": record(a={"pattern": r"(a)\1"})}
    good = {"name": "good", "parameters": record(a=NULL, b=NULL) | {"minProperties": 2}}
    for functions in [bad, good], [good, bad]:
        for reply in engine.replies(None, 3, 200, **rules_of(form, functions=functions)):
            assert "good" in reply.text and reply.text.count("None") + reply.text.count("null") > 1
    assert engine.accepted(None, ["null"], **rules_of(form, functions=[bad], value=NULL))
    assert "schema of bad" in engine.ask(**rules_of(form, functions=[bad]))["error"]


def test_any_allocation_may_fail(engine):
    rules = rules_of("parameters", opens_thought=True)
    result = engine.ask(n_replies=1, max_tokens=70, scarce=True, **rules)
    assert result["reported"] > 100 and result["wrong"] == 0


def test_run_takes_a_schema_as_editors_save_it(gander, dummy, tmp_path):
    file = tmp_path / "schema.json"
    command = ["run", dummy, "-p", "A", "-n", 40, "--seed", 1, "--force-close"]
    command += ["--json-schema", file]
    file.write_text(json.dumps(PERSON))
    text = gander(*command).stdout
    validator(PERSON).validate(strict_json(text))
    file.write_text(json.dumps(PERSON, indent="\t") + "\n", "utf-8-sig", newline="\r\n")
    assert gander(*command).stdout == text
    assert "leave out --stop" in gander(*command, "--stop", "}", status=2).stderr
    file.write_text(json.dumps(PERSON), "utf-16")
    assert "as UTF-8" in gander.fails(*command)
    file.write_text('{"$dynamicRef": "#"}')
    assert f'{file}: the schema at #: the keyword "$dynamicRef"' in gander.fails(*command)


def test_smollm_fills_in_a_schema(gander, smollm, tmp_path):
    (tmp_path / "schema.json").write_text(json.dumps(PERSON))
    prompt = 'Bob is 25: {"name": "Bob", "age": 25}\nAlice is 31:'
    command = ["run", smollm, "-p", prompt, "--json-schema", tmp_path / "schema.json", "--json"]
    whole = json.loads(gander(*command, "--temperature", 0).stdout)
    assert strict_json(whole["text"]) == {"name": "Alice", "age": 31}
    plain = json.loads(gander(*command, "--temperature", 0, "--no-draft").stdout)
    assert plain == whole | {"drafted_tokens": 0, "accepted_tokens": 0}
    cut = json.loads(gander(*command, "--temperature", 0, "-n", 9).stdout)
    assert cut["finish"] == "length" and whole["text"].startswith(cut["text"])
    short = json.loads(gander(*command, "--temperature", 0, "-n", 9, "--force-close").stdout)
    assert short["finish"] == "length" and validator(PERSON).is_valid(strict_json(short["text"]))
