"""The candidates' groups, run-length encoded, since consecutive pool rows usually share a group."""

import numpy as np
import pandas as pd


class Grouping:
    """Maps pool rows to groups, which are indexed in order of first appearance.

    Args:
        names: Group names. A name may occur more than once.
        codes: For each pool row, the index of its group's name in `names`.

    Attributes:
        names: The distinct group names, by group index.
        first_rows: The first pool row of each group.
    """

    def __init__(self, names: pd.Series, codes: np.ndarray) -> None:
        self._row_count = len(codes)
        self._run_starts = find_run_starts(codes)
        self._run_groups, self.names = pd.factorize(names.take(codes[self._run_starts]))
        self._first_runs = np.unique(self._run_groups, return_index=True)[1]
        self.first_rows = self._run_starts[self._first_runs]

    def get_group_indices(self, rows: np.ndarray) -> np.ndarray:
        """Return the group index of each of the pool's `rows`."""
        return self._run_groups[np.searchsorted(self._run_starts, rows, side="right") - 1]

    def broadcast(self, group_values: np.ndarray) -> np.ndarray:
        """Return each row's entry of `group_values`: (rows,) from (groups,)."""
        run_lengths = np.diff(self._run_starts, append=self._row_count)
        return np.repeat(group_values[self._run_groups], run_lengths)

    def reduce(self, ufunc: np.ufunc, values: np.ndarray) -> np.ndarray:
        """Reduce `values`, (rows,), to (groups,) with an idempotent `ufunc`, such as `np.fmin`."""
        run_values = ufunc.reduceat(values, self._run_starts)
        group_values = run_values[self._first_runs]
        ufunc.at(group_values, self._run_groups, run_values)
        return group_values

    def is_constant_within_groups(self, values: pd.Series, codes: np.ndarray) -> bool:
        """Return whether the column `values[codes]` has a single value within each group."""
        value_ids = pd.factorize(values)[0]  # one value may have several codes
        group_ids = value_ids[codes[self.first_rows]]
        if (value_ids[codes[self._run_starts]] != group_ids[self._run_groups]).any():
            return False
        changes_within_run = codes[1:] != codes[:-1]
        changes_within_run[self._run_starts[1:] - 1] = False
        rows = np.flatnonzero(changes_within_run)
        return bool((value_ids[codes[rows]] == value_ids[codes[rows + 1]]).all())


def find_run_starts(codes: np.ndarray) -> np.ndarray:
    """Return the first index of each run of equal `codes`."""
    is_start = np.ones(len(codes), bool)
    is_start[1:] = codes[1:] != codes[:-1]
    return np.flatnonzero(is_start)
