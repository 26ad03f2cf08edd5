"""The [simulator] config section."""

import re
from difflib import get_close_matches
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt, field_validator, model_validator

from catsieve.core.config import ConfigPath, Section
from catsieve.simulators.dft_codes import DFT_CODES, get_code_spec

IN_PROCESS_CODES = ("ase", "replay")
BUILT_IN_CODES = (*DFT_CODES, *IN_PROCESS_CODES)
CODE_BY_ALIAS = {alias: code for code, spec in DFT_CODES.items() for alias in spec.aliases}


class ElementConfig(Section):
    """The settings of one element, in [simulator.elements]."""

    u: NonNegativeFloat | None = Field(None, description="The effective Hubbard U (U − J), in eV")
    orbital: Literal["p", "d", "f"] | None = Field(
        None, description="The shell that U acts on. By default, that of the element's block"
    )
    moment: float | None = Field(None, description="The initial moment in slabs and crystals, in μB")
    pseudopotential: str | None = Field(
        None, description='A POTCAR directory ("Mo_sv"), a UPF file name, or a GPAW setup type ("10")'
    )


class SimulatorConfig(Section):
    """The simulator, and the settings of its calculations."""

    code: str = Field(
        description='"vasp", "espresso", "gpaw", "ase", "replay", or the import path of your own simulator'
    )
    command: str | None = Field(
        None,
        description='The shell command that starts the code, such as "srun vasp_std". {ranks} and {threads} '
        "are substituted. By default the code's executable, under mpirun if the job has several ranks",
    )
    environment: dict[str, str] = Field({}, description="Environment variables for the command")
    pseudopotentials: ConfigPath | None = Field(
        None,
        description="The pseudopotential directory. By default VASP_PP_PATH, ESPRESSO_PSEUDO, or GPAW's data",
    )
    fingerprints: dict[str, str] = Field(
        {},
        description="The required pseudopotential fingerprint of each element, as `campaign check` "
        "prints it. A campaign sets these for its jobs",
    )
    file_fingerprints: dict[str, str] = Field(
        {},
        description="The required digests of the user's modules and model files. "
        "A campaign sets these for its jobs",
    )
    default_cutoffs: dict[str, PositiveInt | PositiveFloat] = Field(
        {},
        description="ENCUT, or ecutwfc and ecutrho, where `parameters` omits them. "
        "A campaign sets these for its jobs, from its pseudopotentials",
    )
    calculator: str | None = Field(None, description='For "ase": the import path of a class or factory')
    modules: ConfigPath = Field(
        Path(), validate_default=True, description="An extra directory to search for an import path's module"
    )
    labels: ConfigPath | None = Field(None, description='For "replay": a table of name and adsorption_energy')

    # Clean and adsorbed slabs share one section, so that their energies can be subtracted.
    parameters: dict[str, Any] = Field({}, description="The code's own keywords, passed as written")
    gas_parameters: dict[str, Any] = Field({}, description="Keywords that override those for molecules")
    bulk_parameters: dict[str, Any] = Field({}, description="Keywords that override those for the crystal")
    elements: dict[str, ElementConfig] = Field({}, description="U, moment and pseudopotential, by element")

    fmax: PositiveFloat = Field(
        0.05, description="The force tolerance, in eV/Å. The crystal's is a fifth of it"
    )
    max_steps: PositiveInt = Field(
        200, description="The maximum number of optimizer steps, over all attempts"
    )
    scf_tolerance: PositiveFloat = Field(1e-4, description="The SCF tolerance on the total energy, in eV")
    kpoint_spacing: PositiveFloat = Field(0.25, description="In 1/Å, including 2π. The grid is Γ-centered")
    spin: Literal["auto", "on", "off"] = Field(
        "auto",
        description='Spin polarization of slabs and crystals; "auto" follows `spin_rule`. '
        "A molecule always has its own spin state",
    )
    spin_rule: Literal["localized", "magnetic-elements"] = Field(
        "localized",
        description='What spin = "auto" polarizes: every cell where an unpaired electron can localize, '
        "or only those with moments or magnetic elements",
    )
    dipole: bool = Field(True, description="The dipole correction, for slabs")
    dispersion: Literal["d3", "d3-bj"] | None = Field(
        None, description="Grimme's D3 correction, with zero or Becke-Johnson damping"
    )
    gas_vacuum: float = Field(6.0, ge=2.0, description="The vacuum on each side of a molecule, in Å")
    restart_storage: NonNegativeFloat = Field(
        50.0, description="The limit on the wavefunctions that all paused jobs keep, in GB. 0 writes none"
    )

    @field_validator("code")
    @classmethod
    def _normalize_code(cls, code: str) -> str:
        is_import_path = re.fullmatch(r"\w+([.:]\w+)+", code) and code not in CODE_BY_ALIAS
        if is_import_path:
            return code
        name = code.strip().lower()
        if name in BUILT_IN_CODES:
            return name
        matches = get_close_matches(CODE_BY_ALIAS.get(name, name), BUILT_IN_CODES, n=1)
        if matches:
            raise ValueError(f"{code!r} is not known; did you mean {matches[0]}?")
        raise ValueError(f"{code!r} is not known; use one of {', '.join(BUILT_IN_CODES)}, or an import path")

    @field_validator("spin", mode="before")
    @classmethod
    def _parse_spin(cls, value: object) -> object:
        if isinstance(value, bool):
            return "on" if value else "off"
        return value

    @field_validator("dispersion", mode="before")
    @classmethod
    def _parse_dispersion(cls, value: object) -> object:
        if isinstance(value, bool):
            return "d3-bj" if value else None
        return re.sub(r"\W*bj\W*", "-bj", value.lower()) if isinstance(value, str) else value

    @field_validator("environment", mode="before")
    @classmethod
    def _parse_environment(cls, table: Any) -> Any:
        if not isinstance(table, dict):
            return table
        for name in table:
            if not re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII):
                raise ValueError(f"{name!r} is not a valid variable name: use letters, digits and _")
        return {name: str(value) if type(value) in (int, float) else value for name, value in table.items()}

    @field_validator("elements", "fingerprints")
    @classmethod
    def _normalize_symbols(cls, table: dict[str, Any]) -> dict[str, Any]:
        normalized = {}
        for key, value in table.items():
            symbol = key.strip().capitalize()
            if symbol in normalized:
                raise ValueError(f"the element {symbol} is given twice: keep one")
            normalized[symbol] = value
        return normalized

    @model_validator(mode="after")
    def _check_keys_match_code(self) -> Self:
        for key, code, example in [
            ("calculator", "ase", "ase.calculators.emt.EMT"),
            ("labels", "replay", "labels.csv"),
        ]:
            is_set = getattr(self, key) is not None
            if self.code == code and not is_set:
                raise ValueError(f'code = "{code}" needs simulator.{key}: add {key} = "{example}"')
            if self.code != code and is_set:
                raise ValueError(f'simulator.{key} is for code = "{code}": remove it, or change the code')
        for keyword in self.default_cutoffs:
            if keyword not in get_code_spec(self.code).cutoff_keywords:
                raise ValueError(
                    f'simulator.default_cutoffs.{keyword} is not for code = "{self.code}": remove it'
                )
        if self.code in IN_PROCESS_CODES:
            dft_keys = ["command", "environment", "pseudopotentials", "dispersion"]
            unused_keys = [key for key in dft_keys if getattr(self, key)]
            unused_keys += [
                f"elements.{symbol}"
                for symbol, element in self.elements.items()
                if element.u or element.pseudopotential
            ]
            if unused_keys:
                raise ValueError(
                    f'simulator.{unused_keys[0]} would have no effect with code = "{self.code}": remove it, '
                    "and give a calculator its settings in simulator.parameters"
                )
        return self
