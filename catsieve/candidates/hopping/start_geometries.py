"""Adsorbate geometries that are built from a SMILES without any calculation."""

from functools import lru_cache

import numpy as np
from ase import Atoms
from ase.data import covalent_radii
from rdkit import rdBase
from rdkit.Chem import rdDistGeom
from scipy.spatial.distance import pdist
from scipy.spatial.transform import Rotation

from catsieve.candidates.placement import MIN_NONBONDED_RATIO, SYMMETRY_BREAKING_SHIFT
from catsieve.core.errors import InputError
from catsieve.structures.lattice import tile_points
from catsieve.structures.smiles import build_molecule_graph, count_free_valences, extract_graph


def build_start_geometry(slab: Atoms, smiles: str) -> Atoms:
    """Return the adsorbate `smiles` alone, above the highest atom of `slab`, unsaturated atoms down."""
    numbers, bonds = extract_graph(build_molecule_graph(smiles))
    free_valences = np.array(count_free_valences(numbers, bonds))
    binding_atom_mask = free_valences > 0 if free_valences.any() else np.array(numbers) == max(numbers)
    positions = orient_toward_surface(_get_default_conformer(smiles), binding_atom_mask)
    positions = positions + slab.positions[slab.positions[:, 2].argmax()] + SYMMETRY_BREAKING_SHIFT
    images, source_indices = tile_points(slab.positions, slab.cell[:2], measure_conformer_width(smiles) + 4)
    bond_lengths = covalent_radii[numbers][:, None] + covalent_radii[slab.numbers[source_indices]]
    min_distances = bond_lengths * np.where(binding_atom_mask, 1, MIN_NONBONDED_RATIO)[:, None]
    return Atoms(numbers, lower_onto_slab(positions, images, min_distances))


def measure_conformer_width(smiles: str) -> float:
    """Return the largest interatomic distance in Å in the default conformer of `smiles`."""
    return float(pdist(_get_default_conformer(smiles)).max(initial=0))


def embed_conformers(smiles: str, max_count: int, seed: int) -> np.ndarray:
    """Return up to `max_count` conformers of `smiles`, (conformers, atoms, 3) in Å, of random chirality.

    Raises:
        InputError: If RDKit finds no conformer.
    """
    molecule = build_molecule_graph(smiles)
    with rdBase.BlockLogs():
        for use_heuristics in (True, False):  # strained rings violate RDKit's heuristics
            conformer_ids = rdDistGeom.EmbedMultipleConfs(
                molecule,
                max_count,
                randomSeed=seed,
                useBasicKnowledge=use_heuristics,
                useExpTorsionAnglePrefs=use_heuristics,
            )
            if conformer_ids:
                return np.array([conformer.GetPositions() for conformer in molecule.GetConformers()])
    raise InputError(f"{smiles!r} has no geometry in three dimensions: check its rings")


def orient_toward_surface(positions: np.ndarray, binding_atom_mask: np.ndarray) -> np.ndarray:
    """Return `positions` (atoms, 3) with the binding atoms level, lowest and centered on the origin."""
    positions = positions - positions[binding_atom_mask].mean(axis=0)
    if len(positions) == 1:
        return positions
    # The up direction points to the centroid, and is normal to the line or plane of the binding atoms.
    scatter_matrix = positions[binding_atom_mask].T @ positions[binding_atom_mask]
    centroid = positions.mean(axis=0) + SYMMETRY_BREAKING_SHIFT / 50
    up_direction = np.linalg.solve(scatter_matrix + 0.05 * np.eye(3), centroid)
    return Rotation.align_vectors([0, 0, 1], up_direction)[0].apply(positions)


def lower_onto_slab(
    positions: np.ndarray, slab_positions: np.ndarray, min_distances: np.ndarray
) -> np.ndarray:
    """Return `positions` shifted along z to where, coming from above, the first pair reaches its distance.

    Args:
        positions: The adsorbate in Å, (atoms, 3).
        slab_positions: The slab with its periodic images in Å, (slab atoms, 3).
        min_distances: In Å, (atoms, slab atoms).
    """
    offsets = slab_positions - positions[:, None]
    squared_contact_heights = min_distances**2 - (offsets[..., :2] ** 2).sum(axis=-1)
    shifts = offsets[..., 2] + np.sqrt(np.maximum(squared_contact_heights, 0))
    # If no pair can touch, the laterally closest pair decides.
    can_touch = squared_contact_heights >= min(squared_contact_heights.max(), 0)
    return positions + np.array([0, 0, shifts[can_touch].max()])


@lru_cache(maxsize=4096)
def _get_default_conformer(smiles: str) -> np.ndarray:
    return embed_conformers(smiles, max_count=1, seed=1)[0]
