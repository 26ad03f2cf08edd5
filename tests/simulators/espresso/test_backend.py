"""pw.x's input file and, if it is installed, real runs."""

import io
import re
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import psutil
import pytest
from ase import Atoms
from ase.build import bulk
from ase.constraints import FixAtoms, FixedLine
from ase.io.espresso import read_espresso_in, read_fortran_namelist
from ase.units import Ry

from catsieve.core.errors import InputError
from catsieve.core.jobs import Allocation, Job, OutOfTime
from catsieve.core.records import CHECKPOINT_FILE, read_record
from catsieve.simulators.config import SimulatorConfig
from catsieve.simulators.espresso.keywords import needs_own_optimizer
from catsieve.simulators.factory import make_simulator
from catsieve.simulators.interface import JobInterruptedError
from catsieve.simulators.outputs import read_run
from catsieve.simulators.settings import check_settings_compatible
from catsieve.structures.molecules import build_molecule
from tests.waiting import wait_until

MPI_ENVIRONMENT = {
    "OMPI_ALLOW_RUN_AS_ROOT": 1,
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": 1,
    "OMPI_MCA_mpi_yield_when_idle": 1,
}
COARSE_CUTOFFS = {"ecutwfc": 20, "ecutrho": 100}
HYDROGEN_JOB = Job("gas", "H2", build_molecule("H2"))


class PwInput(NamedTuple):
    keywords: dict
    cards: list[str]
    text: str


@pytest.fixture
def upf_directory(tmp_path):
    """Return a directory of UPF headers in both format versions, with irregular file names."""
    directory = tmp_path / "upf"
    directory.mkdir()
    for name, symbol in {"Cu_pbe_v1.2.uspp.F.UPF": "Cu", "ni_pbe.upf": "Ni"}.items():
        (directory / name).write_text(f"<PP_HEADER>\n 0 Version\n {symbol}   Element\n 18.0 Z valence\n")
    for name, symbol in {
        "H.UPF": " H",
        "Hf-sp.oncvpsp.upf": "Hf",
        "oxygen.upf": "O ",
        "Fe.UPF": "Fe",
    }.items():
        cutoff = 64 if symbol == "Fe" else 40
        (directory / name).write_text(
            f'<PP_HEADER\n element="{symbol}" z_valence="6.0" wfc_cutoff="{cutoff}"/>'
        )
    return directory


@pytest.fixture
def make_espresso(upf_directory):
    def make(parameters=(), **options):
        options = {"pseudopotentials": upf_directory} | options
        return make_simulator(SimulatorConfig(code="espresso", parameters=dict(parameters), **options))

    return make


@pytest.fixture
def make_real_espresso(make_espresso, programs, tmp_path):
    """Return a factory of simulators that run the installed pw.x with SSSP files and coarse settings."""
    directory = tmp_path / "Bob's $SSSP"
    directory.mkdir()
    for path in (programs / "qe/share/sssp/efficiency").iterdir():
        (directory / path.name).symlink_to(path)
    environment = {"PATH": f"{programs}/qe/bin:$PATH", "OMP_NUM_THREADS": "1"} | MPI_ENVIRONMENT
    defaults = {"pseudopotentials": directory, "environment": environment, "gas_vacuum": 2.5}

    def make(parameters=(), **options):
        return make_espresso(COARSE_CUTOFFS | dict(parameters), **defaults | options)

    return make


@pytest.fixture
def get_checked_settings(make_espresso, build_adsorbed_slab, make_pool):
    def get(parameters=(), dopant_number=0, **options):
        simulator = make_espresso(parameters, **options)
        simulator.check(make_pool(build_adsorbed_slab(), dopant_number))
        return simulator.settings()

    return get


def parse_input(simulator, role, atoms, deadline=None):
    text = simulator.inputs(Job(role, "x", atoms), Allocation(deadline=deadline))["pw.in"]
    namelists, cards = read_fortran_namelist(io.StringIO(text))
    keywords = {name: value for namelist in namelists.values() for name, value in namelist.items()}
    return PwInput(keywords, cards, text)


def test_clean_and_adsorbed_slab_share_keywords_and_kpoints(make_espresso, build_adsorbed_slab):
    atoms = build_adsorbed_slab()
    clean = parse_input(make_espresso(), "slab", atoms[:-1])
    adsorbed = parse_input(make_espresso(), "adsorbed", atoms)
    names = clean.keywords.keys() | adsorbed.keywords.keys()
    assert {name for name in names if clean.keywords.get(name) != adsorbed.keywords.get(name)} == {
        "nat",
        "ntyp",
    }
    assert "6 6 1 0 0 0" in clean.cards
    assert "6 6 1 0 0 0" in adsorbed.cards


def test_slab_is_translated_away_from_dipole_layer(make_espresso, build_adsorbed_slab):
    atoms = build_adsorbed_slab()
    keywords, _, text = parse_input(make_espresso(), "adsorbed", atoms)
    parsed = read_espresso_in(io.StringIO(text))
    assert parsed.positions - parsed.positions[0] == pytest.approx(atoms.positions - atoms.positions[0])
    heights = parsed.get_scaled_positions()[:, 2]
    assert keywords["emaxpos"] + keywords["eopreg"] - 1 < heights.min() - 0.15
    assert heights.max() + 0.15 < keywords["emaxpos"]


def test_element_settings_apply_to_both_spin_species(make_espresso, build_adsorbed_slab):
    atoms = build_adsorbed_slab(metal="Ni")
    atoms.set_initial_magnetic_moments([1.8, -1.8] * 6 + [0])
    keywords, cards, _ = parse_input(make_espresso(elements={"Ni": {"u": 5}}), "adsorbed", atoms)
    assert [keywords[f"starting_magnetization({number})"] for number in (1, 2, 3)] == [0.1, -0.1, 0]
    assert cards[3].endswith("oxygen.upf")
    assert cards[-3:] == ["HUBBARD ortho-atomic", "U Ni-3d 5.0", "U Ni1-3d 5.0"]


def test_line_constraint_becomes_axis_flags(make_espresso, build_adsorbed_slab):
    atoms = build_adsorbed_slab()
    atoms.constraints.append(FixedLine([12], (0, 0, 1)))
    assert parse_input(make_espresso(), "adsorbed", atoms).cards[-1].endswith("0 0 1")


def test_flat_and_nested_keywords_give_equal_settings(make_espresso):
    expected = make_espresso(
        {"ECUTWFC": 40, "xc": "RPBE", "conv_thr": "1.d-8", "mixing_beta": 0.2}
    ).settings()
    nested = {"SYSTEM": {"ecutwfc": 40.0, "input_dft": "RPBE"}, "electrons": {"conv_thr": 1e-8}}
    assert make_espresso(nested).settings() == expected
    assert make_espresso({"input_data": nested}).settings() == expected


def test_max_seconds_leaves_a_margin_before_deadline(make_espresso):
    pw_input = parse_input(make_espresso(), "gas", HYDROGEN_JOB.atoms, deadline=time.time() + 3600)
    assert pw_input.keywords["max_seconds"] < 3500


def test_unlisted_keyword_stays_in_its_namelist(make_espresso, build_adsorbed_slab):
    pw_input = parse_input(make_espresso({"ions": {"novelty": 2}}), "adsorbed", build_adsorbed_slab())
    assert "&IONS\n  novelty = 2" in pw_input.text


def test_numeric_title_stays_text(make_espresso):
    assert "title = '111'" in parse_input(make_espresso({"title": "111"}), "bulk", bulk("Ni")).text


def test_fixed_occupations_require_spin_off(make_espresso):
    parameters = {"occupations": "fixed"}
    assert (
        parse_input(make_espresso(parameters, spin="off"), "bulk", bulk("Ni")).keywords["occupations"]
        == "fixed"
    )
    with pytest.raises(InputError, match=r'simulator\.spin = "off"'):
        parse_input(make_espresso(parameters), "bulk", bulk("Ni"))


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        ({"control": {"calculation": "scf"}}, "calculation would not give a relaxed"),
        ({"calculation": "vc-relax"}, "calculation would not"),
        ({"nstep": 0}, "nstep would not"),
        ({"ecutwfc": 450}, "ecutwfc is in Ry, not eV: write 33.1"),
        ({"system": {"ecutwf": 40}}, "did you mean ecutwfc"),
        ({"ENCUT": 400}, "encut is not known"),
        ({"starting_magnetization(1)": 0.5}, "simulator.elements"),
        ({"system": {"Hubbard_U(1)": 4}}, "simulator.elements"),
        ({"pseudopotentials": {"H": "H.UPF"}}, "simulator.elements"),
        ({"outdir": "/scratch"}, "outdir is set by catsieve"),
    ],
)
def test_invalid_keyword_is_rejected(make_espresso, parameters, message):
    with pytest.raises(InputError, match=message):
        make_espresso(parameters)


def test_new_element_and_solver_keywords_are_compatible(get_checked_settings):
    changed = get_checked_settings({"mixing_beta": 0.1, "conv_thr": 1e-9, "ecutwfc": 60}, dopant_number=28)
    check_settings_compatible(get_checked_settings(), changed)


def test_changed_cutoff_is_incompatible(get_checked_settings):
    with pytest.raises(InputError, match=r"simulator\.parameters\.ecutwfc is 90, but was 60"):
        check_settings_compatible(
            get_checked_settings(), get_checked_settings({"ecutwfc": 90}, dopant_number=26)
        )


def test_element_without_upf_is_rejected(get_checked_settings):
    with pytest.raises(InputError, match="no UPF file for Pt"):
        get_checked_settings(dopant_number=78)


def test_element_with_several_upfs_requires_a_choice(get_checked_settings, upf_directory):
    (upf_directory / "O.hard.UPF").write_text((upf_directory / "oxygen.upf").read_text())
    with pytest.raises(InputError, match=r"elements\.O\.pseudopotential .* O\.hard\.UPF and oxygen\.upf"):
        get_checked_settings()


def test_only_the_original_upf_is_compatible(get_checked_settings, upf_directory):
    stored = get_checked_settings()
    (upf_directory / "O.hard.UPF").write_text((upf_directory / "oxygen.upf").read_text() + "\nother data")
    check_settings_compatible(stored, get_checked_settings(elements={"O": {"pseudopotential": "oxygen.upf"}}))
    with pytest.raises(InputError, match=r"simulator\.pseudopotentials\.O is"):
        check_settings_compatible(
            stored, get_checked_settings(elements={"O": {"pseudopotential": "O.hard.UPF"}})
        )


@pytest.mark.slow
def test_every_sssp_element_is_found(make_real_espresso, make_pool):
    atoms = Atoms([*range(1, 85), 86], np.zeros((85, 3)), cell=[9, 9, 20], tags=[0] * 84 + [2])
    assert len(set(make_real_espresso().check(make_pool(atoms))["pseudopotentials"].values())) == 85


@pytest.mark.slow
def test_magnetic_slab_relaxes_with_u_and_dispersion(make_real_espresso, attempt_directory):
    slab = Atoms(
        "H2", [(0, 0, 0), (1.9, 0, 0.2)], cell=[3.8, 3, 9], magmoms=[1, -1], constraint=FixAtoms([0])
    )
    options = {"elements": {"H": {"u": 3}}, "dispersion": "d3-bj", "fmax": 0.5}
    simulator = make_real_espresso({"kpts": [2, 2, 1], "degauss": 0.1}, **options)
    result = simulator.run(Job("slab", "H", slab), attempt_directory)
    text = (attempt_directory / "pw.out").read_text()
    free_energy = float(re.findall(r"! +total energy += +(\S+) Ry", text)[-1])
    entropy_term = float(re.findall(r"\(-TS\) += +(\S+) Ry", text)[-1])
    assert entropy_term < -1e-4
    assert result.total_energy == pytest.approx((free_energy - entropy_term / 2) * Ry, abs=1e-6)
    assert all(marker in text for marker in ("DFT-D3", "U(H1-1s)", "Computed dipole"))
    assert np.sign(result.atoms.get_initial_magnetic_moments()).tolist() == [1, -1]
    assert result.atoms.positions[0] == pytest.approx(0)
    assert not (attempt_directory / "scratch").exists()


def test_fully_fixed_slab_gets_a_single_point_energy(make_real_espresso, attempt_directory):
    slab = Atoms("H2", [(0, 0, 0), (1, 0, 0)], cell=[3, 3, 9], constraint=FixAtoms([0, 1]))
    result = make_real_espresso({"kpts": [1, 1, 1]}).run(Job("slab", "H", slab), attempt_directory)
    assert (result.state, result.force_calls) == ("done", 1)
    assert result.atoms.positions == pytest.approx(slab.positions, abs=1e-4)


def test_radical_keeps_its_total_moment(make_real_espresso, attempt_directory):
    result = make_real_espresso().run(Job("gas", "H", build_molecule("H")), attempt_directory)
    assert (result.state, result.atoms.get_initial_magnetic_moments().sum()) == ("done", pytest.approx(1))


def test_molecule_with_hubbard_u_has_forces(make_real_espresso, attempt_directory):
    simulator = make_real_espresso(elements={"O": {"u": 3}}, fmax=500, scf_tolerance=0.1, gas_vacuum=2)
    result = simulator.run(Job("gas", "OH", build_molecule("OH")), attempt_directory)
    assert (result.state, result.reason) == ("done", None)
    assert all(marker in (attempt_directory / "pw.out").read_text() for marker in ("U(O-2p)", "Total force"))


@pytest.mark.parametrize("parameters", [{"wf_collect": True}, {"disk_io": "low"}])
def test_requested_wavefunctions_are_kept(make_real_espresso, attempt_directory, parameters):
    assert make_real_espresso(parameters, fmax=500).run(HYDROGEN_JOB, attempt_directory).state == "done"
    assert list(attempt_directory.glob("scratch/pwscf.save/wfc*"))


@pytest.mark.slow
def test_crystal_relaxes_to_its_lattice_constant(make_real_espresso, attempt_directory):
    simulator = make_real_espresso({"ecutwfc": 30, "ecutrho": 150}, kpoint_spacing=0.6)
    result = simulator.run(Job("bulk", "Si", bulk("Si", a=5.4)), attempt_directory)
    assert (4 * result.atoms.get_volume()) ** (1 / 3) == pytest.approx(5.48, abs=0.04)


def test_scf_failure_is_recovered(make_real_espresso, attempt_directory):
    result = make_real_espresso({"electron_maxstep": 2}).run(HYDROGEN_JOB, attempt_directory)
    assert (result.state, result.facts["troubles"]) == ("done", ("electronic",))
    assert "convergence NOT achieved" in (attempt_directory / "try-1" / "pw.out").read_text()


@pytest.mark.slow
def test_job_stops_cleanly_at_deadline_and_resumes(make_real_espresso, attempt_directory):
    simulator = make_real_espresso({"conv_thr": 1e-30, "electron_maxstep": 100_000})
    with pytest.raises(OutOfTime):
        simulator.run(HYDROGEN_JOB, attempt_directory, Allocation(deadline=time.time() + 4))
    assert "JOB DONE" in (attempt_directory / "pw.out").read_text()
    assert read_record(attempt_directory / CHECKPOINT_FILE)
    assert make_real_espresso().run(HYDROGEN_JOB, attempt_directory).state == "done"


@pytest.fixture
def smeared_slab_job():
    """A polar, spin-polarized slab with a fixed atom, and a large entropy at `degauss = 0.1`."""
    positions = [(0, 0, 0), (1.1, 0.1, 0.4), (2.1, 0, 0.1)]
    return Job(
        "slab", "H", Atoms("H3", positions, cell=[3.4, 2.4, 8], magmoms=[1, 1, 1], constraint=FixAtoms([0]))
    )


@pytest.mark.slow
def test_driven_step_equals_a_plain_run(make_real_espresso, smeared_slab_job, tmp_path_factory):
    parameters = {"kpts": [1, 1, 1], "degauss": 0.1, "conv_thr": 1e-9}
    simulator = make_real_espresso(parameters, dispersion="d3-bj", fmax=1e-2)
    directory = tmp_path_factory.mktemp("driven")
    paused = simulator.run(replace(smeared_slab_job, max_force_calls=2), directory)
    assert (paused.state, paused.facts) == ("paused", {"version": read_run(directory / "pw.out").version})
    assert read_run(directory / "pw.out").cause != "killed"
    assert read_run(directory / "pw.out").total_energy is None  # It omits the geometries.

    step = paused.steps[-1]
    head_start = step.positions - smeared_slab_job.atoms.positions
    plain_directory = tmp_path_factory.mktemp("plain")
    inputs = simulator.inputs(replace(smeared_slab_job, head_start=head_start, max_force_calls=1))
    (plain_directory / "pw.in").write_text(inputs["pw.in"])
    subprocess.run(["bash", "-c", simulator.command()], cwd=plain_directory, check=False)
    plain_run = read_run(plain_directory / "pw.out")
    (plain_step,) = plain_run.trajectory
    free_energy, entropy_term = re.search(
        r"(?s)! +total energy += +(\S+).*?\(-TS\) += +(\S+)", (plain_directory / "pw.out").read_text()
    ).groups()
    assert plain_run.cause == "ionic"
    assert float(entropy_term) < -0.01
    assert step.energy == pytest.approx((float(free_energy) - float(entropy_term) / 2) * Ry, abs=1e-4)
    assert step.energy == pytest.approx(plain_step.energy, abs=1e-4)
    assert step.forces == pytest.approx(plain_step.forces, abs=5e-3)
    assert np.abs(step.forces[0]).max() > 0.1


@pytest.mark.slow
@pytest.mark.parametrize("parameters", [{}, {"ion_dynamics": "bfgs"}])
def test_paused_job_is_continued_by_either_optimizer(make_real_espresso, attempt_directory, parameters):
    simulator = make_real_espresso(gas_parameters=parameters, fmax=0.1)
    paused = simulator.run(replace(HYDROGEN_JOB, max_force_calls=1), attempt_directory)
    assert (paused.state, paused.force_calls, paused.total_energy) == ("paused", 1, None)
    result = simulator.run(replace(HYDROGEN_JOB, steps=paused.steps), attempt_directory)
    assert (result.state, len(result.steps)) == ("done", result.force_calls)
    assert result.total_energy == result.steps[-1].energy < paused.steps[0].energy
    assert "troubles" not in result.facts
    text = (attempt_directory / "pw.out").read_text()
    assert ("DRIVER MODE" in text) == ("Starting wfcs from file" in text) == (not parameters)
    assert not [path for path in attempt_directory.iterdir() if path.name in ("scratch", "restart")]


def test_damaged_restart_files_cost_only_a_retry(make_real_espresso, attempt_directory):
    simulator = make_real_espresso(fmax=0.1)
    simulator.run(replace(HYDROGEN_JOB, max_force_calls=1), attempt_directory)
    for path in attempt_directory.glob("restart/scratch/*.save/*"):
        path.write_bytes(b"truncated")
    assert simulator.run(HYDROGEN_JOB, attempt_directory).state == "done"


def test_unreachable_socket_falls_back_to_own_optimizer(make_real_espresso, attempt_directory):
    # As on another node, the socket's path does not exist for pw.x.
    command = 'run() { pw.x "${@/%socket:UNIX/missing:UNIX}"; }; run'
    result = make_real_espresso(command=command, fmax=500).run(HYDROGEN_JOB, attempt_directory)
    assert (result.state, result.facts["troubles"]) == ("done", ("channel",))
    socket_name = re.search(r"Connecting to (\w+)/", (attempt_directory / "try-1/pw.out").read_text())[1]
    assert not Path(f"/tmp/ipi_{socket_name}").exists()


def test_killed_code_interrupts_the_job(make_real_espresso, attempt_directory):
    simulator = make_real_espresso({"conv_thr": 1e-30, "electron_maxstep": 100_000})
    with ThreadPoolExecutor() as executor:
        future = executor.submit(simulator.run, HYDROGEN_JOB, attempt_directory)
        wait_until(
            lambda: any("iteration #" in path.read_text() for path in attempt_directory.glob("pw.out"))
        )
        next(child for child in psutil.Process().children(recursive=True) if child.name() == "pw.x").kill()
        with pytest.raises(JobInterruptedError):
            future.result()


@pytest.mark.parametrize(
    ("parameters", "expected"),
    [
        ({"mixing_beta": 0.2, "xc": "rpbe", "vdw_corr": "DFT-D3", "disk_io": "none"}, False),
        ({"forc_conv_thr": 1e-4}, True),
        ({"xc": "hse"}, True),
        ({"nosym": False}, True),
        ({"vdw_corr": "ts"}, True),
    ],
)
def test_keywords_select_the_optimizer(make_espresso, parameters, expected):
    assert needs_own_optimizer(make_espresso(parameters).config.parameters) == expected


def test_two_ranks_give_the_serial_energy(make_real_espresso, tmp_path_factory):
    simulator = make_real_espresso(fmax=9, command="mpirun --oversubscribe --bind-to none -np {ranks} pw.x")
    parallel = simulator.run(HYDROGEN_JOB, tmp_path_factory.mktemp("H2"), Allocation(ranks=2))
    serial = make_real_espresso(fmax=9).run(HYDROGEN_JOB, tmp_path_factory.mktemp("H2"))
    assert parallel.total_energy == pytest.approx(serial.total_energy, abs=1e-3)


def test_serial_run_of_parallel_job_fails(make_real_espresso, attempt_directory):
    result = make_real_espresso(fmax=9, command="pw.x").run(
        HYDROGEN_JOB, attempt_directory, Allocation(ranks=2)
    )
    assert "not as one MPI run of 2 ranks" in result.reason
