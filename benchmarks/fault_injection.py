"""The faults of faults.py.

Each takes a `CampaignProcess` and one of its calculations, and affects only that campaign. It returns False
if it could not be injected.
"""

import os
import signal
import subprocess
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

from catsieve.core.records import read_record
from catsieve.loop.executors import environment
from catsieve.loop.executors.attempts import OWNER_FILE

TASK_SCRIPT = """
import sys
from catsieve.loop.executors.launcher import supervise_job
supervise_job(sys.argv[1], 1)
"""


class SuspendedCalculation(NamedTuple):
    attempt: Path
    runner: psutil.Process
    program: psutil.Process  # the mock DFT code, suspended during a force call


def suspend_calculation(campaign):
    """Suspend a running calculation of `campaign` and return it, or None once the campaign has finished."""
    while not campaign.poll_finished():
        for attempt in campaign.list_running_attempts():
            with suppress(psutil.Error, ValueError):
                runner = psutil.Process(read_record(attempt / OWNER_FILE)["pid"])
                (program,) = (child for child in runner.children() if child.name() == "sleep")
                if program.status() == psutil.STATUS_STOPPED:  # by an earlier fault
                    continue
                program.suspend()
                time.sleep(0.1)
                if program.status() == psutil.STATUS_STOPPED:
                    return SuspendedCalculation(attempt, runner, program)
                program.resume()
        time.sleep(0.03)
    return None


def kill_driver(campaign, calculation):
    campaign.driver.kill()
    campaign.driver.wait()
    calculation.program.resume()
    campaign.start_driver()


def kill_worker(campaign, calculation):
    parent = calculation.runner.parent()
    is_worker = parent is not None and "catsieve.loop.executors.worker" in parent.cmdline()
    if is_worker:
        parent.kill()
    calculation.program.resume()
    return is_worker


def kill_runner(campaign, calculation):
    calculation.runner.kill()


def kill_program(campaign, calculation):
    calculation.program.kill()


def cancel_batch_job(campaign, calculation):
    batch_job_id = read_record(calculation.attempt / OWNER_FILE)["slurm"]
    if batch_job_id:
        subprocess.run(["scancel", batch_job_id], check=True)
    else:
        calculation.program.resume()
    return bool(batch_job_id)


def exhaust_walltime(campaign, calculation):
    """Keep the program suspended until Slurm kills the batch job, or until no further step fits."""
    deadline = calculation.runner.environ().get(environment.DEADLINE_VARIABLE)
    if not deadline:
        calculation.program.resume()
    elif campaign.rng.random() < 0.5:
        threading.Timer(int(deadline) - time.time() - 1, _resume_if_alive, [calculation.program]).start()
    return bool(deadline)


def truncate_result(campaign, calculation):
    """Truncate result.json before the driver reads it."""
    result_path = calculation.attempt.parent / "result.json"
    campaign.driver.send_signal(signal.SIGSTOP)
    calculation.program.resume()
    while not result_path.exists() and calculation.attempt in campaign.list_running_attempts():
        time.sleep(0.01)
    has_result = result_path.exists()
    if has_result:
        os.truncate(result_path, campaign.rng.randrange(result_path.stat().st_size))
    campaign.driver.send_signal(signal.SIGCONT)
    return has_result


def fill_disk(campaign, calculation):
    """Keep the campaign's tmpfs full for 2 to 6 seconds."""
    padding_path = campaign.mount_point / "padding"
    end_time = time.monotonic() + campaign.rng.uniform(2, 6)
    with padding_path.open("wb", buffering=0) as padding_file:
        while time.monotonic() < end_time:
            with suppress(OSError):
                while True:
                    padding_file.write(bytes(2**16))
            _resume_if_alive(calculation.program)
            time.sleep(0.01)
    padding_path.unlink()
    campaign.was_disk_filled = True


def duplicate_task(campaign, calculation):
    """Start a second task and runner for the running job, and a second runner for a finished job."""
    running_directory = calculation.attempt.parent
    finished_directories = [path.parent for path in sorted(campaign.directory.glob("jobs/*/*/result.json"))]
    sampled_directories = campaign.rng.sample(finished_directories, min(len(finished_directories), 1))
    task = subprocess.Popen([sys.executable, "-c", TASK_SCRIPT, running_directory])
    for job_directory in [running_directory, *sampled_directories]:
        subprocess.run([sys.executable, "-m", "catsieve.loop.runner", job_directory, "1"], check=True)
    _resume_if_alive(calculation.program)
    campaign.duplicate_tasks.append(task)


def _resume_if_alive(process):
    with suppress(psutil.NoSuchProcess):
        process.resume()


FAULTS = [
    kill_driver,
    kill_worker,
    kill_runner,
    kill_program,
    cancel_batch_job,
    exhaust_walltime,
    truncate_result,
    fill_disk,
    duplicate_task,
]
