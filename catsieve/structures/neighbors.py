"""Neighbor searches in an upright slab: atom pairs, and the slab atoms nearest to an adsorbate."""

import numpy as np
from ase import Atoms

from catsieve.structures.lattice import get_minkowski_lattice

INITIAL_SEARCH_RADIUS_ANGSTROM = 6.0


def find_slab_pairs(slab: Atoms, cutoff: float) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Find every pair of atoms of `slab` within `cutoff` Å, in both orders, and none across the vacuum.

    Returns:
        The first atoms' indices (pairs,), the second atoms' indices (pairs,), and the vectors (pairs, 3)
        from the first to the second, in Å.
    """
    from vesin import NeighborList  # imports torch

    cell = slab.cell.array.copy()
    cell[2] = 0, 0, np.ptp(slab.positions[:, 2]) + 2 * cutoff
    neighbor_list = NeighborList(cutoff=cutoff, full_list=True)
    first, second, vectors = neighbor_list.compute(slab.positions, cell, True, "ijD")
    return first.astype(int), second.astype(int), vectors


def find_nearest_atoms(
    slab: Atoms, adsorbates: np.ndarray, count: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Find the `count` slab atoms nearest to each adsorbate, periodic images included, nearest first.

    Args:
        slab: An upright slab.
        adsorbates: Positions (adsorbates, atoms, 3) in Å.
        count: The number of slab atoms to find for each adsorbate.

    Returns:
        The atoms' indices (adsorbates, count), the positions of their images (adsorbates, count, 3), and
        their distances (adsorbates, count) from the nearest adsorbate atom, in Å.
    """
    lattice = slab.cell.array[:2, :2]
    if abs(lattice[0] @ lattice[1]) > 0.51 * (lattice**2).sum(axis=1).min():
        lattice = get_minkowski_lattice(slab.cell.array)
    inverse = np.linalg.inv(lattice)
    centers = adsorbates.mean(axis=1, keepdims=True)
    adsorbate_radius = np.linalg.norm((adsorbates - centers)[..., :2], axis=-1).max()
    offsets = slab.positions - centers
    offsets[..., :2] -= (offsets[..., :2] @ inverse).round() @ lattice
    radius = INITIAL_SEARCH_RADIUS_ANGSTROM
    while True:  # a sparse or very thin slab needs a larger radius
        repeats = np.floor((radius + adsorbate_radius) * np.linalg.norm(inverse, axis=0) + 0.5).astype(int)
        steps = np.mgrid[-repeats[0] : repeats[0] + 1, -repeats[1] : repeats[1] + 1].reshape(2, -1).T
        shifts = np.pad(steps @ lattice, ((0, 0), (0, 1)))
        images = (offsets[:, None] + shifts[:, None]).reshape(len(offsets), -1, 3) + centers
        squared_distances = (
            (images**2).sum(-1)[..., None] - 2 * images @ adsorbates.mT + (adsorbates**2).sum(-1)[:, None]
        )
        distances = np.sqrt(squared_distances.min(axis=-1).clip(0))
        order = np.argsort(distances, axis=1)[:, :count]
        nearest_distances = np.take_along_axis(distances, order, axis=1)
        if order.shape[1] == count and nearest_distances.max() <= radius:
            nearest_images = np.take_along_axis(images, order[..., None], axis=1)
            return order % len(slab), nearest_images, nearest_distances
        radius = max(nearest_distances.max(), 1.2 * radius)
