"""The shell commands, Python and C of docs/guide.md run as they are printed."""

import re
import subprocess
import sys
from collections.abc import Callable
from itertools import pairwise
from pathlib import Path

import pytest
from conftest import ROOT, SMOLLM, Gander
from installing import run, unsanitized
from serving import Server

GUIDE = (ROOT / "docs" / "guide.md").read_text()


def snippets(language: str) -> list[str]:
    return re.findall(rf"```{language}\n(.*?)```", GUIDE, re.S)


@pytest.fixture(scope="module")
def model(gander: Gander, tmp_path_factory: pytest.TempPathFactory) -> Path:
    path = tmp_path_factory.mktemp("guide") / "model"
    gander("dummy", "llama", "-o", path)
    return path


def test_the_commands(gander: Gander, model: Path, tmp_path: Path) -> None:
    """`serve` never ends, so the client's test starts it instead."""
    (tmp_path / "LICENSE").write_text("Honk freely.")
    lines = "".join(snippets("sh")).splitlines()
    commands = [line for line in lines if re.match("gander (?!serve)|printf", line)]
    script = "\n".join(['gander() { "$GANDER" "$@"; }', *commands])
    env = gander.environment({"GANDER": gander.path, "MODEL": model})
    subprocess.run(["bash", "-ec", script], cwd=tmp_path, env=env, input=b"", check=True)
    written = {"small.gguf", "licence.state", "results.jsonl", "page.html", "hybrid.html"}
    assert written <= {path.name for path in tmp_path.iterdir()}


def test_the_openai_client(serve: Callable[..., Server], model: Path) -> None:
    (source,) = (code for code in snippets("python") if "import openai" in code)
    server = serve(model, "--max-tokens", 8)
    source, n_addresses = re.subn("http://localhost:8080", server.url, source)
    assert n_addresses == 1
    names = {}
    exec(source, names)
    names["client"].close()
    assert names["reply"].choices[0].message.role == "assistant"
    assert names["reply"].usage.completion_tokens > 0


@unsanitized
@pytest.mark.usefixtures("smollm")
def test_the_python_on_smollm(gander: Gander) -> None:
    """Later snippets use the names of earlier ones, so all of them make one script."""
    script = "".join(code for code in snippets("python") if "import openai" not in code)
    assert set(re.findall(r'load\("(.*?)"', script)) == {SMOLLM}
    env = {"GANDER_LIBRARY": gander.path.with_name("libgander.so"), "PYTHONPATH": ROOT / "python"}
    lines = run(sys.executable, "-c", script, env=env).splitlines()
    assert sum(line.startswith("The capital of France is") for line in lines) >= 2
    assert (" the", " Paris") in pairwise(lines), "the logit lens differs from the guide's comment"


@unsanitized
def test_the_c_program(gander: Gander, model: Path, tmp_path: Path) -> None:
    """It links the build's library, as tests of installing cover pkg-config."""
    (source,) = snippets("c")
    (tmp_path / "hello.c").write_text(source)
    build = gander.path.parent
    flags = ["-Wall", "-Werror", "-I", ROOT / "include", "-L", build, f"-Wl,-rpath,{build}"]
    run("cc", "hello.c", "-o", "hello", *flags, "-lgander", cwd=tmp_path)
    assert run(tmp_path / "hello", model).endswith("\n")
    missing = subprocess.run([tmp_path / "hello", "./none"], capture_output=True, text=True)
    assert missing.returncode == 1 and "./none" in missing.stderr
