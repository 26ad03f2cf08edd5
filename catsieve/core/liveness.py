"""Liveness checks for the process that owns a claim, such as the driver lock or a job's attempt.

An owner record identifies the process. The modification time of its file is the owner's heartbeat.
"""

import os
import socket
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import psutil

HEARTBEAT_INTERVAL_SECONDS = 5.0
START_TIME_TOLERANCE_SECONDS = 2.0


def create_owner_record() -> dict[str, Any]:
    """Return the stored keys that identify this process: `host`, `pid` and its start time, `born`."""
    return {"host": socket.gethostname(), "pid": os.getpid(), "born": _get_start_time(os.getpid())}


def is_owner_local(owner: Mapping[str, Any]) -> bool:
    """Return whether the record `owner` is of a process on this host."""
    return owner["host"] == socket.gethostname()


def is_owner_alive(owner: Mapping[str, Any], owner_path: Path, timeout_seconds: float) -> bool:
    """Return whether the process in the record `owner` is alive.

    Args:
        owner: An owner record. A process on this host is looked up by its pid and start time.
        owner_path: The record's file, whose heartbeat decides for a process on another host.
        timeout_seconds: The age of the heartbeat at which that process counts as dead.
    """
    if is_owner_local(owner):
        return is_process_alive(owner["pid"], owner["born"])
    return time.time() - owner_path.stat().st_mtime < timeout_seconds


def is_process_alive(pid: int, start_time: float | None = None) -> bool:
    """Return whether process `pid` exists on this host and is not a zombie.

    `start_time`, from an owner record, distinguishes the process from a later one that reuses its pid.
    """
    try:
        if psutil.Process(pid).status() == psutil.STATUS_ZOMBIE:
            return False
        return start_time is None or abs(_get_start_time(pid) - start_time) < START_TIME_TOLERANCE_SECONDS
    except psutil.NoSuchProcess:
        return False


def _get_start_time(pid: int) -> float:
    """Return seconds since boot, which do not change when the system clock is set."""
    return psutil.Process(pid).create_time() - psutil.boot_time()
