"""Pausing and continuing a code that runs its own optimizer, on the VASP stand-in."""

import io
from dataclasses import replace

import numpy as np
import pytest
from ase.calculators.emt import EMT
from ase.io.vasp import read_vasp

from catsieve.core.jobs import Job, Step
from catsieve.simulators.outputs.planned_settings import get_planned_settings


@pytest.fixture
def job(build_adsorbed_slab):
    """A job whose atoms VASP sorts, shifts along z and wraps into the cell."""
    atoms = build_adsorbed_slab(height=1.6, size=(1, 1, 3))
    atoms.symbols[1] = "Ni"
    atoms.positions[:, 0] -= 3
    return Job("adsorbed", "O", atoms)


def calculate_step(job, positions):
    atoms = job.atoms.copy()
    atoms.positions = positions
    atoms.calc = EMT()
    return Step(positions, atoms.get_potential_energy(), atoms.get_forces(apply_constraint=False))


def test_single_call_is_continued_from_its_estimate_and_wavecar(
    make_vasp, job, emt_record, attempt_directory
):
    simulator = make_vasp()
    job = replace(job, potential=emt_record)
    paused = simulator.run(replace(job, max_force_calls=1), attempt_directory)
    assert (paused.state, paused.total_energy, paused.force_calls) == ("paused", None, 1)
    assert paused.steps[0].positions == pytest.approx(job.atoms.positions, abs=1e-6)

    result = simulator.run(replace(job, steps=paused.steps), attempt_directory)
    assert (result.state, result.force_calls) == ("done", len(result.steps))
    assert result.steps[1].positions == pytest.approx(paused.atoms.positions, abs=1e-3)
    assert result.total_energy == pytest.approx(paused.estimated_energy, abs=0.05)
    for step in result.steps:
        expected = calculate_step(job, step.positions)
        assert step.energy == pytest.approx(expected.energy, abs=1e-5)
        assert step.forces == pytest.approx(expected.forces, abs=1e-5)
    assert "found WAVECAR" in (attempt_directory / "vasp.out").read_text()
    assert not list(attempt_directory.rglob("WAVECAR"))


def test_unconverged_single_call_is_repeated(make_vasp, job, attempt_directory):
    result = make_vasp(FAULT="scf", UNTIL="NELM = 300").run(
        replace(job, max_force_calls=1), attempt_directory
    )
    assert (result.state, result.force_calls, len(result.steps)) == ("paused", 2, 1)
    assert result.steps[0].energy == pytest.approx(calculate_step(job, job.atoms.positions).energy, abs=1e-5)


@pytest.mark.parametrize(
    ("options", "expected_value"),
    [({}, ".TRUE."), ({"restart_storage": 0}, ".FALSE."), ({"parameters": {"LWAVE": False}}, ".FALSE.")],
)
def test_single_call_input_has_the_campaign_settings(make_vasp, job, options, expected_value):
    simulator = make_vasp(**options)
    single_call = replace(job, max_force_calls=1)
    assert {"NSW = 1", f"LWAVE = {expected_value}"} < set(simulator.inputs(single_call)["INCAR"].splitlines())
    assert get_planned_settings(simulator, single_call) == get_planned_settings(simulator, job)


def test_inputs_start_at_the_head_start_and_then_at_the_estimate(make_vasp, job, emt_record):
    def read_adsorbate_height(job):
        heights = read_vasp(io.StringIO(make_vasp().inputs(job)["POSCAR"])).positions[:, 2]
        return heights[-1] - heights[0]

    head_start = np.zeros((len(job.atoms), 3))
    head_start[-1, 2] = 0.1
    height = read_adsorbate_height(job)
    assert read_adsorbate_height(replace(job, head_start=head_start)) == pytest.approx(height + 0.1)
    steps = [calculate_step(job, job.atoms.positions)]
    assert read_adsorbate_height(replace(job, steps=steps, potential=emt_record)) < height - 0.05
