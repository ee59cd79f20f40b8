"""What a program that embeds the library gets from it."""

import json
import re
import subprocess

from conftest import ROOT


def test_only_the_public_functions_are_global(gander):
    command = ["nm", "--extern-only", "--defined-only", gander.path.parent / "libgander.a"]
    exported = re.findall(r"^\w+ \w (\S+)$", subprocess.check_output(command, text=True), re.M)
    headers = "".join(path.read_text() for path in (ROOT / "include" / "gander").iterdir())
    assert set(exported) == set(re.findall(r"^GANDER_API [^(]*\b(gander_\w+)\(", headers, re.M))


def test_the_build_type_is_left_to_the_program(tmp_path, monkeypatch):
    monkeypatch.delenv("CMAKE_BUILD_TYPE", raising=False)
    (tmp_path / "CMakeLists.txt").write_text(
        "cmake_minimum_required(VERSION 3.18)\nproject(host C)\n"
        f'add_subdirectory("{ROOT}" gander)\n'
    )
    subprocess.run(["cmake", "-G", "Ninja", "-S", tmp_path, "-B", tmp_path / "build"], check=True)
    assert "CMAKE_BUILD_TYPE:STRING=\n" in (tmp_path / "build" / "CMakeCache.txt").read_text()


def test_no_function_of_the_program_hides_one_of_its_libraries(gander):
    def symbols(*arguments):
        lines = subprocess.check_output(["nm", "--defined-only", *arguments], text=True)
        return {line.split()[2].split("@")[0] for line in lines.splitlines() if " T " in line}

    build = gander.path.parent
    objects = [*build.glob("cli/**/*.o"), *build.glob("server/**/*.o")]
    linked = subprocess.check_output(["ldd", gander.path], text=True).splitlines()
    libraries = [line.split()[2] for line in linked if "=>" in line]
    ours = symbols(*objects)
    assert "main" in ours and not ours & symbols("--dynamic", *libraries)


def test_the_example_with_a_tool(gander, tmp_path):
    gander("dummy", "llama", "-o", tmp_path / "model")
    command = [gander.path.parent / "tools", tmp_path / "model", "Is it warm in Oslo?"]
    said = subprocess.check_output(command, text=True)
    call = re.match(r"\s*\[weather (\{.*?\}): (.*?)\]\n(.+)", said, re.S)
    assert {"Oslo": "4 C", "Rome": "19 C"}[json.loads(call[1])["city"]] == call[2]


def test_every_struct_with_a_size_is_held_to_grow_safely():
    headers = "".join(path.read_text() for path in (ROOT / "include" / "gander").iterdir())
    sized = re.findall(r"typedef struct (\w+) \{\s*size_t size;", headers)
    held = re.findall(r"^ENDS_WITH\((\w+),", (ROOT / "src" / "base" / "api.c").read_text(), re.M)
    assert sorted(held) == sorted(sized) != []
