"""Parsing the physical settings of a pw.x run from its output."""

import re

import numpy as np
from ase import Atoms
from ase.units import Ry

from catsieve.simulators.outputs.espresso_geometry import parse_alat, parse_species_element
from catsieve.simulators.outputs.kpoints import infer_kpoint_settings, make_kpoint_settings
from catsieve.simulators.outputs.parsed_output import PhysicalSettings, merge_species_settings
from catsieve.simulators.outputs.text import parse_numbers, search_group, search_number

FUNCTIONALS = {
    "SLA PW PBX PBC": "PBE",
    "SLA PW PBE PBE": "PBE",
    "SLA PW PSX PSC": "PBESOL",
    "SLA PW GGX GGC": "PW91",
    "SLA PZ NOGX NOGC": "LDA",
    "PZ": "LDA",
}
SMEARINGS = {"ga": "gaussian", "me": "methfessel-paxton 1", "ma": "cold", "fe": "fermi-dirac"}
DISPERSIONS = {
    "DFT-D3 Dispersion": "D3",
    "Dispersion Correction  ": "D2",
    "Dispersion (Grimme-D2)": "D2",
    "Dispersion T-S Correction": "TS",
    "Dispersion XDM Correction": "XDM",
    "MBD Correction": "MBD",
}
BOUNDARIES = {
    "Effective Screening Medium": "esm",
    "running with the 2D cutoff": "2d",
    "Martyna-Tuckerman": "martyna-tuckerman",
    "Makov-Payne": "makov-payne",
}
ESM_BOUNDARIES = {
    "Vacuum-Slab-Vacuum": "bc1",
    "Metal-Slab-Metal": "bc2",
    "Vacuum-Slab-Metal": "bc3",
    "Vacuum-Slab-smooth": "bc4",
}
HSE_SCREENING = 0.106  # 1/bohr: the default of screening_parameter
PROJECTORS = {
    "are NOT orthogonalized": "atomic",
    "are orthogonalized": "ortho-atomic",
    "are normalized but NOT orthogonalized": "norm-atomic",
}


def normalize_functional(text: str) -> str:
    """Return the usual name of the functional that pw.x spells as `text`, such as "SLA PW PBX PBC"."""
    name = " ".join(text.upper().split())
    return FUNCTIONALS.get(name.replace("-", " "), name)


def parse_printed_settings(header: str, text: str, start: Atoms | None) -> PhysicalSettings:
    """Return the settings that pw.x printed.

    Args:
        header: The output before the first SCF cycle.
        text: The whole output.
        start: The initial geometry, without which the k-point mesh is unknown.
    """

    def search_energy(pattern: str) -> float | None:
        rydbergs = search_number(pattern, header)
        return None if rydbergs is None else rydbergs * Ry

    functionals = re.findall(r"Exchange-correlation *= *([^(\n]*)", header)
    valences = dict(re.findall(r"\n +(\S+) +(\d+\.\d\d) +\d+\.\d+ +\S+ ?\( ?1\.00\)", header))
    site_labels = {index: label for label, index in re.findall(r"(\S+) +tau\( *(\d+)", header)}
    neutral_electron_count = (
        sum(float(valences.get(label, "nan")) for label in site_labels.values()) or np.nan
    )
    charge = neutral_electron_count - (search_number(r"number of electrons *= *(\S+)", header) or np.nan)
    smearing = _parse_smearing(header)
    settings: PhysicalSettings = {
        "code": "espresso",
        "functional": normalize_functional(functionals[-1]) if functionals else None,
        "cutoff": search_energy(r"kinetic-energy cutoff *= *(\S+)"),
        "density_cutoff": search_energy(r"charge density cutoff *= *(\S+)"),
        "dispersion": next((name for marker, name in DISPERSIONS.items() if marker in text), "none"),
        "smearing": smearing,
        "smearing_width": search_energy(r"width \(Ry\)= *(\S+)") or (0.0 if smearing else None),
        "spin": "Starting magnetic structure" in header or "total magnetization" in text,
        "noncollinear": "Noncollinear calculation" in header or "with spin-orbit" in header,
        "fixed_moment": _parse_fixed_moment(header),
        "dipole": "Computed dipole along edir" in text,
        "field": search_number(r"E field amplitude \[Ha a\.u\.\]: *(\S+)", text) or 0.0,
        "boundary": next((name for marker, name in BOUNDARIES.items() if marker in text), "periodic"),
        "solvent": "Environ Module" in text or "3D-RISM" in text,
        "charge": round(charge, 2) if np.isfinite(charge) else None,
        # A solvent model prints a threshold of its own before this one.
        "scf_tolerance": search_energy(r"(?s)kinetic-energy cutoff.*?convergence threshold *= *(\S+)"),
        "spin_orbit": "with spin-orbit" in header,
        "constrained_moments": "constraint energy (Ry)" in text or "External magnetic field" in text,
        "real_space_augmentation": "Real space treatment of Q(r)" in header,
        "gate": "gate field correction" in text,
        "constant_potential": "FCP: " in text or "total charge of GC-SCF" in text,
        "hubbard_intersite": _format_intersite_values(header),
    }
    if dipole_axis := search_number(r"Computed dipole along edir\((\d)", text):
        settings["dipole_axis"] = int(dipole_axis)
    if settings["boundary"] == "esm":
        conditions = search_group(r"Boundary Conditions: (\S+)", text) or ""
        settings["esm_boundary"] = ESM_BOUNDARIES.get(conditions, "pbc")
    if fractions := re.findall(r"EXX-fraction *= *(\S+)", header):
        settings["exchange_fraction"] = float(fractions[-1])
        settings["exchange_cutoff"] = (
            search_energy(r"cutoff for Fock operator *= *(\S+)") or settings["density_cutoff"]
        )
        settings["exchange_screening"] = (
            search_number(r"Screening parameter changed: *(\S+)", header) or HSE_SCREENING
        )
        if mesh := parse_numbers(search_group(r"q-point mesh:(.*)", header) or ""):
            settings["exchange_mesh"] = int(np.prod(mesh))
    pseudopotentials = re.findall(
        r"PseudoPot\. # *\d+ for (\S+) +read from file:\s+(.*)\s+MD5 check sum: *(\w*)", header
    )
    settings |= merge_species_settings(
        {f"pseudopotential.{parse_species_element(label)}": checksum if len(checksum) == 32 else None}
        for label, _, checksum in pseudopotentials
    )
    settings |= _parse_hubbard(header, list(valences))
    if settings["dispersion"] == "D3":
        settings["damping"] = None  # only the input file has it
    if start is None:
        return settings | make_kpoint_settings(None)
    return settings | infer_kpoint_settings(_parse_kpoints(header, start), start.cell.array)


def make_hubbard_settings(
    symbol: str, u: float, j: float, shell: str | None, form: str, projectors: str | None
) -> PhysicalSettings:
    """Return one element's DFT+U settings, without those that are None. `u` and `j` are in eV."""
    settings = {"": u, "_j": j, "_shell": shell, "_form": form, "_projectors": projectors}
    return {f"hubbard{name}.{symbol}": setting for name, setting in settings.items() if setting is not None}


def _parse_smearing(header: str) -> str | None:
    line = search_group(r"number of k points=(.*)", header)
    if line is None:
        return None
    if name := search_group(r"(\S+) smearing", line):
        return SMEARINGS.get(name[:2].lower())
    return "tetrahedron" if "tetrahedron" in line else "fixed"


def _parse_fixed_moment(header: str) -> float | str:
    electrons = parse_numbers(search_group(r"number of electrons.*\(up:(.*)\)", header) or "")
    return round(electrons[0] - electrons[1], 2) if electrons else "free"


def _parse_hubbard(header: str, labels: list[str]) -> PhysicalSettings:
    """Parse DFT+U in the format of pw.x 7.1 and later, or in the older tables. `labels` are the species."""
    rows = []  # label, shell, U and J in eV
    for label, shell, u in re.findall(r" U\((\w+)-\d(\w)\) *= *(\S+)", header):
        rows.append((label, shell, float(u), search_number(rf" J0?\({label}-\w+\) *= *(\S+)", header) or 0.0))
    simplified = search_group(r"atomic species +L +U +alpha.*\n((?: +\S+ +\d +\S+.*\n)+)", header) or ""
    for label, shell, u, _, *others in map(str.split, simplified.splitlines()):
        rows.append((label, "spdf"[int(shell)], float(u), float(others[0]) if others else 0.0))
    for number, u, j in re.findall(r" U\( *(\d+)\) *= *(\S+) +J\( *\d+\) *= *(\S+)", header):
        rows.append((labels[int(number) - 1], None, float(u), float(j)))

    form = "Liechtenstein" if re.search(r"Liechtenstein|Full (LDA|DFT)\+U", header) else "Dudarev"
    projectors = search_group(r"Hubbard projectors: *(\S+)", header)
    projectors = projectors or next((name for marker, name in PROJECTORS.items() if marker in header), None)
    by_label: dict[str, PhysicalSettings] = {
        label: {f"hubbard.{parse_species_element(label)}": 0.0} for label in labels
    }
    for label, shell, u, j in rows:
        if u or j:
            by_label[label] = make_hubbard_settings(
                parse_species_element(label), u, j, shell, form, projectors
            )
    return merge_species_settings(by_label.values())


def _format_intersite_values(header: str) -> str:
    """Return the distinct nonzero values of DFT+U+V, in eV."""
    values = {float(v) for v in re.findall(r"\d +V = +(-?\d+\.\d+)", header)} - {0.0}
    return " ".join(f"{v:g}" for v in sorted(values)) or "none"


def _parse_kpoints(header: str, start: Atoms) -> np.ndarray | None:
    """Return the k-points in reciprocal coordinates. pw.x lists them in 2π/alat, if there are under 100."""
    listed = header.partition("number of k points")[2].partition("cryst. coord.")[0]
    points = [parse_numbers(point) for point in re.findall(r"k\( *\d+\) = \((.*?)\)", listed)]
    return np.array(points) @ start.cell.array.T / parse_alat(header) if points else None
