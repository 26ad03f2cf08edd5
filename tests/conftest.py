import os
import sys
from pathlib import Path

import pytest
from ase.build import add_adsorbate, fcc111
from ase.io import write

REPLAY_CONFIG = """
[candidates]
source = "file"
path = "pool.extxyz"

[objective]
goal = "lowest"
rank = "candidate"

[acquisition]
initial = 6
batch = 3

[simulator]
code = "replay"
labels = "labels.csv"

[budget]
calculations = 12
"""


@pytest.fixture(scope="session", autouse=True)
def cache_directory(tmp_path_factory):
    """Keeps the tests out of the user's cache directory, and from downloading weights."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CATSIEVE_CACHE", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("CATSIEVE_WEIGHTS", str(tmp_path_factory.mktemp("no-weights")))
        yield


@pytest.fixture(scope="session")
def shared():
    """The directory of benchmark data, which is not part of the repository."""
    if not (directory := os.environ.get("CATSIEVE_DATA")):
        pytest.skip("set CATSIEVE_DATA to the benchmark data directory")
    return Path(directory).resolve()


@pytest.fixture(scope="session")
def programs():
    """The directory that `.ci/install-programs` fills. With it come Slurm and Chromium, on PATH."""
    if not (directory := os.environ.get("CATSIEVE_PROGRAMS")):
        pytest.skip("set CATSIEVE_PROGRAMS to the directory that .ci/install-programs fills")
    return Path(directory).resolve()


@pytest.fixture(scope="session")
def write_replay():
    """Writes a replay of O on four sites of eight doped Cu(111) surfaces, and returns its config's path."""

    def write_replay(directory):
        frames = []
        labels = ["name,adsorption_energy"]
        for dopant_index, dopant in enumerate(["Cu", "Ni", "Ag", "Pt", "Pd", "Au", "Zn", "Rh"]):
            for site_index, site in enumerate(["fcc", "hcp", "bridge", "ontop"]):
                atoms = fcc111("Cu", (2, 2, 2), vacuum=6)
                atoms.symbols[4] = dopant
                add_adsorbate(atoms, "O", 1.3 + 0.15 * site_index, site)
                atoms.set_tags([0] * 8 + [2])
                atoms.info = {"name": f"{dopant}-{site}", "group": dopant, "dopant": dopant, "site": site}
                frames.append(atoms)
                labels.append(f"{dopant}-{site},{-2 + 0.11 * dopant_index + 0.3 * site_index:.2f}")
        directory.mkdir(exist_ok=True)
        write(directory / "pool.extxyz", frames)
        (directory / "labels.csv").write_text("\n".join(labels))
        (directory / "config.toml").write_text(REPLAY_CONFIG)
        return directory / "config.toml"

    return write_replay


@pytest.fixture
def cli(monkeypatch, capsys):
    """Runs the `campaign` command in this process, and returns its exit status, stdout and stderr."""
    from catsieve.cli.main import main

    def run_cli(*arguments):
        monkeypatch.setattr(sys, "argv", ["campaign", *map(str, arguments)])
        with pytest.raises(SystemExit) as exit_info:
            main()
        return exit_info.value.code, *capsys.readouterr()

    return run_cli
