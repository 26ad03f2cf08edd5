import math
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from ase.build import add_adsorbate, bulk, fcc111
from ase.calculators.emt import EMT
from ase.constraints import FixAtoms, FixBondLength, FixedLine, Hookean
from ase.io import read

from catsieve.core.jobs import Job, OutOfTime
from catsieve.potentials.config import PotentialConfig
from catsieve.potentials.sources import resolve_potential
from catsieve.simulators.config import SimulatorConfig
from catsieve.simulators.relaxation import estimate_relaxation, relax_with_calculator
from catsieve.simulators.start_geometries import find_first_positions
from catsieve.structures.molecules import build_molecule

CONFIG = SimulatorConfig(code="ase", calculator="ase.calculators.emt.EMT", fmax=0.02)


class CountingEmt(EMT):
    """Records `energy_tolerance` at each call, and raises KeyboardInterrupt after `max_call_count` calls."""

    energy_tolerance = None

    def __init__(self, max_call_count=math.inf):
        super().__init__()
        self.max_call_count = max_call_count
        self.energy_tolerances = []

    def calculate(self, *args):
        if len(self.energy_tolerances) >= self.max_call_count:
            raise KeyboardInterrupt
        self.energy_tolerances.append(self.energy_tolerance)
        super().calculate(*args)


def make_potential(**parameters):
    config = PotentialConfig(model="distorted_emt:DistortedEmt", parameters=parameters)
    return resolve_potential(config, Path(__file__).parent, is_dft=False).to_record()


def make_job(**parameters):
    """Return an off-center Au adatom on Pt(111), with a potential that has `parameters` and a head start."""
    atoms = fcc111("Pt", (2, 2, 2), vacuum=6)
    atoms.set_constraint(FixAtoms(range(4)))
    atoms.positions[4:, 2] -= 0.05
    add_adsorbate(atoms, "Au", 2.5, "fcc", offset=(0.1, 0.05))
    atoms.set_tags([0] * 8 + [2])
    potential = make_potential(**({"length_scale": 1.02, "energy_scale": 0.9} | parameters))
    return Job("adsorbed", "Au", atoms, head_start=np.zeros((9, 3)), potential=potential)


def remove_hints(job):
    return Job(job.role, job.name, job.atoms)


@pytest.fixture
def relax(tmp_path_factory):
    def relax(job, calculator=None, directory=None, deadline=None):
        directory = directory or tmp_path_factory.mktemp("attempt")
        return relax_with_calculator(job, calculator or EMT(), CONFIG, directory, deadline)

    return relax


def get_path(result):
    return np.array([step.positions for step in result.steps])


def test_potential_saves_force_calls_and_reaches_same_minimum(relax):
    job = make_job()
    result = relax(job)
    expected = relax(remove_hints(job))
    assert result.total_energy == pytest.approx(expected.total_energy, abs=0.002)
    assert result.force_calls <= expected.force_calls - 2


def test_steps_and_trajectory_hold_unconstrained_forces_of_every_call(relax, tmp_path):
    result = relax(make_job(), directory=tmp_path)
    assert len(result.steps) == len(read(tmp_path / "relax.traj", ":")) == result.force_calls
    atoms = result.atoms.copy()
    atoms.calc = EMT()
    for step in result.steps:
        atoms.positions = step.positions
        assert step.energy == pytest.approx(atoms.get_potential_energy())
        assert step.forces == pytest.approx(atoms.get_forces(apply_constraint=False))


def test_single_call_pauses_with_estimate_of_relaxed_energy(relax):
    job = make_job()
    calculator = CountingEmt()
    paused = relax(replace(job, max_force_calls=1), calculator)
    done = relax(job)
    assert (paused.state, paused.total_energy, paused.force_calls) == ("paused", None, 1)
    assert calculator.energy_tolerances == [0.005]
    error = abs(paused.estimated_energy - done.total_energy)
    assert error < min(paused.estimate_sigma, (paused.steps[0].energy - done.total_energy) / 3)
    assert paused.atoms.positions == pytest.approx(done.steps[1].positions)
    assert estimate_relaxation(job, CONFIG, paused.steps).estimated_energy == pytest.approx(
        paused.estimated_energy
    )


@pytest.mark.parametrize("has_potential", [True, False])
def test_interrupted_relaxation_repeats_no_call_and_takes_same_path(relax, tmp_path, has_potential):
    job = make_job() if has_potential else remove_hints(make_job())
    expected = relax(job)
    paused = relax(replace(job, max_force_calls=1), directory=tmp_path)
    assert get_path(relax(replace(job, steps=paused.steps))) == pytest.approx(get_path(expected), abs=1e-6)

    with pytest.raises(KeyboardInterrupt):
        relax(job, CountingEmt(max_call_count=1), tmp_path)
    resumed = relax(job, CountingEmt(max_call_count=expected.force_calls - 2), tmp_path)
    assert get_path(resumed) == pytest.approx(get_path(expected), abs=1e-6)
    assert relax(job, CountingEmt(max_call_count=0), tmp_path).total_energy == resumed.total_energy


def test_deadline_leaves_checkpoint_after_one_call(relax, tmp_path):
    job = remove_hints(make_job())
    with pytest.raises(OutOfTime):
        relax(job, directory=tmp_path, deadline=time.time())
    calculator = CountingEmt()
    assert relax(job, calculator, tmp_path).force_calls == len(calculator.energy_tolerances) + 1


@pytest.mark.parametrize(
    "parameters",
    [{"noise": 0.5}, {"noise": math.nan}, {"error": "no GPU"}, {"energy_scale": -1}, {"energy_scale": 10}],
    ids=str,
)
def test_useless_potential_costs_at_most_one_call(relax, parameters):
    job = make_job(**parameters)
    result = relax(job)
    expected = relax(remove_hints(job))
    assert result.total_energy == pytest.approx(expected.total_energy, abs=0.002)
    assert result.force_calls <= expected.force_calls + 1


def test_rejected_first_call_returns_to_start(relax):
    job = make_job(length_scale=0.8)
    paused = relax(replace(job, max_force_calls=1))
    assert np.array_equal(paused.atoms.positions, job.atoms.positions)
    assert paused.estimate_sigma > 1
    assert get_path(relax(job))[1:] == pytest.approx(get_path(relax(remove_hints(job))), abs=1e-6)


def test_head_start_that_unbinds_adsorbate_is_ignored():
    job = make_job(lift=5.0)
    job.head_start[-1, 2] = 2.0
    assert np.array_equal(find_first_positions(job, job.atoms), job.atoms.positions)


def test_prerelaxation_cancels_error_of_potential_on_clean_slab(relax):
    job = make_job()
    slab = relax(Job("slab", "Pt", job.atoms[:8])).atoms
    job.atoms.positions[:8] = slab.positions
    expected = relax(remove_hints(job)).atoms.positions
    slab_error = abs(
        find_first_positions(Job("slab", "Pt", slab, potential=job.potential), slab) - slab.positions
    )
    assert abs(find_first_positions(job, job.atoms) - expected)[:8].max() < slab_error.max() / 3


@pytest.mark.parametrize(
    "constraint",
    [FixedLine(8, (0, 1, 3)), FixBondLength(5, 8), Hookean(8, (0, 0, 1, -10.0), k=3.0)],
    ids=type,
)
def test_head_start_and_corrected_steps_obey_constraint(relax, constraint):
    job = make_job()
    job.atoms.constraints.append(constraint)
    job.head_start[-1] = (0.1, -0.1, -0.1)
    result = relax(job)
    assert result.total_energy == pytest.approx(relax(remove_hints(job)).total_energy, abs=0.002)
    for step in result.steps:
        atoms = job.atoms.copy()
        atoms.set_positions(step.positions)
        assert atoms.positions == pytest.approx(step.positions, abs=1e-6)


def test_gas_starts_from_own_geometry_with_wrong_potential(relax):
    job = Job("gas", "H2O", build_molecule("H2O"), potential=make_potential(length_scale=1.5))
    result = relax(job)
    expected = relax(remove_hints(job))
    assert np.array_equal(result.steps[0].positions, expected.steps[0].positions)
    assert result.total_energy == pytest.approx(expected.total_energy, abs=0.002)


def test_crystal_does_not_pause(relax):
    result = relax(Job("bulk", "Cu", bulk("Cu", a=3.7), potential=make_potential(), max_force_calls=1))
    assert (result.state, result.steps) == ("done", ())


def test_rough_step_never_ends_relaxation(relax, tmp_path):
    class RoughEmt(EMT):
        is_rough = True

    job = make_job()
    failed = relax(job, RoughEmt(), tmp_path)
    assert (failed.state, failed.total_energy) == ("failed", None)
    resumed = relax(job, directory=tmp_path)
    assert (resumed.state, resumed.force_calls) == ("done", failed.force_calls + 1)
    assert [step.is_rough for step in resumed.steps] == [True] * failed.force_calls + [False]
