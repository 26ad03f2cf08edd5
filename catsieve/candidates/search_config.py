"""The [candidates.search] section, and the task record of a search job."""

import hashlib
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Self

from pydantic import Field, PositiveFloat, PositiveInt, field_validator, model_validator

from catsieve.core.config import ConfigPath, Section

if TYPE_CHECKING:
    from catsieve.potentials.calculators import CalculatorFactory

BUILT_IN_CALCULATORS = ("gfn1-xtb", "gfn2-xtb", "dftb+", "tensornet", "chgnet")
# Calculator keywords that affect convergence or speed, but not the converged energy.
SOLVER_KEYWORDS = {"max_iterations", "maxscciterations", "mixer", "mixer_damping", "mixer_memory", "solver"}
SOLVER_KEYWORDS |= {"verbosity", "device", "use_device"}


class SearchConfig(Section):
    calculator: str = Field(
        "gfn1-xtb",
        description='"gfn1-xtb", "gfn2-xtb", "dftb+", "tensornet", "chgnet", '
        "or the import path of an ASE calculator",
    )
    parameters: dict[str, Any] = Field(
        default_factory=dict,
        description="The calculator's keyword arguments; for DFTB+, the keywords of its Hamiltonian block",
    )
    slater_koster: ConfigPath | None = Field(
        None, description='For "dftb+": the directory of Slater-Koster files, named like C-H.skf'
    )
    command: str = Field("dftb+", min_length=1, description='For "dftb+": the program, or a command line')
    modules: ConfigPath = Field(
        Path(), validate_default=True, description="The directory that holds an imported calculator's module"
    )
    minima: PositiveInt = Field(50, description="The maximum number of minima kept for each intermediate")
    force_calls: int = Field(600, ge=5, description="The maximum number of force calls in one search")
    fmax: PositiveFloat = Field(0.05, description="The largest force at a minimum, in eV/Å")

    @field_validator("calculator")
    @classmethod
    def _validate_calculator_name(cls, name: str) -> str:
        if name.lower() in BUILT_IN_CALCULATORS:
            return name.lower()
        if "." not in name and ":" not in name:
            choices = ", ".join(BUILT_IN_CALCULATORS)
            raise ValueError(f'use one of {choices}, or an import path like "ase.calculators.emt.EMT"')
        return name

    @model_validator(mode="after")
    def _validate_dftb_keys(self) -> Self:
        if self.calculator == "dftb+" and self.slater_koster is None:
            raise ValueError(
                'calculator = "dftb+" needs its parameter files: add slater_koster = "DIRECTORY"'
            )
        if self.calculator != "dftb+" and (self.slater_koster or self.command != "dftb+"):
            raise ValueError('slater_koster and command are for DFTB+: add calculator = "dftb+"')
        return self

    def describe_method(self) -> dict[str, Any]:
        """Return the settings that determine the calculator's energies, as JSON values."""
        parameters = self.model_dump(mode="json")["parameters"]
        if self.calculator == "tensornet" and "model" in parameters:
            # The weights identify the model, so that its directory may be moved.
            parameters["model"] = self.make_calculator_factory().compute_fingerprint()
        method = {
            "calculator": self.calculator,
            "parameters": {
                key: value for key, value in parameters.items() if key.lower() not in SOLVER_KEYWORDS
            },
        }
        if self.slater_koster:
            # The H-H file identifies the set, so that the set may be moved or gain elements.
            path = self.slater_koster / "H-H.skf"
            tokens = path.read_bytes().split() if path.is_file() else []
            method["slater_koster"] = hashlib.sha256(b" ".join(tokens)).hexdigest()[:16]
        return method

    def make_calculator_factory(self) -> CalculatorFactory:
        """Return the factory of the configured calculator."""
        from catsieve.potentials.calculators import make_calculator_factory  # imports ase.io, which is slow

        return make_calculator_factory(
            self.calculator,
            self.parameters,
            self.modules,
            "candidates.search",
            self.slater_koster,
            self.command,
        )


class SearchTask(NamedTuple):
    """The input of one search. `Job.task` holds it as a record, whose keys are a stored format."""

    smiles: str
    seed: int
    isomers: list[str]  # the network's other species with this formula; their minima are kept too
    config_record: dict[str, Any]  # the SearchConfig as JSON values
    method: dict[str, Any] | None = None  # of `SearchConfig.describe_method`; a campaign refuses a change

    @classmethod
    def from_record(cls, record: Mapping[str, Any]) -> Self:
        """Return the task that `record`, a `Job.task`, holds."""
        return cls(
            record["smiles"], record["seed"], record["network"], record["search"], record.get("method")
        )

    def to_record(self) -> dict[str, Any]:
        """Return the value for `Job.task`."""
        return {
            "smiles": self.smiles,
            "seed": self.seed,
            "network": self.isomers,
            "search": self.config_record,
            "method": self.method,
        }

    def parse_config(self) -> SearchConfig:
        """Return the validated `config_record`."""
        return SearchConfig.model_validate(self.config_record)
