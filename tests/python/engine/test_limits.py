"""An input just past a limit of docs/limits.md is refused, with little memory and CPU time.

Without its limit, most of these would pass a cap, and end in "out of memory" or a signal.
"""

import json
import os
import resource
import struct
import subprocess

import pytest
import tokenizer_files as files
from conftest import TINY
from serving import Server
from turns import says, tool

from models import pytorch

MIB, GIB = 1 << 20, 1 << 30
STRING, LIST = 8, 9  # GGUF's types. Type 0 is a byte.

pytestmark = pytest.mark.skipif(
    "GANDER_SANITIZED" in os.environ, reason="sanitizers use memory and time of their own"
)


def cap(mib=192, seconds=5):
    def apply():
        resource.setrlimit(resource.RLIMIT_DATA, (mib * MIB, mib * MIB))
        resource.setrlimit(resource.RLIMIT_CPU, (seconds, seconds))

    return apply


@pytest.fixture
def refusal(gander):
    return lambda *arguments, **caps: gander.fails(*arguments, preexec_fn=cap(**caps))


@pytest.fixture
def write(tmp_path):
    """Zeros, which take no space, follow the content up to `size` bytes."""

    def write(name, content, size=0):
        if not isinstance(content, str | bytes):
            content = json.dumps(content)
        data = content.encode() if isinstance(content, str) else content
        (tmp_path / name).write_bytes(data)
        os.truncate(tmp_path / name, max(size, len(data)))
        return tmp_path / name

    return write


@pytest.fixture(scope="module")
def model(gander, tmp_path_factory):
    path = tmp_path_factory.mktemp("limits") / "model.gguf"
    gander("dummy", "llama", "--config", TINY, "-o", path)
    return path, "--device", "cpu", "--threads", 1


@pytest.fixture
def folder(gander, tmp_path):
    gander("dummy", "llama", "--config", TINY, "-o", tmp_path)
    return tmp_path


def cases(table):
    """Each key is the words to expect. Each value makes its input, since some are large."""
    return pytest.mark.parametrize(("words", "make"), table.items(), ids=list(table))


def repeated(item, count):
    return '{"a":[' + ",".join([item] * count) + "]}"


# Model files


def gguf(n_tensors, n_settings, rest=b""):
    return b"GGUF" + struct.pack("<IQQ", 3, n_tensors, n_settings) + rest


def key(name, *rest):
    return struct.pack("<Q", len(name)) + name + b"".join(rest)


def list_of(kind, count):
    return struct.pack("<IQ", kind, count)


@cases(
    {
        "1048576 tensors": lambda: gguf(2**20 + 1, 0),
        "262144 settings": lambda: gguf(0, 2**18 + 1),
        "256 MiB": lambda: gguf(0, 1, key(b"a", struct.pack("<IQ", STRING, 256 * MIB))),
        "16777216 items": lambda: gguf(0, 1, key(b"a", b"\x09\0\0\0", list_of(0, 2**24 + 1))),
        "4 levels": lambda: gguf(0, 1, key(b"a", b"\x09\0\0\0", list_of(LIST, 1) * 4)),
        "1024 bytes": lambda: gguf(0, 1, key(b"a" * 1025)),
        "dimensions": lambda: gguf(1, 0, key(b"a", struct.pack("<I", 9))),
    }
)
def test_gguf(refusal, write, words, make):
    assert words in refusal("info", write("model.gguf", make(), GIB))


def test_a_safetensors_header(refusal, write):
    path = write("model.safetensors", struct.pack("<Q", 10**8 + 1) + b'{"', GIB)
    assert "allows 100000000" in refusal("info", path)


def test_the_entries_of_an_archive(refusal, write):
    path, count = write("model.pth", b"PK\3\4", 64 * MIB), 2**20 + 1
    with path.open("ab") as archive:
        archive.write(b"PK\6\6" + bytes(28) + struct.pack("<QQQ", count, 0, 0))
        archive.write(b"PK\6\7" + struct.pack("<IQI", 0, 64 * MIB, 1) + b"PK\5\6" + bytes(18))
    assert "1048576 entries" in refusal("info", path)


def views(count, shape, strides):
    storage = pytorch.Storage("F32", bytes(MIB), MIB // 4)
    return pytorch.archive_entries(
        {str(i): pytorch.View(storage, 0, shape, strides) for i in range(count)}
    )


def one_name_for_all():
    """Memo 1 is the name, and the last memo its tensor."""
    storage = pytorch.Storage("F32", bytes(4), 1)
    entries = pytorch.archive_entries({"a" * 1000: pytorch.View(storage, 0, (1,), (1,))})
    pickle = entries["data.pkl"]
    return entries | {"data.pkl": pickle[:-1] + (b"h\1h" + pickle[-3:-1]) * 300_000 + b"."}


@cases(
    {
        "up to 8388608": lambda: {"data.pkl": b"\x80\2" + b"N" * 8 * MIB},
        "tensor 0 is a view that expands": lambda: views(1, (GIB,), (0,)),
        "tensor 4 is a view that expands": lambda: views(999, (MIB // 4,), (1,)),
        "repeats the names": one_name_for_all,
    }
)
def test_pytorch(refusal, tmp_path, words, make):
    assert words in refusal("info", pytorch.write_archive(tmp_path / "model.pth", make()))


@cases(
    {
        "up to 4096": lambda: {"num_hidden_layers": 4097},
        "17 of a draft head": lambda: {"num_nextn_predict_layers": 17},
        "262144 settings": lambda: dict.fromkeys(range(2**18), 0),
    }
)
def test_settings(refusal, write, folder, words, make):
    write("config.json", json.loads((folder / "config.json").read_text()) | make())
    assert words in refusal("info", folder)


def test_a_recurrent_state(gander, refusal, write, tmp_path):
    heads = {"linear_key_head_dim": 2**14 + 16, "linear_value_head_dim": 2**14}
    sizes = write("sizes.json", json.loads(TINY.read_text()) | heads)
    gander("dummy", "qwen35", "--config", sizes, "--type", "f16", "-o", tmp_path / "model")
    assert "allows 2048" in refusal("run", tmp_path / "model", "--tokens", 1, "--threads", 1)


def test_a_state_file(refusal, write, model):
    path = write("a.state", struct.pack("<Q", MIB + 1) + b'{"', GIB)
    assert "claims 1048577 bytes" in refusal("run", *model, "--load-state", path)


# JSON and other texts

JSON_BOMBS = {
    "262144 objects": lambda: repeated("{}", 2**18),
    "16777216 values": lambda: repeated("0", 2**24),
    "property name expected": lambda: "{'\"':" + repeated("{}", 2**18) + "}",
    "nesting too deep": lambda: '{"a":' * 65,
}


@cases(JSON_BOMBS)
def test_json(refusal, write, folder, words, make):
    path = write("config.json", make())
    header = write("b.safetensors", struct.pack("<Q", path.stat().st_size) + path.read_bytes())
    assert words in refusal("info", folder / "model.safetensors")
    assert words in refusal("info", header)
    assert words in refusal("template", "rwkv-world", "-f", path)
    assert words in refusal("tokenize", path.rename(folder / "tokenizer.json"), "-p", "a")


@pytest.mark.parametrize(
    "name", ["config.json", "tokenizer.json", "tokenizer_config.json", "chat_template.jinja"]
)
def test_a_text_beside_a_model(refusal, write, folder, name):
    write(name, "{", 256 * MIB + 1)
    line = refusal("run", folder, "-p", "a", "--threads", 1)
    assert name in line and "256 MiB" in line


def test_a_prompt_that_never_ends(refusal, model):
    assert "256 MiB" in refusal("run", *model, "-f", "/dev/zero", mib=320)


def test_a_prompt_beyond_the_context(refusal, write, model):
    assert "context of 4096" in refusal("run", *model, "-f", write("prompt", "a " * MIB))


def test_a_message_that_never_ends(gander, model):
    with open("/dev/zero") as zeros:
        command = [gander.path, "chat", *map(str, model)]
        run = subprocess.run(command, stdin=zeros, capture_output=True, preexec_fn=cap(320))
    assert run.returncode == 1 and b"64 MiB" in run.stderr


@cases(
    {
        "64 MiB": lambda: '"' + "a" * 64 * MIB,
        "262144 opening brackets": lambda: repeated("{}", 2**18),
        "4194304 commas": lambda: repeated("0", 2**22 + 2),
        "nesting too deep": lambda: "[" * 33,
    }
)
def test_a_line_of_a_batch(refusal, write, model, words, make):
    assert words in refusal("run", *model, "--batch", write("prompts.jsonl", make()))


# Tokenizers, templates and schemas


def tokenizer(vocab=None, **sections):
    model = {"type": "BPE", "vocab": vocab or {"a": 0}, "merges": []}
    return files.tokenizer_json(model, **sections)


def normalised_by(steps):
    return tokenizer(normalizer={"type": "Sequence", "normalizers": steps})


def framed_by(count):
    frame = files.template("a", 0)
    frame["single"] = frame["single"][:1] * count
    frame["special_tokens"]["a"]["ids"] *= count
    return tokenizer(post_processor=frame)


@cases(
    {
        "0 to 4194303": lambda: tokenizer({"a": 2**22}),
        "too long": lambda: tokenizer({"a" * 65537: 0}),
        "16 steps": lambda: normalised_by([{"type": "NFC"}] * 17),
        "32 times": lambda: normalised_by([files.replace("a", "aaaa")] * 16),
        "1024 tokens": lambda: framed_by(10_000),
        "backtracks": lambda: tokenizer(pre_tokenizer=files.split("(a|a?)+(?<!a)")),
    }
)
def test_a_tokenizer(refusal, write, words, make):
    assert words in refusal("tokenize", write("tokenizer.json", make()), "-p", "a" * 60)


EACH = "{% for i in range(99999) %}"


@cases(
    {
        "too long": lambda: "a" * (MIB + 1),
        "more than 200": lambda: "{{ " + "(" * 201 + " }}",
        "more than 1000": lambda: "{% macro m() %}{{ m() }}{% endmacro %}{{ m() }}",
        "20000000 steps": lambda: (
            "{% set r = range(9999) %}" + "{% for i in r %}" * 2 + "{% endfor %}" * 2
        ),
        "16777216 bytes": lambda: EACH + "a" * 200 + "{% endfor %}",
        "needs more than": lambda: "{% set a = [1] %}" + "{% set a = a + a %}" * 64,
        "100000": lambda: "{{ range(100001) }}",
    }
)
def test_a_template(refusal, write, words, make):
    arguments = [write("chat.jinja", make()), "-f", write("variables.json", {})]
    assert words in refusal("template", *arguments, mib=320)


@cases(
    {
        "4 MiB": lambda: {"title": "a" * 4 * MIB},
        "128 schemas": lambda: {"allOf": [{"minimum": i} for i in range(129)]},
        "no value": lambda: {"type": "string", "minLength": 32 << 10},
        "16 KiB": lambda: {"pattern": "a" * (16 * 1024 + 1)},
        "deep": lambda: {"pattern": "(" * 33 + ")" * 33},
        "combinations": lambda: {"allOf": [{"anyOf": [{"minimum": 1}, {"maximum": 9}]}] * 30},
    }
)
def test_a_schema(refusal, write, model, words, make):
    assert words in refusal("run", *model, "-p", "a", "--json-schema", write("schema", make()))


# Requests


@pytest.fixture(scope="module")
def capped_server(gander, model):
    """Its caps are for all of the requests together."""
    with Server(gander, *model, preexec_fn=cap(320, 15)) as server:
        yield server


def chat(**fields):
    return json.dumps({"messages": [says("user", "a")], **fields})


@cases(
    {
        "--max-body": lambda: " " * 33 * MIB,
        "262144 lists": lambda: repeated("{}", 2**18),
        "4194304 values": lambda: repeated("0", 2**22 + 2),
        "nesting too deep": lambda: '{"a":' * 65,
        "at most 100000": lambda: chat(messages=[says("user", "")] * 100_001),
        "at most 4096": lambda: chat(tools=[tool()] * 4097),
        "a short name": lambda: chat(tools=[tool("f" * 1025)]),
        "256": lambda: chat(stop=["a"] * 257),
        "4096": lambda: chat(stop="a" * 4097),
        "128": lambda: chat(n=129),
        "64": lambda: chat(logprobs=True, top_logprobs=65),
        "context": lambda: chat(messages=[says("user", "a " * MIB)]),
    }
)
def test_a_request(capped_server, words, make):
    response = capped_server.request("POST", "/v1/chat/completions", make().encode())
    assert response.status in (400, 413) and words in response.json()["error"]["message"]
    capped_server.get("/health")


def test_the_headers_of_a_request(capped_server):
    assert capped_server.request("GET", "/health", headers={"A": "a" * 60_000}).status == 200
    assert capped_server.request("GET", "/health", headers={"A": "a" * 66_000}).status in (400, 413)
