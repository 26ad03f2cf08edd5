"""Run a campaign through Slurm under seeded faults, and compare it with a run without faults.

python benchmarks/faults.py [--jobs 200] [--faults 54] [--seed 0]

It needs a one-node Slurm on this machine, and root to mount a small tmpfs.
"""

import argparse
import json
import random
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import closing, suppress
from pathlib import Path

import psutil
from fault_campaign import CampaignProcess, write_pool
from fault_injection import FAULTS, suspend_calculation
from mock_simulators import read_events

from catsieve.storage.store import Store

# A restarted relaxation takes another path, so it ends at another point within fmax.
ENERGY_TOLERANCE_EV = 1e-3
CLEANUP_TIMEOUT_SECONDS = 60


def inject_faults(campaign, job_count, fault_count):
    """Inject `fault_count` faults, and return the count of each kind.

    They are spread over the first 80% of the jobs, so that each finds a running calculation.
    """
    faults = [FAULTS[index % len(FAULTS)] for index in range(fault_count)]
    campaign.rng.shuffle(faults)
    trigger_counts = sorted(campaign.rng.choices(range(job_count * 4 // 5), k=fault_count))
    injected_counts = Counter()
    for trigger_count, fault in zip(trigger_counts, faults, strict=True):
        while campaign.count_finished_jobs() < trigger_count and not campaign.poll_finished():
            time.sleep(0.2)
        while calculation := suspend_calculation(campaign):
            with suppress(psutil.NoSuchProcess):
                if fault(campaign, calculation) is not False:
                    injected_counts[fault.__name__] += 1
                    finished_count = campaign.count_finished_jobs()
                    job_name = calculation.attempt.parent.name
                    print(f"{finished_count:4} finished: {fault.__name__} at {job_name}", flush=True)
                    break
    return injected_counts


def find_leaked_processes(campaign):
    """Return the processes and batch jobs that remain after CLEANUP_TIMEOUT_SECONDS."""
    for _ in range(CLEANUP_TIMEOUT_SECONDS):
        leaked = subprocess.check_output(["squeue", "--noheader", "--format=job %A"], text=True).splitlines()
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                is_alive = process.status() != psutil.STATUS_ZOMBIE
                if is_alive and Path(process.cwd()).is_relative_to(campaign.mount_point):
                    leaked.append(" ".join(process.cmdline()))
        if not leaked:
            break
        time.sleep(1)
    return leaked


def read_energies(campaign):
    """Return the total energy in eV of each finished job that did not fail."""
    with closing(Store.open(campaign.directory)) as store:
        results = {" ".join(key): result for key, result in store.read_results().items()}
    return {
        job: result.total_energy for job, result in results.items() if result and result.state != "failed"
    }


def find_repeated_jobs(events):
    """Return the jobs that logged an event after they had finished."""
    finished_jobs = set()
    repeated_jobs = []
    for event in events:
        if event["job"] in finished_jobs:
            repeated_jobs.append(event["job"])
        if event["event"] == "finished":
            finished_jobs.add(event["job"])
    return repeated_jobs


def check_invariants(control, faulted, injected_counts, options):
    """Return {description: whether the invariant holds} for the campaigns `control` and `faulted`."""
    expected = read_energies(control)
    actual = read_energies(faulted)
    events = read_events(faulted.log_path)
    repeated_jobs = find_repeated_jobs(events)
    lost_jobs = sorted(expected.keys() - actual.keys())
    leaked = find_leaked_processes(faulted)
    max_difference = max(abs(expected[job] - actual[job]) for job in expected.keys() & actual.keys())
    attempt_count = sum(event["event"] == "started" for event in events)
    fault_count = injected_counts.total()
    totals = f"{len(actual)} jobs in {attempt_count} attempts, {fault_count} faults"
    halts = faulted.halt_counts
    return {
        f"{totals}: {json.dumps(injected_counts)}": (
            fault_count == options.faults and len(actual) >= options.jobs
        ),
        f"results lost: {lost_jobs or 0}": not lost_jobs,
        f"calculated again after finishing: {repeated_jobs or 0}": not repeated_jobs,
        f"leaked processes and batch jobs: {leaked or 0}": not leaked,
        f"largest difference from the run without faults: {max_difference:.1e} eV": (
            max_difference < ENERGY_TOLERANCE_EV
        ),
        f"halts: {halts['full disk']} for a full disk, {halts['other']} other": not halts["other"],
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in {"jobs": 200, "faults": 54, "seed": 0}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary_directory:
        root_directory = Path(temporary_directory).resolve()
        write_pool(root_directory, options.jobs, random.Random(options.seed))
        with (
            CampaignProcess(root_directory, "local", options.seed) as control,
            CampaignProcess(root_directory, "slurm", options.seed) as faulted,
        ):
            control.start_driver()
            faulted.start_driver()
            injected_counts = inject_faults(faulted, options.jobs, options.faults)
            faulted.wait_until_finished()
            control.wait_until_finished()
            invariants = check_invariants(control, faulted, injected_counts, options)
    for description, holds in invariants.items():
        print("ok    " if holds else "FAILED", description)
    sys.exit(0 if all(invariants.values()) else 1)


if __name__ == "__main__":
    main()
