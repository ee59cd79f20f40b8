"""The promises about results and memory, on small random models."""

import json
import os
import resource
import subprocess

import numpy as np
import pytest

from models import DeepSeekV3, Llama, Qwen3Next, Rwkv6, Rwkv7, nmse

MODELS = {"rwkv7": Rwkv7(), "llama": Llama()}


@pytest.fixture(params=MODELS)
def model(request):
    return MODELS[request.param]


@pytest.mark.parametrize(
    ("model", "dtype"),
    [(model, dtype) for model in MODELS.values() for dtype in ("f16", "q4_0")]
    + [(Rwkv6(), "f16"), (Qwen3Next(), "q4_0"), (DeepSeekV3(), "q4_0")],
    ids=lambda value: value if isinstance(value, str) else type(value).__name__,
)
def test_the_c_api(gander, tmp_path, model, dtype):
    program = gander.path.parent / "tests" / "c" / "check_api"
    run = subprocess.run([program, model.write(tmp_path, "gguf", dtype)], capture_output=True)
    assert run.returncode == 0, (run.stdout + run.stderr).decode()


@pytest.mark.parametrize("dtype", ["f32", "f16", "bf16", "q8_0", "q4_0"])
def test_the_same_bits_however_it_is_run(gander, tmp_path, model, dtype):
    path, tokens = model.write(tmp_path, "gguf", dtype), model.tokens(140)
    want = model.as_stored(dtype).forward(tokens)["logits"]
    for isa in gander.isas():
        plain = gander.trace(path, tokens, "--isa", isa, "--threads", 1)["logits"]
        float_bound = 2e-4 if isa == "amx" else 1e-5  # AMX rounds activations to BF16.
        assert nmse(plain, want) < (2e-3 if dtype.startswith("q") else float_bound)
        for options in (["--chunk", 1], ["--chunk", 37, "--threads", 5], ["--hook", "*"]):
            got = gander.trace(path, tokens, "--isa", isa, *options)["logits"]
            assert got.tobytes() == plain.tobytes(), (isa, options)


@pytest.mark.parametrize("dtype", ["f16", "bf16", "q8_0", "q4_0"])
def test_converting_while_loading_gives_a_converted_files_weights(gander, tmp_path, model, dtype):
    tokens, want = model.tokens(20), model.as_stored(dtype, gander.rounded)
    if dtype == "q4_0":  # The head keeps 8 bits.
        wide = model.as_stored("q8_0", gander.rounded).weights
        want.weights |= {name: wide[name] for name in wide if name.endswith("head.weight")}
    for layout in (model.LAYOUTS[0], "gguf"):
        path = model.write(tmp_path / layout, layout)
        got = gander.trace(path, tokens, "--type", dtype, "--precision", "exact")
        assert nmse(got["logits"], want.forward(tokens)["logits"]) < 1e-9
        assert json.loads(gander("info", path, "--type", dtype, "--json").stdout)["type"] == (
            dtype.upper()
        )


def test_hooked_values_are_what_their_names_say(gander, tmp_path, model):
    seen = gander.trace(model.write(tmp_path, "gguf"), model.tokens(9), "--hook", "*")
    block = {name.removeprefix("blocks.1."): value for name, value in seen.items()}
    equal = np.testing.assert_array_equal
    equal(block["hook_resid_pre"], seen["blocks.0.hook_resid_post"])
    equal(block["hook_resid_mid"], block["hook_resid_pre"] + block["hook_attn_out"])
    equal(block["hook_resid_post"], block["hook_resid_mid"] + block["hook_mlp_out"])
    equal(seen["hook_unembed"], seen["logits"])


def test_heads_are_in_one_order_whatever_the_file(gander, tmp_path):
    model = MODELS["llama"]
    hf, gguf = (
        gander.trace(model.write(tmp_path / layout, layout), model.tokens(9), "--hook", "*.attn.*")
        for layout in ("hf", "gguf")
    )
    for name in ("hook_q", "hook_k", "hook_rot_k"):
        assert nmse(gguf[f"blocks.1.attn.{name}"], hf[f"blocks.1.attn.{name}"]) < 1e-6


def peak_bytes(gander, *args):
    """GNU time measures from a small process: a child's peak starts at its parent's."""
    command = ["/usr/bin/time", "-f", "%M", gander.path, *map(str, args)]
    run = subprocess.run(command, capture_output=True, text=True, check=True)
    return 1024 * int(run.stderr.splitlines()[-1])


@pytest.mark.skipif("GANDER_SANITIZED" in os.environ, reason="sanitizers use memory of their own")
@pytest.mark.parametrize("options", [[], ["--type", "q8_0"]])
def test_no_weight_is_resident_twice(gander, tmp_path, options):
    model = Llama(vocab=64, width=256, layers=1, tied=True)
    release = model.release("hf")
    embedding = np.ones((160_000, 256), np.float32)
    release.tensors |= {"model.embed_tokens.weight": embedding, "lm_head.weight": embedding}
    release.settings["vocab_size"] = len(embedding)
    path = release.write(tmp_path)
    weights = json.loads(gander("info", path, *options, "--json").stdout)["weight_bytes"]
    assert weights < embedding.nbytes * (0.3 if options else 1.1)
    peak = peak_bytes(gander, "run", path, "--tokens", "1,2,3", "-n", 2, *options)
    assert weights < peak < weights + (64 << 20)


@pytest.mark.skipif("GANDER_SANITIZED" in os.environ, reason="sanitizers use memory of their own")
def test_bench_keeps_to_the_bound_on_memory(gander, tmp_path):
    path = Llama(vocab=100_000).write(tmp_path, "hf")
    weights = json.loads(gander("info", path, "--json").stdout)["weight_bytes"]
    peak = peak_bytes(gander, "bench", path, "-p", 8, "-n", 2)
    assert weights + (192 << 20) < peak < weights + (256 << 20)


@pytest.mark.skipif("GANDER_SANITIZED" in os.environ, reason="sanitizers use memory of their own")
def test_bench_gives_speeds_without_memory_for_the_limits(gander, tmp_path):
    def limit():
        resource.setrlimit(resource.RLIMIT_AS, (192 << 20, 192 << 20))

    path = MODELS["llama"].write(tmp_path, "hf")
    run = gander("bench", path, "-p", 8, "-n", 2, "--threads", 1, "--json", preexec_fn=limit)
    figures = json.loads(run.stdout)
    assert figures["decode_tps"] > 0 and "decode_share" not in figures
    assert run.stderr.startswith("warning: ") and "out of memory" in run.stderr
