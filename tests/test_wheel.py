"""The wheel that `make wheel` has built."""

import os
import subprocess
import venv

import pytest

from support.server import ROOT

pytestmark = pytest.mark.wheel


def test_it_installs_and_serves_with_no_compiler(tmp_path):
    (wheel,) = (ROOT / "dist").glob("tokenloom-*manylinux*.whl")
    venv.create(tmp_path, with_pip=True)
    python = tmp_path / "bin/python"
    how = {"env": os.environ | {"PATH": str(python.parent), "PYTHONPATH": ""}, "cwd": tmp_path, "check": True}
    subprocess.run([python, "-m", "pip", "install", "--quiet", "--only-binary", ":all:", wheel], **how)
    subprocess.run([python, ROOT / "tests/installed_wheel.py"], timeout=600, **how)
