"""The choice, by value for cost, between a new candidate's first force call and continuing a paused one."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch

from catsieve.acquisition.completion import find_unfinished_winners
from catsieve.acquisition.config import AcquisitionConfig
from catsieve.acquisition.costs import FORCE_CALLS, CostModel
from catsieve.acquisition.estimates import MAX_SIGMA_RATIO, RECENT_RESIDUAL_COUNT, EstimateCalibration
from catsieve.acquisition.functions import GainEstimator
from catsieve.acquisition.objectives.base import Objective
from catsieve.acquisition.records import MIN_POTENTIAL_WEIGHT, TO_CONVERGENCE, CampaignSnapshot, Plan
from catsieve.acquisition.relations import StartRelations
from catsieve.acquisition.samples import PosteriorSamples
from catsieve.surrogates.posterior import Posterior

PRIOR_INDICATORS_EV = (0.02, 0.04, 0.08)  # pseudo-observations of a first call's error indicator
PARTIAL_UNRESOLVED_PROBABILITY = 0.3  # that a loser is still in doubt after a few more calls
CONTINUATION_DISCOUNT = 0.5  # waiting costs nothing, and other results may make a continuation unnecessary
RESERVE_MARGIN = 1.5  # times the expected force calls that finish the answer
BUDGET_STOP_REASON = "budget spent: what is left does not cover another relaxation"


class Action(NamedTuple):
    """Starting or continuing the job of one pool row."""

    value_per_cost: float
    row: int
    max_force_calls: int


class FidelityPolicy:
    """Decides how far each job of one plan runs, and which paused jobs continue.

    Args:
        table: The pool's table.
        snapshot: The candidates' states, with calibrated estimates.
        relations: Their minima on the potential.
        posterior: The surrogate's posterior over the pool.
        objective: What the campaign looks for.
        config: The `[acquisition]` section.

    Attributes:
        value_weights: (rows,) or a scalar: factors up to 1, from value per calculation to value per cost.
    """

    def __init__(
        self,
        table: pd.DataFrame,
        snapshot: CampaignSnapshot,
        relations: StartRelations,
        posterior: Posterior,
        objective: Objective,
        config: AcquisitionConfig,
    ) -> None:
        self._table = table
        self._snapshot = snapshot
        self._posterior = posterior
        self._objective = objective
        self._config = config
        self._is_active = snapshot.can_pause or len(snapshot.estimated_rows) > 0
        self.value_weights: np.ndarray | float = 1.0
        if not self._is_active:
            return

        self._costs = CostModel(snapshot)
        self._is_guided = _find_guided_rows(relations, snapshot, posterior.potential_weight)
        self._unresolved_probability = self._predict_unresolved_probability()
        rows = np.flatnonzero(snapshot.has_state("open"))
        if len(rows):
            inverse_costs, _ = self._rate_picks(rows, np.ones(len(rows)), np.zeros(len(rows)))
            weights = inverse_costs * snapshot.cost[rows]
            self.value_weights = np.ones(len(table))
            self.value_weights[rows] = weights / weights.max()

    def add_continuations(self, plan: Plan, samples: PosteriorSamples, count: int) -> Plan:
        """Return `plan` with the paused rows that are worth more than its picks, and a limit for each row.

        It has no stop reason while a reported row is unfinished. It keeps the force calls that finish them.

        Args:
            plan: The new picks, best first, and any paused rows that a completion asks for.
            samples: The posterior samples that the picks were selected from, so that values are comparable.
            count: The maximum number of rows.
        """
        if not self._is_active or plan.predictions is None:
            return plan
        snapshot = self._snapshot
        is_paused = np.isin(plan.rows, snapshot.estimated_rows)
        new_rows = plan.rows[~is_paused] if snapshot.remaining_budget >= 1 else plan.rows[:0]
        picks = self._plan_picks(new_rows, samples, plan.predictions.priority)
        priority = plan.predictions.priority.copy()
        continuations = self._plan_continuations(samples, picks, count, priority)
        actions = sorted(picks + continuations, key=lambda action: -action.value_per_cost)[:count]

        required_rows = plan.rows[is_paused]
        is_budget_low = self._is_budget_low(actions)
        if is_budget_low or not (picks or len(required_rows) or len(plan.prerelaxation_rows)):
            winner_rows = find_unfinished_winners(samples, plan.predictions, self._table, self._config)
            required_rows = np.concatenate([required_rows, winner_rows])
        stop_reason = plan.stop_reason
        if is_budget_low and actions:
            actions = self._keep_reserve(actions, required_rows)
            stop_reason = stop_reason or BUDGET_STOP_REASON
        limits = dict.fromkeys(required_rows.tolist(), TO_CONVERGENCE)
        limits = {action.row: action.max_force_calls for action in actions} | limits

        rows = np.array(list(limits)[:count], int)
        return replace(
            plan,
            rows=rows,
            mean=self._posterior.mean.numpy()[rows],
            sigma=self._posterior.sigma.numpy()[rows],
            max_force_calls=np.array([limits[row] for row in rows], int),
            predictions=replace(plan.predictions, priority=priority),
            stop_reason=None if limits else stop_reason,
        )

    def _predict_unresolved_probability(self) -> np.ndarray:
        """Return the probability that a first call leaves each row in doubt. It is 1 where none is made."""
        snapshot = self._snapshot
        # Without a solution, the product is the labels, and a budget in calculations buys converged ones.
        has_benefit = self._objective.has_solution or np.isfinite(snapshot.total_force_calls)
        if not (snapshot.can_pause and has_benefit) or self._config.function == "random":
            return np.ones(len(self._table))
        rows = np.flatnonzero(np.isfinite(snapshot.first_estimate_sigma))
        recent_rows = rows[np.argsort(snapshot.order[rows])][-RECENT_RESIDUAL_COUNT:]
        indicators = np.append(snapshot.first_estimate_sigma[recent_rows], PRIOR_INDICATORS_EV)
        _, sigmas = EstimateCalibration.from_snapshot(snapshot).apply(0 * indicators, indicators)
        ratios = np.median(np.nan_to_num(sigmas, nan=np.inf)) / self._posterior.sigma.numpy()
        is_useful = self._is_guided & (ratios < MAX_SIGMA_RATIO)
        return np.where(is_useful, 1 - 1 / (1 + ratios**2), 1.0)

    def _rate_picks(
        self, rows: np.ndarray, values: np.ndarray, gains: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the value per expected cost of picking the open `rows`, and their limits on force calls."""
        costs = self._costs
        unresolved_probability = self._unresolved_probability[rows]
        finish_probability = _combine_probabilities(gains, unresolved_probability)
        usage = costs.get_first_usage(rows) + finish_probability[:, None] * costs.get_finishing_usage(rows)
        paused_rates = costs.compute_value_per_cost(1.0, usage) * (unresolved_probability < 1)
        direct_rates = costs.compute_value_per_cost(1.0, costs.get_direct_usage(rows, self._is_guided[rows]))
        limits = np.where(paused_rates > direct_rates, 1, TO_CONVERGENCE)
        return values * np.maximum(paused_rates, direct_rates), limits

    def _rate_continuations(
        self, rows: np.ndarray, values: np.ndarray, gains: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """As `_rate_picks`, for paused `rows`. A partial continuation about doubles a row's force calls."""
        costs = self._costs
        force_calls = self._snapshot.force_calls[rows]
        finishing_usage = costs.get_finishing_usage(rows)
        partial_usage = np.column_stack([np.ones(len(rows)), force_calls + 1])
        later_usage = finishing_usage - partial_usage * [0, 1]
        finish_probability = _combine_probabilities(gains, PARTIAL_UNRESOLVED_PROBABILITY)
        is_useful = np.isfinite(self._snapshot.estimated_energy[rows]) & (later_usage[:, FORCE_CALLS] >= 1)
        usage = partial_usage + finish_probability[:, None] * later_usage.clip(0)
        partial_rates = costs.compute_value_per_cost(1.0, usage) * is_useful
        finishing_rates = costs.compute_value_per_cost(1.0, finishing_usage)
        limits = np.where(partial_rates > finishing_rates, 2 * force_calls + 1, TO_CONVERGENCE)
        return CONTINUATION_DISCOUNT * values * np.maximum(partial_rates, finishing_rates), limits

    def _plan_picks(self, rows: np.ndarray, samples: PosteriorSamples, priority: np.ndarray) -> list[Action]:
        """Return an action for each of the open `rows`, in the same order.

        Their values are those of the rows with the highest `priority`, so that a pick which was made for
        another reason, such as an audit, does not give way to every continuation.
        """
        if not len(rows):
            return []
        estimator = GainEstimator(samples)
        _, limits = self._rate_picks(rows, *_compute_values(estimator, rows))
        eligible_rows = np.flatnonzero(np.isfinite(priority))
        best_rows = np.union1d(rows, eligible_rows[np.argsort(-priority[eligible_rows])[: len(rows)]])
        rates, _ = self._rate_picks(best_rows, *_compute_values(estimator, best_rows))
        return list(map(Action, -np.sort(-rates)[: len(rows)], rows.tolist(), limits.tolist(), strict=True))

    def _plan_continuations(
        self, samples: PosteriorSamples, picks: list[Action], count: int, priority: np.ndarray
    ) -> list[Action]:
        """Greedily select up to `count` paused rows, and write each paused row's `priority`.

        A row must beat the last of `picks`, or else be a likely enough part of an unfinished solution.
        """
        rows = self._snapshot.estimated_rows
        if not len(rows):
            return []
        estimator = GainEstimator(samples, covered_rows=self._snapshot.pending_rows)
        values, gains = _compute_values(estimator, rows)
        rates, limits = self._rate_continuations(rows, values, gains)
        priority[rows] = np.where(rates > 0, rates * (1 + self._costs.startup_cost), np.nan)

        min_rate = picks[-1].value_per_cost if picks else np.inf
        min_gain = 1 - self._config.confidence if self._objective.has_solution else 0.0
        if self._objective.is_solved(samples, self._config.confidence):
            min_gain = np.inf
        units = samples.unit_indices.numpy()[rows]
        is_available = np.ones(len(rows), bool)
        actions: list[Action] = []
        while len(actions) < count:
            is_worthwhile = is_available & ((rates > min_rate) | (gains >= min_gain))
            if not is_worthwhile.any():
                break
            index = np.where(is_worthwhile, rates, -np.inf).argmax()
            actions.append(Action(rates[index], int(rows[index]), int(limits[index])))
            is_available[index] = False
            estimator.mark_pending(int(rows[index]))
            rivals = np.flatnonzero(units == units[index])
            values[rivals], gains[rivals] = _compute_values(estimator, rows[rivals])
            rates[rivals], limits[rivals] = self._rate_continuations(
                rows[rivals], values[rivals], gains[rivals]
            )
        return actions

    def _is_budget_low(self, actions: list[Action]) -> bool:
        """Return whether the remaining force calls might not finish `actions` and all the unfinished rows."""
        rows = np.array([action.row for action in actions] + self._snapshot.unfinished_rows.tolist(), int)
        return RESERVE_MARGIN * self._count_force_calls(rows).sum() > self._snapshot.remaining_force_calls

    def _keep_reserve(self, actions: list[Action], required_rows: np.ndarray) -> list[Action]:
        """Return the `actions` that the budget covers beside `required_rows`, even if they all win."""
        snapshot = self._snapshot
        pending_rows = snapshot.pending_rows
        possible_winner_count = len(pending_rows)
        if not self._objective.requires_all_minima:
            possible_winner_count = int(min(possible_winner_count, self._objective.max_winner_rank))
        reserved_rows = np.union1d(required_rows, pending_rows[:possible_winner_count])
        actions = [action for action in actions if action.row not in reserved_rows]
        rows = np.array([*reserved_rows, *(action.row for action in actions)], int)
        totals = RESERVE_MARGIN * self._count_force_calls(rows).cumsum()[len(reserved_rows) :]
        return actions[: np.count_nonzero(totals <= snapshot.remaining_force_calls)]

    def _count_force_calls(self, rows: np.ndarray) -> np.ndarray:
        """Return the force calls that finish each of `rows`. The first row of a surface pays for its slab."""
        costs = self._costs
        is_open = self._snapshot.has_state("open")[rows, None]
        usage = np.where(
            is_open, costs.get_direct_usage(rows, self._is_guided[rows]), costs.get_finishing_usage(rows)
        )
        shares_slab = self._table["surface"].take(rows).duplicated().to_numpy()
        return (usage - shares_slab[:, None] * costs.get_slab_usage(rows))[:, FORCE_CALLS]


def _find_guided_rows(
    relations: StartRelations, snapshot: CampaignSnapshot, potential_weight: float | None
) -> np.ndarray:
    """Return a mask of the rows that would start from their pre-relaxed geometry if they were picked now."""
    has_weight = potential_weight is None or potential_weight >= MIN_POTENTIAL_WEIGHT
    is_repeat = np.isin(relations.minima, relations.minima[snapshot.order > 0])
    return has_weight & ~(relations.is_marked | is_repeat)


def _compute_values(estimator: GainEstimator, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the acquisition value of knowing the energy of each of `rows`, and the part that is its gain."""
    samples = estimator.samples
    row_tensor = torch.tensor(rows)
    gains = estimator.compute_gain(row_tensor)
    # A row that is well known leaves most of its unit's uncertainty to the others.
    unit_variances = samples.unit_minimum[samples.unit_indices[row_tensor]].var(dim=1)
    shares = (samples.sigma[row_tensor] ** 2 / unit_variances).nan_to_num(1).clamp(max=1)
    values = gains + estimator.information_weight * shares * estimator.compute_uncertainty(row_tensor)
    return values.double().numpy(), gains.double().numpy()


def _combine_probabilities(gains: np.ndarray, unresolved_probability: np.ndarray | float) -> np.ndarray:
    """Return the probability that a row is finished: it is needed, or else it stays in doubt."""
    return 1 - (1 - gains.clip(max=1)) * (1 - unresolved_probability)
