"""Filling free workers: with ready jobs, then new picks, then more uncharged jobs, then slab verification."""

import logging
import math
from collections import Counter
from dataclasses import replace
from typing import TYPE_CHECKING, Protocol

import numpy as np

from catsieve.acquisition.records import TO_CONVERGENCE, CampaignSnapshot, Plan
from catsieve.core.job_kinds import ADSORBED, CLEAN_SLAB, JobKey, JobKind
from catsieve.core.jobs import Job
from catsieve.loop.background import BackgroundJobs
from catsieve.loop.budget import BudgetTracker
from catsieve.loop.executors.interface import Executor
from catsieve.loop.job_hints import JobHintBuilder
from catsieve.loop.scheduler import JobScheduler
from catsieve.loop.slab_verification import CleanSlabVerifier
from catsieve.loop.snapshot_builder import ExternalLabelLoader, SnapshotBuilder
from catsieve.storage.final_sites import FinalSiteCache
from catsieve.storage.forecast import save_forecast
from catsieve.storage.records import Pick
from catsieve.structures.pool import Pool

if TYPE_CHECKING:
    from catsieve.loop.prerelaxer import Prerelaxer

CALCULATIONS_PER_VERIFICATION = 10  # at most one calculation in this many is reserved for verification
NEARLY_SPENT_FRACTION = 0.75  # of a budget, from which it explains why the planner selects nothing
PRERELAXED_STOP_REASON = "pre-relaxed"
MAX_LOGGED_PICKS = 3  # names in one round's log line

log = logging.getLogger(__name__)


class BatchPlanner(Protocol):
    def plan(self, pool: Pool, snapshot: CampaignSnapshot, count: int, /) -> Plan:
        """Return up to `count` open or estimated rows to calculate; for 0, only predictions."""


class Dispatcher:
    """Submits jobs to `executor` while it has free slots and `budget` allows.

    Args:
        scheduler: Gives the ready jobs, and records picks and submissions.
        executor: Runs the jobs.
        planner: Selects new candidates when slots are still free.
        budget: The campaign's limits.
        verifier: Gives the stripped slabs to relax once all other jobs have ended.
        hint_builder: Adds head starts and early-stop data to each job.
        load_external_labels: Returns the imported runs that only train the model.
        wait_for_slabs: If False, a pick is submitted with its clean slab, for a user who runs whole batches.
        prerelaxer: Relaxes the candidates on the potential, if the campaign has one.
        can_pause: Whether the simulator can pause a relaxation.

    Attributes:
        background: Runs the jobs of `prerelaxer`, and of any provider that is added to it.
        submits_calculations: If set to False, only uncharged jobs are submitted.
        idle_reason: Why the planner gave no more picks. It is not called again until this is reset to None.
    """

    def __init__(
        self,
        scheduler: JobScheduler,
        executor: Executor,
        planner: BatchPlanner,
        budget: BudgetTracker,
        verifier: CleanSlabVerifier | None = None,
        hint_builder: JobHintBuilder | None = None,
        load_external_labels: ExternalLabelLoader = tuple,
        wait_for_slabs: bool = True,
        prerelaxer: Prerelaxer | None = None,
        can_pause: bool = False,
    ) -> None:
        self.scheduler = scheduler
        self.executor = executor
        self.planner = planner
        self.budget = budget
        self.verifier = verifier
        self.hint_builder = hint_builder
        self.snapshot_builder = SnapshotBuilder(scheduler, load_external_labels)
        self.wait_for_slabs = wait_for_slabs
        self.prerelaxer = prerelaxer
        self.can_pause = can_pause
        self.background = BackgroundJobs(scheduler.store, executor, [prerelaxer] if prerelaxer else [])
        self.submits_calculations = True
        self.idle_reason: str | None = None
        self._saved_stop_reason: str | None = None  # of the plan whose forecast is stored
        self._reserved_count = 0  # calculations that are reserved for verification
        is_limited = budget.config.calculations or budget.config.force_calls
        if verifier and scheduler.references.has_reference_jobs and is_limited:
            max_reserved_count = (budget.config.calculations or math.inf) / CALCULATIONS_PER_VERIFICATION
            self._reserved_count = int(min(verifier.surface_count, max_reserved_count))

    def fill_workers(self) -> str | None:
        """Submit all that can start now. Return a stop reason, or None if jobs only wait for a free slot."""
        worker_pools = self.executor.get_worker_pools()
        self._worker_pools = {kind: worker_pool for worker_pool in worker_pools for kind in worker_pool.kinds}
        self._running_counts = Counter(role for role, _ in self.get_running_jobs())
        prerelaxer = self._synchronize_prerelaxer()
        while not (stop_reason := self._get_budget_stop_reason()):
            if self._submit_ready_jobs() or self._submit_background_job():
                continue
            is_ready = prerelaxer is None or prerelaxer.is_ready
            if is_ready and not self.idle_reason and self._count_free_slots(ADSORBED) > 0:
                self._submit_new_picks()
            elif not (
                self._submit_background_job(use_all_slots=True)
                or self._submit_ready_jobs(use_all_slots=True)
                or self._submit_verification_jobs()
            ):
                return self.idle_reason if self.submits_calculations else PRERELAXED_STOP_REASON
        return stop_reason

    def get_running_jobs(self) -> set[JobKey]:
        """Return the running jobs that this session waits for, background jobs included."""
        state = self.scheduler.state
        keys = state.running_jobs if self.submits_calculations else state.running_jobs & state.uncharged_jobs
        return keys | self.background.running_jobs.keys()

    def add_hints(self, job: Job) -> Job:
        """Return `job`, which is recorded as running, as the executor gets it."""
        return self.hint_builder.add_hints(job, self.scheduler, self.prerelaxer) if self.hint_builder else job

    def submit_job(self, job: Job) -> None:
        """Submit `job`, which is already recorded as running, with its hints."""
        self.executor.submit(self.add_hints(job))

    def plan_and_save_forecast(self, pick_count: int = 0, allows_new_picks: bool = True) -> Plan:
        """Return a plan of `pick_count` picks, after storing its predictions and confidence."""
        scheduler = self.scheduler
        FinalSiteCache(scheduler.state).save()
        prerelaxer = self._synchronize_prerelaxer()
        pool = prerelaxer.get_pool() if prerelaxer else scheduler.pool
        snapshot = self.snapshot_builder.build_snapshot(
            self.budget.estimate_total_calculations(scheduler.state) - self._reserved_count,
            self._estimate_total_force_calls(),
            self.can_pause and bool(pool.prerelaxations),
        )
        if not allows_new_picks:
            snapshot = replace(snapshot, remaining_budget=0)
        plan = self.planner.plan(pool, snapshot, pick_count)
        if prerelaxer:
            prerelaxer.set_weight(plan.potential_weight)
        # Keep the forecast that gave the stop reason: a later refit could rank uncalculated rows first.
        if not pick_count and self.idle_reason and self.idle_reason == self._saved_stop_reason:
            return plan
        self._saved_stop_reason = plan.stop_reason if plan.predictions else None
        if plan.predictions:
            save_forecast(scheduler.store.directory, plan.predictions)
        if plan.confidence is not None:
            scheduler.store.write_confidence(scheduler.state.finished_calculation_count, plan.confidence)
        return plan

    def _synchronize_prerelaxer(self) -> Prerelaxer | None:
        if self.prerelaxer:
            self.prerelaxer.synchronize(self.scheduler.pool, self.scheduler.state)
        return self.prerelaxer

    def _get_budget_stop_reason(self) -> str | None:
        """A paused job is already charged as a calculation, so it may continue after the last new one."""
        state = self.scheduler.state
        if not self.submits_calculations:
            return None
        if state.charged_count >= self.budget.max_calculations and not state.pauses:
            return self.budget.calculations_spent_reason
        return self.budget.get_stop_reason(state)

    def _estimate_total_force_calls(self) -> float:
        """Return the force calls that the whole budget covers, less those reserved for verification."""
        total = self.budget.estimate_total_force_calls(self.scheduler.state)
        if math.isinf(total):
            return total
        reserve = self._reserved_count * self.scheduler.estimate_relaxation_force_calls(CLEAN_SLAB)
        return total - min(reserve, total / CALCULATIONS_PER_VERIFICATION)

    def _count_free_slots(self, kind: JobKind, use_all_slots: bool = False) -> int:
        """Return how many jobs of `kind` the workers can start now.

        Unless `use_all_slots`, an uncharged kind gets half of its worker pool, so that calculations overlap
        the remaining searches and pre-relaxations.
        """
        worker_pool = self._worker_pools[kind]
        running_count = sum(self._running_counts[member.name] for member in worker_pool.kinds)
        free_count = worker_pool.slot_count - running_count
        if kind.is_charged:
            return free_count if self.submits_calculations else 0
        if use_all_slots:
            return free_count
        return min(free_count, (worker_pool.slot_count + 1) // 2 - self._running_counts[kind.name])

    def _submit_background_job(self, use_all_slots: bool = False) -> bool:
        job = self.background.submit_job(lambda kind: self._count_free_slots(kind, use_all_slots) > 0)
        if job:
            self._running_counts[job.role] += 1
        return job is not None

    def _submit_ready_jobs(
        self,
        picks: list[Pick] | None = None,
        limits: dict[int, int] | None = None,
        use_all_slots: bool = False,
    ) -> bool:
        """Record `picks` and the ready jobs in one transaction, submit the jobs, and return whether any were.

        After a kill, the next driver submits whatever is recorded. `limits` has the force calls at which each
        new or continued row pauses.
        """
        scheduler = self.scheduler

        def has_free_slot(kind: JobKind) -> bool:
            return self._count_free_slots(kind, use_all_slots) > 0

        def can_start(kind: JobKind) -> bool:
            return scheduler.state.charged_count < self.budget.max_calculations and has_free_slot(kind)

        jobs = []
        with scheduler.store.transaction():
            if picks:
                scheduler.add_picks(picks)
            scheduler.set_max_force_calls(limits or {})
            for job in scheduler.iter_ready_jobs(can_start, self.wait_for_slabs, has_free_slot):
                jobs.append(scheduler.mark_job_running(job))
                self._running_counts[job.role] += 1
        if picks:
            log.info("%s", _format_picks(picks))
        for job in jobs:
            self.submit_job(job)
        return bool(jobs)

    def _submit_new_picks(self) -> None:
        """Pick pinned candidates, or else the planner's. Set `idle_reason` if there will be no more."""
        scheduler = self.scheduler
        state = scheduler.state
        max_calculations = self.budget.max_calculations - self._reserved_count
        remaining_count = scheduler.get_remaining_budget(max_calculations)
        state_counts = state.count_states()
        count = int(
            min(self._count_free_slots(ADSORBED), max(remaining_count, 0) + state_counts["estimated"])
        )
        if not (state_counts["open"] or state_counts["estimated"]):
            self.idle_reason = "pool exhausted"
        elif count <= 0:
            self.idle_reason = self.budget.calculations_spent_reason
        elif self.budget.config.force_calls and (
            state.force_calls + scheduler.estimate_pending_force_calls() >= self._estimate_total_force_calls()
        ):
            self.idle_reason = self.budget.get_stop_reason(state, used_fraction=0)
        if self.idle_reason:
            return

        plan = self._plan_pins(count, remaining_count > 0) or self.plan_and_save_forecast(
            count, remaining_count > 0
        )
        picks = scheduler.get_affordable_picks(plan, max_calculations)
        limits = self._get_limits(plan, picks)
        is_unaffordable = len(limits) < len(plan.rows) or (remaining_count <= 0 and not limits)
        if state_counts["estimated"] and len(plan.rows) and not limits:  # the answer may need continuations
            plan = self._plan_pins(count, False) or self.plan_and_save_forecast(count, allows_new_picks=False)
            limits = self._get_limits(plan, picks)
        if self.budget.get_stop_reason(state):  # a long fit may have used up the wall time
            return
        self._submit_ready_jobs(picks, limits)
        if self.prerelaxer:
            self.prerelaxer.follow_plan(plan, [pick.row for pick in state.picks])
        if is_unaffordable:
            self.idle_reason = self.budget.calculations_spent_reason
        elif not limits or (len(limits) < count and not plan.has_more):
            self.idle_reason = (
                plan.stop_reason
                or self.budget.get_stop_reason(state, NEARLY_SPENT_FRACTION)
                or ("no candidate is worth calculating" if state_counts["open"] else "pool exhausted")
            )

    def _plan_pins(self, count: int, allows_new_picks: bool) -> Plan | None:
        """Return a plan of up to `count` pinned rows, each to convergence, or None if none is left."""
        state = self.scheduler.state
        states = ("open", "estimated") if allows_new_picks else ("estimated",)
        rows = sorted(row for row in state.pinned_rows if state.get_state(row) in states)
        return Plan.from_rows(np.array(rows[:count]), "pinned") if rows else None

    def _get_limits(self, plan: Plan, picks: list[Pick]) -> dict[int, int]:
        """Return the `max_force_calls` of those rows of `plan` that are among `picks`, or are estimated."""
        picked_rows = {pick.row for pick in picks}
        limits = dict(zip(plan.rows.tolist(), plan.get_max_force_calls().tolist(), strict=True))
        continued_rows = [row for row in limits if self.scheduler.state.get_state(row) == "estimated"]
        if not self.wait_for_slabs:  # a round trip through the user is too slow for a second pause
            limits |= dict.fromkeys(continued_rows, TO_CONVERGENCE)
        return {row: limit for row, limit in limits.items() if row in picked_rows or row in continued_rows}

    def _submit_verification_jobs(self) -> bool:
        """Once no job runs, release the reserved budget. Return whether there is more to do."""
        if not (self.verifier and self.idle_reason) or self.scheduler.state.running_jobs:
            return False
        if self.prerelaxer and self.prerelaxer.is_busy:
            return False
        self.scheduler.verification_jobs = list(self.verifier.create_jobs(self.scheduler))
        released_count = self._reserved_count
        self._reserved_count = 0
        if self._submit_ready_jobs():
            log.info("relaxing the winners again without their adsorbates")
            return True
        if released_count:  # no verification needs it, so new picks may use it
            self.idle_reason = None
        return bool(released_count)


def _format_picks(picks: list[Pick]) -> str:
    """Return the log line of one round. `database.py` searches the log for "): picked "."""
    first = picks[0]
    basis = f"model-guided, {first.label_count} labels" if first.reason == "model" else first.reason
    names = ", ".join(
        pick.name
        if pick.predicted_energy is None
        else f"{pick.name} (predicted {pick.predicted_energy:.2f} eV)"
        for pick in picks[:MAX_LOGGED_PICKS]
    )
    remainder = f" and {len(picks) - MAX_LOGGED_PICKS} more" if len(picks) > MAX_LOGGED_PICKS else ""
    return f"round {first.round} ({basis}): picked {names}{remainder}"
