"""The report's reaction section: the energies and the classes of a network's elementary steps."""

import numpy as np
import pandas as pd

from catsieve.campaigns.report import plots
from catsieve.campaigns.report.blocks import (
    Figure,
    Plot,
    ReportSection,
    format_count,
    format_number,
    join_lines,
)
from catsieve.campaigns.report.report_data import ReportData

MAX_SURFACE_COUNT = 12
MAX_LISTED_STEP_COUNT = 30  # more steps are grouped by the bond that breaks


def build_reaction_section(data: ReportData) -> ReportSection:
    """Return the "Reactions" section of the campaign in `data`, which is empty without a network."""
    if data.steps.empty:
        return ReportSection("Reactions", [])
    steps = data.steps.assign(reaction=data.steps["reaction"].str.replace("->", "→"))
    valued_steps = steps.assign(value=steps["energy"].fillna(steps["predicted"])).dropna(subset="value")
    surfaces = list(valued_steps.groupby("surface", sort=False))
    caption = (
        "The products' energies less the reactant's, each adsorbed alone in its lowest geometry so far. "
        "A step is calculated once all its species have a settled minimum. These are not barriers. "
        "Species are SMILES, in which CO is methanol."
    )
    if len(surfaces) > MAX_SURFACE_COUNT:
        caption += f" The first {MAX_SURFACE_COUNT} of {len(surfaces)} surfaces are drawn."
    views = {
        str(surface): _plot_step_energies(rows.sort_values("value"))
        for surface, rows in surfaces[:MAX_SURFACE_COUNT]
    }
    return ReportSection(
        "Reactions", [Figure("Reaction energies", caption, views), _build_class_figure(steps)]
    )


def _plot_step_energies(steps: pd.DataFrame) -> Plot:
    steps = plots.subsample_rows(steps)[0].sort_values("value")
    lists_each_step = len(steps) <= MAX_LISTED_STEP_COUNT
    if lists_each_step:
        labels = list(steps["reaction"])
        steps = steps.assign(y=np.arange(len(steps), dtype=float))
    else:
        bond_indices, bonds = pd.factorize(steps["bond"], sort=True)
        labels = list(bonds)
        steps = steps.assign(y=bond_indices + np.random.default_rng(0).uniform(-0.3, 0.3, len(steps)))

    traces = []
    for is_calculated, rows in steps.groupby(steps["energy"].notna()):
        name = "Calculated" if is_calculated else "Predicted"
        marker = (plots.CALCULATED_MARKER if is_calculated else plots.PREDICTED_MARKER) | {"size": 7}
        energy_texts = rows["value"].map(format_number) + f" eV, {name.lower()}"
        hover_texts = map(join_lines, rows["reaction"], energy_texts, strict=True)
        trace = plots.create_scatter_trace(name, rows["value"], rows["y"], marker, hover_texts)
        if lists_each_step and not is_calculated:
            trace["name"] = "Predicted, with 90% interval"
            trace["error_x"] = plots.create_error_bars(rows["sigma"])
        traces.append(trace)
    x_axis = plots.create_axis("Reaction energy (eV)", zeroline=True, zerolinecolor=plots.GRAY)
    height = max(360, 100 + 20 * len(labels))
    return plots.create_plot(traces, x_axis, plots.create_name_axis(labels), height, showlegend=True)


def _build_class_figure(steps: pd.DataFrame) -> Figure | None:
    steps = steps.drop_duplicates("reaction")
    classes = steps.groupby(["bond", "reaction_class"]).agg(
        x=("pc1", "first"), y=("pc2", "first"), size=("reaction", "size"), example=("reaction", "first")
    )
    if len(classes) < 3:
        return None
    traces = []
    for index, (bond, rows) in enumerate(classes.reset_index().groupby("bond")):
        step_counts = [format_count(size, "step") for size in rows["size"]]
        hover_texts = map(join_lines, rows["reaction_class"], step_counts, rows["example"], strict=True)
        marker = {
            "symbol": plots.MARKER_SYMBOLS[index % len(plots.MARKER_SYMBOLS)],
            "size": 8 + 18 * np.sqrt(rows["size"] / max(classes["size"].max(), 10)),
            "opacity": 0.75,
        }
        traces.append(plots.create_scatter_trace(str(bond), rows["x"], rows["y"], marker, hover_texts))
    x_axis = plots.create_axis("First principal component")
    y_axis = plots.create_axis("Second principal component")
    caption = (
        f"The Mol2Vec reaction vectors of {format_count(len(steps), 'step')} fall in {len(classes)} classes, "
        "shown by the bond that breaks. A larger mark holds more steps."
    )
    return Figure(
        "Reaction classes", caption, {"": plots.create_plot(traces, x_axis, y_axis, showlegend=True)}
    )
