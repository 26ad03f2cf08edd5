"""Issuing jobs to the user, as directories (`suggest`) or objects (`ask`), and recording results (`tell`)."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
from ase import Atoms

from catsieve.campaigns.config import Config
from catsieve.campaigns.importing import (
    classify_runs,
    deliver_classification,
    deliver_import,
    match_waiting_runs,
)
from catsieve.campaigns.inputs import CampaignInputs
from catsieve.campaigns.queries.query import Query, run_query
from catsieve.campaigns.queries.tables import ResultTables
from catsieve.campaigns.running import issue_jobs
from catsieve.core.atoms_json import encode_atoms
from catsieve.core.errors import InputError
from catsieve.core.job_kinds import ADSORBED, BULK, CLEAN_SLAB, GAS, SEARCH, JobKey
from catsieve.core.jobs import Job, Result
from catsieve.external.classifier import HAS_RESULT_REASON, MISPLACED_FIRST_CALL_REASON, ImportedResult
from catsieve.external.conversion import (
    FIRST_CALL_WITHOUT_FORCES_REASON,
    get_rejection_reason,
    is_first_call,
    make_first_call_run,
    make_imported_run,
)
from catsieve.external.job_directories import JobDirectoryWriter, JobMarker, PausedRun, build_standalone_job
from catsieve.external.settings_policy import DEFAULT_SIMULATOR_CONFIG
from catsieve.loop.executors.job_directory import JobDirectory
from catsieve.simulators.outputs.ase_frames import (
    DEFAULT_MAX_FORCE,
    NO_ENERGY,
    evaluate_frame,
    find_residual_pressure,
)
from catsieve.simulators.outputs.parsed_output import ParsedOutput
from catsieve.storage.archive import ImportedRun, StructureKind, read_imported_runs
from catsieve.storage.candidate_state import CampaignState
from catsieve.storage.store import open_snapshot

SUGGESTED_DIRECTORY = "suggested"  # in the campaign's directory
KIND_ORDER = (ADSORBED, SEARCH, CLEAN_SLAB, GAS, BULK)  # the selected jobs, then their prerequisites
BULK_FIRST_NOTE = (
    "The slabs are cut from the relaxed bulk, so there are no candidates yet. Run the bulk job, `add` its"
    " directory, and `suggest` again. If candidates.bulk is relaxed already with these settings, set"
    " candidates.relax_bulk = false and a new `directory`"
)
FIRST_CALL_NOTE = (
    "A single point is one force call at the pre-relaxed geometry. `add` it for an estimate; a later"
    " `suggest` continues the ones that are worth relaxing"
)
TOLD_ORIGIN = "told"
MAX_MEDIAN_SHIFT_ANGSTROM = 0.3  # if most atoms moved less, the structure was not translated as a whole


def suggest_jobs(
    config: Config, count: int | None = None, output_directory: str | Path | None = None
) -> pd.DataFrame:
    """Issue jobs until `count` candidates are unfinished, and write a directory for each unfinished job.

    Args:
        config: The campaign's config.
        count: The number of candidates; by default, `acquisition.batch`.
        output_directory: The parent of the job directories; by default, in the campaign's directory.

    Returns:
        One row for each job, with its `folder` and `task`. `attrs["notes"]` has the remarks on all of them.

    Raises:
        InputError: `count` is not a positive integer, or `output_directory` cannot be written.
    """
    count = _validate_count(config.acquisition.batch if count is None else count)
    parent = config.directory / SUGGESTED_DIRECTORY
    if output_directory:
        parent = Path(output_directory).expanduser().absolute()
    for path in (parent, *parent.parents):
        if path.is_file():
            raise InputError(f"{path} is a file; give --out a directory")
    inputs = _prepare_inputs(config)
    jobs = issue_jobs(inputs, count, fresh=False, can_pause=inputs.can_pause)
    jobs.sort(key=lambda job: KIND_ORDER.index(job.kind))
    paused_runs = _read_paused_runs(inputs, jobs)
    with open_snapshot(config.directory) as store:
        query = Query(sort="order", where={"state": ["running"]})
        candidates = run_query(ResultTables(store, config.objective), query)
        old_origins = {run.matched_name: run.origin for run in read_imported_runs(store) if not run.job_key}
        stop_reason = store.read_sessions()[-1].stop_reason

    writer = JobDirectoryWriter(
        inputs.simulator, inputs.config.simulator, inputs.settings, inputs.config.cluster
    )
    try:
        directories = [str(writer.write_job(job, parent, paused_runs.get(job.key))) for job in jobs]
    except PermissionError as error:
        raise InputError(
            f"cannot write in {parent} ({error.strerror}); give --out another directory"
        ) from error

    predictions = candidates[["name", "group", "predicted", "sigma"]].assign(role=ADSORBED.name)
    table = pd.DataFrame({"name": [job.name for job in jobs], "role": [job.role for job in jobs]}, dtype=str)
    table = table.merge(predictions, how="left")
    table = table.assign(
        folder=directories, old_run=table["name"].map(old_origins), task=list(map(_describe_task, jobs))
    )
    table.attrs["notes"] = [] if jobs else [f"Nothing to calculate: {stop_reason}"]
    if any(job.kind is BULK for job in jobs):
        table.attrs["notes"].append(BULK_FIRST_NOTE)
    if any(job.max_force_calls for job in jobs):
        table.attrs["notes"].append(FIRST_CALL_NOTE)
    return table


def ask_jobs(config: Config, count: int, first_calls: bool = False) -> list[Job]:
    """Return the jobs of up to `count` new or continued candidates, after those of their references.

    Searches and pre-relaxations need no DFT, and run in this process.

    Args:
        config: The campaign's config.
        count: The number of candidates.
        first_calls: Let jobs have `max_force_calls` = 1, which requests a single point.

    Raises:
        InputError: `count` is not a positive integer.
    """
    count = _validate_count(count)
    inputs = _prepare_inputs(config)
    can_pause = first_calls and inputs.references.has_reference_jobs  # a replay has no forces
    jobs: list[Job] = []
    while remaining_count := count - sum(job.kind.has_adsorbate for job in jobs):
        issued = issue_jobs(inputs, remaining_count, fresh=True, can_pause=can_pause)
        jobs += [job for job in issued if not job.kind.runner]
        searches = [job for job in issued if job.kind.runner]
        if not searches:
            break
        for job in searches:
            _run_search(config, job)
    paused_runs = _read_paused_runs(inputs, jobs)
    jobs = [build_standalone_job(job, paused_runs.get(job.key)) for job in jobs]
    return sorted(jobs, key=lambda job: -KIND_ORDER.index(job.kind))


def tell_result(
    config: Config,
    job: Job,
    atoms: Atoms | None = None,
    energy: float | None = None,
    failed: str | None = None,
) -> None:
    """Record the outcome of an issued job, unless it already has a result in the state "done".

    An unconverged relaxation is recorded as failed, and can be told again once it has converged. A
    requested single point pauses the job, with an estimate of its relaxed energy.

    Args:
        config: The campaign's config.
        job: A job from `ask_jobs`.
        atoms: The relaxed geometry, or that of the single point, with its calculator's results.
        energy: The total energy in eV, or in a replay, the adsorption energy.
        failed: Why the job failed, in place of `atoms` and `energy`.

    Raises:
        InputError: `job` was not issued, the arguments conflict, or `atoms` has another structure or other
            settings than `job`, or is the unchanged crystal with no stress.
    """
    with open_snapshot(config.directory) as store:
        stored_results = CampaignState(store).results
        if job.key not in stored_results:
            raise InputError(f"{job.role} {job.name} was not issued by this campaign; tell a job from `ask`")
        asked_job = job
        job = store.read_job(job.key)
    if (failed is None) == (atoms is None and energy is None):
        raise InputError(f"{job.name}: give its relaxed atoms or its energy, or else why it failed")
    if energy is not None and not np.isfinite(energy):
        raise InputError(f"{job.name}: its energy is {energy}; tell it as failed")
    stored = stored_results[job.key]
    if stored and stored.state == "done":
        return

    inputs = CampaignInputs(config)
    records = []
    if failed is not None:
        result = Result("failed", reason=str(failed))
    elif atoms is None or not inputs.references.has_reference_jobs:
        if asked_job.max_force_calls:  # the energy of a single point would be ranked as a relaxed one
            raise InputError(f"{job.name} is a single point; give its atoms, with their energy and forces")
        result = _make_unchecked_result(job, energy)
        records.append(_make_unchecked_run(inputs, job, result).to_record())
    else:
        marker = JobMarker.from_job(asked_job)
        if marker.positions:
            job = replace(job, atoms=asked_job.atoms)
        failure_reason = _import_told_run(inputs, job, marker, _evaluate_told_atoms(job, atoms, energy))
        if failure_reason is None:
            return
        result = Result("failed", reason=failure_reason)
    deliver_import(config, records, [ImportedResult(job, result, TOLD_ORIGIN)], inputs)


def _validate_count(count: int) -> int:
    if not isinstance(count, int | np.integer) or count < 1:
        raise InputError(f"count must be a whole number of 1 or more, not {count!r}")
    return int(count)


def _prepare_inputs(config: Config) -> CampaignInputs:
    is_calculated = getattr(config.candidates, "has_calculated_bulk", False)
    inputs = CampaignInputs(config, relax_bulk_default=not is_calculated)
    match_waiting_runs(inputs)
    return inputs


def _read_paused_runs(inputs: CampaignInputs, jobs: list[Job]) -> dict[JobKey, PausedRun]:
    """Return the earlier calls of each continuation among `jobs`."""
    paused_runs = {}
    with open_snapshot(inputs.config.directory) as store:
        origins = store.read_origins()
        for job in filter(lambda job: job.steps, jobs):
            # Without an origin, a driver paused it.
            path = origins.get(job.key) or JobDirectory.for_job(job, inputs.settings, store.directory).path
            directory = next((part for part in (Path(path), Path(path).parent) if part.is_dir()), None)
            is_told = path == TOLD_ORIGIN
            paused_runs[job.key] = PausedRun(store.read_result(job.key).atoms, None if is_told else directory)
    return paused_runs


def _describe_task(job: Job) -> str:
    if job.kind.runner:
        return job.role
    if job.steps:
        return "continuation"
    return "single point" if job.max_force_calls else "relaxation"


def _run_search(config: Config, job: Job) -> None:
    directory = JobDirectory.for_job(job, {}, config.directory).path
    directory.mkdir(parents=True, exist_ok=True)
    result = job.kind.load_runner()(job, directory, config.cluster.get_allocation(job.kind))
    deliver_import(config, [], [ImportedResult(job, result, str(directory))])


def _make_unchecked_result(job: Job, energy: float | None) -> Result:
    if job.kind is BULK:
        raise InputError(f"{job.name}: give the relaxed crystal's atoms")
    if energy is None:
        raise InputError(f"{job.name}: give its adsorption energy as `energy`")
    return Result("done", float(energy), notes=("its convergence and geometry were not checked",))


def _make_unchecked_run(inputs: CampaignInputs, job: Job, result: Result) -> ImportedRun:
    """Return a run with unknown settings, whose record keeps later simulators from being mixed with it."""
    return ImportedRun(
        digest=f"{TOLD_ORIGIN} {job.role} {job.name}",
        origin=TOLD_ORIGIN,
        structure_kind=StructureKind.OTHER,
        formula=job.atoms.get_chemical_formula(),
        physics={"code": None},
        energy=result.total_energy or 0.0,
        end_geometry=encode_atoms(job.atoms),
        job_key=job.key,
        simulator_settings=inputs.settings or None,
    )


def _evaluate_told_atoms(job: Job, atoms: Atoms, energy: float | None) -> ParsedOutput:
    """Return the run that ended at `atoms`. The campaign's force tolerance is applied later."""
    calculator = atoms.calc
    if hasattr(calculator, "check_state") and {"positions", "cell"} & set(calculator.check_state(atoms)):
        raise InputError(
            f"{job.name}: its calculator has no results for this geometry; call get_forces() first"
        )
    end = atoms.copy()
    has_job_order = np.array_equal(end.numbers, job.atoms.numbers)
    if has_job_order and not end.constraints:
        end.set_constraint(job.atoms.constraints)
    results = getattr(calculator, "results", {}) | ({} if energy is None else {"energy": energy})
    failure = None
    if job.kind is BULK:
        failure = find_residual_pressure(end, results, DEFAULT_MAX_FORCE)
        if "stress" not in results and np.allclose(end.cell, job.atoms.cell):
            raise InputError(
                f"{job.name}: its cell is unchanged and its calculator has no stress, so it may be unrelaxed;"
                " relax the cell, such as with FrechetCellFilter, or call get_stress() if it is relaxed"
            )
    output = evaluate_frame(Path(TOLD_ORIGIN), end, calculator, results, max_force=np.inf, failure=failure)
    if output.reason == NO_ENERGY.reason:
        raise InputError(f"{job.name}: its atoms have no calculated energy; give `energy` too")
    if not has_job_order:
        return output
    median_shift = np.linalg.norm(np.median(end.positions - job.atoms.positions, axis=0))
    return replace(output, start=job.atoms) if median_shift < MAX_MEDIAN_SHIFT_ANGSTROM else output


def _import_told_run(inputs: CampaignInputs, job: Job, marker: JobMarker, output: ParsedOutput) -> str | None:
    """Store `output` as the result of `job` and return None, or else return why the job failed."""
    reason = get_rejection_reason(output, marker)
    if reason == FIRST_CALL_WITHOUT_FORCES_REASON:
        raise InputError(f"{job.name}: {reason}; call get_forces() first")
    if reason:
        return reason
    classification = None
    if is_first_call(output, marker, (inputs.config.simulator or DEFAULT_SIMULATOR_CONFIG).fmax):
        classification = classify_runs(inputs, [make_first_call_run(output, True, marker)])
    if classification is None or classification.runs[0].reason == MISPLACED_FIRST_CALL_REASON:
        classification = classify_runs(inputs, [make_imported_run(output, True, marker)])
    (run,) = classification.runs
    is_molecule = job.kind is GAS and run.structure_kind is StructureKind.GAS
    if is_molecule and run.formula == job.atoms.get_chemical_formula() and not run.matched_name:
        return "dissociated: it is no longer that molecule"
    if run.matched_name != job.name:
        raise InputError(
            f"{job.name}: these atoms are not that job's, or its cell or fixed atoms were changed"
        )
    if not run.has_campaign_settings:
        raise InputError(f"{job.name}: {run.reason}")
    if not (run.job_key or run.reason == HAS_RESULT_REASON):
        return run.reason
    deliver_classification(inputs, classification)
    return None
