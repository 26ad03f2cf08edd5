"""A geometry optimizer whose model is a network of springs between close atoms plus a Gaussian process (GP).

Each step goes to the model's minimum. The model is a function of bond lengths, so a molecule rotates without
stretching, and one new gradient updates the stiffness of every bond that the step has strained. A
potential can replace the springs, as far as it explains the forces; the GP then models its error.

This file is copied into each GPAW job directory as optimiser.py, so it imports nothing from catsieve and uses
Python 3.11 syntax.
"""

from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from ase import Atoms
from ase.constraints import FixSymmetry
from ase.data import covalent_radii
from ase.filters import FrechetCellFilter
from ase.neighborlist import neighbor_list
from ase.optimize import BFGS
from ase.optimize.optimize import Optimizer
from scipy import linalg, sparse
from scipy.optimize import minimize
from scipy.sparse.linalg import splu

MIN_MAGNETIC_MOMENT = 0.2  # μB; an atom whose moment is below the negative of this is on the other sublattice

# A spring's stiffness in eV/Å² is STIFFNESS_SCALE / bond**STIFFNESS_POWER * exp(-STIFFNESS_DECAY * gap),
# where bond is the sum of the covalent radii, and gap is the distance minus bond.
STIFFNESS_SCALE = 50.0
STIFFNESS_POWER = 2.6
STIFFNESS_DECAY_PER_ANGSTROM = 2.9
MAX_SPRING_GAP_ANGSTROM = 1.6
MORSE_DECAY_PER_ANGSTROM = 1.2  # a bond softens as it stretches
CARTESIAN_STIFFNESS = 0.4  # eV/Å² on every atom, for the motions that strain no bond

# The GP prior: the relative standard deviation of the true curvature from the springs', and the length scale
# over which it varies. One kernel acts on each spring separately, and one on all springs jointly.
PER_SPRING_CURVATURE_STD = 0.4
PER_SPRING_LENGTH_SCALE_ANGSTROM = 0.6
# The joint kernel's standard deviation, and its length scale in √eV. A potential's error varies quickly where
# the DFT settings are coarse, as with few k-points.
SMOOTH_JOINT_KERNEL = (0.15, 1.5)
ROUGH_JOINT_KERNEL = (0.4, 0.3)
INITIAL_SLOPE_STD = 2.0  # √eV; of the gradient along a spring at the origin
RELATIVE_FORCE_NOISE = 0.02  # a fraction of a sample's largest force component
MIN_FORCE_NOISE = 1e-5  # eV/Å

MAX_STEP_GROWTH = 1.5  # relative to the previous step, or to the step of the springs alone
MAX_STEP_ANGSTROM = 0.2  # a soft limit. Longer steps save few calls, and jump to other sites
# These three bound the size of the fit.
MAX_SAMPLE_COUNT = 20
MAX_INDEPENDENT_ATOM_COUNT = 16
MAX_FITTED_FORCE_COUNT = 320  # atoms times samples, with a potential, which predicts each atom's response

# The potential's share of the model's mean has a prior of 1. The springs have the remaining share.
POTENTIAL_WEIGHT_PENALTY = 2.0  # for each squared unit of deviation, relative to a sample's squared residual
MIN_POTENTIAL_WEIGHT = 0.3  # A smaller weight is set to 0.
POTENTIAL_TRUST_FACTOR = 1.5  # With a weight of 1, both limits of a step are this many times as large.
MAX_POTENTIAL_CALL_COUNT = 30  # for one step
POTENTIAL_GRADIENT_TOLERANCE = 0.003  # √eV

# Maps positions (atoms, 3) in Å to the energy in eV and the forces (atoms, 3), with constraints applied.
EnergyFunction = Callable[[np.ndarray], tuple[float, np.ndarray]]


class ForceSample(NamedTuple):
    """The forces at one geometry."""

    positions: np.ndarray  # Å, (atoms, 3)
    forces: np.ndarray  # eV/Å, (atoms, 3)
    noise: float  # eV/Å


class ModelMinimum(NamedTuple):
    """The minimum of the model within the trust region around the last sample."""

    positions: np.ndarray  # Å, (atoms, 3)
    energy_change: float  # eV, from the last sample
    potential_weight: float


class SpringCoordinates:
    """Coordinates in √eV, in which the spring energy is half the squared norm.

    There is one coordinate for each spring, followed by one for each Cartesian component.

    Args:
        atoms: The geometry at which all coordinates are zero.
        free_atom_mask: The atoms that may move, (atoms,). Two fixed atoms get no spring.
    """

    def __init__(self, atoms: Atoms, free_atom_mask: np.ndarray) -> None:
        radii = covalent_radii[atoms.numbers]
        first, second, cell_shifts = neighbor_list("ijS", atoms, radii + MAX_SPRING_GAP_ANGSTROM / 2)
        has_spring = (first < second) & (free_atom_mask[first] | free_atom_mask[second])
        self._first_atoms = first[has_spring]
        self._second_atoms = second[has_spring]
        self._image_offsets = cell_shifts[has_spring] @ atoms.cell.array
        self.free_atom_mask = free_atom_mask
        self.origin = atoms.get_positions()
        self._rest_lengths = self._measure_bonds(self.origin)[0]

        bond_lengths = radii[self._first_atoms] + radii[self._second_atoms]
        gaps = np.maximum(self._rest_lengths - bond_lengths, -0.4)
        decay = np.exp(-STIFFNESS_DECAY_PER_ANGSTROM * gaps)
        stiffness = STIFFNESS_SCALE / bond_lengths**STIFFNESS_POWER * decay
        self.scale = np.sqrt(np.append(stiffness, np.full(self.origin.size, CARTESIAN_STIFFNESS)))

        # The Jacobian's sparsity pattern: six entries in a spring's row, and one in a Cartesian row.
        pairs = np.column_stack([self._second_atoms, self._first_atoms])
        spring_columns = (3 * pairs[..., None] + np.arange(3)).ravel()
        self._column_indices = np.append(spring_columns, np.arange(self.origin.size))
        self._row_pointers = np.append(
            np.arange(0, len(spring_columns), 6),
            np.arange(len(spring_columns), len(self._column_indices) + 1),
        )

    def __call__(self, positions: np.ndarray) -> tuple[np.ndarray, sparse.csr_array]:
        """Return the coordinates of `positions` (atoms, 3), and their Jacobian (coordinates, 3 * atoms)."""
        lengths, vectors = self._measure_bonds(positions)
        spring_count = len(self._first_atoms)
        morse_factors = np.exp(-MORSE_DECAY_PER_ANGSTROM * (lengths - self._rest_lengths))
        derivatives = (self.scale[:spring_count] * morse_factors / lengths)[:, None] * vectors
        entries = np.append(np.hstack([derivatives, -derivatives]), self.scale[spring_count:])
        strains = np.append((1 - morse_factors) / MORSE_DECAY_PER_ANGSTROM, positions - self.origin)
        return self.scale * strains, sparse.csr_array((entries, self._column_indices, self._row_pointers))

    def compute_hessian(self) -> sparse.csc_array:
        """Return the springs' Hessian at the origin, (3 * atoms, 3 * atoms) in eV/Å²."""
        jacobian = self(self.origin)[1]
        return (jacobian.T @ jacobian).tocsc()

    def compute_newton_steps(self, forces: np.ndarray) -> np.ndarray:
        """Return the displacements by which the springs balance `forces`, both (3 * atoms, columns)."""
        free_components = np.flatnonzero(np.repeat(self.free_atom_mask, 3))
        free_hessian = self.compute_hessian()[free_components][:, free_components]
        newton_steps = np.zeros_like(forces)
        newton_steps[free_components] = splu(free_hessian).solve(forces[free_components])
        return newton_steps

    def _measure_bonds(self, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        vectors = positions[self._second_atoms] - positions[self._first_atoms] + self._image_offsets
        return np.linalg.norm(vectors, axis=1), vectors


class SpringGP:
    """The spring energy plus a GP that is fitted to forces.

    Args:
        coordinates: The space that the GP acts in.
        samples: The training data.
        basis: The directions along which forces are fitted, as columns of (3 * atoms, directions).
        potential_forces: A potential's forces at the samples, (samples, atoms, 3).
        joint_kernel: The standard deviation and the length scale of the kernel on all springs.

    Attributes:
        curvature_error: The error of the last gradient, as the earlier samples predict it, over the length
            of the last step. It is 0 with one sample.
        log_likelihood: Of the samples after the first, up to a constant, at the best scale of the prior.
        potential_weight: The fitted share of the potential. The caller adds that multiple of its energy.
    """

    def __init__(
        self,
        coordinates: SpringCoordinates,
        samples: Sequence[ForceSample],
        basis: np.ndarray,
        potential_forces: np.ndarray | None = None,
        joint_kernel: tuple[float, float] = SMOOTH_JOINT_KERNEL,
    ) -> None:
        self._joint_std, self._joint_length_scale = joint_kernel
        self._length_scales = PER_SPRING_LENGTH_SCALE_ANGSTROM * coordinates.scale
        points, full_jacobians = zip(*(coordinates(sample.positions) for sample in samples), strict=True)
        self.sample_points = np.array(points)
        jacobians = np.array([jacobian @ basis for jacobian in full_jacobians])
        sample_count = len(samples)
        direction_count = basis.shape[1]

        # Only the lower triangle is filled, which is all that the Cholesky factorization reads.
        covariance = np.zeros((sample_count, direction_count, sample_count, direction_count))
        for index, sample in enumerate(samples):
            offsets, per_spring, joint = self._evaluate_kernels(points[index])
            diagonal = INITIAL_SLOPE_STD**2 + joint + per_spring * (1 - (offsets / self._length_scales) ** 2)
            earlier = slice(index + 1)
            blocks = (jacobians[index].T * diagonal[earlier, None]) @ jacobians[earlier]
            left = offsets[earlier] @ jacobians[index]
            right = (offsets[earlier, None] @ jacobians[earlier])[:, 0]
            blocks -= (joint[earlier] / self._joint_length_scale**2 * left)[:, :, None] * right[:, None]
            blocks[index] += sample.noise**2 * basis.T @ basis
            covariance[index, :, earlier] = blocks.transpose(1, 0, 2)

        gradients = np.array([-sample.forces.ravel() @ basis for sample in samples])
        spring_gradients = np.einsum("am,amd->ad", self.sample_points, jacobians)
        residuals = (gradients - spring_gradients).ravel()
        cholesky = linalg.cho_factor(covariance.reshape(len(residuals), -1), lower=True)
        self.potential_weight = 0.0
        if potential_forces is not None:
            differences = (-potential_forces.reshape(sample_count, -1) @ basis - spring_gradients).ravel()
            self.potential_weight = _fit_potential_weight(cholesky[0], residuals, differences, sample_count)
            residuals = residuals - self.potential_weight * differences
        # Each sample's error when it is predicted from the earlier ones, whitened.
        errors = linalg.solve_triangular(cholesky[0], residuals, lower=True)[direction_count:]
        log_determinant = np.log(cholesky[0].diagonal()[direction_count:]).sum()
        self.log_likelihood = -len(errors) / 2 * np.log(errors @ errors + 1e-30) - log_determinant
        self.curvature_error = 0.0
        if sample_count > 1:
            last = slice(-direction_count, None)
            gradient_error = np.linalg.norm(np.tril(cholesky[0][last, last]) @ errors[last])
            self.curvature_error = gradient_error / (np.linalg.norm(points[-1] - points[-2]) + 1e-12)
        coefficients = linalg.cho_solve(cholesky, residuals).reshape(sample_count, direction_count)
        self._weights = np.einsum("amd,ad->am", jacobians, coefficients)

    def __call__(self, point: np.ndarray) -> tuple[float, np.ndarray]:
        """Return the energy in eV at `point`, and its gradient, both in spring coordinates."""
        offsets, per_spring, joint = self._evaluate_kernels(point)
        linear_term = INITIAL_SLOPE_STD**2 * self._weights.sum(axis=0)
        spring_gradient = (1 - self.potential_weight) * point
        energy = point @ (spring_gradient / 2 + linear_term)
        energy += ((per_spring + joint) * offsets * self._weights).sum()
        projections = (offsets * self._weights).sum(axis=1, keepdims=True) / self._joint_length_scale**2
        curvature = joint + per_spring * (1 - (offsets / self._length_scales) ** 2)
        kernel_gradient = (curvature * self._weights - joint * projections * offsets).sum(axis=0)
        return energy, spring_gradient + linear_term + kernel_gradient

    def _evaluate_kernels(self, point: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the offsets of `point` from the samples, and the per-spring and joint Gaussian kernels."""
        offsets = point - self.sample_points
        per_spring_variance = (PER_SPRING_CURVATURE_STD * self._length_scales) ** 2
        per_spring = per_spring_variance * np.exp(-((offsets / self._length_scales) ** 2) / 2)
        squared_distances = (offsets**2).sum(axis=1, keepdims=True)
        joint_variance = (self._joint_std * self._joint_length_scale) ** 2
        joint = joint_variance * np.exp(-squared_distances / self._joint_length_scale**2 / 2)
        return offsets, per_spring, joint


def _fit_potential_weight(
    cholesky: np.ndarray, residuals: np.ndarray, differences: np.ndarray, sample_count: int
) -> float:
    """Regress the springs' `residuals` on the potential's `differences` from the springs, under the GP."""
    if sample_count == 1:
        return 1.0
    whitened = linalg.solve_triangular(cholesky, np.column_stack([residuals, differences]), lower=True)
    targets, inputs = whitened[len(whitened) // sample_count :].T  # The first sample shows no curvature.
    smaller_error = min(targets @ targets, (targets - inputs) @ (targets - inputs))
    penalty = POTENTIAL_WEIGHT_PENALTY * smaller_error / (sample_count - 1) + 1e-12
    weight = (inputs @ targets + penalty) / (inputs @ inputs + penalty)
    return min(float(weight), 1.0) if weight >= MIN_POTENTIAL_WEIGHT else 0.0


def make_force_sample(positions: np.ndarray, forces: np.ndarray, noise: float) -> ForceSample:
    """Return a sample of the constrained `forces`, whose SCF has an error of `noise` in eV/Å."""
    return ForceSample(
        positions, forces, np.hypot(noise, RELATIVE_FORCE_NOISE * abs(forces).max() + MIN_FORCE_NOISE)
    )


def find_model_minimum(
    atoms: Atoms, samples: Sequence[ForceSample], potential: EnergyFunction | None = None
) -> ModelMinimum:
    """Fit a SpringGP to `samples`, and minimize it within a trust region.

    Args:
        atoms: The structure at the last sample, with its constraints.
        samples: The latest force calls, in order. The last must have a nonzero force.
        potential: The model's mean, as far as it explains the samples better than the springs.
    """
    forces = np.array([sample.forces for sample in samples])
    coordinates = SpringCoordinates(atoms, forces[-1].any(axis=1))
    potential_forces = None
    spanned_forces = forces
    mobile_count = MAX_INDEPENDENT_ATOM_COUNT
    if potential:
        potential_forces = np.array([potential(sample.positions)[1] for sample in samples])
        spanned_forces = np.concatenate([forces, potential_forces])
        mobile_count = min(MAX_FITTED_FORCE_COUNT // len(samples), coordinates.free_atom_mask.sum())
    directions = _select_directions(coordinates, samples, spanned_forces, mobile_count)
    basis = build_basis(atoms, coordinates, directions)
    kernels = [SMOOTH_JOINT_KERNEL, ROUGH_JOINT_KERNEL] if potential else [SMOOTH_JOINT_KERNEL]
    models = [SpringGP(coordinates, samples, basis, potential_forces, kernel) for kernel in kernels]
    model = max(models, key=lambda candidate: candidate.log_likelihood)
    weight = model.potential_weight
    if potential and not weight:
        return find_model_minimum(atoms, samples)

    def evaluate_model(positions: np.ndarray) -> tuple[float, np.ndarray]:
        point, jacobian = coordinates(positions)
        energy, gradient = model(point)
        model_forces = -(jacobian.T @ gradient).reshape(-1, 3)
        if not potential:
            return energy, model_forces
        potential_energy, potential_forces = potential(positions)
        return energy + weight * potential_energy, model_forces + weight * potential_forces

    gradient_norm = np.linalg.norm(forces[-1].ravel() @ basis)
    trust_factor = POTENTIAL_TRUST_FACTOR**weight
    trust_radius = MAX_STEP_GROWTH * max(gradient_norm, *np.linalg.norm(model.sample_points[-2:], axis=1))
    trust_radius *= trust_factor
    if potential and model.curvature_error:
        # Its soft modes invite long steps. Beyond this length, the model's error would exceed the gradient.
        trust_radius = min(trust_radius, gradient_norm * max(1 / model.curvature_error, 1))
    region = TrustRegion(coordinates, trust_radius, trust_factor * MAX_STEP_ANGSTROM)
    positions = region.minimize(evaluate_model, basis, gradient_norm, is_expensive=bool(potential))
    energy_change = evaluate_model(positions)[0] - evaluate_model(coordinates.origin)[0]
    if potential and not energy_change < 0:  # Its rounding error exceeds the remaining energy.
        return find_model_minimum(atoms, samples)
    return ModelMinimum(positions, float(energy_change), weight)


class TrustRegion(NamedTuple):
    """Soft limits on a step from the origin of `coordinates`."""

    coordinates: SpringCoordinates
    radius: float  # √eV, in spring coordinates
    max_displacement: float  # Å, of each atom

    def minimize(
        self, function: EnergyFunction, basis: np.ndarray, gradient_norm: float, is_expensive: bool
    ) -> np.ndarray:
        """Return the positions (atoms, 3) that minimize `function` plus penalties on the step length.

        Args:
            function: The energy.
            basis: The allowed displacements, from `build_basis`. They precondition the search.
            gradient_norm: The norm of the gradient in `basis` at the origin, in √eV.
            is_expensive: Whether `function` calls a potential, which limits the number of calls.
        """
        penalty_scale = gradient_norm * self.radius / 8
        scaled_basis = gradient_norm * basis  # L-BFGS-B's first step has unit length, so it is Newton's.

        def evaluate_objective(coefficients: np.ndarray) -> tuple[float, np.ndarray]:
            displacements = (scaled_basis @ coefficients).reshape(-1, 3)
            positions = self.coordinates.origin + displacements
            energy, forces = function(positions)
            point, jacobian = self.coordinates(positions)
            strain_ratio = point @ point / self.radius**2
            step_ratios = (displacements**2).sum(axis=1) / self.max_displacement**2
            penalty = strain_ratio**4 + (step_ratios**4).sum()
            strain_gradient = jacobian.T @ (strain_ratio**3 * point / self.radius**2)
            step_gradient = step_ratios[:, None] ** 3 * displacements / self.max_displacement**2
            gradient = 8 * penalty_scale * (strain_gradient + step_gradient.ravel()) - forces.ravel()
            return energy + penalty_scale * penalty, gradient @ scaled_basis

        tolerance = 0.005 * gradient_norm
        options: dict[str, float] = {"ftol": 0, "maxiter": 100}
        if is_expensive:
            tolerance = min(POTENTIAL_GRADIENT_TOLERANCE, 10 * tolerance)
            options = {
                "ftol": 0,
                "maxfun": MAX_POTENTIAL_CALL_COUNT,
                "maxls": 5,
                "maxcor": MAX_POTENTIAL_CALL_COUNT,
            }
        options["gtol"] = tolerance * gradient_norm
        initial_coefficients = np.zeros(basis.shape[1])
        solution = minimize(
            evaluate_objective, initial_coefficients, jac=True, method="L-BFGS-B", options=options
        )
        return self.coordinates.origin + (scaled_basis @ solution.x).reshape(-1, 3)


def build_basis(
    atoms: Atoms, coordinates: SpringCoordinates, directions: np.ndarray | None = None
) -> np.ndarray:
    """Return displacements (3 * atoms, count) that obey the constraints of `atoms` and have unit stiffness.

    They span the allowed part of `directions` (3 * atoms, count), or by default of all displacements.
    """
    if directions is None:
        directions = np.eye(atoms.positions.size)[:, np.repeat(coordinates.free_atom_mask, 3)]
    unit_directions = [direction / np.linalg.norm(direction) for direction in directions.T if direction.any()]
    allowed = np.array([_constrain_direction(atoms, direction) for direction in unit_directions]).T
    stiffness, modes = np.linalg.eigh(allowed.T @ (coordinates.compute_hessian() @ allowed))
    is_independent = stiffness > 1e-4
    return allowed @ modes[:, is_independent] / np.sqrt(stiffness[is_independent])


def _select_directions(
    coordinates: SpringCoordinates, samples: Sequence[ForceSample], forces: np.ndarray, mobile_count: int
) -> np.ndarray:
    """Return directions (3 * atoms, count) whose number does not grow with the slab.

    They span the `mobile_count` most mobile atoms, the Newton steps of `forces` (count, atoms, 3) and
    the path so far.
    """
    atom_count = len(coordinates.origin)
    newton_steps = coordinates.compute_newton_steps(forces.reshape(len(forces), -1).T)
    path = np.array([(sample.positions - coordinates.origin).ravel() for sample in samples]).T
    mobility = (np.hstack([newton_steps, path]) ** 2).reshape(atom_count, -1).sum(axis=1)
    mobile_atoms = np.eye(atom_count)[:, np.argsort(-mobility)[:mobile_count]]
    return np.hstack([np.kron(mobile_atoms, np.eye(3)), newton_steps, path[:, :-1]])


def _constrain_direction(atoms: Atoms, direction: np.ndarray, step_angstrom: float = 1e-4) -> np.ndarray:
    """Return the part of `direction` that the constraints allow, by a finite difference."""
    positions = atoms.positions + step_angstrom * direction.reshape(-1, 3)
    for constraint in atoms.constraints:
        constraint.adjust_positions(atoms, positions)
    return (positions - atoms.positions).ravel() / step_angstrom


class BondOptimizer(Optimizer):
    """An ASE optimizer that steps to the minimum of a SpringGP.

    Attributes:
        noise: The error of the current forces in eV/Å. Set it before a step whose SCF is loosely converged.
    """

    atoms: Atoms

    def __init__(self, atoms: Atoms, **optimizer_options: Any) -> None:
        super().__init__(atoms, **optimizer_options)
        self.samples: deque[ForceSample] = deque(maxlen=MAX_SAMPLE_COUNT)
        self.noise = 0.0

    def step(self) -> None:
        self.samples.append(
            make_force_sample(self.atoms.get_positions(), self.atoms.get_forces(), self.noise)
        )
        self.atoms.set_positions(find_model_minimum(self.atoms, list(self.samples)).positions)


def make_optimizer(atoms: Atoms, relax_cell: bool, **optimizer_options: Any) -> Optimizer:
    """Return the ASE optimizer for a relaxation.

    Args:
        atoms: The structure, with its calculator.
        relax_cell: Relax the cell too. `atoms` is then symmetrized and constrained to its symmetry, which
            leaves few enough unknowns for BFGS. Otherwise the optimizer is a BondOptimizer.
        **optimizer_options: Passed to ASE's optimizer, such as `logfile` and `trajectory`.
    """
    if not relax_cell:
        return BondOptimizer(atoms, **optimizer_options)
    # FixSymmetry compares elements only, which would forbid the distortion that magnetic order causes.
    labeled = atoms.copy()
    labeled.numbers = 2 * np.unique(atoms.numbers, return_inverse=True)[1] + 1
    labeled.numbers += atoms.get_initial_magnetic_moments() < -MIN_MAGNETIC_MOMENT
    constraint = FixSymmetry(labeled)  # also symmetrizes `labeled`
    atoms.set_cell(labeled.cell, apply_constraint=False)
    atoms.positions = labeled.positions
    atoms.set_constraint(constraint)
    return BFGS(FrechetCellFilter(atoms), **optimizer_options)
