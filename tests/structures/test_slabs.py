import numpy as np
import pytest
from ase.build import bulk, fcc111, molecule
from ase.constraints import FixAtoms

from catsieve.core.errors import InputError
from catsieve.structures.slabs import assign_layers, orient_slab


def test_orient_slab_unwraps_and_puts_fixed_atoms_at_bottom():
    slab = fcc111("Cu", (1, 1, 4), vacuum=7, periodic=True)
    slab.positions[:, 2] -= 10
    slab.wrap()
    slab.set_constraint(FixAtoms([3]))
    assert np.diff(orient_slab(slab).positions[:, 2]) == pytest.approx([-2.084] * 3, abs=1e-3)


def test_orient_slab_adds_default_vacuum():
    slab = orient_slab(fcc111("Cu", (1, 1, 4)))
    assert slab.cell[2, 2] - np.ptp(slab.positions[:, 2]) == pytest.approx(15)
    assert list(assign_layers(slab.positions[:, 2])) == [0, 1, 2, 3]


@pytest.mark.parametrize(("atoms", "message"), [(bulk("Cu"), "not a slab"), (molecule("H2O"), "no cell")])
def test_orient_slab_refuses_bulk_and_molecule(atoms, message):
    with pytest.raises(InputError, match=message):
        orient_slab(atoms)
