"""The linear trend in an adsorbate's composition and in the energy from a cheaper method.

A cheap energy includes hundreds of eV of atomic energies. The alignment, one offset for each element, removes
those, and is fitted on the pool without labels. The labels then determine the slope and residual offsets.
"""

import numpy as np
import pandas as pd
import torch
from ase.data import chemical_symbols

from catsieve.structures.pool import Pool
from catsieve.surrogates.descriptors import compute_fingerprints
from catsieve.surrogates.linear_terms import (
    TermFamilies,
    combine_families,
    hash_integer_terms,
    hash_named_terms,
)
from catsieve.surrogates.site_clusters import ModelInputs

# Prior standard deviation of one effect, by family.
TREND_PRIOR_STDS = {"composition": 2.0, "cheap": 0.35, "no cheap": 0.3}
# A larger aligned energy has an element or a method that the alignment does not cover.
MAX_ALIGNED_ENERGY_EV = 10.0
DETRENDING_NOISE_STD_EV = 0.5

# "offsets" by atomic number (eV) and the "rank" of their fit; empty without cheap energies.
type Alignment = dict[str, torch.Tensor]


def count_adsorbate_elements(pool: Pool) -> np.ndarray:
    """Return (candidates, elements) atom counts of the adsorbates in `pool`, by atomic number."""
    placement_indices, placement_of_row = np.unique(
        pool.table["placement"].to_numpy(int), return_inverse=True
    )
    element_count = len(chemical_symbols)
    counts = [
        np.bincount(pool.placements[index].numbers, minlength=element_count) for index in placement_indices
    ]
    return np.array(counts, np.int16).reshape(-1, element_count)[placement_of_row]


def build_cheap_energy_inputs(pool: Pool) -> ModelInputs:
    """Return the input "cheap", or nothing if `pool` has no `cheap_energy` column.

    It is (candidates, 2): the energy in eV, and 1 if that is known. So zero padding means unknown.
    """
    if "cheap_energy" not in pool.metadata:
        return {}
    energies = pd.to_numeric(pool.metadata["cheap_energy"], errors="coerce").to_numpy(float)
    is_known = np.isfinite(energies)
    return {"cheap": torch.tensor(np.c_[np.where(is_known, energies, 0), is_known])}


def fit_alignment(pool: Pool) -> Alignment:
    """Fit the element offsets to the cheap energies of `pool` by least squares."""
    inputs = build_cheap_energy_inputs(pool)
    if not inputs or not inputs["cheap"][:, 1].any():
        return {}
    energies, known_flags = inputs["cheap"].numpy().T
    is_known = known_flags > 0
    counts = count_adsorbate_elements(pool)[is_known].astype(float)
    is_present = counts.any(axis=0)
    offsets = np.zeros(counts.shape[1])
    offsets[is_present], _, rank, _ = np.linalg.lstsq(counts[:, is_present], energies[is_known])
    return {"offsets": torch.tensor(offsets), "rank": torch.tensor([rank])}


def is_alignment_stale(alignment: Alignment, pool: Pool) -> bool:
    """Return whether `pool` has gained compositions whose offsets `alignment` does not determine."""
    if not alignment:
        return False
    current = fit_alignment(pool)
    return bool(current and current["rank"] > alignment["rank"])


def align_cheap_energies(inputs: ModelInputs, alignment: Alignment) -> np.ndarray:
    """Return the cheap energies of `inputs` minus their element offsets, in eV; NaN where unknown."""
    if not alignment or "cheap" not in inputs:
        return np.full(len(inputs["numbers"]), np.nan)
    energies, known_flags = inputs["cheap"].T
    aligned = energies - (alignment["offsets"][inputs["numbers"]] * inputs["adsorbate"]).sum(dim=1)
    return aligned.where((known_flags > 0) & (aligned.abs() < MAX_ALIGNED_ENERGY_EV), torch.nan).numpy()


def compute_trend_terms(inputs: ModelInputs, alignment: Alignment) -> TermFamilies:
    """Return the families of TREND_PRIOR_STDS for `inputs`; only "composition" if `alignment` is empty."""
    numbers = inputs["numbers"].numpy()
    row_count = len(numbers)
    atom_rows, atom_columns = inputs["adsorbate"].numpy().nonzero()
    # Every candidate has one atom of element 0, which is the intercept.
    rows = np.r_[atom_rows, np.arange(row_count)]
    elements = np.r_[numbers[atom_rows, atom_columns], np.zeros(row_count, int)]
    families = {
        "composition": hash_integer_terms("composition", row_count, rows, elements, np.ones(len(rows)))
    }
    if alignment:
        energies = align_cheap_energies(inputs, alignment)
        families["cheap"] = hash_named_terms("cheap", ({"": energy} for energy in np.nan_to_num(energies)))
        # A geometry without a cheap energy gets its own effect, for the variance left unexplained.
        fingerprints = compute_fingerprints(inputs).double().numpy().round(2).tolist()
        geometry_terms = (
            {str(fingerprint): 1} if is_missing else {}
            for fingerprint, is_missing in zip(fingerprints, np.isnan(energies), strict=True)
        )
        families["no cheap"] = hash_named_terms("no cheap", geometry_terms)
    return families


def detrend_energies(inputs: ModelInputs, energies: np.ndarray, alignment: Alignment) -> np.ndarray:
    """Return the residuals (eV) of a ridge regression of `energies` on the trend terms of `inputs`."""
    families = compute_trend_terms(inputs, alignment)
    del families["no cheap"]
    terms = combine_families(families, TREND_PRIOR_STDS)
    design = terms[:, np.unique(terms.indices)].toarray()
    targets = energies - energies.mean()
    ridge = DETRENDING_NOISE_STD_EV**2 * np.eye(design.shape[1])
    effects = np.linalg.solve(design.T @ design + ridge, design.T @ targets)
    return targets - design @ effects
