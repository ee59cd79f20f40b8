"""The Python package on the mock GPU of tests/gpu/mock."""

import numpy as np
from package import PROGRAM, gander, load


def test_tokens_are_drawn_on_the_device(monkeypatch):
    monkeypatch.setenv("GANDER_MODULES", str(PROGRAM.parent / "tests/gpu/mock"))
    gpu, cpu = load("rwkv7", device="vulkan"), load("rwkv7")
    settings = {"seed": 1, "verbose": False}

    def bytes_read():
        counts = gander._ffi.sized("gander_counts")
        gander._ffi.lib.gander_model_counts(gpu._core.handle.pointer, counts)
        return counts.bytes_from_device

    def bytes_for(n_tokens):
        prompts = np.array([[1, 2, 3], [4, 5, 6]]) + n_tokens  # Or one would come from the cache.
        before = bytes_read()
        got = gpu.generate(prompts, max_new_tokens=n_tokens, **settings)
        assert (got == cpu.generate(prompts, max_new_tokens=n_tokens, **settings)).all()
        return bytes_read() - before

    assert 0 < bytes_for(12) - bytes_for(2) < 1000
