import json
import os
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from catsieve.core.errors import InputError
from catsieve.loop.lock import DriverLock

HOLD_LOCK_SCRIPT = """
import pathlib, sys
from catsieve.loop.lock import DriverLock
with DriverLock(pathlib.Path(sys.argv[1])):
    print(flush=True)
    sys.stdin.read()
"""


@pytest.fixture
def lock_holder(tmp_path):
    """A subprocess that holds the lock of `tmp_path`."""
    command = [sys.executable, "-c", HOLD_LOCK_SCRIPT, tmp_path]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        yield process


@pytest.fixture
def remote_claim_path(tmp_path, monkeypatch):
    """The claim of a driver on another host, whose heartbeat times out after one second."""
    monkeypatch.setattr("catsieve.loop.lock.HEARTBEAT_INTERVAL_SECONDS", 0.1)
    monkeypatch.setattr("catsieve.loop.lock.HEARTBEAT_TIMEOUT_SECONDS", 1.0)
    return write_claim(tmp_path, "another-node")


def write_claim(directory, host):
    path = directory / "drivers" / "1.json"
    path.parent.mkdir()
    path.write_text(json.dumps({"number": 1, "host": host, "pid": os.getpid(), "born": -9}))
    return path


def test_live_driver_blocks_the_lock(tmp_path, lock_holder):
    with pytest.raises(InputError, match=f"pid {lock_holder.pid}"), DriverLock(tmp_path):
        pass


def test_killed_driver_does_not_block_the_lock(tmp_path, lock_holder):
    lock_holder.kill()
    os.waitid(os.P_PID, lock_holder.pid, os.WEXITED | os.WNOWAIT)  # leaves it a zombie
    with DriverLock(tmp_path) as lock:
        assert lock.get_owner().pid == os.getpid()
    assert lock.get_owner() is None


def test_process_that_reuses_the_pid_is_not_the_owner(tmp_path):
    write_claim(tmp_path, socket.gethostname())
    assert DriverLock(tmp_path).get_owner() is None


def test_only_one_concurrent_driver_gets_the_lock(tmp_path):
    barrier = threading.Barrier(8)

    def acquire_lock(_):
        barrier.wait()
        try:
            return DriverLock(tmp_path).__enter__()
        except InputError:
            return None

    with ThreadPoolExecutor(8) as threads:
        (lock,) = filter(None, threads.map(acquire_lock, range(8)))
    lock.__exit__()


def test_remote_driver_with_a_heartbeat_blocks_the_lock(tmp_path, remote_claim_path):
    threading.Timer(0.2, os.utime, [remote_claim_path]).start()
    with pytest.raises(InputError, match="another-node"), DriverLock(tmp_path):
        pass


def test_remote_driver_loses_the_lock_after_the_heartbeat_timeout(tmp_path, remote_claim_path):
    heartbeat_time = remote_claim_path.stat().st_mtime
    with DriverLock(tmp_path) as lock:
        assert time.time() - heartbeat_time >= 1.0
        lock.check_ownership()
        suspended_lock = DriverLock(tmp_path)
        suspended_lock.claim_number = 1
        with pytest.raises(RuntimeError, match="taken over"):
            suspended_lock.check_ownership()
