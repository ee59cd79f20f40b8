"""What is particular to the chats of Gemma 4, LFM2, Kimi and Nemotron Nano v2."""

import json

import pytest
import turns
from constrained import record, small_dummy, validator
from constrained import start as start_engine
from test_turns import start  # noqa: F401
from tokenizer_files import GEMMA_MARKERS
from turns import ANSWER, OFF, ON, THOUGHT, call, message_of, says, tool

HI = says("user", "Hi")
Q = '<|"|>'
TOOLS = [tool(s={"type": "string"}), tool("g")]

# Like Gemma's own, it prints a message's content after its results, and then ends the turn.
GEMMA = (
    "{{ '<|think|>' if enable_thinking }}{{ tools | tojson if tools }}"
    "{% set last = namespace(is_open=false) %}{% for m in messages if m.role != 'tool' %}"
    "{{ '<|turn>' + m.role + '\n' if not last.is_open }}"
    "{{ '<|channel>thought\n' + m.reasoning_content + '\n<channel|>' if m.reasoning_content }}"
    + turns.calls_template("gemma")
    + "{% for r in m.tool_responses %}<|tool_response>{{ r.name }}={{ r.response }}<tool_response|>"
    "{% endfor %}{{ m.content }}{% set last.is_open = m.tool_responses and not m.content %}"
    "{{ '<turn|>' if not last.is_open }}{% endfor %}"
    "{% if not last.is_open %}{{ '<|turn>assistant\n' }}"
    "{% elif enable_thinking %}{{ '<|channel>thought\n' }}{% endif %}"
)


@pytest.fixture
def gemma(start):  # noqa: F811
    return start(GEMMA, special=GEMMA_MARKERS)


def test_gemmas_tool_loop_extends_what_the_model_wrote(gemma):
    calls = f"<|tool_call>call:f{{s:{Q}a{Q}}}<tool_call|><|tool_call>call:g{{}}<tool_call|>"
    replies = [f"<|channel>thought\nHm.\n<channel|>Let me see.{calls}", f"So.\n<channel|>{calls}"]
    messages, order = [HI], {"thinking": ON, "ends": True}
    for reply, thought in zip(replies, ["Hm.", "So."], strict=True):
        message = message_of(gemma.turn(messages, [reply], order, tools=TOOLS))
        assert message["reasoning_content"] == thought
        before = gemma.text(messages, order=order, tools=TOOLS)
        f, g = (c["id"] for c in message["tool_calls"])
        messages += [message, says("tool", "2", tool_call_id=g), says("tool", "1", tool_call_id=f)]
        results = "<|tool_response>g=2<tool_response|><|tool_response>f=1<tool_response|>"
        expected = before + reply + results + "<|channel>thought\n"
        assert gemma.text(messages, order=order, tools=TOOLS) == expected


def test_a_result_without_a_call_is_not_lost(gemma):
    assert "Wet" in gemma.text([HI, says("assistant", "Well"), says("tool", "Wet")], tools=TOOLS)


def test_gemmas_markers_are_special_tokens(gemma, tmp_path):
    added = json.loads((tmp_path / "tokenizer.json").read_text())["added_tokens"]
    ids = {token["content"]: token["id"] for token in added}
    reply = ["<|channel>", "thought\nHm <think>", "<channel|>", "<|tool_call>", "call:f{s:", Q]
    reply += ['a,b:"\\n"}', Q, "}", "<tool_call|>"]
    pieces = [(ids[text], "") if text in ids else text for text in reply]
    assert gemma.parts(pieces, tools=TOOLS) == [(THOUGHT, "Hm <think>"), ("f", {"s": 'a,b:"\\n"}'})]
    quoting = says("assistant", "<|tool_call>", tool_calls=[call({"s": Q})])
    tokens = gemma.turn([HI, quoting, says("tool", Q)], tools=TOOLS)["tokens"]
    assert (tokens.count(ids[Q]), tokens.count(ids["<|tool_call>"])) == (2, 1)


def test_gemmas_notation(gemma):
    def parts(arguments):
        text = f"<|tool_call>call:f{arguments}<tool_call|>"
        return gemma.parts_however_divided(text, ends=True, tools=TOOLS)

    found = parts(f'{{a b :[1,-2.5,None,{{}}], {Q}c:d{Q}:{Q}<|"{Q},"e":"\\n",é:{{1:true}}}}')
    expected = {"a b": [1, -2.5, None, {}], "c:d": '<|"', "e": "\n", "é": {"1": True}}
    assert found == [("f", expected)]
    for doubtful in "{a:word}", "{a:1,a:2}", f"{{a:{Q}open}}", "{a}":
        assert [kind for kind, _ in parts(doubtful)] == [ANSWER]


def test_a_channel_is_continued(gemma):
    for last in (
        says("assistant", "", reasoning_content="Hm,"),
        says("assistant", "<|channel>thought\nHm,"),
    ):
        prompt = gemma.text([HI, last], continue_final_message=True)
        assert prompt.endswith("<|turn>assistant\n<|channel>thought\nHm,")
        turn = gemma.turn([HI, last], [" so.<channel|>Yes"], continue_final_message=True)
        assert message_of(turn) == says("assistant", "Yes", reasoning_content=" so.")


@pytest.fixture(scope="module")
def dummy(gander, tmp_path_factory):
    return small_dummy(gander, tmp_path_factory.mktemp("dummy"), vocabulary=1024)


def test_a_channel_keeps_to_its_budget_and_may_precede_a_grammar(serve, dummy, tmp_path):
    tokenizer = turns.write_tokenizer(tmp_path, special=GEMMA_MARKERS, added=["thought\n", "hm"])
    ids = {t["content"]: t["id"] for t in json.loads(tokenizer.read_text())["added_tokens"]}
    (tmp_path / "chat.jinja").write_text(GEMMA)
    server = serve(dummy, "--tokenizer", tokenizer, "--chat-template", tmp_path / "chat.jinja")
    biases = {ids["<|channel>"]: 100, ids["thought\n"]: 80, ids["hm"]: 60}
    fields = {"logit_bias": biases, "presence_penalty": 50, "max_tokens": 20, "regex": "yes"}
    [choice] = server.chat([HI], enable_thinking=True, thinking_budget=1, **fields)["choices"]
    assert (choice["message"]["reasoning_content"], choice["message"]["content"]) == ("hm", "yes")
    assert ids["<channel|>"] in choice["token_ids"]
    assert ids["<|channel>"] not in server.chat([HI], **fields)["choices"][0]["token_ids"]


def test_gemmas_grammar_sorts_properties_and_repeats_nothing(gander, dummy, gemma):
    unique = {"type": "array", "uniqueItems": True, "items": {"type": ["string", "object"]}}
    schema = record("z", z=unique, B={"const": {"k": "v"}}, a={"type": "object"})
    schema["properties"]["c:d"] = {"type": "null"}
    functions = [{"name": "f", "parameters": schema}]
    rules = {"functions": functions, "format": list(turns.FORMATS).index("gemma")}
    valid = [
        f"a:{{x:1,y:2}},B:{{k:{Q}v{Q}}},{Q}c:d{Q}:null,z:[]",
        f'z:[{Q}"{Q},{Q}{Q},{{a:1}},{{a:2}}]',
    ]
    invalid = ["z:[],a:{}", "a:{x:1,x:2},z:[]", f"z:[{Q}a{Q},{Q}a{Q}]", 'z:["a"]', "z: []"]
    invalid += ["z:[{a:1,b:2},{b:2,a:1}]"]
    texts = [f"<|tool_call>call:f{{{members}}}<tool_call|>" for members in valid + invalid]
    with start_engine(gander, dummy) as engine:
        assert engine.accepted(None, texts, **rules) == texts[: len(valid)]
        urge = {"favoured": list(b"{}[],:a1"), "favour": 4, "single_call": True}
        for reply in engine.replies(None, 20, 120, **rules, **urge):
            [(_, arguments)] = gemma.parts([reply.text], tools=TOOLS)
            validator(schema).validate(arguments)


def test_lfm2s_constrained_calls_may_be_python(gander, dummy, start):  # noqa: F811
    begin, end = "<|tool_call_start|>[", "]<|tool_call_end|>"
    unique = {"type": "array", "uniqueItems": True, "maxItems": 3}
    schema = record("s", s={"type": ["string", "null"], "maxLength": 5}, u=unique, r={"$ref": "#"})
    schemas = {"f": schema, "g": {"type": "object"}, "h": record(e={"enum": ["it's", True]})}
    functions = [{"name": name, "parameters": given} for name, given in schemas.items()]
    rules = {"functions": functions, "format": len(turns.FORMATS)}
    valid = [
        r"""f(s='a\'"'), g(), h(e='it\'s')""",
        """f(s=None, u=[True, 'a', "b"], r={"s": ''})""",
    ]
    valid += ["g(a=1, b={}), h(e=True)", '{"name": "f", "arguments": {"s": null}}']
    invalid = ["f()", "f(s=1)", "g(a=1, a=2)", "f(s='', r=(s=''))", "f(s='', u=[None, null])"]
    invalid += ["""f(s='', u=['a', "a"])""", '{"name": "f", "arguments": {"s": None}}']
    texts = [begin + calls + end for calls in valid + invalid]
    lfm2 = start("{% for m in messages %}{{ m.content }}{% endfor %}", added=[begin[:-1]])
    request = {"tools": [{"type": "function", "function": function} for function in functions]}
    with start_engine(gander, dummy) as engine:
        assert engine.accepted(None, texts, **rules) == texts[: len(valid)]
        for reply in engine.replies(None, 40, 120, favoured=list(b"fg'\\,=["), favour=4, **rules):
            message = message_of(lfm2.turn([HI], [reply.text], tool_choice="required", **request))
            assert message["content"] == ""
            for made in (c["function"] for c in message["tool_calls"]):
                validator(schemas[made["name"]]).validate(json.loads(made["arguments"]))


KIMI_CALLS = turns.calls_template("kimi").replace("functions.{{ call.function.name }}:", "")
KIMI = "{{ tools | tojson }}{% for m in messages %}[{{ m.tool_call_id }}]{{ m.content }}"
KIMI += KIMI_CALLS.replace("loop.index0", "call.id") + "{% endfor %}"


def test_kimis_calls_are_numbered_through_the_conversation(start):  # noqa: F811
    messages = [HI, says("assistant", "", tool_calls=[call({}, "g", "x")])]
    messages += [says("tool", "0", tool_call_id="x")]
    messages += [says("assistant", "", tool_calls=[call({}, "f", "x"), call({}, "g", "y")])]
    messages += [says("tool", "2", tool_call_id="y"), says("tool", "1", tool_call_id="x")]
    printed = start(KIMI).text(messages, tools=TOOLS)
    written = start("{% for m in messages %}{{ m.content }}{% endfor %}", added=turns.KIMI)
    for number, name in enumerate("gfg"):
        opening = f"{turns.KIMI[1]}functions.{name}:{number}{turns.KIMI[2]}{{}}"
        assert opening in printed and opening in written.text(messages, tools=TOOLS)
        assert f"[functions.{name}:{number}]{number}" in printed


def test_nemotron_is_told_not_to_think_in_its_own_way(start):  # noqa: F811
    a = start("{{ '<think></think>' if '/no_think' in messages[0].content else '<think>\n' }}")
    assert a.text([HI], order={"thinking": OFF}) == "<think></think>"
    assert a.text([HI]) == "<think>\n"
