"""Count the force calls that campaigns need for the true top ten of two spaces, with CHGNet in place of DFT.

python benchmarks/force_calls.py DATA CACHE [--earlier-release SOURCE] [--report-only]

Whatever CACHE lacks is calculated, which takes about an hour on one core. The steps are the scripts
force_calls_exhaustive.py and force_calls_campaign.py, which can also be run in parallel beforehand. SOURCE is
a directory that holds the `catsieve` package of release 0.3.0.
"""

import argparse
import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
from force_calls_baseline import build_features, replay_baseline
from force_calls_exhaustive import load_space
from force_calls_scoring import (
    OPTIMIZERS,
    TOP_COUNT,
    read_exhaustive_results,
    read_true_minima,
    score_results,
)
from force_calls_spaces import CANDIDATE_KEYS

from catsieve.acquisition.estimates import EstimateCalibration, find_tested_rows
from catsieve.acquisition.records import CampaignSnapshot
from catsieve.potentials.model_files import DEFAULT_MODEL_NAME
from catsieve.surrogates.config import Z90

SEEDS = (0, 1, 2)
WARM_UP_COUNT = 30  # relaxations, before estimates are scored
POTENTIALS = {
    "tensornet": "tensornet",
    "estimates": "tensornet",
    "useless": "force_calls_spaces:UselessPotential",
}
TENSORNET_DIRECTORY = f"potentials/{DEFAULT_MODEL_NAME}"


def run_missing_steps(data_directory: Path, cache_directory: Path, earlier_release: Path | None) -> None:
    def run_script(name: str, *arguments, **environment: str) -> None:
        command = [sys.executable, Path(__file__).with_name(name), cache_directory, *map(str, arguments)]
        subprocess.run(command, check=True, env=os.environ | environment)

    os.environ["CATSIEVE_WEIGHTS"] = str(data_directory.resolve() / TENSORNET_DIRECTORY)
    for space in CANDIDATE_KEYS:
        for optimizer in OPTIMIZERS:
            run_script("force_calls_exhaustive.py", space, optimizer)
        for method in ["0.3.0"] * bool(earlier_release) + list(POTENTIALS):
            for seed in SEEDS[:1] if method == "estimates" else SEEDS:
                if (cache_directory / "campaigns" / f"{space}-{method}-{seed}.json").exists():
                    continue
                if method in POTENTIALS:
                    run_script("force_calls_campaign.py", space, method, seed, POTENTIALS[method])
                else:
                    run_script(
                        "force_calls_campaign.py", space, method, seed, PYTHONPATH=str(earlier_release)
                    )


def score_campaign(record: dict, true_minima: pd.Series) -> dict[str, float]:
    """Return the force calls until the answer is right and until the first stop, and the score there."""
    counts = score_results(map(tuple, record["results"]), true_minima)
    stop_calls = record["stops"][0]["force_calls"]
    seconds = pd.Series(record["cpu_seconds"])
    return {
        "to the top 10": counts.index[counts == TOP_COUNT].min(),
        "to the stop": stop_calls,
        "right at the stop": counts[counts.index <= stop_calls].iloc[-1],
        "pre-relaxation CPU s": seconds.get("prerelaxation", 0.0),
        "optimizer CPU s": seconds.drop("prerelaxation", errors="ignore").sum(),
    }


def score_estimates(picks: dict[str, list]) -> pd.DataFrame:
    """Return each first estimate's error and sigma in eV, as calibrated on the earlier picks alone."""
    arrays = {field: np.array(values) for field, values in picks.items()}
    rows = find_tested_rows(CampaignSnapshot(**arrays))
    scores = []
    for index, row in enumerate(rows):
        earlier_picks = CampaignSnapshot(**{field: values[rows[:index]] for field, values in arrays.items()})
        estimate, sigma = EstimateCalibration.from_snapshot(earlier_picks).apply(
            arrays["first_estimate"][row], arrays["first_estimate_sigma"][row]
        )
        scores.append({"error": abs(arrays["energy"][row] - estimate), "sigma": float(sigma)})
    return pd.DataFrame(scores, columns=["error", "sigma"])


def report_estimates(label: str, estimates: pd.DataFrame) -> None:
    errors = estimates["error"]
    coverage = (errors <= Z90 * estimates["sigma"]).mean()
    print(
        f"{len(errors)} single-call estimates ({label}): MAE {errors.mean():.3f} eV, "
        f"median {errors.median():.3f} eV; 90% intervals hold {coverage:.0%}"
    )


def report_space(cache_directory: Path, space: str) -> None:
    pool = load_space(cache_directory, space).preview
    true_minima = read_true_minima(cache_directory, space)
    print(f"\n{space}: {len(pool)} candidates in {len(true_minima)} groups")
    tables = {
        optimizer: read_exhaustive_results(cache_directory, space, optimizer) for optimizer in OPTIMIZERS
    }
    for optimizer, table in tables.items():
        print(f"{optimizer}: {table['force_calls'].sum()} force calls, {len(table)} candidates")
    if len(tables["catsieve"]) < len(pool) or tables["bfgs"].empty:
        print("The exhaustive results are incomplete.")
        return

    features = build_features(pool)
    # The baseline sees the exhaustive energies, and pays the mean cost of the BFGS sample for each.
    bfgs_costs = tables["bfgs"][["force_calls", "slab_calls", "gas_calls"]].mean()
    bfgs_table = tables["catsieve"].loc[pool.table["name"]].assign(**bfgs_costs)
    scores = {
        ("GP and BFGS", seed): {"to the top 10": replay_baseline(features, bfgs_table, true_minima, seed)}
        for seed in SEEDS
    }
    campaign_estimates = []
    for path in sorted(cache_directory.glob(f"campaigns/{space}-*.json")):
        _, method, seed = path.stem.split("-")
        record = json.loads(path.read_text())
        if method == "estimates":
            label = f"random starts, after {WARM_UP_COUNT} relaxations"
            report_estimates(label, score_estimates(record["picks"])[WARM_UP_COUNT:])
            continue
        scores[method, int(seed)] = score_campaign(record, true_minima)
        if method == "tensornet":
            campaign_estimates.append(score_estimates(record["picks"]))
    if campaign_estimates:
        report_estimates("those that campaigns finished, from the first on", pd.concat(campaign_estimates))
    table = pd.DataFrame(scores).T.rename_axis(["method", "seed"]).fillna({"to the top 10": np.inf})
    print(table.round().to_string(), "\nMedians:")
    print(table.groupby("method").median().round().to_string())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("cache", type=Path)
    parser.add_argument("--earlier-release", type=Path)
    parser.add_argument("--report-only", action="store_true")
    arguments = parser.parse_args()
    cache_directory = arguments.cache.resolve()
    if not arguments.report_only:
        run_missing_steps(arguments.data, cache_directory, arguments.earlier_release)
    for space in CANDIDATE_KEYS:
        report_space(cache_directory, space)


if __name__ == "__main__":
    main()
