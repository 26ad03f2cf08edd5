"""One attempt at a job: `python -m catsieve.loop.runner JOB_DIRECTORY THREADS [RANKS [TIMEOUT]]`.

The job scripts that `campaign suggest` writes name this module, so its import path must not change.
"""

import math
import os
import shutil
import signal
import subprocess
import sys
import time
import traceback
from dataclasses import replace
from pathlib import Path

from catsieve.core.files import check_disk_space, is_disk_full_error, retry_while_disk_full
from catsieve.core.jobs import Allocation, Job, OutOfTime, Result
from catsieve.core.records import CHECKPOINT_FILE, read_record, write_record
from catsieve.loop.executors import environment
from catsieve.loop.executors.attempts import OWNER_FILE, claim_attempt, get_core_seconds, write_marker
from catsieve.loop.executors.job_directory import JobDirectory, is_result_superseded
from catsieve.loop.executors.restart_files import move_restart_files
from catsieve.loop.executors.retry_policy import (
    FULL_DISK_MARKER,
    OUT_OF_TIME_MARKER,
    PAUSED_MARKER,
    find_restart_checkpoint,
    get_abort_reason,
    get_seconds_since_timeout,
)
from catsieve.loop.executors.watchdog import start_watchdog
from catsieve.simulators.config import SimulatorConfig
from catsieve.simulators.factory import make_simulator
from catsieve.simulators.file_fingerprints import track_output_files
from catsieve.simulators.interface import RESTART_DIRECTORY, JobInterruptedError

KILLED_EXIT_CODES = {code for number in (signal.SIGKILL, signal.SIGTERM) for code in (-number, 128 + number)}
# Canceling a batch job can make the DFT code fail before the signal reaches the runner.
CANCELLATION_DELAY_SECONDS = 3.0


def run_attempt(job_directory: JobDirectory, threads: int, ranks: int = 1, timeout: float = math.inf) -> int:
    """Claim the job, run it in this process and write its result. Do nothing if it is running or finished.

    Args:
        job_directory: The directory that holds job.json.
        threads: The number of threads for each rank.
        ranks: The number of MPI ranks.
        timeout: The seconds that the job may run, summed over the attempts since its last timeout.

    Returns:
        The exit status: EX_TEMPFAIL if the job needs another allocation, EX_IOERR if the disk is full,
        and otherwise 0.
    """
    job, config = job_directory.read_job()
    attempt_number = claim_attempt(job_directory, threads, ranks)
    if attempt_number is None:
        return 0
    attempt = job_directory.get_attempt_path(attempt_number)
    earlier_attempts = [job_directory.get_attempt_path(number) for number in range(1, attempt_number)]
    os.chdir(attempt)  # calculators write to the working directory
    allocation = Allocation(ranks, threads, environment.get_integer_variable(environment.DEADLINE_VARIABLE))
    abort_reason = get_abort_reason(earlier_attempts)
    remaining_seconds = math.inf if abort_reason else timeout - get_seconds_since_timeout(earlier_attempts)
    start_watchdog(job_directory, attempt_number, remaining_seconds, allocation.deadline)
    os.environ[environment.ATTEMPT_VARIABLE] = (read_record(attempt / OWNER_FILE) or {})["mark"]

    try:
        move_restart_files(job_directory.path, attempt)
        if abort_reason:
            result = Result("failed", reason=abort_reason, attempts=len(earlier_attempts))
        else:
            result = replace(_run_job(job, config, attempt, allocation), attempts=attempt_number)
        if result.state == "paused":
            move_restart_files(attempt, job_directory.path)
            write_marker(attempt, PAUSED_MARKER)
        for path in (*earlier_attempts, attempt):
            shutil.rmtree(path / RESTART_DIRECTORY, ignore_errors=True)
        if result.state == "failed":
            check_disk_space(attempt)  # on a full disk, a code can fail with any error
            if environment.BATCH_JOB_VARIABLE in os.environ:
                time.sleep(CANCELLATION_DELAY_SECONDS)
            result = replace(result, reason=f"{result.reason} (see {job_directory.path})")
        core_seconds = sum(map(get_core_seconds, earlier_attempts)) + get_core_seconds(attempt, time.time())
        result = replace(result, core_seconds=core_seconds)
        retry_while_disk_full(lambda: job_directory.write_result_with_backup(result))
    except OutOfTime:
        write_marker(attempt, OUT_OF_TIME_MARKER)
        return os.EX_TEMPFAIL
    except OSError as error:
        if not is_disk_full_error(error):
            raise
        write_marker(attempt, FULL_DISK_MARKER)
        return os.EX_IOERR
    return 0


def _run_job(job: Job, config: SimulatorConfig, attempt: Path, allocation: Allocation) -> Result:
    """Run `job` with its kind's runner or the simulator. An error that the job causes is a failed result."""
    try:
        if checkpoint := find_restart_checkpoint(JobDirectory(attempt.parent), job):
            write_record(attempt / CHECKPOINT_FILE, checkpoint)
        track_output_files(config)
        run = job.kind.load_runner() if job.kind.runner else make_simulator(config).run
        result = run(job, attempt, allocation)
        if is_result_superseded(result, job):  # The executor would continue it without end.
            raise ValueError(
                f"the simulator paused with {result.force_calls=}, before reaching {job.max_force_calls=}"
            )
        return result
    except Exception as error:
        if _is_infrastructure_error(error):
            raise
        traceback.print_exc()
        return Result("failed", reason=f"{type(error).__name__}: {error}")


def _is_infrastructure_error(error: BaseException) -> bool:
    """Return whether `error` comes from a deadline, a signal or a full disk, none of which fails a job."""
    if isinstance(error, OutOfTime | JobInterruptedError) or is_disk_full_error(error):
        return True
    cause = error.__cause__ or error  # ASE wraps the errors of its subprocesses
    return isinstance(cause, subprocess.CalledProcessError) and cause.returncode in KILLED_EXIT_CODES


if __name__ == "__main__":
    sys.exit(run_attempt(JobDirectory(Path(sys.argv[1]).resolve()), *map(int, sys.argv[2:])))
