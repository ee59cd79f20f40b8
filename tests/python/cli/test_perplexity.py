"""`gander perplexity`, against NumPy on the logits of `gander trace`."""

import json
import signal
import subprocess

import numpy as np
import pytest
from tokenizer_files import sentencepiece_model

from models import Llama, Rwkv7


@pytest.fixture
def rwkv(tmp_path):
    return Rwkv7().write(tmp_path / "rwkv", "gguf")


def ids(tokens):
    return ["--tokens", ",".join(map(str, tokens))]


def scores(gander, *args):
    return json.loads(gander("perplexity", *args, "--json").stdout)


def predictions(gander, model, windows, *options):
    """Log-probabilities in the second half of each window, and the tokens that came next."""
    half = len(windows[0]) // 2
    logits = [gander.trace(model, window, *options)["logits"][half:-1] for window in windows]
    logits = np.concatenate(logits).astype(np.float64)
    targets = np.concatenate([window[half + 1 :] for window in windows])
    return logits - np.logaddexp.reduce(logits, axis=1, keepdims=True), targets


def mean(key, samples):
    return {key: samples.mean(), f"{key}_error": samples.std(ddof=1) / np.sqrt(len(samples))}


def perplexity(key, logprobs, targets):
    loss, error = mean(key, -logprobs[np.arange(len(targets)), targets]).values()
    return {key: np.exp(loss), f"{key}_error": np.exp(loss) * error}


def expected(gander, model, windows, *options):
    logprobs, targets = predictions(gander, model, windows, *options)
    sizes = {"windows": len(windows), "context": len(windows[0]), "scored_tokens": len(targets)}
    return sizes | perplexity("perplexity", logprobs, targets)


@pytest.mark.parametrize(
    ("length", "options", "window", "count"),
    [
        (1100, [], 512, 2),
        (100, ["--context", 31], 31, 3),
        (100, ["--context", 20, "--windows", 2, "--chunk", 3], 20, 2),
        (40, ["--windows", 9], 40, 1),
        (5, [], 5, 1),
    ],
)
def test_windows_are_scored_apart(gander, rwkv, length, options, window, count):
    tokens = Rwkv7().tokens(length)
    want = expected(gander, rwkv, np.reshape(tokens[: count * window], (count, window)))
    assert scores(gander, rwkv, *ids(tokens), *options) == pytest.approx(want, rel=1e-5)


def test_a_short_trained_context_bounds_the_window(gander, tmp_path):
    model = Llama(context=40)
    path, tokens = model.write(tmp_path, "hf"), model.tokens(80)
    want = expected(gander, path, [tokens[:40], tokens[40:]])
    assert scores(gander, path, *ids(tokens)) == pytest.approx(want, rel=1e-5)


def test_every_window_starts_with_bos(gander, tmp_path):
    tokenizer, text = tmp_path / "tokenizer.model", tmp_path / "text"
    tokenizer.write_bytes(sentencepiece_model())
    text.write_text("Geese fly south in autumn, and north again in spring. " * 3)
    tokens = json.loads(gander("tokenize", tokenizer, "-f", text).stdout)
    path = Llama(vocab=max(tokens) + 1).write(tmp_path / "llama", "hf")
    want = expected(gander, path, [tokens[:12], [tokens[0], *tokens[13:24]]])
    options = ["--tokenizer", tokenizer, "--context", 12, "--windows", 2]
    assert scores(gander, path, "-f", text, *options) == pytest.approx(want, rel=1e-5)


@pytest.mark.parametrize("options", [["--type", "q4_0"], ["--cache-type", "q8_0"]])
def test_the_reference_runs_as_stored(gander, tmp_path, options):
    model = Llama(head_size=32, context=300)
    path, tokens = model.write(tmp_path, "gguf"), model.tokens(300)
    own, _ = predictions(gander, path, [tokens], *options)
    reference, targets = predictions(gander, path, [tokens])
    want = expected(gander, path, [tokens], *options)
    want |= perplexity("reference_perplexity", reference, targets)
    want |= mean("kl_divergence", (np.exp(reference) * (reference - own)).sum(axis=1))
    want |= mean("top1_agreement", own.argmax(axis=1) == reference.argmax(axis=1))
    assert want["kl_divergence"] > 0
    got = scores(gander, path, *ids(tokens), *options, "--against", path)
    assert got == pytest.approx(want, rel=1e-5)


def test_a_model_agrees_with_itself(gander, rwkv):
    lines = gander("perplexity", rwkv, *ids(range(20)), "--against", rwkv).stdout.splitlines()
    assert [" ".join(line.split()) for line in lines[-2:]] == [
        "KL divergence 0 +/- 0",
        "top-1 agreement 1 +/- 0",
    ]


def test_what_cannot_be_scored_is_refused(gander, rwkv, tmp_path):
    assert "too short" in gander.fails("perplexity", rwkv, *ids(range(4)))
    assert "token 99999" in gander.fails("perplexity", rwkv, *ids([1, 2, 3, 4, 99999]))
    assert "--context" in gander("perplexity", rwkv, *ids(range(9)), "--context=4", status=2).stderr
    other = Llama(vocab=77).write(tmp_path / "llama", "hf")
    assert "has 77" in gander.fails("perplexity", rwkv, *ids(range(9)), "--against", other)
    broken = Llama()
    broken.weights["model.norm.weight"][:] = np.nan
    path = broken.write(tmp_path / "broken", "hf")
    assert "not finite" in gander.fails("perplexity", path, *ids(range(9)))


def test_vocabularies_of_one_size_must_spell_alike(gander, tmp_path, world_vocab):
    paths = [Rwkv7().write(tmp_path / name, "pth") for name in "ab"]
    lines = b"".join(world_vocab.read_bytes().splitlines(keepends=True)[:256])
    for path, word in zip(paths, (b"ee", b"oo"), strict=True):
        (path.parent / world_vocab.name).write_bytes(lines + b"257 '%s' 2\n" % word)
    line = gander.fails("perplexity", paths[0], "-p", "Geese fly", "--against", paths[1])
    assert "token 257" in line


def test_ctrl_c_stops_it_once_progress_shows(gander, tmp_path, world_vocab):
    path, text = Rwkv7().write(tmp_path, "pth"), tmp_path / "text"
    lines = world_vocab.read_bytes().splitlines(keepends=True)
    (path.parent / world_vocab.name).write_bytes(b"".join(lines[:256]))
    text.write_text("honk " * 2_000_000)
    command = [gander.path, "perplexity", path, "-f", text, "--device", "ref"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as run:
        first = run.stderr.readline()
        run.send_signal(signal.SIGINT)
        out, err = run.communicate()
    assert first.startswith(b"scoring [")
    assert (run.returncode, out, err) == (-signal.SIGINT, b"", b"gander: interrupted\n")
