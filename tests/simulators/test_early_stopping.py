from dataclasses import replace

import numpy as np
import pytest
from ase.constraints import FixAtoms

from catsieve.core.jobs import ADSORBATE_TAG, Job
from catsieve.simulators.checkpoints import Checkpoint
from catsieve.simulators.config import SimulatorConfig
from catsieve.simulators.early_stopping import EarlyStopMonitor
from catsieve.simulators.factory import make_simulator


def make_minimum(atoms, energy=-5.0):
    positions = atoms.positions[atoms.get_tags() == ADSORBATE_TAG].tolist()
    return {"name": "other", "total_energy": energy, "positions": positions}


def evaluate_first_step(atoms, minimum, energy=-4.95, max_force=0.2):
    start = atoms.copy()
    start.positions[:, 2] += 1.5  # A code's coordinates may be shifted.
    monitor = EarlyStopMonitor(Job("adsorbed", "O", atoms, minima=[minimum]), start, 0.05)
    return monitor.evaluate_step(Checkpoint(start, 3), energy, max_force)


def test_run_near_symmetry_image_of_known_minimum_is_stopped(build_adsorbed_slab):
    atoms = build_adsorbed_slab()
    atoms.positions[-1] += atoms.cell[0] / 2 + 3 * atoms.cell[1] + (0.1, 0, 0.1)
    result = evaluate_first_step(atoms, make_minimum(build_adsorbed_slab()))
    assert (result.state, result.total_energy, result.facts) == ("stopped", None, {"minimum": "other"})


def test_run_on_another_site_continues(build_adsorbed_slab):
    assert evaluate_first_step(build_adsorbed_slab(site="hcp"), make_minimum(build_adsorbed_slab())) is None


def test_only_sites_adjacent_to_dopant_are_equivalent(build_adsorbed_slab):
    atoms = build_adsorbed_slab()
    atoms.symbols[8] = "Ni"
    stopped_count = 0
    for offset in [(0, 0), (0, 0.5), (0.5, 0), (0.5, 0.5)]:
        translated = atoms.copy()
        translated.positions[-1] += offset @ atoms.cell[:2]
        stopped_count += evaluate_first_step(translated, make_minimum(atoms)) is not None
    assert stopped_count == 3


@pytest.mark.parametrize(
    ("energy", "max_force"),
    [
        pytest.param(-5.02, 0.2, id="lower energy"),
        pytest.param(-4.8, 0.2, id="much higher energy"),
        pytest.param(-4.95, 0.8, id="large force"),
        pytest.param(-4.95, 0.04, id="converged"),
    ],
)
def test_run_outside_energy_or_force_range_continues(build_adsorbed_slab, energy, max_force):
    atoms = build_adsorbed_slab()
    assert evaluate_first_step(atoms, make_minimum(atoms), energy, max_force) is None


@pytest.mark.parametrize(
    ("excess_energy", "energy_step", "force_ratio", "expected_stop_step"),
    [(1.5, 0.005, 0.9, 15), (0.9, 0.005, 0.9, None), (2.0, 0.03, 0.9, None), (1.5, 0.005, 1.05, None)],
)
def test_only_long_plateau_above_ceiling_is_stopped(
    build_adsorbed_slab, excess_energy, energy_step, force_ratio, expected_stop_step
):
    atoms = build_adsorbed_slab(site="ontop", height=1.8)
    job = Job("adsorbed", "O", atoms, minima=[make_minimum(build_adsorbed_slab())], ceiling=-4.0)
    monitor = EarlyStopMonitor(job, atoms, 0.01)
    results = (
        monitor.evaluate_step(
            Checkpoint(atoms, step), excess_energy - 5 - energy_step * step, 0.2 * force_ratio**step
        )
        for step in range(1, 17)
    )
    result = next(filter(None, results), None)
    assert (result and result.force_calls) == expected_stop_step
    if result:
        assert result.total_energy is None
        assert "eV above other" in result.reason


@pytest.mark.slow
def test_subprocess_is_aborted_near_known_minimum(build_adsorbed_slab, make_vasp, tmp_path_factory):
    job = Job("adsorbed", "O", build_adsorbed_slab(height=1.6))
    converged = make_vasp(fmax=0.002).run(job, tmp_path_factory.mktemp("job"))
    job = replace(job, minima=[make_minimum(converged.atoms, converged.total_energy)])
    stopped = make_vasp(fmax=0.002, SECONDS=0.3).run(job, tmp_path_factory.mktemp("job"))
    assert (stopped.state, stopped.total_energy, stopped.facts["minimum"]) == ("stopped", None, "other")
    assert stopped.force_calls < converged.force_calls
    assert np.abs(stopped.atoms.positions - converged.atoms.positions).max() < 0.2


@pytest.mark.slow
@pytest.mark.parametrize("code", ["gpaw", "espresso"])
def test_real_code_is_aborted_near_known_minimum(code, request, build_adsorbed_slab, tmp_path_factory):
    options = {"parameters": {"mode": {"name": "pw", "ecut": 150}, "kpts": [1, 1, 1]}}
    if code == "espresso":
        installation = request.getfixturevalue("programs") / "qe"
        options = {
            "parameters": {"ecutwfc": 12, "ecutrho": 60, "kpts": [1, 1, 1]},
            "command": str(installation / "bin/pw.x"),
            "pseudopotentials": installation / "share/sssp/efficiency",
        }
    atoms = build_adsorbed_slab("H", "ontop", 1.8, "Al", (1, 1, 1), vacuum=3)
    atoms.set_constraint(FixAtoms([0]))

    def run_job(fmax, minima=()):
        simulator = make_simulator(SimulatorConfig(code=code, fmax=fmax, dipole=False, **options))
        return simulator.run(Job("adsorbed", "H", atoms, minima=minima), tmp_path_factory.mktemp("job"))

    converged = run_job(0.05)
    stopped = run_job(1e-4, minima=[make_minimum(converged.atoms, converged.total_energy)])
    assert (converged.state, stopped.state, stopped.total_energy) == ("done", "stopped", None)
