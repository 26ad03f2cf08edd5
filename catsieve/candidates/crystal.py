"""A bulk crystal: its input file, symmetry and Miller axes, and its deformation by a relaxation."""

from dataclasses import dataclass
from itertools import product
from pathlib import Path

import numpy as np
from ase import Atoms
from ase.neighborlist import neighbor_list

from catsieve.candidates.size_limits import MAX_BULK_ATOM_COUNT
from catsieve.core.errors import InputError
from catsieve.structures.moments import get_atom_types
from catsieve.structures.slabs import find_vacuum_gaps
from catsieve.structures.structure_files import read_frames
from catsieve.structures.symmetry import (
    find_spin_reversing_operations,
    find_symmetry_dataset,
    find_symmetry_operations,
    get_permutations,
    to_cartesian_rotations,
)

BULK_SYMMETRY_TOLERANCE_ANGSTROM = 0.01  # accepts rounded coordinates such as 0.333
IDEAL_SYMMETRY_TOLERANCE_ANGSTROM = 1e-5  # for a crystal that spglib has idealized
MAX_BULK_GAP_ANGSTROM = 7.0  # a wider empty layer is vacuum
MIN_ATOM_DISTANCE_ANGSTROM = 0.6
CUBIC_SPACE_GROUPS = range(195, 231)
TETRAGONAL_SPACE_GROUPS = range(75, 143)

Facet = tuple[int, ...]  # Miller indices


@dataclass(frozen=True, eq=False)
class Crystal:
    """An idealized crystal: atoms that are coplanar by symmetry are exactly coplanar."""

    primitive: Atoms
    axes: np.ndarray  # (3, 3), the vectors that Miller indices refer to
    rotations: np.ndarray  # (operations, 3, 3), Cartesian, acting on column vectors
    permutations: np.ndarray  # (operations, atoms), the image of each primitive atom under each operation
    reversing_rotations: np.ndarray  # likewise, for the operations that also reverse every moment
    reversing_permutations: np.ndarray
    source_atoms: np.ndarray  # (atoms,), for each atom of `primitive`, an equivalent one of the input bulk

    @classmethod
    def from_bulk(cls, bulk: Atoms, setting: np.ndarray) -> Crystal:
        """Idealize `bulk`. `setting` (3, 3) gives the Miller axes in units of its cell vectors."""
        types = get_atom_types(bulk)
        dataset = find_symmetry_dataset(
            bulk.cell.array, bulk.positions, types, BULK_SYMMETRY_TOLERANCE_ANGSTROM
        )
        standard_positions = dataset.std_positions @ dataset.std_lattice
        ideal_dataset = find_symmetry_dataset(
            dataset.std_lattice, standard_positions, dataset.std_types, IDEAL_SYMMETRY_TOLERANCE_ANGSTROM
        )
        standard_indices = np.unique(ideal_dataset.mapping_to_primitive, return_index=True)[1]
        cell = ideal_dataset.primitive_lattice
        # For each primitive atom, the first atom of `bulk` with the same element and moment.
        type_examples = np.unique(types, return_index=True)[1][dataset.std_types[standard_indices]]
        primitive = Atoms(
            bulk.numbers[type_examples], standard_positions[standard_indices], cell=cell, pbc=True
        )
        if bulk.get_initial_magnetic_moments().any():
            primitive.set_initial_magnetic_moments(bulk.get_initial_magnetic_moments()[type_examples])

        preserving = find_symmetry_operations(primitive, IDEAL_SYMMETRY_TOLERANCE_ANGSTROM)
        reversing = find_spin_reversing_operations(primitive, BULK_SYMMETRY_TOLERANCE_ANGSTROM)
        bulk_indices = np.unique(dataset.mapping_to_primitive, return_index=True)[1]
        return cls(
            primitive=primitive,
            axes=setting @ dataset.transformation_matrix.T @ dataset.std_lattice,
            rotations=to_cartesian_rotations(preserving.rotations, cell),
            permutations=get_permutations(primitive, preserving),
            reversing_rotations=to_cartesian_rotations(reversing.rotations, cell),
            reversing_permutations=get_permutations(primitive, reversing),
            source_atoms=bulk_indices[dataset.std_mapping_to_primitive[standard_indices]],
        )

    def get_normal(self, facet: Facet) -> np.ndarray:
        """Return the reciprocal vector (3,) of `facet`, in 1/Å."""
        return np.linalg.solve(self.axes, facet)

    def canonicalize_facet(self, miller: tuple[int, ...]) -> Facet:
        """Return the simplest three indices equivalent to `miller`: (100) for (001) of a cubic crystal.

        Raises:
            InputError: If `miller` has four indices and the cell is not hexagonal.
        """
        if len(miller) == 4:
            a, b, c = self.axes / np.linalg.norm(self.axes, axis=1, keepdims=True)
            if not np.allclose([a @ b, a @ c, b @ c], [-0.5, 0, 0], atol=1e-3):
                raise InputError(
                    f"candidates.miller: {list(miller)} has four indices, but the cell of candidates.bulk is"
                    " not hexagonal with gamma = 120°; give three"
                )
            miller = (miller[0], miller[1], miller[3])
        return self._get_simplest_image(miller, self.rotations)

    def enumerate_facets(self, max_index: int) -> list[Facet]:
        """Return the distinct facets with indices up to `max_index` in magnitude, simplest first."""
        rotations = np.concatenate([self.rotations, self.reversing_rotations])
        facets = {
            self._get_simplest_image(miller, rotations)
            for miller in product(range(-max_index, max_index + 1), repeat=3)
            if np.gcd.reduce(miller) == 1 and miller > (0, 0, 0)
        }
        return sorted(facets, key=_get_facet_sort_key)

    def _get_simplest_image(self, miller: Facet, rotations: np.ndarray) -> Facet:
        images = rotations @ self.get_normal(miller) @ self.axes.T
        is_integer = np.abs(images - images.round()).max(axis=1) < 1e-4
        images = images[is_integer].round().astype(int)
        images = np.vstack([images, -images])
        images = images[np.gcd.reduce(images, axis=1) == np.gcd.reduce(miller)]
        return min(map(tuple, images.tolist()), key=_get_facet_sort_key)


@dataclass(frozen=True, eq=False)
class Deformation:
    """A bulk relaxation: position `x` of primitive atom `i` becomes `(x + displacements[i]) @ stretch`.

    Terminations and sites are numbered by height, and a small relaxation can change that order. They are
    therefore found on the input crystal, and then deformed.
    """

    displacements: np.ndarray  # (atoms, 3) in Å
    stretch: np.ndarray  # (3, 3)

    @classmethod
    def from_relaxation(
        cls, crystal: Crystal, setting: np.ndarray, initial: Atoms, relaxed: Atoms
    ) -> Deformation:
        """Return the deformation from `initial` to `relaxed`, in the frame and symmetry of `crystal`.

        Args:
            crystal: `Crystal.from_bulk(initial, setting)`.
            setting: The Miller axes (3, 3) in units of the cell vectors of `initial`.
            initial: The bulk before relaxation.
            relaxed: The same atoms, in the same order, after it.
        """
        cell = np.linalg.solve(setting, crystal.axes)
        shifts = relaxed.get_scaled_positions() - initial.get_scaled_positions()
        shifts -= shifts[0]  # a rigid translation changes no slab
        displacements = (shifts - shifts.round())[crystal.source_atoms] @ cell
        displacements -= displacements.mean(axis=0)
        gradient = np.linalg.solve(cell, relaxed.cell.array)
        rotations = crystal.rotations
        symmetric_metric = (rotations @ gradient @ gradient.T @ rotations.mT).mean(axis=0)
        symmetric_displacements = (displacements[crystal.permutations] @ rotations).mean(axis=0)
        return cls(symmetric_displacements, np.linalg.cholesky(symmetric_metric))

    def apply(self, slab: Atoms, primitive_indices: np.ndarray, rotation: np.ndarray) -> Atoms:
        """Return a deformed copy of `slab`, which is upright and has no third cell vector.

        Args:
            slab: An upright slab of the input crystal.
            primitive_indices: (atoms,), each atom's index in the primitive cell.
            rotation: (3, 3), which maps row vectors from the crystal's frame to the slab's.
        """
        stretch = rotation.T @ self.stretch
        triangular = np.linalg.cholesky(stretch @ stretch.T)  # preserves the x axis and the xy plane
        deformed = slab.copy()
        deformed.positions = (slab.positions + self.displacements[primitive_indices] @ rotation) @ triangular
        deformed.cell = [*(slab.cell[:2] @ triangular), (0, 0, 0)]
        return deformed


def format_facet(facet: Facet) -> str:
    """Return `facet` as in candidate names: "1-10", or "10,1,0" if an index has two digits."""
    separator = "" if max(map(abs, facet)) < 10 else ","
    return separator.join(map(str, facet))


def read_bulk(path: Path, calculated_moments: bool = True) -> Atoms:
    """Return the crystal in the file at `path`; of a trajectory, the last frame.

    With `calculated_moments`, its calculated magnetic moments replace the initial ones.

    Raises:
        InputError: If the file is unreadable or has several crystals, or if the crystal is too large or
            has no cell, vacuum or overlapping atoms.
    """
    frames = read_frames(path, calculated_moments)
    frame = frames[-1]
    is_cif = not {".cif", ".mcif"}.isdisjoint(map(str.lower, path.suffixes))
    if len(frames) > 1 and (is_cif or len({str(other.symbols) for other in frames}) > 1):
        raise InputError(f"{path} holds {len(frames)} crystals; keep one")
    if len(frame) > MAX_BULK_ATOM_COUNT:
        raise InputError(
            f"{path} has {len(frame):,} atoms, above the limit of {MAX_BULK_ATOM_COUNT:,};"
            " give a smaller cell"
        )
    if abs(np.linalg.det(frame.cell.array)) < 1e-6:
        raise InputError(f"{path} has no three-dimensional cell; give a crystal, such as a CIF or a POSCAR")
    widest_gap = find_vacuum_gaps(frame.cell.array, frame.positions)[0].max()
    if widest_gap > MAX_BULK_GAP_ANGSTROM:
        raise InputError(
            f"{path} has {widest_gap:.0f} Å of vacuum, so it is not a crystal; give it as candidates.slabs"
        )
    moments = frame.arrays.get("initial_magmoms")
    bulk = Atoms(frame.numbers, frame.positions, cell=frame.cell, pbc=True, magmoms=moments)
    check_no_overlaps(bulk, str(path))
    return bulk


def check_no_overlaps(atoms: Atoms, name: str) -> None:
    """Raise InputError, which mentions `name`, if two `atoms` are within MIN_ATOM_DISTANCE_ANGSTROM."""
    first, second = neighbor_list("ij", atoms, MIN_ATOM_DISTANCE_ANGSTROM)  # vesin's would import torch
    if len(first):
        raise InputError(f"atoms {first[0] + 1} and {second[0] + 1} of {name} overlap; remove or move one")


def find_miller_setting(bulk: Atoms, path: Path, has_listed_facets: bool) -> np.ndarray:
    """Return the Miller axes (3, 3) in units of the cell vectors of `bulk`.

    They are those cell vectors, unless convention refers to the conventional cell: the (100) plane of a
    primitive fcc cell is the surface known as (111).

    Args:
        bulk: The input crystal.
        path: Its file, for the error message.
        has_listed_facets: Whether `candidates.miller` lists any facet.

    Raises:
        InputError: If `has_listed_facets` and the cell makes Miller indices ambiguous.
    """
    dataset = find_symmetry_dataset(
        bulk.cell.array, bulk.positions, bulk.numbers, BULK_SYMMETRY_TOLERANCE_ANGSTROM
    )
    relative_cell = dataset.transformation_matrix.T  # the input vectors in units of the conventional ones
    is_primitive = len(set(dataset.mapping_to_primitive)) == len(bulk)
    if dataset.number in CUBIC_SPACE_GROUPS:
        metric = relative_cell @ relative_cell.T
        is_cube = np.allclose(metric, metric[0, 0] * np.eye(3), atol=1e-3)
        if is_cube and np.count_nonzero(relative_cell.round(3)) == 3:
            return np.eye(3)
        is_unambiguous = is_primitive or np.ptp(bulk.cell.lengths()) < 10 * BULK_SYMMETRY_TOLERANCE_ANGSTROM
    elif abs(np.linalg.det(relative_cell)) > 0.99:
        return np.eye(3)
    else:
        is_unambiguous = is_primitive and dataset.number in TETRAGONAL_SPACE_GROUPS  # its c axis is unique
    if has_listed_facets and not is_unambiguous:
        raise InputError(
            f"{path} is not in the conventional cell of its space group ({dataset.international}), so"
            " candidates.miller could mean two different facets; give the conventional cell, or use"
            " candidates.max_index"
        )
    return np.linalg.inv(relative_cell)


def _get_facet_sort_key(facet: Facet) -> tuple[int, ...]:
    """Sort by fewer negative indices, then by smaller indices, then by descending order."""
    negative_count = sum(index < 0 for index in facet)
    return negative_count, max(map(abs, facet)), sum(map(abs, facet)), *(-index for index in facet)
