"""`campaign explain`: why a candidate was or was not picked, what it resembles, and its energy's terms."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd
from ase import Atoms

from catsieve.acquisition.config import AcquisitionConfig
from catsieve.acquisition.records import UNUSABLE_STATES
from catsieve.campaigns.config import Config
from catsieve.campaigns.exports.frames import find_group_representatives
from catsieve.campaigns.exports.tables import list_table_rows
from catsieve.campaigns.fuzzy_matching import find_equivalent_spellings, suggest_spelling
from catsieve.campaigns.queries.tables import ResultTables, open_result_tables
from catsieve.core.errors import InputError
from catsieve.core.job_kinds import ADSORBED, CLEAN_SLAB, JobKey
from catsieve.core.jobs import ADSORBATE_TAG
from catsieve.loop.executors.job_directory import JobDirectory
from catsieve.loop.lock import DriverLock
from catsieve.storage.prerelaxations import attach_prerelaxations
from catsieve.storage.records import Pick, get_stripped_slab_name
from catsieve.storage.stored_pool import read_pool
from catsieve.surrogates.config import MODEL_FILE

NEIGHBOR_COUNT = 5
MAX_SALIENT_ATOM_COUNT = 8
SELECTION_PHRASES = {
    "initial design": "for the initial design, which spreads the first calculations over unlike sites",
    "first round": "for the first round, which goes by the search's own energies",
    "model": "by the model",
    "pinned": "because it was pinned",
}
DOPANT_SHELL_PHRASES = [
    "",
    ", which includes the dopant",
    ", with the dopant in the second shell",
    ", away from the dopant",
]


def explain_candidate(config: Config, name: str) -> dict[str, Any]:
    """Return a candidate's row, with `explanation`, `neighbours`, `atoms`, `jobs` and `arithmetic`.

    Args:
        config: The campaign's config.
        name: A candidate, or a group for its lowest calculated or else its lowest predicted candidate.

    Raises:
        InputError: If no candidate or group has `name`, or if it is a search without candidates.
    """
    with open_result_tables(config) as tables:
        row, introduction = _find_row(tables, name)
        candidate = tables.get_candidates([row])
        fields = dict(zip(*list_table_rows(candidate), strict=True))
        model_fields, model_remarks = _inspect_model(tables, row)
        sentences = [
            *introduction,
            *_describe_candidate(tables, row, candidate.iloc[0], config),
            *model_remarks,
        ]
        return fields | {"explanation": " ".join(sentences)} | model_fields | _itemize_energy(tables, fields)


def _find_row(tables: ResultTables, name: str) -> tuple[int, list[str]]:
    """Return the pool row that `name` stands for and, for a group, a sentence on which candidate that is."""
    candidate_names = tables.columns.get_column("name").decode()
    group_names = tables.grouping.names
    known_names = [*candidate_names.tolist(), *group_names.tolist()]
    spellings = set(find_equivalent_spellings("name", name, known_names))
    if len(spellings) != 1:
        empty_searches = tables.groups[tables.groups["group"] == name]
        if not len(empty_searches):
            suggestion = suggest_spelling(name, known_names)
            raise InputError(f"no candidate or group is named {name!r}; {suggestion}")
        search = empty_searches.iloc[0]
        reason = f" ({search['search_reason']})" if isinstance(search["search_reason"], str) else ""
        raise InputError(f"{name} has no candidate to explain: its search is {search['search']}{reason}")

    (name,) = spellings
    is_named_candidate = candidate_names == name
    if is_named_candidate.any():
        return int(is_named_candidate.argmax()), []
    is_named_group = group_names == name
    members = tables.get_candidates(np.flatnonzero(tables.grouping.broadcast(is_named_group)))
    (row,) = find_group_representatives(tables, np.flatnonzero(is_named_group)).tolist()
    calculated_count = members["energy"].count()
    if calculated_count:
        choice = "lowest calculated"
    else:
        choice = "lowest predicted" if members["predicted"].count() else "first"
    subject = f"the {choice} of the {len(members)} candidates of {name}"
    return row, [f"This is {subject}, {calculated_count} of them calculated."]


def _describe_candidate(
    tables: ResultTables, row: int, candidate: pd.Series, config: Config
) -> Iterator[str]:
    """Yield sentences on the history and the state of `candidate`, which is at pool `row`."""
    state = candidate["state"]
    pick = next((pick for pick in tables.state.picks if pick.row == row), None)
    has_result = bool(pick and tables.state.results.get(pick.key))
    yield from _describe_prerelaxation(tables, candidate)
    if pick:
        yield from _describe_pick(pick, candidate["energy"], config.acquisition)
        yield from _describe_estimates(tables, row, candidate)
    if pd.notna(candidate["final_site"]):
        yield _describe_final_site(candidate)

    if state == "done":
        yield from _describe_result(tables, candidate)
    elif state == "estimated":
        yield from _describe_pause(tables, row, candidate)
    elif state == "vetoed" and has_result:
        yield "Its result is vetoed, so it is not ranked or trained on; `campaign veto --undo` restores it."
    elif state == "vetoed":
        yield f"It will not be calculated: it is {candidate['reason']}."
    elif state == "stopped":
        yield f"It was stopped early, so it has no energy and is not ranked: {candidate['reason']}."
        yield "`campaign retry` with its name runs it to the end."
    elif state in UNUSABLE_STATES:
        yield f"It has no energy, and is not ranked or trained on ({state}): {candidate['reason']}."
    elif state == "waiting" and pick and tables.state.list_jobs_to_continue(pick):
        yield "It was selected to be relaxed further, and waits for its clean slab or a free worker."
    elif state == "waiting":
        yield f"It waits for {'a reference energy' if has_result else 'its clean slab or a free worker'}."
    elif state == "running":
        yield "It is being calculated."
    else:
        yield "It has not been picked."
        yield from _describe_priority(tables, row, candidate, config.acquisition)

    if state in ("open", "waiting", "estimated") and not DriverLock(config.directory).get_owner():
        stop_reason = tables.sessions[-1].stop_reason if tables.sessions else None
        yield f"The campaign has stopped ({stop_reason})." if stop_reason else "No driver is running."


def _describe_prerelaxation(tables: ResultTables, candidate: pd.Series) -> Iterator[str]:
    """Yield what the campaign's potential, if it has one, gave for `candidate`."""
    potential = tables.columns.potential
    if potential is None:
        return
    subject = f"The potential ({potential.source['label']})"
    if pd.notna(candidate["potential_energy"]):
        weight = "" if potential.weight is None else f", and has earned a weight of {potential.weight:.2f}"
        yield f"{subject} relaxed it to {candidate['potential_energy']:.3f} eV{weight}."
    elif pd.isna(candidate["potential_anomaly"]):
        yield f"{subject} has not relaxed it yet."
    if pd.notna(candidate["potential_anomaly"]):
        yield f"Its pre-relaxation is marked ({candidate['potential_anomaly']}), which does not exclude it."
    if pd.notna(candidate["merged_with"]):
        yield f"On the potential it reaches the same minimum as {candidate['merged_with']}."


def _describe_estimates(tables: ResultTables, row: int, candidate: pd.Series) -> Iterator[str]:
    """Yield the current estimate of the picked `candidate`, or how good its first one was."""
    first_estimate = tables.ranking.snapshot.first_estimate[row]
    count = candidate["force_calls"]
    if pd.notna(candidate["estimated_energy"]):
        estimate = f"{candidate['estimated_energy']:.3f} ± {candidate['estimated_sigma']:.3f} eV"
        calls = f"{count} DFT force {'call' if count == 1 else 'calls'}"
        yield f"From {calls}, its relaxed energy is estimated at {estimate}."
    elif pd.notna(candidate["energy"] - first_estimate):
        error = candidate["energy"] - first_estimate
        yield (
            f"Its first estimate was {first_estimate:.3f} eV, and it converged {error:+.3f} eV from that,"
            f" after {count} force calls."
        )


def _describe_pause(tables: ResultTables, row: int, candidate: pd.Series) -> Iterator[str]:
    """Yield why the estimated `candidate` has no energy, and what its continuation depends on."""
    if ADSORBED.get_key(candidate["name"]) in tables.state.pauses:
        yield "Its job is paused, so it has no `energy`. It continues only if that is worth the cost."
    else:
        yield "Its own job has converged, but its clean slab is paused, so it has no `energy`."
    if pd.notna(candidate["priority"]):
        yield "At the model's last look it was eligible to continue."
    elif tables.ranking.has_priorities and not tables.has_objective_changed:
        yield "At the model's last look it was not in the queue."
    yield "`campaign pin` with its name relaxes it to the end."


def _describe_pick(pick: Pick, energy: float, acquisition: AcquisitionConfig) -> Iterator[str]:
    """Yield when, why and on what prediction `pick` was made. `energy` is its result in eV, or NaN."""
    if pick.reason == "added":
        yield "It was not picked: its run was done elsewhere, and added."
        return
    if pick.reason == "recovered":
        yield "It was recovered from its job directory; why it was picked was lost with the store."
        return
    is_random = pick.reason == "model" and acquisition.function == "random"
    method = "at random" if is_random else SELECTION_PHRASES.get(pick.reason, f"({pick.reason})")
    labels = f"{pick.label_count} {'energy' if pick.label_count == 1 else 'energies'}"
    yield f"It was pick {pick.order}, made in round {pick.round} with {labels} known, {method}."
    if pick.predicted_energy is not None and pick.predicted_sigma is not None:
        prediction = f"{pick.predicted_energy:.3f} ± {pick.predicted_sigma:.3f} eV"
        residual = energy - pick.predicted_energy
        outcome = "" if pd.isna(residual) else f", and it came out {residual:+.3f} eV from that"
        yield f"The prediction then was {prediction}, uncalibrated{outcome}."


def _describe_final_site(candidate: pd.Series) -> str:
    final_site = candidate["final_site"]
    start = f"started on a {candidate['site']} site and " if pd.notna(candidate.get("site")) else ""
    end = final_site if final_site == "physisorbed" else f"on a {final_site} site"
    return f"It {start}ended {end}{DOPANT_SHELL_PHRASES[candidate['final_dopant_shell']]}."


def _describe_result(tables: ResultTables, candidate: pd.Series) -> Iterator[str]:
    """Yield what the calculated energies do and do not establish for the group of `candidate`."""
    group = tables.groups.set_index("group").loc[candidate["group"]]
    if group["settled"]:
        yield f"Its group's minimum is settled, at {group['energy']:.3f} eV."
    else:
        yield f"Its group's minimum is not settled: the lowest so far is {group['energy']:.3f} eV."
    if pd.notna(group["shift"]):
        yield f"That is a shift of {group['shift']:+.3f} eV from the undoped surface."
    elif pd.notna(group["predicted_shift"]) and tables.predictions:
        shift = group["predicted_shift"]
        yield f"Until it and the undoped surface are settled, its shift is a prediction: {shift:+.3f} eV."
    objective = tables.objective
    ranked_row = group if objective.config.rank == "group" else candidate
    if objective.rank_condition and pd.isna(ranked_row["rank"]) and not objective.config.descriptor:
        yield f"The {objective.config.rank} has no rank: it is not {objective.rank_condition}."


def _describe_priority(
    tables: ResultTables, row: int, candidate: pd.Series, acquisition: AcquisitionConfig
) -> Iterator[str]:
    """Yield the position of an open `candidate` in the queue, or why it has none."""
    is_pinned = tables.columns.get_column("pinned").decode().to_numpy()
    is_pinned = is_pinned & tables.ranking.snapshot.has_state("open")
    if candidate["pinned"]:
        yield f"It is pinned, as are {is_pinned.sum() - 1} other open ones, and pins go first."
    elif tables.predictions is None:
        yield "There is no model yet to choose by."
    elif pd.isna(candidate["predicted"]):
        yield "It joined the pool after the model's last look."
    elif tables.has_objective_changed:
        yield "The objective has changed since the model's last look, and `resume` will judge it anew."
    else:
        if pd.isna(candidate["priority"]):
            yield "At the model's last look it was outside the energy window."
        else:
            priority = tables.ranking.get_priority()
            position = (is_pinned | (priority > candidate["priority"])).sum() + 1
            eligible_count = (is_pinned | ~np.isnan(priority)).sum()
            yield f"It is number {position} in the queue of {eligible_count} eligible candidates."
        if tables.objective.has_solution:
            yield from _describe_window_gap(tables, row, candidate, acquisition)


def _describe_window_gap(
    tables: ResultTables, row: int, candidate: pd.Series, acquisition: AcquisitionConfig
) -> Iterator[str]:
    """Yield how far the prediction for `candidate` is from the level that the energy window starts at."""
    objective = tables.objective
    energies = tables.ranking.get_usable_predicted()
    group_indices = tables.grouping.broadcast(np.arange(len(tables.grouping.names)))
    (loss_cutoff,) = objective.compute_loss_cutoffs(objective.compute_loss(energies)[None])
    gap = objective.compute_window_gaps(energies, group_indices, loss_cutoff)[row]
    if objective.selects_groups:
        position = f"{gap:.3f} eV above its group's lowest" if gap > 0 else "the lowest of its group"
    else:
        solution = objective.describe_solution()
        position = f"{gap:.3f} eV short of {solution}" if gap > 0 else f"within {solution}"
    yield f"It is predicted at {candidate['predicted']:.3f} ± {candidate['sigma']:.3f} eV, {position}."

    window = acquisition.window
    if window is not None:
        excess = f", which that exceeds by {gap - window:.3f} eV" if gap > window else ""
        yield f"The window is {window:g} eV{excess}."
    elif pd.isna(candidate["priority"]):
        yield f"At a confidence of {acquisition.confidence:g}, that rules it out for now."

    if objective.selects_groups and not objective.requires_all_minima:
        ranks = tables.groups.set_index("group")["rank"]
        rank = ranks[candidate["group"]]
        if pd.notna(rank):
            yield f"Its group ranks {rank} of {ranks.count()}, and {objective.describe_winners()} are wanted."


def _inspect_model(tables: ResultTables, row: int) -> tuple[dict[str, Any], list[str]]:
    """Return the fields `neighbours` and `atoms` for pool `row`, and sentences on why any is empty."""
    fields: dict[str, Any] = {"neighbours": [], "atoms": []}
    if not (tables.store.directory / MODEL_FILE).exists():
        return fields, ["No model has been saved, so there are no neighbours or saliencies to show."]
    from catsieve.campaigns.models import Model  # imports torch

    energies = tables.ranking.snapshot.energy
    other_rows = np.setdiff1d(np.flatnonzero(np.isfinite(energies)), row)
    rows = np.append(row, other_rows)
    pool = attach_prerelaxations(tables.store, read_pool(tables.store, rows), rows)
    try:
        model = Model.load(tables.store.directory, "cpu")
        features = model.features(pool)
        distances = np.linalg.norm(features[1:] - features[0], axis=1).astype(float)
        others = pool.table[["name"]][1:].assign(energy=energies[other_rows], distance=distances)
        fields["neighbours"] = others.nsmallest(NEIGHBOR_COUNT, "distance").to_dict("records")
        fields["atoms"] = _list_salient_atoms(model.saliency(pool.take([0]))[0])
    except InputError as error:
        return fields, [f"Not shown: {error}."]
    return fields, []


def _list_salient_atoms(atoms: Atoms) -> list[dict[str, Any]]:
    """Return the most salient of `atoms`, each with its distance in Å from the adsorbate's nearest atom."""
    saliency = atoms.arrays["saliency"]
    adsorbate_indices = np.flatnonzero(atoms.get_tags() == ADSORBATE_TAG)
    return [
        {
            "index": index,
            "element": atoms.symbols[index],
            "part": "adsorbate" if index in adsorbate_indices else "slab",
            "saliency": float(saliency[index]),
            "distance": float(atoms.get_distances(index, adsorbate_indices, mic=True).min()),
        }
        for index in np.argsort(-saliency, kind="stable")[:MAX_SALIENT_ATOM_COUNT].tolist()
        if saliency[index] > 0
    ]


def _itemize_energy(tables: ResultTables, fields: dict[str, Any]) -> dict[str, Any]:
    """Return the jobs behind the energy of the candidate whose row is `fields`.

    The energy is the sum of each job's total energy times its coefficient, minus `constant`.
    """
    state = tables.state
    candidate_key = ADSORBED.get_key(fields["name"])
    reaction = state.reactions.get(fields["adsorbate"])
    if not reaction:  # a replay's result is already an adsorption energy
        jobs = [_describe_job(tables, candidate_key, 1.0)]
        return {"reference_reaction": None, "jobs": jobs, "constant": 0.0, "arithmetic": None}

    coefficients = reaction.get_job_coefficients(candidate_key, state.get_clean_slab_key(fields["surface"]))
    for slab_name in (fields["surface"], get_stripped_slab_name(fields["name"])):
        slab_key = CLEAN_SLAB.get_key(slab_name)
        if slab_key in state.results:  # listed even if it is not the reference
            coefficients.setdefault(slab_key, 0.0)
    jobs = [_describe_job(tables, key, coefficient) for key, coefficient in coefficients.items()]
    arithmetic = None
    if fields["energy"] is not None:
        terms = [_format_term(job["coefficient"], job["total_energy"]) for job in jobs if job["coefficient"]]
        if reaction.constant:
            terms.append(_format_term(-1, reaction.constant))
        arithmetic = f"{' '.join(terms).removeprefix('+ ')} = {fields['energy']:.4f} eV"
    return {
        "reference_reaction": reaction.equation,
        "jobs": jobs,
        "constant": reaction.constant,
        "arithmetic": arithmetic,
    }


def _format_term(coefficient: float, energy: float) -> str:
    factor = "" if abs(coefficient) == 1 else f"{abs(coefficient):.6g} × "
    return f"{'+' if coefficient > 0 else '-'} {factor}({energy:.4f})"


def _describe_job(tables: ResultTables, key: JobKey, coefficient: float) -> dict[str, Any]:
    """Return the entry of `jobs` for the job `key`."""
    is_submitted = key in tables.state.results
    result = tables.state.results.get(key)
    pause = tables.state.pauses.get(key)
    directory = tables.store.read_origins().get(key)
    if is_submitted and not directory:
        directory = _find_job_directory(tables, key)
    unfinished_state = "running" if is_submitted else "not sent"
    role, name = key
    return {
        "role": role,
        "name": name,
        "state": result.state if result else unfinished_state,
        "coefficient": coefficient,
        "total_energy": result.total_energy if result else None,
        "estimated_total_energy": pause.estimated_energy if pause else None,
        "folder": directory,
    }


def _find_job_directory(tables: ResultTables, key: JobKey) -> str | None:
    """Return the directory of the job `key` under the latest settings that have one. A replay has none."""
    job = tables.store.read_job(key)
    for session in reversed(tables.sessions):
        path = JobDirectory.for_job(job, session.settings, tables.store.directory).path
        if path.is_dir():
            return str(path)
    return None
