"""The neighbor list of a structure with any boundary conditions."""

from typing import NamedTuple

import numpy as np
from ase import Atoms


class Pairs(NamedTuple):
    """Atom pairs in both orders, with one entry for each periodic image."""

    first: np.ndarray  # (pairs,), atom indices
    second: np.ndarray  # (pairs,)
    vectors: np.ndarray  # (pairs, 3) in Å, from the first atom to the second


def find_pairs(atoms: Atoms, cutoff: float) -> Pairs:
    """Return the pairs of `atoms` that are closer than `cutoff` Å."""
    from vesin import NeighborList  # imports torch

    cell = atoms.cell.array if atoms.cell.array.any(axis=1).all() else atoms.cell.complete().array
    neighbor_list = NeighborList(cutoff=cutoff, full_list=True)
    first, second, vectors = neighbor_list.compute(atoms.positions, cell, atoms.pbc, "ijD")
    return Pairs(first.astype(int), second.astype(int), vectors)
