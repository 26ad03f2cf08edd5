from collections import Counter

import numpy as np
import pytest
from ase.build import bcc100, bcc110, bulk, fcc100, fcc111, fcc211, hcp0001, make_supercell

from catsieve.candidates.exposure import find_exposed_atoms

CLOSE_PACKED = {"top": 1, "bridge": 1, "threefold": 2}
SQUARE = {"top": 1, "bridge": 1, "fourfold": 1}
STEPPED = {"top": 3, "bridge": 6, "threefold": 4, "fourfold": 1}


def count_sites(pool):
    return Counter(pool.metadata["site"])


def count_sites_by_surface(pool):
    return sorted(
        sorted(Counter(sites).items()) for _, sites in pool.metadata["site"].groupby(pool.table["surface"])
    )


@pytest.mark.parametrize(
    ("element", "facet", "expected"),
    [
        *[(metal, "111", CLOSE_PACKED) for metal in ("Cu", "Al")],
        *[(metal, "100", SQUARE) for metal in ("Ni", "Au", "Al", "Fe")],
        *[(metal, "211", STEPPED) for metal in ("Ni", "Au")],
        ("Ru", "0001", CLOSE_PACKED),
        ("W", "110", {"top": 1, "bridge": 2, "threefold": 1}),
    ],
)
def test_metals_have_their_textbook_sites(build_pool, element, facet, expected):
    assert count_sites(build_pool(bulk=bulk(element), miller=[facet], site_tolerance=0)) == expected


def test_rutile_110_exposes_fivefold_ti_and_both_oxygens_but_not_sixfold_ti(build_pool, rutile):
    pool = build_pool(bulk=rutile, miller=["110"], repeat=(1, 1), polar="include")
    assert len(pool.slabs) == 3
    exposed_atoms = []
    for slab in pool.slabs:
        depths = slab.positions[:, 2].max() - slab.positions[:, 2]
        exposed_atoms.append(
            sorted((slab.symbols[i], round(depths[i], 1)) for i in np.flatnonzero(find_exposed_atoms(slab)))
        )
    bridging = exposed_atoms.index([("O", 0.0), ("O", 1.3), ("O", 1.3), ("Ti", 1.3)])
    assert count_sites(pool.take(np.flatnonzero(pool.metadata["termination"] == bridging + 1)))["top"] == 3


@pytest.mark.parametrize(
    ("slab", "expected"),
    [
        (fcc111("Pt", (1, 1, 3), vacuum=6), CLOSE_PACKED),
        (fcc100("Cu", (1, 1, 4), vacuum=6), SQUARE),
        (fcc211("Cu", (3, 1, 3), vacuum=6), STEPPED),
        (hcp0001("Ru", (1, 1, 4), vacuum=6), CLOSE_PACKED),
        (bcc100("Fe", (1, 1, 4), vacuum=6), SQUARE),
        (bcc110("Fe", (1, 1, 3), vacuum=6), {"top": 1, "bridge": 2, "threefold": 1}),
    ],
    ids=["fcc111", "fcc100", "fcc211", "hcp0001", "bcc100", "bcc110"],
)
@pytest.mark.parametrize("seed", range(4))
def test_site_counts_are_invariant_to_vacuum_origin_order_supercell_and_orientation(
    build_pool, slab, expected, seed
):
    rng = np.random.default_rng(seed)
    slab = slab.copy()
    slab.center(vacuum=rng.uniform(5, 15), axis=2)
    slab.pbc = True
    a, b, shear = rng.integers(1, 4, size=3)
    slab = make_supercell(slab, [[a, 0, 0], [shear - 1, b, 0], [0, 0, 1]])
    slab = slab[rng.permutation(len(slab))]
    slab.translate(rng.uniform(-20, 20, size=3))
    slab.rattle(0.003, seed=seed)
    slab.wrap()
    slab.rotate(rng.uniform(0, 360), rng.normal(size=3), rotate_cell=True)
    assert count_sites(build_pool(slabs=slab, site_tolerance=0)) == expected


def test_carbide_site_counts_are_invariant_to_input_cell_and_supercell(build_pool, mo2c):
    facets = ["100", "101", "111"]
    reference = build_pool(bulk=mo2c, miller=facets, repeat=(1, 1))
    rng = np.random.default_rng(0)
    moved = mo2c.repeat(2)[rng.permutation(96)]
    moved.translate(rng.normal(size=3))
    moved.rotate(40, (1, 2, 3), rotate_cell=True)
    assert count_sites_by_surface(
        build_pool(bulk=moved, miller=facets, repeat=(2, 1), vacuum=11)
    ) == count_sites_by_surface(reference)


def test_fcc_and_hcp_hollows_are_distinct_sites(build_pool):
    pool = build_pool(bulk=bulk("Cu"), miller=["111"], layers=2)
    offsets = []
    for row in np.flatnonzero(pool.metadata["site"] == "threefold"):
        atoms = pool.build_atoms(row)
        below = atoms.get_distances(-1, np.flatnonzero(atoms.get_tags() == 0), mic=True, vector=True)
        offsets.append(np.linalg.norm(below[:, :2], axis=1).min())
    assert sorted(offsets) == pytest.approx([0, 1.47], abs=0.06)
