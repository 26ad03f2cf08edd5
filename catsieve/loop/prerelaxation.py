"""Relaxing candidates on a potential: dividing them into batches, the job for one batch, and its result.

A job's task and its result's facts are JSON, so that any worker can run it. The potential caches each
relaxation. A whole result is cached as well, because finding anomalies and equal minima takes far longer
than reading the relaxations.
"""

import base64
import hashlib
import json
import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from ase import Atoms
from ase.data import chemical_symbols

from catsieve.core.atoms_json import decode_atoms, encode_atoms
from catsieve.core.files import get_cache_directory
from catsieve.core.job_kinds import ADSORBED, PRERELAXATION
from catsieve.core.jobs import Allocation, Job, Result
from catsieve.core.records import read_record, write_record
from catsieve.energetics.references import (
    DEFAULT_REFERENCE_GASES,
    GasReferenceScheme,
    Reaction,
    ReferenceConfig,
)
from catsieve.potentials.relaxation import RELAXATION_VERSION, relax_structures
from catsieve.potentials.relaxation_cache import RelaxedStructure
from catsieve.potentials.sources import PotentialSource
from catsieve.simulators.anomalies import find_anomaly
from catsieve.storage.prerelaxations import decode_prerelaxation, encode_prerelaxation
from catsieve.structures.adsorbate_matching import is_same_adsorbate
from catsieve.structures.pool import MODIFICATION_COLUMNS, Pool, RowIndices, add_adsorbate
from catsieve.structures.prerelaxation import Prerelaxation
from catsieve.structures.symmetry import SLAB_SYMMETRY_TOLERANCE_ANGSTROM, find_upright_operations

BATCH_ROW_COUNT = 128  # enough to amortize loading the potential in a new process
GAS_VACUUM_ANGSTROM = 6.0
# Two starts reached one minimum if they agree within both. The relaxations are converged only loosely.
SAME_MINIMUM_EV = 0.05
SAME_MINIMUM_ANGSTROM = 0.3  # for each adsorbate atom
CACHE_VERSION = 2  # raise it when the same task and relaxations would give another result


class _Start(NamedTuple):
    """A candidate in a task, where it is a list."""

    name: str
    group: str
    adsorbate: str
    slab: int  # an index into the task's slabs
    numbers: Sequence[int]  # of the adsorbate
    positions: Sequence[Sequence[float]]


class _Minimum(NamedTuple):
    """A minimum of the potential, as its first candidate reached it."""

    start: _Start  # with the relaxed positions
    energy: float


def prerelax_pool(
    pool: Pool,
    source: PotentialSource,
    rows: RowIndices | None = None,
    references: ReferenceConfig | None = None,
) -> Pool:
    """Return `pool` with its candidates relaxed on `source`, in this process.

    Args:
        pool: The candidates. Its pre-relaxations from the same potential and references are kept.
        source: The potential.
        rows: The rows to relax; by default, all.
        references: The [references] table that the energies are relative to; by default, an empty one.
    """
    references = references or {}
    is_same = (pool.potential_fingerprint, pool.potential_record.get("references")) == (
        source.fingerprint,
        references,
    )
    entries = dict(pool.prerelaxations) if is_same else {}
    pool = pool.with_prerelaxations(entries, source.to_record(), references)
    scheme = create_reference_scheme(pool, references)
    for batch in split_into_batches(pool, np.arange(len(pool)) if rows is None else rows):
        if missing_rows := [row for row in batch if row not in entries]:
            job = create_prerelaxation_job(pool, missing_rows, source, scheme)
            entries.update(zip(missing_rows, decode_result(run_prerelaxation_job(job)), strict=True))
    return pool


def create_reference_scheme(pool: Pool, references: ReferenceConfig) -> GasReferenceScheme:
    """Return the scheme of `references`, with 0 eV for an element that has none, as a replay's may."""
    symbols = {chemical_symbols[number] for number in pool.get_elements()}
    return GasReferenceScheme(
        dict.fromkeys(sorted(symbols - DEFAULT_REFERENCE_GASES.keys()), 0.0) | dict(references)
    )


def split_into_batches(pool: Pool, rows: RowIndices) -> list[list[int]]:
    """Return `rows` in batches of about BATCH_ROW_COUNT, with the groups in order of first appearance.

    Only a group that exceeds that size is divided.
    """
    rows = pd.unique(np.asarray(rows, int))
    group_codes = pd.factorize(pool.table["group"].take(rows))[0]
    order = np.argsort(group_codes, kind="stable")
    group_starts = np.searchsorted(group_codes[order], group_codes[order])
    batch_ids = group_starts // BATCH_ROW_COUNT + (np.arange(len(rows)) - group_starts) // BATCH_ROW_COUNT
    batches = np.split(rows[order], np.flatnonzero(np.diff(batch_ids)) + 1)
    return [batch.tolist() for batch in batches if len(batch)]


def create_prerelaxation_job(
    pool: Pool, rows: Sequence[int], source: PotentialSource, scheme: GasReferenceScheme
) -> Job:
    """Return the job that relaxes `rows`, and compares them with their groups' `pool.prerelaxations`."""
    groups = pool.table["group"]
    relaxed_rows = np.fromiter(pool.prerelaxations, int, len(pool.prerelaxations))
    peer_rows = np.sort(relaxed_rows[groups.take(relaxed_rows).isin(groups.take(rows).unique())]).tolist()
    slabs, described = _describe_rows(pool, [*rows, *peer_rows])
    starts = described[: len(rows)]
    minima = [
        _Minimum(start._replace(positions=entry.positions[-len(start.numbers) :].tolist()), entry.energy)
        for start, entry in zip(
            described[len(rows) :], map(pool.prerelaxations.__getitem__, peer_rows), strict=True
        )
        if entry.minimum == start.name and math.isfinite(entry.energy) and not entry.anomaly
    ]
    adsorbates = {start.adsorbate: start.numbers for start in starts}
    task = {
        "potential": source.to_record(),
        "slabs": [encode_atoms(slab) for slab in slabs],
        "starts": starts,
        "minima": minima,
        "gases": {job.name: encode_atoms(job.atoms) for job in scheme.create_gas_jobs(adsorbates)},
        "reactions": {
            name: [reaction.gases, reaction.constant]
            for name, reaction in scheme.get_reactions(adsorbates).items()
        },
    }
    return Job(
        PRERELAXATION.name, f"{len(rows)} from {starts[0].name} on {source.fingerprint}", slabs[0], task
    )


def run_prerelaxation_job(
    job: Job, directory: Path | None = None, allocation: Allocation | None = None
) -> Result:
    """Run a job from `create_prerelaxation_job`. After an interruption, the cache has its progress."""
    source = PotentialSource.from_record(job.task["potential"])
    identity = [CACHE_VERSION, RELAXATION_VERSION, {**job.task, "potential": source.fingerprint}]
    digest = hashlib.sha256(json.dumps(identity, sort_keys=True).encode()).hexdigest()
    cache_path = get_cache_directory() / "prerelaxations" / f"{digest[:32]}.json"
    with suppress(OSError):
        if record := read_record(cache_path):
            return Result.from_record(record)

    starts = [_Start(*fields) for fields in job.task["starts"]]
    slabs = [decode_atoms(text) for text in job.task["slabs"]]
    gases = {name: decode_atoms(text) for name, text in job.task["gases"].items()}
    for gas in gases.values():
        gas.center(GAS_VACUUM_ANGSTROM)
    candidates = [add_adsorbate(slabs[start.slab], start.numbers, start.positions) for start in starts]
    structures = {
        **{("candidate", index): atoms for index, atoms in enumerate(candidates)},
        **{("slab", start.slab): slabs[start.slab] for start in starts},
        **{("gas", name): atoms for name, atoms in gases.items()},
    }
    relaxed = dict(zip(structures, relax_structures(source, list(structures.values())), strict=True))
    gas_energies = {name: relaxed["gas", name].energy for name in gases}

    entries = []
    for index, (start, atoms) in enumerate(zip(starts, candidates, strict=True)):
        gas_coefficients, constant = job.task["reactions"][start.adsorbate]
        gas_energy = Reaction(gas_coefficients, constant, "").compute_reference_energy(gas_energies)
        outcomes = relaxed["candidate", index], relaxed["slab", start.slab]
        entries.append(_create_entry(start.name, atoms, *outcomes, gas_energy))
    minima = [_Minimum(_Start(*fields), energy) for fields, energy in job.task["minima"]]
    result = Result(
        "done",
        force_calls=sum(outcome.force_calls for outcome in relaxed.values()),
        facts={
            "candidates": [_encode_entry(entry) for entry in _merge_minima(starts, entries, slabs, minima)]
        },
    )
    if all(math.isfinite(outcome.start_energy) for outcome in relaxed.values()):  # a failure may be transient
        with suppress(OSError):
            cache_path.parent.mkdir(parents=True, exist_ok=True)
            write_record(cache_path, result.to_record())
    return result


def decode_result(result: Result) -> list[Prerelaxation]:
    """Return the pre-relaxation of each of a finished job's rows."""
    return [
        decode_prerelaxation(*scalars, *map(base64.b64decode, arrays))
        for scalars, arrays in result.facts["candidates"]
    ]


def create_failed_entry(name: str, start: Atoms) -> Prerelaxation:
    """Return the entry of the candidate `name`, whose geometry `start` could not be relaxed."""
    return Prerelaxation(math.nan, math.nan, start.positions, np.empty(0), False, None, name)


def _describe_rows(pool: Pool, rows: Sequence[int]) -> tuple[list[Atoms], list[_Start]]:
    """Return the distinct clean slabs of `rows`, and a start for each row."""
    slabs: list[Atoms] = []
    slab_indices: dict[tuple[int, ...], int] = {}
    starts = []
    table = pool.table.take(rows)[["name", "group", "adsorbate", "placement", *MODIFICATION_COLUMNS]]
    for row, name, group, adsorbate, placement_id, *modifications in table.itertuples(name=None):
        placement = pool.placements[placement_id]
        slab_index = slab_indices.setdefault((placement.slab, *modifications), len(slabs))
        if slab_index == len(slabs):
            slabs.append(pool.build_clean_slab(row))
        starts.append(
            _Start(
                name, group, adsorbate, slab_index, placement.numbers.tolist(), placement.positions.tolist()
            )
        )
    return slabs, starts


def _create_entry(
    name: str, start: Atoms, relaxed: RelaxedStructure, slab: RelaxedStructure, gas_energy: float
) -> Prerelaxation:
    reference_energy = slab.energy + gas_energy
    if not math.isfinite(relaxed.energy - reference_energy):
        return create_failed_entry(name, start)
    end = start.copy()
    end.positions = relaxed.positions
    return Prerelaxation(
        energy=float(relaxed.energy - reference_energy),
        start_energy=float(relaxed.start_energy - reference_energy),
        positions=relaxed.positions,
        features=relaxed.features,
        is_converged=bool(relaxed.is_converged),
        anomaly=find_anomaly(ADSORBED, start, end),
        minimum=name,
        feature_changes=relaxed.feature_sums - slab.feature_sums,
    )


def _merge_minima(
    starts: list[_Start], entries: list[Prerelaxation], slabs: list[Atoms], minima: list[_Minimum]
) -> Iterator[Prerelaxation]:
    """Yield `entries`, each with the first of `minima` or of the earlier entries that it coincides with."""
    get_operations = cache(
        lambda index: find_upright_operations(slabs[index], SLAB_SYMMETRY_TOLERANCE_ANGSTROM)
    )

    def is_same_minimum(first: _Minimum, second: _Minimum) -> bool:
        slab_index = first.start.slab
        if (first.start.group, slab_index) != (second.start.group, second.start.slab):
            return False
        if abs(first.energy - second.energy) > SAME_MINIMUM_EV:
            return False
        first_atoms, second_atoms = (
            Atoms(start.numbers, start.positions, cell=slabs[slab_index].cell) for start, _ in (first, second)
        )
        return is_same_adsorbate(first_atoms, second_atoms, get_operations(slab_index), SAME_MINIMUM_ANGSTROM)

    for start, entry in zip(starts, entries, strict=True):
        if entry.anomaly or math.isnan(entry.energy):
            yield entry
            continue
        reached = _Minimum(
            start._replace(positions=entry.positions[-len(start.numbers) :].tolist()), entry.energy
        )
        known = next((minimum for minimum in minima if is_same_minimum(minimum, reached)), None)
        if known is None:
            minima.append(reached)
        yield replace(entry, minimum=(known or reached).start.name)


def _encode_entry(entry: Prerelaxation) -> list[Any]:
    values = encode_prerelaxation(entry)
    scalars = [value for value in values if not isinstance(value, bytes)]
    return [scalars, [base64.b64encode(value).decode() for value in values[len(scalars) :]]]
