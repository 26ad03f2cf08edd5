"""The driver and a real store, with an executor on a virtual clock."""

from collections import Counter
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest
from ase.build import bulk
from ase.io import write

from catsieve.acquisition.config import ObjectiveConfig
from catsieve.acquisition.records import Plan
from catsieve.candidates.config import DopedSitesConfig
from catsieve.candidates.source_factory import make_source
from catsieve.core.errors import InputError
from catsieve.core.job_kinds import ADSORBED, BULK, CLEAN_SLAB, GAS, SEARCH
from catsieve.core.jobs import Job, Result
from catsieve.energetics.references import GasReferenceScheme
from catsieve.loop.config import BudgetConfig
from catsieve.loop.driver import MAX_CONSECUTIVE_FAILURES, CampaignHaltedError, Driver
from catsieve.loop.executors.interface import WorkerPool
from catsieve.loop.inbox import post_request
from catsieve.loop.scheduler import JobScheduler
from catsieve.loop.slab_verification import CleanSlabVerifier
from catsieve.storage.candidate_state import CampaignState
from catsieve.storage.store import Store
from catsieve.storage.stored_pool import read_pool

SPACE = {"miller": ["111"], "dopants": ["Ni", "Ag"], "adsorbates": ["O"], "layers": 2, "repeat": (2, 2)}
GAS_COUNT = 2
SLAB_COUNT = 3
SILVER = 47
FAILURE_REASON = "injected failure"


class SimulatedKill(BaseException):
    pass


class VirtualExecutor:
    """A total energy is the sum of the atomic numbers, minus 1 with an adsorbate: adsorption gives -1 eV."""

    def __init__(self, worker_count=2, seed=0, get_state=lambda job: "done"):
        self.worker_count = worker_count
        self.rng = np.random.default_rng(seed)
        self.get_state = get_state
        self.time = 0.0
        self.running = {}  # end time and job, by key
        self.finished = {}
        self.running_counts = []  # at each `collect`

    def get_worker_pools(self):
        return [WorkerPool(self.worker_count)]

    def submit(self, job):
        assert job.key not in self.finished
        self.running.setdefault(job.key, (self.time + self.rng.uniform(1, 10), job))
        assert len(self.running) <= self.worker_count

    def collect(self, timeout):
        assert self.running
        self.running_counts.append(len(self.running))
        key = min(self.running, key=lambda key: self.running[key][0])
        self.time, job = self.running.pop(key)
        state = self.get_state(job)
        energy = float(job.atoms.numbers.sum() - (job.role == "adsorbed"))
        reason = None if state == "done" else FAILURE_REASON
        self.finished[key] = Result(state, energy, job.atoms, reason, core_seconds=3600)
        return [(job, self.finished[key])]


class RandomPlanner:
    """Picks in a seeded order, and stops after `max_pick_count` picks."""

    def __init__(self, seed=0, max_pick_count=np.inf):
        self.seed = seed
        self.max_pick_count = max_pick_count
        self.requested_counts = []
        self.snapshots = []

    def plan(self, pool, snapshot, count):
        self.requested_counts.append(count)
        self.snapshots.append(snapshot)
        rows = np.random.default_rng(self.seed).permutation(len(pool))
        is_finished = (snapshot.order > 0).sum() >= self.max_pick_count
        rows = rows[snapshot.has_state("open")[rows]][: 0 if is_finished else count]
        return Plan(rows, np.zeros(len(rows)), np.ones(len(rows)), None, "converged" if is_finished else None)


class SearchSource:
    """Offers each group of `pool` once its search is done."""

    def __init__(self, pool, method="a"):
        self.pool = pool
        self.method = method

    def jobs(self, results):
        groups = self.pool.table["group"].drop_duplicates().items()
        task = {"method": self.method}
        return [Job("search", name, self.pool.build_clean_slab(row), task) for row, name in groups]

    def candidates(self, results):
        done_groups = [name for name, result in results.items() if result.state == "done"]
        return self.pool.take(np.flatnonzero(self.pool.table["group"].isin(done_groups)))

    def preview(self):
        return self.pool


@pytest.fixture
def store(tmp_path):
    with closing(Store.create(tmp_path)) as store:
        yield store


@pytest.fixture
def create_source(tmp_path):
    """Create a source of doped Cu(111), with `space` overriding `SPACE`."""

    def create_source(space=None, lattice_constant=3.6):
        write(tmp_path / "Cu.cif", bulk("Cu", a=lattice_constant, cubic=True))
        return make_source(DopedSitesConfig(bulk=tmp_path / "Cu.cif", **SPACE | (space or {})), 0)

    return create_source


@pytest.fixture
def run_driver(store, create_source):
    """Run or resume a campaign through a connection of its own, and return its stop reason and state."""

    def run_driver(
        executor=None,
        planner=None,
        budget=None,
        references=None,
        space=None,
        lattice_constant=3.6,
        source=None,
        verified_count=None,
        load_external_labels=tuple,
        **callbacks,
    ):
        with closing(Store.open(store.directory, write=True)) as writer:
            driver = Driver(
                writer,
                source or create_source(space, lattice_constant),
                executor or VirtualExecutor(),
                planner or RandomPlanner(),
                BudgetConfig(**budget or {}),
                GasReferenceScheme(references or {}),
                verifier=verified_count and CleanSlabVerifier(ObjectiveConfig(), verified_count),
                load_external_labels=load_external_labels,
            )
            writer.begin_session({}, {})
            return driver.run(**callbacks), driver.scheduler.state

    return run_driver


def list_stripped_slabs(executor):
    return [name for _, name in executor.finished if name.endswith("stripped")]


def test_unlimited_campaign_calculates_every_candidate(run_driver):
    stop_reason, state = run_driver(VirtualExecutor(3))
    assert stop_reason == "pool exhausted"
    assert set(state.state_names) == {"done"}
    assert state.energies == pytest.approx(-1)
    assert sorted(state.pick_order) == list(range(1, len(state.pick_order) + 1))


def test_references_are_calculated_once(run_driver):
    executor = VirtualExecutor(3)
    run_driver(executor)
    assert sorted(name for role, name in executor.finished if role == "gas") == ["H2", "H2O"]
    assert sum(role == "slab" for role, _ in executor.finished) == SLAB_COUNT


def test_workers_stay_busy_until_the_last_jobs(run_driver):
    executor = VirtualExecutor(3)
    run_driver(executor)
    assert set(executor.running_counts[:-2]) == {3}


def test_planner_is_called_only_when_a_worker_is_free(run_driver):
    planner = RandomPlanner()
    run_driver(VirtualExecutor(1), planner, {"calculations": 12})
    assert planner.requested_counts[-2:] == [1, 0]
    assert all(snapshot.has_state("open", "done").all() for snapshot in planner.snapshots)


def test_snapshot_has_the_geometry_of_each_done_candidate(run_driver):
    planner = RandomPlanner()
    run_driver(VirtualExecutor(1), planner, {"calculations": 12})
    for snapshot in planner.snapshots:
        assert set(snapshot.relaxed_atoms) == set(np.flatnonzero(snapshot.has_state("done")))


def test_snapshot_cost_includes_a_new_clean_slab(run_driver):
    planner = RandomPlanner()
    run_driver(VirtualExecutor(1), planner, {"calculations": 12})
    assert set(planner.snapshots[0].cost) == {2}
    assert set(planner.snapshots[1].cost) == {1, 2}


def test_external_labels_are_loaded_again_only_after_an_import(run_driver, store):
    planner = RandomPlanner()
    versions = iter(["before", "after"])

    def post_import(scheduler):
        if len(planner.snapshots) == 3 and not posted_paths:
            posted_paths.append(post_request(store.directory, "add", {"entries": [], "results": []}))

    posted_paths = []
    run_driver(VirtualExecutor(1), planner, load_external_labels=lambda: (next(versions),), watch=post_import)
    labels = [snapshot.external_labels for snapshot in planner.snapshots]
    assert labels == [("before",)] * 3 + [("after",)] * (len(labels) - 3)


@pytest.mark.parametrize("seed", range(12))
def test_budget_and_state_stay_consistent_under_kills_and_anomalies(run_driver, store, seed):
    rng = np.random.default_rng(seed)
    max_calculations = int(rng.integers(6, 20))

    def get_state(job):
        return "done" if job.role == "gas" else rng.choice(["done", "anomalous"], p=[0.8, 0.2])

    def check_state_and_kill(scheduler):
        stored = CampaignState(store)
        assert np.array_equal(stored.state_names, scheduler.state.state_names)
        assert np.array_equal(stored.energies, scheduler.state.energies, equal_nan=True)
        assert stored.reasons == scheduler.state.reasons
        assert len(scheduler.state.results) + len(scheduler.get_unsubmitted_job_keys()) <= max_calculations
        if rng.random() < 0.2:
            raise SimulatedKill

    executor = VirtualExecutor(int(rng.integers(1, 6)), seed, get_state)
    budget = {"calculations": max_calculations}
    while True:
        try:
            stop_reason, state = run_driver(executor, RandomPlanner(seed), budget, watch=check_state_and_kill)
            break
        except SimulatedKill:
            assert store.read_sessions()[-1].stop_reason is None
    assert state.finished_calculation_count == len(executor.finished) <= max_calculations
    assert stop_reason == "pool exhausted" or state.finished_calculation_count >= max_calculations - 1
    assert not executor.running
    assert not state.pending_picks
    assert store.read_sessions()[-1].stop_reason == stop_reason


def test_anomalous_clean_slab_marks_its_candidates_without_calculating_them(run_driver, store):
    executor = VirtualExecutor(
        get_state=lambda job: "anomalous" if job.role == "slab" and "Ag" in job.name else "done"
    )
    _, state = run_driver(executor)
    is_silver = read_pool(store).get_dopant_numbers() == SILVER
    assert set(state.state_names[is_silver]) == {"anomalous"}
    assert set(state.state_names[~is_silver]) == {"done"}
    assert all("clean slab" in state.reasons[row] for row in np.flatnonzero(is_silver))
    assert state.finished_calculation_count == GAS_COUNT + SLAB_COUNT + (~is_silver).sum()


def test_failed_gas_halts_until_the_reference_is_changed(run_driver, store):
    executor = VirtualExecutor(4, get_state=lambda job: "failed" if job.name == "H2O" else "done")
    with pytest.raises(CampaignHaltedError, match=rf"H2O.*{FAILURE_REASON}"):
        run_driver(executor)
    assert not executor.running
    assert store.read_sessions()[-1].stop_reason.startswith("halted")
    assert not CampaignState(store).count_states()["done"]

    _, state = run_driver(executor, references={"O": 7.0})
    assert state.energies == pytest.approx(0)


def test_consecutive_failures_halt_before_the_pool_is_exhausted(run_driver, store):
    executor = VirtualExecutor(1, get_state=lambda job: "failed" if job.role == "adsorbed" else "done")
    with pytest.raises(CampaignHaltedError, match=rf"in a row.*{FAILURE_REASON}"):
        run_driver(executor, space={"dopants": ["Ni"], "adsorbates": ["O", "H"]})
    assert CampaignState(store).count_states()["open"] > 0


def test_campaign_with_only_failures_halts(run_driver):
    executor = VirtualExecutor(get_state=lambda job: "done" if job.role == "gas" else "failed")
    with pytest.raises(CampaignHaltedError, match="no candidate got an energy"):
        run_driver(executor)


def test_early_stops_do_not_count_as_failures(run_driver, caplog):
    executor = VirtualExecutor(1, get_state=lambda job: "stopped" if job.role == "adsorbed" else "done")
    with caplog.at_level("INFO"):
        stop_reason, state = run_driver(executor)
    assert stop_reason == "pool exhausted"
    assert state.count_states()["stopped"] == len(state.energies) > MAX_CONSECUTIVE_FAILURES
    assert np.isnan(state.energies).all()
    assert f"{state.picks[0].name} stopped: {FAILURE_REASON}" in caplog.messages


def test_stopped_planner_is_called_again_after_the_running_jobs_end(run_driver):
    planner = RandomPlanner(max_pick_count=4)
    stop_reason, state = run_driver(VirtualExecutor(3), planner)
    assert stop_reason == "converged"
    assert planner.requested_counts[-2] > 0
    assert planner.snapshots[-2].has_state("done").sum() == len(state.picks)


def test_core_hours_accumulate_over_sessions(run_driver):
    stop_reason, _ = run_driver(VirtualExecutor(1), budget={"core_hours": 5})
    assert stop_reason == "budget spent: 5 core-hours"
    _, state = run_driver(VirtualExecutor(1), budget={"core_hours": 7})
    assert state.finished_calculation_count == 7


def test_wall_time_accumulates_over_sessions(run_driver, store):
    for calculation_count in (5, 7):
        run_driver(VirtualExecutor(1), budget={"core_hours": calculation_count})
    store.connection.execute("UPDATE runs SET seconds = 3600")
    stop_reason, state = run_driver(budget={"hours": 2})
    assert stop_reason == "budget spent: 2 hours of wall time"
    assert state.finished_calculation_count == 7


def test_stop_leaves_running_jobs_for_the_next_session(run_driver):
    executor = VirtualExecutor()
    stop_reason, state = run_driver(executor, should_stop=lambda: len(executor.finished) >= 4)
    assert stop_reason == "stopped by the user"
    assert state.running_jobs == set(executor.running) != set()
    _, state = run_driver(executor)
    assert state.finished_calculation_count == len(executor.finished)


def test_changed_space_appends_candidates_and_keeps_results(run_driver, store):
    _, before = run_driver(budget={"calculations": 8})
    names = list(read_pool(store).table["name"])
    _, after = run_driver(space={"dopants": ["Pt"], "adsorbates": ["H"]})
    pool = read_pool(store)
    assert list(pool.table["name"][: len(names)]) == names
    assert len(pool) > len(names)
    done_rows = np.flatnonzero(before.state_names == "done")
    assert np.array_equal(after.energies[done_rows], before.energies[done_rows])


def test_candidates_are_vetoed_while_outside_the_space(run_driver, store):
    run_driver(budget={"calculations": 8})
    _, state = run_driver(space={"dopants": ["Pt"], "adsorbates": ["H"]})
    is_dropped = (read_pool(store).table["adsorbate"] == "O").to_numpy() & (state.pick_order == 0)
    assert is_dropped.any()
    assert np.array_equal(state.state_names == "vetoed", is_dropped)
    _, state = run_driver()
    assert state.energies == pytest.approx(-1)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"lattice_constant": 3.7}, "candidates: the geometry"),
        ({"space": {"relax_bulk": True}}, "candidates: the geometry"),
        ({"space": {"vacuum": 20}}, "candidates: the geometry"),
        ({"space": {"fixed_layers": 2}}, "candidates: the geometry"),
        ({"references": {"O": "O2"}, "space": {"adsorbates": ["OH"]}}, "references: "),
    ],
)
def test_incompatible_config_is_refused_and_the_store_is_unchanged(run_driver, store, change, message):
    run_driver(budget={"calculations": 6})
    expected = list(store.connection.iterdump())
    with pytest.raises(InputError, match=message):
        run_driver(**change)
    assert list(store.connection.iterdump()) == expected


def test_bulk_is_relaxed_first(run_driver):
    _, state = run_driver(VirtualExecutor(3), space={"relax_bulk": True})
    assert next(iter(state.results)) == ("bulk", "Cu")
    assert set(state.state_names) == {"done"}


def test_resume_accepts_only_the_same_bulk(run_driver):
    executor = VirtualExecutor(3)
    run_driver(executor, space={"relax_bulk": True})
    assert run_driver(executor, space={"relax_bulk": True})[0] == "pool exhausted"
    with pytest.raises(InputError, match="the bulk Cu"):
        run_driver(executor, space={"relax_bulk": True}, lattice_constant=3.7)


def test_failed_bulk_halts(run_driver):
    with pytest.raises(CampaignHaltedError, match=rf"bulk.*{FAILURE_REASON}"):
        run_driver(VirtualExecutor(1, get_state=lambda job: "failed"), space={"relax_bulk": True})


def test_retry_reruns_a_failed_job_within_the_same_budget(run_driver, store):
    def get_state(job):
        return "failed" if job.role == "slab" and "Ag" in job.name and not job.retry else "done"

    executor = VirtualExecutor(get_state=get_state)
    _, state = run_driver(executor)
    (failed_key,) = [key for key, result in state.results.items() if result.state == "failed"]
    del executor.finished[failed_key]
    post_request(store.directory, "retry", {"jobs": [failed_key, ("gas", "H2")]})
    _, state = run_driver(executor, budget={"calculations": GAS_COUNT + SLAB_COUNT + len(state.energies)})
    assert state.energies == pytest.approx(-1)
    assert store.read_job(failed_key).retry == 1
    assert state.core_seconds == 3600 * (state.finished_calculation_count + 1)


def test_pins_and_vetoes_take_effect_while_the_loop_runs(run_driver, store):
    executor = VirtualExecutor(1)
    rows = {}

    def post_pin_and_veto(scheduler):
        if len(scheduler.state.picks) == 1 and not rows:  # that pick waits for its clean slab
            pinned_row, *open_rows = np.flatnonzero(scheduler.state.state_names == "open").tolist()
            rows.update(pinned=pinned_row, waiting=scheduler.state.picks[0].row, open=open_rows[0])
            vetoed_rows = [pinned_row, rows["waiting"], *open_rows]
            post_request(store.directory, "veto", {"rows": vetoed_rows, "undo": False})
            post_request(store.directory, "pin", {"rows": [pinned_row], "undo": False})

    _, state = run_driver(executor, RandomPlanner(max_pick_count=1), watch=post_pin_and_veto)
    assert np.flatnonzero(state.state_names != "vetoed").tolist() == [rows["pinned"]]
    assert state.picks[-1].reason == "pinned"
    assert state.get_state(rows["pinned"]) == "done"

    post_request(store.directory, "veto", {"rows": [rows["waiting"], rows["open"]], "undo": True})
    _, state = run_driver(executor)
    assert set(np.flatnonzero(state.state_names == "done")) == set(rows.values())


def test_lower_stripped_slab_corrects_its_whole_surface(run_driver, store):
    class ReconstructingExecutor(VirtualExecutor):
        def collect(self, timeout):
            ((job, result),) = super().collect(timeout)
            offset = 0.5 * ("Ni" in job.name and (job.role == "adsorbed" or job.name.endswith("stripped")))
            offset += 0.1 * ("Ag" in job.name and job.role == "adsorbed")
            return [(job, replace(result, total_energy=result.total_energy - offset))]

    executor = ReconstructingExecutor()
    _, state = run_driver(executor, verified_count=1)
    is_silver = read_pool(store).get_dopant_numbers() == SILVER
    assert state.energies == pytest.approx(np.where(is_silver, -1.1, -1))
    first_name, second_name = list_stripped_slabs(executor)
    assert "Ni" in first_name
    assert "Ag" in second_name
    assert np.array_equal(CampaignState(store).energies, state.energies)


def test_budget_reserves_calculations_for_verification(run_driver):
    executor = VirtualExecutor()
    stop_reason, state = run_driver(
        executor, budget={"calculations": 20}, space={"adsorbates": ["O", "H"]}, verified_count=3
    )
    assert stop_reason == "budget spent: 20 calculations"
    assert state.finished_calculation_count == 20
    assert len(list_stripped_slabs(executor)) == 2


def test_imported_result_is_not_charged_or_recalculated(run_driver, create_source, store):
    scheduler = JobScheduler(store, create_source(), GasReferenceScheme({}))
    job = Job("adsorbed", scheduler.pool.table["name"][0], scheduler.pool.build_atoms(0))
    scheduler.import_result(job, Result("done", job.atoms.numbers.sum() - 2.0, job.atoms), "old/run")
    executor = VirtualExecutor()
    _, state = run_driver(executor, budget={"calculations": 6})
    assert job.key not in executor.finished
    assert state.charged_count == len(executor.finished) == state.finished_calculation_count - 1
    assert state.energies[0] == -2
    assert state.picks[0].reason == "added"
    assert store.read_origins() == {job.key: "old/run"}


def test_searches_overlap_calculations_and_are_not_charged(run_driver, create_source):
    pool = create_source({"adsorbates": ["O", "H", "OH"]}).preview()
    failed_group = pool.table["group"][0]
    executor = VirtualExecutor(get_state=lambda job: "failed" if job.name == failed_group else "done")
    stop_reason, state = run_driver(executor, budget={"calculations": 20}, source=SearchSource(pool))
    roles = [role for role, _ in executor.finished]
    assert stop_reason == "budget spent: 20 calculations"
    assert state.finished_calculation_count == 20
    assert roles.count("search") == 9
    assert "search" in roles[roles.index("adsorbed") :]
    assert len(state.energies) == (pool.table["group"] != failed_group).sum()


def test_changed_search_method_is_refused(run_driver, create_source):
    pool = create_source().preview()
    run_driver(budget={"calculations": 6}, source=SearchSource(pool))
    with pytest.raises(InputError, match="the calculator of the search"):
        run_driver(source=SearchSource(pool, "b"))


def test_failure_of_every_search_halts(run_driver, create_source):
    executor = VirtualExecutor(get_state=lambda job: "failed" if job.role == "search" else "done")
    with pytest.raises(CampaignHaltedError, match=rf"search.*{FAILURE_REASON}"):
        run_driver(executor, source=SearchSource(create_source().preview()))


def test_worker_pools_are_filled_independently(run_driver, create_source):
    class MultiPoolExecutor(VirtualExecutor):
        def get_worker_pools(self):
            slab_pool = WorkerPool(2, (BULK, CLEAN_SLAB, ADSORBED))
            return [WorkerPool(3, (SEARCH,)), WorkerPool(1, (GAS,)), slab_pool]

    def record_running_roles(scheduler):
        role_counts.append(Counter(role for role, _ in executor.running))

    executor = MultiPoolExecutor(6)
    role_counts = []
    source = SearchSource(create_source({"adsorbates": ["O", "H"]}).preview())
    run_driver(executor, source=source, watch=record_running_roles)
    assert role_counts[0] == {"search": 3, "gas": 1}
    assert max(counts["slab"] + counts["adsorbed"] for counts in role_counts) == 2
