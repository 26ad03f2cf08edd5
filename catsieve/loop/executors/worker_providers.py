"""The interface to a set of Dask workers, with the providers for this machine and for a running scheduler."""

import subprocess
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import Protocol

from distributed import Client, Future

from catsieve.core.errors import InputError
from catsieve.core.job_kinds import JobKind
from catsieve.loop.config import ClusterConfig
from catsieve.loop.executors.batch_scripts import WORKER_MODULE, WORKERS_DIRECTORY
from catsieve.loop.executors.dask_cluster import LOOPBACK_ADDRESS, DaskCluster, Task, submit_dask_task
from catsieve.loop.executors.interface import WorkerPool, get_worker_pools
from catsieve.loop.executors.launcher import start_detached_process

CONNECT_TIMEOUT_SECONDS = 10
WORKER_LOG_FILE = "workers.log"
SCHEDULER_LOST_MESSAGE = "lost the Dask scheduler; running calculations continue, so resume later"


class WorkerProvider(Protocol):
    """Supplies the Dask workers of a DaskExecutor."""

    wake_event: threading.Event  # set when a task ends, or when a worker connects or disconnects

    def get_worker_pools(self) -> list[WorkerPool]:
        """Return the current worker pools."""

    def submit_task(self, kind: JobKind, task: Task) -> Future | None:
        """Run `task` on an idle worker for `kind`, or return None if there is none."""

    def maintain_workers(self, waiting_kinds: list[JobKind]) -> None:
        """Start or release workers, given the kind of each job that waits for one.

        Raises:
            RuntimeError: No worker can be obtained.
        """

    def close(self) -> None:
        """Release the workers. Running calculations continue."""


class LocalWorkers:
    """The WorkerProvider for this machine. The constructor returns once all workers have connected.

    Workers are plain subprocesses: Dask's nannies outlive a killed driver and re-import the user's script.
    """

    def __init__(self, config: ClusterConfig, campaign_directory: Path) -> None:
        self.wake_event = threading.Event()
        self._pools = get_worker_pools(config)
        self._workers_directory = campaign_directory / WORKERS_DIRECTORY
        self._workers_directory.mkdir(parents=True, exist_ok=True)
        self._processes: list[subprocess.Popen[bytes]] = []
        self._cluster = DaskCluster(LOOPBACK_ADDRESS, self.wake_event, self._pools)
        try:
            for _ in range(sum(pool.slot_count for pool in self._pools)):
                self._processes.append(self._start_worker())
            # Without this wait, the first jobs would not start until the driver's next poll.
            while len(self._cluster.poll_idle_workers()) < len(self._processes):
                self.maintain_workers([])
                time.sleep(0.1)
        except BaseException:
            self.close()
            raise

    def get_worker_pools(self) -> list[WorkerPool]:
        return self._pools

    def submit_task(self, kind: JobKind, task: Task) -> Future | None:
        idle_names = self._cluster.poll_idle_workers()
        return self._cluster.submit_task(idle_names[0], task) if idle_names else None

    def maintain_workers(self, waiting_kinds: list[JobKind]) -> None:
        self._cluster.poll_idle_workers()
        for index, process in enumerate(self._processes):
            exit_status = process.poll()
            if exit_status is None:
                continue
            if exit_status > 0:  # an error and not a signal, so a replacement would fail too
                raise RuntimeError(f"a Dask worker crashed: see {self._workers_directory / WORKER_LOG_FILE}")
            _kill_process(process)
            self._processes[index] = self._start_worker()

    def close(self) -> None:
        while self._processes:
            _kill_process(self._processes.pop())
        self._cluster.close()

    def _start_worker(self) -> subprocess.Popen[bytes]:
        arguments = [str(self._workers_directory)]
        with (self._workers_directory / WORKER_LOG_FILE).open("ab") as log_file:
            process = start_detached_process(WORKER_MODULE, arguments, 1, subprocess.PIPE, log_file)
        assert process.stdin
        with suppress(BrokenPipeError):  # maintain_workers handles a worker that has exited
            process.stdin.write(self._cluster.credentials.to_json_line())
            process.stdin.flush()
        return process


class RemoteWorkers:
    """The WorkerProvider for the user's Dask scheduler at `address`. Each worker thread is one slot.

    The constructor raises InputError if no scheduler responds within CONNECT_TIMEOUT_SECONDS.
    """

    def __init__(self, address: str) -> None:
        self.wake_event = threading.Event()
        try:
            self._client = Client(address, timeout=CONNECT_TIMEOUT_SECONDS, set_as_default=False)
        except (OSError, ValueError) as error:
            raise InputError(
                f'cluster.kind: no Dask scheduler responds at {address}: start one there, or use "local"'
            ) from error

    def get_worker_pools(self) -> list[WorkerPool]:
        self.maintain_workers([])
        try:
            return [WorkerPool(sum(self._client.nthreads().values()))]
        except OSError as error:  # the client's status does not show the lost connection yet
            raise RuntimeError(SCHEDULER_LOST_MESSAGE) from error

    def submit_task(self, kind: JobKind, task: Task) -> Future:
        return submit_dask_task(self._client, task, self.wake_event)

    def maintain_workers(self, waiting_kinds: list[JobKind]) -> None:
        if self._client.status != "running":
            raise RuntimeError(SCHEDULER_LOST_MESSAGE)

    def close(self) -> None:
        self._client.close()


def _kill_process(process: subprocess.Popen[bytes]) -> None:
    process.kill()
    process.communicate()
