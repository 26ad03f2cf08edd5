"""Rows whose meaning depends on where a relaxation ended, or on whether a minimum is settled."""

import subprocess
import sys
from contextlib import closing

import numpy as np
import pandas as pd
import pytest
from ase.build import add_adsorbate, fcc100
from ase.io import read, write

from catsieve import Campaign
from catsieve.acquisition.records import Plan
from catsieve.campaigns.inputs import CampaignInputs
from catsieve.campaigns.running import synchronize_store
from catsieve.core.jobs import Result
from catsieve.storage import final_sites
from catsieve.storage.candidate_state import CampaignState
from catsieve.storage.store import Store, open_snapshot

CONFIG = """
[candidates]
source = "file"
path = "pool.extxyz"
[simulator]
code = "ase"
calculator = "ase.calculators.emt.EMT"
[references]
O = 0.0
"""
HEIGHTS = {"ontop": 1.8, "bridge": 1.35, "hollow": 0.8}
# The site that each candidate migrates to, and its energy. Ag-hollow has no result.
RESULTS = {
    "Cu-ontop": ("ontop", -1.0),
    "Cu-hollow": ("hollow", np.float32(-2.0)),
    "Ni-ontop": ("hollow", -2.5),
    "Ni-hollow": ("bridge", -2.2),
    "Ag-ontop": ("ontop", -0.5),
}


def build_frame(dopant, site):
    atoms = fcc100("Cu", (3, 3, 2), vacuum=6)
    atoms.symbols[10] = dopant
    add_adsorbate(atoms, "O", HEIGHTS[site], site)
    atoms.set_tags([0] * 18 + [2])
    atoms.info = {"name": f"{dopant}-{site}", "group": dopant, "dopant": dopant, "site": site}
    return atoms


def create_campaign(directory, dopants):
    frames = {(dopant, site): build_frame(dopant, site) for dopant in dopants for site in ("ontop", "hollow")}
    write(directory / "pool.extxyz", frames.values())
    (directory / "config.toml").write_text(CONFIG)
    campaign = Campaign(directory / "config.toml")
    campaign.directory.mkdir()
    with closing(Store.create(campaign.directory)) as store:
        scheduler = synchronize_store(store, CampaignInputs(campaign.config))
        rows = np.flatnonzero(scheduler.pool.table["name"].isin(list(RESULTS)))
        scheduler.add_picks(scheduler.get_affordable_picks(Plan.from_rows(rows), np.inf))
        for job in list(scheduler.iter_ready_jobs(lambda kind: True, wait_for_slabs=False)):
            scheduler.mark_job_running(job)
            relaxed = job.atoms.copy()
            site, energy = RESULTS.get(job.name, (None, 0.0))
            if site:
                dopant, start_site = job.name.split("-")
                relaxed.positions += (
                    build_frame(dopant, site).positions - frames[dopant, start_site].positions
                )
            scheduler.record_results({(job.role, job.name): Result("done", energy, relaxed)})
    return campaign


@pytest.fixture
def campaign(tmp_path):
    return create_campaign(tmp_path, ["Cu", "Ni", "Ag"])


def get_final_sites(rows, key):
    return {row[key]: (row["final_site"], row["final_dopant_shell"]) for _, row in rows.iterrows()}


def test_rows_have_final_site_and_dopant_shell(campaign):
    assert get_final_sites(campaign.query(state="done"), "name") == {
        "Cu-ontop": ("top", 0),
        "Cu-hollow": ("fourfold", 0),
        "Ni-ontop": ("fourfold", 1),
        "Ni-hollow": ("bridge", 1),
        "Ag-ontop": ("top", 2),
    }
    assert campaign.query(state="open")[["final_site", "final_dopant_shell"]].isna().all(axis=None)
    expected = {"Ni": ("fourfold", 1), "Cu": ("fourfold", 0), "Ag": ("top", 2)}
    assert get_final_sites(campaign.query("group"), "group") == expected


def test_dopant_is_found_without_its_undoped_slab(tmp_path):
    assert get_final_sites(create_campaign(tmp_path, ["Ag"]).query("group"), "group") == {"Ag": ("top", 2)}


def test_group_is_filtered_by_the_site_of_its_minimum(campaign):
    assert list(campaign.query("group", where="final_site=top")["group"]) == ["Ag"]
    assert list(campaign.query("group", where="final_dopant_shell=1")["group"]) == ["Ni"]
    assert list(campaign.query("candidate", where="final_site=top")["energy"]) == [-1.0, -0.5]
    assert list(campaign.query("candidate", where="final_dopant_shell>1")["name"]) == ["Ag-ontop"]


def test_shift_needs_both_minima_settled_even_without_a_model(campaign):
    groups = campaign.query("group").set_index("group")
    assert groups["settled"].to_dict() == {"Ni": True, "Cu": True, "Ag": False}
    assert groups["shift"].dropna().to_dict() == {"Ni": -0.5}


def test_explanation_gives_shift_only_for_settled_minima(campaign):
    assert "shift of -0.500 eV" in campaign.explain("Ni")["explanation"]
    explanation = campaign.explain("Ag")["explanation"]
    assert "not settled" in explanation
    assert "shift" not in explanation


def test_final_sites_are_printed(campaign, cli):
    _, table, notes = cli("query", campaign.path, "--by", "candidate", "--where", "site=ontop")
    assert "final_dopant_shell" in table
    assert "fourfold" in table
    assert "filter on `final_site`" in notes


def test_final_site_is_explained(campaign):
    assert "ended on a fourfold site, which includes the dopant" in campaign.explain("Ni")["explanation"]


def test_final_sites_are_exported(campaign, tmp_path):
    rows = pd.read_csv(campaign.export(tmp_path / "rows.csv"))
    assert list(rows["final_site"]) == ["fourfold", "fourfold", "top"]
    frames = read(campaign.export(tmp_path / "rows.extxyz"), ":")
    assert [frame.info["final_dopant_shell"] for frame in frames] == [1, 0, 2]


@pytest.mark.parametrize("content", [None, "", "[1]", '{"Ni-ontop": 3}', '{"Ni-ontop": ["top", 3, 9.9]}'])
def test_cache_that_is_current_damaged_or_stale_gives_the_same_rows(campaign, content):
    expected = campaign.query("candidate")
    path = campaign.directory / final_sites.FINAL_SITES_FILE
    assert not path.exists()
    with open_snapshot(campaign.directory) as store:
        final_sites.FinalSiteCache(CampaignState(store)).save()
    assert "fourfold" in path.read_text()
    if content is not None:
        path.write_text(content)
    pd.testing.assert_frame_equal(campaign.query("candidate"), expected)


def test_deriving_final_sites_imports_no_scipy(campaign):
    script = (
        "import sys, catsieve; rows = catsieve.Campaign(sys.argv[1]).query(where='final_site=top');"
        "assert len(rows) == 1 and not {'scipy', 'torch'} & sys.modules.keys()"
    )
    assert subprocess.run([sys.executable, "-c", script, campaign.path]).returncode == 0
