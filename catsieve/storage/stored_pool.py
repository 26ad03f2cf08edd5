"""Reading and writing a `Pool`: its slab templates, its placements and its columns."""

import json
from collections.abc import Collection

import numpy as np
import pandas as pd
from ase import Atoms

from catsieve.core.atoms_json import decode_atoms, encode_atoms
from catsieve.storage.pool_columns import (
    ALL_ROWS,
    INTEGER_DTYPE,
    PoolColumns,
    PoolPart,
    RowSelection,
    append_column,
)
from catsieve.storage.store import Store
from catsieve.structures.pool import TABLE_COLUMNS, Placement, Pool

FLOAT_DTYPE = np.dtype("<f8")


def read_pool(store: Store, rows: RowSelection = ALL_ROWS) -> Pool:
    """Return the candidates in `rows`, renumbered from 0, with all templates and placements."""
    slabs = [
        decode_atoms(text) for (text,) in store.connection.execute("SELECT atoms FROM slabs ORDER BY id")
    ]
    query = "SELECT slab, numbers, positions FROM placements ORDER BY id"
    placements = [
        Placement(
            slab_id,
            np.frombuffer(numbers, INTEGER_DTYPE).astype(int),
            np.frombuffer(positions, FLOAT_DTYPE).reshape(-1, 3).copy(),
        )
        for slab_id, numbers, positions in store.connection.execute(query)
    ]
    table = read_columns(store, "table", rows=rows).reset_index(drop=True)
    metadata = read_columns(store, "metadata", rows=rows).reset_index(drop=True)
    return Pool(slabs, placements, table, metadata)


def read_columns(
    store: Store, part: PoolPart, names: Collection[str] = (), rows: RowSelection = ALL_ROWS
) -> pd.DataFrame:
    """Return the columns `names` of `part`, or all if `names` is empty, indexed by the pool `rows`."""
    columns = PoolColumns(store)
    index = pd.RangeIndex(columns.row_count)[rows]
    series = {}
    for name in columns.get_column_names(part) or (TABLE_COLUMNS if part == "table" else ()):
        if name in names or not names:
            values, codes = columns.read_column(part, name, rows)
            series[name] = pd.Series(values).take(codes).set_axis(index)
    return pd.DataFrame(series, index, copy=False)


def read_templates(store: Store, placement_ids: list[int]) -> list[tuple[Atoms, list[int]]]:
    """Return each undoped slab under `placement_ids`, with the ids that are on it.

    Constraints are omitted: `ase.constraints` imports SciPy, which would double the time of a query.
    """
    query = """
        SELECT json_remove(atoms, '$.constraints'), json_group_array(placements.id)
        FROM placements JOIN slabs ON slab = slabs.id
        WHERE placements.id IN (SELECT value FROM json_each(?)) GROUP BY slab
    """
    rows = store.connection.execute(query, (json.dumps(placement_ids),))
    return [(decode_atoms(slab), json.loads(ids)) for slab, ids in rows]


def append_pool(store: Store, stored: Pool, merged: Pool) -> None:
    """Write the templates, placements and rows that `merged` has after those of the `stored` pool."""
    slab_count = len(stored.slabs)
    slab_rows = (
        (slab_id, encode_atoms(slab)) for slab_id, slab in enumerate(merged.slabs[slab_count:], slab_count)
    )
    store.connection.executemany("INSERT INTO slabs VALUES (?, ?)", slab_rows)

    placement_count = len(stored.placements)
    placement_rows = (
        (
            placement_id,
            int(placement.slab),
            placement.numbers.astype(INTEGER_DTYPE).tobytes(),
            placement.positions.astype(FLOAT_DTYPE).tobytes(),
        )
        for placement_id, placement in enumerate(merged.placements[placement_count:], placement_count)
    )
    store.connection.executemany("INSERT INTO placements VALUES (?, ?, ?, ?)", placement_rows)

    frames: dict[PoolPart, pd.DataFrame] = {"table": merged.table, "metadata": merged.metadata}
    for part, frame in frames.items():
        for _, column in frame.iloc[len(stored) :].dropna(axis="columns", how="all").items():
            append_column(store, part, column, len(stored))
