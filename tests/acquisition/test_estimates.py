from dataclasses import replace

import numpy as np
import pytest

from catsieve.acquisition.estimates import (
    EstimateCalibration,
    calibrate_estimates,
    treat_estimates_as_results,
)
from catsieve.acquisition.records import CampaignSnapshot, encode_states
from catsieve.surrogates.config import Z90


def simulate_estimates(rng, count, bias, scale, degrees, predicted_sigma=0.3):
    """Return a snapshot of finished rows. Their estimates' errors have Student's t distribution."""
    indicators = rng.lognormal(np.log(0.06), 0.4, count)
    energies = predicted_sigma * rng.normal(size=count)
    return CampaignSnapshot(
        encode_states(["done"] * count),
        energies,
        np.arange(count) + 1,
        selection_mean=np.zeros(count),
        selection_sigma=np.full(count, predicted_sigma),
        first_estimate=energies - indicators * (bias + scale * rng.standard_t(degrees, count)),
        first_estimate_sigma=indicators,
    )


@pytest.mark.parametrize(("bias", "scale", "degrees"), [(0, 1, 50), (-1, 0.5, 3), (1, 2, 4), (0, 1, 2)])
def test_intervals_hold_ninety_percent_after_thirty_relaxations(bias, scale, degrees):
    rng = np.random.default_rng(0)
    unseen = simulate_estimates(rng, 2000, bias, scale, degrees)
    coverages = []
    for _ in range(20):
        calibration = EstimateCalibration.from_snapshot(simulate_estimates(rng, 30, bias, scale, degrees))
        estimates, sigmas = calibration.apply(unseen.first_estimate, unseen.first_estimate_sigma)
        coverages.append(np.mean(abs(unseen.energy - estimates) < Z90 * sigmas))
    assert 0.85 < np.mean(coverages) < 0.95


def test_finishing_only_the_lowest_estimates_gives_no_false_bias():
    snapshot = simulate_estimates(np.random.default_rng(0), 1000, 0, 1, 50, predicted_sigma=0.1)
    is_finished = snapshot.first_estimate < np.quantile(snapshot.first_estimate, 0.2)
    snapshot = replace(snapshot, energy=np.where(is_finished, snapshot.energy, np.nan))
    apparent_bias = np.nanmedian((snapshot.energy - snapshot.first_estimate) / snapshot.first_estimate_sigma)
    assert apparent_bias > 0.6
    assert abs(EstimateCalibration.from_snapshot(snapshot).bias) < 0.3


def test_one_outlier_barely_changes_the_calibration():
    snapshot = simulate_estimates(np.random.default_rng(0), 30, 0, 1, 50)
    expected = EstimateCalibration.from_snapshot(snapshot)
    snapshot.energy[5] -= 2
    calibration = EstimateCalibration.from_snapshot(snapshot)
    assert calibration.scale < 1.6 * expected.scale
    assert calibration.bias == pytest.approx(expected.bias, abs=0.2)


def test_calibration_is_applied_once_and_drops_rejected_estimates(make_snapshot):
    snapshot = make_snapshot(
        3,
        states={0: "estimated", 1: "estimated"},
        estimated_energy=np.array([-1, 5, np.nan]),
        estimate_sigma=np.array([0.05, 2, np.nan]),
    )
    calibrated = calibrate_estimates(snapshot)
    assert calibrated.has_label.tolist() == [True, False, False]
    assert 0.05 < calibrated.estimate_sigma[0] < 0.2
    assert calibrate_estimates(calibrated) is calibrated


def test_only_sharp_estimates_test_the_model(make_snapshot):
    snapshot = make_snapshot(
        3,
        energies={2: 0.5},
        states={0: "estimated", 1: "estimated"},
        estimated_energy=np.array([-1, -2, np.nan]),
        estimate_sigma=np.array([0.05, 0.5, np.nan]),
        selection_sigma=np.full(3, 0.2),
    )
    np.testing.assert_array_equal(treat_estimates_as_results(snapshot).energy, [-1, np.nan, 0.5])
    assert np.isnan(snapshot.energy[0])
