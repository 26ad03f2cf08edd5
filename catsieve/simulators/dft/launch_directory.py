"""The files of a DFT code in an attempt directory: its input, logs, scratch and restart files."""

import re
import shutil
import subprocess
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from catsieve.core.errors import InputError
from catsieve.core.job_kinds import System
from catsieve.simulators.dft.backend import ControlFile, DftBackend, Launch
from catsieve.simulators.dft.process import terminate_process_tree
from catsieve.simulators.interface import RESTART_DIRECTORY
from catsieve.simulators.outputs.parsed_output import ParsedOutput
from catsieve.simulators.outputs.text import read_output_text
from catsieve.simulators.relaxation import shift_moments_to_total

STDERR_FILENAME = "stderr.txt"
# μB. A polarized clean slab whose printed moments are all zero must still polarize its adsorbed jobs.
PLACEHOLDER_MOMENT = 1e-3


@dataclass(frozen=True)
class LaunchDirectory:
    """The attempt directory at `path`, while `launch` runs in it on `rank_count` MPI ranks."""

    backend: DftBackend
    launch: Launch
    path: Path
    rank_count: int

    def write_input_files(self) -> None:
        """Archive any earlier launch, write the input files, and move the restart files beside them."""
        input_files = self.backend.build_input_files(self.launch)
        self._archive_previous_launch(input_files)
        for name, text in input_files.items():
            (self.path / name).write_text(text, encoding="utf-8")
        if self.launch.reads_restart_files:
            self._move_restart_files(self.path / RESTART_DIRECTORY, self.path)
        # Restart files are read only once, as they may be the cause of a failure.
        shutil.rmtree(self.path / RESTART_DIRECTORY, ignore_errors=True)

    def keep_restart_files(self) -> None:
        """Move the restart files to RESTART_DIRECTORY, for the job's continuation."""
        self._move_restart_files(self.path, self.path / RESTART_DIRECTORY)

    def delete_scratch_files(self) -> None:
        """Delete the large files of this attempt, and of earlier attempts that were killed."""
        patterns = self.backend.get_scratch_patterns(self.launch.kind)
        for directory in {self.path, *self.path.parent.glob("attempt-*")}:
            for path in (path for pattern in patterns for path in directory.glob(pattern)):
                if path.is_dir():
                    shutil.rmtree(path, ignore_errors=True)
                else:
                    path.unlink(missing_ok=True)

    def read_output(self) -> ParsedOutput:
        """Return the code's possibly unfinished output."""
        return self.backend.read_output(self.path, self.launch)

    def read_log(self) -> str:
        """Return the code's standard output, followed by its standard error."""
        paths = [self.path / self.backend.log_filename, self.path / STDERR_FILENAME]
        return "\n".join(read_output_text(path) for path in paths if path.exists())

    def write_request(self, request: ControlFile | None) -> bool:
        """Write the control file, and return whether the code has one for this request."""
        if request is None:
            return False
        (self.path / request.name).write_text(request.text)
        return True

    def abort_process(self, process: subprocess.Popen[bytes]) -> None:
        """Make the code exit at once, cleanly if it can."""
        if not self.write_request(self.backend.abort_request):
            terminate_process_tree(process)

    def check_applied_settings(self, output: ParsedOutput) -> None:
        """Raise InputError if `output` shows other settings than the launch requested."""
        if mismatch := self.backend.find_settings_mismatch(output, self.launch):
            code_and_version = " ".join(filter(None, [self.backend.config.code, output.version]))
            raise InputError(
                f"{code_and_version} did not apply the requested settings: {mismatch}. "
                "Set simulator.command to a version that supports the setting, or remove the setting"
            )

    def check_ranks(self) -> None:
        """Raise InputError if the log shows serial copies of the code, and not one parallel run."""
        ranks_by_copy = [
            int(ranks or 1) for ranks in re.findall(self.backend.banner_pattern, self.read_log())
        ]
        expected_rank_count = max(len(ranks_by_copy), self.rank_count)
        if set(ranks_by_copy) == {1} and expected_rank_count > 1:
            raise InputError(
                f"simulator.command started {self.backend.config.code} serially, not as one MPI run of "
                f"{expected_rank_count} ranks: use an MPI build and the launcher that fits it, "
                'such as "mpirun -np {ranks} ..." or "srun --mpi=pmix ..."'
            )

    def _move_restart_files(self, source: Path, destination: Path) -> None:
        patterns = self.backend.get_restart_patterns(self.launch.is_driven)
        for path in [path for pattern in patterns for path in source.glob(pattern)]:
            destination.mkdir(exist_ok=True)
            path.move_into(destination)

    def _archive_previous_launch(self, input_filenames: Iterable[str]) -> None:
        """Move an earlier launch's files to `try-N/`, so that they are not read as the next one's."""
        backend = self.backend
        names = {*input_filenames, *backend.retained_filenames}
        names |= {backend.log_filename, backend.output_filename, STDERR_FILENAME}
        names |= {request.name for request in (backend.stop_request, backend.abort_request) if request}
        existing_names = [name for name in names if (self.path / name).exists()]
        if not existing_names:
            return
        archive_count = len(list(self.path.glob("try-*")))
        archive_directory = self.path / f"try-{archive_count + 1}"
        archive_directory.mkdir()
        for name in existing_names:
            (self.path / name).rename(archive_directory / name)


def get_calculated_moments(output: ParsedOutput, launch: Launch) -> np.ndarray | None:
    """Return the moments (atoms,) in μB from which to restart `launch`; None if it is not spin-polarized."""
    if not launch.atoms.has("initial_magmoms"):
        return None
    initial_moments = launch.atoms.get_initial_magnetic_moments()
    if output.atoms is None or not output.atoms.has("initial_magmoms"):
        return initial_moments
    moments = output.atoms.get_initial_magnetic_moments()
    if launch.kind.system is System.MOLECULE:
        total_moment = initial_moments.sum() if output.magnetization is None else output.magnetization
        moments = shift_moments_to_total(total_moment, moments)
    return moments if moments.any() else moments + PLACEHOLDER_MOMENT
