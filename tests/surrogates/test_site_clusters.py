import numpy as np
import pytest
import torch
from ase import Atoms
from ase.data import atomic_numbers

from catsieve.candidates.frame_pool import build_pool_from_frames
from catsieve.structures.neighbors import find_nearest_atoms
from catsieve.surrogates.descriptors import compute_descriptors, compute_fingerprints
from catsieve.surrogates.elements import ELECTRONEGATIVITY, ELEMENT_PROPERTIES, GROUP, IS_METAL, PERIOD
from catsieve.surrogates.pool_features import assign_geometry_ids
from catsieve.surrogates.site_clusters import build_site_clusters


@pytest.mark.parametrize("seed", range(15))
def test_nearest_atoms_match_brute_force(seed):
    rng = np.random.default_rng(seed)
    length_a, length_b = rng.uniform(2.5, 9, 2)
    cell = np.array([[length_a, 0, 0], [rng.uniform(-1.5, 1.5) * length_a, length_b, 0], [0, 0, 30]])
    atom_count = rng.integers(1, 9)
    slab = Atoms(f"Cu{atom_count}", rng.uniform(-9, 9, (atom_count, 3)) * [1, 1, 0.3], cell=cell)
    adsorbates = rng.uniform(-9, 9, (3, 1, 3)) * [1, 1, 0] + rng.uniform(0, 4, (3, 4, 3))
    indices, positions, distances = find_nearest_atoms(slab, adsorbates, 25)

    translations = np.mgrid[-30:31, -30:31, :1].reshape(3, -1).T @ cell
    images = (slab.positions + translations[:, None]).reshape(-1, 1, 1, 3)
    expected = np.sort(np.linalg.norm(images - adsorbates, axis=-1).min(axis=-1).T)[:, :25]
    assert distances == pytest.approx(expected, abs=1e-6)
    cell_offsets = (positions - slab.positions[indices]) @ np.linalg.inv(cell)
    assert cell_offsets == pytest.approx(cell_offsets.round(), abs=1e-6)


def test_substituted_template_has_descriptors_of_standalone_structure(dataset):
    pool = build_pool_from_frames(dataset.frames)
    assert len(pool.slabs) == 1
    standalone_pools = [build_pool_from_frames([frame]) for frame in dataset.frames[::5]]
    expected = torch.cat([compute_descriptors(build_site_clusters(single)) for single in standalone_pools])
    actual = compute_descriptors(build_site_clusters(pool))[::5]
    assert actual.numpy() == pytest.approx(expected.numpy(), abs=1e-4)


def test_only_duplicate_geometries_share_an_id(dataset):
    duplicate = dataset.frames[9].copy()
    duplicate.positions = (duplicate.positions + 0.123456).round(4)
    duplicate.info = {"name": "duplicate"}
    inputs = build_site_clusters(build_pool_from_frames([*dataset.frames, duplicate]))
    geometry_ids = assign_geometry_ids(compute_fingerprints(inputs))
    assert len(set(geometry_ids)) == len(dataset.frames)
    assert geometry_ids[-1] == geometry_ids[9]


@pytest.mark.parametrize(
    ("symbol", "period", "group", "is_metal", "electronegativity"),
    [
        ("H", 1, 1, False, 2.2),
        ("Al", 3, 13, True, 1.61),
        ("Se", 4, 16, False, 2.55),
        ("Ce", 6, 3, True, 1.12),
        ("Au", 6, 11, True, 2.54),
        ("U", 7, 3, True, 1.38),
    ],
)
def test_element_tables_match_periodic_table(symbol, period, group, is_metal, electronegativity):
    number = atomic_numbers[symbol]
    assert (PERIOD[number], GROUP[number], IS_METAL[number]) == (period, group, is_metal)
    assert ELECTRONEGATIVITY[number] == electronegativity


def test_element_properties_are_of_order_one():
    assert np.abs(ELEMENT_PROPERTIES).max() < 4
