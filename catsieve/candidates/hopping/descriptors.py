"""The geometric descriptors, of which the force field's energy is a quadratic form.

Each class maps positions (batch, atoms, 3) to named arrays (batch, ...) and a backward function. That takes
the energy's gradient with respect to each array, and returns the gradient with respect to the positions.
"""

from collections.abc import Callable
from itertools import product

import numpy as np

from catsieve.candidates.hopping.fixed_slab import CUTOFF_GAP_ANGSTROM, FixedSlab
from catsieve.candidates.hopping.topology import MolecularTopology
from catsieve.potentials.vector_math import (
    backpropagate_to_vectors,
    build_incidence_matrix,
    dot_last_axis,
    expand_in_gaussians,
    split_lengths_and_directions,
)

# The centers of the Gaussian basis functions.
PAIR_CENTERS_ANGSTROM = np.array([1.6, 1.9, 2.2, 2.45, 2.7, 2.95, 3.25, 3.7, 4.4])
GAP_CENTERS_ANGSTROM = np.array([-0.2, 0.1, 0.4, 0.75, 1.15, 1.6, 2.1])
# The decay rates of the exponentials.
CLASH_DECAY_PER_ANGSTROM = 3.5
REPULSION_DECAY_PER_ANGSTROM = 4.0
DENSITY_DECAY_PER_ANGSTROM = 3.2
PAIR_CUTOFF_ANGSTROM = 6.5
MAX_COMPRESSION_ANGSTROM = 0.25  # a bond is restrained beyond this
WALL_GAP_ANGSTROM = -0.75  # below the gap of any bond to the slab
HALF_SATURATION_DENSITY = 0.4

type NamedArrays = dict[str, np.ndarray]
type DescriptorOutput = tuple[NamedArrays, Callable[[NamedArrays], np.ndarray]]


class BondedDescriptors:
    """The adsorbate's internal coordinates.

    Descriptors:
        stretch: For each bond, its extension in Å, scaled to be softer in tension than in compression.
        overstretch: For each bond, the distance in Å by which it is outside its allowed range.
        bend: For each angle, its cosine.
        torsion, torsion_squared: For each torsion, its approximate cosine and the square of that.
    """

    def __init__(self, topology: MolecularTopology) -> None:
        self._topology = topology
        self._incidence = build_incidence_matrix(topology.bonds, topology.atom_count)
        bond_count = len(topology.bonds)
        # Each selector picks the direction from atom i to atom j among the bond directions.
        selectors = {
            (i, j): row for (i, j), row in zip(topology.bonds.tolist(), np.eye(bond_count), strict=True)
        }
        selectors |= {(j, i): -row for (i, j), row in selectors.items()}
        pairs = [(selectors[j, i], selectors[j, k]) for i, j, k in topology.angles]
        pairs += [(selectors[j, i], selectors[k, m]) for i, j, k, m in topology.torsions]
        self._first_selector, self._second_selector = np.reshape(pairs, (len(pairs), 2, bond_count)).swapaxes(
            0, 1
        )

    def __call__(self, positions: np.ndarray) -> DescriptorOutput:
        topology = self._topology
        lengths, directions = split_lengths_and_directions(self._incidence @ positions)
        first = self._first_selector @ directions
        second = self._second_selector @ directions
        cosines = dot_last_axis(first, second)
        angle_count = len(topology.angles)
        torsion = (
            9 * cosines[:, angle_count:] + 1
        ) / 8  # the torsion's cosine, if both angles are tetrahedral
        length_ratios = topology.bond_lengths / lengths
        stretch = topology.bond_lengths * (1 - length_ratios)
        excess_extension = np.maximum(lengths - topology.max_bond_lengths, 0)
        excess_compression = np.minimum(stretch + MAX_COMPRESSION_ANGSTROM, 0)
        values = {
            "stretch": stretch,
            "overstretch": excess_extension + excess_compression,
            "bend": cosines[:, :angle_count],
            "torsion": torsion,
            "torsion_squared": torsion**2,
        }

        def backpropagate(grads: NamedArrays) -> np.ndarray:
            grad_torsion = grads["torsion"] + 2 * torsion * grads["torsion_squared"]
            grad_cosines = np.hstack([grads["bend"], 9 / 8 * grad_torsion])[..., None]
            grad_directions = self._first_selector.T @ (grad_cosines * second)
            grad_directions += self._second_selector.T @ (grad_cosines * first)
            grad_stretch = grads["stretch"] + grads["overstretch"] * (excess_compression < 0)
            grad_lengths = grad_stretch * length_ratios**2 + grads["overstretch"] * (excess_extension > 0)
            return self._incidence.T @ backpropagate_to_vectors(
                lengths, directions, grad_lengths, grad_directions
            )

        return values, backpropagate


class NonbondedDescriptors:
    """Distances across three or more bonds, and to the nearest periodic image, summed by pair type.

    Descriptors:
        pair_basis: For each pair type, the Gaussian basis functions of the distance.
        clash: For each pair type, an exponential repulsion.

    Attributes:
        pair_types: The two atoms' roles, and whether they are exactly three bonds apart. A role is "donor",
            "acceptor", "C" or "H", followed by "*" if the atom has a free valence.
    """

    def __init__(self, topology: MolecularTopology, slab: FixedSlab) -> None:
        numbers = topology.numbers
        intramolecular_pairs = np.argwhere(np.triu(topology.graph_distances > 2))
        image_pairs = np.argwhere(np.triu(topology.graph_distances > 0))
        pairs = np.vstack([intramolecular_pairs, image_pairs])
        self._intramolecular_count = len(intramolecular_pairs)
        self._incidence = build_incidence_matrix(pairs, topology.atom_count)

        is_donor = (numbers == 1) & (topology.adjacency @ topology.has_lone_pair)
        base_roles = np.select(
            [is_donor, topology.has_lone_pair, numbers > 1], ["donor", "acceptor", "C"], "H"
        )
        roles = [
            f"{role}{'*' if valence else ''}"
            for role, valence in zip(base_roles, topology.free_valences, strict=True)
        ]
        is_intramolecular = np.arange(len(pairs)) < self._intramolecular_count
        is_vicinal = is_intramolecular & (topology.graph_distances[*pairs.T] == 3)
        types = [
            (*sorted([roles[i], roles[j]]), vicinal)
            for (i, j), vicinal in zip(pairs, is_vicinal.tolist(), strict=True)
        ]
        self.pair_types = sorted(set(types))
        membership = [[own_type == pair_type for own_type in types] for pair_type in self.pair_types]
        self._type_membership = np.reshape(membership, (len(self.pair_types), len(types))).astype(float)

        is_hydrogen_bond = (is_donor[pairs] & topology.has_lone_pair[pairs[:, ::-1]]).any(axis=1)
        self._contact_distances = np.where(
            is_hydrogen_bond, 1.45, 1.8 + 0.4 * (numbers[pairs] > 1).sum(axis=1)
        )
        neighbor_cells = [cell for cell in product((-1, 0, 1), repeat=2) if any(cell)]
        self._cell_shifts = np.array(neighbor_cells) @ slab.lattice

    def __call__(self, positions: np.ndarray) -> DescriptorOutput:
        vectors = self._incidence @ positions
        shifts = self._cell_shifts
        image_vectors = vectors[:, self._intramolecular_count :]  # a view, so that `vectors` is shifted too
        image_vectors += shifts[
            (2 * image_vectors @ shifts.T + dot_last_axis(shifts, shifts)).argmin(axis=-1)
        ]
        is_in_range = (dot_last_axis(vectors, vectors) < PAIR_CUTOFF_ANGSTROM**2).any(axis=0)
        lengths, directions = split_lengths_and_directions(vectors[:, is_in_range])
        membership = self._type_membership[:, is_in_range]
        clash = np.exp(CLASH_DECAY_PER_ANGSTROM * (self._contact_distances[is_in_range] - lengths))
        basis, basis_slopes = expand_in_gaussians(lengths, PAIR_CENTERS_ANGSTROM)

        def backpropagate(grads: NamedArrays) -> np.ndarray:
            grad_lengths = dot_last_axis(membership.T @ grads["pair_basis"], basis_slopes)
            grad_lengths -= CLASH_DECAY_PER_ANGSTROM * clash * (grads["clash"] @ membership)
            return self._incidence[is_in_range].T @ (grad_lengths[..., None] * directions)

        return {"pair_basis": membership @ basis, "clash": clash @ membership.T}, backpropagate


class AdsorptionDescriptors:
    """Each adsorbate atom's gaps to the slab atoms, and the angles between those and its own bonds.

    Descriptors:
        repulsion: For each atom, an exponential repulsion from the slab atoms.
        density, sqrt_density: For each atom, the tight-binding density of the slab atoms, and its root.
        saturation: For each atom, a function of the density that rises from 0 (free) to 1 (bound).
        wall: For each atom, the squared penetration below WALL_GAP_ANGSTROM.
        tilt, tilt_squared: For each directed bond, the density-weighted sum of the cosine, and of its square,
            between the bond and the directions to the slab atoms.
        gap_basis: For each atom and slab atom type, the Gaussian basis functions of the gap.

    Attributes:
        directed_bonds: The bonds that start at a heavy atom, as atom indices (directed bonds, 2).
    """

    def __init__(self, topology: MolecularTopology, slab: FixedSlab) -> None:
        self.directed_bonds = np.argwhere(topology.adjacency & (topology.numbers > 1)[:, None])
        self._radii = topology.radii
        self._slab = slab
        self._incidence = build_incidence_matrix(self.directed_bonds, topology.atom_count)
        self._bond_origins = self.directed_bonds[:, 0]
        self._origin_membership = np.eye(topology.atom_count)[:, self._bond_origins]
        self._type_one_hot = np.eye(slab.image_types.max() + 1)
        # The N, O and F of a slab bind carbon and hydrogen, but no atom with a lone pair.
        self._affinity = 1.0 - np.outer(topology.has_lone_pair, np.isin(slab.image_numbers, (7, 8, 9)))
        self._atom_indices = np.arange(topology.atom_count)[:, None]

    def __call__(self, positions: np.ndarray) -> DescriptorOutput:
        slab = self._slab
        indices, vectors = slab.find_neighbors(positions, self._radii)
        distances, slab_directions = split_lengths_and_directions(vectors)
        bond_lengths, bond_directions = split_lengths_and_directions(self._incidence @ positions)
        gaps = np.minimum(distances - self._radii[:, None] - slab.image_radii[indices], CUTOFF_GAP_ANGSTROM)

        # The cutoff function is (1 - x⁴)², where x is the gap as a fraction of the cutoff.
        fractions = np.maximum(gaps, 0) / CUTOFF_GAP_ANGSTROM
        cubes = fractions * fractions * fractions
        cutoff = (1 - cubes * fractions) ** 2
        cutoff_slopes = -8 / CUTOFF_GAP_ANGSTROM * cubes * (1 - cubes * fractions)

        repulsions = np.exp(-REPULSION_DECAY_PER_ANGSTROM * gaps)
        attractions = np.exp(-DENSITY_DECAY_PER_ANGSTROM * gaps) * self._affinity[self._atom_indices, indices]
        basis, basis_slopes = expand_in_gaussians(gaps, GAP_CENTERS_ANGSTROM)
        neighbor_types = self._type_one_hot[slab.image_types[indices]]
        weights = attractions * cutoff
        density = weights.sum(axis=-1)
        sqrt_density = np.sqrt(density + 1e-4)
        saturation = density / (density + HALF_SATURATION_DENSITY)
        origin_directions = slab_directions[:, self._bond_origins]
        origin_weights = weights[:, self._bond_origins]
        cosines = (origin_directions @ bond_directions[..., None])[..., 0]
        penetration = np.minimum(gaps - WALL_GAP_ANGSTROM, 0)
        values = {
            "repulsion": dot_last_axis(repulsions, cutoff),
            "density": density,
            "sqrt_density": sqrt_density,
            "saturation": saturation,
            "wall": dot_last_axis(penetration, penetration),
            "tilt": dot_last_axis(origin_weights, cosines),
            "tilt_squared": dot_last_axis(origin_weights, cosines**2),
            "gap_basis": (neighbor_types * cutoff[..., None]).mT @ basis,
        }

        def backpropagate(grads: NamedArrays) -> np.ndarray:
            grad_density = grads["density"] + grads["sqrt_density"] / (2 * sqrt_density)
            grad_density += grads["saturation"] * (1 - saturation) ** 2 / HALF_SATURATION_DENSITY
            linear = grads["tilt"][..., None]
            quadratic = grads["tilt_squared"][..., None] * cosines
            grad_weights = grad_density[..., None] + self._origin_membership @ (
                (linear + quadratic) * cosines
            )
            grad_cosines = origin_weights * (linear + 2 * quadratic)
            grad_basis = neighbor_types @ grads["gap_basis"]

            grad_gaps = grad_weights * attractions * (cutoff_slopes - DENSITY_DECAY_PER_ANGSTROM * cutoff)
            repulsion_factors = cutoff_slopes - REPULSION_DECAY_PER_ANGSTROM * cutoff
            grad_gaps += grads["repulsion"][..., None] * repulsions * repulsion_factors
            grad_gaps += 2 * grads["wall"][..., None] * penetration
            grad_gaps += (
                dot_last_axis(grad_basis, basis_slopes) * cutoff
                + dot_last_axis(grad_basis, basis) * cutoff_slopes
            )

            grad_slab_directions = (
                grad_cosines.mT[:, None] * self._origin_membership[:, None] @ bond_directions[:, None]
            )
            grad_bond_directions = (grad_cosines[:, :, None] @ origin_directions)[:, :, 0]
            grad_bonds = backpropagate_to_vectors(
                bond_lengths, bond_directions, 0 * bond_lengths, grad_bond_directions
            )
            grad_vectors = backpropagate_to_vectors(
                distances, slab_directions, grad_gaps, grad_slab_directions
            )
            return self._incidence.T @ grad_bonds - grad_vectors.sum(axis=2)

        return values, backpropagate
