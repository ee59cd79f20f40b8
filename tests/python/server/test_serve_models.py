"""Several models in one server: names, loading on demand, and unloading."""

import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
from serving import Server, wait_until

PROMPT = {"prompt": "abc", "max_tokens": 8, "temperature": 0, "return_token_ids": True}


@pytest.fixture(scope="module")
def shelf(gander, tmp_path_factory):
    """Three models, kept as people keep them, beside files that are no models."""
    folder = tmp_path_factory.mktemp("shelf")
    (folder / "maker/goose").mkdir(parents=True)
    gander("dummy", "llama", "-o", folder / "a.gguf")
    gander("dummy", "qwen35", "-o", folder / "b")
    gander("dummy", "rwkv7", "-o", folder / "maker/goose/c.gguf")
    shutil.copy(folder / "a.gguf", folder / "mmproj-F16.gguf")
    (folder / "notes.txt").write_text("mine")
    return folder


def loaded(server):
    return {m["id"] for m in server.get("/v1/models").json()["data"] if m["gander"]["loaded"]}


def tokens(server, model):
    return server.post("/v1/completions", PROMPT | {"model": model})["choices"][0]["token_ids"]


@pytest.fixture(scope="module")
def alone(gander, shelf):
    """What each model says when it is served alone."""
    replies = {}
    for name in ("a.gguf", "b", "maker/goose/c.gguf"):
        with Server(gander, shelf / name, "-t", 1) as server:
            replies[name] = tokens(server, "any name")
    assert len({tuple(reply) for reply in replies.values()}) == len(replies)
    return replies


def test_a_folder_is_served_by_name_and_on_demand(serve, shelf, alone):
    server = serve(shelf, "-t", 1)
    listed = server.get("/v1/models").json()["data"]
    assert [m["id"] for m in listed] == list(alone)
    assert [m["gander"]["architecture"] for m in listed] == ["llama", "qwen35", "rwkv7"]
    assert loaded(server) == set()
    assert tokens(server, "a") == alone["a.gguf"]
    assert loaded(server) == {"a.gguf"}
    assert {name: tokens(server, name) for name in alone} == alone
    assert server.get("/v1/models/maker%2Fgoose%2Fc.gguf").json()["id"] == "maker/goose/c.gguf"


def test_an_unknown_model_is_a_404_that_lists_them(serve, shelf):
    server = serve(shelf / "a.gguf", shelf / "b", "-t", 1)
    for model in ({"model": "c"}, {}, {"model": str(shelf / "a.gguf")}, {"model": "../b"}):
        response = server.request("POST", "/v1/completions", PROMPT | model)
        error = response.json()["error"]
        assert (response.status, error["code"]) == (404, "model_not_found")
        assert error["message"].endswith("a.gguf, b")
    assert server.request("GET", "/v1/models/c").status == 404
    assert loaded(server) == set()


def test_a_model_that_fails_to_load_harms_no_other(serve, shelf, alone, tmp_path):
    broken = tmp_path / "broken.gguf"
    broken.write_bytes((shelf / "a.gguf").read_bytes()[:5000])
    server = serve(shelf / "b", broken, "-t", 1, "--max-models", 1)
    assert tokens(server, "b") == alone["b"]
    response = server.request("POST", "/v1/completions", PROMPT | {"model": "broken.gguf"})
    assert response.status == 500
    assert str(tmp_path).encode() not in response.body
    assert loaded(server) == {"b"}
    server.get("/health")
    shutil.copy(shelf / "a.gguf", broken)
    assert tokens(server, "broken.gguf") == alone["a.gguf"]
    assert server.stop() == 0
    assert f"cannot load broken.gguf: {broken}" in server.log


def test_models_take_turns_in_too_little_room(serve, shelf, alone):
    server = serve(shelf, "-t", 1, "--max-models", 1)
    names = list(alone) * 6
    with ThreadPoolExecutor(6) as pool:
        replies = list(pool.map(lambda name: tokens(server, name), names))
    assert replies == [alone[name] for name in names]
    assert len(loaded(server)) == 1
    assert server.metrics()["requests_total"] == len(names)


def test_an_idle_model_is_unloaded_unless_it_has_uploads(serve, shelf, alone):
    server = serve(shelf, "-t", 1, "--unload-after", 1)
    reply = server.post("/v1/completions", PROMPT | {"model": "b"})
    wait_until(lambda: not loaded(server))
    state = server.get(f"/v1/states/{reply['id']}").body
    upload = server.post("/v1/states?model=b", state)["id"]
    refusal = server.request("POST", "/v1/completions", PROMPT | {"model": "a", "state": upload})
    assert (refusal.status, b"uploaded for the model b" in refusal.body) == (400, True)
    wait_until(lambda: "a.gguf" not in loaded(server))
    assert loaded(server) == {"b"}
    assert server.request("DELETE", f"/v1/states/{upload}").status == 200
    wait_until(lambda: not loaded(server))
    assert tokens(server, "b") == alone["b"]


def test_aliases(gander, serve, shelf, alone):
    server = serve(shelf, "-t", 1, "--alias", "big=b", "--alias", f"large={shelf}/b")
    names = [m["id"] for m in server.get("/v1/models").json()["data"]]
    assert names == ["a.gguf", "big", "large", "maker/goose/c.gguf"]
    assert tokens(server, "large") == tokens(server, "b") == alone["b"]
    assert serve(shelf / "b", "-t", 1, "--alias", "goose").complete("a")["model"] == "goose"
    for alias, cause in (("x", "NAME=MODEL"), ("x=d", "NAME=MODEL"), ("b=a.gguf", "both named b")):
        assert cause in gander("serve", shelf, "--alias", alias, status=2).stderr


def test_the_options_give_defaults_for_sampling(serve, shelf, alone):
    server = serve(shelf / "a.gguf", "-t", 1, "--temperature", 5, "--top-k", 1)
    body = {"prompt": "abc", "max_tokens": 8, "return_token_ids": True, "seed": 1}
    assert server.post("/v1/completions", body)["choices"][0]["token_ids"] == alone["a.gguf"]
    free = server.post("/v1/completions", body | {"top_k": 0})
    assert free["choices"][0]["token_ids"] != alone["a.gguf"]


def test_a_model_stays_if_the_client_that_wanted_its_place_leaves(serve, shelf, alone):
    server, name = serve(shelf, "-t", 1, "--max-models", 1), "maker/goose/c.gguf"
    endless = {"model": name, "prompt": "a", "max_tokens": 10**9, "ignore_eos": True}
    with server.begin("/v1/completions", endless | {"stream": True, "logprobs": 64}, 4096):
        server.wait_for(requests_running=1)
        with server.begin("/v1/completions", PROMPT | {"model": "b"}):
            wait_until(lambda: not loaded(server))
        assert tokens(server, name) == alone[name]
        assert server.metrics()["requests_running"] == 1


def test_a_cache_folder_that_cannot_be_made_is_logged(serve, shelf, alone, tmp_path):
    server = serve(shelf, "-t", 1, "--cache-dir", tmp_path / "cache")
    (tmp_path / "cache").touch()
    assert tokens(server, "b") == alone["b"]
    assert server.stop() == 0
    assert "serving b without the cache's folder" in server.log
