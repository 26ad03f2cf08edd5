"""The saved state of a relaxation, from which a later attempt resumes."""

from dataclasses import dataclass
from pathlib import Path
from typing import Self

from ase import Atoms

from catsieve.core.jobs import Job, Step
from catsieve.core.records import CHECKPOINT_FILE, read_record, write_record
from catsieve.simulators.start_geometries import find_first_positions


@dataclass(frozen=True, eq=False)
class Checkpoint:
    """The latest geometry of a relaxation, and its counters over all attempts."""

    atoms: Atoms
    force_calls: int = 0
    failure_types: tuple[str, ...] = ()  # one for each recovery step that has been applied
    steps: tuple[Step, ...] = ()  # the optimizer's history; empty if the code runs its own optimizer

    @classmethod
    def load(cls, directory: Path, job: Job, start: Atoms) -> Self:
        """Return the checkpoint in `directory`, else the last of `job.steps`, else the first geometry."""
        if record := read_record(directory / CHECKPOINT_FILE):
            steps = tuple(Step(*fields) for fields in record.get("steps", ()))
            return cls(
                record["atoms"].copy(), record["force_calls"], tuple(record.get("troubles", ())), steps
            )
        atoms = start.copy()
        atoms.positions = job.steps[-1].positions if job.steps else find_first_positions(job, start)
        return cls(atoms, len(job.steps), steps=tuple(job.steps))

    def save(self, directory: Path) -> None:
        """Replace the checkpoint file in `directory` atomically."""
        record = {
            "atoms": self.atoms,
            "force_calls": self.force_calls,
            "troubles": self.failure_types,
            "steps": self.steps,
        }
        write_record(directory / CHECKPOINT_FILE, record)
