import numpy as np
import pytest
from ase.build import bulk
from ase.calculators.emt import EMT
from pydantic import ValidationError

from catsieve.core.errors import InputError
from catsieve.core.jobs import Job
from catsieve.simulators.config import SimulatorConfig
from catsieve.simulators.factory import make_simulator
from catsieve.simulators.relaxation import relax_with_calculator
from catsieve.structures.molecules import build_molecule
from catsieve.structures.pool import Pool


def make_emt_simulator(**keys):
    return make_simulator(SimulatorConfig(**{"code": "ase", "calculator": "ase.calculators.emt.EMT"} | keys))


def test_result_is_relaxed_and_has_energy_of_its_geometry(build_adsorbed_slab, tmp_path):
    start = build_adsorbed_slab(height=1.6)
    result = make_emt_simulator().run(Job("adsorbed", "O", start), tmp_path)
    assert result.state == "done"
    result.atoms.calc = EMT()
    assert result.total_energy == pytest.approx(result.atoms.get_potential_energy())
    assert np.linalg.norm(result.atoms.get_forces(), axis=1).max() < 0.05
    assert result.atoms.positions[:8] == pytest.approx(start.positions[:8])


@pytest.mark.parametrize("name", ["H2", "H2O", "O2", "CH4", "CO", "O"])
def test_gas_relaxation_converges(name, tmp_path):
    assert make_emt_simulator().run(Job("gas", name, build_molecule(name)), tmp_path).state == "done"


def test_bulk_relaxation_finds_lattice_constant_and_keeps_symmetry(tmp_path):
    crystal = bulk("Cu", a=3.8, cubic=True)
    crystal.rattle(1e-4)
    result = make_emt_simulator().run(Job("bulk", "Cu", crystal), tmp_path)
    assert result.atoms.cell.array == pytest.approx(3.59 * np.eye(3), abs=0.005)
    assert np.ptp(result.atoms.cell.lengths()) < 1e-9
    assert not result.atoms.constraints


def test_step_limit_fails_without_energy_and_rerun_resumes_from_checkpoint(build_adsorbed_slab, tmp_path):
    job = Job("adsorbed", "O", build_adsorbed_slab(height=2.0))
    truncated = make_emt_simulator(max_steps=2).run(job, tmp_path)
    assert (truncated.state, truncated.total_energy) == ("failed", None)
    assert "simulator.max_steps" in truncated.reason
    converged = make_emt_simulator().run(job, tmp_path)
    resumed = make_emt_simulator().run(job, tmp_path)
    assert (resumed.total_energy, resumed.force_calls) == (
        pytest.approx(converged.total_energy),
        converged.force_calls,
    )


def test_unconverged_or_nan_energy_fails_job(build_adsorbed_slab, tmp_path):
    class UnconvergedEmt(EMT):
        converged = False

    class NanEmt(EMT):
        def calculate(self, *args):
            super().calculate(*args)
            self.results["energy"] = float("nan")

    for calculator in UnconvergedEmt(), NanEmt():
        result = relax_with_calculator(
            Job("adsorbed", "O", build_adsorbed_slab()),
            calculator,
            make_emt_simulator().config,
            tmp_path,
            None,
        )
        assert (result.state, result.total_energy) == ("failed", None)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"calculator": "ase.calculators.emt.EMTT"}, "simulator.calculator: cannot import"),
        ({"calculator": "ase.calculators.emt"}, "not a class"),
        ({"calculator": "ase.build:fcc111"}, "simulator.parameters: missing"),
        (
            {"calculator": "ase.build:bulk", "parameters": {"name": "Cu"}, "gas_parameters": {"x": 1}},
            "simulator.gas_parameters: ",
        ),
    ],
)
def test_check_rejects_invalid_calculator(keys, message):
    with pytest.raises(InputError, match=message):
        make_emt_simulator(**keys).check(Pool.empty())


@pytest.mark.parametrize("keys", [{"code": "ase"}, {"code": "replay"}, {"code": "gpaw", "labels": "a.csv"}])
def test_config_rejects_keys_that_do_not_match_code(keys):
    with pytest.raises(ValidationError, match=r"simulator\."):
        SimulatorConfig(**keys)


def test_tblite_gets_no_seed_moments_as_its_multiplicity(monkeypatch, tmp_path):
    tblite = pytest.importorskip("tblite.ase")
    total_moments = []

    def record_total_moment(self, atoms, *args):
        total_moments.append(atoms.get_initial_magnetic_moments().sum())
        self.atoms = atoms.copy()
        self.results = {"energy": 0.0, "free_energy": 0.0, "forces": np.zeros((len(atoms), 3))}

    monkeypatch.setattr(tblite.TBLite, "calculate", record_total_moment)
    slab = bulk("MgO", "rocksalt", a=4.2, cubic=True)
    slab.center(vacuum=6, axis=2)
    make_emt_simulator(calculator="tblite.ase.TBLite").run(Job("slab", "MgO", slab), tmp_path)
    assert set(total_moments) == {0}
