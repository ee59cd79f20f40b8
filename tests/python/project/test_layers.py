"""Folders depend only downward, in the order of the table in docs/architecture.md."""

import os
import re
import subprocess
from graphlib import TopologicalSorter
from pathlib import Path

import pytest
from conftest import ROOT

TABLE = re.findall(r"^\| `(src/\w+)` \|", (ROOT / "docs" / "architecture.md").read_text(), re.M)
CLIENTS = {
    "server": ["src/base"],
    "cli": ["server", "src/base"],
    "python": [],
    "examples": [],
}  # And what else each sees.
MODULES = ["src/backend/vulkan", "src/backend/cuda"]  # Loaded at run time, so nothing sees them.
PRIVATE = ["src/backend/gpu"]  # Only the backends know of placement.
ISO_HEADERS = "ctype errno fenv inttypes locale math setjmp signal stdio stdlib string time"
ISO_C23 = {"gmtime_r", "localtime_r", "strdup", "strndup"}
SUBSTITUTES = {"bcmp", "exp10", "sincos", "sincosf", "stpcpy"}  # Compilers call these for ISO's.
SUFFIXES = {".c", ".h", ".inc", ".cu", ".cuh", ".cpp", ".hpp", ".comp", ".glsl", ".py", ".pyi"}


def folder_of(path):
    parts = Path(path).parts
    return "/".join(parts[: 2 if parts[0] == "src" else 1])


def may_use(user, used):
    if any(Path(used).is_relative_to(m) and not Path(user).is_relative_to(m) for m in MODULES):
        return False
    user, used = folder_of(user), folder_of(used)
    if used in ("include", user):
        return True
    if user in TABLE:
        return used in TABLE[: TABLE.index(user)]
    return used in CLIENTS.get(user, [])


def mentions(root):
    """Pairs of a file and another that it includes, or that Python source gives the path of."""
    for top in ("include", "src", *CLIENTS):
        for path in (root / top).rglob("*"):
            if path.suffix not in SUFFIXES:
                continue
            is_python = path.suffix.startswith(".py")
            pattern = r"\bsrc/[\w/.]*" if is_python else r'^\s*#\s*include\s*["<](.+?)[">]'
            for name in re.findall(pattern, path.read_text(), re.M):
                places = [
                    path.parent,
                    root / "include",
                    root / "src",
                    root / "server",
                    root / "cli",
                    root,
                ]
                found = next((p / name for p in places if (p / name).exists()), None)
                if found:
                    yield os.path.relpath(path, root), os.path.relpath(found, root)


def calls(objects, only_functions=False):
    """Pairs of a source and another whose symbol it uses, given the object of each source."""
    sources = {str(path): source for source, path in objects.items()}
    listing = subprocess.check_output(["nm", "-APg", *sources], text=True)
    symbols = [(sources[p], n, k) for p, n, k in re.findall(r"^(.+): (\S+) (\w)", listing, re.M)]
    homes = {n: s for s, n, kind in symbols if (kind == "T" if only_functions else kind != "U")}
    return [(source, homes[name]) for source, name, _ in symbols if name in homes]


def upward(pairs):
    pairs = set(pairs)
    assert pairs, "nothing was examined"
    return sorted(f"{user} uses {used}" for user, used in pairs if not may_use(user, used))


def test_the_table_has_every_folder():
    assert sorted(TABLE) == sorted(f"src/{p.name}" for p in (ROOT / "src").glob("*/"))


def test_no_file_includes_upward():
    assert upward(mentions(ROOT)) == []


def test_only_the_backends_know_how_a_model_is_placed():
    outside = [pair for pair in mentions(ROOT) if folder_of(pair[0]) != "src/backend"]
    assert any(used == "src/backend/device.h" for _, used in outside)
    assert [pair for pair in outside if any(Path(pair[1]).is_relative_to(p) for p in PRIVATE)] == []


def objects_of(gander, *tops):
    """The object file of each source under those folders, but for the GPU modules'."""
    build, objects = gander.path.parent, {}
    for source in (path.relative_to(ROOT) for top in tops for path in ROOT.glob(f"{top}/**/*.c")):
        top, *rest = source.parts
        places = [f"CMakeFiles/{target}.dir/{source}.o" for target in ("compute", "engine")]
        places += [f"{top}/CMakeFiles/{t}.dir/{Path(*rest)}.o" for t in ("gander_cli", "server")]
        objects |= {str(source): build / place for place in places if (build / place).exists()}
    return objects


@pytest.mark.parametrize("tops", [["src"], ["cli", "server"]], ids=["library", "program"])
def test_no_files_call_each_other_in_a_circle(gander, tops):
    order = TopologicalSorter()
    for user, used in calls(objects_of(gander, *tops), only_functions=True):
        if user != used:
            order.add(user, used)
    assert len(list(order.static_order())) > 30  # It raises CycleError, which names the files.


def test_no_file_calls_upward(gander):
    """Any file may include the public headers, so only the objects tell what it uses of them."""
    objects = objects_of(gander, "src")
    assert {folder_of(source) for source in objects} == set(TABLE)
    assert upward(calls(objects)) == []


def system_calls(objects):
    """What each source uses of the C library that ISO C lacks, given the object of each source."""
    headers = "".join(f"#include <{name}.h>\n" for name in ISO_HEADERS.split())
    declared = subprocess.check_output(
        ["cc", "-std=c11", "-E", "-P", "-"], input=headers, text=True
    )
    allowed = set(re.findall(r"\w+", declared)) | ISO_C23 | SUBSTITUTES
    libraries = [
        subprocess.check_output(["cc", f"-print-file-name={name}"], text=True).strip()
        for name in ("libc.so.6", "libm.so.6", "libpthread.so.0", "libdl.so.2")
    ]
    listing = subprocess.check_output(["nm", "-DP", "--defined-only", *libraries], text=True)
    beyond = set(re.findall(r"^[a-z]\w*", listing, re.M)) - allowed
    sources = {str(path): source for source, path in objects.items()}
    listing = subprocess.check_output(["nm", "-APu", *sources], text=True)
    used = re.findall(r"^(.+): (?:__)?(\w+?)(?:_chk)? U", listing, re.M)  # As when fortified.
    return {(sources[path], name) for path, name in used if name in beyond}


def test_only_one_folder_calls_what_iso_c_lacks(gander):
    found = system_calls(objects_of(gander, "src", "cli", "server"))
    assert ("src/base/os/thread.c", "pthread_create") in found
    assert sorted(pair for pair in found if not pair[0].startswith("src/base/os/")) == []


def test_a_call_beyond_iso_c_is_found(tmp_path):
    text = (
        b"#include <stdio.h>\n#include <unistd.h>\nint f(char *p) { return remove(p) + unlink(p); }"
    )
    subprocess.run(["cc", "-xc", "-c", "-", "-o", tmp_path / "a.o"], input=text, check=True)
    assert system_calls({"cli/a.c": tmp_path / "a.o"}) == {("cli/a.c", "unlink")}


@pytest.mark.parametrize(
    ("user", "line", "used"),
    [
        ("src/base/a.c", '#include "runtime/b.h"', "src/runtime/b.h"),
        ("src/plan/a.h", "#  include <models/blocks/b.h>", "src/models/blocks/b.h"),
        ("src/chat/a.c", '#include "../../cli/b.h"', "cli/b.h"),
        ("src/runtime/a.c", '#include "backend/vulkan/b.h"', "src/backend/vulkan/b.h"),
        ("src/backend/cuda/a.cu", '#include "../vulkan/b.h"', "src/backend/vulkan/b.h"),
        ("include/gander/a.h", '#include "base/b.h"', "src/base/b.h"),
        ("cli/a.c", '#include "../src/chat/b.h"', "src/chat/b.h"),
        ("server/a.c", '#include "../cli/b.h"', "cli/b.h"),
        ("python/gander/a.py", 'open(root / "src/base/b.h")', "src/base/b.h"),
    ],
)
def test_a_breach_is_found(tmp_path, user, line, used):
    for name in (user, used):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(line if name == user else "")
    assert upward(mentions(tmp_path)) == [f"{user} uses {used}"]


def test_an_upward_call_is_found(tmp_path):
    sources = {"src/base/a.c": "extern int b; int *a = &b;", "src/chat/b.c": "int b = 1;"}
    objects = {name: tmp_path / f"{Path(name).stem}.o" for name in sources}
    for name, text in sources.items():
        subprocess.run(
            ["cc", "-xc", "-c", "-", "-o", objects[name]], input=text.encode(), check=True
        )
    assert upward(calls(objects)) == ["src/base/a.c uses src/chat/b.c"]
