import math

import pytest
from ase.build import molecule

from catsieve.core.jobs import Job
from catsieve.core.records import CHECKPOINT_FILE, write_record
from catsieve.loop.executors.job_directory import JobDirectory
from catsieve.loop.executors.retry_policy import (
    OUT_OF_TIME_MARKER,
    TIMED_OUT_MARKER,
    find_restart_checkpoint,
    get_abort_reason,
)

MARKER_BY_LETTER = {"c": "no-marker", "w": OUT_OF_TIME_MARKER, "t": TIMED_OUT_MARKER}


@pytest.mark.parametrize(
    ("history", "expected"),
    [
        ("W" * 20 + "C" * 20, None),
        ("WwwWwwCcccc", None),
        ("Wwww", "cluster.walltime"),
        ("Cccccc", "died 5 times"),
        ("TCT", None),
        ("TCTWT", "cluster.timeout"),
    ],
)
def test_attempts_without_progress_are_limited(tmp_path, history, expected):
    """Each letter is a crash, a walltime exit or a timeout. A capital means that the atoms moved."""
    job_directory = JobDirectory(tmp_path)
    atoms = molecule("N2")
    for attempt_number, letter in enumerate(history, 1):
        attempt = job_directory.get_attempt_path(attempt_number)
        attempt.mkdir()
        (attempt / MARKER_BY_LETTER[letter.lower()]).touch()
        atoms.positions[0, 2] += 0.01 * letter.isupper()
        write_record(attempt / CHECKPOINT_FILE, {"atoms": atoms, "force_calls": attempt_number})
    reason = get_abort_reason(job_directory.list_attempts())
    assert expected in reason if expected else reason is None


@pytest.mark.parametrize(
    ("bond_length", "is_valid"), [(1.05, True), (0.2, False), (4.0, False), (math.nan, False)]
)
def test_retry_restarts_from_a_valid_geometry_with_its_step_count_reset(tmp_path, bond_length, is_valid):
    last_atoms = molecule("N2")
    last_atoms.positions[:, 2] = [0, bond_length]
    failed_directory = JobDirectory.for_job(Job("gas", "N2", molecule("N2")), {}, tmp_path)
    attempt = failed_directory.get_attempt_path(1)
    attempt.mkdir(parents=True)
    write_record(attempt / CHECKPOINT_FILE, {"atoms": last_atoms, "force_calls": 200})

    retry_job = Job("gas", "N2", molecule("N2"), retry=1)
    retry_directory = JobDirectory.for_job(retry_job, {}, tmp_path)
    expected = {"atoms": last_atoms, "force_calls": 0} if is_valid else None
    assert retry_directory != failed_directory
    assert find_restart_checkpoint(retry_directory, retry_job) == expected
