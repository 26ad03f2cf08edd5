import numpy as np
import pytest
from ase import Atoms
from ase.build import molecule

from catsieve.core.job_kinds import ADSORBED, CLEAN_SLAB, GAS
from catsieve.simulators.anomalies import find_anomaly, find_notes

HYDROXYL = Atoms("OH", [(0, 0, 0), (0, 0, 0.97)])
STACKING_SLIP = (1.28, 0.74, 0)


def displace_atoms(atoms, indices, displacement):
    atoms = atoms.copy()
    atoms.positions[indices] += displacement
    return atoms


@pytest.fixture
def place_molecule(build_adsorbed_slab):
    """Return a function that puts a molecule's lowest atom at a height above a top site."""

    def place(name, height):
        gas = molecule(name)
        sorted_gas = gas[np.argsort(gas.positions[:, 2])]
        return build_adsorbed_slab(sorted_gas, "ontop", height, size=(3, 3, 3), vacuum=10)

    return place


@pytest.fixture
def build_hydrogen_bond(build_adsorbed_slab):
    """Return a function that builds O-H-O on a slab, given the O-O and O-H distances."""

    def build(oo_distance, oh_distance):
        adsorbate = Atoms("OHO", [(0, 0, 0), (oh_distance, 0, 0), (oo_distance, 0, 0)])
        return build_adsorbed_slab(adsorbate, "ontop", 2, size=(3, 3, 3))

    return build


@pytest.mark.parametrize(
    ("indices", "displacement", "expected"),
    [
        ([12, 13], (0, 0, 2.5), "desorbed"),
        ([13], (2.55, 0, -1.2), "dissociated"),
        ([12, 13], (0, 0, -2.25), "subsurface"),
        ([8, 9, 10, 11, 12, 13], STACKING_SLIP, "reconstructed"),
        ([8, 12, 13], (0, 0, 1.8), "extracted"),
    ],
)
def test_anomaly_types_are_distinguished(build_adsorbed_slab, indices, displacement, expected):
    start = build_adsorbed_slab(HYDROXYL)
    assert find_anomaly(ADSORBED, start, displace_atoms(start, indices, displacement)).startswith(expected)


def test_small_displacements_give_no_anomaly_or_note(build_adsorbed_slab):
    start = build_adsorbed_slab(HYDROXYL)
    for seed in range(20):
        end = displace_atoms(start, slice(8, None), np.random.default_rng(seed).uniform(-0.15, 0.15, (6, 3)))
        assert find_anomaly(ADSORBED, start, end) is None
        assert find_notes(ADSORBED, start, end) == ()


@pytest.mark.parametrize(
    ("indices", "z_shift"), [([8, 12, 13], 0.6), (slice(None), 3)], ids=["raised site", "rigid translation"]
)
def test_vertical_shift_is_not_an_anomaly(build_adsorbed_slab, indices, z_shift):
    start = build_adsorbed_slab(HYDROXYL)
    assert find_anomaly(ADSORBED, start, displace_atoms(start, indices, (0, 0, z_shift))) is None


@pytest.mark.parametrize("size", [(1, 1, 3), (2, 2, 3)])
def test_site_change_is_a_note(build_adsorbed_slab, size):
    start = build_adsorbed_slab(site="ontop", height=1.8, size=size)
    end = build_adsorbed_slab(size=size)
    assert find_anomaly(ADSORBED, start, end) is None
    assert find_notes(ADSORBED, start, end) == ("moved 1.5 Å from top Cu to threefold Cu3",)


@pytest.mark.parametrize(
    ("indices", "moment", "is_anomalous"),
    [
        pytest.param(8, 0.2, False, id="site atom quenched"),
        pytest.param(slice(12), -2.0, False, id="all spins reversed"),
        pytest.param(8, -2.0, True, id="site atom flipped"),
        pytest.param(0, 0.2, True, id="distant atom quenched"),
    ],
)
def test_only_change_of_magnetic_state_is_a_moment_jump(build_adsorbed_slab, indices, moment, is_anomalous):
    start = build_adsorbed_slab(metal="Ni", site="ontop", height=1.7)
    start.set_initial_magnetic_moments([2.0] * 12 + [0])
    end = start.copy()
    end.arrays["initial_magmoms"][indices] = moment
    anomaly = find_anomaly(ADSORBED, start, end)
    assert anomaly.startswith("moment jump") if is_anomalous else anomaly is None


def test_singlet_oxygen_is_a_moment_jump():
    triplet = molecule("O2", vacuum=5)
    singlet = triplet.copy()
    singlet.set_initial_magnetic_moments([0, 0])
    assert find_anomaly(GAS, triplet, singlet).startswith("moment jump")


def test_clean_slab_reconstruction_is_a_note(build_adsorbed_slab):
    slab = build_adsorbed_slab()[:-1]
    end = displace_atoms(slab, slice(8, None), STACKING_SLIP)
    assert find_anomaly(CLEAN_SLAB, slab, end) is None
    assert find_notes(CLEAN_SLAB, slab, end)[0].startswith("reconstructed")


def test_atom_leaving_clean_slab_is_an_anomaly(build_adsorbed_slab):
    slab = build_adsorbed_slab()[:-1]
    assert find_anomaly(CLEAN_SLAB, slab, displace_atoms(slab, 8, (0, 0, 4))).startswith("disintegrated")


@pytest.mark.parametrize("name", ["CH4", "H2O", "CO", "CO2", "C2H4", "C6H6", "CH3COOH", "N2"])
def test_stable_molecule_is_physisorbed_only_in_van_der_waals_contact(place_molecule, name):
    start = place_molecule(name, 2.2)
    end = place_molecule(name, 3.4)
    assert find_anomaly(ADSORBED, start, end) is None
    assert find_notes(ADSORBED, start, end) == ("physisorbed",)
    assert find_anomaly(ADSORBED, start, place_molecule(name, 5.0)).startswith("desorbed")


@pytest.mark.parametrize("name", ["O", "CH3", "CH2_s3B1d", "CH3O", "HCO"])
def test_fragment_without_surface_bond_is_desorbed(place_molecule, name):
    assert find_anomaly(ADSORBED, place_molecule(name, 1.8), place_molecule(name, 3.4)).startswith("desorbed")


def test_rotation_and_torsion_are_not_anomalies(place_molecule):
    start = place_molecule("CH3CH2OH", 2.0)
    atom_order = np.argsort(molecule("CH3CH2OH").positions[:, 2])
    for seed in range(20):
        rng = np.random.default_rng(seed)
        ethanol = molecule("CH3CH2OH")
        ethanol.rotate_dihedral(0, 1, 2, 3, rng.uniform(0, 360), indices=[3])
        ethanol.rotate(rng.uniform(0, 360), rng.normal(size=3))
        end = start.copy()
        end.positions[27:] = ethanol.positions[atom_order]
        end.positions[27:, 2] += start.positions[27:, 2].min() - end.positions[27:, 2].min()
        assert find_anomaly(ADSORBED, start, end) is None


def test_hydrogen_bond_may_form_and_break(build_hydrogen_bond):
    long_bond = build_hydrogen_bond(3.0, 1.0)
    short_bond = build_hydrogen_bond(2.33, 1.12)
    assert find_anomaly(ADSORBED, long_bond, short_bond) is None
    assert find_anomaly(ADSORBED, short_bond, long_bond) is None


def test_proton_transfer_is_a_rearrangement(build_hydrogen_bond):
    anomaly = find_anomaly(ADSORBED, build_hydrogen_bond(2.5, 1.02), build_hydrogen_bond(2.5, 1.48))
    assert anomaly.startswith("rearranged")
