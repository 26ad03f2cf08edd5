"""Single points and continuations, through `suggest` and `add`, and through `ask` and `tell`."""

import runpy
import subprocess
from contextlib import chdir, suppress
from pathlib import Path

import numpy as np
import pytest
from ase.calculators.emt import EMT
from ase.io import read

from catsieve import InputError
from catsieve.storage.steps import read_steps
from catsieve.storage.store import open_snapshot
from tests.external.conftest import EMT_SECTION, FAKE_VASP, screen_every_pick


def use_one_small_surface(text):
    text = text.replace("[candidates]", "[candidates]\nrelax_bulk = false").replace('["Ag", "Pt"]', "[]")
    return text.replace("layers = 3\nfixed_layers = 2", "layers = 2\nfixed_layers = 1")


def run_fake_vasp(directories):
    for directory in directories:
        with chdir(directory), suppress(SystemExit):
            runpy.run_path(str(FAKE_VASP), run_name="__main__")


def calculate_single_point(atoms):
    atoms = atoms.copy()
    atoms.calc = EMT()
    atoms.get_forces()
    return atoms


def read_files(directory):
    return {path: path.read_bytes() for path in Path(directory).rglob("*") if path.is_file()}


@pytest.fixture
def screening_section(potential_section, monkeypatch):
    screen_every_pick(monkeypatch)
    return potential_section


@pytest.fixture
def asked(make_campaign, screening_section, relax_atoms):
    """A campaign whose gas is done, with the single points of a clean slab and a candidate."""
    campaign, _ = make_campaign(EMT_SECTION + screening_section, use_one_small_surface)
    gas, slab, candidate = campaign.ask(1, first_calls=True)
    campaign.tell(gas, relax_atoms(gas.atoms))
    return campaign, slab, candidate


def test_vasp_single_point_gives_an_estimate_and_its_continuation_the_energy(
    make_campaign, vasp_section, screening_section, tmp_path
):
    campaign, _ = make_campaign(vasp_section + screening_section, use_one_small_surface)
    batch = tmp_path / "Bob's $batch"
    first = campaign.suggest(1, batch)
    assert first["task"].tolist() == ["single point", "single point", "relaxation"]
    run_fake_vasp(first["folder"])
    for _ in range(2):
        added = campaign.add(batch)
        assert added["taken_as"].tolist() == ["estimate", "result", "estimate"], added["reason"].tolist()
        assert added["total_energy"].count() == 1
    (estimated,) = campaign.query(state="estimated").itertuples()
    assert np.isnan(estimated.energy)
    assert estimated.force_calls == 1

    first_directory = Path(first["folder"][0])
    (first_directory / "WAVECAR").write_text("wavefunctions")
    first_files = read_files(first_directory)
    campaign.pin(estimated.name)
    second = campaign.suggest(1, batch)
    assert second["task"].tolist() == ["continuation"] * 2
    assert campaign.add(batch)["taken_as"].tolist().count("refused") == 2
    assert campaign.suggest(1, batch).equals(second)
    subprocess.run([Path(second["folder"][0]) / "job.sh"], check=True)
    assert (Path(second["folder"][0]) / "WAVECAR").exists()
    run_fake_vasp(second["folder"][1:])
    campaign.add(batch)

    (done,) = campaign.query(state="done").itertuples()
    assert done.energy == pytest.approx(estimated.estimated_energy, abs=0.15)
    assert done.force_calls > 1
    assert read_files(first_directory) == first_files
    status = campaign.status()
    assert status["calculations"] == 3
    frames = read(campaign.export(tmp_path / "steps.extxyz", trajectories=True), ":")
    assert len(frames) == status["force_calls"]


def test_relaxed_single_point_is_a_result_and_a_misplaced_one_is_not(
    make_campaign, vasp_section, screening_section
):
    campaign, _ = make_campaign(vasp_section + screening_section, use_one_small_surface)
    directories = list(map(Path, campaign.suggest(1)["folder"]))
    adsorbed, slab, _ = directories
    incar = adsorbed / "INCAR"
    incar.write_text(incar.read_text().replace("NSW = 1\n", "NSW = 99\n"))
    atoms = read(slab / "POSCAR")
    atoms.positions[-1, 2] += 0.1
    atoms.write(slab / "POSCAR")
    run_fake_vasp(directories)

    added = campaign.add(directories)
    assert added["taken_as"].tolist() == ["result", "kept", "result"]
    assert "not at the geometry that was issued" in added["reason"][1]
    assert campaign.status()["states"]["done"] == 0


@pytest.mark.parametrize("seed", range(2))
def test_told_single_point_is_stored_in_the_frame_of_its_job(asked, transform_randomly, seed):
    campaign, _, job = asked
    campaign.tell(job, calculate_single_point(transform_randomly(job.atoms, np.random.default_rng(seed))))
    with open_snapshot(campaign.directory) as store:
        (step,) = read_steps(store, job.key)
    expected_forces = calculate_single_point(job.atoms).get_forces(apply_constraint=False)
    np.testing.assert_allclose(step.positions, job.atoms.positions, atol=5e-3)
    np.testing.assert_allclose(step.forces, expected_forces, atol=2e-2)


def test_single_point_never_passes_as_a_relaxed_energy(asked, relax_atoms):
    campaign, _, job = asked
    with pytest.raises(InputError, match="is a single point"):
        campaign.tell(job, energy=1.0)
    with pytest.raises(InputError, match="needs the forces"):
        campaign.tell(job, job.atoms, energy=1.0)
    unconverged = job.atoms.copy()
    unconverged.positions[-1, 2] += 0.3
    campaign.tell(job, calculate_single_point(unconverged))
    assert campaign.status()["states"]["failed"] == 1


def test_candidate_is_estimated_until_its_paused_slab_is_relaxed(asked, relax_atoms):
    campaign, slab, candidate = asked
    campaign.tell(slab, calculate_single_point(slab.atoms))
    campaign.tell(candidate, relax_atoms(candidate.atoms))
    assert "its clean slab is paused" in campaign.explain(candidate.name)["explanation"]

    campaign.pin(candidate.name)
    (continuation,) = [job for job in campaign.ask(1) if job.steps]
    assert continuation.key == slab.key
    assert continuation.max_force_calls is None
    campaign.tell(continuation, relax_atoms(continuation.atoms))
    assert campaign.query(state="done")["name"].tolist() == [candidate.name]


def test_ask_gives_only_relaxations_by_default(make_campaign, potential_section, relax_atoms):
    campaign, pool = make_campaign(potential_section, use_one_small_surface)
    jobs = campaign.ask(len(pool))
    assert not any(job.max_force_calls for job in jobs)
    for job in jobs:
        campaign.tell(job, relax_atoms(job.atoms))
    assert set(campaign.query(state="done")["name"]) == {job.name for job in jobs if job.role == "adsorbed"}
