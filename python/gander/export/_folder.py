"""The files of an export, and reading them. Each appears whole or not at all, so a kill loses only
one shard."""

import fcntl
import json
import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np

from gander._arrays import Array
from gander.errors import ArgumentError, FileError, FormatError, NotFoundError, UnsupportedError

FORMAT, VERSION = "gander export", 1
MANIFEST, LOCK, PARTIAL = "export.json", ".lock", ".partial-"


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _inherit(old: Path, new: Path) -> None:
    """A rewritten shard keeps its modes, and whatever else its owner has put there."""
    written = {path.name for path in new.iterdir()}
    for name in written & {path.name for path in old.iterdir()}:
        shutil.copymode(old / name, new / name)
    shutil.copytree(
        old,
        new,
        symlinks=True,
        ignore=lambda folder, names: written if Path(folder) == old else (),
        dirs_exist_ok=True,
    )


class Folder:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).absolute()

    def shard(self, index: int) -> Path:
        return self.path / f"{index:05}"

    def first_shard(self) -> int | None:
        """Workers finish shards in any order, so it need not be number 0."""
        return min((int(p.name) for p in self.path.iterdir() if p.name.isdecimal()), default=None)

    def load(self, index: int, name: str) -> Array:
        """Maps one array of a shard."""
        path = self.shard(index) / f"{name}.npy"
        try:
            array: Array = np.load(path, mmap_mode="r")
        except (FileNotFoundError, EOFError, ValueError) as error:
            raise FormatError(
                f"{path} is missing or damaged; delete {path.parent} and export again"
            ) from error
        return array

    def texts(self, index: int) -> list[Array]:
        """The ids of each text in a shard; none if it is not written yet."""
        if not self.shard(index).exists():
            return []
        ends = self.load(index, "token_offsets")[1:-1]
        return np.split(self.load(index, "tokens"), ends)

    def manifest(self) -> dict[str, Any]:
        path = self.path / MANIFEST
        try:
            manifest = json.loads(path.read_bytes())
        except FileNotFoundError:
            raise NotFoundError(f"{self.path} is not an export: it has no {MANIFEST}") from None
        except ValueError as error:
            raise FormatError(f"{path} is damaged: {error}") from None
        if not isinstance(manifest, dict) or manifest.get("format") != FORMAT:
            raise FormatError(f"{path} is not from an export of gander's")
        if manifest.get("version") != VERSION:
            raise UnsupportedError(
                f"{path} has version {manifest.get('version')}, but this gander reads version "
                f"{VERSION}; upgrade gander"
            )
        return manifest

    def begin(self, recipe: dict[str, Any]) -> dict[str, Any]:
        """The manifest, which a new folder gets from `recipe`."""
        if not (self.path / MANIFEST).exists():
            self._write_manifest({"format": FORMAT, "version": VERSION, "texts": None} | recipe)
        return self.manifest()

    def finish(self, n_texts: int) -> None:
        if n_texts == 0:
            raise ArgumentError("there are no texts to export")
        manifest = self.manifest()
        if self.shard(-(-n_texts // manifest["shard_size"])).exists():
            raise ArgumentError(f"{self.path} holds more than these {n_texts} texts; give them all")
        self._write_manifest(manifest | {"texts": n_texts})

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """Keeps other exports out, and clears away what a killed one left."""
        self.path.mkdir(parents=True, exist_ok=True)
        names = {path.name for path in self.path.iterdir()}
        if MANIFEST not in names and any(not name.startswith(".") for name in names):
            raise ArgumentError(f"{self.path} holds other files; choose an empty folder")
        with open(self.path / LOCK, "a") as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise FileError(f"another export is writing to {self.path}") from None
            self._sweep()
            try:
                yield
            finally:
                self._sweep()

    def is_visible(self) -> bool:
        """Whether this machine sees the folder that was claimed."""
        return (self.path / LOCK).exists()

    @contextmanager
    def new_shard(self, index: int) -> Iterator[Path]:
        """A folder to fill, which then takes the shard's place."""
        with self._scratch() as scratch:
            filled, place = scratch / "new", self.shard(index)
            filled.mkdir()
            yield filled
            for path in filled.iterdir():
                _flush(path)
            if place.exists():
                _inherit(place, filled)
            _flush(filled)
            if place.exists():
                place.rename(scratch / "old")
            filled.rename(place)
            _flush(self.path)

    def _write_manifest(self, manifest: dict[str, Any]) -> None:
        with self._scratch() as scratch:
            (scratch / MANIFEST).write_text(json.dumps(manifest, indent=2) + "\n")
            _flush(scratch / MANIFEST)
            with suppress(FileNotFoundError):
                shutil.copymode(self.path / MANIFEST, scratch / MANIFEST)
            (scratch / MANIFEST).replace(self.path / MANIFEST)

    @contextmanager
    def _scratch(self) -> Iterator[Path]:
        path = self.path / f"{PARTIAL}{uuid.uuid4().hex}"
        path.mkdir(0o700)  # What it holds may be about to replace a private file.
        try:
            yield path
        finally:
            shutil.rmtree(path, ignore_errors=True)

    def _sweep(self) -> None:
        for path in self.path.glob(f"{PARTIAL}*"):
            shutil.rmtree(path, ignore_errors=True)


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
