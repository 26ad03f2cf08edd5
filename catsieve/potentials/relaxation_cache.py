"""The record of a relaxation on a potential, and its cache on disk.

A cache is a directory of immutable files that each hold a batch of records and appear by an atomic rename.
So it needs no lock, works on network file systems, and can be merged with another by copying files.
"""

import logging
import uuid
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
from ase import Atoms
from safetensors import SafetensorError, safe_open
from safetensors.numpy import load_file, save

from catsieve.core.files import write_atomically

logger = logging.getLogger(__name__)

# The attributes of RelaxedStructure that have one shape for all records of a potential. Stored keys.
STACKED_FIELDS = ("energy", "start_energy", "force_calls", "is_converged", "features", "feature_sums")


@dataclass(frozen=True, eq=False)
class RelaxedStructure:
    """The lowest geometry that a relaxation on a potential reached.

    Attributes:
        energy: The total energy in eV. NaN if the potential failed, or let two atoms collapse.
        start_energy: The total energy at the start, after overlapping atoms were pushed apart.
        positions: (atoms, 3) in Å, not wrapped into the cell.
        force_calls: The number of evaluations of the potential.
        is_converged: Whether the largest force fell below the threshold.
        features: (3 * feature_count,), float16. The means of the per-atom features over the adsorbate, over
            its binding atoms and over its neighbors in the slab. Zero without an adsorbate.
        feature_sums: (feature_count,), float32, summed over all atoms. Less those of the clean slab, they
            are what the adsorption energy is linear in.
    """

    energy: float
    start_energy: float
    positions: np.ndarray
    force_calls: int
    is_converged: bool
    features: np.ndarray
    feature_sums: np.ndarray

    @classmethod
    def make_failed(cls, atoms: Atoms, feature_count: int) -> Self:
        """Return the record of `atoms` for a potential that cannot evaluate it."""
        features = np.zeros(3 * feature_count, np.float16)
        return cls(
            np.nan, np.nan, atoms.get_positions(), 0, False, features, np.zeros(feature_count, np.float32)
        )


class RelaxationCache:
    """The records in `directory`, by keys that all have the same length."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._indexed_paths: set[Path] = set()
        self._locations: dict[bytes, tuple[Path, int]] = {}

    def read_records(self, keys: Iterable[bytes]) -> dict[bytes, RelaxedStructure]:
        """Return the records of those `keys` that are cached. A damaged or deleted file is a miss."""
        self._index_new_files()
        rows_by_path = defaultdict[Path, dict[bytes, int]](dict)
        for key in self._locations.keys() & keys:
            path, row = self._locations[key]
            rows_by_path[path][key] = row

        records = {}
        for path, rows in rows_by_path.items():
            try:
                arrays = load_file(path)
            except OSError, SafetensorError:
                continue
            positions = np.split(arrays["positions"], arrays["atom_counts"].cumsum()[:-1])
            for key, row in rows.items():
                values = {name: arrays[name][row] for name in STACKED_FIELDS}
                fields = {
                    name: value.copy() if value.ndim else value.item() for name, value in values.items()
                }
                records[key] = RelaxedStructure(positions=positions[row].copy(), **fields)
        return records

    def write_records(self, records: Mapping[bytes, RelaxedStructure]) -> None:
        """Add `records` as one file. A cache that cannot be written only logs a warning."""
        if not records:
            return
        arrays = {
            name: np.array([getattr(record, name) for record in records.values()]) for name in STACKED_FIELDS
        }
        arrays["keys"] = np.array([list(key) for key in records], np.uint8)
        arrays["atom_counts"] = np.array([len(record.positions) for record in records.values()])
        arrays["positions"] = np.concatenate([record.positions for record in records.values()])
        try:
            self._directory.mkdir(parents=True, exist_ok=True)
            with write_atomically(self._directory / f"{uuid.uuid4().hex}.safetensors") as path:
                path.write_bytes(save(arrays))
        except OSError as error:
            logger.warning("Cannot cache relaxations (%s): set CATSIEVE_CACHE to another directory", error)

    def _index_new_files(self) -> None:
        for path in sorted(set(self._directory.glob("[!.]*.safetensors")) - self._indexed_paths):
            try:
                with safe_open(path, "numpy") as file:
                    keys = file.get_tensor("keys")
            except OSError, SafetensorError:
                continue
            self._locations |= {key.tobytes(): (path, row) for row, key in enumerate(keys)}
            self._indexed_paths.add(path)
