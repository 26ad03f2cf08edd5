"""The report's potential section: its cost and weight, and its energies and the estimates against DFT."""

import pandas as pd

from catsieve.campaigns.report import plots
from catsieve.campaigns.report.blocks import (
    Figure,
    ReportSection,
    Table,
    format_core_hours,
    format_count,
    format_number,
    join_lines,
)
from catsieve.campaigns.report.report_data import ReportData
from catsieve.storage.prerelaxations import read_potential_usage


def build_potential_section(data: ReportData) -> ReportSection:
    """Return the "Potential" section of the campaign in `data`, which is empty without a potential."""
    usage = read_potential_usage(data.store)
    if usage is None:
        return ReportSection("Potential", [])
    candidates = data.candidates
    introduction = (
        f"The potential {usage['model']} pre-relaxes the candidates. Its energies guide the picks, and are"
        " never reported as calculated."
    )
    statistics = {f"of {len(candidates):,} pre-relaxed": f"{usage['prerelaxed']:,}"}
    statistics["merged with another start"] = f"{candidates['merged_with'].count():,}"
    if usage["weight"] is not None:
        statistics["weight earned, from 0 to about 1"] = format_number(usage["weight"])
    statistics["force calls on the potential"] = f"{usage['force_calls']:,}"
    statistics["core-hours on the potential"] = format_core_hours(usage["core_hours"])
    blocks = [_build_potential_figure(data), _build_estimate_figure(data), _build_mark_table(candidates)]
    blocks.append(_build_tuning_table(data))
    return ReportSection("Potential", blocks, introduction, statistics)


def _build_potential_figure(data: ReportData) -> Figure | None:
    rows = data.calculated.assign(estimate=data.calculated["potential_energy"]).dropna(subset="estimate")
    if rows.empty:
        return None
    errors = rows["estimate"] - rows["energy"]
    relative_errors = errors - errors.groupby(rows["adsorbate"]).transform("median")
    caption = (
        f"Over {format_count(len(rows), 'calculated candidate')}, the mean absolute error is"
        f" {format_number(errors.abs().mean())} eV, or {format_number(relative_errors.abs().mean())} eV after"
        " one offset for each adsorbate."
    )
    return _build_parity_figure("Potential against DFT", caption, rows, "Potential (eV)")


def _build_estimate_figure(data: ReportData) -> Figure | None:
    rows = data.calculated.assign(estimate=data.first_estimates).dropna(subset="estimate")
    if rows.empty:
        return None
    mean_error = (rows["estimate"] - rows["energy"]).abs().mean()
    caption = (
        f"Over {format_count(len(rows), 'candidate')} that paused and later converged, the estimate from the"
        f" first force call has a mean absolute error of {format_number(mean_error, 3)} eV."
    )
    return _build_parity_figure("First estimates", caption, rows, "Estimated from one force call (eV)")


def _build_parity_figure(title: str, caption: str, rows: pd.DataFrame, axis_title: str) -> Figure:
    """Plot the column `estimate` of `rows` against `energy`."""
    rows, sample_note = plots.subsample_rows(rows)
    hover_texts = [
        join_lines(name, f"calculated {format_number(energy)} eV", f"{format_number(estimate)} eV beforehand")
        for name, energy, estimate in rows[["name", "energy", "estimate"]].to_numpy()
    ]
    traces = [
        plots.create_diagonal_trace(rows["energy"], rows["estimate"]),
        plots.create_scatter_trace("", rows["energy"], rows["estimate"], plots.ESTIMATED_MARKER, hover_texts),
    ]
    x_axis = plots.create_axis("Calculated (eV)")
    view = plots.create_plot(traces, x_axis, plots.create_axis(axis_title), showlegend=False)
    return Figure(title, caption + sample_note, {"": view})


def _build_tuning_table(data: ReportData) -> Table:
    rows = [
        (
            number,
            outcome.step_count,
            format_number(outcome.previous_error, 3),
            format_number(outcome.error, 3),
            "yes" if outcome.is_adopted else "no",
        )
        for number, outcome in enumerate(data.tuning_outcomes, start=1)
    ]
    header = ["Round", "DFT steps", "Error before", "Error after", "Adopted"]
    return Table("Fine-tuning", header, rows, "Force errors on held-out runs, in eV/Å.", is_wide=False)


def _build_mark_table(candidates: pd.DataFrame) -> Table:
    marked = candidates.dropna(subset="potential_anomaly")
    marks = marked["potential_anomaly"].map(lambda reason: reason.partition(":")[0])
    rows = [
        (mark, len(group), group["energy"].count(), group["name"].iat[0])
        for mark, group in marked.groupby(marks)
    ]
    caption = "A mark does not exclude a candidate. If it is picked, DFT relaxes it from its own start."
    return Table("Marked starts", ["Mark", "Starts", "With an energy", "Example"], rows, caption, False)
