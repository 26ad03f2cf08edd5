"""Applying the requests of `pin`, `veto`, `retry` and `add` to a store. Each request is idempotent."""

import logging
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from catsieve.core.errors import InputError
from catsieve.core.job_kinds import CLEAN_SLAB, JobKey
from catsieve.core.jobs import Job, Result, Step
from catsieve.loop.inbox import consume_requests
from catsieve.loop.scheduler import JobScheduler
from catsieve.storage.archive import write_archive_records
from catsieve.storage.candidate_state import USABLE_RESULT_STATES, CampaignState
from catsieve.storage.records import JOB_VETOES, USER_VETO, Screening
from catsieve.storage.steps import ADDED_ROLE, write_steps
from catsieve.storage.store import Store
from catsieve.storage.stored_pool import read_columns

REQUEST_KINDS = ("pin", "veto", "retry", "add")
DEFERRED_KIND = "deferred"  # a pin or a veto by name, held until the bulk is relaxed and the pool exists
REFUSAL_SUFFIX = ".refused"  # of a file that gives the reason why a request was not applied

log = logging.getLogger(__name__)


def apply_requests(store: Store, get_scheduler: Callable[[], JobScheduler]) -> set[str]:
    """Apply the requests in the inbox, each in one transaction, and return their kinds.

    Args:
        store: Open for writing, under the driver lock.
        get_scheduler: Called only for an `add` request, since a scheduler is slow to construct.
    """
    kinds = set()
    if store.has_pool():
        for _, request in consume_requests(store.directory, DEFERRED_KIND):
            kinds.add(request["kind"])
            table = read_columns(store, "table", ["name", "group"])
            is_named = table["name"].isin(request["names"]) | table["group"].isin(request["groups"])
            _apply_pin_or_veto(store, request["kind"], request | {"rows": np.flatnonzero(is_named).tolist()})
    for path, request in consume_requests(store.directory, *REQUEST_KINDS):
        kind = path.suffix[1:]
        kinds.add(kind)
        if kind == "add":
            _apply_import(get_scheduler(), request, path)
        elif kind == "retry":
            _apply_retry(store, [tuple(key) for key in request["jobs"]])
        else:
            _apply_pin_or_veto(store, kind, request)
    return kinds


def _apply_import(scheduler: JobScheduler, request: Mapping[str, Any], path: Path) -> None:
    """Archive the runs that `campaign add` has matched, and record those that are a job's result."""
    try:
        with scheduler.store.transaction():
            write_archive_records(scheduler.store, request["entries"])
            for digest, atoms, steps in request.get("steps", ()):
                write_steps(scheduler.store, (ADDED_ROLE, digest), atoms, [Step(*step) for step in steps])
            for job, result, origin in request["results"]:
                scheduler.import_result(Job.from_record(job), Result.from_record(result), origin)
        log.info(
            "imported %d external runs, with %d results", len(request["entries"]), len(request["results"])
        )
    except (ValueError, KeyError, InputError) as error:  # raising would halt every later driver too
        log.warning("refused the added runs: %s", error)
        path.with_suffix(REFUSAL_SUFFIX).write_text(str(error), encoding="utf-8")
    scheduler.reload()


def _apply_pin_or_veto(store: Store, kind: str, request: Mapping[str, Any]) -> None:
    """The later request takes precedence: a pin removes a veto, and a veto removes a pin."""
    rows = set(request["rows"])
    slab_keys: list[JobKey] = [(CLEAN_SLAB.name, name) for name in request.get("slabs", ())]
    is_undo = request["undo"]
    is_pinning = kind == "pin" and not is_undo
    is_vetoing = kind == "veto" and not is_undo
    with store.transaction():
        state = CampaignState(store)
        if kind == "pin" or is_vetoing:
            store.replace_pins(state.pinned_rows | rows if is_pinning else state.pinned_rows - rows)
        if kind == "veto" or is_pinning:
            submitted = [pick for pick in state.picks if pick.row in rows and pick.key in state.results]
            jobs = {*slab_keys, *(pick.key for pick in submitted)}
            vetoed_rows = store.read_vetoes(USER_VETO).keys() - rows
            if is_vetoing:
                vetoed_rows |= rows - {pick.row for pick in submitted}
            store.replace_vetoes(USER_VETO, vetoed_rows)
            _replace_job_vetoes(
                store, state, state.vetoed_jobs | jobs if is_vetoing else state.vetoed_jobs - jobs
            )
    action = "lifted the" if is_undo else "put a"
    log.info("%s %s on %d candidates and %d slabs", action, kind, len(rows), len(slab_keys))


def _apply_retry(store: Store, keys: list[JobKey]) -> None:
    """Mark those of `keys` that have no usable result for a retry, and remove their vetoes."""
    with store.transaction():
        state = CampaignState(store)
        excluded_jobs = state.vetoed_jobs | {
            key for pick in state.picks for key in state.find_suspect_jobs(pick)
        }
        results = {key: state.results.get(key) for key in keys}
        jobs = {
            key
            for key, result in results.items()
            if result and (result.state not in USABLE_RESULT_STATES or key in excluded_jobs)
        }
        store.mark_for_retry(jobs)
        rows = {pick.row for pick in state.picks if pick.key in jobs}
        for name in {state.get_pick(row).name for row in rows} & state.screenings.keys():
            store.write_screening(name, Screening())  # a retry runs to convergence, its clean slab too
        store.replace_vetoes(USER_VETO, store.read_vetoes(USER_VETO).keys() - rows)
        _replace_job_vetoes(store, state, state.vetoed_jobs - jobs)
    log.info("retrying %d jobs", len(jobs))


def _replace_job_vetoes(store: Store, state: CampaignState, keys: Iterable[JobKey]) -> None:
    """Make `keys` the only jobs whose results are vetoed."""
    vetoes_by_job = {
        key: (reason, pick.row) for pick in state.picks for reason, key in pick.jobs_by_veto.items()
    }
    vetoes = [vetoes_by_job[key] for key in keys]
    for reason in JOB_VETOES:
        store.replace_vetoes(reason, [row for veto_reason, row in vetoes if veto_reason == reason])
