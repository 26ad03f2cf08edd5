"""An ASE calculator that sends each geometry to a running DFT code, for catsieve's optimizer."""

import math
import subprocess
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from typing import Any

from ase import Atoms
from ase.calculators.calculator import Calculator

from catsieve.simulators.dft.backend import StepChannel
from catsieve.simulators.dft.launch_directory import LaunchDirectory, get_calculated_moments
from catsieve.simulators.dft.process import iter_poll_intervals, start_process


class CodeExitedError(Exception):
    """The DFT code exited while catsieve was waiting for it."""


class DrivenCalculator(Calculator):
    """Starts the code at the first force call, and keeps it running between calls.

    A force call raises CodeExitedError or ChannelError if the code does not finish it, and InputError if the
    code runs serially in a parallel job or did not apply the requested settings.

    Args:
        directory: The launch, with the geometry of the last checkpoint.
        build_command: Returns the bash command, given the channel's arguments.
        exit_stack: Terminates the code and closes the channel when it exits.

    Attributes:
        energy_tolerance, is_rough: See `relax_with_calculator`.
        is_aborted: Whether the code was stopped during a step, for the deadline.
        process: The code's process, once it has started.
    """

    implemented_properties = ["energy", "forces", "magmom", "magmoms"]

    def __init__(
        self, directory: LaunchDirectory, build_command: Callable[[str], str], exit_stack: ExitStack
    ) -> None:
        super().__init__()
        self.launch_directory = directory
        self.energy_tolerance = math.inf
        self.is_rough = False
        self.is_aborted = False
        self.process: subprocess.Popen[bytes] | None = None
        self._build_command = build_command
        self._exit_stack = exit_stack
        self._channel: StepChannel
        self._is_verified = False
        self._deadline = time.time() + (directory.launch.max_seconds or math.inf)

    def calculate(
        self, atoms: Atoms | None = None, properties: Sequence[str] = (), system_changes: Sequence[str] = ()
    ) -> None:
        super().calculate(atoms)
        assert self.atoms is not None
        if self.process is None:
            self._start_code(self.atoms)
        output = self._channel.calculate(self.atoms.positions, self.energy_tolerance, self._wait_until)
        if not self._is_verified:
            self.launch_directory.check_ranks()
            self.launch_directory.check_applied_settings(output)
            self._is_verified = True
        step = output.trajectory[-1]
        self.is_rough = step.is_rough
        self.results = {"energy": step.energy, "forces": step.forces}
        moments = get_calculated_moments(output, self.launch_directory.launch)
        if moments is not None:
            self.results |= {"magmoms": moments, "magmom": moments.sum()}

    def todict(self, skip_default: bool = True) -> dict[str, Any]:
        """Return the keywords that a trajectory records."""
        return self.launch_directory.backend.get_calculator_keywords(self.launch_directory.launch)

    def stop_code(self, write_restart_files: bool) -> bool:
        """Make the code exit, and return whether it was running and has exited cleanly."""
        if self.process is None:
            return False
        self._channel.request_exit(write_restart_files)
        with suppress(CodeExitedError):
            self._wait_until(self._has_exited)
        return self.process.returncode in self._channel.clean_exit_codes and not self.is_aborted

    def _get_name(self) -> str:
        return self.launch_directory.backend.config.code

    def _start_code(self, atoms: Atoms) -> None:
        directory = self.launch_directory
        if not directory.launch.reads_restart_files:  # Those belong to the launch's own geometry.
            directory = replace(directory, launch=replace(directory.launch, atoms=atoms.copy()))
            self.launch_directory = directory
        directory.write_input_files()
        self._channel = self._exit_stack.enter_context(
            directory.backend.open_channel(directory.path, directory.launch)
        )
        command = self._build_command(self._channel.arguments)
        self.process = self._exit_stack.enter_context(start_process(command, directory.path))

    def _has_exited(self, timeout: float) -> bool:
        assert self.process
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(timeout)
        return self.process.returncode is not None

    def _wait_until(self, is_ready: Callable[[float], bool]) -> None:
        assert self.process
        for timeout in iter_poll_intervals():
            has_exited = self.process.poll() is not None
            if is_ready(timeout):
                return
            if not self._is_verified:
                self.launch_directory.check_ranks()
            if has_exited:
                raise CodeExitedError
            if time.time() > self._deadline and not self.is_aborted:
                self.is_aborted = True
                self.launch_directory.abort_process(self.process)
