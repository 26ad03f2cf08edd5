"""The starts to relax on the potential next, in a pool that is too large to relax whole."""

import numpy as np
import pandas as pd

from catsieve.acquisition.relations import StartRelations

QUEUE_LENGTH = 256  # plus the selected rows themselves
# A start that is not relaxed has a wide posterior, which flatters it. Without a discount, workers would wait
# for one pre-relaxation after another.
UNRELAXED_DISCOUNT = 0.5


def select_prerelaxation_rows(
    selected_rows: np.ndarray, priority: np.ndarray, relations: StartRelations
) -> np.ndarray:
    """Return the pool rows that are worth relaxing on the potential, the most urgent first.

    The `selected_rows` that are not relaxed come first. Then come the other starts of their groups, since
    the potential's main use is to choose among those, and then the highest `priority`.

    Args:
        selected_rows: The pool rows that the acquisition would calculate, best first.
        priority: Each candidate's acquisition value, (rows,); NaN unless it is eligible.
        relations: Of the pool's rows.
    """
    rows = np.flatnonzero(~relations.is_relaxed & np.isfinite(priority))
    is_other_group = ~np.isin(relations.groups[rows], relations.groups[selected_rows])
    rows = rows[np.lexsort((-priority[rows], is_other_group))[:QUEUE_LENGTH]]
    return pd.unique(np.concatenate([selected_rows[~relations.is_relaxed[selected_rows]], rows]))
