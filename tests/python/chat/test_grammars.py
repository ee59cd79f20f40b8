"""Replies that are constrained by a regular expression, or by a grammar in GBNF."""

import itertools
import random
import re
import unicodedata

import pytest
from constrained import ARGUMENT, UNSUPPORTED, small_dummy, start


@pytest.fixture(scope="module")
def model(gander, tmp_path_factory):
    return small_dummy(gander, tmp_path_factory.mktemp("dummy"))


@pytest.fixture(scope="module")
def engine(gander, model):
    with start(gander, model) as engine:
        yield engine


def texts_of(letters, longest):
    return ["".join(t) for n in range(longest + 1) for t in itertools.product(letters, repeat=n)]


PATTERNS = [
    r"(a|b1)*-?",
    r"(?=.*\d)(?=.*[A-Z])(?!.*--).{3,}",
    r"(?!^[-+.]*$)[+-]?0*\d*\.?\d*",
    r"(?i)a(?-i:b)[^b]?",
    r"(?P<word>\w+)\b.\B-",
    r"(^a$)|(b|^1){2}$",
    r"((?!ab).)*(?<![1-])",
    r"(?x) a {2} | [b1] + # A comment",
    r"\x41\u0062\Z|a{|\Aa",
]


@pytest.mark.parametrize("pattern", PATTERNS)
def test_a_regex_takes_what_python_matches(engine, pattern):
    texts = texts_of("abA1-", 4)
    expected = [text for text in texts if re.fullmatch(pattern, text)]
    assert expected and engine.accepted(None, texts, regex=pattern) == expected
    assert all(re.fullmatch(pattern, r.text) for r in engine.replies(None, 4, 20, regex=pattern))


def random_pattern(chance, depth=0):
    def item():
        if depth < 3 and chance.random() < 0.4:
            opening = chance.choice(["(", "(", "(?=", "(?!"])
            return f"(?:{opening}{random_pattern(chance, depth + 1)}))"
        return chance.choice(["a", "b", ".", "[^a]", "(?:^)", "(?:$)", r"(?:\b)", "(?:(?<=a))"])

    def branch():
        counts = ["", "", "", "*", "+", "?", "{2}", "{2,3}"]
        return "".join(item() + chance.choice(counts) for _ in range(chance.randint(1, 3)))

    return "|".join(branch() for _ in range(chance.randint(1, 2)))


def test_random_lookaround_is_exact(engine):
    chance, texts = random.Random(1), texts_of("ab-", 3)
    for _ in range(150):
        pattern = random_pattern(chance)
        if expected := [text for text in texts if re.fullmatch(pattern, text)]:
            assert engine.accepted(None, texts, regex=pattern) == expected, pattern


def test_unicode_properties_and_cases(engine):
    texts = list("aZéΩж中1٣ _€")
    letters = [c for c in texts if unicodedata.category(c).startswith("L")]
    assert engine.accepted(None, texts, regex=r"\p{L}") == letters
    assert engine.accepted(None, texts, regex=r"[^\P{Letter}]") == letters
    assert engine.accepted(None, texts, regex=r"\P{L}") == texts[len(letters) :]
    assert engine.accepted(None, texts, regex=r"[\p{Script=Greek}\p{Han}\pN]") == list("Ω中1٣")
    assert engine.accepted(None, texts, regex="(?i)[ÉωA]") == list("aéΩ")
    assert not engine.accepted(None, ["k", "K", "\u212a"], regex="(?i)[^k]")


ARITHMETIC = r"""
# Sums, with brackets.
root ::= sum
sum  ::= term (
    [-+] term   # Any number of them.
)*
term ::= [0-9]{1,2} |
         "(" sum ")"
"""

# Each grammar, texts that it takes, and texts that it refuses.
GRAMMARS = [
    (ARITHMETIC, ["7", "(1+(22-3))+4"], ["", "123", "(1", "1+"]),
    (r'root ::= "\x41\u00e9\U0001F986\n\"\\" [^a-c\]] .', ['Aé🦆\n"\\d中'], ['Aé🦆\n"\\]a']),
    ('root ::= "a"{2} "b"{ 1, } "c"{,1} "de"?', ["aab", "aabbcde"], ["ab", "aa", "aabcc", "aabd"]),
    ('root ::= | "a" root "b"', ["", "aabb"], ["aab", "ba"]),
    ('root ::= my-rule_2+? "."\r\nmy-rule_2 ::= "x"*', [".", "xxx."], ["x"]),
]


@pytest.mark.parametrize(("rules", "good", "bad"), GRAMMARS, ids=range(len(GRAMMARS)))
def test_a_grammar_takes_its_texts_and_no_others(engine, rules, good, bad):
    assert engine.accepted(None, good + bad, gbnf=rules) == good
    written = [reply.text for reply in engine.replies(None, 4, 30, gbnf=rules)]
    assert engine.accepted(None, written, gbnf=rules) == written


@pytest.mark.parametrize(
    ("kind", "source", "status", "words"),
    [
        ("gbnf", "", ARGUMENT, 'no rule "root"'),
        ("gbnf", 'root ::= "a"\n  gone', ARGUMENT, 'line 2: the rule "gone" is not defined'),
        ("gbnf", 'root = "a"', ARGUMENT, 'expected "::="'),
        ("gbnf", 'root ::= "a', ARGUMENT, "closing quote"),
        ("gbnf", 'root ::= ("a"', ARGUMENT, 'expected ")"'),
        ("gbnf", 'root ::= "a"{3,2}', ARGUMENT, "a count"),
        ("gbnf", r"root ::= [\d]", ARGUMENT, "an escape"),
        ("gbnf", 'root ::= a\na ::= "x"? a "y" | "z"', ARGUMENT, '"a" can begin with itself'),
        ("gbnf", 'root ::= "a" root', ARGUMENT, "no value satisfies the grammar"),
        ("gbnf", "root ::= <think>", UNSUPPORTED, "angle brackets"),
        ("gbnf", "root ::= " + "(" * 33, UNSUPPORTED, "32 deep"),
        ("gbnf", " " * (2 << 20), UNSUPPORTED, "1 MiB"),
        ("regex", r"(a)\1", UNSUPPORTED, "backreference"),
        ("regex", "(?<=ab)c", UNSUPPORTED, "lookbehind"),
        ("regex", r"\p{Goose}", UNSUPPORTED, "Unicode property"),
        ("regex", "(?=a)b", ARGUMENT, "no value satisfies the regex"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_source_gets_its_reason(engine, kind, source, status, words):
    result = engine.ask(**{kind: source})
    assert result["status"] == status and words in result["error"]


@pytest.mark.parametrize("source", [{"regex": "yes|no"}, {"gbnf": 'root ::= "yes" | "no"'}])
def test_in_a_chat_only_the_answer_is_constrained(engine, source):
    texts = ["yes", "<think>Hm.</think>\n\nno", " yes", "<think>no", "maybe"]
    assert engine.accepted(None, texts, as_reply=True, may_think=True, **source) == texts[:2]


@pytest.mark.parametrize("source", [{"regex": "(?=.*1)[a1]{2,}"}, {"gbnf": ARITHMETIC}])
def test_any_allocation_may_fail(engine, source):
    result = engine.ask(n_replies=1, max_tokens=8, scarce=True, **source)
    assert result["reported"] > 10 and result["wrong"] == 0


def test_run_takes_either(gander, model, tmp_path):
    (tmp_path / "rules").write_text('root ::= [a-c]{3} "!"')
    for option in ("--regex", "[a-c]{3}!"), ("--grammar", tmp_path / "rules"):
        assert re.fullmatch("[a-c]{3}!\n?", gander("run", model, "-p", "Go", *option).stdout)
