"""Measure the default potential: the time of a force call, and the relaxation of whole pools.

python benchmarks/potential.py calls DATA_DIRECTORY
python benchmarks/potential.py relax DATA_DIRECTORY [--pools copper-c2-starts] [--processes 2]

`relax` fills the cache in CATSIEVE_CACHE. Give it an empty one to measure time.
"""

import argparse
import os
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd

from catsieve.candidates.frame_pool import read_pool
from catsieve.potentials.model_files import DEFAULT_MODEL_NAME
from catsieve.potentials.relaxation import relax_structures
from catsieve.potentials.sources import PotentialSource

GROUPS_PER_TASK = 12
MINIMUM_TOLERANCE_EV = 0.1


def measure_force_calls(source, data_directory):
    """Print the time of a force call on slabs of three sizes, alone and in a batch."""
    slab = read_pool(data_directory / "mo2c-oxygen" / "pool.extxyz.gz").build_atoms(0)
    potential = source.load()
    is_cpu = source.device == "cpu"
    get_time = time.process_time if is_cpu else time.perf_counter
    for repeat in [(1, 1, 1), (2, 1, 1), (3, 2, 1)]:
        atoms = slab.repeat(repeat)
        for batch_size in (1, 12 if is_cpu else 512):
            durations = []
            for _ in range(max(24 // batch_size, 3)):
                start = get_time()
                potential.evaluate([atoms] * batch_size)
                durations.append((get_time() - start) / batch_size)
            print(
                f"{len(atoms)} atoms, batch of {batch_size}: {1000 * np.median(durations):.2f} ms a structure"
            )


def relax_task(source, structures):
    """Return the records of `structures`, and the CPU seconds that they took."""
    start = time.process_time()
    records = relax_structures(source, structures)
    return records, time.process_time() - start


def measure_pool(source, directory, process_count):
    """Relax a pool and its clean slabs, and print the cost and the agreement with the labels."""
    pool = read_pool(directory / "pool.extxyz.gz")
    group_indices, groups = pd.factorize(pool.table["group"])
    # Whole groups in a random order, so that the cache of an interrupted run is a usable pool.
    task_indices = np.random.default_rng(0).permutation(len(groups))[group_indices] // GROUPS_PER_TASK
    is_first_of_surface = np.zeros(len(pool), bool)
    order = np.argsort(task_indices, kind="stable")
    is_first_of_surface[order] = ~pool.table["surface"].take(order).duplicated()
    task_rows = [np.flatnonzero(task_indices == index) for index in range(task_indices.max() + 1)]
    tasks = [
        [*map(pool.build_atoms, rows), *map(pool.build_clean_slab, rows[is_first_of_surface[rows]])]
        for rows in task_rows
    ]
    start = time.perf_counter()
    with ProcessPoolExecutor(process_count) as executor:
        results = list(executor.map(relax_task, [source] * len(tasks), tasks))
    wall_seconds = time.perf_counter() - start

    starts = {}
    slabs = {}
    for rows, (records, _) in zip(task_rows, results, strict=True):
        starts |= zip(rows, records[: len(rows)], strict=True)
        slabs |= zip(
            pool.table["surface"].take(rows[is_first_of_surface[rows]]), records[len(rows) :], strict=True
        )
    records = [starts[row] for row in range(len(pool))]
    energies = np.array([record.energy for record in records])
    print(
        f"{directory.name}: {len(starts)} starts and {len(slabs)} clean slabs in {wall_seconds:.0f} s, "
        f"{sum(seconds for _, seconds in results):.0f} s of CPU; "
        f"{np.mean([record.force_calls for record in records]):.1f} force calls a start, "
        f"{np.mean([record.is_converged for record in records]):.1%} converged, "
        f"{np.isnan(energies).sum()} failed"
    )
    labels = pd.read_csv(directory / "labels.csv", index_col="name")["adsorption_energy"]
    slab_energies = np.array([slabs[name].energy for name in pool.table["surface"]])
    print_agreement(pool.table.assign(label=pool.table["name"].map(labels), energy=energies - slab_energies))


def print_agreement(table):
    """Print the error of the energies after an offset for each adsorbate, and their ranking within groups."""
    residuals = table["label"] - table["energy"]
    errors = (residuals - residuals.groupby(table["adsorbate"]).transform("median")).abs()
    by_group = table.groupby("group")
    is_minimum = table["label"] <= by_group["label"].transform("min") + MINIMUM_TOLERANCE_EV
    ranks = by_group["energy"].rank(method="first", na_option="bottom")
    best_ranks = ranks[is_minimum].groupby(table["group"]).min()
    shares = ", ".join(f"{(best_ranks <= count).mean():.0%}" for count in (1, 2, 3, 5))
    print(f"  MAE {errors.mean():.2f} eV, median {errors.median():.2f}")
    print(f"  groups with their minimum among the best 1, 2, 3, 5 starts: {shares}")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("measurement", choices=["calls", "relax"])
    parser.add_argument("data_directory", type=Path)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--pools", nargs="+", default=["copper-c2-starts", "mo2c-oxygen"])
    parser.add_argument("--processes", type=int, default=2, help="each uses one thread")
    arguments = parser.parse_args()
    os.environ["OMP_NUM_THREADS"] = "1"  # torch is not imported yet
    model_directory = arguments.data_directory / "potentials" / DEFAULT_MODEL_NAME
    source = PotentialSource.from_directory(model_directory, arguments.device)
    if arguments.measurement == "calls":
        measure_force_calls(source, arguments.data_directory)
        return
    for name in arguments.pools:
        measure_pool(source, arguments.data_directory / name, arguments.processes)


if __name__ == "__main__":
    main()
