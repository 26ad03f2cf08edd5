"""Validation of the molecules that a user gives as SMILES, in a list or a .smi file."""

import csv
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from ase.data import chemical_symbols
from rdkit import Chem, rdBase

from catsieve.core.errors import InputError
from catsieve.structures.decompression import read_text
from catsieve.structures.molecules import build_molecule
from catsieve.structures.reaction_network import MAX_SPECIES_COUNT
from catsieve.structures.smiles import VALENCES, canonicalize_smiles, identify_species

MAX_HEAVY_ATOM_COUNT = 30
MAX_SMILES_LENGTH = 1000
MAX_FILE_BYTES = 2**20
_BLANK_LINE = re.compile(r'[\s,;"]*(#|$)')  # or a comment line; within a line, # is a triple bond


def validate_smiles(text: str) -> str:
    """Return the canonical form of the SMILES `text`.

    Raises:
        InputError: If `text` is not one neutral molecule or radical that a search supports.
    """
    smiles = text.strip()
    if len(smiles) > MAX_SMILES_LENGTH:
        raise InputError(
            f"{smiles[:20]!r}... has length {len(smiles):,}, above the limit of {MAX_SMILES_LENGTH:,}; give"
            f" at most {MAX_HEAVY_ATOM_COUNT} heavy atoms"
        )
    with rdBase.BlockLogs():
        # RDKit silently ignores everything after a space or a non-ASCII character.
        mol = Chem.MolFromSmiles(smiles) if smiles.isascii() and len(smiles.split()) == 1 else None
    if mol is None:
        raise InputError(f"{smiles!r} is not a valid SMILES; {_suggest_correction(smiles)}")
    problem = next(_find_problems(mol), None)
    if problem:
        raise InputError(f"{smiles!r} {problem}")
    return canonicalize_smiles(smiles)


def read_smiles_file(path: Path) -> list[str]:
    """Return the canonical SMILES of each line of the file at `path`.

    The SMILES is a line's first field or, under a header, the column whose name ends in "smiles".

    Raises:
        InputError: If the file is missing, empty or too large, or has an invalid SMILES.
    """
    if not path.is_file():
        raise InputError(f'{path} is not a file; check the path, or give SMILES as a list, such as ["CCO"]')
    if path.stat().st_size > MAX_FILE_BYTES:
        raise InputError(f"{path} is over 1 MB; give at most {MAX_SPECIES_COUNT:,} molecules")
    numbered_lines = enumerate(read_text(path).split("\n"), start=1)
    lines = [(line_number, line) for line_number, line in numbered_lines if not _BLANK_LINE.match(line)]
    if len(lines) > MAX_SPECIES_COUNT + 1:
        raise InputError(f"{path} has {len(lines):,} lines; give at most {MAX_SPECIES_COUNT:,} molecules")

    header = _parse_header(lines[0][1]) if lines else None
    column_index, delimiter = header or (0, "")
    species = []
    for line_number, line in lines[1:] if header else lines:
        smiles, next_field = [*_split_fields(line, delimiter)[column_index:], "", ""][:2]
        try:
            if next_field.startswith("|"):  # it can specify radicals, so it cannot be ignored like a name
                raise InputError(
                    f"{next_field!r} is a CXSMILES extension; remove it, and write radicals as [CH3]"
                )
            species.append(validate_smiles(smiles))
        except InputError as error:
            raise InputError(f"{path}, line {line_number}: {error}") from None
    if not species:
        raise InputError(f"{path} holds no molecule; write one SMILES on each line")
    return species


def _parse_header(line: str) -> tuple[int, str] | None:
    """Return the index of the SMILES column and the delimiter, or None if `line` is not a header."""
    delimiter = next((character for character in "\t,;" if character in line), "")
    is_smiles_column = [field.lower().endswith("smiles") for field in _split_fields(line, delimiter)]
    return (is_smiles_column.index(True), delimiter) if any(is_smiles_column) else None


def _split_fields(line: str, delimiter: str) -> list[str]:
    fields = next(csv.reader([line], delimiter=delimiter)) if delimiter else re.findall(r"[^\s,;]+", line)
    return [field.strip().strip("\"'") for field in fields]


def _find_problems(mol: Chem.Mol) -> Iterator[str]:
    """Yield the reasons why a search does not support `mol`, each as the predicate of an error message."""
    atoms = list(mol.GetAtoms())
    if len(Chem.GetMolFrags(mol)) > 1:
        yield "is a salt or a mixture; give each neutral molecule on its own"
    for atom in atoms:
        if not atom.GetAtomicNum():
            yield "has a *; the search finds the binding atoms: write the bare radical, as [O]CC for ethoxy"
        elif atom.GetAtomicNum() not in VALENCES:
            allowed = ", ".join(chemical_symbols[number] for number in VALENCES)
            yield f"holds {atom.GetSymbol()}; leave the surface out, and use only {allowed}"
    if Chem.GetFormalCharge(mol):
        yield "is an ion, but slabs are neutral; write the radical, as [O]C=O for formate"
    charged_atoms = [atom for atom in atoms if atom.GetFormalCharge()]
    if any(atom.GetTotalDegree() > VALENCES[atom.GetAtomicNum()] for atom in charged_atoms):
        yield "is a zwitterion; write its neutral form, as NCC(=O)O for glycine"
    if mol.GetNumHeavyAtoms() > MAX_HEAVY_ATOM_COUNT:
        yield f"is above the limit of {MAX_HEAVY_ATOM_COUNT} heavy atoms; give a smaller molecule"
    # One stereocenter is accepted, because it only distinguishes enantiomers.
    stereocenter_count = sum(atom.GetChiralTag() != Chem.ChiralType.CHI_UNSPECIFIED for atom in atoms)
    has_stereo_bond = any(bond.GetStereo() != Chem.BondStereo.STEREONONE for bond in mol.GetBonds())
    if stereocenter_count > 1 or has_stereo_bond:
        achiral = Chem.MolToSmiles(mol, isomericSmiles=False)
        yield f"names one stereoisomer, but a search may end in any of them; to accept that, write {achiral}"


def _suggest_correction(text: str) -> str:
    with suppress(InputError):
        atoms = build_molecule(text)
        return f"for {atoms.get_chemical_formula()}, write {identify_species(atoms)}"
    return "check its brackets, ring numbers and valences, and write one such as OCC(O)CO for glycerol"
