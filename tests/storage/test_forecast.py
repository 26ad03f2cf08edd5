"""The forecast file."""

from dataclasses import fields

import numpy as np

from catsieve.acquisition.records import PoolPredictions
from catsieve.storage.forecast import FORECAST_FILE, load_forecast, save_forecast


def test_forecast_with_any_flipped_byte_is_unchanged_or_absent(tmp_path):
    random = np.random.default_rng(0)
    expected = PoolPredictions(**{field.name: random.random(20) for field in fields(PoolPredictions)})
    save_forecast(tmp_path, expected)
    content = (tmp_path / FORECAST_FILE).read_bytes()
    absent_count = 0
    for offset in random.choice(len(content), 400, replace=False):
        damaged = bytearray(content)
        damaged[offset] ^= 1 << random.integers(8)
        (tmp_path / FORECAST_FILE).write_bytes(damaged)
        if forecast := load_forecast(tmp_path):
            np.testing.assert_equal(vars(forecast), vars(expected))
        else:
            absent_count += 1
    assert absent_count > 200


def test_stored_array_names_are_pinned(tmp_path):
    values = {field.name: np.array([index]) for index, field in enumerate(fields(PoolPredictions))}
    save_forecast(tmp_path, PoolPredictions(**values))
    with np.load(tmp_path / "forecast.npz") as arrays:
        assert {name: array.item() for name, array in arrays.items()} == {
            "predicted": 0,
            "sigma": 1,
            "priority": 2,
            "group_predicted": 3,
            "group_sigma": 4,
            "group_confidence": 5,
            "group_quantity_sigma": 6,
        }
