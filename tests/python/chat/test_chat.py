"""`gander chat`, from a pipe and at a terminal."""

import array
import fcntl
import itertools
import json
import os
import pty
import select
import shutil
import signal
import subprocess
import termios
import time

import pytest
import tokenizer_files as files
from conftest import ROOT
from serving import wait_until

from models import Llama, Rwkv7

RECORDED = json.loads((ROOT / "tests" / "recorded" / "smollm2-chats.json").read_text())
GREEDY = ["--temperature", 0, "--precision", "exact"]
# As reasoning models' templates do, it opens a reply with text that later prompts lack.
REWRITING = """{% for m in messages %}[{{ m.role }}]{{ m.content }}|{% endfor %}
[assistant]{{ '<think></think>' }}"""
# Printable ASCII alone, each byte a token, so that a reply encodes back to what was drawn.
ASCII_ONLY = [f"--logit-bias={id}=-inf" for id in range(320) if not 34 <= id <= 127]


def with_byte_vocabulary(path, world_vocab):
    lines = world_vocab.read_bytes().splitlines(keepends=True)
    folder = path if path.is_dir() else path.parent
    (folder / "rwkv_vocab_v20230424.txt").write_bytes(b"".join(lines[:256]))
    return path


@pytest.fixture(scope="module", params=["rwkv7", "llama"])
def small(request, tmp_path_factory, world_vocab):
    model, layout = (Rwkv7(), "pth") if request.param == "rwkv7" else (Llama(), "hf")
    return with_byte_vocabulary(model.write(tmp_path_factory.mktemp("small"), layout), world_vocab)


@pytest.fixture(scope="module")
def goose(tmp_path_factory, world_vocab):
    path = Rwkv7(vocab=65536, width=64, layers=2).write(tmp_path_factory.mktemp("goose"), "pth")
    shutil.copy(world_vocab, path.parent)
    return path


@pytest.fixture(scope="module")
def saying(world_vocab):
    """Options that make a World model say a text and end, by using each token once, in order."""
    ids = {token: id for id, token in enumerate(files.world_tokens(world_vocab), 1)}

    def spellings(rest, used):
        if not rest:
            yield used
        for n in range(len(rest), 0, -1):
            if rest[:n] in ids and ids[rest[:n]] not in used:
                yield from spellings(rest[n:], [*used, ids[rest[:n]]])

    def options(text):
        chosen = next(spellings(text.encode(), []))
        biases = [f"--logit-bias={id}={990 - 25 * i}" for i, id in enumerate([*chosen, 0])]
        return [*biases, "--presence-penalty", 1000, "--temperature", 0]

    return options


@pytest.fixture
def talk(gander):
    def run(model, lines, *options):
        out = gander("chat", model, "--json", *options, stdin="\n".join(lines)).stdout
        return [json.loads(line) for line in out.split("\n")[:-1]]

    return run


def texts(replies):
    return [reply["text"] for reply in replies]


@pytest.mark.parametrize("case", RECORDED, ids=range(len(RECORDED)))
def test_smollm_chats_as_in_transformers(gander, smollm, case):
    said = {
        role: [message["content"] for message in case["messages"] if message["role"] == role]
        for role in ("system", "user", "assistant")
    }
    options = [*GREEDY, "-n", case["max_tokens"], *(f"--system={text}" for text in said["system"])]
    run = gander("chat", smollm, *options, stdin="\n".join(said["user"]) + "\n")
    assert run.stdout == "\n".join(said["assistant"]) + "\n"
    variables = json.dumps({"messages": case["messages"][:-1], "add_generation_prompt": True})
    ids = gander("template", smollm, "-f", "-", "--ids", stdin=variables).stdout
    assert json.loads(ids) == case["last_prompt"]


@pytest.mark.parametrize("rewrites", [False, True])
@pytest.mark.parametrize("context", [1000, 64])
def test_each_reply_is_that_of_a_cold_run(gander, talk, small, tmp_path, rewrites, context):
    (tmp_path / "t.jinja").write_text(REWRITING)
    template = ["--chat-template", tmp_path / "t.jinja"] if rewrites else []
    options = [*GREEDY, *ASCII_ONLY, "-n", 6, "--context", context]
    questions = ["one", "two", "three"]
    replies = talk(small, questions, *options, *template, "--system", "Honk.")
    start = len("[system]Honk.|[user]" if rewrites else "0System: Honk.\n\nUser: ")

    messages = [dict(role="system", content="Honk.")]
    for question, reply in zip(questions, replies, strict=True):
        messages.append(dict(role="user", content=question))
        variables = json.dumps({"messages": messages, "add_generation_prompt": True})
        ids = gander("template", small, "-f", "-", "--ids", *template, stdin=variables).stdout
        shift = "--context-shift", "--keep", start
        cold = gander("run", small, "--tokens", ids, *options, *shift, "--json").stdout
        assert reply["text"] == json.loads(cold)["text"]
        messages.append(dict(role="assistant", content=reply["text"]))

    for before, reply in itertools.pairwise(replies):
        rewritten = len("<think></think>") if rewrites else 0
        assert reply["reused_tokens"] >= before["prompt_tokens"] - rewritten
    assert bool(replies[-1]["dropped_tokens"]) == (context == 64 and small.is_dir())


def test_a_reply_that_stays_in_the_prompt_is_not_computed_again(talk, small, tmp_path):
    (tmp_path / "t.jinja").write_text("{% for m in messages %}{{ m.content }}{% endfor %}")
    options = [*GREEDY, *ASCII_ONLY, "-n", 6, "--chat-template", tmp_path / "t.jinja"]
    assert talk(small, ["one", "two"], *options)[1]["reused_tokens"] == len("one") + 5


def test_chat_says_when_the_context_shifts(gander, tmp_path, world_vocab):
    llama = with_byte_vocabulary(Llama(context=64).write(tmp_path, "hf"), world_vocab)

    def remarks(system, lines):
        return gander("chat", llama, *ASCII_ONLY, "-n", 4, "--system", system, stdin=lines).stderr

    assert "context" not in remarks("Honk.", "a\n")
    shifted = remarks("Honk.", "a\nb\nc\n")
    assert "context was full" in shifted and "was to stay" not in shifted
    assert "part of the start" in remarks("Honk. " * 20, "a\n")
    long = "a" * 60 + "\n"
    assert remarks("Honk.", f"{long}/clear\n{long.upper()}").count("context was full") == 2


def test_the_space_after_a_colon_belongs_to_the_template(gander, talk, tmp_path):
    llama = tmp_path / "llama.gguf"
    gander("dummy", "llama", "-o", llama)
    (space,) = json.loads(gander("tokenize", llama, "-p", " ", "--no-bos").stdout)
    for ending, reply in (("Assistant:", ""), ("[assistant]", "  ")):
        (tmp_path / "t.jinja").write_text("{{ messages[-1].content }}" + ending)
        options = ["--chat-template", tmp_path / "t.jinja", f"--logit-bias={space}=999", "-n", 2]
        assert texts(talk(llama, ["one"], *options)) == [reply]


def test_undo_and_retry(talk, small):
    options = [*GREEDY, *ASCII_ONLY, "-n", 8]
    plain = talk(small, ["one", "two"], *options)
    lines = ["/undo", "/retry", "one", "six", "ten", "/undo", "/undo", "two", "/retry"]
    one, six, _, two, again, anew = talk(small, [*lines, "/clear", "one", "/exit", "no"], *options)
    assert texts([one, two, again, anew]) == texts([*plain, plain[1], plain[0]])
    assert two["reused_tokens"] == six["prompt_tokens"] - len("six\n\nAssistant:")
    assert again["reused_tokens"] == again["prompt_tokens"]


def test_undo_past_the_oldest_snapshot(talk, small):
    options = [*GREEDY, *ASCII_ONLY, "-n", 4]
    replies = talk(small, [*"abcdefghijklmn", *["/undo"] * 12, "c"], *options)
    assert replies[-1]["text"] == replies[2]["text"]


def test_retry_draws_anew_and_a_seed_repeats_it_all(talk, small):
    first, second = (talk(small, ["a", "/retry"], *ASCII_ONLY, "-n", 20, "--seed", 1) for _ in "12")
    assert first == second and first[0]["text"] != first[1]["text"]


def test_lines_from_a_pipe(talk, small):
    def lengths(*lines):
        return [reply["prompt_tokens"] for reply in talk(small, lines, "-n", 1)]

    assert lengths("\ufeff/undo\r", "", " ", "/fly", "abcde\r") == lengths("abcde")
    assert lengths("//undo") == lengths("/a/bc") == lengths("abcde")


def test_rwkv_never_writes_the_users_side(gander, goose, saying):
    run = gander("chat", goose, *saying(" Hi\n\n ok\n\nUser: me"), stdin="a\nb\n")
    assert run.stdout == "Hi\n\n ok\n" * 2


@pytest.mark.parametrize(
    ("think", "said", "thought", "answer"),
    [
        ([], " <think>(Hm.</think>\nYes", "(Hm.", "Yes"),
        (["--think", "on"], ">[Hm <b\n</think> Yes", "[Hm <b", "Yes"),
        (["--think", "on"], ">Hm </th", "Hm </th", ""),
        (["--think", "off"], "> Yes", "", "Yes"),
        ([], " <thin", "", "<thin"),
        ([], " A <think>", "", "A <think>"),
    ],
)
def test_thoughts(gander, goose, saying, think, said, thought, answer):
    run = gander("chat", goose, *think, *saying(said), stdin="a\n")
    assert (run.stderr.strip(), run.stdout) == (thought, answer + "\n")


def test_thinking_can_be_switched(talk, goose, saying):
    replies = talk(goose, ["/think on", "a", "/think off", "/retry"], *saying(">Hm"))
    assert [(reply["thought"], reply["text"]) for reply in replies] == [("Hm", ""), ("", "Hm")]


def test_failures(gander, small, tmp_path):
    assert "--think is on or off" in gander("chat", small, "--think", "hard", status=2).stderr
    assert "none.jinja" in gander.fails("chat", small, "--chat-template", tmp_path / "none.jinja")
    for source, words in [("{{ raise_exception('No geese') }}", "No geese"), ("{##}", "empty")]:
        (tmp_path / "t.jinja").write_text(source)
        options = "--chat-template", tmp_path / "t.jinja"
        assert words in gander.fails("chat", small, *options, stdin="a\n")
    latin = subprocess.run([gander.path, "chat", small], input=b"caf\xe9\n", capture_output=True)
    assert latin.returncode == 1 and b"not UTF-8" in latin.stderr


def test_the_c_api(gander, tmp_path, world_vocab):
    small = with_byte_vocabulary(Llama(layers=1).write(tmp_path, "hf"), world_vocab)
    program = gander.path.parent / "tests" / "c" / "check_chat"
    run = subprocess.run([program, small], capture_output=True)
    assert run.returncode == 0, (run.stdout + run.stderr).decode()


class Terminal:
    """`gander chat` on a pseudo-terminal of its own."""

    def __init__(self, gander, *args):
        self.fd, theirs = pty.openpty()
        self.process = subprocess.Popen(
            ["setsid", "--ctty", gander.path, "chat", *map(str, args)],
            **dict.fromkeys(["stdin", "stdout", "stderr"], theirs),
            env=gander.environment({"TERM": "xterm", "LC_ALL": "C"}),
        )
        os.close(theirs)
        self.unread = b""

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()
        os.close(self.fd)

    def until(self, text):
        while text.encode() not in self.unread:
            assert select.select([self.fd], [], [], 120)[0], self.unread
            self.unread += os.read(self.fd, 65536)
        before, _, self.unread = self.unread.partition(text.encode())
        return before.decode()

    def type(self, keys):
        os.write(self.fd, keys.encode())

    def enter(self, keys):
        """Types at the next prompt, once the editor has the terminal: until then the kernel would
        edit the line, and swallow a Ctrl-D."""
        self.until("> ")
        wait_until(lambda: not termios.tcgetattr(self.fd)[3] & termios.ICANON)
        self.type(keys)


def test_editing_and_history(gander, echoing):
    with Terminal(gander, *echoing) as terminal:
        for keys, message in [
            ("öse\x01g\r", "göse"),
            ("\x10s\r", "göses"),
            ("a\\\rb\r", r"a\nb"),
        ]:
            terminal.enter(keys)
            terminal.until("line 1: ")
            assert json.loads(terminal.until("\r\n")) == json.loads(f'"{message}"')
        terminal.enter("\x04")
        assert terminal.process.wait(120) == 0


@pytest.fixture
def echoing(thinker, tmp_path):
    """Arguments under which each message comes back in an error."""
    (tmp_path / "t.jinja").write_text("{{ raise_exception(messages[-1].content | tojson) }}")
    return thinker[0], "--chat-template", tmp_path / "t.jinja"


def test_a_paste_is_one_message(gander, echoing):
    with Terminal(gander, *echoing) as terminal:
        terminal.until("\033[?2004h")
        for before, pasted, after, message in [
            ("Fix: ", "a\r\tö\r\rb\r", "Thanks", "Fix: a\n\tö\n\nb\nThanks"),
            ("", "a\r\n\r\nb\nc\r\n", "", "a\n\nb\nc"),
            ("", "/exit now\r/undo", "", "/exit now\n/undo"),
            ("", "//note a\\\rb\\", "", "//note a\\\nb\\"),
            ("a", "\x01\x04b", "", "a\x01\x04b"),
            ("\x10", "", "!", "a\x01\x04b!"),
        ]:
            terminal.enter(f"{before}\033[200~{pasted}\033[201~{after}\r")
            terminal.until("line 1: ")
            assert json.loads(terminal.until("\r\n")) == message
        terminal.enter("\x04")
        terminal.until("\033[?2004l")
        assert terminal.process.wait(120) == 0


def test_files_are_read_into_the_next_message(gander, echoing, tmp_path):
    def sent(script):
        run = gander("chat", *echoing, stdin=script, status=1, cwd=tmp_path)
        return json.loads(run.stderr.splitlines()[-1].partition("line 1: ")[2])

    (tmp_path / "my notes.md").write_bytes("\ufeffé\r\n\r\n```\r\n/exit\r\n".encode())
    (tmp_path / "-").write_text("b")
    notes, dash = "my notes.md:\n````\né\n\n```\n/exit\n````", "-:\n```\nb\n```"
    assert sent(f"/read '{tmp_path}/my notes.md' \n/read -\nWhy?\n") == f"{notes}\n\n{dash}\n\nWhy?"
    assert sent("/read my notes.md\n") == notes
    assert sent("/read -\n/undo\nWhy?\n") == "Why?"


@pytest.mark.parametrize(
    ("content", "cause"),
    [(None, "cannot open"), (b"", "is empty"), ("a".encode("utf-16"), "UTF-8")],
)
def test_a_file_that_is_no_text_is_refused(gander, small, tmp_path, content, cause):
    if content is not None:
        (tmp_path / "notes").write_bytes(content)
    message = gander.fails("chat", small, stdin=f"/read {tmp_path}/notes\nWhy?\n")
    assert "notes" in message and cause in message


def test_a_terminal_shows_thoughts_dimmed(gander, goose, saying):
    with Terminal(gander, goose, "--think", "on", *saying(">(</think>Y")) as terminal:
        terminal.enter("a\r")
        assert terminal.until("Y").endswith("\033[2m(\033[0m\r\n\r\n")


def test_ctrl_c_ends_the_reply_but_not_the_program(gander, small):
    with Terminal(gander, small, "--logit-bias", f"{ord('z') + 1}=1000") as terminal:
        for _ in range(2):
            terminal.enter("go\r")
            terminal.until("zzz")
            terminal.type("\x03")
            terminal.until("[interrupted]")
        terminal.enter("/undo\r")
        terminal.until("taken back")
        terminal.enter("go\r")
        terminal.until("zzz")
        terminal.process.terminate()
        terminal.until("gander: interrupted")
        assert terminal.process.wait(120) in (-signal.SIGTERM, 128 + signal.SIGTERM)


def test_ctrl_c_while_the_output_is_full(gander, small):
    command = [gander.path, "chat", small, "-n", "-1", f"--logit-bias={ord('z') + 1}=1000"]
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    with subprocess.Popen([*command, "--context", "64"], **pipes, bufsize=0) as chat:
        size = fcntl.fcntl(chat.stdout, fcntl.F_SETPIPE_SZ, 4096)
        chat.stdin.write(b"go\n/undo\n")
        waiting = array.array("i", [0])
        while waiting[0] < size and chat.poll() is None:
            time.sleep(0.05)
            fcntl.ioctl(chat.stdout, termios.FIONREAD, waiting)
        chat.send_signal(signal.SIGINT)
        assert b"taken back" in chat.communicate()[1] and chat.returncode == 0


@pytest.mark.parametrize("context", [1000, 64])
def test_a_saved_chat_goes_on_as_if_it_had_never_stopped(gander, talk, small, tmp_path, context):
    options = [*GREEDY, *ASCII_ONLY, "-n", 6, "--context", context]
    path, at_end = tmp_path / "a chat é.state", tmp_path / "end.state"
    lines = ["one", "two", f"/save {path} ", "six"]
    whole = talk(small, lines, *options, "--system", "Honk.")
    talk(small, lines[:2], *options, "--system", "Honk.", "--save-state", at_end)
    assert at_end.read_bytes() == path.read_bytes()

    _, six, two = talk(small, ["ten", f"/load {path}", "six", "/undo", "/retry"], *options)
    assert texts([six, two]) == texts([whole[2], whole[1]])
    assert six["prompt_tokens"] - six["reused_tokens"] <= len(" six\n\nAssistant:")
    assert texts(talk(small, ["six"], *options, "--load-state", path)) == [six["text"]]
    assert "none.state" in gander.fails("chat", small, stdin=f"/load {tmp_path}/none.state\n")


def test_a_chat_follows_a_state_that_holds_no_conversation(gander, talk, small, tmp_path):
    start, saved = tmp_path / "start.state", tmp_path / "chat.state"
    (tmp_path / "t.jinja").write_text("{% for m in messages %}{{ m.content }}{% endfor %}")
    options = [*GREEDY, *ASCII_ONLY, "-n", 6]
    chat = [*options, "--chat-template", tmp_path / "t.jinja"]
    gander("run", small, "-p", "Geese", "-n", 0, "--precision", "exact", "--save-state", start)
    one, two = talk(small, ["one", f"/save {saved}", "two"], *chat, "--load-state", start)
    cold = gander("run", small, "-p", f"Geeseone{one['text']}two", *options, "--json").stdout
    assert two["text"] == json.loads(cold)["text"]
    assert two["prompt_tokens"] - two["reused_tokens"] <= len("two") + 1
    assert texts(talk(small, ["/undo", "two"], *chat, "--load-state", saved)) == [two["text"]]

    (tmp_path / "t.jinja").write_text("{% for m in messages %}[{{ m.content }}]{% endfor %}")
    assert "no longer renders" in gander.fails(
        "chat", small, *chat, "--load-state", saved, stdin="a\n"
    )
