"""Completion: the calculations that settle the winners' minima and those of their undoped surfaces."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
import torch

from catsieve.acquisition.config import AcquisitionConfig
from catsieve.acquisition.grouping import Grouping
from catsieve.acquisition.objectives.base import Objective
from catsieve.acquisition.quantity import Quantity
from catsieve.acquisition.ranking import CandidateRanking, rank_calculated, rank_groups
from catsieve.acquisition.records import CampaignSnapshot, PoolPredictions
from catsieve.acquisition.samples import PosteriorSamples
from catsieve.acquisition.stopping import find_abandoned_groups

MAX_RESERVE_FRACTION = 0.25  # of the budget, which leaves the rest for the ranking itself
ESTIMATED_ROW_WEIGHT = 2  # relative to an open row, since part of its cost is already spent


@dataclass(frozen=True, eq=False)
class Completion:
    """The calculations that the reported rows still need."""

    rows: np.ndarray  # open or estimated pool rows, the most urgent first
    winner_count: int  # the number of ranked rows that the campaign would report now
    has_undoped_groups: bool  # whether any reported shift needs an undoped group's minimum


def plan_completion(
    samples: PosteriorSamples, predictions: PoolPredictions, table: pd.DataFrame, config: AcquisitionConfig
) -> Completion:
    """Select the candidates that are expected to settle a query's top rows. Pending ones count as calculated.

    Args:
        samples: The posterior samples of the pool.
        predictions: The summary of `samples` that queries will read.
        table: The pool's table.
        config: Its `confidence` is the probability with which each minimum must be covered.
    """
    winners = _take_winners(samples.objective, _rank_units(samples, predictions, table, config))
    is_available = samples.snapshot.has_state("open", "estimated")
    if not samples.objective.selects_groups:
        return Completion(winners[is_available[winners]], len(winners), has_undoped_groups=False)
    undoped_groups, other_groups = _find_required_groups(samples, winners, table)
    # One undoped group serves all the dopants of its termination, so those groups come first.
    undoped_rows = _select_for_groups(samples, undoped_groups, config.confidence)
    other_rows = _select_for_groups(samples, other_groups, config.confidence)
    return Completion(np.concatenate([undoped_rows, other_rows]), len(winners), len(undoped_groups) > 0)


def find_unfinished_winners(
    samples: PosteriorSamples, predictions: PoolPredictions, table: pd.DataFrame, config: AcquisitionConfig
) -> np.ndarray:
    """Return the estimated rows that must be finished even if no further candidate is picked, best first.

    They are the winners among the picked candidates, or cover the lowest picked candidate of each winning
    group. Rivals that their estimates exclude are left out. The arguments are those of `plan_completion`.
    """
    objective = samples.objective
    snapshot = samples.snapshot
    if not (objective.has_solution and len(snapshot.estimated_rows)):
        return np.empty(0, int)
    units = samples.unit_indices.numpy()
    paused_units = pd.unique(units[snapshot.estimated_rows])
    if objective.requires_all_minima:
        return _select_for_groups(samples, paused_units, config.confidence, ignores_open=True)

    has_value = snapshot.has_state("done", "estimated")
    ranked_units = _rank_units(samples, predictions, table, config)
    winners = _take_winners(objective, ranked_units[np.isin(ranked_units, units[has_value])])
    if not objective.selects_groups:
        return winners[np.isin(winners, paused_units)]
    if objective.prefers_low_energy:  # a group may owe its rank to starts that will never be picked
        values = np.where(has_value, samples.mean.numpy(), np.nan)
        lowest_rows = rank_calculated(objective.config, table, values)["row"].to_numpy()
        winners = pd.unique(np.concatenate([_take_winners(objective, units[lowest_rows]), winners]))
    groups = np.concatenate(_find_required_groups(samples, winners, table))
    groups = groups[np.isin(groups, paused_units)]
    return _select_for_groups(samples, groups, config.confidence, ignores_open=True)


def is_reserve_reached(rows: np.ndarray, snapshot: CampaignSnapshot) -> bool:
    """Return whether calculating `rows` would spend some of the budget that can be reserved."""
    remaining_budget = snapshot.remaining_budget - snapshot.cost[rows].sum()
    return bool(remaining_budget < MAX_RESERVE_FRACTION * snapshot.total_budget)


def reserve_budget(
    rows: np.ndarray, required_rows: np.ndarray, table: pd.DataFrame, snapshot: CampaignSnapshot
) -> np.ndarray:
    """Return `rows`, with `required_rows` inserted at the point where the budget would no longer cover them.

    Args:
        rows: The selected pool rows, best first.
        required_rows: The pool rows of a `Completion`.
        table: The pool's table.
        snapshot: Gives the costs and the budget.
    """

    def get_costs(batch: np.ndarray) -> np.ndarray:
        shares_clean_slab = table["surface"].take(batch).duplicated()
        costs = np.where(shares_clean_slab, 1, snapshot.cost[batch])
        return np.where(np.isin(batch, snapshot.estimated_rows), 0, costs)  # a continuation is free

    reserve = min(get_costs(required_rows).sum(), MAX_RESERVE_FRACTION * snapshot.total_budget)
    is_affordable = get_costs(rows).cumsum() <= snapshot.remaining_budget - reserve
    if is_affordable.all():
        return rows
    return pd.unique(np.concatenate([rows[is_affordable], required_rows, rows]))


def _rank_units(
    samples: PosteriorSamples, predictions: PoolPredictions, table: pd.DataFrame, config: AcquisitionConfig
) -> np.ndarray:
    """Return the groups or candidates that a query would rank, best first. `minima` has no winners."""
    objective = samples.objective
    if objective.requires_all_minima:
        return np.empty(0, int)
    ranking = CandidateRanking(objective, samples.snapshot, predictions)
    if objective.selects_groups:
        grouping = _get_grouping(samples)
        ranks = rank_groups(ranking, grouping, table.take(grouping.first_rows), config)["rank"].array
    else:
        ranks = ranking.get_ranks()
    rank_values = ranks.to_numpy(float, na_value=np.nan)
    units = np.flatnonzero(~np.isnan(rank_values))
    return units[np.argsort(rank_values[units])]


def _take_winners(objective: Objective, ranked_units: np.ndarray) -> np.ndarray:
    return ranked_units[: int(min(len(ranked_units), objective.max_winner_rank))]


def _find_required_groups(
    samples: PosteriorSamples, winners: np.ndarray, table: pd.DataFrame
) -> tuple[np.ndarray, np.ndarray]:
    """Return the undoped groups that the shifts of `winners` need, and the other groups of their values."""
    shift = Quantity.from_shift(table.take(_get_grouping(samples).first_rows))
    winner_terms = samples.quantity.terms[winners].ravel()
    if (
        samples.objective.requires_all_minima
    ):  # every group is reported, and the stop rule covers their minima
        undoped_groups = shift.terms[shift.is_defined, 1]
    else:
        undoped_groups = shift.terms[winner_terms[shift.is_defined[winner_terms]], 1]
    undoped_groups = pd.unique(undoped_groups[~find_abandoned_groups(samples)[undoped_groups]])
    return undoped_groups, pd.unique(winner_terms[~np.isin(winner_terms, undoped_groups)])


def _get_grouping(samples: PosteriorSamples) -> Grouping:
    return Grouping(pd.Series(range(samples.group_count)), samples.group_indices.numpy())


def _select_for_groups(
    samples: PosteriorSamples, groups: np.ndarray, confidence: float, ignores_open: bool = False
) -> np.ndarray:
    """Return the pool rows that cover the minima of `groups` with a probability of `confidence`.

    Every group's first row comes before any second, since one result often makes the others unnecessary.
    With `ignores_open`, a minimum is that of the picked candidates alone.
    """
    snapshot = samples.snapshot
    group_indices = samples.group_indices.numpy()
    is_open = snapshot.has_state("open")
    weights = is_open + ESTIMATED_ROW_WEIGHT * snapshot.has_state("estimated")
    member_rows = np.flatnonzero(np.isin(group_indices, groups) & ~(is_open & ignores_open))
    indices_by_group = pd.Series(member_rows).groupby(group_indices[member_rows]).indices
    depths_and_rows: list[tuple[int, int]] = []
    for group in groups:
        rows = member_rows[indices_by_group[group]]
        if ignores_open:
            thresholds = samples.energies[rows].amin(dim=0) + samples.objective.config.tolerance
        else:
            (thresholds,) = samples.get_thresholds(torch.tensor([group]))
        is_minimum = ((samples.energies[rows] <= thresholds) & thresholds.isfinite()).numpy()
        is_covered = (samples.group_calculated_minimum[group] <= thresholds).numpy()
        depths_and_rows += enumerate(rows[_cover_minimum(is_minimum, is_covered, weights[rows], confidence)])
    depths_and_rows.sort(key=lambda pair: pair[0])
    return np.array([row for _, row in depths_and_rows], int)


def _cover_minimum(
    is_minimum: np.ndarray, is_covered: np.ndarray, weights: np.ndarray, confidence: float
) -> list[int]:
    """Greedily select among a group's rows, until they reach its minimum with `confidence`.

    Args:
        is_minimum: Where each row reaches the minimum, (rows, samples).
        is_covered: Where a calculated energy reaches it, (samples,).
        weights: The preference for each row, (rows,). It is 0 for one that is calculated or pending.
        confidence: The fraction of the samples to cover.
    """
    is_covered = is_covered | is_minimum[weights == 0].any(axis=0)
    indices = []
    while is_covered.mean() < confidence:
        gains = weights * (is_minimum & ~is_covered).sum(axis=1)
        if not gains.any():
            break
        indices.append(int(gains.argmax()))
        is_covered |= is_minimum[indices[-1]]
    return indices
