import numpy as np
import pandas as pd
import pytest

from catsieve.acquisition.completion import plan_completion, reserve_budget
from catsieve.acquisition.config import AcquisitionConfig

# Group u is the undoped surface of a and b.
GROUPS = "uuuaabb"
PRISTINE = ["", "", "", "u", "u", "u", "u"]
MEAN = [-1.0, -0.95, 2.0, -3.0, -2.95, -2.0, -1.95]


def get_completion_rows(samples):
    predictions = samples.summarize(np.zeros(len(GROUPS)))
    return plan_completion(samples, predictions, samples.table, AcquisitionConfig()).rows.tolist()


def test_undoped_group_precedes_winner_and_other_groups_are_skipped(make_samples):
    rows = get_completion_rows(make_samples(GROUPS, MEAN, 0.2, {3: -3.0}, pristine=PRISTINE, top=1))
    assert sorted(rows[:2]) == [0, 1]
    assert rows[2:] == [4]


def test_pending_candidates_count_as_calculated(make_samples):
    states = {0: "running", 1: "waiting"}
    samples = make_samples(GROUPS, MEAN, 0.2, {3: -3.0}, states, pristine=PRISTINE, top=1)
    assert get_completion_rows(samples) == [4]


def test_wide_tolerance_needs_one_energy_per_group(make_samples):
    samples = make_samples(GROUPS, MEAN, 0.2, {3: -3.0}, pristine=PRISTINE, top=1, tolerance=2)
    assert get_completion_rows(samples) == [0]


def test_failed_candidate_causes_no_further_picks(make_samples):
    energies = {0: -1.0, 3: -3.0, 4: -2.95}
    samples = make_samples(GROUPS, MEAN, 0.2, energies, {1: "failed"}, pristine=PRISTINE, top=1)
    assert get_completion_rows(samples) == []


def test_top_candidates_are_calculated_despite_small_sigma(make_samples):
    samples = make_samples(GROUPS, MEAN, 0.001, {3: -3.0}, rank="candidate", top=3)
    assert get_completion_rows(samples) == [4, 5]


@pytest.mark.parametrize(
    ("remaining_budget", "total_budget", "expected_rows"),
    [(9, 100, [5, 6]), (6, 100, [5, 6]), (5, 100, [5, 0, 1, 6]), (3, 100, [0, 1, 5, 6]), (5, 8, [5, 6])],
)
def test_reserve_covers_required_rows_and_their_clean_slab(
    make_snapshot, remaining_budget, total_budget, expected_rows
):
    snapshot = make_snapshot(7, cost=2, remaining_budget=remaining_budget, total_budget=total_budget)
    table = pd.DataFrame({"surface": list(GROUPS)})
    assert reserve_budget(np.array([5, 6]), np.array([0, 1]), table, snapshot).tolist() == expected_rows
