"""Calculations on a real Slurm that outlive their driver, a timeout, the walltime and scancel."""

import json
import os
import subprocess
import sys
import textwrap
import time
from contextlib import closing

import psutil
import pytest
from ase.build import molecule

from catsieve.core.jobs import Job
from catsieve.core.liveness import is_process_alive
from catsieve.core.records import read_record
from catsieve.loop.config import ClusterConfig
from catsieve.loop.executors import batch_queue
from catsieve.loop.executors.attempts import OWNER_FILE, is_attempt_alive
from catsieve.loop.executors.batch_scripts import WORKER_MODULE
from catsieve.loop.executors.factory import make_executor
from catsieve.loop.executors.retry_policy import OUT_OF_TIME_MARKER, TIMED_OUT_MARKER, read_exit_marker
from catsieve.simulators.config import SimulatorConfig
from tests.waiting import wait_until

pytestmark = pytest.mark.slow

JOB_TIMEOUT_SECONDS = 600
CALCULATOR_TEMPLATE = """
import json, os, subprocess, time
from pathlib import Path
import psutil
from ase.calculators.emt import EMT

class HookedCalculator(EMT):
    def calculate(self, *args):
        attempt_number = int(Path.cwd().name.removeprefix("attempt-"))
{hook}
        super().calculate(*args)
"""
DRIVER_SCRIPT = """
import sys
from pathlib import Path
from ase.build import molecule
from catsieve import Job
from catsieve.loop.config import ClusterConfig
from catsieve.loop.executors.factory import make_executor
from catsieve.simulators.config import SimulatorConfig

config = SimulatorConfig(code="ase", calculator="hooked.HookedCalculator")
executor = make_executor(config, ClusterConfig.model_validate_json(sys.argv[1]), Path(), 1)
executor.submit(Job("gas", "a", molecule("N2")))
executor.collect(900)
"""


def write_calculator(directory, hook, **simulator_keys):
    """Write a calculator that runs the code `hook` before each force call, and return its config."""
    hook = textwrap.indent(textwrap.dedent(hook), " " * 8)
    (directory / "hooked.py").write_text(CALCULATOR_TEMPLATE.format(hook=hook))
    return SimulatorConfig(
        code="ase", calculator="hooked.HookedCalculator", modules=directory, **simulator_keys
    )


def list_attempts(directory):
    return sorted(directory.glob("jobs/*/*/attempt-*"))


def run_job(slurm, config, directory, after_poll=lambda: None, **cluster_keys):
    """Run or adopt one job and return its result. `after_poll` is called after each poll of the executor."""
    with closing(
        make_executor(config, ClusterConfig(kind="slurm", **cluster_keys), directory, 1)
    ) as executor:
        executor.submit(Job("gas", "a", molecule("N2")))

        def poll_executor():
            finished = executor.collect(1)
            after_poll()
            return finished

        ((_, result),) = wait_until(poll_executor, timeout=JOB_TIMEOUT_SECONDS)
    slurm.wait_until_empty()
    return result


def wait_for_heartbeat(attempt):
    start_time = time.time()
    wait_until(lambda: (attempt / OWNER_FILE).stat().st_mtime > start_time, timeout=60)


def test_calculation_keeps_its_allocation_without_driver_and_worker_and_is_adopted(slurm, directory):
    config = write_calculator(directory, 'while not Path("../unblocked").exists(): time.sleep(0.1)')
    command = [sys.executable, "-c", DRIVER_SCRIPT, json.dumps({"kind": "slurm", "threads": 2})]
    with subprocess.Popen(command, cwd=directory) as driver:
        try:
            (attempt,) = wait_until(lambda: list_attempts(directory), timeout=JOB_TIMEOUT_SECONDS)
            owner = read_record(attempt / OWNER_FILE)
            worker = psutil.Process(owner["pid"]).parent()
            assert WORKER_MODULE in worker.cmdline()
        finally:
            driver.kill()
    (job_id,) = slurm.list_job_ids()
    assert owner["job"] == f"slurm:{job_id}"

    # Once the worker has exited, no Dask process remains whose timeout could end the allocation.
    wait_until(lambda: not is_process_alive(worker.pid), timeout=JOB_TIMEOUT_SECONDS)
    for _ in range(2):
        wait_for_heartbeat(attempt)
    assert is_attempt_alive(attempt)
    assert (
        subprocess.check_output(["squeue", "--noheader", "--format=%A %T"], text=True)
        == f"{job_id} RUNNING\n"
    )

    seen_job_ids = set()

    def record_jobs_and_unblock():
        seen_job_ids.update(slurm.list_job_ids())
        (attempt.parent / "unblocked").touch()

    blocked_seconds = time.time() - owner["claimed"]
    result = run_job(slurm, config, directory, record_jobs_and_unblock, threads=2)
    assert (result.state, result.attempts, seen_job_ids) == ("done", 1, {job_id})
    assert result.core_seconds > 2 * blocked_seconds


def test_calculation_gets_the_configured_threads_account_and_memory(slurm, directory):
    config = write_calculator(directory, 'Path("environment.json").write_text(json.dumps(dict(os.environ)))')
    run_job(slurm, config, directory, threads=2, account="it's $home", memory="1GB")
    (attempt,) = list_attempts(directory)
    variables = json.loads((attempt / "environment.json").read_text())
    assert (variables["OMP_NUM_THREADS"], variables["SLURM_CPUS_PER_TASK"]) == ("2", "2")
    assert (variables["SLURM_JOB_ACCOUNT"], variables["SLURM_MEM_PER_NODE"]) == ("it's $home", "1024")
    assert not list(directory.parent.rglob("no"))


def test_timeout_terminates_the_ranks_of_a_killed_srun_before_the_retry(slurm, directory):
    # Like ranks on another node, these cannot be traced to the attempt. They also ignore SIGTERM.
    rank_script = "trap '' TERM; echo $$ >> ../rank_pids; cd /; exec env -i sleep 600"
    hook = f"""
        pid_path = Path("../rank_pids")
        if attempt_number == 1:
            srun = subprocess.Popen(["srun", "bash", "-c", {rank_script!r}], process_group=0)
            while not pid_path.exists() or len(pid_path.read_text().split()) < 2:
                time.sleep(0.1)
            os.killpg(srun.pid, 9)
            time.sleep(2)
            assert all(psutil.pid_exists(int(pid)) for pid in pid_path.read_text().split())
            time.sleep(600)
        assert not any(psutil.pid_exists(int(pid)) for pid in pid_path.read_text().split())
    """
    result = run_job(slurm, write_calculator(directory, hook), directory, ranks=2, timeout="20s")
    assert (result.state, result.reason, result.attempts) == ("done", None, 2)
    first_attempt, second_attempt = list_attempts(directory)
    assert read_exit_marker(first_attempt) == TIMED_OUT_MARKER
    assert read_record(first_attempt / OWNER_FILE)["job"] == read_record(second_attempt / OWNER_FILE)["job"]
    rank_pids = (first_attempt.parent / "rank_pids").read_text().split()
    assert not any(psutil.pid_exists(int(pid)) for pid in rank_pids)


def test_job_continues_after_walltime_and_scancel(slurm, directory):
    hook = """
        if attempt_number == 2:
            subprocess.run(["scancel", os.environ["SLURM_JOB_ID"]])
        time.sleep({1: 12, 2: 600}.get(attempt_number, 0))
    """
    result = run_job(slurm, write_calculator(directory, hook, fmax=1e-6), directory, walltime="00:01:00")
    attempts = list_attempts(directory)
    assert (result.state, result.attempts) == ("done", 3)
    assert [read_exit_marker(attempt) for attempt in attempts[:2]] == [OUT_OF_TIME_MARKER, None]
    assert len({read_record(attempt / OWNER_FILE)["job"] for attempt in attempts}) == 3
    assert not any(map(is_attempt_alive, attempts))


def test_liveness_of_a_remote_runner_follows_its_slurm_job(slurm, tmp_path, monkeypatch):
    monkeypatch.setattr(batch_queue, "LISTING_MAX_AGE_SECONDS", 0)
    command = ["sbatch", "--parsable", "--wrap=sleep 600"]
    job_id = subprocess.check_output(command, cwd=tmp_path, text=True).strip()
    (tmp_path / OWNER_FILE).write_text(json.dumps({"host": "elsewhere", "job": f"slurm:{job_id}"}))
    os.utime(tmp_path / OWNER_FILE, (0, time.time() - 60))
    assert is_attempt_alive(tmp_path)
    subprocess.run(["scancel", job_id], check=True)
    wait_until(lambda: not is_attempt_alive(tmp_path), timeout=60)


@pytest.mark.parametrize(
    ("cluster_keys", "pattern"),
    [({"queue": "no such"}, "(?is)sbatch refused.*invalid partition"), ({"ranks": 64}, "can never start")],
)
def test_unsatisfiable_request_halts_with_its_cause(slurm, directory, cluster_keys, pattern):
    with pytest.raises(RuntimeError, match=pattern):
        run_job(slurm, write_calculator(directory, "pass"), directory, **cluster_keys)
    slurm.wait_until_empty()
