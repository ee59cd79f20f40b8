"""What a call was given, as rows of tokens with a state each, and slicing such rows."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from gander._arrays import Array, borrow, to_numpy
from gander._core import Core
from gander._ffi import call, ffi, lib
from gander._options import one_of
from gander.errors import ArgumentError, ContextError
from gander.hooks import HookPoint
from gander.image import Image, Images, load_images, pointers_to
from gander.state import State
from gander.tokenizer import PADDING, text_span, token_ids

Input: TypeAlias = str | Sequence[str] | ArrayLike
"""A text, token ids, or a batch of either. The rows of a batch may differ in length."""

States: TypeAlias = State | Sequence[State] | None
Side: TypeAlias = Literal["left", "right"]


def columns(length: int, width: int, side: Side) -> slice:
    """Where a row lies once it is padded to `width`."""
    return slice(width - length, width) if side == "left" else slice(0, length)


def pad_tokens(rows: Sequence[Array], side: Side) -> Array:
    """As 64-bit ids, which PyTorch indexes with."""
    width = max(map(len, rows))
    padded = np.full((len(rows), width), PADDING, np.int64)
    for target, row in zip(padded, rows, strict=True):
        target[columns(len(row), width, side)] = row
    return padded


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


def _place_images(core: Core, ids: Array, images: Sequence[Image]) -> Array:
    """Gives each image its tokens: at the next image token, or else before the text."""
    info = core.info
    n_found = np.count_nonzero(ids == info.image_token)
    if n_found == sum(image.n_tokens for image in images):
        return ids  # They have them already, as in the result of to_tokens.
    if not n_found:
        tokenizer = lib.gander_model_tokenizer(core.handle.pointer, ffi.NULL)
        has_bos = bool(tokenizer and len(ids)) and ids[0] == lib.gander_tokenizer_bos(tokenizer)
        marks = [info.image_start_token, info.image_token, info.image_end_token]
        ids = np.insert(ids, int(has_bos), marks * len(images))
    given = (ffi.from_buffer("int32_t[]", ids), len(ids), pointers_to(images), len(images))
    out, count = ffi.new("int32_t **"), ffi.new("size_t *")
    try:
        call(lib.gander_image_expand, core.handle.pointer, *given, out, count)
        return borrow(out[0], [count[0]], np.int32).copy()
    finally:
        lib.gander_free(out[0])


def encode(core: Core, row: Any, prepend_bos: bool | None, images: Sequence[Image] = ()) -> Array:
    """A row's ids, with any padding that it came with."""
    if images:
        span = text_span(ids := encode(core, row, prepend_bos))
        placed = _place_images(core, ids[span], images)
        return np.concatenate([ids[: span.start], placed, ids[span.stop :]])
    if isinstance(row, str):
        return core.tokenizer.encode(row, prepend_bos)
    ids = token_ids(row, core.info.vocabulary)
    if ids.ndim != 1:
        raise TypeError(f"a row of a batch is a text or a list of ids, not shape {list(ids.shape)}")
    return ids


@dataclass(frozen=True)
class Batch:
    """A call's rows. Padding appears only in results, and the model is never fed any."""

    rows: list[Array]
    states: list[State]
    """The caller's states. The list is empty if each row starts from a new state."""
    starts: list[int]
    """Each state's position before its row."""
    offsets: list[int]
    """The column at which each row begins in results."""
    width: int
    side: Side
    source: Batch | None = None
    """The prompts that an encoder is to read. `rows` are then the decoder's."""
    n_source_keys: int = 0
    """The length of the longest such prompt, here or in a state."""
    images: list[tuple[Image, ...]] = field(default_factory=list)
    """Each row's. The rows have all their tokens."""

    @classmethod
    def read(
        cls,
        core: Core,
        input: Input,
        state: States,
        prepend_bos: bool | None,
        side: Side,
        decoder_input: Input | None = None,
        images: Images = None,
    ) -> Batch:
        batch = cls._read(core, input, state, prepend_bos, side, images)
        if core.info.has_encoder and not any(batch.starts):
            batch.check_not_empty()
            given = _decoder_rows(core, decoder_input, len(batch.rows))
            decoder = cls._read(core, given, None, None, side)
            return replace(
                decoder, states=batch.states, source=batch, n_source_keys=max(batch.ends)
            )
        if decoder_input is not None:
            raise ArgumentError(
                "decoder_input is for an encoder-decoder's new prompt; leave it out, and give the "
                "tokens as the input"
            )
        if not core.info.has_encoder:
            return batch
        if not all(batch.starts):
            raise ArgumentError("only some of these states have a prompt; feed the others apart")
        dropped = [state.dropped for state in batch.states]
        starts = [start - n for start, n in zip(batch.starts, dropped, strict=True)]
        return replace(batch, starts=starts, n_source_keys=max(dropped) + 1)

    @classmethod
    def _read(
        cls,
        core: Core,
        input: Input,
        state: States,
        prepend_bos: bool | None,
        side: Side,
        images: Images = None,
    ) -> Batch:
        """Ids that come padded keep their columns, so that results line up with them."""
        one_of("padding_side", side, "left", "right")
        given, _ = split_rows(input)
        states = _states(core, state, len(given))
        starts = [state.position for state in states] or [0] * len(given)
        loaded = load_images(core.handle, images, len(given))
        padded = [
            encode(core, row, False if start and prepend_bos is None else prepend_bos, own)
            for row, start, own in zip(given, starts, loaded, strict=True)
        ]
        spans = [text_span(ids) for ids in padded]
        rows = [ids[span] for ids, span in zip(padded, spans, strict=True)]
        for index, row in enumerate(rows):
            end = starts[index] + len(row)
            n_cached = end - (states[index].dropped if states else 0)
            if 0 < core.info.context < n_cached and not core.shifts_context:
                raise ContextError(
                    f"{end} tokens do not fit the context of "
                    f"{core.info.context}; shorten the input, or load with a larger context"
                    + ("" if core.info.has_encoder else " or context_shift=True")
                )
        width = max(map(len, padded))
        offsets = [
            columns(len(ids), width, side).start + span.start
            for ids, span in zip(padded, spans, strict=True)
        ]
        if any(len(row) < len(ids) for row, ids in zip(rows, padded, strict=True)):
            side = "left" if any(offsets) else "right"
        return cls(rows, states, starts, offsets, width, side, images=loaded)

    def aligned(self, side: Side) -> Batch:
        """The same batch, with all of its padding on one side."""
        width = max(map(len, self.rows))
        offsets = [columns(len(row), width, side).start for row in self.rows]
        source = self.source and self.source.aligned(side)
        return replace(self, offsets=offsets, width=width, side=side, source=source)

    def at(self, point: HookPoint) -> Batch:
        """The rows that pass through a point."""
        return self.source if point.in_encoder and self.source else self

    def request_fields(self, row: int) -> tuple[Array, int]:
        """A request's `tokens` and `source_length`. The library supplies the start token."""
        if not self.source:
            return self.rows[row], 0
        return np.concatenate([self.source.rows[row], self.rows[row][1:]]), len(
            self.source.rows[row]
        )

    @property
    def all_images(self) -> list[Image]:
        return [image for row in self.images for image in row]

    @property
    def ends(self) -> list[int]:
        """Each state's position after its row."""
        return [start + len(row) for start, row in zip(self.starts, self.rows, strict=True)]

    def columns(self, row: int) -> slice:
        return slice(self.offsets[row], self.offsets[row] + len(self.rows[row]))

    def pad(self, rows: Sequence[Array], filler: float) -> Array:
        """Lays out a number for each token as [batch, tokens]."""
        padded = np.full((len(rows), self.width), filler, rows[0].dtype)
        for index, row in enumerate(rows):
            padded[index, self.columns(index)] = row
        return padded

    def positions(self) -> Array:
        """[batch, tokens], with -1 for padding."""
        return self.pad(list(map(np.arange, self.starts, self.ends)), -1)

    def check_not_empty(self) -> None:
        if not all(map(len, self.rows)):
            raise ArgumentError("an input is empty, and has no token before it; give some text")

    def fork(self) -> Batch:
        return replace(self, states=[state.fork() for state in self.states])


def _decoder_rows(core: Core, given: Input | None, count: int) -> list[Array]:
    """A text gets the start token, and ids must begin with it, as in TransformerLens."""
    start = np.array([core.info.start_token], np.int32)
    rows = [
        np.append(start, encode(core, row, False))
        if isinstance(row, str)
        else encode(core, row, None)
        for row in ([start] * count if given is None else split_rows(given)[0])
    ]
    if len(rows) != count:
        raise ArgumentError(f"the input has {count} rows, but decoder_input has {len(rows)}")
    if any(row[text_span(row)][:1].tolist() != start.tolist() for row in rows):
        raise ArgumentError(
            f"each row of decoder_input must begin with the start token, {start[0]}"
        )
    return rows


def _check_images_are_whole(state: State) -> None:
    """Ctrl-C or a rewind may have left it within one, from where no request can go on."""
    for last in state.images[-1:]:
        if last.position + last.rows * last.columns > state.position:
            raise ArgumentError(
                f"the state ends within an image; rewind it to position {last.position} or reset it"
            )


def _states(core: Core, given: States, count: int) -> list[State]:
    if given is None:
        return []
    states: list[Any] = list(given) if isinstance(given, list | tuple) else [given]
    for state in states:
        if not isinstance(state, State):
            raise TypeError(f"state takes a State or a list of them, not {type(state).__name__}")
        if state._model is not core.handle:
            raise ArgumentError("the state belongs to another model; save it and load it here")
        _check_images_are_whole(state)
    if len(set(states)) != count or len(states) != count:
        raise ArgumentError(
            f"{count} rows need as many different states, not {len(set(states))}; fork one for each"
        )
    return states


Slice: TypeAlias = int | slice | tuple[int | None, ...] | Sequence[int] | Array | None
"""An index, a slice, its bounds as a tuple, a list of indices, or None for all."""


def _index(chosen: Slice) -> Array | slice:
    index = slice(*chosen) if isinstance(chosen, tuple) else chosen
    return index if isinstance(index, slice) else to_numpy(index)


def is_one_index(chosen: Slice) -> bool:
    return chosen is not None and getattr(_index(chosen), "ndim", None) == 0


def take(array: Array, chosen: Slice, axis: int, option: str = "batch_slice") -> Array:
    if chosen is None:
        return array
    try:
        taken: Array = array[(slice(None),) * axis + (_index(chosen),)]
    except IndexError as error:
        counted = "tokens" if option == "pos_slice" else "rows"
        raise ArgumentError(
            f"{option} does not fit {array.shape[axis]} {counted}: {error}"
        ) from None
    return taken


def _columns(positions: Array, pos_slice: Slice) -> Array:
    """The columns that a slice takes of each row, with -1 where the row is too short.

    Negative indices count from a row's last token, and so skip the padding after it.
    """
    width = positions.shape[1]
    usual = np.atleast_1d(take(np.arange(width), pos_slice, 0, "pos_slice"))
    ends = ((positions >= 0) * np.arange(1, width + 1)).max(1, initial=0)
    if not isinstance(index := _index(pos_slice), slice):
        is_negative = index < 0 if index.dtype.kind == "i" else False
        moved: Array = usual - is_negative * (width - ends[:, None])
        return moved.clip(-1)
    rows = [np.arange(end)[index] for end in ends]
    taken = np.full((len(rows), max(len(usual), *map(len, rows))), -1)
    side: Side = "left" if (index.start or 0) < 0 < (index.step or 1) else "right"
    for target, row in zip(taken, rows, strict=True):
        target[columns(len(row), len(target), side)] = row
    return taken


def slice_tokens(
    values: Array, positions: Array, pos_slice: Slice, axis: int = 1, filler: float = 0
) -> Array:
    """Slices the axis of tokens, which stays even for one index. `positions` has -1 for padding."""
    if pos_slice is None:
        return values
    chosen = _columns(positions, pos_slice)
    taken = np.moveaxis(values, axis, 1)[np.arange(len(chosen))[:, None], chosen]
    taken[chosen < 0] = filler
    return np.moveaxis(taken, 1, axis)


def slice_positions(positions: Array, pos_slice: Slice) -> Array:
    return slice_tokens(positions, positions, pos_slice, filler=-1)
