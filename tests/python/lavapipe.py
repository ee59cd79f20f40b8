"""Runs gander's Vulkan module on Mesa's software driver, under a validation layer.

Debian's driver, compiler and layer serve `make test-extended`. `make test-vulkan` sets NEWER_VULKAN
to a folder that holds conda-forge's in tools/, and a module compiled by them in modules/.
"""

import json
import os
import subprocess
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pytest

LAYER = {"VK_INSTANCE_LAYERS": "VK_LAYER_KHRONOS_validation"}
LEAKS = Path(__file__).parents[1] / "vulkan/leaks.txt"
OTHERS_LEAKS = {"LSAN_OPTIONS": f"suppressions='{LEAKS}':print_suppressions=0"}
EXACT = ["--precision", "exact"]
ON_VULKAN = ["--device", "vulkan"]


@dataclass(frozen=True)
class Lavapipe:
    build: Path
    modules: Path
    env: dict

    def but(self, **env):
        return replace(self, env={**self.env, **env})

    def switched(self, switches, subgroup=8):
        return self.but(GANDER_GPU=switches, LP_NATIVE_VECTOR_WIDTH=32 * subgroup)

    def faulty(self, **faults):
        """With the loader of tests/vulkan/faulty_loader.c."""
        folders = [self.build / "tests/vulkan/faulty", self.env.get("LD_LIBRARY_PATH")]
        return self.but(LD_LIBRARY_PATH=":".join(str(f) for f in folders if f), **faults)

    def output(self, program, *args, may_crash=False):
        """All that a test program prints. A layer's errors leave its status 0."""
        env = {name: str(value) for name, value in {**os.environ, **self.env}.items()}
        command = [self.build / "tests" / program, *map(str, args)]
        run = subprocess.run(command, env=env, capture_output=True, text=True, timeout=3600)
        assert may_crash or run.returncode == 0, run.stdout + run.stderr
        return run.stdout + run.stderr

    def case(self, name, **options):
        return self.output(
            "vulkan/check_driver", self.modules / "gander-vulkan.so", name, **options
        )

    def features(self):
        return self.case("nothing").splitlines()[-1].split(", ")

    def check_kernels(self, *selection):
        assert not complaints(self.output("gpu/check_gpu", "vulkan", *selection))


def complaints(output):
    """The layer's lines, but for its notes on its own settings."""
    own = ("VALIDATION-SETTINGS", "WARNING-Setting-Limit-Adjusted")
    return [
        line
        for line in output.splitlines()
        if "Validation " in line and "[" in line and not any(note in line for note in own)
    ]


def generate(gander, lavapipe, model, tokens, n_new, options=(*ON_VULKAN, *EXACT)):
    """Greedy tokens and their log-probabilities, of which no layer complained."""
    prompt = ["--tokens", ",".join(map(str, tokens)), "-n", n_new, "--ignore-eos"]
    run = gander("run", model, *prompt, "--temperature", 0, "--json", *options, env=lavapipe.env)
    assert not complaints(run.stdout + run.stderr)
    return json.loads(run.stdout.splitlines()[-1])


def agrees_with_cpu(gander, lavapipe, model, *options, devices=ON_VULKAN, n_tokens=70, fast=False):
    """A prompt that takes the tiled and chunked kernels, with a tail, and then decoding."""
    tokens = np.random.default_rng(0).integers(1, 256, n_tokens)
    want = generate(gander, lavapipe, model, tokens, 4, [*options, *EXACT])
    got = generate(
        gander, lavapipe, model, tokens, 4, [*devices, *options, *([] if fast else EXACT)]
    )
    assert got["tokens"] == want["tokens"]
    np.testing.assert_allclose(got["logprobs"], want["logprobs"], atol=5e-2 if fast else 1e-4)


def lavapipe_of(gander, prefix, modules):
    drivers = sorted(prefix.glob("share/vulkan/icd.d/lvp_icd.*.json"))
    assert (modules / "gander-vulkan.so").exists(), f"{modules} has no Vulkan module"
    assert drivers, f"{prefix} has no lavapipe; `make test-extended` installs it"
    env = {"VK_ICD_FILENAMES": drivers[0], "GANDER_MODULES": modules, "LP_NUM_THREADS": 1}
    return Lavapipe(gander.path.parent, modules, env).but(**OTHERS_LEAKS).switched("")


@pytest.fixture(scope="session")
def debian(gander):
    return lavapipe_of(gander, Path("/usr"), gander.path.parent / "modules")


@pytest.fixture(scope="session")
def watched(debian):
    """Debian's layer, checking calls and barriers."""
    layer = Path("/usr/share/vulkan/explicit_layer.d/VkLayer_khronos_validation.json")
    assert layer.exists(), "there is no validation layer; `make test-extended` installs it"
    barriers = "VK_VALIDATION_FEATURE_ENABLE_SYNCHRONIZATION_VALIDATION_EXT"
    return debian.but(**LAYER, VK_LAYER_ENABLES=barriers)


@pytest.fixture(scope="session")
def newer_folder():
    folder = Path(os.environ.get("NEWER_VULKAN", "")).resolve()
    if not os.environ.get("NEWER_VULKAN") or not (folder / "tools/installed").exists():
        pytest.skip("needs conda-forge's Vulkan tools, which `make test-vulkan` installs")
    return folder


def newer_layer(folder):
    return {
        **LAYER,
        "VK_LAYER_PATH": folder / "tools/share/vulkan/explicit_layer.d",
        "LD_LIBRARY_PATH": folder / "tools/lib",
    }


@pytest.fixture(scope="session")
def newer(gander, newer_folder):
    """conda-forge's driver, compiler and layer, checking calls and barriers."""
    return lavapipe_of(gander, newer_folder / "tools", newer_folder / "modules").but(
        **newer_layer(newer_folder),
        VK_LAYER_VALIDATE_SYNC=1,
        VK_LAYER_SYNCVAL_SHADER_ACCESSES_HEURISTIC=1,
    )


@pytest.fixture(scope="session")
def bounded(debian, newer_folder):
    """Checks every address, with each tensor in a buffer of its own. The newer layer can do that
    only on the older driver.

    In this mode the layer of 1.4.341 looks, at each submission, at all those that its own thread
    has yet to forget. That thread lets a wait for a fence end first, so the layer may crash on a
    command buffer that has since been freed, as Vulkan allows. A wait for the whole queue does not
    end until the thread has forgotten them."""
    checks = {"VK_LAYER_GPUAV_ENABLE": 1, "VK_LAYER_VALIDATE_CORE": 0}
    checking = debian.but(**newer_layer(newer_folder), **checks).switched("separate")
    return checking.faulty(DRAIN_QUEUE=1)
