"""One frame for each stored DFT force call, as training data for a potential."""

from collections.abc import Container, Iterator
from typing import Any

from ase import Atoms
from ase.calculators.singlepoint import SinglePointCalculator

from catsieve.core.job_kinds import ADSORBED, JobKey
from catsieve.simulators.outputs.settings_comparison import summarize_settings
from catsieve.storage.archive import ImportedRun, read_imported_runs
from catsieve.storage.candidate_state import CampaignState
from catsieve.storage.steps import ADDED_ROLE, Trajectory, iter_trajectories

CAMPAIGN_SETTINGS = "campaign"
ROUGH_SETTINGS = "rough"


def generate_step_frames(state: CampaignState, candidate_names: Container[str] | None) -> Iterator[Atoms]:
    """Yield each force call of each job and added run, with its total energy and unconstrained forces.

    Args:
        state: The campaign's state, whose store holds the force calls.
        candidate_names: Yield only the runs of these candidates; None for all runs, references included.

    Yields:
        Atoms whose `info` has "name", "role", "state", "settings", "trajectory" (the run's index), "step"
        (from 0) and "geometry", which is always "step".
    """
    imported_runs = {run.digest: run for run in read_imported_runs(state.store)}
    for trajectory_index, trajectory in enumerate(iter_trajectories(state.store)):
        role, name = trajectory.key
        if role != ADDED_ROLE:
            info = _describe_job(state, trajectory)
        elif name in imported_runs:
            info = _describe_imported_run(state, imported_runs[name])
        else:  # its record was lost with a damaged store, so its settings are unknown
            continue
        is_selected = candidate_names is None or (
            info["role"] == ADSORBED.name and info["name"] in candidate_names
        )
        for step_index, step in enumerate(trajectory.steps if is_selected else ()):
            atoms = trajectory.atoms.copy()
            atoms.positions = step.positions
            atoms.info = info | {"geometry": "step", "trajectory": trajectory_index, "step": step_index}
            if step.is_rough:
                atoms.info["settings"] = ROUGH_SETTINGS
            atoms.calc = SinglePointCalculator(atoms, energy=step.energy, forces=step.forces)
            yield atoms


def _describe_job(state: CampaignState, trajectory: Trajectory) -> dict[str, Any]:
    role, name = key = trajectory.key
    is_current = key in state.results and state.store.read_job(key).retry == trajectory.retry
    job_state = _get_job_state(state, key) if is_current else "retried"
    return {"name": name, "role": role, "state": job_state, "settings": CAMPAIGN_SETTINGS}


def _describe_imported_run(state: CampaignState, run: ImportedRun) -> dict[str, Any]:
    run_state = "anomalous" if run.anomaly else "added"
    return {
        "name": run.matched_name or run.origin,
        "role": run.structure_kind.value,
        "state": _get_job_state(state, run.job_key) if run.job_key else run_state,
        "settings": CAMPAIGN_SETTINGS if run.has_campaign_settings else summarize_settings(run.physics),
    }


def _get_job_state(state: CampaignState, key: JobKey) -> str:
    if key in state.vetoed_jobs:
        return "vetoed"
    result = state.results.get(key)
    return result.state if result else "running"
