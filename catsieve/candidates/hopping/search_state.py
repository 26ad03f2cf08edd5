"""The state of a search between two hops: its counters, its minima and the geometries that it has visited."""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import numpy as np
from ase import Atoms

from catsieve.candidates.hopping.duplicates import DuplicateIndex
from catsieve.candidates.hopping.fixed_slab import FixedSlab
from catsieve.candidates.hopping.topology import MolecularTopology
from catsieve.structures.lattice import wrap_in_plane
from catsieve.structures.slabs import unwrap_molecule
from catsieve.structures.smiles import identify_adsorbate

# The stored key of each field of SearchState. The keys are a file format.
STATE_KEYS = {
    "hop_count": "hops",
    "failure_reasons": "lost",
    "stagnant_count": "dry",
    "consecutive_failure_count": "unlucky",
    "visited_target_count": "tours",
    "bond_breaking_count": "releases",
    "last_proposal_call_count": "scouted",
    "minima": "minima",
    "visited_positions": "visited",
    "suspended": "parked",
    "proposed_positions": "prospects",
}

# An entry of a search result's `facts["minima"]`. See `describe_minimum` for its keys.
type Minimum = dict[str, Any]


class Proposal(NamedTuple):
    """A geometry that a hop may start from."""

    energy: float  # eV, calculated or predicted
    positions: np.ndarray  # Å, (atoms, 3)


@dataclass
class SearchState:
    """Everything that a checkpoint holds besides the force calls."""

    hop_count: int = 0
    failure_reasons: list[str] = field(default_factory=list)  # one for each failed hop
    stagnant_count: int = 0  # exploratory iterations since the last new minimum
    consecutive_failure_count: int = 0
    visited_target_count: int = 0  # binding mode targets that have had their hop
    bond_breaking_count: int = 0  # relaxations that were continued after a bond was overstretched
    last_proposal_call_count: int = 0  # the number of force calls when proposals were last generated
    minima: list[Minimum] = field(default_factory=list)
    visited_positions: list[np.ndarray] = field(default_factory=list)  # the start and the end of each hop
    suspended: list[Proposal] = field(default_factory=list)  # relaxations that may be continued
    proposed_positions: list[np.ndarray] = field(default_factory=list)  # the force field's untried minima

    @classmethod
    def from_record(cls, record: Mapping[str, Any]) -> Self:
        """Return the state that `record` holds. A missing key takes the field's default."""
        state = cls(**{name: record[key] for name, key in STATE_KEYS.items() if key in record})
        state.suspended = [Proposal(energy, positions) for energy, positions in state.suspended]
        return state

    def to_record(self) -> dict[str, Any]:
        """Return a snapshot for a checkpoint. Later changes to the state do not affect it."""
        record = {key: copy.copy(getattr(self, name)) for name, key in STATE_KEYS.items()}
        record[STATE_KEYS["suspended"]] = [
            [proposal.energy, proposal.positions] for proposal in self.suspended
        ]
        return record


class VisitedIndex:
    """Adds geometries to `state`, and looks them up under the symmetry of `slab`.

    All `positions` are (atoms, 3) in Å, for the adsorbate with the atomic `numbers`.
    """

    def __init__(self, state: SearchState, numbers: np.ndarray, slab: FixedSlab) -> None:
        self.state = state
        self._numbers = numbers
        self._visited = DuplicateIndex(slab.symmetry)
        self._minima = DuplicateIndex(slab.symmetry)
        for positions in state.visited_positions:
            self._visited.append(numbers, positions)
        for minimum in state.minima:
            self._minima.append(numbers, minimum["positions"])

    def add_visited(self, positions: np.ndarray) -> None:
        """Record that a hop started or ended at `positions`."""
        self.state.visited_positions.append(positions)
        self._visited.append(self._numbers, positions)

    def add_minimum(self, minimum: Minimum) -> None:
        """Record `minimum`, even if it is a duplicate."""
        self.state.minima.append(minimum)
        self._minima.append(self._numbers, minimum["positions"])

    def is_visited(self, positions: np.ndarray) -> bool:
        """Return whether a hop started or ended at a geometry that is equivalent to `positions`."""
        return self._visited.find_duplicate(self._numbers, positions) is not None

    def find_minimum_energy(self, positions: np.ndarray) -> float | None:
        """Return the energy in eV of the known minimum at `positions`, or None if there is none."""
        index = self._minima.find_duplicate(self._numbers, positions)
        return None if index is None else self.state.minima[index]["energy"]


def describe_minimum(
    topology: MolecularTopology, slab: FixedSlab, positions: np.ndarray, energy: float
) -> Minimum | None:
    """Return the stored record of the geometry `positions` (atoms, 3), whose total energy is `energy` eV.

    Returns:
        The bare `species`, the adsorbed `smiles`, the `place` ("terrace" or "step"), the atomic `numbers`,
        the `positions` moved into the cell, and the `energy`. None if the adsorbate has fragmented, desorbed
        or sunk into the slab.
    """
    cell = slab.atoms.cell.array
    positions = unwrap_molecule(positions, cell)
    centroid = positions.mean(axis=0, keepdims=True)
    positions = positions + wrap_in_plane(centroid, cell) - centroid
    identity = identify_adsorbate(slab.atoms + Atoms(topology.numbers, positions), topology.atom_count)
    if identity is None or not slab.is_adsorbed(positions, topology.radii):
        return None
    return {
        "species": identity.species,
        "smiles": identity.smiles,
        "place": slab.count_contacts(positions, topology.radii)[1],
        "numbers": topology.numbers.tolist(),
        "positions": positions.tolist(),
        "energy": energy,
    }


def select_best_minima(minima: Sequence[Minimum], slab: FixedSlab, max_count: int) -> list[Minimum]:
    """Return up to `max_count` distinct `minima` of each species, in ascending order of energy.

    The lowest minimum of each binding mode on the terrace, and on the step, has priority over all others.
    """
    index = DuplicateIndex(slab.symmetry)
    best_by_mode: dict[tuple[str, str], Minimum] = {}
    others = []
    for minimum in sort_by_energy(minima):
        if not index.add_if_new(minimum["numbers"], minimum["positions"]):
            continue
        mode = (minimum["smiles"], minimum["place"])
        if mode in best_by_mode:
            others.append(minimum)
        else:
            best_by_mode[mode] = minimum
    by_species: dict[str, list[Minimum]] = {}
    for minimum in (*best_by_mode.values(), *others):
        by_species.setdefault(minimum["species"], []).append(minimum)
    return sort_by_energy([minimum for ranked in by_species.values() for minimum in ranked[:max_count]])


def sort_by_energy(minima: Sequence[Minimum]) -> list[Minimum]:
    """Return `minima` in ascending order of energy."""
    return sorted(minima, key=lambda minimum: minimum["energy"])
