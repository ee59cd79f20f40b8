"""What a call was given, as rows of tokens with a state each."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from gander._arrays import Array, check_room, to_numpy
from gander._core import Core
from gander._options import one_of
from gander.errors import ArgumentError, ContextError, Error
from gander.state import State
from gander.tokenizer import token_ids

Input: TypeAlias = str | Sequence[str] | ArrayLike
"""A text, token ids, or a batch of either. The rows of a batch may differ in length."""

States: TypeAlias = State | Sequence[State] | None
Side: TypeAlias = Literal["left", "right"]


def columns(length: int, width: int, side: Side) -> slice:
    """Where a row lies once it is padded to `width`."""
    return slice(width - length, width) if side == "left" else slice(length)


def pad(rows: Sequence[Array], filler: float, side: Side) -> Array:
    width = max(map(len, rows))
    padded = np.full((len(rows), width), filler, rows[0].dtype)
    for target, row in zip(padded, rows, strict=True):
        target[columns(len(row), width, side)] = row
    return padded


def pad_tokens(core: Core, rows: Sequence[Array], side: Side) -> Array:
    """As 64-bit ids, which PyTorch indexes with."""
    try:
        filler = core.tokenizer.eos_token_id or 0
    except Error:  # Ids need no tokenizer.
        filler = 0
    return pad(rows, filler, side).astype(np.int64)


def split_rows(input: Input) -> tuple[list[Any], bool]:
    """The texts or lists of ids in `input`, and whether it is one alone rather than a batch."""
    if isinstance(input, str):
        return [input], True
    if isinstance(input, list | tuple) and any(isinstance(i, str) or np.ndim(i) for i in input):
        return list(input), False
    array = to_numpy(input)
    if array.dtype.kind == "U" and array.ndim == 1:
        return array.tolist(), False
    if array.ndim not in (1, 2):
        found = f"shape {list(array.shape)}" if array.ndim else repr(input)
        raise TypeError(f"the input is a text, token ids or a batch of either, not {found}")
    if array.ndim == 2 and not len(array):
        raise ArgumentError("the batch is empty; give at least one row")
    return ([array], True) if array.ndim == 1 else (list(array), False)


def encode(core: Core, row: Any, prepend_bos: bool | None) -> Array:
    if isinstance(row, str):
        return core.tokenizer.encode(row, prepend_bos)
    ids = token_ids(row, core.info.vocabulary)
    if ids.ndim != 1:
        raise TypeError(f"a row of a batch is a text or a list of ids, not shape {list(ids.shape)}")
    return ids


@dataclass(frozen=True)
class Batch:
    """Padding is only ever put around results: the model is not fed any."""

    rows: list[Array]
    states: list[State]
    starts: list[int]
    """Each state's position before its row."""
    side: Side

    @classmethod
    def read(
        cls, core: Core, input: Input, state: States, prepend_bos: bool | None, side: Side
    ) -> Batch:
        one_of("padding_side", side, "left", "right")
        given, _ = split_rows(input)
        states = _states(core, state, len(given))
        starts = [state.position for state in states]
        rows = [
            encode(core, row, False if start and prepend_bos is None else prepend_bos)
            for row, start in zip(given, starts, strict=True)
        ]
        for row, own in zip(rows, states, strict=True):  # Now, while no state has changed.
            if not fits(core, own, len(row)):
                raise ContextError(
                    f"{own.position + len(row)} tokens do not fit the context of "
                    f"{core.info.context}; shorten the input, or load with a larger context or "
                    "context_shift=True"
                )
        return cls(rows, states, starts, side)

    @property
    def width(self) -> int:
        return max(map(len, self.rows))

    def columns(self, row: int) -> slice:
        return columns(len(self.rows[row]), self.width, self.side)

    def positions(self) -> Array:
        """[batch, tokens], with -1 for padding."""
        spans = zip(self.starts, self.rows, strict=True)
        return pad([np.arange(start, start + len(row)) for start, row in spans], -1, self.side)

    def check_not_empty(self) -> None:
        if not all(map(len, self.rows)):
            raise ArgumentError("an input is empty, and has no token before it; give some text")

    def fork(self) -> Batch:
        return replace(self, states=[state.fork() for state in self.states])


def fits(core: Core, state: State, n_tokens: int) -> bool:
    if core.shifts_context or not core.info.context:
        return True
    return bool(state.position - state.dropped + n_tokens <= core.info.context)


def _states(core: Core, given: States, count: int) -> list[State]:
    if given is None:
        each = core.info.state_bytes + 4 * core.info.vocabulary
        check_room(f"the states of {count} rows", count * each, "use a smaller batch")
        return [State(core.handle) for _ in range(count)]
    states: list[Any] = list(given) if isinstance(given, list | tuple) else [given]
    for state in states:
        if not isinstance(state, State):
            raise TypeError(f"state takes a State or a list of them, not {type(state).__name__}")
        if state._model is not core.handle:
            raise ArgumentError("the state belongs to another model; save it and load it here")
    if len(set(states)) != count or len(states) != count:
        raise ArgumentError(
            f"{count} rows need as many different states, not {len(set(states))}; fork one for each"
        )
    return states
