"""The campaign's SQLite store. The holder of the driver lock writes it; any process may read it meanwhile."""

import json
import sqlite3
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing, contextmanager
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np

from catsieve import __version__
from catsieve.core.atoms_json import decode_atoms, encode_atoms
from catsieve.core.errors import InputError
from catsieve.core.job_kinds import JOB_KINDS, JobKey
from catsieve.core.jobs import Job, Result
from catsieve.energetics.references import Reaction
from catsieve.storage import database
from catsieve.storage.records import DriverSession, Pick, Screening

RESULT_COLUMNS = (
    "state, total_energy, reason, notes, core_seconds, force_calls, attempts, "
    "estimated_energy, estimate_sigma"
)
PAUSE_COLUMNS = "estimated_energy, estimate_sigma, paused_seconds, paused_calls, paused_attempts"
NO_PAUSE = "NULL, NULL, 0, 0, 0"
# The column of the `picks` table that stores each field of `Pick`.
PICK_COLUMNS = {
    "row": "row",
    "name": "name",
    "adsorbate": "adsorbate",
    "slab": "slab",
    "order": "order",
    "round": "round",
    "label_count": "labels",
    "predicted_energy": "expected",
    "predicted_sigma": "spread",
    "reason": "why",
}
_PICK_COLUMN_LIST = ", ".join(f'"{PICK_COLUMNS[field]}"' for field in Pick._fields)


class CampaignNotFoundError(InputError):
    """No campaign has been started in the directory."""

    def __init__(self, directory: Path) -> None:
        super().__init__(f"there is no campaign in {directory}; begin it with `campaign start`")


class Store:
    """Reads and writes the tables of `schema/`. `stored_pool` and `pool_columns` handle the pool's tables.

    Candidate states and adsorption energies are not stored: `CampaignState` derives them.
    """

    def __init__(self, directory: Path, connection: sqlite3.Connection) -> None:
        self.directory = directory
        self.connection = connection
        self._session_id: int | None = None

    @classmethod
    def create(cls, directory: Path) -> Store:
        """Create an empty, writable store in `directory`."""
        return cls(directory, database.create_database(directory))

    @classmethod
    def open(cls, directory: Path, write: bool = False) -> Store | None:
        """Open the store in `directory`: as a read-only snapshot, unless `write`.

        Returns:
            The store, or None if no campaign has been started there.

        Raises:
            StoreDamagedError: A campaign has been started, and the file is missing or cannot be opened.
            InputError: The file has a newer format.
        """
        connection = database.open_database(directory, write)
        return cls(directory, connection) if connection else None

    def close(self) -> None:
        self.connection.close()

    def copy_to_memory(self, directory: Path) -> Store:
        """Close this store, and return a writable in-memory copy whose derived files are in `directory`."""
        return Store(directory, database.copy_to_memory(self.connection))

    @contextmanager
    def transaction(self) -> Iterator[None]:
        """Commit the block's writes atomically. A nested call joins the outer one; a snapshot needs none."""
        if self.connection.in_transaction or isinstance(self.connection, database.SnapshotConnection):
            yield
            return
        with self.connection:
            self.connection.execute("BEGIN")
            yield

    def is_blank(self) -> bool:
        """Return whether all of the content can be derived from the config again."""
        return not any(map(self._has_rows, ("jobs", "archive", "pins", "vetoes")))

    def has_pool(self) -> bool:
        """Return whether any candidate is stored."""
        return self._has_rows("pool")

    def has_submitted_jobs(self) -> bool:
        """Return whether the campaign has submitted a calculation itself, as opposed to importing results."""
        return self._has_rows("jobs WHERE charged")

    def has_binding_jobs(self) -> bool:
        """Return whether a job has given an energy under the stored settings, or may yet give one."""
        is_simulated = "role NOT IN (SELECT value FROM json_each(?))"
        from_clause = (
            f"jobs WHERE state IN ('running', 'paused') OR total_energy IS NOT NULL AND {is_simulated}"
        )
        return self._has_rows(from_clause, _encode_runner_roles())

    # Driver sessions

    def read_sessions(self) -> list[DriverSession]:
        """Return every `start` and `resume`, oldest first."""
        query = "SELECT config, settings, seconds, stop_reason, version, started FROM runs ORDER BY id"
        return [
            DriverSession(json.loads(config), json.loads(settings), *other_fields)
            for config, settings, *other_fields in self.connection.execute(query)
        ]

    def begin_session(self, config: Mapping[str, Any], settings: Mapping[str, Any]) -> None:
        """Record a new session with the resolved `config` and the simulator's `settings`."""
        insert = "INSERT INTO runs (version, config, settings) VALUES (?, ?, ?)"
        cursor = self.connection.execute(insert, (__version__, json.dumps(config), json.dumps(settings)))
        self._session_id = cursor.lastrowid

    def update_session(self, seconds: float, stop_reason: str | None = None) -> None:
        """Record the wall time in `seconds`, and the `stop_reason`, of the session that this object began."""
        update = "UPDATE runs SET seconds = ?, stop_reason = ? WHERE id = ?"
        self.connection.execute(update, (seconds, stop_reason, self._session_id))

    def clear_unused_settings(self) -> None:
        """Clear the sessions' settings if they gave only failures, so that the next session may differ."""
        if not self.has_binding_jobs():
            self.connection.execute("UPDATE runs SET settings = '{}'")

    def read_confidence_history(self) -> list[tuple[int, float]]:
        """Return pairs of a finished calculation count and the confidence in the answer, by count."""
        query = "SELECT calculations, confidence FROM history ORDER BY calculations"
        return self.connection.execute(query).fetchall()

    def write_confidence(self, calculation_count: int, confidence: float) -> None:
        """Record the `confidence` in the answer after `calculation_count` finished calculations."""
        self.connection.execute("REPLACE INTO history VALUES (?, ?)", (calculation_count, confidence))

    # Reference reactions

    def read_reactions(self) -> dict[str, Reaction]:
        """Return each adsorbate's reference reaction. A replay has none."""
        query = "SELECT adsorbate, gases, constant, equation FROM reactions ORDER BY adsorbate"
        return {
            adsorbate: Reaction(json.loads(gases), constant, equation)
            for adsorbate, gases, constant, equation in self.connection.execute(query)
        }

    def write_reactions(self, reactions: Mapping[str, Reaction]) -> None:
        """Insert or replace `reactions`, by adsorbate."""
        rows = [
            (adsorbate, json.dumps(reaction.gases), reaction.constant, reaction.equation)
            for adsorbate, reaction in reactions.items()
        ]
        self.connection.executemany("REPLACE INTO reactions VALUES (?, ?, ?, ?)", rows)

    # Vetoes, pins and picks

    def read_vetoes(self, reason: str | None = None, among: list[int] | None = None) -> dict[int, str]:
        """Return the veto reason by pool row, optionally for one `reason` or only `among` some rows."""
        query = "SELECT row, reason FROM vetoes WHERE reason = coalesce(?, reason)"
        if among is None:
            return dict(self.connection.execute(query, (reason,)))
        query += " AND row IN (SELECT value FROM json_each(?))"
        return dict(self.connection.execute(query, (reason, json.dumps(among))))

    def read_vetoed_rows(self) -> np.ndarray:
        """Return the vetoed pool rows without a Python loop, since a narrowed space can have a million."""
        (rows,) = self.connection.execute("SELECT group_concat(row) FROM vetoes").fetchone()
        return np.fromstring(rows or "", int, sep=",")

    def replace_vetoes(self, reason: str, rows: Iterable[int]) -> None:
        """Make `rows` the only pool rows that are vetoed for `reason`."""
        self.connection.execute("DELETE FROM vetoes WHERE reason = ?", (reason,))
        self.connection.executemany("INSERT INTO vetoes VALUES (?, ?)", ((int(row), reason) for row in rows))

    def read_pins(self) -> set[int]:
        """Return the pinned pool rows."""
        return {row for (row,) in self.connection.execute("SELECT row FROM pins")}

    def replace_pins(self, rows: Iterable[int]) -> None:
        """Make `rows` the only pinned pool rows."""
        self.connection.execute("DELETE FROM pins")
        self.connection.executemany("INSERT INTO pins VALUES (?)", ((int(row),) for row in rows))

    def read_picks(self) -> list[Pick]:
        """Return every pick, in order of selection."""
        query = f'SELECT {_PICK_COLUMN_LIST} FROM picks ORDER BY "order"'
        return [Pick(*row) for row in self.connection.execute(query)]

    def add_picks(self, picks: Iterable[Pick]) -> None:
        """Insert `picks`, whose pool rows must not have been picked before."""
        placeholders = ", ".join("?" * len(PICK_COLUMNS))
        self.connection.executemany(f"INSERT INTO picks ({_PICK_COLUMN_LIST}) VALUES ({placeholders})", picks)

    def read_screenings(self) -> dict[str, Screening]:
        """Return the screening of each pick that has had a limit on its force calls, by name."""
        query = "SELECT name, max_force_calls, first_estimate, first_sigma FROM screenings"
        return {name: Screening(*fields) for name, *fields in self.connection.execute(query)}

    def write_screening(self, name: str, screening: Screening) -> None:
        """Insert or replace the `screening` of the pick `name`."""
        self.connection.execute("REPLACE INTO screenings VALUES (?, ?, ?, ?)", (name, *screening))

    # Jobs and results. The state 'again' marks a job that is to be retried, which counts as not submitted.

    def read_results(self) -> dict[JobKey, Result | None]:
        """Return the result of every submitted job, without geometry or facts; None while it runs."""
        query = f"SELECT role, name, {RESULT_COLUMNS} FROM jobs WHERE state != 'again' ORDER BY id"
        return {
            (role, name): None if state == "running" else _decode_result(state, *other_columns)
            for role, name, state, *other_columns in self.connection.execute(query)
        }

    def read_pauses(self) -> dict[JobKey, Result]:
        """Return the estimate and the cost at the latest pause of each job that is paused or continues."""
        query = f"SELECT role, name, {PAUSE_COLUMNS} FROM jobs WHERE state = 'paused' OR paused_calls"
        return {
            (role, name): Result(
                "paused",
                core_seconds=core_seconds,
                force_calls=force_calls,
                attempts=attempts,
                estimated_energy=energy,
                estimate_sigma=sigma,
            )
            for role, name, energy, sigma, core_seconds, force_calls, attempts in self.connection.execute(
                query
            )
        }

    def read_result(self, key: JobKey) -> Result:
        """Return the result of the finished job `key`, with its geometry and facts, but not its steps.

        A job that continues has the state "running", and otherwise the result at its pause.
        """
        return _decode_result(*self._read_job_columns(f"{RESULT_COLUMNS}, relaxed, facts", key))

    def read_job(self, key: JobKey) -> Job:
        """Return the job `key` as it was submitted, with no hint but `max_force_calls`."""
        start, task, retry, limit = self._read_job_columns("start, task, retry, max_force_calls", key)
        return Job(*key, decode_atoms(start), json.loads(task), retry, max_force_calls=limit)

    def read_origins(self) -> dict[JobKey, str]:
        """Return the path of each job's imported result."""
        rows = self.connection.execute("SELECT role, name, origin FROM jobs WHERE origin IS NOT NULL")
        return {(role, name): origin for role, name, origin in rows}

    def read_archive_origins(self) -> list[str]:
        """Return the distinct paths of all imported runs, including those that are no job's result."""
        return [origin for (origin,) in self.connection.execute("SELECT DISTINCT origin FROM archive")]

    def read_uncharged_jobs(self) -> set[JobKey]:
        """Return the submitted jobs that `budget.calculations` does not count."""
        query = "SELECT role, name FROM jobs WHERE NOT charged AND state != 'again'"
        return set(self.connection.execute(query))

    def read_core_seconds(self) -> float:
        """Return the total cost of all jobs and their retries, in core-seconds."""
        return self.connection.execute("SELECT total(core_seconds) FROM jobs").fetchone()[0]

    def read_force_calls(self) -> int:
        """Return the force calls of all charged jobs and their retries."""
        return int(self.connection.execute("SELECT total(force_calls) FROM jobs WHERE charged").fetchone()[0])

    def read_code_versions(self) -> list[tuple[bool, str | None, int]]:
        """Return `(is_search, version, job_count)` for each code version that gave a converged result."""
        query = """
            SELECT role IN (SELECT value FROM json_each(?)), json_extract(facts, '$.version'), count(*)
            FROM jobs JOIN geometries ON job = id WHERE state IN ('done', 'anomalous') GROUP BY 1, 2
        """
        rows = self.connection.execute(query, (_encode_runner_roles(),))
        return [(bool(is_search), version, job_count) for is_search, version, job_count in rows]

    def add_job(self, job: Job, origin: str | None = None) -> Job:
        """Record `job` as running, and return it with its stored retry count.

        A job with an `origin`, the path of an imported run, is not charged to the budget.
        """
        self.connection.execute(
            "INSERT INTO jobs (role, name, origin, charged, max_force_calls) VALUES (?, ?, ?, ?, ?) "
            "ON CONFLICT (role, name) DO UPDATE "
            "SET state = 'running', origin = excluded.origin, max_force_calls = excluded.max_force_calls",
            (job.role, job.name, origin, job.kind.is_charged and origin is None, job.max_force_calls),
        )
        query = "SELECT id, retry FROM jobs WHERE role = ? AND name = ?"
        job_id, retry = self.connection.execute(query, job.key).fetchone()
        insert = "REPLACE INTO geometries (job, start, task) VALUES (?, ?, ?)"
        self.connection.execute(insert, (job_id, encode_atoms(job.atoms), _encode_json(job.task)))
        return Job(job.role, job.name, job.atoms, job.task, retry, max_force_calls=job.max_force_calls)

    def continue_job(self, job: Job) -> None:
        """Record the paused `job` as running up to its `max_force_calls`. It keeps its pause and origin."""
        update = "UPDATE jobs SET state = 'running', max_force_calls = ? WHERE role = ? AND name = ?"
        self.connection.execute(update, (job.max_force_calls, *job.key))

    def add_result(self, key: JobKey, result: Result) -> None:
        """Record the `result` of the job `key`, without its steps.

        Its cost replaces that of the job's pause, which it includes, and adds to that of earlier retries.
        """
        (job_id,) = self._read_job_columns("id", key)
        outcome = result.state, _to_float(result.total_energy), result.reason, json.dumps(result.notes)
        cost = float(result.core_seconds), int(result.force_calls), int(result.attempts)
        estimate = _to_float(result.estimated_energy), _to_float(result.estimate_sigma)
        pause = (*estimate, *cost) if result.state == "paused" else (None, None, 0, 0, 0)
        update = f"""
            UPDATE jobs SET (state, total_energy, reason, notes) = (?, ?, ?, ?),
            core_seconds = core_seconds + max(? - paused_seconds, 0),
            force_calls = force_calls + max(? - paused_calls, 0),
            attempts = attempts + max(? - paused_attempts, 0),
            ({PAUSE_COLUMNS}) = (?, ?, ?, ?, ?) WHERE id = ?
        """
        self.connection.execute(update, (*outcome, *cost, *pause, job_id))

        relaxed = None if result.atoms is None else encode_atoms(result.atoms)
        update = "UPDATE geometries SET relaxed = ?, facts = ? WHERE job = ?"
        self.connection.execute(update, (relaxed, _encode_json(result.facts), job_id))

    def restore_job(self, job: Job, result: Result | None) -> None:
        """Replace what is stored of `job`, its retry count and cost included. Without a `result`, it runs."""
        self.add_job(job)
        columns = f"retry, total_energy, reason, notes, core_seconds, force_calls, attempts, {PAUSE_COLUMNS}"
        update = f"UPDATE jobs SET ({columns}) = (?, NULL, NULL, '[]', 0, 0, 0, {NO_PAUSE})"
        self.connection.execute(f"{update} WHERE role = ? AND name = ?", (job.retry, *job.key))
        if result:
            self.add_result(job.key, result)

    def mark_for_retry(self, keys: Iterable[JobKey]) -> None:
        """Mark the finished jobs among `keys` as not submitted, and increment their retry counts."""
        update = f"""
            UPDATE jobs SET state = 'again', retry = retry + 1, ({PAUSE_COLUMNS}) = ({NO_PAUSE})
            WHERE state NOT IN ('again', 'running') AND role = ? AND name = ?
        """
        self.connection.executemany(update, keys)

    def _has_rows(self, from_clause: str, *parameters: str) -> bool:
        query = f"SELECT EXISTS (SELECT 1 FROM {from_clause})"
        return bool(self.connection.execute(query, parameters).fetchone()[0])

    def _read_job_columns(self, columns: str, key: JobKey) -> tuple:
        query = f"SELECT {columns} FROM jobs JOIN geometries ON job = id WHERE role = ? AND name = ?"
        return self.connection.execute(query, key).fetchone()


@contextmanager
def open_snapshot(directory: Path) -> Iterator[Store]:
    """Open a read-only snapshot of the store in `directory`, and close it after the block.

    Raises:
        CampaignNotFoundError: No campaign has been started there.
        StoreDamagedError: The file cannot be opened, or the block failed and the file is damaged.
    """
    store = Store.open(directory)
    if store is None:
        raise CampaignNotFoundError(directory)
    with closing(store):
        try:
            yield store
        except InputError, OSError:
            raise
        except Exception:  # a damaged value can cause any error, far from where it was read
            check_store(directory)
            raise


def check_store(directory: Path) -> None:
    """Read the whole store in `directory`, if it has one, and raise StoreDamagedError if it is damaged."""
    if connection := database.open_database(directory, write=False):
        with closing(connection):
            database.check_integrity(connection, directory)


def _decode_result(
    state: Any,
    total_energy: float | None,
    reason: str | None,
    notes: str,
    core_seconds: float,
    force_calls: int,
    attempts: int,
    estimated_energy: float | None,
    estimate_sigma: float | None,
    relaxed: str | None = None,
    facts: str | None = None,
) -> Result:
    return Result(
        state=state,
        total_energy=total_energy,
        atoms=decode_atoms(relaxed) if relaxed else None,
        reason=reason,
        notes=_decode_notes(notes),
        core_seconds=core_seconds,
        force_calls=force_calls,
        attempts=attempts,
        facts=json.loads(facts) if facts else {},
        estimated_energy=estimated_energy,
        estimate_sigma=estimate_sigma,
    )


def _to_float(value: float | None) -> float | None:
    """SQLite would store a NumPy float32 as a blob."""
    return None if value is None else float(value)


@lru_cache
def _decode_notes(notes: str) -> tuple[str, ...]:
    return tuple(json.loads(notes))


def _encode_json(value: Any) -> str:
    return json.dumps(value, default=lambda array: array.tolist())


def _encode_runner_roles() -> str:
    """Return, as JSON, the kinds that have a runner of their own instead of the campaign's simulator."""
    return json.dumps([kind.name for kind in JOB_KINDS.values() if kind.runner])
