"""Writes rows as CSV or JSON, to the terminal or to a file. Text from users is never interpreted."""

import csv
import json
import math
from collections.abc import Iterable, Iterator
from functools import lru_cache
from typing import TYPE_CHECKING, Any, TextIO

if TYPE_CHECKING:
    import pandas as pd

CHUNK_ROW_COUNT = 10_000  # rows that are converted to Python objects at a time
REFERENCE_COLUMN = "reference_reaction"  # the last column of an export
POTENTIAL_COLUMN = "potential_model"  # precedes it, if the campaign has a potential
INDEX_FILE_NAME = "index.csv"  # the table in a directory of structure files
INDEX_LEADING_COLUMNS = ["file", "name", "geometry"]


def iterate_table_rows(frame: pd.DataFrame) -> Iterator[list[Any]]:
    """Yield the header of `frame`, then each row as built-in Python values, with None for missing ones."""
    yield [str(column) for column in frame.columns]
    for start in range(0, len(frame), CHUNK_ROW_COUNT):
        chunk = frame.iloc[start : start + CHUNK_ROW_COUNT]
        values = chunk.astype(object).to_numpy(copy=True)
        values[chunk.isna().to_numpy(bool)] = None
        yield from values.tolist()


def list_table_rows(frame: pd.DataFrame) -> list[list[Any]]:
    """Return `iterate_table_rows(frame)` as a list."""
    return list(iterate_table_rows(frame))


def write_csv(file: TextIO, rows: Iterable[Iterable[Any]]) -> None:
    """Write `rows`, the header first, to `file`. Text that looks like a formula gets a leading apostrophe."""
    escaped_rows = (
        [_escape_formula(value) if isinstance(value, str) else value for value in row] for row in rows
    )
    csv.writer(file, lineterminator="\n").writerows(escaped_rows)


def write_json(file: TextIO, rows: Iterable[Iterable[Any]]) -> None:
    """Write `rows`, the header first, to `file` as an array with one object on each line."""
    row_iterator = iter(rows)
    header = list(next(row_iterator))
    encoder = json.JSONEncoder(default=to_json_value)
    file.write("[")
    for index, row in enumerate(row_iterator):
        separator = ",\n " if index else ""
        record = dict(zip(header, map(_replace_non_finite, row), strict=True))
        file.write(separator + encoder.encode(record))
    file.write("]\n")


def to_json_value(value: Any) -> Any:
    """Return a substitute for a `value` that JSON cannot encode: a NumPy scalar's item, or else a string."""
    return value.item() if hasattr(value, "item") else str(value)


@lru_cache(maxsize=4096)
def _escape_formula(text: str) -> str:
    """Return `text` in a form that a spreadsheet does not evaluate."""
    text = text.replace("\r\n", "\n").replace("\r", "\n")  # a bare CR is not quoted, and would end the row
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text


def _replace_non_finite(value: Any) -> Any:
    return None if isinstance(value, float) and not math.isfinite(value) else value
