import numpy as np
import pandas as pd
import pytest

from catsieve.acquisition.config import AcquisitionConfig, ObjectiveConfig
from catsieve.acquisition.objectives import create_objective
from catsieve.acquisition.quantity import Quantity
from catsieve.acquisition.stopping import apply_stop_rule, is_out_of_reach


def get_stop_reason(samples, **options):
    _, stop_reason = apply_stop_rule(samples, AcquisitionConfig(**options))
    return stop_reason


def get_eligible_rows(samples, **options):
    is_eligible, _ = apply_stop_rule(samples, AcquisitionConfig(**options))
    return np.flatnonzero(is_eligible).tolist()


@pytest.mark.parametrize(
    ("options", "expected_reason"),
    [
        ({"confidence": 0.9}, "confidence reached: 0.9"),
        ({"confidence": 0.99}, None),
        ({"window": 0.45}, None),
        ({"window": 0.2}, "the energy window is empty"),
    ],
)
def test_stop_reason_follows_confidence_or_fixed_window(make_samples, options, expected_reason):
    samples = make_samples("aabb", [-2, -1.7, -1, 0], 0.3, {0: -2, 2: -1}, goal="minima")
    assert get_stop_reason(samples, **options) == expected_reason


def test_every_probable_unit_needs_an_energy(make_samples):
    samples = make_samples("abcdefghij", [-1] * 10, 0.01, dict.fromkeys(range(9), -1.0), goal="minima")
    assert get_stop_reason(samples, confidence=0.8) is None


@pytest.mark.parametrize(("top", "expected_reason"), [(None, None), (2, "confidence reached: 0.95")])
def test_target_stops_at_top_hits(make_samples, top, expected_reason):
    samples = make_samples(
        "abcd", [-1] * 4, 0.1, {0: -1, 1: -1}, goal="target", range=(-1.2, -0.8), rank="candidate", top=top
    )
    assert get_stop_reason(samples) == expected_reason


def test_target_without_hits_stops(make_samples):
    assert get_stop_reason(make_samples("aab", [-1, 0, -2], 0.1, {2: -2}, goal="target", range=(3, 4)))


@pytest.mark.parametrize(
    ("new_energies", "expected_rows", "expected_reason"),
    [({}, [1], None), ({1: -0.9}, [], "confidence reached: 0.95")],
)
def test_each_keeps_only_groups_below_confidence_eligible(
    make_samples, new_energies, expected_rows, expected_reason
):
    groups = ["a", "a", "b", "b", *["c"] * 6, *(f"settled{index}" for index in range(30))]
    energies = {0: -1.0, 2: -1.0} | dict.fromkeys(range(10, 40), -1.0) | new_energies
    states = dict.fromkeys(range(4, 9), "anomalous")
    samples = make_samples(groups, [-1, -0.95, -1, 1, *[0] * 36], 0.3, energies, states, goal="minima")
    assert get_eligible_rows(samples, each=True) == expected_rows
    assert get_stop_reason(samples, each=True) == expected_reason


@pytest.mark.parametrize("each", [False, True])
@pytest.mark.parametrize("goal", ["lowest", "highest", "minima"])
def test_stopped_run_with_low_prediction_does_not_prevent_stop(make_samples, goal, each):
    samples = make_samples("aaa", [-1, -3, 1], 0.3, {0: -1.0}, {1: "stopped"}, goal=goal, top=1)
    assert get_stop_reason(samples, each=each) == "confidence reached: 0.95"


def test_stopped_runs_do_not_count_toward_abandoning_a_group(make_samples):
    samples = make_samples("a" * 7, [0] * 7, 0.3, states=dict.fromkeys(range(6), "stopped"), goal="minima")
    assert get_eligible_rows(samples, each=True) == [6]


@pytest.mark.parametrize("seed", range(30))
def test_reachable_range_is_never_out_of_reach(make_snapshot, seed):
    generator = np.random.default_rng(seed)
    groups = np.repeat(list("uabcd"), 4)
    table = pd.DataFrame({"group": groups, "surface": groups, "pristine": "u", "adsorbate": "O"})
    energies = generator.normal(-1, 0.5, len(table))
    calculated_rows = generator.permutation(len(table))[: generator.integers(1, 20)]
    snapshot = make_snapshot(len(table), {row: energies[row] for row in calculated_rows})
    options = {
        "quantity": ("energy", "shift")[seed % 2],
        "descriptor": {"O": -2.0} if seed % 3 == 0 else None,
    }
    minima = energies.reshape(5, 4).min(axis=1)
    for value in Quantity(ObjectiveConfig(**options), table).evaluate(minima):
        config = ObjectiveConfig(goal="target", range=(value - 0.01, value + 0.01), **options)
        assert not is_out_of_reach(create_objective(config), table, snapshot)


def test_range_above_an_energy_of_every_group_is_out_of_reach(make_snapshot):
    table = pd.DataFrame({"group": list("aabb"), "surface": list("aabb"), "pristine": "", "adsorbate": "O"})
    objective = create_objective(ObjectiveConfig(goal="target", range=(0, 1)))
    assert not is_out_of_reach(objective, table, make_snapshot(4, {0: -0.1}))
    assert is_out_of_reach(objective, table, make_snapshot(4, {0: -0.1, 2: -0.1}))
