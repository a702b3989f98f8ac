"""The package works when it is installed, far from its checkout."""

import os
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


def call(*command, cwd):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    done = subprocess.run([str(part) for part in command], cwd=cwd, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def assert_works(venv):
    assert str(venv) in call(venv / "bin/python", "-c", "import nki_samples; print(nki_samples.__file__)", cwd=venv)
    command = venv / "bin/nki-samples"
    assert "flash_attn_bwd" in call(command, "list", cwd=venv)
    assert call(command, "check", "flash_fwd", "flash_attn_bwd", "--seq", "130", cwd=venv).count("PASS") == 2
    call(command, "copy", "flash_fwd", "copied", "--test", cwd=venv)
    assert "0 errors" in call(command, "lint", "copied/flash_fwd.py", cwd=venv)
    assert "modelled" in call(command, "profile", "flash_fwd", "--seq", "130", cwd=venv)


def test_from_a_wheel(tmp_path):
    """Offline: the new environment borrows this one's dependencies, but not its editable install."""
    call(sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path, cwd=ROOT)
    venv = tmp_path / "venv"
    call(sys.executable, "-m", "venv", "--without-pip", venv, cwd=tmp_path)
    pip = (sys.executable, "-m", "pip", "--python", venv / "bin/python")
    call(*pip, "install", "--no-deps", "--no-index", *tmp_path.glob("*.whl"), cwd=tmp_path)
    (next(venv.glob("lib/*/site-packages")) / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    assert_works(venv)


@pytest.mark.slow
def test_from_a_git_url_with_its_own_dependencies(tmp_path):
    venv = tmp_path / "venv"
    call(sys.executable, "-m", "venv", venv, cwd=tmp_path)
    call(venv / "bin/pip", "install", f"git+{ROOT.as_uri()}", cwd=tmp_path)
    assert_works(venv)
