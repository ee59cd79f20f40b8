"""Small embedding models, written as sentence-transformers publishes them, and run in NumPy."""

import json
import subprocess
import tempfile
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from models.decoder import Decoder
from safetensors.numpy import save_file

from models import Qwen3

PACKAGE = "sentence_transformers.models."
FLAGS = {"last": "lasttoken", "mean": "mean_tokens", "cls": "cls_token", "max": "max_tokens"}
PROMPTS = {"query": "Find a goose.\nQuery:", "document": ""}
END = "<|endoftext|>"


def hidden_states(model: Decoder, tokens: list[int]) -> np.ndarray:
    """The final norm's output, [tokens, width]."""
    last = model.forward(tokens)[f"blocks.{model.layers - 1}.hook_resid_post"]
    return model._norm(last, model._wide(""), "model.norm")


def write_json(path: Path, value: object) -> None:
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(value))


def amend(path: Path, **members: object) -> None:
    write_json(path, (json.loads(path.read_text()) if path.exists() else {}) | members)


def byte_tokenizer(program: Path) -> dict:
    """A dummy's tokenizer.json, whose ids are bytes."""
    with tempfile.TemporaryDirectory() as folder:
        dummy = Path(folder) / "dummy"
        subprocess.run([program, "dummy", "qwen3", "-o", dummy], check=True, capture_output=True)
        return json.loads((dummy / "tokenizer.json").read_text())


@dataclass
class Embedder:
    model: Decoder = field(default_factory=Qwen3)
    pooling: str = "last"
    dense: tuple[tuple[int, str], ...] = ()  # Each Dense module's outputs and activation.
    normalizes: bool = True
    end: int = -1  # The id that the tokenizer appends, once it is written.

    def _layers(self) -> list[tuple[dict[str, np.ndarray], str]]:
        random, width, layers = np.random.RandomState(1), self.model.width, []
        for outputs, activation in self.dense:
            tensors = {"linear.weight": random.normal(0, width**-0.5, (outputs, width))}
            if activation == "Tanh":
                tensors["linear.bias"] = random.normal(0, 0.3, outputs)
            layers.append(({k: v.astype(np.float32) for k, v in tensors.items()}, activation))
            width = outputs
        return layers

    def tokens(self, text: str) -> list[int]:
        return [*text.encode(), self.end]

    def embed(self, given: str | list[int], dimensions: int | None = None, skip=0) -> np.ndarray:
        tokens = self.tokens(given) if isinstance(given, str) else given
        rows = hidden_states(self.model, tokens)[skip:]
        x = {"last": rows[-1], "mean": rows.mean(0), "cls": rows[0]}[self.pooling]
        for tensors, activation in self._layers():
            x = tensors["linear.weight"] @ x + tensors.get("linear.bias", 0)
            x = np.tanh(x) if activation == "Tanh" else x
        x = x[:dimensions]
        return x / np.linalg.norm(x) if self.normalizes else x

    def write(self, folder: Path, program: Path) -> Path:
        """The weights lack "model." and a head. As in Qwen3-Embedding, the tokenizer appends an end
        token that is not its `eos_token`."""
        release = self.model.release("hf")
        release.tensors.pop("lm_head.weight", None)
        release.tensors = {name.removeprefix("model."): v for name, v in release.tensors.items()}
        tokenizer = byte_tokenizer(program)
        self.end = next(t["id"] for t in tokenizer["added_tokens"] if t["content"] == END)
        release.settings["eos_token_id"] = self.end
        release.write(folder)
        single = [
            {"Sequence": {"id": "A", "type_id": 0}},
            {"SpecialToken": {"id": END, "type_id": 0}},
        ]
        tokenizer["post_processor"] = {
            "type": "TemplateProcessing",
            "single": single,
            "pair": single,
            "special_tokens": {END: {"id": END, "ids": [self.end], "tokens": [END]}},
        }
        write_json(folder / "tokenizer.json", tokenizer)
        write_json(folder / "tokenizer_config.json", {"eos_token": "<|im_end|>"})
        self._write_modules(folder)
        return folder

    def _write_modules(self, folder: Path) -> None:
        flags = {f"pooling_mode_{flag}": name == self.pooling for name, flag in FLAGS.items()}
        write_json(folder / "1_Pooling" / "config.json", flags)
        kinds = ["Transformer", "Pooling"]
        for tensors, activation in self._layers():
            module = folder / f"{len(kinds)}_Dense"
            config = {"activation_function": f"torch.nn.modules.activation.{activation}"}
            write_json(module / "config.json", config)
            save_file(tensors, module / "model.safetensors")
            kinds.append("Dense")
        kinds += ["Normalize"] * self.normalizes
        modules = [
            {"idx": i, "path": f"{i}_{kind}" if i else "", "type": PACKAGE + kind}
            for i, kind in enumerate(kinds)
        ]
        write_json(folder / "modules.json", modules)
        settings = {"prompts": PROMPTS, "default_prompt_name": None}
        write_json(folder / "config_sentence_transformers.json", settings)
