"""The [cluster] and [budget] sections, and the parsing of their durations and memory sizes."""

import datetime
import math
import re
from typing import Annotated, Any, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    ConfigDict,
    Field,
    PositiveFloat,
    PositiveInt,
    ValidationError,
    field_validator,
    model_validator,
)

from catsieve.core.config import Section
from catsieve.core.job_kinds import JobKind, list_job_kinds
from catsieve.core.jobs import Allocation

BATCH_KINDS = ("slurm", "pbs", "sge", "lsf")
SECONDS_PER_UNIT = {"s": 1, "m": 60, "min": 60, "h": 3600, "d": 86400}
MAX_WHOLE_POOL_ROWS = 10_000  # a pool up to this size is relaxed whole on the potential


def parse_seconds(duration: str) -> int:
    """Return the seconds in `duration`, such as "12:00:00", "2-00:00:00", "90m" or "12h".

    Raises:
        ValueError: `duration` is zero or has another format. "30" and "12:30" are rejected because batch
            systems disagree on their units.
    """
    seconds = 0
    if match := re.fullmatch(r"(?:(\d{1,4})-)?(\d{1,5}):([0-5]\d):([0-5]\d)", duration):
        for count, unit in zip(match.groups(), "dhms", strict=True):
            seconds += int(count or 0) * SECONDS_PER_UNIT[unit]
    elif match := re.fullmatch(r"(\d{1,7}(?:\.\d+)?) ?(s|m|min|h|d)", duration):
        seconds = math.ceil(float(match[1]) * SECONDS_PER_UNIT[match[2]])
    if not seconds:
        raise ValueError(f'write a time such as "12:00:00", "2-00:00:00", "90m" or "12h", not {duration!r}')
    return seconds


def parse_megabytes(memory: str) -> int:
    """Return the MiB in `memory`, such as "64GB". Raises ValueError unless its unit is M, G or T."""
    match = re.fullmatch(r"(\d{1,9}(?:\.\d+)?) ?([MGT])(?:I?B)?", memory.upper())
    if not match:
        raise ValueError(f'write an amount with its unit, such as "64GB" or "500MB", not {memory!r}')
    return math.ceil(float(match[1]) * 1024 ** "MGT".index(match[2]))


def _validate_duration(value: object) -> str:
    # TOML reads an unquoted 12:00:00 as a time of day.
    text = value.isoformat("seconds") if isinstance(value, datetime.time) else str(value).strip()
    parse_seconds(text)
    return text


def _validate_memory(value: object) -> str:
    text = str(value).strip()
    parse_megabytes(text)
    return text


def _convert_integer_to_text(value: object) -> object:
    return str(value) if type(value) is int else value


def _validate_name(name: str) -> str:
    if not name.strip() or not name.isprintable():
        raise ValueError(f"give a name on one line, not {name!r}")
    return name.strip()


def _split_lines(value: object) -> object:
    """Return the non-blank lines of a string or a list of strings. Other values are left to pydantic."""
    texts = [value] if isinstance(value, str) else value
    if isinstance(texts, list | tuple) and all(isinstance(text, str) for text in texts):
        return [line for text in texts for line in text.splitlines() if line.strip()]
    return value


Duration = Annotated[str, BeforeValidator(_validate_duration)]
Memory = Annotated[str, BeforeValidator(_validate_memory)]
Name = Annotated[str, BeforeValidator(_convert_integer_to_text), AfterValidator(_validate_name)]
Lines = Annotated[tuple[str, ...], BeforeValidator(_split_lines)]
WorkerCount = Annotated[PositiveInt, Field(le=10_000)]


class Resources(Section):
    """A resource table such as [cluster.gas]. An unset key has its value in [cluster]."""

    workers: WorkerCount | None = Field(
        None, description="A separate limit on these jobs. If unset, they count toward cluster.workers"
    )
    nodes: PositiveInt | None = Field(None, description="Nodes for each calculation")
    ranks: PositiveInt | None = Field(None, description="MPI ranks for each calculation, on all its nodes")
    threads: PositiveInt | None = Field(None, description="OpenMP and BLAS threads for each rank")
    walltime: Duration | None = Field(None, description="The length of each allocation")
    timeout: Duration | None = Field(None, description="How long a calculation may run before a retry")
    account: Name | None = Field(None, description="The account or project to charge")
    queue: Name | None = Field(None, description="The queue or partition")
    memory: Memory | None = Field(None, description="Memory on each node")
    directives: Lines | None = Field(None, description="Directives that replace cluster.directives")
    setup: Lines | None = Field(None, description="Shell lines that replace cluster.setup")


class ClusterConfig(Section):
    """The [cluster] section. It accepts a resource table for each registered `JobKind.resources`."""

    model_config = ConfigDict(extra="allow")
    __pydantic_extra__: dict[str, Resources] = Field(init=False)  # the tables that are not fields below

    kind: str = Field(
        "local", description='"local", "slurm", "pbs", "sge", "lsf", or a running Dask scheduler\'s address'
    )
    workers: WorkerCount = Field(
        2, description="Concurrent calculations; on a batch system, jobs queued or running"
    )
    nodes: PositiveInt = Field(1, description="Nodes for each calculation")
    ranks: PositiveInt = Field(1, description="MPI ranks for each calculation, on all its nodes")
    threads: PositiveInt = Field(1, description="OpenMP and BLAS threads for each rank")
    walltime: Duration = Field(
        "24:00:00", description="The length of each allocation. A longer calculation continues in another"
    )
    timeout: Duration | None = Field(
        None, description='How long a calculation may run before it is terminated and retried, such as "12h"'
    )
    account: Name | None = Field(None, description="The account or project to charge")
    queue: Name | None = Field(None, description="The queue or partition")
    memory: Memory | None = Field(None, description='Memory on each node, such as "64GB"')
    directives: Lines = Field((), description='Extra directives, verbatim, such as ["--exclusive"]')
    setup: Lines = Field((), description='Shell lines that start each batch job, such as ["module load qe"]')
    parallel_environment: Name = Field("mpi", description="SGE's parallel environment for multi-core jobs")
    interface: Name | None = Field(
        None, description='The network interface on which compute nodes reach the driver, such as "ib0"'
    )
    gas: Resources = Field(Resources(), description="Overrides for gas molecules")
    slab: Resources = Field(Resources(), description="Overrides for clean and adsorbed slabs, and the bulk")
    search: Resources = Field(Resources(), description="Overrides for searches, which default to one rank")
    potential: Resources = Field(
        Resources(), description="Overrides for the potential's jobs, which default to one rank"
    )

    def get_resource_table(self, job_kind: JobKind) -> Resources:
        """Return the resource table of `job_kind`, which is empty if the config omits it."""
        return getattr(self, job_kind.resources, None) or Resources()

    def for_job_kind(self, job_kind: JobKind) -> Self:
        """Return a copy of this section with the overrides of `job_kind` applied."""
        defaults = {} if job_kind.uses_mpi else {"nodes": 1, "ranks": 1}
        overrides = {key: value for key, value in self.get_resource_table(job_kind) if value is not None}
        return self.model_copy(update=defaults | overrides)

    def get_allocation(self, job_kind: JobKind) -> Allocation:
        """Return the ranks and threads for a job of `job_kind`."""
        config = self.for_job_kind(job_kind)
        return Allocation(config.ranks, config.threads)

    def get_timeout_seconds(self, job_kind: JobKind) -> int | None:
        """Return the timeout for a job of `job_kind`, or None if it has none."""
        timeout = self.for_job_kind(job_kind).timeout
        return parse_seconds(timeout) if timeout else None

    @model_validator(mode="before")
    @classmethod
    def _reject_unknown_keys(cls, data: Any) -> Any:
        """Raise the error of extra="forbid" for a key that is neither a field nor a resource table."""
        known_keys = {*cls.model_fields, *(job_kind.resources for job_kind in list_job_kinds())}
        for key in data if isinstance(data, dict) else ():
            if key not in known_keys:
                raise ValidationError.from_exception_data(
                    cls.__name__, [{"type": "extra_forbidden", "loc": (key,), "input": data[key]}]
                )
        return data

    @field_validator("kind")
    @classmethod
    def _validate_kind(cls, kind: str) -> str:
        if kind.lower() in ("local", *BATCH_KINDS):
            return kind.lower()
        if not re.fullmatch(r"(\w+://)?[^\s/]+:\d+", kind):
            raise ValueError(
                'use "local", "slurm", "pbs", "sge", "lsf" or a Dask scheduler\'s address, as '
                f'"tcp://host:8786", not {kind!r}'
            )
        return kind

    @model_validator(mode="after")
    def _check_ranks_per_node(self) -> Self:
        for job_kind in list_job_kinds():
            config = self.for_job_kind(job_kind)
            if self.kind in BATCH_KINDS and config.ranks % config.nodes:
                raise ValueError(
                    f"{job_kind.resources} jobs cannot spread ranks = {config.ranks} evenly over nodes = "
                    f"{config.nodes}: ranks counts those on all nodes, so change either in [cluster] or "
                    f"[cluster.{job_kind.resources}]"
                )
        return self


class BudgetConfig(Section):
    """The [budget] section. Each limit counts over all driver sessions."""

    calculations: PositiveInt | None = Field(None, description="Total calculations, references included")
    force_calls: PositiveInt | None = Field(None, description="Total force calls, references included")
    core_hours: PositiveFloat | None = Field(None, description="Hours × ranks × threads, over all attempts")
    hours: PositiveFloat | None = Field(None, description="The driver's wall time, over all its sessions")
