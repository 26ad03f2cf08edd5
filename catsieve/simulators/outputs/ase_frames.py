"""Parser for ASE databases, trajectories and extxyz files, where only the forces show convergence."""

import io
import sqlite3
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from ase import Atoms
from ase.calculators.singlepoint import SinglePointCalculator
from ase.units import GPa

from catsieve.core.errors import InputError
from catsieve.core.jobs import Step
from catsieve.simulators.outputs.calculator_settings import (
    INFO_SETTING_KEYS,
    find_unsuitable_keywords,
    get_calculator_settings,
)
from catsieve.simulators.outputs.frame_sequences import (
    BAND_IMAGE,
    DYNAMICS,
    MAX_RESIDUAL_FORCE,
    find_band_images,
    get_results,
    split_into_runs,
)
from catsieve.simulators.outputs.parsed_output import (
    ParsedOutput,
    PhysicalSettings,
    RunFailure,
    compute_max_force,
    make_parsed_output,
    unwrap_steps,
)
from catsieve.simulators.outputs.text import get_uncompressed_name
from catsieve.structures.decompression import DECOMPRESSORS, read_bytes

FRAME_FILE_SUFFIXES = (".traj", ".db", ".xyz", ".extxyz")
DEFAULT_MAX_FORCE = MAX_RESIDUAL_FORCE  # eV/Å: the convergence threshold of a run that records none
NO_ENERGY = RunFailure("unsuitable", "it has no energy")
# Sella searches for a saddle point by default, and its trajectory does not record `order`.
SADDLE_OPTIMIZERS = ("MinModeTranslate", "Sella")


def read_frame_runs(path: Path, max_force: float = DEFAULT_MAX_FORCE) -> list[ParsedOutput]:
    """Return one run for each row of a database, or for each relaxation among the frames of a file.

    `max_force` is the convergence threshold in eV/Å, unless `path` records one. A damaged file gives one
    "unreadable" run.
    """
    read_runs = _read_database_runs if path.suffix in (".db", ".json") else _read_trajectory_runs
    try:
        runs = list(read_runs(path, max_force))
    except InputError as error:
        return [make_parsed_output(path, RunFailure("unreadable", str(error)))]
    except Exception as error:  # ASE's readers raise errors of every type
        reason = f"it cannot be read ({error or type(error).__name__})"
        return [make_parsed_output(path, RunFailure("unreadable", reason))]
    if len(runs) == 1:
        return [replace(runs[0], entry_index=None)]
    return runs or [make_parsed_output(path, RunFailure("unreadable", "it holds no structure"))]


def evaluate_frame(
    path: Path,
    frame: Atoms,
    calculator: Any,
    results: Mapping,
    tolerance: float | None = None,
    max_force: float = DEFAULT_MAX_FORCE,
    failure: RunFailure | None = None,
) -> ParsedOutput:
    """Return the run that ended at `frame`, without starting a calculation.

    Args:
        path: The origin of `frame`.
        frame: The final geometry, with its constraints.
        calculator: The ASE calculator whose name and keywords give the settings, or None.
        results: The calculator's results for `frame`.
        tolerance: The optimizer's recorded `fmax` in eV/Å.
        max_force: The convergence threshold in eV/Å if `tolerance` is None.
        failure: A known failure, which overrides the force check.
    """
    energy = results.get("energy")
    if energy is None:
        energy = frame.info.get("total_energy")
    forces = results.get("forces")
    moments = results.get("magmoms")
    force = None if forces is None else compute_max_force(frame, forces)
    failure = (
        find_unsuitable_keywords(*_get_recorded_calculator(calculator))
        or failure
        or _find_convergence_failure(calculator, energy, force, tolerance or max_force)
    )

    settings = _get_frame_settings(frame, calculator)
    atoms = frame.copy()
    atoms.set_initial_magnetic_moments(None)  # removes noncollinear moments, which have another shape
    atoms.set_initial_magnetic_moments(moments if np.asarray(moments).ndim == 1 else None)
    magnetizations = [
        float(np.abs(values).sum()) for values in (results.get("magmom"), moments) if values is not None
    ]
    return make_parsed_output(
        path,
        failure,
        None if energy is None else float(energy),
        code=settings["code"],
        atoms=atoms,
        steps=1,
        physics=settings,
        force=force,
        force_tolerance=tolerance,
        magnetization=max(magnetizations, default=None),
        trajectory=()
        if failure and failure.cause == "unsuitable"
        else _get_steps(frame, calculator, results),
    )


def evaluate_frames(
    path: Path,
    frames: Sequence[Atoms],
    failure: RunFailure | None = None,
    tolerance: float | None = None,
    max_force: float = DEFAULT_MAX_FORCE,
) -> ParsedOutput:
    """Return the run whose ionic steps are `frames`. The other parameters are those of `evaluate_frame`."""
    end = frames[-1]
    if failure is None and _changes_volume(frames[0], end):
        failure = find_residual_pressure(end, get_results(end), tolerance or max_force)
    run = evaluate_frame(path, end, end.calc, get_results(end), tolerance, max_force, failure)
    trajectory = []
    if run.cause != "unsuitable" and np.allclose(frames[0].cell, end.cell, atol=1e-5):
        steps = [step for frame in frames for step in _get_steps(frame, frame.calc, get_results(frame))]
        trajectory = unwrap_steps(steps, end.cell.array)
    start = frames[0].copy() if len(frames) > 1 else None
    return replace(run, start=start, steps=len(frames), trajectory=trajectory)


def have_same_settings(frame: Atoms, other: Atoms) -> bool:
    """Return whether the calculated frames `frame` and `other` record the same settings."""
    return _get_frame_settings(frame, frame.calc) == _get_frame_settings(other, other.calc)


def find_residual_pressure(crystal: Atoms, results: Mapping, max_force: float) -> RunFailure | None:
    """Return a failure if the stress in `results` shows that the volume of `crystal` is not relaxed.

    A symmetric crystal has no forces at any volume. As in ASE's cell filters, the virial per atom in eV is
    compared with `max_force`.
    """
    stress = results.get("stress")
    if stress is None:
        return None
    pressure = -np.mean(np.diagonal(stress) if np.ndim(stress) == 2 else stress[:3])
    if abs(pressure) * crystal.cell.volume / len(crystal) <= 1.05 * max_force:
        return None
    reason = f"ionic convergence was not reached: a pressure of {pressure / GPa:.2f} GPa is left"
    return RunFailure("ionic", reason)


def _find_convergence_failure(
    calculator: Any, energy: Any, force: float | None, max_force: float
) -> RunFailure | None:
    if energy is None:
        return NO_ENERGY
    if force is None:
        return RunFailure("unknown", "it has no forces, so whether it converged is unknown")
    if not force <= max_force:  # also true for NaN
        return RunFailure("ionic", f"ionic convergence was not reached: a force of {force:.3f} eV/Å is left")
    if getattr(calculator, "converged", None) is False:
        return RunFailure("electronic", "electronic convergence was not reached in its last SCF cycle")
    return None


def _get_steps(frame: Atoms, calculator: Any, results: Mapping) -> list[Step]:
    """Return the force call at `frame`, or none if `results` lack a finite, self-consistent one."""
    energy = results.get("energy")
    forces = results.get("forces")
    if energy is None or forces is None or getattr(calculator, "converged", None) is False:
        return []
    is_finite = np.isfinite(energy) and np.isfinite(forces).all()
    return [Step(frame.get_positions(), float(energy), np.array(forces, dtype=float))] if is_finite else []


def _changes_volume(start: Atoms, end: Atoms) -> bool:
    """Return whether the volume changed with no cell vector fixed, so that the pressure should vanish."""
    is_fixed = np.isclose(start.cell.lengths(), end.cell.lengths(), rtol=0, atol=1e-6)
    return not is_fixed.any() and not np.isclose(start.cell.volume, end.cell.volume, rtol=1e-4)


def _get_recorded_calculator(calculator: Any) -> tuple[str | None, Mapping[str, Any]]:
    """Return the calculator's name, and the keywords that differ from its defaults."""
    name = getattr(calculator, "name", None)
    if name in (None, "unknown", "singlepointcalculator", "singlepointdftcalculator"):
        return None, {}
    if hasattr(calculator, "todict") and not isinstance(calculator, SinglePointCalculator):
        return name, calculator.todict()
    return name, getattr(calculator, "parameters", {})


def _get_frame_settings(frame: Atoms, calculator: Any) -> PhysicalSettings:
    """Return the settings that `calculator` records, or else those in `frame.info`."""
    name, keywords = _get_recorded_calculator(calculator)
    if name is not None:
        return get_calculator_settings(name, keywords, frame)
    name = str(frame.info.get("calculator", frame.info.get("code", ""))).lower()
    keywords = {key.lower(): value for key, value in frame.info.items() if key.lower() in INFO_SETTING_KEYS}
    return get_calculator_settings(None, keywords, frame) | {"code": name or None}


def _read_database_runs(path: Path, max_force: float) -> Iterator[ParsedOutput]:
    from ase.db import connect  # slow to import

    if path.suffix == ".db":  # raise for another program's database, to which ASE would add its tables
        with closing(sqlite3.connect(f"{path.absolute().as_uri()}?mode=ro", uri=True)) as connection:
            connection.execute("SELECT id FROM systems LIMIT 1")
    frames = {}
    for row in connect(path, use_lock_file=False).select(include_data=False):
        atoms = row.toatoms()
        atoms.info = dict(row.key_value_pairs)
        if atoms.calc is not None:
            atoms.calc.parameters = row.get("calculator_parameters", {})
        frames[row.id] = atoms
    band_images = set(find_band_images(list(frames.values())))
    for index, (row_id, frame) in enumerate(frames.items()):
        failure = BAND_IMAGE if index in band_images else None
        yield replace(evaluate_frames(path, [frame], failure, max_force=max_force), entry_index=row_id)


def _read_trajectory_runs(path: Path, max_force: float) -> Iterator[ParsedOutput]:
    from ase.io.trajectory import TrajectoryReader  # slow to import

    from catsieve.structures.structure_files import read_frames

    frames = read_frames(path, calculated_moments=False)
    description = {}
    if get_uncompressed_name(path).endswith(".traj"):
        # Only an optimizer or an integrator writes a description.
        source = io.BytesIO(read_bytes(path)) if path.suffix in DECOMPRESSORS else path
        with suppress(Exception), TrajectoryReader(source) as trajectory:
            description = dict(trajectory.description)
    tolerance = float(description.get("fmax") or 0) or None
    if failure := _find_unsuitable_algorithm(description):
        yield evaluate_frames(path, frames, failure)
        return
    for first, last, failure in split_into_runs(frames, have_same_settings):
        run = evaluate_frames(path, frames[first : last + 1], failure, tolerance, max_force)
        yield replace(run, entry_index=last)


def _find_unsuitable_algorithm(description: Mapping[str, Any]) -> RunFailure | None:
    optimizer = description.get("optimizer")
    if description.get("type") == "molecular-dynamics":
        return DYNAMICS
    if optimizer in SADDLE_OPTIMIZERS:
        return RunFailure("unsuitable", f"it is a saddle search ({optimizer}), not a minimization")
    return BAND_IMAGE if optimizer == "NEBOptimizer" else None
