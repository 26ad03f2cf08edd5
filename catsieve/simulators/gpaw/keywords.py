"""GPAW's keywords: catsieve's defaults, merged with the user's."""

import re
from typing import Any

from ase import Atoms

from catsieve.core.errors import InputError
from catsieve.core.job_kinds import CLEAN_SLAB, JobKind, System
from catsieve.simulators.cells import compute_kpoint_grid
from catsieve.simulators.config import SimulatorConfig
from catsieve.simulators.dft.backend import Keywords
from catsieve.simulators.elements import check_element_symbols, get_hubbard_correction
from catsieve.simulators.outputs.calculator_settings import get_gpaw_settings
from catsieve.simulators.outputs.parsed_output import PhysicalSettings
from catsieve.simulators.settings import get_merged_parameters

DEFAULT_KEYWORDS: Keywords = {
    "mode": {"name": "pw", "ecut": 450},
    "xc": "PBE",
    "occupations": {"name": "methfessel-paxton", "order": 0, "width": 0.1},  # Gaussian
    # GPAW constrains a relaxation to its initial symmetry, and stops if the atoms break it.
    "symmetry": {"point_group": False},
}
DEFAULT_CONVERGENCE = {"density": 1e-4, "eigenstates": 4e-8}
BUILT_IN_FUNCTIONALS = ("LDA", "PBE", "revPBE", "RPBE", "PW91")  # GPAW may report others under another name.
D3_DAMPING_NAMES = {"d3": "d3zero", "d3-bj": "d3bj"}

# By system, the keywords of `parameters` that are meant for slabs and that it does not inherit.
SLAB_KEYWORDS = {"kpts", "gpts", "nbands", "poissonsolver", "symmetry"}
EXCLUDED_KEYWORDS = {
    System.CRYSTAL: SLAB_KEYWORDS,
    System.MOLECULE: SLAB_KEYWORDS | {"occupations", "spinpol", "hund", "charge"},
}
# These control the solver, the parallelization or the output, and do not change the converged energy.
ENERGY_NEUTRAL_KEYWORDS = {
    "txt",
    "parallel",
    "eigensolver",
    "mixer",
    "maxiter",
    "nbands",
    "random",
    "symmetry",
}


def normalize_config(config: SimulatorConfig) -> SimulatorConfig:
    """Return `config` with each element's U and setup type in the `setups` keyword, and `spinpol` as `spin`.

    Raises:
        InputError: An element symbol is invalid, or is in both `elements` and `setups`.
    """
    check_element_symbols(config)
    if "spinpol" in config.parameters:  # Otherwise catsieve's initial moments would override `false`.
        config = config.model_copy(update={"spin": "on" if config.parameters["spinpol"] else "off"})
    elements = {
        symbol: element for symbol, element in config.elements.items() if element.u or element.pseudopotential
    }
    if not elements:
        return config
    setups = _get_setup_types(config.parameters)
    for symbol, element in elements.items():
        if symbol in setups:
            raise InputError(
                f"simulator.elements.{symbol} and simulator.parameters.setups.{symbol}: keep one"
            )
        correction = get_hubbard_correction(config, symbol)
        setup_type = element.pseudopotential or setups.get("default", "")
        setups[symbol] = f"{setup_type}:{correction.shell[1]},{correction.u}" if correction else setup_type
    return config.model_copy(update={"parameters": config.parameters | {"setups": setups}})


def build_base_keywords(config: SimulatorConfig, kind: JobKind) -> Keywords:
    """Return the structure-independent keywords for a job `kind`: the defaults, overridden by the user's."""
    keywords = dict(DEFAULT_KEYWORDS)
    if kind.system is System.MOLECULE:
        keywords["occupations"] = {"name": "fermi-dirac", "width": 0.01}
    elif kind.system is System.CRYSTAL:
        keywords["symmetry"] = {"point_group": True}  # The cell relaxation preserves it exactly.
    elif config.dipole:
        keywords["poissonsolver"] = {"dipolelayer": "xy"}
    user_keywords = get_merged_parameters(config, kind, EXCLUDED_KEYWORDS)
    keywords |= user_keywords

    mode = {"name": keywords["mode"]} if isinstance(keywords["mode"], str) else keywords["mode"]
    if mode.get("name") == "pw":
        # Without `dedecut`, the Pulay stress of a finite cutoff shrinks the cell.
        pulay_correction = {"dedecut": "estimate"} if kind.system is System.CRYSTAL else {}
        mode = DEFAULT_KEYWORDS["mode"] | pulay_correction | mode
    return keywords | {
        "mode": mode,
        "convergence": DEFAULT_CONVERGENCE | user_keywords.get("convergence", {}),
    }


def build_job_keywords(config: SimulatorConfig, kind: JobKind, atoms: Atoms) -> Keywords:
    """Return all keywords for a job of this `kind` with the structure `atoms`."""
    keywords = build_base_keywords(config, kind)
    energy_criterion = {"name": "energy", "tol": config.scf_tolerance, "relative": False}  # not per electron
    keywords["convergence"] = {"energy": energy_criterion} | keywords["convergence"]
    if kind.system is not System.MOLECULE:
        grid = compute_kpoint_grid(atoms, config.kpoint_spacing, kind)
        keywords.setdefault("kpts", {"size": grid, "gamma": True})
    elif atoms.has("initial_magmoms"):
        keywords["occupations"] = {"fixmagmom": True} | keywords["occupations"]
    return keywords


def build_dispersion_keywords(config: SimulatorConfig) -> Keywords | None:
    """Return the dftd3 keywords for `config.dispersion`, without the three-body term as in VASP; or None."""
    if config.dispersion is None:
        return None
    xc = build_base_keywords(config, CLEAN_SLAB)["xc"]
    method = xc.get("name") if isinstance(xc, dict) else xc
    return {"damping": D3_DAMPING_NAMES[config.dispersion], "params_tweaks": {"method": method, "atm": False}}


def get_requested_settings(keywords: Keywords, atoms: Atoms) -> PhysicalSettings:
    """Return what a job's `keywords` request, in the terms of `get_applied_settings` in relax.py."""
    occupations = {"name": "fermi-dirac"} | keywords["occupations"]
    settings = get_gpaw_settings(keywords | {"occupations": occupations}, atoms)
    requested = {key: settings[key] for key in ("cutoff", "spin", "dipole", "kpoints")}
    if "width" in occupations:
        requested |= {key: settings[key] for key in ("smearing", "smearing_width")}
    mesh = keywords.get("kpts")
    if isinstance(mesh, dict) and mesh.get("gamma") is False:
        del requested["kpoints"]  # GPAW then shifts odd meshes too.
    if keywords["xc"] in BUILT_IN_FUNCTIONALS:
        requested["functional"] = keywords["xc"]
    setups = _get_setup_types(keywords)
    for symbol in atoms.symbols.species():
        u_values = re.findall(r"[:;][spdf],([^,;]+)", str(setups.get(symbol, setups.get("default", ""))))
        requested[f"hubbard.{symbol}"] = sum(map(float, u_values))
    return requested


def _get_setup_types(keywords: Keywords) -> dict[str, Any]:
    """Return a copy of the `setups` keyword as a table, by element symbol or "default"."""
    setups = keywords.get("setups", {})
    return dict(setups) if isinstance(setups, dict) else {"default": setups}
