"""The archive: one stored record for each run that was imported into a campaign."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum
from functools import cached_property
from typing import Any, NamedTuple

from ase import Atoms

from catsieve.core.atoms_json import decode_atoms
from catsieve.core.job_kinds import JobKey
from catsieve.core.jobs import Step
from catsieve.simulators.outputs.parsed_output import PhysicalSettings
from catsieve.simulators.settings import Settings
from catsieve.storage.store import Store

# The JSON key of each field of `ImportedRun`. The keys are a stored format, and never change.
STORED_KEYS = {
    "digest": "digest",
    "origin": "origin",
    "structure_kind": "kind",
    "formula": "formula",
    "physics": "physics",
    "energy": "energy",
    "end_geometry": "geometry",
    "start_geometry": "start",
    "force": "force",
    "force_tolerance": "force_tolerance",
    "magnetization": "magnetisation",
    "step_count": "steps",
    "version": "version",
    "is_convergence_checked": "checked",
    "has_confirmed_settings": "vouched",
    "marker_key": "marker",
    "issued_positions": "issued_positions",
    "is_first_call": "first_call",
    "species": "species",
    "has_campaign_settings": "own",
    "matched_name": "match",
    "surface": "surface",
    "job_key": "job",
    "simulator_settings": "settings",
    "label": "label",
    "anomaly": "anomaly",
    "reason": "reason",
    "pool_size": "pool_size",
}


class StructureKind(StrEnum):
    """What the geometry of a run is. Runs are classified in this order, references first."""

    BULK = "bulk"
    GAS = "gas"
    SLAB = "slab"
    ADSORBED = "adsorbed"
    OTHER = "other"

    @property
    def has_slab(self) -> bool:
        """Whether the structure is a slab, with or without an adsorbate."""
        return self in (StructureKind.SLAB, StructureKind.ADSORBED)


class TrainingLabel(NamedTuple):
    """An adsorbed slab that is paired with its clean slab. It is stored as a list, in this order.

    Its gas references are looked up later, as they may be imported after it.

    Attributes:
        frame: The encoded geometry: upright, tagged, and as close to an unrelaxed start as is known.
        adsorbate: The campaign's name of the adsorbate, or else its SMILES.
        formula: The chemical formula of the adsorbate.
        smiles: The SMILES of the adsorbate with its surface bonds.
        slab_energy: Total energy of the clean slab in eV.
        slab_origin: Where the clean slab was read.
        has_campaign_settings: Whether both slabs have the campaign's physical settings.
    """

    frame: str
    adsorbate: str
    formula: str
    smiles: str
    slab_energy: float
    slab_origin: str
    has_campaign_settings: bool


@dataclass(eq=False)
class ImportedRun:
    """A run from outside the campaign: what its files record, and how it was classified."""

    digest: str  # identifies the run by its geometry, energy and settings
    origin: str
    structure_kind: StructureKind
    formula: str
    physics: PhysicalSettings
    energy: float  # eV
    end_geometry: str  # encoded; `atoms` decodes it on first use
    start_geometry: str | None = None
    force: float | None = None  # eV/Å
    force_tolerance: float | None = None  # eV/Å
    magnetization: float | None = None  # μB
    step_count: int = 0
    version: str | None = None
    is_convergence_checked: bool = True
    has_confirmed_settings: bool = False  # the user states that unrecorded settings are the campaign's
    marker_key: JobKey | None = None  # the job that it was issued as
    issued_positions: list[list[float]] | None = None  # Å; the start of that job, unless it is `Job.atoms`
    is_first_call: bool = False  # it is that job's requested single point, and is not relaxed

    # Set by the classification.
    species: str | None = None  # SMILES of the molecule or adsorbate
    has_campaign_settings: bool = False
    matched_name: str | None = None  # the candidate, surface, gas or crystal with its structure
    surface: str | None = None  # the campaign's surface that it is on
    job_key: JobKey | None = None  # the job whose result or first call it is
    simulator_settings: Settings | None = None  # of the simulator when it became a result
    label: TrainingLabel | None = None
    anomaly: str | None = None
    reason: str | None = None  # why it is not a result
    pool_size: int = -1  # number of candidates when it was last matched

    # The force calls in the frame of `atoms`. Only a newly parsed run has them: the record omits them.
    trajectory: Sequence[Step] = ()

    @cached_property
    def atoms(self) -> Atoms:
        """The final geometry."""
        return decode_atoms(self.end_geometry)

    def to_record(self) -> dict[str, Any]:
        """Return the JSON-serializable record, under `STORED_KEYS`."""
        return {key: getattr(self, name) for name, key in STORED_KEYS.items()}

    @classmethod
    def from_record(cls, record: dict[str, Any]) -> ImportedRun:
        """Return the run that `to_record` gave `record` for, after a JSON round trip."""
        values = {name: record[key] for name, key in STORED_KEYS.items() if key in record}
        values["structure_kind"] = StructureKind(values["structure_kind"])
        for name in ("marker_key", "job_key"):
            values[name] = values[name] and tuple(values[name])
        values["label"] = values["label"] and TrainingLabel(*values["label"])
        return cls(**values)


def read_imported_runs(store: Store) -> list[ImportedRun]:
    """Return the runs in the archive of `store`, in the order of their import."""
    rows = store.connection.execute("SELECT record FROM archive ORDER BY id")
    return [ImportedRun.from_record(json.loads(text)) for (text,) in rows]


def write_archive_records(store: Store, records: list[dict[str, Any]]) -> None:
    """Insert or update `records` by digest.

    A run that is a job's result stays one, even if a concurrent import classified it otherwise.
    """
    store.connection.executemany(
        "INSERT INTO archive (digest, origin, record) VALUES (?, ?, ?) ON CONFLICT (digest) DO UPDATE SET "
        "origin = excluded.origin, record = excluded.record "
        "WHERE json_extract(record, '$.job') IS NULL OR json_extract(excluded.record, '$.job') IS NOT NULL",
        [(record["digest"], record["origin"], json.dumps(record)) for record in records],
    )
