"""Starts beside pre-adsorbed species, starts that nearly coincide, and starts on a relaxed bulk."""

import numpy as np
import pytest
import spglib
from ase import Atoms
from ase.build import add_adsorbate, bulk, fcc100, fcc111, fcc211, graphene, molecule, mx2
from ase.constraints import FixAtoms
from ase.data import covalent_radii
from ase.geometry import get_distances

from catsieve.candidates.exposure import find_overlayer
from catsieve.candidates.hopping.fixed_slab import FixedSlab
from catsieve.core.jobs import Result
from catsieve.structures.constraints import get_fixed_mask

UPRIGHT_CO = Atoms("CO", [(0, 0, 0), (0, 0, 1.15)])
TETRAHEDRON = 2.7 * np.array([(0, 0, 0), (1, 0, 0), (0.5, 0.866, 0), (0.5, 0.289, 0.816)])


def make_covered_slab(species, height, site, size=(3, 3, 3), is_fixed=True):
    slab = fcc111("Pt", size, vacuum=10)
    if is_fixed:
        slab.set_constraint(FixAtoms(range(size[0] * size[1])))
    add_adsorbate(slab, species, height, site)
    slab.info.clear()
    return slab


def get_bond_ratios(atoms):
    """Return the last atom's distance from each other atom, divided by the sum of their covalent radii."""
    radii = covalent_radii[atoms.numbers]
    return atoms.get_distances(-1, range(len(atoms) - 1), mic=True) / (radii[:-1] + radii[-1])


@pytest.mark.parametrize(
    ("species", "height", "site", "size"),
    [
        (UPRIGHT_CO, 1.85, "ontop", 3),
        (UPRIGHT_CO, 1.85, "ontop", 2),
        (UPRIGHT_CO, 1.35, "fcc", 3),
        (Atoms("OH", [(0, 0, 0), (0.9, 0, 0.3)]), 2.0, "ontop", 3),
        (molecule("C6H6"), 2.1, "ontop", 4),
        ("Cl", 2.25, "ontop", 2),
        ("K", 2.9, "fcc", 3),
        (Atoms("Pt4", TETRAHEDRON), 2.2, "fcc", 4),
    ],
    ids=["CO", "dense CO", "hollow CO", "OH", "benzene", "Cl", "K", "Pt4"],
)
def test_covered_slab_has_bonded_starts_in_both_hollows(build_pool, species, height, site, size):
    pool = build_pool(slabs=make_covered_slab(species, height, site, (size, size, 3)), adsorbates=["H"])
    layer = np.arange(size**2)
    over_second_layer = set()
    for atoms in map(pool.build_atoms, range(len(pool))):
        bond_ratios = get_bond_ratios(atoms)
        in_carbon_ring = (bond_ratios[atoms.numbers[:-1] == 6] < 1.5).sum() == 6
        assert 0.99 < bond_ratios.min() < 1.25 or in_carbon_ring
        if (bond_ratios[layer + 2 * size**2] < 1.1).sum() == 3:
            assert atoms.positions[-1, 2] > atoms.positions[2 * size**2, 2]
            over_second_layer.add(bool(bond_ratios[layer + size**2].min() < 1.82))
    assert over_second_layer == {True, False}


def test_covered_slab_sites_are_invariant_to_orientation_and_origin(build_pool):
    slab = make_covered_slab(UPRIGHT_CO, 1.85, "ontop")
    rng = np.random.default_rng(0)
    moved = slab[rng.permutation(len(slab))]
    moved.translate(rng.uniform(-9, 9, size=3))
    moved.pbc = True
    moved.wrap()
    moved.rotate(130, rng.normal(size=3), rotate_cell=True)
    sites = [build_pool(slabs=atoms, adsorbates=["H"]).metadata["site"] for atoms in (slab, moved)]
    assert sorted(sites[0]) == sorted(sites[1])


def test_cluster_on_graphene_has_starts_on_both_elements(build_pool):
    slab = graphene(size=(4, 4, 1), vacuum=10)
    slab += Atoms("Pt4", TETRAHEDRON + slab.positions[0] + (0, 0, 2.2))
    assert list(slab.symbols[find_overlayer(slab)]) == ["Pt"] * 4
    pool = build_pool(slabs=slab, adsorbates=["H"])
    starts = [pool.build_atoms(row) for row in np.flatnonzero(pool.metadata["termination"] == 1)]
    assert {atoms.symbols[get_bond_ratios(atoms).argmin()] for atoms in starts} == {"C", "Pt"}


def test_bare_surfaces_have_no_overlayer(build_pool, rutile):
    oxides = build_pool(bulk=rutile, miller=["110", "100", "101"]).slabs
    for slab in (*oxides, fcc211("Cu", (3, 2, 4), vacuum=7), fcc100("Cu", (2, 2, 3), vacuum=7)):
        assert not find_overlayer(slab).any()


def test_fixed_half_excludes_overlayer(build_pool):
    slab = make_covered_slab(UPRIGHT_CO, 1.85, "ontop", (3, 3, 2), is_fixed=False)
    assert list(np.flatnonzero(get_fixed_mask(build_pool(slabs=slab).slabs[0]))) == list(range(9))


def test_search_sites_include_substrate_beside_overlayer():
    slab = make_covered_slab(UPRIGHT_CO, 1.85, "ontop", (2, 2, 3))
    surface = FixedSlab(slab)
    on_metal = surface.sites[np.isclose(surface.sites[:, 2], slab.positions[11, 2])]
    assert len(on_metal) == 4 * 6
    assert surface.is_adsorbed(slab.positions[[11]] + (0, 0, 1.6), covalent_radii[[1]])


def test_start_in_wide_hollow_is_lowered_until_bonded(build_pool):
    sheet = mx2("TiTe2", "1T", a=4.4, thickness=3.8, vacuum=8)
    pool = build_pool(slabs=sheet, adsorbates=["H"], repeat=(2, 2))
    assert pool.table["name"].str.contains(r"threefold\d+-low").any()
    for atoms in map(pool.build_atoms, range(len(pool))):
        assert 0.99 < get_bond_ratios(atoms).min() < 1.25


def test_start_on_small_dopant_is_lowered_until_bonded(build_pool):
    pool = build_pool(bulk=bulk("Au"), miller=["111"], repeat=(2, 2), dopants=["B", "Ag"], adsorbates=["H"])
    assert list(pool.table["name"][pool.table["name"].str.endswith("-low")]) == ["Au_111_t1_B@Au1_H_top1-low"]
    for atoms in map(pool.build_atoms, range(len(pool))):
        assert get_bond_ratios(atoms).min() < 1.25


def get_start_separations(pool, rows):
    """Return the distances (rows, rows) between binding atoms, minimized over the clean slab's symmetry."""
    slab = pool.build_clean_slab(rows[0])
    group = spglib.get_symmetry((slab.cell.array, slab.get_scaled_positions(), slab.numbers), 0.01)
    points = np.array([pool.get_placement(row).positions[0] for row in rows])
    scaled = slab.cell.scaled_positions(points)
    distances = [
        get_distances(points, (scaled @ rotation.T + shift) @ slab.cell.array, slab.cell, slab.pbc)[1]
        for rotation, shift in zip(group["rotations"], group["translations"], strict=True)
        if rotation[2, 2] > 0
    ]
    return np.min(distances, axis=0)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_starts_are_merged_if_and_only_if_they_nearly_coincide(build_pool, mo2c):
    keys = {"bulk": mo2c, "miller": ["101", "001"], "repeat": (1, 1), "host": "Mo", "dopants": ["Ni", "Cs"]}
    merged = build_pool(**keys, adsorbates=["O"])
    unmerged = build_pool(**keys, adsorbates=["O"], site_tolerance=0)
    is_kept = unmerged.table["name"].isin(merged.table["name"]).to_numpy()
    assert len(merged) == is_kept.sum() < len(unmerged)
    for name, rows in unmerged.table.groupby("group").indices.items():
        separations = get_start_separations(unmerged, rows) + np.eye(len(rows))
        kept = is_kept[rows]
        assert separations[np.ix_(kept, kept)].min() >= 0.25, name
        if "Cs" not in name:  # it pushes starts aside after they are merged
            assert (separations[np.ix_(~kept, kept)].min(axis=1) < 0.25).all(), name


def get_relaxed_pool(source, relaxed):
    (job,) = source.jobs({})
    return source.candidates({job.name: Result("done", -1.0, relaxed)})


@pytest.mark.parametrize("seed", range(2))
def test_relaxing_the_bulk_changes_no_name(build_source, build_pool, mo2c, seed):
    rng = np.random.default_rng(seed)
    relaxed = mo2c.copy()
    relaxed.set_cell(mo2c.cell * rng.uniform(0.97, 1.03, size=3), scale_atoms=True)
    carbon = relaxed.symbols == "C"
    heights = relaxed.get_scaled_positions()[carbon, 1]
    relaxed.positions[carbon, 1] += 0.04 * np.where(np.isclose(heights % 0.5, 0.377), 1, -1)
    for atoms in (mo2c, relaxed):
        atoms.rotate(40 * seed, (1, 2, 3), rotate_cell=True)
    keys = {"miller": ["101", "111"], "repeat": (1, 1), "host": "Mo", "dopants": ["Ni"], "thickness": 6}
    source = build_source(bulk=mo2c, relax_bulk=True, **keys)
    pool = get_relaxed_pool(source, relaxed)
    assert pool.table["name"].equals(source.preview().table["name"])
    assert pool.metadata.equals(source.preview().metadata)

    def get_bond_lengths(atoms):
        distances = atoms.get_all_distances(mic=True)
        return distances[(distances > 0) & (distances < 2.3)]

    expected = get_bond_lengths(relaxed)
    for slab in pool.slabs:
        assert np.abs(get_bond_lengths(slab)[:, None] - expected).min(axis=1).max() < 1e-6
    for row in rng.choice(np.flatnonzero(pool.metadata["dopant"] == ""), 30):
        assert 0.999 < get_bond_ratios(pool.build_atoms(row)).min() < 1.3
        assert (
            np.abs(pool.build_atoms(row).positions - source.preview().build_atoms(row).positions).max() < 0.8
        )


@pytest.mark.parametrize(("scheme", "atom_count"), [(2, 2 * 2 * 4), (1, 3 * 3 * 4)])
def test_relaxed_bulk_supercell_follows_slab_scheme(build_source, scheme, atom_count):
    source = build_source(bulk=bulk("Pb", a=5.0), miller=["100"], relax_bulk=True, slab_scheme=scheme)
    (slab,) = get_relaxed_pool(source, bulk("Pb", a=4.9)).slabs
    assert len(slab) == atom_count
    assert slab.get_distance(0, 1, mic=True) == pytest.approx(4.9 / 2**0.5)
    assert slab.cell[2, 2] - np.ptp(slab.positions[:, 2]) == pytest.approx(15)
    assert get_fixed_mask(slab).sum() == atom_count // 2


def test_bulk_that_loses_symmetry_is_cut_again(build_source):
    cubic = bulk("Cu", cubic=True)
    tetragonal = cubic.copy()
    tetragonal.set_cell(cubic.cell * (1, 1, 1.1), scale_atoms=True)
    source = build_source(bulk=cubic, miller=["100"], repeat=(1, 1), relax_bulk=True)
    (slab,) = get_relaxed_pool(source, tetragonal).slabs
    assert slab.cell.area(2) == pytest.approx(1.1 * 3.61**2 / 2)


def test_deformed_polar_slabs_match_slabs_cut_from_relaxed_bulk(build_source, build_pool):
    initial = bulk("ZnO", "wurtzite", a=3.25, c=5.21, u=0.375)
    relaxed = bulk("ZnO", "wurtzite", a=3.29, c=5.3, u=0.381)
    keys = {"miller": ["0001", "10-10"], "repeat": (1, 1)}
    pool = get_relaxed_pool(build_source(bulk=initial.repeat(2), relax_bulk=True, **keys), relaxed.repeat(2))

    def get_distances_by_slab(slabs):
        return [np.sort(slab.repeat((2, 2, 1)).get_all_distances(mic=True).ravel()) for slab in slabs]

    expected = get_distances_by_slab(build_pool(bulk=relaxed, **keys).slabs)
    for distances in get_distances_by_slab(pool.slabs):
        assert any(
            len(reference) == len(distances) and np.allclose(reference, distances) for reference in expected
        )
