"""Requests that change a campaign from outside its driver: pin, veto, retry and add.

A request is a file in the inbox. A running driver applies it; otherwise, the requesting process does.
"""

import time
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any, Literal

import numpy as np
import pandas as pd

from catsieve.acquisition.records import STATE_CODES
from catsieve.campaigns.config import Config
from catsieve.campaigns.fuzzy_matching import suggest_spelling
from catsieve.campaigns.inputs import CampaignInputs
from catsieve.campaigns.opening import open_for_writing
from catsieve.campaigns.preview import open_preview
from catsieve.campaigns.queries.query import Query, Where, run_query
from catsieve.campaigns.queries.tables import ResultTables, open_result_tables
from catsieve.campaigns.running import synchronize_store
from catsieve.core.errors import InputError
from catsieve.core.job_kinds import CLEAN_SLAB, JOB_KINDS, JobKey
from catsieve.loop import inbox, requests
from catsieve.loop.lock import DriverLock
from catsieve.storage.candidate_state import USABLE_RESULT_STATES, CampaignState
from catsieve.storage.prerelaxations import read_potential
from catsieve.storage.store import CampaignNotFoundError, Store, open_snapshot
from catsieve.storage.stored_pool import read_columns

DELIVERY_TIMEOUT_SECONDS = 20.0  # to wait for a driver; a busy one applies the request later

Action = Literal["pin", "veto"]


def prepare_store(inputs: CampaignInputs) -> None:
    """Create the store or update it from `inputs`, unless a driver is running."""
    directory = inputs.config.directory
    if not DriverLock(directory).get_owner():
        with open_for_writing(directory) as (store, _):
            synchronize_store(store, inputs)


def deliver_request(
    config: Config, kind: str, request: Mapping[str, Any], inputs: CampaignInputs | None = None
) -> bool:
    """Post a request and wait until it is applied, by the driver or else by this process.

    Args:
        config: The campaign's config.
        kind: One of `requests.REQUEST_KINDS`.
        request: The request's contents, as JSON.
        inputs: The campaign's inputs, if the caller has them. This avoids enumerating the candidates again.

    Returns:
        False if a busy driver has not applied the request within DELIVERY_TIMEOUT_SECONDS.

    Raises:
        InputError: The request was refused.
    """
    directory = config.directory
    get_inputs = cache(lambda: inputs or CampaignInputs(config))
    if not directory.is_dir():
        prepare_store(get_inputs())
    keep_blank = kind in ("pin", "veto") and not _is_store_blank(config)
    request_path = inbox.post_request(directory, kind, request)
    deadline = time.monotonic() + DELIVERY_TIMEOUT_SECONDS
    while request_path.exists():
        if not DriverLock(directory).get_owner():
            with open_for_writing(directory, keep_blank=keep_blank) as (store, _):
                get_scheduler = cache(lambda: synchronize_store(store, get_inputs()))
                if store.is_blank() and not keep_blank:
                    get_scheduler()  # writes the pool
                requests.apply_requests(store, get_scheduler)
        elif time.monotonic() > deadline:
            return False
        else:
            time.sleep(0.1)
    refusal_path = request_path.with_suffix(requests.REFUSAL_SUFFIX)
    if refusal_path.exists():
        raise InputError(refusal_path.read_text(encoding="utf-8"))
    return True


def pin_or_veto(
    config: Config, action: Action, names: Sequence[str], where: Where | None, undo: bool
) -> list[str]:
    """Pin or veto candidates, and return the names that this applies to.

    Args:
        config: The campaign's config.
        action: A pin applies to unsubmitted and estimated candidates. A veto also excludes results.
        names: Candidates or groups. A veto may also name finished clean or stripped slabs.
        where: Query conditions that the candidates must also meet.
        undo: Remove the pin or veto instead.

    Raises:
        InputError: A name is unknown, or nothing is selected.
    """
    if not (names or where):
        raise InputError(f"say what to {action}: names of candidates or groups, or --where KEY=VALUE")
    inputs = None
    if _is_store_blank(config):
        inputs = CampaignInputs(config)
        prepare_store(inputs)
    with open_result_tables(config) as tables:
        state = tables.state
        if state.columns.row_count:
            table = read_columns(tables.store, "table", ["name", "group"])
            slab_names = _find_slab_names(state, table, names) if action == "veto" else []
            other_names = [name for name in names if name not in slab_names]
            is_selected = np.zeros(len(table), bool)
            if other_names or not slab_names:
                is_selected = _select_candidates(tables, table, action, other_names, where)
    if not state.columns.row_count:
        return _defer_pin_or_veto(config, action, names, where, undo)
    rows = np.flatnonzero(is_selected & _get_applicable_mask(state, action, undo))
    deliver_request(config, action, {"rows": rows.tolist(), "slabs": slab_names, "undo": undo}, inputs)
    return [*table["name"].iloc[rows].tolist(), *slab_names]


def retry_jobs(config: Config, store: Store, names: Sequence[str]) -> list[str]:
    """Request new runs of jobs that have no usable result, and return each as "role name".

    Args:
        config: The campaign's config.
        store: A snapshot of its store.
        names: Job names, or none for all failed and implausible jobs. A candidate's name also selects its
            clean slab, and the suspect references of an implausible energy.

    Raises:
        InputError: A name has no such job.
    """
    state = CampaignState(store)
    suspect_keys_by_name = {pick.name: state.find_suspect_jobs(pick) for pick in state.picks}
    implausible_keys = set(state.implausible_jobs).union(*suspect_keys_by_name.values())
    result_states = {key: result.state for key, result in state.results.items() if result}
    requested_keys: set[JobKey] = set()
    if names:
        excluded_keys = implausible_keys | state.vetoed_jobs
        unusable_keys = [
            key
            for key, value in result_states.items()
            if value not in USABLE_RESULT_STATES or key in excluded_keys
        ]
        slab_by_candidate = {pick.name: pick.slab for pick in state.picks}
        for name in names:
            job_names = (name, slab_by_candidate.get(name))
            keys = [(role, job_name) for role, job_name in unusable_keys if job_name in job_names]
            if not keys:
                hint = suggest_spelling(name, {job_name for _, job_name in unusable_keys})
                raise InputError(
                    f"no job named {name!r} has failed, or is stopped, anomalous or vetoed; {hint}"
                )
            requested_keys.update(keys, suspect_keys_by_name.get(name, ()))
    else:
        failed_keys = {key for key, value in result_states.items() if value == "failed"}
        requested_keys = (failed_keys | implausible_keys) - state.vetoed_jobs
    ordered_keys = [key for key in result_states if key in requested_keys]
    if ordered_keys:
        deliver_request(config, "retry", {"jobs": ordered_keys})
    return [f"{role} {name}" for role, name in ordered_keys]


def _get_applicable_mask(state: CampaignState, action: Action, undo: bool) -> np.ndarray:
    """Return a mask of the pool's rows on which `action` can have an effect."""
    state_names = ["open", "waiting", "vetoed", "estimated"]
    if action == "veto" and not undo:
        state_names += ["running", "done"]
    is_applicable = np.isin(state.state_codes, [STATE_CODES[name] for name in state_names])
    if action == "veto":  # the state of these candidates can change, whatever it is now
        keys = state.vetoed_jobs if undo else state.implausible_jobs
        is_applicable[[state.rows_by_name[name] for role, name in keys if JOB_KINDS[role].has_adsorbate]] = (
            True
        )
    return is_applicable


def _defer_pin_or_veto(
    config: Config, action: Action, names: Sequence[str], where: Where | None, undo: bool
) -> list[str]:
    """Select from the preview, and post a request that waits until the relaxed bulk yields the pool."""
    if config.candidates.source == "minima-hopping":
        raise InputError(f"nothing to {action} yet: candidates come once a search has ended")
    with open_preview(config) as tables:
        table = read_columns(tables.store, "table", ["name", "group"])
        is_selected = _select_candidates(tables, table, action, names, where)
    selected_names = table["name"][is_selected].tolist()
    # The relaxed lattice may have other sites. They are included if their whole group is selected.
    whole_groups = sorted(set(table["group"][is_selected]) - set(table["group"][~is_selected]))
    request = {"kind": action, "names": selected_names, "groups": whole_groups, "undo": undo}
    inbox.post_request(config.directory, requests.DEFERRED_KIND, request)
    return selected_names


def _find_slab_names(state: CampaignState, table: pd.DataFrame, names: Sequence[str]) -> list[str]:
    """Return the `names` of finished slab jobs. A candidate or group of the same name takes precedence."""
    used_keys = {key for pick in state.picks for key in pick.jobs_by_veto.values()}
    return [
        name
        for name in names
        if CLEAN_SLAB.get_key(name) in used_keys and state.results.get(CLEAN_SLAB.get_key(name))
        if not (table["name"].eq(name).any() or table["group"].eq(name).any())
    ]


def _select_candidates(
    tables: ResultTables, table: pd.DataFrame, action: Action, names: Sequence[str], where: Where | None
) -> np.ndarray:
    """Return a mask of the pool's rows that match both `names` and `where`."""
    is_selected = _match_names(table, names) if names else np.ones(len(table), bool)
    if where:
        matching_rows = run_query(tables, Query(where=where))
        is_selected = is_selected & table["name"].isin(matching_rows["name"]).to_numpy()
    if not is_selected.any():
        raise InputError(f"no candidate matches, so there is nothing to {action}; try `campaign query`")
    return is_selected


def _match_names(table: pd.DataFrame, names: Sequence[str]) -> np.ndarray:
    """Return a mask of the rows whose name or group is in `names`. Raise InputError for an unknown name."""
    is_match = (table["name"].isin(names) | table["group"].isin(names)).to_numpy()
    matched_names = {*table["name"][is_match], *table["group"][is_match]}
    for name in names:
        if name not in matched_names:
            choices = [*table["name"].tolist(), *table["group"].unique()]
            raise InputError(f"no candidate or group is named {name!r}; {suggest_spelling(name, choices)}")
    return is_match


def _is_store_blank(config: Config) -> bool:
    """A pre-relaxed store does not count, so that a pin or a veto keeps its ranking."""
    try:
        with open_snapshot(config.directory) as store:
            return store.is_blank() and not (store.has_pool() and read_potential(store))
    except CampaignNotFoundError:
        return True
