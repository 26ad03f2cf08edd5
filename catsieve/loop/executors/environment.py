"""The environment variables that a job script, a worker and a runner share."""

import os
from pathlib import Path

BATCH_JOB_VARIABLE = "CATSIEVE_JOB"  # the enclosing batch job, such as "slurm:123"
WORKER_START_VARIABLE = "CATSIEVE_BEGAN"  # the Unix time at which its worker started
DEADLINE_VARIABLE = "CATSIEVE_DEADLINE"  # the Unix time by which calculations must stop, before walltime
LIFELINE_VARIABLE = "CATSIEVE_LIFELINE"  # a pipe descriptor; the job script waits until all copies close
ATTEMPT_VARIABLE = "CATSIEVE_ATTEMPT"  # an attempt's id, which all its subprocesses inherit, even via srun
THREAD_COUNT_VARIABLES = [
    "OMP_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "MKL_NUM_THREADS",
    "VECLIB_MAXIMUM_THREADS",
]


def get_integer_variable(name: str) -> int | None:
    """Return the environment variable `name` as an integer, or None if it is unset or empty."""
    return int(os.environ[name]) if os.environ.get(name) else None


def get_python_path() -> list[Path]:
    """Return the PYTHONPATH entries with which another process imports the same modules as this one."""
    paths = [Path(path).resolve() for path in os.environ.get("PYTHONPATH", "").split(os.pathsep) if path]
    package_parent = Path(__file__).parents[3]
    if not package_parent.name.endswith("-packages"):
        paths.append(package_parent)  # a source checkout, which may not be installed
    return list(dict.fromkeys(paths))
