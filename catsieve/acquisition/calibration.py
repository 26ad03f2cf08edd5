"""Calibration of the model's errors on the predictions that were recorded before each calculation.

A standardized residual is |calculated - predicted| divided by the model's uncalibrated sigma. The report
imports this module, so it uses tensors without importing torch.
"""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
from scipy.special import stdtrit

from catsieve.acquisition.records import CampaignSnapshot
from catsieve.surrogates.config import Z90

if TYPE_CHECKING:
    from torch import Tensor

Z50 = 0.674  # the median absolute value of a standard normal variable
RECENT_RESIDUAL_COUNT = 100  # the model and the kind of pick both change, so old residuals say little
# Pseudo-observations from a heavy-tailed, overconfident model. They dominate until there are real residuals.
PRIOR_RESIDUALS = stdtrit(3, np.linspace(0.55, 0.97, 8)) * 1.2
MAX_TAIL_EXPONENT = 1.8
UNPICKED_ERROR_RATIO = 1.5  # on validation data, of the candidates that picks avoid

TIE_TOLERANCE_EV = 0.03
MIN_UNEXPECTED_GAP_EV = 0.15
PRIOR_MIGRATION_COUNT = 2
PRIOR_TRIAL_COUNT = 12


@dataclass(frozen=True)
class Calibration:
    """The distribution of errors that posterior samples are drawn with.

    Attributes:
        scale: The factor on the model's sigma.
        tail_exponent: An error grows as this power of a normal sample.
        migration_probability: The probability that a start relaxes into its group's lowest minimum,
            whatever its predicted energy.
        validated_count: The number of predictions that a calculation has tested.
        widening: The part of `scale` that `widen` has added.
    """

    scale: float
    tail_exponent: float
    migration_probability: float
    validated_count: int
    widening: float = 1.0

    @classmethod
    def from_snapshot(cls, snapshot: CampaignSnapshot, groups: pd.Series) -> Calibration:
        """Fit a calibration to the results in `snapshot`. `groups` has each pool row's group name."""
        residuals = np.abs(snapshot.energy - snapshot.selection_mean) / snapshot.selection_sigma
        rows = np.flatnonzero(np.isfinite(residuals))
        residuals = residuals[rows[np.argsort(snapshot.order[rows])]]
        median, upper_decile = _compute_residual_quantiles(residuals[-RECENT_RESIDUAL_COUNT:])
        tail_exponent = np.log(upper_decile / median) / np.log(Z90 / Z50)
        # A run that was stopped early has no residual, but it did test the model.
        stopped_count = int((snapshot.has_state("stopped") & np.isfinite(snapshot.selection_mean)).sum())
        return cls(
            scale=compute_sigma_scale(residuals),
            tail_exponent=float(np.clip(tail_exponent, 1, MAX_TAIL_EXPONENT)),
            migration_probability=_estimate_migration_probability(snapshot, groups),
            validated_count=len(rows) + stopped_count,
        )

    def widen(self) -> Calibration:
        """Return a calibration for the candidates that picks avoid: a larger scale and the heaviest tails."""
        return replace(
            self,
            scale=UNPICKED_ERROR_RATIO * self.scale,
            tail_exponent=MAX_TAIL_EXPONENT,
            widening=UNPICKED_ERROR_RATIO * self.widening,
        )

    def transform_normal_samples(self, samples: Tensor) -> Tensor:
        """Return heavy-tailed errors, in calibrated sigmas, for standard normal `samples` of any shape.

        The result is sign(z) × Z90 × |z / Z90| ** tail_exponent, which keeps the 90% interval.
        """
        powers = samples.abs().div_(Z90).log_().mul_(self.tail_exponent).exp_()  # faster than **
        return powers.mul_(Z90).copysign_(samples)


def compute_sigma_scale(residuals: np.ndarray, recent_count: int = RECENT_RESIDUAL_COUNT) -> float:
    """Return the factor on sigma that puts 90% of the last `recent_count` `residuals` within Z90 sigmas."""
    _, upper_decile = _compute_residual_quantiles(residuals[-recent_count:])
    return float(upper_decile / Z90)


def _compute_residual_quantiles(residuals: np.ndarray) -> np.ndarray:
    """Return the median and the 90th percentile of `residuals`, pooled with the prior ones."""
    pooled = np.concatenate([residuals, PRIOR_RESIDUALS])
    return np.quantile(pooled, [0.5, 0.9]) + 1e-3


def _estimate_migration_probability(snapshot: CampaignSnapshot, groups: pd.Series) -> float:
    """Return how often a pick that was predicted well above its group's lowest energy so far tied with it."""
    rows = np.flatnonzero(np.isfinite(snapshot.energy))
    rows = rows[np.argsort(snapshot.order[rows])]
    picks = groups.iloc[rows].to_frame("group")
    picks = picks.assign(energy=snapshot.energy[rows], predicted=snapshot.selection_mean[rows])
    previous_minimum = picks.groupby("group")["energy"].cummin().groupby(picks["group"]).shift()
    is_trial = picks["predicted"] > previous_minimum + MIN_UNEXPECTED_GAP_EV
    is_tie = (picks["energy"] - previous_minimum).abs() < TIE_TOLERANCE_EV
    return float(((is_trial & is_tie).sum() + PRIOR_MIGRATION_COUNT) / (is_trial.sum() + PRIOR_TRIAL_COUNT))
