"""The calculator factories and DFTB+, configured through [candidates.search]."""

import shutil
import sys

import numpy as np
import pytest
from ase.build import add_adsorbate, fcc111
from ase.calculators.calculator import CalculationFailed

from catsieve.candidates.hopping.search import run_search_job
from catsieve.candidates.search_config import SearchConfig, SearchTask
from catsieve.core.errors import InputError
from catsieve.core.jobs import Allocation, Job
from catsieve.potentials.dftb import read_highest_shell

SLAB = fcc111("Al", (2, 2, 2), vacuum=7)


def make_factory(**keys):
    return SearchConfig(**keys).make_calculator_factory()


def write_slater_koster_file(path, overlaps=(0, 0, 0.5)):
    """Write the smallest valid Slater-Koster file with these dd, pp and ss `overlaps`."""
    row = "10*0.1, {} 4*0.0 {} 3*0.0 {}\r\n".format(*overlaps)
    path.write_text("0.02, 8\r\n10*0.0\r\n20*1.0\r\n20*1.0\r\n" + 7 * row + "Spline\r\n")
    return path


def build_oxygen_on_aluminum(factory, work_directory):
    atoms = SLAB.copy()
    add_adsorbate(atoms, "O", 1.7, "ontop")
    atoms.pbc = True
    atoms.calc = factory.build_calculator(work_directory)
    return atoms


@pytest.fixture
def incomplete_set_keys(tmp_path):
    """The keys of a DFTB+ setup with three Slater-Koster files, and a command that exists."""
    for pair in ("H-H", "H-O", "O-O"):
        write_slater_koster_file(tmp_path / f"{pair}.skf")
    return {"calculator": "dftb+", "slater_koster": tmp_path, "command": sys.executable}


@pytest.fixture
def dftb_keys(shared, programs, tmp_path):
    """The keys of a real DFTB+ setup, with awkward paths and one file as Notepad saves it."""
    directory = shutil.copytree(shared / "slater-koster", tmp_path / "Jo's sets" / "matsci #3")
    edited_path = directory / "Al-Al.skf"
    edited_path.chmod(0o644)
    edited_path.write_bytes(b"\xef\xbb\xbf" + edited_path.read_bytes().replace(b"\n", b"\r\n"))
    program = directory.parent / "dftb+"
    program.symlink_to(programs / "dftb/bin/dftb+")
    return {"calculator": "dftb+", "slater_koster": directory, "command": str(program)}


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({}, "no parameters for U"),
        ({"calculator": "hotbit.Hotbit"}, "cannot import"),
        ({"calculator": "dftb+", "slater_koster": "nowhere"}, "not a directory"),
    ],
)
def test_check_setup_rejects_unusable_calculator(keys, message):
    with pytest.raises(InputError, match=message):
        make_factory(**keys).check_setup(["O", "U"])


def test_check_setup_rejects_misspelled_keyword():
    with pytest.raises(InputError, match=r"candidates\.search\.parameters: .*electronic_temprature"):
        make_factory(parameters={"electronic_temprature": 1000}).check_setup(["Rh"])


def test_check_setup_lists_every_missing_element_pair(incomplete_set_keys):
    factory = make_factory(**incomplete_set_keys)
    factory.check_setup(["H"])
    with pytest.raises(
        InputError, match=r"lacks H-Rh.skf, O-H.skf, O-Rh.skf, Rh-H.skf, Rh-O.skf, Rh-Rh.skf:"
    ):
        factory.check_setup(["H", "O", "Rh"])


def test_check_setup_rejects_missing_dftb_program(incomplete_set_keys):
    with pytest.raises(InputError, match="cannot find 'no-such-dftb'"):
        make_factory(**incomplete_set_keys | {"command": "no-such-dftb"}).check_setup(["H"])


def test_check_setup_rejects_corrupt_slater_koster_file(incomplete_set_keys, tmp_path):
    (tmp_path / "H-H.skf").write_text("<html>404</html>")
    with pytest.raises(InputError, match="not a Slater-Koster file"):
        make_factory(**incomplete_set_keys).check_setup(["H"])


@pytest.mark.parametrize(
    ("overlaps", "expected"), [((0, 0, 0.5), "s"), ((0, 0.5, 0.5), "p"), ((0.5, 0.5, 0.5), "d")]
)
def test_highest_shell_is_read_from_overlaps(tmp_path, overlaps, expected):
    assert read_highest_shell(write_slater_koster_file(tmp_path / "X-X.skf", overlaps)) == expected


def test_method_identifies_slater_koster_set_by_content(tmp_path):
    methods = []
    for name, overlap in (("set", 0.5), ("moved", 0.5), ("other", 0.6)):
        (tmp_path / name).mkdir()
        write_slater_koster_file(tmp_path / name / "H-H.skf", (0, 0, overlap))
        methods.append(SearchConfig(calculator="dftb+", slater_koster=tmp_path / name).describe_method())
    assert methods[0] == methods[1] != methods[2]


def test_time_estimate_grows_with_slab_size():
    factory = make_factory()
    assert 0.2 < factory.estimate_seconds_per_call(fcc111("Rh", (3, 3, 2), vacuum=7)) < 1
    assert factory.estimate_seconds_per_call(fcc111("Rh", (3, 3, 8), vacuum=7)) > 10


def test_imported_calculator_has_no_time_estimate():
    assert make_factory(calculator="ase.calculators.emt.EMT").estimate_seconds_per_call(SLAB) is None


def test_dftb_forces_match_energy_and_second_call_reuses_charges(dftb_keys, tmp_path):
    factory = make_factory(**dftb_keys)
    factory.check_setup(["Al", "O"])
    atoms = build_oxygen_on_aluminum(factory, tmp_path / "a job")
    energies = []
    forces = []
    scf_line_counts = []
    for _ in range(2):
        energies.append(atoms.get_potential_energy())
        forces.append(atoms.get_forces()[-1, 2])
        output = (tmp_path / "a job/dftb/dftb.out").read_text()
        scf_line_counts.append(len(output.partition("iSCC")[2].splitlines()))
        atoms.positions[-1, 2] += 0.01
    assert (energies[0] - energies[1]) / 0.01 == pytest.approx(np.mean(forces), abs=0.01)
    assert scf_line_counts[1] < scf_line_counts[0]
    assert "Al = d" in (tmp_path / "a job/dftb/dftb_in.hsd").read_text()


@pytest.mark.parametrize(
    ("parameters", "message"), [({"MaxSccIterations": 2}, "NOT converged"), ({"SCCTolerence": 1}, "DFTB")]
)
def test_dftb_raises_on_unconverged_scf_or_unknown_keyword(dftb_keys, tmp_path, parameters, message):
    atoms = build_oxygen_on_aluminum(make_factory(**dftb_keys, parameters=parameters), tmp_path)
    with pytest.raises(CalculationFailed, match=message):
        atoms.get_forces()


@pytest.mark.slow
@pytest.mark.parametrize("parameters", [{}, {"SCC": False, "MaxAngularMomentum": {"Al": "p"}}])
def test_search_with_dftb_binds_methoxy_by_oxygen(dftb_keys, tmp_path, parameters):
    config = SearchConfig(**dftb_keys, parameters=parameters, force_calls=20)
    task = SearchTask("C[O]", 0, [], config.model_dump(mode="json"))
    result = run_search_job(Job("search", "methoxy", SLAB, task.to_record()), tmp_path, Allocation())
    lowest = result.facts["minima"][0]
    assert lowest["smiles"] == "CO[Al]"
    assert "held" not in lowest
    assert result.facts["version"]
