"""The physical settings that a simulator would apply to a job, in the form that the parsers return."""

import json
from typing import TYPE_CHECKING, Any

from catsieve.core.job_kinds import System
from catsieve.core.jobs import Job
from catsieve.simulators.outputs.calculator_settings import get_calculator_settings, get_gpaw_settings
from catsieve.simulators.outputs.input_settings import parse_pw_input_settings, parse_vasp_input_settings
from catsieve.simulators.outputs.kpoints import normalize_slab_settings
from catsieve.simulators.outputs.parsed_output import PhysicalSettings
from catsieve.simulators.outputs.settings_comparison import SAMPLING_KEYS, SMEARING_KEYS
from catsieve.simulators.relaxation import prepare_atoms
from catsieve.simulators.settings import get_merged_parameters
from catsieve.simulators.spin import compute_initial_moments

if TYPE_CHECKING:
    from catsieve.simulators.interface import Simulator


def get_planned_settings(simulator: Simulator, job: Job) -> PhysicalSettings:
    """Return the settings in the input files that `simulator` would write for `job`.

    A plug-in simulator's settings are unknown, and its "code" is None.

    Raises:
        InputError: `simulator` cannot run `job`.
    """
    config: Any = getattr(simulator, "config", None)
    if config is None or config.code not in ("vasp", "espresso", "gpaw", "ase"):
        return {"code": None}
    atoms = prepare_atoms(job, config)
    files = simulator.inputs(job)
    if config.code == "vasp":
        settings = parse_vasp_input_settings(files, atoms.cell.array)
    elif config.code == "espresso":
        settings = parse_pw_input_settings(files["pw.in"])
    elif config.code == "gpaw":
        settings = get_gpaw_settings(json.loads(files["input.json"])["keywords"], atoms)
        settings["dispersion"] = config.dispersion or "none"
    else:
        # ASE records a calculator under its class name, which is unknown for a factory function.
        attribute = config.calculator.replace(":", ".").rpartition(".")[2]
        name = None if attribute.islower() else attribute.lower()
        settings = get_calculator_settings(name, get_merged_parameters(config, job.kind), atoms)
    return normalize_slab_settings(settings, job.atoms) if job.kind.system is System.SLAB else settings


def get_ignored_keys(job: Job) -> frozenset[str]:
    """Return the settings that do not affect the energy of `job`.

    They include a molecule's spin settings, as its final magnetic moment is checked instead.
    """
    if job.kind.system is not System.MOLECULE:
        return frozenset()
    is_open_shell = compute_initial_moments(job, "auto").any()
    return SAMPLING_KEYS if is_open_shell else SAMPLING_KEYS | SMEARING_KEYS
