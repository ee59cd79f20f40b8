"""Sets, keyed objects, multiples, unions, negation and drafts, as libraries write them."""

import json
import random
from decimal import Decimal

import pytest
from constrained import record, small_dummy, start, validator

STRING, INTEGER, NUMBER, BOOLEAN, NULL = (
    {"type": name} for name in ("string", "integer", "number", "boolean", "null")
)
PUNCTUATION = list(b'"{}[],:')
DRAFT4, DRAFT7 = ({"$schema": f"http://json-schema.org/draft-0{n}/schema#"} for n in (4, 7))


@pytest.fixture(scope="module")
def engine(gander, tmp_path_factory):
    with start(gander, small_dummy(gander, tmp_path_factory.mktemp("dummy"))) as engine:
        yield engine


def set_of(items, **more):
    return {"type": "array", "items": items, "uniqueItems": True, **more}


def table(values, **more):
    return {"type": "object", "additionalProperties": values, **more}


PETS = [record(kind={"const": kind, "default": kind}, name=STRING) for kind in ("cat", "dog")]
TAGGED = {"oneOf": PETS, "discriminator": {"propertyName": "kind"}}
PAIR = record(a=INTEGER, b=INTEGER)

# Each schema, values that it must take, and invalid values that it must not.
CASES = [
    ({"enum": ["a"], "enumNames": ["A"], "javaType": 1}, ["a"], ["A"]),
    (set_of(INTEGER, minItems=3), [[1, 12, 2]], [[1, 2, 1], [1, 2]]),
    (set_of({"enum": ["a", "ab", 1]}), [[], ["ab", 1, "a"]], [["a", "a"]]),
    (set_of(BOOLEAN, minItems=2), [[True, False]], [[True, True]]),
    (set_of(set_of(BOOLEAN), minItems=4), [[[], [True], [False], [True, False]]], [[[]] * 4]),
    (set_of(record("a", a=BOOLEAN)), [[{"a": True}, {"a": False}]], [[{"a": True}] * 2]),
    (
        set_of({"anyOf": [set_of(NULL), {"type": "array", "items": BOOLEAN}]}),
        [[[True, True], [None]]],
        [[[True], [True]], [[None, None]]],
    ),
    (table(NULL, propertyNames={"enum": ["a", "b"]}), [{"b": None, "a": None}], [{"c": None}]),
    (table(NULL, propertyNames={"pattern": "^[ab]$"}, minProperties=2), [], [{"a": None}]),
    (table(INTEGER, propertyNames={"maxLength": 1}, maxProperties=1), [{"é": 1}], [{"ab": 1}]),
    (PAIR | {"minProperties": 1, "maxProperties": 1}, [{"a": 1}, {"b": 1}], [{}, {"a": 1, "b": 1}]),
    (
        PAIR | {"patternProperties": {"^a": {"minimum": 5}, "z$": {"maximum": 6}}},
        [{"a": 5, "ax": 9, "az": 6, "z": 0}],
        [{"a": 4}, {"az": 7}, {"az": 4}],
    ),
    (INTEGER | {"multipleOf": 7, "minimum": -14}, [-14, 0, 7 * 10**12], [-21, 1, 7.5]),
    (NUMBER | {"multipleOf": 0.25, "exclusiveMaximum": 1}, [-1000.75, 0.5], [1, 0.3]),
    ({"allOf": [{"multipleOf": 4}, {"multipleOf": 6}]}, [12, 36], [4, 6]),
    (TAGGED, [{"kind": "cat"}, {"kind": "dog", "name": ""}], [{}, {"name": ""}]),
    ({"oneOf": [INTEGER, NUMBER]}, [0.5, -3.25], [1, 1.0]),
    (
        PAIR | {"oneOf": [{"required": ["a"]}, {"required": ["b"]}]},
        [{"a": 1}, {"b": 1}],
        [{}, {"a": 1, "b": 1}],
    ),
    ({"oneOf": [STRING | {"pattern": "a"}, STRING | {"pattern": "b"}]}, ["a", "xb"], ["ab", ""]),
    ({"not": {"enum": ["a", 0, True, None]}}, ["", "ab", -1, 0.5, False], ["a", 0, True, None]),
    (
        PAIR | {"if": record("a", a={"const": 1}), "then": {"required": ["b"]}, "else": False},
        [{"a": 1, "b": 2}],
        [{"a": 1}, {"a": 2, "b": 2}],
    ),
    (
        PAIR | {"if": record("a", a={"minimum": 1}), "then": {"required": ["b"]}},
        [{}, {"a": 0}, {"a": 1, "b": 2}],
        [{"a": 1}],
    ),
    (PAIR | {"dependentRequired": {"a": ["b"]}}, [{}, {"b": 1}, {"a": 1, "b": 1}], [{"a": 1}]),
    (DRAFT4 | PAIR | {"dependencies": {"b": record(a={"maximum": 0})}}, [{"a": 1}, {"b": 1}], []),
    ({"contains": NULL, "maxContains": 1}, [[None, 1]], [[], [None, None]]),
    ({"allOf": [{"contains": NULL}, {"contains": STRING}]}, [[None, ""]], [[None], [""]]),
    ({"allOf": [PAIR], "unevaluatedProperties": NULL}, [{"a": 1, "c": None}], [{"c": 1}]),
    ({"enum": ["a", "b", {"x": 1}, {}], "pattern": "b", "required": ["x"]}, ["b", {"x": 1}], ["a"]),
    ({"allOf": [{"pattern": "a"}, {"pattern": "b"}], "maxLength": 2}, ["ba"], ["a", "abc"]),
    ({"format": "email", "pattern": "org$", "maxLength": 9}, ["a@b.org"], ["org", "a@b.com"]),
    ({"format": "ipv6"}, ["::1", "2001:db8::1"], [":::"]),
    (
        DRAFT4
        | {
            "id": "http://example.org/a/root.json",
            "items": [{"$ref": "#name"}, {"$ref": "../b/inner.json"}],
            "definitions": {
                "name": {"id": "#name"} | STRING,
                "n": NULL,
                "inner": {
                    "id": "/b/inner.json",
                    "allOf": [{"$ref": "#/definitions/n"}],
                    "definitions": {"n": INTEGER},
                },
            },
        },
        [["a", 1]],
        [[1], ["a", None]],
    ),
    # Draft 7 ignores what stands beside a reference, so every integer fits the second branch.
    (
        DRAFT7
        | {
            "oneOf": [NUMBER, {"$ref": "#/definitions/n", "minimum": 5}],
            "definitions": {"n": INTEGER},
        },
        [0.5],
        [1, 6],
    ),
]


@pytest.mark.parametrize(("schema", "valid", "invalid"), CASES, ids=range(len(CASES)))
def test_a_keyword_is_enforced(engine, schema, valid, invalid):
    assert [v for v in valid + invalid if validator(schema).is_valid(v)] == valid
    texts = [json.dumps(value, ensure_ascii=False) for value in valid + invalid]
    assert engine.accepted(schema, texts) == texts[: len(valid)]
    engine.values(schema, 6, 60)
    engine.values(schema, 10, 100, favoured=PUNCTUATION, favour=3)


def test_a_set_compares_values_and_not_spellings(engine):
    same = ["[1, 1.0]", "[100, 1e2]", "[0, -0.0]", "[1, 0.99999999999999999999]", "[[1], [ 1 ]]"]
    same += [r'["a/", "\u0061\/"]', r'["🦆", "\ud83e\udd86"]', '[{"a":1,"b":2}, {"b":2,"a":1}]']
    different = ["[[1, 2], [2, 1]]", '[1, "1", true]', '[{"a":1,"b":2}, {"a":2,"b":1}]', "[[], {}]"]
    assert engine.accepted(set_of(True), same + different) == different


def test_a_model_that_repeats_itself_is_led_out_of_dead_ends(engine):
    schema = set_of({"enum": ["aa", "ab", "b"]})
    for value in engine.values(schema, 5, 200, favoured=list(b'a,"'), favour=30):
        assert sorted(value) == ["aa", "ab", "b"]


def test_a_model_cannot_stray_for_ever_in_a_half_anchored_pattern(engine):
    texts = [json.dumps(text) for text in ("yes" + "!" * 200, "a" * 100 + "no", "a" * 101 + "no")]
    assert engine.accepted({"pattern": "^yes|no$"}, texts) == texts[:2]
    assert engine.accepted({"pattern": "no$"}, texts) == texts[1:]


def test_multiples_are_reckoned_in_decimal(engine):
    texts = [f"{n / 1000:g}" for n in range(1000)]
    texts += ["19.99", "-19.99", "2621.45", "1000000", "123456789012.35"]
    for divisor in 0.01, 0.1, 0.15:
        schema = {"multipleOf": divisor}
        exact = [text for text in texts if Decimal(text) % Decimal(str(divisor)) == 0]
        assert engine.accepted(schema, texts) == exact
    prices = {"enum": [0.07, 0.075, 19.99], "multipleOf": 0.01}
    assert engine.accepted(prices, ["0.07", "0.075", "19.99"]) == ["0.07", "19.99"]


def random_schema(chance, depth=0):
    def inner():
        return random_schema(chance, depth + 1)

    def several():
        return [inner() for _ in range(chance.randint(1, 3))]

    def some(*choices):
        return chance.sample(choices, chance.randint(1, 2))

    def one_of(*choices):
        return lambda: chance.choice(choices)

    few = one_of(0, 1, 2)
    flat = {
        "type": lambda: some("null", "boolean", "string", "integer", "number", "array", "object"),
        "enum": lambda: some(None, True, 0, 1, 0.5, "", "a", [1], {"a": 1}),
        "const": one_of(1, "a"),
        "multipleOf": one_of(2, 3, 0.5, 0.1),
        "pattern": one_of("a", "^b", "^[ab]*$", r"\d$"),
        "required": lambda: some("a", "b", "c"),
        "uniqueItems": lambda: True,
        "dependentRequired": lambda: {"a": ["b"]},
    }
    for size in "imum", "Length", "Items", "Properties":
        flat |= {"min" + size: few, "max" + size: few}
    nested = dict.fromkeys(["allOf", "anyOf", "oneOf", "prefixItems"], several)
    nested |= dict.fromkeys(["not", "items", "contains", "propertyNames"], inner)
    nested |= dict.fromkeys(["additionalProperties", "unevaluatedProperties"], inner)
    nested["properties"] = lambda: {name: inner() for name in some("a", "b", "c")}
    nested["patternProperties"] = lambda: {name: inner() for name in some("^a", "b$")}
    nested["dependentSchemas"] = lambda: {"b": inner()}
    nested["if"] = inner
    schema = {name: flat[name]() for name in some(*flat)}
    if chance.random() < 1 - depth / 2.5:
        schema |= {name: nested[name]() for name in some(*nested, "oneOf", "not", "properties")}
    return schema | {"then": inner(), "else": inner()} if "if" in schema else schema


def test_random_schemas_are_obeyed(engine):
    chance, n_obeyed = random.Random(2), 0
    for _ in range(200):
        schema = random_schema(chance)
        if error := engine.ask(schema).get("error"):
            assert "no value satisfies" in error or "unevaluated" in error
        else:
            engine.values(schema, 3, 80, favoured=PUNCTUATION, favour=3)
            n_obeyed += 1
    assert n_obeyed > 140


def test_any_allocation_may_fail(engine):
    parts = {
        "s": set_of({"$ref": "#n"}, minItems=2),
        "t": {"patternProperties": {"^a$": NULL}, "propertyNames": STRING, "required": ["a"]},
        "u": TAGGED,
    }
    digit = {"$anchor": "n", "type": "integer", "multipleOf": 2, "minimum": 0, "maximum": 8}
    schema = record("s", **parts) | {"$defs": {"n": digit}}
    result = engine.ask(schema, n_replies=1, max_tokens=14, scarce=True)
    assert result["reported"] > 100 and result["wrong"] == 0
