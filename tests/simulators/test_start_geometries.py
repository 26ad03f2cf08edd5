import numpy as np
import pytest

from catsieve.core.jobs import Result
from catsieve.simulators.contacts import find_surface_contacts
from catsieve.simulators.start_geometries import build_adsorbed_start, compute_head_start


@pytest.fixture
def sibling_start(build_adsorbed_slab):
    return build_adsorbed_slab(site="ontop", height=2.0)


@pytest.fixture
def sibling_end(sibling_start):
    atoms = sibling_start.copy()
    atoms.positions[[8, 12], 2] += 0.1, -0.1
    atoms.positions[9] += atoms.cell[0]  # A code may wrap an atom into another periodic image.
    return atoms


def test_adsorbate_follows_its_site(build_adsorbed_slab):
    candidate = build_adsorbed_slab(site="ontop", height=1.8)
    slab = candidate[:-1]
    slab.positions[8] += (-0.2, 0.1, 0.3)
    slab.wrap()
    start = build_adsorbed_start(candidate, Result("done", 0.0, slab))
    assert start.positions[-1] == pytest.approx(candidate.positions[-1] + (-0.2, 0.1, 0.3))


def test_start_has_clean_slab_moments_and_candidate_constraints(build_adsorbed_slab):
    candidate = build_adsorbed_slab(site="ontop", height=1.8)
    slab = candidate[:-1]
    slab.set_initial_magnetic_moments(np.arange(12.0))
    start = build_adsorbed_start(candidate, Result("done", 0.0, slab))
    assert list(start.get_initial_magnetic_moments()) == [*range(12), 0]
    assert list(start.constraints[0].index) == list(range(8))


@pytest.mark.parametrize("seed", range(8))
def test_adsorbate_does_not_overlap_relaxed_slab(build_adsorbed_slab, seed):
    candidate = build_adsorbed_slab()
    slab = candidate[:-1]
    slab.positions[8:] += np.random.default_rng(seed).uniform(-0.7, 0.7, (4, 3))
    start = build_adsorbed_start(candidate, Result("done", 0.0, slab))
    assert find_surface_contacts(start).gap.min() > -0.26


def test_head_start_is_the_sibling_displacement(sibling_start, sibling_end):
    displacements = compute_head_start(sibling_start.copy(), sibling_start, sibling_end)
    assert displacements[[8, 12], 2] == pytest.approx([0.1, -0.1])
    assert np.count_nonzero(displacements.round(8)) == 2


def test_head_start_raises_adsorbate_above_larger_dopant(sibling_start, sibling_end):
    start = sibling_start.copy()
    start.symbols[8] = "Ag"
    assert compute_head_start(start, sibling_start, sibling_end)[12, 2] > -0.1 + 0.03


def test_sibling_that_left_its_site_gives_no_head_start(sibling_start, sibling_end):
    sibling_end.positions[12, 0] += 0.6
    assert compute_head_start(sibling_start.copy(), sibling_start, sibling_end) is None
