"""Finding UPF pseudopotentials, and reading their valence shells and recommended cutoffs.

UPF file names follow no convention, so the element is read from each file's header.
"""

import hashlib
import json
import math
import re
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any

from ase.data import atomic_numbers

from catsieve.core.errors import InputError
from catsieve.simulators.elements import LANTHANIDES
from catsieve.simulators.espresso.sssp import SSSP_CUTOFFS
from catsieve.simulators.outputs.text import parse_numbers, read_output_text, search_group, search_number
from catsieve.simulators.pseudopotentials import Pseudopotential

HEADER_BYTES = 40_000  # The generator's input precedes the header.
LANTHANIDE_CORE_ELECTRON_COUNT = 46  # with 4f, 5s and 5p in the valence


def find_upf(directory: Path, symbol: str, chosen_name: str | None) -> Pseudopotential:
    """Read an element's UPF file.

    Args:
        directory: The directory of UPF files.
        symbol: The element.
        chosen_name: The file name that the user chose; None if the element must have exactly one file.

    Raises:
        InputError: The file is missing or ambiguous, or its library's metadata is damaged.
    """
    path = _choose_file(directory, symbol, chosen_name)
    text = read_output_text(path)
    recommendations = [_read_header_cutoffs(text), *_find_library_cutoffs(path, symbol)]
    ecutwfc, ecutrho = map(max, zip(*recommendations, strict=True))
    shells = _read_shells(text)
    # Not every file labels its orbitals, so also require a valence that is too small to include 4f.
    has_frozen_f = (
        symbol in LANTHANIDES
        and "4f" not in (shells or ())
        and read_valence_electron_count(text) < atomic_numbers[symbol] - LANTHANIDE_CORE_ELECTRON_COUNT
    )
    return Pseudopotential(path, text, {"ecutwfc": ecutwfc, "ecutrho": ecutrho}, has_frozen_f, shells)


def read_valence_electron_count(text: str) -> float:
    """Return the number of valence electrons in the UPF `text`; 1 if it does not state it."""
    return (
        _read_attribute("z_valence", text) or search_number(r"(\S+) +Z valence", text[:HEADER_BYTES]) or 1.0
    )


def is_norm_conserving(text: str) -> bool:
    """Return whether the UPF `text` is a norm-conserving pseudopotential."""
    return bool(re.search(r"""pseudo_type *= *["'] *(NC|SL)|\n *NC +Norm""", text[:HEADER_BYTES]))


def _choose_file(directory: Path, symbol: str, chosen_name: str | None) -> Path:
    key = f"simulator.elements.{symbol}.pseudopotential"
    names = [path.name for path in sorted(directory.iterdir()) if _read_element(path) == symbol]
    if chosen_name and chosen_name not in names:
        fix = f"use {' or '.join(names)}" if names else "add it"
        raise InputError(f"{key}: {directory} has no file {chosen_name!r} for {symbol}: {fix}")
    if not names:
        raise InputError(
            f"simulator.pseudopotentials: {directory} has no UPF file for {symbol}: add one, or name another"
        )
    if len(names) > 1 and not chosen_name:
        raise InputError(f"{key} is needed, as {directory} has {' and '.join(names)}: name one")
    return directory / (chosen_name or names[0])


def _read_element(path: Path) -> str | None:
    if path.suffix.lower() != ".upf" or path.name.startswith(".") or not path.is_file():
        return None
    return _read_header_element(path, path.stat().st_mtime_ns)


@cache
def _read_header_element(path: Path, modification_time: int) -> str | None:
    """Return the element symbol in the header. `modification_time` only invalidates the cache."""
    header = re.split("<PP_HEADER", read_output_text(path, HEADER_BYTES), maxsplit=1)[-1]
    symbol = search_group(r"""\belement *= *["'] *(\w+)""", header) or search_group(r"(\w+) +Element", header)
    return symbol and symbol.capitalize()


def _read_attribute(name: str, text: str) -> float | None:
    return search_number(rf"""\b{name} *= *["']([^"']*)""", text[:HEADER_BYTES])


def _read_shells(text: str) -> frozenset[str] | None:
    """Return the labels of the atomic orbitals, by which pw.x finds the shell for U."""
    if version_1_table := search_group(r"Wavefunctions +nl +l +occ([^<]*)", text[:HEADER_BYTES]):
        return frozenset(re.findall(r"\d[spdf]", version_1_table.lower()))
    if _read_attribute("number_of_wfc", text) is None:
        return None
    labels = re.findall(r"""<PP_CHI[^>]*\blabel *= *["'] *(\w+)""", text)
    return frozenset(label.lower() for label in labels)


def _read_header_cutoffs(text: str) -> tuple[float, float]:
    """Return ecutwfc and ecutrho in Ry, each 0 if the file does not state it."""
    header = text[:HEADER_BYTES]
    version_1_cutoffs = parse_numbers(search_group(r"\n(.*)Suggested cutoff for wfc and rho", header) or "")

    def read_cutoff(index: int, attribute: str, quantity: str) -> float:
        from_comment = search_number(rf"Suggested minimum cutoff for {quantity}:(.*)", header)
        from_version_1 = version_1_cutoffs[index] if len(version_1_cutoffs) == 2 else None
        return _read_attribute(attribute, header) or from_version_1 or from_comment or 0.0

    return read_cutoff(0, "wfc_cutoff", "wavefunctions"), read_cutoff(1, "rho_cutoff", "charge density")


def _find_library_cutoffs(path: Path, symbol: str) -> list[tuple[float, float]]:
    """Return ecutwfc and ecutrho in Ry from the library's metadata files, or else from SSSP's table."""
    checksum = hashlib.md5(path.read_bytes(), usedforsecurity=False).hexdigest()
    if metadata_cutoffs := list(_read_metadata_cutoffs(path, symbol, checksum)):
        return metadata_cutoffs
    for name, (checksum_prefix, efficiency, precision) in SSSP_CUTOFFS.items():
        if name.lower() == path.name.lower() or checksum.startswith(checksum_prefix):
            preferred = precision if _is_precision_library(path.parent) else efficiency
            cutoffs = preferred or efficiency or precision
            return [cutoffs] if cutoffs else []
    return []


def _read_metadata_cutoffs(path: Path, symbol: str, checksum: str) -> Iterator[tuple[float, float]]:
    """Read SSSP's JSON and PseudoDojo's djson, in the file's directory or named after it."""
    directory = path.parent
    metadata_paths = [*directory.glob("*json"), directory.parent / f"{directory.name}.json"]
    for metadata_path in filter(Path.is_file, metadata_paths):
        content = metadata_path.read_bytes()
        try:
            entry = _find_metadata_entry(json.loads(content), path, symbol, checksum)
            if entry is not None:
                yield _parse_metadata_entry(entry)
        except (ValueError, LookupError, TypeError) as error:
            if path.stem.encode() in content:  # Otherwise it is an unrelated file.
                raise InputError(
                    f"simulator.pseudopotentials: {metadata_path} has no readable cutoffs for {path.name} "
                    f"({error}): correct the file, or remove it"
                ) from error


def _find_metadata_entry(table: Any, path: Path, symbol: str, checksum: str) -> dict[str, Any] | None:
    entries = table.get("pseudos_metadata", table) if isinstance(table, dict) else {}
    entry = entries.get(symbol) if isinstance(entries, dict) else None
    if not isinstance(entry, dict) or entry.keys().isdisjoint({"hints", "dual", "cutoff_wfc"}):
        return None
    name = entry.get("filename") or entry.get("basename") or path.name
    return entry if Path(name).stem.lower() == path.stem.lower() or entry.get("md5") == checksum else None


def _parse_metadata_entry(entry: dict[str, Any]) -> tuple[float, float]:
    if "hints" in entry:
        ecutwfc = 2 * float(entry["hints"]["normal"]["ecut"])  # from Ha
        ecutrho = 4 * ecutwfc
    elif "dual" in entry:  # SSSP 1.0 and 1.1
        ecutwfc = float(entry["cutoff"])
        ecutrho = ecutwfc * float(entry["dual"])
    else:
        ecutwfc = float(entry["cutoff_wfc"])
        ecutrho = float(entry["cutoff_rho"])
    if not math.isfinite(ecutwfc + ecutrho):
        raise ValueError(f"{ecutwfc=}, {ecutrho=}")
    return ecutwfc, ecutrho


def _is_precision_library(directory: Path) -> bool:
    """Return whether `directory` is SSSP precision, judged by the files that only one SSSP library has."""
    rows = [SSSP_CUTOFFS[path.name] for path in directory.iterdir() if path.name in SSSP_CUTOFFS]
    precision_surplus = sum(bool(precision) - bool(efficiency) for _, efficiency, precision in rows)
    return precision_surplus > 0 or "precision" in directory.name.lower()
