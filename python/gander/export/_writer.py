"""What an export holds, and computing its shards."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass
from fnmatch import fnmatchcase
from itertools import islice
from pathlib import Path
from typing import BinaryIO, Literal, TypeAlias, TypedDict

import numpy as np
from numpy.typing import ArrayLike

from gander._arrays import Array, to_numpy
from gander._options import check_keywords, one_of, whole_number
from gander._run import pad_keys
from gander.errors import ArgumentError, ContextError, FileError, NotFoundError, UnsupportedError
from gander.export import _edits
from gander.export._folder import Folder
from gander.hooks import Filter, HookPoint, Select
from gander.model import Model
from gander.tokenizer import text_span, token_ids


class Options(TypedDict, total=False):
    """The keywords of `gander.export.write` and `gander.ray.export`."""

    hooks: Filter
    """Points to record. `Select` narrows them to some layers or heads."""
    positions: int | Iterable[int] | None
    """The tokens to record them at, where -1 is each text's last. By default, all."""
    states: str | Sequence[str]
    """Arrays of the state after each text, by name or pattern: "state.9", "conv_*"."""
    state_heads: int | Iterable[int] | None
    """The heads to keep of each `state.L`. By default, all."""
    max_tokens: int | None
    """Cuts longer texts."""
    dtype: Literal["float16", "float32"]
    shard_size: int
    """The texts in a shard, and so the most that a kill loses. By default 256."""
    batch_size: int
    """The texts that are in memory at once, by default 16. It changes no value."""


@dataclass(frozen=True)
class Layout:
    """One array, as the manifest describes it."""

    per: Literal["token", "text"]
    dtype: str
    shape: list[int]
    """Of one row. With `over_keys` the last axis is 0 here, and a shard fits it to its texts."""
    heads: list[int] | None
    over_keys: bool = False


def shard_size(options: Options) -> int:
    return whole_number("shard_size", options.get("shard_size", 256), 1)


def _numbers(name: str, given: int | Iterable[int] | None, least: int) -> list[int] | None:
    if given is None:
        return None
    items = given if isinstance(given, Iterable) else [given]
    if not (numbers := sorted({whole_number(name, item, least) for item in items})):
        raise ArgumentError(f"{name} is empty; give None for all")
    return numbers


def _selects_positions(names: Filter) -> bool:
    if isinstance(names, Select):
        return names.positions is not None or _selects_positions(names.names)
    return isinstance(names, list | tuple) and any(map(_selects_positions, names))


def _hook_layout(point: HookPoint, dtype: str) -> Layout:
    heads = list(point.heads) if point.heads else None
    shape = [len(heads), *point.shape[1:]] if heads else list(point.shape)
    dtype = dtype if point.dtype.kind == "f" else point.dtype.name
    return Layout("token", dtype, shape, heads, point.over_keys)


def _state_layouts(model: Model, options: Options, dtype: str) -> dict[str, Layout]:
    empty = model.new_state()
    shapes = {name: list(empty[name].shape) for name in empty if empty[name].size}
    given = options.get("states", ())
    heads = _numbers("state_heads", options.get("state_heads"), 0)
    layouts = {}
    for pattern in [given] if isinstance(given, str) else given:
        if not (names := [name for name in shapes if fnmatchcase(name, pattern)]):
            raise NotFoundError(
                f'no recurrent array of the state matches "{pattern}"; it has '
                + (", ".join(shapes) or "none. Export the hooks attn.hook_rot_k and attn.hook_v")
            )
        for name in names:
            shape, kept = shapes[name], heads if name.startswith("state.") else None
            if kept and kept[-1] >= shape[0]:
                raise ArgumentError(f"no head {kept[-1]}: {name} has 0 to {shape[0] - 1}")
            layouts[name] = Layout("text", dtype, [len(kept), *shape[1:]] if kept else shape, kept)
    if heads and not any(layout.heads for layout in layouts.values()):
        raise ArgumentError('state_heads needs a matrix among the states, such as "state.0"')
    return layouts


class Contents:
    def __init__(self, model: Model, options: Options):
        if model.info.has_encoder:
            raise UnsupportedError("an encoder-decoder cannot be exported; use run_with_cache")
        check_keywords("export", options, Options.__annotations__)
        dtype, max_tokens = options.get("dtype", "float16"), options.get("max_tokens")
        one_of("dtype", dtype, "float16", "float32")
        self.max_tokens = None if max_tokens is None else whole_number("max_tokens", max_tokens, 1)
        self.positions = _numbers("positions", options.get("positions"), -(2**31))
        self.hooks = options.get("hooks", ())
        if _selects_positions(self.hooks):
            raise ArgumentError("all hooks share their rows, so give positions= outside of Select")
        self.points = {point.name: point for point in model.hook_points(self.hooks)}
        if any(point.in_tower for point in self.points.values()):
            raise UnsupportedError(
                "an export takes no images; record the tower with run_with_cache"
            )
        self.layouts = {name: _hook_layout(point, dtype) for name, point in self.points.items()}
        self.layouts |= _state_layouts(model, options, dtype)
        if not self.layouts:
            raise ArgumentError("nothing is chosen to export; give hooks= or states=")

    def rows(self, n_tokens: int) -> Array:
        """The positions that a text of this length has rows for."""
        if self.positions is None:
            return np.arange(n_tokens, dtype=np.int32)
        within = {at % n_tokens for at in self.positions if -n_tokens <= at < n_tokens}
        return np.array(sorted(within), np.int32)


Text: TypeAlias = str | ArrayLike


def shards_of(texts: Iterable[Text], options: Options) -> Iterator[list[Text]]:
    left, size = iter(texts), shard_size(options)
    return iter(lambda: list(islice(left, size)), [])


def _offsets(parts: Sequence[Array]) -> Array:
    return np.cumsum([0, *map(len, parts)], dtype=np.int64)


def _begin_array(file: BinaryIO, shape: Sequence[int], dtype: str) -> None:
    """Writes the header, and reserves the rest, so that a full disk is found before the work."""
    header = {"descr": np.dtype(dtype).str, "fortran_order": False, "shape": tuple(shape)}
    np.lib.format.write_array_header_1_0(file, header)
    size = file.tell() + math.prod(shape) * np.dtype(dtype).itemsize
    try:
        os.posix_fallocate(file.fileno(), 0, size)
    except OSError as error:
        raise FileError(
            f"{Path(file.name).stem} takes {size:,} bytes for one shard: {error.strerror}; make "
            "room and export again, or select fewer layers, heads or positions"
        ) from error


def _narrow(values: Array, name: str, layout: Layout, number: int) -> Array:
    try:
        with np.errstate(over="raise", under="ignore"):
            return values.astype(layout.dtype, order="C")
    except FloatingPointError:
        peak = np.abs(values[np.isfinite(values)]).max()
        raise ArgumentError(
            f"{name} reaches {peak:.6g} in text {number}, which is too much for float16; export "
            'to another folder with dtype="float32"'
        ) from None


class Writer:
    def __init__(self, model: Model, folder: Folder, options: Options):
        self._model, self._folder = model, folder
        self._contents = contents = Contents(model, options)
        self._shard_size = shard_size(options)
        self._batch_size = whole_number("batch_size", options.get("batch_size", 16), 1)
        info = model.info
        self._recipe = {
            "architecture": info.architecture,
            "fingerprint": model.fingerprint,
            "type": info.type,
            "precision": info.precision,
            "shard_size": self._shard_size,
            "max_tokens": contents.max_tokens,
            "positions": contents.positions,
            "arrays": {name: asdict(layout) for name, layout in contents.layouts.items()},
            "edits": _edits.describe(model._core.hooks),
        }
        self._has_checked = False

    def write(self, index: int, texts: Sequence[Text], report: Callable[[int], object]) -> None:
        """Makes one shard unless it exists. `report` is given the number of texts done so far."""
        first = index * self._shard_size
        tokens = [self._encode(text, number) for number, text in enumerate(texts, first)]
        if not self._has_checked:
            self._check_manifest()
        if not self._is_written(index, tokens):
            with self._folder.new_shard(index) as path:
                self._fill(path, tokens, first, report)
        report(first + len(texts))

    def _check_manifest(self) -> None:
        """Writes the manifest, or checks that the existing one describes this same export."""
        manifest = self._folder.begin(self._recipe)
        if self._model.has_fingerprint(str(manifest.get("fingerprint"))):
            manifest["fingerprint"] = self._recipe["fingerprint"]  # It may be of an earlier kind.
        if "edits" not in manifest and self._recipe["type"] == "F8_E4M3":
            manifest["type"] = "F8_E4M3"  # Format 1 gave the type that FP8 was widened to.
        for key, value in self._recipe.items():
            if key != "edits" and manifest.get(key) != value:
                raise ArgumentError(
                    f"{self._folder.path} was begun with {key} {manifest.get(key)}, but this "
                    f"export has {value}; choose another folder"
                )
        if "edits" not in manifest:
            self._check_by_computing()
        elif manifest["edits"] != self._recipe["edits"]:
            before, now = map(_edits.summary, (manifest["edits"], self._recipe["edits"]))
            raise ArgumentError(
                f"{self._folder.path} was begun with {before}, but this export has {now}; choose "
                "another folder, or add hooks that only read with reads_only=True"
            )
        self._has_checked = True

    def _check_by_computing(self) -> None:
        """A manifest without `edits` does not say which hooks made it, but its values do."""
        if (index := self._folder.first_shard()) is None:
            return
        tokens = self._folder.texts(index)
        n_keys, tokens = max(map(len, tokens)), tokens[: self._batch_size]
        # Another device moves values a little, and so may a gentle edit. With edits, only the same
        # values will do.
        bound = 1e-6 if self._recipe["edits"] else 1e-2
        for name, texts in self._run(tokens, [self._contents.rows(len(t)) for t in tokens], n_keys):
            now = np.concatenate([values.ravel() for values in texts])
            stored = self._folder.load(index, name).ravel()[: len(now)].astype(np.float64)
            seen = np.isfinite(stored) & (now.dtype.kind == "f")
            if (
                not np.square(now[seen] - stored[seen]).sum()
                <= bound * np.square(stored[seen]).sum()
            ):
                raise ArgumentError(
                    f"{self._folder.path} holds other values of {name} than this export computes, "
                    "so other hooks made it; choose another folder"
                )

    def _encode(self, text: Text, number: int) -> Array:
        info = self._model.info
        try:
            encoded = self._model.tokenizer.encode(text) if isinstance(text, str) else text
            ids = token_ids(encoded, info.vocabulary)
            ids = ids[text_span(ids)] if ids.ndim == 1 else ids
        except (TypeError, ValueError) as error:
            raise ArgumentError(f"text {number}: {error}") from error
        if ids.ndim != 1 or not len(ids):
            raise ArgumentError(f"text {number} is {text!r:.40}; give some text, or a list of ids")
        ids = ids[: self._contents.max_tokens]
        if 0 < info.context < len(ids):
            raise ContextError(
                f"text {number} has {len(ids)} tokens, but the context is {info.context}; give "
                "max_tokens= to cut it"
            )
        return ids

    def _is_written(self, index: int, tokens: Sequence[Array]) -> bool:
        """Whether the shard holds all these texts. The last one may not, if texts were appended."""
        written, first = self._folder.texts(index), index * self._shard_size
        for place, ids in enumerate(written):
            if place == len(tokens) or not np.array_equal(ids, tokens[place]):
                raise ArgumentError(
                    f"text {first + place} is missing, or is not the one that {self._folder.path} "
                    "holds; give the same texts in the same order, or choose another folder"
                )
        return len(written) == len(tokens)

    def _fill(
        self, path: Path, tokens: Sequence[Array], first: int, report: Callable[[int], object]
    ) -> None:
        layouts, longest = self._contents.layouts, max(map(len, tokens))
        positions = [self._contents.rows(len(ids)) for ids in tokens]
        np.save(path / "tokens.npy", np.concatenate(tokens))
        np.save(path / "token_offsets.npy", _offsets(tokens))
        np.save(path / "positions.npy", np.concatenate(positions))
        np.save(path / "row_offsets.npy", _offsets(positions))
        ends = {}
        for name, layout in layouts.items():
            n_rows = len(tokens) if layout.per == "text" else sum(map(len, positions))
            row = [*layout.shape[:-1], longest] if layout.over_keys else layout.shape
            with open(path / f"{name}.npy", "wb") as file:
                _begin_array(file, [n_rows, *row], layout.dtype)
                ends[name] = file.tell()
        for start in range(0, len(tokens), self._batch_size):
            report(first + start)
            batch = slice(start, start + self._batch_size)
            for name, texts in self._run(tokens[batch], positions[batch], longest):
                # One file at a time, since there may be more arrays than descriptors.
                with open(path / f"{name}.npy", "r+b") as file:
                    file.seek(ends[name])
                    for number, values in enumerate(texts, first + start):
                        file.write(_narrow(values, name, layouts[name], number).data)
                    ends[name] = file.tell()

    def _run(
        self, tokens: Sequence[Array], positions: Sequence[Array], n_keys: int
    ) -> Iterator[tuple[str, list[Array]]]:
        """Each array's name, and its rows for each text."""
        contents = self._contents
        states = [self._model.new_state() for _ in tokens]
        wanted = np.unique(np.concatenate(positions))
        points = contents.points if len(wanted) else {}
        names: Filter = Select(contents.hooks, positions=wanted) if points else []
        _, cache = self._model.run_with_cache(list(tokens), names, state=states, return_type=None)
        for name, point in points.items():
            values = to_numpy(cache[name])
            values = values.swapaxes(1, 2) if point.heads_first else values
            texts = [
                row[wanted.searchsorted(at)] for row, at in zip(values, positions, strict=True)
            ]
            yield name, [pad_keys(point, rows, n_keys) for rows in texts]
        for name, layout in contents.layouts.items():
            if layout.per == "text":
                yield name, [state[name, layout.heads or slice(None)] for state in states]
