"""`model.embed`, and the C calls that it does not use."""

import numpy as np
import pytest
from embedders import PROMPTS, Embedder
from package import ARCHITECTURES, PROGRAM, TOKENS, close, gander, load, same

TEXTS = ["Geese fly south.", "a", "Gänse " * 14]


def test_an_embedding_model(tmp_path):
    embedder = Embedder(dense=((40, "Tanh"),))
    model = gander.load(embedder.write(tmp_path, PROGRAM), precision="exact", threads=1)
    assert (model.info.pooling, model.info.embedding_size) == ("last", 40)
    vectors = model.embed(TEXTS)
    close(vectors, [embedder.embed(text) for text in TEXTS])
    same(model.embed(TEXTS[2]), vectors[2])
    same(model.embed(model.to_tokens(TEXTS)), vectors)
    query = embedder.embed(PROMPTS["query"] + "a", 8)
    close(model.embed("a", prompt_name="query", dimensions=8), query)
    for needs_head in (lambda: model.generate("a"), lambda: model("a"), lambda: model.W_U):
        with pytest.raises(gander.UnsupportedError, match="no output head"):
            needs_head()


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_every_family_pools_its_final_norm(architecture):
    model = load(architecture, chunk=5)
    hidden = model.run_with_cache(TOKENS, "ln_final.hook_out")[1]["ln_final.hook_out"][0]
    same(model.embed(TOKENS[0], pooling="last", normalize=False), hidden[-1])
    same(model.embed(TOKENS[0], pooling="cls", normalize=False), hidden[0])
    close(model.embed(TOKENS[0], pooling="mean", normalize=False), hidden.mean(0))


def test_hooks_apply():
    model = load(pooling="mean")
    with model.hooks([("ln_final.hook_out", lambda value, hook: np.ones_like(value))]):
        close(model.embed(TEXTS), np.full((3, model.info.width), model.info.width**-0.5))
    model.add_hook("ln_final.hook_out", lambda value, hook: value * np.nan)
    with pytest.raises(gander.NotFiniteError):
        model.embed("a")


def test_more_rows_than_are_computed_at_once():
    model = load("llama", pooling="last")
    vectors = model.embed([[i % 7] for i in range(1030)])
    same(vectors, model.embed([[i] for i in range(7)])[np.arange(1030) % 7])


def test_refusals():
    model = load("llama", context=8)
    with pytest.raises(gander.UnsupportedError, match="name no pooling"):
        model.embed("a")
    with pytest.raises(gander.ContextError):
        model.embed("x" * 20, pooling="last")
    with pytest.raises(gander.ArgumentError, match="dimensions"):
        model.embed("a", pooling="last", dimensions=0)


def test_a_runner_computes_the_same():
    api, model = gander._ffi, load(pooling="mean", chunk=5)
    owner, text = model._core.handle, api.to_c(TEXTS[0])
    options = api.sized("gander_embedding_options", text=text, length=len(TEXTS[0]))
    embedding = api.Handle(
        "embedding", api.lib.gander_embedding_create, owner.pointer, options, needs=(owner,)
    )
    runner = api.Handle("runner", api.lib.gander_runner_create, owner.pointer, needs=(owner,))
    values = np.empty(model.info.embedding_size, np.float32)
    room = api.ffi.from_buffer("float[]", values)
    with pytest.raises(gander.StateError, match="compute the embedding first"):
        api.call(api.lib.gander_embedding_read, embedding.pointer, room)
    api.call(api.lib.gander_embedding_compute, embedding.pointer, runner.pointer)
    api.call(api.lib.gander_embedding_read, embedding.pointer, room)
    same(values, model.embed(TEXTS[0]))
