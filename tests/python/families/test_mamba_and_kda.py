"""Nemotron-H, Granite and Kimi Linear give the numbers of the float64 implementation."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import gguf
import numpy as np
import pytest
from conftest import Gander
from models.deepseek import BIASED
from models.granite import SOFTMAX
from models.mamba2 import ODD
from models.nemotron_h import SIGMOID

from models import BOUND, Granite3, GraniteHybrid, KimiLinear, NemotronH, nmse

MODELS = {
    "nemotron": NemotronH(),
    "nemotron-latent": NemotronH("ME*E", latent=32),
    "granite-dense": GraniteHybrid(),
    "granite-moe": GraniteHybrid(experts=SOFTMAX, tied=False),
    "granite-no-mamba": GraniteHybrid("**", rotates=True),
    "granite3": Granite3(),
    "kimi": KimiLinear(),
}
GROUPED = replace(SIGMOID, groups=4, groups_kept=2, normalised=False)
UNUSUAL = {
    "every-kind": NemotronH("E-*M", GROUPED, mamba=ODD, width=72, heads=3, kv_heads=1),
    "only-mamba": GraniteHybrid("MM", mamba=ODD, width=42, heads=3, kv_heads=1, ffn=100),
    "mamba-and-rope": GraniteHybrid("*M", rotates=True),
    "odd-kda": KimiLinear("akk", 21, 2, replace(BIASED, normalised=False), heads=3, width=72),
}


@pytest.mark.parametrize(("name", "layout"), [(n, x) for n, m in MODELS.items() for x in m.LAYOUTS])
def test_layouts(check: Callable, tmp_path: Path, name: str, layout: str) -> None:
    check(MODELS[name], MODELS[name].write(tmp_path, layout))


@pytest.mark.parametrize("layout", ["hf", "gguf"])
@pytest.mark.parametrize("name", UNUSUAL)
def test_unusual_shapes(check: Callable, tmp_path: Path, name: str, layout: str) -> None:
    check(UNUSUAL[name], UNUSUAL[name].write(tmp_path, layout), "--chunk", 6)


@pytest.mark.parametrize("name", MODELS)
def test_converting_gives_ggufs_tensors_and_keys(gander: Gander, tmp_path: Path, name: str) -> None:
    model, out = MODELS[name], tmp_path / "out.gguf"
    gander("convert", model.write(tmp_path / "in", "hf"), "--type", "f32", "-o", out)
    written, published = gguf.GGUFReader(out), model.release("gguf")
    assert {tensor.name for tensor in written.tensors} == set(published.tensors)
    for tensor in written.tensors:
        want = published.tensors[tensor.name]
        while want.ndim > tensor.data.ndim:  # To GGUF, outer axes of 1 are no axes.
            (want,) = want
        np.testing.assert_allclose(tensor.data, want, 1e-6, strict=True, err_msg=tensor.name)
    meaningless = ("kimi-linear.rope.freq_base", "kimi-linear.attention.value_length")
    for key, value in published.settings.items():
        assert key in meaningless or written.fields[key].contents() == pytest.approx(value), key


@pytest.mark.parametrize("name", ["nemotron-latent", "granite-no-mamba"])
def test_a_state_and_the_keys_are_the_same_in_either_container(
    gander: Gander, tmp_path: Path, name: str
) -> None:
    """GGUF names these two otherwise than their model_type's first architecture."""
    model, state = MODELS[name], tmp_path / "state"
    folder, file = model.write(tmp_path / "hf", "hf"), model.write(tmp_path / "gguf", "gguf")
    tokens, options = model.tokens(12), ("--precision", "exact", "--hook", "*.attn.hook_k")
    whole = gander.trace(folder, tokens, *options)
    gander.trace(folder, tokens[:7], *options, "--save-state", state)
    for point, rest in gander.trace(file, tokens[7:], *options, "--load-state", state).items():
        assert point.startswith("state") or nmse(rest, whole[point][7:]) < BOUND, point


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("nemotron", {"hybrid_override_pattern": "M-*X"}),
        ("nemotron", {"layers_block_type": ["mamba", "mlp", "conv", "mamba"]}),
        ("nemotron", {"time_step_limit": [0.0, 0.1]}),
        ("nemotron", {"time_step_limit": [0.001, float("inf")]}),
        ("nemotron", {"mlp_hidden_act": "silu"}),
        ("nemotron", {"mlp_bias": True}),
        ("nemotron", {"sliding_window": 8}),
        ("nemotron", {"block_configs": [{}]}),
        ("granite-dense", {"mamba_proj_bias": True}),
        ("granite-dense", {"position_embedding_type": "alibi"}),
        ("granite-dense", {"layer_types": ["mamba"]}),
        ("granite-dense", {"layer_types": ["mamba", "sliding_attention", "mamba"]}),
        ("granite-dense", {"logits_scaling": 0}),
        ("kimi", {"attn_res_block_size": 4}),
        ("kimi", {"mla_use_output_gate": True}),
        ("kimi", {"routed_expert_hidden_size": 32}),
        ("kimi", {"gate_lower_bound": -5.0}),
        ("kimi", {"use_full_rank_gate": True}),
        ("kimi", {"linear_attn_config": {"gate_lower_bound": -5.0}}),
        ("kimi", {"linear_attn_config": {"kda_layers": [0, 2], "full_attn_layers": [1]}}),
        ("kimi", {"hidden_act": "situ"}),
        ("kimi", {"mla_use_nope": False}),
    ],
)
def test_refusals(refuses: Callable, tmp_path: Path, name: str, settings: dict) -> None:
    release = MODELS[name].release("hf")
    release.settings |= settings
    refuses(release.write(tmp_path), *settings)
