"""GPAW's keywords and validation, and real runs with coarse settings."""

import json
import re
import subprocess
import sys
import time
from dataclasses import replace

import pytest
from ase import Atoms
from ase.build import bulk

from catsieve.core.errors import InputError
from catsieve.core.job_kinds import ADSORBED, BULK, CLEAN_SLAB, GAS
from catsieve.core.jobs import Allocation, Job, OutOfTime
from catsieve.simulators.config import SimulatorConfig
from catsieve.simulators.factory import make_simulator, pin_pseudopotentials
from catsieve.simulators.gpaw.keywords import build_job_keywords
from catsieve.simulators.outputs import find_runs, read_run
from catsieve.simulators.settings import check_settings_compatible
from catsieve.simulators.start_geometries import build_adsorbed_start
from catsieve.structures.molecules import build_molecule

pytest.importorskip("gpaw")

COARSE_PARAMETERS = {
    "mode": {"name": "pw", "ecut": 200},
    "convergence": {"density": 1e-2, "eigenstates": 1e-3},
}
SINGLE_POINT_OPTIONS = {"fmax": 99, "gas_vacuum": 2, "scf_tolerance": 0.01}
HYDROGEN_JOB = Job("gas", "H2", build_molecule("H2"))


def make_gpaw(parameters=COARSE_PARAMETERS, **options):
    return make_simulator(SimulatorConfig(code="gpaw", parameters=parameters, **options))


@pytest.fixture
def adsorbed_slab(build_adsorbed_slab):
    return build_adsorbed_slab("H", "ontop", 1.6, "Al", (1, 1, 2), vacuum=4.5)


@pytest.fixture
def get_checked_settings(adsorbed_slab, make_pool):
    def get(parameters=(), dopant_number=0, **options):
        simulator = make_gpaw(COARSE_PARAMETERS | dict(parameters), **options)
        simulator.check(make_pool(adsorbed_slab, dopant_number))
        return simulator.settings()

    return get


@pytest.mark.slow
def test_slabs_relax_and_return_in_job_coordinates(adsorbed_slab, tmp_path_factory):
    simulator = make_gpaw(fmax=0.3, scf_tolerance=0.01, kpoint_spacing=0.9)
    adsorbed_slab.positions[:, 2] -= 4.5  # to z = 0, where the dipole layer is
    clean = simulator.run(Job("slab", "Al", adsorbed_slab[:-1]), tmp_path_factory.mktemp("slab"))
    job = Job("adsorbed", "H", build_adsorbed_start(adsorbed_slab, clean))
    result = simulator.run(job, tmp_path_factory.mktemp("H"))
    assert (clean.state, result.state) == ("done", "done")
    assert -4.5 < result.total_energy - clean.total_energy < -2.0  # relative to an unpolarized H atom
    assert result.atoms.positions[0] == pytest.approx(adsorbed_slab.positions[0])


def test_oxygen_is_a_triplet_even_if_slabs_are_unpolarized(tmp_path):
    parameters = COARSE_PARAMETERS | {"spinpol": False, "kpts": [6, 6, 1]}
    simulator = make_gpaw(parameters, fmax=99, gas_vacuum=2.5, scf_tolerance=0.1)
    result = simulator.run(Job("gas", "O2", build_molecule("O2")), tmp_path)
    assert result.state == "done"
    assert result.atoms.get_initial_magnetic_moments().sum() == pytest.approx(2, abs=0.01)


@pytest.mark.slow
def test_crystal_relaxes_to_its_lattice_constant(tmp_path):
    simulator = make_gpaw(fmax=0.5, scf_tolerance=0.01, kpoint_spacing=0.5)
    result = simulator.run(Job("bulk", "Al", bulk("Al", a=4.15)), tmp_path)
    assert (4 * result.atoms.get_volume()) ** (1 / 3) == pytest.approx(4.04, abs=0.05)


@pytest.mark.slow
def test_unconverged_scf_gives_no_energy(tmp_path):
    result = make_gpaw(COARSE_PARAMETERS | {"maxiter": 2}, gas_vacuum=2).run(HYDROGEN_JOB, tmp_path)
    assert (result.state, result.total_energy) == ("failed", None)
    assert "SCF" in result.reason
    assert result.facts["troubles"] == ("electronic",) * 2


@pytest.mark.slow
def test_dispersion_lowers_the_energy(get_checked_settings, tmp_path_factory):
    pytest.importorskip("dftd3")
    config = make_gpaw(dispersion=True, **SINGLE_POINT_OPTIONS).config
    pinned_simulator = make_simulator(pin_pseudopotentials(config, get_checked_settings(dispersion=True)))
    corrected = pinned_simulator.run(HYDROGEN_JOB, tmp_path_factory.mktemp("H2"))
    uncorrected = make_gpaw(**SINGLE_POINT_OPTIONS).run(HYDROGEN_JOB, tmp_path_factory.mktemp("H2"))
    assert -0.01 < corrected.total_energy - uncorrected.total_energy < -0.001


def test_changed_setup_fails_the_job(tmp_path):
    simulator = make_gpaw(fingerprints={"H": "paw 0123456789ab"}, **SINGLE_POINT_OPTIONS)
    assert "the file for H has the fingerprint" in simulator.run(HYDROGEN_JOB, tmp_path).reason


def test_job_stops_at_deadline(tmp_path):
    with pytest.raises(OutOfTime):
        make_gpaw(fmax=1e-9).run(HYDROGEN_JOB, tmp_path, Allocation(deadline=time.time() + 3))


@pytest.mark.slow
def test_another_installation_gives_the_serial_energy_under_mpi(
    programs, adsorbed_slab, make_pool, tmp_path_factory
):
    def run_job(rank_count, **options):
        simulator = make_gpaw(fmax=0.3, gas_vacuum=2, scf_tolerance=1e-3, **options)
        simulator.check(make_pool(adsorbed_slab), allocation=Allocation(rank_count))
        simulator = make_simulator(pin_pseudopotentials(simulator.config, simulator.settings()))
        job = Job("gas", "OH", build_molecule("OH"))
        directory = tmp_path_factory.mktemp("OH")
        paused = simulator.run(replace(job, max_force_calls=1), directory, Allocation(rank_count))
        result = simulator.run(job, directory, Allocation(rank_count))
        assert (paused.state, "troubles" in result.facts) == ("paused", False)
        assert "Reading from restart.gpw" in (directory / "gpaw.txt").read_text()
        return result

    environment = {
        "PATH": f"{programs}/gpaw/bin:$PATH",
        "OMP_NUM_THREADS": 1,
        "OMPI_MCA_mpi_yield_when_idle": 1,
    }
    command = "mpirun --allow-run-as-root --oversubscribe --bind-to none -np {ranks} gpaw python"
    parallel = run_job(2, command=command, environment=environment)
    assert parallel.total_energy == pytest.approx(run_job(1).total_energy, abs=0.02)
    assert parallel.atoms.get_initial_magnetic_moments().sum() == pytest.approx(1, abs=0.01)


@pytest.mark.slow
def test_only_the_last_scf_meets_the_user_criteria(tmp_path_factory):
    simulator = make_gpaw({"mode": COARSE_PARAMETERS["mode"]}, gas_vacuum=2, scf_tolerance=1e-6, spin="off")
    atoms = Atoms("H2", [(1, 1, 4), (1.9, 1, 4)], cell=(4, 4, 8), pbc=(True, True, False))
    directory = tmp_path_factory.mktemp("H2")
    result = simulator.run(Job("slab", "H2", atoms), directory)
    # In each SCF's last iteration, "c" marks a met criterion. The last column is the rough one.
    first_scf, *_, last_scf = re.findall(r"(\|iter.*)\s+Converged", (directory / "gpaw.txt").read_text())
    assert first_scf.count("c|") < 3
    assert first_scf.endswith("c|")
    assert last_scf.count("c|") == 3
    assert not last_scf.endswith("c|")
    restarted = simulator.run(Job("slab", "H2", result.atoms), tmp_path_factory.mktemp("H2"))
    assert (restarted.force_calls, restarted.total_energy) == (
        1,
        pytest.approx(result.total_energy, abs=1e-4),
    )


@pytest.mark.slow
def test_paused_job_continues_from_its_wavefunctions(tmp_path):
    simulator = make_gpaw({"mode": COARSE_PARAMETERS["mode"], "kpts": [1, 1, 1]}, spin="off", fmax=0.6)
    atoms = Atoms("H2", [(1, 1, 1), (1.7, 1, 1)], cell=(3, 3, 8), pbc=(True, True, False))
    job = Job("slab", "H2", atoms)
    paused = simulator.run(replace(job, max_force_calls=1), tmp_path)
    assert (paused.state, paused.total_energy, paused.steps[0].is_rough) == ("paused", None, True)
    assert paused.steps[0].positions == pytest.approx(atoms.positions)
    result = simulator.run(job, tmp_path)
    assert (result.state, result.facts.get("troubles"), result.steps[-1].is_rough) == ("done", None, False)
    assert (len(result.steps), result.steps[-1].energy) == (result.force_calls, result.total_energy)
    log_text = (tmp_path / "gpaw.txt").read_text()
    assert "Reading from restart.gpw" in log_text
    assert "rough" in log_text
    assert not list(tmp_path.glob("restart*"))
    assert next(find_runs(tmp_path / "relax.traj")).physics["cutoff"] == 200


@pytest.mark.slow
def test_input_files_make_a_single_call_without_catsieve(tmp_path):
    simulator = make_gpaw(gas_vacuum=2, scf_tolerance=0.01, fmax=1e-3)
    for name, text in simulator.inputs(replace(HYDROGEN_JOB, max_force_calls=1)).items():
        assert not re.search(r"(?m)^\s*(from|import) catsieve", text)
        (tmp_path / name).write_text(text)
    subprocess.run(["bash", "-c", simulator.command()], cwd=tmp_path, check=True)
    assert len(read_run(tmp_path / "gpaw.txt").trajectory) == 1
    assert all((tmp_path / name).exists() for name in simulator.get_restart_patterns())


def test_element_settings_become_setups_and_moments(adsorbed_slab):
    simulator = make_gpaw(elements={"Al": {"u": 2, "moment": 1}, "Ni": {"u": 6, "pseudopotential": "10"}})
    script_input = json.loads(simulator.inputs(Job("adsorbed", "H", adsorbed_slab))["input.json"])
    assert script_input["keywords"]["setups"] == {"Al": ":p,2.0", "Ni": "10:d,6.0"}
    assert script_input["atoms"]["initial_magmoms"]["__ndarray__"][2] == [1, 1, 0]


def test_clean_and_adsorbed_slab_share_keywords(adsorbed_slab):
    config = make_gpaw().config
    assert build_job_keywords(config, CLEAN_SLAB, adsorbed_slab[:-1]) == build_job_keywords(
        config, ADSORBED, adsorbed_slab
    )
    assert build_job_keywords(config, CLEAN_SLAB, adsorbed_slab)["kpts"]["size"] == [11, 11, 1]


def test_slab_keywords_apply_only_to_slabs():
    config = make_gpaw({"kpts": [6, 6, 1]}).config
    assert build_job_keywords(config, BULK, bulk("Al"))["kpts"]["size"] == [11, 11, 11]
    assert not {"kpts", "poissonsolver"} & build_job_keywords(config, GAS, HYDROGEN_JOB.atoms).keys()


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        ({"kpt": [2, 2, 1]}, "parameters.kpt is not a GPAW keyword: did you mean kpts"),
        ({"ecut": 400}, "write mode ="),
        ({"xc": "PBEE"}, "parameters.xc"),
        ({"kpts": [4, 4]}, "parameters.kpts"),
        ({"kpts": [4, 4, 4]}, "parameters.kpts"),
        ({"mode": {"name": "pw", "cutoff": 400}}, "parameters.mode"),
        ({"mode": 400}, "parameters.mode"),
        ({"convergence": {"enrgy": 1}}, "parameters.convergence"),
        ({"occupations": {"name": "gauss"}}, "parameters.occupations"),
        ({"poissonsolver": "dipole"}, "parameters.poissonsolver"),
        ({"setups": 3}, "parameters.setups"),
        ({"setups": {"Al": "99"}}, "setup for Al"),
    ],
)
def test_invalid_keyword_is_rejected(get_checked_settings, parameters, message):
    with pytest.raises(InputError, match=message):
        get_checked_settings(parameters)


def test_element_without_setup_is_rejected(get_checked_settings):
    with pytest.raises(InputError, match="setup for Es"):
        get_checked_settings(dopant_number=99)


def test_other_functional_for_molecules_is_rejected(get_checked_settings):
    with pytest.raises(InputError, match="same for all"):
        get_checked_settings(gas_parameters={"xc": "LDA"})


def test_insufficient_vacuum_is_rejected(get_checked_settings, adsorbed_slab):
    adsorbed_slab.cell[2, 2] = 8
    with pytest.raises(InputError, match="too little vacuum"):
        get_checked_settings()


def test_missing_gpaw_gives_install_command(get_checked_settings, monkeypatch):
    monkeypatch.setitem(sys.modules, "gpaw.dft", None)
    with pytest.raises(InputError, match=r'pip install "gpaw>=26\.11"'):
        get_checked_settings()


@pytest.mark.parametrize(
    "options",
    [
        {"parameters": {"setups": {"Ni": ":d,6"}}, "dopant_number": 28},
        {"parameters": {"maxiter": 9, "xc": "PBE", "convergence": {}}, "fmax": 0.01, "max_steps": 9},
    ],
)
def test_new_element_solver_keywords_and_tighter_tolerances_are_compatible(get_checked_settings, options):
    check_settings_compatible(get_checked_settings(), get_checked_settings(**options))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"parameters": {"mode": "pw"}}, "simulator.parameters.mode.ecut is 450, but was 200"),
        ({"parameters": {"kpts": [2, 2, 1]}}, "simulator.parameters.kpts"),
        ({"parameters": {"setups": {"Al": ":p,2"}}}, "simulator.parameters.setups.Al"),
        ({"fmax": 0.1}, "simulator.fmax"),
        ({"spin": False}, "simulator.spin"),
    ],
)
def test_change_that_affects_energies_is_incompatible(get_checked_settings, options, message):
    with pytest.raises(InputError, match=message):
        check_settings_compatible(get_checked_settings(), get_checked_settings(**options))
