"""What queries, `explain`, exports and the report show of a potential and of paused jobs."""

import json

import numpy as np
import pandas as pd
import pytest
from ase.build import add_adsorbate, bulk, fcc100
from ase.calculators.emt import EMT
from ase.constraints import FixAtoms
from ase.db import connect
from ase.io import read, write
from ase.optimize import BFGS

from catsieve import Campaign, InputError
from catsieve.campaigns import running
from catsieve.campaigns.report.methods import build_methods_section
from catsieve.campaigns.report.potential import build_potential_section
from catsieve.campaigns.report.report_data import open_report_data
from catsieve.campaigns.report.summary import build_summary_section
from catsieve.loop.background import InProcessBackgroundExecutor
from catsieve.loop.executors.interface import ManualExecutor
from tests.external.conftest import SHORT_EMT_MODULE, screen_every_pick

CONFIG = """
[potential]
model = "short_emt:ShortEMT"
[references]
O = "O2"
[objective]
goal = "lowest"
[candidates]
"""
DOPED_KEYS = """
bulk = "Cu.traj"
miller = ["100"]
dopants = ["Pt"]
adsorbates = ["O"]
layers = 2
fixed_layers = 1
repeat = [2, 2]
relax_bulk = true
"""
FILE_KEYS = 'source = "file"\npath = "pool.extxyz"'


def create_campaign(directory, candidate_keys):
    bulk("Cu", a=3.59).write(directory / "Cu.traj")
    frames = []
    for metal in ("Cu", "Ni"):
        for site, offset in [("hollow", 0.0), ("hollow", 0.15), ("bridge", 0.0)]:
            atoms = fcc100(metal, (2, 2, 2), vacuum=6)
            atoms.set_constraint(FixAtoms(range(4)))
            add_adsorbate(atoms, "O", 1.2, site, offset=(offset, 0))
            atoms.set_tags([0] * 8 + [2])
            atoms.info = {"name": f"{metal}-{site}-{offset}", "group": metal}
            frames.append(atoms)
    write(directory / "pool.extxyz", frames)
    (directory / "short_emt.py").write_text(SHORT_EMT_MODULE)
    (directory / "config.toml").write_text(CONFIG + candidate_keys)
    return Campaign(directory / "config.toml")


def run_jobs(campaign, jobs):
    for job in jobs:
        atoms = job.atoms.copy()
        atoms.calc = EMT()
        BFGS(atoms, logfile=None).run(fmax=0.03, steps=0 if job.max_force_calls else 200)
        campaign.tell(job, atoms)


@pytest.fixture(scope="module")
def campaign(tmp_path_factory):
    """A campaign with one candidate that was paused and then relaxed, and one that is still paused."""
    campaign = create_campaign(tmp_path_factory.mktemp("potential"), FILE_KEYS)
    with pytest.MonkeyPatch.context() as patch:
        screen_every_pick(patch)
        run_jobs(campaign, campaign.ask(2, first_calls=True))
    campaign.pin(campaign.query(state="estimated")["name"][0])
    run_jobs(campaign, campaign.ask(1))
    return campaign


@pytest.fixture(scope="module")
def candidates(campaign):
    return campaign.query(by="candidate").set_index("name", drop=False)


def test_only_a_converged_candidate_has_an_energy(candidates):
    assert candidates["potential_energy"].notna().all()
    assert candidates["energy"].notna().equals(candidates["state"] == "done")
    assert candidates["estimated_energy"].notna().equals(candidates["state"] == "estimated")
    assert candidates["estimated_sigma"].gt(0).equals(candidates["state"] == "estimated")
    assert candidates["force_calls"].count() == 2


def test_merged_candidates_name_an_earlier_start_with_their_energy(candidates):
    merged = candidates.dropna(subset="merged_with")
    first = candidates.loc[merged["merged_with"]]
    assert len(merged)
    assert first["merged_with"].isna().all()
    np.testing.assert_allclose(first["potential_energy"], merged["potential_energy"], atol=0.05)


def test_group_columns_summarize_their_candidates(campaign, candidates):
    groups = campaign.query(by="group").set_index("group").sort_index()
    members = candidates.groupby("group")
    lowest = members[["potential_energy", "estimated_energy"]].min()
    lowest.loc[lowest["estimated_energy"] >= groups["energy"], "estimated_energy"] = np.nan
    pd.testing.assert_frame_equal(groups[lowest.columns], lowest, check_index_type=False)
    assert groups["force_calls"].sum() == candidates["force_calls"].sum()


@pytest.mark.parametrize("by", ["candidate", "group"])
def test_new_columns_sort_and_filter(campaign, by):
    rows = campaign.query(by, sort="potential_energy")
    limit = float(rows["potential_energy"].mean())
    assert rows["potential_energy"].is_monotonic_increasing
    filtered = campaign.query(by, sort="potential_energy", where=f"potential_energy<{limit!r}")
    assert len(filtered) == (rows["potential_energy"] < limit).sum()
    assert campaign.query(by, sort="force_calls")["force_calls"][0] == rows["force_calls"].max()
    assert len(campaign.query(by, where="merged_with!="))


def test_explain_gives_the_estimate_and_the_pause(campaign, candidates, cli):
    paused = candidates[candidates["state"] == "estimated"].iloc[0]
    exit_code, stdout, _ = cli("explain", campaign.path, paused["name"])
    text = " ".join(stdout.split())
    assert exit_code == 0
    assert f"relaxed it to {paused['potential_energy']:.3f} eV" in text
    assert f"estimated at {paused['estimated_energy']:.3f}" in text
    assert "Its job is paused" in text
    assert "eV calculated" not in text


@pytest.mark.parametrize("prerelaxed", [False, True])
def test_only_dft_geometries_are_exported_with_an_energy(campaign, tmp_path, prerelaxed):
    for atoms in read(campaign.export(tmp_path / "rows.extxyz", "candidate", prerelaxed=prerelaxed), ":"):
        is_done = atoms.info["state"] == "done"
        expected = "prerelaxed" if prerelaxed else "relaxed" if is_done else "start"
        assert atoms.info["geometry"] == expected
        assert (atoms.calc is not None) == (expected == "relaxed")
        assert ("adsorption_energy" in atoms.info) == is_done
        assert atoms.info["potential_model"] == "short_emt:ShortEMT"


def test_trajectories_are_read_back_with_energies_forces_and_constraints(campaign, tmp_path):
    frames = read(campaign.export(tmp_path / "steps.extxyz", trajectories=True), ":")
    assert {atoms.info["role"] for atoms in frames} == {"gas", "slab", "adsorbed"}
    for atoms in frames:
        expected = atoms.copy()
        expected.calc = EMT()
        forces = atoms.get_forces(apply_constraint=False)
        assert atoms.get_potential_energy() == pytest.approx(expected.get_potential_energy(), abs=1e-5)
        np.testing.assert_allclose(forces, expected.get_forces(apply_constraint=False), atol=1e-5)
        assert bool(atoms.constraints) == (atoms.info["role"] != "gas")

    path = campaign.export(tmp_path / "steps.db", state="estimated", trajectories=True)
    assert [(row.state, row.step) for row in connect(path).select()] == [("paused", 0)]
    with pytest.raises(InputError, match=r"need an \.extxyz or \.db"):
        campaign.export(tmp_path / "steps.csv", trajectories=True)


def test_report_keeps_the_potential_apart(campaign):
    with open_report_data(campaign.config) as data:
        summary = build_summary_section(data)
        section = build_potential_section(data)
        methods = build_methods_section(data, [])
    assert (
        summary.statistics["with a calculated energy"] == summary.statistics["with only an estimate"] == "1"
    )
    assert "core-hours on the potential" in section.statistics
    assert [block.title for block in section.blocks if block] == ["Potential against DFT", "First estimates"]
    assert "short_emt:ShortEMT" in methods.introduction


@pytest.mark.parametrize("relax_bulk", [False, True])
def test_prerelax_ranks_the_pool_with_no_calculation(tmp_path, cli, monkeypatch, relax_bulk):
    monkeypatch.setattr(running, "make_executor", lambda *_: InProcessBackgroundExecutor(ManualExecutor(1)))
    campaign = create_campaign(tmp_path, DOPED_KEYS if relax_bulk else FILE_KEYS)
    assert campaign.prerelax() == "pre-relaxed"

    _, stdout, stderr = cli("query", campaign.path, "--by", "candidate", "--format", "json")
    rows = pd.DataFrame(json.loads(stdout))
    assert rows["rank"].tolist() == list(range(1, len(rows) + 1))
    assert rows["predicted"].corr(rows["potential_energy"]) > 0.9
    assert set(rows["state"]) == {"open"}
    assert campaign.query(by="group")["predicted"][0] == pytest.approx(rows["predicted"][0])
    assert ("The bulk is not relaxed yet" in stderr) == relax_bulk
    assert ("bulk" in [job.role for job in campaign.ask()]) == relax_bulk
