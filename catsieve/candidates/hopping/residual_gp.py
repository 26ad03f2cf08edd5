"""A Gaussian process (GP) on the force field's residuals, which makes it exact at the latest force calls."""

from collections.abc import Sequence

import numpy as np
from scipy.linalg import cho_factor, cho_solve

from catsieve.candidates.hopping.force_calls import ForceCall
from catsieve.candidates.hopping.force_field import ForceField
from catsieve.potentials.vector_math import dot_last_axis

# The kernel's length scales: for the distances across one, two and more bonds, and for x, y and z.
BOND_SCALE_ANGSTROM = 0.2
ANGLE_SCALE_ANGSTROM = 0.4
PAIR_SCALE_ANGSTROM = 1.2
POSITION_SCALES_ANGSTROM = np.array([2.0, 2.0, 0.7])
# Relative to the kernel's standard deviation.
RELATIVE_ENERGY_NOISE = 0.004
RELATIVE_FORCE_NOISE_PER_ANGSTROM = 0.015


class ResidualGP:
    """`force_field` plus a GP that is fitted to its energy and force residuals at `calls`.

    Far from all of `calls`, the energy residual tends to that of the last one.
    """

    def __init__(self, force_field: ForceField, calls: Sequence[ForceCall]) -> None:
        self._force_field = force_field
        graph_distances = force_field.pair_graph_distances
        self._inverse_pair_scales = 1 / np.select(
            [graph_distances == 1, graph_distances == 2],
            [BOND_SCALE_ANGSTROM, ANGLE_SCALE_ANGSTROM],
            PAIR_SCALE_ANGSTROM,
        )
        self._position_scaling = np.diag(
            np.tile(1 / POSITION_SCALES_ANGSTROM, force_field.topology.atom_count)
        )

        positions = np.array([call.positions for call in calls])
        energies, gradients = force_field(positions)
        energy_residuals = np.array([call.energy for call in calls]) - energies
        gradient_residuals = -np.array([call.forces for call in calls]) - gradients
        self._prior_mean = energy_residuals[-1]
        self._training_points, jacobians = self._compute_features(positions)

        call_count = len(calls)
        covariance = _build_covariance(self._training_points, jacobians)
        targets = np.column_stack(
            [energy_residuals - self._prior_mean, gradient_residuals.reshape(call_count, -1)]
        )
        weights = cho_solve(cho_factor(covariance), targets.ravel()).reshape(call_count, -1)
        self._energy_weights = weights[:, 0]
        self._gradient_weights = (jacobians @ weights[:, 1:, None])[..., 0]

    def __call__(self, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the energies (batch,) in eV and the gradients in eV/Å at `positions` (batch, atoms, 3)."""
        energies, gradients = self._force_field(positions)
        points, jacobians = self._compute_features(positions)
        offsets = points[:, None] - self._training_points
        kernel, first_derivative, second_derivative = _evaluate_matern(offsets)
        projections = dot_last_axis(offsets, self._gradient_weights)
        offset_weights = first_derivative * self._energy_weights + second_derivative * projections
        grad_points = (first_derivative @ self._gradient_weights)[:, None] - offset_weights[:, None] @ offsets
        residuals = (
            self._prior_mean + kernel @ self._energy_weights + dot_last_axis(first_derivative, projections)
        )
        return energies + residuals, gradients + (grad_points @ jacobians).reshape(positions.shape)

    def _compute_features(self, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the scaled distances and positions (batch, features), and their Jacobians."""
        batch_size = len(positions)
        distances, distance_jacobians = self._force_field.compute_pair_distances(positions)
        scaled_positions = positions.reshape(batch_size, -1) @ self._position_scaling
        points = np.hstack([distances * self._inverse_pair_scales, scaled_positions])
        position_jacobians = np.broadcast_to(
            self._position_scaling, (batch_size, *self._position_scaling.shape)
        )
        return points, np.hstack(
            [distance_jacobians * self._inverse_pair_scales[:, None], position_jacobians]
        )


def _build_covariance(points: np.ndarray, jacobians: np.ndarray) -> np.ndarray:
    """Return the covariance, with noise, of each call's energy followed by its gradient components.

    Args:
        points: The features, (calls, features).
        jacobians: Their derivatives with respect to the positions, (calls, features, 3 * atoms).
    """
    call_count, _, component_count = jacobians.shape
    offsets = points[:, None] - points
    kernel, first_derivative, second_derivative = _evaluate_matern(offsets)
    projected = offsets @ jacobians  # [a, b] is the offset from call b to call a, in the Cartesian axes of a
    stacked = jacobians.transpose(1, 0, 2).reshape(-1, call_count * component_count)
    overlaps = (stacked.T @ stacked).reshape(call_count, component_count, call_count, component_count)

    blocks = np.empty((call_count, component_count + 1, call_count, component_count + 1))
    blocks[:, 0, :, 0] = kernel
    blocks[:, 1:, :, 0] = -(projected * first_derivative[..., None]).mT
    blocks[:, 0, :, 1:] = blocks[:, 1:, :, 0].transpose(2, 0, 1)
    blocks[:, 1:, :, 1:] = overlaps * first_derivative[:, None, :, None]
    blocks[:, 1:, :, 1:] += np.einsum("abi,baj->aibj", projected * second_derivative[..., None], projected)
    noise_stds = np.append(RELATIVE_ENERGY_NOISE, np.full(component_count, RELATIVE_FORCE_NOISE_PER_ANGSTROM))
    noise_variances = np.tile(noise_stds**2, call_count)
    return blocks.reshape(len(noise_variances), -1) + np.diag(noise_variances)


def _evaluate_matern(offsets: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the Matérn 5/2 kernel, and its first two derivatives by minus half the squared distance."""
    distance = np.sqrt(3 * dot_last_axis(offsets, offsets))
    decay = np.exp(-distance)
    return (1 + distance + distance**2 / 3) * decay, (1 + distance) * decay, 3 * decay
