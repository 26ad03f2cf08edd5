"""Converting a parsed output into an archive record."""

import hashlib
import json
from dataclasses import replace

import numpy as np
from ase import Atoms
from ase.constraints import FixAtoms, FixCartesian, FixedLine, FixedPlane, FixScaled

from catsieve.core.atoms_json import encode_atoms
from catsieve.external.job_directories import JobMarker
from catsieve.external.settings_policy import FORCE_TOLERANCE_FACTOR
from catsieve.simulators.outputs.kpoints import normalize_slab_settings
from catsieve.simulators.outputs.parsed_output import ParsedOutput, PhysicalSettings
from catsieve.simulators.outputs.settings_comparison import SPIN_WITHOUT_MOMENT
from catsieve.storage.archive import ImportedRun, StructureKind
from catsieve.structures.slabs import MIN_VACUUM_ANGSTROM, find_vacuum_gaps
from catsieve.structures.smiles import VALENCES

MIN_MAGNETIZATION = 0.05  # μB in the whole cell
MAX_MOLECULE_ATOM_COUNT = 200
MAX_MOLECULE_METAL_COUNT = 4
KINDS_BY_VACUUM_AXIS_COUNT = (StructureKind.BULK, StructureKind.SLAB, StructureKind.OTHER, StructureKind.GAS)
FIRST_CALL_WITHOUT_FORCES_REASON = "a single point was requested, and its estimate needs the forces"
STORED_CONSTRAINT_TYPES = (FixAtoms, FixCartesian, FixScaled, FixedLine, FixedPlane)


def is_first_call(output: ParsedOutput, marker: JobMarker, fmax: float) -> bool:
    """Return whether `output` is the single point that `marker` requests, and has forces above `fmax`.

    A single point that meets `fmax`, in eV/Å, is a converged relaxation instead.
    """
    if not (marker.is_first_call and len(output.trajectory) == 1 and output.atoms):
        return False
    is_unrelaxed = output.converged and (output.force or 0.0) > FORCE_TOLERANCE_FACTOR * fmax
    return output.cause == "ionic" or is_unrelaxed


def make_first_call_run(output: ParsedOutput, has_confirmed_settings: bool, marker: JobMarker) -> ImportedRun:
    """Return the unclassified record of an `output` that `is_first_call`. See `make_imported_run`."""
    assert output.atoms is not None
    (step,) = output.trajectory
    atoms = output.atoms.copy()
    atoms.positions = step.positions  # a code may have printed the geometry of its next step
    single_point = replace(output, atoms=atoms, start=None, total_energy=step.energy, converged=True)
    return replace(make_imported_run(single_point, has_confirmed_settings, marker), is_first_call=True)


def get_rejection_reason(output: ParsedOutput, marker: JobMarker | None) -> str | None:
    """Return why `output`, which was issued as any `marker`, cannot be imported, or None if it can."""
    if marker and marker.is_first_call and output.cause == "unknown":  # it must not pass as a relaxation
        return FIRST_CALL_WITHOUT_FORCES_REASON
    if not output.converged and output.cause != "unknown":
        return output.reason
    if output.atoms is None:
        advice = ": keep its CONTCAR beside it" if output.code == "vasp" else ""
        return f"its output lacks the final geometry{advice}"
    if not np.isfinite([*output.atoms.positions.flat, *output.atoms.cell.array.flat]).all():
        return "a position is not a number"
    return None


def make_imported_run(
    output: ParsedOutput, has_confirmed_settings: bool, marker: JobMarker | None = None
) -> ImportedRun:
    """Return the unclassified record of a run. An adsorbed slab still has the structure kind `SLAB`.

    Args:
        output: A run for which `get_rejection_reason` is None.
        has_confirmed_settings: Whether the user states that its unrecorded settings are the campaign's.
        marker: What it was issued as.
    """
    energy = output.unchecked_energy if output.total_energy is None else output.total_energy
    assert output.atoms is not None and energy is not None
    atoms = _strip_atoms(output.atoms)
    structure_kind = _detect_structure_kind(atoms)
    settings = output.physics
    has_no_moment = output.magnetization is not None and output.magnetization < MIN_MAGNETIZATION
    if settings.get("spin") and has_no_moment:
        settings = settings | {"spin": SPIN_WITHOUT_MOMENT}
    if structure_kind is StructureKind.SLAB:
        settings = normalize_slab_settings(settings, atoms)
    elif structure_kind is StructureKind.GAS and atoms.pbc.any():
        atoms.positions = atoms.positions[0] + _compute_unwrapped_offsets(atoms)
    return ImportedRun(
        digest=_compute_digest(atoms, energy, settings),
        origin=output.origin,
        structure_kind=structure_kind,
        formula=atoms.get_chemical_formula(),
        physics=settings,
        energy=energy,
        end_geometry=encode_atoms(atoms),
        start_geometry=None if output.start is None else encode_atoms(_strip_atoms(output.start)),
        force=output.force,
        force_tolerance=output.force_tolerance,
        magnetization=output.magnetization,
        step_count=output.steps,
        version=output.version,
        is_convergence_checked=output.converged,
        has_confirmed_settings=has_confirmed_settings,
        marker_key=marker.key if marker else None,
        issued_positions=marker.positions if marker else None,
        trajectory=output.trajectory,
    )


def compute_vacuum_widths(atoms: Atoms) -> np.ndarray:
    """Return the widest empty layer along each cell vector of `atoms` in Å; infinite if not periodic."""
    cell = atoms.cell.complete().array
    if abs(np.linalg.det(cell)) < 1e-6:  # a degenerate cell gives the structure kind `OTHER`
        return np.array([np.inf, np.inf, 0.0])
    is_periodic = atoms.pbc & atoms.cell.array.any(axis=1)
    return np.where(is_periodic, find_vacuum_gaps(cell, atoms.positions)[0], np.inf)


def _detect_structure_kind(atoms: Atoms) -> StructureKind:
    kind = KINDS_BY_VACUUM_AXIS_COUNT[(compute_vacuum_widths(atoms) >= MIN_VACUUM_ANGSTROM).sum()]
    if kind is StructureKind.GAS:
        metal_count = sum(number not in VALENCES for number in atoms.numbers)
        if len(atoms) > MAX_MOLECULE_ATOM_COUNT or metal_count > MAX_MOLECULE_METAL_COUNT:
            return StructureKind.OTHER  # a nanoparticle, or a slab that has lost its cell
    return kind


def _compute_digest(atoms: Atoms, energy: float, settings: PhysicalSettings) -> str:
    # The offset keeps round coordinates, such as 1.125 Å, away from the rounding boundaries.
    grid_positions = np.rint(atoms.positions * 100 + 0.137)
    identity = [atoms.numbers.tolist(), grid_positions.tolist(), round(energy, 5), settings]
    return hashlib.sha256(json.dumps(identity, sort_keys=True).encode()).hexdigest()


def _compute_unwrapped_offsets(molecule: Atoms) -> np.ndarray:
    """Return the positions relative to the first atom, with `molecule` joined across its cell's faces."""
    cell = molecule.cell.complete().array
    scaled = molecule.positions @ np.linalg.inv(cell)
    scaled -= np.floor(scaled - find_vacuum_gaps(cell, molecule.positions)[1]) * molecule.pbc
    return (scaled - scaled[0]) @ cell


def _strip_atoms(atoms: Atoms) -> Atoms:
    """Return a copy of `atoms` with only the geometry, moments and constraints that the archive stores."""
    return Atoms(
        atoms.numbers,
        atoms.positions,
        cell=atoms.cell,
        pbc=atoms.pbc,
        magmoms=atoms.arrays.get("initial_magmoms"),
        constraint=[item for item in atoms.constraints if isinstance(item, STORED_CONSTRAINT_TYPES)],
    )
