"""Ranks of candidates and groups, derived from a snapshot and the latest predictions."""

from functools import cached_property

import numpy as np
import pandas as pd

from catsieve.acquisition.config import AcquisitionConfig, ObjectiveConfig
from catsieve.acquisition.estimates import calibrate_estimates
from catsieve.acquisition.grouping import Grouping
from catsieve.acquisition.objectives import create_objective
from catsieve.acquisition.objectives.base import Objective
from catsieve.acquisition.quantity import Quantity
from catsieve.acquisition.records import PENDING_STATES, UNUSABLE_STATES, CampaignSnapshot, PoolPredictions
from catsieve.surrogates.config import Z90

ALL_ROWS = slice(None)
MAX_COUNTED_ROWS = 200  # up to this many rows, counting lower keys is faster than sorting the pool
OUTDATED_SIGMA_RATIO = 1.5  # a prediction this much wider than its row's estimate was made before it


class CandidateRanking:
    """The candidates' predicted energies and ranks. Each getter returns one entry for each of its `rows`.

    Args:
        objective: Defines the order.
        snapshot: The states and calculated energies.
        predictions: The model's latest predictions, or None if there is no model. They may be older than
            `snapshot`.
    """

    def __init__(
        self, objective: Objective, snapshot: CampaignSnapshot, predictions: PoolPredictions | None
    ) -> None:
        self.objective = objective
        self.snapshot = snapshot
        self.predictions = predictions

    def get_predicted(self, rows: np.ndarray | slice = ALL_ROWS) -> np.ndarray:
        """Return the calculated energy in eV where there is one, and else the predicted energy."""
        energy = self.snapshot.energy[rows]
        predicted = np.where(np.isnan(energy), self._get_prediction("predicted", rows), energy)
        return self._apply_new_estimates(predicted, self._calibrated.estimated_energy, rows)

    def get_estimated_energy(self, rows: np.ndarray | slice = ALL_ROWS) -> np.ndarray:
        """Return a paused relaxation's calibrated estimate in eV; NaN if there is none that is usable."""
        return np.array(self._calibrated.estimated_energy[rows])

    def get_estimated_sigma(self, rows: np.ndarray | slice = ALL_ROWS) -> np.ndarray:
        """Return the calibrated sigma of `get_estimated_energy`, in eV."""
        return np.array(self._calibrated.estimate_sigma[rows])

    def get_usable_predicted(self) -> np.ndarray:
        """Return `get_predicted` for all rows, with NaN for those that will never have an energy."""
        predicted = self.get_predicted()
        predicted[self.snapshot.has_state(*UNUSABLE_STATES)] = np.nan
        return predicted

    def get_sigma(self, rows: np.ndarray | slice = ALL_ROWS) -> np.ndarray:
        """Return the calibrated sigma in eV, which is 0 for a calculated energy."""
        is_predicted = np.isnan(self.snapshot.energy[rows])
        sigma = np.where(is_predicted, self._get_prediction("sigma", rows), np.float64(0))
        return self._apply_new_estimates(sigma, self._calibrated.estimate_sigma, rows)

    def get_priority(self, rows: np.ndarray | slice = ALL_ROWS) -> np.ndarray:
        """Return the acquisition priority, which is NaN unless a candidate may be picked or continued."""
        is_available = self.snapshot.has_state("open", "estimated")[rows]
        return np.where(is_available, self._get_prediction("priority", rows), np.float64(np.nan))

    def get_ranks(self, rows: np.ndarray | slice = ALL_ROWS) -> pd.arrays.IntegerArray:
        """Return the ranks in the whole pool, from 1. A candidate without a rank has a missing value."""
        return _compute_ranks(self.objective, self.rank_keys, rows)

    @cached_property
    def rank_keys(self) -> np.ndarray:
        """The sort key of every candidate: lower is better, and NaN comes last."""
        keys = self.objective.compute_rank_keys(self.snapshot.energy, self.get_predicted(), self.get_sigma())
        keys[self.snapshot.has_state(*UNUSABLE_STATES)] = np.nan
        return keys

    @property
    def has_priorities(self) -> bool:
        """Whether the predictions record which candidates are in the energy window."""
        return self.predictions is not None and len(self.predictions.priority) > 0

    def find_outdated(self) -> np.ndarray:
        """Return a mask of the rows that are newer than the predictions, or have since lost their energy."""
        return np.isnan(self._get_prediction("sigma", ALL_ROWS)) | self.has_new_estimate

    @cached_property
    def has_new_estimate(self) -> np.ndarray:
        """A mask of the rows whose estimates are newer than the predictions."""
        mask = ~np.isnan(self._calibrated.estimate_sigma)
        rows = np.flatnonzero(mask)
        if len(rows):
            max_sigma = OUTDATED_SIGMA_RATIO * self._calibrated.estimate_sigma[rows]
            mask[rows] = ~(self._get_prediction("sigma", rows) <= max_sigma)
        return mask

    @cached_property
    def has_lost_energy(self) -> np.ndarray:
        """A mask of the rows that were labels of the predictions and have no energy now, as after a veto."""
        sigma = _get_padded_array(self.predictions, "sigma", len(self.snapshot.energy))
        was_label = (sigma == 0) & (self.snapshot.order > 0)
        return was_label & np.isnan(self.snapshot.energy) & ~self.snapshot.has_state("stopped")

    @cached_property
    def _calibrated(self) -> CampaignSnapshot:
        return calibrate_estimates(self.snapshot)

    def _apply_new_estimates(
        self, values: np.ndarray, estimates: np.ndarray, rows: np.ndarray | slice
    ) -> np.ndarray:
        """Return the `values` of `rows`, overwritten with the pool's `estimates` where those are newer."""
        np.copyto(values, estimates[rows], where=self.has_new_estimate[rows])
        return values

    def _get_prediction(self, name: str, rows: np.ndarray | slice) -> np.ndarray:
        values = _get_padded_array(self.predictions, name, len(self.snapshot.energy))[rows]
        return np.where(self.has_lost_energy[rows], np.nan, values)


def rank_groups(
    candidates: CandidateRanking, grouping: Grouping, table: pd.DataFrame, acquisition: AcquisitionConfig
) -> pd.DataFrame:
    """Return one row for each group, by group index, with energies in eV.

    A calculated shift or descriptor is NaN unless all the minima that it combines are settled.

    Args:
        candidates: The ranking of the groups' candidates.
        grouping: Each candidate's group.
        table: The pool's table at `grouping.first_rows`.
        acquisition: Its `confidence` and `window` decide whether a minimum is settled.
    """
    snapshot = candidates.snapshot
    picked_rows = np.flatnonzero(snapshot.order > 0)
    picked_groups = grouping.get_group_indices(picked_rows)
    energy = np.full(len(table), np.nan)
    order = np.full(len(table), np.nan)
    np.fmin.at(energy, picked_groups, snapshot.energy[picked_rows])
    np.fmin.at(order, picked_groups, snapshot.order[picked_rows])
    priority = grouping.reduce(np.fmax, candidates.get_priority())

    columns = _compute_minimum_columns(candidates, grouping, energy, priority, acquisition)
    columns |= _compute_derived_columns(candidates, grouping, table, columns)
    groups = pd.DataFrame(
        {"group": grouping.names, **columns, "priority": priority, "order": pd.array(order, "Int64")}
    )
    keys = compute_group_rank_keys(candidates.objective, groups)
    groups.insert(0, "rank", pd.Series(_compute_ranks(candidates.objective, keys)))
    return groups


def compute_group_rank_keys(objective: Objective, groups: pd.DataFrame) -> np.ndarray:
    """Return the sort keys of `groups`, rows of `rank_groups`: lower is better, and NaN comes last."""
    column = objective.config.derived_column
    calculated = groups[column] if column else groups["energy"].where(groups["settled"])
    predicted = groups[f"predicted_{column}" if column else "predicted"]
    return objective.compute_rank_keys(
        calculated.to_numpy(float), predicted.to_numpy(float), groups["sigma"].to_numpy(float)
    )


def rank_calculated(config: ObjectiveConfig, table: pd.DataFrame, energy: np.ndarray) -> pd.DataFrame:
    """Rank groups or candidates by their calculated energies alone.

    Args:
        config: Defines the order.
        table: The pool's table.
        energy: The calculated energy of each pool row in eV, or NaN.

    Returns:
        The columns `name`, `value` (eV) and `row` (the pool row of the lowest candidate), best first. Values
        that get no rank are left out.
    """
    objective = create_objective(config)
    rows = np.flatnonzero(~np.isnan(energy))
    ranking = table.take(rows).assign(value=energy[rows], row=rows)
    if config.rank == "group" and len(ranking):
        ranking = ranking.sort_values("value", kind="stable").drop_duplicates("group")
        values = Quantity(config, ranking).evaluate(ranking["value"].to_numpy())
        ranking = ranking.assign(name=ranking["group"], value=values)
    ranking = ranking.loc[objective.is_rankable(ranking["value"].to_numpy(float)), ["name", "value", "row"]]
    losses = objective.compute_loss(ranking["value"].to_numpy(float))
    return ranking.take(np.argsort(losses, kind="stable"))


def _compute_minimum_columns(
    candidates: CandidateRanking,
    grouping: Grouping,
    energy: np.ndarray,
    priority: np.ndarray,
    acquisition: AcquisitionConfig,
) -> dict[str, np.ndarray]:
    """Return the columns of each group's minimum, given its lowest `energy` and highest `priority`."""
    snapshot = candidates.snapshot
    predictions = candidates.predictions
    # A result that is newer than the predictions still bounds the minimum, and settles an exhausted group.
    predicted = np.fmin(_get_group_array(predictions, "group_predicted", grouping), energy)
    sigma = _get_group_array(predictions, "group_sigma", grouping)
    has_changed = candidates.has_lost_energy | candidates.has_new_estimate
    if has_changed.any():  # the stored minimum may be an excluded energy, or a replaced prediction
        is_stale = grouping.reduce(np.logical_or, has_changed)
        predicted[is_stale] = grouping.reduce(np.fmin, candidates.get_usable_predicted())[is_stale]
        sigma[is_stale] = np.nan
    is_outdated = grouping.reduce(np.logical_or, candidates.find_outdated())
    confidence = np.where(is_outdated, np.nan, _get_group_array(predictions, "group_confidence", grouping))

    has_energy = ~np.isnan(energy)
    has_failure = grouping.reduce(np.logical_or, snapshot.find_failed())
    is_exhausted = grouping.reduce(np.logical_and, snapshot.has_state("done", *UNUSABLE_STATES))
    predicted[is_exhausted] = energy[is_exhausted]
    sigma[is_exhausted] = 0.0
    confidence[is_exhausted & ~has_failure] = 1.0
    sigma[is_exhausted & ~has_energy] = np.nan
    confidence[is_exhausted & ~has_energy] = np.nan

    is_settled = confidence >= acquisition.confidence
    has_fixed_window = acquisition.window is not None and candidates.objective.config.rank == "group"
    if has_fixed_window and candidates.has_priorities:
        has_pending = grouping.reduce(np.logical_or, snapshot.has_state(*PENDING_STATES))
        lower_bounds = np.nan_to_num(candidates.get_predicted() - Z90 * candidates.get_sigma(), nan=-np.inf)
        rival_bounds = grouping.reduce(
            np.fmin, np.where(snapshot.has_state("estimated"), lower_bounds, np.inf)
        )
        has_rival = rival_bounds < energy - candidates.objective.config.tolerance
        is_settled |= np.isnan(priority) & ~(has_pending | has_rival | has_failure | is_outdated)
    return {
        "energy": energy,
        "predicted": predicted,
        "sigma": sigma,
        "confidence": confidence,
        "settled": is_settled & has_energy,
    }


def _compute_derived_columns(
    candidates: CandidateRanking, grouping: Grouping, table: pd.DataFrame, minima: dict[str, np.ndarray]
) -> dict[str, np.ndarray]:
    """Return the shift and descriptor columns, given `minima` from `_compute_minimum_columns`."""
    config = candidates.objective.config
    settled_minima = np.where(minima["settled"], minima["energy"], np.nan)
    # The expected minimum falls with the number of untried sites, which differs between a doped surface and
    # its undoped one. A predicted shift therefore compares the lowest predicted candidates.
    lowest_predicted = grouping.reduce(np.fmin, candidates.get_usable_predicted())
    shift = Quantity.from_shift(table)
    columns = {"shift": shift.evaluate(settled_minima), "predicted_shift": shift.evaluate(lowest_predicted)}
    if config.descriptor:
        descriptor = Quantity(config, table)
        predicted_minima = lowest_predicted if config.quantity == "shift" else minima["predicted"]
        columns["descriptor"] = descriptor.evaluate(settled_minima)
        columns["predicted_descriptor"] = descriptor.evaluate(predicted_minima)
    if config.derived_column:
        sigma = _get_group_array(candidates.predictions, "group_quantity_sigma", grouping)
        columns[f"{config.derived_column}_sigma"] = sigma
    return columns


def _get_padded_array(predictions: PoolPredictions | None, name: str, length: int) -> np.ndarray:
    """Return the field `name` of `predictions`, truncated or padded with NaN to `length`."""
    values = getattr(predictions, name)[:length] if predictions else np.empty(0)
    if len(values) == length:
        return values
    return np.concatenate([values, np.full(length - len(values), np.nan)])


def _get_group_array(predictions: PoolPredictions | None, name: str, grouping: Grouping) -> np.ndarray:
    """Return a float64 copy of the field `name` of `predictions`, with one entry for each group."""
    return _get_padded_array(predictions, name, len(grouping.names)).astype(float)


def _compute_ranks(
    objective: Objective, keys: np.ndarray, rows: np.ndarray | slice = ALL_ROWS
) -> pd.arrays.IntegerArray:
    """Return the ranks of `rows` in a stable sort of `keys`, from 1; missing at `rank_key_limit` or NaN."""
    if isinstance(rows, np.ndarray) and len(rows) <= MAX_COUNTED_ROWS:
        indices = np.array([_count_preceding(keys, row) for row in rows], int)
    else:
        indices = np.empty(len(keys), int)
        indices[np.argsort(keys, kind="stable")] = np.arange(len(keys))
        indices = indices[rows]
    has_rank = keys[rows] < objective.rank_key_limit
    return pd.arrays.IntegerArray(indices + 1, ~has_rank)


def _count_preceding(keys: np.ndarray, row: int) -> int:
    """Return the number of rows that come before `row` in a stable sort of `keys`."""
    return int(np.count_nonzero(keys[:row] <= keys[row]) + np.count_nonzero(keys[row:] < keys[row]))
