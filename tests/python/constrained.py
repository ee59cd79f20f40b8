"""Drives tests/c/check_grammar.c, and judges what it writes."""

import functools
import json
import math
import subprocess
from contextlib import contextmanager
from fractions import Fraction
from typing import NamedTuple

import jsonschema

EOS, LENGTH, CONTEXT = 1, 3, 4
ARGUMENT, FORMAT, UNSUPPORTED = 1, 5, 6


class Reply(NamedTuple):
    text: str
    finish: int
    pieces: list


def strict_json(text):
    def finite(number):
        assert math.isfinite(float(number)), number
        return float(number)

    def distinct(members):
        assert len(dict(members)) == len(members), members
        return dict(members)

    value = json.loads(text, parse_float=finite, parse_constant=finite, object_pairs_hook=distinct)
    json.dumps(value, ensure_ascii=False).encode()  # Fails on half a surrogate pair.
    return value


def multiple_in_decimal(validator, divisor, value, _):
    """jsonschema's own check divides doubles, and so rejects 19.99 for 0.01."""
    if validator.is_type(value, "number") and Fraction(str(value)) % Fraction(str(divisor)):
        yield jsonschema.ValidationError(f"{value} is not a multiple of {divisor}")


@functools.cache
def in_decimal(kind):
    return jsonschema.validators.extend(kind, {"multipleOf": multiple_in_decimal})


def validator(schema):
    kind = in_decimal(jsonschema.validators.validator_for(schema, jsonschema.Draft202012Validator))
    return kind(schema, format_checker=kind.FORMAT_CHECKER)


def record(*required, **properties):
    return {"type": "object", "properties": properties, "required": list(required)}


class Engine:
    def __init__(self, process):
        self.process = process

    def ask(self, schema=None, **order):
        if schema is not None:
            order["schema"] = schema if isinstance(schema, str) else json.dumps(schema)
        print(json.dumps(order), file=self.process.stdin, flush=True)
        return json.loads(self.process.stdout.readline())

    def obey(self, schema, **order):
        result = self.ask(schema, **order)
        assert "error" not in result, result["error"]
        return result

    def accepted(self, schema, texts, **order):
        matches = self.obey(schema, texts=texts, **order)["matches"]
        return [text for text, fits in zip(texts, matches, strict=True) if fits]

    def replies(self, schema, n, max_tokens, **order):
        replies = self.obey(schema, n_replies=n, max_tokens=max_tokens, **order)["replies"]
        assert len(replies) == n and all(len(r) <= (max_tokens or math.inf) for r in replies)
        return [Reply("".join(p[1] for p in r), r[-1][2], [p[:2] for p in r]) for r in replies]

    def values(self, schema, n, max_tokens, **order):
        """Generates, and checks that each reply is a value of the schema."""
        values = [strict_json(r.text) for r in self.replies(schema, n, max_tokens, **order)]
        for value in values:
            validator(schema).validate(value)
        return values


@contextmanager
def start(gander, model, *options):
    command = [gander.path.parent / "tests" / "c" / "check_grammar", model, *map(str, options)]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, encoding="utf-8", **pipes) as process:
        yield Engine(process)
    assert process.returncode == 0


def small_dummy(gander, folder, vocabulary=320):
    sizes = {"num_hidden_layers": 1, "hidden_size": 32, "intermediate_size": 32}
    sizes |= {"num_attention_heads": 1, "num_key_value_heads": 1, "vocab_size": vocabulary}
    (folder / "sizes.json").write_text(json.dumps(sizes))
    gander("dummy", "llama", "--config", folder / "sizes.json", "-o", folder / "model.gguf")
    return folder / "model.gguf"
