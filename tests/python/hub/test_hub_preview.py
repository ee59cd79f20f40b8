"""What loading refuses is refused before the weights are downloaded, and nothing else is."""

import json
from dataclasses import replace

import numpy as np
import pytest
from formats.test_refusals import MODELS, ONES, release
from mock_hub import Reply, etag

REPO = "org/goose"
RUN = ["--tokens", "1,2", "-n", "1"]
WEIGHTS = (".gguf", ".safetensors", ".bin")
LONG_HEADER = {"general.description": "honk " * 20_000}


@pytest.fixture
def publish(hub, tmp_path):
    """Puts a release on the hub and in a folder, each file passed through `change`."""

    def publish(model, change=lambda content: content):
        folder = tmp_path / "local"
        model.write(folder)
        for path in folder.iterdir():
            path.write_bytes(change(path.read_bytes()))
        hub.add(REPO, {path.name: path.read_bytes() for path in folder.iterdir()})
        return folder

    return publish


@pytest.fixture
def refused_early(gander, hub, tmp_path):
    """Asserts that the hub's copy is refused for the folder's reason, with no weights fetched."""

    def check(folder, *words):
        reason = gander.fails("run", folder, *RUN).split(": ", 2)[2]
        assert all(word in reason for word in words), reason
        convert = ["--type", "q8_0", "-o", tmp_path / "out.gguf"]
        for command, options in (("run", RUN), ("convert", convert)):
            assert gander.fails(command, REPO, *options, env=hub.env).endswith(reason)
        for request in hub.requests:
            if request.path.endswith(WEIGHTS):
                last = int(request.headers["range"].split("-")[1])
                assert last + 1 < (folder / request.path.split("/")[-1]).stat().st_size
        assert not [path for path in hub.cache.rglob("*") if path.name.endswith(WEIGHTS)]

    return check


def quantised(method):
    return {"quantization_config": {"quant_method": method}}


@pytest.mark.parametrize(
    ("layout", "settings", "words"),
    [
        ("llama/hf", {"model_type": "gemma"}, ["gemma", "llama, qwen2"]),
        ("llama/bin", quantised("gptq"), ["gptq", "GGUF", "BF16"]),
        ("qwen35/hf-multimodal", quantised("awq"), ["awq", "GGUF"]),
        ("llama/hf", {"text_config": quantised("hqq")}, ["hqq", "GGUF"]),
        ("llama/hf", {"quantization_config": {"load_in_4bit": True}}, ["bitsandbytes", "GGUF"]),
        ("llama/hf", {"quantization": {"bits": 4}}, ["MLX", "GGUF"]),
        ("llama/hf", {"architectures": ["LlamaForCausalLMEagle3"]}, ["draft head"]),
        ("qwen3/hf", {"architectures": ["DFlashDraftModel"]}, ["draft head"]),
        ("llama/hf-sharded", {"hidden_act": "gelu"}, ["gelu"]),
        ("llama/gguf", {"general.architecture": "mamba"} | LONG_HEADER, ["mamba", "llama, qwen2"]),
        ("llama/gguf", {"general.architecture": "clip"}, ["projector"]),
        ("llama/gguf", {"general.type": "adapter"}, ["adapter", "merge"]),
        ("llama/gguf-split", {"llama.logit_scale": 0.5}, ["logit_scale"]),
    ],
)
def test_a_setting(publish, refused_early, layout, settings, words):
    model = release(layout)
    model.settings |= settings
    model.tensors |= {f"v.{i}": np.zeros(100_000, np.float32) for i in range(3)}
    refused_early(publish(model), *words)


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("model.layers.0.mlp.up_proj.qweight", ["GPTQ", "GGUF"]),
        ("model.layers.0.mlp.up_proj.lora_A.weight", ["adapter"]),
        ("model.layers.0.extra", ["unknown tensor"]),
    ],
)
def test_a_tensor_that_no_setting_announces(publish, refused_early, name, words):
    model = release("llama/hf-sharded")
    model.tensors[name] = ONES
    refused_early(publish(model), *words)


def test_a_missing_tensor(publish, refused_early):
    model = release("llama/hf-sharded")
    del model.tensors["model.layers.0.mlp.up_proj.weight"]
    refused_early(publish(model), "up_proj.weight is missing")


def test_a_missing_tokenizer(gander, hub, publish):
    publish(release("llama/hf"))
    assert "no tokenizer" in gander.fails("run", REPO, "-p", "a", env=hub.env)
    assert not [path for path in hub.cache.rglob("*") if path.name.endswith(WEIGHTS)]


def test_an_unknown_type_in_the_last_shard(publish, refused_early):
    model = release("llama/gguf-split")
    model.tensors["v.last"] = np.zeros(100_000, np.float32)
    entry = b"v.last" + np.uint32(1).tobytes() + np.uint64(100_000).tobytes()
    folder = publish(model, lambda content: content.replace(entry + b"\0", entry + b"\xf0"))
    refused_early(folder, "unknown type 240", "use a file in")


def test_pull_takes_any_model(gander, hub, publish):
    model = release("llama/hf")
    model.settings |= quantised("awq")
    publish(model)
    gander("pull", REPO, env=hub.env)
    assert list(hub.cache.glob("*/snapshots/*/model.safetensors"))


@pytest.mark.parametrize("layout", [*(f"{name}/gguf" for name in MODELS), "llama/hf-sharded"])
def test_a_sound_model_passes(gander, hub, publish, layout):
    local = gander("run", publish(release(layout)), *RUN, "--temperature", 0).stdout
    assert gander("run", REPO, *RUN, "--temperature", 0, env=hub.env).stdout == local


def test_cached_weights_are_not_looked_at_again(gander, hub, publish):
    folder = publish(release("llama/hf"))
    gander("pull", REPO, env=hub.env)
    next(hub.cache.glob(f"*/blobs/{etag('', (folder / 'config.json').read_bytes())}")).unlink()
    hub.requests.clear()
    gander("run", REPO, *RUN, env=hub.env)
    assert not [request for request in hub.requests if request.path.endswith(WEIGHTS)]


def test_a_server_that_ignores_ranges_is_hung_up_on(gander, hub, publish):
    model = release("llama/gguf")
    model.settings["general.architecture"] = "mamba"
    (path,) = publish(model).iterdir()
    whole = Reply(body=path.read_bytes())
    hub.alter("^/storage/", lambda _: replace(whole, cut_at=len(whole.body) // 2, stall=True))
    env = hub.env | {"HF_HUB_DOWNLOAD_TIMEOUT": "5"}
    assert "mamba" in gander.fails("run", REPO, *RUN, env=env)


def test_a_server_that_refuses_ranges_still_serves(gander, hub, publish):
    publish(release("llama/gguf"))
    hub.alter("^/storage/", lambda reply: Reply(416) if reply.status == 206 else reply)
    gander("run", REPO, *RUN, env=hub.env)


@pytest.mark.parametrize(
    "text",
    ["", "{,}", "[]", '{"hidden_size": "wide"}', json.dumps({"num_key_value_heads": 3})]
    + [json.dumps({key: 7}) for key in ("num_hidden_layers", "intermediate_size")],
)
def test_a_typed_config_is_not_told_to_be_downloaded(gander, tmp_path, text):
    model = release("llama/hf")
    config = model.write(tmp_path) / "config.json"
    config.write_text(json.dumps(model.settings | json.loads(text)) if '"' in text else text)
    for path in (tmp_path, config):
        line = gander.fails("run", path, *RUN).replace(str(tmp_path), "")
        assert "; " in line and "download" not in line
