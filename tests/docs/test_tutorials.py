"""Runs each tutorial's shell blocks as one script, and checks its TOML blocks as changes to its config."""

import os
import re
import signal
import subprocess
import sys
import tomllib
from contextlib import suppress
from pathlib import Path

import pandas as pd
import pytest
from ase.io import read

from catsieve import Campaign
from catsieve.campaigns.config import Config

DOCS = Path(__file__).parents[2] / "docs"


def read_code_blocks(page, language):
    text = (DOCS / page).read_text(encoding="utf-8")
    return re.findall(rf"^```{language}\n(.*?)^```", text, flags=re.M | re.S)


def run_tutorial(page, directory):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    command = ["bash", "-euxo", "pipefail", "-c", "".join(read_code_blocks(page, "sh"))]
    shell = subprocess.Popen(command, cwd=directory, env=os.environ | {"PATH": path}, start_new_session=True)
    try:
        assert shell.wait(timeout=1800) == 0
    finally:
        with suppress(ProcessLookupError):  # a driver that a failed script left in the background
            os.killpg(shell.pid, signal.SIGTERM)
    return Campaign(directory / "config.toml")


@pytest.mark.slow
def test_doped_sites_tutorial_runs_as_written(programs, tmp_path):
    campaign = run_tutorial("tutorial-doped-sites.md", tmp_path)

    index = pd.read_csv(tmp_path / "uncertain/index.csv")
    assert len(index) == 10 and set(index["state"]) == {"open"}
    assert index["sigma"].min() > 0 and index["sigma"].is_monotonic_decreasing
    for name in index["file"]:
        assert read(tmp_path / "uncertain" / name, format="vasp").symbols.count("O") == 1

    groups = campaign.query(where="termination=1").set_index("dopant")
    weaker = pd.read_csv(tmp_path / "weaker.csv").set_index("dopant")
    assert set(weaker.index[:2]) == {"Cu", "Ni"}
    shifts = weaker["energy"] - groups["energy"][""]
    assert list(weaker["shift"]) == pytest.approx(list(shifts), abs=1e-3)

    frames = read(tmp_path / "best.extxyz", ":")
    assert {frame.info["geometry"] for frame in frames} == {"relaxed"}
    (undoped,) = (frame for frame in frames if frame.info["group"] == "WC_001_t1_O")
    assert undoped.symbols[undoped.positions[:-1, 2].argmax()] == "W"
    assert "WC_001_t1_Cu@W1_O" in (tmp_path / "report.html").read_text(encoding="utf-8")


@pytest.mark.slow
def test_molecules_tutorial_runs_as_written(programs, tmp_path):
    campaign = run_tutorial("tutorial-molecules.md", tmp_path)

    (group,) = campaign.query().to_dict("records")
    assert group["energy"] == campaign.query(by="candidate")["energy"].min()
    best = read(tmp_path / "best.vasp")
    assert best.get_chemical_formula() == "CHCu18O2"
    assert len(best.constraints[0].index) == 9
    distances = best.get_all_distances(mic=True)[best.symbols == "O"][:, best.symbols == "Cu"]
    assert distances.min(axis=1).max() < 2.3 and len(set(distances.argmin(axis=1))) == 2
    assert group["best"] in (tmp_path / "report.html").read_text(encoding="utf-8")


@pytest.mark.parametrize("page", sorted(page.name for page in DOCS.glob("tutorial-*.md")))
def test_the_sections_for_dft_fit_the_tutorials_config(page):
    (first,) = re.findall(
        r"cat > config.toml <<'END'\n(.*?)^END", "".join(read_code_blocks(page, "sh")), re.M | re.S
    )
    (dft,) = read_code_blocks(page, "toml")
    config = Config.model_validate(tomllib.loads(first) | tomllib.loads(dft))
    assert config.simulator.code != "ase" and config.cluster.kind == "slurm"
