"""make_wheel.py FOLDER: builds the sdist, and from it a wheel that carries its libraries."""

import os
import platform
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
COMMON_LICENCES = Path("/usr/share/common-licenses")
# A wheel is for other machines' cards too. Those in CMAKE_ARGS come later, and so prevail.
FOR_ANY_CARD = "-DGANDER_CUDA=ON -DGANDER_CUDA_ARCHITECTURES=75;80;90"
PREFACE = """\
This wheel carries the libraries below in gander_llm.libs. They are the packages' own builds, with
only their names and search paths changed, and are linked dynamically, so any can be replaced.
Each package's terms are in PACKAGE.txt, and those that it cites from {common} are
in common-licenses. Its source is given by `apt-get source SOURCE=VERSION` on {system}.

"""


def tool(module: str, *arguments: str | Path) -> None:
    """Runs one of this environment's tools, which may look for another on the PATH."""
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    command = [sys.executable, "-m", module, *arguments]
    if subprocess.run(command, env={**os.environ, "PATH": path}, stdout=sys.stderr).returncode:
        sys.exit(f"make_wheel.py: {module} failed; see above")


def dpkg(*arguments: str) -> str:
    return subprocess.check_output(["dpkg-query", *arguments], text=True)


def owners(libraries: list[str]) -> dict[str, str]:
    """The package of each library. It fails if one has none, whose licence is then unknown."""
    lines = dpkg("--search", *(f"/*lib/*{name}" for name in libraries)).splitlines()
    found = {Path(line.split(": ")[1]).name: line.split(": ")[0] for line in lines}
    return {name: found[name] for name in libraries}


def add_licences(unpacked: Path) -> None:
    carried = unpacked.glob("*.libs/*")
    libraries = sorted(re.sub(r"-[0-9a-f]{8}(?=\.)", "", path.name) for path in carried)
    folder = next(unpacked.glob("*.dist-info")) / "licenses" / "carried"
    (folder / "common-licenses").mkdir(parents=True)
    system = platform.freedesktop_os_release()["PRETTY_NAME"]
    index = PREFACE.format(common=COMMON_LICENCES, system=system)
    for library, owner in owners(libraries).items():
        fields = "${Package} ${source:Package}=${source:Version}"
        package, source = dpkg("--show", "--showformat", fields, owner).split()
        terms = Path("/usr/share/doc", package, "copyright").read_bytes()
        (folder / f"{package}.txt").write_bytes(terms)
        for text in COMMON_LICENCES.iterdir():
            if os.fsencode(text) in terms:
                shutil.copy(text, folder / "common-licenses")
        index += f"{library}: package {package}, source {source}\n"
    (folder / "README.txt").write_text(index)


def main() -> None:
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    if not shutil.which("dpkg-query"):
        sys.exit("make_wheel.py: the libraries' licences are taken from dpkg; build on Debian")
    out = Path(sys.argv[1])
    out.mkdir(parents=True, exist_ok=True)
    os.environ["CMAKE_ARGS"] = f"{FOR_ANY_CARD} {os.environ.get('CMAKE_ARGS', '')}".strip()
    with tempfile.TemporaryDirectory() as folder:
        work = Path(folder)
        tool("build", "--no-isolation", "--outdir", work, ROOT)
        tool("auditwheel", "repair", "--wheel-dir", work / "repaired", *work.glob("*.whl"))
        tool("wheel", "unpack", "--dest", work / "unpacked", *work.glob("repaired/*.whl"))
        (unpacked,) = work.glob("unpacked/*")
        add_licences(unpacked)
        tool("wheel", "pack", "--dest-dir", out, unpacked)
        shutil.copy(next(work.glob("*.tar.gz")), out)


if __name__ == "__main__":
    main()
