import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from catsieve.core.records import read_record, write_record
from catsieve.loop.executors.attempts import (
    HEARTBEAT_TIMEOUT_SECONDS,
    OWNER_FILE,
    claim_attempt,
    is_attempt_alive,
)
from catsieve.loop.executors.batch_queue import BatchQueue
from catsieve.loop.executors.job_directory import JobDirectory

CLAIM_SCRIPT = """
from pathlib import Path
from catsieve.loop.executors.attempts import claim_attempt
from catsieve.loop.executors.job_directory import JobDirectory

claim_attempt(JobDirectory(Path()), 1)
"""


def test_only_one_concurrent_claim_succeeds(tmp_path):
    with ThreadPoolExecutor(8) as threads:
        attempt_numbers = list(threads.map(lambda _: claim_attempt(JobDirectory(tmp_path), 1), range(16)))
    assert [number for number in attempt_numbers if number] == [1]
    assert [path.name for path in tmp_path.iterdir()] == ["attempt-1"]


def test_owner_file_has_the_stored_keys(tmp_path):
    claim_attempt(JobDirectory(tmp_path), 1)
    expected = ["host", "pid", "born", "mark", "job", "slurm", "cluster", "claimed", "threads", "ranks"]
    assert list(read_record(tmp_path / "attempt-1" / "owner.json")) == expected


def test_zombie_owner_counts_as_dead(tmp_path):
    with subprocess.Popen([sys.executable, "-c", CLAIM_SCRIPT], cwd=tmp_path) as owner:
        os.waitid(os.P_PID, owner.pid, os.WEXITED | os.WNOWAIT)
        assert psutil.Process(owner.pid).status() == psutil.STATUS_ZOMBIE
        assert claim_attempt(JobDirectory(tmp_path), 1) == 2


@pytest.mark.parametrize(
    ("owner_changes", "heartbeat_age", "expected"),
    [
        ({}, 2 * HEARTBEAT_TIMEOUT_SECONDS, True),  # it may be suspended
        ({"born": -100}, 0, False),  # its pid was reused
        ({"host": "elsewhere"}, HEARTBEAT_TIMEOUT_SECONDS / 2, True),
        ({"host": "elsewhere"}, 2 * HEARTBEAT_TIMEOUT_SECONDS, False),
        ({"host": "elsewhere", "job": "slurm:gone"}, 60, False),
        ({"host": "elsewhere", "job": "slurm:gone"}, 0, True),  # a recent heartbeat overrides the listing
        ({"host": "elsewhere", "job": "slurm:pending"}, 2 * HEARTBEAT_TIMEOUT_SECONDS, True),
        ({"host": "elsewhere", "job": "slurm:unknown"}, 60, True),
        ({"host": "elsewhere", "job": "slurm:unknown"}, 2 * HEARTBEAT_TIMEOUT_SECONDS, False),
    ],
)
def test_liveness_follows_the_pid_heartbeat_and_batch_job(
    tmp_path, monkeypatch, owner_changes, heartbeat_age, expected
):
    monkeypatch.setattr(BatchQueue, "get_state", lambda queue, job_id: job_id)  # the id names the state
    job_directory = JobDirectory(tmp_path)
    attempt = job_directory.get_attempt_path(claim_attempt(job_directory, 1))
    owner_path = attempt / OWNER_FILE
    write_record(owner_path, read_record(owner_path) | owner_changes)
    os.utime(owner_path, (0, owner_path.stat().st_mtime - heartbeat_age))
    assert is_attempt_alive(attempt) == expected
