"""Chemical potentials, and the surface and substitution energies that follow from them."""

from collections import Counter

import numpy as np
import pytest
from ase.build import fcc100
from ase.symbols import string2symbols

from catsieve.energetics.stability import ChemicalPotentials, StabilityCalculator
from catsieve.structures.surface import Substitution

NAN = np.nan


def create_potentials(bulk_formula, config, **gas_based_energies):
    configured_energies = {
        element: energy for element, energy in config.items() if not isinstance(energy, str)
    }
    return ChemicalPotentials(
        config, configured_energies | gas_based_energies, Counter(string2symbols(bulk_formula)), -120.0
    )


@pytest.mark.parametrize(
    ("potentials", "slab", "expected"),
    [
        (create_potentials("Mo8C4", {}), "Mo12C6", -180),
        (create_potentials("Mo8C4", {"Mo": -10, "C": -9}), "Mo12C6", -180),
        (create_potentials("Mo8C4", {}), "Mo12C7", NAN),
        (create_potentials("Mo8C4", {"C": -9}), "Mo12C7", -180 - 9),
        (create_potentials("Mo8C4", {}, C=-8), "Mo12C7", -180 - 8),
        (create_potentials("Mo8C4", {"Mo": -10}, C=-8), "Mo12C7", -210 + 2 * 10),
        (create_potentials("Mo8C4", {"Mo": -10, "C": -9}), "Mo12C7", NAN),
        (create_potentials("Cu4", {"Cu": -1}), "Cu10", -300),
        (create_potentials("", {"Cu": -3}), "Cu10", -30),
        (create_potentials("", {"Mo": -10, "C": -9}), "Mo12C6", NAN),
        (create_potentials("", {"C": "CH4"}, C=-8), "C8", NAN),
    ],
)
def test_bulk_energy_of_a_slab_composition(potentials, slab, expected):
    assert potentials.compute_bulk_energy(Counter(string2symbols(slab))) == pytest.approx(
        expected, nan_ok=True
    )


@pytest.mark.parametrize(
    ("potentials", "element", "expected"),
    [
        (create_potentials("Cu4", {"Cu": -1}), "Cu", -30),
        (create_potentials("Cu4", {}), "Ni", NAN),
        (create_potentials("Mo8C4", {}), "Mo", NAN),
        (create_potentials("Mo8C4", {"Mo": -10, "C": -9}), "Mo", -10),
        (create_potentials("Mo8C4", {"C": -9}), "Mo", (-120 + 4 * 9) / 8),
        (create_potentials("Mo8C4", {}, N=-8), "N", -8),
    ],
)
def test_chemical_potential_of_a_host_or_dopant_atom(potentials, element, expected):
    assert potentials.compute_atom_energy(element) == pytest.approx(expected, nan_ok=True)


@pytest.mark.parametrize(
    ("substitutions", "slab_energy", "excess_energy", "substitution_energy"),
    [((), -236.0, 4.0, NAN), ((Substitution(7, 28),), -241.5, 3.5, -0.5)],
)
def test_stability_of_an_undoped_or_doped_slab(
    substitutions, slab_energy, excess_energy, substitution_energy
):
    template = fcc100("Cu", (2, 2, 2), a=4.0, vacuum=5)  # each face has 32 Å²
    calculator = StabilityCalculator(template, create_potentials("Cu4", {"Ni": -35}))
    stability = calculator.compute_stability(substitutions, slab_energy, pristine_energy=-236.0)
    assert stability == pytest.approx((excess_energy / 64, substitution_energy), nan_ok=True)


@pytest.mark.parametrize(
    ("doped_error", "pristine_error", "bulk_error", "expected"),
    [(0, 0, 0, True), (-5, 0, 0, True), (-40, 0, 0, False), (0, 40, 0, False), (0, 0, 40, False)],
)
def test_wrong_slab_or_bulk_gives_implausible_stability(doped_error, pristine_error, bulk_error, expected):
    potentials = ChemicalPotentials({"Ni": -5}, {"Ni": -5}, Counter(Cu=4), -16 + bulk_error)
    calculator = StabilityCalculator(fcc100("Cu", (2, 2, 3), vacuum=5), potentials)
    substitution = Substitution(atom_index=11, atomic_number=28)
    stability = calculator.compute_stability([substitution], -44 + doped_error, -43 + pristine_error)
    assert calculator.is_plausible(stability, 1) is expected
