"""Reading of CSV tables of adsorption energies or SMILES, with tolerance for spreadsheet conventions."""

import csv
import io
import math
import re
import zlib
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain
from lzma import LZMAError
from pathlib import Path
from typing import Any

import pandas as pd

from catsieve.core.errors import InputError
from catsieve.structures.decompression import read_text

NAME_COLUMN = "name"
ENERGY_COLUMN = "adsorption_energy"
SMILES_COLUMN = "smiles"
MAX_TABLE_BYTES = 512 << 20  # five million rows of a hundred characters
DELIMITERS = ",;\t|"
MINUS_SIGNS = str.maketrans("−–", "--")
NUMBER_PATTERN = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?")

NumberedRow = tuple[int, list[str]]  # a line number and its cells


def read_labels(path: Path | str) -> pd.DataFrame:
    """Read the table of adsorption energies at `path`.

    Returns:
        Rows indexed by `name`, with `adsorption_energy` in eV and the file's other columns. A name that
        the file repeats has one row for each occurrence.

    Raises:
        InputError: If the file is unreadable, lacks a column or has an invalid row, whose line is named.
    """
    header, rows = _read_rows(path, ENERGY_COLUMN)
    column_count = len(header)
    name_index = header.index(NAME_COLUMN)
    energy_index = header.index(ENERGY_COLUMN)
    is_next_column_unnamed = header[energy_index + 1 : energy_index + 2] == [""]
    values: list[Any] = []  # flat and row-major: one list per row would slow the garbage collector
    for line_number, cells in rows:
        may_have_split = len(cells) > column_count or is_next_column_unnamed
        if may_have_split and _has_split_decimal(cells, column_count, energy_index):
            raise InputError(
                f"{path}, line {line_number}: {cells} has more values than the header has columns: "
                "write decimals with a point, and quote any text that holds the delimiter"
            )
        row: list[Any] = cells[:column_count] + [""] * (column_count - len(cells))
        name = row[name_index]
        if not name:
            raise InputError(
                f"{path}, line {line_number} has no {NAME_COLUMN}: fill it in, or delete the row"
            )
        energy_text = row[energy_index]
        row[energy_index] = _parse_number(energy_text)
        if row[energy_index] is None:
            shown = repr(energy_text) if energy_text else "blank"
            raise InputError(
                f"{path}, line {line_number}: the {ENERGY_COLUMN} of {name} is {shown}: "
                "write a number in eV, such as -1.25, or delete the row"
            )
        values += row
    columns = {column: values[index::column_count] for index, column in enumerate(header) if column}
    table = pd.DataFrame(columns).set_index(NAME_COLUMN)
    for column in table.columns.drop(ENERGY_COLUMN):
        table[column] = _infer_column_type(table[column])
    return table


def read_smiles_table(path: Path | str) -> list[tuple[str, str, str]]:
    """Read the table of SMILES at `path`.

    Returns:
        For each row: its location as "path, line N", its `name`, and its `smiles`, which is not validated.

    Raises:
        InputError: If the file is unreadable, lacks a column or has no rows.
    """
    header, rows = _read_rows(path, SMILES_COLUMN)
    entries = []
    for line_number, cells in rows:
        row = dict(zip(header, cells, strict=False))
        entries.append((f"{path}, line {line_number}", row.get(NAME_COLUMN, ""), row.get(SMILES_COLUMN, "")))
    return entries


def _read_rows(path: Path | str, required_column: str) -> tuple[list[str], Iterator[NumberedRow]]:
    """Return the normalized header and the data rows."""
    header, rows = _split_header(_read_table_text(Path(path)), path, required_column)
    first_row = next(rows, None)
    if not first_row:
        raise InputError(f"{path} has a header but no rows: add a line for each structure")
    return header, chain([first_row], rows)


def _read_table_text(path: Path) -> str:
    try:
        return read_text(path, MAX_TABLE_BYTES, errors="strict")
    except (OSError, EOFError, LZMAError, zlib.error) as error:
        cause = getattr(error, "strerror", None) or error
        raise InputError(f"cannot read {path} ({cause}): give the path of a CSV file") from None
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text: save it as CSV UTF-8") from None


def _parse_lines(text: str, delimiter: str, path: Path | str) -> Iterator[NumberedRow]:
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    try:
        for cells in reader:
            yield reader.line_num, list(map(str.strip, cells))
    except csv.Error as error:
        raise InputError(f"{path}, line {reader.line_num}: {error}: close its quotes") from None


def _split_header(
    text: str, path: Path | str, required_column: str
) -> tuple[list[str], Iterator[NumberedRow]]:
    """Return the header and the rows after it, except blank rows and repeats of the header.

    The header is the first line with both `name` and `required_column`. It determines the delimiter.
    """
    for delimiter in DELIMITERS:
        rows = _parse_lines(text, delimiter, path)
        for line_number, cells in rows:
            if NAME_COLUMN not in "".join(cells).lower():
                continue
            header = [_normalize_heading(cell) for cell in cells]
            if NAME_COLUMN in header and required_column in header:
                duplicates = [column for column in header if column and header.count(column) > 1]
                if duplicates:
                    raise InputError(
                        f"{path}, line {line_number}: two columns are {duplicates[0]!r}: rename one"
                    )
                return header, (row for row in rows if any(row[1]) and row[1] != cells)
    first_line = text.strip().partition("\n")[0][:80]
    raise InputError(
        f"{path} starts with {first_line!r}: it needs a header with the columns"
        f" {NAME_COLUMN},{required_column}"
    )


def _normalize_heading(heading: str) -> str:
    """Return the column name for `heading`: in lower case, with underscores, and without an "(eV)"."""
    words = re.sub(r"(?i)[\s_]*[(\[]ev[)\]]$", "", heading).lower()
    is_energy = re.sub(r"[\s_-]", "", words) == "adsorptionenergy"
    return ENERGY_COLUMN if is_energy else re.sub(r"\s+", "_", words)


def _has_split_decimal(cells: list[str], column_count: int, energy_index: int) -> bool:
    """Return whether an unquoted -1,25 overflows into an extra or unnamed column. It would parse as -1."""
    energy_cells = " ".join(cells[energy_index : energy_index + 2])
    return any(cells[column_count:]) or bool(re.fullmatch(r"[+−-]?\d+ \d+", energy_cells))


def _parse_number(text: str) -> float | None:
    """Return the value of `text`, or None if it is not a finite number."""
    # No adsorption energy reaches 1,000 eV, so a comma is never a thousands separator.
    text = text.replace("−", "-").replace("–", "-").replace(",", ".").removesuffix("eV").strip()
    if not NUMBER_PATTERN.fullmatch(text):
        return None
    number = float(text)
    return number if math.isfinite(number) else None


def _infer_column_type(column: pd.Series) -> pd.Series:
    """Convert `column` to numbers if every cell is one. A leading zero marks text, such as the facet 001."""
    column = column.mask(column == "")
    if not column.dropna().astype(str).str.match(r"0\d").any():
        with suppress(ValueError):
            return pd.to_numeric(column.str.translate(MINUS_SIGNS).str.replace(",", "."))
    return column
