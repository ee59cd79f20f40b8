"""The man page and the completion scripts, as man and each shell use them."""

import os
import pty
import re
import select
import subprocess

import pytest
from serving import PATIENCE

READY = b"<ready>"
# How to start each shell with the script, and with Ctrl-T bound to show the line that is typed.
SHELLS = {
    "bash": (
        ["bash", "--norc", "-i"],
        r"""source _gander; bind -x '"\C-t": printf "<line>%s</%s>" "$READLINE_LINE" line'""",
    ),
    "zsh": (
        ["zsh", "-f", "-i"],
        "fpath=($PWD $fpath); autoload compinit; compinit -u -D; "
        """show() { printf '<line>%s</%s>' "$BUFFER" line }; zle -N show; bindkey '^T' show""",
    ),
}
COMPLETIONS = {
    "gander perp": "gander perplexity",
    "gander run m --temp": "gander run m --temperature",
    "gander run goo": "gander run goose\\ one.gguf",
    "gander run m -f goo": "gander run m -f goose\\ one.gguf",
    "gander run m -p goo": "gander run m -p goo",
    "gander run m --por": "gander run m --por",
    "gander serve m --por": "gander serve m --port",
    "gander serve m --cache-dir g": "gander serve m --cache-dir geese/",
    "gander chat m --think of": "gander chat m --think off",
    "gander completion z": "gander completion zsh",
}


@pytest.fixture(scope="module")
def options(gander):
    """Each command's options, from the help."""
    commands = re.findall(r"^  (?!gander)(\w+) ", gander("--help").stdout, re.M)
    assert {"run", "serve", "manual"} <= set(commands)
    pattern = re.compile(r"^  (?:-\w,|   ) (--[\w-]+)", re.M)
    return {name: set(pattern.findall(gander(name, "--help").stdout)) for name in commands}


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "goose one.gguf").touch()
    (tmp_path / "geese").mkdir()
    return tmp_path


def output(*command, folder, **options):
    env = {"PATH": os.environ["PATH"], "HOME": str(folder), "LANG": "C.UTF-8"}
    result = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True, **options)
    assert result.stderr == ""
    return result.stdout


@pytest.mark.extended
def test_the_man_page_has_every_option_and_example(gander, options, folder):
    source = gander("manual").stdout
    complaints = output("mandoc", "-Tlint", "-Wwarning", input=source, folder=folder).splitlines()
    assert [line for line in complaints if "missing date" not in line] == []
    page = re.sub(".\b", "", output("mandoc", "-Tutf8", input=source, folder=folder))
    sections = dict(re.findall(r"^   gander (\w+)(.*?)(?=^   gander |^EXIT)", page, re.M | re.S))
    assert list(sections) == list(options)
    for name, text in sections.items():
        assert options[name] - {"--help"} <= set(re.findall(r"--[\w-]+", text))
        for example in gander(name, "--help").stdout.split("Examples:\n")[1].splitlines():
            assert example in text


def test_bash_offers_exactly_a_commands_options(gander, options, folder):
    (folder / "script").write_text(gander("completion", "bash").stdout)
    for name, expected in options.items():
        ask = f"COMP_WORDS=(gander {name} -) COMP_CWORD=2; _gander gander - {name}"
        offered = output(
            "bash", "-c", f'. ./script; {ask}; echo "${{COMPREPLY[@]}}"', folder=folder
        )
        assert set(offered.split()) == expected


@pytest.mark.parametrize("shell", ["bash", pytest.param("zsh", marks=pytest.mark.extended)])
def test_tab_completes(gander, folder, shell):
    def send(keys, until):
        os.write(terminal, keys.encode())
        seen = b""
        while not (found := re.search(until, seen)):
            assert select.select([terminal], [], [], PATIENCE)[0], seen
            seen += os.read(terminal, 4096)
        return found

    command, setup = SHELLS[shell]
    (folder / "_gander").write_text(gander("completion", shell).stdout)
    terminal, its_end = pty.openpty()
    env = {"PATH": os.environ["PATH"], "HOME": str(folder), "TERM": "xterm"}
    streams = dict.fromkeys(["stdin", "stdout", "stderr"], its_end)
    process = subprocess.Popen(["setsid", "--ctty", *command], cwd=folder, env=env, **streams)
    try:
        send(f"{setup}; PS1='<''ready>'\n", READY)
        for typed, expected in COMPLETIONS.items():
            line = send(f"\x15{typed}\t\x14", b"<line>(.*)</line>")[1].decode()
            assert line.rstrip(" =") == expected
    finally:
        process.kill()
        process.wait()
        os.close(terminal)
        os.close(its_end)


@pytest.mark.extended
def test_fish_completes(gander, folder):
    (folder / "script").write_text(gander("completion", "fish").stdout)
    for typed, expected in COMPLETIONS.items():
        lines = output("fish", "-N", "-c", f"source script; complete -C '{typed}'", folder=folder)
        start, word = typed.rsplit(" ", 1)
        offers = [line.split("\t")[0] for line in lines.splitlines() if line.startswith(word)]
        assert [f"{start} {offer}" for offer in offers or [word]] == [expected.replace("\\", "")]


def test_an_unknown_shell_is_wrong_usage(gander):
    for arguments in ([], ["csh"]):
        assert "bash, zsh or fish" in gander("completion", *arguments, status=2).stderr
