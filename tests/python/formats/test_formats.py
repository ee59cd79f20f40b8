"""A file that cannot be read gives one line, with the file, the cause and what to do."""

import json
import os
import pickle
import shutil
import struct
import zipfile
from pathlib import Path

import numpy as np
import pytest

from models import Llama, Release, Rwkv7, dense_view, pytorch

LLAMA = Llama(vocab=32, ffn=256)
RWKV7 = Rwkv7(vocab=32, width=64, layers=2)
ONES = np.ones((2, 32), np.float32)


def patch(path: Path, after: bytes, skip: int, new: bytes) -> None:
    """Overwrites what lies `skip` bytes beyond the first `after`."""
    data = path.read_bytes()
    at = data.index(after) + len(after) + skip
    path.write_bytes(data[:at] + new + data[at + len(new) :])


# What is not a model at all

LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:0123\nsize 901\n"
PYTORCH_MAGIC = 0x1950A86A20F9469CFC6C


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "empty"),
        (LFS_POINTER, "Git LFS pointer"),
        (b"\n<!DOCTYPE html>\n<html><title>Sign in</title>", "HTML page"),
        (b"Entry not found", "not a GGUF, safetensors or PyTorch file"),
        (pickle.dumps(PYTORCH_MAGIC, 2), "legacy format"),
        (pickle.dumps(PYTORCH_MAGIC, 4), "legacy format"),
        (b"fmgg\x65\0\0\0", "GGML"),
        (b"GGUF" + struct.pack("<III", 1, 0, 0), "version 1"),
        (b"GGUF" + struct.pack(">IQQ", 3, 0, 0), "big-endian"),
        (b"GGUF" + struct.pack("<IQQ", 3, 2**63, 0), "runs past"),
    ],
)
def test_not_a_model(refuses, tmp_path, content, cause):
    (tmp_path / "model.safetensors").write_bytes(content)
    refuses(tmp_path, "model.safetensors", cause)


def test_a_name_from_a_file_cannot_spoil_the_message(refuses, tmp_path):
    """Both forms of escape, and an overlong, a surrogate and an unfinished character."""
    name = "é雁🦆\x1b\x9b".encode() + b"\xc0\xaf \xed\xa0\x80 \xe9\x9b"
    header = b'{"%s": 1}' % name.replace(b"\x1b", b"\\u001b")
    (tmp_path / "a.safetensors").write_bytes(len(header).to_bytes(8, "little") + header)
    refuses(tmp_path / "a.safetensors", "tensor é雁🦆????? ??? ?? lacks")


def test_folder_without_a_model(refuses, tmp_path):
    (tmp_path / "README.md").touch()
    refuses(tmp_path, "this folder has no")


def test_folder_with_several_models(refuses, tmp_path):
    LLAMA.write(tmp_path, "gguf-split")
    RWKV7.write(tmp_path, "pth")
    refuses(tmp_path, "2 models", "model-00001-of-00003.gguf, model.pth")


def test_pipe(refuses, tmp_path):
    os.mkfifo(tmp_path / "model.safetensors")
    refuses(tmp_path, "not a regular file")


@pytest.mark.parametrize("share", [0.001, 0.5, 0.99999])
@pytest.mark.parametrize("layout", ["gguf", "web-rwkv", "pth"])
def test_truncated(refuses, tmp_path, layout, share):
    path = RWKV7.write(tmp_path, layout)
    size = int(path.stat().st_size * share)
    os.truncate(path, size)
    refuses(path, path.name, str(size), "download it again")


@pytest.mark.parametrize(
    ("content", "cause"),
    [(b'{"a": 1,', "invalid JSON"), (b"[]", "JSON object"), (LFS_POINTER, "Git LFS pointer")],
)
@pytest.mark.parametrize("name", ["config.json", "generation_config.json"])
def test_damaged_config(refuses, tmp_path, name, content, cause):
    LLAMA.write(tmp_path, "hf")
    (tmp_path / name).write_bytes(content)
    refuses(tmp_path, name, cause)


# GGUF


@pytest.mark.parametrize(
    ("after", "skip", "new", "cause"),
    [
        (b"first", 0, struct.pack("<I", 9), "9 dimensions"),
        (b"first", 4, struct.pack("<QQ", 2**32, 2**32), "impossibly large"),
        (b"first", 4, struct.pack("<QQI", 33, 1, 8), "blocks of 32"),
        (b"first", 20, struct.pack("<I", 200), "unknown type 200"),
        (b"first", 20, struct.pack("<I", 44), "unknown type 44"),
        (b"first", 24, struct.pack("<Q", 4), "not a multiple of 64"),
        (b"first", 24, struct.pack("<Q", 64), "overlap"),
        (b"first", 24, struct.pack("<Q", 2**64 - 64), "ends at byte"),
        (b"first", -5, b"other", "tensor other appears twice"),
        (b"first", -1, b"\0", "NUL"),
        (b"key.a", -1, b"b", "key key.b appears twice"),
        (b"key.a", 0, struct.pack("<I", 13), "unknown type 13"),
        (b"key.b", 8, struct.pack("<Q", 2**60), "runs past"),
        (b"general.alignment", 4, struct.pack("<I", 0), "power of two"),
        (b"general.alignment", 0, struct.pack("<I", 6), "not a count"),
    ],
)
def test_inconsistent_gguf(refuses, tmp_path, after, skip, new, cause):
    settings = {"general.architecture": "llama", "general.alignment": 64, "key.a": 1, "key.b": [1]}
    path = Release("m.gguf", {"first": ONES, "other": ONES}, settings).write(tmp_path)
    patch(path, after, skip, new)
    refuses(path, cause)


# Safetensors


def entry(name="a", dtype="F32", shape=(2,), offsets=(0, 8)) -> str:
    return f'"{name}": ' + json.dumps({"dtype": dtype, "shape": shape, "data_offsets": offsets})


@pytest.mark.parametrize(
    ("entries", "cause"),
    [
        ([entry(dtype="F128")], "dtype F128"),
        ([entry(dtype="Q8_0")], "dtype Q8_0"),
        ([entry(dtype=None)], "lacks a dtype"),
        ([entry(shape=[-2])], "invalid shape"),
        ([entry(offsets=[8, 0])], "invalid shape or data_offsets"),
        ([entry(shape=[2**32, 2**32], offsets=[0, 0])], "impossibly large"),
        ([entry(shape=[3])], "has 8 bytes, but its shape and dtype need 12"),
        ([entry(offsets=[16, 24])], "ends at byte"),
        ([entry(), entry("b", offsets=[4, 12])], "a and b overlap"),
        ([entry(), entry(offsets=[8, 16])], "appears twice"),
        ([entry(), ""], "invalid JSON"),
    ],
)
def test_inconsistent_safetensors(refuses, tmp_path, entries, cause):
    header = f"{{{', '.join(entries)}}}".encode()
    (tmp_path / "m.st").write_bytes(struct.pack("<Q", len(header)) + header + bytes(16))
    refuses(tmp_path, "m.st", cause)


# PyTorch


@pytest.mark.parametrize("protocol", [2, 4])
def test_a_pickle_is_never_run(refuses, tmp_path, protocol):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    entries = pytorch.archive_entries({"emb.weight": MakesFolder()}, protocol)
    refuses(pytorch.write_archive(tmp_path / "m.pth", entries), "posix.mkdir")
    assert not (tmp_path / "made").exists()


VIEW = dense_view(ONES)


@pytest.mark.parametrize(
    ("root", "cause"),
    [
        ([VIEW], "dict of named tensors"),
        ({1: VIEW}, "dict of named tensors"),
        ({"model": {"a": VIEW}, "loss": [0.5, None]}, "entry model is not a tensor"),
        ({"a": dense_view(ONES.astype(np.complex128))}, "torch.ComplexDoubleStorage"),
        ({"a": pytorch.View(VIEW.storage, 1, (2, 32), (32, 1))}, "reaches past"),
        ({"a": pytorch.View(VIEW.storage, 0, (5,), (2**62,))}, "reaches past"),
        ({"a": pytorch.View(VIEW.storage, 1, (2,), (-1,))}, "invalid storage, shape or stride"),
        ({"a": pytorch.View(VIEW.storage, 0, (2**40,), (0,))}, "expands far beyond"),
    ],
)
def test_not_a_state_dict(refuses, tmp_path, root, cause):
    refuses(pytorch.write_archive(tmp_path / "m.pth", pytorch.archive_entries(root)), cause)


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("data.pkl", None, "no data.pkl"),
        ("data.pkl", b"\x80\2}", "ends too soon"),
        ("data.pkl", b"\x80\2}r\xff\xff\xff\x7f.", "malformed at byte 3"),
        ("data.pkl", b"\x80\2(ios\nsystem\n.", "opcode 0x69"),
        ("data.pkl", pickle.dumps({}, 1), "protocol 2 to 5"),
        ("data/0", None, "data/0, which is missing"),
        ("byteorder", b"big", "big-endian"),
    ],
)
def test_inconsistent_archive(refuses, tmp_path, name, content, cause):
    entries = pytorch.archive_entries({"a": VIEW}) | {name: content}
    present = {name: data for name, data in entries.items() if data is not None}
    refuses(pytorch.write_archive(tmp_path / "m.pth", present), cause)


def test_compressed_archive(refuses, tmp_path):
    entries = pytorch.archive_entries({"a": VIEW})
    refuses(pytorch.write_archive(tmp_path / "m.pth", entries, zipfile.ZIP_DEFLATED), "compressed")


# Shards


@pytest.mark.parametrize(
    ("layout", "name"),
    [
        ("gguf-split", "model-00001-of-00003.gguf"),
        ("gguf-split", "model-00003-of-00003.gguf"),
        ("hf-sharded", "model-00002-of-00003.safetensors"),
        ("hf-sharded", "model.safetensors.index.json"),
        ("bin-sharded", "pytorch_model-00001-of-00002.bin"),
    ],
)
def test_missing_shard(refuses, tmp_path, layout, name):
    LLAMA.write(tmp_path, layout)
    (tmp_path / name).unlink()
    refuses(tmp_path, name, "missing")


def test_renamed_gguf_shard(refuses, tmp_path):
    path = LLAMA.write(tmp_path, "gguf-split").rename(tmp_path / "model.gguf")
    refuses(path, "shard 1 of 3", "-00001-of-00003.gguf")


def test_gguf_shards_that_hold_too_few_tensors(refuses, tmp_path):
    LLAMA.write(tmp_path, "gguf-split")
    for shard in tmp_path.iterdir():
        patch(shard, b"split.tensors.count", 4, struct.pack("<I", 99))
    refuses(tmp_path, "split.tensors.count is 99")


@pytest.mark.parametrize(
    ("layout", "cause"), [("gguf-split", "shard 3 of 3"), ("hf-sharded", "appears twice")]
)
def test_one_shard_in_place_of_another(refuses, tmp_path, layout, cause):
    LLAMA.write(tmp_path, layout)
    _, second, third = sorted(tmp_path.glob("model-*"))
    shutil.copy(second, third)
    refuses(tmp_path, cause)


@pytest.mark.parametrize(
    ("weight_map", "cause"),
    [
        ({}, "no weight_map"),
        ({"a": "../one"}, "not in a file beside the index"),
        ({"a": "one", "b": "one"}, "tensor b is not in one"),
        ({"a": "one", "b": "two.pth"}, "not in the format of the others"),
    ],
)
def test_inconsistent_index(refuses, tmp_path, weight_map, cause):
    Release("one", {"a": ONES}).write(tmp_path)
    Release("two.pth", {"b": ONES}).write(tmp_path)
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    refuses(tmp_path, cause)
