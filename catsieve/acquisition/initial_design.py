"""The first picks, which need no model: a diverse initial design, or after searches a first round."""

import numpy as np

from catsieve.acquisition.config import AcquisitionConfig
from catsieve.acquisition.records import CampaignSnapshot
from catsieve.structures.pool import Pool
from catsieve.surrogates.descriptors import compute_descriptors
from catsieve.surrogates.site_clusters import build_site_clusters

MAX_SUBSET_SIZE = 2000  # open candidates that the design selects from
TRIALS_PER_PICK = 8


def select_initial_design(
    pool: Pool, snapshot: CampaignSnapshot, count: int, generator: np.random.Generator
) -> np.ndarray:
    """Return up to `count` open pool rows, by greedy k-means++ on the site descriptors.

    Unlike farthest-point sampling, this prefers a typical member of an unvisited region to an outlier.

    Args:
        pool: The candidates.
        snapshot: Its earlier picks are the initial centers, and its costs weight the trials.
        count: The number of rows to select.
        generator: The source of randomness.
    """
    picked_rows = np.flatnonzero(snapshot.order)
    subset = generator.permutation(np.flatnonzero(snapshot.has_state("open")))[:MAX_SUBSET_SIZE]
    rows = np.concatenate([subset, picked_rows])
    points = compute_descriptors(build_site_clusters(pool.take(rows))).double().numpy()
    points = (points - points.mean(axis=0)) / (points.std(axis=0) + 0.05)
    squared_norms = (points**2).sum(axis=1)

    def compute_squared_distances(indices: np.ndarray) -> np.ndarray:
        """Return the squared distances from `points[indices]` to the subset, (indices, subset)."""
        distances = squared_norms[indices, None] - 2 * points[indices] @ points.T + squared_norms
        return distances[:, : len(subset)].clip(1e-9)

    upper_bound = 4 * squared_norms.max() + 1e-9
    nearest = compute_squared_distances(np.arange(len(subset), len(rows))).min(axis=0, initial=upper_bound)
    is_available = np.ones(len(subset), bool)
    selected_indices = []
    for _ in range(min(count, len(subset))):
        probabilities = nearest * is_available / (nearest @ is_available)
        trials = generator.choice(len(subset), TRIALS_PER_PICK, p=probabilities)
        nearest_by_trial = np.minimum(nearest, compute_squared_distances(trials))
        reductions = (nearest - nearest_by_trial).sum(axis=1)
        best_trial = (reductions / snapshot.cost[subset[trials]]).argmax()
        nearest = nearest_by_trial[best_trial]
        is_available[trials[best_trial]] = False
        selected_indices.append(trials[best_trial])
    return subset[selected_indices]


def select_first_round(
    pool: Pool, snapshot: CampaignSnapshot, config: AcquisitionConfig
) -> np.ndarray | None:
    """Select the first calculations among geometries that a search has given a cheap energy.

    That energy orders geometries poorly, so the round covers different binding modes and excludes nothing.

    Args:
        pool: The candidates.
        snapshot: While its pool is growing, each group gets only one row.
        config: Its `cheap_window`, `first_round` and `initial` set the size of the round.

    Returns:
        The round's pool rows that are still open, with every group's first before any second. None if the
        pool has no cheap energies.
    """
    if "cheap_energy" not in pool.metadata:
        return None
    table = pool.metadata.reindex(columns=["cheap_energy", "smiles", "place"])
    table = table.assign(group=pool.table["group"])[~snapshot.has_state("vetoed")]
    table = table.dropna(subset="cheap_energy").sort_values("cheap_energy", kind="stable")

    gaps = table["cheap_energy"] - table.groupby("group")["cheap_energy"].transform("min")
    is_in_window = gaps <= config.cheap_window
    is_best_of_mode = ~table.duplicated(["group", "smiles", "place"])
    # A row that meets both criteria is in the round. One that meets either is a reserve for a small round.
    table["criteria_met"] = is_in_window.astype(int) + is_best_of_mode
    table = table[table["criteria_met"] > 0].sort_values("criteria_met", ascending=False, kind="stable")
    table["depth"] = table.groupby("group").cumcount()
    if snapshot.is_pool_growing:
        table = table[table["depth"] == 0]
    table["is_reserve"] = (table["criteria_met"] < 2) | (table["depth"] >= config.first_round)

    round_size = max((~table["is_reserve"]).sum(), config.initial)
    rows = table.sort_values(["is_reserve", "depth"], kind="stable").index.to_numpy()[:round_size]
    return rows[snapshot.has_state("open")[rows]]
