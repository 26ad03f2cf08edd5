import numpy as np
import pytest
import torch

from catsieve.candidates.frame_pool import read_pool
from catsieve.loop.planning.feature_cache import FEATURE_CACHE_FILE, complete_pool_features
from catsieve.surrogates.config import SurrogateConfig
from catsieve.surrogates.surrogate import Surrogate
from catsieve.surrogates.training import train_surrogate


@pytest.fixture(scope="module")
def pool(write_replay, tmp_path_factory):
    return read_pool(write_replay(tmp_path_factory.mktemp("replay")).with_name("pool.extxyz"))


@pytest.fixture(scope="module", params=[{"members": 1, "epochs": 1}, {"model": "gp-hybrid"}], ids=str)
def config(request):
    return SurrogateConfig(**request.param)


@pytest.fixture(scope="module")
def model(config, pool):
    return train_on_first_rows(config, pool, 6)


@pytest.fixture(autouse=True)
def featurized_counts(monkeypatch):
    """Enables the cache for a small pool, and records the row count of each `compute_pool_features` call."""
    original_compute_pool_features = Surrogate.compute_pool_features
    counts = []

    def record_pool_size(model, candidates):
        counts.append(len(candidates))
        return original_compute_pool_features(model, candidates)

    monkeypatch.setattr("catsieve.loop.planning.feature_cache.LARGE_POOL_SIZE", 20)
    monkeypatch.setattr("catsieve.loop.planning.feature_cache.VERIFIED_ROW_COUNT", 3)
    monkeypatch.setattr(Surrogate, "compute_pool_features", record_pool_size)
    return counts


def train_on_first_rows(config, pool, row_count):
    return train_surrogate(config, pool.take(range(row_count)), np.arange(row_count) % 4 * 0.3)


def test_cache_is_reused_and_only_new_rows_are_featurized(pool, model, featurized_counts, tmp_path):
    complete_pool_features(tmp_path, model, pool.take(range(24)), None)
    extended_features = complete_pool_features(tmp_path, model, pool, None)
    cached_features = complete_pool_features(tmp_path, model, pool, None)
    assert featurized_counts == [24, 3, 8, 3]
    mean = model.compute_posterior(cached_features).mean
    assert torch.equal(mean, model.compute_posterior(extended_features).mean)
    assert mean.numpy() == pytest.approx(model.predict(pool)[0], abs=1e-5)


@pytest.mark.parametrize("change", ["other model", "reordered pool", "truncated", "empty", "flipped byte"])
def test_stale_or_damaged_cache_is_recomputed(config, pool, model, featurized_counts, tmp_path, change):
    complete_pool_features(tmp_path, model, pool, None)
    path = tmp_path / FEATURE_CACHE_FILE
    content = path.read_bytes()
    match change:
        case "other model":
            model = train_on_first_rows(config, pool, 9)
        case "reordered pool":
            pool = pool.take([0, 2, 1, *range(3, len(pool))])
        case "truncated":
            path.write_bytes(content[:-99])
        case "empty":
            path.write_bytes(b"")
        case "flipped byte":
            path.write_bytes(content[:999] + bytes([content[999] ^ 0xFF]) + content[1000:])
    features = complete_pool_features(tmp_path, model, pool, None)
    assert featurized_counts.count(len(pool)) == 2
    assert torch.equal(features.kernel_inputs, model.compute_pool_features(pool).kernel_inputs)


def test_cache_has_fixed_file_name_and_keys(pool, model, tmp_path):
    features = complete_pool_features(tmp_path, model, pool, None)
    sparse_keys = set() if features.linear_terms is None else {"data", "indices", "indptr"}
    with np.load(tmp_path / "view.npz") as arrays:
        assert set(arrays) == {"names", "features", "members", "noise", "fingerprint"} | sparse_keys


def test_write_failure_is_ignored_and_leaves_no_temporary_file(pool, model, tmp_path):
    (tmp_path / FEATURE_CACHE_FILE / "subdirectory").mkdir(parents=True)
    assert len(complete_pool_features(tmp_path, model, pool, None)) == len(pool)
    assert [path.name for path in tmp_path.iterdir()] == [FEATURE_CACHE_FILE]
