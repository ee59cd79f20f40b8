"""What every part of a `Model` shares: the loaded weights, and schedulers to lend."""

from __future__ import annotations

import importlib
import os
from collections.abc import Callable, Mapping
from contextlib import suppress
from types import SimpleNamespace
from typing import Any, NoReturn

from gander._added_hooks import AddedHooks
from gander._arrays import Array
from gander._ffi import Handle, callback, from_c, lib, to_c
from gander._options import SCHEDULER_OPTIONS, ModelOptions, one_of, struct_fields
from gander._scheduler import Scheduler
from gander.hooks import Hook, Points
from gander.progress import Progress, reporter
from gander.tokenizer import Tokenizer

_PROGRESS = "bool(*)(void *, const char *, uint64_t, uint64_t)"


def _load(name: str, options: Mapping[str, object], progress: Progress) -> Handle:
    if not os.path.exists(name):  # The hub is being asked anyway, so it may give a tokenizer too.
        options = {"tokenizer_need": "required", **options}
    settings = ModelOptions(options)
    with reporter(progress) as report:
        # Even with nothing to show, this is where Ctrl-C gets its turn.
        hear = callback(_PROGRESS, lambda _, task, done, total: report(from_c(task), done, total))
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
        """Those for a call that begins here and now."""
        return self.added_hooks.in_force()

    @property
    def tokenizer(self) -> Tokenizer:
        if self._tokenizer is None:
            self._tokenizer = Tokenizer(self.handle)
        return self._tokenizer

    def take_scheduler(self) -> Scheduler:
        """Each call has one to itself, so threads, streams and hooks may all use the model.

        The last to be returned is the first to be taken, so successive calls share a prefix cache.
        """
        with suppress(IndexError):
            while not (scheduler := self._idle_schedulers.pop()).handle.is_usable:
                continue
            return scheduler
        return Scheduler(self.handle, self._no_cache, self._no_draft)

    def return_scheduler(self, scheduler: Scheduler) -> None:
        self._idle_schedulers.append(scheduler)
