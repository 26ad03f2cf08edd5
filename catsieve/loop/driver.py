"""The main loop: apply requests, fill the workers, collect results, and stop."""

import logging
import math
import sqlite3
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from catsieve.candidates.source import Source
from catsieve.core.job_kinds import ADSORBED, JOB_KINDS, JobKey
from catsieve.core.jobs import Job, Result
from catsieve.energetics.references import ReferenceScheme
from catsieve.loop.budget import BudgetTracker
from catsieve.loop.config import BudgetConfig
from catsieve.loop.dispatcher import BatchPlanner, Dispatcher
from catsieve.loop.executors.interface import Executor
from catsieve.loop.job_hints import JobHintBuilder
from catsieve.loop.requests import apply_requests
from catsieve.loop.scheduler import JobScheduler
from catsieve.loop.slab_verification import CleanSlabVerifier
from catsieve.loop.snapshot_builder import ExternalLabelLoader
from catsieve.storage.candidate_state import CampaignState
from catsieve.storage.records import Pick
from catsieve.storage.store import Store

if TYPE_CHECKING:
    from catsieve.loop.prerelaxer import Prerelaxer

POLL_SECONDS = 1.0  # between reads of the inbox
SAVE_INTERVAL_SECONDS = 30.0  # the wall time that a kill may leave unrecorded
MAX_CONSECUTIVE_FAILURES = 8
USER_STOP_REASON = "stopped by the user"

log = logging.getLogger(__name__)


class CampaignHaltedError(RuntimeError):
    """Calculations keep failing, so that continuing would only waste the budget."""


class Driver:
    """Runs one session of a campaign. Construction brings `store` up to date with `source`.

    Args:
        store: Open for writing, under the driver lock.
        source: Gives the candidates, and the jobs that must precede them.
        executor: Runs the jobs.
        planner: Selects the candidates to calculate.
        budget: The campaign's limits.
        references: Defines the adsorption energy.
        verifier: See `Dispatcher`.
        hint_builder: See `Dispatcher`.
        load_external_labels: See `Dispatcher`.
        prerelaxer: See `Dispatcher`.
        can_pause: See `Dispatcher`.

    Raises:
        InputError: `source` or `references` contradicts the store, which is then unchanged.
    """

    def __init__(
        self,
        store: Store,
        source: Source,
        executor: Executor,
        planner: BatchPlanner,
        budget: BudgetConfig,
        references: ReferenceScheme,
        verifier: CleanSlabVerifier | None = None,
        hint_builder: JobHintBuilder | None = None,
        load_external_labels: ExternalLabelLoader = tuple,
        prerelaxer: Prerelaxer | None = None,
        can_pause: bool = False,
    ) -> None:
        self.store = store
        self.executor = executor
        self.budget = BudgetTracker(store, budget)
        self.scheduler = JobScheduler(store, source, references)
        self.dispatcher = Dispatcher(
            self.scheduler,
            executor,
            planner,
            self.budget,
            verifier,
            hint_builder,
            load_external_labels,
            prerelaxer=prerelaxer,
            can_pause=can_pause,
        )
        self._saved_seconds = 0.0
        # Messages of the latest consecutive failures, by `JobKind.is_charged`: searches run another code.
        self._failures: dict[bool, list[str]] = {True: [], False: []}

    def run(
        self, should_stop: Callable[[], bool] = bool, watch: Callable[[JobScheduler], None] | None = None
    ) -> str:
        """Run until the campaign ends, and store and return the stop reason.

        Args:
            should_stop: Called before each iteration. True ends the session, and leaves jobs running.
            watch: Called in each iteration, after the workers are filled.

        Raises:
            CampaignHaltedError: Jobs keep failing, or a required reference has failed.
        """
        try:
            stop_reason = self._run_loop(should_stop, watch)
        except KeyboardInterrupt:
            self._save_session(USER_STOP_REASON)
            raise
        except Exception as error:
            with suppress(sqlite3.Error):  # the store may be what failed
                self._save_session(f"halted: {error}")
            raise
        self._save_session(stop_reason)
        return stop_reason

    def _run_loop(self, should_stop: Callable[[], bool], watch: Callable[[JobScheduler], None] | None) -> str:
        self._apply_requests()
        self._adopt_running_jobs()
        while not should_stop():
            self._apply_requests()
            halt_reason = self._get_halt_reason()
            stop_reason = halt_reason or self.dispatcher.fill_workers()
            if watch:
                watch(self.scheduler)
            if stop_reason and not self.dispatcher.get_running_jobs():
                halt_reason = halt_reason or self._get_no_result_reason()
                if halt_reason:
                    raise CampaignHaltedError(
                        f"{halt_reason}; fix the cause, then run `campaign retry` and `resume`"
                    )
                if len(self.scheduler.pool):
                    self.dispatcher.plan_and_save_forecast()
                return stop_reason
            self._collect_results(POLL_SECONDS)
        return USER_STOP_REASON

    def _adopt_running_jobs(self) -> None:
        """Collect what ended while no driver ran before any new pick, as an uninterrupted session would."""
        running_jobs = self.dispatcher.get_running_jobs()
        keys = [key for key in self.scheduler.state.results if key in running_jobs]  # in order of submission
        if keys:
            log.info("adopting %d calculations", len(keys))
            for key in keys:
                self.dispatcher.submit_job(self.store.read_job(key))
            self._collect_results(0)

    def _apply_requests(self) -> None:
        request_kinds = apply_requests(self.store, lambda: self.scheduler)
        if request_kinds:
            self.scheduler.reload()
            self.dispatcher.idle_reason = None
        if "add" in request_kinds:
            self.dispatcher.snapshot_builder.invalidate_external_labels()
        if "retry" in request_kinds:
            for failures in self._failures.values():
                failures.clear()

    def _collect_results(self, timeout: float) -> None:
        finished = self.executor.collect(timeout)
        # An imported run may have given a job its result meanwhile.
        results = {
            job.key: _check_pause(job, result)
            for job, result in finished
            if job.key in self.scheduler.state.running_jobs
        }
        if self.dispatcher.background.record_results(finished):
            self.dispatcher.idle_reason = None
        if results:
            resolved = self.scheduler.record_results(results)
            for line in _format_results(results, resolved, self.scheduler.state):
                log.info("%s", line)
            self._count_failures(results)
            self.dispatcher.idle_reason = None
        if self.budget.session_seconds - self._saved_seconds > SAVE_INTERVAL_SECONDS:
            self._save_session()

    def _count_failures(self, results: dict[JobKey, Result]) -> None:
        for (role, name), result in results.items():
            failures = self._failures[JOB_KINDS[role].is_charged]
            if result.state == "failed":
                failures.append(f"{role} {name}: {result.reason}")
            else:
                failures.clear()

    def _get_halt_reason(self) -> str | None:
        failures = max(self._failures.values(), key=len)
        if len(failures) >= MAX_CONSECUTIVE_FAILURES:
            return f"{len(failures)} calculations failed in a row; the last was {failures[-1]}"
        return self.scheduler.find_fatal_failure() or self._get_implausibility_reason()

    def _get_implausibility_reason(self) -> str | None:
        """If every energy is implausible, the likely cause is a reference that they share."""
        state = self.scheduler.state
        names = [name for role, name in state.implausible_jobs if role == ADSORBED.name]
        if len(names) < MAX_CONSECUTIVE_FAILURES or state.count_states()["done"]:
            return None
        pick = next(pick for pick in state.picks if pick.name == names[-1])
        suspects = ", ".join(f"{role} {name}" for role, name in state.find_suspect_jobs(pick))
        return f"no candidate has a plausible energy ({state.implausible_jobs[pick.key]}); check {suspects}"

    def _get_no_result_reason(self) -> str | None:
        failures = self._failures[ADSORBED.is_charged]
        if failures and not self.scheduler.state.count_states()["done"]:
            return f"no candidate got an energy; the last failure was {failures[-1]}"
        return None

    def _save_session(self, stop_reason: str | None = None) -> None:
        self._saved_seconds = self.budget.session_seconds
        self.store.update_session(self._saved_seconds, stop_reason)


def _check_pause(job: Job, result: Result) -> Result:
    """Fail a job that paused before its limit, which would otherwise be continued without end."""
    if result.state == "paused" and result.force_calls < (job.max_force_calls or math.inf):
        return replace(result, state="failed", reason="the simulator paused it before max_force_calls")
    return result


def _format_results(
    results: dict[JobKey, Result], resolved: list[Pick], state: CampaignState
) -> Iterator[str]:
    """Yield the log lines of new `results`. `rebuilding.py` parses those of candidates with an energy."""
    for role, name in results:
        result = state.results.get((role, name))
        if result and role != ADSORBED.name:
            yield f"{role} {name} {result.state}" + (f": {result.reason}" if result.reason else "")
    for surface, (role, name) in state.lower_slabs.items():
        if (role, name) in results:
            yield f"{name} lies below the clean slab, and is now the reference for {surface}"
    for pick in resolved:
        energy = state.energies[pick.row]
        outcome = f"{energy:.3f} eV" if np.isfinite(energy) else state.reasons.get(pick.row, "to be rerun")
        if state.get_state(pick.row) == "estimated":
            outcome = f"about {state.compute_estimate(pick)[0]:.2f} eV"
        elif pick.required_jobs & state.pauses.keys() and pick.row not in state.reasons:
            outcome = "its estimate is implausible, so it continues"
        yield f"{pick.name} {state.get_state(pick.row)}: {outcome}"
