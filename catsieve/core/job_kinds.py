"""The registry of job kinds.

To add a kind, write a module with its runner and register it at the end of this file, where job processes
also see it. The budget, the scheduler, the worker pools, the [cluster] tables and the batch scripts follow
JOB_KINDS.
"""

import pkgutil
from collections.abc import Callable
from dataclasses import dataclass
from enum import StrEnum
from typing import Any

type JobKey = tuple[str, str]  # the kind's name and the job's name


class System(StrEnum):
    """The type of atomic system, which determines a job's boundary conditions and DFT keywords."""

    MOLECULE = "molecule"
    CRYSTAL = "crystal"
    SLAB = "slab"


@dataclass(frozen=True)
class JobKind:
    """One kind of job.

    Attributes:
        name: The job's `role` in the store and in job directories.
        system: The type of its atomic system.
        resources: The name of the table under [cluster] that overrides its resources. Kinds may share one.
        runner: Import path of a function `(job, directory, allocation) -> Result`, or None if the
            campaign's simulator relaxes it.
        is_charged: Whether it counts toward `budget.calculations`.
        has_adsorbate: Whether its atoms are a candidate: a slab with an adsorbate.
        uses_mpi: If False, it gets one rank on one node unless its own table says otherwise.
        is_background: Whether it only improves the campaign's guidance. It is then not among the store's
            jobs, is never issued to the user, and may fail. See `loop/background.py`.
    """

    name: str
    system: System
    resources: str = "slab"
    runner: str | None = None
    is_charged: bool = True
    has_adsorbate: bool = False
    uses_mpi: bool = True
    is_background: bool = False

    def get_key(self, job_name: str) -> JobKey:
        """Return the key of this kind's job named `job_name`."""
        return self.name, job_name

    def load_runner(self) -> Callable[..., Any]:
        """Import and return the function that `runner` names. Raises ValueError if `runner` is None."""
        if self.runner is None:
            raise ValueError(f"job kind {self.name!r} has no runner; the simulator runs its jobs")
        return pkgutil.resolve_name(self.runner)


JOB_KINDS: dict[str, JobKind] = {}


def register_job_kind(kind: JobKind) -> JobKind:
    """Add `kind` to JOB_KINDS and return it."""
    JOB_KINDS[kind.name] = kind
    return kind


def list_job_kinds() -> tuple[JobKind, ...]:
    """Return the kinds in JOB_KINDS, in order of registration."""
    return tuple(JOB_KINDS.values())


SEARCH = register_job_kind(
    JobKind(
        "search",
        System.SLAB,
        resources="search",
        runner="catsieve.candidates.hopping.search:run_search_job",
        is_charged=False,
        uses_mpi=False,
    )
)
BULK = register_job_kind(JobKind("bulk", System.CRYSTAL))
GAS = register_job_kind(JobKind("gas", System.MOLECULE, resources="gas"))
CLEAN_SLAB = register_job_kind(JobKind("slab", System.SLAB))
ADSORBED = register_job_kind(JobKind("adsorbed", System.SLAB, has_adsorbate=True))
PRERELAXATION = register_job_kind(
    JobKind(
        "prerelaxation",
        System.SLAB,
        resources="potential",
        runner="catsieve.loop.prerelaxation:run_prerelaxation_job",
        is_charged=False,
        uses_mpi=False,
        is_background=True,
    )
)
FINE_TUNING = register_job_kind(
    JobKind(
        "fine-tuning",
        System.SLAB,
        resources="potential",
        runner="catsieve.loop.fine_tuning:run_fine_tuning_job",
        is_charged=False,
        uses_mpi=False,
        is_background=True,
    )
)
