"""The in-plane lattice of an upright slab: two row vectors of shape (2, 3), in Å.

Queries use this module, so it imports no SciPy.
"""

import numpy as np
from ase.geometry import minkowski_reduce


def get_minkowski_lattice(cell: np.ndarray) -> np.ndarray:
    """Return the x and y components (2, 2) of ASE's reduced in-plane basis of an upright `cell` (3, 3)."""
    return np.array(minkowski_reduce(cell, pbc=(True, True, False))[0][:2, :2])


def reduce_lattice(lattice: np.ndarray) -> np.ndarray:
    """Return the two shortest vectors (2, 3) that span `lattice`, the shorter first.

    Vectors of equal length keep their order. ASE's `minkowski_reduce` reorders and negates vectors to
    keep the handedness, so it cannot be used where the basis determines sites or alignments.
    """
    first, second = sorted(lattice, key=_get_rounded_square)
    while True:
        remainder = second - round(first @ second / (first @ first)) * first
        if not remainder @ remainder < second @ second - 1e-6:
            return np.array([first, second])
        first, second = sorted([first, remainder], key=_get_rounded_square)


def wrap_in_plane(positions: np.ndarray, cell: np.ndarray) -> np.ndarray:
    """Return `positions` wrapped into the upright `cell` in x and y. An edge maps to scaled coordinate 0."""
    cell_indices = np.floor(positions[..., :2] @ np.linalg.inv(cell[..., :2, :2]) + 1.37e-4)
    return positions - cell_indices @ cell[..., :2, :]


def tile_points(points: np.ndarray, lattice: np.ndarray, margin: float) -> tuple[np.ndarray, np.ndarray]:
    """Find the periodic images of `points` (n, 3) that lie within `margin` Å of the cell of `lattice`.

    Returns:
        The images (images, 3), and each image's index (images,) into `points`.
    """
    inverse = np.linalg.inv(lattice[:, :2])
    scaled_margins = margin * np.linalg.norm(inverse, axis=0) + 1e-3
    wrapped = wrap_in_plane(points, lattice)
    scaled = wrapped[:, :2] @ inverse
    steps = [np.arange(-count, count + 1) for count in np.ceil(scaled_margins).astype(int)]
    is_near = [
        np.abs(scaled[:, axis] + steps[axis][:, None] - 0.5) <= 0.5 + scaled_margins[axis] for axis in (0, 1)
    ]
    first_steps, second_steps, point_indices = np.nonzero(is_near[0][:, None] & is_near[1])
    shifts = steps[0][:, None, None] * lattice[0] + steps[1][:, None] * lattice[1]
    return wrapped[point_indices] + shifts[first_steps, second_steps], point_indices


def find_supercell_repeat(lattice: np.ndarray, min_distance: float) -> tuple[int, int]:
    """Return the smallest repeat of `lattice` that keeps a point `min_distance` Å from its images."""
    lengths = np.linalg.norm(lattice, axis=1)
    repeat = np.maximum(1, np.ceil(min_distance / lengths - 1e-6)).astype(int)
    # The shortest vector of a skewed cell can be its diagonal.
    while np.linalg.norm(reduce_lattice(lattice * repeat[:, None])[0]) < min_distance - 1e-6:
        repeat[(lengths * repeat).argmin()] += 1
    return int(repeat[0]), int(repeat[1])


def _get_rounded_square(vector: np.ndarray) -> float:
    return round(vector @ vector, 6)
