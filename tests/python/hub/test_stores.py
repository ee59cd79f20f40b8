"""`gander list`, `gander rm`, and models in Ollama's store."""

import fcntl
import hashlib
import json
import shutil
from pathlib import Path

import pytest
from conftest import TINY
from mock_hub import etag
from seeing import SIZES, image_files, seeing_dummy

LIBRARY = "registry.ollama.ai/library"
FOLDER = {"config.json": b"{}", "tokenizer.json": b"{ }", "model.safetensors": b"weights"}
SHARDS = [f"Q4_0/m-Q4_0-0000{i}-of-00002.gguf" for i in (1, 2)]
HI = [{"role": "user", "content": "Hi"}]
GGUFS = {"m-Q8_0.gguf": b"8" * 80, SHARDS[0]: b"1" * 30, SHARDS[1]: b"2" * 10}


class Store:
    """A store in Ollama's layout."""

    def __init__(self, folder):
        self.folder = folder
        (folder / "blobs").mkdir(parents=True)

    def add(self, name, model=b"GGUF", **layers):
        """`name` has all four parts. Returns the path of the weights."""
        listed = []
        for kind, content in {"model": model, **layers}.items():
            digest = hashlib.sha256(content).hexdigest()
            (self.folder / "blobs" / f"sha256-{digest}").write_bytes(content)
            kind = f"application/vnd.ollama.image.{kind}"
            listed.append({"mediaType": kind, "digest": f"sha256:{digest}", "size": len(content)})
        self.write(name, listed)
        return self.folder / "blobs" / listed[0]["digest"].replace(":", "-")

    def write(self, name, layers):
        manifest = self.folder / "manifests" / name
        manifest.parent.mkdir(parents=True, exist_ok=True)
        manifest.write_text(json.dumps({"schemaVersion": 2, "layers": layers}))


@pytest.fixture
def store(tmp_path):
    return Store(tmp_path / "ollama")


@pytest.fixture
def env(hub, store):
    return hub.env | {"OLLAMA_MODELS": store.folder}


@pytest.fixture
def pull(gander, env):
    return lambda name, **more: Path(gander("pull", name, env=env | more).stdout.strip())


@pytest.fixture
def listed(gander, env):
    def listed():
        models = json.loads(gander("list", "--json", env=env).stdout)
        return {model["name"]: model["bytes"] for model in models}

    return listed


@pytest.fixture
def ggufs(hub, pull):
    """The cache's folder for a repository of two GGUF models."""
    hub.add("org/gguf", GGUFS)
    pull("org/gguf:Q4_0")
    return pull("org/gguf:Q8_0").parents[2]


def everything(folder):
    return sorted(path for path in folder.rglob("*"))


def test_ollama_names(store, pull):
    for name, spellings in {
        f"{LIBRARY}/qwen3/0.6b": ["qwen3:0.6b", "Qwen3:0.6B", "ollama://library/qwen3:0.6b"],
        f"{LIBRARY}/llama3.2/latest": ["llama3.2", "llama3.2:latest", f"{LIBRARY}/llama3.2"],
        "registry.ollama.ai/user/model/tag": ["user/model:tag"],
        "hf.co/org/repo-GGUF/Q4_K_M": ["hf.co/org/repo-GGUF:Q4_K_M"],
        "localhost:5000/team/model/latest": ["localhost:5000/team/model"],
    }.items():
        weights = store.add(name, name.encode())
        assert [pull(spelling) for spelling in spellings] == [weights] * len(spellings)


def test_the_store_in_the_home_folder(pull, tmp_path):
    weights = Store(tmp_path / ".ollama" / "models").add(f"{LIBRARY}/goose/latest")
    assert pull("goose", OLLAMA_MODELS=None, HOME=tmp_path) == weights


def test_paths_and_hub_names_keep_their_meaning(gander, env, store, hub, pull, tmp_path):
    weights = store.add("registry.ollama.ai/org/gguf/Q8_0")
    hub.add("org/gguf", GGUFS)
    assert pull("org/gguf:Q8_0", HF_HUB_OFFLINE=1) == weights
    assert pull("org/gguf:Q8_0").name == "m-Q8_0.gguf"
    assert pull("org/gguf:Q8_0", HF_HUB_OFFLINE=1).name == "m-Q8_0.gguf"
    assert pull("ollama://org/gguf:Q8_0") == weights
    store.add(f"{LIBRARY}/goose/latest")
    (tmp_path / "goose").touch()
    assert gander("pull", "goose", env=env, cwd=tmp_path).stdout == "goose\n"


def test_commands_load_from_the_store(gander, env, store, hub, tmp_path):
    path = tmp_path / "model.gguf"
    gander("dummy", "llama", "--config", TINY, "-o", path)
    params = {"temperature": 0.25, "top_k": 7, "repeat_penalty": 1.5, "top_p": "x", "stop": ["a"]}
    store.add(f"{LIBRARY}/goose/1b", path.read_bytes(), params=json.dumps(params).encode())
    store.add("hf.co/org/goose/F32", path.read_bytes())
    sampling = json.loads(gander("info", "goose:1b", "--json", env=env).stdout)["sampling"]
    assert (sampling["temperature"], sampling["top_k"]) == (0.25, 7)
    assert (sampling["repetition_penalty"], sampling["top_p"]) == (1.5, 0.9)
    for command, *options in (("run", "--temperature", 0, "-n", 3, "--json"), ("tokenize",)):
        want = gander(command, path, "-p", "ab", *options).stdout
        for name in ("goose:1b", "hf.co/org/goose:F32"):
            got = gander(command, name, "-p", "ab", *options, env=env).stdout
            assert got.split('"logprobs"')[0] == want.split('"logprobs"')[0]
    gander("convert", "goose:1b", "--type", "f16", "-o", tmp_path / "out.gguf", env=env)
    assert hub.requests == []


def test_a_projector_is_the_vision_tower(gander, env, store, listed, tmp_path):
    path = seeing_dummy()
    tower = next(path.parent.glob("mmproj-*")).read_bytes()
    weights = store.add(f"{LIBRARY}/goose/latest", path.read_bytes(), projector=tower)
    assert listed() == {"goose:latest": path.stat().st_size + len(tower)}
    gander("convert", "goose", "--type", "f16", "-o", tmp_path / "out.gguf", env=env)
    assert (tmp_path / "mmproj-out.gguf").exists()

    text = ("-p", "ab", "--temperature", 0, "-n", 8, "--json")
    seen = (*text, *SIZES, *image_files(tmp_path, (64, 32)))
    got, want = (json.loads(gander("run", m, *seen, env=env).stdout) for m in ("goose", path))
    assert got["logprobs"] == want["logprobs"]

    next(blob for blob in weights.parent.iterdir() if blob != weights).unlink()
    gander("run", "goose", *text, env=env)
    assert "vision tower" in gander.fails("run", "goose", *seen, env=env)


def test_a_chat_has_the_stored_system_prompt(gander, env, store, thinker):
    path, *options = thinker
    store.add(f"{LIBRARY}/goose/latest", path.read_bytes(), system=b"Honk.")

    def chat(model, *more):
        greedy = ("--temperature", 0, "-n", 16, "--json")
        return gander("chat", model, *options, *greedy, *more, env=env, stdin="Hi\n").stdout

    assert chat("goose") == chat(path, "--system", "Honk.") != chat(path)
    assert chat("goose", "--system", "Hiss!!") == chat(path, "--system", "Hiss!!")


def test_so_has_a_batch(gander, env, store, thinker, tmp_path):
    path, *options = thinker
    store.add(f"{LIBRARY}/goose/latest", path.read_bytes(), system=b"Honk.")
    chats = [HI, [{"role": "system", "content": "Honk."}, *HI]]
    lines = "".join(json.dumps({"messages": chat}) + "\n" for chat in chats)
    out = tmp_path / "results.jsonl"
    command = ("run", "goose", *options, "-n", 1, "--batch", "-", "-o", out)
    gander(*command, env=env, stdin=lines)
    bare, told = map(json.loads, out.read_text().splitlines())
    assert bare["prompt_tokens"] == told["prompt_tokens"]
    store.add(f"{LIBRARY}/goose/latest", path.read_bytes(), system=b"Hiss.")
    assert "line 1" in gander.fails(*command, env=env, stdin=lines)


def test_the_server_takes_ollamas_names_and_system_prompts(serve, env, store, thinker):
    path, *options = thinker
    store.add(f"{LIBRARY}/goose/latest", path.read_bytes(), system=b"Honk.")
    store.add(f"{LIBRARY}/swan/latest", path.read_bytes())
    server = serve("goose", "swan:latest", *options, env=env)

    def prompt(model, *first):
        [choice] = server.chat([*first, *HI], model=model, max_tokens=1)["choices"]
        return bytes(id for id in choice["prompt_token_ids"] if id < 256)

    assert b"Honk." in prompt("goose") == prompt("goose:latest")
    assert b"Honk." not in prompt("swan") == prompt("swan:latest")
    assert b"Honk." not in prompt("goose", {"role": "system", "content": "Hiss."})
    for name in ("goose:1b", "swa", ":latest"):
        assert server.request("GET", f"/v1/models/{name}").status == 404


def test_what_the_store_cannot_give(gander, env, store, listed, tmp_path):
    def fails(name):
        return gander.fails("pull", name, env=env)

    assert "no such model in Ollama's store" in fails("goose:1b")
    store.add(f"{LIBRARY}/tuned/latest", adapter=b"lora")
    assert "adapter" in fails("tuned")
    store.write(f"{LIBRARY}/cloud/latest", None)
    assert "no GGUF file" in fails("cloud")
    store.add(f"{LIBRARY}/cut/latest", b"whole").write_bytes(b"cut")
    assert "wrong size" in fails("cut")
    (store.folder / "blobs" / "sha256-x").mkdir()
    (tmp_path / "outside").write_bytes(b"GGUF")
    for digest in ("sha256:x/../../../outside", "../../outside", "sha256:" + "0" * 63, "", 7):
        layer = {"mediaType": "application/vnd.ollama.image.model", "digest": digest}
        store.write(f"{LIBRARY}/bad/latest", [layer])
        assert "no SHA-256" in fails("bad")
    store.write(f"{LIBRARY}/bad/latest", ["x" * (4 << 20)])
    assert "more than 4 MiB" in fails("bad")
    assert listed() == {}


def test_list(gander, env, hub, store, pull, listed, request):
    assert listed() == {} and gander("list", env=env).stdout == ""
    request.getfixturevalue("ggufs")
    hub.add("org/goose", FOLDER)
    hub.add("org/goose", FOLDER | {"model.safetensors": b"old"}, branch="v1")
    hub.add("org/words", FOLDER)
    for name in ("org/goose", "org/goose@v1", "org/words/tokenizer.json"):
        pull(name)
    (hub.cache / "models--broken--one").mkdir()
    store.add(f"{LIBRARY}/qwen3/0.6b", b"x" * 2048)
    store.add("registry.ollama.ai/user/model/tag")
    assert listed() == {
        "org/gguf/m-Q8_0.gguf": 80,
        f"org/gguf/{SHARDS[0]}": 40,
        "org/goose": 12,
        "org/goose@v1": 8,
        "qwen3:0.6b": 2048,
        "user/model:tag": 4,
    }
    for model in json.loads(gander("list", "--json", env=env).stdout):
        assert pull(model["name"], HF_HUB_OFFLINE=1) == Path(model["path"])
    assert "  2.0 KiB  ollama  qwen3:0.6b\n" in gander("list", env=env).stdout


@pytest.mark.parametrize("name", [":Q4_0", "/Q4_0", f"/{SHARDS[1]}", "@main:q4_0"])
def test_rm_takes_one_model_of_a_repository(gander, env, ggufs, listed, pull, name):
    gander("rm", "org/gguf" + name, env=env)
    assert listed() == {"org/gguf/m-Q8_0.gguf": 80}
    assert [blob.read_bytes() for blob in (ggufs / "blobs").iterdir()] == [GGUFS["m-Q8_0.gguf"]]
    assert "gander list" in gander.fails("rm", "org/gguf:Q4_0", env=env)
    assert pull("org/gguf:Q4_0").read_bytes() == GGUFS[SHARDS[0]]


def test_rm_keeps_what_another_revision_uses(gander, env, hub, ggufs, listed, pull):
    hub.add("org/goose", FOLDER)
    hub.add("org/goose", FOLDER, branch="same")
    hub.add("org/goose", FOLDER | {"config.json": b"{  }"}, branch="v1")
    folder, *_ = (pull(f"org/goose{revision}") for revision in ("", "@same", "@v1"))
    gander("rm", "org/goose@same", "org/goose@v1", env=env)
    assert {path.name: path.read_bytes() for path in folder.iterdir()} == FOLDER
    repository = folder.parents[1]
    assert len(everything(repository / "blobs")) == 3
    assert everything(repository / "refs") == [repository / "refs" / "main"]
    gander("rm", "org/goose", env=env)
    assert not repository.exists() and len(listed()) == 2


@pytest.mark.parametrize("name", ["org/gguf", "org/gguf:Q8_0"])
def test_rm_follows_no_link(gander, env, ggufs, tmp_path, name):
    outside = tmp_path / "outside"
    shutil.move(ggufs / "blobs", outside)
    (ggufs / "blobs").symlink_to(outside)
    (next((ggufs / "snapshots").iterdir()) / "more").symlink_to(outside)
    before = everything(outside)
    gander("rm", name, env=env)
    assert everything(outside) == before
    shutil.rmtree(ggufs, ignore_errors=True)
    ggufs.symlink_to(outside)
    assert "is a link" in gander.fails("rm", name, env=env)


def test_rm_minds_a_download(gander, env, hub, ggufs):
    blob = etag("m-Q8_0.gguf", GGUFS["m-Q8_0.gguf"])
    before = everything(hub.cache)
    with open(hub.cache / ".locks" / ggufs.name / f"{blob}.lock") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        for name in ("org/gguf", "org/gguf:Q8_0"):
            assert "downloading" in gander.fails("rm", name, env=env)
        assert everything(hub.cache) == before
        gander("rm", "org/gguf:Q4_0", env=env)


def test_rm_frees_a_shared_blob_with_its_last_user(gander, env, hub, pull):
    payload = hub.cache / "blobs" / "ab" / ("ab" * 32)
    payload.parent.mkdir(parents=True)
    (hub.cache / "blobs" / ".huggingface-shared-blobs").write_text("1\n")
    for repository in ("org/one", "org/two"):
        hub.add(repository, FOLDER)
        blob = (pull(repository) / "model.safetensors").resolve()
        blob.replace(payload)
        blob.symlink_to(f"../../blobs/ab/{payload.name}")
        with open(f"{payload}.refs", "a") as refs:
            print(blob.relative_to(hub.cache.resolve()), file=refs)
    gander("rm", "org/one", env=env)
    assert payload.exists()
    gander("rm", "org/two", env=env)
    assert not payload.exists()


def test_rm_touches_nothing_else(gander, env, store, ggufs, tmp_path):
    store.add(f"{LIBRARY}/qwen3/0.6b")
    before = everything(tmp_path)
    assert "ollama rm" in gander.fails("rm", "qwen3:0.6b", env=env)
    assert "is a path" in gander.fails("rm", ggufs, env=env)
    for name in ("org/gguf/../../x", "org/gguf@..", "org/gguf/m", "org/gguf@v9", "org/gg", "org"):
        assert "gander list" in gander.fails("rm", name, env=env)
    assert everything(tmp_path) == before


def test_rm_takes_no_name_of_ollama_for_the_hubs(gander, env, store, ggufs, tmp_path):
    for name in ("hf.co/org/gguf/latest", "hf.co/org/gguf/Q8_0"):
        store.add(name)
    before = everything(tmp_path)
    for name in ("hf.co/org/gguf:latest", "hf.co/org/gguf:Q8_0"):
        assert "ollama rm" in gander.fails("rm", name, env=env)
    for name in ("org/gguf:latest", "org/gguf@main:latest"):
        assert "gander list" in gander.fails("rm", name, env=env)
    assert everything(tmp_path) == before
    gander("rm", "hf.co/org/gguf", env=env)
    assert not ggufs.exists()
