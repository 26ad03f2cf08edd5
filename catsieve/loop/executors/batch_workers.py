"""Dask workers in batch allocations: one is requested for each waiting job, and idle ones are released."""

import logging
import threading
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

from distributed import Future

from catsieve.core.job_kinds import JobKind
from catsieve.loop.config import ClusterConfig, Resources
from catsieve.loop.executors.batch_jobs import BatchJobRegistry, SubmissionError, SubmissionFailurePolicy
from catsieve.loop.executors.batch_scripts import get_driver_address
from catsieve.loop.executors.dask_cluster import CREDENTIALS_FILE, DaskCluster, Task
from catsieve.loop.executors.interface import WorkerPool, get_worker_pools

IDLE_ALLOCATION_TIMEOUT_SECONDS = 30.0  # covers the time in which the driver picks the next job
BLOCKED_LISTING_MAX_AGE_SECONDS = 3.0  # while a job waits for an allocation to leave the queue
LISTING_DELAY_SECONDS = 10.0  # that a new batch job may take to appear in the listing

log = logging.getLogger(__name__)


class BatchWorkers:
    """The WorkerProvider for a batch system. A worker's Dask name is the id of its batch job.

    Args:
        config: The [cluster] section, whose `kind` names a batch system.
        campaign_directory: The directory under which scripts, logs and credentials are written.
    """

    def __init__(self, config: ClusterConfig, campaign_directory: Path) -> None:
        self.wake_event = threading.Event()
        self._config = config
        self._pools = get_worker_pools(config)
        self._registry = BatchJobRegistry(config, campaign_directory)
        self._failure_policy = SubmissionFailurePolicy(self._registry)
        self._idle_since: dict[str, float] = {}
        self._is_blocked = False  # a job waits because its pool has no free slot
        self._registry.cancel_outdated_jobs()
        self._cluster = DaskCluster(get_driver_address(config.interface), self.wake_event, self._pools)
        try:
            self._cluster.credentials.write(self._registry.workers_directory / CREDENTIALS_FILE)
        except BaseException:
            self._cluster.close()
            raise

    def get_worker_pools(self) -> list[WorkerPool]:
        return self._pools

    def submit_task(self, kind: JobKind, task: Task) -> Future | None:
        idle_ids = self._poll_idle_workers()
        job_id = self._find_compatible_job(idle_ids, kind) or self._find_borrowable_job(idle_ids, kind)
        if job_id is None:
            return None
        self._registry.mark_connected(job_id)
        self._idle_since.pop(job_id, None)
        return self._cluster.submit_task(job_id, task)

    def maintain_workers(self, waiting_kinds: list[JobKind]) -> None:
        self._update_job_states()
        jobs = self._registry.jobs
        connected_ids = self._cluster.workers.seen_names

        # Assign idle and queued allocations to the waiting jobs.
        unassigned_ids = self._poll_idle_workers()
        unassigned_ids += [
            job_id for job_id, job in jobs.items() if job.is_unconnected and job_id not in connected_ids
        ]
        missing_counts: Counter[JobKind] = Counter()
        for kind in waiting_kinds:
            if job_id := self._find_compatible_job(unassigned_ids, kind):
                unassigned_ids.remove(job_id)
            else:
                missing_counts[kind] += 1

        now = time.monotonic()
        self._idle_since = {job_id: self._idle_since.get(job_id, now) for job_id in unassigned_ids}
        surplus_ids = [
            job_id
            for job_id, since in self._idle_since.items()
            if now - since > IDLE_ALLOCATION_TIMEOUT_SECONDS
        ]
        self._is_blocked = False
        for pool in self._pools:
            missing_kinds = [kind for kind in missing_counts.elements() if kind in pool.kinds]
            if not self._request_allocations(pool, missing_kinds):
                self._is_blocked = True
                surplus_ids += [job_id for job_id in unassigned_ids if jobs[job_id].kind in pool.kinds]

        self._registry.cancel(
            [job_id for job_id in dict.fromkeys(surplus_ids) if job_id not in connected_ids]
        )
        for job_id in surplus_ids:
            self._cluster.retire_worker(job_id)
        self._registry.save()

    def close(self) -> None:
        """Cancel the queued batch jobs. Each running calculation keeps its allocation until it ends."""
        try:
            self._registry.cancel(list(self._registry.jobs))
            with suppress(OSError):
                (self._registry.workers_directory / CREDENTIALS_FILE).unlink()
                self._registry.save()
        finally:
            self._cluster.close()

    def _poll_idle_workers(self) -> list[str]:
        idle_ids = self._cluster.poll_idle_workers()
        # A driver that is killed right after a submission does not record that batch job.
        for unknown_id in set(idle_ids) - set(self._registry.jobs):
            self._cluster.retire_worker(unknown_id)
        return [job_id for job_id in idle_ids if job_id in self._registry.jobs]

    def _find_compatible_job(self, job_ids: list[str], kind: JobKind) -> str | None:
        """Return the first of `job_ids` that has the same worker pool and script as `kind`."""
        pool = self._get_pool(kind)
        for job_id in job_ids:
            job = self._registry.jobs[job_id]
            if job.kind in pool.kinds and job.script_name == self._registry.script_names[kind]:
                return job_id
        return None

    def _find_borrowable_job(self, job_ids: list[str], kind: JobKind) -> str | None:
        """Return the first of `job_ids` in the pool of `kind`, if its jobs are short and request nothing.

        Otherwise such a job would release a calculation's allocation, and the next one would queue again.
        """
        if not kind.is_background or self._config.get_resource_table(kind) != Resources():
            return None
        pool = self._get_pool(kind)
        return next((job_id for job_id in job_ids if self._registry.jobs[job_id].kind in pool.kinds), None)

    def _get_pool(self, kind: JobKind) -> WorkerPool:
        return next(pool for pool in self._pools if kind in pool.kinds)

    def _request_allocations(self, pool: WorkerPool, kinds: list[JobKind]) -> bool:
        """Submit a batch job for each of `kinds`. Return False if `pool` has too few free slots."""
        used_slot_count = sum(job.kind in pool.kinds for job in self._registry.jobs.values())
        free_slot_count = max(pool.slot_count - used_slot_count, 0)
        for kind in kinds[:free_slot_count]:
            if not self._failure_policy.may_submit(kind):
                continue
            try:
                job_id = self._registry.submit(kind)
            except SubmissionError as error:
                self._failure_policy.record_rejection(kind, error)
            else:
                log.info("queued batch job %s", job_id)
                self._failure_policy.record_acceptance(kind)
        return len(kinds) <= free_slot_count

    def _update_job_states(self) -> None:
        """Record new connections, check the unconnected batch jobs, and remove those that have ended."""
        workers = self._cluster.workers
        max_age_seconds = BLOCKED_LISTING_MAX_AGE_SECONDS if self._is_blocked else None
        for job_id, job in list(self._registry.jobs.items()):
            if job.is_unconnected and job_id in workers.seen_names:
                job.is_unconnected = False
                self._failure_policy.record_connection(job)
            if job_id in workers.addresses or time.time() - job.submit_time < LISTING_DELAY_SECONDS:
                continue
            state = self._registry.get_queue(job_id).get_state(job_id, max_age_seconds)
            if job.is_unconnected and job_id not in workers.seen_names:
                self._failure_policy.check_unconnected_job(job_id, state)
            if state == "gone":
                self._registry.cancel([job_id])  # in case the listings were wrong and it is still queued
                del self._registry.jobs[job_id]
