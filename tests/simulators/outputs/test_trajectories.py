"""The energy and forces of each ionic step, from every parser."""

import numpy as np
import pytest
from ase import Atoms
from ase.calculators.emt import EMT
from ase.constraints import FixAtoms
from ase.io import read
from ase.optimize import BFGS
from ase.units import Bohr, Ry

from catsieve.core.jobs import Step
from catsieve.simulators.outputs import find_runs
from catsieve.simulators.outputs.parsed_output import unwrap_steps


def get_heights(run):
    return [step.positions[2, 2] for step in run.trajectory]


def test_outcar_omits_a_step_whose_scf_failed(parse_text, make_outcar):
    run = parse_text(make_outcar(cycles=(5, 6, 4), change=0.1))
    assert get_heights(run) == pytest.approx([7.5, 7.7])
    assert [step.energy for step in run.trajectory] == pytest.approx([-11.4, -11.6])
    assert run.trajectory[0].forces[0] == pytest.approx([0, 0, 0.02])


def test_vasprun_has_forces_on_fixed_atoms(parse_text, make_vasprun):
    run = parse_text(make_vasprun())
    assert get_heights(run) == pytest.approx([7.5, 7.6])
    assert (run.trajectory[-1].energy, run.trajectory[-1].forces[0, 2]) == (run.total_energy, 3)
    assert not parse_text(make_vasprun(iteration_count=6)).trajectory


def test_espresso_pairs_forces_with_the_preceding_geometry(parse_text, make_pw_output):
    run = parse_text(make_pw_output("scf", "step", "loose scf", "step", "scf", "relaxed", "done"))
    assert get_heights(run) == pytest.approx([7.5, 8], abs=1e-4)
    assert run.trajectory[0].energy == pytest.approx(-1.97 * Ry)
    assert run.trajectory[0].forces[0, 2] == pytest.approx(0.5 * Ry / Bohr)
    assert not parse_text(make_pw_output("scf", "relaxed", "final scf", "done")).trajectory


def test_espresso_in_driver_mode_has_no_energy(parse_text, make_pw_output):
    text = make_pw_output("scf", "scf", "done").replace(" nstep = 9", " @ DRIVER MODE: Received positions")
    assert (parse_text(text).cause, parse_text(text).trajectory) == ("unsuitable", [])


def test_truncated_output_has_only_complete_steps(parse_text, make_outcar, make_vasprun, make_pw_output):
    generator = np.random.default_rng(0)
    for text in (make_outcar(), make_vasprun(), make_pw_output("scf", "step", "scf", "relaxed", "done")):
        expected_steps = parse_text(text).trajectory
        for length in generator.integers(len(text) // 2, len(text), 60):
            for step, expected in zip(parse_text(text[:length]).trajectory, expected_steps, strict=False):
                assert step.energy == expected.energy
                assert np.array_equal([step.positions, step.forces], [expected.positions, expected.forces])


def test_ase_trajectory_has_every_step(tmp_path):
    atoms = Atoms("Cu2", [(0, 0, 0), (0, 0, 2.6)], constraint=FixAtoms([0]), calculator=EMT())
    with BFGS(atoms, logfile=None, trajectory=str(tmp_path / "run.traj")) as optimizer:
        optimizer.run(0.05)
    (run,) = find_runs(tmp_path / "run.traj")
    frames = read(tmp_path / "run.traj", ":")
    assert [step.energy for step in run.trajectory] == [frame.get_potential_energy() for frame in frames]
    assert run.trajectory[0].forces[0] == pytest.approx(frames[0].get_forces(apply_constraint=False)[0])


def test_unwrapping_restores_a_random_walk():
    generator = np.random.default_rng(0)
    cell = 3 * np.eye(3) + generator.uniform(-1, 1, (3, 3))
    walk = generator.normal(0, 0.1, (50, 4, 3)).cumsum(axis=0)
    wrapped = (walk @ np.linalg.inv(cell) % 1) @ cell
    steps = unwrap_steps([Step(positions, 0.0, positions) for positions in wrapped], cell)
    assert np.array([step.positions for step in steps]) == pytest.approx(walk + wrapped[0] - walk[0])
