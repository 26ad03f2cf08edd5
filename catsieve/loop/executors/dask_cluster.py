"""The driver's own Dask scheduler, its TLS credentials, and the state of its workers.

Each task is assigned to a worker by name. Dask's own scheduling can queue a task behind one that takes hours.
"""

import datetime
import json
import logging
import resource
import threading
import uuid
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

import dask
from distributed import Client, Future, Scheduler, SchedulerPlugin, Security, SpecCluster

from catsieve.core.files import write_atomically
from catsieve.core.jobs import OutOfTime
from catsieve.core.records import read_record
from catsieve.loop.executors.interface import WorkerPool

CREDENTIALS_FILE = "driver.json"
LOOPBACK_ADDRESS = "127.0.0.1"
OPEN_FILES_PER_WORKER = 3  # two connections, and a pipe for a local worker
BASE_OPEN_FILE_COUNT = 256

# Tasks are few and only wait, so Dask's profiling and monitoring would only take CPU from the calculations.
DASK_SETTINGS = {
    "distributed.worker.profile.enabled": False,
    "distributed.admin.tick.interval": "2s",
    "distributed.admin.tick.limit": "1h",
    "distributed.admin.system-monitor.interval": "30s",
    "distributed.scheduler.active-memory-manager.start": False,
    "distributed.scheduler.work-stealing": False,
    "distributed.scheduler.worker-ttl": None,  # TCP detects a lost host
    "distributed.scheduler.http.routes": [],
    "distributed.worker.http.routes": [],
}

Task = Callable[[], None]


@dataclass(frozen=True)
class ConnectionCredentials:
    """The scheduler's address, and the one TLS certificate that it and its workers present and accept.

    Without TLS, anyone who can reach a Dask port could run code as the user.
    """

    address: str
    certificate: str  # PEM
    private_key: str = field(repr=False)  # PEM

    @classmethod
    def generate(cls) -> Self:
        """Return a new self-signed certificate and key, with an empty address.

        The certificate is valid from a day ago. Dask's temporary ones are valid from now, so a node whose
        clock is behind rejects them.
        """
        from cryptography import x509
        from cryptography.hazmat.primitives import hashes
        from cryptography.hazmat.primitives.asymmetric import ec
        from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat

        key = ec.generate_private_key(ec.SECP256R1())
        name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "catsieve")])
        now = datetime.datetime.now(datetime.UTC)
        builder = x509.CertificateBuilder(
            issuer_name=name,
            subject_name=name,
            public_key=key.public_key(),
            serial_number=x509.random_serial_number(),
            not_valid_before=now - datetime.timedelta(days=1),
            not_valid_after=now + datetime.timedelta(days=3650),
        )
        certificate = builder.sign(key, hashes.SHA256()).public_bytes(Encoding.PEM)
        private_key = key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption())
        return cls("", certificate.decode(), private_key.decode())

    @classmethod
    def from_record(cls, record: Mapping[str, str]) -> Self:
        """Return the credentials in `record`, the decoded output of `to_json_line`."""
        return cls(record["address"], record["certificate"], record["key"])

    @classmethod
    def read(cls, path: Path) -> Self | None:
        """Return the credentials in `path`, or None if the file is missing or truncated."""
        record = read_record(path)
        return cls.from_record(record) if record else None

    def to_json_line(self) -> bytes:
        """Return the stored form: one line of JSON."""
        record = {"address": self.address, "certificate": self.certificate, "key": self.private_key}
        return json.dumps(record).encode() + b"\n"

    def write(self, path: Path) -> None:
        """Write the credentials to `path`, in a file that only the user can read from its creation on."""
        with write_atomically(path) as temporary_path:
            temporary_path.touch(0o600, exist_ok=False)
            temporary_path.write_bytes(self.to_json_line())

    def make_security(self) -> Security:
        """Return Dask's TLS settings for the scheduler, the workers and the client."""
        options = {}
        for component in ("scheduler", "worker", "client"):
            options[f"tls_{component}_cert"] = self.certificate
            options[f"tls_{component}_key"] = self.private_key
        return Security(require_encryption=True, tls_ca_file=self.certificate, **options)


class WorkerRegistry(SchedulerPlugin):
    """Tracks the scheduler's workers, and sets `wake_event` when one connects or disconnects.

    Attributes:
        addresses: The connected workers, by name. Replaced on each change, because another thread reads it.
        seen_names: The workers that have ever connected.
    """

    def __init__(self, wake_event: threading.Event) -> None:
        self.addresses: dict[str, str] = {}
        self.seen_names: set[str] = set()
        self._wake_event = wake_event

    def add_worker(self, scheduler: Scheduler, worker: str) -> None:
        name = str(scheduler.workers[worker].name)
        self.seen_names.add(name)
        self.addresses = self.addresses | {name: worker}
        self._wake_event.set()

    def remove_worker(self, scheduler: Scheduler, worker: str, **details: Any) -> None:
        self.addresses = {name: address for name, address in self.addresses.items() if address != worker}
        self._wake_event.set()


class DaskCluster:
    """A Dask scheduler and client in this process, which run at most one task on each worker.

    Args:
        host: The IP address to listen on.
        wake_event: Set when a task ends, or when a worker connects or disconnects.
        pools: The worker pools, whose size determines the limit on open files.
    """

    def __init__(self, host: str, wake_event: threading.Event, pools: list[WorkerPool]) -> None:
        worker_count = sum(pool.slot_count for pool in pools)
        _raise_open_file_limit(OPEN_FILES_PER_WORKER * worker_count + BASE_OPEN_FILE_COUNT)
        self.workers = WorkerRegistry(wake_event)
        self._wake_event = wake_event
        self._futures: dict[str, Future] = {}  # by worker name
        self._retired_names: set[str] = set()
        credentials = ConnectionCredentials.generate()
        scheduler_options = {
            "host": host,
            "port": 0,
            "protocol": "tls",
            "security": credentials.make_security(),
            "dashboard": False,
            "dashboard_address": f"{LOOPBACK_ADDRESS}:0",
            "plugins": [self.workers],
        }
        with dask.config.set(DASK_SETTINGS):
            self._cluster = SpecCluster(
                scheduler={"cls": Scheduler, "options": scheduler_options},
                security=credentials.make_security(),
                silence_logs=logging.CRITICAL,
            )
            self._scheduler = self._cluster.scheduler
            self._scheduler.loop.add_callback(self._scheduler.http_server.stop)  # it has no authentication
            self.client = Client(self._cluster, set_as_default=False)
        self.credentials = replace(credentials, address=self._cluster.scheduler_address)

    def poll_idle_workers(self) -> list[str]:
        """Return the names of the workers that can take a task.

        This also retires the workers that are out of walltime, and cancels the tasks of disconnected
        workers, which would otherwise stay pending forever.
        """
        for name, future in list(self._futures.items()):
            if future.done():
                del self._futures[name]
                if future.status == "error" and isinstance(future.exception(), OutOfTime):
                    self.retire_worker(name)
            elif name not in self.workers.addresses:
                self._futures.pop(name).cancel()
        return [
            name
            for name in self.workers.addresses
            if name not in self._futures and name not in self._retired_names
        ]

    def submit_task(self, worker_name: str, task: Task) -> Future:
        """Run `task` on the idle worker `worker_name`."""
        self._futures[worker_name] = submit_dask_task(self.client, task, self._wake_event, worker_name)
        return self._futures[worker_name]

    def retire_worker(self, worker_name: str) -> None:
        """Close the worker `worker_name` if it is connected, and give it no more tasks."""
        self._retired_names.add(worker_name)
        if address := self.workers.addresses.get(worker_name):
            self._scheduler.loop.add_callback(self._scheduler.close_worker, address)

    def close(self) -> None:
        """Close the client and the scheduler."""
        self._futures.clear()
        self.client.close()
        self._cluster.close()


def submit_dask_task(
    client: Client, task: Task, wake_event: threading.Event, worker_name: str | None = None
) -> Future:
    """Submit `task` through `client`, to `worker_name` if given, and set `wake_event` when it ends."""
    key = f"supervise-{uuid.uuid4().hex}"  # unique, or Dask would return a cached result
    future = client.submit(task, key=key, workers=worker_name)
    future.add_done_callback(lambda _: wake_event.set())
    return future


def _raise_open_file_limit(file_count: int) -> None:
    """Raise the soft limit to `file_count`. The usual 1,024 would allow only about 500 workers."""
    soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft_limit, min(file_count, hard_limit)), hard_limit))
