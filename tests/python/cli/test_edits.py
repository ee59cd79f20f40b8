"""`--edit`, and what it and `--hook` refuse."""

import json

import numpy as np
import pytest

POINT = "blocks.1.linear_attn.hook_v"  # Four heads of 64.
VECTOR = (np.arange(256) / 64 - 2).astype(np.float32)


@pytest.fixture(scope="module")
def model(gander, tmp_path_factory):
    path = tmp_path_factory.mktemp("edits") / "model.gguf"
    gander("dummy", "qwen35moe", "-o", path)
    return path


def added(gander, model, edit, point=POINT):
    plain, edited = (
        gander.trace(model, [1, 2, 3], "--hook", point, *options)[point]
        for options in ([], ["--edit", f"{point}:{edit}"])
    )
    return edited - plain


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_a_vector_comes_from_numpy(gander, model, tmp_path, dtype):
    np.save(path := tmp_path / "a: é.npy", VECTOR.reshape(4, 64).astype(dtype))
    change = added(gander, model, f"times=-2:add={path}")
    np.testing.assert_allclose(change.reshape(3, -1), np.tile(-2 * VECTOR, (3, 1)), atol=1e-5)


@pytest.mark.parametrize("text", ["[{}]", "\ufeff{}\r\n\r\n"])
def test_one_heads_vector_goes_to_each_chosen_head(gander, model, tmp_path, text):
    separator = ", " if "[" in text else "\r\n"
    (path := tmp_path / "v.txt").write_text(text.format(separator.join(map(str, VECTOR[:64]))))
    want = np.zeros((3, 4, 64))
    want[1, [0, 2]] = VECTOR[:64]
    change = added(gander, model, f"heads=0,2:positions=1:add={path}")
    np.testing.assert_allclose(change, want, atol=1e-5)


def test_each_chosen_head_brings_its_key_head_and_a_whole_group_may_edit_it(gander, model):
    pattern, keys = "blocks.1.*.hook_*_pre_conv", "blocks.1.linear_attn.hook_k_pre_conv"
    whole = gander.trace(model, [1, 2], "--hook", keys)[keys]
    edit = ("--edit", f"{pattern}:heads=2-3:scale=2")
    seen = gander.trace(model, [1, 2], "--hook", f"{pattern}:heads=1-3", *edit)[keys]
    np.testing.assert_array_equal(seen, np.stack([whole[:, 0], *[2 * whole[:, 1]] * 2], 1))


def test_an_edit_steers_every_generated_token(gander, model, tmp_path):
    bias = np.zeros(320, np.float32)
    bias[42] = 1
    np.save(path := tmp_path / "bias.npy", bias)
    (prompts := tmp_path / "prompts.jsonl").write_text('{"tokens": [1, 2]}\n')
    options = ["-n", 4, "--temperature", 0, "--edit", f"hook_unembed:times=99:add={path}"]
    for source in (["--tokens", "1,2", "--json"], ["--batch", prompts]):
        assert json.loads(gander("run", model, *source, *options).stdout)["tokens"] == [42] * 4


def test_generating_under_a_state_edit_equals_one_pass(gander, model):
    edit = ("--edit", "blocks.*.linear_attn.hook_state:heads=0-2:scale=-1")
    options = ("--tokens", "1,2", "-n", 12, "--temperature", 0, "--ignore-eos", "--json")
    plain, tokens = (
        json.loads(gander("run", model, *options, *e).stdout)["tokens"] for e in ([], edit)
    )
    assert tokens != plain
    assert gander.trace(model, [1, 2, *tokens], *edit)["logits"][1:-1].argmax(1).tolist() == tokens


@pytest.mark.parametrize(
    ("option", "text", "words"),
    [
        ("--hook", "blocks.1.hook_resid_pots", 'the nearest is "blocks.1.hook_resid_post"'),
        ("--hook", "blocks.*.attn.hook_patern", 'the nearest is "blocks.3.attn.hook_pattern"'),
        ("--hook", "resid_post", 'the nearest is "blocks.0.hook_resid_post"'),
        ("--hook", "blocks.1.hook_state", 'the nearest is "blocks.1.linear_attn.hook_state"'),
        ("--hook", "blocks.1.hook_scale", 'the nearest is "blocks.1.ln1.hook_scale"'),
        ("--hook", "blocks.3.atn.o.hook_in", 'the nearest is "blocks.3.attn.o.hook_in"'),
        ("--edit", "blocks.1.hook_attn_out:heads=0:zero", "nothing with heads"),
        ("--edit", "blocks.1.*.hook_*_pre_conv:heads=1:zero", "heads 0 to 1 share it"),
        ("--edit", "blocks.1.*.hook_*_pre_conv:heads=1-2:zero", "heads 0 to 1 share it"),
        ("--edit", "blocks.3.attn.hook_q*:heads=1:zero", "hook_q_gate, which is not divided"),
        ("--hook", "blocks.12.hook_resid_post", "blocks 0 to 3"),
        ("--hook", "*:layers=4", "no layer 4: choose from 0 to 3"),
        ("--hook", f"{POINT}:heads=1,4", "no head 4: choose from 0 to 3"),
        ("--hook", f"{POINT}:layers=2", "choose other layers"),
        ("--edit", "blocks.1.linear_attn.hook_write:zero", "read-only"),
        ("--edit", "blocks.1.mlp.hook_expert_indices:scale=2", "experts' numbers"),
        ("--edit", f"{POINT}:add=absent.npy", "cannot open absent.npy"),
    ],
)
def test_a_wrong_point_is_named(gander, model, tmp_path, option, text, words):
    out = tmp_path / "out"
    assert words in gander.fails("trace", model, "--tokens", "1", option, text, "-o", out)
    assert not out.exists()


@pytest.mark.parametrize("edit", ["", ":scale=", ":scale=inf", ":add=", ":heads=2,1:zero", ":zer"])
def test_a_malformed_edit_is_wrong_usage(gander, model, edit):
    gander("run", model, "--tokens", "1", "--edit", POINT + edit, status=2)


def test_a_wrong_vector_is_named(gander, model, tmp_path):
    def refusal(content):
        path = tmp_path / "v.npy"
        path.write_bytes(content) if isinstance(content, bytes) else np.save(path, content)
        return gander.fails("run", model, "--tokens", "1", "--edit", f"{POINT}:add={path}")

    assert "has 5 numbers, but" in refusal(VECTOR[:5])
    whole = (tmp_path / "v.npy").read_bytes()
    assert "not as long as its shape" in refusal(whole[:-4])
    assert "within its header" in refusal(whole[:20])
    assert "within its header" in refusal(whole[:7])
    assert "float32" in refusal(np.arange(256))
    assert "item 2" in refusal(np.array([1, np.nan]))
    assert "item 3" in refusal(b"1 2 three")
    assert "as UTF-8" in refusal("1 2".encode("utf-16"))
    assert "no numbers" in refusal(b"")


def test_a_trace_that_cannot_fit_is_refused_with_its_size(gander, model, tmp_path):
    (text := tmp_path / "long.txt").write_text("goose " * 100_000)
    hook = ("--hook", "*.hook_effective_attention", "--context", 10**6)
    line = gander.fails("trace", model, "-f", text, *hook, "-o", tmp_path / "out")
    assert f"would take {3 * 4 * 600_000**2 * 4 >> 20} MiB" in line
