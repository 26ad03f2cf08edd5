import threading
from contextlib import closing

import numpy as np
import pytest

from catsieve.acquisition.config import AcquisitionConfig, ObjectiveConfig
from catsieve.acquisition.records import CampaignSnapshot, encode_states
from catsieve.candidates.frame_pool import read_pool
from catsieve.loop.planning.planner import Planner
from catsieve.surrogates.config import SurrogateConfig
from catsieve.surrogates.model_file import load_surrogate
from catsieve.surrogates.mpnn import MpnnArchitecture
from tests.waiting import wait_until

POOL_SIZE = 32
ENERGIES = np.arange(POOL_SIZE) % 4 * 0.3


@pytest.fixture
def pool(write_replay, tmp_path):
    return read_pool(write_replay(tmp_path).with_name("pool.extxyz"))


def make_planner(directory, background=False, **objective):
    acquisition = AcquisitionConfig(initial=6, batch=3)
    return Planner(
        ObjectiveConfig(**objective), acquisition, SurrogateConfig(epochs=2), 0, directory, background
    )


def make_snapshot(done_count, running_count=0, energy_offset=0.0):
    open_count = POOL_SIZE - done_count - running_count
    states = np.array(["done"] * done_count + ["running"] * running_count + ["open"] * open_count)
    return CampaignSnapshot(
        state_codes=encode_states(states),
        energy=np.where(states == "done", ENERGIES + energy_offset, np.nan),
        order=np.arange(1, POOL_SIZE + 1) * (states != "open"),
        selection_mean=np.full(POOL_SIZE, np.nan),
        selection_sigma=np.full(POOL_SIZE, np.nan),
        cost=np.ones(POOL_SIZE, int),
    )


def read_training_label_count(directory):
    return load_surrogate(directory).training_label_count


@pytest.mark.parametrize(
    ("done_count", "running_count", "expected_count"), [(0, 0, 6), (1, 5, 0), (3, 3, 3), (20, 2, 8)]
)
def test_label_count_limits_pending_jobs(pool, tmp_path, done_count, running_count, expected_count):
    plan = make_planner(tmp_path).plan(pool, make_snapshot(done_count, running_count), 500)
    assert len(plan.rows) == expected_count


def test_planning_continues_during_background_refit(pool, tmp_path, monkeypatch):
    training_allowed = threading.Event()
    original_train_network = MpnnArchitecture.train_network

    def train_when_allowed(*arguments):
        assert training_allowed.wait(60)
        original_train_network(*arguments)

    def plan_and_check_refit():
        planner.plan(pool, make_snapshot(16), 1)
        return read_training_label_count(tmp_path) != 6

    with closing(make_planner(tmp_path, background=True)) as planner:
        planner.plan(pool, make_snapshot(6), 1)
        monkeypatch.setattr(MpnnArchitecture, "train_network", train_when_allowed)
        plan = planner.plan(pool, make_snapshot(16), 2)
        assert len(plan.rows) == 2
        assert read_training_label_count(tmp_path) == 6
        assert plan.predictions.predicted[16:] == pytest.approx(ENERGIES[16:], abs=0.3)
        training_allowed.set()
        wait_until(plan_and_check_refit)
    assert read_training_label_count(tmp_path) == 16


@pytest.mark.parametrize(("energy_offset", "expected_count"), [(0.0, 8), (0.01, 10)])
def test_saved_model_is_reused_only_if_energies_are_unchanged(pool, tmp_path, energy_offset, expected_count):
    make_planner(tmp_path).plan(pool, make_snapshot(8), 1)
    make_planner(tmp_path).plan(pool, make_snapshot(10, energy_offset=energy_offset), 1)
    assert read_training_label_count(tmp_path) == expected_count


def test_first_fit_of_large_pool_starts_in_background_during_initial_design(pool, tmp_path, monkeypatch):
    original_train_network = MpnnArchitecture.train_network
    thread_ids = []

    def record_thread(*arguments):
        thread_ids.append(threading.get_ident())
        original_train_network(*arguments)

    monkeypatch.setattr("catsieve.loop.planning.trainer.LARGE_POOL_SIZE", len(pool))
    monkeypatch.setattr(MpnnArchitecture, "train_network", record_thread)
    with closing(make_planner(tmp_path, background=True)) as planner:
        plans = [planner.plan(pool, make_snapshot(done_count, 1), 1) for done_count in (2, 3, 4, 5)]
    assert [plan.selection_reason for plan in plans] == ["initial design"] * 3 + ["model"]
    assert read_training_label_count(tmp_path) == 3
    assert len(thread_ids) == 1
    assert thread_ids != [threading.get_ident()]


@pytest.mark.parametrize("rank", ["group", "candidate"])
def test_plan_is_independent_of_chunk_sizes(pool, tmp_path, monkeypatch, rank):
    snapshot = make_snapshot(12, 2)
    expected = make_planner(tmp_path, rank=rank).plan(pool, snapshot, 4)
    monkeypatch.setattr("catsieve.surrogates.surrogate.FEATURE_CHUNK_SIZE", 13)
    monkeypatch.setattr("catsieve.surrogates.descriptors.CHUNK_SIZE", 5)
    monkeypatch.setattr("catsieve.surrogates.posterior.CHUNK_SIZE_RANGE", (7, 7))
    monkeypatch.setattr("catsieve.acquisition.samples.CHUNK_ELEMENT_COUNT", 3 * 512)
    plan = make_planner(tmp_path, rank=rank).plan(pool, snapshot, 4)
    assert plan.rows.tolist() == expected.rows.tolist()
    for field, values in vars(expected.predictions).items():
        assert getattr(plan.predictions, field) == pytest.approx(values, abs=5e-3, nan_ok=True)
