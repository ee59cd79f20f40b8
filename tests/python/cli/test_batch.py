"""`run --batch`: each result is what its prompt gives alone, however often the run is broken."""

import json
import signal
import subprocess
import time

import pytest
from serving import saying

from models import recordings

OPTIONS = ("-n", "12", "--temperature", "1", "--threads", "1")
SEEDED = (*OPTIONS, "--seed", "5")
SHARED = "A flock of geese, flying south for the winter, passed over the village. " * 3

# A line, and the options that ask for the same alone.
CASES = [
    ("The goose", ["-p", "The goose"]),
    (
        {"id": "é/\n", "prompt": SHARED + "One", "seed": 2**63},
        ["-p", SHARED + "One", "--seed", 2**63],
    ),
    ({"id": 7, "tokens": [1, 2.0, 3], "max_tokens": 40}, ["--tokens", "1,2,3", "-n", 40]),
    ({"prompt": "a", "max_tokens": 0, "stop": None}, ["-p", "a", "-n", 0]),
    ({"prompt": "雁", "temperature": 0}, ["-p", "雁", "--temperature", 0]),
    ({"prompt": "b", "top_k": 3, "min_p": 0.1}, ["-p", "b", "--top-k", 3, "--min-p", 0.1]),
    (
        {"prompt": "c", "logit_bias": {"120": 99}, "stop": ["no", "xxx"]},
        ["-p", "c", "--logit-bias", "120=99", "--stop", "no", "--stop", "xxx"],
    ),
]


@pytest.fixture(scope="module")
def model(gander, tmp_path_factory):
    path = tmp_path_factory.mktemp("batch") / "model.gguf"
    gander("dummy", "qwen35", "-o", path)
    return path


@pytest.fixture
def prompts(tmp_path):
    def prompts(lines):
        path = tmp_path / "prompts.jsonl"
        path.write_text("".join(json.dumps(line, ensure_ascii=False) + "\n" for line in lines))
        return path

    return prompts


@pytest.fixture
def out(tmp_path):
    return tmp_path / "results.jsonl"


def parse(text):
    return [json.loads(line) for line in text.split("\n")[:-1]]


def replies(text):
    return [(result["tokens"], result["logprobs"]) for result in parse(text)]


def test_each_result_is_as_alone(gander, model, prompts):
    path = prompts(line for line, _ in CASES)
    results = parse(gander("run", model, "--batch", path, *SEEDED).stdout)
    assert [result["index"] for result in results] == list(range(len(CASES)))
    assert [result.get("id") for result in results[:3]] == [None, "é/\n", 7]
    for result, (_, options) in zip(results, CASES, strict=True):
        alone = json.loads(gander("run", model, *SEEDED, *options, "--json").stdout)
        del alone["drafted_tokens"], alone["accepted_tokens"]
        assert {name: result[name] for name in alone} == alone
    assert results[-1]["finish"] == "stop"


def test_without_a_seed_each_result_draws_afresh_and_tells_how(gander, model, prompts):
    command = ("run", model, "-f", prompts(["a", {"prompt": "a", "seed": -1}]), *OPTIONS)
    results = parse(gander(*command).stdout + gander(*command).stdout)
    assert len({result["seed"] for result in results}) == 4
    alone = gander("run", model, "-p", "a", *OPTIONS, "--seed", results[1]["seed"], "--json")
    assert replies(alone.stdout) == [(results[1]["tokens"], results[1]["logprobs"])]
    greedy = (*command, "--temperature", "0")
    assert gander(*greedy).stdout == gander(*greedy).stdout


@pytest.mark.parametrize("first", ["a", {"prompt": "a", "temperature": 0}])
def test_without_a_seed_it_still_ends_with_the_same_file(gander, model, prompts, out, first):
    command = ("run", model, "-f", prompts([first, "b", "c"]), *OPTIONS, "-o", out)
    gander(*command)
    whole = out.read_bytes()
    second = whole.index(b"\n") + 1
    for cut in (second - 1, second, second + 50, len(whole) - 1):
        out.write_bytes(whole[:cut])
        gander(*command)
        assert out.read_bytes() == whole


def test_a_file_of_version_1_resumes(gander, out):
    """The files are never to be made again: every release must read them."""
    folder = recordings.FOLDER / "state-1"
    whole = (folder / "results.jsonl").read_text()
    out.write_text(whole[: whole.index("\n") + 20])
    options = ("-n", "12", "--temperature", "2", "--precision", "exact", "-o", out)
    run = gander("run", folder / "model.gguf", "--batch", folder / "prompts.jsonl", *options)
    assert " 2 of them new" in run.stderr
    for resumed, recorded in zip(parse(out.read_text()), parse(whole), strict=True):
        assert resumed | {"logprobs": None} == recorded | {"logprobs": None}


def test_a_file_of_version_2_resumes(gander, out):
    """It is from before chats and columns, and it too is never to be made again."""
    folder = recordings.FOLDER / "batch-2"
    whole = (folder / "results.jsonl").read_text()
    out.write_text(whole[: whole.index("\n") + 20])
    options = ("-n", "12", "--temperature", "2", "--precision", "exact", "-o", out)
    model = recordings.FOLDER / "state-1" / "model.gguf"
    run = gander("run", model, "--batch", folder / "prompts.jsonl", *options)
    assert " 2 of them new" in run.stderr
    for resumed, recorded in zip(parse(out.read_text()), parse(whole), strict=True):
        assert resumed | {"logprobs": None} == recorded | {"logprobs": None}


def test_many_prompts_keep_their_order_and_share_a_prefix(gander, model, prompts):
    lines = [{"id": i, "prompt": SHARED + str(i % 9), "max_tokens": 1} for i in range(1100)]
    lines[0] |= {"max_tokens": 300, "ignore_eos": True}  # The others end long before it.
    results = parse(gander("run", model, "-f", prompts(lines), "--threads", "1").stdout)
    assert [result["id"] for result in results] == list(range(1100))
    assert len(results[0]["tokens"]) == 300
    assert results[-1]["reused_tokens"] >= len(SHARED)


def test_every_prompt_follows_a_loaded_state(gander, model, prompts, tmp_path):
    state = tmp_path / "start.state"
    gander("trace", model, "-p", SHARED, "--save-state", state, "-o", tmp_path / "trace")
    ends = ["", "One", "Two"]
    after = gander("run", model, "-f", prompts(ends), "--load-state", state, *SEEDED).stdout
    whole = gander("run", model, "-f", prompts(SHARED + end for end in ends), *SEEDED).stdout
    assert replies(after) == replies(whole)


def test_a_schema_binds_every_result(gander, model, prompts, out, tmp_path):
    schema = tmp_path / "schema.json"
    schema.write_text('{"enum": ["goose", "swan"]}')
    command = ("run", model, *OPTIONS, "-n", "99", "--json-schema", schema, "-o", out, "-f")
    gander(*command, prompts("abcdefgh"))
    assert {json.loads(result["text"]) for result in parse(out.read_text())} <= {"goose", "swan"}
    schema.write_text('{"enum": ["duck"]}')
    assert "results.jsonl, line 1" in gander.fails(*command, prompts("abcdefgh"))
    assert "leave out stop" in gander.fails(*command, prompts([{"prompt": "a", "stop": "b"}]))


def test_it_resumes_from_any_cut(gander, model, prompts, out):
    command = ("run", model, "--batch", prompts(line for line, _ in CASES), *SEEDED, "-o", out)
    assert gander(*command).stdout == ""
    whole = out.read_bytes()
    second = whole.index(b"\n") + 1
    for cut in (0, 5, second - 1, second, second + 30, second + 90, len(whole) - 1, len(whole)):
        for padding in (b"", bytes(9)) if cut < len(whole) else (b"",):
            out.write_bytes(whole[:cut] + padding)
            missing = len(CASES) - whole[:cut].count(b"\n")
            assert f" {missing} of them new" in gander(*command).stderr
            assert out.read_bytes() == whole


def test_what_is_there_is_not_computed_again(gander, model, prompts, out):
    gander("run", model, "-f", prompts(["a"]), *OPTIONS, "-o", out)
    marked = out.read_bytes().replace(b'"finish"', b'"FINISH"')
    out.write_bytes(marked)
    gander("run", model, "-f", prompts(["a", "b"]), *OPTIONS, "-o", out)
    assert out.read_bytes().startswith(marked) and out.read_bytes().count(b"\n") == 2


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGKILL])
def test_it_resumes_after_a_signal(gander, model, prompts, out, stop):
    endless = {"prompt": "b", "max_tokens": -1, "ignore_eos": True}
    options = (*SEEDED, "--context", "64", "--context-shift", "-o", out)
    command = ("run", model, "-f", prompts(["a", endless]), *options)
    with subprocess.Popen([gander.path, *command], stderr=subprocess.PIPE, text=True) as process:
        try:
            while process.poll() is None and not (
                out.exists() and out.read_bytes().endswith(b"\n")
            ):
                time.sleep(0.01)
            assert "another run is writing" in gander.fails(*command)
        finally:
            process.send_signal(stop)
        assert process.wait() == -stop
        assert process.stderr.read().endswith("gander: interrupted\n") == (stop == signal.SIGINT)
    command = ("run", model, "-f", prompts(["a", "b"]), *options)
    assert " 1 of them new" in gander(*command).stderr
    resumed = out.read_bytes()
    out.unlink()
    gander(*command)
    assert out.read_bytes() == resumed


def test_another_output_is_refused_and_kept(gander, model, prompts, out, tmp_path):
    gander("run", model, "-f", prompts(["a", "b"]), *OPTIONS, "-o", out)

    def refusal(lines, *options, weights=model):
        before = out.read_bytes()
        line = gander.fails("run", weights, "-f", prompts(lines), *OPTIONS, *options, "-o", out)
        assert out.read_bytes() == before
        return line

    assert "results.jsonl, line 2" in refusal(["a", "c"])
    assert "line 2" in refusal(["a", {"prompt": "b", "id": 1}])
    assert "more lines" in refusal(["a"])
    for option in ("-n=13", "--seed=9", "--top-k=2", "--stop=x", "--type=q8_0", "--context=99"):
        assert "line 1" in refusal(["a", "b"], option)
    assert "line 1" in refusal(["a", "b"], "--repetition-penalty=2")
    gander("dummy", "qwen35", "--seed", "1", "-o", tmp_path / "other.gguf")
    assert "line 1" in refusal(["a", "b"], weights=tmp_path / "other.gguf")
    out.write_text("my notes, with no line end")
    assert "line 1" in refusal(["a", "b"])


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (b"plain text", "invalid JSON"),
        (b'{"prompt": "a"', "invalid JSON"),
        (b'"a" "b"', "invalid JSON"),
        (b'"a"\0', "not UTF-8 text"),
        (b'"caf\xe9 au lait"', "not UTF-8"),
        (b"[1, 2]", "found a JSON array"),
        (b"null", "found a JSON null"),
        (b'{"id": 1}', "either"),
        (b'{"prompt": "a", "tokens": [1]}', "either"),
        (b'{"prompt": 1}', '"prompt" takes a string'),
        (b'{"prompt": "a", "messages": []}', "rename or remove"),
        (b'{"messages": [{"role": "goose", "content": "a"}]}', "messages[0].role"),
        (b'{"messages": [{"role": "user", "content": "' + b"a" * 99 + b'"}]}', "context of 50"),
        (b'{"url": "/v1/completions", "body": {}}', '"custom_id"'),
        (b'{"custom_id": "a", "url": "/v1/states", "body": {}}', '"url" must be'),
        (b'{"custom_id": "a", "method": "GET", "body": {}}', '"method" must be'),
        (b'{"custom_id": "a", "url": "/v1/completions", "body": "a"}', '"body" takes'),
        (b'{"custom_id": "a", "url": "/v1/completions", "body": {"stream": true}}', "stream"),
        (b'{"prompt": "a", "top_p": 2}', '"top_p" takes a number from 0 to 1'),
        (b'{"prompt": "a", "max_tokens": "9"}', '"max_tokens" takes a whole number'),
        (b'{"prompt": "a", "seed": -2}', '"seed" takes'),
        (b'{"prompt": "a", "id": 99999999999999999999}', '"id" takes'),
        (b'{"prompt": "a", "stop": [1]}', '"stop" takes'),
        (b'{"prompt": "a", "logit_bias": {"999": 1}}', "999"),
        (b'{"tokens": [1.5]}', "token ids"),
        (b'{"tokens": [4294967297]}', "token ids"),
        (b'{"tokens": [999]}', "token id 999"),
        (b'""', "empty"),
        (b'"' + b"a" * 99 + b'"', "context of 50"),
    ],
)
def test_a_bad_line_is_named_before_any_work(gander, model, tmp_path, out, line, cause):
    path = tmp_path / "prompts.jsonl"
    path.write_bytes(b'"good"\r\n\n' + line + b'\n"good"\n')
    message = gander.fails("run", model, "-f", path, "--context", "50", "-o", out)
    assert "prompts.jsonl, line 3: " in message and cause in message
    assert not out.exists()


def test_files_as_people_save_them(gander, model, tmp_path):
    path, text = tmp_path / "prompts.txt", '"é"\n{"prompt": "b"}\n'
    command = ("run", model, *SEEDED, "--batch")
    expected = gander(*command, "-", stdin=text).stdout
    assert len(parse(expected)) == 2
    ends = [text.replace("\n", end) for end in ("\r\n", "\r", "\n \t\n\n")]
    for variant in ("\ufeff" + text, text.rstrip(), *ends):
        path.write_bytes(variant.encode())
        assert gander(*command, path).stdout == expected
    for encoding in ("utf-16", "utf-16-le", "utf-16-be"):
        path.write_text(text, encoding)
        assert "as UTF-8" in gander.fails(*command, path)
    path.write_text("\n")
    assert "no prompts" in gander.fails(*command, path)


def test_wrong_usage(gander, model, prompts, out):
    gander("run", model, "-p", "a", "-o", out, status=2)
    gander("run", model, "--batch", prompts(["a"]), "-p", "a", status=2)
    gander("run", model, "--batch", prompts(["a"]), "--save-state", out, status=2)
    assert "no/such" in gander.fails("run", "no-model", "-f", prompts(["a"]), "-o", out / "no/such")


def test_other_columns_pass_through(gander, model, tmp_path, out):
    path = tmp_path / "prompts.jsonl"
    columns = '"big":123456789012345678901234567890, "é\\"" : [{"a": "},"}] ,"none":null,"x":1.10'
    names = '"text": "mine", "input_text": 1, "index": 9, "temprature": 0'
    path.write_text(f' {{{columns},"prompt":"a"}}\n{{"prompt": "a", {names}}} \n"a"\n')
    command = ("run", model, "-f", path, *SEEDED, "-o", out)
    assert '"temprature"' in gander(*command).stderr
    first, second, plain = ({**result, "index": 0, "key": 0} for result in parse(out.read_text()))
    assert first == plain | json.loads(f"{{{columns}}}") and '"x": 1.10' in out.read_text()
    renamed = {"input_input_text": "mine", "input_text": 1, "input_index": 9, "temprature": 0}
    assert second == plain | renamed
    assert " 0 of them new" in gander(*command).stderr
    path.write_text(path.read_text().replace("mine", "ours"))
    assert "results.jsonl, line 2" in gander.fails(*command)


HELLO = [{"role": "system", "content": "Honk."}, {"role": "user", "content": "Hello"}]
PARAMETERS = {"type": "object", "properties": {"n": {"enum": [7]}}, "required": ["n"]}
TOOLS = [{"type": "function", "function": {"name": "count", "parameters": PARAMETERS}}]
CHATS = [
    {"messages": HELLO, **saying("AB</think>xyz")},
    {"messages": HELLO, "seed": 3, "temperature": 1, "max_completion_tokens": 9},
    {"messages": HELLO, "reasoning_effort": "none", **saying("xyz")},
    {
        "messages": HELLO,
        "tools": TOOLS,
        "tool_choice": "required",
        "parallel_tool_calls": False,
        "chat_template_kwargs": {"enable_thinking": False},
        "temperature": 0,
    },
]


def request(body, url="/v1/chat/completions", name="a"):
    return {"custom_id": name, "method": "POST", "url": url, "body": {"model": "any", **body}}


def test_a_chat_gets_the_reply_that_the_server_gives(gander, thinker, server, prompts):
    results = parse(gander("run", *thinker, "--batch", prompts(CHATS)).stdout)
    for result, chat in zip(results, CHATS, strict=True):
        choice = server.post("/v1/chat/completions", chat | {"return_token_ids": True})["choices"][
            0
        ]
        assert result["tokens"] == choice["token_ids"]
        assert result["prompt_tokens"] == len(choice["prompt_token_ids"])
    parts = [(result["thought"], result["text"], result["tool_calls"]) for result in results]
    assert parts[0] == ("AB", "xyz", []) and parts[2] == ("", "xyz", [])
    [call] = results[3]["tool_calls"]
    assert (call["name"], json.loads(call["arguments"])) == ("count", {"n": 7})


def test_the_command_line_applies_to_chats(gander, thinker, prompts, out, tmp_path):
    (tmp_path / "schema.json").write_text('{"enum": ["goose"]}')
    command = ("run", *thinker, "--json-schema", tmp_path / "schema.json", "-o", out, "-f")
    gander(*command, prompts([{"messages": HELLO}]), "--think", "off")
    assert [json.loads(result["text"]) for result in parse(out.read_text())] == ["goose"]
    assert "line 1" in gander.fails(*command, prompts([{"messages": HELLO}]), "--think", "on")
    assert 'no "messages"' in gander.fails(*command, prompts(["a"]))
    gander("run", *thinker, "-p", "a", status=2)


def test_openai_lines_get_the_answers_that_the_server_gives(gander, thinker, server, prompts):
    from openai.types.chat import ChatCompletion

    lines = [
        request(CHATS[0] | {"logprobs": True, "top_logprobs": 2}) | {"label": 1},
        request({"messages": HELLO, "n": 2, "max_tokens": 9}, name="b"),
        request({"prompt": "The goose", "seed": 2**63}, "/v1/completions", "c"),
        request({"input": "Hello", "max_output_tokens": 16}, "/v1/responses", "d"),
    ]
    results = parse(gander("run", *thinker, "--seed", 5, "-f", prompts(lines)).stdout)
    assert [result["custom_id"] for result in results] == list("abcd")
    assert results[0].pop("label") == 1
    for result in results:
        assert set(result) == {"id", "custom_id", "response", "error"} and not result["error"]
        assert result["response"]["status_code"] == 200
    bodies = [result["response"]["body"] for result in results]
    for line, body in zip(lines[:3], bodies, strict=False):
        assert body["choices"] == server.post(line["url"], {"seed": 5} | line["body"])["choices"]
    assert ChatCompletion.model_validate(bodies[0]).choices[0].message.content == "xyz"
    assert bodies[3]["object"] == "response"
    assert "--stop" in gander.fails("run", *thinker, "-f", prompts(lines), "--stop", "a")


def test_a_refused_request_harms_no_other(gander, thinker, prompts):
    lines = [request({"messages": HELLO, "top_p": p, "max_tokens": 1}) for p in [1, 2] + [1] * 40]
    run = gander("run", *thinker, "-f", prompts(lines), status=1)
    responses = [result["response"] for result in parse(run.stdout)]
    assert [response["status_code"] for response in responses] == [200, 400] + [200] * 40
    assert "top_p" in responses[1]["body"]["error"]["message"]
    assert 'line 2: "top_p"' in run.stderr and "1 of the requests" in run.stderr


def test_all_kinds_of_line_resume_together(gander, thinker, prompts, out):
    lines = [request(CHATS[0]), "a", {"messages": HELLO}, CHATS[3] | {"max_tokens": 200}]
    command = ("run", *thinker, *OPTIONS, "-o", out, "-f", prompts(lines))
    gander(*command)
    whole = out.read_bytes()
    out.write_bytes(whole[: whole.index(b"\n") + 9])
    assert " 3 of them new" in gander(*command).stderr and out.read_bytes() == whole
    prompts([request(CHATS[1]), *lines[1:]])
    assert "results.jsonl, line 1" in gander.fails(*command)


def test_a_signal_ends_running_requests(gander, recurrent, prompts):
    bodies = [{"prompt": "a", "max_tokens": n, "ignore_eos": True} for n in (1, 10**9)]
    path = prompts(request(body, "/v1/completions") for body in bodies)
    command = map(str, [gander.path, "run", *recurrent, "-f", path])
    with subprocess.Popen(list(command), stdout=subprocess.PIPE) as process:
        try:
            assert json.loads(process.stdout.readline())["response"]["status_code"] == 200
        finally:
            process.send_signal(signal.SIGINT)
        assert process.stdout.read() == b"" and process.wait() == -signal.SIGINT
