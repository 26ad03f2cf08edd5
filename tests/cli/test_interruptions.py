"""Signals to a real driver and its Dask workers, with a calculator that blocks while a gate file exists."""

import json
import os
import signal
import subprocess
import sys
from collections import Counter
from contextlib import suppress

import psutil
import pytest
from ase.build import bulk
from ase.io import write

from catsieve import Campaign, InputError
from tests.waiting import wait_until

CALCULATOR_SOURCE = """
import os, pathlib, time
from ase.calculators.emt import EMT

DIRECTORY = pathlib.Path(__file__).parent


class Gated(EMT):
    has_logged_call = False

    def calculate(self, atoms, *arguments, **keywords):
        if not self.has_logged_call:
            self.has_logged_call = True
            with (DIRECTORY / "calls.txt").open("a") as calls:
                print(os.getpid(), "H" in atoms.symbols and "Cu" in atoms.symbols, file=calls)
        while "H" in atoms.symbols and "Cu" in atoms.symbols and (DIRECTORY / "gate").exists():
            time.sleep(0.05)
        super().calculate(atoms, *arguments, **keywords)
"""

CONFIG = """
[candidates]
bulk = "Cu.cif"
miller = [[1, 1, 1]]
adsorbates = ["H"]
layers = 2
repeat = [1, 1]

[simulator]
code = "ase"
calculator = "gated.Gated"

[cluster]
workers = 2
"""


@pytest.fixture
def launch_driver(tmp_path):
    """Starts the given command in its own process group, and returns the process."""
    write(tmp_path / "Cu.cif", bulk("Cu", cubic=True))
    (tmp_path / "gated.py").write_text(CALCULATOR_SOURCE)
    (tmp_path / "config.toml").write_text(CONFIG)
    (tmp_path / "gate").touch()
    (tmp_path / "calls.txt").touch()
    drivers = []

    def launch_driver(command):
        with (tmp_path / "err.txt").open("w") as err, (tmp_path / "out.txt").open("w") as out:
            arguments = [sys.executable, "-m", "catsieve.cli", command, tmp_path / "config.toml"]
            environment = os.environ | {"OMP_NUM_THREADS": "1"}
            drivers.append(
                subprocess.Popen(arguments, env=environment, stdout=out, stderr=err, process_group=0)
            )
        return drivers[-1]

    yield launch_driver
    (tmp_path / "gate").unlink(missing_ok=True)
    for driver in drivers:
        with suppress(ProcessLookupError):
            os.killpg(driver.pid, signal.SIGKILL)
        driver.wait()


@pytest.mark.slow
def test_no_interruption_loses_or_repeats_a_calculation(launch_driver, cli, tmp_path):
    """One campaign survives each kind of interruption in turn, while the same two calculations run."""
    config = tmp_path / "config.toml"
    campaign = Campaign(config)

    def read_calls():
        return [line.split() for line in (tmp_path / "calls.txt").read_text().splitlines()]

    def resume_until_adopted():
        driver = launch_driver("resume")
        wait_until(lambda: "adopting 2" in (tmp_path / "err.txt").read_text() or driver.poll() is not None)
        return driver

    driver = launch_driver("start")
    wait_until(lambda: sum(is_gated == "True" for _, is_gated in read_calls()) == 2)
    runners = [psutil.Process(int(pid)) for pid, is_gated in read_calls() if is_gated == "True"]
    status = json.loads(cli("status", config)[1])
    assert (status["driver_alive"], status["stop_reason"]) == (True, None)
    assert (status["calculations"], status["states"]["running"]) == (2, 2)
    assert len(campaign.query(state="running")) == 2
    with pytest.raises(InputError, match="already running"):
        campaign.resume()

    driver.kill()
    driver.wait()
    assert (campaign.status()["driver_alive"], campaign.status()["stop_reason"]) == (False, None)

    # A terminal sends Ctrl-C to the whole process group.
    for send_signal, signal_number in ((os.killpg, signal.SIGINT), (os.kill, signal.SIGTERM)):
        driver = resume_until_adopted()
        send_signal(driver.pid, signal_number)
        assert driver.wait(30) == 1
        assert "campaign resume" in (tmp_path / "err.txt").read_text()
        assert "Traceback" not in (tmp_path / "err.txt").read_text()
        assert campaign.status()["stop_reason"] == "stopped by the user"

    driver = resume_until_adopted()
    assert cli("stop", config)[0] == 0
    assert not campaign.status()["driver_alive"]
    assert driver.wait(30) == 0

    driver = resume_until_adopted()
    workers = [
        child for child in psutil.Process(driver.pid).children() if "executors.worker" in str(child.cmdline())
    ]
    workers[0].kill()
    assert all(runner.is_running() for runner in runners)
    (tmp_path / "gate").unlink()
    assert driver.wait(120) == 0

    status = campaign.status()
    assert status["stop_reason"] == "pool exhausted"
    assert status["states"]["done"] == status["candidates"] == 4
    assert Counter(is_gated for _, is_gated in read_calls()) == {
        "False": 3,
        "True": 4,
    }  # H2, slab, winner's check
    assert status["references"]["H"] in (tmp_path / "err.txt").read_text()
    assert (tmp_path / "out.txt").read_text().split()[:2] == ["rank", "group"]

    for next_section, line, key in (
        ("[cluster]", "parameters = { asap_cutoff = true }", "simulator.parameters.asap_cutoff"),
        ("[simulator]", "vacuum = 12", "candidates.vacuum"),
    ):
        config.write_text(CONFIG.replace(next_section, f"{line}\n{next_section}"))
        with pytest.raises(InputError, match=key):
            Campaign(config).resume()
    assert Campaign(config).status()["stop_reason"] == "pool exhausted"
