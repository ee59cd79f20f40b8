"""Seeded random texts come back from their tokens as they were."""

import random
import re
import subprocess
import unicodedata

import pytest
import tokenizer_files as files
from tokenizer_files import write_gguf, write_json

N_TEXTS = 400
FRAGMENTS = [
    *files.PROSE.split(),
    *files.SPECIALS,
    "<s>",
    "</s>",
    "<unk>",
    "<0x0A>",
    "<|endoftext|>",
]


def random_character(chance):
    """From any plane, and old enough for Python to know how it is normalised."""
    while True:
        character = chr(chance.randrange(chance.choice([0x80, 0x800, 0x10000, 0x110000])))
        if unicodedata.category(character) not in ("Cn", "Cs"):
            return character


def random_text(seed):
    chance = random.Random(seed)
    kinds = [
        lambda: chance.choice(FRAGMENTS),
        lambda: chance.choice(files.ODDITIES),
        lambda: random_character(chance),
        lambda: chance.choice(" \n0a") * chance.randrange(12),
    ]
    return "".join(chance.choice(kinds)() for _ in range(chance.randrange(40)))


def damaged_text(seed):
    chance, data = random.Random(seed), bytearray(random_text(seed).encode())
    for _ in range(chance.randrange(1, 5)):
        at = chance.randrange(len(data) + 1)
        data[at : at + chance.randrange(3)] = chance.randbytes(chance.randrange(3))
    return bytes(data)


TEXTS = [random_text(seed) for seed in range(N_TEXTS)]


@pytest.fixture
def round_trips(gander):
    """For each text, its tokens' bytes and what a decoder makes of the tokens."""

    def run(tokenizer, texts):
        program = gander.path.parent / "tests" / "c" / "check_round_trip"
        lines = "".join(text.hex() + "\n" for text in texts)
        results = subprocess.check_output([program, tokenizer], input=lines, text=True).split()
        pairs = [map(bytes.fromhex, result.split(",")) for result in results]
        assert len(pairs) == len(texts)
        return [(spelled, decoded.decode()) for spelled, decoded in pairs]

    return run


@pytest.fixture
def check_lossless(round_trips):
    def without_repeats(text):
        """Decoders may differ in how many U+FFFD a broken character becomes."""
        return re.sub("\ufffd+", "\ufffd", text)

    def check(tokenizer):
        texts = [text.encode() for text in TEXTS]
        assert round_trips(tokenizer, texts) == list(zip(texts, TEXTS, strict=True))
        texts = [damaged_text(seed) for seed in range(N_TEXTS)]
        for text, (spelled, decoded) in zip(texts, round_trips(tokenizer, texts), strict=True):
            assert spelled == text
            assert without_repeats(decoded) == without_repeats(text.decode(errors="replace"))

    return check


@pytest.mark.parametrize("family", ["gpt-2", "smollm", "llama-bpe", "deepseek-llm", "deepseek-v3"])
def test_byte_level_bpe(check_lossless, tmp_path, family):
    check_lossless(write_json(tmp_path / "tokenizer.json", files.byte_level_json(family)))


def test_world(check_lossless, world_vocab):
    check_lossless(world_vocab)


@pytest.mark.parametrize("family", ["qwen2", "qwen35"])
def test_a_normaliser_gives_back_the_normal_form(round_trips, tmp_path, family):
    tokenizer = write_gguf(tmp_path / "tokenizer.gguf", **files.byte_level_keys(family))
    results = round_trips(tokenizer, [text.encode() for text in TEXTS])
    assert [text for _, text in results] == [unicodedata.normalize("NFC", text) for text in TEXTS]


def test_sentencepiece_loses_only_its_own_mark(round_trips, tmp_path):
    (tmp_path / "tokenizer.model").write_bytes(files.sentencepiece_model())
    results = round_trips(tmp_path, [text.encode() for text in TEXTS])
    assert [text for _, text in results] == [text.replace("▁", " ") for text in TEXTS]
