"""gander's hooks against TransformerLens's on transformers, under every name that both have."""

import re

import numpy as np
import pytest
import torch
from package import gander as package
from transformer_lens.model_bridge import TransformerBridge

from models import BOUND, nmse

pytestmark = pytest.mark.slow

DUMMIES = ["llama", "qwen3", "qwen35", "qwen35moe", "qwen3next", "deepseek2"]
TEXT = "The goose flew over the lake, and then it flew back."

# What TransformerLens has on Llama and Qwen3.5, and gander lacks. docs/transformerlens.md says why.
LACKING = {
    *("embed.hook_in", "attn.q.hook_in", "attn.k.hook_in", "attn.v.hook_in"),
    *("mlp.gate.hook_in", "mlp.in.hook_in", "attn.hook_cos", "attn.hook_sin"),
    *("rotary_emb.hook_in", "rotary_emb.hook_cos", "rotary_emb.hook_sin"),
}
HEAD_NORMS = {f"attn.{c}_norm.hook_{part}" for c in "qk" for part in ("in", "scale", "normalized")}
QUERIES = {"attn.hook_q", "attn.q.hook_out"}


class Pair:
    def __init__(self, path):
        self.ours = package.load(path, precision="exact", threads=1)
        self.is_qwen = self.ours.info.architecture.startswith("qwen")
        self.theirs = TransformerBridge.boot_transformers(
            str(path), device="cpu", dtype=torch.float32
        )
        self.theirs.set_use_attn_result(True)
        for module in self.theirs.modules():
            if hasattr(type(module), "eager_scan"):  # Or hook_ssm_state does not fire.
                module.eager_scan = True
        self.tokens = self.theirs.to_tokens([TEXT, TEXT[::-1]])[:, :12]
        with torch.no_grad():
            self.logits, self.cache = self.theirs.run_with_cache(self.tokens, use_cache=False)
        names = {n for point in self.ours.hook_dict.values() for n in (point.name, *point.aliases)}
        self.shared = [name for name in self.cache if name in names]
        self.lacking = {local(name) for name in self.cache if name not in names}


@pytest.fixture(scope="module")
def pair(request, gander, tmp_path_factory):
    if request.param == "smollm":
        return Pair(request.getfixturevalue("smollm"))
    path = tmp_path_factory.mktemp(request.param) / "model"
    gander("dummy", request.param, "-o", path)
    return Pair(path)


def local(name):
    return re.sub(r"^blocks\.\d+\.", "", name)


def in_our_layout(name, theirs, ours):
    """Undoes the three accidents of TransformerLens's shapes, and no other difference."""
    if local(name) in QUERIES and theirs.shape[2] == 2 * ours.shape[2]:
        return theirs[:, :, 0::2]  # Qwen3.5's gates count as heads.
    if ".mlp." in name and theirs.ndim == 2:
        return theirs.reshape(*ours.shape[:2], -1)  # Experts get the batch's tokens in one list.
    if local(name) in ("attn.hook_z", "attn.o.hook_in"):
        return theirs.reshape(ours.shape)  # MLA's are split by the size of RoPE's part.
    return theirs


@pytest.mark.parametrize("pair", [*DUMMIES, "smollm"], indirect=True)
def test_values_match_under_the_same_names(pair):
    logits, cache = pair.ours.run_with_cache(pair.tokens, pair.shared)
    errors = {"logits": nmse(logits, pair.logits.numpy())}
    for name in pair.shared:
        ours = cache[name]
        theirs = in_our_layout(name, pair.cache[name].numpy(), ours)
        assert ours.shape == theirs.shape, name
        if name.endswith("hook_attn_scores"):  # It masks with the lowest finite number.
            hidden = theirs < -1e38
            np.testing.assert_array_equal(np.isneginf(ours), hidden)
            ours, theirs = ours[~hidden], theirs[~hidden]
        if name.endswith("hook_expert_indices"):
            np.testing.assert_array_equal(ours, theirs)
        else:
            errors[name] = nmse(ours, theirs)
    worst = max(errors, key=errors.get)
    print(f"{len(pair.shared)} of {len(pair.cache)} names; at most {errors[worst]:.1e}, at {worst}")
    print("gander lacks", sorted(pair.lacking))
    assert not {name: error for name, error in errors.items() if not error < BOUND}


@pytest.mark.parametrize("pair", ["qwen35", "smollm"], indirect=True)
def test_gander_lacks_only_what_the_docs_list(pair):
    assert pair.lacking == LACKING | (HEAD_NORMS if pair.is_qwen else set())
    optional = {"attn.hook_result", *(["linear_attn.hook_ssm_state"] if pair.is_qwen else [])}
    assert optional <= set(map(local, pair.shared))


@pytest.mark.parametrize("pair", ["llama", "qwen35"], indirect=True)
def test_edits_have_the_same_effect(pair):
    def halve(value, hook):
        return value * 0.5

    last = pair.ours.cfg.n_layers - 1
    names = [name for name in pair.shared if not re.match(rf"blocks\.(?!0\.|{last}\.)", name)]
    differing = set()
    for name in filter(lambda name: pair.ours.hook_point(name).writable, names):
        with torch.no_grad():
            theirs = pair.theirs.run_with_hooks(pair.tokens, [(name, halve)], use_cache=False)
        ours = pair.ours.run_with_hooks(pair.tokens, [(name, halve)])
        if not nmse(ours, theirs.numpy()) < BOUND:
            differing.add(local(name))
    # Its edit there reaches only the MLP, not the stream; and its hook_q holds Qwen3.5's gates.
    assert differing == {"hook_resid_mid", "ln2.hook_in"} | (QUERIES if pair.is_qwen else set())
