"""Sending geometries to relax.py through a file, which works under any launcher and on any node."""

import os
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

import numpy as np

from catsieve.core.records import write_record
from catsieve.simulators.dft.backend import WaitUntil
from catsieve.simulators.outputs.parsed_output import ParsedOutput

REQUEST_FILENAME = "request.json"  # relax.py deletes it once state.json has the answer


@dataclass
class FileChannel:
    """The `StepChannel` for GPAW, which runs in `directory`."""

    directory: Path
    read_output: Callable[[], ParsedOutput]
    arguments: str = ""
    clean_exit_codes: ClassVar[Sequence[int]] = (0,)

    def calculate(
        self, positions: np.ndarray, energy_tolerance: float, wait_until: WaitUntil
    ) -> ParsedOutput:
        request = {"positions": positions, "energy_tolerance": energy_tolerance}
        write_record(self.directory / REQUEST_FILENAME, request)
        wait_until(self._is_answered)
        return self.read_output()

    def request_exit(self, write_restart_files: bool) -> None:
        write_record(self.directory / REQUEST_FILENAME, {"write_restart_files": write_restart_files})

    def _is_answered(self, timeout: float) -> bool:
        time.sleep(timeout)
        # Unlike a lookup by name, a listing makes an NFS client refresh its cache.
        return REQUEST_FILENAME not in os.listdir(self.directory)  # noqa: PTH208
