"""Terminating all processes that one attempt started, and no others.

Signaling a process group is not enough. mpirun puts each rank in a group of its own. The ranks of an srun
are children of Slurm, on any node, and keep running when that srun is killed.
"""

import os
import re
import shutil
import signal
import socket
import subprocess
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

from catsieve.core.liveness import is_process_alive
from catsieve.loop.executors.batch_queue import run_batch_command
from catsieve.loop.executors.environment import ATTEMPT_VARIABLE

SIGKILL_DELAY_SECONDS = 10.0  # after SIGTERM, on which an MPI launcher terminates its ranks on other nodes
TERMINATION_TIMEOUT_SECONDS = 300.0
SLURM_STEP_PATTERN = re.compile(r"^StepId=(\S+\.\d+) .*SrunHost:Pid=([^.:]+)\S*:(\d+)", re.MULTILINE)


def terminate_attempt_processes(owner: Mapping[str, Any], attempt: Path) -> None:
    """Terminate an attempt's processes on this host and its orphaned Slurm steps, and wait for their exit.

    Args:
        owner: The attempt's owner record.
        attempt: The attempt directory.

    Raises:
        TimeoutError: Their exit is not confirmed within TERMINATION_TIMEOUT_SECONDS.
    """
    start_time = time.monotonic()
    signaled: set[psutil.Process] = set()
    while True:
        should_kill = time.monotonic() - start_time > SIGKILL_DELAY_SECONDS
        processes = _find_processes(owner, attempt)
        for process in processes:
            if should_kill or process not in signaled:  # on a second SIGTERM, mpirun abandons its ranks
                with suppress(psutil.Error):
                    process.send_signal(signal.SIGKILL if should_kill else signal.SIGTERM)
                signaled.add(process)
        step_ids = [] if processes else _find_orphaned_steps(owner.get("slurm"))
        if not processes and step_ids == []:
            return
        if time.monotonic() - start_time > TERMINATION_TIMEOUT_SECONDS:
            remaining = [process.pid for process in processes] or step_ids or "Slurm does not respond"
            raise TimeoutError(f"cannot confirm that {attempt} has ended on {owner['host']}: {remaining}")
        if step_ids:
            with suppress(OSError, subprocess.SubprocessError):
                run_batch_command(["scancel", "--signal=KILL", *step_ids])
        time.sleep(0.1 if processes else 2.0)


def _find_processes(owner: Mapping[str, Any], attempt: Path) -> list[psutil.Process]:
    processes = []
    user_id = os.getuid()
    for pid in set(psutil.pids()) - {os.getpid()}:
        with suppress(psutil.Error, OSError):
            process = psutil.Process(pid)
            is_member = process.uids().real == user_id and _belongs_to_attempt(process, owner, attempt)
            if is_member and process.status() != psutil.STATUS_ZOMBIE:
                processes.append(process)
    return processes


def _belongs_to_attempt(process: psutil.Process, owner: Mapping[str, Any], attempt: Path) -> bool:
    if process.pid == owner["pid"]:
        return is_process_alive(owner["pid"], owner["born"])
    # A later session can reuse the runner's session id, unless the calling process is still in it.
    session_id = os.getsid(process.pid)
    if session_id == owner["pid"] and (
        session_id == os.getsid(0) or Path(process.cwd()).is_relative_to(attempt.resolve())
    ):
        return True
    return "mark" in owner and process.environ().get(ATTEMPT_VARIABLE) == owner["mark"]


def _find_orphaned_steps(slurm_job_id: str | None) -> list[str] | None:
    """Return the steps whose srun ran on this host and has exited, or None if Slurm does not respond."""
    if slurm_job_id is None or shutil.which("scontrol") is None:
        return []
    try:
        listing = run_batch_command(["scontrol", "--oneliner", "show", "step", slurm_job_id])
    except subprocess.CalledProcessError as error:
        return [] if re.search("not found|Invalid job id", error.stdout + error.stderr) else None
    except subprocess.TimeoutExpired:
        return None
    local_host = socket.gethostname().partition(".")[0]
    current_step_id = f"{slurm_job_id}.{os.environ.get('SLURM_STEP_ID')}"
    return [
        step_id
        for step_id, srun_host, srun_pid in SLURM_STEP_PATTERN.findall(listing)
        if srun_host == local_host and step_id != current_step_id and not is_process_alive(int(srun_pid))
    ]
