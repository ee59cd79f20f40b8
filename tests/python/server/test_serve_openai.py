"""`gander serve`, through OpenAI's own client, which checks each reply against its types."""

import json

import numpy as np
import pytest
from serving import saying

HI = [{"role": "user", "content": "Hi"}]
THINKS = saying("ABé</think>xyz")
SCHEMA = {
    "type": "object",
    "properties": {"city": {"enum": ["Oslo", "Zürich"]}, "rain": {"type": "boolean"}},
    "required": ["city", "rain"],
    "additionalProperties": False,
}
FUNCTION = {"name": "weather", "description": "Tells it.", "parameters": SCHEMA}
NO_BLANKS = {"logit_bias": {str(byte): -100 for byte in b" \t\r\n"}}


@pytest.fixture(scope="module")
def client(server):
    with server.openai() as client:
        yield client


def fits_schema(text):
    value = json.loads(text)
    return value.keys() == {"city", "rain"} and value["city"] in ("Oslo", "Zürich")


def chat_both_ways(client, **request):
    """Returns the whole reply, having checked that the stream adds up to it."""
    from openai.lib.streaming.chat import ChatCompletionStreamState

    def gist(choice):
        message = choice.message
        calls = [(call.function.name, call.function.arguments) for call in message.tool_calls or []]
        thought = getattr(message, "reasoning_content", None)
        return message.content or "", thought, calls, choice.finish_reason, choice.logprobs

    request = {"model": "any", "messages": HI, "seed": 1, **request}
    whole = client.chat.completions.create(**request)
    state = ChatCompletionStreamState()
    options = {"stream": True, "stream_options": {"include_usage": True}}
    chunks = list(client.chat.completions.create(**request, **options))
    for chunk in chunks:
        state.handle_chunk(chunk)
    streamed = state.current_completion_snapshot
    assert list(map(gist, streamed.choices)) == list(map(gist, whole.choices))
    assert len({chunk.id for chunk in chunks}) == 1 and chunks[-1].choices == []
    assert streamed.usage.total_tokens == whole.usage.total_tokens
    assert streamed.usage.prompt_tokens_details.cached_tokens == whole.usage.prompt_tokens
    return whole


def test_thought_and_answer(client):
    reply = chat_both_ways(client, extra_body=THINKS)
    choice = reply.choices[0]
    assert (choice.message.reasoning_content, choice.message.content) == ("ABé", "xyz")
    assert choice.finish_reason == "stop"
    assert reply.usage.completion_tokens == len("ABé</think>xyz".encode()) + 1
    assert reply.usage.completion_tokens_details.reasoning_tokens == len("ABé".encode())
    assert reply.gander["reused_tokens"] == reply.usage.prompt_tokens_details.cached_tokens


@pytest.mark.parametrize(
    "off", [{"reasoning_effort": "none"}, {"chat_template_kwargs": {"enable_thinking": False}}]
)
def test_thinking_can_be_turned_off(client, off):
    message = chat_both_ways(client, extra_body=saying("xyz") | off).choices[0].message
    assert message.content == "xyz" and not hasattr(message, "reasoning_content")


@pytest.mark.parametrize(
    ("fields", "text", "finish"),
    [
        ({"stop": "cd"}, "ab", "stop"),
        ({"stop": ["", "zz", "de"]}, "abc", "stop"),
        ({"max_tokens": 2}, "ab", "length"),
        ({"max_tokens": 2, "max_completion_tokens": 3}, "abc", "length"),
    ],
)
def test_how_a_reply_ends(client, fields, text, finish):
    reply = chat_both_ways(client, reasoning_effort="none", extra_body=saying("abcdef"), **fields)
    assert (reply.choices[0].message.content, reply.choices[0].finish_reason) == (text, finish)


def test_choices_differ_and_have_logprobs(client):
    reply = chat_both_ways(client, n=3, max_tokens=12, temperature=2, logprobs=True, top_logprobs=2)
    spelled = {tuple(entry.token for entry in c.logprobs.content) for c in reply.choices}
    assert len(spelled) == 3
    assert reply.usage.completion_tokens == sum(map(len, spelled))
    for entry in reply.choices[0].logprobs.content:
        best, second = entry.top_logprobs
        assert best.logprob >= max(second.logprob, entry.logprob)


def test_a_tool_loop(client):
    tools = [{"type": "function", "function": FUNCTION}]
    request = {"tools": tools, "reasoning_effort": "none", "parallel_tool_calls": False}
    choice = chat_both_ways(client, tool_choice="required", **request, **NO_BLANKS).choices[0]
    [call] = choice.message.tool_calls
    assert (choice.finish_reason, choice.message.content) == ("tool_calls", None)
    assert call.function.name == "weather" and fits_schema(call.function.arguments)
    messages = [*HI, choice.message, {"role": "tool", "tool_call_id": call.id, "content": "Wet"}]
    reply = chat_both_ways(client, messages=messages, **request, extra_body=saying("Ok"))
    assert reply.choices[0].message.content == "Ok"


def test_a_schema_is_obeyed(client, server):
    format = {"type": "json_schema", "json_schema": {"name": "it", "schema": SCHEMA}}
    reply = chat_both_ways(client, response_format=format, reasoning_effort="none", **NO_BLANKS)
    assert fits_schema(reply.choices[0].message.content)
    plain = server.complete("Hi", response_format=format, max_tokens=99, **NO_BLANKS)
    assert fits_schema(plain["choices"][0]["text"])


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"temperature": 0},
        {"seed": 2**64 - 2},
        {"temperature": 1.5, "top_k": 40, "top_p": 0.95, "min_p": 0.02},
        {"presence_penalty": 0.7, "frequency_penalty": 0.9},
    ],
)
def test_sampling_is_that_of_run(gander, serve, recurrent, settings):
    options = [f"--{name.replace('_', '-')}={value}" for name, value in settings.items()]
    run = gander("run", *recurrent, "-p", "Hi", "-n", 40, "--seed", 7, "--json", *options)
    request = {"prompt": "Hi", "max_tokens": 40, "seed": 7, "return_token_ids": True, **settings}
    [choice] = serve(*recurrent).post("/v1/completions", request)["choices"]
    wanted = json.loads(run.stdout)
    assert (choice["token_ids"], choice["text"]) == (wanted["tokens"], wanted["text"])


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_completions_of_a_batch(client):
    request = {"model": "any", "prompt": ["Goose", "Gänse"], "n": 2, "seed": 3, "echo": True}
    whole = client.completions.create(**request, extra_body={"ignore_eos": True})
    assert [choice.text[:5] for choice in whole.choices] == ["Goose", "Goose", "Gänse", "Gänse"]
    assert (whole.usage.prompt_tokens, whole.usage.completion_tokens) == (11, 4 * 16)


def test_streamed_completions_add_up(server):
    request = {"prompt": ["Goose", "Gänse"], "seed": 3, "echo": True, "logprobs": 2}
    whole = server.post("/v1/completions", request)
    stream = server.request("POST", "/v1/completions", request | {"stream": True})
    assert stream.headers["Content-Type"] == "text/event-stream"
    assert stream.body.endswith(b"\n\ndata: [DONE]\n\n")
    for choice in whole["choices"]:
        pieces = [event["choices"][0] for event in stream.events()]
        pieces = [piece for piece in pieces if piece["index"] == choice["index"]]
        assert "".join(piece["text"] for piece in pieces) == choice["text"]
        for key, values in choice["logprobs"].items():
            assert [value for piece in pieces for value in piece["logprobs"][key]] == values
        assert pieces[-1]["finish_reason"] == choice["finish_reason"]


@pytest.mark.parametrize("max_tokens", [0, 1])
def test_prompt_logprobs_are_the_librarys_even_when_cached(gander, server, thinker, max_tokens):
    prompts = [list("The gänse fly".encode()), [5, 6, 7]]
    server.complete(prompts)
    reply = server.complete(prompts, echo=True, logprobs=1, max_tokens=max_tokens)
    for prompt, choice in zip(prompts, reply["choices"], strict=True):
        tokens, got = prompt + choice["token_ids"], choice["logprobs"]
        assert {len(values) for values in got.values()} == {len(prompt) + max_tokens}
        assert got["token_logprobs"][0] is None and got["top_logprobs"][0] is None
        logits = gander.trace(thinker[0], tokens)["logits"].astype(np.float64)
        wanted = logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)
        for at in range(1, len(tokens)):
            logprob, top = got["token_logprobs"][at], got["top_logprobs"][at]
            assert logprob == pytest.approx(wanted[at - 1, tokens[at]], abs=1e-5)
            assert top[got["tokens"][at]] == logprob
            assert (logprob == max(top.values())) == (tokens[at] == wanted[at - 1].argmax())
    first = reply["choices"][0]
    assert first["text"].startswith("The gänse fly")
    assert first["logprobs"]["tokens"][4:8] == ["g", r"bytes:\xc3", r"bytes:\xa4", "n"]
    assert first["logprobs"]["text_offset"][7] == "The gänse".index("n")


def respond_both_ways(client, **request):
    def gist(response):
        private = {"id": True, "call_id": True, "parsed_arguments": True}
        private["content"] = {"__all__": {"parsed"}}
        return [item.model_dump(exclude=private) for item in response.output]

    request = {"model": "any", "input": "Hi", "temperature": 0, **request}
    whole = client.responses.create(**request)
    with client.responses.stream(**request) as stream:
        events = list(stream)
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert (events[0].type, events[-1].type) == ("response.created", f"response.{whole.status}")
    assert gist(events[-1].response) == gist(whole)
    for index, item in enumerate(whole.output):
        own = [event for event in events if getattr(event, "output_index", None) == index]
        assert own[0].type == "response.output_item.added"
        assert own[-1].type == "response.output_item.done"
        text = item.arguments if item.type == "function_call" else item.content[0].text
        assert "".join(getattr(event, "delta", "") for event in own) == text
    assert events[-1].response.usage.input_tokens_details.cached_tokens == whole.usage.input_tokens
    return whole


def test_a_response(client):
    response = respond_both_ways(client, instructions="Be brief.", extra_body=THINKS)
    assert (response.output[0].content[0].text, response.output_text) == ("ABé", "xyz")
    cut = respond_both_ways(client, max_output_tokens=13, extra_body=THINKS)
    assert (cut.output_text, cut.incomplete_details.reason) == ("x", "max_output_tokens")
    assert [item.status for item in cut.output] == ["completed", "incomplete"]


def test_a_response_with_a_schema_or_a_call(client):
    plain = {"reasoning": {"effort": "none"}, "extra_body": NO_BLANKS}
    format = {"type": "json_schema", "name": "it", "schema": SCHEMA}
    assert fits_schema(respond_both_ways(client, text={"format": format}, **plain).output_text)
    tools = [{"type": "web_search"}, {"type": "function", "strict": False, **FUNCTION}]
    forced = {"tool_choice": {"type": "function", "name": "weather"}, "parallel_tool_calls": False}
    [call] = respond_both_ways(client, tools=tools, **forced, **plain).output
    assert call.name == "weather" and fits_schema(call.arguments)


def test_items_make_the_prompt_of_the_same_chat(client, server):
    function = {"name": "weather", "arguments": '{"city": "Oslo"}'}
    messages = [
        {"role": "system", "content": "One."},
        {"role": "developer", "content": "Two."},
        {"role": "user", "content": "Items"},
        {"role": "user", "content": "Rain?"},
        {"role": "assistant", "reasoning_content": "Hm.", "content": "Wait."},
        {"role": "tool", "tool_call_id": "a", "content": "Wet"},
    ]
    messages[4]["tool_calls"] = [{"id": "a", "type": "function", "function": function}]
    items = [
        *messages[1:3],
        {"type": "message", "role": "user", "content": [{"type": "input_text", "text": "Rain?"}]},
        {"type": "reasoning", "content": [{"type": "reasoning_text", "text": "Hm."}]},
        {"role": "assistant", "content": [{"type": "output_text", "text": "Wait."}]},
        {"type": "function_call", "call_id": "a", **function},
        {"type": "function_call_output", "call_id": "a", "output": "Wet"},
    ]
    chat = server.chat(messages, tools=[{"type": "function", "function": FUNCTION}], max_tokens=1)
    request = {"instructions": "One.", "input": items, "tools": [{"type": "function", **FUNCTION}]}
    usage = server.post("/v1/responses", request | {"max_output_tokens": 1})["usage"]
    cached = usage["input_tokens_details"]["cached_tokens"]
    assert cached == usage["input_tokens"] == chat["usage"]["prompt_tokens"]


def test_models_and_tokens(client, server):
    [model] = client.models.list()
    assert (model.id, model.max_model_len) == ("thinker.gguf", 4096)
    assert client.models.retrieve("any").id == model.id
    text = '<|im_start|>é\0"\\\n'
    tokens = server.post("/tokenize", {"prompt": text, "add_special_tokens": False})["tokens"]
    assert tokens == [257, *text.removeprefix("<|im_start|>").encode()]
    assert server.post("/detokenize", {"tokens": [*tokens, 0xFF]}) == {"prompt": text + "\ufffd"}
    prompt = server.chat(HI, max_tokens=1)["choices"][0]["prompt_token_ids"]
    assert server.post("/tokenize", {"messages": HI})["tokens"] == prompt
    plain = server.chat(HI, max_tokens=1, reasoning_effort="none")["choices"][0]["prompt_token_ids"]
    counted = server.post("/tokenize", {"messages": HI, "reasoning_effort": "none"})["tokens"]
    assert counted == plain != prompt
    info = server.get("/tokenizer_info").json()
    assert info["eos_token"] == "<|endoftext|>" and "<|im_start|>" in info["chat_template"]


def test_smollm_answers(serve, smollm):
    question = [{"role": "user", "content": "What is the capital of France?"}]
    with serve(smollm).openai() as client:
        reply = chat_both_ways(client, messages=question, temperature=0, max_tokens=8)
    assert "Paris" in reply.choices[0].message.content
