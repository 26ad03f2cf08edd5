"""Unphysical terminations are excluded: polar ones, broken ions and sheets, and spin duplicates."""

import numpy as np
import pytest
from ase import Atoms
from ase.build import bulk, surface
from ase.neighborlist import neighbor_list
from ase.spacegroup import crystal

from catsieve.core.errors import InputError


def make_hexagonal(symbols, basis, spacegroup, a, c):
    return crystal(symbols.split(), basis, spacegroup=spacegroup, cellpar=[a, a, c, 90, 90, 120])


MAGNESIA = bulk("MgO", "rocksalt", a=4.21)
CALCITE_BASIS = [(0, 0, 0), (0, 0, 0.25), (0.257, 0, 0.25)]
CALCITE = make_hexagonal("Ca C O", CALCITE_BASIS, 167, 4.99, 17.06)
NITRATINE = make_hexagonal("Na N O", [*CALCITE_BASIS[:2], (0.245, 0, 0.25)], 167, 5.07, 16.82)
BRUCITE = make_hexagonal("Mg O H", [(0, 0, 0), (1 / 3, 2 / 3, 0.22), (1 / 3, 2 / 3, 0.42)], 164, 3.15, 4.77)
MOLYBDENITE = make_hexagonal("Mo S", [(1 / 3, 2 / 3, 0.25), (1 / 3, 2 / 3, 0.621)], 194, 3.16, 12.29)
TELLURIDE = make_hexagonal("Bi Te Te", [(0, 0, 0.4), (0, 0, 0), (0, 0, 0.2095)], 166, 4.386, 30.5)
BISMUTH = make_hexagonal("Bi", [(0, 0, 0.234)], 166, 4.546, 11.86)
BARITE = crystal(
    ["Ba", "S", "O", "O", "O"],
    [
        (0.185, 0.25, 0.158),
        (0.063, 0.25, 0.691),
        (0.912, 0.25, 0.606),
        (0.183, 0.25, 0.538),
        (0.081, 0.03, 0.811),
    ],
    spacegroup=62,
    cellpar=[8.884, 5.458, 7.153, 90, 90, 90],
)


def make_zircon_type(symbols, oxygen, a, c):
    basis = [(0, 0.75, 0.125), (0, 0.25, 0.375), oxygen]
    return crystal(symbols.split(), basis, spacegroup=141, setting=2, cellpar=[a, a, c, 90, 90, 90])


def count_neighbors(slab, center, ligand, cutoff):
    """Return the distinct counts of `ligand` atoms around a `center` atom, and of centers around a ligand."""
    first = neighbor_list("i", slab, {(center, ligand): cutoff})
    counts = np.bincount(first, minlength=len(slab))
    return set(counts[slab.symbols == center].tolist()), set(counts[slab.symbols == ligand].tolist())


def get_surface_names(pool):
    return list(pool.table["surface"].unique())


@pytest.mark.parametrize(
    ("structure", "center", "ligand", "cutoff", "expected"),
    [
        (CALCITE, "C", "O", 1.5, 3),
        (NITRATINE, "N", "O", 1.5, 3),
        (BARITE, "S", "O", 1.7, 4),
        (BRUCITE, "O", "H", 1.1, 1),
        (make_zircon_type("Y P O", (0, 0.075, 0.215), 6.89, 6.03), "P", "O", 1.7, 4),
        (make_zircon_type("Zr Si O", (0, 0.066, 0.195), 6.6, 5.98), "Si", "O", 1.8, 4),
        (make_zircon_type("Y V O", (0, 0.066, 0.201), 7.12, 6.29), "V", "O", 1.9, 4),
    ],
    ids=["carbonate", "nitrate", "sulfate", "hydroxide", "phosphate", "silicate", "vanadate"],
)
@pytest.mark.parametrize("seed", range(2))
def test_no_cut_breaks_a_polyatomic_ion(build_pool, structure, center, ligand, cutoff, expected, seed):
    rng = np.random.default_rng(seed)
    structure = structure[rng.permutation(len(structure))]
    structure.translate(rng.normal(size=3))
    facets = [[1, 0, 0], [*rng.integers(0, 3, size=2).tolist(), 1]]
    size = {"layers": int(rng.integers(2, 6))} if seed else {"thickness": 5}
    pool = build_pool(bulk=structure, miller=facets, repeat=(1, 1), adsorbates=["H"], polar="include", **size)
    assert pool.metadata["facet"].nunique() == 2
    for slab in pool.slabs:
        assert count_neighbors(slab, center, ligand, cutoff) == ({expected}, {1})


def test_calcite_prism_gets_a_new_nonpolar_termination(build_source):
    keys = {"bulk": CALCITE, "miller": ["10-10"], "repeat": (1, 1), "thickness": 5}
    calcite = build_source(**keys)
    assert get_surface_names(calcite.preview()) == ["CaCO3_100_t4"]
    assert not calcite.preview().metadata["polar"].any()
    assert calcite.preview().slabs[0].get_chemical_formula("metal", empirical=True) == "CaCO3"
    flat = get_surface_names(build_source(**keys, keep_intact=False, polar="include").preview())
    assert calcite.describe()["terminations_left_out"]["not_intact"]["names"] == flat
    assert flat == [f"CaCO3_100_t{number}" for number in (1, 2, 3)]


@pytest.mark.parametrize(
    ("structure", "sheet"),
    [(MOLYBDENITE, "S Mo S"), (BRUCITE, "H O Mg O H"), (TELLURIDE, "Te Bi Te Bi Te"), (BISMUTH, "Bi Bi")],
    ids=["MoS2", "brucite", "Bi2Te3", "Bi"],
)
@pytest.mark.parametrize("layers", [None, 1, 4, 7])
def test_layered_crystal_is_cut_between_sheets_on_both_faces(build_pool, structure, sheet, layers):
    (slab,) = build_pool(bulk=structure, miller=["0001"], repeat=(1, 1), layers=layers, polar="include").slabs
    sheet_count = len(slab) // len(sheet.split())
    assert list(slab.symbols) == sheet.split() * sheet_count
    assert slab.positions[-1, 2] - slab.positions[-2, 2] < 1.8
    if layers:
        assert sheet_count == -(-layers // len(sheet.split()))


def test_inclined_facet_of_layered_crystal_detaches_no_atom(build_pool):
    pool = build_pool(bulk=MOLYBDENITE, miller=["10-13", "10-15"], repeat=(1, 1), polar="include")
    for slab in pool.slabs:
        assert 0 not in count_neighbors(slab, "Mo", "S", 2.6)[1]


def test_polar_terminations_are_left_out_and_reported(build_source, rutile):
    keys = {"bulk": rutile, "miller": ["110"], "repeat": (1, 1)}
    default = build_source(**keys)
    inclusive = build_source(**keys, polar="include")
    assert get_surface_names(default.preview()) == ["TiO2_110_t3"]
    assert default.preview().slabs == inclusive.preview().slabs[2:]
    assert default.describe()["terminations_left_out"]["polar"]["names"] == ["TiO2_110_t1", "TiO2_110_t2"]
    assert inclusive.describe() == {}


@pytest.mark.parametrize(("layers", "expected"), [(3, "O4Ti2"), (4, "O8Ti4"), (5, "O8Ti4"), (6, "O8Ti4")])
def test_layers_leave_no_polar_bottom_face(build_source, rutile, layers, expected):
    oxide = build_source(bulk=rutile, miller=["110"], repeat=(1, 1), layers=layers)
    assert [slab.get_chemical_formula() for slab in oxide.preview().slabs] == [expected]
    assert ("terminations_kept" in oxide.describe()) == bool(layers % 3)


def test_facet_with_only_polar_terminations_is_kept_if_listed(build_source):
    listed = build_source(bulk=MAGNESIA, miller=["100", "111"], repeat=(1, 1))
    assert get_surface_names(listed.preview()) == ["MgO_100_t1", "MgO_111_t1", "MgO_111_t2"]
    assert listed.describe()["terminations_kept"]["only_polar"]["names"] == ["MgO_111_t1", "MgO_111_t2"]


def test_facet_with_only_polar_terminations_is_skipped_by_max_index(build_source):
    unlisted = build_source(bulk=MAGNESIA, max_index=1, repeat=(1, 1))
    assert get_surface_names(unlisted.preview()) == ["MgO_100_t1", "MgO_110_t1"]


def test_exclude_drops_every_polar_termination(build_pool):
    pool = build_pool(bulk=MAGNESIA, miller=["100", "111"], repeat=(1, 1), polar="exclude")
    assert get_surface_names(pool) == ["MgO_100_t1"]


def test_exclude_raises_if_every_termination_is_polar(build_pool):
    user_slab = surface(bulk("MgO", "rocksalt", a=4.21, cubic=True), (1, 1, 1), 2, 8)
    assert len(build_pool(slabs=user_slab))
    for keys in ({"bulk": MAGNESIA, "miller": ["111"]}, {"slabs": user_slab}):
        with pytest.raises(InputError, match=r"every termination is polar.*candidates\.polar"):
            build_pool(**keys, polar="exclude")


def test_metallic_compound_keeps_every_termination(build_source, mo2c):
    carbide = build_source(bulk=mo2c, miller=["100", "101"], repeat=(1, 1))
    assert len(carbide.preview().slabs) == 3 + 5
    assert carbide.describe() == {}


def test_only_spin_reversed_terminations_are_merged(build_source):
    cell = 4.17 * (np.eye(3) + 1) / 2
    positions = np.outer([0, 0.5, 0.25, 0.75], [1, 1, 1])
    oxide = Atoms("Ni2O2", scaled_positions=positions, cell=cell, pbc=True, magmoms=[2, -2, 0, 0])
    antiferromagnet = build_source(bulk=oxide, miller=["111"], repeat=(1, 1))
    pool = antiferromagnet.preview()
    assert get_surface_names(pool) == ["NiO_111_t1", "NiO_111_t3"]
    assert [slab.symbols[-1] for slab in pool.slabs] == ["Ni", "O"]
    assert len(antiferromagnet.describe()["terminations_left_out"]["spin_reversed"]["names"]) == 2
    oxide.set_initial_magnetic_moments([2, -1, 0, 0])
    assert len(build_source(bulk=oxide, miller=["111"], repeat=(1, 1)).preview().slabs) == 4
