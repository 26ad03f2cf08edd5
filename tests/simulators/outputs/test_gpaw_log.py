"""Logs that the installed GPAW writes, from its legacy and its new calculator."""

import gc
import shutil
from contextlib import suppress
from types import SimpleNamespace

import numpy as np
import pytest
from ase.build import add_adsorbate, bulk, fcc111, molecule
from ase.constraints import FixAtoms
from ase.optimize import BFGS

from catsieve.simulators.outputs.calculator_settings import get_calculator_settings
from catsieve.simulators.outputs.reading import find_runs, read_run

gpaw = pytest.importorskip("gpaw")

KEYWORDS = {
    "mode": {"name": "pw", "ecut": 150},
    "xc": "PBE",
    "kpts": {"size": (2, 2, 1), "gamma": True},
    "occupations": {"name": "methfessel-paxton", "order": 0, "width": 0.1},
    "poissonsolver": {"dipolelayer": "xy"},
    "setups": {"Al": ":p,1.5"},
    "convergence": {"density": 1e-3, "eigenstates": 1e-4},
}
OLD_LOG = """
 |__ |  _|___|_____|  0.11.0
Positions:
  0 H     2.0000    2.0000    2.0000

Unit Cell:
  ---------
  1. axis:    no     4.000000    0.000000    0.000000    20     0.2000
  2. axis:    no     0.000000    4.000000    0.000000    20     0.2000
  3. axis:    no     0.000000    0.000000    4.000000    20     0.2000
Using the RPBE Exchange-Correlation Functional.
Spin-Polarized Calculation.
Fermi Temperature: 0.050000
  Cutoff energy: 300.000 eV
Converged After 9 Iterations.
Free Energy:    -1.200000
Zero Kelvin:    -1.100000
Total Magnetic Moment: 1.000000
Local Magnetic Moments:
0 0.93
"""


@pytest.fixture(scope="module", params=[True, False], ids=["legacy", "new"])
def is_legacy(request):
    return request.param


@pytest.fixture(scope="module")
def relaxation(is_legacy, tmp_path_factory):
    directory = tmp_path_factory.mktemp("gpaw")
    atoms = fcc111("Al", (1, 1, 1), vacuum=4.5)
    add_adsorbate(atoms, "H", 1.6, "ontop")
    atoms.set_constraint(FixAtoms([0]))
    start = atoms.copy()
    atoms.calc = gpaw.GPAW(**KEYWORDS, txt=str(directory / "gpaw.txt"), legacy_gpaw=is_legacy)
    with BFGS(atoms, trajectory=str(directory / "relax.traj"), logfile=None) as optimizer:
        optimizer.run(0.08)
    energy = atoms.get_potential_energy()
    close_log(atoms)
    return SimpleNamespace(path=directory / "gpaw.txt", start=start, end=atoms, energy=energy)


def close_log(atoms):
    atoms.calc.log.close()
    atoms.calc = None
    gc.collect()


def test_relaxation_has_its_energy_geometry_and_settings(relaxation):
    run = read_run(relaxation.path)
    assert (run.cause, run.code, run.version) == (None, "gpaw", gpaw.__version__)
    assert run.total_energy == pytest.approx(relaxation.energy, abs=1e-6)
    assert run.start.positions == pytest.approx(relaxation.start.positions, abs=1e-6)
    assert run.atoms.positions == pytest.approx(relaxation.end.positions, abs=1e-6)
    assert run.atoms.cell.array == pytest.approx(relaxation.end.cell.array, abs=1e-6)
    assert run.atoms.pbc.tolist() == [True, True, False]
    assert run.atoms.constraints[0].index.tolist() == [0]
    assert run.physics == get_calculator_settings("gpaw", KEYWORDS, relaxation.start)


def test_log_beside_its_trajectory_is_one_run(relaxation, tmp_path):
    assert [run.path.name for run in find_runs(relaxation.path.parent)] == ["relax.traj"]
    shutil.copy(relaxation.path, tmp_path / "slurm-1.out")
    assert [run.path.name for run in find_runs(tmp_path)] == ["slurm-1.out"]


def test_truncated_relaxation_is_not_converged(relaxation, tmp_path):
    content = relaxation.path.read_bytes()
    second_cycle = content.index(b"iter:   1", content.index(b"\nConverged "))
    for end in np.random.default_rng(0).integers(second_cycle + 9, content.rindex(b"\nForces"), 60):
        (tmp_path / "gpaw.txt").write_bytes(content[:end])
        assert [run.cause in ("killed", "ionic") for run in find_runs(tmp_path)] == [True]


def test_single_point_and_failed_scf(is_legacy, tmp_path):
    for max_iterations, expected_cause in [(2, "electronic"), (99, None)]:
        path = tmp_path / f"{max_iterations}.txt"
        atoms = molecule("H", vacuum=2.0)
        options = {"maxiter": max_iterations, "txt": str(path), "legacy_gpaw": is_legacy}
        atoms.calc = gpaw.GPAW(mode="lcao", h=0.3, **options)
        energy = None
        with suppress(gpaw.ConvergenceError):
            energy = pytest.approx(atoms.get_potential_energy(), abs=1e-6)
        close_log(atoms)
        run = read_run(path)
        assert (run.cause, run.total_energy) == (expected_cause, energy)
    assert (run.physics["mode"], run.physics["spin"], run.magnetization) == ("lcao", True, 1)


def test_fixed_density_is_unsuitable(is_legacy, tmp_path):
    crystal = bulk("Al")
    crystal.calc = gpaw.GPAW(mode=KEYWORDS["mode"], kpts=(2, 2, 2), txt=None, legacy_gpaw=is_legacy)
    crystal.get_potential_energy()
    crystal.calc = crystal.calc.fixed_density(kpts=(1, 1, 1), txt=str(tmp_path / "bands.txt"))
    close_log(crystal)
    # The new calculator logs only its keywords, which cannot be told from an interrupted start.
    assert read_run(tmp_path / "bands.txt").cause in (
        ["unsuitable"] if is_legacy else ["unsuitable", "killed"]
    )


def test_log_of_old_version_has_settings_from_its_summary(tmp_path):
    (tmp_path / "old.txt").write_text(OLD_LOG)
    run = read_run(tmp_path / "old.txt")
    assert (run.total_energy, run.version, run.magnetization) == (-1.1, "0.11.0", 1)
    expected = {"functional": "RPBE", "cutoff": 300, "smearing_width": 0.05, "pseudopotential.H": None}
    assert run.physics.items() >= expected.items()
