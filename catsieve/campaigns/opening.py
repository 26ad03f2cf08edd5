"""Opening a campaign for writing: its directory, lock, log file and store."""

import logging
import shutil
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from catsieve.campaigns.logs import attach_log_handler
from catsieve.core.errors import InputError
from catsieve.loop.lock import DriverLock
from catsieve.storage.database import DATABASE_FILE, JOURNAL_FILE, LOG_FILE
from catsieve.storage.forecast import FORECAST_FILE
from catsieve.storage.store import Store, check_store
from catsieve.surrogates.config import MODEL_FILE


@contextmanager
def open_for_writing(
    directory: Path, require_new: bool = False, keep_blank: bool = False
) -> Iterator[tuple[Store, DriverLock]]:
    """Take the campaign's lock, and yield its writable store and the lock.

    Args:
        directory: The campaign's directory. It and the store are created if they do not exist.
        require_new: Reject a campaign that has submitted jobs. Imported runs, pins and vetoes do not count.
        keep_blank: Do not recreate a store that holds only what follows from the config.

    Raises:
        InputError: The campaign is rejected, a driver is running, or `directory` cannot be used.
    """
    with (
        _create_directory(directory),
        DriverLock(directory) as lock,
        attach_log_handler(_create_log_handler(directory)),
        closing(_open_or_create_store(directory, require_new, keep_blank)) as store,
    ):
        try:
            yield store, lock
        except sqlite3.DatabaseError:
            check_store(directory)  # it may have been damaged since it was opened
            raise


def refuse_saved_model(directory: Path) -> None:
    """Raise InputError if `directory` holds a trained model and no store."""
    if (directory / MODEL_FILE).exists() and not (directory / DATABASE_FILE).exists():
        raise InputError(f"{directory} holds a model; set another `directory` in the config")


def _open_or_create_store(directory: Path, require_new: bool, keep_blank: bool) -> Store:
    """Return the writable store. A blank one comes from an interrupted start, and is recreated."""
    if snapshot := Store.open(directory):
        with closing(snapshot):
            is_blank = snapshot.is_blank()
            has_submitted_jobs = snapshot.has_submitted_jobs()
        if has_submitted_jobs and require_new:
            raise InputError(
                f"{directory} already holds a campaign; continue it with `campaign resume`, "
                "or set another `directory` in the config"
            )
        if (keep_blank or not is_blank) and (store := Store.open(directory, write=True)):
            return store
    refuse_saved_model(directory)
    for name in (DATABASE_FILE, JOURNAL_FILE, FORECAST_FILE):
        (directory / name).unlink(missing_ok=True)
    return Store.create(directory)


@contextmanager
def _create_directory(directory: Path) -> Iterator[None]:
    """Create `directory` if it is missing. A new one is removed on an InputError if its store is blank."""
    is_new = True
    try:
        directory.mkdir(parents=True)
    except OSError as error:
        if not directory.is_dir():
            raise InputError(f"directory: cannot make {directory} ({error.strerror}); set another") from error
        is_new = False
    try:
        yield
    except InputError:
        if is_new and not DriverLock(directory).get_owner() and (store := Store.open(directory)):
            with closing(store):
                is_blank = store.is_blank()
            if is_blank:
                shutil.rmtree(directory)
        raise


def _create_log_handler(directory: Path) -> logging.Handler:
    handler = logging.FileHandler(directory / LOG_FILE, encoding="utf-8")
    handler.setFormatter(logging.Formatter("%(asctime)s %(message)s"))
    return handler
