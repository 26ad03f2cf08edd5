"""The records of a calculation: the job, the resources that it may use, and its result."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Self, TypedDict

from catsieve.core.job_kinds import JOB_KINDS, JobKey, JobKind

if TYPE_CHECKING:
    import numpy as np
    from ase import Atoms

ADSORBATE_TAG = 2  # the Open Catalyst convention; slab atoms get 0 or 1

# The keys in job.json, result.json and requests. Each is also a public field, so neither may be renamed.
JOB_KEYS = (
    "role",
    "name",
    "atoms",
    "task",
    "retry",
    "head_start",
    "minima",
    "ceiling",
    "potential",
    "max_force_calls",
    "steps",
)
RESULT_KEYS = (
    "state",
    "total_energy",
    "atoms",
    "reason",
    "notes",
    "core_seconds",
    "force_calls",
    "attempts",
    "facts",
    "estimated_energy",
    "estimate_sigma",
    "steps",
)


class Step(NamedTuple):
    """One force call of a relaxation. It is stored as a list, so the order of the fields is a file format."""

    positions: np.ndarray  # (atoms, 3) in Å
    energy: float  # the total energy in eV, at zero smearing
    forces: np.ndarray  # (atoms, 3) in eV/Å, without the constraints applied
    is_rough: bool = False  # whether it used cheaper settings than the user's


class KnownMinimum(TypedDict):
    """The relaxed geometry of another candidate on the same clean slab."""

    name: str
    total_energy: float  # eV
    positions: Sequence[Sequence[float]]  # Å, of the adsorbate's atoms


@dataclass(frozen=True, eq=False)
class Job:
    """A relaxation or a search. `role` and `name` identify it, whatever its starting geometry.

    The attributes from `head_start` on are hints. They save steps, and a simulator may ignore them.

    Attributes:
        role: The name of its kind: "search", "bulk", "gas", "slab" or "adsorbed".
        name: The name of the candidate, surface, molecule or crystal. A search has its group's name.
        atoms: The starting geometry. For a search, the clean slab.
        task: A search's adsorbate and settings, as JSON.
        retry: How often the job was requested again after it ended without a usable result.
        head_start: The expected displacement of each atom, in Å, with shape (atoms, 3). It leads to
            the pre-relaxed geometry if `potential` is set, and otherwise follows a sibling's result.
        minima: The known minima of its group, which need not be found again.
        ceiling: The total energy, in eV, above which the result cannot affect the ranking.
        potential: The record of a `PotentialSource` that may guide the relaxation.
        max_force_calls: The number of force calls, earlier attempts included, after which the job pauses
            unless it has converged.
        steps: The force calls of the earlier attempts, if the job continues a paused one.
    """

    role: str
    name: str
    atoms: Atoms
    task: Mapping[str, Any] = field(default_factory=dict)
    retry: int = 0
    head_start: Sequence[Sequence[float]] | None = None
    minima: Sequence[KnownMinimum] = field(default_factory=list)
    ceiling: float | None = None
    potential: Mapping[str, Any] | None = None
    max_force_calls: int | None = None
    steps: Sequence[Step] = ()

    @property
    def kind(self) -> JobKind:
        """The registered kind that `role` names."""
        return JOB_KINDS[self.role]

    @property
    def key(self) -> JobKey:
        """The role and name, which identify the job in a campaign."""
        return self.role, self.name

    def to_record(self) -> dict[str, Any]:
        """Return the stored form, for `write_record`."""
        return {key: getattr(self, key) for key in JOB_KEYS}

    @classmethod
    def from_record(cls, record: Mapping[str, Any]) -> Self:
        """Return the job in `record`. Keys that an earlier release did not write take their defaults."""
        values = {key: record[key] for key in JOB_KEYS if key in record}
        values["steps"] = _read_steps(record)
        return cls(**values)


@dataclass(frozen=True)
class Allocation:
    """The resources that a job may use.

    Attributes:
        ranks: The number of MPI ranks.
        threads: The number of threads for each rank.
        deadline: The Unix time by which the job must have written a checkpoint and stopped, if any.
    """

    ranks: int = 1
    threads: int = 1
    deadline: float | None = None


class OutOfTime(Exception):
    """The job stopped before its deadline and left a checkpoint. It continues, and has not failed."""


@dataclass(frozen=True, eq=False)
class Result:
    """The outcome of a job.

    Attributes:
        state: Only a "done" result may be ranked or used as a reference. A "paused" job reached
            `Job.max_force_calls`, and can be continued.
        total_energy: In eV, at zero smearing. None unless the calculation converged.
        atoms: The relaxed geometry, with the final magnetic moments as its initial ones. For a paused
            job, the estimated minimum.
        reason: Why `state` is not "done".
        notes: Observations that leave the result valid, such as a move to another site.
        core_seconds: Wall time × ranks × threads, summed over all attempts, those before a pause included.
        force_calls: The number of force evaluations, likewise.
        attempts: The number of attempts.
        facts: Further data as JSON, such as the code's version or a search's minima.
        estimated_energy: A paused job's estimate of the relaxed total energy, in eV.
        estimate_sigma: The optimizer's uncalibrated error of `estimated_energy`, in eV.
        steps: Every force call of the job so far, if the simulator reports them.
    """

    state: Literal["done", "paused", "stopped", "anomalous", "failed"]
    total_energy: float | None = None
    atoms: Atoms | None = None
    reason: str | None = None
    notes: tuple[str, ...] = ()
    core_seconds: float = 0.0
    force_calls: int = 0
    attempts: int = 1
    facts: Mapping[str, Any] = field(default_factory=dict)
    estimated_energy: float | None = None
    estimate_sigma: float | None = None
    steps: Sequence[Step] = ()

    def to_record(self) -> dict[str, Any]:
        """Return the stored form, for `write_record`."""
        return {key: getattr(self, key) for key in RESULT_KEYS}

    @classmethod
    def from_record(cls, record: Mapping[str, Any]) -> Self:
        """Return the result in `record`. Keys that an earlier release did not write take their defaults."""
        values = {key: record[key] for key in RESULT_KEYS if key in record}
        values["notes"] = tuple(record["notes"])
        values["steps"] = _read_steps(record)
        return cls(**values)


def _read_steps(record: Mapping[str, Any]) -> tuple[Step, ...]:
    return tuple(Step(*fields) for fields in record.get("steps", ()))
