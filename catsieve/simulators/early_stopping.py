"""Stopping a relaxation that cannot give its group a new lowest energy."""

from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
from ase import Atoms

from catsieve.core.jobs import Job, KnownMinimum, Result
from catsieve.simulators.anomalies import find_anomaly
from catsieve.simulators.checkpoints import Checkpoint
from catsieve.simulators.contacts import get_adsorbate_mask
from catsieve.structures.adsorbate_matching import is_same_adsorbate
from catsieve.structures.symmetry import SymmetryOperations, find_upright_operations

MAX_FORCE_TO_STOP = 0.5  # eV/Å. With a larger force, the final geometry is unpredictable.

# The rule for a known minimum.
MAX_DISTANCE_TO_MINIMUM_ANGSTROM = 0.2  # for each adsorbate atom
MAX_ENERGY_BELOW_MINIMUM_EV = 0.01
MAX_ENERGY_ABOVE_MINIMUM_EV = 0.1
SYMMETRY_TOLERANCE_ANGSTROM = 0.03  # of the relaxed clean slab

# The rule for an energy plateau.
MIN_PLATEAU_FORCE_CALLS = 15  # A shorter run finishes, because the surrogate learns from its energy.
PLATEAU_STEP_COUNT = 3
MAX_PLATEAU_ENERGY_RANGE_EV = 0.05
MAX_EXCESS_ENERGY_EV = 10.0  # A run further above the lowest minimum finishes, to be reported as implausible.


@dataclass
class EarlyStopMonitor:
    """Compares each step of a relaxation with `job.minima` and `job.ceiling`."""

    job: Job
    start: Atoms  # in the code's coordinates, which may be shifted along z from the job's
    fmax: float  # eV/Å
    _history: list[tuple[float, float]] = field(default_factory=list)  # each step's energy and largest force

    def record_step(self, energy: float, max_force: float) -> None:
        """Record the total energy in eV and the largest force in eV/Å of a step."""
        self._history.append((energy, max_force))

    def evaluate_step(self, checkpoint: Checkpoint, energy: float, max_force: float) -> Result | None:
        """Record a step, and return a "stopped" result if the relaxation should end there.

        Args:
            checkpoint: The step's geometry and force call count.
            energy: Its total energy in eV.
            max_force: Its largest force in eV/Å.
        """
        self.record_step(energy, max_force)
        if not self.fmax < max_force < MAX_FORCE_TO_STOP:
            return None
        atoms = checkpoint.atoms
        nearby_minima = (
            minimum for minimum in self.job.minima if self._is_near_minimum(minimum, atoms, energy)
        )
        if minimum := next(nearby_minima, None):
            reason = f"it was heading into the minimum of {minimum['name']}"
            facts = {"minimum": minimum["name"]}
        elif self._has_plateaued_above_ceiling(checkpoint.force_calls):
            lowest = self.job.minima[0]
            reason = f"it levelled off about {energy - lowest['total_energy']:.1f} eV above {lowest['name']}"
            if anomaly := find_anomaly(self.job.kind, self.start, atoms):
                reason += f"; {anomaly}"
            facts = {}
        else:
            return None
        return Result("stopped", atoms=atoms, reason=reason, force_calls=checkpoint.force_calls, facts=facts)

    def _has_plateaued_above_ceiling(self, force_calls: int) -> bool:
        if self.job.ceiling is None:
            return False
        if force_calls < MIN_PLATEAU_FORCE_CALLS or len(self._history) <= PLATEAU_STEP_COUNT:
            return False
        energies, forces = np.array(self._history[-PLATEAU_STEP_COUNT - 1 :]).T
        if energies.min() > self.job.minima[0]["total_energy"] + MAX_EXCESS_ENERGY_EV:
            return False
        is_flat = np.ptp(energies) < MAX_PLATEAU_ENERGY_RANGE_EV
        # A growing force means that the structure is leaving a saddle point, and its energy may fall far.
        is_force_decreasing = forces.argmin() == PLATEAU_STEP_COUNT
        return bool(energies.min() > self.job.ceiling and is_flat and is_force_decreasing)

    def _is_near_minimum(self, minimum: KnownMinimum, atoms: Atoms, energy: float) -> bool:
        """Compare `atoms` with `minimum`, up to slab symmetry and permutations of atoms of one element."""
        if not -MAX_ENERGY_BELOW_MINIMUM_EV < energy - minimum["total_energy"] < MAX_ENERGY_ABOVE_MINIMUM_EV:
            return False
        is_adsorbate = get_adsorbate_mask(atoms)
        numbers = atoms.numbers[is_adsorbate]
        positions = (self.job.atoms.positions + atoms.positions - self.start.positions)[is_adsorbate]
        return is_same_adsorbate(
            Atoms(numbers, minimum["positions"], cell=self.job.atoms.cell),
            Atoms(numbers, positions, cell=self.job.atoms.cell),
            self._symmetry_operations,
            MAX_DISTANCE_TO_MINIMUM_ANGSTROM,
        )

    @cached_property
    def _symmetry_operations(self) -> SymmetryOperations:
        """The clean slab's rotations and translations that preserve its top face and its moments."""
        is_slab = ~get_adsorbate_mask(self.job.atoms)
        slab = Atoms(
            self.job.atoms.numbers[is_slab],
            self.job.atoms.positions[is_slab],
            cell=self.job.atoms.cell,
            magmoms=self.start.get_initial_magnetic_moments()[is_slab],
        )
        return find_upright_operations(slab, SYMMETRY_TOLERANCE_ANGSTROM)
