"""Detection of the atoms that form the surface of an upright slab, including steps and overlayers."""

import numpy as np
from ase import Atoms
from ase.data import covalent_radii
from scipy.spatial import KDTree
from scipy.spatial.distance import cdist

from catsieve.structures.lattice import tile_points, wrap_in_plane
from catsieve.structures.slabs import LAYER_GAP_ANGSTROM

LATERAL_CUTOFF_ANGSTROM = 5.0
BURIAL_CONE_TANGENT = 1.1  # tan 48°: between the second layer of fcc(100), at 45°, and a step's foot, at 55°
# Between the trough of fcc(110), at 30°, and the hollow of bcc(100), at 35°.
STEEP_BOND_SINE = np.sin(np.radians(32.5))
MAX_CONTACT_RATIO = 1.2  # a bond's length relative to the typical contact
SPARSE_DENSITY_FRACTION = 0.5  # of the slab's mean density
LAYER_SPACING_ANGSTROM = 2.0  # what the outermost atoms add to a slab's thickness


def find_exposed_atoms(slab: Atoms, present_mask: np.ndarray | None = None) -> np.ndarray:
    """Return a mask (atoms,) of the atoms that an adsorbate can reach from above.

    An atom is buried if another lies in a cone above it, or if it is recessed between bonded neighbors,
    like the sixfold Ti of rutile(110). Both criteria are angles, so they ignore the lattice constant.

    Args:
        slab: An upright slab.
        present_mask: (atoms,). If given, all other atoms are treated as removed.
    """
    present = np.arange(len(slab)) if present_mask is None else np.flatnonzero(present_mask)
    positions = wrap_in_plane(slab.positions[present], slab.cell.array)
    radii = covalent_radii[slab.numbers[present]]
    images, image_atoms = tile_points(positions, slab.cell[:2], LATERAL_CUTOFF_ANGSTROM)
    pairs = KDTree(positions[:, :2]).sparse_distance_matrix(
        KDTree(images[:, :2]), LATERAL_CUTOFF_ANGSTROM, output_type="ndarray"
    )
    vectors = images[pairs["j"]] - positions[pairs["i"]]
    distances = np.linalg.norm(vectors, axis=1)
    is_other_atom = distances > 1e-6
    pairs = pairs[is_other_atom]
    vectors = vectors[is_other_atom]
    distances = distances[is_other_atom]
    centers = pairs["i"]
    lateral_distances = pairs["v"]

    is_buried = np.zeros(len(present), dtype=bool)
    is_buried[centers[lateral_distances < BURIAL_CONE_TANGENT * vectors[:, 2]]] = True

    ratios = distances / (radii[centers] + radii[image_atoms[pairs["j"]]])
    min_ratios = np.full(len(present), np.inf)
    np.minimum.at(min_ratios, centers, ratios)
    is_bond = ratios < MAX_CONTACT_RATIO * np.median(min_ratios)
    is_steep_bond = is_bond & (vectors[:, 2] > STEEP_BOND_SINE * distances) & ~is_buried[centers]
    # An atom is recessed if the lateral directions of its steep bonds nearly cancel.
    direction_sums = np.zeros((len(present), 2))
    directions = vectors[is_steep_bond, :2] / lateral_distances[is_steep_bond, None]
    np.add.at(direction_sums, centers[is_steep_bond], directions)
    steep_bond_counts = np.bincount(centers[is_steep_bond], minlength=len(present))
    is_buried |= np.linalg.norm(direction_sums, axis=1) < 0.35 * steep_bond_counts
    return np.isin(np.arange(len(slab)), present[~is_buried])


def find_overlayer(slab: Atoms) -> np.ndarray:
    """Return a mask (atoms,) of the adsorbed molecules, adatoms and clusters on the upright `slab`.

    An overlayer is a sparse top region that contains a foreign element, or that covers atoms to which it
    is not bonded. The bridging O of rutile(110) and the edge of a step do neither.
    """
    heights = slab.positions[:, 2]
    radii = covalent_radii[slab.numbers]
    overlayer = _find_sparse_top(heights, radii)
    if not overlayer.any():
        return overlayer
    is_covered = find_exposed_atoms(slab, ~overlayer) & ~find_exposed_atoms(slab)
    is_interior = ~overlayer & ~_find_sparse_top(-heights, radii)
    has_foreign_element = not np.isin(slab.numbers[overlayer], slab.numbers[is_interior]).all()
    images, image_atoms = tile_points(slab.positions[overlayer], slab.cell[:2], LATERAL_CUTOFF_ANGSTROM)
    distances = cdist(wrap_in_plane(slab.positions[is_covered], slab.cell.array), images)
    is_bonded = distances < MAX_CONTACT_RATIO * (radii[is_covered, None] + radii[overlayer][image_atoms])
    return overlayer & (has_foreign_element or not is_bonded.any(axis=1).all())


def assign_host_layers(slab: Atoms, host: int, layer_count: int) -> np.ndarray:
    """Number the top `layer_count` layers of `slab` that contain the element `host` (an atomic number).

    A layer consists of the exposed atoms and all others at their height. Removing it exposes the next.

    Returns:
        (atoms,): for a host atom in those layers, its layer from 1 at the surface; otherwise 0.
    """
    layers = np.zeros(len(slab), dtype=int)
    is_present = np.ones(len(slab), dtype=bool)
    heights = slab.positions[:, 2]
    is_host = slab.numbers == host
    layer_number = 0
    remaining_count = layer_count
    while remaining_count and (is_present & is_host).any():
        layer_bottom = heights[find_exposed_atoms(slab, is_present)].min() - LAYER_GAP_ANGSTROM / 3
        in_layer = is_present & (heights > layer_bottom)
        layer_number += 1
        layers[in_layer & is_host] = layer_number
        remaining_count -= bool((in_layer & is_host).any())
        is_present &= ~in_layer
    return layers


def _find_sparse_top(heights: np.ndarray, radii: np.ndarray) -> np.ndarray:
    """Return a mask of the atoms above the height where the radius-weighted density becomes bulk-like."""
    order = np.argsort(-heights)
    mean_density = radii.sum() / (np.ptp(heights) + LAYER_SPACING_ANGSTROM)
    weight_above = np.cumsum(radii[order]) - radii[order]
    deficits = SPARSE_DENSITY_FRACTION * mean_density * (heights.max() - heights[order]) - weight_above
    return heights > heights[order[deficits.argmax()]] + LAYER_GAP_ANGSTROM
