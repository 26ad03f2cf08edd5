"""Whether two geometries of an adsorbate on one slab are the same, up to symmetry."""

import numpy as np
from ase import Atoms
from ase.geometry import find_mic

from catsieve.structures.symmetry import SymmetryOperations


def is_same_adsorbate(first: Atoms, second: Atoms, operations: SymmetryOperations, tolerance: float) -> bool:
    """Return whether an image of `first` has an atom of the same element near each of `second`.

    Args:
        first: The adsorbate's atoms alone, with the slab's cell.
        second: Likewise. The order of the atoms may differ.
        operations: Those of the clean slab, from `find_upright_operations`.
        tolerance: The largest distance between two matching atoms, in Å.
    """
    cell = first.cell
    scaled = cell.scaled_positions(first.positions)
    images = (scaled @ operations.rotations.mT + operations.translations[:, None]) @ cell.array
    offsets = images[:, :, None] - second.positions  # (operations, atoms of first, atoms of second, 3)
    distances = find_mic(offsets.reshape(-1, 3), cell)[1].reshape(offsets.shape[:3])
    is_match = (distances < tolerance) & (first.numbers[:, None] == second.numbers)
    return len(first) == len(second) and bool(np.any(is_match.any(axis=2).all(axis=1)))
