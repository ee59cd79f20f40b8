"""What a schema's grammar accepts, what it makes a dummy write, and what it refuses."""

import datetime
import itertools
import json
import random

import pytest
from constrained import (
    ARGUMENT,
    FORMAT,
    UNSUPPORTED,
    record,
    small_dummy,
    start,
    strict_json,
    validator,
)

STRING, INTEGER, NULL = ({"type": name} for name in ("string", "integer", "null"))
PUNCTUATION = list(b'"{}[],:\\u')  # A dummy seldom ends a string unless it is urged to.
ZOD_EMAIL = r"^(?!\.)(?!.*\.\.)([A-Za-z0-9_'+\-\.]*)[A-Za-z0-9_+-]@"
ZOD_EMAIL += r"([A-Za-z0-9][A-Za-z0-9\-]*\.)+[A-Za-z]{2,}$"
DRAFT4, DRAFT7 = (f"http://json-schema.org/draft-0{n}/schema#" for n in (4, 7))


@pytest.fixture(scope="module")
def engine(gander, tmp_path_factory):
    with start(gander, small_dummy(gander, tmp_path_factory.mktemp("dummy"))) as engine:
        yield engine


def ref(name):
    return {"$ref": f"#/$defs/{name}"}


def pet(kind, **more):
    return record("kind", *more, kind={"const": kind, "title": "Kind"}, **more)


TREE = record("n", n=INTEGER, children={"type": "array", "items": {"$ref": "#"}})

# Each schema, and values that it must take.
CASES = [
    (True, [None, "é\n", [1.5, {"": {"a": []}}]]),
    ({"type": "object"}, [{}, {"a": {"a": 1, "b": [{"a": 2}]}, "b": None}]),
    ({"type": ["boolean", "null", "number"]}, [True, None, -0.25, 1e-05, 6.02e23]),
    ({"type": "string", "minLength": 2, "maxLength": 3}, ["ab", "🦆é\t", '\0"\\']),
    ({"enum": ["a", 'q"\x01é', 1, 2.5, None, [1, {"b": True}]]}, ['q"\x01é', [1, {"b": True}]]),
    ({"type": "string", "enum": ["a", "long", 3], "maxLength": 2}, ["a"]),
    ({"const": None}, [None]),
    (record("b", a=STRING, b=INTEGER, c=False, d=True), [{"b": 1}, {"a": "", "b": 1, "d": []}]),
    (record("x", a=NULL) | {"additionalProperties": INTEGER}, [{"x": 1, "": 2, "aa": 3, "é": 4}]),
    ({"additionalProperties": INTEGER, "propertyNames": STRING}, [{"k": 1, "kk": 2}]),
    ({"type": "array", "items": INTEGER, "minItems": 2, "maxItems": 4}, [[1, 2], [1, 2, 3, 4]]),
    ({"prefixItems": [STRING, NULL], "items": False, "minItems": 1}, [["a"], ["a", None]]),
    ({"$schema": DRAFT7, "items": [NULL], "additionalItems": INTEGER}, [[], [None, 1, 2]]),
    ({"type": "array", "maxItems": 0, "uniqueItems": False}, [[]]),
    ({"$schema": DRAFT4, "minimum": 0, "exclusiveMinimum": True, "maximum": 1}, [0.001, 1]),
    (TREE, [{"n": 1, "children": [{"n": 2}, {"n": 3, "children": [{"n": 4}]}]}]),
    (
        {"$defs": {"a/b c": INTEGER}, "allOf": [ref("a~1b%20c")], "maximum": 3, "default": 1},
        [3, -40],
    ),
    (
        {"allOf": [record("a", a=INTEGER), record("b", a={"minimum": 5}, b=NULL)]},
        [{"a": 5, "b": None}],
    ),
    (
        record(a=NULL, b=NULL) | {"anyOf": [{"required": ["a"]}, {"required": ["b"]}]},
        [{"a": None}, {"b": None}, {"a": None, "b": None}],
    ),
    ({"oneOf": [STRING, {"type": "integer", "maximum": 0}, {"enum": [1, 2]}]}, ["", 0, 2]),
    (
        {
            "$defs": {"Cat": pet("cat", lives=INTEGER), "Dog": pet("dog")},
            "oneOf": [ref("Cat"), ref("Dog")],
            "discriminator": {"propertyName": "kind"},
        },
        [{"kind": "cat", "lives": 9}, {"kind": "dog"}],
    ),
    ({"pattern": "^https?://"}, ["http://", "https://a b"]),
    ({"pattern": r"^[a-z\d-]+$", "minLength": 3, "maxLength": 5}, ["a-1", "abcde"]),
    ({"pattern": r'^(?:\W\S|[^\w\s]{2,}?|"\\\x41\u00e9)\.$|^[α-ω]?$'}, ['"\\Aé.', "!!!.", "λ"]),
    ({"pattern": "^(a*)*(b|)+[\u07f0-\U00010400]$"}, ["aabb\u0800", "\U00010400"]),
    ({"format": "date-time"}, ["2024-02-29T23:59:59.125+05:30"]),
    ({"format": "time"}, ["00:00:00Z"]),
    ({"format": "uuid"}, ["123e4567-e89b-12d3-a456-426614174000"]),
    ({"format": "email", "maxLength": 254}, ["ada.l+x@mail.example-1.org"]),
    ({"format": "uri", "minLength": 1, "maxLength": 2083}, ["https://a.org:80/b%20c?d=e#f"]),
    ({"format": "email", "pattern": ZOD_EMAIL}, ["ada@example.org"]),
    ({"format": "ipv4"}, ["192.0.2.255"]),
    ({"format": "ipv6"}, ["2001:db8:0:0:0:0:0:1"]),
    ({"format": "duration"}, ["P1DT2H30M"]),
    ({"type": "string", "format": "password", "x-order": 1}, ["?"]),
]


@pytest.mark.parametrize(("schema", "values"), CASES, ids=range(len(CASES)))
def test_valid_values_are_taken_and_no_others_are_written(engine, schema, values):
    layouts = [{}, {"indent": 2}, {"indent": "\t"}, {"separators": (",", ":")}]
    texts = [json.dumps(v, ensure_ascii=False, **layout) for v in values for layout in layouts]
    assert all(validator(schema).is_valid(value) for value in values)
    assert engine.accepted(schema, texts) == texts
    engine.values(schema, 10, 60)
    engine.values(schema, 20, 150, favoured=PUNCTUATION, favour=3)


def random_schema(chance, depth=0):
    def inner():
        return random_schema(chance, depth + 1)

    def some(**keywords):
        return {name: make() for name, make in keywords.items() if chance.random() < 0.5}

    def few():
        return chance.randrange(4)

    def several():
        return [inner() for _ in range(chance.randint(1, 3))]

    def bound():
        return chance.choice([0, 1, -1, 0.5, -2.25, 10, 99, 1e-9])

    def scalars():
        return chance.sample([None, True, 0, 1, 1.0, 0.5, "", "a", "abc"], 3)

    kinds = [
        lambda: {"type": chance.sample(["null", "boolean", "string", "integer", "number"], 2)},
        lambda: some(type=lambda: "integer", minimum=bound, exclusiveMaximum=bound),
        lambda: some(type=lambda: "string", minLength=few, maxLength=few, enum=scalars),
        lambda: chance.choice([True, False, {"const": 1}, {"enum": scalars()}]),
        lambda: some(type=lambda: "array", items=inner, prefixItems=several, minItems=few),
        lambda: some(items=lambda: {"$ref": "#"}, maxItems=few),
        lambda: some(
            type=lambda: "object",
            properties=lambda: {name: inner() for name in chance.sample(["", "a", "ab", '"'], 2)},
            required=lambda: chance.sample(["", "a", "b"], 1),
            additionalProperties=inner,
        ),
        lambda: {chance.choice(["allOf", "anyOf", "oneOf"]): several()},
    ]
    schema = chance.choice(kinds[4:] if depth == 0 else kinds if depth < 3 else kinds[:4])()
    return schema | kinds[-1]() if depth == 0 and chance.random() < 0.3 else schema


def test_random_schemas_are_obeyed(engine):
    chance, n_obeyed = random.Random(1), 0
    for _ in range(400):
        schema = random_schema(chance)
        if error := engine.ask(schema).get("error"):
            assert "no value satisfies" in error
        else:
            engine.values(schema, 4, 100, favoured=PUNCTUATION, favour=3)
            n_obeyed += 1
    assert n_obeyed > 250


def test_bounds_on_numbers_are_exact(engine):
    bounds = [-(2**53) - 1, -100, -9.5, -0.1, 0, 1e-7, 0.3, 1, 19, 109.25, 2**63 - 1025, 1e300]
    near = {int(b) + d for b in bounds[:-2] for d in range(-2, 3)} | {-99, 10, 20, 99, 100}
    integers = [str(n) for n in sorted(near)]
    fractions = "-9.51 -9.5 -0.11 -0.1 -0.09 0.0 0.0000001 0.29 0.3 0.30 0.99 1.0 109.25 109.3"
    names = itertools.product(["minimum", "exclusiveMinimum"], ["maximum", "exclusiveMaximum"])
    for (low, high), keywords in itertools.product(itertools.combinations(bounds, 2), names):
        for kind, texts in ("integer", integers), ("number", integers[5:] + fractions.split()):
            schema = {"type": kind, **dict(zip(keywords, (low, high), strict=True))}
            valid = [text for text in texts if validator(schema).is_valid(json.loads(text))]
            if valid:
                assert engine.accepted(schema, [*texts, "01", "1.", "-", "+1"]) == valid, schema


def test_numbers_stay_in_bounds_once_rounded(engine):
    below_one = {"exclusiveMinimum": 0, "exclusiveMaximum": 1}
    assert not engine.accepted(below_one, ["0." + "9" * 17, "0." + "0" * 20])
    assert not engine.accepted({"type": "number"}, ["1e309", "9" * 19 + "e290", "9" * 400])
    assert engine.accepted(INTEGER, [str(2**63 - 1), str(2**63)]) == [str(2**63 - 1)]


def test_dates_are_those_of_the_calendar(engine):
    years = 1900, 2000, 2023, 2024
    days = [f'"{y}-{m:02}-{d:02}"' for y in years for m in range(14) for d in range(33)]
    first = [datetime.date(year, 1, 1) for year in years]
    real = [day + datetime.timedelta(n) for day in first for n in range(366)]
    expected = {f'"{day}"' for day in real if day.year in years}
    assert set(engine.accepted({"format": "date"}, days)) == expected


def test_json_is_strict(engine):
    escapes = [r'"\ud83e\uDD86\u00e9\/\b"', '{"a": 1, "b": {"a": 2}, "c": {"a": 3}}']
    wrong = [r'"\ud83e"', r'"\udd86"', r'"\x"', '"\n"', "[1,]", "NaN", "[  1]", "[\n\n1]", "1 "]
    wrong += ['{"a": 1, "b": {"c": 2}, "a": 3}', r'{"a": 1, "\u0061": 2}', "[\n" + " " * 200 + "1]"]
    assert engine.accepted(True, escapes + wrong) == escapes
    open_record = record(ab=NULL) | {"additionalProperties": INTEGER}
    assert engine.accepted(open_record, ['{"ab": 1}', '{"a": 1}']) == ['{"a": 1}']


def test_nullable_adds_null(engine):
    assert engine.accepted(STRING | {"nullable": True}, ["null", '""', "1"]) == ["null", '""']
    assert not engine.accepted(STRING | {"nullable": True, "$schema": DRAFT7}, ["null"])


def test_branches_that_look_alike_do_not_multiply(engine):
    branches = [record("in", name, **{"in": {"$ref": "#"}, name: NULL}) for name in "abc"]
    text = '{"in": ' * 200 + "null" + ', "b": null}' * 200
    assert engine.accepted({"anyOf": [*branches, NULL]}, [text, text + "}"]) == [text]


def test_long_texts_and_wide_schemas_fit(engine):
    texts = [json.dumps([["x" * n]]) for n in (20000, 20001)]
    assert engine.accepted({"items": {"items": {"maxLength": 20000}}}, texts) == texts[:1]
    wide = record(**{f"p{n}": {"type": "integer", "minimum": n} for n in range(1000)})
    wide["properties"]["e"] = {"oneOf": [{"const": n} for n in range(300)]}
    wide["properties"]["f"] = {"enum": [f"v{n}" for n in range(20000)]}
    text = '{"p7": 7, "p999": 1000, "e": 299, "f": "v19999"}'
    assert validator(wide).is_valid(strict_json(text)) and engine.accepted(wide, [text])


@pytest.mark.parametrize("keyword", ["$dynamicRef", "$recursiveRef"])
def test_dynamic_references_are_refused_by_name(engine, keyword):
    result = engine.ask({"$defs": {"A": {"items": {keyword: True}}}, **record(a=ref("A"))})
    assert result["status"] == UNSUPPORTED
    assert f'at #/$defs/A/items: the keyword "{keyword}"' in result["error"]


TWO_WAYS = {"anyOf": [{"minimum": 1}, {"maximum": 9}]}


@pytest.mark.parametrize(
    ("schema", "status", "words"),
    [
        ("{", FORMAT, "invalid JSON"),
        ("[]", ARGUMENT, "must be an object"),
        (" " * (5 << 20), UNSUPPORTED, "4 MiB"),
        ({"type": "text"}, ARGUMENT, '"type" must be'),
        (record(a={"minItems": -1}), ARGUMENT, '#/properties/a: "minItems" must be'),
        (record(a=None), ARGUMENT, '"properties" must be'),
        ('{"minimum": NaN}', ARGUMENT, '"minimum" must be'),
        (ref("gone"), ARGUMENT, "#/$defs/gone"),
        ({"$ref": "other.json"}, UNSUPPORTED, "another document"),
        ({"anyOf": [{"$ref": "#"}, NULL]}, UNSUPPORTED, "circle"),
        ({"oneOf": [INTEGER, INTEGER]}, ARGUMENT, "no value"),
        ({"not": {"$ref": "#"}}, ARGUMENT, "no value"),
        ({"multipleOf": 0}, ARGUMENT, '"multipleOf" must be'),
        ({"pattern": r"(a)\1"}, UNSUPPORTED, "backreference"),
        ({"pattern": "[a"}, UNSUPPORTED, "unfinished"),
        ({"pattern": "(" * 999}, UNSUPPORTED, "deep"),
        ({"enum": ["a"], "pattern": "b"}, ARGUMENT, "no value"),
        ({"allOf": [TWO_WAYS] * 30}, UNSUPPORTED, "too many combinations"),
        (False, ARGUMENT, "no value"),
        ({"enum": []}, ARGUMENT, "no value"),
        ({"const": 10**30}, ARGUMENT, "no value"),
        ({"type": "integer", "minimum": 0.2, "maximum": 0.8}, ARGUMENT, "no value"),
        ({"pattern": "^ab$", "minLength": 3}, ARGUMENT, "no value"),
        ({"type": "array", "minItems": 10**12}, ARGUMENT, "no value"),
        (record("a", a={"$ref": "#"}), ARGUMENT, "no value"),
        (record("a") | {"additionalProperties": False}, ARGUMENT, "no value"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_schema_gets_its_reason(engine, schema, status, words):
    result = engine.ask(schema)
    assert result["status"] == status and words in result["error"]


def test_a_pattern_cannot_take_unbounded_time(engine):
    result = engine.ask({"pattern": "^(((a?){999}){999}){999}$"}, n_replies=1, max_tokens=20)
    assert "too many ways" in result["error"]


def test_any_allocation_may_fail(engine):
    parts = {"p": {"pattern": "^[a-c]+$"}, "n": {"minimum": 1}, "o": {"oneOf": [NULL, ref("S")]}}
    schema = record("p", "o", **parts) | {"$defs": {"S": STRING}, "additionalProperties": True}
    result = engine.ask(schema, n_replies=1, max_tokens=24, scarce=True)
    assert result["reported"] > 100 and result["wrong"] == 0
