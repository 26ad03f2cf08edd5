"""The exhaustive answer of a space of `force_calls.py`, and the scores of a campaign against it."""

import json
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import pandas as pd

TOP_COUNT = 10
TOLERANCE_EV = 0.05
OPTIMIZERS = ("catsieve", "bfgs")


def read_exhaustive_results(cache_directory: Path, space: str, optimizer: str) -> pd.DataFrame:
    """Return the candidates that are relaxed so far, by name. `energy` is NaN unless the state is "done"."""
    paths = sorted(cache_directory.glob(f"exhaustive/{space}-{optimizer}-*.jsonl"))
    records = [json.loads(line) for path in paths for line in path.read_text().splitlines()]
    columns = ["name", "group", "surface", "state", "energy", "force_calls", "slab_calls", "gas_calls"]
    table = pd.DataFrame(records, columns=columns).astype({"energy": float})
    return table.drop_duplicates("name").set_index("name")


def read_true_minima(cache_directory: Path, space: str) -> pd.Series:
    """Return each group's lowest energy in eV, with every start relaxed as it is without a potential."""
    return read_exhaustive_results(cache_directory, space, "catsieve").groupby("group")["energy"].min()


def count_correct_groups(found_minima: dict[str, float], true_minima: pd.Series) -> int:
    """Return how many of the `TOP_COUNT` lowest `found_minima` are right, within `TOLERANCE_EV`.

    A group is right if its energy reaches both its own true minimum and that of the last true winner.
    """
    reported = pd.Series(found_minima, dtype=float).nsmallest(TOP_COUNT)
    true_winners = true_minima.nsmallest(TOP_COUNT)
    limits = true_minima.reindex(reported.index).fillna(np.inf).clip(upper=true_winners.max()) + TOLERANCE_EV
    # A winner may be left out only in favor of a group that ties with it.
    omitted = true_winners.drop(reported.index, errors="ignore")
    missing_count = int((omitted < reported.max() - TOLERANCE_EV).sum())
    return min(int((reported <= limits).sum()), TOP_COUNT - missing_count)


def score_results(results: Iterable[tuple[float, str, float]], true_minima: pd.Series) -> pd.Series:
    """Return `count_correct_groups` after each of `results`, by the force calls made until then.

    Each result is the number of force calls, a group, and a converged adsorption energy in eV.
    """
    found_minima: dict[str, float] = {}
    counts = {0.0: 0}
    for force_calls, group, energy in sorted(results):
        found_minima[group] = min(energy, found_minima.get(group, np.inf))
        counts[force_calls] = count_correct_groups(found_minima, true_minima)
    return pd.Series(counts)
