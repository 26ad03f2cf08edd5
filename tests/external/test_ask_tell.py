"""`Campaign.ask` and `Campaign.tell`."""

import numpy as np
import pytest

from catsieve import Campaign, InputError


@pytest.fixture
def asked(make_campaign):
    """A campaign and its issued jobs: the gas, the clean slabs, and two candidates."""
    campaign, _ = make_campaign()
    return campaign, campaign.ask(2)


def test_ask_gives_references_before_candidates(asked):
    _, jobs = asked
    assert [job.role for job in (jobs[0], *jobs[-2:])] == ["gas", "adsorbed", "adsorbed"]


def test_ask_does_not_repeat_a_job(asked):
    campaign, jobs = asked
    assert not {job.name for job in campaign.ask(1)} & {job.name for job in jobs}


def test_unconverged_atoms_and_told_failure_are_failed(asked, relax_atoms):
    campaign, (*_, first, second) = asked
    campaign.tell(first, relax_atoms(first.atoms, steps=0))
    campaign.tell(second, failed="node failure")
    assert campaign.status()["states"]["failed"] == 2


def test_tell_rejects_other_settings(asked, relax_atoms):
    campaign, (gas, *_) = asked
    with pytest.raises(InputError, match="asap_cutoff"):
        campaign.tell(gas, relax_atoms(gas.atoms, asap_cutoff=True))


def test_tell_rejects_atoms_of_other_job(asked, relax_atoms):
    campaign, (gas, *_, candidate) = asked
    with pytest.raises(InputError, match="not that job's"):
        campaign.tell(candidate, relax_atoms(gas.atoms))


def test_tell_rejects_outdated_calculator_results(asked, relax_atoms):
    campaign, (gas, *_) = asked
    atoms = relax_atoms(gas.atoms)
    atoms.rattle(0.1)
    with pytest.raises(InputError, match="no results for this geometry"):
        campaign.tell(gas, atoms)


def test_converged_atoms_replace_a_failure_and_are_never_replaced(asked, relax_atoms, transform_randomly):
    campaign, (gas, *slabs, candidate, _) = asked
    campaign.tell(candidate, relax_atoms(candidate.atoms, steps=0))
    rng = np.random.default_rng(0)
    energies = {}
    for job in (gas, *slabs, candidate):
        atoms = relax_atoms(job.atoms if job is gas else transform_randomly(job.atoms, rng))
        energies[job.name] = atoms.get_potential_energy()
        campaign.tell(job, atoms)
    campaign.tell(candidate, energy=0.0)

    (row,) = campaign.query(state="done").itertuples()
    surface = next(name for name in energies if row.group == f"{name}_O")
    assert row.energy == pytest.approx(energies[candidate.name] - energies[surface] - energies["O2"] / 2)


def test_desorbed_atoms_replace_a_failure_as_anomalous(asked, relax_atoms):
    campaign, (*_, candidate) = asked
    campaign.tell(candidate, failed="node failure")
    desorbed = candidate.atoms.copy()
    desorbed.positions[-1, 2] += 5
    campaign.tell(candidate, relax_atoms(desorbed))
    assert campaign.status()["states"]["anomalous"] == 1


def test_unchecked_energies_are_ranked_and_exclude_a_later_simulator(make_campaign):
    campaign, _ = make_campaign("")
    for job in campaign.ask(1):
        campaign.tell(job, energy={"gas": -10.0, "slab": -100.0, "adsorbed": -107.0}[job.role])
    assert campaign.query(state="done")["energy"].tolist() == [-2.0]
    campaign_with_simulator, _ = make_campaign()
    with pytest.raises(InputError, match="cannot be compared"):
        campaign_with_simulator.ask(1)


def test_replay_is_told_adsorption_energies(write_replay, tmp_path):
    campaign = Campaign(write_replay(tmp_path))
    (job,) = campaign.ask(1)
    campaign.tell(job, energy=-1.5)
    assert campaign.query(state="done")["energy"].tolist() == [-1.5]
