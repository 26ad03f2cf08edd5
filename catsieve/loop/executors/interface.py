"""The interface through which the driver runs jobs, and the executor for jobs that the user runs."""

import sys
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Protocol

from catsieve.core.job_kinds import JobKind, list_job_kinds
from catsieve.core.jobs import Job, Result
from catsieve.loop.config import ClusterConfig


@dataclass(frozen=True)
class WorkerPool:
    """Workers that accept the same kinds of job.

    Attributes:
        slot_count: How many jobs can be running or waiting in the cluster's queue at once.
        kinds: The kinds that they accept; by default, all registered kinds.
    """

    slot_count: int
    kinds: tuple[JobKind, ...] = field(default_factory=list_job_kinds)


class Executor(Protocol):
    """Runs jobs and returns their results."""

    def get_worker_pools(self) -> list[WorkerPool]:
        """Return the current worker pools. Each job kind is in exactly one."""

    def submit(self, job: Job) -> None:
        """Schedule `job`. A job that is already running is adopted, and a finished one is not repeated."""

    def collect(self, timeout: float) -> list[tuple[Job, Result]]:
        """Return the jobs that finished since the last call, waiting up to `timeout` seconds for one."""

    def close(self) -> None:
        """Release the workers. Running calculations continue."""


class ManualExecutor:
    """Collects the submitted jobs in `jobs`, for a user who runs them elsewhere.

    Args:
        slot_count: The limit on the jobs that `is_counted` selects. Their references are not limited.
    """

    def __init__(self, slot_count: int) -> None:
        self.slot_count = slot_count
        self.jobs: list[Job] = []

    @staticmethod
    def is_counted(kind: JobKind) -> bool:
        """Return whether jobs of `kind` take a slot: picks and searches do, and references do not."""
        return kind.has_adsorbate or not kind.is_charged

    def get_worker_pools(self) -> list[WorkerPool]:
        counted_kinds = tuple(kind for kind in list_job_kinds() if self.is_counted(kind))
        reference_kinds = tuple(kind for kind in list_job_kinds() if not self.is_counted(kind))
        return [WorkerPool(self.slot_count, counted_kinds), WorkerPool(sys.maxsize, reference_kinds)]

    def submit(self, job: Job) -> None:
        self.jobs.append(job)

    def collect(self, timeout: float) -> list[tuple[Job, Result]]:
        return []  # the results arrive through `add` and `tell`

    def close(self) -> None:
        pass


def get_worker_pools(config: ClusterConfig) -> list[WorkerPool]:
    """Return a pool for each resource table of `config` that sets `workers`, and one for the others."""
    kinds_by_table: dict[str | None, list[JobKind]] = defaultdict(list)
    for kind in list_job_kinds():
        table_name = kind.resources if config.get_resource_table(kind).workers else None
        kinds_by_table[table_name].append(kind)
    return [
        WorkerPool(config.for_job_kind(kinds[0]).workers, tuple(kinds)) for kinds in kinds_by_table.values()
    ]
