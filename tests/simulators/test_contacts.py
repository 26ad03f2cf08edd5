import numpy as np
import pytest
from ase import Atoms
from ase.data import covalent_radii
from ase.neighborlist import neighbor_list

from catsieve.simulators.contacts import MAX_CONTACT_GAP_ANGSTROM, find_contacts


@pytest.mark.parametrize("seed", range(10))
def test_contacts_match_ase_neighbor_list(seed):
    rng = np.random.default_rng(seed)
    cell = np.diag(rng.uniform(2.5, 8, 3)) + rng.uniform(-1, 1, (3, 3))
    pbc = rng.random(3) < 0.7
    atoms = Atoms("Cu4CH2O", rng.uniform(-6, 9, (8, 3)), cell=cell, pbc=pbc)
    first_mask, second_mask = rng.random((2, 8)) < 0.7
    contacts = find_contacts(atoms, first_mask, second_mask)

    radii = covalent_radii[atoms.numbers] + MAX_CONTACT_GAP_ANGSTROM / 2
    neighbors = zip(*neighbor_list("ijS", atoms, radii), strict=True)
    expected = [(i, j, *image) for i, j, image in neighbors if first_mask[i] and second_mask[j]]
    assert sorted(zip(contacts.first, contacts.second, *contacts.image.T, strict=True)) == sorted(expected)
    assert contacts.compute_gaps(atoms) == pytest.approx(contacts.gap)
