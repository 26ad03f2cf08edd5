import numpy as np
import pytest
from ase import Atoms
from ase.build import add_adsorbate, bcc100, fcc100, fcc111, molecule

from catsieve.candidates.placement import AdsorbatePlacer
from catsieve.candidates.sites import compute_dopant_shells, find_sites
from catsieve.structures.binding_sites import SiteClassifier
from catsieve.structures.molecules import build_adsorbate


@pytest.mark.parametrize(
    ("slab", "element", "site", "height", "expected"),
    [
        (fcc111("Pt", (1, 1, 3), vacuum=8), "H", "fcc", 0.9, "threefold"),
        (fcc111("Pt", (2, 2, 3), vacuum=8), "O", "hcp", 1.2, "threefold"),
        (fcc111("Pt", (2, 2, 3), vacuum=8), "O", "bridge", 1.4, "bridge"),
        (fcc111("Pt", (2, 2, 3), vacuum=8), "H", "ontop", 1.55, "top"),
        (fcc111("Pt", (2, 2, 3), vacuum=8), "Ar", "fcc", 3.5, "physisorbed"),
        (fcc100("Cu", (1, 1, 3), vacuum=8), "O", "hollow", 0.8, "fourfold"),
        # These also bond to the atom under the hollow.
        (fcc100("Ni", (2, 2, 3), vacuum=8), "C", "hollow", 0.2, "fourfold"),
        (bcc100("Fe", (2, 2, 4), vacuum=8), "H", "hollow", 0.35, "fourfold"),
    ],
)
def test_classify_returns_textbook_site_kind(slab, element, site, height, expected):
    atoms = slab.copy()
    add_adsorbate(atoms, element, height, site)
    assert SiteClassifier(slab).classify(atoms.numbers, atoms.positions, -1) == (expected, 0)


def test_molecule_has_the_site_of_its_binding_atom():
    slab = fcc111("Pt", (3, 3, 3), vacuum=8)
    atoms = slab.copy()
    add_adsorbate(atoms, molecule("CO"), 1.85, "ontop", mol_index=1)
    assert SiteClassifier(slab).classify(atoms.numbers, atoms.positions, 18) == ("top", 1)


@pytest.mark.parametrize("seed", range(6))
def test_unmoved_adsorbate_keeps_its_starting_site_and_shell_in_any_cell(seed):
    rng = np.random.default_rng(seed)
    slab = (fcc111, fcc100)[seed % 2]("Cu", (*rng.integers(2, 5, 2), 3), vacuum=8)
    sites = find_sites(slab)
    host = int(rng.integers(len(slab) // 3, len(slab)))
    starts = AdsorbatePlacer(slab, build_adsorbate("O"), "Cu").place(sites, slab.numbers)
    shells = compute_dopant_shells(slab, sites, [host])[host]
    slab.cell[1] += rng.integers(-3, 4) * slab.cell[0]
    classifier = SiteClassifier(slab)
    for site, start, shell in zip(sites, starts, shells, strict=True):
        atoms = slab + Atoms("O", start)
        atoms.positions += rng.integers(-2, 3, (len(atoms), 2)) @ slab.cell[:2]
        assert classifier.classify(atoms.numbers, atoms.positions, host) == (site.kind, shell)
