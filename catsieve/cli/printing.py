"""Prints rows and nested fields as a table, CSV or JSON. Text from users is never interpreted."""

import json
import logging
import math
import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from itertools import zip_longest
from typing import TYPE_CHECKING, Any, NamedTuple

from catsieve.campaigns.exports.tables import (
    iterate_table_rows,
    list_table_rows,
    to_json_value,
    write_csv,
    write_json,
)
from catsieve.campaigns.logs import attach_log_handler
from catsieve.cli.options import OutputFormat

if TYPE_CHECKING:
    import pandas as pd

MIN_COLUMN_COUNT = 4  # shown however narrow the terminal is
COLUMN_SEPARATOR = "  "


class _ColumnLayout(NamedTuple):
    width: int
    is_left_aligned: bool


class _NoteLogHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        print_note(record.getMessage())


def print_rows(
    frame: pd.DataFrame, output_format: str, priority_columns: Sequence[str] = (), log_width: float = math.inf
) -> None:
    """Print `frame` to stdout in `output_format`. `print_table` documents the other parameters."""
    if output_format == OutputFormat.json:
        write_json(sys.stdout, iterate_table_rows(frame))
    elif output_format == OutputFormat.csv:
        write_csv(sys.stdout, iterate_table_rows(frame))
    else:
        print_table(list_table_rows(frame), priority_columns, log_width)


def print_table(
    rows: list[list[Any]], priority_columns: Sequence[str] = (), log_width: float = math.inf
) -> None:
    """Print an aligned table to stdout, without the columns that are empty or do not fit.

    The lines are padded here, because a Rich table takes a millisecond for each.

    Args:
        rows: The header, followed by the data rows.
        priority_columns: The columns to keep if not all fit, the most important first. The others follow
            in their order.
        log_width: The maximum width in characters if stdout is not a terminal.
    """
    from rich.console import Console  # slow to import, and not needed by --help

    console = Console()
    header = rows[0]
    value_columns = list(zip(*rows, strict=True))
    text_columns = [list(map(_format_cell, column)) for column in value_columns]
    nonempty_indices = [
        index for index, column in enumerate(text_columns) if len(rows) == 1 or any(column[1:])
    ]

    def get_priority(index: int) -> int:
        name = header[index]
        return priority_columns.index(name) if name in priority_columns else len(priority_columns)

    required_widths = {
        index: max(map(_measure_width, text_columns[index]))
        for index in sorted(nonempty_indices, key=get_priority)
    }
    widths = _fit_column_widths(required_widths, console.width if console.is_terminal else log_width)
    shown_indices = sorted(widths)
    layout = [
        _ColumnLayout(widths[index], any(isinstance(value, str) for value in value_columns[index][1:]))
        for index in shown_indices
    ]
    text_rows = zip(*(text_columns[index] for index in shown_indices), strict=True)
    lines = (_format_row(cells, layout) for cells in text_rows)
    console.out(next(lines, ""), style="bold", highlight=False)
    print(("-" if console.options.ascii_only else "─") * _get_table_width(widths))
    sys.stdout.writelines(f"{line}\n" for line in lines)
    if hidden_columns := [header[index] for index in nonempty_indices if index not in widths]:
        print_note(f"Also in --format csv or json: {', '.join(hidden_columns)}")


def print_object(fields: Mapping[str, Any], output_format: str) -> None:
    """Print the nested `fields` to stdout in `output_format`. CSV and tables join nested keys with dots.

    In a table, the multiline texts under any key `files` come last, verbatim.
    """
    if output_format == OutputFormat.json:
        print(json.dumps(fields, indent=2, default=to_json_value))
        return
    values = dict(_flatten_fields(fields))
    if output_format == OutputFormat.csv:
        write_csv(sys.stdout, [map(".".join, values), values.values()])
        return
    files = {keys: text for keys, text in values.items() if "files" in keys and "\n" in str(text)}
    value_by_label = {
        escape_control_characters(".".join(keys)): value
        for keys, value in values.items()
        if keys not in files
    }
    label_width = max(map(len, value_by_label), default=0) + 2
    line_break = "\n" + " " * label_width
    for label, value in value_by_label.items():
        lines = map(escape_control_characters, _format_field(value).splitlines())
        print((label.ljust(label_width) + line_break.join(lines)).rstrip())
    for keys, text in files.items():
        title = escape_control_characters(": ".join(key for key in keys if key != "files"))
        print(f"\n==> {title} <==")
        print(escape_control_characters(text, allowed="\n\t").removesuffix("\n"))


def print_note(message: str) -> None:
    """Print `message` to stderr, so that stdout holds only the result."""
    print(escape_control_characters(message, allowed="\n"), file=sys.stderr)


def print_log_notes() -> AbstractContextManager[None]:
    """Return a context in which catsieve's log records are printed as notes."""
    return attach_log_handler(_NoteLogHandler())


def escape_control_characters(text: str, allowed: str = "") -> str:
    """Return `text` with its control characters escaped, except those in `allowed`."""
    if text.isprintable():
        return text
    return re.sub(
        r"[\x00-\x1f\x7f-\x9f]", lambda match: match[0] if match[0] in allowed else repr(match[0])[1:-1], text
    )


def _fit_column_widths(required_widths: dict[int, int], max_width: float) -> dict[int, int]:
    """Return the widths of the columns to show, given the `required_widths` in order of priority."""
    widths: dict[int, int] = {}
    for index, width in required_widths.items():
        if _get_table_width(widths | {index: width}) <= max_width or len(widths) < MIN_COLUMN_COUNT:
            widths[index] = width
    while _get_table_width(widths) > max_width and max(widths.values()) > 2:
        widths[max(widths, key=widths.__getitem__)] -= 1  # its text will be wrapped
    return widths


def _get_table_width(widths: dict[int, int]) -> int:
    return len(COLUMN_SEPARATOR) * (len(widths) - 1) + sum(widths.values())


def _format_row(cells: Sequence[str], layout: list[_ColumnLayout]) -> str:
    """Return the padded `cells`, on several lines if one is wider than its column."""
    padded_cells = []
    for cell, (width, is_left_aligned) in zip(cells, layout, strict=True):
        padding = width - _measure_width(cell)
        if padding < 0:
            return _format_wrapped_row(cells, layout)
        padded_cells.append(cell + " " * padding if is_left_aligned else " " * padding + cell)
    return COLUMN_SEPARATOR.join(padded_cells)


def _format_wrapped_row(cells: Sequence[str], layout: list[_ColumnLayout]) -> str:
    from rich.cells import chop_cells

    wrapped_cells = (chop_cells(cell, column.width) for cell, column in zip(cells, layout, strict=True))
    return "\n".join(_format_row(pieces, layout) for pieces in zip_longest(*wrapped_cells, fillvalue=""))


def _measure_width(text: str) -> int:
    """Return the number of terminal cells that `text` occupies."""
    if text.isascii():
        return len(text)
    from rich.cells import cell_len

    return cell_len(text)


def _format_cell(value: Any) -> str:
    if value is None:
        return ""
    return f"{value:.3f}" if isinstance(value, float) else escape_control_characters(str(value))


def _format_field(value: Any) -> str:
    if value is None:
        return ""
    return f"{value:g}" if isinstance(value, float) else str(value)


def _flatten_fields(value: Any, keys: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], Any]]:
    """Yield each leaf of `value` with its key path. A list of mappings is numbered, and any other joined."""
    if isinstance(value, list | tuple):
        has_mappings = any(isinstance(item, Mapping) for item in value)
        value = dict(enumerate(value, start=1)) if has_mappings else ", ".join(map(str, value))
    if isinstance(value, Mapping):
        for key, item in value.items():
            yield from _flatten_fields(item, (*keys, str(key)))
    else:
        yield keys, value
