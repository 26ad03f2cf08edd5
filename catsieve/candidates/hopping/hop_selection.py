"""The choice of the next hop: toward a lower minimum while one is likely, and otherwise toward a new one."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from catsieve.candidates.hopping.local_relaxation import PREDICTION_MARGIN_EV, Hop
from catsieve.candidates.hopping.proposals import ProposalGenerator
from catsieve.candidates.hopping.search_state import Proposal, VisitedIndex

MAX_KEPT_PROPOSALS = 12  # from one hop to the next
INITIAL_PROPOSAL_ROUNDS = 3
MIN_FORCE_FIELD_SIGMA_EV = 0.1  # added in quadrature to the posterior standard deviation
MODE_CROWDING_PENALTY_EV = 0.05  # for each lower geometry in the same binding mode
ENERGY_WINDOW_EV = 3.0  # minima are sought up to this far above the lowest
MODE_RESTRAINT_STIFFNESS = 2.0  # eV/Å²
MAX_TARGET_SITES = 24
RESERVED_CALL_COUNT = 25  # so that even a short search finishes one relaxation
NO_PROPOSAL = Proposal(np.inf, np.empty(0))


class BindingModeTarget(NamedTuple):
    """A binding mode that gets one hop, regardless of its energy on the force field."""

    binding_atom_mask: np.ndarray  # (atoms,)
    sites: np.ndarray  # Å, (sites, 3)


class HopSelector:
    """Selects hops among the proposals of `generator`, and updates the search state of `visited`."""

    def __init__(self, generator: ProposalGenerator, visited: VisitedIndex) -> None:
        self._generator = generator
        self._visited = visited
        self._state = visited.state
        self._topology = generator.force_field.topology
        self._slab = generator.force_field.slab
        self._mode_targets = self._list_mode_targets()

    @property
    def has_unvisited_targets(self) -> bool:
        """Whether a binding mode target has not had its hop yet."""
        return self._state.visited_target_count < len(self._mode_targets)

    def select_hop(self, rng: np.random.Generator, call_count: int, max_calls: int) -> Hop | None:
        """Return the next hop after `call_count` of `max_calls` force calls, or None if there is no start."""
        state = self._state
        minima = [
            Proposal(minimum["energy"], np.array(minimum["positions"]))
            for minimum in state.minima
            if minimum["species"] == self._topology.smiles
        ]
        state.suspended = [
            proposal
            for proposal in state.suspended
            if self._visited.find_minimum_energy(proposal.positions) is None
        ]
        best_suspended = _find_lowest(state.suspended)
        best_converged_energy = _find_lowest(minima).energy
        best_energy = min(best_converged_energy, best_suspended.energy)
        proposals = self._update_proposals(rng, minima + state.suspended, call_count)
        lower_bounds = self._compute_lower_bounds(proposals)
        kept_proposals = self._rank_with_diversity(lower_bounds)[:MAX_KEPT_PROPOSALS]
        state.proposed_positions = [proposal.positions for proposal in kept_proposals]

        # After half of the calls, most hops explore: DFT needs more than the calculator's lowest minimum.
        is_early = call_count < min(max_calls / 2, max_calls - RESERVED_CALL_COUNT)
        if is_early or (state.hop_count % 3 == 0 and best_energy == best_converged_energy):
            best_bound = _find_lowest(lower_bounds)
            if best_suspended.energy - PREDICTION_MARGIN_EV < min(best_bound.energy, best_energy):
                return Hop(best_suspended.positions, best_energy, best_energy)
            if best_bound.energy < best_energy:
                return Hop(best_bound.positions, best_energy, best_energy, is_coarse=is_early)

        energy_cutoff = best_energy + ENERGY_WINDOW_EV
        if best_energy < best_converged_energy:
            return Hop(best_suspended.positions, best_energy, energy_cutoff)
        eligible = [proposal for proposal in state.suspended + proposals if proposal.energy < energy_cutoff]
        if self.has_unvisited_targets and (state.hop_count % 2 or not eligible or state.stagnant_count > 2):
            target = self._mode_targets[state.visited_target_count]
            positions = self._generator.propose_for_mode(rng, target.binding_atom_mask, target.sites)
            state.visited_target_count += 1
            return Hop(positions, best_energy, energy_cutoff, restraint_stiffness=MODE_RESTRAINT_STIFFNESS)
        if not eligible:
            return None
        return Hop(self._rank_with_diversity(eligible, minima)[0].positions, best_energy, energy_cutoff)

    def _list_mode_targets(self) -> list[BindingModeTarget]:
        """Return each binding mode on the terrace and on the step, or a sole binding atom on each site."""
        sites = self._slab.sites
        modes = self._generator.moves.enumerate_binding_modes()
        if len(modes) == 1 and modes[0].sum() == 1:
            site_indices = self._slab.symmetry.find_distinct(sites)[:MAX_TARGET_SITES]
            return [BindingModeTarget(modes[0], sites[[index]]) for index in site_indices]
        probes = sites[:, None] + np.array([0, 0, 1.5])
        regions = np.array([self._slab.count_contacts(probe, np.ones(1))[1] for probe in probes])
        return [
            BindingModeTarget(mode, sites[regions == region])
            for mode in modes
            for region in np.unique(regions)
        ]

    def _update_proposals(
        self, rng: np.random.Generator, explored: list[Proposal], call_count: int
    ) -> list[Proposal]:
        """Relax the kept proposals on the refitted force field, together with new ones if those are due."""
        state = self._state
        starts = state.proposed_positions
        proposals: list[Proposal] = []
        for _ in range(1 if state.hop_count else INITIAL_PROPOSAL_ROUNDS):
            # Late in a search, a few calls change the force field too little to justify a new batch.
            is_stale = call_count - state.last_proposal_call_count > min(call_count / 20, 10)
            if len(starts) < 3 or not state.hop_count or is_stale:
                parents = [proposal.positions for proposal in self._rank_with_diversity(explored + proposals)]
                starts = starts + self._generator.generate_proposals(rng, parents)
                state.last_proposal_call_count = call_count
            proposals = self._generator.find_unvisited_minima(starts, self._visited.is_visited)
            starts = [proposal.positions for proposal in proposals[:MAX_KEPT_PROPOSALS]]
        return proposals

    def _compute_lower_bounds(self, proposals: list[Proposal]) -> list[Proposal]:
        """Return `proposals` with each energy lowered by one standard deviation.

        Before the first hop they are unchanged, because the prior's variance would favor extreme geometries.
        """
        if not proposals or not self._state.hop_count:
            return proposals
        positions = np.array([proposal.positions for proposal in proposals])
        sigmas = np.hypot(self._generator.force_field.predict_sigma(positions), MIN_FORCE_FIELD_SIGMA_EV)
        return [
            Proposal(proposal.energy - sigma, proposal.positions)
            for proposal, sigma in zip(proposals, sigmas, strict=True)
        ]

    def _rank_with_diversity(
        self, proposals: Sequence[Proposal], existing: Sequence[Proposal] = ()
    ) -> list[Proposal]:
        """Sort `proposals` by energy plus a penalty for each lower or `existing` one of the same mode."""
        mode_counts = Counter(self._classify_mode(proposal) for proposal in existing)
        proposals = sorted(proposals, key=lambda proposal: proposal.energy)
        scores = []
        for proposal in proposals:
            mode = self._classify_mode(proposal)
            scores.append(proposal.energy + MODE_CROWDING_PENALTY_EV * mode_counts[mode])
            mode_counts[mode] += 1
        return [proposals[index] for index in np.argsort(scores)]

    def _classify_mode(self, proposal: Proposal) -> tuple:
        """Return a key of the region and of each atom type's number of bonds to the slab."""
        topology = self._topology
        contact_counts, region = self._slab.count_contacts(proposal.positions, topology.radii)
        bond_counts = np.minimum(contact_counts, np.maximum(topology.free_valences, topology.has_lone_pair))
        return region, *sorted(zip(topology.atom_types, bond_counts.tolist(), strict=True))


def _find_lowest(proposals: Sequence[Proposal]) -> Proposal:
    return min(proposals, key=lambda proposal: proposal.energy, default=NO_PROPOSAL)
