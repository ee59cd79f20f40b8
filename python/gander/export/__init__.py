"""Hooked values and final states for many texts, as shards of `.npy` files.

>>> done = gander.export.write(model, texts, "out", hooks="blocks.9.hook_resid_post")
>>> done[0]["blocks.9.hook_resid_post"]
"""

from __future__ import annotations

import os
from collections.abc import Iterable, Sized
from typing import TYPE_CHECKING

from gander.export._folder import Export, Folder
from gander.export._writer import Options, Text, Writer, shards_of
from gander.model import Model
from gander.progress import Progress, reporter

if TYPE_CHECKING:
    from typing_extensions import Unpack

__all__ = ["Export", "Options", "read", "write"]


def write(
    model: Model,
    texts: Iterable[Text],
    folder: str | os.PathLike[str],
    *,
    progress: Progress = None,
    **options: Unpack[Options],
) -> Export:
    """Runs each text, or list of ids, from an empty state, and keeps what `options` choose.

    After a kill, or with more texts appended, the same call computes only the missing shards."""
    if isinstance(texts, str):
        raise TypeError("texts is one string; give a list of them")
    target = Folder(folder)
    writer = Writer(model, target, options)
    total = len(texts) if isinstance(texts, Sized) else 0
    n_texts = 0
    with target.claimed(), reporter(progress) as report:
        for index, shard in enumerate(shards_of(texts, options)):
            writer.write(index, shard, lambda done: report("exporting", done, total))
            n_texts += len(shard)
        target.finish(n_texts)
    return Export(folder)


def read(folder: str | os.PathLike[str]) -> Export:
    return Export(folder)
