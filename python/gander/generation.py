"""Continuing a batch of sequences: how tokens are drawn, and when a text ends."""

from __future__ import annotations

import json
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypedDict

from gander._batch import Batch
from gander._core import Core, Finish, Piece, Usage
from gander._ffi import Handle, ffi, lib, sized
from gander._options import check_keywords, field_value, whole_number
from gander._run import Run
from gander.errors import ArgumentError
from gander.hooks import Hook

_FRESH = 2**64 - 1  # GANDER_SEED_FRESH, which is how the library spells the seed -1.


class Sampling(TypedDict, total=False):
    """The keywords of `generate`, `stream` and `chat`. By default, the model's own settings."""

    do_sample: bool
    """False takes the likeliest token, as a temperature of 0 does."""
    temperature: float | None
    top_k: int | None
    top_p: float | None
    min_p: float | None
    repetition_penalty: float | None
    presence_penalty: float | None
    frequency_penalty: float | None
    freq_penalty: float | None
    """TransformerLens's name for the same."""
    penalty_decay: float | None
    dry_multiplier: float | None
    dry_base: float | None
    dry_allowed_length: int | None
    dry_last_n: int | None
    dry_breakers: Sequence[str] | None
    """Texts that end a run for DRY. An empty list leaves none."""
    xtc_probability: float | None
    xtc_threshold: float | None
    logit_bias: Mapping[int, float] | None
    seed: int | Sequence[int | None] | None
    """A seed for each row, or one number, in which case row i uses `seed + i`.
    None and -1 draw afresh."""
    stop: str | Sequence[str] | None
    """Texts that end the reply, and are left out of it."""
    stop_at_eos: bool
    stop_tokens: Sequence[int] | None
    """More tokens that end the reply, even without `stop_at_eos`."""
    min_new_tokens: int | None
    """No end token or stop text ends the reply within this many tokens."""
    json_schema: Mapping[str, Any] | None
    """The text is a JSON value of this schema. It is cut off if tokens run out."""
    regex: str | None
    """The whole text matches this regular expression."""
    grammar: str | None
    """The text follows these rules, in llama.cpp's GBNF."""
    force_close: bool
    """If tokens run short, completes a schema or tool call with values the model did not choose."""


_COMPILERS = {
    "json_schema": lib.gander_grammar_from_schema,
    "regex": lib.gander_grammar_from_regex,
    "grammar": lib.gander_grammar_from_gbnf,
}


def take_constraint(given: Sampling) -> dict[str, Any]:
    """Removes the keywords that constrain a text, and returns the one that was given, if any."""
    keywords = {
        "json_schema": given.pop("json_schema", None),
        "regex": given.pop("regex", None),
        "grammar": given.pop("grammar", None),
    }
    taken = {name: value for name, value in keywords.items() if value is not None}
    if len(taken) > 1:
        raise ArgumentError(f"give only one of {' and '.join(taken)}")
    for name, value in taken.items():
        if name != "json_schema" and not isinstance(value, str):
            raise TypeError(f"{name} is a text, not {type(value).__name__}")
    return taken


class Settings:
    """A call's `gander_generate_options`, and the memory that they point to."""

    def __init__(
        self, core: Core, function: str, n_rows: int, max_new_tokens: int | None, given: Sampling
    ):
        check_keywords(function, given, Sampling.__annotations__)
        self._seeds = _read_seeds(given.get("seed"), n_rows)
        self._sampling = _read_sampling(core, given)
        self._biases = ffi.new("gander_logit_bias[]", _read_biases(given.get("logit_bias") or {}))
        self._sampling.biases, self._sampling.n_biases = self._biases, len(self._biases)
        if (breakers := given.get("dry_breakers")) is not None:
            self._breakers = _read_texts("dry_breakers", breakers)
            # To the library, NULL would stand for the usual breakers, so the list is never empty.
            self._sampling.dry_breakers = self._breaker_list = ffi.new(
                "char *[]", [*self._breakers, ffi.NULL]
            )
            self._sampling.n_dry_breakers = len(self._breakers)
        ends = [
            whole_number("a stop token", t, 0, 2**31 - 1) for t in given.get("stop_tokens") or ()
        ]
        self._stop_tokens = ffi.new("int32_t[]", ends)
        self.limit = (
            None if max_new_tokens is None else whole_number("max_new_tokens", max_new_tokens)
        )
        self._options = sized(
            "gander_generate_options",
            max_tokens=self.limit or 0,
            sampling=self._sampling,
            ignore_eos=not given.get("stop_at_eos", True),
            logprobs=True,
            force_close=bool(given.get("force_close")),
            stop_tokens=self._stop_tokens,
            n_stop_tokens=len(ends),
            min_tokens=whole_number("min_new_tokens", given.get("min_new_tokens") or 0),
        )
        self._stops = _read_texts("stop", given.get("stop") or ())
        self._stop_list = ffi.new("char *[]", self._stops)
        self._options.stops, self._options.n_stops = self._stop_list, len(self._stops)
        for name, source in take_constraint(given.copy()).items():
            if self._stops or self._options.ignore_eos:
                raise ArgumentError(f"{name} ends the text; leave out stop and stop_at_eos")
            if ends or self._options.min_tokens:
                raise ArgumentError(
                    f"{name} ends the text; leave out stop_tokens and min_new_tokens"
                )
            text = (json.dumps(source) if name == "json_schema" else source).encode()
            self._grammar = Handle("grammar", _COMPILERS[name], text, len(text))
            self._options.grammar = self._grammar.pointer
        self.request: dict[str, Any] = {"generate": self._options, "prompt_only": self.limit == 0}

    def for_row(self, row: int) -> dict[str, Any]:
        """Fields of the row's `gander_request`, which last until the next call."""
        self._sampling.seed = self._seeds[row]
        return self.request


def _read_texts(name: str, given: str | Sequence[str]) -> list[Any]:
    texts = [given] if isinstance(given, str) else given
    return [field_value(name, ffi.typeof("char *"), text) for text in texts]


def read_seed(seed: object) -> int | None:
    """None stands for fresh draws."""
    number = -1 if seed is None else whole_number("seed", seed, -1, _FRESH)
    return None if number in (-1, _FRESH) else number


def derive_seed(seed: int | None, offset: int) -> int:
    """The seed plus `offset`, or a fresh random seed if `seed` is None."""
    return int(lib.gander_fresh_seed()) if seed is None else (seed + offset) % _FRESH


def _read_seeds(seed: Any, n_rows: int) -> list[int]:
    seed = seed.tolist() if hasattr(seed, "tolist") else seed
    if not isinstance(seed, Sequence):
        return [derive_seed(read_seed(seed), row) for row in range(n_rows)]
    if len(seed) != n_rows:
        raise ArgumentError(f"{n_rows} rows need one seed or as many, not {len(seed)}")
    return [derive_seed(read_seed(each), 0) for each in seed]


def _read_sampling(core: Core, given: Mapping[str, Any]) -> Any:
    chosen = {name: value for name, value in given.items() if value is not None}
    if "freq_penalty" in chosen:
        chosen["frequency_penalty"] = chosen["freq_penalty"]
    if not chosen.get("do_sample", True):
        chosen["temperature"] = 0
    sampling = sized("gander_sampling", top_k=-1, dry_allowed_length=-1, dry_last_n=-1)
    for name, layout in ffi.typeof("gander_sampling").fields:
        if name in chosen and name not in ("seed", "dry_breakers"):
            setattr(sampling, name, value := field_value(name, layout.type, chosen[name]))
            if math.isnan(value):  # The library would take it for a setting that was left out.
                raise ArgumentError(f"{name} is nan; give a number, or None for the model's own")
        elif layout.type.cname == "float":
            setattr(sampling, name, math.nan)
    lib.gander_sampling_resolve(core.handle.pointer, sampling)
    return sampling


def _read_biases(biases: Mapping[int, float]) -> list[tuple[int, float]]:
    real = ffi.typeof("float")
    return [
        (whole_number("a token of logit_bias", token), field_value("logit_bias", real, bias))
        for token, bias in biases.items()
    ]


@dataclass(frozen=True)
class Completion:
    """What was generated for one row, without its prompt."""

    text: str
    tokens: list[int]
    logprobs: list[float]
    finish: Finish
    usage: Usage | None = field(default=None, compare=False)
    """None if no token was asked for."""

    @classmethod
    def of(cls, pieces: Sequence[Piece]) -> Completion:
        return cls(
            "".join(piece.text for piece in pieces),
            [piece.token for piece in pieces],
            [piece.logprob for piece in pieces],
            (pieces and pieces[-1].finish) or "length",
            pieces[-1].usage if pieces else None,
        )


def _submit(run: Run, settings: Settings) -> None:
    # Between pieces, the caller may look at every state, and must find them all at the same step.
    run.lockstep |= bool(run.batch.states)
    run.submit(settings.for_row)


def complete(
    core: Core, batch: Batch, hooks: Sequence[Hook], settings: Settings, verbose: bool
) -> list[list[Piece]]:
    rows: list[list[Piece]] = [[] for _ in batch.rows]
    with Run(core, batch, hooks, core.progress if verbose else False) as run:
        _submit(run, settings)
        longest = 0
        while (pieces := run.step()) is not None:
            for piece in pieces:
                rows[piece.row].append(piece)
                longest = max(longest, len(rows[piece.row]))
            if pieces and not run.is_prefilling:
                run.report("generating", longest, settings.limit or 0)
    return rows


def stream(core: Core, batch: Batch, hooks: Sequence[Hook], settings: Settings) -> Iterator[Piece]:
    with Run(core, batch, hooks, core.progress) as run:
        try:
            _submit(run, settings)
            while (pieces := run.step()) is not None:
                if pieces:
                    run.end_report()  # The caller is about to print.
                yield from pieces
        except StopIteration as raised:
            raise RuntimeError(
                "a hook raised StopIteration, which a loop would take for the end of the stream; "
                "raise another exception, or break out of the loop"
            ) from raised
