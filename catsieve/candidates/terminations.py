"""The distinct terminations of a crystal facet, and the slab that each gives. Lengths are in Å."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property

import numpy as np
from ase import Atoms
from ase.geometry import minkowski_reduce

from catsieve.candidates.bonding import BondedUnits, CrystalBonds
from catsieve.candidates.crystal import Crystal, Facet
from catsieve.candidates.polarity import is_polar
from catsieve.structures.lattice import wrap_in_plane
from catsieve.structures.slabs import LAYER_GAP_ANGSTROM, SLAB_PBC, argsort_bottom_up, assign_layers

MIN_PARALLEL_COSINE = 1 - 1e-8


@dataclass(frozen=True, eq=False)
class Termination:
    """One repeat unit of the crystal, below a surface at z = 0."""

    crystal: Crystal
    cell: np.ndarray  # (3, 3): two vectors in the surface, and one to the next repeat above
    positions: np.ndarray  # (atoms, 3), in the order of the primitive cell
    rotation: np.ndarray  # (3, 3), which maps row vectors from the crystal's frame to this one
    unit_heights: np.ndarray  # (atoms,), the mean height of each atom's bonded unit
    intact: bool  # whether the cut breaks no bonded unit
    orbit: tuple[int, ...]  # equal for terminations that differ only by reversing every spin

    @property
    def polar(self) -> bool:
        """Whether the repeat unit has a dipole along the normal."""
        return self._is_polar_under(0)

    def cut_slab(self, repeat_counts: np.ndarray) -> tuple[Atoms, np.ndarray]:
        """Cut a slab with `repeat_counts` (atoms,) images of each primitive atom, from the top.

        Returns:
            The slab, with no third cell vector, and each of its atoms' index in the primitive cell.
        """
        depths, primitive_indices = np.nonzero(np.arange(repeat_counts.max())[:, None] < repeat_counts)
        positions = wrap_in_plane(
            self.positions[primitive_indices] - np.outer(depths, self.cell[2]), self.cell
        )
        order = argsort_bottom_up(positions)
        slab = self.crystal.primitive[primitive_indices[order]]
        slab.positions = positions[order]
        slab.cell = [*self.cell[:2], (0, 0, 0)]
        slab.pbc = SLAB_PBC
        return slab, primitive_indices[order]

    def count_repeats_for_thickness(self, thickness: float) -> np.ndarray:
        """Return the `repeat_counts` of a stoichiometric slab of at least `thickness` Å."""
        return np.full(len(self.positions), count_repeats(self.cell, thickness))

    def count_repeats_for_layers(self, layer_count: int, tolerance: float, nonpolar: bool) -> np.ndarray:
        """Return the `repeat_counts` of a slab with a valid bottom cut.

        Args:
            layer_count: The minimum number of atomic layers. It is rounded up so that no unit is broken.
            tolerance: The bottom cut separates no units that are closer than this in height, in Å.
            nonpolar: Whether the bottom cut must have no dipole. This termination must then be nonpolar.
        """
        spacing = self.cell[2, 2]
        overlap_count = math.ceil(np.ptp(self.positions[:, 2]) / spacing)
        depths = spacing * np.arange(layer_count + overlap_count + 2)[:, None]
        is_requested = assign_layers((depths - self.positions[:, 2]).ravel()) < layer_count
        planes = assign_layers((depths - self.unit_heights).ravel(), min(tolerance, LAYER_GAP_ANGSTROM))
        for bottom_plane in range(planes[is_requested].max(), planes.max() + 1):
            repeat_counts = (planes <= bottom_plane).reshape(len(depths), -1).sum(axis=0)
            if not (nonpolar and self._is_polar_under(repeat_counts)):
                break
        return repeat_counts

    def _is_polar_under(self, repeat_counts: np.ndarray | int) -> bool:
        """Return whether the cut below `repeat_counts` images of each atom is polar."""
        area = self.cell[0, 0] * self.cell[1, 1]
        spacing = self.cell[2, 2]
        heights = self.positions[:, 2] - spacing * repeat_counts
        return is_polar(self.crystal.primitive.numbers, heights, area, spacing)


class Stacking:
    """The sequence of atomic planes along a facet's normal. Construction is cheap; cutting is not.

    Args:
        crystal: The crystal to cut.
        facet: Its Miller indices.
        tolerance: No cut separates atoms that are closer than this in height, in Å.
        bonds: The bonds of the primitive cell. Without them, every cut counts as intact.
    """

    def __init__(
        self, crystal: Crystal, facet: Facet, tolerance: float, bonds: CrystalBonds | None = None
    ) -> None:
        self.crystal = crystal
        self._tolerance = tolerance
        self._bonds = bonds
        normal = crystal.get_normal(facet)
        self._basis = _find_stacking_basis(crystal.primitive.cell.array, normal)
        self._normal = normal / np.linalg.norm(normal)
        cosines = crystal.rotations @ self._normal @ self._normal
        self._keeps_normal = cosines > MIN_PARALLEL_COSINE
        # The distinct directions, along (+1) or against (-1) the normal, from which a plane can be exposed.
        self._sides = (1,) if (cosines < -MIN_PARALLEL_COSINE).any() else (1, -1)
        self.cell, rotation = self._get_frame(1)
        heights = crystal.primitive.positions @ rotation[:, 2]
        self.plane_count = int(_group_into_planes(heights, self.cell[2, 2], tolerance)[1].max()) + 1
        # Each termination counts as the reciprocal of its number of rotations and mirrors.
        operation_count = np.count_nonzero(self._keeps_normal)
        self.estimated_termination_count = self.plane_count * len(self._sides) / operation_count

    def find_terminations(self) -> list[Termination]:
        """Return the distinct flat cuts, then those around interleaved units. The order determines names."""
        flat = sorted(self._cut_planes(np.zeros(len(self.crystal.primitive))), key=_get_depth_profile)
        if np.abs(self._units.offsets).max() < 1e-5:
            return flat
        max_flat_thickness = self.cell[2, 2] - max(self._tolerance, 1e-5)
        corrugated = [
            termination
            for termination in self._cut_planes(self._units.offsets)
            if np.ptp(termination.positions[:, 2]) >= max_flat_thickness
        ]
        return flat + sorted(corrugated, key=_get_depth_profile)

    def is_spin_reversal_of(self, other: Stacking) -> bool:
        """Return whether an operation that reverses every spin maps the facet of `other` to this one."""
        cosines = self.crystal.reversing_rotations @ other._normal @ self._normal
        return bool((np.abs(cosines) > MIN_PARALLEL_COSINE).any())

    @cached_property
    def _units(self) -> BondedUnits:
        if self._bonds is None:
            return BondedUnits.from_single_atoms(len(self.crystal.primitive))
        return self._bonds.find_units(self._normal)

    def _cut_planes(self, offsets: np.ndarray) -> Iterator[Termination]:
        """Yield a termination for each symmetry-distinct plane, exposed from each side.

        Atoms are assigned to planes as if they were displaced by `offsets` (atoms,) along the normal.
        """
        permutations = self.crystal.permutations[self._keeps_normal]
        unit_labels = self._units.labels
        first_unit_atoms = np.unique(unit_labels, return_index=True)[1][unit_labels]
        for side in self._sides:
            cell, rotation = self._get_frame(side)
            spacing = cell[2, 2]
            crystal_positions = self.crystal.primitive.positions @ rotation
            heights, planes = _group_into_planes(
                crystal_positions[:, 2] + side * offsets, spacing, self._tolerance
            )
            visited_atoms: set[int] = set()
            for plane in range(planes.max() + 1):
                plane_atoms = np.flatnonzero(planes == plane)
                if not visited_atoms.isdisjoint(plane_atoms):
                    continue
                visited_atoms.update(permutations[:, plane_atoms].ravel())
                top_atom = plane_atoms[heights[plane_atoms].round(6).argmax()]
                positions = crystal_positions - crystal_positions[top_atom]
                offset_heights = positions[:, 2] + side * (offsets - offsets[top_atom])
                positions -= np.outer(np.ceil((offset_heights - 1e-6) / spacing), cell[2])
                if offsets.any():
                    positions -= positions[positions[:, 2].round(6).argmax()]
                unit_heights = positions[:, 2] + side * self._units.offsets
                intact = np.allclose(unit_heights, unit_heights[first_unit_atoms], atol=1e-3)
                orbit = (int(offsets.any()), *self._get_orbit(side, plane_atoms))
                yield Termination(self.crystal, cell, positions, rotation, unit_heights, intact, orbit)

    def _get_orbit(self, side: int, plane_atoms: np.ndarray) -> tuple[int, int]:
        """Return the lowest (side, atom) among a plane's images, with or without spin reversal."""
        signs, permutations = self._axial_operations
        image_sides = (side * signs).tolist()
        image_atoms = permutations[:, plane_atoms].min(axis=1).tolist()
        return min(zip(image_sides, image_atoms, strict=True))

    @cached_property
    def _axial_operations(self) -> tuple[np.ndarray, np.ndarray]:
        """The signs and permutations of the operations that keep (+1) or invert (-1) the normal."""
        crystal = self.crystal
        rotations = np.concatenate([crystal.rotations, crystal.reversing_rotations])
        permutations = np.concatenate([crystal.permutations, crystal.reversing_permutations])
        cosines = rotations @ self._normal @ self._normal
        is_axial = np.abs(cosines) > MIN_PARALLEL_COSINE
        return np.sign(cosines[is_axial]).astype(int), permutations[is_axial]

    def _get_frame(self, side: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the cell with `side` up, and the rotation that maps the crystal's row vectors to it."""
        x_axis = self._basis[0] / np.linalg.norm(self._basis[0])
        z_axis = side * self._normal
        rotation = np.column_stack([x_axis, np.cross(z_axis, x_axis), z_axis])
        cell = self._basis @ rotation
        cell[:2, 2] = 0
        cell[1:] *= np.sign(cell.diagonal()[1:, None])
        return cell, rotation


def count_repeats(cell: np.ndarray, thickness: float) -> int:
    """Return the number of repeats of the upright `cell` along z that reach `thickness` Å."""
    return math.ceil(thickness / cell[2, 2] - 1e-6)


def _get_depth_profile(termination: Termination) -> list[tuple[float, int]]:
    """Return depths and elements from the top: a sort key that is independent of the file's origin."""
    depths = np.round(1.37e-4 - termination.positions[:, 2], 3)
    return sorted(zip(depths.tolist(), (-termination.crystal.primitive.numbers).tolist(), strict=True))


def _group_into_planes(
    heights: np.ndarray, spacing: float, tolerance: float
) -> tuple[np.ndarray, np.ndarray]:
    """Return `heights` wrapped into a period `spacing` that splits no plane, and each atom's plane index."""
    sorted_heights = np.sort(heights % spacing)
    gaps = np.diff(sorted_heights, append=sorted_heights[0] + spacing)
    heights = (heights - sorted_heights[gaps.argmax()] - gaps.max() / 2) % spacing
    return heights, assign_layers(heights, max(tolerance, 1e-5))


def _find_stacking_basis(cell: np.ndarray, normal: np.ndarray) -> np.ndarray:
    """Return a basis of `cell`: the two shortest vectors perpendicular to `normal`, and one out of plane."""
    ratios = cell @ normal / np.abs(cell @ normal).max()
    fractions = [Fraction(ratio).limit_denominator(1000) for ratio in ratios]
    scale = math.lcm(*(fraction.denominator for fraction in fractions))
    miller = np.array([int(fraction * scale) for fraction in fractions])
    basis = cell.copy()
    while np.count_nonzero(miller) > 1:  # Euclid's algorithm, applied to the basis vectors too
        smaller, larger = np.argsort(np.abs(miller))[1:]
        quotient = miller[larger] // miller[smaller]
        miller[larger] -= quotient * miller[smaller]
        basis[larger] -= quotient * basis[smaller]
    basis = basis[np.argsort(np.abs(miller), kind="stable")]
    return np.array(minkowski_reduce(basis, pbc=SLAB_PBC)[0])
