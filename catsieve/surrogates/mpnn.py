"""The message-passing network of `gp-mpnn` and `ensemble`, and its training.

A cluster is small, so every pair of atoms is an edge and a layer is a few dense matrix products.
An edge has one weight for each head rather than for each channel, which keeps it cheap on a CPU.
Short axes (heads, x y z) come first, because a CPU vectorizes only along the last axis.
The modules' attribute names are keys in the model file.
"""

from collections.abc import Mapping

import torch
from torch import nn
from torch.nn.functional import linear, silu, smooth_l1_loss

from catsieve.structures.pool import Pool
from catsieve.surrogates.descriptors import expand_in_gaussians
from catsieve.surrogates.elements import COVALENT_RADIUS, ELEMENT_PROPERTIES
from catsieve.surrogates.ensemble import NetworkOutput, TrainingRun
from catsieve.surrogates.muon import Muon
from catsieve.surrogates.site_clusters import (
    ENVIRONMENT_FEATURE_COUNT,
    ModelInputs,
    build_site_clusters,
    group_by_cluster_size,
    select_inputs,
)

HEAD_COUNT = 4
EDGE_WIDTH = 16
CUTOFF_ANGSTROM = 6.5

BATCH_SIZE = 32
# Training displaces the slab relative to the adsorbate at random: such starts relax to the same minimum.
POSITION_NOISE_ANGSTROM = 0.1
# On a CPU, clusters that are smaller than this fraction of the largest get a pass with less padding.
MIN_CLUSTER_SIZE_RATIO = 0.75
MIN_EPOCH_COUNT = 8
MAX_EPOCH_COUNT = 120
MAX_TRAINING_ATOM_COUNT = 8e6  # over all epochs of one network: about six minutes on one core


class InteractionLayer(nn.Module):
    """Sums the neighbors' states, and their first spatial moments, which encode the angles."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.project = nn.Linear(width, width + width // 4 + 2 * EDGE_WIDTH)
        self.filter = nn.Linear(EDGE_WIDTH, HEAD_COUNT)
        self.mix = nn.Linear(width // 4, width // 2, bias=False)
        self.widen = nn.Linear(11 * width // 4, 3 * width)
        self.narrow = nn.Linear(3 * width // 2, width)

    def forward(
        self, state: torch.Tensor, edges: torch.Tensor, envelope: torch.Tensor, edge_vectors: torch.Tensor
    ) -> torch.Tensor:
        """Return the updated `state`.

        Args:
            state: (sites, atoms, width).
            edges: (sites, atoms, atoms, EDGE_WIDTH), the edge embeddings.
            envelope: (sites, atoms, atoms), the cutoff function.
            edge_vectors: (sites, 3, atoms, atoms), the vectors to the neighbors, scaled by `envelope`.
        """
        site_count, atom_count, width = state.shape
        normalized = self.norm(state)
        values, moment_values, receivers, senders = self.project(normalized).split(
            [width, width // 4, EDGE_WIDTH, EDGE_WIDTH], -1
        )
        pairs = silu((edges + receivers[:, :, None]).add_(senders[:, None])).view(-1, EDGE_WIDTH)
        weights = self.filter.bias[:, None].addmm(self.filter.weight, pairs.T)
        weights = weights.view(HEAD_COUNT, *envelope.shape)
        messages = ((weights * envelope) @ _split_heads(values)).movedim(0, 2).flatten(2)

        moments = _split_heads(moment_values).mT @ (weights[:, :, None] * edge_vectors).flatten(2, 3).mT
        vectors = moments.unflatten(-1, (3, atom_count)).movedim(1, 3).reshape(-1, 3, site_count, atom_count)
        first, second = (self.mix.weight @ vectors.flatten(1)).view(2, *vectors.shape)
        z_components = vectors[:, 2]
        norms = ((first * first).sum(1) + 0.01).sqrt()
        dot_products = _asinh((first * second).sum(1))
        invariants = torch.cat([z_components, norms, dot_products]).movedim(0, -1)

        gate, update = self.widen(torch.cat([normalized, messages, invariants], dim=-1)).chunk(2, dim=-1)
        return state + self.narrow(silu(gate) * update)


class SiteNetwork(nn.Module):
    """Maps the clusters of `build_site_clusters` to energies, through `depth` layers of size `width`."""

    properties: torch.Tensor
    radius: torch.Tensor

    def __init__(self, width: int = 64, depth: int = 3) -> None:
        super().__init__()
        self.register_buffer("properties", 2 * torch.tensor(ELEMENT_PROPERTIES).float())
        self.register_buffer("radius", torch.tensor(COVALENT_RADIUS).float())
        input_width = ELEMENT_PROPERTIES.shape[1] + ENVIRONMENT_FEATURE_COUNT + 15
        self.embedding = nn.Sequential(nn.Linear(input_width, width), nn.SiLU(), nn.Linear(width, width))
        self.edge = nn.Linear(16, EDGE_WIDTH)
        self.layers = nn.ModuleList(InteractionLayer(width) for _ in range(depth))
        self.norm = nn.LayerNorm(width)
        self.gate = nn.Linear(width, 1)
        self.readout = nn.Linear(width, width)
        self.energy = nn.Linear(width, 1)
        self.noise = nn.Linear(width, 1)

    def forward(self, inputs: ModelInputs) -> NetworkOutput:
        positions = inputs["positions"]
        atom_weights = inputs["weight"]
        adsorbate_mask = inputs["adsorbate"]
        slab_mask = 1 - adsorbate_mask
        radii = self.radius[inputs["numbers"]]

        # Edge features.
        coordinates = positions.movedim(-1, 0).contiguous()  # (3, sites, atoms)
        vectors = coordinates[:, :, None] - coordinates[..., None]
        lengths = (vectors.square().sum(0) + 1e-6).sqrt()
        gaps = lengths - radii[:, None] - radii[:, :, None]
        directions = vectors / lengths
        radial_directions = coordinates / (coordinates.square().sum(0) + 0.1).sqrt()
        radial_cosines = (directions * radial_directions[..., None]).sum(0)
        sender_is_adsorbate = adsorbate_mask[:, None].expand_as(lengths)
        edge_channels = [
            *expand_in_gaussians(gaps, -0.6, 2.4, 9),
            lengths / 2 - 1.5,
            directions[2],
            radial_cosines,
            -radial_cosines.mT,
            sender_is_adsorbate,
            sender_is_adsorbate.mT,
            gaps.clamp(-1, 1),
        ]
        edges = linear(torch.stack(edge_channels).movedim(0, -1), 2 * self.edge.weight, 2 * self.edge.bias)
        cutoff = 1 - (lengths / CUTOFF_ANGSTROM).clamp(max=1).square().square()
        envelope = 0.4 * atom_weights[:, None] * cutoff.square() * (lengths > 0.01)
        edge_vectors = (0.4 * envelope * vectors).transpose(0, 1).contiguous()

        # Atom features, relative to the nearest adsorbate atom.
        adsorbate_distances = (lengths + 99 * slab_mask[:, None]).amin(-1)
        clearances = (gaps + 99 * slab_mask[:, None]).amin(-1)
        clearance_features = (expand_in_gaussians(clearances, -0.8, 3.6, 12) * slab_mask).movedim(0, -1)
        position_features = torch.stack(
            [adsorbate_mask, positions[..., 2] / 2, positions[..., :2].norm(dim=-1) / 2 - 1], dim=-1
        )
        element_features = self.properties[inputs["numbers"]]
        atom_embeddings = self.embedding(
            torch.cat([element_features, 2 * inputs["setting"], clearance_features, position_features], -1)
        )

        state = atom_embeddings
        for layer in self.layers:
            state = layer(state, edges, envelope, edge_vectors)
        state = self.norm(state)

        gates = torch.sigmoid(self.gate(state)[..., 0] + 2 - adsorbate_distances)
        pooling_weights = adsorbate_mask + slab_mask * atom_weights * gates
        features = (silu(self.readout(state)) * pooling_weights[..., None]).sum(dim=1)
        energy = 0.5 * self.energy(features)[:, 0]
        log_scale = 1.5 * self.noise(features)[:, 0].tanh()
        return NetworkOutput(energy, log_scale, features, atom_embeddings)


class MpnnArchitecture:
    """The `Architecture` of `SiteNetwork`."""

    atom_index_key = "atom"
    supports_warm_start = True

    def build_inputs(self, pool: Pool) -> ModelInputs:
        return build_site_clusters(pool)

    def create_network(self, inputs: ModelInputs) -> nn.Module:
        return SiteNetwork()

    def create_network_for_state(self, state: Mapping[str, torch.Tensor]) -> nn.Module:
        return SiteNetwork()

    def get_epoch_count(self, inputs: ModelInputs) -> float:
        return min(MAX_EPOCH_COUNT, max(MAX_TRAINING_ATOM_COUNT / inputs["weight"].numel(), MIN_EPOCH_COUNT))

    def train_network(self, network: nn.Module, run: TrainingRun) -> None:
        inputs, targets, epochs, generator, cancel_event, rate_factor = run
        matrices = [weight for weight in network.parameters() if weight.ndim == 2 and len(weight) > 1]
        vectors = [weight for weight in network.parameters() if weight.ndim == 1 or len(weight) == 1]
        optimizers = (
            Muon(matrices, learning_rate=0.015 * rate_factor, weight_decay=0.02),
            torch.optim.Adam(vectors, lr=0.003, betas=(0.9, 0.99), fused=True),
        )
        order = torch.cat([torch.randperm(len(targets), generator=generator) for _ in range(int(epochs) + 1)])
        batches = order[: round(epochs * len(targets))].split(min(BATCH_SIZE, len(targets)))
        min_size_ratio = MIN_CLUSTER_SIZE_RATIO if targets.is_cpu else 0.01

        def get_rate_factor(step: int) -> float:
            """Return the learning rate's factor: a linear warm-up, then a linear decay."""
            return min((step + 1) / (0.03 * len(batches) + 3), 1 - step / len(batches))

        schedulers = [
            torch.optim.lr_scheduler.LambdaLR(optimizer, get_rate_factor) for optimizer in optimizers
        ]
        for rows in batches:
            if cancel_event.is_set():
                return
            batch = select_inputs(inputs, rows)
            shifts = POSITION_NOISE_ANGSTROM * torch.randn(len(rows), 1, 3, generator=generator).to(
                targets.device
            )
            batch["positions"] += shifts * (1 - batch["adsorbate"][..., None])
            network.zero_grad()
            for group_rows, clusters in group_by_cluster_size(batch, min_size_ratio):
                output = network(clusters)
                # A Laplace likelihood with a learned scale down-weights starts that relax to another site.
                errors = smooth_l1_loss(output.energy, targets[rows][group_rows], reduction="none", beta=0.02)
                losses = errors * torch.exp(-output.log_scale) + 0.2 * output.log_scale
                (losses.sum() / len(rows)).backward()
            nn.utils.clip_grad_norm_(network.parameters(), 1.0, foreach=True)
            for optimizer, scheduler in zip(optimizers, schedulers, strict=True):
                optimizer.step()
                scheduler.step()


def _asinh(values: torch.Tensor) -> torch.Tensor:
    """Return asinh(values). Unlike `torch.asinh`, this is vectorized on a CPU."""
    sign = torch.ones_like(values).copysign(values.detach())
    return sign * (sign * values + (values * values + 1).sqrt()).log()


def _split_heads(values: torch.Tensor) -> torch.Tensor:
    """Reshape (sites, atoms, HEAD_COUNT × channels) to (HEAD_COUNT, sites, atoms, channels)."""
    return values.unflatten(-1, (HEAD_COUNT, -1)).movedim(2, 0)
