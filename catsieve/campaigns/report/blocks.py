"""The sections and blocks of a report page, and the formatting of their text.

All text here is plain: the page template and `Figure.data` escape it.
"""

import html
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, Self

import numpy as np
import pandas as pd
from markupsafe import Markup

type Plot = dict[str, Any]  # Plotly's `data` and `layout`

PLOT_DECIMAL_COUNT = 4
NUMBER_PATTERN = re.compile(r"(predicted)?[\d.,+−±% ]*")


@dataclass(frozen=True)
class Figure:
    """A figure with one or more views, which a menu selects. It is false, and omitted, if it has none."""

    title: str
    caption: str
    views: Mapping[str, Plot]  # by menu label
    is_wide: bool = False
    kind: Literal["plot", "map", "structure"] = "plot"  # selects the script that draws it

    def __bool__(self) -> bool:
        return bool(self.views)

    @property
    def data(self) -> list[Plot]:
        """The views as escaped JSON values."""
        return to_plotly_json(list(self.views.values()))


@dataclass(frozen=True)
class Table:
    """A static HTML table. It is false, and omitted, if it has no rows."""

    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[Any]]
    caption: str = ""
    is_wide: bool = True
    kind: Literal["table"] = "table"

    @classmethod
    def from_columns(cls, title: str, columns: Mapping[str, Iterable[Any]], caption: str = "") -> Self:
        """Create a table from `columns` of equal length, keyed by their headings."""
        return cls(title, list(columns), list(zip(*columns.values(), strict=True)), caption)

    def __bool__(self) -> bool:
        return bool(self.rows)

    @property
    def numeric_columns(self) -> list[bool]:
        """For each column, whether it holds only numbers and so is right-aligned."""
        columns = zip(*self.rows, strict=True)
        return [all(NUMBER_PATTERN.fullmatch(str(cell)) for cell in column) for column in columns]


@dataclass(frozen=True)
class DataGrid:
    """Tables that are too long for static HTML, compressed for `data_grid.js`."""

    packed_tables: Mapping[str, str]  # by menu label
    caption: str
    kind: Literal["grid"] = "grid"


@dataclass(frozen=True)
class ReportSection:
    """A titled part of the page. It is false, and omitted, if it has no content."""

    title: str
    blocks: Sequence[Figure | Table | DataGrid | None]
    introduction: str = ""
    statistics: Mapping[str, str] = field(default_factory=dict)  # shown in large type, by label
    notes: Mapping[str, str] = field(default_factory=dict)

    def __bool__(self) -> bool:
        return bool(self.statistics) or any(self.blocks)


def to_plotly_json(value: Any) -> Any:
    """Convert `value` to JSON types. Plotly parses tags in labels, so all text but `Markup` is escaped."""
    if isinstance(value, Markup):
        return str(value)
    if isinstance(value, str):
        return html.escape(value, quote=False)
    if isinstance(value, Mapping):
        return {key: to_plotly_json(item) for key, item in value.items()}
    if isinstance(value, np.ndarray | np.generic | pd.Series | pd.Index):
        return to_plotly_json(value.tolist())
    if isinstance(value, list | tuple):
        return [to_plotly_json(item) for item in value]
    if isinstance(value, float):
        return round(value, PLOT_DECIMAL_COUNT) if math.isfinite(value) else None
    return None if value is pd.NA else value


def join_lines(*texts: str) -> Markup:
    """Escape the non-empty `texts` and join them with line breaks."""
    return Markup("<br>").join(text for text in texts if text)


def format_number(value: Any, digits: int = 2, sign: str = "") -> str:
    """Format `value` with `digits` decimals and the format-spec `sign`. A missing value gives ""."""
    if pd.isna(value):
        return ""
    return f"{value:{sign}z.{digits}f}".replace("-", "−")


def format_percent(fraction: Any) -> str:
    """Format `fraction` as a percentage, rounded down so that only certainty reads as 100%."""
    return "" if pd.isna(fraction) else f"{math.floor(100 * fraction + 1e-6)}%"


def format_core_hours(hours: float) -> str:
    """Format `hours` with two significant digits, or as an integer from 100 on."""
    return f"{hours:,.0f}" if hours >= 100 else f"{hours:.2g}"


def format_count(count: int, noun: str) -> str:
    """Return `count` followed by `noun`, in the plural unless `count` is 1."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
