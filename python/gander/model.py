"""Loading a model, and having it write."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from gander import generation
from gander._batch import Batch, Input, Side, States, encode, pad_tokens, split_rows
from gander._core import Core
from gander._hooked import Hooked
from gander._options import one_of
from gander.chat import Delta, Messages, Reply, Tools, Turn, request_of
from gander.generation import Completion, Piece
from gander.progress import Progress
from gander.sampling import Sampling, Settings
from gander.tokenizer import text_span

if TYPE_CHECKING:
    from typing_extensions import Unpack


def load(
    name: str | os.PathLike[str],
    *,
    tensors: Literal["numpy", "torch"] = "numpy",
    progress: Progress = None,
    **options: str | os.PathLike[str] | int | None,
) -> Model:
    """Loads a file, a folder or a hub name.

    `options` are the command line's, with underscores: `precision="exact"`, `cache_type="q8_0"`.
    """
    return Model(Core(os.fsdecode(name), tensors, progress, options))


class Model(Hooked):
    """Made by `load`. Threads may share one, and then share the hooks of `add_hook`."""

    def generate(
        self,
        input: Input = "",
        max_new_tokens: int | None = 10,
        *,
        return_type: Literal["input", "str", "tokens", "completion"] = "input",
        state: States = None,
        prepend_bos: bool | None = None,
        padding_side: Side = "left",
        verbose: bool = True,
        **sampling: Unpack[Sampling],
    ) -> Any:
        """Continues each row, by at most `max_new_tokens` unless that is None.

        It returns the prompt and what follows, as texts or as ids [batch, tokens], whichever it was
        given; or a `Completion`, which is what follows alone. A batch gets a list. Hooks see the
        whole prompt, and then each token that is fed. A `state` ends up holding them all.
        """
        one_of("return_type", return_type, "input", "str", "tokens", "completion")
        core = self._core
        given, alone = split_rows(input)
        settings = Settings(core, "generate", len(given), max_new_tokens, sampling)
        batch = Batch.read(core, input, state, prepend_bos, padding_side).aligned(padding_side)
        if return_type == "input":
            return_type = "str" if isinstance(given[0], str) else "tokens"
        prompts = given
        if return_type == "str":
            prompts = [p if isinstance(p, str) else core.tokenizer.decode(p, True) for p in given]
        rows = generation.complete(core, batch, core.hooks, settings, verbose)
        results: list[Any] = [Completion.of(pieces) for pieces in rows]
        if return_type == "tokens":
            joined = []
            for prompt, row, new in zip(given, batch.rows, results, strict=True):
                # Padding on the left stays, so that the new tokens begin in one column.
                ids = row if isinstance(prompt, str) else encode(core, prompt, None)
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
        state: States = None,
        prepend_bos: bool | None = None,
        padding_side: Side = "left",
        **sampling: Unpack[Sampling],
    ) -> Iterator[Piece]:
        """As `generate`, but gives each token as it comes. `state` may be edited between them."""
        core = self._core
        batch = Batch.read(core, input, state, prepend_bos, padding_side).aligned(padding_side)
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
        **sampling: Unpack[Sampling],
    ) -> Reply:
        """The assistant's next message, in the model's template."""
        core, hooks = self._core, self._core.hooks
        request = request_of(
            messages, system, tools, tool_choice, sampling.pop("json_schema", None)
        )
        settings = Settings(core, "chat", 1, max_new_tokens, sampling)
        turn = Turn(core, request, thinking)
        batch = turn.begin(settings)
        (pieces,) = generation.complete(core, batch, hooks, settings, verbose=True)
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
        **sampling: Unpack[Sampling],
    ) -> Iterator[Delta]:
        """As `chat`, but gives the reply as it comes."""
        core, hooks = self._core, self._core.hooks
        request = request_of(
            messages, system, tools, tool_choice, sampling.pop("json_schema", None)
        )
        settings = Settings(core, "stream_chat", 1, max_new_tokens, sampling)
        turn = Turn(core, request, thinking)
        batch = turn.begin(settings)
        return turn.read(generation.stream(core, batch, hooks, settings))
