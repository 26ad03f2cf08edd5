import io
import json

import pandas as pd
import pytest

from catsieve.campaigns.exports import tables


@pytest.fixture(params=[0, 2, 3, 7])
def records(request, monkeypatch):
    """Rows with missing values, which fill none, part of one, exactly one, or several chunks."""
    monkeypatch.setattr(tables, "CHUNK_ROW_COUNT", 3)
    return [
        {"name": f"={index}", "order": index or None, "energy": index / 2 if index % 2 else None}
        for index in range(request.param)
    ]


def format_table(write_table, records):
    frame = pd.DataFrame(records, columns=["name", "order", "energy"]).astype({"order": "Int64"})
    buffer = io.StringIO()
    write_table(buffer, tables.iterate_table_rows(frame))
    return buffer.getvalue()


def test_json_has_every_row_across_chunks(records):
    assert json.loads(format_table(tables.write_json, records)) == records


def test_csv_has_every_row_across_chunks(records):
    expected = [f"'{record['name']},{record['order'] or ''},{record['energy'] or ''}" for record in records]
    assert format_table(tables.write_csv, records).splitlines() == ["name,order,energy", *expected]
