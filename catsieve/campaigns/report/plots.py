"""Plotly axes, traces and styles that all figures share.

The colors are Okabe and Ito's color-blind-safe palette, and marker symbols repeat what a color encodes.
Extra keyword arguments are passed to Plotly.
"""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import pandas as pd

from catsieve.campaigns.report.blocks import Plot
from catsieve.surrogates.config import Z90

BLUE = "#0072B2"
ORANGE = "#E69F00"
GREEN = "#009E73"
RED = "#D55E00"
PINK = "#CC79A7"
LIGHT_BLUE = "#56B4E9"
GRAY = "#7b8794"
TEXT_COLOR = "#1c2733"
GRID_COLOR = "#e9edf1"
BAND_COLOR = "rgba(0,158,115,0.12)"
SERIES_COLORS = [BLUE, ORANGE, GREEN, PINK, LIGHT_BLUE, RED, TEXT_COLOR]
MARKER_SYMBOLS = ["circle", "square", "diamond", "triangle-up", "cross", "x", "triangle-down"]
DIVERGING_SCALE = [[0, "#4393c3"], [0.5, "#f7f7f7"], [1, "#e0764f"]]  # light enough for dark text
SEQUENTIAL_SCALE = [[0, "#4b9bcb"], [0.5, "#a9dbc0"], [1, "#fbf7c4"]]

CALCULATED_MARKER = {"color": BLUE, "symbol": "circle", "size": 9}
PREDICTED_MARKER = {"color": ORANGE, "symbol": "diamond-open", "size": 9, "line": {"width": 1.8}}
ESTIMATED_MARKER = {"color": GREEN, "symbol": "square-open", "size": 8, "line": {"width": 1.8}}
ENERGY_AXIS_TITLE = "Adsorption energy (eV)"
MAX_POINT_COUNT = 4000  # per figure, since each point is an SVG element
MAX_LABEL_LENGTH = 44

TITLE_FONT = {"size": 13}
AXIS_STYLE = {
    "automargin": True,
    "gridcolor": GRID_COLOR,
    "linecolor": GRAY,
    "ticks": "outside",
    "zeroline": False,
    "showline": True,
    "title": {"standoff": 10, "font": TITLE_FONT},
}
HOVER_STYLE = {"bgcolor": "white", "bordercolor": GRAY, "font": {"color": TEXT_COLOR}, "align": "left"}
TEMPLATE = {
    "layout": {
        "font": {"family": "Helvetica, Arial, sans-serif", "size": 13, "color": TEXT_COLOR},
        "margin": {"l": 60, "r": 20, "t": 36, "b": 50},
        "colorway": SERIES_COLORS,
        "hovermode": "closest",
        "hoverlabel": HOVER_STYLE,
        "legend": {"orientation": "h", "x": 0, "y": 1, "yanchor": "bottom"},
        "xaxis": AXIS_STYLE,
        "yaxis": AXIS_STYLE,
    }
}
HIDDEN_AXIS = {"visible": False}


def create_axis(title: str, **options: Any) -> dict[str, Any]:
    """Return an axis with `title`."""
    return {"title": {"text": title}, **options}


def create_count_axis(title: str, max_count: int) -> dict[str, Any]:
    """Return an axis from 0 to `max_count` with ticks on integers only."""
    return create_axis(title, rangemode="tozero", **({"dtick": 1} if max_count < 8 else {}))


def create_category_axis(title: str, categories: Iterable[Any], **options: Any) -> dict[str, Any]:
    """Return an axis of `categories` in order. Without the type, Plotly reads the facet "001" as 1."""
    return create_axis(title, type="category", categoryarray=list(categories), showgrid=False, **options)


def create_name_axis(names: Sequence[str]) -> dict[str, Any]:
    """Return a y axis that labels 0, 1, 2 and so on from the top with `names`, shortened if long."""
    half = MAX_LABEL_LENGTH // 2
    labels = [name if len(name) <= MAX_LABEL_LENGTH else f"{name[:half]}…{name[-half:]}" for name in names]
    return {"tickvals": np.arange(len(names)), "ticktext": labels, "range": [len(names) - 0.4, -0.6]}


def create_plot(traces: Iterable[dict], x_axis: dict, y_axis: dict, height: int = 360, **layout: Any) -> Plot:
    """Return a plot of `traces` that is `height` pixels high."""
    return {"data": list(traces), "layout": {"xaxis": x_axis, "yaxis": y_axis, "height": height, **layout}}


def create_hover_options(texts: Iterable[str] | None) -> dict[str, Any]:
    """Return trace options that show `texts` on hover, or the coordinates if it is None."""
    # No `hovertemplate`, in which a user's name could act as a placeholder.
    return {"hoverinfo": "x+y"} if texts is None else {"hovertext": list(texts), "hoverinfo": "text"}


def create_scatter_trace(
    name: str, x: Any, y: Any, marker: dict, hover_texts: Iterable[str] | None = None, **options: Any
) -> dict:
    """Return a trace with one `marker` at each (`x`, `y`)."""
    trace = {"type": "scatter", "mode": "markers", "name": name, "x": x, "y": y, "marker": marker}
    return trace | create_hover_options(hover_texts) | options


def create_line_trace(
    name: str, x: Any, y: Any, color: str = BLUE, mode: str = "lines", **line_style: Any
) -> dict:
    """Return a trace that joins the points (`x`, `y`)."""
    trace = {"type": "scatter", "mode": mode, "name": name, "x": x, "y": y, "hoverinfo": "x+y"}
    return trace | {"line": {"color": color, **line_style}}


def create_bar_trace(name: str, x: Any, y: Any, color: str = BLUE) -> dict:
    """Return a trace with a bar of height `y` at each `x`."""
    trace = {"type": "bar", "name": name, "x": x, "y": y, "marker": {"color": color}}
    return trace | create_hover_options(None)


def create_error_bars(sigma: Any, color: str = ORANGE) -> dict[str, Any]:
    """Return error bars that span the 90% interval for the standard deviations `sigma`."""
    return {"array": Z90 * np.asarray(sigma, float), "color": color, "thickness": 1.3, "width": 3}


def create_diagonal_trace(*values: Any) -> dict:
    """Return the dashed line y = x over the range of all `values`."""
    limits = [min(map(np.min, values)), max(map(np.max, values))]
    return create_line_trace("", limits, limits, GRAY, dash="dash", width=1) | {"hoverinfo": "skip"}


def create_box_trace(name: str, values: pd.Series, categories: pd.Series, color: str) -> dict:
    """Return a box of `values` for each of `categories`, as quantiles, to keep the page small."""
    levels = {"lowerfence": 0, "q1": 0.25, "median": 0.5, "q3": 0.75, "upperfence": 1}
    grouped = values.dropna().groupby(categories)
    trace = {"type": "box", "name": name, "x": grouped.size().index, "line": {"color": color, "width": 1.4}}
    quantiles = grouped.quantile(np.array(list(levels.values()))).to_numpy().reshape(-1, len(levels))
    return trace | {"offsetgroup": name} | dict(zip(levels, quantiles.T, strict=True))


def create_band_shape(axis: str, low: float, high: float, name: str, **options: Any) -> dict[str, Any]:
    """Return a shape that shades `axis` ("x" or "y") from `low` to `high`."""
    other = "y" if axis == "x" else "x"
    extent = {f"{axis}0": low, f"{axis}1": high, f"{other}ref": "paper", f"{other}0": 0, f"{other}1": 1}
    style = {"fillcolor": BAND_COLOR, "line": {"width": 0}, "layer": "below", "showlegend": True}
    return {"type": "rect", "name": name} | extent | style | options


def create_color_bar(title: str) -> dict[str, Any]:
    """Return a color bar with `title`."""
    return {"title": {"text": title, "side": "right", "font": TITLE_FONT}, "thickness": 12, "outlinewidth": 0}


def subsample_rows(rows: pd.DataFrame, max_count: int = MAX_POINT_COUNT) -> tuple[pd.DataFrame, str]:
    """Return at most `max_count` of `rows`, and a sentence for the caption if any were dropped."""
    if len(rows) <= max_count:
        return rows, ""
    sample = rows.sample(max_count, random_state=0).sort_index()
    return sample, f" A random {max_count:,} of {len(rows):,} are drawn."
