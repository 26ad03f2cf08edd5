"""`catsieve.inspect`: the convergence checks on runs, without a campaign."""

import pandas as pd

from catsieve.simulators.outputs.reading import Paths, find_runs
from catsieve.simulators.outputs.settings_comparison import summarize_settings


def inspect(paths: Paths) -> pd.DataFrame:
    """Return one row for each run in the files and directories `paths`.

    Only a converged run has a `total_energy`, in eV. For any other, `reason` and `cause` say why.

    Raises:
        InputError: `paths` is empty, or one of them does not exist.
    """
    return pd.DataFrame(
        {
            "path": run.origin,
            "converged": run.converged,
            "reason": run.reason,
            "total_energy": run.total_energy,
            "cause": run.cause,
            "formula": run.atoms.get_chemical_formula() if run.atoms else None,
            "steps": run.steps,
            "force": run.force,
            "settings": summarize_settings(run.physics) if run.physics else None,
            "code": run.code,
            "version": run.version,
        }
        for run in find_runs(paths)
    )
