"""A runner's watchdog, which sends the heartbeat, enforces the timeout and terminates leftover processes.

It is a separate process because a calculation can hold the GIL for hours, or be killed by SIGKILL.
"""

import math
import os
import select
import signal
import time
import traceback
from collections.abc import Callable
from contextlib import suppress

from catsieve.core.liveness import HEARTBEAT_INTERVAL_SECONDS
from catsieve.loop.executors import environment
from catsieve.loop.executors.attempts import OWNER_FILE, clean_up_attempt, write_marker
from catsieve.loop.executors.job_directory import JobDirectory
from catsieve.loop.executors.retry_policy import OUT_OF_TIME_MARKER, TIMED_OUT_MARKER

EXIT_TIMEOUT_SECONDS = 60.0  # for a runner to exit after it has written its result
# A batch system signals all processes of a job, and the watchdog must exit last.
IGNORED_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)


def start_watchdog(
    job_directory: JobDirectory, attempt_number: int, timeout_seconds: float, deadline: float | None
) -> None:
    """Fork a watchdog for the calling process, and return in the caller.

    Args:
        job_directory: The job that the caller runs.
        attempt_number: The attempt that the caller has claimed.
        timeout_seconds: The time after which the attempt's processes are terminated; may be infinite.
        deadline: The Unix time after which the attempt is marked as out of walltime, if any.
    """
    read_descriptor, write_descriptor = os.pipe()  # closes however the runner exits
    if os.fork():
        os.close(read_descriptor)
        os.register_at_fork(after_in_child=_make_close_once(write_descriptor))  # a calculator may fork too
        return
    try:
        os.close(write_descriptor)
        for signal_number in IGNORED_SIGNALS:
            signal.signal(signal_number, signal.SIG_IGN)
        _monitor_runner(job_directory, attempt_number, read_descriptor, timeout_seconds, deadline or math.inf)
        clean_up_attempt(job_directory.get_attempt_path(attempt_number))
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(0)


def _monitor_runner(
    job_directory: JobDirectory,
    attempt_number: int,
    runner_descriptor: int,
    timeout_seconds: float,
    deadline: float,
) -> None:
    """Send heartbeats until the runner or its job script exits, it times out, or it is superseded."""
    attempt = job_directory.get_attempt_path(attempt_number)
    kill_time = time.monotonic() + timeout_seconds
    has_result = False
    pipes = select.poll()
    pipes.register(runner_descriptor, select.POLLIN)
    script_descriptor = environment.get_integer_variable(environment.LIFELINE_VARIABLE)
    if script_descriptor is not None:
        # This pipe breaks when the batch system kills the job script, even if it misses the runner's session.
        pipes.register(script_descriptor, select.POLLERR)
    while True:
        wait_seconds = min(HEARTBEAT_INTERVAL_SECONDS, max(kill_time - time.monotonic(), 0))
        closed_pipes = pipes.poll(1000 * wait_seconds)
        with suppress(OSError):  # Keep the heartbeat running after a transient OSError.
            if job_directory.get_attempt_path(attempt_number + 1).exists():
                return  # another runner took over while this host was unreachable
            os.utime(attempt / OWNER_FILE)
            if not has_result and job_directory.read_result():
                has_result = True
                kill_time = time.monotonic() + EXIT_TIMEOUT_SECONDS
        if time.time() > deadline and not has_result:
            write_marker(attempt, OUT_OF_TIME_MARKER)  # now, since the kill at walltime may include us
        if closed_pipes:
            return
        if time.monotonic() >= kill_time:
            if not has_result:
                write_marker(attempt, TIMED_OUT_MARKER)
            return


def _make_close_once(descriptor: int) -> Callable[[], None]:
    """Return a function that closes `descriptor` only once: a grandchild may have reused the number."""
    open_descriptors = [descriptor]
    return lambda: os.close(open_descriptors.pop()) if open_descriptors else None
