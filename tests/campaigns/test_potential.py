"""The [potential] section in whole campaigns, with EMT as the potential."""

from contextlib import closing

import pytest
from ase.build import bulk

from catsieve import Campaign
from catsieve.campaigns.inputs import CampaignInputs
from catsieve.campaigns.running import issue_jobs, prerelax_campaign
from catsieve.core.errors import InputError
from catsieve.loop.executors.job_directory import JobDirectory
from catsieve.storage.database import DATABASE_FILE
from catsieve.storage.steps import iter_trajectories
from catsieve.storage.store import Store

EMT_SECTION = """
[potential]
model = "ase.calculators.emt.EMT"
"""
SURFACE_CONFIG = """
references = { H = 1.0 }
simulator = { code = "ase", calculator = "ase.calculators.emt.EMT", fmax = 0.0001 }
[candidates]
bulk = "bulk.cif"
miller = [[1, 1, 1]]
adsorbates = ["H"]
layers = 2
repeat = [2, 2]
"""


@pytest.fixture
def replay(tmp_path, write_replay):
    path = write_replay(tmp_path)
    path.write_text(path.read_text().replace("calculations = 12", "calculations = 3") + EMT_SECTION)
    return Campaign(path)


def create_surface_campaign(directory, element, config=SURFACE_CONFIG + EMT_SECTION):
    bulk(element, cubic=True).write(directory / "bulk.cif")
    (directory / "config.toml").write_text(config)
    return Campaign(directory / "config.toml")


def test_check_names_the_potential_and_its_missing_elements_and_writes_nothing(replay, caplog):
    facts = replay.check()["potential"]
    assert (facts["model"], facts["unsupported_elements"]) == ("ase.calculators.emt.EMT", ["Rh", "Zn"])
    assert caplog.text.count("has no parameters for Rh, Zn") == 1
    assert not replay.directory.exists()


def test_named_potential_that_covers_no_candidate_is_refused(tmp_path):
    config = SURFACE_CONFIG.replace("simulator =", "# ") + EMT_SECTION
    with pytest.raises(InputError, match=r"potential\.model: .* has no parameters for Rh"):
        create_surface_campaign(tmp_path, "Rh", config).suggest(1)


def test_surrogate_that_needs_a_potential_is_refused_without_one(tmp_path):
    config = f'{SURFACE_CONFIG}[surrogate]\nmodel = "gp-potential"'
    with pytest.raises(InputError, match="gp-potential needs a potential"):
        create_surface_campaign(tmp_path, "Cu", config).check()


def test_auto_without_weights_warns_once_and_runs_without(tmp_path, caplog):
    config = SURFACE_CONFIG.replace("simulator =", "# ")  # as for any DFT code
    campaign = create_surface_campaign(tmp_path, "Cu", config)
    assert [job.potential for job in campaign.ask(1)] == [None, None]
    assert caplog.text.count("Running without the potential") == 1
    assert campaign.status()["potential"] is None


def test_replay_refuses_a_budget_of_force_calls(replay):
    replay.path.write_text(replay.path.read_text().replace("calculations = 3", "force_calls = 3"))
    with pytest.raises(InputError, match=r"budget\.force_calls"):
        Campaign(replay.path).check()


def test_pool_is_ranked_before_any_calculation_and_keeps_its_ranking_after_a_pin(replay):
    assert prerelax_campaign(replay.config, None) == "pre-relaxed"
    replay.pin("Ni-ontop")
    status = replay.status()
    assert (status["calculations"], status["potential"]["prerelaxed"]) == (0, 32)
    assert replay.query()["predicted"].notna().all()

    assert replay.start() == "budget spent: 3 calculations"
    assert list(replay.query(state="done", sort="order")["why"]) == ["pinned", "model", "model"]
    assert not JobDirectory.find_all(replay.directory)


def test_rebuild_restores_estimates_and_steps_and_a_continuation(tmp_path):
    campaign = create_surface_campaign(tmp_path, "Cu")
    inputs = CampaignInputs(campaign.config)
    for job in issue_jobs(inputs, 1, fresh=True, can_pause=True):
        directory = JobDirectory.for_job(job, inputs.settings, campaign.directory)
        directory.write_job(job, inputs.config.simulator, inputs.settings)
        directory.write_result(inputs.simulator.run(job, directory.path))
    (campaign.directory / DATABASE_FILE).unlink()
    campaign.rebuild()

    status = campaign.status()
    assert (status["states"]["estimated"], status["calculations"]) == (1, 2)
    with closing(Store.open(campaign.directory)) as store:
        assert sum(len(trajectory.steps) for trajectory in iter_trajectories(store)) == status["force_calls"]
    campaign.pin(*campaign.query(state="estimated")["name"])
    jobs = issue_jobs(CampaignInputs(campaign.config), 1, fresh=True)
    assert [(job.role, job.max_force_calls, bool(job.steps)) for job in jobs] == [
        ("slab", None, True),
        ("adsorbed", None, True),
    ]
