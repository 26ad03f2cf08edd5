"""The report's 3D views of the best structures. `structure_view.js` draws their balls and sticks."""

from typing import Any

import numpy as np
import pandas as pd
from ase import Atoms
from ase.data import covalent_radii
from ase.data.colors import jmol_colors
from ase.geometry import find_mic

from catsieve.campaigns.report.blocks import Figure, Plot, ReportSection, format_number
from catsieve.campaigns.report.report_data import ReportData
from catsieve.core.errors import InputError
from catsieve.core.job_kinds import ADSORBED
from catsieve.simulators.anomalies import BONDED_GAP_ANGSTROM
from catsieve.simulators.contacts import get_adsorbate_mask
from catsieve.structures.neighbors import find_nearest_atoms
from catsieve.structures.slabs import unwrap_molecule

MAX_STRUCTURE_COUNT = 10
MAX_MINIMUM_COUNT = 40  # where every group's minimum is asked for
MAX_ATOM_COUNT = 300
LATERAL_MARGIN_ANGSTROM = 6.0  # of slab shown around the adsorbate
SLAB_DEPTH_ANGSTROM = 4.6
DOPANT_COLOR = (0.5, 0.36, 0.85)  # the standard colors of neighboring metals are too alike


def build_structure_section(data: ReportData) -> ReportSection:
    """Return the "Structures" section, with the best calculated candidates of the campaign in `data`."""
    top_rows = data.get_top_rows(len(data.pool)).dropna(subset="energy")
    count = MAX_MINIMUM_COUNT if data.objective.requires_all_minima else MAX_STRUCTURE_COUNT
    names = top_rows["best" if data.objective.selects_groups else "name"].head(count)
    rows = data.calculated.index[pd.Index(data.calculated["name"]).get_indexer(pd.Index(names))]
    site_labels = (data.calculated["final_site"] + ", ").fillna("")
    views = {}
    for index, (name, row) in enumerate(zip(names, rows, strict=True)):
        label = f"{name} ({site_labels[row]}{format_number(data.state.energies[row])} eV)"
        views[label] = _create_view(data, row, with_saliency=index < MAX_STRUCTURE_COUNT)
    caption = "The best calculated, with the slab repeated around one adsorbate. Drag to turn."
    if any(view["frames"][0]["saliency"] is not None for view in views.values()):
        caption += " Saliency is an atom's share of the model's sensitivity, images included."
    return ReportSection(
        "Structures", [Figure("Best structures", caption, views, is_wide=True, kind="structure")]
    )


def _create_view(data: ReportData, row: int, with_saliency: bool) -> Plot:
    key = ADSORBED.get_key(str(data.calculated.at[row, "name"]))
    is_imported = key in data.store.read_origins()
    start = data.pool.build_atoms(row) if is_imported else data.store.read_job(key).atoms
    relaxed = data.store.read_result(key).atoms
    saliency = _compute_saliency(data, row) if with_saliency else None
    dopant_number = data.pool.get_dopant_numbers()[row]
    indices, positions = _select_visible_atoms(start)
    frames = [_encode_frame("Start", start, indices, positions, saliency, dopant_number)]
    if relaxed and not is_imported and np.array_equal(relaxed.numbers, start.numbers):
        displacements = find_mic(relaxed.positions - start.positions, start.cell, (True, True, False))[0]
        positions = positions + displacements[indices]
        frames.append(_encode_frame("Relaxed", relaxed, indices, positions, saliency, dopant_number))
    elif relaxed and get_adsorbate_mask(relaxed).any():  # an imported run has its own origin and atom order
        indices, positions = _select_visible_atoms(relaxed)
        frames.append(_encode_frame("Relaxed", relaxed, indices, positions, None, dopant_number))
    return {"frames": frames, "layout": {"height": 440}}


def _compute_saliency(data: ReportData, row: int) -> np.ndarray | None:
    if not data.model:
        return None
    try:
        return data.model.saliency(data.pool.take([row]))[0].arrays["saliency"]
    except InputError:  # this type of model has no saliency
        return None


def _select_visible_atoms(atoms: Atoms) -> tuple[np.ndarray, np.ndarray]:
    """Return the indices of the atoms to draw, and their positions in Å from the adsorbate's center."""
    is_adsorbate = get_adsorbate_mask(atoms)
    adsorbate_indices = np.flatnonzero(is_adsorbate)
    slab_indices = np.flatnonzero(~is_adsorbate)
    adsorbate_positions = unwrap_molecule(atoms.positions[adsorbate_indices], atoms.cell.array)
    center = adsorbate_positions.mean(axis=0)
    (neighbors,), (positions,), _ = find_nearest_atoms(
        atoms[slab_indices], center[None, None], MAX_ATOM_COUNT
    )
    radius = np.linalg.norm((adsorbate_positions - center)[:, :2], axis=1).max() + LATERAL_MARGIN_ANGSTROM
    min_height = min(positions[:, 2].max(), adsorbate_positions[:, 2].min()) - SLAB_DEPTH_ANGSTROM
    is_visible = (np.linalg.norm((positions - center)[:, :2], axis=1) < radius) & (
        positions[:, 2] > min_height
    )
    indices = np.r_[slab_indices[neighbors[is_visible]], adsorbate_indices]
    return indices, np.r_[positions[is_visible], adsorbate_positions] - center


def _encode_frame(
    title: str,
    atoms: Atoms,
    indices: np.ndarray,
    positions: np.ndarray,
    saliency: np.ndarray | None,
    dopant_number: int,
) -> dict[str, Any]:
    numbers = atoms.numbers[indices]
    is_adsorbate = get_adsorbate_mask(atoms)[indices]
    radii = covalent_radii[numbers]
    colors = jmol_colors[numbers].clip(max=0.92)  # so that hydrogen shows on a white page
    colors[(numbers == dopant_number) & ~is_adsorbate] = DOPANT_COLOR
    gaps = np.linalg.norm(positions[:, None] - positions, axis=-1) - radii[:, None] - radii
    is_adsorbate_bond = (gaps < BONDED_GAP_ANGSTROM) & (is_adsorbate | is_adsorbate[:, None])
    return {
        "title": title,
        "atoms": indices,
        "symbols": list(atoms.symbols[indices]),
        "positions": positions.round(2),
        "radii": radii.clip(0.55) * np.where(is_adsorbate, 0.72, 0.85),
        "colors": [f"rgb({red},{green},{blue})" for red, green, blue in (255 * colors).astype(int)],
        "bonds": np.argwhere(np.triu(is_adsorbate_bond, 1)),
        "saliency": None if saliency is None else saliency[indices],
    }
