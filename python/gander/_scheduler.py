"""The library's scheduler, and its events as Python objects."""

from __future__ import annotations

from dataclasses import dataclass, field, fields
from functools import partial
from typing import Any, Literal, NamedTuple, TypeAlias, cast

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
    sized,
)
from gander.errors import Error

Finish: TypeAlias = Literal["eos", "stop", "length", "context"]


@dataclass(frozen=True)
class Usage:
    """What a row cost."""

    prompt_tokens: int
    reused_tokens: int
    """Those of the prompt that came from the prefix cache."""
    reply_tokens: int
    drafted_tokens: int
    accepted_tokens: int
    """Those of the drafted tokens that were right, each of which spared a step."""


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
    """It serves one call at a time, on that call's thread, and keeps its cache for the next."""

    def __init__(self, model: Handle, no_cache: bool, no_drafts: bool):
        self.runner = Handle("runner", lib.gander_runner_create, model.pointer, needs=(model,))
        self._events: list[Event] = []
        self._ids: list[Any] = []
        # After Ctrl-C the step may as well end, and leave its states valid.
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
            call(lib.gander_turn_fill_request, turn.pointer, request)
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
