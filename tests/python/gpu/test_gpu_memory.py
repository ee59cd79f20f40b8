"""A server whose GPU, the mock one, is nearly full."""

import json
from bisect import bisect
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
from conftest import TINY
from image_chats import image_url, picture, user
from serving import Server

TEXT = np.random.default_rng(0).integers(1, 250, 2000).tolist()
EXACT = ("--precision", "exact", "--threads", 1)


@pytest.fixture
def tiny(gander, tmp_path):
    def tiny(architecture):
        gander("dummy", architecture, "--config", TINY, "-o", tmp_path / "model.gguf")
        return tmp_path / "model.gguf"

    return tiny


@pytest.fixture
def least_memory(gander, mock):
    """With which `bench` can read so many prompts of a length at once."""

    def least_memory(model, batch, length, *options):
        def fits(size):
            load = "--device", "vulkan", "-p", length, "-n", 0, "--batch", batch, "--no-limits"
            env = mock(f"memory={size}")
            return not gander("bench", model, *options, *load, env=env, status=None).returncode

        sizes = range(0, 1 << 22, 1 << 15)
        return sizes[bisect(sizes, False, key=fits)]

    return least_memory


def test_a_window_takes_no_more_memory_later(gander, least_memory, tmp_path):
    config, model = tmp_path / "config.json", tmp_path / "model.gguf"
    window = {"model_type": "mistral", "sliding_window": 64}
    config.write_text(json.dumps(json.loads(TINY.read_text()) | window))
    gander("dummy", "llama", "--config", config, "-o", model)
    short, long = (least_memory(model, 1, n, *EXACT, "--chunk", 32) for n in (320, 1280))
    assert short == long


def tokens(answer):
    return answer["choices"][0]["token_ids"]


def cached(answer):
    return answer["usage"]["prompt_tokens_details"]["cached_tokens"]


@pytest.mark.parametrize("architecture", ["llama", "qwen35"])
@pytest.mark.parametrize("option", ["--device", "--prefill-device"])
@pytest.mark.parametrize("shared", [0, 70])
def test_no_request_and_no_snapshot_is_lost(
    gander, mock, tiny, least_memory, architecture, option, shared
):
    model, options = tiny(architecture), (*EXACT, "--chunk", 16)
    size = least_memory(model, 2, 140, *options)
    assert size < least_memory(model, 8, 70, *options)
    prompts = [TEXT[:shared] + TEXT[100 * i + shared : 100 * i + 100] for i in range(8)]

    def replies(*devices):
        with Server(gander, model, *options, *devices, env=mock(f"memory={size}")) as server:
            ask = partial(server.complete, max_tokens=40)
            with ThreadPoolExecutor(len(prompts)) as clients:
                first, again = (list(clients.map(ask, prompts)) for _ in range(2))
        assert min(map(cached, again)) >= 99
        return list(map(tokens, first + again))

    assert replies(option, "vulkan") == replies()


def test_a_long_prompt_gets_the_memory_of_cached_pages(gander, mock, tiny, least_memory):
    model = tiny("llama")
    size = least_memory(model, 1, 500, *EXACT) * 5 // 4
    with Server(gander, model, *EXACT, "--device", "vulkan", env=mock(f"memory={size}")) as server:
        for i in range(size // 30_000):
            server.complete([250, 1 + i], max_tokens=1)
        assert tokens(server.complete(TEXT[:500], max_tokens=2))


def test_a_request_that_cannot_fit_spares_the_cache(gander, mock, tiny, least_memory):
    model, options = tiny("llama"), (*EXACT, "--chunk", 16)
    env = mock(f"memory={least_memory(model, 2, 100, *options)}")
    with Server(gander, model, *options, "--device", "vulkan", env=env) as server:
        first = server.complete(TEXT[:100], max_tokens=2)
        refusal = server.request("POST", "/v1/completions", {"prompt": TEXT[100:]})
        assert "out of device memory" in refusal.json()["error"]["message"]
        again = server.complete(TEXT[:100], max_tokens=2)
    assert (cached(again), tokens(again)) == (100, tokens(first))


@pytest.mark.parametrize("n_others", range(0, 16, 2))
def test_a_context_shifts_on_a_full_gpu(gander, mock, tiny, least_memory, n_others):
    """With one of these, memory runs out after the shift."""
    model, options = tiny("llama"), (*EXACT, "--context", 300, "--context-shift", "--no-draft")
    env = mock(f"memory={least_memory(model, 1, 300, *EXACT)}")
    with Server(gander, model, *options, "--device", "vulkan", env=env) as server:
        reply = tokens(server.complete([5], max_tokens=289, ignore_eos=True))
        for i in range(n_others):
            server.complete([9 + i], max_tokens=1)
        assert tokens(server.complete([5, *reply, *TEXT[:140]], max_tokens=2))


def test_memory_may_run_out_between_an_encoder_and_its_decoder(gander, mock, tiny, tmp_path):
    """With one of these sizes, it does."""
    rows = tmp_path / "rows.jsonl"
    rows.write_text("".join(json.dumps({"prompt": letter * 100}) + "\n" for letter in "abcdefgh"))
    run = "run", tiny("t5"), "--batch", rows, "-n", 4, "--temperature", 0, "--ignore-eos", *EXACT

    def replies(*devices, env=None):
        lines = gander(*run, "--chunk", 128, *devices, env=env).stdout.splitlines()
        return [json.loads(line)["tokens"] for line in lines]

    wanted = replies()
    for size in range(20 << 15, 25 << 15, 1 << 15):
        assert replies("--device", "vulkan", env=mock(f"memory={size}")) == wanted


@pytest.mark.parametrize("option", ["--device", "--prefill-device"])
@pytest.mark.parametrize("size", [3 << 19, 1 << 21])
def test_an_image_gets_the_memory_of_cached_pages(gander, mock, seer, option, size):
    def replies(*devices):
        env = mock(f"memory={size}", "shared")
        with Server(gander, *seer, *EXACT, "--chunk", 32, *devices, env=env) as server:

            def ask(seed):
                chat = [user(image_url(picture(seed, 256, 256)))]
                return tokens(server.chat(chat, max_tokens=20))

            def fill(seed):
                return tokens(server.complete([1 + seed] * 100, max_tokens=20))

            first = [ask(0), *map(fill, range(40)), ask(1)]  # The first loads the tower.
            with ThreadPoolExecutor(16) as clients:
                rest = [clients.submit((fill, ask)[i % 2], 40 + i) for i in range(16)]
        return first + [job.result() for job in rest]

    assert replies(option, "vulkan") == replies()
