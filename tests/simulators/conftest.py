import runpy
import shlex
import sys
from pathlib import Path

import pandas as pd
import pytest
from ase import Atoms
from ase.build import add_adsorbate, fcc111
from ase.constraints import FixAtoms

from catsieve.core.jobs import ADSORBATE_TAG
from catsieve.potentials.config import PotentialConfig
from catsieve.potentials.sources import resolve_potential
from catsieve.simulators.config import SimulatorConfig
from catsieve.simulators.factory import make_simulator
from catsieve.structures.pool import TABLE_COLUMNS, Placement, Pool

VASP_STAND_IN_PATH = Path(__file__).with_name("stand_in_vasp.py")


@pytest.fixture(scope="session")
def build_adsorbed_slab():
    """Return a function that builds an fcc(111) slab with a free top layer and a tagged adsorbate."""

    def build(adsorbate="O", site="fcc", height=1.2, metal="Cu", size=(2, 2, 3), vacuum=7):
        atoms = fcc111(metal, size, vacuum=vacuum)
        atoms.set_constraint(FixAtoms(mask=atoms.get_tags() > 1))
        atoms.set_tags(0)
        adsorbate = Atoms(adsorbate)
        adsorbate.set_tags(ADSORBATE_TAG)
        add_adsorbate(atoms, adsorbate, height, site)
        atoms.info.clear()
        return atoms

    return build


@pytest.fixture(scope="session")
def make_pool():
    """Return a function that makes a pool with one candidate, named "site", optionally doped at atom 0."""

    def make(atoms, dopant_number=0):
        is_adsorbate = atoms.get_tags() == ADSORBATE_TAG
        row = ["site", "group", "surface", "", "X", 0, 0 if dopant_number else -1, dopant_number]
        placement = Placement(0, atoms.numbers[is_adsorbate], atoms.positions[is_adsorbate])
        table = pd.DataFrame([row], columns=TABLE_COLUMNS)
        return Pool([atoms[~is_adsorbate]], [placement], table, pd.DataFrame([{}]))

    return make


@pytest.fixture(scope="session")
def write_potcars():
    """Return the VASP stand-in's function that writes fake POTCARs."""
    return runpy.run_path(str(VASP_STAND_IN_PATH))["write_potcars"]


@pytest.fixture
def potcar_set(write_potcars, tmp_path):
    """Return a directory of fake POTCARs, whose path needs shell quoting."""
    return write_potcars(tmp_path / "Bob's $POTCARs" / "potpaw_PBE")


@pytest.fixture
def make_vasp(potcar_set):
    """Return a factory of simulators that run the VASP stand-in. Upper-case options set its variables."""

    def make(parameters=(), **options):
        environment = {f"STAND_IN_{key}": options.pop(key) for key in list(options) if key.isupper()}
        defaults = {
            "command": shlex.join([sys.executable, str(VASP_STAND_IN_PATH)]),
            "environment": environment,
            "pseudopotentials": potcar_set.parent,
        }
        return make_simulator(SimulatorConfig(code="vasp", parameters=dict(parameters), **defaults | options))

    return make


@pytest.fixture(scope="session")
def emt_record():
    """Return EMT as the value of `Job.potential`."""
    return resolve_potential(
        PotentialConfig(model="ase.calculators.emt.EMT"), Path(), is_dft=True
    ).to_record()


@pytest.fixture
def attempt_directory(tmp_path):
    """Return an empty attempt directory, whose path needs shell quoting."""
    directory = tmp_path / "a job's $directory" / "attempt-1"
    directory.mkdir(parents=True)
    return directory
