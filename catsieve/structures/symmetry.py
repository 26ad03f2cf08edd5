"""The symmetry of crystals and surfaces, including their collinear magnetic order."""

import warnings
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import spglib
from ase import Atoms
from ase.geometry import minkowski_reduce
from scipy.spatial import KDTree

from catsieve.structures.lattice import reduce_lattice, tile_points, wrap_in_plane
from catsieve.structures.moments import get_atom_types, get_clustered_moments

SLAB_SYMMETRY_TOLERANCE_ANGSTROM = 0.05  # a relaxed slab is only approximately symmetric
SAME_POINT_DISTANCE_ANGSTROM = 3 * SLAB_SYMMETRY_TOLERANCE_ANGSTROM


class SymmetryOperations(NamedTuple):
    """Symmetry operations in scaled coordinates: x -> rotation @ x + translation."""

    rotations: np.ndarray  # (operations, 3, 3), integers
    translations: np.ndarray  # (operations, 3)


class PlaneGroup(NamedTuple):
    """Cartesian operations that keep a surface's face up, and the lattice that they are periodic in."""

    rotations: np.ndarray  # (operations, 3, 3), acting on column vectors
    translations: np.ndarray  # (operations, 3) in Å
    lattice: np.ndarray  # (2, 3) in Å

    def find_close_pairs(self, points: np.ndarray, cutoff: float) -> tuple[np.ndarray, ...]:
        """Find the pairs of `points` (n, 3) of which one has an image within `cutoff` Å of the other.

        Returns:
            The indices of the first points, those of the second points, and the distances in Å, each of
            shape (pairs,). A pair can occur several times, and every point is paired with itself.
        """
        tiled, point_indices = tile_points(points, self.lattice, cutoff)
        images = (points @ self.rotations.mT + self.translations[:, None]).reshape(-1, 3)
        image_tree = KDTree(wrap_in_plane(images, self.lattice))
        pairs = image_tree.sparse_distance_matrix(KDTree(tiled), cutoff, output_type="ndarray")
        return pairs["i"] % len(points), point_indices[pairs["j"]], pairs["v"]

    def find_distinct(self, points: np.ndarray) -> np.ndarray:
        """Return the lowest index of each set of equivalent `points` (n, 3), in ascending order."""
        first, second, _ = self.find_close_pairs(points, SAME_POINT_DISTANCE_ANGSTROM)
        representatives = np.arange(len(points))
        np.minimum.at(representatives, first, second)
        return np.flatnonzero(representatives == np.arange(len(points)))


@dataclass(frozen=True, eq=False)
class SurfaceSymmetry:
    """The operations that keep a surface's face up, found in its primitive cell.

    A supercell can lack some of them, but the distinct sites of a clean surface do not depend on its cell.
    """

    lattice: np.ndarray  # (2, 3), primitive
    supercell: np.ndarray  # (2, 3), the slab's own lattice, reduced
    rotations: np.ndarray  # (operations, 3, 3), Cartesian, acting on column vectors
    translations: np.ndarray  # (operations, 3)
    has_equivalent_faces: bool  # whether the slab's bottom face is the same surface
    reverses_spin: np.ndarray  # (operations,), whether each also reverses every moment

    @classmethod
    def from_slab(cls, slab: Atoms) -> SurfaceSymmetry:
        """Find the symmetry of the upright `slab`, to SLAB_SYMMETRY_TOLERANCE_ANGSTROM."""
        tolerance = SLAB_SYMMETRY_TOLERANCE_ANGSTROM
        # Replace the cell height, so that the result does not depend on the vacuum.
        height = 2 * (np.ptp(slab.positions[:, 2]) + slab.cell.lengths()[:2].sum())
        cell = np.vstack([slab.cell[:2], (0, 0, height)])
        dataset = find_symmetry_dataset(cell, slab.positions, get_atom_types(slab), tolerance)
        cell[:2] = minkowski_reduce(dataset.primitive_lattice)[0][:2]
        cell[:2, 2] = 0
        indices = np.unique(dataset.mapping_to_primitive, return_index=True)[1]
        moments = get_clustered_moments(slab)[indices]
        primitive = Atoms(slab.numbers[indices], slab.positions[indices], cell=cell, magmoms=moments)

        preserving = find_symmetry_operations(primitive, tolerance)
        reversing = find_spin_reversing_operations(primitive, tolerance)
        rotations = to_cartesian_rotations(np.concatenate([preserving.rotations, reversing.rotations]), cell)
        translations = np.concatenate([preserving.translations, reversing.translations])
        reverses_spin = np.arange(len(rotations)) >= len(preserving.rotations)
        is_upright = rotations[:, 2, 2] > 0
        return cls(
            lattice=cell[:2],
            supercell=reduce_lattice(slab.cell[:2]),
            rotations=rotations[is_upright],
            translations=translations[is_upright, :2] @ cell[:2],
            has_equivalent_faces=not is_upright.all(),
            reverses_spin=reverses_spin[is_upright],
        )

    def get_undoped_group(self, spin_reversal: bool = True) -> PlaneGroup:
        """Return the operations of the undoped surface; those that reverse spin only with `spin_reversal`."""
        is_kept = spin_reversal | ~self.reverses_spin
        return PlaneGroup(self.rotations[is_kept], self.translations[is_kept], self.lattice)

    def get_doped_group(self, dopant_position: np.ndarray) -> PlaneGroup:
        """Return the operations that remain with one dopant per supercell, at `dopant_position` (3,).

        None reverses spin, because the dopant can have a moment.
        """
        translations = dopant_position - self.rotations @ dopant_position
        keeps_dopant = _is_lattice_vector(translations - self.translations, self.lattice)
        keeps_cell = _is_lattice_vector(self.supercell @ self.rotations.mT, self.supercell).all(axis=1)
        is_kept = keeps_dopant & keeps_cell & ~self.reverses_spin
        return PlaneGroup(self.rotations[is_kept], translations[is_kept], self.supercell)

    def find_distinct(self, points: np.ndarray, spin_reversal: bool = True) -> np.ndarray:
        """Return the lowest index of each set of `points` (n, 3) that are equivalent without a dopant."""
        return self.get_undoped_group(spin_reversal).find_distinct(points)


def find_symmetry_dataset(
    cell: np.ndarray, positions: np.ndarray, types: np.ndarray, tolerance: float
) -> Any:
    """Return spglib's symmetry dataset of a periodic structure.

    Args:
        cell: (3, 3) in Å.
        positions: Cartesian positions (atoms, 3) in Å.
        types: Integers (atoms,). Those from `get_atom_types` include the magnetic order.
        tolerance: spglib's `symprec`, in Å.

    Raises:
        RuntimeError: If spglib fails.
    """
    structure: Any = cell, positions @ np.linalg.inv(cell), types
    # spglib emits a DeprecationWarning about its error handling.
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        dataset = spglib.get_symmetry_dataset(structure, tolerance)
    if dataset is None:
        raise RuntimeError("spglib found no symmetry, not even the identity")
    return dataset


def find_symmetry_operations(atoms: Atoms, tolerance: float) -> SymmetryOperations:
    """Return the operations that preserve the elements and moments of `atoms`, to `tolerance` in Å."""
    return _find_operations_for_types(atoms, get_atom_types(atoms), tolerance)


def find_upright_operations(slab: Atoms, tolerance: float) -> SymmetryOperations:
    """Return those of `find_symmetry_operations` that keep the top face of the upright `slab` on top."""
    rotations, translations = find_symmetry_operations(slab, tolerance)
    is_upright = rotations[:, 2, 2] == 1
    return SymmetryOperations(rotations[is_upright], translations[is_upright])


def find_spin_reversing_operations(atoms: Atoms, tolerance: float) -> SymmetryOperations:
    """Return the operations that map `atoms` onto itself with every moment reversed, to `tolerance` in Å.

    They preserve the energy, because there is no spin-orbit coupling. Only an antiferromagnet has any.
    """
    signs = np.sign(get_clustered_moments(atoms))
    if signs.sum() or not signs.any():
        return SymmetryOperations(np.empty((0, 3, 3), int), np.empty((0, 3)))
    operations = _find_operations_for_types(atoms, get_atom_types(atoms, signed=False), tolerance)
    reverses_spin = (signs[get_permutations(atoms, operations)] == -signs).all(axis=1)
    return SymmetryOperations(operations.rotations[reverses_spin], operations.translations[reverses_spin])


def get_permutations(atoms: Atoms, operations: SymmetryOperations) -> np.ndarray:
    """Return (operations, atoms): the index of the atom that each of `operations` maps each atom to."""
    scaled = atoms.get_scaled_positions(wrap=False)
    permutations = np.empty((len(operations.rotations), len(atoms)), int)
    for permutation, rotation, translation in zip(permutations, *operations, strict=True):
        offsets = (scaled @ rotation.T + translation)[:, None] - scaled
        distances = np.linalg.norm((offsets - offsets.round()) @ atoms.cell.array, axis=-1)
        permutation[:] = distances.argmin(axis=1)
    return permutations


def to_cartesian_rotations(rotations: np.ndarray, cell: np.ndarray) -> np.ndarray:
    """Convert `rotations` (operations, 3, 3) from the scaled coordinates of `cell` to Cartesian ones."""
    return cell.T @ rotations @ np.linalg.inv(cell.T)


def _find_operations_for_types(atoms: Atoms, types: np.ndarray, tolerance: float) -> SymmetryOperations:
    dataset = find_symmetry_dataset(atoms.cell.array, atoms.positions, types, tolerance)
    return SymmetryOperations(dataset.rotations, dataset.translations)


def _is_lattice_vector(vectors: np.ndarray, lattice: np.ndarray) -> np.ndarray:
    nearest = (vectors[..., :2] @ np.linalg.inv(lattice[:, :2])).round() @ lattice
    return np.linalg.norm(vectors - nearest, axis=-1) < SAME_POINT_DISTANCE_ANGSTROM
