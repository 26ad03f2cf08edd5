"""Small campaigns on real EMT, each run and reported once."""

from pathlib import Path
from tempfile import mkdtemp

import pytest
from ase.build import bulk
from ase.io import read, write

from catsieve import Campaign
from catsieve.campaigns import running
from catsieve.campaigns.report.page import build_sections
from catsieve.campaigns.report.report_data import open_report_data
from catsieve.candidates.hopping import search
from catsieve.core.job_kinds import SEARCH
from catsieve.loop.executors.factory import InlineExecutor
from catsieve.simulators.factory import make_simulator
from catsieve.simulators.interface import SERIAL_ALLOCATION

BASE_CONFIG = """
directory = "run"
[simulator]
code = "ase"
calculator = "ase.calculators.emt.EMT"
fmax = 0.2
[surrogate]
epochs = 3
[candidates]
bulk = "Cu.traj"
layers = 2
repeat = [2, 2]
"""
DOPED_CONFIG = """
miller = ["111", "100"]
dopants = ["Ni", "Pt"]
adsorbates = ["O"]
[objective]
goal = "explore"
[acquisition]
initial = 10
batch = 6
check_winners = 0
[budget]
calculations = 32
"""
MOLECULE_CONFIG = """
source = "minima-hopping"
miller = ["111"]
molecules = ["O"]
depth = 2
search = { calculator = "ase.calculators.emt.EMT", force_calls = 60, minima = 4 }
[objective]
goal = "minima"
[acquisition]
initial = 4
batch = 4
window = 0.45
check_winners = 0
[budget]
calculations = 14
"""
MARKUP = "</script><img/src=x/onerror=alert(1)><b>&amp;%{x}{{7*7}}"


class InProcessRunner:
    def __init__(self, config):
        self.simulator = make_simulator(config)

    def run(self, job, directory):
        run = search.run_search_job if job.kind is SEARCH else self.simulator.run
        return run(job, Path(mkdtemp(dir=directory)), SERIAL_ALLOCATION)


def create_campaign(directory, config_text):
    bulk("Cu").write(directory / "Cu.traj")
    (directory / "config.toml").write_text(BASE_CONFIG + config_text)
    return Campaign(directory / "config.toml")


def run_campaign(campaign):
    def create_executor(config, cluster, directory, batch):
        return InlineExecutor(InProcessRunner(config), directory, batch)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(running, "make_executor", create_executor)
        campaign.start()
    return campaign


@pytest.fixture(scope="session")
def doped_campaign(tmp_path_factory):
    campaign = run_campaign(create_campaign(tmp_path_factory.mktemp("doped_campaign"), DOPED_CONFIG))
    campaign.path.write_text(campaign.path.read_text().replace("explore", "lowest"))
    return Campaign(campaign.path)


@pytest.fixture(scope="session")
def molecule_campaign(tmp_path_factory):
    return run_campaign(create_campaign(tmp_path_factory.mktemp("molecules"), MOLECULE_CONFIG))


@pytest.fixture
def pending_campaign(tmp_path):
    """A campaign with no result yet, and the jobs that it has handed out."""
    campaign = create_campaign(tmp_path, DOPED_CONFIG.replace("explore", "lowest"))
    return campaign, campaign.ask(3)


@pytest.fixture(scope="session")
def markup_campaign(tmp_path_factory, write_replay):
    """A replay with markup in every name, label and key, and that markup."""
    config = write_replay(tmp_path_factory.mktemp("marked_up"))
    frames = read(config.parent / "pool.extxyz", ":")
    for index, atoms in enumerate(frames):
        atoms.info = {key: MARKUP + value for key, value in atoms.info.items()}
        atoms.info |= {"adsorbate": MARKUP, "facet": f"{MARKUP}{index // 16}", "<i>key": index}
    write(config.parent / "pool.extxyz", frames)
    labels = config.parent / "labels.csv"
    labels.write_text(labels.read_text().replace("\n", f"\n{MARKUP}"))
    config.write_text(config.read_text().replace("= 12", "= 15") + "[surrogate]\nepochs = 3\n")
    Campaign(config).start()
    return Campaign(config), MARKUP


@pytest.fixture(scope="session")
def build_blocks():
    """A campaign's sections and their blocks, by title."""

    def build_blocks(campaign):
        with open_report_data(campaign.config) as data:
            sections = build_sections(data)
        blocks = [block for section in sections for block in section.blocks if block]
        return {getattr(block, "title", "grid"): block for block in [*blocks, *sections]}

    return build_blocks
