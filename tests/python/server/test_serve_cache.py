"""What a client of `gander serve` is spared, on a hybrid whose template drops old thoughts."""

import json
import signal
import string
from concurrent.futures import ThreadPoolExecutor

import pytest
from serving import wait_until

SLACK = 16
LETTERS = {"logit_bias": {str(ord(letter)): 100 for letter in string.ascii_lowercase}}
TOOLS = [{"type": "function", "function": {"name": "look", "parameters": {"type": "object"}}}]


def computed(reply):
    usage = reply["usage"]
    return usage["prompt_tokens"] - usage["prompt_tokens_details"]["cached_tokens"]


class Conversation:
    """Its ids are bytes, so a message's markup is as long as a short message."""

    def __init__(self, thinks, **fields):
        self.messages = [{"role": "system", "content": "Honk once for yes. " * 10}]
        self.fields = {"chat_template_kwargs": {"enable_thinking": thinks}, **LETTERS, **fields}
        self.reply = None

    def say(self, server, text, role="user", **more):
        """Returns how many tokens were computed beyond the last reply and this message."""
        last = self.reply["usage"]["completion_tokens"] if self.reply else 0
        self.messages.append({"role": role, "content": text, **more})
        self.reply = server.chat(self.messages, max_tokens=48, **self.fields)
        self.messages.append(self.reply["choices"][0]["message"])
        return computed(self.reply) - last - len(text)

    def call_a_tool(self, server, number):
        """A dummy calls none itself, so its reply is rewritten."""
        function = {"name": "look", "arguments": json.dumps({"n": number})}
        call = {"id": f"call{number}", "type": "function", "function": function}
        self.messages[-1] = {**self.messages[-1], "tool_calls": [call]}
        self.say(server, "A goose. " * 20, "tool", tool_call_id=call["id"])


@pytest.mark.parametrize("thinks", [True, False])
def test_ten_turns_compute_only_what_is_new(serve, thinker, tmp_path, thinks):
    options = *thinker, "--cache-dir", tmp_path / "new" / "cache"
    server, talk = serve(*options), Conversation(thinks)
    talk.say(server, "Hello")
    for turn in range(2, 11):
        server.wait_until_idle()
        if turn in (4, 8):
            assert server.stop() == 0
            server = serve(*options)
        assert talk.say(server, f"Question {turn}?") <= SLACK
    assert computed(server.chat(talk.messages[:-1], max_tokens=1, **talk.fields)) == 0


@pytest.mark.parametrize("thinks", [True, False])
def test_a_hasty_client_loses_only_the_last_reply(serve, thinker, thinks):
    server, talk = serve(*thinker), Conversation(thinks)
    talk.say(server, "Hello")
    for turn in range(2, 11):
        before = talk.reply["usage"]["prompt_tokens"]
        talk.say(server, f"Question {turn}?")
        assert computed(talk.reply) <= talk.reply["usage"]["prompt_tokens"] - before + 2 * SLACK


@pytest.mark.parametrize("rests", [True, False])
def test_a_users_turn_after_a_tool_loop(serve, thinker, rests):
    server, talk = serve(*thinker), Conversation(True, tools=TOOLS)
    talk.say(server, "What is on the pond?")
    at_query = talk.reply["usage"]["prompt_tokens"]
    for number in range(3):
        before = talk.reply["usage"]["prompt_tokens"]
        talk.call_a_tool(server, number)
        assert computed(talk.reply) <= talk.reply["usage"]["prompt_tokens"] - before + SLACK
    if rests:
        server.wait_until_idle()
        assert talk.say(server, "And now?") <= SLACK
    else:
        talk.say(server, "And now?")
        assert computed(talk.reply) <= talk.reply["usage"]["prompt_tokens"] - at_query + SLACK


@pytest.mark.parametrize("length", [3, 700])
def test_a_shared_prefix_is_reused_by_the_third_request(server, length):
    shared = [40 + (length + i * i) % 50 for i in range(length)]
    replies = [server.complete([*shared, 200 + i, 9, 9], max_tokens=2) for i in range(3)]
    assert computed(replies[2]) == 3


def test_32_clients_get_what_each_gets_alone(serve, thinker):
    def ask(server, i):
        prompt = [40 + j % 7 for j in range(20 + 9 * (i % 8))] + [100 + i // 2] * (i % 5)
        fields = {"temperature": i % 3, "seed": i, "max_tokens": 8 + i, "logprobs": 2}
        choice = server.complete(prompt, ignore_eos=True, **fields)["choices"][0]
        return choice["token_ids"], choice["logprobs"]

    cold = serve(*thinker, "--no-cache", "--no-draft")
    alone = [ask(cold, i) for i in range(32)]
    for server in (cold, *[serve(*thinker)] * 2):
        with ThreadPoolExecutor(32) as pool:
            assert list(pool.map(ask, [server] * 32, range(32))) == alone


def test_a_killed_server_leaves_a_sound_cache(serve, thinker, tmp_path):
    options = *thinker, "--cache-dir", tmp_path
    server = serve(*options)
    first = server.complete([1, 2, 3], max_tokens=1)
    wait_until(lambda: list(tmp_path.glob("*/*.safetensors")))
    prompts = [[50 + i] * 40 for i in range(20)]
    texts = [choice["text"] for choice in server.complete(prompts, max_tokens=4)["choices"]]
    server.stop(signal.SIGKILL)
    server = serve(*options)
    again = server.complete([1, 2, 3], max_tokens=1)
    assert computed(again) == 0 and again["choices"] == first["choices"]
    assert [choice["text"] for choice in server.complete(prompts, max_tokens=4)["choices"]] == texts
