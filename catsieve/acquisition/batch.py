"""Batch selection: score the pool once, shortlist the best, and select from the shortlist greedily."""

from collections.abc import Callable

import numpy as np
import pandas as pd
import torch

from catsieve.acquisition.functions import (
    DiscoveryAcquisition,
    GainEstimator,
    ScoreFunction,
    Shortlist,
    compute_screening_score,
    create_standard_function,
)
from catsieve.acquisition.records import FAILURE_STATES, CampaignSnapshot
from catsieve.acquisition.samples import PosteriorSamples, map_row_chunks
from catsieve.surrogates.parallel import map_chunks

SHORTLIST_SIZE = 1000  # plus the batch size
TIE_BREAK_WEIGHT = 1e-6  # orders the candidates that no sample favors
PENDING_UNIT_PENALTY = 1e4  # puts a unit with a pending calculation behind all others
MIN_SUCCESS_PROBABILITY = 0.02  # no start is excluded permanently
PRIOR_MARKED_SUCCESS_RATE = 0.4
PRIOR_MARKED_COUNT = 3
PREDICTION_CHUNK_SIZE = 16_384


def select_batch(
    function_name: str,
    samples: PosteriorSamples,
    table: pd.DataFrame,
    is_eligible: np.ndarray,
    success_probability: np.ndarray,
    count: int,
) -> tuple[np.ndarray, np.ndarray]:
    """Select the candidates to calculate next.

    Args:
        function_name: The value of `acquisition.function`.
        samples: The posterior samples of the pool.
        table: The pool's table.
        is_eligible: A mask of the candidates that may be selected.
        success_probability: Each candidate's probability of a usable result.
        count: The maximum batch size.

    Returns:
        The selected pool rows, best first, and every candidate's priority, which is NaN unless eligible.
    """
    if function_name == "random" or not is_eligible.any():
        priority = torch.rand(len(is_eligible)).double().numpy()
        rows = np.flatnonzero(is_eligible)[np.argsort(-priority[is_eligible])[:count]]
    elif function_name == "auto":
        rows, priority = _select_by_discovery(samples, table, is_eligible, success_probability, count)
    else:
        rows, priority = _select_by_standard_function(function_name, samples, is_eligible, count)
    return rows, np.where(is_eligible, priority, np.nan)


def predict_success_probability(
    features: np.ndarray, snapshot: CampaignSnapshot, is_eligible: np.ndarray, is_marked: np.ndarray
) -> np.ndarray:
    """Return the probability that each candidate's run ends with an energy or is stopped early.

    Args:
        features: The surrogate's features, (candidates, features).
        snapshot: A random forest is trained on its finished picks. It applies once they include both a
            success and a failure.
        is_eligible: A mask of the candidates that the forest predicts for.
        is_marked: A mask of the starts that were anomalous on the potential. They get at most the success
            rate of the marked picks so far.
    """
    is_picked = snapshot.order > 0
    is_success = snapshot.has_state("done", "stopped", "estimated") & is_picked
    is_failure = snapshot.has_state(*FAILURE_STATES) & is_picked
    is_finished = is_success | is_failure
    marked_success_count = (is_marked & is_success).sum() + PRIOR_MARKED_SUCCESS_RATE * PRIOR_MARKED_COUNT
    marked_success_rate = marked_success_count / ((is_marked & is_finished).sum() + PRIOR_MARKED_COUNT)
    probability = np.where(is_marked, max(marked_success_rate, MIN_SUCCESS_PROBABILITY), 1.0)
    if not (is_success.any() and is_failure.any()):
        return probability
    from sklearn.ensemble import RandomForestClassifier  # slow to import

    forest = RandomForestClassifier(
        50, min_samples_leaf=2, max_features=0.5, random_state=0, n_jobs=torch.get_num_threads()
    )
    forest.fit(features[is_finished], is_success[is_finished])
    forest.n_jobs = 1  # threads would sum the trees' votes in any order, which is not reproducible
    eligible_rows = np.flatnonzero(is_eligible)

    def predict_chunk(chunk: slice) -> None:
        rows = eligible_rows[chunk]
        predicted = forest.predict_proba(features[rows])[:, 1]
        probability[rows] = predicted.clip(MIN_SUCCESS_PROBABILITY, probability[rows])

    map_chunks(predict_chunk, len(eligible_rows), PREDICTION_CHUNK_SIZE)
    return probability


def _select_by_discovery(
    samples: PosteriorSamples,
    table: pd.DataFrame,
    is_eligible: np.ndarray,
    success_probability: np.ndarray,
    count: int,
) -> tuple[np.ndarray, np.ndarray]:
    """Select by `DiscoveryAcquisition`, times the success probability, per calculation."""
    estimator = GainEstimator(samples)
    success = torch.tensor(success_probability)
    cost = torch.tensor(samples.snapshot.cost)
    priority = torch.cat(map_row_chunks(estimator.compute_gain, samples.energies)) * success / cost
    if samples.objective.has_solution:
        uncertainty = torch.cat(map_row_chunks(estimator.compute_uncertainty, samples.energies))
        screening_score = priority + uncertainty + TIE_BREAK_WEIGHT * compute_screening_score("ucb", samples)
    else:  # the shortlist represents the pool, so it is a random sample weighted by sigma
        screening_score = torch.rand(len(is_eligible)).log() / samples.sigma

    shortlist = _build_shortlist(samples, screening_score, is_eligible, count)
    acquisition = DiscoveryAcquisition(shortlist, estimator)
    rows = shortlist.rows
    surface_codes, surfaces = pd.factorize(table["surface"].iloc[rows.numpy()])
    tie_break = TIE_BREAK_WEIGHT * torch.sigmoid(shortlist.mean - shortlist.mean.max() + samples.sigma[rows])

    def mark_pending(row: int) -> None:
        acquisition.mark_pending(row)
        is_same_surface = torch.as_tensor(surface_codes == surfaces.get_loc(table["surface"].iat[row]))
        cost[rows[is_same_surface]] = 1  # their clean slab is now paid for

    def compute_value_per_calculation(inputs: torch.Tensor) -> torch.Tensor:
        return (acquisition(inputs) + tie_break) * success[rows] / cost[rows]

    selected_rows, scores = _select_greedily(
        shortlist, compute_value_per_calculation, mark_pending, is_eligible, count
    )
    priority[rows] = scores
    return selected_rows, priority.numpy()


def _select_by_standard_function(
    function_name: str, samples: PosteriorSamples, is_eligible: np.ndarray, count: int
) -> tuple[np.ndarray, np.ndarray]:
    """Select by one of BoTorch's functions, one candidate of a unit at a time."""
    screening_score = compute_screening_score(function_name, samples)
    shortlist = _build_shortlist(samples, screening_score, is_eligible, count)
    acquisition = create_standard_function(function_name, shortlist, samples)
    units = samples.unit_indices[shortlist.rows]
    penalty = torch.zeros(len(units), dtype=torch.double)

    def mark_pending(row: int) -> None:
        penalty.add_(PENDING_UNIT_PENALTY * (units == samples.unit_indices[row]))

    selected_rows, scores = _select_greedily(
        shortlist, lambda inputs: acquisition(inputs) - penalty, mark_pending, is_eligible, count
    )
    priority = screening_score - screening_score.max() + scores.min()  # the shortlist comes first
    priority[shortlist.rows] = scores
    return selected_rows, priority.numpy()


def _build_shortlist(
    samples: PosteriorSamples, score: torch.Tensor, is_eligible: np.ndarray, count: int
) -> Shortlist:
    """Return the eligible candidates with the highest `score`, followed by the pending ones."""
    eligible_rows = torch.tensor(np.flatnonzero(is_eligible))
    order = score[eligible_rows].argsort(descending=True, stable=True)
    best_rows = eligible_rows[order[: SHORTLIST_SIZE + count]]
    rows = torch.cat([best_rows, torch.tensor(samples.snapshot.pending_rows)])
    merit = samples.objective.compute_merit(samples, samples.mean)
    return Shortlist(rows, merit[rows], samples.compute_covariance(rows))


def _select_greedily(
    shortlist: Shortlist,
    score_function: ScoreFunction,
    mark_pending: Callable[[int], None],
    is_eligible: np.ndarray,
    count: int,
) -> tuple[np.ndarray, torch.Tensor]:
    """Return up to `count` pool rows, and the shortlist's scores before the first of them was selected.

    `mark_pending` is called with the pool row of each pending or newly selected candidate.
    """
    is_available = torch.tensor(is_eligible[shortlist.rows.numpy()])
    for index in (~is_available).nonzero().flatten().tolist():
        shortlist.mark_pending(index)
        mark_pending(int(shortlist.rows[index]))
    initial_scores = score_function(shortlist.inputs)
    selected_rows: list[int] = []
    for _ in range(min(count, int(is_available.sum()))):
        scores = score_function(shortlist.inputs) if selected_rows else initial_scores
        index = int(scores.where(is_available, -torch.inf).argmax())
        is_available[index] = False
        selected_rows.append(int(shortlist.rows[index]))
        shortlist.mark_pending(index)
        mark_pending(selected_rows[-1])
    return np.array(selected_rows, int), initial_scores
