"""Count the calculations to the lowest geometries of molecules, against the published two-window rule.

python benchmarks/molecules.py DATA CACHE [--processes 2]

The intermediates of ethylene glycol, ethanol and methanol are searched on Rh(111). CHGNet, in place of DFT,
then relaxes every minimum. Both are cached in CACHE, and each method is replayed on those energies.
"""

import argparse
import hashlib
import tempfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from ase.build import bulk
from replay_potentials import attach_potential
from replay_scoring import DatasetSource, compute_recall, count_calculations_to_reach, run_replay

from catsieve.acquisition.config import AcquisitionConfig, ObjectiveConfig
from catsieve.candidates.config import MinimaHoppingConfig
from catsieve.candidates.hopping.source import MinimaHoppingSource
from catsieve.core.job_kinds import ADSORBED, CLEAN_SLAB
from catsieve.core.jobs import Allocation, Job, Result
from catsieve.core.records import read_record, write_record
from catsieve.energetics.references import GasReferenceScheme
from catsieve.loop.source_sync import get_adsorbate_numbers
from catsieve.simulators.ase_calculator import AseSimulator
from catsieve.simulators.config import SimulatorConfig
from catsieve.simulators.start_geometries import build_adsorbed_start
from catsieve.structures.pool import Pool
from catsieve.surrogates.config import SurrogateConfig
from catsieve.surrogates.evaluation import predict_folds

INTERMEDIATES = [
    "OCCO", "[O]CCO", "O[CH]CO", "[O]CC[O]", "[O][CH]CO", "O[CH][CH]O", "O[C]CO", "[O]C[CH]O",
    "[CH2]CO", "[CH2]C[O]", "[CH]CO", "[CH2][CH]O", "CCO", "CC[O]", "C[CH]O", "C[CH][O]",
    "C[C]O", "C[CH2]", "C[CH]", "[CH2][CH2]", "[CH2]O", "[CH2][O]", "[CH]O", "C[O]",
]  # fmt: skip
CHGNET = SimulatorConfig(
    code="ase",
    calculator="catsieve.potentials.chgnet.ChgnetForceCalculator",
    parameters={"use_device": "cpu"},
)
OBJECTIVE = ObjectiveConfig(goal="minima")
TARGET_RECALL = 0.9
CHEAP_WINDOW_EV = 1.0
MODEL_WINDOW_EV = 0.45
BATCH_SIZE = 4

type JobRunner = Callable[[list[Job]], dict[str, Result]]


class MoleculeDataset(DatasetSource):
    """The searches' minima, with CHGNet's adsorption energies. A failed one's is infinite."""

    def __init__(self, pool: Pool, energies: np.ndarray, labels_path: Path) -> None:
        self.pool = pool
        self.energies = energies
        self.labels_path = labels_path
        self.group_indices = pd.factorize(pool.table["group"])[0]
        self.group_minima = pd.Series(energies).groupby(self.group_indices).min().to_numpy()
        labels = pd.DataFrame({"name": pool.table["name"], "adsorption_energy": energies})
        labels[np.isfinite(energies)].to_csv(labels_path, index=False)


def run_cached_job(job: Job, cache_directory: Path) -> Result:
    """Return the result of a search or of a CHGNet relaxation."""
    path = cache_directory / f"{job.role}-{hashlib.sha256(job.name.encode()).hexdigest()[:16]}.json"
    if not path.exists():
        run_job = job.kind.load_runner() if job.kind.runner else AseSimulator(CHGNET).run
        with tempfile.TemporaryDirectory() as directory:
            result = run_job(job, Path(directory), Allocation())
        write_record(path, result.to_record())
    return Result.from_record(read_record(path))


def search_intermediates(run_jobs: JobRunner, calculator: str, cache_directory: Path) -> Pool:
    """Return the minima that `calculator` finds for INTERMEDIATES."""
    bulk_path = cache_directory / "Rh.poscar"
    bulk("Rh", a=3.83, cubic=True).write(bulk_path)
    config = MinimaHoppingConfig(
        source="minima-hopping",
        molecules=["OCCO", "CCO", "CO"],
        depth=2,
        intermediates=INTERMEDIATES,
        bulk=bulk_path,
        miller=[[1, 1, 1]],
        relax_bulk=False,
        layers=2,
        fixed_layers=1,
        repeat=[3, 3],
        search={"calculator": calculator, "force_calls": 100, "minima": 12},
    )
    source = MinimaHoppingSource(config, seed=0)
    return source.candidates(run_jobs(source.jobs({})))


def compute_adsorption_energies(run_jobs: JobRunner, pool: Pool) -> np.ndarray:
    """Return each candidate's relaxed adsorption energy in eV; infinite if it failed or reacted."""
    references = GasReferenceScheme({})
    adsorbates = get_adsorbate_numbers(pool)
    reactions = references.get_reactions(adsorbates)
    gas_results = run_jobs(references.create_gas_jobs(adsorbates))
    gas_energies = {name: result.total_energy for name, result in gas_results.items()}
    [slab] = run_jobs([Job(CLEAN_SLAB.name, "slab", pool.build_clean_slab(0))]).values()
    starts = (build_adsorbed_start(pool.build_atoms(row), slab) for row in range(len(pool)))
    results = run_jobs(list(map(partial(Job, ADSORBED.name), pool.table["name"], starts, strict=True)))
    energies = np.full(len(pool), np.inf)
    for row, (adsorbate, result) in enumerate(zip(pool.table["adsorbate"], results.values(), strict=True)):
        if result.state == "done":
            reaction = reactions[adsorbate]
            energies[row] = reaction.compute_adsorption_energy(
                result.total_energy, gas_energies, slab.total_energy
            )
    return energies


def replay_two_windows(dataset: MoleculeDataset) -> pd.Series:
    """Return the recall of Chang and Medford's rule after each calculation, lowest in each window first."""

    def compute_gaps(energies: np.ndarray) -> np.ndarray:
        return energies - pd.Series(energies).groupby(dataset.group_indices).transform("min").to_numpy()

    def sort_window(gaps: np.ndarray, window: float) -> np.ndarray:
        return np.argsort(gaps, kind="stable")[: np.count_nonzero(gaps <= window)]

    cheap_gaps = compute_gaps(dataset.pool.metadata["cheap_energy"].to_numpy(float))
    first_rows = sort_window(cheap_gaps, CHEAP_WINDOW_EV)
    training_rows = first_rows[np.isfinite(dataset.energies[first_rows])]
    rows = np.r_[training_rows, np.arange(len(dataset.pool))]
    is_test = {"pool": np.arange(len(rows)) >= len(training_rows)}
    model_gaps = []
    for model in ("mol2vec-pls", "mol2vec-lda"):
        config = SurrogateConfig(model=model)
        predictions = predict_folds(config, dataset.pool.take(rows), dataset.energies[rows], is_test)
        model_gaps.append(compute_gaps(predictions["predicted"].to_numpy()))
    order = pd.unique(np.r_[first_rows, sort_window(np.min(model_gaps, axis=0), MODEL_WINDOW_EV)])
    all_rows = np.arange(len(dataset.pool))
    recalls = {
        count: compute_recall(dataset, OBJECTIVE, np.isin(all_rows, order[:count]), None)
        for count in range(1, len(order) + 1)
    }
    return pd.Series(recalls)


def format_curve(curve: pd.Series) -> str:
    """Return the calculations to TARGET_RECALL, and the recall at the method's own stop."""
    count = count_calculations_to_reach(curve, TARGET_RECALL)
    return f"{TARGET_RECALL:.0%} at {count:g}; stops at {curve.index[-1]} with {curve.iloc[-1]:.0%}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the directory of the data sets, for the potential")
    parser.add_argument("cache", type=Path, help="the directory of cached searches and relaxations")
    parser.add_argument("--potential", choices=["default", "none"], default="default")
    parser.add_argument("--calculator", default="gfn1-xtb", help="of the searches; each needs its own CACHE")
    parser.add_argument("--processes", type=int, default=1)
    parser.add_argument("--seeds", type=int, default=5)
    options = parser.parse_args()
    options.cache.mkdir(parents=True, exist_ok=True)
    with ProcessPoolExecutor(options.processes) as executor:

        def run_jobs(jobs: list[Job]) -> dict[str, Result]:
            results = executor.map(partial(run_cached_job, cache_directory=options.cache), jobs)
            return {job.name: result for job, result in zip(jobs, results, strict=True)}

        pool = search_intermediates(run_jobs, options.calculator, options.cache)
        energies = compute_adsorption_energies(run_jobs, pool)
    pool = attach_potential(pool, options.potential, options.data)
    dataset = MoleculeDataset(pool, energies, options.cache / "labels.csv")
    print(
        f"{len(dataset.group_minima)} intermediates, {len(pool)} minima, {np.isinf(energies).sum()} unusable"
    )
    print("two windows:", format_curve(replay_two_windows(dataset)))
    for seed in range(options.seeds):
        outcome = run_replay(dataset, OBJECTIVE, AcquisitionConfig(batch=BATCH_SIZE), seed, None)
        print(f"catsieve, seed {seed}:", format_curve(outcome.curve))


if __name__ == "__main__":
    main()
