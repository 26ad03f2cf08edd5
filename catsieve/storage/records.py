"""The records that the store holds besides jobs and results: picks, driver sessions and veto reasons."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from catsieve.acquisition.records import TO_CONVERGENCE, SelectionReason
from catsieve.core.job_kinds import ADSORBED, CLEAN_SLAB, JobKey

# The `reason` values in the `vetoes` table. A slab's veto is stored under a pool row that uses the slab.
USER_VETO = "vetoed by the user"  # before the job was submitted; a result that arrives anyway is kept
RESULT_VETO = "result vetoed by the user"
SLAB_VETO = "clean slab vetoed by the user"
STRIPPED_VETO = "stripped slab vetoed by the user"
JOB_VETOES = (RESULT_VETO, SLAB_VETO, STRIPPED_VETO)  # each excludes the result of one job


class Pick(NamedTuple):
    """A candidate that was selected for calculation, with the prediction at that time."""

    row: int  # in the pool
    name: str
    adsorbate: str
    slab: str | None  # the name of its clean slab's job; None in a replay
    order: int  # 1 for the campaign's first pick
    round: int
    label_count: int  # candidates that had an energy
    predicted_energy: float | None  # eV; None if there was no model yet
    predicted_sigma: float | None  # eV, before calibration
    reason: SelectionReason

    @property
    def key(self) -> JobKey:
        """The job that relaxes this candidate."""
        return ADSORBED.name, self.name

    @property
    def slab_key(self) -> JobKey | None:
        """The job that relaxes its clean slab; None in a replay."""
        return (CLEAN_SLAB.name, self.slab) if self.slab else None

    @property
    def stripped_slab_key(self) -> JobKey:
        """The job that relaxes its final geometry again without the adsorbate."""
        return CLEAN_SLAB.name, get_stripped_slab_name(self.name)

    @property
    def required_jobs(self) -> set[JobKey]:
        """The jobs that its energy needs, other than gases."""
        return {self.key, self.slab_key} if self.slab_key else {self.key}

    @property
    def jobs_by_veto(self) -> dict[str, JobKey]:
        """The job whose result each veto reason excludes, when it is stored under this row."""
        if not self.slab_key:
            return {RESULT_VETO: self.key}
        return {RESULT_VETO: self.key, SLAB_VETO: self.slab_key, STRIPPED_VETO: self.stripped_slab_key}


class Screening(NamedTuple):
    """The limit on a pick's force calls, and its first estimate. A pick without one runs to convergence."""

    max_force_calls: int = TO_CONVERGENCE  # at which its job pauses
    first_estimate: float | None = None  # eV: the adsorption energy, as first estimated
    first_sigma: float | None = None  # eV, before calibration


@dataclass(frozen=True)
class DriverSession:
    """One `start`, `resume`, `suggest` or `add`: a row of the `runs` table."""

    config: dict[str, Any]  # resolved, as JSON
    settings: dict[str, Any]  # the simulator settings that determine an energy
    seconds: float  # wall time
    stop_reason: str | None  # None while it runs, and if it was killed
    version: str  # of catsieve
    started: str  # UTC


def get_stripped_slab_name(candidate: str) -> str:
    """Return the name of the slab job that relaxes `candidate` again without its adsorbate."""
    return f"{candidate} stripped"
