"""The probability that a start improves on its group's lowest result, calibrated on the earlier picks.

Energies within a group are discrete, since starts relax into a few minima. A continuous posterior therefore
overrates a start that is predicted near the lowest result, which mostly ties with it, and underrates a
start far above, which can slide into a minimum that nothing has reached. A stop rule sums these
probabilities, so they are fitted directly, by a probit regression on what each pick then achieved.
"""

from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy.stats import norm

from catsieve.acquisition.calibration import compute_sigma_scale
from catsieve.acquisition.records import PENDING_STATES, CampaignSnapshot
from catsieve.acquisition.relations import StartRelations

# The prior of the coefficients of `_build_features`, from replays on training data.
PRIOR_COEFFICIENTS = np.array([-0.55, -0.7, -0.3, 0.1, 0.0, 0.6])
PRIOR_COEFFICIENT_STDS = np.array([0.3, 0.12, 0.2, 0.2, 0.3, 0.3])
MIN_HALF_LIFE = 100  # trials, since the model and the kind of pick both change
HALF_LIFE_FRACTION = 0.25  # of all trials
NEWTON_STEP_COUNT = 8
UNTRIED_KIND_CORRELATION = 0.5  # of the errors of starts whose kind of site has no result

MERGE_TOLERANCE_EV = 0.05
PRIOR_MERGE_PROBABILITY = 0.7
PRIOR_MERGE_COUNT = 6


@dataclass(frozen=True, eq=False)
class ImprovementForecast:
    """The starts without a result whose group has one. Start i improves if a normal error is below its score.

    Attributes:
        rows: Their pool rows, (starts,).
        levels: The lowest result of each one's group in eV, (starts,).
        features: (starts, coefficients). The score is their product with the coefficients.
        coefficients: The posterior mode, (coefficients,).
        covariance: The posterior covariance of `coefficients`.
        kinds: Each one's kind of site, (starts,), numbered from 0.
        kind_correlations: The fraction of its error's variance that it shares with its kind, (starts,).
    """

    rows: np.ndarray
    levels: np.ndarray
    features: np.ndarray
    coefficients: np.ndarray
    covariance: np.ndarray
    kinds: np.ndarray
    kind_correlations: np.ndarray


def tabulate_results(snapshot: CampaignSnapshot, relations: StartRelations) -> pd.DataFrame:
    """Return the picks with a result, by pool row in order of selection, and what was known before each.

    A run that was stopped early has an infinite one. The columns
    are `energy`; `level`, the group's lowest earlier energy (NaN if none); the numbers of earlier results
    `group_count`, `kind_count` and `minimum_count`; and `is_merged`, which says that the energy repeats the
    first one of the same minimum on the potential.
    """
    energies = np.where(snapshot.has_state("stopped"), np.inf, snapshot.energy)
    rows = np.flatnonzero(~np.isnan(energies))
    rows = rows[np.argsort(snapshot.order[rows])]
    energy = pd.Series(energies[rows], rows)
    groups = relations.groups[rows]
    by_minimum = energy.groupby(relations.minima[rows])
    minimum_count = by_minimum.cumcount()
    return pd.DataFrame(
        {
            "energy": energy,
            "level": energy.groupby(groups).cummin().groupby(groups).shift(),
            "group_count": energy.groupby(groups).cumcount(),
            "kind_count": energy.groupby(relations.kinds[rows]).cumcount(),
            "minimum_count": minimum_count,
            "is_merged": (minimum_count > 0)
            & ((energy - by_minimum.transform("first")).abs() < MERGE_TOLERANCE_EV),
        }
    )


def estimate_merge_probability(results: pd.DataFrame) -> float:
    """Return how often starts with one minimum on the potential had one energy, in `tabulate_results`."""
    is_trial = (results["minimum_count"] > 0) & np.isfinite(results["energy"])
    merged_count = results["is_merged"].sum() + PRIOR_MERGE_PROBABILITY * PRIOR_MERGE_COUNT
    return float(merged_count / (is_trial.sum() + PRIOR_MERGE_COUNT))


def forecast_improvements(
    snapshot: CampaignSnapshot,
    relations: StartRelations,
    results: pd.DataFrame,
    mean: np.ndarray,
    sigma: np.ndarray,
    tolerance: float,
) -> ImprovementForecast:
    """Fit the regression to the picks that followed a result in their group, and apply it to open starts.

    Args:
        snapshot: The candidates' states, and the predictions at each pick.
        relations: Of the pool's rows.
        results: From `tabulate_results`. A merged pick is no trial, since the samples model merging apart.
        mean: The current predictions in eV, (rows,).
        sigma: Their uncalibrated sigmas in eV, (rows,).
        tolerance: An improvement is lower than the group's lowest result by more than this, in eV.
    """
    has_prediction = np.isfinite(snapshot.selection_sigma[results.index])
    residuals = (
        (results["energy"] - snapshot.selection_mean[results.index]).abs()
        / snapshot.selection_sigma[results.index]
    ).to_numpy()
    # The recent residuals swing with the kind of pick, which the regression would have to undo.
    sigma_scale = compute_sigma_scale(residuals[np.isfinite(residuals)], recent_count=len(residuals))

    trials = results[np.isfinite(results["level"]) & has_prediction & ~results["is_merged"]]
    thresholds = trials["level"].to_numpy() - tolerance
    is_improvement = trials["energy"] < thresholds
    by_kind = is_improvement.groupby(relations.kinds[trials.index])
    trial_sigma = sigma_scale * snapshot.selection_sigma[trials.index]
    trial_features = _build_features(
        (snapshot.selection_mean[trials.index] - thresholds) / trial_sigma,
        trials["group_count"].to_numpy(),
        trials["kind_count"].to_numpy(),
        trials["minimum_count"].to_numpy(),
        ((by_kind.cumsum() - is_improvement) / (by_kind.cumcount() + 1)).to_numpy(),
    )
    coefficients, covariance = _fit_probit(trial_features, is_improvement.to_numpy())

    levels = np.full(len(mean), np.inf)  # by group
    np.minimum.at(levels, relations.groups[results.index], results["energy"].to_numpy())
    is_unknown = snapshot.has_state("open", *PENDING_STATES) & np.isnan(snapshot.estimated_energy)
    rows = np.flatnonzero(is_unknown & np.isfinite(levels[relations.groups]))
    levels = levels[relations.groups[rows]]

    def count_results(indices: np.ndarray) -> np.ndarray:
        return np.bincount(indices[results.index], minlength=indices.max() + 1)[indices[rows]]

    kind_counts = count_results(relations.kinds)
    features = _build_features(
        (mean[rows] - levels + tolerance) / (sigma_scale * sigma[rows]),
        count_results(relations.groups),
        kind_counts,
        count_results(relations.minima),
        (by_kind.sum() / (by_kind.size() + 1)).reindex(relations.kinds[rows], fill_value=0).to_numpy(),
    )
    kinds = pd.factorize(relations.kinds[rows])[0]
    kind_correlations = UNTRIED_KIND_CORRELATION / (1 + kind_counts)
    return ImprovementForecast(rows, levels, features, coefficients, covariance, kinds, kind_correlations)


def _build_features(
    z_scores: np.ndarray,
    group_counts: np.ndarray,
    kind_counts: np.ndarray,
    minimum_counts: np.ndarray,
    kind_rates: np.ndarray,
) -> np.ndarray:
    """Return the (starts, 6) regressors, given the sigmas to an improvement and the earlier results."""
    heavy_tailed_scores = np.where(z_scores > 0, np.arcsinh(z_scores), z_scores)
    constant = np.ones(len(z_scores))
    return np.column_stack(
        [
            constant,
            heavy_tailed_scores,
            np.log(group_counts),
            kind_counts == 0,
            minimum_counts > 0,
            kind_rates,
        ]
    )


def _fit_probit(features: np.ndarray, is_improvement: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the coefficients' posterior mode and Laplace covariance. The trials come oldest first."""
    half_life = max(MIN_HALF_LIFE, HALF_LIFE_FRACTION * len(features))
    weights = 0.5 ** (np.arange(len(features))[::-1] / half_life)
    signed_features = np.where(is_improvement[:, None], features, -features)
    prior_precision = np.diag(PRIOR_COEFFICIENT_STDS**-2)
    coefficients = PRIOR_COEFFICIENTS
    for _ in range(NEWTON_STEP_COUNT):
        scores = signed_features @ coefficients
        mills_ratios = np.exp(norm.logpdf(scores) - norm.logcdf(scores))
        gradient = (weights * mills_ratios) @ signed_features
        gradient -= prior_precision @ (coefficients - PRIOR_COEFFICIENTS)
        curvatures = weights * mills_ratios * (mills_ratios + scores)
        covariance = np.linalg.inv(prior_precision + features.T * curvatures @ features)
        coefficients = coefficients + covariance @ gradient
    return coefficients, covariance
