"""Measure worker utilization in a real campaign on the Mo2C example, with jobs that only sleep.

python benchmarks/utilisation.py [--workers 32] [--mean 60] [--minutes 8] [--initial 40] [--facets 7]

A worker is busy while its job sleeps. Selection, submission and process startup count as idle time.
"""

import argparse
import json
import re
import sys
import tempfile
import time
import tomllib
from pathlib import Path
from unittest.mock import patch

import numpy as np
import psutil
from mock_simulators import MODULES_SETTING, read_events

from catsieve import Campaign
from catsieve.loop.executors.attempts import OWNER_FILE, clean_up_attempt
from catsieve.loop.lock import DriverLock
from catsieve.loop.planning import trainer
from catsieve.loop.planning.planner import Planner

TARGET_UTILIZATION = 0.95
CONFIG_TEMPLATE = """
[acquisition]
initial = {initial}

[simulator]
code = "mock_simulators:SleepingSimulator"
modules = {modules}
parameters = {{ log_path = {log_path}, mean_seconds = {mean} }}

[cluster]
workers = {workers}
"""


class MeasurementFinished(Exception):
    """Raised inside the driver to end the campaign after `--minutes`."""


def record_call_intervals(owner, attribute_name):
    """Patch a function of `owner`, and return a list that receives each call's (start time, end time)."""
    function = getattr(owner, attribute_name)
    intervals = []

    def call_and_record(*arguments, **keywords):
        start_time = time.time()
        try:
            return function(*arguments, **keywords)
        finally:
            intervals.append((start_time, time.time()))

    patch.object(owner, attribute_name, call_and_record).start()
    return intervals


def write_config(directory, log_path, options):
    """Write the example's config with the mock simulator, and return its path."""
    config_path = Campaign.init("mo2c-oxygen", directory).path
    text = re.split(r"^\[acquisition\]", config_path.read_text(), flags=re.M)[0]
    miller = tomllib.loads(text)["candidates"]["miller"][: options.facets]
    text = re.sub(r"^miller.*", f"miller = {miller}", text, flags=re.M)
    text += CONFIG_TEMPLATE.format(
        **vars(options), modules=MODULES_SETTING, log_path=json.dumps(str(log_path))
    )
    config_path.write_text(text)
    return config_path


def run_campaign(directory, options):
    """Run for `options.minutes`, and return the jobs' start events, the end time and the status."""
    log_path = directory / "log"
    config_path = write_config(directory / "campaign", log_path, options)
    end_time = time.time() + 60 * options.minutes

    def check_end_time(lock):
        if time.time() > end_time:
            raise MeasurementFinished

    try:
        # The driver calls check_ownership in every iteration.
        with patch.object(DriverLock, "check_ownership", check_end_time):
            sys.exit(f"the campaign ended early: {Campaign(config_path).start()}")
    except MeasurementFinished:
        events = [event for event in read_events(log_path) if event["time"] < end_time]
        return events, end_time, Campaign(config_path).status()
    finally:
        for owner_path in directory.glob(f"**/{OWNER_FILE}"):
            clean_up_attempt(owner_path.parent)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in {"workers": 32, "initial": 40, "facets": 7, "mean": 60.0, "minutes": 8.0}.items():
        parser.add_argument(f"--{name}", type=type(default), default=default)
    options = parser.parse_args()
    plan_intervals = record_call_intervals(Planner, "plan")
    fit_intervals = record_call_intervals(trainer, "_fit_and_featurize")
    with tempfile.TemporaryDirectory() as directory:
        events, end_time, status = run_campaign(Path(directory), options)

    start_times = np.array([event["time"] for event in events])
    durations = np.array([event["seconds"] for event in events])
    finish_times = start_times + durations
    label_times = np.sort(finish_times[[event["is_candidate"] for event in events]])
    label_count = (label_times < end_time).sum()
    if label_count <= options.initial:
        sys.exit(f"{label_count} labels are too few for --initial {options.initial}: increase --minutes")
    print(
        f"{status['candidates']} candidates, {options.workers} workers on {psutil.cpu_count()} cores; "
        f"{len(events)} jobs of {durations.min():.0f} to {durations.max():.0f} s, "
        f"{durations.mean():.0f} s on average"
    )
    # The first fit starts at half of the initial design.
    for first_label in (options.initial // 2, options.initial):
        start_time = label_times[first_label - 1]
        elapsed_seconds = end_time - start_time
        busy_seconds = np.clip(finish_times, start_time, end_time) - np.clip(
            start_times, start_time, end_time
        )
        utilization = busy_seconds.sum() / (options.workers * elapsed_seconds)
        plan_seconds = [end - start for start, end in plan_intervals if end > start_time]
        fit_seconds = [end - start for start, end in fit_intervals if end > start_time]
        print(
            f"from label {first_label}: {utilization:.1%} busy for {elapsed_seconds:.0f} s, "
            f"with {len(fit_seconds)} fits ({sum(fit_seconds):.0f} s) "
            f"and {len(plan_seconds)} plans ({sum(plan_seconds):.0f} s)"
        )
    sys.exit(0 if utilization >= TARGET_UTILIZATION else f"below the target of {TARGET_UTILIZATION:.0%}")


if __name__ == "__main__":
    main()
