"""Checkpoints of E4M3 matrices with a scale for each block."""

import copy
import re

import numpy as np

from .model import Model
from .release import Fp8, Release

# Releases leave embeddings, routers and DeltaNet's rates wide.
QUANTISED = re.compile(r"proj(_with_mqa|_qkvz?|_z)?\.weight")

_EXPONENTS, _MANTISSAS = np.divmod(np.arange(127), 8)  # Code 127 is NaN.
MAGNITUDES = np.where(_EXPONENTS, (8 + _MANTISSAS) * 2.0 ** (_EXPONENTS - 10), _MANTISSAS / 512)


def quantise(matrix: np.ndarray, block: tuple[int, int]) -> tuple[Fp8, np.ndarray, np.ndarray]:
    """The codes, the blocks' scales, and the matrix that the two stand for."""
    peaks = np.abs(matrix)
    for axis, size in enumerate(block):
        peaks = np.maximum.reduceat(peaks, range(0, matrix.shape[axis], size), axis)
    scales = (peaks / MAGNITUDES[-1]).astype(np.float32)
    rows, columns = np.indices(matrix.shape)
    each = scales[rows // block[0], columns // block[1]].astype(np.float64)
    codes = np.searchsorted((MAGNITUDES[1:] + MAGNITUDES[:-1]) / 2, np.abs(matrix) / each)
    values = np.copysign(MAGNITUDES[codes] * each, matrix).astype(np.float32)
    return Fp8((codes + 128 * (matrix < 0)).astype(np.uint8)), scales, values


def block_scaled(model: Model, block: tuple[int, int]) -> tuple[Release, Model]:
    """The layout "hf" in FP8, and a copy of the model with the weights that it holds."""
    release, stored = model.release("hf"), copy.deepcopy(model)
    for name in filter(QUANTISED.search, model.weights):
        codes, scales, stored.weights[name] = quantise(model.weights[name], block)
        release.tensors |= {name: codes, f"{name}_scale_inv": scales}
    release.settings["quantization_config"] = {
        "quant_method": "fp8",
        "fmt": "e4m3",
        "activation_scheme": "dynamic",
        "weight_block_size": block,
    }
    return release, stored
