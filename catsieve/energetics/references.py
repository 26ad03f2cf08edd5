"""Reference schemes, which define an adsorption energy in terms of total energies. All energies are in eV.

    adsorption energy = E(adsorbed) - E(clean slab) - sum(coefficient * E(gas)) - constant

A `ReferenceScheme` derives each adsorbate's `Reaction` from the config. The store keeps the reactions, so a
reader evaluates them without the scheme.
"""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import ClassVar

import numpy as np
from ase import Atoms
from ase.data import chemical_symbols
from ase.formula import Formula

from catsieve.core.errors import InputError
from catsieve.core.job_kinds import GAS, JobKey
from catsieve.core.jobs import Job

DEFAULT_REFERENCE_GASES = {
    "H": "H2",
    "C": "CH4",
    "N": "N2",
    "O": "H2O",
    "F": "HF",
    "Si": "SiH4",
    "P": "PH3",
    "S": "H2S",
    "Cl": "HCl",
}
MAX_COEFFICIENT_DENOMINATOR = 10_000

type ReferenceConfig = Mapping[str, str | float]  # [references]: a molecule or eV per atom, by element
type AdsorbateNumbers = Mapping[str, Sequence[int] | np.ndarray]  # atomic numbers, by adsorbate name


@dataclass(frozen=True)
class Reaction:
    """The reaction that forms one adsorbate from its references."""

    gases: dict[str, float]  # stoichiometric coefficient by gas name; negative for a product
    constant: float  # eV: the sum over the elements whose reference is an energy per atom
    equation: str  # such as "* + H2O -> O* + H2"

    def compute_reference_energy(self, gas_energies: Mapping[str, float], slab_energy: float = 0.0) -> float:
        """Return `slab_energy` plus the adsorbate's reference energy; NaN if `gas_energies` lacks a gas."""
        gas_sum = sum(coefficient * gas_energies.get(gas, np.nan) for gas, coefficient in self.gases.items())
        return slab_energy + gas_sum + self.constant

    def compute_adsorption_energy(
        self, energy: float, gas_energies: Mapping[str, float], slab_energy: float = 0.0
    ) -> float:
        """Return the adsorption energy, or NaN if a term is missing.

        Args:
            energy: The total energy of the adsorbed slab.
            gas_energies: The total energy of each gas, by name.
            slab_energy: The total energy of the clean slab; 0 if it is already subtracted from `energy`.
        """
        return energy - self.compute_reference_energy(gas_energies, slab_energy)

    def get_job_coefficients(self, candidate_key: JobKey, slab_key: JobKey) -> dict[JobKey, float]:
        """Return the coefficient of each job's total energy in the adsorption energy of `candidate_key`."""
        gas_coefficients = {(GAS.name, gas): -coefficient for gas, coefficient in self.gases.items()}
        return {candidate_key: 1.0, slab_key: -1.0, **gas_coefficients}


class ReferenceScheme(ABC):
    """Defines what a campaign's adsorption energies are relative to."""

    has_reference_jobs: ClassVar[bool]  # whether a candidate needs its clean slab and gases calculated
    config: ReferenceConfig

    @abstractmethod
    def get_reactions(self, adsorbates: AdsorbateNumbers) -> dict[str, Reaction]:
        """Return the reaction of each of `adsorbates` that needs one.

        Raises:
            InputError: An element has no reference, or the references are linearly dependent.
        """

    @abstractmethod
    def create_gas_jobs(self, adsorbates: AdsorbateNumbers) -> list[Job]:
        """Return one job for each gas in the reactions of `adsorbates`. Raises as `get_reactions` does."""


class ReplayReferenceScheme(ReferenceScheme):
    """For a simulator whose results are already adsorption energies."""

    has_reference_jobs = False

    def __init__(self) -> None:
        self.config = {}

    def get_reactions(self, adsorbates: AdsorbateNumbers) -> dict[str, Reaction]:
        return {}

    def create_gas_jobs(self, adsorbates: AdsorbateNumbers) -> list[Job]:
        return []


class GasReferenceScheme(ReferenceScheme):
    """References each element to a gas molecule, or to a given energy per atom.

    Args:
        config: The [references] table. Other elements use `DEFAULT_REFERENCE_GASES`.

    Raises:
        InputError: A key of `config` is not an element, or a molecule is unknown or lacks its element.
    """

    has_reference_jobs = True

    def __init__(self, config: ReferenceConfig) -> None:
        for key, value in config.items():
            if key not in chemical_symbols[1:]:
                raise InputError(f"references.{key}: {_explain_invalid_key(key, value)}")
        self.config = config
        self._sources: dict[str, str | float] = {**DEFAULT_REFERENCE_GASES, **config}
        self._molecules: dict[str, Atoms] = {}
        for element in config:  # validate the entries that no adsorbate uses, too
            self._get_source_composition(element)

    def get_reactions(self, adsorbates: AdsorbateNumbers) -> dict[str, Reaction]:
        return {name: self._build_reaction(name, numbers) for name, numbers in adsorbates.items()}

    def create_gas_jobs(self, adsorbates: AdsorbateNumbers) -> list[Job]:
        reactions = self.get_reactions(adsorbates).values()
        gases = dict.fromkeys(gas for reaction in reactions for gas in reaction.gases)
        return [Job(GAS.name, gas, self._molecules[gas].copy()) for gas in gases]

    def _build_reaction(self, adsorbate: str, numbers: Sequence[int] | np.ndarray) -> Reaction:
        symbols = [chemical_symbols[number] for number in numbers]
        gases = {}
        constant = 0.0
        reactants = ["*"]
        products = [f"{_format_adsorbate(adsorbate, symbols)}*"]
        for element, amount in self._solve_stoichiometry(Counter(symbols)).items():
            source = self._sources[element]
            if isinstance(source, str):
                gases[source] = float(amount)
                species = source
            else:
                constant += float(amount) * source
                species = f"{element} ({source:g} eV)"
            side = reactants if amount > 0 else products
            side.append(species if abs(amount) == 1 else f"{abs(amount)} {species}")
        return Reaction(gases, constant, f"{' + '.join(reactants)} -> {' + '.join(products)}")

    def _solve_stoichiometry(self, composition: Counter[str]) -> dict[str, Fraction]:
        """Return the nonzero amounts of the elements' sources that sum to `composition`."""
        elements = sorted(composition)
        for element in elements:  # the list grows during the loop: O from H2O adds H
            elements += sorted(self._get_source_composition(element).keys() - set(elements))
        source_compositions = [self._get_source_composition(element) for element in elements]
        matrix = np.array([[source[element] for source in source_compositions] for element in elements])
        if np.linalg.matrix_rank(matrix) < len(elements):
            entries = ", ".join(f"references.{element} = {self._sources[element]!r}" for element in elements)
            raise InputError(f"{entries} do not fix each element's energy: change one to another molecule")
        solution = np.linalg.solve(matrix, [composition[element] for element in elements])
        amounts = [Fraction(amount).limit_denominator(MAX_COEFFICIENT_DENOMINATOR) for amount in solution]
        return {element: amount for element, amount in zip(elements, amounts, strict=True) if amount}

    def _get_source_composition(self, element: str) -> Counter[str]:
        """Return the atom counts of the molecule, or the single atom, that `element` is referenced to."""
        key = f"references.{element}"
        if element not in self._sources:
            raise InputError(f"{key} has no default: set it to a molecule, or to an energy per atom in eV")
        source = self._sources[element]
        if not isinstance(source, str):
            return Counter([element])
        if source not in self._molecules:
            try:
                self._molecules[source] = _build_gas(source)
            except InputError as error:
                raise InputError(f"{key}: {error}") from None
        composition = Counter(self._molecules[source].get_chemical_symbols())
        if element not in composition:
            raise InputError(f"{key}: {source} contains no {element}: name a molecule that does")
        return composition


def _build_gas(name: str) -> Atoms:
    from catsieve.structures.molecules import build_molecule  # reads the G2 table, which `status` avoids

    return build_molecule(name)


def _explain_invalid_key(key: str, value: str | float) -> str:
    """Return the fix for a `key` that is not an element. CO and NO are molecules, not cobalt and nobelium."""
    rule = "each key is an element's symbol"
    symbol = key.capitalize()
    try:
        elements = set(_build_gas(key).get_chemical_symbols())
    except InputError:
        elements = set()
    # RDKit also parses "NI" or "o" as a SMILES, so only the common elements indicate a molecule.
    is_symbol = symbol in chemical_symbols[1:]
    is_common_molecule = len(elements) > 1 and elements <= set("HCNOF")
    if not elements or (is_symbol and not is_common_molecule):
        return f"{rule}; write {symbol}" if is_symbol else f'{rule}, as in O = "O2"'
    element = min(elements, key=lambda element: (element == "H", element == "O", element))
    fix = f'{rule}; to use the molecule {key} as a reference, write {element} = "{key}"'
    return fix if isinstance(value, str) else f"{fix}, or give each of its elements an energy per atom"


def _format_adsorbate(name: str, symbols: list[str]) -> str:
    """Return `name`, with its formula if it is a SMILES that parses as another one: "CO (CH4O)"."""
    formula = Formula.from_list(symbols)
    try:
        return name if Formula(name.strip("*"), strict=True) == formula else f"{name} ({formula:hill})"
    except ValueError:
        return name
