"""A fitted surrogate's features of the candidates, which do not depend on later labels."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace

import numpy as np
import torch
from scipy.sparse import coo_array, csr_array, vstack
from scipy.sparse.csgraph import connected_components
from scipy.spatial import KDTree

from catsieve.surrogates.linear_terms import HASH_COLUMN_COUNT

FINGERPRINT_TOLERANCE = 0.02  # closer fingerprints are one geometry, saved with different rounding
SPARSE_KEYS = ("data", "indices", "indptr")  # the stored keys of `linear_terms`, in CSR order


@dataclass(frozen=True, eq=False)
class PoolFeatures:
    """The input of `Posterior`, with one row for each candidate.

    Attributes:
        kernel_inputs: (candidates, features), in units of the Matérn kernel's lengthscale.
        member_energies: (candidates, members), each network's energy in eV.
        log_scales: (candidates,), the networks' mean `NetworkOutput.log_scale`.
        fingerprints: (candidates, 6), or (candidates, 0) if no two candidates count as duplicates.
        linear_terms: Sparse terms, scaled so that their effects have a standard normal prior.
        amplitudes: (candidates, kernels + 1), in eV, for a sum of kernels: the standard deviation of each,
            then that of the noise.
        potential_energies: (candidates,), for a model that reads pre-relaxations. They identify the ones
            that these features were computed from. See `get_potential_energies`.
    """

    kernel_inputs: torch.Tensor
    member_energies: torch.Tensor
    log_scales: torch.Tensor
    fingerprints: torch.Tensor
    linear_terms: csr_array | None = None
    amplitudes: torch.Tensor | None = None
    potential_energies: torch.Tensor | None = None

    def __len__(self) -> int:
        return len(self.log_scales)

    def __getitem__(self, rows: np.ndarray | torch.Tensor | slice) -> PoolFeatures:
        sparse_rows = rows.numpy() if isinstance(rows, torch.Tensor) else rows
        terms = None if self.linear_terms is None else self.linear_terms[sparse_rows]
        return self._from_dense_arrays({key: array[rows] for key, array in self.dense_arrays.items()}, terms)

    def replace_rows(self, rows: np.ndarray, features: PoolFeatures) -> PoolFeatures:
        """Return these features with `features` at `rows`. To spare a large copy, `self` is overwritten."""
        arrays = self.dense_arrays
        for key, array in features.dense_arrays.items():
            arrays[key][rows] = array
        if self.linear_terms is None:
            return self
        sources = np.arange(len(self))
        sources[rows] = len(self) + np.arange(len(rows))
        return replace(self, linear_terms=vstack([self.linear_terms, features.linear_terms], "csr")[sources])

    @property
    def mean_energy(self) -> torch.Tensor:
        """The (candidates,) mean of the networks' energies, in eV."""
        return self.member_energies.mean(dim=1)

    @property
    def ensemble_deviation(self) -> torch.Tensor:
        """A (candidates, members) square root of the ensemble's covariance, in eV."""
        degrees_of_freedom = max(self.member_energies.shape[1] - 1, 1)
        return (self.member_energies - self.mean_energy[:, None]) / degrees_of_freedom**0.5

    @property
    def dense_arrays(self) -> dict[str, torch.Tensor]:
        """All fields that are tensors, by stored key."""
        arrays = {
            "features": self.kernel_inputs,
            "members": self.member_energies,
            "noise": self.log_scales,
            "fingerprint": self.fingerprints,
            "amplitudes": self.amplitudes,
            "potential": self.potential_energies,
        }
        return {key: array for key, array in arrays.items() if array is not None}

    def to_arrays(self) -> dict[str, torch.Tensor]:
        """Return the arrays by their keys in the model file and the feature cache."""
        arrays = self.dense_arrays
        if self.linear_terms is not None:
            arrays |= {key: torch.from_numpy(getattr(self.linear_terms, key)) for key in SPARSE_KEYS}
        return arrays

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, torch.Tensor]) -> PoolFeatures:
        """Invert `to_arrays`. Raises KeyError if `arrays` lacks a dense array."""
        csr_parts = tuple(arrays[key].numpy() for key in SPARSE_KEYS if key in arrays)
        terms = csr_array(csr_parts, (len(arrays["noise"]), HASH_COLUMN_COUNT)) if csr_parts else None
        return cls._from_dense_arrays(arrays, terms)

    @classmethod
    def from_chunks(cls, chunks: Iterable[PoolFeatures], row_count: int) -> PoolFeatures:
        """Concatenate `chunks` of `row_count` rows in all, without holding a large pool in memory twice."""
        arrays: dict[str, torch.Tensor] = {}
        terms = []
        start = 0
        for chunk in chunks:
            for key, array in chunk.dense_arrays.items():
                if key not in arrays:
                    arrays[key] = array.new_empty(row_count, *array.shape[1:])
                arrays[key][start : start + len(chunk)] = array
            terms.append(chunk.linear_terms)
            start += len(chunk)
        return cls._from_dense_arrays(arrays, None if terms[0] is None else vstack(terms, "csr"))

    @classmethod
    def concatenate(cls, *parts: PoolFeatures) -> PoolFeatures:
        """Concatenate `parts` by row."""
        return cls.from_chunks(parts, sum(map(len, parts)))

    @classmethod
    def _from_dense_arrays(cls, arrays: Mapping[str, torch.Tensor], terms: csr_array | None) -> PoolFeatures:
        return cls(
            kernel_inputs=arrays["features"],
            member_energies=arrays["members"],
            log_scales=arrays["noise"],
            fingerprints=arrays["fingerprint"],
            linear_terms=terms,
            amplitudes=arrays.get("amplitudes"),
            potential_energies=arrays.get("potential"),
        )


def assign_geometry_ids(fingerprints: torch.Tensor) -> np.ndarray:
    """Return an id from 0 for each row of `fingerprints`, shared by duplicates of one geometry."""
    row_count = len(fingerprints)
    if not fingerprints.shape[1]:
        return np.arange(row_count)
    first, second = KDTree(fingerprints.numpy()).query_pairs(FINGERPRINT_TOLERANCE, output_type="ndarray").T
    adjacency = coo_array((np.ones(len(first)), (first, second)), shape=(row_count, row_count))
    return connected_components(adjacency, directed=False)[1]


def match_labeled_geometries(
    pool_features: PoolFeatures, label_features: PoolFeatures
) -> tuple[np.ndarray, np.ndarray]:
    """Return the rows of `pool_features` that duplicate a row of `label_features`, and those label rows."""
    if not (pool_features.fingerprints.shape[1] and len(label_features)):
        return np.empty(0, int), np.empty(0, int)
    tree = KDTree(label_features.fingerprints.numpy())
    distances, label_rows = tree.query(
        pool_features.fingerprints.numpy(), distance_upper_bound=FINGERPRINT_TOLERANCE
    )
    is_matched = distances < np.inf
    return np.flatnonzero(is_matched), label_rows[is_matched]
