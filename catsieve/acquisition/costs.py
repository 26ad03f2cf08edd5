"""The expected cost of a first force call, of a few more, and of a whole relaxation, learned from a campaign.

A *usage* is an array (rows, 2): the number of job starts, and the number of force calls. A start costs extra,
since a first SCF has no wavefunctions to begin from.
"""

import numpy as np
import torch
from botorch.acquisition.cost_aware import InverseCostWeightedUtility
from botorch.models.cost import AffineFidelityCostModel

from catsieve.acquisition.records import CampaignSnapshot

FORCE_CALLS = 1  # the column of a usage

# Pseudo-observations of the force calls of whole relaxations.
PRIOR_GUIDED_CALLS = (4, 6, 11)
PRIOR_UNGUIDED_CALLS = (8, 12, 22)
PRIOR_SLAB_CALLS = (3, 5)

# The extra cost of a start, in later force calls.
PRIOR_STARTUP_COST = 1.5
STARTUP_COST_RANGE = (0.25, 20.0)


class CostModel:
    """The usages of the rows of `snapshot`, clean slabs included. Each `rows` holds pool rows.

    Attributes:
        startup_cost: The extra cost of a job start, in later force calls.
    """

    def __init__(self, snapshot: CampaignSnapshot) -> None:
        self._snapshot = snapshot
        rows = np.flatnonzero(snapshot.force_calls > 0)
        finished_rows = rows[snapshot.has_state("done", "stopped", "anomalous")[rows]]
        calls = snapshot.force_calls[finished_rows]
        is_guided = np.isfinite(snapshot.first_estimate[finished_rows]) | (calls == 1)
        self._guided_calls = np.append(calls[is_guided], PRIOR_GUIDED_CALLS)
        self._mean_unguided_calls = np.append(calls[~is_guided], PRIOR_UNGUIDED_CALLS).mean()
        slab_calls = snapshot.slab_force_calls[finished_rows]
        self._mean_slab_calls = np.append(slab_calls[slab_calls > 0], PRIOR_SLAB_CALLS).mean()
        self.startup_cost = _estimate_startup_cost(snapshot.force_calls[rows], snapshot.core_seconds[rows])
        self._utility = InverseCostWeightedUtility(
            AffineFidelityCostModel({0: self.startup_cost, FORCE_CALLS: 1.0}, fixed_cost=0.0)
        )

    def get_first_usage(self, rows: np.ndarray) -> np.ndarray:
        """Return the usage of one force call on each of the open `rows`, and on its slab if that is new."""
        return np.repeat(self._snapshot.cost[rows, None], 2, axis=1).astype(float)

    def get_finishing_usage(self, rows: np.ndarray) -> np.ndarray:
        """Return the usage that `rows` need to converge: from now if estimated, else after the first call."""
        call_counts, indices = np.unique(self._snapshot.force_calls[rows].clip(1), return_inverse=True)
        remaining_calls = np.array([self._predict_remaining_calls(count) for count in call_counts])[indices]
        return np.column_stack([np.ones(len(rows)), remaining_calls]) + self.get_slab_usage(rows)

    def get_slab_usage(self, rows: np.ndarray) -> np.ndarray:
        """Return the part of `get_finishing_usage` that all the rows of a surface share."""
        is_unfinished = self._snapshot.is_slab_paused[rows] | (self._snapshot.cost[rows] > 1)
        return np.outer(is_unfinished, [1, self._mean_slab_calls - 1])

    def get_direct_usage(self, rows: np.ndarray, is_guided: np.ndarray) -> np.ndarray:
        """Return the usage of the open `rows` without a pause. `is_guided` ones start pre-relaxed."""
        first_usage = self.get_first_usage(rows)
        usage = first_usage + self.get_slab_usage(rows)
        usage[:, FORCE_CALLS] += np.where(is_guided, self._guided_calls.mean(), self._mean_unguided_calls) - 1
        usage[:, 0] = first_usage[:, 0] + self._snapshot.is_slab_paused[rows]
        return usage

    def compute_value_per_cost(self, values: np.ndarray | float, usage: np.ndarray) -> np.ndarray:
        """Return the non-negative `values`, (rows,), divided by the cost of `usage` in later force calls."""
        deltas = torch.tensor(np.broadcast_to(values, len(usage)), dtype=torch.double)
        return self._utility(torch.tensor(usage)[:, None], deltas[None])[0].numpy()

    def _predict_remaining_calls(self, call_count: int) -> float:
        """Return the mean over the relaxations that took longer, or half of `call_count` if none did."""
        remaining_calls = self._guided_calls[self._guided_calls > call_count] - call_count
        return float(remaining_calls.mean()) if len(remaining_calls) else call_count / 2


def _estimate_startup_cost(force_calls: np.ndarray, core_seconds: np.ndarray) -> float:
    """Return the extra cost of a start, by comparing the jobs of one call with the longer ones."""
    is_single = (force_calls == 1) & (core_seconds > 0)
    is_longer = (force_calls > 2) & (core_seconds > 0)
    if not (is_single.any() and is_longer.any()):
        return PRIOR_STARTUP_COST
    first_seconds = np.median(core_seconds[is_single])
    # A longer job has paused, so it has had a second start.
    later_seconds = np.median((core_seconds[is_longer] - 2 * first_seconds) / (force_calls[is_longer] - 2))
    min_later_seconds = first_seconds / (1 + STARTUP_COST_RANGE[1])
    return float(np.clip(first_seconds / max(later_seconds, min_later_seconds) - 1, *STARTUP_COST_RANGE))
