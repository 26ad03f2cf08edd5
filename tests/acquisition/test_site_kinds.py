import numpy as np
import pytest

from catsieve.acquisition.site_kinds import SiteKindCache, find_site_kinds
from catsieve.candidates.frame_pool import build_pool_from_frames


def test_a_kind_is_one_site_of_one_adsorbate_under_any_dopant(doped_pool):
    kinds = find_site_kinds(doped_pool)
    table = doped_pool.table
    for row in np.flatnonzero(doped_pool.get_dopant_numbers()):
        is_comparable = (table["adsorbate"] == table["adsorbate"][row]) & (
            table["host_atom"] == table["host_atom"][row]
        )
        siblings = doped_pool.find_siblings(row, np.flatnonzero(is_comparable))
        assert set(kinds[siblings]) == {kinds[row]}
    assert (table.groupby(kinds)["adsorbate"].nunique() == 1).all()
    assert (doped_pool.metadata.groupby(kinds)["site"].nunique() == 1).all()


def test_top_site_on_the_dopant_is_a_kind_of_its_own(doped_pool):
    kinds = find_site_kinds(doped_pool)
    is_on_dopant = (doped_pool.metadata["site"] == "top") & (doped_pool.metadata["dopant_shell"] == 1)
    assert is_on_dopant.any()
    assert not set(kinds[is_on_dopant]) & set(kinds[~is_on_dopant])


def test_cache_covers_the_groups_of_the_picks(doped_pool):
    cache = SiteKindCache()
    groups = doped_pool.table["group"]
    for picked_rows in ([], [0], [0, len(doped_pool) - 1]):
        kinds = cache.find_kinds(doped_pool, np.array(picked_rows, int))
        assert ((kinds > 0) == groups.isin(groups[picked_rows])).all()


@pytest.mark.parametrize("seed", range(2))
def test_kinds_ignore_translations_and_adsorbate_heights(doped_pool, seed):
    generator = np.random.default_rng(seed)
    rows = np.flatnonzero(doped_pool.get_dopant_numbers() == 0)
    frames = []
    for row in [*rows, *rows]:
        atoms = doped_pool.build_atoms(row)
        atoms.translate([*generator.uniform(0, 3, 2), 0])
        atoms.positions[atoms.get_tags() == 2, 2] += generator.uniform(0, 0.3)
        frames.append(atoms)
    first_kinds, second_kinds = find_site_kinds(build_pool_from_frames(frames)).reshape(2, -1)
    assert first_kinds.tolist() == second_kinds.tolist()
    assert len(set(first_kinds)) == len(set(find_site_kinds(doped_pool)[rows]))
