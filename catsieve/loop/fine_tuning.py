"""When a campaign fine-tunes its potential, on which runs, and whether it adopts the result."""

import logging
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
from ase import Atoms
from ase.data import chemical_symbols

from catsieve.core.job_kinds import FINE_TUNING, JOB_KINDS, System
from catsieve.core.jobs import Allocation, Job, Result, Step
from catsieve.core.records import read_record, write_record
from catsieve.loop.prerelaxer import Prerelaxer
from catsieve.potentials.sources import PotentialSource
from catsieve.storage.archive import read_imported_runs
from catsieve.storage.candidate_state import CampaignState
from catsieve.storage.forecast import load_forecast
from catsieve.storage.potential_versions import MODEL_DIRECTORY, RUNS_FILE, PotentialVersions, TuningOutcome
from catsieve.storage.steps import ADDED_ROLE, Trajectory, count_steps, iter_trajectories
from catsieve.structures.constraints import get_fixed_mask

HELD_OUT_PERIOD = 5  # one run in this many is never trained on
MIN_TRAINING_RUN_COUNT = 6
MIN_HELD_OUT_RUN_COUNT = 2
MAX_RUN_COUNT = 500  # the latest ones
MAX_STEPS_PER_RUN = 20
STEP_GROWTH_FACTOR = 2.0  # of the stored steps, from one round to the next
ADOPTION_ERROR_RATIO = 0.95  # to the previous version's; a smaller gain may be chance
SHORTLIST_SIZE = 64

# A round may take this fraction of the DFT time so far, so that it never dominates a cheap campaign.
DFT_TIME_FRACTION = 0.1
SECONDS_PER_SAMPLE = 0.1  # on one core, for a slab of about 40 atoms
SAMPLE_COUNT_RANGE = (600, 4000)
MAX_SAMPLES_PER_STEP = 40

log = logging.getLogger(__name__)


class FineTuner:
    """The `JobProvider` that trains the potential of `prerelaxer` on the steps in the campaign's store.

    `get_state` returns the current state, which a reload replaces.
    """

    kind = FINE_TUNING

    def __init__(self, prerelaxer: Prerelaxer, get_state: Callable[[], CampaignState]) -> None:
        self._prerelaxer = prerelaxer
        self._get_state = get_state
        self._versions = PotentialVersions(get_state().store.directory, prerelaxer.source)
        self._is_running = False
        self._checked_progress: tuple[int, float] | None = None

    def create_job(self) -> Job | None:
        """Return the next round's job, once the steps have grown enough and the DFT time justifies it."""
        state = self._get_state()
        progress = state.force_calls, state.core_seconds
        if self._is_running or progress == self._checked_progress:
            return None
        self._checked_progress = progress
        outcomes = self._versions.outcomes
        sample_count = int(DFT_TIME_FRACTION * state.core_seconds / SECONDS_PER_SAMPLE)
        if sample_count < SAMPLE_COUNT_RANGE[0]:
            return None
        if outcomes and count_steps(state.store) < STEP_GROWTH_FACTOR * outcomes[-1].step_count:
            return None
        job = create_fine_tuning_job(state, self._versions, sample_count)
        self._is_running = job is not None
        return job

    def record_result(self, job: Job, result: Result) -> None:
        """End the round. If its weights are adopted, relax the likeliest next picks again with them."""
        self._is_running = False
        if end_round(self._versions, job, result).is_adopted:
            forecast = load_forecast(self._get_state().store.directory)
            priority = forecast.priority if forecast else np.empty(0)
            shortlist = np.argsort(-priority, kind="stable")[:SHORTLIST_SIZE]
            self._prerelaxer.adopt_version(
                self._versions.find_latest(), shortlist[np.isfinite(priority[shortlist])]
            )


def create_fine_tuning_job(
    state: CampaignState, versions: PotentialVersions, max_sample_count: int = SAMPLE_COUNT_RANGE[1]
) -> Job | None:
    """Write the next round's data, and return its job; None if there are too few runs.

    An interrupted round keeps its data, so it gives the same job again.
    """
    path = versions.next_directory / RUNS_FILE
    data = read_record(path)
    if data is None:
        runs = list(_iter_usable_runs(state, versions.base))[-MAX_RUN_COUNT:]
        held_out = [_encode_run(run) for run in runs if _is_held_out(run)]
        training = [_encode_run(run) for run in runs if not _is_held_out(run)]
        if len(training) < MIN_TRAINING_RUN_COUNT or len(held_out) < MIN_HELD_OUT_RUN_COUNT:
            return None
        useful_count = MAX_SAMPLES_PER_STEP * sum(len(steps) for _, steps in training)
        data = {
            "training": training,
            "held_out": held_out,
            "step_count": count_steps(state.store),
            "sample_count": min(max_sample_count, useful_count, SAMPLE_COUNT_RANGE[1]),
        }
        path.parent.mkdir(parents=True, exist_ok=True)
        write_record(path, data)
    task = {
        "potential": versions.find_latest().to_record(),
        "directory": str(path.parent),
        "step_count": data["step_count"],
    }
    return Job(FINE_TUNING.name, path.parent.name, data["training"][0][0], task)


def run_fine_tuning_job(
    job: Job, directory: Path | None = None, allocation: Allocation | None = None
) -> Result:
    """Train the job's potential, save it in the round's directory, and return both held-out errors."""
    from catsieve.potentials.fine_tuning import (  # imports torch
        LabeledRun,
        compute_force_error,
        train_network,
    )
    from catsieve.potentials.tensornet_potential import TensorNetPotential, load_network, save_network

    round_directory = Path(job.task["directory"])
    data = read_record(round_directory / RUNS_FILE)
    if data is None:
        return Result("failed", reason=f"the training data in {round_directory} is missing")
    training, held_out = (
        [LabeledRun(atoms, [Step(*step) for step in steps]) for atoms, steps in data[key]]
        for key in ("training", "held_out")
    )
    source = PotentialSource.from_record(job.task["potential"])
    network = load_network(Path(source.directory), source.device)
    train_network(network, training, data["sample_count"], seed=data["step_count"])
    save_network(network, round_directory / MODEL_DIRECTORY)
    errors = {
        "previous_error": compute_force_error(source.load(), held_out),
        "error": compute_force_error(TensorNetPotential(network), held_out),
    }
    return Result("done", facts=errors)


def end_round(versions: PotentialVersions, job: Job, result: Result) -> TuningOutcome:
    """Record and return the outcome of the round that `job` ran. A failed one waits for more steps."""
    outcome = TuningOutcome(job.task["step_count"])
    if result.state == "done":
        previous_error = result.facts["previous_error"]
        error = result.facts["error"]
        is_adopted = error < ADOPTION_ERROR_RATIO * previous_error
        outcome = TuningOutcome(outcome.step_count, is_adopted, previous_error, error)
        verdict = "adopted" if is_adopted else "not adopted"
        log.info("fine-tuning %s: held-out force error %.3f eV/Å, from %.3f", verdict, error, previous_error)
    versions.end_round(outcome)
    return outcome


def _iter_usable_runs(state: CampaignState, potential: PotentialSource) -> Iterator[Trajectory]:
    """Yield the runs that have the campaign's settings, a fixed cell, and no sign of a wrong result."""
    added_digests = {run.digest for run in read_imported_runs(state.store) if run.has_campaign_settings}
    unsupported_symbols = set(potential.find_unsupported(chemical_symbols))
    for run in iter_trajectories(state.store):
        role, name = run.key
        if role == ADDED_ROLE:
            is_usable = name in added_digests
        else:
            result = state.results.get(run.key)
            is_usable = (
                JOB_KINDS[role].system is not System.CRYSTAL
                and run.key not in state.vetoed_jobs
                and run.key not in state.implausible_jobs
                and not (result and result.state == "failed")
            )
        has_free_atom = not get_fixed_mask(run.atoms).all()
        if is_usable and has_free_atom and unsupported_symbols.isdisjoint(run.atoms.symbols):
            yield run


def _is_held_out(run: Trajectory) -> bool:
    """This depends on the name alone, so no earlier version was trained on a held-out run."""
    return zlib.crc32(run.key[1].encode()) % HELD_OUT_PERIOD == 0


def _encode_run(run: Trajectory) -> tuple[Atoms, list[Step]]:
    indices = np.unique(np.linspace(0, len(run.steps) - 1, MAX_STEPS_PER_RUN).round().astype(int))
    return run.atoms, [run.steps[index] for index in indices]
