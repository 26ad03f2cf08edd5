"""The executor for real calculations.

Results are read only from the job directories. Dask only decides where and when a runner starts.
"""

import math
import time
from collections import Counter, defaultdict, deque
from functools import partial
from itertools import islice
from pathlib import Path

from distributed import Future, KilledWorker

from catsieve.core.job_kinds import JobKind
from catsieve.core.jobs import Job, OutOfTime, Result
from catsieve.loop.config import ClusterConfig
from catsieve.loop.executors.attempts import is_job_running
from catsieve.loop.executors.dask_cluster import Task
from catsieve.loop.executors.interface import WorkerPool
from catsieve.loop.executors.job_directory import JobDirectory
from catsieve.loop.executors.launcher import supervise_job
from catsieve.loop.executors.restart_files import RestartStorage
from catsieve.loop.executors.worker_providers import WorkerProvider
from catsieve.simulators.config import SimulatorConfig
from catsieve.simulators.settings import Settings

POLL_SECONDS = 1.0
MAX_DIRECTORIES_PER_POLL = 50  # of unsupervised jobs, of which a `resume` may adopt thousands
FULL_SCAN_INTERVAL_SECONDS = 60.0  # long, to limit the load on a shared file system
MAX_WORKER_LOSSES = 5  # for one job, before any of those workers has started a runner
DURATION_HISTORY_LENGTH = 10


class DaskExecutor:
    """Runs each job in its job directory, through a task on a Dask worker.

    A submitted job is in one of three states. It is *waiting* for a worker, or *supervised* by a task, or
    *unsupervised*: its runner is alive without a task, and this executor polls its directory.

    Args:
        workers: The provider of Dask workers, which `close` closes.
        simulator_config: The [simulator] section, which is written to each job directory.
        settings: The simulator's resolved settings, which determine the names of the job directories.
        cluster_config: The [cluster] section.
        campaign_directory: The absolute path under which the job directories are created.
    """

    def __init__(
        self,
        workers: WorkerProvider,
        simulator_config: SimulatorConfig,
        settings: Settings,
        cluster_config: ClusterConfig,
        campaign_directory: Path,
    ) -> None:
        self._workers = workers
        self._simulator_config = simulator_config
        self._settings = settings
        self._cluster_config = cluster_config
        self._campaign_directory = campaign_directory
        self._jobs: dict[JobDirectory, Job] = {}
        self._waiting: dict[JobDirectory, JobKind] = {}
        self._supervised: dict[JobDirectory, Future] = {}
        self._unsupervised: dict[JobDirectory, None] = {}  # an ordered set, least recently polled first
        self._probably_finished: list[JobDirectory] = []
        self._recent_durations: dict[tuple[JobKind, bool], deque[float]] = defaultdict(
            lambda: deque(maxlen=DURATION_HISTORY_LENGTH)
        )
        self._worker_loss_counts: Counter[Path] = Counter()  # by the attempt that was to start
        self._last_full_scan_time = time.monotonic()
        self._restart_storage = RestartStorage(campaign_directory, 1e9 * simulator_config.restart_storage)

    def get_worker_pools(self) -> list[WorkerPool]:
        return self._workers.get_worker_pools()

    def submit(self, job: Job) -> None:
        job_directory = JobDirectory.for_job(job, self._settings, self._campaign_directory)
        if job_directory in self._jobs:
            return
        self._jobs[job_directory] = job
        self._restart_storage.remove_job(job_directory)
        if self._poll_job(job_directory):
            self._probably_finished.append(job_directory)
        else:
            self._dispatch_waiting_jobs()

    def collect(self, timeout: float) -> list[tuple[Job, Result]]:
        deadline = time.monotonic() + timeout
        while True:
            self._workers.wake_event.clear()
            finished = self._pop_finished_jobs()
            self._workers.maintain_workers(self._dispatch_waiting_jobs())
            remaining_seconds = deadline - time.monotonic()
            if finished or remaining_seconds <= 0:
                return finished
            self._workers.wake_event.wait(min(remaining_seconds, POLL_SECONDS))

    def close(self) -> None:
        self._supervised.clear()
        self._workers.close()

    def _pop_finished_jobs(self) -> list[tuple[Job, Result]]:
        for job_directory, future in list(self._supervised.items()):
            if future.done():
                del self._supervised[job_directory]
                self._probably_finished.append(job_directory)
                self._check_task_outcome(future, job_directory)

        results = {}
        for job_directory in self._select_directories_to_poll():
            if result := self._poll_job(job_directory):
                results[job_directory] = result

        finished = []
        for job_directory, result in results.items():
            job = self._jobs.pop(job_directory)
            self._supervised.pop(job_directory, None)
            self._waiting.pop(job_directory, None)
            allocation = self._cluster_config.get_allocation(job.kind)
            duration = result.core_seconds / (allocation.ranks * allocation.threads)
            self._get_recent_durations(job).append(duration)
            if result.state == "paused":
                self._restart_storage.add_job(job_directory)
            finished.append((job, result))
        return finished

    def _select_directories_to_poll(self) -> list[JobDirectory]:
        directories = [*self._probably_finished, *islice(self._unsupervised, MAX_DIRECTORIES_PER_POLL)]
        self._probably_finished = []
        if time.monotonic() - self._last_full_scan_time > FULL_SCAN_INTERVAL_SECONDS:
            self._last_full_scan_time = time.monotonic()
            return list(self._jobs)
        return directories

    def _poll_job(self, job_directory: JobDirectory) -> Result | None:
        """Return the job's result, if any. A job with no result, runner or task becomes waiting."""
        is_scheduled = job_directory in self._supervised or job_directory in self._waiting
        # Check liveness first, because a runner writes its result before it exits.
        is_active = is_scheduled or is_job_running(job_directory)
        job = self._jobs[job_directory]
        result = job_directory.read_result(job)
        self._unsupervised.pop(job_directory, None)
        if result:
            return result
        if not is_active:
            job_directory.write_job(job, self._simulator_config, self._settings)
            self._waiting[job_directory] = job.kind
        elif not is_scheduled:
            self._unsupervised[job_directory] = None
        return None

    def _dispatch_waiting_jobs(self) -> list[JobKind]:
        """Give waiting jobs to idle workers. Return the kind of each job that has a slot but no worker."""
        unserved_kinds: list[JobKind] = []
        if not self._waiting:
            return unserved_kinds
        for pool in self.get_worker_pools():
            waiting = [job_directory for job_directory, kind in self._waiting.items() if kind in pool.kinds]
            waiting.sort(key=lambda job_directory: self._waiting[job_directory].is_background)
            roles = {kind.name for kind in pool.kinds}
            running_count = sum(job.role in roles for job in self._jobs.values()) - len(waiting)
            for job_directory in waiting[: max(pool.slot_count - running_count, 0)]:
                kind = self._waiting[job_directory]
                future = None
                if kind not in unserved_kinds:
                    future = self._workers.submit_task(kind, self._make_task(job_directory))
                if future:
                    self._supervised[job_directory] = future
                    del self._waiting[job_directory]
                else:
                    unserved_kinds.append(kind)
        return unserved_kinds

    def _get_recent_durations(self, job: Job) -> deque[float]:
        """Return the run times in seconds of jobs like `job`. A short one fits the end of an allocation."""
        return self._recent_durations[job.kind, job.max_force_calls is None]

    def _make_task(self, job_directory: JobDirectory) -> Task:
        job = self._jobs[job_directory]
        allocation = self._cluster_config.get_allocation(job.kind)
        timeout = self._cluster_config.get_timeout_seconds(job.kind)
        expected_seconds = max(self._get_recent_durations(job), default=math.inf)
        path = str(job_directory.path)
        return partial(supervise_job, path, allocation.threads, allocation.ranks, timeout, expected_seconds)

    def _check_task_outcome(self, future: Future, job_directory: JobDirectory) -> None:
        """Raise RuntimeError if the job cannot be resubmitted. A cluster failure never fails the job."""
        error = future.exception() if future.status == "error" else None
        if future.status == "finished" or isinstance(error, OutOfTime):
            return
        next_attempt = job_directory.get_attempt_path(len(job_directory.list_attempts()) + 1)
        self._worker_loss_counts[next_attempt] += 1
        is_task_error = error and not isinstance(error, KilledWorker)
        if is_task_error or self._worker_loss_counts[next_attempt] >= MAX_WORKER_LOSSES:
            cause = error or f"{MAX_WORKER_LOSSES} workers died with it, perhaps for lack of memory"
            raise RuntimeError(f"a worker could not run {job_directory.path}: {cause}") from error
