"""`gander serve`, through Anthropic's own client, which checks each reply against its types."""

import pytest
from serving import saying
from test_serve_openai import FUNCTION, HI, NO_BLANKS, SCHEMA, THINKS, fits_schema

TOOL = {"name": "weather", "description": "Tells it.", "input_schema": SCHEMA}
THINKING = {"type": "enabled", "budget_tokens": 1024}
MARK = {"cache_control": {"type": "ephemeral"}}


@pytest.fixture(scope="module")
def client(server):
    with server.anthropic() as client:
        yield client


def both_ways(client, extra_body, **request):
    """Returns the whole reply, having checked that the stream adds up to it."""

    def gist(message):
        keys = {"type", "text", "thinking", "name", "input"}
        blocks = [block.model_dump(include=keys) for block in message.content]
        return blocks, message.stop_reason, message.stop_sequence, message.usage.output_tokens

    request = {"model": "any", "max_tokens": 200, "messages": HI, **request}
    request["extra_body"] = {"seed": 1, **extra_body}
    whole = client.messages.create(**request)
    with client.messages.stream(**request) as stream:
        streamed = stream.get_final_message()
    assert gist(streamed) == gist(whole)
    prompt = whole.usage.input_tokens + whole.usage.cache_read_input_tokens
    assert (streamed.usage.input_tokens, streamed.usage.cache_read_input_tokens) == (0, prompt)
    assert all(block.signature for block in streamed.content if block.type == "thinking")
    return whole


def test_it_thinks_only_when_asked(client):
    thought, answer = both_ways(client, THINKS, thinking=THINKING).content
    assert (thought.thinking, answer.text) == ("ABé", "xyz")
    reply = both_ways(client, saying("xyz"))
    assert ([block.text for block in reply.content], reply.stop_reason) == (["xyz"], "end_turn")


def test_stop_reasons(client):
    reply = both_ways(client, saying("abcdef"), stop_sequences=["zz", "", "cd"])
    assert (reply.content[0].text, reply.stop_reason) == ("ab", "stop_sequence")
    assert reply.stop_sequence == "cd"
    assert both_ways(client, saying("abcdef"), max_tokens=2).stop_reason == "max_tokens"


@pytest.mark.parametrize("choice", [{"type": "any"}, {"type": "tool", "name": "weather"}])
def test_a_forced_tool(client, choice):
    choice = choice | {"disable_parallel_tool_use": True}
    reply = both_ways(client, NO_BLANKS, tools=[TOOL], tool_choice=choice)
    [use] = reply.content
    assert (reply.stop_reason, use.name) == ("tool_use", "weather")
    assert use.input["city"] in ("Oslo", "Zürich") and isinstance(use.input["rain"], bool)


def test_a_schema_is_obeyed(client):
    config = {"format": {"type": "json_schema", "schema": SCHEMA}}
    assert fits_schema(both_ways(client, NO_BLANKS, output_config=config).content[0].text)


def test_blocks_make_the_prompt_of_the_same_chat(client, server):
    function = {"name": "weather", "arguments": '{"city": "Oslo"}'}
    calls = [{"id": id, "type": "function", "function": function} for id in "ab"]
    chat = [
        {"role": "system", "content": "Blocks."},
        {"role": "user", "content": "Rain?"},
        {"role": "assistant", "reasoning_content": "Hm.", "content": "Wait.", "tool_calls": calls},
        {"role": "tool", "tool_call_id": "a", "content": "Wet"},
        {"role": "tool", "tool_call_id": "b", "content": "Dry"},
    ]
    wanted = server.chat(chat, tools=[{"type": "function", "function": FUNCTION}], max_tokens=1)
    said = [
        {"type": "thinking", "thinking": "Hm.", "signature": "any"},
        {"type": "text", "text": "Wait."},
        *(
            {"type": "tool_use", "id": i, "name": "weather", "input": {"city": "Oslo"}}
            for i in "ab"
        ),
    ]
    results = [
        {"type": "tool_result", "tool_use_id": "a", "content": "Wet"},
        {"type": "tool_result", "tool_use_id": "b", "content": [{"type": "text", "text": "Dry"}]},
    ]
    results[1] |= MARK
    request = {
        "model": "any",
        "system": [{"type": "text", "text": "Blocks.", **MARK}],
        "messages": [
            chat[1],
            {"role": "assistant", "content": said},
            {"role": "user", "content": results},
        ],
        "tools": [TOOL | MARK],
        "thinking": THINKING,
    }
    usage = client.messages.create(max_tokens=1, **request).usage
    count = wanted["usage"]["prompt_tokens"]
    assert (usage.input_tokens, usage.cache_read_input_tokens) == (0, count)
    assert client.messages.count_tokens(**request).input_tokens == count


def test_a_marked_block_is_reused_by_the_next_request(client):
    shared = {"type": "text", "text": "A long document. " * 9, **MARK}
    for question in ("Why?", "How?"):
        messages = [{"role": "user", "content": [shared, {"type": "text", "text": question}]}]
        usage = client.messages.create(model="any", max_tokens=1, messages=messages).usage
    assert usage.cache_read_input_tokens >= len(shared["text"])


def test_a_reply_can_be_prefilled(client):
    def count(messages):
        return client.messages.count_tokens(model="any", messages=messages).input_tokens

    prefilled = [*HI, {"role": "assistant", "content": "Well"}]
    assert count(prefilled) == count(HI) + len("Well")
    assert both_ways(client, saying("xyz"), messages=prefilled).content[0].text == "xyz"


def test_models(client):
    [model] = client.models.list()
    assert (model.id, model.max_input_tokens) == ("thinker.gguf", 4096)
