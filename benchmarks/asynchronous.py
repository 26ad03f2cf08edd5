"""Replay `weakest-surfaces` asynchronously on a virtual clock, including the clean slab and O2 jobs.

python benchmarks/asynchronous.py DATA
"""

import sys
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

import numpy as np
from replay_scoring import DatasetSource, count_calculations_to_reach, run_replay
from screening import INITIAL_PICK_COUNT, TASKS

from catsieve.acquisition.config import AcquisitionConfig
from catsieve.core.job_kinds import CLEAN_SLAB
from catsieve.core.jobs import Result
from catsieve.energetics.references import GasReferenceScheme
from catsieve.loop.executors.interface import WorkerPool

WORKER_COUNTS = (8, 500)
MAX_CALCULATIONS = 800


class VirtualClockExecutor:
    """Jobs take one to ten hours. Every reference has zero energy, so a total energy equals the label."""

    def __init__(self, worker_count: int, dataset: DatasetSource, seed: int) -> None:
        self.worker_count = worker_count
        self.rng = np.random.default_rng(seed)
        self.energies = dict(zip(dataset.pool.table["name"], dataset.energies, strict=True))
        self.elapsed_hours = 0.0
        self.running_jobs = []  # (end time in hours, job)
        self.finished_kinds = []
        self.peak_job_count = 0

    def get_worker_pools(self):
        return [WorkerPool(self.worker_count)]

    def submit(self, job):
        self.running_jobs.append((self.elapsed_hours + 10 ** self.rng.uniform(), job))
        self.peak_job_count = max(self.peak_job_count, len(self.running_jobs))

    def collect(self, timeout):
        self.running_jobs.sort(key=lambda entry: entry[0])
        self.elapsed_hours, job = self.running_jobs.pop(0)
        self.finished_kinds.append(job.kind)
        return [(job, Result("done", self.energies.get(job.name, 0.0)))]


def main() -> None:
    task = TASKS["weakest-surfaces"]
    dataset = DatasetSource(Path(sys.argv[1]) / task.dataset_name)
    # The file has translated copies of each group's slab. A real campaign calculates that slab once.
    table = dataset.pool.table
    dataset.pool = replace(dataset.pool, table=table.assign(surface=table["group"], pristine=""))
    # The file has no relaxed slabs to transfer the adsorbate to.
    patch("catsieve.loop.scheduler.build_adsorbed_start", lambda candidate, clean_result: candidate).start()
    for worker_count in WORKER_COUNTS:
        executor = VirtualClockExecutor(worker_count, dataset, seed=0)
        curve, coverage, *_ = run_replay(
            dataset,
            task.objective,
            AcquisitionConfig(initial=INITIAL_PICK_COUNT),
            seed=0,
            max_calculations=MAX_CALCULATIONS,
            target_recall=max(task.target_recalls),
            executor=executor,
            references=GasReferenceScheme({"O": "O2"}),
        )
        print(
            f"{worker_count} workers: {curve.iloc[-1]:.0%} after {len(executor.finished_kinds)} calculations "
            f"({executor.finished_kinds.count(CLEAN_SLAB)} clean slabs) "
            f"with {len(executor.running_jobs)} running, in {executor.elapsed_hours:.0f} h; "
            f"90% at {count_calculations_to_reach(curve, 0.9)}; "
            f"at most {executor.peak_job_count} concurrent jobs; coverage {coverage:.2f}",
            flush=True,
        )


if __name__ == "__main__":
    main()
