import numpy as np
import pytest
from ase import Atoms
from ase.build import add_adsorbate, fcc100, fcc111, molecule
from ase.calculators.emt import EMT
from ase.constraints import FixAtoms, FixBondLength, FixCartesian, FixedLine, FixedPlane, FixScaled
from ase.optimize import BFGS

from catsieve.potentials.optimizer import BondOptimizer, ForceSample, SpringCoordinates, SpringGP


def build_rattled_slab(seed, size=(2, 2, 3)):
    """Return a random metal slab with an adatom, a fixed bottom layer, and the other atoms displaced."""
    rng = np.random.default_rng(seed)
    build_slab, site = [(fcc111, "fcc"), (fcc100, "hollow")][seed % 2]
    atoms = build_slab(rng.choice(["Cu", "Pt", "Ag", "Ni"]), size, vacuum=6)
    add_adsorbate(atoms, rng.choice(["O", "N", "C", "Au"]), 1.7, site)
    fixed_mask = atoms.get_tags() == size[2]
    atoms.positions[~fixed_mask] += rng.normal(0, 0.06, (sum(~fixed_mask), 3))
    atoms.set_constraint(FixAtoms(mask=fixed_mask))
    return atoms


def relax_with_emt(start, optimizer_class, fmax):
    """Return a relaxed copy of `start`, and the number of steps."""
    atoms = start.copy()
    atoms.calc = EMT()
    optimizer = optimizer_class(atoms, logfile=None)
    assert optimizer.run(fmax, steps=200)
    return atoms, optimizer.nsteps


def test_optimizer_reaches_bfgs_minima_in_under_half_the_steps():
    step_count = 0
    bfgs_step_count = 0
    large_slab = build_rattled_slab(6, size=(4, 4, 3))
    for start in [*map(build_rattled_slab, range(6)), large_slab]:
        relaxed, steps = relax_with_emt(start, BondOptimizer, 0.01)
        expected, bfgs_steps = relax_with_emt(start, BFGS, 0.01)
        assert relaxed.get_potential_energy() == pytest.approx(expected.get_potential_energy(), abs=0.002)
        step_count += steps
        bfgs_step_count += bfgs_steps
    assert step_count < bfgs_step_count / 2


@pytest.mark.parametrize(
    "start", [build_rattled_slab(7), molecule("H2O"), molecule("CO2"), Atoms("Cu2", [(0, 0, 0), (0, 0, 3.5)])]
)
def test_optimizer_converges_to_tight_tolerance(start):
    relaxed, _ = relax_with_emt(start, BondOptimizer, 1e-4)
    assert abs(relaxed.get_forces()).max() < 1e-4


@pytest.mark.parametrize(
    "constraint",
    [
        FixedLine(12, (0, 1, 1)),
        FixedPlane(12, (1, 0, 1)),
        FixCartesian(12, (False, False, True)),
        FixScaled(12, (True, False, False)),
        FixBondLength(8, 12),
    ],
)
def test_optimizer_obeys_constraint(constraint):
    start = build_rattled_slab(2)
    start.constraints.append(constraint)
    relaxed, _ = relax_with_emt(start, BondOptimizer, 0.005)
    expected, _ = relax_with_emt(start, BFGS, 0.005)
    assert relaxed.get_potential_energy() == pytest.approx(expected.get_potential_energy(), abs=0.002)
    start.set_positions(relaxed.positions)  # applies the constraints
    assert start.positions == pytest.approx(relaxed.positions, abs=1e-8)


def test_noisy_forces_cost_few_extra_steps():
    class NoisyEmt(EMT):
        def calculate(self, *args, **kwargs):
            super().calculate(*args, **kwargs)
            forces = self.results["forces"]
            optimizer.noise = 0.05 * abs(forces[4:]).max()
            self.results["forces"] = forces + rng.normal(0, optimizer.noise, forces.shape)

    rng = np.random.default_rng(0)
    atoms = build_rattled_slab(3)
    expected, step_count = relax_with_emt(atoms, BondOptimizer, 0.02)
    atoms.calc = NoisyEmt()
    optimizer = BondOptimizer(atoms, logfile=None)
    assert optimizer.run(0.02, steps=step_count + 4)
    assert atoms.get_potential_energy() == pytest.approx(expected.get_potential_energy(), abs=0.002)


@pytest.mark.parametrize("seed", range(3))
def test_gp_energy_and_gradient_reproduce_sampled_forces(seed):
    rng = np.random.default_rng(seed)
    atoms = build_rattled_slab(seed)
    atoms.set_constraint()
    atoms.calc = EMT()
    samples = []
    for _ in range(4):
        atoms.rattle(0.04, rng=rng)
        samples.append(ForceSample(atoms.get_positions(), atoms.get_forces(), 1e-5))
    coordinates = SpringCoordinates(atoms, np.ones(len(atoms), bool))
    model = SpringGP(coordinates, samples, np.eye(atoms.positions.size))

    for positions, forces, _ in samples:
        point, jacobian = coordinates(positions)
        assert jacobian.T @ model(point)[1] == pytest.approx(-forces.ravel(), abs=1e-3)
        step = rng.normal(0, 1e-5, positions.shape)
        energy_change = (
            model(coordinates(positions + step)[0])[0] - model(coordinates(positions - step)[0])[0]
        )
        assert energy_change / 2 == pytest.approx(-(forces * step).sum(), abs=1e-7)
