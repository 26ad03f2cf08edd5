"""Writing job directories for the user to run, and recognizing them when they are imported."""

import os
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
from ase import Atoms
from ase.io import write

from catsieve.core.errors import InputError
from catsieve.core.job_kinds import JobKey, System
from catsieve.core.jobs import Job, Result
from catsieve.core.records import read_record, write_record
from catsieve.external.settings_policy import DEFAULT_SIMULATOR_CONFIG
from catsieve.loop.config import ClusterConfig
from catsieve.loop.executors.batch_scripts import build_job_script, quote_shell_word
from catsieve.loop.executors.job_directory import JobDirectory
from catsieve.simulators.config import SimulatorConfig
from catsieve.simulators.factory import make_simulator, pin_pseudopotentials
from catsieve.simulators.interface import RESTART_DIRECTORY, Simulator
from catsieve.simulators.relaxation import prepare_atoms
from catsieve.simulators.settings import Settings, check_settings_compatible
from catsieve.simulators.start_geometries import find_first_positions
from catsieve.storage.store import Store
from catsieve.structures.comparison import is_same_structure
from catsieve.structures.moments import DOPANT_SIGNS
from catsieve.structures.poscar_writer import write_poscar

MARKER_FILE = "catsieve-job.json"
SCRIPT_FILE = "job.sh"
CONTINUATION_SUFFIX = ".continued"  # of the directory that continues a paused job
INPUT_FILE_CODES = ("vasp", "espresso")  # users know their input files; the runner executes the other codes
MAX_RESTART_DEPTH = 3  # of a run below its job directory, as users keep restarts in subdirectories


class JobMarker(NamedTuple):
    """What was issued to the user.

    Attributes:
        key: The job.
        positions: Its start in Å, with shape (atoms, 3), if that is not the stored job's geometry.
        is_first_call: Whether a single point at that start was requested.
    """

    key: JobKey
    positions: list[list[float]] | None = None
    is_first_call: bool = False

    @classmethod
    def from_job(cls, job: Job) -> Self:
        """Return the marker of a `job` from `build_standalone_job`."""
        is_first_call = job.max_force_calls is not None
        if job.kind.system is System.SLAB and (job.potential or job.steps or is_first_call):
            return cls(job.key, job.atoms.positions.tolist(), is_first_call)
        return cls(job.key)

    @classmethod
    def from_record(cls, record: Any) -> Self | None:
        """Return the marker in the contents of a marker file, or None if they are invalid."""
        try:
            key = record["role"], record["name"]
            positions = record.get("positions") and np.asarray(record["positions"], float).tolist()
        except TypeError, KeyError, ValueError:
            return None
        is_valid = all(isinstance(part, str) for part in key)
        return cls(key, positions or None, record.get("first_call") is True) if is_valid else None

    def to_record(self) -> dict[str, Any]:
        """Return the contents of the marker file."""
        role, name = self.key
        return {"role": role, "name": name, "first_call": self.is_first_call, "positions": self.positions}


class PausedRun(NamedTuple):
    """The earlier force calls of a job that is continued."""

    atoms: Atoms | None  # with the magnetic moments that they converged to
    directory: Path | None  # where they ran


def build_standalone_job(job: Job, paused_run: PausedRun | None = None) -> Job:
    """Return `job` with the positions and moments to start from, for a user who does not read its hints."""
    atoms = job.atoms.copy()
    if job.kind.system is System.SLAB:
        # The head start of a continuation leads to its estimated minimum, which the potential must not move.
        atoms.positions = find_first_positions(replace(job, potential=None) if job.steps else job, atoms)
    if paused_run and paused_run.atoms and paused_run.atoms.has("initial_magmoms"):
        atoms.arrays.pop(DOPANT_SIGNS, None)  # the dopant's moment is now a calculated one
        atoms.set_initial_magnetic_moments(paused_run.atoms.get_initial_magnetic_moments())
    return replace(job, atoms=atoms, head_start=None)


@dataclass(frozen=True)
class JobDirectoryWriter:
    """Writes the directories of `campaign suggest`.

    Attributes:
        simulator: The campaign's simulator, if it has one.
        simulator_config: Its `[simulator]` section.
        settings: The value of `simulator.settings()`.
        cluster_config: The `[cluster]` section, for the job script.
    """

    simulator: Simulator | None
    simulator_config: SimulatorConfig | None
    settings: Settings
    cluster_config: ClusterConfig

    def write_job(self, job: Job, output_directory: Path, paused_run: PausedRun | None = None) -> Path:
        """Write the directory of `job` in `output_directory`, and return it.

        An existing one is not changed, as its job may be running. A continuation gets a directory of its own,
        and its script copies any wavefunctions from the directory of `paused_run`.
        """
        name = JobDirectory.for_job(job, self.settings, output_directory).path.name
        directory = output_directory / (name + CONTINUATION_SUFFIX if job.steps else name)
        if (directory / MARKER_FILE).exists():
            return directory
        directory.mkdir(parents=True, exist_ok=True)
        marker = JobMarker(job.key)
        command: str | None
        if self._uses_runner(job):
            command = self._write_runner_job(job, directory)
        else:
            job = build_standalone_job(job, paused_run)
            marker = JobMarker.from_job(job)
            command = self._write_input_files(replace(job, potential=None), directory)
        if command:
            command = "\n".join([*self._build_copy_commands(job, paused_run), command])
            script = directory / SCRIPT_FILE
            script.write_text(
                build_job_script(self.cluster_config, job.kind, command, directory), encoding="utf-8"
            )
            script.chmod(0o755)
        # The marker is written last, so that it marks a complete directory.
        write_record(directory / MARKER_FILE, marker.to_record())
        return directory

    @property
    def _config(self) -> SimulatorConfig:
        return self.simulator_config or DEFAULT_SIMULATOR_CONFIG

    def _uses_runner(self, job: Job) -> bool:
        is_simulated = bool(self.simulator and self.simulator.needs_references)
        return bool(job.kind.runner) or (is_simulated and self._config.code not in INPUT_FILE_CODES)

    def _write_runner_job(self, job: Job, directory: Path) -> str:
        """Write job.json, and return the command that runs it."""
        allocation = self.cluster_config.get_allocation(job.kind)
        JobDirectory(directory).write_job(job, pin_pseudopotentials(self._config, self.settings))
        python = quote_shell_word(sys.executable)
        return f"{python} -P -m catsieve.loop.runner . {allocation.threads} {allocation.ranks}"

    def _write_input_files(self, job: Job, directory: Path) -> str | None:
        """Write the code's input files and return their command, or without a code, only the structure."""
        if not (self.simulator and self.simulator.needs_references):
            _write_structure(prepare_atoms(job, self._config), job.name, directory)
            return None
        allocation = self.cluster_config.get_allocation(job.kind)
        for name, text in self.simulator.inputs(job, allocation).items():
            (directory / name).write_text(text, encoding="utf-8")
        return self.simulator.command(allocation)

    def _build_copy_commands(self, job: Job, paused_run: PausedRun | None) -> Iterator[str]:
        """Yield bash commands that copy the restart files of `paused_run`, unless the job has its own."""
        if not (self.simulator and paused_run and paused_run.directory):
            return
        patterns = [RESTART_DIRECTORY]  # as the runner leaves them
        if not self._uses_runner(job):
            names = self.simulator.get_restart_patterns()
            patterns = [*names, *(f"{RESTART_DIRECTORY}/{name}" for name in names)]
        for pattern in patterns:
            for path in sorted(paused_run.directory.glob(pattern)):
                yield f"[ -e {quote_shell_word(path.name)} ] || cp -R {quote_shell_word(path)} ."


class JobMarkers:
    """The directories of issued jobs at or below `paths`, which are recognized by their marker file."""

    def __init__(self, paths: Iterable[Path]) -> None:
        # The marker in a directory, or None if it is missing or invalid.
        self.get_marker = cache(lambda directory: JobMarker.from_record(read_record(directory / MARKER_FILE)))
        resolved = (directory.resolve() for path in paths for directory in _find_marked_directories(path))
        self.directories = list(dict.fromkeys(resolved))

    def find_job_directory(self, path: Path) -> Path | None:
        """Return the marked directory that holds the output `path`, or None."""
        path = path.resolve()
        ancestors = [path, *path.parents[:MAX_RESTART_DEPTH]]
        return next((parent for parent in ancestors if parent.is_dir() and self.get_marker(parent)), None)


def read_runner_result(directory: Path, key: JobKey, store: Store, settings: Settings) -> tuple[Job, Result]:
    """Return the job `key` from `store`, and the result that the runner wrote for it in `directory`.

    Raises:
        InputError: The result is missing or damaged, or has another structure or other `settings`.
    """
    try:
        executed_job, config = JobDirectory(directory).read_job()
        result = JobDirectory(directory).read_result()
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise InputError(f"its job.json or result.json is damaged ({type(error).__name__})") from error
    if result is None:
        raise InputError(f"it has no result yet: run its {SCRIPT_FILE}, which resumes from its checkpoint")
    job = store.read_job(key)
    if executed_job.key != key or not is_same_structure(executed_job.atoms, job.atoms):
        raise InputError(f"its structure is not that of this campaign's {job.name}")
    if not job.kind.runner:
        check_settings_compatible(settings, make_simulator(config).settings())
    return job, result


def _write_structure(atoms: Atoms, name: str, directory: Path) -> None:
    atoms.info = {"name": name}
    write(directory / "structure.extxyz", atoms)
    write_poscar(directory / "POSCAR", atoms)


def _find_marked_directories(path: Path) -> Iterator[Path]:
    if path.name == "result.json" and (path.parent / MARKER_FILE).exists():
        yield path.parent
    for directory_name, subdirectories, file_names in os.walk(path):
        subdirectories.sort()
        if MARKER_FILE in file_names:
            subdirectories.clear()
            yield Path(directory_name)
