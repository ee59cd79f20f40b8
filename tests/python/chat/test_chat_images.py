"""Images in `gander chat`, and in the chats of a batch."""

import json

import pytest
from image_chats import MARKS, image_url, picture, user

LETTERS = [f"--logit-bias={id}=50" for id in range(ord("a"), ord("z") + 1)]
GREEDY = ["--temperature", 0, "-n", 12, *LETTERS]


@pytest.fixture
def folder(tmp_path):
    for seed, name in enumerate(["a.png", "b.png", "my goose (1).png"]):
        (tmp_path / name).write_bytes(picture(seed, 192, 192))
    return tmp_path


@pytest.fixture
def talk(gander, seer, folder):
    def run(lines, *options):
        command = ["chat", *seer, "--json", *GREEDY, *options]
        out = gander(*command, stdin="\n".join(lines), cwd=folder, env={"HOME": folder}).stdout
        return [json.loads(line) for line in out.split("\n")[:-1]]

    return run


def said(*replies):
    return [(reply["text"], reply["prompt_tokens"]) for reply in replies]


def test_a_reply_is_that_of_run(gander, talk, seer, folder):
    first, second = talk(["One", "/image b.png", "Two"], "--image", "a.png")
    turns = [("user", f"{MARKS}One"), ("assistant", first["text"]), ("user", f"{MARKS}Two")]
    prompt = "".join(f"<|im_start|>{role}\n{text}<|im_end|>\n" for role, text in turns)
    options = ["--image", "a.png", "--image", "b.png", "-p", f"{prompt}<|im_start|>assistant\n"]
    cold = gander("run", *seer, *options, "--no-bos", *GREEDY, "--json", cwd=folder).stdout
    assert said(second) == said(json.loads(cold))
    assert second["reused_tokens"] >= first["prompt_tokens"]


def test_paths_as_people_give_them(talk):
    paths = ["my goose (1).png", "'my goose (1).png' ", r"~/my\ goose\ \(1\).png"]
    replies = talk([line for path in paths for line in (f"/image {path}", "Hi", "/clear")])
    assert said(*replies) == said(*talk(["Hi"], "--image", "my goose (1).png")) * 3


def test_undo_and_retry(talk):
    lines = ["/image a.png", "Hi", "/retry", "/undo", "/image b.png", "Hi", "/undo"]
    a, again, b, none, alone = talk(
        [*lines, "/image a.png", "/undo", "Hi", "/undo", "/image a.png"]
    )
    assert said(again) == said(a) != said(b) == said(*talk(["Hi"], "--image", "b.png"))
    assert said(none) == said(*talk(["Hi"]))
    assert alone["prompt_tokens"] == a["prompt_tokens"] - len("Hi")


@pytest.mark.parametrize("context", [512, 96])
def test_a_saved_chat_keeps_its_images(talk, folder, context):
    lines = ["/image a.png", "One", "/image b.png", "Two", "/save chat.state", "Six"]
    one, two, six = talk(lines, "--context", context)
    assert bool(six["dropped_tokens"]) == (context == 96)
    for name in ("a.png", "b.png"):
        (folder / name).unlink()
    lines = ["/load chat.state", "Six", "/undo", "/retry", "/undo", "/retry"]
    resumed = talk(lines, "--context", context)
    assert said(*resumed) == said(six, two, one)
    assert resumed[0]["reused_tokens"] >= two["prompt_tokens"]


def test_a_chat_follows_a_state_that_has_an_image(gander, talk, seer, folder):
    def run(*options):
        return gander("run", *seer, "--no-bos", *GREEDY, *options, "--json", cwd=folder).stdout

    run("--image", "a.png", "-p", "Geese", "-n", 0, "--save-state", "start")
    one, two = talk(["/image b.png", "One", "/save chat", "Two"], "--load-state", "start")
    prompt = f"{MARKS}Geese<|im_start|>user\n{MARKS}One<|im_end|>\n<|im_start|>assistant\n"
    assert said(one) == said(json.loads(run("--image", "a.png", "--image", "b.png", "-p", prompt)))
    assert said(*talk(["Two"], "--load-state", "chat")) == said(two)


def test_bad_images(gander, seer, thinker, folder):
    (folder / "cut.png").write_bytes(picture(1)[:99])
    assert "cut.png: " in gander.fails("chat", *seer, stdin="/image cut.png\nHi\n", cwd=folder)
    assert "none.png" in gander.fails("chat", *seer, "--image", "none.png", cwd=folder)
    assert "needs a file" in gander("chat", *seer, "--image", "-", status=2).stderr
    assert "mmproj" in gander.fails("chat", *thinker, stdin="/image a.png\n", cwd=folder)


@pytest.mark.parametrize("command", ["/image a.png", "/read a.txt"])
def test_a_save_spares_what_was_attached(gander, seer, folder, command):
    (folder / "a.txt").write_text("Geese")
    path = folder / command.split()[1]
    before, chat = path.read_bytes(), ["chat", *seer, "-n", 1]
    for lines, options in [(f"Hi\n/save {path}\n", []), ("", ["--save-state", path])]:
        result = gander(*chat, *options, stdin=f"{command}\n{lines}", cwd=folder, status=1)
        assert "is the input of" in result.stderr and path.read_bytes() == before


def test_a_batch_tells_images_apart(gander, seer, tmp_path):
    def write(*seeds):
        rows = [{"messages": [user(image_url(picture(seed)), "Hi")]} for seed in seeds]
        body = rows[0] | {"max_tokens": 12, "temperature": 0, "return_token_ids": True}
        rows.append({"custom_id": "a", "url": "/v1/chat/completions", "body": body})
        (tmp_path / "in").write_text("".join(json.dumps(row) + "\n" for row in rows))

    command = ["run", *seer, "--batch", tmp_path / "in", "-o", tmp_path / "out", *GREEDY[:4]]
    write(1, 2, 1)
    gander(*command)
    one, other, again, served = map(json.loads, (tmp_path / "out").read_text().splitlines())
    assert one["logprobs"] == again["logprobs"] != other["logprobs"]
    assert served["response"]["body"]["choices"][0]["token_ids"] == one["tokens"]
    gander(*command)
    assert "line 1" in gander.fails(*command, "--image-pixels", "16384,65536")
    write(1, 3, 1)
    assert "line 2" in gander.fails(*command)
