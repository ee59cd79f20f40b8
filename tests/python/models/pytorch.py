"""Writing what torch.save() writes, without PyTorch."""

import io
import pickle
import sys
import zipfile
from collections import OrderedDict
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from unittest import mock

STORAGE_CLASSES = {
    "F32": "FloatStorage",
    "F16": "HalfStorage",
    "BF16": "BFloat16Storage",
    "I64": "LongStorage",
    "U8": "ByteStorage",
    "BOOL": "BoolStorage",
    "C128": "ComplexDoubleStorage",
}

# pickle writes a global's name only if it can import it, so these stand in while it runs.
_MODULES = {name: ModuleType(name) for name in ("torch", "torch._utils")}


def _global(module: str, name: str) -> type:
    return vars(_MODULES[module]).setdefault(name, type(name, (), {"__module__": module}))


@dataclass(eq=False)
class Storage:
    dtype: str  # As safetensors names it.
    data: bytes
    n_values: int


@dataclass
class View:
    """A tensor. The offset and strides count values."""

    storage: Storage
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    def __reduce__(self):
        arguments = (self.storage, self.offset, self.shape, self.strides, False, OrderedDict())
        return _global("torch._utils", "_rebuild_tensor_v2"), arguments


@dataclass
class Parameter:
    tensor: View

    def __reduce__(self):
        return _global("torch._utils", "_rebuild_parameter"), (self.tensor, True, OrderedDict())


class _Pickler(pickle.Pickler):
    def __init__(self, stream: io.BytesIO, protocol: int) -> None:
        super().__init__(stream, protocol)
        self.keys: dict[Storage, str] = {}

    def persistent_id(self, value):
        if not isinstance(value, Storage):
            return None
        key = self.keys.setdefault(value, str(len(self.keys)))
        return "storage", _global("torch", STORAGE_CLASSES[value.dtype]), key, "cpu", value.n_values


def archive_entries(root: object, protocol: int = 2) -> dict[str, bytes]:
    """The contents of the zip archive that holds `root`, which is usually a dict of Views."""
    stream = io.BytesIO()
    pickler = _Pickler(stream, protocol)
    with mock.patch.dict(sys.modules, _MODULES):
        pickler.dump(root)
    storages = {f"data/{key}": storage.data for storage, key in pickler.keys.items()}
    return {"data.pkl": stream.getvalue(), "byteorder": b"little", **storages, "version": b"3\n"}


def write_archive(path: Path, entries: dict[str, bytes], method: int = zipfile.ZIP_STORED) -> Path:
    with zipfile.ZipFile(path, "w", method) as archive:
        for name, data in entries.items():
            archive.writestr(f"archive/{name}", data)
    return path
