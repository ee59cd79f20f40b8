"""What a reply is drawn with when nobody says: the model's own penalties, and a fresh seed."""

import json

import numpy as np
import pytest

PROMPT, N_TOKENS = [5, 6, 7, 5], 12
PENALTIES = {"repetition_penalty": 3.0, "presence_penalty": -0.25, "frequency_penalty": 0.5}


@pytest.fixture(scope="module")
def model(gander, tmp_path_factory):
    folder = tmp_path_factory.mktemp("penalised") / "model"
    gander("dummy", "llama", "-o", folder)
    (folder / "generation_config.json").write_text(json.dumps({"do_sample": False, **PENALTIES}))
    return folder


def generated(gander, model, *options):
    options = ("--tokens", ",".join(map(str, PROMPT)), "-n", N_TOKENS, "--ignore-eos", *options)
    return json.loads(gander("run", model, *options, "--json").stdout)["tokens"]


def test_a_models_own_penalties_apply(gander, serve, model, tmp_path):
    favour = {5: 9.0, 40: 7.0, 41: 6.0}  # So that it would repeat itself.
    biases = [f"--logit-bias={token}={bias}" for token, bias in favour.items()]
    reply = generated(gander, model, *biases)
    rows = gander.trace(model, PROMPT + reply)["logits"][len(PROMPT) - 1 : -1]
    for place, scores in enumerate(rows.copy()):
        scores[list(favour)] += list(favour.values())
        seen = list({*PROMPT, *reply[:place]})
        scores[seen] *= np.where(scores[seen] < 0, 3, 1 / 3)
        counts = np.bincount(reply[:place], minlength=len(scores))
        assert np.argmax(scores + 0.25 * (counts > 0) - 0.5 * counts) == reply[place]
    assert generated(gander, model, *biases, "--temperature", "0") != reply
    gander("convert", model, "--type", "f32", "-o", tmp_path / "model.gguf")
    sampling = json.loads(gander("info", tmp_path / "model.gguf", "--json").stdout)["sampling"]
    assert PENALTIES.items() <= sampling.items()
    fields = {"temperature": None, "max_tokens": N_TOKENS, "ignore_eos": True, "logit_bias": favour}
    assert serve(model).complete(PROMPT, **fields)["choices"][0]["token_ids"] == reply


@pytest.mark.parametrize("seed", [None, -1])
def test_draws_are_fresh(gander, serve, model, seed):
    options = ("--temperature", "5", *(("--seed", seed) if seed else ()))
    assert generated(gander, model, *options) != generated(gander, model, *options)
    server, fields = serve(model), {"temperature": 5, "seed": seed, "n": 2, "ignore_eos": True}
    choices = [c for _ in range(2) for c in server.complete(PROMPT, **fields)["choices"]]
    assert len({tuple(choice["token_ids"]) for choice in choices}) == 4


def test_a_value_that_runs_out_of_tokens_is_cut_off(gander, serve, model, tmp_path):
    schema = {"properties": {"a": {"type": "string"}, "b": {"type": "integer"}}}
    schema |= {"type": "object", "required": ["a", "b"]}
    (tmp_path / "schema").write_text(json.dumps(schema))
    options = ("-p", "a", "-n", 30, "--json-schema", tmp_path / "schema", "--logit-bias", "120=99")
    cut = json.loads(gander("run", model, *options, "--json").stdout)
    assert cut["finish"] == "length" and cut["text"].endswith("xxx")
    closed = json.loads(gander("run", model, *options, "--json", "--force-close").stdout)
    assert closed["finish"] == "length" and json.loads(closed["text"])["b"] == 0
    server = serve(model)
    form = {"type": "json_schema", "json_schema": {"name": "n", "schema": schema}}
    fields = {"max_tokens": 30, "response_format": form, "logit_bias": {120: 99}}
    for force_close, ending in ((None, "x"), (True, "}")):
        (choice,) = server.complete("a", **fields, force_close=force_close)["choices"]
        assert (choice["finish_reason"], choice["text"][-1]) == ("length", ending)
