"""The vision tower of Qwen3.5 and its successors, and a text model that sees through it."""

import copy
import json
import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from .decoder import linear
from .model import Model, softmax
from .qwen35 import Qwen35
from .release import Release, Tensors, gguf_settings, rename
from .rope import Rope

GGUF_NAMES = (
    (r"^blocks\.", "v.blk."),
    (r"\.norm([12])", r".ln\1"),
    (r"attn\.qkv", "attn_qkv"),
    (r"attn\.proj", "attn_out"),
    (r"mlp\.linear_fc1", "ffn_up"),
    (r"mlp\.linear_fc2", "ffn_down"),
    (r"^merger\.norm", "v.post_ln"),
    (r"^merger\.linear_fc1", "mm.0"),
    (r"^merger\.linear_fc2", "mm.2"),
    (r"^pos_embed", "v.position_embd"),
    (r"^patch_embed\.proj", "v.patch_embd"),
)
MARKERS = ("<|vision_start|>", "<|image_pad|>", "<|vision_end|>")


def layer_norm(x: np.ndarray, w: Tensors, name: str) -> np.ndarray:
    normed = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-6)
    return normed * w[f"{name}.weight"] + w[f"{name}.bias"]


def stretched(count: int, side: int) -> np.ndarray:
    """The matrix that interpolates `count` places from `side`, with the ends aligned."""
    places = np.linspace(0, side - 1, count)
    return np.maximum(1 - np.abs(places[:, None] - np.arange(side)), 0)


class Tower(Model):
    """It takes pixels whose sides are whole tokens already."""

    LAYOUTS = ("gguf",)
    MEAN, DEVIATION = (0.5, 0.25, 0.375), (0.5, 0.75, 0.25)

    def __init__(
        self,
        out_width: int = 64,
        seed: int = 0,
        width: int = 96,
        heads: int = 4,
        layers: int = 3,
        ffn: int = 80,
        patch: int = 4,
        table: int = 5,
    ) -> None:
        super().__init__(seed)
        self.out_width, self.width, self.heads, self.layers = out_width, width, heads, layers
        self.ffn, self.patch, self.table = ffn, patch, table
        self._draw("patch_embed.proj.weight", width, 3, 2, patch, patch, spread=0.4 / patch)
        self._draw("patch_embed.proj.bias", width, spread=0.25)
        self._draw("pos_embed.weight", table * table, width, spread=0.5)
        for block in (f"blocks.{layer}" for layer in range(layers)):
            self._draw_norm(f"{block}.norm1")
            self._draw_linear(f"{block}.attn.qkv", 3 * width, width, 1.5)
            self._draw_linear(f"{block}.attn.proj", width, width)
            self._draw_norm(f"{block}.norm2")
            self._draw_linear(f"{block}.mlp.linear_fc1", ffn, width)
            self._draw_linear(f"{block}.mlp.linear_fc2", width, ffn)
        self._draw_norm("merger.norm")
        self._draw_linear("merger.linear_fc1", 4 * width, 4 * width)
        self._draw_linear("merger.linear_fc2", out_width, 4 * width, 0.4)

    def _draw_norm(self, name: str) -> None:
        self._draw(f"{name}.weight", self.width, mean=1, spread=0.25)
        self._draw(f"{name}.bias", self.width, spread=0.25)

    def _draw_linear(self, name: str, n_out: int, n_in: int, gain: float = 1) -> None:
        self._draw(f"{name}.weight", n_out, n_in, spread=gain * n_in**-0.5)
        self._draw(f"{name}.bias", n_out, spread=0.25 * gain)

    def _is_quantised(self, name: str) -> bool:
        return "embed" not in name

    def _attend(self, x: np.ndarray, w: Tensors, turns: np.ndarray) -> tuple[np.ndarray, ...]:
        q, k, v = linear(x, w, "attn.qkv").reshape(len(x), 3, self.heads, -1).swapaxes(0, 1)
        half = q.shape[-1] // 2
        q, k = ((z[..., :half] + 1j * z[..., half:]) * turns[:, None] for z in (q, k))
        pattern = softmax(np.einsum("thc,shc->hts", q, k.conj()).real / (2 * half) ** 0.5)
        mixed = np.einsum("hts,shc->thc", pattern, v).reshape(len(x), -1)
        return linear(mixed, w, "attn.proj"), pattern

    def forward(self, pixels: np.ndarray) -> Tensors:
        """`pixels` are uint8, [height, width, 3]."""
        outer, side, values = self._wide(""), self.patch, {}
        rows, columns = pixels.shape[0] // side, pixels.shape[1] // side
        grid = np.arange(rows * columns).reshape(rows // 2, 2, columns // 2, 2)
        y, x = np.divmod(grid.swapaxes(1, 2).ravel(), columns)
        patches = (pixels / 255 - self.MEAN) / self.DEVIATION
        patches = patches.reshape(rows, side, columns, side, 3)[y, :, x]
        h = np.einsum("nyxc,ectyx->ne", patches, outer["patch_embed.proj.weight"])
        table = outer["pos_embed.weight"].reshape(self.table, self.table, -1)
        down, across = stretched(rows, self.table)[y], stretched(columns, self.table)[x]
        h = h + outer["patch_embed.proj.bias"] + np.einsum("ni,nj,ije->ne", down, across, table)
        quarter = self.width // self.heads // 4
        frequencies = 10000 ** (-np.arange(quarter) / quarter)
        turns = np.exp(1j * np.hstack([np.outer(y, frequencies), np.outer(x, frequencies)]))
        for layer in range(self.layers):
            w, name = self._wide(f"blocks.{layer}."), f"visual.blocks.{layer}"
            mixed, pattern = self._attend(layer_norm(h, w, "norm1"), w, turns)
            h = h + mixed
            u = linear(layer_norm(h, w, "norm2"), w, "mlp.linear_fc1")
            u = u / 2 * (1 + np.tanh((2 / np.pi) ** 0.5 * (u + 0.044715 * u**3)))
            h = h + linear(u, w, "mlp.linear_fc2")
            values |= {f"{name}.attn.hook_pattern": pattern, f"{name}.hook_resid_post": h}
        joined = layer_norm(h, outer, "merger.norm").reshape(-1, 4 * self.width)
        u = linear(joined, outer, "merger.linear_fc1")
        u = u / 2 * (1 + np.vectorize(math.erf)(u / 2**0.5))
        return values | {"embeddings": linear(u, outer, "merger.linear_fc2")}

    def config(self) -> dict:
        return {
            "depth": self.layers,
            "hidden_size": self.width,
            "intermediate_size": self.ffn,
            "num_heads": self.heads,
            "out_hidden_size": self.out_width,
            "patch_size": self.patch,
            "spatial_merge_size": 2,
            "temporal_patch_size": 2,
            "num_position_embeddings": self.table**2,
            "hidden_act": "gelu_pytorch_tanh",
            "deepstack_visual_indexes": [],
        }

    def processor_config(self) -> dict:
        return {
            "size": {"shortest_edge": (2 * self.patch) ** 2, "longest_edge": 1 << 24},
            "image_mean": self.MEAN,
            "image_std": self.DEVIATION,
        }

    def _gguf(self) -> Release:
        tensors = rename(self.weights, *GGUF_NAMES)
        frames = tensors.pop("v.patch_embd.weight")
        tensors |= {
            "v.patch_embd.weight": frames[:, :, 0],
            "v.patch_embd.weight.1": frames[:, :, 1],
        }
        keys = {
            "projector_type": "qwen3vl_merger",
            "vision.block_count": self.layers,
            "vision.embedding_length": self.width,
            "vision.feed_forward_length": self.ffn,
            "vision.attention.head_count": self.heads,
            "vision.attention.layer_norm_epsilon": 1e-6,
            "vision.projection_dim": self.out_width,
            "vision.patch_size": self.patch,
            "vision.spatial_merge_size": 2,
            "vision.image_size": self.patch * self.table,
            "vision.image_min_pixels": (2 * self.patch) ** 2,
            "vision.image_mean": list(self.MEAN),
            "vision.image_std": list(self.DEVIATION),
            "vision.is_deepstack_layers": [False] * self.layers,
        }
        settings = gguf_settings("clip", keys) | {"general.type": "mmproj"}
        return Release("mmproj-F16.gguf", tensors, settings)


@dataclass
class PlacedRope(Rope):
    """`positions` are [token, (time, height, width)]."""

    positions: np.ndarray | None = None
    sections: Sequence[int] = ()

    def _positions(self, count: int) -> np.ndarray:
        pairs = np.arange(self.size // 2)
        axes = np.where(pairs < 3 * np.array(self.sections)[pairs % 3], pairs % 3, 0)
        return self.positions[:count, None, axes]


@dataclass
class Prompt:
    """A prompt whose image tokens have been repeated."""

    tokens: list[int]
    rows: np.ndarray  # Each token's embedding.
    positions: np.ndarray


class Seeing:
    """The three markers are the last tokens of the text model's vocabulary."""

    def __init__(self, text: Qwen35 | None = None, tower: Tower | None = None) -> None:
        self.text = text or Qwen35(rotary_share=0.5, rope_theta=50.0)
        self.tower = tower or Tower(self.text.width)
        self.start, self.image, self.end = range(self.text.vocab - 3, self.text.vocab)
        pairs = self.text.rope.size // 2
        self.sections = [pairs - pairs // 3 - 1, pairs // 3, 1]  # Not the default.

    def tokens(self, *lengths: int) -> list[int]:
        """Runs of text of these lengths, with an image between each two."""
        runs = [[token % self.start for token in self.text.tokens(n)] for n in lengths]
        return runs[0] + [t for run in runs[1:] for t in (self.start, self.image, self.end, *run)]

    def expand(self, tokens: Sequence[int], images: Sequence[np.ndarray]) -> Prompt:
        table, left = self.text.weights["model.embed_tokens.weight"], list(images)
        ids, rows, positions, count = [], [], [], 0
        for token in tokens:
            grid, embeddings = np.ones(2, int), table[token : token + 1]
            if token == self.image:
                pixels = left.pop(0)
                grid = np.array(pixels.shape[:2]) // (2 * self.tower.patch)
                embeddings = self.tower.forward(pixels)["embeddings"]
            ids += [token] * len(embeddings)
            rows += list(embeddings)
            positions += [(count, count + i, count + j) for i, j in np.ndindex(*grid)]
            count += grid.max()
        return Prompt(ids, np.array(rows, np.float64), np.array(positions))

    def forward(self, prompt: Prompt) -> Tensors:
        text = copy.copy(self.text)
        text.rope = PlacedRope(
            **vars(text.rope), positions=prompt.positions, sections=self.sections
        )
        text._embed = lambda _: prompt.rows
        return text.forward(prompt.tokens)

    def _write_folder(self, folder: Path, dtype: str) -> Path:
        release = self.text.release("hf-multimodal")
        release.tensors = {n: v for n, v in release.tensors.items() if "visual" not in n}
        release.tensors = {n: v for n, v in release.tensors.items() if not n.startswith("mtp.")}
        release.tensors |= rename(self.tower.weights, ("^", "model.visual."))
        release.settings["text_config"]["rope_parameters"]["mrope_section"] = self.sections
        release.settings |= {
            "vision_config": self.tower.config(),
            "vision_start_token_id": self.start,
            "image_token_id": self.image,
            "vision_end_token_id": self.end,
        }
        release.write(folder, dtype)
        (folder / "preprocessor_config.json").write_text(json.dumps(self.tower.processor_config()))
        return folder

    def write(self, folder: Path, layout: str = "hf", dtype: str = "f32") -> Path:
        """The layout is "hf", or "gguf" with an mmproj file beside it. Neither has a tokenizer."""
        if layout == "hf":
            return self._write_folder(folder, dtype)
        release = self.text.release("gguf")
        release.settings |= {
            f"{self.text.GGUF_ARCHITECTURE}.rope.dimension_sections": [*self.sections, 0],
            "tokenizer.ggml.tokens": [*map(str, range(self.start)), *MARKERS],
        }
        self.tower.write(folder, "gguf", dtype)
        return release.write(folder, dtype)
