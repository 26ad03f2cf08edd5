"""A query builds only the requested rows. These tests compare them with pandas on all the rows."""

import subprocess
import sys
from contextlib import closing

import numpy as np
import pandas as pd
import pytest
from ase.build import bulk

from catsieve import Campaign, InputError
from catsieve.acquisition.records import UNUSABLE_STATES, Plan, PoolPredictions
from catsieve.campaigns.inputs import CampaignInputs
from catsieve.campaigns.queries.query import IS_ASCENDING_BY_SORT, Query, argsort_smallest
from catsieve.campaigns.running import synchronize_store
from catsieve.core.jobs import Result
from catsieve.storage import pool_columns
from catsieve.storage.forecast import save_forecast
from catsieve.storage.records import USER_VETO
from catsieve.storage.store import Store

CONFIG = """
[candidates]
bulk = "Cu.cif"
miller = ["111", "100", "211"]
dopants = ["Ni", "Pd"]
adsorbates = ["O", "H"]
site_tolerance = 0
[references]
O = "O2"
Cu = -0.1  # near the made-up slab energies, so that the surface energies are plausible
Ni = -0.5
"""


@pytest.fixture(scope="module")
def campaign(tmp_path_factory):
    """A campaign that is stored in many blocks, with tied predictions, pins, vetoes and failures."""
    directory = tmp_path_factory.mktemp("queries")
    generator = np.random.default_rng(0)
    bulk("Cu").write(directory / "Cu.cif")
    (directory / "config.toml").write_text(CONFIG)
    campaign = Campaign(directory / "config.toml")
    campaign.directory.mkdir()
    with closing(Store.create(campaign.directory)) as store, pytest.MonkeyPatch.context() as patch:
        patch.setattr(pool_columns, "BLOCK_ROW_COUNT", 37)
        scheduler = synchronize_store(store, CampaignInputs(campaign.config))
        row_count = len(scheduler.pool)
        group_count = scheduler.pool.table["group"].nunique()
        picked_rows, pinned_rows, vetoed_rows = np.split(generator.permutation(row_count)[:100], [60, 65])
        with store.transaction():
            store.replace_pins(pinned_rows)
            store.replace_vetoes(USER_VETO, vetoed_rows)
            scheduler.add_picks(scheduler.get_affordable_picks(Plan.from_rows(picked_rows), np.inf))
            ready_jobs = scheduler.iter_ready_jobs(lambda kind: True, wait_for_slabs=False)
            jobs = [scheduler.mark_job_running(job) for job in ready_jobs]
        results = {(job.role, job.name): Result("done", round(generator.normal(), 1)) for job in jobs[:-3]}
        failures = {key: Result("failed", reason="lost") for key in list(results)[5::9]}
        scheduler.record_results(results | failures)
    candidate_arrays = generator.normal(size=(3, row_count)).round(1)
    group_arrays = generator.normal(size=(4, group_count)).round(1)
    save_forecast(campaign.directory, PoolPredictions(*candidate_arrays, *group_arrays))
    return campaign


@pytest.fixture(scope="module")
def candidates(campaign):
    return campaign.query("candidate")


@pytest.fixture(scope="module")
def groups(campaign):
    return campaign.query("group").set_index("group").sort_index()


@pytest.mark.parametrize("by", ["candidate", "group"])
@pytest.mark.parametrize("sort", IS_ASCENDING_BY_SORT)
def test_top_rows_are_prefix_of_all_sorted_rows(campaign, by, sort):
    all_rows = campaign.query(by, sort)
    values = all_rows["sigma" if sort == "uncertainty" else sort]
    sorted_values = values.sort_values(ascending=IS_ASCENDING_BY_SORT[sort], kind="stable")
    assert list(sorted_values.index) == list(all_rows.index)
    for top in (1, 20, 250):
        rows = campaign.query(by, sort, top=top)
        pd.testing.assert_frame_equal(rows, all_rows[:top])
        assert rows.attrs["matching"] == len(all_rows)


def test_usable_candidates_are_ranked_by_predicted_energy(candidates):
    assert {"done", "failed", "running", "vetoed"} < set(candidates["state"])
    usable = candidates[~candidates["state"].isin(UNUSABLE_STATES)]
    assert list(usable["rank"]) == list(range(1, len(usable) + 1))
    assert usable["predicted"].is_monotonic_increasing


def test_vetoed_candidates_have_veto_reason(candidates):
    assert set(candidates["reason"][candidates["state"] == "vetoed"]) == {USER_VETO}


def test_group_columns_aggregate_candidate_columns(candidates, groups):
    aggregations = {"energy": "min", "priority": "max", "order": "min", "pinned": "any"}
    aggregations |= {"dopant": "first", "surface_energy": "first"}
    expected = candidates.groupby("group").agg(aggregations)
    pd.testing.assert_frame_equal(groups[expected.columns], expected)
    assert "site" not in groups
    assert groups["surface_energy"].notna().any()


def test_best_candidate_has_group_energy(candidates, groups):
    best_energies = candidates.set_index("name")["energy"][groups["best"].dropna()]
    assert list(best_energies) == list(groups["energy"].dropna())


def test_groups_are_filtered_by_candidate_columns(campaign, candidates):
    rows = campaign.query("group", where=["site=top", "state=done", "dopant!=Pd"])
    expected = candidates.query("site == 'top' and state == 'done' and dopant != 'Pd'")["group"]
    assert set(rows["group"]) == set(expected) != set()


def test_candidates_are_filtered_by_group_columns(campaign, candidates, groups):
    rows = campaign.query("candidate", where=["confidence>0", "facet=211", "rank<=300"], top=30)
    expected = candidates[candidates["group"].isin(groups.query("confidence > 0").index)]
    expected = expected.query("facet == '211' and rank <= 300")
    assert list(rows["name"]) == list(expected["name"][:30])
    assert rows.attrs["matching"] == len(expected) > 30


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"by": "groups"}, "by: .* did you mean group"),
        ({"by": "step", "sort": "priority"}, "sort: 'priority'"),
    ],
)
def test_unknown_table_or_sort_raises_input_error(options, message):
    with pytest.raises(InputError, match=message):
        Query(**options)


def test_status_imports_no_pandas_and_query_no_scipy(campaign):
    script = (
        "import sys, catsieve; campaign = catsieve.Campaign(sys.argv[1]);"
        "campaign.status(); assert 'pandas' not in sys.modules;"
        "campaign.query(top=20); assert not {'scipy', 'ase.io', 'torch'} & sys.modules.keys()"
    )
    assert subprocess.run([sys.executable, "-c", script, campaign.path]).returncode == 0


@pytest.mark.parametrize("seed", range(20))
def test_argsort_smallest_is_prefix_of_stable_argsort(seed):
    keys = np.random.default_rng(seed).choice([np.nan, -np.inf, np.inf, 0, 1, 2], 12)
    for count in (None, *range(14)):
        assert list(argsort_smallest(keys, count)) == list(np.argsort(keys, kind="stable")[:count])
