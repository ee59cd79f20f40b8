"""Continuing a batch of sequences."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from gander._batch import Batch
from gander._core import Core
from gander._run import Run
from gander._scheduler import Finish, Piece, Usage
from gander.hooks import Hook
from gander.sampling import Settings

__all__ = ["Completion", "Finish", "Piece", "Usage"]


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
