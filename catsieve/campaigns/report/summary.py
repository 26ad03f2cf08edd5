"""The report's first section: the top of the ranking, its confidence, and the stop reason."""

from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd

from catsieve.acquisition.config import ObjectiveConfig
from catsieve.acquisition.objectives.base import DEFAULT_TOP_COUNT
from catsieve.campaigns.report import plots
from catsieve.campaigns.report.blocks import (
    Figure,
    ReportSection,
    Table,
    format_core_hours,
    format_count,
    format_number,
    format_percent,
    join_lines,
)
from catsieve.campaigns.report.report_data import ReportData
from catsieve.surrogates.config import Z90

SHELL_NAMES = {1: "In the site", 2: "Second shell", 3: "Further"}
MAX_RANKED_ROW_COUNT = 40
MAX_REACTION_COUNT = 5
DISPLAY_PRECISION_EV = 0.005


class RankedQuantity(NamedTuple):
    """The name of the quantity that the objective ranks, and its columns in a query."""

    label: str
    calculated_column: str = "energy"
    predicted_column: str = "predicted"
    sigma_column: str = "sigma"

    @classmethod
    def from_objective(cls, config: ObjectiveConfig) -> Self:
        """Return the quantity that the [objective] section `config` ranks."""
        if config.descriptor:
            terms = " ".join(f"{weight:+g} E({name})" for name, weight in config.descriptor.items())
            prefix = "shift of " if config.quantity == "shift" else ""
            label = f"{prefix}descriptor {terms.lstrip('+')}"
            return cls(label, "descriptor", "predicted_descriptor", "descriptor_sigma")
        if config.quantity == "shift":
            return cls("shift from the undoped surface", "shift", "predicted_shift", "shift_sigma")
        return cls("adsorption energy")

    @property
    def axis_title(self) -> str:
        """The label, capitalized and with its unit."""
        return f"{self.label[0].upper()}{self.label[1:]} (eV)"


def build_summary_section(data: ReportData) -> ReportSection:
    """Return the "Answer" section of the campaign in `data`."""
    quantity = RankedQuantity.from_objective(data.config.objective)
    rows = _get_ranked_rows(data, quantity)
    blocks: list[Figure | Table] = []
    if len(rows):
        blocks = [_build_ranking_figure(data, quantity, rows), _build_ranking_table(data, quantity, rows)]
    headline = _format_headline(data, quantity, rows)
    return ReportSection("Answer", blocks, headline, _get_statistics(data), _get_notes(data))


def _get_ranked_rows(data: ReportData, quantity: RankedQuantity) -> pd.DataFrame:
    """Return the top rows, with the ranked quantity as `value`, `prediction` and `estimate`, and sigmas."""
    default_count = MAX_RANKED_ROW_COUNT if data.objective.requires_all_minima else DEFAULT_TOP_COUNT
    rows = data.get_top_rows(min(data.config.objective.top or default_count, MAX_RANKED_ROW_COUNT))
    value = rows[quantity.calculated_column]
    prediction = rows[quantity.predicted_column]
    sigma = rows[quantity.sigma_column]
    # A prediction that only repeats the calculated value is not shown.
    differs = (prediction - value).abs() > DISPLAY_PRECISION_EV
    is_shown = value.isna() | (sigma > DISPLAY_PRECISION_EV) | differs
    return rows.assign(
        value=value,
        prediction=prediction.where(is_shown),
        prediction_sigma=sigma.where(is_shown),
        estimate=rows["estimated_energy"] if quantity.calculated_column == "energy" else np.nan,
        estimate_sigma=rows.get("estimated_sigma", np.nan),
    )


def _get_statistics(data: ReportData) -> dict[str, str]:
    state = data.state
    statistics = {
        "candidates": f"{len(data.pool):,}",
        "with a calculated energy": f"{len(data.calculated):,}",
    }
    if estimated_count := state.count_states()["estimated"]:
        statistics["with only an estimate"] = f"{estimated_count:,}"
    statistics["calculations, references included"] = f"{state.finished_calculation_count:,}"
    if state.force_calls:
        statistics["force calls"] = f"{state.force_calls:,}"
    if state.core_seconds:
        statistics["core-hours"] = format_core_hours(state.core_seconds / 3600)
    if state.running_jobs:
        statistics["jobs under way"] = f"{len(state.running_jobs):,}"
    if history := data.store.read_confidence_history():
        _, confidence = history[-1]
        statistics["confidence in the answer"] = format_percent(confidence)
    return statistics


def _format_headline(data: ReportData, quantity: RankedQuantity, rows: pd.DataFrame) -> str:
    qualifier = " so far" if data.is_running else ""
    if rows.empty:
        claim = data.objective.describe_no_solution(quantity.label) if len(data.calculated) else None
        return f"{claim}{qualifier}." if claim else f"No {quantity.label} has been calculated yet."
    if data.objective.requires_all_minima:
        confidence = data.config.acquisition.confidence
        calculated_count = data.groups["energy"].count()
        confident_count = (data.groups["confidence"] >= confidence).sum()
        return (
            f"{calculated_count:,} of {format_count(len(data.groups), 'group')} have a calculated geometry. "
            f"For {confident_count:,}, it is within {data.config.objective.tolerance:g} eV of the group's "
            f"lowest with a confidence of {format_percent(confidence)} or more."
        )
    best = rows.iloc[0]
    values = []
    if pd.notna(best["value"]):
        source = "calculated" if best.get("settled", True) else "calculated so far"
        values.append(f"{format_number(best['value'])} eV {source}")
    if pd.notna(best["prediction"]):
        values.append(f"{_format_with_interval(best['prediction'], best['prediction_sigma'])} eV predicted")
    claim = data.objective.describe_leader(quantity.label, format_number)
    return f"{best['name']} {claim}{qualifier}: {', '.join(values)}."


def _get_notes(data: ReportData) -> dict[str, str]:
    if data.is_running:
        notes = {"Still running": "the answer may change"}
    else:
        reason = data.sessions[-1].stop_reason if data.sessions else None
        notes = {"Why it stopped": reason or "no reason was recorded: it was interrupted, or has not yet run"}
    equations = [reaction.equation.replace("->", "→") for reaction in data.state.reactions.values()]
    if len(equations) > MAX_REACTION_COUNT:
        shown_count = MAX_REACTION_COUNT - 1
        equations[shown_count:] = [f"and {len(equations) - shown_count} more under Methods"]
    if equations:
        notes["Reference reaction"] = "\n".join(equations)
    elif len(data.calculated):
        notes["Reference reaction"] = "that of the table of energies that was replayed"
    return notes


def _build_ranking_figure(data: ReportData, quantity: RankedQuantity, rows: pd.DataFrame) -> Figure:
    rows = rows.assign(y=np.arange(len(rows)))
    calculated = rows.dropna(subset="value")
    traces = [
        *_create_interval_traces("predicted", rows, "prediction", plots.PREDICTED_MARKER),
        *_create_interval_traces("estimated", rows, "estimate", plots.ESTIMATED_MARKER),
    ]
    if len(calculated):
        hover_texts = [
            join_lines(str(name), f"calculated {format_number(value, 3)} eV")
            for name, value in calculated[["name", "value"]].to_numpy()
        ]
        trace = plots.create_scatter_trace(
            "Calculated", calculated["value"], calculated["y"], plots.CALCULATED_MARKER, hover_texts
        )
        traces.append(trace)
    target_range = data.objective.highlighted_range
    shapes = [plots.create_band_shape("x", *target_range, "Target")] if target_range else []
    x_axis = plots.create_axis(quantity.axis_title)
    y_axis = plots.create_name_axis(list(rows["name"]))
    view = plots.create_plot(traces, x_axis, y_axis, 120 + 24 * len(rows), shapes=shapes, showlegend=True)
    return Figure("Ranking", _format_ranking_caption(data, rows), {"": view}, is_wide=True)


def _create_interval_traces(label: str, rows: pd.DataFrame, column: str, marker: dict) -> list[dict]:
    """Return one trace of the values in `column` with their 90% intervals, or none if it has no value."""
    rows = rows.dropna(subset=column)
    if rows.empty:
        return []
    sigmas = rows[f"{column}_sigma"]
    hover_texts = [
        join_lines(str(name), f"{label} {_format_with_interval(value, sigma)} eV")
        for name, value, sigma in zip(rows["name"], rows[column], sigmas, strict=True)
    ]
    name = f"{label.capitalize()}, with 90% interval"
    error_bars = plots.create_error_bars(sigmas, marker["color"])
    return [
        plots.create_scatter_trace(name, rows[column], rows["y"], marker, hover_texts, error_x=error_bars)
    ]


def _format_ranking_caption(data: ReportData, rows: pd.DataFrame) -> str:
    ranked_count = len(data.get_top_rows(len(data.pool)))
    sentences = []
    if ranked_count > len(rows):
        sentences.append(f"The first {len(rows)} of {ranked_count:,} {data.config.objective.rank}s.")
    if rows["adsorbate"].nunique() > 1:
        sentences.append("Each adsorbate's energy is for its own reference reaction.")
    else:
        sentences.append("A lower adsorption energy means stronger binding.")
    if data.objective.selects_groups:
        sentences.append(
            "A group is one adsorbate on one surface. Its calculated value is the lowest found so far, and"
            " its predicted value also allows for the geometries that have not been calculated."
        )
    return " ".join(sentences)


def _build_ranking_table(data: ReportData, quantity: RankedQuantity, rows: pd.DataFrame) -> Table:
    predictions = map(_format_with_interval, rows["prediction"], rows["prediction_sigma"], strict=True)
    estimate_sigmas = rows["estimate_sigma"].where(rows["estimate"].notna())
    estimates = map(_format_with_interval, rows["estimate"], estimate_sigmas, strict=True)
    columns: dict[str, Any] = {
        "Rank": rows["rank"],
        data.config.objective.rank.capitalize(): rows["name"],
        "Calculated (eV)": rows["value"].map(format_number),
        "Predicted (eV)": list(predictions),
        "Estimated (eV)": list(estimates),
        "Final site": rows["final_site"].fillna(""),
        "Final dopant shell": [SHELL_NAMES.get(shell, "") for shell in rows["final_dopant_shell"].fillna(0)],
    }
    caption = "± is the 90% interval, 1.645 sigma." if rows["prediction_sigma"].count() else ""
    if rows["estimate"].count():
        caption += " An estimate is from a relaxation that is paused after its first force calls."
    if data.objective.selects_groups:
        if quantity.calculated_column != "shift":
            shifts = map(_format_shift, rows["shift"], rows["predicted_shift"], strict=True)
            columns["Shift from undoped (eV)"] = list(shifts)
        columns["Confidence"] = rows["confidence"].where(rows["energy"].notna()).map(format_percent)
        geometries = rows["smiles"].fillna(rows["best"]) if "search" in rows else rows["best"]
        columns["Lowest geometry"] = geometries.fillna("")
        caption += (
            " Confidence is the chance that no geometry in the pool is over"
            f" {data.config.objective.tolerance:g} eV lower. A shift or a descriptor counts as calculated"
            " only where all its minima are settled."
        )
    filled_columns = {heading: values for heading, values in columns.items() if any(values)}
    return Table.from_columns("", filled_columns, caption.strip())


def _format_with_interval(value: Any, sigma: Any) -> str:
    interval = f" ± {format_number(Z90 * sigma)}" if pd.notna(sigma) else ""
    return format_number(value) + interval


def _format_shift(calculated: float, predicted: float) -> str:
    if pd.isna(calculated) and pd.notna(predicted):
        return f"predicted {format_number(predicted, sign='+')}"
    return format_number(calculated, sign="+")
