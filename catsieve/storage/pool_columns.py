"""The pool's columns in the store. Each block of rows has its distinct values, and an index for each row.

A million rows load without a Python loop, and a few rows load without reading the other blocks.
"""

import json
from collections import defaultdict
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import numpy as np

from catsieve.storage.store import Store

if TYPE_CHECKING:  # `status` must not import pandas
    import pandas as pd

ALL_ROWS = slice(None)
INTEGER_DTYPE = np.dtype("<i4")
BLOCK_ROW_COUNT = 8192  # when writing; blocks of any length can be read

PoolPart = Literal["table", "metadata"]
RowSelection = np.ndarray | slice  # row indices, or ALL_ROWS


class _Block(NamedTuple):
    rowid: int
    start: int  # its first pool row
    stop: int  # one past its last


class PoolColumns:
    """Reads the pool's columns as of this object's creation. Rows that are appended later are ignored."""

    def __init__(self, store: Store) -> None:
        self._connection = store.connection
        self._blocks: dict[tuple[PoolPart, str], list[_Block]] = defaultdict(list)
        self._full_columns: dict[tuple[PoolPart, str], tuple[list[Any], np.ndarray]] = {}
        query = "SELECT rowid, part, name, first_row, length(codes) FROM pool ORDER BY rowid"
        for rowid, part, name, start, byte_count in store.connection.execute(query):
            self._blocks[part, name].append(
                _Block(rowid, start, start + byte_count // INTEGER_DTYPE.itemsize)
            )
        self.row_count = max((block.stop for block in self._blocks.get(("table", "name"), ())), default=0)

    def get_column_names(self, part: PoolPart) -> list[str]:
        """Return the names of the stored columns of `part`."""
        return [name for column_part, name in self._blocks if column_part == part]

    def read_column(
        self, part: PoolPart, name: str, rows: RowSelection = ALL_ROWS
    ) -> tuple[list[Any], np.ndarray]:
        """Return the column `name` of `part`, dictionary-encoded.

        Returns:
            A list of values, which may repeat, and an index into it for each of `rows`. The value of a row
            that was stored without this column is None.
        """
        if (part, name) in self._full_columns:
            values, codes = self._full_columns[part, name]
            return values, codes[rows]
        blocks = self._blocks.get((part, name), [])
        has_missing_rows = sum(block.stop - block.start for block in blocks) < self.row_count
        values = [None] if has_missing_rows else []
        if isinstance(rows, np.ndarray):
            block_indices = np.searchsorted([block.start for block in blocks], rows, side="right") - 1
            blocks = [blocks[index] for index in np.unique(block_indices) if index >= 0] or blocks[:1]
        codes = np.zeros(self.row_count, INTEGER_DTYPE)
        # One statement for all blocks, since a reader validates each statement against the file.
        query = (
            "SELECT codes, levels FROM pool WHERE rowid IN (SELECT value FROM json_each(?)) ORDER BY rowid"
        )
        contents = self._connection.execute(query, (json.dumps([block.rowid for block in blocks]),))
        for block, (block_codes, levels) in zip(blocks, contents, strict=True):
            np.add(
                np.frombuffer(block_codes, INTEGER_DTYPE), len(values), out=codes[block.start : block.stop]
            )
            values += json.loads(levels)
        if isinstance(rows, slice):
            self._full_columns[part, name] = values, codes
        return values, codes[rows]

    def read_values(self, part: PoolPart, name: str, rows: np.ndarray) -> list[Any]:
        """Return the value of the column `name` of `part` for each of `rows`."""
        values, codes = self.read_column(part, name, rows)
        return [values[code] for code in codes.tolist()]

    def read_adsorbate_numbers(self, row: int) -> list[int]:
        """Return the atomic numbers of the adsorbate of `row`; empty in a pool of SMILES."""
        (placement,) = self.read_values("table", "placement", np.array([row]))
        query = "SELECT numbers FROM placements WHERE id = ?"
        (numbers,) = self._connection.execute(query, (placement,)).fetchone() or (b"",)
        return np.frombuffer(numbers, INTEGER_DTYPE).tolist()


def append_column(store: Store, part: PoolPart, column: pd.Series, first_row: int) -> None:
    """Write `column` of `part`, whose first value belongs to the pool row `first_row`."""
    for start in range(0, len(column), BLOCK_ROW_COUNT):
        distinct: Any
        codes, distinct = column.iloc[start : start + BLOCK_ROW_COUNT].factorize(use_na_sentinel=False)
        levels = distinct.astype(object).where(distinct.notna(), None).tolist()
        encoded = codes.astype(INTEGER_DTYPE).tobytes(), json.dumps(levels, default=np.generic.item)
        store.connection.execute(
            "INSERT INTO pool VALUES (?, ?, ?, ?, ?)", (first_row + start, part, column.name, *encoded)
        )
