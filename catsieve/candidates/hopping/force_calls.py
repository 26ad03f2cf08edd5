"""A search's force calls. They are counted, limited and recorded, so that a resumed search repeats none."""

import contextlib
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
from ase import Atoms

from catsieve.core.files import is_disk_full_error
from catsieve.core.jobs import OutOfTime

CACHE_TOLERANCE_ANGSTROM = 1e-3


class ForceCall(NamedTuple):
    """The result of one call of the calculator."""

    positions: np.ndarray  # Å, (adsorbate atoms, 3); empty for the clean slab
    energy: float  # eV, the total energy of slab and adsorbate
    forces: np.ndarray  # eV/Å, (adsorbate atoms, 3)
    error: str | None = None  # the calculator's exception, if the call failed

    @classmethod
    def from_record(cls, record: Sequence[Any]) -> Self:
        """Return the call that `record`, an entry of a checkpoint, holds."""
        positions, energy, forces, error = record
        return cls(positions, energy, forces, error)

    def to_record(self) -> list[Any]:
        """Return the entry for a checkpoint. The order of its items is a stored format."""
        return [self.positions, self.energy, self.forces, self.error]

    @property
    def fmax(self) -> float:
        """The largest force on an adsorbate atom, in eV/Å."""
        return float(np.linalg.norm(self.forces, axis=1).max())


class ForceBudgetExhaustedError(Exception):
    """The search has made its maximum number of force calls."""


class HopFailedError(Exception):
    """The current hop gave no usable minimum. The message is the reason."""


class BudgetedCalculator:
    """Calculates an adsorbate on a fixed slab, within a call budget and a deadline.

    Args:
        slab: The slab without the adsorbate.
        numbers: The adsorbate's atomic numbers.
        calculator: An ASE calculator.
        max_calls: The call budget.
        deadline: The Unix time by which every call must have ended, or None.

    Attributes:
        calls: The calls so far, failed ones included.
        cached_calls: The calls of an interrupted hop, which are replayed when that hop is repeated.
        listeners: Functions that receive each call.
    """

    def __init__(
        self, slab: Atoms, numbers: np.ndarray, calculator: Any, max_calls: int, deadline: float | None
    ) -> None:
        self.max_calls = max_calls
        self.calls: list[ForceCall] = []
        self.cached_calls: list[ForceCall] = []
        self.listeners: list[Callable[[ForceCall], None]] = []
        self._slab = slab
        self._numbers = numbers
        self._calculator = calculator
        self._deadline = deadline
        self._last_call_seconds = 0.0

    def evaluate_geometry(self, positions: np.ndarray) -> ForceCall:
        """Return the call for the adsorbate at `positions` (atoms, 3), or the clean slab's if that is empty.

        Raises:
            ForceBudgetExhaustedError: If the budget is used up.
            HopFailedError: If the calculator failed. The call is still counted.
            OutOfTime: If the call would probably end after the deadline.
        """
        self.check_budget()
        if self.cached_calls and np.allclose(
            self.cached_calls[0].positions, positions, rtol=0, atol=CACHE_TOLERANCE_ANGSTROM
        ):
            call = self.cached_calls.pop(0)
        else:
            call = self._run_calculator(positions)
            self.cached_calls = []
        self.calls.append(call)
        for listener in self.listeners:
            listener(call)
        if call.error:
            raise HopFailedError(call.error)
        return call

    def check_budget(self) -> None:
        """Raise ForceBudgetExhaustedError if no call is left."""
        if len(self.calls) >= self.max_calls:
            raise ForceBudgetExhaustedError

    def _run_calculator(self, positions: np.ndarray) -> ForceCall:
        if self._deadline is not None and time.time() + self._last_call_seconds > self._deadline:
            raise OutOfTime
        atoms = self._slab + Atoms(self._numbers[: len(positions)], positions)
        start_time = time.time()
        atoms.set_constraint()
        atoms.pbc = True  # few codes support exactly two periodic directions
        atoms.calc = self._calculator
        try:
            forces = np.array(atoms.get_forces()[len(self._slab) :], dtype=float)
            # With smearing, the forces are the gradient of the free energy.
            results = getattr(self._calculator, "results", {})
            energy = float(results.get("free_energy") or atoms.get_potential_energy())
            if not np.isfinite(energy + forces.sum()):
                raise FloatingPointError("the energy or a force is not a number")
        except Exception as error:  # each calculator has its own exception types
            if isinstance(error, MemoryError) or is_disk_full_error(error):
                raise  # a resource failure, unrelated to this geometry
            with contextlib.suppress(AttributeError):
                self._calculator.reset()
            return ForceCall(positions, 0.0, 0 * positions, f"{type(error).__name__}: {error}")
        self._last_call_seconds = time.time() - start_time
        return ForceCall(positions, energy, forces)
