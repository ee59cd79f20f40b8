"""The command line, as a user meets it."""

import json
import os
import re
import resource
import signal
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
from conftest import ROOT
from safetensors.numpy import load
from sentencepiece import SentencePieceProcessor
from tokenizer_files import sentencepiece_model

from models import Llama, Rwkv7

COMMANDS = ["run", "chat", "trace", "tokenize", "template", "info", "pull", "devices", "bench"]
COMMANDS += ["perplexity", "list", "rm"]
GREEDY = ["--temperature", 0, "--ignore-eos"]


@pytest.fixture(scope="module")
def rwkv(tmp_path_factory, world_vocab):
    """A bare .pth with the first 300 World tokens beside it, and 20 rows of padding."""
    path = Rwkv7().write(tmp_path_factory.mktemp("rwkv"), "pth")
    lines = world_vocab.read_bytes().splitlines(keepends=True)
    (path.parent / world_vocab.name).write_bytes(b"".join(lines[:299]))
    return path


@pytest.fixture
def llama(tmp_path):
    return Llama(context=40).write(tmp_path / "llama", "hf")


@pytest.fixture
def reply(gander, rwkv):
    def run(*options, model=rwkv, prompt=("-p", "Geese")):
        return json.loads(gander("run", model, *prompt, *options, "--json").stdout)

    return run


def only(*texts):
    """Options that leave a model nothing to say but these bytes, each once, in order."""
    biases = [f"{byte + 1}={900 - 40 * i}" for i, byte in enumerate(b"".join(texts))]
    options = [word for bias in biases for word in ("--logit-bias", bias)]
    return [*options, "--presence-penalty", 1000, "--temperature", 0, "-n", len(biases)]


@pytest.mark.parametrize("command", COMMANDS)
def test_help_has_examples(gander, command):
    assert command in gander("--help").stdout
    assert f"Examples:\n  gander {command}" in gander(command, "--help").stdout


@pytest.mark.parametrize(
    ("args", "words"),
    [
        (["fly"], 'no command "fly"'),
        (["run"], "needs a MODEL"),
        (["run", "m"], "-p TEXT"),
        (["run", "m", "-p", "a", "--tokens", "1"], "only one"),
        (["run", "m", "-p"], "takes a value"),
        (["run", "m", "-p", "a", "--json=1"], "takes no value"),
        (["run", "m", "two", "-p", "a"], '"two"'),
        (["run", "m", "-p", "a", "--hook", "x"], "no option --hook"),
        (["run", "m", "-p", "a", "-n", "1.5"], "whole number"),
        (["run", "m", "-p", "a", "--top-p", "2"], "from 0 to 1"),
        (["run", "m", "-p", "a", "--temperature", "nan"], "--temperature"),
        (["run", "m", "-p", "a", "--seed", "-2"], "--seed"),
        (["run", "m", "-p", "a", "--logit-bias", "7"], "ID=X"),
        (["run", "m", "-p", "a", "--precision", "high"], "fast or exact"),
        (["run", "m", "-p", "a", "--device", "abacus"], '"abacus"'),
        (["run", "m", "-p", "a", "--device", "cpu:1"], '"cpu:1"'),
        (["run", "m", "-p", "a", "--isa", "mmx"], "portable"),
        (["run", "m", "-p", "a", "--device", "ref", "--isa", "mmx"], "portable"),
        (["run", "m", "-p", "a", "--type", "q1"], "Q8_0"),
        (["info", "m", "--type", "q1"], "Q8_0"),
        (["bench", "m", "--isa", "mmx"], "portable"),
        (["run", "m", "--tokens", "1,x"], '"x"'),
        (["trace", "m", "-p", "a"], "-o OUT"),
    ],
)
def test_wrong_usage(gander, args, words):
    (line,) = gander(*args, status=2).stderr.splitlines()
    assert line.startswith("gander: ") and words in line and "--help" in line


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (["--tokens", "1,320"], "token id 320 is out of range"),
        (["--tokens", "-1"], "token id -1 is out of range"),
        (["--tokens", "99999999999"], "out of range"),
        (["--tokens", ",".join("1" * 41)], "41 tokens do not fit the context of 40"),
        (["--tokens", "1,1,1", "--context", 2], "context of 2"),
        (["--tokens", "1", "--logit-bias", "320=1"], "320"),
        (["--tokens", "1", "--stop", "x"], "tokenizer"),
        (["-p", "Geese"], "--tokenizer"),
        (["-f", "no/such/file"], "no/such/file"),
    ],
)
def test_bad_input(gander, llama, options, words):
    assert words in gander.fails("run", llama, *options)


def test_a_device_may_have_its_number(gander, llama):
    run = gander("bench", llama, "-p", 1, "-n", 0, "--no-limits", "--device", "cpu:0", "--json")
    assert json.loads(run.stdout)["device"] == "cpu"


def test_a_named_tokenizer_must_load_even_if_unused(gander, llama, tmp_path):
    options = ["--tokens", "1", "--tokenizer", "./absent", "-o", tmp_path / "out"]
    assert "absent" in gander.fails("trace", llama, *options)


@pytest.mark.parametrize(("rows", "fits"), [(299, False), (300, True), (800, True), (4000, False)])
def test_an_unfit_tokenizer_gives_a_warning(gander, rwkv, tmp_path, rows, fits):
    path = Llama(vocab=rows).write(tmp_path, "hf")
    for command in (["run", "-p", "a", "-n", 1], ["info"]):
        said = gander(*command, path, "--tokenizer", rwkv.parent).stderr
        warning = f"warning: the tokenizer has 300 tokens, but the model's vocabulary has {rows};"
        assert said == "" if fits else said.startswith(warning)


def test_bad_prompts(gander, rwkv, tmp_path):
    assert "empty" in gander.fails("run", rwkv, "-p", "")
    (tmp_path / "wide").write_text("Geese", encoding="utf-16")
    assert "as UTF-8" in gander.fails("run", rwkv, "-f", tmp_path / "wide")
    out = tmp_path / "out"
    assert "blocks 0 to 2" in gander.fails(
        "trace", rwkv, "-p", "a", "--hook", "blocks.3.*", "-o", out
    )
    assert not out.exists()


def test_greedy_tokens_and_their_logprobs(reply, llama):
    got = reply("-n", 6, "--precision", "exact", *GREEDY, model=llama, prompt=("--tokens", "5,6"))
    logits = Llama(context=40).forward([5, 6, *got["tokens"]])["logits"][1:-1]
    assert got["tokens"] == logits.argmax(-1).tolist()
    logprobs = logits.max(-1) - np.log(np.exp(logits).sum(-1))
    np.testing.assert_allclose(got["logprobs"], logprobs, atol=1e-4)
    assert (got["text"], got["finish"]) == ("", "length")


def test_text_file_and_ids_are_the_same_prompt(gander, reply, rwkv, tmp_path):
    (tmp_path / "prompt").write_text("Geese")
    ids = gander("tokenize", rwkv, "-p", "Geese").stdout
    want = reply("-n", 20, *GREEDY)
    assert reply("-n", 20, *GREEDY, prompt=("-f", tmp_path / "prompt")) == want
    assert reply("-n", 20, *GREEDY, prompt=("--tokens", ids)) == want
    streamed = gander("run", rwkv, "-f", "-", *only(b"honk"), stdin="Geese")
    assert (streamed.stdout, streamed.stderr) == ("honk\n", "")


def test_a_seed_repeats_a_reply(reply):
    first, again, other = (reply("-n", 30, "--seed", seed, "--ignore-eos") for seed in (1, 1, 2))
    assert first == again != other
    assert reply("-n", 30, "--ignore-eos") != reply("-n", 30, "--ignore-eos")


@pytest.mark.parametrize("cut", [["--top-k", 1], ["--top-p", 0], ["--top-p", 1e-4], ["--min-p", 1]])
def test_each_cut_can_leave_only_the_likeliest(reply, cut):
    unpenalised = ["--presence-penalty", 0, "--frequency-penalty", 0, "--ignore-eos"]
    assert reply("-n", 20, *cut, *unpenalised) == reply("-n", 20, *GREEDY)


def test_how_replies_end(reply, llama):
    eos = reply("--logit-bias", "0=100")
    assert (eos["tokens"], eos["text"], eos["finish"]) == ([0], "", "eos")
    assert reply("--logit-bias", "0=100", "--ignore-eos", "-n", 3)["tokens"] == [0, 0, 0]
    stopped = reply(*only(b"abcdef"), "--stop", "bx", "--stop", "de")
    assert (stopped["text"], stopped["finish"], len(stopped["tokens"])) == ("abc", "stop", 5)
    assert reply(*only(b"abc"), "--stop", "cd")["text"] == "abc"
    assert reply("-n", 0)["tokens"] == []
    full = reply("-n", -1, model=llama, prompt=("--tokens", "1,2"))
    assert (len(full["tokens"]), full["finish"]) == (39, "context")


def test_text_is_whole_characters_and_valid_json(reply):
    assert reply(*only('🪿"\\\x01\n'.encode()))["text"] == '🪿"\\\x01\n'
    assert reply(*only(b"a\xf0\x9f"))["text"] == "a\ufffd"


@pytest.mark.parametrize("prompt", ["", "Geese"])
def test_a_leading_space_is_dropped_only_at_the_start_of_a_text(reply, tmp_path, prompt):
    pieces = SentencePieceProcessor(model_proto=sentencepiece_model())
    path = Llama(vocab=len(pieces)).write(tmp_path, "hf")
    (path / "tokenizer.model").write_bytes(sentencepiece_model())
    word = next(i for i in range(len(pieces)) if re.fullmatch("▁[a-z]+", pieces.id_to_piece(i)))
    got = reply("--logit-bias", f"{word}=900", "-n", 2, model=path, prompt=("-p", prompt))
    assert prompt + got["text"] == pieces.decode([*pieces.encode(prompt), word, word])


def test_defaults_come_from_the_models_files(gander, tmp_path, llama, rwkv):
    def sampling(path):
        return json.loads(gander("info", path, "--json").stdout)["sampling"]

    assert sampling(rwkv)["penalty_decay"] == 0.996
    (llama / "generation_config.json").write_text('{"temperature": 0.6, "top_k": 20, "top_p": 7}')
    assert sampling(llama).items() >= {"temperature": 0.6, "top_k": 20, "top_p": 0.9}.items()
    (llama / "generation_config.json").write_text('{"temperature": 0.6, "do_sample": false}')
    assert sampling(llama)["temperature"] == 0
    release = Llama().release("gguf")
    release.settings |= {"general.sampling.temp": 0.5, "general.sampling.min_p": 0.25}
    assert sampling(release.write(tmp_path)).items() >= {"temperature": 0.5, "min_p": 0.25}.items()


def test_the_models_files_name_its_end_even_without_a_tokenizer(reply, llama):
    (llama / "generation_config.json").write_text('{"eos_token_id": [7, 9]}')
    got = reply("--logit-bias", "9=100", model=llama, prompt=("--tokens", "1"))
    assert (got["tokens"], got["finish"]) == ([9], "eos")


def test_info(gander, rwkv):
    info = json.loads(gander("info", rwkv, "--json").stdout)
    assert info["parameters"] == sum(values.size for values in Rwkv7().weights.values())
    assert (info["architecture"], info["layout"], info["context"]) == ("rwkv7", "BlinkDL", 0)
    assert "RWKV World" in gander("info", rwkv).stdout
    hooks = [" ".join(line.split()) for line in gander("info", rwkv, "--hooks").stdout.splitlines()]
    assert "blocks.2.linear_attn.hook_kk [T, 2, 64] W" in hooks
    assert "blocks.2.linear_attn.hook_effective_attention [2, T, keys] R*" in hooks
    assert "blocks.2.hook_resid_post [T, 128] W blocks.2.hook_out" in hooks


def test_the_plan_folds_groups_and_drops_rows(gander, rwkv):
    ops = [line.split() for line in gander("info", rwkv, "--plan").stdout.splitlines()[1:]]
    kinds = [op[op.index("=") + 1] for op in ops]
    assert not {"bias", "activate", "tap"} & set(kinds)
    stages = [op[0] for op, kind in zip(ops, kinds, strict=True) if kind == "matmul"]
    assert max(map(stages.count, stages)) == 7  # r, k, v and four low-rank projections.
    wanted = [kind for op, kind in zip(ops, kinds, strict=True) if op[1] == "wanted"]
    assert wanted.count("matmul") == 3  # The last feed-forward, and the head.


def test_bench(gander, llama):
    figures = json.loads(gander("bench", llama, "-p", 50, "-n", 4, "--batch", 2, "--json").stdout)
    for name in ("prefill_tps", "decode_tps", "prefill_share", "decode_share", "peak_gops"):
        assert figures[name] > 0
    table = gander("bench", llama, "-p", 4, "-n", 0, "--depth", 70, "--device", "ref").stdout
    assert "depth 70" in table and "peak" not in table


def test_the_comparison_prints_ratios(gander, llama, tmp_path):
    peer = tmp_path / "peer"
    peer.write_text(
        '#!/bin/sh\necho \'[{"n_gen": 0, "avg_ts": 2.0}, {"n_gen": 4, "avg_ts": 4.0}]\'\n'
    )
    peer.chmod(0o755)
    command = [ROOT / "bench" / "compare.py", "--gander", gander.path, "--peer", peer, llama]
    sizes = ["--rounds", "1", "-p", "8", "-n", "4"]
    table = subprocess.run([sys.executable, *command, *sizes], capture_output=True, check=True)
    cells = table.stdout.decode().splitlines()[-1].split("|")
    assert float(cells[4]) == pytest.approx(float(cells[2]) / 2, abs=0.1)
    assert float(cells[8]) == pytest.approx(float(cells[6]) / 4, abs=0.1)


def test_a_full_disk_leaves_the_old_file(gander, rwkv, tmp_path):
    out = tmp_path / "out"
    out.write_text("old")

    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096))

    assert "free some space" in gander.fails(
        "trace", rwkv, "-p", "Geese", "-o", out, preexec_fn=limit
    )
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("out", "old")]
    assert "No space left" in gander.fails("trace", rwkv, "-p", "Geese", "-o", "/dev/full")
    with open("/dev/full", "w") as full:
        run = subprocess.run(
            [gander.path, "run", rwkv, "-p", "a"], stdout=full, stderr=subprocess.PIPE
        )
    assert run.returncode == 1 and run.stderr.count(b"\n") == 1 and b"No space left" in run.stderr


@pytest.mark.parametrize("out", ["absent/out", "."])
def test_trace_checks_its_output_before_the_model(gander, tmp_path, out):
    line = gander.fails("trace", "./no-model", "--tokens", "1", "-o", tmp_path / out)
    assert f"cannot write {tmp_path}" in line


def test_trace_writes_to_a_pipe(gander, rwkv, tmp_path):
    os.mkfifo(tmp_path / "pipe")
    command = [gander.path, "trace", rwkv, "--tokens", "1", "-o", tmp_path / "pipe"]
    with subprocess.Popen(command) as run:
        try:
            assert load((tmp_path / "pipe").read_bytes())["tokens"] == [1]
        finally:
            run.kill()


@contextmanager
def endless_reply(gander, model, on_hangup):
    command = [gander.path, "run", model, "-p", "a", "-n", "-1", "--ignore-eos"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "bufsize": 0}
    with subprocess.Popen(
        command, preexec_fn=lambda: signal.signal(signal.SIGHUP, on_hangup), **pipes
    ) as run:
        try:
            yield run, run.stdout.read(1)
        finally:
            run.kill()


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_a_signal_stops_cleanly_and_ends_the_process(gander, rwkv, number):
    with endless_reply(gander, rwkv, signal.SIG_DFL) as (run, start):
        run.send_signal(number)
        rest, said = run.communicate(timeout=60)
    assert (run.returncode, said) == (-number, b"gander: interrupted\n")
    assert (start + rest).decode().endswith("\n")


def test_nohup_is_respected(gander, rwkv):
    with endless_reply(gander, rwkv, signal.SIG_IGN) as (run, start):
        ignored = Path(f"/proc/{run.pid}/status").read_text().split("SigIgn:")[1].split()[0]
    assert start and int(ignored, 16) >> (signal.SIGHUP - 1) & 1


def test_the_c_example(gander, tmp_path):
    example, model = gander.path.parent / "complete", tmp_path / "model"
    gander("dummy", "rwkv7", "-o", model)
    command = [example, model, "Geese"]
    assert len({subprocess.check_output(command) for _ in range(4)}) > 1, "it has a fixed seed"
    (model / "generation_config.json").write_text('{"do_sample": false}')
    assert subprocess.check_output(command) == gander.bytes("run", model, "-p", "Geese", "-n", 64)
    failed = subprocess.run([example, "./absent", "Geese"], capture_output=True, text=True)
    assert failed.returncode == 1 and "absent" in failed.stderr
