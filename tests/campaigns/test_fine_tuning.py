"""Fine-tuning in a campaign on EMT: rounds in the background and on request, and the saved potential."""

from dataclasses import asdict, replace

import numpy as np
import pytest
from ase.build import add_adsorbate, fcc100
from ase.constraints import FixAtoms
from ase.io import write

from catsieve import Campaign, InputError, load_calculator
from catsieve.campaigns import running
from catsieve.core.jobs import Result
from catsieve.loop import fine_tuning
from catsieve.loop.background import InProcessBackgroundExecutor
from catsieve.loop.executors.interface import WorkerPool
from catsieve.loop.fine_tuning import create_fine_tuning_job, end_round
from catsieve.potentials.sources import PotentialSource
from catsieve.simulators.factory import make_simulator
from catsieve.storage.candidate_state import CampaignState
from catsieve.storage.potential_versions import PotentialVersions
from catsieve.storage.store import open_snapshot
from tests.potentials.conftest import tiny_model  # noqa: F401

CONFIG = """
[candidates]
source = "file"
path = "pool.extxyz"
[potential]
model = "{model}"
[references]
O = 0.0
[objective]
goal = "explore"
[simulator]
code = "ase"
calculator = "ase.calculators.emt.EMT"
fmax = 0.3
[acquisition]
check_winners = 0
[budget]
calculations = {calculations}
"""
DFT_SECONDS = 2000.0  # that each job reports, so that a round is soon due


class SerialExecutor:
    def __init__(self, simulator, directory, jobs):
        self.simulator = simulator
        self.directory = directory
        self.jobs = jobs
        self.running = []

    def get_worker_pools(self):
        return [WorkerPool(1)]

    def submit(self, job):
        self.jobs.append(job)
        self.running.append(job)

    def collect(self, timeout):
        finished = []
        for job in self.running:
            directory = self.directory / f"{job.role}-{job.name}"
            directory.mkdir(exist_ok=True)
            finished.append((job, replace(self.simulator.run(job, directory), core_seconds=DFT_SECONDS)))
        self.running = []
        return finished

    def close(self):
        pass


@pytest.fixture(scope="module", autouse=True)
def short_rounds():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(fine_tuning, "SAMPLE_COUNT_RANGE", (1, 30))
        patch.setattr("catsieve.potentials.fine_tuning.LEARNING_RATE", 0.03)  # for random weights
        patch.setattr(fine_tuning, "HELD_OUT_PERIOD", 2)
        patch.setattr(fine_tuning, "MIN_TRAINING_RUN_COUNT", 2)
        patch.setattr(fine_tuning, "MIN_HELD_OUT_RUN_COUNT", 1)
        patch.setattr(fine_tuning, "STEP_GROWTH_FACTOR", 100)
        yield


def run_campaign(directory, model, calculations):
    """Start or resume a campaign, and return it with the DFT jobs that this session submitted."""
    frames = []
    for index in range(10):
        atoms = fcc100("Cu", (1, 1, 2), a=3.5 + 0.02 * index, vacuum=5)
        add_adsorbate(atoms, "O", 1.2, "hollow")
        atoms.set_tags([0, 0, 2])
        atoms.set_constraint(FixAtoms([0, 1]))
        atoms.info = {"name": f"start{index}"}
        frames.append(atoms)
    write(directory / "pool.extxyz", frames)
    (directory / "config.toml").write_text(CONFIG.format(model=model, calculations=calculations))
    jobs = []

    def make_executor(config, *_):
        return InProcessBackgroundExecutor(SerialExecutor(make_simulator(config), directory, jobs))

    campaign = Campaign(directory / "config.toml")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(running, "make_executor", make_executor)
        patch.setattr(fine_tuning, "ADOPTION_ERROR_RATIO", 1.0)  # so short a round gains little
        campaign.resume() if campaign.directory.exists() else campaign.start()
    return campaign, jobs


@pytest.fixture(scope="module")
def tuned(tmp_path_factory, tiny_model):  # noqa: F811
    campaign, jobs = run_campaign(tmp_path_factory.mktemp("tuned"), tiny_model, 12)
    return campaign, jobs, PotentialVersions(campaign.directory, PotentialSource.from_directory(tiny_model))


def test_adopted_version_guides_later_jobs_and_the_next_session(tuned):
    campaign, jobs, versions = tuned
    [outcome] = versions.outcomes
    assert outcome.is_adopted
    assert outcome.error < outcome.previous_error
    resumed_jobs = run_campaign(campaign.directory.parent, versions.base.directory, 14)[1]
    fingerprints = [job.potential["fingerprint"] for job in (jobs[0], jobs[-1], resumed_jobs[0])]
    assert fingerprints == [versions.base.fingerprint, *[versions.find_latest().fingerprint] * 2]


def test_saved_potential_is_a_calculator_and_starts_another_campaign(tuned, tmp_path):
    campaign, jobs, versions = tuned
    campaign.save_potential(tmp_path / "saved")
    atoms = jobs[-1].atoms.copy()
    atoms.calc = load_calculator(tmp_path / "saved")
    expected = versions.find_latest().load().evaluate([atoms]).forces[0]
    np.testing.assert_allclose(atoms.get_forces(apply_constraint=False), expected, atol=1e-5)
    other, other_jobs = run_campaign(tmp_path, "saved", 2)
    assert other_jobs[0].potential["fingerprint"] == versions.find_latest().fingerprint
    with pytest.raises(InputError, match="runs with forces to train on"):
        other.fine_tune()
    with pytest.raises(InputError, match="no fine-tuned version"):
        other.save_potential(tmp_path / "again")


@pytest.mark.parametrize(
    "result",
    [
        Result("done", facts={"previous_error": 0.1, "error": 0.099}),
        Result("done", facts={"previous_error": 0.1, "error": float("nan")}),
        Result("failed", reason="out of memory"),
    ],
)
def test_round_that_is_not_clearly_better_is_not_adopted(tuned, tmp_path, result):
    versions = PotentialVersions(tmp_path, tuned[2].base)
    with open_snapshot(tuned[0].directory) as store:
        job = create_fine_tuning_job(CampaignState(store), versions)
        interrupted = create_fine_tuning_job(CampaignState(store), PotentialVersions(tmp_path, versions.base))
    assert (interrupted.key, interrupted.task) == (job.key, job.task)
    assert not end_round(versions, job, result).is_adopted
    assert PotentialVersions(tmp_path, versions.base).find_latest() is versions.base


def test_round_on_request_trains_on_the_new_steps_and_is_recorded(tuned):
    campaign, _, versions = tuned
    outcome = campaign.fine_tune()
    assert outcome["step_count"] > versions.outcomes[0].step_count
    assert asdict(PotentialVersions(campaign.directory, versions.base).outcomes[1]) == outcome
