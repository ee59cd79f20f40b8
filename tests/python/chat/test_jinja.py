"""`gander template` against the jinja2 package, set up as transformers does."""

import json
import random
import time

import jinja2
import pytest
from jinja2.ext import Extension, loopcontrols
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja_cases import EXPRESSIONS, STATEMENTS, VARIABLES


class Generation(Extension):
    tags = frozenset({"generation"})

    def parse(self, parser):
        next(parser.stream)
        return jinja2.nodes.Scope(parser.parse_statements(["name:endgeneration"], drop_needle=True))


def to_json(value, ensure_ascii=False, indent=None, separators=None, sort_keys=False):
    options = dict(indent=indent, separators=separators, sort_keys=sort_keys)
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def refuse(message):
    raise jinja2.TemplateError(message)


JINJA = ImmutableSandboxedEnvironment(
    trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, Generation]
)
JINJA.filters["tojson"] = to_json
JINJA.globals.update(raise_exception=refuse, strftime_now=time.strftime)
DEFAULTS = {"tools": None, "documents": None, "add_generation_prompt": False}


@pytest.fixture
def files(tmp_path):
    def write(source, variables=VARIABLES):
        template, data = tmp_path / "t.jinja", tmp_path / "v.json"
        template.write_bytes(source if isinstance(source, bytes) else source.encode())
        data.write_bytes(
            variables if isinstance(variables, bytes) else json.dumps(variables).encode()
        )
        return "template", template, "-f", data

    return write


@pytest.fixture
def compare(gander, files):
    def check(source):
        try:
            expected = JINJA.from_string(source).render(DEFAULTS | VARIABLES)
        except Exception as cause:
            assert ": line " in gander.fails(*files(source)), cause
            return False
        assert gander.bytes(*files(source)).decode() == expected, source
        return True

    return check


@pytest.mark.filterwarnings("ignore:invalid escape sequence")
@pytest.mark.parametrize("expression", EXPRESSIONS)
def test_expression(compare, expression):
    is_sound = EXPRESSIONS.index(expression) < EXPRESSIONS.index("missing.x")
    assert compare("{{ " + expression + " }}") == is_sound


@pytest.mark.parametrize("source", STATEMENTS, ids=range(len(STATEMENTS)))
def test_statement(compare, source):
    compare(source)


@pytest.mark.parametrize("seed", range(4))
def test_white_space(compare, seed):
    draw = random.Random(seed).choice

    def gap():
        return "".join(draw(["", " ", "\t", "\n", "\n", "x", "\xa0"]) for _ in range(3))

    def tag(opening, inside, closing, last_signs=("", "", "-", "+")):
        return f"{opening}{draw(['', '', '-', '+'])} {inside} {draw(last_signs)}{closing}{gap()}"

    def element():
        raw = tag("{%", "raw", "%}", ("", "-")) + "{{ a }}" + gap() + tag("{%", "endraw", "%}")
        block = tag("{%", "if n", "%}") + tag("{%", "endif", "%}")
        return draw([raw, block, tag("{#", "note", "#}"), tag("{{", "1", "}}", ("", "-"))])

    for _ in range(25):
        assert compare(gap() + "".join(element() for _ in range(12)))


@pytest.mark.parametrize(
    ("source", "words"),
    [
        ("{% macro m() %}{{ m() }}{% endmacro %}{{ m() }}", "recurse without end"),
        ("{% for x in n recursive %}{{ loop(n) }}{% endfor %}", "recurse without end"),
        ("{% set a = namespace() %}{% set a.a = a %}{{ a }}", "recurse without end"),
        ("{% set r = range(99999) %}" + "{% for i in r %}" * 3 + "{% endfor %}" * 3, "without end"),
        ("{% for i in range(99999) %}{{ s * 99 }}{% endfor %}", "makes more than"),
        ("{% set a = [1] %}" + "{% set a = a + a %}" * 64, "needs more than"),
        ("{% set a = [1] %}" + "{% set a = [a, a] %}" * 64 + "{{ a == a }}", "steps"),
        (
            "{% set s = namespace(a=[], b=[]) %}{% for i in range(99999) %}"
            "{% set s.a = [s.a] %}{% set s.b = [s.b, 0] %}{% endfor %}{{ s.a < s.b }}",
            "nests more than",
        ),
        ("{{ [] * 9223372036854775807 }}", "steps"),
        ("{{ " + "(" * 9999 + " }}", "nests more than"),
        ("{{ " + "-" * 9999 + "1 }}", "nests more than"),
        ("{{ 1" + " + 1" * 9999 + " }}", "nests more than"),
        ("{% if n %}" * 9999, "nests more than"),
        ("{{ 2 ** 64 }}", "64 bits"),
        ("a\n\n{{ 1 }}\n{{ 1 +\n missing.x }}", 't.jinja: line 5: "missing" is undefined'),
        ("\n{% for x in n %}\n\n", 'line 2: this block has no "endfor"'),
        ("{% if n %}\n{% endfor %}", 'line 2: expected "endif", but found "endfor"'),
        ("\n{{ raise_exception('Roles must alternate') }}", "line 2: Roles must alternate"),
        ("{{ n | fly }}", 'no filter "fly"'),
        (b"\ncaf\xe9", "line 2: byte 0xe9 is not UTF-8"),
        ("{{ n }}".encode("utf-16"), "UTF-8"),
        ("", "holds no chat template"),
    ],
    ids=lambda value: repr(value[:24]),
)
def test_failures_name_their_cause(gander, files, source, words):
    assert words in gander.fails(*files(source))


@pytest.mark.parametrize(
    ("variables", "words"),
    [(b"[]", "expected an object"), (b'{"a": 1,', "invalid JSON"), (b'{"a": "\xe9"}', "UTF-8")],
)
def test_bad_variables(gander, files, variables, words):
    line = gander.fails(*files("a", variables))
    assert "v.json" in line and words in line


def test_files_from_windows(gander, files):
    mark = b"\xef\xbb\xbf"
    arguments = files(mark + b"{% if a %}\r\n{{ a }}{% endif %}\r\n", mark + b'{\r\n"a": 1}\r\n')
    assert gander.bytes(*arguments) == b"1"


def test_from_json(gander, files):
    source = """{{ ('{"b": [1.0], "a": null}' | from_json).items() | list }}"""
    assert gander(*files(source)).stdout == "[('b', [1.0]), ('a', None)]"


def test_a_text_built_by_addition_is_not_quadratic(gander, files):
    source = """{% set ns = namespace(text='') %}
    {%- for line in lines %}{% set ns.text = ns.text + line + '\n' %}{% endfor %}{{ ns.text }}"""
    lines = [f"{i:0100}" for i in range(20000)]
    assert gander(*files(source, {"lines": lines})).stdout.splitlines() == lines
