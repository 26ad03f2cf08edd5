"""The campaign's potential, the candidates' relaxations on it, and the cost of its jobs.

Pre-relaxations are stored by the potential's fingerprint, and every reader returns those of only one.
"""

import json
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from catsieve.core.job_kinds import JobKey
from catsieve.core.jobs import Result
from catsieve.energetics.references import ReferenceConfig
from catsieve.storage.potential_versions import read_outcomes
from catsieve.storage.store import Store
from catsieve.structures.prerelaxation import Prerelaxation

if TYPE_CHECKING:  # `status` must not import pandas
    from catsieve.structures.pool import Pool

SINGLE_DTYPE = np.dtype("<f4")
HALF_DTYPE = np.dtype("<f2")
# With a NULL parameter, this selects the campaign's potential.
FINGERPRINT_CONDITION = "fingerprint = coalesce(?, (SELECT source ->> '$.fingerprint' FROM potential))"


class StoredPotential(NamedTuple):
    """The potential whose pre-relaxations the campaign uses."""

    source: dict[str, Any]  # the record of a `PotentialSource`
    weight: float | None  # that it had earned at the latest plan, 0 to about 1
    references: ReferenceConfig  # that its adsorption energies are relative to


class PrerelaxationColumns(NamedTuple):
    """The scalar fields of each `Prerelaxation`, for the pool `rows` in ascending order."""

    rows: np.ndarray
    energy: np.ndarray
    is_converged: np.ndarray
    anomaly: list[str | None]
    minimum: list[str]


def read_potential(store: Store) -> StoredPotential | None:
    """Return the campaign's potential, or None if it runs without one."""
    row = store.connection.execute("SELECT source, weight, reference_config FROM potential").fetchone()
    return StoredPotential(json.loads(row[0]), row[1], json.loads(row[2])) if row else None


def write_potential(store: Store, source: Mapping[str, Any] | None, references: ReferenceConfig) -> None:
    """Make the record `source` the campaign's potential, with energies on the [references] `references`.

    If its fingerprint or `references` differs from the stored one, every pre-relaxation is deleted.
    """
    reference_json = json.dumps(dict(references), sort_keys=True)
    query = "SELECT weight FROM potential WHERE source ->> '$.fingerprint' = ? AND reference_config = ?"
    with store.transaction():
        unchanged = (
            source and store.connection.execute(query, (source["fingerprint"], reference_json)).fetchone()
        )
        store.connection.execute("DELETE FROM potential")
        if not unchanged:
            store.connection.execute("DELETE FROM prerelaxations")
        if source:
            row = json.dumps(source), reference_json, unchanged[0] if unchanged else None
            store.connection.execute("INSERT INTO potential VALUES (?, ?, ?)", row)


def write_potential_weight(store: Store, weight: float) -> None:
    """Record the `weight` that the campaign's potential has earned."""
    store.connection.execute("UPDATE potential SET weight = ?", (weight,))


def write_prerelaxations(store: Store, fingerprint: str, prerelaxations: Mapping[int, Prerelaxation]) -> None:
    """Store the `prerelaxations`, by pool row, of the potential with `fingerprint`."""
    rows = ((fingerprint, row, *encode_prerelaxation(entry)) for row, entry in prerelaxations.items())
    store.connection.executemany("REPLACE INTO prerelaxations VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?)", rows)


def delete_other_prerelaxations(store: Store, fingerprints: list[str]) -> None:
    """Delete the pre-relaxations of every potential that is not among `fingerprints`."""
    delete = "DELETE FROM prerelaxations WHERE fingerprint NOT IN (SELECT value FROM json_each(?))"
    store.connection.execute(delete, (json.dumps(fingerprints),))


def read_prerelaxations(
    store: Store, rows: np.ndarray | list[int] | None = None, fingerprint: str | None = None
) -> dict[int, Prerelaxation]:
    """Return pre-relaxations by pool row.

    Args:
        store: The campaign's store.
        rows: The pool rows to read; by default, all.
        fingerprint: That of the potential; by default, of the campaign's.
    """
    query = f"""
        SELECT row, energy, start_energy, is_converged, anomaly, minimum, positions, features, feature_changes
        FROM prerelaxations WHERE {FINGERPRINT_CONDITION}
    """
    parameters = [fingerprint]
    if rows is not None:
        query += " AND row IN (SELECT value FROM json_each(?))"
        parameters.append(json.dumps(np.asarray(rows, int).tolist()))
    return {
        row: decode_prerelaxation(*fields) for row, *fields in store.connection.execute(query, parameters)
    }


def read_prerelaxation_columns(store: Store) -> PrerelaxationColumns:
    """Return the scalar fields of the campaign's pre-relaxations, without decoding any geometry."""
    query = f"""
        SELECT row, energy, is_converged, anomaly, minimum FROM prerelaxations
        WHERE {FINGERPRINT_CONDITION} ORDER BY row
    """
    records = store.connection.execute(query, (None,)).fetchall()
    rows, energy, is_converged, anomaly, minimum = zip(*records, strict=True) if records else [()] * 5
    return PrerelaxationColumns(
        np.array(rows, int), np.array(energy, float), np.array(is_converged, bool), [*anomaly], [*minimum]
    )


def attach_prerelaxations(store: Store, pool: Pool, rows: np.ndarray | None = None) -> Pool:
    """Return `pool`, which holds the stored `rows` (by default, all), with its stored pre-relaxations."""
    potential = read_potential(store)
    if potential is None:
        return pool
    entries = read_prerelaxations(store, rows)
    if rows is not None:
        entries = {index: entries[row] for index, row in enumerate(rows.tolist()) if row in entries}
    return pool.with_prerelaxations(entries, potential.source, potential.references)


def add_background_result(store: Store, key: JobKey, result: Result) -> None:
    """Record the outcome and the cost of one run of the background job `key`."""
    row = *key, result.state, float(result.core_seconds), int(result.force_calls)
    store.connection.execute("INSERT INTO background_jobs VALUES (?, ?, ?, ?, ?)", row)


def count_background_failures(store: Store, key: JobKey) -> int:
    """Return how many runs of the background job `key` have failed."""
    query = "SELECT count(*) FROM background_jobs WHERE role = ? AND name = ? AND state != 'done'"
    return store.connection.execute(query, key).fetchone()[0]


def read_potential_usage(store: Store) -> dict[str, Any] | None:
    """Return the potential's label, weight, pre-relaxed candidate count and cost, or None without one."""
    potential = read_potential(store)
    if potential is None:
        return None
    query = f"""
        SELECT (SELECT count(*) FROM prerelaxations WHERE {FINGERPRINT_CONDITION}),
        total(force_calls), total(core_seconds) FROM background_jobs
    """
    outcomes = read_outcomes(store.directory, potential.source["fingerprint"])
    row_count, force_calls, core_seconds = store.connection.execute(query, (None,)).fetchone()
    return {
        "model": potential.source["label"],
        "weight": potential.weight,
        "fine_tuned": any(outcome.is_adopted for outcome in outcomes),
        "prerelaxed": row_count,
        "force_calls": int(force_calls),
        "core_hours": core_seconds / 3600,
    }


def encode_prerelaxation(entry: Prerelaxation) -> tuple[Any, ...]:
    """Return the arguments of `decode_prerelaxation` for `entry`, which are the table's columns."""
    return (
        entry.energy,
        entry.start_energy,
        entry.is_converged,
        entry.anomaly,
        entry.minimum,
        entry.positions.astype(SINGLE_DTYPE).tobytes(),
        entry.features.astype(HALF_DTYPE).tobytes(),
        entry.feature_changes.astype(SINGLE_DTYPE).tobytes(),
    )


def decode_prerelaxation(
    energy: float | None,
    start_energy: float | None,
    is_converged: int,
    anomaly: str | None,
    minimum: str,
    positions: bytes,
    features: bytes,
    feature_changes: bytes,
) -> Prerelaxation:
    """Return the entry with these stored values. SQLite stores NaN as NULL."""
    return Prerelaxation(
        energy=np.nan if energy is None else energy,
        start_energy=np.nan if start_energy is None else start_energy,
        positions=np.frombuffer(positions, SINGLE_DTYPE).reshape(-1, 3).astype(float),
        features=np.frombuffer(features, HALF_DTYPE).copy(),
        is_converged=bool(is_converged),
        anomaly=anomaly,
        minimum=minimum,
        feature_changes=np.frombuffer(feature_changes, SINGLE_DTYPE).copy(),
    )
