"""The table that `campaign add` returns: one row for each run, with what it was imported as."""

from collections.abc import Iterator, Sequence
from typing import Any

import pandas as pd

from catsieve.core.jobs import Job, Result
from catsieve.external.adsorption_energies import GasReferenceResolver
from catsieve.external.settings_groups import SettingsGroups
from catsieve.simulators.outputs.settings_comparison import summarize_settings
from catsieve.storage.archive import ImportedRun, StructureKind

OUTCOME_COLUMNS = [
    *("path", "kind", "taken_as", "name", "adsorption_energy", "reason", "total_energy"),
    *("reaction", "slab", "gases", "family", "settings"),
]

OUTCOMES_BY_STATE = {"done": "result", "paused": "estimate"}

OutcomeRow = dict[str, Any]


def build_outcome_table(rows: Sequence[OutcomeRow]) -> pd.DataFrame:
    """Return `rows` as a table with `OUTCOME_COLUMNS`."""
    return pd.DataFrame(rows, columns=OUTCOME_COLUMNS).astype({"family": "Int64"})


def make_refused_row(path: str, reason: str) -> OutcomeRow:
    """Return the row of the run at `path`, which was not imported for `reason`."""
    return {"path": path, "taken_as": "refused", "reason": reason}


def make_runner_row(path: str, job: Job, result: Result) -> OutcomeRow:
    """Return the row of the job directory `path`, in which the runner wrote `result` for `job`."""
    return {
        "path": path,
        "kind": job.role,
        "taken_as": OUTCOMES_BY_STATE.get(result.state, result.state),
        "name": job.name,
        "reason": result.reason,
        "total_energy": result.total_energy,
    }


def make_imported_rows(
    origins: Sequence[str], runs: Sequence[ImportedRun], resolver: GasReferenceResolver
) -> Iterator[OutcomeRow]:
    """Yield the row of each of the classified `runs`. `origins` has where this import read each."""
    groups = SettingsGroups()
    for origin, run in zip(origins, runs, strict=True):
        row = {
            "path": origin,
            "kind": (StructureKind.ADSORBED if run.label else run.structure_kind).value,
            "taken_as": _get_outcome(run),
            "name": run.matched_name,
            "reason": run.anomaly or run.reason,
            "total_energy": run.energy if run.is_convergence_checked and not run.is_first_call else None,
            "family": groups.get_index(run) + 1 if run.structure_kind.has_slab else None,
            "settings": summarize_settings(run.physics),
        }
        if run.label:
            adsorption = resolver.compute_adsorption_energy(run, run.label)
            row["adsorption_energy"] = adsorption.energy if adsorption.equation else None
            row["reaction"] = adsorption.equation
            row["slab"] = run.label.slab_origin
            row["gases"] = ", ".join(adsorption.gas_origins) or None
        yield row


def _get_outcome(run: ImportedRun) -> str:
    if run.anomaly:
        return "anomalous"
    if run.job_key:
        return "estimate" if run.is_first_call else "result"
    return "label" if run.label else "kept"
