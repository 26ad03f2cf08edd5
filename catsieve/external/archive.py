"""What a running campaign needs from its archive: training labels, and a check of the simulator."""

import json
from typing import TYPE_CHECKING

from catsieve.acquisition.records import ExternalLabelSet
from catsieve.core.errors import InputError
from catsieve.core.jobs import Job
from catsieve.energetics.references import ReferenceScheme
from catsieve.simulators.outputs.planned_settings import get_ignored_keys, get_planned_settings
from catsieve.simulators.outputs.settings_comparison import (
    describe_settings_difference,
    find_unknown_settings,
)
from catsieve.simulators.settings import check_settings_compatible
from catsieve.storage.archive import ImportedRun, read_imported_runs
from catsieve.storage.candidate_state import CampaignState
from catsieve.storage.store import Store

if TYPE_CHECKING:
    from catsieve.simulators.interface import Simulator


def load_external_labels(store: Store, references: ReferenceScheme) -> tuple[ExternalLabelSet, ...]:
    """Return the imported runs in `store` that only train the surrogate, one set for each energy offset."""
    runs = read_imported_runs(store)
    if not runs:
        return ()
    from catsieve.external.adsorption_energies import GasReferenceResolver, build_label_sets  # imports RDKit

    return build_label_sets(runs, GasReferenceResolver(runs, CampaignState(store).results, references))


def check_imported_settings(store: Store, simulator: Simulator) -> None:
    """Raise InputError if the energies of `simulator` cannot be mixed with the imports in `store`."""
    distinct = {
        json.dumps(run.simulator_settings or [run.job_key[0], run.formula, run.physics]): (run, run.job_key)
        for run in read_imported_runs(store)
        if run.job_key
    }
    for run, job_key in distinct.values():
        if run.simulator_settings:
            check_settings_compatible(run.simulator_settings, simulator.settings())
        else:
            _check_planned_settings(run, store.read_job(job_key), simulator)


def _check_planned_settings(run: ImportedRun, job: Job, simulator: Simulator) -> None:
    """Raise InputError unless `simulator` would run `job` with the settings of `run`."""
    planned = get_planned_settings(simulator, job)
    ignored_keys = get_ignored_keys(job)
    difference = describe_settings_difference(run.physics, planned, ignored_keys)
    difference = difference or describe_settings_difference(planned, run.physics, ignored_keys)
    if difference:
        raise InputError(
            f"simulator: this campaign took its physics from added runs, and differs from {run.origin} "
            f"({difference}): give the simulator that run's settings, or set another `directory`"
        )
    if unknown_keys := find_unknown_settings(planned, run.physics, ignored_keys):
        raise InputError(
            f"simulator: this campaign took its physics from added runs, but the {unknown_keys[0]} of "
            f"{run.origin} cannot be compared with the simulator's: set another `directory`, and add "
            "the runs there with --same-settings if they agree"
        )
