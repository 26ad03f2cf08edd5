"""Querying a batch system for the state of the user's jobs."""

import math
import os
import pwd
import re
import subprocess
import time
from contextlib import suppress
from functools import cache
from typing import Any, Literal, NamedTuple

LISTING_MAX_AGE_SECONDS = 15.0  # limits the load on the batch system
COMMAND_TIMEOUT_SECONDS = 120.0
ABSENCE_TIMEOUT_SECONDS = 60.0
FILTER_VARIABLES = re.compile("SQUEUE_|SCANCEL_|SINFO_")  # SQUEUE_PARTITION, say, hides other partitions
SLURM_UNSATISFIABLE_REASONS = (
    r"Partition(TimeLimit|NodeLimit|Config)|BadConstraints|Invalid(Account|QOS)|\w+Max\w+PerJob\w*"
)
SQUEUE_COMMAND = ("squeue", "--noheader", "--all", "--format=%A %T %r for %l in %P")
MATCH_NOTHING = r"(?!)"

BatchJobState = Literal["pending", "running", "stuck", "gone", "unknown"]


class BatchSystem(NamedTuple):
    """The commands and the listing format of one batch system."""

    submit_program: str
    job_variable: str  # the environment variable that holds the job id
    list_command: tuple[str, ...]  # the user name is appended
    row_pattern: str  # has the groups `job` and `state`; the next three patterns match `state`
    running_pattern: str
    stuck_pattern: str = MATCH_NOTHING  # accepted, but can never start
    ended_pattern: str = MATCH_NOTHING  # still listed after its end
    lookup_command: tuple[str, ...] = ()  # lists the job whose id is appended, also after its end


BATCH_SYSTEMS = {
    "slurm": BatchSystem(
        submit_program="sbatch",
        job_variable="SLURM_JOB_ID",
        list_command=(*SQUEUE_COMMAND, "--user"),
        row_pattern=r"(?P<job>\d+) (?P<state>.+)",
        running_pattern="RUNNING",
        stuck_pattern=f"PENDING ({SLURM_UNSATISFIABLE_REASONS})",
        ended_pattern="BOOT_FAIL|CANCELLED|COMPLETED|DEADLINE|FAILED|NODE_FAIL|OUT_OF_MEMORY|PREEMPTED|TIMEOUT",
        lookup_command=(*SQUEUE_COMMAND, "--states=all", "--jobs"),
    ),
    "pbs": BatchSystem(
        submit_program="qsub",
        job_variable="PBS_JOBID",
        list_command=("qstat", "-u"),
        row_pattern=r"(?P<job>\d+).* (?P<state>[A-Z]) +\S+",
        running_pattern="R",
        ended_pattern="[CF]",
    ),
    "sge": BatchSystem(
        submit_program="qsub",
        job_variable="JOB_ID",
        list_command=("qstat", "-u"),
        row_pattern=r"(?P<job>\d+)( +\S+){3} +(?P<state>\w+).*",
        running_pattern="r",
        stuck_pattern="E",
    ),
    "lsf": BatchSystem(
        submit_program="bsub",
        job_variable="LSB_JOBID",
        list_command=("bjobs", "-w", "-u"),
        row_pattern=r"(?P<job>\d+) +\S+ +(?P<state>\w+).*",
        running_pattern="RUN",
    ),
}


class BatchQueue:
    """The states of the user's batch jobs, from a cached listing.

    Args:
        system_name: A key of BATCH_SYSTEMS.
        cluster: The Slurm cluster that holds the jobs, or None if it is unknown.
    """

    def __init__(self, system_name: str, cluster: str | None = None) -> None:
        self._system = BATCH_SYSTEMS[system_name]
        self._cluster = cluster
        self._raw_states: dict[str, str | None] | None = None  # by job id; None after a failed listing
        self._listing_time = -math.inf
        self._absent_since: dict[str, float] = {}
        self._max_walltime_seconds: dict[str, float] = {}  # by comma-separated list of partitions
        self._gone_job_ids: set[str] = set()

    def get_state(self, job_id: str, max_age_seconds: float | None = None) -> BatchJobState:
        """Return the state of `job_id` from a listing that is at most `max_age_seconds` old.

        A listing can be incomplete and still exit with status 0. So a job is "gone" only if the system
        reports its end, or if it is absent from every listing for ABSENCE_TIMEOUT_SECONDS.
        """
        if job_id in self._gone_job_ids:
            return "gone"
        if max_age_seconds is None:
            max_age_seconds = LISTING_MAX_AGE_SECONDS
        state = self._read_state(job_id, max_age_seconds)
        if state == "gone":
            self._gone_job_ids.add(job_id)
        return state

    def describe_state(self, job_id: str) -> str:
        """Return the state of `job_id` as the last listing printed it, or "" if it was not listed."""
        return (self._raw_states or {}).get(job_id) or ""

    def _read_state(self, job_id: str, max_age_seconds: float) -> BatchJobState:
        if time.monotonic() - self._listing_time > max_age_seconds:
            self._raw_states = self._list_jobs([*self._system.list_command, get_user_name()])
            self._listing_time = time.monotonic()
        if self._raw_states is None:
            return "unknown"
        if job_id not in self._raw_states and self._system.lookup_command:
            lookup_states = self._list_jobs([*self._system.lookup_command, job_id])
            if lookup_states is None:
                self._raw_states = None
                return "unknown"
            self._raw_states[job_id] = lookup_states.get(job_id)
        raw_state = self._raw_states.get(job_id)
        if raw_state is None:
            absent_since = self._absent_since.setdefault(job_id, time.monotonic())
            return "gone" if self._listing_time - absent_since > ABSENCE_TIMEOUT_SECONDS else "unknown"
        self._absent_since.pop(job_id, None)
        if re.match(self._system.ended_pattern, raw_state):
            return "gone"
        if re.match(self._system.stuck_pattern, raw_state) and not self._may_fit_another_partition(raw_state):
            return "stuck"
        return "running" if re.match(self._system.running_pattern, raw_state) else "pending"

    def _may_fit_another_partition(self, raw_state: str) -> bool:
        """For a Slurm job with several partitions, squeue's reason may hold for only one of them."""
        match = re.search(r" for (?P<walltime>\S+) in (?P<partitions>\S+,\S+)$", raw_state)
        if not match:
            return False
        partitions = match["partitions"]
        if partitions not in self._max_walltime_seconds:
            command = ["sinfo", "--noheader", "--format=limit %l", f"--partition={partitions}"]
            limits = []
            with suppress(OSError, subprocess.SubprocessError):
                limits = re.findall(r"limit (\S+)", run_queue_command(command, self._cluster))
            self._max_walltime_seconds[partitions] = max(map(parse_slurm_time, limits), default=math.inf)
        return parse_slurm_time(match["walltime"]) <= self._max_walltime_seconds[partitions]

    def _list_jobs(self, command: list[str]) -> dict[str, str | None] | None:
        """Return the raw states that `command` prints, by job id, or None if it fails."""
        try:
            listing = run_queue_command(command, self._cluster)
        except subprocess.CalledProcessError as error:
            if "Invalid job id" in error.stderr:  # Slurm has purged the job that the command names
                return {command[-1]: "COMPLETED"}
            return {} if "No unfinished job found" in error.stderr else None  # LSF's empty listing
        except OSError, subprocess.TimeoutExpired:
            return None
        rows = (re.fullmatch(self._system.row_pattern, line.strip()) for line in listing.splitlines())
        return {row["job"]: row["state"] for row in rows if row}


@cache
def get_batch_queue(system_name: str, cluster: str | None) -> BatchQueue:
    """Return this process's BatchQueue for `system_name` and `cluster`, so that queries share a listing."""
    return BatchQueue(system_name, cluster)


def run_batch_command(command: list[str], **options: Any) -> str:
    """Run a batch system's `command` with the given `subprocess.run` options, and return its stdout.

    Raises:
        OSError: The program cannot be started.
        subprocess.SubprocessError: It fails, or runs for longer than COMMAND_TIMEOUT_SECONDS.
    """
    options |= {"capture_output": True, "text": True, "errors": "replace"}
    return subprocess.run(command, check=True, timeout=COMMAND_TIMEOUT_SECONDS, **options).stdout


def run_queue_command(command: list[str], cluster: str | None) -> str:
    """Run a `command` that lists or cancels jobs, without the user's filter variables, and return its stdout.

    `cluster` is the Slurm cluster that holds the jobs, or None if it is unknown.
    """
    variables = {name: value for name, value in os.environ.items() if not FILTER_VARIABLES.match(name)}
    if cluster:
        variables.pop("SLURM_CLUSTERS", None)
        # --clusters needs the accounting database, which a site with one cluster may lack.
        if cluster != get_local_cluster():
            command = [command[0], f"--clusters={cluster}", *command[1:]]
    return run_batch_command(command, env=variables)


@cache
def get_local_cluster() -> str | None:
    """Return the name of the Slurm cluster that this host belongs to."""
    variables = {name: value for name, value in os.environ.items() if name != "SLURM_CLUSTERS"}
    slurm_config = run_batch_command(["scontrol", "show", "config"], env=variables)
    match = re.search(r"^ClusterName *= *(\S+)", slurm_config, re.MULTILINE)
    return match[1] if match else None


def get_user_name() -> str:
    """Return the name of this process's uid, or the uid if it has no name. $USER can name another user."""
    try:
        return pwd.getpwuid(os.getuid()).pw_name
    except KeyError:
        return str(os.getuid())


def parse_slurm_time(text: str) -> float:
    """Return the seconds in `text`, [[days-]hours:]minutes:seconds; infinity for a word like UNLIMITED."""
    if not text[:1].isdigit():
        return math.inf
    fields = reversed(re.split("[-:]", text))
    return sum(int(field) * unit for field, unit in zip(fields, (1, 60, 3600, 86400), strict=False))
