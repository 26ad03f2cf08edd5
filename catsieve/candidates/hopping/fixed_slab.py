"""The fixed slab of a search: neighbor queries, contacts, step edges and adsorption sites.

A gap is the distance between two atoms minus both covalent radii.
"""

import numpy as np
from ase import Atoms
from ase.data import covalent_radii
from scipy.spatial import KDTree

from catsieve.candidates.exposure import MAX_CONTACT_RATIO, find_exposed_atoms, find_overlayer
from catsieve.candidates.sites import find_sites
from catsieve.structures.lattice import reduce_lattice, tile_points, wrap_in_plane
from catsieve.structures.slabs import LAYER_GAP_ANGSTROM
from catsieve.structures.smiles import MAX_SURFACE_BOND_RATIO, VALENCES
from catsieve.structures.symmetry import SurfaceSymmetry

CUTOFF_GAP_ANGSTROM = 2.3  # the range of the force field
# An adsorbate's smallest gap to the slab lies between these two.
MIN_ADSORBED_GAP_ANGSTROM = -0.9
MAX_ADSORBED_GAP_ANGSTROM = 1.6
MAX_NEIGHBOR_COUNT = 32
IMAGE_MARGIN_ANGSTROM = 6.0  # periodic images are generated this far around the cell


class FixedSlab:
    """A slab, with its periodic images indexed for neighbor queries.

    The `image_` arrays end with one distant padding atom, whose index marks a missing neighbor.

    Attributes:
        atoms: The slab.
        lattice: The reduced in-plane lattice vectors in Å, (2, 3).
        sites: The centers of the adsorption sites in Å, (sites, 3).
        image_positions: In Å, (images, 3).
        image_numbers: Atomic numbers, (images,).
        image_radii: Covalent radii in Å, (images,).
        image_types: Consecutive integers, (images,). The atoms of a type have one element, and are all
            buried, all on a terrace or all on a step edge.
    """

    def __init__(self, atoms: Atoms) -> None:
        self.atoms = atoms
        self.lattice = reduce_lattice(atoms.cell[:2])
        self.symmetry = SurfaceSymmetry.from_slab(atoms)
        overlayer_mask = find_overlayer(atoms)
        exposed_mask = find_exposed_atoms(atoms) | find_exposed_atoms(atoms, ~overlayer_mask)
        edge_mask = find_step_edge_atoms(atoms, exposed_mask)
        self.sites = np.array([site.center for site in find_sites(atoms, overlayer_mask)])
        self.has_steps = bool(edge_mask.any())

        images, source_indices = tile_points(atoms.positions, self.lattice, IMAGE_MARGIN_ANGSTROM)
        exposed_images = images[exposed_mask[source_indices]]
        self._image_tree = KDTree(images)
        self._exposed_tree = KDTree(exposed_images[:, :2])
        self._exposed_heights = exposed_images[:, 2]

        self.image_positions = np.vstack([images, (0, 0, -1e3)])
        source_indices = np.append(source_indices, 0)
        self.image_numbers = atoms.numbers[source_indices]
        self.image_radii = covalent_radii[self.image_numbers]
        atom_types = np.unique(3 * atoms.numbers + exposed_mask + edge_mask, return_inverse=True)[1]
        self.image_types = atom_types[source_indices]
        self._image_edge_mask = edge_mask[source_indices]

    def find_neighbors(self, positions: np.ndarray, radii: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Find the slab atoms within the force field's range of each adsorbate atom.

        Args:
            positions: In Å, (..., atoms, 3).
            radii: The adsorbate's covalent radii in Å, (atoms,).

        Returns:
            Image indices (..., atoms, neighbors), and the vectors to them (..., atoms, neighbors, 3).
        """
        points = wrap_in_plane(positions.reshape(-1, 3), self.lattice)
        cutoff = CUTOFF_GAP_ANGSTROM + radii.max() + self.image_radii.max()
        indices = self._image_tree.query(points, MAX_NEIGHBOR_COUNT, distance_upper_bound=cutoff)[1]
        neighbor_count = max(1, (indices.min(axis=0) < self._image_tree.n).sum())
        indices = indices[:, :neighbor_count]
        vectors = self.image_positions[indices] - points[:, None]
        return indices.reshape(*positions.shape[:-1], -1), vectors.reshape(*positions.shape[:-1], -1, 3)

    def count_contacts(self, positions: np.ndarray, radii: np.ndarray) -> tuple[np.ndarray, str]:
        """Return each adsorbate atom's number of slab contacts, and the region: "terrace" or "step".

        `positions` (atoms, 3) and `radii` (atoms,) are the adsorbate's, in Å.
        """
        indices, vectors = self.find_neighbors(positions, radii)
        bond_ratios = np.linalg.norm(vectors, axis=-1) / (radii[:, None] + self.image_radii[indices])
        is_contact = bond_ratios < MAX_SURFACE_BOND_RATIO
        is_closest = bond_ratios == bond_ratios.min()
        is_at_step = self._image_edge_mask[indices[is_contact | is_closest]].any()
        return is_contact.sum(axis=1), "step" if is_at_step else "terrace"

    def is_adsorbed(self, positions: np.ndarray, radii: np.ndarray) -> bool:
        """Return whether the adsorbate has neither desorbed nor sunk into the slab.

        `positions` (atoms, 3) and `radii` (atoms,) are the adsorbate's, in Å.
        """
        indices, vectors = self.find_neighbors(positions, radii)
        gaps = np.linalg.norm(vectors, axis=-1) - radii[:, None] - self.image_radii[indices]
        nearest_exposed = self._exposed_tree.query(wrap_in_plane(positions, self.lattice)[:, :2], 3)[1]
        min_heights = self._exposed_heights[nearest_exposed].min(axis=1) - LAYER_GAP_ANGSTROM
        is_in_contact = MIN_ADSORBED_GAP_ANGSTROM < gaps.min() < MAX_ADSORBED_GAP_ANGSTROM
        return bool(is_in_contact and (positions[:, 2] > min_heights).all())


def find_step_edge_atoms(slab: Atoms, exposed_mask: np.ndarray) -> np.ndarray:
    """Return a mask of the metal atoms in `exposed_mask` that are raised and undercoordinated.

    Both are relative to the other exposed metal atoms of `slab`.
    """
    metal_mask = ~np.isin(slab.numbers, list(VALENCES))
    exposed_metal_mask = exposed_mask & metal_mask
    if not exposed_metal_mask.any():
        return exposed_metal_mask
    positions = wrap_in_plane(slab.positions, slab.cell.array)
    metal_images = tile_points(positions[metal_mask], slab.cell[:2], IMAGE_MARGIN_ANGSTROM)[0]
    distances = KDTree(metal_images).query(positions, 15)[0][:, 1:]
    coordination = (distances < MAX_CONTACT_RATIO * np.median(distances[metal_mask, 0])).sum(axis=1)
    is_raised = positions[:, 2] > positions[exposed_metal_mask, 2].min() + 2 * LAYER_GAP_ANGSTROM
    return exposed_metal_mask & is_raised & (coordination < np.median(coordination[exposed_metal_mask]))
