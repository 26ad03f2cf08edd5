"""The wavefunctions of paused jobs, which speed up a continuation and may be deleted at any time.

While a job is paused they are in RESTART_DIRECTORY of its job directory, and while it runs, in that of its
attempt.
"""

import shutil
from contextlib import suppress
from pathlib import Path

from catsieve.loop.executors.job_directory import JobDirectory
from catsieve.simulators.interface import RESTART_DIRECTORY


def move_restart_files(source: Path, destination: Path) -> None:
    """Move RESTART_DIRECTORY from the directory `source` to `destination`, if it exists and can be moved."""
    with suppress(OSError):
        (source / RESTART_DIRECTORY).rename(destination / RESTART_DIRECTORY)


def delete_restart_files(campaign_directory: Path) -> None:
    """Delete the restart files of all paused jobs under `campaign_directory`."""
    for path in _find_restart_directories(campaign_directory):
        shutil.rmtree(path, ignore_errors=True)


class RestartStorage:
    """Keeps the restart files under `campaign_directory` within `max_bytes`, by deleting the oldest."""

    def __init__(self, campaign_directory: Path, max_bytes: float) -> None:
        self._max_bytes = max_bytes
        usage = {path: _measure_directory(path) for path in _find_restart_directories(campaign_directory)}
        self._sizes = {path: usage[path][1] for path in sorted(usage, key=usage.__getitem__)}  # oldest first

    def add_job(self, job_directory: JobDirectory) -> None:
        """Count the files of the job that has paused in `job_directory`, and enforce the limit."""
        self.remove_job(job_directory)
        path = job_directory.path / RESTART_DIRECTORY
        self._sizes[path] = _measure_directory(path)[1]
        excess_bytes = sum(self._sizes.values()) - self._max_bytes
        while excess_bytes > 0:
            oldest_path = next(iter(self._sizes))
            excess_bytes -= self._sizes.pop(oldest_path)
            shutil.rmtree(oldest_path, ignore_errors=True)

    def remove_job(self, job_directory: JobDirectory) -> None:
        """Stop counting the files in `job_directory`, because its job continues."""
        self._sizes.pop(job_directory.path / RESTART_DIRECTORY, None)


def _find_restart_directories(campaign_directory: Path) -> list[Path]:
    paths = (directory.path / RESTART_DIRECTORY for directory in JobDirectory.find_all(campaign_directory))
    return [path for path in paths if path.is_dir()]


def _measure_directory(path: Path) -> tuple[float, int]:
    """Return the latest modification time of the files under `path`, and their size in bytes."""
    stats = []
    with suppress(FileNotFoundError):  # A runner has taken them.
        stats = [file.stat() for file in path.rglob("*")]
    return max((stat.st_mtime for stat in stats), default=0.0), sum(stat.st_size for stat in stats)
