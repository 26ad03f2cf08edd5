"""Bringing a store up to date with the current config's candidates and references."""

import json

import numpy as np

from catsieve.candidates.source import Source
from catsieve.core.errors import InputError
from catsieve.core.former_defaults import fill_former_defaults
from catsieve.core.job_kinds import BULK, SEARCH, JobKey
from catsieve.core.jobs import Job, Result
from catsieve.energetics.references import ReferenceScheme
from catsieve.loop.pool_merge import StructureChangedError, match_families, merge_pools
from catsieve.storage.candidate_state import CampaignState
from catsieve.storage.records import DriverSession
from catsieve.storage.store import Store
from catsieve.storage.stored_pool import append_pool
from catsieve.structures.comparison import is_same_structure
from catsieve.structures.pool import Pool

OUT_OF_SPACE_VETO = "no longer in the config's space"
# The [candidates] keys that add or remove whole families (see `match_families`), and change no geometry.
FAMILY_SELECTION_KEYS = {"miller", "max_index", "subsurface", "dopants"}
FAMILY_SELECTION_KEYS |= {"adsorbates", "molecules", "depth", "intermediates"}


class SourceSynchronizer:
    """Keeps the pool in `store` consistent with `source`, whose output depends on its own jobs' results.

    Attributes:
        jobs: The source's jobs (a bulk relaxation, searches), as of the last `synchronize_pool`.
    """

    def __init__(self, store: Store, source: Source) -> None:
        self.store = store
        self.source = source
        self.jobs: list[Job] = []
        sessions = store.read_sessions()
        edited_keys = _find_edited_keys(sessions)
        self._keeps_families = edited_keys is not None and edited_keys <= FAMILY_SELECTION_KEYS
        # Files of slabs may gain or lose frames under an unchanged config.
        self._facets_may_differ = edited_keys is not None and bool(
            edited_keys & {"miller", "max_index"} or sessions[-1].config["candidates"]["slabs"]
        )
        self._full_results: dict[JobKey, Result] = {}  # with geometries and facts
        self._checked_jobs: set[JobKey] = set()
        self._last_complete_pool: Pool | None = None  # offered after all of the source's jobs had ended

    def synchronize_pool(self, stored: Pool) -> Pool:
        """Store the source's new candidates, veto those that it no longer offers, and return the pool.

        Returns `stored` itself if there is no new candidate.

        Raises:
            StructureChangedError: A stored candidate or job now has another structure.
        """
        results = self._update_jobs(has_pool=len(stored) > 0)
        offered = self.source.candidates(results)
        if offered is self._last_complete_pool:
            return stored
        is_complete = len(results) == len(self.jobs)  # until then, a missing name may still appear
        pool, dropped_rows = self._merge_offered_pool(stored, offered, is_complete)
        with self.store.transaction():
            if len(pool) > len(stored):
                append_pool(self.store, stored, pool)
            if is_complete:
                self.store.replace_vetoes(OUT_OF_SPACE_VETO, dropped_rows)
                self._last_complete_pool = offered
        return pool

    def _merge_offered_pool(self, stored: Pool, offered: Pool, is_complete: bool) -> tuple[Pool, np.ndarray]:
        """Return the merged pool, and its rows that the source no longer enumerates.

        A stored family keeps its rows, although a later release may enumerate it differently.
        """
        has_searches = any(job.kind is SEARCH for job in self.jobs)  # their families grow over time
        pool = merge_pools(stored, offered, compare_starts=has_searches or not self._keeps_families)
        if len(pool) == len(offered) and len(stored) in (0, len(pool)):
            return pool, np.empty(0, int)
        is_retained = np.zeros(len(stored), bool)
        if self._keeps_families and len(offered) and len(stored) and (is_complete or not has_searches):
            is_retained, is_stored_family = match_families(stored, offered, self._facets_may_differ)
            is_excluded = is_stored_family & ~offered.table["name"].isin(stored.table["name"]).to_numpy()
            if not has_searches and is_excluded.any():
                pool = merge_pools(stored, offered.take(np.flatnonzero(~is_excluded)), compare_starts=False)
        if not is_complete:
            return pool, np.empty(0, int)
        is_offered = stored.table["name"].isin(offered.table["name"]).to_numpy()
        return pool, np.flatnonzero(~(is_offered | is_retained))

    def _update_jobs(self, has_pool: bool) -> dict[str, Result]:
        """Set `jobs`, which can depend on earlier ones, and return the finished ones' results by name."""
        stored_results = self.store.read_results()
        results: dict[str, Result] = {}
        while True:
            previous_count = len(results)
            self.jobs = self.source.jobs(results)
            for job in self.jobs:
                if job.key not in stored_results:
                    if job.kind is BULK and has_pool:  # the stored slabs were cut from another crystal
                        raise StructureChangedError("the bulk")
                    continue
                result = stored_results[job.key]
                if result and result.state == "failed":  # it may be retried with other inputs
                    results[job.name] = result
                    continue
                self._check_job_unchanged(job)
                if result:
                    if job.key not in self._full_results:
                        self._full_results[job.key] = self.store.read_result(job.key)
                    results[job.name] = self._full_results[job.key]
            if len(results) == previous_count:
                return results

    def _check_job_unchanged(self, job: Job) -> None:
        if job.key in self._checked_jobs:
            return
        stored_job = self.store.read_job(job.key)
        if not is_same_structure(stored_job.atoms, job.atoms):
            raise StructureChangedError(f"the {job.role} {job.name}")
        if stored_job.task.get("method") != json.loads(json.dumps(job.task.get("method"))):
            raise StructureChangedError(f"the {job.role} {job.name}", "calculator")
        self._checked_jobs.add(job.key)


def get_adsorbate_numbers(pool: Pool) -> dict[str, np.ndarray]:
    """Return the atomic numbers of each adsorbate in `pool`, by name."""
    names = pool.table["adsorbate"].drop_duplicates()
    return {name: pool.get_placement(row).numbers for row, name in zip(names.index, names, strict=True)}


def synchronize_reactions(
    store: Store, state: CampaignState, references: ReferenceScheme, pool: Pool
) -> bool:
    """Store the reaction that `references` gives each adsorbate of `pool`, and return whether any changed.

    Raises:
        InputError: An adsorbate that already has an energy in `state` would get another reaction.
    """
    if not references.has_reference_jobs:
        return False
    reactions = references.get_reactions(get_adsorbate_numbers(pool))
    calculated_adsorbates = {pick.adsorbate for pick in state.picks if np.isfinite(state.energies[pick.row])}
    for adsorbate in sorted(calculated_adsorbates):
        old = state.reactions[adsorbate]
        new = reactions[adsorbate]
        if (old.gases, old.constant) != (new.gases, new.constant):
            raise InputError(
                f"references: this campaign's energies are for {old.equation}, but the config now gives "
                f"{new.equation}; restore [references], or set another `directory` to start a new campaign"
            )
    store.write_reactions(reactions)
    return any(state.reactions.get(adsorbate) != reaction for adsorbate, reaction in reactions.items())


def _find_edited_keys(sessions: list[DriverSession]) -> set[str] | None:
    """Return the [candidates] keys in which `sessions` differ; None unless catsieve builds the slabs."""
    sections = [
        fill_former_defaults(session.config.get("candidates", {}), "candidates") for session in sessions
    ]
    if not sections or "slabs" not in sections[-1]:
        return None
    current = sections[-1]
    keys = current.keys() - {"bulk", "slabs", "search"}  # these hold paths, which change in a move
    return {key for section in sections for key in keys if section.get(key, current[key]) != current[key]}
