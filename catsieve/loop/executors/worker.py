"""A Dask worker that exits with its driver: `python -m catsieve.loop.executors.worker [SCRATCH_DIRECTORY]`.

A local worker gets the argument, and reads its credentials from stdin. A worker in a batch job reads them
from its working directory.
"""

import asyncio
import json
import os
import sys
import threading
import time
from pathlib import Path
from typing import Any

import dask
from distributed import Status, Worker
from distributed.comm import get_address_host
from distributed.utils import get_ip

from catsieve.loop.executors import environment
from catsieve.loop.executors.dask_cluster import (
    CREDENTIALS_FILE,
    DASK_SETTINGS,
    LOOPBACK_ADDRESS,
    ConnectionCredentials,
)

# Both timeouts apply only in a batch job.
CONNECT_TIMEOUT_SECONDS = 30
IDLE_TIMEOUT_SECONDS = 600  # releases the allocation if the driver is suspended or hangs
IDLE_POLL_SECONDS = 5


class FastExitWorker(Worker):
    """A worker that exits without waiting for its task. The task's runner continues on its own."""

    async def close(self, *args: Any, **kwargs: Any) -> Any:
        if self.status == Status.running:
            os._exit(0)
        return await super().close(*args, **kwargs)


async def run_worker(
    credentials: ConnectionCredentials, name: str, scratch_directory: str, is_batch: bool
) -> None:
    """Run a single-threaded Dask worker.

    Args:
        credentials: The scheduler's address and certificate.
        name: The worker's unique name.
        scratch_directory: Dask's local directory.
        is_batch: Whether CONNECT_TIMEOUT_SECONDS and IDLE_TIMEOUT_SECONDS apply.
    """
    async with FastExitWorker(
        credentials.address,
        name=name,
        nthreads=1,
        security=credentials.make_security(),
        host=get_ip(get_address_host(credentials.address)),  # the interface that routes to the scheduler
        dashboard_address=f"{LOOPBACK_ADDRESS}:0",
        memory_limit=0,
        local_directory=scratch_directory,
        death_timeout=CONNECT_TIMEOUT_SECONDS if is_batch else None,
    ) as worker:
        worker.http_server.stop()  # it has no authentication, and no option disables it
        idle_seconds = 0
        executed_count = 0
        while idle_seconds < IDLE_TIMEOUT_SECONDS or not is_batch:
            await asyncio.sleep(IDLE_POLL_SECONDS)
            was_busy = worker.state.executing_count or worker.state.executed_count > executed_count
            idle_seconds = 0 if was_busy else idle_seconds + IDLE_POLL_SECONDS
            executed_count = worker.state.executed_count


def _exit_with_driver() -> None:
    # The driver holds the other end of stdin, which closes however the driver exits.
    os.read(sys.stdin.fileno(), 1)
    os._exit(0)


def _run_local_worker(scratch_directory: str) -> None:
    if line := sys.stdin.readline():
        threading.Thread(target=_exit_with_driver, daemon=True).start()
        credentials = ConnectionCredentials.from_record(json.loads(line))
        asyncio.run(run_worker(credentials, str(os.getpid()), scratch_directory, is_batch=False))


def _run_batch_worker() -> None:
    os.environ[environment.WORKER_START_VARIABLE] = str(int(time.time()))
    if time.time() > int(os.environ[environment.DEADLINE_VARIABLE]):
        sys.exit("cluster.setup and the start of Python used up cluster.walltime")
    credentials = ConnectionCredentials.read(Path(CREDENTIALS_FILE))
    if credentials is None:
        sys.exit(f"no driver is running, or this node cannot read {Path(CREDENTIALS_FILE).resolve()}")
    job_id = os.environ[environment.BATCH_JOB_VARIABLE].partition(":")[2]
    try:
        asyncio.run(run_worker(credentials, job_id, ".", is_batch=True))
    except (OSError, RuntimeError) as error:
        sys.exit(
            f"cannot reach the driver at {credentials.address} ({error}): if it is running, set "
            "cluster.interface to a network that the compute nodes share with it"
        )


if __name__ == "__main__":
    dask.config.set(DASK_SETTINGS)
    if sys.argv[1:]:
        _run_local_worker(sys.argv[1])
    else:
        _run_batch_worker()
