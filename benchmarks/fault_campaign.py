"""The campaigns of faults.py. Each runs through the `campaign` command, on its own small tmpfs."""

import json
import random
import subprocess
import sys
import time
from collections import Counter

from ase.build import add_adsorbate, fcc111
from ase.constraints import FixAtoms
from ase.io import write
from mock_simulators import MODULES_SETTING, read_events

from catsieve.loop.executors.attempts import OWNER_FILE, clean_up_attempt, is_attempt_alive

SITES = [(site, (x, y)) for site in ("fcc", "hcp") for x in (0, 1) for y in (0, 1)]
MAX_HALT_COUNT = 20
DISK_FULL_MESSAGES = ("is full", "No space left")
CONFIG_TEMPLATE = """
directory = "{cluster_kind}/it's a \\"$run\\""
candidates = {{ source = "file", path = "pool.extxyz" }}
references = {{ N = "N2" }}
acquisition = {{ initial = 100000, check_winners = 0 }}  # so that both campaigns calculate every candidate
surrogate = {{ epochs = 1 }}
cluster = {{ kind = "{cluster_kind}", workers = 2, walltime = "00:01:00" }}

[simulator]
code = "mock_simulators:RelaxingSimulator"
modules = {modules}
parameters = {{ log_path = {log_path}, step_seconds = "{step_seconds}" }}
fmax = 0.002
max_steps = 1000
"""


def write_pool(directory, min_job_count, rng):
    """Write pool.extxyz: N on alloy hollow sites. With clean slabs and N2, at least `min_job_count` jobs."""
    alloys = set()
    while 1 + len(alloys) * (1 + len(SITES)) < min_job_count:
        top_layer = rng.sample(["Cu", "Ni", "Pd", "Pt"], 4)
        bottom_layer = rng.choices(["Cu", "Pd"], k=4)
        alloys.add((*top_layer, *bottom_layer))
    frames = []
    for index, alloy in enumerate(sorted(alloys)):
        for site, offset in SITES:
            atoms = fcc111("Cu", (2, 2, 2), a=3.7, vacuum=6)
            atoms.symbols[::-1] = alloy
            add_adsorbate(atoms, "N", 1.2, site, offset)
            atoms.set_tags([0] * 8 + [2])
            atoms.set_constraint(FixAtoms(range(4)))
            atoms.info = {"name": f"alloy{index}-{site}{offset[0]}{offset[1]}", "group": f"alloy{index}"}
            frames.append(atoms)
    write(directory / "pool.extxyz", frames)


class CampaignProcess:
    """A context manager that mounts a campaign's tmpfs, and on exit kills its processes and unmounts it."""

    def __init__(self, root_directory, cluster_kind, seed):
        self.mount_point = root_directory / cluster_kind
        self.directory = self.mount_point / 'it\'s a "$run"'
        self.config_path = root_directory / f"{cluster_kind}.toml"
        self.log_path = root_directory / f"{cluster_kind}.log"
        self.output_path = root_directory / f"{cluster_kind}.out"
        self.rng = random.Random(seed)
        self.driver = None
        self.duplicate_tasks = []
        self.halt_counts = Counter()
        self.was_disk_filled = False
        config_text = CONFIG_TEMPLATE.format(
            cluster_kind=cluster_kind,
            step_seconds=0.04 if cluster_kind == "slurm" else 0,
            modules=MODULES_SETTING,
            log_path=json.dumps(str(self.log_path)),
        )
        self.config_path.write_text(config_text)

    def __enter__(self):
        self.mount_point.mkdir()
        subprocess.run(["mount", "-t", "tmpfs", "-o", "size=128m", "tmpfs", self.mount_point], check=True)
        return self

    def __exit__(self, *exception_info):
        for process in filter(None, [self.driver, *self.duplicate_tasks]):
            process.kill()
            process.wait()
        for attempt in self.list_running_attempts():
            clean_up_attempt(attempt)
        subprocess.run(["umount", "--lazy", self.mount_point], check=True)

    def start_driver(self):
        subcommand = "resume" if self.driver else "start"
        command = [sys.executable, "-m", "catsieve.cli", subcommand, self.config_path]
        with self.output_path.open("w") as output_file:
            self.driver = subprocess.Popen(command, stdout=output_file, stderr=output_file)

    def poll_finished(self):
        """Return whether the driver has exited with code 0. Resume it if it has exited with an error."""
        if self.driver.poll():
            output = self.output_path.read_text()
            unwrapped_output = " ".join(output.split())
            if self.was_disk_filled and any(message in unwrapped_output for message in DISK_FULL_MESSAGES):
                self.halt_counts["full disk"] += 1
            else:
                self.halt_counts["other"] += 1
                print(output, end="", flush=True)
            if self.halt_counts.total() > MAX_HALT_COUNT:
                sys.exit(f"the driver halted more than {MAX_HALT_COUNT} times: {output}")
            self.start_driver()
        return self.driver.poll() == 0

    def wait_until_finished(self):
        while not self.poll_finished():
            time.sleep(0.5)

    def count_finished_jobs(self):
        return sum(event["event"] == "finished" for event in read_events(self.log_path))

    def list_running_attempts(self):
        attempts = sorted(path.parent for path in self.directory.glob(f"jobs/*/*/attempt-*/{OWNER_FILE}"))
        return [attempt for attempt in attempts if is_attempt_alive(attempt)]
