"""The report's dopant section: heatmaps by element and facet, and energy distributions by dopant shell."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from ase.data import atomic_numbers, chemical_symbols
from markupsafe import Markup

from catsieve.campaigns.report import plots
from catsieve.campaigns.report.blocks import Figure, Plot, ReportSection, format_number, join_lines
from catsieve.campaigns.report.report_data import UNDOPED, ReportData
from catsieve.campaigns.report.summary import SHELL_NAMES
from catsieve.surrogates.config import Z90

NOBLE_GAS_NUMBERS = [0, 2, 10, 18, 36, 54, 86, 118]
PERIODIC_TABLE_COLUMN_COUNT = 18
MAX_ADSORBATE_COUNT = 8
MAX_CATEGORY_COUNT = 120
MAX_LABELED_DOPANT_COUNT = 26  # with more columns, a cell is too narrow for its number
MIN_COLOR_RANGE_EV = 0.05  # so that negligible shifts get a pale color
SHELL_COLORS = {1: plots.RED, 2: plots.LIGHT_BLUE, 3: plots.GRAY}
PERIODIC_TABLE_CAPTION = (
    "Each dopant's median in eV over its surfaces, each at its lowest site. A shift is from the same "
    "termination undoped: negative binds more strongly, positive more weakly. Below each value: how many of "
    "the surfaces have it calculated, which takes a settled minimum, and for a shift the undoped one too."
)
BOX_PLOT_CAPTION = "Boxes hold the middle half of the sites, and whiskers reach the extremes."
FINAL_SHELL_CAPTION = "The shell is where the adsorbate ended, or without a relaxed geometry where it starts."


class HeatmapQuantity(NamedTuple):
    """What a heatmap's cells show."""

    name: str  # "shift" or "energy"
    source: str  # "calculated only" or "with predictions"

    def format_value(self, value: float) -> str:
        """Format `value` in eV, with a sign if it is a shift."""
        return format_number(value, sign="+" if self.name == "shift" else "")

    def get_color_options(self, values: pd.Series) -> dict[str, Any]:
        """Return the color scale for `values` in eV, which is centered on zero for shifts."""
        color_bar = plots.create_color_bar(join_lines(f"Median {self.name} (eV),", self.source))
        if self.name != "shift":
            return {"colorbar": color_bar, "colorscale": plots.SEQUENTIAL_SCALE}
        limit = max(values.abs().max(), MIN_COLOR_RANGE_EV)
        return {"colorbar": color_bar, "colorscale": plots.DIVERGING_SCALE, "zmin": -limit, "zmax": limit}


def build_dopant_section(data: ReportData) -> ReportSection:
    """Return the "Dopants" section of the campaign in `data`, which is empty unless it compares dopants."""
    if not 1 < data.attributes["dopant"].nunique() <= MAX_CATEGORY_COUNT:
        return ReportSection("Dopants", [])
    by_adsorbate = _get_sites(data).groupby("adsorbate")
    result_counts = by_adsorbate["energy"].count().sort_values(ascending=False, kind="stable")
    groups = data.groups.set_index("group")

    periodic_views: dict[str, Plot | None] = {}
    facet_views: dict[str, Plot | None] = {}
    distribution_views: dict[str, Plot | None] = {}
    shell_views: dict[str, Plot | None] = {}
    for adsorbate in result_counts.index[:MAX_ADSORBATE_COUNT]:
        sites = by_adsorbate.get_group(adsorbate)
        for quantity, surfaces in _iter_surface_values(sites, groups):
            label = f"{adsorbate}: {quantity.name}, {quantity.source}"
            periodic_views[label] = _plot_periodic_table(surfaces, quantity)
            if "facet" in sites and 1 < sites["facet"].nunique() <= MAX_CATEGORY_COUNT:
                facet_views[label] = _plot_dopants_by_facet(surfaces, quantity)
        distribution_views[adsorbate] = _plot_energy_distribution(sites)
        for source, rows in _iter_energy_sources(sites):
            shell_views[f"{adsorbate}: {source}"] = _plot_energy_by_shell(rows, source)

    shell_caption = f"{BOX_PLOT_CAPTION} {FINAL_SHELL_CAPTION}"
    figures = [
        ("Periodic table", PERIODIC_TABLE_CAPTION, periodic_views),
        ("Dopant × facet", "The same median in eV, for each facet.", facet_views),
        ("Energies by dopant", BOX_PLOT_CAPTION, distribution_views),
        ("Energies by the dopant's shell around the adsorbate", shell_caption, shell_views),
    ]
    blocks = [
        Figure(title, caption, {label: view for label, view in views.items() if view}, is_wide=True)
        for title, caption, views in figures
    ]
    return ReportSection("Dopants", blocks, _format_introduction(data, len(result_counts)))


def _get_sites(data: ReportData) -> pd.DataFrame:
    """Return the candidates with their attributes, and their final or else starting dopant `shell`."""
    sites = data.candidates[["group", "energy"]].join(data.attributes)
    start_shells = data.pool.metadata.reindex(columns=["dopant_shell"])["dopant_shell"]
    final_shells = data.candidates["final_dopant_shell"].astype(float)
    sites["shell"] = final_shells.fillna(pd.to_numeric(start_shells, errors="coerce"))
    sites["predicted"] = data.predicted_energies
    return sites


def _format_introduction(data: ReportData, adsorbate_count: int) -> str:
    text = "Calculations go where the objective points, so they are no fair sample of a dopant's surfaces."
    sigma = data.groups["sigma"][data.groups["energy"].isna()].median()
    if pd.notna(sigma):
        text += (
            f" A surface with no calculation is typically predicted to ±{format_number(Z90 * sigma)} eV (90%"
            " interval), and similar surfaces err together: a median over them is little surer."
        )
    if adsorbate_count > MAX_ADSORBATE_COUNT:
        text += f" The {MAX_ADSORBATE_COUNT} most calculated of {adsorbate_count} adsorbates are shown."
    return text


def _iter_energy_sources(rows: pd.DataFrame) -> Iterator[tuple[str, pd.DataFrame]]:
    """Yield a label and `rows` with a `value` column: first calculated only, then with predictions."""
    if rows["energy"].count():
        yield "calculated only", rows.assign(value=rows["energy"])
    if rows["predicted"].count() > rows["energy"].count():
        yield "with predictions", rows.assign(value=rows["predicted"])


def _iter_surface_values(
    sites: pd.DataFrame, groups: pd.DataFrame
) -> Iterator[tuple[HeatmapQuantity, pd.DataFrame]]:
    """Yield one row for each surface, with the `value` to draw and an `energy` if that is calculated."""
    surfaces = sites.drop_duplicates("group").set_index("group")
    shifts = surfaces.assign(energy=groups["shift"], predicted=groups["predicted_shift"])
    energies = surfaces.assign(
        energy=groups["energy"].where(groups["settled"]), predicted=groups["predicted"]
    )
    for name, values in (("shift", shifts[shifts["dopant"] != UNDOPED]), ("energy", energies)):
        for source, rows in _iter_energy_sources(values):
            yield HeatmapQuantity(name, source), rows


def _plot_periodic_table(surfaces: pd.DataFrame, quantity: HeatmapQuantity) -> Plot | None:
    cells = _compute_medians(surfaces[surfaces["dopant"].isin(chemical_symbols[1:])], ["dopant"])
    if cells.empty:
        return None
    positions = {symbol: _get_periodic_table_position(symbol) for symbol in chemical_symbols[1:]}
    row_count = max(6, *(positions[symbol][0] + 1 for symbol in cells["dopant"]))
    shape = (row_count, PERIODIC_TABLE_COLUMN_COUNT)

    background_values = np.full(shape, np.nan)
    background_texts = np.full(shape, "", object)
    for symbol in positions.keys() - set(cells["dopant"]):
        if positions[symbol][0] < row_count:
            background_values[positions[symbol]] = 0
            background_texts[positions[symbol]] = symbol
    values = np.full(shape, np.nan)
    texts = np.full(shape, "", object)
    for symbol, value, calculated_count, surface_count in cells.to_numpy():
        heading = Markup("<b>{}</b>").format(symbol)
        values[positions[symbol]] = value
        texts[positions[symbol]] = join_lines(
            heading, quantity.format_value(value), f"{calculated_count}/{surface_count}"
        )

    background_style = {
        "hoverinfo": "skip",
        "showscale": False,
        "colorscale": [[0, "#fafbfc"], [1, "#fafbfc"]],
    }
    traces = [
        _create_heatmap_trace(background_values, background_texts, "#a9b3bd") | background_style,
        _create_heatmap_trace(values, texts)
        | {"hoverinfo": "text"}
        | quantity.get_color_options(cells["value"]),
    ]
    y_axis = plots.HIDDEN_AXIS | {"autorange": "reversed"}
    margin = {"l": 4, "t": 8, "b": 8}
    return plots.create_plot(traces, plots.HIDDEN_AXIS, y_axis, 54 * row_count, margin=margin)


def _plot_dopants_by_facet(surfaces: pd.DataFrame, quantity: HeatmapQuantity) -> Plot:
    cells = _compute_medians(surfaces, ["facet", "dopant"])
    dopants = _sort_by_atomic_number(surfaces.dropna(subset="value")["dopant"])
    hover_texts = [
        join_lines(
            f"{dopant} on {facet}",
            f"{quantity.format_value(value)} eV",
            f"{calculated_count} of {surface_count} surfaces calculated",
        )
        for facet, dopant, value, calculated_count, surface_count in cells.to_numpy()
    ]
    cells["hover"] = pd.Series(hover_texts, dtype=object)  # pandas' string dtype would drop `Markup`
    values = cells.pivot(index="facet", columns="dopant", values="value").reindex(columns=dopants)
    hover_grid = cells.pivot(index="facet", columns="dopant", values="hover").reindex(columns=dopants)
    texts = values.map(quantity.format_value if len(dopants) <= MAX_LABELED_DOPANT_COUNT else lambda _: "")

    trace = _create_heatmap_trace(values.to_numpy(), texts.to_numpy()) | {"x": dopants, "y": values.index}
    trace |= quantity.get_color_options(cells["value"]) | plots.create_hover_options(hover_grid.to_numpy())
    x_axis = plots.create_category_axis("Dopant", dopants)
    y_axis = plots.create_category_axis("Facet", values.index, autorange="reversed")
    return plots.create_plot([trace], x_axis, y_axis, max(240, 100 + 34 * len(values)))


def _plot_energy_distribution(sites: pd.DataFrame) -> Plot | None:
    series = [
        ("Calculated", sites["energy"], plots.BLUE),
        ("Predicted, for the rest", sites["predicted"].where(sites["energy"].isna()), plots.ORANGE),
    ]
    traces = [
        plots.create_box_trace(name, energies, sites["dopant"], color)
        for name, energies, color in series
        if energies.count()
    ]
    return _create_box_plot(traces, sites["dopant"], plots.ENERGY_AXIS_TITLE)


def _plot_energy_by_shell(sites: pd.DataFrame, source: str) -> Plot | None:
    sites = sites[sites["shell"].isin(list(SHELL_COLORS))].dropna(subset="value")
    traces = []
    for shell, color in SHELL_COLORS.items():
        rows = sites[sites["shell"] == shell]
        if len(rows):
            traces.append(plots.create_box_trace(SHELL_NAMES[shell], rows["value"], rows["dopant"], color))
    return _create_box_plot(traces, sites["dopant"], join_lines(f"{plots.ENERGY_AXIS_TITLE},", source))


def _create_box_plot(traces: list[dict], dopants: pd.Series, y_title: str) -> Plot | None:
    if not traces:
        return None
    x_axis = plots.create_category_axis("Dopant", _sort_by_atomic_number(dopants))
    return plots.create_plot(traces, x_axis, plots.create_axis(y_title), boxmode="group", showlegend=True)


def _create_heatmap_trace(values: np.ndarray, texts: np.ndarray, text_color: str = plots.TEXT_COLOR) -> dict:
    style = {"xgap": 2, "ygap": 2, "hoverongaps": False, "textfont": {"size": 11, "color": text_color}}
    return {"type": "heatmap", "z": values, "text": texts, "texttemplate": "%{text}"} | style


def _compute_medians(surfaces: pd.DataFrame, key_columns: list[str]) -> pd.DataFrame:
    cells = surfaces.groupby(key_columns).agg(
        value=("value", "median"), calculated_count=("energy", "count"), surface_count=("value", "size")
    )
    return cells.dropna().reset_index()


def _sort_by_atomic_number(dopants: pd.Series) -> list[str]:
    return sorted(dopants.unique(), key=lambda name: (atomic_numbers.get(name, 0), name))


def _get_periodic_table_position(symbol: str) -> tuple[int, int]:
    """Return the element's zero-based row and column. The f-block has its own rows below the table."""
    number = atomic_numbers[symbol]
    row = int(np.searchsorted(NOBLE_GAS_NUMBERS, number)) - 1
    index_in_period = number - NOBLE_GAS_NUMBERS[row] - 1
    if row >= 5 and 2 <= index_in_period <= 16:
        return row + 2, index_in_period
    if index_in_period < 2 and symbol != "He":
        return row, index_in_period
    return row, PERIODIC_TABLE_COLUMN_COUNT - 1 - NOBLE_GAS_NUMBERS[row + 1] + number
