"""Which checkpoint a new attempt starts from, and when repeated attempts fail the job.

`attempts` is a job's list of attempt directories, oldest first.
"""

from itertools import takewhile
from pathlib import Path
from typing import Any

import numpy as np
from ase import Atoms
from ase.io.jsonio import encode

from catsieve.core.jobs import Job
from catsieve.core.records import CHECKPOINT_FILE, read_record
from catsieve.loop.executors.attempts import get_elapsed_seconds
from catsieve.loop.executors.job_directory import JobDirectory

# Empty files that say why an attempt ended without a result. An attempt with none of them crashed.
TIMED_OUT_MARKER = "timed-out"  # cluster.timeout
FULL_DISK_MARKER = "full-disk"
OUT_OF_TIME_MARKER = "out-of-time"  # cluster.walltime
PAUSED_MARKER = "paused"  # its result is removed when the job continues
EXIT_MARKERS = (PAUSED_MARKER, TIMED_OUT_MARKER, FULL_DISK_MARKER, OUT_OF_TIME_MARKER)

MAX_TIMEOUTS = 3
# These two count attempts without progress. With progress, simulator.max_steps is the limit.
MAX_WALLTIME_EXITS = 3
MAX_CRASHES = 5

MIN_ATOM_DISTANCE_ANGSTROM = 0.5  # a shorter distance means that the optimizer diverged


def find_restart_checkpoint(job_directory: JobDirectory, job: Job) -> dict[str, Any] | None:
    """Return the checkpoint from which the next attempt at `job` starts, or None to start from `job.atoms`.

    This is the latest checkpoint in `job_directory`. A retry that has none starts from the previous
    directory's last geometry, if that is valid, with its step count reset.
    """
    checkpoint = _read_latest_checkpoint(job_directory.list_attempts())
    if checkpoint or not job.retry:
        return checkpoint
    checkpoint = _read_latest_checkpoint(job_directory.for_retry(job.retry - 1).list_attempts())
    if checkpoint is None or job.kind.runner:  # a kind with its own runner has its own checkpoint format
        return checkpoint
    atoms = checkpoint.get("atoms")  # a plug-in's checkpoint may have none
    if isinstance(atoms, Atoms) and _is_valid_restart_geometry(atoms, job):
        return {"atoms": atoms, "force_calls": 0}
    return None


def read_exit_marker(attempt: Path) -> str | None:
    """Return the first of EXIT_MARKERS that exists in `attempt`, or None."""
    return next((marker for marker in EXIT_MARKERS if (attempt / marker).exists()), None)


def get_seconds_since_timeout(attempts: list[Path]) -> float:
    """Return the run time of the `attempts` after the last one that timed out, or of all if none did."""
    counted = takewhile(lambda attempt: read_exit_marker(attempt) != TIMED_OUT_MARKER, reversed(attempts))
    return sum(map(get_elapsed_seconds, counted))


def get_abort_reason(attempts: list[Path]) -> str | None:
    """Return why the job fails after these unsuccessful `attempts`, or None if it gets another."""
    markers = [read_exit_marker(attempt) for attempt in attempts]
    if markers.count(TIMED_OUT_MARKER) >= MAX_TIMEOUTS:
        return f"it exceeded cluster.timeout {MAX_TIMEOUTS} times"
    numbers = range(len(attempts), 0, -1)
    last_progress_number = next((number for number in numbers if _has_progressed(attempts[:number])), 0)
    markers_without_progress = markers[last_progress_number:]
    if markers_without_progress.count(OUT_OF_TIME_MARKER) >= MAX_WALLTIME_EXITS:
        return (
            f"it made no progress in {MAX_WALLTIME_EXITS} allocations: "
            "raise cluster.walltime or cluster.ranks"
        )
    if markers_without_progress.count(None) >= MAX_CRASHES:
        return f"its process died {MAX_CRASHES} times without progress, perhaps for lack of memory"
    return None


def _read_latest_checkpoint(attempts: list[Path]) -> dict[str, Any] | None:
    checkpoints = (read_record(attempt / CHECKPOINT_FILE) for attempt in reversed(attempts))
    return next(filter(None, checkpoints), None)


def _has_progressed(attempts: list[Path]) -> bool:
    """Return whether the last attempt changed the checkpoint. Re-evaluating a geometry is not progress."""
    before = _encode_progress(_read_latest_checkpoint(attempts[:-1]))
    return _encode_progress(_read_latest_checkpoint(attempts)) != before


def _encode_progress(checkpoint: dict[str, Any] | None) -> str:
    """Return the geometry in `checkpoint` as JSON, or the whole checkpoint if it has no geometry."""
    atoms = checkpoint.get("atoms") if checkpoint else None
    if isinstance(atoms, Atoms):
        # Adding 0.0 converts -0.0 to 0.0.
        return encode([atoms.positions.round(5) + 0.0, atoms.cell.array.round(5) + 0.0])
    return encode(checkpoint)


def _is_valid_restart_geometry(atoms: Atoms, job: Job) -> bool:
    from catsieve.simulators.anomalies import find_anomaly  # slow to import, and rarely needed

    if not np.array_equal(atoms.numbers, job.atoms.numbers) or not np.isfinite(atoms.positions).all():
        return False
    distances = atoms.get_all_distances(mic=True)[np.triu_indices(len(atoms), 1)]
    if not (distances > MIN_ATOM_DISTANCE_ANGSTROM).all():
        return False
    return not find_anomaly(job.kind, job.atoms, atoms)
