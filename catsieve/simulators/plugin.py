"""The adapter for a user's simulator: a class that takes the [simulator] section and has a `run` method."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from ase import Atoms

from catsieve.core.errors import InputError
from catsieve.core.job_kinds import ADSORBED
from catsieve.core.jobs import Allocation, Job, Result
from catsieve.core.plugins import load_plugin
from catsieve.simulators.config import SimulatorConfig
from catsieve.simulators.elements import check_element_symbols
from catsieve.simulators.file_fingerprints import find_changed_file, restore_file_paths
from catsieve.simulators.interface import SERIAL_ALLOCATION
from catsieve.simulators.relaxation import make_converged_result, prepare_atoms
from catsieve.simulators.settings import KIND_BY_SECTION, Settings, flatten_settings, get_config_settings

if TYPE_CHECKING:
    from catsieve.structures.pool import Pool

CONTRACT_MESSAGE = "it must take the [simulator] section, and have a method run(job, folder, allocation)"


class PluginSimulator:
    """A `Simulator` that supplies the plug-in's optional methods and validates its results."""

    def __init__(self, config: SimulatorConfig) -> None:
        self.config = config

    @property
    def needs_references(self) -> bool:
        """The plug-in's attribute of this name; True by default."""
        return getattr(self._plugin, "needs_references", True)

    def check(
        self, pool: Pool, references: Sequence[Job] = (), allocation: Allocation = SERIAL_ALLOCATION
    ) -> dict[str, Any]:
        """Return the plug-in's facts about `pool` and `references`, and the first candidate's input files."""
        check_element_symbols(self.config)
        facts = {"code": self.config.code, **self._call_optional("check", pool, references, default={})}
        if len(pool):
            sample_job = Job(ADSORBED.name, pool.table["name"].iat[0], pool.build_atoms(0))
            if files := self.inputs(sample_job, allocation):
                facts |= {"command": self.command(allocation), "files": files}
        return facts

    def settings(self) -> Settings:
        """Return catsieve's settings and the plug-in's, which default to all of its keywords."""
        keywords = {section: getattr(self.config, section) for section in KIND_BY_SECTION}
        config_settings = get_config_settings(self.config, "scf_tolerance", "kpoint_spacing", "dipole")
        plugin_settings = flatten_settings(self._call_optional("settings", default=keywords))
        return config_settings | restore_file_paths(plugin_settings, self.config)

    def inputs(self, job: Job, allocation: Allocation = SERIAL_ALLOCATION) -> dict[str, str]:
        """Return the plug-in's input files for `job`; none by default."""
        prepared_job = replace(job, atoms=prepare_atoms(job, self.config))
        return self._call_optional("inputs", prepared_job, allocation, default={})

    def command(self, allocation: Allocation = SERIAL_ALLOCATION) -> str | None:
        """Return the plug-in's command for `allocation`; None by default."""
        return self._call_optional("command", allocation, default=None)

    def get_restart_patterns(self) -> Sequence[str]:
        """Return no patterns, as a plug-in's input files do not pause."""
        return ()

    def run(self, job: Job, folder: Path, allocation: Allocation = SERIAL_ALLOCATION) -> Result:
        """Run `job` with the plug-in in the attempt directory `folder`, and validate the result."""
        start = prepare_atoms(job, self.config)
        plugin = self._plugin
        # Compare the files after importing them, to detect an edit made in between.
        if reason := find_changed_file(self.config):
            return Result("failed", reason=reason)
        result = plugin.run(replace(job, atoms=start.copy()), folder, allocation)
        return self._validate_result(result, job, start)

    @cached_property
    def _plugin(self) -> Any:
        code = self.config.code
        factory = load_plugin(code, self.config.modules, "simulator.code", "mine:Simulator")
        try:
            plugin = factory(self.config)
        except TypeError as error:
            raise InputError(
                f"simulator.code: {code} cannot be instantiated ({error}): {CONTRACT_MESSAGE}"
            ) from error
        if not callable(getattr(plugin, "run", None)):
            raise InputError(
                f"simulator.code: {code} is not a simulator: {CONTRACT_MESSAGE}. "
                'For a calculator, use code = "ase"'
            )
        return plugin

    def _call_optional(self, method_name: str, *arguments: Any, default: Any) -> Any:
        """Call a method of the plug-in. Return `default` if it is missing or returns None."""
        if not hasattr(self._plugin, method_name):
            return default
        returned = getattr(self._plugin, method_name)(*arguments)
        return default if returned is None else returned

    def _validate_result(self, result: object, job: Job, start: Atoms) -> Result:
        code = self.config.code
        if not isinstance(result, Result):
            return Result("failed", reason=f"{code} returned {result!r:.60}, and not a Result")
        if result.state != "done":
            return result
        if result.total_energy is None or not np.isfinite(result.total_energy):
            return Result("failed", reason=f"{code} gave a result without a finite energy")
        energy = float(result.total_energy)
        if result.atoms is None:
            return replace(result, total_energy=energy)
        if not np.array_equal(result.atoms.numbers, start.numbers):
            return Result("failed", reason=f"{code} gave other atoms, or the job's in another order")

        end = start.copy()
        end.cell = result.atoms.cell
        end.positions = result.atoms.positions
        if result.atoms.has("initial_magmoms"):
            end.set_initial_magnetic_moments(result.atoms.get_initial_magnetic_moments())
        checked_result = make_converged_result(job.kind, start, end, energy, result.force_calls)
        return replace(checked_result, notes=(*result.notes, *checked_result.notes), facts=result.facts)
