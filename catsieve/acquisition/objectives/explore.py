"""`goal = "explore"`: reduce the model's error over the pool until the budget is spent."""

from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np

from catsieve.acquisition.objectives.base import Objective, Solution

if TYPE_CHECKING:
    from torch import Tensor

    from catsieve.acquisition.quantity import Quantity
    from catsieve.acquisition.samples import PosteriorSamples


class ExploreObjective(Objective):
    """Rows are ranked by sigma, and picks minimize the total posterior variance."""

    has_solution = False

    def compute_rank_keys(
        self, calculated: np.ndarray, predicted: np.ndarray, sigma: np.ndarray
    ) -> np.ndarray:
        return -sigma

    def compute_solution(self, minima: np.ndarray, quantity: Quantity) -> Solution:
        """Return all units, so that the reported confidence is the calculated fraction of their minima."""
        return Solution.from_all_units(minima)

    def compute_uncertainty(
        self, samples: PosteriorSamples, rows: Tensor | slice, compute_gain: Callable[[], Tensor]
    ) -> Tensor:
        """Return the posterior variance in eV²."""
        return samples.sigma[rows].float() ** 2

    def compute_merit(self, samples: PosteriorSamples, energies: Tensor) -> Tensor:
        return energies.new_zeros(len(energies))

    def is_solved(self, samples: PosteriorSamples, confidence: float) -> bool:
        return False

    def describe_leader(self, label: str, format_number: Callable[[float], str]) -> str:
        return "is the least certain"
