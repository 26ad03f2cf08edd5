"""The physical settings that the input files of VASP and pw.x request."""

import hashlib
import re
from collections.abc import Mapping
from pathlib import Path

import numpy as np
from ase.units import Bohr, Ry

from catsieve.simulators.outputs.espresso_geometry import parse_species_element
from catsieve.simulators.outputs.espresso_settings import (
    HSE_SCREENING,
    SMEARINGS,
    make_hubbard_settings,
    normalize_functional,
)
from catsieve.simulators.outputs.kpoints import make_kpoint_settings
from catsieve.simulators.outputs.parsed_output import PhysicalSettings
from catsieve.simulators.outputs.text import parse_numbers, read_output_text, search_group
from catsieve.simulators.outputs.vasp_tags import InputTags, get_vasp_settings, parse_incar

SMEARING_ALIASES = {"m-p": "me", "mp": "me", "m-v": "ma", "mv": "ma", "cold": "ma", "f-d": "fe", "fd": "fe"}
# By a substring of `vdw_corr`.
VDW_CORR_NAMES = {
    "D3": "D3",
    "D2": "D2",
    "-D": "D2",
    "TS": "TS",
    "TKATCHENKO": "TS",
    "XDM": "XDM",
    "MBD": "MBD",
}
ASSUME_ISOLATED_PREFIXES = {
    "es": "esm",
    "2d": "2d",
    **dict.fromkeys(("mt", "m-t", "mar"), "martyna-tuckerman"),
    **dict.fromkeys(("mak", "mp", "m-p"), "makov-payne"),
}
EXCHANGE_FRACTIONS = {"PBE0": 0.25, "HSE": 0.25, "B3LYP": 0.2, "GAUPBE": 0.24}  # defaults of exx_fraction


def parse_vasp_input_settings(files: Mapping[str, str], cell: np.ndarray) -> PhysicalSettings:
    """Return the settings that VASP's input requests.

    Args:
        files: Text by file name: INCAR, POTCAR, and KPOINTS unless the INCAR has KSPACING.
        cell: Lattice vectors in Å, shape (3, 3).
    """
    tags = parse_incar(files["INCAR"])
    datasets = files["POTCAR"].split("End of Dataset")[:-1]
    titles = [dataset.strip().partition("\n")[0] for dataset in datasets]
    if "KPOINTS" in files:
        _, _, scheme, mesh, *_ = files["KPOINTS"].splitlines()
        size = np.array(parse_numbers(mesh))
        is_gamma_centered = scheme.startswith("G")
    else:
        reciprocal_lengths = 2 * np.pi * np.linalg.norm(np.linalg.inv(cell), axis=0)
        size = np.ceil(reciprocal_lengths / tags.get_number("KSPACING"))
        is_gamma_centered = "KGAMMA" not in tags.values or tags.get_flag("KGAMMA")
    is_shifted = [count % 2 == 0 and not is_gamma_centered for count in size]
    return (
        get_vasp_settings(tags, titles)
        | make_kpoint_settings([int(count) for count in size], is_shifted)
        | {"force_tolerance": tags.force_tolerance}
    )


def parse_pw_keywords(text: str) -> InputTags:
    """Return the namelist assignments in the pw.x input `text`, with upper-case names."""
    assignments = re.findall(r"""(\w+) *= *(?:'((?:[^']|'')*)'|"([^"]*)"|([^\s,]+))""", text)
    return InputTags({name.upper(): "".join(groups).replace("''", "'") for name, *groups in assignments})


def parse_pw_unprinted_settings(text: str) -> PhysicalSettings:
    """Return the settings in the pw.x input `text` that its output may omit.

    These are the dispersion correction's damping, and the mesh, which is omitted from 100 k-points on.
    """
    keywords = parse_pw_keywords(text)
    damping = f"dftd3_version {keywords.get_number('DFTD3_VERSION', 3):g}"
    if keywords.get_word("DFTD3_THREEBODY", "T").lstrip(".")[0] != "T":
        damping += ", two-body"
    mesh = parse_numbers(search_group(r"(?i)K_POINTS\W+automatic\W*?\n(.*)", text) or "")
    if not mesh and re.search(r"(?i)K_POINTS\W+gamma", text):
        mesh = [1, 1, 1, 0, 0, 0]
    size = [int(count) for count in mesh[:3]]
    is_shifted = [bool(shift) for shift in mesh[3:6]]
    dispersion = {"damping": damping, "dispersion_s6": keywords.get_number("LONDON_S6", 0.75)}
    return dispersion | make_kpoint_settings(size or None, is_shifted)


def parse_pw_input_settings(text: str) -> PhysicalSettings:
    """Return the settings that the pw.x input `text` requests. Reads the pseudopotentials that it names."""
    keywords = parse_pw_keywords(text)
    upf_paths = _parse_upf_paths(text, keywords)
    functional = keywords.values.get("INPUT_DFT", _read_upf_functional(next(iter(upf_paths.values()))))
    occupations = keywords.get_word("OCCUPATIONS", "FIXED").lower()
    correction = keywords.get_word("VDW_CORR", "DFT-D2" if keywords.get_flag("LONDON") else "NONE")
    isolation = keywords.get_word("ASSUME_ISOLATED", "NONE").lower()
    boundaries = (name for prefix, name in ASSUME_ISOLATED_PREFIXES.items() if isolation.startswith(prefix))
    has_fixed_moment = "TOT_MAGNETIZATION" in keywords.values
    settings: PhysicalSettings = {
        "code": "espresso",
        "functional": functional and normalize_functional(functional),
        "cutoff": keywords.get_number("ECUTWFC") * Ry,
        "density_cutoff": keywords.get_number("ECUTRHO", 4 * keywords.get_number("ECUTWFC")) * Ry,
        "dispersion": next((name for part, name in VDW_CORR_NAMES.items() if part in correction), "none"),
        "smearing": _get_smearing_name(occupations, keywords.get_word("SMEARING", "GA").lower()),
        "smearing_width": keywords.get_number("DEGAUSS") * Ry * (occupations == "smearing"),
        "spin": keywords.get_number("NSPIN", 1) == 2,
        "noncollinear": False,
        "fixed_moment": keywords.get_number("TOT_MAGNETIZATION") if has_fixed_moment else "free",
        "dipole": keywords.get_flag("DIPFIELD"),
        "field": keywords.get_number("EAMP", 0.001) * keywords.get_flag("TEFIELD"),
        "boundary": next(boundaries, "periodic"),
        "solvent": False,
        "charge": keywords.get_number("TOT_CHARGE"),
        "scf_tolerance": keywords.get_number("CONV_THR", 1e-6) * Ry,
        "force_tolerance": keywords.get_number("FORC_CONV_THR", 1e-3) * Ry / Bohr * 3**0.5,
        "spin_orbit": False,
        "constrained_moments": keywords.get_word("CONSTRAINED_MAGNETIZATION", "NONE") != "NONE",
        "real_space_augmentation": keywords.get_flag("TQR"),
        "gate": keywords.get_flag("GATE"),
        "constant_potential": keywords.get_flag("LFCP") or keywords.get_flag("LGCSCF"),
        "hubbard_intersite": "none",
    }
    if settings["dipole"]:
        settings["dipole_axis"] = int(keywords.get_number("EDIR", 3))
    if settings["boundary"] == "esm":
        settings["esm_boundary"] = keywords.get_word("ESM_BC", "PBC").lower()
    if fraction := keywords.get_number("EXX_FRACTION", EXCHANGE_FRACTIONS.get(settings["functional"], 0.0)):
        settings["exchange_fraction"] = fraction
        settings["exchange_cutoff"] = keywords.get_number("ECUTFOCK") * Ry or settings["density_cutoff"]
        settings["exchange_screening"] = keywords.get_number("SCREENING_PARAMETER", HSE_SCREENING)
        if all(f"NQX{axis}" in keywords.values for axis in "123"):
            settings["exchange_mesh"] = int(np.prod([keywords.get_number(f"NQX{axis}") for axis in "123"]))
    for symbol, path in upf_paths.items():
        checksum = hashlib.md5(path.read_bytes(), usedforsecurity=False).hexdigest()  # as pw.x prints it
        settings[f"pseudopotential.{symbol}"] = checksum
        settings[f"hubbard.{symbol}"] = 0.0
    projectors = search_group(r"\nHUBBARD\W+([\w-]+)", text)
    for label, shell, u in re.findall(r"\nU (\w+)-\d(\w) (\S+)", text):
        symbol = parse_species_element(label)
        settings |= make_hubbard_settings(symbol, float(u), 0.0, shell, "Dudarev", projectors)
    unprinted = parse_pw_unprinted_settings(text)
    damping_keys = {"D3": ["damping"], "D2": ["dispersion_s6"]}.get(settings["dispersion"], [])
    return settings | {key: unprinted[key] for key in ("kpoints", *damping_keys)}


def _parse_upf_paths(text: str, keywords: InputTags) -> dict[str, Path]:
    """Return the pseudopotential file of each element in the ATOMIC_SPECIES card."""
    card = text.partition("ATOMIC_SPECIES")[2].partition("K_POINTS")[0]
    directory = Path(keywords.values["PSEUDO_DIR"])
    return {
        parse_species_element(label): directory / name.replace("''", "'")
        for label, name in re.findall(r"(?m)^(\w+) [\d.]+ '?(.*?)'?$", card)
    }


def _read_upf_functional(path: Path) -> str | None:
    """Return the functional in the header of a UPF file of version 2 or 1."""
    text = read_output_text(path)
    functional = search_group(r'functional *= *"([^"]*)"', text)
    return functional or search_group(r"\n(.{20}).* Exchange-Correlation functional", text)


def _get_smearing_name(occupations: str, smearing: str) -> str:
    if occupations == "smearing":
        return SMEARINGS[SMEARING_ALIASES.get(smearing, smearing[:2])]
    return "tetrahedron" if "tetra" in occupations else "fixed"
