"""PyTorch's tensors, on request."""

import pytest
import torch
from package import TOKENS, load, same

pytestmark = pytest.mark.slow

RESIDUAL = "blocks.1.hook_resid_pre"


def test_results_are_tensors_with_numpys_values():
    model, plain, tokens = load(tensors="torch"), load(), torch.tensor(TOKENS)

    def results(model, tokens):
        logits, cache = model.run_with_cache(tokens)
        parts = cache.decompose_resid(pos_slice=-1)
        return [
            *(logits, cache["k", 3], parts, cache.logit_attrs(parts, "a", pos_slice=-1)),
            *(cache.compute_ssm_state(0), model.logit_lens(parts), model.W_U, model.score(tokens)),
            *(model.to_tokens("Hi"), model(tokens, return_type="loss"), model(list(tokens))),
            model.generate(tokens, 3, do_sample=False),
        ]

    for got, expected in zip(results(model, tokens), results(plain, TOKENS), strict=True):
        assert isinstance(got, torch.Tensor)
        same(got.numpy(), expected)


def test_hooks_edit_tensors():
    model, double = load(tensors="torch"), torch.tensor(2.0, requires_grad=True)
    expected = load().run_with_hooks(TOKENS, [(RESIDUAL, lambda x, hook: x * 2)])

    def in_place(value, hook):
        value.mul_(2)

    for hook in (in_place, lambda value, hook: value * double):
        same(model.run_with_hooks(TOKENS, [(RESIDUAL, hook)]).numpy(), expected)
    narrow, widened = (
        model.run_with_hooks(TOKENS, [(RESIDUAL, hook)])
        for hook in (lambda x, _: x.bfloat16(), lambda x, _: x.bfloat16().float())
    )
    assert torch.equal(narrow, widened)
