import pytest

from catsieve.core.errors import InputError
from catsieve.core.jobs import Job
from catsieve.simulators.config import SimulatorConfig
from catsieve.simulators.factory import make_simulator
from catsieve.simulators.settings import check_settings_compatible
from catsieve.structures.molecules import build_molecule

PLUGIN_SOURCE = """
from ase.calculators.emt import EMT
from ase.optimize import FIRE

from catsieve import Result


class Minimal:
    def __init__(self, config):
        self.config = config

    def run(self, job, folder, allocation):
        atoms = job.atoms
        atoms.calc = EMT()
        FIRE(atoms, logfile=None).run(self.config.fmax)
        energy = atoms.get_potential_energy() * self.config.parameters.get("scale", 1)
        atoms.positions[-1, 2] += self.config.parameters.get("z_shift", 0)
        return Result("done", energy, atoms[::self.config.parameters.get("stride", 1)])


class Scripted(Minimal):
    def inputs(self, job, allocation):
        return {"formula.txt": job.atoms.get_chemical_formula()}

    def command(self, allocation):
        return "relax formula.txt"

    def settings(self):
        return {"model": 3}
"""


@pytest.fixture
def make_plugin(tmp_path, monkeypatch):
    (tmp_path / "my_simulators.py").write_text(PLUGIN_SOURCE)
    monkeypatch.syspath_prepend(tmp_path)

    def make(code="my_simulators:Minimal", **parameters):
        return make_simulator(SimulatorConfig(code=code, parameters=parameters))

    return make


@pytest.fixture
def job(build_adsorbed_slab):
    return Job("adsorbed", "O", build_adsorbed_slab(size=(1, 1, 3)))


def test_class_with_only_run_is_a_simulator(make_plugin, job, make_pool, tmp_path):
    simulator = make_plugin()
    assert simulator.needs_references
    assert simulator.check(make_pool(job.atoms)) == {"code": "my_simulators:Minimal"}
    assert simulator.run(job, tmp_path).state == "done"


def test_plugin_receives_molecule_in_a_box(make_plugin, tmp_path):
    assert make_plugin().run(Job("gas", "H2", build_molecule("H2")), tmp_path).atoms.cell.volume > 1000


def test_all_parameters_are_settings_by_default(make_plugin):
    with pytest.raises(InputError, match=r"simulator\.parameters\.scale"):
        check_settings_compatible(make_plugin().settings(), make_plugin(scale=2).settings())


@pytest.mark.parametrize(
    ("parameters", "expected"),
    [
        ({"z_shift": 4}, "desorbed: "),
        ({"scale": float("nan")}, "finite energy"),
        ({"stride": -1}, "another order"),
    ],
)
def test_plugin_result_is_validated(make_plugin, job, tmp_path, parameters, expected):
    assert expected in make_plugin(**parameters).run(job, tmp_path).reason


def test_check_shows_plugin_inputs_and_command(make_plugin, build_adsorbed_slab, make_pool):
    facts = make_plugin("my_simulators.Scripted").check(make_pool(build_adsorbed_slab()))
    assert (facts["files"], facts["command"]) == ({"formula.txt": "Cu12O"}, "relax formula.txt")


def test_plugin_settings_replace_its_parameters(make_plugin):
    verbose_simulator = make_plugin("my_simulators.Scripted", verbose=True)
    assert verbose_simulator.settings() == make_plugin("my_simulators.Scripted").settings()


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("my_simulators:Missing", "cannot import"),
        ("builtins:str", "is not a simulator"),
        ("math:atan2", "cannot be instantiated"),
    ],
)
def test_invalid_plugin_is_rejected(make_plugin, job, make_pool, code, message):
    with pytest.raises(InputError, match=rf"simulator\.code: .*{message}"):
        make_plugin(code).check(make_pool(job.atoms))
