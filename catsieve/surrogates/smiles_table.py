"""Candidates that have an adsorbed SMILES and no geometry."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from catsieve.core.errors import InputError
from catsieve.structures.pool import Pool


@dataclass(frozen=True, eq=False)
class SmilesTable:
    """Named SMILES, with the same row interface as `Pool`.

    Attributes:
        table: A RangeIndex and the columns `name`, `group` and `adsorbate`.
        metadata: The same rows, with the column `smiles`.
    """

    table: pd.DataFrame
    metadata: pd.DataFrame

    def __len__(self) -> int:
        return len(self.table)

    def take(self, rows: Sequence[int] | np.ndarray) -> SmilesTable:
        """Return the candidates at `rows`, renumbered from 0."""
        indices = np.asarray(rows, int)
        return SmilesTable(
            self.table.take(indices).reset_index(drop=True),
            self.metadata.take(indices).reset_index(drop=True),
        )


type CandidateSet = Pool | SmilesTable


def require_geometries(candidates: CandidateSet, consumer: str, alternative: str = "") -> Pool:
    """Return `candidates` as a `Pool`.

    Args:
        candidates: The candidates to check.
        consumer: The model or function that needs the geometries, for the error message.
        alternative: Another fix to suggest in the error message.

    Raises:
        InputError: If `candidates` is a `SmilesTable`.
    """
    if isinstance(candidates, Pool):
        return candidates
    fix = f"give a file of structures, or {alternative}" if alternative else "give a file of structures"
    raise InputError(f"{consumer} needs the atoms' positions, and a SMILES has none; {fix}")
