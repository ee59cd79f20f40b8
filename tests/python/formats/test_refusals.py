"""A sound file of a model that cannot be run gives one line, which names the cause."""

import re

import gguf
import numpy as np
import pytest

from models import (
    Arwkv7,
    Blocks,
    DeepSeekV2,
    DeepSeekV3,
    Lfm2,
    Lfm2Moe,
    Lfm3,
    Llama,
    Qwen2,
    Qwen3,
    Qwen3Next,
    Qwen35,
    Qwen35Moe,
    Release,
    Rwkv6,
    Rwkv7,
    fp8,
)

MODELS = {
    "llama": Llama(vocab=32, ffn=256),
    "rwkv7": Rwkv7(vocab=32, width=64, layers=2),
    "rwkv6": Rwkv6(vocab=32, width=64, layers=2),
    "arwkv7": Arwkv7(vocab=32, width=64),
    "qwen2": Qwen2(vocab=32),
    "qwen3": Qwen3(vocab=32),
    "qwen3next": Qwen3Next(vocab=32),
    "qwen35": Qwen35(vocab=32),
    "qwen35moe": Qwen35Moe(vocab=32),
    "deepseek2": DeepSeekV2(vocab=32),
    "deepseek3": DeepSeekV3(vocab=32),
    "lfm2": Lfm2(vocab=32),
    "lfm2moe": Lfm2Moe(vocab=32),
    "lfm3": Lfm3(vocab=32),
}
ONES = np.ones((2, 32), np.float32)


def release(layout: str) -> Release:
    """`layout` is like "llama/gguf"."""
    family, name = layout.split("/")
    return MODELS[family].release(name)


@pytest.mark.parametrize(
    ("layout", "name"),
    [
        ("llama/hf", "model.layers.0.self_attn.q_norm.weight"),
        ("llama/hf", "model.layers.99999999999999999999.mlp.up_proj.weight"),
        ("llama/gguf", "blk.1.ffn_gate_inp.weight"),
        ("rwkv7/fla", "model.layers.1.attn.extra"),
        ("rwkv7/gguf", "blk.0.time_mix_extra.weight"),
        ("rwkv7/pth", "blocks.1.att.extra"),
        ("rwkv6/pth", "blocks.1.att.extra"),
        ("qwen2/hf", "model.layers.0.self_attn.q_norm.weight"),
        ("qwen35/hf-multimodal", "model.language_model.layers.0.linear_attn.extra"),
        ("qwen35/gguf", "blk.2.ssm_out.weight"),
        ("qwen3next/hf", "model.layers.0.mlp.experts.8.up_proj.weight"),
        ("deepseek3/gguf", "blk.0.ffn_gate_inp.weight"),
    ],
)
def test_unknown_tensor(refuses, tmp_path, layout, name):
    model = release(layout)
    model.tensors[name] = ONES
    refuses(model.write(tmp_path), name)


NEEDED = [
    ("llama/hf", "model.layers.1.self_attn.k_proj.weight"),
    ("llama/hf", "lm_head.weight"),
    ("llama/gguf", "blk.0.ffn_norm.weight"),
    ("rwkv7/pth", "blocks.1.att.v2"),
    ("rwkv7/pth", "blocks.0.att.r_k"),
    ("rwkv7/fla", "model.layers.0.pre_norm.bias"),
    ("rwkv7/gguf", "blk.1.time_mix_lerp_fused.weight"),
    ("rwkv6/pth", "blocks.1.att.time_maa_w2"),
    ("rwkv6/gguf", "blk.1.time_mix_lerp_fused.weight"),
    ("arwkv7/hf", "model.layers.1.self_attn.time_mixer.g2"),
    ("arwkv7/gguf", "blk.1.time_mix_ln.bias"),
    ("qwen2/hf", "model.layers.1.self_attn.k_proj.bias"),
    ("qwen3/gguf", "blk.1.attn_q_norm.weight"),
    ("qwen3next/hf", "model.layers.1.linear_attn.in_proj_qkvz.weight"),
    ("qwen3next/hf", "model.layers.2.mlp.experts.5.down_proj.weight"),
    ("qwen35/hf-multimodal", "model.language_model.layers.1.linear_attn.conv1d.weight"),
    ("qwen35/gguf", "blk.1.ssm_dt.bias"),
    ("qwen35moe/gguf", "blk.1.ffn_up_exps.weight"),
    ("deepseek2/hf", "model.layers.1.self_attn.kv_b_proj.weight"),
    ("deepseek3/hf", "model.layers.1.mlp.gate.e_score_correction_bias"),
    ("deepseek3/gguf", "blk.1.attn_v_b.weight"),
    ("lfm2/hf", "model.layers.2.conv.conv.weight"),
    ("lfm2/gguf", "blk.0.shortconv.in_proj.weight"),
    ("lfm2moe/hf", "model.layers.1.feed_forward.expert_bias"),
]


@pytest.mark.parametrize(("layout", "name"), NEEDED)
def test_missing_tensor(refuses, tmp_path, layout, name):
    model = release(layout)
    del model.tensors[name]
    refuses(model.write(tmp_path), name)


@pytest.mark.parametrize(("layout", "name"), NEEDED)
def test_misshapen_tensor(refuses, tmp_path, layout, name):
    model = release(layout)
    model.tensors[name] = model.tensors[name][..., :-1]
    refuses(model.write(tmp_path), name)


@pytest.mark.parametrize(
    ("layout", "name"),
    [
        ("llama/hf", "model.layers.1.self_attn.k_proj.weight"),
        ("qwen35/gguf-merged", "blk.1.attn_qkv_gate.weight"),
        ("qwen35/gguf-merged", "blk.1.ssm_beta_alpha.weight"),
        ("qwen3next/gguf-early", "blk.1.ssm_in.weight"),
        ("qwen3next/hf", "model.layers.2.mlp.experts.5.down_proj.weight"),
        ("qwen35moe/hf-fused-experts", "model.layers.1.mlp.experts.gate_up_proj"),
        ("deepseek3/gguf", "blk.1.attn_k_b.weight"),
        ("deepseek3/gguf", "blk.1.ffn_down_exps.weight"),
    ],
)
def test_a_misshapen_tensor_comes_with_both_shapes(refuses, tmp_path, layout, name):
    model = release(layout)
    expected = model.tensors[name].shape
    model.tensors[name] = model.tensors[name][..., :-1, :]
    shapes = (str(list(shape)) for shape in (model.tensors[name].shape, expected))
    refuses(model.write(tmp_path), name, *shapes)


INTEGERS = Blocks(gguf.GGMLQuantizationType.I8, np.zeros((64, 256), np.uint8))


@pytest.mark.parametrize(
    ("layout", "name", "values", "kind"),
    [
        ("llama/gguf", "blk.0.ffn_down.weight", INTEGERS, "I8"),
        ("llama/hf", "model.norm.weight", np.ones(64, np.int64), "I64"),
        ("rwkv7/pth", "ln_out.bias", np.ones(64, np.int64), "I64"),
        ("llama/hf", "model.norm.weight", np.ones(64, np.uint8), "U8"),
        ("rwkv7/pth", "ln_out.bias", np.ones(64, np.bool_), "BOOL"),
    ],
)
def test_unsupported_type(refuses, tmp_path, layout, name, values, kind):
    model = release(layout)
    model.tensors[name] = values
    refuses(model.write(tmp_path), name, kind)


@pytest.mark.parametrize("dtype", [np.uint8, np.bool_, np.int64])
@pytest.mark.parametrize("layout", ["llama/hf", "llama/bin"])
def test_an_unused_tensor_may_have_any_type(gander, tmp_path, layout, dtype):
    model = release(layout)
    model.tensors["model.layers.0.self_attn.k_scale"] = np.ones(3, dtype)
    gander("run", model.write(tmp_path), "--tokens", "1,2", "-n", "1")


V32 = {"model_type": "deepseek_v32", "architectures": ["DeepseekV32ForCausalLM"], "index_topk": 64}


@pytest.mark.parametrize(
    ("layout", "settings", "cause"),
    [
        ("llama/hf", {"model_type": "gemma", "architectures": ["GemmaForCausalLM"]}, "emma"),
        ("llama/gguf", {"general.architecture": "mamba"}, "mamba"),
        ("llama/hf", {"rope_scaling": {"type": "xpos", "factor": 2.0}}, "xpos"),
        ("llama/hf-2026", {"rope_parameters": {"rope_type": "longrope"}}, "longrope"),
        ("llama/gguf", {"llama.rope.scaling.type": "longrope"}, "longrope"),
        ("llama/gguf", {"prism.hadamard.version": 1}, "adamard"),
        ("llama/hf", {"hidden_act": "gelu"}, "gelu"),
        ("llama/hf", {"num_attention_heads": "four"}, "num_attention_heads"),
        ("llama/hf", {"num_attention_heads": 0}, "heads"),
        ("llama/hf", {"num_key_value_heads": 3}, "heads"),
        ("llama/hf", {"num_hidden_layers": 3}, "layers"),
        ("llama/hf", {"rms_norm_eps": float("nan")}, "rms_norm_eps"),
        ("rwkv7/fla", {"hidden_act": "relu"}, "relu"),
        ("rwkv7/fla", {"norm_first": False}, "norm_first"),
        ("llama/hf", {"rope_scaling": {"factor": 2.0}}, "rope_scaling"),
        ("llama/hf", {"rope_scaling": "linear"}, "rope_scaling"),
        ("llama/hf", {"attention_bias": True}, "bias"),
        ("llama/hf", {"mlp_bias": True}, "bias"),
        ("arwkv7/hf", {"wkv_version": 6}, "wkv_version"),
        ("arwkv7/hf", {"wkv_layers": [0]}, "wkv_layers"),
        ("arwkv7/hf", {"wkv_use_vfirst": False}, "wkv_use_vfirst"),
        ("qwen3/gguf", {"qwen3.attention.sliding_window_pattern": [True]}, "window_pattern"),
        ("lfm3/hf", {"rope_parameters": {"sliding_attention": {"rope_type": "yarn"}}}, "yarn"),
        ("lfm3/hf", {"rope_scaling": {"type": "linear", "factor": 2.0}}, "rope_scaling"),
        ("qwen3/gguf", {"qwen3.attention.sliding_window": 8}, "sliding"),
        ("qwen3/hf", {"attention_bias": True}, "bias"),
        ("qwen3/hf", {"quantization_config": {"quant_method": "awq", "bits": 4}}, "awq"),
        ("qwen35/hf", {"layer_types": ["linear_attention"] * 2 + ["sliding_attention"]}, "sliding"),
        ("qwen35/hf", {"linear_num_key_heads": 4}, "heads"),
        ("qwen35/hf-multimodal", {"quantization_config": {"quant_method": "gptq"}}, "gptq"),
        ("qwen3next/hf", {"num_experts_per_tok": 9}, "experts"),
        ("deepseek2/hf", {"rope_scaling": {"type": "xpos", "factor": 2.0}}, "xpos"),
        ("deepseek2/hf", {"topk_method": "sinkhorn"}, "sinkhorn"),
        ("deepseek2/hf", {"scoring_func": "sqrtsoftplus"}, "sqrtsoftplus"),
        ("deepseek2/hf", {"attention_bias": True}, "bias"),
        ("deepseek3/hf", {"n_group": 5}, "group"),
        ("deepseek3/gguf", {"deepseek2.expert_gating_func": 4}, "expert_gating_func"),
        ("llama/hf-2026", {"rope_scaling": {"type": "xpos", "factor": 2.0}}, "xpos"),
        ("llama/hf-2026", {"rope_parameters": {"full_attention": {"rope_theta": 5}}}, "rope_par"),
        ("llama/hf", {"is_causal": False}, "is_causal"),
        ("llama/gguf", {"llama.attention.causal": False}, "attention.causal"),
        ("llama/gguf", {"llama.logit_scale": 0.5}, "logit_scale"),
        ("qwen2/hf", {"layer_types": ["chunked_attention"] * 2}, "chunked_attention"),
        ("qwen2/hf", {"layer_types": ["linear_attention"] * 2}, "linear_attention"),
        ("arwkv7/hf", {"wkv_layers": [0, 0, 7]}, "wkv_layers"),
        ("deepseek3/hf", {"topk_group": None}, "topk_group"),
        ("deepseek3/hf", {"n_group": None}, "groups"),
        ("deepseek3/hf", {"mlp_layer_types": ["dense"]}, "mlp_layer_types"),
        ("lfm2/hf", {"conv_bias": True}, "conv_bias"),
        ("lfm2/hf", {"layer_types": ["conv", "sliding_attention", "conv"]}, "sliding_attention"),
        ("lfm2/hf", {"layer_types": ["conv", 1, "conv"]}, "layer_types"),
        ("lfm2/hf", {"layer_types": ["conv"]}, "layer_types"),
        ("lfm2/gguf", {"lfm2.attention.head_count_kv": [0, 2]}, "head_count_kv"),
        ("lfm2moe/gguf", {"lfm2moe.expert_gating_func": 1}, "expert_gating_func"),
        ("llama/hf", {"head_dim": 1 << 28}, "RoPE"),
        ("deepseek3/hf", V32, "V3.2"),
        ("deepseek3/gguf", {"general.architecture": "deepseek32"}, "deepseek32"),
    ],
)
def test_unsupported_settings(refuses, tmp_path, layout, settings, cause):
    model = release(layout)
    model.settings |= settings
    refuses(model.write(tmp_path), cause)


def test_a_window_in_unnamed_layers_is_refused_where_the_context_passes_it(gander, tmp_path):
    model = release("qwen3/gguf")
    model.settings |= {"qwen3.attention.sliding_window": 16, "qwen3.context_length": 16}
    run = ("run", model.write(tmp_path), "--tokens", "1,2", "-n", 1)
    gander(*run)
    assert "sliding_window" in gander.fails(*run, "--context", 17)


@pytest.mark.parametrize(
    ("layout", "settings"),
    [
        ("llama/hf", {"hidden_act": "swish"}),
        ("qwen35/hf", {"output_gate_type": "silu"}),
        ("llama/gguf", {"llama.rope.scaling.factor": 0.0}),
    ],
)
def test_other_spellings_of_the_usual_are_taken(check, tmp_path, layout, settings):
    model = release(layout)
    model.settings |= settings
    check(MODELS[layout.split("/")[0]], model.write(tmp_path))


def test_llama_without_its_config(refuses, tmp_path):
    MODELS["llama"].write(tmp_path, "hf")
    (tmp_path / "config.json").unlink()
    refuses(tmp_path, "config.json")


def test_rwkv_7a(refuses, tmp_path):
    model = release("rwkv7/pth")
    model.tensors["blocks.0.ffn.s_emb.weight"] = ONES
    refuses(model.write(tmp_path), "RWKV-7a")


@pytest.mark.parametrize(
    ("names", "cause"),
    [
        (["emb.weight", "blocks.0.att.time_mix_k", "blocks.0.att.ln_x.weight"], "RWKV-4 or 5"),
        (["blocks.0.att.time_state", "blocks.1.att.time_state"], "state"),
    ],
)
def test_other_rwkv_files(refuses, tmp_path, names, cause):
    refuses(Release("m.pth", dict.fromkeys(names, ONES)).write(tmp_path), cause)


def test_qwen35_with_only_its_prediction_head(refuses, tmp_path):
    model = release("qwen35/gguf-mtp")
    model.tensors = {n: v for n, v in model.tensors.items() if not re.match(r"blk\.[012]\.", n)}
    refuses(model.write(tmp_path), "prediction")


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"rope_parameters": {"rope_type": "xpos", "factor": 2.0}}, "xpos"),
        ({"hidden_act": "gelu"}, "gelu"),
    ],
)
def test_unsupported_settings_inside_a_multimodal_config(refuses, tmp_path, settings, cause):
    model = release("qwen35/hf-multimodal")
    model.settings["text_config"] |= settings
    refuses(model.write(tmp_path), cause)


@pytest.mark.parametrize("scales", [None, ONES], ids=["missing", "misshapen"])
def test_fp8_without_its_scales(refuses, tmp_path, scales):
    model, _ = fp8.block_scaled(MODELS["deepseek3"], (32, 32))
    name = "model.layers.1.self_attn.o_proj.weight"
    del model.tensors[f"{name}_scale_inv"]
    if scales is not None:
        model.tensors[f"{name}_scale_inv"] = scales
    refuses(model.write(tmp_path), name, "scale")
