"""`goal = "lowest"` and `goal = "highest"`: the `top` units at either end of the ranked quantity."""

import numpy as np

from catsieve.acquisition.objectives.base import Objective


class LowestObjective(Objective):
    """The `top` lowest values: the strongest binders."""

    prefers_low_energy = True


class HighestObjective(Objective):
    """The `top` highest values: the weakest binders."""

    def compute_loss(self, values: np.ndarray) -> np.ndarray:
        return -values
