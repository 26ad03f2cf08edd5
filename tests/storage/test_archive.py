"""The stored form of an imported run."""

import json
from dataclasses import fields

from catsieve.storage.archive import STORED_KEYS, ImportedRun, StructureKind, TrainingLabel

# Stored campaigns hold records with these keys, and a label as a list in this order.
STORED_RECORD = {
    "digest": "abc",
    "origin": "old/OUTCAR",
    "kind": "adsorbed",
    "formula": "Cu4O",
    "physics": {"code": "vasp"},
    "energy": -20.0,
    "geometry": "final geometry",
    "start": "initial geometry",
    "force": 0.01,
    "force_tolerance": 0.05,
    "magnetisation": 1.5,
    "steps": 7,
    "version": "6.4",
    "checked": False,
    "vouched": True,
    "marker": ["adsorbed", "issued"],
    "issued_positions": [[0.0, 0.0, 1.5]],
    "first_call": True,
    "species": "[O]",
    "own": False,
    "match": "matched",
    "surface": "Cu_111",
    "job": ["adsorbed", "matched"],
    "settings": {"simulator.code": "vasp"},
    "label": ["frame", "oxygen", "O", "*O", -15.0, "old/clean", True],
    "anomaly": "desorbed",
    "reason": "other physics",
    "pool_size": 12,
}


def test_every_field_has_a_stored_key():
    assert [*STORED_KEYS, "trajectory"] == [field.name for field in fields(ImportedRun)]


def test_stored_record_survives_a_round_trip():
    assert json.dumps(ImportedRun.from_record(STORED_RECORD).to_record()) == json.dumps(STORED_RECORD)


def test_stored_keys_map_to_their_fields():
    run = ImportedRun.from_record(STORED_RECORD)
    assert run.structure_kind is StructureKind.ADSORBED
    assert (run.start_geometry, run.end_geometry) == ("initial geometry", "final geometry")
    assert (run.marker_key, run.job_key) == (("adsorbed", "issued"), ("adsorbed", "matched"))
    assert (run.is_convergence_checked, run.has_confirmed_settings) == (False, True)
    assert run.label == TrainingLabel(
        frame="frame",
        adsorbate="oxygen",
        formula="O",
        smiles="*O",
        slab_energy=-15.0,
        slab_origin="old/clean",
        has_campaign_settings=True,
    )
