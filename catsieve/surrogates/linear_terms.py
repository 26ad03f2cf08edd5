"""Sparse features with linear effects, and the pair potentials built from them.

Terms come in families whose effects share one prior standard deviation. A term's column is a hash of its
family name and key, so a growing pool needs no vocabulary, and saved models depend on the family names.
"""

from collections.abc import Callable, Iterable, Mapping

import numpy as np
import torch
from scipy.sparse import csr_array

from catsieve.surrogates.elements import COVALENT_RADIUS
from catsieve.surrogates.site_clusters import ModelInputs

HASH_COLUMN_COUNT = 2**20
DENSE_COLUMN_FRACTION = 0.05  # a column that is nonzero in more of the rows multiplies faster as a dense one

# Prior standard deviation of one effect, in eV, by family.
PAIR_PRIOR_STDS = {"contacts": 0.08, "element contacts": 0.06, "open contacts": 0.1, "inner pairs": 0.03}
# A pair potential is piecewise linear in the gap between covalent radii, and zero beyond one more spacing.
FIRST_KNOT_ANGSTROM = -0.2
KNOT_SPACING_ANGSTROM = 0.3
KNOT_COUNT = 6
ELEMENT_COUNT = len(COVALENT_RADIUS)

type TermFamilies = dict[str, csr_array]  # by family name; each is (candidates, HASH_COLUMN_COUNT)


def hash_named_terms(family: str, rows: Iterable[Mapping[str, float]]) -> csr_array:
    """Return the term matrix of `family`. Each of `rows` maps one candidate's term names to their values."""
    from sklearn.feature_extraction import FeatureHasher  # slow to import, and most models do not need it

    hasher = FeatureHasher(HASH_COLUMN_COUNT, input_type="pair", alternate_sign=False)
    pairs = ([(f"{family} {name}", value) for name, value in row.items()] for row in rows)
    return csr_array(hasher.transform(pairs))


def hash_integer_terms(
    family: str, row_count: int, rows: np.ndarray, keys: np.ndarray, values: np.ndarray
) -> csr_array:
    """Return the term matrix of `family` from parallel arrays of `rows`, integer `keys` and `values`.

    Values with the same row and key are summed.
    """
    first_column = int(hash_named_terms(family, [{"": 1}]).indices[0])
    columns = (first_column + keys) % HASH_COLUMN_COUNT
    return csr_array((values.astype(float), (rows, columns)), (row_count, HASH_COLUMN_COUNT))


def combine_families(families: TermFamilies, stds: Mapping[str, float]) -> csr_array:
    """Return the sum of `families`, each scaled by its entry in `stds`, so effects have an N(0, 1) prior."""
    first, *others = (terms * float(stds[name]) for name, terms in families.items())
    return sum(others, first)


def compute_linear_kernel(first: csr_array, second: csr_array) -> np.ndarray:
    """Return `first @ second.T` as a dense array."""
    columns, nonzero_counts = np.unique(second.indices, return_counts=True)
    is_dense = nonzero_counts > DENSE_COLUMN_FRACTION * second.shape[0]
    dense_columns = columns[is_dense]
    sparse_columns = columns[~is_dense]
    dense_product = first[:, dense_columns].toarray() @ second[:, dense_columns].toarray().T
    return dense_product + (first[:, sparse_columns] @ second[:, sparse_columns].T).toarray()


def sample_linear_effects(
    pool_terms: csr_array | None, label_terms: csr_array | None, sample_count: int
) -> Callable[[csr_array], torch.Tensor]:
    """Draw `sample_count` prior samples of the effects from torch's global generator.

    Returns:
        A function from any rows of `pool_terms` or `label_terms` to (rows, sample_count) energies in eV.
        It returns zero for a model without linear terms.
    """
    if pool_terms is None or label_terms is None:
        return lambda terms: torch.zeros(())
    columns = np.union1d(pool_terms.indices, label_terms.indices)
    effects = torch.randn(len(columns), sample_count).numpy()
    return lambda terms: torch.from_numpy(terms[:, columns].astype(np.float32) @ effects)


def compute_pair_terms(inputs: ModelInputs) -> TermFamilies:
    """Return the families of PAIR_PRIOR_STDS for the clusters in `inputs`.

    Unlike the site descriptors, pair potentials are additive over a large adsorbate.
    """
    numbers = inputs["numbers"].numpy()
    positions = inputs["positions"].numpy()
    is_adsorbate = inputs["adsorbate"].numpy() > 0
    radii = COVALENT_RADIUS[numbers]
    adsorbate_size = is_adsorbate.sum(axis=1).max()

    # Shape (candidates, adsorbate atoms, cluster atoms).
    lengths = np.linalg.norm(positions[:, :adsorbate_size, None] - positions[:, None], axis=-1)
    gaps = lengths - radii[:, :adsorbate_size, None] - radii[:, None]
    knot_coordinates = ((gaps - FIRST_KNOT_ANGSTROM) / KNOT_SPACING_ANGSTROM).clip(0)
    weights = is_adsorbate[:, :adsorbate_size, None] * inputs["weight"].numpy()[:, None]
    weights = weights * (knot_coordinates < KNOT_COUNT)

    # Shape (pairs,), for the pairs in range.
    rows, first, second = np.triu(weights, 1).nonzero()
    knot_coordinates = knot_coordinates[rows, first, second]
    weights = weights[rows, first, second]
    is_internal = is_adsorbate[rows, second]
    first_numbers = numbers[rows, first]
    second_numbers = numbers[rows, second]
    unordered_keys = np.minimum(first_numbers, second_numbers) * ELEMENT_COUNT
    unordered_keys += np.maximum(first_numbers, second_numbers)
    # Step and edge atoms have fewer neighbors than those of a close-packed terrace, and bind more strongly.
    undercoordination = 0.25 - inputs["setting"].numpy()[rows, second, 0]

    # Shape (2, pairs), for the knots on either side.
    knots = knot_coordinates.astype(int) + np.arange(2)[:, None]
    knot_weights = (1 - np.abs(knot_coordinates - knots)) * (knots < KNOT_COUNT) * weights
    knot_rows = np.broadcast_to(rows, knots.shape)

    keys_and_factors = {
        "contacts": (first_numbers, ~is_internal),
        "element contacts": (first_numbers * ELEMENT_COUNT + second_numbers, ~is_internal),
        "open contacts": (first_numbers, ~is_internal * undercoordination),
        "inner pairs": (unordered_keys, is_internal),
    }
    families = {}
    for family, (pair_keys, factors) in keys_and_factors.items():
        values = knot_weights * factors
        keys = pair_keys * KNOT_COUNT + knots
        nonzero = values != 0
        families[family] = hash_integer_terms(
            family, len(numbers), knot_rows[nonzero], keys[nonzero], values[nonzero]
        )
    return families
