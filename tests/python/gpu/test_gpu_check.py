"""`make gpu-check`, on stand-ins for a card."""

import re
import subprocess

import pytest
from conftest import ROOT

pytestmark = pytest.mark.slow


def gpu_check(gander, modules, device, **env):
    folder = gander.path.parent / "tests" / modules
    if not folder.exists():
        pytest.skip(f"{folder} was not built")
    command = [ROOT / "scripts/gpu-check", gander.path.parent, device]
    env = gander.environment({"GANDER_MODULES": folder, **env})
    return subprocess.run(command, env=env, capture_output=True, text=True)


def test_a_sound_device_passes(gander):
    run = gpu_check(gander, "gpu/mock", "vulkan:0")
    assert run.returncode == 0 and run.stdout.endswith("All passed.\n"), run.stdout
    assert re.search(r"kernels against ref +passed in \d+ s, \d+ of \d+ cases", run.stdout)
    assert "dispatches per layer" in run.stdout and "tokens/s" not in run.stdout


def test_a_wrong_fast_path_fails(gander):
    run = gpu_check(
        gander, "cuda/modules", "cuda:0", CUDA_EMULATOR_WRONG_MMA=1, GPU_CHECK_SECONDS=30
    )
    assert run.returncode == 1
    assert re.search("opening it +FAILED\n.*failed their check.*tensor-gemm", run.stdout)


def test_no_time_is_no_pass(gander):
    run = gpu_check(gander, "gpu/mock", "vulkan:0", GPU_CHECK_SECONDS=0)
    assert run.returncode == 1 and "UNFINISHED" in run.stdout
