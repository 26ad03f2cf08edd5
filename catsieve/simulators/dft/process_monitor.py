"""Monitoring a DFT code that runs its own optimizer: checkpoints, checks, the deadline and early stops."""

import subprocess
import time
from dataclasses import dataclass, field, replace

import numpy as np

from catsieve.core.job_kinds import System
from catsieve.core.jobs import Result, Step
from catsieve.simulators.checkpoints import Checkpoint
from catsieve.simulators.dft.launch_directory import LaunchDirectory, get_calculated_moments
from catsieve.simulators.dft.process import poll_until_exit
from catsieve.simulators.early_stopping import EarlyStopMonitor
from catsieve.simulators.outputs.parsed_output import ParsedOutput, RunFailure, make_parsed_output
from catsieve.simulators.relaxation import STEP_DURATION_MARGIN
from catsieve.structures.constraints import get_fixed_mask

MAX_UNCONVERGED_SCF_STEPS = 5  # consecutive ionic steps


@dataclass
class ProcessMonitor:
    """Follows the output of one launch.

    Attributes:
        checkpoint: The latest checkpoint, which is also saved in `directory`.
        early_stop_result: The result, if `early_stop_monitor` stopped the launch.
        is_scf_stalled: Whether `MAX_UNCONVERGED_SCF_STEPS` consecutive SCF cycles did not converge.
        is_stop_requested: Whether the code was asked to exit after its ionic step, for the deadline.
        is_aborted: Whether it was stopped during an SCF cycle, whose forces must not update the checkpoint.
        step_count: The number of this launch's ionic steps that `checkpoint` includes.
    """

    directory: LaunchDirectory
    checkpoint: Checkpoint
    early_stop_monitor: EarlyStopMonitor
    early_stop_result: Result | None = None
    is_scf_stalled: bool = False
    is_stop_requested: bool = False
    is_aborted: bool = False
    step_count: int = 0
    _output_signature: tuple[int, int] | None = None  # the output file's size and modification time
    _earlier_steps: tuple[Step, ...] = field(init=False)

    def __post_init__(self) -> None:
        self.backend = self.directory.backend
        self.launch = self.directory.launch
        self._earlier_steps = self.checkpoint.steps

    def wait_for_exit(self, process: subprocess.Popen[bytes]) -> ParsedOutput:
        """Monitor `process` until it exits, and return its final output.

        Raises:
            InputError: The code runs serially in a parallel job, or did not apply the requested settings.
        """
        last_step_time = time.time()
        step_seconds = 0.0
        deadline = np.inf if self.launch.max_seconds is None else last_step_time + self.launch.max_seconds
        for _ in poll_until_exit(process):
            if self._has_output_changed():
                previous_step_count = self.step_count
                output = self._process_output()
                if self.step_count > previous_step_count:
                    step_seconds = (time.time() - last_step_time) / (self.step_count - previous_step_count)
                    last_step_time = time.time()
                    self._evaluate_step(output)
            if self.is_aborted:
                continue
            if self.is_scf_stalled or self.early_stop_result or time.time() > deadline:
                self.is_aborted = True
                self.directory.abort_process(process)
            elif time.time() + STEP_DURATION_MARGIN * step_seconds > deadline and not self.is_stop_requested:
                self.is_stop_requested = self.directory.write_request(self.backend.stop_request)
        return self._process_output()

    def _evaluate_step(self, output: ParsedOutput) -> None:
        """Update `is_scf_stalled` and `early_stop_result` after a new ionic step."""
        log_text = self.directory.read_log()
        if self.backend.has_unconverged_scf_streak(log_text, self.launch, MAX_UNCONVERGED_SCF_STEPS):
            self.is_scf_stalled = True
        if self.early_stop_result or output.intermediate_energy is None or output.force is None:
            return
        if not self.backend.has_unconverged_scf_streak(log_text, self.launch, 1):
            self.early_stop_result = self.early_stop_monitor.evaluate_step(
                self.checkpoint, output.intermediate_energy, output.force
            )

    def _has_output_changed(self) -> bool:
        path = self.directory.path / self.backend.output_filename
        previous_signature = self._output_signature
        if path.exists():
            stat = path.stat()
            self._output_signature = (stat.st_size, stat.st_mtime_ns)
        elif not self.step_count:
            self.directory.check_ranks()
        return self._output_signature != previous_signature

    def _process_output(self) -> ParsedOutput:
        """Parse and validate the output, and update the checkpoint from it."""
        if not self.step_count:
            self.directory.check_ranks()
        output = self.directory.read_output()
        if output.converged and output.atoms is None:
            failure = RunFailure("error", "its output has no final geometry")
            return make_parsed_output(output.path, failure, version=output.version)
        # Check after the first step, to waste no others, and before any geometry or energy is used.
        if output.converged or (output.steps and not self.step_count):
            self.directory.check_applied_settings(output)
        if output.converged or (output.steps >= max(self.step_count, 1) and not self.is_aborted):
            self._update_checkpoint(output)
        return output

    def _update_checkpoint(self, output: ParsedOutput) -> None:
        if output.atoms is None or not np.isfinite(output.atoms.positions).all():
            return
        atoms = self.launch.atoms.copy()
        is_free = ~get_fixed_mask(atoms)
        is_crystal = self.launch.kind.system is System.CRYSTAL
        if is_crystal:
            atoms.set_cell(output.atoms.cell, scale_atoms=True, apply_constraint=False)
        atoms.positions[is_free] = output.atoms.positions[is_free]
        atoms.set_initial_magnetic_moments(get_calculated_moments(output, self.launch))
        if output.converged or output.steps > self.step_count or atoms != self.checkpoint.atoms:
            force_calls = self.checkpoint.force_calls + output.steps - self.step_count
            self.step_count = output.steps
            steps = () if is_crystal else (*self._earlier_steps, *output.trajectory)
            self.checkpoint = replace(self.checkpoint, atoms=atoms, force_calls=force_calls, steps=steps)
            self.checkpoint.save(self.directory.path)
