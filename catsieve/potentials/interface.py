"""The batched interface that every potential implements."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from ase import Atoms


@dataclass(frozen=True)
class Evaluation:
    """A potential's results for a batch of structures, in the batch's order.

    Attributes:
        energies: (structures,) in eV, float64. NaN where the calculation failed.
        forces: Each (atoms, 3) in eV/Å, with no constraint applied.
        features: Each (atoms, feature_count), invariant under rotation and translation.
    """

    energies: np.ndarray
    forces: list[np.ndarray]
    features: list[np.ndarray]


class Potential(Protocol):
    """An interatomic potential. `feature_count` is 0 if it has no per-atom features."""

    feature_count: int

    def evaluate(self, structures: Sequence[Atoms]) -> Evaluation:
        """Return the results for `structures`, which may differ in size and are not modified."""
        ...
