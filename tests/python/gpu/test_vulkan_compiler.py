"""Published shapes at full size, through a real GPU's compiler.

Mesa's AMD driver compiles for a card that is not there. tests/vulkan/idle_device.c runs nothing on
it, so this shows which paths such a card takes and what its shaders need, and no results.
"""

import json
import re
from pathlib import Path

import pytest
from lavapipe import OTHERS_LEAKS

DRIVERS = sorted(Path("/usr/share/vulkan/icd.d").glob("radeon_icd*.json"))
RDNA2, GCN4 = "navi21", "polaris10"
FEATURES = {RDNA2: "subgroups of 32, int8 dot, chunked", GCN4: "subgroups of 64, chunked"}
slow = pytest.mark.slow
pytestmark = pytest.mark.extended


@pytest.fixture(scope="module")
def bench(gander):
    modules = gander.path.parent / "tests/vulkan/idle"
    assert DRIVERS, "there is no AMD driver of Mesa's; `make test-extended` installs it"

    def bench(family, model, *options):
        env = {
            "GANDER_MODULES": modules,
            "VK_ICD_FILENAMES": DRIVERS[0],
            "RADV_FORCE_FAMILY": family,
            "RADV_DEBUG": "shaderstats,nocache",
            **OTHERS_LEAKS,
        }
        return gander("bench", model, "--random", "--device", "vulkan", "-t", 1, *options, env=env)

    return bench


def shaders(report):
    """What the compiler says of each, under the name that follows it."""
    for numbers, name in re.findall(r"SHADER STATS(.*?)^compiled (.*?)$", report, re.S | re.M):
        yield name, {key: int(n) for key, n in re.findall(r"^([\w ]+): (\d+)$", numbers, re.M)}


@pytest.mark.parametrize(
    ("family", "shape", "weights", "batch"),
    [
        (RDNA2, "rwkv7-7.2b", "f16", 1),
        (RDNA2, "deepseek-v2-lite", "q4_k_m", 8),
        (GCN4, "qwen3.5-9b", "q4_0", 1),
        pytest.param(RDNA2, "arwkv7-7b", "q8_0", 4, marks=slow),
        pytest.param(RDNA2, "qwen3.5-9b", "q4_k_m", 8, marks=slow),
        pytest.param(GCN4, "rwkv7-7.2b", "q4_k_m", 8, marks=slow),
        pytest.param(GCN4, "deepseek-v2-lite", "q8_0", 1, marks=slow),
    ],
)
def test_no_shader_spills(bench, family, shape, weights, batch):
    run = bench(family, shape, "--type", weights, "--batch", batch, "-n", 1, "--no-limits")
    assert FEATURES[family] in run.stderr
    found = dict(shaders(run.stdout + run.stderr))
    assert {"chain", "gemv", "gemm"} <= {name.split(",")[0] for name in found}
    for name, needs in found.items():
        assert needs["Spilled VGPRs"] == needs["Scratch size"] == 0, name
        assert needs["LDS size"] <= 32 << 10, name


def test_no_dispatch_grows_with_the_prompt(bench, tmp_path):
    config = tmp_path / "config.json"
    sizes = {"num_hidden_layers": 2, "hidden_size": 64, "intermediate_size": 64, "vocab_size": 64}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 1, "head_dim": 16}
    config.write_text(json.dumps({"model_type": "llama", **sizes, **heads}))

    def largest(n_tokens):
        run = bench(RDNA2, config, "-p", n_tokens, "-n", 0, "--profile", "--no-limits")
        return float(re.search(r"largest dispatch.* ([\d.]+)$", run.stdout, re.M)[1])

    assert largest(512) < largest(8192) == largest(131072)
