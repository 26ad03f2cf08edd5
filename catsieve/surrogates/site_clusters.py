"""The geometric model input: each candidate's adsorbate with its nearest slab atoms, as padded tensors."""

from collections import defaultdict
from collections.abc import Iterator

import numpy as np
import torch
from ase import Atoms

from catsieve.structures.neighbors import find_nearest_atoms, find_slab_pairs
from catsieve.structures.pool import Pool
from catsieve.surrogates.elements import COVALENT_RADIUS, IS_METAL

BASE_NEIGHBOR_COUNT = 20  # slab atoms around a one-atom adsorbate; each further adsorbate atom adds one
ENVIRONMENT_FEATURE_COUNT = 7
ENVIRONMENT_CUTOFF_ANGSTROM = 4.5
PER_ATOM_KEYS = ("numbers", "positions", "weight", "adsorbate", "setting", "atom")

# Tensors with one row for each candidate, zero-padded along axis 1. The model file stores these keys.
type ModelInputs = dict[str, torch.Tensor]


def build_site_clusters(pool: Pool) -> ModelInputs:
    """Return each candidate's cluster: the adsorbate atoms, then slab atoms in order of distance.

    Returns:
        These tensors, whose first two axes are (candidates, atoms):

        numbers    atomic numbers
        positions  (..., 3), in Å from the adsorbate's centroid
        weight     falls to 0 at the first excluded atom, so that ties do not depend on atom order
        adsorbate  1 for an adsorbate atom
        setting    (..., ENVIRONMENT_FEATURE_COUNT), a slab atom's environment in the whole slab
        atom       the atom's index in the candidate's structure
    """
    placement_indices = pool.table["placement"].to_numpy(int)
    rows_by_layout = defaultdict(list)
    for row, placement_index in enumerate(placement_indices):
        placement = pool.placements[placement_index]
        rows_by_layout[placement.slab, len(placement.numbers)].append(row)

    shape = len(pool), BASE_NEIGHBOR_COUNT + 2 * max(size for _, size in rows_by_layout) - 1
    arrays: dict[str, np.ndarray] = {
        "numbers": np.zeros(shape, np.int64),
        "positions": np.zeros((*shape, 3), np.float32),
        "weight": np.zeros(shape, np.float32),
        "adsorbate": np.zeros(shape, np.float32),
        "setting": np.zeros((*shape, ENVIRONMENT_FEATURE_COUNT), np.float32),
        "atom": np.zeros(shape, np.int64),
    }
    for (slab_index, adsorbate_size), rows in rows_by_layout.items():
        slab = pool.slabs[slab_index]
        slab_numbers, variant_of_row = pool.get_distinct_slab_numbers(rows)
        distinct_indices, placement_of_row = np.unique(placement_indices[rows], return_inverse=True)
        placements = [pool.placements[index] for index in distinct_indices]
        adsorbate_numbers = np.stack([placement.numbers for placement in placements])
        adsorbate_positions = np.stack([placement.positions for placement in placements])

        # The last neighbor is the first excluded atom.
        neighbors, neighbor_positions, distances = find_nearest_atoms(
            slab, adsorbate_positions, BASE_NEIGHBOR_COUNT + adsorbate_size
        )
        centroids = adsorbate_positions.mean(axis=1, keepdims=True)
        positions = np.concatenate([adsorbate_positions, neighbor_positions[:, :-1]], axis=1) - centroids
        slab_weights = (distances[:, -1:] - distances[:, :-1]).clip(0, 1)
        slab_atoms = neighbors[placement_of_row, :-1]
        environments = _compute_environments(slab, slab_numbers)

        adsorbate_part = slice(adsorbate_size)
        slab_part = slice(adsorbate_size, positions.shape[1])
        arrays["positions"][rows, : slab_part.stop] = positions[placement_of_row]
        arrays["numbers"][rows, adsorbate_part] = adsorbate_numbers[placement_of_row]
        arrays["weight"][rows, adsorbate_part] = 1
        arrays["adsorbate"][rows, adsorbate_part] = 1
        arrays["atom"][rows, adsorbate_part] = len(slab) + np.arange(adsorbate_size)
        arrays["numbers"][rows, slab_part] = slab_numbers[variant_of_row[:, None], slab_atoms]
        arrays["weight"][rows, slab_part] = slab_weights[placement_of_row]
        arrays["setting"][rows, slab_part] = environments[variant_of_row[:, None], slab_atoms]
        arrays["atom"][rows, slab_part] = slab_atoms
    return {key: torch.from_numpy(array) for key, array in arrays.items()}


def select_inputs(inputs: ModelInputs, rows: torch.Tensor | slice) -> ModelInputs:
    """Return `rows` of every tensor in `inputs`."""
    return {key: tensor[rows] for key, tensor in inputs.items()}


def count_input_rows(inputs: ModelInputs) -> int:
    """Return the number of candidates in `inputs`."""
    return len(next(iter(inputs.values())))


def concatenate_inputs(*parts: ModelInputs) -> ModelInputs:
    """Concatenate `parts` by row, padding to the widest. A key that a part lacks is all padding there."""

    def pad(part: ModelInputs, key: str, widest: torch.Tensor) -> torch.Tensor:
        tensor = part.get(key, widest.new_zeros(count_input_rows(part), 0, *widest.shape[2:]))
        padding = (0, 0) * (tensor.ndim - 2) + (0, widest.shape[1] - tensor.shape[1])
        return torch.nn.functional.pad(tensor, padding)

    inputs = {}
    for key in dict.fromkeys(key for part in parts for key in part):
        widest = max((part[key] for part in parts if key in part), key=lambda tensor: tensor.shape[1])
        inputs[key] = torch.cat([pad(part, key, widest) for part in parts])
    return inputs


def group_by_cluster_size(
    inputs: ModelInputs, min_size_ratio: float
) -> Iterator[tuple[torch.Tensor, ModelInputs]]:
    """Yield groups of rows with their inputs, padded only to the group's largest cluster.

    Each cluster has at least `min_size_ratio` times the atoms of its group's largest.
    """
    atom_counts = BASE_NEIGHBOR_COUNT + 2 * inputs["adsorbate"].sum(dim=1).long() - 1
    while max_atom_count := int(atom_counts.max()):
        rows = (atom_counts >= min_size_ratio * max_atom_count).nonzero()[:, 0]
        atom_counts[rows] = 0
        trimmed = {key: inputs[key][:, :max_atom_count] for key in PER_ATOM_KEYS}
        yield rows, select_inputs(inputs | trimmed, rows)


def _compute_environments(slab: Atoms, numbers: np.ndarray) -> np.ndarray:
    """Return each slab atom's coordination, coverage, depth and strain.

    These features tell the cluster's outer atoms about the neighbors that it excludes. `numbers` is
    (variants, atoms), one row for each doped variant of `slab`, and the result is
    (variants, atoms, ENVIRONMENT_FEATURE_COUNT).
    """
    first, second, vectors = find_slab_pairs(slab, ENVIRONMENT_CUTOFF_ANGSTROM)
    lengths = np.linalg.norm(vectors, axis=1).clip(0.1)
    z_cosines = vectors[:, 2] / lengths
    strains = lengths / (COVALENT_RADIUS[numbers[:, first]] + COVALENT_RADIUS[numbers[:, second]]) - 1
    envelope = ((ENVIRONMENT_CUTOFF_ANGSTROM - lengths) / 0.2).clip(max=1)
    bond_weights = (0.5 - 0.5 * np.tanh((strains - 0.2) / 0.1)) * envelope
    bins = (first + len(slab) * np.arange(len(numbers))[:, None]).ravel()

    def sum_over_bonds(values: np.ndarray | float) -> np.ndarray:
        return np.bincount(bins, (bond_weights * values).ravel(), numbers.size).reshape(numbers.shape)

    is_metal_neighbor = IS_METAL[numbers[:, second]]
    coordination = sum_over_bonds(1.0)
    heights = slab.positions[:, 2]
    columns = [
        sum_over_bonds(is_metal_neighbor) / 4 - 2,
        sum_over_bonds(~is_metal_neighbor) / 2,
        sum_over_bonds(coordination[:, second]) / 40 - 2,
        sum_over_bonds(z_cosines) / 2,
        sum_over_bonds(z_cosines.clip(0)),  # coverage by higher atoms
        np.broadcast_to((heights - heights.max()).clip(-5) / 2, numbers.shape),
        10 * sum_over_bonds(strains) / (coordination + 0.1),
    ]
    return np.stack(columns, axis=-1)
