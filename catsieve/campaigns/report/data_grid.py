"""The report's table section: every group, candidate and step, packed by column for `data_grid.js`."""

import base64
import gzip
import json
from math import isfinite
from typing import Any

import numpy as np
import pandas as pd

from catsieve.campaigns.report.blocks import DataGrid, ReportSection
from catsieve.campaigns.report.report_data import ReportData

MAX_ROW_COUNT = 200_000
MAX_PACKED_BYTES = {"Groups": 1_500_000, "Candidates": 5_000_000, "Steps": 500_000}


def build_data_grid_section(data: ReportData) -> ReportSection:
    """Return the "Table" section of the campaign in `data`, truncated to MAX_PACKED_BYTES."""
    tables = {"Groups": data.groups, "Candidates": data.candidates}
    if not data.objective.selects_groups:
        tables = dict(reversed(tables.items()))
    if len(data.steps):
        tables["Steps"] = data.steps

    packed_tables = {}
    caption = "Energies are in eV: energy is calculated, and predicted and sigma are the model's."
    if "estimated_sigma" in data.candidates:  # only with a potential
        caption += " potential_energy is the potential's, and estimated_energy that of a paused relaxation."
    for name, table in tables.items():
        row_count = min(len(table), MAX_ROW_COUNT)
        while len(packed := _pack_table(_select_rows(table, row_count))) > MAX_PACKED_BYTES[name]:
            row_count = int(0.9 * row_count * MAX_PACKED_BYTES[name] / len(packed))
        if row_count:
            packed_tables[name] = packed
        if row_count < len(table):
            caption += (
                f" Of {len(table):,} {name.lower()}, this page holds {row_count:,}: those with an energy, "
                "then the best ranked. The export command writes them all."
            )
    return ReportSection("Table", [DataGrid(packed_tables, caption)] if packed_tables else [])


def _select_rows(table: pd.DataFrame, row_count: int) -> pd.DataFrame:
    """Return `row_count` rows in their order, preferring those with an energy."""
    if "energy" not in table:
        return table.head(row_count)
    calculated_first = np.argsort(table["energy"].isna().to_numpy(), kind="stable")
    return table.take(np.sort(calculated_first[:row_count]))


def _pack_table(table: pd.DataFrame) -> str:
    columns = [_encode_column(str(name), values) for name, values in table.items() if _has_values(values)]
    text = json.dumps(columns, separators=(",", ":"))
    return base64.b64encode(gzip.compress(text.encode(), 4, mtime=0)).decode()


def _encode_column(name: str, values: pd.Series) -> dict[str, Any]:
    """Encode numbers as integers scaled by 10**digits, and text as indices into its distinct values."""
    if pd.api.types.is_numeric_dtype(values) and not pd.api.types.is_bool_dtype(values):
        numbers = values.astype(float).replace([np.inf, -np.inf], np.nan)
        is_integer = (numbers.dropna() % 1 == 0).all()
        digits = 0 if is_integer else int(np.clip(2 - np.log10(numbers.abs().max()), 3, 12))
        scaled = [
            int(value) if isfinite(value) else None for value in (numbers * 10**digits).round().tolist()
        ]
        return {"name": name, "digits": digits, "values": scaled}
    codes, levels = pd.factorize(values.astype("string").replace("", None), sort=True)
    return {"name": name, "levels": levels.tolist(), "values": codes.tolist()}


def _has_values(values: pd.Series) -> bool:
    present = values.dropna()
    return bool(present.any() if pd.api.types.is_bool_dtype(present) else present.ne("").any())
