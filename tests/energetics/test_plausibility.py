"""Detection of implausible adsorption energies."""

from collections import defaultdict

import numpy as np
import pandas as pd
import pytest
from ase.symbols import symbols2numbers

from catsieve.energetics.plausibility import find_implausible_energies
from catsieve.energetics.references import GasReferenceScheme, ReplayReferenceScheme

ERRORS_EV = [-500, -40, 40, 500]


def find_implausible_rows(energies, formula="O", references=None):
    """Return the indices of the implausible `energies`. Without `references`, as in a replay."""
    numbers = symbols2numbers(formula)
    scheme = ReplayReferenceScheme() if references is None else GasReferenceScheme(references)
    reactions = scheme.get_reactions({formula: numbers})
    by_adsorbate = {formula: dict(enumerate(energies))}
    return sorted(find_implausible_energies(by_adsorbate, reactions, lambda row: None, lambda row: numbers))


@pytest.mark.parametrize(
    ("formula", "references", "energy"),
    [
        ("O", {}, -1.5),
        ("H", {}, -0.3),
        ("C", {}, 5.9),
        ("O", {"O": "O2"}, -4.5),
        ("O", {"O": -4.9}, -2.0),
        ("C6H6", {}, 6.0),
        ("C6H12O6", {}, 17.0),
        ("O", None, 9.9),
    ],
)
@pytest.mark.parametrize("error", ERRORS_EV)
@pytest.mark.parametrize("peer_count", [0, 1, 5])
def test_error_is_found_with_or_without_peers(formula, references, energy, error, peer_count):
    peers = [energy + 0.1 * index for index in range(peer_count)]
    assert find_implausible_rows([energy + error, *peers], formula, references) == [0]
    assert find_implausible_rows([energy - 2, *peers], formula, references) == []
    assert find_implausible_rows([energy + 2, *peers], formula, references) == []


@pytest.mark.parametrize(
    ("formula", "references", "energies"),
    [
        ("O9", {}, [-27.0, -3.0, 22.0]),
        ("H16", {}, [-15.0, 5.0]),
        ("C6H14", {"C": "CO2", "O": "O2", "H": "H2O"}, [43.0]),
        ("C60", {}, [95.0, 88.0]),
        ("O", {"O": 0.0}, [-434.0, -431.0]),
        ("O", None, [-434.0, -431.0]),
    ],
)
def test_overlayers_and_unusual_references_are_plausible(formula, references, energies):
    assert find_implausible_rows(energies, formula, references) == []


@pytest.mark.parametrize("seed", range(20))
def test_outliers_are_found_on_any_reference(seed):
    rng = np.random.default_rng(seed)
    energies = rng.uniform(-1000, 1000) + rng.uniform(-4, 4, 12)
    rows = sorted(rng.choice(12, rng.integers(5), replace=False).tolist())
    energies[rows] += rng.choice(ERRORS_EV, len(rows))
    assert find_implausible_rows(energies.tolist()) == rows


def test_single_energy_is_compared_with_the_other_adsorbates():
    def find_unconfirmed_rows(values):
        energies = {str(row): {row: value} for row, value in enumerate(values)}
        return sorted(find_implausible_energies(energies, {}, lambda row: None, lambda row: []))

    assert find_unconfirmed_rows([-1, -41, 2, 0.5]) == [1]
    assert find_unconfirmed_rows([100, 103, 60, 99, 101]) == [2]
    # Total energies, which depend on the composition.
    assert find_unconfirmed_rows([-15, -170, -430, -590, -610]) == []


@pytest.mark.parametrize(
    "name",
    [
        "alloy-hydroxyl",
        "alloy-orr",
        "alloy-small-adsorbates",
        "copper-c2-starts",
        "metal-organics",
        "mo2c-oxygen",
        "rh111-biomass",
    ],
)
def test_published_labels_are_plausible(shared, name):
    labels = pd.read_csv(shared / name / "labels.csv")
    extremes = labels["adsorption_energy"].sort_values().index[[0, -1]]
    for rows in (labels.index, extremes, extremes[:1], extremes[1:]):
        energies = defaultdict(dict)
        for row, label in labels.loc[rows].iterrows():
            energies[label.get("adsorbate")][row] = label["adsorption_energy"]
        assert not find_implausible_energies(energies, {}, lambda row: None, lambda row: [])


@pytest.mark.parametrize("energy", [-6.5, -4.5, 0.0, 3.5])
@pytest.mark.parametrize("gas_error", [-40, 40])
def test_error_in_oxygen_reference_is_found(energy, gas_error):
    assert find_implausible_rows([energy], "O", {"O": "O2"}) == []
    assert find_implausible_rows([energy - gas_error / 2], "O", {"O": "O2"}) == [0]
