"""Duplicate detection under the surface's symmetry, its lattice, and any permutation of like atoms."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from ase import Atoms

from catsieve.structures.symmetry import SurfaceSymmetry

ATOM_TOLERANCE_ANGSTROM = 0.4  # half the distance from a hollow site to a bridge site
HYDROGEN_TOLERANCE_ANGSTROM = 0.6  # hydrogens on heavier atoms rotate at almost no cost


@dataclass
class _FormulaBucket:
    """The geometries of one formula, with their atoms sorted by element."""

    insertion_indices: list[int]
    centroids: np.ndarray  # (geometries, 3)
    centered_positions: np.ndarray  # (geometries, atoms, 3)


class DuplicateIndex:
    """A collection of adsorbate geometries on one upright `slab`, or on any slab with the given symmetry.

    A geometry is given as atomic `numbers` (atoms,) and `positions` (atoms, 3) in Å. It may lie in any
    periodic cell, but must not be split across the cell boundary.
    """

    def __init__(self, slab: Atoms | SurfaceSymmetry) -> None:
        self._symmetry = SurfaceSymmetry.from_slab(slab) if isinstance(slab, Atoms) else slab
        self._inverse_lattice = np.linalg.inv(self._symmetry.lattice[:, :2])
        self._buckets: dict[bytes, _FormulaBucket] = {}
        self._geometry_count = 0

    def add_if_new(self, numbers: Sequence[int] | np.ndarray, positions: Sequence | np.ndarray) -> bool:
        """Add the geometry unless it is a duplicate, and return whether it was added."""
        is_new = self.find_duplicate(numbers, positions) is None
        if is_new:
            self.append(numbers, positions)
        return is_new

    def append(self, numbers: Sequence[int] | np.ndarray, positions: Sequence | np.ndarray) -> None:
        """Add the geometry, even if it is a duplicate."""
        elements, centroid, centered = _normalize_geometry(numbers, positions)
        empty_bucket = _FormulaBucket([], np.empty((0, 3)), np.empty((0, *centered.shape)))
        bucket = self._buckets.setdefault(elements.tobytes(), empty_bucket)
        bucket.insertion_indices.append(self._geometry_count)
        bucket.centroids = np.vstack([bucket.centroids, centroid])
        bucket.centered_positions = np.vstack([bucket.centered_positions, [centered]])
        self._geometry_count += 1

    def find_duplicate(
        self, numbers: Sequence[int] | np.ndarray, positions: Sequence | np.ndarray
    ) -> int | None:
        """Return the insertion index of the latest equivalent geometry, or None if there is none."""
        elements, centroid, centered = _normalize_geometry(numbers, positions)
        bucket = self._buckets.get(elements.tobytes())
        if bucket is None:
            return None

        # Compare the centroids first, for each stored geometry and symmetry operation.
        rotations = self._symmetry.rotations
        offsets = rotations @ centroid + self._symmetry.translations - bucket.centroids[:, None]
        offsets -= (offsets[..., :2] @ self._inverse_lattice).round() @ self._symmetry.lattice
        rows, operations = np.nonzero((offsets**2).sum(axis=-1) < HYDROGEN_TOLERANCE_ANGSTROM**2)
        if not len(rows):
            return None

        images = (centered @ rotations.transpose(0, 2, 1))[operations] + offsets[rows, operations, None]
        stored = bucket.centered_positions[rows]
        squared_distances = (
            (images**2).sum(-1)[:, :, None] + (stored**2).sum(-1)[:, None] - 2 * images @ stored.mT
        )
        is_bonded_hydrogen = (elements == 1) & (elements.max() > 1)
        tolerances = np.where(is_bonded_hydrogen, HYDROGEN_TOLERANCE_ANGSTROM, ATOM_TOLERANCE_ANGSTROM)
        is_match = (squared_distances < tolerances**2) & (elements == elements[:, None])
        duplicate_rows = rows[is_match.any(axis=1).all(axis=1) & is_match.any(axis=2).all(axis=1)]
        return bucket.insertion_indices[duplicate_rows[-1]] if len(duplicate_rows) else None


def _normalize_geometry(
    numbers: Sequence[int] | np.ndarray, positions: Sequence | np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the sorted atomic numbers, the centroid, and the positions about it in the sorted order."""
    order = np.argsort(numbers, kind="stable")
    sorted_positions = np.asarray(positions, dtype=float)[order]
    centroid = sorted_positions.mean(axis=0)
    return np.asarray(numbers, dtype=np.int64)[order], centroid, sorted_positions - centroid
