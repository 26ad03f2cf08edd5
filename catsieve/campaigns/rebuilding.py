"""Rebuilding a damaged or missing store from its surviving rows, the job directories and the log.

The new store is assembled in memory and passes the checks of `resume` before it replaces the file.
"""

import logging
import re
import time
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from ase import Atoms
from ase.geometry import find_mic

from catsieve.campaigns.config import Config
from catsieve.campaigns.inputs import CampaignInputs
from catsieve.campaigns.running import synchronize_store
from catsieve.candidates.config import SurfacesConfig
from catsieve.candidates.source_factory import make_source
from catsieve.core.errors import InputError
from catsieve.core.former_defaults import FORMER_DEFAULTS
from catsieve.core.job_kinds import ADSORBED, BULK, CLEAN_SLAB, GAS, SEARCH, JobKey, list_job_kinds
from catsieve.core.jobs import Job, Result
from catsieve.core.records import read_record
from catsieve.loop.executors.attempts import OWNER_FILE
from catsieve.loop.executors.job_directory import JobDirectory
from catsieve.loop.lock import DriverLock
from catsieve.loop.source_sync import FAMILY_SELECTION_KEYS, OUT_OF_SPACE_VETO, SourceSynchronizer
from catsieve.simulators.file_fingerprints import pin_file_fingerprints
from catsieve.simulators.replay import ReplaySimulator
from catsieve.simulators.settings import Settings, check_settings_compatible
from catsieve.storage import database, forecast
from catsieve.storage.records import DriverSession, Pick, Screening, get_stripped_slab_name
from catsieve.storage.salvage import POOL_TABLES, SalvagedStore
from catsieve.storage.steps import write_steps
from catsieve.storage.store import CampaignNotFoundError, Store, check_store
from catsieve.storage.stored_pool import read_pool
from catsieve.structures.comparison import POSITION_TOLERANCE, are_arrays_close, is_same_structure
from catsieve.structures.pool import Pool

REBUILT_STOP_REASON = "the store was rebuilt"
LOGGED_RESULT_PATTERN = re.compile(
    r"^\S+ \S+ (?P<name>.+) (?:done|anomalous: implausible energy): (?P<energy>-?\d+\.\d+) eV", re.MULTILINE
)
LOG_PRECISION_EV = 6e-3  # the log rounds an implausible energy to two decimals
LOCATION_KEYS = ("modules", "pseudopotentials", "command", "environment")  # may change when files move
MAX_EXAMPLE_COUNT = 3  # names in a message

# What the user loses with each table that the job directories cannot restore.
LOSSES_BY_TABLE = {
    "pins": "pins (repeat `campaign pin`)",
    "vetoes": "vetoes (repeat `campaign veto`)",
    "archive": "added runs (repeat `campaign add`)",
    "runs": "earlier configs and wall time",
    "picks": "the reason and prediction of picks",
    "screenings": "the first estimates of calculated candidates",
    "steps": "the force calls of added runs",
    "history": "the history of the confidence",
}

log = logging.getLogger(__name__)


def rebuild_damaged_store(config: Config) -> bool:
    """Rebuild the store if it is damaged, or lacks the job directories beside it, and return whether it was.

    Raises InputError as `rebuild_store` does.
    """
    if not _needs_rebuild(config.directory):
        return False
    for line in rebuild_store(config):
        log.warning("%s", line)
    return True


def rebuild_store(config: Config) -> list[str]:
    """Rebuild the store in `config.directory`, keeping the former file beside it. Nothing is calculated.

    Returns:
        Lines for the user, on what was recovered and what was lost.

    Raises:
        InputError: There is no campaign, a driver is running, or `config` has other settings or structures
            than the campaign's calculations. The store is then left as it was.
    """
    directory = config.directory
    with suppress(database.StoreDamagedError):
        store = Store.open(directory)  # this also refuses a newer format
        if store is None:
            raise CampaignNotFoundError(directory)
        store.close()
    with DriverLock(directory), closing(SalvagedStore(directory)) as store:
        rebuilder = _Rebuilder(config, store)
        rebuilder.restore_tables()
        if not rebuilder.has_same_rows:  # the forecast is by row
            (directory / forecast.FORECAST_FILE).unlink(missing_ok=True)
        backup_path = database.replace_database_file(store.connection, directory)
        lines = list(rebuilder.describe_outcome(backup_path))
        with (directory / database.LOG_FILE).open("a", encoding="utf-8") as log_file:
            log_file.writelines(f"{time.strftime('%Y-%m-%d %H:%M:%S')} {line}\n" for line in lines)
    return lines


def _needs_rebuild(directory: Path) -> bool:
    try:
        store = Store.open(directory)
        if store is None:
            return False
        with closing(store):
            is_blank = store.is_blank()
        if DriverLock(directory).get_owner():  # a running driver checked the store when it began
            return False
        check_store(directory)
    except database.StoreDamagedError:
        return True
    return is_blank and bool(_find_job_directories(directory))


def _find_job_directories(directory: Path) -> list[JobDirectory]:
    """Return all but those of background jobs, which the next driver adopts by itself."""
    prefixes = tuple(f"{kind.name}-" for kind in list_job_kinds() if kind.is_background)
    return [found for found in JobDirectory.find_all(directory) if not found.path.name.startswith(prefixes)]


@dataclass(frozen=True)
class _JobRecord:
    """The content of one job directory."""

    path: Path
    job: Job
    result: Result | None
    start_time: float
    simulator: dict[str, Any]  # the config section, as written
    settings: Settings | None
    has_former_defaults: bool  # catsieve 0.3.0 or earlier wrote it
    predates_potentials: bool

    @classmethod
    def read(cls, job_directory: JobDirectory) -> _JobRecord | None:
        """Return None if job.json is missing or damaged."""
        job_path = job_directory.path / "job.json"
        record = read_record(job_path)
        if record is None:
            return None
        # Unlike a file's modification time, the time of the first claim survives a copy.
        owner = read_record(job_directory.get_attempt_path(1) / OWNER_FILE)
        return cls(
            path=job_directory.path,
            job=Job.from_record(record["job"]),
            result=job_directory.read_result(),
            start_time=owner["claimed"] if owner else job_path.stat().st_mtime,
            simulator=record["simulator"],
            settings=record.get("settings"),
            has_former_defaults="settings" not in record,
            predates_potentials="potential" not in record["job"],
        )

    @property
    def is_binding(self) -> bool:
        """Whether it has given an energy, or may yet give one."""
        result = self.result
        may_give_energy = result is None or result.state == "paused" or result.total_energy is not None
        return may_give_energy and not self.job.kind.runner


class _Rebuilder:
    """Completes a salvaged store in place."""

    def __init__(self, config: Config, store: SalvagedStore) -> None:
        self.config = config
        self.store = store
        self.has_same_rows = store.has_complete_pool
        self._logged_energies = _read_logged_energies(config.directory)
        self._incomplete_tables = set(store.incomplete_tables)
        self._omissions: dict[str, list[str]] = defaultdict(list)  # names or paths, by the reason

    def restore_tables(self) -> None:
        """Restore the jobs, then the pool, then the tables that refer to pool rows."""
        store = self.store
        inputs, records = self._select_records(self._read_records())
        restored = self._restore_jobs(records)

        # These refer to pool rows, and are written back once the pool is restored.
        picks = store.read_picks()
        pins = store.read_pins()
        vetoes = store.pop_vetoes()
        vetoes.pop(OUT_OF_SPACE_VETO, None)  # they follow from the config
        reactions = store.read_reactions()
        former_names = store.get_candidate_names() | {pick.row: pick.name for pick in picks}
        store.clear_tables(["picks", "pins"])

        self._restore_starts(inputs, self._restore_pool(inputs))
        self._omissions["added runs whose result is lost (repeat `campaign add`)"] += (
            store.remove_orphaned_imports()
        )
        pool = synchronize_store(store, inputs).pool
        store.update_session(0, REBUILT_STOP_REASON)
        store.write_reactions(reactions)  # so that `resume` still refuses other references

        rows = {name: row for row, name in enumerate(pool.table["name"].tolist())}
        self._check_structures(restored, pool, rows)
        if isinstance(inputs.simulator, ReplaySimulator):
            self._replay_results(inputs.simulator, pool, rows)
        self._restore_picks(picks, pool, rows, has_slabs=inputs.references.has_reference_jobs)
        self._restore_pins_and_vetoes(pins, vetoes, former_names, rows)

    def describe_outcome(self, backup_path: Path | None) -> Iterator[str]:
        """Yield lines for the user, on what was recovered and what was lost."""
        results = list(self.store.read_results().values())
        running_count = results.count(None)
        summary = (
            f"Rebuilt {self.config.directory / database.DATABASE_FILE} with {len(results) - running_count} "
            f"finished and {running_count} unfinished jobs."
        )
        yield f"{summary} The former file is kept as {backup_path.name}." if backup_path else summary
        losses = [loss for table, loss in LOSSES_BY_TABLE.items() if table in self._incomplete_tables]
        if losses:
            yield f"Not or not wholly recovered, if there were any: {'; '.join(losses)}."
        for reason, names in self._omissions.items():
            if names:
                examples = ", ".join(names[:MAX_EXAMPLE_COUNT]) + (
                    ", ..." if names[MAX_EXAMPLE_COUNT:] else ""
                )
                yield f"Left out: {len(names)} {reason}: {examples}"

    def _read_records(self) -> list[_JobRecord]:
        """Return the record of each readable job directory, oldest first."""
        records = []
        for job_directory in _find_job_directories(self.config.directory):
            if record := _JobRecord.read(job_directory):
                records.append(record)
            elif job_directory.list_attempts():
                self._omissions["job directories with no readable job.json"].append(str(job_directory.path))
        return sorted(records, key=lambda record: record.start_time)

    def _select_records(self, records: list[_JobRecord]) -> tuple[CampaignInputs, list[_JobRecord]]:
        """Return the campaign's inputs, and the records of its settings. A search depends on none."""
        groups = defaultdict(list)
        for record in records:
            if not record.job.kind.runner:
                groups[repr((record.simulator, record.settings))].append(record)
        sessions = self.store.read_sessions()
        inputs = (
            CampaignInputs(self.config, sessions)
            if sessions
            else self._infer_session(records, groups.values())
        )
        errors: dict[Path, InputError] = {}
        for group in groups.values():
            try:
                _check_shared_settings(
                    group[0], _resolve_settings(group[0], self.config, inputs.sessions), inputs
                )
            except InputError as error:
                errors |= {record.path: error for record in group}
        binding_paths = [record.path for record in records if record.is_binding]
        if binding_paths and errors.keys() >= set(binding_paths):  # it is the config that has changed
            raise errors[binding_paths[0]]
        self._omissions["job directories of other settings"] += sorted(map(str, errors))
        return inputs, [record for record in records if record.path not in errors]

    def _infer_session(
        self, records: list[_JobRecord], groups: Collection[list[_JobRecord]]
    ) -> CampaignInputs:
        """Record the session that the job directories imply. Raises InputError if the config fits none."""
        candidates = self.config.candidates.model_dump(mode="json")
        unset_keys = candidates.keys() - self.config.candidates.model_fields_set
        former_values = {
            key: value for key, value in FORMER_DEFAULTS["candidates"].items() if key in unset_keys
        }
        if records:
            is_former = any(record.has_former_defaults for record in records)
        else:  # a replay, whose release shows only in the names of its results
            missing_count = self._count_unoffered_results({})
            is_former = missing_count > 0 and self._count_unoffered_results(former_values) < missing_count
        if is_former:
            candidates |= former_values
        if "relax_bulk" in type(self.config.candidates).model_fields:
            keys = [*self.store.get_job_statuses(), *(record.job.key for record in records)]
            candidates["relax_bulk"] = any(role == BULK.name for role, _ in keys)

        sections = self.config.model_dump(mode="json") | {"candidates": candidates}
        if any(record.predates_potentials for record in records):
            sections["potential"] |= FORMER_DEFAULTS["potential"]
        unbound_session = DriverSession(
            sections, settings={}, seconds=0.0, stop_reason=None, version="", started=""
        )
        errors = []
        for group in sorted(groups, key=len, reverse=True):
            if not any(record.is_binding for record in group):
                continue
            try:
                settings = _resolve_settings(group[0], self.config, [unbound_session])
                session = replace(
                    unbound_session, config=sections | {"simulator": group[0].simulator}, settings=settings
                )
                inputs = CampaignInputs(self.config, [session])
                _check_shared_settings(group[0], settings, inputs)
            except InputError as error:
                errors.append(error)
            else:
                self.store.add_inferred_session(session.config, settings)
                return inputs
        if errors:
            raise errors[0]
        self.store.add_inferred_session(sections, {})
        return CampaignInputs(self.config, [unbound_session])

    def _count_unoffered_results(self, update: Mapping[str, Any]) -> int:
        """Return how many logged results the space lacks, with `update` applied to [candidates]."""
        source = make_source(self.config.candidates.model_copy(update=update), self.config.seed)
        return len(self._logged_energies.keys() - set(source.preview().table["name"].tolist()))

    def _restore_jobs(self, records: list[_JobRecord]) -> list[_JobRecord]:
        """Store each job's latest record, unless its salvaged row is later. Returns the stored records."""
        histories: dict[JobKey, list[_JobRecord]] = defaultdict(list)
        for record in records:
            histories[record.job.key].append(record)
        statuses = self.store.get_job_statuses()
        screenings = self.store.read_screenings()
        restored = []
        for key, history in histories.items():
            latest = max(history, key=lambda record: (record.job.retry, record.start_time))
            result = latest.result
            if status := statuses.get(key):
                was_added = status.origin is not None and status.state == "done"
                has_ended = status.state != "running" and status.retry == latest.job.retry
                if was_added or status.retry > latest.job.retry or (has_ended and result is None):
                    continue
            if result:
                result = _sum_costs(result, [record.result for record in history if record.result])
            self.store.restore_job(latest.job, result)
            for record in history:
                steps = record.result.steps if record.result else ()
                write_steps(self.store, key, record.job.atoms, steps, record.job.retry)
            if latest.job.kind is ADSORBED and latest.job.max_force_calls and key[1] not in screenings:
                self.store.write_screening(key[1], Screening(latest.job.max_force_calls))
            restored.append(latest)
        for key in self.store.list_jobs_without_geometry():
            if key[0] in (BULK.name, SEARCH.name):  # its result is a geometry
                self._omit_job(key, "results with no job directory")
        return restored

    def _restore_pool(self, inputs: CampaignInputs) -> Pool:
        """Enumerate a lost pool as it grew: for each known earlier config, then for the current one."""
        store = self.store
        if store.has_complete_pool:
            return read_pool(store)
        store.clear_tables(
            [*POOL_TABLES, "prerelaxations"]
        )  # these are by row; the next driver restores them
        candidates = inputs.config.candidates
        current = candidates.model_dump(mode="json")
        sections = []
        for session in inputs.sessions:
            recorded = current | session.config.get("candidates", {})
            sections.append(current | {key: recorded[key] for key in FAMILY_SELECTION_KEYS & current.keys()})
        pool = read_pool(store)
        if any(section != current for section in sections):
            distinct = [section for index, section in enumerate(sections) if section not in sections[:index]]
            for section in distinct:
                with suppress(ValueError):  # a file that it names may no longer exist
                    earlier = type(candidates).model_validate(
                        section, context={"config_directory": store.directory}
                    )
                    source = make_source(earlier, inputs.config.seed)
                    pool = SourceSynchronizer(store, source).synchronize_pool(pool)
        return SourceSynchronizer(store, inputs.source).synchronize_pool(pool)

    def _restore_starts(self, inputs: CampaignInputs, pool: Pool) -> None:
        """Keep the energy of a job that has no directory and whose geometries are lost."""
        gases = {job.name: job.atoms for job in inputs.gas_jobs}
        for key in self.store.list_jobs_without_geometry():
            role, name = key
            start = gases.get(name) if role == GAS.name else _find_start(pool, key)
            if start is None:
                self._omit_job(key, "results with no job directory")
            else:
                self.store.write_start_geometry(key, start)
                if inputs.references.has_reference_jobs:
                    self._omissions["relaxed geometries, whose energies are kept"].append(name)

    def _check_structures(self, records: list[_JobRecord], pool: Pool, rows: Mapping[str, int]) -> None:
        """Raise InputError if a job's start differs from the structure that `pool` has under its name.

        A job directory's name covers only the formula, so `resume` would adopt such a job.
        """
        surfaces = pool.table["surface"].drop_duplicates()
        surface_rows = dict(zip(surfaces.tolist(), surfaces.index.tolist(), strict=True))
        rows_by_role = {CLEAN_SLAB.name: surface_rows, ADSORBED.name: rows}
        slab_records = [record for record in records if record.job.role in rows_by_role]
        known = [
            (record, row)
            for record in slab_records
            if (row := rows_by_role[record.job.role].get(record.job.name)) is not None
        ]
        # On slabs that catsieve builds, a later release may place an adsorbate differently.
        compare_sites = not isinstance(self.config.candidates, SurfacesConfig)
        changed = [record for record, row in known if not _has_same_start(record, pool, row, compare_sites)]
        if not known:  # another material has other names
            changed = [record for record in slab_records if record.is_binding]
        if changed:
            raise InputError(
                f"candidates: {len(changed)} of the job directories, such as {changed[0].path}, hold other "
                "structures than the config gives; restore [candidates] and its files as they were for this "
                "campaign, or move those job directories away"
            )

    def _replay_results(self, replay: ReplaySimulator, pool: Pool, rows: Mapping[str, int]) -> None:
        """Look up the logged results in the label table, since a replay has no job directories."""
        edited = {
            name: energy
            for name, energy in self._logged_energies.items()
            if abs(replay.energies.get(name, energy) - energy) > LOG_PRECISION_EV
        }
        replay.check_unchanged(edited, [], "")
        statuses = self.store.get_job_statuses()
        for name in self._logged_energies:
            if name in rows and (ADSORBED.name, name) not in statuses:
                job = Job(ADSORBED.name, name, pool.build_atoms(rows[name]))
                self.store.restore_job(job, replay.run(job, self.config.directory))

    def _restore_picks(
        self, salvaged: list[Pick], pool: Pool, rows: Mapping[str, int], has_slabs: bool
    ) -> None:
        """Store the `salvaged` picks in their order, then one for each other adsorbed job."""
        picks = {pick.name: pick._replace(row=rows[pick.name]) for pick in salvaged if pick.name in rows}
        next_round = max((pick.round for pick in salvaged), default=0) + 1
        statuses = self.store.get_job_statuses()
        for (role, name), status in statuses.items():
            if role != ADSORBED.name or name in picks:
                continue
            if name not in rows:
                reason = "results outside the config's space (widen it, then repeat `campaign rebuild`)"
                self._omit_job((role, name), reason)
                continue
            row = rows[name]
            picks[name] = Pick(
                row=row,
                name=name,
                adsorbate=str(pool.table["adsorbate"].iat[row]),
                slab=str(pool.table["surface"].iat[row]) if has_slabs else None,
                order=0,
                round=next_round,
                label_count=0,
                predicted_energy=None,
                predicted_sigma=None,
                reason="added" if status.origin else "recovered",
            )
        self.store.add_picks(pick._replace(order=order) for order, pick in enumerate(picks.values(), 1))
        self._omissions["results with no job directory"] += [
            name for name in self._logged_energies if (ADSORBED.name, name) not in statuses
        ]

    def _restore_pins_and_vetoes(
        self,
        pins: Collection[int],
        vetoes: Mapping[str, list[int]],
        former_names: Mapping[int, str],
        rows: Mapping[str, int],
    ) -> None:
        """Restore pins and vetoes by name, or by row where the pool was enumerated in its former order."""
        # Searches end in any order, so the rows that they add are not reproducible.
        has_searches = any(role == SEARCH.name for role, _ in self.store.get_job_statuses())
        self.has_same_rows |= (
            "runs" not in self._incomplete_tables
            and not has_searches
            and all(rows.get(name) == row for row, name in former_names.items())
        )

        def translate_rows(table: str, former_rows: Collection[int]) -> list[int]:
            if self.has_same_rows:
                translated = [row for row in former_rows if 0 <= row < len(rows)]
            else:
                translated = [
                    rows[name] for row in former_rows if (name := former_names.get(row, "")) in rows
                ]
            if len(translated) < len(former_rows):
                self._incomplete_tables.add(table)
            return translated

        self.store.replace_pins(translate_rows("pins", pins))
        for reason, former_rows in vetoes.items():
            self.store.replace_vetoes(reason, translate_rows("vetoes", former_rows))

    def _omit_job(self, key: JobKey, reason: str) -> None:
        self.store.remove_job(key)
        self._omissions[reason].append(key[1])


def _read_logged_energies(directory: Path) -> dict[str, float]:
    """Return the adsorption energy in eV of each candidate that the log has an energy for, oldest first."""
    try:
        text = (directory / database.LOG_FILE).read_text(encoding="utf-8", errors="replace")
    except FileNotFoundError:
        return {}
    return {match["name"]: float(match["energy"]) for match in LOGGED_RESULT_PATTERN.finditer(text)}


def _sum_costs(latest: Result, results: list[Result]) -> Result:
    """Return `latest` with the total cost of `results`, which are those of all of a job's retries."""
    return replace(
        latest,
        core_seconds=sum(result.core_seconds for result in results),
        force_calls=sum(result.force_calls for result in results),
        attempts=sum(result.attempts for result in results),
    )


def _resolve_settings(record: _JobRecord, config: Config, sessions: Sequence[DriverSession]) -> Settings:
    """Return the settings of a job. Where its job.json has none, they follow from its [simulator] section."""
    if record.settings is not None:
        return record.settings
    _, simulator = JobDirectory(record.path).read_job()
    current = config.require_simulator()
    check_settings_compatible({"simulator.code": simulator.code}, {"simulator.code": current.code})
    former_cutoffs = {
        "vasp": {"ENCUT": 450},
        "espresso": {"ecutwfc": 60, "ecutrho": 8.0 * simulator.parameters.get("ecutwfc", 60)},
    }
    update = {key: getattr(current, key) for key in LOCATION_KEYS}
    update["default_cutoffs"] = simulator.default_cutoffs or former_cutoffs.get(simulator.code, {})
    recorded_config = config.model_copy(update={"simulator": simulator.model_copy(update=update)})
    settings = CampaignInputs(
        recorded_config, [replace(session, settings={}) for session in sessions]
    ).settings
    if JobDirectory.for_job(record.job, settings, config.directory).path.name != record.path.name:
        raise InputError(
            f"simulator: {record.path} was calculated with settings that this release cannot derive from its "
            "job.json; move the job directories of those settings away"
        )
    return settings


def _check_shared_settings(record: _JobRecord, settings: Settings, inputs: CampaignInputs) -> None:
    """Raise InputError, naming the key, if the energies of `inputs` cannot be mixed with that of `record`."""
    pin_file_fingerprints(inputs.config.require_simulator(), record.simulator.get("file_fingerprints", {}))
    check_settings_compatible(settings, inputs.settings)


def _find_start(pool: Pool, key: JobKey) -> Atoms | None:
    """Return the unrelaxed structure of an adsorbed, clean or stripped slab, if the pool has it."""
    role, name = key
    candidate = name if role == ADSORBED.name else name.removesuffix(get_stripped_slab_name(""))
    column = "surface" if role == CLEAN_SLAB.name and candidate == name else "name"
    for row in np.flatnonzero(pool.table[column] == candidate).tolist():
        return pool.build_atoms(row) if role == ADSORBED.name else pool.build_clean_slab(row)
    return None


def _has_same_start(record: _JobRecord, pool: Pool, row: int, compare_sites: bool) -> bool:
    """Return whether the job of `record` started from the structure of the pool `row`."""
    start = record.job.atoms
    if record.job.kind is CLEAN_SLAB:
        surface = pool.build_clean_slab(row)
        if record.has_former_defaults and len(start) == len(surface):  # its rules for moments differ
            surface.set_initial_magnetic_moments(start.get_initial_magnetic_moments())
        return is_same_structure(start, surface)
    candidate = pool.build_atoms(row)
    if not (
        are_arrays_close(start.numbers, candidate.numbers)
        and are_arrays_close(start.cell.array, candidate.cell.array)
    ):
        return False
    # The start is on the relaxed slab, and its adsorbate follows its site and may be lifted.
    displacements, distances = find_mic(start.positions - candidate.positions, candidate.cell, candidate.pbc)
    adsorbate_size = len(pool.get_placement(row).numbers)
    lateral_displacement = np.linalg.norm(displacements[-adsorbate_size:, :2], axis=1).max()
    return not compare_sites or bool(
        lateral_displacement <= distances[:-adsorbate_size].max() + POSITION_TOLERANCE
    )
