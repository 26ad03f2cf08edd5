import numpy as np
import pytest

from catsieve.acquisition.batch import predict_success_probability, select_batch

EXPLOITING_FUNCTIONS = ["auto", "log-ei", "ucb", "thompson", "greedy"]
ALL_FUNCTIONS = [*EXPLOITING_FUNCTIONS, "uncertainty", "random"]
GOAL_OPTIONS = [{"goal": goal} for goal in ("lowest", "highest", "minima", "explore")]
GOAL_OPTIONS.append({"goal": "target", "range": (-0.5, 0.5)})


def select_rows(samples, count=1, function="auto", success_probability=1.0):
    is_open = samples.snapshot.has_state("open")
    success_probability = np.ones(len(is_open)) * success_probability
    rows, _ = select_batch(function, samples, samples.table, is_open, success_probability, count)
    return rows.tolist()


@pytest.mark.parametrize("function", EXPLOITING_FUNCTIONS)
@pytest.mark.parametrize(("rank", "expected_row"), [("group", 2), ("candidate", 1)])
def test_highest_group_is_ranked_by_its_lowest_candidate(make_samples, function, rank, expected_row):
    # Group a has the highest energy of all, on a site that nothing would occupy.
    mean = [-3, 0, -2, -1.2, -2.1]
    samples = make_samples("aabbc", mean, 0.1, {4: -2.1}, goal="highest", rank=rank, top=1)
    assert select_rows(samples, function=function) == [expected_row]


@pytest.mark.parametrize("rank", ["group", "candidate"])
def test_target_selects_candidate_in_range(make_samples, rank):
    samples = make_samples("abcd", [-3, -2, -1, 0], 0.1, goal="target", range=(-1.2, -0.9), rank=rank)
    assert select_rows(samples) == [2]


def test_minima_selects_groups_whose_minimum_is_missing(make_samples):
    samples = make_samples("aabbcc", [-3, -2.9, -1, 0, -2, -1], 0.1, {0: -3, 5: -1}, goal="minima")
    assert set(select_rows(samples, 2)) == {2, 4}


def test_candidate_correlated_with_running_job_is_skipped(make_samples):
    samples = make_samples(
        "aabb", [-2, -2, -1, -1], 0.3, states={0: "running"}, correlated_rows=[0, 1], goal="minima"
    )
    assert select_rows(samples)[0] in (2, 3)


def test_correlated_candidates_do_not_share_a_batch(make_samples):
    samples = make_samples("aabb", [-2, -2, -1, -1], 0.3, correlated_rows=[0, 1], goal="minima")
    assert max(select_rows(samples, 2)) in (2, 3)


def test_explore_prefers_total_variance_reduction_to_largest_sigma(make_samples):
    sigma = [0.4, 0.3, 0.3, 0.3, 0.1]
    samples = make_samples("abcde", [0] * 5, sigma, correlated_rows=[1, 2, 3], goal="explore")
    first_row, second_row = select_rows(samples, 2)
    assert first_row in (1, 2, 3)
    assert second_row == 0
    assert select_rows(samples, function="uncertainty") == [0]


@pytest.mark.parametrize(
    ("cost", "success_probability", "expected_row"), [(1, 1, 0), ([2, 1, 1], 1, 1), (1, [0.3, 1, 1], 1)]
)
def test_cost_and_failure_risk_lower_acquisition_value(make_samples, cost, success_probability, expected_row):
    samples = make_samples("abc", [-2.05, -2, 0], 0.3, cost=cost, rank="candidate", top=1)
    assert select_rows(samples, success_probability=success_probability) == [expected_row]


@pytest.mark.parametrize(("probability", "expected_row"), [(0, 2), (0.7, 1)])
def test_migration_favors_candidates_in_a_winners_group(make_samples, probability, expected_row):
    samples = make_samples(
        "aab", [-3, -1, -2.5], 0.1, {0: -3}, migration_probability=probability, rank="candidate", top=2
    )
    assert select_rows(samples) == [expected_row]


@pytest.mark.parametrize("function", ALL_FUNCTIONS)
@pytest.mark.parametrize("rank", ["group", "candidate"])
@pytest.mark.parametrize("goal_options", GOAL_OPTIONS, ids=str)
def test_each_open_candidate_is_selected_once(make_samples, goal_options, rank, function):
    generator = np.random.default_rng(len(function))
    states = dict(enumerate(["failed"] * 3 + ["running", "waiting", "vetoed", "anomalous"]))
    energies = {row: generator.normal() for row in (10, 11, 20)}
    groups = np.repeat(list("abcdefghij"), 3)
    samples = make_samples(
        groups, generator.normal(size=30), 0.4, energies, states, rank=rank, **goal_options
    )
    is_open = samples.snapshot.has_state("open")
    rows, priority = select_batch(function, samples, samples.table, is_open, np.ones(30), 50)
    assert sorted(rows) == np.flatnonzero(is_open).tolist()
    assert (np.isfinite(priority) == is_open).all()
    assert function == "thompson" or priority[rows[0]] == np.nanmax(priority)


def test_undoped_group_of_winner_precedes_eliminating_other_groups(make_samples):
    samples = make_samples(
        ["u", "u", "w", *"abcdefghijkl"],
        [-2, -1, 0] + [-0.6] * 12,
        0.3,
        {2: 0.0},
        correlated_rows=list(range(3, 9)),
        pristine=["", ""] + ["u"] * 13,
        goal="highest",
        quantity="shift",
        top=3,
    )
    assert select_rows(samples) == [0]


def test_success_probability_is_learned_from_failures(make_snapshot):
    features = np.random.default_rng(0).normal(size=(200, 5))
    fails = features[:, 2] > 0.5
    energies = {row: -1 for row in range(60) if not fails[row]}
    snapshot = make_snapshot(200, energies, {row: "anomalous" for row in range(60) if fails[row]})
    probability = predict_success_probability(
        features, snapshot, snapshot.has_state("open"), np.zeros(200, bool)
    )[60:]
    assert probability[fails[60:]].mean() < 0.6
    assert probability[~fails[60:]].mean() > 0.8


def test_early_stop_counts_as_success(make_snapshot):
    features = np.random.default_rng(0).normal(size=(100, 2)) + 9 * (np.arange(100) % 2)[:, None]
    stopped_states = dict.fromkeys(range(1, 60, 2), "stopped")

    def predict_for_odd_rows(states):
        snapshot = make_snapshot(100, dict.fromkeys(range(0, 60, 2), -1.0), states)
        return predict_success_probability(
            features, snapshot, snapshot.has_state("open"), np.zeros(100, bool)
        )[61::2].mean()

    assert predict_for_odd_rows(stopped_states) == 1
    assert predict_for_odd_rows(stopped_states | {1: "failed", 3: "failed"}) > 0.8


@pytest.mark.parametrize(("success_count", "low", "high"), [(0, 0.3, 0.5), (20, 0.9, 1)])
def test_marked_start_is_less_likely_to_succeed_until_results_differ(make_snapshot, success_count, low, high):
    snapshot = make_snapshot(30, dict.fromkeys(range(success_count), -1.0))
    is_marked = np.arange(30) < 29
    probability = predict_success_probability(
        np.zeros((30, 1)), snapshot, snapshot.has_state("open"), is_marked
    )
    assert low < probability[28] < high
    assert probability[29] == 1
