"""Building job scripts, and checking that this machine can drive the configured cluster.

Every name and path in a script is quoted, so that neither the shell nor the batch system interprets it.
"""

import os
import shlex
import shutil
import socket
import sys
from contextlib import suppress
from pathlib import Path

import psutil

from catsieve.core.errors import InputError
from catsieve.core.job_kinds import JobKind, list_job_kinds
from catsieve.loop.config import BATCH_KINDS, ClusterConfig, parse_seconds
from catsieve.loop.executors import environment
from catsieve.loop.executors.batch_queue import BATCH_SYSTEMS
from catsieve.loop.executors.interface import get_worker_pools

WORKER_MODULE = "catsieve.loop.executors.worker"
WORKERS_DIRECTORY = "workers"  # in the campaign's directory; holds credentials, scripts and logs
WALLTIME_MARGIN_SECONDS = 300  # for the last checkpoint and cleanup; at most a tenth of the walltime
MIN_WALLTIME_SECONDS = 60
WORKER_MEMORY_BYTES = 200_000_000  # a Dask worker and its runner, without the calculation itself


def build_job_script(
    config: ClusterConfig, kind: JobKind, command: str, working_directory: Path | None = None
) -> str:
    """Return a bash script that runs `command` with the site's directives and setup lines.

    Args:
        config: The [cluster] section. Without a batch system, the script only sets the thread counts.
        kind: The job kind whose resources the script requests.
        command: Shell code, which the caller has quoted.
        working_directory: Where `command` runs; by default, the directory from which it was submitted.
    """
    config = config.for_job_kind(kind)
    is_batch = config.kind in BATCH_KINDS
    lines = ["#!/usr/bin/env bash"]
    if is_batch:
        from catsieve.loop.executors.batch_directives import make_jobqueue_job  # Dask is slow to import

        # The deadline is set before the setup lines, whose run time counts toward the walltime.
        lines += [make_jobqueue_job(config).job_header, "", *_build_deadline_exports(config)]
    assignments = [f"{name}={config.threads}" for name in environment.THREAD_COUNT_VARIABLES]
    lines.append(f"export {' '.join(assignments)}")
    if config.kind == "slurm":  # In Slurm 22.05 to 23.02, srun does not inherit --cpus-per-task.
        lines.append(f"export SRUN_CPUS_PER_TASK={config.threads}")
    if is_batch:
        lines += config.setup
    if working_directory is not None:
        lines.append(f"cd {quote_shell_word(working_directory.absolute())} || exit")
    elif config.kind == "pbs":  # The other systems start in the submission directory.
        lines.append('cd "$PBS_O_WORKDIR" || exit')
    return "\n".join([*lines, command, ""])


def build_worker_script(config: ClusterConfig, kind: JobKind, campaign_directory: Path) -> str | None:
    """Return the script that starts a Dask worker for `kind`, or None if `config` has no batch system."""
    if config.kind not in BATCH_KINDS:
        return None
    lines = []
    if python_path := environment.get_python_path():
        quoted_path = quote_shell_word(os.pathsep.join(map(str, python_path)))
        lines.append(f"export PYTHONPATH={quoted_path}${{PYTHONPATH:+:$PYTHONPATH}}")
    worker_command = f"{quote_shell_word(sys.executable)} -P -m {WORKER_MODULE}"
    lines += [
        "# A calculation keeps descriptor 3 open, so this job outlasts the worker and the driver.",
        f"{environment.LIFELINE_VARIABLE}=3 {worker_command} 3>&1 1>&2 | cat",
    ]
    return build_job_script(config, kind, "\n".join(lines), campaign_directory.resolve() / WORKERS_DIRECTORY)


def quote_shell_word(text: str | Path) -> str:
    """Quote `text` as one shell word on one line. Some batch systems read directives from any line."""
    lines = os.fspath(text).split("\n")
    return "$'\\n'".join("$'\\r'".join(map(shlex.quote, line.split("\r"))) for line in lines)


def check_cluster(config: ClusterConfig) -> None:
    """Raise InputError if this machine cannot drive the cluster in `config`."""
    if config.kind == "local":
        _check_local_worker_count(config)
    if config.kind not in BATCH_KINDS:
        return
    system = BATCH_SYSTEMS[config.kind]
    for program in (system.submit_program, system.list_command[0]):
        if shutil.which(program) is None:
            raise InputError(
                f'cluster.kind is "{config.kind}", but there is no {program} on PATH: run the campaign on '
                'a login node, or set kind = "local"'
            )
    get_driver_address(config.interface)
    for kind in list_job_kinds():
        if parse_seconds(config.for_job_kind(kind).walltime) < MIN_WALLTIME_SECONDS:
            raise InputError(
                f'cluster.walltime of {kind.resources} jobs is under a minute; write hours as "12:00:00"'
            )


def get_driver_address(interface: str | None) -> str:
    """Return the IPv4 address on which compute nodes reach the driver.

    Args:
        interface: The network interface to use, or None for any. The order of preference is the address
            that this host's name resolves to, then any other, then a loopback address.

    Raises:
        InputError: `interface` has no IPv4 address.
    """
    addresses = [
        entry.address
        for name, entries in psutil.net_if_addrs().items()
        for entry in entries
        if entry.family == socket.AF_INET and interface in (None, name)
    ]
    if not addresses:
        choices = ", ".join(psutil.net_if_addrs())
        raise InputError(f"cluster.interface: {interface!r} has no IPv4 address here; use one of {choices}")
    hostname_address = None
    with suppress(OSError):
        hostname_address = socket.gethostbyname(socket.gethostname())
    return min(addresses, key=lambda address: (address.startswith("127."), address != hostname_address))


def _check_local_worker_count(config: ClusterConfig) -> None:
    worker_count = sum(pool.slot_count for pool in get_worker_pools(config))
    memory_bytes = psutil.virtual_memory().total
    max_worker_count = max(memory_bytes // WORKER_MEMORY_BYTES, 2)
    if worker_count > max_worker_count:
        raise InputError(
            f"cluster.workers asks for {worker_count} local workers; the {memory_bytes / 1e9:.0f} GB of this "
            f'machine hold at most {max_worker_count}. Lower it, or use a batch system: kind = "slurm"'
        )


def _build_deadline_exports(config: ClusterConfig) -> list[str]:
    """Return the shell lines that export the batch job's id and its deadline."""
    walltime_seconds = parse_seconds(config.walltime)
    margin_seconds = min(WALLTIME_MARGIN_SECONDS, walltime_seconds // 10)
    end_time = f"$(date +%s) + {walltime_seconds}"
    if config.kind == "slurm":
        end_time = f"${{SLURM_JOB_END_TIME:-{end_time}}}"  # this variable accounts for --time-min
    job_variable = BATCH_SYSTEMS[config.kind].job_variable
    return [
        f'export {environment.BATCH_JOB_VARIABLE}="{config.kind}:${{{job_variable}%%.*}}"',
        f"export {environment.DEADLINE_VARIABLE}=$(({end_time} - {margin_seconds}))",
    ]
