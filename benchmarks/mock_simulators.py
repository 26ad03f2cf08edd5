"""Cheap simulator plug-ins that log their jobs to a file outside the campaign directory."""

import json
import random
import subprocess
import time
import zlib
from pathlib import Path

import numpy as np
from ase.calculators.emt import EMT

from catsieve.core.job_kinds import ADSORBED
from catsieve.core.jobs import Result
from catsieve.simulators.relaxation import relax_with_calculator

# The value of `simulator.modules` that makes this module importable, as a TOML string.
MODULES_SETTING = json.dumps(str(Path(__file__).resolve().parent))


class LoggingSimulator:
    """Base class that appends events, as JSON lines, to the file `parameters.log_path`."""

    def __init__(self, config):
        self.config = config

    def settings(self):
        return {}

    def log_event(self, job, event, **fields):
        record = {"job": f"{job.role} {job.name}", "event": event, "time": time.time()} | fields
        with Path(self.config.parameters["log_path"]).open("a") as log_file:
            log_file.write(json.dumps(record) + "\n")


class SubprocessEmt(EMT):
    """EMT that waits for a `sleep` process in each force call, as it would for a DFT code."""

    def calculate(self, *arguments):
        subprocess.run(["sleep", self.parameters["seconds"]], check=True)
        super().calculate(*arguments)


class RelaxingSimulator(LoggingSimulator):
    """Relaxes with EMT. Each force call takes `parameters.step_seconds`."""

    def run(self, job, job_directory, allocation):
        self.log_event(job, "started")
        calculator = SubprocessEmt(seconds=self.config.parameters["step_seconds"])
        result = relax_with_calculator(job, calculator, self.config, job_directory, allocation.deadline)
        self.log_event(job, "finished")
        return result


class SleepingSimulator(LoggingSimulator):
    """Sleeps, and returns a synthetic energy that depends on the adsorbate's neighbors.

    Durations are log-uniform over a factor of ten, with the mean `parameters.mean_seconds`.
    """

    def run(self, job, job_directory, allocation):
        exponent = random.Random(zlib.crc32(job.name.encode())).random()
        seconds = self.config.parameters["mean_seconds"] * 10**exponent * np.log(10) / 9
        self.log_event(job, "started", is_candidate=job.kind == ADSORBED, seconds=seconds)
        time.sleep(seconds)
        energy = 0.0
        if job.kind == ADSORBED:
            distances = job.atoms.get_distances(-1, range(len(job.atoms) - 1), mic=True)
            energy = -np.sum((1 + 0.5 * np.sin(job.atoms.numbers[:-1])) * np.exp(4 - 2 * distances))
        return Result("done", energy, job.atoms)


def read_events(log_path):
    """Return the events in `log_path`, without the last line if it is incomplete."""
    lines = log_path.read_text().split("\n")[:-1] if log_path.exists() else []
    return [json.loads(line) for line in lines]
