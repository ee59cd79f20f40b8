"""The program's side of GPUs, on the mock one of tests/gpu/mock, which answers to `vulkan`."""

import json
import re

import numpy as np
import pytest
from serving import Server

from models import nmse

TOKENS = list(range(3, 14))


def running(model, *options):
    return "run", model, "--tokens", "1,2,3", "-n", 3, "--threads", 1, "--json", *options


def counts(text):
    """Those of the last table."""
    table = text.rsplit("for each step\n", 1)[1]
    return {name: float(n) for name, n in re.findall(r"^  (\D+?) +([\d.]+)$", table, re.M)}


def test_devices_lists_gpus_and_why_others_are_missing(gander, mock):
    listing = gander("devices", env=mock()).stdout
    assert re.search(r"^vulkan:0 mock GPU 0.*\nvulkan:1 mock GPU 1", listing, re.M)
    assert re.search(r"^cuda +not available: .*gander-cuda.so", listing, re.M)
    listing = gander("devices", env=mock("no-driver")).stdout
    assert re.search(r"^vulkan +not available: no driver is installed", listing, re.M)


def test_auto_stays_on_the_cpu(gander, mock, dummy_of):
    bench = "bench", dummy_of("rwkv7"), "-p", 0, "-n", 1, "--no-limits", "--json"
    assert json.loads(gander(*bench, env=mock()).stdout)["device"] == "cpu"


@pytest.mark.parametrize(
    ("options", "lines"),
    [
        ("--device vulkan", ["vulkan:0: layers 0 to 3, the embedding, the head;"]),
        (  # The first has twice the memory.
            "--device vulkan:0,vulkan:1",
            ["vulkan:0: layers 0 to 2, the embedding;", "vulkan:1: layer 3, the head;"],
        ),
        (
            "--device vulkan:1,vulkan,cpu --split 0,.5,1.5",
            ["vulkan:1: no layers; 0.0", "vulkan:0: layer 0, the em", "cpu: layers 1 to 3, the h"],
        ),
        (
            "--device vulkan --cpu-experts",
            ["vulkan:0: layers 0 to 3", "cpu: no layers, the routed experts; 3.0 MiB"],
        ),
        ("--prefill-device vulkan", ["cpu decodes: layers 0", "vulkan:0 reads prompts: layers 0"]),
    ],
)
def test_it_says_where_it_put_what(gander, mock, dummy_of, options, lines):
    command = running(dummy_of("qwen35moe"), "--precision", "exact", "--seed", 1)
    run = gander(*command, *options.split(), env=mock())
    said = [line for line in run.stderr.splitlines() if "MiB of weights" in line]
    assert [line[: len(want)] for line, want in zip(said, lines, strict=True)] == lines
    assert json.loads(run.stdout)["tokens"] == json.loads(gander(*command).stdout)["tokens"]


@pytest.mark.parametrize("architecture", ["rwkv6", "qwen35moe", "deepseek2", "gemma4", "qwen4exp"])
def test_every_hook_point_agrees(gander, mock, dummy_of, monkeypatch, architecture):
    for name, value in mock("block=70000").items():
        monkeypatch.setenv(name, str(value))
    options = "--precision", "exact", "--threads", 1, "--hook", "*", "--hook", "*.hook_result"
    options += ("--hook", "*.hook_pattern") if architecture != "rwkv6" else ()
    want = gander.trace(dummy_of(architecture), TOKENS, *options)
    devices = "--device", "vulkan,vulkan:1", "--split", "1,1", "--cpu-experts"
    got = gander.trace(dummy_of(architecture), TOKENS, *options, *devices)
    assert got.keys() == want.keys() and len(got) > 40
    for name, value in want.items():
        pair = [np.nan_to_num(x, nan=np.nan, neginf=0) for x in (got[name], value)]  # Masked keys.
        assert np.array_equal(*pair) or nmse(*pair) < 1e-9, name


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ("--device vulkan:x", 'no device "vulkan:x"'),
        ("--device vulkan,", 'no device ""'),
        ("--device cpu:1", 'no device "cpu:1"'),
        ("--prefill-device metal", 'no device "metal"'),
        ("--device " + ",".join(["cpu"] * 9), "the most is 8"),
        ("--device cpu --prefill-device ref", "cpu and ref cannot share"),
        ("--device vulkan,cpu --split 1", "for 2 devices"),
        ("--device vulkan,cpu --split 1,2,3", "for 2 devices"),
        ("--device vulkan,cpu --split 0,0", "for 2 devices"),
        ("--device vulkan,cpu --split 2,-1", "for 2 devices"),
        ("--device vulkan,cpu --split 1,nan", "for 2 devices"),
        ("--split 1,1", "for 1 device;"),
    ],
)
def test_wrong_usage_is_refused_before_any_file(gander, options, words):
    assert words in gander(*running("missing.gguf", *options.split()), status=2).stderr


@pytest.mark.parametrize(
    ("switch", "device", "pattern"),
    [
        ("no-driver", "vulkan", "vulkan:0: no driver is installed; .*--device cpu"),
        ("", "vulkan:2", "vulkan:2: no such device, as this machine has 2; "),
        ("", "cuda", "no gander-cuda.so; "),
        (
            "memory=1000000",
            "vulkan",
            r"too little memory: .* need \d{7,} bytes .* --type, --cpu-experts, or --device ",
        ),
    ],
)
def test_a_device_that_cannot_serve_says_why(gander, mock, dummy_of, switch, device, pattern):
    line = gander.fails(*running(dummy_of("qwen35moe"), "--device", device), env=mock(switch))
    assert re.search(pattern, line)


@pytest.mark.parametrize("option", ["--device", "--prefill-device"])
def test_the_split_that_it_advises_fits(gander, mock, dummy_of, option):
    command = running(dummy_of("rwkv7"), option, "vulkan")
    needed = re.search(r"need (\d+) bytes", gander.fails(*command, env=mock("memory=1")))[1]
    small = mock(f"memory={int(needed) * 9 // 10}")
    advice = re.search(f"or ({option} .*)", gander.fails(*command, env=small))[1]
    run = gander(*running(dummy_of("rwkv7"), *advice.split()), env=small)
    assert re.search("vulkan:0.*: layers? 0", run.stderr)


def test_a_misspelt_switch_is_named(gander, mock, dummy_of):
    command = running(dummy_of("rwkv7"), "--device", "vulkan")
    assert "switch" not in gander(*command, env=mock("no-fusion", "memory=99999999")).stderr
    assert '"no-fuson", which is no switch' in gander(*command, env=mock("no-fuson")).stderr


def test_a_module_must_be_one(gander, dummy_of, tmp_path):
    (tmp_path / "gander-vulkan.so").write_text("not a library")
    command = running(dummy_of("rwkv7"), "--device", "vulkan")
    assert "cannot load" in gander.fails(*command, env={"GANDER_MODULES": tmp_path})


def test_the_servers_cache_serves_a_gpu(gander, mock, dummy_of):
    options = dummy_of("qwen35moe"), "--precision", "exact", "--threads", 1
    prompts = [TOKENS * 7, TOKENS * 7 + [5, 6]]
    replies = []
    for devices in [(), ("--device", "vulkan")]:
        with Server(gander, *options, *devices, env=mock()) as server:
            answers = [server.complete(prompt, max_tokens=4) for prompt in prompts]
        assert answers[1]["usage"]["prompt_tokens_details"]["cached_tokens"] >= 64
        replies.append([answer["choices"][0]["token_ids"] for answer in answers])
    assert replies[0] == replies[1]


def test_the_cpu_takes_no_snapshot_from_a_gpu(gander, mock, dummy_of, tmp_path):
    """Or it would not give the bits of a cold run."""

    def cached(*devices):
        options = "--threads", 1, "--cache-dir", tmp_path, *devices
        with Server(gander, dummy_of("rwkv7"), *options, env=mock()) as server:
            usage = server.complete(TOKENS * 3, max_tokens=1)["usage"]
        return usage["prompt_tokens_details"]["cached_tokens"] > 0

    on_gpu = "--prefill-device", "vulkan"
    assert [cached(*on_gpu), cached(), cached(*on_gpu)] == [False, False, True]


def test_a_server_that_loses_its_device_says_so(gander, mock, dummy_of):
    with Server(
        gander, dummy_of("rwkv7"), "--device", "vulkan", env=mock("lose-after=4")
    ) as server:
        assert server.get("/health").json() == {"status": "ok"}
        request = {"prompt": [1, 2], "max_tokens": 20, "ignore_eos": True}
        for _ in range(2):
            response = server.request("POST", "/v1/completions", request)
            assert response.status == 500
            assert "vulkan:0 was lost" in response.json()["error"]["message"]
        assert server.request("POST", "/v1/completions", {**request, "stream": True}).status == 500
        health = server.request("GET", "/health")
        assert (health.status, health.json()["status"]) == (503, "device lost")
        assert "unplugged" in health.json()["error"]


def test_bench_counts_on_random_weights(gander, mock, tmp_path):
    config = tmp_path / "config.json"
    sizes = {"num_hidden_layers": 4, "hidden_size": 128, "vocab_size": 1000}
    config.write_text(json.dumps({"model_type": "rwkv7", **sizes}))
    options = "--random", "--device", "vulkan", "--type", "q8_0", "--profile", "--no-limits"
    got = counts(gander("bench", config, *options, "-p", 0, "-n", 3, env=mock()).stdout)
    assert 6 <= got["dispatches per layer"] <= 8
    assert (got["submits"], got["lists recorded"], got["allocations"]) == (1, 0, 0)
    assert 0 < got["bytes to the device"] + got["bytes from the device"] < 1000


@pytest.mark.parametrize(
    ("shape", "billions"),
    [("rwkv7-7.2b", 7.2), ("rwkv7-13.3b", 13.3), ("qwen3.5-9b", 9), ("deepseek-v2-lite", 15.7)],
)
def test_published_shapes_have_their_sizes(gander, mock, shape, billions):
    line = gander.fails("bench", shape, "--random", "--device", "vulkan", env=mock())
    assert int(re.search(r"need (\d+) bytes", line)[1]) == pytest.approx(2e9 * billions, rel=0.01)


def test_bench_takes_a_deep_state_to_the_gpu_before_it_counts(gander, mock, dummy_of):
    options = "--device", "vulkan", "--profile", "--no-limits", "--depth", 8, "-p", 2, "-n", 0
    got = counts(gander("bench", dummy_of("rwkv7"), *options, env=mock()).stdout)
    assert got["bytes to the device"] < 1000


def test_an_unknown_shape_lists_the_others(gander):
    assert "arwkv7-7b, qwen3.5-9b" in gander.fails("bench", "rwkv7-8b", "--random")
