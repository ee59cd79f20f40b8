"""The activation cache: its keys, and TransformerLens's ways of taking a residual apart."""

import re
from pathlib import Path

import numpy as np
import pytest
from package import ARCHITECTURES, TOKENS, close, gander, load, same

BATCH = np.concatenate([TOKENS, TOKENS[:, ::-1]])


def test_the_default_cache_leaves_out_what_is_on_request():
    model = load()
    _, cache = model.run_with_cache(TOKENS)
    assert list(cache) == [name for name, point in model.hook_dict.items() if not point.on_request]
    assert ("state", 0) not in cache and cache.get("nothing") is None
    with pytest.raises(KeyError, match="only on request; add it to names_filter"):
        cache["pattern", 3]


def test_part_of_a_large_cache_outlives_the_rest_and_does_not_hold_its_memory():
    def resident():
        """Without what the system may take at will."""
        sizes = re.findall(
            r"^(Rss|LazyFree): +(\d+) kB", Path("/proc/self/smaps").read_text(), re.M
        )
        return sum(int(size) << 10 if kind == "Rss" else -int(size) << 10 for kind, size in sizes)

    model = load()
    _, cache = model.run_with_cache(np.arange(301) % 256)
    size = sum(array.nbytes for array in cache.values())
    kept = [cache["resid_mid", layer][0, :, ::2] for layer in (0, 2)]
    copies, before = [array.copy() for array in kept], resident()
    del cache
    assert before - resident() > size / 2
    for array, expected in zip(kept, copies, strict=True):
        same(array, expected)


def test_short_keys_and_aliases():
    _, cache = load().run_with_cache(TOKENS, "*")
    for key, name in {
        ("k", 3): "blocks.3.attn.hook_k",
        ("key", -1, "a"): "blocks.3.attn.hook_k",
        ("k", 2): "blocks.2.linear_attn.hook_k",
        ("attn", 3): "blocks.3.attn.hook_pattern",
        ("scale", 1, "ln1"): "blocks.1.ln1.hook_scale",
        ("post", 0): "blocks.0.mlp.hook_post",
        ("resid_mid", 2): "blocks.2.hook_resid_mid",
        "scale1ln2": "blocks.1.ln2.hook_scale",
        "normalized": "ln_final.hook_normalized",
        "embed": "hook_embed",
        "blocks.1.hook_out": "blocks.1.hook_resid_post",
    }.items():
        assert cache[key] is cache[name]
    assert gander.get_act_name("k", 6) == "blocks.6.attn.hook_k"


def test_filters():
    model = load()

    def names(names_filter):
        return list(model.run_with_cache(TOKENS, names_filter, return_type=None)[1])

    assert names(["blocks.0.hook_out", "hook_embed"] * 2) == ["hook_embed", "blocks.0.hook_out"]
    mids = [f"blocks.{i}.hook_resid_mid" for i in range(4)]
    assert names(lambda name: name.endswith("resid_mid")) == names("*resid_mid") == mids


@pytest.mark.parametrize(
    ("pos_slice", "columns"), [(-1, [11]), ((2, 9, 3), [2, 5, 8]), ([0, 7], [0, 7]), (slice(0), [])]
)
def test_pos_slice_keeps_those_tokens_of_every_point(pos_slice, columns):
    model, rows = load(chunk=5), ["Hello, goose", "Gander!"]
    _, whole = model.run_with_cache(rows, "*", padding_side="left")
    _, cache = model.run_with_cache(rows, "*", pos_slice=pos_slice, padding_side="left")
    for name, point in model.hook_dict.items():
        same(cache[name], whole[name].take(np.array(columns, int), 2 if point.heads_first else 1))


@pytest.mark.parametrize("architecture", [*ARCHITECTURES, "granitehybrid"])
def test_the_parts_add_up_to_the_residual_and_the_logits(architecture):
    model = load(architecture)
    logits, cache = model.run_with_cache(BATCH)
    n_layers, final = model.cfg.n_layers, cache["resid_post", -1]

    lens, labels = cache.accumulated_resid(incl_mid=True, apply_ln=True, return_labels=True)
    assert labels[:3] + labels[-1:] == ["0_pre", "0_mid", "1_pre", "final_post"]
    close(lens @ model.W_U, model.logit_lens(cache.accumulated_resid(incl_mid=True)))
    same(model.logit_lens(final), logits)
    same(model.W_E[BATCH], cache["embed"])

    parts, labels = cache.decompose_resid(return_labels=True)
    assert labels[:3] == ["embed", "0_attn_out", "0_mlp_out"] and len(parts) == 2 * n_layers + 1
    close(parts.sum(0), final)
    close(cache.apply_ln_to_stack(parts).sum(0), cache["normalized"])
    before_mlp = cache.decompose_resid(1, mlp_input=True, apply_ln=True, pos_slice=3)
    close(before_mlp.sum(0), cache["normalized", 1, "ln2"][:, 3])

    bias = model.ln_final(np.zeros(model.cfg.d_model)) @ model.W_U
    shares = cache.logit_attrs(parts, tokens=[5, 6], incorrect_tokens=[7, 8])
    unbiased = logits - bias
    close(shares.sum(0), np.stack([unbiased[i, :, 5 + i] - unbiased[i, :, 7 + i] for i in (0, 1)]))

    heads, labels = cache.stack_head_results(return_labels=True, incl_remainder=True, pos_slice=-1)
    assert labels[:2] + labels[-1:] == ["L0H0", "L0H1", "remainder"]
    close(heads.sum(0), final[:, -1])
    close(cache.stack_head_results(1).sum(0), cache["attn_out", 0])


def test_the_parts_add_up_where_a_layer_has_one_branch():
    _, cache = load("nemotron_h").run_with_cache(BATCH)
    parts, labels = cache.decompose_resid(return_labels=True)
    assert labels == ["embed", "0_attn_out", "1_attn_out", "2_mlp_out"]
    close(parts.sum(0), cache["resid_post", -1])
    close(cache.stack_head_results().sum(0), parts[1] + parts[2])


def test_the_methods_work_without_a_batch_axis():
    model = load()
    _, whole = model.run_with_cache(TOKENS)
    logits, cache = model.run_with_cache(TOKENS, remove_batch_dim=True)
    assert logits.shape[:2] == (1, 12)
    same(cache["q", 3], whole["q", 3][0])
    for method in ("accumulated_resid", "decompose_resid", "stack_head_results"):
        options = {"apply_ln": True, "pos_slice": [7, 2]}
        same(getattr(cache, method)(**options), getattr(whole, method)(**options)[:, 0])
    same(cache.compute_ssm_state(0, 3), whole.compute_ssm_state(0, 3)[0])


@pytest.mark.parametrize("architecture", ["qwen35", "rwkv7", "rwkv6"])
def test_states_and_effective_attention_are_computed_from_where_the_run_began(architecture):
    model = load(architecture)
    state = model.new_state()
    model("Once", state=state)
    _, named = model.run_with_cache(TOKENS, "*", state=state.fork())
    _, cache = model.run_with_cache(TOKENS, state=state)
    is_hybrid = architecture == "qwen35"
    assert cache.ssm_layers() == list(range(model.cfg.n_layers - is_hybrid))
    states, attention = cache.compute_ssm_state(), cache.compute_ssm_effective_attention()
    assert isinstance(states, dict if is_hybrid else np.ndarray)
    for layer in cache.ssm_layers():
        same(states[layer], named["state", layer])
        same(attention[layer], named["effective_attention", layer])
        same(cache.compute_ssm_state(layer, time_step=-1)[0], state[f"state.{layer}"])
        same(named.compute_ssm_state(layer, time_step=4), states[layer][:, 4])


def test_what_is_computed_later_follows_the_edits_without_calling_their_hooks():
    model, calls = load(), []

    def shake(value, hook):
        calls.append(hook.name)
        return value * np.random.default_rng().random(value.shape, np.float32)

    state = model.new_state()
    with model.hooks([(["blocks.0.hook_mlp_out", "blocks.1.linear_attn.hook_beta"], shake)]):
        _, cache = model.run_with_cache(TOKENS, state=state)
    same(cache.compute_ssm_state(1, -1)[0], state["state.1"])
    assert len(calls) == 2

    with model.hooks([("blocks.0.linear_attn.hook_state", shake)]):
        _, cache = model.run_with_cache(TOKENS)
    with pytest.raises(gander.NotFoundError, match=r"hook at blocks\.0\.linear_attn\.hook_state"):
        cache.compute_ssm_state(1)


@pytest.mark.parametrize("name", ["hook_embed", "blocks.0.attn.hook_pattern"])
def test_what_is_computed_later_follows_the_edits_across_a_context_shift(name):
    model = load("llama", context=64, context_shift=True)
    rows = [np.arange(100), np.arange(70)]
    model.add_hook(name, lambda value, hook: value * 2)
    _, whole = model.run_with_cache(rows, [name, "*.hook_result"], padding_side="left")
    _, lacking = model.run_with_cache(rows, name, padding_side="left")
    same(lacking.stack_head_results(), whole.stack_head_results())


def test_a_stack_may_lack_the_batch_axis_of_its_cache():
    _, cache = load().run_with_cache(TOKENS)
    stack = cache.decompose_resid()
    scaled = cache.apply_ln_to_stack(stack[:, 0], has_batch_dim=False)
    same(scaled, cache.apply_ln_to_stack(stack)[:, 0])
