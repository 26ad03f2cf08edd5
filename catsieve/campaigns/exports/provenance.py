"""Decides whether a file is an unmodified output of catsieve.

The SHA-256 digest of each output is recorded in the user's cache directory, so the output itself stays plain
and has no sidecar file. A file without a record (from another machine or an older release) is recognized by
its content, which shows added rows and columns but not an edited value.
"""

import csv
import gzip
import hashlib
import json
import os
import re
import sqlite3
import zlib
from collections.abc import Mapping
from contextlib import closing, suppress
from pathlib import Path
from typing import TextIO

from catsieve.campaigns.exports.tables import INDEX_FILE_NAME, INDEX_LEADING_COLUMNS, REFERENCE_COLUMN
from catsieve.core.files import get_cache_directory
from catsieve.core.records import read_record, write_record

# The last column of an exported table of candidates or groups, and of one of reaction steps.
LAST_COLUMNS = {REFERENCE_COLUMN, "pc2"}
REPORT_MARKER = '<span class="brand">catsieve</span>'
ASE_TABLES = {"systems", "species", "keys", "text_key_values", "number_key_values", "information"}
SINGLE_FILE_KEY = ""  # the key of an output that is one file, where a directory has its files' names


def compute_digest(path: Path) -> str:
    """Return the SHA-256 digest of the file at `path`, in hexadecimal."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def read_digests(path: Path) -> dict[str, str]:
    """Return the digests of the last output to `path`, by file name or under SINGLE_FILE_KEY."""
    with suppress(OSError, RuntimeError):  # RuntimeError: the user has no home directory
        return read_record(_get_record_path(path)) or {}
    return {}


def write_digests(path: Path, digests: Mapping[str, str]) -> None:
    """Record the `digests` of the output at `path`. An unwritable cache is ignored."""
    with suppress(OSError, RuntimeError):
        record_path = _get_record_path(path)
        record_path.parent.mkdir(parents=True, exist_ok=True)
        write_record(record_path, digests)


def has_export_content(path: Path, format_name: str) -> bool:
    """Return whether the file at `path` holds nothing but what an export in `format_name` writes."""
    checks = {"csv": _is_csv_export, "json": _is_json_export, "extxyz": _is_extxyz_export, "html": _is_report}
    try:
        if format_name == "db":
            return _is_database_export(path)
        open_text = gzip.open if path.suffix.lower() == ".gz" else open
        with open_text(path, "rt", encoding="utf-8") as file:
            return format_name in checks and checks[format_name](file)
    except OSError, EOFError, ValueError, csv.Error, sqlite3.Error, zlib.error:
        return False


def read_indexed_names(directory: Path) -> set[str]:
    """Return the names of the files that an export's index in `directory` lists, and its own."""
    with (
        suppress(OSError, ValueError, csv.Error),
        (directory / INDEX_FILE_NAME).open(encoding="utf-8-sig") as file,
    ):
        rows = csv.reader(file)
        if next(rows, [])[: len(INDEX_LEADING_COLUMNS)] == INDEX_LEADING_COLUMNS:
            return {INDEX_FILE_NAME, *(row[0] for row in rows if row)}
    return set()


def _get_record_path(path: Path) -> Path:
    return get_cache_directory() / "outputs" / f"{hashlib.sha256(os.fsencode(path)).hexdigest()}.json"


def _is_csv_export(file: TextIO) -> bool:
    rows = csv.reader(file)
    header = next(rows, None) or [""]
    return header[-1] in LAST_COLUMNS and all(
        len(row) == len(header) and (row[-1] or header[-1] != REFERENCE_COLUMN) for row in rows
    )


def _is_json_export(file: TextIO) -> bool:
    """An export is an array with one object on each line."""
    for line in file:
        if line != "[]\n":
            row = json.loads(line.strip().removeprefix("[").removesuffix("]").removesuffix(","))
            if not (isinstance(row, dict) and next(reversed(row), None) in LAST_COLUMNS):
                return False
    return True


def _is_extxyz_export(file: TextIO) -> bool:
    """A user's own relaxation of an export inherits its keys, but adds forces or gives a start an energy."""
    for line in file:
        comment = next(file, "")
        is_calculated = ":forces:" in comment or (
            " geometry=relaxed" not in comment and " energy=" in comment
        )
        if is_calculated or not re.search(rf" geometry=.* {REFERENCE_COLUMN}=", comment):
            return False
        for _ in range(int(line)):
            next(file, "")
    return True


def _is_database_export(path: Path) -> bool:
    """Read through SQLite, because ASE would add its tables to any other database."""
    changed_rows_query = f"""
        SELECT 1 FROM systems WHERE forces IS NOT NULL OR data IS NULL OR mtime - ctime > 1e-9
        OR coalesce(json_extract(key_value_pairs, '$.geometry'), '') NOT IN ('start', 'prerelaxed', 'relaxed')
        OR json_extract(key_value_pairs, '$.{REFERENCE_COLUMN}') IS NULL
    """
    with closing(sqlite3.connect(f"{path.as_uri()}?immutable=1", uri=True)) as database:
        tables = {name for (name,) in database.execute("SELECT name FROM sqlite_master WHERE type = 'table'")}
        return (
            tables - {"sqlite_sequence"} == ASE_TABLES and not database.execute(changed_rows_query).fetchone()
        )


def _is_report(file: TextIO) -> bool:
    return any(REPORT_MARKER in line for line in file)
