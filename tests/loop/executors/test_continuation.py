"""A paused job's result and restart files, when its continuation is submitted under the same key."""

import os
import threading
from dataclasses import replace
from types import SimpleNamespace

import pytest
from ase.build import molecule

from catsieve.core.jobs import Job, Result
from catsieve.loop.config import ClusterConfig
from catsieve.loop.executors.dask_executor import DaskExecutor
from catsieve.loop.executors.interface import WorkerPool
from catsieve.loop.executors.job_directory import JOB_FILE, JobDirectory
from catsieve.loop.executors.restart_files import delete_restart_files
from catsieve.simulators.config import SimulatorConfig

CONFIG = SimulatorConfig(code="ase", calculator="ase.calculators.emt.EMT", restart_storage=2500e-9)
SINGLE_CALL = Job("slab", "a", molecule("N2"), max_force_calls=1)


def make_idle_executor(campaign_directory):
    """Return an executor that has no worker, as after a `resume`."""
    workers = SimpleNamespace(
        get_worker_pools=lambda: [WorkerPool(9)],
        submit_task=lambda kind, task: None,
        maintain_workers=lambda waiting_kinds: None,
        wake_event=threading.Event(),
    )
    return DaskExecutor(workers, CONFIG, {}, ClusterConfig(), campaign_directory)


def write_paused_job(job, campaign_directory):
    job_directory = JobDirectory.for_job(job, {}, campaign_directory)
    job_directory.write_job(job, CONFIG)
    job_directory.write_result_with_backup(Result("paused", force_calls=1))
    (job_directory.path / "restart").mkdir()
    (job_directory.path / "restart/WAVECAR").write_bytes(bytes(1000))
    return job_directory


def test_paused_result_is_adopted_by_the_job_that_requested_it(tmp_path):
    write_paused_job(SINGLE_CALL, tmp_path)
    executor = make_idle_executor(tmp_path)
    executor.submit(SINGLE_CALL)
    assert [result.state for _, result in executor.collect(0)] == ["paused"]


@pytest.mark.parametrize("max_force_calls", [None, 3])
@pytest.mark.parametrize("is_job_file_replaced", [False, True])
def test_continuation_does_not_adopt_the_paused_result(tmp_path, max_force_calls, is_job_file_replaced):
    continuation = replace(SINGLE_CALL, max_force_calls=max_force_calls)
    job_directory = write_paused_job(SINGLE_CALL, tmp_path)
    if is_job_file_replaced:  # The driver was killed before it removed the result.
        JobDirectory(tmp_path / "other").write_job(continuation, CONFIG)
        (tmp_path / "other" / JOB_FILE).replace(job_directory.path / JOB_FILE)
    executor = make_idle_executor(tmp_path)
    executor.submit(continuation)
    assert executor.collect(0) == []
    assert job_directory.read_job()[0].max_force_calls == max_force_calls
    assert {path.name for path in job_directory.path.iterdir()} == {JOB_FILE, "restart"}

    job_directory.write_result(Result("done", -1.0, force_calls=2))
    resumed_executor = make_idle_executor(tmp_path)
    resumed_executor.submit(continuation)
    assert [result.state for _, result in resumed_executor.collect(0)] == ["done"]


def test_oldest_restart_files_are_deleted_beyond_the_limit(tmp_path):
    jobs = [replace(SINGLE_CALL, name=name) for name in "abc"]
    paths = [write_paused_job(job, tmp_path).path / "restart/WAVECAR" for job in jobs[:2]]
    os.utime(paths[1], (0, 0))
    executor = make_idle_executor(tmp_path)
    paths.append(write_paused_job(jobs[2], tmp_path).path / "restart/WAVECAR")
    executor.submit(jobs[2])
    executor.collect(0)
    assert [path.exists() for path in paths] == [True, False, True]
    delete_restart_files(tmp_path)
    assert not list(tmp_path.rglob("restart"))
