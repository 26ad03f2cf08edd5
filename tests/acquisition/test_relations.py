import numpy as np
import pytest

from catsieve.acquisition.audits import insert_audits
from catsieve.acquisition.prerelaxation_queue import QUEUE_LENGTH, select_prerelaxation_rows


@pytest.mark.parametrize(
    ("energies", "states", "expected_targets"),
    [
        ({}, {}, {0: 1, 2: 1}),
        ({}, {2: "running"}, {0: 2, 1: 2}),
        ({0: -1.0}, {2: "running"}, {1: 0, 2: 0}),
        ({0: -1.0, 2: -0.5}, {}, {1: 0}),
        ({}, {1: "failed"}, {2: 0}),
    ],
)
def test_starts_link_to_the_best_known_start_of_their_minimum(
    make_snapshot, make_relations, energies, states, expected_targets
):
    relations = make_relations("aaaa", minima=[0, 0, 0, 1])
    mean = np.array([-1.0, -1.1, -0.9, -2.0])
    links = relations.find_links(make_snapshot(4, energies, states), mean, np.arange(4), 0.6)
    assert dict(zip(links.rows, links.target_rows, strict=True)) == expected_targets
    assert set(links.probabilities) == {0.6}


def test_final_site_overrides_the_potential(make_snapshot, make_relations):
    relations = make_relations("aaa", minima=[0, 0, 1])
    links = relations.find_links(make_snapshot(3, {0: -1, 2: -2}), np.zeros(3), np.array([0, 2, 2]), 0.6)
    assert np.column_stack(links).tolist() == [[1, 2, 0.9]]


@pytest.mark.parametrize("batch_size", [1, 7, 30])
def test_audits_are_the_square_numbered_picks(make_snapshot, make_relations, batch_size):
    # The model favors the first 50 rows, which are of one kind. The last 10 rows are not relaxed.
    all_rows = np.arange(100)
    relations = make_relations(all_rows, kinds=all_rows.clip(49), is_relaxed=all_rows < 90)
    generator = np.random.default_rng(batch_size)
    picks = []
    while len(picks) < 30:
        snapshot = make_snapshot(100, states=dict.fromkeys(picks, "running"))
        rows = np.flatnonzero(snapshot.has_state("open"))[:batch_size]
        picks += insert_audits(rows, snapshot, relations, generator).tolist()
    assert [number for number, row in enumerate(picks[:30], 1) if row >= 50] == [4, 9, 16, 25]
    assert len(set(picks)) == len(picks)
    assert max(picks) < 90


def test_no_audit_without_another_open_start(make_snapshot, make_relations):
    rows = insert_audits(np.arange(5), make_snapshot(5), make_relations("abcde"), np.random.default_rng(0))
    assert rows.tolist() == list(range(5))


def test_selected_starts_and_their_groups_are_relaxed_first(make_relations):
    all_rows = np.arange(1000)
    relations = make_relations(all_rows // 4, is_relaxed=np.isin(all_rows, [0, 998]))
    priority = np.where(np.isin(all_rows, [3, 997]), np.nan, all_rows)
    rows = select_prerelaxation_rows(np.array([0, 4]), priority, relations)
    assert rows[:8].tolist() == [4, 7, 6, 5, 2, 1, 999, 996]
    assert len(rows) == QUEUE_LENGTH
