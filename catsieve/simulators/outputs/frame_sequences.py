"""Splitting a sequence of calculated frames into runs, and recognizing those that are no minimization.

ASE's files and GPAW's log rarely record which algorithm moved the atoms, so it is inferred from the frames.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from ase import Atoms

from catsieve.simulators.outputs.parsed_output import RunFailure, compute_max_force

MAX_STEP_ANGSTROM = 0.5  # more than an optimizer takes, and less than from one site to the next
MAX_RESIDUAL_FORCE = 0.1  # eV/Å: the limit for a relaxed frame, where no tolerance is recorded
MAX_CLIMB_EV = 0.05  # how far above an earlier frame a minimization may end
# Of 63 published saddle searches, 60 step against the force at least this often. No relaxation did.
MIN_OPPOSED_FRACTION = 0.075
MIN_BARRIER_EV = 0.01  # a smaller maximum along a path may be numerical noise
MIN_WORK_EV = 1e-6  # less may come from the rounding of printed forces and positions
POSITION_TOLERANCE_ANGSTROM = 1e-5  # the precision of printed positions

BAND_IMAGE = RunFailure("unsuitable", "it is an image of a nudged elastic band (NEB), not a minimum")
DYNAMICS = RunFailure("unsuitable", "it is molecular dynamics, not a relaxation or a single point")
DISPLACEMENTS = RunFailure("unsuitable", "it is a finite-difference displacement, not a minimum")


class Segment(NamedTuple):
    """The frames `first` to `last`, inclusive. `failure` says why they are no minimization."""

    first: int
    last: int
    failure: RunFailure | None


def get_results(frame: Atoms) -> Mapping:
    """Return the results that `frame` carries, without starting a calculation."""
    return getattr(frame.calc, "results", {})


def split_into_runs(
    frames: Sequence[Atoms], have_same_settings: Callable[[Atoms, Atoms], bool]
) -> Iterator[Segment]:
    """Yield one segment for each relaxation, single point, or run of frames that is neither.

    `have_same_settings` compares two consecutive `frames`. A change of settings begins a new run.
    """
    if _is_band_history(frames):
        yield Segment(0, len(frames) - 1, BAND_IMAGE)
        return
    failures = dict.fromkeys(find_band_images(frames), BAND_IMAGE)
    failures |= dict.fromkeys(_find_displacements(frames), DISPLACEMENTS)
    for index, (before, after) in enumerate(pairwise(frames)):
        # A relaxation may carry the momenta of earlier dynamics, but does not change them.
        if after.has("momenta") and _has_same_atoms(before, after) and _changes_momenta(before, after):
            failures[index] = failures[index + 1] = DYNAMICS
    first = 0
    for last, frame in enumerate(frames):
        failure = failures.get(last)
        if last + 1 < len(frames) and failure == failures.get(last + 1):
            following = frames[last + 1]
            if failure or (_is_next_step(frame, following) and have_same_settings(frame, following)):
                continue
        yield Segment(first, last, failure or _find_ascent(frames[first : last + 1]))
        first = last + 1


def find_band_images(frames: Sequence[Atoms]) -> Iterator[int]:
    """Yield the indices of the inner frames of each path that leads over an energy maximum.

    The climbing image has no force, so only its neighbors tell it from a minimum.
    """
    energies = np.array([get_results(frame).get("energy", np.nan) for frame in frames], dtype=float)
    is_peak = (energies[1:-1] > energies[:-2]) & (energies[1:-1] >= energies[2:])
    for peak in (np.flatnonzero(is_peak) + 1).tolist():
        if not _is_on_path(*frames[peak - 1 : peak + 2]):
            continue
        first = _follow_descent(frames, energies, peak, -1)
        last = _follow_descent(frames, energies, peak, +1)
        if energies[peak] - max(energies[first], energies[last]) < MIN_BARRIER_EV:
            continue
        band = frames[first : last + 1]
        # Independent minima may lie in a row too, but they are all relaxed and well apart.
        is_dense = any(_is_small_step(before, after) for before, after in pairwise(band))
        has_unrelaxed_image = not all(map(_is_relaxed, band[1:-1]))
        joins_minima = _is_relaxed(band[0]) and _is_relaxed(band[-1]) and (is_dense or has_unrelaxed_image)
        # A band may be saved without its end points. An optimizer does not continue from a relaxed frame.
        neighbors = (frames[peak - 1], frames[peak + 1])
        has_climbing_image = _is_relaxed(frames[peak]) and not any(map(_is_relaxed, neighbors))
        if joins_minima or has_climbing_image:
            yield from range(first + 1, last)


def _follow_descent(frames: Sequence[Atoms], energies: np.ndarray, peak: int, direction: int) -> int:
    """Return the index at which the path from `peak` stops descending, or turns."""
    index = peak + direction
    while (
        0 < index < len(frames) - 1
        and energies[index + direction] < energies[index]
        and _is_on_path(*frames[index - 1 : index + 2])
    ):
        index += direction
    return index


def _is_on_path(before: Atoms, frame: Atoms, after: Atoms) -> bool:
    """Return whether `frame` lies between its neighbors, at similar distances from both."""
    if not (_has_same_atoms(before, frame) and _has_same_atoms(frame, after)):
        return False
    if np.abs(before.cell.array - after.cell.array).max() > POSITION_TOLERANCE_ANGSTROM:
        return False
    incoming = _compute_step(before, frame)
    outgoing = _compute_step(frame, after)
    shorter, longer = sorted([np.linalg.norm(incoming), np.linalg.norm(outgoing)])
    return bool(longer < 4 * shorter and np.vdot(incoming, outgoing) > 0.3 * shorter * longer)


def _is_band_history(frames: Sequence[Atoms]) -> bool:
    """Detect an NEB optimizer's trajectory, which repeats all images between the same two end points."""

    def is_repeated(index: int, other_index: int) -> bool:
        return np.array_equal(frames[index].positions, frames[other_index].positions)

    frame_count = len(frames)
    period = next((index for index in range(1, frame_count // 2 + 1) if is_repeated(0, index)), 0)
    if period < 3 or frame_count % period or is_repeated(1, period + 1):
        return False
    starts = range(0, frame_count, period)
    return all(is_repeated(0, start) and is_repeated(period - 1, start + period - 1) for start in starts)


def _find_displacements(frames: Sequence[Atoms]) -> Iterator[int]:
    """Yield the indices of frames that each shift one coordinate of a common geometry."""
    index = 0
    while index < len(frames) - 3:
        # Of three displacements along at least two axes, two have each coordinate of the common geometry.
        window = frames[index : index + 6]
        coordinates: list[int] = []
        if _count_shifted(window[0], window[1].positions) in (1, 2) and all(
            _has_same_atoms(window[0], frame) for frame in window
        ):
            center = np.median([frame.positions for frame in window], axis=0)
            for frame in frames[index:]:
                if _count_shifted(frame, center) != 1 or np.abs(frame.positions - center).max() > 0.1:
                    break
                coordinates.append(int(np.abs(frame.positions - center).argmax()))
        if len(coordinates) >= 3 and len(set(coordinates)) >= 2:
            yield from range(index, index + len(coordinates))
            index += len(coordinates)
        else:
            index += 1


def _count_shifted(frame: Atoms, positions: np.ndarray) -> int:
    if frame.positions.shape != positions.shape:
        return -1
    return int((np.abs(frame.positions - positions) > POSITION_TOLERANCE_ANGSTROM).sum())


def _find_ascent(frames: Sequence[Atoms]) -> RunFailure | None:
    """Detect a saddle search, which ends with no force but moves uphill. So may a cell under pressure."""
    end = frames[-1]
    if len(frames) == 1 or not np.array_equal(frames[0].cell.array, end.cell.array) or not _is_relaxed(end):
        return None
    energies = np.array([get_results(frame).get("energy", np.inf) for frame in frames], dtype=float)
    climb = energies[-1] - energies.min() if np.isfinite(energies[-1]) else 0.0
    if climb > MAX_CLIMB_EV:
        return RunFailure(
            "unsuitable", f"it ends {climb:.2f} eV above an earlier step, as a saddle search does"
        )
    # The recorded forces lack those of a spring.
    if any(hasattr(constraint, "adjust_potential_energy") for constraint in end.constraints):
        return None
    work = [
        np.vdot(get_results(before)["forces"], _compute_step(before, after))
        for before, after in pairwise(frames)
    ]
    is_opposed = np.array(work) < -MIN_WORK_EV
    is_frequent = is_opposed.sum() >= max(2, MIN_OPPOSED_FRACTION * len(work))
    if is_frequent and (np.diff(energies)[is_opposed] > 0).any():
        reason = f"{is_opposed.sum()} of its {len(work)} steps go against the force, as in a saddle search"
        return RunFailure("unsuitable", reason)
    return None


def _changes_momenta(before: Atoms, after: Atoms) -> bool:
    momenta = after.get_momenta()
    return bool(_is_small_step(before, after) and momenta.any() and (before.get_momenta() != momenta).any())


def _is_next_step(before: Atoms, after: Atoms) -> bool:
    results = get_results(before)
    if not _has_same_atoms(before, after) or before.info.get("name") != after.info.get("name"):
        return False
    # Only a run that calculates the stress can be changing its cell.
    strain = np.abs(after.cell.array - before.cell.array).max()
    if strain > (MAX_STEP_ANGSTROM if "stress" in results and before.pbc.all() else 1e-6):
        return False
    return "forces" in results and _is_small_step(before, after)


def _is_small_step(before: Atoms, after: Atoms) -> bool:
    return np.linalg.norm(_compute_step(before, after), axis=1).max() < MAX_STEP_ANGSTROM


def _is_relaxed(frame: Atoms) -> bool:
    forces = get_results(frame).get("forces")
    return forces is not None and compute_max_force(frame, forces) <= MAX_RESIDUAL_FORCE


def _has_same_atoms(frame: Atoms, other: Atoms) -> bool:
    return np.array_equal(frame.numbers, other.numbers)


def _compute_step(before: Atoms, after: Atoms) -> np.ndarray:
    """Return the minimum-image displacement of each atom in Å, shape (atoms, 3)."""
    cell = before.cell.complete()
    step = cell.scaled_positions(after.positions - before.positions)
    return (step - step.round() * before.pbc) @ cell
