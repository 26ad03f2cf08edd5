"""`goal = "minima"`: the lowest candidate of every group."""

from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np

from catsieve.acquisition.objectives.base import Objective, Solution

if TYPE_CHECKING:
    from torch import Tensor

    from catsieve.acquisition.config import AcquisitionConfig
    from catsieve.acquisition.quantity import Quantity
    from catsieve.acquisition.samples import PosteriorSamples

MAX_IMPROVEMENT_EV = 1.0  # what the first calculation in a group is assumed to gain


class MinimaObjective(Objective):
    """Every group is in the solution. `config.rank` only decides which rows a query lists."""

    requires_all_minima = True
    prefers_low_energy = True
    reserves_budget = False

    @property
    def selects_groups(self) -> bool:
        return True

    def compute_solution(self, minima: np.ndarray, quantity: Quantity) -> Solution:
        return Solution.from_all_units(minima)

    def compute_uncertainty(
        self, samples: PosteriorSamples, rows: Tensor | slice, compute_gain: Callable[[], Tensor]
    ) -> Tensor:
        """Return the variance of the event that a candidate is its group's missing minimum."""
        gain = compute_gain()
        return gain * (1 - gain)

    def compute_merit(self, samples: PosteriorSamples, energies: Tensor) -> Tensor:
        """Return each candidate's improvement on its group's lowest calculated energy."""
        ceilings = samples.compute_unit_minima(energies) + MAX_IMPROVEMENT_EV
        incumbents = samples.unit_calculated_minimum[:, 0].minimum(ceilings)
        return incumbents[samples.unit_indices] - energies

    def get_incumbent_merit(self, calculated_merits: Tensor) -> float:
        """Return 0, since the merit is already an improvement."""
        return 0.0

    def requires_confidence_per_group(self, acquisition: AcquisitionConfig) -> bool:
        return acquisition.each
