"""Atomic file writes, the cache directory and detection of a full disk."""

import errno
import os
import tempfile
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

PROBE_BYTES = 2**20
DISK_FULL_TIMEOUT_SECONDS = 1800.0


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path that replaces `path` when the block ends without an exception.

    Readers see either the old file or the complete new one. The temporary path is hidden, is in the same
    directory and has the same suffix. The block must create the file, and sync it if it has to survive a
    crash of the file system.
    """
    temporary_path = path.with_name(f".{path.stem}.{uuid.uuid4().hex}{path.suffix}")
    try:
        yield temporary_path
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


def get_cache_directory() -> Path:
    """Return `CATSIEVE_CACHE`, or else catsieve's directory in the user's cache. It may not exist."""
    if directory := os.environ.get("CATSIEVE_CACHE"):
        return Path(directory)
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "catsieve"


def is_disk_full_error(error: BaseException) -> bool:
    """Return whether `error` reports a full disk or an exceeded quota."""
    return isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT)


def check_disk_space(directory: Path) -> None:
    """Raise OSError unless PROBE_BYTES can be written in `directory`. Only a write detects a quota."""
    with tempfile.TemporaryFile(dir=directory) as probe:
        probe.write(os.urandom(PROBE_BYTES))  # random, so that the file system cannot compress it
        probe.flush()
        os.fsync(probe.fileno())


def retry_while_disk_full(write: Callable[[], None]) -> None:
    """Call `write` once a second until it succeeds.

    Raises:
        OSError: The disk is still full after DISK_FULL_TIMEOUT_SECONDS, or `write` failed for another reason.
    """
    deadline = time.monotonic() + DISK_FULL_TIMEOUT_SECONDS
    while True:
        try:
            return write()
        except OSError as error:
            if not is_disk_full_error(error) or time.monotonic() > deadline:
                raise
        time.sleep(1.0)
