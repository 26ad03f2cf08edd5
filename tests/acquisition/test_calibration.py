import numpy as np
import pandas as pd
import pytest
import torch

from catsieve.acquisition.calibration import Calibration
from catsieve.acquisition.config import AcquisitionConfig
from catsieve.acquisition.stopping import is_model_validated


@pytest.mark.parametrize("degrees_of_freedom", [2, 100])
def test_calibration_matches_recent_residuals(make_snapshot, degrees_of_freedom):
    generator = np.random.default_rng(0)
    recent_residuals = 3 * generator.standard_t(degrees_of_freedom, 100)
    energies = dict(enumerate(0.1 * np.concatenate([np.full(200, 50.0), recent_residuals])))
    snapshot = make_snapshot(300, energies, selection_mean=np.zeros(300), selection_sigma=np.full(300, 0.1))
    calibration = Calibration.from_snapshot(snapshot, pd.Series(range(300)))
    assert np.mean(abs(recent_residuals) < 1.645 * calibration.scale) == pytest.approx(0.9, abs=0.02)
    errors = calibration.transform_normal_samples(torch.tensor(generator.normal(size=10_000)))
    median_error = calibration.scale * errors.abs().median()
    assert median_error == pytest.approx(np.median(abs(recent_residuals)), rel=0.2)


@pytest.mark.parametrize(("second_energy", "low", "high"), [(-2.0, 0.7, 1), (-1.0, 0, 0.05)])
def test_migration_probability_is_learned_from_unexpected_ties(make_snapshot, second_energy, low, high):
    energies = dict(enumerate([-2.0, second_energy] * 50))
    snapshot = make_snapshot(100, energies, selection_mean=-np.ones(100), selection_sigma=np.full(100, 0.1))
    calibration = Calibration.from_snapshot(snapshot, pd.Series(np.arange(100) // 2))
    assert low < calibration.migration_probability < high


def test_early_stop_validates_the_model_without_changing_the_scale(make_snapshot):
    has_prediction = np.isin(np.arange(30), range(5, 25))
    snapshot = make_snapshot(
        30,
        {0: -1.0},
        dict.fromkeys(range(1, 25), "stopped"),
        selection_mean=np.where(has_prediction, -1, np.nan),
        selection_sigma=np.where(has_prediction, 0.1, np.nan),
    )
    groups = pd.Series(range(30))
    calibration = Calibration.from_snapshot(snapshot, groups)
    assert calibration.validated_count == 20
    assert is_model_validated(calibration, AcquisitionConfig())
    assert calibration.scale == Calibration.from_snapshot(make_snapshot(30), groups).scale
