import numpy as np
import pytest
from ase import Atoms
from ase.build import bulk, fcc111, surface
from ase.formula import Formula
from ase.spacegroup import crystal
from ase.symbols import symbols2numbers

from catsieve.candidates.polarity import is_metallic


def build_perovskite(a, b):
    return crystal(
        [a, b, "O"], [(0, 0, 0), (0.5, 0.5, 0.5), (0.5, 0.5, 0)], spacegroup=221, cellpar=[3.9] * 3 + [90] * 3
    )


@pytest.mark.parametrize(
    ("structure", "facet", "polar"),
    [
        (bulk("Cu"), "211", False),
        (bulk("NiAl", "cesiumchloride", a=2.89), "100", False),
        (bulk("Si"), "111", False),
        (bulk("MgO", "rocksalt", a=4.21), "100", False),
        (bulk("MgO", "rocksalt", a=4.21), "111", True),
        (bulk("ZnO", "wurtzite", a=3.25, c=5.21, u=0.382), "0001", True),
        (bulk("ZnO", "wurtzite", a=3.25, c=5.21, u=0.382), "10-10", False),
        (bulk("CdTe", "zincblende", a=6.48), "111", True),
        (bulk("GaAs", "zincblende", a=5.65), "110", False),
        (build_perovskite("Sr", "Ti"), "100", False),
        (build_perovskite("La", "Al"), "100", True),
    ],
)
def test_polarity_matches_textbook_surfaces(build_pool, structure, facet, polar):
    assert set(build_pool(bulk=structure, miller=[facet], repeat=(1, 1)).metadata["polar"]) == {polar}


def test_only_one_cut_of_rutile_110_has_no_dipole(build_pool, rutile):
    pool = build_pool(bulk=rutile, miller=["110"], repeat=(1, 1), polar="include")
    polar = pool.metadata.groupby("termination")["polar"].first()
    assert sorted(polar) == [False, True, True]
    slab = pool.slabs[polar.idxmin() - 1]
    assert list(slab.symbols[slab.positions[:, 2].argsort()[[0, 1, -2, -1]]]).count("O") >= 2


def test_user_slab_polarity_uses_total_dipole(build_pool):
    magnesia = bulk("MgO", "rocksalt", a=4.21, cubic=True)
    sulfur_on_platinum = fcc111("Pt", (2, 2, 3), vacuum=8)
    sulfur_on_platinum += Atoms("S", [sulfur_on_platinum.positions[-1] + (0, 0, 2.2)])
    slabs = [surface(magnesia, (1, 0, 0), 2, 8), surface(magnesia, (1, 1, 1), 4, 8), sulfur_on_platinum]
    assert [set(build_pool(slabs=slab).metadata["polar"]) for slab in slabs] == [{False}, {True}, {False}]


METALLIC = (
    "Cu NiAl PtBi Mo2C WC TiC Fe3C Ti3AlC2 TiN Mo2N MoN Fe4N Co3Mo3N Ni2P CoP TiB2 MoSi2 PdH Ni3S2 Co9S8"
)
NONMETALLIC = "Si SiC BN GaN GaAs ScN Ta3N5 Cu3N Cu2O NiO TiO2 MoS2 TaON CaC2 MgH2 CuCN FeCl2 FePO4 Bi2Te3"


@pytest.mark.parametrize("formula", [*METALLIC.split(), *NONMETALLIC.split()])
def test_metallic_compounds_are_recognized(formula):
    assert is_metallic(np.array(symbols2numbers(list(Formula(formula))))) == (formula in METALLIC.split())
