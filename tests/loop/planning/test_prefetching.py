import threading
import time
from contextlib import closing

import numpy as np
import pytest

from catsieve.acquisition.records import CampaignSnapshot, Plan, encode_states
from catsieve.loop.planning import prefetching

POOL_SIZE = 40


class FakePlanner:
    """Selects the first open rows, with the plan's sequence number as their mean. It blocks on `enabled`."""

    def __init__(self):
        self.plan_count = 0
        self.stop_reason = None
        self.enabled = threading.Event()
        self.enabled.set()

    def plan(self, pool, snapshot, count, spare_count):
        time.sleep(0.05)  # a measurable planning time, from which the spare count is estimated
        assert self.enabled.wait(60)
        self.plan_count += 1
        row_count = count + spare_count if count and not self.stop_reason else 0
        rows = np.flatnonzero(snapshot.has_state("open"))[:row_count]
        values = np.full(len(rows), self.plan_count)
        return Plan(rows, values, values, None, self.stop_reason)


@pytest.fixture
def planner():
    return FakePlanner()


@pytest.fixture
def states():
    return np.array(["open"] * POOL_SIZE, "U9")


@pytest.fixture
def request_plan(planner, states):
    """A function that requests a plan and starts its rows. Two plans are made first, to prefetch spares."""
    with closing(prefetching.PrefetchingPlanner(planner)) as prefetching_planner:

        def request_plan(count):
            snapshot = CampaignSnapshot(
                encode_states(states), np.full(POOL_SIZE, np.nan), np.zeros(POOL_SIZE, int)
            )
            plan = prefetching_planner.plan(None, snapshot, count)
            assert set(states[plan.rows]) <= {"open"}
            states[plan.rows] = "running"
            return plan

        request_plan(8)
        request_plan(1)
        yield request_plan
        planner.enabled.set()


def test_plan_waits_for_fast_planner(request_plan, monkeypatch):
    monkeypatch.setattr(prefetching, "MIN_TIMEOUT_SECONDS", 60)
    plan = request_plan(2)
    assert plan.mean.tolist() == [3, 3]
    assert not plan.has_more


def test_stop_reason_of_fast_planner_overrides_spare_rows(request_plan, planner, monkeypatch):
    monkeypatch.setattr(prefetching, "MIN_TIMEOUT_SECONDS", 60)
    planner.stop_reason = "converged"
    plan = request_plan(1)
    assert len(plan.rows) == 0
    assert plan.stop_reason == "converged"


def test_plan_serves_open_spare_rows_while_planner_is_blocked(request_plan, planner, states):
    planner.enabled.clear()
    states[9] = "vetoed"
    plan = request_plan(1)
    assert plan.rows.tolist() == [10]
    assert plan.mean.tolist() == [2]
    assert plan.has_more


def test_zero_count_finishes_pending_plan_and_computes_another(request_plan, planner):
    planner.enabled.clear()
    request_plan(1)
    planner.enabled.set()
    assert len(request_plan(0).rows) == 0
    assert planner.plan_count == 4


def test_row_that_paused_since_it_was_served_is_planned_anew():
    class PausingPlanner:
        def plan(self, pool, snapshot, count, spare_count):
            limits = 2 * snapshot.force_calls + 1
            return Plan(np.arange(2), np.zeros(2), np.zeros(2), None, None, max_force_calls=limits)

    def request_limits(states, force_calls):
        snapshot = CampaignSnapshot(
            encode_states(states), np.full(2, np.nan), np.zeros(2, int), force_calls=np.array(force_calls)
        )
        return prefetching_planner.plan(None, snapshot, 2).max_force_calls.tolist()

    with closing(prefetching.PrefetchingPlanner(PausingPlanner())) as prefetching_planner:
        assert request_limits(["open", "estimated"], [0, 1]) == [1, 3]
        assert request_limits(["estimated", "estimated"], [1, 3]) == [3, 7]
