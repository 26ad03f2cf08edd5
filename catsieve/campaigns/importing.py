"""`campaign add`: importing runs that were calculated outside the campaign."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd
from ase import Atoms

from catsieve.campaigns.config import Config
from catsieve.campaigns.control_requests import deliver_request, prepare_store
from catsieve.campaigns.inputs import CampaignInputs
from catsieve.core.errors import InputError
from catsieve.core.job_kinds import ADSORBED, BULK, CLEAN_SLAB, SEARCH
from catsieve.core.jobs import Job, Step
from catsieve.external.adsorption_energies import GasReferenceResolver
from catsieve.external.campaign_index import CampaignIndex
from catsieve.external.classifier import Classification, ImportedResult, RunClassifier
from catsieve.external.conversion import (
    get_rejection_reason,
    is_first_call,
    make_first_call_run,
    make_imported_run,
)
from catsieve.external.job_directories import JobMarkers, read_runner_result
from catsieve.external.matching import align_with_surfaces
from catsieve.external.outcome_table import (
    OutcomeRow,
    build_outcome_table,
    make_imported_rows,
    make_refused_row,
    make_runner_row,
)
from catsieve.external.settings_policy import DEFAULT_SIMULATOR_CONFIG, SettingsPolicy
from catsieve.external.slab_alignment import SlabGeometry
from catsieve.simulators.outputs.ase_frames import DEFAULT_MAX_FORCE
from catsieve.simulators.outputs.reading import Paths, find_runs, validate_paths
from catsieve.storage.archive import ImportedRun, StructureKind, read_imported_runs
from catsieve.storage.candidate_state import CampaignState
from catsieve.storage.store import Store, open_snapshot

BUSY_DRIVER_NOTE = "The campaign's driver is busy, and will import these runs when it is free"
BULK_RELAXED_NOTE = "The bulk is relaxed, so `suggest` or `resume` can now pick candidates"


class _Output(NamedTuple):
    """A parsed run, which has either a `run` or a `rejection_reason`."""

    origin: str
    job_directory: Path | None
    run: ImportedRun | None
    rejection_reason: str | None


def import_runs(config: Config, paths: Paths, same_settings: bool = False) -> pd.DataFrame:
    """Import the runs in the files and directories `paths` into the campaign of `config`.

    Args:
        config: The campaign's config. Its store is created if there is none.
        paths: Output files, and directories to search.
        same_settings: Whether the settings that the files do not record are the campaign's.

    Returns:
        One row for each run, with what it was imported as. `attrs["notes"]` has the remarks on all of them.

    Raises:
        InputError: A path does not exist, or `config` cannot be used.
    """
    paths = [path.absolute() for path in validate_paths(paths)]
    markers = JobMarkers(paths)
    inputs = CampaignInputs(config)
    outputs = _read_outputs(paths, markers, inputs, same_settings)

    notes = []
    if unrelaxed_run := _find_run_on_given_cell(inputs, [output.run for output in outputs if output.run]):
        inputs = CampaignInputs(config, relax_bulk_default=False)
        if not _get_bulk_jobs(inputs):
            notes.append(
                f"{unrelaxed_run.origin} is on the cell of candidates.bulk, so the campaign keeps that cell"
                " and does not relax the bulk"
            )
    prepare_store(inputs)
    with open_snapshot(config.directory) as store:
        runner_rows, runner_results = _collect_runner_results(markers, store, inputs)
    outputs = [output for output in outputs if output.job_directory not in runner_rows]
    runs = [output.run for output in outputs if output.run]
    other_rows = list(runner_rows.values())
    for output in outputs:
        if output.rejection_reason:
            other_rows.append(make_refused_row(output.origin, output.rejection_reason))
    reported_directories = {*runner_rows, *(output.job_directory for output in outputs)}
    for directory in markers.directories:
        if directory not in reported_directories:
            other_rows.append(make_refused_row(str(directory), "it has no output yet"))

    classification = _classify_and_deliver(inputs, runs, runner_results, notes)
    with open_snapshot(config.directory) as store:
        state = CampaignState(store)
    # A busy driver has not stored the new results yet.
    results = {job.key: result for job, result, _ in classification.results}
    results |= {key: result for key, result in state.results.items() if result}
    resolver = GasReferenceResolver(classification.archive, results, inputs.references)
    rows = [*make_imported_rows([run.origin for run in runs], classification.runs, resolver), *other_rows]
    for row in rows:
        if row["taken_as"] == "result" and (reason := state.implausible_jobs.get((row["kind"], row["name"]))):
            row.update(taken_as="anomalous", reason=reason, adsorption_energy=None)
    table = build_outcome_table(rows)
    table.attrs["notes"] = notes
    return table


def match_waiting_runs(inputs: CampaignInputs) -> None:
    """Match the runs that were imported before the bulk was relaxed against the surfaces cut since."""
    if not inputs.sessions or not _get_bulk_jobs(inputs):
        return
    with open_snapshot(inputs.config.directory) as store:
        is_waiting = any(run.pool_size == 0 and not run.job_key for run in read_imported_runs(store))
    if is_waiting:
        deliver_classification(inputs, classify_runs(inputs, []))


def classify_runs(inputs: CampaignInputs, runs: Sequence[ImportedRun]) -> Classification:
    """Classify `runs` against a snapshot of the campaign's store, which is not changed."""
    with open_snapshot(inputs.config.directory) as store:
        index = _build_index(store, inputs)
        archive = read_imported_runs(store)
        return RunClassifier(index, _build_policy(inputs, archive), archive).classify(runs)


def deliver_classification(inputs: CampaignInputs, classification: Classification) -> bool:
    """Store all that `classification` changes. See `deliver_import`."""
    _, _, records, results, trajectories, _ = classification
    return deliver_import(inputs.config, records, results, inputs, trajectories)


def deliver_import(
    config: Config,
    records: list[dict[str, Any]],
    results: Sequence[ImportedResult],
    inputs: CampaignInputs | None = None,
    trajectories: Sequence[tuple[str, Atoms, Sequence[Step]]] = (),
) -> bool:
    """Store archive `records`, job `results` and `trajectories`, through the driver if one is running.

    Returns:
        False if the driver is busy, and will store them later.
    """
    if not (records or results or trajectories):
        return True
    encoded_results = [(job.to_record(), result.to_record(), origin) for job, result, origin in results]
    request = {"entries": records, "results": encoded_results, "steps": trajectories}
    return deliver_request(config, "add", request, inputs)


def _read_outputs(
    paths: list[Path], markers: JobMarkers, inputs: CampaignInputs, same_settings: bool
) -> list[_Output]:
    fmax = (inputs.config.simulator or DEFAULT_SIMULATOR_CONFIG).fmax
    job_parents = {parent for directory in markers.directories for parent in directory.parents}
    outputs = []
    for parsed in find_runs(paths, max(DEFAULT_MAX_FORCE, fmax)):
        # A batch with no output is reported by its job directories.
        if parsed.cause == "unreadable" and parsed.path.resolve() in job_parents:
            continue
        directory = markers.find_job_directory(parsed.path)
        marker = markers.get_marker(directory) if directory else None
        run = None
        reason = None
        if marker and is_first_call(parsed, marker, fmax):
            run = make_first_call_run(parsed, same_settings, marker)
        elif not (reason := get_rejection_reason(parsed, marker)):
            run = make_imported_run(parsed, same_settings, marker)
        outputs.append(_Output(parsed.origin, directory, run, reason))
    return outputs


def _collect_runner_results(
    markers: JobMarkers, store: Store, inputs: CampaignInputs
) -> tuple[dict[Path, OutcomeRow], list[ImportedResult]]:
    """Return the row of each directory for catsieve's runner, and the new results, which it has checked."""
    rows = {}
    results = []
    stored_results = CampaignState(store).results
    for directory in markers.directories:
        marker = markers.get_marker(directory)
        if marker is None or marker.key not in stored_results or not (directory / "job.json").exists():
            continue
        key = marker.key
        try:
            job, result = read_runner_result(directory, key, store, inputs.settings)
        except InputError as error:
            rows[directory] = make_refused_row(str(directory), str(error))
            continue
        rows[directory] = make_runner_row(str(directory), job, result)
        stored = stored_results[key]
        may_finish = stored is None or (stored.state == "paused" and result.state != "paused")
        if may_finish or (stored and stored.state != "done" and result.state == "done"):
            results.append(ImportedResult(job, result, str(directory)))
    return rows, results


def _classify_and_deliver(
    inputs: CampaignInputs,
    runs: Sequence[ImportedRun],
    runner_results: list[ImportedResult],
    notes: list[str],
) -> Classification:
    """Classify and store `runs` until the pool stops growing. Appends to `notes`."""
    while True:
        classification = classify_runs(inputs, runs)
        if classification.adoption_note:
            notes.append(classification.adoption_note)
        results = runner_results + classification.results
        if not deliver_classification(inputs, classification._replace(results=results)):
            notes.append(BUSY_DRIVER_NOTE)
            return classification
        done_kinds = {job.kind for job, result, _ in results if result.state == "done"}
        if BULK in done_kinds:
            notes.append(BULK_RELAXED_NOTE)
        if not done_kinds & {BULK, SEARCH}:  # only these add candidates, which more runs may match
            return classification
        runner_results = []


def _find_run_on_given_cell(inputs: CampaignInputs, runs: Sequence[ImportedRun]) -> ImportedRun | None:
    """For a new campaign that would relax its bulk, return a run that only the given cell can rank."""
    slab_runs = [run for run in runs if run.structure_kind is StructureKind.SLAB]
    if inputs.sessions or not slab_runs or not _get_bulk_jobs(inputs):
        return None
    index = _build_index(None, inputs)
    policy = _build_policy(inputs, [])
    for run in slab_runs:
        for surface, alignment in align_with_surfaces(index, SlabGeometry.from_run(run)).items():
            job = Job(CLEAN_SLAB.name, "", index.get_template(surface))
            if alignment.has_adsorbate:
                job = Job(ADSORBED.name, "", job.atoms + alignment.build_adsorbate(alignment.run.start))
            if policy.find_settings_mismatch(replace(run, has_confirmed_settings=True), job) is None:
                return run
    return None


def _get_bulk_jobs(inputs: CampaignInputs) -> list[Job]:
    return [job for job in inputs.source.jobs({}) if job.kind is BULK]


def _build_index(store: Store | None, inputs: CampaignInputs) -> CampaignIndex:
    return CampaignIndex(store, inputs.preview, _get_bulk_jobs(inputs), inputs.gas_jobs)


def _build_policy(inputs: CampaignInputs, archive: Sequence[ImportedRun]) -> SettingsPolicy:
    return SettingsPolicy(inputs.simulator, inputs.config.simulator, inputs.settings, archive)
