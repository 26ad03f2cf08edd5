"""Count the calculations needed by catsieve, the baseline script, greedy selection and random selection.

python benchmarks/screening.py DATA [TASK ...] --baseline mo2c.py --curves curves.csv

To use several cores, run one process for each task and seed with --seeds N --results DIRECTORY, and then
one with --results DIRECTORY --summarize.
"""

import argparse
import runpy
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
from replay_scoring import (
    DatasetSource,
    ReplayOutcome,
    collect_runs,
    compute_recall,
    create_parser,
    format_runs,
    run_replay,
)

from catsieve.acquisition.config import AcquisitionConfig, ObjectiveConfig
from catsieve.structures.structure_files import read_frames

INITIAL_PICK_COUNT = 40


class Task(NamedTuple):
    dataset_name: str
    objective: ObjectiveConfig
    target_recalls: tuple[float, ...]
    max_calculations: int
    seed_count: int
    batch_size: int = 20
    initial_count: int = INITIAL_PICK_COUNT
    row_filter: Callable[[pd.DataFrame], pd.Series] | None = None


def make_candidate_objective(goal: str, **keys) -> ObjectiveConfig:
    return ObjectiveConfig(goal=goal, rank="candidate", **keys)


TASKS = {
    "strongest": Task("mo2c-oxygen", make_candidate_objective("lowest", top=81), (0.7, 0.8), 1000, 5),
    "weakest-surfaces": Task("mo2c-oxygen", ObjectiveConfig(goal="highest", top=40), (0.95,), 600, 5),
    "minima": Task("mo2c-oxygen", ObjectiveConfig(goal="minima"), (0.9, 0.95), 3000, 3, batch_size=100),
    "copper-minima": Task(
        "copper-c2-starts", ObjectiveConfig(goal="minima"), (0.9,), 718, 5, initial_count=20
    ),
    "highest": Task("mo2c-oxygen", make_candidate_objective("highest", top=81), (0.5, 0.8), 800, 3),
    "target": Task("mo2c-oxygen", make_candidate_objective("target", range=(-2.0, -1.8)), (0.25,), 400, 3),
    # `top` is 5% of each data set.
    "alloy-hydroxyl": Task("alloy-hydroxyl", make_candidate_objective("lowest", top=37), (0.8, 0.95), 740, 5),
    "alloy-small-adsorbates": Task(
        "alloy-small-adsorbates", make_candidate_objective("lowest", top=71), (0.8, 0.95), 1400, 5
    ),
    "metal-organics": Task(
        "metal-organics", make_candidate_objective("lowest", top=155), (0.8, 0.95), 3100, 3
    ),
}
BASELINE_TASKS = ["strongest", "weakest-surfaces", "minima"]
METHODS = ["catsieve", "greedy", "random", "baseline"]

load_dataset = cache(DatasetSource)


@cache
def load_baseline(script_path: Path, dataset_directory: Path):
    """Return the baseline's replay function, and its descriptors of the data set."""
    namespace = runpy.run_path(str(script_path))
    return namespace["replay"], namespace["describe"](read_frames(dataset_directory / "pool.extxyz.gz"))


def run_method(method: str, task_name: str, options: argparse.Namespace, seed: int) -> ReplayOutcome:
    """Run one seed. The coverage is NaN without catsieve's model."""
    task = TASKS[task_name]
    dataset_directory = options.data / task.dataset_name
    if method == "baseline":
        dataset = load_dataset(dataset_directory)
        replay_baseline, descriptors = load_baseline(options.baseline, dataset_directory)
        recalls = replay_baseline(
            task_name, descriptors, dataset.energies, dataset.group_indices, seed, task.max_calculations
        )
        return ReplayOutcome(pd.Series(recalls), np.nan, "budget spent")
    if method == "random" and task_name != "weakest-surfaces":  # only that task's recall needs a model
        dataset = load_dataset(dataset_directory)
        order = np.random.default_rng(seed).permutation(len(dataset.energies))
        counts = range(task.initial_count, len(order) + task.batch_size, task.batch_size)
        recalls = {count: compute_recall(dataset, task.objective, order < count, None) for count in counts}
        return ReplayOutcome(pd.Series(recalls), np.nan, "pool exhausted")
    dataset = load_dataset(dataset_directory, task.row_filter, options.potential)
    function = "auto" if method == "catsieve" else method
    acquisition = AcquisitionConfig(function=function, initial=task.initial_count, batch=task.batch_size)
    max_calculations = options.max_calculations or task.max_calculations
    return run_replay(dataset, task.objective, acquisition, seed, max_calculations, max(task.target_recalls))


def report_method(method: str, task_name: str, options: argparse.Namespace) -> None:
    """Run every seed, print a summary line, and append the curves to `options.curves`."""
    task = TASKS[task_name]
    name = f"{task_name} {method} {options.potential}"
    outcomes, cpu_seconds = collect_runs(
        name, partial(run_method, method, task_name, options), task.seed_count, options
    )
    if not outcomes:
        return
    print(f"{name}: {format_runs(outcomes, cpu_seconds, task.target_recalls)}", flush=True)
    if options.curves:
        rows = pd.concat({(task_name, method, run): outcome.curve for run, outcome in enumerate(outcomes)})
        rows.to_csv(options.curves, mode="a", header=False)


def main() -> None:
    parser = create_parser(__doc__, list(TASKS))
    parser.add_argument(
        "--baseline", type=Path, help="the baseline script; without it, that method is skipped"
    )
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=METHODS)
    parser.add_argument("--max-calculations", type=int, help="a budget in place of the task's own")
    parser.add_argument("--curves", type=Path, help="a CSV file to append the curves to, for plot.py")
    options = parser.parse_args()
    for task_name in options.tasks:
        for method in options.methods:
            if method != "baseline" or (options.baseline and task_name in BASELINE_TASKS):
                report_method(method, task_name, options)


if __name__ == "__main__":
    main()
