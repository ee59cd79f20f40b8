"""The Unigram tokenizer and its character map, in each form of file, against SentencePiece."""

import base64
import json
import random

import gguf
import pytest
import sentencepiece
import tokenizer_files as files
from sentencepiece import sentencepiece_model_pb2

T5 = {"model_type": "unigram", "normalization_rule_name": "nmt_nfkc", "byte_fallback": False}
T5 |= {"remove_extra_whitespaces": True, "pad_id": 0, "eos_id": 1, "unk_id": 2, "bos_id": -1}
FRAGMENTS = [
    " ",
    "  ",
    "\n",
    "\t",
    "\u3000",
    "\u200b",
    "\u2581",
    "\x01",
    "\ufb01",
    "\u2026",
    "\xb4",
]
FRAGMENTS += ["e\u0301", "\u0301", "\U0001fabf", "\u96c1", "\uff21", "\ufdfa", "..", "1"]
METASPACE = {"type": "Metaspace", "replacement": "\u2581", "add_prefix_space": True}


def train(**options):
    """Floats add these scores exactly, so SentencePiece's rounding breaks no tie between splits."""
    proto = sentencepiece_model_pb2.ModelProto.FromString(files.sentencepiece_model(**T5 | options))
    for piece in proto.pieces:
        piece.score = round(piece.score * 256) / 256
    return proto


@pytest.fixture(scope="module")
def proto():
    return train()


@pytest.fixture(scope="module")
def proto_with_bytes():
    """As mT5's is."""
    return train(byte_fallback=True)


def as_json(proto, squeeze):
    encoded = base64.b64encode(proto.normalizer_spec.precompiled_charsmap).decode()
    steps = {"normalizers": [{"type": "Precompiled", "precompiled_charsmap": encoded}]}
    steps["pretokenizers"] = []
    steps["normalizers" if squeeze["type"] == "Replace" else "pretokenizers"].append(squeeze)
    single = [{"Sequence": {"id": "A"}}, {"SpecialToken": {"id": "</s>"}}]
    return files.tokenizer_json(
        {"type": "Unigram", "unk_id": 2, "vocab": [[p.piece, p.score] for p in proto.pieces]}
        | {"byte_fallback": proto.trainer_spec.byte_fallback},
        added_tokens=[
            {"id": i, "content": proto.pieces[i].piece, "special": True} for i in range(3)
        ],
        normalizer={"type": "Sequence", "normalizers": steps["normalizers"]},
        pre_tokenizer={"type": "Sequence", "pretokenizers": [*steps["pretokenizers"], METASPACE]},
        post_processor={
            "type": "TemplateProcessing",
            "single": single,
            "special_tokens": {"</s>": {"ids": [1]}},
        },
        decoder=METASPACE,
    )


def write(gander, proto, folder, form):
    if form == "spiece":
        (folder / "spiece.model").write_bytes(proto.SerializeToString())
        return folder
    squeeze = {"type": "Replace", "pattern": {"Regex": " {2,}"}, "content": " "}
    squeeze = {"type": "WhitespaceSplit"} if form == "older json" else squeeze
    path = files.write_json(folder / "tokenizer.json", as_json(proto, squeeze))
    if form != "gguf":
        return path
    sizes = {"num_layers": 1, "d_model": 32, "d_ff": 32, "num_heads": 1, "vocab_size": 1000}
    config, out = files.write_json(folder / "sizes.json", sizes), folder / "out.gguf"
    gander("dummy", "t5", "--config", config, "-o", folder / "dummy")
    gander("convert", folder / "dummy", "--tokenizer", path, "--type", "f32", "-o", out)
    field = gguf.GGUFReader(out).fields["tokenizer.ggml.precompiled_charsmap"]
    assert field.types[1] == gguf.GGUFValueType.UINT8  # llama.cpp reads no other.
    return out


@pytest.mark.parametrize("form", ["spiece", "json", "older json", "gguf"])
def test_it_gives_the_ids_of_sentencepiece(gander, proto, tmp_path, form):
    draw = random.Random(0)
    words = files.corpus().replace("\0", "").replace("<", "").split()[:300]
    texts = [
        "".join(draw.choice(draw.choice([words, FRAGMENTS])) for _ in range(draw.randrange(8)))
        for _ in range(500)
    ]
    reference = sentencepiece.SentencePieceProcessor(model_proto=proto.SerializeToString())
    path = write(gander, proto, tmp_path, form)
    got = json.loads(gander("tokenize", path, "-p", "</s>".join(texts)).stdout)
    assert got == [id for text in texts for id in (*reference.encode(text), 1)]


@pytest.mark.parametrize("form", ["spiece", "json", "gguf"])
def test_bytes_spell_what_no_piece_has(gander, proto_with_bytes, tmp_path, form):
    text = "the \U0001fabf\u96c1s of <0x41>"
    model = proto_with_bytes.SerializeToString()
    expected = sentencepiece.SentencePieceProcessor(model_proto=model).encode(text)
    assert "<0xF0>" in [proto_with_bytes.pieces[id].piece for id in expected]
    path = write(gander, proto_with_bytes, tmp_path, form)
    assert json.loads(gander("tokenize", path, "-p", text).stdout) == [*expected, 1]


def test_sentinels_count_down_after_the_pieces(gander, proto, tmp_path):
    named = [f"<extra_id_{i}>" for i in range(3)]
    settings = {"extra_ids": 3, "additional_special_tokens": named}
    files.write_json(tmp_path / "tokenizer_config.json", settings)
    ids = gander("tokenize", write(gander, proto, tmp_path, "spiece"), "-p", " ".join(named)).stdout
    assert json.loads(ids) == [len(proto.pieces) + i for i in (2, 1, 0)] + [1]


def test_a_character_map_that_is_cut_short(gander, proto, tmp_path):
    cut = sentencepiece_model_pb2.ModelProto.FromString(proto.SerializeToString())
    cut.normalizer_spec.precompiled_charsmap = proto.normalizer_spec.precompiled_charsmap[:999]
    path = write(gander, cut, tmp_path, "spiece")
    assert "precompiled_charsmap" in gander.fails("tokenize", path, "-p", "a")
