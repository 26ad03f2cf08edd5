"""Starting geometries: an adsorbate is moved along its site's normal until it clears every slab atom."""

from collections.abc import Sequence

import numpy as np
from ase import Atoms
from ase.data import covalent_radii
from scipy.spatial import KDTree
from scipy.spatial.transform import Rotation

from catsieve.candidates.sites import SURFACE_NORMAL, AdsorptionSite
from catsieve.core.errors import InputError
from catsieve.structures.lattice import reduce_lattice, tile_points
from catsieve.structures.molecules import Adsorbate, compute_adjacency_matrix

MIN_HEIGHT_ANGSTROM = 0.6  # above the site, so that H in a wide hollow is not a subsurface atom
MIN_NONBONDED_RATIO = 1.35  # times the sum of covalent radii, for all but the binding atom
MAX_ANCHOR_BOND_RATIO = 1.25  # times the sum of covalent radii, for the binding atom
TOP_MARGIN_ANGSTROM = 2.0  # below the top of the cell
MAX_ATOM_PAIR_COUNT = 100_000  # in one array, which bounds the memory use
# A relaxation preserves the symmetry of its start, even on a saddle point. These avoid every mirror plane.
SYMMETRY_BREAKING_SHIFT = 0.05 * np.array([np.cos(0.37), np.sin(0.37), 0])
SYMMETRY_BREAKING_ROTATION = Rotation.from_euler("zyz", [23, 10, 49], degrees=True)


class AdsorbatePlacer:
    """Places `adsorbate` on sites of the upright `slab`. `slab_name` is used in error messages."""

    def __init__(self, slab: Atoms, adsorbate: Adsorbate, slab_name: str) -> None:
        self.slab = slab
        self._anchor = adsorbate.anchor
        self._radii = covalent_radii[adsorbate.atoms.numbers]
        self._positions = orient_adsorbate(adsorbate)
        self._label = f"{adsorbate.name} on {slab_name}"
        is_anchor = np.arange(len(adsorbate.atoms)) == adsorbate.anchor
        self._min_ratios = np.where(is_anchor, 1.0, MIN_NONBONDED_RATIO)
        extent = np.linalg.norm(self._positions, axis=1).max()
        self._images, self._image_atoms = tile_points(slab.positions, slab.cell[:2], 7 + extent)
        translations = tile_points(np.zeros((1, 3)), reduce_lattice(slab.cell[:2]), 2 * extent + 4)[0]
        self._lattice_translations = translations[translations.any(axis=1)]

    def place(self, sites: Sequence[AdsorptionSite] | np.ndarray, slab_numbers: np.ndarray) -> np.ndarray:
        """Return the adsorbate's positions (sites, atoms, 3) in Å above each of `sites`.

        `slab_numbers` (slab atoms,) replaces the slab's atomic numbers, to account for a dopant's radius.

        Raises:
            InputError: If a start touches its periodic image or the top of the cell.
        """
        centers = np.array([site.center for site in sites])
        normals = np.array([site.normal for site in sites])
        starts = (centers + SYMMETRY_BREAKING_SHIFT)[:, None] + _rotate_to_normals(self._positions, normals)
        radius_sums = self._radii[:, None] + covalent_radii[slab_numbers[self._image_atoms]]
        squared_clearances = (self._min_ratios[:, None] * radius_sums) ** 2
        chunk_size = max(MAX_ATOM_PAIR_COUNT // radius_sums.size, 1)
        for offset in range(0, len(sites), chunk_size):
            chunk = slice(offset, offset + chunk_size)
            distances = self._compute_clearance_distances(starts[chunk], normals[chunk], squared_clearances)
            starts[chunk] += distances[:, None, None] * normals[chunk, None]
            self._check_cell_size(starts[chunk])
        return starts

    def find_supported(
        self, sites: Sequence[AdsorptionSite] | np.ndarray, starts: np.ndarray, overlayer: np.ndarray | None
    ) -> np.ndarray:
        """Return a mask (sites,) of the `starts` (sites, atoms, 3) that are bonded to their `sites`.

        The others are over a wide gap and bonded to no atom, or are obstructed by the atoms in the mask
        `overlayer` (slab atoms,).
        """
        image_radii = covalent_radii[self.slab.numbers[self._image_atoms]]
        is_supported = np.array([site.is_compact for site in sites])
        bond_cutoffs = MAX_ANCHOR_BOND_RATIO * (self._radii[self._anchor] + image_radii)
        for cutoff in np.unique(bond_cutoffs):
            tree = KDTree(self._images[bond_cutoffs == cutoff], balanced_tree=False)
            is_supported |= tree.query(starts[:, self._anchor])[0] < cutoff
        if overlayer is None:
            return is_supported
        in_overlayer = overlayer[self._image_atoms]
        clearances = self._min_ratios[:, None] * (self._radii[:, None] + image_radii[in_overlayer])
        for index, site in enumerate(sites):
            if not overlayer[site.atoms].any():
                # The overlayer must clear the start, and the ray from it along the site's normal.
                offsets = self._images[in_overlayer] - starts[index, :, None]
                offsets -= np.maximum(offsets @ site.normal, 0)[..., None] * site.normal
                is_supported[index] &= (np.linalg.norm(offsets, axis=-1) > clearances + 1e-3).all()
        return is_supported

    def compute_distances_to_atom(self, starts: np.ndarray, atom_index: int) -> np.ndarray:
        """Return the distances (sites, atoms) in Å from `starts` (sites, atoms, 3) to slab `atom_index`."""
        offsets = starts[:, :, None] - self._images[self._image_atoms == atom_index]
        return np.linalg.norm(offsets, axis=-1).min(axis=-1)

    def _compute_clearance_distances(
        self, starts: np.ndarray, normals: np.ndarray, squared_clearances: np.ndarray
    ) -> np.ndarray:
        """Return how far each start must move along its normal. Each atom pair forbids one interval."""
        images = self._images
        # Each of these is (sites, atoms, images).
        closest_approaches = (normals @ images.T)[:, None] - starts @ normals[:, :, None]
        squared_distances = (
            (images**2).sum(axis=1) - 2 * starts @ images.T + (starts**2).sum(axis=2, keepdims=True)
        )
        squared_half_widths = squared_clearances - squared_distances + closest_approaches**2

        pairs = np.nonzero(squared_half_widths > 0)
        site_indices = pairs[0]
        half_widths = np.sqrt(squared_half_widths[pairs])
        interval_starts = closest_approaches[pairs] - half_widths
        interval_ends = closest_approaches[pairs] + half_widths
        distances = np.full(len(starts), MIN_HEIGHT_ANGSTROM)
        while True:
            is_inside = (interval_starts < distances[site_indices]) & (
                distances[site_indices] < interval_ends
            )
            if not is_inside.any():
                return distances
            np.maximum.at(distances, site_indices[is_inside], interval_ends[is_inside])

    def _check_cell_size(self, starts: np.ndarray) -> None:
        separations = starts[:, :, None] - starts[:, None]
        distances = np.linalg.norm(separations + self._lattice_translations[:, None, None, None], axis=-1)
        if (distances < np.maximum(MIN_NONBONDED_RATIO * (self._radii + self._radii[:, None]), 1.5)).any():
            width = np.linalg.norm(separations[..., :2], axis=-1).max()
            raise InputError(
                f"{self._label} touches its own image; set candidates.image_distance to {width + 3:.0f} or"
                " more, or raise candidates.repeat"
            )
        excess_height = starts[..., 2].max() + TOP_MARGIN_ANGSTROM - self.slab.cell[2, 2]
        if excess_height > 0:
            vacuum = self.slab.cell[2, 2] - np.ptp(self.slab.positions[:, 2]) + 2 * excess_height + 2
            raise InputError(
                f"{self._label} nears the top of the cell; set candidates.vacuum to {vacuum:.0f}"
            )


def orient_adsorbate(adsorbate: Adsorbate) -> np.ndarray:
    """Return the positions (atoms, 3) of `adsorbate` with its binding atom at the origin, bonds upward."""
    positions = adsorbate.atoms.positions - adsorbate.atoms.positions[adsorbate.anchor]
    bonds = positions[compute_adjacency_matrix(adsorbate.atoms)[adsorbate.anchor]]
    if len(bonds):
        axis = (bonds / np.linalg.norm(bonds, axis=1, keepdims=True)).sum(axis=0)
        if np.linalg.norm(axis) < 0.1:  # linear or planar at that atom, as in CO2: orient it flat
            axis = np.linalg.svd(bonds)[2][-1]
        rotation = SYMMETRY_BREAKING_ROTATION * Rotation.align_vectors(SURFACE_NORMAL, axis)[0]
        positions = rotation.apply(positions)
    return positions


def _rotate_to_normals(positions: np.ndarray, normals: np.ndarray) -> np.ndarray:
    """Return `positions` under the shortest rotation from +z to each of `normals`: (normals, atoms, 3)."""
    bisectors = (SURFACE_NORMAL + normals) / np.linalg.norm(SURFACE_NORMAL + normals, axis=1, keepdims=True)
    mirrored = positions * (1, 1, -1)  # two reflections compose to a rotation
    return mirrored - 2 * (bisectors @ mirrored.T)[:, :, None] * bisectors[:, None]
