"""The dependencies between jobs: which can start now, and which the picks so far still need."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from catsieve.acquisition.records import TO_CONVERGENCE, Plan
from catsieve.candidates.source import Source
from catsieve.core.job_kinds import ADSORBED, CLEAN_SLAB, JOB_KINDS, JobKey, JobKind
from catsieve.core.jobs import Job, Result
from catsieve.energetics.references import ReferenceScheme
from catsieve.loop.source_sync import SourceSynchronizer, get_adsorbate_numbers, synchronize_reactions
from catsieve.simulators.start_geometries import build_adsorbed_start
from catsieve.storage.candidate_state import CampaignState
from catsieve.storage.records import Pick, Screening
from catsieve.storage.steps import write_job_steps
from catsieve.storage.store import Store
from catsieve.storage.stored_pool import read_pool

DEFAULT_RELAXATION_FORCE_CALLS = 15  # expected of a kind of job until one is done


class JobScheduler:
    """Orders jobs: the source's own first, then the gases, then each pick after its clean slab.

    It writes each pick, job and result to `store`, and applies it to `state`. Construction brings the store
    up to date with `source` and `references`.

    Attributes:
        pool: The stored candidates.
        state: The current `CampaignState`. `reload` replaces the object.
        verification_jobs: The stripped slabs that `CleanSlabVerifier` has requested.

    Raises:
        InputError: `source` or `references` contradicts the store, which is then unchanged.
    """

    def __init__(self, store: Store, source: Source, references: ReferenceScheme) -> None:
        self.store = store
        self.references = references
        self._synchronizer = SourceSynchronizer(store, source)
        self.gas_jobs: list[Job] = []
        if references.has_reference_jobs:
            self.gas_jobs = references.create_gas_jobs(get_adsorbate_numbers(source.preview()))
        self.verification_jobs: list[Job] = []
        self.pool = read_pool(store)
        self.reload()

    def reload(self) -> None:
        """Synchronize with the source and derive `state` again, after the store was written directly."""
        with self.store.transaction():
            pool = self._synchronizer.synchronize_pool(self.pool)
            self.state = CampaignState(self.store)
            if synchronize_reactions(self.store, self.state, self.references, pool):
                self.state = CampaignState(self.store)
            if invalid_stops := self.state.find_invalid_stops():
                self.store.mark_for_retry(invalid_stops)
                self.state = CampaignState(self.store)
            self._review_estimates(self.state.picks)
        if pool is not self.pool:
            self.pool = pool
            for cached_name in ("_name_index", "_surface_codes"):
                vars(self).pop(cached_name, None)

    def iter_ready_jobs(
        self,
        has_free_slot: Callable[[JobKind], bool],
        wait_for_slabs: bool = True,
        can_continue: Callable[[JobKind], bool] | None = None,
    ) -> Iterator[Job]:
        """Yield the jobs whose dependencies are done. Pass each to `mark_job_running` before the next.

        Args:
            has_free_slot: Returns whether a job of the given kind can start now.
            wait_for_slabs: If False, a pick whose clean slab has no result starts from the unrelaxed slab.
            can_continue: Replaces `has_free_slot` for a paused job, which is not a new calculation.
        """
        results = self.state.results
        can_continue = can_continue or has_free_slot
        for job in (*self._synchronizer.jobs, *self.gas_jobs, *self.verification_jobs):
            if job.key not in results and has_free_slot(job.kind):
                yield job
        for pick in self.state.pending_picks:
            limit = self.state.get_max_force_calls(pick) or None
            for key in self.state.list_jobs_to_continue(pick):
                if results[key] and can_continue(JOB_KINDS[key[0]]):
                    yield replace(self.store.read_job(key), max_force_calls=limit)
            if pick.slab_key and pick.slab_key not in results and has_free_slot(CLEAN_SLAB):
                yield Job(*pick.slab_key, self.pool.build_clean_slab(pick.row), max_force_calls=limit)
            if pick.key in results or not has_free_slot(ADSORBED):
                continue
            if pick.slab and results.get((CLEAN_SLAB.name, pick.slab)):
                slab_result = self.store.read_result(self.state.get_clean_slab_key(pick.slab))
                start = build_adsorbed_start(self.pool.build_atoms(pick.row), slab_result)
                yield Job(*pick.key, start, max_force_calls=limit)
            elif not (wait_for_slabs and pick.slab):
                yield Job(*pick.key, self.pool.build_atoms(pick.row), max_force_calls=limit)

    def has_unsubmitted_source_jobs(self) -> bool:
        """Return whether the source has jobs left to start, whose results will add candidates."""
        return any(job.key not in self.state.results for job in self._synchronizer.jobs)

    def get_unsubmitted_job_keys(self) -> set[JobKey]:
        """Return the gases, and the jobs of the pending picks, that are not yet submitted."""
        required = [key for pick in self.state.pending_picks for key in pick.required_jobs]
        required += [job.key for job in self.gas_jobs]
        return {key for key in required if key not in self.state.results}

    def get_remaining_budget(self, max_calculations: float) -> float:
        """Return `max_calculations` minus the charged jobs and `get_unsubmitted_job_keys()`."""
        return max_calculations - self.state.charged_count - len(self.get_unsubmitted_job_keys())

    def estimate_relaxation_force_calls(self, kind: JobKind) -> float:
        """Return the mean number of force calls in which a job of `kind` has converged."""
        results = self.state.results.items()
        counts = [
            result.force_calls
            for (role, _), result in results
            if role == kind.name and result and result.state == "done"
        ]
        return sum(counts) / len(counts) if counts else DEFAULT_RELAXATION_FORCE_CALLS

    def estimate_pending_force_calls(self) -> float:
        """Return the force calls that the running jobs and the pending picks are expected to add."""
        state = self.state
        limits = dict.fromkeys(
            state.running_jobs - state.uncharged_jobs | self.get_unsubmitted_job_keys(), TO_CONVERGENCE
        )
        # The picks without a limit come last, and so decide that of a shared clean slab.
        for pick in sorted(state.pending_picks, key=state.get_max_force_calls, reverse=True):
            keys = (limits.keys() & pick.required_jobs).union(state.list_jobs_to_continue(pick))
            limits.update(dict.fromkeys(keys, state.get_max_force_calls(pick)))
        typical_counts = {
            role: self.estimate_relaxation_force_calls(JOB_KINDS[role])
            for role in {role for role, _ in limits}
        }
        return sum(
            max(
                (limit or typical_counts[key[0]])
                - (state.pauses[key].force_calls if key in state.pauses else 0),
                1,
            )
            for key, limit in limits.items()
        )

    def get_slab_progress(self) -> tuple[np.ndarray, np.ndarray]:
        """Return (rows,) the force calls of each candidate's clean slab so far, and whether it is paused."""
        codes, surfaces = self._surface_codes
        results = {
            name: self.state.get_latest_result((role, name))
            for role, name in self.state.results
            if role == CLEAN_SLAB.name
        }
        counts = pd.Series(
            {name: result.force_calls for name, result in results.items() if result}, dtype=int
        )
        paused_names = [
            name
            for name in results
            if (result := self.state.results[CLEAN_SLAB.name, name]) and result.state == "paused"
        ]
        return counts.reindex(surfaces, fill_value=0).to_numpy()[codes], surfaces.isin(paused_names)[codes]

    def compute_pick_costs(self) -> np.ndarray:
        """Return (rows,) the calculations that each candidate needs: 1, or 2 with a new clean slab."""
        costs = np.ones(len(self.pool), int)
        if self.references.has_reference_jobs:
            codes, surfaces = self._surface_codes
            keys = (*self.state.results, *self.get_unsubmitted_job_keys())
            costs += ~surfaces.isin([name for role, name in keys if role == CLEAN_SLAB.name])[codes]
        return costs

    def get_affordable_picks(self, plan: Plan, max_calculations: float) -> list[Pick]:
        """Return the new picks of `plan` that fit within `max_calculations`, their clean slabs included."""
        reserved_jobs = self.get_unsubmitted_job_keys()
        remaining_budget = self.get_remaining_budget(max_calculations)
        picks: list[Pick] = []
        for pick in self._iter_picks(plan):
            new_jobs = {key for key in pick.required_jobs - reserved_jobs if key not in self.state.results}
            if len(new_jobs) <= remaining_budget:
                reserved_jobs |= new_jobs
                remaining_budget -= len(new_jobs)
                picks.append(pick._replace(order=pick.order + len(picks)))
        return picks

    def add_picks(self, picks: list[Pick]) -> None:
        """Record `picks`, whose jobs `iter_ready_jobs` then yields."""
        self.store.add_picks(picks)
        self.state.add_picks(picks)

    def set_max_force_calls(self, limits: Mapping[int, int]) -> None:
        """Record the force calls at which the job of each picked row pauses. An estimated one continues."""
        state = self.state
        for row, limit in limits.items():
            pick = state.get_pick(row)
            pause = state.pauses.get(pick.key)
            if state.get_state(row) == "estimated" and not (pause and pause.force_calls < limit):
                limit = TO_CONVERGENCE  # otherwise nothing would run
            if limit != state.get_max_force_calls(pick):
                self._write_screening(pick, max_force_calls=int(limit))

    def mark_job_running(self, job: Job) -> Job:
        """Record `job` as running, and return it with its retry count, for the executor."""
        if job.key in self.state.pauses:
            self.store.continue_job(job)
        else:
            job = self.store.add_job(job)
        self.state.add_job(job)
        return job

    def record_results(self, results: dict[JobKey, Result]) -> list[Pick]:
        """Record the `results` of running jobs, and return the picks that they resolve."""
        with self.store.transaction():
            for key, result in results.items():
                self.store.add_result(key, result)
                write_job_steps(self.store, key, result.steps)
            resolved = self.state.record_results(
                {key: replace(result, steps=()) for key, result in results.items()}
            )
            self._review_estimates(resolved)
        has_source_result = any(job.key in results for job in self._synchronizer.jobs)
        if has_source_result or self.state.find_invalid_stops():
            self.reload()
        return resolved

    def import_result(self, job: Job, result: Result, origin: str) -> None:
        """Record `result`, read from the path `origin`, unless `job` is done. Call `reload` afterwards."""
        existing = self.state.results.get(job.key)
        if existing and existing.state == "done":
            return
        pause = self.state.pauses.get(job.key)
        if result.state == "paused" and (existing or (pause and result.force_calls <= pause.force_calls)):
            return  # a run that was added before
        if pause and not result.steps:  # it reports only the run after the pause
            result = replace(
                result,
                force_calls=pause.force_calls + result.force_calls,
                core_seconds=pause.core_seconds + result.core_seconds,
            )
        self.store.add_job(job, origin)
        self.store.add_result(job.key, result)
        write_job_steps(self.store, job.key, result.steps)
        self.state.results[job.key] = result
        if job.kind is ADSORBED:
            row = self._name_index.get_loc(job.name)
            if not self.state.pick_order[row]:
                self.add_picks(list(self._iter_picks(Plan.from_rows(np.array([row]), "added"))))

    def find_fatal_failure(self) -> str | None:
        """Describe a failed job without which no candidate can get an energy, if there is one."""
        results = self.state.results
        source_jobs = self._synchronizer.jobs
        required_jobs = list(self.gas_jobs)
        if not len(self.pool) and all(results.get(job.key) for job in source_jobs):
            required_jobs += source_jobs
        for job in required_jobs:
            result = results.get(job.key)
            if result and result.state != "done":
                return f"the {job.role} calculation of {job.name} ended {result.state}: {result.reason}"
        return None

    def _review_estimates(self, picks: list[Pick]) -> None:
        """Record the first estimate of each estimated pick among `picks`.

        An implausible one could exclude its candidate for good, so that pick continues to convergence.
        """
        state = self.state
        estimated = [pick for pick in picks if state.get_state(pick.row) == "estimated"]
        implausible = state.find_implausible_estimates(estimated)
        for pick in estimated:
            if pick in implausible:
                self._write_screening(pick, **Screening()._asdict())
            elif state.screenings[pick.name].first_estimate is None:
                energy, sigma = state.compute_estimate(pick)
                self._write_screening(pick, first_estimate=float(energy), first_sigma=sigma)

    def _write_screening(self, pick: Pick, **changes: Any) -> None:
        screening = self.state.screenings.get(pick.name, Screening())._replace(**changes)
        self.store.write_screening(pick.name, screening)
        self.state.set_screening(pick, screening)

    @cached_property
    def _name_index(self) -> pd.Index:
        return pd.Index(self.pool.table["name"])

    @cached_property
    def _surface_codes(self) -> tuple[np.ndarray, pd.Index]:
        return pd.factorize(self.pool.table["surface"])

    def _iter_picks(self, plan: Plan) -> Iterator[Pick]:
        """Yield a pick for each unpicked row of `plan`, each with the `order` that the next pick gets."""
        earlier_picks = self.state.picks
        order = len(earlier_picks) + 1
        last_round = earlier_picks[-1].round if earlier_picks else 0
        state_counts = self.state.count_states()
        label_count = state_counts["done"] + state_counts["estimated"]
        names, adsorbates, surfaces = (self.pool.table[key].array for key in ("name", "adsorbate", "surface"))
        for row, mean, sigma in zip(plan.rows, plan.mean, plan.sigma, strict=True):
            if self.state.pick_order[row]:
                continue
            yield Pick(
                row=int(row),
                name=names[row],
                adsorbate=adsorbates[row],
                slab=surfaces[row] if self.references.has_reference_jobs else None,
                order=order,
                round=last_round if plan.selection_reason == "added" else last_round + 1,
                label_count=label_count,
                predicted_energy=float(mean) if np.isfinite(mean) else None,
                predicted_sigma=float(sigma) if np.isfinite(sigma) else None,
                reason=plan.selection_reason,
            )
