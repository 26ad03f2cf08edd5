from dataclasses import replace

import numpy as np
import pytest

from catsieve.acquisition.batch import select_batch
from catsieve.acquisition.config import AcquisitionConfig
from catsieve.acquisition.costs import FORCE_CALLS, CostModel
from catsieve.acquisition.fidelity import BUDGET_STOP_REASON, FidelityPolicy
from catsieve.acquisition.ranking import CandidateRanking
from catsieve.acquisition.records import TO_CONVERGENCE, Plan
from catsieve.acquisition.relations import StartRelations

CONVERGE = TO_CONVERGENCE


@pytest.fixture
def make_plan(make_samples):
    """Return a function that plans a batch. Rows in `estimated` have had one force call."""

    def make_plan(
        groups,
        mean,
        estimated=(),
        energies=(),
        count=2,
        stop_reason=None,
        sigma=0.3,
        estimate_sigma=0.03,
        objective=None,
        function="auto",
        minima=None,
        potential_weight=1.0,
        **snapshot_fields,
    ):
        rows = np.arange(len(mean))
        is_estimated = np.isin(rows, estimated)
        samples = make_samples(
            groups,
            mean,
            np.where(is_estimated, estimate_sigma, sigma),
            energies,
            dict.fromkeys(estimated, "estimated"),
            **(objective or {"top": 1}),
        )
        samples.snapshot = snapshot = replace(
            samples.snapshot,
            can_pause=True,
            estimated_energy=np.where(is_estimated, mean, np.nan),
            estimate_sigma=np.where(is_estimated, estimate_sigma, np.nan),
            has_calibrated_estimates=True,
            force_calls=is_estimated.astype(int),
            **snapshot_fields,
        )
        samples.posterior.potential_weight = potential_weight
        relations = StartRelations(rows, rows, np.array(minima or rows), rows >= 0, rows < 0)
        config = AcquisitionConfig(function=function)
        policy = FidelityPolicy(
            samples.table, snapshot, relations, samples.posterior, samples.objective, config
        )
        new_rows, priority = select_batch(
            function,
            samples,
            samples.table,
            snapshot.has_state("open"),
            np.ones(len(rows)) * policy.value_weights,
            0 if stop_reason else count,
        )
        plan = Plan(new_rows, new_rows, new_rows, samples.summarize(priority), stop_reason)
        return policy.add_continuations(plan, samples, count)

    return make_plan


def get_limits(plan):
    return dict(zip(plan.rows.tolist(), plan.get_max_force_calls().tolist(), strict=True))


def test_new_pick_gets_one_force_call(make_plan):
    assert get_limits(make_plan("abcd", [-1, -1, -0.9, 2], count=1)).popitem()[1] == 1


@pytest.mark.parametrize(
    "options",
    [
        {"function": "random"},
        {"potential_weight": 0.0},
        {"objective": {"goal": "explore"}},
        {"sigma": 0.01},
        {"first_estimate_sigma": np.full(4, 2.0)},  # the optimizer keeps rejecting the potential
    ],
)
def test_pick_runs_to_convergence_where_an_estimate_would_not_help(make_plan, options):
    assert set(make_plan("abcd", [-1, -1, -0.9, 2], **options).max_force_calls) == {CONVERGE}


def test_exploration_pauses_under_a_force_call_budget(make_plan):
    plan = make_plan("abcd", [-1, -1, -0.9, 2], objective={"goal": "explore"}, total_force_calls=100)
    assert plan.max_force_calls.tolist() == [1, 1]


def test_promising_new_pick_comes_before_a_doubtful_continuation(make_plan):
    assert make_plan("abcd", [-1, -1.1, -1.1, -1.1], estimated=[0], count=1).rows[0] != 0


def test_certain_winner_is_finished_before_a_hopeless_pick(make_plan):
    plan = make_plan("abc", [-1, 0, 2], estimated=[0, 1], count=1)
    assert get_limits(plan) == {0: CONVERGE}
    assert np.isfinite(plan.predictions.priority).tolist() == [True, False, True]


def test_close_rivals_of_the_winner_get_a_few_calls_each(make_plan):
    plan = make_plan("abc", [-1.02, -1, -1], estimated=[0, 1, 2], count=3)
    assert get_limits(plan) == {0: CONVERGE, 1: 3, 2: 3}


def test_start_that_repeats_a_picked_minimum_loses_to_a_cheaper_one(make_plan):
    plan = make_plan("abc", [0, -1.1, -1], energies={0: 0}, minima=[0, 0, 2])
    assert list(get_limits(plan).items()) == [(2, 1), (1, CONVERGE)]


@pytest.mark.parametrize(
    ("objective", "expected_rows"),
    [
        ({"goal": "lowest", "top": 1}, {0}),
        ({"goal": "lowest", "top": 2, "rank": "candidate"}, {0, 1}),
        ({"goal": "highest", "top": 1}, {2}),
        ({"goal": "target", "range": (-0.5, 0.5)}, {2}),
        ({"goal": "minima"}, {0, 2}),
    ],
)
@pytest.mark.parametrize("ending", [{"stop_reason": "the energy window is empty"}, {"remaining_budget": 0}])
def test_answer_is_finished_before_the_end_without_its_excluded_rivals(
    make_plan, objective, expected_rows, ending
):
    mean = [-2, -1.5, 0, 0.6, 3]
    plan = make_plan("aabbb", mean, estimated=[0, 1, 2, 3], count=4, objective=objective, **ending)
    assert get_limits(plan) == dict.fromkeys(expected_rows, CONVERGE)
    assert plan.stop_reason is None


def test_stop_holds_once_only_excluded_rivals_are_paused(make_plan):
    plan = make_plan("aab", [-2, -1.5, 0], estimated=[1, 2], energies={0: -2}, stop_reason="confident")
    assert (len(plan.rows), plan.stop_reason) == (0, "confident")
    assert plan.predictions.group_confidence[0] == 1


def test_last_force_calls_are_kept_for_the_answer(make_plan):
    mean = [-1, -0.95, -0.95, -0.95]
    options = {"groups": "abcd", "mean": mean, "estimated": [0], "count": 1, "objective": {"top": 4}}
    assert get_limits(make_plan(**options, remaining_force_calls=10)) == {0: CONVERGE}
    assert make_plan(**options, remaining_force_calls=1000).rows[0] != 0


def test_no_pick_starts_that_the_force_calls_could_not_finish(make_plan):
    plan = make_plan("abcd", [-1, -1, -1, -1], energies={0: -1}, remaining_force_calls=4)
    assert (len(plan.rows), plan.stop_reason) == (0, BUDGET_STOP_REASON)


def test_costs_are_learned_from_the_campaign(make_snapshot):
    force_calls = np.array([21] * 30 + [1] * 5 + [0])
    snapshot = make_snapshot(
        36,
        energies=dict.fromkeys(range(30), 0.0),
        states=dict.fromkeys(range(30, 35), "estimated"),
        cost=np.array([1] * 35 + [2]),
        force_calls=force_calls,
        core_seconds=np.where(force_calls > 1, 2 * 50 + 19 * 10, 50.0 * force_calls),
        first_estimate=np.zeros(36),
        slab_force_calls=np.full(36, 9),
    )
    costs = CostModel(snapshot)
    assert costs.startup_cost == pytest.approx(4)
    # The last row needs its clean slab too.
    assert costs.get_finishing_usage(np.array([30, 35]))[:, FORCE_CALLS] == pytest.approx([20, 28], rel=0.1)
    assert costs.compute_value_per_cost(1.0, costs.get_first_usage(np.array([0, 35]))) == pytest.approx(
        [0.2, 0.1]
    )


def test_estimate_replaces_an_older_prediction_and_is_no_energy(make_samples):
    samples = make_samples("ab", [0, -0.5], 0.5)
    predictions = samples.summarize(np.zeros(2))
    snapshot = replace(
        samples.snapshot, estimated_energy=np.array([-1, np.nan]), estimate_sigma=np.array([0.03, np.nan])
    )
    ranking = CandidateRanking(samples.objective, snapshot, predictions)
    assert ranking.get_predicted() == pytest.approx([-1, -0.5])
    assert ranking.get_sigma() == pytest.approx([ranking.get_estimated_sigma()[0], 0.5])
    assert ranking.find_outdated().tolist() == [True, False]


@pytest.mark.parametrize("rank", ["group", "candidate"])
def test_best_estimate_is_finished_when_the_predicted_winners_cannot_be_picked(make_plan, rank):
    options = {"estimated": [1, 3], "energies": {2: 0}, "objective": {"top": 1, "rank": rank}}
    plan = make_plan("abcdd", [-3, -0.3, 0, 1, -2], remaining_budget=0, **options)
    assert get_limits(plan)[1] == CONVERGE
    assert not {0, 4} & set(plan.rows)
