"""/v1/embeddings, on models as they are published and as `convert` writes them."""

import base64
import json
import re
from dataclasses import replace

import numpy as np
import pytest
from embedders import PACKAGE, PROMPTS, Embedder, amend, write_json
from serving import Server

from models import BOUND, Llama, Mistral, Qwen3, nmse

PATH = "/v1/embeddings"
EXACT = ("--precision", "exact", "--threads", 1)
TEXTS = ["Geese fly south.", "a", "Gänse " * 14]
DENSE = ((48, "Tanh"), (23, "Identity"))


def vectors(server, given, **fields):
    data = server.post(PATH, {"input": given, **fields})["data"]
    assert [item["index"] for item in data] == list(range(len(data)))
    return np.array([item["embedding"] for item in data], np.float32)


def refusal(server, given="a", status=400, **fields):
    response = server.request("POST", PATH, {"input": given, **fields})
    assert response.status == status, response.body
    return response.json()["error"]["message"]


def agrees(got, want):
    assert nmse(got, np.array(want)) < BOUND


@pytest.fixture
def converted(gander, tmp_path):
    def convert(model, name="converted.gguf"):
        assert not gander("convert", model, "--type", "f32", "-o", tmp_path / name).stderr
        return tmp_path / name

    return convert


@pytest.fixture(scope="module")
def published(gander, tmp_path_factory):
    embedder = Embedder(pooling="mean")
    return embedder, embedder.write(tmp_path_factory.mktemp("embedder"), gander.path)


@pytest.fixture(scope="module")
def server(gander, published):
    with Server(gander, published[1], *EXACT) as running:
        yield running


@pytest.mark.parametrize(
    "embedder",
    [
        Embedder(Qwen3(tied=True)),
        Embedder(Mistral(), "mean", DENSE),
        Embedder(Llama(), "cls", normalizes=False),
    ],
    ids=lambda embedder: embedder.pooling,
)
def test_the_files_decide_and_convert_keeps_them(gander, serve, converted, tmp_path, embedder):
    folder = embedder.write(tmp_path / "model", gander.path)
    for path in (folder, converted(converted(folder), "again.gguf")):
        server = serve(path, *EXACT)
        agrees(vectors(server, TEXTS), [embedder.embed(text) for text in TEXTS])
        query = embedder.embed(PROMPTS["query"] + "goose")
        agrees(vectors(server, "goose", prompt_name="query")[0], query)
        assert json.loads(gander("info", path, "--json").stdout)["pooling"] == embedder.pooling
        if not embedder.model.tied:
            assert "no output head" in gander.fails("run", path, "-p", "a")
            assert server.request("POST", "/v1/completions", {"prompt": "a"}).status == 400


def test_newer_settings_of_sentence_transformers(gander, serve, converted, tmp_path):
    embedder = Embedder(pooling="mean")
    folder = embedder.write(tmp_path / "model", gander.path)
    pooling = {"pooling_mode": "mean", "include_prompt": False}
    write_json(folder / "1_Pooling" / "config.json", pooling)
    amend(
        folder / "config_sentence_transformers.json", default_prompt_name="query", truncate_dim=16
    )
    for path in (folder, converted(folder)):
        server = serve(path, *EXACT)
        query = embedder.embed(PROMPTS["query"] + "goose", 16, skip=len(PROMPTS["query"]))
        agrees(vectors(server, "goose")[0], query)
        agrees(vectors(server, "goose", prompt="", dimensions=64)[0], embedder.embed("goose"))


def test_a_gguf_of_llama_cpp(gander, serve, tmp_path):
    embedder = Embedder(Qwen3(tied=True))
    release = embedder.model.release("gguf")
    release.settings["qwen3.pooling_type"] = 3
    server = serve(release.write(tmp_path / "last"), *EXACT)
    agrees(vectors(server, [5, 6, 7])[0], embedder.embed([5, 6, 7]))
    assert "only token ids" in refusal(server)
    release.settings["qwen3.pooling_type"] = 4
    assert "reranker" in refusal(serve(release.write(tmp_path / "rank")), [5], pooling="last")


def test_a_window_limits_the_context(gander, serve, tmp_path):
    folder = Embedder(Mistral()).write(tmp_path, gander.path)
    amend(folder / "config.json", sliding_window=16)
    server = serve(folder, "--context-shift")
    assert vectors(server, "x" * 15).shape == (1, 64)
    assert '"input[1]": the input (17 tokens) exceeds' in refusal(server, ["a", "x" * 16])


def test_a_model_without_a_pooling_needs_one(serve, tmp_path):
    embedder = Embedder(Llama())
    path = embedder.model.write(tmp_path, "hf")
    server = serve(path, *EXACT)
    assert "name no pooling" in refusal(server, [5, 6])
    agrees(vectors(server, [5, 6], pooling="last")[0], embedder.embed([5, 6]))
    server = serve(path, *EXACT, "--pooling", "mean")
    agrees(vectors(server, [5, 6])[0], replace(embedder, pooling="mean").embed([5, 6]))


@pytest.mark.parametrize("pooling", ["last", "mean"])
@pytest.mark.parametrize("family", ["thinker", "recurrent"])
def test_the_same_bits_alone_or_batched(serve, request, family, pooling):
    model = request.getfixturevalue(family)
    texts = [f"{i} geese " * (1 + i % 5) for i in range(12)]
    server = serve(*model, "--pooling", pooling)
    alone = np.concatenate([vectors(server, text) for text in texts])
    crowded = serve(*model, "--pooling", pooling, "--chunk", 7, "--parallel", 5, "--queue", 1)
    np.testing.assert_array_equal(vectors(crowded, texts), alone)


def test_the_shapes_of_the_api(server, published):
    embedder, folder = published
    reply = server.openai().embeddings.create(model="any", input=TEXTS, encoding_format="float")
    assert (reply.object, reply.model) == ("list", folder.name)
    ids = [embedder.tokens(text) for text in TEXTS]
    assert reply.usage.prompt_tokens == reply.usage.total_tokens == sum(map(len, ids))
    floats = np.array([item.embedding for item in reply.data], np.float32)
    np.testing.assert_array_equal(vectors(server, ids), floats)
    np.testing.assert_array_equal(vectors(server, ids[0]), floats[:1])
    for dimensions in (3, 4, 5):  # Base64 ends in each of its three ways.
        short = vectors(server, "goose", dimensions=dimensions)[0]
        agrees(short, embedder.embed("goose", dimensions))
        body = {"input": "goose", "dimensions": dimensions, "encoding_format": "base64"}
        packed = server.post(PATH, body)["data"][0]["embedding"]
        assert packed == base64.b64encode(short.tobytes()).decode()
    plain = replace(embedder, normalizes=False).embed("goose")
    agrees(vectors(server, "goose", normalize=False)[0], plain)


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"given": None}, '"input" must be'),
        ({"given": []}, "no token"),
        ({"given": ["a", 1.5]}, '"input[1]" must be'),
        ({"given": [[1], [320]]}, '"input[1][0]" must be a token id'),
        ({"given": ["a"] * 2049}, "more than 2048"),
        ({"given": [1], "prompt_name": "query"}, "not with ids"),
        ({"dimensions": 0}, '"dimensions"'),
        ({"dimensions": 65}, "this model's 64"),
        ({"encoding_format": "int8"}, '"encoding_format"'),
        ({"pooling": "max"}, "last, mean or cls"),
        ({"prompt_name": "goose"}, "query, document"),
        ({"truncate_prompt_tokens": 4}, '"truncate_prompt_tokens"'),
        ({"output_dimension": 8}, '"output_dimension"'),
        ({"output_dtype": "int8"}, '"output_dtype"'),
        ({"embd_normalize": 0}, '"embd_normalize"'),
        ({"state": "a"}, '"state"'),
    ],
)
def test_bad_requests(server, fields, words):
    assert words in refusal(server, **fields)


def modules(*kinds, path="1_Pooling"):
    return [{"type": PACKAGE + kind, "path": path if i else ""} for i, kind in enumerate(kinds)]


@pytest.mark.parametrize(
    ("file", "change", "words"),
    [
        ("1_Pooling/config.json", {"pooling_mode": "max"}, "mode is max"),
        ("1_Pooling/config.json", {"pooling_mode_mean_tokens": True}, "2 pooling modes"),
        ("2_Dense/config.json", {"activation_function": "torch.nn.GELU"}, "GELU"),
        ("2_Dense/config.json", {"use_residual": True}, "use_residual"),
        ("config.json", {"auto_map": {"AutoModel": "own.Model"}}, "auto_map"),
        ("sentence_bert_config.json", {"do_lower_case": True}, "do_lower_case"),
        ("modules.json", modules("Transformer", "Pooling", "LayerNorm"), "LayerNorm"),
        ("modules.json", modules("Transformer", "Pooling", path="../other"), "inside"),
        ("modules.json", modules("Transformer", "Pooling", path="absent"), "is missing"),
    ],
)
def test_what_cannot_be_computed_is_named(gander, serve, tmp_path, file, change, words):
    folder = Embedder(dense=DENSE).write(tmp_path / "model", gander.path)
    if isinstance(change, dict):
        amend(folder / file, **change)
    else:
        write_json(folder / file, change)
    assert words in refusal(serve(folder), pooling="last")
    out = tmp_path / "out.gguf"
    assert words in gander("convert", folder, "--type", "f32", "-o", out).stderr
    assert "pooling" not in json.loads(gander("info", out, "--json").stdout)


@pytest.mark.parametrize(
    "setting", [{"use_bidirectional_attention": True}, {"architectures": ["LlamaBiModel"]}]
)
def test_attention_to_later_tokens_is_refused(gander, tmp_path, setting):
    folder = Embedder(Llama()).write(tmp_path, gander.path)
    amend(folder / "config.json", **setting)
    assert "attention to later tokens" in gander.fails("info", folder)


def test_a_download_brings_the_modules(gander, serve, hub, tmp_path):
    embedder = Embedder(dense=DENSE)
    folder = embedder.write(tmp_path / "model", gander.path)
    found = (path for path in folder.rglob("*") if path.is_file())
    hub.add("org/embed", {str(path.relative_to(folder)): path.read_bytes() for path in found})
    for env in (hub.env, hub.env | {"HF_HUB_OFFLINE": "1"}):
        agrees(vectors(serve("org/embed", *EXACT, env=env), "goose")[0], embedder.embed("goose"))


def test_a_response_must_fit_the_budget(gander, serve, tmp_path):
    folder = Embedder(dense=((2048, "Identity"),)).write(tmp_path, gander.path)
    server = serve(folder, "--memory", "32M")
    response = server.request("POST", PATH, {"input": ["a"] * 2048})
    assert response.status in (413, 429, 503) and "memory" in response.json()["error"]["message"]
    assert vectors(server, "a").shape == (1, 2048)


def test_a_client_that_leaves_cancels_its_inputs(serve, recurrent):
    server = serve(*recurrent, "--pooling", "last", "--parallel", 2)
    with server.begin(PATH, {"input": ["x" * 1_000_000] * 3}):
        server.wait_for(requests_running=2)
    server.wait_until_idle()
    assert server.metrics()["prompt_tokens_total"] < 2_500_000
    assert len(vectors(server, "a")) == 1


def test_unknown_fields_are_logged_once(gander, published):
    with Server(gander, published[1], *EXACT) as server:
        for _ in range(2):
            vectors(server, "a", goose=1, user="b", truncate=False, embed_dtype="float32")
    assert re.findall(r"ignoring the (.*)", server.log) == ['unknown field "goose"']


def test_among_several_models(serve, server, published, recurrent):
    several = serve(recurrent[0], published[1], *EXACT)
    listed = several.get("/v1/models").json()["data"]
    assert [model["gander"]["pooling"] for model in listed] == [None, "mean"]
    got = vectors(several, TEXTS, model=published[1].name)
    np.testing.assert_array_equal(got, vectors(server, TEXTS))
    assert "no pooling" in refusal(several, model="goose")
    assert "goose.gguf" in refusal(several, status=404)


def test_in_a_batch(gander, server, published):
    line = {"custom_id": "a", "url": PATH, "body": {"input": TEXTS}}
    run = gander("run", published[1], *EXACT, "--seed", 1, "--batch", "-", stdin=json.dumps(line))
    response = json.loads(run.stdout)["response"]["body"]
    assert response["data"] == server.post(PATH, line["body"])["data"]
