"""Jobs that pause and continue, in the driver and a real store, with an executor on a virtual clock."""

from contextlib import closing, suppress
from dataclasses import replace

import numpy as np
import pytest
from ase.build import bulk

from catsieve.acquisition.config import ObjectiveConfig
from catsieve.acquisition.records import TO_CONVERGENCE, Plan
from catsieve.candidates.config import DopedSitesConfig
from catsieve.candidates.source_factory import make_source
from catsieve.core.jobs import Result, Step
from catsieve.energetics.references import GasReferenceScheme
from catsieve.loop.config import BudgetConfig
from catsieve.loop.driver import Driver
from catsieve.loop.executors.interface import WorkerPool
from catsieve.loop.inbox import post_request
from catsieve.loop.slab_verification import CleanSlabVerifier
from catsieve.storage.candidate_state import CampaignState
from catsieve.storage.steps import count_steps, iter_trajectories
from catsieve.storage.store import Store, check_store

SPACE = {"miller": ["111"], "dopants": ["Ni"], "adsorbates": ["O"], "layers": 2, "repeat": (2, 2)}
CALLS_TO_CONVERGE = 6
SECONDS_PER_CALL = 360
WORKER_COUNT = 3
ESTIMATE_ERRORS = {"adsorbed": 0.25, "slab": 0.125}  # eV


class SimulatedKill(BaseException):
    pass


class PausingExecutor:
    """Adsorption gives -1 eV. Like job directories, `results` and `running` survive a kill of the driver."""

    def __init__(self, seed=0, edit_result=lambda job, result: result, kill_probability=0.0):
        self.rng = np.random.default_rng(seed)
        self.edit_result = edit_result
        self.kill_probability = kill_probability
        self.results = {}  # by key and retry
        self.running = {}
        self.force_calls = 0

    def get_worker_pools(self):
        return [WorkerPool(WORKER_COUNT)]

    def submit(self, job):
        self._maybe_kill()
        self.running[job.key] = job
        assert len(self.running) <= WORKER_COUNT

    def collect(self, timeout):
        job = self.running.pop(list(self.running)[self.rng.integers(len(self.running))])
        call_count = min(job.max_force_calls or CALLS_TO_CONVERGE, CALLS_TO_CONVERGE)
        earlier = self.results.get((job.key, job.retry))
        self.force_calls += call_count - (earlier.force_calls if earlier else 0)
        energy = float(job.atoms.numbers.sum() - (job.role == "adsorbed"))
        steps = [Step(job.atoms.positions, energy, 0 * job.atoms.positions)] * call_count
        cost = {"force_calls": call_count, "core_seconds": SECONDS_PER_CALL * call_count, "steps": steps}
        result = Result("done", energy, job.atoms, **cost)
        if call_count < CALLS_TO_CONVERGE:
            estimate = energy + ESTIMATE_ERRORS[job.role] / call_count
            result = Result("paused", None, job.atoms, estimated_energy=estimate, estimate_sigma=0.1, **cost)
        self.results[job.key, job.retry] = result = self.edit_result(job, result)
        self._maybe_kill()
        return [(job, result)]

    def _maybe_kill(self):
        if self.rng.random() < self.kill_probability:
            raise SimulatedKill


class ScreeningPlanner:
    """Gives the first `pick_count` rows one force call, then continues `winners` in two stages."""

    def __init__(self, winners=(), pick_count=np.inf):
        self.winners = list(winners)
        self.pick_count = pick_count
        self.snapshots = []

    def plan(self, pool, snapshot, count):
        self.snapshots.append(snapshot)
        rows = np.flatnonzero(snapshot.has_state("open") & (np.arange(len(pool)) < self.pick_count))
        limits = np.ones(len(rows), int)
        if not len(rows) or snapshot.remaining_budget < 1:
            rows = np.array([row for row in self.winners if snapshot.has_state("estimated")[row]], int)
            limits = np.where(snapshot.force_calls[rows] == 1, 3, TO_CONVERGENCE)
        return replace(Plan.from_rows(rows[:count], "model"), max_force_calls=limits[:count])


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    path = tmp_path_factory.mktemp("bulk") / "Cu.cif"
    bulk("Cu", a=3.6, cubic=True).write(path)
    return make_source(DopedSitesConfig(bulk=path, **SPACE), 0)


@pytest.fixture
def run_driver(tmp_path, source):
    """Run or resume a campaign, and return its stop reason and state."""

    def run_driver(executor, planner, verified_count=0, **budget):
        with closing(Store.open(tmp_path, write=True) or Store.create(tmp_path)) as store:
            store.connection.execute("PRAGMA synchronous = OFF")
            verifier = CleanSlabVerifier(ObjectiveConfig(), verified_count)
            references = GasReferenceScheme({})
            driver = Driver(store, source, executor, planner, BudgetConfig(**budget), references, verifier)
            store.begin_session({}, {})
            stop_reason = driver.run(watch=lambda scheduler: assert_state_is_stored(scheduler.state))
            return stop_reason, driver.scheduler.state

    return run_driver


def assert_state_is_stored(state):
    stored = CampaignState(state.store)
    assert (stored.force_calls, stored.core_seconds) == (state.force_calls, state.core_seconds)
    for field in ("state_codes", "energy", "estimated_energy", "estimate_sigma", "first_estimate"):
        np.testing.assert_equal(
            getattr(stored.create_snapshot(), field), getattr(state.create_snapshot(), field)
        )


def edit_first_call(role, **changes):
    def edit_result(job, result):
        return replace(result, **changes) if job.role == role and job.max_force_calls == 1 else result

    return edit_result


def test_first_call_gives_an_estimate_and_no_energy(run_driver):
    stop_reason, state = run_driver(PausingExecutor(), ScreeningPlanner())
    snapshot = state.create_snapshot()
    assert (stop_reason, set(state.state_names)) == ("pool exhausted", {"estimated"})
    assert np.isnan(snapshot.energy).all()
    assert snapshot.estimated_energy == pytest.approx(-1 + 0.25 - 0.125)
    assert snapshot.estimate_sigma == pytest.approx(np.hypot(0.1, 0.1))
    assert state.force_calls == len(snapshot.energy) + 2 + 2 * CALLS_TO_CONVERGE  # the slabs and the gases


def test_winner_and_its_slab_are_finished_as_one_calculation_each(run_driver, tmp_path):
    executor = PausingExecutor()
    _, state = run_driver(executor, ScreeningPlanner(winners=[0], pick_count=2))
    snapshot = state.create_snapshot()
    assert list(state.state_names[:3]) == ["done", "estimated", "open"]
    assert snapshot.energy[0] == pytest.approx(-1)
    assert snapshot.first_estimate[:2] == pytest.approx(-0.875)
    assert snapshot.estimated_energy[1] == pytest.approx(-0.75)  # on the slab's final energy
    assert state.charged_count == state.finished_calculation_count == 5
    assert state.force_calls == executor.force_calls == 4 * CALLS_TO_CONVERGE + 1
    with closing(Store.open(tmp_path)) as store:
        assert sorted(len(trajectory.steps) for trajectory in iter_trajectories(store)) == [1, 6, 6, 6, 6]
        assert count_steps(store) == state.force_calls


@pytest.mark.parametrize("calculations", [5, 8, 9])
def test_winners_finish_after_the_last_calculation_of_the_budget(run_driver, calculations):
    stop_reason, state = run_driver(PausingExecutor(), ScreeningPlanner([0, 1]), calculations=calculations)
    assert stop_reason == f"budget spent: {calculations} calculations"
    assert calculations - 1 <= state.charged_count <= calculations
    assert state.energies[:2] == pytest.approx(-1)


@pytest.mark.parametrize("limit", [20, 35, 50])
def test_force_call_budget_is_exceeded_by_at_most_one_relaxation_for_each_worker(run_driver, limit):
    planner = ScreeningPlanner(winners=range(8), pick_count=8)
    stop_reason, state = run_driver(PausingExecutor(), planner, force_calls=limit)
    assert stop_reason == f"budget spent: {limit} force calls"
    assert limit <= state.force_calls < limit + WORKER_COUNT * CALLS_TO_CONVERGE
    assert all(snapshot.remaining_force_calls > 0 for snapshot in planner.snapshots[:-1])


def test_core_hours_are_converted_to_force_calls_for_the_planner(run_driver):
    planner = ScreeningPlanner()
    _, state = run_driver(PausingExecutor(), planner, core_hours=10)
    assert planner.snapshots[-1].total_force_calls == pytest.approx(100)
    assert planner.snapshots[-1].remaining_force_calls == pytest.approx(100 - state.force_calls)


@pytest.mark.parametrize("estimate", [None, 1e4])
@pytest.mark.parametrize("role", ["adsorbed", "slab"])
def test_unusable_estimate_is_no_label_and_its_job_continues(run_driver, role, estimate):
    planner = ScreeningPlanner(pick_count=1)
    _, state = run_driver(PausingExecutor(0, edit_first_call(role, estimated_energy=estimate)), planner)
    assert state.energies[0] == pytest.approx(-1)
    assert not any(np.isfinite(snapshot.estimated_energy).any() for snapshot in planner.snapshots)


def test_converged_job_on_a_paused_slab_has_no_energy_until_the_slab_is_done(run_driver):
    def converge(job, result):
        is_adsorbed = job.role == "adsorbed"
        return (
            replace(result, state="done", total_energy=job.atoms.numbers.sum() - 1) if is_adsorbed else result
        )

    executor = PausingExecutor(0, converge)
    assert run_driver(executor, ScreeningPlanner(pick_count=1))[1].get_state(0) == "estimated"
    assert run_driver(executor, ScreeningPlanner([0], pick_count=1))[1].energies[0] == pytest.approx(-1)


def test_job_that_pauses_before_its_limit_fails(run_driver):
    def pause(job, result):
        return replace(result, state="paused", total_energy=None) if job.role == "adsorbed" else result

    _, state = run_driver(PausingExecutor(0, pause), ScreeningPlanner([0], pick_count=1))
    assert (state.get_state(0), state.reasons[0]) == (
        "failed",
        "the simulator paused it before max_force_calls",
    )


def test_pin_finishes_an_estimated_candidate_and_veto_excludes_one(run_driver, tmp_path):
    executor = PausingExecutor()
    run_driver(executor, ScreeningPlanner(pick_count=2))
    post_request(tmp_path, "pin", {"rows": [0, 2], "undo": False})
    post_request(tmp_path, "veto", {"rows": [1], "undo": False})
    _, state = run_driver(executor, ScreeningPlanner([1], pick_count=2))
    assert list(state.state_names[:3]) == ["done", "vetoed", "done"]
    assert np.isnan(state.create_snapshot().estimated_energy).all()


def test_retry_after_a_failed_continuation_runs_to_convergence(run_driver, tmp_path):
    def fail_continuation(job, result):
        is_failing = job.max_force_calls == 3 and not failed_keys
        failed_keys.extend([job.key] * is_failing)
        return replace(result, state="failed") if is_failing else result

    failed_keys = []
    executor = PausingExecutor(0, fail_continuation)
    _, state = run_driver(executor, ScreeningPlanner([0, 1], pick_count=2))
    assert sorted(state.state_names[:2]) == ["done", "failed"]
    post_request(tmp_path, "retry", {"jobs": failed_keys})
    _, state = run_driver(executor, ScreeningPlanner(pick_count=2))
    assert state.energies[:2] == pytest.approx(-1)
    assert state.force_calls == executor.force_calls


@pytest.mark.parametrize("seed", range(4))
def test_kills_lose_no_force_call_and_repeat_none(run_driver, tmp_path, seed):
    executor = PausingExecutor(seed, kill_probability=0.15)
    outcome = None
    while outcome is None:
        with suppress(SimulatedKill):
            outcome = run_driver(executor, ScreeningPlanner([0, 5], pick_count=7), verified_count=1)
    state = outcome[1]
    assert (state.count_states()["done"], state.count_states()["estimated"]) == (2, 5)
    assert state.force_calls == executor.force_calls == 5 + 7 * CALLS_TO_CONVERGE
    assert state.core_seconds == SECONDS_PER_CALL * state.force_calls
    check_store(tmp_path)
