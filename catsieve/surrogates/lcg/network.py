"""The network of Doan et al. (2023), with its input encoding and its training.

Each bond class has a message matrix, and a GRU updates the atom states. The modules' attribute names are
keys in the model file.
"""

import math
from collections.abc import Mapping, Sequence
from hashlib import blake2b
from itertools import pairwise

import networkx as nx
import torch
from ase.data import atomic_numbers
from torch import nn
from torch.nn.utils.rnn import pad_sequence

from catsieve.structures.pool import Pool
from catsieve.surrogates.config import LcgConfig
from catsieve.surrogates.elements import ELEMENT_PROPERTIES
from catsieve.surrogates.ensemble import NetworkOutput, TrainingRun
from catsieve.surrogates.lcg.graphs import build_coordination_graph
from catsieve.surrogates.site_clusters import ModelInputs, build_site_clusters, select_inputs

EPOCH_COUNT = 200
SET2SET_STEP_COUNT = 3
EDGES_PER_BLOCK = 16  # edges of one class that share a copy of its matrix in the batched product
LENGTH_BIN_ANGSTROM = 0.05
LENGTH_BIN_OFFSET = 0.4637  # in bins; keeps round lengths away from the bin edges


class Set2Set(nn.Module):
    """An attention readout over atom states of size `width`."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.cell = nn.LSTMCell(2 * width, width)

    def forward(self, states: torch.Tensor, atom_mask: torch.Tensor) -> torch.Tensor:
        """Pool (sites, atoms, width) `states` to (sites, 2 × width). `atom_mask` is False for padding."""
        summary = states.new_zeros(len(states), 2 * states.shape[-1])
        lstm_state = None
        for _ in range(SET2SET_STEP_COUNT):
            lstm_state = self.cell(summary, lstm_state)
            query = lstm_state[0]
            scores = (states @ query[..., None]).masked_fill(~atom_mask[..., None], -torch.inf)
            summary = torch.cat([query, (scores.softmax(dim=1) * states).sum(dim=1)], dim=-1)
        return summary


class LcgNetwork(nn.Module):
    """Maps the output of `encode_graphs` to energies.

    `atom_classes` and `bond_classes` are sorted, and start with the 0 that represents any unseen class.
    """

    atom_classes: torch.Tensor
    bond_classes: torch.Tensor
    properties: torch.Tensor

    def __init__(self, config: LcgConfig, atom_classes: torch.Tensor, bond_classes: torch.Tensor) -> None:
        super().__init__()
        self.config = config
        width = config.width
        self.register_buffer("atom_classes", atom_classes.clone())
        self.register_buffer("bond_classes", bond_classes.clone())
        self.register_buffer("properties", torch.tensor(ELEMENT_PROPERTIES).float())
        if config.atom_features == "classes":
            self.atoms = nn.Parameter(torch.empty(len(atom_classes), width).uniform_(-0.05, 0.05))
        else:
            self.from_properties = nn.Linear(ELEMENT_PROPERTIES.shape[1] + 2, width)
        self.bonds = nn.Parameter(torch.empty(len(bond_classes), width, width).uniform_(-0.05, 0.05))
        self.update = nn.GRUCell(width, width)
        self.set2set = Set2Set(width) if config.readout == "set2set" else None
        widths = [2 * width if self.set2set else width, *config.layers]
        layers: list[nn.Module] = []
        for input_width, output_width in pairwise(widths):
            layers += [nn.Linear(input_width, output_width), nn.ReLU(), nn.BatchNorm1d(output_width)]
        self.dense = nn.Sequential(*layers)
        self.energy = nn.Linear(widths[-1], 1)

    def forward(self, inputs: ModelInputs, dropout_generator: torch.Generator | None = None) -> NetworkOutput:
        """Run the network. Dropout applies only with a generator, which keeps threads reproducible."""
        width = self.config.width
        edges = inputs["edges"]
        atom_embeddings = self._embed_atoms(inputs["nodes"])
        atom_mask = inputs["nodes"][..., 0] > 0
        edge_mask = edges[..., 0] > 0

        # Merge the batch into one graph, with an edge in each direction.
        atom_counts = atom_mask.sum(dim=1)
        first_atoms = atom_counts.cumsum(0) - atom_counts
        endpoints = (edges[..., 1:] + first_atoms[:, None, None])[edge_mask]
        edge_classes = _find_class_indices(self.bond_classes, edges[..., 0][edge_mask]).repeat(2)
        slots, block_classes = _pack_edges(edge_classes)
        matrices = self.bonds.index_select(0, block_classes)
        state = atom_embeddings[atom_mask]
        slot_count = len(block_classes) * EDGES_PER_BLOCK
        senders = slots.new_zeros(slot_count)
        receivers = slots.new_full((slot_count,), len(state))  # an unused slot sends to a discarded row
        senders[slots] = endpoints.T.flatten()
        receivers[slots] = endpoints.flip(1).T.flatten()

        for _ in range(self.config.steps):
            blocks = state.index_select(0, senders).view(-1, EDGES_PER_BLOCK, width)
            messages = (blocks @ matrices).view(-1, width)
            received = state.new_zeros(len(state) + 1, width).index_add_(0, receivers, messages)[:-1]
            if dropout_generator:
                keep_probability = 1 - self.config.dropout
                mask = torch.empty_like(received).bernoulli_(keep_probability, generator=dropout_generator)
                received = received * mask / keep_probability
            state = self.update(received, state)

        features = self._pool_atoms(
            torch.zeros_like(atom_embeddings).index_put((atom_mask,), state), atom_mask
        )
        energy = self.energy(self.dense(features))[:, 0]
        return NetworkOutput(energy, torch.zeros_like(energy), features, atom_embeddings)

    def _embed_atoms(self, nodes: torch.Tensor) -> torch.Tensor:
        if self.config.atom_features == "classes":
            return nn.functional.embedding(_find_class_indices(self.atom_classes, nodes[..., 0]), self.atoms)
        return self.from_properties(torch.cat([self.properties[nodes[..., 1]], nodes[..., 2:] / 4], dim=-1))

    def _pool_atoms(self, states: torch.Tensor, atom_mask: torch.Tensor) -> torch.Tensor:
        if self.set2set:
            return self.set2set(states, atom_mask)
        if self.config.readout == "sum":
            return states.sum(dim=1)
        sign = 1 if self.config.readout == "max" else -1
        return sign * (sign * states).masked_fill(~atom_mask[..., None], -torch.inf).amax(dim=1)


class LcgArchitecture:
    """The `Architecture` of `LcgNetwork`."""

    atom_index_key = "node_atom"
    supports_warm_start = False  # new labels add classes, which changes the parameter shapes

    def __init__(self, config: LcgConfig) -> None:
        self.config = config

    def build_inputs(self, pool: Pool) -> ModelInputs:
        graphs = [
            build_coordination_graph(pool.build_atoms(row), self.config.shells, self.config.margin)
            for row in range(len(pool))
        ]
        return build_site_clusters(pool) | encode_graphs(graphs, self.config)

    def create_network(self, inputs: ModelInputs) -> nn.Module:
        atom_classes = nn.functional.pad(inputs["nodes"][..., 0], (1, 0)).unique()
        bond_classes = nn.functional.pad(inputs["edges"][..., 0], (1, 0)).unique()
        return LcgNetwork(self.config, atom_classes, bond_classes)

    def create_network_for_state(self, state: Mapping[str, torch.Tensor]) -> nn.Module:
        return LcgNetwork(self.config, state["atom_classes"], state["bond_classes"])

    def get_epoch_count(self, inputs: ModelInputs) -> float:
        return EPOCH_COUNT

    def train_network(self, network: nn.Module, run: TrainingRun) -> None:
        inputs, targets, epochs, generator, cancel_event, _ = run
        graphs = {key: inputs[key] for key in ("nodes", "edges")}
        optimizer = torch.optim.Adam(network.parameters(), self.config.learning_rate, fused=True)
        # Batches have near-equal sizes, because batch normalization needs at least two rows.
        batch_count = max(len(targets) // self.config.batch, 1)
        dropout_generator = torch.Generator(targets.device).manual_seed(generator.initial_seed())
        for epoch in range(math.ceil(epochs)):
            # Decay over the last tenth, so that the result does not depend on the last few batches.
            optimizer.param_groups[0]["lr"] = self.config.learning_rate * min(10 * (1 - epoch / epochs), 1)
            for rows in torch.randperm(len(targets), generator=generator).tensor_split(batch_count):
                if cancel_event.is_set():
                    return
                optimizer.zero_grad()
                output = network(select_inputs(graphs, rows), dropout_generator)
                nn.functional.mse_loss(output.energy, targets[rows]).backward()
                optimizer.step()


def encode_graphs(graphs: Sequence[nx.Graph], config: LcgConfig) -> ModelInputs:
    """Return coordination `graphs` as zero-padded integer tensors. `config` defines the bond classes.

    Returns:
        nodes      (graphs, nodes, 4): class, atomic number, shell and coordination
        node_atom  (graphs, nodes): the atom's index in the structure
        edges      (graphs, edges, 3): class and both endpoints
    """
    encoded = [_encode_graph(graph, config) for graph in graphs]
    nodes = pad_sequence([nodes for nodes, _ in encoded], batch_first=True)
    edges = pad_sequence([edges for _, edges in encoded], batch_first=True)
    return {"nodes": nodes[..., :4].contiguous(), "node_atom": nodes[..., 4].contiguous(), "edges": edges}


def _encode_graph(graph: nx.Graph, config: LcgConfig) -> tuple[torch.Tensor, torch.Tensor]:
    nodes = []
    for node in graph.nodes.values():
        atom_class = _hash_class(node["element"], node["shell"], node["coordination"], node["neighbours"])
        atomic_number = atomic_numbers[node["element"]]
        nodes.append((atom_class, atomic_number, node["shell"], node["coordination"], node["atom"]))
    edges = []
    for first, second, edge in graph.edges(data=True):
        uses_length = config.lattice_distances if edge["kind"] == "lattice" else config.adsorption_distances
        length_bin = int(edge["length"] / LENGTH_BIN_ANGSTROM + LENGTH_BIN_OFFSET) if uses_length else False
        elements = sorted(graph.nodes[endpoint]["element"] for endpoint in (first, second))
        edges.append((_hash_class(edge["kind"], length_bin, *elements), first, second))
    return torch.tensor(nodes), torch.tensor(edges, dtype=torch.long).view(-1, 3)


def _hash_class(*attributes: object) -> int:
    """Return a positive hash of `repr(attributes)` that is stable across processes. 0 is padding."""
    return int.from_bytes(blake2b(repr(attributes).encode(), digest_size=7).digest()) + 1


def _find_class_indices(known_classes: torch.Tensor, classes: torch.Tensor) -> torch.Tensor:
    """Return the index of each of `classes` in the sorted `known_classes`, or 0 if it is absent."""
    indices = torch.searchsorted(known_classes, classes.contiguous()).clamp(max=len(known_classes) - 1)
    return indices * (known_classes[indices] == classes)


def _pack_edges(edge_classes: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Pack edges into blocks of one class. Return each edge's slot, and each block's class."""
    order = edge_classes.argsort(stable=True)
    classes, edge_counts = edge_classes[order].unique_consecutive(return_counts=True)
    block_counts = (edge_counts + EDGES_PER_BLOCK - 1) // EDGES_PER_BLOCK
    unused_counts = block_counts * EDGES_PER_BLOCK - edge_counts
    preceding_unused_counts = (unused_counts.cumsum(0) - unused_counts).repeat_interleave(edge_counts)
    slots = torch.empty_like(order)
    slots[order] = torch.arange(len(order), device=order.device) + preceding_unused_counts
    return slots, classes.repeat_interleave(block_counts)
