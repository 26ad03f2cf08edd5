"""An adsorbed SMILES as a graph of heavy atoms, with their Morgan identifiers."""

from dataclasses import dataclass
from functools import lru_cache

from catsieve.structures.smiles import VALENCES, is_surface_atom, parse_smiles


@dataclass(frozen=True)
class HeavyAtom:
    """A node of a `HeavyAtomGraph`."""

    symbol: str
    is_surface: bool
    hydrogen_count: int
    free_valence_count: int  # valences that no bond uses
    neighbors: tuple[int, ...]  # indices in the graph

    @property
    def identifier(self) -> str:
        """The radius-0 identifier: element (M on the surface), hydrogens and other neighbors, as in CH2X2.

        Electronegativity and mass follow from the element and, with single bonds, the valence from the rest.
        """
        element = "M" if self.is_surface else self.symbol
        hydrogens = f"H{self.hydrogen_count}" if self.hydrogen_count else ""
        return f"{element}{hydrogens}X{len(self.neighbors)}"


type HeavyAtomGraph = tuple[HeavyAtom, ...]


@lru_cache(maxsize=2**14)
def build_heavy_atom_graph(smiles: str) -> HeavyAtomGraph:
    """Return the graph of `smiles`, without bond orders, so that all resonance forms give one graph.

    Raises:
        InputError: If `smiles` cannot be parsed.
    """
    molecule = parse_smiles(smiles)
    atoms = [molecule.GetAtomWithIdx(index) for index in range(molecule.GetNumAtoms())]
    numbers = [atom.GetAtomicNum() for atom in atoms]
    surface_mask = [is_surface_atom(atom) for atom in atoms]
    adjacency = [[neighbor.GetIdx() for neighbor in atom.GetNeighbors()] for atom in atoms]
    # A hydrogen is a node only if it is alone, in H2, or on the surface.
    node_atoms = [
        index
        for index, neighbors in enumerate(adjacency)
        if numbers[index] != 1 or all(numbers[other] == 1 or surface_mask[other] for other in neighbors)
    ]
    node_by_atom = {index: node for node, index in enumerate(node_atoms)}
    nodes = []
    for index in node_atoms:
        neighbors = tuple(node_by_atom[other] for other in adjacency[index] if other in node_by_atom)
        bond_count = len(adjacency[index])
        node = HeavyAtom(
            symbol=atoms[index].GetSymbol(),
            is_surface=surface_mask[index],
            hydrogen_count=bond_count - len(neighbors),
            free_valence_count=0 if surface_mask[index] else max(VALENCES[numbers[index]] - bond_count, 0),
            neighbors=neighbors,
        )
        nodes.append(node)
    return tuple(nodes)


def extend_identifiers(graph: HeavyAtomGraph, identifiers: list[str]) -> list[str]:
    """Return one Morgan iteration on `graph`: each of `identifiers` combined with its neighbors'."""
    return [
        f"{identifier}({','.join(sorted(identifiers[neighbor] for neighbor in atom.neighbors))})"
        for identifier, atom in zip(identifiers, graph, strict=True)
    ]
