"""What every part of a `Model` shares: the loaded weights, and the library's schedulers."""

from __future__ import annotations

import importlib
import os
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, fields
from functools import partial
from types import SimpleNamespace
from typing import Any, Literal, NamedTuple, NoReturn, TypeAlias, cast

import numpy as np
from numpy.typing import ArrayLike

from gander._arrays import Array, allocate, floats, shape_of
from gander._ffi import (
    Handle,
    call,
    callback,
    enum_word,
    error_from,
    ffi,
    from_c,
    invoke,
    lib,
    output,
    sized,
    to_c,
)
from gander._options import SCHEDULER_OPTIONS, ModelOptions, one_of, struct_fields
from gander.errors import ArgumentError, Error, NotFoundError, UnsupportedError
from gander.hooks import AddedHooks, Hook, Points
from gander.progress import Progress, Report, reporter
from gander.tokenizer import PADDING, Tokenizer, token_ids

Finish: TypeAlias = Literal["eos", "stop", "length", "context"]


@dataclass(frozen=True)
class Usage:
    """The tokens that one row took."""

    prompt_tokens: int
    reused_tokens: int
    """The tokens of the prompt that came from the prefix cache."""
    reply_tokens: int
    drafted_tokens: int
    accepted_tokens: int
    """Those of the drafted tokens that were right, each of which spared a step."""
    encoded_images: int = 0
    """The images that went through the tower for it, as no cache had them."""


@dataclass(frozen=True)
class Piece:
    """One generated token."""

    row: int
    token: int
    text: str
    """The text that is now certain. Part of a character or a stop string waits for more."""
    logprob: float
    """From the logits before any bias, penalty or temperature."""
    finish: Finish | None
    usage: Usage | None = field(default=None, compare=False)
    """Only a row's last piece has it."""


class Prefilled(NamedTuple):
    """How far a row's prompt has come. The count includes the reused tokens."""

    row: int
    n_tokens: int
    n_reused: int


Event: TypeAlias = Piece | Prefilled | Error


def _listen(events: list[Event], user: Any, event: Any) -> None:
    row, usage, piece = int(ffi.cast("size_t", user)), event.usage, event.piece
    if event.kind == lib.GANDER_EVENT_PROGRESS:
        events.append(Prefilled(row, usage.read_tokens, usage.reused_tokens))
    elif event.kind == lib.GANDER_EVENT_TOKEN:
        finish = cast(Finish, enum_word("gander_finish", piece.finish)) if piece.finish else None
        cost = Usage(*(getattr(usage, f.name) for f in fields(Usage))) if finish else None
        text = from_c(piece.text, piece.length)
        events.append(Piece(row, piece.token, text, piece.logprob, finish, cost))
    elif event.error:
        events.append(error_from(event.error))


class Scheduler:
    """A scheduler serves one call at a time, on its thread, and keeps its cache for the next."""

    def __init__(self, model: Handle, no_cache: bool, no_drafts: bool):
        self.runner = Handle("runner", lib.gander_runner_create, model.pointer, needs=(model,))
        self._events: list[Event] = []
        self._ids: list[Any] = []
        # Ctrl-C in the listener lets the step finish, so that its states stay valid.
        self._listener = callback("gander_listener", partial(_listen, self._events), stops=False)
        options = sized(
            "gander_scheduler_options",
            max_running=256,
            max_waiting=2**31,
            no_cache=no_cache,
            no_drafts=no_drafts,
            cached_sequences=2,  # The process has other uses for its memory.
            logit_rows=lib.gander_model_describe(model.pointer).chunk,
        )
        create, needs = lib.gander_scheduler_create, (self.runner, self._listener)
        self.handle = Handle("scheduler", create, self.runner.pointer, options, needs=needs)

    def submit(self, row: int, turn: Handle | None = None, **given: object) -> None:
        """`given` are fields of a `gander_request`, to which a chat's `turn` adds its own."""
        user = ffi.cast("void *", row)
        request = sized("gander_request", listener=self._listener, user=user, sequence=row, **given)
        if turn:
            images = request.images  # They are the turn's, unless the tower's hooks replaced them.
            call(lib.gander_turn_fill_request, turn.pointer, request)
            request.images = images
        # It is listed first, so that Ctrl-C cannot leave a request that nobody would cancel.
        self._ids.append(request_id := ffi.new("uint64_t *"))
        call(lib.gander_scheduler_submit, self.handle.pointer, request, request_id)

    def step(self) -> list[Event] | None:
        """Gives the events of one step, or None once every request has ended."""
        self._events.clear()
        if invoke(lib.gander_scheduler_step, self.handle.pointer):
            return self._events.copy()
        self._ids.clear()
        return None

    def cancel_all(self) -> None:
        """This computes nothing, and touches no state of the caller's."""
        for request_id in self._ids:
            lib.gander_scheduler_cancel(self.handle.pointer, request_id[0])
        while self._ids:
            self.step()


_PROGRESS = "bool(*)(void *, const char *, uint64_t, uint64_t)"


def progress_callback(report: Report) -> Any:
    """For a `gander_progress`, even if it shows nothing, since Ctrl-C is handled only within it."""
    return callback(_PROGRESS, lambda _, task, done, total: report(from_c(task), done, total))


def _load(name: str, options: Mapping[str, object], progress: Progress) -> Handle:
    if not os.path.exists(name):  # The hub is being asked anyway, so it may give a tokenizer too.
        options = {"tokenizer_need": "required", **options}
    settings = ModelOptions(options)
    with reporter(progress) as report:
        hear = progress_callback(report)
        settings.pointer.progress.report = hear
        return Handle("model", lib.gander_model_load, to_c(name), settings.pointer)


def _wrapper(tensors: str) -> Callable[[Array], Any]:
    one_of("tensors", tensors, "numpy", "torch")
    if tensors == "numpy":
        return lambda array: array
    try:
        from_numpy: Callable[[Array], Any] = importlib.import_module("torch").from_numpy
    except ImportError as error:
        raise ImportError('tensors="torch" needs PyTorch; pip install torch') from error
    return from_numpy


@dataclass(frozen=True)
class Config:
    model_name: str
    n_layers: int
    d_model: int
    n_heads: int
    """This and `d_head` are attention's, or in a model without any, the recurrence's."""
    d_head: int
    d_mlp: int | None
    d_vocab: int
    n_ctx: int | None
    eps: float
    normalization_type: Literal["LN", "RMS"]


class Core:
    def __init__(self, name: str, tensors: str, progress: Progress, options: Mapping[str, object]):
        if not (progress is None or isinstance(progress, bool) or callable(progress)):
            raise TypeError(f"progress takes True, False, None or a function, not {progress!r}")
        self.name = name
        self.wrap: Callable[[Array], Array] = _wrapper(tensors)
        self.progress = progress
        self.shifts_context = bool(options.get("context_shift"))
        self._no_cache, self._no_draft = (bool(options.get(o)) for o in SCHEDULER_OPTIONS)
        self.handle = _load(name, options, progress)
        self.info = SimpleNamespace(**struct_fields(lib.gander_model_describe(self.handle.pointer)))
        self.points = Points(self.handle)
        self.added_hooks = AddedHooks()
        self._tokenizer: Tokenizer | None = None
        self._idle_schedulers: list[Scheduler] = []

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            "a model and its caches cannot be pickled or copied; load the model again, and take "
            "dict(cache) for a cache's arrays"
        )

    @property
    def hooks(self) -> tuple[Hook, ...]:
        """The hooks in force for a call that this thread or task begins now."""
        return self.added_hooks.in_force()

    @property
    def tokenizer(self) -> Tokenizer:
        if self._tokenizer is None:
            self._tokenizer = Tokenizer(self.handle)
        return self._tokenizer

    def take_scheduler(self) -> Scheduler:
        """Each call has its own scheduler, so threads, streams and hooks may all use the model.

        The last to be returned is the first to be taken, so successive calls share a prefix cache.
        """
        with suppress(IndexError):
            while not (scheduler := self._idle_schedulers.pop()).handle.is_usable:
                continue
            return scheduler
        return Scheduler(self.handle, self._no_cache, self._no_draft)

    def return_scheduler(self, scheduler: Scheduler) -> None:
        self._idle_schedulers.append(scheduler)

    def config(self) -> Config:
        def first_shape(suffix: str) -> tuple[int, ...]:
            return next((p.shape for p in self.points.all if p.name.endswith(suffix)), ())

        n_heads, d_head = first_shape(".attn.hook_z") or first_shape(".hook_recurrence_out")
        hidden = first_shape(".mlp.hook_post")
        return Config(
            model_name=self.name,
            n_layers=self.info.layers,
            d_model=self.info.width,
            n_heads=n_heads,
            d_head=d_head,
            d_mlp=hidden[0] if hidden else None,
            d_vocab=self.info.vocabulary,
            n_ctx=self.info.context or None,
            eps=self.info.norm_epsilon,
            normalization_type="LN" if self.has_layer_norms() else "RMS",
        )

    def _weight_shape(self, name: str) -> tuple[int, ...]:
        model = self.handle.pointer
        return shape_of(output("gander_tensor", lib.gander_weight_describe, model, to_c(name)))

    def has_layer_norms(self) -> bool:
        try:
            return bool(self._weight_shape("ln_final.bias"))
        except NotFoundError:
            return False

    def read_weight(self, name: str) -> Array:
        values = allocate(
            name, self._weight_shape(name), "use tokens_to_residual_directions or logit_lens"
        )
        n_rows = len(values) if values.ndim == 2 else 1
        call(lib.gander_weight_read, self.handle.pointer, to_c(name), 0, n_rows, floats(values))
        return values

    def directions(self, tokens: str | ArrayLike) -> Array:
        """The head's rows for `tokens`, without reading the rest. Padding gets zeros."""
        given = self.tokenizer.single_token(tokens) if isinstance(tokens, str) else tokens
        ids = token_ids(given, self.info.vocabulary)
        rows = allocate("the directions", (ids.size, self.info.width), "use fewer tokens")
        name = to_c("unembed.weight")
        for token, row in zip(ids.ravel().tolist(), rows, strict=True):
            if token != PADDING:
                call(lib.gander_weight_read, self.handle.pointer, name, token, 1, floats(row))
        return rows.reshape(*ids.shape, self.info.width)

    def logit_shares(
        self, stack: Array, tokens: str | ArrayLike, incorrect_tokens: str | ArrayLike | None
    ) -> Array:
        """What each entry of a stack, divided by the final norm's scale, adds to a logit."""
        weights = self.directions(tokens)
        if incorrect_tokens is not None:
            wrong = self.directions(incorrect_tokens)
            if wrong.shape != weights.shape:
                raise ArgumentError("tokens and incorrect_tokens must have the same shape")
            weights -= wrong
        weights *= self.read_weight("ln_final.weight")  # It is not folded into W_U.
        if stack.ndim == 4 and weights.shape[:-1] == stack.shape[1:2]:
            weights = weights[:, None]  # A token for each row.
        try:
            shares: Array = (stack * weights).sum(-1)
        except ValueError:
            raise ArgumentError(
                f"tokens of shape {list(weights.shape[:-1])} do not fit a stack of "
                f"{list(stack.shape)}; give one, one for each row, or one for each row and position"
            ) from None
        return shares

    def check_additive(self) -> None:
        """Refuses a model whose residual is not the sum of its layers' outputs."""
        with suppress(NotFoundError):
            self.points.find("blocks.0.hook_resid_unscaled")
            raise UnsupportedError(
                "this model scales its residual after each layer, so its layers' outputs do not "
                "add up to it; use accumulated_resid"
            )
        if self.info.streams > 1:
            raise UnsupportedError(
                "this model's residual is several streams, so its layers' outputs do not add up "
                "to it; use accumulated_resid"
            )

    @property
    def residual_shape(self) -> tuple[int, ...]:
        streams, width = self.info.streams, self.info.width
        return (streams, width) if streams > 1 else (width,)

    def check_residuals(self, residuals: Array) -> Array:
        if residuals.dtype.kind != "f":
            raise TypeError(f"residuals are floating-point numbers, not {residuals.dtype}")
        if residuals.shape[-len(self.residual_shape) :] != self.residual_shape:
            sizes = ", ".join(map(str, self.residual_shape))
            raise ArgumentError(f"residuals have shape [..., {sizes}], not {list(residuals.shape)}")
        return np.ascontiguousarray(residuals, np.float32)

    def centre(self, residuals: Array) -> Array:
        """Subtracts the mean if the model has layer norms, as those do before they divide."""
        return (
            residuals - residuals.mean(-1, keepdims=True) if self.has_layer_norms() else residuals
        )

    def final_norm(self, residuals: Array) -> Array:
        centred = self.centre(residuals)
        scale = np.sqrt(np.square(centred).mean(-1, keepdims=True) + self.info.norm_epsilon)
        normed: Array = centred / scale * self.read_weight("ln_final.weight")
        return normed + self.read_weight("ln_final.bias") if self.has_layer_norms() else normed

    def unembed(self, residuals: Array) -> Array:
        rows = residuals.reshape(-1, self.info.streams * self.info.width)
        logits = allocate("the logits", (len(rows), self.info.vocabulary), "use fewer positions")
        scheduler = self.take_scheduler()
        try:
            runner = scheduler.runner
            for start in range(0, len(rows), self.info.chunk):  # Ctrl-C is answered between them.
                at = slice(start, start + self.info.chunk)
                call(
                    lib.gander_unembed,
                    runner.pointer,
                    floats(rows[at]),
                    len(rows[at]),
                    floats(logits[at]),
                )
        finally:  # Its prefix cache outlives a failure, or Ctrl-C.
            self.return_scheduler(scheduler)
        return logits.reshape(*residuals.shape[: -len(self.residual_shape)], self.info.vocabulary)
