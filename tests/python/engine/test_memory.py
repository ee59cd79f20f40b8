"""The options that trade speed or precision for memory."""

import json
import os
import resource

import numpy as np
import pytest

from models import DeepSeekV3, Llama, Qwen3Next, Qwen35, Rwkv7, nmse

MODELS = {"rwkv7": Rwkv7(), "llama": Llama(), "qwen3next": Qwen3Next(), "deepseek": DeepSeekV3()}


def info(gander, path, *options, **popen):
    return json.loads(gander("info", path, "--json", *options, **popen).stdout)


@pytest.mark.parametrize("dtype", ["bf16", "q4_0"])
@pytest.mark.parametrize("name", MODELS)
def test_weights_that_stay_in_the_file_give_the_same_bits(gander, tmp_path, name, dtype):
    model = MODELS[name]
    path = model.write(tmp_path, "gguf" if dtype == "q4_0" else model.LAYOUTS[0], dtype)
    tokens = model.tokens(40)
    assert info(gander, path)["mapped_bytes"] == 0
    mapped = info(gander, path, "--weights", "file")
    assert 0 < mapped["mapped_bytes"] < mapped["weight_bytes"]
    for options in (["--chunk", 1], ["--chunk", 40], ["--precision", "exact"], ["--device", "ref"]):
        want, got = (
            gander.trace(path, tokens, "--weights", where, *options) for where in ("memory", "file")
        )
        assert got["logits"].tobytes() == want["logits"].tobytes(), options


def test_only_experts_and_the_embedding_stay_in_the_file_if_the_rest_fits(gander, tmp_path):
    release = DeepSeekV3().release("hf")
    sparse = [t for n, t in release.tensors.items() if ".experts." in n or "embed_tokens" in n]
    assert len(sparse) > 1
    # A matrix counts as whole panels of 32 rows.
    padded = sum(-(-t.shape[-2] // 32) * 32 * t.size // t.shape[-2] * 4 for t in sparse)
    assert info(gander, release.write(tmp_path), "--weights", "file")["mapped_bytes"] == padded


def test_weights_that_change_type_cannot_stay_in_the_file(gander, tmp_path):
    command = ("info", Llama().write(tmp_path, "gguf", "q8_0"), "--weights", "file", "--type")
    assert "gander convert" in gander.fails(*command, "q4_0")
    assert json.loads(gander(*command, "q8_0", "--json").stdout)["mapped_bytes"] > 0


@pytest.mark.skipif("GANDER_SANITIZED" in os.environ, reason="sanitizers use memory of their own")
def test_a_model_larger_than_memory_stays_in_its_file(gander, tmp_path):
    def limit():
        resource.setrlimit(resource.RLIMIT_DATA, (64 << 20, 64 << 20))

    release = Llama(vocab=64, width=256, layers=1, tied=True).release("hf")
    embedding = np.random.default_rng(0).standard_normal((100_000, 256), np.float32)
    release.tensors["model.embed_tokens.weight"] = embedding
    release.settings["vocab_size"] = len(embedding)
    path = release.write(tmp_path)
    run = ("run", path, "--tokens", "1,2,3", "-n", 3, "--temperature", 0, "--json", "--threads", 1)
    assert info(gander, path, preexec_fn=limit)["mapped_bytes"] >= embedding.nbytes
    assert gander(*run, preexec_fn=limit).stdout == gander(*run).stdout
    assert "--weights file" in gander.fails(*run, "--weights", "memory", preexec_fn=limit)


@pytest.mark.skipif("GANDER_SANITIZED" in os.environ, reason="sanitizers use memory of their own")
def test_dense_layers_larger_than_memory_are_copied_in_part(gander, tmp_path):
    def limit():
        resource.setrlimit(resource.RLIMIT_DATA, (64 << 20, 64 << 20))

    config = tmp_path / "config.json"
    sizes = {"hidden_size": 1024, "intermediate_size": 4096, "num_attention_heads": 8}
    config.write_text(json.dumps({"num_hidden_layers": 5, "vocab_size": 300, **sizes}))
    path = tmp_path / "dense.gguf"
    gander("dummy", "llama", "--config", config, "--type", "q8_0", "-o", path)
    limited = info(gander, path, preexec_fn=limit)
    assert limited["weight_bytes"] > 64 << 20
    assert 16 << 20 < limited["weight_bytes"] - limited["mapped_bytes"] < 48 << 20
    run = ("run", path, "--tokens", "1,2,3", "-n", 3, "--temperature", 0, "--json", "--threads", 1)
    assert gander(*run, preexec_fn=limit).stdout == gander(*run).stdout


@pytest.mark.parametrize("model", [Llama(), Qwen35(), DeepSeekV3(layers=1)], ids=type)
def test_an_8_bit_cache_is_smaller_close_and_reproducible(gander, tmp_path, model):
    path, tokens = model.write(tmp_path, "gguf"), model.tokens(140)
    options = ("--cache-type", "q8_0", "--mla", "latent")
    got = gander.trace(path, tokens, *options)["logits"]
    assert 1e-7 < nmse(got, gander.trace(path, tokens, "--precision", "exact")["logits"]) < 1e-3
    assert gander.trace(path, tokens, *options, "--chunk", 7)["logits"].tobytes() == got.tobytes()
    sizes = [info(gander, path, "--cache-type", kind) for kind in ("q8_0", "f16", "f32")]
    narrow, half, wide = (size["cache_bytes_per_token"] for size in sizes)
    assert narrow < half == wide / 2


def test_an_8_bit_cache_shifts(gander, tmp_path):
    model = Llama(layers=1)
    path, tokens = model.write(tmp_path, "gguf"), model.tokens(100)
    shift = ("--context", 40, "--context-shift")
    want = gander.trace(path, tokens, *shift, "--precision", "exact")["logits"]
    assert nmse(gander.trace(path, tokens, *shift, "--cache-type", "q8_0")["logits"], want) < 1e-3


@pytest.mark.parametrize("option", ["--cache-type", "--weights", "--mla"])
def test_an_unknown_choice_is_wrong_usage(gander, option):
    assert '"q4_0"' in gander("info", "model.gguf", option, "q4_0", status=2).stderr


def test_a_profile_names_the_operations(gander, tmp_path):
    path = MODELS["qwen3next"].write(tmp_path, "gguf")
    run = gander("bench", path, "-p", 8, "-n", 2, "--no-limits", "--profile", "--json")
    assert json.loads(run.stdout)["decode_tps"] > 0
    for table in run.stderr.split("by operation")[1:3]:
        for operation in ("recurrence", "experts F32", "attention", "rms_norm", "waiting"):
            assert operation in table
    assert run.stderr.count("by operation") == 2
