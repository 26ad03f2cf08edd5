from collections import Counter

import pytest

from catsieve.core.errors import InputError
from catsieve.structures.reaction_network import ReactionStep, build_reaction_network, find_steps_among
from catsieve.structures.smiles import build_molecule_graph, canonicalize_smiles, extract_graph


def test_methanol_has_three_distinct_bonds():
    network = build_reaction_network(["OC"], 1)
    assert network.species[0] == "CO"
    assert set(network.steps) == {
        ReactionStep("CO", ("[CH2]O", "[H]"), "C-H"),
        ReactionStep("CO", ("C[O]", "[H]"), "O-H"),
        ReactionStep("CO", ("[CH3]", "[OH]"), "C-O"),
    }


def test_depth_zero_gives_distinct_molecules_and_no_steps():
    assert build_reaction_network(["OC", "CO"], 0) == (["CO"], [])


def test_ring_opening_has_one_product():
    assert ReactionStep("C1CO1", ("[CH2]C[O]",), "C-O") in build_reaction_network(["C1OC1"], 1).steps


def test_h2_dissociates_in_one_step():
    assert build_reaction_network(["[HH]"], 3).steps == [ReactionStep("[H][H]", ("[H]", "[H]"), "H-H")]


@pytest.mark.parametrize("molecule", ["c1ccoc1", "NCC(=O)O", "CS(C)=O", "C[N+](=O)[O-]", "OCC(O)CO"])
def test_every_step_conserves_atoms_and_breaks_one_bond(molecule):
    network = build_reaction_network([molecule], 2)
    assert all(canonicalize_smiles(species) == species for species in network.species)
    steps = find_steps_among(network.species)
    assert set(network.steps) <= set(steps)
    for step in steps:
        before, after = (
            extract_graph(build_molecule_graph(side)) for side in (step.reactant, ".".join(step.products))
        )
        assert Counter(before[0]) == Counter(after[0])
        assert len(before[1]) == len(after[1]) + 1


def test_network_above_species_limit_is_refused():
    with pytest.raises(
        InputError, match=r"about [\d,]+ species.*2,000 species; lower candidates\.depth to 3"
    ):
        build_reaction_network(["OCC1OC(O)C(O)C(O)C1O"], 20)
