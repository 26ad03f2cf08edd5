"""A code that ignores a requested setting gives no energy."""

import re
import shlex
import sys

import pytest
from ase import Atoms
from ase.constraints import FixAtoms

from catsieve.core.job_kinds import CLEAN_SLAB
from catsieve.core.jobs import Job
from catsieve.simulators.config import SimulatorConfig
from catsieve.simulators.dft.backend import Launch
from catsieve.simulators.factory import make_simulator
from catsieve.simulators.outputs.reading import read_run

HYDROGEN_SLAB = Atoms("H2", [(0, 0, 0), (0.75, 0, 0)], cell=[2.6, 2.6, 8], constraint=FixAtoms([0]))
COARSE_OPTIONS = {"fmax": 500, "scf_tolerance": 0.1, "gas_vacuum": 2}


def assert_mismatch(result, attempt_directory, message):
    assert (result.state, result.total_energy, result.atoms) == ("failed", None, None)
    assert re.search(f"did not apply the requested settings: {message}", result.reason), result.reason
    assert not list(attempt_directory.glob("try-*"))


@pytest.fixture
def make_espresso(programs):
    """Return a factory of simulators whose sed `script` edits the input before pw.x reads it."""

    def make(script="", parameters=(), **options):
        config = SimulatorConfig(
            code="espresso",
            command=f"sed -i {shlex.quote(script)} pw.in && pw.x",
            environment={"PATH": f"{programs}/qe/bin:$PATH", "OMP_NUM_THREADS": "1"},
            pseudopotentials=programs / "qe/share/sssp/efficiency",
            parameters={"ecutwfc": 12, "ecutrho": 60, "kpts": [2, 1, 1]} | dict(parameters),
            **COARSE_OPTIONS | options,
        )
        return make_simulator(config)

    return make


@pytest.mark.parametrize(
    ("script", "message"),
    [
        ("/^HUBBARD/,$d", r"hubbard\.H is 0, not 3 .*7\.1 or later"),
        ("/input_dft/d", "functional is PBE, not RPBE"),
        ("/vdw_corr/d", "dispersion is none, not D3"),
        ("/tefield/d;/dipfield/d", "dipole is off, not on"),
        ("s/^2 1 1 0 0 0/1 1 1 0 0 0/", "kpoints is 1x1x1, not 2x1x1"),
    ],
)
def test_espresso_job_fails_on_ignored_setting(make_espresso, attempt_directory, script, message):
    simulator = make_espresso(script, {"xc": "rpbe"}, elements={"H": {"u": 3}}, dispersion="d3")
    assert_mismatch(
        simulator.run(Job("slab", "H", HYDROGEN_SLAB), attempt_directory), attempt_directory, message
    )


@pytest.mark.parametrize(
    "parameters",
    [
        {"xc": "sla+pw+pbx+pbc", "smearing": "m-v", "degauss": 0.01234, "eamp": 0.00123},
        {"london": True, "nspin": 2, "tot_magnetization": 1, "kpts": [3, 2, 1], "gamma": False},
    ],
)
def test_espresso_job_passes_with_other_spellings(make_espresso, attempt_directory, parameters):
    result = make_espresso("", parameters).run(Job("slab", "H", HYDROGEN_SLAB), attempt_directory)
    assert (result.state, result.reason) == ("done", None)


@pytest.mark.parametrize(
    ("script", "message"),
    [
        ("/^LDAU/d", r"hubbard\.Cu is 0, not 4"),
        ("s/^LDAUL = 2/LDAUL = 1/", r"hubbard_shell\.Cu is p, not d"),
        ("/^METAGGA/d", "functional is PBE, not R2SCAN"),
        ("/^IVDW/d", r"dispersion is none, not D3\(BJ\)"),
        ("/^LDIPOL/d", "dipole_potential is off, not on"),
        ("s/^ENCUT.*/ENCUT = 400/", "cutoff is 400, not 450"),
        ("s/^ISPIN.*/ISPIN = 1/;/^MAGMOM/d", "spin is off, not on"),
        ("s/^SIGMA.*/SIGMA = 0.2/", r"smearing_width is 0\.2, not 0\.1"),
        ("s/^EDIFFG.*/EDIFFG = -0.5/", r"force_tolerance is 0\.5, not 0\.05"),
    ],
)
def test_vasp_job_fails_on_ignored_setting(
    make_vasp, build_adsorbed_slab, attempt_directory, script, message
):
    command = f"sed -i {shlex.quote(script)} INCAR && {make_vasp().config.command}"
    options = {"elements": {"Cu": {"u": 4}}, "dispersion": "d3-bj", "spin": "on"}
    simulator = make_vasp({"METAGGA": "R2SCAN"}, command=command, **options)
    assert_mismatch(
        simulator.run(Job("adsorbed", "O", build_adsorbed_slab()), attempt_directory),
        attempt_directory,
        message,
    )


def test_vasp_without_solvation_patch_is_stopped_after_first_step(
    make_vasp, build_adsorbed_slab, attempt_directory
):
    result = make_vasp({"LSOL": True}, SECONDS=1).run(
        Job("adsorbed", "O", build_adsorbed_slab(height=2)), attempt_directory
    )
    assert_mismatch(result, attempt_directory, "solvent is off, not on")
    assert "General timing" not in (attempt_directory / "OUTCAR").read_text()


def test_real_outcar_matches_its_settings_only(make_vasp, shared, tmp_path):
    output = read_run(shared / "user-files/vasp/slab_Ru_clean/OUTCAR.gz")
    title = output.physics["pseudopotential.Ru"]
    (tmp_path / "POTCAR.Ru").write_text(f"  {title}\n   TITEL  = {title}\n End of Dataset\n")
    parameters = {"PREC": "N", "LREAL": "Auto", "LASPH": False, "SIGMA": 0.03, "IVDW": 1, "kpts": [3, 3, 1]}

    def find_mismatch(**changes):
        backend = make_vasp(
            parameters | changes, pseudopotentials=tmp_path, elements={"Ru": {"pseudopotential": "Ru"}}
        ).backend
        return backend.find_settings_mismatch(
            output, Launch(CLEAN_SLAB, Atoms(output.start.numbers, cell=output.start.cell), 1)
        )

    assert find_mismatch() is None
    assert find_mismatch(GGA="RP") == "functional is PBE, not RPBE"
    assert find_mismatch(METAGGA="SCAN") == "functional is PBE, not SCAN"
    assert find_mismatch(IVDW=12) == "dispersion is D2, not D3(BJ)"


@pytest.mark.parametrize(
    ("script", "message"),
    [
        ("s/:s,3.0/paw/", r"hubbard\.H is 0, not 3"),
        ('s/"RPBE"/"PBE"/', "functional is PBE, not RPBE"),
        ('s/"ecut": 120/"ecut": 100/', "cutoff is 100, not 120"),
        ('s/"dipolelayer": "xy"//', "dipole is off, not on"),
    ],
)
def test_gpaw_job_fails_on_ignored_setting(attempt_directory, script, message):
    pytest.importorskip("gpaw")
    parameters = {"xc": "RPBE", "mode": {"name": "pw", "ecut": 120}, "kpts": [2, 1, 1]}
    config = SimulatorConfig(
        code="gpaw",
        command=f"sed -i {shlex.quote(script)} input.json && {shlex.quote(sys.executable)}",
        parameters=parameters | {"convergence": {"density": 1, "eigenstates": 10}},
        elements={"H": {"u": 3}},
        **COARSE_OPTIONS,
    )
    assert_mismatch(
        make_simulator(config).run(Job("slab", "H", HYDROGEN_SLAB), attempt_directory),
        attempt_directory,
        message,
    )
