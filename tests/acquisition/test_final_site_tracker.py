import numpy as np
import pytest

from catsieve.acquisition.final_site_tracker import FinalSiteTracker


def find_oxygen_rows(pool, dopant, site):
    is_match = (pool.metadata["dopant"] == dopant) & (pool.metadata["site"] == site)
    return np.flatnonzero(is_match & (pool.table["adsorbate"] == "O"))


def build_relaxed_atoms(pool, row, final_row):
    """Return the atoms of `row`, with the adsorbate near a periodic image of the site of `final_row`."""
    atoms = pool.build_atoms(row)
    atoms.positions[-1] = pool.get_placement(final_row).positions[0] + atoms.cell[0] + [0.05, 0, -0.3]
    return atoms


@pytest.fixture
def find_equivalent_rows(doped_pool, make_snapshot):
    def find_equivalent_rows(finished_row, relaxed):
        snapshot = make_snapshot(len(doped_pool), {finished_row: -1.0}, relaxed_atoms={finished_row: relaxed})
        return FinalSiteTracker().find_equivalent_rows(doped_pool, snapshot)

    return find_equivalent_rows


def test_start_at_final_site_of_finished_run_is_equivalent_to_it(doped_pool, find_equivalent_rows):
    bridge_row = find_oxygen_rows(doped_pool, "", "bridge")[0]
    hollow_row, other_hollow_row = find_oxygen_rows(doped_pool, "", "threefold")
    relaxed = build_relaxed_atoms(doped_pool, bridge_row, hollow_row)
    relaxed.positions[-1] += relaxed.cell[1] / 3  # a symmetry-equivalent site
    equivalent_rows = find_equivalent_rows(bridge_row, relaxed)
    assert equivalent_rows[hollow_row] == bridge_row
    assert equivalent_rows[other_hollow_row] != bridge_row


def test_migration_is_expected_under_other_dopants(doped_pool, find_equivalent_rows):
    bridge_rows = {dopant: find_oxygen_rows(doped_pool, dopant, "bridge")[0] for dopant in ("Ni", "Ag")}
    hollow_rows = {dopant: find_oxygen_rows(doped_pool, dopant, "threefold")[0] for dopant in ("Ni", "Ag")}
    relaxed = build_relaxed_atoms(doped_pool, bridge_rows["Ni"], hollow_rows["Ni"])
    assert find_equivalent_rows(bridge_rows["Ni"], relaxed)[bridge_rows["Ag"]] == hollow_rows["Ag"]


def test_run_that_stays_on_its_site_links_no_rows(doped_pool, find_equivalent_rows):
    row = find_oxygen_rows(doped_pool, "Ni", "bridge")[0]
    equivalent_rows = find_equivalent_rows(row, build_relaxed_atoms(doped_pool, row, row))
    assert (equivalent_rows == np.arange(len(doped_pool))).all()
