"""Run one campaign of `force_calls.py` in this process, and write its record to CACHE/campaigns.

python benchmarks/force_calls_campaign.py CACHE {doped,molecules} METHOD SEED [POTENTIAL]

The driver, planner and simulator are the product's own. METHOD names the record, and `estimates` also
replaces the planner's picks by random ones. POTENTIAL is the value of `potential.model`. With release 0.3.0
first on PYTHONPATH, the script measures that release.
"""

import heapq
import json
import os
import sys
import tempfile
import time
import zlib
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

import numpy as np
from force_calls_scoring import TOLERANCE_EV, TOP_COUNT, read_true_minima, score_results
from force_calls_spaces import CALLS_VARIABLE, MemoizedChgnet, format_candidates_section

from catsieve import Allocation, Campaign
from catsieve.campaigns import running
from catsieve.loop.planning import planner

WORKER_COUNT = 4
# The first is the default. A campaign that stops with a wrong answer resumes with the next.
CONFIDENCES = (0.95, 0.99, 0.999)
ESTIMATE_TEST_COUNT = 80
PICK_FIELDS = ("state_codes", "energy", "order", "selection_mean", "selection_sigma", "force_calls")
PICK_FIELDS += ("first_estimate", "first_estimate_sigma")
IS_EARLIER_RELEASE = hasattr(running, "Lookahead")

if IS_EARLIER_RELEASE:
    from catsieve.loop.executor import Lane as WorkerPool
    from catsieve.simulators.simulator import make_simulator
else:
    from catsieve.loop.executors.interface import WorkerPool
    from catsieve.simulators.factory import make_simulator


class VirtualClockExecutor:
    """Runs each job when it is submitted, and returns it after one unit of virtual time for each force call.

    Attributes:
        runs: The start time, end time, role and name of each job, or of each part of one that pauses.
        cpu_seconds: By role, without CHGNet's: the time of the potential and of the optimizer.
    """

    def __init__(self) -> None:
        self.runs = []
        self.cpu_seconds = {}
        self._time = 0
        self._queue = []

    def open(self, simulator_config, cluster_config, directory: Path, batch_size: int):
        """Replace `make_executor`."""
        self._simulator = make_simulator(simulator_config)
        self._directory = directory
        return self

    def get_worker_pools(self):
        return [WorkerPool(WORKER_COUNT)]

    lanes = get_worker_pools  # its name in 0.3.0

    def submit(self, job):
        job_directory = self._directory / f"{job.role}-{zlib.crc32(job.name.encode())}-{job.retry}"
        job_directory.mkdir(exist_ok=True)
        has_runner = not IS_EARLIER_RELEASE and job.kind.runner
        run_job = job.kind.load_runner() if has_runner else self._simulator.run
        initial_count = MemoizedChgnet.call_count
        initial_seconds = time.process_time() - MemoizedChgnet.cpu_seconds
        result = run_job(job, job_directory, Allocation())
        seconds = time.process_time() - MemoizedChgnet.cpu_seconds - initial_seconds
        self.cpu_seconds[job.role] = self.cpu_seconds.get(job.role, 0) + seconds
        end_time = self._time + MemoizedChgnet.call_count - initial_count
        self.runs.append((self._time, end_time, job.role, job.name))
        result = replace(result, core_seconds=float(0 if has_runner else result.force_calls))
        heapq.heappush(self._queue, (end_time, len(self.runs), job, result))

    def collect(self, timeout):
        finished = []
        self._time = self._queue[0][0]
        while self._queue and self._queue[0][0] == self._time:
            finished.append(heapq.heappop(self._queue)[2:])
        return finished

    def close(self):
        pass

    def count_force_calls(self, end_time: float = np.inf) -> int:
        """Return the force calls of all workers until `end_time`, those of unfinished jobs included."""
        return int(sum(max(min(end, end_time) - start, 0) for start, end, *_ in self.runs))


class SynchronousPlanner(planner.Planner):
    """Fits and plans in the driver's thread, as if that took no time beside a DFT job."""

    def __init__(self, *arguments) -> None:
        super().__init__(*arguments[:-1], False)

    def plan(self, pool, snapshot, count):
        SynchronousPlanner.last_snapshot = snapshot
        return super().plan(pool, snapshot, count)


class EstimateTestPlanner(SynchronousPlanner):
    """Gives random starts with distinct pre-relaxed minima one force call each, and then finishes them."""

    def plan(self, pool, snapshot, count):
        from catsieve.acquisition.records import Plan

        SynchronousPlanner.last_snapshot = snapshot
        rows = [
            row
            for row, entry in sorted(pool.prerelaxations.items())
            if entry.minimum == pool.table["name"].iat[row]
            and np.isfinite(entry.energy)
            and not entry.anomaly
        ]
        rows = np.random.default_rng(self.seed).permutation(rows)[:ESTIMATE_TEST_COUNT]
        open_rows = rows[snapshot.has_state("open")[rows]][:count]
        if len(open_rows):
            return replace(Plan.from_rows(open_rows), max_force_calls=np.ones(len(open_rows), int))
        return Plan.from_rows(rows[snapshot.has_state("estimated")[rows]][:count])


def run_campaign(
    cache_directory: Path, space: str, method: str, seed: int, potential: str | None, directory: Path
) -> dict:
    """Run a campaign in `directory`, and return its record. `potential` is the value of `potential.model`."""
    executor = VirtualClockExecutor()
    patch.object(running, "make_executor", executor.open).start()
    patch.object(running, "Lookahead" if IS_EARLIER_RELEASE else "PrefetchingPlanner", lambda x: x).start()
    patch.object(
        planner, "Planner", EstimateTestPlanner if method == "estimates" else SynchronousPlanner
    ).start()
    text = f"seed = {seed}\n{format_candidates_section(space, cache_directory)}"
    text += '[simulator]\ncode = "ase"\ncalculator = "force_calls_spaces:MemoizedChgnet"\n'
    if potential:
        text += f"[potential]\nmodel = {json.dumps(potential)}\nfine_tune = false\n"
    if IS_EARLIER_RELEASE:  # it has no key for the tolerance
        for module in ("outlook", "discovery"):
            patch(f"catsieve.acquisition.{module}.TOLERANCE", TOLERANCE_EV).start()
    else:
        text += f"[objective]\ntolerance = {TOLERANCE_EV}\n"

    true_minima = read_true_minima(cache_directory, space)
    stops = []
    for confidence in CONFIDENCES:
        (directory / "config.toml").write_text(f"{text}[acquisition]\nconfidence = {confidence}\n")
        campaign = Campaign(directory / "config.toml")
        stop_reason = campaign.resume() if stops else campaign.start()
        stops.append({"reason": stop_reason, "force_calls": executor.count_force_calls()})
        candidates = campaign.query(by="candidate")
        end_times = {name: end_time for _, end_time, _, name in executor.runs}
        results = [
            (
                executor.count_force_calls(max(end_times[row.name], end_times[row.surface])),
                row.group,
                row.energy,
            )
            for row in candidates[candidates["state"] == "done"].itertuples()
        ]
        if method == "estimates" or score_results(results, true_minima).max() == TOP_COUNT:
            break
    record = {"stops": stops, "results": results, "runs": executor.runs, "cpu_seconds": executor.cpu_seconds}
    if potential:
        snapshot = SynchronousPlanner.last_snapshot
        rows = np.flatnonzero(snapshot.order)
        record["picks"] = {field: getattr(snapshot, field)[rows].tolist() for field in PICK_FIELDS}
    return record


def main() -> None:
    cache_directory = Path(sys.argv[1]).resolve()
    space, method, seed, *potential = sys.argv[2:]
    os.environ[CALLS_VARIABLE] = str(cache_directory / "calls" / f"{space}-catsieve")
    with tempfile.TemporaryDirectory() as directory:
        record = run_campaign(
            cache_directory, space, method, int(seed), next(iter(potential), None), Path(directory)
        )
    path = cache_directory / "campaigns" / f"{space}-{method}-{seed}.json"
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(record))


if __name__ == "__main__":
    main()
