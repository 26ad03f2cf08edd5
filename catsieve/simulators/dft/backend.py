"""The base class for everything that is specific to one DFT code."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Protocol

import numpy as np
from ase import Atoms

from catsieve.core.job_kinds import JobKind
from catsieve.core.jobs import Allocation
from catsieve.simulators.config import SimulatorConfig
from catsieve.simulators.outputs.parsed_output import ParsedOutput
from catsieve.simulators.settings import Settings

if TYPE_CHECKING:
    from catsieve.structures.pool import Pool

Keywords = dict[str, Any]
# Calls its argument with a timeout in seconds until that returns True. It raises if the code exits first.
type WaitUntil = Callable[[Callable[[float], bool]], None]


class ControlFile(NamedTuple):
    """A file that a running code polls for, such as VASP's STOPCAR."""

    name: str
    text: str = ""


@dataclass(frozen=True, eq=False)
class Launch:
    """One invocation of a DFT code. A job has several if it recovers from a failure or resumes.

    Attributes:
        kind: The job's kind.
        atoms: The first geometry, in the code's coordinates.
        max_steps: The maximum number of force calls of the code's own optimizer.
        recovery_keywords: The keywords of the recovery steps so far.
        max_seconds: The time after which it must have stopped, if any.
        is_driven: Whether the code gets each geometry through a `StepChannel`, and runs no optimizer.
        reads_restart_files: Whether it starts from the files of `DftBackend.get_restart_patterns`.
        writes_restart_files: Whether the job may pause, so that those files are needed.
    """

    kind: JobKind
    atoms: Atoms
    max_steps: int
    recovery_keywords: Keywords = field(default_factory=dict)
    max_seconds: float | None = None
    is_driven: bool = False
    reads_restart_files: bool = False
    writes_restart_files: bool = False


class ChannelError(Exception):
    """A code cannot be driven step by step. Its failure type is "channel"."""


class StepChannel(Protocol):
    """The connection to a running code that calculates each geometry that it is sent.

    Attributes:
        arguments: The command-line arguments that connect the code, after `DftBackend.arguments`.
        clean_exit_codes: The exit codes of the code after `request_exit`.
    """

    arguments: str
    clean_exit_codes: ClassVar[Sequence[int]]

    def calculate(
        self, positions: np.ndarray, energy_tolerance: float, wait_until: WaitUntil
    ) -> ParsedOutput:
        """Make one force call, and return the output so far, whose `trajectory` ends with that call.

        Args:
            positions: The geometry (atoms, 3) in Å.
            energy_tolerance: The largest error in eV of the energy of a rough SCF.
            wait_until: Does all the waiting for the code.

        Raises:
            ChannelError: The code does not follow the protocol.
        """

    def request_exit(self, write_restart_files: bool) -> None:
        """Make the code exit between two steps, after it has written any requested restart files."""


class DftBackend(ABC):
    """Writes one DFT code's input and reads its output. `SubprocessSimulator` runs it.

    A subclass is constructed with the [simulator] section, and is registered in `dft_codes.DFT_CODES`.

    Attributes:
        arguments: The command-line arguments that follow the executable.
        log_filename: The file that receives its standard output.
        output_filename: The file that changes with each ionic step.
        retained_filenames: Its other output files, which are archived before another launch.
        banner_pattern: Matches the log once for each running copy. Its group is the number of MPI ranks.
        stop_request: Makes it exit after the current ionic step.
        abort_request: Makes it exit at once. Without one, the process is terminated.
        recovery_steps: For each failure type, the keywords to add in turn. None of them may change the
            converged energy.
        config: The [simulator] section, with its keywords normalized.
    """

    arguments: ClassVar[str] = ""
    log_filename: ClassVar[str]
    output_filename: ClassVar[str]
    retained_filenames: ClassVar[Sequence[str]] = ()
    banner_pattern: ClassVar[str]
    stop_request: ClassVar[ControlFile | None] = None
    abort_request: ClassVar[ControlFile | None] = None
    recovery_steps: ClassVar[Mapping[str, Sequence[Keywords]]]

    config: SimulatorConfig

    @abstractmethod
    def get_executable(self, allocation: Allocation) -> str:
        """Return the executable of the default command for `allocation`."""

    @abstractmethod
    def check_campaign(
        self, pool: Pool, symbols: Sequence[str], bulk_symbols: Sequence[str], allocation: Allocation
    ) -> dict[str, Any]:
        """Validate the configuration, fingerprint the pseudopotentials, and set `config.default_cutoffs`.

        Args:
            pool: The candidates.
            symbols: All elements of the campaign.
            bulk_symbols: The elements of any crystal whose cell is relaxed.
            allocation: The resources of one job.

        Returns:
            The facts that `campaign check` prints.

        Raises:
            InputError: The campaign cannot be calculated.
        """

    @abstractmethod
    def get_settings(self) -> Settings:
        """Return the keywords that determine the energies, and the fingerprints from `check_campaign`."""

    @abstractmethod
    def build_input_files(self, launch: Launch) -> dict[str, str]:
        """Return the text of each input file of `launch`, by file name."""

    @abstractmethod
    def read_output(self, directory: Path, launch: Launch) -> ParsedOutput:
        """Parse the possibly unfinished output in `directory`, with the atoms in the order of `launch`."""

    @abstractmethod
    def find_settings_mismatch(self, output: ParsedOutput, launch: Launch) -> str | None:
        """Describe the first setting in `output` that differs from what `launch` requested, if any."""

    @abstractmethod
    def has_frozen_f(self, symbol: str) -> bool:
        """Return whether the pseudopotential of the lanthanide `symbol` has the 4f electrons in its core."""

    @abstractmethod
    def has_dipole_layer(self) -> bool:
        """Return whether slab calculations have a dipole layer at z = 0."""

    def can_drive(self, launch: Launch) -> bool:
        """Return whether catsieve's optimizer can replace the code's in `launch`, whose cell is fixed."""
        return False

    def open_channel(self, directory: Path, launch: Launch) -> AbstractContextManager[StepChannel]:
        """Return the channel for the driven `launch`, before the code starts in `directory`."""
        raise NotImplementedError

    def get_calculator_keywords(self, launch: Launch) -> Keywords:
        """Return the keywords of the driven `launch`, as the code's own ASE calculator would record them."""
        raise NotImplementedError

    def can_shift_slabs(self) -> bool:
        """Return whether slabs may be translated; False if a keyword refers to a position in the cell."""
        return True

    def redact_input_files(self, files: dict[str, str]) -> dict[str, str]:
        """Return the input `files` as `campaign check` prints them."""
        return files

    def classify_failure(self, output: ParsedOutput, log_text: str) -> str:
        """Return the failure type of an unconverged `output` and its log, as a key of `recovery_steps`."""
        return output.cause if output.cause in ("electronic", "ionic") else "other"

    def has_unconverged_scf_streak(self, log_text: str, launch: Launch, step_count: int) -> bool:
        """Return whether the log shows an unconverged SCF in each of the last `step_count` ionic steps."""
        return False

    def get_restart_patterns(self, is_driven: bool) -> Sequence[str]:
        """Return glob patterns for the files from which a paused launch, driven or not, is continued."""
        return ()

    def get_scratch_patterns(self, kind: JobKind) -> list[str]:
        """Return glob patterns for the large files to delete after a launch for a job of this `kind`."""
        return []
