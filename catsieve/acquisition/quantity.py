"""The quantity that groups are ranked by: an energy, a shift or a descriptor."""

import numpy as np
import pandas as pd

from catsieve.acquisition.config import ObjectiveConfig
from catsieve.core.errors import InputError


class Quantity:
    """For each group, a weighted sum of group minima plus an offset.

    A descriptor belongs to a surface, and is defined for the group of its first adsorbate.

    Args:
        config: Its `quantity`, `descriptor` and `corrections` define the sum.
        table: Rows of the pool's table, with at least one for each group. Groups are indexed in order of
            first appearance.

    Attributes:
        terms: The group index of each term, (groups, terms); -1 where the pool lacks that group.
        weights: The weight of each term, (terms,).
        offset: The weighted sum of the corrections, in eV.
        is_defined: A mask of the groups that have a value, (groups,).
    """

    def __init__(self, config: ObjectiveConfig, table: pd.DataFrame) -> None:
        groups = table.drop_duplicates("group")
        weights: dict = config.descriptor or {None: 1.0}  # None stands for the group's own adsorbate
        terms = [
            _find_groups(groups, "surface", name) if name else np.arange(len(groups)) for name in weights
        ]
        self.weights = np.array(list(weights.values()))
        self.offset = sum(weight * config.corrections.get(name, 0.0) for name, weight in weights.items())
        if config.quantity == "shift":
            terms += [_find_groups(groups, "pristine", name) for name in weights]
            self.weights = np.concatenate([self.weights, -self.weights])
            self.offset = 0.0
        self.terms = np.stack(terms, axis=1)
        self.is_defined: np.ndarray = np.asarray((self.terms >= 0).all(axis=1))
        if config.descriptor:
            self.is_defined &= (groups["adsorbate"] == next(iter(config.descriptor))).to_numpy()

    @classmethod
    def from_shift(cls, table: pd.DataFrame) -> Quantity:
        """Return the energy shift of each group of `table`. Its second term is the undoped group."""
        return cls(ObjectiveConfig(quantity="shift"), table)

    def evaluate(self, minima: np.ndarray) -> np.ndarray:
        """Return the values in eV for group `minima`. Both are (..., groups); NaN where a term is missing."""
        return np.where(self.is_defined, minima[..., self.terms] @ self.weights + self.offset, np.nan)

    def get_bounds(self, lower: np.ndarray, upper: np.ndarray) -> np.ndarray:
        """Return the least and greatest values, (2, groups), given bounds (groups,) on each minimum."""
        is_used = self.weights != 0  # a zero weight times an infinite bound would give NaN
        weighted_bounds = np.stack([lower, upper])[:, self.terms[:, is_used]] * self.weights[is_used]
        sums = np.sort(weighted_bounds, axis=0).sum(axis=-1)
        return np.where(self.is_defined, sums + self.offset, np.nan)


def check_objective(config: ObjectiveConfig, table: pd.DataFrame) -> None:
    """Raise InputError unless the quantity of `config` is defined for some group of the pool's `table`."""
    adsorbates = sorted(table["adsorbate"].unique())
    for name in config.descriptor or ():
        if name not in adsorbates:
            raise InputError(
                f"objective.descriptor: no candidate has {name}; use any of {', '.join(adsorbates)}"
            )
    if Quantity(config, table).is_defined.any():
        return
    if config.quantity == "shift":
        raise InputError("objective.quantity: a shift needs a doped surface and its undoped twin; add both")
    raise InputError("objective.descriptor: no surface has all of its adsorbates; add them to the pool")


def _find_groups(groups: pd.DataFrame, surface_column: str, adsorbate: str | None) -> np.ndarray:
    """For each group, return the last group of `adsorbate` on the surface in `surface_column`, or -1.

    If `adsorbate` is None, each group's own adsorbate is used.
    """
    surface_codes, surfaces = pd.factorize(groups["surface"])
    adsorbate_codes, adsorbates = pd.factorize(groups["adsorbate"])
    index_by_key = pd.Series(np.arange(len(groups)), surface_codes * len(adsorbates) + adsorbate_codes)
    index_by_key = index_by_key[~index_by_key.index.duplicated("last")]

    target_surfaces = surfaces.get_indexer(pd.Index(groups[surface_column]))
    target_adsorbates = adsorbates.get_indexer(pd.Index([adsorbate])) if adsorbate else adsorbate_codes
    is_missing = (target_surfaces < 0) | (target_adsorbates < 0)
    keys = np.where(is_missing, -1, target_surfaces * len(adsorbates) + target_adsorbates)
    return index_by_key.reindex(keys, fill_value=-1).to_numpy()
