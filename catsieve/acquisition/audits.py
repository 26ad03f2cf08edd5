"""Audit picks, which test a potential on the starts that it rules out.

A model that only sees the potential's favorites cannot learn that the potential is wrong elsewhere.
"""

import numpy as np

from catsieve.acquisition.records import CampaignSnapshot
from catsieve.acquisition.relations import StartRelations


def insert_audits(
    rows: np.ndarray, snapshot: CampaignSnapshot, relations: StartRelations, generator: np.random.Generator
) -> np.ndarray:
    """Return a batch as long as `rows`, in which the campaign's picks 4, 9, 16, 25 and so on are audits.

    An audit is a random open start that was relaxed on the potential. It is of a kind of site that was never
    picked if there is one, and more often on a clean slab that is already paid for.

    Args:
        rows: The selected pool rows, best first. The last ones give way to the audits.
        snapshot: Gives the earlier picks and the costs.
        relations: Of the pool's rows.
        generator: The source of randomness.
    """
    is_picked = snapshot.order > 0
    is_new = ~is_picked[rows]  # the others continue a paused job
    pick_numbers = is_picked.sum() + is_new.cumsum()
    is_audit = is_new & (pick_numbers > 1) & (np.sqrt(pick_numbers) % 1 == 0)
    is_picked[rows] = True
    batch = rows.tolist()
    for index in np.flatnonzero(is_audit):
        candidates = np.flatnonzero(snapshot.has_state("open") & relations.is_relaxed & ~is_picked)
        if not len(candidates):
            break
        is_tried = np.isin(relations.kinds[candidates], relations.kinds[is_picked])
        random_keys = generator.exponential(snapshot.cost[candidates])
        row = candidates[np.lexsort((random_keys, is_tried))[0]]
        is_picked[row] = True
        batch.insert(index, row)
    return np.array(batch[: len(rows)], int)
