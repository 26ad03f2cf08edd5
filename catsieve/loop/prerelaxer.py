"""Which of a campaign's candidates are relaxed on its potential, and when."""

import logging
import math
from collections import deque
from dataclasses import replace
from functools import cache

import numpy as np
import pandas as pd
from ase import Atoms

from catsieve.acquisition.records import MIN_POTENTIAL_WEIGHT, STATE_CODES, Plan
from catsieve.core.job_kinds import PRERELAXATION, JobKey
from catsieve.core.jobs import Job, Result
from catsieve.energetics.references import ReferenceConfig
from catsieve.loop.config import MAX_WHOLE_POOL_ROWS
from catsieve.loop.prerelaxation import (
    create_failed_entry,
    create_prerelaxation_job,
    create_reference_scheme,
    decode_result,
    split_into_batches,
)
from catsieve.potentials.sources import PotentialSource
from catsieve.storage.candidate_state import CampaignState
from catsieve.storage.prerelaxations import (
    delete_other_prerelaxations,
    read_potential,
    read_prerelaxations,
    write_potential_weight,
    write_prerelaxations,
)
from catsieve.storage.store import Store
from catsieve.structures.pool import Pool, RowIndices
from catsieve.structures.prerelaxation import Prerelaxation

SEED_ROW_COUNT = 256  # of a larger pool, before the planner names others
MAX_CONSECUTIVE_FAILURES = 3  # of jobs, after which the session submits no more

log = logging.getLogger(__name__)


class Prerelaxer:
    """The `JobProvider` of the pre-relaxations on `source`. Call `synchronize` before anything else.

    The rows of a failed job get failed entries, which are not stored, so the next session tries them again.

    Args:
        store: Open for writing.
        source: The potential.
        references: The campaign's [references] table.
        seed: Seeds the first rows of a large pool.

    Attributes:
        prerelaxations: By pool row. The model reads only these, so it never mixes two versions' energies.
        weight: What the potential has earned from the DFT results; None until there is a model.
    """

    kind = PRERELAXATION

    def __init__(
        self, store: Store, source: PotentialSource, references: ReferenceConfig, seed: int = 0
    ) -> None:
        self.source = source
        self.prerelaxations = read_prerelaxations(store, fingerprint=source.fingerprint)
        stored = read_potential(store)
        self.weight = stored.weight if stored else None
        self._store = store
        self._references = references
        self._seed = seed
        self._pool = Pool.empty()
        self._state: CampaignState | None = None
        self._guided_pool: Pool | None = None
        self._queue: deque[list[int]] = deque()
        self._rows_by_job: dict[JobKey, list[int]] = {}
        self._version: Prerelaxer | None = None  # of the latest fine-tuned weights
        self._pending_rows: set[int] = set()  # queued or running
        self._required_rows: set[int] = set()  # those of them that the planner waits for
        self._failure_count = 0
        self._is_supported = cache(lambda symbol: not source.find_unsupported([symbol]))

    @property
    def is_busy(self) -> bool:
        """Whether any row is queued or being relaxed."""
        return bool(self._pending_rows)

    @property
    def is_ready(self) -> bool:
        """Whether the rows that precede any pick are relaxed."""
        return not self._required_rows

    @property
    def latest_source(self) -> PotentialSource:
        """The potential for DFT jobs: the latest adopted version, or else `source`."""
        return (self._version or self).source

    def adopt_version(self, source: PotentialSource, rows: RowIndices = ()) -> None:
        """Guide DFT jobs with `source`, a fine-tuned version, and relax the pool `rows` again on it."""
        delete_other_prerelaxations(self._store, [self.source.fingerprint, source.fingerprint])
        self._version = Prerelaxer(self._store, source, self._references)
        self._version._set_pool(self._pool)
        self._version.request_rows(rows)

    def get_latest_entries(self, *rows: int) -> list[Prerelaxation]:
        """Return the entries of `rows` from the latest version that has them all; empty if none has."""
        for prerelaxer in filter(None, (self._version, self)):
            if all(row in prerelaxer.prerelaxations for row in rows):
                return [prerelaxer.prerelaxations[row] for row in rows]
        return []

    def synchronize(self, pool: Pool, state: CampaignState) -> None:
        """Queue the rows that must precede any pick, if `state` is new, as after the pool has grown."""
        if state is self._state:
            return
        self._state = state
        if pool is not self._pool:
            self._set_pool(pool)
        rows = np.flatnonzero(state.state_codes != STATE_CODES["vetoed"])
        if len(rows) > MAX_WHOLE_POOL_ROWS:
            is_seeded = np.isin(list(self.prerelaxations), rows).sum() >= SEED_ROW_COUNT
            seed_rows = np.empty(0, int) if is_seeded else _select_seed_rows(pool, rows, self._seed)
            rows = np.union1d(seed_rows, np.flatnonzero(state.pick_order))
        new_rows = self.request_rows(rows)
        self._required_rows.update(self._pending_rows.intersection(new_rows))
        if new_rows:
            log.info("relaxing %d candidates on the potential %s", len(new_rows), self.source.label)

    def request_rows(self, rows: RowIndices) -> list[int]:
        """Queue those of the pool `rows` that are neither relaxed nor pending, and return them."""

        def is_new(row: int) -> bool:
            return row not in self.prerelaxations and row not in self._pending_rows

        new_rows = list(filter(is_new, map(int, rows)))
        if new_rows:
            # Batches of all `rows` are those of the previous session, whose running jobs are then adopted.
            batches = (list(filter(is_new, batch)) for batch in split_into_batches(self._pool, rows))
            self._queue.extend(filter(None, batches))
            self._pending_rows.update(new_rows)
            self._drop_queue_after_failures()
        return new_rows

    def follow_plan(self, plan: Plan, picked_rows: RowIndices) -> None:
        """Queue the `picked_rows`, then the rows that `plan` asks for, in place of an earlier plan's."""
        if plan.stop_reason or len(plan.prerelaxation_rows):
            self._pending_rows.difference_update(*self._queue)
            self._queue.clear()
        rows = [*picked_rows, *(() if plan.stop_reason else plan.prerelaxation_rows)]
        self.request_rows([row for row in rows if row not in self.prerelaxations])

    def get_pool(self) -> Pool:
        """Return the pool with the pre-relaxations so far, unless all failed. Later ones do not change it."""
        if self._guided_pool is None:
            self._guided_pool = self._pool
            if any(math.isfinite(entry.energy) for entry in self.prerelaxations.values()):
                entries = dict(sorted(self.prerelaxations.items()))
                self._guided_pool = self._pool.with_prerelaxations(
                    entries, self.source.to_record(), self._references
                )
        return self._guided_pool

    def set_weight(self, weight: float | None) -> None:
        """Record the `weight` of a plan, unless it is None."""
        if weight is not None and round(weight, 2) != self.weight:
            self.weight = round(float(weight), 2)
            write_potential_weight(self._store, self.weight)

    def can_guide(self, atoms: Atoms) -> bool:
        """Return whether a DFT relaxation of `atoms` should use the potential."""
        has_weight = self.weight is None or self.weight >= MIN_POTENTIAL_WEIGHT
        is_working = self._failure_count < MAX_CONSECUTIVE_FAILURES
        return has_weight and is_working and all(map(self._is_supported, set(atoms.symbols)))

    def create_job(self) -> Job | None:
        """Return the job of the next queued batch, or None."""
        if not self._queue:
            return self._version.create_job() if self._version else None
        rows = self._queue.popleft()
        pool = replace(self._pool, prerelaxations=self.prerelaxations)
        job = create_prerelaxation_job(pool, rows, self.source, self._scheme)
        self._rows_by_job[job.key] = rows
        return job

    def record_result(self, job: Job, result: Result) -> None:
        """Store the pre-relaxations in the `result` of `job`."""
        if job.key not in self._rows_by_job:  # it is a version's, which a later one may have replaced
            if self._version:
                self._version.record_result(job, result)
            return
        rows = self._rows_by_job.pop(job.key)
        if result.state == "done":
            entries = dict(zip(rows, decode_result(result), strict=True))
            write_prerelaxations(self._store, self.source.fingerprint, entries)
            self._add_entries(entries)
            self._failure_count = 0
            return
        self._record_failure(rows)
        self._failure_count += 1
        if self._failure_count == MAX_CONSECUTIVE_FAILURES:
            log.warning("the potential keeps failing; the campaign continues without it until `resume`")
        self._drop_queue_after_failures()

    def _set_pool(self, pool: Pool) -> None:
        self._pool = pool
        self._scheme = create_reference_scheme(pool, self._references)
        self._guided_pool = None
        if self._version:
            self._version._set_pool(pool)

    def _drop_queue_after_failures(self) -> None:
        while self._queue and self._failure_count >= MAX_CONSECUTIVE_FAILURES:
            self._record_failure(self._queue.popleft())

    def _record_failure(self, rows: list[int]) -> None:
        names = self._pool.table["name"].array
        self._add_entries({row: create_failed_entry(names[row], self._pool.build_atoms(row)) for row in rows})

    def _add_entries(self, entries: dict[int, Prerelaxation]) -> None:
        self.prerelaxations.update(entries)
        self._pending_rows -= entries.keys()
        self._required_rows -= entries.keys()
        self._guided_pool = None


def _select_seed_rows(pool: Pool, rows: np.ndarray, seed: int) -> np.ndarray:
    """Return SEED_ROW_COUNT random `rows`, spread evenly over dopants, adsorbates and templates."""
    rows = np.random.default_rng(seed).permutation(rows)
    templates = np.array([placement.slab for placement in pool.placements])[pool.table["placement"]]
    strata = (pool.get_dopant_numbers(), pd.factorize(pool.table["adsorbate"])[0], templates)
    depths = [pd.Series(rows).groupby(codes[rows]).cumcount() for codes in strata]
    return rows[np.argsort(np.min(depths, axis=0), kind="stable")[:SEED_ROW_COUNT]]
