"""The record of one candidate's relaxation on the campaign's potential."""

from dataclasses import dataclass, field
from functools import partial

import numpy as np


@dataclass(frozen=True, eq=False)
class Prerelaxation:
    """A candidate, relaxed on the potential. Its energies are estimates, and are never ranked as calculated.

    Attributes:
        energy: The potential's adsorption energy in eV, on the campaign's references. NaN if the relaxation
            failed; `positions` are then those of the start.
        start_energy: The same at the start geometry.
        positions: In Å, with shape (atoms, 3), in the order of `Pool.build_atoms`.
        features: The potential's features at `positions`. The length is 0 if it has none, or failed.
        is_converged: Whether the forces fell below the threshold within the step limit.
        anomaly: Why the relaxed geometry is no longer this candidate, such as a dissociation; else None.
        minimum: The name of the first candidate of its group that reached the same minimum, symmetry images
            included; else its own name.
        feature_changes: The sum of the atoms' features, less that of the relaxed clean slab. The length is 0
            where that of `features` is.
    """

    energy: float
    start_energy: float
    positions: np.ndarray
    features: np.ndarray
    is_converged: bool
    anomaly: str | None
    minimum: str
    feature_changes: np.ndarray = field(default_factory=partial(np.empty, 0, np.float32))
