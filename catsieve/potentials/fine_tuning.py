"""Training a TensorNet on DFT energies and forces, and measuring its force error."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from ase import Atoms
from ase.data import chemical_symbols

from catsieve.core.jobs import ADSORBATE_TAG, Step
from catsieve.potentials.interface import Potential
from catsieve.potentials.tensornet import TensorNet
from catsieve.structures.constraints import get_fixed_mask

BATCH_SIZE = 2
LEARNING_RATE = 1e-3
WARMUP_FRACTION = 0.1
MAX_GRADIENT_NORM = 1.0
ADSORBATE_WEIGHT = 5.0  # relative to a free slab atom; the adsorbate has the larger errors, and moves most
ENERGY_WEIGHT_PER_ANGSTROM = 0.1
HUBER_DELTA = 0.02  # eV/Å and eV; larger errors count linearly, so a rough SCF does little harm
MAX_EVALUATED_STEP_COUNT = 4  # of each run; consecutive steps have nearly the same error


class LabeledRun(NamedTuple):
    """The DFT steps of one relaxation. `atoms` gives their elements, cell, tags and constraints."""

    atoms: Atoms
    steps: Sequence[Step]

    def build_atoms(self, step: Step) -> Atoms:
        """Return the structure of one of `steps`."""
        atoms = self.atoms.copy()
        atoms.positions = step.positions
        return atoms

    def select_steps(self) -> list[Step]:
        """Return up to MAX_EVALUATED_STEP_COUNT evenly spaced steps."""
        count = min(len(self.steps), MAX_EVALUATED_STEP_COUNT)
        return [self.steps[index] for index in np.linspace(0, len(self.steps) - 1, count).astype(int)]

    def get_force_weights(self) -> np.ndarray:
        """Return (atoms,) weights that sum to 1. A fixed atom has 0, as many outputs omit its force."""
        weights = np.where(self.atoms.get_tags() == ADSORBATE_TAG, ADSORBATE_WEIGHT, 1.0)
        weights[get_fixed_mask(self.atoms)] = 0
        return weights / max(weights.sum(), 1)


def train_network(network: TensorNet, runs: Sequence[LabeledRun], sample_count: int, seed: int = 0) -> None:
    """Train `network` in place.

    Args:
        network: From `load_network`. Its element energies stay, so it keeps its own zero of energy.
        runs: All with the same DFT settings. Each is sampled equally often, whatever its length.
        sample_count: The number of steps to draw, with replacement.
        seed: Seeds the draws.
    """
    energy_offsets = _fit_energy_offsets(network, runs)
    generator = np.random.default_rng(seed)
    update_count = max(sample_count // BATCH_SIZE, 1)
    optimizer = torch.optim.Adam(network.train().parameters(), LEARNING_RATE, fused=True)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer,
        lambda index: min((index + 1) / (WARMUP_FRACTION * update_count), 1) * (1 - index / update_count),
    )
    for _ in range(update_count):
        optimizer.zero_grad()
        for index in generator.integers(len(runs), size=BATCH_SIZE).tolist():
            run = runs[index]
            step = run.steps[int(generator.integers(len(run.steps)))]
            _compute_loss(network, run, step, energy_offsets[index]).backward()
        torch.nn.utils.clip_grad_norm_(network.parameters(), MAX_GRADIENT_NORM)
        optimizer.step()
        schedule.step()
    network.eval()


def compute_force_error(potential: Potential, runs: Sequence[LabeledRun]) -> float:
    """Return the mean length in eV/Å of the error of `potential`'s forces, weighted as in training."""
    errors = []
    for run in runs:
        steps = run.select_steps()
        predicted = potential.evaluate([run.build_atoms(step) for step in steps]).forces
        lengths = np.linalg.norm(np.subtract(predicted, [step.forces for step in steps]), axis=2)
        errors.append(lengths.mean(axis=0) @ run.get_force_weights())
    return float(np.mean(errors))


def _fit_energy_offsets(network: TensorNet, runs: Sequence[LabeledRun]) -> np.ndarray:
    """Return each run's DFT zero of energy minus the network's, in eV, as a sum over its atoms."""
    network.eval()
    differences = []
    for run in runs:
        graph = network.build_graph([run.build_atoms(run.steps[-1])])
        differences.append(run.steps[-1].energy - network(graph).energies.item())
    counts = np.array([np.bincount(run.atoms.numbers, minlength=len(chemical_symbols)) for run in runs])
    return counts @ np.linalg.lstsq(counts, differences)[0]


def _compute_loss(network: TensorNet, run: LabeledRun, step: Step, energy_offset: float) -> torch.Tensor:
    energies, forces, _ = network(network.build_graph([run.build_atoms(step)]))
    force_errors = (forces[0] - forces.new_tensor(step.forces)).square().sum(dim=1)
    energy_error = (energies[0] + energy_offset - step.energy).square().to(forces)
    force_loss = (force_errors + HUBER_DELTA**2).sqrt() @ forces.new_tensor(run.get_force_weights())
    return force_loss + ENERGY_WEIGHT_PER_ANGSTROM * (energy_error + HUBER_DELTA**2).sqrt()
