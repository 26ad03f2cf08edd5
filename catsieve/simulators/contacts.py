"""Finding pairs of atoms in contact, including periodic images.

A gap is the distance between two atoms minus both covalent radii, in Å.
"""

from dataclasses import dataclass

import numpy as np
from ase import Atoms
from ase.data import covalent_radii
from scipy.spatial import KDTree

from catsieve.core.jobs import ADSORBATE_TAG
from catsieve.structures.binding_sites import SITE_GAP_SPREAD_ANGSTROM

MAX_CONTACT_GAP_ANGSTROM = 1.5


@dataclass(frozen=True)
class Contacts:
    """Directed pairs of atoms. Two atoms that are both in both masks appear once in each direction."""

    first: np.ndarray  # (pairs,) atom indices
    second: np.ndarray  # (pairs,) atom indices
    image: np.ndarray  # (pairs, 3): the cell offset of the second atom
    vector: np.ndarray  # (pairs, 3) in Å: from the first atom to the second
    gap: np.ndarray  # (pairs,) in Å

    def __getitem__(self, mask: np.ndarray) -> Contacts:
        return Contacts(**{name: values[mask] for name, values in vars(self).items()})

    def __len__(self) -> int:
        return len(self.gap)

    def compute_gaps(self, atoms: Atoms) -> np.ndarray:
        """Return the gaps (pairs,) of the same pairs in the geometry `atoms`."""
        vectors = atoms.positions[self.second] + self.image @ atoms.cell.array - atoms.positions[self.first]
        radii = covalent_radii[atoms.numbers]
        return np.linalg.norm(vectors, axis=1) - radii[self.first] - radii[self.second]


def get_adsorbate_mask(atoms: Atoms) -> np.ndarray:
    """Return the mask (atoms,) of the atoms that are tagged as adsorbate."""
    return atoms.get_tags() == ADSORBATE_TAG


def find_contacts(
    atoms: Atoms, first_mask: np.ndarray, second_mask: np.ndarray, max_gap: float = MAX_CONTACT_GAP_ANGSTROM
) -> Contacts:
    """Return the contacts from one set of atoms to another.

    This does not use vesin, which imports torch if it is installed, or ASE's slower neighbor list.

    Args:
        atoms: The structure.
        first_mask: The mask (atoms,) of the first atom of each pair.
        second_mask: The mask (atoms,) of the second atom of each pair.
        max_gap: The exclusive upper bound of a contact's gap, in Å.
    """
    radii = covalent_radii[atoms.numbers]
    cutoff = radii[first_mask].max(initial=0) + radii[second_mask].max(initial=0) + max_gap
    cell = atoms.cell.complete().array
    inverse_cell = np.linalg.inv(cell)
    cell_offsets = np.floor(atoms.positions @ inverse_cell).astype(int) * atoms.pbc
    wrapped_positions = atoms.positions - cell_offsets @ cell
    repeats = np.ceil(cutoff * np.linalg.norm(inverse_cell, axis=0)).astype(int) * atoms.pbc
    shifts = np.indices(2 * repeats + 1).reshape(3, -1).T - repeats

    first_indices = np.flatnonzero(first_mask)
    second_indices = np.flatnonzero(second_mask)
    image_positions = (wrapped_positions[second_indices, None] + shifts @ cell).reshape(-1, 3)
    first_tree = KDTree(wrapped_positions[first_indices])
    matches = first_tree.sparse_distance_matrix(KDTree(image_positions), cutoff, output_type="ndarray")
    matches.sort(order=["i", "j"])

    first = first_indices[matches["i"]]
    second = second_indices[matches["j"] // len(shifts)]
    shift = shifts[matches["j"] % len(shifts)]
    pairs = Contacts(
        first,
        second,
        image=shift + cell_offsets[first] - cell_offsets[second],
        vector=image_positions[matches["j"]] - wrapped_positions[first],
        gap=matches["v"] - radii[first] - radii[second],
    )
    is_self_pair = (first == second) & ~shift.any(axis=1)
    return pairs[(pairs.gap < max_gap) & ~is_self_pair]


def find_surface_contacts(atoms: Atoms) -> Contacts:
    """Return the contacts from the adsorbate of `atoms` to its slab."""
    is_adsorbate = get_adsorbate_mask(atoms)
    return find_contacts(atoms, is_adsorbate, ~is_adsorbate)


def find_site_contacts(atoms: Atoms) -> Contacts:
    """Return the contacts from the most closely bound adsorbate atom to the slab atoms of its site."""
    contacts = find_surface_contacts(atoms)
    if not contacts:
        return contacts
    binding_atom = contacts.first[contacts.gap.argmin()]
    is_short = contacts.gap < contacts.gap.min() + SITE_GAP_SPREAD_ANGSTROM
    return contacts[(contacts.first == binding_atom) & is_short]
