"""The physical settings of a run, from the name and keywords that ASE recorded for its calculator."""

import json
from collections.abc import Mapping
from typing import Any

import numpy as np
from ase import Atoms

from catsieve.simulators.outputs.kpoints import make_kpoint_settings
from catsieve.simulators.outputs.parsed_output import PhysicalSettings, RunFailure
from catsieve.simulators.outputs.vasp_tags import InputTags, find_unsuitable_method, get_vasp_settings
from catsieve.simulators.settings import flatten_settings, omit_keys

# The usual output, launch, solver and parallelization keywords. Any other is assumed to change the energy.
ENERGY_NEUTRAL_KEYWORDS = {
    *("txt", "label", "directory", "verbose", "verbosity", "command", "device", "outdir", "prefix"),
    *("parallel", "ncore", "npar", "kpar", "maxiter", "max_iterations", "eigensolver", "mixer", "nbands"),
    *("random", "symmetry", "convergence", "mixing_beta", "mixing_mode", "electron_maxstep", "pseudo_dir"),
    *("legacy_gpaw", "communicator"),
}
# GPAW keywords that `get_gpaw_settings` translates. The others are compared as they are.
TRANSLATED_GPAW_KEYWORDS = {
    *("mode", "xc", "occupations", "setups", "spinpol"),
    *("hund", "poissonsolver", "charge", "kpts", "magmoms", "dispersion"),
}
# Keys in the comment line of an extxyz frame that count as settings.
INFO_SETTING_KEYS = (
    "xc",
    "functional",
    "encut",
    "ecut",
    "ecutwfc",
    "cutoff",
    "dispersion",
    "ivdw",
    "settings",
)
POTCAR_SETS = {"PBE": "PAW_PBE", "LDA": "PAW", "PW91": "PAW_GGA"}


def get_calculator_settings(name: str | None, keywords: Mapping[str, Any], atoms: Atoms) -> PhysicalSettings:
    """Return the settings of the calculator `name` with `keywords` on `atoms`. `name` is None if unknown."""
    if name == "gpaw" and keywords:
        return get_gpaw_settings(keywords, atoms)
    if name == "vasp" and keywords:
        return _get_ase_vasp_settings(keywords, atoms)
    # ASE reports pw.x's free energy, whereas catsieve extrapolates it to zero smearing.
    code = "espresso through ASE" if name == "espresso" else name
    serializable = json.loads(json.dumps(dict(keywords), default=_to_json_value))
    parameters = flatten_settings(serializable, "parameters")
    return {"code": code} | {
        key: value for key, value in parameters.items() if ENERGY_NEUTRAL_KEYWORDS.isdisjoint(key.split("."))
    }


def find_unsuitable_keywords(name: str | None, keywords: Mapping[str, Any]) -> RunFailure | None:
    """Return a failure if the `keywords` of the calculator `name` select no self-consistent minimization."""
    if name == "vasp":
        return find_unsuitable_method(InputTags(_format_vasp_tags(keywords)))
    if name == "gpaw" and keywords.get("fixdensity") is True:
        return RunFailure("unsuitable", "it is not self-consistent (fixdensity = True)")
    if name == "espresso":
        for key, method in flatten_settings(dict(keywords), "parameters").items():
            if key.endswith(".calculation") and method in ("md", "vc-md", "nscf", "bands"):
                return RunFailure("unsuitable", f"it is no relaxation or SCF run (calculation = {method!r})")
    return None


def get_gpaw_settings(keywords: Mapping[str, Any], atoms: Atoms) -> PhysicalSettings:
    """Return the settings of a GPAW calculator with `keywords` on `atoms`, with GPAW's defaults applied."""

    def get_options(keyword: str, default_name: str) -> dict[str, Any]:
        options = keywords.get(keyword) or default_name
        return {"name": options} if isinstance(options, str) else dict(options)

    mode = get_options("mode", "fd")
    occupations = get_options("occupations", "fermi-dirac")
    poisson_solver = get_options("poissonsolver", "default")
    smearing = occupations["name"]
    if smearing == "methfessel-paxton":
        smearing = f"{smearing} {occupations['order']}" if occupations.get("order") else "gaussian"
    setups = keywords.get("setups") or {}
    if isinstance(setups, str):
        setups = {"default": setups}
    default_spin = keywords.get("hund") or atoms.get_initial_magnetic_moments().any()
    settings = {
        "code": "gpaw",
        "functional": " ".join(str(value) for value in get_options("xc", "LDA").values()),
        "mode": mode["name"],
        "dispersion": keywords.get("dispersion", "none"),  # catsieve's own trajectories record it
        "cutoff": mode.get("ecut", 340.0) if mode["name"] == "pw" else 0.0,
        "smearing": smearing,
        "smearing_width": occupations.get("width", 0.1 if atoms.pbc.any() else 0.0),
        "spin": bool(keywords.get("spinpol", default_spin)),
        "dipole": "dipolelayer" in poisson_solver,
        "charge": keywords.get("charge", 0.0),
        "noncollinear": np.ndim(keywords.get("magmoms", 0)) == 2,
    }
    if plane := poisson_solver.get("dipolelayer"):
        # GPAW takes the plane of the layer, such as "xy", or the index of its normal.
        normal = next(i for i in range(3) if "xyz"[i] not in plane) if isinstance(plane, str) else plane
        settings["dipole_axis"] = int(normal) + 1
    settings["fixed_moment"] = "fixed" if settings["spin"] and occupations.get("fixmagmom") else "free"
    basis = keywords.get("basis")
    if isinstance(basis, Mapping) and list(basis) == ["default"]:
        keywords = {**keywords, "basis": basis["default"]}
    for symbol in atoms.symbols.species():
        settings[f"pseudopotential.{symbol}"] = setups.get(symbol, setups.get("default", "paw"))
    untranslated = get_calculator_settings(None, omit_keys(keywords, TRANSLATED_GPAW_KEYWORDS), atoms)
    return untranslated | settings | _get_mesh_settings(keywords.get("kpts", (1, 1, 1)), None)


def _get_ase_vasp_settings(keywords: Mapping[str, Any], atoms: Atoms) -> PhysicalSettings:
    """Return the settings of ASE's VASP calculator, which does not record the POTCARs that it used."""
    tags = _format_vasp_tags(keywords)
    potcar_set = POTCAR_SETS.get(tags.get("PP", "PBE"), "PAW_PBE")
    symbols = sorted(atoms.symbols.species())
    # The `ldauu` lists follow the POSCAR's order of species, which is not recorded.
    corrections = [(keywords.get("ldau_luj") or {}).get(symbol, {"L": -1}) for symbol in symbols]
    tags["LDAU"] = "T"
    for name, default in {"L": 2, "U": 0, "J": 0}.items():
        tags[f"LDAU{name}"] = " ".join(str(correction.get(name, default)) for correction in corrections)
    settings = get_vasp_settings(InputTags(tags), [f"{potcar_set} {symbol}" for symbol in symbols])
    for symbol in symbols:
        settings[f"pseudopotential.{symbol}"] = None
        if keywords.get("ldauu"):
            settings[f"hubbard.{symbol}"] = None
    settings["spin"] |= bool(atoms.get_initial_magnetic_moments().any())
    kpts = None if keywords.get("kspacing") else keywords.get("kpts")
    return settings | _get_mesh_settings(kpts, keywords.get("gamma"))


def _format_vasp_tags(keywords: Mapping[str, Any]) -> dict[str, str]:
    merged = {**keywords, **(keywords.get("custom") or {})}
    return {tag.upper(): str(value) for tag, value in merged.items() if value is not None}


def _to_json_value(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else str(value)


def _get_mesh_settings(kpts: Any, is_gamma_centered: bool | None) -> PhysicalSettings:
    if isinstance(kpts, Mapping):
        is_gamma_centered = kpts.get("gamma")
        kpts = kpts.get("size")
    if np.shape(kpts) != (3,):
        return make_kpoint_settings(None)
    return make_kpoint_settings(kpts, [count % 2 == 0 and not is_gamma_centered for count in kpts])
