"""Thermodynamic stability of a surface: its surface energy and the substitution energy of its dopants.

Energies are in eV, and NaN where a reference is unknown.
"""

import logging
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import numpy as np
from ase import Atoms
from ase.data import atomic_numbers, chemical_symbols

from catsieve.core.errors import InputError
from catsieve.energetics.references import DEFAULT_REFERENCE_GASES, GasReferenceScheme, ReferenceConfig
from catsieve.structures.surface import Substitution

MAX_SURFACE_ENERGY_EV_PER_A2 = 1.0  # 16 J/m²; unrelaxed diamond (100) has about 0.6
MAX_SUBSTITUTION_ENERGY_EV = 20.0  # for each dopant

log = logging.getLogger(__name__)


class Stability(NamedTuple):
    surface_energy: float  # eV/Å²
    substitution_energy: float  # eV; NaN for an undoped surface


STABILITY_COLUMNS = list(Stability._fields)


@dataclass(frozen=True)
class ChemicalPotentials:
    """The reference energies of a slab's atoms."""

    config: ReferenceConfig
    element_energies: dict[str, float]  # per atom, from `config` and the default gases
    bulk_composition: Counter[str]  # of the campaign's bulk job; empty if it has none
    bulk_energy: float  # the total energy of that job

    @classmethod
    def from_energies(
        cls,
        config: ReferenceConfig,
        gas_energies: Mapping[str, float],
        bulk_composition: Counter[str],
        bulk_energy: float,
    ) -> ChemicalPotentials:
        """Derive each element's energy from `config` and the total `gas_energies`, by gas name.

        An invalid `config` gives a warning and no element energies, so that results stay readable.
        """
        element_energies: dict[str, float] = {}
        try:
            scheme = GasReferenceScheme(config)
        except InputError as error:
            log.warning("%s. Until then, surface and substitution energies may be missing", error)
            return cls(config, element_energies, bulk_composition, bulk_energy)
        for element in {*config, *DEFAULT_REFERENCE_GASES}:
            with suppress(InputError):  # its references are linearly dependent or incomplete
                reaction = scheme.get_reactions({element: [atomic_numbers[element]]})[element]
                energy = reaction.compute_reference_energy(gas_energies)
                if np.isfinite(energy):
                    element_energies[element] = energy
        return cls(config, element_energies, bulk_composition, bulk_energy)

    def compute_bulk_energy(self, composition: Counter[str]) -> float:
        """Return the energy that the atoms of an undoped slab with `composition` have in the bulk."""
        if self.bulk_composition:
            return self._compute_energy_from_bulk(composition)
        # A compound's elements, or a gas, would add a formation energy that grows with the thickness.
        (element, count), *other_elements = composition.items()
        energy = self.config.get(element)
        return np.nan if other_elements or energy is None or isinstance(energy, str) else count * energy

    def compute_atom_energy(self, element: str) -> float:
        """Return the chemical potential of `element`, as a host atom or a dopant."""
        overrides_bulk = element in self.config and len(self.bulk_composition) > 1
        if element in self.bulk_composition and not overrides_bulk:
            return self._compute_energy_from_bulk(Counter([element]))
        return self.element_energies.get(element, np.nan)

    def _compute_energy_from_bulk(self, composition: Counter[str]) -> float:
        """Split `composition` into bulk cells and excess atoms, using as few other references as possible."""
        configured = self.config.keys() & self.element_energies.keys()
        for excess_elements in (set(), configured, self.element_energies.keys()):
            cell_counts = {
                composition[element] / count
                for element, count in self.bulk_composition.items()
                if element not in excess_elements
            }
            if len(cell_counts) == 1:
                cell_count = cell_counts.pop()
                excess_energy = sum(
                    (composition[element] - cell_count * count) * self.element_energies[element]
                    for element, count in self.bulk_composition.items()
                    if element in excess_elements
                )
                return cell_count * self.bulk_energy + excess_energy
        return np.nan


class StabilityCalculator:
    """Computes the stability of the surfaces that derive from one undoped slab `template`."""

    def __init__(self, template: Atoms, potentials: ChemicalPotentials) -> None:
        self._numbers = template.numbers
        self._area = template.cell.area(2)
        self._bulk_energy = potentials.compute_bulk_energy(Counter(template.get_chemical_symbols()))
        self._get_atom_energy = cache(lambda number: potentials.compute_atom_energy(chemical_symbols[number]))

    def compute_stability(
        self, substitutions: Sequence[Substitution], slab_energy: float, pristine_energy: float
    ) -> Stability:
        """Return the stability of the template with `substitutions`.

        Args:
            substitutions: Empty for the undoped surface.
            slab_energy: The total energy of the clean slab.
            pristine_energy: The total energy of the undoped clean slab, or NaN.
        """
        exchange_energy = sum(
            self._get_atom_energy(substitution.atomic_number)
            - self._get_atom_energy(self._numbers[substitution.atom_index])
            for substitution in substitutions
        )
        excess_energy = slab_energy - self._bulk_energy - exchange_energy
        substitution_energy = slab_energy - pristine_energy - exchange_energy if substitutions else np.nan
        return Stability(excess_energy / (2 * self._area), substitution_energy)

    def is_plausible(self, stability: Stability, substitution_count: int) -> bool:
        """Return whether a real surface with `substitution_count` dopants could have `stability`.

        A wrong slab, bulk or reference energy makes it false. NaN counts as plausible.
        """
        max_substitution_energy = MAX_SUBSTITUTION_ENERGY_EV * substitution_count
        if abs(stability.substitution_energy) > max_substitution_energy:
            return False
        if np.isfinite(stability.substitution_energy):
            undoped_energy = stability.surface_energy - stability.substitution_energy / (2 * self._area)
            return not abs(undoped_energy) > MAX_SURFACE_ENERGY_EV_PER_A2
        max_surface_energy = MAX_SURFACE_ENERGY_EV_PER_A2 + max_substitution_energy / (2 * self._area)
        return not abs(stability.surface_energy) > max_surface_energy
