"""Writing pools, picks and results to the store, and reading them back."""

from contextlib import closing

import numpy as np
import pandas as pd
import pytest
from ase.build import fcc111
from ase.constraints import FixAtoms

from catsieve.core.errors import InputError
from catsieve.core.jobs import Job, Result
from catsieve.loop.pool_merge import merge_pools
from catsieve.storage import pool_columns
from catsieve.storage.database import DATABASE_FILE
from catsieve.storage.records import Pick
from catsieve.storage.store import Store
from catsieve.storage.stored_pool import append_pool, read_pool
from catsieve.structures.comparison import is_same_structure
from catsieve.structures.pool import TABLE_COLUMNS, Placement, Pool


@pytest.fixture
def store(tmp_path):
    with closing(Store.create(tmp_path)) as store:
        yield store


def build_slab(element="Cu"):
    atoms = fcc111(element, (1, 1, 2), vacuum=5)
    atoms.set_constraint(FixAtoms([0]))
    atoms.set_initial_magnetic_moments([0.5, 1.0])
    return atoms


def build_pool(sites, has_metadata=True):
    """Put even `sites` on Cu and odd ones on Ag. The slabs' indices depend on the order of `sites`."""
    site_elements = [["Cu", "Ag"][site % 2] for site in sites]
    elements = list(dict.fromkeys(site_elements))
    placements = []
    rows = []
    for row, (site, element) in enumerate(zip(sites, site_elements, strict=True)):
        placements.append(Placement(elements.index(element), np.array([8]), np.array([[site / 7, 0, 9.0]])))
        rows.append((f"'; DROP TABLE pool; -- {site}", element, element, "", "O", row, -1, 0))
    records = [
        {"site": site, "text": "007", "odd": site % 2 == 1} | ({"sparse": 0.5} if site == 3 else {})
        for site in sites
    ]
    metadata = pd.DataFrame(records if has_metadata else None, index=range(len(sites)))
    slabs = [build_slab(element) for element in elements]
    return Pool(slabs, placements, pd.DataFrame(rows, columns=TABLE_COLUMNS), metadata)


@pytest.mark.parametrize("seed", range(8))
def test_pool_round_trips_after_merges_in_any_order(store, seed, monkeypatch):
    monkeypatch.setattr(pool_columns, "BLOCK_ROW_COUNT", 1 + seed)
    rng = np.random.default_rng(seed)
    all_sites = []
    for _ in range(4):
        sites = rng.permutation(12)[: rng.integers(1, 8)].tolist()
        all_sites += [site for site in sites if site not in all_sites]
        stored = read_pool(store)
        merged = merge_pools(stored, build_pool(sites, has_metadata=seed > 0))
        if len(merged) > len(stored):
            append_pool(store, stored, merged)

    stored = read_pool(store)
    expected = build_pool(all_sites, has_metadata=seed > 0)
    assert list(stored.table["name"]) == list(expected.table["name"])
    assert len(stored.placements) == len(all_sites)
    for row in range(len(all_sites)):
        assert is_same_structure(stored.build_atoms(row), expected.build_atoms(row))
    pd.testing.assert_frame_equal(
        stored.metadata, expected.metadata, check_like=True, check_column_type=False
    )
    rows = rng.integers(len(all_sites), size=3)
    assert read_pool(store, rows).table.equals(stored.take(rows).table)


def test_merge_refuses_another_slab_under_a_stored_surface_name():
    offered = build_pool([2])
    offered.slabs[0].positions[1, 2] += 0.1
    with pytest.raises(InputError, match="the surface Cu"):
        merge_pools(build_pool([0]), offered)


def test_job_round_trips_and_has_no_result_while_running(store):
    job = Job("slab", "Cu", build_slab())
    store.add_job(job)
    assert store.read_results() == {job.key: None}
    assert is_same_structure(store.read_job(job.key).atoms, job.atoms)


def test_result_round_trips(store):
    job = store.add_job(Job("slab", "Cu", build_slab()))
    expected = Result("anomalous", -1.5, build_slab("Ag"), "reconstructed", ("moved",), 2.5, np.int64(7), 2)
    store.add_result(job.key, expected)
    assert vars(store.read_result(job.key)) == vars(expected)
    assert is_same_structure(store.read_result(job.key).atoms, expected.atoms)


def test_stored_pick_columns_are_pinned(store):
    pick = Pick(
        row=1,
        name="Cu_O",
        adsorbate="O",
        slab="Cu",
        order=2,
        round=3,
        label_count=4,
        predicted_energy=-0.5,
        predicted_sigma=0.25,
        reason="pinned",
    )
    store.add_picks([pick])
    query = 'SELECT row, name, adsorbate, slab, "order", round, labels, expected, spread, why FROM picks'
    assert store.connection.execute(query).fetchall() == [
        (1, "Cu_O", "O", "Cu", 2, 3, 4, -0.5, 0.25, "pinned")
    ]
    assert store.read_picks() == [pick]


def test_code_versions_count_searches_separately(store):
    jobs = [("slab", "Cu", "6.4"), ("gas", "H2", "6.4"), ("search", "Cu_H", None)]
    for role, name, version in jobs:
        job = store.add_job(Job(role, name, build_slab()))
        store.add_result(job.key, Result("done", -1.0, facts={"version": version}))
    assert store.read_code_versions() == [(False, "6.4", 2), (True, None, 1)]


def test_newer_format_is_refused(store, tmp_path):
    store.connection.execute("PRAGMA user_version = 4")
    with pytest.raises(InputError, match=r"format 4.*upgrade"):
        Store.open(tmp_path)


def test_store_whose_creation_was_interrupted_opens_as_none(tmp_path):
    (tmp_path / DATABASE_FILE).touch()
    assert Store.open(tmp_path) is None
