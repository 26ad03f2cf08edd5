"""Reading the rows that survive in a damaged store."""

import json
import shutil
import sqlite3
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import numpy as np
from ase import Atoms

from catsieve.core.atoms_json import encode_atoms
from catsieve.core.job_kinds import JobKey
from catsieve.storage import database
from catsieve.storage.pool_columns import INTEGER_DTYPE
from catsieve.storage.store import Store

READ_ERRORS = (sqlite3.DatabaseError, UnicodeDecodeError, MemoryError)
PAGE_BYTES = 4096  # SQLite's default
PAGE_COUNT_OFFSET = 28  # in the file's header
MAX_ROWID_GAP = 10_000  # consecutive unreadable rows, after which the rest of a table counts as lost
POOL_TABLES = {"slabs", "placements", "pool"}


class JobStatus(NamedTuple):
    state: str
    retry: int
    origin: str | None  # the path of an imported run


class SalvagedStore(Store):
    """Every readable and valid row of the store in `directory`, in memory. The file is not changed.

    Rows may refer to rows that are lost, until the methods here have removed or completed them.
    """

    def __init__(self, directory: Path) -> None:
        super().__init__(directory, database.create_in_memory())
        tables = [
            name for (name,) in self.connection.execute("SELECT name FROM sqlite_schema WHERE type = 'table'")
        ]
        with _open_copy(directory) as source:
            self.incomplete_tables = {
                table for table in tables if not (source and _copy_table(source, self.connection, table))
            }
        self.connection.execute("DELETE FROM geometries WHERE job NOT IN (SELECT id FROM jobs)")

    @property
    def has_complete_pool(self) -> bool:
        """Whether every row of the pool's tables was recovered."""
        return not self.incomplete_tables & POOL_TABLES

    def get_job_statuses(self) -> dict[JobKey, JobStatus]:
        """Return the status of every job, in the order in which they were submitted."""
        rows = self.connection.execute("SELECT role, name, state, retry, origin FROM jobs ORDER BY id")
        return {(role, name): JobStatus(*status) for role, name, *status in rows}

    def get_candidate_names(self) -> dict[int, str]:
        """Return the name of each pool row whose block survives."""
        names: dict[int, str] = {}
        query = "SELECT first_row, codes, levels FROM pool WHERE part = 'table' AND name = 'name'"
        for first_row, codes, levels in self.connection.execute(query):
            with suppress(IndexError):
                block = np.array(json.loads(levels), object)[np.frombuffer(codes, INTEGER_DTYPE)]
                names.update(enumerate(block.tolist(), first_row))
        return names

    def pop_vetoes(self) -> dict[str, list[int]]:
        """Remove the vetoes, and return their rows by reason."""
        vetoes = defaultdict(list)
        for row, reason in self.connection.execute("DELETE FROM vetoes RETURNING row, reason"):
            vetoes[reason].append(row)
        return vetoes

    def clear_tables(self, tables: Iterable[str]) -> None:
        """Delete every row of `tables`."""
        for table in tables:
            self.connection.execute(f"DELETE FROM {table}")

    def add_inferred_session(self, config: Mapping[str, Any], settings: Mapping[str, Any]) -> None:
        """Record a session whose version and wall time are unknown."""
        insert = "INSERT INTO runs (version, config, settings) VALUES ('unknown', ?, ?)"
        self.connection.execute(insert, (json.dumps(config), json.dumps(settings)))

    def list_jobs_without_geometry(self) -> list[JobKey]:
        """Return the jobs whose row in `geometries` is lost."""
        return self.connection.execute(
            "SELECT role, name FROM jobs WHERE id NOT IN (SELECT job FROM geometries)"
        ).fetchall()

    def write_start_geometry(self, key: JobKey, atoms: Atoms) -> None:
        """Store `atoms` as the start of the job `key`, whose geometries are lost. It has no relaxed one."""
        insert = "INSERT INTO geometries (job, start) SELECT id, ? FROM jobs WHERE role = ? AND name = ?"
        self.connection.execute(insert, (encode_atoms(atoms), *key))

    def remove_job(self, key: JobKey) -> None:
        """Delete the job `key` and its geometries."""
        job_id = "SELECT id FROM jobs WHERE role = ? AND name = ?"
        self.connection.execute(f"DELETE FROM geometries WHERE job IN ({job_id})", key)
        self.connection.execute("DELETE FROM jobs WHERE role = ? AND name = ?", key)

    def remove_orphaned_imports(self) -> list[str]:
        """Remove the imported runs whose job is lost, so that `add` accepts them; return their paths."""
        delete = """
            DELETE FROM archive WHERE json_extract(record, '$.job') IS NOT NULL
            AND (json_extract(record, '$.job[0]'), json_extract(record, '$.job[1]'))
            NOT IN (SELECT role, name FROM jobs) RETURNING origin
        """
        return [origin for (origin,) in self.connection.execute(delete)]


@contextmanager
def _open_copy(directory: Path) -> Iterator[sqlite3.Connection | None]:
    """Open a temporary copy of the file, or yield None if there is nothing to read."""
    path = directory / database.DATABASE_FILE
    if not path.is_file() or path.stat().st_size <= PAGE_BYTES:
        yield None
        return
    with TemporaryDirectory(prefix="catsieve-") as temporary_directory:
        copy = Path(temporary_directory) / database.DATABASE_FILE
        shutil.copyfile(path, copy)
        with suppress(FileNotFoundError):
            shutil.copyfile(path.with_name(database.JOURNAL_FILE), copy.with_name(database.JOURNAL_FILE))
        connection = _connect_leniently(copy)
        for version in range(database.FORMAT_VERSION, 1, -1):
            if connection is None:
                _replace_first_page(copy, version)
                connection = _connect_leniently(copy)
        if connection is None:
            yield None
            return
        with closing(connection):
            yield connection


def _connect_leniently(path: Path) -> sqlite3.Connection | None:
    """Open a possibly truncated database, or return None if its schema is unreadable."""
    connection = database.connect_unlocked(path)
    with suppress(*READ_ERRORS):
        # This accepts a file that is shorter than its header says.
        connection.execute("PRAGMA writable_schema = ON")
        connection.execute("SELECT * FROM runs, jobs, geometries, picks, pool, vetoes LIMIT 0")
        page_bytes = connection.execute("PRAGMA page_size").fetchone()[0]
        with path.open("r+b") as file:  # SQLite would read the missing part of a page as zeros
            file.truncate(path.stat().st_size // page_bytes * page_bytes)
        return connection
    connection.close()
    return None


def _replace_first_page(path: Path, version: int) -> None:
    """Write the first page of an empty store of format `version`, which leads to the roots of its tables.

    They are on the same pages in every store that was created with that format. A migrated store is read
    in its former format, without its later tables.
    """
    with closing(database.create_in_memory(version)) as empty:
        page = bytearray(empty.serialize()[:PAGE_BYTES])
    page[PAGE_COUNT_OFFSET : PAGE_COUNT_OFFSET + 4] = bytes(4)  # to be taken from the file's size
    with path.open("r+b") as file:
        file.write(page)


def _copy_table(source: sqlite3.Connection, target: sqlite3.Connection, table: str) -> bool:
    """Copy the valid rows of `table`, and return whether they were all of its rows."""
    types = dict(target.execute("SELECT name, lower(type) FROM pragma_table_info(?)", (table,)))
    try:
        columns = [name for (name,) in source.execute("SELECT name FROM pragma_table_info(?)", (table,))]
    except READ_ERRORS:
        return False
    if not columns:  # a format that had no such table, or a damaged schema
        return source.execute("PRAGMA user_version").fetchone()[0] in range(1, database.FORMAT_VERSION)
    column_list = ", ".join(f'"{name}"' for name in columns)
    insert = f"INSERT OR IGNORE INTO {table} ({column_list}) VALUES ({', '.join('?' * len(columns))})"
    rows: list[Any] = []
    try:
        rows.extend(source.execute(f"SELECT {column_list} FROM {table} NOT INDEXED"))
        is_complete = _is_fully_read(source, table, len(rows))
    except READ_ERRORS:
        rows = [*_read_by_rowid(source, table, column_list)] or rows
        is_complete = False
    for row in rows:
        with suppress(sqlite3.Error):
            target.execute(insert, row)
    checks = [f"typeof(\"{name}\") IN ('{kind}', 'null')" for name, kind in types.items()]
    checks.append(database.ROW_CONSTRAINTS.get(table, "TRUE"))
    target.execute(f"DELETE FROM {table} WHERE ({' AND '.join(checks)}) IS NOT TRUE")
    return is_complete and target.execute(f"SELECT count(*) FROM {table}").fetchone()[0] == len(rows)


def _is_fully_read(source: sqlite3.Connection, table: str, row_count: int) -> bool:
    """Return whether the `row_count` rows that were read are all of `table`, ignoring a damaged index."""
    with suppress(*READ_ERRORS):
        if source.execute(f"PRAGMA integrity_check({table})").fetchall() == [("ok",)]:
            return True
    with suppress(*READ_ERRORS):
        rowids = [rowid for (rowid,) in source.execute(f"SELECT rowid FROM {table} NOT INDEXED")]
        return table in ("jobs", "pool", "archive") and rowids == list(range(1, row_count + 1))
    return False


def _read_by_rowid(source: sqlite3.Connection, table: str, column_list: str) -> Iterator[Any]:
    """Yield the rows before, between and after the unreadable pages."""
    query = f"SELECT rowid, {column_list} FROM {table} NOT INDEXED WHERE rowid >= ? LIMIT 1"
    rowid = 0
    failure_count = 0
    while failure_count < MAX_ROWID_GAP:
        try:
            row = source.execute(query, (rowid,)).fetchone()
        except (*READ_ERRORS, OverflowError):
            rowid += 1
            failure_count += 1
            continue
        if row is None:
            return
        failure_count = 0 if row[0] >= rowid else failure_count + 1
        rowid = max(rowid, row[0]) + 1
        yield row[1:]
