"""Least squares on a few components of a vector, with sigma calibrated by cross-validation."""

import warnings
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from sklearn.cross_decomposition import PLSRegression
from sklearn.model_selection import KFold

from catsieve.surrogates.config import Z90

FOLD_COUNT = 10
FULL_RANK_LABEL_COUNT = 200  # about the paper's; from this count on, all components are used
RIDGE_PENALTY = 1e-6  # only keeps collinear components from making the fit singular
PRIOR_ERRORS_EV = np.full(2, 0.8)  # pseudo-observations that stabilize sigma with few labels


class Regression(NamedTuple):
    """A fitted linear model."""

    center: np.ndarray  # (dimensions,)
    basis: np.ndarray  # (dimensions, components); the training scores on these are orthonormal
    coefficients: np.ndarray  # (components,)
    intercept: float  # eV, the energy at the center
    sigma: float  # eV, at the center

    def predict(self, vectors: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the energies and sigmas, in eV, of (rows, dimensions) `vectors`."""
        energies, sigmas = self.predict_nested(vectors)
        return energies[:, -1], sigmas[:, -1]

    def predict_nested(self, vectors: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return (rows, components) energies and sigmas of `vectors`. Column k uses k + 1 components."""
        scores = (vectors - self.center) @ self.basis
        leverages = (scores**2).cumsum(axis=1)
        energies = self.intercept + (scores * self.coefficients).cumsum(axis=1)
        return energies, self.sigma * np.sqrt(1 + leverages)

    def to_arrays(self) -> dict[str, np.ndarray]:
        """Return the fields by their keys in the model file."""
        level = np.array([self.intercept, self.sigma])
        return {"centre": self.center, "basis": self.basis, "slopes": self.coefficients, "level": level}

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, np.ndarray]) -> Regression:
        """Invert `to_arrays`."""
        intercept, sigma = arrays["level"]
        return cls(arrays["centre"], arrays["basis"], arrays["slopes"], intercept, sigma)


def fit_regression(
    vectors: np.ndarray, energies: np.ndarray, axes: np.ndarray | None, max_component_count: int
) -> Regression:
    """Fit `energies` by least squares on the leading components of `vectors`.

    Args:
        vectors: (labels, dimensions).
        energies: (labels,), in eV.
        axes: (dimensions, components), most important first. None selects partial least squares.
        max_component_count: Below FULL_RANK_LABEL_COUNT labels, cross-validation may select fewer.
    """
    label_count = len(energies)
    component_count = min(max_component_count, label_count // 2)
    if axes is not None:
        component_count = min(component_count, axes.shape[1])

    errors = np.empty((label_count, component_count))
    sigmas = np.empty_like(errors)
    folds = KFold(min(FOLD_COUNT, label_count), shuffle=True, random_state=0).split(vectors)
    for training_rows, test_rows in folds:
        regression = _fit_least_squares(
            vectors[training_rows], energies[training_rows], axes, component_count
        )
        predicted, sigmas[test_rows] = regression.predict_nested(vectors[test_rows])
        errors[test_rows] = np.abs(predicted - energies[test_rows, None])

    if label_count < FULL_RANK_LABEL_COUNT:
        component_count = int(errors.mean(axis=0).argmin()) + 1
    scaled_errors = errors[:, component_count - 1] / sigmas[:, component_count - 1]
    sigma = np.quantile(np.r_[scaled_errors, PRIOR_ERRORS_EV], 0.9) / Z90
    return _fit_least_squares(vectors, energies, axes, component_count)._replace(sigma=sigma + 1e-3)


def _fit_least_squares(
    vectors: np.ndarray, energies: np.ndarray, axes: np.ndarray | None, component_count: int
) -> Regression:
    center = vectors.mean(axis=0)
    intercept = energies.mean()
    vectors = vectors - center
    energies = energies - intercept
    axes = (
        _compute_pls_axes(vectors, energies, component_count) if axes is None else axes[:, :component_count]
    )
    gram = axes.T @ vectors.T @ vectors @ axes
    cholesky_factor = np.linalg.cholesky(gram + np.diag(RIDGE_PENALTY * (gram.diagonal() + 1)))
    # The map is triangular, so the first k components give the fit on the first k axes.
    basis = axes @ np.linalg.inv(cholesky_factor).T
    return Regression(center, basis, energies @ vectors @ basis, intercept, sigma=1.0)


def _compute_pls_axes(vectors: np.ndarray, energies: np.ndarray, component_count: int) -> np.ndarray:
    """Return (dimensions, component_count) axes. Those beyond the rank of `vectors` are zero."""
    axes = np.zeros((vectors.shape[1], component_count))
    stds = vectors.std(axis=0) + 1e-9
    rank = min(component_count, np.linalg.matrix_rank(vectors, tol=1e-4))
    if rank and energies.any():
        # scikit-learn warns if fewer components already fit exactly.
        with warnings.catch_warnings(action="ignore", category=UserWarning):
            model = PLSRegression(rank, scale=False).fit(vectors / stds, energies)
        axes[:, :rank] = model.x_rotations_ / stds[:, None]
    return axes
