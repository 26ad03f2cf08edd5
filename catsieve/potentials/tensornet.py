"""TensorNet (Simeon and De Fabritiis, NeurIPS 2023), with the conventions of MatGL 2's weights.

Each atom has a 3×3 tensor in each channel. Three rearrangements make the published equations fast:

- A tensor is stored as nine coefficients in an orthonormal basis: 1 isotropic, 3 antisymmetric and 5
  symmetric traceless. Arrays are (9, channels, atoms), so every channel mixing is one matrix product.
- The embedding is linear in four radial functions, so edges are summed before they meet the channels.
- A layer's radial network depends on the distance alone. It is evaluated on a grid and expanded in cosines,
  which are summed over periodic images. Messages are then dense products with (atoms, atoms) matrices.
"""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import Any, NamedTuple, Self, cast

import numpy as np
import torch
from ase import Atoms
from ase.data import atomic_numbers, chemical_symbols
from torch import Tensor, nn

from catsieve.core.errors import InputError
from catsieve.potentials.model_files import Architecture
from catsieve.potentials.pairs import find_pairs

COMPONENT_COUNTS = [1, 3, 5]  # of the isotropic, antisymmetric and symmetric traceless parts
COSINE_COUNT = 40  # reproduces the pretrained radial networks to about 1 meV and 5 meV/Å
FILTER_RANK_TOLERANCE = 1e-5  # the smallest singular value that is kept, relative to the largest
MIN_DISTANCE_ANGSTROM = 1e-6  # keeps coincident atoms finite


class Graph(NamedTuple):
    """A batch of structures, each padded to the same number of atoms. Atom indices count the padding."""

    species: Tensor  # (structures, atoms), indices into the architecture's elements
    atom_mask: Tensor  # (structures, atoms), False for padding
    targets: Tensor  # (edges,), indices into the flattened atoms
    neighbors: Tensor  # (edges,)
    vectors: Tensor  # (edges, 3) in Å, from the neighbor to the target


class Prediction(NamedTuple):
    """The network's output for a `Graph`. Padding has zero forces and arbitrary features."""

    energies: Tensor  # (structures,) in eV, float64
    forces: Tensor  # (structures, atoms, 3) in eV/Å
    features: Tensor  # (structures, atoms, feature_count)


class Filters(NamedTuple):
    """One layer's radial functions, as combinations of cosines."""

    basis: Tensor  # (functions, COSINE_COUNT)
    weights: Tensor  # (3, channels, functions)

    def compress(self) -> Self:
        """Return nearly equal filters with fewer basis functions, for weights that stay constant."""
        _, singular_values, directions = torch.linalg.svd(self.weights.flatten(0, 1), full_matrices=False)
        directions = directions[singular_values >= FILTER_RANK_TOLERANCE * singular_values[0]]
        return self._replace(basis=directions @ self.basis, weights=self.weights @ directions.T)


class TensorNet(nn.Module):
    """A randomly initialized network of the given `architecture`.

    Attributes:
        feature_count: An atom's features are the readout's input (channels), the readout's gated last hidden
            layer (channels), and the atom's energy in eV without its element's reference.
        element_energies: (elements,), each element's reference energy in eV.
        energy_scale: The factor in eV of the readout.
    """

    element_energies: Tensor
    energy_scale: Tensor
    basis: Tensor

    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        width = architecture.channel_count
        self.architecture = architecture
        self.feature_count = 2 * width + 1
        self.embedding = _Embedding(architecture)
        self.layers = nn.ModuleList(_Interaction(architecture) for _ in range(architecture.layer_count))
        self.output_norm = nn.LayerNorm(3 * width)
        self.output_linear = nn.Linear(3 * width, width)
        self.value_network = _build_perceptron(width, width, width, width)
        self.value_head = nn.Linear(width, 1)
        self.gate_network = _build_perceptron(width, width, width, width)
        self.gate_head = nn.Linear(width, 1)
        self.register_buffer("element_energies", torch.zeros(len(architecture.elements), dtype=torch.float64))
        self.register_buffer("energy_scale", torch.ones(()))
        self.register_buffer("basis", _build_tensor_basis(), persistent=False)
        self._species_by_number = np.full(len(chemical_symbols), -1)
        numbers = [atomic_numbers[symbol] for symbol in architecture.elements]
        self._species_by_number[numbers] = range(len(numbers))

    def build_graph(self, structures: Sequence[Atoms]) -> Graph:
        """Return the graph of one or more `structures`, on the network's device.

        Memory grows as the number of structures times the square of the largest atom count.

        Raises:
            InputError: If a structure has an element that the network does not cover.
        """
        atom_counts = np.array([len(atoms) for atoms in structures])
        atom_mask = np.arange(atom_counts.max()) < atom_counts[:, None]
        numbers = np.concatenate([atoms.numbers for atoms in structures])
        known_species = self._species_by_number[numbers]
        if (known_species < 0).any():
            symbols = ", ".join(chemical_symbols[number] for number in np.unique(numbers[known_species < 0]))
            raise InputError(f"the potential has no parameters for {symbols}: choose another potential.model")
        species = np.full(atom_mask.shape, known_species[0])
        species[atom_mask] = known_species

        pair_lists = [find_pairs(atoms, self.architecture.cutoff) for atoms in structures]
        neighbors, targets, vectors = map(np.concatenate, zip(*pair_lists, strict=True))
        edge_counts = [len(pairs.first) for pairs in pair_lists]
        offsets = np.repeat(np.arange(len(structures)) * atom_mask.shape[1], edge_counts)
        arrays = (species, atom_mask, targets + offsets, neighbors + offsets)
        return Graph._make(
            [torch.from_numpy(array).to(self.basis.device) for array in arrays]
            + [torch.from_numpy(vectors).to(self.basis)]
        )

    def expand_filters(self) -> list[Filters]:
        """Return each layer's radial functions."""
        # On this midpoint grid the cosines are orthogonal, so the least-squares fit is a projection.
        point_count = 2 * COSINE_COUNT
        fractions = (torch.arange(point_count).to(self.basis) + 0.5) / point_count
        cosines = _expand_in_cosines(fractions)
        projection = cosines / cosines.square().sum(dim=0)
        bessels = _expand_in_bessels(fractions, self.architecture)
        identity = torch.eye(COSINE_COUNT).to(cosines)
        layers = cast(Sequence[_Interaction], self.layers)
        coefficients = [layer.radial_network(bessels).T @ projection for layer in layers]
        return [Filters(identity, rows.view(-1, 3, COSINE_COUNT).transpose(0, 1)) for rows in coefficients]

    def forward(self, graph: Graph, filters: list[Filters] | None = None) -> Prediction:
        """Return energies, forces and features. In training mode, all three are differentiable.

        Args:
            graph: From `build_graph`.
            filters: From `expand_filters`, to save their calculation while the weights are constant.
        """
        with torch.enable_grad():
            vectors = graph.vectors.detach().requires_grad_()
            features = self._compute_features(graph, vectors, filters or self.expand_filters())
            atom_energies = features[..., -1] * graph.atom_mask
            (gradients,) = torch.autograd.grad(atom_energies.sum(), vectors, create_graph=self.training)
        forces = gradients.new_zeros(graph.species.numel(), 3)
        forces = forces.index_add(0, graph.neighbors, gradients).index_add(0, graph.targets, -gradients)
        energies = (atom_energies + self.element_energies[graph.species] * graph.atom_mask).sum(dim=1)
        return Prediction(energies, forces.view(*graph.species.shape, 3), features)

    def _compute_features(self, graph: Graph, vectors: Tensor, filters: list[Filters]) -> Tensor:
        structure_count, atom_count = graph.species.shape
        distances = vectors.norm(dim=1).clamp(min=MIN_DISTANCE_ANGSTROM)
        fractions = distances / self.architecture.cutoff
        envelopes = (1 + torch.cos(math.pi * fractions))[:, None] / 2
        bessels = _expand_in_bessels(fractions, self.architecture)
        radial = envelopes * nn.functional.pad(bessels, (0, 1), value=1.0)  # the constant carries the bias
        angular = _compute_edge_tensors(vectors / distances[:, None], self.basis)
        tensors = self.embedding(graph, radial, angular)

        pair_indices = graph.targets * atom_count + graph.neighbors % atom_count
        pair_cosines = vectors.new_zeros(structure_count * atom_count**2, COSINE_COUNT)
        pair_cosines.index_add_(0, pair_indices, envelopes * _expand_in_cosines(fractions))
        for layer, layer_filters in zip(self.layers, filters, strict=True):
            tensors = layer(tensors, layer_filters, pair_cosines, atom_count, self.basis)

        norms = torch.cat([part.sum(dim=0) for part in (tensors * tensors).split(COMPONENT_COUNTS)])
        invariants = self.output_linear(self.output_norm(norms.T))
        hidden = self.value_network(invariants)
        gates = self.gate_head(self.gate_network(invariants)).sigmoid()
        energies = self.energy_scale * self.value_head(hidden) * gates
        return torch.cat([invariants, hidden * gates, energies], dim=1).view(structure_count, atom_count, -1)


class _ChannelMixing(nn.Module):
    """A linear map of the channels, with its own weights for each of the three parts of a tensor."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.randn(3, width, width) / math.sqrt(width))

    def forward(self, tensors: Tensor) -> Tensor:
        parts = tensors.split(COMPONENT_COUNTS)
        return torch.cat(
            [
                weight.expand(len(part), -1, -1).bmm(part)
                for weight, part in zip(self.weight, parts, strict=True)
            ]
        )


class _Embedding(nn.Module):
    """Builds each atom's tensors from its neighbors' elements, distances and directions."""

    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        width = architecture.channel_count
        self.elements = nn.Embedding(len(architecture.elements), width)
        self.pair_linear = nn.Linear(2 * width, width)  # of the neighbor's element, then the target's
        self.radial_weight = nn.Parameter(torch.randn(3, width, architecture.bessel_count + 1) / 2)
        self.norm = nn.LayerNorm(width)
        self.scale_network = _build_perceptron(width, 2 * width, 3 * width)
        self.mixing = _ChannelMixing(width)

    def forward(self, graph: Graph, radial: Tensor, angular: Tensor) -> Tensor:
        """Return tensors (9, channels, atoms) from `radial` (edges, functions) and `angular` (edges, 9)."""
        present_species, species = graph.species.flatten().unique(return_inverse=True)
        species_count = len(present_species)
        moments = radial.new_zeros(len(species) * species_count, radial.shape[1], 9)
        moment_indices = graph.targets * species_count + species[graph.neighbors]
        moments = moments.index_add(0, moment_indices, radial[:, :, None] * angular[:, None])
        moments = moments.view(len(species), species_count, -1, 9).permute(3, 1, 2, 0).contiguous()

        elements = self.elements(present_species).T
        neighbor_weight, target_weight = self.pair_linear.weight.chunk(2, dim=1)
        neighbor_factors = neighbor_weight @ elements + self.pair_linear.bias[:, None]
        target_factors = (target_weight @ elements)[:, species]
        radial_weight = _repeat_parts(self.radial_weight)
        species_weight = (neighbor_factors[..., None] * radial_weight[:, :, None]).flatten(2)
        tensors = species_weight @ moments.flatten(1, 2) + target_factors * (
            radial_weight @ moments.sum(dim=1)
        )

        scales = self.scale_network(self.norm((tensors * tensors).sum(dim=0).T))
        return self.mixing(tensors) * _repeat_parts(scales.view(len(species), -1, 3).permute(2, 1, 0))


class _Interaction(nn.Module):
    """One round of message passing."""

    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        width = architecture.channel_count
        self.radial_network = _build_perceptron(architecture.bessel_count, width, 2 * width, 3 * width)
        self.input_mixing = _ChannelMixing(width)
        self.output_mixing = _ChannelMixing(width)

    def forward(
        self, tensors: Tensor, filters: Filters, pair_cosines: Tensor, atom_count: int, basis: Tensor
    ) -> Tensor:
        tensors = _normalize_tensors(tensors)
        mixed = self.input_mixing(tensors)
        pair_functions = filters.basis @ pair_cosines.T
        messages = []
        for part, part_filters in zip(mixed.split(COMPONENT_COUNTS), filters.weights, strict=True):
            pair_weights = (part_filters @ pair_functions).view(-1, atom_count, atom_count)
            rows = part.view(len(part), -1, atom_count).transpose(0, 1)
            messages.append(rows.bmm(pair_weights).transpose(0, 1))

        message_matrices = _convert_to_matrices(torch.cat(messages), basis)
        own_matrices = _convert_to_matrices(mixed, basis)
        products = _Anticommutator.apply(message_matrices, own_matrices)
        update = self.output_mixing(_normalize_tensors((basis @ products.view(9, -1)).view_as(tensors)))
        squares = _Square.apply(_convert_to_matrices(update, basis))
        return tensors + update + (basis @ squares.view(9, -1)).view_as(tensors)


class _Anticommutator(torch.autograd.Function):
    """AB + BA for two stacks (3, 3, count) of matrices, without autograd's (3, 3, 3, count) arrays."""

    @staticmethod
    def forward(context: Any, first: Tensor, second: Tensor) -> Tensor:
        context.save_for_backward(first, second)
        return _add_products(_add_products(first.new_zeros(first.shape), first, second), second, first)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, ...]:
        others = reversed(context.saved_tensors)
        return tuple(_Anticommutator.apply(gradients[0], other.transpose(0, 1)) for other in others)


class _Square(torch.autograd.Function):
    """AA for a stack (3, 3, count) of matrices."""

    @staticmethod
    def forward(context: Any, matrices: Tensor) -> Tensor:
        context.save_for_backward(matrices)
        return _add_products(matrices.new_zeros(matrices.shape), matrices, matrices)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> Tensor:
        return _Anticommutator.apply(gradients[0], context.saved_tensors[0].transpose(0, 1))


def _add_products(totals: Tensor, left: Tensor, right: Tensor) -> Tensor:
    """Add the matrix products of two stacks (3, 3, count) to `totals` in place, and return it."""
    for column, row in zip(left.split(1, dim=1), right.unbind(), strict=True):
        totals.addcmul_(column, row)
    return totals


def _build_perceptron(*widths: int) -> nn.Sequential:
    return nn.Sequential(*(module for sizes in pairwise(widths) for module in (nn.Linear(*sizes), nn.SiLU())))


def _build_tensor_basis() -> Tensor:
    """Return an orthonormal basis of the 3×3 matrices, flattened into the rows of (9, 9)."""
    identity = torch.eye(3)
    cross_products = torch.linalg.cross(identity[:, None], identity[None]).mT  # [k] @ v is e_k × v
    diagonals = torch.diag_embed(torch.tensor([[1.0, -1.0, 0.0], [1.0, 1.0, -2.0]]))
    matrices = torch.cat([identity[None], cross_products, cross_products.abs(), diagonals])
    return nn.functional.normalize(matrices.flatten(1))


def _compute_edge_tensors(directions: Tensor, basis: Tensor) -> Tensor:
    """Return the identity, cross-product matrix and traceless dyad of `directions`, as (edges, 9)."""
    dyads = (directions[:, :, None] * directions[:, None]).flatten(1)
    isotropic = directions.new_full((len(directions), 1), math.sqrt(3))
    return torch.cat([isotropic, math.sqrt(2) * directions, dyads @ basis[4:].T], dim=1)


def _expand_in_cosines(fractions: Tensor) -> Tensor:
    """Return (distances, COSINE_COUNT). They suit the radial networks, which are flat at 0 and the cutoff."""
    return torch.cos(fractions[:, None] * (math.pi * torch.arange(COSINE_COUNT).to(fractions)))


def _expand_in_bessels(fractions: Tensor, architecture: Architecture) -> Tensor:
    """Return the smooth spherical Bessel basis (distances, bessel_count) at `fractions` of the cutoff.

    These are the orthonormal functions of Kocer, Mason and Erturk, J. Chem. Phys. 150, 154102 (2019).
    """
    count = architecture.bessel_count
    sinc_weights = np.zeros((count, count + 1))
    previous_norm = 1.0
    for n in range(count):
        overlap = n**2 * (n + 2) ** 2 / (4 * (n + 1) ** 4 + 1) / previous_norm
        previous_norm = 1 - overlap
        sinc_weights[n, n : n + 2] = (-1) ** n * (n + 1) * (n + 2) / math.hypot(n + 1, n + 2)
        sinc_weights[n] += math.sqrt(overlap) * sinc_weights[n - 1]
        sinc_weights[n] /= math.sqrt(previous_norm)
    sinc_weights *= math.sqrt(2) * math.pi / architecture.cutoff**1.5
    phases = fractions[:, None] * (math.pi * torch.arange(1, count + 2).to(fractions))
    return (phases.sin() / phases) @ torch.from_numpy(sinc_weights.T).to(fractions)


def _repeat_parts(values: Tensor) -> Tensor:
    """Return (9, ...) from `values` (3, ...), which has one entry for each part of a tensor."""
    parts = values.contiguous()
    return torch.cat(
        [part.expand(count, -1, -1) for part, count in zip(parts, COMPONENT_COUNTS, strict=True)]
    )


def _normalize_tensors(tensors: Tensor) -> Tensor:
    return tensors * ((tensors * tensors).sum(dim=0) + 1).reciprocal()


def _convert_to_matrices(tensors: Tensor, basis: Tensor) -> Tensor:
    return (basis.T @ tensors.view(9, -1)).view(3, 3, -1)
