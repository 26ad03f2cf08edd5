"""The SQLite file behind a store: creating, writing, reading, migrating and checking it.

Nothing here depends on file locks, which a network file system may lack or keep local to each host.
`DriverLock` admits one writer. A reader opens the file as immutable, so that SQLite neither locks it nor
rolls back its journal, and repeats any read that a commit overlapped.
"""

import fcntl
import itertools
import os
import shutil
import sqlite3
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from importlib.resources import files
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from catsieve import __version__
from catsieve.core.errors import InputError
from catsieve.core.files import write_atomically

FORMAT_VERSION = 3
MAX_PLAUSIBLE_FORMAT_VERSION = 100  # a higher number is a damaged header, not a later release
DATABASE_FILE = "campaign.sqlite"
JOURNAL_FILE = f"{DATABASE_FILE}-journal"
LOG_FILE = "campaign.log"
HEADER_BYTES = 100  # of a database, including the counter that every commit increments
TIMEOUT_SECONDS = 600.0  # for a read between commits, or a write while another program locks the file
COMMIT_TIMEOUT_SECONDS = 0.25  # after which a reader attributes a hot journal to a killed writer
POLL_SECONDS = 0.002

# Rows are appended to these, or filled in as their job ends. A reader leaves them in the file.
LARGE_TABLES = ("slabs", "placements", "pool", "geometries", "archive", "steps", "prerelaxations")

# SQLite checks its own structure, but not the values in it. These hold for every valid row.
ROW_CONSTRAINTS = {
    "runs": "json_valid(config) AND json_valid(settings)",
    "slabs": "json_valid(atoms)",
    "placements": "length(positions) = 6 * length(numbers)",
    "pool": "json_valid(levels) AND length(codes) % 4 = 0",
    "reactions": "json_valid(gases)",
    "jobs": "json_valid(notes) "
    "AND state IN ('running', 'again', 'done', 'paused', 'stopped', 'anomalous', 'failed')",
    "geometries": "json_valid(start) AND json_valid(coalesce(relaxed, 0)) "
    "AND json_valid(task) AND json_valid(facts)",
    "archive": "json_valid(record)",
    "steps": "json_valid(atoms) AND length(steps) % (48 * json_array_length(atoms, '$.numbers') + 9) = 0",
    "potential": "json_valid(source) AND json_valid(reference_config)",
    "prerelaxations": "length(positions) % 12 = 0 AND length(features) % 2 = 0 "
    "AND length(feature_changes) % 4 = 0",
}

# SQLite error codes that do not indicate a damaged file.
ENVIRONMENT_ERRORS = ("BUSY", "CANTOPEN", "FULL", "IOERR", "NOMEM", "PERM", "READONLY")


class StoreDamagedError(InputError):
    """The store is unreadable or missing, although the directory holds a campaign."""

    def __init__(self, directory: Path, damage: str) -> None:
        super().__init__(
            f"{directory / DATABASE_FILE} is {damage}; `campaign rebuild CONFIG` restores the results "
            "without calculating anything, and `campaign resume CONFIG` does so and continues"
        )


def create_database(directory: Path) -> sqlite3.Connection:
    """Create an empty database in `directory`, and return a writer's connection."""
    (directory / DATABASE_FILE).touch()
    return migrate_database(_connect_writer(directory / DATABASE_FILE), 0)


def create_in_memory(version: int = FORMAT_VERSION) -> sqlite3.Connection:
    """Return an empty database of format `version` that has no file."""
    return migrate_database(sqlite3.connect(":memory:", isolation_level=None), 0, version)


def open_database(directory: Path, write: bool) -> sqlite3.Connection | None:
    """Open the database in `directory`. Only a writer changes the file, even one of an older format.

    Returns:
        A writer's connection if `write`, else a snapshot. None if no campaign has been started there.

    Raises:
        StoreDamagedError: A campaign has been started, and the file is missing or cannot be opened.
        InputError: The file has a newer format.
    """
    path = directory / DATABASE_FILE

    def open_file() -> sqlite3.Connection | None:
        with suppress(FileNotFoundError, NotADirectoryError), detect_damage(directory):
            return _open_writer(path) if write else _open_reader(path)
        return None

    connection = open_file()
    if connection is None and _has_results(directory):
        connection = open_file()  # a driver may have created it since
        if connection is None:
            raise StoreDamagedError(directory, "empty" if path.exists() else "missing")
    return connection


def migrate_database(
    connection: sqlite3.Connection, version: int, target: int = FORMAT_VERSION
) -> sqlite3.Connection:
    """Bring `connection` from format `version` to format `target`, in one transaction, and return it."""
    if version < target:
        schema = files(__package__).joinpath("schema")
        scripts = "".join(schema.joinpath(f"{step + 1}.sql").read_text() for step in range(version, target))
        connection.executescript(f"BEGIN; {scripts} PRAGMA user_version = {target}; COMMIT;")
    return connection


def copy_to_memory(connection: sqlite3.Connection) -> sqlite3.Connection:
    """Return a private, writable copy of `connection`, which is closed."""
    with closing(connection):
        if isinstance(connection, SnapshotConnection):
            return connection.copy_to_memory()
        copy = sqlite3.connect(":memory:", isolation_level=None)
        connection.backup(copy)
        return copy


def replace_database_file(connection: sqlite3.Connection, directory: Path) -> Path | None:
    """Atomically make `connection` the database in `directory`. Return the former file's backup, if any."""
    path = directory / DATABASE_FILE
    backup_path = None
    with write_atomically(path) as temporary_path:
        with closing(connect_unlocked(temporary_path)) as copy:
            connection.backup(copy)
        if path.exists():
            backup_paths = (directory / f"{DATABASE_FILE}.backup-{number}" for number in itertools.count(1))
            backup_path = next(unused for unused in backup_paths if not unused.exists())
            os.link(path, backup_path)
            shutil.copymode(path, temporary_path)
            with suppress(FileNotFoundError):
                (directory / JOURNAL_FILE).rename(f"{backup_path}-journal")
        (directory / JOURNAL_FILE).unlink(missing_ok=True)  # it must not be rolled back into the new file
    return backup_path


def connect_unlocked(path: Path) -> sqlite3.Connection:
    """Open a file that no other process uses. This rolls back its journal, if it has one."""
    return sqlite3.connect(f"{path.absolute().as_uri()}?vfs=unix-none", uri=True, isolation_level=None)


def check_integrity(connection: sqlite3.Connection, directory: Path) -> None:
    """Read the whole database, and raise StoreDamagedError if any of it is damaged."""
    with detect_damage(directory):
        _check_structure(connection, "integrity_check(1)")
        for table, constraint in ROW_CONSTRAINTS.items():
            if connection.execute(
                f"SELECT 1 FROM {table} WHERE ({constraint}) IS NOT TRUE LIMIT 1"
            ).fetchone():
                raise sqlite3.DatabaseError(f"invalid row in {table}")


@contextmanager
def detect_damage(directory: Path) -> Iterator[None]:
    """Turn the errors that a damaged file causes into StoreDamagedError."""
    try:
        yield
    except (sqlite3.DatabaseError, UnicodeDecodeError) as error:  # SQLite's message may quote the damage
        if getattr(error, "sqlite_errorname", "").removeprefix("SQLITE_").startswith(ENVIRONMENT_ERRORS):
            raise
        summary = ascii(str(error).splitlines()[-1][:80])[1:-1]
        raise StoreDamagedError(directory, f"damaged ({summary})") from error


class _FetchedRows:
    """The reading half of a cursor, over rows that are already fetched."""

    def __init__(self, rows: Iterable[Any]) -> None:
        self._rows = iter(rows)

    def __iter__(self) -> Iterator[Any]:
        return self._rows

    def fetchone(self) -> Any:
        return next(self._rows, None)

    def fetchall(self) -> list[Any]:
        return list(self._rows)


class SnapshotConnection(sqlite3.Connection):
    """A read-only view of the database at one commit, which never delays the writer.

    The small tables are copied into memory. LARGE_TABLES are read on demand from the attached file, up to
    the row that was their last at that commit.
    """

    def __init__(self, path: Path) -> None:
        super().__init__("file::memory:", uri=True, isolation_level=None)
        self._path = path
        self._attached_header: bytes | None = None  # None while the file is to be attached again
        self._private_copy = ExitStack()
        self._execute = super().execute

    def load_tables(self) -> int:
        """Take the snapshot if the file has the current format, and return the file's format."""
        version = self._read(self._copy_small_tables)
        self._execute("PRAGMA query_only = ON")
        return version

    def execute(self, sql: str, parameters: Any = (), /) -> Any:
        return _FetchedRows(self._read(lambda: self._execute(sql, parameters).fetchall()))

    def copy_to_memory(self) -> sqlite3.Connection:
        """Return a writable copy of the whole file, as of its latest commit."""
        copy = sqlite3.connect(":memory:", isolation_level=None)
        self._read(lambda: self.backup(copy, name="file"))
        return copy

    def close(self) -> None:
        super().close()
        self._private_copy.close()

    def _read[T](self, read: Callable[[], T]) -> T:
        """Call `read` until no commit overlaps it. An error from an overlapped call is ignored."""
        deadline = time.monotonic() + TIMEOUT_SECONDS
        while time.monotonic() < deadline:
            header = self._attached_header or self._wait_for_commit()
            if header is None:
                self._switch_to_private_copy()
                continue
            try:
                if header != self._attached_header:
                    self._attach_file(header)
                result = read()
            except sqlite3.DatabaseError, UnicodeDecodeError, MemoryError:
                if self._is_unchanged(header):
                    raise
            else:
                if self._is_unchanged(header):
                    return result
            self._attached_header = None  # the page cache may hold part of a transaction
        raise TimeoutError(f"{self._path} changed during every read for {TIMEOUT_SECONDS:g} s")

    def _wait_for_commit(self) -> bytes | None:
        """Return the file's header once no commit is in progress, or None if the writer is slow or dead."""
        deadline = time.monotonic() + COMMIT_TIMEOUT_SECONDS
        while time.monotonic() < deadline:
            header = _read_header(self._path)
            if not _read_hot_journal_header(self._path):
                return header
            time.sleep(POLL_SECONDS)
        return None

    def _is_unchanged(self, header: bytes) -> bool:
        # In this order: a commit that has already removed its journal has changed the header.
        return not _read_hot_journal_header(self._path) and _read_header(self._path) == header

    def _attach_file(self, header: bytes) -> None:
        """Attach the file again, since SQLite never expects an immutable one to change."""
        with suppress(sqlite3.OperationalError):  # it is not attached
            self._execute("DETACH file")
        self._execute("ATTACH ? AS file", (f"{self._path.absolute().as_uri()}?mode=ro&immutable=1",))
        self._attached_header = header

    def _switch_to_private_copy(self) -> None:
        """Copy the file with its journal and roll the copy back, unless the transaction ends meanwhile."""
        with ExitStack() as stack, suppress(FileNotFoundError):
            copy = Path(stack.enter_context(TemporaryDirectory(prefix="catsieve-"))) / DATABASE_FILE
            journal_header = _read_hot_journal_header(self._path)  # it contains a random nonce
            # In this order: a page reaches the journal before the database.
            for name in (DATABASE_FILE, JOURNAL_FILE):
                shutil.copyfile(self._path.with_name(name), copy.with_name(name))
            if journal_header and journal_header == _read_hot_journal_header(self._path):
                with closing(connect_unlocked(copy)) as connection:
                    connection.execute("PRAGMA user_version")
                self._path = copy
                self._attached_header = None
                self._private_copy = stack.pop_all()

    def _copy_small_tables(self) -> int:
        version = _read_format(self._execute, self._path, "file")
        if version != FORMAT_VERSION:
            return version
        tables = self._execute("SELECT name, sql FROM file.sqlite_schema WHERE type = 'table'").fetchall()
        for name, definition in tables:
            if name in LARGE_TABLES:
                (last_row,) = self._execute(f"SELECT coalesce(max(rowid), -1) FROM file.{name}").fetchone()
                rows = f"SELECT rowid AS rowid, * FROM file.{name} WHERE rowid <= {last_row}"
                self._execute(f"DROP VIEW IF EXISTS temp.{name}")
                self._execute(f"CREATE TEMP VIEW {name} AS {rows}")
            elif not name.startswith("sqlite_"):
                self._execute(f'DROP TABLE IF EXISTS main."{name}"')
                self._execute(definition)
                self._execute(f'INSERT INTO main."{name}" SELECT * FROM file."{name}"')
                if name != "vetoes":  # which may have a million rows
                    _check_structure(super(), f'file.quick_check("{name}")')
        return version


def _open_reader(path: Path) -> sqlite3.Connection | None:
    with ExitStack() as on_failure:
        connection = on_failure.enter_context(closing(SnapshotConnection(path)))
        version = connection.load_tables()
        if version == FORMAT_VERSION:
            on_failure.pop_all()
            return connection
        if not version:
            return None
        copy = connection.copy_to_memory()
        (version,) = copy.execute("PRAGMA user_version").fetchone()  # a writer may have migrated it since
        return migrate_database(copy, version)


def _open_writer(path: Path) -> sqlite3.Connection | None:
    with ExitStack() as on_failure:
        connection = on_failure.enter_context(closing(_connect_writer(path)))
        version = _read_format(connection.execute, path, "main")
        if not version:
            return None
        migrate_database(connection, version)
        on_failure.pop_all()
        return connection


def _connect_writer(path: Path) -> sqlite3.Connection:
    """Open `path` for writing, with a rollback journal, because WAL fails on network file systems.

    Locks are taken where they exist, so that the user's own SQLite client leaves a live journal alone.
    """
    vfs = "unix" if _has_file_locks(path) else "unix-none"
    uri = f"{path.absolute().as_uri()}?mode=rw&vfs={vfs}"
    connection = sqlite3.connect(uri, uri=True, timeout=TIMEOUT_SECONDS, isolation_level=None)
    # Only a commit then writes to the file, so a reader neither waits for a long transaction nor sees
    # pages of one that is rolled back.
    connection.execute("PRAGMA cache_spill = OFF")
    return connection


def _has_file_locks(path: Path) -> bool:
    with path.open("rb") as file:
        try:
            fcntl.lockf(file, fcntl.LOCK_SH | fcntl.LOCK_NB, 1)  # SQLite locks other bytes
        except OSError:
            return False
    return True


def _read_format(execute: Callable[[str], sqlite3.Cursor], path: Path, schema: str) -> int:
    """Return the file's format, or 0 if its creation was interrupted."""
    (table_count,) = execute(f"SELECT count(*) FROM {schema}.sqlite_schema").fetchone()
    (version,) = execute(f"PRAGMA {schema}.user_version").fetchone()
    (page_bytes,) = execute(f"PRAGMA {schema}.page_size").fetchone()
    if path.stat().st_size % page_bytes:  # SQLite would fill the last page with zeros
        raise sqlite3.DatabaseError("file is truncated")
    if not 0 <= version <= MAX_PLAUSIBLE_FORMAT_VERSION or (table_count and not version):
        raise sqlite3.DatabaseError(f"invalid format number {version}")
    if version > FORMAT_VERSION:
        raise InputError(
            f"{path} has format {version}, and catsieve {__version__} reads up to {FORMAT_VERSION}; "
            "upgrade catsieve"
        )
    return version


def _check_structure(connection: Any, pragma: str) -> None:
    (message,), *_ = connection.execute(f"PRAGMA {pragma}").fetchall()
    if message != "ok":
        raise sqlite3.DatabaseError(message)


def _read_header(path: Path) -> bytes:
    """Reopening the file for this also makes an NFS client drop its cached pages, if they changed."""
    with path.open("rb", buffering=0) as file:
        return file.read(HEADER_BYTES)


def _read_hot_journal_header(path: Path) -> bytes | None:
    """Return None unless the database may hold part of a transaction.

    SQLite leaves a journal's first bytes zero until just before it writes to the database.
    """
    # Unlike a lookup by name, a listing is not answered from an NFS client's cache of missing files.
    if any(entry.name == JOURNAL_FILE for entry in path.parent.iterdir()):
        with suppress(FileNotFoundError):
            header = _read_header(path.with_name(JOURNAL_FILE))
            return header if any(header[:1]) else None
    return None


def _has_results(directory: Path) -> bool:
    """Return whether `directory` has job directories or, from a replay, picks in the log or a forecast."""
    if any(directory.glob("jobs/*/*")) or (directory / "forecast.npz").exists():
        return True
    log_path = directory / LOG_FILE
    return log_path.is_file() and b"): picked " in log_path.read_bytes()
