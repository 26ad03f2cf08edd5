"""The simulator for a DFT code, which relaunches it after recoverable failures until the job ends."""

import math
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from ase import Atoms
from ase.spacegroup.symmetrize import refine_symmetry

from catsieve.core.errors import InputError
from catsieve.core.job_kinds import ADSORBED, System
from catsieve.core.jobs import Allocation, Job, OutOfTime, Result, Step
from catsieve.simulators.cells import (
    DIPOLE_CLEARANCE_ANGSTROM,
    check_pool_vacuum,
    check_slab_vacuum,
    shift_slab_to_base_height,
)
from catsieve.simulators.checkpoints import Checkpoint
from catsieve.simulators.config import SimulatorConfig
from catsieve.simulators.contacts import get_adsorbate_mask
from catsieve.simulators.dft.backend import ChannelError, DftBackend, Keywords, Launch
from catsieve.simulators.dft.command import (
    build_export_prefix,
    build_launch_command,
    check_command,
    find_executables,
)
from catsieve.simulators.dft.driven_calculator import CodeExitedError, DrivenCalculator
from catsieve.simulators.dft.launch_directory import STDERR_FILENAME, LaunchDirectory
from catsieve.simulators.dft.process import (
    check_disk_not_full,
    describe_exit,
    start_process,
    was_killed_externally,
)
from catsieve.simulators.dft.process_monitor import ProcessMonitor
from catsieve.simulators.early_stopping import EarlyStopMonitor
from catsieve.simulators.elements import LANTHANIDES, check_element_symbols, collect_element_symbols
from catsieve.simulators.interface import RESTART_DIRECTORY, SERIAL_ALLOCATION, JobInterruptedError
from catsieve.simulators.outputs.parsed_output import ParsedOutput
from catsieve.simulators.relaxation import (
    describe_step_limit,
    estimate_relaxation,
    make_converged_result,
    make_unconverged_result,
    prepare_atoms,
    relax_with_calculator,
)
from catsieve.simulators.settings import Settings, get_config_settings
from catsieve.simulators.start_geometries import find_first_positions

if TYPE_CHECKING:
    from catsieve.structures.pool import Pool

# To finish an SCF iteration and close the files. It is capped at a tenth of the remaining time.
SHUTDOWN_MARGIN_SECONDS = 120.0
# After a larger strain, the final energy was computed with the plane-wave basis of a different cell.
MAX_CONVERGED_STRAIN = 0.003
START_FAILURE_EXIT_CODES = (126, 127)  # from the shell: not executable, and not found


class SubprocessSimulator:
    """A `Simulator` that runs the DFT code of `backend` as a subprocess."""

    needs_references = True

    def __init__(self, backend: DftBackend) -> None:
        self.backend = backend

    @property
    def config(self) -> SimulatorConfig:
        """The [simulator] section, as the backend has normalized it."""
        return self.backend.config

    def check(
        self, pool: Pool, references: Sequence[Job] = (), allocation: Allocation = SERIAL_ALLOCATION
    ) -> dict[str, Any]:
        """Validate the configuration and build sample inputs. See `Simulator.check`."""
        check_element_symbols(self.config)
        check_command(self.config)
        symbols = collect_element_symbols(pool, references)
        crystal_jobs = [job for job in references if job.kind.system is System.CRYSTAL]
        bulk_symbols = sorted({symbol for job in crystal_jobs for symbol in job.atoms.symbols})
        facts = self.backend.check_campaign(pool, symbols, bulk_symbols, allocation)
        if self.backend.has_dipole_layer():
            check_pool_vacuum(pool)

        sample_jobs = (
            [Job(ADSORBED.name, pool.table["name"].iat[0], pool.build_atoms(0))] if len(pool) else []
        )
        sample_jobs += [job for job in references if job.kind.runner is None]
        sample_inputs = [self.inputs(job, replace(allocation, deadline=None)) for job in sample_jobs]
        return {
            "code": self.config.code,
            **facts,
            "programs": find_executables(self.config, self._build_launch_command(allocation)),
            "command": self.command(allocation),
            "files": self.backend.redact_input_files(sample_inputs[0]) if sample_inputs else {},
        }

    def settings(self) -> Settings:
        """Return catsieve's settings and the backend's."""
        config_settings = get_config_settings(self.config, "scf_tolerance", "kpoint_spacing", "dipole")
        return config_settings | self.backend.get_settings()

    def inputs(self, job: Job, allocation: Allocation = SERIAL_ALLOCATION) -> dict[str, str]:
        """Return the text of each input file of `job`, by file name. They run the code's own optimizer.

        The run is limited to `job.max_force_calls`. With `job.steps`, it reads the restart files if they
        exist, and starts from the estimated minimum if `job.potential` is set.
        """
        start, z_shift = self._prepare_start(job)
        job = replace(job, steps=_shift_steps(job.steps, z_shift))
        atoms = start.copy()
        if job.steps and job.potential:
            atoms.positions = _estimate_minimum(job, self.config, start)
        else:
            atoms.positions = find_first_positions(job, start)
        launch = _plan_launch(self.backend, job, Checkpoint(atoms, len(job.steps)), allocation.deadline)
        return self.backend.build_input_files(replace(launch, reads_restart_files=bool(job.steps)))

    def command(self, allocation: Allocation = SERIAL_ALLOCATION) -> str:
        """Return the bash command for `allocation`, with its exports, arguments and redirections."""
        return self._build_command(allocation, "")

    def get_restart_patterns(self) -> Sequence[str]:
        """Return glob patterns for the wavefunctions that `command` writes if the job may pause."""
        return self.backend.get_restart_patterns(is_driven=False)

    def run(self, job: Job, folder: Path, allocation: Allocation = SERIAL_ALLOCATION) -> Result:
        """Run `job`, and return its result in the job's own coordinates. See `Simulator.run`."""
        try:
            start, z_shift = self._prepare_start(job)
            shifted_job = replace(job, steps=_shift_steps(job.steps, z_shift))
            build_command = partial(self._build_command, allocation)
            recovery_loop = RecoveryLoop(self.backend, shifted_job, start, folder, allocation, build_command)
            result = recovery_loop.run_to_completion()
        except InputError as error:
            return Result("failed", reason=str(error))
        result = replace(result, steps=_shift_steps(result.steps, -z_shift))
        if job.kind.system is not System.SLAB or result.atoms is None:
            return result
        atoms = result.atoms.copy()
        atoms.positions[:, 2] -= z_shift
        atoms.cell = job.atoms.cell
        atoms.pbc = job.atoms.pbc
        return replace(result, atoms=atoms)

    def _build_command(self, allocation: Allocation, channel_arguments: str) -> str:
        redirections = f"> {self.backend.log_filename} 2> {STDERR_FILENAME}"
        parts = [
            self._build_launch_command(allocation),
            self.backend.arguments,
            channel_arguments,
            redirections,
        ]
        return build_export_prefix(self.config) + " ".join(filter(None, parts))

    def _build_launch_command(self, allocation: Allocation) -> str:
        return build_launch_command(self.config, self.backend.get_executable(allocation), allocation)

    def _prepare_start(self, job: Job) -> tuple[Atoms, float]:
        """Return the atoms in the code's coordinates, and their shift along z from the job's, in Å."""
        lanthanides = LANTHANIDES & job.atoms.symbols.species()
        start = prepare_atoms(job, self.config, frozen_f=set(filter(self.backend.has_frozen_f, lanthanides)))
        if job.kind.system is not System.SLAB:
            return start, 0.0
        if self.backend.has_dipole_layer():  # A search may have turned its molecule upright since `check`.
            check_slab_vacuum(
                start[~get_adsorbate_mask(start)], start.positions, DIPOLE_CLEARANCE_ANGSTROM / 2
            )
        start.pbc = [True, True, False]
        z_shift = shift_slab_to_base_height(start) if self.backend.can_shift_slabs() else 0.0
        return start, z_shift


class LaunchFailedError(Exception):
    """A launch ended without a result. `failure_type` selects from `DftBackend.recovery_steps`."""

    def __init__(self, failure_type: str, reason: str) -> None:
        super().__init__(reason)
        self.failure_type = failure_type


@dataclass
class RecoveryLoop:
    """Launches the code for one attempt at a job, and applies the next recovery step after each failure."""

    backend: DftBackend
    job: Job  # with its steps in the code's coordinates
    start: Atoms  # in the code's coordinates
    directory: Path
    allocation: Allocation
    build_command: Callable[[str], str]  # from a channel's arguments
    _version: str | None = None

    def run_to_completion(self) -> Result:
        """Launch the code until the job converges, pauses, stops, or uses up its steps or recovery steps.

        Raises:
            InputError: The command or the code does not match the requested settings.
            OutOfTime: The job stopped for its deadline.
            JobInterruptedError: The code was killed externally.
            OSError: The disk is full.
        """
        checkpoint = self._load_checkpoint()
        result = None
        while result is None:
            checkpoint.save(self.directory)
            try:
                result = self._run_launch(checkpoint)
            except LaunchFailedError as error:
                checkpoint = self._load_checkpoint()
                recovery_steps = self.backend.recovery_steps.get(error.failure_type, ())
                if checkpoint.failure_types.count(error.failure_type) < len(recovery_steps):
                    failure_types = (*checkpoint.failure_types, error.failure_type)
                    checkpoint = replace(checkpoint, failure_types=failure_types)
                else:
                    result = self._make_failed_result(checkpoint, str(error))
            else:
                checkpoint = self._load_checkpoint()
        facts: dict[str, Any] = {"version": self._version}
        if checkpoint.failure_types:
            facts["troubles"] = checkpoint.failure_types
        return replace(result, steps=checkpoint.steps, facts=facts | dict(result.facts))

    def _load_checkpoint(self) -> Checkpoint:
        return Checkpoint.load(self.directory, self.job, self.start)

    def _run_launch(self, checkpoint: Checkpoint) -> Result | None:
        """Run the code once from `checkpoint`. Return None if the job needs another launch."""
        launch = _plan_launch(self.backend, self.job, checkpoint, self.allocation.deadline)
        if launch.max_seconds is not None and launch.max_seconds < 1:
            raise OutOfTime
        launch = replace(
            launch,
            is_driven=launch.kind.system is not System.CRYSTAL and self.backend.can_drive(launch),
            reads_restart_files=(self.directory / RESTART_DIRECTORY).is_dir(),
        )
        directory = LaunchDirectory(self.backend, launch, self.directory, self.allocation.ranks)
        try:
            if launch.is_driven:
                return self._run_catsieve_optimizer(directory)
            return self._run_code_optimizer(directory, checkpoint)
        finally:
            directory.delete_scratch_files()

    def _run_catsieve_optimizer(self, directory: LaunchDirectory) -> Result:
        max_seconds = directory.launch.max_seconds
        deadline = max_seconds and time.time() + max_seconds
        with ExitStack() as exit_stack:
            calculator = DrivenCalculator(directory, self.build_command, exit_stack)
            try:
                result = relax_with_calculator(
                    self.job, calculator, self.backend.config, self.directory, deadline, self.start
                )
            except ChannelError as error:
                raise LaunchFailedError("channel", str(error)) from None
            except CodeExitedError:
                assert calculator.process
                output = directory.read_output()
                self._version = output.version
                raise self._diagnose_failure(
                    directory, output, calculator.process.returncode, calculator.is_aborted
                ) from None
            except OutOfTime:
                calculator.stop_code(write_restart_files=False)
                raise
            needs_restart_files = result.state == "paused" and directory.launch.writes_restart_files
            if calculator.stop_code(needs_restart_files) and needs_restart_files:
                directory.keep_restart_files()
        if calculator.process:
            self._version = directory.read_output().version
        return result

    def _run_code_optimizer(self, directory: LaunchDirectory, checkpoint: Checkpoint) -> Result | None:
        config = self.backend.config
        if len(checkpoint.steps) >= _get_pause_limit(self.job):  # An earlier attempt was killed at its end.
            return self._make_paused_result(checkpoint)
        if self.job.potential and 0 < len(self.job.steps) == len(checkpoint.steps):
            directory.launch.atoms.positions = _estimate_minimum(self.job, config, self.start)
        directory.write_input_files()
        monitor = ProcessMonitor(directory, checkpoint, EarlyStopMonitor(self.job, self.start, config.fmax))
        with start_process(self.build_command(""), self.directory) as process:
            output = monitor.wait_for_exit(process)
        self._version = output.version
        checkpoint = monitor.checkpoint
        force_calls = checkpoint.force_calls

        energy = output.total_energy
        strain = _compute_max_strain(directory.launch.atoms, checkpoint.atoms)
        if energy is not None and strain < MAX_CONVERGED_STRAIN:
            return make_converged_result(self.job.kind, self.start, checkpoint.atoms, energy, force_calls)
        if monitor.early_stop_result:
            return monitor.early_stop_result
        if monitor.is_scf_stalled:
            raise LaunchFailedError("electronic", "electronic convergence was not reached, step after step")
        failure = None
        if not output.converged:
            failure = self._diagnose_failure(directory, output, process.returncode, monitor.is_aborted)
        if failure is None or failure.failure_type == "ionic":
            if force_calls >= config.max_steps:
                return self._make_failed_result(checkpoint, describe_step_limit(output.force, config))
            if force_calls >= _get_pause_limit(self.job):
                return self._pause_job(directory, checkpoint)
        if failure:
            raise failure
        return None  # The cell changed, so relax it again with a new basis.

    def _pause_job(self, directory: LaunchDirectory, checkpoint: Checkpoint) -> Result | None:
        if not checkpoint.steps:  # With NWRITE = 0, VASP prints no forces to estimate from.
            self.job = replace(self.job, max_force_calls=None)
            return None
        if directory.launch.writes_restart_files:
            directory.keep_restart_files()
        return self._make_paused_result(checkpoint)

    def _make_paused_result(self, checkpoint: Checkpoint) -> Result:
        result = estimate_relaxation(self.job, self.backend.config, checkpoint.steps, self.start)
        assert result.atoms is not None
        atoms = checkpoint.atoms.copy()  # with the calculated moments
        atoms.positions = result.atoms.positions
        return replace(result, atoms=atoms, force_calls=checkpoint.force_calls)

    def _make_failed_result(self, checkpoint: Checkpoint, reason: str) -> Result:
        return make_unconverged_result(
            self.job.kind, self.start, checkpoint.atoms, reason, checkpoint.force_calls
        )

    def _diagnose_failure(
        self, directory: LaunchDirectory, output: ParsedOutput, exit_code: int, is_aborted: bool
    ) -> LaunchFailedError:
        """Return the failure of a launch. Raises if the cause is the disk, the deadline or a signal."""
        log_text = directory.read_log()
        code = self.backend.config.code
        check_disk_not_full(self.directory, log_text)  # before the scratch files are deleted
        if is_aborted or (output.cause == "stopped" and self.allocation.deadline):
            raise OutOfTime
        failure_type = self.backend.classify_failure(output, log_text)
        is_incomplete = output.cause in ("killed", "unreadable")
        was_killed = is_incomplete and failure_type == "other" and was_killed_externally(exit_code, log_text)
        exit_description = describe_exit(exit_code, log_text)
        if output.cause == "stopped" or was_killed:
            raise JobInterruptedError(f"{code} was ended from outside: {exit_description}")
        if exit_code in START_FAILURE_EXIT_CODES:
            return LaunchFailedError("start", f"simulator.command did not start {code}: {exit_description}")
        if is_incomplete:
            return LaunchFailedError(failure_type, f"{code} left no result: {exit_description}")
        return LaunchFailedError(failure_type, str(output.reason))


def _plan_launch(backend: DftBackend, job: Job, checkpoint: Checkpoint, deadline: float | None) -> Launch:
    """Return the launch that continues from `checkpoint`, with the recovery steps for its failures."""
    atoms = checkpoint.atoms.copy()
    if job.kind.system is System.CRYSTAL:
        refine_symmetry(atoms)  # The codes preserve only exact symmetry.
    recovery_keywords: Keywords = {}
    for index, failure_type in enumerate(checkpoint.failure_types):
        earlier_count = checkpoint.failure_types[:index].count(failure_type)
        recovery_keywords |= backend.recovery_steps[failure_type][earlier_count]
    max_seconds = None
    if deadline is not None:
        remaining_seconds = deadline - time.time()
        max_seconds = remaining_seconds - min(SHUTDOWN_MARGIN_SECONDS, remaining_seconds / 10)
    pause_limit = _get_pause_limit(job)
    max_steps = int(max(min(backend.config.max_steps, pause_limit) - checkpoint.force_calls, 1))
    writes_restart_files = pause_limit < math.inf and backend.config.restart_storage > 0
    return Launch(
        job.kind, atoms, max_steps, recovery_keywords, max_seconds, writes_restart_files=writes_restart_files
    )


def _get_pause_limit(job: Job) -> float:
    """Return the number of force calls after which `job` pauses, which may be infinite."""
    return math.inf if job.kind.system is System.CRYSTAL else job.max_force_calls or math.inf


def _estimate_minimum(job: Job, config: SimulatorConfig, start: Atoms) -> np.ndarray:
    """Return the positions (atoms, 3) of the minimum that `job.steps` predict."""
    atoms = estimate_relaxation(job, config, job.steps, start).atoms
    assert atoms is not None
    return atoms.positions


def _shift_steps(steps: Sequence[Step], z_shift: float) -> tuple[Step, ...]:
    return tuple(step._replace(positions=step.positions + np.array([0, 0, z_shift])) for step in steps)


def _compute_max_strain(start: Atoms, end: Atoms) -> float:
    return float(np.abs(np.linalg.solve(start.cell.array, end.cell.array) - np.eye(3)).max())
