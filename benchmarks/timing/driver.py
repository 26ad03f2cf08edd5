"""Measure the driver's cost per job and per plan, with the real store, Dask scheduler and batch executor."""

import shutil
import time
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

import numpy as np
import psutil

from catsieve.acquisition.records import CampaignSnapshot, Plan
from catsieve.campaigns.inputs import CampaignInputs
from catsieve.core.job_kinds import ADSORBED, CLEAN_SLAB
from catsieve.core.jobs import Job
from catsieve.loop.budget import BudgetTracker
from catsieve.loop.config import ClusterConfig
from catsieve.loop.dispatcher import Dispatcher
from catsieve.loop.driver import Driver
from catsieve.loop.executors.batch_scripts import WORKERS_DIRECTORY
from catsieve.loop.executors.factory import make_executor
from catsieve.loop.executors.interface import ManualExecutor
from catsieve.loop.job_hints import JobHintBuilder
from catsieve.loop.planning.planner import Planner
from catsieve.loop.planning.prefetching import PrefetchingPlanner
from catsieve.loop.scheduler import JobScheduler
from catsieve.storage.store import Store
from catsieve.structures.pool import Pool
from catsieve.surrogates.config import SurrogateConfig
from timing.measurement import format_duration, time_call
from timing.mock_slurm import PAUSE_FILE, make_synthetic_result, run_mock_slurm
from timing.synthetic_inputs import CARBIDE_SPACE

SPACES = {"small": CARBIDE_SPACE._replace(dopants="Ti"), "large": CARBIDE_SPACE}
RESULT_COUNTS = (100, 2000)
SMALL_WORKER_COUNT = 8
LARGE_WORKER_COUNT = 500
WARMUP_JOB_COUNT = 5
TIMED_JOB_COUNT = 60
IDLE_SECONDS = 6.0  # the interval in which no job finishes
PICK_COUNT = 100
EPOCHS = 0.1  # a plan's time does not depend on how well the network is trained


class DriverRow(NamedTuple):
    candidates: str
    results: str
    workers: int
    job_cpu: str
    job_wall: str
    idle_cpu: str
    open_files: int
    plan_for_100: str = ""


class Counters(NamedTuple):
    cpu_seconds: float
    wall_seconds: float
    finished_job_count: int


class RandomPlanner:
    """A planner of negligible cost."""

    def __init__(self, candidate_count: int) -> None:
        self.rows = np.random.default_rng(1).permutation(candidate_count)[:10_000]

    def plan(self, pool: Pool, snapshot: CampaignSnapshot, count: int, spare_count: int) -> Plan:
        open_rows = self.rows[snapshot.order[self.rows] == 0]
        return Plan.from_rows(open_rows[: count + spare_count], "model")


def import_synthetic_results(scheduler: JobScheduler, result_count: int) -> None:
    """Import results for random candidates and their references, until `result_count` candidates are done."""
    pool = scheduler.pool
    open_rows = np.random.default_rng(0).permutation(np.flatnonzero(scheduler.state.pick_order == 0))
    missing_count = result_count - scheduler.state.count_states()["done"]
    jobs = list(scheduler.gas_jobs)
    for row in open_rows[:missing_count]:
        jobs.append(Job(CLEAN_SLAB.name, pool.table["surface"].iat[row], pool.build_clean_slab(row)))
        jobs.append(Job(ADSORBED.name, pool.table["name"].iat[row], pool.build_atoms(row)))
    with scheduler.store.transaction():
        for job in jobs:
            scheduler.import_result(job, make_synthetic_result(job), "synthetic")
    scheduler.reload()


def time_plan(inputs: CampaignInputs, scheduler: JobScheduler) -> float:
    """Return the seconds from the campaign state to the saved forecast, after fitting and featurization."""
    config = inputs.config
    acquisition = config.acquisition.model_copy(update={"batch": PICK_COUNT})
    surrogate = SurrogateConfig(epochs=EPOCHS)
    planner = Planner(config.objective, acquisition, surrogate, 0, config.directory, background=False)
    with closing(planner):
        budget = BudgetTracker(scheduler.store, config.budget)
        dispatcher = Dispatcher(scheduler, ManualExecutor(0), planner, budget)
        dispatcher.plan_and_save_forecast(1)
        return time_call(lambda: dispatcher.plan_and_save_forecast(PICK_COUNT))


def measure_job_cost(inputs: CampaignInputs, store: Store, worker_count: int) -> tuple[str, str, str, int]:
    """Return the CPU and wall time per job, the idle CPU load, and the number of open files.

    Each result arrives alone and is followed by one submission, which is the worst case.
    """
    config = inputs.config
    workers_directory = store.directory / WORKERS_DIRECTORY
    cluster = ClusterConfig(kind="slurm", workers=worker_count, interface="lo")
    phase_ends = []
    with (
        run_mock_slurm(workers_directory, worker_count),
        closing(make_executor(config.simulator, cluster, store.directory, 1)) as executor,
        closing(PrefetchingPlanner(RandomPlanner(len(inputs.preview)))) as planner,
    ):
        hint_builder = JobHintBuilder(config.objective, config.acquisition)
        driver = Driver(
            store,
            inputs.source,
            executor,
            planner,
            config.budget,
            inputs.references,
            hint_builder=hint_builder,
        )

        def read_counters() -> Counters:
            state = driver.scheduler.state
            return Counters(
                time.process_time(), time.perf_counter(), len(state.results) - len(state.running_jobs)
            )

        def run_phase(counter_name: str, increase: float) -> Iterator[bool]:
            end_value = getattr(read_counters(), counter_name) + increase
            while getattr(read_counters(), counter_name) < end_value:
                yield False
            phase_ends.append(read_counters())

        def run_phases() -> Iterator[bool]:
            """Yield the driver's `should_stop` values."""
            yield from run_phase("finished_job_count", WARMUP_JOB_COUNT)
            yield from run_phase("finished_job_count", TIMED_JOB_COUNT)
            (workers_directory / PAUSE_FILE).touch()
            yield from run_phase("wall_seconds", 1)  # lets the last job finish
            yield from run_phase("wall_seconds", IDLE_SECONDS)
            yield True

        driver.run(run_phases().__next__)
        open_file_count = psutil.Process().num_fds()
    shutil.rmtree(workers_directory)
    busy, _, idle = (Counters(*differences) for differences in np.diff(phase_ends, axis=0))
    idle_load = idle.cpu_seconds / idle.wall_seconds
    job_cpu_seconds = busy.cpu_seconds - idle_load * busy.wall_seconds  # without the workers' heartbeats
    return (
        f"{1000 * job_cpu_seconds / busy.finished_job_count:.0f} ms",
        f"{1000 * busy.wall_seconds / busy.finished_job_count:.0f} ms",
        f"{idle_load:.1%}",
        open_file_count,
    )


def measure_driver(data_directory: Path) -> Iterator[DriverRow]:
    for name, space in SPACES.items():
        inputs = CampaignInputs(space.write_campaign(data_directory, Path(name).resolve()).config)
        inputs.config.directory.mkdir()
        with closing(Store.create(inputs.config.directory)) as store:
            for result_count in RESULT_COUNTS:
                scheduler = JobScheduler(store, inputs.source, inputs.references)
                import_synthetic_results(scheduler, result_count)
                sizes = (f"{len(scheduler.pool):,}", f"{result_count:,}")
                plan_duration = format_duration(time_plan(inputs, scheduler))
                job_cost = measure_job_cost(inputs, store, SMALL_WORKER_COUNT)
                yield DriverRow(*sizes, SMALL_WORKER_COUNT, *job_cost, plan_duration)
            if name == "large":
                yield DriverRow(
                    *sizes, LARGE_WORKER_COUNT, *measure_job_cost(inputs, store, LARGE_WORKER_COUNT)
                )


PARTS = {"driver": measure_driver}
