"""Images from paths, bytes, arrays and Pillow, as a model's vision tower takes them."""

from __future__ import annotations

import base64
import importlib
import io
import os
import re
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import IO, Any, NoReturn, Protocol, TypeAlias

import numpy as np

from gander._arrays import Array, borrow, to_numpy
from gander._ffi import Handle, call, ffi, lib
from gander.errors import (
    ArgumentError,
    Error,
    FileError,
    FormatError,
    NotFoundError,
    UnsupportedError,
)

_LONGEST_FILE = 256 << 20  # A device or a pipe may never end.
_LONGEST_PATH = 4096


class Image:
    """An image that is scaled for one model. `Model.load_image` makes one, and it never changes."""

    def __init__(self, model: Handle, create: Any, *arguments: object):
        self._model = model
        self._handle = Handle("image", create, *arguments, needs=(model,))
        self._info = info = lib.gander_image_describe(self._handle.pointer)
        self.source_size: tuple[int, int] = (info.source_width, info.source_height)
        """The width and height before scaling."""
        self.size: tuple[int, int] = (info.width, info.height)
        self.rows: int = info.rows
        """This and `columns` count its tokens, which go row by row."""
        self.columns: int = info.columns
        self.n_tokens: int = info.n_tokens
        self.n_patches: int = info.n_patches
        """Its positions in the tower. Each token has a square of patches in turn, row by row."""
        self.is_encoded = bool(info.embeddings)
        self.hash: str = bytes(info.hash).hex()
        """What the prefix cache and a state know it by."""

    @property
    def pixels(self) -> Array | None:
        """A copy of what the tower is given, [height, width, 3]. An encoded image has None."""
        info = self._info
        shape = (info.height, info.width, 3)
        return borrow(info.pixels, shape, np.uint8).copy() if info.pixels else None

    @property
    def embeddings(self) -> Array | None:
        """A copy of what the tower gave, [n_tokens, d_model], if `Model.encode_image` made this."""
        values = self._info.embeddings
        shape = (self.n_tokens, lib.gander_model_describe(self._model.pointer).width)
        return borrow(values, shape, np.float32).copy() if values else None

    def __copy__(self) -> Image:
        return self

    def __deepcopy__(self, memo: object) -> Image:
        return self

    def __reduce__(self) -> NoReturn:
        raise TypeError("an image belongs to its model, and cannot be pickled; keep its source")

    def __repr__(self) -> str:
        return f"<gander.Image of {self.size[0]} by {self.size[1]} pixels, {self.n_tokens} tokens>"


@dataclass(frozen=True)
class ImagePlace:
    """Where a state has an image."""

    position: int
    """That of its first token."""
    rows: int
    columns: int
    hash: str


class PillowImage(Protocol):
    def getbands(self) -> tuple[str, ...]: ...


ImageSource: TypeAlias = (
    Image
    | str
    | os.PathLike[str]
    | bytes
    | bytearray
    | memoryview
    | IO[bytes]
    | Array
    | PillowImage
)
"""A path, a `data:` URL, a file or its bytes, pixels as [height, width, channels], or an image."""

Images: TypeAlias = ImageSource | Sequence[ImageSource | Sequence[ImageSource] | None] | None
"""One image or a list. For a batch: one image for all rows, or a list with what each row has."""


def held_image(model: Handle, pointer: Any) -> Image:
    """Becomes another holder of an image that the library made."""

    def hold(out: Any, err: object) -> Any:
        out[0] = lib.gander_image_hold(pointer)
        return lib.GANDER_OK

    return Image(model, hold)


def pointers_to(images: Sequence[Image]) -> Any:
    return ffi.new("gander_image *[]", [image._handle.pointer for image in images])


def is_url(text: str) -> bool:
    return bool(re.match(r"data:|[a-z][a-z0-9+.-]*://", text, re.I))


def load_image(model: Handle, source: object, name: str = "the image") -> Image:
    """An error begins with `name`, or with the file's."""
    call(lib.gander_model_check_images, model.pointer)
    try:
        if isinstance(source, str) and is_url(source):
            source = _read_url(source)
        elif isinstance(source, str | os.PathLike):
            path = os.fsdecode(source)
            name = path if len(path) < _LONGEST_PATH else name  # Such a text is data, and no path.
            source = _read_file(path)
        elif isinstance(source, io.IOBase):
            source = _read_stream(source)
        return _load(model, source)
    except (Error, TypeError) as error:
        raise type(error)(f"{name}: {error}") from None


def load_images(model: Handle, given: Images, n_rows: int) -> list[tuple[Image, ...]]:
    """Each row's images. A source that several rows share is loaded once."""
    if not isinstance(given, list | tuple):
        rows: list[Any] = [given] * n_rows
    elif not given or (n_rows == 1 and not isinstance(given[0], list | tuple | None)):
        rows = [given] * n_rows
    elif len(rows := list(given)) != n_rows:
        raise ArgumentError(
            f"the input has {n_rows} rows, but images has {len(rows)} entries; give an image, a "
            "list or None for each row"
        )
    loaded: dict[int, Image] = {}
    result = []
    for row, entry in enumerate(rows):
        sources = entry if isinstance(entry, list | tuple) else [] if entry is None else [entry]
        if len(sources) > lib.GANDER_MAX_IMAGES:
            raise ArgumentError(
                f"a prompt takes at most {lib.GANDER_MAX_IMAGES} images, not {len(sources)}"
            )
        for number, source in enumerate(sources, 1):
            if id(source) not in loaded:
                name = f"image {number}" + (f" of row {row}" if n_rows > 1 else "")
                loaded[id(source)] = load_image(model, source, name)
        result.append(tuple(loaded[id(source)] for source in sources))
    return result


def _read_url(url: str) -> bytes:
    head, _, data = url.partition(",")
    if not re.fullmatch(r"data:.*;base64", head, re.I):
        raise UnsupportedError(
            "gander fetches no URL; give a path, the file's bytes, or a data: URL in base64"
        )
    digits = "".join(data.split()).rstrip("=")
    try:
        return base64.b64decode(digits + "=" * (-len(digits) % 4), validate=True)
    except ValueError as error:
        raise FormatError(f"the data: URL is not in base64: {error}") from None


def _read_file(path: str) -> bytes:
    try:
        with open(path, "rb") as file:
            return _read_stream(file)
    except OSError as error:
        kind = NotFoundError if isinstance(error, FileNotFoundError) else FileError
        raise kind(f"{error.strerror}; check the path") from None


def _read_stream(file: Any) -> bytes:
    if isinstance(file, io.TextIOBase):
        raise TypeError('the file is open as text; open it with "rb"')
    data: bytes = file.read(_LONGEST_FILE + 1)
    if len(data) > _LONGEST_FILE:
        raise UnsupportedError(f"the file is longer than {_LONGEST_FILE >> 20} MiB; scale it down")
    return data


def _load(model: Handle, source: object) -> Image:
    if isinstance(source, Image):
        if source._model is not model:
            raise ArgumentError("it was loaded for another model; load it for this one")
        return source
    if isinstance(source, bytes | bytearray | memoryview):
        data = bytes(source)
        return Image(model, lib.gander_image_load, model.pointer, data, len(data))
    pillow = sys.modules.get("PIL.Image")  # Whoever has such an image has imported it.
    if pillow and isinstance(source, pillow.Image):
        pixels = _pixels_of_pillow(source)
    elif isinstance(source, np.ndarray) or hasattr(source, "detach"):
        pixels = to_numpy(source)
    else:
        raise TypeError(
            f"an image is a path, bytes, an array or a PIL image, not {type(source).__name__}"
        )
    pixels = _as_8_bits(pixels)
    height, width, channels = pixels.shape
    start = ffi.from_buffer("uint8_t[]", pixels)
    return Image(model, lib.gander_image_from_pixels, model.pointer, start, width, height, channels)


def _check_size(width: int, height: int) -> None:
    """The library would refuse it too, but only after a copy had been made here."""
    if width * height > lib.GANDER_MAX_IMAGE_PIXELS:
        raise UnsupportedError(
            f"it has {width} by {height} pixels, and the limit is "
            f"{lib.GANDER_MAX_IMAGE_PIXELS:,} in all; scale it down"
        )


def _as_8_bits(pixels: Array) -> Array:
    if pixels.dtype.kind != "u" or pixels.dtype.itemsize > 2:
        raise TypeError(
            f"pixels are uint8 or uint16, not {pixels.dtype}; scale them from 0 to 255, and use "
            "astype(np.uint8)"
        )
    if pixels.ndim != 2 and not (pixels.ndim == 3 and 1 <= pixels.shape[2] <= 4):
        raise ArgumentError(
            "pixels have shape [height, width] or [height, width, 1 to 4 channels], not "
            f"{list(pixels.shape)}; put the channels last, and several images in a list"
        )
    _check_size(pixels.shape[1], pixels.shape[0])
    narrowed = pixels >> 8 if pixels.dtype.itemsize == 2 else pixels
    return np.ascontiguousarray(np.atleast_3d(narrowed), np.uint8)


def _pixels_of_pillow(image: Any) -> Array:
    _check_size(*image.size)
    try:  # Pillow decodes a file only now.
        image = importlib.import_module("PIL.ImageOps").exif_transpose(image)
        if image.mode.startswith("I"):  # Pillow's own conversion would clip these at 255.
            grey = np.asarray(image).clip(0, 65535).astype(np.uint16)
            is_opaque = grey != image.info.get("transparency", -1)
            return np.dstack([grey, is_opaque * np.uint16(65535)])
        has_alpha = image.getbands()[-1] in "Aa" or "transparency" in image.info
        mode = "LA" if image.mode == "La" else "RGBA" if has_alpha or image.mode == "P" else "RGB"
        return np.asarray(image.convert(mode))
    except (OSError, ValueError) as error:
        raise FormatError(f"Pillow cannot give its pixels: {error}") from None
