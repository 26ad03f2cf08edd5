"""Creating the executor for a config, and the in-process executor for replays."""

from pathlib import Path

from catsieve.core.job_kinds import JobKey
from catsieve.core.jobs import Allocation, Job, Result
from catsieve.loop.config import BATCH_KINDS, ClusterConfig
from catsieve.loop.executors.batch_scripts import check_cluster
from catsieve.loop.executors.interface import Executor, WorkerPool
from catsieve.loop.executors.job_directory import JobDirectory
from catsieve.simulators.config import SimulatorConfig
from catsieve.simulators.factory import make_simulator
from catsieve.simulators.interface import Simulator


def make_executor(
    simulator_config: SimulatorConfig, cluster_config: ClusterConfig, directory: Path, batch_size: int
) -> Executor:
    """Return an InlineExecutor for a replay, and otherwise a DaskExecutor with its workers started.

    Args:
        simulator_config: The [simulator] section.
        cluster_config: The [cluster] section.
        directory: The campaign's directory.
        batch_size: The number of slots in a replay.

    Raises:
        InputError: The cluster cannot be used from this machine.
    """
    directory = directory.resolve()
    simulator = make_simulator(simulator_config)
    if simulator_config.code == "replay":
        return InlineExecutor(simulator, directory, batch_size)

    # Dask is slow to import.
    from catsieve.loop.executors.dask_executor import DaskExecutor
    from catsieve.loop.executors.worker_providers import LocalWorkers, RemoteWorkers, WorkerProvider

    check_cluster(cluster_config)
    settings = simulator.settings()
    workers: WorkerProvider
    if cluster_config.kind in BATCH_KINDS:
        from catsieve.loop.executors.batch_workers import BatchWorkers

        workers = BatchWorkers(cluster_config, directory)
    elif cluster_config.kind == "local":
        workers = LocalWorkers(cluster_config, directory)
    else:
        workers = RemoteWorkers(cluster_config.kind)
    return DaskExecutor(workers, simulator_config, settings, cluster_config, directory)


class InlineExecutor:
    """Runs all submitted jobs in `collect`, in submission order, so that a seed determines the campaign.

    Args:
        simulator: A simulator that writes no files, such as a replay.
        directory: The campaign's directory.
        batch_size: The number of slots.
    """

    def __init__(self, simulator: Simulator, directory: Path, batch_size: int) -> None:
        self._simulator = simulator
        self._directory = directory
        self._batch_size = batch_size
        self._jobs: dict[JobKey, Job] = {}

    def get_worker_pools(self) -> list[WorkerPool]:
        return [WorkerPool(self._batch_size)]

    def submit(self, job: Job) -> None:
        self._jobs.setdefault(job.key, job)

    def collect(self, timeout: float) -> list[tuple[Job, Result]]:
        jobs = list(self._jobs.values())
        self._jobs.clear()
        return [(job, self._run_job(job)) for job in jobs]

    def close(self) -> None:
        self._jobs.clear()

    def _run_job(self, job: Job) -> Result:
        if not job.kind.runner:
            return self._simulator.run(job, self._directory)
        path = JobDirectory.for_job(job, {}, self._directory).path
        path.mkdir(parents=True, exist_ok=True)
        return job.kind.load_runner()(job, path, Allocation())
