"""The part of `Model` that runs nothing: its description, tokens, weights and states."""

from __future__ import annotations

import re
from functools import cached_property
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

from numpy.typing import ArrayLike

from gander import _weights
from gander._arrays import Array, to_numpy
from gander._batch import Input, Side, encode, pad_tokens, split_rows
from gander._core import Core
from gander._ffi import lib, output
from gander._options import one_of
from gander.errors import ArgumentError
from gander.state import Orientation, Saved, State
from gander.tokenizer import Tokenizer, text_span

if TYPE_CHECKING:
    from typing_extensions import Self


class Base:
    def __init__(self, core: Core):
        self._open_core = core

    @property
    def _core(self) -> Core:
        try:
            return self._open_core
        except AttributeError:
            raise ArgumentError("the model is closed; load it again") from None

    def close(self) -> None:
        """Lets go of the weights. They are freed once no state, cache or stream needs them."""
        vars(self).clear()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        if not vars(self):
            return "<gander.Model, closed>"
        info = self.info
        return f"<gander.Model {self._core.name}: {info.architecture}, {info.type}, {info.device}>"

    @property
    def info(self) -> SimpleNamespace:
        """The fields of `gander_model_info`: `architecture`, `type`, `device`, `parameters`..."""
        return SimpleNamespace(**vars(self._core.info))

    @cached_property
    def cfg(self) -> _weights.Config:
        return _weights.describe(self._core)

    @property
    def fingerprint(self) -> str:
        """What state files and exports know this model by. It covers every weight, so the first use
        reads them all, unless an earlier process has.
        """
        return f"{output('uint64_t', lib.gander_model_fingerprint, self._core.handle.pointer):016x}"

    def has_fingerprint(self, stored: str) -> bool:
        """Whether a stored fingerprint is this model's, which may be of an earlier kind."""
        if not re.fullmatch(r"[0-9a-f]{16}", stored):
            return False
        model = self._core.handle.pointer
        return bool(output("bool", lib.gander_model_has_fingerprint, model, int(stored, 16)))

    def new_state(self) -> State:
        """That of an empty sequence."""
        return State(self._core.handle)

    def load_state(self, saved: Saved, orientation: Orientation = None) -> State:
        state = self.new_state()
        state.load(saved, orientation)
        return state

    @property
    def tokenizer(self) -> Tokenizer:
        return self._core.tokenizer

    def to_tokens(
        self, input: Input, prepend_bos: bool | None = None, padding_side: Side = "right"
    ) -> Array:
        """[batch, tokens]. Shorter rows are filled with `gander.PADDING`, which no call reads."""
        one_of("padding_side", padding_side, "left", "right")
        rows = [encode(self._core, row, prepend_bos) for row in split_rows(input)[0]]
        return self._core.wrap(pad_tokens([ids[text_span(ids)] for ids in rows], padding_side))

    def to_str_tokens(self, input: Input, prepend_bos: bool | None = None) -> list[Any]:
        """Each token's text; for a batch, a list of such lists. An array of one row is no batch.

        Padding before a text gives empty strings, so that an index is still a column.
        """
        rows, alone = split_rows(to_numpy(input)[None] if _is_one_id(input) else input)
        ids = [encode(self._core, row, prepend_bos) for row in rows]
        unpadded = (row[: text_span(row).stop].tolist() for row in ids)
        spelled = [list(map(self.tokenizer.spell, row)) for row in unpadded]
        return spelled[0] if alone or (len(rows) == 1 and hasattr(input, "shape")) else spelled

    def to_string(self, tokens: ArrayLike) -> Any:
        """A string; for a batch, a list of them."""
        if _is_one_id(tokens):
            return self.tokenizer.decode(tokens)
        rows, alone = split_rows(tokens)
        texts = [self.tokenizer.decode(row) for row in rows]
        return texts[0] if alone else texts

    def to_single_token(self, string: str) -> int:
        return self.tokenizer.single_token(string)

    def weight(self, name: str) -> Array:
        """`embed.weight`, `unembed.weight`, `ln_final.weight` or `ln_final.bias`, as float32."""
        return self._core.wrap(_weights.read(self._core, name))

    @cached_property
    def W_E(self) -> Array:
        """[vocabulary, width]. It is a copy, so editing it changes nothing."""
        return self.weight("embed.weight")

    @cached_property
    def W_U(self) -> Array:
        """[width, vocabulary], likewise. The final norm is not folded into it."""
        return self.weight("unembed.weight").T

    def tokens_to_residual_directions(self, tokens: str | ArrayLike) -> Array:
        """The columns of `W_U` for these tokens, [..., width]."""
        return self._core.wrap(_weights.directions(self._core, tokens))

    def ln_final(self, residuals: ArrayLike) -> Array:
        checked = _weights.check_residuals(self._core, to_numpy(residuals))
        return self._core.wrap(_weights.final_norm(self._core, checked))

    def logit_lens(self, residuals: ArrayLike) -> Array:
        """Passes [..., width] through the final norm and the head, as a step does, to logits."""
        checked = _weights.check_residuals(self._core, to_numpy(residuals))
        return self._core.wrap(_weights.unembed(self._core, checked))


def _is_one_id(tokens: Any) -> bool:
    return isinstance(tokens, int) or getattr(tokens, "ndim", None) == 0
