"""Measure the surrogates' test errors on public DFT data.

python benchmarks/accuracy.py DATA [TEST ...]

The tests with a potential first relax their pool, unless CATSIEVE_CACHE has it.
"""

import argparse
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from catsieve.campaigns.labeled_data import LabeledData
from catsieve.loop.prerelaxation import prerelax_pool
from catsieve.potentials.model_files import DEFAULT_MODEL_NAME
from catsieve.potentials.sources import PotentialSource
from catsieve.surrogates.config import SurrogateConfig
from catsieve.surrogates.evaluation import make_test_masks, predict_folds, summarize_errors
from catsieve.surrogates.training import train_surrogate


class AccuracyTest(NamedTuple):
    dataset_name: str
    labels_file: str = "labels.csv"
    max_label_count: int | None = None
    config: SurrogateConfig = SurrogateConfig()
    held_out: tuple[str, list[str]] | None = None  # a column, and its values to exclude from training
    uses_potential: bool = False


SEED_COUNT = 5  # of a test with a potential
LCG_CONFIG = SurrogateConfig(model="lcg-mpnn")
TESTS = {
    "mo2c-paper": AccuracyTest("mo2c-oxygen", "published.csv"),
    "mo2c-distinct": AccuracyTest("mo2c-oxygen"),
    "mo2c-500": AccuracyTest("mo2c-oxygen", max_label_count=500),
    "mo2c-100-potential": AccuracyTest("mo2c-oxygen", max_label_count=100, uses_potential=True),
    "mo2c-500-potential": AccuracyTest("mo2c-oxygen", max_label_count=500, uses_potential=True),
    "copper-100-potential": AccuracyTest("copper-c2-starts", max_label_count=100, uses_potential=True),
    "alloy-hydroxyl": AccuracyTest("alloy-hydroxyl"),
    "alloy-small-adsorbates": AccuracyTest("alloy-small-adsorbates"),
    "metal-organics": AccuracyTest("metal-organics"),
    "mo2c-paper-quick": AccuracyTest(
        "mo2c-oxygen", "published.csv", config=SurrogateConfig(members=2, epochs=3)
    ),
    "unseen-dopants": AccuracyTest(
        "mo2c-oxygen", max_label_count=500, held_out=("dopant", ["Ti", "Ni", "Ru", "Au"])
    ),
    "unseen-facet": AccuracyTest("mo2c-oxygen", max_label_count=500, held_out=("facet", ["f110"])),
    "ensemble-500": AccuracyTest(
        "mo2c-oxygen", max_label_count=500, config=SurrogateConfig(model="ensemble")
    ),
    "lcg-paper": AccuracyTest("mo2c-oxygen", "published.csv", config=LCG_CONFIG),
    "lcg-distinct": AccuracyTest("mo2c-oxygen", config=LCG_CONFIG),
}


def run_seeds(data: LabeledData, is_test: np.ndarray, test: AccuracyTest, source: PotentialSource) -> None:
    """Print the errors with the potential `source` for each seed's training rows, and over the seeds."""
    pool = prerelax_pool(data.pool, source)
    sizes = [test.max_label_count] if test.max_label_count else []
    summaries = []
    for seed in range(SEED_COUNT):
        start_time = time.process_time()
        predictions = predict_folds(test.config, pool, data.energies, {"test": is_test}, sizes, seed)
        summary = summarize_errors(predictions).assign(cpu_seconds=time.process_time() - start_time)
        print(summary.round(3).to_string(index=False, header=not seed), flush=True)
        summaries.append(summary)
    print(pd.concat(summaries)[["mae", "inside_90"]].agg(["median", "min", "max"]).round(3).to_string())


def run_test(data_directory: Path, test: AccuracyTest) -> None:
    """Train a model, and print its errors on the data set's test rows, or on fold 0."""
    dataset_directory = data_directory / test.dataset_name
    data = LabeledData.read(dataset_directory / "pool.extxyz.gz", dataset_directory / test.labels_file)
    is_test = next(iter(make_test_masks(data.table, "given", fold_count=0, seed=0).values()))
    if test.uses_potential:
        source = PotentialSource.from_directory(data_directory / "potentials" / DEFAULT_MODEL_NAME)
        return run_seeds(data, is_test, test, source)
    is_held_out = np.zeros_like(is_test)
    if test.held_out:
        column, values = test.held_out
        is_held_out = data.table[column].isin(values).to_numpy()
    shuffled_rows = np.random.default_rng(0).permutation(np.flatnonzero(~is_test & ~is_held_out))
    training_rows = np.sort(shuffled_rows[: test.max_label_count])

    start_time = time.perf_counter()
    model = train_surrogate(test.config, data.pool.take(training_rows), data.energies[training_rows])
    fit_seconds = time.perf_counter() - start_time
    print(f"fitted on {len(training_rows)} labels in {fit_seconds:.0f} s on {model.ensemble.device}")

    features = model.compute_pool_features(data.pool.take(np.flatnonzero(is_test)))
    posterior = model.compute_posterior(features)
    energies = data.energies[is_test]
    network_mae = np.abs(posterior.pool_features.mean_energy.numpy() - energies).mean()
    print(f"the networks without the GP head: MAE {network_mae:.3f}")

    results = data.table[is_test].assign(
        size=len(training_rows),
        energy=energies,
        predicted=posterior.mean.numpy(),
        sigma=posterior.sigma.numpy(),
        unseen=is_held_out[is_test],
        above_minus_1=energies > -1,
        duplicate=np.isin(np.arange(len(energies)), posterior.duplicate_rows),
    )
    groupings = [[]]
    if test.held_out:
        groupings += [["unseen"]]
    elif "facet" in results:
        groupings += [["facet"], ["above_minus_1"], ["duplicate"]]
    for columns in groupings:
        print(summarize_errors(results, columns).drop(columns="size").round(3).to_string(index=False))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the directory of the data sets")
    parser.add_argument("tests", nargs="*", help=f"default: all of {', '.join(TESTS)}")
    options = parser.parse_args()
    for name in options.tests or TESTS:
        print(f"\n== {name}", flush=True)
        run_test(options.data, TESTS[name])


if __name__ == "__main__":
    main()
