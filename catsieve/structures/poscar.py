"""Reading of POSCAR and CONTCAR files.

ASE does not validate their atom counts, and can infer the wrong elements for a VASP 4 file.
"""

import io
import re
from pathlib import Path

import ase.io
import numpy as np
from ase import Atoms
from ase.data import chemical_symbols
from ase.formula import Formula

from catsieve.core.errors import InputError
from catsieve.structures.decompression import DECOMPRESSORS, open_decompressed

_SYMBOLS = set(chemical_symbols[1:])
# Title words that would parse as formulas.
_NOT_FORMULAS = {"FCC", "BCC", "HCP", "SC", "CIF", "B1", "B2", "B3", "B4"}
_HEADER_BYTES = 16 << 20  # of a POTCAR or OUTCAR, searched for its species


def read_poscar(text: str, path: Path) -> Atoms:
    """Parse the `text` of the POSCAR at `path`. A title such as "MAGMOM = 2*1.7 -1.7" gives initial moments.

    Raises InputError if the atom count exceeds the file's length, or the elements are ambiguous.
    """
    counts = read_atom_counts(text, path)
    lines = text.split("\n", 7)
    is_vasp4 = lines[5].lstrip()[:1].isdigit()
    symbols = _find_vasp4_symbols(lines[0], counts, path) if is_vasp4 else lines[5].split()
    header = [*lines[:5], " ".join(map(str.capitalize, symbols)), " ".join(map(str, counts))]
    stream = io.StringIO("\n".join(header + lines[6 if is_vasp4 else 7 :]))
    (atoms,) = ase.io.iread(stream, format="vasp")
    match = re.search(r"MAGMOM\s*=([-+*.\d\seE]+)", lines[0])
    if match:
        runs = [word.rpartition("*") for word in match[1].split()]
        repeats = [int(repeat or 1) for repeat, _, _ in runs]
        if sum(repeats) != len(atoms):
            raise InputError(
                f"{path} has {len(atoms)} atoms, but MAGMOM in its title has {sum(repeats)} values;"
                " correct or remove it"
            )
        atoms.set_initial_magnetic_moments(np.repeat([float(value) for _, _, value in runs], repeats))
    return atoms


def read_atom_counts(text: str, path: Path) -> list[int]:
    """Return the count of each species of a POSCAR or XDATCAR. Raises InputError if `text` is too short."""
    lines = text.split("\n", 7)
    if len(lines) < 8:
        raise ValueError("its header is incomplete")
    count_line = lines[5 if lines[5].lstrip()[:1].isdigit() else 6]
    counts = [int(word) for word in re.split("[!#]", count_line)[0].split()]
    line_count = text.count("\n") + 1
    if sum(counts) > line_count:
        raise InputError(
            f"{path} declares {sum(counts):,} atoms but has only {line_count:,} lines;"
            " correct the counts, or give the complete file"
        )
    return counts


def _find_vasp4_symbols(title: str, counts: list[int], path: Path) -> list[str]:
    """Return the element symbols of a VASP 4 file, from a POTCAR or OUTCAR or from its `title`."""
    from_title = _parse_title(title, counts)
    from_run = _read_run_symbols(path.parent, len(counts))
    if from_title and from_run and sorted(from_title) != sorted(from_run):
        cause = f"its title gives {' '.join(from_title)}, but the POTCAR or OUTCAR has {' '.join(from_run)}"
    elif symbols := from_run or from_title:
        return symbols
    else:
        cause = f"its title {title.strip()[:60]!r} does not name its {len(counts)} species unambiguously"
    raise InputError(
        f"{path} has no line of element symbols, and {cause};"
        ' insert one, such as "Cu O", above the line of atom counts'
    )


def _parse_title(title: str, counts: list[int]) -> list[str] | None:
    """Return the symbols of a `title` that has only a list of them or one formula that matches `counts`."""
    words = re.findall(r"[A-Za-z0-9]+|[-/@+]", re.sub(r"\([-\d\s]*\)", " ", title))
    formulas = {index: formula for index, formula in enumerate(map(_parse_formula, words)) if formula}
    symbols = [symbol for formula in formulas.values() for symbol in formula]
    if len(counts) == len(set(symbols)) == 1:
        return symbols[:1]
    if len(symbols) != len(counts):
        return None
    if max(formulas) - min(formulas) >= len(formulas):  # other words separate the formulas
        return None
    if all(words[index] in _SYMBOLS for index in formulas):
        return symbols
    amounts = _divide_by_gcd([amount for formula in formulas.values() for amount in formula.values()])
    counts = _divide_by_gcd(counts)
    if amounts == counts:
        return symbols
    if sorted(amounts) == sorted(set(counts)):
        return [symbols[amounts.index(count)] for count in counts]
    return None


def _divide_by_gcd(values: list[int]) -> list[int]:
    return (np.array(values) // np.gcd.reduce(values)).tolist()


def _parse_formula(word: str) -> dict[str, int]:
    """Return the count of each element, which is empty if `word` is not a formula."""
    if word in _NOT_FORMULAS or not re.fullmatch(r"([A-Z][a-z]?([1-9]\d{0,5})?)+", word):
        return {}
    amounts = Formula(word).count()
    return amounts if _SYMBOLS.issuperset(amounts) else {}


def _read_run_symbols(directory: Path, species_count: int) -> list[str] | None:
    """Return the symbols of the first POTCAR or OUTCAR in `directory` that has `species_count` of them."""
    for name in (stem + suffix for stem in ("POTCAR", "OUTCAR") for suffix in ("", *DECOMPRESSORS)):
        if (directory / name).is_file():
            with open_decompressed(directory / name) as file:
                symbols = re.findall(rb"TITEL\s*=\s*\S+\s+([A-Z][a-z]?)", file.read(_HEADER_BYTES))
            if len(symbols) == species_count:
                return [symbol.decode() for symbol in symbols]
    return None
