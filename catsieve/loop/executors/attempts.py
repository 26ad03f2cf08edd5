"""Claiming an attempt at a job, and checking whether its runner is alive.

A runner claims a job by creating the next attempt directory, with a rename that succeeds for only one
process, also on NFS and Lustre. Claims are never removed, so taking over from a dead runner has no race.
Throughout this package, `attempt` is the path of an attempt directory.
"""

import os
import shutil
import time
import uuid
from contextlib import suppress
from pathlib import Path

from catsieve.core.liveness import (
    HEARTBEAT_INTERVAL_SECONDS,
    create_owner_record,
    is_owner_alive,
    is_owner_local,
)
from catsieve.core.records import read_record, write_record
from catsieve.loop.executors import environment
from catsieve.loop.executors.batch_queue import get_batch_queue
from catsieve.loop.executors.job_directory import JobDirectory
from catsieve.loop.executors.process_cleanup import terminate_attempt_processes

OWNER_FILE = "owner.json"  # its modification time is the heartbeat
GONE_MARKER = "gone"  # exists once all of an attempt's processes are known to have exited

# Heartbeat ages of a runner on another host.
QUEUE_CHECK_AFTER_SECONDS = 3 * HEARTBEAT_INTERVAL_SECONDS  # from here on, the batch system is queried
HEARTBEAT_TIMEOUT_SECONDS = 900.0  # from here on, it counts as dead unless the batch system lists its job


def claim_attempt(job_directory: JobDirectory, threads: int, ranks: int = 1) -> int | None:
    """Claim the next attempt in `job_directory` for this process.

    Args:
        job_directory: The job to claim.
        threads, ranks: The attempt's resources, recorded for its cost.

    Returns:
        The attempt's number, or None if the job is running or has finished.

    Raises:
        TimeoutError: Processes of the previous attempt cannot be terminated.
    """
    earlier_attempts = job_directory.list_attempts()
    # Check liveness first, because a runner writes its result before it exits.
    if (earlier_attempts and is_attempt_alive(earlier_attempts[-1])) or job_directory.read_result():
        return None
    if earlier_attempts:
        clean_up_attempt(earlier_attempts[-1])

    attempt_id = uuid.uuid4().hex
    attempt_number = len(earlier_attempts) + 1
    attempt = job_directory.get_attempt_path(attempt_number)
    owner = create_owner_record() | {
        "mark": attempt_id,
        "job": os.environ.get(environment.BATCH_JOB_VARIABLE),
        "slurm": os.environ.get("SLURM_JOB_ID"),
        "cluster": os.environ.get("SLURM_CLUSTER_NAME"),
        "claimed": time.time(),
        "threads": threads,
        "ranks": ranks,
    }
    temporary_directory = job_directory.path / f".claim-{attempt_id}"
    temporary_directory.mkdir()
    try:
        write_record(temporary_directory / OWNER_FILE, owner)
        temporary_directory.rename(attempt)
    except OSError:
        shutil.rmtree(temporary_directory, ignore_errors=True)
        if not attempt.exists():
            raise
        return None
    return attempt_number


def is_job_running(job_directory: JobDirectory) -> bool:
    """Return whether the latest attempt in `job_directory` is alive."""
    attempts = job_directory.list_attempts()
    return bool(attempts) and is_attempt_alive(attempts[-1])


def is_attempt_alive(attempt: Path) -> bool:
    """Return whether the runner of `attempt` is alive, by its pid, its heartbeat or its batch job."""
    owner_path = attempt / OWNER_FILE
    owner = None if (attempt / GONE_MARKER).exists() else read_record(owner_path)
    if owner is None:
        return False
    is_in_remote_batch_job = owner.get("job") and not is_owner_local(owner)
    if is_in_remote_batch_job and not is_owner_alive(owner, owner_path, QUEUE_CHECK_AFTER_SECONDS):
        system_name, job_id = owner["job"].split(":")
        state = get_batch_queue(system_name, owner.get("cluster")).get_state(job_id)
        if state == "gone":
            write_marker(attempt, GONE_MARKER)  # the next runner's node may be unable to query the queue
            return False
        if state != "unknown":  # a suspended batch job has no heartbeat, and will continue
            return True
    return is_owner_alive(owner, owner_path, HEARTBEAT_TIMEOUT_SECONDS)


def clean_up_attempt(attempt: Path) -> None:
    """Terminate the processes of `attempt` if it ran on this host. Raises TimeoutError if any remains."""
    owner = read_record(attempt / OWNER_FILE)
    if owner and is_owner_local(owner) and not (attempt / GONE_MARKER).exists():
        terminate_attempt_processes(owner, attempt)
        write_marker(attempt, GONE_MARKER)


def write_marker(attempt: Path, marker: str) -> None:
    """Create the empty file `marker` in `attempt`, which usually succeeds even on a full disk."""
    with suppress(OSError):
        (attempt / marker).touch()


def get_elapsed_seconds(attempt: Path, end_time: float | None = None) -> float:
    """Return how long `attempt` ran, up to the Unix time `end_time` or else its last heartbeat."""
    owner = read_record(attempt / OWNER_FILE)
    if owner is None:
        return 0.0
    end_time = end_time or (attempt / OWNER_FILE).stat().st_mtime
    return max(end_time - owner["claimed"], 0.0)


def get_core_seconds(attempt: Path, end_time: float | None = None) -> float:
    """Return `get_elapsed_seconds(attempt, end_time)` times the attempt's threads and ranks."""
    owner = read_record(attempt / OWNER_FILE) or {}
    return get_elapsed_seconds(attempt, end_time) * owner.get("threads", 1) * owner.get("ranks", 1)
