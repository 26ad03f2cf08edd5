"""Submitting and recording a campaign's batch jobs, and deciding which of their failures halt it."""

import hashlib
import logging
import os
import re
import shlex
import subprocess
import time
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from catsieve.core.job_kinds import JOB_KINDS, JobKind, list_job_kinds
from catsieve.core.records import read_record, write_record
from catsieve.loop.config import ClusterConfig
from catsieve.loop.executors.batch_directives import make_jobqueue_job
from catsieve.loop.executors.batch_queue import (
    BatchJobState,
    BatchQueue,
    get_batch_queue,
    run_batch_command,
    run_queue_command,
)
from catsieve.loop.executors.batch_scripts import WORKERS_DIRECTORY, build_worker_script

# A driver inside a Slurm job must not pass on that job's resources, which srun would apply.
INHERITED_SLURM_VARIABLES = re.compile(r"SLURM_(MEM_|CPU|NTASKS|NPROCS|STEP|TRES_|DISTRIBUTION|JOB_END_TIME)")
RESUBMIT_DELAY_SECONDS = 60.0  # after a rejection
OUTAGE_TIMEOUT_SECONDS = 1800.0  # of rejections of a previously accepted script, with no batch job left
CONNECT_TIMEOUT_SECONDS = 900.0  # from the start of an allocation until its worker connects
MAX_CONNECTION_FAILURES = 3  # counts only allocations that were submitted after the previous failure

log = logging.getLogger(__name__)


class SubmissionError(RuntimeError):
    """The batch system rejected a job."""


@dataclass
class BatchJob:
    """A submitted batch job, which runs one Dask worker."""

    kind: JobKind
    script_name: str  # a file name that includes a hash of the script
    submit_time: float  # Unix time
    is_unconnected: bool = True  # its worker has not connected, so canceling it loses no calculation
    cluster: str | None = None  # as sbatch reports it under --clusters

    def to_record(self) -> dict[str, Any]:
        """Return the stored form."""
        return {
            "role": self.kind.name,
            "script": self.script_name,
            "submitted": self.submit_time,
            "awaited": self.is_unconnected,
            "cluster": self.cluster,
        }

    @classmethod
    def from_record(cls, record: Mapping[str, Any]) -> Self:
        """Return the batch job in `record`. Earlier releases did not write "cluster"."""
        return cls(
            kind=JOB_KINDS[record["role"]],
            script_name=record["script"],
            submit_time=record["submitted"],
            is_unconnected=record["awaited"],
            cluster=record.get("cluster"),
        )


class BatchJobRegistry:
    """The campaign's batch jobs, saved to disk so that the next driver can take them over.

    Creating a registry writes the worker script of each job kind.

    Attributes:
        workers_directory: The directory with the scripts, their output and the saved registry.
        jobs: The batch jobs that are not known to have ended, by job id.
        script_names: The file name of each job kind's script.
    """

    def __init__(self, config: ClusterConfig, campaign_directory: Path) -> None:
        self.workers_directory = campaign_directory / WORKERS_DIRECTORY
        self.workers_directory.mkdir(parents=True, exist_ok=True)
        self._system_name = config.kind
        self._jobqueue_job: Any = make_jobqueue_job(config)
        self._path = self.workers_directory / f"{config.kind}-jobs.json"
        self._saved_records = read_record(self._path) or {}
        self.jobs = {job_id: BatchJob.from_record(record) for job_id, record in self._saved_records.items()}
        self.script_names: dict[JobKind, str] = {}
        for kind in list_job_kinds():
            script = os.fsencode(build_worker_script(config, kind, campaign_directory) or "")
            self.script_names[kind] = f"job-{hashlib.sha256(script).hexdigest()[:8]}.sh"
            (self.workers_directory / self.script_names[kind]).write_bytes(script)

    def submit(self, kind: JobKind) -> str:
        """Submit the worker script of `kind`, save the registry, and return the job id.

        Raises:
            SubmissionError: The submit command failed.
            RuntimeError: It succeeded, but printed no job id.
        """
        script_path = self.workers_directory / self.script_names[kind]
        command = shlex.split(self._jobqueue_job.submit_command)
        variables = {
            name: value for name, value in os.environ.items() if not INHERITED_SLURM_VARIABLES.match(name)
        }
        try:
            with script_path.open("rb") as script:  # all systems accept stdin, and LSF requires it
                output = run_batch_command(command, stdin=script, cwd=self.workers_directory, env=variables)
        except (OSError, subprocess.SubprocessError) as error:
            cause = str(getattr(error, "stderr", None) or getattr(error, "stdout", None) or error).strip()
            raise SubmissionError(f"{command[0]} refused {script_path}: {cause}") from error
        last_line = output.strip().rpartition("\n")[2]  # a site's banner may come first
        job_id_match = re.search(self._jobqueue_job.job_id_regexp, last_line)
        if not job_id_match:
            raise RuntimeError(f"{command[0]} printed no job id for {script_path}: {output.strip()}")
        job_id = job_id_match["job_id"]
        cluster_match = re.search(r"\d(?: on cluster |;)(\S+)$", last_line)
        cluster = cluster_match[1] if cluster_match else None
        self.jobs[job_id] = BatchJob(kind, script_path.name, time.time(), cluster=cluster)
        self.save()
        return job_id

    def get_queue(self, job_id: str) -> BatchQueue:
        """Return the queue that holds `job_id`."""
        return get_batch_queue(self._system_name, self.jobs[job_id].cluster)

    def mark_connected(self, job_id: str) -> None:
        """Save that `job_id` has connected. Call this before it gets a task, so that no driver cancels it."""
        self.jobs[job_id].is_unconnected = False
        if self._saved_records[job_id]["awaited"]:
            self.save()

    def cancel(self, job_ids: list[str]) -> None:
        """Cancel the unconnected `job_ids`. The others may run a calculation, and exit by themselves."""
        jobs = {job_id: self.jobs[job_id] for job_id in job_ids if self.jobs[job_id].is_unconnected}
        for cluster in {job.cluster for job in jobs.values()}:
            cluster_job_ids = [job_id for job_id, job in jobs.items() if job.cluster == cluster]
            # If the command fails, the job starts, gets no task and exits.
            with suppress(OSError, subprocess.SubprocessError):
                run_queue_command(
                    [*shlex.split(self._jobqueue_job.cancel_command), *cluster_job_ids], cluster
                )
        for job in jobs.values():
            job.is_unconnected = False

    def cancel_outdated_jobs(self) -> None:
        """Cancel an earlier driver's jobs whose script has changed. The others keep their queue position."""
        self.cancel(
            [job_id for job_id, job in self.jobs.items() if job.script_name != self.script_names[job.kind]]
        )

    def save(self) -> None:
        """Write the registry if it has changed."""
        records = {job_id: job.to_record() for job_id, job in self.jobs.items()}
        if records != self._saved_records:
            write_record(self._path, records)
            self._saved_records = records

    def read_log_tail(self, job_id: str) -> str:
        """Return a message with the last lines of the output of `job_id`."""
        directory = self.workers_directory
        log_paths = [*directory.glob(f"*-{job_id}.out"), *directory.glob(f"*.o{job_id}")]
        if not log_paths:
            return f"job {job_id} left no output: it was canceled, or its node cannot write to {directory}"
        lines = log_paths[0].read_text(errors="replace").strip().splitlines()
        return f"{log_paths[0]} ends: {' | '.join(lines[-3:])[-1000:]}"


class SubmissionFailurePolicy:
    """Tolerates transient failures of the batch jobs in `registry`, and raises on permanent ones.

    Failures are counted by script name, because one job kind may fail while the others run.
    """

    def __init__(self, registry: BatchJobRegistry) -> None:
        self._registry = registry
        self._start_time = time.time()
        self._accepted_scripts = {job.script_name for job in registry.jobs.values()}
        self._connected_scripts: set[str] = set()
        self._outage_start_times: dict[str, float] = {}
        self._last_rejection_times: dict[str, float] = {}
        self._connection_failure_counts: Counter[str] = Counter()
        self._last_connection_failure_times: dict[str, float] = {}
        self._unconnected_since: dict[str, float] = {}  # by job id: when it was first seen running or stuck

    def may_submit(self, kind: JobKind) -> bool:
        """Return False for RESUBMIT_DELAY_SECONDS after the script of `kind` was rejected."""
        rejection_time = self._last_rejection_times.get(self._registry.script_names[kind])
        return rejection_time is None or time.time() - rejection_time > RESUBMIT_DELAY_SECONDS

    def record_acceptance(self, kind: JobKind) -> None:
        """Record that the batch system accepted the script of `kind`."""
        script_name = self._registry.script_names[kind]
        self._accepted_scripts.add(script_name)
        self._outage_start_times.pop(script_name, None)
        self._last_rejection_times.pop(script_name, None)

    def record_rejection(self, kind: JobKind, error: SubmissionError) -> None:
        """Record that the script of `kind` was rejected, and raise `error` if that looks permanent.

        A limit on the user's jobs or a restart of the controller is transient. An invalid account is not.
        """
        script_name = self._registry.script_names[kind]
        now = time.time()
        if script_name not in self._last_rejection_times:
            log.warning("%s", error)
        outage_start_time = self._outage_start_times.get(script_name, now)
        if self._registry.jobs:  # these jobs may be what fills the user's limit
            outage_start_time = now
        elif script_name not in self._accepted_scripts or now - outage_start_time > OUTAGE_TIMEOUT_SECONDS:
            raise error
        self._outage_start_times[script_name] = outage_start_time
        self._last_rejection_times[script_name] = now

    def record_connection(self, job: BatchJob) -> None:
        """Record that the worker of `job` connected, which resets its script's failure count."""
        self._connection_failure_counts.pop(job.script_name, None)
        self._connected_scripts.add(job.script_name)

    def check_unconnected_job(self, job_id: str, state: BatchJobState) -> None:
        """Cancel `job_id` if its worker is overdue, and count it as a failure if it ran without connecting.

        Raises:
            RuntimeError: The job can never start, or its script has failed MAX_CONNECTION_FAILURES times.
        """
        job = self._registry.jobs[job_id]
        now = time.time()
        # A script that has connected before is stuck only temporarily, while nodes are down.
        if state == "stuck" and job.script_name not in self._connected_scripts:
            reason = self._registry.get_queue(job_id).describe_state(job_id)
            raise RuntimeError(
                f"batch job {job_id} can never start ({reason}): correct [cluster], then resume"
            )
        is_overdue = (
            state in ("running", "stuck")
            and now - self._unconnected_since.setdefault(job_id, now) > CONNECT_TIMEOUT_SECONDS
        )
        if is_overdue:
            self._registry.cancel([job_id])
        has_failed = state == "gone" or (is_overdue and state == "running")
        last_failure_time = self._last_connection_failure_times.get(job.script_name, self._start_time)
        if has_failed and job.submit_time > last_failure_time:
            self._last_connection_failure_times[job.script_name] = now
            self._connection_failure_counts[job.script_name] += 1
            log_tail = self._registry.read_log_tail(job_id)
            log.warning("batch job %s did not connect; %s", job_id, log_tail)
            if self._connection_failure_counts[job.script_name] >= MAX_CONNECTION_FAILURES:
                raise RuntimeError(f"the batch jobs' workers never connect to the driver; {log_tail}")
