"""The relaxation of one hop, in as few force calls as possible."""

from collections.abc import Callable
from typing import Literal, NamedTuple

import numpy as np

from catsieve.candidates.hopping.force_calls import BudgetedCalculator, ForceCall, HopFailedError
from catsieve.candidates.hopping.force_field import ForceField
from catsieve.candidates.hopping.residual_gp import ResidualGP
from catsieve.potentials.batched_bfgs import relax_batch

MAX_GUIDED_CALLS = 40
MAX_UNGUIDED_CALLS = 80  # a rearrangement of bonds takes many steps
MAX_STALLED_CALLS = 5  # consecutive calls without a lower energy
GP_CALL_COUNT = 8  # the residual GP is fitted to this many of the latest calls
MAX_MODEL_STEPS = 35
# A harmonic restraint to the best geometry acts as the trust region. Both are in eV/Å².
BASE_RESTRAINT_STIFFNESS = 0.01
POOR_STEP_RESTRAINT_STIFFNESS = 0.15  # the minimum after a step that gained far less than predicted
# A minimum may lie below its prediction by this, plus half of the predicted remaining decrease.
PREDICTION_MARGIN_EV = 0.08
# Thresholds on the predicted remaining decrease.
COARSE_TOLERANCE_EV = 0.04  # to suspend a coarse hop in favor of other proposals
FINE_TOLERANCE_EV = 0.01  # to accept a minimum that may be the lowest


class Hop(NamedTuple):
    """The start and the stopping rules of one relaxation."""

    start_positions: np.ndarray  # Å, (atoms, 3)
    best_energy: float  # eV, the search's lowest so far
    energy_cutoff: float  # eV; the relaxation is suspended when it cannot end below this
    restraint_stiffness: float = 0.0  # eV/Å²; shortens the first steps, to stay in the start's basin
    is_coarse: bool = False  # suspend the relaxation when it is nearly converged


class RelaxationOutcome(NamedTuple):
    """How a relaxation ended. A "duplicate" was heading for a known minimum."""

    status: Literal["converged", "duplicate", "suspended", "stalled"]
    positions: np.ndarray  # Å, (atoms, 3)
    energy: float  # eV; a prediction if the status is "suspended"


class LocalRelaxation(NamedTuple):
    """Relaxes adsorbate geometries with `calculator` until no force exceeds `fmax` eV/Å."""

    calculator: BudgetedCalculator
    force_field: ForceField
    fmax: float
    find_minimum_energy: Callable[[np.ndarray], float | None]  # of a known minimum at the given positions

    def relax_guided(self, hop: Hop) -> RelaxationOutcome:
        """Relax from the start of `hop`, making each force call at the corrected force field's minimum.

        The force field keeps the bonds intact, but no restraint enters a calculated energy or force.

        Raises:
            HopFailedError: If the start is not intact, or if the calculator fails.
        """
        topology = self.force_field.topology
        calls: list[ForceCall] = []
        positions = hop.start_positions
        step_stiffness = hop.restraint_stiffness  # adapts to the quality of each step
        basin_stiffness = hop.restraint_stiffness  # decays with each call
        stalled_count = 0
        predicted_gain = 0.0
        while len(calls) < MAX_GUIDED_CALLS and stalled_count < MAX_STALLED_CALLS:
            if not topology.is_intact(positions):
                if calls:
                    break
                raise HopFailedError("the force field broke the molecule")
            call = self.calculator.evaluate_geometry(positions)
            calls.append(call)
            best_call = min(calls, key=_get_energy)
            stalled_count = 0 if call is best_call else stalled_count + 1
            if len(calls) > 1:
                gain = min(map(_get_energy, calls[:-1])) - call.energy
                basin_stiffness /= 4
                if gain > predicted_gain / 2:
                    step_stiffness /= 4
                elif gain < predicted_gain / 8:
                    step_stiffness = max(3 * step_stiffness, POOR_STEP_RESTRAINT_STIFFNESS)

            model_minima, model_energies = self._minimize_model(
                calls, best_call, [step_stiffness, basin_stiffness]
            )
            positions, basin_positions = model_minima
            predicted_gain = best_call.energy - model_energies[0]
            predicted_energy = float(model_energies.min())
            remaining_decrease = best_call.energy - predicted_energy

            if call.fmax < self.fmax and call.energy < best_call.energy + FINE_TOLERANCE_EV / 2:
                if (
                    predicted_energy > hop.best_energy
                    or remaining_decrease < FINE_TOLERANCE_EV
                    or len(calls) > MAX_GUIDED_CALLS / 2
                ):
                    return RelaxationOutcome("converged", call.positions, call.energy)
            elif (
                remaining_decrease < FINE_TOLERANCE_EV
                and topology.measure_overstretch(best_call.positions) > 0
            ):
                break
            if basin_stiffness > POOR_STEP_RESTRAINT_STIFFNESS:
                continue
            if outcome := self._find_early_outcome(
                hop, basin_positions, predicted_energy, remaining_decrease
            ):
                return outcome
        is_converged = best_call.fmax < self.fmax
        return RelaxationOutcome(
            "converged" if is_converged else "stalled", best_call.positions, best_call.energy
        )

    def relax_unguided(self, positions: np.ndarray) -> RelaxationOutcome:
        """Relax from `positions` (atoms, 3) by plain BFGS on the calculator, which lets bonds rearrange.

        Raises:
            HopFailedError: If the relaxation does not converge, or if the calculator fails.
        """
        calls = []

        def evaluate_batch(batch: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            call = self.calculator.evaluate_geometry(batch[0])
            calls.append(call)
            return np.array([call.energy]), -call.forces[None]

        hessians = self.force_field.approximate_hessian(positions[None])
        relax_batch(evaluate_batch, positions[None], hessians, MAX_UNGUIDED_CALLS, self.fmax)
        best_call = min(calls, key=_get_energy)
        if best_call.fmax > self.fmax:
            raise HopFailedError("the relaxation did not converge")
        return RelaxationOutcome("converged", best_call.positions, best_call.energy)

    def _minimize_model(
        self, calls: list[ForceCall], best_call: ForceCall, stiffnesses: list[float]
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the corrected force field's minimum and its energy for each restraint to `best_call`."""
        other_calls = [call for call in calls[-GP_CALL_COUNT:] if call is not best_call]
        model = ResidualGP(self.force_field, [*other_calls, best_call])
        starts = np.array([best_call.positions] * len(stiffnesses))
        restraints = BASE_RESTRAINT_STIFFNESS + np.reshape(stiffnesses, (-1, 1, 1))
        hessians = self.force_field.approximate_hessian(starts)
        return relax_batch(model, starts, hessians, MAX_MODEL_STEPS, self.fmax / 4, restraints)

    def _find_early_outcome(
        self, hop: Hop, positions: np.ndarray, predicted_energy: float, remaining_decrease: float
    ) -> RelaxationOutcome | None:
        """Return the outcome if the predicted minimum at `positions` is not worth more calls, else None."""
        optimistic_energy = predicted_energy - remaining_decrease / 2
        known_energy = self.find_minimum_energy(positions)
        if known_energy is not None and optimistic_energy > known_energy - 2 * FINE_TOLERANCE_EV:
            return RelaxationOutcome("duplicate", positions, known_energy)
        # The energy of a molecule that is breaking must not become the search's best.
        topology = self.force_field.topology
        is_intact = topology.measure_overstretch(positions) < 0 and topology.is_intact(positions)
        is_nearly_converged = hop.is_coarse and remaining_decrease < COARSE_TOLERANCE_EV and is_intact
        if optimistic_energy - PREDICTION_MARGIN_EV > hop.energy_cutoff or is_nearly_converged:
            return RelaxationOutcome("suspended", positions, predicted_energy)
        return None


def _get_energy(call: ForceCall) -> float:
    return call.energy
