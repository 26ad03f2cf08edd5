"""Measure when campaigns stop without a budget, and how much of the solution they have found by then.

python benchmarks/stopping.py DATA [TASK ...]

A task is one of screening.py's, or `minima-quarter`: `minima` on a fixed quarter of the Mo2C groups, on
which nothing was tuned. Several processes share the runs as in screening.py.
"""

import argparse
import zlib
from functools import partial

import numpy as np
from replay_scoring import ReplayOutcome, collect_runs, create_parser, format_runs, run_replay
from screening import TASKS as SCREENING_TASKS
from screening import Task, load_dataset

from catsieve.acquisition.config import AcquisitionConfig

STOPPING_RULES = {"0.8": {"confidence": 0.8}, "0.95": {"confidence": 0.95}, "window": {"window": 0.45}}


def select_test_groups(table):
    """Return a mask of the rows of `table` whose group is in the test quarter."""
    return table["group"].map(lambda name: zlib.crc32(name.encode()) % 4 == 1)


TASKS = SCREENING_TASKS | {
    "minima-quarter": SCREENING_TASKS["minima"]._replace(batch_size=20, row_filter=select_test_groups)
}


def run_until_stop(task: Task, rule: str, options: argparse.Namespace, seed: int) -> ReplayOutcome:
    dataset = load_dataset(options.data / task.dataset_name, task.row_filter, options.potential)
    acquisition = AcquisitionConfig(initial=task.initial_count, batch=task.batch_size, **STOPPING_RULES[rule])
    return run_replay(dataset, task.objective, acquisition, seed, None)


def main() -> None:
    parser = create_parser(__doc__, ["minima-quarter", "copper-minima"])
    parser.add_argument("--rules", nargs="+", choices=STOPPING_RULES, default=list(STOPPING_RULES))
    options = parser.parse_args()
    for task_name in options.tasks:
        task = TASKS[task_name]
        for rule in options.rules:
            name = f"{task_name} stop {rule} {options.potential}"
            outcomes, cpu_seconds = collect_runs(
                name, partial(run_until_stop, task, rule, options), task.seed_count, options
            )
            if not outcomes:
                continue
            counts = [outcome.curve.index[-1] for outcome in outcomes]
            recalls = [outcome.curve.iloc[-1] for outcome in outcomes]
            reasons = ", ".join(sorted({outcome.stop_reason for outcome in outcomes}))
            print(
                f"{name}: stops at {np.median(counts):g} with {np.median(recalls):.1%} "
                f"(worst {min(recalls):.1%}; {reasons}); "
                f"{format_runs(outcomes, cpu_seconds, task.target_recalls)}",
                flush=True,
            )


if __name__ == "__main__":
    main()
