"""The Dask task, which starts runners until a job directory has a result.

The task calculates nothing itself, so it is safe for Dask to lose it or to run it twice.
"""

import math
import os
import subprocess
import sys
import time
from pathlib import Path
from typing import BinaryIO

from catsieve.core.jobs import OutOfTime
from catsieve.loop.executors import environment
from catsieve.loop.executors.attempts import clean_up_attempt, is_attempt_alive, is_job_running
from catsieve.loop.executors.job_directory import JobDirectory
from catsieve.loop.executors.retry_policy import get_abort_reason

POLL_SECONDS = 0.25
RUNNER_MODULE = "catsieve.loop.runner"
RUNNER_LOG_FILE = "runner.log"


def supervise_job(
    path: str, threads: int, ranks: int = 1, timeout: int | None = None, expected_seconds: float = math.inf
) -> None:
    """Wait until a job has a result, starting a runner whenever none is alive.

    Args:
        path: The job directory.
        threads: The number of threads for each rank.
        ranks: The number of MPI ranks.
        timeout: `cluster.timeout` in seconds, if set.
        expected_seconds: The job's expected run time, which decides whether it starts in this allocation.

    Raises:
        OutOfTime: The job needs another allocation.
        FileNotFoundError: This worker cannot read the job directory.
        RuntimeError: A runner cannot start, or the disk is full.
    """
    job_directory = JobDirectory(Path(path))
    job_directory.read_job()  # fail early, with a clear message, if the directory is not mounted here
    log_path = job_directory.path / RUNNER_LOG_FILE
    arguments = [str(value) for value in (path, threads, ranks, timeout) if value is not None]
    exit_status = 0
    while job_directory.read_result() is None:
        if is_job_running(job_directory):
            time.sleep(POLL_SECONDS)
            continue
        if exit_status == os.EX_TEMPFAIL or not _has_enough_walltime(expected_seconds):
            raise OutOfTime
        previous_exit_status = exit_status
        earlier_attempts = job_directory.list_attempts()
        with log_path.open("ab") as log_file:
            runner = start_detached_process(RUNNER_MODULE, arguments, threads, subprocess.DEVNULL, log_file)
            exit_status = runner.wait()
        # The next runner counts crashes. One that cannot claim or abort the job would be restarted forever.
        if exit_status > 0 and (
            job_directory.list_attempts() == earlier_attempts or get_abort_reason(earlier_attempts)
        ):
            raise RuntimeError(f"a calculation could not start, or the disk is full: see {log_path}")
        if exit_status == previous_exit_status == os.EX_IOERR:
            raise RuntimeError("the disk is full: free some space, then resume")
        if exit_status:
            _clean_up_dead_attempt(job_directory.get_attempt_path(len(earlier_attempts) + 1))


def start_detached_process(
    module: str, arguments: list[str], threads: int, stdin: int, log_file: BinaryIO
) -> subprocess.Popen[bytes]:
    """Run `python -m module` in a new session, which Ctrl-C and signals to this process group do not reach.

    Args:
        module: The module's import path.
        arguments: Its command-line arguments.
        threads: The value of OMP_NUM_THREADS and its equivalents.
        stdin: `subprocess.PIPE` or `subprocess.DEVNULL`.
        log_file: The file for stdout and stderr.
    """
    variables = os.environ | dict.fromkeys(environment.THREAD_COUNT_VARIABLES, str(threads))
    variables["PYTHONPATH"] = os.pathsep.join(map(str, environment.get_python_path()))
    script_descriptor = environment.get_integer_variable(environment.LIFELINE_VARIABLE)
    return subprocess.Popen(
        [sys.executable, "-P", "-m", module, *arguments],
        env=variables,
        stdin=stdin,
        stdout=log_file,
        stderr=log_file,
        start_new_session=True,
        pass_fds=[] if script_descriptor is None else [script_descriptor],
    )


def _has_enough_walltime(expected_seconds: float) -> bool:
    """Return whether a job should start. Half an allocation always suffices, since a long job continues."""
    deadline = environment.get_integer_variable(environment.DEADLINE_VARIABLE)
    if deadline is None:
        return True
    start_time = environment.get_integer_variable(environment.WORKER_START_VARIABLE) or time.time()
    required_seconds = min(expected_seconds, (deadline - start_time) / 2)
    return deadline - time.time() > max(required_seconds, 0)


def _clean_up_dead_attempt(attempt: Path) -> None:
    """Terminate the processes of `attempt`, in case its watchdog was killed together with the runner."""
    try:
        if attempt.exists() and not is_attempt_alive(attempt):
            clean_up_attempt(attempt)
    except TimeoutError as error:
        if environment.BATCH_JOB_VARIABLE in os.environ:  # the end of the allocation terminates them
            raise OutOfTime from error
        raise
