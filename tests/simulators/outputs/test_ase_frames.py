"""Runs in ASE's databases, trajectories and extxyz files."""

import sqlite3
from contextlib import closing

import pytest
from ase import Atoms
from ase.calculators.singlepoint import SinglePointCalculator
from ase.constraints import FixAtoms
from ase.db import connect
from ase.io import write

from catsieve.simulators.outputs import find_runs
from catsieve.simulators.outputs.settings_comparison import are_settings_compatible, find_unknown_settings


def make_frame(x, energy, force=None, **info):
    atoms = Atoms(
        "CuH", [(0, 0, 5), (x, 0, 6.5)], cell=[5, 5, 20], pbc=True, constraint=FixAtoms([0]), info=info
    )
    forces = {} if force is None else {"forces": [(0, 0, 9), (force, 0, 0)]}
    atoms.calc = SinglePointCalculator(atoms, energy=energy, **forces)
    return atoms


@pytest.mark.parametrize("name", ["runs.extxyz.gz", "runs.traj"])
def test_frames_of_one_relaxation_are_one_run(tmp_path, name):
    relaxation = [make_frame(0.0, -1, 0.9), make_frame(0.2, -2, 0.4), make_frame(0.3, -3, 0.01)]
    single_points = [make_frame(1.3, -4, 0.01), make_frame(2.3, -5, 0.7), make_frame(3.3, -6)]
    write(tmp_path / name, relaxation + single_points)
    runs = list(find_runs(tmp_path))
    assert [(run.steps, run.total_energy, run.cause) for run in runs] == [
        (3, -3, None),
        (1, -4, None),
        (1, None, "ionic"),
        (1, None, "unknown"),
    ]
    assert runs[0].start.positions[1, 0] == 0
    assert runs[0].origin == f"{tmp_path / name}@2"


def test_settings_in_comment_line_separate_runs(tmp_path):
    write(tmp_path / "runs.xyz", [make_frame(0, -1, 0.01, encut=400), make_frame(0, -2, 0.01, encut=500)])
    first, second = (run.physics for run in find_runs(tmp_path))
    assert not are_settings_compatible(first, second)
    assert find_unknown_settings(first, first)


def test_database_has_one_run_per_row(tmp_path):
    with connect(tmp_path / "runs.db") as database:
        database.write(make_frame(0, -1, 0.5))
        database.write(make_frame(0, -2, 0.01))
    assert [run.cause for run in find_runs(tmp_path)] == ["ionic", None]


def test_database_of_other_program_is_not_modified(tmp_path):
    path = tmp_path / "other.db"
    with closing(sqlite3.connect(path)) as connection:
        connection.execute("CREATE TABLE other (x)")
    content = path.read_bytes()
    assert [run.cause for run in find_runs(tmp_path)] == ["unreadable"]
    assert path.read_bytes() == content
