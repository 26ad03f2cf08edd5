"""A TensorNet as a `Potential`, and the loading and saving of its weights."""

import pickle
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import torch
from ase import Atoms
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from catsieve.core.errors import InputError
from catsieve.core.files import write_atomically
from catsieve.potentials.interface import Evaluation
from catsieve.potentials.model_files import WEIGHTS_NAME, read_model_files, write_description
from catsieve.potentials.tensornet import TensorNet

# By device type, the atom pairs in one forward pass: what fits a CPU's cache, or about 3 GB on a GPU.
MAX_PAIR_COUNTS = {"cpu": 9_000, "cuda": 500_000}


class TensorNetPotential:
    """A `Potential` that takes over `network` and freezes its weights."""

    def __init__(self, network: TensorNet) -> None:
        self.network = network.eval().requires_grad_(False)
        self.feature_count = network.feature_count
        self._filters = [filters.compress() for filters in network.expand_filters()]

    def evaluate(self, structures: Sequence[Atoms]) -> Evaluation:
        """Return the results for `structures`, or raise InputError for an unsupported element."""
        energies = np.zeros(len(structures))
        forces = [np.zeros((0, 3))] * len(structures)
        features = [np.zeros((0, self.feature_count), np.float32)] * len(structures)
        for indices in self._split_into_batches(structures):
            graph = self.network.build_graph([structures[index] for index in indices])
            prediction = [values.detach().cpu().numpy() for values in self.network(graph, self._filters)]
            for index, energy, padded_forces, padded_features in zip(indices, *prediction, strict=True):
                atom_count = len(structures[index])
                energies[index] = energy
                forces[index] = padded_forces[:atom_count].astype(float)
                features[index] = padded_features[:atom_count]
        return Evaluation(energies, forces, features)

    def _split_into_batches(self, structures: Sequence[Atoms]) -> Iterator[np.ndarray]:
        """Yield the indices of structures of similar size, which need little padding."""
        atom_counts = np.array([len(atoms) for atoms in structures], int)
        remaining = np.argsort(-atom_counts, kind="stable")[: np.count_nonzero(atom_counts)]
        max_pair_count = MAX_PAIR_COUNTS[self.network.basis.device.type]
        while len(remaining):
            # The addend stands for the arrays that are linear in the atom count.
            batch_size = max(max_pair_count // (atom_counts[remaining[0]] + 10) ** 2, 1)
            yield remaining[:batch_size]
            remaining = remaining[batch_size:]


def load_potential(directory: Path, device: str = "auto") -> TensorNetPotential:
    """Return the potential in a model directory. See `load_network` for the parameters and errors."""
    return TensorNetPotential(load_network(directory, device))


def load_network(directory: Path, device: str = "auto") -> TensorNet:
    """Return a new, trainable network with the weights in `directory`. No code is unpickled.

    Args:
        directory: A model directory, in catsieve's layout or in that of MatGL 2.
        device: A torch device, or "auto" for a GPU if there is one.

    Raises:
        InputError: If the files are invalid, or `device` does not exist.
    """
    files = read_model_files(directory)
    if device == "auto":
        device = "cuda" if torch.cuda.is_available() else "cpu"
    if device != "cpu" and (torch.device(device).index or 0) >= torch.cuda.device_count():
        raise InputError(f'potential.device: this machine has no "{device}": use "auto" or "cpu"')
    with torch.random.fork_rng(devices=[]):  # loading must not advance the caller's random numbers
        network = TensorNet(files.architecture)
    try:
        if files.weights_path.name == WEIGHTS_NAME:
            weights = load_file(files.weights_path)
        else:
            matgl_weights = torch.load(files.weights_path, map_location="cpu", weights_only=True)
            weights = _convert_matgl_weights(matgl_weights, files.architecture.layer_count)
        network.load_state_dict(weights)
    except (SafetensorError, pickle.UnpicklingError, EOFError, KeyError, OSError, RuntimeError) as error:
        raise InputError(
            f"{files.weights_path} does not hold the weights of this TensorNet ({type(error).__name__}: "
            f"{str(error)[:200]}): restore the file"
        ) from error
    return network.to(device)


def save_network(network: TensorNet, directory: Path) -> None:
    """Write `network` as a model directory. A new one is valid only once it is complete."""
    directory.mkdir(parents=True, exist_ok=True)
    with write_atomically(directory / WEIGHTS_NAME) as path:
        save_file({name: value.cpu().contiguous() for name, value in network.state_dict().items()}, path)
    write_description(network.architecture, directory)


def _convert_matgl_weights(state: dict[str, Tensor], layer_count: int) -> dict[str, Tensor]:
    """Return the state dict of a `TensorNet` for that of a MatGL 2 `Potential`."""
    if state["data_mean"] != 0:
        raise RuntimeError("data_mean is not 0, so the energy is not a sum over atoms")

    def stack_mixing_weights(prefix: str, start: int) -> Tensor:
        return torch.stack([state[f"{prefix}.linears_tensor.{start + part}.weight"] for part in range(3)])

    embedding = "model.tensor_embedding"
    readout = "model.final_layer.gated"
    projections = [f"{embedding}.distance_proj{part}" for part in (1, 2, 3)]
    weights = {
        "element_energies": state["element_refs.property_offset"],
        "energy_scale": state["data_std"],
        "embedding.elements.weight": state[f"{embedding}.emb.weight"],
        "embedding.mixing.weight": stack_mixing_weights(embedding, 0),
        "embedding.radial_weight": torch.stack(
            [torch.column_stack([state[f"{name}.weight"], state[f"{name}.bias"]]) for name in projections]
        ),
    }
    affine_modules = {
        "embedding.pair_linear": f"{embedding}.emb2",
        "embedding.norm": f"{embedding}.init_norm",
        "embedding.scale_network.0": f"{embedding}.linears_scalar.0",
        "embedding.scale_network.2": f"{embedding}.linears_scalar.1",
        "output_norm": "model.out_norm",
        "output_linear": "model.linear",
        "value_head": f"{readout}.layers.6",
        "gate_head": f"{readout}.gates.6",
    }
    for index in (0, 2, 4):
        affine_modules[f"value_network.{index}"] = f"{readout}.layers.{index}"
        affine_modules[f"gate_network.{index}"] = f"{readout}.gates.{index}"
    for layer in (f"layers.{index}" for index in range(layer_count)):
        weights[f"{layer}.input_mixing.weight"] = stack_mixing_weights(f"model.{layer}", 0)
        weights[f"{layer}.output_mixing.weight"] = stack_mixing_weights(f"model.{layer}", 3)
        for index in range(3):
            affine_modules[f"{layer}.radial_network.{2 * index}"] = f"model.{layer}.linears_scalar.{index}"
    for name, matgl_name in affine_modules.items():
        weights |= {f"{name}.{kind}": state[f"{matgl_name}.{kind}"] for kind in ("weight", "bias")}
    return weights
