"""Conversion between SMILES, molecular graphs and geometries, for species and their adsorbed forms.

A species is identified by its elements and connectivity. Adsorption changes bond orders, so every bond is
written as single, without charges or stereochemistry. Formaldehyde is `[CH2][O]`, and on rhodium
`[Rh]CO[Rh]`. A surface atom is a metal, or any atom with a map number, such as an oxide's `[O:1]`.
"""

import re
from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from ase import Atoms
from ase.data import atomic_numbers, chemical_symbols, covalent_radii
from rdkit import Chem, rdBase

from catsieve.core.errors import InputError
from catsieve.structures.molecules import compute_adjacency_matrix
from catsieve.structures.neighbors import find_nearest_atoms
from catsieve.structures.slabs import unwrap_molecule

VALENCES = {1: 1, 5: 3, 6: 4, 7: 3, 8: 2, 9: 1, 14: 4, 15: 3, 16: 2, 17: 1, 35: 1, 53: 1}  # by atomic number
MAX_SURFACE_BOND_RATIO = 1.2  # times the sum of covalent radii
MIN_SURFACE_BOND_MARGIN_ANGSTROM = 0.5  # above that sum, so that H in a hollow of Al counts as bound
MAX_H2_BOND_ANGSTROM = 0.95  # a metal stretches H2 beyond its covalent radii without dissociating it
MAX_BINDING_MODE_COUNT = 2000
_LENIENT_SANITIZATION = (
    Chem.SANITIZE_ALL
    ^ Chem.SANITIZE_PROPERTIES
    ^ Chem.SANITIZE_CLEANUP
    ^ Chem.SANITIZE_CLEANUP_ORGANOMETALLICS
)

BondPairs = Iterable[Sequence[int]]  # the two atom indices of each bond


class AdsorbateIdentity(NamedTuple):
    """The canonical SMILES of an adsorbate."""

    species: str  # without surface atoms
    smiles: str  # with the surface atoms that it is bonded to


def parse_smiles(smiles: str) -> Chem.Mol:
    """Return the RDKit molecule of `smiles`, with explicit hydrogens.

    Valences are not checked, because a relaxation can leave an atom overcoordinated.

    Raises:
        InputError: If `smiles` cannot be parsed.
    """
    with rdBase.BlockLogs():
        mol = Chem.MolFromSmiles(smiles, sanitize=False)
        is_empty = mol is None or not mol.GetNumAtoms()
        if is_empty or Chem.SanitizeMol(mol, _LENIENT_SANITIZATION, catchErrors=True):
            raise InputError(f'{smiles!r} is not a SMILES; write one such as "OCC(O)CO" for glycerol')
    return Chem.AddHs(mol)


def extract_graph(mol: Chem.Mol) -> tuple[list[int], list[tuple[int, int]]]:
    """Return the atomic numbers of `mol`, and the atom indices of each of its bonds."""
    bonds = [(bond.GetBeginAtomIdx(), bond.GetEndAtomIdx()) for bond in mol.GetBonds()]
    return [atom.GetAtomicNum() for atom in mol.GetAtoms()], bonds


def count_free_valences(numbers: Sequence[int], bonds: BondPairs) -> list[int]:
    """Return each atom's valence minus its number of `bonds`, or 0, for the atomic `numbers`."""
    bonded_atoms = [index for bond in bonds for index in bond]
    return [
        max(VALENCES.get(number, 0) - bonded_atoms.count(index), 0) for index, number in enumerate(numbers)
    ]


def format_graph_smiles(numbers: Sequence[int], bonds: BondPairs, surface_numbers: Sequence[int] = ()) -> str:
    """Return the canonical SMILES of a graph with explicit hydrogens.

    Args:
        numbers: The molecule's atomic numbers.
        bonds: Pairs of indices into `numbers` followed by `surface_numbers`.
        surface_numbers: The atomic numbers of the surface atoms.
    """
    mol = Chem.RWMol()
    for number in numbers:
        mol.GetAtomWithIdx(mol.AddAtom(Chem.Atom(number))).SetNoImplicit(True)
    # Surface atoms are encoded as isotopes of radon, because RDKit brackets every neighbor of a metal.
    for number in surface_numbers:
        mol.AddAtom(Chem.AtomFromSmiles(f"[{number}Rn]"))
    for first, second in bonds:
        mol.AddBond(first, second, Chem.BondType.SINGLE)
    return format_mol_smiles(mol)


def format_mol_smiles(mol: Chem.Mol) -> str:
    """Return the canonical SMILES of `mol`, which has single bonds and explicit hydrogens."""
    mol.UpdatePropertyCache(strict=False)
    with rdBase.BlockLogs():
        heavy_atom_mol = Chem.RemoveHs(mol, sanitize=False)
    heavy_atom_mol.UpdatePropertyCache(strict=False)
    Chem.AssignRadicals(heavy_atom_mol)  # otherwise [C][O] would be written as methanol
    return re.sub(r"\[(\d+)Rn(H?)\]", _format_surface_atom, Chem.MolToSmiles(heavy_atom_mol))


@lru_cache(maxsize=4096)
def canonicalize_smiles(smiles: str) -> str:
    """Return the canonical form of `smiles`. "CO" is methanol here, and carbon monoxide is "[C][O]"."""
    return format_graph_smiles(*extract_graph(parse_smiles(smiles)))


def build_molecule_graph(smiles: str) -> Chem.Mol:
    """Return the molecule of `smiles` in canonical atom order, with single bonds and hydrogens last."""
    mol = parse_smiles(canonicalize_smiles(smiles))
    for index in range(mol.GetNumAtoms()):
        mol.GetAtomWithIdx(index).SetNoImplicit(True)
    return mol


def strip_surface_atoms(adsorbed_smiles: str) -> str:
    """Return the canonical SMILES of the species in `adsorbed_smiles`."""
    mol = Chem.RWMol(parse_smiles(adsorbed_smiles))
    for index in reversed([atom.GetIdx() for atom in mol.GetAtoms() if is_surface_atom(atom)]):
        mol.RemoveAtom(index)
    return format_graph_smiles(*extract_graph(mol))


@lru_cache(maxsize=4096)
def get_smiles_formula(smiles: str) -> str:
    """Return the Hill formula of `smiles`."""
    return Atoms(extract_graph(parse_smiles(smiles))[0]).get_chemical_formula()


def count_smiles_atoms(smiles: str) -> int:
    """Return the number of atoms in `smiles`, hydrogens included."""
    return parse_smiles(smiles).GetNumAtoms()


def is_surface_atom(atom: Chem.Atom) -> bool:
    """Return whether `atom` is a metal or has a map number."""
    return atom.GetAtomicNum() not in VALENCES or atom.GetAtomMapNum() > 0


def enumerate_binding_modes(smiles: str, metal: str) -> list[str]:
    """Return the SMILES of each way to bond free valences of `smiles` to atoms of the element `metal`.

    The unbound species comes first, then the modes by increasing metal count, up to MAX_BINDING_MODE_COUNT.
    Each metal atom has one bond, whereas `identify_adsorbate` can also find shared metal atoms.
    """
    numbers, bonds = extract_graph(build_molecule_graph(smiles))
    free_valences = count_free_valences(numbers, bonds)
    modes = dict.fromkeys([format_graph_smiles(numbers, bonds)])
    queue: list[tuple[int, ...]] = [()]  # for each mode, the atom that each metal atom is bonded to
    for bound_atoms in queue:
        for atom in range(len(numbers)):
            if bound_atoms.count(atom) < free_valences[atom] and len(modes) < MAX_BINDING_MODE_COUNT:
                extended = (*bound_atoms, atom)
                surface_bonds = [(index, len(numbers) + offset) for offset, index in enumerate(extended)]
                surface_numbers = [atomic_numbers[metal]] * len(extended)
                mode = format_graph_smiles(numbers, bonds + surface_bonds, surface_numbers)
                if mode not in modes:
                    modes[mode] = None
                    queue.append(extended)
    return list(modes)


def identify_adsorbate(atoms: Atoms, adsorbate_size: int) -> AdsorbateIdentity | None:
    """Identify an adsorbate and its bonds to the surface from the geometry.

    An atom gets at most as many surface bonds as it has free valences, the shortest first. So OH is `O[Rh]`
    on any site, and a molecule that binds through a lone pair has no surface atom in its SMILES.

    Args:
        atoms: An upright slab, followed by the adsorbate.
        adsorbate_size: The adsorbate's number of atoms.

    Returns:
        The identity, or None if the adsorbate is dissociated.
    """
    slab = atoms[:-adsorbate_size]
    numbers = atoms.numbers[-adsorbate_size:].tolist()
    positions = unwrap_molecule(atoms.positions[-adsorbate_size:], atoms.cell.array)
    bonds = _find_bonds(Atoms(numbers, positions))
    species = format_graph_smiles(numbers, bonds)
    if "." in species:
        return None

    indices, images, distances = find_nearest_atoms(slab, positions[:, None], 8)
    radius_sums = covalent_radii[slab.numbers[indices]] + covalent_radii[numbers][:, None]
    cutoffs = np.maximum(MAX_SURFACE_BOND_RATIO * radius_sums, radius_sums + MIN_SURFACE_BOND_MARGIN_ANGSTROM)
    relative_distances = distances / cutoffs
    cell_indices = np.rint((images - slab.positions[indices])[..., :2] @ np.linalg.inv(atoms.cell[:2, :2]))
    # Graph nodes by (slab atom, *cell index): two images of one slab atom are two nodes.
    surface_nodes: dict[tuple[int, ...], int] = {}
    for atom, free_valence in enumerate(count_free_valences(numbers, bonds)):
        for neighbor in np.argsort(relative_distances[atom])[:free_valence]:
            if relative_distances[atom, neighbor] < 1:
                key = (int(indices[atom, neighbor]), *map(int, cell_indices[atom, neighbor]))
                node = surface_nodes.setdefault(key, adsorbate_size + len(surface_nodes))
                bonds.append((atom, node))
    surface_numbers = [int(slab.numbers[key[0]]) for key in surface_nodes]
    return AdsorbateIdentity(species, format_graph_smiles(numbers, bonds, surface_numbers))


def identify_species(molecule: Atoms) -> str:
    """Return the canonical SMILES of the unwrapped geometry `molecule`. Fragments are joined by dots."""
    return format_graph_smiles(molecule.numbers.tolist(), _find_bonds(molecule))


def _find_bonds(molecule: Atoms) -> list[tuple[int, int]]:
    distances = molecule.get_all_distances()
    is_hydrogen = molecule.numbers == 1
    is_h2 = np.outer(is_hydrogen, is_hydrogen) & (distances < MAX_H2_BOND_ANGSTROM)
    is_bonded = compute_adjacency_matrix(molecule) | is_h2
    np.fill_diagonal(distances, np.inf)
    # A hydrogen atom is bonded only to its nearest neighbor.
    is_allowed = ~is_hydrogen[:, None] | (distances == distances.min(axis=1, keepdims=True))
    pairs = np.argwhere(np.triu(is_bonded & is_allowed & is_allowed.T, 1))
    return [(int(first), int(second)) for first, second in pairs]


def _format_surface_atom(match: re.Match[str]) -> str:
    """Return the SMILES of the surface atom that the radon isotope in `match` encodes."""
    number = int(match[1])
    hydrogen = "[H]" if match[2] else ""
    map_number = ":1" if number in VALENCES else ""
    return f"{hydrogen}[{chemical_symbols[number]}{map_number}]"
