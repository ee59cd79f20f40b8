"""`pip install`, from a wheel, the sdist and a git URL."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
import sysconfig
import zipfile
from pathlib import Path

import pytest
from conftest import ROOT, Gander
from installing import STORY, check_main_job, check_modules, copy_sources, run, unsanitized

pytestmark = [unsanitized, pytest.mark.extended]

# The same files as a release, in a fraction of the time.
PAGE_PACKAGES = ["libjs-marked", "node-dompurify", "libjs-katex", "fonts-katex"]
HASTY = {
    "SKBUILD_CMAKE_BUILD_TYPE": "None",
    "CFLAGS": "-DCOMPACT_KERNELS",
    "CMAKE_ARGS": "-DGANDER_GPU=OFF",
}
OF_EVERY_SYSTEM = re.compile(r"lib(c|m|dl|rt|pthread|resolv|z|gcc_s|stdc\+\+)\.so")
USE_FROM_PYTHON = """
import sys, gander
assert gander.__file__.startswith(sys.prefix), gander.__file__
model = gander.load(sys.argv[1], threads=1, device="cpu")
logits, cache = model.run_with_cache(sys.argv[2])
assert cache["blocks.0.hook_resid_post"].shape[:2] == logits.shape[:2]
print(int(logits[0, -1].argmax()))
"""


def make_wheel(folder, env=None):
    run(sys.executable, ROOT / "scripts" / "make_wheel.py", folder / "dist", env=env, cwd=folder)
    (wheel,) = folder.glob("dist/gander_llm-*-py3-none-manylinux*.whl")
    return wheel


def install(folder, *what):
    """Gives a new environment, into which pip has installed `what`."""
    venv = folder / "my venv"
    run(sys.executable, "-m", "venv", "--without-pip", venv)
    pip = sys.executable, "-m", "pip", "--python", venv / "bin" / "python"
    run(*pip, "install", "--no-cache-dir", *what, cwd=folder)
    return venv


def site_of(venv):
    return next(venv.glob("lib/python*/site-packages"))


def check_installed(gander, venv):
    model = check_main_job(Gander(venv / "bin" / "gander"), gander, venv.parent)
    first = json.loads(gander("run", model, *STORY, "--device", "cpu").stdout)["tokens"][0]
    python = venv / "bin" / "python"
    assert int(run(python, "-c", USE_FROM_PYTHON, model, STORY[1], cwd=venv.parent)) == first
    version = run(python, "-c", "import importlib.metadata as m; print(m.version('gander-llm'))")
    assert f"gander {version}" == gander("--version").stdout
    assert (venv / "share" / "man" / "man1" / "gander.1").read_text() == gander("manual").stdout


def check_self_contained(venv):
    package = site_of(venv) / "gander"
    for binary in [package / "bin" / "gander", *package.glob("lib/**/*.so*")]:
        for name, path in re.findall(r"(\S+) => (.+?)(?: \(0x|$)", run("ldd", binary), re.M):
            assert OF_EVERY_SYSTEM.match(name) or Path(path).is_relative_to(venv), (binary, name)


def check_licences(wheel):
    with zipfile.ZipFile(wheel) as archive:
        texts = {Path(n).name: archive.read(n) for n in archive.namelist() if "/licenses/" in n}
        carried = [name for name in archive.namelist() if ".libs/" in name]
    packages = re.findall(
        r"^lib\S+: package (\S+), source \S+=", texts["README.txt"].decode(), re.M
    )
    assert len(packages) == len(carried) > 0
    assert all(b"copyright" in texts[f"{package}.txt"].lower() for package in packages)
    assert b"MIT" in texts["LICENSE"] and b"Apache License" in texts["Apache-2.0"]
    assert all(b"copyright" in texts[f"{package}.txt"].lower() for package in PAGE_PACKAGES)


def check_signals(venv):
    """A reader that leaves ends the command as it ends any program, though Python starts it."""
    reader, writer = os.pipe()
    os.close(reader)
    status = subprocess.run([venv / "bin" / "gander", "manual"], stdout=writer).returncode
    os.close(writer)
    assert status == -signal.SIGPIPE


def check_download(venv, hub):
    snapshot = hub.add("org/goose", {"goose.gguf": b"GGUF"})
    pulled = run(venv / "bin" / "gander", "pull", "org/goose", env=hub.env)
    assert Path(pulled.strip()).is_relative_to(snapshot)


def test_a_wheel(gander, hub, tmp_path):
    """One test, so that parallel workers do not each build it. It borrows NumPy and cffi."""
    wheel = make_wheel(tmp_path, HASTY)
    venv = install(tmp_path, "--no-index", "--no-deps", wheel)
    (site_of(venv) / "borrowed.pth").write_text(sysconfig.get_path("platlib"))
    check_installed(gander, venv)
    check_self_contained(venv)
    check_licences(wheel)
    check_signals(venv)
    check_download(venv, hub)


@pytest.mark.slow
def test_a_release_wheel_has_the_device_modules(gander, tmp_path):
    venv = install(tmp_path, make_wheel(tmp_path))
    check_installed(gander, venv)
    check_self_contained(venv)
    modules = {"gander-vulkan.so", *(["gander-cuda.so"] if shutil.which("nvcc") else [])}
    check_modules(venv / "bin" / "gander", site_of(venv) / "gander/lib/libgander.so.0", modules)
    licences = list(site_of(venv).glob("gander_llm-*.dist-info/licenses/compiled-in/*"))
    assert len(licences) == len(modules) + len(PAGE_PACKAGES)


@pytest.mark.slow
@pytest.mark.parametrize("route", ["sdist", "git"])
def test_from_source(gander, tmp_path, monkeypatch, route):
    for name, value in HASTY.items():
        monkeypatch.setenv(name, value)
    source = copy_sources(tmp_path / "source")
    run(sys.executable, "-m", "build", "--sdist", "--no-isolation", "--outdir", tmp_path, source)
    (sdist,) = tmp_path.glob("gander_llm-*.tar.gz")
    venv = install(tmp_path, sdist if route == "sdist" else f"git+{source.as_uri()}")
    shutil.rmtree(source)
    check_installed(gander, venv)
