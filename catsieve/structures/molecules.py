"""Construction of atoms and small molecules from a name or a SMILES.

A known name takes precedence over a SMILES: "CO" is carbon monoxide, not methanol.
"""

import json
from importlib.resources import files
from typing import NamedTuple

import numpy as np
from ase import Atoms
from ase.data import atomic_numbers, covalent_radii, ground_state_magnetic_moments

from catsieve.core.errors import InputError

MAX_HEAVY_ATOM_COUNT = 60  # embedding a conformer of a much larger molecule takes minutes
MAX_BOND_RATIO = 1.25  # a bond's length divided by the sum of covalent radii

# ASE's G2 set, read from its data file: importing `ase.collections` would double the time of a query.
_G2_MOLECULES = {
    row["key_value_pairs"]["name"]: row
    for key, row in json.loads(files("ase").joinpath("collections/g2.json").read_bytes()).items()
    if key.isdigit()
}
_G2_ALIASES = {
    "HO": "OH", "H2S": "SH2", "HS": "SH", "CHO": "HCO", "CH2O": "H2CO", "HCHO": "H2CO", "CH2OH": "H2COH",
    "CH2": "CH2_s3B1d", "OCH3": "CH3O", "C2H5OH": "CH3CH2OH", "C2H": "CCH", "water": "H2O",
    "ammonia": "NH3", "methane": "CH4", "methanol": "CH3OH", "ethanol": "CH3CH2OH", "benzene": "C6H6",
}  # fmt: skip
# Common intermediates that the G2 set lacks.
_SMILES_BY_NAME = {
    "OOH": "*OO", "HO2": "*OO", "COH": "*[C]O", "CHOH": "*[CH]O", "COOH": "*C(=O)O", "HCOO": "*OC=O",
    "OCHO": "*OC=O", "NNH": "*N=N", "N2H": "*N=N", "NOH": "*[N]O", "HNO": "*[NH]=O", "CCH3": "*[C]C",
}  # fmt: skip
_KNOWN_NAMES = {*atomic_numbers, *_G2_MOLECULES, *_G2_ALIASES, *_SMILES_BY_NAME} - {"X"}
_VALENCES = {"H": 1, "B": 3, "C": 4, "N": 3, "O": 2, "Si": 4, "P": 3, "S": 2}
_LONE_PAIR_ELEMENTS = (7, 8, 15, 16)


class Adsorbate(NamedTuple):
    """A molecule with one binding atom."""

    name: str  # the known name or the canonical SMILES
    atoms: Atoms
    anchor: int  # the index of the binding atom


class _ParsedMolecule(NamedTuple):
    name: str
    atoms: Atoms
    anchors: list[int]


def build_molecule(text: str) -> Atoms:
    """Return the gas molecule or atom with the name or SMILES `text`.

    It has no cell, and has initial magnetic moments if it has an open shell.

    Raises:
        InputError: If `text` is unknown, ambiguous, or not one neutral molecule within the size limit.
    """
    return _build_from_text(text).atoms


def build_adsorbate(text: str) -> Adsorbate:
    """Return the adsorbate with the name or SMILES `text`. A SMILES bonds its binding atom to `*`.

    Raises:
        InputError: As `build_molecule` does, and if `text` does not determine exactly one binding atom.
    """
    unmarked = text.strip().strip("*")
    if unmarked != text.strip() and unmarked in _KNOWN_NAMES:
        raise InputError(
            f'{text!r} is ambiguous, as a SMILES has implicit hydrogens; write "{unmarked}" for {unmarked} '
            'itself, or a SMILES that shows them on its binding atom, such as "*[OH]" or "*[CH2]O"'
        )
    name, atoms, anchors = _build_from_text(text)
    if len(anchors) != 1:
        raise InputError(f'{text!r} must mark one binding atom with *, as in "*OCC" for ethoxy')
    return Adsorbate(name, atoms, anchors[0])


def compute_adjacency_matrix(atoms: Atoms) -> np.ndarray:
    """Return a mask (atoms, atoms) of the bonded pairs in the unwrapped molecule `atoms`."""
    radii = covalent_radii[atoms.numbers]
    is_close = atoms.get_all_distances() < MAX_BOND_RATIO * (radii + radii[:, None])
    return is_close & ~np.eye(len(atoms), dtype=bool)


def _build_from_text(text: str) -> _ParsedMolecule:
    name = text.strip()
    if name not in _KNOWN_NAMES and name.islower():
        matches = sorted(known for known in _KNOWN_NAMES if known.lower() == name)
        if len(matches) > 1:
            raise InputError(f"{text!r} is ambiguous; write {' or '.join(matches)}")
        name = matches[0] if matches else name
    if name not in _KNOWN_NAMES:
        return _build_from_smiles(name)
    if name in _SMILES_BY_NAME:
        return _build_from_smiles(_SMILES_BY_NAME[name])._replace(name=name)
    if name in atomic_numbers:
        moment = ground_state_magnetic_moments[atomic_numbers[name]]
        return _ParsedMolecule(name, Atoms(name, magmoms=[moment]), [0])
    record = _G2_MOLECULES[_G2_ALIASES.get(name, name)]
    moments = record.get("initial_magmoms", np.zeros(len(record["numbers"])))
    atoms = Atoms(record["numbers"], record["positions"], magmoms=moments)
    return _ParsedMolecule(name, atoms, [_find_anchor(atoms)])


def _find_anchor(atoms: Atoms) -> int:
    """Return the index of the least saturated atom. Ties go to one with a lone pair, then the heaviest."""
    valences = np.array([_VALENCES.get(symbol, 1) for symbol in atoms.symbols])
    free_valences = valences - compute_adjacency_matrix(atoms).sum(axis=1)

    def get_priority(index: int) -> tuple[int, bool, float]:
        return free_valences[index], atoms.numbers[index] in _LONE_PAIR_ELEMENTS, atoms[index].mass

    return max(range(len(atoms)), key=get_priority)


def _build_from_smiles(smiles: str) -> _ParsedMolecule:
    from rdkit import Chem, rdBase  # slow to import, and most campaigns name their adsorbates
    from rdkit.Chem import rdDistGeom, rdForceFieldHelpers

    invalid_error = InputError(
        f"{smiles!r} is neither a known name nor the SMILES of one neutral molecule; write a name such as"
        ' "O", "OH" or "CO" (without *), or a SMILES such as "*OCC"'
    )
    with rdBase.BlockLogs():
        # Valences are checked after * is removed, so that * can also mark a saturated atom.
        marked = Chem.MolFromSmiles(smiles, sanitize=False)
        sanitization = Chem.SANITIZE_ALL ^ Chem.SANITIZE_PROPERTIES
        if marked is None or " " in smiles or Chem.SanitizeMol(marked, sanitization, catchErrors=True):
            raise invalid_error
        heavy_atom_count = marked.GetNumHeavyAtoms()
        if heavy_atom_count > MAX_HEAVY_ATOM_COUNT:
            raise InputError(
                f"{smiles[:20]}... has {heavy_atom_count} heavy atoms, above the limit of"
                f" {MAX_HEAVY_ATOM_COUNT}; give a smaller molecule"
            )
        name = Chem.MolToSmiles(marked)
        if name != smiles:  # equivalent SMILES get the same atom order and geometry
            marked = Chem.MolFromSmiles(name, sanitize=False)
            Chem.SanitizeMol(marked, sanitization)
        mol = Chem.RWMol(Chem.AddHs(marked))
        for atom in mol.GetAtoms():
            atom.SetNoImplicit(True)
            atom.SetBoolProp("binds", any(other.GetAtomicNum() == 0 for other in atom.GetNeighbors()))
        for index in reversed([atom.GetIdx() for atom in mol.GetAtoms() if atom.GetAtomicNum() == 0]):
            mol.RemoveAtom(index)
        if Chem.SanitizeMol(mol, catchErrors=True) or len(Chem.GetMolFrags(mol)) != 1:
            raise invalid_error
        if Chem.GetFormalCharge(mol) or rdDistGeom.EmbedMolecule(mol, randomSeed=1) < 0:
            raise invalid_error
        if rdForceFieldHelpers.UFFHasAllMoleculeParams(mol):
            rdForceFieldHelpers.UFFOptimizeMolecule(mol)
    atoms = Atoms(
        [atom.GetAtomicNum() for atom in mol.GetAtoms()],
        mol.GetConformer().GetPositions(),
        magmoms=[float(atom.GetNumRadicalElectrons()) for atom in mol.GetAtoms()],
    )
    if atoms.get_chemical_formula() in ("O2", "S2", "OS"):  # triplets, despite their Lewis structures
        atoms.set_initial_magnetic_moments([1.0, 1.0])
    anchors = [atom.GetIdx() for atom in mol.GetAtoms() if atom.GetBoolProp("binds")]
    return _ParsedMolecule(name, atoms, anchors)
