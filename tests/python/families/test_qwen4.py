"""Qwen4 gives the numbers of the float64 implementation, and leaves its table in the file."""

import json
from dataclasses import replace

import gguf
import numpy as np
import pytest

from models import (
    BOUND,
    Experts,
    Fp8,
    Qwen4,
    Qwen4Exp,
    Qwen4Moe,
    Release,
    StreamsDraftHead,
    nmse,
    qwen4,
)

EXACT = ("--precision", "exact")
TABLE_NAME = f"model.layers.1.{qwen4.TABLE}"


def reply(gander, path, tokens, *options):
    ids = ",".join(map(str, tokens))
    words = ("run", path, "--tokens", ids, "--temperature", 0, "--ignore-eos", "--json", *EXACT)
    return json.loads(gander(*words, *options).stdout)


@pytest.mark.parametrize(
    ("family", "layout"),
    [(family, layout) for family in (Qwen4, Qwen4Exp, Qwen4Moe) for layout in family.LAYOUTS],
)
def test_layouts(check, tmp_path, family, layout):
    model = family()
    check(model, model.write(tmp_path, layout, "bf16"))


@pytest.mark.parametrize(
    "sizes",
    [
        {"streams": 2, "block": 1, "budget": 5, "ngram_layers": ()},
        {"block": 16, "budget": 16, "gate": "silu", "experts": Experts(normalised=False)},
    ],
)
def test_other_shapes_and_their_conversions(gander, check, tmp_path, sizes):
    model, out = Qwen4Moe(**sizes), tmp_path / "out.gguf"
    source = model.write(tmp_path / "hf", "hf")
    check(model, source, "--chunk", 1)
    gander("convert", source, "--type", "f32", "-o", out)
    check(model, out)
    state = tmp_path / "saved.state"
    reply(gander, source, [1, 2, 3], "-n", 1, "--save-state", state)
    reply(gander, out, [4], "-n", 1, "--load-state", state)


def test_two_tables_run_but_do_not_convert(gander, check, tmp_path):
    model = Qwen4Exp(ngram_layers=(0, 1))
    source = model.write(tmp_path / "hf", "hf")
    check(model, source)
    line = gander.fails("convert", source, "--type", "f32", "-o", tmp_path / "out.gguf")
    assert "more than one layer" in line


def test_the_mix_keeps_8_bits_in_the_streams_and_the_indexer(gander, tmp_path):
    out = tmp_path / "out.gguf"
    gander("convert", Qwen4Exp().write(tmp_path / "hf", "hf"), "--type", "q4_0", "-o", out)
    types = {t.name: t.tensor_type.name for t in gguf.GGUFReader(out).tensors}
    assert types["per_layer_token_embd.weight"] == "Q4_0"
    small = {kind for name, kind in types.items() if "hc_" in name or "indexer" in name}
    assert small == {"Q8_0", "F16", "F32"}


@pytest.mark.parametrize("residence", ["auto", "memory"])
def test_the_table_stays_in_the_file(gander, tmp_path, residence):
    model = Qwen4Exp()
    path = model.write(tmp_path, "hf", "bf16")
    info = gander("info", path, "--json", "--weights", residence, "--type", "q8_0").stdout
    assert json.loads(info)["mapped_bytes"] == 2 * model.weights[f"{TABLE_NAME}.weight"].size


def test_an_fp8_table(gander, check, tmp_path):
    model, scale = Qwen4Exp(), np.float32(0.125)
    release, shards = model.release("hf"), []
    for i in range(model.SHARDS):
        name = f"{TABLE_NAME}.shard_{i}.weight"
        codes = np.random.RandomState(i).randint(0x30, 0x50, release.tensors[name].shape)
        release.tensors[name] = Fp8(codes.astype(np.uint8))
        shards.append((1 + codes % 8 / 8) * 2.0 ** (codes // 8 - 7) * scale)
    model.weights[f"{TABLE_NAME}.weight"] = np.concatenate(shards).astype(np.float32)
    assert "weight_scale is missing" in gander.fails("info", release.write(tmp_path / "hf"))
    release.tensors[f"{TABLE_NAME}.weight_scale"] = np.array(scale)
    source = release.write(tmp_path / "hf")
    check(model, source)
    gander("convert", source, "--type", "f32", "-o", tmp_path / "out.gguf")
    check(model, tmp_path / "out.gguf")


def test_a_table_in_a_file_of_its_own(check, refuses, tmp_path):
    model, name = Qwen4Exp(), "per_layer_token_embd.weight"
    release = replace(model.release("gguf"), file_name="no-ple-Goose-F32.gguf")
    table = {name: release.tensors.pop(name)}
    path = release.write(tmp_path)
    Release("ple-Duck-F32.gguf", table, release.settings).write(tmp_path)
    refuses(path, name, "ple-")
    Release("ple-Goose-BF16.gguf", table, release.settings).write(tmp_path, "bf16")
    check(model, path)
    check(model, tmp_path)


@pytest.fixture
def birds(hub, tmp_path):
    """A repository in which only the duck holds its own table."""
    whole, name = Qwen4Exp().release("gguf"), "per_layer_token_embd.weight"
    rest = {key: tensor for key, tensor in whole.tensors.items() if key != name}
    table = Release("table.gguf", {name: whole.tensors[name]}, whole.settings)
    files = {f"{n}.gguf": replace(whole, tensors=rest) for n in ("goose", "no-ple-swan", "teal")}
    files["duck.gguf"] = whole
    files["odd.gguf"] = replace(whole, tensors=rest | {"blk.0.odd.weight": whole.tensors[name]})
    files |= {f"ple-{bird}.gguf": table for bird in ("duck", "goose", "swan", "teal", "odd")}
    return hub.add("org/birds", {n: f.write(tmp_path).read_bytes() for n, f in files.items()})


@pytest.mark.parametrize("bird", ["duck", "goose", "no-ple-swan", "teal"])
def test_a_pull_brings_only_a_table_that_the_model_lacks(gander, hub, birds, bird):
    table = birds / f"ple-{bird.removeprefix('no-ple-')}.gguf"
    for _ in ("with the model", "for a cached model"):
        gander("run", f"org/birds/{bird}.gguf", "--tokens", "1,2,3", "-n", 1, env=hub.env)
        assert list(birds.glob("ple-*")) == ([] if bird == "duck" else [table])
        if table.exists():
            gander("rm", f"org/birds/{table.name}", env=hub.env)
            assert not table.exists()


def test_a_model_with_a_separate_table_is_refused_before_its_download(gander, hub, birds):
    assert "odd.weight" in gander.fails("run", "org/birds/odd.gguf", "-p", "a", env=hub.env)
    assert not list(birds.glob("*.gguf"))


def test_ngrams_continue_from_a_saved_state(gander, tmp_path):
    model, state = Qwen4Exp(seed=1), tmp_path / "saved.state"
    path, tokens = model.write(tmp_path / "hf", "hf"), model.tokens(30)
    gander.trace(path, tokens[:13], *EXACT, "--save-state", state)
    got = gander.trace(path, tokens[13:], *EXACT, "--load-state", state)["logits"]
    assert nmse(got, model.forward(tokens)["logits"][13:]) < BOUND


@pytest.mark.parametrize("family", [Qwen4, Qwen4Exp])
def test_the_draft_head(gander, tmp_path, family):
    head, out, state = (
        StreamsDraftHead(family(seed=2)),
        tmp_path / "out.gguf",
        tmp_path / "saved.state",
    )
    source, tokens = head.release().write(tmp_path / "hf"), head.model.tokens(80)
    want = head.logits(tokens)
    gander("convert", source, "--type", "f32", "-o", out)
    for path, options in ((source, ("--device", "ref")), (source, ("--chunk", 7)), (out, ())):
        got = gander.trace(path, tokens, "--draft-logits", *EXACT, *options)["draft_logits"]
        assert nmse(got, want) < BOUND
    gander.trace(source, tokens[:65], *EXACT, "--save-state", state)
    got = gander.trace(source, tokens[65:], "--draft-logits", *EXACT, "--load-state", state)
    assert nmse(got["draft_logits"], want[64:]) < BOUND


def test_a_gpu_gives_the_head_the_same_blocks(gander, mock, tmp_path):
    head = StreamsDraftHead(Qwen4Exp(seed=2))
    path, tokens = head.release().write(tmp_path), head.model.tokens(80)
    got = gander.trace(path, tokens, "--draft-logits", *EXACT, "--device", "vulkan", env=mock())
    assert nmse(got["draft_logits"], head.logits(tokens)) < BOUND


def test_chained_drafts_are_the_reference_s(gander, tmp_path):
    """With so few tokens, many guesses are right, and their number tells what was guessed."""
    head, n_new, length = StreamsDraftHead(Qwen4(vocab=3, pattern="da", seed=8)), 48, 3
    path, prompt = head.release().write(tmp_path), head.model.tokens(11)
    plain = reply(gander, path, prompt, "-n", n_new, "--no-draft")
    drafted = reply(gander, path, prompt, "-n", n_new, "--draft", "head", "--draft-tokens", length)
    assert drafted["tokens"] == plain["tokens"]
    text, at, accepted = prompt + plain["tokens"], len(prompt) + 1, 0
    while at < len(text):
        guesses = head.drafts(text[:at], min(length, len(text) - at - 1))
        right = next((i for i, t in enumerate(guesses) if t != text[at + i]), len(guesses))
        accepted, at = accepted + right, at + right + 1
    assert drafted["accepted_tokens"] == accepted > 0


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"indexer_kv_heads": 2}, ("indexer_kv_heads",)),
        ({"indexer_compress_ratio": 3, "indexer_budget": 9}, ("indexer_compress_ratio",)),
        ({"indexer_budget": 10}, ("not whole blocks",)),
        ({"hc_count": 1}, ("hc_count",)),
        ({"output_gate_type": "tanh"}, ("output_gate_type",)),
        ({"layer_types": ["sliding_attention"] * 3}, ("sliding_attention",)),
        ({"ple_layer_ids": [2, 9]}, ("ple_layer_ids",)),
        ({"eos_token_id": None}, ("eos_token_id",)),
    ],
)
def test_refusals(refuses, tmp_path, settings, words):
    release = Qwen4Exp().release("hf")
    release.settings |= settings
    refuses(release.write(tmp_path), *words)


@pytest.mark.parametrize(("part", "value", "words"), [(1, 250, "has 256 rows"), (2, 0, "0 rows")])
def test_heads_must_lie_within_the_table(refuses, tmp_path, part, value, words):
    release = Qwen4Exp().release("hf")
    release.tensors[f"model.layers.1.ple.ple_embedding.{qwen4.HASH[part]}"][-1] = value
    refuses(release.write(tmp_path), words)


def test_a_gguf_without_a_size_of_block(refuses, tmp_path):
    release = Qwen4Exp().release("gguf")
    release.settings["qwen4exp.attention.compress_ratios"] = [0, 0, 0]
    refuses(release.write(tmp_path), "compress_ratios")
