"""The factory that validates and builds ASE calculators, for the search, the potential and the simulator."""

import hashlib
import importlib.metadata
import importlib.util
import inspect
import pkgutil
import sys
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from ase import Atoms
from ase.calculators import emt
from ase.data import atomic_numbers

from catsieve.core.errors import InputError
from catsieve.core.plugins import load_plugin
from catsieve.potentials.ase_adapters import PotentialCalculator
from catsieve.potentials.dftb import DftbCalculator, DftbSetup, compute_kpoint_grid
from catsieve.potentials.model_files import (
    TENSORNET_LOADER,
    TENSORNET_NAME,
    fetch_default_model,
    read_model_files,
)

EXAMPLE_IMPORT_PATH = "ase.calculators.emt.EMT"
REFERENCE_ORBITAL_COUNT = 270  # the system size at which the tight-binding cost estimates are calibrated


class PackagedCalculator(NamedTuple):
    """A built-in calculator that an optional Python package provides."""

    package: str
    max_atomic_number: int
    import_path: str  # a string, so that the package is imported only by the process that needs it
    default_parameters: dict[str, Any]


XTB_IMPORT_PATH = "catsieve.potentials.xtb.XtbCalculator"
PACKAGED_CALCULATORS = {
    "gfn1-xtb": PackagedCalculator("tblite", 86, XTB_IMPORT_PATH, {"method": "GFN1-xTB"}),
    "gfn2-xtb": PackagedCalculator("tblite", 86, XTB_IMPORT_PATH, {"method": "GFN2-xTB"}),
    "chgnet": PackagedCalculator("chgnet", 94, "catsieve.potentials.chgnet.ChgnetForceCalculator", {}),
}


@dataclass(frozen=True)
class CalculatorFactory:
    """Validates and builds the ASE calculator at an import path. Subclasses handle the built-in names.

    Attributes:
        name: The config's `calculator`: the import path of a class or function, or a built-in name.
        parameters: The calculator's keyword arguments.
        module_directory: The directory that is searched for the user's module.
        config_section: The section that error messages name, such as "simulator".
        parameters_key: The key of `parameters` in that section.
        name_key: The key of `name` in that section.
    """

    name: str
    parameters: Mapping[str, Any]
    module_directory: Path
    config_section: str
    parameters_key: str = "parameters"
    name_key: str = "calculator"

    def check_setup(self, symbols: Iterable[str] = ()) -> None:
        """Check the installation and the parameters, without loading a model or writing a file.

        Args:
            symbols: The elements that will be calculated. Only built-in calculators know their coverage.

        Raises:
            InputError: If every calculation would fail.
        """
        signature = inspect.signature(self._resolve_constructor())
        try:
            signature.bind(**self.parameters)
        except TypeError as error:
            raise self._make_parameters_error(error, f"{self.name}{signature}") from None

    def build_calculator(self, work_directory: Path | None = None) -> Any:
        """Return a new ASE calculator. If it writes files, they go to `work_directory`, when that is given.

        Raises:
            InputError: If the calculator cannot be imported.
        """
        calculator = self._resolve_constructor()(**self._get_keywords())
        if work_directory is not None and hasattr(calculator, "directory"):
            calculator.directory = work_directory
        return calculator

    def find_unsupported(self, symbols: Iterable[str]) -> list[str]:
        """Return those of the element `symbols` that the calculator is known not to cover, sorted."""
        return sorted(set(symbols) - emt.parameters.keys()) if self._resolve_constructor() is emt.EMT else []

    def compute_fingerprint(self) -> str:
        """Return a digest of the calculator's module, its package's version and the files in `parameters`."""
        module_name = getattr(self._resolve_constructor(), "__module__", "")
        module_path = getattr(sys.modules.get(module_name), "__file__", None)
        version = getattr(sys.modules.get(module_name.partition(".")[0]), "__version__", "")
        digest = hashlib.sha256(str(version).encode())
        for value in [module_path, *self.parameters.values()]:
            if isinstance(value, str) and (path := self.module_directory / value).is_file():
                digest.update(path.read_bytes())
        return digest.hexdigest()

    def get_version(self, calculator: Any) -> str | None:
        """Return the version of the package or program behind `calculator`, which must have run."""
        package_name = type(calculator).__module__.partition(".")[0]
        version = getattr(sys.modules.get(package_name), "__version__", None)
        return str(version) if version else None

    def estimate_seconds_per_call(self, atoms: Atoms) -> float | None:
        """Return the approximate time of one force call on `atoms` on one core, or None if it is unknown."""
        return None

    def _get_import_path(self) -> str:
        return self.name

    def _get_keywords(self) -> Mapping[str, Any]:
        return self.parameters

    def _resolve_constructor(self) -> Callable[..., Any]:
        key = f"{self.config_section}.{self.name_key}"
        return load_plugin(self._get_import_path(), self.module_directory, key, EXAMPLE_IMPORT_PATH)

    def _check_elements(self, symbols: Iterable[str]) -> None:
        if unsupported := ", ".join(self.find_unsupported(symbols)):
            raise self._make_name_error(f"has no parameters for {unsupported}: choose another calculator")

    def _make_name_error(self, problem: str) -> InputError:
        return InputError(f'{self.config_section}.{self.name_key}: "{self.name}" {problem}')

    def _make_parameters_error(self, error: TypeError, constructor_label: str) -> InputError:
        key = f"{self.config_section}.{self.parameters_key}"
        return InputError(f"{key}: {error}: give the keywords of {constructor_label}")


class PackagedCalculatorFactory(CalculatorFactory):
    """The factory for a `name` in PACKAGED_CALCULATORS."""

    @property
    def _entry(self) -> PackagedCalculator:
        return PACKAGED_CALCULATORS[self.name]

    def check_setup(self, symbols: Iterable[str] = ()) -> None:
        if importlib.util.find_spec(self._entry.package) is None:
            raise self._make_name_error(f"needs a package: pip install {self._entry.package}")
        self._check_elements(symbols)
        if self.name == "chgnet":  # checking its keywords would import torch
            return
        try:
            self.build_calculator()  # tblite's constructor is instant
        except TypeError as error:
            raise self._make_parameters_error(error, self.name) from None

    def find_unsupported(self, symbols: Iterable[str]) -> list[str]:
        return sorted(
            {symbol for symbol in symbols if atomic_numbers[symbol] > self._entry.max_atomic_number}
        )

    def compute_fingerprint(self) -> str:
        return importlib.metadata.version(self._entry.package)  # importing the package may import torch

    def get_version(self, calculator: Any) -> str | None:
        return importlib.metadata.version(self._entry.package)

    def estimate_seconds_per_call(self, atoms: Atoms) -> float | None:
        if self.name == "chgnet":
            return 0.004 * len(atoms)
        return 0.1 + 1.2 * (_count_orbitals(atoms) / REFERENCE_ORBITAL_COUNT) ** 2.8

    def _get_import_path(self) -> str:
        return self._entry.import_path

    def _get_keywords(self) -> Mapping[str, Any]:
        return {**self._entry.default_parameters, **self.parameters}


@dataclass(frozen=True, kw_only=True)
class DftbCalculatorFactory(CalculatorFactory):
    """The factory for DFTB+, whose `parameters` are the keywords of its Hamiltonian block."""

    setup: DftbSetup

    def check_setup(self, symbols: Iterable[str] = ()) -> None:
        self.setup.check_installation(list(symbols), self.config_section)

    def build_calculator(self, work_directory: Path | None = None) -> DftbCalculator:
        return DftbCalculator(self.setup, self.parameters, (work_directory or Path()) / "dftb")

    def get_version(self, calculator: Any) -> str | None:
        return calculator.program_version

    def estimate_seconds_per_call(self, atoms: Atoms) -> float | None:
        kpoint_count = int(np.prod(compute_kpoint_grid(atoms)))
        return 0.1 + 0.25 * kpoint_count * (_count_orbitals(atoms) / REFERENCE_ORBITAL_COUNT) ** 2.7


class TensorNetCalculatorFactory(CalculatorFactory):
    """The factory for TensorNet. Its `parameters` are `model`, a model directory, and `device`."""

    def check_setup(self, symbols: Iterable[str] = ()) -> None:
        """Check the parameters and the elements. The default weights are downloaded to the cache."""
        if unknown_keywords := ", ".join(sorted(self.parameters.keys() - {"model", "device"})):
            error = TypeError(f"unknown keyword {unknown_keywords}")
            raise self._make_parameters_error(error, f"{self.name}(model, device)")
        self._check_elements(symbols)

    def build_calculator(self, work_directory: Path | None = None) -> PotentialCalculator:
        load_potential = pkgutil.resolve_name(TENSORNET_LOADER)
        device = self.parameters.get("device", "auto")
        return PotentialCalculator(load_potential(self._get_model_directory(), device))

    def find_unsupported(self, symbols: Iterable[str]) -> list[str]:
        return read_model_files(self._get_model_directory()).architecture.find_unsupported(symbols)

    def compute_fingerprint(self) -> str:
        return read_model_files(self._get_model_directory()).compute_fingerprint()

    def get_version(self, calculator: Any) -> str:
        return self.compute_fingerprint()

    def estimate_seconds_per_call(self, atoms: Atoms) -> float | None:
        return 0.005 + 2e-4 * len(atoms) + 5e-6 * len(atoms) ** 2

    def _get_model_directory(self) -> Path:
        if "model" in self.parameters:
            return self.module_directory / Path(str(self.parameters["model"])).expanduser()
        return fetch_default_model()


def make_calculator_factory(
    name: str,
    parameters: Mapping[str, Any],
    module_directory: Path,
    config_section: str,
    slater_koster_directory: Path | None = None,
    dftb_command: str = "dftb+",
    name_key: str = "calculator",
) -> CalculatorFactory:
    """Return the factory for a built-in name or an import path.

    Args:
        name: "dftb+", "tensornet", a key of PACKAGED_CALCULATORS, or an import path.
        parameters: The calculator's keyword arguments.
        module_directory: The directory of the user's modules, and the base of a relative `dftb_command`.
        config_section: The section that error messages name.
        slater_koster_directory: The parameter set. Required for "dftb+".
        dftb_command: The path of the DFTB+ program, or a command line.
        name_key: The key of `name` in `config_section`.
    """
    if name == "dftb+":
        assert slater_koster_directory is not None
        setup = DftbSetup(slater_koster_directory, dftb_command, module_directory)
        return DftbCalculatorFactory(name, parameters, module_directory, config_section, setup=setup)
    if name == TENSORNET_NAME:
        return TensorNetCalculatorFactory(name, parameters, module_directory, config_section)
    factory_class = PackagedCalculatorFactory if name in PACKAGED_CALCULATORS else CalculatorFactory
    return factory_class(name, parameters, module_directory, config_section, name_key=name_key)


def _count_orbitals(atoms: Atoms) -> int:
    """Return the approximate size of a tight-binding basis for `atoms`."""
    return int(np.select([atoms.numbers <= 2, atoms.numbers <= 10], [2, 4], 9).sum())
