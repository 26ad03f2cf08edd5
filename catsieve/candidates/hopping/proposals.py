"""Minima hopping on the force field, which costs no force calls, to propose the starts of the real hops."""

from collections.abc import Callable, Sequence

import numpy as np

from catsieve.candidates.hopping.duplicates import DuplicateIndex
from catsieve.candidates.hopping.force_field import ForceField
from catsieve.candidates.hopping.moves import MoveGenerator
from catsieve.candidates.hopping.search_state import Proposal
from catsieve.candidates.sites import SURFACE_NORMAL
from catsieve.potentials.batched_bfgs import relax_batch

PROPOSAL_BATCH_SIZE = 20
RANDOM_START_FRACTION = 0.25  # of a batch; the others are perturbed parents
BINDING_FORCE_EV_PER_ANGSTROM = 0.6  # presses the binding atoms onto the slab
FMAX_EV_PER_ANGSTROM = 0.025


class ProposalGenerator:
    """Relaxes the geometries of `moves` on `force_field`. A geometry is an array (atoms, 3) in Å."""

    def __init__(self, force_field: ForceField, moves: MoveGenerator) -> None:
        self.force_field = force_field
        self.moves = moves

    def generate_proposals(self, rng: np.random.Generator, parents: Sequence[np.ndarray]) -> list[np.ndarray]:
        """Return the lowest of a batch of roughly relaxed geometries.

        Args:
            rng: The source of randomness.
            parents: Geometries to perturb, the best first. Some starts are random, or all if it is empty.
        """
        geometries = []
        binding_atom_masks = []
        for _ in range(PROPOSAL_BATCH_SIZE):
            binding_atom_mask = self.moves.sample_binding_mode(rng)
            binding_atom_masks.append(binding_atom_mask)
            if parents and rng.random() > RANDOM_START_FRACTION:
                parent = parents[int(rng.exponential(4)) % len(parents)]
                geometries.append(self.moves.perturb_geometry(rng, parent))
            else:
                site = rng.choice(self.force_field.slab.sites)
                geometries.append(self.moves.sample_geometry(rng, binding_atom_mask, site))
        binding_forces = _compute_binding_forces(np.array(binding_atom_masks))
        starts = self._relax_geometries(np.array(geometries), max_steps=10, external_forces=binding_forces)[0]
        positions, energies = self._relax_geometries(starts, max_steps=14)
        return list(positions[np.argsort(energies)[: PROPOSAL_BATCH_SIZE * 3 // 5]])

    def find_unvisited_minima(
        self, starts: Sequence[np.ndarray], is_visited: Callable[[np.ndarray], bool]
    ) -> list[Proposal]:
        """Relax `starts`, and return the distinct, intact, adsorbed, unvisited minima by energy."""
        positions, energies = self._relax_geometries(np.array(starts), max_steps=24)
        topology = self.force_field.topology
        slab = self.force_field.slab
        index = DuplicateIndex(slab.symmetry)
        return [
            Proposal(energies[row], positions[row])
            for row in np.argsort(energies)
            if index.add_if_new(topology.numbers, positions[row])
            and not is_visited(positions[row])
            and topology.is_intact(positions[row])
            and slab.is_adsorbed(positions[row], topology.radii)
        ]

    def propose_for_mode(
        self, rng: np.random.Generator, binding_atom_mask: np.ndarray, sites: np.ndarray
    ) -> np.ndarray:
        """Return the lowest geometry that binds by `binding_atom_mask` at one of `sites` (sites, 3).

        It is relaxed under restraints, so it need not be a minimum.
        """
        start_count = PROPOSAL_BATCH_SIZE // 2 if self.moves.rotors or binding_atom_mask.sum() > 1 else 2
        starts = np.array(
            [
                self.moves.sample_geometry(rng, binding_atom_mask, rng.choice(sites))
                for _ in range(start_count)
            ]
        )
        stiffness = np.zeros_like(starts)
        stiffness[:, binding_atom_mask, :2] = 10 if len(sites) == 1 else 0.2
        # The other unsaturated atoms are kept off the slab.
        stiffness[:, (self.force_field.topology.free_valences > 0) & ~binding_atom_mask, 2] = 3
        positions, energies = self._relax_geometries(
            starts,
            max_steps=50,
            restraint_stiffness=stiffness,
            external_forces=_compute_binding_forces(binding_atom_mask),
        )
        return positions[energies.argmin()]

    def _relax_geometries(
        self, starts: np.ndarray, max_steps: int, **biases: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        hessians = self.force_field.approximate_hessian(starts)
        return relax_batch(self.force_field, starts, hessians, max_steps, FMAX_EV_PER_ANGSTROM, **biases)


def _compute_binding_forces(binding_atom_mask: np.ndarray) -> np.ndarray:
    return -BINDING_FORCE_EV_PER_ANGSTROM * binding_atom_mask[..., None] * SURFACE_NORMAL
