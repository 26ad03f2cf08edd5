"""An adsorbate's bond graph, with the bond lengths, angles and torsions that follow from it."""

from itertools import combinations
from typing import NamedTuple

import numpy as np
from ase.data import covalent_radii
from scipy.sparse.csgraph import connected_components, shortest_path

from catsieve.structures.smiles import build_molecule_graph, count_free_valences, extract_graph

LONE_PAIR_ELEMENTS = (7, 8, 15, 16)  # N, O, P, S
MAX_BOND_RATIO = 1.15  # relative to a single bond; the force field restrains any longer bond
MAX_OVERSTRETCH_ANGSTROM = 0.05  # the furthest that a physical force pulls a bond into that restraint
MIN_BOND_ANGSTROM = 0.76  # of H2, which the covalent radii underestimate


class Rotor(NamedTuple):
    """A rotatable bond."""

    first_atom: int
    second_atom: int
    fragment_mask: np.ndarray  # the atoms on the side of `second_atom`


class MolecularTopology:
    """The bond graph of the species `smiles`, including its hydrogens.

    Attributes:
        numbers: Atomic numbers, (atoms,).
        radii: Covalent radii in Å, (atoms,).
        has_lone_pair: A mask, (atoms,).
        bonds: Atom indices, (bonds, 2).
        adjacency: Whether two atoms are bonded, (atoms, atoms).
        graph_distances: The number of bonds between two atoms, (atoms, atoms).
        neighbors: The indices of each atom's bonded atoms.
        free_valences: Each atom's valences that no single bond uses.
        pi_orders: The π bond orders, (atoms, atoms).
        unpaired_valences: Free valences that no π bond uses, and that can only bind to the slab.
        bond_lengths: Equilibrium lengths in Å, (bonds,).
        max_bond_lengths: The lengths in Å beyond which the force field restrains the bonds, (bonds,).
        atom_types: A key for each atom. Atoms of one type share force field parameters.
        angles: Triples of atom indices.
        torsions: Quadruples of atom indices.
    """

    def __init__(self, smiles: str) -> None:
        numbers, bonds = extract_graph(build_molecule_graph(smiles))
        self.smiles = smiles
        self.atom_count = len(numbers)
        self.numbers = np.array(numbers)
        self.radii = covalent_radii[numbers]
        self.has_lone_pair = np.isin(numbers, LONE_PAIR_ELEMENTS)
        self.bonds = np.array(bonds, dtype=int).reshape(-1, 2)
        first, second = self.bonds.T
        self.adjacency = np.zeros((self.atom_count, self.atom_count), dtype=bool)
        self.adjacency[first, second] = True
        self.adjacency[second, first] = True
        self.graph_distances = shortest_path(self.adjacency, unweighted=True)
        self.neighbors = [np.flatnonzero(row).tolist() for row in self.adjacency]

        # Bonded atoms that both have free valences share them in a π bond.
        self.free_valences = np.array(count_free_valences(numbers, bonds))
        is_pi_pair = self.adjacency & np.outer(self.free_valences, self.free_valences).astype(bool)
        valence_per_partner = self.free_valences / np.maximum(is_pi_pair.sum(axis=1), 1)
        self.pi_orders = is_pi_pair * np.minimum(valence_per_partner, valence_per_partner[:, None])
        self.unpaired_valences = self.free_valences - self.pi_orders.sum(axis=1)

        single_bond_lengths = np.maximum(self.radii[first] + self.radii[second] + 0.015, MIN_BOND_ANGSTROM)
        is_heavy = (self.numbers[first] > 1) & (self.numbers[second] > 1)
        is_unsaturated = (self.free_valences[first] > 0) | (self.free_valences[second] > 0)
        pi_shortening = 0.15 * np.sqrt(self.pi_orders[first, second])
        self.bond_lengths = single_bond_lengths - 0.04 * (is_heavy & is_unsaturated) - pi_shortening
        self.max_bond_lengths = MAX_BOND_RATIO * single_bond_lengths

        self.atom_types = [
            (
                number,
                self.unpaired_valences[atom].item(),
                *sorted(numbers[other] for other in self.neighbors[atom]),
            )
            for atom, number in enumerate(numbers)
        ]
        self.angles = [
            (i, j, k)
            for j in range(self.atom_count)
            for i, k in combinations(self.neighbors[j], 2)
            if not self.adjacency[i, k]
        ]
        self.torsions = [
            (i, j, k, m)
            for j, k in bonds
            for i in self.neighbors[j]
            for m in self.neighbors[k]
            if len({i, j, k, m}) == 4
        ]

    def measure_overstretch(self, positions: np.ndarray) -> float:
        """Return the largest excess in Å of a bond at `positions` over its maximum; negative if none has."""
        lengths = np.linalg.norm(positions[self.bonds[:, 0]] - positions[self.bonds[:, 1]], axis=1)
        return float((lengths - self.max_bond_lengths).max(initial=-1))

    def is_intact(self, positions: np.ndarray) -> bool:
        """Return whether `positions` (atoms, 3) has no broken bond, and no contact between unbonded atoms."""
        distances = np.linalg.norm(positions[:, None] - positions, axis=-1)
        is_new_contact = (distances < self.radii[:, None] + self.radii + 0.2) & (self.graph_distances > 1)
        return self.measure_overstretch(positions) < MAX_OVERSTRETCH_ANGSTROM and not is_new_contact.any()

    def find_rotors(self) -> list[Rotor]:
        """Return the bonds that are in no ring and have more than one atom on each side."""
        rotors = []
        for first, second in self.bonds.tolist():
            adjacency = self.adjacency.copy()
            adjacency[first, second] = False
            adjacency[second, first] = False
            component_labels = connected_components(adjacency)[1]
            fragment_mask = component_labels == component_labels[second]
            if 1 < fragment_mask.sum() < self.atom_count - 1:
                rotors.append(Rotor(first, second, fragment_mask))
        return rotors
