"""The report's progress section: the best value and the confidence over time, and jobs without an energy."""

import re
import textwrap
from collections.abc import Container

import numpy as np
import pandas as pd

from catsieve.acquisition.quantity import Quantity
from catsieve.campaigns.report import plots
from catsieve.campaigns.report.blocks import (
    Figure,
    ReportSection,
    Table,
    format_count,
    format_number,
    join_lines,
)
from catsieve.campaigns.report.report_data import ReportData
from catsieve.campaigns.report.summary import RankedQuantity

CALCULATION_AXIS = plots.create_axis("Calculations, references included", rangemode="tozero")
FAILURE_COLORS = {"failed": plots.RED, "anomalous": plots.PINK}
MAX_CAUSE_COUNT = 12
MAX_EARLY_STOP_COUNT = 8


def build_progress_section(data: ReportData) -> ReportSection:
    """Return the "Progress" section of the campaign in `data`."""
    results = data.calculated.assign(count=data.calculation_counts).sort_values("count")
    build_figure = _build_minima_figure if data.objective.requires_all_minima else _build_best_value_figure
    blocks = [
        build_figure(data, results) if len(results) else None,
        _build_confidence_figure(data),
        *_build_failure_blocks(data),
        _build_early_stop_table(data),
    ]
    return ReportSection("Progress", blocks)


def compute_best_so_far(data: ReportData, results: pd.DataFrame) -> list[float]:
    """Return the objective's best value, in eV, after each of `results` (rows of `data.calculated`).

    The value can get worse when a lower site is found in the leading group.
    """
    key = "group" if data.objective.selects_groups else "name"
    table = data.pool.table.loc[results.index]
    quantity = Quantity(data.config.objective, table.assign(group=table[key]))
    group_indices = pd.factorize(table[key])[0]
    minima = np.full(group_indices.max() + 1, np.nan)
    best_values = []
    for group_index, energy in zip(group_indices, results["energy"], strict=True):
        minima[group_index] = np.fmin(minima[group_index], energy)
        values = quantity.evaluate(minima)
        losses = np.nan_to_num(data.objective.compute_loss(values), nan=np.inf)
        best_values.append(values[losses.argmin()])
    return best_values


def _build_best_value_figure(data: ReportData, results: pd.DataFrame) -> Figure | None:
    quantity = RankedQuantity.from_objective(data.config.objective)
    ranks_energy = quantity.calculated_column == "energy"
    if not ranks_energy:  # a difference of unsettled minima can be wrong even in sign
        results = results[results["name"].isin(data.groups["best"][data.groups["settled"]])]
    if results.empty:
        return None
    best_values = compute_best_so_far(data, results)
    if np.isnan(best_values).all():
        return None

    traces = []
    caption = "The best calculated value, with the calculations in the order in which they were sent."
    if ranks_energy:
        if data.objective.selects_groups and not data.objective.prefers_low_energy:
            caption += " It falls back when a lower site is found on the leading surface."
            caption += " The ranking allows for that."
        sample, sample_note = plots.subsample_rows(results)
        caption += sample_note
        energy_texts = sample["energy"].map(format_number) + " eV"
        hover_texts = map(join_lines, sample["name"], energy_texts, strict=True)
        marker = {"color": plots.LIGHT_BLUE, "size": 5, "opacity": 0.7}
        traces.append(
            plots.create_scatter_trace("Each result", sample["count"], sample["energy"], marker, hover_texts)
        )
    else:
        caption += " Only settled minima count."
    traces.append(
        plots.create_line_trace("Best so far", results["count"], best_values, shape="hv", width=2.5)
    )
    target_range = data.objective.highlighted_range
    shapes = [plots.create_band_shape("y", *target_range, "Target")] if target_range else []
    view = plots.create_plot(traces, CALCULATION_AXIS, plots.create_axis(quantity.axis_title), shapes=shapes)
    return Figure("Best so far", caption, {"": view})


def _build_minima_figure(data: ReportData, results: pd.DataFrame) -> Figure:
    tolerance = data.config.objective.tolerance
    group_minima = results.groupby("group")["energy"].transform("min")
    near_minimum = results[results["energy"] <= group_minima + tolerance]
    series = [("With any energy", results, plots.GRAY), ("At their best so far", near_minimum, plots.BLUE)]
    traces = []
    for name, rows, color in series:
        group_counts = results.index.isin(rows.drop_duplicates("group").index).cumsum()
        traces.append(
            plots.create_line_trace(name, results["count"], group_counts, color, shape="hv", width=2.5)
        )
    y_axis = plots.create_count_axis("Groups", results["group"].nunique())
    caption = f"When each group came within {tolerance:g} eV of the lowest energy that it has now."
    return Figure("Best so far", caption, {"": plots.create_plot(traces, CALCULATION_AXIS, y_axis)})


def _build_confidence_figure(data: ReportData) -> Figure | None:
    history = data.store.read_confidence_history()
    if not history:
        return None
    counts, confidences = np.array(history).T
    mode = "lines+markers" if len(history) < 50 else "lines"
    traces = [plots.create_line_trace("Confidence", counts, confidences, mode=mode, width=2.5)]
    if data.config.acquisition.window is None:
        required = [data.config.acquisition.confidence] * 2
        traces.append(
            plots.create_line_trace("Asked for", [0, counts[-1]], required, plots.GRAY, dash="dash", width=1)
        )
    y_axis = plots.create_axis("Confidence", range=[0, 1.02], tickformat=".0%")
    caption = "The share of the answer that the model expected to have been calculated, at the time."
    return Figure("Confidence", caption, {"": plots.create_plot(traces, CALCULATION_AXIS, y_axis)})


def _build_failure_blocks(data: ReportData) -> list[Figure | Table]:
    jobs = _get_jobs_in_states(data, FAILURE_COLORS)
    if jobs.empty:
        return []
    jobs["example"] = jobs["job"] + ": " + jobs["reason"]
    jobs["cause"] = jobs["reason"].map(_get_cause)
    common_causes = jobs["cause"].value_counts().index[:MAX_CAUSE_COUNT]
    jobs["cause"] = jobs["cause"].where(jobs["cause"].isin(common_causes), "other")
    causes = jobs.groupby("cause")["example"].agg(["size", "first"]).sort_values("size", ascending=False)
    counts = pd.crosstab(jobs["cause"], jobs["state"]).loc[causes.index]

    bar_options = {"orientation": "h", "hoverinfo": "x+name"}
    traces = [
        plots.create_bar_trace(state.capitalize(), counts[state], np.arange(len(causes)), color) | bar_options
        for state, color in FAILURE_COLORS.items()
        if state in counts
    ]
    labels = [join_lines(*textwrap.wrap(cause, 30, max_lines=2, placeholder="…")) for cause in causes.index]
    x_axis = plots.create_count_axis("Jobs", causes["size"].max())
    y_axis = plots.create_name_axis(list(causes.index)) | {"ticktext": labels, "showgrid": False}
    view = plots.create_plot(traces, x_axis, y_axis, 130 + 38 * len(causes), barmode="stack", showlegend=True)
    job_count = format_count(len(jobs), "job")
    caption = f"{job_count} gave no usable result. Such jobs are neither ranked nor trained on."
    examples = Table("One of each cause", ["Jobs", "Example"], causes.to_numpy().tolist(), is_wide=False)
    return [Figure("Failures and anomalies", caption, {"": view}), examples]


def _build_early_stop_table(data: ReportData) -> Table:
    jobs = _get_jobs_in_states(data, ["stopped"])
    caption = (
        f"{format_count(len(jobs), 'job')} stopped early, to save time. Such jobs have not failed, but have "
        "no energy and are not ranked."
    )
    if len(jobs) > MAX_EARLY_STOP_COUNT:
        caption += f" These are the first {MAX_EARLY_STOP_COUNT}."
    rows = jobs[["job", "reason"]].head(MAX_EARLY_STOP_COUNT).to_numpy().tolist()
    return Table("Stopped early", ["Job", "Why"], rows, caption, is_wide=False)


def _get_jobs_in_states(data: ReportData, states: Container[str]) -> pd.DataFrame:
    rows = [
        (result.state, f"{role} {name}", data.redact_paths(result.reason or result.state))
        for (role, name), result in data.state.results.items()
        if result and result.state in states
    ]
    return pd.DataFrame(rows, columns=["state", "job", "reason"])


def _get_cause(reason: str) -> str:
    """Return the first clause of `reason` with its numbers masked, which jobs with one cause share."""
    first_clause = re.split(r"[:;(\n]", reason)[0]
    return re.sub(r"(?<![\w.])\d[\d.]*", "#", first_clause).strip()
