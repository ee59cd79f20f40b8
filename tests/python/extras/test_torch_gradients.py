"""Gradients against autograd through transformers, and PyTorch training through gander."""

import numpy as np
import pytest
import torch
import transformers
from package import TOKENS, close, gander, load, program

from models import nmse

from gander import autograd  # isort: skip

pytestmark = pytest.mark.slow

GRADIENT_BOUND = 1e-6
ARCHITECTURES = [
    *("llama", "qwen2", "qwen3", "qwen3moe", "qwen3next", "qwen35", "qwen35moe", "deepseek2"),
    *("lfm2", "lfm2moe", "granitehybrid", "nemotron_h", "gemma4"),
]


def both(folder):
    theirs = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager"
    )
    return gander.load(folder, precision="exact", cache_type="f32"), theirs.requires_grad_(False)


def keep_input(module, kept):
    """Makes autograd keep the gradient of a module's input."""

    def keep(module, inputs):
        kept.append(inputs[0].requires_grad_())
        inputs[0].retain_grad()

    module.register_forward_pre_hook(keep)


def check_residuals(folder, n_tokens):
    ours, theirs = both(folder)
    generator = torch.Generator().manual_seed(0)
    tokens = torch.randint(3, 250, (1, n_tokens), generator=generator)
    residuals = []
    for layer in theirs.model.layers:
        keep_input(layer, residuals)
    logits = theirs(tokens, use_cache=False).logits
    d_logits = torch.randn(logits.shape, generator=generator)
    logits.backward(d_logits)
    got = ours.vjp(tokens, d_logits, "*.hook_resid_pre")
    for (name, gradient), residual in zip(got.items(), residuals, strict=True):
        assert nmse(gradient.ravel(), residual.grad.numpy().ravel()) < GRADIENT_BOUND, name


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_each_family_has_autograds_gradients(architecture, tmp_path):
    program("dummy", architecture, "-o", tmp_path / "model", options=False)
    check_residuals(tmp_path / "model", 70)


def test_smollm_has_autograds_gradients(smollm):
    check_residuals(smollm, 40)


def test_attribution_patching_ranks_smollms_heads_as_pytorch_does(smollm):
    ours, theirs = both(smollm)
    clean, corrupt = (
        torch.tensor(ours.to_tokens(f"When John and Mary went out, {name} gave a key to"))
        for name in ("John", "Mary")
    )
    mary, john = map(ours.to_single_token, (" Mary", " John"))

    def metric(logits):
        return logits[0, -1, mary] - logits[0, -1, john]

    values = [ours.run_with_cache(tokens, "*.hook_z")[1] for tokens in (clean, corrupt)]
    gradients = ours.vjp(corrupt, metric, "*.hook_z")
    got = np.array(
        [((values[0][z] - values[1][z]) * gradients[z]).sum((0, 1, 3)) for z in gradients]
    )

    zs, n_layers = [], len(theirs.model.layers)
    for layer in theirs.model.layers:
        keep_input(layer.self_attn.o_proj, zs)
    theirs(clean)
    metric(theirs(corrupt).logits).backward()
    effects = [(a - b) * b.grad for a, b in zip(zs[:n_layers], zs[n_layers:], strict=True)]
    expected = (
        torch.stack(effects).unflatten(-1, (got.shape[1], -1)).sum((1, 2, 4)).detach().numpy()
    )
    assert nmse(got, expected) < GRADIENT_BOUND
    assert (np.argsort(got, None) == np.argsort(expected, None)).all()


def test_additions_reach_every_chunk_of_every_row():
    model, name, rows = load(chunk=5), "blocks.1.hook_resid_pre", [TOKENS[0], TOKENS[0, :7]]
    added = torch.randn(2, 12, model.cfg.d_model, generator=torch.Generator().manual_seed(0))
    both = autograd.logits(model, rows, add={name: added.requires_grad_()}, padding_side="left")
    both[:, -1, 3].sum().backward()
    own = added.detach()[1, -7:].requires_grad_()
    alone = autograd.logits(load(), rows[1], add={name: own})
    alone[0, -1, 3].backward()
    close(both[1, -7:].detach().numpy(), alone[0].detach().numpy())
    close(added.grad[1, -7:].numpy(), own.grad.numpy())


def test_a_metric_stands_for_its_gradient():
    model = load()
    d_logits = np.zeros(model(TOKENS).shape)
    d_logits[0, -1, 5] = 3
    got = model.vjp(TOKENS, lambda logits: 3 * logits[0, -1, 5], "hook_embed")
    close(got["hook_embed"], model.vjp(TOKENS, d_logits, "hook_embed")["hook_embed"])
    with pytest.raises(gander.ArgumentError, match="one number"):
        model.vjp(TOKENS, lambda logits: logits[0, -1], "hook_embed")


@pytest.mark.parametrize("trained", ["add", "start"])
def test_pytorch_trains_through_a_model(trained):
    model, tokens = load(), torch.tensor(np.vstack([TOKENS, TOKENS[:, ::-1]]))
    name = "blocks.1.hook_resid_pre" if trained == "add" else "state.0"
    shape = model.hook_point(name).shape if trained == "add" else model.new_state()[name].shape
    learned = torch.zeros(shape, requires_grad=True)

    def loss_at(value):
        logits = autograd.logits(model, tokens, **{trained: {name: value}})
        return torch.nn.functional.cross_entropy(logits[:, -1], torch.tensor([7, 7]))

    optimizer, first = torch.optim.Adam([learned], lr=0.1), loss_at(learned).item()
    for _ in range(30):
        optimizer.zero_grad()
        loss_at(learned).backward()
        optimizer.step()
    assert loss_at(learned).item() < first / 2

    halfway = (learned.detach() / 2).requires_grad_()
    loss_at(halfway).backward()
    step = 0.02 * halfway.grad / halfway.grad.norm()
    slope = (loss_at(halfway + step) - loss_at(halfway - step)).item() / 2
    assert slope == pytest.approx((halfway.grad * step).sum().item(), rel=0.01)
