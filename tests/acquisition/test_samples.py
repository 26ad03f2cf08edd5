import numpy as np
import pytest
from scipy.stats import norm


def test_group_confidence_is_probability_that_no_candidate_is_lower(make_samples):
    samples = make_samples("aabbc", [-2, -1.9, -1, 0, -1], 0.3, {0: -2}, {4: "failed"}, goal="minima")
    predictions = samples.summarize(np.zeros(5))
    assert predictions.group_confidence == pytest.approx([norm.cdf(0.2 / 0.3), 0, 0], abs=0.05)
    assert predictions.group_predicted[0] < -2
    assert np.isnan(predictions.group_predicted[2])


@pytest.mark.parametrize(("state", "expected_confidence"), [("failed", 0.63), ("anomalous", 1)])
def test_only_failed_candidate_may_still_be_lowest(make_samples, state, expected_confidence):
    samples = make_samples("aa", [-1, -1], 0.3, {0: -1.0}, {1: state}, goal="minima")
    assert samples.group_confidence.item() == pytest.approx(expected_confidence, abs=0.06)


@pytest.mark.parametrize("goal", ["lowest", "highest", "minima"])
def test_stopped_run_does_not_lower_its_groups_minimum(make_samples, goal):
    samples = make_samples("aaa", [-1, -3, 1], 0.3, {0: -1.0}, {1: "stopped"}, goal=goal, top=1)
    predictions = samples.summarize(np.zeros(3))
    assert predictions.group_predicted.item() == -1
    assert predictions.group_confidence.item() == 1


def test_start_equivalent_to_stopped_run_shares_its_lower_bound(make_samples):
    samples = make_samples(
        "aaa", [-1, -3, -3], 0.3, {0: -1.0}, {1: "stopped"}, equivalent_rows=[0, 1, 1], goal="minima"
    )
    assert samples.group_confidence.item() == pytest.approx(0.9, abs=0.01)
