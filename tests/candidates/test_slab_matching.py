import numpy as np
import pytest
from ase import Atoms
from ase.build import add_adsorbate, fcc111
from ase.constraints import FixAtoms

from catsieve.candidates.config import FileConfig
from catsieve.candidates.frame_pool import build_pool_from_frames
from catsieve.candidates.source_factory import make_source
from catsieve.structures.constraints import get_fixed_mask


def build_frame(rng, dopants=(), a=3.6, fixed_count=9, moments=None, top_shift=0.0):
    """O on Cu(111), with the free atoms displaced as by a relaxation."""
    atoms = fcc111("Cu", (3, 3, 3), a=a, vacuum=8)
    atoms.symbols[list(dopants)] = ["Pt"] * len(dopants)
    atoms.set_initial_magnetic_moments(moments)
    atoms.positions[18:] += top_shift * (atoms.cell[0] + atoms.cell[1]) / 9
    add_adsorbate(atoms, Atoms("O"), 1.6, "fcc", offset=rng.integers(3, size=2))
    atoms.positions[9:] += rng.normal(0, 0.06, (19, 3))
    atoms.set_constraint(FixAtoms(range(fixed_count)) if fixed_count else None)
    atoms.info = {}
    return atoms


def get_bond_lengths(atoms):
    index = atoms.symbols.index("O")
    return np.sort(atoms.get_distances(index, range(len(atoms)), mic=True))


@pytest.mark.parametrize("seed", range(3))
def test_relaxed_frames_of_one_surface_share_clean_slab(seed):
    rng = np.random.default_rng(seed)
    surfaces = [
        {},
        {"a": 3.62},
        {"dopants": [26]},
        {"dopants": [17]},
        {"dopants": [25, 26]},
        {"dopants": [22, 26]},
        {"top_shift": 1.0},
        {"moments": [2.0] * 27},
        {"moments": [2.0] * 9 + [-2.0] * 9 + [2.0] * 9},
    ]
    labels = rng.permutation(np.arange(36) % len(surfaces))
    frames = []
    for label in labels:
        frame = build_frame(rng, **surfaces[label])
        frame.translate([*rng.uniform(-5, 5, 2), 0])
        frame.rotate(rng.uniform(0, 360), "z", rotate_cell=True)
        frames.append(frame[rng.permutation(len(frame))])
    pool = build_pool_from_frames(frames, surface_tolerance=1.0)
    assert len(set(zip(labels, pool.table["surface"], strict=True))) == len(surfaces)
    assert pool.table["surface"].nunique() == pool.table["group"].nunique() == len(surfaces)
    for row, frame in enumerate(frames):
        first = pool.build_clean_slab(labels.tolist().index(labels[row]))
        assert np.array_equal(pool.build_clean_slab(row).cell, first.cell)
        assert np.array_equal(pool.build_clean_slab(row).numbers, first.numbers)
        assert abs(pool.build_clean_slab(row).positions - first.positions).max() < 0.5
        assert get_bond_lengths(pool.build_atoms(row)) == pytest.approx(get_bond_lengths(frame))
    assert build_pool_from_frames(frames, surface_tolerance=0).table["surface"].nunique() == len(frames)


@pytest.mark.parametrize("fixed_counts", [(9, 0), (0, 9)])
def test_unconstrained_frame_inherits_constraints_of_its_surface(fixed_counts):
    rng = np.random.default_rng(0)
    pool = build_pool_from_frames(
        [build_frame(rng, fixed_count=count) for count in fixed_counts], surface_tolerance=1.0
    )
    assert pool.table["surface"].nunique() == 1
    assert [get_fixed_mask(pool.build_atoms(row)).sum() for row in range(2)] == [9, 9]


@pytest.mark.parametrize("fixed_count", [0, 18])
def test_different_constraints_give_different_surfaces(fixed_count):
    frames = [build_frame(np.random.default_rng(0), fixed_count=count) for count in (9, fixed_count)]
    assert build_pool_from_frames(frames, surface_tolerance=1.0).table["surface"].nunique() == 2


def test_relaxed_doped_frame_keeps_dopant_and_pristine():
    frames = [
        build_frame(np.random.default_rng(seed), dopants) for seed, dopants in [(0, []), (0, [26]), (1, [26])]
    ]
    pool = build_pool_from_frames(frames, surface_tolerance=1.0)
    assert pool.table["pristine"].tolist() == ["", *[pool.table["surface"][0]] * 2]
    assert pool.build_atoms(2).get_chemical_formula() == "Cu26OPt"


@pytest.mark.parametrize(("name", "surface_count"), [("alloy-small-adsorbates", 47), ("metal-organics", 14)])
def test_published_relaxed_pools_have_expected_surface_count(shared, name, surface_count):
    table = make_source(FileConfig(path=shared / name / "pool.extxyz.gz")).preview().table
    assert table["surface"].nunique() == surface_count
    assert table.groupby("group")["surface"].nunique().max() == 1
