"""Group additivity for an adsorbed SMILES: the counted groups, and the priors of their effects.

Family and group names are hashed into columns, so saved models depend on them.
"""

from collections import Counter, defaultdict
from functools import lru_cache
from itertools import combinations, product
from typing import NamedTuple

import networkx as nx

from catsieve.surrogates.smiles.graphs import HeavyAtomGraph, build_heavy_atom_graph

# The prior standard deviation of one group's effect, in eV. Coarse families cover unseen fine groups.
GROUP_PRIOR_STDS = {
    "elements": 2.0,  # atoms by element, and the intercept
    "free": 0.25,  # free valences
    "unpaired": 0.25,  # free valences that no double bond can pair
    "unbound": 0.3,  # unpaired valences of a species without a surface bond
    "loose": 0.1,  # free valences of atoms without a surface bond
    "double bonds": 0.1,
    "unsaturation": 0.1,  # atoms by their free valences plus surface bonds
    "binding": 0.1,  # atoms by their surface bonds and free valences
    "substituents": 0.08,  # neighbors of unsaturated atoms
    "donors": 0.2,  # neighbors of free valences
    "bonds": 0.1,  # by whether each end has surface bonds and free valences
    "bond states": 0.05,  # by how many each end has
    "rings": 0.35,
    "metal rings": 0.15,  # pairs of atoms that bind to one surface atom
    "ring atoms": 0.03,  # atoms by their binding, and by membership of such a pair
    "surface bonds": 0.1,
    "groups": 0.1,  # atoms by their hydrogens and neighbor count
    "surroundings": 0.04,  # groups with their neighboring groups
    "species": 0.06,
}
FREE_VALENCE_ENERGY_EV = 0.3  # the prior mean for a free valence; doubled if it is unpaired


class GroupCounts(NamedTuple):
    """The features of one SMILES."""

    counts: dict[str, Counter[str]]  # by family, then by group
    summary: list[int]  # eleven totals, in which the energy may be nonlinear
    prior_energy: float  # eV


@lru_cache(maxsize=2**14)
def count_groups(smiles: str) -> GroupCounts:
    """Count the groups of every family of GROUP_PRIOR_STDS in the adsorbed `smiles`."""
    graph = build_heavy_atom_graph(smiles)
    counts = _count_graph_groups(graph)
    surface_atom_count = sum(atom.is_surface for atom in graph)
    summary = [counts["elements"]["H"], counts["elements"]["N"], surface_atom_count]
    for family in ("elements", "free", "unpaired", "loose"):
        heteroatom_count = sum(count for key, count in counts[family].items() if key not in ("", "C", "H"))
        summary += [counts[family]["C"], heteroatom_count]
    prior_energy = FREE_VALENCE_ENERGY_EV * (counts["free"].total() + counts["unpaired"].total())
    return GroupCounts(dict(counts), summary, prior_energy)


def _count_graph_groups(graph: HeavyAtomGraph) -> defaultdict[str, Counter[str]]:
    # These dictionaries are keyed by the graph index of an adsorbate atom.
    atoms = {i: atom for i, atom in enumerate(graph) if not atom.is_surface}
    adjacency = {i: [j for j in atom.neighbors if j in atoms] for i, atom in atoms.items()}
    surface_bond_counts = {i: len(atom.neighbors) - len(adjacency[i]) for i, atom in atoms.items()}
    group_keys = {i: f"{atom.symbol}H{atom.hydrogen_count}X{len(adjacency[i])}" for i, atom in atoms.items()}
    environment_keys = {i: f"{group_keys[i]}{sorted(group_keys[j] for j in adjacency[i])}" for i in atoms}
    binding_keys = {
        i: f"{atom.symbol}M{surface_bond_counts[i]}F{atom.free_valence_count}" for i, atom in atoms.items()
    }
    state_keys = {
        i: atom.symbol + "M" * bool(surface_bond_counts[i]) + "F" * bool(atom.free_valence_count)
        for i, atom in atoms.items()
    }

    molecule = nx.Graph(adjacency)
    double_bonds = _match_double_bonds(graph, molecule)
    is_adsorbed = any(surface_bond_counts.values())
    chelating_pairs = [
        pair
        for atom in graph
        if atom.is_surface
        for pair in combinations(set(atom.neighbors) & set(atoms), 2)
    ]

    counts: defaultdict[str, Counter[str]] = defaultdict(Counter)
    counts["elements"][""] = 1
    counts["species"][str(sorted(environment_keys.values()))] = 1
    counts["rings"].update(key for ring in nx.minimum_cycle_basis(molecule) for key in ("", str(len(ring))))
    counts["metal rings"].update(str(molecule.has_edge(*pair)) for pair in chelating_pairs)
    counts["double bonds"].update(str(sorted(graph[i].symbol for i in pair)) for pair in double_bonds)
    counts["bonds"].update(str(sorted(state_keys[i] for i in pair)) for pair in molecule.edges)
    counts["bond states"].update(str(sorted(binding_keys[i] for i in pair)) for pair in molecule.edges)
    for i, atom in atoms.items():
        free_count = atom.free_valence_count
        unpaired_count = free_count - sum(i in pair for pair in double_bonds)
        unsaturation = free_count + surface_bond_counts[i]
        is_chelating = any(i in pair for pair in chelating_pairs)
        counts["elements"].update([atom.symbol, *"H" * atom.hydrogen_count])
        counts["free"][atom.symbol] += free_count
        counts["unpaired"][atom.symbol] += unpaired_count
        counts["unbound"][""] += 0 if is_adsorbed else unpaired_count
        counts["loose"][atom.symbol] += 0 if surface_bond_counts[i] else free_count
        counts["unsaturation"][f"{atom.symbol}{unsaturation}"] += 1
        counts["binding"][binding_keys[i]] += 1
        counts["ring atoms"][f"{binding_keys[i]}{is_chelating}"] += 1
        counts["surface bonds"].update(
            atom.symbol + graph[j].symbol for j in atom.neighbors if j not in atoms
        )
        counts["groups"][group_keys[i]] += 1
        counts["surroundings"][environment_keys[i]] += 1
        for j in adjacency[i]:  # a neighbor's lone pair or double bond stabilizes a free valence
            counts["donors"][atom.symbol + state_keys[j][: len(graph[j].symbol) + 1]] += free_count
            counts["substituents"][binding_keys[i] + graph[j].symbol] += bool(unsaturation)
    return counts


def _match_double_bonds(graph: HeavyAtomGraph, molecule: nx.Graph) -> list[tuple[int, int]]:
    """Return a maximum matching of adjacent free valences, as in a Lewis structure. C=O beats C=C."""
    valences = nx.Graph()
    for first, second in molecule.edges:
        weight = 10 + (graph[first].symbol != graph[second].symbol)
        first_valences = range(graph[first].free_valence_count)
        second_valences = range(graph[second].free_valence_count)
        for first_valence, second_valence in product(first_valences, second_valences):
            valences.add_edge((first, first_valence), (second, second_valence), weight=weight)
    return [(first, second) for (first, _), (second, _) in nx.max_weight_matching(valences)]
