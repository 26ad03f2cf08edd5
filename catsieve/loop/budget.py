"""The campaign's budget of calculations, force calls, core-hours and wall time, over all its sessions."""

import math
import time
from collections.abc import Iterator

from catsieve.loop.config import BudgetConfig
from catsieve.storage.candidate_state import CampaignState
from catsieve.storage.store import Store

SECONDS_PER_HOUR = 3600


class BudgetTracker:
    """Compares usage with the limits in `config`. This session's wall time counts from construction."""

    def __init__(self, store: Store, config: BudgetConfig) -> None:
        self.config = config
        self.max_calculations = config.calculations or math.inf
        self.calculations_spent_reason = f"budget spent: {config.calculations} calculations"
        self._earlier_seconds = sum(session.seconds for session in store.read_sessions())
        self._start_time = time.monotonic()

    @property
    def session_seconds(self) -> float:
        """The wall time of this session."""
        return time.monotonic() - self._start_time

    def estimate_total_calculations(self, state: CampaignState) -> float:
        """Return how many calculations the whole budget covers. Time is extrapolated from `state`."""
        finished_count = state.charged_count - len(state.running_jobs - state.uncharged_jobs)
        used_fraction = self._get_tightest_limit(state)[0]
        estimate = finished_count / used_fraction if finished_count and used_fraction else math.inf
        return min(self.max_calculations, estimate)

    def estimate_total_force_calls(self, state: CampaignState) -> float:
        """Return how many force calls the whole budget covers. Time is extrapolated from `state`."""
        used_fraction = self._get_tightest_limit(state)[0]
        # Before a pick has a result, the time is mostly that of the pre-relaxations and the batch queue.
        has_rate = state.force_calls and used_fraction and len(state.picks) > len(state.pending_picks)
        estimate = state.force_calls / used_fraction if has_rate else math.inf
        return min(self.config.force_calls or math.inf, estimate)

    def get_stop_reason(self, state: CampaignState, used_fraction: float = 1.0) -> str | None:
        """Return a stop reason that names a limit of which `state` has spent `used_fraction`, or None.

        The limit on calculations gives none, since paused jobs may still continue.
        """
        fraction, limit = self._get_tightest_limit(state)
        return f"budget spent: {limit}" if limit and fraction >= used_fraction else None

    def _get_tightest_limit(self, state: CampaignState) -> tuple[float, str]:
        """Return the largest used fraction of a limit on force calls or time, and that limit in words."""
        return max(self._iter_used_fractions(state), default=(0.0, ""))

    def _iter_used_fractions(self, state: CampaignState) -> Iterator[tuple[float, str]]:
        config = self.config
        if config.force_calls:
            yield state.force_calls / config.force_calls, f"{config.force_calls} force calls"
        if config.core_hours:
            yield (
                state.core_seconds / (SECONDS_PER_HOUR * config.core_hours),
                f"{config.core_hours:g} core-hours",
            )
        if config.hours:
            seconds = self._earlier_seconds + self.session_seconds
            yield seconds / (SECONDS_PER_HOUR * config.hours), f"{config.hours:g} hours of wall time"
