"""`gander tokenize` against the tokenizers, sentencepiece and rwkv packages."""

import functools
import json
import shutil
import unicodedata
from pathlib import Path

import numpy as np
import pytest
import sentencepiece
import tokenizer_files as files
import tokenizers
from mock_hub import MockHub
from rwkv.rwkv_tokenizer import TRIE_TOKENIZER
from tokenizer_files import corpus, write_gguf, write_json

from models import Release

WORLD_FILE = "rwkv_vocab_v20230424.txt"
WORLD_END = "<|rwkv_tokenizer_end_of_text|>"
EDGES = ["", " ", "a", "  a  ", "▁", "\n"]
HELLO = [33155, 45, 40213, 34]  # "Hello, world!" in World.


@pytest.fixture
def tokenize(gander, tmp_path):
    def run(model: Path | str, text: str | bytes, *options: str, env=None) -> list[int]:
        path = tmp_path / "text"
        path.write_bytes(text.encode() if isinstance(text, str) else text)
        return json.loads(gander("tokenize", str(model), "-f", str(path), *options, env=env).stdout)

    return run


@pytest.fixture
def refusal(gander):
    def run(model: Path, env=None) -> str:
        line = gander.fails("tokenize", str(model), "-p", "goose", env=env)
        assert str(model) in line
        assert "; " in line  # Which the advice follows.
        return line

    return run


def package_encoder(spec: dict):
    tokenizer = tokenizers.Tokenizer.from_str(json.dumps(spec))
    if hasattr(tokenizer, "compile"):  # From version 1.0 on.
        tokenizers.set_max_threads(1)  # Its threads lose single_word's context between chunks.
        tokenizer = tokenizer.compile()
    return lambda text: list(tokenizer.encode(text).ids)


@pytest.fixture
def check_json(tokenize, tmp_path):
    def check(spec: dict, *texts: str) -> None:
        path, expected = write_json(tmp_path / "tokenizer.json", spec), package_encoder(spec)
        for text in texts:
            assert tokenize(path, text) == expected(text)

    return check


# Byte-level BPE


@pytest.mark.parametrize("family", files.FAMILIES)
def test_byte_level_family(tokenize, check_json, tmp_path, family):
    spec, text = files.byte_level_json(family), corpus(*files.SPECIALS, "<|end")
    check_json(spec, text, *EDGES)
    gguf = write_gguf(tmp_path / "model.gguf", **files.byte_level_keys(family))
    assert tokenize(gguf, text) == package_encoder(spec)(text)


def test_smollm(tokenize, smollm):
    spec = json.loads((smollm / "tokenizer.json").read_bytes())
    text = corpus("<|im_start|>", "<|im_end|>", "<|endoftext|>")
    assert tokenize(smollm, text) == package_encoder(spec)(text)


def test_early_spelling_of_bpe(tokenize, tmp_path):
    spec = files.byte_level_json()
    expected = package_encoder(spec)(files.PROSE)
    spec["model"] = {"vocab": spec["model"]["vocab"], "merges": files.byte_level_keys()["merges"]}
    spec["pre_tokenizer"] = {"type": "ByteLevel", "add_prefix_space": False}
    assert tokenize(write_json(tmp_path / "renamed", spec), files.PROSE) == expected


@pytest.mark.parametrize("form", ["NFC", "NFD", "NFKC", "NFKD"])
def test_normal_forms(check_json, form):
    marks = "a" + "\u0301\u0323\u0334" * 50
    check_json(files.byte_level_json() | {"normalizer": {"type": form}}, corpus(marks))


BEHAVIORS = ["Isolated", "Contiguous", "MergedWithPrevious", "MergedWithNext", "Removed"]
SPLITS = {
    **{name: [files.split("[ e.]") | {"behavior": name}, files.BYTES] for name in BEHAVIORS},
    "inverted": [files.split(r"\p{L}+") | {"behavior": "Removed", "invert": True}, files.BYTES],
    "punctuation": [{"type": "Punctuation", "behavior": "Contiguous"}, files.byte_level_step()],
}


@pytest.mark.parametrize("name", SPLITS)
def test_ways_to_split(check_json, name):
    steps = {"type": "Sequence", "pretokenizers": SPLITS[name]}
    check_json(files.byte_level_json() | {"pre_tokenizer": steps}, corpus(), "e. ", "aee")


def test_a_split_after_byte_level_sees_its_alphabet(tokenize, tmp_path):
    """There, the second byte of "ò" is the digit "²". tokenizers 1.0 no longer loads this."""
    tokens = ["1", "Ã", "©", "²", "11", "Ã©", "Ã²"]
    merges = [list(token) for token in tokens[4:]]
    model = {"vocab": {token: id for id, token in enumerate(tokens)}, "merges": merges}
    steps = {"type": "Sequence", "pretokenizers": [files.BYTES, files.DIGITS]}
    path = write_json(tmp_path / "file", files.tokenizer_json(model, pre_tokenizer=steps))
    assert tokenize(path, "é11òé") == [5, 0, 0, 1, 3, 5]


def test_a_subtracted_class_takes_a_long_word(check_json):
    check_json(files.byte_level_json("kimi-k2"), "a" * 20_000)


@pytest.mark.parametrize(
    ("family", "architecture", "marker"),
    [("qwen2", "qwen2", "<|end|>"), ("llama-bpe", "llama", "<|start_header_id|>")],
)
def test_an_early_gguf_names_no_pre_tokenizer(tokenize, tmp_path, family, architecture, marker):
    keys = files.byte_level_keys(family) | {"pre": None}
    keys["tokens"][-2] = marker
    gguf = write_gguf(tmp_path / "model.gguf", architecture, **keys)
    assert tokenize(gguf, corpus()) == package_encoder(files.byte_level_json(family))(corpus())


def test_prefix_space(check_json):
    spec = files.byte_level_json() | {"pre_tokenizer": files.byte_level_step(add_prefix_space=True)}
    check_json(spec, corpus(*files.SPECIALS), *EDGES)


@pytest.mark.parametrize("option", ["lstrip", "rstrip", "single_word", "normalized"])
def test_added_token_options(check_json, option):
    spec = files.byte_level_json("qwen2")
    first, contents = spec["added_tokens"][-1]["id"] + 1, ["<think>", "<think>!", "caf\xe9"]
    for id, content in enumerate(contents, first):
        spec["added_tokens"].append(files.added_token(id, content, **{option: True}))
    check_json(spec, corpus(*contents, "cafe\u0301"))


def test_bytes_that_are_not_utf8_are_kept(tokenize, tmp_path):
    spec = files.byte_level_json("qwen2")
    text = b"caf\xe9 \xff\xfe goose\xc3 \xed\xa0\x80\xf0\x9f\xa6 \x80\xcc\x81 \xe2\x82"
    ids = tokenize(write_json(tmp_path / "tokenizer.json", spec), text)
    tokens = list(spec["model"]["vocab"])
    assert "".join(tokens[id] for id in ids) == files.spell(text)


@pytest.mark.parametrize("unit", ["a", " ", "7", "\n", "雁", "\u0301\u0323"])
def test_long_runs(tokenize, tmp_path, unit):
    spec, text = files.byte_level_json("deepseek-llm"), unit * 200_000 + "x"
    ids = tokenize(write_json(tmp_path / "tokenizer.json", spec), text, "--no-bos")
    tokens = list(spec["model"]["vocab"])
    assert "".join(tokens[id] for id in ids) == files.spell(text.encode())


# vocab.json and tiktoken


@pytest.mark.parametrize(
    ("family", "class_name", "model_type"),
    [
        ("gpt-2", "GPT2Tokenizer", "llama"),
        ("qwen2", "Qwen2TokenizerFast", "llama"),
        ("qwen2", None, "qwen3_moe"),
        ("qwen35", "Qwen2Tokenizer", "qwen3_5"),
    ],
)
def test_vocab_and_merges(tokenize, tmp_path, family, class_name, model_type):
    spec, text = files.byte_level_json(family), corpus(*files.SPECIALS)
    files.write_vocab_and_merges(tmp_path, spec, tokenizer_class=class_name)
    write_json(tmp_path / "config.json", {"model_type": model_type})
    assert tokenize(tmp_path, text) == package_encoder(spec)(text)


def test_merges_as_an_editor_saves_them(tokenize, refusal, tmp_path):
    spec, merges = files.byte_level_json(), tmp_path / "merges.txt"
    files.write_vocab_and_merges(tmp_path, spec)
    lines = merges.read_text(encoding="utf-8").splitlines()
    merges.write_bytes("\r\n".join([*lines, "", ""]).encode("utf-8-sig"))
    assert tokenize(tmp_path, files.PROSE) == package_encoder(spec)(files.PROSE)
    merges.write_text("\n".join([*lines[:2], "goose"]), encoding="utf-8")
    assert "line 3 of merges.txt" in refusal(tmp_path)


def test_named_tokens_are_special_though_no_file_adds_them(tokenize, tmp_path):
    write_json(tmp_path / "vocab.json", {"a": 0, "<": 1, ">": 2, "!": 3, "<e>": 4})
    (tmp_path / "merges.txt").write_text("#version: 0.2\n")
    names = {"eos_token": "<e>", "pad_token": "!", "additional_special_tokens": ["<a>", "<aa>"]}
    write_json(tmp_path / "tokenizer_config.json", names)
    write_json(tmp_path / "config.json", {"vocab_size": 6})  # The model has no row for <aa>.
    assert tokenize(tmp_path, "<e><a><aa>!") == [4, 5, 1, 0, 0, 2, 3]


@pytest.mark.parametrize(
    ("family", "name", "class_name"),
    [
        ("kimi-k2", "tiktoken.model", "TikTokenTokenizer"),
        ("llama-bpe", "tokenizer.model", "PreTrainedTokenizerFast"),
        ("qwen2", "qwen.tiktoken", "QWenTokenizer"),
    ],
)
def test_tiktoken(tokenize, tmp_path, family, name, class_name):
    files.write_tiktoken(tmp_path / name, tokenizer_class=class_name)
    first, text = len(files.ranks()), unicodedata.normalize("NFC", corpus())
    expected = [*files.tiktoken_ids(family, text), first + 1, ord("a")]
    assert tokenize(tmp_path, text + files.SPECIALS[1] + "a") == expected


def test_tiktoken_with_a_pattern_in_unknown_code(refusal, tmp_path):
    code = {"AutoTokenizer": ["goose.GooseTokenizer", None]}
    files.write_tiktoken(tmp_path / "tiktoken.model", tokenizer_class="Goose", auto_map=code)
    assert "class Goose" in refusal(tmp_path)


def test_tekken(tokenize, tmp_path):
    write_json(tmp_path / "tekken.json", files.tekken_json(n_specials=30))
    expected = [1, 3, *(30 + id for id in files.tiktoken_ids("tekken", corpus())), 25]
    assert tokenize(tmp_path, f"[INST]{corpus()}<SPECIAL_25>") == expected


# SentencePiece BPE


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"byte_fallback": False},
        {"add_dummy_prefix": False, "split_by_whitespace": False},
        {"remove_extra_whitespaces": True},
        {"user_defined_symbols": "<sep>,oo,▁▁"},
    ],
    ids=lambda options: "-".join(options) or "llama",
)
def test_sentencepiece(tokenize, tmp_path, options):
    model = files.sentencepiece_model(**options)
    (tmp_path / "tokenizer.model").write_bytes(model)
    gguf = write_gguf(tmp_path / "model.gguf", **files.sentencepiece_keys(model))
    package = sentencepiece.SentencePieceProcessor(model_proto=model)
    for text in [corpus("<sep>"), *EDGES]:
        assert tokenize(tmp_path / "tokenizer.model", text) == package.encode(text, add_bos=True)
        assert tokenize(gguf, text) == package.encode(text, add_bos=True)


@pytest.mark.parametrize("byte_fallback", [True, False])
@pytest.mark.parametrize("normalized", [True, False])
def test_sentencepiece_as_a_normalizer(check_json, byte_fallback, normalized):
    steps = [{"type": "Prepend", "prepend": "▁"}, files.replace(" ", "▁")]
    normalizer = {"type": "Sequence", "normalizers": steps}
    spec = files.sentencepiece_json(byte_fallback, normalizer=normalizer)
    spec["added_tokens"][2]["normalized"] = normalized
    check_json(spec, corpus("<s>", "</s>"), *EDGES)


@pytest.mark.parametrize("scheme", ["always", "first", "never"])
@pytest.mark.parametrize("split", [True, False])
def test_sentencepiece_as_metaspace(check_json, scheme, split):
    step = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme, "split": split}
    check_json(files.sentencepiece_json(pre_tokenizer=step), corpus("</s>"), "<s>a", *EDGES)


def test_gemma4(tokenize, check_json, tmp_path):
    spec, text = files.gemma4_json(), corpus(*files.GEMMA_MARKERS) + "<b> </b>\t\n\n\n  x"
    check_json(spec, text, *EDGES)
    tokens = list(spec["model"]["vocab"])
    types = dict.fromkeys(files.GEMMA_MARKERS[2:], 4)
    types |= dict.fromkeys([*tokens[:3], *files.GEMMA_MARKERS[:2]], 3)
    keys = {
        "model": "gemma4",
        "tokens": tokens,
        "token_type": [types.get(t, 6 if t.startswith("<0x") else 1) for t in tokens],
        "scores": [-1000.0] * len(tokens),
        "merges": [" ".join(pair) for pair in spec["model"]["merges"]],
        "bos_token_id": 1,
        "add_bos_token": False,
    }
    assert tokenize(write_gguf(tmp_path / "m.gguf", **keys), text) == package_encoder(spec)(text)


def test_settings_beside_tokenizer_model(tokenize, tmp_path):
    model = files.sentencepiece_model()
    (tmp_path / "tokenizer.model").write_bytes(model)
    package = sentencepiece.SentencePieceProcessor(model_proto=model)
    spaced, bare, tool = package.encode("7"), package.piece_to_id("7"), len(package)
    assert tokenize(tmp_path, "7</s>7") == [1, *spaced, 2, *spaced]
    settings = {"legacy": False, "add_bos_token": False, "add_eos_token": True}
    settings["added_tokens_decoder"] = {tool: {"content": "<tool>", "special": True}}
    write_json(tmp_path / "tokenizer_config.json", settings)
    write_json(tmp_path / "added_tokens.json", {"<pad>": tool + 1})
    assert tokenize(tmp_path, "7<tool>7<pad>") == [*spaced, tool, bare, tool + 1, 2]
    assert tokenize(tmp_path, "7", "--no-bos") == spaced


# RWKV World


@functools.cache
def world_case(vocabulary: Path) -> tuple[bytes, list[int]]:
    """A text with every token in it, and its ids."""
    text = corpus("<s>", WORLD_END, "[PAD65530]", "\ue00065530\ue001").encode()
    text += b"".join(files.world_tokens(vocabulary))
    return text, TRIE_TOKENIZER(str(vocabulary)).encodeBytes(text)


def world_as_fla(folder: Path, vocabulary: Path) -> Path:
    shutil.copy(vocabulary, folder / WORLD_FILE)
    added = {
        0: {"content": WORLD_END, "special": True},
        65530: {"content": "\n\n", "special": True},
    }
    settings = {"added_tokens_decoder": added, "bos_token": WORLD_END, "eos_token": "\n\n"}
    write_json(folder / "tokenizer_config.json", settings)
    write_json(folder / "added_tokens.json", {WORLD_END: 0, "\n\n": 65530})
    write_json(folder / "config.json", {"bos_token_id": 1, "eos_token_id": 2})
    return folder


def world_resaved(folder: Path, vocabulary: Path) -> Path:
    lines = vocabulary.read_bytes().splitlines()
    (folder / "vocabulary").write_bytes(b"\xef\xbb\xbf" + b"\r\n".join(lines))
    return folder / "vocabulary"


def world_as_gguf(folder: Path, vocabulary: Path) -> Path:
    return write_gguf(folder / "model.gguf", **files.world_keys(vocabulary))


def world_as_json(folder: Path, vocabulary: Path) -> Path:
    return write_json(folder / "tokenizer.json", files.world_json(vocabulary))


@pytest.mark.parametrize("write", [world_as_fla, world_resaved, world_as_gguf, world_as_json])
def test_world(tokenize, tmp_path, world_vocab, write):
    text, expected = world_case(world_vocab)
    assert tokenize(write(tmp_path, world_vocab), text) == expected


def test_world_begins_with_id_0_whatever_the_file_says(tokenize, tmp_path, world_vocab):
    gguf = write_gguf(tmp_path / "model.gguf", **files.world_keys(world_vocab), add_bos_token=True)
    assert tokenize(gguf, "Hello, world!") == [0, *HELLO]


# Finding the tokenizer


@pytest.fixture
def hub(tmp_path):
    with MockHub(tmp_path / "cache") as mock:
        yield mock


def bare_weights(folder: Path, rows: int) -> Path:
    return Release("model.pth", {"emb.weight": np.zeros((rows, 1), np.float32)}).write(folder)


def test_bare_weights_with_their_vocabulary(tokenize, refusal, tmp_path, world_vocab, hub):
    weights = bare_weights(tmp_path, 65536)
    shutil.copy(world_vocab, tmp_path / WORLD_FILE)
    assert tokenize(weights, "Hello, world!", env=hub.env) == HELLO
    assert not hub.requests
    (tmp_path / WORLD_FILE).write_bytes(b"\n".join(world_vocab.read_bytes().splitlines()[:3000]))
    assert "ends at id 3000" in refusal(weights, hub.env)


@pytest.mark.parametrize("repository", ["fla-hub/rwkv7-0.4B-g1", "RWKV/v6-Finch-1B6-HF"])
def test_bare_weights_take_world_from_the_hub(tokenize, tmp_path, world_vocab, hub, repository):
    hub.add(repository, {WORLD_FILE: world_vocab.read_bytes(), "model.safetensors": b"unwanted"})
    assert tokenize(bare_weights(tmp_path, 65536), "Hello, world!", env=hub.env) == HELLO
    assert not any("safetensors" in request.path for request in hub.requests)


@pytest.mark.parametrize("rows", [50277, 50304])
def test_pile_weights_take_neox_from_the_hub(tokenize, tmp_path, hub, rows):
    spec = files.byte_level_json("olmo")
    hub.add("EleutherAI/gpt-neox-20b", {"tokenizer.json": json.dumps(spec).encode()})
    ids = tokenize(bare_weights(tmp_path, rows), files.PROSE, env=hub.env)
    assert ids == package_encoder(spec)(files.PROSE)


@pytest.mark.parametrize("rows", [256, 65536])
def test_bare_weights_without_a_vocabulary(refusal, tmp_path, hub, rows):
    assert "--tokenizer FILE" in refusal(bare_weights(tmp_path, rows), hub.env)


def test_hub_name_leaves_the_weights(tokenize, world_vocab, hub):
    hub.add("org/goose", {WORLD_FILE: world_vocab.read_bytes(), "model.safetensors": b"unwanted"})
    assert tokenize("org/goose", "Hello, world!", env=hub.env) == HELLO
    assert not any("safetensors" in request.path for request in hub.requests)


def test_folder_without_a_tokenizer(refusal, tmp_path):
    assert "has no tokenizer.json" in refusal(tmp_path)


# Bad input


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "empty"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n", "Git LFS"),
        (b"<!DOCTYPE html><html></html>", "HTML"),
        (b'{"model": {"type": "BPE", "voc', "ends too soon"),
        (b'{"hidden_size": 64}', "no tokenizer"),
        (b"Geese fly south.\n", "not a model or a tokenizer"),
        (b"IQ== 0\nIg== 1\n", "no token for the byte 0x00"),
        (b"IQ== 0\nI?== 1\n", "line 2"),
        (b"IQ== 0\nIg== 0\n", "two tokens have id 0"),
        (b"QUFB" * 400 + b" 0\n", "over 1024 bytes"),
        (b'{"a": 0}', "no merges.txt"),
        (b'{"vocab": [], "config": {"pattern": "a"}}', "sizes that fit"),
        ("1 'a' 1\n".encode("utf-16"), "as UTF-8"),
        (b"1 'a' 1\n2 'b", "line 2"),
        (b"1 'a' 1\r\n2 '\\q' 1", "line 2"),
        (b"1 '\\x80' 1\n", "2 bytes, but says 1"),
        (b"1 'a' 1\n1 'b' 1\n", "two tokens have id 1"),
        (b"99999999 'a' 1\n", "has no id from 0"),
        (b"1 'a' 1\n", "no token for the byte 0x00"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_broken_file(refusal, tmp_path, content, cause):
    (tmp_path / "file").write_bytes(content)
    assert cause in refusal(tmp_path / "file")


@pytest.mark.parametrize("kept", [0.001, 0.5, 0.999])
def test_truncated_sentencepiece(refusal, tmp_path, kept):
    model = files.sentencepiece_model()
    (tmp_path / "tokenizer.model").write_bytes(model[: int(len(model) * kept)])
    assert "cut short" in refusal(tmp_path / "tokenizer.model")


@pytest.mark.parametrize(
    ("option", "value", "cause"),
    [
        ("model_type", "char", "word or character model"),
        ("normalization_rule_name", "nmt_nfkc", "nmt_nfkc"),
        ("treat_whitespace_as_suffix", True, "treat_whitespace_as_suffix"),
    ],
)
def test_unsupported_sentencepiece(refusal, tmp_path, option, value, cause):
    (tmp_path / "file").write_bytes(files.sentencepiece_model(**{option: value}))
    assert cause in refusal(tmp_path / "file")


@pytest.mark.parametrize(
    ("section", "change", "cause"),
    [
        ("model", {"type": "Unigram"}, "Unigram"),
        ("model", {"type": "WordPiece", "continuing_subword_prefix": "##"}, "WordPiece"),
        ("model", {"end_of_word_suffix": "</w>"}, "end_of_word_suffix"),
        ("model", {"dropout": 0.1}, "dropout"),
        ("model", {"merges": [["a", "zzz"]]}, '"zzz" needs a token'),
        ("model", {"merges": [7]}, "not two tokens"),
        ("model", {"vocab": {"a": "b"}}, "has no id"),
        ("normalizer", {"type": "Lowercase"}, "Lowercase"),
        ("pre_tokenizer", {"type": "Whitespace"}, "Whitespace"),
        ("pre_tokenizer", files.split("a") | {"behavior": "Folded"}, "Folded"),
        ("pre_tokenizer", files.split("(a"), "parenthesis"),
        ("pre_tokenizer", files.split("[a-z&&[b-c]]"), "character class"),
        ("pre_tokenizer", {"pretokenizers": [files.BYTES, files.BYTES]}, "after ByteLevel"),
        ("post_processor", {"type": "RobertaProcessing"}, "RobertaProcessing"),
        ("post_processor", files.template("<s>", 99999), "id 99999"),
        ("decoder", {"type": "CTC"}, "CTC"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_refused_json(refusal, tmp_path, section, change, cause):
    spec = files.byte_level_json()
    spec[section] = (spec[section] or {}) | change
    assert cause in refusal(write_json(tmp_path / "file", spec))


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"model": "none"}, "holds no tokenizer"),
        ({"model": "bert"}, '"bert"'),
        ({"model": "llama"}, "scores is missing"),
        ({"pre": "goose"}, '"goose"'),
        ({"pre": None}, "without tokenizer.ggml.pre"),
        ({"tokens": None}, "tokens is missing"),
        ({"tokens": [1, 2]}, "not a list of strings"),
        ({"token_type": [1, 1]}, "has 2 items"),
        ({"merges": None}, "merges is missing"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_refused_gguf(refusal, tmp_path, change, cause):
    assert cause in refusal(write_gguf(tmp_path / "model.gguf", **files.byte_level_keys() | change))


def test_a_kimi_gguf_needs_no_merges(gander, tmp_path):
    def ids(**change):
        keys = files.byte_level_keys() | {"pre": "kimi-k2"} | change
        return json.loads(
            gander("tokenize", write_gguf(tmp_path / "m.gguf", **keys), "-p", " the").stdout
        )

    assert ids(merges=None) == ids() and len(ids()) < len(" the")


def test_broken_settings_are_named(refusal, tmp_path):
    write_json(tmp_path / "tokenizer.json", files.byte_level_json())
    (tmp_path / "tokenizer_config.json").write_text('{"add_bos_token": tr')
    assert "tokenizer_config.json: invalid JSON" in refusal(tmp_path)
