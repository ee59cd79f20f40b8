"""`gander pull` against a mock hub: names, the cache, and all that can go wrong on the way."""

import fcntl
import json
import os
import random
import resource
import shutil
import signal
import subprocess
import sys
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import pytest
from conftest import TINY
from mock_hub import MockHub, Reply, etag, json_reply, refusal, tree_entry

REPO = "org/goose"
WEIGHTS = random.Random(0).randbytes(300_000)
CONFIG = {"config.json": b"{}", "tokenizer.json": b'{"model": 1}'}
MODEL = {**CONFIG, "model.safetensors": WEIGHTS}
BLOB = etag("model.safetensors", WEIGHTS)
STORAGE = "^/storage/"
VOCABULARY = "rwkv_vocab_v20230424.txt"
SHARDS = ["model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"]
INDEX = "model.safetensors.index.json"
COMPANIONS = [
    *("mtp-m-Q8_0.gguf", "MTP/m-Q8_0.gguf", "m-Q8_0-MTP.gguf", "dflash-m-Q8_0.gguf"),
    *("m.EAGLE3.Q8_0.gguf", "m-draft-Q8_0.gguf", "m.mmproj-Q8_0.gguf", "m-LoRA-Q8_0.gguf"),
    *("imatrix_m.gguf", "m-imatrix-wiki.gguf", "adapter_model.safetensors", "mtp.safetensors"),
]
N_ROUTES = 3  # The ways in which a pull asks what a repository holds.


def files(*paths):
    return {path: f"the content of {path}".encode() for path in paths}


def index_of(*shards):
    return json.dumps({"weight_map": {f"w{i}": name for i, name in enumerate(shards)}}).encode()


def contents(folder):
    found = (path for path in folder.rglob("*") if not path.is_dir())
    return {str(path.relative_to(folder)): path.read_bytes() for path in found}


def blob_path(hub, suffix=""):
    return hub.cache / "models--org--goose" / "blobs" / (BLOB + suffix)


def downloads(hub):
    """The Range header of each request for a large file's content."""
    return [r.headers.get("range") for r in hub.requests if r.path.startswith("/storage/")]


def change_listing(hub, path, /, **fields):
    def change(reply):
        entries = json.loads(reply.body)
        return json_reply([entry | fields if entry["path"] == path else entry for entry in entries])

    hub.alter("/tree/", change)


@pytest.fixture
def pull(gander, hub):
    def run(name=REPO, **env):
        return Path(gander("pull", name, env=hub.env | env).stdout.rstrip("\n"))

    return run


@pytest.fixture
def refused(gander, hub):
    return lambda name=REPO, **env: gander.fails("pull", name, env=hub.env | env)


@pytest.fixture
def pulling(gander, hub):
    """Runs a pull in the background for as long as a `with` block."""

    @contextmanager
    def start(**options):
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        env = os.environ | hub.env | {"HF_HUB_DOWNLOAD_TIMEOUT": "600"}
        with subprocess.Popen([gander.path, "pull", REPO], env=env, **pipes, **options) as process:
            try:
                yield process
            finally:
                process.kill()

    return start


@pytest.fixture
def snapshot(hub):
    return hub.add(REPO, MODEL)


class TestNames:
    def test_a_path_that_exists_is_returned(self, hub, pull, tmp_path):
        assert pull(str(tmp_path)) == tmp_path
        assert hub.requests == []

    @pytest.mark.parametrize(
        "name",
        [
            *("goose", "./x", "/no/such", "~/x", "../a/b", "models/x.gguf", "a b/c", "a--b/c"),
            *("org/goose@..", "org/goose@..%2Fx", "org/goose/blob/main/%2E%2E/x"),
            *("org/goose/../x", "org/goose@", "org/goose:", "local/folder/x.gguf"),
        ],
    )
    def test_a_mistyped_path_is_not_sent(self, hub, refused, name, tmp_path, monkeypatch):
        (tmp_path / "local/folder").mkdir(parents=True)
        monkeypatch.chdir(tmp_path)
        assert f"{name}: no such file" in refused(name)
        assert hub.requests == []

    def test_a_name_that_may_be_a_path_is_called_both(self, refused, tmp_path, monkeypatch):
        (tmp_path / "models").mkdir()
        monkeypatch.chdir(tmp_path)
        line = refused("models/gose")
        assert "no such file" in line and "no such repository" in line

    @pytest.mark.parametrize(
        ("name", "result"),
        [
            *(
                (f"{site}/org/goose", "m-Q8_0.gguf")
                for site in ("hf.co", "HTTP://www.hf.co", "hf:/")
            ),
            (" org/goose/ \n", "m-Q8_0.gguf"),
            ("hf.co/org/goose:latest", "m-Q8_0.gguf"),
            ("hf.co/org/goose:m-F16.gguf", "a b/m-F16.gguf"),
            ("huggingface.co//org//goose.git", "m-Q8_0.gguf"),
            ("https://huggingface.co/org/goose?library=x#use", "m-Q8_0.gguf"),
            (
                "https://huggingface.co/org/goose?show_file_info=a%20b%2Fm-F16.gguf",
                "a b/m-F16.gguf",
            ),
            ("https://huggingface.co/org/goose/tree/main/", "m-Q8_0.gguf"),
            ("https://huggingface.co/org/goose/tree/main/a%20b", "a b/m-F16.gguf"),
            ("https://hf.co/org/goose/resolve/v1/old-Q8_0.gguf?download=true", "old-Q8_0.gguf"),
            ("https://hf.co/org/goose/blob/refs%2Fpr%2F7/new-Q8_0.gguf", "new-Q8_0.gguf"),
            ("{hub}/org/goose/tree/refs/pr/7", "new-Q8_0.gguf"),
            ("org/goose/blob/v1/old-Q8_0.gguf", "old-Q8_0.gguf"),
            ("org/goose/m-Q8_0.gguf?download=true", "m-Q8_0.gguf"),
            ("hf://models/org/goose@refs/pr/7/new-Q8_0.gguf", "new-Q8_0.gguf"),
            *((f"org/goose{end}", "old-Q8_0.gguf") for end in ("@v1", "@v1:Q8_0", ":Q8_0@v1")),
        ],
    )
    def test_as_people_paste_them(self, hub, pull, name, result):
        branches = {
            "main": files("m-Q8_0.gguf", "a b/m-F16.gguf"),
            "v1": files("old-Q8_0.gguf"),
            "refs/pr/7": files("new-Q8_0.gguf"),
        }
        places = {
            path: hub.add(REPO, content, branch) / path
            for branch, content in branches.items()
            for path in content
        }
        name = name.format(hub=hub.url)
        assert pull(name) == pull(name, HF_HUB_OFFLINE="1") == places[result]

    @pytest.mark.parametrize(
        ("name", "cause"),
        [
            ("https://huggingface.co/datasets/org/goose", "holds no models"),
            ("https://huggingface.co/org", "names no model"),
            ("https://huggingface.co.invalid/org/goose", "not on the hub"),
        ],
    )
    def test_a_link_to_something_else_is_not_sent(self, hub, refused, name, cause):
        assert cause in refused(name)
        assert hub.requests == []

    def test_revisions_leave_one_another_alone(self, hub, pull, refused, snapshot):
        older = hub.add(REPO, MODEL | files("model.safetensors"), "v1")
        assert (pull(), pull(f"{REPO}@v1")) == (snapshot, older)
        assert "no branch, tag or commit v2" in refused(f"{REPO}@v2")
        hub.requests.clear()
        assert (pull(HF_HUB_OFFLINE="1"), pull(f"{REPO}@{older.name}")) == (snapshot, older)
        assert hub.requests == []
        refs = {"main": snapshot.name.encode(), "v1": older.name.encode()}
        assert contents(snapshot.parents[1] / "refs") == refs


def name_an_unknown_commit(hub):
    hub.alter("/revision/", lambda _: json_reply({"sha": "b" * 40}))


def list_older_files(hub):
    name_an_unknown_commit(hub)
    hub.alter("/tree/main", lambda _: json_reply([tree_entry(p, b"older") for p in MODEL]))


MIRRORS = {
    "names a commit that it cannot list": name_an_unknown_commit,
    "lists older files than it serves": list_older_files,
    "serves files by branch alone": lambda hub: hub.fault("/resolve/[0-9a-f]{40}/", status=404),
    "names no commit": lambda hub: hub.fault("/revision/", status=403),
    "lists nothing": lambda hub: hub.fault("/tree/", status=404),
    "lists no hashes": lambda hub: change_listing(hub, "config.json", oid=None),
    "lists no files": lambda hub: hub.alter("/tree/", lambda _: json_reply([])),
    "has a page for an API": lambda hub: hub.fault("^/api/models/", body=b"<html>"),
}


class TestMirrors:
    @pytest.mark.parametrize("flaw", MIRRORS)
    def test_one_that_serves_transformers_serves_gander(self, hub, pull, flaw):
        model = {**CONFIG, **files(*SHARDS, "tokenizer_config.json"), INDEX: index_of(*SHARDS)}
        snapshot = hub.add(REPO, model | files("README.md"))
        MIRRORS[flaw](hub)
        assert pull() == pull() == pull(HF_HUB_OFFLINE="1") == snapshot
        assert contents(snapshot) == model
        assert contents(blob_path(hub).parent) == {etag(*file): file[1] for file in model.items()}
        newer = hub.add(REPO, model | {"config.json": b"[]"})
        assert pull() == pull(HF_HUB_OFFLINE="1") == newer

    @pytest.mark.parametrize(
        ("name", "needed"),
        [
            ("b", "b/config.json b/model.safetensors"),
            ("m-1-of-2.gguf", "m-1-of-2.gguf m-2-of-2.gguf"),
        ],
    )
    def test_a_file_or_folder_needs_no_api(self, hub, pull, name, needed):
        snapshot = hub.add(REPO, MODEL | files(*needed.split()))
        hub.fault("^/api/models/", status=404)
        assert pull(f"{REPO}/{name}") == snapshot / name
        assert contents(snapshot) == files(*needed.split())

    @pytest.mark.parametrize(
        "fault",
        [{"cut_at": 1}, {"status": 429, "headers": {"Retry-After": "100"}}],
        ids=["hangs up", "is over its limit"],
    )
    def test_files_come_while_the_api_is_down(self, hub, pull, snapshot, fault):
        hub.fault("^/api/models/", **fault)
        assert contents(pull()) == MODEL

    def test_a_tag_needs_no_commit_from_the_api(self, hub, pull):
        snapshot = hub.add(REPO, files(".gitattributes", "m-F16.gguf", "m-Q8_0.gguf"))
        name_an_unknown_commit(hub)
        hub.fault("gitattributes", status=403)
        assert pull(f"{REPO}:F16") == snapshot / "m-F16.gguf"

    def test_a_commit_cannot_lead_out_of_the_cache(self, hub, refused, snapshot):
        hub.fault("^/api/models/", status=404)
        hub.alter("", lambda r: replace(r, headers=r.headers | {"X-Repo-Commit": "../../x"}))
        refused()
        assert not hub.cache.exists()

    def test_an_etag_that_is_no_hash_serves_but_names_no_file(self, hub, pull, snapshot):
        hub.fault("^/api/models/", status=404)
        hub.alter("", lambda r: replace(r, headers=r.headers | {"X-Linked-Etag": "../../x"}))
        assert contents(pull()) == MODEL
        assert {path.resolve().parent for path in snapshot.iterdir()} == {blob_path(hub).parent}


class TestChoice:
    @pytest.mark.parametrize(
        ("suffix", "needed", "others", "result"),
        [
            (
                "",
                "model.safetensors config.json generation_config.json tokenizer.json "
                "tokenizer_config.json special_tokens_map.json added_tokens.json "
                "chat_template.jinja",
                "pytorch_model.bin tokenizer.model model.py onnx/model.onnx onnx/config.json "
                "README.md original/model.pth m-Q8_0.gguf",
                "",
            ),
            ("", "pytorch_model.bin config.json tokenizer.model", "training_args.bin", ""),
            ("", f"model.safetensors config.json {VOCABULARY}", "hf_rwkv_tokenizer.py", ""),
            ("/b", "b/model.safetensors b/config.json", "model.safetensors config.json", "b"),
            ("/b/x.bin", "b/x.bin b/config.json b/tokenizer.json", "b/y.bin", "b/x.bin"),
            ("/" + SHARDS[1], " ".join([*SHARDS, "config.json"]), "x.safetensors", SHARDS[1]),
            ("/a.pth", f"a.pth {VOCABULARY}", "b.pth config.json", "a.pth"),
            ("", "model.safetensors vocab.json merges.txt", "README.md", ""),
            ("", "model.safetensors tokenizer.json", "vocab.json merges.txt tiktoken.model", ""),
            ("", "model.safetensors tiktoken.model", "vocab.json", ""),
            ("", "model.safetensors qwen.tiktoken", "tokenization_qwen.py", ""),
            ("", "model.safetensors tekken.json", "params.json", ""),
            ("", "only.pth", "README.md", "only.pth"),
            ("/tokenizer.json", "tokenizer.json tokenizer_config.json", "a.pth", "tokenizer.json"),
            ("", "m-Q8_0.gguf", "m-F16.gguf m-Q4_0.gguf mmproj-Q8_0.gguf", "m-Q8_0.gguf"),
            ("", "m.q4_0.gguf", "m.f16.gguf m.q4_0_4_4.gguf config.json", "m.q4_0.gguf"),
            ("", "m-F16.gguf", "m-BF16.gguf m-F32.gguf", "m-F16.gguf"),
            ("", "m.gguf", "mmproj.gguf imatrix.gguf", "m.gguf"),
            ("", "m-Q4_K_M.gguf", "m-Q2_K.gguf m-Q6_K.gguf", "m-Q4_K_M.gguf"),
            ("", "m-F16.gguf mtp-m-Q8_0.gguf", " ".join(COMPANIONS[1:]), "m-F16.gguf"),
            ("", "m-MTP-Q8_0.gguf mtp-m-Q8_0.gguf", "m-MTP-F16.gguf", "m-MTP-Q8_0.gguf"),
            (":MTP-Q8_0", "m-MTP-Q8_0.gguf", "m-Q8_0.gguf", "m-MTP-Q8_0.gguf"),
            (":IQ3_M", "m-imatrix-IQ3_M.gguf", "m-F16.gguf", "m-imatrix-IQ3_M.gguf"),
            (":Q6_K", "m-Q6_K.gguf", "m-UD-Q6_K.gguf m.i1-Q6_K.gguf m-Q6_K-x.gguf", "m-Q6_K.gguf"),
            (":Q6_K", "m-UD-Q6_K.gguf", "m-Q8_0.gguf", "m-UD-Q6_K.gguf"),
            (":Q6_K", "m-Q6_K.gguf", "m-Q6_K-1-of-2.gguf m-Q6_K-2-of-2.gguf", "m-Q6_K.gguf"),
            (":Q6_K", "m-Q6_K-1-of-1.gguf", "UD-Q6_K/m.gguf", "m-Q6_K-1-of-1.gguf"),
            (":q4_k", "m-Q4_K.gguf", "m-Q4_K_M.gguf m-IQ4_K.gguf model.safetensors", "m-Q4_K.gguf"),
            (":F16", "m_f16.gguf", "m_bf16.gguf mmproj-m-f16.gguf", "m_f16.gguf"),
            (":Q6_K", "Q6_K/m-1-of-2.gguf Q6_K/m-2-of-2.gguf", "m.gguf", "Q6_K/m-1-of-2.gguf"),
            ("/m-02-of-02.gguf", "m-01-of-02.gguf m-02-of-02.gguf", "m.gguf", "m-01-of-02.gguf"),
        ],
    )
    def test_only_what_is_needed_comes(self, hub, pull, suffix, needed, others, result):
        snapshot = hub.add(REPO, files(*needed.split(), *others.split()))
        assert pull(REPO + suffix) == snapshot / result
        assert contents(snapshot) == files(*needed.split())

    @pytest.mark.parametrize("file", ["", "b.safetensors"])
    def test_an_index_names_the_shards(self, hub, pull, file):
        shards = ["a.safetensors", "b.safetensors"]
        needed = {**CONFIG, **files(*shards), INDEX: index_of(*shards)}
        snapshot = hub.add(REPO, needed | files("consolidated.safetensors", "pytorch_model.bin"))
        assert pull(str(Path(REPO, file))) == snapshot / file
        assert contents(snapshot) == needed

    def test_odd_characters_survive_the_address_and_the_record(self, hub, pull):
        name = 'a b/"50%" #1?\\é.gguf'
        snapshot = hub.add(REPO, files(name))
        assert pull() == pull(HF_HUB_OFFLINE="1") == snapshot / name
        assert contents(snapshot) == files(name)

    @pytest.mark.parametrize(
        ("suffix", "repository", "cause"),
        [
            ("", files("a.pth", "b.pth"), "from a.pth, b.pth"),
            ("", files(*(f"goose-{i:04}.pth" for i in range(200))), "more"),
            ("", files("a-Q8_0.gguf", "b-Q8_0.gguf", "c-F16.gguf"), "a-Q8_0.gguf, b-Q8_0.gguf"),
            (":K_M", files("m-Q4_K_M.gguf"), "no GGUF file has that tag"),
            (":F16", files("m-Q8_0.gguf", "mmproj-F16.gguf"), "from m-Q8_0.gguf"),
            (":Q8_0", files("m-F16.gguf", *COMPANIONS), "no GGUF file has that tag"),
            ("", files("mtp-m-Q8_0.gguf"), "mtp-m-Q8_0.gguf is a draft head"),
            ("", files("adapter_model.safetensors", "adapter_config.json"), "merged"),
            ("", files("model.onnx"), "no safetensors, GGUF or PyTorch weights"),
            ("", files(".gitattributes"), "no safetensors"),
            ("/b.gguf", files("a.gguf"), "no such file"),
            ("", files("m-1-of-2.gguf"), "lacks m-2-of-2.gguf"),
            ("", {INDEX: index_of(*SHARDS)} | files(SHARDS[0]), f"lacks {SHARDS[1]}"),
            ("", {INDEX: index_of("../../x")}, "lacks ../../x"),
            ("", {INDEX: b"{}"}, "no weight_map"),
        ],
    )
    def test_a_name_that_fits_no_one_model(self, hub, refused, suffix, repository, cause):
        hub.add(REPO, repository)
        assert cause in refused(REPO + suffix)
        assert downloads(hub) == []

    def test_tokenizing_leaves_the_weights(self, gander, hub):
        lines = "".join(f"{byte + 1} {bytes([byte])!r} 1\n" for byte in range(256))
        needed = {"config.json": b"{}", VOCABULARY: lines.encode()}
        snapshot = hub.add(REPO, needed | files("model.safetensors"))
        assert json.loads(gander("tokenize", REPO, "-p", "a", env=hub.env).stdout) == [98]
        assert contents(snapshot) == needed

    def test_a_folder_passes_over_companions(self, gander, tmp_path):
        (tmp_path / COMPANIONS[0]).write_bytes(b"no model")
        assert "no model by itself" in gander.fails("info", tmp_path)
        for name in COMPANIONS:
            (tmp_path / name.replace("/", "-")).write_bytes(b"no model")
        gander("dummy", "llama", "-o", tmp_path / "m-F16.gguf")
        gander("info", tmp_path)

    @pytest.mark.parametrize(
        ("model", "head"),
        [
            ("m-MTP-Q4_K_M", "m-dflash-Q8_0"),
            ("m-MTP-Q4_K_M", "MTP/m-MTP-Q8_0"),
            ("m-MTP-Q4_K_M", "m-MTP-head-Q8_0"),
            ("m-Vision-Q4_K_M", "m-mtp-Q8_0"),
            ("m-Q4_K_M", "m-audio-encoder-F16"),
        ],
    )
    def test_sizes_tell_what_names_do_not(self, gander, hub, pull, tmp_path, model, head):
        (folder := tmp_path / "folder").mkdir()
        gander("dummy", "llama", "--config", TINY, "-o", path := folder / f"{model}.gguf")
        whole = path.read_bytes()
        (folder / f"{head.replace('/', '-')}.gguf").write_bytes(part := whole[: len(whole) // 4])
        gander("info", folder)
        snapshot = hub.add(REPO, {path.name: whole, f"{head}.gguf": part})
        assert pull() == snapshot / path.name

    def test_a_tag_takes_a_model_that_holds_its_own_head(self, hub, pull):
        snapshot = hub.add(REPO, {"m-Q8_0.gguf": bytes(850), "m-MTP-Q4_K_M.gguf": bytes(520)})
        assert pull(f"{REPO}:Q4_K_M") == snapshot / "m-MTP-Q4_K_M.gguf"

    def test_a_companion_in_the_cache_is_no_model(self, hub, pull, refused):
        older = hub.add(REPO, files("m-F16.gguf", "mtp-m-Q8_0.gguf"))
        pull(f"{REPO}/mtp-m-Q8_0.gguf")
        shutil.rmtree(older.parents[1] / "trees")
        refused(HF_HUB_OFFLINE="1")
        assert pull() == older / "m-F16.gguf"
        hub.add(REPO, files("m-F16.gguf", "mtp-m-Q8_0.gguf", "README.md"))
        pull(f"{REPO}/mtp-m-Q8_0.gguf")
        assert pull(HF_HUB_OFFLINE="1") == older / "m-F16.gguf"

    def test_every_page_of_a_listing_is_read(self, hub, pull, snapshot):
        hub.page_size = 1
        assert contents(pull()) == MODEL


class TestCache:
    def test_layout(self, hub, pull, snapshot):
        assert pull() == snapshot
        assert os.readlink(snapshot / "model.safetensors") == f"../../blobs/{BLOB}"
        assert (snapshot.parents[1] / "refs/main").read_text() == snapshot.name
        assert set(contents(blob_path(hub).parent)) == {etag(*file) for file in MODEL.items()}

    @pytest.mark.parametrize(
        ("variables", "place"),
        [
            ({"HUGGINGFACE_HUB_CACHE": "~/old", "HF_HOME": "~/hf"}, "old"),
            ({"HF_HUB_CACHE": "~/new", "HUGGINGFACE_HUB_CACHE": "~/old"}, "new"),
            ({"HF_HOME": "~/hf", "XDG_CACHE_HOME": "~/xdg"}, "hf/hub"),
            ({"XDG_CACHE_HOME": "~/xdg"}, "xdg/huggingface/hub"),
            ({}, ".cache/huggingface/hub"),
        ],
    )
    def test_place(self, pull, snapshot, tmp_path, variables, place):
        unset = dict.fromkeys(
            ["HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE", "HF_HOME", "XDG_CACHE_HOME"]
        )
        assert pull(**unset | variables, HOME=str(tmp_path)).parents[2] == tmp_path / place

    def test_a_cached_model_costs_one_request_or_offline_none(self, hub, pull, snapshot):
        pull()
        hub.requests.clear()
        assert pull(HF_HUB_OFFLINE=None, TRANSFORMERS_OFFLINE="1") == snapshot
        assert pull(HF_HUB_OFFLINE="true") == pull() == snapshot
        assert len(hub.requests) == 1

    def test_a_new_commit_brings_only_what_changed(self, hub, pull, snapshot):
        pull()
        changed = MODEL | {"config.json": b"[]"}
        assert hub.add(REPO, changed) == pull()
        assert contents(pull(HF_HUB_OFFLINE="1")) == changed
        assert downloads(hub) == [None]

    @pytest.mark.parametrize("recorded", [True, False])
    def test_a_small_file_does_not_displace_the_model(self, hub, pull, snapshot, recorded):
        pull()
        if not recorded:
            shutil.rmtree(snapshot.parents[1] / "trees")
        newer = hub.add(REPO, MODEL | files("model.safetensors"))
        assert pull(f"{REPO}/config.json") == newer / "config.json"
        assert pull(HF_HUB_OFFLINE="1") == snapshot
        assert pull() == pull(HF_HUB_OFFLINE="1") == newer

    def test_without_weights_a_small_file_is_updated(self, hub, pull, snapshot):
        name = f"{REPO}/config.json"
        pull(name)
        newer = hub.add(REPO, MODEL | {"config.json": b"[]"})
        assert pull(name) == pull(name, HF_HUB_OFFLINE="1") == newer / "config.json"

    def test_a_failed_update_leaves_the_older_model(self, hub, pull, refused, snapshot):
        pull()
        hub.add(REPO, MODEL | files("model.safetensors"))
        hub.fault(STORAGE, status=404)
        refused()
        assert pull(HF_HUB_OFFLINE="1") == snapshot

    @pytest.mark.parametrize(
        ("fault", "n_requests"),
        [
            *((fault, N_ROUTES) for fault in ({"status": 503}, {"status": 403})),
            ({"body": b"<html>", "headers": {}}, N_ROUTES),
            ({"cut_at": 0, "stall": True}, 1),
        ],
    )
    def test_the_cache_serves_when_the_hub_does_not(self, hub, pull, snapshot, fault, n_requests):
        pull()
        hub.requests.clear()
        hub.fault("", **fault)
        assert pull(HF_HUB_ETAG_TIMEOUT="1500000000") == snapshot
        assert len(hub.requests) == n_requests

    def test_without_a_network(self, hub, pull, refused, snapshot):
        pull()
        hub.stop()
        assert pull() == snapshot
        assert "check the network" in refused("org/other")
        assert "not in the cache" in refused("org/other", HF_HUB_OFFLINE="1")

    @pytest.mark.parametrize("recorded", [True, False])
    @pytest.mark.parametrize("lost", [SHARDS[1], "tokenizer.json"])
    def test_a_part_does_not_pass_for_the_whole(self, hub, pull, refused, recorded, lost):
        model = {**CONFIG, **files(*SHARDS), INDEX: index_of(*SHARDS)}
        snapshot = hub.add(REPO, model)
        pull()
        if not recorded:
            shutil.rmtree(snapshot.parents[1] / "trees")
        assert pull(HF_HUB_OFFLINE="1") == snapshot
        (snapshot / lost).resolve().unlink()
        assert "unset HF_HUB_OFFLINE" in refused(HF_HUB_OFFLINE="1")
        hub.fault("", times=N_ROUTES, status=404)
        assert "HTTP 404" in refused()
        assert contents(pull()) == model

    @pytest.mark.parametrize("damaged", [f"blobs/{BLOB}", "refs/main", "trees/*"])
    def test_damage_is_mended(self, pull, snapshot, damaged):
        pull()
        next(snapshot.parents[1].glob(damaged)).write_text("../..")
        assert contents(pull()) == contents(pull(HF_HUB_OFFLINE="1")) == MODEL

    def test_plain_files_and_chains_of_links_serve(self, hub, pull, snapshot):
        pull()
        (snapshot / "config.json").resolve().replace(snapshot / "config.json")
        blob_path(hub).symlink_to(blob_path(hub).rename(hub.cache / "shared"))
        assert contents(pull(HF_HUB_OFFLINE="1")) == MODEL


class TestSharingWithHuggingfaceHub:
    @staticmethod
    def python(hub, code):
        env = os.environ | hub.env | {"HF_HUB_DISABLE_XET": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
        command = [sys.executable, "-c", f"import huggingface_hub as hf\n{code}"]
        return subprocess.check_output(command, env=env, text=True).split()

    def test_it_reads_ours(self, hub, pull, snapshot):
        pull()
        code = (
            f"print(hf.snapshot_download('{REPO}', local_files_only=True))\n"
            f"print(hf.hf_hub_download('{REPO}', 'model.safetensors'))\n"
            f"print(max(file.size for file in hf.get_cached_repo_tree('{REPO}')))\n"
            "print(len(hf.scan_cache_dir().warnings))"
        )
        expected = [snapshot, snapshot / "model.safetensors", len(WEIGHTS), 0]
        assert self.python(hub, code) == [str(value) for value in expected]
        assert downloads(hub) == [None]

    def test_it_reads_a_revision_that_came_without_the_api(self, hub, pull, snapshot):
        other = hub.add(REPO, MODEL | files("model.safetensors"), "refs/pr/7")
        hub.fault("^/api/models/", status=404)
        pull(f"{REPO}@refs/pr/7")
        call = f"hf.hf_hub_download('{REPO}', 'model.safetensors', revision='refs/pr/7'"
        code = f"print({call}, local_files_only=True), {call}))"
        assert self.python(hub, code) == [str(other / "model.safetensors")] * 2
        assert downloads(hub) == [None]

    @pytest.mark.parametrize(
        "code",
        [
            f"hf.snapshot_download('{REPO}')",
            f"for name in {list(MODEL)}: hf.hf_hub_download('{REPO}', name)",
        ],
    )
    def test_we_read_its(self, hub, pull, snapshot, code):
        self.python(hub, code)
        hub.requests.clear()
        assert pull(HF_HUB_OFFLINE="1") == pull() == snapshot
        assert all(request.path.startswith("/api/models/") for request in hub.requests)


@pytest.mark.usefixtures("snapshot")
class TestTransfer:
    def test_it_resumes_as_often_as_it_gains_ground(self, hub, pull):
        hub.fault(STORAGE, times=5, cut_at=1000)
        assert contents(pull()) == MODEL
        assert downloads(hub) == [None, *(f"bytes={n}000-" for n in range(1, 6))]

    def test_it_resumes_in_the_next_run(self, hub, pull, refused):
        hub.fault(STORAGE, times=1, cut_at=1000)
        hub.fault(STORAGE, times=1, status=404)
        assert "model.safetensors" in refused()
        assert not blob_path(hub).exists()
        assert contents(pull()) == MODEL
        assert downloads(hub)[-1] == "bytes=1000-"

    def test_a_server_may_ignore_the_range(self, hub, pull):
        hub.fault(STORAGE, times=1, cut_at=1000)
        hub.alter(STORAGE, lambda _: Reply(body=WEIGHTS))
        assert contents(pull()) == MODEL
        assert len(downloads(hub)) == 2

    @pytest.mark.parametrize(
        ("left", "asked"),
        [(b"junk", ["bytes=4-", None]), (WEIGHTS + b"!", [None]), (WEIGHTS, [])],
        ids=["damaged", "too long", "whole"],
    )
    def test_what_an_earlier_run_left_is_checked(self, hub, pull, left, asked):
        blob_path(hub).parent.mkdir(parents=True)
        blob_path(hub, ".gander-part").write_bytes(left)
        assert contents(pull()) == MODEL
        assert downloads(hub) == asked

    @pytest.mark.parametrize(
        ("file", "change", "cause"),
        [
            ("model.safetensors", lambda body: body[::-1], "hash"),
            ("config.json", lambda body: body[::-1], "hash"),
            ("model.safetensors", lambda body: body + b"!", "more than the 300000 bytes"),
            ("model.safetensors", lambda _: b"", "ends too soon"),
        ],
    )
    def test_wrong_content_is_discarded(self, hub, refused, snapshot, file, change, cause):
        hub.alter(f"/content/.*/{file}", lambda reply: replace(reply, body=change(reply.body)))
        assert cause in refused()
        assert list(hub.cache.glob(f"*/blobs/{etag(file, MODEL[file])}*")) == []
        assert not (snapshot / file).is_symlink()

    def test_a_stall_times_out_and_resumes(self, hub, pull):
        hub.fault(STORAGE, times=1, cut_at=1000, stall=True)
        assert contents(pull(HF_HUB_DOWNLOAD_TIMEOUT="0.5")) == MODEL
        assert "bytes=1000-" in downloads(hub)

    @pytest.mark.parametrize("place", [STORAGE, "/tree/"])
    def test_ctrl_c_ends_a_stall(self, hub, pull, pulling, place):
        hub.fault(place, times=1, cut_at=10, stall=True)
        with pulling() as process:
            assert hub.stalled.wait(60)
            process.send_signal(signal.SIGINT)
            assert process.wait(60) == -signal.SIGINT
        assert not blob_path(hub).exists()
        assert contents(pull()) == MODEL

    def test_two_pulls_share_one_download(self, hub, pulling, snapshot):
        hub.fault(STORAGE, cut_at=1000, stall=True)
        with pulling() as first:
            assert hub.stalled.wait(60)
            with pulling() as second:
                with pytest.raises(subprocess.TimeoutExpired):
                    second.wait(0.5)
                hub.resume()
                outputs = [process.communicate(timeout=60)[0] for process in (first, second)]
        assert outputs == [f"{snapshot}\n"] * 2
        assert downloads(hub) == [None]

    def test_another_programs_lock_is_respected_until_ctrl_c(self, hub, pulling):
        path = hub.cache / ".locks" / "models--org--goose" / f"{BLOB}.lock"
        path.parent.mkdir(parents=True)
        hub.fault("/content/.*/config.json", cut_at=0, stall=True)
        with path.open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            with pulling() as process:
                assert hub.stalled.wait(60)
                hub.resume()
                with pytest.raises(subprocess.TimeoutExpired):
                    process.wait(0.5)
                process.send_signal(signal.SIGINT)
                assert process.wait(60) == -signal.SIGINT
        assert downloads(hub) == []

    def test_a_disk_that_fills_up(self, hub, pull, pulling):
        def limit_files():
            signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
            resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))

        with pulling(preexec_fn=limit_files) as process:
            assert "free some space" in process.communicate(timeout=60)[1]
            assert process.returncode == 1
        assert not blob_path(hub).exists()
        assert contents(pull()) == MODEL
        assert downloads(hub) == [None, "bytes=100000-"]

    def test_a_file_too_large_for_the_disk_is_not_begun(self, hub, refused):
        change_listing(hub, "model.safetensors", size=2**62)
        assert "free some space" in refused()
        assert downloads(hub) == []


@pytest.mark.usefixtures("snapshot")
class TestReplies:
    @pytest.mark.parametrize(
        ("reply", "cause", "n_tries"),
        [
            (Reply(401), "no such repository, or it is private", N_ROUTES),
            (refusal(404, "RepoNotFound"), "no such repository", 2),
            (refusal(404, "RevisionNotFound"), "no branch, tag or commit main", N_ROUTES),
            (Reply(403), "mirror", N_ROUTES),
            (Reply(404), "HTTP 404", N_ROUTES),
            (Reply(429, {"RateLimit": '"api";r=0;t=240'}), "in 240 s", 2),
            (Reply(429, {"Retry-After": "100"}), "in 100 s", 2),
            (Reply(500), "HTTP 500", 4 * N_ROUTES),
            (Reply(body=b"<html>Log in</html>"), "login page", N_ROUTES),
            (Reply(), "JSON", N_ROUTES),
            (Reply(302), "redirects", 1),
            (Reply(302, {"Location": "/again"}), "redirects", 11),
            (Reply(302, {"Location": "file:///no/such/file"}), "http://", 1),
            (json_reply({"sha": "../../../escape"}), "invalid commit", N_ROUTES),
        ],
    )
    def test_failures_name_their_cause(self, hub, refused, reply, cause, n_tries):
        hub.alter("", lambda _: reply)
        assert cause in refused()
        assert len(hub.requests) == n_tries
        assert not hub.cache.exists()

    def test_passing_trouble_is_waited_out(self, hub, pull):
        hub.fault("/revision/", times=1, status=429, headers={"RateLimit": '"api";r=0;t=1'})
        hub.fault("/tree/", times=1, cut_at=50)
        hub.fault("/resolve/", times=1, status=502)
        hub.fault(STORAGE, times=1, status=403)  # As when a signed address has expired.
        assert contents(pull()) == MODEL

    @pytest.mark.parametrize(
        "fields",
        [
            *({"path": path} for path in ["../../../../x.gguf", "/x.gguf", "a//b", "a/./b", "", 7]),
            {"oid": "../../../x"},
            {"lfs": {"oid": "../" * 21 + "x"}},
            {"size": -1},
            {"size": "1"},
        ],
    )
    def test_a_hostile_listing_writes_nothing(self, hub, refused, fields):
        change_listing(hub, "model.safetensors", **fields)
        assert "invalid" in refused()
        assert not hub.cache.exists()

    def test_headers_never_name_a_file(self, hub, pull, snapshot):
        hostile = dict.fromkeys(["ETag", "X-Linked-Etag", "X-Repo-Commit"], "../../../x")
        hub.alter("", lambda reply: replace(reply, headers=reply.headers | hostile))
        assert pull() == snapshot
        assert blob_path(hub).read_bytes() == WEIGHTS

    def test_pages_without_end(self, hub, refused):
        link = f'</api/models/{REPO}/tree/main>; rel="next"'
        hub.alter("/tree/", lambda _: json_reply([], {"Link": link}))
        assert "no end" in refused()


@pytest.mark.usefixtures("snapshot")
class TestAccess:
    def test_a_gated_repository(self, hub, pull, refused):
        hub.gated[REPO] = "hf_right"
        assert "gated" in (line := refused()) and "set HF_TOKEN" in line
        assert "gated" in (line := refused(HF_TOKEN="hf_wrong")) and "hf_wrong" not in line
        assert contents(pull(HF_TOKEN="hf_right")) == MODEL

    def test_a_refused_token_is_dropped(self, hub, pull, refused):
        hub.expired.add("hf_old")
        assert contents(pull(HF_TOKEN="hf_old")) == MODEL
        assert [bool(r.headers.get("authorization")) for r in hub.requests].count(True) == 1
        assert "that your token is valid" in refused("org/private", HF_TOKEN="hf_old")

    def test_a_dropped_token_is_taken_up_where_it_is_needed(self, hub, pull):
        hub.gated[REPO] = "hf_right"
        hub.fault("/revision/", times=1, status=401)
        hub.alter("/tree/", lambda _: json_reply([tree_entry(*file) for file in MODEL.items()]))
        assert contents(pull(HF_TOKEN="hf_right")) == MODEL

    def test_the_token_stays_with_the_hub(self, hub, pull):
        link = f'<{hub.storage_url}/api/models/{REPO}/tree/main?cursor=9>; rel="next"'
        hub.fault("/tree/", times=1, headers={"Link": link})
        pull(HF_TOKEN="hf_secret")
        sent = {
            (f"http://{r.headers['host']}", r.headers.get("authorization")) for r in hub.requests
        }
        assert sent == {(hub.url, "Bearer hf_secret"), (hub.storage_url, None)}
        assert any("cursor=9" in request.path for request in hub.requests)

    @pytest.mark.parametrize(
        ("env", "sent"),
        [
            ({}, "Bearer hf_file"),
            ({"HF_TOKEN_PATH": None}, "Bearer hf_file"),
            ({"HF_TOKEN_PATH": "/no/such/file"}, None),
            ({"HF_TOKEN": "hf_variable"}, "Bearer hf_variable"),
            ({"HUGGING_FACE_HUB_TOKEN": "hf_older"}, "Bearer hf_older"),
            ({"HF_HUB_DISABLE_IMPLICIT_TOKEN": "1"}, None),
        ],
    )
    def test_where_the_token_comes_from(self, hub, pull, env, sent):
        Path(hub.env["HF_HOME"]).mkdir()
        Path(hub.env["HF_TOKEN_PATH"]).write_text("hf_file\r\n")
        pull(**env)
        assert hub.requests[0].headers.get("authorization") == sent

    @pytest.mark.parametrize(
        ("variable", "value"),
        [("HF_TOKEN", "a\r\nX: y"), ("HF_ENDPOINT", "nonsense"), ("HF_HUB_ETAG_TIMEOUT", "soon")],
    )
    def test_a_bad_variable_is_named(self, hub, refused, variable, value):
        assert variable in refused(**{variable: value})
        assert hub.requests == []

    def test_a_final_slash_and_long_timeouts_are_taken(self, hub, pull, snapshot):
        timeouts = {"HF_HUB_ETAG_TIMEOUT": "1500000000", "HF_HUB_DOWNLOAD_TIMEOUT": "4294967296"}
        assert pull(HF_ENDPOINT=hub.url + "/", **timeouts) == snapshot

    @pytest.fixture
    def pem(self, tmp_path):
        pem = tmp_path / "hub.pem"
        request = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=mock"
        address = ["-addext", "subjectAltName=IP:127.0.0.1"]
        subprocess.run(
            ["openssl", *request.split(), *address, "-keyout", pem, "-out", pem], check=True
        )
        return pem

    @pytest.mark.extended  # Not every system allows a mount namespace.
    def test_certificates_are_found_where_another_system_keeps_them(self, gander, pem, tmp_path):
        private = ["unshare", "--map-root-user", "--mount"]
        if subprocess.run([*private, "true"]).returncode:
            pytest.skip("mount namespaces are not allowed")
        move = 'mount -t tmpfs none /etc/ssl && cp "$0" /etc/ssl/cert.pem && exec "$@"'
        with MockHub(tmp_path / "secure", certificate=pem) as secure:
            snapshot = secure.add(REPO, MODEL)
            env = gander.environment({**secure.env, "SSL_CERT_FILE": None, "SSL_CERT_DIR": None})
            subprocess.run([*private, "sh", "-c", move, pem, gander.path, "pull", REPO], env=env)
        assert contents(snapshot) == MODEL

    def test_certificates_are_checked(self, pull, refused, pem, tmp_path):
        with MockHub(tmp_path / "secure", certificate=pem) as secure:
            secure.add(REPO, MODEL)
            assert "SSL_CERT_FILE" in refused(**secure.env)
            assert contents(pull(**secure.env, SSL_CERT_FILE=str(pem))) == MODEL
