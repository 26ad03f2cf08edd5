"""Relations between starts: their group, their kind of site, and the minimum they reach on the potential."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pandas as pd

from catsieve.acquisition.records import FAILURE_STATES, CampaignSnapshot
from catsieve.structures.pool import Pool

FINAL_SITE_PROBABILITY = 0.9  # that a start does relax to the site that earlier runs suggest


class Links(NamedTuple):
    """The starts that may share another start's energy. Each array is (links,)."""

    rows: np.ndarray
    target_rows: np.ndarray
    probabilities: np.ndarray

    @classmethod
    def from_targets(cls, target_rows: np.ndarray, probabilities: np.ndarray | float) -> Links:
        """Return the links of the pool rows whose entry in `target_rows`, (rows,), is another row."""
        rows = np.flatnonzero(target_rows != np.arange(len(target_rows)))
        return cls(rows, target_rows[rows], np.broadcast_to(probabilities, len(target_rows))[rows])


@dataclass(frozen=True, eq=False)
class StartRelations:
    """Each array has one entry per pool row. Rows with an equal index are related.

    Attributes:
        groups: The group, in order of first appearance.
        kinds: The kind of site, from `SiteKindCache`.
        minima: The minimum on the potential. A start that was not relaxed on it has its own.
        is_relaxed: Whether the start's relaxation on the potential has ended, even in a failure.
        is_marked: Whether it dissociated, desorbed or reconstructed the slab there.
    """

    groups: np.ndarray
    kinds: np.ndarray
    minima: np.ndarray
    is_relaxed: np.ndarray
    is_marked: np.ndarray

    @classmethod
    def from_pool(cls, pool: Pool, kinds: np.ndarray) -> StartRelations:
        """Return the relations of the rows of `pool`, whose kinds of site are `kinds`."""
        rows = np.fromiter(pool.prerelaxations, int)
        entries = pool.prerelaxations.values()
        minima = np.arange(len(pool))
        minima[rows] = len(pool) + pd.factorize(pd.Series([entry.minimum for entry in entries]))[0]
        is_relaxed = np.zeros(len(pool), bool)
        is_relaxed[rows] = True
        is_marked = np.zeros(len(pool), bool)
        is_marked[rows] = [entry.anomaly is not None for entry in entries]
        return cls(pd.factorize(pool.table["group"])[0], kinds, minima, is_relaxed, is_marked)

    def find_links(
        self, snapshot: CampaignSnapshot, mean: np.ndarray, final_rows: np.ndarray, merge_probability: float
    ) -> Links:
        """Link each start without a result to the start whose energy it is most likely to share.

        Args:
            snapshot: The candidates' states and results.
            mean: The predicted energies in eV, (rows,).
            final_rows: From `FinalSiteTracker`. They come from DFT, so they override the potential.
            merge_probability: That two starts with one minimum on the potential have one DFT energy.
        """
        all_rows = np.arange(len(mean))
        has_result = snapshot.has_label
        rows = np.flatnonzero(self.is_relaxed & ~snapshot.has_state(*FAILURE_STATES, "vetoed"))
        # A minimum is represented by its best known start: calculated, estimated, picked, or lowest.
        is_done = snapshot.has_state("done")
        rows = rows[np.lexsort((mean[rows], snapshot.order[rows] == 0, ~has_result[rows], ~is_done[rows]))]
        representatives = all_rows.copy()
        representatives[rows] = pd.Series(rows).groupby(self.minima[rows]).transform("first")
        has_final_row = final_rows != all_rows
        targets = np.where(has_final_row, final_rows, representatives)
        probabilities = np.where(has_final_row, FINAL_SITE_PROBABILITY, merge_probability)
        return Links.from_targets(np.where(has_result, all_rows, targets), probabilities)
