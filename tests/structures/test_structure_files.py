import gzip

import ase.io
import numpy as np
import pytest
from ase import Atoms
from ase.build import bulk
from ase.calculators.singlepoint import SinglePointCalculator
from ase.constraints import FixAtoms, FixCartesian

from catsieve.core.atoms_json import encode_atoms
from catsieve.core.errors import InputError
from catsieve.structures import structure_files
from catsieve.structures.structure_files import read_frames

INFO = {
    "count": 3,
    "share": 0.25,
    "flag": True,
    "word": "a#b",
    "text": 'two "quoted" = words',
    "smiles": "[CH2]=O",
    "vector": np.arange(3.0),
    "nested": {"a": [1, "b"]},
}
CUBIC_LATTICE = 'Lattice="4 0 0 0 4 0 0 0 4"'


def build_random_frame(rng):
    atom_count = rng.integers(1, 5)
    atoms = Atoms(rng.integers(1, 90, atom_count), rng.normal(size=(atom_count, 3)), pbc=rng.random(3) < 0.5)
    atoms.info = {key: value for key, value in INFO.items() if rng.random() < 0.3}
    changes = [
        lambda: atoms.set_cell(rng.normal(size=(3, 3))),
        lambda: atoms.set_tags(rng.integers(0, 3, atom_count)),
        lambda: atoms.set_initial_magnetic_moments(rng.normal(size=atom_count)),
        lambda: atoms.set_initial_charges(rng.normal(size=atom_count)),
        lambda: atoms.new_array("label", np.array(["x#1"] * atom_count)),
        lambda: atoms.set_constraint(FixAtoms([0])),
        lambda: atoms.set_constraint(FixCartesian(0, (True, False, True))),
        lambda: setattr(
            atoms, "calc", SinglePointCalculator(atoms, energy=-1.5, forces=np.ones((atom_count, 3)))
        ),
    ]
    for change in changes:
        if rng.random() < 0.25:
            change()
    return atoms


def assert_frames_match_ase(path):
    for actual, expected in zip(read_frames(path), ase.io.read(path, ":"), strict=True):
        assert encode_atoms(actual) == encode_atoms(expected)
        np.testing.assert_equal(actual.info, expected.info)
        np.testing.assert_equal(*(atoms.calc and atoms.calc.results for atoms in (actual, expected)))


@pytest.mark.parametrize("seed", range(4))
def test_batched_extxyz_matches_ase_on_random_frames(tmp_path, monkeypatch, seed):
    monkeypatch.setattr(structure_files, "EXTXYZ_BATCH_FRAME_COUNT", 7)
    rng = np.random.default_rng(seed)
    path = tmp_path / "a.extxyz"
    ase.io.write(path, [build_random_frame(rng) for _ in range(40)])
    assert_frames_match_ase(path)


@pytest.mark.parametrize(
    "text",
    [
        "2\n\nh 0 0 0\nCU\t1e0 +2. .5 extra words",
        "1\nwater, from a talk\nO 0 0 0\n",
        "1\nits cell follows\nO 0 0 0\nVEC1 3 0 0\nVEC2 1 4 0\n1\n\nH 0 0 0\n",
        f"1\n{CUBIC_LATTICE} a = 1 b='x y' c=[1, 2] alone Properties=Z:I:1:pos:R:3:move_mask:L:1\n"
        "8 0 0 0 False\n\n\n",
    ],
)
def test_xyz_from_other_programs_matches_ase(tmp_path, text):
    path = tmp_path / "a.xyz"
    path.write_text(text)
    assert_frames_match_ase(path)


@pytest.mark.parametrize(
    "atoms", ["H 0 0 0\n", "H 0 0 0\nH 1 1", "H 0 0 0\n\nH 1 1 1\n", "H 0 0 0\nQ 1 1 1\n"]
)
def test_malformed_frame_is_refused(tmp_path, atoms):
    path = tmp_path / "a.xyz"
    path.write_text(f"1\n\nH 0 0 0\n2\n\n{atoms}")
    with pytest.raises(InputError, match=r"a\.xyz cannot be read"):
        read_frames(path)


@pytest.mark.parametrize("name", ["a.xyz", "a.xyz.gz"])
def test_frame_limit_is_enforced_from_first_frames(tmp_path, monkeypatch, name):
    monkeypatch.setattr(structure_files, "MAX_FRAME_COUNT", 10_000)
    monkeypatch.setattr(structure_files, "FRAME_COUNT_CHECK_INTERVAL", 500)
    numbers = np.random.default_rng(0).random(100_000).tolist()
    text = "".join(f"1\n\nH 0 0 {number}\n" for number in numbers).encode() + b"never reached"
    (tmp_path / name).write_bytes(gzip.compress(text, 1) if name.endswith("gz") else text)
    with pytest.raises(InputError, match=r"about [\d,]+ frames, above the limit of 10,000"):
        read_frames(tmp_path / name)


@pytest.mark.parametrize("name", ["a b@1.cif", "POSCAR", "a.extxyz"])
def test_bom_and_crlf_are_accepted(tmp_path, name):
    crystal = bulk("NaCl", "rocksalt", a=5.6)
    path = tmp_path / name
    crystal.write(path)
    path.write_text(path.read_text(), encoding="utf-8-sig", newline="\r\n")
    (atoms,) = read_frames(path)
    assert list(atoms.symbols) == ["Na", "Cl"]
    assert atoms.cell.cellpar() == pytest.approx(crystal.cell.cellpar())


@pytest.mark.parametrize("name", ["a.cif", "POSCAR", "a.extxyz", "a.traj", "a.unknown", "a.xyz.gz"])
@pytest.mark.parametrize("text", [None, "", "not a structure\n"])
def test_error_names_unreadable_file(tmp_path, name, text):
    if text is not None:
        (tmp_path / name).write_text(text)
    with pytest.raises(InputError, match=name):
        read_frames(tmp_path / name)


def test_blank_line_between_frames_is_refused(tmp_path):
    path = tmp_path / "a.extxyz"
    bulk("Cu").write(path)
    path.write_text(f"{path.read_text()}\n" * 2)
    with pytest.raises(InputError, match="blank line after frame 1"):
        read_frames(path)


def test_partial_occupancy_is_refused(tmp_path):
    path = tmp_path / "a.cif"
    bulk("Cu").write(path)
    path.write_text(path.read_text().replace("1.0000\n", "0.7500\n"))
    with pytest.raises(InputError, match=r"a\.cif.*partial occupancy \(Cu 0\.75\)"):
        read_frames(path)
