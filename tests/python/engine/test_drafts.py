"""Draft heads and smaller models: what they compute, where they are found, and that no reply
depends on them."""

import json
import os
import resource
from functools import partial

import gguf
import numpy as np
import pytest
from conftest import N_TOKENS, TINY
from safetensors.numpy import load_file

from models import (
    BOUND,
    DeepSeekV3,
    DraftHead,
    Llama,
    Qwen3Next,
    Qwen35,
    Qwen35Moe,
    Release,
    Rwkv7,
    nmse,
)

FAMILIES = [Qwen35, Qwen35Moe, Qwen3Next, DeepSeekV3]
EXACT = ("--precision", "exact")
HEAD = ("--draft", "head", "--draft-tokens", 3)
FEW = 4  # With so few tokens in its vocabulary, even a random head often guesses right.


def reply(gander, model, *options, prompt="1,2,3,0,2", count=90):
    """The tokens and their log-probabilities, and then how many were drafted and accepted."""
    words = ("--tokens", prompt) if prompt else ()
    words += ("-n", count, "--temperature", 1.5, "--seed", 3, "--json", *options)
    got = json.loads(gander("run", model, *words).stdout)
    return (got["tokens"], got["logprobs"]), got["drafted_tokens"], got["accepted_tokens"]


def draft_logits(gander, path, tokens, *options):
    return gander.trace(path, tokens, "--draft-logits", *EXACT, *options)["draft_logits"]


def has_head(gander, path):
    return json.loads(gander("info", path, "--json").stdout)["has_draft_head"]


def split(gander, head, folder, name="goose.gguf"):
    """Writes a GGUF of the model alone, and in a folder of its own one of the head alone."""
    whole, trunk = folder / "whole.gguf", folder / name
    source = head.release().write(folder / "hf")
    gander("convert", source, "--type", "f32", "-o", whole)
    gander("convert", source, "--type", "f32", "--no-draft", "-o", trunk)
    file, own = gguf.GGUFReader(whole), f"blk.{head.model.layers}."
    tensors = {t.name: t.data for t in file.tensors if t.name.startswith((own, "token_", "output"))}
    settings = {
        key: field.contents()
        for key, field in file.fields.items()
        if key.endswith(("architecture", "block_count", "embedding_length", "predict_layers"))
    }
    return trunk, Release(f"mtp-{name}", tensors, settings).write(folder / "head")


@pytest.fixture
def dummy(gander, tmp_path):
    def make(architecture, name="dummy.gguf", **sizes):
        config = tmp_path / "config.json"
        heads = {"mtp_num_hidden_layers": 1, "num_nextn_predict_layers": 1}
        config.write_text(json.dumps(json.loads(TINY.read_text()) | heads | sizes))
        gander("dummy", architecture, "--config", config, "-o", tmp_path / name)
        return tmp_path / name

    return make


@pytest.mark.parametrize("family", FAMILIES)
def test_a_head_computes_its_logits_from_any_file(gander, tmp_path, family):
    head = DraftHead(family())
    tokens = head.model.tokens(N_TOKENS)
    trunk, apart = split(gander, head, tmp_path)
    want = head.logits(tokens)
    for path, *options in (
        (tmp_path / "hf", "--device", "ref"),
        (tmp_path / "hf", "--chunk", 7),
        (tmp_path / "whole.gguf", "--weights", "file"),
        (trunk, "--draft", apart),
    ):
        assert nmse(draft_logits(gander, path, tokens, *options), want) < BOUND, options
    assert not has_head(gander, trunk)
    apart.rename(tmp_path / apart.name)
    assert nmse(draft_logits(gander, trunk, tokens), want) < BOUND
    gander("convert", trunk, "--type", "f32", "-o", tmp_path / "joined.gguf")
    assert nmse(draft_logits(gander, tmp_path / "joined.gguf", tokens), want) < BOUND


def test_only_a_head_with_the_model_s_name_is_taken(gander, tmp_path):
    trunk, head = split(gander, DraftHead(Qwen35()), tmp_path, "Goose3.5-9B-UD-Q4_K_XL.gguf")
    (tmp_path / "MTP").mkdir()
    for name, is_taken in {
        "mtp-Goose3.6-9B-Q8_0.gguf": False,
        "mtp-Goose3.5-9.gguf": False,
        "mtp-goose3.5-9b.gguf": True,
        "MTP/mtp-Goose3.5-9B-BF16.gguf": True,
    }.items():
        head = head.rename(tmp_path / name)
        assert has_head(gander, trunk) == is_taken, name


def test_a_wildcard_passes_the_head_by(gander, dummy):
    path = dummy("qwen35")
    assert "draft.hook_logits" not in gander.trace(path, [1, 2], "--hook", "*")
    assert "draft.hook_logits" in gander.trace(path, [1, 2], "--hook", "draft.*")


@pytest.mark.skipif("GANDER_SANITIZED" in os.environ, reason="sanitizers reserve terabytes")
def test_the_head_alone_may_stay_in_the_file(gander, dummy):
    """As memory shrinks, the head's weights are the first that are not copied."""
    path = dummy("qwen35", hidden_size=512, intermediate_size=2048, tie_word_embeddings=True)
    for mebibytes in range(70, 150, 4):
        cap = partial(resource.setrlimit, resource.RLIMIT_AS, (mebibytes << 20,) * 2)
        words = ("run", path, "-t", 1, "--tokens", "1,2,3", "-n", 3)
        assert gander(*words, status=None, preexec_fn=cap).returncode >= 0, mebibytes


@pytest.mark.parametrize("name", ["folder", "dummy.gguf"])
@pytest.mark.parametrize("architecture", ["qwen35", "qwen35moe", "qwen3next", "deepseek2"])
def test_a_dummy_has_the_head_that_its_config_names(gander, dummy, architecture, name):
    assert has_head(gander, dummy(architecture, name))
    bare = dummy(architecture, f"bare-{name}", mtp_num_hidden_layers=0, num_nextn_predict_layers=0)
    assert not has_head(gander, bare)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_head_changes_no_bit_of_a_reply(gander, tmp_path, family):
    path = DraftHead(family(vocab=FEW)).release().write(tmp_path)
    for options in ((), ("--type", "q8_0", "--chunk", 3), ("--context", 40, "--context-shift")):
        plain, drafted, _ = reply(gander, path, "--no-draft", *options)
        assert drafted == 0
        assert reply(gander, path, *options)[0] == plain
        got, drafted, accepted = reply(gander, path, *HEAD, *options)
        assert got == plain and 0 < accepted < drafted


@pytest.mark.parametrize(
    "devices",
    ["vulkan", "vulkan,vulkan:1 --split 1,1", "vulkan,cpu --split 1,1", "vulkan --cpu-experts"],
)
@pytest.mark.parametrize("family", [Qwen35Moe, DeepSeekV3, Rwkv7])
def test_gpus_draft_too(gander, mock, monkeypatch, tmp_path, family, devices):
    for name, value in mock().items():
        monkeypatch.setenv(name, str(value))
    model = family(vocab=FEW)
    has_one = family is not Rwkv7
    path = (DraftHead(model).release() if has_one else model.release("gguf")).write(tmp_path)
    want, *counts = reply(gander, path, *EXACT, *HEAD[0 if has_one else 2 :])
    options = (*EXACT, *HEAD[0 if has_one else 2 :], "--device", *devices.split())
    got, drafted, accepted = reply(gander, path, *options)
    assert got[0] == want[0] and np.allclose(got[1], want[1], atol=1e-4)
    assert [drafted, accepted] == counts and 0 < accepted < drafted


def test_a_greedy_reply_accepts_what_the_reference_head_guesses(gander, tmp_path):
    head = DraftHead(Qwen35(vocab=FEW))
    options = ("--draft", "head", "--draft-tokens", 1, "--temperature", 0, *EXACT)
    penalty = ("--frequency-penalty", 2)  # So that the text varies.
    (tokens, _), _, accepted = reply(gander, head.release().write(tmp_path), *options, *penalty)
    text = [1, 2, 3, 0, 2, *tokens]
    guesses, at, expected = head.logits(text).argmax(-1), 5, 0
    while at + 2 < len(text):
        is_right = guesses[at - 1] == text[at + 1]
        expected, at = expected + is_right, at + 1 + is_right
    assert accepted == expected > 5


def test_a_crowd_and_its_shared_prefixes_change_no_bit(gander, tmp_path):
    path = DraftHead(Qwen35Moe(vocab=FEW)).release().write(tmp_path / "model")
    prefix = np.random.RandomState(0).randint(FEW, size=70).tolist()
    batch = tmp_path / "batch.jsonl"
    batch.write_text("".join(json.dumps({"tokens": prefix + [1] * i}) + "\n" for i in range(12)))
    words = ("run", path, "--batch", batch, "-n", 40, "--temperature", 1.5, "--seed", 1)
    plain = gander(*words, "--no-draft").stdout
    assert len(plain.splitlines()) == 12
    for options in (HEAD, (*HEAD, "--chunk", 10), ()):
        assert gander(*words, *options).stdout == plain


def test_a_batch_from_a_state_is_finished_without_the_head(gander, dummy, tmp_path):
    path, state, batch, out = dummy("qwen35"), *(tmp_path / n for n in ("s", "in.jsonl", "out"))
    gander("run", path, "-p", "Geese", "-n", 0, "--save-state", state)
    batch.write_text('"a"\n"b"\n')
    words = ("run", path, "--batch", batch, "-o", out, "-n", 4, "--seed", 1, "--load-state", state)
    gander(*words)
    whole = out.read_text()
    out.write_text(whole.splitlines(keepends=True)[0])
    gander(*words, "--no-draft")
    assert out.read_text() == whole


def test_a_grammar_or_a_stop_string_changes_no_bit(gander, dummy, tmp_path):
    path, schema = dummy("qwen35"), tmp_path / "schema.json"
    schema.write_text(json.dumps({"type": "array", "items": {"type": "boolean"}, "minItems": 9}))
    letters = ("--logit-bias", "97=50", "--logit-bias", "98=50")
    for words in (("--json-schema", schema), ("--stop", "ababab", *letters)):
        plain = reply(gander, path, "--no-draft", *words)[0]
        for source in ("head", path):
            got, drafted, _ = reply(gander, path, "--draft", source, "--draft-tokens", 3, *words)
            assert got == plain and drafted > 0


@pytest.mark.parametrize("family", [Qwen35, DeepSeekV3])
def test_a_state_file_keeps_the_head_and_loads_without_it(gander, tmp_path, family):
    head = DraftHead(family(vocab=FEW))
    path, tokens = head.release().write(tmp_path / "model"), head.model.tokens(N_TOKENS)
    prompt = ",".join(map(str, tokens[:66]))
    saved, bare = tmp_path / "with.state", tmp_path / "without.state"
    gander("run", path, "--tokens", prompt, "-n", 0, *EXACT, "--save-state", saved)
    gander("run", path, "--tokens", prompt, "-n", 0, *EXACT, "--save-state", bare, "--no-draft")
    assert len(load_file(saved).keys() - load_file(bare).keys()) == 2

    got = draft_logits(gander, path, tokens[66:], "--load-state", saved)
    assert nmse(got, head.logits(tokens)[65:]) < BOUND
    plain = reply(gander, path, *EXACT, "--no-draft", prompt=prompt)[0]
    for state in (saved, bare):
        for options in (HEAD, ("--no-draft",)):
            words = (*EXACT, "--load-state", state, *options)
            assert reply(gander, path, *words, prompt=None)[0] == plain


@pytest.mark.parametrize("damage", [np.nan, np.inf, 1e30])
@pytest.mark.parametrize("name", ["eh_proj", "self_attn.k_proj", "shared_head.norm"])
def test_a_damaged_head_changes_no_reply(gander, tmp_path, name, damage):
    head = DraftHead(Qwen35(vocab=FEW))
    head.weights[f"{name}.weight"][...] = damage
    path, state = head.release().write(tmp_path / "model"), tmp_path / "saved.state"
    for options in ((), ("--type", "q8_0")):
        plain = reply(gander, path, "--no-draft", *options)[0]
        assert reply(gander, path, *HEAD, *options, "--save-state", state)[0] == plain
        assert reply(gander, path, *options, "--load-state", state)[0][0]
    if not np.isfinite(damage):
        words = ("convert", path, "--type", "q8_0", "-o", tmp_path / "out.gguf")
        assert "--no-draft leaves out" in gander(*words, status=1).stderr


def test_a_head_that_lacks_a_tensor_is_passed_over_unless_it_is_asked_for(gander, tmp_path):
    head = DraftHead(Qwen35())
    del head.weights["mlp.up_proj.weight"]
    path = head.release().write(tmp_path)
    assert reply(gander, path)[0] == reply(gander, path, "--no-draft")[0]
    warning = gander("convert", path, "--type", "f16", "-o", tmp_path / "out.gguf").stderr
    assert "will have no draft head" in warning
    assert "mtp.layers.0.mlp.up_proj" in gander.fails("run", path, "--tokens", "1", *HEAD)


@pytest.mark.parametrize(
    ("other", "words"),
    [
        (lambda: Qwen35(width=96), "width 96, but this model has 64"),
        (lambda: Qwen35(vocab=352), "vocabulary 352, but this model has 320"),
        (lambda: Qwen35(pattern="da"), "layer count 2, but this model has 3"),
        (lambda: Qwen35(ffn=96), "96"),
        (Qwen35Moe, "a qwen35moe model, but this model is qwen35"),
    ],
)
def test_another_model_s_head_is_refused(gander, tmp_path, other, words):
    _, apart = split(gander, DraftHead(other()), tmp_path)
    path = Qwen35().write(tmp_path / "model", "gguf")
    line = gander.fails("run", path, "--tokens", "1", "--draft", apart)
    assert words in line.replace(str(tmp_path), "") and str(apart) in line


def test_no_output_replaces_the_draft(gander, tmp_path):
    trunk, apart = split(gander, DraftHead(Qwen35()), tmp_path)
    before = apart.read_bytes()
    gander.fails("run", trunk, "--tokens", "1", "--draft", apart, "--save-state", apart)
    assert apart.read_bytes() == before


@pytest.mark.parametrize("small", [Llama, Qwen35])
@pytest.mark.parametrize("large", [Llama, Qwen35])
def test_a_smaller_model_drafts(gander, tmp_path, large, small):
    path = large(vocab=FEW).write(tmp_path / "large", "gguf")
    other = small(vocab=FEW, width=32, seed=1, context=60).write(tmp_path / "small", "gguf")
    plain = reply(gander, path, "--no-draft")[0]
    got, drafted, accepted = reply(gander, path, "--draft", other, "--draft-tokens", 3)
    assert got == plain and 0 < accepted < drafted
    _, drafted, accepted = reply(gander, path, "--draft", path, *HEAD[2:], "--temperature", 0)
    assert accepted == drafted > 60, "a model always agrees with itself"


def test_a_model_of_another_vocabulary_is_refused(gander, tmp_path):
    path, other = (Llama(vocab=n).write(tmp_path / str(n), "gguf") for n in (320, 352))
    line = gander.fails("run", path, "--tokens", "1", "--draft", other)
    assert "has 352 tokens, but the model's has 320" in line
    assert "no draft head" in gander.fails("run", path, "--tokens", "1", "--draft", "head")


def test_a_pull_brings_the_head_along(gander, hub, tmp_path):
    trunk, apart = split(gander, DraftHead(Qwen35()), tmp_path, "goose-F32.gguf")
    hub.add("org/goose", {file.name: file.read_bytes() for file in (trunk, apart)})
    gander("pull", "org/goose", env=hub.env)
    info = gander("info", "org/goose", "--json", env=hub.env | {"HF_HUB_OFFLINE": "1"})
    assert json.loads(info.stdout)["has_draft_head"]


@pytest.mark.parametrize(("chance", "least", "most"), [(0, 0, 0), (0.5, 0.4, 0.6), (1, 1, 1)])
def test_bench_forces_an_acceptance_and_says_so(gander, dummy, chance, least, most):
    words = ("bench", dummy("qwen35"), "-p", 0, "-n", 900, "--no-limits")
    forced = ("--draft", "head", "--draft-tokens", 1, "--acceptance", chance)
    got = json.loads(gander(*words, *forced, "--json").stdout)
    assert got["forced_acceptance"] == chance
    assert least <= got["accepted_tokens"] / got["drafted_tokens"] <= most
    assert "forced" in gander(*words, *forced).stdout
    assert "raise --context" in gander.fails(*words, *forced, "--context", 10)
    assert "drafted_tokens" not in gander(*words, "--json").stdout
