"""Reference reactions, and the adsorption energies that they define."""

import numpy as np
import pytest
from ase import Atoms

from catsieve.core.errors import InputError
from catsieve.energetics.references import GasReferenceScheme, Reaction, ReplayReferenceScheme


def get_numbers(*formulas):
    return {formula: Atoms(formula).numbers for formula in formulas}


def get_reaction(config, formula):
    return GasReferenceScheme(config).get_reactions(get_numbers(formula))[formula]


@pytest.mark.parametrize(
    ("config", "adsorbate", "gases", "constant", "equation"),
    [
        ({}, "O", {"H2O": 1, "H2": -1}, 0, "* + H2O -> O* + H2"),
        ({}, "H2O", {"H2O": 1}, 0, "* + H2O -> H2O*"),
        ({}, "SH", {"H2S": 1, "H2": -0.5}, 0, "* + H2S -> SH* + 1/2 H2"),
        ({"O": "O2"}, "O", {"O2": 0.5}, 0, "* + 1/2 O2 -> O*"),
        ({"C": "CO"}, "CO", {"CO": 1}, 0, "* + CO -> CO*"),
        ({"H": -3.0}, "O", {"H2O": 1}, 6, "* + H2O -> O* + 2 H (-3 eV)"),
    ],
)
def test_reaction_is_balanced(config, adsorbate, gases, constant, equation):
    assert get_reaction(config, adsorbate) == Reaction(gases, constant, equation)
    jobs = GasReferenceScheme(config).create_gas_jobs(get_numbers(adsorbate))
    assert {job.key for job in jobs} == {("gas", name) for name in gases}


def test_adsorbates_share_gas_jobs():
    jobs = GasReferenceScheme({}).create_gas_jobs(get_numbers("O", "OH", "H"))
    assert sorted(job.name for job in jobs) == ["H2", "H2O"]


def test_adsorption_energy_subtracts_the_slab_the_gases_and_the_constant():
    reaction = get_reaction({"H": -3.0}, "O")
    assert reaction.compute_adsorption_energy(-109.5, {"H2O": -14.0}, -100.0) == -1.5


def test_adsorption_energy_is_nan_without_a_gas_energy():
    assert np.isnan(get_reaction({}, "O").compute_adsorption_energy(-109.5, {"H2O": -14.0}, -100.0))


def test_job_coefficients_reproduce_the_adsorption_energy():
    reaction = get_reaction({"N": -8.0}, "NOH")
    energies = {"candidate": -120.0, "surface": -100.0, "H2O": -14.0, "H2": -7.0}
    coefficients = reaction.get_job_coefficients(("adsorbed", "candidate"), ("slab", "surface"))
    total = sum(coefficient * energies[name] for (_, name), coefficient in coefficients.items())
    assert total - reaction.constant == reaction.compute_adsorption_energy(-120.0, energies, -100.0)


def test_replay_scheme_has_no_reactions_or_jobs():
    scheme = ReplayReferenceScheme()
    assert scheme.get_reactions(get_numbers("Li")) == {}
    assert scheme.create_gas_jobs(get_numbers("Li")) == []


@pytest.mark.parametrize(
    ("config", "adsorbate", "message"),
    [
        ({"C": "CO", "O": "CO"}, "CO", "do not fix"),
        ({}, "Li", "references.Li has no default"),
        ({"O": "N2"}, "H", "references.O: N2 contains no O"),
        ({"O": "oxigen"}, "O", "references.O: "),
        ({"OH": "H2O"}, "OH", "references.OH"),
        ({"CO": "CO"}, "CO", 'molecule CO as a reference, write C = "CO"$'),
        ({"NO": -12.0}, "NO", 'write N = "NO", or give each of its elements'),
        ({"HF": "HF"}, "F", 'write F = "HF"$'),
        ({"NI": -5.5}, "O", "write Ni$"),
        ({"o": "O2"}, "O", "write O$"),
    ],
)
def test_invalid_reference_error_names_the_key(config, adsorbate, message):
    with pytest.raises(InputError, match=message):
        get_reaction(config, adsorbate)


@pytest.mark.parametrize(
    ("name", "numbers", "expected"),
    [
        ("CO", [6, 8, 1, 1, 1, 1], "* + CH4 + H2O -> CO (CH4O)* + H2"),
        ("*O", [8, 1], "* + H2O -> *O (HO)* + 1/2 H2"),
        ("OOH", [8, 8, 1], "* + 2 H2O -> OOH* + 3/2 H2"),
        ("[CH3]", [6, 1, 1, 1], "* + CH4 -> [CH3]* + 1/2 H2"),
    ],
)
def test_equation_adds_the_formula_only_to_a_smiles_that_parses_as_another(name, numbers, expected):
    assert GasReferenceScheme({}).get_reactions({name: numbers})[name].equation == expected
