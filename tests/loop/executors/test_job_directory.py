import pytest
from ase.build import fcc111
from ase.constraints import FixAtoms
from hypothesis import given, settings
from hypothesis import strategies as st

from catsieve.core.jobs import Job, Result
from catsieve.core.records import write_record
from catsieve.loop.executors.job_directory import JobDirectory
from catsieve.simulators.config import SimulatorConfig

SLAB = fcc111("Cu", (1, 1, 2), vacuum=5)
SLAB.set_constraint(FixAtoms([0]))
SETTINGS = {"simulator.parameters.mode.ecut": 400, "simulator.fmax": 0.05}


def test_directory_depends_on_the_kind_and_physical_settings_but_not_the_geometry(tmp_path):
    def get_directory(changes, role="slab", atoms=SLAB):
        return JobDirectory.for_job(Job(role, "Cu", atoms), SETTINGS | changes, tmp_path)

    rattled = SLAB.copy()
    rattled.rattle()
    original = get_directory({})
    assert original == get_directory({"simulator.parameters.mode.ecut": 400.0}, atoms=rattled)
    assert original == get_directory({"simulator.fmax": 0.01, "simulator.parameters.setups.Ni": "paw"})
    assert original != get_directory({"simulator.parameters.mode.ecut": 500})
    assert original != get_directory({}, role="bulk")


def test_directory_name_is_stable_across_releases(tmp_path):
    job_directory = JobDirectory.for_job(Job("slab", "Cu", SLAB), SETTINGS, tmp_path)
    assert job_directory.path.name == "slab-Cu-f159a0f48998476d"


@settings(derandomize=True, max_examples=30, deadline=None)
@given(st.sets(st.text(max_size=300) | st.sampled_from(["CO", "Co", "../..", "a/b", "a-b"]), min_size=2))
def test_distinct_names_get_distinct_directories_inside_the_campaign(tmp_path_factory, names):
    root = tmp_path_factory.getbasetemp()
    paths = [JobDirectory.for_job(Job("gas", name, SLAB), {}, root).path for name in names]
    assert len({str(path).lower() for path in paths}) == len(names)
    assert all(path.resolve().parents[2] == root and len(path.name) < 100 for path in paths)


@pytest.mark.parametrize(
    "job", [Job("slab", "Cu", SLAB), Job("search", "CO", SLAB, {"smiles": "[C]=O", "seeds": [1, 2]}, retry=2)]
)
def test_job_and_config_round_trip(tmp_path, job):
    config = SimulatorConfig(code="gpaw", parameters={"kpts": [2, 2, 1]})
    JobDirectory(tmp_path).write_job(job, config)
    stored_job, stored_config = JobDirectory(tmp_path).read_job()
    assert vars(stored_job) == vars(job)
    assert list(stored_job.atoms.constraints[0].index) == [0]
    assert stored_config == config


def test_result_round_trips(tmp_path):
    facts = {"minima": [{"energy": -1.5}]}
    result = Result("done", -1 / 3, SLAB, notes=("moved",), force_calls=3, facts=facts)
    JobDirectory(tmp_path).write_result(result)
    assert vars(JobDirectory(tmp_path).read_result()) == vars(result)


def test_truncated_result_reads_as_none(tmp_path):
    job_directory = JobDirectory(tmp_path)
    job_directory.write_result(Result("done", -1 / 3, SLAB))
    contents = (tmp_path / "result.json").read_bytes()
    for size in range(0, len(contents), 37):
        (tmp_path / "result.json").write_bytes(contents[:size])
        assert job_directory.read_result() is None


def test_keys_that_an_earlier_release_did_not_write_take_their_defaults(tmp_path):
    job_record = {"role": "slab", "name": "Cu", "atoms": SLAB}
    write_record(tmp_path / "job.json", {"job": job_record, "simulator": {"code": "gpaw"}})
    write_record(tmp_path / "result.json", {"state": "done", "total_energy": 1.0, "notes": []})
    assert JobDirectory(tmp_path).read_job()[0].retry == 0
    assert JobDirectory(tmp_path).read_result().facts == {}
