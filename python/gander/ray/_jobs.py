"""Jobs over a Ray Dataset. A row's result depends on nothing but the row and its seed, so it is the
same on any worker, in any batch, and when Ray runs it again after a failure."""

from __future__ import annotations

import os
import zlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa
import ray.data

from gander._options import ModelOptions, check_keywords, whole_number
from gander.errors import ArgumentError, FileError
from gander.export import Export, Options
from gander.export._folder import Folder
from gander.export._writer import Writer, shards_of
from gander.generation import Sampling, derive_seed, read_seed
from gander.model import Model, load

if TYPE_CHECKING:
    from typing_extensions import Unpack


@dataclass(frozen=True)
class Pool:
    """Workers that each load `model`, which is a hub name or a path that every node has."""

    model: str | os.PathLike[str]
    workers: int
    threads: int = 1
    """Of each worker, which reserves as many of Ray's CPUs."""
    gpus: float = 0
    options: Mapping[str, Any] = field(default_factory=dict)
    """For `gander.load`."""

    def __post_init__(self) -> None:
        whole_number("workers", self.workers, 1)
        whole_number("threads", self.threads, 1)
        ModelOptions(self.options)

    def load(self) -> Model:
        return load(self.model, threads=self.threads, progress=False, **self.options)


def _spread(dataset: Any, pool: Pool, batch_size: int, worker: type, *arguments: object) -> Any:
    """A block is what a worker takes at a time, and what is lost with it. So each is one batch."""
    whole_number("batch_size", batch_size, 1)
    return dataset.repartition(target_num_rows_per_block=batch_size).map_batches(
        worker,
        fn_constructor_args=(pool, *arguments),
        batch_size=batch_size,
        batch_format="pyarrow",
        compute=ray.data.ActorPoolStrategy(size=pool.workers),
        num_cpus=pool.threads,
        num_gpus=pool.gpus,
    )


def _read(batch: Any, column: str) -> list[Any]:
    if column not in batch.column_names:
        raise ArgumentError(f'no column "{column}" among {batch.column_names}; give column=')
    values: list[Any] = batch[column].to_pylist()
    if any(value is None for value in values):
        raise ArgumentError(f'the column "{column}" has a null; filter such rows out')
    return values


def _extend(batch: Any, **columns: Any) -> Any:
    for name, values in columns.items():
        if name in batch.column_names:
            raise ArgumentError(f'the dataset has a column "{name}" already; rename it')
        batch = batch.append_column(name, values)
    return batch


class Generate:
    def __init__(self, pool: Pool, column: str, max_new_tokens: int | None, sampling: Any):
        self._model, self._column, self._limit = pool.load(), column, max_new_tokens
        self._sampling = dict(sampling)
        self._seed = read_seed(self._sampling.pop("seed", None))

    def __call__(self, batch: Any) -> Any:
        prompts = _read(batch, self._column)
        if "seed" not in batch.column_names:
            spelled = (str(prompt).encode() for prompt in prompts)
            seeds = [derive_seed(self._seed, zlib.crc32(each)) for each in spelled]
            batch = _extend(batch, seed=pa.array(seeds, pa.uint64()))
        settings: Any = {"seed": batch["seed"].to_pylist(), "return_type": "completion"}
        settings |= self._sampling
        replies = self._model.generate(prompts, self._limit, **settings)
        return _extend(
            batch,
            reply=pa.array([reply.text for reply in replies], pa.string()),
            reply_tokens=pa.array([reply.tokens for reply in replies], pa.list_(pa.int32())),
            reply_logprobs=pa.array([reply.logprobs for reply in replies], pa.list_(pa.float32())),
            finish=pa.array([reply.finish for reply in replies], pa.string()),
        )


def generate(
    dataset: Any,
    pool: Pool,
    max_new_tokens: int | None = 10,
    *,
    column: str = "prompt",
    batch_size: int = 32,
    **sampling: Unpack[Sampling],
) -> Any:
    """Continues each text or list of ids. Adds `reply`, `reply_tokens`, `reply_logprobs`, `finish`.

    A row draws with its `seed` column. Without one, it gets `seed` plus a hash of its prompt; or
    if that is None or -1, a fresh seed. Either is added as the column."""
    check_keywords("generate", sampling, Sampling.__annotations__)
    read_seed(sampling.get("seed"))
    return _spread(dataset, pool, batch_size, Generate, column, max_new_tokens, sampling)


class Score:
    def __init__(self, pool: Pool, column: str):
        self._model, self._column = pool.load(), column

    def __call__(self, batch: Any) -> Any:
        texts = [self._model.to_tokens(text)[0] for text in _read(batch, self._column)]
        padded = np.asarray(self._model.score(texts))
        rows = [row[1 : len(ids)] for row, ids in zip(padded, texts, strict=True)]
        return _extend(
            batch,
            logprobs=pa.array(rows, pa.list_(pa.float32())),
            logprob=pa.array([row.sum(dtype=np.float64) for row in rows], pa.float64()),
        )


def score(dataset: Any, pool: Pool, *, column: str = "text", batch_size: int = 32) -> Any:
    """Adds `logprobs`, of each token after the first, and `logprob`, their sum."""
    return _spread(dataset, pool, batch_size, Score, column)


class WriteShard:
    def __init__(self, pool: Pool, folder: Folder, options: Options):
        self._folder, self._writer = folder, Writer(pool.load(), folder, options)

    def __call__(self, batch: Any) -> Any:
        if not self._folder.is_visible():
            raise FileError(f"a worker cannot see {self._folder.path}; use storage that all share")
        for shard in batch.to_pylist():
            self._writer.write(shard["index"], shard["texts"], lambda done: None)
        return batch.select(["index"])


def export(
    dataset: Any,
    pool: Pool,
    folder: str | os.PathLike[str],
    *,
    column: str = "text",
    **options: Unpack[Options],
) -> Export:
    """Writes the files that `gander.export.write` would, to a folder that every node shares."""
    check_keywords("export", options, Options.__annotations__)
    target = Folder(folder)
    # Numbering the texts takes them through this process, but they are tiny beside their values.
    ordered = ray.data.Dataset.copy(dataset, _deep_copy=True)
    ordered.context.execution_options.preserve_order = True
    batches = ordered.iter_batches(batch_format="pyarrow")
    texts = (text for batch in batches for text in _read(batch, column))
    with target.claimed():
        n_texts, blocks = 0, []
        for index, shard in enumerate(shards_of(texts, options)):
            blocks.append(ray.put(pa.table({"index": [index], "texts": [shard]})))
            n_texts += len(shard)
        if blocks:
            _spread(
                ray.data.from_arrow_refs(blocks), pool, 1, WriteShard, target, options
            ).materialize()
        target.finish(n_texts)
    return Export(folder)
