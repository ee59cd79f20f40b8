"""A corpus, and small tokenizers trained on it, in each form that gander reads."""

import ast
import base64
import functools
import io
import json
import random
import re
from collections import Counter
from itertools import pairwise
from pathlib import Path

import sentencepiece
import tiktoken
from sentencepiece import sentencepiece_model_pb2

from models import Release

PROSE = """\
A gander leads the skein south. It's late, they're tired, and WE'LL see what I'd've done.
Die Gänse überqueren die Straße; l'oie s'envole très tôt; ¿dónde anidó el ñandú? Żółta gęś.
Гуси летят на юг. Οι χήνες πετούν νότια. Սագերը թռչում են։ ბატები მიფრინავენ. Kazlar İzmir'de.
大雁向南飞，排成人字形。雁が南へ飛んでいく、カリカリと。기러기가 남쪽으로 날아간다. 𠮷野家
الإوزُّ يطير جنوبًا ١٢٣. האווזים עפים דָּרוֹמָה. हंस दक्षिण की ओर उड़ते हैं। ห่านบินไปทางใต้
Ngỗng bay về phương nam. வாத்துகள் பறக்கின்றன. ዝይዎች ይበርራሉ። ᏌᏌ ＧＯＯＳＥ ﬁ ½ ² Ⅷ ①
🦆 👩‍👩‍👧‍👦 👍🏽 🇳🇿 ❤️ 1️⃣ ∑ x² ≤ ∞ → €5 “quoted” — ‘so’ … ▁marked ▁▁twice
0 7 42 123 1234 12345678 3.14159 -2.5e-10 1,000,000 2026-03-07T23:59:60+05:30
for (size_t i = 0; i < n; ++i) {\n\tsum += a[i]->x * 0x1F; // it's "fine"\r\n}\n\n
def fly(self, *geese):\n    return {g.name: g for g in geese if g}  # <b>&amp;</b> \\n $HOME/.x
"""
ODDITIES = [
    *" \t\n\r\v\f\x00\x04\x1c\x1f\x7f\x85\xa0\xad",
    *"\u1680\u180e\u2003\u200b\u2028\u2029\u202f\u3000\ufeff\ufffd\U0010ffff",
    *("  ", "   ", "\r\n", "\n\n", " \n ", "'s", "'S", "'\u017f", "'ll", "_"),
    *("e\u0301", "a\u0307\u0323", "\u0301", "\u1100\u1161\u11a8", "\uac00\u11a7", "\u212b"),
]


def corpus(*markers: str) -> str:
    """The prose, then its words shuffled among odd characters and the spellings of `markers`."""
    chance = random.Random(1)
    kinds = [PROSE.split(), ODDITIES, [" "], [*markers, "goose"]]
    return PROSE + "".join(chance.choice(chance.choice(kinds)) for _ in range(6000))


def write_json(path: Path, value: object) -> Path:
    path.write_text(json.dumps(value, ensure_ascii=False), encoding="utf-8")
    return path


def write_gguf(path: Path, architecture: str = "llama", **keys: object) -> Path:
    settings = {f"tokenizer.ggml.{key}": value for key, value in keys.items() if value is not None}
    return Release(path.name, {}, {"general.architecture": architecture, **settings}).write(
        path.parent
    )


def tokenizer_json(model: dict, **sections: object) -> dict:
    absent = ["truncation", "padding", "normalizer", "pre_tokenizer", "post_processor", "decoder"]
    return {
        "version": "1.0",
        "added_tokens": [],
        **dict.fromkeys(absent),
        **sections,
        "model": model,
    }


def added_token(id: int, content: str, **options: bool) -> dict:
    flags = ["single_word", "lstrip", "rstrip", "normalized", "special"]
    return {"id": id, "content": content, **dict.fromkeys(flags, False), **options}


def template(before: str, id: int) -> dict:
    text = {"Sequence": {"id": "A", "type_id": 0}}
    return {
        "type": "TemplateProcessing",
        "single": [{"SpecialToken": {"id": before, "type_id": 0}}, text],
        "pair": [text, {"Sequence": {"id": "B", "type_id": 1}}],
        "special_tokens": {before: {"id": before, "ids": [id], "tokens": [before]}},
    }


# Byte-level BPE

VISIBLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
HIDDEN = [byte for byte in range(256) if byte not in VISIBLE]
ALPHABET = [chr(byte if byte in VISIBLE else 256 + HIDDEN.index(byte)) for byte in range(256)]
SPECIALS = ["<|begin|>", "<|end|>"]


def spell(token: bytes) -> str:
    return "".join(ALPHABET[byte] for byte in token)


def byte_level_step(use_regex: bool = True, add_prefix_space: bool = False) -> dict:
    options = {"use_regex": use_regex, "add_prefix_space": add_prefix_space, "trim_offsets": True}
    return {"type": "ByteLevel", **options}


def split(pattern: str) -> dict:
    return {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}


def words(letter: str, number: str) -> dict:
    """The pattern of Llama 3 and Qwen."""
    run = letter if letter == r"\p{L}" else f"[{letter}]"
    return split(
        rf"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{{L}}\p{{N}}]?{run}+|{number}"
        rf"| ?[^\s{letter}\p{{N}}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    )


def cased_words(number: str, suffix: str = "", less: str = "", breaks: str = r"\r\n/") -> str:
    """The pattern of Tekken, GPT-4o and Kimi."""
    lead = r"[^\r\n\p{L}\p{N}]?"
    upper = rf"[\p{{Lu}}\p{{Lt}}\p{{Lm}}\p{{Lo}}\p{{M}}{less}]"
    lower = rf"[\p{{Ll}}\p{{Lm}}\p{{Lo}}\p{{M}}{less}]"
    return (
        rf"{lead}{upper}*{lower}+{suffix}|{lead}{upper}+{lower}*{suffix}|{number}"
        rf"| ?[^\s\p{{L}}\p{{N}}]+[{breaks}]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    )


CONTRACTION = "(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
KIMI = r"[\p{Han}]+|" + cased_words(r"\p{N}{1,3}", CONTRACTION, r"&&[^\p{Han}]", r"\r\n")
DIGITS = {"type": "Digits", "individual_digits": True}
BYTES = byte_level_step(use_regex=False)
# Of DeepSeek V2's cased letters, the ranges that the corpus reaches.
CASED = "A-Za-zÀ-ÖØ-öø-ƺΆΈ-ΊΌΎ-ΡΣ-ϵϷ-ҁԱ-ՖᎠ-ᏵḀ-ἕ\u212a-\u212dﬀ-ﬆＡ-Ｚ"

# The pre-tokenizers of published models, by their names in GGUF.
FAMILIES = {
    "gpt-2": [byte_level_step()],
    "olmo": [byte_level_step()],  # That of GPT-NeoX.
    "smollm": [DIGITS, byte_level_step()],
    "llama-bpe": [words(r"\p{L}", r"\p{N}{1,3}"), BYTES],
    "qwen2": [words(r"\p{L}", r"\p{N}"), BYTES],
    "qwen35": [words(r"\p{L}\p{M}", r"\p{N}"), BYTES],
    "deepseek-llm": [
        split("[\r\n]"),
        split(rf"\s?[{CASED}]+"),
        split("\\s?[!-/:-~！-／：-～‘-‟\u3000-。]+"),
        split(r"\s+$"),
        split("[一-龥\u0800-一가-\ud7ff]+"),
        DIGITS,
        BYTES,
    ],
    "deepseek-v3": [
        split(r"\p{N}{1,3}"),
        split("[一-龥\u3040-ゟ゠-ヿ]+"),
        split(
            r"""[!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+"""
            r"|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*"
            r"|\s*[\r\n]+|\s+(?!\S)|\s+"
        ),
        BYTES,
    ],
    "deepseek-coder": [
        *map(split, ("[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", "[一-龥\u0800-一가-\ud7ff]+")),
        DIGITS,
        BYTES,
    ],
    "tekken": [split(cased_words(r"\p{N}")), BYTES],
    "gpt-4o": [split(cased_words(r"\p{N}{1,3}", CONTRACTION)), BYTES],
    "kimi-k2": [split(KIMI), BYTES],
    "dbrx": [words(r"\p{L}", r"\p{N}{1,3}"), BYTES],
    "viking": [split(r" ?[^(\s|.,!?…。，、।۔،)]+"), DIGITS, BYTES],
}


@functools.cache
def trained_merges() -> list[tuple[str, str]]:
    """Trained without splitting into words, so that a cut in the wrong place changes the ids."""
    text, merges = " ".join(spell(corpus()[:5000].encode())), []
    while len(merges) < 600:
        for (left, right), _ in Counter(pairwise(text.split())).most_common(20):
            merges.append((left, right))
            text = f" {text} ".replace(f" {left} {right} ", f" {left}{right} ")
    return list(dict.fromkeys(merges))


def byte_level_json(family: str = "gpt-2") -> dict:
    merges = trained_merges()
    unreachable = [spell(b"goose"), spell(b" skein")]  # Except with ignore_merges.
    tokens = dict.fromkeys([*ALPHABET, *map("".join, merges), *unreachable])
    model = {
        "type": "BPE",
        "vocab": {token: id for id, token in enumerate(tokens)},
        "merges": [list(merge) for merge in merges],
        "ignore_merges": family in ("llama-bpe", "tekken", "kimi-k2"),
    }
    adds_bos = family in ("llama-bpe", "deepseek-llm", "deepseek-v3", "tekken")
    return tokenizer_json(
        model,
        added_tokens=[
            added_token(len(tokens) + i, s, special=True) for i, s in enumerate(SPECIALS)
        ],
        normalizer={"type": "NFC"} if family.startswith(("qwen", "olmo")) else None,
        pre_tokenizer={"type": "Sequence", "pretokenizers": FAMILIES[family]},
        post_processor=template(SPECIALS[0], len(tokens)) if adds_bos else None,
        decoder=byte_level_step(),
    )


def byte_level_keys(family: str = "gpt-2") -> dict:
    """The same tokenizer as GGUF keys."""
    tokens = list(byte_level_json(family)["model"]["vocab"])
    return {
        "model": "gpt2",
        "pre": family,
        "tokens": [*tokens, *SPECIALS, f"[PAD{len(tokens) + 2}]"],
        "token_type": [1] * len(tokens) + [3, 3, 5],
        "merges": [" ".join(merge) for merge in trained_merges()],
        "bos_token_id": len(tokens),
    }


def write_settings(folder: Path, first_special: int, **settings: object) -> None:
    specials = enumerate(SPECIALS, first_special)
    added = {id: {"content": content, "special": True} for id, content in specials}
    write_json(folder / "tokenizer_config.json", {"added_tokens_decoder": added, **settings})


def write_vocab_and_merges(folder: Path, spec: dict, **settings: object) -> None:
    write_json(folder / "vocab.json", spec["model"]["vocab"])
    lines = ["#version: 0.2", *map(" ".join, spec["model"]["merges"])]
    (folder / "merges.txt").write_text("\n".join(lines) + "\n", encoding="utf-8")
    write_settings(folder, len(spec["model"]["vocab"]), **settings)


# tiktoken


@functools.cache
def ranks() -> dict[bytes, int]:
    vocab = byte_level_json()["model"]["vocab"]
    return {bytes(map(ALPHABET.index, token)): id for token, id in vocab.items()}


def tiktoken_ids(family: str, text: str) -> list[int]:
    pattern = FAMILIES[family][0]["pattern"]["Regex"]
    package = tiktoken.Encoding(family, pat_str=pattern, mergeable_ranks=ranks(), special_tokens={})
    return package.encode_ordinary(text)


def tiktoken_file(tokens: list[bytes]) -> bytes:
    return b"".join(b"%s %d\n" % (base64.b64encode(t), rank) for rank, t in enumerate(tokens))


def write_tiktoken(path: Path, **settings: object) -> Path:
    path.write_bytes(tiktoken_file(list(ranks())))
    write_settings(path.parent, len(ranks()), **settings)
    return path


def tekken_json(n_specials: int, tokens: list[bytes] | None = None) -> dict:
    """Like the real ones, it lists a token beyond the model's rows."""
    tokens = tokens or list(ranks())
    config = {
        "pattern": cased_words(r"\p{N}"),
        "default_vocab_size": n_specials + len(tokens),
        "default_num_special_tokens": n_specials,
    }
    spelled = (base64.b64encode(token).decode() for token in [*tokens, b" leads"])
    return {"config": config, "vocab": [dict(rank=r, token_bytes=t) for r, t in enumerate(spelled)]}


# SentencePiece BPE


@functools.cache
def sentencepiece_model(**options: object) -> bytes:
    """A tokenizer.model, by default with the settings of Llama 2."""
    llama = {
        "model_type": "bpe",
        "normalization_rule_name": "identity",
        "remove_extra_whitespaces": False,
        "allow_whitespace_only_pieces": True,
        "byte_fallback": True,
        "character_coverage": 0.98,
    }
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(corpus().replace("\0", "").split("\n")),
        model_writer=model,
        vocab_size=900,
        hard_vocab_limit=False,
        num_threads=1,
        minloglevel=2,
        **llama | options,
    )
    return model.getvalue()


def sentencepiece_keys(model: bytes) -> dict:
    proto = sentencepiece_model_pb2.ModelProto.FromString(model)
    return {
        "model": "llama",
        "tokens": [piece.piece for piece in proto.pieces],
        "scores": [piece.score for piece in proto.pieces],
        "token_type": [piece.type for piece in proto.pieces],
        "add_space_prefix": proto.normalizer_spec.add_dummy_prefix,
        "remove_extra_whitespaces": proto.normalizer_spec.remove_extra_whitespaces,
    }


def replace(old: str, new: str) -> dict:
    return {"type": "Replace", "pattern": {"String": old}, "content": new}


def sentencepiece_json(byte_fallback: bool = True, **sections: object) -> dict:
    """The trained model as transformers converts it: every way to make a piece is a merge."""
    pieces = sentencepiece_keys(sentencepiece_model())["tokens"]
    vocab = {piece: id for id, piece in enumerate(pieces)}
    halves = [[piece[:at], piece[at:]] for piece in pieces for at in range(1, len(piece))]
    model = {
        "type": "BPE",
        "vocab": vocab,
        "merges": [pair for pair in halves if pair[0] in vocab and pair[1] in vocab],
        "unk_token": "<unk>",
        "fuse_unk": True,
        "byte_fallback": byte_fallback,
    }
    strip = {"type": "Strip", "content": " ", "start": 1, "stop": 0}
    decoders = [replace("▁", " "), {"type": "ByteFallback"}, {"type": "Fuse"}, strip]
    return tokenizer_json(
        model,
        added_tokens=[added_token(id, pieces[id], special=True) for id in range(3)],
        post_processor=template("<s>", 1),
        decoder={"type": "Sequence", "decoders": decoders},
        **sections,
    )


GEMMA_MARKERS = ["<|turn>", "<turn|>", "<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>"]
GEMMA_MARKERS += ["<|tool_response>", "<tool_response|>", '<|"|>']


def gemma4_json() -> dict:
    """Merges cross words and lines. Their order is not the pieces', and some ways are left out."""
    space = {"type": "Split", "pattern": {"String": " "}, "behavior": "MergedWithPrevious"}
    spec = sentencepiece_json(normalizer=replace(" ", "▁"), pre_tokenizer=space | {"invert": False})
    spec["decoder"]["decoders"].pop()
    vocab, merges = spec["model"]["vocab"], spec["model"]["merges"]
    merges[:] = merges[::2] + merges[1::4]
    for pair in ["\n", "\n"], ["\t", "\n\n"], [">", "▁"], [">▁", "<"]:
        for piece in *pair, "".join(pair):
            vocab.setdefault(piece, len(vocab))
        merges.insert(0, pair)
    for marker in GEMMA_MARKERS:
        spec["added_tokens"].append(added_token(len(vocab), marker, special=True))
        vocab[marker] = len(vocab)
    return spec


# RWKV World


@functools.cache
def world_tokens(vocabulary: Path) -> list[bytes]:
    """From id 1 on."""
    literals = re.findall(r"^\d+ (.*) \d+$", vocabulary.read_text(encoding="utf-8"), re.MULTILINE)
    tokens = ast.literal_eval(f"[{','.join(literals)}]")
    return [token.encode() if isinstance(token, str) else token for token in tokens]


def world_keys(vocabulary: Path) -> dict:
    """As early converters wrote them, with the wrong BOS and EOS."""
    tokens = [repr(token)[2:-1] for token in world_tokens(vocabulary)]
    return {
        "model": "rwkv",
        "tokens": ["<s>", *tokens, *(f"[PAD{id}]" for id in range(65530, 65536))],
        "token_type": [3] + [1] * len(tokens) + [5] * 6,
        "bos_token_id": 1,
        "eos_token_id": 2,
        "eot_token_id": 261,
    }


def world_json(vocabulary: Path) -> dict:
    padding = [f"\ue000{id}\ue001" for id in range(65530, 65536)]
    tokens = ["<|endoftext|>", *map(spell, world_tokens(vocabulary)), *padding]
    model = {
        "type": "WordPiece",
        "unk_token": tokens[0],
        "continuing_subword_prefix": "",
        "max_input_chars_per_word": 1 << 30,
        "vocab": {token: id for id, token in enumerate(tokens)},
    }
    added = [added_token(0, tokens[0], special=True)]
    return tokenizer_json(model, added_tokens=added, pre_tokenizer=BYTES, decoder=BYTES)
