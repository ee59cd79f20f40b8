"""What each hook point holds, and what an edit there does, against NumPy."""

import numpy as np
import pytest

from models import nmse

RECURRENT = ["rwkv7", "arwkv7", "rwkv6", "qwen35", "qwen3next", "nemotron_h", "kimi-linear"]
ATTENDING = {"llama": 1, "qwen3": 1, "qwen35": 3, "deepseek2": 1}  # And a layer that attends.
TOKENS = [(7 * i * i + 3) % 256 for i in range(70)]  # More than a page of keys.
EXACT = ("--precision", "exact", "--mla", "latent")
CLOSE = 1e-10


@pytest.fixture
def trace(gander, dummy_of):
    """One layer's points without their prefix, beside the logits, in float64."""

    def trace(architecture, layer, *options, tokens=TOKENS, only="*"):
        prefix = f"blocks.{layer}."
        seen = gander.trace(
            dummy_of(architecture), tokens, *EXACT, "--hook", prefix + only, *options
        )
        return {
            name.removeprefix(prefix).removeprefix("linear_attn."): value.astype(np.float64)
            for name, value in seen.items()
        }

    return trace


def softmax(x):
    odds = np.exp(x - x.max(-1, keepdims=True))
    return odds / odds.sum(-1, keepdims=True)


def replay(seen, edit=lambda t, state: None, edit_delta=lambda t, delta: None):
    """Each rule as its paper has it, with the state as [heads, key, value]."""
    v, decay = seen["hook_v"], np.atleast_3d(np.exp(seen["hook_log_decay"]))
    if "hook_beta" in seen:
        repeats = v.shape[1] // seen["hook_k"].shape[1]
        q, k = (seen[f"hook_{x}_normed"].repeat(repeats, 1) for x in "qk")
    elif "hook_dt" in seen:
        q, k = (seen[f"hook_{x}"].repeat(v.shape[1] // seen["hook_k"].shape[1], 1) for x in "qk")
        k = k * seen["hook_dt"][..., None]
    else:
        q, k = seen["hook_r"], seen["hook_k"]
    state, rows = np.zeros((v.shape[1], k.shape[2], v.shape[2])), []
    for t in range(len(v)):
        row, before = {"hook_write": k[t, :, :, None] * v[t, :, None]}, state
        if "hook_beta" in seen:
            beta, state = seen["hook_beta"][t, :, None], state * decay[t, :, :, None]
            recalled = np.einsum("hk,hkv->hv", k[t], state)
            row["hook_write"] *= beta[..., None]
            row["hook_erase"] = (beta * k[t])[..., None] * recalled[:, None]
            row["hook_delta"] = beta * (v[t] - recalled)
            edit_delta(t, row["hook_delta"])
            state = state + k[t, :, :, None] * row["hook_delta"][:, None]
        elif "hook_kk" in seen:
            kk = seen["hook_kk"][t]
            recalled = np.einsum("hk,hkv->hv", kk, state)
            row["hook_erase"] = (kk * seen["hook_a"][t])[..., None] * recalled[:, None]
            state = state * decay[t, :, :, None] - row["hook_erase"] + row["hook_write"]
        else:
            state = state * decay[t, :, :, None] + row["hook_write"]
        edit(t, state)
        read = state if "hook_erase" in row or "hook_dt" in seen else before
        row["hook_recurrence_out"] = np.einsum("hk,hkv->hv", q[t], read)
        rows.append(row | {"hook_state": state, "hook_ssm_state": state})
    return {name: np.stack([row[name] for row in rows]) for name in rows[0]}


def assert_replays(seen, **edits):
    for name, want in replay(seen, **edits).items():
        assert nmse(seen[name], want) < CLOSE, name


def attended(seen):
    weighted = np.einsum("hij,jhv->ihv", seen["hook_effective_attention"], seen["hook_v"])
    return weighted + seen["hook_carried"]


@pytest.mark.parametrize("device", ["cpu", "ref"])
@pytest.mark.parametrize("architecture", RECURRENT)
def test_a_recurrence_shows_its_states_and_terms(trace, architecture, device):
    seen = trace(architecture, 1, "--device", device, "--chunk", 9, tokens=TOKENS[:20])
    assert_replays(seen)
    assert not seen["hook_carried"].any()
    assert nmse(attended(seen), seen["hook_recurrence_out"]) < CLOSE
    assert not np.triu(seen["hook_effective_attention"], 1).any()
    assert nmse(seen["hook_result"].sum(1), seen["hook_attn_out"]) < CLOSE
    if device == "cpu":
        np.testing.assert_array_equal(seen["hook_state"][-1], seen["state.1"])


@pytest.mark.parametrize("architecture", RECURRENT)
def test_zeroing_a_head_at_token_5_lasts(trace, architecture):
    def zero(t, state):
        if t == 5:
            state[1] = 0

    edit = ("--edit", "blocks.1.linear_attn.hook_state:heads=1:positions=5:zero")
    plain = trace(architecture, 1, tokens=TOKENS[:16], only="hook_resid_pre")
    seen = trace(architecture, 1, *edit, tokens=TOKENS[:16])
    assert seen["logits"][:5].tobytes() == plain["logits"][:5].tobytes()
    assert all(nmse(seen["logits"][t], plain["logits"][t]) > 1e-9 for t in range(6, 9))
    assert_replays(seen, edit=zero)
    assert nmse(seen["state.1"], replay(seen, edit=zero)["hook_state"][-1]) < CLOSE
    assert nmse(attended(seen), seen["hook_recurrence_out"]) < CLOSE
    for chunk in (1, 4):  # Now without a hook that reads the state, too.
        pieces = trace(
            architecture, 1, *edit, "--chunk", chunk, tokens=TOKENS[:16], only="hook_resid_pre"
        )
        assert pieces["logits"].tobytes() == seen["logits"].tobytes()


@pytest.mark.parametrize("architecture", ["qwen35", "kimi-linear"])
def test_an_edit_of_the_delta_is_what_gets_written(trace, architecture):
    def triple(t, delta):
        if t in (3, 4):
            delta[2] *= 3

    edit = "blocks.1.linear_attn.hook_delta:heads=2:positions=3-4:scale=3"
    assert_replays(trace(architecture, 1, "--edit", edit, tokens=TOKENS[:12]), edit_delta=triple)


@pytest.mark.parametrize("architecture", ["rwkv7", "rwkv6", "qwen35"])
def test_an_edit_of_ssm_state_changes_one_read_out(trace, architecture):
    edit = "blocks.1.linear_attn.hook_ssm_state:heads=1:positions=5:scale=3"
    plain, seen = (trace(architecture, 1, *e, tokens=TOKENS[:9]) for e in ([], ["--edit", edit]))
    np.testing.assert_array_equal(seen["state.1"], plain["state.1"])
    change = seen["hook_recurrence_out"] - plain["hook_recurrence_out"]
    q = plain["hook_r"][5, 1] if "hook_r" in plain else plain["hook_q_normed"][5, 0]
    assert nmse(change[5, 1], 2 * q @ plain["hook_state"][5, 1]) < CLOSE
    change[5, 1] = 0
    assert not change.any()


@pytest.mark.parametrize("architecture", ["rwkv7", "rwkv6", "qwen35", "nemotron_h", "kimi-linear"])
def test_effective_attention_is_exact_over_many_tokens_and_from_a_state(
    gander, dummy_of, trace, tmp_path, architecture
):
    state = tmp_path / "start.state"
    gander.trace(dummy_of(architecture), TOKENS[:10], *EXACT, "--save-state", state)
    names = ["hook_carried", "hook_v", "hook_recurrence_out"]
    hooks = [word for name in names for word in ("--hook", f"blocks.1.linear_attn.{name}")]
    seen = trace(
        architecture, 1, *hooks, "--load-state", state, tokens=TOKENS * 9, only="*effective*"
    )
    weights = seen["hook_effective_attention"]
    assert weights.shape[1:] == (630, 640) and not weights[..., :10].any()
    assert seen["hook_carried"].any()
    seen["hook_effective_attention"] = weights[..., 10:]
    assert nmse(attended(seen), seen["hook_recurrence_out"]) < CLOSE


def queries_keys_values(seen):
    """Each as [heads, tokens, size], with the scale of the scores."""
    if "attn.hook_kv_latent" in seen:
        return [seen[f"attn.hook_{x}"] for x in "qkv"]
    parts = [seen[f"attn.hook_{x}"].swapaxes(0, 1) for x in ("rot_q", "rot_k", "v")]
    return [part.repeat(len(parts[0]) // len(part), 0) for part in parts]


def weighted_values(seen):
    z = (seen["attn.hook_pattern"] @ queries_keys_values(seen)[2]).swapaxes(0, 1)
    if "attn.hook_q_gate" in seen:
        z /= 1 + np.exp(-seen["attn.hook_q_gate"].reshape(z.shape))
    return z


@pytest.mark.parametrize("device", ["cpu", "ref"])
@pytest.mark.parametrize(("architecture", "layer"), ATTENDING.items())
def test_attention_shows_its_scores_and_pattern(trace, architecture, layer, device):
    seen = trace(architecture, layer, "--device", device, "--chunk", 33)
    q, k, _ = queries_keys_values(seen)
    scores, causal = seen["attn.hook_attn_scores"], np.tri(len(TOKENS), dtype=bool)
    assert (scores[:, ~causal] == -np.inf).all()
    products = (q @ k.swapaxes(1, 2))[:, causal]
    scale = q.shape[-1] ** -0.5
    if architecture == "deepseek2":  # YaRN has a say.
        scale = np.vdot(scores[:, causal], products) / np.vdot(products, products)
    assert nmse(scores[:, causal], scale * products) < CLOSE
    assert nmse(seen["attn.hook_pattern"], softmax(scores)) < CLOSE
    assert nmse(seen["attn.hook_z"], weighted_values(seen)) < CLOSE
    assert nmse(seen["attn.hook_result"].sum(1), seen["hook_attn_out"]) < CLOSE


@pytest.mark.parametrize("point", ["hook_attn_scores", "hook_pattern"])
@pytest.mark.parametrize(("architecture", "layer"), ATTENDING.items())
def test_an_edit_of_attention_reaches_its_head_alone(trace, architecture, layer, point):
    edit = ("--edit", f"blocks.{layer}.attn.{point}:heads=1:positions=40,69:scale=0.25")
    plain, seen = trace(architecture, layer), trace(architecture, layer, *edit)
    want = plain["attn.hook_pattern"][1, 69] / 4
    if point == "hook_attn_scores":
        want = softmax(plain["attn.hook_attn_scores"][1, 69] / 4)
    assert nmse(seen["attn.hook_pattern"][1, 69], want) < CLOSE
    assert nmse(seen["attn.hook_z"], weighted_values(seen)) < CLOSE
    changed = (seen["attn.hook_z"] != plain["attn.hook_z"]).any(-1)
    assert np.argwhere(changed).tolist() == [[40, 1], [69, 1]]
    alone = trace(architecture, layer, *edit, only="hook_resid_pre")
    assert alone["logits"].tobytes() == seen["logits"].tobytes()


def test_an_edit_of_a_latent_query_reaches_both_of_its_parts(trace):
    seen = trace("deepseek2", 1, "--edit", "blocks.1.attn.hook_q:heads=0:zero")
    assert not np.tril(seen["attn.hook_attn_scores"][0]).any()
    assert nmse(seen["attn.hook_z"], weighted_values(seen)) < CLOSE


@pytest.mark.parametrize("architecture", ["llama", "rwkv7"])
def test_a_norm_shows_its_divisor_and_follows_its_edit(trace, architecture):
    plain = trace(architecture, 1, only="*ln2*")
    x = trace(architecture, 1, only="hook_resid_mid")["hook_resid_mid"]
    x -= x.mean(-1, keepdims=True) * (architecture == "rwkv7")
    assert nmse(plain["ln2.hook_scale"], x.std(-1, keepdims=True, mean=0)) < 1e-8  # But epsilon.
    assert nmse(plain["ln2.hook_normalized"], x / plain["ln2.hook_scale"]) < CLOSE
    bias, halved, doubled = (
        trace(architecture, 1, "--edit", f"blocks.1.ln2.{edit}", only="ln2.hook_out")
        for edit in ("hook_normalized:zero", "hook_scale:scale=2", "hook_normalized:scale=2")
    )
    gained = plain["ln2.hook_out"] - bias["ln2.hook_out"]
    assert nmse(halved["ln2.hook_out"] - bias["ln2.hook_out"], gained / 2) < CLOSE
    assert nmse(doubled["ln2.hook_out"] - bias["ln2.hook_out"], gained * 2) < CLOSE


def test_a_router_shows_its_choices_and_follows_edited_scores(trace, tmp_path):
    (tmp_path / "favour.json").write_text("[0, 0, 0, 2]")
    edit = ("--edit", f"blocks.1.mlp.hook_router_scores:add={tmp_path / 'favour.json'}")
    plain, favoured = trace("qwen35moe", 1, only="mlp*"), trace("qwen35moe", 1, *edit, only="mlp*")
    assert nmse(plain["mlp.hook_router_scores"], softmax(plain["mlp.hook_router_logits"])) < CLOSE
    assert (favoured["mlp.hook_expert_indices"][:, 0] == 3).all()
    for seen in (plain, favoured):
        scores, weights = seen["mlp.hook_router_scores"], seen["mlp.hook_topk_weights"]
        np.testing.assert_array_equal(seen["mlp.hook_expert_indices"], np.argsort(-scores)[:, :2])
        best = -np.sort(-scores)[:, :2]
        assert nmse(weights, best / best.sum(-1, keepdims=True)) < CLOSE
        mixed = np.einsum("tk,tkd->td", weights, seen["mlp.hook_expert_out"])
        assert nmse(seen["mlp.hook_routed_out"], mixed) < CLOSE


@pytest.mark.parametrize("kind", ["f16", "q8_0", "q4_k_m"])
def test_a_heads_result_comes_from_quantised_weights_too(trace, kind):
    seen = trace("qwen35", 0, "--type", kind, tokens=TOKENS[:4])
    assert nmse(seen["hook_result"].sum(1), seen["hook_attn_out"]) < CLOSE


def test_a_selection_is_a_slice_of_the_whole(gander, dummy_of):
    path = dummy_of("qwen35")
    whole = gander.trace(path, TOKENS[:12], "--hook", "*")
    some = gander.trace(
        path, TOKENS[:12], "--chunk", 5, "--hook", "*:layers=0,3:heads=1,3:positions=2,4-6,11,50"
    )
    rows = [2, 4, 5, 6, 11]
    assert {name.split(".")[1] for name in some if name.startswith("blocks.")} == {"0", "3"}
    assert "hook_embed" not in some
    for name, want in {
        "blocks.0.hook_resid_post": lambda x: x[rows],
        "blocks.0.linear_attn.hook_state": lambda x: x[rows][:, [1, 3]],
        "blocks.0.linear_attn.hook_k": lambda x: x[rows][:, [0, 1]],  # Two heads share each.
        "blocks.0.linear_attn.hook_beta": lambda x: x[rows][:, [1, 3]],
        "blocks.0.linear_attn.hook_effective_attention": lambda x: x[[1, 3]][:, rows],
        "blocks.3.attn.hook_attn_scores": lambda x: x[[1, 3]][:, rows],
        "blocks.3.attn.hook_result": lambda x: x[rows][:, [1, 3]],
    }.items():
        np.testing.assert_array_equal(some[name], want(whole[name]), name)


def test_an_alias_is_recorded_under_its_own_name(gander, dummy_of):
    pairs = {
        "embed.hook_out": "hook_embed",
        "blocks.1.hook_out": "blocks.1.hook_resid_post",
        "blocks.1.attn.o_proj.hook_out": "blocks.1.hook_attn_out",
        "blocks.1.ffn.key.hook_out": "blocks.1.mlp.hook_pre",
    }
    hooks = [word for name in [*pairs, *pairs.values(), *pairs] for word in ("--hook", name)]
    seen = gander.trace(dummy_of("rwkv7"), TOKENS[:3], *hooks)
    for alias, name in pairs.items():
        np.testing.assert_array_equal(seen[alias], seen[name])
