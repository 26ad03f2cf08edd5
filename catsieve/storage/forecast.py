"""The model's latest predictions for the pool, stored as one .npz file beside the database."""

from pathlib import Path
from zipfile import ZipFile

import numpy as np

from catsieve.acquisition.records import PoolPredictions
from catsieve.core.files import write_atomically

FORECAST_FILE = "forecast.npz"
# The array name that stores each field of `PoolPredictions`.
FORECAST_KEYS = {
    "predicted": "predicted",
    "sigma": "sigma",
    "priority": "priority",
    "group_predicted": "group_predicted",
    "group_sigma": "group_sigma",
    "group_confidence": "group_confidence",
    "group_quantity_sigma": "group_quantity_sigma",
}


def save_forecast(directory: Path, predictions: PoolPredictions) -> None:
    """Atomically replace the forecast in `directory` with `predictions`."""
    arrays = {key: getattr(predictions, field) for field, key in FORECAST_KEYS.items()}
    with write_atomically(directory / FORECAST_FILE) as temporary_path:
        np.savez(temporary_path, allow_pickle=False, **arrays)


def load_forecast(directory: Path) -> PoolPredictions | None:
    """Return the forecast in `directory`, or None if it is missing or damaged."""
    arrays = read_arrays(directory / FORECAST_FILE)
    if arrays.keys() != set(FORECAST_KEYS.values()):
        return None
    return PoolPredictions(**{field: arrays[key] for field, key in FORECAST_KEYS.items()})


def read_arrays(path: Path) -> dict[str, np.ndarray]:
    """Return the arrays of the .npz file at `path` by name; empty if it is missing or damaged."""
    try:
        with ZipFile(path) as archive:
            return {name.removesuffix(".npy"): _read_array(archive, name) for name in archive.namelist()}
    except Exception:  # zipfile and NumPy raise about a dozen exception types for a damaged file
        return {}


def _read_array(archive: ZipFile, name: str) -> np.ndarray:
    with archive.open(name) as member:
        array = np.lib.format.read_array(member)
        member.read()  # the checksum is verified at the end, which a damaged shape would not reach
    return array
