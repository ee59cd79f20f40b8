"""Reading an export."""

import os
from collections.abc import Iterator

from gander._arrays import Array
from gander.errors import FormatError
from gander.export._folder import Folder

Arrays = dict[str, Array]


class Export:
    """A finished export. Its arrays are mapped from their files, and read-only."""

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self._folder = Folder(folder)
        self.manifest = self._folder.manifest()
        if self.manifest["texts"] is None:
            raise FormatError(f"{self._folder.path} is unfinished; run its export again to resume")
        self._latest: tuple[int, Arrays] = (-1, {})

    @property
    def names(self) -> list[str]:
        """Of the hooks and states."""
        return list(self.manifest["arrays"])

    def __len__(self) -> int:
        return int(self.manifest["texts"])

    def shards(self) -> Iterator[Arrays]:
        """Each shard's files by name: the quick way to go through all rows."""
        return map(self._shard, range(-(-len(self) // self.manifest["shard_size"])))

    def __iter__(self) -> Iterator[Arrays]:
        return (self[index] for index in range(len(self)))

    def __getitem__(self, index: int) -> Arrays:
        """One text's `tokens`, the `positions` of its rows, and its part of each array."""
        if not -len(self) <= index < len(self):
            raise IndexError(f"there is no text {index} among {len(self)}")
        number, place = divmod(index % len(self), self.manifest["shard_size"])
        shard = self._shard(number)
        tokens = shard["tokens"][slice(*shard["token_offsets"][place : place + 2])]
        rows = slice(*shard["row_offsets"][place : place + 2])
        text = {"tokens": tokens, "positions": shard["positions"][rows]}
        for name, layout in self.manifest["arrays"].items():
            values = shard[name][place if layout["per"] == "text" else rows]
            text[name] = values[..., : len(tokens)] if layout["over_keys"] else values
        return text

    def _shard(self, number: int) -> Arrays:
        """Only the latest stays mapped, since each map holds a file descriptor."""
        if self._latest[0] != number:
            names = ["tokens", "token_offsets", "positions", "row_offsets", *self.names]
            self._latest = (number, {name: self._folder.load(number, name) for name in names})
        return self._latest[1]
