"""Batched, cached relaxation of structures on a potential."""

import hashlib
import json
from collections.abc import Sequence
from functools import lru_cache
from itertools import batched
from pathlib import Path

import numpy as np
from ase import Atoms
from ase.constraints import FixAtoms
from ase.data import covalent_radii

from catsieve.core.files import get_cache_directory
from catsieve.core.jobs import ADSORBATE_TAG
from catsieve.potentials.batched_bfgs import minimize_batch
from catsieve.potentials.interface import Potential
from catsieve.potentials.pairs import Pairs, find_pairs
from catsieve.potentials.relaxation_cache import RelaxationCache, RelaxedStructure
from catsieve.potentials.sources import PotentialSource
from catsieve.structures.constraints import get_fixed_mask
from catsieve.structures.slabs import (
    LAYER_GAP_ANGSTROM,
    MIN_VACUUM_ANGSTROM,
    compute_upright_pose,
    find_vacuum_gaps,
)

# Part of the cache's path. Increase it with any change here that alters what a record means.
RELAXATION_VERSION = 1
FMAX_EV_PER_ANGSTROM = 0.05
MAX_STEP_COUNT = 60
MAX_STEP_ANGSTROM = 0.25
BATCH_SIZE = 128  # structures that are relaxed together, and cached in one file
KEY_RESOLUTION_ANGSTROM = 1e-4

# Distances as fractions of the sum of two covalent radii. Potentials have no training data below real bonds'
# 0.7, and there their energy can fall without bound.
OVERLAP_RATIO = 0.65
SEPARATED_RATIO = 0.75
COLLAPSED_RATIO = 0.5
MAX_SEPARATION_STEPS = 20

# The initial Hessian is that of a spring between each two atoms. Its stiffness in eV/Å² is
# SPRING_SCALE / bond**SPRING_POWER * exp(-SPRING_DECAY * (distance - bond)), with bond the sum of the radii.
SPRING_SCALE = 50.0
SPRING_POWER = 2.6
SPRING_DECAY_PER_ANGSTROM = 2.5
TRANSVERSE_STIFFNESS_FRACTION = 0.03
CARTESIAN_STIFFNESS = 0.3  # eV/Å², for the motions that strain no spring

PAIR_CUTOFF_ANGSTROM = 4.5
CONTACT_DECAY_ANGSTROM = 0.4  # of a pair's weight in the pooled features, with its distance beyond a bond


def relax_structures(source: PotentialSource, structures: Sequence[Atoms]) -> list[RelaxedStructure]:
    """Relax `structures` at fixed cell, or read the results from the cache.

    Constraints are honored. A slab without any has its lower half fixed. The potential is loaded only if a
    result is not cached, and results are cached batch by batch, so an interrupted call loses little.

    Args:
        source: The potential.
        structures: Slabs, whose adsorbate has tag 2, molecules or crystals. They are not modified.

    Returns:
        One record for each structure. Equal structures share a record. One that the potential fails on, or
        has no parameters for, has NaN energies.

    Raises:
        InputError: If the potential cannot be loaded.
    """
    cache = _open_cache(get_cache_directory() / "relaxations" / f"{source.fingerprint}-{RELAXATION_VERSION}")
    keys = [_compute_key(atoms) for atoms in structures]
    records = cache.read_records(keys)
    missing = {key: atoms for key, atoms in zip(keys, structures, strict=True) if key not in records}
    symbols = {symbol for atoms in missing.values() for symbol in atoms.symbols.species()}
    unsupported_symbols = source.find_unsupported(symbols) if symbols else []
    for key in [key for key, atoms in missing.items() if atoms.symbols.species() & set(unsupported_symbols)]:
        records[key] = RelaxedStructure.make_failed(missing.pop(key), source.load().feature_count)
    for batch_keys in batched(missing, BATCH_SIZE):  # noqa: B911
        results = _relax_together(source.load(), [missing[key] for key in batch_keys])
        new_records = dict(zip(batch_keys, results, strict=True))
        # A calculator's failure may be transient.
        cache.write_records({key: new for key, new in new_records.items() if np.isfinite(new.start_energy)})
        records |= new_records
    return [records[key] for key in keys]


def find_lower_half(atoms: Atoms) -> np.ndarray:
    """Return a mask (atoms,) of a slab's lower half, with any middle layer. All False if it is not a slab."""
    is_adsorbate = atoms.get_tags() == ADSORBATE_TAG
    gap_widths = find_vacuum_gaps(atoms.cell.complete().array, atoms.positions)[0]
    has_vacuum = gap_widths >= MIN_VACUUM_ANGSTROM
    is_slab = atoms.pbc.sum() == 2 or (atoms.pbc.all() and has_vacuum.sum() == 1)
    if not is_slab or is_adsorbate.all():
        return np.zeros(len(atoms), bool)
    heights = compute_upright_pose(atoms, is_adsorbate if is_adsorbate.any() else None).positions[:, 2]
    middle = (heights[~is_adsorbate].min() + heights[~is_adsorbate].max()) / 2
    return ~is_adsorbate & (heights < middle + LAYER_GAP_ANGSTROM / 2)


class _Relaxation:
    """One structure's state in a batch. Displacements and gradients cover only its free atoms."""

    def __init__(self, structure: Atoms) -> None:
        self.atoms = structure.copy()
        if not self.atoms.constraints:
            self.atoms.set_constraint(FixAtoms(mask=find_lower_half(structure)))
        self.free_indices = np.flatnonzero(~get_fixed_mask(self.atoms))
        self.size = 3 * len(self.free_indices)
        _separate_overlapping_atoms(self.atoms)
        self._start_positions = self.atoms.get_positions()
        self._energies: list[float] = []

    def move_atoms(self, displacements: np.ndarray) -> Atoms:
        """Return the structure at `displacements` from its start."""
        positions = self._start_positions.copy()
        positions[self.free_indices] += displacements[: self.size].reshape(-1, 3)
        self.atoms.set_positions(positions)
        return self.atoms

    def add_evaluation(
        self, energy: float, forces: np.ndarray, features: np.ndarray
    ) -> tuple[float, np.ndarray]:
        """Record the results at the current geometry, and return the energy and gradient to minimize."""
        if not (np.isfinite(energy) and np.isfinite(forces).all()):
            energy = np.inf  # rejects a step, and ends the relaxation at the start
            forces = np.zeros_like(forces)
        for constraint in self.atoms.constraints:
            constraint.adjust_forces(self.atoms, forces)
            if hasattr(constraint, "adjust_potential_energy"):
                energy += constraint.adjust_potential_energy(self.atoms)
        if not self._energies or energy < min(self._energies):
            self._best = (self.atoms.get_positions(), forces, features)
        self._energies.append(energy)
        return energy, -forces[self.free_indices].ravel()

    def build_record(self) -> RelaxedStructure:
        """Return the record of the lowest geometry."""
        positions, forces, features = self._best
        self.atoms.positions = positions
        pairs, distances, bonds = _measure_pairs(self.atoms)
        is_evaluated = np.isfinite(self._energies[0])
        is_valid = is_evaluated and (distances > COLLAPSED_RATIO * bonds).all()
        return RelaxedStructure(
            energy=float(min(self._energies)) if is_valid else np.nan,
            start_energy=float(self._energies[0]) if is_evaluated else np.nan,
            positions=positions if is_valid else self._start_positions,
            force_calls=len(self._energies),
            is_converged=bool(is_valid and np.linalg.norm(forces, axis=1).max() <= FMAX_EV_PER_ANGSTROM),
            features=_pool_features(self.atoms, features, pairs, distances, bonds),
            feature_sums=features.sum(axis=0).astype(np.float32),
        )


def _relax_together(potential: Potential, structures: Sequence[Atoms]) -> list[RelaxedStructure]:
    relaxations = [_Relaxation(atoms) for atoms in structures]
    # Smaller structures are padded with coordinates on which no force acts.
    padded_size = max(3, *(relaxation.size for relaxation in relaxations))
    hessians = np.tile(CARTESIAN_STIFFNESS * np.eye(padded_size), (len(relaxations), 1, 1))
    for hessian, relaxation in zip(hessians, relaxations, strict=True):
        size = relaxation.size
        hessian[:size, :size] += _build_spring_hessian(relaxation.atoms, relaxation.free_indices)

    def evaluate_rows(displacements: np.ndarray, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        active = [relaxations[row] for row in rows]
        moved = [relaxation.move_atoms(row) for relaxation, row in zip(active, displacements, strict=True)]
        evaluation = potential.evaluate(moved)
        energies = np.empty(len(rows))
        gradients = np.zeros_like(displacements)
        for index, relaxation in enumerate(active):
            energies[index], gradients[index, : relaxation.size] = relaxation.add_evaluation(
                evaluation.energies[index], evaluation.forces[index], evaluation.features[index]
            )
        return energies, gradients

    minimize_batch(evaluate_rows, hessians, MAX_STEP_COUNT, FMAX_EV_PER_ANGSTROM, MAX_STEP_ANGSTROM)
    return [relaxation.build_record() for relaxation in relaxations]


def _measure_pairs(atoms: Atoms) -> tuple[Pairs, np.ndarray, np.ndarray]:
    """Return the close pairs, their distances, and the sums of their covalent radii."""
    pairs = find_pairs(atoms, PAIR_CUTOFF_ANGSTROM)
    radii = covalent_radii[atoms.numbers]
    distances = np.linalg.norm(pairs.vectors, axis=1).clip(min=1e-9)
    return pairs, distances, radii[pairs.first] + radii[pairs.second]


def _separate_overlapping_atoms(atoms: Atoms) -> None:
    """Push apart, in place, the atoms that are far closer than any bond."""
    for _ in range(MAX_SEPARATION_STEPS):
        pairs, distances, bonds = _measure_pairs(atoms)
        is_overlapping = distances < OVERLAP_RATIO * bonds
        if not is_overlapping.any():
            return
        directions = pairs.vectors / distances[:, None]
        # Of two coincident atoms, the later one moves up.
        is_coincident = ~pairs.vectors.any(axis=1)
        directions[is_coincident, 2] = np.sign(pairs.second - pairs.first)[is_coincident]
        pushes = (SEPARATED_RATIO * bonds - distances)[:, None] / 2 * directions
        positions = atoms.get_positions()
        np.add.at(positions, pairs.second[is_overlapping], pushes[is_overlapping])
        atoms.set_positions(positions)


def _build_spring_hessian(atoms: Atoms, free_indices: np.ndarray) -> np.ndarray:
    """Return the springs' Hessian (3 * free atoms, 3 * free atoms) in eV/Å²."""
    pairs, distances, bonds = _measure_pairs(atoms)
    decay = np.exp(-SPRING_DECAY_PER_ANGSTROM * np.maximum(distances - bonds, -0.4))
    stiffness = SPRING_SCALE / bonds**SPRING_POWER * decay
    directions = pairs.vectors / distances[:, None]
    shapes = directions[:, :, None] * directions[:, None] + TRANSVERSE_STIFFNESS_FRACTION * np.eye(3)
    blocks = np.zeros((len(atoms), len(atoms), 3, 3))
    np.subtract.at(blocks, (pairs.first, pairs.second), stiffness[:, None, None] * shapes)
    blocks[np.diag_indices(len(atoms))] -= blocks.sum(axis=1)
    size = 3 * len(free_indices)
    return blocks[np.ix_(free_indices, free_indices)].swapaxes(1, 2).reshape(size, size)


def _pool_features(
    atoms: Atoms, features: np.ndarray, pairs: Pairs, distances: np.ndarray, bonds: np.ndarray
) -> np.ndarray:
    """Return `RelaxedStructure.features`. The weights are smooth functions of the geometry."""
    is_adsorbate = atoms.get_tags() == ADSORBATE_TAG
    is_contact = is_adsorbate[pairs.first] & ~is_adsorbate[pairs.second]
    envelopes = np.cos(np.pi / 2 * distances / PAIR_CUTOFF_ANGSTROM) ** 2
    contacts = is_contact * envelopes * np.exp((bonds - distances) / CONTACT_DECAY_ANGSTROM)
    binding_weights = np.bincount(pairs.first, contacts, len(atoms)) + 1e-6 * is_adsorbate  # if desorbed
    weights = np.array([is_adsorbate, binding_weights, np.bincount(pairs.second, contacts, len(atoms))])
    means = weights @ features / weights.sum(axis=1, keepdims=True).clip(min=1e-12)
    return means.ravel().astype(np.float16)


def _compute_key(atoms: Atoms) -> bytes:
    """Return a digest of all that a relaxation reads from `atoms`. It is the same on every machine."""
    reals = (
        atoms.cell.array,
        atoms.positions,
        atoms.get_initial_magnetic_moments(),
        atoms.get_initial_charges(),
    )
    # The offset keeps round numbers away from the boundaries between two keys.
    rounded = [np.rint(values / KEY_RESOLUTION_ANGSTROM + 0.137) for values in reals]
    integers = (atoms.pbc, atoms.numbers, atoms.get_tags() == ADSORBATE_TAG, get_fixed_mask(atoms), *rounded)
    others = [constraint.todict() for constraint in atoms.constraints if not isinstance(constraint, FixAtoms)]
    description = json.dumps([bool(atoms.constraints), others], default=lambda array: array.tolist())
    content = np.concatenate(integers, axis=None).astype("<i8").tobytes()
    return hashlib.sha256(description.encode() + content).digest()[:16]


@lru_cache(maxsize=4)
def _open_cache(directory: Path) -> RelaxationCache:
    """Return the cache in `directory`, whose index then serves this process's later calls."""
    return RelaxationCache(directory)
