"""One vector for each text of a batch, as an embedding model's files describe it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from gander._arrays import Array, allocate, borrow, floats
from gander._batch import Batch, encode
from gander._core import Core
from gander._ffi import Handle, call, callback, ffi, lib, sized
from gander._options import field_value, whole_number
from gander._run import Run
from gander.hooks import Hook, Target
from gander.tokenizer import text_span

_ROWS_AT_ONCE = 1024  # This bounds the memory of the sums, however many rows there are.


def _fields(options: Mapping[str, object]) -> dict[str, Any]:
    """The fields of `gander_embedding_options` that every row shares."""
    fields: dict[str, Any] = {}
    for name, value in options.items():
        if value is None:
            continue
        if name == "dimensions":
            fields[name] = whole_number(name, value, least=1)
        elif name == "normalize":
            fields[name] = ffi.new("bool *", field_value(name, ffi.typeof("bool"), value))
        else:
            fields[name] = field_value(name, ffi.typeof("char *"), value)
    return fields


def _create(core: Core, row: Any, shared: Mapping[str, Any]) -> Handle:
    if isinstance(row, str):
        raw = row.encode(errors="surrogateescape")
        given = {"text": ffi.new("char[]", raw), "length": len(raw)}
    else:
        padded = encode(core, row, None)
        ids = np.ascontiguousarray(padded[text_span(padded)])
        given = {"tokens": ffi.from_buffer("int32_t[]", ids), "n_tokens": len(ids)}
    options = sized("gander_embedding_options", **given, **shared)
    model = core.handle
    return Handle("embedding", lib.gander_embedding_create, model.pointer, options, needs=(model,))


def _tokens(embedding: Handle) -> Array:
    count = ffi.new("size_t *")
    start = lib.gander_embedding_tokens(embedding.pointer, count)
    return borrow(start, [count[0]], np.int32).copy()


def _compute(core: Core, embeddings: Sequence[Handle], hooks: Sequence[Hook]) -> None:
    def pool(_: object, activation: Any) -> None:
        lib.gander_embedding_pool(embeddings[activation.sequence].pointer, activation)

    batch = Batch.read(core, [_tokens(embedding) for embedding in embeddings], None, None, "right")
    with Run(core, batch, hooks, core.progress) as run:
        run.hooks.add(Target(core.points.find("ln_final.hook_out")), callback("gander_hook", pool))
        run.submit(lambda _: {"prompt_only": True})
        while run.step() is not None:
            continue


def embed(
    core: Core, rows: Sequence[Any], hooks: Sequence[Hook], options: Mapping[str, object]
) -> Array:
    """Gives [rows, dimensions]. A hook function sees all rows at once."""
    shared = _fields(options)
    dimensions = lib.gander_embedding_dimensions((first := _create(core, rows[0], shared)).pointer)
    vectors = allocate("the embeddings", (len(rows), dimensions), "use a smaller batch")
    step = len(rows) if hooks else _ROWS_AT_ONCE
    for start in range(0, len(rows), step):
        indices = range(start, min(start + step, len(rows)))
        embeddings = [_create(core, rows[i], shared) if i else first for i in indices]
        _compute(core, embeddings, hooks)
        for i, embedding in zip(indices, embeddings, strict=True):
            call(lib.gander_embedding_read, embedding.pointer, floats(vectors[i]))
    return vectors
