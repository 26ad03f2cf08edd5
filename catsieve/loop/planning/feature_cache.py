"""A large pool's features on disk, so that a resumed campaign need not run the networks again."""

import hashlib
from contextlib import suppress
from pathlib import Path

import numpy as np
import torch

from catsieve.core.files import write_atomically
from catsieve.storage.forecast import read_arrays
from catsieve.structures.pool import Pool
from catsieve.surrogates.pool_features import PoolFeatures
from catsieve.surrogates.potential_inputs import get_potential_energies
from catsieve.surrogates.surrogate import Surrogate

FEATURE_CACHE_FILE = "view.npz"
LARGE_POOL_SIZE = 16_384  # a smaller pool's features take only seconds to compute
VERIFIED_ROW_COUNT = 128  # rows that are recomputed to check that the cache belongs to the model


def complete_pool_features(
    directory: Path, model: Surrogate, pool: Pool, known_features: PoolFeatures | None
) -> PoolFeatures:
    """Return the features of every row of `pool`, computing only those that are new or newly pre-relaxed.

    Args:
        directory: The campaign directory, which holds the cache.
        model: The surrogate that computes the features.
        pool: The candidates, which may have grown.
        known_features: The model's features of the leading rows. They may be overwritten. If None, they
            are read from the cache.
    """
    known_features = known_features or _read_feature_cache(directory, model, pool)
    if known_features and len(rows := _find_outdated_rows(known_features, pool)):
        # These are not written to the cache: finding them again is faster than rewriting a large file.
        known_features = known_features.replace_rows(rows, model.compute_pool_features(pool.take(rows)))
    if known_features and len(known_features) >= len(pool):
        return known_features
    known_count = len(known_features) if known_features else 0
    features = model.compute_pool_features(pool.take(range(known_count, len(pool))))
    if known_features:
        features = PoolFeatures.concatenate(known_features, features)
    write_feature_cache(directory, model, features, pool)
    return features


def write_feature_cache(directory: Path, model: Surrogate, features: PoolFeatures, pool: Pool) -> None:
    """Write `features`, of the leading rows of `pool`, to the cache in `directory`.

    Nothing is written for fewer than LARGE_POOL_SIZE rows, or if `model` is a plug-in.
    """
    if len(features) < LARGE_POOL_SIZE or model.config.is_plugin:
        return
    arrays = {key: tensor.numpy() for key, tensor in features.to_arrays().items()}
    # The cache only saves time, so an OSError such as a full quota must not halt the campaign.
    with suppress(OSError), write_atomically(directory / FEATURE_CACHE_FILE) as temporary_path:
        np.savez(temporary_path, allow_pickle=False, names=_hash_names(pool, len(features)), **arrays)


def _read_feature_cache(directory: Path, model: Surrogate, pool: Pool) -> PoolFeatures | None:
    """Return the leading rows' features; None if the file is missing, damaged or stale."""
    arrays = read_arrays(directory / FEATURE_CACHE_FILE)
    try:
        name_digest = arrays["names"]
        features = PoolFeatures.from_arrays({key: torch.from_numpy(array) for key, array in arrays.items()})
    except KeyError:
        return None
    if not np.array_equal(name_digest, _hash_names(pool, len(features))):
        return None
    rows = np.delete(np.arange(len(features)), _find_outdated_rows(features, pool))
    if not len(rows):
        return None
    rows = rows[np.linspace(0, len(rows) - 1, VERIFIED_ROW_COUNT).astype(int)]
    cached = torch.column_stack([*features[rows].dense_arrays.values()])
    recomputed = torch.column_stack([*model.compute_pool_features(pool.take(rows)).dense_arrays.values()])
    is_current = cached.shape == recomputed.shape and cached.allclose(recomputed, rtol=1e-4, atol=1e-4)
    return features if is_current else None


def _find_outdated_rows(features: PoolFeatures, pool: Pool) -> np.ndarray:
    """Return the rows whose pre-relaxation in `pool` is not the one that `features` were computed from."""
    if features.potential_energies is None:
        return np.empty(0, int)
    row_count = min(len(features), len(pool))
    return np.flatnonzero(features.potential_energies[:row_count] != get_potential_energies(pool)[:row_count])


def _hash_names(pool: Pool, row_count: int) -> np.ndarray:
    """Return a digest of the first `row_count` names. The store ensures that a name keeps its structure."""
    text = "\n".join(pool.table["name"].to_numpy()[:row_count])
    return np.frombuffer(hashlib.sha256(text.encode()).digest(), np.uint8)
