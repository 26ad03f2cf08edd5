"""The interface between a campaign and the simulator that computes its energies."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

from catsieve.core.jobs import Allocation, Job, Result
from catsieve.simulators.settings import Settings

if TYPE_CHECKING:
    from catsieve.structures.pool import Pool

SERIAL_ALLOCATION = Allocation()
# In an attempt directory, the large files that speed up a paused job's continuation. They may be deleted.
RESTART_DIRECTORY = "restart"


class JobInterruptedError(Exception):
    """The DFT code was killed externally. The job has not failed, and can resume from its checkpoint."""


class Simulator(Protocol):
    """Runs jobs. The member names are those of the plug-in contract in docs/calculations.md.

    Attributes:
        needs_references: If False, a result's `total_energy` is the adsorption energy itself.
    """

    needs_references: bool

    def check(
        self, pool: Pool, references: Sequence[Job] = (), allocation: Allocation = SERIAL_ALLOCATION
    ) -> dict[str, Any]:
        """Validate the configuration for a campaign, and return the facts that `campaign check` prints.

        Args:
            pool: The candidates.
            references: The campaign's other jobs, such as gas molecules and the bulk crystal.
            allocation: The resources of one job.

        Raises:
            InputError: A candidate or a reference cannot be calculated.
        """

    def settings(self) -> Settings:
        """Return the settings that determine the energies, with the pseudopotentials that `check` found."""

    def run(self, job: Job, folder: Path, allocation: Allocation = SERIAL_ALLOCATION) -> Result:
        """Run `job` in the attempt directory `folder`, resuming from the checkpoint there if there is one.

        Raises:
            OutOfTime: The job stopped for `allocation.deadline`.
            JobInterruptedError: The DFT code was killed externally.
            OSError: The disk is full. After any of these three, the job can resume.
        """

    def inputs(self, job: Job, allocation: Allocation = SERIAL_ALLOCATION) -> dict[str, str]:
        """Return the text of each input file of `job` by file name; empty for an in-process simulator."""

    def command(self, allocation: Allocation = SERIAL_ALLOCATION) -> str | None:
        """Return the bash command that runs the input files in their directory, if there is one."""

    def get_restart_patterns(self) -> Sequence[str]:
        """Return glob patterns for the files that `command` writes for a paused job's continuation."""


class InProcessSimulator:
    """The base class of simulators that have no input files and start no subprocess."""

    def inputs(self, job: Job, allocation: Allocation = SERIAL_ALLOCATION) -> dict[str, str]:
        """Return no input files."""
        return {}

    def command(self, allocation: Allocation = SERIAL_ALLOCATION) -> str | None:
        """Return no command."""
        return None

    def get_restart_patterns(self) -> Sequence[str]:
        """Return no patterns."""
        return ()
