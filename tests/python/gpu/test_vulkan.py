"""The Vulkan module, with Debian's packages alone.

lavapipe takes a second or two to compile each pipeline, so the sweeps are slow tests.
"""

import json

import numpy as np
import pytest
from conftest import ROOT
from lavapipe import EXACT, agrees_with_cpu, complaints, generate
from serving import Server

PLAIN = "no-subgroups,no-int8,no-matrices,no-chunks,staging"
RUN = ["--tokens", "1", "-n", 2, "--ignore-eos", "--device", "vulkan", *EXACT]
slow = pytest.mark.slow


@pytest.mark.parametrize("architecture", ["rwkv7", "deepseek2", "qwen35"])
def test_a_model_agrees_with_the_cpu(gander, watched, dummy_of, architecture):
    agrees_with_cpu(gander, watched, dummy_of(architecture))


@pytest.mark.parametrize(
    "devices",
    [
        ["--device", "cpu", "--prefill-device", "vulkan"],
        ["--device", "vulkan", "--prefill-device", "cpu"],
        ["--device", "vulkan,cpu", "--split", "1,1"],
        ["--device", "vulkan:0,vulkan:0", "--split", "1,1"],
    ],
    ids=" ".join,
)
def test_devices_share_a_model(gander, watched, dummy_of, devices):
    agrees_with_cpu(gander, watched, dummy_of("rwkv7"), devices=devices)


def test_no_fast_path_is_needed(gander, watched, dummy_of):
    agrees_with_cpu(gander, watched.switched(PLAIN), dummy_of("rwkv7"))


def test_int8_products_in_subgroups_of_16(gander, watched, dummy_of):
    wide = watched.switched("", subgroup=16)
    agrees_with_cpu(gander, wide, dummy_of("llama"), "--type", "q8_0", fast=True)


def test_chunks_bear_the_strongest_decays(watched):
    watched.check_kernels("decay", "on one key")


def test_the_smallest_formats_and_their_scales(watched):
    watched.check_kernels("many formats")


def test_a_nan_reaches_no_earlier_token_and_no_other_sequence(watched):
    watched.check_kernels("NaN")


def test_switches_turn_features_off(debian):
    assert debian.features()[:2] == ["subgroups of 8", "int8 dot"]
    assert debian.switched("", subgroup=4).features()[0] == "subgroups of 4"
    assert debian.switched("", subgroup=16).features()[0] == "subgroups of 16"
    assert debian.switched(PLAIN).features() == ["no subgroups", "staging"]


@pytest.mark.parametrize(
    "case",
    [
        "beyond_a_descriptor",
        pytest.param("beyond_a_descriptor_tiled", marks=slow),
        pytest.param("beyond_an_axis", marks=slow),
    ],
)
def test_a_large_matrix(watched, case):
    assert not complaints(watched.case(case))


def test_the_layer_finds_a_missing_barrier(watched):
    assert not complaints(watched.case("in_order"))
    assert "READ-AFTER-WRITE" in complaints(watched.case("planted_race"))[0]


def test_a_token_is_one_submission_and_nothing_else(gander, debian, dummy_of, tmp_path):
    """As the Vulkan loader sees it, and not by gander's own counts."""

    def calls(n_tokens):
        log = tmp_path / f"{n_tokens}.txt"
        generate(gander, debian.faulty(COUNT_CALLS=log), dummy_of("rwkv7"), [1], n_tokens)
        return log.read_text().split()

    few, more = calls(4), calls(9)
    assert more == few + ["vkQueueSubmit"] * 5


@slow
@pytest.mark.parametrize(
    ("subgroup", "switches"),
    [(4, ""), (8, ""), (16, ""), (8, "no-int8,staging"), (8, "no-subgroups,no-chunks")],
)
def test_every_kernel(watched, subgroup, switches):
    watched.switched(switches, subgroup).check_kernels()


@slow
@pytest.mark.parametrize(
    "command",
    [
        "gpu/test_gpu_decoding vulkan",
        "gpu/test_gpu_states vulkan",
        "c/test_matrix vulkan F32 Q4_K_M",
    ],
)
def test_what_every_gpu_must_pass(watched, command):
    assert not complaints(watched.output(*command.split()))


@slow
@pytest.mark.parametrize("chunk", [512, 4096])
def test_a_long_prompt_on_a_recurrent_model(gander, debian, dummy_of, chunk):
    agrees_with_cpu(gander, debian, dummy_of("rwkv7"), "--chunk", chunk, n_tokens=4096)


@slow
def test_smollm_says_what_transformers_says(gander, debian, smollm):
    case = json.loads((ROOT / "tests/recorded/smollm2.json").read_text())[0]
    got = generate(gander, debian, smollm, case["ids"], 16)
    assert got["tokens"] == case["tokens"][:16]
    np.testing.assert_allclose(got["logprobs"], case["logprobs"][:16], atol=1e-3)


def is_refused(gander, lavapipe, model, *words):
    line = gander.fails("run", model, *RUN, env=lavapipe.env)
    assert all(word in line for word in (*words, "--device cpu")), line
    listed = gander("devices", env=lavapipe.env).stdout
    assert f"not available: {line.split(': ', 2)[2].split('; `gander')[0]}" in listed
    assert gander("run", model, "--tokens", "1", "-n", 1, env=lavapipe.env).stdout


def test_no_loader(gander, debian, dummy_of, tmp_path):
    for name in ("libvulkan.so", "libvulkan.so.1"):
        (tmp_path / name).touch()
    is_refused(gander, debian.but(LD_LIBRARY_PATH=tmp_path), dummy_of("rwkv7"), "no Vulkan loader")


def test_no_driver(gander, debian, dummy_of, tmp_path):
    without = debian.but(VK_ICD_FILENAMES=tmp_path / "none.json")
    is_refused(gander, without, dummy_of("rwkv7"), "no device", "driver")


def test_a_missing_feature(gander, debian, dummy_of):
    lacking = debian.faulty(FAULT_NO_ADDRESSES=1)
    is_refused(gander, lacking, dummy_of("rwkv7"), "llvmpipe", "bufferDeviceAddress")


def test_too_little_memory(gander, debian, dummy_of):
    line = gander.fails("run", dummy_of("rwkv7"), *RUN, env=debian.faulty(FAULT_MEMORY=1000).env)
    assert all(word in line for word in ("out of", "bytes", "--type", "cpu", "--split")), line


def test_any_call_may_fail(gander, watched, dummy_of, tmp_path):
    """The first and the last of each kind. The layer would report whatever was left behind.

    `run` would try a failed step again, and hide its error."""
    log = tmp_path / "calls.txt"
    options = "--tokens", "1,2", "--chunk", 1, "--device", "vulkan", *EXACT
    trace = "trace", dummy_of("rwkv7"), *options, "-o", tmp_path / "trace.safetensors"
    gander(*trace, env=watched.faulty(COUNT_CALLS=log).env)
    calls = [call for call in log.read_text().split() if call != "vkQueueSubmit"]
    last = {call: n for n, call in enumerate(calls, 1)}
    failures = 0
    for n in sorted({*last.values(), *(calls.index(call) + 1 for call in calls)}):
        run = gander(*trace, env=watched.faulty(FAULT_CALL=n).env, status=None)
        assert not complaints(run.stdout + run.stderr), calls[n - 1]
        if run.returncode:  # Otherwise it found other memory.
            assert run.returncode == 1 and "memory" in run.stderr.splitlines()[-1], run.stderr
            failures += 1
    assert failures >= len(last)


def test_a_server_says_that_its_device_is_lost(gander, debian, dummy_of, tmp_path):
    sign = tmp_path / "lost"
    env = debian.faulty(FAULT_LOST=sign).env
    with Server(gander, dummy_of("rwkv7"), "--device", "vulkan", *EXACT, env=env) as server:
        assert server.complete([1], max_tokens=2)["choices"][0]["token_ids"]
        assert server.get("/health").json() == {"status": "ok"}
        sign.touch()
        for _ in range(2):
            reply = server.request("POST", "/v1/completions", {"prompt": [2], "max_tokens": 2})
            assert reply.status >= 500 and "was lost" in reply.json()["error"]["message"]
        health = server.request("GET", "/health")
        assert health.status == 503 and "was lost" in health.json()["error"]
    assert "was lost" in gander.fails("run", dummy_of("rwkv7"), *RUN, env=env)
