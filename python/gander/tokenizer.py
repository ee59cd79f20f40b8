"""Text to token ids and back."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from gander._arrays import Array, borrow, to_numpy
from gander._ffi import Handle, call, error_from, ffi, from_c, lib
from gander.errors import ArgumentError

PADDING = -100
"""Fills out the shorter rows of an array of ids. Any real token could be taken for text; this is
none, and PyTorch's losses ignore it."""


def token_ids(tokens: ArrayLike, vocabulary: int) -> Array:
    """Checks ids of any shape, before narrowing them could change one."""
    ids = to_numpy(tokens)
    if ids.size and ids.dtype.kind not in "iu":
        raise TypeError(f"token ids are whole numbers, not {ids.dtype}")
    if (wrong := ids[((ids < 0) & (ids != PADDING)) | (ids >= vocabulary)]).size:
        raise ArgumentError(
            f"token id {wrong[0]} is out of range: this model has ids 0 to {vocabulary - 1}"
        )
    return ids.astype(np.int32, order="C")


def text_span(ids: Array) -> slice:
    """Where a row's tokens lie within its padding."""
    (real,) = np.nonzero(ids != PADDING)
    if not len(real):
        return slice(0, 0)
    if real[-1] - real[0] >= len(real):
        raise ArgumentError(
            'a row has padding between its tokens; use padding_side="left" before appending to rows'
        )
    return slice(int(real[0]), int(real[-1]) + 1)


class Tokenizer:
    """A model's tokenizer. An id that it lacks, such as `bos_token_id`, is None."""

    def __init__(self, model: Handle):
        err = ffi.new("gander_error *")
        self._model = model
        self._pointer: Any = lib.gander_model_tokenizer(model.pointer, err)
        if not self._pointer:
            raise error_from(err)
        self._vocabulary = max(len(self), lib.gander_model_describe(model.pointer).vocabulary)
        bos, eos = lib.gander_tokenizer_bos(self._pointer), lib.gander_tokenizer_eos(self._pointer)
        self.bos_token_id: int | None = bos if bos >= 0 else None
        self.eos_token_id: int | None = eos if eos >= 0 else None

    def __len__(self) -> int:
        return int(lib.gander_tokenizer_size(self._pointer))

    def encode(self, text: str, prepend_bos: bool | None = None) -> Array:
        """With `prepend_bos` None, the tokenizer's own rule decides whether a token comes first."""
        if not isinstance(text, str):
            raise TypeError(f"a text must be a string, not {type(text).__name__}")
        raw = text.encode(errors="surrogateescape")
        flags = 0 if prepend_bos is None else lib.GANDER_ENCODE_NO_BOS
        out, count = ffi.new("int32_t **"), ffi.new("size_t *")
        try:
            call(lib.gander_encode, self._pointer, raw, len(raw), flags, out, count)
            ids = borrow(out[0], [count[0]], np.int32).copy()
        finally:
            lib.gander_free(out[0])
        if not prepend_bos:
            return ids
        first = self.eos_token_id if self.bos_token_id is None else self.bos_token_id
        if first is None:
            raise ArgumentError("this tokenizer has no token to begin with; leave out prepend_bos")
        return np.insert(ids, 0, first)

    def single_token(self, text: str) -> int:
        if len(ids := self.encode(text, prepend_bos=False)) != 1:
            raise ArgumentError(f"{text!r} is {len(ids)} tokens, not one; see to_str_tokens")
        return int(ids[0])

    def decode(self, tokens: ArrayLike, skip_special_tokens: bool = False) -> str:
        """The text that `tokens` begin. Bytes that make no character become U+FFFD."""
        given = token_ids(tokens, self._vocabulary)
        ids = given[given != PADDING].tolist()
        if skip_special_tokens:
            return self._plain_text(ids)
        text = b"".join(map(self.token_bytes, ids)).decode(errors="replace")
        # SentencePiece puts a space before a text, and only the library knows whether this does.
        if text.startswith(" ") and " " + self._plain_text(ids[:1]) == self.spell(ids[0]):
            return text[1:]
        return text

    def token_bytes(self, token: int) -> bytes:
        length = ffi.new("size_t *")
        start = lib.gander_token_bytes(self._pointer, token, length)
        return bytes(ffi.buffer(start, length[0]))

    def spell(self, token: int) -> str:
        """One token as it stands within a text."""
        return "" if token == PADDING else self.token_bytes(token).decode(errors="replace")

    def _plain_text(self, ids: list[int]) -> str:
        decoder = Handle("decoder", lib.gander_decoder_create, self._pointer, True, needs=(self,))
        length = ffi.new("size_t *")
        texts = [
            from_c(lib.gander_decoder_push(decoder.pointer, i, length), length[0]) for i in ids
        ]
        return "".join(texts) + from_c(lib.gander_decoder_flush(decoder.pointer, length), length[0])
