"""Finding POTCARs, in VASP's directory layout (Mo_sv/POTCAR) or pymatgen's (POTCAR.Mo_sv.gz)."""

import re
from pathlib import Path

from ase.calculators.vasp.setups import get_default_setups

from catsieve.core.errors import InputError
from catsieve.simulators.elements import LANTHANIDES
from catsieve.simulators.outputs.text import (
    find_plain_or_compressed,
    get_uncompressed_name,
    read_output_text,
    search_group,
    search_number,
)
from catsieve.simulators.outputs.vasp_tags import parse_potcar_element
from catsieve.simulators.pseudopotentials import Pseudopotential

RECOMMENDED_SUFFIXES = get_default_setups()["recommended"]  # VASP's recommendations, by element
RENAMED_POTCARS = {"W_pv": "W_sv", "At_d": "At"}  # their replacements in the .54 and .64 sets


def find_potcar(root: Path, symbol: str, chosen_name: str | None) -> Pseudopotential:
    """Read an element's POTCAR.

    Args:
        root: A POTCAR set, or a directory that contains one PBE set.
        symbol: The element.
        chosen_name: The user's choice, such as "Mo_sv" or "_sv"; None for VASP's recommendation.

    Raises:
        InputError: The file is missing, or is not exactly one POTCAR for `symbol`.
    """
    key = f"simulator.elements.{symbol}.pseudopotential"
    directory = _find_set_directory(root)
    name = chosen_name or RECOMMENDED_SUFFIXES.get(symbol, symbol)
    if name.startswith("_"):
        name = symbol + name
    if not chosen_name and name in RENAMED_POTCARS and name not in _list_potcar_names(directory):
        name = RENAMED_POTCARS[name]

    path = find_plain_or_compressed(directory / name / "POTCAR")
    path = path or find_plain_or_compressed(directory / f"POTCAR.{name}")
    if path is None:
        if (directory / name / "POTCAR.Z").exists():
            raise InputError(
                f"simulator.pseudopotentials: {directory / name}/POTCAR.Z is compressed: run `gzip -d` on it"
            )
        alternatives = [
            other for other in _list_potcar_names(directory) if re.split("[^A-Za-z]", other)[0] == symbol
        ]
        fix = (
            f"set it to {' or '.join(alternatives)}"
            if alternatives
            else "add it, or change simulator.pseudopotentials"
        )
        raise InputError(f"{key}: {directory} has no POTCAR {name}: {fix}")

    text = read_output_text(path)
    title = read_potcar_title(text)
    if not title or parse_potcar_element(title) != symbol or text.count("End of Dataset") != 1:
        raise InputError(
            f"{key}: {path} is not one complete POTCAR for {symbol}: replace it, or name another"
        )
    has_frozen_f = symbol in LANTHANIDES and title.split()[1] in (f"{symbol}_2", f"{symbol}_3")
    enmax = search_number(r"ENMAX *= *([\d.]+)", text) or 0.0
    return Pseudopotential(path, text, {"ENCUT": enmax}, has_frozen_f)


def read_potcar_title(text: str) -> str | None:
    """Return the first TITEL in the POTCAR `text`, such as "PAW_PBE Mo_sv 02Feb2006"."""
    return search_group(r"TITEL *= *(\S+ +\S.*\S)", text)


def _find_set_directory(root: Path) -> Path:
    """Return the PBE set within `root`, as with ASE's VASP_PP_PATH, or else `root` itself."""
    if (root / "potpaw_PBE").is_dir():
        return root / "potpaw_PBE"
    directories = [path for path in sorted(root.glob("*PBE*")) if path.is_dir()]
    if len(directories) > 1:
        names = " and ".join(directory.name for directory in directories)
        raise InputError(f"simulator.pseudopotentials: {root} has {names}: name one of those")
    return directories[0] if directories else root


def _list_potcar_names(directory: Path) -> list[str]:
    names = {get_uncompressed_name(path).removeprefix("POTCAR.") for path in directory.glob("POTCAR.*")}
    names |= {path.parent.name for path in directory.glob("*/POTCAR*")}
    return sorted(names)
