"""Tracks the sites where relaxations ended, so that two starts that reach one minimum are not both run."""

import numpy as np
import pandas as pd
from ase import Atoms

from catsieve.acquisition.records import FAILURE_STATES, CampaignSnapshot
from catsieve.acquisition.site_kinds import move_to_probe_height
from catsieve.structures.moments import get_atom_types
from catsieve.structures.neighbors import find_nearest_atoms
from catsieve.structures.pool import Pool

SITE_TOLERANCE_ANGSTROM = 0.2
MAX_ADSORBATE_ATOM_COUNT = 3  # a larger adsorbate has several minima on one site
NEIGHBORS_PER_ATOM_TYPE = 8
MAX_NEIGHBOR_DISTANCE_ANGSTROM = 5.0
MIN_MIGRATION_FRACTION = 0.75  # of a placement's runs, before the same migration is expected of the rest


class FinalSiteTracker:
    """Caches the final site of each finished row, since finding it can take a few milliseconds."""

    def __init__(self) -> None:
        self._final_rows: dict[int, int] = {}  # by finished row: the row that starts where it ended

    def find_equivalent_rows(self, pool: Pool, snapshot: CampaignSnapshot) -> np.ndarray:
        """Return, for each row of `pool`, the row whose energy it is expected to share; usually itself.

        `snapshot` gives the relaxed geometries.
        """
        all_rows = np.arange(len(pool))
        if not snapshot.relaxed_atoms:
            return all_rows
        groups = pd.factorize(pool.table["group"])[0]
        for row in snapshot.relaxed_atoms.keys() - self._final_rows.keys():
            group_rows = np.flatnonzero(groups == groups[row])
            self._final_rows[row] = _find_final_row(pool, row, snapshot.relaxed_atoms[row], group_rows)
        finished_rows, final_rows = np.array(sorted(self._final_rows.items())).T
        is_unknown = np.isnan(snapshot.energy)
        is_reachable = ~snapshot.has_state(*FAILURE_STATES, "vetoed")

        # A start that migrated to one site under most dopants is expected to do so under the next one.
        placements = pool.table["placement"].to_numpy()
        migrations = pd.DataFrame({"start": placements[finished_rows], "end": placements[final_rows]})
        fractions = migrations.groupby("start")["end"].value_counts(normalize=True)
        destinations = all_rows.copy()
        for start, end in fractions.index[fractions > MIN_MIGRATION_FRACTION]:
            if start == end:
                continue
            end_rows = np.flatnonzero((placements == end) & is_reachable)
            end_row_by_group = dict(zip(groups[end_rows], end_rows, strict=True))
            start_rows = np.flatnonzero((placements == start) & is_unknown)
            destinations[start_rows] = [end_row_by_group.get(groups[row], row) for row in start_rows]

        # A start at the site where a finished run ended is expected to stay there.
        visitors = all_rows.copy()
        is_new_site = is_unknown[final_rows]
        visitors[final_rows[is_new_site]] = finished_rows[is_new_site]
        return np.where(visitors != all_rows, visitors, visitors[destinations])


def _find_final_row(pool: Pool, row: int, relaxed: Atoms, group_rows: np.ndarray) -> int:
    """Return the one of `group_rows` that starts at the site where `row` ended; `row` unless it is unique."""
    start = pool.get_placement(row).positions
    end = relaxed.positions[-len(start) :]
    displacements = np.diff(move_to_probe_height(np.stack([start, end]), 0), axis=0)
    has_stayed = np.linalg.norm(displacements, axis=-1).max() < SITE_TOLERANCE_ANGSTROM
    if len(start) > MAX_ADSORBATE_ATOM_COUNT or has_stayed:
        return row

    surfaces = pool.table["surface"]
    rows = group_rows[surfaces.take(group_rows).to_numpy() == surfaces.iat[row]]
    starts = [pool.placements[index].positions for index in pool.table["placement"].to_numpy()[rows]]
    rows = rows[[len(positions) == len(start) for positions in starts]]
    starts = [positions for positions in starts if len(positions) == len(start)]

    slab = pool.build_clean_slab(row)
    del slab.constraints
    signatures = _compute_site_signatures(slab, np.stack([end, *starts]))
    matches = np.flatnonzero(np.abs(signatures[1:] - signatures[0]).max(axis=1) < SITE_TOLERANCE_ANGSTROM)
    return int(rows[matches[0]]) if len(matches) == 1 else row


def _compute_site_signatures(slab: Atoms, positions: np.ndarray) -> np.ndarray:
    """Return the sorted distances in Å to each atom type, which are equal for symmetry-equivalent sites.

    `positions` are those of adsorbates, (sites, atoms, 3), and the result is (sites, distances).
    """
    probes = move_to_probe_height(positions, slab.positions[:, 2].max())
    atom_types = get_atom_types(slab)  # the sublattices of a magnet are different sites
    distances = [
        find_nearest_atoms(slab[atom_types == atom_type], probes, NEIGHBORS_PER_ATOM_TYPE)[2]
        for atom_type in np.unique(atom_types)
    ]
    return np.concatenate(distances, axis=1).clip(max=MAX_NEIGHBOR_DISTANCE_ANGSTROM)
