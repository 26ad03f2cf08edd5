"""A mock Slurm whose batch jobs are real Dask workers in one process. Their calculations take no time."""

import asyncio
import os
import subprocess
import sys
import threading
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

import dask
import numpy as np

from catsieve.core.job_kinds import ADSORBED
from catsieve.core.jobs import Job, Result
from catsieve.loop.executors.dask_cluster import CREDENTIALS_FILE, DASK_SETTINGS, ConnectionCredentials
from catsieve.loop.executors.job_directory import JobDirectory
from catsieve.loop.executors.worker import run_worker

COMMAND_SCRIPTS = {
    "sbatch": 'echo "$$ RUNNING None" >> {queue_path}; echo "Submitted batch job $$"',
    "squeue": "cat {queue_path}",
    "scancel": "",
}
QUEUE_FILE = "queue"
PAUSE_FILE = "pause"  # while it exists in the workers directory, no job finishes
WORKERS_SCRIPT = f"""
import sys
sys.path.append({str(Path(__file__).parents[1])!r})
from timing.mock_slurm import main
main()
"""

_finish_events: deque[threading.Event] = deque()


def make_synthetic_result(job: Job) -> Result:
    """Return a result whose energy depends on the neighbors of the last atom."""
    atoms = job.atoms.copy()
    energy = 0.0
    if job.kind == ADSORBED:
        distances = np.linalg.norm(atoms.positions[:-1] - atoms.positions[-1], axis=1)
        energy = -np.sum((1 + 0.5 * np.sin(atoms.numbers[:-1])) * np.exp(2 - distances)) / 10
    return Result("done", float(energy), atoms)


def run_mock_job(path: str, *resources: object) -> None:
    """Replace `supervise_job`. The oldest job finishes once all workers are busy, so results come singly."""
    job_directory = JobDirectory(Path(path))
    result = make_synthetic_result(job_directory.read_job()[0])
    finish_event = threading.Event()
    _finish_events.append(finish_event)
    if len(_finish_events) >= _get_worker_count() and not Path(PAUSE_FILE).exists():
        _finish_events.popleft().set()
    finish_event.wait()
    job_directory.write_result(result)


async def run_workers() -> None:
    """Start a worker for each batch job that appears in QUEUE_FILE."""
    tasks = []
    with Path(QUEUE_FILE).open() as queue_file:
        while len(tasks) < _get_worker_count():
            if batch_job_id := queue_file.readline().partition(" ")[0]:
                credentials = ConnectionCredentials.read(Path(CREDENTIALS_FILE))
                tasks.append(asyncio.create_task(run_worker(credentials, batch_job_id, ".", is_batch=False)))
            await asyncio.sleep(0.02)
    await asyncio.gather(*tasks)


def main() -> None:
    """Run the worker process, in the workers directory."""
    dask.config.set(DASK_SETTINGS)
    asyncio.run(run_workers())


@contextmanager
def run_mock_slurm(workers_directory: Path, worker_count: int) -> Iterator[None]:
    """Create the campaign's `workers_directory`, put the mock commands on PATH, and start the workers."""
    workers_directory.mkdir()
    queue_path = workers_directory / QUEUE_FILE
    queue_path.touch()
    for name, script in COMMAND_SCRIPTS.items():
        script_path = workers_directory / name
        script_path.write_text(f"#!/bin/sh\n{script.format(queue_path=queue_path)}\n")
        script_path.chmod(0o755)
    command = [sys.executable, "-c", WORKERS_SCRIPT, str(worker_count)]
    with (
        (workers_directory / "mock_slurm.log").open("w") as log_file,
        subprocess.Popen(command, cwd=workers_directory, stderr=log_file) as process,
        patch.dict(os.environ, PATH=f"{workers_directory}{os.pathsep}{os.environ['PATH']}"),
        patch("catsieve.loop.executors.dask_executor.supervise_job", run_mock_job),
    ):
        try:
            yield
        finally:
            process.kill()


def _get_worker_count() -> int:
    """Return the command-line argument of the worker process."""
    return int(sys.argv[1])
