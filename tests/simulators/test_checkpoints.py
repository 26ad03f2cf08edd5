import json

from ase import Atoms

from catsieve.core.jobs import Job
from catsieve.core.records import write_record
from catsieve.simulators.checkpoints import Checkpoint

START = Atoms("H2", [(0, 0, 0), (0, 0, 0.7)])
END = Atoms("H2", [(0, 0, 0), (0, 0, 0.75)])
JOB = Job("gas", "H2", START)


def test_saved_checkpoint_has_released_keys(tmp_path):
    Checkpoint(END, force_calls=4, failure_types=("electronic",)).save(tmp_path)
    record = json.loads((tmp_path / "checkpoint.json").read_text())
    assert list(record) == ["atoms", "force_calls", "troubles", "steps"]
    assert (record["force_calls"], record["troubles"]) == (4, ["electronic"])


def test_checkpoint_loads_from_released_keys(tmp_path):
    write_record(tmp_path / "checkpoint.json", {"atoms": END, "force_calls": 4, "troubles": ["ionic"]})
    checkpoint = Checkpoint.load(tmp_path, JOB, START)
    assert (checkpoint.atoms, checkpoint.force_calls, checkpoint.failure_types) == (END, 4, ("ionic",))


def test_stored_failure_types_are_optional(tmp_path):
    write_record(tmp_path / "checkpoint.json", {"atoms": END, "force_calls": 0})
    assert Checkpoint.load(tmp_path, JOB, START).failure_types == ()
