"""Checks that use the installed GPAW before any calculation: its version, keywords, MPI and PAW setups."""

import copy
import difflib
import hashlib
import os
import re
from collections.abc import Sequence
from typing import Any

import numpy as np
from ase import Atoms

from catsieve.core.errors import InputError
from catsieve.core.job_kinds import CLEAN_SLAB, JobKind, System
from catsieve.simulators.config import SimulatorConfig
from catsieve.simulators.elements import LANTHANIDES, check_hubbard_shell, get_hubbard_correction
from catsieve.simulators.gpaw.keywords import (
    build_base_keywords,
    build_dispersion_keywords,
    build_job_keywords,
)
from catsieve.simulators.settings import KIND_BY_SECTION, omit_keys

MIN_GPAW_VERSION = [26, 11]
INSTALL_HINT = 'run `pip install "gpaw>=26.11"`, or `pip install ".[gpaw]"` in a clone of catsieve'
CAMPAIGN_WIDE_KEYWORDS = ["xc", "setups"]  # Energies that differ in these cannot be subtracted.


def get_gpaw_version() -> str:
    """Return the installed GPAW's version. Raises InputError if it is missing or too old."""
    try:
        import gpaw.dft
    except ImportError as error:
        raise InputError(f'simulator.code = "gpaw" needs GPAW ({error}): {INSTALL_HINT}') from None
    if [int(part) for part in re.findall(r"\d+", gpaw.__version__)[:2]] < MIN_GPAW_VERSION:
        raise InputError(
            f'simulator.code = "gpaw" needs a newer GPAW than {gpaw.__version__}: {INSTALL_HINT}'
        )
    return gpaw.__version__


def check_keywords(config: SimulatorConfig) -> None:
    """Raise InputError if GPAW rejects a keyword of `config`. Each is tried alone, to name it."""
    from gpaw.dft import PARAMETER_NAMES

    for section, kind in KIND_BY_SECTION.items():
        for name, value in omit_keys(getattr(config, section), {"txt"}).items():
            key = f"simulator.{section}.{name}"
            if name not in PARAMETER_NAMES:
                matches = difflib.get_close_matches(name, PARAMETER_NAMES, n=1)
                fix = f"did you mean {matches[0]}?" if matches else f"use one of {', '.join(PARAMETER_NAMES)}"
                if name in ("ecut", "encut"):
                    fix = f'write mode = {{ name = "pw", ecut = {value} }}'
                raise InputError(f"{key} is not a GPAW keyword: {fix}")
            if name == "magmoms":
                raise InputError(f"{key} cannot fit every structure: set the moments in the structure file")
            if name in CAMPAIGN_WIDE_KEYWORDS and section != "parameters":
                raise InputError(
                    f"{key} must be the same for all calculations: set it in simulator.parameters"
                )
            try:
                _build_gpaw_objects(
                    config.model_copy(update={"parameters": {}, section: {name: value}}), kind
                )
            except Exception as error:  # GPAW raises errors of many types for bad input.
                raise InputError(
                    f"{key}: GPAW does not accept {value!r} ({error!r}): correct it by GPAW's manual"
                ) from error


def check_dispersion(config: SimulatorConfig) -> None:
    """Raise InputError if `config.dispersion` is set, and dftd3 is missing or lacks the functional."""
    keywords = build_dispersion_keywords(config)
    if keywords is None:
        return
    try:
        from dftd3.ase import DFTD3

        DFTD3(**keywords).get_potential_energy(Atoms("H"))
    except ImportError:
        raise InputError(
            "simulator.dispersion needs the dftd3 package with GPAW: run `pip install dftd3`"
        ) from None
    except Exception as error:
        raise InputError(
            f"simulator.dispersion: D3 has no parameters for {keywords['params_tweaks']['method']}: "
            "remove it, or choose another xc"
        ) from error


def check_mpi() -> None:
    """Raise InputError if the installed GPAW was built without MPI."""
    from gpaw.cli.main import figure_out_mpi_backend

    if figure_out_mpi_backend() == "serial":
        raise InputError(
            "simulator.command: this GPAW has no MPI, and the jobs have several ranks: name one that has, "
            'as "mpirun -np {ranks} /path/to/gpaw python"'
        )


def get_setup_paths(config: SimulatorConfig) -> list[str]:
    """Return the directories that a job searches first for PAW setups.

    With `config.command`, they include this GPAW's, so that another installation uses the checked data.
    """
    paths = [str(config.pseudopotentials)] if config.pseudopotentials else []
    paths += filter(None, config.environment.get("GPAW_SETUP_PATH", "").split(os.pathsep))
    if not config.command:
        return paths
    import gpaw

    return [*paths, *map(str, gpaw.setup_paths)]


def compute_setup_fingerprints(config: SimulatorConfig, symbols: Sequence[str]) -> dict[str, str]:
    """Return the setup type, with any Hubbard U, and the digest of the PAW data of each of `symbols`.

    Raises:
        InputError: A setup is missing, or has no valence shell for its U.
    """
    if config.pseudopotentials and not config.pseudopotentials.is_dir():
        raise InputError(
            f"simulator.pseudopotentials: {config.pseudopotentials} is not a directory: correct it"
        )
    fingerprints = {}
    for symbol in symbols:
        setup_type, setup = _load_setup(config, symbol)
        shells = _get_shells(setup)
        correction = get_hubbard_correction(config, symbol)
        # GPAW selects the shell by its angular momentum alone.
        if correction and correction.shell[1] not in {shell[1] for shell in shells}:
            check_hubbard_shell(config, symbol, symbol in LANTHANIDES and "4f" not in shells, shells)
        fingerprints[symbol] = f"{setup_type} {hash_setup_fingerprint(setup.fingerprint)}"
    return fingerprints


def hash_setup_fingerprint(fingerprint: object) -> str:
    """Return a short digest of the `fingerprint` attribute of a GPAW setup."""
    return hashlib.sha256(str(fingerprint).encode()).hexdigest()[:12]


def setup_has_frozen_f(config: SimulatorConfig, symbol: str) -> bool:
    """Return whether the setup of the lanthanide `symbol` has the 4f electrons in its core."""
    _, setup = _load_setup(config, symbol)
    return "4f" not in _get_shells(setup)


def _build_gpaw_objects(config: SimulatorConfig, kind: JobKind) -> None:
    """Construct GPAW's parameter objects for a hydrogen atom, which raises for an invalid keyword."""
    from gpaw.dft import Parameters
    from gpaw.new.scf import create_convergence_criteria
    from gpaw.occupations import create_occ_calc
    from gpaw.setup import types2atomtypes

    atoms = Atoms("H", cell=[4, 4, 4], pbc=[True, True, kind.system is not System.SLAB])
    keywords = copy.deepcopy(build_job_keywords(config, kind, atoms))
    if config.parameters.keys() & {"external", "background_charge"}:
        return  # GPAW passes these to its legacy calculator.
    parameters = Parameters(**keywords)
    parameters.xc.functional(collinear=True, atoms=atoms)
    parameters.kpts.build(atoms)
    parameters.poissonsolver.todict()
    types2atomtypes(["H"], parameters.setups, default="paw")
    create_convergence_criteria(keywords["convergence"])
    create_occ_calc(keywords["occupations"], rcell=np.eye(3), monkhorst_pack_size=[1, 1, 1], bz2ibzmap=[0])


def _get_shells(setup: Any) -> set[str]:
    """Return the bound valence states, such as "3d". GPAW needs one for U."""
    return {f"{n}{'spdfg'[momentum]}" for n, momentum in zip(setup.n_j, setup.l_j, strict=True) if n > 0}


def _load_setup(config: SimulatorConfig, symbol: str) -> tuple[str, Any]:
    """Return the element's setup type, and its setup."""
    import gpaw
    from gpaw.dft import XC
    from gpaw.setup import create_setup, types2atomtypes

    keywords = build_base_keywords(config, CLEAN_SLAB)
    xc = XC.from_param(keywords["xc"]).functional(collinear=True, atoms=Atoms(cell=[4, 4, 4]))
    (setup_type,) = types2atomtypes([symbol], keywords.get("setups", "paw"), default="paw")
    full_type = f"paw{setup_type}" if setup_type.startswith(":") else setup_type
    original_paths = list(gpaw.setup_paths)
    gpaw.setup_paths[:0] = get_setup_paths(config)
    try:
        return setup_type, create_setup(symbol, xc, type=full_type)
    except Exception as error:
        raise InputError(
            f"simulator.parameters.setups: GPAW has no {setup_type!r} setup for {symbol} with "
            f"{xc.get_setup_name()} ({str(error).splitlines()[0]}): leave {symbol} out, choose another "
            "setup, or add its directory to GPAW_SETUP_PATH"
        ) from error
    finally:
        gpaw.setup_paths[:] = original_paths
