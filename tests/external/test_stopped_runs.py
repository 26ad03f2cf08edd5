"""How the commands treat a job that was stopped early."""

import numpy as np
import pytest
from ase.io import read

from catsieve.campaigns.opening import open_for_writing
from catsieve.campaigns.report.progress import build_progress_section
from catsieve.campaigns.report.report_data import open_report_data
from catsieve.core.jobs import Result

REASON = "its energy plateaued 1.2 eV above the best of its group"


def store_result(campaign, job, result):
    with open_for_writing(campaign.directory) as (store, _):
        store.add_result(job.key, result)


@pytest.fixture
def stopped_campaign(make_campaign, relax_atoms):
    """A campaign with one candidate stopped and one failed, and their jobs."""
    campaign, _ = make_campaign()
    *references, job, failed = campaign.ask(2)
    for reference in references:
        campaign.tell(reference, relax_atoms(reference.atoms))
    store_result(campaign, job, Result("stopped", atoms=relax_atoms(job.atoms, steps=2), reason=REASON))
    campaign.tell(failed, failed="node failure")
    return campaign, job, failed


def test_explanation_shows_no_energy_and_how_to_retry(stopped_campaign):
    campaign, job, _ = stopped_campaign
    explanation = campaign.explain(job.name)
    assert (explanation["state"], explanation["energy"], explanation["arithmetic"]) == ("stopped", None, None)
    assert (explanation["jobs"][0]["state"], explanation["jobs"][0]["total_energy"]) == ("stopped", None)
    assert REASON in explanation["explanation"] and "campaign retry" in explanation["explanation"]


def test_export_has_the_start_geometry_and_no_energy(stopped_campaign, tmp_path):
    campaign, job, _ = stopped_campaign
    (frame,) = read(campaign.export(tmp_path / "stopped.extxyz", state="stopped"), ":")
    assert frame.info["geometry"] == "start"
    assert frame.calc is None and "adsorption_energy" not in frame.info
    assert np.allclose(frame.positions, job.atoms.positions)


def test_report_lists_stopped_job_apart_from_failures(stopped_campaign):
    campaign, job, _ = stopped_campaign
    with open_report_data(campaign.config) as report_data:
        blocks = {block.title: block for block in build_progress_section(report_data).blocks if block}
    assert blocks["Stopped early"].rows == [[f"adsorbed {job.name}", REASON]]
    assert blocks["Failures and anomalies"].caption.startswith("1 job ")


def test_stopped_job_is_retried_only_by_name(stopped_campaign):
    campaign, job, failed = stopped_campaign
    assert campaign.retry() == [f"adsorbed {failed.name}"]
    assert campaign.status()["states"]["stopped"] == 1
    assert campaign.retry(job.name) == [f"adsorbed {job.name}"]
    assert {(issued.name, issued.retry) for issued in campaign.ask(2)} == {(job.name, 1), (failed.name, 1)}


def test_only_a_converged_import_finishes_a_stopped_job(stopped_campaign, relax_atoms, tmp_path):
    campaign, job, _ = stopped_campaign
    relax_atoms(job.atoms, tmp_path / "unconverged.traj", steps=2)
    assert list(campaign.add(tmp_path / "unconverged.traj")["taken_as"]) == ["refused"]
    assert campaign.status()["states"]["stopped"] == 1

    end = relax_atoms(job.atoms, tmp_path / "converged.traj")
    assert list(campaign.add(tmp_path / "converged.traj")["taken_as"]) == ["result"]
    (row,) = campaign.query(state="done").itertuples()
    assert row.name == job.name and not isinstance(row.reason, str)
    assert campaign.structures(job.name)[0].get_potential_energy() == pytest.approx(
        end.get_potential_energy()
    )


def test_candidates_of_an_anomalous_clean_slab_are_exported_at_their_start(make_campaign):
    campaign, _ = make_campaign()
    slab = next(job for job in campaign.ask(1) if job.role == "slab")
    store_result(
        campaign, slab, Result("anomalous", -1.0, slab.atoms, "disintegrated: atoms left the clean slab")
    )
    frames = campaign.structures(campaign.query(state="anomalous"))
    assert len(frames) > 1
    assert {frame.info["geometry"] for frame in frames} == {"start"}
