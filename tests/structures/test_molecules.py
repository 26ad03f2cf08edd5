import pytest
from ase.collections import g2
from ase.data import atomic_numbers

from catsieve.core.errors import InputError
from catsieve.structures.molecules import build_adsorbate, build_molecule


@pytest.mark.parametrize(
    ("text", "formula", "moment"),
    [
        ("O", "O", 2), ("H", "H", 1), ("O2", "O2", 2), ("O=O", "O2", 2), ("OH", "HO", 1), ("[OH]", "HO", 1),
        ("CO", "CO", 0), ("Co", "Co", 3), ("h2o", "H2O", 0), ("NO", "NO", 1), ("CCO", "C2H6O", 0),
        ("*OCC", "C2H5O", 1), ("COOH", "CHO2", 1), ("CH2", "CH2", 2),
    ],
)  # fmt: skip
def test_molecule_has_expected_formula_and_moment(text, formula, moment):
    atoms = build_molecule(text)
    assert atoms.get_chemical_formula() == formula
    assert atoms.get_initial_magnetic_moments().sum() == pytest.approx(moment)


@pytest.mark.parametrize(
    ("text", "symbol"),
    [("CO", "C"), ("CO2", "C"), ("NO", "N"), ("H2O", "O"), ("CH3O", "O"), ("CH2OH", "C"), ("*[OH2]", "O")],
)
def test_anchor_is_expected_element(text, symbol):
    adsorbate = build_adsorbate(text)
    assert adsorbate.atoms.symbols[adsorbate.anchor] == symbol


@pytest.mark.parametrize(("text", "name"), [("*[OH]", "*O"), ("*[CH2]O", "*CO")])
def test_known_name_with_binding_marker_is_ambiguous(text, name):
    assert build_adsorbate(text).name == name
    for marked in (name, name[1:] + "*"):
        with pytest.raises(InputError, match="ambiguous"):
            build_adsorbate(marked)


def test_equivalent_smiles_give_equal_adsorbates():
    assert build_adsorbate("*OCC") == build_adsorbate("CCO*") == build_adsorbate("C(C)O[*]")


@pytest.mark.parametrize("text", ["", "Xx", "co", "*OH", "C(", "[OH-]", "C.C", "*", "C C", "*CC*", "CCO"])
def test_invalid_adsorbate_is_refused(text):
    with pytest.raises(InputError):
        build_adsorbate(text)


def test_g2_molecules_match_ase():
    for name in set(g2.names) - atomic_numbers.keys():
        actual = build_molecule(name)
        assert actual == g2[name]
        assert list(actual.get_initial_magnetic_moments()) == list(g2[name].get_initial_magnetic_moments())
