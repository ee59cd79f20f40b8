"""Where a reply ends, in a folder and in the GGUF that `convert` makes of it."""

import json
from pathlib import Path

import numpy as np
import pytest
from conftest import TINY
from safetensors.numpy import load_file, save_file
from serving import Server

END_OF_TEXT, TURN_START, TURN_END = 256, 257, 258
QUESTION = [{"role": "user", "content": "Go"}]


def patch(path: Path, **changes: object) -> None:
    path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | changes))


def closing_with(text: str) -> str:
    return "{% for m in messages %}{{ m.content }}" + text + "{% endfor %}"


@pytest.fixture
def folder(gander, tmp_path) -> Path:
    """A model whose logits are all 0, and whose only EOS is <|endoftext|>."""
    gander("dummy", "llama", "--config", TINY, "-o", path := tmp_path / "model")
    tensors = load_file(path / "model.safetensors")
    tensors["model.norm.weight"] = np.zeros_like(tensors["model.norm.weight"])
    save_file(tensors, path / "model.safetensors")
    patch(path / "config.json", eos_token_id=END_OF_TEXT)
    patch(path / "tokenizer_config.json", eos_token="<|endoftext|>")
    return path


def convert(gander, folder: Path) -> Path:
    gander("convert", folder, "--type", "f32", "-o", out := folder.with_suffix(".gguf"))
    return out


def saying(tokens: list[int]) -> dict:
    """The fields that make a flat model say these tokens, which all differ."""
    bias = {str(token): 50 - i / 20 for i, token in enumerate(tokens)}
    return {"presence_penalty": 2, "logit_bias": bias, "max_tokens": len(tokens)}


def ends_among(gander, model: Path, tokens: list[int]) -> list[int]:
    with Server(gander, model, "--threads", 1) as server:
        replies = [server.complete([1], **saying([token, 1]))["choices"][0] for token in tokens]
    return [t for t, reply in zip(tokens, replies, strict=True) if reply["finish_reason"] == "stop"]


def reply(gander, model: Path, tokens: list[int], *options: object) -> tuple[str, str]:
    with Server(gander, model, "--threads", 1, *options) as server:
        choice = server.chat(QUESTION, **saying(tokens))["choices"][0]
    return choice["message"]["content"], choice["finish_reason"]


@pytest.mark.parametrize(
    ("closing", "said"),
    [
        ("<|im_end|>\n", [TURN_END]),
        ("\n<|im_start|>user\n", [TURN_START]),
        ("<|x_y>\n<z>", list(b"<|x_y>")),
        ("\n# User: ", list(b"\n# User:")),
    ],
)
def test_the_template_ends_a_turn(gander, folder, closing, said):
    patch(folder / "tokenizer_config.json", chat_template=closing_with(closing))
    for model in (folder, convert(gander, folder)):
        assert reply(gander, model, [*b"ab", *said, *b"cd"]) == ("ab", "stop")


def test_so_does_a_template_that_the_user_gives(gander, folder, tmp_path):
    (mine := tmp_path / "mine.jinja").write_text(closing_with("<|im_start|>"))
    said = [*b"ab", TURN_START, *b"cd"]
    assert reply(gander, folder, said) == ("abcd", "length")
    assert reply(gander, folder, said, "--chat-template", mine) == ("ab", "stop")


def test_mere_punctuation_ends_no_turn(gander, folder):
    patch(folder / "tokenizer_config.json", chat_template=closing_with(".\n"))
    assert reply(gander, folder, list(b"a.\nb")) == ("a.\nb", "length")


def test_every_listed_end_and_no_other(gander, folder):
    """The 35 is a library's default, and <|im_end|> is what a GGUF would guess to be an end."""
    patch(folder / "tokenizer_config.json", chat_template=None)
    patch(folder / "config.json", eos_token_id=35)
    patch(folder / "generation_config.json", eos_token_id=(ends := [*range(40, 60), END_OF_TEXT]))
    for model in (folder, convert(gander, folder)):
        assert ends_among(gander, model, [35, *ends, TURN_END]) == ends


def test_the_models_own_stop_strings(gander, folder):
    patch(folder / "generation_config.json", stop_strings=["", "cd"])
    for model in (folder, convert(gander, folder)):
        assert reply(gander, model, list(b"abcde")) == ("ab", "stop")


def test_suppressed_tokens_are_never_generated(gander, folder):
    """Ties go to the lowest id that is left. The model has no token 99999."""
    patch(folder / "generation_config.json", suppress_tokens=[1, 99999, 0])
    for model in (folder, convert(gander, folder)):
        run = gander("run", model, "--tokens", "1", "-n", 2, "--temperature", 0, "--json")
        assert json.loads(run.stdout)["text"] == "\x02\x02"


def test_the_ends_of_a_model_without_a_tokenizer(gander, folder):
    (folder / "tokenizer.json").unlink()
    patch(folder / "generation_config.json", eos_token_id=[7, 0])  # Ties go to id 0.
    for model in (folder, convert(gander, folder)):
        run = gander("run", model, "--tokens", "1", "-n", 3, "--temperature", 0, "--json")
        assert json.loads(run.stdout)["finish"] == "eos"


def test_a_template_sees_the_same_tokens_and_tools(gander, folder, tmp_path):
    names = "[{{ bos_token }}|{{ eos_token }}|{{ pad_token }}]"
    patch(folder / "tokenizer_config.json", chat_template=names, bos_token=None, pad_token="pad")
    (folder / "additional_chat_templates").mkdir()
    (folder / "additional_chat_templates" / "tool_use.jinja").write_text("tools")
    patch(plain := tmp_path / "plain.json", messages=QUESTION)
    patch(tools := tmp_path / "tools.json", messages=QUESTION, tools=[{"name": "f"}])
    for model in (folder, convert(gander, folder)):
        assert gander("template", model, "-f", plain).stdout == "[|<|endoftext|>|pad]"
        assert gander("template", model, "-f", tools).stdout == "tools"
