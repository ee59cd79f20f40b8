"""T5 against NumPy, and in Python. test_t5_commands.py has the program and the real weights."""

import importlib

import numpy as np
import pytest
from models.t5 import T5, buckets_of
from package import close, gander, program, same

from models import BOUND, nmse, recordings

MODELS = {
    "flan": T5(layers=(2, 3)),
    "original": T5(layers=(3, 1), gated=False, tied=True, buckets=8, farthest=20),
}
N_TOKENS = 280  # Each stack gets three pages, and distances past the last bucket.


def load(path, **options):
    return gander.load(path, **{"device": "cpu", "threads": 1, "precision": "exact"} | options)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return load(MODELS["flan"].write(tmp_path_factory.mktemp("t5"), "hf"))


def check(reference, path, device="cpu"):
    tokens = reference.tokens(N_TOKENS)
    expected, (source, reply) = reference.forward(tokens), reference.split(tokens)
    names = [name for name in expected if name != "logits"]
    loaded = load(path, device=device, chunk=48)
    logits, cache = loaded.run_with_cache(source, names, decoder_input=reply)
    assert nmse(logits[0], expected["logits"]) < BOUND
    for name in names:
        assert nmse(cache[name][0], expected[name]) < BOUND, name
    same(loaded(source, decoder_input=reply), logits)


@pytest.mark.parametrize("name", recordings.ENCODER_DECODERS)
def test_numpy_gives_what_transformers_does(name):
    reference = recordings.ENCODER_DECODERS[name]
    logits = reference.forward(reference.tokens(recordings.N_TOKENS))["logits"]
    assert nmse(logits, np.load(recordings.FOLDER / f"{name}.npy")) < BOUND


def test_the_buckets_begin_where_transformers_has_them():
    starts = np.unique(buckets_of(-np.arange(200), 32, 128, True), return_index=True)[1]
    assert starts[8:].tolist() == [8, 12, 16, 23, 32, 46, 64, 91]


@pytest.mark.parametrize("layout", T5.LAYOUTS)
@pytest.mark.parametrize("name", MODELS)
def test_each_layout(tmp_path, name, layout):
    path = MODELS[name].write(tmp_path, layout)
    check(MODELS[name], path, "ref" if layout == "bin" else "cpu")


def test_a_config_that_calls_every_model_tied(tmp_path):
    release = MODELS["flan"].release("hf")
    release.settings |= {"tie_word_embeddings": True, "scale_decoder_outputs": False}
    check(MODELS["flan"], release.write(tmp_path))


def test_convert_keeps_every_setting(tmp_path):
    reference, out = T5(vocab=320, gated=False, tied=True, farthest=50), tmp_path / "out.gguf"
    program("dummy", "t5", "-o", tmp_path / "bytes", options=False)
    source = reference.write(tmp_path / "hf", "hf")
    options = ["--tokenizer", tmp_path / "bytes", "--type", "f32", "-o", out]
    program("convert", source, *options, options=False)
    check(reference, out)
    assert load(out).fingerprint == load(source).fingerprint


def test_a_row_has_the_same_bits_in_a_batch(model):
    sources, replies = [[5], list(range(3, 80)), [7, 8, 9]], [[0, 4, 5], [0], [0, 9]]
    together, cache = model.run_with_cache(sources, "*.hook_pattern", decoder_input=replies)
    assert cache["encoder.1.attn.hook_pattern"].shape == (3, 3, 77, 77)
    assert cache["decoder.2.cross_attn.hook_pattern"].shape == (3, 3, 3, 77)
    assert cache["decoder.2.attn.hook_pattern"].shape == (3, 3, 3, 3)
    scores = model.score(sources, decoder_input=replies)
    for row, (source, reply) in enumerate(zip(sources, replies, strict=True)):
        alone = model(source, decoder_input=reply)[0]
        same(together[row, : len(reply)], alone)
        logprobs = alone - np.log(np.exp(alone).sum(-1, keepdims=True))
        assert np.isnan(scores[row, 0])
        if reply[1:]:
            close(scores[row, 1 : len(reply)], logprobs[np.arange(len(reply) - 1), reply[1:]])


def test_generate_gives_what_the_decoder_writes(model):
    sources = [[3, 4, 5, 6], [3, 4, 5]]
    replies = model.generate(sources, 6, do_sample=False, stop_at_eos=False)
    for source, reply in zip(sources, replies.tolist(), strict=True):
        assert model(source, decoder_input=[0, *reply[:-1]])[0].argmax(-1).tolist() == reply


def test_a_state_goes_on_in_the_decoder(model):
    source, state, seen = list(range(3, 73)), model.new_state(), []
    whole = model(source, decoder_input=[0, 7, 8, 9])
    same(model(source, state=state), whole[:, :1])
    state = model.load_state(state.fork().to_bytes())
    hooks = [("decoder.0.cross_attn.hook_pattern", lambda v, hook: seen.append((v, hook)))]
    same(model.run_with_hooks([7, 8, 9], hooks, state=state), whole[:, 1:])
    ((pattern, hook),) = seen
    assert pattern.shape == (1, 3, 3, 70) and hook.positions.tolist() == [[1, 2, 3]]
    with pytest.raises(gander.StateError, match="reads its prompt of 70 tokens whole"):
        state.rewind(69)


def test_patching_the_encoder_swaps_the_prompt(model):
    one, other, reply = [3, 4, 5], [6, 7, 8], [0, 9, 10]
    wanted, cache = model.run_with_cache(other, decoder_input=reply)
    for name in ("encoder.0.hook_resid_post", "encoder_final_ln.hook_out"):
        hooks = [(name, lambda value, hook: cache[hook.name])]
        same(model.run_with_hooks(one, hooks, decoder_input=reply), wanted)
    close(model.logit_lens(cache["decoder.2.hook_resid_post"]), wanted)


def test_what_has_no_meaning_says_so(model, tmp_path):
    export = importlib.import_module("gander.export")
    for call in (
        lambda: model.chat("Hello"),
        lambda: export.write(model, [[3, 4]], tmp_path / "out", hooks="hook_embed"),
        lambda: model.embed([3, 4]),
        lambda: model([3, 4], stop_at_layer=1),
        lambda: model.run_with_cache([3, 4])[1].accumulated_resid(),
    ):
        with pytest.raises(gander.UnsupportedError, match="encoder-decoder"):
            call()
    with pytest.raises(gander.ArgumentError, match="start token, 0"):
        model([3, 4], decoder_input=[5])
