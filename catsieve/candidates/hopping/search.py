"""The search job: finds the minima of one adsorbate on a fixed slab, and checkpoints its progress."""

import contextlib
import time
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np

from catsieve.candidates.hopping.fixed_slab import FixedSlab
from catsieve.candidates.hopping.force_calls import (
    BudgetedCalculator,
    ForceBudgetExhaustedError,
    ForceCall,
    HopFailedError,
)
from catsieve.candidates.hopping.force_field import ForceField
from catsieve.candidates.hopping.hop_selection import ENERGY_WINDOW_EV, HopSelector
from catsieve.candidates.hopping.local_relaxation import Hop, LocalRelaxation, RelaxationOutcome
from catsieve.candidates.hopping.moves import MoveGenerator
from catsieve.candidates.hopping.proposals import ProposalGenerator
from catsieve.candidates.hopping.search_state import (
    Minimum,
    Proposal,
    SearchState,
    VisitedIndex,
    describe_minimum,
    select_best_minima,
    sort_by_energy,
)
from catsieve.candidates.hopping.topology import MolecularTopology
from catsieve.candidates.search_config import SearchTask
from catsieve.core.jobs import Allocation, Job, OutOfTime, Result
from catsieve.core.records import CHECKPOINT_FILE, read_record, write_record
from catsieve.structures.smiles import canonicalize_smiles

MAX_STAGNANT_ITERATIONS = 8  # without a new minimum
MAX_CONSECUTIVE_FAILED_HOPS = 15
MAX_BOND_BREAKING_RELAXATIONS = 6  # a third of this if the species has no isomer in the network
MAX_CLEAN_SLAB_ATTEMPTS = 3
CHECKPOINT_INTERVAL_SECONDS = 10.0


class SearchCheckpoint(NamedTuple):
    """A search's checkpoint. A resumed search repeats the interrupted hop, and replays its force calls."""

    retry: int  # of the job that wrote it
    state_record: dict[str, Any]  # the SearchState before the current hop
    settled_call_count: int  # the number of calls before the current hop
    calls: list[ForceCall]

    @classmethod
    def from_record(cls, record: Mapping[str, Any]) -> Self:
        """Return the checkpoint that `record`, the content of the checkpoint file, holds."""
        calls = [ForceCall.from_record(call) for call in record["calls"]]
        return cls(record["retry"], record["progress"], record["behind"], calls)

    def to_record(self) -> dict[str, Any]:
        """Return the content of the checkpoint file. Its keys are a stored format."""
        return {
            "retry": self.retry,
            "progress": self.state_record,
            "behind": self.settled_call_count,
            "calls": [call.to_record() for call in self.calls],
        }


def run_search_job(job: Job, work_directory: Path, allocation: Allocation) -> Result:
    """Run `search_minima` with the calculator that the task of `job` names, and record its version."""
    factory = SearchTask.from_record(job.task).parse_config().make_calculator_factory()
    calculator = factory.build_calculator(work_directory)
    result = search_minima(job, calculator, work_directory, allocation)
    version = factory.get_version(calculator)
    return replace(result, facts={**result.facts, "version": version}) if version else result


def search_minima(job: Job, calculator: Any, work_directory: Path, allocation: Allocation) -> Result:
    """Search for the minima of an adsorbate, from the checkpoint if there is one.

    Args:
        job: Its `atoms` are the slab, and its `task` is the record of a SearchTask.
        calculator: An ASE calculator.
        work_directory: The directory of the checkpoint.
        allocation: Gives the deadline.

    Returns:
        A result whose `facts["minima"]` has energies in eV relative to the clean slab. It is "failed" if the
        search found no geometry.

    Raises:
        OutOfTime: At the deadline, after the checkpoint is written.
    """
    return _MinimaSearch(job, calculator, work_directory, allocation).run()


class _MinimaSearch:
    """Repeatedly selects a hop, relaxes it and records the outcome."""

    def __init__(self, job: Job, calculator: Any, work_directory: Path, allocation: Allocation) -> None:
        self._task = SearchTask.from_record(job.task)
        self._config = self._task.parse_config()
        self._topology = MolecularTopology(canonicalize_smiles(self._task.smiles))
        self._slab = FixedSlab(job.atoms)
        self._force_field = ForceField(self._topology, self._slab)
        self._calculator = BudgetedCalculator(
            job.atoms, self._topology.numbers, calculator, self._config.force_calls, allocation.deadline
        )

        self._checkpoint_path = work_directory / CHECKPOINT_FILE
        self._checkpoint = _read_checkpoint(self._checkpoint_path, job.retry)
        self._calculator.calls = self._checkpoint.calls[: self._checkpoint.settled_call_count]
        self._calculator.cached_calls = self._checkpoint.calls[self._checkpoint.settled_call_count :]
        for call in self._calculator.calls:
            self._update_force_field(call)
        self._calculator.listeners += [self._update_force_field, self._write_checkpoint_if_due]
        self._state = SearchState.from_record(self._checkpoint.state_record)
        self._last_checkpoint_time = time.monotonic()
        self._snapshot_state()

        self._visited = VisitedIndex(self._state, self._topology.numbers, self._slab)
        moves = MoveGenerator(self._topology, self._slab, self._task.seed)
        self._selector = HopSelector(ProposalGenerator(self._force_field, moves), self._visited)
        self._relaxation = LocalRelaxation(
            self._calculator, self._force_field, self._config.fmax, self._visited.find_minimum_energy
        )

    def run(self) -> Result:
        state = self._state
        try:
            self._calculate_clean_slab()
            while (
                self._get_clean_slab_energy() is not None
                and state.consecutive_failure_count < MAX_CONSECUTIVE_FAILED_HOPS
            ):
                if (
                    state.stagnant_count >= MAX_STAGNANT_ITERATIONS
                    and not self._selector.has_unvisited_targets
                ):
                    return self._build_result(is_saturated=True)
                self._snapshot_state()
                self._run_iteration()
        except OutOfTime:
            self._write_checkpoint()
            raise
        except ForceBudgetExhaustedError:
            pass
        return self._build_result(is_saturated=False)

    def _calculate_clean_slab(self) -> None:
        while self._get_clean_slab_energy() is None and len(self._calculator.calls) < MAX_CLEAN_SLAB_ATTEMPTS:
            with contextlib.suppress(HopFailedError):
                self._calculator.evaluate_geometry(np.empty((0, 3)))

    def _get_clean_slab_energy(self) -> float | None:
        attempts = self._calculator.calls[:MAX_CLEAN_SLAB_ATTEMPTS]
        return next((call.energy for call in attempts if not call.error and not len(call.positions)), None)

    def _run_iteration(self) -> None:
        state = self._state
        # The seed depends only on the state, so that a resumed search draws the same numbers.
        rng = np.random.default_rng([self._task.seed, state.hop_count, state.stagnant_count])
        hop = self._selector.select_hop(rng, len(self._calculator.calls), self._calculator.max_calls)
        if hop is None:
            state.stagnant_count += 1
            return
        self._calculator.check_budget()
        state.hop_count += 1
        state.suspended = [
            proposal for proposal in state.suspended if proposal.positions is not hop.start_positions
        ]
        self._visited.add_visited(hop.start_positions)
        try:
            self._run_hop(hop)
            state.consecutive_failure_count = 0
        except (HopFailedError, np.linalg.LinAlgError) as error:
            state.failure_reasons.append(str(error))
            state.consecutive_failure_count += 1

    def _run_hop(self, hop: Hop) -> None:
        state = self._state
        outcome = self._relaxation.relax_guided(hop)
        self._visited.add_visited(outcome.positions)
        if outcome.status == "stalled":
            if outcome.energy > hop.best_energy + ENERGY_WINDOW_EV:
                raise HopFailedError("the relaxation did not converge")
            outcome = self._continue_unguided(outcome.positions)
        is_exploratory = hop.energy_cutoff > hop.best_energy
        if outcome.status == "converged":
            is_improvement = self._record_minimum(outcome)
            state.stagnant_count = 0 if is_improvement else state.stagnant_count + 1
        elif is_exploratory:
            state.stagnant_count += 1
        elif outcome.status == "suspended":
            state.suspended.append(Proposal(outcome.energy, outcome.positions))

    def _continue_unguided(self, positions: np.ndarray) -> RelaxationOutcome:
        if self._topology.measure_overstretch(positions) > 0:
            self._state.bond_breaking_count += 1
            limit = MAX_BOND_BREAKING_RELAXATIONS if self._task.isomers else MAX_BOND_BREAKING_RELAXATIONS / 3
            if self._state.bond_breaking_count > limit:
                raise HopFailedError("a bond broke")
        return self._relaxation.relax_unguided(positions)

    def _record_minimum(self, outcome: RelaxationOutcome) -> bool:
        """Add the minimum of `outcome`, and return whether it is new and among those to be reported."""
        minimum = describe_minimum(self._topology, self._slab, outcome.positions, outcome.energy)
        if minimum is None or minimum["species"] not in (self._topology.smiles, *self._task.isomers):
            raise HopFailedError("the molecule broke, desorbed or sank into the slab")
        is_new = self._visited.find_minimum_energy(outcome.positions) is None
        self._visited.add_minimum(minimum)
        return is_new and minimum in select_best_minima(self._state.minima, self._slab, self._config.minima)

    def _build_result(self, is_saturated: bool) -> Result:
        state = self._state
        calls = self._calculator.calls
        slab_energy = self._get_clean_slab_energy()
        if slab_energy is None:
            return Result("failed", reason=f"on the clean slab: {calls[-1].error}", force_calls=len(calls))

        minima = select_best_minima(state.minima, self._slab, self._config.minima)
        notes: tuple[str, ...] = ()
        has_intact_minimum = any(minimum["species"] == self._topology.smiles for minimum in minima)
        if not has_intact_minimum and (fallback := self._find_lowest_intact_geometry()):
            minima = sort_by_energy([*minima, fallback | {"held": True}])
            cause = "no relaxation left it intact" if state.failure_reasons else "the force calls ran out"
            notes = (f"{cause}, so this is the molecule's lowest geometry with its bonds held",)
        if not minima:
            reason = Counter(state.failure_reasons or ["no start stayed on the slab"]).most_common(1)[0][0]
            return Result(
                "failed", reason=f"no minimum in {state.hop_count} hops: {reason}", force_calls=len(calls)
            )
        facts = {
            "minima": [minimum | {"energy": minimum["energy"] - slab_energy} for minimum in minima],
            "hops": state.hop_count,
            "lost_hops": len(state.failure_reasons),
            "saturated": is_saturated,
            "network": list(self._task.isomers),
        }
        return Result("done", notes=notes, force_calls=len(calls), facts=facts)

    def _find_lowest_intact_geometry(self) -> Minimum | None:
        """Return the lowest calculated geometry of the intact, adsorbed species, converged or not."""
        for call in sorted(self._calculator.calls, key=lambda call: call.energy):
            if not call.error and len(call.positions) and self._topology.is_intact(call.positions):
                minimum = describe_minimum(self._topology, self._slab, call.positions, call.energy)
                if minimum and minimum["species"] == self._topology.smiles:
                    return minimum
        return None

    def _update_force_field(self, call: ForceCall) -> None:
        if not call.error and len(call.positions):
            self._force_field.update(call)

    def _snapshot_state(self) -> None:
        """Make the current state the one that a resumed search starts from."""
        self._checkpoint = self._checkpoint._replace(
            state_record=self._state.to_record(), settled_call_count=len(self._calculator.calls)
        )

    def _write_checkpoint_if_due(self, _: ForceCall) -> None:
        if time.monotonic() - self._last_checkpoint_time > CHECKPOINT_INTERVAL_SECONDS:
            self._write_checkpoint()

    def _write_checkpoint(self) -> None:
        calls = self._calculator.calls + self._calculator.cached_calls
        write_record(self._checkpoint_path, self._checkpoint._replace(calls=calls).to_record())
        self._last_checkpoint_time = time.monotonic()


def _read_checkpoint(path: Path, retry: int) -> SearchCheckpoint:
    """Return the checkpoint at `path`, or an empty one. That of another `retry` would replay its failure."""
    record = read_record(path)
    if record is None or record.get("retry") != retry:
        return SearchCheckpoint(retry, state_record={}, settled_call_count=0, calls=[])
    return SearchCheckpoint.from_record(record)
