"""`gander dummy`, and every command on what it makes."""

import json
import math

import pytest
import tokenizers
from tokenizer_files import write_json

from models import BOUND, nmse

ARCHITECTURES = [
    *("rwkv7", "arwkv7", "rwkv6", "llama", "qwen2", "qwen3"),
    *("qwen3moe", "qwen3next", "qwen35", "qwen35moe", "qwen4exp", "qwen4", "qwen4moe"),
    *("deepseek2", "kimi-linear"),
    *("nemotron_h", "nemotron_h_moe", "granite", "granitehybrid", "gemma4", "lfm2", "lfm2moe"),
    "lfm3",
]
TOKENS = list(range(3, 300, 13))
TEXT = "Geese \xe9\n\0 fly"
SIZES = {"num_hidden_layers": 1, "hidden_size": 96, "num_attention_heads": 3, "vocab_size": 700}


@pytest.fixture
def dummy(gander, tmp_path):
    def make(architecture, name, *options):
        gander("dummy", architecture, "-o", tmp_path / name, *options)
        return tmp_path / name

    return make


@pytest.mark.parametrize("wrong", [[], ["gpt2"]])
def test_it_lists_the_architectures(gander, wrong):
    assert f"choose {', '.join(ARCHITECTURES)}, t5;" in gander("dummy", *wrong, status=2).stderr


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_a_seed_gives_one_model_in_either_container(gander, dummy, architecture):
    folder, gguf, other = (
        gander.trace(dummy(architecture, name, "--seed", seed), TOKENS, "--precision", "exact")
        for name, seed in (("folder", 7), ("model.gguf", 7), ("other.gguf", 8))
    )
    for name in folder:
        assert nmse(gguf[name], folder[name]) < BOUND, name
    assert nmse(other["logits"], gguf["logits"]) > 1
    assert 0.5 < gguf["logits"].std() < 2


@pytest.mark.parametrize("name", ["folder", "model.gguf"])
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_every_command_works(gander, dummy, tmp_path, architecture, name):
    model, world = dummy(architecture, name), architecture in ("rwkv6", "rwkv7")
    text = tmp_path / "text"
    text.write_text(TEXT * 4)
    chat = {"messages": [{"role": "user", "content": "Hi"}], "add_generation_prompt": True}

    def output(command, *options, **keywords):
        run = gander(command, model, *options, **keywords)
        assert "warning" not in run.stderr
        return run.stdout

    assert json.loads(output("info", "--json"))["architecture"] == architecture
    ids = json.loads(output("tokenize", "-f", text, "--no-bos"))
    assert ids == [byte + world for byte in text.read_bytes()]
    reply = json.loads(output("run", "-f", text, "-n", 5, "--ignore-eos", "--json"))
    assert len(reply["tokens"]) == 5 and all(map(math.isfinite, reply["logprobs"]))
    assert output("template", "-f", write_json(tmp_path / "chat.json", chat)).endswith(
        "User: Hi\n\nAssistant:" if world else "user\nHi<|im_end|>\n<|im_start|>assistant\n"
    )
    assert output("chat", "-n", 4, "--temperature", 0, stdin="Hi\nAgain\n").strip()
    assert json.loads(output("bench", "-p", 4, "-n", 2, "--no-limits", "--json"))["decode_tps"] > 0
    assert 100 < json.loads(output("perplexity", "-f", text, "--json"))["perplexity"] < 3000
    output("trace", "-f", text, "--hook", "*", "-o", tmp_path / "trace.safetensors")
    output("convert", "--type", "q8_0", "-o", tmp_path / "converted.gguf")


def test_the_tokenizers_package_reads_the_vocabulary(dummy):
    tokenizer = tokenizers.Tokenizer.from_file(str(dummy("llama", "m") / "tokenizer.json"))
    if hasattr(tokenizer, "compile"):
        tokenizer = tokenizer.compile()
    assert list(tokenizer.encode(TEXT).ids) == list(TEXT.encode())


def test_threads_change_no_byte(dummy):
    one, three = (dummy("qwen35moe", f"{n}.gguf", "--type", "q4_0", "-t", n) for n in (1, 3))
    assert one.read_bytes() == three.read_bytes()


@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize("name", ["folder", "model.gguf"])
def test_sizes_from_a_config(gander, dummy, tmp_path, name, nested):
    fp8 = {"quantization_config": {"quant_method": "fp8"}}
    config = write_json(
        tmp_path / "sizes.json", fp8 | ({"text_config": SIZES} if nested else SIZES)
    )
    model = dummy("llama", name, "--config", config, "--type", "bf16")
    info = json.loads(gander("info", model, "--json").stdout)
    assert [info[key] for key in ("layers", "width", "vocabulary", "type")] == [1, 96, 700, "BF16"]


def test_a_world_vocabulary_of_the_real_size(gander, dummy, tmp_path):
    config = write_json(tmp_path / "sizes.json", SIZES | {"hidden_size": 64, "vocab_size": 65536})
    run = gander("run", dummy("rwkv7", "folder", "--config", config), "-p", "a", "-n", 3)
    assert "warning" not in run.stderr


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        (SIZES | {"vocab_size": 100}, "vocab_size is 100"),
        ({"hidden_size": 64}, "num_hidden_layers"),
        ([], "holds a list"),
    ],
)
def test_an_unfit_config(gander, tmp_path, config, cause):
    path = write_json(tmp_path / "sizes.json", config)
    line = gander.fails("dummy", "llama", "--config", path, "-o", tmp_path / "out")
    assert cause in line and "sizes.json" in line
    assert list(tmp_path.iterdir()) == [path]


def test_another_architectures_config(gander, tmp_path):
    path = write_json(tmp_path / "sizes.json", SIZES | {"model_type": "qwen2"})
    run = gander("dummy", "llama", "--config", path, "-o", tmp_path / "out", status=2)
    assert '"qwen2"' in run.stderr


def test_a_folder_holds_no_blocks(gander, tmp_path):
    run = gander("dummy", "llama", "--type", "q4_0", "-o", tmp_path / "out", status=2)
    assert ".gguf" in run.stderr


def test_only_a_dummy_is_replaced(gander, dummy):
    folder = dummy("llama", "folder")
    assert "rwkv7" in gander("info", dummy("rwkv7", "folder")).stdout
    (folder / "notes.txt").touch()
    assert "notes.txt" in gander.fails("dummy", "llama", "-o", folder)
    (folder / "notes.txt").unlink()
    write_json(folder / "config.json", {"model_type": "rwkv7"})
    before = {path: path.read_bytes() for path in folder.iterdir()}
    assert "no part of a dummy" in gander.fails("dummy", "llama", "-o", folder)
    assert before == {path: path.read_bytes() for path in folder.iterdir()}
