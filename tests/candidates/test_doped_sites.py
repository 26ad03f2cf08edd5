from collections import Counter

import numpy as np
import pandas as pd
import pytest
from ase.build import bulk, fcc111
from ase.constraints import FixAtoms, FixCartesian, FixedLine
from ase.data import covalent_radii
from vesin import ase_neighbor_list

from catsieve.core.errors import InputError
from catsieve.core.jobs import Result
from catsieve.structures.constraints import get_fixed_mask
from catsieve.structures.symmetry import find_symmetry_dataset


def get_min_contact_ratio(atoms):
    """Return the minimum adsorbate-slab distance, divided by the sum of covalent radii."""
    i, j, distances = ase_neighbor_list("ijd", atoms, 4.0)
    tags = atoms.get_tags()
    radii = covalent_radii[atoms.numbers]
    return (distances / (radii[i] + radii[j]))[(tags[i] == 2) & (tags[j] != 2)].min()


def test_doping_splits_equivalent_sites(build_pool):
    pool = build_pool(bulk=bulk("Cu"), miller=["111"], repeat=(2, 2), dopants=["Ni"])
    doped = pool.metadata["dopant"] == "Ni"
    assert Counter(pool.metadata["site"][~doped]) == {"top": 1, "bridge": 1, "threefold": 2}
    assert Counter(pool.metadata["site"][doped]) == {"top": 2, "bridge": 3, "threefold": 4}
    assert Counter(pool.metadata["dopant_shell"][doped]) == {1: 4, 2: 5}


def test_doped_surface_has_one_dopant_and_names_its_pristine_surface(build_pool):
    pool = build_pool(bulk=bulk("Cu"), miller=["111"], repeat=(2, 2), dopants=["Ni"])
    doped = pool.metadata["dopant"] == "Ni"
    assert set(pool.table["pristine"][doped]) == set(pool.table["surface"][~doped]) == {"Cu_111_t1"}
    assert pool.build_clean_slab(len(pool) - 1).get_chemical_formula() == "Cu15Ni"


def test_lower_symmetry_supercell_has_more_doped_sites(build_pool):
    pool = build_pool(bulk=bulk("Cu"), miller=["100"], repeat=(2, 1), dopants=["Ni"])
    assert Counter(pool.metadata["site"][pool.metadata["dopant"] == "Ni"]) == {
        "top": 2,
        "bridge": 3,
        "fourfold": 1,
    }


def test_each_distinct_host_position_of_stepped_metal_is_doped(build_pool):
    pool = build_pool(bulk=bulk("Cu"), miller=["211"], dopants=["Zn"], subsurface=True, repeat=(2, 1))
    surfaces = pool.metadata.groupby(pool.table["surface"])["dopant_layer"].first()
    assert Counter(surfaces) == {0: 1, 1: 3, 2: 3}


def test_each_distinct_host_position_of_oxide_is_doped(build_pool, rutile):
    pool = build_pool(bulk=rutile, miller=["110"], host="Ti", dopants=["Ru"], repeat=(1, 1))
    assert set(pool.table["surface"].groupby(pool.metadata["termination"]).nunique()) == {3}


def test_extended_config_keeps_names_and_geometries(build_pool, mo2c):
    common_keys = {"bulk": mo2c, "host": "Mo", "repeat": (1, 1)}
    narrow = build_pool(**common_keys, miller=["0 -1 0"], dopants=["Ni", "K"], adsorbates=["OH"])
    wide = build_pool(
        **common_keys,
        miller=["100", "010"],
        dopants=["Cs", "K", "Ni"],
        adsorbates=["H", "OH"],
        subsurface=True,
    )
    assert wide.table["name"].is_unique
    rows = pd.Index(wide.table["name"]).get_indexer(narrow.table["name"])
    assert (rows >= 0).all()
    kept = wide.take(rows)
    assert kept.metadata.equals(narrow.metadata)
    assert kept.table.drop(columns="placement").equals(narrow.table.drop(columns="placement"))
    assert all(kept.build_atoms(row) == narrow.build_atoms(row) for row in range(0, len(narrow), 5))


def test_every_start_is_bonded_without_overlap(build_pool, mo2c, rutile):
    rng = np.random.default_rng(0)
    for crystal, host in ((mo2c, "Mo"), (mo2c, "C"), (rutile, "O"), (bulk("Ni"), "Ni")):
        keys = {"dopants": ["B", "Cs"], "adsorbates": ["H", "O", "CO", "H2O"], "image_distance": 4}
        pool = build_pool(bulk=crystal, host=host, miller=["110", "111"], **keys)
        for row in rng.choice(len(pool), 100):
            contact = get_min_contact_ratio(pool.build_atoms(row))
            assert contact > 0.799, pool.table["name"][row]
            assert contact < 1.4 or pool.metadata["dopant_shell"][row] == 1, pool.table["name"][row]


def test_dopants_share_placements(build_pool):
    keys = {"bulk": bulk("Pt"), "miller": ["111"]}
    assert len(build_pool(**keys, dopants=["Ni", "Cu", "Au"]).placements) == len(
        build_pool(**keys, dopants=["Ni"]).placements
    )


def test_no_start_has_any_symmetry(build_pool):
    pool = build_pool(bulk=bulk("Cu"), miller=["111", "100"], adsorbates=["H", "CO"], repeat=(2, 2), layers=2)
    for atoms in map(pool.build_atoms, range(len(pool))):
        assert find_symmetry_dataset(atoms.cell.array, atoms.positions, atoms.numbers, 1e-3).number == 1


@pytest.mark.parametrize(
    ("text", "expected_symbol"), [("CO", "C"), ("OH", "O"), ("*OCC", "O"), ("C(*)O", "C"), ("NH3", "N")]
)
def test_binding_atom_is_lowest_and_bonded(build_pool, text, expected_symbol):
    pool = build_pool(bulk=bulk("Pt"), miller=["111"], adsorbates=[text])
    atoms = pool.build_atoms(0)
    assert pool.metadata["site"][0] == "top"
    adsorbate = atoms[atoms.get_tags() == 2]
    assert adsorbate.symbols[adsorbate.positions[:, 2].argmin()] == expected_symbol
    assert get_min_contact_ratio(atoms) == pytest.approx(1.0, abs=0.05)


def test_inverted_user_slab_keeps_moments_and_constraints(build_pool):
    slab = fcc111("Ni", (1, 1, 4), vacuum=7)
    slab.set_initial_magnetic_moments([0.5, 0.6, 0.7, 0.8])
    slab.set_constraint([FixAtoms([0]), FixCartesian([1], mask=(True, True, False))])
    slab.rotate(180, "x", rotate_cell=True)
    (template,) = build_pool(slabs=slab, repeat=(2, 1)).slabs
    order = np.argsort(template.positions[:, 2])
    assert list(template.get_initial_magnetic_moments()[order]) == [0.5, 0.5, 0.6, 0.6, 0.7, 0.7, 0.8, 0.8]
    assert list(get_fixed_mask(template)[order]) == [True] * 2 + [False] * 6
    (line,) = (constraint for constraint in template.constraints if isinstance(constraint, FixedLine))
    assert set(line.index) == set(order[2:4])
    assert abs(line.dir[2]) == pytest.approx(1)


def test_unconstrained_user_slab_gives_both_faces(build_pool):
    slab = fcc111("Cu", (1, 1, 4), vacuum=7)
    slab.symbols[3] = "Pt"
    pool = build_pool(slabs=slab)
    assert list(pool.table["surface"].unique()) == ["own_t1", "own_t2"]
    assert [face.symbols[face.positions[:, 2].argmax()] for face in pool.slabs] == ["Pt", "Cu"]
    assert all(np.linalg.det(face.cell) > 0 and get_fixed_mask(face).sum() == 2 for face in pool.slabs)


def test_slabs_inherit_bulk_moments(build_pool):
    assert set(build_pool(bulk=bulk("Fe"), miller=["110"]).slabs[0].get_initial_magnetic_moments()) == {2.3}


def test_relax_bulk_gives_no_candidates_until_bulk_job_is_done(build_source):
    source = build_source(bulk=bulk("Cu", a=3.5), miller=["100"], repeat=(1, 1), relax_bulk=True)
    (job,) = source.jobs({})
    assert job.role == "bulk"
    assert len(source.candidates({})) == 0
    assert len(source.candidates({job.name: Result("failed", reason="no SCF")})) == 0


def test_relax_bulk_builds_slabs_from_relaxed_crystal(build_source):
    source = build_source(bulk=bulk("Cu", a=3.5), miller=["100"], repeat=(1, 1), relax_bulk=True)
    (job,) = source.jobs({})
    pool = source.candidates({job.name: Result("done", -1.0, bulk("Cu", a=3.7))})
    assert pool.slabs[0].cell.lengths()[0] == pytest.approx(3.7 / 2**0.5)
    assert source.preview().slabs[0].cell.lengths()[0] == pytest.approx(3.5 / 2**0.5)
    assert pool.table["name"].equals(source.preview().table["name"])


def test_without_relax_bulk_the_preview_is_the_pool(build_source):
    source = build_source(bulk=bulk("Cu"), miller=["100"])
    assert source.jobs({}) == []
    assert source.candidates({}) is source.preview()


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"host": "Mo"}, r'candidates\.host.*no Mo; choose "Cu"'),
        ({"bulk": bulk("NaCl", "rocksalt", a=5.6), "dopants": ["K"]}, r"candidates\.host is missing"),
        ({"bulk": "absent.cif"}, r"candidates\.bulk.*absent\.cif"),
        ({"bulk": fcc111("Cu", (1, 1, 3), vacuum=7)}, r"candidates\.slabs"),
        ({"bulk": bulk("Cu") + bulk("Cu")}, "overlap"),
        ({"bulk": None, "miller": [], "slabs": bulk("Cu")}, r"candidates\.slabs.*add vacuum"),
        ({"miller": ["0001"]}, r"candidates\.miller.*not hexagonal"),
        ({"adsorbates": ["C(("]}, r"candidates\.adsorbates.*C\(\("),
        ({"adsorbates": ["CCO"]}, r"candidates\.adsorbates.*binding atom"),
        ({"adsorbates": ["benzene"], "repeat": (1, 1)}, r"own image.*candidates\.image_distance"),
        ({"adsorbates": ["*OCC"], "vacuum": 5}, r"candidates\.vacuum"),
        ({"fixed_layers": 9}, r"candidates\.fixed_layers"),
        ({"repeat": (50, 50)}, r"10,000 atoms.*repeat"),
        ({"repeat": (20, 20), "layers": 50}, r"20,000 atoms.*layers"),
        ({"bulk": bulk("Cu") * 13}, r"candidates\.bulk.*2,197 atoms, above the limit"),
        ({"bulk": None, "miller": [], "slabs": fcc111("Cu", (40, 40, 4), vacuum=7)}, "6,400 atoms"),
        ({"adsorbates": ["*" + "C" * 61]}, r"candidates\.adsorbates.*61 heavy atoms"),
    ],
)
def test_error_names_invalid_key(build_pool, keys, message):
    with pytest.raises(InputError, match=message):
        build_pool(**{"bulk": bulk("Cu"), "miller": ["111"]} | keys)


def test_space_above_candidate_limit_is_refused_with_estimate(build_pool, mo2c):
    with pytest.raises(InputError, match=r"about [\d,]+ candidates.*candidates\.max_index"):
        build_pool(bulk=mo2c, max_index=4, host="Mo", dopants=["Ni", "Cu", "Zn"], adsorbates=["O", "H"])


def test_too_many_terminations_are_refused_before_any_is_cut(build_pool):
    crystal = bulk("Cu", cubic=True) * 3
    crystal.rattle(0.1)
    with pytest.raises(InputError, match=r"about [\d,]+ terminations.*candidates\.plane_tolerance"):
        build_pool(bulk=crystal, max_index=2, thickness=20)


def test_published_cifs_give_candidates_unless_partially_occupied(build_pool, shared):
    for path in (shared / "user-files" / "bulk").glob("*.cif"):
        if path.name.startswith("partial"):
            with pytest.raises(InputError, match=rf"{path.name}.*partial occupancy.*ordered"):
                build_pool(bulk=path, miller=["100"])
        else:
            assert len(build_pool(bulk=path, miller=["001", "101"]))
