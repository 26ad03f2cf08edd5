"""The base class of the objectives, which holds everything that depends on the goal.

A *unit* is what an objective selects: a group, or a single candidate. Its *value* is the quantity that is
ranked: an energy, a shift or a descriptor. The *solution* is the set of units whose minimum energies the
campaign must calculate. Each posterior sample has its own solution.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING, ClassVar, NamedTuple

import numpy as np

if TYPE_CHECKING:
    from torch import Tensor

    from catsieve.acquisition.config import AcquisitionConfig, ObjectiveConfig
    from catsieve.acquisition.quantity import Quantity
    from catsieve.acquisition.samples import PosteriorSamples

DEFAULT_TOP_COUNT = 10
UNRANKED_MERIT_EV = -1e3  # of a candidate whose unit has no value
RANGE_MISMATCH_MESSAGE = 'goal = "target" and range = [low, high] go together; give both or neither'


class Solution(NamedTuple):
    """The solutions of several posterior samples."""

    mask: np.ndarray  # (units, samples): whether the solution needs the unit's minimum
    loss_cutoffs: np.ndarray  # (samples,): the highest loss that is part of the solution, in eV

    @classmethod
    def from_all_units(cls, minima: np.ndarray) -> Solution:
        """Return the solution that holds every unit with a finite entry in `minima`, (units, samples)."""
        return cls(minima < np.inf, np.full(minima.shape[1], np.inf))


class Objective:
    """What a campaign looks for. By default, the `top` units with the lowest `compute_loss`.

    Attributes:
        config: The `[objective]` section.
        has_solution: Whether there is anything to find. If not, there is no gain, energy window, stop rule
            or completion.
        requires_all_minima: Whether every group's minimum is reported, rather than a list of winners.
        prefers_low_energy: Whether a lower energy is always better. A result can then prove that its group
            is a winner. Otherwise it can only eliminate the group.
        reserves_budget: Whether the end of the budget is reserved for completing the winners.
    """

    has_solution: ClassVar[bool] = True
    requires_all_minima: ClassVar[bool] = False
    prefers_low_energy: ClassVar[bool] = False
    reserves_budget: ClassVar[bool] = True

    def __init__(self, config: ObjectiveConfig) -> None:
        self.config = config

    def check_config(self) -> None:
        """Raise ValueError, with the fix, if `config` does not suit this goal."""
        if self.config.range is not None:
            raise ValueError(RANGE_MISMATCH_MESSAGE)

    @property
    def top_count(self) -> int:
        """`config.top`, or its default."""
        return self.config.top or DEFAULT_TOP_COUNT

    @property
    def selects_groups(self) -> bool:
        """Whether the units are groups. Otherwise they are candidates."""
        return self.config.rank == "group"

    @property
    def allows_early_stop(self) -> bool:
        """Whether a relaxation may be stopped once it cannot become its group's minimum."""
        return self.config.rank == "group" and self.has_solution

    # Ranking

    def compute_loss(self, values: np.ndarray) -> np.ndarray:
        """Return the loss of each of `values`, in eV. Lower is better, and NaN stays NaN."""
        return values

    def is_rankable(self, values: np.ndarray) -> np.ndarray:
        """Return a mask of the `values` (eV) that get a rank."""
        return ~np.isnan(values)

    def compute_rank_keys(
        self, calculated: np.ndarray, predicted: np.ndarray, sigma: np.ndarray
    ) -> np.ndarray:
        """Return each row's sort key. Lower is better, and only keys below `rank_key_limit` get a rank.

        Args:
            calculated: The calculated values in eV, (rows,); NaN where there is none.
            predicted: The predicted values in eV, (rows,).
            sigma: The standard deviations of the predicted energies in eV, (rows,).
        """
        return self.compute_loss(predicted)

    @property
    def rank_key_limit(self) -> float:
        """The lowest sort key that gets no rank."""
        return np.inf

    @property
    def max_winner_rank(self) -> float:
        """The last rank that is reported as a winner."""
        return self.top_count

    # Solution and energy window

    def compute_loss_cutoffs(self, losses: np.ndarray) -> np.ndarray:
        """Return the highest loss in each sample's solution, (samples,), from `losses`, (samples, units)."""
        last_index = min(self.top_count, np.isfinite(losses[0]).sum()) - 1
        cutoffs = np.partition(losses, last_index, axis=1)[:, last_index]  # NaN sorts last
        return np.nan_to_num(cutoffs.astype(float), nan=np.inf)

    def compute_solution(self, minima: np.ndarray, quantity: Quantity) -> Solution:
        """Map posterior samples to their solutions.

        Args:
            minima: Each unit's minimum energy in eV, (units, samples); infinite where it has none.
            quantity: Maps group minima to values. A selected value needs the minima of all its terms.
        """
        losses = np.ascontiguousarray(self.compute_loss(self._compute_values(minima, quantity)))
        cutoffs = self.compute_loss_cutoffs(losses)
        is_selected = losses <= cutoffs[:, None]
        if not self.selects_groups:
            return Solution(is_selected.T, cutoffs)
        mask = np.zeros(minima.shape, bool)
        sample_indices, groups = np.nonzero(is_selected)
        mask[quantity.terms[groups], sample_indices[:, None]] = True
        return Solution(mask, cutoffs)

    def compute_window_gaps(
        self, energies: np.ndarray, group_indices: np.ndarray, loss_cutoff: float
    ) -> np.ndarray:
        """Return each candidate's distance in eV from the level that the energy window starts at.

        Args:
            energies: Calculated or predicted energies in eV, (candidates,); NaN for unusable candidates.
            group_indices: Each candidate's group, (candidates,). Among groups, the level is the group's
                lowest energy.
            loss_cutoff: The highest loss in the solution, which is the level among candidates.
        """
        if not self.selects_groups:
            return self.compute_loss(energies) - loss_cutoff
        minima = np.full(group_indices.max() + 1, np.nan)
        np.fmin.at(minima, group_indices, energies)
        return energies - minima[group_indices]

    # Acquisition. These use only methods of the tensors that they are given.

    def compute_uncertainty(
        self, samples: PosteriorSamples, rows: Tensor | slice, compute_gain: Callable[[], Tensor]
    ) -> Tensor:
        """Return how much of the solution's uncertainty is due to each candidate's energy, (rows,).

        By default, it is the variance of the unit's membership in the solution, times the probability that
        the candidate is the unit's minimum.

        Args:
            samples: The posterior samples of the pool.
            rows: The candidates' pool rows.
            compute_gain: Returns the gains of `rows`.
        """
        units = samples.unit_indices[rows]
        probability = samples.solution_probability[units]
        uncertainty = probability * (1 - probability)
        uncertain = uncertainty.nonzero()[:, 0]
        is_minimum = samples.energies[rows][uncertain] <= samples.unit_minimum[units[uncertain]]
        uncertainty[uncertain] *= is_minimum.float().mean(dim=1)
        return uncertainty

    def compute_merit(self, samples: PosteriorSamples, energies: Tensor) -> Tensor:
        """Return what BoTorch's functions maximize, in eV, if the pool's energies are `energies`.

        By default, it is the negative loss of a candidate's unit, minus the candidate's energy above the
        unit's minimum. `energies` and the result are (candidates,).
        """
        minima = samples.compute_unit_minima(energies)
        quantity = samples.quantity
        losses = self.compute_loss(self._compute_values(minima.numpy(), quantity))
        unit_merit = np.nan_to_num(-losses, nan=-np.inf)
        if self.selects_groups:  # a group takes the best merit of the values that it is a term of
            value_merit = unit_merit[quantity.is_defined]
            unit_merit = np.full(len(unit_merit), -np.inf)
            for term in quantity.terms[quantity.is_defined].T:
                np.maximum.at(unit_merit, term, value_merit)
        units = samples.unit_indices
        merit = energies.new_tensor(unit_merit)[units] - (energies - minima[units])
        return merit.nan_to_num(UNRANKED_MERIT_EV, neginf=UNRANKED_MERIT_EV)

    def get_incumbent_merit(self, calculated_merits: Tensor) -> Tensor | float:
        """Return the merit that expected improvement is measured from, given the calculated candidates'."""
        return calculated_merits.max() if len(calculated_merits) else 0.0

    # Stop rule

    def is_solved(self, samples: PosteriorSamples, confidence: float) -> bool:
        """Return whether the calculated fraction of the solution is expected to reach `confidence`.

        However certain the model is, each unit that is probably in the solution also needs an energy.
        """
        is_probable = samples.solution_probability > 0.5
        has_energies = bool(samples.unit_calculated_minimum[is_probable, 0].isfinite().all())
        return samples.confidence >= confidence and has_energies

    def requires_confidence_per_group(self, acquisition: AcquisitionConfig) -> bool:
        """Return whether, under `acquisition`, every group must reach the confidence on its own."""
        return False

    @property
    def no_solution_reason(self) -> str | None:
        """The stop reason for an empty solution; None if the solution cannot be empty."""
        return None

    def can_reach(self, lower: np.ndarray, upper: np.ndarray) -> np.ndarray:
        """Return a mask of the units that can be in the solution, given bounds in eV on their values."""
        return lower <= upper

    # Text for explanations and reports

    @property
    def rank_condition(self) -> str | None:
        """What a value must be to get a rank, such as "in the target range"; None if any value gets one."""
        return None

    @property
    def highlighted_range(self) -> tuple[float, float] | None:
        """The values in eV that plots shade, if any."""
        return None

    def describe_solution(self) -> str:
        """Return the solution as a noun phrase that can follow "within" or "short of"."""
        return f"the top {self.top_count}"

    def describe_winners(self) -> str:
        """Return the winning groups as a plural noun phrase."""
        return self.describe_solution()

    def describe_leader(self, label: str, format_number: Callable[[float], str]) -> str:
        """Return a predicate for the first row, whose value is called `label`."""
        return f"has the {self.config.goal} {label}"

    def describe_no_solution(self, label: str) -> str | None:
        """Return the claim that no value called `label` gets a rank; None if any value gets one."""
        return None

    def _compute_values(self, minima: np.ndarray, quantity: Quantity) -> np.ndarray:
        """Return the values, (..., units), of `minima`, (units, ...); NaN where a unit has none."""
        finite_minima = np.where(np.isfinite(minima), minima, np.nan).T
        return quantity.evaluate(finite_minima) if self.selects_groups else finite_minima
