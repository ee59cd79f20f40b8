"""`make install`, and programs that are built against what it installs."""

import os
import re
import shlex
import subprocess

import pytest
from conftest import ROOT, Gander
from installing import check_main_job, check_modules, copy_sources, run, unsanitized

pytestmark = unsanitized
EXAMPLE = ROOT / "examples" / "complete.c"


@pytest.fixture(scope="module")
def prefix(gander, tmp_path_factory):
    """The build under test, staged and then moved, as a packager would."""
    folder = tmp_path_factory.mktemp("install")
    run("cmake", "--install", gander.path.parent, "--prefix", "/usr", env={"DESTDIR": folder})
    return (folder / "usr").rename(folder / "my prefix")


@pytest.fixture(scope="module")
def libdir(prefix):
    return next(prefix.glob("lib*/**/libgander.a")).parent


@pytest.fixture(scope="module")
def model(gander, prefix):
    return check_main_job(Gander(prefix / "bin" / "gander"), gander, prefix.parent)


def needed(program):
    return re.findall(r"NEEDED +(\S+)", run("objdump", "-p", program))


def check_example(program, model, is_shared, env=None):
    assert ("libgander.so.0" in needed(program)) == is_shared
    assert run(program, model, "Geese", env=env, cwd=program.parent, errors="replace").strip()
    failed = subprocess.run([program, "./missing", "a"], env=env, capture_output=True, text=True)
    assert failed.returncode == 1 and "missing" in failed.stderr


def test_the_shared_library_exports_the_headers_functions(prefix, libdir):
    library = libdir / "libgander.so"
    assert re.search(r"SONAME +libgander\.so\.0\n", run("objdump", "-p", library))
    exported = run("nm", "--dynamic", "--defined-only", "--format=just-symbols", library).split()
    headers = "".join(path.read_text() for path in (prefix / "include" / "gander").iterdir())
    assert set(exported) == set(re.findall(r"^GANDER_API [^(]*\b(gander_\w+)\(", headers, re.M))


def test_each_header_stands_alone(prefix):
    strict = ["-std=c11", "-Wall", "-Wextra", "-Wpedantic", "-Werror", "-fsyntax-only"]
    run("cc", *strict, "-I", prefix / "include", "-xc", *(prefix / "include" / "gander").iterdir())


@pytest.mark.extended  # Which builds the CUDA module too.
def test_device_modules_come_along_and_need_no_driver(gander, prefix, libdir):
    built = {path.name for path in gander.path.parent.glob("modules/*.so")}
    assert built <= {"gander-vulkan.so", "gander-cuda.so"}
    check_modules(prefix / "bin" / "gander", libdir / "libgander.so", built)
    for name in built:
        assert not re.search("vulkan|libcu", " ".join(needed(libdir / "gander" / name)))
    if "gander-vulkan.so" in built:
        assert "Permission is hereby granted" in (prefix / "share/doc/gander/volk.txt").read_text()


@pytest.mark.parametrize("package", ["gander", "gander-static"])
def test_pkg_config_builds_the_example(gander, libdir, model, tmp_path, package):
    def ask(*what):
        return run("pkg-config", *what, package, env={"PKG_CONFIG_PATH": libdir / "pkgconfig"})

    assert f"gander {ask('--modversion')}" == gander("--version").stdout
    run("cc", EXAMPLE, "-o", tmp_path / "complete", *shlex.split(ask("--cflags", "--libs")))
    env = {"LD_LIBRARY_PATH": str(libdir)} if package == "gander" else None
    check_example(tmp_path / "complete", model, package == "gander", env)


def test_cmake_builds_the_example(prefix, model, tmp_path):
    (tmp_path / "CMakeLists.txt").write_text(f"""
        cmake_minimum_required(VERSION 3.18)
        project(host C)
        find_package(gander 0.1 REQUIRED)
        find_package(gander 0.1 REQUIRED COMPONENTS static)
        foreach(kind gander static)
          add_executable(${{kind}} "{EXAMPLE}")
          target_link_libraries(${{kind}} gander::${{kind}})
        endforeach()
    """)
    build = tmp_path / "build"
    run("cmake", "-G", "Ninja", "-S", tmp_path, "-B", build, f"-DCMAKE_PREFIX_PATH={prefix}")
    run("cmake", "--build", build)
    check_example(build / "gander", model, is_shared=True)
    check_example(build / "static", model, is_shared=False)


def test_the_manual_is_where_man_and_the_shells_look(gander, prefix):
    for path, command in {
        "man/man1/gander.1": ["manual"],
        "bash-completion/completions/gander": ["completion", "bash"],
        "zsh/site-functions/_gander": ["completion", "zsh"],
        "fish/vendor_completions.d/gander.fish": ["completion", "fish"],
    }.items():
        assert (prefix / "share" / path).read_text() == gander(*command).stdout


def test_a_relative_prefix_starts_from_the_checkout(tmp_path):
    options = "-DCMAKE_INSTALL_PREFIX:PATH=my out", "-DGANDER_GPU=OFF"
    run("cmake", "-G", "Ninja", "-S", ROOT, "-B", tmp_path, *options)
    assert f'PREFIX "{ROOT}/my out"' in (tmp_path / "cmake_install.cmake").read_text()


@pytest.mark.slow
def test_make_install_with_clang(gander, tmp_path):
    source = copy_sources(tmp_path / "source")
    settings = f"DESTDIR={tmp_path}/my stage", "PREFIX=/opt/my gander"
    run(
        "cmake", "-G", "Ninja", "-B", "build", "-DGANDER_WERROR=ON", cwd=source, env={"CC": "clang"}
    )
    run("make", "install", *settings, cwd=source)
    source.rename(tmp_path / "gone")
    program = tmp_path / "my stage" / "opt" / "my gander" / "bin" / "gander"
    assert "clang" in run("readelf", "-p", ".comment", program)
    check_main_job(Gander(program), gander, tmp_path)


@pytest.mark.slow
def test_the_library_alone_needs_no_curl(model, tmp_path):
    """pkg-config is shown only the four packages that remain."""
    (tmp_path / "packages").mkdir()
    for name in ("json-c", "libpcre2-8", "libutf8proc", "libxxhash"):
        folder = run("pkg-config", "--variable=pcfiledir", name).strip()
        (tmp_path / "packages" / f"{name}.pc").symlink_to(f"{folder}/{name}.pc")
    env = {"PKG_CONFIG_LIBDIR": tmp_path / "packages", "PKG_CONFIG_PATH": ""}
    options = [f"-DGANDER_{part}=OFF" for part in ("HUB", "IMAGES", "PROGRAM", "GPU")]
    build = tmp_path / "build"
    run("cmake", "-G", "Ninja", "-S", ROOT, "-B", build, *options, "-DGANDER_WERROR=ON", env=env)
    run("cmake", "--build", build, "-j", os.cpu_count())
    run("cmake", "--install", build, "--prefix", tmp_path / "prefix")
    libraries = " ".join(needed(build / "libgander.so"))
    assert not re.search("curl|crypto|edit|event|png|jpeg|webp", libraries)
    check_example(build / "complete", model, is_shared=False)
