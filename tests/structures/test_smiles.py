import numpy as np
import pandas as pd
import pytest
from ase import Atoms
from ase.build import add_adsorbate, fcc111, molecule
from rdkit import Chem

from catsieve.structures.smiles import (
    build_molecule_graph,
    canonicalize_smiles,
    enumerate_binding_modes,
    identify_adsorbate,
    strip_surface_atoms,
)


def place_on_rhodium(adsorbate, height, site="ontop", size=3):
    slab = fcc111("Rh", (size, size, 2), vacuum=8)
    add_adsorbate(slab, adsorbate, height, site)
    return slab


def build_flat_ethylene():
    ethylene = molecule("C2H4")
    ethylene.rotate(90, "y")
    return ethylene


@pytest.mark.parametrize(
    "variants",
    [
        ["[CH2][O]", "C=O", "[O][CH2]", "[H]C([H])=O"],
        ["[C][O]", "[C-]#[O+]", "[C]=O"],
        ["CO", "OC", "[CH3][OH]"],
        ["[H][H]", "[HH]"],
        ["[H]", "[2H]"],
        ["[O]"],
        ["CC(O)[CH][O]", "C[C@H](O)C=O"],
        ["[CH]1[CH][CH]O[CH]1", "c1ccoc1", "C1=COC=C1"],
        ["C[S](C)[O]", "CS(C)=O"],
        ["[CH5]"],
    ],
)
def test_equivalent_smiles_share_canonical_form_and_atom_order(variants):
    assert {canonicalize_smiles(variant) for variant in variants} == {variants[0]}
    assert len({Chem.MolToMolBlock(build_molecule_graph(variant)) for variant in variants}) == 1


def test_binding_modes_fill_free_valences():
    assert set(enumerate_binding_modes("C=O", "Pt")) == {"[CH2][O]", "[O]C[Pt]", "[CH2]O[Pt]", "[Pt]CO[Pt]"}
    assert len(enumerate_binding_modes("C=C", "Pt")) == 3  # its two ends are equivalent
    assert enumerate_binding_modes("CCO", "Pt") == ["CCO"]
    assert enumerate_binding_modes("[H]", "Pt") == ["[H]", "[H][Pt]"]


@pytest.mark.parametrize("species", ["[O][C][C](O)CO", "[H]", "[C]"])
def test_binding_modes_strip_to_their_species(species):
    assert {strip_surface_atoms(mode) for mode in enumerate_binding_modes(species, "Rh")} == {species}


@pytest.mark.parametrize(
    ("adsorbate", "height", "site", "expected"),
    [
        ("H", 1.0, "fcc", ("[H]", "[H][Rh]")),
        ("O", 1.2, "fcc", ("[O]", "[Rh]O[Rh]")),
        (Atoms("OH", [(0, 0, 0), (0, 0, 1)]), 1.4, "fcc", ("[OH]", "O[Rh]")),
        (Atoms("CO", [(0, 0, 0), (0, 0, 1.17)]), 1.85, "ontop", ("[C][O]", "[O][C][Rh]")),
        (Atoms("CO", [(0, 0, 0), (0, 0, 1.2)]), 1.35, "hcp", ("[C][O]", "[O]C([Rh])([Rh])[Rh]")),
        (Atoms("H2", [(0, 0, 0), (0.87, 0, 0)]), 1.7, "ontop", ("[H][H]", "[H][H]")),
        (molecule("CH3OH"), 4.0, "ontop", ("CO", "CO")),
    ],
)
def test_identify_adsorbate_returns_species_and_adsorbed_smiles(adsorbate, height, site, expected):
    assert identify_adsorbate(place_on_rhodium(adsorbate, height, site), len(adsorbate)) == expected


def test_shared_metal_atom_forms_ring():
    shared = place_on_rhodium(build_flat_ethylene(), 2.0)
    shared.positions[-6:, 0] += 0.667
    assert identify_adsorbate(shared, 6).smiles == "C1C[Rh]1"


def test_two_images_of_one_metal_atom_are_distinct_surface_atoms():
    assert identify_adsorbate(place_on_rhodium("O", 1.4, "bridge", size=1), 1).smiles == "[Rh]O[Rh]"


def test_surface_atoms_keep_their_elements():
    atoms = place_on_rhodium(molecule("CH3"), 2.1)
    nearest_index = np.linalg.norm(atoms.positions[:-4] - atoms.positions[-4], axis=1).argmin()
    atoms.symbols[nearest_index] = "Pt"
    assert identify_adsorbate(atoms, 4).smiles == "C[Pt]"
    atoms.symbols[nearest_index] = "O"
    atoms.positions[-4:, 2] -= 0.65
    assert identify_adsorbate(atoms, 4) == ("[CH3]", "C[O:1]")
    assert strip_surface_atoms("C[O:1]") == "[CH3]"


def test_hydrogen_in_a_wide_hollow_is_bound():
    slab = fcc111("Al", (2, 2, 2), vacuum=8)
    add_adsorbate(slab, "H", 0.98, "fcc")  # 1.92 Å from three atoms, as in PBE
    assert identify_adsorbate(slab, 1).smiles == "[H][Al]"


def test_dissociated_adsorbate_has_no_identity():
    assert identify_adsorbate(place_on_rhodium(Atoms("OH", [(0, 0, 0), (2, 0, 0)]), 1.3), 2) is None


@pytest.mark.parametrize("seed", range(5))
def test_identity_is_invariant_to_wrapping_and_atom_order(seed):
    rng = np.random.default_rng(seed)
    ethoxy = molecule("CH3CH2O")
    ethoxy.euler_rotate(*rng.uniform(0, 360, 3))
    atoms = place_on_rhodium(ethoxy, 1.5 + ethoxy.positions[0, 2] - ethoxy.positions[:, 2].min())
    moved = atoms[[*range(18), *(18 + rng.permutation(8))]]
    moved.translate([*rng.uniform(-9, 9, 2), 0])
    moved.wrap()
    assert identify_adsorbate(moved, 8) == identify_adsorbate(atoms, 8)
    assert identify_adsorbate(atoms, 8).species == "CC[O]"


def test_overcoordinated_clusters_give_consistent_smiles():
    rng = np.random.default_rng(0)
    identities = [
        identify_adsorbate(place_on_rhodium(Atoms("C3O2NH4", rng.uniform(0, 2.0, (10, 3))), 2.0), 10)
        for _ in range(40)
    ]
    assert any(identities)
    assert all(
        strip_surface_atoms(identity.smiles) == canonicalize_smiles(identity.species) == identity.species
        for identity in identities
        if identity
    )


def test_published_smiles_strip_to_their_intermediates(shared):
    labels = pd.read_csv(shared / "rh111-biomass" / "labels.csv")
    assert labels["smiles"].map(strip_surface_atoms).equals(labels["group"].map(canonicalize_smiles))
