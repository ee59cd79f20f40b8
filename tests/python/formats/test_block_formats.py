"""Whole models in the formats that gander reads but does not write, against their F32 twins."""

import json
from dataclasses import replace

import gguf
import numpy as np
import pytest

from models import BOUND, GREEDY, Blocks, DeepSeekV2, nmse

Q1_0, Q2_0, F8_E4M3 = 41, 42, 43  # The gguf package's release lacks some of these.
NAMES = ["IQ1_S", "IQ1_M", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S", "TQ1_0", "TQ2_0"]
KINDS = {name: gguf.GGMLQuantizationType[name] for name in [*NAMES, "NVFP4"]}
KINDS |= {"Q1_0": Q1_0, "Q2_0": Q2_0, "F8_E4M3": F8_E4M3}
SIZES = gguf.GGML_QUANT_SIZES | {Q1_0: (128, 18), Q2_0: (64, 18), F8_E4M3: (1, 1)}
SCALED = ["NVFP4", "F8_E4M3"]  # Their files have an X.scale beside each X.weight.
EXACT = ("--precision", "exact")

# It has an embedding, a head, dense layers, experts, and a stack of matrices for the heads.
MODEL = DeepSeekV2(
    width=256,
    ffn=256,
    heads=2,
    value_size=128,
    latent=256,
    experts=replace(GREEDY, count=3, kept=2, ffn=256, shared=1),
)
TOKENS = MODEL.tokens(11)


@pytest.fixture
def twins(gander, tmp_path, monkeypatch):
    """Writes a model of random blocks, and the same numbers in F32."""
    monkeypatch.setattr(gguf.quants, "GGML_QUANT_SIZES", SIZES)

    def write(name, change=lambda tensors: None):
        random, kind = np.random.default_rng(0), KINDS[name]
        blocks = random.integers(256, size=(2000, SIZES[kind][1]), dtype=np.uint8)
        values = gander.decode(blocks, kind).reshape(len(blocks), -1)
        largest = np.abs(values).max(axis=1)
        tame = np.flatnonzero(
            np.isfinite(largest) if name in SCALED else (largest > 0.03) & (largest < 0.2)
        )
        coded, plain = MODEL.release("gguf"), MODEL.release("gguf")
        for tensor, old in list(plain.tensors.items()):
            if old.ndim == 1 or old.shape[-1] != 256 or "gate_inp" in tensor:
                continue
            chosen = random.choice(tame, old.size // values.shape[1])
            coded.tensors[tensor] = Blocks(kind, blocks[chosen].reshape(*old.shape[:-1], -1))
            plain.tensors[tensor] = values[chosen].reshape(old.shape)
            if name in SCALED:
                count = len(old) if "_exps" in tensor else 1
                scales = random.uniform(0.03, 0.1, count) / values[tame].std()
                scales = scales.astype(np.float32)
                coded.tensors[tensor.replace(".weight", ".scale")] = scales
                plain.tensors[tensor] *= scales.reshape(-1, *[1] * (old.ndim - 1))
        change(coded.tensors)
        return coded.write(tmp_path / "coded"), plain.write(tmp_path / "plain")

    return write


@pytest.mark.parametrize("name", KINDS)
def test_a_model_keeps_its_size_and_its_numbers(gander, twins, name):
    coded, plain = twins(name)
    want = gander.trace(plain, TOKENS, *EXACT)["logits"]
    assert nmse(gander.trace(coded, TOKENS, *EXACT)["logits"], want) < BOUND
    info = json.loads(gander("info", coded, "--json").stdout)
    assert info["type"] == name
    padding = (32 - 3) * 256 * 4  # The router's 3 rows of F32 take a whole panel.
    assert info["weight_bytes"] - padding < 1.02 * coded.stat().st_size


@pytest.mark.parametrize("name", ["IQ2_XS", *SCALED])
def test_a_model_gives_the_same_bits_from_its_file(gander, twins, name):
    coded, _ = twins(name)
    mapped = gander.trace(coded, TOKENS, "--weights", "file", "--chunk", "1")["logits"]
    np.testing.assert_array_equal(mapped, gander.trace(coded, TOKENS)["logits"])


@pytest.mark.parametrize("name", ["IQ3_S", *SCALED])
def test_converting_gives_the_same_numbers(gander, twins, tmp_path, name):
    coded, plain = twins(name)
    gander("convert", coded, "--type", "f32", "-o", tmp_path / "out.gguf")
    got = gander.trace(tmp_path / "out.gguf", TOKENS, *EXACT)["logits"]
    np.testing.assert_array_equal(got, gander.trace(plain, TOKENS, *EXACT)["logits"])


@pytest.mark.parametrize("name", KINDS)
def test_a_model_has_its_twins_gradients(twins, name):
    import package  # Only this test needs the library in Python, which a sanitized one cannot be.

    def gradient(path, **options):
        model = package.gander.load(path, threads=1, **options)
        d_logits = np.random.default_rng(0).standard_normal((len(TOKENS), model.info.vocabulary))
        return model.vjp(TOKENS, d_logits, "hook_embed")["hook_embed"]

    coded, plain = twins(name)
    want = gradient(plain)
    for weights in ("memory", "file"):
        assert nmse(gradient(coded, weights=weights), want) < BOUND, weights


def test_a_scale_that_is_not_finite_is_refused(gander, twins):
    scale = "blk.1.ffn_up_exps.scale"
    coded, _ = twins("NVFP4", lambda tensors: tensors[scale].put(1, np.nan))
    message = gander.fails("run", coded, "--tokens", "1,2", "-n", "1")
    assert scale in message and "not finite" in message


@pytest.mark.parametrize("command", [("convert", "absent.gguf"), ("dummy", "llama")])
def test_asking_to_write_one_says_what_can_be_written(gander, tmp_path, command):
    run = gander(*command, "--type", "iq2_xs", "-o", tmp_path / "out.gguf", status=None)
    assert run.returncode != 0 and not (tmp_path / "out.gguf").exists()
    assert "IQ2_XS but cannot write it" in run.stderr and "Q4_K_M" in run.stderr
