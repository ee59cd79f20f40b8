"""The block formats, against the `gguf` package and against arithmetic."""

import gguf
import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type

from models import nmse

LEVELS = {"Q8_0": 255, "Q4_0": 16, "Q5_0": 32, "Q5_1": 32, "Q4_K": 16, "Q5_K": 32, "Q6_K": 64}
ONLY_READ = ["Q4_1", "Q2_K", "Q3_K", "IQ4_NL", "IQ4_XS", "MXFP4", "NVFP4", "TQ1_0", "TQ2_0"]
ONLY_READ += ["IQ1_S", "IQ1_M", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S"]
Q1_0, Q2_0, F8_E4M3 = 41, 42, 43  # The gguf package's release does not decode these.
SHAPE = (200, 256)
SAMPLES = {
    "normal": lambda random: random.normal(0, 0.02, SHAPE),
    "heavy tails": lambda random: random.standard_t(3, SHAPE),
    "uniform": lambda random: random.uniform(-1, 1, SHAPE),
    "positive": lambda random: random.exponential(1, SHAPE),
    "off centre": lambda random: random.normal(-5, 1, SHAPE),
    "small": lambda random: random.normal(0, 1e-3, SHAPE),
}


@pytest.fixture(params=SAMPLES)
def values(request):
    return SAMPLES[request.param](np.random.default_rng(0)).astype(np.float32)


def assert_same_bits(got, want):
    """A NaN's sign and payload depend on the processor, so any NaN matches."""
    got, want = (np.where(np.isnan(x), np.float32("nan"), x).ravel() for x in (got, want))
    np.testing.assert_array_equal(got.view(np.uint32), want.view(np.uint32))


@pytest.mark.parametrize("name", [*LEVELS, *ONLY_READ])
def test_random_blocks_decode_as_in_the_gguf_package(gander, name):
    block_bytes = gguf.GGML_QUANT_SIZES[Type[name]][1]
    blocks = np.random.default_rng(0).integers(256, size=(4000, block_bytes), dtype=np.uint8)
    with np.errstate(invalid="ignore", over="ignore"):
        want = gguf.dequantize(blocks, Type[name])
    assert_same_bits(gander.decode(blocks, Type[name]), want)


@pytest.mark.parametrize(("kind", "bits", "step"), [(Q1_0, 1, 2), (Q2_0, 2, 1)])
def test_q1_0_and_q2_0_follow_their_definitions(gander, kind, bits, step):
    blocks = np.random.default_rng(0).integers(256, size=(4000, 18), dtype=np.uint8)
    scales = blocks[:, :2].copy().view(np.float16).astype(np.float32)
    codes = blocks[:, 2:, None] >> np.arange(0, 8, bits) & (1 << bits) - 1
    with np.errstate(invalid="ignore"):
        want = scales * (step * codes.reshape(len(blocks), -1) - 1).astype(np.float32)
    assert_same_bits(gander.decode(blocks, kind), want)


def test_e4m3_follows_its_definition(gander):
    codes = np.arange(256)
    exponent, fraction = codes >> 3 & 15, (codes & 7) / 8
    want = np.where(exponent == 0, fraction * 2.0**-6, (1 + fraction) * 2.0 ** (exponent - 7))
    want = np.where(codes & 127 == 127, np.nan, np.where(codes >> 7, -want, want))
    assert_same_bits(gander.decode(codes.astype(np.uint8), F8_E4M3), want.astype(np.float32))


@pytest.mark.parametrize("name", ["Q8_0", "Q4_0", "Q5_0", "Q5_1"])
def test_the_error_is_below_the_gguf_packages(gander, name, values):
    theirs = gguf.dequantize(gguf.quantize(values, Type[name]), Type[name])
    assert nmse(gander.rounded(values, Type[name]), values) < nmse(theirs, values)


@pytest.mark.parametrize("name", ["Q4_K", "Q5_K", "Q6_K"])
def test_k_quants_beat_plain_rounding_with_exact_scales(gander, name, values):
    """The gguf package cannot write these. The rival's grids span each group, and zero."""
    groups = values.reshape(-1, 16 if name == "Q6_K" else 32).astype(np.float64)
    low = np.minimum(groups.min(axis=1, keepdims=True), 0)
    high = groups.max(axis=1, keepdims=True)
    if name == "Q6_K":
        low, step = 0, np.maximum(high, -low) / 31
    else:
        step = (high - low) / (LEVELS[name] - 1)
    plain = np.round((groups - low) / step) * step + low
    assert nmse(gander.rounded(values, Type[name]), values) < nmse(plain, groups)


@pytest.mark.parametrize("name", LEVELS)
@pytest.mark.parametrize("value", [0, 0.37, -12.5])
def test_a_constant_keeps_the_precision_of_its_scale(gander, name, value):
    values = np.full((1, 256), value, np.float32)
    np.testing.assert_allclose(gander.rounded(values, Type[name]), values, rtol=2**-10)


@pytest.mark.parametrize("name", LEVELS)
@pytest.mark.parametrize("odd", [np.nan, np.inf, -np.inf, 3e38, 1e-44])
def test_extreme_values_give_finite_blocks_and_spare_the_others(gander, name, odd):
    values = np.random.default_rng(0).normal(size=(3, 256)).astype(np.float32)
    want = gander.rounded(values[2:], Type[name])
    values[0], values[1, 7] = odd, odd
    got = gander.rounded(values, Type[name])
    assert np.isfinite(got).all()
    assert_same_bits(got[2], want)
