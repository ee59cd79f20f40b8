#!/usr/bin/env python3
"""Copies a GGUF of random weights, with its layers' matrices in a type that gander cannot write.

    bench/recode.py random.gguf IQ2_XS out.gguf

Each block is random bytes that decode to values of a usual size, so the copy is good only for
timing. The embedding and the head stay as they are. Needs numpy and gguf.
"""

from __future__ import annotations

import argparse

import gguf
import numpy as np
from numpy.typing import NDArray

Type = gguf.GGMLQuantizationType


def tame_blocks(kind: Type, random: np.random.Generator) -> NDArray[np.uint8]:
    blocks = random.integers(256, size=(200_000, gguf.GGML_QUANT_SIZES[kind][1]), dtype=np.uint8)
    with np.errstate(all="ignore"):  # Some of the scales are not finite.
        largest = np.abs(gguf.dequantize(blocks, kind)).max(axis=1)
    tame: NDArray[np.uint8] = blocks[(largest > 0.02) & (largest < 0.1)]
    return tame


def recode(source: str, kind: Type, output: str) -> None:
    reader, random = gguf.GGUFReader(source), np.random.default_rng(0)
    writer = gguf.GGUFWriter(output, reader.fields["general.architecture"].contents())
    for name, field in reader.fields.items():
        is_empty = field.contents() == []  # As a dummy's merges are. gguf cannot write that.
        if not name.startswith("GGUF.") and name != "general.architecture" and not is_empty:
            writer.add_key_value(name, field.contents(), *field.types)
    blocks, block_values = tame_blocks(kind, random), gguf.GGML_QUANT_SIZES[kind][0]
    for tensor in reader.tensors:
        is_matrix = tensor.name.startswith("blk.") and tensor.tensor_type != Type.F32
        if is_matrix and tensor.shape[0] % block_values == 0:
            chosen = blocks[random.integers(len(blocks), size=tensor.n_elements // block_values)]
            rows = chosen.reshape(*tensor.data.shape[:-1], -1)
            writer.add_tensor(tensor.name, rows, raw_dtype=kind)
        else:
            writer.add_tensor(tensor.name, tensor.data, raw_dtype=tensor.tensor_type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model")
    parser.add_argument("type", choices=Type.__members__, metavar="type")
    parser.add_argument("output")
    args = parser.parse_args()
    recode(args.model, Type.__members__[args.type], args.output)


if __name__ == "__main__":
    main()
