"""Keywords to C structs and back. The headers give the names and types, so none is listed here."""

from __future__ import annotations

import difflib
import numbers
import os
from collections.abc import Iterable, Mapping
from typing import Any

from gander._ffi import enum_words, ffi, from_c, sized, to_c
from gander.errors import ArgumentError

# Where the command line's name for an option is not the field's.
_OPTION_NAMES = {"context_keep": "keep", "residence": "weights"}
_NOT_OPTIONS = {"padding", "size", "progress", "config", "image_min_pixels", "image_max_pixels"}
SCHEDULER_OPTIONS = ("no_cache", "no_draft")


def check_keywords(function: str, given: Iterable[str], known: Iterable[str]) -> None:
    known = sorted(known)
    for name in given:
        if name not in known:
            nearest = difflib.get_close_matches(name, known, n=1)
            advice = f"did you mean {nearest[0]}?" if nearest else f"it has {', '.join(known)}"
            raise TypeError(f"{function}() has no option {name}; {advice}")


def whole_number(name: str, value: object, least: int = 0, most: int = 2**31 - 1) -> int:
    if not isinstance(value, numbers.Integral) or isinstance(value, bool):
        raise TypeError(f"{name} takes a whole number, not {value!r}")
    if not least <= int(value) <= most:
        raise ArgumentError(f"{name} takes a whole number from {least} to {most}, not {value}")
    return int(value)


def one_of(name: str, value: object, *choices: object) -> None:
    if value not in choices:
        raise ArgumentError(f"{name} is one of {', '.join(map(repr, choices))}, not {value!r}")


def field_value(name: str, ctype: Any, value: Any) -> Any:
    """Checks `value`, and gives it as a field of this type takes it."""
    if ctype.kind == "enum":
        words = enum_words(ctype)
        one_of(name, value, *words)
        return words[value]
    if ctype.kind == "pointer":
        if not isinstance(value, str | os.PathLike):
            raise TypeError(f"{name} takes a string, not {value!r}")
        return to_c(value)
    if ctype is ffi.typeof("bool"):
        one_of(name, value, True, False)
        return bool(value)
    if ctype.cname in ("float", "double"):
        if not isinstance(value, numbers.Real):
            raise TypeError(f"{name} takes a number, not {value!r}")
        return float(value)
    return whole_number(name, value)


def _image_pixels(bounds: object) -> dict[str, int]:
    if not isinstance(bounds, list | tuple) or len(bounds) != 2:
        raise TypeError(f"image_pixels takes (least, most), as in (65536, 1048576), not {bounds!r}")
    least = whole_number("the least of image_pixels", bounds[0], 1)
    most = whole_number("the most of image_pixels", bounds[1], least)
    return {"image_min_pixels": least, "image_max_pixels": most}


class ModelOptions:
    """A `gander_model_options`, with the strings that it points to."""

    def __init__(self, options: Mapping[str, object]):
        fields = {
            _OPTION_NAMES.get(field, field): (field, layout.type)
            for field, layout in ffi.typeof("gander_model_options").fields
            if field not in _NOT_OPTIONS
        }
        others = [*SCHEDULER_OPTIONS, "image_pixels", "progress", "tensors"]
        check_keywords("load", options, [*fields, *others])
        for name in SCHEDULER_OPTIONS:
            one_of(name, options.get(name), True, False, None)
        self._values = {
            field: field_value(name, ctype, options[name])
            for name, (field, ctype) in fields.items()
            if options.get(name) is not None
        }
        if options.get("no_draft"):  # Then a draft head would only take memory.
            if options.get("draft") or options.get("draft_tokens"):
                raise ArgumentError("no_draft cannot go with draft or draft_tokens")
            self._values["draft"] = to_c("none")
        if (bounds := options.get("image_pixels")) is not None:
            self._values |= _image_pixels(bounds)
        self.pointer = sized("gander_model_options", **self._values)


def struct_fields(pointer: Any) -> dict[str, Any]:
    """A copy of a struct of numbers, enumerators and strings."""
    fields = {}
    for name, layout in ffi.typeof(pointer).item.fields:
        value = getattr(pointer, name)
        if layout.type.kind == "enum":
            value = {number: word for word, number in enum_words(layout.type).items()}[value]
        elif layout.type.kind == "pointer":
            value = from_c(value) if value else None
        fields[name] = value
    return fields
