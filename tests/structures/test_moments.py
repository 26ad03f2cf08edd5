import re

import numpy as np
import pytest
from ase.build import bulk
from ase.calculators.singlepoint import SinglePointCalculator

from catsieve.core.errors import InputError
from catsieve.structures.moments import get_atom_types
from catsieve.structures.structure_files import read_frames


def write_chromium(path, initial=None, calculated=None):
    atoms = bulk("Cr", cubic=True)
    atoms.set_initial_magnetic_moments(None)
    atoms.set_initial_magnetic_moments(initial)
    atoms.calc = SinglePointCalculator(atoms, energy=-1.0, magmoms=calculated)
    atoms.write(path)
    return path


@pytest.mark.parametrize("name", ["a.extxyz", "a.traj", "a.db", "a.json"])
@pytest.mark.parametrize(
    ("initial", "calculated", "expected"),
    [
        (None, [1.1, -1.1], [1.1, -1.1]),
        ([3, 3], [1.1, -1.1], [1.1, -1.1]),
        ([3, -3], [1.1, 1.1], [3, -3]),
        (None, [0.01, -0.002], [0, 0]),
    ],
)
def test_calculated_moments_become_initial(tmp_path, name, initial, calculated, expected):
    path = write_chromium(tmp_path / name, initial, calculated)
    assert read_frames(path)[0].get_initial_magnetic_moments().tolist() == expected
    uncalculated = read_frames(path, calculated_moments=False)[0]
    assert uncalculated.get_initial_magnetic_moments().tolist() == (initial or [0, 0])


@pytest.mark.parametrize("seed", range(4))
def test_collinear_vectors_are_projected(tmp_path, seed):
    axis = np.random.default_rng(seed).normal(size=3)
    path = write_chromium(tmp_path / "a.extxyz", np.outer([2, -1], axis / np.linalg.norm(axis)))
    moments = read_frames(path)[0].get_initial_magnetic_moments()
    assert moments * np.sign(moments[0]) == pytest.approx([2, -1])


def test_noncollinear_moments_are_refused(tmp_path):
    with pytest.raises(InputError, match=r"a\.extxyz has non-collinear"):
        read_frames(write_chromium(tmp_path / "a.extxyz", [(2, 0, 0), (0, 2, 0)]))


def test_atom_types_ignore_numerical_noise():
    atoms = bulk("Cr", cubic=True) * (3, 1, 1)
    atoms.set_initial_magnetic_moments([1.649, 1.651, -1.66, 0.02, -0.02, 3.0])
    assert get_atom_types(atoms).tolist() == [2, 2, 0, 1, 1, 3]


PW_MOMENTS = " Magnetic moment per site:\n" + "".join(
    f" atom: {index} charge: 4.0 magn: {moment} constr: 0.0000\n" for index, moment in [(1, 1.5), (2, -1.5)]
)
OUTCAR_MOMENTS = (
    " magnetization (x)\n\n# of ion s p d tot\n------\n 1 0 0 1.5 1.5\n 2 0 0 -1.5 -1.5\n------\n\n"
)


@pytest.mark.parametrize(
    ("source", "edits"),
    [
        ("qe/default.pwo", {"!    total energy": PW_MOMENTS + "!    total energy"}),
        ("vasp/bulk_converged/OUTCAR", {"  FREE ENERGIE OF": OUTCAR_MOMENTS + "  FREE ENERGIE OF"}),
        (
            "vasp/bulk_converged/vasprun.xml",
            {'"ISPIN">[^<]*': '"ISPIN">2', '"MAGMOM">[^<]*': '"MAGMOM">1.5 -1.5'},
        ),
    ],
)
def test_moments_are_read_from_dft_output(shared, tmp_path, source, edits):
    original = shared / "user-files" / source
    text = original.read_text()
    for pattern, replacement in edits.items():
        text = re.sub(pattern, replacement, text)
    (tmp_path / original.name).write_text(text)
    assert read_frames(tmp_path / original.name)[-1].get_initial_magnetic_moments().tolist() == [1.5, -1.5]
