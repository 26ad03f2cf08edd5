"""Random geometries: binding modes placed on sites, and moves along an adsorbate's soft coordinates."""

from itertools import chain, combinations, islice

import numpy as np
from scipy.spatial.transform import Rotation

from catsieve.candidates.hopping.fixed_slab import FixedSlab
from catsieve.candidates.hopping.start_geometries import (
    embed_conformers,
    lower_onto_slab,
    orient_toward_surface,
)
from catsieve.candidates.hopping.topology import MolecularTopology
from catsieve.candidates.placement import MIN_NONBONDED_RATIO, SYMMETRY_BREAKING_SHIFT
from catsieve.candidates.sites import SURFACE_NORMAL
from catsieve.structures.lattice import wrap_in_plane

CONFORMER_COUNT = 12
MAX_BINDING_MODE_COUNT = 32


class MoveGenerator:
    """Generates geometries of the adsorbate `topology` on `slab`. `seed` determines the conformers.

    A geometry is an array of positions (atoms, 3) in Å. A binding mode is a mask of the atoms that bind.
    """

    def __init__(self, topology: MolecularTopology, slab: FixedSlab, seed: int) -> None:
        self.rotors = topology.find_rotors()
        self._topology = topology
        self._slab = slab
        self._conformers = embed_conformers(topology.smiles, CONFORMER_COUNT, seed % 2**20 + 1)
        self._bond_lengths = topology.radii[:, None] + slab.image_radii[:-1]
        self._all_atoms_mask = np.ones(topology.atom_count, dtype=bool)
        self._can_bind = (topology.free_valences > 0) | topology.has_lone_pair
        if not self._can_bind.any():
            self._can_bind = topology.numbers == topology.numbers.max()

    def enumerate_binding_modes(self) -> list[np.ndarray]:
        """Return the distinct subsets of the unsaturated atoms, the largest first.

        The full set is also combined with each atom that has a lone pair.
        """
        topology = self._topology
        atoms = np.flatnonzero(
            topology.free_valences if topology.free_valences.any() else self._can_bind
        ).tolist()
        dative_subsets = [
            (*atoms, atom) for atom in np.flatnonzero(self._can_bind).tolist() if atom not in atoms
        ]
        subsets = (subset for size in range(len(atoms), 0, -1) for subset in combinations(atoms, size))
        subset_by_signature = {}
        for subset in chain(dative_subsets, islice(subsets, 100 * MAX_BINDING_MODE_COUNT)):
            atom_types = sorted(topology.atom_types[atom] for atom in subset)
            graph_distances = sorted(topology.graph_distances[np.ix_(subset, subset)].ravel())
            subset_by_signature[*atom_types, *graph_distances] = subset
        masks = [np.isin(np.arange(topology.atom_count), subset) for subset in subset_by_signature.values()]
        return masks[:MAX_BINDING_MODE_COUNT]

    def sample_binding_mode(self, rng: np.random.Generator) -> np.ndarray:
        """Return a random binding mode, which may include atoms with lone pairs."""
        probabilities = np.where(self._topology.unpaired_valences > 0, 0.9, 0.55)
        binding_atom_mask = self._can_bind & (rng.random(self._topology.atom_count) < probabilities)
        return binding_atom_mask if binding_atom_mask.any() else self._can_bind

    def sample_geometry(
        self, rng: np.random.Generator, binding_atom_mask: np.ndarray, site: np.ndarray
    ) -> np.ndarray:
        """Return a random conformer with its `binding_atom_mask` atoms down, one of them over `site`."""
        positions = rng.choice(self._conformers) * rng.choice([-1, 1])
        for first, second, fragment_mask in self.rotors:
            if rng.random() < 0.5:
                positions = _rotate_randomly(
                    positions, fragment_mask, first, positions[second] - positions[first], rng
                )
        positions = orient_toward_surface(positions, binding_atom_mask)
        positions = _rotate_randomly(positions, self._all_atoms_mask, 0, SURFACE_NORMAL, rng)
        anchor = rng.choice(np.flatnonzero(binding_atom_mask))
        positions = positions - positions[anchor] + site + SYMMETRY_BREAKING_SHIFT
        return self._place_on_slab(positions, np.where(binding_atom_mask, 1, 0.85 * MIN_NONBONDED_RATIO))

    def perturb_geometry(self, rng: np.random.Generator, positions: np.ndarray) -> np.ndarray:
        """Return `positions` after one or more random moves."""
        while True:
            positions = self._apply_random_move(rng, positions)
            if rng.random() < 0.65:
                return self._place_on_slab(positions, np.full(len(positions), 0.9))

    def _apply_random_move(self, rng: np.random.Generator, positions: np.ndarray) -> np.ndarray:
        heights = np.where(self._can_bind, positions[:, 2], np.inf)
        pivot = int((heights + rng.normal(0, 0.4, len(heights))).argmin())
        lateral_direction = Rotation.from_rotvec(SURFACE_NORMAL * rng.uniform(0, 2 * np.pi)).apply([1, 0, 0])
        draw = rng.random() * (1 if self.rotors else 0.5)
        if draw < 0.17:  # rotate about a bond to the slab
            return _rotate_randomly(positions, self._all_atoms_mask, pivot, SURFACE_NORMAL, rng)
        if draw < 0.32:  # translate to a nearby site
            return positions + lateral_direction * rng.uniform(0.7, 2.8)
        if draw < 0.38:  # translate to any site, such as one at a step or a dopant
            return positions - positions[pivot] + rng.choice(self._slab.sites)
        if draw < 0.45:  # roll onto other atoms
            return _rotate_randomly(positions, self._all_atoms_mask, pivot, lateral_direction, rng, np.pi / 2)
        if draw < 0.5:  # pucker a ring, or invert a radical
            return positions + rng.normal(0, 0.25, positions.shape)

        # Twist about a rotor. The fragment without the pivot moves, unless one is a terminal group.
        first, second, fragment_mask = self.rotors[rng.integers(len(self.rotors))]
        has_terminal_group = min(fragment_mask.sum(), (~fragment_mask).sum()) <= 2
        moves_other_fragment = fragment_mask.sum() > 2 if has_terminal_group else fragment_mask[pivot]
        if moves_other_fragment:
            fragment_mask = ~fragment_mask
        axis = positions[second] - positions[first]
        if draw < 0.58:  # reflect that fragment first
            normal = np.cross(axis, lateral_direction)
            depths = (positions - positions[first]) @ normal / (normal @ normal)
            positions = positions - 2 * np.outer(depths * fragment_mask, normal)
        return _rotate_randomly(positions, fragment_mask, first, axis, rng)

    def _place_on_slab(self, positions: np.ndarray, min_bond_ratios: np.ndarray) -> np.ndarray:
        """Return `positions` moved into the cell, and lowered until an atom is at its minimum ratio."""
        centroid = positions.mean(axis=0, keepdims=True)
        positions = positions + wrap_in_plane(centroid, self._slab.lattice) - centroid
        min_distances = min_bond_ratios[:, None] * self._bond_lengths
        return lower_onto_slab(positions, self._slab.image_positions[:-1], min_distances)


def _rotate_randomly(
    positions: np.ndarray,
    atom_mask: np.ndarray,
    pivot: int,
    axis: np.ndarray,
    rng: np.random.Generator,
    max_angle: float = np.pi,
) -> np.ndarray:
    """Rotate the atoms in `atom_mask` about `axis` through atom `pivot`, by up to `max_angle` radians."""
    angle = rng.choice([-1, 1]) * rng.uniform(max_angle / 6, max_angle)
    rotated = Rotation.from_rotvec(angle * axis / np.linalg.norm(axis)).apply(positions - positions[pivot])
    return np.where(atom_mask[:, None], rotated + positions[pivot], positions)
