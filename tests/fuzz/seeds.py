"""Sound inputs for each fuzz target to start from, made by gander and by its tests' writers.

Each target's C file says what its input holds.
"""

import json
import struct
import subprocess
from collections.abc import Iterator
from pathlib import Path

import gguf
import jinja_cases
import numpy as np
import pictures
import test_grammars
import test_schemas
import test_tool_calls
import tokenizer_files as files
import turns
from models.rwkv6 import Rwkv6
from models.rwkv7 import Rwkv7
from models.vision import Tower
from sentencepiece import sentencepiece_model_pb2

from models import dense_view, pytorch

Inputs = Iterator[bytes]

TINY = Path(__file__).resolve().parents[1] / "tiny.json"
ARCHITECTURES = ["llama", "qwen2", "qwen3", "qwen3moe", "qwen3next", "qwen35", "qwen35moe"]
ARCHITECTURES += ["kimi-linear", "nemotron_h", "nemotron_h_moe", "granite", "granitehybrid"]
ARCHITECTURES += ["deepseek2", "rwkv6", "rwkv7", "arwkv7", "lfm2", "lfm2moe"]
ARCHITECTURES += ["lfm3", "t5"]
REQUESTS = Path(__file__).with_name("requests.json")
PIECES = ["<unk>", "<s>", "</s>", "<0x0A>", "<0xFF>", "▁", "a", "b", "g", "o", "▁a", "ab", "oo"]
PIECE_TYPES = [2, 3, 3, 6, 6, 1, 1, 1, 1, 4, 1, 1, 1]
MERGES = [("a", "b"), ("o", "o"), ("Ġ", "a"), ("Ġa", "b")]
BYTE_TOKENS = [*files.ALPHABET, *map("".join, MERGES)]
WORLD_TOKENS = [*(bytes([byte]) for byte in range(256)), b"ab", "雁".encode(), b"\n\n"]


def joined(*parts: object) -> bytes:
    """Texts as they are and other values as JSON, with a NUL between them."""
    texts = (
        part if isinstance(part, str | bytes) else json.dumps(part, separators=(",", ":"))
        for part in parts
    )
    return b"\0".join(text.encode() if isinstance(text, str) else text for text in texts)


def split_safetensors(path: Path) -> tuple[bytes, bytes]:
    data = path.read_bytes()
    end = 8 + int.from_bytes(data[:8], "little")
    return data[8:end], data[end:]


def with_storage_of_zeros(tensors: dict[str, np.ndarray]) -> bytes:
    storage = pytorch.Storage("F16", b"", 0)
    views = {name: dense_view(values) for name, values in tensors.items()}
    for view in views.values():
        view.storage = storage
    return pytorch.archive_entries(views)["data.pkl"]


class Seeds:
    """A method for each target, which may write in `scratch`."""

    def __init__(self, gander: Path, scratch: Path) -> None:
        self.gander, self.scratch = gander, scratch

    def _run(self, *arguments: object) -> None:
        subprocess.run([self.gander, *map(str, arguments)], check=True, capture_output=True)

    def _dummy(self, architecture: str, suffix: str = ".gguf", kind: str = "f32") -> Path:
        path = self.scratch / f"{architecture}{suffix}"
        self._run("dummy", architecture, "--config", TINY, "--type", kind, "-o", path)
        return path

    def _saved_state(self, architecture: str, n_tokens: int) -> Path:
        path, tokens = self.scratch / "saved.state", ",".join(["7"] * 3)
        options = ["-n", n_tokens, "--ignore-eos", "--context", 16]
        options += ["--context-shift"] if architecture != "t5" else []
        self._run(
            "run", self._dummy(architecture), "--tokens", tokens, *options, "--save-state", path
        )
        return path

    def gguf(self) -> Inputs:
        for index, architecture in enumerate(ARCHITECTURES):
            path = self._dummy(architecture, kind=("f16", "q8_0", "q4_0")[index % 3])
            yield path.read_bytes()[: gguf.GGUFReader(path).data_offset]
        path = self.scratch / "tokenizer.gguf"
        scores = [-float(id) for id in range(len(PIECES))]
        world = ["<s>", *(repr(token)[2:-1] for token in WORLD_TOKENS)]
        merges = [" ".join(merge) for merge in MERGES]
        for keys in (
            {"model": "llama", "tokens": PIECES, "scores": scores, "token_type": PIECE_TYPES},
            {"model": "gpt2", "pre": "qwen2", "tokens": BYTE_TOKENS, "merges": merges},
            {"model": "rwkv", "tokens": world, "eot_token_id": 259},
        ):
            yield files.write_gguf(path, **keys, bos_token_id=1, add_bos_token=True).read_bytes()

    def tower(self) -> Inputs:
        for kind in ("f16", "q8_0"):
            path = Tower(32, width=32, layers=1, table=2).write(self.scratch, "gguf", kind)
            yield path.read_bytes()[: gguf.GGUFReader(path).data_offset]

    def safetensors(self) -> Inputs:
        for architecture in ARCHITECTURES:
            folder = self._dummy(architecture, "", "bf16")
            header, _ = split_safetensors(folder / "model.safetensors")
            yield joined(header, json.loads((folder / "config.json").read_text()))
        yield self._saved_state("llama", 1).read_bytes()

    def pickle(self) -> Inputs:
        for family in (Rwkv6, Rwkv7):
            model = family(vocab=8, width=16, head_size=8, layers=1)
            yield with_storage_of_zeros(model.release("pth").tensors)
        storage = pytorch.Storage("F32", bytes(48), 12)
        transposed = pytorch.View(storage, 1, (2, 3), (1, 2))
        root = {"a": transposed, "b": pytorch.Parameter(transposed)}
        for protocol in (2, 4):
            entries = pytorch.archive_entries(root, protocol)
            yield entries["data.pkl"]
            yield pytorch.write_archive(self.scratch / "model.pth", entries).read_bytes()

    def sentencepiece(self) -> Inputs:
        for plain in (False, True):
            model = sentencepiece_model_pb2.ModelProto()
            for id, (piece, kind) in enumerate(zip(PIECES, PIECE_TYPES, strict=True)):
                if not (plain and kind == 6):
                    model.pieces.add(piece=piece, score=-id, type=kind)
            model.trainer_spec.model_type = model.trainer_spec.BPE
            model.trainer_spec.eos_id = 2
            model.normalizer_spec.name = "identity"
            model.normalizer_spec.add_dummy_prefix = not plain
            model.normalizer_spec.remove_extra_whitespaces = plain
            yield model.SerializeToString()
        model.trainer_spec.model_type = model.trainer_spec.UNIGRAM
        model.normalizer_spec.precompiled_charsmap = next(self.character_map())
        yield model.SerializeToString()

    def character_map(self) -> Inputs:
        """Its one key is the byte 1, which its own bytes hold too."""
        units = [2 << 10, 0, 1 << 31, 1 << 10 | 1 << 8 | 1]
        yield struct.pack("<5I", 4 * len(units), *units) + b"a b\0"

    def tokenizer(self) -> Inputs:
        def bpe(tokens: list[str], merges: object, **more: object) -> dict[str, object]:
            vocab = {token: id for id, token in enumerate(tokens)}
            return {"type": "BPE", "vocab": vocab, "merges": merges, **more}

        for family in ("smollm", "qwen2", "deepseek-v3", "kimi-k2"):
            end = files.added_token(len(BYTE_TOKENS), "<|end|>", special=True, lstrip=True)
            yield joined(
                files.tokenizer_json(
                    bpe(BYTE_TOKENS, MERGES),
                    added_tokens=[end],
                    normalizer={"type": "NFC"},
                    pre_tokenizer={"type": "Sequence", "pretokenizers": files.FAMILIES[family]},
                    decoder=files.byte_level_step(),
                )
            )
        model = bpe(PIECES, ["▁ a", "a b"], unk_token="<unk>", fuse_unk=True, byte_fallback=True)
        prepend = {"type": "Prepend", "prepend": "▁"}
        metaspace = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "first"}
        config = {
            "add_bos_token": True,
            "bos_token": "<s>",
            "legacy": False,
            "added_tokens_decoder": {"13": files.added_token(13, "ab ", normalized=True)},
            "chat_template": [{"name": "default", "template": "x"}],
        }
        sidecars = [config, {"eos_token": {"content": "</s>"}}, {"<x>": 14}, {"eos_token_id": [2]}]
        for sections in (
            {"normalizer": {"type": "Sequence", "normalizers": [prepend, files.replace(" ", "▁")]}},
            {"pre_tokenizer": metaspace, "decoder": metaspace},
        ):
            pieces = files.tokenizer_json(
                model, post_processor=files.template("<s>", 1), **sections
            )
            yield joined(pieces)
            yield joined(pieces, *sidecars, {"bos_token_id": 1}, {"chat_template": "y"})
        named = {"eos_token": "<e>", "additional_special_tokens": ["<a>"]}
        vocab = {token: id for id, token in enumerate(BYTE_TOKENS)}
        merges = "\n".join(["#version: 0.2", *map(" ".join, MERGES)])
        yield joined(vocab, named, {}, {}, {"model_type": "qwen2"}, {}, {}, merges)
        ranked = [*(bytes([byte]) for byte in range(256)), b"ab", b"abc"]
        kimi = named | {"tokenizer_class": "TikTokenTokenizer"}
        yield joined(files.tiktoken_file(ranked).decode(), kimi)
        yield joined(files.tekken_json(24, ranked))
        lines = (f"{id} {token!r} {len(token)}\n" for id, token in enumerate(WORLD_TOKENS, 1))
        yield "".join(lines).encode()
        yield (self._dummy("rwkv7", "") / "tokenizer.json").read_bytes()

    def jinja(self) -> Inputs:
        yield from (f"{{{{ {line} }}}}".encode() for line in jinja_cases.EXPRESSIONS)
        yield from (statement.encode() for statement in jinja_cases.STATEMENTS)
        yield from (turns.tool_template(name, thinks=True).encode() for name in turns.FORMATS)
        yield joined("{{ messages | tojson(indent=2) }}{{ schema }}", jinja_cases.VARIABLES)

    def schema(self) -> Inputs:
        yield from (joined(schema, values[-1]) for schema, values in test_schemas.CASES)

    def gbnf(self) -> Inputs:
        yield from (joined(rules, texts[-1]) for rules, texts, _ in test_grammars.GRAMMARS)

    def regex(self) -> Inputs:
        yield from (joined(pattern, "ab1") for pattern in test_grammars.PATTERNS)

    def tool_calls(self) -> Inputs:
        for index, name in enumerate(turns.FORMATS):
            calls = test_tool_calls.written(name, test_tool_calls.BOTH)
            yield bytes([index, 0]) + f"<think>\nHm.\n</think>\n\nSo:\n{calls} Done.".encode()
            yield bytes([index, 3]) + calls.encode()

    def state(self) -> Inputs:
        saved = ("llama", 1), ("llama", 20), ("qwen35", 20), ("rwkv7", 1), ("t5", 9)
        for architecture, n_tokens in saved:
            header, data = split_safetensors(self._saved_state(architecture, n_tokens))
            fingerprint = json.loads(header)["__metadata__"]["fingerprint"].encode()
            yield joined(header.replace(fingerprint, b"any fingerprint."), data[:16])
        # The hybrid's state again, with an image of 2 by 3 tokens as its first tensor.
        header, _ = split_safetensors(self._saved_state("qwen35", 20))
        tensors = json.loads(header)
        metadata = tensors.pop("__metadata__") | {"fingerprint": "any fingerprint."}
        for tensor in tensors.values():
            tensor["data_offsets"] = [offset + 44 for offset in tensor["data_offsets"]]
        tensors["images"] = {"dtype": "I32", "shape": [1, 11], "data_offsets": [0, 44]}
        tensors["__metadata__"] = metadata | {"turned_back": "3"}
        yield joined(tensors, np.array([1, 2, 3], "<i4").tobytes())
        names = [f"blocks.{layer}.att.time_state" for layer in range(2)]
        entry = {"dtype": "F16", "shape": [2, 16, 16]}
        ranges = ({"data_offsets": [start, start + 1024]} for start in (0, 1024))
        yield joined({name: entry | place for name, place in zip(names, ranges, strict=True)})

    def picture(self) -> Inputs:
        def saved(mode: str, kind: str, **options: object) -> bytes:
            return pictures.saved(pictures.picture(mode, (9, 5)), kind, **options)

        turned = {"exif": pictures.exif(6)}
        frames = {"save_all": True, "append_images": [pictures.picture("RGBA", (9, 5), seed=1)]}
        yield from (saved("RGBA", "PNG", **turned), saved("L", "PNG", transparency=7))
        palette = pictures.chunk(b"PLTE", bytes(range(12))) + pictures.chunk(b"tRNS", b"\7")
        yield pictures.png_of(
            pictures.noise(9, 5, 1) % 4, 2, pictures.PALETTE, True, before=palette
        )
        yield saved("RGB", "JPEG", optimize=True, restart_marker_blocks=1, **turned)
        yield from (saved(mode, "JPEG", progressive=True) for mode in ("L", "CMYK"))
        yield from (saved("RGBA", "WEBP", **turned), saved("RGB", "WEBP", lossless=True))
        yield saved("RGBA", "WEBP", **frames)

    def transcript(self) -> Inputs:
        shown = {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "a"}]}
        call = {"id": "a", "function": {"name": "f", "arguments": "{}"}}
        reply = {"role": "assistant", "content": "", "reasoning_content": "b", "tool_calls": [call]}
        messages = [{"role": "system", "content": "a"}, shown, reply, shown | {"role": "tool"}]
        images = [{"width": 1, "height": 2, "pixels": "AAECAwQF"}] * 2
        yield json.dumps({"gander_chat": 2, "messages": messages, "images": images}).encode()

    def hub_name(self) -> Inputs:
        yield from (b"org/goose@v1:Q8_0", b"https://hf.co/org/goose/blob/main/a%20b.gguf?x#y")

    def ollama(self) -> Inputs:
        layers = [
            {"mediaType": f"application/vnd.ollama.image.{kind}", "digest": "sha256:" + "0" * 64}
            for kind in ("model", "params", "system")
        ]
        yield joined("host:1/user/goose:1b", {"layers": layers}, {"temperature": 0.5, "top_k": 4})
        yield joined("../goose", {"layers": [layers[0] | {"digest": "sha256:../x"}]}, "GGUF")

    def modules(self) -> Inputs:
        paths = {"Transformer": "", "Pooling": "1_Pooling", "Dense": "2_Dense", "Normalize": "3"}
        modules = [{"type": f"sentence_transformers.{k}", "path": v} for k, v in paths.items()]
        prompts = {"prompts": {"query": "Q: "}, "default_prompt_name": "query", "truncate_dim": 1}
        header = {"linear.weight": {"dtype": "F32", "shape": [2, 4], "data_offsets": [0, 32]}}
        for pooling in ({"pooling_mode_lasttoken": True}, {"pooling_mode": ["mean", "max"]}):
            yield joined(modules, pooling, {}, prompts, {"do_lower_case": False}, header)

    def request(self) -> Inputs:
        yield from (joined(*request) for request in json.loads(REQUESTS.read_text()))
        yield joined("POST /v1/states", self._saved_state("qwen35", 1).read_bytes())
