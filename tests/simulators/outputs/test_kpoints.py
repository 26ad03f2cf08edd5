"""The k-point mesh as a setting."""

import numpy as np
import pytest
from ase import Atoms

from catsieve.simulators.outputs.kpoints import infer_kpoint_settings, normalize_slab_settings


@pytest.mark.parametrize(
    ("points", "expected_mesh"),
    [
        ([(0, 0, 0), (0.5, 0, 0)], "2x2x1"),
        ([(0, 0, 0), (0.25, 0, 0), (0.25, 0.5, 0)], "4x2x1"),
        ([(0.125, 0.125, 0), (0.375, 0.125, 0)], "4x4x1 shifted"),
        ([(0.1234, 0.4711, 0)], None),
    ],
)
def test_mesh_is_inferred_from_irreducible_points(points, expected_mesh):
    assert infer_kpoint_settings(np.array(points), np.diag([3.0, 3, 20])) == {"kpoints": expected_mesh}


def test_dipole_axis_follows_the_surface_normal(parse_text, make_outcar):
    def get_dipole_axis(idipol, cell_lengths):
        settings = parse_text(make_outcar(IDIPOL=idipol)).physics
        return normalize_slab_settings(settings, Atoms("Cu", cell=cell_lengths, pbc=True))["dipole_axis"]

    expected = get_dipole_axis(3, [2.5, 2.5, 20])
    assert get_dipole_axis(1, [20, 2.5, 2.5]) == expected
    assert get_dipole_axis(3, [20, 2.5, 2.5]) != expected
