"""The baseline of `force_calls.py`: a Gaussian process with confidence bounds, and ASE's BFGS."""

import warnings

import numpy as np
import pandas as pd
from ase import Atoms
from ase.data import covalent_radii
from force_calls_scoring import TOP_COUNT, count_correct_groups
from sklearn.exceptions import ConvergenceWarning
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import ConstantKernel, Matern, WhiteKernel

from catsieve.simulators.contacts import get_adsorbate_mask
from catsieve.structures.pool import Pool

INITIAL_COUNT = 20
BATCH_SIZE = 4
BATCHES_PER_FIT = 5
RADIAL_CENTERS_ANGSTROM = np.linspace(1.5, 5, 8)
RADIAL_WIDTH_ANGSTROM = 0.5


def describe_start(atoms: Atoms) -> np.ndarray:
    """Return radial sums over the slab around the H, C and O atoms, weighted by element properties."""
    is_adsorbate = get_adsorbate_mask(atoms)
    distances = atoms.get_all_distances(mic=True)[np.ix_(is_adsorbate, ~is_adsorbate)]
    radial = np.exp(-(((distances[..., None] - RADIAL_CENTERS_ANGSTROM) / RADIAL_WIDTH_ANGSTROM) ** 2))
    numbers = atoms.numbers[~is_adsorbate]
    period_ends = np.array([2, 10, 18, 36, 54, 86])
    periods = np.searchsorted(period_ends, numbers)
    properties = np.column_stack([covalent_radii[numbers], periods, period_ends[periods] - numbers])
    weights = np.column_stack([np.ones(len(numbers)), properties - np.median(properties, axis=0)])
    elements = atoms.numbers[is_adsorbate, None] == [1, 6, 8]
    return np.einsum("ae,asr,sw->ewr", elements, radial, weights)


def build_features(pool: Pool) -> np.ndarray:
    """Return (candidates, features): the radial sums, and indicators of the surface and the adsorbate."""
    sums = np.array([describe_start(pool.build_atoms(row)) for row in range(len(pool))])
    sums /= np.sqrt(sums.var(axis=0).sum(axis=-1, keepdims=True)) + 1e-9
    geometry = sums.reshape(len(pool), -1)
    geometry /= np.sqrt(geometry.var(axis=0).sum())
    return np.hstack([geometry, pd.get_dummies(pool.table[["surface", "adsorbate"]]).to_numpy() / 2])


def replay_baseline(features: np.ndarray, table: pd.DataFrame, true_minima: pd.Series, seed: int) -> float:
    """Return the force calls until the top groups are right, or NaN if they never are.

    Args:
        features: From `build_features`.
        table: The exhaustive results in the same order, with the force calls that BFGS takes.
        true_minima: From `read_true_minima`.
        seed: Of the initial picks.
    """
    warnings.simplefilter("ignore", ConvergenceWarning)
    kernel = ConstantKernel() * Matern(nu=1.5) + WhiteKernel(0.05)
    is_picked = np.zeros(len(table), bool)
    is_picked[np.random.default_rng(seed).permutation(len(table))[:INITIAL_COUNT]] = True
    for batch_index in range(len(table)):
        picked = table[is_picked]
        found_minima = picked.groupby("group")["energy"].min().dropna()
        if count_correct_groups(found_minima.to_dict(), true_minima) == TOP_COUNT:
            slab_calls = picked.drop_duplicates("surface")["slab_calls"].sum()
            return picked["force_calls"].sum() + slab_calls + picked["gas_calls"].iat[0]
        has_label = is_picked & table["energy"].notna().to_numpy()
        optimizer = None if batch_index % BATCHES_PER_FIT else "fmin_l_bfgs_b"
        model = GaussianProcessRegressor(kernel, optimizer=optimizer, normalize_y=True)
        kernel = model.fit(features[has_label], table["energy"][has_label]).kernel_
        mean, sigma = model.predict(features, return_std=True)
        # A start is useful if it improves on its own group, and on the last of the top groups.
        cutoff = found_minima.nsmallest(TOP_COUNT).max()
        levels = table["group"].map(found_minima).fillna(np.inf).clip(upper=cutoff)
        bounds = table.assign(bound=mean - sigma - levels, row=range(len(table)))[~is_picked]
        is_picked[bounds.sort_values("bound").drop_duplicates("group")["row"].iloc[:BATCH_SIZE]] = True
        if bounds.empty:
            break
    return np.nan
