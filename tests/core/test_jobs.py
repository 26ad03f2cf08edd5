"""The stored keys of Job and Result, which the job directories of earlier releases also use."""

import pytest
from ase.build import molecule

from catsieve import Job, Result
from catsieve.core.jobs import Step

STEPS = (Step([[0, 0, 0], [0, 0, 1.1]], -1.25, [[0, 0, 0.5], [0, 0, -0.5]], False),)
JOB_RECORD = {
    "role": "adsorbed",
    "name": "a",
    "atoms": molecule("N2"),
    "task": {"seed": 1},
    "retry": 2,
    "head_start": [[0, 0, 0.1], [0, 0, 0]],
    "minima": [{"name": "b", "total_energy": -1.0, "positions": [[0, 0, 1]]}],
    "ceiling": -0.5,
    "potential": {"label": "emt"},
    "max_force_calls": 1,
    "steps": STEPS,
}
RESULT_RECORD = {
    "state": "stopped",
    "total_energy": -1.5,
    "atoms": molecule("N2"),
    "reason": "above the ceiling",
    "notes": ("moved",),
    "core_seconds": 12.5,
    "force_calls": 7,
    "attempts": 2,
    "facts": {"version": "1.0"},
    "estimated_energy": -1.45,
    "estimate_sigma": 0.05,
    "steps": STEPS,
}


@pytest.mark.parametrize(("record_type", "record"), [(Job, JOB_RECORD), (Result, RESULT_RECORD)])
def test_every_field_is_stored_under_its_pinned_key(record_type, record):
    restored = record_type.from_record(record)
    assert vars(restored) == record
    assert restored.to_record() == record
