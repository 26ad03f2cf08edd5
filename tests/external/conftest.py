import json
import runpy
import shlex
import sys
from pathlib import Path

import numpy as np
import pytest
from ase.build import bulk
from ase.calculators.emt import EMT
from ase.io import write
from ase.optimize import BFGS

from catsieve import Campaign
from catsieve.acquisition.records import TO_CONVERGENCE, Plan
from catsieve.campaigns.inputs import CampaignInputs

FAKE_VASP = Path(__file__).parents[1] / "simulators" / "stand_in_vasp.py"
BASE_CONFIG = """
[candidates]
source = "doped-sites"
bulk = "Cu.cif"
miller = [[1, 1, 1]]
host = "Cu"
dopants = ["Ag", "Pt"]
adsorbates = ["O"]
layers = 3
fixed_layers = 2
repeat = [2, 2]

[objective]
goal = "lowest"
rank = "candidate"

[references]
O = "O2"

[acquisition]
initial = 4
batch = 2
"""
EMT_SECTION = '[simulator]\ncode = "ase"\ncalculator = "ase.calculators.emt.EMT"\n'
SHORT_EMT_MODULE = """
from ase.calculators.calculator import Calculator
from ase.calculators.emt import EMT

class ShortEMT(Calculator):
    implemented_properties = ["energy", "forces"]

    def calculate(self, atoms, properties, system_changes):
        super().calculate(atoms)
        scaled = atoms.copy()
        scaled.set_constraint()
        scaled.positions *= 1.02
        scaled.cell *= 1.02
        scaled.calc = EMT()
        self.results = {"energy": scaled.get_potential_energy(), "forces": 1.02 * scaled.get_forces()}
"""


def screen_every_pick(monkeypatch):
    """Limit the model's picks to one force call, though the planner would relax a likely winner at once."""

    def get_max_force_calls(plan):
        return np.full(len(plan.rows), TO_CONVERGENCE if plan.selection_reason == "pinned" else 1)

    monkeypatch.setattr(Plan, "get_max_force_calls", get_max_force_calls)


@pytest.fixture
def make_campaign(tmp_path):
    """Return a function that writes a config of O on doped Cu(111), and returns its campaign and pool.

    `simulator` is the text of the [simulator] section, and `edit` transforms the rest of the config.
    """

    def make_campaign(simulator=EMT_SECTION, edit=lambda text: text):
        write(tmp_path / "Cu.cif", bulk("Cu", a=3.59))
        (tmp_path / "config.toml").write_text(edit(BASE_CONFIG) + simulator)
        campaign = Campaign(tmp_path / "config.toml")
        return campaign, CampaignInputs(campaign.config).preview

    return make_campaign


@pytest.fixture
def vasp_section(tmp_path):
    """A [simulator] section that runs the fake VASP."""
    potcars = runpy.run_path(str(FAKE_VASP))["write_potcars"](tmp_path / "potcars")
    command = json.dumps(shlex.join([sys.executable, str(FAKE_VASP)]))
    return f'[simulator]\ncode = "vasp"\ncommand = {command}\npseudopotentials = "{potcars.name}"\n'


@pytest.fixture(scope="session")
def relax_atoms():
    """Return a function that relaxes a copy of `atoms` with EMT, and writes its trajectory to any `path`."""

    def relax_atoms(atoms, path=None, fmax=0.03, steps=200, **keywords):
        atoms = atoms.copy()
        atoms.calc = EMT(**keywords)
        if path:
            path.parent.mkdir(parents=True, exist_ok=True)
        with BFGS(atoms, trajectory=path and str(path), logfile=None) as optimizer:
            optimizer.run(fmax, steps)
        return atoms

    return relax_atoms


@pytest.fixture(scope="session")
def transform_randomly():
    """Return a function that gives an equivalent structure: reordered, translated, rotated and wrapped."""

    def transform_randomly(atoms, rng):
        transformed = atoms[rng.permutation(len(atoms))]
        transformed.set_tags(0)
        transformed.pbc = True
        transformed.set_cell(transformed.cell.array[rng.permutation(3)])
        transformed.positions += rng.uniform(-9, 9, 3)
        transformed.rotate(rng.uniform(0, 360), rng.normal(size=3), rotate_cell=True)
        transformed.wrap()
        return transformed

    return transform_randomly


@pytest.fixture
def potential_section(tmp_path):
    """A [potential] section for an EMT whose bonds are 2% too short, so that its minima are not EMT's."""
    (tmp_path / "short_emt.py").write_text(SHORT_EMT_MODULE)
    return '[potential]\nmodel = "short_emt:ShortEMT"\n'
