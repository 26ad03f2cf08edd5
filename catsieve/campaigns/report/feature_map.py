"""The report's t-SNE map of the model's features. `feature_map.js` summarizes a selected region of it."""

from collections import defaultdict

import numpy as np
import pandas as pd
from ase.data import covalent_radii
from sklearn.manifold import TSNE

from catsieve.campaigns.report import plots
from catsieve.campaigns.report.blocks import Figure, Plot, ReportSection, format_number, join_lines
from catsieve.campaigns.report.report_data import ReportData
from catsieve.simulators.anomalies import BONDED_GAP_ANGSTROM
from catsieve.structures.neighbors import find_nearest_atoms
from catsieve.structures.pool import Pool

MIN_POINT_COUNT = 10
MAX_POINT_COUNT = 1200
MAX_CALCULATED_POINT_COUNT = 400  # unless there are too few other candidates to fill the map
NEIGHBOR_COUNT = 24  # more than any adsorbate is bonded to
ATTRIBUTE_NAMES = ["facet", "dopant", "coordination", "adsorbate", "place", "final_site", "site"]
PREDICTED_MARKER = {"symbol": "diamond", "size": 7, "opacity": 0.75}
CALCULATED_MARKER = {"symbol": "circle", "size": 9, "line": {"width": 1.2, "color": plots.TEXT_COLOR}}


def build_feature_map_section(data: ReportData) -> ReportSection:
    """Return the "Feature map" section of the campaign in `data`, which is empty without learned features."""
    candidates = data.candidates[["name", "energy", "predicted"]][
        data.predicted_energies.notna()
    ].sort_index()
    predicted = candidates[candidates["energy"].isna()]
    max_calculated_count = max(MAX_CALCULATED_POINT_COUNT, MAX_POINT_COUNT - len(predicted))
    calculated, _ = plots.subsample_rows(candidates.dropna(subset="energy"), max_calculated_count)
    predicted, _ = plots.subsample_rows(predicted, MAX_POINT_COUNT - len(calculated))
    rows = pd.concat([calculated, predicted])
    pool = data.pool.take(rows.index.to_numpy())
    coordinates = _compute_embedding(data, pool)
    if coordinates is None:
        return ReportSection("Feature map", [])

    caption = (
        "Candidates that the model sees as alike lie together; the axes and the distances between clusters "
        "mean nothing. Coordination is the number of slab atoms bonded to the adsorbate at its start."
    )
    if len(rows) < len(candidates):
        caption += (
            f" This is a random sample of {len(calculated):,} calculated and {len(predicted):,} predicted "
            f"candidates, out of {len(candidates):,}."
        )
    attributes = data.attributes.loc[rows.index]
    attributes = attributes.loc[:, attributes.nunique() > 1]
    attributes["coordination"] = compute_coordination_numbers(pool).astype(str).tolist()
    rows = rows.assign(x=coordinates[:, 0], y=coordinates[:, 1])
    view = _plot_feature_map(rows, attributes.filter(ATTRIBUTE_NAMES))
    figure = Figure("t-SNE of the learned features", caption, {"": view}, is_wide=True, kind="map")
    return ReportSection("Feature map", [figure])


def compute_coordination_numbers(pool: Pool) -> np.ndarray:
    """Return the number of slab atoms bonded to the adsorbate at its start, for each row of `pool`."""
    placements = [pool.placements[index] for index in pool.table["placement"]]
    batches = defaultdict(list)
    for row, placement in enumerate(placements):
        batches[placement.slab, tuple(placement.numbers)].append(row)
    counts = np.zeros(len(pool), int)
    for (slab_index, adsorbate_numbers), rows in batches.items():
        positions = np.array([placements[row].positions for row in rows])
        atom_indices, neighbor_positions, _ = find_nearest_atoms(
            pool.slabs[slab_index], positions, NEIGHBOR_COUNT
        )
        numbers = np.take_along_axis(pool.get_slab_numbers(np.array(rows)), atom_indices, axis=1)
        distances = np.linalg.norm(neighbor_positions[:, :, None] - positions[:, None], axis=-1)
        gaps = distances - covalent_radii[numbers, None] - covalent_radii[list(adsorbate_numbers)]
        counts[rows] = (gaps < BONDED_GAP_ANGSTROM).any(axis=2).sum(axis=1)
    return counts


def _compute_embedding(data: ReportData, pool: Pool) -> np.ndarray | None:
    """Return t-SNE coordinates of shape (rows, 2), or None if the model's features cannot give any."""
    if len(pool) < MIN_POINT_COUNT or not data.model:
        return None
    features = data.model.features(pool)
    if features.shape[1] < 2 or not np.ptp(features, axis=0).any():
        return None
    embedding = TSNE(perplexity=min(30, len(pool) / 4), max_iter=500, angle=0.7, random_state=0)
    return embedding.fit_transform(features)


def _plot_feature_map(candidates: pd.DataFrame, attributes: pd.DataFrame) -> Plot:
    traces = []
    for is_calculated, rows in candidates.groupby(candidates["energy"].notna()):
        name = "Calculated" if is_calculated else "Predicted"
        style: dict = CALCULATED_MARKER if is_calculated else PREDICTED_MARKER
        energy_texts = rows["predicted"].map(format_number) + f" eV, {name.lower()}"
        hover_texts = map(join_lines, rows["name"], energy_texts, strict=True)
        marker = style | {"color": rows["predicted"], "coloraxis": "coloraxis"}
        trace = plots.create_scatter_trace(name, rows["x"], rows["y"], marker, hover_texts, legendgroup=name)
        traces.append(trace | {"customdata": attributes.loc[rows.index].to_numpy(), "showlegend": False})
        # Plotly cannot color a legend entry from a shared scale, so an empty trace provides the entry.
        legend_marker = style | {"color": plots.GRAY}
        traces.append(plots.create_scatter_trace(name, [None], [None], legend_marker, legendgroup=name))
    no_ticks = {"showticklabels": False, "ticks": "", "showgrid": False}
    x_axis = plots.create_axis("t-SNE 1", **no_ticks)
    y_axis = plots.create_axis("t-SNE 2", **no_ticks)
    color_axis = {"colorscale": "Viridis", "colorbar": plots.create_color_bar(plots.ENERGY_AXIS_TITLE)}
    view = plots.create_plot(
        traces, x_axis, y_axis, 560, coloraxis=color_axis, dragmode="lasso", showlegend=True
    )
    return view | {"attributeNames": attributes.columns}
