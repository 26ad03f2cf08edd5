"""Local coordination graphs: an adsorbate and the shells of slab atoms that are bonded around it."""

from collections import defaultdict
from pathlib import Path

import networkx as nx
import numpy as np
from ase import Atoms
from ase.data import covalent_radii

from catsieve.core.errors import InputError
from catsieve.core.jobs import ADSORBATE_TAG
from catsieve.structures.neighbors import find_slab_pairs

NODE_KEYS = {"element", "shell", "coordination", "neighbours", "atom"}
EDGE_KEYS = {"kind", "length"}

type AtomImage = tuple[
    int, int, int
]  # an atom's index, and its image's offsets along the two surface vectors


def build_coordination_graph(atoms: Atoms, shells: int = 2, margin: float = 0.5) -> nx.Graph:
    """Return the graph around the adsorbate. Each periodic image of an atom is a separate node.

    Args:
        atoms: An upright structure with a tagged adsorbate, such as a `Pool` gives.
        shells: The number of neighbor shells.
        margin: Atoms are bonded if their distance minus both covalent radii is less than this, in Å.

    Returns:
        A graph whose nodes have `element`, `shell` (0 for the adsorbate), `coordination`, `neighbours`
        (their elements) and `atom` (its index), and whose edges have `kind` and `length` (Å).
    """
    bonds = _find_bonds(atoms, margin)
    symbols = atoms.get_chemical_symbols()

    def get_neighbors(image: AtomImage) -> list[tuple[AtomImage, float]]:
        atom, offset_a, offset_b = image
        return [((other, offset_a + a, offset_b + b), length) for (other, a, b), length in bonds[atom]]

    # A breadth-first search from the adsorbate.
    frontier = [(int(atom), 0, 0) for atom in np.flatnonzero(atoms.get_tags() == ADSORBATE_TAG)]
    shell_by_image = dict.fromkeys(frontier, 0)
    for shell in range(1, shells + 1):
        reached = dict.fromkeys(neighbor for image in frontier for neighbor, _ in get_neighbors(image))
        frontier = [image for image in reached if image not in shell_by_image]
        shell_by_image |= dict.fromkeys(frontier, shell)

    graph = nx.Graph()
    node_by_image = {image: node for node, image in enumerate(shell_by_image)}
    for image, shell in shell_by_image.items():
        atom = image[0]
        # Neighbors are counted in the whole structure, so those outside the graph count too.
        neighbor_symbols = sorted(symbols[neighbor[0]] for neighbor, _ in bonds[atom])
        graph.add_node(
            node_by_image[image],
            shell=shell,
            atom=atom,
            element=symbols[atom],
            coordination=len(neighbor_symbols),
            neighbours=" ".join(neighbor_symbols),
        )
    for image, shell in shell_by_image.items():
        for neighbor, length in get_neighbors(image):
            if neighbor in node_by_image:
                kind = "lattice" if shell else "adsorption" if shell_by_image[neighbor] else "molecule"
                graph.add_edge(node_by_image[image], node_by_image[neighbor], kind=kind, length=length)
    return graph


def read_coordination_graph(path: Path | str) -> nx.Graph:
    """Read the GraphML file at `path`. Raises InputError if it is unreadable or lacks an attribute."""
    try:
        graph = nx.convert_node_labels_to_integers(nx.read_graphml(path))
    except (OSError, SyntaxError, nx.NetworkXError) as error:
        raise InputError(f"{path}: cannot be read as GraphML ({error})") from error
    for required_keys, items in ((NODE_KEYS, graph.nodes.values()), (EDGE_KEYS, graph.edges.values())):
        missing_keys = {key for attributes in items for key in required_keys - attributes.keys()}
        if missing_keys:
            raise InputError(
                f"{path}: the attribute {min(missing_keys)} is missing; write it with catsieve.write_graphs"
            )
    return graph


def _find_bonds(atoms: Atoms, margin: float) -> dict[int, list[tuple[AtomImage, float]]]:
    """Return each atom's bonded images and bond lengths. An unbound adsorbate bonds to its nearest atom."""
    radii = covalent_radii[atoms.numbers]
    is_adsorbate = atoms.get_tags() == ADSORBATE_TAG
    first, second, vectors = find_slab_pairs(atoms, max(2 * radii.max() + margin, 4.0))
    translations = (vectors - atoms.positions[second] + atoms.positions[first])[:, :2]
    offsets = (translations @ np.linalg.inv(atoms.cell[:2, :2])).round().astype(int)
    lengths = np.linalg.norm(vectors, axis=1)
    gaps = lengths - radii[first] - radii[second]

    is_adsorption_pair = is_adsorbate[first] & ~is_adsorbate[second]
    adsorption_margin = max(margin, gaps[is_adsorption_pair].min(initial=9) + 0.01)
    is_bonded = gaps < np.where(is_adsorption_pair, adsorption_margin, margin)
    # Slab atoms do not list the adsorbate, and the adsorbate does not list its own images.
    is_bonded &= ~is_adsorbate[second] | (is_adsorbate[first] & ~offsets.any(axis=1))

    bonds = defaultdict(list)
    columns = (column[is_bonded].tolist() for column in (first, second, offsets, lengths))
    for atom, neighbor, (offset_a, offset_b), length in zip(*columns, strict=True):
        bonds[atom].append(((neighbor, offset_a, offset_b), length))
    return bonds
