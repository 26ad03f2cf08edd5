"""Background jobs, which only improve the campaign's guidance: relaxing on the potential, and training it.

They are not charged, may fail, and are not recorded before they start. After a kill, their provider asks for
the same job again, and the executor adopts it by its directory.
"""

import logging
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Protocol

from catsieve.core.job_kinds import JobKey, JobKind, list_job_kinds
from catsieve.core.jobs import Allocation, Job, Result
from catsieve.loop.executors.interface import Executor, WorkerPool
from catsieve.storage.prerelaxations import add_background_result, count_background_failures
from catsieve.storage.store import Store

log = logging.getLogger(__name__)


class JobProvider(Protocol):
    """Gives background jobs of one `kind`, and takes their results."""

    kind: JobKind

    def create_job(self) -> Job | None:
        """Return the next job, which starts at once, or None. No running job may have its name."""

    def record_result(self, job: Job, result: Result) -> None:
        """Apply the `result` of `job`, in any state. This runs in a transaction of the store."""


class BackgroundJobs:
    """Submits the jobs of `providers` to `executor`, and records their cost in `store`.

    Attributes:
        providers: In order of priority. The list may be changed at any time.
        running_jobs: The provider of each running job.
    """

    def __init__(self, store: Store, executor: Executor, providers: list[JobProvider]) -> None:
        self.providers = providers
        self.running_jobs: dict[JobKey, JobProvider] = {}
        self._store = store
        self._executor = executor

    def submit_job(self, has_free_slot: Callable[[JobKind], bool]) -> Job | None:
        """Submit and return the next job whose kind has a free slot, if there is one."""
        for provider in self.providers:
            if has_free_slot(provider.kind) and (job := provider.create_job()):
                self.running_jobs[job.key] = provider
                # A retry has a directory of its own, without the earlier failure.
                self._executor.submit(replace(job, retry=count_background_failures(self._store, job.key)))
                return job
        return None

    def record_results(self, finished: list[tuple[Job, Result]]) -> bool:
        """Give the background jobs among `finished` to their providers, and return whether there were any."""
        own_results = [(job, result) for job, result in finished if job.key in self.running_jobs]
        for job, result in own_results:
            if result.state != "done":
                log.warning("%s %s %s: %s", job.role, job.name, result.state, result.reason)
            with self._store.transaction():
                add_background_result(self._store, job.key, result)
                self.running_jobs.pop(job.key).record_result(job, result)
        return bool(own_results)


class InProcessBackgroundExecutor:
    """Runs one background job in each call of `collect`, and passes all other jobs to `executor`.

    This is for a replay and for `suggest`, which have no workers. A job's directory is temporary.
    """

    def __init__(self, executor: Executor) -> None:
        self._executor = executor
        self._jobs: list[Job] = []

    def get_worker_pools(self) -> list[WorkerPool]:
        pools = [
            replace(pool, kinds=tuple(kind for kind in pool.kinds if not kind.is_background))
            for pool in self._executor.get_worker_pools()
        ]
        return [*pools, WorkerPool(1, tuple(kind for kind in list_job_kinds() if kind.is_background))]

    def submit(self, job: Job) -> None:
        if job.kind.is_background:
            self._jobs.append(job)
        else:
            self._executor.submit(job)

    def collect(self, timeout: float) -> list[tuple[Job, Result]]:
        jobs = self._jobs
        self._jobs = []
        return [(job, _run_job(job)) for job in jobs] + self._executor.collect(timeout)

    def close(self) -> None:
        self._executor.close()


def _run_job(job: Job) -> Result:
    start_seconds = time.process_time()
    try:
        with TemporaryDirectory(prefix="catsieve-") as directory:
            result = job.kind.load_runner()(job, Path(directory), Allocation())
    except Exception as error:  # as in a runner's process, it fails only the job
        result = Result("failed", reason=f"{type(error).__name__}: {error}")
    return replace(result, core_seconds=time.process_time() - start_seconds)
