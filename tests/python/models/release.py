"""Putting tensors and settings into the containers that models are published in."""

import json
import re
from collections import OrderedDict
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import gguf
import numpy as np

from . import pytorch

Tensors = dict[str, np.ndarray]

# llama.cpp never quantises RWKV's low-rank matrices.
LOW_RANK = re.compile(r"time_mix_([wavg]|decay_w)[12]\.")
# These are F32 whatever the rest of a file is, in GGUF and then in safetensors.
ALWAYS_F32 = re.compile(
    r"ssm_conv1d|shortconv\.conv|ffn_gate_inp|time_mix_first|A_log|correction_bias|scale_inv"
)


@dataclass
class Fp8:
    """A safetensors matrix of E4M3 codes."""

    codes: np.ndarray


def encode(values: np.ndarray, dtype: str) -> tuple[str, bytes]:
    """The safetensors dtype and the bytes of `values`. Only float32 arrays take on `dtype`."""
    if values.dtype == np.bool_:
        return "BOOL", values.tobytes()
    if values.dtype != np.float32:
        return f"{values.dtype.kind.upper()}{8 * values.itemsize}", values.tobytes()
    if dtype == "bf16":
        return "BF16", (values.view(np.uint32) >> 16).astype(np.uint16).tobytes()
    return dtype.upper(), values.astype({"f32": np.float32, "f16": np.float16}[dtype]).tobytes()


def dense_view(values: np.ndarray, dtype: str = "f32") -> pytorch.View:
    storage = pytorch.Storage(*encode(values, dtype), values.size)
    strides = tuple(int(np.prod(values.shape[axis + 1 :])) for axis in range(values.ndim))
    return pytorch.View(storage, 0, values.shape, strides)


def write_pytorch(path: Path, tensors: Tensors, dtype: str) -> None:
    root = OrderedDict((name, dense_view(values, dtype)) for name, values in tensors.items())
    root._metadata = OrderedDict({"": {"version": 1}})  # As state_dict() adds.
    pytorch.write_archive(path, pytorch.archive_entries(root))


def write_safetensors(path: Path, tensors: Tensors, dtype: str) -> None:
    """The safetensors package would need PyTorch to write BF16."""
    header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    data = bytearray()
    for name, values in tensors.items():
        if isinstance(values, Fp8):
            values, kind, raw = values.codes, "F8_E4M3", values.codes.tobytes()
        else:
            kind, raw = encode(values, "f32" if ALWAYS_F32.search(name) else dtype)
        offsets = [len(data), len(data) + len(raw)]
        header[name] = {"dtype": kind, "shape": values.shape, "data_offsets": offsets}
        data += raw
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    path.write_bytes(len(text).to_bytes(8, "little") + text + data)


def gguf_type(values: np.ndarray, dtype: str) -> gguf.GGMLQuantizationType:
    """F32 for all but matrices, and F16 where rows are not whole blocks, as llama.cpp has it."""
    has_matrices = values.ndim > 1 and values.shape[-2] > 1
    kind = gguf.GGMLQuantizationType[dtype.upper() if has_matrices else "F32"]
    fits = values.shape[-1] % gguf.GGML_QUANT_SIZES[kind][0] == 0
    return kind if fits else gguf.GGMLQuantizationType.F16


@dataclass
class Blocks:
    """A GGUF tensor that is already encoded, with a row of bytes for each row of values."""

    kind: gguf.GGMLQuantizationType
    rows: np.ndarray


@dataclass
class Release:
    """A model as one layout presents it. The suffix of `file_name` picks the container."""

    file_name: str
    tensors: dict[str, Any]  # Arrays, in GGUF also Blocks, in safetensors also Fp8.
    settings: dict[str, Any] = field(default_factory=dict)  # config.json, or GGUF's keys.
    shards: int = 1

    def write(self, folder: Path, dtype: str = "f32") -> Path:
        """Returns the path to give gander: the folder if there is a config.json, else the file."""
        folder.mkdir(parents=True, exist_ok=True)
        path = folder / self.file_name
        if path.suffix == ".gguf":
            return self._write_gguf(path, dtype)
        write = write_pytorch if path.suffix in (".pth", ".bin") else write_safetensors
        if self.shards == 1:
            write(path, self.tensors, dtype)
        else:  # Dealt out like cards, so that every block spans shards.
            files = {
                name: self._shard(path, i % self.shards) for i, name in enumerate(self.tensors)
            }
            for shard in set(files.values()):
                write(shard, {n: v for n, v in self.tensors.items() if files[n] == shard}, dtype)
            index = {"metadata": {}, "weight_map": {n: file.name for n, file in files.items()}}
            (folder / f"{self.file_name}.index.json").write_text(json.dumps(index))
        if not self.settings:
            return path
        (folder / "config.json").write_text(json.dumps(self.settings, indent=2))
        return folder

    def _shard(self, path: Path, index: int) -> Path:
        return path.with_stem(f"{path.stem}-{index + 1:05}-of-{self.shards:05}")

    def _write_gguf(self, path: Path, dtype: str) -> Path:
        settings = dict(self.settings)
        per_shard = -(-len(self.tensors) // self.shards) if self.shards > 1 else 0
        architecture = settings.pop("general.architecture")
        writer = gguf.GGUFWriter(path, architecture, split_max_tensors=per_shard)
        if "general.alignment" in settings:
            writer.add_custom_alignment(settings.pop("general.alignment"))
        for key, value in settings.items():
            if isinstance(value, np.ndarray):  # Integers that need 64 bits.
                kinds = gguf.GGUFValueType
                writer.add_key_value(key, value.tolist(), kinds.ARRAY, kinds.UINT64)
                continue
            kind = gguf.GGUFValueType.get_type(value)
            is_count = kind == gguf.GGUFValueType.INT32 and value >= 0
            writer.add_key_value(key, value, gguf.GGUFValueType.UINT32 if is_count else kind)
        for name, values in self.tensors.items():
            if isinstance(values, Blocks):
                writer.add_tensor(name, values.rows, raw_dtype=values.kind)
                continue
            is_kept_wide = LOW_RANK.search(name) and dtype.startswith("q")
            wanted = "f32" if ALWAYS_F32.search(name) else "f16" if is_kept_wide else dtype
            kind = gguf_type(values, wanted)
            encoded = gguf.quantize(np.ascontiguousarray(values), kind)
            writer.add_tensor(name, encoded, raw_dtype=kind)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        return self._shard(path, 0) if self.shards > 1 else path


def rename(tensors: Tensors, *rules: tuple[str, str]) -> Tensors:
    """Applies every rule, a pattern and its replacement, to every name in turn."""

    def renamed(name: str) -> str:
        for pattern, replacement in rules:
            name = re.sub(pattern, replacement, name)
        return name

    return {renamed(name): values for name, values in tensors.items()}


def flatten(tensors: Tensors, pattern: str) -> Tensors:
    return {n: v.ravel() if re.search(pattern, n) else v for n, v in tensors.items()}


def concatenate(tensors: Tensors, whole: str, *parts: str, axis: int = 0) -> Tensors:
    """Joins tensors whose names differ only in which of `parts` they hold, and puts in `whole`."""
    joined = dict(tensors)
    for first in (name for name in tensors if parts[0] in name):
        names = [first.replace(parts[0], part) for part in parts]
        joined[first.replace(parts[0], whole)] = np.concatenate([*map(joined.pop, names)], axis)
    return joined


def gguf_settings(architecture: str, settings: dict[str, Any]) -> dict[str, Any]:
    prefixed = {f"{architecture}.{key}": value for key, value in settings.items()}
    return {"general.architecture": architecture, **prefixed}
