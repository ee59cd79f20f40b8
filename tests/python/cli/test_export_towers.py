"""The vision towers that `dummy` makes and `convert` writes."""

import json
import os

import gguf
import numpy as np
import pictures
import pytest
from safetensors.numpy import load_file, save_file

from models import BOUND, nmse

VISION = {"depth": 2, "hidden_size": 32, "num_heads": 2, "intermediate_size": 40}
VISION |= {"num_position_embeddings": 9}
IDS = {"vision_start_token_id": 300, "vision_end_token_id": 301, "image_token_id": 290}
IMAGE = "<|vision_start|><|image_pad|><|vision_end|>"


@pytest.fixture
def dummy(gander, tmp_path):
    """Gives an architecture's default dummy a tower. `more` overrides its config."""

    def make(name, *options, architecture="qwen35", more=IDS, status=0):
        gander("dummy", architecture, "-o", tmp_path / "plain")
        text = json.loads((tmp_path / "plain/config.json").read_text())
        text |= {"mtp_num_hidden_layers": 1}
        config = tmp_path / "sizes.json"
        config.write_text(json.dumps({"text_config": text, "vision_config": VISION} | more))
        command = "dummy", architecture, "--config", config, "-o", tmp_path / name, *options
        run = gander(*command, status=status)
        return run.stderr if status else tmp_path / name

    return make


@pytest.fixture
def logits(gander, tmp_path):
    """A model's logits for an image."""
    image, out = tmp_path / "image.png", tmp_path / "trace.safetensors"
    image.write_bytes(pictures.saved(pictures.picture(size=(64, 32)), "PNG"))

    def logits(model, *options):
        options += "--image", image, "--image-pixels", "1024,4096", "--precision", "exact"
        gander("trace", model, "-p", f"a{IMAGE}b", *options, "-o", out)
        return load_file(out)["logits"]

    return logits


@pytest.fixture
def convert(gander, tmp_path):
    def convert(model, name, *options, kind="f32", status=0):
        command = "convert", model, "--type", kind, "-o", tmp_path / name, *options
        return gander(*command, status=status).stderr

    return convert


def ggufs(folder):
    return sorted(path.name for path in folder.glob("*.gguf*"))


@pytest.mark.parametrize("architecture", ["qwen35", "qwen35moe", "qwen4exp", "qwen4", "qwen4moe"])
def test_a_seed_gives_one_tower_in_either_container(dummy, logits, tmp_path, architecture):
    folder, file = (dummy(name, architecture=architecture) for name in ("folder", "a.gguf"))
    dummy("b.gguf", "--seed", 1, architecture=architecture)
    want = logits(folder)
    assert nmse(logits(file), want) < BOUND
    assert nmse(logits(file, "--mmproj", tmp_path / "mmproj-b.gguf"), want) > 0.01


def test_a_folder_is_as_transformers_saves_it(gander, dummy):
    folder = dummy("folder")
    config = json.loads((folder / "config.json").read_text())
    assert config["architectures"] == ["Qwen3_5ForConditionalGeneration"]
    assert (config["model_type"], config["vision_config"]["out_hidden_size"]) == ("qwen3_5", 256)
    tensors = load_file(folder / "model.safetensors")
    assert tensors["model.visual.patch_embed.proj.weight"].shape == (32, 3, 2, 16, 16)
    assert {"model.language_model.embed_tokens.weight", "mtp.fc.weight"} <= set(tensors)
    assert json.loads((folder / "preprocessor_config.json").read_text())["patch_size"] == 16
    gander("dummy", "qwen35", "-o", folder)
    assert not (folder / "preprocessor_config.json").exists()


@pytest.mark.parametrize(
    ("stated", "ids"),
    [(IDS, [300, 290, 301])]
    + [(IDS | {"image_token_id": id}, [259, 261, 260]) for id in (None, 65, 300, 248056)],
)
def test_a_dummy_renders_images(gander, dummy, tmp_path, stated, ids):
    parts = [{"type": "image"}, {"type": "text", "text": "Hi"}, {"image_url": {"url": ""}}]
    messages = [{"role": "system", "content": "Look"}, {"role": "user", "content": parts}]
    (chat := tmp_path / "chat.json").write_text(json.dumps({"messages": messages}))
    for model in (dummy(name, more=stated) for name in ("folder", "a.gguf")):
        assert json.loads(gander("tokenize", model, "-p", IMAGE).stdout) == ids
        assert gander("template", model, "-f", chat).stdout == (
            f"<|im_start|>system\nLook<|im_end|>\n<|im_start|>user\n{IMAGE}Hi{IMAGE}<|im_end|>\n"
        )


def test_a_config_that_gives_no_tower(dummy, tmp_path):
    wide = {"vision_config": VISION | {"out_hidden_size": 512}}
    assert "out_hidden_size is 512" in dummy("a.gguf", more=wide, status=1)
    assert "vision_config.depth" in dummy("a.gguf", more={"vision_config": {}}, status=1)
    dummy("llama.gguf", architecture="llama")
    assert ggufs(tmp_path) == ["llama.gguf"]


@pytest.mark.parametrize("kind", ["f16", "q4_0"])
@pytest.mark.parametrize("source", ["folder", "a.gguf"])
def test_converting_equals_loading(dummy, convert, logits, tmp_path, source, kind):
    model = dummy(source, "--type", "bf16")
    assert convert(model, "out.gguf", kind=kind) == ""
    assert "mmproj-out.gguf" in ggufs(tmp_path)
    np.testing.assert_array_equal(logits(tmp_path / "out.gguf"), logits(model, "--type", kind))


def test_the_file_is_as_llama_cpp_has_it(dummy, convert, tmp_path):
    folder = dummy("folder")
    processor = {"image_mean": [0.25, 0.5, 0.75], "min_pixels": 2048}
    (folder / "preprocessor_config.json").write_text(json.dumps(processor))
    convert(folder, "out.gguf", kind="q4_0")
    convert(tmp_path / "out.gguf", "again.gguf", kind="q4_0")
    path, keys = tmp_path / "mmproj-out.gguf", gguf.Keys.ClipVision
    assert (tmp_path / "mmproj-again.gguf").read_bytes() == path.read_bytes()
    file = gguf.GGUFReader(path)
    want = {
        "general.architecture": "clip",
        "general.type": gguf.GGUFType.MMPROJ,
        "general.file_type": gguf.LlamaFileType.MOSTLY_Q8_0,
        gguf.Keys.Clip.PROJECTOR_TYPE: gguf.VisionProjectorType.QWEN3VL,
        gguf.Keys.Clip.HAS_VISION_ENCODER: True,
        keys.USE_GELU: True,
        keys.BLOCK_COUNT: 2,
        keys.EMBEDDING_LENGTH: 32,
        keys.FEED_FORWARD_LENGTH: 40,
        keys.Attention.HEAD_COUNT: 2,
        keys.Attention.LAYERNORM_EPS: np.float32(1e-6),
        keys.PROJECTION_DIM: 256,
        keys.PATCH_SIZE: 16,
        keys.IMAGE_SIZE: 48,
        keys.SPATIAL_MERGE_SIZE: 2,
        keys.IS_DEEPSTACK_LAYERS: [False, False],
        keys.IMAGE_MEAN: [0.25, 0.5, 0.75],
        keys.IMAGE_STD: [0.5] * 3,
        keys.IMAGE_MIN_PIXELS: 2048,
    }
    assert {key: file.fields[key].contents() for key in want} == want
    tensors, source = {t.name: t for t in file.tensors}, load_file(folder / "model.safetensors")
    assert len(tensors) == sum("visual" in name for name in source) + 1
    for frame, name in enumerate(["v.patch_embd.weight", "v.patch_embd.weight.1"]):
        both = source["model.visual.patch_embed.proj.weight"]
        np.testing.assert_array_equal(tensors[name].data, both[:, :, frame])
    types = [
        tensors[f"v.blk.1.{name}.weight"].tensor_type.name for name in ("attn_qkv", "ffn_down")
    ]
    assert types == ["Q8_0", "F16"]


def test_a_tower_may_be_left_out_or_named(dummy, convert, logits, tmp_path):
    model, _ = dummy("a.gguf"), dummy("b.gguf", "--seed", 1)
    assert convert(model, "text.gguf", "--no-mmproj") == ""
    assert "ends in .gguf" in convert(model, "out.bin")
    assert [path.name for path in sorted(tmp_path.glob("mmproj-*"))] == [
        "mmproj-a.gguf",
        "mmproj-b.gguf",
    ]
    other = "--mmproj", tmp_path / "mmproj-b.gguf"
    convert(model, "mixed.gguf", *other)
    np.testing.assert_array_equal(logits(tmp_path / "mixed.gguf"), logits(model, *other))
    assert "both" in convert(model, "c.gguf", *other, "--no-mmproj", status=1)
    assert "mmproj-b.gguf for its own" in convert(tmp_path / "text.gguf", "b.gguf")


def test_an_unfit_tower_is_left_out_unless_it_is_named(dummy, convert, tmp_path):
    model, tower = dummy("a.gguf"), tmp_path / "mmproj-a.gguf"
    os.truncate(tower, 5000)
    assert "tower is left out" in convert(model, "out.gguf")
    convert(model, "named.gguf", "--mmproj", tower, status=1)
    assert ggufs(tmp_path) == ["a.gguf", "mmproj-a.gguf", "out.gguf"]


def test_the_tower_that_is_read_is_never_replaced(dummy, convert, tmp_path):
    model, tower = dummy("a.gguf"), tmp_path / "mmproj-F16.gguf"
    before = (tmp_path / "mmproj-a.gguf").rename(tower).read_bytes()
    for name in ("F16.gguf", tower.name):
        assert tower.name in convert(model, name, kind="f16", status=1)
    assert ggufs(tmp_path) == ["a.gguf", tower.name] and tower.read_bytes() == before


@pytest.mark.parametrize("name", ["visual.pos_embed.weight", "language_model.norm.weight"])
def test_a_failure_in_either_file_leaves_neither(dummy, convert, tmp_path, name):
    folder = dummy("folder")
    tensors = load_file(folder / "model.safetensors")
    tensors[f"model.{name}"][0] = np.nan
    save_file(tensors, folder / "model.safetensors")
    assert name in convert(folder, "out.gguf", status=1)
    assert ggufs(tmp_path) == []


def test_a_pulled_tower_is_found_above_its_model(dummy, logits, hub, monkeypatch, tmp_path):
    want = logits(model := dummy("a.gguf"))
    files = {"Q8_0/m-Q8_0.gguf": model, "mmproj-F16.gguf": tmp_path / "mmproj-a.gguf"}
    hub.add("org/goose", {name: path.read_bytes() for name, path in files.items()})
    for name, value in hub.env.items():
        if value is None:
            monkeypatch.delenv(name, raising=False)
        else:
            monkeypatch.setenv(name, str(value))
    np.testing.assert_array_equal(logits("org/goose"), want)
