"""Failures, deadlines and kills, which all DFT codes share. The VASP stand-in simulates them."""

import errno
import re
import shlex
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import psutil
import pytest

from catsieve.core.job_kinds import CLEAN_SLAB
from catsieve.core.jobs import Allocation, Job, OutOfTime
from catsieve.core.records import CHECKPOINT_FILE, read_record
from catsieve.simulators.dft.backend import Launch
from catsieve.simulators.dft.process import was_killed_externally
from catsieve.simulators.espresso import keywords as espresso_keywords
from catsieve.simulators.espresso.backend import EspressoBackend
from catsieve.simulators.gpaw import keywords as gpaw_keywords
from catsieve.simulators.gpaw.backend import GpawBackend
from catsieve.simulators.interface import JobInterruptedError
from catsieve.simulators.outputs.parsed_output import ParsedOutput
from catsieve.simulators.vasp.backend import VaspBackend
from catsieve.simulators.vasp.tags import ENERGY_NEUTRAL_TAGS
from tests.waiting import wait_until


@pytest.fixture
def job(build_adsorbed_slab):
    return Job("adsorbed", "O", build_adsorbed_slab(height=2.0, size=(1, 1, 3)))


def create_next_attempt(directory):
    next_directory = directory.with_name("attempt-2")
    next_directory.mkdir()
    shutil.copy(directory / CHECKPOINT_FILE, next_directory)
    return next_directory


def read_force_calls(directory):
    return (read_record(directory / CHECKPOINT_FILE) or {"force_calls": 0})["force_calls"]


def find_child_processes(directory):
    return [child for child in psutil.Process().children(recursive=True) if child.cwd() == str(directory)]


@pytest.mark.parametrize(
    ("backend_class", "neutral_keywords"),
    [
        (VaspBackend, ENERGY_NEUTRAL_TAGS),
        (EspressoBackend, espresso_keywords.ENERGY_NEUTRAL_KEYWORDS),
        (GpawBackend, gpaw_keywords.ENERGY_NEUTRAL_KEYWORDS),
    ],
)
def test_recovery_steps_use_only_energy_neutral_keywords(backend_class, neutral_keywords):
    keywords = {name for steps in backend_class.recovery_steps.values() for step in steps for name in step}
    assert keywords <= neutral_keywords


def test_job_starts_from_its_head_start(make_vasp, build_adsorbed_slab, tmp_path_factory):
    job = Job("adsorbed", "O", build_adsorbed_slab(height=1.6))
    simulator = make_vasp(fmax=0.002)
    converged = simulator.run(job, tmp_path_factory.mktemp("job"))
    job = replace(job, head_start=converged.atoms.positions - job.atoms.positions)
    result = simulator.run(job, tmp_path_factory.mktemp("job"))
    assert (result.state, result.force_calls) == ("done", 1)


@pytest.mark.parametrize(
    ("fault", "fixing_tag", "expected_failures"),
    [("scf", "ALGO = All", ("electronic",) * 2), ("zbrent", "IBRION = 1", ("ionic",))],
)
def test_failure_is_retried_with_recovery_steps(
    make_vasp, job, attempt_directory, fault, fixing_tag, expected_failures
):
    result = make_vasp(FAULT=fault, UNTIL=fixing_tag).run(job, attempt_directory)
    assert (result.state, result.facts["troubles"]) == ("done", expected_failures)
    assert result.total_energy < 2  # The stand-in adds 5 eV to an unconverged energy.
    assert len(list(attempt_directory.glob("try-*/OUTCAR"))) == len(expected_failures)


@pytest.mark.parametrize(
    ("options", "reason", "launch_count"),
    [
        ({"FAULT": "scf"}, "electronic convergence was not reached", 3),
        ({"FAULT": "segfault"}, "status 1: .*SIGSEGV", 2),
        ({"FAULT": "truncated"}, "left no result", 2),
        ({"max_steps": 3}, "eV/Å is left after simulator.max_steps = 3", 1),
        ({"command": "no_such_vasp"}, "did not start.*no_such_vasp: command not found", 1),
    ],
)
def test_job_fails_without_energy_after_bounded_retries(
    make_vasp, job, attempt_directory, options, reason, launch_count
):
    result = make_vasp(**options).run(job, attempt_directory)
    assert (result.state, result.total_energy) == ("failed", None)
    assert re.search(reason, result.reason)
    assert len(list(attempt_directory.rglob("INCAR"))) == launch_count


def test_launch_with_stalled_scf_is_aborted_and_retried(make_vasp, job, attempt_directory):
    result = make_vasp(FAULT="stuck", UNTIL="NELM = 300", SECONDS=0.1, fmax=1e-3).run(job, attempt_directory)
    assert (result.state, result.facts["troubles"]) == ("done", ("electronic",))
    assert "LABORT" in (attempt_directory / "try-1" / "STOPCAR").read_text()


@pytest.mark.parametrize(
    ("filename", "expected"),
    [("vasp.zbrent", "ionic"), ("vasp.brions", "other"), ("vasp.edddav2", "diagonalisation")],
)
def test_real_vasp_crash_is_classified(make_vasp, shared, job, filename, expected):
    directory = shared / "user-files/vasp"
    log_text = (directory / "stdout" / filename).read_text()
    backend = make_vasp({"NELM": 40}).backend
    assert backend.classify_failure(ParsedOutput(directory, cause="killed"), log_text) == expected
    assert not was_killed_externally(1, log_text)
    assert not backend.has_unconverged_scf_streak(log_text, Launch(CLEAN_SLAB, job.atoms, 9), 5)


def test_real_out_of_memory_kill_is_external(shared):
    assert was_killed_externally(1, (shared / "user-files/vasp/stdout/std_err.txt.oom").read_text())


@pytest.mark.parametrize(("fault", "expected"), [("edddav", "diagonalisation"), ("segfault", "other")])
def test_crash_is_a_failure_even_if_launcher_kills_other_ranks(
    make_vasp, job, attempt_directory, fault, expected
):
    command = f"bash -c {shlex.quote(make_vasp().config.command + ' || kill -9 $$')}"
    result = make_vasp(FAULT=fault, UNTIL="POTIM = 0.2", command=command).run(job, attempt_directory)
    assert result.facts["troubles"] == (expected,)


@pytest.mark.slow
def test_job_stops_before_deadline_and_resumes_to_same_energy(make_vasp, job, attempt_directory, tmp_path):
    expected_energy = make_vasp(fmax=1e-4).run(job, tmp_path).total_energy
    with pytest.raises(OutOfTime):
        make_vasp(fmax=1e-4, SECONDS=3).run(job, attempt_directory, Allocation(deadline=time.time() + 15))
    assert "General timing" in (attempt_directory / "OUTCAR").read_text()
    assert (attempt_directory / "STOPCAR").exists()
    result = make_vasp(fmax=1e-4).run(job, create_next_attempt(attempt_directory))
    assert (result.state, result.total_energy) == ("done", pytest.approx(expected_energy, abs=1e-5))


def test_aborted_scf_does_not_update_checkpoint(make_vasp, job, attempt_directory):
    with pytest.raises(OutOfTime):
        make_vasp(SECONDS=600).run(job, attempt_directory, Allocation(deadline=time.time() + 2))
    assert "LABORT" in (attempt_directory / "STOPCAR").read_text()
    assert read_force_calls(attempt_directory) == 0


def test_killed_job_is_interrupted_and_resumes_from_its_last_step(make_vasp, job, attempt_directory):
    with ThreadPoolExecutor() as executor:
        future = executor.submit(make_vasp(SECONDS=0.5, fmax=1e-4).run, job, attempt_directory)
        wait_until(lambda: read_force_calls(attempt_directory) >= 2 or future.done())
        find_child_processes(attempt_directory)[-1].kill()
        with pytest.raises(JobInterruptedError):
            future.result()
    force_calls = read_force_calls(attempt_directory)
    assert force_calls == (attempt_directory / "OUTCAR").read_text().count("FREE ENERGIE")
    result = make_vasp().run(job, create_next_attempt(attempt_directory))
    assert result.state == "done"
    assert result.force_calls > force_calls
    assert "troubles" not in result.facts


def test_scratch_files_of_earlier_attempt_are_deleted(make_vasp, job, attempt_directory):
    (attempt_directory / "WAVECAR").touch()  # This remains if the job runner is killed.
    next_directory = attempt_directory.with_name("attempt-2")
    next_directory.mkdir()
    make_vasp(fmax=99).run(job, next_directory)
    assert not (attempt_directory / "WAVECAR").exists()


def test_full_disk_raises_instead_of_failing_the_job(make_vasp, job, attempt_directory):
    with pytest.raises(OSError, match="No space") as error:
        make_vasp(FAULT="full").run(job, attempt_directory)
    assert error.value.errno == errno.ENOSPC


def test_serial_run_of_parallel_job_is_terminated(make_vasp, job, attempt_directory):
    result = make_vasp(SECONDS=600).run(job, attempt_directory, Allocation(ranks=4))
    assert result.state == "failed"
    assert "not as one MPI run of 4 ranks" in result.reason
    assert not find_child_processes(attempt_directory)


def test_parallel_run_is_accepted(make_vasp, job, attempt_directory):
    assert make_vasp(RANKS=4).run(job, attempt_directory, Allocation(ranks=4)).state == "done"
