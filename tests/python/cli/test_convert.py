"""`gander convert`: weights, mixes, tokenizers, keys and bad input."""

import json
import os
import resource
import signal

import gguf
import numpy as np
import pytest
import tokenizer_files as files
from engine.test_engine import peak_bytes
from tokenizer_files import corpus, write_json

from models import Arwkv7, Llama, Rwkv7, recordings

MODELS = recordings.MODELS | {"arwkv7": Arwkv7(vocab=48)}
del MODELS["qwen4moe-two-tables"]  # GGUF holds one table. test_qwen4.py checks the refusal.
EXACT = ("--precision", "exact")


@pytest.fixture
def convert(gander, tmp_path):
    def run(model, dtype="f32", *options):
        out = tmp_path / f"converted-{dtype}.gguf"
        gander("convert", model, "--type", dtype, "-o", out, *options)
        return out

    return run


@pytest.fixture
def refusal(gander, tmp_path):
    def run(model, dtype="f32", *options, **keywords):
        (tmp_path / "out").mkdir(exist_ok=True)
        out = tmp_path / "out" / "model.gguf"
        run = gander("convert", model, "--type", dtype, "-o", out, *options, status=1, **keywords)
        assert not list(out.parent.iterdir())
        return run.stderr.splitlines()[-1]

    return run


def types(path):
    return {tensor.name: tensor.tensor_type.name for tensor in gguf.GGUFReader(path).tensors}


def keys(path):
    fields = gguf.GGUFReader(path).fields
    return {key: (field.types, field.contents()) for key, field in fields.items()}


# Weights


@pytest.mark.parametrize("name", MODELS)
def test_from_every_layout(check, convert, tmp_path, name):
    model = MODELS[name]
    for layout in model.LAYOUTS if name in ("rwkv7", "rwkv6", "qwen35moe", "deepseek3") else ():
        check(model, convert(model.write(tmp_path / layout, layout)))
    check(model, convert(model.write(tmp_path / "first", model.LAYOUTS[0], "bf16")))


@pytest.mark.parametrize("dtype", ["F16", "Q4_K_M"])
@pytest.mark.parametrize("architecture", ["rwkv7", "rwkv6", "qwen3next", "qwen35", "deepseek2"])
def test_loading_with_a_type_gives_the_same_bits(gander, convert, tmp_path, architecture, dtype):
    folder, tokens = tmp_path / "folder", range(1, 12)
    gander("dummy", architecture, "--type", "bf16", "-o", folder)
    loaded = gander.trace(folder, tokens, "--type", dtype)["logits"]
    assert gander.trace(convert(folder, dtype), tokens)["logits"].tobytes() == loaded.tobytes()


@pytest.mark.skipif("GANDER_SANITIZED" in os.environ, reason="sanitizers use memory of their own")
def test_memory_is_bounded_by_the_largest_tensor(gander, tmp_path):
    sizes = {"num_hidden_layers": 8, "hidden_size": 768, "num_attention_heads": 6}
    config = write_json(tmp_path / "sizes.json", sizes | {"vocab_size": 300})
    folder, out = tmp_path / "folder", tmp_path / "out.gguf"
    making = peak_bytes(gander, "dummy", "llama", "--config", config, "--type", "f16", "-o", folder)
    converting = peak_bytes(gander, "convert", folder, "--type", "f16", "-t", 2, "-o", out)
    assert max(making, converting) < 48 << 20 < out.stat().st_size / 2


# Mixes


@pytest.mark.parametrize(
    ("width", "dtype", "base", "favoured", "head"),
    [
        (256, "q4_k_m", "Q4_K", "Q6_K", "Q6_K"),
        (256, "q5_k_m", "Q5_K", "Q6_K", "Q6_K"),
        (256, "q4_0", "Q4_0", "Q4_0", "Q6_K"),
        (256, "q8_0", "Q8_0", "Q8_0", "Q8_0"),
        (96, "q4_k_m", "Q5_0", "Q8_0", "Q8_0"),
        (96, "q5_k_m", "Q5_1", "Q8_0", "Q8_0"),
        (96, "q6_k", "Q8_0", "Q8_0", "Q8_0"),
        (48, "q4_0", "F16", "F16", "F16"),
    ],
)
def test_a_mix(convert, tmp_path, width, dtype, base, favoured, head):
    got = types(convert(Llama(width=width, layers=4).write(tmp_path / "in", "hf"), dtype))
    assert [got[f"blk.{i}.attn_v.weight"] for i in range(4)] == [base, base, favoured, favoured]
    assert got["blk.3.attn_k.weight"] == got["token_embd.weight"] == base
    assert (got["output.weight"], got["output_norm.weight"]) == (head, "F32")


@pytest.mark.parametrize(
    ("architecture", "kept"),
    [
        ("rwkv7", {"time_mix_w1": "BF16", "time_mix_g2": "BF16", "time_mix_w0": "F32"}),
        ("rwkv6", {"time_mix_w2": "BF16", "time_mix_decay_w1": "BF16"}),
        (
            "qwen35moe",
            {"ffn_gate_inp": "F32", "ssm_conv1d": "F32", "ffn_up_exps": "Q4_0"}
            | dict.fromkeys(["ssm_alpha", "ssm_out", "ffn_gate_shexp", "ffn_up_shexp"], "Q8_0"),
        ),
        (
            "deepseek2",
            dict.fromkeys(["attn_kv_a_mqa", "attn_k_b", "attn_v_b", "ffn_down_shexp"], "Q8_0"),
        ),
    ],
)
def test_small_weights_keep_their_precision(gander, convert, tmp_path, architecture, kept):
    gander("dummy", architecture, "--type", "bf16", "-o", tmp_path / "in")
    got = types(convert(tmp_path / "in", "q4_0"))
    assert {name: got[f"blk.1.{name}.weight"] for name in kept} == kept


# Tokenizers and keys


@pytest.fixture
def keeps_tokenizer(gander, convert, tmp_path):
    def check(tokenizer, rows=1000):
        model = Llama(vocab=rows, layers=1).write(tmp_path / "in", "hf")
        out, text = convert(model, "f16", "--tokenizer", tokenizer), tmp_path / "text"
        for sample in (corpus(*files.SPECIALS, "<s>", "<sep>", "<a▁b>"), " a", "a  "):
            text.write_bytes(sample.encode())
            assert gander("tokenize", out, "-f", text).stdout == (
                gander("tokenize", tokenizer, "-f", text).stdout
            )
        return out

    return check


@pytest.mark.parametrize("family", [name for name in files.FAMILIES if name != "deepseek-llm"])
def test_byte_level(keeps_tokenizer, tmp_path, family):
    out = keeps_tokenizer(write_json(tmp_path / "tokenizer.json", files.byte_level_json(family)))
    assert keys(out)["tokenizer.ggml.pre"][1] == family


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"add_dummy_prefix": False},
        {"remove_extra_whitespaces": True},
        {"user_defined_symbols": "<sep>,oo,▁▁"},
    ],
)
def test_sentencepiece(keeps_tokenizer, tmp_path, options):
    (tmp_path / "tokenizer.model").write_bytes(files.sentencepiece_model(**options))
    keeps_tokenizer(tmp_path / "tokenizer.model")


@pytest.mark.parametrize("scheme", [None, "always", "first", "never"])
def test_sentencepiece_from_json(keeps_tokenizer, tmp_path, scheme):
    steps = [{"type": "Prepend", "prepend": "▁"}, files.replace(" ", "▁")]
    metaspace = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme, "split": False}
    legacy = {"normalizer": {"type": "Sequence", "normalizers": steps}}
    spec = files.sentencepiece_json(**{"pre_tokenizer": metaspace} if scheme else legacy)
    keeps_tokenizer(write_json(tmp_path / "tokenizer.json", spec))


@pytest.mark.parametrize("adds_bos", [True, False])
def test_gemma4s_tokenizer(keeps_tokenizer, tmp_path, adds_bos):
    spec = files.gemma4_json() | ({} if adds_bos else {"post_processor": None})
    got = keys(keeps_tokenizer(write_json(tmp_path / "tokenizer.json", spec)))
    assert got["tokenizer.ggml.model"][1] == "gemma4"
    assert got["tokenizer.ggml.merges"][1] == [" ".join(pair) for pair in spec["model"]["merges"]]


@pytest.mark.parametrize("option", ["lstrip", "rstrip", "single_word", "normalized"])
def test_how_an_added_token_is_found(keeps_tokenizer, tmp_path, option):
    steps = [{"type": "Prepend", "prepend": "▁"}, files.replace(" ", "▁")]
    spec = files.sentencepiece_json(normalizer={"type": "Sequence", "normalizers": steps})
    spec["added_tokens"][1][option] = True
    spec["added_tokens"].append(files.added_token(900, "<sep>", **{option: True}))
    spec["added_tokens"].append(files.added_token(901, "<a▁b>"))
    keeps_tokenizer(write_json(tmp_path / "tokenizer.json", spec))


def test_tiktoken(keeps_tokenizer, tmp_path):
    path = files.write_tiktoken(tmp_path / "tiktoken.model", tokenizer_class="TikTokenTokenizer")
    got = keys(keeps_tokenizer(path))
    assert got["tokenizer.ggml.pre"][1] == "kimi-k2"
    merges = set(map(" ".join, files.trained_merges()))
    assert merges <= set(got["tokenizer.ggml.merges"][1])  # Other programs read only these.


def test_world(keeps_tokenizer, world_vocab):
    keeps_tokenizer(world_vocab, 65536)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"normalizer": {"type": "NFKC"}}, "NFKC"),
        ({"pre_tokenizer": files.BYTES}, "pre_tokenizer"),
        ({"added_tokens": [files.added_token(1000, "<far>")]}, "1001 tokens"),
    ],
)
def test_what_gguf_cannot_express(refusal, tmp_path, change, cause):
    model = Llama(vocab=1000, layers=1).write(tmp_path / "in", "hf")
    write_json(model / "tokenizer.json", files.byte_level_json() | change)
    assert cause in refusal(model)


def test_the_template_and_advice_come_along(gander, convert, tmp_path):
    folder = tmp_path / "in"
    gander("dummy", "qwen2", "-o", folder)
    write_json(folder / "generation_config.json", {"temperature": 0.25, "top_k": 3})
    got = {key: value for key, (_, value) in keys(convert(folder)).items()}
    settings = json.loads((folder / "tokenizer_config.json").read_text())
    assert got["tokenizer.chat_template"] == settings["chat_template"]
    assert (got["general.sampling.temp"], got["general.sampling.top_k"]) == (0.25, 3)
    assert (got["tokenizer.ggml.eos_token_id"], got["tokenizer.ggml.eot_token_id"]) == (256, 258)


def test_a_gguf_keeps_its_keys(convert, tmp_path):
    release = Llama().release("gguf")
    own = {"general.name": "Goose", "general.tags": ["a", "b"], "general.year": -5}
    own |= {"tokenizer.ggml.model": "t5", "tokenizer.ggml.scores": [0.5, 1.5]}
    release.settings |= own
    path = release.write(tmp_path / "in")
    before, after = keys(path), keys(convert(path, "q8_0"))
    assert {key: after[key] for key in own} == {key: before[key] for key in own}
    assert after["general.file_type"][1] == gguf.LlamaFileType.MOSTLY_Q8_0


def test_converting_again_adds_no_key(convert, tmp_path):
    first = convert(Llama().write(tmp_path / "in", "hf"), "f16")
    assert keys(convert(first, "q8_0")).keys() == keys(first).keys()


# Bad input


@pytest.mark.parametrize(
    ("value", "dtype", "cause"),
    [(np.nan, "q4_0", "not finite"), (np.inf, "f32", "not finite"), (1e6, "f16", "BF16")],
)
def test_values_that_cannot_be_written(refusal, tmp_path, value, dtype, cause):
    release, name = Llama().release("hf"), "model.layers.1.mlp.up_proj.weight"
    release.tensors[name][-1, -1] = value
    line = refusal(release.write(tmp_path / "in"), dtype)
    assert name in line and cause in line


@pytest.mark.parametrize(("value", "cause"), [(np.nan, "not finite"), (1e7, "BF16")])
def test_loading_with_a_type_hides_no_bad_value(gander, tmp_path, value, cause):
    release, name = Llama().release("hf"), "model.layers.1.mlp.up_proj.weight"
    release.tensors[name][-1, -1] = value
    line = gander.fails("run", release.write(tmp_path), "--tokens", "1,2", "--type", "q4_0")
    assert name in line and cause in line


@pytest.mark.parametrize(("dtype", "warns"), [("q4_0", True), ("q8_0", False), ("f16", False)])
def test_quantising_twice(gander, tmp_path, dtype, warns):
    model = Llama().write(tmp_path / "in", "gguf", "q8_0")
    run = gander("convert", model, "--type", dtype, "-o", tmp_path / "out.gguf")
    assert ("quantising twice" in run.stderr) == warns


def test_a_missing_tokenizer(gander, tmp_path):
    model = Rwkv7().write(tmp_path / "in", "pth")
    run = gander("convert", model, "--type", "f16", "-o", tmp_path / "out.gguf")
    assert run.stderr.startswith("warning: ") and "--tokenizer" in run.stderr


def test_the_input_is_never_overwritten(gander, tmp_path):
    model, folder = Llama().write(tmp_path, "gguf"), Llama().write(tmp_path / "hf", "hf")
    before = model.read_bytes()
    (tmp_path / "link.gguf").symlink_to(model)
    for out in (model, tmp_path / "link.gguf"):
        assert "input" in gander.fails("convert", model, "--type", "q8_0", "-o", out)
    assert model.read_bytes() == before
    gander.fails("convert", folder, "--type", "q8_0", "-o", folder / "config.json")


def test_the_model_that_gives_the_tokenizer_is_never_overwritten(gander, tmp_path):
    model, donor = tmp_path / "model.gguf", tmp_path / "donor" / "model.gguf"
    donor.parent.mkdir()
    for path in (model, donor):
        gander("dummy", "llama", "-o", path)
    before = donor.read_bytes()
    for tokenizer in (donor, donor.parent):
        command = ("convert", model, "--type", "q8_0", "--tokenizer", tokenizer)
        assert "input" in gander.fails(*command, "-o", donor)
        gander(*command, "-o", tmp_path / "other.gguf")
    assert donor.read_bytes() == before


def test_a_padding_token_without_a_row_is_left_out(gander, tmp_path):
    gander("dummy", "llama", "-o", model := tmp_path / "model")
    rows = json.loads((model / "config.json").read_text())["vocab_size"]
    tokenizer = json.loads((model / "tokenizer.json").read_text())
    tokenizer["added_tokens"].append({"id": rows, "content": "<pad>", "special": True})
    (model / "tokenizer.json").write_text(json.dumps(tokenizer))
    assert json.loads(gander("tokenize", model, "-p", "<pad>").stdout)[-1] == rows
    gander("convert", model, "--type", "f32", "-o", out := tmp_path / "out.gguf")
    run = ("-p", "abc", "-n", 5, "--temperature", 0, "--json")
    want, got = (json.loads(gander("run", path, *run).stdout)["tokens"] for path in (model, out))
    assert got == want


def test_a_write_that_fails(refusal, tmp_path):
    def limit():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))

    assert "cannot write" in refusal(Llama().write(tmp_path / "in", "gguf"), preexec_fn=limit)


@pytest.mark.parametrize("options", [["--type", "q1", "-o", "m.gguf"], ["--type", "f16"], []])
def test_wrong_usage(gander, options):
    gander("convert", "model", *options, status=2)
