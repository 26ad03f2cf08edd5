"""Classification of the site that a relaxed adsorbate occupies, and of its bond distance from a dopant.

Queries use this module, so it imports no SciPy. A gap is an interatomic distance minus both covalent radii.
"""

from itertools import product

import numpy as np
from ase import Atoms
from ase.data import covalent_radii

from catsieve.structures.lattice import get_minkowski_lattice

SITE_KINDS = {1: "top", 2: "bridge", 3: "threefold", 4: "fourfold"}  # by atom count; more make a "hollow"
SITE_GAP_SPREAD_ANGSTROM = 0.35  # the gaps of a site's atoms exceed the smallest gap by at most this
MAX_SLAB_BOND_GAP_ANGSTROM = 0.5
MAX_BOUND_GAP_ANGSTROM = 1.0  # of a chemisorbed adsorbate
OUTER_SHELL = 3  # the dopant shell of every site that is more than one bond from the dopant
SUBLAYER_DEPTH_ANGSTROM = 0.7  # below the atoms around a hollow
SUBLAYER_CONE_TANGENT = np.tan(np.radians(25))
NEIGHBOR_CELLS = np.array(list(product((-1, 0, 1), repeat=2)))


class SiteClassifier:
    """Classifies relaxed structures on one upright, undoped `template`, with the site kinds of starts."""

    def __init__(self, template: Atoms) -> None:
        self._template = template
        self._lattice = get_minkowski_lattice(template.cell.array)
        self._inverse_lattice = np.linalg.inv(self._lattice)
        self._shells_by_dopant: dict[int, np.ndarray] = {}

    def classify(self, numbers: np.ndarray, positions: np.ndarray, dopant_index: int) -> tuple[str, int]:
        """Classify the site of the most closely bound adsorbate atom.

        Args:
            numbers: Atomic numbers (atoms,) of the slab, then of the adsorbate.
            positions: Positions (atoms, 3) in Å, in the same order.
            dopant_index: The dopant's atom index, or -1 for an undoped slab.

        Returns:
            The site kind, which is "physisorbed" if no adsorbate atom is bound, and the dopant shell: 1 if
            the dopant is part of the site, 2 if it is bonded to a site atom, 3 if farther, 0 if undoped.
        """
        slab_size = len(self._template)
        radii = covalent_radii[numbers]
        # (adsorbate atoms, slab atoms, 3)
        offsets = self._wrap_vectors(positions[:slab_size] - positions[slab_size:, None])
        pair_gaps = np.linalg.norm(offsets, axis=-1) - radii[:slab_size] - radii[slab_size:, None]
        anchor = pair_gaps.min(axis=1).argmin()
        vectors = self._tile_vectors(offsets[anchor]).reshape(-1, 3)
        gaps = np.linalg.norm(vectors, axis=1) - np.tile(radii[:slab_size], len(NEIGHBOR_CELLS))
        gaps -= radii[slab_size + anchor]
        is_bound = gaps.min() < MAX_BOUND_GAP_ANGSTROM

        # The atom under a fourfold hollow can be the nearest atom, but is not part of the site.
        is_below = np.hypot(vectors[:, 0], vectors[:, 1]) < -SUBLAYER_CONE_TANGENT * vectors[:, 2]
        for index in np.flatnonzero(is_below & (gaps < gaps.min() + SITE_GAP_SPREAD_ANGSTROM)):
            is_higher = vectors[:, 2] > vectors[index, 2] + SUBLAYER_DEPTH_ANGSTROM
            if np.count_nonzero((gaps < MAX_SLAB_BOND_GAP_ANGSTROM) & is_higher) >= 3:
                gaps[index] = np.inf
        site_atoms = np.flatnonzero(gaps < gaps.min() + SITE_GAP_SPREAD_ANGSTROM) % slab_size
        kind = SITE_KINDS.get(len(site_atoms), "hollow") if is_bound else "physisorbed"
        shell = int(self._get_shells(dopant_index)[site_atoms].min()) if dopant_index >= 0 else 0
        return kind, shell

    def _get_shells(self, dopant_index: int) -> np.ndarray:
        """Return each slab atom's shell. The template's bonds make it independent of the dopant's radius."""
        if dopant_index not in self._shells_by_dopant:
            positions = self._template.positions
            radii = covalent_radii[self._template.numbers]
            vectors = self._tile_vectors(self._wrap_vectors(positions - positions[dopant_index]))
            distances = np.linalg.norm(vectors, axis=-1).min(axis=0)
            is_bonded = distances < radii + radii[dopant_index] + MAX_SLAB_BOND_GAP_ANGSTROM
            shells = np.where(is_bonded, 2, OUTER_SHELL)
            shells[dopant_index] = 1
            self._shells_by_dopant[dopant_index] = shells
        return self._shells_by_dopant[dopant_index]

    def _wrap_vectors(self, vectors: np.ndarray) -> np.ndarray:
        """Subtract the nearest in-plane lattice vector from each of `vectors`, in place, and return them."""
        vectors[..., :2] -= (vectors[..., :2] @ self._inverse_lattice).round() @ self._lattice
        return vectors

    def _tile_vectors(self, vectors: np.ndarray) -> np.ndarray:
        """Return the images (9, atoms, 3) of `vectors`. A site in a small cell has several of one atom."""
        images = np.repeat(vectors[None], len(NEIGHBOR_CELLS), axis=0)
        images[..., :2] += (NEIGHBOR_CELLS @ self._lattice)[:, None]
        return images
