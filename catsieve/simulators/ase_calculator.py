"""The "ase" simulator: relaxes jobs with any ASE calculator, named by its import path."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from catsieve.core.job_kinds import JobKind, System
from catsieve.core.jobs import Allocation, Job, Result
from catsieve.potentials.calculators import CalculatorFactory
from catsieve.simulators.config import SimulatorConfig
from catsieve.simulators.elements import check_element_symbols
from catsieve.simulators.file_fingerprints import find_changed_file, restore_file_paths
from catsieve.simulators.interface import SERIAL_ALLOCATION, InProcessSimulator
from catsieve.simulators.relaxation import relax_with_calculator
from catsieve.simulators.settings import (
    KIND_BY_SECTION,
    Settings,
    flatten_settings,
    get_config_settings,
    get_merged_parameters,
    omit_keys,
)

if TYPE_CHECKING:
    from catsieve.structures.pool import Pool

# Common names of output, launch and parallelization keywords. Any other is assumed to affect the energy.
NON_PHYSICAL_KEYWORDS = {"txt", "label", "directory", "verbose", "verbosity", "command", "device"}
NON_PHYSICAL_KEYWORDS |= {"parallel", "ncore", "npar", "kpar", "maxiter", "max_iterations"}
# Their calculators take the sum of the initial moments as the number of unpaired electrons.
FIXED_MULTIPLICITY_PACKAGES = {"tblite", "xtb"}


class AseSimulator(InProcessSimulator):
    """The `Simulator` for `code = "ase"`. It builds a new calculator for each job."""

    needs_references = True

    def __init__(self, config: SimulatorConfig) -> None:
        self.config = config

    def check(
        self, pool: Pool, references: Sequence[Job] = (), allocation: Allocation = SERIAL_ALLOCATION
    ) -> dict[str, Any]:
        """Validate the calculator and each section of parameters, and return them for `campaign check`.

        Raises:
            InputError: If the calculator cannot be imported, or does not accept the parameters.
        """
        check_element_symbols(self.config)
        keywords = {}
        for section, kind in KIND_BY_SECTION.items():
            factory = replace(self._make_factory(kind), parameters_key=section)
            factory.check_setup()
            keywords[kind.name] = factory.parameters
        return {"code": "ase", "calculator": self.config.calculator, "keywords": keywords}

    def settings(self) -> Settings:
        """Return the settings that determine an energy."""
        parameters = {
            section: omit_keys(get_merged_parameters(self.config, kind), NON_PHYSICAL_KEYWORDS)
            for section, kind in KIND_BY_SECTION.items()
        }
        parameter_settings = restore_file_paths(flatten_settings(parameters), self.config)
        return get_config_settings(self.config, "calculator") | parameter_settings

    def run(self, job: Job, folder: Path, allocation: Allocation = SERIAL_ALLOCATION) -> Result:
        """Relax `job` in the directory `folder`, until the deadline of `allocation` at most."""
        factory = self._make_factory(job.kind)
        calculator = factory.build_calculator()
        # This is checked after the calculator has loaded its files, so that an edit meanwhile is detected.
        if reason := find_changed_file(self.config):
            return Result("failed", reason=reason)
        config = self.config
        packages = {base.__module__.partition(".")[0] for base in type(calculator).__mro__}
        if job.kind.system is not System.MOLECULE and packages & FIXED_MULTIPLICITY_PACKAGES:
            config = config.model_copy(update={"spin_rule": "magnetic-elements"})  # it adds no seed moments
        result = relax_with_calculator(job, calculator, config, folder, allocation.deadline)
        version = factory.get_version(calculator)
        return replace(result, facts={**result.facts, "version": version}) if version else result

    def _make_factory(self, kind: JobKind) -> CalculatorFactory:
        parameters = get_merged_parameters(self.config, kind)
        return CalculatorFactory(str(self.config.calculator), parameters, self.config.modules, "simulator")
