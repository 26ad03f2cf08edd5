"""The executors on local workers, on the user's own Dask scheduler, and in a replay."""

import os
import signal
import subprocess
import sys
import threading
from contextlib import closing, suppress
from types import SimpleNamespace

import psutil
import pytest
from ase.build import molecule
from distributed import LocalCluster

from catsieve.core.errors import InputError
from catsieve.core.jobs import Job
from catsieve.core.liveness import is_process_alive
from catsieve.core.records import read_record
from catsieve.loop.config import ClusterConfig
from catsieve.loop.executors import worker_providers
from catsieve.loop.executors.attempts import OWNER_FILE, is_attempt_alive
from catsieve.loop.executors.batch_scripts import WORKER_MODULE
from catsieve.loop.executors.dask_executor import MAX_WORKER_LOSSES, DaskExecutor
from catsieve.loop.executors.factory import make_executor
from catsieve.loop.executors.interface import WorkerPool
from catsieve.simulators.config import SimulatorConfig
from tests.waiting import wait_until

LOOPBACK_OPTIONS = {"protocol": "tcp://", "host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}

# Blocks until the file "unblocked" exists, so that the calculation is running when a signal arrives.
BLOCKING_CALCULATOR = """
import time
from pathlib import Path
from ase.calculators.emt import EMT

def make_calculator():
    deadline = time.time() + 120
    while not Path(__file__).with_name("unblocked").exists() and time.time() < deadline:
        time.sleep(0.05)
    return EMT()
"""

# Like many user scripts, this has no `__main__` guard.
DRIVER_SCRIPT = """
from pathlib import Path
from ase.build import molecule
from catsieve import Job
from catsieve.loop.config import ClusterConfig
from catsieve.loop.executors.factory import make_executor
from catsieve.simulators.config import SimulatorConfig

config = SimulatorConfig(code="ase", calculator="blocking.make_calculator")
executor = make_executor(config, ClusterConfig(workers=1), Path(), 1)
try:
    for name in "ab":
        executor.submit(Job("gas", name, molecule("N2")))
    executor.collect(120)
finally:
    executor.close()
"""


@pytest.fixture
def simulator_config(tmp_path):
    (tmp_path / "blocking.py").write_text(BLOCKING_CALCULATOR)
    yield SimulatorConfig(code="ase", calculator="blocking.make_calculator", modules=tmp_path)
    (tmp_path / "unblocked").touch()
    wait_until(lambda: not any(map(is_attempt_alive, list_attempts(tmp_path))), timeout=90)


def list_attempts(campaign_directory):
    return sorted(campaign_directory.glob("jobs/*/*/attempt-*"))


def find_workers(driver_pid):
    workers = []
    for child in psutil.Process(driver_pid).children():
        with suppress(psutil.Error):
            if WORKER_MODULE in child.cmdline():
                workers.append(child)
    return workers


def submit_jobs(executor, names):
    for name in names:
        executor.submit(Job("gas", name, molecule("N2")))


def collect_results(executor, result_count):
    finished = []
    wait_until(lambda: finished.extend(executor.collect(0.2)) or len(finished) >= result_count, timeout=90)
    return [result for _, result in finished]


@pytest.mark.slow
@pytest.mark.parametrize("signal_number", [signal.SIGKILL, signal.SIGINT, signal.SIGTERM])
def test_calculation_outlives_its_driver_and_is_adopted(simulator_config, tmp_path, signal_number):
    (tmp_path / "driver.py").write_text(DRIVER_SCRIPT)
    command = [sys.executable, "driver.py"]
    with subprocess.Popen(command, cwd=tmp_path, start_new_session=True, stderr=subprocess.DEVNULL) as driver:
        try:
            (attempt,) = wait_until(lambda: list_attempts(tmp_path), timeout=90)
            (worker,) = find_workers(driver.pid)
        finally:
            os.killpg(driver.pid, signal_number)
    wait_until(lambda: not is_process_alive(worker.pid), timeout=10)
    assert is_attempt_alive(attempt)
    assert list_attempts(tmp_path) == [attempt]

    with LocalCluster(n_workers=1, threads_per_worker=2, processes=False, **LOOPBACK_OPTIONS) as cluster:
        cluster_config = ClusterConfig(kind=cluster.scheduler_address)
        with closing(make_executor(simulator_config, cluster_config, tmp_path, 1)) as executor:
            assert executor.get_worker_pools()[0].slot_count == 2
            submit_jobs(executor, "aab")
            assert executor.collect(0.3) == []
            (tmp_path / "unblocked").touch()
            results = collect_results(executor, 2)
            assert [(result.state, result.attempts) for result in results] == [("done", 1)] * 2
            submit_jobs(executor, "a")
            assert len(executor.collect(0)) == 1
    assert len(list_attempts(tmp_path)) == 2


def test_local_cluster_listens_only_on_loopback(simulator_config, tmp_path):
    with closing(make_executor(simulator_config, ClusterConfig(workers=1), tmp_path, 1)):
        (worker,) = find_workers(os.getpid())
        for process in (psutil.Process(), worker):
            connections = process.net_connections()
            addresses = {item.laddr.ip for item in connections if item.status == psutil.CONN_LISTEN}
            assert addresses == {"127.0.0.1"}


@pytest.mark.slow
def test_jobs_finish_after_their_workers_and_a_runner_are_killed(simulator_config, tmp_path):
    with closing(make_executor(simulator_config, ClusterConfig(workers=2), tmp_path, 1)) as executor:
        submit_jobs(executor, "ab")
        wait_until(lambda: len(list_attempts(tmp_path)) == 2, timeout=90)
        for worker in find_workers(os.getpid()):
            worker.kill()
        os.kill(read_record(list_attempts(tmp_path)[-1] / OWNER_FILE)["pid"], signal.SIGKILL)
        wait_until(lambda: executor.collect(0.2) or len(list_attempts(tmp_path)) == 3, timeout=90)
        (tmp_path / "unblocked").touch()
        results = collect_results(executor, 2)
    assert sorted((result.state, result.attempts) for result in results) == [("done", 1), ("done", 2)]
    assert results[0].total_energy == results[1].total_energy
    assert find_workers(os.getpid()) == []


def test_lost_scheduler_halts_the_executor_and_is_then_an_input_error(
    simulator_config, tmp_path, monkeypatch
):
    with LocalCluster(n_workers=0, **LOOPBACK_OPTIONS) as cluster:
        cluster_config = ClusterConfig(kind=cluster.scheduler_address)
        executor = make_executor(simulator_config, cluster_config, tmp_path, 1)
        submit_jobs(executor, "a")
    with closing(executor), pytest.raises(RuntimeError, match="lost the Dask scheduler"):
        executor.collect(30)
    monkeypatch.setattr(worker_providers, "CONNECT_TIMEOUT_SECONDS", 0.2)
    with pytest.raises(InputError, match=r"cluster\.kind"):
        make_executor(simulator_config, cluster_config, tmp_path, 1)


def test_replay_returns_results_in_submission_order_and_writes_nothing(tmp_path):
    labels_path = tmp_path / "labels.csv"
    labels_path.write_text("name,adsorption_energy\na,1\nb,2\nc,3\n")
    executor = make_executor(SimulatorConfig(code="replay", labels=labels_path), ClusterConfig(), tmp_path, 3)
    submit_jobs(executor, "cab")
    assert executor.get_worker_pools()[0].slot_count == 3
    assert [result.total_energy for _, result in executor.collect(0)] == [3, 1, 2]
    assert list(tmp_path.iterdir()) == [labels_path]


def test_repeated_worker_loss_before_a_job_starts_halts_the_campaign(simulator_config, tmp_path):
    canceled_future = SimpleNamespace(done=lambda: True, status="cancelled")
    workers = SimpleNamespace(
        get_worker_pools=lambda: [WorkerPool(1)],
        submit_task=lambda kind, task: canceled_future,
        maintain_workers=lambda waiting_kinds: None,
        wake_event=threading.Event(),
    )
    executor = DaskExecutor(workers, simulator_config, {}, ClusterConfig(), tmp_path)
    submit_jobs(executor, "a")
    with pytest.raises(RuntimeError, match=f"{MAX_WORKER_LOSSES} workers died with it"):
        for _ in range(MAX_WORKER_LOSSES):
            executor.collect(0)
