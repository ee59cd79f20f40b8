"""Continuing a batch of sequences, a token of each at a time."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, TypeAlias, cast

import numpy as np

from gander._batch import Batch, fits
from gander._core import Core
from gander._ffi import Handle, enum_word, from_c, lib, output
from gander._run import Run, Span
from gander.errors import ArgumentError, StateError
from gander.hooks import Hook
from gander.sampling import Settings

Finish: TypeAlias = Literal["eos", "stop", "length", "context"]


@dataclass(frozen=True)
class Piece:
    """One generated token."""

    row: int
    token: int
    text: str
    """What is now certain. Part of a character, or of a stop string, comes with a later piece."""
    logprob: float
    """From the raw logits."""
    finish: Finish | None


@dataclass(frozen=True)
class Completion:
    """What was generated for one row, without its prompt."""

    text: str
    tokens: list[int]
    logprobs: list[float]
    finish: Finish

    @classmethod
    def of(cls, pieces: Sequence[Piece]) -> Completion:
        return cls(
            "".join(piece.text for piece in pieces),
            [piece.token for piece in pieces],
            [piece.logprob for piece in pieces],
            (pieces and pieces[-1].finish) or "length",
        )


class Generation:
    """It is not a Python generator, through which a hook's StopIteration could not pass."""

    def __init__(self, run: Run, settings: Settings, keeps_states: bool):
        self._run = run
        self._keeps_states = keeps_states
        batch = run.batch
        for tokens, state in zip(batch.rows, batch.states, strict=True):
            if not len(tokens) and state.logits is None:
                why = ": the state has no logits, as after an edit" if state.position else ""
                raise ArgumentError(f"there is nothing to continue{why}; give a prompt")
        self._generators = {
            row: Handle(
                "generator",
                lib.gander_generator_create,
                run.runner.pointer,
                state._handle.pointer,
                settings.for_row(row),
                needs=(run.runner, state._handle, settings),
            )
            for row, state in enumerate(batch.states)
            if settings.limit != 0
        }
        run.feed()
        run.end_prompt()
        self._reached = [state.position for state in batch.states]

    def advance(self) -> list[Piece]:
        """Draws a token for each row that goes on, and feeds them all in one step."""
        generators = dict(self._generators)
        pieces = [self._draw(row) for row in generators]
        spans = [Span(p.row, np.array([p.token], np.int32)) for p in pieces if self._is_fed(p)]
        if spans:
            self._run.step(spans, [generators[span.row] for span in spans])
        for span in spans:
            self._reached[span.row] = self._run.batch.states[span.row].position
        return pieces

    def _draw(self, row: int) -> Piece:
        state = self._run.batch.states[row]
        if state.position < self._reached[row]:  # The library would feed the last token again.
            raise StateError(
                f"the state of a stream went back from token {self._reached[row]} to "
                f"{state.position}; start a new stream from there"
            )
        with state._use():
            piece = output("gander_piece *", lib.gander_generate, self._generators[row].pointer)
        finish = cast(Finish, enum_word("gander_finish", piece.finish)) if piece.finish else None
        drawn = Piece(row, piece.token, from_c(piece.text, piece.length), piece.logprob, finish)
        if finish:
            del self._generators[row]
        return drawn

    def _is_fed(self, piece: Piece) -> bool:
        """A last token is worth a step only to a caller who has the state."""
        state = self._run.batch.states[piece.row]
        return not piece.finish or (self._keeps_states and fits(self._run.core, state, 1))


def complete(
    core: Core, batch: Batch, hooks: Sequence[Hook], settings: Settings, keeps: bool, verbose: bool
) -> list[list[Piece]]:
    rows: list[list[Piece]] = [[] for _ in batch.rows]
    with Run(core, batch, hooks, core.progress if verbose else False) as run:
        generation = Generation(run, settings, keeps)
        while pieces := generation.advance():
            for piece in pieces:
                rows[piece.row].append(piece)
            run.report("generating", len(rows[pieces[0].row]), settings.limit or 0)
    return rows


def stream(
    core: Core, batch: Batch, hooks: Sequence[Hook], settings: Settings, keeps: bool
) -> Iterator[Piece]:
    with Run(core, batch, hooks, core.progress) as run:
        try:
            generation = Generation(run, settings, keeps)
            run.end_report()  # The caller is about to print.
            while pieces := generation.advance():
                yield from pieces
        except StopIteration as raised:
            raise RuntimeError(
                "a hook raised StopIteration, which a loop would take for the end of the stream; "
                "raise another exception, or break out of the loop"
            ) from raised
