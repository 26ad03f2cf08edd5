"""Head starts and early stops, in campaigns that relax with EMT."""

import shutil
from contextlib import closing
from typing import NamedTuple

import numpy as np
import pytest
from ase.build import bulk

from catsieve.acquisition.config import AcquisitionConfig, ObjectiveConfig
from catsieve.acquisition.records import CampaignSnapshot, Plan
from catsieve.candidates.config import DopedSitesConfig
from catsieve.candidates.source_factory import make_source
from catsieve.core.jobs import Job
from catsieve.energetics.references import GasReferenceScheme
from catsieve.loop.config import BudgetConfig
from catsieve.loop.driver import Driver
from catsieve.loop.executors.interface import WorkerPool
from catsieve.loop.job_hints import JobHintBuilder
from catsieve.simulators.config import SimulatorConfig
from catsieve.simulators.factory import make_simulator
from catsieve.storage.candidate_state import CampaignState
from catsieve.storage.store import Store
from catsieve.structures.pool import Pool

EMT_CONFIG = SimulatorConfig(code="ase", calculator="ase.calculators.emt.EMT", fmax=0.01)
SPACE = {"miller": ["111"], "dopants": ["Ni", "Pd"], "adsorbates": ["O"], "layers": 2, "repeat": (2, 2)}
ENERGY_TOLERANCE_EV = 0.003


class EmtExecutor:
    def __init__(self, directory):
        self.directory = directory
        self.jobs = []
        self.finished = []

    def get_worker_pools(self):
        return [WorkerPool(1)]

    def submit(self, job):
        self.jobs.append(job)
        job_directory = self.directory / f"{job.name}-{job.retry}"
        job_directory.mkdir()
        self.finished.append((job, make_simulator(EMT_CONFIG).run(job, job_directory)))

    def collect(self, timeout):
        return [self.finished.pop()]


class HollowSitesFirstPlanner:
    def plan(self, pool, snapshot, count):
        self.last_snapshot = snapshot
        rows = np.argsort(pool.metadata["site"].to_numpy(str) != "threefold", kind="stable")
        return Plan.from_rows(rows[snapshot.has_state("open")[rows]][:count])


class Outcome(NamedTuple):
    pool: Pool
    state: CampaignState
    snapshot: CampaignSnapshot  # the planner's last
    adsorbed_jobs: list[Job]

    @property
    def force_call_count(self):
        return sum(result.force_calls for result in self.state.results.values())

    @property
    def stopped_rows(self):
        return np.flatnonzero(self.state.state_names == "stopped")


def run_campaign(directory, objective=None, edit_store=lambda store: None, **acquisition):
    bulk("Cu", a=3.6, cubic=True).write(directory / "Cu.cif")
    source = make_source(DopedSitesConfig(bulk=directory / "Cu.cif", **SPACE), 0)
    hint_builder = JobHintBuilder(ObjectiveConfig(**objective or {}), AcquisitionConfig(**acquisition))
    executor = EmtExecutor(directory)
    planner = HollowSitesFirstPlanner()
    references = GasReferenceScheme({"O": 0.0})
    with closing(Store.open(directory, write=True) or Store.create(directory)) as store:
        edit_store(store)
        driver = Driver(
            store, source, executor, planner, BudgetConfig(), references, hint_builder=hint_builder
        )
        store.begin_session({}, {})
        driver.run()
    adsorbed_jobs = [job for job in executor.jobs if job.role == "adsorbed"]
    return Outcome(driver.scheduler.pool, driver.scheduler.state, planner.last_snapshot, adsorbed_jobs)


@pytest.fixture(scope="module")
def baseline(tmp_path_factory):
    return run_campaign(tmp_path_factory.mktemp("baseline"), siblings=False, stop_early=False)


@pytest.fixture(scope="module")
def with_head_starts(tmp_path_factory):
    return run_campaign(tmp_path_factory.mktemp("head_starts"), {"rank": "candidate"})


@pytest.fixture(scope="module")
def with_early_stops(tmp_path_factory):
    return run_campaign(tmp_path_factory.mktemp("early_stops"), siblings=False)


def test_hints_can_be_disabled(baseline):
    assert set(baseline.state.state_names) == {"done"}
    assert not any(job.head_start or job.minima for job in baseline.adsorbed_jobs)


def test_no_run_stops_early_when_candidates_are_ranked(with_head_starts):
    assert set(with_head_starts.state.state_names) == {"done"}


def test_head_starts_do_not_change_energies(baseline, with_head_starts):
    names = [job.name for job in with_head_starts.adsorbed_jobs if job.head_start]
    rows = np.flatnonzero(with_head_starts.pool.table["name"].isin(names))
    assert len(rows) >= 6
    assert all("@" in name for name in names)
    expected = baseline.state.energies[rows]
    assert with_head_starts.state.energies[rows] == pytest.approx(expected, abs=ENERGY_TOLERANCE_EV)


def test_head_starts_save_force_calls(baseline, with_head_starts):
    assert with_head_starts.force_call_count < baseline.force_call_count


def test_early_stops_save_force_calls(baseline, with_early_stops):
    assert len(with_early_stops.stopped_rows) >= 3
    assert with_early_stops.force_call_count < baseline.force_call_count


def test_stopped_run_has_no_energy(with_early_stops):
    state = with_early_stops.state
    assert np.isnan(state.energies[with_early_stops.stopped_rows]).all()
    assert {result.total_energy for result in state.results.values() if result.state == "stopped"} == {None}


def test_stopped_run_would_have_reached_the_minimum_that_the_planner_gets(baseline, with_early_stops):
    state = with_early_stops.state
    for row in with_early_stops.stopped_rows:
        result = state.results["adsorbed", with_early_stops.pool.table["name"].iat[row]]
        minimum_energy = state.energies[state.rows_by_name[result.reason.rpartition(" ")[2]]]
        assert baseline.state.energies[row] == pytest.approx(minimum_energy, abs=ENERGY_TOLERANCE_EV)
        assert with_early_stops.snapshot.energy[row] == minimum_energy


def test_retry_of_a_stopped_run_is_not_stopped(baseline, with_early_stops, tmp_path):
    shutil.copytree(with_early_stops.state.store.directory, tmp_path, dirs_exist_ok=True)
    row = with_early_stops.stopped_rows[0]
    key = "adsorbed", with_early_stops.pool.table["name"].iat[row]
    outcome = run_campaign(tmp_path, edit_store=lambda store: store.mark_for_retry([key]))
    assert outcome.state.energies[row] == pytest.approx(baseline.state.energies[row], abs=ENERGY_TOLERANCE_EV)
    assert np.isfinite(outcome.snapshot.energy).all()


def test_pinned_candidate_is_not_stopped(baseline, tmp_path):
    outcome = run_campaign(tmp_path, edit_store=lambda store: store.replace_pins(range(len(baseline.pool))))
    assert set(outcome.state.state_names) == {"done"}
