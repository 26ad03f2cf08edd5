"""Resolution of `potential.model` to a record from which any process can load the potential. No torch."""

import hashlib
import json
import logging
import pkgutil
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, field, replace
from functools import lru_cache
from pathlib import Path
from typing import Any, Self

from catsieve.core.errors import InputError
from catsieve.potentials.ase_adapters import CalculatorPotential, PotentialCalculator
from catsieve.potentials.calculators import PACKAGED_CALCULATORS, CalculatorFactory, make_calculator_factory
from catsieve.potentials.config import PotentialConfig
from catsieve.potentials.interface import Potential
from catsieve.potentials.model_files import (
    DEFAULT_MODEL_NAME,
    TENSORNET_LOADER,
    TENSORNET_NAME,
    fetch_default_model,
    read_model_files,
)

logger = logging.getLogger(__name__)

TENSORNET_CITATION = "Simeon and De Fabritiis, Adv. Neural Inf. Process. Syst. 36 (2023), arXiv:2306.06482"
MATPES_CITATION = "Kaplan et al., A foundational potential energy surface dataset for materials (2025)"


@dataclass(frozen=True)
class PotentialSource:
    """Where a potential comes from. The field names are the keys of its stored record.

    Attributes:
        label: The name to show to the user.
        fingerprint: A digest of the weights, or of the calculator's name, parameters and code.
        directory: The model directory, or the directory that is searched for the calculator's module.
        calculator: The name or import path of an ASE calculator, or None for a TensorNet.
        parameters: The calculator's keyword arguments, as JSON values.
        device: The value of `potential.device`.
    """

    label: str
    fingerprint: str
    directory: str
    calculator: str | None = None
    parameters: dict[str, Any] = field(default_factory=dict, hash=False)
    device: str = "auto"

    @property
    def credit(self) -> dict[str, str]:
        """The papers to cite, by topic. Empty for an ASE calculator."""
        citations = {} if self.calculator else {"TensorNet": TENSORNET_CITATION}
        return citations | ({"MatPES": MATPES_CITATION} if self.label == DEFAULT_MODEL_NAME else {})

    @classmethod
    def from_directory(cls, directory: Path, device: str = "auto") -> Self:
        """Return the source of the TensorNet in `directory`, or raise InputError if it holds none."""
        directory = directory.resolve()
        fingerprint = read_model_files(directory).compute_fingerprint()
        return cls(directory.name, fingerprint, str(directory), device=device)

    @classmethod
    def from_record(cls, record: Mapping[str, Any]) -> Self:
        """Return the source that `to_record` gave `record` for."""
        return cls(**record)

    def to_record(self) -> dict[str, Any]:
        """Return the fields as JSON values."""
        return asdict(self)

    def load(self) -> Potential:
        """Return the potential. Callers in one process share it, so none may modify it.

        Raises:
            InputError: If it cannot be loaded, or its weights no longer have `fingerprint`.
        """
        return _load_potential(self)

    def build_calculator(self) -> Any:
        """Return a new ASE calculator for the potential."""
        if self.calculator is None:
            return PotentialCalculator(self.load())
        return _make_factory(self.calculator, self.parameters, Path(self.directory)).build_calculator()

    def find_unsupported(self, symbols: Iterable[str]) -> list[str]:
        """Return those of the element `symbols` that the potential is known not to cover, sorted."""
        if self.calculator is None:
            return read_model_files(Path(self.directory)).architecture.find_unsupported(symbols)
        return _make_factory(self.calculator, self.parameters, Path(self.directory)).find_unsupported(symbols)


def resolve_potential(config: PotentialConfig, base_directory: Path, is_dft: bool) -> PotentialSource | None:
    """Return the source of the configured potential, and download the default weights if they are needed.

    Args:
        config: The [potential] section.
        base_directory: The base of a relative model directory, and the directory of the user's modules.
        is_dft: Whether the simulator is a DFT code. If not, "auto" means "none".

    Returns:
        None for "none", and for "auto" without weights, which is logged as a warning.

    Raises:
        InputError: If a potential that is named cannot be used.
    """
    model = config.model
    if model == "none" or (model == "auto" and not is_dft):
        return None
    directory = base_directory / Path(model).expanduser()
    is_default = model in ("auto", TENSORNET_NAME)
    is_import_path = "/" not in model and bool({".", ":"} & set(model)) and not directory.is_dir()
    if is_import_path or model in PACKAGED_CALCULATORS:
        parameters = config.model_dump(mode="json")["parameters"]
        factory = _make_factory(model, parameters, base_directory)
        factory.check_setup()
        identity = json.dumps([model, parameters, factory.compute_fingerprint()], sort_keys=True)
        fingerprint = hashlib.sha256(identity.encode()).hexdigest()[:16]
        return PotentialSource(model, fingerprint, str(base_directory.resolve()), model, parameters)

    if config.parameters:
        raise InputError(f'potential.parameters is for an ASE calculator, not "{model}": remove it')
    if not is_default and not directory.is_dir():
        names = ", ".join(["auto", "none", TENSORNET_NAME, *PACKAGED_CALCULATORS])
        raise InputError(
            f"potential.model: there is no directory {directory}: use one of {names}, a model directory, "
            'or an import path like "ase.calculators.emt.EMT"'
        )
    try:
        if not is_default:
            return PotentialSource.from_directory(directory, config.device)
        return replace(
            PotentialSource.from_directory(fetch_default_model(), config.device), label=DEFAULT_MODEL_NAME
        )
    except InputError as error:
        if model != "auto":
            raise InputError(f"potential.model: {error}") from error
        logger.warning("Running without the potential %s: %s", DEFAULT_MODEL_NAME, error)
        return None


def _make_factory(name: str, parameters: Mapping[str, Any], module_directory: Path) -> CalculatorFactory:
    return make_calculator_factory(name, parameters, module_directory, "potential", name_key="model")


@lru_cache(maxsize=4)  # bounded, because each round of fine-tuning adds a source
def _load_potential(source: PotentialSource) -> Potential:
    if source.calculator is not None:
        return CalculatorPotential(source.build_calculator())
    directory = Path(source.directory)
    if read_model_files(directory).compute_fingerprint() != source.fingerprint:
        raise InputError(f"the weights in {directory} have changed since the run started: restart it")
    return pkgutil.resolve_name(TENSORNET_LOADER)(directory, source.device)
