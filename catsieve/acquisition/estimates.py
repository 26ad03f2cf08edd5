"""The bias and error of the energies that paused relaxations estimate, learned from those that then finished.

Queries import this module, so it uses neither torch nor SciPy.
"""

import math
from dataclasses import dataclass, replace

import numpy as np

from catsieve.acquisition.records import CampaignSnapshot
from catsieve.surrogates.config import Z90

ERROR_FLOOR_EV = 0.015  # two converged relaxations into one minimum differ by this much
MAX_INDICATOR_EV = 1.0  # beyond this, an estimate says nothing, as when the optimizer rejected the potential
MAX_SIGMA_RATIO = 1.5  # of an estimate to the prediction before it; a wider estimate adds too little
RECENT_RESIDUAL_COUNT = 200

# A residual, in units of the optimizer's error indicator, has a Student's t distribution. Its parameters are
# inferred on this grid.
BIAS_GRID = np.linspace(-4, 4, 41)
SCALE_GRID = np.geomspace(0.2, 40, 40)
HALF_WIDTH_BY_DEGREES_OF_FREEDOM = {2: 2.920, 4: 2.132, 30: 1.697}  # of the 90% interval
MAX_ERROR_SHARE = 0.5
PRIOR_BIAS_STD = 0.7  # in units of the scale
PRIOR_LOG_SCALE_STD = 0.7  # around a scale of 1


@dataclass(frozen=True)
class EstimateCalibration:
    """The distribution of the final energy around an estimate, in units of the optimizer's error indicator.

    Attributes:
        bias: The center of the final energy minus the estimate.
        scale: The half-width of the 90% interval, divided by Z90.
        tested_count: The number of estimates that a finished relaxation has tested.
    """

    bias: float
    scale: float
    tested_count: int

    @classmethod
    def from_snapshot(cls, snapshot: CampaignSnapshot) -> EstimateCalibration:
        """Fit a calibration to the first estimates of the `done` rows of `snapshot`.

        Mostly the estimates that look best are finished, and part of what makes them look so is their error.
        The likelihood is therefore that of the final energy given the estimate's surprise, which a selection
        on the estimate does not change.
        """
        rows = find_tested_rows(snapshot)[-RECENT_RESIDUAL_COUNT:]
        units = _get_error_units(snapshot.first_estimate_sigma[rows])
        residuals = (snapshot.energy[rows] - snapshot.first_estimate[rows]) / units
        surprises, surprise_stds = _compute_surprises(snapshot, rows) / units

        biases = BIAS_GRID[:, None, None]
        scales = SCALE_GRID[:, None]
        log_prior = -0.5 * (np.log(scales) / PRIOR_LOG_SCALE_STD) ** 2
        log_prior = log_prior - 0.5 * (biases / (PRIOR_BIAS_STD * scales)) ** 2 - np.log(scales)
        error_shares = np.minimum((scales / surprise_stds) ** 2, MAX_ERROR_SHARE)  # of a surprise's variance
        errors = residuals - biases + error_shares * surprises
        error_scales = scales * np.sqrt(1 - error_shares)
        log_posterior = np.array(
            [
                log_prior[..., 0] + _compute_log_density(errors, error_scales, degrees).sum(axis=-1)
                for degrees in HALF_WIDTH_BY_DEGREES_OF_FREEDOM
            ]
        )  # (degrees of freedom, biases, scales)
        weights = np.exp(log_posterior - log_posterior.max())
        weights /= weights.sum()

        half_widths = np.outer(list(HALF_WIDTH_BY_DEGREES_OF_FREEDOM.values()), SCALE_GRID)
        half_width = math.exp((weights.sum(axis=1) * np.log(half_widths)).sum())
        bias_weights = weights.sum(axis=(0, 2))
        bias = bias_weights @ BIAS_GRID
        bias_variance = bias_weights @ (BIAS_GRID - bias) ** 2
        return cls(float(bias), math.sqrt((half_width / Z90) ** 2 + bias_variance), len(rows))

    def apply(self, estimates: np.ndarray, indicators: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return `estimates` without their bias, and their calibrated sigmas.

        Args:
            estimates: In eV, (rows,).
            indicators: Their uncalibrated errors in eV. Both results are NaN beyond `MAX_INDICATOR_EV`.
        """
        units = _get_error_units(indicators)
        return estimates + self.bias * units, self.scale * units


def calibrate_estimates(snapshot: CampaignSnapshot) -> CampaignSnapshot:
    """Return `snapshot` with a calibrated `estimated_energy` and `estimate_sigma`, unless it has them."""
    if snapshot.has_calibrated_estimates or np.isnan(snapshot.estimated_energy).all():
        return snapshot
    calibration = EstimateCalibration.from_snapshot(snapshot)
    energies, sigmas = calibration.apply(snapshot.estimated_energy, snapshot.estimate_sigma)
    return replace(snapshot, estimated_energy=energies, estimate_sigma=sigmas, has_calibrated_estimates=True)


def treat_estimates_as_results(snapshot: CampaignSnapshot) -> CampaignSnapshot:
    """Return the calibrated `snapshot` with estimates in `energy`, only to test the model's predictions.

    Estimates beyond `MAX_SIGMA_RATIO` are left out. The errors of the others add to the residuals, so the
    test is conservative.
    """
    is_sharp = snapshot.estimate_sigma < MAX_SIGMA_RATIO * snapshot.selection_sigma
    if not is_sharp.any():
        return snapshot
    return replace(snapshot, energy=np.where(is_sharp, snapshot.estimated_energy, snapshot.energy))


def find_tested_rows(snapshot: CampaignSnapshot) -> np.ndarray:
    """Return the rows that have both a usable first estimate and an energy, in order of selection."""
    rows = np.flatnonzero(snapshot.first_estimate_sigma < MAX_INDICATOR_EV)
    rows = rows[np.isfinite(snapshot.energy[rows] + snapshot.first_estimate[rows])]
    return rows[np.argsort(snapshot.order[rows])]


def _compute_surprises(snapshot: CampaignSnapshot, rows: np.ndarray) -> np.ndarray:
    """Return (2, rows) in eV: each first estimate minus the prediction before it, and its standard deviation.

    Both are relative to all first estimates, finished or not. Without a prediction they are 0 and infinite.
    """
    all_rows = np.flatnonzero(snapshot.first_estimate_sigma < MAX_INDICATOR_EV)
    all_scores = (snapshot.first_estimate - snapshot.selection_mean)[all_rows] / snapshot.selection_sigma[
        all_rows
    ]
    all_scores = np.append(all_scores[np.isfinite(all_scores)], [-1, 1])  # as a calibrated model would give
    sigmas = snapshot.selection_sigma[rows]
    surprises = snapshot.first_estimate[rows] - snapshot.selection_mean[rows] - all_scores.mean() * sigmas
    return np.where(np.isnan(surprises), [[0], [np.inf]], [surprises, all_scores.std() * sigmas])


def _get_error_units(indicators: np.ndarray) -> np.ndarray:
    return np.where(indicators < MAX_INDICATOR_EV, np.hypot(indicators, ERROR_FLOOR_EV), np.nan)


def _compute_log_density(errors: np.ndarray, scales: np.ndarray, degrees: int) -> np.ndarray:
    """Return the log density of Student's t distribution with `degrees` of freedom."""
    constant = math.lgamma((degrees + 1) / 2) - math.lgamma(degrees / 2) - math.log(degrees * math.pi) / 2
    return constant - np.log(scales) - (degrees + 1) / 2 * np.log1p((errors / scales) ** 2 / degrees)
