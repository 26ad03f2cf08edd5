"""Reading of CIF and magnetic CIF files, with validated elements, space group setting and composition."""

import io
import re
import warnings
from collections import Counter
from collections.abc import Iterator
from fractions import Fraction
from pathlib import Path
from typing import Any

import numpy as np
from ase import Atoms
from ase.data import chemical_symbols
from ase.io.cif import CIFBlock, parse_cif

from catsieve.core.errors import InputError

CifTags = dict[str, Any]

_OPERATION_TAGS = ("_space_group_symop_operation_xyz", "_symmetry_equiv_pos_as_xyz")
_MAGNETIC_OPERATION_TAGS = ("_space_group_symop_magn_operation_xyz",)
_MAGNETIC_CENTERING_TAGS = ("_space_group_symop_magn_centering_xyz",)
_SYMBOL_TAGS = ("_space_group_name_h-m_alt", "_symmetry_space_group_name_h-m")
_HALL_TAGS = ("_space_group_name_hall", "_symmetry_space_group_name_hall")
_NUMBER_TAGS = ("_space_group_it_number", "_symmetry_int_tables_number")
_SETTING_TAGS = ("_symmetry_space_group_setting", "_space_group_it_coordinate_system_code")
# Without a formula, labels such as NO1, NH2 and PO4 are not nobelium, nihonium and polonium.
_COMMON_SYMBOLS = {*chemical_symbols[1:97], "D"} - {"Po"}
_HALL_NUMBERS = range(1, 531)
COMPOSITION_TOLERANCE = 0.02  # in atomic fraction


def read_cif(content: bytes, path: Path) -> Iterator[Atoms]:
    """Yield the structure of each data block of a CIF, with any moments as vectors in μB.

    Args:
        content: The file's bytes.
        path: Identifies the file in error messages.

    Raises:
        InputError: For an ambiguous label, an unknown space group, or sites that contradict the formula.
    """
    for block in parse_cif(io.BytesIO(content)):
        tags = {name.replace(".", "_"): value for name, value in block.items()}
        labels = _get_column(tags, "_atom_site_type_symbol", "_atom_site_label")
        if not labels or {"?", "."} & set(labels):
            continue
        formula = _parse_formula(tags.get("_chemical_formula_sum", ""))
        has_mixed_case = any(re.match("[A-Z][a-z]", str(label)) for label in labels)
        symbols = [_parse_label(str(label), formula, has_mixed_case, path) for label in labels]
        operations = _get_operations(tags, path)

        # Pass it as P1 with explicit operations, because ASE supports few settings and adds operations.
        site_tags = {name: tags[name] for name in tags if name.startswith(("_cell_", "_atom_site_"))}
        site_tags = {name: _get_column(tags, name) if "site" in name else tags[name] for name in site_tags}
        site_tags |= {"_atom_site_type_symbol": symbols, _NUMBER_TAGS[0]: 1}
        site_tags[_OPERATION_TAGS[0]] = [_format_operation(operation) for operation in operations]
        explicit = CIFBlock(block.name, site_tags)
        if not explicit.has_structure():
            continue
        atoms = explicit.get_atoms()
        if "_atom_site_moment_label" in tags:
            _set_moments(atoms, explicit.get_unsymmetrized_structure(), tags, operations)
        occupancies = _get_column(tags, "_atom_site_occupancy")
        if all(isinstance(occupancy, str) or occupancy >= 0.99 for occupancy in occupancies):
            _check_composition(atoms, formula, tags, path)
        yield atoms


def _get_column(tags: CifTags, *names: str) -> list[Any]:
    """Return the values of the first of `names` that is present. One row may be written without a loop."""
    value: object = next((tags[name] for name in names if tags.get(name, "?") not in ("?", ".", [])), [])
    return value if isinstance(value, list) else [value]


def _parse_formula(text: object) -> Counter[str]:
    """Return the amount of each element, which is empty if `text` is not a plain sum formula."""
    amounts: dict[str, Any] = Counter()
    for word in re.sub(r"(?<=[a-z\d])(?=[A-Z])", " ", str(text)).split():
        match = re.fullmatch(r"([A-Za-z]{1,2})(\d*\.?\d+)?", word)
        symbol = match[1].capitalize() if match else ""
        if not match or symbol not in (*chemical_symbols[1:], "D"):
            return Counter()
        if match[1].isupper() and len(symbol) == 2 and word == str(text).strip():
            return Counter()  # CO may be one element or two
        amounts["H" if symbol == "D" else symbol] += float(match[2] or 1)
    return +Counter(amounts)


def _parse_label(label: str, formula: Counter[str], has_mixed_case: bool, path: Path) -> str:
    """Return the element of a label or type symbol such as Cu1, CU1, cu, Cu2+, OH1 or Wat."""
    letters = "".join(re.findall("[A-Za-z]+", label)[:1])
    if letters.lower() == "wat":  # water's oxygen, in mineralogical files
        return "O"
    interpretations = list(dict.fromkeys([letters[:2].capitalize(), letters[:1].upper()]))
    is_proper_symbol = letters[:2] in _COMMON_SYMBOLS
    in_formula = [symbol for symbol in interpretations if symbol in formula]
    if in_formula:
        if is_proper_symbol:
            return letters[:2]
        return in_formula[-1 if has_mixed_case else 0]
    interpretations = [symbol for symbol in interpretations if symbol in _COMMON_SYMBOLS]
    if letters[:2] == "HO":  # holmium, or a hydroxyl's hydrogen
        interpretations = ["H"] if has_mixed_case else []
    if not interpretations:
        raise InputError(
            f"{path} has the site {label!r}, whose element is unknown or ambiguous;"
            " write its symbol, such as Cu, in _atom_site_type_symbol"
        )
    return interpretations[0]


def _get_operations(tags: CifTags, path: Path) -> np.ndarray:
    """Return (operations, 3, 5): each rotation, then its translation, then -1 for time reversal or 1."""
    texts = _get_column(tags, *_MAGNETIC_OPERATION_TAGS, *_OPERATION_TAGS)
    if texts:
        operations = np.array([_parse_operation(text) for text in texts])
        centerings = map(_parse_operation, _get_column(tags, *_MAGNETIC_CENTERING_TAGS) or ["x,y,z"])
        centered = []
        for centering in centerings:
            centered.append(operations.copy())
            centered[-1][..., 3] += centering[:, 3]
            centered[-1][..., 4] *= centering[:, 4]
        return np.concatenate(centered)

    import spglib  # slow to import, and most files list their operations

    # spglib emits a DeprecationWarning about its error handling.
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        settings = [spglib.get_spacegroup_type(number) for number in _HALL_NUMBERS]
        group: Any = spglib.get_symmetry_from_database(_find_hall_number(tags, settings, path))
    translations = group["translations"][..., None]
    return np.concatenate([group["rotations"], translations, np.ones_like(translations)], axis=-1)


def _find_hall_number(tags: CifTags, settings: list[Any], path: Path) -> int:
    """Select one of spglib's `settings` by Hall symbol, Hermann-Mauguin symbol or number, in that order."""

    def get_text(names: tuple[str, ...]) -> str:
        return "".join(map(str, _get_column(tags, *names))).strip()

    def normalize_symbol(symbol: str) -> str:
        # A cubic symbol is also written without its bar, as Fm3m.
        return re.sub(r"(?<=[a-z][mnad])-3", "3", re.sub(r"[\s_()]", "", symbol).lower())

    hall_symbol = get_text(_HALL_TAGS).lower().split()
    matches = [setting for setting in settings if setting.hall_symbol.lower().split() == hall_symbol]
    if matches:
        return matches[0].hall_number
    name = get_text(_SYMBOL_TAGS)
    symbol, choice = re.split(r"\s*:\s*|\s+(?=[SZHR]$)|$", name, maxsplit=1)
    choice = {"S": "1", "Z": "2"}.get(choice, choice) or get_text(_SETTING_TAGS)
    number = int(get_text(_NUMBER_TAGS) or 0)
    if not (symbol or number):
        return 1

    def has_symbol(setting: Any) -> bool:
        spellings = [setting.international_full, *setting.international.split("=")[-1:]]
        if 3 <= setting.number <= 15:  # the short monoclinic symbol omits the 1s
            spellings.append(re.sub(r" 1\b", "", setting.international_full))
        else:
            spellings.append(setting.international_short)
        # Older files write a or b for the double glide plane e, as in Cmca for Cmce.
        patterns = (re.escape(normalize_symbol(spelling)).replace("e", "[abce]") for spelling in spellings)
        return any(re.fullmatch(pattern, normalize_symbol(symbol)) for pattern in patterns)

    matches = [setting for setting in settings if has_symbol(setting)]
    matches = matches or [setting for setting in settings if setting.number == number]
    if not matches:
        raise InputError(
            f"{path} has the unknown space group {name or number!r}; list its operations in"
            f" {_OPERATION_TAGS[0]}, or save the crystal in P1"
        )
    if matches[0].choice == "H":
        choice = "H" if abs(float(tags["_cell_angle_gamma"]) - 120) < 0.01 else "R"
    elif 3 <= matches[0].number <= 15 and abs(float(tags["_cell_angle_beta"]) - 90) < 0.01:
        axis = "c" if abs(float(tags["_cell_angle_gamma"]) - 90) > 0.01 else "b"
        matches = [setting for setting in matches if axis in setting.choice] or matches
    return next((setting for setting in matches if setting.choice == choice), matches[0]).hall_number


def _parse_operation(text: str) -> np.ndarray:
    """Parse `text`, such as "-x+1/2,y,z,-1", into an array (3, 5) in the layout of `_get_operations`."""
    components = re.sub(r"[\s'\"*]", "", text.lower()).split(",")
    operation = np.zeros((3, 5))
    operation[:, 4] = int(components[3]) if len(components) > 3 else 1
    for row, component in zip(operation, components[:3], strict=True):
        for term in re.findall(r"[+-]?[^+-]+", component):
            coefficient = term.rstrip("xyz")
            column = "xyz".index(term[-1]) if coefficient != term else 3
            row[column] += float(Fraction(coefficient + "1" * (coefficient in ("", "+", "-"))))
    return operation


def _format_operation(operation: np.ndarray) -> str:
    """Return the spatial part of `operation` (3, 5) in CIF notation."""

    def format_row(row: np.ndarray) -> str:
        terms = [
            f"{'+' if value > 0 else '-'}{axis}" for value, axis in zip(row, "xyz", strict=False) if value
        ]
        shift = Fraction(row[3] % 1).limit_denominator(1000)
        return "".join(terms) + (f"+{shift.numerator}/{shift.denominator}" if shift else "")

    return ",".join(map(format_row, operation))


def _set_moments(atoms: Atoms, sites: Atoms, tags: CifTags, operations: np.ndarray) -> None:
    """Set the moments of `atoms` from those of `sites`, which are axial vectors along unit crystal axes."""
    components = [_get_column(tags, f"_atom_site_moment_crystalaxis_{axis}") for axis in "xyz"]
    labels = _get_column(tags, "_atom_site_label")
    rotations = operations[..., :3]
    parities = np.linalg.det(rotations) * operations[:, 0, 4]
    scaled = atoms.get_scaled_positions()
    moments = np.zeros((len(atoms), 3))
    for label, *vector in zip(_get_column(tags, "_atom_site_moment_label"), *components, strict=True):
        images = rotations @ sites.get_scaled_positions()[labels.index(label)] + operations[..., 3]
        offsets = images[:, None] - scaled
        indices = abs(offsets - offsets.round()).sum(axis=-1).argmin(axis=1)
        rotated = rotations @ (np.array(vector, float) / atoms.cell.lengths())
        moments[indices] = parities[:, None] * rotated @ atoms.cell.array
    atoms.set_initial_magnetic_moments(moments)


def _check_composition(atoms: Atoms, formula: Counter[str], tags: CifTags, path: Path) -> None:
    """Raise InputError if `atoms` lacks an element of `formula`, or has a different ratio."""
    counts = Counter(atoms.get_chemical_symbols())
    fractions = {symbol: amount / formula.total() for symbol, amount in formula.items()}
    missing = [symbol for symbol in formula if symbol not in counts and formula[symbol] >= 0.1]
    # If `atoms` has an additional element, the file was edited after its formula was written.
    has_other_ratio = counts.keys() <= formula.keys() and any(
        abs(counts[symbol] / len(atoms) - fraction) > COMPOSITION_TOLERANCE
        for symbol, fraction in fractions.items()
    )
    if missing or has_other_ratio:
        absent = f", with no {' or '.join(missing)}" if missing else ""
        raise InputError(
            f"{path} states _chemical_formula_sum {tags['_chemical_formula_sum']!r}, but its sites give"
            f" {atoms.get_chemical_formula()}{absent}; give a file with every atom and the operations of its"
            " setting, or correct the formula"
        )
