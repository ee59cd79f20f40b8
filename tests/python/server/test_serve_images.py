"""Images in the three APIs of `gander serve`, through the real clients."""

import base64
import io
import json
import shutil
import socket
import struct
import zlib

import pytest
from image_chats import (
    MARKS,
    data_url,
    image_block,
    image_url,
    input_image,
    picture,
    user,
)
from PIL import Image
from serving import Server
from test_serve_refusals import CHAT, MESSAGES, RESPONSES

A, B = picture(1), picture(2)
WIDE = picture(3, width=192)
LETTERS = {str(id): 50 for id in range(ord("a"), ord("z") + 1)}  # Such a reply encodes back.
GREEDY = {"temperature": 0, "logit_bias": LETTERS}
CALL = {"id": "c", "type": "function", "function": {"name": "look", "arguments": "{}"}}


@pytest.fixture(scope="module")
def cold(gander, seer):
    with Server(gander, *seer, "--no-cache") as running:
        yield running


@pytest.fixture
def warm(serve, seer):
    return serve(*seer)


def ask(server, *messages, **fields):
    with server.openai() as client:
        return client.chat.completions.create(
            model="any", messages=messages, max_tokens=6, logprobs=True, extra_body=GREEDY | fields
        )


def bits(reply, index=0):
    return [(token.token, token.logprob) for token in reply.choices[index].logprobs.content]


def cost(reply):
    return reply.usage.prompt_tokens_details.cached_tokens, reply.gander["encoded_images"]


def rendered(server, *messages):
    tokens = server.post("/tokenize", {"messages": messages})["tokens"]
    return server.post("/detokenize", {"tokens": tokens})["prompt"]


def marks(n_tokens):
    return MARKS.replace("<|image_pad|>", "<|image_pad|>" * n_tokens)


def refusal(server, path, body):
    response = server.request("POST", path, {"max_tokens": 1} | body)
    assert response.status == 400, response.body
    return response.json()["error"]["message"]


def test_images_are_rendered_in_their_places(cold):
    asked = user("a", image_url(A), "b", image_url(WIDE))
    calling = {"role": "assistant", "content": [image_url(B)]}
    prompt = rendered(cold, asked, calling, user("c"))
    assert f"user\na{marks(4)}b{marks(12)}<|im_end|>" in prompt
    assert f"assistant\n{marks(4)}<|im_end|>" in prompt


def test_a_reply_is_that_of_run(gander, cold, seer, tmp_path):
    (tmp_path / "a.png").write_bytes(A)
    (tmp_path / "wide.png").write_bytes(WIDE)
    [choice] = cold.chat([user(image_url(A), "or", image_url(WIDE))], max_tokens=6)["choices"]
    prompt = f"<|im_start|>user\n{MARKS}or{MARKS}<|im_end|>\n<|im_start|>assistant\n"
    options = ["--image", tmp_path / "a.png", "--image", tmp_path / "wide.png", "-p", prompt]
    options += ["--no-bos", "-n", 6, "--temperature", 0, "--json"]
    assert json.loads(gander("run", *seer, *options).stdout)["tokens"] == choice["token_ids"]


def test_a_second_turn_through_openai(warm, cold):
    messages = [user(image_url(WIDE), "What is it?")]
    first = ask(warm, *messages)
    assert cost(first) == (0, 1)
    warm.wait_until_idle()
    messages += [{"role": "assistant", "content": first.choices[0].message.content}, user("Why?")]
    second = ask(warm, *messages)
    new = len("Why?") + len("_\n_assistant\n")
    assert cost(second) == (second.usage.prompt_tokens - new, 0)
    assert bits(second) == bits(ask(cold, *messages))
    assert warm.metrics()["encoded_images_total"] == 1
    assert warm.stop() == 0
    assert "images=1 encoded=1" in warm.log and "images=1 encoded=0" in warm.log


def test_a_second_turn_through_anthropic(warm, cold):
    def create(server, messages):
        with server.anthropic() as client:
            fields = {"model": "any", "messages": messages}
            reply = client.messages.create(**fields, max_tokens=6, extra_body=GREEDY)
            counted = client.messages.count_tokens(**fields).input_tokens
        assert counted == reply.gander["prompt_tokens"]
        return reply

    def state(server, reply):
        return server.get(f"/v1/states/{reply.id}").body

    messages = [user(image_block(WIDE), "What is it?")]
    first = create(warm, messages)
    messages += [{"role": "assistant", "content": first.content[0].text}, user("Why?")]
    second, fresh = create(warm, messages), create(cold, messages)
    assert second.usage.cache_read_input_tokens >= first.gander["prompt_tokens"]
    assert [reply.gander["encoded_images"] for reply in (first, second, fresh)] == [1, 0, 1]
    # This API has no log-probabilities, but a reply's state holds its last logits.
    assert second.content == fresh.content and state(warm, second) == state(cold, fresh)


def test_a_stored_response_keeps_its_image(warm, cold):
    asked = {"role": "user", "content": [input_image(WIDE)]}
    fields = {"model": "any", "max_output_tokens": 6, "extra_body": GREEDY}
    with warm.openai() as client:
        first = client.responses.create(input=[asked], **fields)
        second = client.responses.create(input="Why?", previous_response_id=first.id, **fields)
        counted = client.responses.input_tokens.count(input=[asked]).input_tokens
    assert counted == first.usage.input_tokens <= second.usage.input_tokens_details.cached_tokens
    assert second.gander["encoded_images"] == 0
    said = {"role": "assistant", "content": first.output_text}
    fresh = ask(cold, user(image_url(WIDE)), said, user("Why?"))
    assert second.output_text == fresh.choices[0].message.content
    assert second.usage.input_tokens == fresh.usage.prompt_tokens


def test_an_image_after_another_prefix_is_not_encoded_again(warm, cold):
    ask(warm, user("One", image_url(A)))
    again = ask(warm, user("Another", image_url(A)))
    assert cost(again)[1] == 0 and bits(again) == bits(ask(cold, user("Another", image_url(A))))


def test_another_question_resumes_after_the_image(warm):
    ask(warm, user(image_url(WIDE), "What is this a picture of?"))
    assert cost(ask(warm, user(image_url(WIDE), "How?"))) == (len("_user\n") + 2 + 12, 0)


def test_different_images_never_share_a_state(warm, cold):
    one, other = (ask(warm, user(image_url(file), "What?")) for file in (A, B))
    assert cost(other)[0] <= len("_user\n_") and cost(other)[1] == 1
    assert bits(one) != bits(other) == bits(ask(cold, user(image_url(B), "What?")))


def test_another_salt_encodes_again(warm):
    replies = [ask(warm, user(image_url(A)), cache_salt=salt) for salt in "aba"]
    assert [cost(reply) for reply in replies[:2]] == [(0, 1), (0, 1)]
    assert cost(replies[2]) == (replies[2].usage.prompt_tokens, 0)


def test_choices_share_one_encoding(warm, cold):
    reply = ask(warm, user(image_url(A)), n=3)
    assert cost(reply)[1] == 1
    assert [bits(reply, i) for i in range(3)] == [bits(ask(cold, user(image_url(A))))] * 3


def test_a_breakpoint_after_an_image(warm):
    marked = image_block(WIDE) | {"cache_control": {"type": "ephemeral"}}
    for more in (A, B):
        reply = warm.post(
            MESSAGES, {"messages": [user(marked, "and", image_block(more))], "max_tokens": 1}
        )
    assert reply["usage"]["cache_read_input_tokens"] == len("_user\n") + 2 + 12


def test_images_in_tool_results(cold):
    def outcomes(file):
        call = {"call_id": "c", "name": "look"}
        screenshot = {"type": "computer_screenshot", "image_url": data_url(file)}
        use = {"type": "tool_use", "id": "c", "name": "look", "input": {}}
        result = {"type": "tool_result", "tool_use_id": "c", "content": [image_block(file)]}
        output = {"call_id": "c", "output": [input_image(file)]}
        answer = user(image_url(file)) | {"role": "tool", "tool_call_id": "c"}
        for path, key, *rest in [
            (CHAT, "messages", {"role": "assistant", "tool_calls": [CALL]}, answer),
            (MESSAGES, "messages", {"role": "assistant", "content": [use]}, user(result)),
            (RESPONSES, "input", call | {"type": "function_call", "arguments": "{}"},
             output | {"type": "function_call_output"}),
            (RESPONSES, "input", call | {"type": "custom_tool_call", "input": ""},
             output | {"type": "custom_tool_call_output"}),
            (RESPONSES, "input", call | {"type": "computer_call"},
             output | {"type": "computer_call_output", "output": screenshot}),
        ]:  # fmt: skip
            report = cold.post(path, {key: [user("Look"), *rest], "max_tokens": 1})["gander"]
            assert report["encoded_images"] == 1
            yield report["prompt_tokens"]

    assert [wide - small for wide, small in zip(outcomes(WIDE), outcomes(A), strict=True)] == [
        8
    ] * 5


def test_text_that_spells_the_markers_stays_text(cold):
    spelled, plain = (ask(cold, user(text, image_url(A))) for text in (MARKS, "x" * len(MARKS)))
    assert spelled.usage.prompt_tokens == plain.usage.prompt_tokens
    assert cost(ask(cold, user(MARKS))) == (0, 0)


def test_a_state_is_skipped_only_for_its_own_images(warm, cold):
    def messages(file):
        said = {"role": "assistant", "content": first.choices[0].message.content}
        return user(image_url(file)), said, user(image_url(WIDE))

    first = ask(warm, user(image_url(A)))
    upload = cold.post("/v1/states", warm.get(f"/v1/states/{first.id}").body)
    same = ask(cold, *messages(A), state=upload["id"])
    assert cost(same) == (upload["tokens"], 1) and bits(same) == bits(ask(cold, *messages(A)))
    assert cost(ask(cold, *messages(B), state=upload["id"])) == (0, 2)
    again = warm.post("/v1/states", cold.get(f"/v1/states/{same.id}").body)
    assert again["tokens"] == same.usage.total_tokens


def test_truncation_counts_and_drops_images(serve, seer, cold):
    server = serve(*seer, "--context", 128)
    large = [input_image(picture(seed, 256, 256)) for seed in range(3)]
    turns = [
        item for image in large for item in (user(image), {"role": "assistant", "content": "a"})
    ]
    body = {"input": turns[:-1], "max_output_tokens": 4} | GREEDY
    message = refusal(server, RESPONSES, body | {"max_tokens": None})
    assert "prompt is too long" in message and "image 3 (input[4].content[0])" in message
    cut = server.post(RESPONSES, body | {"truncation": "auto"})
    alone = cold.post(RESPONSES, body | {"input": turns[4:5]})
    assert cut["gander"]["encoded_images"] == 1
    assert cut["output"][0]["content"] == alone["output"][0]["content"]


def test_a_large_file_is_no_long_prompt(serve, seer):
    """Its base64 is longer than the context, and than all that a template may write."""
    server = serve(*seer, "--context", 128)
    assert cost(ask(server, user(image_url(A + bytes(13 << 20))))) == (0, 1)


def test_others_get_tokens_while_an_image_is_encoded(serve, seer):
    side = 4096  # Its 65,536 patches keep the tower busy until the client leaves.
    file = io.BytesIO()
    Image.new("L", (side, side)).save(file, "PNG")
    server = serve(*seer, "--image-pixels", f"1024,{side * side}", "--context", 20000)
    with server.begin(CHAT, {"messages": [user(image_url(file.getvalue()))]}):
        server.wait_for(requests_running=1)
        with server.openai() as client:
            fields = {"model": "any", "messages": [user("Hi")], "extra_body": GREEDY}
            chunks = list(client.chat.completions.create(**fields, max_tokens=4, stream=True))
        assert len("".join(chunk.choices[0].delta.content or "" for chunk in chunks)) == 4
        metrics = server.metrics()
        assert (metrics["requests_running"], metrics["encoded_images_total"]) == (1, 0)
    server.wait_for(requests_running=0, encoded_images_total=0)


def claiming(side):
    """A PNG file whose header says that it is larger."""
    header = b"IHDR" + struct.pack(">II", side, side) + A[24:29]
    return A[:12] + header + struct.pack(">I", zlib.crc32(header)) + A[33:]


@pytest.mark.parametrize(
    ("file", "cause"),
    [
        (A[: len(A) // 2], "PNG"),
        (picture(1, format="JPEG")[:900], "JPEG"),
        (picture(1, format="GIF"), "WebP"),
        (b"", "empty"),
        (claiming(50000), "50000"),
        (picture(1, 900, 1), "200"),
    ],
    ids=["cut PNG", "cut JPEG", "GIF", "empty", "huge", "narrow"],
)
def test_a_bad_image_is_named(cold, file, cause):
    for path, key, part in [
        (CHAT, "messages", image_url),
        (RESPONSES, "input", input_image),
        (MESSAGES, "messages", image_block),
    ]:
        message = refusal(cold, path, {key: [user(part(A)), user("a", part(file)), user("b")]})
        assert message.startswith(f"image 2 ({key}[1].content[1]): ") and cause in message


def test_only_inline_data_are_taken(cold, tmp_path):
    (tmp_path / "a.png").write_bytes(A)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/a.png"
        for path, part in [
            (CHAT, {"type": "image_url", "image_url": {"url": url}}),
            (CHAT, {"type": "image_url", "image_url": {"url": f"file://{tmp_path}/a.png"}}),
            (CHAT, {"type": "image", "image": f"{tmp_path}/a.png"}),
            (CHAT, {"type": "image"}),
            (RESPONSES, {"type": "input_image", "image_url": url}),
            (RESPONSES, {"type": "input_image", "file_id": "file-a"}),
            (MESSAGES, {"type": "image", "source": {"type": "url", "url": url}}),
            (MESSAGES, {"type": "image", "source": {"type": "file", "file_id": "file_a"}}),
        ]:
            key = "input" if path == RESPONSES else "messages"
            message = refusal(cold, path, {key: [user(part)]})
            assert message.startswith(f"image 1 ({key}[0].content[0]): it has no inline data")
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()
    bad = {"type": "image_url", "image_url": {"url": "data:image/png;base64,a*b="}}
    assert "not base64" in refusal(cold, CHAT, {"messages": [user(bad)]})


def test_too_many_images_are_refused_before_any_is_decoded(cold):
    message = refusal(cold, CHAT, {"messages": [user(*[image_url(b"damaged")] * 101)]})
    assert message.startswith("image 101 (") and "at most 100 images" in message
    assert rendered(cold, user(*[image_url(A)] * 100)).count(marks(4)) == 100


def looking(*results):
    """An agent's history, in which a tool has given each of these."""
    use = {"role": "assistant", "content": [{"type": "tool_use", "id": "c", "name": "look"}]}
    blocks = [{"type": "tool_result", "tool_use_id": "c", "content": [part]} for part in results]
    return [user("Look"), *[message for block in blocks for message in (use, user(block))]]


def noted(text):
    return {"type": "text", "text": f"[An image is left out{text}.]"}


def test_the_oldest_of_too_many_images_become_notes(warm):
    def create(parts):
        fields = {"messages": looking(*parts), "max_tokens": 1} | GREEDY
        return warm.post(MESSAGES, fields)["gander"]

    parts = [image_block(picture(seed, 32, 32)) for seed in range(102)]
    first = create(parts[:101])
    assert first["encoded_images"] == 51
    written = create([noted(", to make room for newer ones")] * 50 + parts[50:101])
    assert written["reused_tokens"] == written["prompt_tokens"] == first["prompt_tokens"]
    assert create(parts)["reused_tokens"] > first["prompt_tokens"] - len("_assistant\n")
    new = {"messages": [*looking(*parts[:3]), user(*parts[:100])]}
    assert refusal(warm, MESSAGES, new).startswith("image 103 (messages[7].content[99]): ")


def test_a_breakpoint_moves_with_a_note(warm):
    bad = {"type": "tool_result", "tool_use_id": "c"}
    marked = {"type": "text", "text": "é" * 20, "cache_control": {"type": "ephemeral"}}
    replies = []
    for rest in ("a" * 40, "b" * 40):
        result = bad | {"content": [image_block(b"")]}
        messages = [*looking(image_block(A))[:2], user(result, image_block(b""), marked, rest)]
        body = {"messages": [*messages, {"role": "assistant", "content": "a"}, user("b")]}
        replies.append(warm.post(MESSAGES, body | {"max_tokens": 1})["gander"])
    assert replies[1]["reused_tokens"] == replies[1]["matched_tokens"] > 0


def test_a_session_goes_on_after_a_tools_bad_image(cold):
    def state(*messages):
        reply = cold.post(MESSAGES, {"messages": messages, "max_tokens": 1} | GREEDY)
        return cold.get(f"/v1/states/{reply['id']}").body

    history = looking(image_block(A), image_block(picture(1, format="GIF")))
    name, why = refusal(cold, MESSAGES, {"messages": history}).split(": ", 1)
    assert name == "image 2 (messages[4].content[0].content[0])"
    more = user(image_block(B))
    assert state(*history, more) == state(*looking(image_block(A), noted(f": {why}")), more)


def test_a_link_in_the_history_becomes_a_note(cold):
    link = {"type": "image_url", "image_url": {"url": "a.png"}}
    history = [user(link), {"role": "assistant", "content": "a"}]
    assert "[An image is left out: it is a link" in rendered(cold, *history, user("b"))
    message = refusal(cold, CHAT, {"messages": [*history, user(image_url(b""))]})
    assert message.startswith("image 2 (messages[2].content[0]): ")


def test_base64_needs_no_padding_and_may_have_lines(cold):
    file = A + bytes((1 - len(A)) % 3)
    expected = bits(ask(cold, user(image_url(file))))
    lines = base64.encodebytes(file).decode()
    for digits in (lines, lines.replace("\n", "\r\n"), lines.replace("\n", "").rstrip("=")):
        part = {"type": "image_url", "image_url": f"data:;base64,{digits}"}
        assert bits(ask(cold, user(part))) == expected


def count_decoded(server, files, **fields):
    before = server.metrics()["decoded_images_total"]
    server.post("/tokenize", {"messages": [user(*map(image_url, files))]} | fields)
    return server.metrics()["decoded_images_total"] - before


def test_a_file_is_decoded_once_for_each_salt(warm, cold):
    assert len(A) == len(B)
    assert [count_decoded(warm, files) for files in ([A, A], [A, B], [B, A])] == [1, 1, 0]
    assert count_decoded(warm, [A], cache_salt="other") == 1
    assert count_decoded(cold, [A, A]) == 2


def test_decoded_images_keep_to_their_share(serve, seer):
    server = serve(*seer, "--memory", "8M")
    files = [picture(seed, 256, 256) for seed in range(5)]  # With its pixels, each takes 384 KiB.
    rounds = [files[:3], files[:3], files[3:], files[3:]]
    assert [count_decoded(server, files) for files in rounds] == [3, 1, 2, 0]
    assert 768 << 10 < server.metrics()["memory_images_bytes"] < 1 << 20


def test_held_images_count_against_the_budget(serve, seer):
    file = io.BytesIO()
    Image.new("L", (2048, 2048)).save(file, "PNG")
    server = serve(*seer, "--memory", "64M", "--image-pixels", f"1024,{2048 * 2048}")
    for count, status in [(1, 200), (9, 413)]:
        body = {"messages": [user(*[image_url(file.getvalue())] * count)]}
        assert server.request("POST", "/tokenize", body).status == status


def test_a_template_that_drops_images_is_refused(serve, seer, tmp_path):
    (tmp_path / "t.jinja").write_text("{% for m in messages %}{{ m.content }}{% endfor %}")
    server = serve(seer[0], "--chat-template", tmp_path / "t.jinja")
    assert "writes 0 image tokens" in refusal(server, CHAT, {"messages": [user(image_url(A))]})


def test_a_model_without_a_tower(server, thinker):
    message = refusal(server, CHAT, {"messages": [user(image_url(A))]})
    assert "mmproj" in message and str(thinker[0].parent) not in message
    assert "left out" in rendered(server, user(image_url(A)), user("a"))
    [model] = server.get("/v1/models").json()["data"]
    assert model["architecture"]["input_modalities"] == ["text"]


def test_why_a_tower_is_unusable_goes_to_the_log(serve, seer, tmp_path):
    [tower] = shutil.copytree(seer[0].parent, tmp_path / "private").glob("mmproj*")
    tower.write_bytes(tower.read_bytes()[:999])
    server = serve(tower.parent, *seer[1:])
    message = refusal(server, CHAT, {"messages": [user(image_url(A))]})
    assert "log says why" in message and "private" not in message
    assert server.stop() == 0 and str(tower) in server.log


def test_a_folder_with_a_tower(serve, seer, thinker):
    """The mmproj file is no model, and a reply's images go when their model does."""
    server = serve(seer[0].parent, thinker[0], *seer[1:], "--max-models", 1)
    with server.openai() as client:
        listed = {
            model.id: model.architecture["input_modalities"] for model in client.models.list()
        }
    name = seer[0].parent.name
    assert listed == {name: ["text", "image"], "thinker.gguf": ["text"]}
    reply = server.chat([user(image_url(A))], model=name, max_tokens=1)
    assert server.request("GET", f"/v1/states/{reply['id']}").status == 200
    server.complete("a", model="thinker.gguf", max_tokens=1)
    assert server.request("GET", f"/v1/states/{reply['id']}").status == 404
    metrics = server.metrics()
    assert (metrics["encoded_images_total"], metrics["memory_images_bytes"]) == (1, 0)
