"""Which vision tower a pull brings with a model, and how `list` and `rm` treat it."""

import json
from pathlib import Path

import pytest
from conftest import TINY

REPO = "org/goose"
TOWER = "mmproj-F16.gguf"


@pytest.fixture(scope="module")
def ggufs(gander, tmp_path_factory):
    folder = tmp_path_factory.mktemp("ggufs")
    for name in ("qwen35", "qwen35moe", "llama"):
        gander("dummy", name, "--config", TINY, "-o", folder / f"{name}.gguf")
    return {path.stem: path.read_bytes() for path in folder.iterdir()}


@pytest.fixture
def pull(gander, hub):
    return lambda name=REPO, **env: Path(gander("pull", name, env=hub.env | env).stdout.strip())


def stand_ins(*paths):
    return {path: f"the content of {path}".encode() for path in paths}


def cached(snapshot):
    return {str(path.relative_to(snapshot)) for path in snapshot.rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    ("model", "best_first", "foreign"),
    [
        (
            "Qwen3.5-9B-UD-Q4_K_XL",
            "mmproj-Qwen3.5-9B-UD-Q4_K_XL Qwen3.5-9B-mmproj-f16 mmproj-qwen3.5-9b-BF16 "
            "Qwen3.5-9B.mmproj-Q8_0 mmproj-F32-Qwen3.5-9B mmproj-model-f16 mmproj-BF16 "
            "mmproj-Q8_0 mmproj-F32 mmproj",
            "mmproj-Qwen3.5-4B-F16 mmproj-Qwen3.5-9B-Base-F16 mmproj-F16-other ._mmproj-F16",
        ),
        ("Qwen_Qwen3.5-9B-IQ4_XS", "mmproj-Qwen_Qwen3.5-9B-f16", "more/mmproj-F16"),
        ("Qwen3.5-9B-tuned.i1-Q4_0", "Qwen3.5-9B-tuned.mmproj-f16", "mmproj-Qwen3.5-9B-F16"),
        ("goose-0.8B", "mmproj-goose-0.8B-F16", "mmproj-goose-8B-F16 mmproj-goose-08B-F16"),
        ("UD-Q6_K/m-UD-Q6_K", "UD-Q6_K/mmproj-F32 mmproj-m-F16", "Q8_0/mmproj-F16"),
        ("other/m-Q6_K", "other/mmproj-F32", "mmproj-F16"),
    ],
)
def test_the_best_tower_comes_with_a_gguf(hub, pull, ggufs, model, best_first, foreign):
    towers, foreign = ([f"{n}.gguf" for n in names.split()] for names in (best_first, foreign))
    for first in range(len(towers) + 1):
        files = {f"{model}.gguf": ggufs["qwen35"], **stand_ins(*towers[first:], *foreign)}
        snapshot = hub.add(REPO, files)
        pull(f"{REPO}/{model}.gguf")
        assert cached(snapshot) == {f"{model}.gguf", *towers[first : first + 1]}


@pytest.mark.parametrize(("family", "towers"), [("qwen35moe", {TOWER}), ("llama", set())])
def test_only_a_tower_that_can_run_is_pulled(gander, hub, pull, ggufs, family, towers):
    snapshot = hub.add(REPO, {"m.gguf": ggufs[family], **stand_ins(TOWER)})
    gander("tokenize", REPO, "-p", "a", env=hub.env)
    assert cached(snapshot) == {"m.gguf"}
    pull()
    assert cached(snapshot) == {"m.gguf", *towers}


@pytest.mark.parametrize("config", [{}, {"vision_config": {}}])
def test_a_processor_comes_with_safetensors(hub, pull, config):
    model = {"config.json": json.dumps(config).encode()}
    model |= stand_ins("model.safetensors", "tokenizer.json")
    processors = stand_ins("preprocessor_config.json", "processor_config.json")
    snapshot = hub.add(REPO, model | processors | stand_ins("video_preprocessor_config.json"))
    pull()
    assert cached(snapshot) == {*model, *(processors if config else ())}
    for name in cached(snapshot) - set(model):
        (snapshot / name).resolve().unlink()
        (snapshot / name).unlink()
    assert pull(HF_HUB_OFFLINE="1") == snapshot


@pytest.mark.parametrize("pinned", [False, True])
def test_a_model_runs_without_its_tower_until_a_pull(gander, hub, pull, ggufs, pinned):
    snapshot = hub.add(REPO, {"m.gguf": ggufs["qwen35"], **stand_ins(TOWER)})
    name = f"{REPO}@{snapshot.name}" if pinned else REPO
    run = "run", name, "--tokens", "1,2", "-n", "1"
    hub.fault(TOWER, times=2, status=403)
    gander(*run, env=hub.env)
    assert "not yet images" in gander.fails("pull", name, env=hub.env)
    hub.requests.clear()
    gander(*run, env=hub.env)
    assert pull(name, HF_HUB_OFFLINE="1") == snapshot / "m.gguf"
    assert hub.requests == [] and cached(snapshot) == {"m.gguf"}
    pull(name)
    assert cached(snapshot) == {"m.gguf", TOWER}


def test_an_update_waits_for_its_tower(gander, hub, pull, ggufs):
    older = hub.add(REPO, {"m.gguf": ggufs["qwen35"], TOWER: b"older"})
    pull()
    hub.add(REPO, {"m.gguf": ggufs["qwen35"], TOWER: b"newer"})
    hub.fault(TOWER, status=403)
    gander.fails("pull", REPO, env=hub.env)
    assert pull(HF_HUB_OFFLINE="1") == older / "m.gguf"


def test_a_tower_is_counted_and_goes_with_its_last_model(gander, hub, pull, ggufs, tmp_path):
    env = hub.env | {"OLLAMA_MODELS": tmp_path / "none"}
    models = {"m-Q4_0.gguf": ggufs["qwen35"], "Q8_0/m-Q8_0.gguf": ggufs["qwen35"]}
    snapshot = hub.add(REPO, models | {TOWER: b"tower", "mmproj-other.gguf": b"other's"})
    for name in (*models, "mmproj-other.gguf"):
        pull(f"{REPO}/{name}")
    listed = json.loads(gander("list", "--json", env=env).stdout)
    assert [model["bytes"] for model in listed] == [len(ggufs["qwen35"]) + len(b"tower")] * 2
    gander("rm", f"{REPO}:Q4_0", env=env)
    assert cached(snapshot) == {"Q8_0/m-Q8_0.gguf", TOWER, "mmproj-other.gguf"}
    gander("rm", f"{REPO}:Q8_0", env=env)
    assert cached(snapshot) == {"mmproj-other.gguf"}
    assert [blob.read_bytes() for blob in (snapshot.parents[1] / "blobs").iterdir()] == [b"other's"]
