"""scripts/need-packages, with stand-ins for the system's tools."""

import os
import subprocess

import pytest
from conftest import ROOT


@pytest.mark.parametrize("has_another_libcurl", [True, False])
def test_nothing_installed_is_displaced(tmp_path, has_another_libcurl):
    tools = {
        "id": "echo 0",
        "dpkg-query": 'case "$*" in *libcurl* | *libssl*) exit 1 ;; esac; echo installed',
        "pkg-config": f"exit {int(not has_another_libcurl)}",
        "apt-get": f'echo "$@" >"{tmp_path}/asked"',
    }
    for name, body in tools.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{body}\n")
        (tmp_path / name).chmod(0o755)
    env = {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
    subprocess.run([ROOT / "scripts" / "need-packages", "build"], env=env, check=True)
    asked = (tmp_path / "asked").read_text().split()
    assert {"install", "--no-remove", "libssl-dev"} <= set(asked)
    assert ("libcurl4-openssl-dev" in asked) != has_another_libcurl
