"""A turn of the assistant: from messages and tools to thought, answer and tool calls."""

from __future__ import annotations

import itertools
import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias, cast

import numpy as np

from gander._arrays import borrow
from gander._batch import Batch
from gander._core import Core, Finish, Piece, Usage
from gander._ffi import Handle, call, enum_word, enum_words, ffi, from_c, lib, sized
from gander._options import one_of
from gander.errors import ArgumentError, UnsupportedError
from gander.generation import Completion, Settings
from gander.image import Images, held_image, is_url, load_image, pointers_to

Messages: TypeAlias = str | Sequence[Mapping[str, Any]]
"""One message of the user, or a conversation as for OpenAI's chat completions."""

Tools: TypeAlias = Sequence[Mapping[str, Any]] | None
DeltaKind: TypeAlias = Literal["thought", "answer", "call", "arguments"]


@dataclass(frozen=True)
class Delta:
    """More of a reply. A "call" has the function's name, and its "arguments" add up to JSON."""

    kind: DeltaKind
    text: str
    call_id: str | None = None


@dataclass(frozen=True)
class ToolCall:
    id: str
    name: str
    arguments: str
    """A JSON object, unless the reply was cut off."""


@dataclass(frozen=True)
class Reply:
    text: str
    thought: str
    tool_calls: list[ToolCall]
    finish: Finish
    usage: Usage | None = field(default=None, compare=False)

    @classmethod
    def of(cls, deltas: Sequence[Delta], completion: Completion) -> Reply:
        def join(kind: DeltaKind, call_id: str | None = None) -> str:
            return "".join(d.text for d in deltas if (d.kind, d.call_id) == (kind, call_id))

        calls = [
            ToolCall(delta.call_id, delta.text, join("arguments", delta.call_id))
            for delta in deltas
            if delta.kind == "call" and delta.call_id
        ]
        return cls(join("answer"), join("thought"), calls, completion.finish, completion.usage)

    @property
    def message(self) -> dict[str, Any]:
        """The reply, to be appended to the conversation."""
        message: dict[str, Any] = {"role": "assistant", "content": self.text}
        if self.thought:
            message["reasoning_content"] = self.thought
        if self.tool_calls:
            message["tool_calls"] = [
                {
                    "id": c.id,
                    "type": "function",
                    "function": {"name": c.name, "arguments": c.arguments},
                }
                for c in self.tool_calls
            ]
        return message

    def __str__(self) -> str:
        return self.text


class Turn:
    def __init__(
        self, core: Core, request: Mapping[str, Any], thinking: bool | None, images: Images
    ):
        one_of("thinking", thinking, True, False, None)
        if core.info.has_encoder:
            raise UnsupportedError("an encoder-decoder cannot chat; give generate() the task")
        self._core = core
        options = sized("gander_template_options", tokenizer=core.tokenizer._pointer)
        template = Handle("template", lib.gander_template_create, options, needs=(core.handle,))
        assistant = Handle(
            "assistant", lib.gander_assistant_create, template.pointer, needs=(template,)
        )
        given = {name: value for name, value in request.items() if value is not None}
        given["messages"], sources = _take_images(request["messages"], images)
        loaded = [load_image(core.handle, source, name) for name, source in sources.items()]
        text = ffi.from_buffer(json.dumps(given).encode())
        modes = {None: lib.GANDER_THINKING_DEFAULT, True: lib.GANDER_THINKING_ON}
        mode = modes.get(thinking, lib.GANDER_THINKING_OFF)
        options = sized("gander_turn_options", json=text, length=len(text), thinking=mode)
        options.system = lib.gander_model_describe(core.handle.pointer).system_prompt
        options.model = core.handle.pointer
        options.images = pointers = pointers_to(loaded)
        options.n_images = len(pointers)
        self._handle = Handle(
            "turn", lib.gander_turn_create, assistant.pointer, options, needs=(assistant,)
        )

    def begin(self, settings: Settings) -> Batch:
        """Gives the prompt, and has the request of `settings` follow this turn's rules."""
        settings.request["turn"] = self._handle
        prompt = lib.gander_turn_describe(self._handle.pointer)
        tokens = borrow(prompt.tokens, [prompt.n_tokens], np.int32).copy()
        images = [held_image(self._core.handle, prompt.images[i]) for i in range(prompt.n_images)]
        return Batch.read(self._core, tokens, None, None, "left", images=images)

    def read(self, pieces: Iterable[Piece]) -> Iterator[Delta]:
        finishes = enum_words(ffi.typeof("gander_finish"))
        for piece in pieces:
            text = ffi.new("char[]", piece.text.encode())
            fields = {"token": piece.token, "text": text, "length": len(text) - 1}
            given = ffi.new(
                "gander_piece *", {**fields, "finish": finishes[piece.finish or "none"]}
            )
            call(lib.gander_turn_read, self._handle.pointer, given)
            while delta := lib.gander_turn_next(self._handle.pointer):
                kind = cast(DeltaKind, enum_word("gander_delta_kind", delta.kind))
                call_id = from_c(delta.call_id) if kind in ("call", "arguments") else None
                yield Delta(kind, from_c(delta.text, delta.length), call_id)


_IMAGE_TYPES = ("image", "image_url", "input_image")


def _parts_of(message: object) -> Sequence[Any]:
    content = message.get("content") if isinstance(message, Mapping) else None
    return content if isinstance(content, list | tuple) else ()


def _is_image_part(part: object) -> bool:
    """As transformers has them. The library itself reads those of OpenAI's and Anthropic's APIs."""
    return isinstance(part, Mapping) and part.get("type") == "image" and "source" not in part


def _source_of(part: Mapping[str, Any]) -> Any:
    """Messages often come from other people as JSON, so no string in them may open a file."""
    source = next((part[k] for k in ("image", "path", "url") if part.get(k) is not None), None)
    if isinstance(source, str) and not is_url(source):
        raise ArgumentError(
            f"the image {source[:80]!r} is a string in a message, which opens no file; give a "
            "pathlib.Path, or a data: URL"
        )
    return source


def _add_image_parts(messages: Sequence[Any], count: int) -> list[Any]:
    """Puts parts without a source before the text of the user's last message."""
    users = [
        i for i, m in enumerate(messages) if isinstance(m, Mapping) and m.get("role") == "user"
    ]
    if not users:
        raise ArgumentError("images= go with the user's last message, and there is none")
    last = messages[users[-1]]
    parts = _parts_of(last) or [{"type": "text", "text": last.get("content") or ""}]
    with_images = {**last, "content": [*[{"type": "image"}] * count, *parts]}
    return [with_images if i == users[-1] else message for i, message in enumerate(messages)]


def _take_images(messages: Sequence[Any], images: Images) -> tuple[list[Any], dict[str, Any]]:
    """Gives messages whose image parts are just {"type": "image"}, and those parts' sources, under
    the names that errors have for them."""
    spare = list(images) if isinstance(images, list | tuple) else [] if images is None else [images]
    parts = (part for message in messages for part in _parts_of(message))
    n_empty = sum(_is_image_part(part) and _source_of(part) is None for part in parts)
    if spare and not n_empty:
        messages = _add_image_parts(messages, len(spare))
    elif n_empty != len(spare):
        raise ArgumentError(
            f'{n_empty} image parts have no "image", "path" or "url", but images= has '
            f"{len(spare)}; give one for each"
        )
    numbers = itertools.count(1)
    sources: dict[str, Any] = {}

    def take(part: Any) -> Any:
        if not isinstance(part, Mapping) or part.get("type") not in _IMAGE_TYPES:
            return part
        if (number := next(numbers)) > lib.GANDER_MAX_IMAGES and (sources or _is_image_part(part)):
            raise ArgumentError(
                f"image {number}: a prompt takes at most {lib.GANDER_MAX_IMAGES} images"
            )
        if not _is_image_part(part):
            return part
        source = _source_of(part)
        sources[f"image {number}"] = spare.pop(0) if source is None else source
        return {"type": "image"}

    bare = [{**m, "content": [*map(take, _parts_of(m))]} if _parts_of(m) else m for m in messages]
    return bare, sources


def request_of(
    messages: Messages,
    system: str | None,
    tools: Tools,
    tool_choice: object,
    constraint: Mapping[str, Any],
) -> dict[str, Any]:
    listed = [{"role": "user", "content": messages}] if isinstance(messages, str) else messages
    if not isinstance(listed, list | tuple):
        raise TypeError(f"messages is a text or a list of messages, not {type(messages).__name__}")
    first = [] if system is None else [{"role": "system", "content": system}]
    schema = constraint.get("json_schema")
    response = {"type": "json_schema", "json_schema": {"name": "reply", "schema": schema}}
    return {
        "messages": [*first, *listed],
        "tools": tools,
        "tool_choice": tool_choice,
        "response_format": None if schema is None else response,
        "regex": constraint.get("regex"),
        "grammar": constraint.get("grammar"),
    }
