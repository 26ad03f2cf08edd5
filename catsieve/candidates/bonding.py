"""The bonds of a crystal, and the units that a cut must keep intact: ions, molecules, chains and sheets.

A bond ratio is an interatomic distance divided by the sum of covalent radii.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from ase import Atoms
from ase.data import atomic_numbers, covalent_radii
from ase.neighborlist import neighbor_list
from ase.symbols import symbols2numbers
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

MAX_BOND_RATIO = 1.6
MAX_COVALENT_BOND_RATIO = 1.2  # includes peroxide, at 1.13
MAX_RELATIVE_BOND_RATIO = 1.13  # times either atom's shortest bond; the gap between Bi bilayers is at 1.15
HEIGHT_TOLERANCE_ANGSTROM = 1e-4

_COVALENT_ELEMENTS = symbols2numbers("HBCNOFSiPSClGeAsSeBrTeI")
_OXOANION_METALS = symbols2numbers("VCrMnMoTcWRe")  # in a tetrahedron of O, as in tungstate


class BondedUnits(NamedTuple):
    """A partition of a crystal's atoms into units that a cut must not separate."""

    labels: np.ndarray  # (atoms,), the index of each atom's unit
    offsets: np.ndarray  # (atoms,), the mean height of that unit above the atom, in Å

    @classmethod
    def from_single_atoms(cls, atom_count: int) -> BondedUnits:
        """Return the partition in which each of `atom_count` atoms is its own unit."""
        return cls(np.arange(atom_count), np.zeros(atom_count))


@dataclass(frozen=True, eq=False)
class CrystalBonds:
    """Every bond of a periodic cell, in both directions."""

    atom_count: int
    first: np.ndarray  # (bonds,), atom indices
    second: np.ndarray  # (bonds,)
    vectors: np.ndarray  # (bonds, 3) in Å, from the first atom to the second
    class_masks: tuple[np.ndarray, ...]  # of the covalent bonds to H, of all covalent bonds, and of all bonds

    @classmethod
    def from_crystal(cls, crystal: Atoms) -> CrystalBonds:
        """Find the covalent and ionic bonds of `crystal`, but no hydrogen bond or van der Waals contact."""
        radii = covalent_radii[crystal.numbers]
        first, second, vectors = neighbor_list("ijD", crystal, MAX_BOND_RATIO * radii)
        ratios = np.linalg.norm(vectors, axis=1) / (radii[first] + radii[second])
        min_ratios = np.full(len(crystal), np.inf)
        np.minimum.at(min_ratios, first, ratios)
        max_ratios = MAX_RELATIVE_BOND_RATIO * np.maximum(min_ratios, 1)
        is_bond = ratios < np.maximum(max_ratios[first], max_ratios[second])
        first = first[is_bond]
        second = second[is_bond]

        ends_at_oxygen = crystal.numbers[second] == atomic_numbers["O"]
        is_tetrahedral = np.bincount(first[ends_at_oxygen], minlength=len(crystal)) == 4
        is_nonmetal = np.isin(crystal.numbers, _COVALENT_ELEMENTS)
        is_oxoanion_center = is_tetrahedral & np.isin(crystal.numbers, _OXOANION_METALS)
        in_unit = is_nonmetal | is_oxoanion_center
        is_covalent = in_unit[first] & in_unit[second] & (is_nonmetal[first] | is_nonmetal[second])
        is_covalent &= ratios[is_bond] < MAX_COVALENT_BOND_RATIO
        is_hydrogen = crystal.numbers == atomic_numbers["H"]
        has_hydrogen = is_hydrogen[first] | is_hydrogen[second]
        class_masks = (is_covalent & has_hydrogen, is_covalent, np.ones(len(first), dtype=bool))
        return cls(len(crystal), first, second, vectors[is_bond], class_masks)

    def find_units(self, normal: np.ndarray) -> BondedUnits:
        """Group the atoms that a cut perpendicular to the unit vector `normal` must not separate.

        A unit is a bonded component of finite height: a carbonate ion on every facet, a MoS2 sheet on
        (0001) only. A network that extends along `normal`, as in quartz, has to be cut somewhere.
        """
        rises = self.vectors @ normal  # each bond's height difference
        is_protected = np.zeros(len(rises), dtype=bool)
        for bond_mask in self.class_masks:
            labels, heights = self._find_components(bond_mask, rises)
            # Heights are inconsistent in a component that is infinite along the normal.
            height_errors = np.abs(heights[self.second] - heights[self.first] - rises)
            infinite_labels = labels[self.first[bond_mask & (height_errors > HEIGHT_TOLERANCE_ANGSTROM)]]
            is_protected |= bond_mask & ~np.isin(labels[self.first], infinite_labels)
        while True:
            units = self._get_units(is_protected, rises)
            is_last_bond = self._find_last_bonds(units, rises)
            if not is_last_bond.any():
                return units
            is_protected |= is_last_bond

    def _find_last_bonds(self, units: BondedUnits, rises: np.ndarray) -> np.ndarray:
        """Return a mask of the bonds to the nearest plane from each unit with neighbors on one side only.

        A cut through them would detach the unit. Bonds between units of equal height are returned first.
        """
        source_units = units.labels[self.first]
        unit_rises = rises + units.offsets[self.second] - units.offsets[self.first]
        is_level = np.abs(unit_rises) < HEIGHT_TOLERANCE_ANGSTROM
        joins_level_units = is_level & (source_units != units.labels[self.second])
        if joins_level_units.any():
            return joins_level_units
        is_last_bond = np.zeros(len(rises), dtype=bool)
        for gaps in (unit_rises, -unit_rises):
            min_gaps = np.full(self.atom_count, np.inf)
            np.minimum.at(min_gaps, source_units[~is_level], gaps[~is_level])
            is_nearest = np.abs(gaps - min_gaps[source_units]) < HEIGHT_TOLERANCE_ANGSTROM
            is_last_bond |= (min_gaps[source_units] > 0) & is_nearest
        return is_last_bond

    def _get_units(self, bond_mask: np.ndarray, rises: np.ndarray) -> BondedUnits:
        labels, heights = self._find_components(bond_mask, rises)
        mean_heights = np.bincount(labels, heights) / np.bincount(labels)
        return BondedUnits(labels, mean_heights[labels] - heights)

    def _find_components(self, bond_mask: np.ndarray, rises: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return each atom's connected component, and its height above that component's first atom."""
        first = np.concatenate([self.first[bond_mask], self.second[bond_mask]])
        second = np.concatenate([self.second[bond_mask], self.first[bond_mask]])
        rises = np.concatenate([rises[bond_mask], -rises[bond_mask]])
        graph = coo_array((np.ones(len(first)), (first, second)), shape=(self.atom_count,) * 2)
        labels = connected_components(graph, directed=False)[1]
        heights = np.full(self.atom_count, np.nan)
        heights[np.unique(labels, return_index=True)[1]] = 0
        while (is_frontier := ~np.isnan(heights[first]) & np.isnan(heights[second])).any():
            heights[second[is_frontier]] = heights[first[is_frontier]] + rises[is_frontier]
        return labels, heights
