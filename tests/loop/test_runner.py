"""Runner processes, started by `supervise_job`, on a calculator with injected faults."""

import os
import subprocess
import sys
import textwrap
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
from ase.build import molecule

from catsieve.core.jobs import Job, OutOfTime
from catsieve.core.liveness import is_process_alive
from catsieve.loop.executors import environment
from catsieve.loop.executors.job_directory import JobDirectory
from catsieve.loop.executors.launcher import supervise_job
from catsieve.loop.executors.retry_policy import (
    MAX_CRASHES,
    OUT_OF_TIME_MARKER,
    PAUSED_MARKER,
    TIMED_OUT_MARKER,
    get_abort_reason,
    read_exit_marker,
)
from catsieve.simulators.config import SimulatorConfig
from catsieve.simulators.file_fingerprints import find_changed_file, pin_file_fingerprints

CALCULATOR_TEMPLATE = """
import errno, os, psutil, subprocess, sys, time
from pathlib import Path
from ase.calculators.emt import EMT

class FaultyCalculator(EMT):
    call_count = 0

    def calculate(self, atoms, *args):
        self.call_count += 1
        is_first_attempt = Path.cwd().name == "attempt-1"
        with open("../bond_lengths", "a") as log:
            print(atoms.get_distance(0, 1), file=log)
{fault}
        super().calculate(atoms, *args)
"""


@pytest.fixture
def write_job(tmp_path):
    """Returns a function that writes an N2 job whose calculator runs the code `fault` in each force call."""

    def write_job(fault="pass"):
        fault = textwrap.indent(textwrap.dedent(fault), " " * 8)
        (tmp_path / "faulty.py").write_text(CALCULATOR_TEMPLATE.format(fault=fault))
        config = SimulatorConfig(
            code="ase", calculator="faulty.FaultyCalculator", fmax=1e-3, modules=tmp_path
        )
        job_directory = JobDirectory(tmp_path / "a job's $directory")
        job_directory.write_job(Job("gas", "N2", molecule("N2")), config)
        return job_directory

    return write_job


@pytest.fixture
def near_deadline(monkeypatch):
    """An allocation that started 9,000 s ago and has 1,000 s left."""
    monkeypatch.setenv(environment.DEADLINE_VARIABLE, str(int(time.time()) + 1000))
    monkeypatch.setenv(environment.WORKER_START_VARIABLE, str(int(time.time()) - 9000))


def run_job(job_directory, threads=1, **options):
    supervise_job(str(job_directory.path), threads, **options)
    return job_directory.read_result()


def read_bond_lengths(job_directory):
    """Return the bond length at each force call, over all attempts."""
    return (job_directory.path / "bond_lengths").read_text().split()


def test_duplicate_tasks_calculate_once(write_job):
    job_directory = write_job()
    with ThreadPoolExecutor(2) as threads:
        list(threads.map(run_job, [job_directory] * 2))
    result = run_job(job_directory)
    assert (result.state, result.reason, result.attempts) == ("done", None, 1)
    assert result.force_calls == len(read_bond_lengths(job_directory))
    assert result.core_seconds > 0


def test_runner_has_its_own_session_and_thread_count_and_no_heavy_imports(write_job):
    job_directory = write_job("""
        assert os.environ["OMP_NUM_THREADS"] == "2"
        assert os.getsid(0) == os.getpid()
        assert not {"torch", "pandas", "dask"} & set(sys.modules)
    """)
    result = run_job(job_directory, threads=2)
    assert (result.state, result.reason) == ("done", None)


def test_killed_runner_restarts_from_its_checkpoint_and_its_subprocess_is_terminated(write_job):
    job_directory = write_job("""
        if is_first_attempt and self.call_count == 3:
            Path("../child_pid").write_text(str(subprocess.Popen(["sleep", "30"]).pid))
            os.kill(os.getpid(), 9)
    """)
    result = run_job(job_directory)
    bond_lengths = read_bond_lengths(job_directory)
    assert (result.state, result.attempts) == ("done", 2)
    assert bond_lengths[3] == bond_lengths[2] != bond_lengths[1]  # only the killed call is repeated
    assert not is_process_alive(int((job_directory.path / "child_pid").read_text()))


def test_paused_job_continues_with_its_restart_files_and_cumulative_costs(write_job):
    job_directory = write_job("""
        assert is_first_attempt or Path("restart/wavefunctions").exists()
        Path("restart").mkdir(exist_ok=True)
        Path("restart/wavefunctions").touch()
    """)
    job, config = job_directory.read_job()
    job_directory.write_job(replace(job, max_force_calls=1), config)
    paused = run_job(job_directory)
    assert (paused.state, paused.force_calls) == ("paused", 1)
    assert read_exit_marker(job_directory.get_attempt_path(1)) == PAUSED_MARKER
    job_directory.write_job(job, config)
    result = run_job(job_directory)
    assert result.state == "done"
    assert result.force_calls == len(result.steps) == len(read_bond_lengths(job_directory))
    assert result.core_seconds > paused.core_seconds
    assert not list(job_directory.path.rglob("restart"))


def test_repeated_crashes_fail_the_job(write_job):
    job_directory = write_job("os._exit(1)")
    for attempt_number in range(1, MAX_CRASHES):
        job_directory.get_attempt_path(attempt_number).mkdir()
    result = run_job(job_directory)
    assert (result.state, result.attempts) == ("failed", MAX_CRASHES)
    assert len(read_bond_lengths(job_directory)) == 1


def test_exception_fails_the_job_at_once_and_names_its_directory(write_job):
    job_directory = write_job("raise RuntimeError('no license')")
    result = run_job(job_directory)
    assert (result.state, result.total_energy, result.attempts) == ("failed", None, 1)
    assert "no license" in result.reason
    assert str(job_directory.path) in result.reason


def test_temporarily_full_disk_does_not_fail_the_job(write_job):
    job_directory = write_job("if is_first_attempt: raise OSError(errno.ENOSPC, 'full')")
    assert run_job(job_directory).state == "done"


def test_permanently_full_disk_raises_without_failing_the_job(write_job):
    job_directory = write_job("raise OSError(errno.EDQUOT, 'quota')")
    with pytest.raises(RuntimeError, match="disk is full"):
        run_job(job_directory)
    assert job_directory.read_result() is None
    assert get_abort_reason(job_directory.list_attempts() * MAX_CRASHES) is None


def test_runner_that_cannot_start_raises_and_writes_no_result(write_job, monkeypatch):
    job_directory = write_job()
    monkeypatch.setattr(sys, "executable", "false")
    with pytest.raises(RuntimeError, match=r"runner\.log"):
        run_job(job_directory)
    assert job_directory.read_result() is None


def test_killed_subprocess_causes_a_new_attempt(write_job):
    job_directory = write_job("if is_first_attempt: subprocess.run('kill -9 $$', shell=True, check=True)")
    result = run_job(job_directory)
    assert (result.state, result.attempts) == ("done", 2)


def test_truncated_result_is_read_from_its_backup(write_job):
    job_directory = write_job()
    expected = run_job(job_directory).total_energy
    os.truncate(job_directory.path / "result.json", 100)
    assert run_job(job_directory).total_energy == expected
    assert len(job_directory.list_attempts()) == 1


@pytest.mark.slow
def test_timeout_terminates_all_processes_of_the_attempt_and_no_others(write_job):
    job_directory = write_job("""
        pid_path = Path("../child_pid")
        if is_first_attempt:
            pid_path.write_text(str(subprocess.Popen(["setsid", "sleep", "600"], cwd="/").pid))
            time.sleep(600)
        pid = int(pid_path.read_text())
        assert not psutil.pid_exists(pid) or psutil.Process(pid).status() == "zombie"
    """)
    with subprocess.Popen(["sleep", "600"], cwd=job_directory.path) as unrelated_process:
        try:
            result = run_job(job_directory, threads=2, ranks=3, timeout=10)
            assert unrelated_process.poll() is None
        finally:
            unrelated_process.kill()
    assert (result.state, result.attempts) == ("done", 2)
    assert read_exit_marker(job_directory.get_attempt_path(1)) == TIMED_OUT_MARKER
    assert result.core_seconds >= 2 * 3 * 10


def test_job_does_not_start_if_it_would_overrun_the_deadline(write_job, near_deadline):
    job_directory = write_job()
    with pytest.raises(OutOfTime):
        run_job(job_directory, expected_seconds=1100)
    assert job_directory.list_attempts() == []


def test_job_stops_before_the_deadline_and_continues_from_its_checkpoint(write_job, near_deadline):
    job_directory = write_job("""
        if is_first_attempt and self.call_count == 2:
            time.time = lambda get_real_time=time.time: get_real_time() + 900
    """)
    with pytest.raises(OutOfTime):
        run_job(job_directory, expected_seconds=500)
    assert job_directory.read_result() is None
    assert [read_exit_marker(attempt) for attempt in job_directory.list_attempts()] == [OUT_OF_TIME_MARKER]

    assert run_job(job_directory, expected_seconds=500).state == "done"
    bond_lengths = read_bond_lengths(job_directory)
    assert len(set(bond_lengths)) == len(bond_lengths) == job_directory.read_result().force_calls


@pytest.mark.parametrize(
    ("statement", "expected_state"),
    [
        ("print(1, file=open(PATH, 'a'))", "done"),
        ("Path('new').write_text('2'); os.replace('new', PATH)", "done"),
        ("PATH.read_text()", "failed"),
    ],
)
def test_pinned_file_may_change_only_if_calculator_writes_it(write_job, tmp_path, statement, expected_state):
    data_path = tmp_path / "counts.dat"
    data_path.write_text(str(tmp_path))  # a distinct fingerprint for each case
    job, config = write_job(f"PATH = Path(__file__).with_name('counts.dat'); {statement}").read_job()
    config = pin_file_fingerprints(config, {})
    first_directory = JobDirectory(tmp_path / "first")
    second_directory = JobDirectory(tmp_path / "second")
    for job_directory in (first_directory, second_directory):
        job_directory.write_job(job, config)
    assert run_job(first_directory).state == "done"
    data_path.write_text("edited")
    assert run_job(second_directory).state == expected_state
    assert (find_changed_file(config) is None) == (expected_state == "done")
