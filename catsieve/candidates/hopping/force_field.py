"""A force field that is refitted after each force call, by Bayesian linear regression on energies and forces.

It only decides where to calculate next. None of its energies is reported.
"""

from collections.abc import Callable, Hashable, Sequence

import numpy as np
from scipy.linalg import solve_triangular
from scipy.sparse import csr_array

from catsieve.candidates.hopping.descriptors import (
    AdsorptionDescriptors,
    BondedDescriptors,
    NamedArrays,
    NonbondedDescriptors,
)
from catsieve.candidates.hopping.fixed_slab import FixedSlab
from catsieve.candidates.hopping.force_calls import ForceCall
from catsieve.candidates.hopping.force_field_terms import (
    CONSTANT_INDEX,
    Term,
    generate_adsorption_terms,
    generate_bonded_terms,
    generate_coupling_terms,
    generate_nonbonded_terms,
)
from catsieve.candidates.hopping.topology import MolecularTopology
from catsieve.potentials.vector_math import (
    build_incidence_matrix,
    dot_last_axis,
    split_lengths_and_directions,
)

# The observation noise stands for what the terms cannot describe.
ENERGY_NOISE_EV = 0.02
FORCE_NOISE_EV_PER_ANGSTROM = 0.05
OFFSET_PRIOR_STD_EV = 100.0
NOISE_CORRELATION_ANGSTROM = 0.25  # closer calls have correlated residuals, so they get less weight
FINITE_DIFFERENCE_STEP_ANGSTROM = 1e-5


class ForceField:
    """The energy of the adsorbate `topology` on `slab`, as a quadratic form of descriptors.

    Attributes:
        pair_graph_distances: The number of bonds between the atoms of each adsorbate pair, (pairs,).
    """

    def __init__(self, topology: MolecularTopology, slab: FixedSlab) -> None:
        self.topology = topology
        self.slab = slab
        nonbonded = NonbondedDescriptors(topology, slab)
        adsorption = AdsorptionDescriptors(topology, slab)
        self._descriptor_families = (BondedDescriptors(topology), nonbonded, adsorption)

        # Evaluate an arbitrary geometry to find each descriptor's indices in the descriptor vector.
        self._descriptor_indices: NamedArrays = {}
        self._descriptor_count = CONSTANT_INDEX + 1
        probe_positions = np.arange(topology.atom_count * 3.0).reshape(1, -1, 3)
        for family in self._descriptor_families:
            for name, array in family(probe_positions)[0].items():
                offsets = np.arange(array.size).reshape(array.shape[1:])
                self._descriptor_indices[name] = self._descriptor_count + offsets
                self._descriptor_count += array.size

        terms = [
            Term(CONSTANT_INDEX, CONSTANT_INDEX, 0, OFFSET_PRIOR_STD_EV),
            *generate_bonded_terms(topology, self._descriptor_indices),
            *generate_nonbonded_terms(nonbonded, self._descriptor_indices),
            *generate_adsorption_terms(topology, adsorption, self._descriptor_indices),
            *generate_coupling_terms(topology, adsorption, self._descriptor_indices),
        ]
        self._first_indices = np.array([term.first_index for term in terms])
        self._second_indices = np.array([term.second_index for term in terms])
        self._prior_coefficients = np.array([term.coefficient for term in terms])
        # The covariance is stored as a square root, so that rounding cannot make it indefinite.
        self._correction_map, self._covariance_root = _build_correction_prior(terms)
        self._mean_corrections = np.zeros(len(self._covariance_root))
        self._last_call: ForceCall | None = None
        self._energy_offset = 0.0  # a calculator's total energies may be far from zero

        pairs = np.argwhere(np.triu(topology.graph_distances > 0))
        self._pair_incidence = build_incidence_matrix(pairs, topology.atom_count)
        self.pair_graph_distances = topology.graph_distances[*pairs.T]
        self._quadratic_form = self._build_quadratic_form()

    def __call__(self, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the energies (batch,) in eV and the gradients in eV/Å at `positions` (batch, atoms, 3)."""
        descriptors, backpropagate = self._compute_descriptors(positions)
        grad_descriptors = (self._quadratic_form @ descriptors.T).T
        energies = self._energy_offset + dot_last_axis(descriptors, grad_descriptors) / 2
        return energies, backpropagate(grad_descriptors)

    def predict_sigma(self, positions: np.ndarray) -> np.ndarray:
        """Return the energy's posterior sigma (batch,) in eV at `positions` (batch, atoms, 3)."""
        features = self._compute_term_values(positions) @ self._correction_map
        return np.linalg.norm(features @ self._covariance_root, axis=1)

    def update(self, call: ForceCall) -> None:
        """Condition on `call` by a step of a square-root Kalman filter, unless its molecule is not intact."""
        if not self.topology.is_intact(call.positions):
            return
        # Row 0 of each array below belongs to the energy, and the others to the gradient's components.
        component_count = call.positions.size
        steps = np.vstack(
            [np.zeros(component_count), FINITE_DIFFERENCE_STEP_ANGSTROM * np.eye(component_count)]
        )
        term_values = self._compute_term_values(call.positions + steps.reshape(component_count + 1, -1, 3))
        term_values[1:] = (term_values[1:] - term_values[0]) / FINITE_DIFFERENCE_STEP_ANGSTROM
        if self._last_call is None:
            self._energy_offset = call.energy - term_values[0] @ self._prior_coefficients
        features = term_values @ self._correction_map
        observations = np.append(call.energy - self._energy_offset, -call.forces)
        residuals = observations - term_values @ self._prior_coefficients
        residuals -= features @ self._mean_corrections

        prediction_root = features @ self._covariance_root
        noise_variances = self._estimate_noise_variances(call)
        # Downweight an outlier, such as an SCF that converged to another state.
        predicted_variances = dot_last_axis(prediction_root, prediction_root) + noise_variances
        noise_variances *= max(1, np.mean(residuals**2 / predicted_variances) / 4)

        noise_root = np.diag(np.sqrt(noise_variances))
        cholesky = np.transpose(np.linalg.qr(np.vstack([prediction_root.T, noise_root]), mode="r"))
        cholesky *= np.sign(cholesky.diagonal())
        gain = self._covariance_root @ solve_triangular(cholesky, prediction_root, lower=True).T
        self._mean_corrections += gain @ solve_triangular(cholesky, residuals, lower=True)
        self._covariance_root -= gain @ solve_triangular(cholesky + noise_root, prediction_root, lower=True)
        self._last_call = call
        self._quadratic_form = self._build_quadratic_form()

    def approximate_hessian(self, positions: np.ndarray) -> np.ndarray:
        """Return positive definite Hessians (batch, 3 * atoms, 3 * atoms) in eV/Å² at `positions`.

        They are those of springs between all adsorbate atoms, and between each of them and the slab.
        """
        jacobians = self.compute_pair_distances(positions)[1]
        pair_stiffness = np.select(
            [self.pair_graph_distances == 1, self.pair_graph_distances == 2], [32, 5], 0.15
        )
        saturation = self._compute_descriptors(positions)[0][:, self._descriptor_indices["saturation"]]
        slab_stiffness = np.repeat(0.15 + 7 * saturation**2, 3, axis=1)
        slab_hessians = slab_stiffness[..., None] * np.eye(slab_stiffness.shape[1])
        return jacobians.mT @ (pair_stiffness[:, None] * jacobians) + slab_hessians

    def compute_pair_distances(self, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the distances (batch, pairs) at `positions`, and Jacobians (batch, pairs, 3 * atoms)."""
        lengths, directions = split_lengths_and_directions(self._pair_incidence @ positions)
        jacobians = self._pair_incidence[..., None] * directions[:, :, None]
        return lengths, jacobians.reshape(*lengths.shape, positions[0].size)

    def _estimate_noise_variances(self, call: ForceCall) -> np.ndarray:
        """Return the noise variance of the energy of `call`, followed by that of each force component."""
        displacement = (
            np.inf if self._last_call is None else np.abs(call.positions - self._last_call.positions).max()
        )
        noise_stds = np.append(ENERGY_NOISE_EV, np.full(call.positions.size, FORCE_NOISE_EV_PER_ANGSTROM))
        variances = noise_stds**2 * (1 + NOISE_CORRELATION_ANGSTROM / (displacement + 0.02))
        # Far from a minimum the terms fit poorly, and the fit does not matter.
        return variances * (1 + (call.forces**2).sum(axis=1).max())

    def _build_quadratic_form(self) -> csr_array:
        coefficients = self._prior_coefficients + self._correction_map @ self._mean_corrections
        shape = (self._descriptor_count, self._descriptor_count)
        matrix = csr_array((coefficients, (self._first_indices, self._second_indices)), shape=shape)
        return matrix + matrix.T

    def _compute_term_values(self, positions: np.ndarray) -> np.ndarray:
        """Return each term's product of descriptors, (batch, terms)."""
        descriptors = self._compute_descriptors(positions)[0]
        return descriptors[:, self._first_indices] * descriptors[:, self._second_indices]

    def _compute_descriptors(
        self, positions: np.ndarray
    ) -> tuple[np.ndarray, Callable[[np.ndarray], np.ndarray]]:
        """Return the descriptor vectors (batch, descriptors), and their backward function."""
        batch_size = len(positions)
        outputs = [family(positions) for family in self._descriptor_families]
        arrays = [array.reshape(batch_size, -1) for values, _ in outputs for array in values.values()]

        def backpropagate(grad_descriptors: np.ndarray) -> np.ndarray:
            grads = {name: grad_descriptors[:, indices] for name, indices in self._descriptor_indices.items()}
            return sum((backward(grads) for _, backward in outputs), np.zeros_like(positions))

        return np.hstack([np.ones((batch_size, 1)), *arrays]), backpropagate


def _build_correction_prior(terms: Sequence[Term]) -> tuple[csr_array, np.ndarray]:
    """Return the map (terms, corrections) to the coefficients, and the corrections' covariance root."""
    column_by_key: dict[tuple[Hashable, Hashable], int] = {}
    columns = [column_by_key.setdefault((term.group, term.label), len(column_by_key)) for term in terms]
    prior_stds = np.array([term.prior_std for term in terms])
    correction_map = csr_array((prior_stds, (np.arange(len(terms)), columns)))
    group_ids = np.unique([repr(group) for group, _ in column_by_key], return_inverse=True)[1]
    is_same_group = group_ids == group_ids[:, None]
    shared_part = is_same_group / (1 + np.sqrt(1 + is_same_group.sum(axis=1)))
    return correction_map, (np.eye(len(column_by_key)) + shared_part) / np.sqrt(2)
