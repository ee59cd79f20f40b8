"""gander.lens under TransformerLens's own classes and tools, against the same on transformers."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
import torch
from package import gander as package
from transformer_lens import ActivationCache, patching
from transformer_lens.model_bridge import TransformerBridge
from transformer_lens.model_bridge.driver_protocol import Driver, validate_driver
from transformer_lens.model_bridge.remote_bridge import RemoteBridge

from gander import lens
from models import BOUND, nmse

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("error::UserWarning")]

TEXT, OTHER = "A goose", "A moose"
RAGGED = [TEXT, "Geese and moose"]
RESIDUAL = "blocks.1.hook_resid_pre"
STATE = "blocks.0.linear_attn.hook_state"


@pytest.fixture(scope="module")
def dummy(gander, tmp_path_factory):
    folder = tmp_path_factory.mktemp("lens")

    def dummy(architecture):
        if not (folder / architecture).exists():
            gander("dummy", architecture, "-o", folder / architecture)
        return folder / architecture

    return dummy


@pytest.fixture(scope="module", params=["llama", "qwen35"])
def bridges(request, dummy):
    path = dummy(request.param)
    theirs = TransformerBridge.boot_transformers(str(path), device="cpu", dtype=torch.float32)
    return lens.boot(path, precision="exact", threads=1), theirs.requires_grad_(False)


@pytest.fixture(scope="module")
def hybrid(dummy):
    return lens.boot(dummy("qwen35"), threads=1)


def lose_a_head(value, hook):
    value[:, :, 1] = 0


def logit_lens(model):
    _, cache = model.run_with_cache(TEXT)
    assert isinstance(cache, ActivationCache)
    return cache.accumulated_resid(incl_mid=True, apply_ln=True, pos_slice=-1) @ model.W_U


def attribution(model):
    _, cache = model.run_with_cache(TEXT)
    return cache.decompose_resid(apply_ln=True) @ model.tokens_to_residual_directions("a")


def head_results(model):
    model.set_use_attn_result(True)
    results = model.run_with_cache(TEXT)[1].stack_head_results(apply_ln=True)
    model.set_use_attn_result(False)
    return results


def activation_patching(model):
    _, clean = model.run_with_cache(TEXT)
    tokens = model.to_tokens(OTHER)
    return patching.get_act_patch_resid_pre(model, tokens, clean, lambda logits: logits[0, -1, 97])


def ablation(model):
    hooks = [(lambda name: name.endswith("attn.hook_z"), lose_a_head)]
    return model.run_with_hooks(TEXT, fwd_hooks=hooks, return_type="loss", loss_per_token=True)


def steering(model):
    generate = partial(model.generate, model.to_tokens(TEXT), 6, do_sample=False, verbose=False)
    with model.hooks([("blocks.0.hook_out", lambda value, hook: value + 2)]):
        steered = generate()
    assert not torch.equal(steered, generate())
    return steered


def short_keys(model):
    _, cache = model.run_with_cache(TEXT, remove_batch_dim=True, pos_slice=(2, 5))
    return torch.cat([cache["pattern", -1].flatten(), cache["scale", 0, "ln1"].flatten()])


def early_stop(model):
    return model.run_with_cache(TEXT, stop_at_layer=1)[0]


def ragged_loss(model):
    return model(RAGGED, return_type="loss")


NOTEBOOKS = [logit_lens, attribution, head_results, activation_patching, ablation, steering]


@pytest.mark.filterwarnings("ignore::UserWarning:transformers")
@pytest.mark.parametrize("notebook", [*NOTEBOOKS, short_keys, early_stop, ragged_loss])
def test_a_notebook_gets_the_same_from_either(bridges, notebook):
    ours, theirs = (notebook(bridge).numpy() for bridge in bridges)
    assert ours.shape == theirs.shape
    assert nmse(ours, theirs) < BOUND


def test_tokens_and_sizes_are_the_same(bridges):
    ours, theirs = bridges
    assert ours.to_str_tokens(TEXT) == theirs.to_str_tokens(TEXT)
    for size in (
        "n_layers",
        "d_model",
        "n_heads",
        "n_key_value_heads",
        "d_head",
        "d_mlp",
        "d_vocab",
    ):
        assert getattr(ours.cfg, size) == getattr(theirs.cfg, size), size


@pytest.mark.parametrize("architecture", ["rwkv7", "rwkv6", "deepseek2", "qwen35moe"])
def test_it_keeps_the_protocol_on_a_quantised_model(dummy, architecture):
    bridge = lens.boot(dummy(architecture), type="q8_0", threads=1)
    assert isinstance(bridge.driver, Driver)
    validate_driver(bridge.driver, after_bridge_construction=True)
    logits, cache = bridge.run_with_cache(TEXT)
    assert torch.equal(logits, bridge.model(bridge.to_tokens(TEXT)))
    parts = cache.decompose_resid(incl_embeds=False).sum(0) + cache["resid_pre", 0]
    assert nmse(parts.numpy(), cache["resid_post", -1].numpy()) < BOUND


@pytest.mark.parametrize("architecture", ["llama", "qwen35", "rwkv7"])
@pytest.mark.parametrize("pos_slice", [None, -1, (-2, None)])
def test_logit_attrs_is_the_native_one(dummy, architecture, pos_slice):
    bridge = lens.boot(dummy(architecture), precision="exact", threads=1)
    tokens = bridge.to_tokens(RAGGED)
    caches = [model.run_with_cache(tokens)[1] for model in (bridge, bridge.model)]
    ours, native = (
        cache.logit_attrs(cache.decompose_resid(pos_slice=pos_slice), [5, 6], [7, 8], pos_slice)
        for cache in caches
    )
    assert ours.shape == native.shape and nmse(ours.numpy(), native.numpy()) < BOUND
    row = caches[0].apply_slice_to_batch_dim(0)
    parts = row.decompose_resid(pos_slice=pos_slice)
    alone = row.logit_attrs(parts, 5, 7, pos_slice, has_batch_dim=False)
    assert nmse(alone.numpy(), native[:, 0].numpy()) < BOUND


@pytest.mark.parametrize("side", ["left", "right"])
def test_padding_is_not_read_and_each_row_has_its_own_end(hybrid, side):
    tokens = hybrid.to_tokens(RAGGED, padding_side=side)
    masked = {"input": tokens.clamp(min=0), "attention_mask": tokens >= 0}
    loss = hybrid.model(tokens, return_type="loss")
    names = {"names_filter": [RESIDUAL, STATE], "pos_slice": -1}
    _, alone = hybrid.run_with_cache(RAGGED[0], **names)
    for given in ({"input": tokens}, {"input": RAGGED, "padding_side": side}, masked):
        assert torch.allclose(hybrid(**given, return_type="loss"), loss)
        _, cache = hybrid.run_with_cache(**given, **names)
        assert all(torch.equal(cache[name][0], alone[name][0]) for name in (RESIDUAL, STATE))
    drawn = partial(hybrid.generate, max_new_tokens=2, do_sample=False, return_type="completion")
    assert drawn(tokens) == drawn(RAGGED)


def test_a_block_hooks_only_its_own_thread(hybrid):
    plain = hybrid(TEXT)
    with hybrid.hooks([(RESIDUAL, lambda value, hook: -value)]), ThreadPoolExecutor(1) as pool:
        assert torch.equal(pool.submit(hybrid, TEXT).result(), plain)
        assert not torch.equal(hybrid(TEXT), plain)


def test_a_plain_remote_bridge_runs_on_it(dummy, hybrid):
    driver = lens.Driver(package.load(dummy("qwen35"), threads=1))
    tokens, edit = hybrid.to_tokens(TEXT), {RESIDUAL: {"op": "scale", "factor": 2}}
    with RemoteBridge(hybrid.adapter, None, driver) as remote:
        logits, cache = remote.run_with_cache(tokens, names_filter=STATE, intervene=edit)
    expected, own = hybrid.run_with_cache(tokens, names_filter=STATE, intervene=edit)
    assert torch.equal(logits, expected) and not torch.equal(logits, hybrid(tokens))
    assert torch.equal(cache[STATE], own[STATE])
    with pytest.raises(package.ArgumentError, match="closed"):
        driver.forward(tokens)


@pytest.mark.parametrize("name", [RESIDUAL, "blocks.3.attn.hook_q_normed", STATE])
@pytest.mark.parametrize("op", ["suppress", "scale", "add", "set"])
def test_a_declared_edit_does_what_it_says(hybrid, name, op):
    point = hybrid.model.hook_point(name)
    value = torch.linspace(-1, 1, int(np.prod(point.shape))).reshape(point.shape)
    spec = {
        "scale": {"factor": 3},
        "add": {"value": value},
        "set": {"value": value.ravel().tolist()},
    }

    def values(**options):
        found = hybrid.run_with_cache(TEXT, names_filter=name, **options)[1][name][0]
        return found.transpose(0, 1) if point.heads_first else found

    plain = values()
    edited = values(intervene={name: {"op": op, "pos": 3, **spec.get(op, {})}})
    expected = {"suppress": 0 * value, "scale": 3 * plain[3], "add": plain[3] + value, "set": value}
    assert torch.equal(edited[:3], plain[:3]) and torch.equal(edited[3], expected[op])
    assert torch.equal(edited[4:], plain[4:]) == (name != STATE), "only a state's edit persists"


def test_a_state_is_edited_token_by_token_and_cached_whole(hybrid):
    def forget(value, hook):
        return value * (hook.ctx["positions"].item() != 3)

    with hybrid.hooks([(STATE, forget)]):
        _, cache = hybrid.run_with_cache(TEXT, names_filter=STATE)
    declared = hybrid.driver.forward(
        hybrid.to_tokens(TEXT), capture=(STATE,), intervene={STATE: {"op": "suppress", "pos": [3]}}
    )
    assert torch.equal(cache[STATE], declared.captured[STATE])


def test_the_driver_captures_and_edits_while_it_generates(hybrid):
    tokens = hybrid.to_tokens([TEXT, OTHER])
    capture = (STATE, "blocks.3.attn.hook_attn_scores", "blocks.0.linear_attn.hook_ssm_write")
    options = {"capture": capture, "intervene": {RESIDUAL: torch.tanh}}
    stepped = hybrid.driver.forward(tokens, max_new_tokens=4, **options)
    whole = hybrid.driver.forward(torch.cat([tokens, stepped.new_tokens[:, :-1]], 1), **options)
    assert torch.equal(stepped.logits, whole.logits)
    assert torch.equal(stepped.new_tokens, whole.logits[:, -4:].argmax(-1))
    assert all(torch.equal(stepped.captured[name], whole.captured[name]) for name in capture)
    assert hybrid.driver.forward(tokens, return_logits=False).logits is None


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"intervene": {"blocks.1.hook_resid_per": abs}}, RESIDUAL),
        ({"intervene": {RESIDUAL: {"op": "double"}}}, "Unsupported intervention op"),
        ({"intervene": {RESIDUAL: {"op": "add", "value": [1, 2]}}}, r"shape \[256\], not \[2\]"),
        ({"intervene": {RESIDUAL: {"op": "suppress", "pos": 7}}}, "past the 7 tokens"),
        ({"intervene": {"blocks.0.linear_attn.hook_write": {"op": "suppress"}}}, "read"),
        ({"attention_mask": torch.tensor([[1, 0, 1, 1, 1, 1, 1]])}, "padding between"),
        ({"incl_bwd": True}, "no gradients"),
        ({"start_at_layer": 1}, "no start_at_layer"),
        ({"position_ids": torch.arange(7)}, "position_ids"),
    ],
)
def test_what_it_cannot_do_is_refused(hybrid, options, words):
    with pytest.raises((package.Error, TypeError, ValueError), match=words):
        hybrid.run_with_cache(TEXT, **options)
