"""`goal = "target"`: the units whose values lie in `objective.range`, which are called hits."""

from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np

from catsieve.acquisition.objectives.base import RANGE_MISMATCH_MESSAGE, Objective

if TYPE_CHECKING:
    from catsieve.acquisition.samples import PosteriorSamples

ROUNDING_TOLERANCE_EV = 1e-9  # a difference of energies that equals a limit of the range is inside it
OUT_OF_RANGE_TIER = 2  # calculated hits are tier 0, and predicted hits tier 1


class TargetObjective(Objective):
    """Every hit, or the first `top` of them. The loss is the distance from the middle of the range."""

    def check_config(self) -> None:
        if self.config.range is None:
            raise ValueError(RANGE_MISMATCH_MESSAGE)
        low, high = self.config.range
        if low >= high:
            raise ValueError(f"range must be [low, high], with low below high, not [{low:g}, {high:g}]")

    def compute_loss(self, values: np.ndarray) -> np.ndarray:
        return abs(values - sum(self._limits) / 2)

    def is_rankable(self, values: np.ndarray) -> np.ndarray:
        return self.can_reach(values, values)

    def compute_rank_keys(
        self, calculated: np.ndarray, predicted: np.ndarray, sigma: np.ndarray
    ) -> np.ndarray:
        """Sort by tier, then by loss. Tiers are one width of the range apart."""
        is_predicted = np.isnan(calculated)
        values = np.where(is_predicted, predicted, calculated)
        tiers = np.where(self.is_rankable(values), is_predicted, OUT_OF_RANGE_TIER)
        return self.compute_loss(values) + tiers * self._width

    @property
    def rank_key_limit(self) -> float:
        return OUT_OF_RANGE_TIER * self._width

    @property
    def max_winner_rank(self) -> float:
        return self.config.top or np.inf

    def compute_loss_cutoffs(self, losses: np.ndarray) -> np.ndarray:
        return np.full(len(losses), self._width / 2)

    def is_solved(self, samples: PosteriorSamples, confidence: float) -> bool:
        """Also return True once `top` hits are calculated, each with a probability of `confidence`."""
        if self.config.top:
            found_count = (samples.compute_found_probability() >= confidence).sum()
            minima_per_hit = samples.quantity.terms.shape[1]
            if found_count >= self.config.top * minima_per_hit:
                return True
        return super().is_solved(samples, confidence)

    @property
    def no_solution_reason(self) -> str:
        return f"none is in range: {self._format_range()}"

    def can_reach(self, lower: np.ndarray, upper: np.ndarray) -> np.ndarray:
        low, high = self._limits
        return (lower <= high + ROUNDING_TOLERANCE_EV) & (upper >= low - ROUNDING_TOLERANCE_EV)

    @property
    def rank_condition(self) -> str:
        return f"in the target range, {self._format_range()}"

    @property
    def highlighted_range(self) -> tuple[float, float]:
        return self._limits

    def describe_solution(self) -> str:
        return "the target range"

    def describe_winners(self) -> str:
        return "those in range"

    def describe_leader(self, label: str, format_number: Callable[[float], str]) -> str:
        low, high = self._limits
        return f"has the {label} nearest the middle of {format_number(low)} to {format_number(high)} eV"

    def describe_no_solution(self, label: str) -> str:
        return f"No {self.config.rank} has its {label} in the range {self._format_range()}"

    @property
    def _limits(self) -> tuple[float, float]:
        assert self.config.range is not None  # see `check_config`
        return self.config.range

    @property
    def _width(self) -> float:
        low, high = self._limits
        return high - low

    def _format_range(self) -> str:
        low, high = self._limits
        return f"{low:g} to {high:g} eV"
