"""Candidate states under implausible and vetoed energies, with the driver and a real store."""

from contextlib import closing

import numpy as np
import pytest
from ase import Atoms
from ase.build import bulk
from ase.io import write

from catsieve.acquisition.config import AcquisitionConfig, ObjectiveConfig
from catsieve.acquisition.records import Plan
from catsieve.candidates.config import DopedSitesConfig
from catsieve.candidates.source_factory import make_source
from catsieve.core.jobs import Job, Result
from catsieve.energetics.references import GasReferenceScheme
from catsieve.loop import inbox
from catsieve.loop.config import BudgetConfig
from catsieve.loop.driver import MAX_CONSECUTIVE_FAILURES, CampaignHaltedError, Driver
from catsieve.loop.executors.interface import WorkerPool
from catsieve.loop.job_hints import JobHintBuilder
from catsieve.loop.slab_verification import CleanSlabVerifier
from catsieve.storage.candidate_state import CampaignState
from catsieve.storage.records import USER_VETO
from catsieve.storage.store import Store
from catsieve.storage.surface_stability import read_stabilities

ERRORS_EV = [-500, -40, 40, 500]


class OffsetExecutor:
    """Every adsorption energy is -1 eV, plus what `get_offset` adds to a first attempt's total energy."""

    def __init__(self, get_offset, worker_count=2):
        self.get_offset = get_offset
        self.worker_count = worker_count
        self.queue = []
        self.submitted = []

    def get_worker_pools(self):
        return [WorkerPool(self.worker_count)]

    def submit(self, job):
        self.queue.append(job)
        self.submitted.append(job)

    def collect(self, timeout):
        job = self.queue.pop(0)
        offset = 0 if job.retry else self.get_offset(job)
        if isinstance(offset, Result):
            return [(job, offset)]
        return [(job, Result("done", job.atoms.numbers.sum() - (job.role == "adsorbed") + offset, job.atoms))]


class RowOrderPlanner:
    def __init__(self):
        self.snapshots = []

    def plan(self, pool, snapshot, count):
        self.snapshots.append(snapshot)
        return Plan.from_rows(np.flatnonzero(snapshot.has_state("open"))[:count])


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """O on Cu(111), undoped and doped with Ni or Ag."""
    path = tmp_path_factory.mktemp("bulk") / "Cu.cif"
    write(path, bulk("Cu", a=3.6, cubic=True))
    space = {"miller": ["111"], "dopants": ["Ni", "Ag"], "adsorbates": ["O"], "layers": 2, "repeat": (2, 2)}
    return make_source(DopedSitesConfig(bulk=path, relax_bulk=False, **space), 0)


@pytest.fixture
def run_driver(source, tmp_path):
    """Run or resume a campaign, and return its state."""
    with closing(Store.create(tmp_path)) as store:

        def assert_state_matches_store(scheduler):
            stored = CampaignState(store)
            assert np.array_equal(stored.state_names, scheduler.state.state_names)
            assert np.array_equal(stored.energies, scheduler.state.energies, equal_nan=True)
            assert stored.reasons == scheduler.state.reasons

        def run_driver(executor, references=None, planner=None, verified_count=0):
            objective = ObjectiveConfig(rank="group")
            driver = Driver(
                store,
                source,
                executor,
                planner or RowOrderPlanner(),
                BudgetConfig(),
                GasReferenceScheme(references or {}),
                CleanSlabVerifier(objective, verified_count),
                JobHintBuilder(objective, AcquisitionConfig()),
            )
            store.begin_session({}, {})
            driver.run(watch=assert_state_matches_store)
            return driver.scheduler.state

        run_driver.store = store
        run_driver.table = source.preview().table
        yield run_driver


@pytest.mark.parametrize("error", ERRORS_EV)
@pytest.mark.parametrize("references", [{}, {"O": 8.0}])
def test_implausible_first_result_is_neither_a_label_nor_a_minimum(run_driver, error, references):
    name = run_driver.table["name"][0]
    executor = OffsetExecutor(lambda job: error * (job.name == name), worker_count=1)
    planner = RowOrderPlanner()
    state = run_driver(executor, references, planner)
    assert state.get_state(0) == "anomalous"
    assert state.reasons[0].startswith(f"implausible energy: {error - 1:.2f} eV")
    assert state.energies[1:] == pytest.approx(-1)
    for snapshot in planner.snapshots:
        assert np.isnan(snapshot.energy[0])
        assert 0 not in snapshot.relaxed_atoms
    minimum_names = {minimum["name"] for job in executor.submitted for minimum in job.minima}
    assert minimum_names
    assert name not in minimum_names


@pytest.mark.parametrize("error", ERRORS_EV)
@pytest.mark.parametrize("references", [{}, {"O": 8.0}])
def test_implausible_result_can_be_retried(run_driver, tmp_path, error, references):
    key = "adsorbed", run_driver.table["name"][0]
    executor = OffsetExecutor(lambda job: error * (job.key == key), worker_count=1)
    state = run_driver(executor, references)
    assert state.find_suspect_jobs(state.picks[0]) == [key]
    inbox.post_request(tmp_path, "retry", {"jobs": [key]})
    assert run_driver(executor, references).energies == pytest.approx(-1)


@pytest.mark.parametrize("error", [-40, 500])
@pytest.mark.parametrize("references", [{}, {"O": 8.0}])
@pytest.mark.parametrize("row", [0, -1])
def test_implausible_clean_slab_is_anomalous_and_its_retry_restores_the_surface(
    run_driver, tmp_path, error, references, row
):
    surface = run_driver.table["surface"].iat[row]
    is_affected = (run_driver.table["surface"] == surface).to_numpy()
    executor = OffsetExecutor(lambda job: error * (job.name == surface))
    state = run_driver(executor, references)
    assert set(state.state_names[is_affected]) == {"anomalous"}
    assert state.energies[~is_affected] == pytest.approx(-1)
    assert state.results["slab", surface].reason.startswith("implausible energy")

    inbox.post_request(tmp_path, "retry", {"jobs": [("slab", surface)]})
    assert run_driver(executor, references).energies == pytest.approx(-1)


@pytest.mark.parametrize("error", [-40, 500])
def test_implausible_gas_halts_and_its_retry_restores_every_energy(run_driver, tmp_path, error):
    executor = OffsetExecutor(lambda job: error * (job.name == "H2"), worker_count=1)
    with pytest.raises(CampaignHaltedError, match=r"no candidate has a plausible energy.*gas H2\b"):
        run_driver(executor)
    assert sum(job.role == "adsorbed" for job in executor.submitted) == MAX_CONSECUTIVE_FAILURES
    inbox.post_request(tmp_path, "retry", {"jobs": [("gas", "H2")]})
    assert run_driver(executor).energies == pytest.approx(-1)


@pytest.mark.parametrize("error", ERRORS_EV)
def test_implausible_stripped_slab_is_not_used_as_the_reference(run_driver, error):
    state = run_driver(OffsetExecutor(lambda job: error * job.name.endswith(" stripped")), verified_count=1)
    assert state.energies == pytest.approx(-1)
    ((key, reason),) = state.implausible_jobs.items()
    assert f"{error:+.2f} eV from the clean slab" in reason
    assert state.results[key].state == "anomalous"


def test_stripped_slab_two_ev_lower_is_the_reference_until_vetoed(run_driver, tmp_path):
    executor = OffsetExecutor(lambda job: -2 * job.name.endswith(" stripped"))
    state = run_driver(executor, verified_count=1)
    assert state.energies == pytest.approx(1)
    slabs = [name for _, name in state.lower_slabs.values()]
    inbox.post_request(tmp_path, "veto", {"rows": [], "slabs": slabs, "undo": False})
    assert run_driver(executor).energies == pytest.approx(-1)
    inbox.post_request(tmp_path, "veto", {"rows": [], "slabs": slabs, "undo": True})
    assert run_driver(executor).energies == pytest.approx(1)


def test_veto_of_a_minimum_reruns_the_jobs_that_were_stopped_for_it(run_driver, tmp_path):
    first, second = run_driver.table["name"][:2]
    stop = Result("stopped", reason=f"it was heading into the minimum of {first}", facts={"minimum": first})
    executor = OffsetExecutor(lambda job: stop if job.name == second else 0)
    assert run_driver(executor).state_names[:2].tolist() == ["done", "stopped"]
    inbox.post_request(tmp_path, "veto", {"rows": [0], "undo": False})
    assert run_driver(executor).state_names[:2].tolist() == ["vetoed", "done"]


def test_pre_submission_veto_on_a_finished_job_keeps_its_result(run_driver):
    executor = OffsetExecutor(lambda job: 0)
    run_driver(executor)
    run_driver.store.replace_vetoes(USER_VETO, [0])
    assert run_driver(executor).energies == pytest.approx(-1)


@pytest.mark.parametrize("seed", range(6))
def test_live_states_match_the_store_under_random_errors(run_driver, seed):
    rng = np.random.default_rng(seed)
    executor = OffsetExecutor(lambda job: 0 if job.role == "gas" else rng.choice([0] * 12 + ERRORS_EV), 3)
    state = run_driver(executor, {"O": 8.0} if seed % 2 else {}, verified_count=2)
    assert np.array_equal(np.isfinite(state.energies), state.state_names == "done")
    assert not state.pending_picks


def test_state_updates_do_not_write_to_the_store(run_driver):
    state = run_driver(OffsetExecutor(lambda job: 0))
    expected = list(run_driver.store.connection.iterdump())
    job = Job("gas", "N2", Atoms("N2"))
    state.add_job(job)
    state.record_results({job.key: Result("done", -16.0)})
    assert state.get_total_energy(job.key) == -16.0
    assert list(run_driver.store.connection.iterdump()) == expected


def test_clean_slab_has_no_stability_after_its_first_implausible_result(run_driver):
    surface = run_driver.table["surface"].iat[0]
    first_name = run_driver.table["name"].iat[0]
    other_names = set(run_driver.table["name"][run_driver.table["surface"] == surface]) - {first_name}
    anomaly = Result("anomalous", reason="desorbed")
    executor = OffsetExecutor(lambda job: anomaly if job.name in other_names else -40 * (job.name == surface))
    state = run_driver(executor)
    assert state.results["slab", surface].state == "done"
    surfaces = read_stabilities(state, {"O": "H2O"}).index
    assert set(surfaces) == set(run_driver.table["surface"]) - {surface}
