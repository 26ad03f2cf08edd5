"""Starting and terminating a DFT code's process, and interpreting its exit."""

import errno
import os
import re
import signal
import subprocess
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from catsieve.core.files import check_disk_space

# A crash raises other signals: SIGSEGV, SIGABRT, SIGBUS or SIGFPE.
EXTERNAL_SIGNALS = [signal.SIGKILL, signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGXCPU]
EXTERNAL_SIGNALS += [signal.SIGUSR1, signal.SIGUSR2]
# How launchers and Fortran runtimes log those signals, when their exit code does not show them.
KILLED_PATTERN = re.compile(
    r"signal:? (9|15)\b|process killed \(SIG|\*\*\* .* CANCELLED|: Killed|: Terminated", re.I
)
# When one rank crashes, the launcher kills the others.
CRASH_PATTERN = re.compile(r"SIGSEGV|Segmentation fault|^\w+Error: ", re.M)
DISK_FULL_PATTERN = re.compile("No space left on device|Disk quota exceeded")
LOG_TAIL_CHARACTERS = 3000
TERMINATION_TIMEOUT_SECONDS = 20.0  # for a launcher to terminate its ranks
MAX_POLL_INTERVAL_SECONDS = 10.0


@contextmanager
def start_process(command: str, directory: Path) -> Iterator[subprocess.Popen[bytes]]:
    """Run `command` with bash in `directory`, and terminate it when the context exits.

    It stays in this process's session, so that whatever kills the job runner kills the code too.
    """
    with subprocess.Popen(["bash", "-c", command], cwd=directory, stdin=subprocess.DEVNULL) as process:
        try:
            yield process
        finally:
            terminate_process_tree(process)


def iter_poll_intervals() -> Iterator[float]:
    """Yield intervals in seconds without end. They grow, as a long run has long steps and a large output."""
    start_time = time.monotonic()
    while True:
        yield min(0.05 + (time.monotonic() - start_time) / 100, MAX_POLL_INTERVAL_SECONDS)


def poll_until_exit(process: subprocess.Popen[bytes]) -> Iterator[None]:
    """Yield after each poll interval, until `process` exits."""
    for interval in iter_poll_intervals():
        with suppress(subprocess.TimeoutExpired):
            process.wait(interval)
            return
        yield


def terminate_process_tree(process: subprocess.Popen[bytes]) -> None:
    """End `process` and its descendants. SIGTERM comes first: after SIGKILL, srun's ranks keep running."""
    if process.poll() is not None:
        return
    descendants = psutil.Process(process.pid).children(recursive=True)
    process.terminate()
    for send_signal in (psutil.Process.terminate, psutil.Process.kill):
        for descendant in descendants:
            with suppress(psutil.NoSuchProcess):
                send_signal(descendant)
        deadline = time.monotonic() + TERMINATION_TIMEOUT_SECONDS
        while any(map(_is_running, descendants)) and time.monotonic() < deadline:
            time.sleep(0.05)
        descendants = list(filter(_is_running, descendants))
    process.wait()


def was_killed_externally(exit_code: int, log_text: str) -> bool:
    """Return whether `exit_code` or `log_text` shows an external signal, and not a crash."""
    is_signal_code = any(exit_code in (-number, 128 + number) for number in EXTERNAL_SIGNALS)
    is_kill_logged = bool(exit_code and KILLED_PATTERN.search(log_text[-LOG_TAIL_CHARACTERS:]))
    return (is_signal_code or is_kill_logged) and not CRASH_PATTERN.search(log_text)


def check_disk_not_full(directory: Path, log_text: str) -> None:
    """Raise OSError if `log_text` reports a full disk, or, as Fortran may not, if `directory` is full."""
    if DISK_FULL_PATTERN.search(log_text):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), str(directory))
    check_disk_space(directory)


def describe_exit(exit_code: int, log_text: str) -> str:
    """Return a description of `exit_code`, with the last three lines of `log_text` that contain words."""
    lines = [" ".join(line.strip("| ").split()) for line in log_text[-LOG_TAIL_CHARACTERS:].splitlines()]
    text_lines = [line for line in lines if re.search("[a-z]{3}|[A-Z]{3} [A-Z]", line)]
    excerpt = " / ".join(text_lines[-3:])[-300:]
    return f"it exited with status {exit_code}" + (f": {excerpt}" if excerpt else "")


def _is_running(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
