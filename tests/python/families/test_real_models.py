"""Models by name: SmolLM2 from the hub, and the RWKV default in its repository's layout."""

import json
import subprocess

import numpy as np
import pytest
from conftest import ROOT, SMOLLM, real_model
from rwkv.rwkv_tokenizer import TRIE_TOKENIZER

from models import Rwkv7

DEFAULT = "fla-hub/rwkv7-0.4B-g1"
RECORDED = json.loads((ROOT / "tests" / "recorded" / "smollm2.json").read_text())
GREEDY = ["--temperature", 0, "--precision", "exact", "--json"]


@pytest.mark.parametrize("case", RECORDED, ids=range(len(RECORDED)))
def test_smollm_says_what_transformers_says(gander, smollm, case):
    assert json.loads(gander("tokenize", smollm, "-p", case["prompt"]).stdout) == case["ids"]
    got = json.loads(gander("run", smollm, "-p", case["prompt"], "-n", 32, *GREEDY).stdout)
    assert (got["tokens"], got["text"]) == (case["tokens"], case["text"])
    np.testing.assert_allclose(got["logprobs"], case["logprobs"], atol=1e-3)


def test_only_a_hub_that_is_out_of_reach_skips_these(gander, hub):
    with pytest.raises(pytest.skip.Exception):
        real_model(gander, SMOLLM, hub.env)
    hub.add(SMOLLM, {"config.json": b"{}"})
    with pytest.raises((AssertionError, pytest.skip.Exception)) as raised:
        real_model(gander, SMOLLM, hub.env)
    assert raised.type is AssertionError


@pytest.fixture(scope="module")
def goose():
    return Rwkv7(vocab=65536, width=64, layers=2)


@pytest.fixture(scope="module")
def fla_repository(tmp_path_factory, goose, world_vocab):
    """The files of an fla release, with the wrong end-of-text ids that those declare."""
    release = goose.release("fla")
    release.settings |= {"bos_token_id": 1, "eos_token_id": 2}
    folder = release.write(tmp_path_factory.mktemp("fla"), "bf16")
    marker = "<|rwkv_tokenizer_end_of_text|>"
    special = {"bos_token": marker, "eos_token": "\n\n", "pad_token": marker, "unk_token": marker}
    added = {
        "0": {"content": marker, "special": True},
        "65530": {"content": "\n\n", "special": True},
    }
    settings = {
        "tokenizer_config.json": special
        | {"tokenizer_class": "RwkvTokenizer", "added_tokens_decoder": added},
        "special_tokens_map.json": special,
        "added_tokens.json": {marker: 0, "\n\n": 65530},
        "generation_config.json": {"bos_token_id": 0, "eos_token_id": 65530},
    }
    return {
        **{path.name: path.read_bytes() for path in (*folder.iterdir(), world_vocab)},
        **{name: json.dumps(value).encode() for name, value in settings.items()},
        "hf_rwkv_tokenizer.py": b"raise SystemExit",
        "modeling_rwkv7.py": b"raise SystemExit",
        "README.md": b"# RWKV-7",
    }


def test_the_rwkv_default_by_name(gander, hub, fla_repository, goose, world_vocab):
    hub.add(DEFAULT, fla_repository)
    prompt, tokenizer = "User: 鹅会飞吗？\n\nAssistant:", TRIE_TOKENIZER(str(world_vocab))

    def reply(*options):
        run = gander("run", DEFAULT, "-p", prompt, "-n", 8, *GREEDY, *options, env=hub.env)
        return json.loads(run.stdout)

    got, ids = reply(), tokenizer.encode(prompt)
    logits = goose.forward(ids + got["tokens"])["logits"][len(ids) - 1 : -1]
    assert got["tokens"] == logits[:, :65530].argmax(-1).tolist()
    assert got["text"] == tokenizer.decodeBytes(got["tokens"]).decode(errors="replace")
    assert not [path for path in hub.cache.rglob("*") if path.suffix in (".py", ".md")]

    assert reply("--logit-bias", "65530=100")["tokens"] == got["tokens"]  # Padding never comes.
    assert reply("--logit-bias", "0=100")["finish"] == "eos"
    for not_an_end in (2, 261):
        assert reply("--logit-bias", f"{not_an_end}=100")["finish"] == "length"


def test_a_bare_pth_takes_its_vocabulary_from_the_hub(gander, hub, fla_repository, goose, tmp_path):
    hub.add(DEFAULT, fla_repository)
    path, options = goose.write(tmp_path / "bare", "pth", "bf16"), ["-p", "Geese", "-n", 8, *GREEDY]
    gander("run", path, "--tokens", "1", "-n", 1, env=hub.env)
    assert not hub.requests
    bare = gander("run", path, *options, env=hub.env).stdout
    assert bare == gander("run", DEFAULT, *options, env=hub.env).stdout


@pytest.fixture
def make_run(gander, hub):
    def run(*variables, **env):
        command = ["make", "-s", "--old-file=all", "run", f"BUILD={gander.path.parent}", *variables]
        env |= hub.env | {"MAKEFLAGS": None, "MODEL": None, "PROMPT": None}
        return subprocess.run(command, cwd=ROOT, env=gander.environment(env), capture_output=True)

    return run


def test_make_run_falls_back_only_from_the_default(gander, make_run, hub, fla_repository):
    hub.add(SMOLLM, fla_repository)
    named = make_run(f"MODEL={DEFAULT}")
    assert named.returncode != 0 and SMOLLM.encode() not in named.stderr

    fallen = make_run()
    (why,) = fallen.stderr.decode().splitlines()
    assert fallen.returncode == 0 and DEFAULT in why and SMOLLM in why

    hub.add(DEFAULT, fla_repository)
    prompt, options = 'It\'s "$(echo a) $5" `b`;', ["-n", "5", "--seed", "1"]
    default = make_run(f"PROMPT={prompt}", f"OPTIONS={' '.join(options)}")
    assert default.stderr == b""
    assert default.stdout == gander.bytes("run", DEFAULT, "-p", prompt, *options, env=hub.env)


def test_make_run_leaves_a_cached_model_as_it_is(gander, make_run, hub, fla_repository):
    hub.add(DEFAULT, fla_repository)
    gander("pull", DEFAULT, env=hub.env)
    hub.add(DEFAULT, fla_repository | {"model.safetensors": b"newer"})
    hub.requests.clear()
    run = make_run("OPTIONS=-n 1")
    assert (run.returncode, run.stderr, hub.requests) == (0, b"", [])


def test_make_run_expands_a_tilde(make_run, fla_repository, tmp_path):
    (tmp_path / "goose").mkdir()
    for name, content in fla_repository.items():
        (tmp_path / "goose" / name).write_bytes(content)
    run = make_run("MODEL=~/goose", "OPTIONS=-n 1", HOME=tmp_path)
    assert run.returncode == 0, run.stderr
