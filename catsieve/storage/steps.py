"""The positions, energy and forces of every DFT force call, by job or by added run."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from ase import Atoms

from catsieve.core.atoms_json import decode_atoms, encode_atoms
from catsieve.core.job_kinds import JobKey
from catsieve.core.jobs import Step
from catsieve.storage.store import Store

ADDED_ROLE = "added"  # with its digest, the key of an added run that is no job's result


class Trajectory(NamedTuple):
    """The force calls of one run."""

    key: JobKey
    retry: int
    atoms: Atoms  # gives the elements, cell, tags and constraints of every step
    steps: tuple[Step, ...]


def write_steps(store: Store, key: JobKey, atoms: Atoms, steps: Sequence[Step], retry: int = 0) -> None:
    """Replace the stored steps of try number `retry` at the job `key`, unless `steps` is empty."""
    if steps:
        records = np.array([tuple(step) for step in steps], _get_step_dtype(len(atoms)))
        row = *key, retry, encode_atoms(atoms), records.tobytes()
        store.connection.execute("REPLACE INTO steps VALUES (?, ?, ?, ?, ?)", row)


def write_job_steps(store: Store, key: JobKey, steps: Sequence[Step]) -> None:
    """Store the `steps`, if any, of the current try at the stored job `key`."""
    if steps:
        job = store.read_job(key)
        write_steps(store, key, job.atoms, steps, job.retry)


def read_steps(store: Store, key: JobKey, retry: int = 0) -> tuple[Step, ...]:
    """Return the stored steps of try number `retry` at the job `key`, oldest first."""
    query = """
        SELECT steps, json_array_length(atoms, '$.numbers') FROM steps
        WHERE role = ? AND name = ? AND retry = ?
    """
    row = store.connection.execute(query, (*key, retry)).fetchone()
    return _decode_steps(*row) if row else ()


def count_steps(store: Store) -> int:
    """Return the number of stored steps, without decoding any."""
    query = "SELECT total(length(steps) / (? + ? * json_array_length(atoms, '$.numbers'))) FROM steps"
    fixed_bytes = _get_step_dtype(0).itemsize
    bytes_per_atom = _get_step_dtype(1).itemsize - fixed_bytes
    return int(store.connection.execute(query, (fixed_bytes, bytes_per_atom)).fetchone()[0])


def iter_trajectories(store: Store) -> Iterator[Trajectory]:
    """Yield every stored run, in the order of their latest steps."""
    query = "SELECT role, name, retry, atoms, steps FROM steps ORDER BY rowid"
    for role, name, retry, atoms_json, data in store.connection.execute(query):
        atoms = decode_atoms(atoms_json)
        yield Trajectory((role, name), retry, atoms, _decode_steps(data, len(atoms)))


def _get_step_dtype(atom_count: int) -> np.dtype:
    shape = (atom_count, 3)
    return np.dtype(
        [("positions", "<f8", shape), ("energy", "<f8"), ("forces", "<f8", shape), ("rough", "?")]
    )


def _decode_steps(data: bytes, atom_count: int) -> tuple[Step, ...]:
    records = np.frombuffer(data, _get_step_dtype(atom_count))
    return tuple(
        Step(positions.copy(), float(energy), forces.copy(), bool(is_rough))
        for positions, energy, forces, is_rough in records
    )
