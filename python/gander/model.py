"""Loading a model, and all that can be done with it."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, Literal, TypeAlias, TypedDict

import numpy as np
from numpy.typing import ArrayLike

from gander import _embed, _forward, _gradients, _tower, generation
from gander._arrays import Array, to_numpy
from gander._batch import (
    Batch,
    Input,
    Side,
    Slice,
    States,
    encode,
    pad_tokens,
    slice_positions,
    split_rows,
)
from gander._core import Config, Core, Piece
from gander._ffi import lib, output
from gander._options import check_keywords, one_of
from gander._run import Recording
from gander.cache import ActivationCache, Replay
from gander.chat import Delta, Messages, Reply, Tools, Turn, request_of
from gander.errors import ArgumentError, UnsupportedError
from gander.generation import Completion, Sampling, Settings
from gander.hooks import Filter, Hook, HookFunction, HookPoint, Target
from gander.image import Image, Images, ImageSource, load_image, load_images
from gander.progress import Progress
from gander.state import Orientation, Saved, State
from gander.tokenizer import Tokenizer, text_span

if TYPE_CHECKING:
    from typing_extensions import Self, Unpack

Hooks: TypeAlias = Iterable[tuple[Filter, HookFunction]]


class Forward(TypedDict, total=False):
    """The keywords of `forward`, `run_with_hooks` and `run_with_cache`."""

    return_type: _forward.ReturnType
    """By default the logits, [batch, tokens, vocabulary]. None computes only the last token's."""
    loss_per_token: bool
    images: Images
    """Each fills the next image token of its row. In a row without any, they go before the text."""
    state: States
    """Goes on from this state, or one for each row, and advances it."""
    prepend_bos: bool | None
    padding_side: Side
    """The side on which a shorter row's results have zeros; "right" by default. Ids that come
    padded keep their columns."""
    decoder_input: Input | None
    """For an encoder-decoder, what follows the prompt: by default, only the start token."""
    stop_at_layer: int | None
    """Gives the residual that enters this layer, runs no further, and leaves `state` as it was."""


def load(
    name: str | os.PathLike[str],
    *,
    tensors: Literal["numpy", "torch"] = "numpy",
    progress: Progress = None,
    **options: str | os.PathLike[str] | int | tuple[int, int] | None,
) -> Model:
    """Loads a file, a folder or a hub name.

    `options` are the command line's, with underscores: `precision="exact"`, `cache_type="q8_0"`.
    """
    return Model(Core(os.fsdecode(name), tensors, progress, options))


class Model:
    """Made by `load`. Threads may share one, and then share the hooks of `add_hook`."""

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
    def cfg(self) -> Config:
        return self._core.config()

    @property
    def fingerprint(self) -> str:
        """The hash that state files and exports record. It covers every weight, so the first use
        reads them all, unless an earlier process has.
        """
        return f"{output('uint64_t', lib.gander_model_fingerprint, self._core.handle.pointer):016x}"

    def has_fingerprint(self, stored: str) -> bool:
        """Whether `stored` is this model's fingerprint, of the present kind or an earlier one."""
        if not re.fullmatch(r"[0-9a-f]{16}", stored):
            return False
        model = self._core.handle.pointer
        return bool(output("bool", lib.gander_model_has_fingerprint, model, int(stored, 16)))

    def new_state(self) -> State:
        """The state of an empty sequence."""
        return State(self._core.handle)

    def load_state(self, saved: Saved, orientation: Orientation = None) -> State:
        state = self.new_state()
        state.load(saved, orientation)
        return state

    def load_image(self, source: ImageSource) -> Image:
        """Decodes and scales an image, as any call would that is given `source` in `images`."""
        return load_image(self._core.handle, source)

    def encode_image(self, source: ImageSource) -> Image:
        """Runs an image through the tower and its hooks. The result has `embeddings`, and serves in
        place of the image without running the tower again.
        """
        return _tower.encode_images(self._core, [self.load_image(source)], self._core.hooks)[0]

    @property
    def tokenizer(self) -> Tokenizer:
        return self._core.tokenizer

    def to_tokens(
        self,
        input: Input,
        prepend_bos: bool | None = None,
        padding_side: Side = "right",
        *,
        images: Images = None,
    ) -> Array:
        """Ids, [batch, tokens]. Shorter rows are filled with `gander.PADDING`, which is skipped."""
        one_of("padding_side", padding_side, "left", "right")
        rows = self._encode(split_rows(input)[0], prepend_bos, images)
        return self._core.wrap(pad_tokens([ids[text_span(ids)] for ids in rows], padding_side))

    def to_str_tokens(
        self, input: Input, prepend_bos: bool | None = None, *, images: Images = None
    ) -> list[Any]:
        """Each token's text; for a batch, a list of such lists. An array of one row is no batch.

        Padding before a text gives empty strings, so that an index is still a column.
        """
        rows, alone = split_rows(to_numpy(input)[None] if _is_one_id(input) else input)
        ids = self._encode(rows, prepend_bos, images)
        unpadded = (row[: text_span(row).stop].tolist() for row in ids)
        spelled = [list(map(self.tokenizer.spell, row)) for row in unpadded]
        return spelled[0] if alone or (len(rows) == 1 and hasattr(input, "shape")) else spelled

    def _encode(self, rows: Sequence[Any], prepend_bos: bool | None, images: Images) -> list[Array]:
        pairs = zip(rows, load_images(self._core.handle, images, len(rows)), strict=True)
        return [encode(self._core, row, prepend_bos, own) for row, own in pairs]

    def to_string(self, tokens: ArrayLike) -> Any:
        """The text of some tokens; for a batch, a list of texts."""
        if _is_one_id(tokens):
            return self.tokenizer.decode(tokens)
        rows, alone = split_rows(tokens)
        texts = [self.tokenizer.decode(row) for row in rows]
        return texts[0] if alone else texts

    def to_single_token(self, string: str) -> int:
        return self.tokenizer.single_token(string)

    def weight(self, name: str) -> Array:
        """`embed.weight`, `unembed.weight`, `ln_final.weight` or `ln_final.bias`, as float32."""
        return self._core.wrap(self._core.read_weight(name))

    @cached_property
    def W_E(self) -> Array:
        """A copy of the embedding, [vocabulary, width]. Editing it does not change the model."""
        return self.weight("embed.weight")

    @cached_property
    def W_U(self) -> Array:
        """A copy of the head, [width, vocabulary]. The final norm is not folded into it."""
        return self.weight("unembed.weight").T

    def tokens_to_residual_directions(self, tokens: str | ArrayLike) -> Array:
        """The columns of `W_U` for these tokens, [..., width]."""
        return self._core.wrap(self._core.directions(tokens))

    def ln_final(self, residuals: ArrayLike) -> Array:
        checked = self._core.check_residuals(to_numpy(residuals))
        return self._core.wrap(self._core.final_norm(checked))

    def logit_lens(self, residuals: ArrayLike) -> Array:
        """Passes [..., width] through the final norm and the head, as a step does, to logits."""
        checked = self._core.check_residuals(to_numpy(residuals))
        return self._core.wrap(self._core.unembed(checked))

    # Forward passes, with TransformerLens's hooks and cache.

    @property
    def hook_dict(self) -> dict[str, HookPoint]:
        """Every point by its name, in the order that a step reaches them.

        The vision tower's are left out; `hook_points("visual.*")` loads it and lists them.
        """
        return {point.name: point for point in self._core.points.all}

    def hook_point(self, name: str) -> HookPoint:
        """The point of this name or alias."""
        return self._core.points.find(name)

    def hook_points(self, names: Filter) -> list[HookPoint]:
        return [target.point for target in self._core.points.select(names)]

    def add_hook(
        self,
        name: Filter,
        hook: HookFunction,
        dir: str = "fwd",
        is_permanent: bool = False,
        prepend: bool = False,
        reads_only: bool = False,
    ) -> None:
        """Hooks every later call, on any thread.

        With `reads_only`, what the hook does to its value is ignored.
        """
        _refuse_gradients(dir != "fwd")
        core = self._core
        core.added_hooks.add(core.points.hooks(name, hook, reads_only, is_permanent), prepend)

    def reset_hooks(self, clear_contexts: bool = True, including_permanent: bool = False) -> None:
        core = self._core
        core.added_hooks.remove([h for h in core.hooks if including_permanent or not h.permanent])
        if clear_contexts:
            core.points.clear_contexts()

    @contextmanager
    def hooks(self, fwd_hooks: Hooks = (), bwd_hooks: Hooks = ()) -> Iterator[Self]:
        """Hooks the calls that this thread or task begins within the `with` block."""
        with self._core.added_hooks.block(self._read_hooks(fwd_hooks, bwd_hooks)):
            yield self

    def forward(self, input: Input, **options: Unpack[Forward]) -> Any:
        batch = self._read_batch("forward", input, options)
        hooks = self._core.hooks
        return self._forward(_tower.encode_batch(self._core, batch, hooks), hooks, (), options)

    __call__ = forward

    def run_with_hooks(
        self, input: Input, fwd_hooks: Hooks = (), bwd_hooks: Hooks = (), **options: Unpack[Forward]
    ) -> Any:
        """A forward pass that, for each `(filter, fn)`, calls `fn(value, hook)` at its points."""
        own = self._read_hooks(fwd_hooks, bwd_hooks)
        hooks = (*self._core.hooks, *own)
        batch = self._read_batch("run_with_hooks", input, options)
        _tower.check_has_images(batch, [hook.target for hook in own])
        return self._forward(_tower.encode_batch(self._core, batch, hooks), hooks, (), options)

    def run_with_cache(
        self,
        input: Input,
        names_filter: Filter | None = None,
        remove_batch_dim: bool = False,
        pos_slice: Slice = None,
        **options: Unpack[Forward],
    ) -> tuple[Any, ActivationCache]:
        """A forward pass that records the filter's points; by default, all but those on request."""
        core, hooks = self._core, self._core.hooks
        batch = self._read_batch("run_with_cache", input, options)
        batch.check_not_empty()
        if remove_batch_dim and len(batch.rows) != 1:
            raise ArgumentError(f"remove_batch_dim needs one row, not {len(batch.rows)}")
        positions = slice_positions(batch.positions(), pos_slice)
        targets = self._targets(names_filter, options.get("stop_at_layer"))
        of_source = slice_positions(batch.source.positions(), pos_slice) if batch.source else None
        in_tower = _tower.recordings_for(batch, targets)
        recordings = [
            Recording(target, batch, chosen)
            for target in targets
            if not target.point.in_tower
            and (chosen := of_source if target.point.in_encoder else positions) is not None
        ]
        batch = _tower.encode_batch(core, batch, hooks, in_tower)
        replay = Replay(core, batch, hooks)
        result = self._forward(batch, hooks, recordings, options)
        cache = ActivationCache(core, in_tower + recordings, positions, replay)
        return result, cache.remove_batch_dim() if remove_batch_dim else cache

    def score(
        self,
        input: Input,
        state: States = None,
        prepend_bos: bool | None = None,
        padding_side: Side = "right",
        decoder_input: Input | None = None,
        *,
        images: Images = None,
    ) -> Array:
        """Each token's log-probability, [batch, tokens], keeping the logits of one chunk at a time.

        It is NaN for padding, and for a first token with no logits before it. An encoder-decoder
        scores its `decoder_input`.
        """
        core = self._core
        batch = Batch.read(core, input, state, prepend_bos, padding_side, decoder_input, images)
        if batch.source and decoder_input is None:
            raise ArgumentError("an encoder-decoder scores a reply; give it as decoder_input")
        batch = _tower.encode_batch(core, batch, core.hooks)
        return core.wrap(_forward.score(core, batch, core.hooks))

    def embed(
        self,
        input: Input,
        *,
        prompt_name: str | None = None,
        prompt: str | None = None,
        pooling: Literal["last", "mean", "cls"] | None = None,
        dimensions: int | None = None,
        normalize: bool | None = None,
    ) -> Array:
        """One vector for a text or a list of ids, or [batch, dimensions] for a batch.

        Whatever is None follows the model's files. Only a text gets a prompt, a BOS and an EOS.
        """
        core = self._core
        rows, alone = split_rows(input)
        options = {"prompt_name": prompt_name, "prompt": prompt, "pooling": pooling}
        vectors = _embed.embed(
            core, rows, core.hooks, {**options, "dimensions": dimensions, "normalize": normalize}
        )
        return core.wrap(vectors[0] if alone else vectors)

    def vjp(
        self,
        input: Input,
        d_logits: ArrayLike | _gradients.Metric,
        wrt: Filter,
        state: States = None,
        *,
        add: Mapping[str, ArrayLike] | None = None,
        prepend_bos: bool | None = None,
        padding_side: Side = "right",
    ) -> dict[str, Array]:
        """The gradient of `sum(logits * d_logits)` for each of `wrt`. It does not advance `state`.

        In place of `d_logits`, a function may turn the logits into one number, using PyTorch.
        `wrt` is a filter of points, which may also name the starting state's arrays: "state.3".
        `add` gives arrays that are added at their points on the way forward.
        """
        core = self._core
        _gradients.check_model(core)
        batch = Batch.read(core, input, state, prepend_bos, padding_side)
        added = _gradients.read_added(core, batch, add or {})
        if callable(d_logits):
            d_logits = _gradients.differentiate(d_logits, _gradients.logits(core, batch, added))
        found = _gradients.vjp(core, batch, d_logits, wrt, added, isinstance(state, list | tuple))
        return {name: core.wrap(gradient) for name, gradient in found.items()}

    def _read_hooks(self, fwd_hooks: Hooks, bwd_hooks: Hooks) -> list[Hook]:
        _refuse_gradients(bool(bwd_hooks))
        hooks = []
        for pair in fwd_hooks:
            if not isinstance(pair, tuple | list) or len(pair) != 2:
                raise TypeError(f"fwd_hooks is a list of (name, function), and holds {pair!r}")
            hooks += self._core.points.hooks(*pair)
        return hooks

    def _read_batch(self, function: str, input: Input, options: Forward) -> Batch:
        check_keywords(function, options, Forward.__annotations__)
        state, side = options.get("state"), options.get("padding_side", "right")
        prepend_bos, decoder_input = options.get("prepend_bos"), options.get("decoder_input")
        images = options.get("images")
        return Batch.read(self._core, input, state, prepend_bos, side, decoder_input, images)

    def _targets(self, names: Filter | None, stop_at_layer: int | None) -> list[Target]:
        points = self._core.points
        usual = [Target(point) for point in points.all if not point.on_request]
        by_name: dict[str, Target] = {}
        for target in usual if names is None else points.select(names):
            first = by_name.setdefault(target.point.name, target)
            if (first.point.heads, first.positions) != (target.point.heads, target.positions):
                raise ArgumentError(
                    f"names_filter selects {target.point.name} in two ways; merge them"
                )
        targets = sorted(by_name.values(), key=lambda target: target.point.index)
        if stop_at_layer is None:
            return targets
        layer = _forward.stop_layer(self._core, stop_at_layer)
        return [target for target in targets if _forward.comes_before(target.point, layer)]

    def _forward(
        self, batch: Batch, hooks: Sequence[Hook], recordings: Sequence[Recording], options: Forward
    ) -> Any:
        core = self._core
        if (stop_at_layer := options.get("stop_at_layer")) is not None:
            layer = _forward.stop_layer(core, stop_at_layer)
            return core.wrap(_forward.forward_until(core, batch.fork(), hooks, recordings, layer))
        return_type, per_token = options.get("return_type", "logits"), options.get("loss_per_token")
        return _forward.forward(core, batch, hooks, recordings, return_type, bool(per_token))

    # Generating.

    def generate(
        self,
        input: Input = "",
        max_new_tokens: int | None = 10,
        *,
        return_type: Literal["input", "str", "tokens", "completion"] = "input",
        images: Images = None,
        state: States = None,
        prepend_bos: bool | None = None,
        padding_side: Side = "left",
        verbose: bool = True,
        **sampling: Unpack[Sampling],
    ) -> Any:
        """Continues each row, by at most `max_new_tokens` unless that is None.

        It returns the prompt and what follows, as texts or as ids [batch, tokens], whichever it was
        given; or a `Completion`, which is what follows alone. A batch gets a list. Hooks see the
        whole prompt, and then each token that is fed. A `state` ends up holding them all. An
        encoder-decoder's prompt is left out of the result.
        """
        one_of("return_type", return_type, "input", "str", "tokens", "completion")
        core = self._core
        given, alone = split_rows(input)
        settings = Settings(core, "generate", len(given), max_new_tokens, sampling)
        batch = Batch.read(core, input, state, prepend_bos, padding_side, images=images)
        batch = _tower.encode_batch(core, batch.aligned(padding_side), core.hooks)
        if return_type == "input":
            return_type = "str" if isinstance(given[0], str) else "tokens"
        if core.info.has_encoder:
            given = [np.empty(0, np.int32)] * len(given)
        prompts = given
        if return_type == "str":
            prompts = [p if isinstance(p, str) else core.tokenizer.decode(p, True) for p in given]
        rows = generation.complete(core, batch, core.hooks, settings, verbose)
        results: list[Any] = [Completion.of(pieces) for pieces in rows]
        if return_type == "tokens":
            joined = []
            for prompt, row, own, new in zip(given, batch.rows, batch.images, results, strict=True):
                # Padding on the left stays, so that the new tokens begin in one column.
                ids = row if isinstance(prompt, str) else encode(core, prompt, None, own)
                joined.append(np.append(ids[: text_span(ids).stop], np.array(new.tokens, np.int32)))
            return core.wrap(pad_tokens(joined, "right"))
        if return_type == "str":
            results = [prompt + new.text for prompt, new in zip(prompts, results, strict=True)]
        return results[0] if alone else results

    def stream(
        self,
        input: Input = "",
        max_new_tokens: int | None = 10,
        *,
        images: Images = None,
        state: States = None,
        prepend_bos: bool | None = None,
        padding_side: Side = "left",
        **sampling: Unpack[Sampling],
    ) -> Iterator[Piece]:
        """As `generate`, but gives each token as it comes. `state` may be edited between them."""
        core = self._core
        batch = Batch.read(core, input, state, prepend_bos, padding_side, images=images)
        batch = _tower.encode_batch(core, batch.aligned(padding_side), core.hooks)
        settings = Settings(core, "stream", len(batch.rows), max_new_tokens, sampling)
        return generation.stream(core, batch, core.hooks, settings)

    def chat(
        self,
        messages: Messages,
        max_new_tokens: int | None = 4096,
        *,
        system: str | None = None,
        tools: Tools = None,
        tool_choice: str | Mapping[str, Any] | None = None,
        thinking: bool | None = None,
        images: Images = None,
        **sampling: Unpack[Sampling],
    ) -> Reply:
        """The assistant's next message, in the model's template."""
        core, constraint = self._core, generation.take_constraint(sampling)
        settings = Settings(core, "chat", 1, max_new_tokens, sampling)
        request = request_of(messages, system, tools, tool_choice, constraint)
        turn, hooks = Turn(core, request, thinking, images), core.hooks
        batch = _tower.encode_batch(core, turn.begin(settings), hooks)
        (pieces,) = generation.complete(core, batch, hooks, settings, True)
        return Reply.of(list(turn.read(pieces)), Completion.of(pieces))

    def stream_chat(
        self,
        messages: Messages,
        max_new_tokens: int | None = 4096,
        *,
        system: str | None = None,
        tools: Tools = None,
        tool_choice: str | Mapping[str, Any] | None = None,
        thinking: bool | None = None,
        images: Images = None,
        **sampling: Unpack[Sampling],
    ) -> Iterator[Delta]:
        """As `chat`, but gives the reply as it comes."""
        core, constraint = self._core, generation.take_constraint(sampling)
        settings = Settings(core, "stream_chat", 1, max_new_tokens, sampling)
        request = request_of(messages, system, tools, tool_choice, constraint)
        turn, hooks = Turn(core, request, thinking, images), core.hooks
        batch = _tower.encode_batch(core, turn.begin(settings), hooks)
        return turn.read(generation.stream(core, batch, hooks, settings))


def _is_one_id(tokens: Any) -> bool:
    return isinstance(tokens, int) or getattr(tokens, "ndim", None) == 0


def _refuse_gradients(wanted: bool) -> None:
    if wanted:
        raise UnsupportedError("there are only forward hooks; model.vjp gives gradients")
