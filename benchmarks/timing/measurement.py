"""Time a command or a function call."""

import shlex
import subprocess
import sys
import time
from typing import NamedTuple

# This runs in an intermediate process, because on Linux a child's peak memory starts at its parent's.
MEASUREMENT_SCRIPT = """
import resource, subprocess, sys, time
start_time = time.perf_counter()
exit_code = subprocess.call(sys.argv[1:])
peak_kilobytes = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss
print("", exit_code, time.perf_counter() - start_time, peak_kilobytes, file=sys.stderr)
"""


class EngineRow(NamedTuple):
    """A row of the engine's timing table."""

    operation: str
    target: str
    measured: str


class ProcessMeasurement(NamedTuple):
    seconds: float
    peak_gigabytes: float
    stdout: str

    def __str__(self) -> str:
        return f"{format_duration(self.seconds)}, {self.peak_gigabytes:.1f} GB"


def format_duration(seconds: float) -> str:
    decimal_count = 2 if seconds < 1 else 1 if seconds < 20 else 0
    return f"{seconds:.{decimal_count}f} s"


def measure_python(*arguments: object, expected_exit_code: int = 0) -> ProcessMeasurement:
    """Run a new interpreter with `arguments`, so that the time includes imports and the memory is its own."""
    command = [sys.executable, "-c", MEASUREMENT_SCRIPT, sys.executable, *map(str, arguments)]
    process = subprocess.run(command, capture_output=True, text=True, check=True)
    exit_code, seconds, peak_kilobytes = process.stderr.split()[-3:]
    if int(exit_code) != expected_exit_code:
        raise RuntimeError(
            f"{arguments} exited with {exit_code}, expected {expected_exit_code}:\n{process.stderr[-2000:]}"
        )
    return ProcessMeasurement(float(seconds), int(peak_kilobytes) / 2**20, process.stdout)


def measure_command(command_line: str, expected_exit_code: int = 0) -> ProcessMeasurement:
    """Run `campaign` with the arguments in `command_line`."""
    return measure_python(
        "-m", "catsieve.cli", *shlex.split(command_line), expected_exit_code=expected_exit_code
    )


def time_call(function, repeat_count: int = 1) -> float:
    """Return the median wall time in seconds of `repeat_count` calls of `function` in this process."""
    durations = []
    for _ in range(repeat_count):
        start_time = time.perf_counter()
        function()
        durations.append(time.perf_counter() - start_time)
    return sorted(durations)[repeat_count // 2]
