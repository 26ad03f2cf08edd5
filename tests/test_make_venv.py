"""scripts/make-venv, in a copy of the checkout's files and with a PATH of its own."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

CHECKOUT = Path(__file__).parents[1]


@pytest.fixture
def run_make_venv(tmp_path):
    shutil.copytree(CHECKOUT / "scripts", tmp_path / "scripts")
    shutil.copy(CHECKOUT / ".python-version", tmp_path)
    (tmp_path / "bin").mkdir()
    for name in ("bash", "dirname"):
        (tmp_path / "bin" / name).symlink_to(shutil.which(name))

    def run_make_venv(**commands):
        for name, text in commands.items():
            (tmp_path / "bin" / name).write_text(f"#!/usr/bin/env bash\n{text}\n")
            (tmp_path / "bin" / name).chmod(0o755)
        variables = {"PATH": str(tmp_path / "bin"), "HOME": str(tmp_path)}
        return subprocess.run(tmp_path / "scripts/make-venv", env=variables, capture_output=True, text=True)

    return run_make_venv


def test_broken_shim_is_skipped_and_stale_environment_is_replaced(run_make_venv, tmp_path):
    stale_file = tmp_path / ".venv" / "installed"
    stale_file.parent.mkdir()
    stale_file.touch()
    commands = {"c++": "", "python3.14": "exit 127", "python3": f'exec "{sys.executable}" "$@"'}
    assert run_make_venv(**commands).returncode == 0
    assert subprocess.check_output([tmp_path / ".venv/bin/python", "-V"], text=True).startswith("Python 3.14")
    assert not stale_file.exists()


@pytest.mark.parametrize(
    ("commands", "expected"),
    [({"c++": "", "python3": "exit 1"}, "needs Python 3.14"), ({}, "needs a C++ compiler")],
)
def test_missing_requirement_is_named_in_the_last_line(run_make_venv, commands, expected):
    process = run_make_venv(**commands)
    assert process.returncode == 1
    assert expected in process.stderr.splitlines()[-1]
