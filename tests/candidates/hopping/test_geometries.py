"""Duplicate detection, the selection of minima, slab contacts and start geometries."""

import numpy as np
import pytest
from ase.build import fcc111, fcc211
from scipy.spatial.transform import Rotation

from catsieve.candidates.hopping.duplicates import DuplicateIndex
from catsieve.candidates.hopping.fixed_slab import FixedSlab
from catsieve.candidates.hopping.search_state import select_best_minima
from catsieve.candidates.hopping.start_geometries import build_start_geometry, measure_conformer_width
from catsieve.structures.smiles import canonicalize_smiles, identify_adsorbate

SLAB = fcc111("Rh", (3, 3, 3), vacuum=8)
TOP_SITE = SLAB.positions[-1]
FCC_SITE, HCP_SITE = TOP_SITE + np.array([[1, 1], [2, 2]]) @ SLAB.cell[:2] / 9 + (0, 0, 1.3)
OXYGEN_RADII = np.array([0.66])


@pytest.mark.parametrize("seed", range(10))
def test_duplicate_is_found_after_rotation_reflection_translation_and_permutation(seed):
    rng = np.random.default_rng(seed)
    adsorbate = build_start_geometry(SLAB, "OC[CH]C[O]")
    positions = adsorbate.positions + rng.uniform(-3, 3, 3) * (1, 1, 0)
    index = DuplicateIndex(SLAB)
    assert index.add_if_new(adsorbate.numbers, positions)
    rotation = Rotation.from_euler("z", 120 * rng.integers(3), degrees=True)
    image = rotation.apply(positions - TOP_SITE) * (rng.choice([-1, 1]), 1, 1) + TOP_SITE
    image += rng.integers(-7, 7, 2) @ SLAB.cell[:2] / 3 + rng.uniform(-0.1, 0.1, image.shape)
    order = rng.permutation(len(adsorbate))
    assert not index.add_if_new(adsorbate.numbers[order].tolist(), image[order].tolist())
    image[-1] += (0, 0, 1)  # moves one hydrogen
    assert index.add_if_new(adsorbate.numbers, image)


@pytest.mark.parametrize(
    ("top_element", "expected"), [("Rh", [True, True, False]), ("Ni", [True, True, True])]
)
def test_stacking_and_dopant_distinguish_hollow_sites(top_element, expected):
    slab = SLAB.copy()
    slab.symbols[-1] = top_element
    index = DuplicateIndex(slab)
    next_fcc_site = FCC_SITE + SLAB.cell[0] / 3
    assert [index.add_if_new([8], [site]) for site in (FCC_SITE, HCP_SITE, next_fcc_site)] == expected


def test_swapped_elements_are_not_duplicates():
    index = DuplicateIndex(SLAB)
    positions = [FCC_SITE, FCC_SITE + np.array([0, 0, 1.2])]
    assert index.add_if_new([6, 8], positions)
    assert index.add_if_new([8, 6], positions)


def test_select_best_minima_prefers_lowest_of_each_mode_and_region():
    modes = [("a", "terrace")] * 3 + [("b", "terrace"), ("a", "step"), ("a", "step")]
    minima = [
        {"species": "[O]", "smiles": smiles, "place": region, "numbers": [8], "energy": rank}
        | {"positions": [FCC_SITE + np.array([0, 0, rank])]}
        for rank, (smiles, region) in enumerate(modes)
    ]
    selected = select_best_minima(minima[::-1], FixedSlab(SLAB), 4)
    assert [minimum["energy"] for minimum in selected] == [0, 1, 3, 4]


def test_count_contacts_distinguishes_step_from_terrace():
    atoms = fcc211("Rh", (6, 3, 3), vacuum=8)
    highest_rows = np.unique(atoms.positions[:, 2].round(2), return_index=True)[1][::-1][:2]
    above_edge, above_terrace = atoms.positions[highest_rows, None] + (0, 0, 2)
    stepped_slab = FixedSlab(atoms)
    assert stepped_slab.count_contacts(above_edge, OXYGEN_RADII)[1] == "step"
    assert stepped_slab.count_contacts(above_terrace, OXYGEN_RADII)[1] == "terrace"
    assert FixedSlab(SLAB).count_contacts(FCC_SITE[None], OXYGEN_RADII)[1] == "terrace"


@pytest.mark.parametrize(("height_shift", "expected"), [(0, True), (3, False), (-2.4, False)])
def test_is_adsorbed_rejects_desorbed_and_subsurface_atoms(height_shift, expected):
    assert FixedSlab(SLAB).is_adsorbed(FCC_SITE[None] + (0, 0, height_shift), OXYGEN_RADII) == expected


@pytest.mark.parametrize("smiles", ["[H]", "[H][H]", "C", "O=C=O", "C1OC1", "c1ccoc1", "OCC(O)C([O])[CH][O]"])
def test_start_geometry_is_intact_and_touches_slab(smiles):
    adsorbate = build_start_geometry(SLAB, smiles)
    assert identify_adsorbate(SLAB + adsorbate, len(adsorbate)).species == canonicalize_smiles(smiles)
    distances = (SLAB + adsorbate).get_all_distances(mic=True)[len(SLAB) :, : len(SLAB)]
    assert 1.6 < distances.min() < 3
    assert measure_conformer_width(smiles) == pytest.approx(adsorbate.get_all_distances().max())
