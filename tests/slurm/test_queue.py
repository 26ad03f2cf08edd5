"""Job states from a real Slurm, under settings that make its listings misleading."""

import subprocess

import pytest

from catsieve.core.job_kinds import GAS
from catsieve.loop.config import ClusterConfig
from catsieve.loop.executors.batch_jobs import BatchJobRegistry
from catsieve.loop.executors.batch_queue import BatchQueue
from tests.waiting import wait_until

pytestmark = pytest.mark.slow


@pytest.fixture
def busy_partitions(slurm):
    """Creates the partitions `short` (5 min) and `long` (2 h), and fills their node."""
    for name, minutes in [("short", 5), ("long", 120)]:
        command = ["scontrol", "create", f"PartitionName={name}", "Nodes=ALL", f"MaxTime={minutes}"]
        subprocess.run(command, check=True)
    subprocess.run(["sbatch", "--exclusive", "--output=/dev/null", "--wrap=sleep 600"], check=True)
    yield
    subprocess.run(["scancel", *slurm.list_job_ids()], check=True)
    slurm.wait_until_empty()
    for name in ("short", "long"):
        subprocess.run(["scontrol", "delete", f"PartitionName={name}"], check=True)


@pytest.mark.parametrize(
    "variables",
    [
        {"SQUEUE_PARTITION": "short", "SCANCEL_PARTITION": "short"},
        {"SQUEUE_STATES": "RUNNING", "SCANCEL_STATE": "RUNNING"},
        {"USER": "no-such-user", "LOGNAME": "no-such-user"},
    ],
)
def test_pending_job_is_listed_and_canceled_under_user_variables(
    slurm, busy_partitions, tmp_path, monkeypatch, variables
):
    registry = BatchJobRegistry(ClusterConfig(kind="slurm", directives=["--hold"]), tmp_path)
    job_id = registry.submit(GAS)
    with monkeypatch.context() as patch:
        for name, value in variables.items():
            patch.setenv(name, value)
        queue = BatchQueue("slurm")
        assert queue.get_state(job_id) == "pending"
        registry.cancel([job_id])
        assert queue.get_state(job_id, max_age_seconds=0) == "gone"
    assert job_id not in slurm.list_job_ids()


def test_unknown_job_is_gone_on_the_local_cluster_given_by_name(slurm):
    slurm_config = subprocess.check_output(["scontrol", "show", "config"], text=True)
    cluster = slurm_config.partition("ClusterName")[2].split()[1]
    assert BatchQueue("slurm", cluster).get_state("999999") == "gone"


@pytest.mark.parametrize(
    ("partitions", "walltime", "expected"),
    [("long,short", "1h", "pending"), ("long,short", "3h", "stuck"), ("short", "1h", "stuck")],
)
def test_job_is_stuck_only_if_walltime_exceeds_every_partition(
    slurm, busy_partitions, tmp_path, partitions, walltime, expected
):
    config = ClusterConfig(kind="slurm", queue=partitions, walltime=walltime)
    job_id = BatchJobRegistry(config, tmp_path).submit(GAS)
    queue = BatchQueue("slurm")

    def has_time_limit_reason():
        queue.get_state(job_id, max_age_seconds=0)
        return "PartitionTimeLimit" in queue.describe_state(job_id)

    wait_until(has_time_limit_reason, timeout=90)
    assert queue.get_state(job_id) == expected
