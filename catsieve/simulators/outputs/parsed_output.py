"""The record that every output parser returns, and helpers to build it."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
from ase import Atoms
from ase.constraints import FixAtoms

from catsieve.core.jobs import Step

FailureCause = Literal[
    "electronic",  # the last SCF cycle did not converge
    "ionic",  # the optimizer reached its step limit, or aborted
    "killed",  # the output is incomplete: the run was killed, or is still running
    "stopped",  # a clean exit before convergence, on request or at a time limit
    "error",  # the code exited with an error message
    "unsuitable",  # neither a relaxation nor a self-consistent energy: dynamics, phonons, bands
    "unknown",  # an energy with no evidence of convergence
    "unreadable",
]

# The settings that determine the energy, in eV and Å, under the same keys for every code. Per-element keys
# look like "pseudopotential.Fe" or "hubbard.Fe". None is a value that the file does not record.
PhysicalSettings = dict[str, Any]


class RunFailure(NamedTuple):
    """Why a run has no usable energy: a machine-readable `cause`, and a `reason` for the user."""

    cause: FailureCause
    reason: str


@dataclass(frozen=True, eq=False)
class ParsedOutput:
    """One calculation, as parsed from its output.

    Attributes:
        path: The output file, or the VASP directory.
        code: "vasp", "espresso", or the calculator name that ASE recorded.
        version: The version of the code.
        converged: Whether the run passed all convergence checks.
        reason: Why it did not, for the user.
        total_energy: Energy at zero smearing in eV; None unless `converged`.
        atoms: The last geometry, with the final magnetic moments as its initial moments.
        start: The first geometry.
        steps: Number of completed ionic steps.
        physics: The settings that determine the energy.
        cause: Why the run is not `converged`, for programs.
        force: Largest residual force on a free atom in eV/Å.
        force_tolerance: The relaxation's convergence threshold in eV/Å.
        magnetization: Moment of the cell in μB; the absolute magnetization if the code prints it.
        unchecked_energy: Energy in eV if `cause` is "unknown".
        intermediate_energy: Energy in eV of the last step of an unconverged run; only for early stopping.
        entry_index: Frame index or database row id, in a file with several runs.
        trajectory: The ionic steps that have forces and a converged SCF, with the atom order of `atoms`.
            Empty if the cell changes.
    """

    path: Path
    code: str | None = None
    version: str | None = None
    converged: bool = False
    reason: str | None = None
    total_energy: float | None = None
    atoms: Atoms | None = None
    start: Atoms | None = None
    steps: int = 0
    physics: PhysicalSettings = field(default_factory=dict)
    cause: FailureCause | None = None
    force: float | None = None
    force_tolerance: float | None = None
    magnetization: float | None = None
    unchecked_energy: float | None = None
    intermediate_energy: float | None = None
    entry_index: int | None = None
    trajectory: Sequence[Step] = ()

    @property
    def origin(self) -> str:
        """The run's location in ASE's `path@index` notation, which `ase gui` accepts."""
        if self.entry_index is None:
            return str(self.path)
        selector = "id=" if self.path.suffix in (".db", ".json") else ""
        return f"{self.path}@{selector}{self.entry_index}"


def make_parsed_output(
    path: Path, failure: RunFailure | None, energy: float | None = None, **fields: Any
) -> ParsedOutput:
    """Build a `ParsedOutput`, which gets a `total_energy` only if there is no `failure`.

    Args:
        path: The output file or directory.
        failure: The result of the convergence checks.
        energy: The last energy in eV. A missing or non-finite one is itself a failure.
        fields: Other attributes of `ParsedOutput`.
    """
    needs_energy = failure is None or failure.cause == "unknown"
    if needs_energy and (energy is None or not np.isfinite(energy)):
        failure = RunFailure("error", "its final energy is missing or not a number")
    if failure is None:
        return ParsedOutput(path, converged=True, total_energy=energy, **fields)
    fields["unchecked_energy" if failure.cause == "unknown" else "intermediate_energy"] = energy
    return ParsedOutput(path, cause=failure.cause, reason=failure.reason, **fields)


def merge_species_settings(species_settings: Iterable[PhysicalSettings]) -> PhysicalSettings:
    """Merge the per-element settings of each species. Differing values of a key are joined into one text."""
    values_by_key: dict[str, set[Any]] = {}
    for settings in species_settings:
        for key, value in settings.items():
            values_by_key.setdefault(key, set()).add(value)
    return {
        key: values.pop() if len(values) == 1 else " and ".join(sorted(map(str, values)))
        for key, values in values_by_key.items()
    }


def unwrap_steps(steps: Sequence[Step], cell: np.ndarray) -> list[Step]:
    """Return `steps` without the jumps by lattice vectors (3, 3) that wrapping into the `cell` causes."""
    if not steps:
        return []
    positions = np.array([step.positions for step in steps])
    jumps = (np.diff(positions, axis=0) @ np.linalg.pinv(cell)).round()
    positions[1:] -= jumps.cumsum(axis=0) @ cell
    return [step._replace(positions=unwrapped) for step, unwrapped in zip(steps, positions, strict=True)]


def compute_max_force(atoms: Atoms, forces: np.ndarray) -> float:
    """Return the largest norm of `forces`, shape (atoms, 3), after the constraints of `atoms` are applied."""
    free_forces = np.array(forces, dtype=float)
    for constraint in atoms.constraints:
        # A spring constraint would cancel the force that it balances.
        if not hasattr(constraint, "adjust_potential_energy"):
            constraint.adjust_forces(atoms, free_forces)
    return float(np.linalg.norm(free_forces, axis=1).max())


def make_axis_constraints(fixed_mask: np.ndarray, constraint_type: type) -> list[Any]:
    """Return ASE constraints for `fixed_mask`, shape (atoms, 3).

    `constraint_type` fixes single axes: `FixCartesian` or `FixScaled`, by the code's convention.
    """
    is_fully_fixed = fixed_mask.all(axis=1)
    partly_fixed = np.flatnonzero(fixed_mask.any(axis=1) & ~is_fully_fixed)
    constraints = [constraint_type(index, fixed_mask[index]) for index in partly_fixed]
    return [FixAtoms(mask=is_fully_fixed), *constraints] if is_fully_fixed.any() else constraints
