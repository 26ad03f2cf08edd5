"""Reading a batch system's job listings, with fakes for its commands."""

import os
import subprocess

import pytest

from catsieve.core.job_kinds import GAS
from catsieve.core.records import read_record
from catsieve.loop.config import BATCH_KINDS, ClusterConfig
from catsieve.loop.executors import batch_queue
from catsieve.loop.executors.batch_jobs import BatchJob, BatchJobRegistry
from catsieve.loop.executors.batch_queue import BatchQueue

# Job 11 is running, 12 is pending, 13 can never start, and 14 has ended.
LISTINGS = {
    "slurm": "11 RUNNING None\n12 PENDING QOSMaxJobsPerUserLimit\n13 PENDING QOSMaxWallDurationPerJobLimit\n",
    "pbs": """
server:
                                                            Req'd  Req'd   Elap
Job ID          Username Queue    Jobname    SessID NDS TSK Memory Time  S Time
--------------- -------- -------- ---------- ------ --- --- ------ ----- - -----
11.server-with* ada      long     catsieve    14140   2  24   12gb 30:00 R 00:14
12.server-with* ada      long     catsieve      --    2  24   12gb 30:00 Q   --
14.server-with* ada      long     catsieve    14141   2  24   12gb 30:00 C 01:00
""",
    "sge": """job-ID  prior   name       user         state submit/start at     queue      slots ja-task-ID
-------------------------------------------------------------------------------------------
     11 0.55500 catsieve   ada          r     01/02/2027 10:00:00 long@n14   24
     12 0.00000 catsieve   ada          qw    01/02/2027 10:00:00            24
     13 0.00000 catsieve   ada          Eqw   01/02/2027 10:00:00            24
""",
    "lsf": """JOBID   USER    STAT  QUEUE      FROM_HOST   EXEC_HOST   JOB_NAME   SUBMIT_TIME
11      ada     RUN   long       login1      12*n1:12*n2 catsieve   Jan  2 10:00
12      ada     PEND  long       login1         -        catsieve   Jan  2 10:00
""",
}


@pytest.fixture
def install_commands(tmp_path, monkeypatch):
    def install_commands(**scripts):
        for name, script in scripts.items():
            (tmp_path / name).write_text(f"#!/usr/bin/env bash\n{script}\n")
            (tmp_path / name).chmod(0o755)

    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.chdir(tmp_path)
    yield install_commands
    batch_queue.get_batch_queue.cache_clear()
    batch_queue.get_local_cluster.cache_clear()


@pytest.mark.parametrize("system_name", BATCH_KINDS)
def test_listing_gives_each_jobs_state(system_name, monkeypatch):
    monkeypatch.setattr(batch_queue, "run_batch_command", lambda command, env: LISTINGS[system_name])
    monkeypatch.setattr(batch_queue, "ABSENCE_TIMEOUT_SECONDS", 0)
    queue = BatchQueue(system_name)
    job_ids = ["11", "12", "13", "14"]
    first_states = [queue.get_state(job_id) for job_id in job_ids]
    later_states = [queue.get_state(job_id, max_age_seconds=0) for job_id in job_ids]
    assert first_states[2] != "gone"
    assert later_states == [
        "running",
        "pending",
        "stuck" if system_name in ("slurm", "sge") else "gone",
        "gone",
    ]


@pytest.mark.parametrize("system_name", BATCH_KINDS)
def test_job_that_returns_after_empty_listings_is_never_gone(system_name, monkeypatch):
    queue = BatchQueue(system_name)
    states = []
    for listing in ["", "", LISTINGS[system_name]]:
        monkeypatch.setattr(batch_queue, "run_batch_command", lambda command, env, listing=listing: listing)
        states.append(queue.get_state("11", max_age_seconds=0))
    assert states == ["unknown", "unknown", "running"]


def test_failed_listing_gives_unknown_state(monkeypatch):
    def fail_command(command, env):
        raise subprocess.CalledProcessError(1, command, "", "Unable to contact slurm controller")

    monkeypatch.setattr(batch_queue, "run_batch_command", fail_command)
    monkeypatch.setattr(batch_queue, "ABSENCE_TIMEOUT_SECONDS", 0)
    queue = BatchQueue("slurm")
    assert [queue.get_state("11", max_age_seconds=0) for _ in range(3)] == ["unknown"] * 3


def test_slurm_job_missing_from_listing_is_looked_up_by_id(install_commands):
    install_commands(
        squeue="""case "$*" in
*--user*) echo "squeue: error: Invalid user" >&2;;
*11) echo "11 PENDING Priority in long";;
*12) echo "12 TIMEOUT TimeLimit in long";;
*) echo "slurm_load_jobs error: Invalid job id specified" >&2; exit 1;;
esac"""
    )
    queue = BatchQueue("slurm")
    assert [queue.get_state(job_id) for job_id in ["11", "12", "13"]] == ["pending", "gone", "gone"]


@pytest.mark.parametrize("sbatch_output", ["Submitted batch job 11 on cluster east2", "11;east2"])
def test_job_on_another_cluster_is_listed_and_canceled_there_after_restart(
    install_commands, tmp_path, sbatch_output
):
    install_commands(
        sbatch=f"echo '{sbatch_output}'",
        scontrol="echo 'ClusterName    = west'",
        squeue='test "$1" != --clusters=east2 || printf "CLUSTER: east2\\n11 PENDING Priority in long\\n"',
        scancel='echo "$@" >canceled',
    )
    config = ClusterConfig(kind="slurm", directives=["--clusters=east2"])
    job_id = BatchJobRegistry(config, tmp_path).submit(GAS)
    registry = BatchJobRegistry(config, tmp_path)
    assert registry.get_queue(job_id).get_state(job_id) == "pending"
    registry.cancel([job_id])
    assert (tmp_path / "canceled").read_text().split() == ["--clusters=east2", "11"]


def test_registry_file_has_the_stored_keys(tmp_path):
    registry = BatchJobRegistry(ClusterConfig(kind="slurm"), tmp_path)
    registry.jobs["11"] = BatchJob(GAS, "job-0.sh", 12.5, is_unconnected=False, cluster="east2")
    registry.save()
    expected = {"role": "gas", "script": "job-0.sh", "submitted": 12.5, "awaited": False, "cluster": "east2"}
    assert read_record(tmp_path / "workers" / "slurm-jobs.json") == {"11": expected}
    assert BatchJobRegistry(ClusterConfig(kind="slurm"), tmp_path).jobs == registry.jobs


def test_batch_job_from_an_earlier_release_has_no_cluster():
    record = {"role": "gas", "script": "job-0.sh", "submitted": 12.5, "awaited": True}
    assert BatchJob.from_record(record) == BatchJob(GAS, "job-0.sh", 12.5)
