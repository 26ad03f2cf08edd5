"""A simulator that looks energies up in a table, to evaluate a strategy without running DFT."""

import hashlib
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from catsieve.core.errors import InputError
from catsieve.core.jobs import Allocation, Job, Result
from catsieve.simulators.config import SimulatorConfig
from catsieve.simulators.interface import SERIAL_ALLOCATION, InProcessSimulator
from catsieve.simulators.settings import Settings
from catsieve.structures.label_tables import read_labels
from catsieve.structures.pool import Pool


class ReplaySimulator(InProcessSimulator):
    """Returns the adsorption energies in the table `config.labels`."""

    needs_references = False

    def __init__(self, config: SimulatorConfig) -> None:
        assert config.labels is not None
        self.path = config.labels

    @cached_property
    def energies(self) -> dict[str, float]:
        """The energies in eV by candidate name. Raises InputError if a name has two different ones."""
        energies: dict[str, float] = {}
        labels = read_labels(self.path)
        for name, energy in zip(labels.index.tolist(), labels["adsorption_energy"].tolist(), strict=True):
            if energies.setdefault(name, energy) != energy:
                raise InputError(
                    f"simulator.labels: {self.path} gives {name!r} both {energies[name]} and {energy} eV: "
                    "keep one of them"
                )
        return energies

    def check(
        self, pool: Pool, references: Sequence[Job] = (), allocation: Allocation = SERIAL_ALLOCATION
    ) -> dict[str, Any]:
        """Return the table's size as a fact. Raises InputError if it lacks a candidate of `pool`."""
        energies = self.energies
        missing_names = [name for name in pool.table["name"].tolist() if name not in energies]
        if missing_names:
            raise InputError(
                f"simulator.labels: {self.path} has no energy for {len(missing_names)} of the {len(pool)} "
                f"candidates, such as {', '.join(missing_names[:3])}: add their rows, "
                "or remove them from the pool"
            )
        return {"code": "replay", "labels": len(energies)}

    def settings(self) -> Settings:
        """Return only the code. `check_unchanged` compares the table's content."""
        return {"simulator.code": "replay"}

    def run(self, job: Job, folder: Path, allocation: Allocation = SERIAL_ALLOCATION) -> Result:
        """Return the energy of `job.name`, or a failure if the table lacks it."""
        if job.name not in self.energies:
            return Result("failed", reason=f"{self.path} has no energy for {job.name}")
        return Result("done", self.energies[job.name])

    def compute_fingerprint(self, names: Sequence[str]) -> str | None:
        """Return the count of `names` and a digest of their energies; None if the table lacks one."""
        energies = np.array(list(map(self.energies.get, names)), "<f8") + 0.0  # None is NaN, and -0.0 is 0.0
        if np.isnan(energies).any():
            return None
        return f"{len(names)} {hashlib.sha256(energies.tobytes()).hexdigest()[:16]}"

    def check_unchanged(self, replayed: Mapping[str, float], names: Sequence[str], fingerprint: str) -> None:
        """Raise InputError if the table has other energies than a campaign has read from it.

        Args:
            replayed: The campaign's results in eV, by name.
            names: Its candidates, in pool order.
            fingerprint: An earlier result of `compute_fingerprint` for a prefix of `names`, or "".
        """
        fix = (
            "their energies cannot be mixed: restore the table, or start a new campaign in another directory"
        )
        for name, energy in replayed.items():
            if self.energies.get(name, energy) != energy:
                raise InputError(
                    f"simulator.labels: {self.path} gives {name!r} {self.energies[name]} eV, but gave "
                    f"{energy} eV for this campaign's results, and {fix}"
                )
        row_count = int(fingerprint.partition(" ")[0] or 0)
        if row_count and self.compute_fingerprint(names[:row_count]) not in (fingerprint, None):
            raise InputError(
                f"simulator.labels: {self.path} has other energies for this campaign's candidates than the "
                f"table that it began with, and {fix}"
            )
