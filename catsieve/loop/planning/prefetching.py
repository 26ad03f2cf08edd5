"""Prefetched selections, so that workers do not wait for a planner that is slow relative to their jobs."""

import math
import time
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from catsieve.acquisition.records import CampaignSnapshot, Plan
from catsieve.structures.pool import Pool

if TYPE_CHECKING:  # imports torch
    from catsieve.loop.planning.planner import Planner

# The wait for a fresh plan is this fraction of a job's duration, and at least MIN_TIMEOUT_SECONDS.
TIMEOUT_JOB_FRACTION = 0.01
MIN_TIMEOUT_SECONDS = 0.5
PREFETCH_FACTOR = 8  # times the number of candidates that are requested while one plan is computed
RATE_WINDOW_SIZE = 50  # recent selections, over which the request rate is averaged


class PrefetchingPlanner:
    """Wraps `planner`, and serves its spare selections while the next plan is computed in a thread.

    A plan that includes the latest result is better, so spares are served only when planning is slow.
    """

    def __init__(self, planner: Planner) -> None:
        self._planner = planner
        self._executor = ThreadPoolExecutor(1)
        self._current_plan = Plan.from_rows(np.empty(0, int))
        self._planned_progress = np.empty((2, 0), int)  # `_get_progress` of its rows when it was made
        self._pending_plan: Future[tuple[Plan, np.ndarray]] | None = None
        self._planning_seconds = 0.0  # of the latest plan
        self._selection_times: deque[float] = deque(maxlen=RATE_WINDOW_SIZE)

    def close(self) -> None:
        """Wait for any pending plan, and stop the thread."""
        self._executor.shutdown()

    def plan(self, pool: Pool, snapshot: CampaignSnapshot, count: int) -> Plan:
        """Return up to `count` rows of `pool` to start or continue. A `count` of 0 always plans anew."""
        if self._pending_plan and (self._pending_plan.done() or not self._can_serve(snapshot, count)):
            self._collect_plan(self._pending_plan)
        spare_count, timeout_seconds = self._estimate_prefetch(snapshot)
        if not self._can_serve(snapshot, count):
            self._current_plan, self._planned_progress = self._run_planner(pool, snapshot, count, spare_count)
            return self._serve(snapshot, count)

        # A slow planner idles until half the spares are used, which leaves the cores to the refit.
        is_fast = self._planning_seconds < timeout_seconds
        remaining_count = len(self._find_unserved_indices(snapshot)) - count
        if not self._pending_plan and (is_fast or remaining_count <= spare_count // 2):
            self._pending_plan = self._executor.submit(self._run_planner, pool, snapshot, count, spare_count)
            if is_fast and wait([self._pending_plan], timeout_seconds).done:
                self._collect_plan(self._pending_plan)
                return self._serve(snapshot, count)
        return replace(self._serve(snapshot, count), has_more=True)

    def _estimate_prefetch(self, snapshot: CampaignSnapshot) -> tuple[int, float]:
        """Return the number of spare selections to request, and the timeout in seconds for a fresh plan."""
        if not self._selection_times:
            return 0, MIN_TIMEOUT_SECONDS
        interval_seconds = (time.monotonic() - self._selection_times[0]) / len(self._selection_times)
        pending_count = len(snapshot.pending_rows)
        spare_count = min(
            math.ceil(PREFETCH_FACTOR * self._planning_seconds / interval_seconds), pending_count
        )
        job_seconds = interval_seconds * pending_count
        return spare_count, max(TIMEOUT_JOB_FRACTION * job_seconds, MIN_TIMEOUT_SECONDS)

    def _run_planner(
        self, pool: Pool, snapshot: CampaignSnapshot, count: int, spare_count: int
    ) -> tuple[Plan, np.ndarray]:
        start_time = time.monotonic()
        plan = self._planner.plan(pool, snapshot, count, spare_count)
        self._planning_seconds = time.monotonic() - start_time
        return plan, _get_progress(snapshot, plan.rows)

    def _collect_plan(self, future: Future[tuple[Plan, np.ndarray]]) -> None:
        self._current_plan, self._planned_progress = future.result()
        self._pending_plan = None

    def _find_unserved_indices(self, snapshot: CampaignSnapshot) -> np.ndarray:
        """Return the indices in the current plan of the rows that have not been served since.

        A row that was served may be paused again by now, and its next step is then a new decision.
        """
        progress = _get_progress(snapshot, self._current_plan.rows)
        return np.flatnonzero((progress == self._planned_progress).all(axis=0))

    def _can_serve(self, snapshot: CampaignSnapshot, count: int) -> bool:
        return count > 0 and len(self._find_unserved_indices(snapshot)) > 0

    def _serve(self, snapshot: CampaignSnapshot, count: int) -> Plan:
        plan = self._current_plan
        indices = self._find_unserved_indices(snapshot)[:count]
        # Return a plan's predictions and confidence only once, so that the driver stores them once.
        self._current_plan = replace(plan, predictions=None, confidence=None)
        self._selection_times.extend([time.monotonic()] * len(indices))
        return replace(
            plan,
            rows=plan.rows[indices],
            mean=plan.mean[indices],
            sigma=plan.sigma[indices],
            max_force_calls=plan.get_max_force_calls()[indices],
        )


def _get_progress(snapshot: CampaignSnapshot, rows: np.ndarray) -> np.ndarray:
    """Return the state codes and the force calls of `rows`, as (2, rows)."""
    return np.stack([snapshot.state_codes[rows], snapshot.force_calls[rows]])
