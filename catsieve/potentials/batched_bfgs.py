"""BFGS with a trust radius, on a batch of geometries at once."""

from collections.abc import Callable

import numpy as np

from catsieve.potentials.vector_math import dot_last_axis

MAX_STEP_ANGSTROM = 0.35
MIN_TRUST_RADIUS_ANGSTROM = 1e-4

# Maps positions (batch, atoms, 3) to energies (batch,) and gradients (batch, atoms, 3).
type BatchedPotential = Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]]
# Maps displacements (rows, 3 * atoms) and their row indices (rows,) to their energies and gradients.
type BatchedObjective = Callable[[np.ndarray, np.ndarray], tuple[np.ndarray, np.ndarray]]


def relax_batch(
    potential: BatchedPotential,
    start_positions: np.ndarray,
    hessians: np.ndarray,
    max_steps: int,
    fmax: float,
    restraint_stiffness: np.ndarray | float = 0.0,
    external_forces: np.ndarray | float = 0.0,
) -> tuple[np.ndarray, np.ndarray]:
    """Relax each geometry of a batch independently.

    Args:
        potential: Gives energies in eV and gradients in eV/Å. It receives only the unconverged geometries.
        start_positions: In Å, (batch, atoms, 3).
        hessians: Positive definite initial Hessians in eV/Å², (batch, 3 * atoms, 3 * atoms).
        max_steps: The maximum number of steps.
        fmax: A geometry has converged when no atom's force exceeds this, in eV/Å.
        restraint_stiffness: Of a harmonic restraint on each coordinate at its start value, in eV/Å².
        external_forces: A constant force on each coordinate, in eV/Å. Both broadcast to `start_positions`.

    Returns:
        The relaxed positions (batch, atoms, 3), and their energies (batch,) without restraints or
        external forces.
    """
    batch_size = len(start_positions)
    geometry_shape = start_positions.shape[1:]
    origins = start_positions.reshape(batch_size, -1)
    stiffness = np.broadcast_to(restraint_stiffness, start_positions.shape).reshape(batch_size, -1)
    applied_forces = np.broadcast_to(external_forces, start_positions.shape).reshape(batch_size, -1)

    def evaluate_with_bias(displacements: np.ndarray, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        energies, gradients = potential((origins[rows] + displacements).reshape(-1, *geometry_shape))
        restraint_gradients = stiffness[rows] * displacements
        bias_energies = dot_last_axis(displacements, restraint_gradients / 2 - applied_forces[rows])
        gradients = gradients.reshape(displacements.shape) + restraint_gradients - applied_forces[rows]
        return energies + bias_energies, gradients

    hessians = hessians + stiffness[..., None] * np.eye(origins.shape[1])
    displacements, energies = minimize_batch(evaluate_with_bias, hessians, max_steps, fmax)
    bias_energies = dot_last_axis(displacements, stiffness * displacements / 2 - applied_forces)
    return start_positions + displacements.reshape(start_positions.shape), energies - bias_energies


def minimize_batch(
    objective: BatchedObjective,
    hessians: np.ndarray,
    max_steps: int,
    fmax: float,
    max_step_length: float = MAX_STEP_ANGSTROM,
) -> tuple[np.ndarray, np.ndarray]:
    """Minimize each row of `objective` from zero displacement. No atom moves over `max_step_length` Å a step.

    See `relax_batch` for the other parameters.

    Returns:
        Of each row's lowest evaluation, the displacements (batch, 3 * atoms) and the energy (batch,).
    """
    inverse_hessians = np.linalg.inv(hessians)
    displacements = np.zeros(hessians.shape[:2])
    active_rows = np.arange(len(hessians))
    trust_radii = np.full(len(hessians), max_step_length)
    energies, gradients = objective(displacements, active_rows)
    for _ in range(max_steps):
        is_active = _compute_max_atom_norm(gradients[active_rows]) > fmax
        is_active &= trust_radii[active_rows] > MIN_TRUST_RADIUS_ANGSTROM
        if not is_active.any():
            break
        if not is_active.all():
            active_rows = active_rows[is_active]
            inverse_hessians = inverse_hessians[is_active]
        steps = -(inverse_hessians @ gradients[active_rows, :, None])[..., 0]
        steps *= np.minimum(1, trust_radii[active_rows] / _compute_max_atom_norm(steps))[:, None]
        trial_energies, trial_gradients = objective(displacements[active_rows] + steps, active_rows)
        _update_inverse_hessians(inverse_hessians, steps, trial_gradients - gradients[active_rows])

        is_accepted = trial_energies < energies[active_rows]
        grown_radii = np.minimum(2 * trust_radii[active_rows], max_step_length)
        trust_radii[active_rows] = np.where(is_accepted, grown_radii, _compute_max_atom_norm(steps) / 2)
        accepted_rows = active_rows[is_accepted]
        displacements[accepted_rows] += steps[is_accepted]
        energies[accepted_rows] = trial_energies[is_accepted]
        gradients[accepted_rows] = trial_gradients[is_accepted]
    return displacements, energies


def _compute_max_atom_norm(vectors: np.ndarray) -> np.ndarray:
    return np.linalg.norm(vectors.reshape(len(vectors), -1, 3), axis=-1).max(axis=1)


def _update_inverse_hessians(
    inverse_hessians: np.ndarray, steps: np.ndarray, gradient_changes: np.ndarray
) -> None:
    """Apply the BFGS update in place, except where the curvature along the step is not positive enough."""
    curvatures = dot_last_axis(steps, gradient_changes)
    weights = (curvatures > 1e-3 * dot_last_axis(steps, steps)) / np.maximum(curvatures, 1e-30)
    predicted_steps = (inverse_hessians @ gradient_changes[..., None])[..., 0]
    step_factors = 1 + weights * dot_last_axis(gradient_changes, predicted_steps)
    corrections = weights[:, None] * (step_factors[:, None] / 2 * steps - predicted_steps)
    inverse_hessians += np.stack([steps, corrections], axis=2) @ np.stack([corrections, steps], axis=1)
