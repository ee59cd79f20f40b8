"""Drives tests/c/check_turn.c, and has small templates in the manner of each family."""

import json
import subprocess
from contextlib import contextmanager

import tokenizer_files as files

ON, OFF = 1, 2
THOUGHT, ANSWER, CALL, ARGUMENTS, BROKEN = range(5)
NO_TOKEN = -1

# Of each format: what a message's calls begin with, one call, what is between two, and their end.
JSON_CALL = '{"name": "NAME", "arguments": JSON}'
BEGIN, END = "<｜tool▁calls▁begin｜>", "<｜tool▁calls▁end｜>"
ONE, SEP, DONE = "<｜tool▁call▁begin｜>", "<｜tool▁sep｜>", "<｜tool▁call▁end｜>"
KIMI = ["calls_section_begin", "call_begin", "call_argument_begin", "call_end", "calls_section_end"]
KIMI = [f"<|tool_{name}|>" for name in KIMI]
FORMATS = {
    "tagged": ("", f"<tool_call>\n{JSON_CALL}\n</tool_call>", "\n", ""),
    "parameters": ("", "<tool_call>\n<function=NAME>\nQWEN</function>\n</tool_call>", "\n", ""),
    "fenced": (BEGIN, f"{ONE}function{SEP}NAME\n```json\nJSON\n```{DONE}", "\n", END),
    "plain": (BEGIN, f"{ONE}NAME{SEP}JSON{DONE}", "", END),
    "dsml": (
        "<｜DSML｜function_calls>\n",
        '<｜DSML｜invoke name="NAME">\nTAGS</｜DSML｜invoke>\n',
        "",
        "</｜DSML｜function_calls>",
    ),
    "bare": ("", '{"name": "NAME", "parameters": JSON}', "\n", ""),
    "list": ("<tool_call>[", JSON_CALL, ", ", "]</tool_call>"),
    "markdown": ("", f"**Tool Call:**\n```json\n{JSON_CALL}\n```", "\n", ""),
    "json_fence": ("", f"```json\n{JSON_CALL}\n```", "\n ", ""),
    "glm": ("", "<tool_call>NAMEPAIRS</tool_call>", "", ""),
    "glm_lines": ("", "<tool_call>NAME\nLINES</tool_call>", "\n", ""),
    "nemotron": ("<TOOLCALL>[", JSON_CALL, ", ", "]</TOOLCALL>"),
    "kimi": (
        KIMI[0],
        f"{KIMI[1]}functions.NAME:{{{{ loop.index0 }}}}{KIMI[2]}JSON{KIMI[3]}",
        "",
        KIMI[4],
    ),
    "gemma": ("", "<|tool_call>call:NAME{{ gemma(call.function.arguments) }}<tool_call|>", "", ""),
}
GEMMA_VALUE = """{% macro gemma(v) %}{% if v is string %}<|"|>{{ v }}<|"|>{% elif v is mapping %}"""
GEMMA_VALUE += (
    "{{ '{' }}{% for k, x in v | dictsort %}{{ ',' * (not loop.first) ~ k }}:{{ gemma(x) }}"
)
GEMMA_VALUE += "{% endfor %}}{% elif v is sequence %}[{% for x in v %}{{ ',' * (not loop.first) }}"
GEMMA_VALUE += "{{ gemma(x) }}{% endfor %}]{% else %}{{ v | tojson }}{% endif %}{% endmacro %}"
EACH = "{% for key, value in call.function.arguments.items() %}"
VALUE = "{{ value if value is string else value | tojson }}"
HOLES = {
    "NAME": "{{ call.function.name }}",
    "JSON": "{{ call.function.arguments | tojson }}",
    "QWEN": EACH + "<parameter={{ key }}>\n" + VALUE + "\n</parameter>\n{% endfor %}",
    "PAIRS": EACH + "<arg_key>{{ key }}</arg_key><arg_value>" + VALUE + "</arg_value>{% endfor %}",
    "LINES": EACH
    + "<arg_key>{{ key }}</arg_key>\n<arg_value>"
    + VALUE
    + "</arg_value>\n{% endfor %}",
    "TAGS": EACH
    + '<｜DSML｜parameter name="{{ key }}" string="{{ (value is string) | tojson }}">'
    + VALUE
    + "</｜DSML｜parameter>\n{% endfor %}",
}


def calls_template(format):
    """Jinja for the calls of the message `m`."""
    opening, call, between, closing = FORMATS[format]
    for hole, jinja in HOLES.items():
        call = call.replace(hole, jinja)
    return (
        GEMMA_VALUE * (format == "gemma")
        + "{% if m.tool_calls %}" + opening + "{% for call in m.tool_calls %}" + call
        + "{% if not loop.last %}{{ '" + between + "' }}{% endif %}{% endfor %}"
        + closing + "{% endif %}"
    )  # fmt: skip


def tool_template(format="parameters", thinks=False):
    """With `thinks`, only the replies after the user's last message keep their thoughts."""
    thought = "{% if m.role == 'assistant' and loop.index > last.user %}"
    thought += "<think>\n{{ m.reasoning_content or '' }}\n</think>\n\n{% endif %}"
    opening = "<think>\n{% if enable_thinking is false %}{{ '\n' }}</think>\n\n{% endif %}"
    return (
        "{% set last = namespace(user=0) %}{% for m in messages %}{% if m.role == 'user' %}"
        "{% set last.user = loop.index %}{% endif %}{% endfor %}"
        "{% if tools is not none %}<|im_start|>tools\n{{ tools | tojson }}<|im_end|>\n{% endif %}"
        "{% for m in messages %}<|im_start|>{{ m.role }}\n" + thought * thinks
        + "{{ (m.content or '') | trim }}" + calls_template(format) + "<|im_end|>\n{% endfor %}"
        "<|im_start|>assistant\n" + opening * thinks + "{{ '' }}"
    )  # fmt: skip


def write_tokenizer(folder, added=(), special=()):
    """One whose tokens merge, even across lines."""
    tokenizer = files.byte_level_json("qwen35")
    vocab = tokenizer["model"]["vocab"]
    line = files.spell(b"\n")
    if line + line not in vocab:
        vocab[line + line] = len(vocab)
        tokenizer["model"]["merges"].append([line, line])
    special = ["<|im_start|>", "<|im_end|>", *special]
    tokenizer["added_tokens"] = [
        files.added_token(len(vocab) + i, text, special=text in special)
        for i, text in enumerate([*special, *added])
    ]
    return files.write_json(folder / "tokenizer.json", tokenizer)


def tool(name="f", **properties):
    parameters = {"type": "object", "properties": properties}
    return {"type": "function", "function": {"name": name, "parameters": parameters}}


def call(arguments, name="f", id="a"):
    text = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
    return {"id": id, "type": "function", "function": {"name": name, "arguments": text}}


def says(role, content, **more):
    return {"role": role, "content": content, **more}


def is_json(text):
    try:
        json.loads(text)
    except ValueError:
        return False
    return True


class Assistant:
    def __init__(self, process):
        self.process = process

    def ask(self, request, reply=(), **order):
        """`reply` is a list of texts, or of tokens with their texts."""
        order["request"] = request if isinstance(request, str) else json.dumps(request)
        order["pieces"] = [(NO_TOKEN, p) if isinstance(p, str) else p for p in reply]
        print(json.dumps(order), file=self.process.stdin, flush=True)
        return json.loads(self.process.stdout.readline())

    def turn(self, messages, reply=(), order=None, **request):
        result = self.ask({"messages": messages, **request}, reply, **order or {})
        assert "error" not in result, result["error"]
        return result

    def parts(self, reply, ends=False, streams=False, **request):
        """What the reply adds up to, in order: (THOUGHT or ANSWER, text) and (name, arguments).
        Unless it `ends`, the reply is cut off. Broken calls are left out."""
        order = {"count_only": True, "ends": ends, "streams": streams}
        turn = self.turn([says("user", "Hi")], reply, order, **request)
        parts, n_calls = [], 0
        for kind, text, index, *_ in turn["deltas"]:
            assert len(text) > 1 and text.endswith("\0")
            n_calls += kind == CALL
            assert kind < CALL or index == n_calls - 1
            if kind == CALL:
                parts.append((text[:-1], ""))
            elif kind == BROKEN:
                assert streams and not is_json(parts.pop()[1])
            elif kind == ARGUMENTS or (parts and parts[-1][0] == kind):
                parts[-1] = (parts[-1][0], parts[-1][1] + text[:-1])
            else:
                parts.append((kind, text[:-1]))
        return [(k, t if k in (THOUGHT, ANSWER) else json.loads(t)) for k, t in parts]

    def parts_however_divided(self, text, **request):
        whole = self.parts([text], **request)
        for pieces in [list(text), *([text[:at], text[at:]] for at in range(1, len(text)))]:
            assert self.parts(pieces, streams=True, **request) == whole, pieces
        return whole


def message_of(turn, keeps_thought=True):
    """The reply of a turn, as a client sends it back."""
    deltas = turn["deltas"]

    def joined(kind, index=0):
        return "".join(d[1][:-1] for d in deltas if d[0] == kind and d[2] == index)

    message = says("assistant", joined(ANSWER))
    if keeps_thought and joined(THOUGHT):
        message["reasoning_content"] = joined(THOUGHT)
    if calls := [call(joined(ARGUMENTS, d[2]), d[1][:-1], d[3]) for d in deltas if d[0] == CALL]:
        message["tool_calls"] = calls
    return message


@contextmanager
def assistant(gander, model, template, *options):
    file = model.parent / "template.jinja"
    file.write_text(template)
    command = [gander.path.parent / "tests" / "c" / "check_turn", model, file, *options]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, encoding="utf-8", **pipes) as process:
        yield Assistant(process)
    assert process.returncode == 0
