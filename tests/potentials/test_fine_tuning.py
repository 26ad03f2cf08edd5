"""Training a small TensorNet on EMT."""

import numpy as np
import pytest
import torch
from ase.build import add_adsorbate, fcc100
from ase.calculators.emt import EMT
from ase.constraints import FixAtoms

from catsieve.core.jobs import Step
from catsieve.potentials import fine_tuning
from catsieve.potentials.fine_tuning import LabeledRun, compute_force_error, train_network
from catsieve.potentials.tensornet_potential import TensorNetPotential, load_network, load_potential


def build_run(seed, energy_per_atom=0.0, fixed_force=0.0):
    atoms = fcc100("Cu", (1, 1, 2), vacuum=5)
    add_adsorbate(atoms, "O", 1.0, "hollow")
    atoms.set_tags([0, 0, 2])
    atoms.set_constraint(FixAtoms([0]))
    atoms.rattle(0.1, seed=seed)
    atoms.calc = EMT()
    forces = atoms.get_forces()
    forces[0] = fixed_force
    energy = atoms.get_potential_energy() + energy_per_atom * len(atoms)
    return LabeledRun(atoms.copy(), [Step(atoms.get_positions(), energy, forces)])


def train_potential(directory, runs, sample_count):
    network = load_network(directory, "cpu")
    train_network(network, runs, sample_count)
    return TensorNetPotential(network)


def test_training_lowers_the_error_on_other_runs(tiny_model, monkeypatch):
    monkeypatch.setattr(fine_tuning, "LEARNING_RATE", 0.03)  # random weights are far from any minimum
    held_out = [build_run(seed) for seed in range(8, 12)]
    tuned = train_potential(tiny_model, [build_run(seed) for seed in range(8)], 40)
    assert compute_force_error(tuned, held_out) < 0.8 * compute_force_error(
        load_potential(tiny_model), held_out
    )


def test_training_ignores_the_zero_of_energy_and_the_forces_on_fixed_atoms(tiny_model):
    plain = train_potential(tiny_model, [build_run(seed) for seed in range(3)], 6)
    shifted = train_potential(tiny_model, [build_run(seed, -2900.0, 5.0) for seed in range(3)], 6)
    torch.testing.assert_close(plain.network.state_dict(), shifted.network.state_dict(), atol=1e-4, rtol=0)


def test_force_error_weights_the_adsorbate_and_omits_fixed_atoms(tiny_model):
    potential = load_potential(tiny_model)
    atoms = build_run(0).atoms
    forces = potential.evaluate([atoms]).forces[0] + np.diag([9.0, 0.6, 0.12])
    run = LabeledRun(atoms, [Step(atoms.positions, 0.0, forces)])
    assert compute_force_error(potential, [run]) == pytest.approx((0.6 + 5 * 0.12) / 6, abs=1e-5)
