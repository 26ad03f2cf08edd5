"""Creating the simulator that a config names, and preparing that config for the campaign's jobs."""

import pkgutil
from collections.abc import Mapping
from typing import Any

from catsieve.core.errors import InputError
from catsieve.simulators.config import SimulatorConfig
from catsieve.simulators.dft_codes import DFT_CODES
from catsieve.simulators.interface import Simulator
from catsieve.simulators.pseudopotentials import get_cutoffs, get_pseudopotential_directory
from catsieve.simulators.settings import Settings, get_pseudopotential_fingerprints

# Import paths, because each job is a new process that should import only its own simulator.
IN_PROCESS_SIMULATOR_PATHS = {
    "ase": "catsieve.simulators.ase_calculator:AseSimulator",
    "replay": "catsieve.simulators.replay:ReplaySimulator",
}
PLUGIN_SIMULATOR_PATH = "catsieve.simulators.plugin:PluginSimulator"


def make_simulator(config: SimulatorConfig) -> Simulator:
    """Return the simulator for `config.code`.

    Raises:
        InputError: A DFT code's keywords in `config` are invalid.
    """
    if config.code not in DFT_CODES:
        import_path = IN_PROCESS_SIMULATOR_PATHS.get(config.code, PLUGIN_SIMULATOR_PATH)
        return pkgutil.resolve_name(import_path)(config)

    from catsieve.simulators.dft.subprocess_simulator import SubprocessSimulator  # imports SciPy

    backend_class = pkgutil.resolve_name(DFT_CODES[config.code].backend_path)
    return SubprocessSimulator(backend_class(config))


def pin_pseudopotentials(config: SimulatorConfig, settings: Settings) -> SimulatorConfig:
    """Return a copy of `config` whose jobs accept only the pseudopotentials and cutoffs in `settings`."""
    return config.model_copy(
        update={
            "fingerprints": get_pseudopotential_fingerprints(settings),
            "pseudopotentials": get_pseudopotential_directory(config),
            "default_cutoffs": get_cutoffs(settings),
        }
    )


def check_executables_found(facts: Mapping[str, Any]) -> None:
    """Raise InputError if the `facts` from `Simulator.check` list an executable that was not found.

    Use this only for jobs that run on this machine: a cluster's nodes may have other executables.
    """
    for name, path in facts.get("programs", {}).items():
        if path is None:
            raise InputError(
                f"simulator.command: {name!r} is not found: put it on PATH, or give its absolute path"
            )
