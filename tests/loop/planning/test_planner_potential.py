from dataclasses import replace

import numpy as np
import pytest

from catsieve.acquisition.config import AcquisitionConfig, ObjectiveConfig
from catsieve.acquisition.records import STATE_CODES, CampaignSnapshot
from catsieve.candidates.frame_pool import read_pool
from catsieve.loop.planning.planner import Planner
from catsieve.structures.prerelaxation import Prerelaxation
from catsieve.surrogates.config import SurrogateConfig

POOL_SIZE = 32
ALL_ROWS = np.arange(POOL_SIZE)
BEST_ROWS = 4 * np.arange(8) + np.arange(8) % 4  # another site under each dopant
ENERGIES = np.where(np.isin(ALL_ROWS, BEST_ROWS), -2.0, -1.0) + 0.1 * (ALL_ROWS // 4)


@pytest.fixture
def pool(write_replay, tmp_path):
    return read_pool(write_replay(tmp_path).with_name("pool.extxyz"))


@pytest.fixture
def planner(tmp_path):
    acquisition = AcquisitionConfig(initial=4, batch=8, confidence=0.9)
    return Planner(ObjectiveConfig(goal="minima"), acquisition, SurrogateConfig(), 0, tmp_path, False)


def add_prerelaxations(pool, rows):
    """Return `pool` with `rows` relaxed on a potential that is exact but for an offset."""
    entries = dict(pool.prerelaxations)
    for row in map(int, rows):
        positions = pool.build_atoms(row).positions
        name = pool.table["name"][row]
        entries[row] = Prerelaxation(ENERGIES[row] + 0.4, 0.0, positions, np.empty(0), True, None, name)
    return replace(pool, prerelaxations=entries, potential_fingerprint="exact")


def make_empty_snapshot(**fields):
    unknown = np.full(POOL_SIZE, np.nan)
    zeros = np.zeros(POOL_SIZE, int)
    return CampaignSnapshot(zeros.astype(np.int8), unknown, zeros, unknown, unknown, zeros + 1, **fields)


def record_results(snapshot, plan):
    updates = {
        "state_codes": STATE_CODES["done"],
        "energy": ENERGIES[plan.rows],
        "order": snapshot.order.max() + 1 + np.arange(len(plan.rows)),
        "selection_mean": plan.mean,
        "selection_sigma": plan.sigma,
    }
    arrays = {name: getattr(snapshot, name).copy() for name in updates}
    for name, values in updates.items():
        arrays[name][plan.rows] = values
    return replace(snapshot, **arrays)


def test_forecast_and_first_picks_follow_the_potential(pool, planner):
    pool = add_prerelaxations(pool, ALL_ROWS)
    forecast = planner.plan(pool, make_empty_snapshot(), 0)
    assert np.corrcoef(forecast.predictions.predicted, ENERGIES)[0, 1] > 0.99
    assert forecast.potential_weight > 0.5
    assert forecast.stop_reason is None

    plan = planner.plan(pool, make_empty_snapshot(), 8)
    assert np.isin(np.delete(plan.rows, 3), BEST_ROWS).all()  # the fourth pick is an audit
    assert np.isnan(plan.sigma).all()
    assert not len(plan.prerelaxation_rows)


def test_each_group_gets_one_pick_while_searches_are_waiting(pool, planner):
    pool = add_prerelaxations(pool, ALL_ROWS)
    pool = replace(pool, metadata=pool.metadata.assign(cheap_energy=-ENERGIES))
    snapshot = make_empty_snapshot(is_pool_growing=True)
    while len((plan := planner.plan(pool, snapshot, 5)).rows):
        snapshot = record_results(snapshot, plan)
    assert np.flatnonzero(snapshot.order).tolist() == BEST_ROWS.tolist()
    assert plan.stop_reason is None


def test_partly_relaxed_pool_is_solved_with_picks_from_relaxed_rows_only(pool, planner, monkeypatch):
    monkeypatch.setattr("catsieve.acquisition.prerelaxation_queue.QUEUE_LENGTH", 8)
    pool = add_prerelaxations(pool, range(4))
    snapshot = make_empty_snapshot()
    while not (plan := planner.plan(pool, snapshot, 4)).stop_reason:
        assert len(plan.rows) or len(plan.prerelaxation_rows)
        assert set(plan.rows) <= pool.prerelaxations.keys()
        assert not set(plan.prerelaxation_rows) & pool.prerelaxations.keys()
        snapshot = record_results(snapshot, plan)
        pool = add_prerelaxations(pool, plan.prerelaxation_rows)
    assert snapshot.has_state("done")[BEST_ROWS].all()
    assert snapshot.order.max() < 20
