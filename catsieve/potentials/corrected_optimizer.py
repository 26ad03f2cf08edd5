"""The next geometry of a relaxation and its estimated final energy, from a potential corrected by DFT steps.

Both are pure functions of the steps so far, so a relaxation that resumes from them takes the same path.
"""

import logging
import math
from collections.abc import Mapping, Sequence
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
from ase import Atoms
from ase.calculators.singlepoint import SinglePointCalculator

from catsieve.core.jobs import Step
from catsieve.potentials.interface import Potential
from catsieve.potentials.optimizer import (
    MAX_SAMPLE_COUNT,
    ForceSample,
    SpringCoordinates,
    TrustRegion,
    build_basis,
    find_model_minimum,
    make_force_sample,
)
from catsieve.potentials.sources import PotentialSource

log = logging.getLogger(__name__)

ROUGH_FORCE_NOISE = 0.04  # of a rough step's largest force: the error of a typical component

PRERELAXATION_RADIUS = 3.0  # √eV
MAX_PRERELAXATION_DISPLACEMENT_ANGSTROM = 0.6

# A pre-relaxed geometry is rejected if the springs predict that DFT lowers its energy by more than this.
MAX_PRERELAXED_EXCESS_EV = 0.4
MAX_PRERELAXED_EXCESS_EV_PER_ATOM = 0.02  # added for each free atom
MIN_RESTART_DISTANCE_ANGSTROM = 0.2  # Closer to the start, a rejected geometry is as good as the start.

# The terms of an estimate's error. A long step follows a soft mode, which may lead much further down.
MIN_ESTIMATE_SIGMA_EV = 0.01
RELATIVE_ESTIMATE_SIGMAS = (0.5, 0.2)  # of the predicted energy change, at potential weights of 0 and 1
ESTIMATE_SIGMA_PER_SQUARED_STEP = 0.3  # eV/Å²
REJECTED_ESTIMATE_SIGMA_EV = 2.0


class Proposal(NamedTuple):
    """The estimated minimum, which is the geometry of the next force call."""

    positions: np.ndarray  # (atoms, 3) in Å
    energy: float  # the estimated total energy of the relaxed structure, in eV
    sigma: float  # an uncalibrated error of `energy`, in eV


class PotentialError(Exception):
    """The potential could not be loaded, or gave no finite result."""


def apply_constraints(template: Atoms, step: Step) -> tuple[float, np.ndarray]:
    """Return the energy in eV and the forces (atoms, 3) of `step` under the constraints of `template`."""
    atoms = template.copy()
    atoms.positions = step.positions
    atoms.calc = SinglePointCalculator(atoms, energy=step.energy, forces=step.forces)
    return float(atoms.get_potential_energy()), atoms.get_forces()


class CorrectedOptimizer:
    """Proposes the geometries of one relaxation. Without a usable potential, they are BondOptimizer's.

    Args:
        start: The job's own initial geometry, with its constraints.
        potential_record: The record of a `PotentialSource`, or None. It is loaded when it is first needed.
    """

    def __init__(self, start: Atoms, potential_record: Mapping[str, Any] | None) -> None:
        self._start = start
        self._potential_record = potential_record
        self._potential_results: dict[bytes, tuple[float, np.ndarray]] = {}

    def prerelax(self, positions: np.ndarray, relaxed_mask: np.ndarray) -> np.ndarray:
        """Return the potential's minimum near `positions` (atoms, 3), or `positions` if the potential fails.

        Args:
            positions: Where the search starts, in Å.
            relaxed_mask: The atoms of the start that are at a DFT minimum on their own, such as a clean
                slab's. The potential's forces on them are therefore errors, and are subtracted.
        """
        atoms = self._build_atoms(positions)
        force_errors = np.zeros_like(positions)

        def evaluate_model(trial_positions: np.ndarray) -> tuple[float, np.ndarray]:
            energy, forces = self._evaluate_constrained(atoms, trial_positions)
            return energy + (force_errors * (trial_positions - positions)).sum(), forces - force_errors

        try:
            if relaxed_mask.any():
                relaxed_atoms = self._start.copy()
                relaxed_atoms.set_constraint()  # Not every constraint can be sliced.
                force_errors[relaxed_mask] = self._evaluate_potential(relaxed_atoms[relaxed_mask]).forces
            free_atom_mask = self._evaluate_constrained(atoms, positions)[1].any(axis=1)
            if not free_atom_mask.any():
                return positions
            coordinates = SpringCoordinates(atoms, free_atom_mask)
            basis = build_basis(atoms, coordinates)
            gradient_norm = float(np.linalg.norm(evaluate_model(positions)[1].ravel() @ basis))
            region = TrustRegion(coordinates, PRERELAXATION_RADIUS, MAX_PRERELAXATION_DISPLACEMENT_ANGSTROM)
            atoms.set_positions(region.minimize(evaluate_model, basis, gradient_norm, is_expensive=True))
        except PotentialError as error:
            log.warning("no pre-relaxation: %s", error)
        return atoms.get_positions()

    def propose(self, steps: Sequence[Step]) -> Proposal:
        """Return the estimated minimum after `steps`, which are all of the relaxation's force calls."""
        last_energy, last_forces = apply_constraints(self._start, steps[-1])
        if not last_forces.any():
            return Proposal(steps[-1].positions, last_energy, MIN_ESTIMATE_SIGMA_EV)
        atoms = self._build_atoms(steps[-1].positions)
        potential = partial(self._evaluate_constrained, atoms) if self._potential_record else None
        head_start_length = np.linalg.norm(steps[0].positions - self._start.positions, axis=1).max()
        is_prerelaxed = potential is not None and not np.isclose(head_start_length, 0)
        if is_prerelaxed and self._is_far_from_minimum(steps[0]):
            potential = None
            if head_start_length > MIN_RESTART_DISTANCE_ANGSTROM:
                if len(steps) == 1:
                    return Proposal(self._start.get_positions(), last_energy, REJECTED_ESTIMATE_SIGMA_EV)
                steps = steps[1:]

        samples = [self._make_sample(step) for step in steps[-MAX_SAMPLE_COUNT:]]
        try:
            minimum = find_model_minimum(atoms, samples, potential)
        except PotentialError as error:
            log.warning("a step without the potential: %s", error)
            minimum = find_model_minimum(atoms, samples)
        atoms.set_positions(minimum.positions)
        sigma = math.hypot(
            MIN_ESTIMATE_SIGMA_EV,
            np.interp(minimum.potential_weight, (0, 1), RELATIVE_ESTIMATE_SIGMAS) * minimum.energy_change,
            ESTIMATE_SIGMA_PER_SQUARED_STEP * ((atoms.positions - steps[-1].positions) ** 2).sum(),
        )
        return Proposal(atoms.get_positions(), last_energy + minimum.energy_change, sigma)

    def _is_far_from_minimum(self, step: Step) -> bool:
        forces = apply_constraints(self._start, step)[1]
        free_atom_mask = forces.any(axis=1)
        coordinates = SpringCoordinates(self._build_atoms(step.positions), free_atom_mask)
        excess_energy = forces.ravel() @ coordinates.compute_newton_steps(forces.ravel()) / 2
        limit = MAX_PRERELAXED_EXCESS_EV + MAX_PRERELAXED_EXCESS_EV_PER_ATOM * free_atom_mask.sum()
        return bool(excess_energy > limit)

    def _make_sample(self, step: Step) -> ForceSample:
        forces = apply_constraints(self._start, step)[1]
        noise = ROUGH_FORCE_NOISE * np.linalg.norm(forces, axis=1).max() if step.is_rough else 0.0
        return make_force_sample(step.positions, forces, noise)

    def _build_atoms(self, positions: np.ndarray) -> Atoms:
        atoms = self._start.copy()
        atoms.positions = positions
        return atoms

    def _evaluate_constrained(self, current: Atoms, positions: np.ndarray) -> tuple[float, np.ndarray]:
        """Return the potential's energy and forces after a constrained move from `current` to `positions`."""
        atoms = current.copy()
        atoms.set_positions(positions)
        key = atoms.positions.tobytes()
        if key not in self._potential_results:
            self._potential_results[key] = apply_constraints(atoms, self._evaluate_potential(atoms))
        return self._potential_results[key]

    def _evaluate_potential(self, atoms: Atoms) -> Step:
        try:
            evaluation = self._potential.evaluate([atoms])
        except Exception as error:  # A user's calculator may raise anything, and DFT can go on without it.
            raise PotentialError(f"{type(error).__name__}: {error}") from error
        step = Step(atoms.positions, float(evaluation.energies[0]), np.asarray(evaluation.forces[0], float))
        if not (np.isfinite(step.energy) and np.isfinite(step.forces).all()):
            raise PotentialError("the potential's energy or a force is not a number")
        return step

    @cached_property
    def _potential(self) -> Potential:
        return PotentialSource.from_record(self._potential_record or {}).load()
