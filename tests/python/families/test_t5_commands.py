"""T5 in the program and the server: Flan-T5 from the hub, and what an encoder-decoder refuses."""

import json

import numpy as np
import pytest
from conftest import ROOT, TINY, real_model
from models.t5 import T5
from serving import Server

RECORDED = json.loads((ROOT / "tests" / "recorded" / "flan-t5-small.json").read_text())
GREEDY = ["--temperature", 0, "--precision", "exact", "--json"]


@pytest.fixture(scope="module")
def flan(gander):
    return real_model(gander, "google/flan-t5-small")


@pytest.fixture(scope="module")
def tiny(gander, tmp_path_factory):
    path = tmp_path_factory.mktemp("t5") / "t5.gguf"
    gander("dummy", "t5", "--config", TINY, "-o", path)
    return path


def test_flan_t5_says_what_transformers_says(gander, flan):
    for case in RECORDED:
        assert json.loads(gander("tokenize", flan, "-p", case["prompt"]).stdout) == case["ids"]
    with Server(gander, flan, "--precision", "exact") as server:
        choices = server.complete([c["prompt"] for c in RECORDED], max_tokens=32, logprobs=0)
    for case, got in zip(RECORDED, choices["choices"], strict=True):
        assert (got["token_ids"], got["text"]) == (case["tokens"], case["text"])
        np.testing.assert_allclose(got["logprobs"]["token_logprobs"], case["logprobs"], atol=1e-3)
    case = RECORDED[0]
    assert gander("run", flan, "-p", case["prompt"]).stdout == case["text"] + "\n"


def test_a_batch_and_a_saved_state_give_what_one_run_does(gander, tiny, tmp_path):
    def reply(*options):
        return json.loads(gander("run", tiny, "--ignore-eos", *GREEDY, *options).stdout)

    prompts, state = ["geese", "geese fly", "geese"], tmp_path / "saved.state"
    rows, out = tmp_path / "rows.jsonl", tmp_path / "out.jsonl"
    rows.write_text("".join(json.dumps({"prompt": prompt}) + "\n" for prompt in prompts))
    gander("run", tiny, "--batch", rows, "-o", out, "-n", 6, "--ignore-eos", *GREEDY[:-1])
    alone = [reply("-p", prompt, "-n", 6) for prompt in prompts]
    results = [json.loads(line) for line in out.read_text().splitlines()]
    assert [r["logprobs"] for r in results if "logprobs" in r] == [a["logprobs"] for a in alone]
    first = reply("-p", "geese", "-n", 2, "--save-state", state)
    rest = reply("--load-state", state, "-p", "", "-n", 4)
    assert first["logprobs"] + rest["logprobs"] == alone[0]["logprobs"]
    assert "prompt whole" in gander.fails("run", tiny, "--load-state", state, "-p", "more")


def test_a_batch_takes_a_prompt_that_fills_the_context(gander, tiny, tmp_path):
    rows = tmp_path / "rows.jsonl"
    rows.write_text(json.dumps({"tokens": [5] * 16}) + "\n")
    gander("run", tiny, "--batch", rows, "-n", 2, "--context", 16)
    assert "no room" in gander.fails("run", tiny, "--batch", rows, "-n", 2, "--context", 15)


@pytest.mark.parametrize("options", [(), ("--no-cache",)])
def test_an_exported_state_goes_on_with_its_reply(gander, tiny, options):
    with Server(gander, tiny, *options) as server:

        def complete(prompt, n_tokens, **fields):
            reply = server.complete(
                prompt, max_tokens=n_tokens, ignore_eos=True, logprobs=0, **fields
            )
            state = server.post("/v1/states", server.get(f"/v1/states/{reply['id']}").body)
            return reply["choices"][0]["logprobs"]["token_logprobs"], state["id"]

        whole, _ = complete("geese", 7)
        first, state = complete("geese", 2)
        second, state = complete("", 3, state=state)
        third, _ = complete("", 2, state=state)
    assert first + second + third == whole


def test_what_has_no_meaning_says_so(gander, tiny, tmp_path):
    for command, *options in (
        ("run", "-p", "geese", "--context-shift"),
        ("run", "-p", "geese", "--draft", tiny),
        ("chat",),
        ("bench",),
        ("perplexity", "-p", "geese"),
        ("trace", "-p", "geese", "-o", tmp_path / "trace"),
        ("inspect", "-p", "geese", "-o", tmp_path / "page.html"),
    ):
        assert "encoder-decoder" in gander.fails(command, tiny, *options), command
    with Server(gander, tiny) as server:
        for path, body in (
            ("chat/completions", {"messages": [{"role": "user", "content": "Hi"}]}),
            ("completions", {"prompt": "geese", "echo": True, "logprobs": 1}),
            ("embeddings", {"input": "geese"}),
        ):
            response = server.request("POST", f"/v1/{path}", body)
            assert response.status == 400 and b"encoder-decoder" in response.body, response.body


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"feed_forward_proj": "gated-silu"}, "gated-silu"),
        ({"dense_act_fn": "gelu"}, "dense_act_fn"),
        ({"relative_attention_max_distance": 16}, "relative_attention_max_distance"),
        ({"decoder_start_token_id": 96}, "decoder_start_token_id"),
        ({"architectures": ["T5EncoderModel"]}, "without its decoder"),
    ],
)
def test_refused_settings(refuses, tmp_path, settings, cause):
    release = T5().release("hf")
    release.settings |= settings
    refuses(release.write(tmp_path), cause)
