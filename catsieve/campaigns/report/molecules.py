"""The report's molecule section: what the searches found, and how their energies compare with DFT."""

import numpy as np
import pandas as pd

from catsieve.acquisition.config import AcquisitionConfig
from catsieve.acquisition.records import UNUSABLE_STATES
from catsieve.campaigns.queries.intermediates import (
    compute_aligned_energies,
    compute_spearman,
    evaluate_cheap_energies,
)
from catsieve.campaigns.report import plots
from catsieve.campaigns.report.blocks import (
    Figure,
    Plot,
    ReportSection,
    Table,
    format_count,
    format_number,
    join_lines,
)
from catsieve.campaigns.report.report_data import ReportData

MAX_DIAGRAM_COUNT = 200
MAX_LEVEL_COUNT = 30
MAX_LABEL_COUNT = 18  # that fit above one another in a diagram
LEFT_X = 0  # where a search's energy level begins; each level has length 1
RIGHT_X = 2  # where a calculated or predicted level begins
IMPROVEMENT_LABELS = {
    "no": "The first round held the lowest geometry so far",
    "same SMILES": "A later pick was lower, with the same SMILES",
    "new SMILES": "A later pick was lower, with a new SMILES",
}


def build_molecule_section(data: ReportData) -> ReportSection:
    """Return the "Molecules" section of the campaign in `data`, which is empty without searches."""
    candidates = data.candidates
    if "cheap_energy" not in candidates or not pd.api.types.is_numeric_dtype(candidates["cheap_energy"]):
        return ReportSection("Molecules", [_build_search_table(data.groups)])
    calculator = data.settings.get("candidates.search.calculator")
    search_label = "Tight binding" if calculator in ("gfn1-xtb", "gfn2-xtb", "dftb+") else "Search"
    blocks = [
        _build_energy_level_figure(data, search_label),
        _build_search_parity_figure(data, search_label),
        _build_rank_correlation_figure(data, search_label),
        _build_search_table(data.groups),
    ]
    return ReportSection("Molecules", blocks)


def _build_energy_level_figure(data: ReportData, search_label: str) -> Figure:
    by_group = data.candidates.groupby("group")
    sizes = by_group.size().reindex(data.groups["group"]).dropna()
    config = data.config.acquisition
    views = {
        group: _plot_energy_levels(by_group.get_group(group), config, search_label)
        for group in sizes.index[:MAX_DIAGRAM_COUNT]
    }
    caption = (
        "Each level is one geometry, and a line joins its two energies. Labels are as the search left them."
    )
    if config.window is None:
        caption += (
            " The energy window reaches the highest geometry that could still be the lowest, if any could."
        )
    if len(sizes) > MAX_DIAGRAM_COUNT or sizes.max() > MAX_LEVEL_COUNT:
        caption += (
            f" At most {MAX_DIAGRAM_COUNT} groups are drawn, with {MAX_LEVEL_COUNT} levels, the calculated"
            " first."
        )
    return Figure("Ladder of geometries", caption, views, is_wide=True)


def _plot_energy_levels(rows: pd.DataFrame, config: AcquisitionConfig, search_label: str) -> Plot:
    """Plot one group's geometries: the search's energies on the left, the campaign's on the right."""
    search_energies = rows["cheap_energy"]
    energies = rows["predicted"].mask(rows["state"].isin(UNUSABLE_STATES))
    rows = rows.reindex(columns=["name", "state", "smiles", "energy", "sigma", "priority"]).fillna(
        {"smiles": ""}
    )
    rows = rows.assign(left=search_energies - search_energies.min(), right=energies - energies.min())
    window = rows["right"][rows["priority"].notna()].max() if config.window is None else config.window
    rows = rows.sort_values(["energy", "right", "left"]).head(MAX_LEVEL_COUNT)

    is_calculated = rows["energy"].notna()
    connector_x = [LEFT_X + 1, RIGHT_X, None] * len(rows)
    connector_y = rows[["left", "right"]].assign(line_break=np.nan).to_numpy().ravel()
    connectors = plots.create_line_trace("", connector_x, connector_y, "#c3ccd5", width=1)
    traces = [
        connectors | {"showlegend": False, "hoverinfo": "skip"},
        *_create_level_traces(search_label, rows, "left", plots.GRAY),
        *_create_level_traces("Predicted", rows[~is_calculated], "right", plots.ORANGE, "dot"),
        *_create_level_traces("Calculated", rows[is_calculated], "right", plots.BLUE),
    ]

    first_round_band = _create_window_shape("First round's window", LEFT_X, config.cheap_window)
    shapes = [first_round_band | {"fillcolor": plots.GRID_COLOR}]
    if pd.notna(window):
        shapes.append(_create_window_shape("Energy window", RIGHT_X, max(window, 0.02)))
    label_spacing = np.nanmax(connector_y, initial=config.cheap_window) / MAX_LABEL_COUNT
    labels = _create_level_labels(rows, label_spacing)
    x_axis = {
        "tickvals": [LEFT_X + 0.5, RIGHT_X + 0.5],
        "ticktext": [search_label, "Calculated or predicted"],
        "range": [LEFT_X - 0.15, RIGHT_X + 2.2],
        "showgrid": False,
    }
    y_axis = plots.create_axis("Energy above the lowest (eV)", showgrid=False)
    return plots.create_plot(traces, x_axis, y_axis, 420, shapes=shapes, annotations=labels, showlegend=True)


def _create_window_shape(name: str, start_x: float, window: float) -> dict:
    return plots.create_band_shape("y", 0, window, name, xref="x", x0=start_x - 0.05, x1=start_x + 1.05)


def _create_level_traces(
    name: str, rows: pd.DataFrame, side: str, color: str, dash: str = "solid"
) -> list[dict]:
    """Return one trace with a level for each of `rows` that has an energy on `side`, or none."""
    rows = rows.dropna(subset=side)
    if rows.empty:
        return []
    # Each level has four points: its start, its middle with the hover text, its end, and a line break.
    start_x = LEFT_X if side == "left" else RIGHT_X
    x = [start_x, start_x + 0.5, start_x + 1, None] * len(rows)
    y = np.repeat(rows[side].to_numpy(), 4)
    hover_texts: list[str] = []
    for *labels, energy in rows[["name", "smiles", "state", side]].to_numpy():
        hover_texts += ["", join_lines(*labels, f"+{format_number(energy)} eV"), "", ""]
    trace = plots.create_line_trace(name, x, y, color, width=2.5, dash=dash)
    return [trace | plots.create_hover_options(hover_texts)]


def _create_level_labels(rows: pd.DataFrame, min_spacing: float) -> list[dict]:
    """Return SMILES annotations from the lowest level upwards, at least `min_spacing` eV apart."""
    labels: list[dict] = []
    for energy, smiles in rows.dropna(subset="right").sort_values("right")[["right", "smiles"]].to_numpy():
        if smiles and (not labels or energy > labels[-1]["y"] + min_spacing):
            labels.append(
                {"x": RIGHT_X + 1.08, "y": energy, "text": smiles, "xanchor": "left", "showarrow": False}
            )
    return labels


def _build_search_parity_figure(data: ReportData, search_label: str) -> Figure | None:
    aligned_energies = compute_aligned_energies(data.store, data.calculated)
    rows = data.calculated.assign(aligned=aligned_energies).dropna(subset="aligned")
    if len(rows) < 2:
        return None
    rows, sample_note = plots.subsample_rows(rows)
    marker = plots.CALCULATED_MARKER | {"size": 7}
    traces = [
        plots.create_diagonal_trace(rows["energy"], rows["aligned"]),
        plots.create_scatter_trace("", rows["energy"], rows["aligned"], marker, rows["name"]),
    ]
    x_axis = plots.create_axis("Calculated (eV)")
    y_axis = plots.create_axis(f"{search_label}, aligned (eV)")
    view = plots.create_plot(traces, x_axis, y_axis, showlegend=False)
    caption = "After a fitted offset for each element."
    mae = evaluate_cheap_energies(data.store, data.calculated)["mae"]
    if mae is not None:
        caption += (
            f" For an adsorbate left out of the fit, the mean absolute error is {format_number(mae)} eV."
        )
    return Figure(f"{search_label} against calculation", caption + sample_note, {"": view})


def _build_rank_correlation_figure(data: ReportData, search_label: str) -> Figure | None:
    rows = data.calculated.assign(prediction=data.state.predicted_energies[data.calculated.index])
    bin_edges = np.linspace(-1, 1, 9)
    series = [(search_label, "cheap_energy", plots.GRAY), ("Model", "prediction", plots.ORANGE)]
    traces = []
    for name, column, color in series:
        by_group = rows.dropna(subset=column).groupby("group")
        correlations = pd.Series([compute_spearman(group[column], group["energy"]) for _, group in by_group])
        correlations = correlations.dropna()
        if len(correlations):
            mean = format_number(correlations.mean())
            label = f"{name}: mean {mean}, {format_count(len(correlations), 'group')}"
            group_counts = np.histogram(correlations.round(6), bin_edges)[0]
            traces.append(plots.create_bar_trace(label, bin_edges[:-1] + 0.125, group_counts, color))
    if not traces:
        return None
    x_title = "Spearman correlation with the calculated energies"
    x_axis = plots.create_axis(x_title, range=[-1, 1], tickvals=bin_edges[::2])
    y_axis = plots.create_count_axis("Groups", max(trace["y"].max() for trace in traces))
    view = plots.create_plot(traces, x_axis, y_axis, showlegend=True)
    caption = "1 is the right order. The model is judged on the predictions made before each calculation."
    return Figure("Order within each group", caption, {"": view})


def _build_search_table(groups: pd.DataFrame) -> Table | None:
    if "search" not in groups:
        return None
    counts = {f"Search {state}": count for state, count in groups["search"].value_counts().items()}
    counts["The search had stopped finding new minima"] = groups["saturated"].sum()
    counts |= {label: groups["improved"].eq(value).sum() for value, label in IMPROVEMENT_LABELS.items()}
    return Table("Searches and their outcome", ["", "Groups"], list(counts.items()), is_wide=False)
