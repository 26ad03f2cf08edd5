"""The report's model section: errors and calibration of the predictions made before each calculation."""

import numpy as np
import pandas as pd
from scipy.stats import norm

from catsieve.acquisition.calibration import compute_sigma_scale
from catsieve.campaigns.report import plots
from catsieve.campaigns.report.blocks import (
    Figure,
    ReportSection,
    format_count,
    format_number,
    format_percent,
    join_lines,
)
from catsieve.campaigns.report.report_data import ReportData
from catsieve.surrogates.config import Z90

MAE_AXIS_TITLE = "Mean absolute error (eV)"
MIN_PREDICTION_COUNT = 8  # for any figure that splits or bins the predictions
MAX_BAR_COUNT = 30


def build_quality_section(data: ReportData) -> ReportSection:
    """Return the "Model" section of the campaign in `data`, which is empty without checked predictions."""
    if data.calculated.empty:
        return ReportSection("Model", [])
    rows = get_checked_predictions(data)
    if rows.empty:
        return ReportSection("Model", [])
    coverage = (rows["error"] <= Z90 * rows["sigma"]).mean()
    introduction = (
        f"Over {format_count(len(rows), 'prediction')} made before the calculation, the mean absolute error "
        f"is {format_number(rows['error'].mean())} eV, and {format_percent(coverage)} fell inside their 90% "
        "interval. These are the candidates that the campaign chose, which are often harder than a "
        "random one."
    )
    blocks: list[Figure | None] = [_build_parity_figure(rows)]
    if len(rows) >= MIN_PREDICTION_COUNT:
        blocks += [
            _build_calibration_figure(rows),
            _build_error_by_facet_figure(rows.join(data.attributes)),
            _build_error_by_energy_figure(rows),
            _build_learning_curve_figure(rows),
        ]
    return ReportSection("Model", blocks, introduction)


def get_checked_predictions(data: ReportData) -> pd.DataFrame:
    """Return the calculated candidates that had a prediction when they were picked.

    The columns are `name`, `label_count` at that time, and in eV `energy`, `predicted`, the absolute
    `error`, and `sigma` as it was calibrated then.
    """
    label_counts = pd.Series({pick.row: pick.label_count for pick in data.state.picks}, dtype=int)
    rows = data.calculated[["name", "energy"]].assign(label_count=label_counts)
    rows["predicted"] = data.state.predicted_energies[rows.index]
    rows["error"] = (rows["predicted"] - rows["energy"]).abs()
    raw_sigmas = data.state.predicted_sigmas[rows.index]
    residuals = rows["error"].to_numpy() / raw_sigmas
    # The order in which jobs ended is not stored, so the order of submission stands in for it.
    known_counts = rows["label_count"].clip(upper=pd.Series(range(len(rows)), rows.index))
    scales = {}
    for count in set(known_counts):
        known_residuals = residuals[:count]
        scales[count] = compute_sigma_scale(known_residuals[np.isfinite(known_residuals)])
    return rows.assign(sigma=raw_sigmas * known_counts.map(scales)).dropna(subset="predicted")


def _build_parity_figure(rows: pd.DataFrame) -> Figure:
    rows, sample_note = plots.subsample_rows(rows)
    hover_texts = [
        join_lines(
            name,
            f"calculated {format_number(energy)} eV",
            f"predicted {format_number(predicted)} eV, from {label_count} results",
        )
        for name, energy, predicted, label_count in rows[
            ["name", "energy", "predicted", "label_count"]
        ].to_numpy()
    ]
    marker = {
        "color": rows["label_count"],
        "colorscale": "Viridis",
        "colorbar": plots.create_color_bar("Results in hand"),
        "size": 7,
        "opacity": 0.85,
    }
    traces = [
        plots.create_diagonal_trace(rows["energy"], rows["predicted"]),
        plots.create_scatter_trace("", rows["energy"], rows["predicted"], marker, hover_texts),
    ]
    x_axis = plots.create_axis("Calculated (eV)")
    y_axis = plots.create_axis("Predicted beforehand (eV)")
    caption = f"A perfect prediction lies on the dashed line.{sample_note}"
    return Figure("Parity", caption, {"": plots.create_plot(traces, x_axis, y_axis, showlegend=False)})


def _build_calibration_figure(rows: pd.DataFrame) -> Figure:
    levels = np.r_[0, np.arange(1, 10) / 10, 0.95, 0.99]
    coverages = [(rows["error"] <= norm.ppf(0.5 + level / 2) * rows["sigma"]).mean() for level in levels]
    traces = [
        plots.create_diagonal_trace([0, 1]),
        plots.create_line_trace("", levels, coverages, mode="lines+markers"),
    ]
    x_axis = plots.create_axis("Interval", range=[0, 1.02], tickformat=".0%")
    y_axis = plots.create_axis("Results inside it", range=[0, 1.02], tickformat=".0%")
    caption = (
        "Below the dashed line, the error bars were too narrow. Each was scaled by the errors before it."
    )
    return Figure("Calibration", caption, {"": plots.create_plot(traces, x_axis, y_axis, showlegend=False)})


def _build_error_by_facet_figure(rows: pd.DataFrame) -> Figure | None:
    for column in rows.filter(["facet", "place"]).columns:
        categories = sorted(rows[column].unique())
        if 1 < len(categories) <= MAX_BAR_COUNT:
            x_axis = plots.create_category_axis(column.capitalize(), categories)
            bar_width = min(0.7, len(categories) / 7)
            return _build_error_figure(f"Error by {column}", rows["error"], rows[column], x_axis, bar_width)
    return None


def _build_error_by_energy_figure(rows: pd.DataFrame) -> Figure:
    energy_range = np.ptp(rows["energy"])
    bin_widths = (0.05, 0.1, 0.2, 0.5, 1, 2, 5, energy_range)
    bin_width = next(width for width in bin_widths if energy_range <= 8 * width)
    bin_centers = (np.floor(rows["energy"] / bin_width) + 0.5) * bin_width
    x_axis = plots.create_axis("Calculated energy (eV)", tick0=0, dtick=bin_width, showgrid=False)
    return _build_error_figure("Error by energy range", rows["error"], bin_centers, x_axis, 0.92 * bin_width)


def _build_error_figure(
    title: str, errors: pd.Series, bins: pd.Series, x_axis: dict, bar_width: float
) -> Figure:
    grouped = errors.groupby(bins)
    trace = plots.create_bar_trace("", grouped.size().index, grouped.mean())
    trace |= {"text": grouped.size(), "textposition": "outside", "cliponaxis": False, "width": bar_width}
    view = plots.create_plot([trace], x_axis, plots.create_axis(MAE_AXIS_TITLE), 300)
    return Figure(title, "Above each bar is its number of predictions.", {"": view})


def _build_learning_curve_figure(rows: pd.DataFrame) -> Figure | None:
    bin_count = min(len(rows) // (MIN_PREDICTION_COUNT // 2), 10)
    bins = pd.qcut(rows["label_count"], bin_count, duplicates="drop")
    curve = rows.groupby(bins).agg(
        label_count=("label_count", "mean"), mae=("error", "mean"), standard_error=("error", "sem")
    )
    curve = curve.dropna(subset="mae")
    if len(curve) < 2:
        return None
    trace = plots.create_line_trace("", curve["label_count"], curve["mae"], mode="lines+markers")
    trace["error_y"] = plots.create_error_bars(curve["standard_error"], plots.BLUE)
    upper_limit = (curve["mae"] + Z90 * curve["standard_error"].fillna(0)).max()
    x_axis = plots.create_axis("Results in hand", rangemode="tozero")
    y_axis = plots.create_axis(MAE_AXIS_TITLE, range=[0, 1.05 * upper_limit])
    caption = (
        "The error on the next picks, with its 90% interval. It need not fall: later picks can be harder."
    )
    return Figure("Learning curve", caption, {"": plots.create_plot([trace], x_axis, y_axis, 300)})
