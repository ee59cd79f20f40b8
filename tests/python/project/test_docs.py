"""The docs' links lead somewhere, and the guide's commands work."""

import re
import subprocess

import pytest
from conftest import ROOT

PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
GUIDE = (ROOT / "docs" / "guide.md").read_text()


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.S)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page)):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


def test_the_guides_commands_work(gander, tmp_path):
    gander("dummy", "llama", "-o", tmp_path / "model")
    (tmp_path / "LICENSE").write_text("Honk freely.")
    lines = "".join(re.findall(r"```sh\n(.*?)```", GUIDE, re.S)).splitlines()
    commands = [line for line in lines if re.match("gander (?!serve|bench)|printf", line)]
    assert len(commands) > 10
    script = "\n".join(['gander() { "$GANDER" "$@"; }', *commands])
    env = gander.environment({"GANDER": gander.path, "MODEL": "model"})
    subprocess.run(["bash", "-ec", script], cwd=tmp_path, env=env, input=b"", check=True)


def test_the_guides_c_program_compiles():
    (source,) = re.findall(r"```c\n(.*?)```", GUIDE, re.S)
    command = ["cc", "-Wall", "-Werror", "-fsyntax-only", "-I", ROOT / "include", "-xc", "-"]
    subprocess.run(command, input=source, text=True, check=True)
