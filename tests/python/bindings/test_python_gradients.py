"""Gradients, against central differences of the forward pass: at every point of every family."""

import numpy as np
import pytest
from models.fp8 import block_scaled
from models.vision import Seeing
from package import PROGRAM, TOKENS, close, dummy, gander, load, program, same

import models
from models import BOUND, nmse

FAMILIES = {
    "llama": models.Llama,
    "mistral": models.Mistral,
    "qwen2": models.Qwen2,
    "qwen3moe": models.Qwen3Moe,
    "qwen3next": models.Qwen3Next,
    "qwen35": models.Qwen35,
    "qwen4": models.Qwen4,
    "qwen4exp": models.Qwen4Exp,
    "deepseek2": models.DeepSeekV2,
    "deepseek3": models.DeepSeekV3,
    "kimi_linear": models.KimiLinear,
    "nemotron_h": models.NemotronH,
    "nemotron_h_experts": lambda: models.NemotronH("ME*", latent=32),
    "granite": models.GraniteHybrid,
    "gemma4": models.Gemma4,
    "lfm2moe": models.Lfm2Moe,
    "lfm3": models.Lfm3,
    "rwkv6": models.Rwkv6,
    "rwkv7": models.Rwkv7,
    "arwkv7": models.Arwkv7,
}
EXACT = {"precision": "exact", "cache_type": "f32"}
N_BEFORE, N_TOKENS = 5, 19  # More than a stretch of a recurrence, and than the indexer's budget.


@pytest.fixture(scope="module", params=FAMILIES)
def family(request, tmp_path_factory):
    reference = FAMILIES[request.param]()
    return reference, reference.write(tmp_path_factory.mktemp(request.param), "gguf")


def noise(shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(np.float32)


def started(model, tokens):
    state = model.new_state()
    model(tokens, state=state)
    return state


def recurrent_arrays(state):
    return [name for name in state if not name.split(".")[0].endswith(("keys", "values", "latent"))]


def replacing(values):
    return lambda value, hook: values


def adding(change):
    """A stepwise point comes one position at a time."""

    def add(value, hook):
        return value + (change[:, hook.positions[0] - N_BEFORE] if hook.stepwise else change)

    return add


def test_every_gradient_is_the_slope_of_an_edit(family):
    reference, path = family
    model, ids = gander.load(path, threads=1, **EXACT), reference.tokens(N_BEFORE + N_TOKENS)
    state, tokens = started(model, ids[:N_BEFORE]), ids[N_BEFORE:]
    points = [point for point in model.hook_dict.values() if point.writable]
    logits, cache = model.run_with_cache(tokens, [p.name for p in points], state=state.fork())
    fixed = [(p.name, replacing(cache[p.name])) for p in points if p.dtype == np.int32]
    d_logits = noise(logits.shape)
    gradients = model.vjp(tokens, d_logits, ["*", *recurrent_arrays(state)], state)
    assert state.position == N_BEFORE

    def after_edit(name, change):
        own, hooks = state.fork(), list(fixed)
        if name in cache:
            hooks.append((name, adding(change)))
        else:
            own[name] = own[name] + change
        return model.run_with_hooks(tokens, hooks, state=own).astype(np.float64)

    wrong, names = {}, [p.name for p in points if p.dtype != np.int32] + recurrent_arrays(state)
    for seed, name in enumerate(names):
        value, gradient = cache[name] if name in cache else state[name], gradients[name]
        assert gradient.shape == value.shape, name
        seen = np.isfinite(value) & ((value != 0) | (not name.endswith("hook_pattern")))
        # Half of the change follows the gradient, so that their product is never near 0 by chance.
        along = gradient / max(np.linalg.norm(gradient), 1e-30)
        direction = (along + noise(value.shape, seed) / np.sqrt(value.size)) * seen
        size = 0.01 * np.abs(value[seen]).mean()
        change = (size * direction).astype(np.float32)
        measured = np.sum((after_edit(name, change) - after_edit(name, -change)) * d_logits) / 2
        rounding = 3e-6 * np.linalg.norm(logits)
        if abs(measured - np.sum(gradient * change)) > 0.005 * abs(measured) + rounding:
            wrong[name] = (measured, np.sum(gradient * change), rounding)
    assert not wrong


def test_chunks_threads_and_devices_agree(family):
    """The tokens cross a page of the cache, and any window."""
    reference, path = family
    ids = reference.tokens(80)

    def gradients(**options):
        model = gander.load(path, **EXACT, **{"threads": 1, "mla": "latent", **options})
        state = started(model, ids[:N_BEFORE])
        wrt = ["hook_embed", "blocks.0.*", *recurrent_arrays(state)]
        d_logits = noise((len(ids) - N_BEFORE, model.info.vocabulary))
        return model.vjp(ids[N_BEFORE:], d_logits, wrt, state)

    whole, threaded = gradients(), gradients(threads=3)
    for name, gradient in whole.items():
        same(threaded[name], gradient)
    for other in (gradients(chunk=2), gradients(chunk=33), gradients(device="ref")):
        for name, gradient in whole.items():
            # A divisor's gradient is only rounding where another norm follows, as in Gemma.
            if not name.endswith("hook_scale"):
                assert np.sum((other[name] - gradient) ** 2) <= BOUND * np.sum(gradient**2), name


@pytest.mark.parametrize("kind", ["f16", "bf16", "q8_0", "q6_k", "q5_k_m", "q4_k_m", "q4_0"])
@pytest.mark.parametrize("architecture", ["qwen35moe", "deepseek2"])
def test_every_layout_of_weights_has_the_gradients_of_its_values(kind, architecture, tmp_path):
    stored, widened = tmp_path / "stored.gguf", tmp_path / "widened.gguf"
    program("dummy", architecture, "--type", kind, "-o", stored, options=False)
    program("convert", stored, "--type", "f32", "-o", widened, options=False)

    def gradient(path, **options):
        model = gander.load(path, threads=1, **options)
        d_logits = noise((*TOKENS.shape, model.info.vocabulary))
        return model.vjp(TOKENS, d_logits, "hook_embed")["hook_embed"]

    expected = gradient(widened, **EXACT)
    for options in ({}, {"weights": "file"}, {"device": "ref"}, {"isa": "portable"}):
        assert nmse(gradient(stored, **options), expected) < BOUND, options


def test_blocks_of_fp8_have_the_gradients_of_their_values(tmp_path):
    release, stored = block_scaled(models.Qwen3(), (32, 32))
    paths = release.write(tmp_path / "fp8"), stored.write(tmp_path / "f32", "hf")
    fp8, f32 = (gander.load(path, threads=1) for path in paths)
    d_logits = noise(f32(TOKENS).shape)
    assert fp8.info.weight_bytes < f32.info.weight_bytes
    got, expected = (m.vjp(TOKENS, d_logits, "hook_embed")["hook_embed"] for m in (fp8, f32))
    assert nmse(got, expected) < BOUND


@pytest.mark.parametrize("before", ["an image", "a context shift"])
def test_new_tokens_keep_their_positions_after(before, tmp_path):
    path = Seeing(models.Qwen35(rotary_share=0.5, rope_theta=50.0)).write(tmp_path)
    model = gander.load(path, threads=1, context=32, context_shift=True, **EXACT)
    state, tokens = model.new_state(), [5, 6, 7, 8]
    if before == "an image":
        model([1, 2], state=state, images=np.full((24, 32, 3), 90, np.uint8))
    else:
        model(np.arange(34), state=state)
    assert state.images or state.dropped
    d_logits = noise((1, len(tokens), model.info.vocabulary))
    gradient = model.vjp(tokens, d_logits, "hook_embed", state)["hook_embed"]
    change = 0.003 * gradient / np.linalg.norm(gradient)
    more, less = (
        model.run_with_hooks(tokens, [("hook_embed", adding(x))], state=state.fork())
        for x in (change, -change)
    )
    measured = np.sum((more - less) * d_logits) / 2
    assert measured == pytest.approx(np.sum(gradient * change), rel=1e-3)


def test_a_heads_result_has_the_gradient_of_its_mixers_output(family):
    reference, path = family
    model, tokens = gander.load(path, threads=1, **EXACT), reference.tokens(N_TOKENS)
    logits, cache = model.run_with_cache(tokens, "*.hook_result")
    gradients = model.vjp(tokens, noise(logits.shape), "*")
    assert cache.keys() <= gradients.keys()
    for name in cache:
        assert gradients[name].shape == cache[name].shape and gradients[name].any()
        if (z := name.replace("hook_result", "hook_z")) in gradients:
            values = model.run_with_cache(tokens, z)[1][z]  # Either attribution is the head's.
            close((gradients[name] * cache[name]).sum(-1), (gradients[z] * values).sum(-1))


def test_a_batch_is_laid_out_as_its_cache():
    model, rows = load(), [TOKENS[0], TOKENS[0, 3:8]]
    states = [started(model, [1, 2, 3]), model.new_state()]
    wrt = [
        gander.Select("blocks.3.attn.hook_pattern", heads=[2, 0]),
        gander.Select("blocks.0.linear_attn.hook_state", heads=1, positions=[-1, 4]),
        "blocks.1.hook_resid_pre",
    ]
    options = {"state": [state.fork() for state in states], "padding_side": "left"}
    logits, cache = model.run_with_cache(rows, wrt, **options)
    d_logits = noise(logits.shape)
    both = model.vjp(rows, d_logits, [*wrt, "state.0"], states, padding_side="left")
    assert {name: both[name].shape for name in cache} == {name: cache[name].shape for name in cache}

    short = model.vjp(rows[1], d_logits[1, -5:], [*cache, "state.0"])
    pattern, matrices, residual = (name for name in both if name in cache)
    same(both[pattern][1, :, -5:, :5], short[pattern][0, [2, 0]])
    same(both[matrices][1, 0, 0], short[matrices][0, -1, 1])
    same(both[residual][1, -5:], short[residual][0])
    assert not both[residual][1, :-5].any() and not both[pattern][1, ..., 5:].any()
    same(both["state.0"][1], short["state.0"])

    twice = model.vjp([rows[1]] * 2, d_logits[[1, 1], -5:], "state.0")
    same(twice["state.0"], 2 * short["state.0"])


def test_gradients_are_taken_where_the_additions_lead():
    model, name = load(chunk=5), "blocks.1.hook_resid_pre"
    logits, cache = model.run_with_cache(TOKENS, name)
    other = TOKENS[:, ::-1]
    add = {name: model.run_with_cache(other, name)[1][name] - cache[name]}
    d_logits = noise(logits.shape)
    patched = model.vjp(TOKENS, d_logits, [name, "state.2"], add=add)
    for key, expected in model.vjp(other, d_logits, [name, "state.2"]).items():
        assert nmse(patched[key], expected) < BOUND


def test_a_draft_head_changes_no_gradient(tmp_path):
    reference = models.Qwen35()
    path, tokens = models.DraftHead(reference).release().write(tmp_path), reference.tokens(N_TOKENS)
    with_head, without = (gander.load(path, threads=1, draft=kind) for kind in ("head", "none"))
    d_logits = noise(without(tokens).shape)
    expected = without.vjp(tokens, d_logits, ["*", "state.*"])
    got = with_head.vjp(tokens, d_logits, ["*", "state.*"])
    assert got.keys() == expected.keys()
    for name in expected:
        same(got[name], expected[name])


RESIDUAL = "blocks.1.hook_resid_pre"


@pytest.mark.parametrize(
    ("arguments", "error", "words"),
    [
        ({"wrt": "blocks.1.hook_resid_pr"}, gander.NotFoundError, RESIDUAL),
        ({"wrt": "state.3"}, gander.NotFoundError, '"state.3"'),
        ({"wrt": "blocks.0.mlp.hook_expert_indices"}, gander.ArgumentError, "has no gradient"),
        ({"wrt": "*.hook_expert_indices"}, gander.ArgumentError, "nothing that has a gradient"),
        ({"d_logits": np.zeros((12, 3))}, gander.ArgumentError, "the logits' shape"),
        ({"add": {RESIDUAL: np.zeros(3)}}, gander.ArgumentError, "must broadcast"),
        ({"add": {"blocks.0.ln1.hook_scale": 1.0}}, gander.UnsupportedError, "within an op"),
        ({"add": {"blocks.3.attn.hook_pattern": 1.0}}, gander.UnsupportedError, "within an op"),
        ({"add": {"blocks.3.attn.hook_result": 1.0}}, gander.ArgumentError, "nothing can be added"),
    ],
)
def test_bad_requests_are_refused_by_name(arguments, error, words):
    model = load("qwen35moe")
    usual = {"d_logits": np.ones((12, model.info.vocabulary)), "wrt": RESIDUAL}
    with pytest.raises(error, match=words):
        model.vjp(TOKENS, **{**usual, **arguments})


def test_what_has_no_backward_pass_is_refused(monkeypatch):
    def refuses(model, error, words):
        with pytest.raises(error, match=words):
            model.vjp(TOKENS, np.ones((12, model.info.vocabulary)), "hook_embed")

    model = load()
    with model.hooks([(RESIDUAL, lambda value, hook: value * 2)]):
        refuses(model, gander.UnsupportedError, f"the hook on {RESIDUAL}")
    refuses(load(context=8, context_shift=True), gander.ContextError, "context shift")
    refuses(gander.load(dummy("t5")), gander.UnsupportedError, "encoder-decoder")
    monkeypatch.setenv("GANDER_MODULES", str(PROGRAM.parent / "tests/gpu/mock"))
    refuses(load(device="vulkan"), gander.UnsupportedError, "GPU")
