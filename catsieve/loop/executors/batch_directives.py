"""Batch script directives, from dask-jobqueue's job classes.

The classes' requests for a Dask worker's cores and memory are replaced by those of an MPI calculation.
No directive contains a path, because each batch system quotes and expands paths differently.
"""

import math
import shlex
from typing import Any

from dask_jobqueue.core import Job as JobqueueJob
from dask_jobqueue.lsf import LSFJob
from dask_jobqueue.pbs import PBSJob
from dask_jobqueue.sge import SGEJob
from dask_jobqueue.slurm import SLURMJob

from catsieve.loop.config import ClusterConfig, parse_megabytes, parse_seconds

JOB_NAME = "catsieve"
DIRECTIVE_PREFIXES = ("#SBATCH", "#PBS", "#BSUB", "#$")


def make_jobqueue_job(config: ClusterConfig) -> JobqueueJob:
    """Return the dask-jobqueue job that has the header, and the submit and cancel commands, for `config`.

    `config` has one job kind's overrides applied. Requeueing is disabled, so that a job id identifies one
    run and its state says whether that run is alive.
    """
    factories = {"slurm": _make_slurm_job, "pbs": _make_pbs_job, "sge": _make_sge_job, "lsf": _make_lsf_job}
    return factories[config.kind](config)


def _make_slurm_job(config: ClusterConfig) -> JobqueueJob:
    directives = [f"--nodes={config.nodes}", f"--ntasks={config.ranks}", f"--cpus-per-task={config.threads}"]
    if config.nodes > 1:
        directives.append(f"--ntasks-per-node={config.ranks // config.nodes}")
    if config.memory:
        directives.append(f"--mem={parse_megabytes(config.memory)}M")
    directives.append("--no-requeue")
    skipped = ["#SBATCH -n 1", "#SBATCH --cpus-per-task=", "#SBATCH --mem="]
    options = _get_common_options(config, directives, skipped)
    return SLURMJob(account=_quote_name(config.account), walltime=_format_walltime(config), **options)


def _make_pbs_job(config: ClusterConfig) -> JobqueueJob:
    ranks_per_node = config.ranks // config.nodes
    chunk = f"ncpus={ranks_per_node * config.threads}:mpiprocs={ranks_per_node}:ompthreads={config.threads}"
    if config.memory:
        chunk += f":mem={parse_megabytes(config.memory)}MB"
    # Torque has no `select`, so its users write their own resource request.
    has_user_request = any("select=" in line or "nodes=" in line for line in config.directives)
    skipped = ["#PBS -l select="] if has_user_request else []
    return PBSJob(
        account=_quote_name(config.account),
        walltime=_format_walltime(config),
        resource_spec=f"select={config.nodes}:{chunk}",
        **_get_common_options(config, ["-S /bin/bash", "-V", "-j oe", "-r n"], skipped),
    )


def _make_sge_job(config: ClusterConfig) -> JobqueueJob:
    core_count = config.ranks * config.threads
    directives = ["-S /bin/bash", "-V", "-r n"]
    if core_count > 1:
        directives.append(f"-pe {_quote_name(config.parallel_environment)} {core_count}")
    if config.memory:
        megabytes_per_core = math.ceil(parse_megabytes(config.memory) * config.nodes / core_count)
        directives.append(f"-l h_vmem={megabytes_per_core}M")
    options = _get_common_options(config, directives, skipped=[])
    return SGEJob(project=_quote_name(config.account), walltime=_format_walltime(config), **options)


def _make_lsf_job(config: ClusterConfig) -> JobqueueJob:
    core_count = config.ranks * config.threads
    cores_per_node = core_count // config.nodes
    directives = [f"-n {core_count}", f'-R "span[ptile={cores_per_node}]"', "-o lsf-%J.out", "-rn"]
    if config.memory:
        directives.append(f"-M {parse_megabytes(config.memory)}MB")
    if config.account:
        directives.append(f"-P {_quote_name(config.account)}")
    options = _get_common_options(config, directives, skipped=["#BSUB -n ", "#BSUB -M "])
    walltime_minutes = math.ceil(parse_seconds(config.walltime) / 60)
    return LSFJob(name=JOB_NAME, walltime=str(walltime_minutes), lsf_units="mb", **options)


def _get_common_options(config: ClusterConfig, directives: list[str], skipped: list[str]) -> dict[str, Any]:
    """Return options that add `directives` and the user's, and drop dask-jobqueue's lines in `skipped`."""
    return {
        "job_name": JOB_NAME,
        "queue": _quote_name(config.queue),
        "cores": 1,  # dask-jobqueue requires cores and memory, but their directives are skipped
        "memory": "1GB",
        "job_directives_skip": skipped,
        "job_extra_directives": directives + [_strip_prefix(line) for line in config.directives],
    }


def _strip_prefix(directive: str) -> str:
    """Remove a prefix such as "#SBATCH" from a `directive` that was pasted from a script."""
    first_word, _, remainder = directive.strip().partition(" ")
    return remainder.strip() if first_word in DIRECTIVE_PREFIXES else directive.strip()


def _quote_name(name: str | None) -> str | None:
    return name and shlex.quote(name)


def _format_walltime(config: ClusterConfig) -> str:
    minutes, seconds = divmod(parse_seconds(config.walltime), 60)
    return f"{minutes // 60:02}:{minutes % 60:02}:{seconds:02}"
