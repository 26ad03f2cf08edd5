"""The interface of a network architecture, and an ensemble of such networks."""

from collections.abc import Mapping
from threading import Event
from typing import NamedTuple, Protocol

import torch
from torch import nn

from catsieve.structures.pool import Pool
from catsieve.surrogates.parallel import map_chunks, map_in_threads
from catsieve.surrogates.site_clusters import ModelInputs, select_inputs

ATOM_PAIRS_PER_CHUNK = 60_000  # few enough for one forward pass to stay in the CPU cache
GPU_CHUNK_FACTOR = 32


class NetworkOutput(NamedTuple):
    """The result of one network's forward pass."""

    energy: torch.Tensor  # (sites,), standardized
    log_scale: torch.Tensor  # (sites,), the logarithm of the expected error, up to a constant
    features: torch.Tensor  # (sites, features)
    atom_embeddings: torch.Tensor  # (sites, atoms, width); saliency is the gradient with respect to these


class EnsembleOutput(NamedTuple):
    """The members' outputs, side by side, on the CPU."""

    energies: torch.Tensor  # (sites, members), standardized
    log_scales: torch.Tensor  # (sites, members)
    features: torch.Tensor  # (sites, members × features)


class TrainingRun(NamedTuple):
    """The arguments of one network's training."""

    inputs: ModelInputs
    targets: torch.Tensor  # (sites,), standardized
    epochs: float
    generator: torch.Generator
    cancel_event: Event
    rate_factor: float = 1  # on the learning rate of an architecture that supports warm starts


class Architecture(Protocol):
    """What a type of network implements to work with the heads, the training and the model file."""

    atom_index_key: str  # the input that maps `NetworkOutput.atom_embeddings` to the structure's atoms
    supports_warm_start: bool  # whether a trained network can continue training on more labels

    def build_inputs(self, pool: Pool) -> ModelInputs:
        """Return `build_site_clusters(pool)`, which the heads need, plus the network's own inputs."""

    def create_network(self, inputs: ModelInputs) -> nn.Module:
        """Return an untrained module from `ModelInputs` to `NetworkOutput`, to be trained on `inputs`."""

    def create_network_for_state(self, state: Mapping[str, torch.Tensor]) -> nn.Module:
        """Return a module whose parameter shapes match the saved `state`."""

    def get_epoch_count(self, inputs: ModelInputs) -> float:
        """Return the number of epochs in a full fit on `inputs`."""

    def train_network(self, network: nn.Module, run: TrainingRun) -> None:
        """Train `network` in place. Return early once `run.cancel_event` is set."""


class Ensemble(nn.ModuleList):
    """Networks of one architecture, trained in parallel threads."""

    @classmethod
    def create(
        cls, architecture: Architecture, inputs: ModelInputs, member_count: int, seed: int
    ) -> Ensemble:
        """Return `member_count` untrained networks for `inputs`, initialized from `seed`."""
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(seed)
            return cls(architecture.create_network(inputs) for _ in range(member_count))

    @property
    def device(self) -> torch.device:
        """The device that holds the parameters."""
        return next(self.parameters()).device

    def fit(
        self,
        architecture: Architecture,
        inputs: ModelInputs,
        targets: torch.Tensor,
        epochs: float,
        seed: int,
        cancel_event: Event,
        rate_factor: float = 1,
    ) -> None:
        """Train every member in place, with a generator derived from `seed`. See `TrainingRun`."""
        inputs = self._move_to_device(inputs)
        targets = targets.float().to(self.device)

        def train_member(index: int) -> None:
            generator = torch.Generator().manual_seed(seed * len(self) + index)
            run = TrainingRun(inputs, targets, epochs, generator, cancel_event, rate_factor)
            architecture.train_network(self[index].train(), run)

        map_in_threads(train_member, range(len(self)), cancel_event)
        self.eval().zero_grad()

    def forward(self, inputs: ModelInputs) -> EnsembleOutput:
        """Run every member on `inputs`, without gradients."""
        site_count, atom_count = next(iter(inputs.values())).shape[:2]
        chunk_size = max(ATOM_PAIRS_PER_CHUNK // atom_count**2, 1)
        if self.device.type != "cpu":
            chunk_size *= GPU_CHUNK_FACTOR

        @torch.no_grad()
        def run_chunk(rows: slice) -> EnsembleOutput:
            batch = self._move_to_device(select_inputs(inputs, rows))
            outputs: list[NetworkOutput] = [network(batch) for network in self]
            return EnsembleOutput(
                energies=torch.column_stack([output.energy for output in outputs]).cpu(),
                log_scales=torch.column_stack([output.log_scale for output in outputs]).cpu(),
                features=torch.column_stack([output.features for output in outputs]).cpu(),
            )

        chunks = map_chunks(run_chunk, site_count, chunk_size)
        return EnsembleOutput(*(torch.cat(tensors) for tensors in zip(*chunks, strict=True)))

    def compute_saliency(self, inputs: ModelInputs) -> torch.Tensor:
        """Return (sites, atoms) norms of the energy's gradient by atom embedding, summed over the members."""
        saliency = torch.zeros(())
        for network in self:
            output: NetworkOutput = network(self._move_to_device(inputs))
            (gradient,) = torch.autograd.grad(output.energy.sum(), output.atom_embeddings)
            saliency = saliency + gradient.norm(dim=-1).cpu()
        return saliency

    def _move_to_device(self, inputs: ModelInputs) -> ModelInputs:
        return {key: tensor.to(self.device) for key, tensor in inputs.items()}
