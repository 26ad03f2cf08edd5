"""A new job kind, which is one module and one registration."""

import os
import sys
from importlib import import_module

import pytest

from catsieve import Campaign
from catsieve.core.job_kinds import JOB_KINDS
from catsieve.loop.config import ClusterConfig
from catsieve.loop.executors.batch_scripts import build_worker_script
from catsieve.loop.executors.interface import WorkerPool, get_worker_pools

KIND_MODULE = """
from catsieve import Result
from catsieve.core.job_kinds import JobKind, System, register_job_kind

def run_prescreen(job, directory, allocation):
    (directory / "threads").write_text(str(allocation.threads))
    return Result("done", facts={"best_site": "fcc"})

PRESCREEN = register_job_kind(
    JobKind(
        "prescreen",
        System.SLAB,
        resources="prescreen",
        runner="prescreen_kind:run_prescreen",
        is_charged=False,
        uses_mpi=False,
    )
)
"""
# Offers a candidate only at the site that its prescreen job returns.
SOURCE_MODULE = """
from ase.build import add_adsorbate, fcc111
from catsieve import Job
from catsieve.candidates.frame_pool import build_pool_from_frames

class PrescreenedSource:
    def jobs(self, results):
        return [Job("prescreen", "Cu", fcc111("Cu", (2, 2, 2), vacuum=6))]

    def candidates(self, results):
        pool = self.preview()
        sites = [result.facts["best_site"] for result in results.values()]
        return pool.take([row for row, name in enumerate(pool.table["name"]) if name in sites])

    def preview(self):
        frames = []
        for site in ("ontop", "fcc"):
            atoms = fcc111("Cu", (2, 2, 2), vacuum=6)
            add_adsorbate(atoms, "O", 1.3, site)
            atoms.set_tags([0] * 8 + [2])
            atoms.info = {"name": site}
            frames.append(atoms)
        return build_pool_from_frames(frames)

    def describe(self):
        return {}
"""
# Each budget covers only the candidate and its references.
CONFIG = """
candidates = { source = "prescreened_source:PrescreenedSource" }
references = { O = "O2" }
simulator = { code = "ase", calculator = "ase.calculators.emt.EMT", fmax = 0.5 }
cluster = { workers = 1, prescreen = { threads = 3 } }
budget = { calculations = 3 }
"""
REPLAY_CONFIG = """
candidates = { source = "prescreened_source:PrescreenedSource" }
simulator = { code = "replay", labels = "labels.csv" }
budget = { calculations = 1 }
"""


@pytest.fixture
def prescreen_kind(tmp_path, monkeypatch):
    """Registers the kind in this process and, through sitecustomize, in job processes."""
    (tmp_path / "prescreen_kind.py").write_text(KIND_MODULE)
    (tmp_path / "prescreened_source.py").write_text(SOURCE_MODULE)
    (tmp_path / "sitecustomize.py").write_text("import prescreen_kind")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    kind = import_module("prescreen_kind").PRESCREEN
    yield kind
    del JOB_KINDS[kind.name]
    for module_name in ("prescreen_kind", "prescreened_source"):
        sys.modules.pop(module_name, None)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("config", "expected_counts", "expected_threads"),
    [(CONFIG, {"gas": 1, "slab": 1, "adsorbed": 1}, "3"), (REPLAY_CONFIG, {"adsorbed": 1}, "1")],
    ids=["workers", "replay"],
)
def test_campaign_runs_a_new_kind_with_its_runner_and_without_charging_it(
    prescreen_kind, tmp_path, config, expected_counts, expected_threads
):
    (tmp_path / "labels.csv").write_text("name,adsorption_energy\nontop,-1\nfcc,-2\n")
    (tmp_path / "config.toml").write_text(config)
    campaign = Campaign(tmp_path / "config.toml")
    campaign.start()

    status = campaign.status()
    assert status["calculations_by_role"] == {"prescreen": 1} | expected_counts
    assert status["calculations"] == campaign.config.budget.calculations
    assert list(campaign.query(state="done")["name"]) == ["fcc"]
    (threads_path,) = campaign.directory.glob("jobs/*/prescreen-Cu-*/**/threads")
    assert threads_path.read_text() == expected_threads


def test_new_kind_gets_its_own_worker_pool_and_batch_script(prescreen_kind, tmp_path):
    config = ClusterConfig(kind="slurm", ranks=8, prescreen={"workers": 5, "queue": "gpu"})
    assert get_worker_pools(config)[-1] == WorkerPool(5, (prescreen_kind,))
    script_lines = build_worker_script(config, prescreen_kind, tmp_path).splitlines()
    assert {"#SBATCH -p gpu", "#SBATCH --ntasks=1"} <= set(script_lines)


def test_new_kind_without_a_table_shares_the_cluster_pool(prescreen_kind):
    (pool,) = get_worker_pools(ClusterConfig())
    assert prescreen_kind in pool.kinds
