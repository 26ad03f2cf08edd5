"""Aligning a run's slab with a clean slab, whatever its atom order, origin and orientation."""

from dataclasses import dataclass, replace
from functools import cached_property, lru_cache

import numpy as np
from ase import Atoms
from ase.geometry import find_mic

from catsieve.core.atoms_json import decode_atoms
from catsieve.storage.archive import ImportedRun
from catsieve.structures.constraints import get_fixed_mask
from catsieve.structures.lattice import get_minkowski_lattice
from catsieve.structures.slabs import compute_upright_pose

# Total energies are subtracted, so even a small strain in every atom of a slab is too much.
CELL_TOLERANCE_ANGSTROM = 0.005
CELL_HEIGHT_TOLERANCE_ANGSTROM = 0.05
FIXED_ATOM_TOLERANCE_ANGSTROM = 0.005
FREE_ATOM_TOLERANCE_ANGSTROM = 1.0
ELEMENT_COUNT = 120
MIN_ORDERED_MOMENT = 0.5  # μB: a smaller moment may be induced, and says nothing of the magnetic order
FULLY_FIXED = 2  # the constraint level of an atom that cannot move; 1 is partly fixed, and 0 is free

# The changes of basis of a 2D lattice that have entries of -1, 0 and 1.
_SMALL_MATRICES = np.array(list(np.ndindex(3, 3, 3, 3))).reshape(-1, 2, 2) - 1
_UNIMODULAR_MATRICES = _SMALL_MATRICES[np.abs(np.linalg.det(_SMALL_MATRICES)).round() == 1]


@dataclass(frozen=True, eq=False)
class SlabGeometry:
    """A slab and any adsorbate on it as arrays, with the surface normal along z.

    Attributes:
        numbers: Atomic numbers, shape (atoms,).
        start: Initial positions in Å, shape (atoms, 3); the same array as `end` if they are unknown.
        end: Final positions in Å, shape (atoms, 3).
        cell: Lattice vectors in Å, shape (3, 3).
        is_periodic_along_z: Whether the cell's height affects the energy.
        constraint_levels: 0, 1 or `FULLY_FIXED` for each atom; None if no constraint is known.
        moments: Collinear magnetic moments in μB, shape (atoms,); 0 where they are unknown.
    """

    numbers: np.ndarray
    start: np.ndarray
    end: np.ndarray
    cell: np.ndarray
    is_periodic_along_z: bool
    constraint_levels: np.ndarray | None
    moments: np.ndarray

    @classmethod
    def from_atoms(cls, atoms: Atoms, start_atoms: Atoms | None = None) -> SlabGeometry:
        """Rotate the final geometry `atoms` upright, with `start_atoms` if that has the same cell."""
        cell, end, rotation = compute_upright_pose(atoms)
        start = end
        if (
            start_atoms is not None
            and np.abs(start_atoms.cell - atoms.cell.array).max() < CELL_TOLERANCE_ANGSTROM
        ):
            displacements = find_mic(start_atoms.positions - atoms.positions, atoms.cell, atoms.pbc)[0]
            start = end + displacements @ rotation
        levels = _get_constraint_levels(atoms)
        known_levels = levels if levels.any() else None
        # An output may record the starting moments only.
        has_final_moments = atoms.get_initial_magnetic_moments().any()
        moments = _get_collinear_moments(atoms if has_final_moments or start_atoms is None else start_atoms)
        return cls(atoms.numbers, start, end, cell, atoms.pbc.all(), known_levels, moments)

    @classmethod
    def from_run(cls, run: ImportedRun) -> SlabGeometry:
        """Return the upright geometry of `run`, with its start if that is known."""
        return cls.from_atoms(run.atoms, decode_atoms(run.start_geometry) if run.start_geometry else None)

    @classmethod
    def from_surface(cls, atoms: Atoms) -> SlabGeometry:
        """Return the geometry of `atoms`, a clean slab of the campaign, which is upright already."""
        positions = atoms.positions
        levels = _get_constraint_levels(atoms)
        return cls(
            atoms.numbers, positions, positions, atoms.cell.array, True, levels, _get_collinear_moments(atoms)
        )

    @cached_property
    def lattice(self) -> np.ndarray:
        """The two shortest in-plane lattice vectors in Å, shape (2, 2)."""
        return _reduce_lattice(self.cell.round(8).tobytes())

    @cached_property
    def inverse_lattice(self) -> np.ndarray:
        """The matrix that converts in-plane Cartesian coordinates to fractions of `lattice`."""
        return np.linalg.inv(self.lattice)

    @cached_property
    def element_counts(self) -> np.ndarray:
        """The number of atoms by atomic number."""
        return np.bincount(self.numbers, minlength=ELEMENT_COUNT)

    @cached_property
    def spin_signs(self) -> np.ndarray:
        """The sign of each atom's magnetic moment; 0 for a small or unknown one."""
        return np.sign(self.moments).astype(int) * (np.abs(self.moments) > MIN_ORDERED_MOMENT)

    @cached_property
    def has_spin_sublattices(self) -> bool:
        """Whether the atoms of some element differ in their magnetic moments."""
        spreads = (np.ptp(self.moments[self.numbers == number]) for number in np.unique(self.numbers))
        return any(spread > MIN_ORDERED_MOMENT for spread in spreads)

    @cached_property
    def height_tolerances(self) -> np.ndarray:
        """For each atom, how much its height above the lowest atom may differ in a matching slab, in Å."""
        levels = self.constraint_levels
        is_fixed = np.zeros(len(self.numbers), bool) if levels is None else levels == FULLY_FIXED
        has_fixed_height = is_fixed & is_fixed[self.end[:, 2].argmin()]
        return np.where(has_fixed_height, 4 * FIXED_ATOM_TOLERANCE_ANGSTROM, FREE_ATOM_TOLERANCE_ANGSTROM)

    def get_minimum_images(self, vectors: np.ndarray) -> np.ndarray:
        """Return the shortest in-plane periodic images of short `vectors`, shape (..., 3)."""
        images = vectors.reshape(-1, 3).copy()  # one matrix product, and not one for each leading index
        images[:, :2] -= (images[:, :2] @ self.inverse_lattice).round() @ self.lattice
        return images.reshape(vectors.shape)


@dataclass(frozen=True)
class SlabAlignments:
    """The transformations that map a run onto a clean slab. A symmetric slab has many.

    Attributes:
        slab_indices: The run's atom for each atom of the clean slab, shape (alignments, slab atoms).
        extra_indices: The run's other atoms, shape (alignments, other atoms).
        rotations: Shape (alignments, 3, 3); they may be improper.
        shifts: Translations in Å that follow the rotations, shape (alignments, 3).
        rmsds: Root-mean-square deviations of the slab atoms in Å, shape (alignments,).
    """

    slab_indices: np.ndarray
    extra_indices: np.ndarray
    rotations: np.ndarray
    shifts: np.ndarray
    rmsds: np.ndarray

    def __len__(self) -> int:
        return len(self.rmsds)

    def __getitem__(self, selection: np.ndarray | list[int]) -> SlabAlignments:
        return replace(self, **{name: values[selection] for name, values in vars(self).items()})

    def transform(self, positions: np.ndarray) -> np.ndarray:
        """Return the run's `positions` in the frame of the clean slab, shape (alignments, atoms, 3)."""
        return positions @ self.rotations + self.shifts[:, None]


def find_slab_alignments(clean: SlabGeometry, run: SlabGeometry) -> SlabAlignments | None:
    """Return the alignments of `run` with `clean` by increasing RMSD, or None if there is none.

    Both must have the same cell and fixed atoms, and all other atoms of `run` must be on the upper side.
    """
    height_difference = abs(clean.cell[2, 2] - run.cell[2, 2])
    is_periodic = clean.is_periodic_along_z and run.is_periodic_along_z
    if is_periodic and height_difference > CELL_HEIGHT_TOLERANCE_ANGSTROM:
        return None
    lattice_rotations = _find_lattice_rotations(clean.lattice.tobytes(), run.lattice.tobytes())
    if not len(lattice_rotations) or (run.element_counts < clean.element_counts).any():
        return None
    # Fixed atoms mark the bottom of a slab. Without them, the run may be upside down.
    has_known_bottom = (
        run.constraint_levels is not None
        and clean.constraint_levels is not None
        and clean.constraint_levels.any()
    )
    z_signs = (1,) if has_known_bottom else (1, -1)
    sides = filter(None, (_align_one_side(clean, run, lattice_rotations, z_sign) for z_sign in z_signs))
    side_arrays = [vars(side).values() for side in sides]
    if not side_arrays:
        return None
    alignments = SlabAlignments(*map(np.concatenate, zip(*side_arrays, strict=True)))
    return alignments[np.argsort(alignments.rmsds.round(3), kind="stable")]


def _align_one_side(
    clean: SlabGeometry, run: SlabGeometry, lattice_rotations: np.ndarray, z_sign: int
) -> SlabAlignments | None:
    """Return the alignments that multiply the run's z coordinates by `z_sign`."""
    heights = z_sign * run.start[:, 2]
    bottom = clean.end[:, 2].min()
    height_offsets = heights - heights.min() + bottom - clean.end[:, 2, None]
    is_level = np.abs(height_offsets) < clean.height_tolerances[:, None]
    can_match = is_level & (clean.numbers[:, None] == run.numbers)  # (slab atoms, run atoms)
    partner_counts = can_match.sum(axis=1)
    if not partner_counts.all():
        return None

    # One trial for each lattice rotation and each partner of the atom that has the fewest partners.
    anchor = np.lexsort((clean.end[:, 2], partner_counts))[0]
    rotations = np.zeros((len(lattice_rotations), partner_counts[anchor], 3, 3))
    rotations[..., :2, :2] = lattice_rotations[:, None]
    rotations[..., 2, 2] = z_sign
    shifts = clean.end[anchor] - (run.start[can_match[anchor], None] @ rotations)[..., 0, :]
    shifts[..., 2] = bottom - heights.min()
    rotations = rotations.reshape(-1, 3, 3)
    shifts = shifts.reshape(-1, 3)
    transformed = run.start @ rotations + shifts[:, None]

    partners = np.argsort(~can_match, axis=1, kind="stable")[:, : partner_counts.max()]
    trials = np.arange(len(transformed))
    slab_indices = np.zeros((len(transformed), len(clean.numbers)), int)
    for batch in np.array_split(np.argsort(partner_counts), [3]):  # the first atoms reject most trials
        offsets = transformed[trials][:, partners[batch]] - clean.end[batch, None]
        squared_distances = (clean.get_minimum_images(offsets) ** 2).sum(axis=-1)
        squared_distances[:, np.arange(partner_counts.max()) >= partner_counts[batch, None]] = np.inf
        slab_indices[np.ix_(trials, batch)] = partners[batch, squared_distances.argmin(axis=-1)]
        trials = trials[(squared_distances.min(axis=-1) < FREE_ATOM_TOLERANCE_ANGSTROM**2).all(axis=1)]
    is_one_to_one = np.diff(np.sort(slab_indices[trials]), axis=1).all(axis=1)
    trials = trials[is_one_to_one]
    if not len(trials):
        return None
    return _refine_alignments(clean, run, slab_indices[trials], rotations[trials], shifts[trials])


def _refine_alignments(
    clean: SlabGeometry,
    run: SlabGeometry,
    slab_indices: np.ndarray,
    rotations: np.ndarray,
    shifts: np.ndarray,
) -> SlabAlignments:
    """Adjust `shifts` so that the fixed atoms coincide, and keep the alignments in which they do."""
    offsets = clean.get_minimum_images(run.start[slab_indices] @ rotations + shifts[:, None] - clean.end)
    run_levels = np.zeros(len(run.numbers), int) if run.constraint_levels is None else run.constraint_levels
    levels = run_levels[slab_indices] if clean.constraint_levels is None else clean.constraint_levels
    levels = np.broadcast_to(levels, slab_indices.shape)
    is_fixed = levels == FULLY_FIXED
    weights = is_fixed + 1e-9  # with no fixed atom, all atoms weigh the same
    mean_offsets = (offsets * weights[..., None]).sum(axis=1) / weights.sum(axis=1, keepdims=True)
    shifts = shifts - mean_offsets
    offsets = offsets - mean_offsets[:, None]
    end_offsets = clean.get_minimum_images(run.end[slab_indices] @ rotations + shifts[:, None] - clean.end)
    end_distances = np.linalg.norm(end_offsets, axis=-1)

    is_extra = np.ones((len(slab_indices), len(run.numbers)), bool)
    np.put_along_axis(is_extra, slab_indices, False, axis=1)
    extra_indices = np.nonzero(is_extra)[1].reshape(len(slab_indices), -1)
    extra_heights = (run.start[extra_indices] @ rotations + shifts[:, None])[..., 2]
    is_valid = ((end_distances <= FIXED_ATOM_TOLERANCE_ANGSTROM) | ~is_fixed).all(axis=1)
    is_valid &= ~run_levels[extra_indices].any(axis=1)
    is_valid &= (extra_heights > (clean.end[:, 2].min() + clean.end[:, 2].max()) / 2).all(axis=1)
    if run.constraint_levels is not None:
        is_valid &= (run_levels[slab_indices] == levels).all(axis=1)
    rmsds = np.sqrt((offsets**2).sum(axis=-1).mean(axis=1))
    return SlabAlignments(slab_indices, extra_indices, rotations, shifts, rmsds)[is_valid]


@lru_cache(maxsize=4096)
def _find_lattice_rotations(target_bytes: bytes, lattice_bytes: bytes) -> np.ndarray:
    """Return the rotations and reflections, shape (count, 2, 2), that map a 2D lattice onto the target."""
    target = np.frombuffer(target_bytes).reshape(2, 2)
    bases = _UNIMODULAR_MATRICES @ np.frombuffer(lattice_bytes).reshape(2, 2)
    sides_and_diagonals = np.array([[1, 0], [0, 1], [1, 1], [1, -1]])
    lengths = np.linalg.norm(sides_and_diagonals @ bases, axis=-1)
    target_lengths = np.linalg.norm(sides_and_diagonals @ target, axis=-1)
    tolerances = CELL_TOLERANCE_ANGSTROM * np.abs(sides_and_diagonals).sum(axis=1)
    is_congruent = (np.abs(lengths - target_lengths) <= tolerances).all(axis=1)
    return np.linalg.inv(bases[is_congruent]) @ target


@lru_cache(maxsize=1024)
def _reduce_lattice(cell_bytes: bytes) -> np.ndarray:
    return get_minkowski_lattice(np.frombuffer(cell_bytes).reshape(3, 3))


def _get_collinear_moments(atoms: Atoms) -> np.ndarray:
    moments = atoms.get_initial_magnetic_moments()
    return moments if moments.ndim == 1 else np.zeros(len(atoms))


def _get_constraint_levels(atoms: Atoms) -> np.ndarray:
    levels = np.zeros(len(atoms), int)
    for constraint in atoms.constraints:
        levels[constraint.index] = 1
    return levels + get_fixed_mask(atoms)
