"""The Python examples run, and print what they claim to."""

import ast
import re
import runpy
import sys

import numpy as np
import pytest
from package import ROOT, dummy, gander


@pytest.fixture
def example(capsys, monkeypatch):
    def run(name, architecture):
        path = ROOT / "examples" / f"{name}.py"
        monkeypatch.setattr(sys, "argv", [str(path), str(dummy(architecture))])
        constants = runpy.run_path(str(path), run_name="__main__")
        return capsys.readouterr().out.splitlines(), constants, gander.load(dummy(architecture))

    return run


@pytest.mark.parametrize("architecture", ["llama", "rwkv7"])
def test_the_logit_lens_ends_at_the_models_own_prediction(example, architecture):
    lines, constants, model = example("logit_lens", architecture)
    logits = model(constants["PROMPT"])[0, -1]
    probability = np.exp(logits.max()) / np.exp(logits).sum()
    assert len(lines) == model.cfg.n_layers
    assert lines[-1].endswith(f"{probability:.1%}  {model.to_string(logits.argmax())!r}")


def test_patching_restores_nothing_before_the_prompts_differ(example):
    lines, constants, _ = example("activation_patching", "qwen35")
    restored = np.array([line[10:].split() for line in lines], float)
    first = constants["CORRUPT"].rindex("Mary")
    assert len(restored) == len(constants["CORRUPT"])
    assert not restored[:first].any() and restored[first : first + 4, 0].any()
    assert not restored[first + 4 :, 0].any() and restored[-1, -1] > 0


def test_steering_changes_the_text_unless_its_strength_is_zero(example):
    lines, constants, model = example("steering", "llama")
    against, neutral, toward = (ast.literal_eval(line[6:]) for line in lines)
    assert neutral == model.generate(constants["PROMPT"], 20, do_sample=False)
    assert len({against, neutral, toward}) == 3


@pytest.mark.parametrize("architecture", ["qwen35", "rwkv7"])
def test_each_transplanted_head_moves_the_logits_in_its_own_way(example, architecture):
    lines, _, _ = example("state_transplant", architecture)
    changes = [float(line.split("move by ")[1].split(",")[0]) for line in lines]
    assert len(changes) > 1 and changes == sorted(set(changes), reverse=True) and changes[-1] > 0


@pytest.mark.slow
def test_the_manuals_code_runs(smollm, capsys):
    manual = (ROOT / "docs" / "python.md").read_text()
    names = {}
    exec("".join(re.findall(r"```python\n(.*?)```", manual, re.DOTALL)), names)
    assert capsys.readouterr().out.startswith("The capital of France is")
    assert names["keys"].shape == (1, 5, 3, 64) and len(names["endings"]) == 2


@pytest.mark.parametrize("architecture", ["llama", "qwen35"])
def test_attribution_estimates_a_small_step_of_the_patch(example, architecture):
    lines, constants, _ = example("attribution_patching", architecture)
    model = gander.load(dummy(architecture), precision="exact", cache_type="f32")
    effect, point, _, head = next(line.split() for line in lines if "hook_result" in line)
    clean, corrupt = (
        model.run_with_cache(constants[prompt], point)[1][point][:, :, int(head)]
        for prompt in ("CLEAN", "CORRUPT")
    )

    def metric(step):
        out = ".".join([*point.split(".")[:2], "hook_attn_out"])
        hook = (out, lambda value, hook: value + step * (clean - corrupt))
        logits = model.run_with_hooks(constants["CORRUPT"], [hook])[0, -1]
        return logits[model.to_single_token("y")] - logits[model.to_single_token("n")]

    assert float(effect) == pytest.approx((metric(0.02) - metric(-0.02)) / 0.04, rel=0.02)


def test_the_jacobian_lens_is_the_slope_of_a_logit(example):
    lines, constants, _ = example("jacobian_lens", "qwen35")
    model, point = gander.load(dummy("qwen35"), precision="exact"), "blocks.1.hook_resid_post"
    logits, cache = model.run_with_cache(constants["PROMPT"], point)

    def logit(step):
        def move(value, hook):
            value[0, 1:] += step * cache[point][0, -1]

        moved = model.run_with_hooks(constants["TEXT"], [(point, move)])[0, 1:]
        return moved[:, logits[0, -1].argmax()].mean() - moved.mean()

    score = float(lines[0].split()[1 - model.cfg.n_layers])
    assert score == pytest.approx((logit(0.05) - logit(-0.05)) / 0.1, abs=0.02) and abs(score) > 0.2
