"""The initial structure and the result of every relaxation, and the relaxation loop for ASE calculators."""

import math
import time
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from ase import Atoms
from ase.io import Trajectory

from catsieve.core.job_kinds import JobKind, System
from catsieve.core.jobs import Job, OutOfTime, Result, Step
from catsieve.potentials.corrected_optimizer import CorrectedOptimizer, apply_constraints
from catsieve.potentials.optimizer import make_optimizer
from catsieve.simulators.anomalies import find_anomaly, find_notes
from catsieve.simulators.checkpoints import Checkpoint
from catsieve.simulators.config import SimulatorConfig
from catsieve.simulators.early_stopping import EarlyStopMonitor
from catsieve.simulators.spin import compute_initial_moments
from catsieve.structures.moments import DOPANT_SIGNS

CRYSTAL_FMAX_FACTOR = 0.2  # Every slab inherits the crystal's residual strain.
STEP_DURATION_MARGIN = 1.25  # The next step may take this many times as long as the last.
ESTIMATE_ENERGY_TOLERANCE_EV = 0.005  # of a rough SCF whose energy becomes an estimate


def get_force_tolerance(config: SimulatorConfig, kind: JobKind) -> float:
    """Return the largest force in eV/Å that `config` allows in a converged job of this `kind`."""
    return config.fmax * (CRYSTAL_FMAX_FACTOR if kind.system is System.CRYSTAL else 1)


def prepare_atoms(job: Job, config: SimulatorConfig, frozen_f: Collection[str] = ()) -> Atoms:
    """Return a copy of the job's atoms with their initial moments, and a molecule centered in its box.

    Args:
        job: The job.
        config: The [simulator] section.
        frozen_f: The symbols of the elements whose pseudopotentials have the 4f shell in the core.
    """
    atoms = job.atoms.copy()
    element_moments = {
        symbol: element.moment for symbol, element in config.elements.items() if element.moment is not None
    }
    moments = compute_initial_moments(job, config.spin, element_moments, config.spin_rule, frozen_f)
    atoms.arrays.pop(DOPANT_SIGNS, None)
    atoms.set_initial_magnetic_moments(moments if moments.any() else None)
    if job.kind.system is System.MOLECULE:
        # Unequal sides split the degenerate orbitals of an open shell.
        atoms.cell = np.ptp(atoms.positions, axis=0) + 2 * config.gas_vacuum + [0.0, 0.1, 0.2]
        atoms.pbc = True
        atoms.center()
    return atoms


def make_converged_result(kind: JobKind, start: Atoms, end: Atoms, energy: float, force_calls: int) -> Result:
    """Return a "done" result, or an "anomalous" one if `end` does not represent the job.

    Args:
        kind: The job's kind.
        start: The initial geometry.
        end: The relaxed geometry.
        energy: The total energy in eV.
        force_calls: The number of force calls over all attempts.
    """
    if anomaly := find_anomaly(kind, start, end):
        return Result("anomalous", energy, end, anomaly, force_calls=force_calls)
    return Result("done", energy, end, notes=find_notes(kind, start, end), force_calls=force_calls)


def make_unconverged_result(kind: JobKind, start: Atoms, end: Atoms, reason: str, force_calls: int) -> Result:
    """Return a "failed" result with `reason`, followed by any anomaly between `start` and `end`."""
    reason = "; ".join(filter(None, [reason, find_anomaly(kind, start, end)]))
    return Result("failed", atoms=end, reason=reason, force_calls=force_calls)


def describe_step_limit(max_force: float | None, config: SimulatorConfig) -> str:
    """Return the reason for a run that used up `config.max_steps`. `max_force` is in eV/Å, if known."""
    state = (
        "the forces have not converged" if max_force is None else f"a force of {max_force:.3f} eV/Å is left"
    )
    return f"{state} after simulator.max_steps = {config.max_steps}"


def shift_moments_to_total(total: float, moments: np.ndarray) -> np.ndarray:
    """Return `moments` (atoms,) shifted equally so that they sum to `total`, in μB.

    Local moments omit the interstitial spin density, and a molecule's restart holds their sum fixed.
    """
    return moments + (total - moments.sum()) / len(moments)


def estimate_relaxation(
    job: Job, config: SimulatorConfig, steps: Sequence[Step], start: Atoms | None = None
) -> Result:
    """Return the "paused" result of a job whose force calls were made elsewhere.

    Args:
        job: The job. Its potential, if any, guides the estimate.
        config: The [simulator] section.
        steps: The force calls, at least one.
        start: The initial geometry in the coordinates of `steps`; by default from `prepare_atoms`.
    """
    if start is None:
        start = prepare_atoms(job, config)
    checkpoint = Checkpoint(start, len(steps), steps=tuple(steps))
    return _make_paused_result(CorrectedOptimizer(start, job.potential), checkpoint)


def relax_with_calculator(
    job: Job,
    calculator: Any,
    config: SimulatorConfig,
    directory: Path,
    deadline: float | None,
    start: Atoms | None = None,
) -> Result:
    """Relax a job's structure with an ASE calculator, and save a checkpoint after each force call.

    Args:
        job: The job. It pauses after `job.max_force_calls`, unless it is a crystal.
        calculator: The ASE calculator. Three attributes are optional. After a call, `converged` is False if
            the SCF failed, and `is_rough` is True if it ended early because a force certainly exceeds
            `fmax`. Before a call, `energy_tolerance` is set to the error in eV that a rough energy may have.
        config: The [simulator] section.
        directory: The attempt directory. The relaxation resumes from its checkpoint, if it has one.
        deadline: The `time.time()` by which to stop, or None.
        start: The initial geometry in the calculator's coordinates; by default from `prepare_atoms`.

    Raises:
        OutOfTime: Another step would end after `deadline`.
    """
    if start is None:
        start = prepare_atoms(job, config)
    relaxation = Relaxation(job, config, start, Checkpoint.load(directory, job, start), calculator)
    result = relaxation.evaluate_earlier_steps()
    step_seconds = 0.0
    while result is None:
        step_start_time = time.time()
        if step_seconds and deadline and step_start_time + STEP_DURATION_MARGIN * step_seconds > deadline:
            raise OutOfTime
        result = relaxation.run_step(directory)
        step_seconds = time.time() - step_start_time
    return replace(result, steps=relaxation.checkpoint.steps)


class Relaxation:
    """One attempt at a relaxation with an ASE calculator. See `relax_with_calculator` for the arguments."""

    def __init__(
        self, job: Job, config: SimulatorConfig, start: Atoms, checkpoint: Checkpoint, calculator: Any
    ) -> None:
        self.checkpoint = checkpoint
        self._job = job
        self._config = config
        self._start = start
        self._fmax = get_force_tolerance(config, job.kind)
        self._early_stop_monitor = EarlyStopMonitor(job, start, self._fmax)
        self._atoms = checkpoint.atoms.copy()
        self._atoms.calc = calculator
        self._optimizer = CorrectedOptimizer(start, job.potential)
        # A step has no cell, so a crystal records none, and restarts its optimizer in each attempt.
        self._cell_optimizer = None
        self._pause_force_calls = job.max_force_calls or math.inf
        if job.kind.system is System.CRYSTAL:
            self._cell_optimizer = make_optimizer(self._atoms, relax_cell=True, logfile=None)
            self._pause_force_calls = math.inf
        self._has_called = False

    def evaluate_earlier_steps(self) -> Result | None:
        """Return the result if the checkpoint's steps already decide it."""
        if not self.checkpoint.steps:
            return None
        *earlier_steps, last_step = self.checkpoint.steps
        for step in earlier_steps:
            self._early_stop_monitor.record_step(*self._measure_step(step))
        energy, max_force = self._measure_step(last_step)
        if last_step.is_rough and max_force <= self._fmax:  # Its SCF failed, so it gets another call.
            return None
        return self._find_result(energy, max_force, can_stop_early=True)

    def run_step(self, directory: Path) -> Result | None:
        """Move the atoms, make a force call and save it in `directory`. Return the result, if any."""
        atoms = self._atoms
        calculator = atoms.calc
        if self.checkpoint.steps:
            atoms.positions = self._optimizer.propose(self.checkpoint.steps).positions
        elif self._cell_optimizer and self._has_called:
            self._cell_optimizer.step()
        self._has_called = True
        force_calls = self.checkpoint.force_calls + 1
        if hasattr(calculator, "energy_tolerance"):
            will_pause = force_calls >= self._pause_force_calls
            calculator.energy_tolerance = ESTIMATE_ENERGY_TOLERANCE_EV if will_pause else math.inf

        forces = (self._cell_optimizer.atoms if self._cell_optimizer else atoms).get_forces()
        energy = float(atoms.get_potential_energy())  # at zero smearing
        max_force = float(np.linalg.norm(forces, axis=1).max())
        if not np.isfinite([energy, max_force]).all():
            return Result("failed", reason="the energy or a force is not a number", force_calls=force_calls)
        is_scf_converged = _is_scf_converged(calculator)
        is_rough = not is_scf_converged or bool(getattr(calculator, "is_rough", False))
        steps = self.checkpoint.steps
        if not self._cell_optimizer:
            raw_energy = float(atoms.get_potential_energy(apply_constraint=False))
            raw_forces = np.array(atoms.get_forces(apply_constraint=False), float)
            steps += (Step(atoms.get_positions(), raw_energy, raw_forces, is_rough),)
        end = _copy_with_calculated_moments(self._job.kind, atoms, self._start)
        self.checkpoint = replace(self.checkpoint, atoms=end, force_calls=force_calls, steps=steps)
        self.checkpoint.save(directory)
        _log_step(directory, atoms, f"{force_calls:4d} {energy:16.6f} eV {max_force:10.4f} eV/Å")

        # An SCF failure in an earlier step changes only the path, and not the final energy.
        if is_rough and max_force <= self._fmax:
            return Result(
                "failed", atoms=end, reason="the last SCF did not converge", force_calls=force_calls
            )
        return self._find_result(energy, max_force, can_stop_early=is_scf_converged)

    def _find_result(self, energy: float, max_force: float, can_stop_early: bool) -> Result | None:
        """Return the result if the relaxation ends at the checkpoint, whose energy and force are given."""
        kind = self._job.kind
        end = self.checkpoint.atoms
        force_calls = self.checkpoint.force_calls
        if max_force <= self._fmax:
            return make_converged_result(kind, self._start, end, energy, force_calls)
        if can_stop_early and (
            result := self._early_stop_monitor.evaluate_step(self.checkpoint, energy, max_force)
        ):
            return result
        if force_calls > self._config.max_steps:
            reason = describe_step_limit(max_force, self._config)
            return make_unconverged_result(kind, self._start, end, reason, force_calls)
        if force_calls >= self._pause_force_calls:
            return _make_paused_result(self._optimizer, self.checkpoint)
        return None

    def _measure_step(self, step: Step) -> tuple[float, float]:
        """Return the energy and the largest force of `step`, under the constraints."""
        energy, forces = apply_constraints(self._start, step)
        return energy, float(np.linalg.norm(forces, axis=1).max())


def _make_paused_result(optimizer: CorrectedOptimizer, checkpoint: Checkpoint) -> Result:
    proposal = optimizer.propose(checkpoint.steps)
    atoms = checkpoint.atoms.copy()
    atoms.positions = proposal.positions
    return Result(
        "paused",
        atoms=atoms,
        force_calls=checkpoint.force_calls,
        estimated_energy=proposal.energy,
        estimate_sigma=proposal.sigma,
        steps=checkpoint.steps,
    )


def _log_step(directory: Path, atoms: Atoms, line: str) -> None:
    """Append `line` to relax.log, and `atoms` with their calculated results to relax.traj."""
    with (directory / "relax.log").open("a", encoding="utf-8") as log_file:
        print(line, file=log_file)
    with Trajectory(directory / "relax.traj", "a") as trajectory:
        trajectory.write(atoms)


def _is_scf_converged(calculator: Any) -> bool:
    """Return whether the last SCF converged; True if `calculator` does not report it."""
    is_converged = getattr(calculator, "converged", None)
    return is_converged is None or bool(is_converged)


def _copy_with_calculated_moments(kind: JobKind, atoms: Atoms, start: Atoms) -> Atoms:
    """Copy `atoms`, with the constraints of `start`, and its calculated moments as initial ones."""
    snapshot = atoms.copy()
    snapshot.constraints = start.constraints
    if start.has("initial_magmoms"):
        with suppress(NotImplementedError, AttributeError):  # A potential may not compute moments.
            moments = atoms.get_magnetic_moments()
            if kind.system is System.MOLECULE:
                moments = shift_moments_to_total(atoms.get_magnetic_moment(), moments)
            snapshot.set_initial_magnetic_moments(moments)
    return snapshot
