"""The CUDA backend on the emulator of tests/cuda, and the real module without a driver."""

import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest
from models.vision import Seeing, Tower
from seen import Case

from models import BOUND, nmse

SANITIZED = bool(os.environ.get("GANDER_SANITIZED"))
TURING = {"capability": 75}
GREEDY = ("--tokens", "1,2,3", "--temperature", 0, "--ignore-eos", "--json", "-t", 1)
TOKENS = [(37 * i + 11) % 320 for i in range(35)]
SMALL_RWKV7 = {"hidden_size": 64, "intermediate_size": 64, "vocab_size": 320}
pytestmark = pytest.mark.extended
unsanitized = pytest.mark.skipif(SANITIZED, reason="other tests take the sanitizers through this")


@pytest.fixture(scope="session")
def card(gander):
    """The environment of an emulated card. Its settings are in tests/cuda/emulator/emulator.h."""
    folder = gander.path.parent / "tests" / "cuda" / "modules"
    if not (folder / "gander-cuda.so").exists():
        assert not shutil.which("nvcc"), "there is no emulator; `make test-extended` builds it"
        pytest.skip("the emulator needs the CUDA toolkit's headers")

    def card(switches="", **settings):
        variables = {f"CUDA_EMULATOR_{name.upper()}": value for name, value in settings.items()}
        return {"GANDER_MODULES": folder, "GANDER_GPU": switches, **variables}

    return card


@pytest.fixture
def passes(gander, card, tmp_path):
    """Runs a test program that every GPU shares."""

    def passes(program, *arguments, **settings):
        run = subprocess.run(
            [gander.path.parent / "tests" / program, "cuda", *arguments],
            env=gander.environment(card(**settings)),
            cwd=tmp_path,
            capture_output=True,
            text=True,
        )
        assert run.returncode == 0 and "CUDA emulator:" not in run.stderr, run.stdout + run.stderr

    return passes


@pytest.fixture
def rwkv7(gander, tmp_path):
    def rwkv7(layers=2):
        config, path = tmp_path / "config.json", tmp_path / f"{layers}.gguf"
        config.write_text(json.dumps({**SMALL_RWKV7, "num_hidden_layers": layers}))
        gander("dummy", "rwkv7", "--config", config, "--type", "f16", "-t", 1, "-o", path)
        return path

    return rwkv7


def counts(run):
    return json.loads(re.search("^emulator: (.*)", run.stderr, re.M)[1])


def features(run):
    return set(re.search("of weights; (.*)", run.stderr)[1].split(", "))


# With `separate`, every value ends at a guard page.
CARDS = {
    "forwards": {"switches": "separate,cublas-from=8,split-pages=1"},
    "backwards": {"switches": "separate,no-cublas", "reversed": 1},
    "turing": {"switches": "separate,no-cublas,no-int8,split-pages=1", "reversed": 1, **TURING},
}


# The sample always has the recurrences at their strongest decays.
@pytest.mark.parametrize(("name", "every"), [("forwards", "53"), ("backwards", "59")])
def test_some_kernels_agree_with_ref(passes, name, every):
    passes("gpu/check_gpu", "--every", every, **CARDS[name])


@unsanitized
@pytest.mark.parametrize("name", ["forwards", "turing"])
def test_kernels_agree_with_ref_at_large_sizes(passes, name):
    passes("gpu/check_gpu", "large", **CARDS[name])


@pytest.mark.slow
@pytest.mark.parametrize("name", CARDS)
def test_all_kernels_agree_with_ref(passes, name):
    passes("gpu/check_gpu", **CARDS[name])


@unsanitized
def test_every_architecture(passes):
    passes("c/test_matrix", "F32", "F16", "Q4_K_M")


@pytest.mark.slow
@pytest.mark.parametrize("settings", [{}, {"reversed": 1, **TURING}], ids=["hopper", "turing"])
def test_every_architecture_and_type(passes, settings):
    passes("c/test_matrix", **settings)


@unsanitized
def test_states_hooks_and_splits(passes):
    passes("gpu/test_gpu_states", switches="separate", devices=2)


@unsanitized
def test_sampling_and_decoding(passes):
    passes("gpu/test_gpu_decoding", reversed=1)


@unsanitized
def test_a_token_takes_one_graph_and_few_kernels(gander, card, rwkv7):
    def for_each_token(model):
        command = ("run", model, *GREEDY, "--device", "cuda", "-n")
        few, more = (counts(gander(*command, n, env=card(report=1))) for n in (3, 7))
        return {name: (more[name] - few[name]) / 4 for name in few}

    shallow, deep = for_each_token(rwkv7(2)), for_each_token(rwkv7(4))
    assert 0 < (deep["kernels"] - shallow["kernels"]) / 2 <= 8
    assert deep["kernels"] <= 8 * 4
    assert deep["graph_launches"] == 1
    assert deep["direct_kernels"] == deep["captures"] == deep["peak_memory"] == 0


@unsanitized
@pytest.mark.parametrize(
    "load",
    [
        pytest.param(("-p", 4096, "-n", 1), id="prompt"),
        pytest.param(("-p", 0, "-n", 1, "--batch", 256), id="batch", marks=pytest.mark.slow),
    ],
)
def test_memory_is_weights_and_state_and_under_2_gib_more(gander, card, load):
    """On an H100 that checks every launch's limits, and runs none."""
    h100 = card(processors=132, memory=80 << 30, idle=128 << 20, report=1)
    command = ("bench", "rwkv7-7.2b", "--random", "--type", "f16", "--device", "cuda", "-t", 1)
    run = gander(*command, "--no-limits", *load, env=h100)
    assert "CUDA emulator:" not in run.stderr and len(features(run)) == 7
    weights = float(re.search("([0-9.]+) MiB of weights", run.stderr)[1]) * 2**20
    states = (256 if "--batch" in load else 1) * 32 * 4096 * (64 + 2) * 4
    assert 13 << 30 < weights < counts(run)["peak_memory"] <= weights + states + (2 << 30)


@unsanitized
def test_a_large_batch_is_one_graph_too(gander, card):
    h100 = card(processors=132, memory=80 << 30, idle=128 << 20)
    command = ("bench", "rwkv7-1.5b", "--random", "--device", "cuda", "--profile", "--no-limits")
    run = gander(*command, "-p", 0, "-n", 1, "--batch", 128, "-t", 1, env=h100)
    assert "graphs" in features(run) and re.search(r"submits +1\.00$", run.stdout, re.M)


@pytest.mark.parametrize(
    ("fault", "lost"),
    [
        ("wrong_mma", "tensor-gemm, tensor-attention, chunks"),
        ("wrong_cublas", "cublas"),
        ("wrong_graphs", "graphs"),
    ],
)
def test_a_fast_path_that_is_wrong_is_named_and_left(gander, card, rwkv7, fault, lost):
    command = ("run", rwkv7(), *GREEDY, "--tokens", ",".join(map(str, TOKENS)), "-n", 3, "--device")
    run = gander(*command, "cuda", env=card("cublas-from=9", **{fault: 1}))
    assert re.search(f"failed their check.*: {lost}$", run.stderr, re.M)
    assert not features(run) & set(lost.split(", "))
    got, want = json.loads(run.stdout), json.loads(gander(*command, "ref").stdout)
    assert got["tokens"] == want["tokens"]
    assert got["logprobs"] == pytest.approx(want["logprobs"], abs=1e-2)


@unsanitized
def test_each_fast_path_has_a_switch(gander, card, rwkv7):
    command = ("run", rwkv7(), *GREEDY, "-n", 3, "--device", "cuda")
    run = gander(*command, env=card())
    every = features(run)
    assert "failed" not in run.stderr and len(every) == 7
    for name in every - {"tensor-gemm"}:
        assert features(gander(*command, env=card(f"no-{name}"))) == every - {name}
    assert features(gander(*command, env=card(cublas=0))) == every - {"cublas"}
    assert features(gander(*command, env=card(**TURING))) == every - {"chunks", "overlap"}
    plain = counts(gander(*command, env=card(",".join(f"no-{name}" for name in every), report=1)))
    assert plain["mma"] == plain["cublas"] == plain["captures"] == 0


@unsanitized
def test_a_hook_that_reads_changes_no_bit_of_a_reply(gander, card, rwkv7, monkeypatch):
    for name, value in card().items():
        monkeypatch.setenv(name, str(value))
    model, options = rwkv7(), ("--device", "cuda", "--chunk", 1, "-t", 1)
    plain = gander.trace(model, TOKENS[:4], *options)["logits"]
    assert nmse(plain, gander.trace(model, TOKENS[:4], "--device", "ref")["logits"]) < 1e-9
    assert (gander.trace(model, TOKENS[:4], *options, "--hook", "*")["logits"] == plain).all()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"driver": 0}, "no NVIDIA driver.*--device cpu"),
        ({"driver": 11040}, r"driver supports CUDA 11\.4.*update the driver"),
        ({"devices": 0}, "finds no card.*CUDA_VISIBLE_DEVICES"),
        ({"capability": 61}, r"capability 6\.1.*needs 7\.5.*--device vulkan"),
        ({"kernel_image": 0}, "no kernels.*GANDER_CUDA_ARCHITECTURES=90"),
        ({"fail_at": 4}, "tensor-gemm failed its check.*GANDER_GPU=no-tensor-gemm"),
        ({"memory": 1000}, r"too little GPU memory.*\d+ bytes.*--device cpu"),
        ({"memory": 300_000}, r"too little memory: .* \d+ bytes.*--type"),
    ],
)
def test_a_card_that_cannot_serve_says_why(gander, card, rwkv7, settings, message):
    line = gander.fails("run", rwkv7(4), *GREEDY, "--device", "cuda", env=card(**settings))
    assert re.search(message, line)


def test_an_old_card_is_listed_as_such(gander, card):
    assert re.search(
        "cuda:0 +not available: .* 7.0", gander("devices", env=card(capability=70)).stdout
    )


def test_a_cuda_error_reaches_the_caller(gander, card, rwkv7):
    command = ("run", rwkv7(), *GREEDY, "-n", 20, "--device", "cuda")
    line = gander(*command, env=card(fail_at=150), status=1).stderr.splitlines()[-1]
    assert re.match("gander: cuda:0 was lost: .*unspecified launch failure", line)


@unsanitized
@pytest.mark.parametrize(("precision", "bound"), [("exact", BOUND), ("fast", 1e-3)])
def test_images(gander, card, tmp_path, precision, bound):
    case = Case(Seeing(tower=Tower(width=144, heads=2, layers=2)), tmp_path)
    got = case.trace(gander, "--precision", precision, "--device", "cuda", env=card())
    assert nmse(got["logits"], case.logits) < bound


def test_auto_stays_on_the_cpu(gander, card, rwkv7):
    run = gander("run", rwkv7(), *GREEDY, "-n", 1, env=card())
    assert "cuda" not in run.stderr


def test_the_real_module_loads_without_a_driver(gander, rwkv7):
    module = gander.path.parent / "modules" / "gander-cuda.so"
    if not module.exists() or Path("/dev/nvidiactl").exists():
        pytest.skip("it needs the module, and no driver")
    needed = subprocess.check_output(["readelf", "--dynamic", module], text=True)
    assert not re.search("NEEDED.*libcu", needed)
    assert re.search("cuda +not available: no NVIDIA driver", gander("devices").stdout)
    assert "no NVIDIA driver" in gander.fails("run", rwkv7(), *GREEDY, "--device", "cuda")
