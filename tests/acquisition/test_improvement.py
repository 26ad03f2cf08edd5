import numpy as np
import pytest
from scipy.stats import norm

from catsieve.acquisition.config import AcquisitionConfig
from catsieve.acquisition.improvement import (
    ImprovementForecast,
    estimate_merge_probability,
    forecast_improvements,
    tabulate_results,
)
from catsieve.acquisition.window import compute_window_mask

GROUP_COUNT = 400
TOLERANCE_EV = 0.1


def make_forecast(rows, level, probability, kinds=None):
    count = len(rows)
    return ImprovementForecast(
        rows=np.array(rows),
        levels=np.full(count, level),
        features=np.ones((count, 1)),
        coefficients=np.array([norm.ppf(probability)]),
        covariance=np.array([[1e-9]]),
        kinds=np.arange(count) if kinds is None else np.array(kinds),
        kind_correlations=np.full(count, 0.5),
    )


@pytest.fixture
def forecast_third_starts(make_snapshot, make_relations):
    """Return a function of each group's second energy. Each start is predicted 1 sigma above the first."""

    def forecast_third_starts(second_energies, states=()):
        row_count = 3 * GROUP_COUNT
        energies = dict.fromkeys(range(GROUP_COUNT), -1.0) | second_energies
        mean = np.full(row_count, -0.8)
        sigma = np.full(row_count, 0.3)
        snapshot = make_snapshot(row_count, energies, states, selection_mean=mean, selection_sigma=sigma)
        relations = make_relations(np.arange(row_count) % GROUP_COUNT)
        results = tabulate_results(snapshot, relations)
        forecast = forecast_improvements(snapshot, relations, results, mean, sigma, TOLERANCE_EV)
        assert forecast.rows.tolist() == np.flatnonzero(snapshot.has_state("open")).tolist()
        return forecast

    return forecast_third_starts


def get_second_start_probability(forecast):
    """Return the probability for a start that is predicted like the trials, and follows one result."""
    features = forecast.features[1].copy()  # group 1 never improves
    features[2] = np.log(1)
    return norm.cdf(features @ forecast.coefficients)


@pytest.mark.parametrize("period", [2, 5, 25])
def test_predicted_rate_matches_observed_rate_of_improvements(forecast_third_starts, period):
    second_rows = range(GROUP_COUNT, 2 * GROUP_COUNT)
    forecast = forecast_third_starts({row: -1.0 if row % period else -1.5 for row in second_rows})
    assert get_second_start_probability(forecast) == pytest.approx(1 / period, rel=0.1, abs=0.015)


def test_early_stop_counts_as_no_improvement(forecast_third_starts):
    forecast = forecast_third_starts({}, dict.fromkeys(range(GROUP_COUNT, 2 * GROUP_COUNT), "stopped"))
    prior_probability = get_second_start_probability(forecast_third_starts({}))
    assert get_second_start_probability(forecast) < prior_probability / 3


@pytest.mark.parametrize(("second_energy", "low", "high"), [(-1.01, 0.95, 1), (-0.7, 0, 0.1)])
def test_merge_probability_is_learned_from_results(make_snapshot, make_relations, second_energy, low, high):
    pairs = np.arange(100) // 2
    snapshot = make_snapshot(100, dict(enumerate([-1.0, second_energy] * 50)))
    results = tabulate_results(snapshot, make_relations(pairs, minima=pairs))
    assert low < estimate_merge_probability(results) < high


@pytest.mark.parametrize(("predicted", "probability"), [(-1.0, 0.05), (1.0, 0.2)])
def test_samples_improve_at_the_forecast_rate(make_samples, predicted, probability):
    forecast = make_forecast([1], -1.0, probability)
    samples = make_samples("aa", [-1, predicted], 0.3, {0: -1.0}, improvements=forecast, goal="minima")
    assert samples.confidence == pytest.approx(1 - probability, abs=0.04)
    assert compute_window_mask(samples, AcquisitionConfig(confidence=0.99))[1]


def test_starts_of_a_group_tend_to_improve_together(make_samples):
    forecast = make_forecast(range(1, 11), -1.0, 0.1)
    samples = make_samples("a" * 11, [0] * 11, 0.3, {0: -1.0}, improvements=forecast, goal="minima")
    assert 0.9**10 + 0.1 < samples.confidence < 0.85


def test_starts_of_a_kind_share_errors_across_groups(make_samples):
    forecast = make_forecast([3, 4, 5], -1.0, 0.1, kinds=[0, 0, 1])
    energies = dict.fromkeys(range(3), -1.0)
    samples = make_samples("abcabc", [0] * 6, 1.0, energies, improvements=forecast, goal="minima")
    covariance = samples.compute_covariance(samples.group_indices.new_tensor([3, 4, 5])).numpy()
    assert covariance == pytest.approx(np.array([[1, 0.5, 0], [0.5, 1, 0], [0, 0, 1]]), abs=1e-5)
