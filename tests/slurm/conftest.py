"""These tests need a dedicated Slurm, with one node of two cores."""

import os
import subprocess

import pytest

from tests.waiting import wait_until


class Slurm:
    def list_job_ids(self):
        return subprocess.check_output(["squeue", "--noheader", "--format=%A"], text=True).split()

    def wait_until_empty(self):
        """Fail unless all jobs leave the queue."""
        wait_until(lambda: not self.list_job_ids(), timeout=90)


@pytest.fixture(autouse=True)
def slurm(programs):
    if not os.environ.get("SLURM_CONF"):
        pytest.skip("set SLURM_CONF to that of a Slurm that is only for tests")
    slurm = Slurm()
    if slurm.list_job_ids():
        pytest.fail("this Slurm has other jobs, and the tests would cancel them")
    yield slurm
    if job_ids := slurm.list_job_ids():
        subprocess.run(["scancel", *job_ids], check=False)
        slurm.wait_until_empty()


@pytest.fixture
def directory(tmp_path):
    """A directory whose name has shell syntax, a Slurm filename pattern and a directive."""
    path = tmp_path / 'it\'s "a" $(touch no) %j\n#SBATCH --hold'
    path.mkdir()
    return path
