"""The driver's side of a batch system, on a fake PBS whose jobs the tests start."""

import os
import resource
import signal
import socket
import ssl
import stat
import subprocess
from contextlib import closing, suppress

import psutil
import pytest
from ase.build import molecule

from catsieve.core.job_kinds import GAS, PRERELAXATION
from catsieve.core.jobs import Job, Result
from catsieve.core.records import read_record
from catsieve.loop.config import ClusterConfig
from catsieve.loop.executors import batch_jobs, batch_queue, batch_workers, dask_executor
from catsieve.loop.executors.attempts import GONE_MARKER, OWNER_FILE, claim_attempt, is_attempt_alive
from catsieve.loop.executors.batch_scripts import build_worker_script
from catsieve.loop.executors.dask_cluster import CREDENTIALS_FILE, ConnectionCredentials
from catsieve.loop.executors.factory import make_executor
from catsieve.loop.executors.job_directory import JobDirectory
from catsieve.simulators.config import SimulatorConfig
from tests.waiting import wait_until

PBS_COMMANDS = {
    "qsub": """cd "$QUEUE"; test -e rejection && { cat rejection >&2; exit 1; }
job=$(($(ls | grep -c script) + 1)); cat >$job.script; echo Q >$job.state
echo "Welcome 2027"; echo $job.server""",
    "qstat": """cd "$QUEUE"
for f in *.state; do test -e "$f" && echo "${f%.*}.server me q x $(cat $f) --"; done; true""",
    "qdel": """cd "$QUEUE"; for job; do echo $job >>deleted; rm -f $job.state; done""",
}
# Blocks until the file "unblocked" exists, and returns its rank count as the energy.
BLOCKING_SIMULATOR = """
import time
from pathlib import Path
from catsieve import Result

class BlockingSimulator:
    def __init__(self, config): pass

    def run(self, job, folder, allocation):
        while not Path(__file__).with_name("unblocked").exists():
            time.sleep(0.05)
        return Result("done", allocation.ranks)
"""


class FakePbs:
    def __init__(self, queue_directory):
        self.queue_directory = queue_directory
        self.campaign_directory = queue_directory / "it's a $run"
        self.credentials_path = self.campaign_directory / "workers" / CREDENTIALS_FILE
        self.processes = {}

    def open_executor(self, **cluster_keys):
        self.config = ClusterConfig(kind="pbs", interface="lo", **cluster_keys)
        simulator_config = SimulatorConfig(code="blocking:BlockingSimulator", modules=self.queue_directory)
        return closing(make_executor(simulator_config, self.config, self.campaign_directory, 1))

    def list_job_ids(self):
        return sorted(int(path.stem) for path in self.queue_directory.glob("*.state"))

    def start_job(self, job_id):
        (self.queue_directory / f"{job_id}.state").write_text("R")
        command = f'bash "$QUEUE/{job_id}.script" >catsieve.o{job_id} 2>&1; rm "$QUEUE/{job_id}.state"'
        self.processes[job_id] = subprocess.Popen(
            ["bash", "-c", command],
            start_new_session=True,
            cwd=self.campaign_directory / "workers",
            env=os.environ | {"PBS_JOBID": f"{job_id}.server"},
        )
        return self.processes[job_id]

    def list_attempts(self):
        return sorted(self.campaign_directory.glob("jobs/*/*/attempt-*"))

    def unblock_calculations(self):
        (self.queue_directory / "unblocked").touch()


@pytest.fixture
def pbs(tmp_path, monkeypatch):
    for name, script in PBS_COMMANDS.items():
        (tmp_path / name).write_text(f"#!/usr/bin/env bash\n{script}\n")
        (tmp_path / name).chmod(0o755)
    (tmp_path / "blocking.py").write_text(BLOCKING_SIMULATOR)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setenv("QUEUE", str(tmp_path))
    monkeypatch.setattr(batch_queue, "LISTING_MAX_AGE_SECONDS", 0)
    monkeypatch.setattr(batch_queue, "ABSENCE_TIMEOUT_SECONDS", 0)
    monkeypatch.setattr(batch_workers, "LISTING_DELAY_SECONDS", 0)
    monkeypatch.setattr(batch_workers, "BLOCKED_LISTING_MAX_AGE_SECONDS", 0)
    monkeypatch.setattr(batch_jobs, "RESUBMIT_DELAY_SECONDS", 0)
    batch_queue.get_batch_queue.cache_clear()
    pbs = FakePbs(tmp_path)
    yield pbs
    pbs.unblock_calculations()
    for process in pbs.processes.values():
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


@pytest.fixture
def running_batch_job(pbs):
    """The process of a batch job whose calculation is running, with its driver connected."""
    with pbs.open_executor() as executor:
        submit_jobs(executor, "a")
        process = pbs.start_job(1)
        collect_until(executor, lambda _: pbs.list_attempts())
        yield psutil.Process(process.pid)


def submit_jobs(executor, names, role="gas"):
    """Submit one job for each name, and return the jobs that have already finished."""
    for name in names:
        executor.submit(Job(role, name, molecule("N2")))
    return executor.collect(0)


def collect_until(executor, condition):
    """Collect results until `condition(results)` holds, and return them."""
    results = []

    def poll_executor():
        if condition(results):
            return True
        results.extend(result for _, result in executor.collect(0.2))
        return False

    wait_until(poll_executor, timeout=120)
    return results


def test_allocations_are_requested_for_waiting_jobs_up_to_the_worker_limit(pbs):
    with pbs.open_executor(workers=2, ranks=4, gas={"ranks": 1}) as executor:
        assert submit_jobs(executor, "") == pbs.list_job_ids() == []
        submit_jobs(executor, "abc")
        assert pbs.list_job_ids() == [1, 2]
    expected = build_worker_script(pbs.config, GAS, pbs.campaign_directory)
    assert (pbs.queue_directory / "1.script").read_text() == expected


@pytest.mark.slow
def test_allocation_is_reused_and_released_after_the_idle_timeout(pbs, monkeypatch):
    pbs.unblock_calculations()
    with pbs.open_executor(workers=2, ranks=4, gas={"ranks": 1}) as executor:
        submit_jobs(executor, "abc")
        pbs.start_job(1)
        results = collect_until(executor, lambda results: len(results) == 3)
        assert [result.total_energy for result in results] == [1] * 3
        assert pbs.list_job_ids() == [1, 2]
        monkeypatch.setattr(batch_workers, "IDLE_ALLOCATION_TIMEOUT_SECONDS", 0)
        collect_until(executor, lambda _: not pbs.list_job_ids())
    assert (pbs.queue_directory / "deleted").read_text().split() == ["2"]


@pytest.mark.slow
def test_background_job_borrows_an_idle_allocation(pbs):
    pbs.unblock_calculations()
    with pbs.open_executor(workers=1, ranks=4) as executor:
        submit_jobs(executor, "a")
        pbs.start_job(1)
        collect_until(executor, bool)
        assert not submit_jobs(executor, "b", PRERELAXATION.name)
        collect_until(executor, bool)
        assert pbs.list_job_ids() == [1]
    assert len(pbs.list_attempts()) == 2


@pytest.mark.slow
def test_incompatible_allocations_are_released_at_once_for_a_waiting_job(pbs):
    pbs.unblock_calculations()
    with pbs.open_executor(workers=2, ranks=4, gas={"ranks": 1}) as executor:
        submit_jobs(executor, "ab")
        pbs.start_job(1)
        collect_until(executor, lambda results: len(results) == 2)
        submit_jobs(executor, "c", "slab")
        collect_until(executor, lambda _: len(pbs.list_job_ids()) > 2 or pbs.list_job_ids() == [3])
        assert pbs.list_job_ids() == [3]
        pbs.start_job(3)
        assert collect_until(executor, bool)[0].total_energy == 4
    assert (pbs.queue_directory / "deleted").read_text().split() == ["2"]


@pytest.mark.slow
def test_allocation_outlives_its_driver_and_ends_with_its_calculation(pbs):
    with pbs.open_executor() as executor:
        submit_jobs(executor, "ab")
        process = pbs.start_job(1)
        collect_until(executor, lambda _: pbs.list_attempts())
        (attempt,) = pbs.list_attempts()
        owner = read_record(attempt / OWNER_FILE)
        worker = psutil.Process(owner["pid"]).parent()
    wait_until(lambda: not worker.is_running(), timeout=120)
    assert (pbs.list_job_ids(), is_attempt_alive(attempt), owner["job"]) == ([1], True, "pbs:1")
    assert not pbs.credentials_path.exists()

    with pbs.open_executor() as executor:
        assert submit_jobs(executor, "a") == []
        assert pbs.list_job_ids() == [1]
        pbs.unblock_calculations()
        assert collect_until(executor, bool)[0].attempts == 1
        assert process.wait(60) == 0
    assert len(list(pbs.queue_directory.glob("*.script"))) == 2


@pytest.mark.slow
def test_private_key_is_only_in_a_file_that_the_user_alone_can_read(pbs, running_batch_job):
    secret = ConnectionCredentials.read(pbs.credentials_path).private_key.splitlines()[1]
    files = [path for path in pbs.queue_directory.rglob("*") if path.is_file()]
    assert stat.S_IMODE(pbs.credentials_path.stat().st_mode) == 0o600
    assert [path for path in files if secret.encode() in path.read_bytes()] == [pbs.credentials_path]
    for process in running_batch_job.children(recursive=True):
        assert secret not in str([process.cmdline(), process.environ()])


@pytest.mark.slow
def test_worker_and_scheduler_reject_a_client_without_the_certificate(pbs, running_batch_job):
    credentials = ConnectionCredentials.read(pbs.credentials_path)
    worker_addresses = [
        tuple(connection.laddr)
        for process in running_batch_job.children(recursive=True)
        for connection in process.net_connections()
        if connection.status == psutil.CONN_LISTEN
    ]
    assert len(worker_addresses) == 1  # no HTTP port

    scheduler_address = ("127.0.0.1", int(credentials.address.rpartition(":")[2]))
    context = ssl.create_default_context(cadata=credentials.certificate)
    context.check_hostname = False
    for address in (*worker_addresses, scheduler_address):
        with (
            context.wrap_socket(socket.create_connection(address, 60)) as connection,
            suppress(ssl.SSLError, ConnectionError),
        ):
            assert connection.recv(1) == b""  # Dask sends a handshake to a client that it accepts


@pytest.mark.slow
def test_detached_runner_is_terminated_when_its_allocation_is_killed(pbs):
    with pbs.open_executor() as executor:
        submit_jobs(executor, "a")
        process = pbs.start_job(1)
        collect_until(executor, lambda _: pbs.list_attempts())
        os.killpg(process.pid, signal.SIGKILL)
        (pbs.queue_directory / "1.state").unlink()
        marker_path = pbs.list_attempts()[0] / GONE_MARKER
        collect_until(executor, lambda _: marker_path.exists() and pbs.list_job_ids() == [2])


@pytest.mark.parametrize(("cluster_keys", "expected"), [({}, [1, 2]), ({"queue": "other"}, [3, 4])])
def test_queued_jobs_of_a_killed_driver_are_kept_unless_the_config_changed(
    pbs, monkeypatch, cluster_keys, expected
):
    with monkeypatch.context() as patch, pbs.open_executor() as executor:
        submit_jobs(executor, "ab")
        assert pbs.list_job_ids() == [1, 2]
        patch.setattr(batch_jobs.BatchJobRegistry, "cancel", lambda *_: None)  # as if killed
    with pbs.open_executor(**cluster_keys) as executor:
        submit_jobs(executor, "ab")
        collect_until(executor, lambda _: len(pbs.list_job_ids()) == 2)
        assert pbs.list_job_ids() == expected


def test_adopted_jobs_are_polled_round_robin_and_finished_ones_return_at_once(pbs, monkeypatch):
    monkeypatch.setattr(dask_executor, "MAX_DIRECTORIES_PER_POLL", 2)
    with pbs.open_executor(workers=9) as executor:
        jobs = [Job("gas", name, molecule("N2")) for name in "abcdefghi"]
        directories = [JobDirectory.for_job(job, executor._settings, pbs.campaign_directory) for job in jobs]
        for job_directory in directories:
            job_directory.path.mkdir(parents=True)
            claim_attempt(job_directory, 1)  # this process is the live owner
        for job_directory in directories[:3]:
            job_directory.write_result(Result("done", 0.0))
        assert [job.name for job, _ in submit_jobs(executor, "abcdefghi")] == list("abc")

        for job_directory in directories[3:]:
            job_directory.write_result(Result("done", 0.0))
        names_by_poll = ["".join(job.name for job, _ in executor.collect(0)) for _ in range(4)]
        assert names_by_poll == ["fg", "hi", "de", ""]
        assert pbs.list_job_ids() == []


def test_open_file_limit_is_raised_for_the_workers(pbs):
    soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (512, hard_limit))
    try:
        with pbs.open_executor(workers=400):
            assert resource.getrlimit(resource.RLIMIT_NOFILE)[0] > 2 * 400
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, (soft_limit, hard_limit))


def test_rejection_of_the_first_submission_halts_the_campaign(pbs):
    (pbs.queue_directory / "rejection").write_text("qsub: would exceed the limit")
    with pbs.open_executor() as executor, pytest.raises(RuntimeError, match="would exceed the limit"):
        submit_jobs(executor, "a")


def test_rejection_is_retried_while_other_jobs_are_queued(pbs):
    rejection_path = pbs.queue_directory / "rejection"
    with pbs.open_executor() as executor:
        submit_jobs(executor, "a")
        rejection_path.touch()
        submit_jobs(executor, "b")
        assert pbs.list_job_ids() == [1]
        rejection_path.unlink()
        collect_until(executor, lambda _: pbs.list_job_ids() == [1, 2])
    assert pbs.list_job_ids() == []


def test_workers_that_never_connect_halt_the_campaign_with_their_log_tail(pbs):
    def run_queued_jobs(_):
        for job_id in pbs.list_job_ids():
            pbs.start_job(job_id).wait()

    with pbs.open_executor(setup="echo no module qe; exit 1") as executor:
        submit_jobs(executor, "ab")
        with pytest.raises(RuntimeError, match=r"never connect.*no module qe"):
            collect_until(executor, run_queued_jobs)
    assert len(pbs.processes) == 2 * batch_jobs.MAX_CONNECTION_FAILURES
    assert pbs.list_job_ids() == []
