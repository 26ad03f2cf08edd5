"""Operations on stacks of vectors, and their derivatives."""

import numpy as np


def build_incidence_matrix(pairs: np.ndarray, atom_count: int) -> np.ndarray:
    """Return the (pairs, atom_count) matrix that maps positions to each pair's first-to-second vector."""
    return np.eye(atom_count)[pairs[:, 1]] - np.eye(atom_count)[pairs[:, 0]]


def dot_last_axis(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return the dot product of `first` and `second` along the last axis, broadcasting the others."""
    return np.einsum("...i,...i", first, second)


def split_lengths_and_directions(vectors: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the lengths (...) and unit vectors (..., 3) of `vectors`. A zero vector gives finite values."""
    lengths = np.sqrt(dot_last_axis(vectors, vectors) + 1e-12)
    return lengths, vectors / lengths[..., None]


def backpropagate_to_vectors(
    lengths: np.ndarray, directions: np.ndarray, grad_lengths: np.ndarray, grad_directions: np.ndarray
) -> np.ndarray:
    """Apply the chain rule of `split_lengths_and_directions`.

    Args:
        lengths: Its first output, (...).
        directions: Its second output, (..., 3).
        grad_lengths: The gradient of a scalar with respect to `lengths`.
        grad_directions: The gradient of that scalar with respect to `directions`.

    Returns:
        The gradient with respect to the vectors, (..., 3).
    """
    radial = grad_lengths - dot_last_axis(grad_directions, directions) / lengths
    return radial[..., None] * directions + grad_directions / lengths[..., None]


def expand_in_gaussians(values: np.ndarray, centers: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return Gaussian basis functions of `values` and their derivatives, both (..., centers).

    Each width is 0.75 times the local spacing of `centers`.
    """
    inverse_widths = 1 / (0.75 * np.gradient(centers))
    derivatives = (centers - values[..., None]) * inverse_widths
    # The remaining operations are in place, because these arrays dominate a search's overhead.
    basis = derivatives * derivatives
    basis *= -0.5
    derivatives *= inverse_widths
    derivatives *= np.exp(basis, out=basis)
    return basis, derivatives
