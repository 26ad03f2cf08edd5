import numpy as np
import pytest
from ase.build import bulk, make_supercell
from vesin import ase_neighbor_list

from catsieve.core.errors import InputError
from catsieve.structures.constraints import get_fixed_mask
from catsieve.structures.structure_files import read_frames

PUBLISHED_KEYS = {"miller": ["100", "010", "001", "110", "101", "011", "111"], "repeat": (1, 1), "vacuum": 20}


def compute_fingerprint(slab):
    """Return a symmetry-invariant vector of each atom's element, depth and neighbor density."""
    depths = slab.positions[:, 2].max() - slab.positions[:, 2]
    i, j, distances = ase_neighbor_list("ijd", slab, 7.0)
    density = np.bincount(i, slab.numbers[j] * (1 - distances / 7) ** 2)
    return np.concatenate([np.sort(depths + 100 * slab.numbers), np.sort(density + 10 * depths) / 10])


def test_every_published_mo2c_slab_is_generated(build_pool, mo2c, shared):
    pool = build_pool(bulk=mo2c, **PUBLISHED_KEYS)
    fingerprints = [compute_fingerprint(slab) for slab in pool.slabs]
    published = read_frames(shared / "mo2c-oxygen" / "terminations.extxyz.gz")
    assert len(published) == 54
    for slab in published:
        expected = compute_fingerprint(slab)
        assert (
            min(np.abs(actual - expected).max() for actual in fingerprints if len(actual) == len(expected))
            < 0.01
        ), slab.info


def test_equivalent_terminations_are_merged(build_pool, mo2c):
    fingerprints = [compute_fingerprint(slab) for slab in build_pool(bulk=mo2c, **PUBLISHED_KEYS).slabs]
    assert len(fingerprints) == 37
    assert not any(
        len(a) == len(b) and np.allclose(a, b, atol=1e-3)
        for n, a in enumerate(fingerprints)
        for b in fingerprints[:n]
    )


def test_larger_plane_tolerance_merges_rumpled_planes(build_pool, mo2c):
    assert len(build_pool(bulk=mo2c, miller=["100"], repeat=(1, 1)).slabs) == 3
    assert len(build_pool(bulk=mo2c, miller=["100"], repeat=(1, 1), plane_tolerance=0.1).slabs) == 2


def test_both_faces_of_a_polar_crystal_are_terminations(build_pool):
    pool = build_pool(bulk=bulk("ZnO", "wurtzite", a=3.25, c=5.2, u=0.382), miller=["0001"], repeat=(1, 1))
    tops = {(s.symbols[-1], round(s.positions[-1, 2] - s.positions[-2, 2], 1)) for s in pool.slabs}
    assert tops == {("Zn", 0.6), ("Zn", 2.0), ("O", 0.6), ("O", 2.0)}


@pytest.mark.parametrize("left_handed", [False, True])
def test_chiral_crystal_is_never_mirrored(build_pool, left_handed):
    def get_chirality(atoms):
        i, j, vectors = ase_neighbor_list("ijD", atoms, 2.6)
        for center in np.flatnonzero(atoms.symbols == "Cu"):
            if (i == center).sum() == 3:
                return np.linalg.det(vectors[i == center][np.argsort(atoms.numbers[j[i == center]])])

    crystal = bulk("Cu", "sc", a=5.0)
    for symbol, position in {"C": (1.8, 0, 0.1), "N": (0.2, 1.9, 0), "O": (0, 0.3, 2.0)}.items():
        crystal.append(symbol)
        crystal.positions[-1] = position
    if left_handed:
        crystal.cell = crystal.cell[[1, 0, 2]]
    for slab in build_pool(bulk=crystal, miller=["101"], repeat=(1, 1)).slabs:
        assert get_chirality(slab) == pytest.approx(get_chirality(crystal))


@pytest.mark.parametrize("crystal", [bulk("Cu"), bulk("Cu", cubic=True), bulk("Cu").repeat(2)])
def test_cubic_miller_indices_refer_to_conventional_cell(build_pool, crystal):
    (slab,) = build_pool(bulk=crystal, miller=["001"], repeat=(1, 1), layers=2).slabs
    assert slab.cell.cellpar()[[0, 1, 5]] == pytest.approx([2.553, 2.553, 90], abs=1e-3)


def test_noncubic_miller_indices_refer_to_file_axes(build_pool, mo2c):
    swapped = make_supercell(mo2c, [[1, 0, 0], [0, 0, 1], [0, -1, 0]])
    for crystal, expected in ((mo2c, [4.7541, 6.0765]), (swapped, [4.7541, 5.2415])):
        slab = build_pool(bulk=crystal, miller=["001"], repeat=(1, 1)).slabs[0]
        assert slab.cell.lengths()[:2] == pytest.approx(expected)


@pytest.mark.parametrize("crystal", [bulk("Cu", orthorhombic=True), bulk("Bi")])
def test_ambiguous_cell_is_refused_only_with_miller(build_pool, crystal):
    with pytest.raises(InputError, match=r"candidates\.bulk.*conventional cell"):
        build_pool(bulk=crystal, miller=["100"])
    assert len(build_pool(bulk=crystal, max_index=1, repeat=(1, 1)))


def test_max_index_lists_each_family_once(build_pool):
    pool = build_pool(bulk=bulk("Cu"), max_index=2, miller=["0 -1 0"], repeat=(1, 1))
    assert list(pool.metadata["facet"].unique()) == ["100", "110", "111", "210", "211", "221"]


def test_default_slab_has_documented_size_and_constraints(build_pool):
    (slab,) = build_pool(bulk=bulk("Pt"), miller=["111"]).slabs
    assert (len(slab), get_fixed_mask(slab).sum(), slab.get_tags().sum()) == (36, 18, 9)
    assert slab.cell[2, 2] - np.ptp(slab.positions[:, 2]) == pytest.approx(15)
    assert np.linalg.det(slab.cell) > 0


def test_size_keys_override_defaults(build_pool):
    (slab,) = build_pool(
        bulk=bulk("Al"), miller=["111"], layers=3, repeat=(2, 1), fixed_layers=2, vacuum=8
    ).slabs
    assert len(slab) == 6
    assert list(get_fixed_mask(slab)) == list(slab.positions[:, 2] < slab.positions[:, 2].max() - 1)
    assert slab.cell[2, 2] - np.ptp(slab.positions[:, 2]) == pytest.approx(8)
